/* The Copy command, with descriptors of format 0. Its source ranges are copied in turn. */
#include "nvmf/io.h"

#include <string.h>

/* So that a command ends within a host's time-out on a slow disk too. */
#define MAX_COPY_BYTES (128 * KW_MIB)
#define MAX_RANGES 256

static uint32_t most_blocks(const struct kw_namespace *ns)
{
	return (uint32_t)MAX_COPY_BYTES >> ns->block_shift;
}

static uint32_t most_blocks_in_range(const struct kw_namespace *ns)
{
	return KW_MIN(most_blocks(ns), UINT16_MAX);
}

void kw_copy_identify(const struct kw_namespace *ns, struct nvme_id_ns *id)
{
	id->mssrl = most_blocks_in_range(ns);
	id->mcl = most_blocks(ns);
	id->msrc = MAX_RANGES - 1;
}

static unsigned int source_count(const struct kw_req *req)
{
	return (req->cmd.cdw12 & 0xff) + 1;
}

static struct nvme_copy_range source_at(const struct kw_req *req, size_t index)
{
	struct nvme_copy_range source;

	/* Data in a capsule may start at any offset. */
	memcpy(&source, (const char *)req->data.iov_base + index * sizeof(source), sizeof(source));
	return source;
}

kw_status kw_copy_check(struct kw_req *req)
{
	unsigned int format = req->cmd.cdw12 >> 8 & 0xf;

	if (!kw_req_choose_limited_namespace(req))
		return KW_BAD_NAMESPACE;
	if (format != 0)
		return KW_BAD_FIELD;
	if (req->data.iov_len < source_count(req) * sizeof(struct nvme_copy_range))
		return KW_BAD_LENGTH;
	return NVME_SC_SUCCESS;
}

static kw_status check_ranges(const struct kw_req *req, const struct kw_namespace *ns)
{
	uint64_t total = 0;

	if (ns->info->read_only)
		return KW_REFUSED(NVME_SC_NS_WRITE_PROTECTED);
	for (unsigned int i = 0; i < source_count(req); i++) {
		struct nvme_copy_range source = source_at(req, i);
		uint32_t count = source.nlb + 1U;

		total += count;
		if (count > most_blocks_in_range(ns) || total > most_blocks(ns))
			return KW_REFUSED(KW_STATUS_SPECIFIC(NVME_SC_CMD_SIZE_LIMIT_EXCEEDED));
		if (!kw_namespace_has_blocks(ns, source.slba, count))
			return KW_REFUSED(NVME_SC_LBA_RANGE);
	}
	return kw_namespace_has_blocks(ns, req->cmd.rw.lba, total) ? NVME_SC_SUCCESS
								   : KW_REFUSED(NVME_SC_LBA_RANGE);
}

static void on_source_done(struct kw_io *io, kw_status status);

/* A copy never ends as it is submitted, unless it fails. */
static kw_status copy_next_source(struct kw_req *req, const struct kw_namespace *ns, uint64_t to)
{
	struct nvme_copy_range source = source_at(req, req->next_range);

	req->io = (struct kw_io){
		.type = KW_IO_COPY,
		.flags = kw_req_fua_flag(req),
		.offset_blocks = to,
		.block_count = source.nlb + 1U,
		.source_blocks = source.slba,
		.done = on_source_done,
		.sender = &req->sender,
		.lease = &req->queue->ctrlr->lease,
	};
	return kw_bdev_submit(kw_req_channel(req, ns), &req->io);
}

static kw_status go_on(struct kw_req *req)
{
	const struct kw_namespace *ns;
	kw_status status = kw_req_reenter_namespace(req, &ns);

	if (status != NVME_SC_SUCCESS)
		return status;
	return copy_next_source(req, ns, req->io.offset_blocks + req->io.block_count);
}

static void on_source_done(struct kw_io *io, kw_status status)
{
	struct kw_req *req = KW_CONTAINER_OF(io, struct kw_req, io);

	if (status == NVME_SC_SUCCESS && ++req->next_range < source_count(req))
		status = go_on(req);
	if (status == KW_STATUS_PENDING)
		return;
	/* A failure names the first range that was not copied. */
	req->result = status == NVME_SC_SUCCESS ? 0 : req->next_range;
	kw_req_complete(req, kw_req_counted(req, status));
}

kw_status kw_copy_execute(struct kw_req *req)
{
	const struct kw_namespace *ns;
	kw_status status = kw_req_enter_namespace(req, &ns);

	if (status == NVME_SC_SUCCESS)
		status = check_ranges(req, ns);
	if (status != NVME_SC_SUCCESS)
		return status;
	uint64_t to = req->cmd.rw.lba;

	if (!(req->traits & KW_REQ_BEGUN) || req->next_range >= source_count(req))
		req->next_range = 0;
	for (unsigned int i = 0; i < req->next_range; i++)
		to += source_at(req, i).nlb + 1U;
	return kw_req_counted(req, copy_next_source(req, ns, to));
}
