/* What the target sends. None of it is trusted. */
#include "nvme/tcp/tcp.h"

#define H2C_DATA_MIN 4096
/* From this size on, a system call for each payload costs less than copying it. */
#define LARGE_DATA (32 * KW_KIB)
/* Enough for a digest, a response and the next data header. */
#define PEEK_SIZE 128

#define TRANSFER_FIELD(name) offsetof(struct kw_pdu_transfer, name)
#define GREETING_FIELD(name) offsetof(struct kw_pdu_initialize, name)
#define RESPONSE_CID (sizeof(struct kw_pdu_header) + offsetof(struct kw_nvme_cpl, cid))

static void refuse(struct kw_host_tcp *tcp, enum kw_pdu_fault_code code, uint32_t information,
		   const char *cause)
{
	const struct kw_host_tcp_stream *stream = &tcp->stream;
	const struct kw_pdu_fault fault = {code, information, cause};
	uint8_t pdu[KW_PDU_TERM_MAX];
	struct iovec iov = {pdu, 0};

	/* A courtesy, and possible only between two PDUs. */
	if (stream->sent_bytes == stream->built_bytes && stream->data_left == 0) {
		iov.iov_len = kw_pdu_build_termination(
			pdu, KW_PDU_H2C_TERM, &fault, stream->reader.header,
			stream->reader.header ? stream->reader.header_size : 0);
		kw_stream_send(&tcp->socket, &iov, 1);
	}
	kw_nvme_queue_fail(&tcp->queue, KW_ENDED_BY_US, "the target broke the protocol: %s", cause);
}

static void take_greeting(struct kw_host_tcp *tcp, const struct kw_pdu_initialize *pdu)
{
	struct kw_host_tcp_stream *stream = &tcp->stream;

	if (pdu->version != 0) {
		refuse(tcp, KW_FAULT_UNSUPPORTED, GREETING_FIELD(version), "unknown PDU version");
	} else if (pdu->alignment > KW_PDU_ALIGNMENT_MAX) {
		refuse(tcp, KW_FAULT_HEADER_FIELD, GREETING_FIELD(alignment), "CPDA is over 31");
	} else if (pdu->limit < H2C_DATA_MIN || pdu->limit % 4 != 0) {
		refuse(tcp, KW_FAULT_HEADER_FIELD, GREETING_FIELD(limit),
		       "MAXH2CDATA is under 4096, or not a multiple of 4");
	} else if (pdu->digests & ~stream->format.digests) {
		refuse(tcp, KW_FAULT_HEADER_FIELD, GREETING_FIELD(digests),
		       "a digest that was not asked for");
	} else if (pdu->digests != stream->format.digests) {
		kw_nvme_queue_fail(&tcp->queue, KW_ENDED_BY_US,
				   "the target declines digests; attach without hdgst and ddgst");
	} else {
		stream->format.alignment = pdu->alignment;
		stream->max_h2c_data = pdu->limit;
		stream->reader.digests = pdu->digests;
		stream->state = KW_HOST_TCP_OPEN;
		kw_nvme_fabrics_connect(&tcp->queue);
	}
}

/* The command that a PDU names. Nothing of it may be unsent, or we would send a freed buffer. */
static struct kw_nvme_slot *find_command(struct kw_host_tcp *tcp, uint16_t cid, uint32_t field)
{
	struct kw_nvme_slot *slot = kw_nvme_find_slot(&tcp->queue, cid);

	if (kw_unlikely(!slot)) {
		refuse(tcp, KW_FAULT_HEADER_FIELD, field, "no command in flight has that ID");
		return NULL;
	}
	if (kw_unlikely(kw_host_tcp_transfer(tcp, slot)->sent_at > tcp->stream.sent_bytes)) {
		refuse(tcp, KW_FAULT_SEQUENCE, 0, "an answer to what is still being sent");
		return NULL;
	}
	return slot;
}

/* Authentication Receive only gives a limit, and SPDK sends no more than the message. */
static bool lacks_data(const struct kw_nvme_slot *slot, uint32_t moved)
{
	return moved != slot->length && (slot->cmd.opcode != nvme_admin_fabrics ||
					 slot->cmd.fctype != nvme_fabrics_type_auth_receive);
}

static void complete(struct kw_host_tcp *tcp, struct kw_nvme_slot *slot, kw_status status,
		     uint64_t result)
{
	const struct kw_host_tcp_transfer *transfer = kw_host_tcp_transfer(tcp, slot);

	if (kw_likely(kw_status_code(status) == NVME_SC_SUCCESS)) {
		if (kw_unlikely(lacks_data(slot, transfer->moved))) {
			refuse(tcp, KW_FAULT_SEQUENCE, 0, "success before all the data was moved");
			return;
		}
		if (kw_unlikely(transfer->corrupt))
			status = NVME_SC_TRAN_TPORT_ERROR;
	}
	kw_nvme_complete(&tcp->queue, slot, status, result);
}

static void take_response(struct kw_host_tcp *tcp, const struct kw_pdu_response *pdu)
{
	struct kw_nvme_slot *slot = find_command(tcp, pdu->cpl.cid, RESPONSE_CID);

	if (kw_likely(slot))
		complete(tcp, slot, pdu->cpl.status_and_phase >> 1, pdu->cpl.result);
}

/* The command that an R2T or data PDU names, if it continues that command's data. */
static struct kw_nvme_slot *find_transfer(struct kw_host_tcp *tcp,
					  const struct kw_pdu_transfer *pdu,
					  enum kw_direction direction)
{
	struct kw_nvme_slot *slot = find_command(tcp, pdu->cid, TRANSFER_FIELD(cid));

	if (kw_unlikely(!slot))
		return NULL;
	uint32_t moved = kw_host_tcp_transfer(tcp, slot)->moved;

	if (kw_unlikely(kw_cmd_direction(&slot->cmd) != direction))
		refuse(tcp, KW_FAULT_SEQUENCE, 0, "data that goes the wrong way for its command");
	else if (kw_unlikely(pdu->offset != moved))
		refuse(tcp, KW_FAULT_DATA_RANGE, 0, "data out of order");
	else if (kw_unlikely(pdu->length == 0 || pdu->length > slot->length - moved))
		refuse(tcp, KW_FAULT_DATA_RANGE, 0, "data outside its command's buffer");
	else
		return slot;
	return NULL;
}

static void take_r2t(struct kw_host_tcp *tcp, const struct kw_pdu_transfer *pdu)
{
	struct kw_nvme_slot *slot = find_transfer(tcp, pdu, KW_TO_CONTROLLER);

	if (kw_unlikely(!slot))
		return;
	struct kw_host_tcp_transfer *transfer = kw_host_tcp_transfer(tcp, slot);

	transfer->tag = pdu->tag;
	transfer->granted += pdu->length;
	kw_host_tcp_get_in_line(tcp, transfer);
}

static void take_data_header(struct kw_host_tcp *tcp, const struct kw_pdu_transfer *pdu)
{
	struct kw_host_tcp_stream *stream = &tcp->stream;
	struct kw_nvme_slot *slot = find_transfer(tcp, pdu, KW_TO_HOST);
	bool succeeds = pdu->header.flags & KW_PDU_SUCCESS;

	if (kw_unlikely(!slot))
		return;
	if (kw_unlikely(pdu->length != stream->reader.data_length)) {
		refuse(tcp, KW_FAULT_HEADER_FIELD, TRANSFER_FIELD(length),
		       "a data length that disagrees with the PDU's");
		return;
	}
	if (kw_unlikely(succeeds && (!(pdu->header.flags & KW_PDU_LAST) ||
				     lacks_data(slot, pdu->offset + pdu->length)))) {
		refuse(tcp, KW_FAULT_HEADER_FIELD, offsetof(struct kw_pdu_header, flags),
		       "success before all the data was moved");
		return;
	}
	kw_host_tcp_transfer(tcp, slot)->moved += pdu->length;
	stream->receiving = slot;
	stream->receiving_ends_command = succeeds;
	stream->expects_large_data = pdu->length >= LARGE_DATA;
	kw_pdu_read_into(&stream->reader, slot->iov, pdu->offset);
}

static void take_data(struct kw_host_tcp *tcp)
{
	struct kw_host_tcp_stream *stream = &tcp->stream;

	if (kw_unlikely(!stream->reader.data_intact))
		kw_host_tcp_transfer(tcp, stream->receiving)->corrupt = true;
	if (stream->receiving_ends_command)
		complete(tcp, stream->receiving, NVME_SC_SUCCESS, 0);
}

static void take_header(struct kw_host_tcp *tcp, const struct kw_pdu_header *header)
{
	bool is_open = tcp->stream.state == KW_HOST_TCP_OPEN;
	const struct kw_pdu_terminate *termination = (const void *)header;

	if (is_open && header->type == KW_PDU_C2H_DATA)
		take_data_header(tcp, (const void *)header);
	else if (header->type == KW_PDU_C2H_TERM)
		kw_nvme_queue_fail(&tcp->queue, KW_ENDED_BY_US,
				   "the target ended the connection with fatal error %u (0x%x)",
				   termination->code, termination->information);
	else if (is_open && header->type == KW_PDU_RESPONSE)
		take_response(tcp, (const void *)header);
	else if (is_open && header->type == KW_PDU_R2T)
		take_r2t(tcp, (const void *)header);
	else if (!is_open && header->type == KW_PDU_IC_RESP)
		take_greeting(tcp, (const void *)header);
	else
		refuse(tcp, KW_FAULT_SEQUENCE, 0, "a PDU out of sequence");
}

/* False if the connection has ended. */
static bool parse(struct kw_host_tcp *tcp, struct kw_pdu_input input)
{
	struct kw_pdu_reader *reader = &tcp->stream.reader;

	while (kw_likely(tcp->stream.state != KW_HOST_TCP_CLOSED)) {
		switch (kw_pdu_read(reader, &input)) {
		case KW_READ_MORE:
			return true;
		case KW_READ_HEADER:
			take_header(tcp, reader->header);
			break;
		case KW_READ_PAYLOAD:
			take_data(tcp);
			break;
		case KW_READ_FAULT:
			refuse(tcp, reader->fault.code, reader->fault.information,
			       reader->fault.cause);
			break;
		}
	}
	return false;
}

/*
 * Small payloads come many at a time into the scratch buffer. Where large ones are expected, each
 * call takes the rest of one straight into its buffer, and little more than the next one's header.
 */
bool kw_host_tcp_receive(struct kw_watch *watch)
{
	struct kw_host_tcp *tcp = KW_CONTAINER_OF(watch, struct kw_host_tcp, watch);
	struct kw_pdu_reader *reader = &tcp->stream.reader;
	uint8_t *scratch = kw_reactor_scratch();

	for (size_t total = 0; total < KW_SCRATCH_SIZE;) {
		struct iovec window = kw_pdu_window(reader);
		bool scattered = window.iov_len < KW_MIN(reader->data_left, LARGE_DATA);
		bool peek = tcp->stream.expects_large_data && !scattered;
		struct iovec iov[] = {window, {scratch, peek ? PEEK_SIZE : KW_SCRATCH_SIZE}};
		int skipped = window.iov_len == 0;
		ssize_t received = kw_stream_receive(&tcp->socket, iov + skipped, 2 - skipped);

		if (received <= 0) {
			if (received < 0)
				kw_host_tcp_broken(tcp, (int)received);
			return total > 0;
		}
		size_t direct = KW_MIN((size_t)received, window.iov_len);
		struct kw_pdu_input input = {scratch, received - direct};

		if (direct > 0)
			kw_pdu_window_filled(reader, direct);
		/* Unless this peek finds another large payload, the large reads are over. */
		if (input.length == PEEK_SIZE && direct == 0)
			tcp->stream.expects_large_data = false;
		if (!parse(tcp, input) || input.length < iov[1].iov_len)
			break;
		total += received;
	}
	if (kw_unlikely(tcp->socket.holds_input))
		kw_defer(&tcp->read_on, KW_STAGE_SUBMIT);
	return true;
}
