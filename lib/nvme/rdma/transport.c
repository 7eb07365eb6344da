/* A link's beginning and end, as its reactor sees them. */
#include "nvme/rdma/rdma.h"

#include <stdlib.h>

/* Under what a keyed SGL can describe, and small enough for every queue to be able to bounce it. */
#define TRANSFER_MAX KW_MIB

struct rdma_queue {
	struct kw_nvme_queue queue;
	struct kw_host_link *link;
};

static struct rdma_queue *rdma_queue_of(struct kw_nvme_queue *queue)
{
	return KW_CONTAINER_OF(queue, struct rdma_queue, queue);
}

static void established(struct kw_task *task)
{
	struct kw_host_link *link = KW_CONTAINER_OF(task, struct kw_host_link, established);
	struct kw_host_lane *lane = link->lane;

	if (link->is_closing)
		return;
	int error = lane->open_links == 0 ? kw_rdma_cq_start(&lane->cq) : 0;

	if (error < 0) {
		kw_nvme_queue_fail(link->queue, KW_ENDED_BY_US, "cannot watch %s: %s",
				   link->domain->name, kw_strerror(error));
		return;
	}
	lane->open_links++;
	link->is_polled = true;
	kw_host_link_open(link);
	kw_nvme_queue_set_depth(link->queue, link->depth);
	kw_nvme_fabrics_connect(link->queue);
}

static void failed(struct kw_task *task)
{
	struct kw_host_link *link = KW_CONTAINER_OF(task, struct kw_host_link, failed);

	if (!link->is_closing)
		kw_nvme_queue_fail(link->queue, link->ending, "%s", link->failure.message);
}

static void give_up_on_explanation(struct kw_timer *timer)
{
	struct kw_host_link *link = KW_CONTAINER_OF(timer, struct kw_host_link, explanation_timer);

	kw_nvme_queue_fail(link->queue, KW_ENDED_BY_US, "%s has stopped the queue pair",
			   link->domain->name);
}

/*
 * Not every provider takes a queue pair's completions away with it. cxgb4 would look them up while
 * it is being freed, or credit them to the next one with its number.
 */
static void stopped(struct kw_task *task)
{
	struct kw_host_link *link = KW_CONTAINER_OF(task, struct kw_host_link, stopped);

	if (link->is_polled)
		kw_rdma_cq_drain(&link->lane->cq);
	kw_control_post(&link->destroy);
}

/* The queue pair has been destroyed. */
static void dead(struct kw_task *task)
{
	struct kw_host_link *link = KW_CONTAINER_OF(task, struct kw_host_link, dead);
	struct kw_nvme_queue *queue = link->queue;

	if (link->is_polled) {
		kw_rdma_cq_drain(&link->lane->cq);
		if (--link->lane->open_links == 0)
			kw_rdma_cq_stop(&link->lane->cq);
	}
	rdma_queue_of(queue)->link = NULL;
	kw_control_post(&link->free);
	kw_nvme_queue_disconnected(queue);
}

static void connect_link(struct kw_nvme_queue *queue)
{
	struct kw_host_link *link = kw_lines_alloc(sizeof(*link));

	if (!link) {
		kw_nvme_queue_fail(queue, KW_ENDED_BY_US, "no memory for a connection");
		return;
	}
	*link = (struct kw_host_link){
		.queue = queue,
		.reactor = kw_this_reactor(),
		.reactor_id = kw_reactor_describe(kw_this_reactor()).id,
		.qid = queue->qid,
		.session = queue->session,
		.explanation_timer.expired = give_up_on_explanation,
		.dial.run = kw_host_link_dial,
		.established.run = established,
		.failed.run = failed,
		.stop.run = kw_host_link_stop,
		.stopped.run = stopped,
		.destroy.run = kw_host_link_destroy,
		.dead.run = dead,
		.free.run = kw_host_link_free,
	};
	rdma_queue_of(queue)->link = link;
	kw_control_post(&link->dial);
}

static bool disconnect_link(struct kw_nvme_queue *queue, bool discard)
{
	struct kw_host_link *link = rdma_queue_of(queue)->link;

	if (!link)
		return true;
	link->is_open = false;
	link->is_closing = true;
	kw_defer_cancel(&link->flush);
	kw_timer_stop(&link->explanation_timer);
	kw_control_post(&link->stop);
	return false;
}

static void submit(struct kw_nvme_queue *queue, struct kw_nvme_slot *slot)
{
	kw_host_link_submit(rdma_queue_of(queue)->link, slot);
}

static struct kw_nvme_queue *create(uint16_t capacity)
{
	struct rdma_queue *queue = kw_lines_alloc(sizeof(*queue));

	return queue ? &queue->queue : NULL;
}

static void destroy(struct kw_nvme_queue *queue)
{
	free(rdma_queue_of(queue));
}

const struct kw_nvme_transport kw_nvme_rdma = {
	.name = "RDMA",
	.trtype = NVMF_TRTYPE_RDMA,
	.max_transfer = TRANSFER_MAX,
	.resolve = kw_nvme_fabrics_resolve,
	.create = create,
	.destroy = destroy,
	.connect = connect_link,
	.disconnect = disconnect_link,
	.submit = submit,
	.get_register = kw_nvme_fabrics_get_register,
	.set_register = kw_nvme_fabrics_set_register,
};
