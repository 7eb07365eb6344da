/* Turns the commands and R2Ts of one pass into PDUs, and those into one system call. */
#include "nvme/tcp/tcp.h"

#include <string.h>
#include <sys/epoll.h>

/* So that one large batch does not keep the reactor from its other work. */
#define BATCH_BYTES KW_MIB

static inline void append(struct kw_host_tcp *tcp, void *bytes, size_t length)
{
	struct kw_host_tcp_batch *batch = &tcp->batch;

	batch->count = kw_iov_append(batch->iov, batch->count, bytes, length);
	tcp->stream.built_bytes += length;
}

static void *next_header(struct kw_host_tcp *tcp)
{
	return tcp->batch.headers + tcp->batch.headers_used;
}

static inline void append_header(struct kw_host_tcp *tcp, uint32_t length)
{
	append(tcp, next_header(tcp), length);
	tcp->batch.headers_used += length;
}

/* Leaves an entry free for the digest. */
static bool has_entries(const struct kw_host_tcp *tcp)
{
	return tcp->batch.count + 2 <= KW_COUNT_OF(tcp->batch.iov);
}

static void append_data(struct kw_host_tcp *tcp)
{
	struct kw_host_tcp_stream *stream = &tcp->stream;
	bool digested = stream->format.digests & KW_PDU_DATA_DIGEST;

	while (stream->data_left > 0) {
		if (!has_entries(tcp))
			return;
		struct iovec piece = kw_iov_take(&stream->data, stream->data_left);

		if (digested)
			stream->data_crc =
				kw_crc32c_update(stream->data_crc, piece.iov_base, piece.iov_len);
		append(tcp, piece.iov_base, piece.iov_len);
		stream->data_left -= piece.iov_len;
	}
	if (digested) {
		uint32_t digest = ~stream->data_crc;

		memcpy(next_header(tcp), &digest, sizeof(digest));
		append_header(tcp, sizeof(digest));
	}
}

/* Adds the next PDU of the command that is first in line. */
static void append_pdu(struct kw_host_tcp *tcp, struct kw_host_tcp_transfer *transfer)
{
	struct kw_host_tcp_stream *stream = &tcp->stream;
	const struct kw_nvme_slot *slot = &tcp->queue.slots[transfer - tcp->transfers];
	const struct kw_pdu_header *header = next_header(tcp);
	uint32_t length = transfer->granted - transfer->moved;
	enum kw_pdu_type type = KW_PDU_COMMAND;
	uint8_t flags = 0;

	if (kw_likely(!transfer->capsule_built)) {
		((struct kw_pdu_command *)next_header(tcp))->cmd = slot->cmd;
		transfer->capsule_built = true;
	} else {
		type = KW_PDU_H2C_DATA;
		flags = length <= stream->max_h2c_data ? KW_PDU_LAST : 0;
		length = KW_MIN(length, stream->max_h2c_data);
		*(struct kw_pdu_transfer *)next_header(tcp) = (struct kw_pdu_transfer){
			.cid = slot->cmd.cid,
			.tag = transfer->tag,
			.offset = transfer->moved,
			.length = length,
		};
	}
	uint32_t size = kw_pdu_seal(next_header(tcp), stream->format, type, flags, length);

	if (transfer->moved + length == transfer->granted) {
		STAILQ_REMOVE_HEAD(&tcp->line, link);
		transfer->sent_at = stream->built_bytes + header->length;
	}
	append_header(tcp, size);
	if (length == 0)
		return;
	stream->data = (struct kw_iov_cursor){.iov = slot->iov, .offset = transfer->moved};
	stream->data_left = length;
	stream->data_crc = KW_CRC32C_SEED;
	transfer->moved += length;
	append_data(tcp);
}

static bool has_room_for_pdu(const struct kw_host_tcp *tcp)
{
	return tcp->stream.data_left == 0 && has_entries(tcp) &&
	       tcp->stream.built_bytes - tcp->stream.sent_bytes < BATCH_BYTES &&
	       tcp->batch.headers_used + KW_PDU_HEADER_MAX + KW_PDU_DIGEST_SIZE <=
		       sizeof(tcp->batch.headers);
}

static void fill_batch(struct kw_host_tcp *tcp)
{
	if (tcp->stream.data_left > 0)
		append_data(tcp);
	while (!STAILQ_EMPTY(&tcp->line) && has_room_for_pdu(tcp))
		append_pdu(tcp, STAILQ_FIRST(&tcp->line));
}

static void consume(struct kw_host_tcp *tcp, size_t sent)
{
	struct kw_host_tcp_batch *batch = &tcp->batch;

	tcp->stream.sent_bytes += sent;
	if (kw_likely(tcp->stream.sent_bytes == tcp->stream.built_bytes)) {
		batch->first = 0;
		batch->count = 0;
		batch->headers_used = 0;
		return;
	}
	while (sent >= batch->iov[batch->first].iov_len)
		sent -= batch->iov[batch->first++].iov_len;
	batch->iov[batch->first].iov_base = (char *)batch->iov[batch->first].iov_base + sent;
	batch->iov[batch->first].iov_len -= sent;
}

void kw_host_tcp_send(struct kw_task *task)
{
	struct kw_host_tcp *tcp = KW_CONTAINER_OF(task, struct kw_host_tcp, send);
	struct kw_host_tcp_batch *batch = &tcp->batch;

	fill_batch(tcp);
	if (kw_likely(batch->count > 0 || tcp->socket.has_backlog)) {
		ssize_t sent = kw_stream_send(&tcp->socket, batch->iov + batch->first,
					      (int)(batch->count - batch->first));

		if (kw_unlikely(sent < 0)) {
			kw_host_tcp_broken(tcp, (int)sent);
			return;
		}
		consume(tcp, sent);
	}
	bool has_more = batch->count > 0 || tcp->stream.data_left > 0 ||
			!STAILQ_EMPTY(&tcp->line) || tcp->socket.has_backlog;
	uint32_t events = has_more ? EPOLLIN | EPOLLOUT : EPOLLIN;

	if (kw_unlikely(events != tcp->watch.events))
		kw_watch_change(&tcp->watch, events);
}

void kw_host_tcp_get_in_line(struct kw_host_tcp *tcp, struct kw_host_tcp_transfer *transfer)
{
	/* Otherwise a send is due already, or waits for the socket. */
	if (STAILQ_EMPTY(&tcp->line))
		kw_defer(&tcp->send, KW_STAGE_SEND);
	transfer->sent_at = UINT64_MAX;
	STAILQ_INSERT_TAIL(&tcp->line, transfer, link);
}

void kw_host_tcp_submit(struct kw_nvme_queue *queue, struct kw_nvme_slot *slot)
{
	struct kw_host_tcp *tcp = kw_host_tcp_of(queue);
	struct kw_host_tcp_transfer *transfer = kw_host_tcp_transfer(tcp, slot);
	uint32_t room = queue->is_admin || slot->cmd.opcode == nvme_admin_fabrics
				? KW_ADMIN_CAPSULE_DATA
				: queue->session.capsule_data;
	bool in_capsule = kw_cmd_direction(&slot->cmd) == KW_TO_CONTROLLER && slot->length > 0 &&
			  slot->length <= room;

	slot->cmd.flags |= KW_CMD_USES_SGL;
	slot->cmd.sgl = (struct kw_sgl){
		.length = slot->length,
		.type = in_capsule ? KW_SGL_IN_CAPSULE : KW_SGL_TRANSPORT,
	};
	*transfer = (struct kw_host_tcp_transfer){.granted = in_capsule ? slot->length : 0};
	kw_host_tcp_get_in_line(tcp, transfer);
}

void kw_host_tcp_greet(struct kw_host_tcp *tcp)
{
	const struct kw_nvme_options *options = tcp->queue.options;
	struct kw_pdu_initialize *request = next_header(tcp);

	tcp->stream.format.digests = (options->header_digest ? KW_PDU_HEADER_DIGEST : 0) |
				     (options->data_digest ? KW_PDU_DATA_DIGEST : 0);
	/* The zeros ask for unpadded data, and for one R2T at a time for each command. */
	*request = (struct kw_pdu_initialize){
		.header = {KW_PDU_IC_REQ, 0, sizeof(*request), 0, sizeof(*request)},
		.digests = tcp->stream.format.digests,
	};
	append_header(tcp, sizeof(*request));
	tcp->stream.state = KW_HOST_TCP_GREETING;
	kw_defer(&tcp->send, KW_STAGE_SEND);
}
