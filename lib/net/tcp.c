#include "net/net.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <unistd.h>

#define PROBE_AFTER_S 60
#define PROBE_INTERVAL_S 10
#define PROBES 6

static void set_option(int fd, int level, int option, int value)
{
	setsockopt(fd, level, option, &value, sizeof(value));
}

static void turn_on(int fd, int level, int option)
{
	set_option(fd, level, option, 1);
}

void kw_tcp_probe_when_idle(int fd)
{
	set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, PROBE_AFTER_S);
	set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, PROBE_INTERVAL_S);
	set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, PROBES);
	turn_on(fd, SOL_SOCKET, SO_KEEPALIVE);
}

static int close_and_fail(int fd)
{
	int cause = errno;

	close(fd);
	return -cause;
}

/* Accepted sockets inherit these options from their listener. */
static int open_socket(const union kw_address *address)
{
	int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return -errno;
	turn_on(fd, IPPROTO_TCP, TCP_NODELAY);
	return fd;
}

int kw_tcp_listen(const union kw_address *address)
{
	int fd = open_socket(address);

	if (fd < 0)
		return fd;
	turn_on(fd, SOL_SOCKET, SO_REUSEADDR);
	/* The two families' wildcards are separate listeners. */
	if (address->any.sa_family == AF_INET6)
		turn_on(fd, IPPROTO_IPV6, IPV6_V6ONLY);
	if (bind(fd, &address->any, kw_address_size(address)) < 0 || listen(fd, SOMAXCONN) < 0)
		return close_and_fail(fd);
	return fd;
}

int kw_tcp_accept(int listener, union kw_address *local, union kw_address *peer)
{
	socklen_t size = sizeof(*peer);
	int fd = kw_accept(listener, &peer->any, &size);

	if (fd < 0)
		return fd;
	size = sizeof(*local);
	if (getsockname(fd, &local->any, &size) < 0)
		return close_and_fail(fd);
	return fd;
}

int kw_tcp_connect(const union kw_address *peer, const union kw_address *source)
{
	int fd = open_socket(peer);

	if (fd < 0)
		return fd;
	if (source) {
		turn_on(fd, SOL_SOCKET, SO_REUSEADDR);
		turn_on(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT);
		if (bind(fd, &source->any, kw_address_size(source)) < 0)
			return close_and_fail(fd);
	}
	if (connect(fd, &peer->any, kw_address_size(peer)) < 0 && errno != EINPROGRESS)
		return close_and_fail(fd);
	return fd;
}

int kw_tcp_connect_result(int fd)
{
	int cause = 0;
	socklen_t size = sizeof(cause);

	if (getsockopt(fd, SOL_SOCKET, SO_ERROR, &cause, &size) < 0)
		return -errno;
	return -cause;
}

static ssize_t not_ready_or_error(void)
{
	return errno == EAGAIN || errno == EINTR ? 0 : -errno;
}

/* With one buffer, the plain calls spare the kernel a header and a list to copy. */

ssize_t kw_tcp_receive(int fd, const struct iovec *iov, int count)
{
	struct msghdr message = {.msg_iov = (struct iovec *)iov, .msg_iovlen = count};
	ssize_t received =
		count == 1 ? recv(fd, iov->iov_base, iov->iov_len, 0) : recvmsg(fd, &message, 0);

	if (received < 0)
		return not_ready_or_error();
	return received == 0 ? -ESHUTDOWN : received;
}

ssize_t kw_tcp_send(int fd, const struct iovec *iov, int count)
{
	struct msghdr message = {.msg_iov = (struct iovec *)iov, .msg_iovlen = count};
	ssize_t sent = count == 1 ? send(fd, iov->iov_base, iov->iov_len, MSG_NOSIGNAL)
				  : sendmsg(fd, &message, MSG_NOSIGNAL);

	return sent < 0 ? not_ready_or_error() : sent;
}
