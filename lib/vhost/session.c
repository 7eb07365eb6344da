/* A session's life, and when each of its queues runs. Nothing here waits for I/O. */
#include "vhost/core.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

/* For one controller, those that are still draining included. */
#define MAX_SESSIONS 32

void kw_vhost_replace_fd(int *place, int fd)
{
	if (*place >= 0)
		close(*place);
	*place = fd;
}

void kw_vhost_reply(struct kw_vhost_connection *connection, uint32_t type, const void *payload,
		    uint32_t size, int fd)
{
	struct kw_vhost_header header = {type, KW_VHOST_VERSION | KW_VHOST_IS_REPLY, size};

	if (!kw_vhost_send(connection->socket, header, payload, fd))
		shutdown(connection->socket, SHUT_RDWR);
}

/*
 * The protocol forbids this while every queue is stopped. QEMU would drop it, and keep the old size
 * for good.
 */
static void announce_config(const struct kw_vhost_connection *connection)
{
	const struct kw_vhost_header notice = {KW_VHOST_CONFIG_CHANGE, KW_VHOST_VERSION};

	/* If the socket is full, the front end has notices to read already. */
	if (connection->config_is_stale && connection->queue_count > 0 &&
	    connection->notice_socket >= 0)
		kw_vhost_send(connection->notice_socket, notice, NULL, -1);
}

void kw_vhost_config_changed(struct kw_vhost_controller *controller)
{
	struct kw_vhost_session *session;

	TAILQ_FOREACH(session, &controller->sessions, link) {
		session->connection->config_is_stale = true;
		announce_config(session->connection);
	}
}

/* Queues */

/*
 * A guest that comes back repeats its requests, or sends newer ones. A write from before
 * must not land after those, nor a read in a buffer that it has used again.
 */
static bool has_orphaned_requests(const struct kw_vhost_controller *controller)
{
	const struct kw_vhost_session *session;

	TAILQ_FOREACH(session, &controller->sessions, link) {
		if (session->connection->has_orphans)
			return true;
	}
	return false;
}

void kw_vhost_ring_stop(struct kw_vhost_ring *ring)
{
	ring->is_held = false;
	if (!ring->queue || ring->is_stopping)
		return;
	ring->is_stopping = true;
	ring->base = kw_vhost_queue_stop(ring->queue, false);
}

int kw_vhost_ring_update(struct kw_vhost_connection *connection, struct kw_vhost_ring *ring,
			 struct kw_error *err)
{
	const struct kw_vhost_controller *controller = connection->session->controller;

	if (!ring->is_wanted || ring->is_disabled || controller->is_leaving) {
		kw_vhost_ring_stop(ring);
		return 0;
	}
	if (ring->queue || controller->is_held || has_orphaned_requests(controller))
		return 0;
	if (!connection->memory || ring->size == 0)
		kw_error_set(err, -EINVAL, "it has no size, or there is no memory table");
	else
		ring->queue = kw_vhost_queue_start(connection, ring, err);
	if (!ring->queue) {
		ring->is_wanted = false;
		kw_error_prefix(err, "queue %td cannot start", ring - connection->rings);
		return -1;
	}
	if (++connection->queue_count == 1)
		announce_config(connection);
	return 0;
}

/* For a start that had to wait, so that no message is there to fail. */
static void update_late(struct kw_vhost_connection *connection, struct kw_vhost_ring *ring)
{
	struct kw_error err;

	if (kw_vhost_ring_update(connection, ring, &err) < 0) {
		kw_log(KW_LOG_WARNING, "vhost %s: %s", connection->name, err.message);
		shutdown(connection->socket, SHUT_RDWR);
	}
}

void kw_vhost_hold(struct kw_vhost_controller *controller)
{
	struct kw_vhost_session *session;

	controller->is_held = true;
	TAILQ_FOREACH(session, &controller->sessions, link) {
		for (int i = 0; i < KW_VHOST_MAX_QUEUES; i++) {
			struct kw_vhost_ring *ring = &session->connection->rings[i];

			if (ring->queue && !ring->is_stopping) {
				kw_vhost_ring_stop(ring);
				ring->is_held = true;
			}
		}
	}
}

void kw_vhost_release(struct kw_vhost_controller *controller)
{
	struct kw_vhost_session *session;

	controller->is_held = false;
	TAILQ_FOREACH(session, &controller->sessions, link) {
		for (int i = 0; i < KW_VHOST_MAX_QUEUES; i++) {
			struct kw_vhost_ring *ring = &session->connection->rings[i];

			/* One request that hangs must not keep the others of its queue waiting. */
			if (ring->is_held && kw_vhost_queue_carry_on(ring->queue, ring))
				ring->is_stopping = false;
			ring->is_held = false;
			update_late(session->connection, ring);
		}
	}
}

void kw_vhost_ring_report_base(struct kw_vhost_connection *connection, struct kw_vhost_ring *ring)
{
	union kw_vhost_payload reply = {.state = {ring - connection->rings, ring->base}};

	connection->awaited_ring = ring->queue ? ring : NULL;
	if (ring->queue)
		return;
	kw_vhost_replace_fd(&ring->call_fd, -1);
	kw_vhost_reply(connection, KW_VHOST_GET_VRING_BASE, &reply, sizeof(reply.state), -1);
}

void kw_vhost_reset(struct kw_vhost_connection *connection)
{
	for (int i = 0; i < KW_VHOST_MAX_QUEUES; i++) {
		struct kw_vhost_ring *ring = &connection->rings[i];

		if (ring->queue) {
			kw_vhost_queue_stop(ring->queue, true);
			kw_vhost_queue_set_signals(ring->queue, -1, -1);
		}
		kw_vhost_replace_fd(&ring->kick_fd, -1);
		kw_vhost_replace_fd(&ring->call_fd, -1);
		kw_vhost_replace_fd(&ring->error_fd, -1);
		ring->is_stopping = ring->queue != NULL;
		ring->is_held = false;
		ring->is_wanted = false;
		ring->is_disabled = false;
		ring->size = 0;
		ring->base = 0;
	}
	connection->has_orphans = connection->queue_count > 0;
	kw_vhost_mapping_release(connection->inflight);
	connection->inflight = NULL;
	connection->awaited_ring = NULL;
}

/* Closing */

static void free_connection(struct kw_vhost_connection *connection)
{
	free(connection->session);
	free(connection);
}

static void finish_if_drained(struct kw_vhost_connection *connection)
{
	struct kw_vhost_controller *controller = connection->session->controller;
	struct kw_vhost_session *other;

	if (connection->queue_count > 0)
		return;
	connection->has_orphans = false;
	if (connection->device_has_closed) {
		TAILQ_REMOVE(&controller->sessions, connection->session, link);
		if (connection->memory)
			kw_vhost_memory_destroy(connection->memory);
		free_connection(connection);
	}
	TAILQ_FOREACH(other, &controller->sessions, link) {
		for (int i = 0; i < KW_VHOST_MAX_QUEUES; i++)
			update_late(other->connection, &other->connection->rings[i]);
	}
}

void kw_vhost_ring_drained(struct kw_vhost_connection *connection, struct kw_vhost_ring *ring)
{
	ring->queue = NULL;
	ring->is_stopping = false;
	ring->is_held = false;
	connection->queue_count--;
	if (connection->awaited_ring == ring)
		kw_vhost_ring_report_base(connection, ring);
	if (connection->has_orphans)
		finish_if_drained(connection);
	else
		update_late(connection, ring);
}

static void on_device_closed(struct kw_task *task)
{
	struct kw_vhost_connection *connection =
		KW_CONTAINER_OF(task, struct kw_vhost_connection, device_closed);

	connection->device_has_closed = true;
	finish_if_drained(connection);
}

void kw_vhost_session_closed(struct kw_vhost_session *session)
{
	kw_control_post(&session->connection->device_closed);
}

static void close_device(void *arg)
{
	struct kw_vhost_session *session = arg;

	session->is_closing = true;
	session->controller->ops->close_session(session);
}

void kw_vhost_disconnect(struct kw_vhost_connection *connection)
{
	kw_log(KW_LOG_INFO, "vhost %s: disconnected", connection->name);
	kw_vhost_reset(connection);
	kw_vhost_replace_fd(&connection->socket, -1);
	kw_vhost_replace_fd(&connection->notice_socket, -1);
	kw_reactor_call(connection->session->reactor, close_device, connection->session);
}

/* Opening */

static unsigned int count_sessions(const struct kw_vhost_controller *controller,
				   const struct kw_reactor *reactor)
{
	const struct kw_vhost_session *session;
	unsigned int count = 0;

	TAILQ_FOREACH(session, &controller->sessions, link)
		count += !reactor || (session->reactor == reactor && !session->is_closing);
	return count;
}

static struct kw_reactor *least_used_reactor(const cpu_set_t *cpus)
{
	struct kw_reactor *best = NULL;
	unsigned int fewest = UINT32_MAX;

	for (unsigned int i = 0; i < kw_reactor_count(); i++) {
		struct kw_reactor *reactor = kw_reactor_at(i);
		unsigned int count = 0;

		if (!CPU_ISSET(kw_reactor_describe(reactor).cpu, cpus))
			continue;
		for (const struct kw_vhost_controller *controller = kw_vhost_controller_next(NULL);
		     controller; controller = kw_vhost_controller_next(controller))
			count += count_sessions(controller, reactor);
		if (count < fewest) {
			best = reactor;
			fewest = count;
		}
	}
	return best;
}

static void copy_coalescing(void *arg)
{
	struct kw_vhost_connection *connection = arg;

	connection->delay_base_us = connection->session->controller->delay_base_us;
	connection->iops_threshold = connection->session->controller->iops_threshold;
}

void kw_vhost_apply_coalescing(struct kw_vhost_connection *connection)
{
	kw_reactor_call(connection->session->reactor, copy_coalescing, connection);
}

struct opening {
	struct kw_vhost_session *session;
	struct kw_error *err;
	bool succeeded;
};

static void open_device(void *arg)
{
	struct opening *opening = arg;
	struct kw_vhost_session *session = opening->session;
	const struct kw_vhost_device_ops *ops = session->controller->ops;

	copy_coalescing(session->connection);
	opening->succeeded = kw_vhost_signals_prepare(opening->err) == 0 &&
			     (!ops->open_session || ops->open_session(session, opening->err) == 0);
}

static struct kw_vhost_connection *create_connection(struct kw_vhost_controller *controller)
{
	struct kw_vhost_connection *connection = kw_lines_alloc(sizeof(*connection));
	struct kw_vhost_session *session = kw_lines_alloc(controller->ops->session_size);

	if (!connection || !session) {
		free(connection);
		free(session);
		return NULL;
	}
	session->controller = controller;
	session->reactor = least_used_reactor(&controller->cpus);
	session->connection = connection;
	connection->session = session;
	connection->id = controller->sessions_ever++;
	connection->notice_socket = -1;
	connection->device_closed.run = on_device_closed;
	for (int i = 0; i < KW_VHOST_MAX_QUEUES; i++)
		connection->rings[i] =
			(struct kw_vhost_ring){.kick_fd = -1, .call_fd = -1, .error_fd = -1};
	return connection;
}

struct kw_vhost_connection *kw_vhost_connect(struct kw_vhost_controller *controller, int socket,
					     int library_id, struct kw_error *err)
{
	if (controller->is_leaving || count_sessions(controller, NULL) == MAX_SESSIONS) {
		kw_error_set(err, -EBUSY, "it is being removed, or has %d sessions", MAX_SESSIONS);
		return NULL;
	}

	struct kw_vhost_connection *connection = create_connection(controller);

	if (!connection) {
		kw_error_set(err, -ENOMEM, "no memory for a session");
		return NULL;
	}

	struct opening opening = {connection->session, err};

	connection->socket = socket;
	connection->library_id = library_id;
	/* A front end that reconnects still has what the last process told it. */
	connection->config_is_stale = controller->ops->read_config != NULL;
	snprintf(connection->name, sizeof(connection->name), "%ss%d", controller->name, library_id);
	TAILQ_INSERT_TAIL(&controller->sessions, connection->session, link);
	kw_reactor_call(connection->session->reactor, open_device, &opening);
	if (opening.succeeded && controller->ops->prepare_session)
		opening.succeeded = controller->ops->prepare_session(connection->session, err) == 0;
	if (opening.succeeded) {
		kw_log(KW_LOG_INFO, "vhost %s: connected, on core %d", connection->name,
		       kw_reactor_describe(connection->session->reactor).cpu);
		return connection;
	}
	TAILQ_REMOVE(&controller->sessions, connection->session, link);
	free_connection(connection);
	return NULL;
}
