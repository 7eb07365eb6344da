/* The transport as the core sees it, and a connection's life. */
#include "nvmf/tcp/tcp.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

static void on_ready(struct kw_watch *watch, uint32_t events)
{
	struct kw_tcp_connection *connection =
		KW_CONTAINER_OF(watch, struct kw_tcp_connection, watch);

	if (kw_unlikely(events & EPOLLOUT)) {
		kw_watch_change(watch, EPOLLIN);
		kw_defer(&connection->flush, KW_STAGE_SEND);
	}
	if (kw_likely(events != EPOLLOUT))
		kw_tcp_read(watch);
}

static void read_on(struct kw_task *task)
{
	kw_tcp_read(&KW_CONTAINER_OF(task, struct kw_tcp_connection, read_on)->watch);
}

static void join_reactor(struct kw_nvmf_queue *queue)
{
	struct kw_tcp_connection *connection = kw_tcp_connection_of(queue);

	/* Its Connect was under way when the pause began. */
	if (queue->is_paused)
		return;
	/* Writable at once, which sends whatever the last reactor left. */
	int result = kw_watch_start(&connection->watch, connection->stream.fd, EPOLLIN | EPOLLOUT);

	if (result < 0)
		kw_nvmf_queue_fail(queue, "cannot watch its socket: %s", kw_strerror(result));
	else if (connection->stream.holds_input)
		kw_defer(&connection->read_on, KW_STAGE_SUBMIT);
}

static void leave_reactor(struct kw_nvmf_queue *queue)
{
	struct kw_tcp_connection *connection = kw_tcp_connection_of(queue);

	kw_watch_stop(&connection->watch);
	kw_defer_cancel(&connection->flush);
	kw_defer_cancel(&connection->read_on);
	kw_timer_stop(&connection->memory.watchdog);
}

static void pause_connection(struct kw_nvmf_queue *queue)
{
	struct kw_tcp_connection *connection = kw_tcp_connection_of(queue);
	struct kw_buffer_waiter *waiter;

	leave_reactor(queue);
	/* As with a full socket, answers then stay in the outbox. */
	connection->watch.events |= EPOLLOUT;
	TAILQ_FOREACH(waiter, &queue->buffers.waiters, link) {
		struct kw_tcp_slot *slot = KW_CONTAINER_OF(waiter, struct kw_tcp_slot, waiter);

		STAILQ_INSERT_TAIL(&connection->held, slot, link);
	}
	kw_buffer_cancel_all(&queue->buffers);
}

static void resume_connection(struct kw_nvmf_queue *queue)
{
	struct kw_tcp_connection *connection = kw_tcp_connection_of(queue);
	struct kw_tcp_slot *slot;

	if (connection->legacy)
		kw_tcp_adopt_commands(connection);
	while ((slot = STAILQ_FIRST(&connection->held))) {
		STAILQ_REMOVE_HEAD(&connection->held, link);
		kw_tcp_slot_transfer(connection, slot);
	}
	kw_peer_start_watchdog(&connection->memory);
	join_reactor(queue);
}

static void on_handshake(struct kw_tls_handshake *handshake, const struct kw_tls_outcome *outcome)
{
	struct kw_tcp_connection *connection =
		KW_CONTAINER_OF(handshake, struct kw_tcp_connection, handshake);

	if (outcome->code == 0) {
		connection->queue.tls_serial = outcome->tag;
		join_reactor(&connection->queue);
	} else if (outcome->code == -ESHUTDOWN || outcome->code == -ECONNRESET) {
		kw_tcp_connection_lost(connection, outcome->code);
	} else {
		kw_nvmf_queue_fail(&connection->queue, "its TLS handshake failed: %s",
				   outcome->cause);
	}
}

static void shake_hands(struct kw_tcp_connection *connection)
{
	int result =
		kw_tls_accept(&connection->handshake, &connection->stream, kw_nvmf_find_tls_keys);

	if (result < 0)
		kw_tcp_connection_lost(connection, result);
}

struct kw_tcp_connection *kw_tcp_connection_create(struct kw_nvmf_transport *transport, int fd)
{
	struct kw_tcp_connection *connection = kw_lines_alloc(sizeof(*connection));

	if (!connection)
		return NULL;
	*connection = (struct kw_tcp_connection){
		.queue.transport = transport,
		.watch = {.ready = on_ready, .try_read = kw_tcp_read},
		.stream.fd = fd,
		.reader.from_host = true,
		.flush.run = kw_tcp_flush,
		.handshake.done = on_handshake,
		.read_on.run = read_on,
	};
	STAILQ_INIT(&connection->outbox);
	STAILQ_INIT(&connection->held);
	if (kw_tcp_slots_create(connection))
		return connection;
	free(connection);
	return NULL;
}

int kw_tcp_connection_open(struct kw_nvmf_transport *transport, int fd, bool secure,
			   const union kw_address *local, const union kw_address *peer)
{
	struct kw_tcp_connection *connection = kw_tcp_connection_create(transport, fd);

	if (!connection)
		return -ENOMEM;
	connection->queue.local = *local;
	connection->queue.peer = *peer;
	connection->queue.can_be_handed_over = !secure;
	kw_nvmf_queue_open(&connection->queue);
	if (secure)
		shake_hands(connection);
	else
		join_reactor(&connection->queue);
	return 0;
}

void kw_tcp_connection_lost(struct kw_tcp_connection *connection, int cause)
{
	char peer[KW_ADDRESS_TEXT_SIZE];

	if (!kw_tcp_is_hangup(cause)) {
		kw_nvmf_queue_fail(&connection->queue, "%s", kw_stream_strerror(cause));
		return;
	}
	kw_debug(kw_nvmf_log, "The host at %s closed queue %u",
		 kw_address_format(&connection->queue.peer, peer), connection->queue.qid);
	kw_nvmf_queue_close(&connection->queue);
}

static void close_connection(struct kw_nvmf_queue *queue)
{
	struct kw_tcp_connection *connection = kw_tcp_connection_of(queue);

	leave_reactor(queue);
	kw_tcp_slots_abandon(connection);
	kw_tls_cancel(&connection->handshake);
	kw_stream_end_tls(&connection->stream, true);
	if (!kw_nvmf_queues_are_offered())
		shutdown(connection->stream.fd, SHUT_WR);
}

static void free_connection(struct kw_nvmf_queue *queue)
{
	struct kw_tcp_connection *connection = kw_tcp_connection_of(queue);

	if (!kw_nvmf_queues_are_offered()) {
		/* It may have closed during a failed upgrade, whose successor still has it. */
		shutdown(connection->stream.fd, SHUT_WR);
		kw_peer_memory_drop_input(&connection->memory, connection->stream.fd);
	}
	close(connection->stream.fd);
	kw_peer_memory_free(&connection->memory);
	kw_sparse_free(connection->inherited.iov_base, connection->inherited.iov_len);
	free(connection);
}

static void complete(struct kw_req *req, kw_status status)
{
	struct kw_tcp_connection *connection = kw_tcp_connection_of(req->queue);
	struct kw_tcp_slot *slot = KW_CONTAINER_OF(req, struct kw_tcp_slot, req);

	if (kw_unlikely(kw_tcp_is_closed(connection)))
		kw_tcp_slot_release(connection, slot);
	else
		kw_tcp_answer(connection, slot, status);
}

static void transfer(struct kw_req *req)
{
	kw_tcp_slot_transfer(kw_tcp_connection_of(req->queue),
			     KW_CONTAINER_OF(req, struct kw_tcp_slot, req));
}

static void visit_executing(struct kw_nvmf_queue *queue,
			    void (*visit)(struct kw_req *req, void *arg), void *arg)
{
	struct kw_tcp_connection *connection = kw_tcp_connection_of(queue);

	for (uint32_t i = 0; i < connection->slots_touched; i++) {
		if (connection->slots[i].state == KW_SLOT_EXECUTING)
			visit(&connection->slots[i].req, arg);
	}
}

static struct kw_nvmf_transport *create(const struct kw_nvmf_options *options,
					const struct kw_args *args, struct kw_error *err)
{
	struct kw_tcp_transport *tcp = malloc(sizeof(*tcp));

	if (!tcp) {
		kw_error_set(err, -ENOMEM, "no memory for a transport");
		return NULL;
	}
	*tcp = (struct kw_tcp_transport){
		.core = {.ops = &kw_nvmf_tcp, .options = *options},
		.folds_success = kw_arg_bool(args, "c2h_success"),
		.priority = (int)kw_arg_uint(args, "sock_priority"),
		.ack_timeout_ms = (int)kw_arg_uint(args, "ack_timeout"),
	};
	return &tcp->core;
}

static void destroy(struct kw_nvmf_transport *transport)
{
	free(KW_CONTAINER_OF(transport, struct kw_tcp_transport, core));
}

const struct kw_nvmf_transport_ops kw_nvmf_tcp = {
	.name = "TCP",
	.type = NVMF_TRTYPE_TCP,
	.default_in_capsule_size = 16 * KW_KIB,
	.sgl_support = 1 | NVME_CTRL_SGLS_OFFSET | NVME_CTRL_SGLS_TPORT,
	.settings = (const char *const[]){"c2h_success", "sock_priority", NULL},
	.create = create,
	.destroy = destroy,
	.listen = kw_tcp_target_listen,
	.listen_securely = kw_tcp_target_listen_securely,
	.unlisten = kw_tcp_target_unlisten,
	.free_queue = free_connection,
	.complete = complete,
	.transfer = transfer,
	.visit_executing = visit_executing,
	.drop_data = kw_tcp_drop_data,
	.close = close_connection,
	.leave = leave_reactor,
	.join = join_reactor,
	.pause = pause_connection,
	.pack = kw_tcp_pack,
	.unpack = kw_tcp_unpack,
	.resume = resume_connection,
};
