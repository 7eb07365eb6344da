/* The Unix socket: owning it, accepting clients, and stopping their threads. */
#include "handover/handover.h"
#include "net/net.h"
#include "reactor/reactor.h"
#include "rpc/internal.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define OWNER_ONLY 0600
#define STOP_TIMEOUT_MS 2000
#define ACCEPT_RETRY_MS 100
#define PAUSE_CHECK_MS 10
#define KEPT_SOCKET "the RPC socket"
#define KEPT_LOCK "the lock on the RPC socket"

static struct {
	struct sockaddr_un address;
	char lock_path[sizeof(struct sockaddr_un) + sizeof(".lock")];
	int lock_fd;
	int listen_fd;
	int stop_fd; /* Readable while stopping. */
	bool bound;
	atomic_bool stopping;
	atomic_bool paused;
	atomic_uint threads;
} server = {.lock_fd = -1, .listen_fd = -1, .stop_fd = -1};

bool kw_rpc_is_stopping(void)
{
	return server.stopping;
}

int kw_rpc_poll(int fd, short events)
{
	struct pollfd fds[] = {{.fd = fd, .events = events},
			       {.fd = server.stop_fd, .events = POLLIN}};

	while (poll(fds, KW_COUNT_OF(fds), -1) < 0) {
		if (errno != EINTR)
			return 0;
	}
	return fds[1].revents ? 0 : fds[0].revents;
}

int kw_rpc_thread_start(void *(*run)(void *), void *arg)
{
	int status = -EAGAIN;

	if (++server.threads <= KW_RPC_MAX_THREADS)
		status = kw_thread_spawn("kw_rpc", run, arg);
	if (status != 0)
		server.threads--;
	return status;
}

void kw_rpc_thread_end(void)
{
	server.threads--;
}

static void turn_away(int fd, int status)
{
	struct kw_error err;

	kw_error_set(&err, KW_RPC_INTERNAL_ERROR,
		     "The target cannot take another RPC connection (%s; %u are open, at most %d); "
		     "close some and try again",
		     kw_strerror(status), kw_rpc_connection_count(), KW_RPC_MAX_CONNECTIONS);
	char *reply = kw_rpc_error_reply(NULL, &err);

	if (reply) {
		size_t length = strlen(reply);

		reply[length] = '\n';
		send(fd, reply, length + 1, MSG_NOSIGNAL);
	}
	free(reply);
	close(fd);
}

void kw_rpc_pause_accepting(bool paused)
{
	server.paused = paused;
}

static void *accept_clients(void *arg)
{
	while (kw_rpc_poll(server.listen_fd, POLLIN)) {
		if (server.paused) {
			poll(NULL, 0, PAUSE_CHECK_MS);
			continue;
		}

		int fd = kw_accept(server.listen_fd, NULL, NULL);
		int status = -EUSERS;

		if (fd < 0) {
			/* Out of descriptors the socket stays readable, and we would spin. */
			poll(NULL, 0, ACCEPT_RETRY_MS);
			continue;
		}
		if (!kw_descriptors_are_left(KW_FOR_OPERATOR))
			status = -EMFILE;
		else if (kw_rpc_connection_count() < KW_RPC_MAX_CONNECTIONS)
			status = kw_rpc_connection_start(fd);
		if (status != 0)
			turn_away(fd, status);
	}
	kw_rpc_thread_end();
	return NULL;
}

static bool is_ip_address(const char *address)
{
	char host[INET6_ADDRSTRLEN];
	struct in6_addr parsed;

	snprintf(host, sizeof(host), "%.*s", (int)strcspn(address, ":"), address);
	return address[0] == '[' || inet_pton(AF_INET, host, &parsed) == 1 ||
	       inet_pton(AF_INET6, address, &parsed) == 1;
}

static int fail_with_errno(struct kw_error *err, const char *action, const char *path)
{
	int code = -errno;

	return kw_fail(err, code, "cannot %s %s: %s; choose another path", action, path,
		       kw_strerror(code));
}

static int take_lock(struct kw_error *err)
{
	for (;;) {
		int fd = open(server.lock_path,
			      O_RDONLY | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, OWNER_ONLY);
		struct stat file;

		if (fd < 0)
			return fail_with_errno(err, "open", server.lock_path);
		if (flock(fd, LOCK_EX | LOCK_NB) != 0) {
			close(fd);
			return kw_fail(err, -EADDRINUSE,
				       "it is in use by another process; stop that one, or choose "
				       "another path");
		}
		/* Its last owner may have removed the file between our open and our lock. */
		if (fstat(fd, &file) != 0 || file.st_nlink > 0) {
			server.lock_fd = fd;
			return 0;
		}
		close(fd);
	}
}

static int open_socket(struct kw_error *err)
{
	const char *path = server.address.sun_path;
	struct stat file;

	if (lstat(path, &file) == 0 && !S_ISSOCK(file.st_mode))
		return kw_fail(err, -EEXIST,
			       "it exists and is not a socket; remove it, or choose another path");
	if (unlink(path) != 0 && errno != ENOENT)
		return fail_with_errno(err, "replace", path);

	server.stop_fd = eventfd(0, EFD_CLOEXEC);
	server.listen_fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	/* The file takes its mode from the socket, so it is never open to others. */
	server.bound = server.stop_fd >= 0 && server.listen_fd >= 0 &&
		       fchmod(server.listen_fd, OWNER_ONLY) == 0 &&
		       bind(server.listen_fd, (struct sockaddr *)&server.address,
			    sizeof(server.address)) == 0;
	if (!server.bound || listen(server.listen_fd, SOMAXCONN) != 0)
		return fail_with_errno(err, "listen on", path);
	return 0;
}

static void close_once(int *fd)
{
	if (*fd >= 0)
		kw_handover_close(*fd);
	*fd = -1;
}

static void remove_files(void)
{
	if (server.bound)
		unlink(server.address.sun_path);
	if (server.lock_fd >= 0)
		unlink(server.lock_path);
	server.bound = false;
	close_once(&server.lock_fd);
}

static int inherit_socket(struct kw_error *err)
{
	server.lock_fd = kw_handover_claim(KEPT_LOCK);
	server.listen_fd = kw_handover_claim(KEPT_SOCKET);
	if (server.lock_fd < 0 || server.listen_fd < 0)
		return kw_fail(err, -EPROTO, "the running target did not hand it over");
	server.stop_fd = eventfd(0, EFD_CLOEXEC);
	if (server.stop_fd < 0)
		return fail_with_errno(err, "listen on", server.address.sun_path);
	server.bound = true;
	return 0;
}

static int keep_socket(struct kw_error *err)
{
	if (kw_handover_keep(server.lock_fd, KEPT_LOCK) < 0 ||
	    kw_handover_keep(server.listen_fd, KEPT_SOCKET) < 0)
		return kw_fail(err, -ENOMEM, "no memory for it");
	return 0;
}

static int take_socket(const char *address, struct kw_error *err)
{
	if (server.listen_fd >= 0)
		return kw_fail(err, -EALREADY, "this process already listens on %s",
			       server.address.sun_path);
	if (is_ip_address(address))
		return kw_fail(err, -EINVAL,
			       "RPC has no authentication, so it is not served over TCP; give the "
			       "path of a Unix socket");
	if (*address == '\0' || strlen(address) >= sizeof(server.address.sun_path))
		return kw_fail(err, -EINVAL, "the path has %zu bytes, but must have 1 to %zu",
			       strlen(address), sizeof(server.address.sun_path) - 1);

	server.address.sun_family = AF_UNIX;
	snprintf(server.address.sun_path, sizeof(server.address.sun_path), "%s", address);
	snprintf(server.lock_path, sizeof(server.lock_path), "%s.lock", address);
	if (kw_handover_is_inheriting())
		return inherit_socket(err) == 0 ? keep_socket(err) : -1;
	if (take_lock(err) == 0 && open_socket(err) == 0 && keep_socket(err) == 0)
		return 0;
	remove_files();
	close_once(&server.listen_fd);
	close_once(&server.stop_fd);
	return -1;
}

int kw_rpc_listen(const char *address, struct kw_error *err)
{
	if (take_socket(address, err) == 0)
		return 0;
	kw_error_prefix(err, "RPC socket '%s'", address);
	return -1;
}

int kw_rpc_serve(struct kw_error *err)
{
	kw_descriptors_keep_spare();

	int status = kw_rpc_thread_start(accept_clients, NULL);

	if (status != 0)
		return kw_fail(err, status, "Cannot start the RPC thread: %s", kw_strerror(status));
	return 0;
}

static void do_nothing(struct kw_task *task)
{
}

bool kw_rpc_stop(void)
{
	/* Any control code makes the handlers in kw_rpc_wait() look again. */
	static struct kw_task wake_waiters = {.run = do_nothing};

	if (server.listen_fd < 0 || atomic_exchange(&server.stopping, true))
		return server.threads == 0;
	eventfd_write(server.stop_fd, 1);
	if (server.threads > 0)
		kw_control_post(&wake_waiters);
	for (int waited_ms = 0; server.threads > 0 && waited_ms < STOP_TIMEOUT_MS; waited_ms++)
		poll(NULL, 0, 1);
	remove_files();
	if (server.threads > 0)
		return false;
	close_once(&server.listen_fd);
	close_once(&server.stop_fd);
	server.stopping = false;
	return true;
}
