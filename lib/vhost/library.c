/*
 * All use of DPDK's vhost library. Its one thread accepts connections, reads messages, negotiates
 * features and acknowledges. We take the messages about memory and queues from it, because its own
 * handlers unmap memory under I/O, trust the in-flight area, and cannot put off a reply.
 */
#include "net/net.h"
#include "vhost/core.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <rte_config.h>
#include <rte_log.h>
#include <rte_version.h>
#include <rte_vhost.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

/* The longest that a front end which stops in the middle of a message holds up the others. */
#define READ_TIMEOUT_MS 100
#define START_TIMEOUT_MS 10000
#define MAX_FDS_OFFSET 4096

struct kw_vhost_listener {
	struct kw_vhost_controller *controller;
	/* The library removes whatever has the name it was given, so it gets one of its own. */
	struct sockaddr_un private;
	struct kw_vhost_socket_file file;
	struct kw_task unregister;
	struct kw_watch arrivals; /* On the service reactor. */
};

/* What the library keeps behind a message's payload. */
struct message_fds {
	int fds[KW_VHOST_MAX_REGIONS];
	int count;
};

/* The library's thread's. */
static struct kw_vhost_connection *connections[RTE_MAX_VHOST_DEVICE];
static size_t fds_offset;

/* Our own connection to the library. */
static int doorbell = -1;
static _Atomic ino_t doorbell_inode;

static void set_read_timeout(int socket, int timeout_ms)
{
	struct timeval timeout = {timeout_ms / 1000, timeout_ms % 1000 * 1000L};

	setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
}

/* Messages */

/* The library would wait for a front end that reads no replies. */
static bool has_room_for_reply(int socket)
{
	struct pollfd wish = {.fd = socket, .events = POLLOUT};

	return poll(&wish, 1, 0) != 0;
}

static enum rte_vhost_msg_result on_message(int id, void *raw)
{
	struct kw_vhost_connection *connection = connections[id];
	struct kw_vhost_message message = {0};
	struct message_fds attached;
	enum kw_vhost_outcome outcome = KW_VHOST_FAILED;

	memcpy(&message.header, raw, sizeof(message.header));
	memcpy(&message.payload, (char *)raw + sizeof(message.header),
	       KW_MIN(message.header.size, sizeof(message.payload)));
	memcpy(&attached, (char *)raw + fds_offset, sizeof(attached));
	memcpy(message.fds, attached.fds, sizeof(message.fds));
	message.fd_count = attached.count;

	kw_control_lock();
	if (has_room_for_reply(connection->socket))
		outcome = kw_vhost_handle(connection, &message);
	else
		message.header.flags &= ~KW_VHOST_NEEDS_ACK;
	kw_control_unlock();

	for (uint32_t i = 0; i < message.fd_count; i++)
		kw_vhost_replace_fd(&message.fds[i], -1);
	memcpy(raw, &message.header, sizeof(message.header));
	if (outcome == KW_VHOST_FOR_LIBRARY)
		return RTE_VHOST_MSG_RESULT_NOT_HANDLED;
	return outcome == KW_VHOST_DONE ? RTE_VHOST_MSG_RESULT_OK : RTE_VHOST_MSG_RESULT_ERR;
}

/* Connections */

static bool is_new_socket(int fd, const char *path, bool listens)
{
	struct sockaddr_un address = {0};
	socklen_t address_size = sizeof(address) - 1;
	struct timeval timeout;
	socklen_t timeout_size = sizeof(timeout);
	int is_listening;
	socklen_t flag_size = sizeof(is_listening);

	return getsockname(fd, (struct sockaddr *)&address, &address_size) == 0 &&
	       address.sun_family == AF_UNIX && strcmp(address.sun_path, path) == 0 &&
	       getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &is_listening, &flag_size) == 0 &&
	       is_listening == listens &&
	       getsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, &timeout_size) == 0 &&
	       timeout.tv_usec == 0;
}

/*
 * The library does not say which socket it has made or accepted. It is the one that has the
 * listener's name and no time-out yet. -1 if there is none.
 */
static int find_socket(const char *path, bool listens)
{
	struct rlimit limit = {0};

	getrlimit(RLIMIT_NOFILE, &limit);
	for (int fd = 0; (rlim_t)fd < limit.rlim_cur; fd++) {
		if (is_new_socket(fd, path, listens))
			return fd;
	}
	return -1;
}

/* Returns a descriptor of our own for the connection that was just accepted, or -1. */
static int adopt_socket(const char *path)
{
	int fd = kw_descriptors_are_left(KW_FOR_HOST) ? find_socket(path, false) : -1;

	if (fd < 0)
		return -1;
	set_read_timeout(fd, READ_TIMEOUT_MS);
	return fcntl(fd, F_DUPFD_CLOEXEC, 0);
}

static struct kw_vhost_connection *connect_to(const char *path, int socket, int id)
{
	struct kw_vhost_controller *controller = kw_vhost_controller_next(NULL);
	struct kw_error err;

	while (controller &&
	       !(controller->listener && strcmp(controller->listener->private.sun_path, path) == 0))
		controller = kw_vhost_controller_next(controller);
	if (!controller)
		return NULL;
	kw_error_set(&err, -EMFILE, KW_NO_DESCRIPTORS);

	struct kw_vhost_connection *connection =
		socket < 0 ? NULL : kw_vhost_connect(controller, socket, id, &err);

	if (!connection)
		kw_log(KW_LOG_WARNING, "vhost %s: refused a connection: %s", controller->name,
		       err.message);
	return connection;
}

static int on_connection(int id)
{
	static const struct rte_vhost_user_extern_ops hooks = {.pre_msg_handle = on_message};
	struct sockaddr_un private = {0};

	rte_vhost_get_ifname(id, private.sun_path, sizeof(private.sun_path));

	int socket = adopt_socket(private.sun_path);

	kw_control_lock();
	connections[id] = connect_to(private.sun_path, socket, id);
	kw_control_unlock();
	if (connections[id])
		return rte_vhost_extern_callback_register(id, &hooks, NULL);
	kw_vhost_replace_fd(&socket, -1);
	return -1;
}

static void on_disconnection(int id)
{
	kw_control_lock();
	kw_vhost_disconnect(connections[id]);
	connections[id] = NULL;
	kw_control_unlock();
}

/* The doorbell */

/* The search passes over bytes that nobody has set, which could look like a descriptor. */
static bool is_doorbell(int fd)
{
	struct stat file;

	return fstat(fd, &file) == 0 && S_ISSOCK(file.st_mode) && file.st_ino == doorbell_inode;
}

/*
 * Where the library keeps a message's descriptors depends on its version, and is in no installed
 * header. So the first message that it ever reads is ours, with one descriptor to look for.
 */
static enum rte_vhost_msg_result on_doorbell(int id, void *raw)
{
	static const struct message_fds expected = {{0, -1, -1, -1, -1, -1, -1, -1}, 1};

	for (size_t offset = sizeof(struct kw_vhost_header); !fds_offset && offset < MAX_FDS_OFFSET;
	     offset += sizeof(int)) {
		struct message_fds found;

		memcpy(&found, (char *)raw + offset, sizeof(found));

		int fd = found.fds[0];

		found.fds[0] = 0;
		if (memcmp(&found, &expected, sizeof(found)) == 0 && is_doorbell(fd)) {
			fds_offset = offset;
			close(fd);
		}
	}
	return fds_offset ? RTE_VHOST_MSG_RESULT_OK : RTE_VHOST_MSG_RESULT_ERR;
}

static int on_doorbell_connection(int id)
{
	static const struct rte_vhost_user_extern_ops hooks = {.pre_msg_handle = on_doorbell};

	return rte_vhost_extern_callback_register(id, &hooks, NULL);
}

/* Without this, the library's thread takes up to a second to notice a new listener. */
static bool ring_doorbell(uint32_t flags, int fd)
{
	struct kw_vhost_header header = {KW_VHOST_SET_OWNER, KW_VHOST_VERSION | flags};

	return kw_vhost_send(doorbell, header, NULL, fd);
}

static bool try_doorbell(void)
{
	struct __attribute__((packed)) {
		struct kw_vhost_header header;
		uint64_t failed;
	} answer;
	struct stat file;

	if (fstat(doorbell, &file) < 0)
		return false;
	doorbell_inode = file.st_ino;
	set_read_timeout(doorbell, START_TIMEOUT_MS);
	if (!ring_doorbell(KW_VHOST_NEEDS_ACK, doorbell))
		return false;

	/* A call with a time-out is never restarted, and closing an io_uring interrupts one too. */
	ssize_t length = TEMP_FAILURE_RETRY(recv(doorbell, &answer, sizeof(answer), MSG_WAITALL));

	return length == sizeof(answer) && !answer.failed;
}

/* Listeners */

/* Makes a socket with a new name beside `path`, or says why that is not possible. */
static int bind_privately(const char *path, struct sockaddr_un *address, struct kw_error *err)
{
	int directory_length = (int)(strrchr(path, '/') - path);

	address->sun_family = AF_UNIX;
	if (snprintf(address->sun_path, sizeof(address->sun_path), "%.*s/.%08x", directory_length,
		     path, arc4random()) >= (int)sizeof(address->sun_path) - 1)
		return kw_fail(err, -ENAMETOOLONG, "give -S a directory with a shorter path");

	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

	if (fd >= 0 && bind(fd, (struct sockaddr *)address, sizeof(*address)) == 0)
		return fd;
	kw_error_set(err, -errno, "cannot make a socket in '%.*s'; -S chooses the directory",
		     directory_length, path);
	kw_vhost_replace_fd(&fd, -1);
	return -1;
}

static int start_library(const char *path, struct kw_error *err)
{
	static const struct rte_vhost_device_ops ops = {.new_connection = on_doorbell_connection};
	struct sockaddr_un address;
	const char *name = address.sun_path;
	int fd = kw_workers_start(err) < 0 ? -1 : bind_privately(path, &address, err);

	if (fd < 0)
		return -1;
	rte_log_set_level_pattern("lib.vhost.*", RTE_LOG_ERR);
	if (listen(fd, 1) == 0 &&
	    rte_vhost_driver_register(name, RTE_VHOST_USER_CLIENT | RTE_VHOST_USER_NO_RECONNECT) ==
		    0 &&
	    rte_vhost_driver_callback_register(name, &ops) == 0 &&
	    rte_vhost_driver_start(name) == 0)
		doorbell = accept4(fd, NULL, NULL, SOCK_CLOEXEC);
	unlink(name);
	close(fd);
	if (doorbell < 0)
		return kw_fail(err, -EIO, "DPDK's vhost library did not start");
	if (try_doorbell())
		return 0;
	kw_vhost_replace_fd(&doorbell, -1);
	return kw_fail(
		err, -ENOTSUP,
		"the vhost library of %s keeps its messages in an unknown layout; build with "
		"a version that docs/vhost.md lists",
		rte_version());
}

/* On a worker, because it spins while a callback, which may want the control lock, is running. */
static void unregister(struct kw_task *task)
{
	struct kw_vhost_listener *listener =
		KW_CONTAINER_OF(task, struct kw_vhost_listener, unregister);

	rte_vhost_driver_unregister(listener->private.sun_path);
	free(listener);
}

/* By a trial, since the library gives no cause. */
static int find_private_name(const char *path, struct sockaddr_un *address, struct kw_error *err)
{
	int trial = bind_privately(path, address, err);

	if (trial < 0)
		return -1;
	unlink(address->sun_path);
	close(trial);
	return 0;
}

int kw_vhost_try_listening(const struct kw_vhost_controller *controller, struct kw_error *err)
{
	struct sockaddr_un address;

	if (doorbell < 0)
		return start_library(controller->path, err);
	return find_private_name(controller->path, &address, err);
}

/* The library would spin for as long as it cannot accept. With the spare, it gets to refuse. */
static void on_arrival(struct kw_watch *watch, uint32_t events)
{
	kw_descriptors_free_spare();
}

static void watch_arrivals(void *arg)
{
	struct kw_watch *arrivals = arg;

	arrivals->ready = on_arrival;
	if (kw_watch_start(arrivals, arrivals->fd, EPOLLIN | EPOLLET) < 0)
		kw_log(KW_LOG_WARNING, "vhost will spin on a socket if descriptors run out");
}

static void ignore_arrivals(void *arrivals)
{
	kw_watch_stop(arrivals);
}

static int start_listener(struct kw_vhost_listener *listener, struct kw_error *err)
{
	static const struct rte_vhost_device_ops ops = {
		.new_connection = on_connection,
		.destroy_connection = on_disconnection,
	};
	const struct kw_vhost_controller *controller = listener->controller;
	const char *name = listener->private.sun_path;

	if (find_private_name(controller->path, &listener->private, err) < 0)
		return -1;
	/* After a failed start it stays registered: unregistering would close its socket twice. */
	if (rte_vhost_driver_register(name, 0) < 0 ||
	    rte_vhost_driver_set_features(name, kw_vhost_features(controller)) < 0 ||
	    rte_vhost_driver_set_protocol_features(name, kw_vhost_protocol_features(controller)) <
		    0 ||
	    rte_vhost_driver_callback_register(name, &ops) < 0 ||
	    rte_vhost_driver_start(name) < 0) {
		unlink(name);
		return kw_fail(err, -EMFILE,
			       "DPDK's vhost library cannot take another socket; it has room for "
			       "about 1000 controllers and sessions together");
	}
	ring_doorbell(0, -1);
	return 0;
}

struct kw_vhost_listener *kw_vhost_listen(struct kw_vhost_controller *controller,
					  struct kw_error *err)
{
	if (doorbell < 0 && start_library(controller->path, err) < 0)
		return NULL;

	struct kw_vhost_listener *listener = malloc(sizeof(*listener));

	if (!listener) {
		kw_error_set(err, -ENOMEM, "no memory for a listener");
		return NULL;
	}
	*listener = (struct kw_vhost_listener){controller, .unregister.run = unregister};
	if (start_listener(listener, err) < 0) {
		free(listener);
		return NULL;
	}

	int result = kw_vhost_socket_publish(listener->private.sun_path, controller->path,
					     &listener->file, err);

	unlink(listener->private.sun_path);
	if (result < 0) {
		kw_workers_post(&listener->unregister);
		return NULL;
	}
	kw_descriptors_keep_spare();
	listener->arrivals.fd = find_socket(listener->private.sun_path, true);
	kw_reactor_call(kw_service_reactor(), watch_arrivals, &listener->arrivals);
	return listener;
}

int kw_vhost_listener_check(const struct kw_vhost_listener *listener, struct kw_error *err)
{
	return kw_vhost_socket_check(listener->controller->path, &listener->file, err);
}

void kw_vhost_listener_withdraw(const struct kw_vhost_listener *listener)
{
	kw_vhost_socket_withdraw(listener->controller->path, &listener->file);
}

void kw_vhost_listener_close(struct kw_vhost_listener *listener)
{
	if (!listener)
		return;
	kw_vhost_listener_withdraw(listener);
	kw_reactor_call(kw_service_reactor(), ignore_arrivals, &listener->arrivals);
	kw_workers_post(&listener->unregister);
}
