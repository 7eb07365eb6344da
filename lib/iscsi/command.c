/* A SCSI command, from its PDU until it has an answer: its data, its buffer and its execution. */
#include "iscsi/internal.h"

#include <string.h>

/* Running */

static void execute(struct kw_iscsi_slot *slot)
{
	slot->state = KW_ISCSI_SLOT_EXECUTING;
	slot->segment = (struct iovec){slot->buffer, slot->size};
	slot->task.buffer_size = slot->size;
	slot->moved = 0;
	slot->data_sn = 0;
	if (kw_unlikely(slot->is_out_of_sequence))
		kw_scsi_fail_delivery(&slot->task);
	else if (kw_scsi_execute(&slot->task) == KW_SCSI_PENDING)
		return;
	kw_iscsi_post(slot, KW_ISCSI_SLOT_ANSWERING);
}

static void expect_burst(struct kw_iscsi_slot *slot)
{
	slot->burst_end = KW_MIN(slot->size, slot->moved + slot->session->parameters.max_burst);
	slot->data_sn = 0;
}

void kw_iscsi_command_has_buffer(struct kw_iscsi_slot *slot)
{
	if (slot->task.direction == KW_SCSI_DATA_IN) {
		execute(slot);
		return;
	}
	slot->solicited = slot->moved;
	slot->r2ts_served = 0;
	slot->session->open_transfers++;
	expect_burst(slot);
	kw_iscsi_post(slot, KW_ISCSI_SLOT_SOLICITING);
}

void kw_iscsi_command_done(struct kw_scsi_task *task)
{
	struct kw_iscsi_slot *slot = KW_CONTAINER_OF(task, struct kw_iscsi_slot, task);

	if (kw_unlikely(slot->is_aborted || slot->session->is_closed))
		kw_iscsi_slot_release(slot);
	else if (slot->state == KW_ISCSI_SLOT_AWAITING_TURN && task->status == KW_SCSI_GOOD)
		kw_iscsi_slot_await_buffer(slot);
	else
		kw_iscsi_post(slot, KW_ISCSI_SLOT_ANSWERING);
}

static void await_turn(struct kw_iscsi_slot *slot)
{
	slot->state = KW_ISCSI_SLOT_AWAITING_TURN;
	if (kw_scsi_await_turn(&slot->task) != KW_SCSI_PENDING)
		kw_iscsi_command_done(&slot->task);
}

static inline void start(struct kw_iscsi_slot *slot)
{
	if (kw_unlikely(!slot->is_ready))
		kw_iscsi_post(slot, KW_ISCSI_SLOT_ANSWERING);
	else if (slot->moved >= slot->size)
		execute(slot);
	else if (slot->source == KW_BUFFER_POOL)
		kw_iscsi_command_has_buffer(slot);
	else if (kw_unlikely(slot->traits & KW_SCSI_IS_LIMITED))
		await_turn(slot);
	/* A digest would keep writers from the blocks for longer than a copy does. */
	else if (slot->traits & KW_SCSI_CAN_BORROW && !slot->session->parameters.data_digest)
		kw_iscsi_post(slot, KW_ISCSI_SLOT_BORROWING);
	else
		kw_iscsi_slot_await_buffer(slot);
}

void kw_iscsi_command_start(struct kw_iscsi_slot *slot)
{
	start(slot);
}

/* All the data that comes unasked is here. Initiators expect no answer, or refusal, before that. */
static void proceed(struct kw_iscsi_slot *slot)
{
	TAILQ_REMOVE(&slot->session->unsolicited, slot, link);
	if (kw_unlikely(slot->is_held))
		slot->state = KW_ISCSI_SLOT_HELD;
	else
		start(slot);
}

/* The command's PDU */

static void parse(struct kw_iscsi_slot *slot, const struct kw_iscsi_header *header)
{
	struct kw_scsi_task *task = &slot->task;
	bool has_buffer = header->flags & (KW_ISCSI_READS | KW_ISCSI_WRITES);

	memcpy(slot->lun, header->lun, sizeof(slot->lun));
	memcpy(task->cdb, header->cdb, sizeof(task->cdb));
	task->tag = header->task_tag;
	task->lun = kw_scsi_lun_decode(header->lun);
	task->buffer_size = has_buffer ? be32toh(header->expected_length) : 0;
	task->buffer_direction =
		header->flags & KW_ISCSI_WRITES ? KW_SCSI_DATA_OUT : KW_SCSI_DATA_IN;
	slot->is_ready = kw_scsi_parse(task) == KW_SCSI_READY;
	slot->expected_length = task->buffer_size;
	slot->is_out_of_sequence = false;
	slot->traits = slot->is_ready ? kw_scsi_traits(task) : 0;
	slot->size = slot->is_ready ? task->length : 0;
	/* A read is done whole, since the initiator may expect a part of a block. */
	if (task->direction != KW_SCSI_DATA_IN)
		slot->size = KW_MIN(slot->size, slot->expected_length);
	assert(slot->size <= KW_ISCSI_MAX_TRANSFER);
	slot->moved = 0;
	slot->data_sn = 0;
	slot->r2ts_sent = 0;
}

/* Data beyond what the command wants is dropped. */
static void receive_into(struct kw_iscsi_slot *slot)
{
	slot->session->arriving = slot;
	if (slot->moved >= slot->size || slot->session->reader.data_left == 0)
		return;
	if (slot->source == KW_BUFFER_NONE)
		kw_iscsi_slot_take_buffer_now(slot);
	slot->session->reader.sink =
		(struct iovec){(char *)slot->buffer + slot->moved, slot->size - slot->moved};
}

static bool write_in_place(struct kw_iscsi_slot *slot, struct kw_pdu_input *input)
{
	const void *data = kw_iscsi_read_in_place(&slot->session->reader, input);

	if (!data)
		return false;
	slot->buffer = (void *)data;
	execute(slot);
	if (kw_unlikely(slot->state == KW_ISCSI_SLOT_EXECUTING)) {
		kw_iscsi_slot_take_buffer_now(slot);
		slot->segment.iov_base = memcpy(slot->buffer, data, slot->size);
	}
	return true;
}

void kw_iscsi_command_begin(struct kw_iscsi_slot *slot, struct kw_pdu_input *input)
{
	struct kw_iscsi_session *session = slot->session;
	const struct kw_iscsi_parameters *agreed = &session->parameters;
	const struct kw_iscsi_header *header = &session->reader.header;
	uint32_t length = kw_iscsi_data_length(header);
	unsigned int attribute = header->flags & KW_ISCSI_ATTRIBUTE_BITS;
	uint32_t unasked = header->flags & KW_ISCSI_WRITES
				   ? KW_MIN(be32toh(header->expected_length), agreed->first_burst)
				   : 0;

	if (kw_unlikely(length > (agreed->immediate_data ? unasked : 0))) {
		kw_iscsi_violation(session, "a command has more immediate data than it may");
		return;
	}
	parse(slot, header);
	if (kw_unlikely(attribute > KW_ISCSI_SIMPLE || !TAILQ_EMPTY(&session->sequence)))
		kw_iscsi_order_join(slot, attribute);
	slot->burst_end = header->flags & KW_ISCSI_FINAL || agreed->initial_r2t ? length : unasked;
	if (slot->traits & KW_SCSI_IS_INLINE && length > 0 && length == slot->size &&
	    length == slot->burst_end && write_in_place(slot, input))
		return;
	slot->state = KW_ISCSI_SLOT_UNSOLICITED;
	TAILQ_INSERT_HEAD(&session->unsolicited, slot, link);
	receive_into(slot);
}

void kw_iscsi_command_end(struct kw_iscsi_slot *slot)
{
	slot->moved = kw_iscsi_data_length(&slot->session->reader.header);
	if (slot->moved == slot->burst_end)
		proceed(slot);
}

/* Data-Out */

static struct kw_iscsi_slot *find_receiver(struct kw_iscsi_session *session,
					   const struct kw_iscsi_header *header)
{
	uint32_t index = be32toh(header->transfer_tag) & UINT16_MAX;
	struct kw_iscsi_slot *slot;

	if (header->transfer_tag == KW_ISCSI_NO_TAG) {
		TAILQ_FOREACH(slot, &session->unsolicited, link) {
			if (slot->task_tag == header->task_tag)
				return slot;
		}
		return NULL;
	}
	if (index >= session->slots_touched)
		return NULL;
	slot = &session->slots[index];
	if (slot->state != KW_ISCSI_SLOT_SOLICITING && slot->state != KW_ISCSI_SLOT_DRAINING)
		return NULL;
	return slot->task_tag == header->task_tag ? slot : NULL;
}

static const char *check_tag(const struct kw_iscsi_session *session, uint32_t tag)
{
	if (tag == KW_ISCSI_NO_TAG)
		return session->parameters.initial_r2t ? "data came without an R2T" : NULL;
	return (tag & UINT16_MAX) >= session->slot_count ? "no R2T had that transfer tag" : NULL;
}

static const char *check_sequence(const struct kw_iscsi_slot *slot,
				  const struct kw_iscsi_header *header)
{
	uint32_t length = kw_iscsi_data_length(header);
	uint32_t wanted = slot->burst_end - slot->moved;
	bool is_solicited = slot->state == KW_ISCSI_SLOT_SOLICITING;

	if (is_solicited &&
	    (slot->r2ts_served == slot->r2ts_sent ||
	     be32toh(header->transfer_tag) != kw_iscsi_transfer_tag(slot, slot->r2ts_served)))
		return "the data is not for the oldest R2T of its command";
	if (be32toh(header->offset) != slot->moved || length > wanted)
		return "the data is not the next of its burst";
	if (is_solicited && header->flags & KW_ISCSI_FINAL && length < wanted)
		return "the data ends before all that the R2T asked for";
	return NULL;
}

/* Data without a command is dropped: it may have been on its way when that was aborted. */
void kw_iscsi_data_out_begin(struct kw_iscsi_session *session)
{
	const struct kw_iscsi_header *header = &session->reader.header;
	struct kw_iscsi_slot *slot = find_receiver(session, header);

	if (kw_unlikely(slot && slot->state == KW_ISCSI_SLOT_DRAINING)) {
		kw_iscsi_drain(slot);
		return;
	}
	const char *fault = slot ? check_sequence(slot, header)
				 : check_tag(session, be32toh(header->transfer_tag));

	if (kw_unlikely(fault))
		kw_iscsi_violation(session, fault);
	else if (slot)
		receive_into(slot);
}

void kw_iscsi_data_out_end(struct kw_iscsi_slot *slot)
{
	struct kw_iscsi_session *session = slot->session;
	const struct kw_iscsi_header *header = &session->reader.header;

	slot->moved += kw_iscsi_data_length(header);
	slot->is_out_of_sequence |= be32toh(header->data_sn) != slot->data_sn++;
	if (slot->moved < slot->burst_end && !(header->flags & KW_ISCSI_FINAL))
		return;
	if (slot->state == KW_ISCSI_SLOT_UNSOLICITED) {
		proceed(slot);
	} else if (slot->moved == slot->size) {
		session->open_transfers--;
		execute(slot);
	} else {
		slot->r2ts_served++;
		expect_burst(slot);
		if (!slot->is_posted && kw_iscsi_may_solicit(slot))
			kw_iscsi_post(slot, KW_ISCSI_SLOT_SOLICITING);
	}
}
