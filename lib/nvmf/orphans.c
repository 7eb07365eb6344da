/*
 * Writes that a disk still has from a queue that has closed. Their host sends them again on another
 * path, and then newer data. So that the old ones cannot land last, its writes wait for them.
 */
#include "nvmf/orphans.h"

#include <stdlib.h>
#include <string.h>

#define PAUSE_MS 1

const struct kw_nvmf_ctrlr *kw_orphans_find_sibling(const struct kw_subsystem *subsystem,
						    const char *hostnqn)
{
	const struct kw_nvmf_ctrlr *sibling;

	TAILQ_FOREACH(sibling, &subsystem->ctrlrs, link) {
		if (strcmp(sibling->hostnqn, hostnqn) == 0)
			break;
	}
	return sibling;
}

struct kw_orphans *kw_orphans_join(const struct kw_nvmf_ctrlr *sibling)
{
	struct kw_orphans *orphans = sibling ? sibling->orphans : calloc(1, sizeof(*orphans));

	if (orphans)
		orphans->references++;
	return orphans;
}

void kw_orphans_leave(struct kw_orphans *orphans)
{
	if (--orphans->references == 0)
		free(orphans);
}

static void count_queue(const struct kw_nvmf_queue *queue, int change)
{
	for (unsigned int i = 0; i < KW_ORPHAN_BUCKETS; i++) {
		if (queue->orphan_buckets >> i & 1)
			queue->ctrlr->orphans->queues[i] += change;
	}
}

static void note_write(struct kw_req *req, void *unused)
{
	if (req->command->changes_blocks)
		req->queue->orphan_buckets |= 1ULL << req->cmd.nsid % KW_ORPHAN_BUCKETS;
}

void kw_orphans_begin(struct kw_nvmf_queue *queue)
{
	queue->has_orphaned_writes = true;
	queue->transport->ops->visit_executing(queue, note_write, NULL);
	count_queue(queue, 1);
}

void kw_orphans_end(struct kw_nvmf_queue *queue)
{
	count_queue(queue, -1);
	queue->orphan_buckets = 0;
	queue->has_orphaned_writes = false;
}

static void try_again(struct kw_timer *pause)
{
	struct kw_req *req = KW_CONTAINER_OF(pause, struct kw_req, pause);
	kw_status status;

	if (req->queue->state == KW_QUEUE_CLOSED)
		status = NVME_SC_ABORT_QUEUE;
	else if (req->traits & KW_REQ_PREEMPTED)
		status = NVME_SC_CMD_ABORTED_PREMEPT;
	else if (kw_req_follows_orphans(req))
		status = kw_req_await_orphans(req);
	else
		status = req->command->execute(req);
	if (status != KW_STATUS_PENDING)
		kw_req_complete(req, status);
}

kw_status kw_req_await_orphans(struct kw_req *req)
{
	req->pause = (struct kw_timer){.expired = try_again};
	kw_timer_start(&req->pause, kw_ticks_from_ms(PAUSE_MS));
	return KW_STATUS_PENDING;
}
