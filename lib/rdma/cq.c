/* Completion queues: polled under load, and slept on through their channel when idle. */
#include "rdma/rdma.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/epoll.h>

#define COMPLETIONS_PER_POLL 64

/* Returns how many completions it handled. */
static int poll_once(struct kw_rdma_cq *cq)
{
	struct ibv_wc completions[COMPLETIONS_PER_POLL];
	int count = ibv_poll_cq(cq->cq, COMPLETIONS_PER_POLL, completions);

	kw_counter_add(&cq->stats.polls, 1);
	if (count <= 0) {
		kw_counter_add(&cq->stats.idle_polls, 1);
		return 0;
	}
	kw_counter_add(&cq->stats.completions, count);
	for (int i = 0; i < count; i++) {
		struct kw_rdma_work *work = (struct kw_rdma_work *)completions[i].wr_id;

		if (i + 1 < count)
			__builtin_prefetch((const void *)completions[i + 1].wr_id);
		work->done(work, &completions[i]);
	}
	return count;
}

static bool poll_cq(struct kw_poller *poller)
{
	return poll_once(KW_CONTAINER_OF(poller, struct kw_rdma_cq, poller)) > 0;
}

/* Only a completion that comes after the request is announced, so look once more. */
static bool prepare_sleep(struct kw_poller *poller)
{
	struct kw_rdma_cq *cq = KW_CONTAINER_OF(poller, struct kw_rdma_cq, poller);

	if (!cq->armed)
		cq->armed = ibv_req_notify_cq(cq->cq, 0) == 0;
	return poll_once(cq) == 0 && cq->armed;
}

static void on_notification(struct kw_watch *watch, uint32_t events)
{
	struct kw_rdma_cq *cq = KW_CONTAINER_OF(watch, struct kw_rdma_cq, watch);
	struct ibv_cq *notified;
	void *context;

	if (ibv_get_cq_event(cq->channel, &notified, &context) == 0) {
		cq->unacknowledged++;
		cq->armed = false;
	} else if (errno != EAGAIN && errno != EINTR) {
		/* The device has been taken away, and the descriptor would stay ready for ever. */
		kw_watch_stop(watch);
		cq->armed = true;
	}
}

int kw_rdma_cq_start(struct kw_rdma_cq *cq)
{
	int result = kw_watch_start(&cq->watch, cq->channel->fd, EPOLLIN);

	if (result == 0)
		kw_poller_start(&cq->poller);
	return result;
}

void kw_rdma_cq_stop(struct kw_rdma_cq *cq)
{
	kw_poller_stop(&cq->poller);
	kw_watch_stop(&cq->watch);
}

void kw_rdma_cq_drain(struct kw_rdma_cq *cq)
{
	/* Other queue pairs may keep it from ever being empty, but it holds no more than this. */
	for (int64_t left = cq->size; left > 0; left -= COMPLETIONS_PER_POLL) {
		if (poll_once(cq) < COMPLETIONS_PER_POLL)
			return;
	}
}

int kw_rdma_cq_create(struct kw_rdma_cq *cq, struct kw_rdma_domain *domain, uint32_t entries,
		      struct kw_error *err)
{
	/* In turn, so that the reactors' wake-ups do not all come through one interrupt. */
	static unsigned int next_vector;
	int vector = (int)(next_vector++ % KW_MAX(domain->verbs->num_comp_vectors, 1));

	*cq = (struct kw_rdma_cq){
		.domain = domain,
		.most = domain->limits.max_cqe,
		.channel = ibv_create_comp_channel(domain->verbs),
		.poller = {.poll = poll_cq, .prepare_sleep = prepare_sleep},
		.watch.ready = on_notification,
	};
	if (!cq->channel)
		return kw_rdma_fail(err, errno, domain->name, "create a completion channel");
	fcntl(cq->channel->fd, F_SETFL, O_NONBLOCK);
	entries = KW_MIN(entries, (uint32_t)domain->limits.max_cqe);
	cq->cq = ibv_create_cq(domain->verbs, (int)entries, NULL, cq->channel, vector);
	if (cq->cq) {
		cq->size = cq->cq->cqe;
		return 0;
	}
	kw_rdma_fail(err, errno, domain->name, "create a completion queue");
	ibv_destroy_comp_channel(cq->channel);
	return -1;
}

bool kw_rdma_cq_reserve(struct kw_rdma_cq *cq, uint32_t entries)
{
	uint64_t needed = (uint64_t)cq->reserved + entries;

	if (needed > cq->most)
		return false;
	if (needed > cq->size) {
		if (ibv_resize_cq(cq->cq, (int)KW_MIN(2 * needed, cq->most)) != 0)
			return false;
		cq->size = cq->cq->cqe;
	}
	cq->reserved = needed;
	return true;
}

void kw_rdma_cq_unreserve(struct kw_rdma_cq *cq, uint32_t entries)
{
	cq->reserved -= entries;
}

void kw_rdma_cq_destroy(struct kw_rdma_cq *cq)
{
	ibv_ack_cq_events(cq->cq, cq->unacknowledged);
	ibv_destroy_cq(cq->cq);
	ibv_destroy_comp_channel(cq->channel);
}
