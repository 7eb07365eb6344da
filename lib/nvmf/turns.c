/*
 * Commands for a disk with a rate limit wait for their turn before they get a buffer. Otherwise
 * the pool would fill with commands that stand still, and starve those for other disks.
 */
#include "nvmf/io.h"

kw_status kw_req_check_waiting(const struct kw_sender *sender)
{
	const struct kw_namespace *ns;

	return kw_req_reenter_namespace(KW_CONTAINER_OF(sender, struct kw_req, sender), &ns);
}

static enum kw_io_type type_of(const struct kw_req *req)
{
	if (req->cmd.opcode == nvme_cmd_read)
		return KW_IO_READ;
	return req->cmd.opcode == nvme_cmd_write ? KW_IO_WRITE : KW_IO_COMPARE;
}

static kw_status execute_in_turn(struct kw_req *req)
{
	return kw_req_submit(req, type_of(req), kw_req_fua_flag(req) | KW_IO_HAS_TURN);
}

static void end_wait(struct kw_req *req, kw_status status)
{
	static const struct kw_command commands[] = {
		{.execute = execute_in_turn},
		{.execute = execute_in_turn, .changes_blocks = true},
	};
	struct kw_nvmf_queue *queue = req->queue;

	req->command = &commands[req->command->changes_blocks];
	if (status == NVME_SC_SUCCESS)
		queue->transport->ops->transfer(req);
	else
		queue->transport->ops->complete(req, status);
	kw_gate_leave(&queue->gate);
}

static void on_turn(struct kw_io *io, kw_status status)
{
	end_wait(KW_CONTAINER_OF(io, struct kw_req, io), status);
}

void kw_req_await_turn(struct kw_req *req)
{
	const struct kw_namespace *ns;

	/* A pair and a Copy become I/O only when they have their data, and wait then. */
	if (req->traits & KW_REQ_FUSED || req->cmd.opcode == nvme_cmd_copy) {
		req->queue->transport->ops->transfer(req);
		return;
	}
	kw_status status = kw_req_enter_namespace(req, &ns);

	kw_gate_enter(&req->queue->gate);
	req->io = (struct kw_io){
		.type = type_of(req),
		.block_count = kw_req_block_count(req),
		.done = on_turn,
		.sender = &req->sender,
	};
	if (status == NVME_SC_SUCCESS)
		status = kw_bdev_await_turn(kw_req_channel(req, ns), &req->io);
	if (status != KW_STATUS_PENDING)
		end_wait(req, status);
}
