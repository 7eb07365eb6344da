/* The basic NVM commands, and the table of all. */
#include "nvmf/io.h"

#include <string.h>

/* Checking */

static inline kw_status check_blocks(const struct kw_req *req, const struct kw_namespace *ns,
				     bool has_data)
{
	if (kw_unlikely(!ns))
		return KW_BAD_NAMESPACE;
	uint64_t length = has_data ? (uint64_t)kw_req_block_count(req) << ns->block_shift : 0;

	if (kw_unlikely(req->data.iov_len != length))
		return KW_BAD_LENGTH;
	if (kw_unlikely(!kw_namespace_has_blocks(ns, req->cmd.rw.lba, kw_req_block_count(req))))
		return KW_REFUSED(NVME_SC_LBA_RANGE);
	if (kw_unlikely(ns->info->read_only) && req->command->changes_blocks)
		return KW_REFUSED(NVME_SC_NS_WRITE_PROTECTED);
	return NVME_SC_SUCCESS;
}

static kw_status check_transfer(struct kw_req *req)
{
	const struct kw_namespace *ns = kw_req_choose_namespace(req);
	kw_status status = check_blocks(req, ns, true);

	if (kw_unlikely(status != NVME_SC_SUCCESS))
		return status;
	const struct kw_bdev_info *info = ns->info;

	req->traits |= info->completes_inline ? KW_REQ_INLINE : 0;
	if (kw_unlikely(atomic_load_explicit(&info->is_limited, memory_order_relaxed)))
		req->traits |= KW_REQ_LIMITED;
	else if (req->cmd.opcode == nvme_cmd_read && info->can_lend)
		req->traits |= KW_REQ_LENDABLE;
	return NVME_SC_SUCCESS;
}

static kw_status check_compare(struct kw_req *req)
{
	return check_blocks(req, kw_req_choose_limited_namespace(req), true);
}

static kw_status check_write_zeroes(struct kw_req *req)
{
	return check_blocks(req, kw_req_choose_namespace(req), false);
}

static kw_status check_flush(struct kw_req *req)
{
	if (!kw_req_choose_namespace(req))
		return KW_BAD_NAMESPACE;
	return req->data.iov_len == 0 ? NVME_SC_SUCCESS : KW_BAD_LENGTH;
}

static unsigned int range_count_of(const struct kw_req *req)
{
	return (req->cmd.cdw10 & 0xff) + 1;
}

static kw_status check_dataset_management(struct kw_req *req)
{
	if (!kw_req_choose_namespace(req))
		return KW_BAD_NAMESPACE;
	/* Linux sends room for 256 ranges, however few it fills in. */
	if (req->data.iov_len < range_count_of(req) * sizeof(struct nvme_dsm_range))
		return KW_BAD_LENGTH;
	return NVME_SC_SUCCESS;
}

/* Executing */

static void on_io_done(struct kw_io *io, kw_status status)
{
	struct kw_req *req = KW_CONTAINER_OF(io, struct kw_req, io);

	kw_req_complete(req, kw_req_counted(req, status));
}

static inline kw_status submit(struct kw_req *req, enum kw_io_type type, uint16_t flags)
{
	const struct kw_namespace *ns;
	kw_status status = kw_req_enter_namespace(req, &ns);
	struct kw_io *io = &req->io;
	bool has_range = type != KW_IO_FLUSH;

	if (kw_unlikely(status != NVME_SC_SUCCESS))
		return status;
	io->type = type;
	io->flags = flags;
	io->iov = &req->data;
	io->iov_count = req->data.iov_len > 0;
	io->offset_blocks = has_range ? req->cmd.rw.lba : 0;
	io->block_count = has_range ? kw_req_block_count(req) : 0;
	io->done = on_io_done;
	io->sender = &req->sender;
	io->lease = req->command->changes_blocks ? &req->queue->ctrlr->lease : NULL;
	return kw_req_counted(req, kw_bdev_submit(kw_req_channel(req, ns), io));
}

kw_status kw_req_submit(struct kw_req *req, enum kw_io_type type, uint16_t flags)
{
	return submit(req, type, flags);
}

static kw_status execute_read(struct kw_req *req)
{
	return submit(req, KW_IO_READ, kw_req_fua_flag(req));
}

static kw_status execute_write(struct kw_req *req)
{
	return submit(req, KW_IO_WRITE, kw_req_fua_flag(req));
}

static kw_status execute_compare(struct kw_req *req)
{
	return submit(req, KW_IO_COMPARE, kw_req_fua_flag(req));
}

static kw_status execute_flush(struct kw_req *req)
{
	return submit(req, KW_IO_FLUSH, 0);
}

static kw_status execute_write_zeroes(struct kw_req *req)
{
	uint16_t may_unmap = req->cmd.rw.control & NVME_IO_DEAC ? KW_IO_MAY_UNMAP : 0;

	return submit(req, KW_IO_WRITE_ZEROES, kw_req_fua_flag(req) | may_unmap);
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

static kw_status unmap_remaining_ranges(struct kw_req *req)
{
	const struct kw_namespace *ns;
	kw_status status = NVME_SC_SUCCESS;

	while (status == NVME_SC_SUCCESS && req->next_range < range_count_of(req)) {
		status = kw_req_reenter_namespace(req, &ns);
		if (status != NVME_SC_SUCCESS)
			return status;
		struct nvme_dsm_range range = range_at(req, req->next_range++);

		req->io = (struct kw_io){
			.type = KW_IO_UNMAP,
			.offset_blocks = range.slba,
			.block_count = range.nlb,
			.done = on_range_done,
			.lease = &req->queue->ctrlr->lease,
			.sender = &req->sender,
		};
		status = kw_bdev_submit(kw_req_channel(req, ns), &req->io);
	}
	return status;
}

static void on_range_done(struct kw_io *io, kw_status status)
{
	struct kw_req *req = KW_CONTAINER_OF(io, struct kw_req, io);

	if (status == NVME_SC_SUCCESS)
		status = unmap_remaining_ranges(req);
	if (status != KW_STATUS_PENDING)
		on_io_done(io, status);
}

static kw_status execute_dataset_management(struct kw_req *req)
{
	const struct kw_namespace *ns;
	kw_status status = kw_req_enter_namespace(req, &ns);

	if (status != NVME_SC_SUCCESS)
		return status;
	if (!(req->cmd.cdw11 & NVME_DSMGMT_AD))
		return kw_req_counted(req, NVME_SC_SUCCESS);
	if (ns->info->read_only)
		return KW_REFUSED(NVME_SC_NS_WRITE_PROTECTED);
	for (unsigned int i = 0; i < range_count_of(req); i++) {
		struct nvme_dsm_range range = range_at(req, i);

		if (!kw_namespace_has_blocks(ns, range.slba, range.nlb))
			return KW_REFUSED(NVME_SC_LBA_RANGE);
	}
	/* The command is advice, and a controller offers it for all its namespaces or none. */
	if (!ns->info->can_unmap)
		return kw_req_counted(req, NVME_SC_SUCCESS);
	req->next_range = 0;
	return kw_req_counted(req, unmap_remaining_ranges(req));
}

/* Loans */

const void *kw_req_borrow(struct kw_req *req)
{
	const struct kw_namespace *ns;

	if (kw_unlikely(kw_req_enter_namespace(req, &ns) != NVME_SC_SUCCESS))
		return NULL;
	req->io.channel = kw_req_channel(req, ns);
	return kw_bdev_borrow(req->io.channel, req->cmd.rw.lba, kw_req_block_count(req));
}

void kw_req_end_loan(struct kw_req *req, bool used)
{
	kw_bdev_end_loan(req->io.channel, req->cmd.rw.lba, kw_req_block_count(req), used);
	if (used)
		kw_req_counted(req, NVME_SC_SUCCESS);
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
	[nvme_cmd_resv_register] = KW_RESERVATION_CHANGE_COMMAND,
	[nvme_cmd_resv_acquire] = KW_RESERVATION_CHANGE_COMMAND,
	[nvme_cmd_resv_release] = KW_RESERVATION_CHANGE_COMMAND,
	[nvme_cmd_resv_report] = KW_RESERVATION_REPORT_COMMAND,
	[nvme_cmd_copy] = {kw_copy_check, kw_copy_execute, .changes_blocks = true,
			   .optional = NVME_CTRL_ONCS_COPY},
};

const struct kw_command *kw_io_command(const struct kw_nvmf_transport *transport, uint8_t opcode)
{
	if (kw_unlikely(opcode >= KW_COUNT_OF(io_commands)))
		return NULL;
	const struct kw_command *command = &io_commands[opcode];

	return command->execute && !(command->optional & transport->options.masked_oncs) ? command
											 : NULL;
}
