/* IP addresses and non-blocking TCP streams. */
#pragma once

#include "util/util.h"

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
socklen_t kw_address_size(const union kw_address *address);
uint16_t kw_address_port(const union kw_address *address);
bool kw_address_is_wildcard(const union kw_address *address);
bool kw_address_equal(const union kw_address *a, const union kw_address *b);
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

/* Bytes moved, 0 if the socket is not ready, or -errno; -ESHUTDOWN is the peer's orderly close. */
ssize_t kw_tcp_receive(int fd, const struct iovec *iov, int count);
ssize_t kw_tcp_send(int fd, const struct iovec *iov, int count);
