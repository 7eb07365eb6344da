/* Keeps a host's writes behind those that a disk still has from its closed queues. */
#pragma once

#include "nvmf/ctrlr.h"

#define KW_ORPHAN_BUCKETS 64

/* One host's controllers in a subsystem share this. */
struct kw_orphans {
	atomic_uint queues[KW_ORPHAN_BUCKETS]; /* By NSID, modulo their number. */
	unsigned int references;	       /* Control code's. */
};

/* Control code. Any controller that the host has in the subsystem, or NULL. */
const struct kw_nvmf_ctrlr *kw_orphans_find_sibling(const struct kw_subsystem *subsystem,
						    const char *hostnqn);
/* Control code. NULL without memory. */
struct kw_orphans *kw_orphans_join(const struct kw_nvmf_ctrlr *sibling);
void kw_orphans_leave(struct kw_orphans *orphans);

/* On the queue's reactor: it closes with writes in flight; it is closed and has none. */
void kw_orphans_begin(struct kw_nvmf_queue *queue);
void kw_orphans_end(struct kw_nvmf_queue *queue);

/* The block layer already puts a fused pair behind the writes that overlap it. */
static inline bool kw_req_follows_orphans(const struct kw_req *req)
{
	return req->command->changes_blocks &&
	       req->queue->ctrlr->orphans->queues[req->cmd.nsid % KW_ORPHAN_BUCKETS] != 0 &&
	       !(req->traits & KW_REQ_FUSED);
}

/* In place of the command's `execute`, which it runs once they are over. Is KW_STATUS_PENDING. */
kw_status kw_req_await_orphans(struct kw_req *req);
