/* A request's way through the core, whatever its command and its transport. */
#include "nvmf/access.h"
#include "nvmf/auth.h"
#include "nvmf/orphans.h"

#include <string.h>

#define PAUSE_MS 5

static kw_status choose_fabrics_command(struct kw_req *req)
{
	enum kw_queue_state state = req->queue->state;

	if (req->cmd.fctype == nvme_fabrics_type_connect) {
		req->command = &kw_connect_command;
		return state == KW_QUEUE_NEW ? NVME_SC_SUCCESS : KW_BAD_SEQUENCE;
	}
	if (req->cmd.fctype == nvme_fabrics_type_auth_send ||
	    req->cmd.fctype == nvme_fabrics_type_auth_receive) {
		req->command = kw_cmd_direction(&req->cmd) == KW_TO_HOST ? &kw_auth_receive_command
									 : &kw_auth_send_command;
		return req->queue->ctrlr ? NVME_SC_SUCCESS : KW_BAD_SEQUENCE;
	}
	if (state == KW_QUEUE_AUTHENTICATING)
		return KW_NOT_AUTHENTICATED;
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

	if (queue->state == KW_QUEUE_AUTHENTICATING)
		return KW_NOT_AUTHENTICATED;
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

__attribute__((always_inline)) static inline kw_status choose_command(struct kw_req *req)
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

/* Barred access outranks every other fault, which could tell of the disk or forbid a retry. */
static inline kw_status check_command(struct kw_req *req)
{
	kw_status status = req->command->check(req);

	if (kw_likely(!(req->traits & KW_REQ_GUARDED)))
		return status;
	kw_status access = kw_access_status(req->queue->ctrlr, req->cmd.nsid);

	return access != NVME_SC_SUCCESS ? access : status;
}

__attribute__((always_inline)) static inline kw_status parse_alone(struct kw_req *req,
								   kw_status sgl_status)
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
	if (kw_unlikely(req->data.iov_len > queue->transport->options.max_io_size))
		return KW_BAD_FIELD;
	if (kw_unlikely(req->cmd.flags & KW_CMD_FUSE_MASK) && !kw_may_be_fused(req))
		return KW_BAD_FIELD;
	if (req->command->check)
		return check_command(req);
	return req->data.iov_len == 0 ? NVME_SC_SUCCESS : KW_BAD_LENGTH;
}

kw_status kw_req_parse(struct kw_req *req, kw_status sgl_status)
{
	kw_status status = parse_alone(req, sgl_status);

	if (kw_unlikely(req->cmd.flags & KW_CMD_FUSE_MASK || req->queue->fusion.expects_second))
		return kw_fused_parse(req, status);
	return status;
}

kw_status kw_req_parse_again(struct kw_req *req)
{
	struct kw_nvmf_queue *queue = req->queue;
	uint8_t confined_commands = queue->confined_commands;
	uint16_t head = queue->head;
	bool is_half = req->cmd.flags & KW_CMD_FUSE_MASK;

	queue->confined_commands = 0;
	kw_status status = parse_alone(req, NVME_SC_SUCCESS);

	queue->confined_commands = confined_commands;
	queue->head = head;
	return status == NVME_SC_SUCCESS && is_half ? kw_fused_check_half(req) : status;
}

kw_status kw_req_execute(struct kw_req *req)
{
	const struct kw_command *command = req->command;
	kw_status status;

	if (kw_unlikely(kw_req_follows_orphans(req)))
		status = kw_req_await_orphans(req);
	else
		status = command->execute ? command->execute(req) : kw_req_pass_to_control(req);
	if (status == KW_STATUS_PENDING) {
		kw_gate_enter(&req->queue->gate);
		req->queue->writes_in_flight += command->changes_blocks;
		if (kw_unlikely(req->traits & KW_REQ_GUARDED)) {
			req->traits |= KW_REQ_LISTED;
			LIST_INSERT_HEAD(&req->queue->group->guarded, req, guarded_link);
		}
	}
	return status;
}

void kw_req_complete(struct kw_req *req, kw_status status)
{
	struct kw_nvmf_queue *queue = req->queue;

	if (kw_unlikely(req->traits & KW_REQ_LISTED))
		LIST_REMOVE(req, guarded_link);
	queue->writes_in_flight -= req->command->changes_blocks;
	if (kw_unlikely(queue->state == KW_QUEUE_CLOSED) && queue->writes_in_flight == 0)
		kw_orphans_end(queue);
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
