/* The TCP transport's sockets. */
#include "nvme/tcp/tcp.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#define TRANSFER_MAX (16 * KW_MIB)

void kw_host_tcp_broken(struct kw_host_tcp *tcp, int error)
{
	if (error == -ESHUTDOWN || error == -ECONNRESET || error == -EPIPE)
		kw_nvme_queue_fail(&tcp->queue, KW_ENDED_BY_PEER,
				   "the target closed the connection");
	else
		kw_nvme_queue_fail(&tcp->queue, KW_ENDED_BY_US, "%s", kw_strerror(error));
}

static void socket_ready(struct kw_watch *watch, uint32_t events)
{
	struct kw_host_tcp *tcp = KW_CONTAINER_OF(watch, struct kw_host_tcp, watch);

	if (kw_unlikely(tcp->stream.state == KW_HOST_TCP_CONNECTING)) {
		int error = kw_tcp_connect_result(watch->fd);

		if (error < 0)
			kw_host_tcp_broken(tcp, error);
		else
			kw_host_tcp_greet(tcp);
		return;
	}
	if (events & EPOLLOUT)
		kw_defer(&tcp->send, KW_STAGE_SEND);
	if (events & ~EPOLLOUT)
		kw_host_tcp_receive(tcp);
}

static void connect_socket(struct kw_nvme_queue *queue)
{
	struct kw_host_tcp *tcp = kw_host_tcp_of(queue);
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
	tcp->stream = (struct kw_host_tcp_stream){.state = KW_HOST_TCP_CONNECTING};
	tcp->batch.first = 0;
	tcp->batch.count = 0;
	tcp->batch.headers_used = 0;
	STAILQ_INIT(&tcp->line);
}

static bool disconnect_socket(struct kw_nvme_queue *queue, bool discard)
{
	struct kw_host_tcp *tcp = kw_host_tcp_of(queue);
	int fd = tcp->watch.fd;

	if (tcp->stream.state == KW_HOST_TCP_CLOSED)
		return true;
	tcp->stream.state = KW_HOST_TCP_CLOSED;
	kw_defer_cancel(&tcp->send);
	kw_watch_stop(&tcp->watch);
	/* A reset also spares a fixed source port the wait before it can be used again. */
	if (discard || (queue->route->has_source && kw_address_port(&queue->route->source))) {
		struct linger reset = {.l_onoff = 1};

		setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
	}
	close(fd);
	return true;
}

static struct kw_nvme_queue *create(uint16_t capacity)
{
	struct kw_host_tcp *tcp =
		kw_lines_alloc(sizeof(*tcp) + capacity * sizeof(tcp->transfers[0]));

	if (!tcp)
		return NULL;
	tcp->watch.ready = socket_ready;
	tcp->send.run = kw_host_tcp_send;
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
