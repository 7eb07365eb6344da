/*
 * Fused Compare and Write. Two commands are paired as they are parsed, which is in order of
 * submission, and run when both have their data. The half whose data comes first moves it to a cell
 * of the queue's own, so that it holds no buffer or receive that its partner could be waiting for.
 */
#include "nvmf/io.h"

#include <string.h>

#define FUSE_FIRST 0x1
#define FUSE_SECOND 0x2
/* Address space, of which only what is used costs memory. A half has 4 KiB or one block. */
#define CELL_SIZE (128 * KW_KIB)

bool kw_offers_fused(const struct kw_nvmf_options *options)
{
	return !options->masks_fused && !(options->masked_oncs & NVME_CTRL_ONCS_COMPARE);
}

uint32_t kw_fused_block_limit(const struct kw_namespace *ns)
{
	uint32_t blocks = KW_MAX(KW_PAGE_SIZE >> ns->block_shift, 1);

	return KW_MIN(blocks, ns->info->max_compare_write_blocks);
}

static unsigned int place_of(const struct kw_req *req)
{
	return req->cmd.flags & KW_CMD_FUSE_MASK;
}

/* Cells */

/* Every half with a cell has an outstanding partner without one, but for the newest. */
static size_t cells_size(const struct kw_nvmf_queue *queue)
{
	return (queue->depth / 2 + 1) * (size_t)CELL_SIZE;
}

static void *take_cell(struct kw_nvmf_queue *queue)
{
	struct kw_fusion *fusion = &queue->fusion;
	void **cell = fusion->free_cell;

	if (cell) {
		fusion->free_cell = *cell;
		return cell;
	}
	if (!fusion->cells)
		fusion->cells = kw_sparse_alloc(cells_size(queue));
	/* A predecessor may hand over more commands than the queue is deep. */
	if (!fusion->cells || fusion->cells_touched * (size_t)CELL_SIZE >= cells_size(queue))
		return NULL;
	return fusion->cells + fusion->cells_touched++ * (size_t)CELL_SIZE;
}

static void return_cell(struct kw_req *req)
{
	void **cell = req->data.iov_base;

	*cell = req->queue->fusion.free_cell;
	req->queue->fusion.free_cell = cell;
}

void kw_fused_free(struct kw_nvmf_queue *queue)
{
	kw_sparse_free(queue->fusion.cells, cells_size(queue));
}

/* Halves */

static kw_status park(struct kw_req *req)
{
	void *cell = take_cell(req->queue);

	if (!cell) {
		kw_fused_withdraw(req);
		return NVME_SC_INTERNAL;
	}
	req->data.iov_base = memcpy(cell, req->data.iov_base, req->data.iov_len);
	req->half.has_cell = true;
	req->half.is_parked = true;
	LIST_INSERT_HEAD(&req->queue->fusion.parked, req, half.link);
	req->queue->transport->ops->drop_data(req);
	return KW_STATUS_PENDING;
}

/* The half is answered now if it has its data, and otherwise when that has come. */
static void fail_half(struct kw_req *req, kw_status status)
{
	req->half.partner = NULL;
	req->half.status = status;
	if (!req->half.is_parked)
		return;
	LIST_REMOVE(req, half.link);
	return_cell(req);
	kw_req_complete(req, status);
}

void kw_fused_withdraw(struct kw_req *req)
{
	struct kw_fusion *fusion = &req->queue->fusion;

	if (fusion->first == req)
		fusion->first = NULL;
	if (req->half.partner)
		fail_half(req->half.partner, NVME_SC_FUSED_FAIL);
}

void kw_fused_abandon(struct kw_nvmf_queue *queue)
{
	struct kw_req *req;

	while ((req = LIST_FIRST(&queue->fusion.parked)))
		fail_half(req, NVME_SC_ABORT_QUEUE);
}

/* Executing */

/* The status belongs to the half that it stopped, and the other fails because of it. */
static void share_out(struct kw_req *write, bool has_matched, kw_status status)
{
	struct kw_req *compare = write->half.partner;
	kw_status other =
		status == NVME_SC_SUCCESS ? status : NVME_SC_FUSED_FAIL | (status & NVME_SC_DNR);

	compare->half.status = kw_req_counted(compare, has_matched ? other : status);
	write->half.status = kw_req_counted(write, has_matched ? status : other);
}

static void on_pair_done(struct kw_io *io, kw_status status)
{
	struct kw_req *compare = KW_CONTAINER_OF(io, struct kw_req, io);
	struct kw_req *write = KW_CONTAINER_OF(io->iov, struct kw_req, data);

	share_out(write, io->equal_bytes == write->data.iov_len, status);
	return_cell(write->half.has_cell ? write : compare);
	kw_req_complete(compare, compare->half.status);
	kw_req_complete(write, write->half.status);
}

/* False if the pair is over, and each half has its status. */
static bool submit_pair(struct kw_req *compare, struct kw_req *write)
{
	const struct kw_namespace *ns;
	kw_status status = kw_req_enter_namespace(compare, &ns);
	bool may_compare = status == NVME_SC_SUCCESS;

	if (may_compare)
		status = kw_req_enter_namespace(write, &ns);
	if (status == NVME_SC_SUCCESS) {
		compare->io = (struct kw_io){
			.type = KW_IO_COMPARE_AND_WRITE,
			.flags = kw_req_fua_flag(write),
			.iov = &write->data,
			.iov_count = 1,
			.expected = &compare->data,
			.offset_blocks = write->cmd.rw.lba,
			.block_count = kw_req_block_count(write),
			.done = on_pair_done,
			.sender = &write->sender,
			.lease = &write->queue->ctrlr->lease,
		};
		status = kw_bdev_submit(kw_req_channel(write, ns), &compare->io);
		if (status == KW_STATUS_PENDING)
			return true;
		may_compare = compare->io.equal_bytes == write->data.iov_len;
	}
	share_out(write, may_compare, status);
	return false;
}

static kw_status execute_half(struct kw_req *req)
{
	struct kw_req *partner = req->half.partner;
	bool is_first = place_of(req) == FUSE_FIRST;

	if (req->half.status != NVME_SC_SUCCESS)
		return req->half.status;
	if (!partner || !partner->half.is_parked)
		return park(req);
	LIST_REMOVE(partner, half.link);
	partner->half.is_parked = false;
	if (submit_pair(is_first ? req : partner, is_first ? partner : req))
		return KW_STATUS_PENDING;
	return_cell(partner);
	kw_req_complete(partner, partner->half.status);
	return req->half.status;
}

/* Pairing */

static const struct kw_command compare_half = {.execute = execute_half};
static const struct kw_command write_half = {.execute = execute_half, .changes_blocks = true};

bool kw_may_be_fused(const struct kw_req *req)
{
	bool is_compare = place_of(req) == FUSE_FIRST && req->cmd.opcode == nvme_cmd_compare;
	bool is_write = place_of(req) == FUSE_SECOND && req->cmd.opcode == nvme_cmd_write;

	return (is_compare || is_write) && req->queue->state == KW_QUEUE_IO &&
	       kw_offers_fused(&req->queue->transport->options);
}

/* For a command that has passed its own checks. */
kw_status kw_fused_check_half(struct kw_req *req)
{
	const struct kw_namespace *ns = kw_req_chosen_namespace(req);

	if (!ns)
		return KW_BAD_NAMESPACE;
	if (kw_fused_block_limit(ns) == 0)
		return KW_BAD_FIELD;
	if (kw_req_block_count(req) > kw_fused_block_limit(ns))
		return KW_REFUSED(NVME_SC_AWU_EXCEEDED);
	req->command = place_of(req) == FUSE_FIRST ? &compare_half : &write_half;
	req->traits = (req->traits & ~KW_REQ_INLINE) | KW_REQ_FUSED;
	req->half = (struct kw_fused_half){0};
	return NVME_SC_SUCCESS;
}

static kw_status join(struct kw_req *compare, struct kw_req *write, kw_status write_status)
{
	if (write_status != NVME_SC_SUCCESS) {
		fail_half(compare, NVME_SC_FUSED_FAIL);
		return write_status;
	}
	if (compare->cmd.nsid != write->cmd.nsid || compare->cmd.rw.lba != write->cmd.rw.lba ||
	    kw_req_block_count(compare) != kw_req_block_count(write)) {
		fail_half(compare, KW_BAD_FIELD);
		return KW_BAD_FIELD;
	}
	compare->half.partner = write;
	write->half.partner = compare;
	return NVME_SC_SUCCESS;
}

bool kw_fused_rejoin(struct kw_req *one, struct kw_req *other)
{
	if (place_of(one) == place_of(other))
		return false;
	if (place_of(one) == FUSE_FIRST)
		return join(one, other, NVME_SC_SUCCESS) == NVME_SC_SUCCESS;
	return join(other, one, NVME_SC_SUCCESS) == NVME_SC_SUCCESS;
}

kw_status kw_fused_parse(struct kw_req *req, kw_status status)
{
	struct kw_fusion *fusion = &req->queue->fusion;
	struct kw_req *first = fusion->first;
	bool follows_first = fusion->expects_second;

	if (status == NVME_SC_SUCCESS && place_of(req) != 0)
		status = kw_fused_check_half(req);
	fusion->expects_second = place_of(req) == FUSE_FIRST;
	fusion->first = fusion->expects_second && status == NVME_SC_SUCCESS ? req : NULL;
	if (place_of(req) != FUSE_SECOND) {
		if (first)
			fail_half(first, NVME_SC_FUSED_MISSING);
		return status;
	}
	if (first)
		return join(first, req, status);
	if (status != NVME_SC_SUCCESS)
		return status;
	return follows_first ? NVME_SC_FUSED_FAIL : NVME_SC_FUSED_MISSING;
}
