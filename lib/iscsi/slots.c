/* A session's slots, and the buffers that they hold. */
#include "iscsi/internal.h"

#include <string.h>

/* Outside the window there is room for an abort of every command, and for these. */
#define SPARE_SLOTS 16

/* Buffers */

void *kw_iscsi_slot_spill(const struct kw_iscsi_slot *slot)
{
	const struct kw_iscsi_session *session = slot->session;

	return kw_peer_spill(&session->memory, slot - session->slots);
}

void kw_iscsi_slot_take_buffer_now(struct kw_iscsi_slot *slot)
{
	bool may_share = !(slot->traits & KW_SCSI_IS_LIMITED);
	void *buffer = may_share ? kw_buffer_get(&slot->session->buffers, slot->size, NULL) : NULL;

	slot->source = buffer ? KW_BUFFER_POOL : KW_BUFFER_SPILL;
	slot->buffer = buffer ? buffer : kw_iscsi_slot_spill(slot);
	slot->waiting_since = slot->session->memory.round;
}

static void grant(struct kw_iscsi_slot *slot, enum kw_buffer_source source, void *buffer)
{
	if (slot->source == KW_BUFFER_SPILL)
		memcpy(buffer, slot->buffer, slot->moved);
	slot->source = source;
	slot->buffer = buffer;
	kw_iscsi_command_has_buffer(slot);
}

static void on_buffer(struct kw_buffer_waiter *waiter, void *buffer)
{
	grant(KW_CONTAINER_OF(waiter, struct kw_iscsi_slot, waiter), KW_BUFFER_POOL, buffer);
}

static inline void offer_reserve(struct kw_iscsi_session *session)
{
	struct kw_buffer_waiter *waiter =
		kw_peer_offer_reserve(&session->memory, &session->buffers);

	if (waiter)
		grant(KW_CONTAINER_OF(waiter, struct kw_iscsi_slot, waiter), KW_BUFFER_RESERVE,
		      session->memory.reserve);
}

void kw_iscsi_slot_await_buffer(struct kw_iscsi_slot *slot)
{
	void *buffer = kw_buffer_get(&slot->session->buffers, slot->size, &slot->waiter);

	slot->state = KW_ISCSI_SLOT_NEEDS_BUFFER;
	if (kw_likely(buffer))
		grant(slot, KW_BUFFER_POOL, buffer);
	else
		offer_reserve(slot->session);
}

/* Slots */

struct kw_iscsi_slot *kw_iscsi_slot_take(struct kw_iscsi_session *session, bool in_window)
{
	struct kw_iscsi_slot *slot = TAILQ_FIRST(&session->free_slots);

	if (kw_unlikely(!in_window && ++session->slots_outside_window >
					      session->slot_count - session->options.queue_depth)) {
		kw_iscsi_give_up(session, "too many immediate requests are unanswered");
		return NULL;
	}
	if (kw_likely(slot)) {
		TAILQ_REMOVE(&session->free_slots, slot, link);
	} else {
		assert(session->slots_touched < session->slot_count);
		slot = &session->slots[session->slots_touched++];
		slot->session = session;
		slot->waiter.granted = on_buffer;
		slot->task.nexus = session->nexus;
		slot->task.done = kw_iscsi_command_done;
		slot->task.flow = session;
		slot->task.iov = &slot->segment;
		slot->task.iov_count = 1;
	}
	if (kw_unlikely(!session->memory.watchdog.started))
		kw_peer_start_watchdog(&session->memory);
	session->slots_in_use++;
	slot->state = KW_ISCSI_SLOT_REPLYING;
	slot->in_window = in_window;
	return slot;
}

void kw_iscsi_slot_leave_window(struct kw_iscsi_slot *slot)
{
	slot->session->max_cmd_sn += slot->in_window;
	slot->session->slots_outside_window += slot->in_window;
	slot->in_window = false;
}

static inline void stop_waiting(struct kw_iscsi_slot *slot)
{
	struct kw_iscsi_session *session = slot->session;

	if (slot->is_posted)
		TAILQ_REMOVE(&session->outbox, slot, link);
	slot->is_posted = false;
	if (slot->state == KW_ISCSI_SLOT_UNSOLICITED)
		TAILQ_REMOVE(&session->unsolicited, slot, link);
	else if (slot->state == KW_ISCSI_SLOT_SOLICITING)
		session->open_transfers--;
	else if (slot->state == KW_ISCSI_SLOT_NEEDS_BUFFER && !session->is_closed)
		kw_buffer_cancel(&session->buffers, &slot->waiter);
}

void kw_iscsi_slot_stop_waiting(struct kw_iscsi_slot *slot)
{
	stop_waiting(slot);
}

void kw_iscsi_slot_release(struct kw_iscsi_slot *slot)
{
	struct kw_iscsi_session *session = slot->session;

	stop_waiting(slot);
	if (kw_unlikely(!TAILQ_EMPTY(&session->sequence)))
		kw_iscsi_order_leave(slot);
	kw_iscsi_slot_leave_window(slot);
	kw_peer_put_buffer(&session->memory, &session->buffers, slot->source, slot->buffer,
			   slot->size);
	slot->source = KW_BUFFER_NONE;
	slot->state = KW_ISCSI_SLOT_FREE;
	slot->is_aborted = false;
	TAILQ_INSERT_HEAD(&session->free_slots, slot, link);
	session->slots_outside_window--;
	session->slots_in_use--;
	offer_reserve(session);
}

void kw_iscsi_slots_abandon(struct kw_iscsi_session *session)
{
	/* First, or a buffer that is given up would start one of them. */
	kw_buffer_cancel_all(&session->buffers);
	for (uint32_t i = 0; i < session->slots_touched; i++) {
		if (session->slots[i].state != KW_ISCSI_SLOT_FREE &&
		    !kw_iscsi_slot_is_away(&session->slots[i]))
			kw_iscsi_slot_release(&session->slots[i]);
	}
}

/* The watchdog, which runs while a session is in use */

static void on_watchdog(struct kw_timer *timer)
{
	struct kw_iscsi_session *session =
		KW_CONTAINER_OF(timer, struct kw_iscsi_session, memory.watchdog);

	if (session->slots_in_use == 0 && session->backlog_end == 0) {
		session->slots_touched = 0;
		TAILQ_INIT(&session->free_slots);
		kw_peer_memory_discard(&session->memory);
		return;
	}
	session->memory.round++;
	kw_peer_start_watchdog(&session->memory);
	for (uint32_t i = 0; i < session->slots_touched && !session->is_closed; i++) {
		const struct kw_iscsi_slot *slot = &session->slots[i];

		if (!kw_iscsi_slot_is_away(slot) &&
		    kw_peer_is_stalling(&session->memory, slot->source, slot->waiting_since))
			kw_iscsi_give_up(session,
					 "it has stopped sending or taking a command's data");
	}
}

bool kw_iscsi_slots_create(struct kw_iscsi_session *session)
{
	const struct kw_iscsi_parameters *agreed = &session->parameters;
	const struct kw_peer_layout layout = {
		.slot_count = 2 * session->options.queue_depth + SPARE_SLOTS,
		.slot_size = sizeof(struct kw_iscsi_slot),
		.unsent_size = KW_ISCSI_BACKLOG_SIZE,
		.reserve_size = KW_ISCSI_MAX_TRANSFER,
		.spill_size = KW_MAX(agreed->first_burst, agreed->max_receive_segment),
	};

	session->slot_count = layout.slot_count;
	session->slots = kw_peer_memory_create(&session->memory, &layout, on_watchdog);
	TAILQ_INIT(&session->free_slots);
	return session->slots != NULL;
}
