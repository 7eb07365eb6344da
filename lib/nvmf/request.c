/* A request's way through the core, whatever its command and its transport. */
#include "nvmf/ctrlr.h"

#include <string.h>

#define PAUSE_MS 5

static kw_status choose_fabrics_command(struct kw_req *req)
{
	enum kw_queue_state state = req->queue->state;

	if (req->cmd.fctype == nvme_fabrics_type_connect) {
		req->command = &kw_connect_command;
		return state == KW_QUEUE_NEW ? NVME_SC_SUCCESS : KW_BAD_SEQUENCE;
	}
	if (state == KW_QUEUE_IO)
		return KW_BAD_OPCODE;
	if (state != KW_QUEUE_ADMIN)
		return KW_BAD_SEQUENCE;
	if (req->cmd.fctype == nvme_fabrics_type_property_get)
		req->command = &kw_get_property_command;
	else if (req->cmd.fctype == nvme_fabrics_type_property_set)
		req->command = &kw_set_property_command;
	else
		return KW_BAD_OPCODE;
	return NVME_SC_SUCCESS;
}

static kw_status choose_admin_command(struct kw_req *req)
{
	struct kw_nvmf_queue *queue = req->queue;

	if (queue->state != KW_QUEUE_ADMIN)
		return KW_BAD_SEQUENCE;
	/* A slow reset must not cost the host its association. */
	if (!queue->ctrlr->ready && req->cmd.opcode != nvme_admin_keep_alive)
		return KW_BAD_SEQUENCE;
	if (kw_is_discovery(queue->subsystem))
		kw_queue_keep_alive(queue);
	req->command = kw_admin_command(req->cmd.opcode);
	return req->command ? NVME_SC_SUCCESS : KW_BAD_OPCODE;
}

static kw_status choose_command(struct kw_req *req)
{
	if (kw_unlikely(req->cmd.opcode == nvme_admin_fabrics))
		return choose_fabrics_command(req);
	if (kw_unlikely(req->queue->state != KW_QUEUE_IO))
		return choose_admin_command(req);
	req->command = kw_io_command(req->queue->transport, req->cmd.opcode);
	if (kw_unlikely(!req->command))
		return KW_BAD_OPCODE;
	if (kw_unlikely(!(req->cmd.flags & KW_CMD_PSDT_MASK)) && req->data.iov_len > 0)
		return KW_BAD_FIELD;
	return NVME_SC_SUCCESS;
}

kw_status kw_req_parse(struct kw_req *req, kw_status sgl_status)
{
	struct kw_nvmf_queue *queue = req->queue;

	queue->head = queue->head + 1U < queue->depth ? queue->head + 1 : 0;
	req->traits = 0;
	req->result = 0;
	kw_status status = choose_command(req);

	if (kw_unlikely(status != NVME_SC_SUCCESS))
		return status;
	if (kw_unlikely(sgl_status != NVME_SC_SUCCESS))
		return KW_REFUSED(sgl_status);
	if (kw_unlikely(req->cmd.flags & KW_CMD_FUSE_MASK ||
			req->data.iov_len > queue->transport->options.max_io_size))
		return KW_BAD_FIELD;
	if (req->command->check)
		return req->command->check(req);
	return req->data.iov_len == 0 ? NVME_SC_SUCCESS : KW_BAD_LENGTH;
}

kw_status kw_req_execute(struct kw_req *req)
{
	const struct kw_command *command = req->command;
	kw_status status = command->execute ? command->execute(req) : kw_req_pass_to_control(req);

	if (status == KW_STATUS_PENDING) {
		kw_gate_enter(&req->queue->gate);
		req->queue->writes_in_flight += command->changes_blocks;
	}
	return status;
}

void kw_req_complete(struct kw_req *req, kw_status status)
{
	struct kw_nvmf_queue *queue = req->queue;

	queue->writes_in_flight -= req->command->changes_blocks;
	if (kw_unlikely(queue->state == KW_QUEUE_CLOSED) && queue->writes_in_flight == 0)
		queue->has_orphaned_writes = false;
	queue->transport->ops->complete(req, status);
	kw_gate_leave(&queue->gate);
}

static void complete_on_reactor(struct kw_task *task)
{
	struct kw_req *req = KW_CONTAINER_OF(task, struct kw_req, task);

	if (req->status == KW_STATUS_PENDING) {
		req->paused_ms += PAUSE_MS;
		kw_timer_start(&req->pause, kw_ticks_from_ms(PAUSE_MS));
		return;
	}
	/* Its Connect was refused, and the host may try another. */
	if (req->queue->state == KW_QUEUE_CONNECTING)
		req->queue->state = KW_QUEUE_NEW;
	kw_req_complete(req, req->status);
}

static void run_in_control(struct kw_task *task)
{
	struct kw_req *req = KW_CONTAINER_OF(task, struct kw_req, task);
	const struct kw_nvmf_ctrlr *ctrlr = req->queue->ctrlr;

	/* The buffer may hold another host's data. */
	if (kw_cmd_direction(&req->cmd) == KW_TO_HOST && req->data.iov_len > 0)
		memset(req->data.iov_base, 0, req->data.iov_len);
	if (ctrlr && !ctrlr->admin)
		req->status = NVME_SC_ABORT_QUEUE;
	else
		req->status = req->command->control(req);
	task->run = complete_on_reactor;
	kw_post(req->queue->group->reactor, task);
}

static void try_again(struct kw_timer *pause)
{
	struct kw_req *req = KW_CONTAINER_OF(pause, struct kw_req, pause);

	if (req->queue->state == KW_QUEUE_CLOSED) {
		kw_req_complete(req, NVME_SC_ABORT_QUEUE);
		return;
	}
	req->task = (struct kw_task){.run = run_in_control};
	kw_control_post(&req->task);
}

kw_status kw_req_pass_to_control(struct kw_req *req)
{
	req->task = (struct kw_task){.run = run_in_control};
	req->pause = (struct kw_timer){.expired = try_again};
	req->paused_ms = 0;
	kw_control_post(&req->task);
	return KW_STATUS_PENDING;
}
