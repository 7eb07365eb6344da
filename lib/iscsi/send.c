/*
 * What the target sends, gathered into as few calls as will do. A PDU takes its sequence numbers
 * when it joins a batch, so what the socket leaves of that batch is copied to the backlog.
 */
#include "iscsi/internal.h"

#include <string.h>
#include <sys/epoll.h>

#define BATCH_PDUS 128
#define BATCHES_PER_PASS 8
#define SENSE_LENGTH_SIZE 2
/* A header, sense data, padding and two digests. */
#define FRAMING_MAX (KW_ISCSI_HEADER_SIZE + KW_SCSI_SENSE_SIZE + 16)

struct batch {
	struct kw_iscsi_session *session;
	unsigned int pdu_count;
	size_t iov_count;
	size_t size;
	uint8_t *framing_end;
	struct iovec iov[2 * BATCH_PDUS + 1];
	uint8_t framing[BATCH_PDUS * FRAMING_MAX];
};

void kw_iscsi_post(struct kw_iscsi_slot *slot, enum kw_iscsi_slot_state state)
{
	struct kw_iscsi_session *session = slot->session;

	slot->state = state;
	if (kw_unlikely(session->is_closed)) {
		kw_iscsi_slot_release(slot);
		return;
	}
	if (state == KW_ISCSI_SLOT_ANSWERING)
		slot->moved = 0;
	slot->is_posted = true;
	slot->waiting_since = session->memory.round;
	TAILQ_INSERT_TAIL(&session->outbox, slot, link);
	/* A full socket says when it has room again. */
	if (kw_likely(!(session->watch.events & EPOLLOUT)))
		kw_defer(&session->flush, KW_STAGE_SEND);
}

/* Batches */

static void begin_batch(struct batch *batch, struct kw_iscsi_session *session)
{
	batch->session = session;
	batch->pdu_count = 0;
	batch->iov_count = 0;
	batch->size = 0;
	batch->framing_end = batch->framing;
}

static inline void add_bytes(struct batch *batch, const void *bytes, size_t length)
{
	batch->iov_count = kw_iov_append(batch->iov, batch->iov_count, bytes, length);
	batch->size += length;
}

static inline void add_copy(struct batch *batch, const void *bytes, size_t length)
{
	add_bytes(batch, memcpy(batch->framing_end, bytes, length), length);
	batch->framing_end += length;
}

static void add_digest(struct batch *batch, uint32_t crc)
{
	uint32_t digest = htole32(~crc);

	add_copy(batch, &digest, sizeof(digest));
}

static void add_trailer(struct batch *batch, struct iovec data)
{
	static const uint8_t zeros[3];
	uint32_t padding = kw_iscsi_padding(data.iov_len);

	if (kw_unlikely(padding > 0))
		add_copy(batch, zeros, padding);
	if (batch->session->parameters.data_digest) {
		uint32_t crc = kw_crc32c_update(KW_CRC32C_SEED, data.iov_base, data.iov_len);

		add_digest(batch, kw_crc32c_update(crc, zeros, padding));
	}
}

/* Data as small as a sense is copied. Other data must last until the batch has been sent. */
static void add_pdu(struct batch *batch, struct kw_iscsi_header *header, struct iovec data)
{
	const struct kw_iscsi_session *session = batch->session;

	header->lengths = htobe32(data.iov_len);
	header->exp_cmd_sn = htobe32(session->exp_cmd_sn);
	header->max_cmd_sn = htobe32(session->max_cmd_sn);
	batch->pdu_count++;
	add_copy(batch, header, sizeof(*header));
	if (session->parameters.header_digest)
		add_digest(batch, kw_crc32c_update(KW_CRC32C_SEED, header, sizeof(*header)));
	if (data.iov_len == 0)
		return;
	if (data.iov_len <= SENSE_LENGTH_SIZE + KW_SCSI_SENSE_SIZE)
		add_copy(batch, data.iov_base, data.iov_len);
	else
		add_bytes(batch, data.iov_base, data.iov_len);
	add_trailer(batch, data);
}

/* Framing. Each function adds one PDU of the first slot in the outbox. */

static void unpost(struct kw_iscsi_slot *slot)
{
	TAILQ_REMOVE(&slot->session->outbox, slot, link);
	slot->is_posted = false;
}

static void finish(struct kw_iscsi_slot *slot, struct kw_iscsi_header *header)
{
	bool is_ping = header->opcode == KW_ISCSI_NOP_IN && header->task_tag == KW_ISCSI_NO_TAG;

	header->stat_sn = htobe32(slot->session->stat_sn);
	slot->session->stat_sn += !is_ping;
	kw_iscsi_slot_leave_window(slot);
	unpost(slot);
	TAILQ_INSERT_TAIL(&slot->session->finished, slot, link);
}

static void set_status(const struct kw_iscsi_slot *slot, struct kw_iscsi_header *header)
{
	const struct kw_scsi_task *task = &slot->task;

	header->status = task->status;
	if (kw_unlikely(task->length > slot->expected_length)) {
		header->flags |= KW_ISCSI_OVERFLOW;
		header->residual = htobe32(task->length - slot->expected_length);
	} else if (kw_unlikely(task->transferred < slot->expected_length)) {
		header->flags |= KW_ISCSI_UNDERFLOW;
		header->residual = htobe32(slot->expected_length - task->transferred);
	}
}

static uint32_t data_in_length(const struct kw_iscsi_slot *slot)
{
	return slot->task.direction == KW_SCSI_DATA_IN
		       ? KW_MIN(slot->task.transferred, slot->expected_length)
		       : 0;
}

static void add_data_in(struct batch *batch, struct kw_iscsi_slot *slot)
{
	uint32_t max_burst = batch->session->parameters.max_burst;
	uint32_t left = data_in_length(slot) - slot->moved;
	uint32_t burst_left = KW_MIN(left, max_burst - slot->moved % max_burst);
	const struct iovec data = {(char *)slot->buffer + slot->moved,
				   KW_MIN(burst_left, kw_iscsi_send_limit(batch->session))};
	struct kw_iscsi_header header = {
		.opcode = KW_ISCSI_DATA_IN,
		.flags = data.iov_len == burst_left ? KW_ISCSI_FINAL : 0,
		.task_tag = slot->task_tag,
		.transfer_tag = KW_ISCSI_NO_TAG,
		.data_sn = htobe32(slot->data_sn++),
		.offset = htobe32(slot->moved),
	};

	slot->moved += data.iov_len;
	if (data.iov_len == left && slot->task.status == KW_SCSI_GOOD) {
		header.flags |= KW_ISCSI_HAS_STATUS;
		set_status(slot, &header);
		finish(slot, &header);
	}
	add_pdu(batch, &header, data);
}

static void add_response(struct batch *batch, struct kw_iscsi_slot *slot)
{
	uint8_t sense[SENSE_LENGTH_SIZE + KW_SCSI_SENSE_SIZE];
	struct iovec data = {sense, 0};
	struct kw_iscsi_header header = {
		.opcode = KW_ISCSI_RESPONSE,
		.flags = KW_ISCSI_FINAL,
		.task_tag = slot->task_tag,
		.data_sn = htobe32(slot->moved > 0 ? slot->data_sn : slot->r2ts_sent),
	};

	if (kw_unlikely(slot->task.sense_length > 0)) {
		sense[0] = 0;
		sense[1] = slot->task.sense_length;
		memcpy(sense + SENSE_LENGTH_SIZE, slot->task.sense, KW_SCSI_SENSE_SIZE);
		data.iov_len = SENSE_LENGTH_SIZE + slot->task.sense_length;
	}
	set_status(slot, &header);
	finish(slot, &header);
	add_pdu(batch, &header, data);
}

static void add_r2t(struct batch *batch, struct kw_iscsi_slot *slot)
{
	uint32_t length =
		KW_MIN(slot->size - slot->solicited, batch->session->parameters.max_burst);
	struct kw_iscsi_header header = {
		.opcode = KW_ISCSI_R2T,
		.flags = KW_ISCSI_FINAL,
		.task_tag = slot->task_tag,
		.transfer_tag = htobe32(kw_iscsi_transfer_tag(slot, slot->r2ts_sent)),
		.stat_sn = htobe32(batch->session->stat_sn),
		.data_sn = htobe32(slot->r2ts_sent),
		.offset = htobe32(slot->solicited),
		.desired_length = htobe32(length),
	};

	memcpy(header.lun, slot->lun, sizeof(header.lun));
	slot->solicited += length;
	slot->r2ts_sent++;
	if (!kw_iscsi_may_solicit(slot))
		unpost(slot);
	add_pdu(batch, &header, (struct iovec){});
}

/* A loan must end with its batch, so it is only for what one PDU takes. */
static bool borrow(struct kw_iscsi_slot *slot)
{
	if (slot->size > slot->expected_length || slot->size > kw_iscsi_send_limit(slot->session) ||
	    slot->size > slot->session->parameters.max_burst)
		return false;
	slot->buffer = (void *)kw_scsi_borrow(&slot->task);
	return slot->buffer;
}

/* False if the slot's blocks cannot be borrowed now. */
static bool add_next(struct batch *batch, struct kw_iscsi_slot *slot)
{
	if (slot->state == KW_ISCSI_SLOT_BORROWING && !borrow(slot))
		return false;
	if (slot->state == KW_ISCSI_SLOT_SOLICITING) {
		add_r2t(batch, slot);
	} else if (kw_unlikely(slot->state == KW_ISCSI_SLOT_REPLYING)) {
		finish(slot, &slot->reply);
		add_pdu(batch, &slot->reply, slot->segment);
	} else if (slot->moved < data_in_length(slot)) {
		add_data_in(batch, slot);
	} else {
		add_response(batch, slot);
	}
	return true;
}

/* Sending */

static void keep_rest(const struct batch *batch, size_t sent)
{
	struct kw_iscsi_session *session = batch->session;

	assert(session->backlog_end + batch->size - sent <= KW_ISCSI_BACKLOG_SIZE);
	kw_iov_gather(session->memory.unsent + session->backlog_end,
		      &(struct kw_iov_cursor){batch->iov, sent}, batch->size - sent);
	session->backlog_end += batch->size - sent;
}

/* The loans end first, because a buffer that is released may start a command. */
static void retire(struct kw_iscsi_session *session)
{
	struct kw_iscsi_slot *slot;
	struct kw_iscsi_slot *next;

	TAILQ_FOREACH(slot, &session->finished, link) {
		if (slot->state == KW_ISCSI_SLOT_BORROWING)
			kw_scsi_end_loan(&slot->task);
	}
	TAILQ_FOREACH_SAFE(slot, &session->finished, link, next)
		kw_iscsi_slot_release(slot);
	TAILQ_INIT(&session->finished);
}

/* Returns as kw_iscsi_send_backlog() does. */
static int send_batch(struct kw_iscsi_session *session)
{
	struct kw_iscsi_slot *slot;
	struct batch batch;
	ssize_t sent = 0;

	begin_batch(&batch, session);
	while ((slot = TAILQ_FIRST(&session->outbox)) && batch.pdu_count < BATCH_PDUS &&
	       batch.size < KW_ISCSI_BATCH_BYTES) {
		if (kw_likely(add_next(&batch, slot)))
			continue;
		/* It is read as usual, which must wait until no loan is open. */
		if (batch.pdu_count > 0)
			break;
		unpost(slot);
		kw_iscsi_slot_await_buffer(slot);
	}
	/* With no locked instruction between them, the page walks overlap. */
	for (size_t i = 1; i < batch.iov_count; i += 2)
		/* NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): add_bytes() sets it. */
		__builtin_prefetch(batch.iov[i].iov_base);
	if (batch.iov_count > 0)
		sent = kw_tcp_send(session->options.fd, batch.iov, (int)batch.iov_count);
	if (kw_unlikely(sent >= 0 && (size_t)sent < batch.size))
		keep_rest(&batch, sent);
	retire(session);
	return sent < 0 ? (int)sent : session->backlog_end == 0;
}

int kw_iscsi_send_backlog(struct kw_iscsi_session *session)
{
	if (kw_likely(session->backlog_end == 0))
		return 1;
	const struct iovec rest = {session->memory.unsent + session->backlog_sent,
				   session->backlog_end - session->backlog_sent};
	ssize_t sent = kw_tcp_send(session->options.fd, &rest, 1);

	if (sent < 0)
		return (int)sent;
	session->backlog_sent += sent;
	if (session->backlog_sent < session->backlog_end)
		return 0;
	session->backlog_sent = 0;
	session->backlog_end = 0;
	return 1;
}

static int send_some(struct kw_iscsi_session *session)
{
	int result = kw_iscsi_send_backlog(session);

	for (int left = BATCHES_PER_PASS; left > 0 && result > 0 && !TAILQ_EMPTY(&session->outbox);
	     left--)
		result = send_batch(session);
	return result;
}

void kw_iscsi_flush(struct kw_task *task)
{
	struct kw_iscsi_session *session = KW_CONTAINER_OF(task, struct kw_iscsi_session, flush);
	int result = send_some(session);

	if (kw_unlikely(result == 0))
		kw_watch_change(&session->watch, EPOLLIN | EPOLLOUT);
	else if (kw_unlikely(result < 0))
		kw_iscsi_connection_lost(session, result);
	else if (!TAILQ_EMPTY(&session->outbox))
		kw_defer(task, KW_STAGE_SEND);
}

void kw_iscsi_say_farewell(struct kw_iscsi_session *session, struct kw_iscsi_header header,
			   struct iovec data)
{
	struct batch batch;

	if (send_some(session) >= 0) {
		begin_batch(&batch, session);
		header.stat_sn = htobe32(session->stat_sn);
		add_pdu(&batch, &header, data);
		keep_rest(&batch, 0);
		session->has_farewell = true;
	}
	kw_iscsi_disconnect(session);
}
