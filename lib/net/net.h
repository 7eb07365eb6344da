/* IP addresses, non-blocking TCP sockets, and whom to turn away when there are too many. */
#pragma once

#include "util/util.h"

#include <errno.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/types.h>

/* Room for an IPv6 address with a scope; and for that in brackets with a port. */
#define KW_HOST_TEXT_SIZE 64
#define KW_ADDRESS_TEXT_SIZE 80

union kw_address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

/*
 * Takes a literal, in brackets or not, or a host name, which blocks on the resolver. `family` is
 * AF_INET, AF_INET6 or AF_UNSPEC. `port` is decimal; NULL means 0.
 */
int kw_address_resolve(union kw_address *address, int family, const char *host, const char *port,
		       struct kw_error *err);
/* The same for a literal alone, so it never waits. */
int kw_address_parse(union kw_address *address, const char *host, const char *port,
		     struct kw_error *err);
socklen_t kw_address_size(const union kw_address *address);
uint16_t kw_address_port(const union kw_address *address);
bool kw_address_is_wildcard(const union kw_address *address);
bool kw_address_equal(const union kw_address *a, const union kw_address *b);
/* An order in which ports do not count. */
int kw_address_compare_hosts(const union kw_address *a, const union kw_address *b);
/* Whether a socket listening on `listener` takes connections made to `address`. */
bool kw_address_covers(const union kw_address *listener, const union kw_address *address);
/* Both return `text`. */
const char *kw_address_host(const union kw_address *address, char text[KW_HOST_TEXT_SIZE]);
const char *kw_address_format(const union kw_address *address, char text[KW_ADDRESS_TEXT_SIZE]);

/* Each of these returns a non-blocking descriptor, or -errno. */
int kw_tcp_listen(const union kw_address *address);
int kw_tcp_accept(int listener, union kw_address *local, union kw_address *peer);
/* `source` may be NULL. When the descriptor is writable, kw_tcp_connect_result() has the answer. */
int kw_tcp_connect(const union kw_address *peer, const union kw_address *source);
int kw_tcp_connect_result(int fd);
/* Has the kernel end a connection whose peer has vanished. Accepted sockets inherit this. */
void kw_tcp_probe_when_idle(int fd);

/* Bytes moved, 0 if the socket is not ready, or -errno; -ESHUTDOWN is the peer's orderly close. */
ssize_t kw_tcp_receive(int fd, const struct iovec *iov, int count);
ssize_t kw_tcp_send(int fd, const struct iovec *iov, int count);

/* Whether one of those errors is how a peer ordinarily leaves. */
static inline bool kw_tcp_is_hangup(int error)
{
	return error == -ESHUTDOWN || error == -ECONNRESET || error == -EPIPE;
}

/* Descriptors. These are for any thread. */

enum kw_descriptor_user {
	KW_FOR_HOST,
	KW_FOR_OPERATOR, /* May use the last ones. */
};

#define KW_NO_DESCRIPTORS "too few descriptors are free; raise the limit on open files"

/* Ask after accepting a connection, and close it if this is false. */
bool kw_descriptors_are_left(enum kw_descriptor_user user);
/* Before listening. */
void kw_descriptors_keep_spare(void);
/* If none is free, frees one, so that a peer can be accepted and refused. */
void kw_descriptors_free_spare(void);
/* Does that if it must. Returns a non-blocking descriptor, or -errno. */
int kw_accept(int listener, struct sockaddr *peer, socklen_t *size);

/* Places for peers that have yet to prove anything */

struct kw_place {
	const union kw_address *peer;
	void *holder;
	size_t rank; /* Private. */
};

/*
 * Takes a full set, oldest first. If one address has more than its share, moves the older half of
 * that one's places to the front, and returns their number. The rest of the array is spoilt.
 */
size_t kw_places_choose_losers(struct kw_place *places, size_t count);
