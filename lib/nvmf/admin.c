/* The table of admin commands, and the two that need no more than the reactor has. */
#include "nvmf/ctrlr.h"

static kw_status keep_alive(struct kw_req *req)
{
	kw_queue_keep_alive(req->queue);
	return NVME_SC_SUCCESS;
}

/* Any command but an event request is on its way already, and the host is told so. */
static kw_status abort_command(struct kw_req *req)
{
	uint16_t qid = req->cmd.cdw10;
	uint16_t cid = req->cmd.cdw10 >> 16;
	bool aborted = qid == 0 && kw_events_abort_one(req->queue->ctrlr, cid);

	req->result = !aborted;
	return NVME_SC_SUCCESS;
}

static const struct kw_command *const admin_commands[] = {
	[nvme_admin_get_log_page] = &kw_get_log_command,
	[nvme_admin_identify] = &kw_identify_command,
	[nvme_admin_abort_cmd] = &(const struct kw_command){.execute = abort_command},
	[nvme_admin_set_features] = &kw_set_features_command,
	[nvme_admin_get_features] = &kw_get_features_command,
	[nvme_admin_async_event] = &kw_event_request_command,
	[nvme_admin_keep_alive] = &(const struct kw_command){.execute = keep_alive},
};

const struct kw_command *kw_admin_command(uint8_t opcode)
{
	return opcode < KW_COUNT_OF(admin_commands) ? admin_commands[opcode] : NULL;
}
