/* Task management requests, and the commands that they end. */
#include "iscsi/internal.h"

/*
 * A function that covers many commands is answered after the data for their open R2Ts (RFC 7143,
 * 4.2.3.3). Linux by default sends no more of it, so this much silence counts as its end.
 */
#define DRAIN_SILENCE_MS 1000

/* Draining */

void kw_iscsi_end_drain(struct kw_timer *timer)
{
	struct kw_iscsi_session *session = KW_CONTAINER_OF(timer, struct kw_iscsi_session, drain);

	kw_timer_stop(timer);
	for (uint32_t i = 0; i < session->slots_touched; i++) {
		struct kw_iscsi_slot *slot = &session->slots[i];

		if (slot->state == KW_ISCSI_SLOT_DRAINING)
			kw_iscsi_slot_release(slot);
		else if (slot->state == KW_ISCSI_SLOT_AWAITING_DRAIN)
			kw_iscsi_post(slot, KW_ISCSI_SLOT_REPLYING);
	}
}

static void prolong_drain(struct kw_iscsi_session *session)
{
	kw_timer_start(&session->drain, kw_ticks_from_ms(DRAIN_SILENCE_MS));
}

/* The initiator may end each sequence early, so only the last PDU of one means anything. */
void kw_iscsi_drain(struct kw_iscsi_slot *slot)
{
	struct kw_iscsi_session *session = slot->session;

	prolong_drain(session);
	if (!(session->reader.header.flags & KW_ISCSI_FINAL) ||
	    ++slot->r2ts_served < slot->r2ts_sent)
		return;
	kw_iscsi_slot_release(slot);
	for (uint32_t i = 0; i < session->slots_touched; i++) {
		if (session->slots[i].state == KW_ISCSI_SLOT_DRAINING)
			return;
	}
	kw_iscsi_end_drain(&session->drain);
}

/* Functions */

/* A command that has its answer is not covered: that answer is ahead of the function's. */
static bool covers(const struct kw_scsi_tmf *tmf, const struct kw_iscsi_slot *slot)
{
	if (!kw_iscsi_slot_is_unanswered_command(slot))
		return false;
	if (tmf->function == KW_SCSI_TARGET_RESET)
		return true;
	return slot->task.lun == tmf->lun &&
	       (tmf->function != KW_SCSI_ABORT_TASK || slot->task.tag == tmf->tag);
}

/* True if there were any. Those that the SCSI core has are released when it hands them back. */
static bool abort_commands(struct kw_iscsi_session *session, const struct kw_scsi_tmf *tmf)
{
	bool found = false;

	/* All are marked first, since a buffer that is released may start another of them. */
	for (uint32_t i = 0; i < session->slots_touched; i++) {
		struct kw_iscsi_slot *slot = &session->slots[i];

		if (!covers(tmf, slot))
			continue;
		found = true;
		if (tmf->function != KW_SCSI_ABORT_TASK &&
		    slot->state == KW_ISCSI_SLOT_SOLICITING &&
		    slot->r2ts_served < slot->r2ts_sent) {
			kw_iscsi_slot_stop_waiting(slot);
			slot->state = KW_ISCSI_SLOT_DRAINING;
			prolong_drain(session);
			continue;
		}
		slot->is_aborted = true;
		if (slot->state == KW_ISCSI_SLOT_NEEDS_BUFFER) {
			kw_buffer_cancel(&session->buffers, &slot->waiter);
			slot->state = KW_ISCSI_SLOT_REPLYING;
		}
	}
	for (uint32_t i = 0; i < session->slots_touched; i++) {
		struct kw_iscsi_slot *slot = &session->slots[i];

		if (slot->is_aborted && !kw_iscsi_slot_is_away(slot))
			kw_iscsi_slot_release(slot);
	}
	return found;
}

static void on_managed(struct kw_scsi_tmf *tmf)
{
	struct kw_iscsi_slot *slot = KW_CONTAINER_OF(tmf, struct kw_iscsi_slot, tmf);

	if (tmf->response == KW_SCSI_INCORRECT_LUN)
		slot->reply.response = KW_ISCSI_TMF_NO_LUN;
	if (slot->session->drain.started)
		slot->state = KW_ISCSI_SLOT_AWAITING_DRAIN;
	else
		kw_iscsi_post(slot, KW_ISCSI_SLOT_REPLYING);
}

static void on_cold_reset(struct kw_scsi_tmf *tmf)
{
	struct kw_iscsi_slot *slot = KW_CONTAINER_OF(tmf, struct kw_iscsi_slot, tmf);
	struct kw_iscsi_session *session = slot->session;

	if (!session->is_closed) {
		session->has_reset_coldly = true;
		kw_iscsi_say_farewell(session, slot->reply, slot->segment);
	}
	kw_iscsi_slot_release(slot);
}

/* A command that was numbered but never sent counts as received, and as aborted. */
static bool skip_unsent_command(struct kw_iscsi_session *session,
				const struct kw_iscsi_header *request)
{
	if (be32toh(request->referenced_cmd_sn) != session->exp_cmd_sn ||
	    (int32_t)(be32toh(request->cmd_sn) - session->exp_cmd_sn) <= 0 ||
	    session->exp_cmd_sn == session->max_cmd_sn + 1)
		return false;
	session->exp_cmd_sn++;
	session->max_cmd_sn++;
	return true;
}

static void manage(struct kw_iscsi_slot *slot, enum kw_scsi_function function,
		   void (*done)(struct kw_scsi_tmf *tmf))
{
	struct kw_iscsi_session *session = slot->session;
	const struct kw_iscsi_header *request = &session->reader.header;

	slot->state = KW_ISCSI_SLOT_SERVING;
	slot->tmf = (struct kw_scsi_tmf){
		.nexus = session->nexus,
		.done = done,
		.function = function,
		.lun = kw_scsi_lun_decode(request->lun),
		.tag = request->referenced_tag,
	};
	if (!abort_commands(session, &slot->tmf) && function == KW_SCSI_ABORT_TASK &&
	    !skip_unsent_command(session, request))
		slot->reply.response = KW_ISCSI_TMF_NO_TASK;
	if (kw_scsi_manage(&slot->tmf) == KW_SCSI_OVER)
		done(&slot->tmf);
}

void kw_iscsi_serve_tmf(struct kw_iscsi_slot *slot)
{
	unsigned int function = slot->session->reader.header.flags & KW_ISCSI_FUNCTION_BITS;
	struct kw_iscsi_header *reply = kw_iscsi_begin_reply(slot, KW_ISCSI_TMF_RESPONSE);

	switch (function) {
	case KW_ISCSI_ABORT_TASK:
		manage(slot, KW_SCSI_ABORT_TASK, on_managed);
		break;
	case KW_ISCSI_ABORT_TASK_SET:
		manage(slot, KW_SCSI_ABORT_TASK_SET, on_managed);
		break;
	case KW_ISCSI_CLEAR_TASK_SET:
		manage(slot, KW_SCSI_CLEAR_TASK_SET, on_managed);
		break;
	case KW_ISCSI_LUN_RESET:
		manage(slot, KW_SCSI_LUN_RESET, on_managed);
		break;
	case KW_ISCSI_WARM_RESET:
		manage(slot, KW_SCSI_TARGET_RESET, on_managed);
		break;
	case KW_ISCSI_COLD_RESET:
		manage(slot, KW_SCSI_TARGET_RESET, on_cold_reset);
		break;
	default:
		reply->response = function == KW_ISCSI_TASK_REASSIGN ? KW_ISCSI_TMF_CANNOT_REASSIGN
								     : KW_ISCSI_TMF_UNSUPPORTED;
		kw_iscsi_post(slot, KW_ISCSI_SLOT_REPLYING);
	}
}
