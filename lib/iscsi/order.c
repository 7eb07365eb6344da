/*
 * Task attributes. An ORDERED command waits for the session's older commands on its LUN. Newer ones
 * wait for it, and for a HEAD OF QUEUE command, which itself waits for nothing.
 *
 * The sequence has these two kinds until they end, and SIMPLE commands until they may start. So a
 * command outside it is older than all that wait for its LUN, and while it is empty none comes
 * here.
 */
#include "iscsi/internal.h"

/* All numbers that no LUN can have share the last. */
static uint32_t lun_index(const struct kw_iscsi_slot *slot)
{
	return KW_MIN(slot->task.lun, KW_SCSI_MAX_LUNS);
}

static void remove_from_sequence(struct kw_iscsi_slot *slot)
{
	TAILQ_REMOVE(&slot->session->sequence, slot, sequence_link);
	slot->is_in_sequence = false;
	slot->is_held = false;
}

void kw_iscsi_order_review(struct kw_task *task)
{
	struct kw_iscsi_session *session = KW_CONTAINER_OF(task, struct kw_iscsi_session, review);
	bool is_busy[KW_SCSI_MAX_LUNS + 1] = {0};
	bool is_barred[KW_SCSI_MAX_LUNS + 1] = {0};
	struct kw_iscsi_slot *slot;
	struct kw_iscsi_slot *next;

	for (uint32_t i = 0; i < session->slots_touched; i++) {
		slot = &session->slots[i];
		if (kw_iscsi_slot_is_unanswered_command(slot) && !slot->is_in_sequence)
			is_busy[lun_index(slot)] = true;
	}
	TAILQ_FOREACH_SAFE(slot, &session->sequence, sequence_link, next) {
		uint32_t lun = lun_index(slot);
		bool may_start = !is_barred[lun] && !(slot->is_barrier && is_busy[lun]);

		is_barred[lun] |= slot->is_barrier;
		if (!may_start)
			continue;
		is_busy[lun] = true;
		slot->is_held = false;
		if (!slot->is_barrier)
			remove_from_sequence(slot);
		if (slot->state == KW_ISCSI_SLOT_HELD)
			kw_iscsi_command_start(slot);
	}
}

static void review_soon(struct kw_iscsi_session *session)
{
	if (!session->is_closed)
		kw_defer(&session->review, KW_STAGE_SUBMIT);
}

/* There is no ACA, so that attribute and the reserved ones get the strictest order. */
void kw_iscsi_order_join(struct kw_iscsi_slot *slot, unsigned int attribute)
{
	TAILQ_INSERT_TAIL(&slot->session->sequence, slot, sequence_link);
	slot->is_in_sequence = true;
	slot->is_barrier = attribute > KW_ISCSI_SIMPLE;
	slot->is_held = attribute != KW_ISCSI_HEAD_OF_QUEUE;
	if (!slot->is_held)
		return;
	/* As at a rate limit, it waits without a shared buffer, which an older command may need. */
	slot->traits = KW_SCSI_IS_LIMITED;
	review_soon(slot->session);
}

void kw_iscsi_order_leave(struct kw_iscsi_slot *slot)
{
	if (slot->is_in_sequence)
		remove_from_sequence(slot);
	review_soon(slot->session);
}
