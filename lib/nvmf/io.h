/*
 * What the NVM commands share. A request holds no namespace while it waits for its host, so none
 * can delay a removal: it looks the namespace up again when it executes.
 */
#pragma once

#include "nvmf/access.h"
#include "nvmf/reservations.h"

static inline uint32_t kw_req_block_count(const struct kw_req *req)
{
	return req->cmd.rw.last_block + 1U;
}

static inline uint16_t kw_req_fua_flag(const struct kw_req *req)
{
	return req->cmd.rw.control & NVME_IO_FUA ? KW_IO_FUA : 0;
}

static inline bool kw_namespace_has_blocks(const struct kw_namespace *ns, uint64_t lba,
					   uint64_t block_count)
{
	uint64_t size = atomic_load_explicit(&ns->info->block_count, memory_order_relaxed);

	/* The host picks both numbers, so their sum could wrap. */
	return lba <= size && block_count <= size - lba;
}

/* For a `check`: the namespace that the command names, or NULL. */
static inline const struct kw_namespace *kw_req_choose_namespace(struct kw_req *req)
{
	const struct kw_namespace *ns = kw_namespace_find(req->queue->subsystem, req->cmd.nsid);

	if (kw_unlikely(!ns))
		return NULL;
	req->namespace_serial = ns->serial;
	if (kw_likely(!ns->is_guarded))
		return ns;
	req->traits |= KW_REQ_GUARDED;
	return kw_access_of(req->queue->ctrlr, ns->nsid) ? ns : NULL;
}

/* The same, for a command that rate limits apply to. */
static inline const struct kw_namespace *kw_req_choose_limited_namespace(struct kw_req *req)
{
	const struct kw_namespace *ns = kw_req_choose_namespace(req);

	if (ns && ns->info->is_limited)
		req->traits |= KW_REQ_LIMITED;
	return ns;
}

/* Whether the keep-alive time has run out, which after a stall the admin queue has yet to see. */
static inline bool kw_req_is_stale(const struct kw_req *req)
{
	/* The stall may have begun in this very pass, so a write is worth reading the clock for. */
	uint64_t now = req->command->changes_blocks ? kw_ticks() : kw_now();

	return now >= kw_lease_end(&req->queue->ctrlr->lease);
}

/* For an `execute`: finds that namespace again, and says whether the command may run on it now. */
static inline kw_status kw_req_enter_namespace(const struct kw_req *req,
					       const struct kw_namespace **found)
{
	const struct kw_namespace *ns = kw_namespace_find(req->queue->subsystem, req->cmd.nsid);

	*found = ns;
	if (kw_unlikely(kw_req_is_stale(req)))
		return KW_STATUS_PATH(NVME_SC_ANA_INTERNAL_PATH_ERROR);
	if (kw_unlikely(!ns || ns->serial != req->namespace_serial))
		return KW_BAD_NAMESPACE;
	if (kw_unlikely(ns->is_guarded)) {
		kw_status status = kw_access_status(req->queue->ctrlr, ns->nsid);

		if (status != NVME_SC_SUCCESS)
			return status;
	}
	const struct kw_reservation *reserved =
		atomic_load_explicit(&ns->reserved, memory_order_acquire);

	if (kw_unlikely(reserved) && kw_reservation_bars(reserved, req))
		return KW_REFUSED(NVME_SC_RESERVATION_CONFLICT);
	return NVME_SC_SUCCESS;
}

/* The same, before each further range of a command that has several. */
static inline kw_status kw_req_reenter_namespace(const struct kw_req *req,
						 const struct kw_namespace **found)
{
	*found = NULL;
	/* Its host may have sent the command again elsewhere, and reused the blocks. */
	if (req->queue->state == KW_QUEUE_CLOSED)
		return NVME_SC_ABORT_QUEUE;
	if (req->traits & KW_REQ_PREEMPTED)
		return NVME_SC_CMD_ABORTED_PREMEPT;
	return kw_req_enter_namespace(req, found);
}

static inline struct kw_bdev_channel *kw_req_channel(const struct kw_req *req,
						     const struct kw_namespace *ns)
{
	return ns->channels[req->queue->group->index].channel;
}

/* Executes a command as one I/O on the blocks that it names. */
kw_status kw_req_submit(struct kw_req *req, enum kw_io_type type, uint16_t flags);

/* Adds a command that is over to the statistics, and passes its status on. */
static inline kw_status kw_req_counted(const struct kw_req *req, kw_status status)
{
	struct kw_nvmf_queue *queue = req->queue;

	if (status == KW_STATUS_PENDING)
		return status;
	queue->group->executed_io++;
	if (kw_unlikely(status != NVME_SC_SUCCESS))
		return status;
	if (req->cmd.opcode == nvme_cmd_read) {
		kw_counter_add(&queue->traffic.reads, 1);
		kw_counter_add(&queue->traffic.bytes_read, req->data.iov_len);
	} else if (req->cmd.opcode == nvme_cmd_write) {
		kw_counter_add(&queue->traffic.writes, 1);
		kw_counter_add(&queue->traffic.bytes_written, req->data.iov_len);
	}
	return status;
}
