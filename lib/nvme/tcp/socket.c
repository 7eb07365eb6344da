/* The TCP transport's sockets. */
#include "nvme/tcp/tcp.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#define TRANSFER_MAX (16 * KW_MIB)

void kw_host_tcp_broken(struct kw_host_tcp *tcp, int error)
{
	bool may_want_tls = tcp->stream.state == KW_HOST_TCP_GREETING && !tcp->socket.tls;

	if (kw_tcp_is_hangup(error))
		kw_nvme_queue_fail(
			&tcp->queue, KW_ENDED_BY_PEER, "the target closed the connection%s",
			may_want_tls ? " unanswered; if it requires TLS, give a psk" : "");
	else
		kw_nvme_queue_fail(&tcp->queue, KW_ENDED_BY_US, "%s", kw_stream_strerror(error));
}

static void read_on(struct kw_task *task)
{
	kw_host_tcp_receive(&KW_CONTAINER_OF(task, struct kw_host_tcp, read_on)->watch);
}

void kw_host_tcp_secured(struct kw_host_tcp *tcp)
{
	int error = kw_watch_start(&tcp->watch, tcp->socket.fd, EPOLLIN);

	if (error < 0)
		kw_host_tcp_broken(tcp, error);
	else
		kw_host_tcp_greet(tcp);
}

static void take_connection(struct kw_host_tcp *tcp)
{
	int error = kw_tcp_connect_result(tcp->socket.fd);

	if (error < 0) {
		kw_host_tcp_broken(tcp, error);
	} else if (tcp->queue.options->psk) {
		tcp->stream.state = KW_HOST_TCP_SECURING;
		kw_watch_stop(&tcp->watch);
		kw_host_tcp_shake_hands(tcp);
	} else {
		kw_host_tcp_greet(tcp);
	}
}

static void socket_ready(struct kw_watch *watch, uint32_t events)
{
	struct kw_host_tcp *tcp = KW_CONTAINER_OF(watch, struct kw_host_tcp, watch);

	if (kw_unlikely(tcp->stream.state == KW_HOST_TCP_CONNECTING)) {
		take_connection(tcp);
		return;
	}
	if (events & EPOLLOUT)
		kw_defer(&tcp->send, KW_STAGE_SEND);
	if (events & ~EPOLLOUT)
		kw_host_tcp_receive(watch);
}

static void dial(struct kw_host_tcp *tcp)
{
	const struct kw_nvme_queue *queue = &tcp->queue;
	union kw_address source = queue->route->source;

	/* Only one connection can have the port that was asked for. */
	if (!queue->is_admin)
		source.v4.sin_port = 0;
	int fd = kw_tcp_connect(&queue->route->peer, queue->route->has_source ? &source : NULL);
	int error = fd < 0 ? fd : kw_watch_start(&tcp->watch, fd, EPOLLOUT);

	if (error < 0) {
		if (fd >= 0)
			close(fd);
		kw_host_tcp_broken(tcp, error);
		return;
	}
	tcp->socket.fd = fd;
	tcp->stream = (struct kw_host_tcp_stream){.state = KW_HOST_TCP_CONNECTING};
	tcp->batch.first = 0;
	tcp->batch.count = 0;
	tcp->batch.headers_used = 0;
	STAILQ_INIT(&tcp->line);
}

static void connect_socket(struct kw_nvme_queue *queue)
{
	struct kw_host_tcp *tcp = kw_host_tcp_of(queue);

	tcp->psk_forms_tried = 0;
	dial(tcp);
}

static bool disconnect_socket(struct kw_nvme_queue *queue, bool discard)
{
	struct kw_host_tcp *tcp = kw_host_tcp_of(queue);
	int fd = tcp->socket.fd;

	if (tcp->stream.state == KW_HOST_TCP_CLOSED)
		return true;
	tcp->stream.state = KW_HOST_TCP_CLOSED;
	kw_defer_cancel(&tcp->send);
	kw_defer_cancel(&tcp->read_on);
	kw_watch_stop(&tcp->watch);
	kw_tls_cancel(&tcp->handshake);
	kw_stream_end_tls(&tcp->socket, !discard);
	/* A reset also spares a fixed source port the wait before it can be used again. */
	if (discard || (queue->route->has_source && kw_address_port(&queue->route->source))) {
		struct linger reset = {.l_onoff = 1};

		setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
	}
	close(fd);
	return true;
}

void kw_host_tcp_dial_again(struct kw_host_tcp *tcp)
{
	disconnect_socket(&tcp->queue, false);
	dial(tcp);
}

static struct kw_nvme_queue *create(uint16_t capacity)
{
	struct kw_host_tcp *tcp =
		kw_lines_alloc(sizeof(*tcp) + capacity * sizeof(tcp->transfers[0]));

	if (!tcp)
		return NULL;
	tcp->watch.ready = socket_ready;
	tcp->watch.try_read = kw_host_tcp_receive;
	tcp->send.run = kw_host_tcp_send;
	tcp->read_on.run = read_on;
	return &tcp->queue;
}

static void destroy(struct kw_nvme_queue *queue)
{
	free(kw_host_tcp_of(queue));
}

const struct kw_nvme_transport kw_nvme_tcp = {
	.name = "TCP",
	.trtype = NVMF_TRTYPE_TCP,
	.max_transfer = TRANSFER_MAX,
	.resolve = kw_nvme_fabrics_resolve,
	.create = create,
	.destroy = destroy,
	.connect = connect_socket,
	.disconnect = disconnect_socket,
	.submit = kw_host_tcp_submit,
	.get_register = kw_nvme_fabrics_get_register,
	.set_register = kw_nvme_fabrics_set_register,
};
