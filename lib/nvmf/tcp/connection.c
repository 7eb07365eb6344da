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
		kw_tcp_read(connection);
}

static void join_reactor(struct kw_nvmf_queue *queue)
{
	struct kw_tcp_connection *connection = kw_tcp_connection_of(queue);
	/* Writable at once, which sends whatever the last reactor left. */
	int result = kw_watch_start(&connection->watch, connection->fd, EPOLLIN | EPOLLOUT);

	if (result < 0)
		kw_nvmf_queue_fail(queue, "cannot watch its socket: %s", kw_strerror(result));
}

static void leave_reactor(struct kw_nvmf_queue *queue)
{
	struct kw_tcp_connection *connection = kw_tcp_connection_of(queue);

	kw_watch_stop(&connection->watch);
	kw_defer_cancel(&connection->flush);
	kw_timer_stop(&connection->watchdog);
}

int kw_tcp_connection_open(struct kw_nvmf_transport *transport, int fd,
			   const union kw_address *local, const union kw_address *peer)
{
	/* Whole cache lines, because its neighbour may belong to another reactor. */
	struct kw_tcp_connection *connection =
		aligned_alloc(KW_CACHE_LINE, kw_round_up(sizeof(*connection), KW_CACHE_LINE));

	if (!connection)
		return -ENOMEM;
	*connection = (struct kw_tcp_connection){
		.queue = {.transport = transport, .local = *local, .peer = *peer},
		.watch.ready = on_ready,
		.fd = fd,
		.reader.from_host = true,
		.flush.run = kw_tcp_flush,
	};
	STAILQ_INIT(&connection->outbox);
	if (!kw_tcp_slots_create(connection)) {
		free(connection);
		return -ENOMEM;
	}
	kw_nvmf_queue_open(&connection->queue);
	join_reactor(&connection->queue);
	return 0;
}

void kw_tcp_connection_lost(struct kw_tcp_connection *connection, int cause)
{
	char peer[KW_ADDRESS_TEXT_SIZE];

	/* These are how hosts ordinarily leave. */
	if (cause != -ESHUTDOWN && cause != -ECONNRESET && cause != -EPIPE) {
		kw_nvmf_queue_fail(&connection->queue, "%s", kw_strerror(cause));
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
	shutdown(connection->fd, SHUT_WR);
}

static void free_connection(struct kw_nvmf_queue *queue)
{
	struct kw_tcp_connection *connection = kw_tcp_connection_of(queue);

	/* Closing on unread input resets the connection, which would drop a termination request. */
	recv(connection->fd, connection->slots, connection->memory_size, MSG_TRUNC);
	close(connection->fd);
	kw_sparse_free(connection->slots, connection->memory_size);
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
	.unlisten = kw_tcp_target_unlisten,
	.free_queue = free_connection,
	.complete = complete,
	.close = close_connection,
	.leave = leave_reactor,
	.join = join_reactor,
};
