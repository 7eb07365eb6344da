/* What hosts send: ICReq, command capsules, and the data that an R2T asked for. */
#include "nvmf/tcp/tcp.h"

#include <string.h>

/* While data is expected, reading little at a time lets it go straight to its buffer. */
#define READ_SIZE_AMID_TRANSFERS (4 * KW_KIB)

#define HEADER_FIELD(type, field) KW_FAULT_HEADER_FIELD, offsetof(struct type, field)

static void terminate(struct kw_tcp_connection *connection, enum kw_pdu_fault_code code,
		      uint32_t information, const char *cause)
{
	const struct kw_pdu_reader *reader = &connection->reader;
	const struct kw_pdu_fault fault = {code, information, cause};
	uint8_t pdu[KW_PDU_TERM_MAX];
	uint32_t length = kw_pdu_build_termination(pdu, KW_PDU_C2H_TERM, &fault, reader->header,
						   reader->header_size);

	kw_tcp_send_now(connection, pdu, length);
	kw_nvmf_queue_fail(&connection->queue, "bad PDU: %s", cause);
}

static void on_initialize(struct kw_tcp_connection *connection)
{
	const struct kw_pdu_initialize *request = (const void *)connection->reader.header;
	const struct kw_pdu_initialize response = {
		.header.type = KW_PDU_IC_RESP,
		.header.header_length = sizeof(response),
		.header.length = sizeof(response),
		.digests = request->digests & (KW_PDU_HEADER_DIGEST | KW_PDU_DATA_DIGEST),
		.limit = connection->queue.transport->options.max_io_size,
	};

	if (request->version != 0) {
		terminate(connection, KW_FAULT_UNSUPPORTED,
			  offsetof(struct kw_pdu_initialize, version),
			  "the format version is not 0");
	} else if (request->alignment > KW_PDU_ALIGNMENT_MAX) {
		terminate(connection, HEADER_FIELD(kw_pdu_initialize, alignment),
			  "the data alignment is above 31");
	} else if (!kw_tcp_send_now(connection, &response, sizeof(response))) {
		kw_nvmf_queue_close(&connection->queue);
	} else {
		connection->initialized = true;
		connection->format = (struct kw_pdu_format){response.digests, request->alignment};
		connection->reader.digests = response.digests;
	}
}

/* Commands */

static kw_status check_sgl(const struct kw_nvme_cmd *cmd, uint32_t capsule_length)
{
	const struct kw_sgl *sgl = &cmd->sgl;

	if (capsule_length == 0 && (sgl->type == KW_SGL_TRANSPORT || sgl->length == 0))
		return NVME_SC_SUCCESS;
	return kw_check_capsule_sgl(cmd, capsule_length);
}

/* All of the slot's data has arrived, and `status` says whether it is of any use. */
static void execute_or_refuse(struct kw_tcp_connection *connection, struct kw_tcp_slot *slot)
{
	if (kw_likely(slot->status == NVME_SC_SUCCESS))
		kw_tcp_slot_execute(connection, slot);
	else
		kw_tcp_answer(connection, slot, slot->status);
}

static void note_data_digest(struct kw_tcp_connection *connection, struct kw_tcp_slot *slot)
{
	char peer[KW_ADDRESS_TEXT_SIZE];

	if (kw_likely(connection->reader.data_intact) || slot->status != NVME_SC_SUCCESS)
		return;
	slot->status = NVME_SC_TRAN_TPORT_ERROR;
	if (slot->req.traits & KW_REQ_FUSED)
		kw_fused_withdraw(&slot->req);
	/* A bad link must not flood the log. */
	if (kw_is_power_of_two(++connection->digest_errors))
		kw_log(KW_LOG_WARNING, "Commands from %s failed for a wrong data digest: %u so far",
		       kw_address_format(&connection->queue.peer, peer), connection->digest_errors);
}

static void take_capsule_data(struct kw_tcp_connection *connection, struct kw_tcp_slot *slot,
			      struct kw_pdu_input *input)
{
	struct kw_pdu_reader *reader = &connection->reader;
	struct kw_req *req = &slot->req;
	const char *in_place =
		req->traits & KW_REQ_INLINE ? kw_pdu_read_in_place(reader, input) : NULL;

	if (in_place) {
		req->data.iov_base = (char *)in_place + req->cmd.sgl.address;
		note_data_digest(connection, slot);
		execute_or_refuse(connection, slot);
		if (kw_unlikely(slot->state == KW_SLOT_EXECUTING)) {
			kw_tcp_slot_take_capsule_buffer(connection, slot, req->data.iov_len);
			req->data.iov_base = memcpy(slot->buffer.iov_base, req->data.iov_base,
						    req->data.iov_len);
		}
		return;
	}
	/* A refusal waits for the data too: hosts do not expect an answer while they still send. */
	slot->state = KW_SLOT_IN_CAPSULE;
	connection->arriving = slot;
	if (slot->status == NVME_SC_SUCCESS) {
		kw_tcp_slot_take_capsule_buffer(connection, slot, reader->data_length);
		req->data.iov_base = (char *)slot->buffer.iov_base + req->cmd.sgl.address;
		kw_pdu_read_into(reader, &slot->buffer, 0);
	}
}

static void await_turn(struct kw_tcp_slot *slot)
{
	slot->state = KW_SLOT_EXECUTING;
	kw_req_await_turn(&slot->req);
}

__attribute__((always_inline)) static inline void begin(struct kw_tcp_connection *connection,
							struct kw_tcp_slot *slot)
{
	struct kw_req *req = &slot->req;

	if (kw_unlikely(slot->status != NVME_SC_SUCCESS || req->data.iov_len == 0))
		execute_or_refuse(connection, slot);
	/* A digest would keep writers from the blocks for longer than a copy does. */
	else if (req->traits & KW_REQ_LENDABLE &&
		 !(connection->format.digests & KW_PDU_DATA_DIGEST))
		kw_tcp_post(connection, slot, KW_SLOT_BORROWING);
	else if (kw_unlikely(req->traits & KW_REQ_LIMITED))
		await_turn(slot);
	else
		kw_tcp_slot_transfer(connection, slot);
}

void kw_tcp_slot_begin(struct kw_tcp_connection *connection, struct kw_tcp_slot *slot)
{
	begin(connection, slot);
}

static void on_command(struct kw_tcp_connection *connection, struct kw_pdu_input *input)
{
	const struct kw_pdu_command *pdu = (const void *)connection->reader.header;
	uint32_t capsule_length = connection->reader.data_length;

	if (kw_unlikely(capsule_length > connection->capsule_limit)) {
		terminate(connection, KW_FAULT_DATA_LIMIT, 0,
			  "the capsule has more data than in_capsule_data_size");
		return;
	}
	struct kw_tcp_slot *slot = kw_tcp_slot_take(connection);

	if (kw_unlikely(!slot)) {
		terminate(connection, KW_FAULT_SEQUENCE, 0, "more commands than the queue holds");
		return;
	}
	struct kw_req *req = &slot->req;

	req->cmd = pdu->cmd;
	req->data = (struct iovec){.iov_len = req->cmd.sgl.length};
	slot->status = kw_req_parse(req, check_sgl(&req->cmd, capsule_length));
	if (capsule_length > 0)
		take_capsule_data(connection, slot, input);
	else
		begin(connection, slot);
}

/* Data for an R2T */

static void on_data(struct kw_tcp_connection *connection)
{
	const struct kw_pdu_transfer *pdu = (const void *)connection->reader.header;
	struct kw_tcp_slot *slot =
		pdu->tag < connection->slots_touched ? &connection->slots[pdu->tag] : NULL;

	if (!slot || slot->state != KW_SLOT_RECEIVING) {
		terminate(connection, HEADER_FIELD(kw_pdu_transfer, tag), "no R2T has that tag");
		return;
	}
	size_t wanted = slot->buffer.iov_len - slot->received;

	if (pdu->cid != slot->req.cmd.cid) {
		terminate(connection, HEADER_FIELD(kw_pdu_transfer, cid),
			  "the R2T was for another command");
	} else if (pdu->length == 0 || pdu->length != connection->reader.data_length) {
		terminate(connection, HEADER_FIELD(kw_pdu_transfer, length),
			  "the data length is 0 or not that of the PDU");
	} else if (pdu->offset != slot->received || pdu->length > wanted) {
		terminate(connection, KW_FAULT_DATA_RANGE, 0,
			  "the data is not the next that the R2T asked for");
	} else if (pdu->header.flags & KW_PDU_LAST && pdu->length != wanted) {
		terminate(connection, HEADER_FIELD(kw_pdu_header, flags),
			  "the data is marked as the last, but is not");
	} else {
		connection->arriving = slot;
		kw_pdu_read_into(&connection->reader, &slot->buffer, slot->received);
	}
}

static void on_payload(struct kw_tcp_connection *connection)
{
	struct kw_tcp_slot *slot = connection->arriving;

	note_data_digest(connection, slot);
	if (slot->state == KW_SLOT_RECEIVING) {
		slot->received += connection->reader.data_length;
		if (slot->received < slot->buffer.iov_len)
			return;
		connection->open_transfers--;
	}
	execute_or_refuse(connection, slot);
}

static void on_header(struct kw_tcp_connection *connection, struct kw_pdu_input *input)
{
	const struct kw_pdu_header *header = connection->reader.header;

	if (kw_likely(header->type == KW_PDU_COMMAND && connection->initialized))
		on_command(connection, input);
	else if (header->type == KW_PDU_H2C_DATA && connection->initialized)
		on_data(connection);
	else if (header->type == KW_PDU_IC_REQ && !connection->initialized)
		on_initialize(connection);
	else if (header->type == KW_PDU_H2C_TERM)
		kw_nvmf_queue_fail(&connection->queue, "the host reports fatal error status %u",
				   ((const struct kw_pdu_terminate *)header)->code);
	else
		terminate(connection, KW_FAULT_SEQUENCE, 0, "ICReq must come first, and only once");
}

static void parse(struct kw_tcp_connection *connection, struct kw_pdu_input *input)
{
	struct kw_pdu_reader *reader = &connection->reader;

	while (!kw_tcp_is_closed(connection)) {
		switch (kw_pdu_read(reader, input)) {
		case KW_READ_MORE:
			return;
		case KW_READ_HEADER:
			on_header(connection, input);
			break;
		case KW_READ_PAYLOAD:
			on_payload(connection);
			break;
		case KW_READ_FAULT:
			terminate(connection, reader->fault.code, reader->fault.information,
				  reader->fault.cause);
			break;
		}
	}
}

/* Adds what it read to `total`. True if that was all it asked for, so that more may wait. */
static bool read_once(struct kw_tcp_connection *connection, size_t *total)
{
	const struct iovec window = kw_pdu_window(&connection->reader);
	const struct iovec iov[] = {
		window,
		{kw_reactor_scratch(),
		 connection->open_transfers > 0 ? READ_SIZE_AMID_TRANSFERS : KW_SCRATCH_SIZE},
	};
	bool has_window = window.iov_len > 0;
	ssize_t received =
		kw_stream_receive(&connection->stream, iov + !has_window, 1 + has_window);

	if (received <= 0) {
		if (received < 0)
			kw_tcp_connection_lost(connection, (int)received);
		return false;
	}
	size_t direct = KW_MIN((size_t)received, window.iov_len);
	struct kw_pdu_input input = {.next = iov[1].iov_base, .length = received - direct};
	bool filled = input.length == iov[1].iov_len;

	kw_pdu_window_filled(&connection->reader, direct);
	parse(connection, &input);
	*total += received;
	return filled && !kw_tcp_is_closed(connection);
}

bool kw_tcp_read(struct kw_watch *watch)
{
	struct kw_tcp_connection *connection =
		KW_CONTAINER_OF(watch, struct kw_tcp_connection, watch);
	size_t total = 0;
	bool filled = true;

	if (kw_unlikely(!connection->memory.watchdog.started))
		kw_peer_start_watchdog(&connection->memory);
	/* The limit keeps one busy host from the others' turn, and from its own answers. */
	while (filled && total < KW_SCRATCH_SIZE)
		filled = read_once(connection, &total);
	if (kw_unlikely(connection->stream.holds_input))
		kw_defer(&connection->read_on, KW_STAGE_SUBMIT);
	return total > 0;
}
