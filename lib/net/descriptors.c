/*
 * Keeping descriptors back. The kernel hands out the lowest free number, so that number tells how
 * full the table is. One spare is held, to be given up when a peer can be refused in no other way.
 */
#include "net/net.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

/* For RPC, the state file, and what the hosts that are here have yet to open. */
#define RESERVE 64U
#define RESERVE_SHARE 8

static atomic_int spare = -1;

/* -1 if there is none. */
static int lowest_free(void)
{
	int fd = open("/", O_PATH | O_CLOEXEC);

	if (fd >= 0)
		close(fd);
	return fd;
}

void kw_descriptors_keep_spare(void)
{
	int none = -1;
	int fd = spare < 0 ? open("/", O_PATH | O_CLOEXEC) : -1;

	if (fd >= 0 && !atomic_compare_exchange_strong(&spare, &none, fd))
		close(fd);
}

void kw_descriptors_free_spare(void)
{
	int fd = lowest_free() < 0 ? atomic_exchange(&spare, -1) : -1;

	if (fd >= 0)
		close(fd);
}

int kw_accept(int listener, struct sockaddr *peer, socklen_t *size)
{
	int fd = accept4(listener, peer, size, SOCK_NONBLOCK | SOCK_CLOEXEC);

	if (fd < 0 && errno == EMFILE) {
		kw_descriptors_free_spare();
		fd = accept4(listener, peer, size, SOCK_NONBLOCK | SOCK_CLOEXEC);
	}
	return fd < 0 ? -errno : fd;
}

bool kw_descriptors_are_left(enum kw_descriptor_user user)
{
	struct rlimit limit = {0};
	int fd = lowest_free();

	getrlimit(RLIMIT_NOFILE, &limit);
	if (user == KW_FOR_HOST)
		limit.rlim_cur -= KW_MIN(limit.rlim_cur / RESERVE_SHARE, RESERVE);
	if (fd < 0 || (rlim_t)fd >= limit.rlim_cur)
		return false;
	kw_descriptors_keep_spare();
	return true;
}
