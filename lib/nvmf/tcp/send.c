/* What the target sends: R2Ts, data and responses, gathered into as few calls as will do. */
#include "nvmf/tcp/tcp.h"

#include <string.h>
#include <sys/epoll.h>

#define BATCH_MESSAGES 128
/* Smaller calls measure slower. Writers on other reactors wait this long for borrowed blocks. */
#define BATCH_BYTES KW_MIB
#define BATCHES_PER_PASS 4
/* Enough to set the processor's own prefetcher going. More measures no faster. */
#define PREFETCH_SIZE KW_KIB
#define SMALL_BATCH 8

/* All that is sent for one slot at one time: framing, data, framing. */
struct message {
	struct kw_tcp_slot *slot;
	uint8_t *framing;
	uint8_t head_size;
	uint8_t tail_size;
	uint32_t data_size;
	const uint8_t *data;
};

struct batch {
	unsigned int count;
	size_t iov_count;
	size_t size;
	uint8_t *framing_end;
	struct message messages[BATCH_MESSAGES];
	struct iovec iov[2 * BATCH_MESSAGES + 1];
	uint8_t framing[BATCH_MESSAGES * KW_TCP_FRAMING_MAX];
};

void kw_tcp_post(struct kw_tcp_connection *connection, struct kw_tcp_slot *slot,
		 enum kw_slot_state state)
{
	slot->state = state;
	slot->waiting_since = connection->memory.round;
	STAILQ_INSERT_TAIL(&connection->outbox, slot, link);
	/* A full socket says when it has room again. */
	if (kw_likely(!(connection->watch.events & EPOLLOUT)))
		kw_defer(&connection->flush, KW_STAGE_SEND);
}

static bool has_data_for_host(const struct kw_tcp_slot *slot)
{
	return slot->status == NVME_SC_SUCCESS && slot->req.data.iov_len > 0 &&
	       kw_cmd_direction(&slot->req.cmd) == KW_TO_HOST;
}

void kw_tcp_answer(struct kw_tcp_connection *connection, struct kw_tcp_slot *slot, kw_status status)
{
	slot->status = status;
	if (connection->format.digests & KW_PDU_DATA_DIGEST && has_data_for_host(slot))
		slot->data_digest = kw_crc32c(slot->req.data.iov_base, slot->req.data.iov_len);
	kw_tcp_post(connection, slot, KW_SLOT_ANSWERING);
}

/* Framing. Each function returns how many bytes it wrote. */

static uint32_t frame_transfer(const struct kw_tcp_connection *connection,
			       const struct kw_tcp_slot *slot, void *framing, enum kw_pdu_type type,
			       uint8_t flags)
{
	uint32_t length = slot->req.data.iov_len;

	*(struct kw_pdu_transfer *)framing = (struct kw_pdu_transfer){
		.cid = slot->req.cmd.cid,
		.tag = type == KW_PDU_R2T ? slot - connection->slots : 0,
		.length = length,
	};
	return kw_pdu_seal(framing, connection->format, type, flags,
			   type == KW_PDU_R2T ? 0 : length);
}

static uint32_t frame_response(const struct kw_tcp_connection *connection,
			       const struct kw_tcp_slot *slot, void *framing)
{
	((struct kw_pdu_response *)framing)->cpl = kw_req_completion(&slot->req, slot->status);
	return kw_pdu_seal(framing, connection->format, KW_PDU_RESPONSE, 0, 0);
}

static void frame_data(const struct kw_tcp_connection *connection, struct message *message)
{
	const struct kw_tcp_slot *slot = message->slot;
	const struct kw_nvmf_queue *queue = &connection->queue;
	/* Such a completion has no head pointer and no result. */
	bool folded = !queue->flow_control && slot->req.result == 0 &&
		      kw_tcp_transport_of(queue->transport)->folds_success;

	message->data_size = slot->req.data.iov_len;
	message->head_size = frame_transfer(connection, slot, message->framing, KW_PDU_C2H_DATA,
					    KW_PDU_LAST | (folded ? KW_PDU_SUCCESS : 0));
	uint8_t *tail = message->framing + message->head_size;

	if (connection->format.digests & KW_PDU_DATA_DIGEST) {
		memcpy(tail, &slot->data_digest, KW_PDU_DIGEST_SIZE);
		message->tail_size = KW_PDU_DIGEST_SIZE;
	}
	if (!folded)
		message->tail_size += frame_response(connection, slot, tail + message->tail_size);
}

/* Batches */

static inline void add_bytes(struct batch *batch, const void *bytes, size_t length, bool is_framing)
{
	if (length == 0)
		return;
	batch->size += length;
	if (is_framing)
		batch->framing_end += length;
	batch->iov_count = kw_iov_append(batch->iov, batch->iov_count, bytes, length);
}

/* False if the slot's blocks cannot be borrowed now. */
static bool add_message(const struct kw_tcp_connection *connection, struct batch *batch,
			struct kw_tcp_slot *slot)
{
	struct message *message = &batch->messages[batch->count];
	uint8_t *framing = batch->framing_end;

	*message = (struct message){.slot = slot, .framing = framing};
	if (slot->state == KW_SLOT_BORROWING) {
		message->data = kw_req_borrow(&slot->req);
		if (kw_unlikely(!message->data))
			return false;
		frame_data(connection, message);
	} else if (slot->state == KW_SLOT_SOLICITING) {
		message->head_size = frame_transfer(connection, slot, framing, KW_PDU_R2T, 0);
	} else if (has_data_for_host(slot)) {
		message->data = slot->req.data.iov_base;
		frame_data(connection, message);
	} else {
		message->head_size = frame_response(connection, slot, framing);
	}
	add_bytes(batch, framing, message->head_size, true);
	add_bytes(batch, message->data, message->data_size, false);
	add_bytes(batch, framing + message->head_size, message->tail_size, true);
	batch->count++;
	return true;
}

static bool has_room(const struct batch *batch)
{
	return batch->count < BATCH_MESSAGES && batch->size < (size_t)BATCH_BYTES;
}

/* The data then arrives from memory while the kernel prepares to copy it. */
static void prefetch_small_batch(const struct batch *batch)
{
	for (unsigned int i = 0; i < batch->count; i++) {
		const struct message *message = &batch->messages[i];
		uint32_t end = KW_MIN(message->data_size, (uint32_t)PREFETCH_SIZE);

		if (!message->data)
			continue;
		for (uint32_t offset = KW_CACHE_LINE; offset < end; offset += KW_CACHE_LINE)
			__builtin_prefetch(message->data + offset, 0, 2);
	}
}

static void fill_batch(const struct kw_tcp_connection *connection, struct batch *batch)
{
	struct kw_tcp_slot *slot = STAILQ_FIRST(&connection->outbox);

	batch->count = 0;
	batch->iov_count = 0;
	batch->size = 0;
	batch->framing_end = batch->framing;
	while (slot && has_room(batch) && add_message(connection, batch, slot))
		slot = STAILQ_NEXT(slot, link);
	/* With no locked instruction between them, the page walks overlap. */
	for (unsigned int i = 0; i < batch->count; i++) {
		if (batch->messages[i].data)
			__builtin_prefetch(batch->messages[i].data);
	}
	if (batch->count <= SMALL_BATCH)
		prefetch_small_batch(batch);
}

static size_t size_of(const struct message *message)
{
	return (size_t)message->head_size + message->data_size + message->tail_size;
}

static void skip_sent(struct kw_tcp_unsent *unsent, size_t sent)
{
	while (unsent->next < unsent->count && sent >= unsent->iov[unsent->next].iov_len)
		sent -= unsent->iov[unsent->next++].iov_len;
	if (unsent->next < unsent->count) {
		struct iovec *iov = &unsent->iov[unsent->next];

		*iov = (struct iovec){(char *)iov->iov_base + sent, iov->iov_len - sent};
	}
}

static void keep_rest(struct kw_tcp_connection *connection, const struct message *message,
		      size_t sent)
{
	struct kw_tcp_unsent *unsent = &connection->unsent;
	struct iovec *data = &unsent->iov[1];

	memcpy(unsent->framing, message->framing, message->head_size + message->tail_size);
	unsent->iov[0] = (struct iovec){unsent->framing, message->head_size};
	*data = (struct iovec){(void *)message->data, message->data_size};
	unsent->iov[2] = (struct iovec){unsent->framing + message->head_size, message->tail_size};
	unsent->next = 0;
	unsent->count = KW_COUNT_OF(unsent->iov);
	unsent->slot = message->slot->state == KW_SLOT_SOLICITING ? NULL : message->slot;
	skip_sent(unsent, sent);
	if (message->slot->state == KW_SLOT_BORROWING && unsent->next <= 1)
		data->iov_base = memcpy(connection->memory.unsent, data->iov_base, data->iov_len);
}

/* Ends every loan, and returns how many messages are on their way, whole or in part. */
static unsigned int account_for(struct kw_tcp_connection *connection, const struct batch *batch,
				size_t sent)
{
	unsigned int begun = 0;

	for (unsigned int i = 0; i < batch->count; i++) {
		const struct message *message = &batch->messages[i];

		if (kw_unlikely(sent > 0 && sent < size_of(message)))
			keep_rest(connection, message, sent);
		if (message->slot->state == KW_SLOT_BORROWING)
			kw_req_end_loan(&message->slot->req, sent > 0);
		begun += sent > 0;
		sent -= KW_MIN(sent, size_of(message));
	}
	return begun;
}

/* Apart from the loans, because a buffer that is released may start a command. */
static void retire(struct kw_tcp_connection *connection, unsigned int count)
{
	for (; count > 0; count--) {
		struct kw_tcp_slot *slot = STAILQ_FIRST(&connection->outbox);

		STAILQ_REMOVE_HEAD(&connection->outbox, link);
		if (slot->state == KW_SLOT_SOLICITING) {
			slot->state = KW_SLOT_RECEIVING;
			connection->open_transfers++;
		} else if (kw_unlikely(slot == connection->unsent.slot)) {
			slot->state = KW_SLOT_ANSWERING;
		} else {
			kw_tcp_slot_release(connection, slot);
		}
	}
}

/* Each of the next two returns 1 if the socket took everything, 0 if it is full, or -errno. */

static int send_batch(struct kw_tcp_connection *connection)
{
	struct batch batch;

	fill_batch(connection, &batch);
	if (kw_unlikely(batch.count == 0)) {
		struct kw_tcp_slot *slot = STAILQ_FIRST(&connection->outbox);

		STAILQ_REMOVE_HEAD(&connection->outbox, link);
		kw_tcp_slot_transfer(connection, slot);
		return 1;
	}
	ssize_t sent = kw_stream_send(&connection->stream, batch.iov, (int)batch.iov_count);

	retire(connection, account_for(connection, &batch, KW_MAX(sent, 0)));
	return sent < 0 ? (int)sent : (size_t)sent == batch.size && !connection->stream.has_backlog;
}

static int send_unsent(struct kw_tcp_connection *connection)
{
	struct kw_tcp_unsent *unsent = &connection->unsent;
	struct kw_tcp_slot *slot = unsent->slot;

	if (kw_unlikely(connection->stream.has_backlog)) {
		int result = kw_stream_flush(&connection->stream);

		if (connection->stream.has_backlog)
			return result;
	}
	if (kw_likely(unsent->next == unsent->count))
		return 1;
	ssize_t sent = kw_stream_send(&connection->stream, &unsent->iov[unsent->next],
				      (int)(unsent->count - unsent->next));

	if (sent < 0)
		return (int)sent;
	skip_sent(unsent, sent);
	if (unsent->next < unsent->count)
		return 0;
	unsent->slot = NULL;
	if (slot)
		kw_tcp_slot_release(connection, slot);
	return !connection->stream.has_backlog;
}

void kw_tcp_flush(struct kw_task *task)
{
	struct kw_tcp_connection *connection =
		KW_CONTAINER_OF(task, struct kw_tcp_connection, flush);
	int result = send_unsent(connection);

	for (unsigned int i = 0; i < BATCHES_PER_PASS; i++) {
		if (result <= 0 || STAILQ_EMPTY(&connection->outbox))
			break;
		result = send_batch(connection);
	}
	if (kw_unlikely(result < 0))
		kw_tcp_connection_lost(connection, result);
	else if (kw_unlikely(result == 0))
		kw_watch_change(&connection->watch, EPOLLIN | EPOLLOUT);
	else if (!STAILQ_EMPTY(&connection->outbox))
		kw_defer(task, KW_STAGE_SEND);
}

bool kw_tcp_send_now(struct kw_tcp_connection *connection, const void *pdu, size_t length)
{
	const struct iovec iov = {.iov_base = (void *)pdu, .iov_len = length};

	return send_unsent(connection) > 0 &&
	       kw_stream_send(&connection->stream, &iov, 1) == (ssize_t)length &&
	       !connection->stream.has_backlog;
}
