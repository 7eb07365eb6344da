/* Reservation Register, Acquire, Release and Report, as they are on the wire. */
#include "nvmf/io.h"
#include "nvmf/reservations/internal.h"

#include <string.h>

#define IGNORE_KEY_BIT (1U << 3)
#define EXTENDED_BIT 1U
#define HOLDS_BIT 1U
#define RESERVED_CPTPL 1
#define NO_CONTROLLER 0xffff
#define REPORT_HEADER_SIZE offsetof(struct nvme_resv_status, regctl_eds)
/* Of NVMe 2.1, which libnvme's headers lack. */
#define HOST_ID_NOT_INITIALIZED 0x27

_Static_assert(KW_WRITE_EXCLUSIVE - NVME_RESERVATION_RTYPE_WE == 0 &&
		       KW_EXCLUSIVE_ACCESS_ALL_REGISTRANTS - NVME_RESERVATION_RTYPE_EAAR == 0,
	       "The types are numbered as on the wire");

/* KW_RESERVATION_ACTIONS for one that does not exist. */
static enum kw_reservation_action action_of(const struct kw_nvme_cmd *cmd)
{
	static const uint8_t registering[] = {KW_RESERVATION_REGISTER, KW_RESERVATION_UNREGISTER,
					      KW_RESERVATION_REPLACE_KEY};
	static const uint8_t acquiring[] = {KW_RESERVATION_ACQUIRE, KW_RESERVATION_PREEMPT,
					    KW_RESERVATION_PREEMPT_AND_ABORT};
	static const uint8_t releasing[] = {KW_RESERVATION_RELEASE, KW_RESERVATION_CLEAR,
					    KW_RESERVATION_ACTIONS};
	unsigned int code = cmd->cdw10 & 0x7;

	if (code >= KW_COUNT_OF(registering))
		return KW_RESERVATION_ACTIONS;
	if (cmd->opcode == nvme_cmd_resv_register)
		return registering[code];
	return cmd->opcode == nvme_cmd_resv_acquire ? acquiring[code] : releasing[code];
}

static unsigned int persistence_change_of(const struct kw_nvme_cmd *cmd)
{
	return cmd->opcode == nvme_cmd_resv_register ? cmd->cdw10 >> 30
						     : NVME_RESERVATION_CPTPL_NO_CHANGE;
}

static size_t keys_size_of(const struct kw_nvme_cmd *cmd)
{
	return (cmd->opcode == nvme_cmd_resv_release ? 1 : 2) * sizeof(uint64_t);
}

static kw_status check_common(struct kw_req *req, uint64_t length)
{
	const struct kw_namespace *ns = kw_req_choose_namespace(req);

	if (!ns)
		return KW_BAD_NAMESPACE;
	if (!kw_has_reservations(ns))
		return KW_REFUSED(NVME_SC_INVALID_OPCODE);
	if (!kw_registrant_of(req->queue->ctrlr))
		return KW_REFUSED(HOST_ID_NOT_INITIALIZED);
	return req->data.iov_len >= length ? NVME_SC_SUCCESS : KW_BAD_LENGTH;
}

/* Changes */

kw_status kw_reservation_check_change(struct kw_req *req)
{
	const struct kw_nvme_cmd *cmd = &req->cmd;
	kw_status status = check_common(req, keys_size_of(cmd));

	if (status != NVME_SC_SUCCESS)
		return status;
	if (action_of(cmd) == KW_RESERVATION_ACTIONS ||
	    persistence_change_of(cmd) == RESERVED_CPTPL ||
	    (cmd->cdw10 & IGNORE_KEY_BIT && cmd->opcode != nvme_cmd_resv_register))
		return KW_BAD_FIELD;
	return NVME_SC_SUCCESS;
}

kw_status kw_reservation_execute_change(struct kw_req *req)
{
	const struct kw_namespace *ns;
	kw_status status = kw_req_enter_namespace(req, &ns);

	return status == NVME_SC_SUCCESS ? kw_reservations_change(req) : status;
}

kw_status kw_reservation_command_apply(const struct kw_req *req, struct kw_reservation *state,
				       struct kw_reservation_effects *effects)
{
	static const kw_status statuses[] = {
		[KW_RESERVATION_DONE] = NVME_SC_SUCCESS,
		[KW_RESERVATION_CONFLICT] = KW_REFUSED(NVME_SC_RESERVATION_CONFLICT),
		[KW_RESERVATION_BAD_TYPE] = KW_BAD_FIELD,
		[KW_RESERVATION_BAD_KEY] = KW_BAD_FIELD,
		[KW_RESERVATION_FULL] = KW_REFUSED(NVME_SC_INTERNAL),
	};
	const struct kw_nvme_cmd *cmd = &req->cmd;
	uint64_t keys[2] = {0};

	memcpy(keys, req->data.iov_base, keys_size_of(cmd));
	struct kw_reservation_request request = {
		.action = action_of(cmd),
		.key = keys[0],
		.other_key = keys[1],
		.ignore_key = cmd->cdw10 & IGNORE_KEY_BIT,
		.type = cmd->cdw10 >> 8,
	};

	memcpy(request.sender.bytes, req->queue->ctrlr->hostid, sizeof(request.sender.bytes));
	enum kw_reservation_verdict verdict = kw_reservation_apply(state, &request, effects);

	if (verdict == KW_RESERVATION_FULL)
		kw_log(KW_LOG_WARNING,
		       "Host %s cannot register with namespace %u of %s, which has %d registrants",
		       req->queue->ctrlr->hostnqn, cmd->nsid, req->queue->subsystem->options.nqn,
		       KW_MAX_REGISTRANTS);
	if (verdict == KW_RESERVATION_DONE &&
	    persistence_change_of(cmd) != NVME_RESERVATION_CPTPL_NO_CHANGE)
		state->persists = persistence_change_of(cmd) == NVME_RESERVATION_CPTPL_PERSIST;
	return statuses[verdict];
}

bool kw_reservation_command_aborts(const struct kw_req *req)
{
	return kw_is_reservation_command(req) &&
	       action_of(&req->cmd) == KW_RESERVATION_PREEMPT_AND_ABORT;
}

/* Reporting */

static uint64_t report_length_of(const struct kw_nvme_cmd *cmd)
{
	return (cmd->cdw10 + 1ULL) * 4;
}

kw_status kw_reservation_check_report(struct kw_req *req)
{
	kw_status status = check_common(req, report_length_of(&req->cmd));

	/* The short form has room for 64 bits of a host ID, and on a fabric each has 128. */
	if (status == NVME_SC_SUCCESS && !(req->cmd.cdw11 & EXTENDED_BIT))
		return KW_REFUSED(NVME_SC_HOSTID_FORMAT);
	return status;
}

kw_status kw_reservation_execute_report(struct kw_req *req)
{
	const struct kw_namespace *ns;
	kw_status status = kw_req_enter_namespace(req, &ns);

	return status == NVME_SC_SUCCESS ? kw_req_pass_to_control(req) : status;
}

/* A host looks for its own entry by the controller that it asks through. */
static uint16_t cntlid_of(const struct kw_registrant_id *host, const struct kw_nvmf_ctrlr *asker)
{
	const struct kw_nvmf_ctrlr *ctrlr;

	if (kw_ctrlr_belongs_to(asker, host))
		return asker->cntlid;
	TAILQ_FOREACH(ctrlr, &asker->subsystem->ctrlrs, link) {
		if (ctrlr->admin && !ctrlr->admin->is_unproven && kw_ctrlr_belongs_to(ctrlr, host))
			return ctrlr->cntlid;
	}
	return NO_CONTROLLER;
}

kw_status kw_reservation_report(struct kw_req *req)
{
	const struct kw_namespace *ns = kw_req_chosen_namespace(req);

	if (!ns)
		return KW_BAD_NAMESPACE;
	const struct kw_reservation *state = ns->reservations->state;
	const struct kw_log_window window = {req->data.iov_base, 0, report_length_of(&req->cmd)};
	const struct nvme_resv_status header = {
		.gen = state->generation,
		.rtype = state->type,
		.regctl = {state->count & 0xff, state->count >> 8},
		.ptpls = state->persists,
	};

	kw_log_window_put(&window, 0, &header, REPORT_HEADER_SIZE);
	for (unsigned int i = 0; i < state->count; i++) {
		const struct kw_registrant *registrant = &state->registrants[i];
		struct nvme_registered_ctrl_ext entry = {
			.cntlid = cntlid_of(&registrant->id, req->queue->ctrlr),
			.rcsts = kw_reservation_is_held_by(state, &registrant->id) ? HOLDS_BIT : 0,
			.rkey = registrant->key,
		};

		memcpy(entry.hostid, registrant->id.bytes, sizeof(entry.hostid));
		kw_log_window_put(&window, REPORT_HEADER_SIZE + i * sizeof(entry), &entry,
				  sizeof(entry));
	}
	return NVME_SC_SUCCESS;
}
