/*
 * Pausing a queue. Its time limits run on: a host cannot tell a pause from a stall, and once its
 * keep-alive time is over it may take its writes elsewhere.
 */
#include "nvmf/handover/handover.h"

uint64_t kw_paused_at_ticks;

struct tour {
	struct kw_group *group;
	void (*visit)(struct kw_nvmf_queue *queue, void *arg);
	void *arg;
};

static void visit_group(void *arg)
{
	const struct tour *tour = arg;
	struct kw_nvmf_queue *queue;
	struct kw_nvmf_queue *next;

	TAILQ_FOREACH_SAFE(queue, &tour->group->queues, group_link, next)
		tour->visit(queue, tour->arg);
}

void kw_visit_queues(void (*visit)(struct kw_nvmf_queue *queue, void *arg), void *arg)
{
	for (unsigned int i = 0; kw_target.queues_in_use > 0 && i <= kw_reactor_count(); i++) {
		struct tour tour = {.group = kw_group_at(i), .visit = visit, .arg = arg};

		kw_reactor_call(tour.group->reactor, visit_group, &tour);
	}
}

void kw_queue_pause(struct kw_nvmf_queue *queue)
{
	if (!queue->is_paused)
		queue->transport->ops->pause(queue);
	queue->is_paused = true;
}

/* A pair waits for a rate limit as one I/O, which its write has sent. */
static bool waits_for_limit(const struct kw_req *req)
{
	if (req->traits & KW_REQ_PREEMPTED)
		return false;
	return req->sender.is_parked || (req->traits & KW_REQ_FUSED && req->half.partner &&
					 req->half.partner->sender.is_parked);
}

static void count_if_waiting(struct kw_req *req, void *count)
{
	*(uint32_t *)count += kw_req_awaits_partner(req) || waits_for_limit(req);
}

bool kw_queue_is_at_rest(struct kw_nvmf_queue *queue)
{
	uint32_t waiting = kw_queue_is_admin(queue) ? queue->ctrlr->events.request_count : 0;

	if (!queue->is_paused || queue->state == KW_QUEUE_CLOSED)
		return false;
	queue->transport->ops->visit_executing(queue, count_if_waiting, &waiting);
	return waiting == queue->gate.inside;
}

static void start_inherited_deadline(struct kw_nvmf_queue *queue)
{
	uint64_t ticks = queue->inherited_deadline_ticks;
	uint64_t now = kw_ticks();

	queue->inherited_deadline_ticks = 0;
	if (ticks != 0)
		kw_timer_start(&queue->deadline, ticks - KW_MIN(now, ticks));
}

void kw_queue_resume(struct kw_nvmf_queue *queue)
{
	if (!queue->is_paused)
		return;
	queue->is_paused = false;
	queue->transport->ops->resume(queue);
	if (queue->state != KW_QUEUE_CLOSED)
		start_inherited_deadline(queue);
}
