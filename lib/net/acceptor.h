/* A listening socket, which the service reactor watches. */
#pragma once

#include "net/net.h"
#include "reactor/reactor.h"

/* Its owner sets the first group, and zeroes the rest. The callbacks run on the service reactor. */
struct kw_acceptor {
	union kw_address address;
	/* Optional: prepares the listening socket, in control code. Returns 0 or -errno. */
	int (*tune)(struct kw_acceptor *acceptor, int fd);
	/* Why connections must wait in the kernel's backlog for now, or NULL. */
	const char *(*obstacle)(struct kw_acceptor *acceptor);
	/* Returns 0, having taken the descriptor, or -errno. */
	int (*accepted)(struct kw_acceptor *acceptor, int fd, const union kw_address *local,
			const union kw_address *peer);

	int fd;
	int start_result;
	bool complained;
	struct kw_watch watch;
	struct kw_timer pause;
	LIST_ENTRY(kw_acceptor) link;
};

/* Control code only. */
int kw_acceptor_start(struct kw_acceptor *acceptor, struct kw_error *err);
void kw_acceptor_stop(struct kw_acceptor *acceptor);
