/*
 * The NVM commands. A request holds no namespace while it waits for its host, so none can delay
 * a removal: it looks the namespace up again when it executes.
 */
#include "nvmf/ctrlr.h"

#include <string.h>

static uint32_t block_count_of(const struct kw_req *req)
{
	return req->cmd.rw.last_block + 1U;
}

static bool is_in_range(const struct kw_namespace *ns, uint64_t lba, uint64_t block_count)
{
	uint64_t size = atomic_load_explicit(&ns->info->block_count, memory_order_relaxed);

	/* The host picks both numbers, so their sum could wrap. */
	return lba <= size && block_count <= size - lba;
}

/* Checking */

static const struct kw_namespace *choose_namespace(struct kw_req *req)
{
	const struct kw_namespace *ns = kw_namespace_find(req->queue->subsystem, req->cmd.nsid);

	if (kw_likely(ns))
		req->namespace_serial = ns->serial;
	return ns;
}

static inline kw_status check_blocks(const struct kw_req *req, const struct kw_namespace *ns,
				     bool has_data)
{
	if (kw_unlikely(!ns))
		return KW_BAD_NAMESPACE;
	uint64_t length = has_data ? (uint64_t)block_count_of(req) << ns->block_shift : 0;

	if (kw_unlikely(req->data.iov_len != length))
		return KW_BAD_LENGTH;
	if (kw_unlikely(!is_in_range(ns, req->cmd.rw.lba, block_count_of(req))))
		return KW_REFUSED(NVME_SC_LBA_RANGE);
	if (kw_unlikely(ns->info->read_only) && req->command->changes_blocks)
		return KW_REFUSED(NVME_SC_NS_WRITE_PROTECTED);
	return NVME_SC_SUCCESS;
}

static kw_status check_transfer(struct kw_req *req)
{
	const struct kw_namespace *ns = choose_namespace(req);
	kw_status status = check_blocks(req, ns, true);

	if (kw_unlikely(status != NVME_SC_SUCCESS))
		return status;
	if (ns->info->completes_inline)
		req->traits |= KW_REQ_INLINE;
	if (ns->info->can_lend && req->cmd.opcode == nvme_cmd_read)
		req->traits |= KW_REQ_LENDABLE;
	return NVME_SC_SUCCESS;
}

static kw_status check_compare(struct kw_req *req)
{
	const struct kw_namespace *ns = choose_namespace(req);

	return ns && !ns->info->can_compare ? KW_BAD_OPCODE : check_blocks(req, ns, true);
}

static kw_status check_write_zeroes(struct kw_req *req)
{
	return check_blocks(req, choose_namespace(req), false);
}

static kw_status check_flush(struct kw_req *req)
{
	if (!choose_namespace(req))
		return KW_BAD_NAMESPACE;
	return req->data.iov_len == 0 ? NVME_SC_SUCCESS : KW_BAD_LENGTH;
}

static unsigned int range_count_of(const struct kw_req *req)
{
	return (req->cmd.cdw10 & 0xff) + 1;
}

static kw_status check_dataset_management(struct kw_req *req)
{
	if (!choose_namespace(req))
		return KW_BAD_NAMESPACE;
	/* Linux sends room for 256 ranges, however few it fills in. */
	if (req->data.iov_len < range_count_of(req) * sizeof(struct nvme_dsm_range))
		return KW_BAD_LENGTH;
	return NVME_SC_SUCCESS;
}

/* Executing */

/* The namespace that the request was checked against; NULL if it has been removed since. */
static inline const struct kw_namespace *namespace_of(const struct kw_req *req)
{
	const struct kw_namespace *ns = kw_namespace_find(req->queue->subsystem, req->cmd.nsid);

	return kw_likely(ns && ns->serial == req->namespace_serial) ? ns : NULL;
}

static inline struct kw_bdev_channel *channel_for(const struct kw_req *req,
						  const struct kw_namespace *ns)
{
	return ns->channels[req->queue->group->index].channel;
}

static inline kw_status counted(const struct kw_req *req, kw_status status)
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

static void on_io_done(struct kw_io *io, kw_status status)
{
	struct kw_req *req = KW_CONTAINER_OF(io, struct kw_req, io);

	kw_req_complete(req, counted(req, status));
}

static inline kw_status submit(struct kw_req *req, enum kw_io_type type, uint16_t flags)
{
	const struct kw_namespace *ns = namespace_of(req);
	struct kw_io *io = &req->io;
	bool has_range = type != KW_IO_FLUSH;

	if (kw_unlikely(!ns))
		return KW_BAD_NAMESPACE;
	io->type = type;
	io->flags = flags;
	io->iov = &req->data;
	io->iov_count = req->data.iov_len > 0;
	io->offset_blocks = has_range ? req->cmd.rw.lba : 0;
	io->block_count = has_range ? block_count_of(req) : 0;
	io->done = on_io_done;
	return counted(req, kw_bdev_submit(channel_for(req, ns), io));
}

static uint16_t fua_flag(const struct kw_req *req)
{
	return req->cmd.rw.control & NVME_IO_FUA ? KW_IO_FUA : 0;
}

static kw_status execute_read(struct kw_req *req)
{
	return submit(req, KW_IO_READ, fua_flag(req));
}

static kw_status execute_write(struct kw_req *req)
{
	return submit(req, KW_IO_WRITE, fua_flag(req));
}

static kw_status execute_compare(struct kw_req *req)
{
	return submit(req, KW_IO_COMPARE, fua_flag(req));
}

static kw_status execute_flush(struct kw_req *req)
{
	return submit(req, KW_IO_FLUSH, 0);
}

static kw_status execute_write_zeroes(struct kw_req *req)
{
	uint16_t may_unmap = req->cmd.rw.control & NVME_IO_DEAC ? KW_IO_MAY_UNMAP : 0;

	return submit(req, KW_IO_WRITE_ZEROES, fua_flag(req) | may_unmap);
}

/* Dataset Management */

static struct nvme_dsm_range range_at(const struct kw_req *req, unsigned int index)
{
	struct nvme_dsm_range range;

	/* Data in a capsule may start at any offset. */
	memcpy(&range, (const char *)req->data.iov_base + index * sizeof(range), sizeof(range));
	return range;
}

static void on_range_done(struct kw_io *io, kw_status status);

static kw_status unmap_remaining_ranges(struct kw_req *req, struct kw_bdev_channel *channel)
{
	kw_status status = NVME_SC_SUCCESS;

	while (status == NVME_SC_SUCCESS && req->next_range < range_count_of(req)) {
		/* Its host may have sent the command again elsewhere, and reused the blocks. */
		if (req->queue->state == KW_QUEUE_CLOSED)
			return NVME_SC_ABORT_QUEUE;
		struct nvme_dsm_range range = range_at(req, req->next_range++);

		req->io = (struct kw_io){
			.type = KW_IO_UNMAP,
			.offset_blocks = range.slba,
			.block_count = range.nlb,
			.done = on_range_done,
		};
		status = kw_bdev_submit(channel, &req->io);
	}
	return status;
}

static void on_range_done(struct kw_io *io, kw_status status)
{
	struct kw_req *req = KW_CONTAINER_OF(io, struct kw_req, io);

	if (status == NVME_SC_SUCCESS)
		status = unmap_remaining_ranges(req, io->channel);
	if (status != KW_STATUS_PENDING)
		on_io_done(io, status);
}

static kw_status execute_dataset_management(struct kw_req *req)
{
	const struct kw_namespace *ns = namespace_of(req);

	if (!ns)
		return KW_BAD_NAMESPACE;
	if (!(req->cmd.cdw11 & NVME_DSMGMT_AD))
		return counted(req, NVME_SC_SUCCESS);
	if (ns->info->read_only)
		return KW_REFUSED(NVME_SC_NS_WRITE_PROTECTED);
	for (unsigned int i = 0; i < range_count_of(req); i++) {
		struct nvme_dsm_range range = range_at(req, i);

		if (!is_in_range(ns, range.slba, range.nlb))
			return KW_REFUSED(NVME_SC_LBA_RANGE);
	}
	/* The command is advice, and a controller offers it for all its namespaces or none. */
	if (!ns->info->can_unmap)
		return counted(req, NVME_SC_SUCCESS);
	req->next_range = 0;
	return counted(req, unmap_remaining_ranges(req, channel_for(req, ns)));
}

/* Loans */

const void *kw_req_borrow(struct kw_req *req)
{
	const struct kw_namespace *ns = namespace_of(req);

	if (kw_unlikely(!ns))
		return NULL;
	req->io.channel = channel_for(req, ns);
	return kw_bdev_borrow(req->io.channel, req->cmd.rw.lba, block_count_of(req));
}

void kw_req_end_loan(struct kw_req *req, bool used)
{
	kw_bdev_end_loan(req->io.channel, req->cmd.rw.lba, block_count_of(req), used);
	if (used)
		counted(req, NVME_SC_SUCCESS);
}

static const struct kw_command io_commands[] = {
	[nvme_cmd_flush] = {check_flush, execute_flush},
	[nvme_cmd_write] = {check_transfer, execute_write, .changes_blocks = true},
	[nvme_cmd_read] = {check_transfer, execute_read},
	[nvme_cmd_compare] = {check_compare, execute_compare, .optional = NVME_CTRL_ONCS_COMPARE},
	[nvme_cmd_write_zeroes] = {check_write_zeroes, execute_write_zeroes, .changes_blocks = true,
				   .optional = NVME_CTRL_ONCS_WRITE_ZEROES},
	[nvme_cmd_dsm] = {check_dataset_management, execute_dataset_management,
			  .changes_blocks = true, .optional = NVME_CTRL_ONCS_DSM},
};

const struct kw_command *kw_io_command(const struct kw_nvmf_transport *transport, uint8_t opcode)
{
	if (kw_unlikely(opcode >= KW_COUNT_OF(io_commands)))
		return NULL;
	const struct kw_command *command = &io_commands[opcode];

	return command->execute && !(command->optional & transport->options.masked_oncs) ? command
											 : NULL;
}
