/*
 * Handing over a command that has not been executed, for a transport. The successor parses it
 * again, so only its bytes travel, and what the predecessor has decided about it.
 */
#pragma once

#include "nvmf/handover/packing.h"
#include "nvmf/transport.h"

struct kw_req_legacy {
	kw_status status;     /* With which it is to be answered, once its data has come. */
	uint16_t ranges_done; /* Of a Copy. */
	bool awaits_second;   /* It is the first half of a pair, and the queue's last command. */
};

extern const struct kw_field kw_req_legacy_fields[];

/* Control code: a transport's `unpack` calls this as soon as it has made the queue. */
void kw_queue_inherit(struct kw_nvmf_queue *queue);

/* The rest run on the queue's reactor. */

/* `status` is the transport's verdict so far. */
struct kw_req_legacy kw_req_bequeath(const struct kw_req *req, kw_status status, bool is_executing);
/* In place of kw_req_parse(). */
kw_status kw_req_inherit(struct kw_req *req, const struct kw_req_legacy *legacy);
/*
 * For each fused half that has passed, once all have been inherited. `partner` is NULL unless that
 * has passed too. Returns the half's new status.
 */
kw_status kw_req_inherit_partner(struct kw_req *req, struct kw_req *partner);
