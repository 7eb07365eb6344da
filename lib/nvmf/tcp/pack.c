/* Describing a paused connection to a successor. Nothing changes, since the upgrade may fail. */
#include "nvmf/tcp/format.h"

const char *const kw_tcp_stage_names[KW_TCP_STAGES] = {
	[KW_TCP_PARSED] = "parsed",	  [KW_TCP_IN_CAPSULE] = "in_capsule",
	[KW_TCP_SOLICITED] = "solicited", [KW_TCP_FILLED] = "filled",
	[KW_TCP_ANSWERED] = "answered",
};

const struct kw_field kw_tcp_connection_fields[] = {
	KW_BIT("initialized", struct kw_tcp_connection, initialized),
	KW_NUMBER_UP_TO("digests", struct kw_tcp_connection, format.digests,
			KW_PDU_HEADER_DIGEST | KW_PDU_DATA_DIGEST),
	KW_NUMBER_UP_TO("alignment", struct kw_tcp_connection, format.alignment,
			KW_PDU_ALIGNMENT_MAX),
	KW_NUMBER("digest_errors", struct kw_tcp_connection, digest_errors),
	{0},
};

static enum kw_tcp_stage stage_of(const struct kw_tcp_slot *slot)
{
	const struct kw_req *req = &slot->req;

	switch (slot->state) {
	case KW_SLOT_IN_CAPSULE:
		return KW_TCP_IN_CAPSULE;
	case KW_SLOT_RECEIVING:
		return KW_TCP_SOLICITED;
	case KW_SLOT_ANSWERING:
		return KW_TCP_ANSWERED;
	case KW_SLOT_EXECUTING:
		if (req->data.iov_base && kw_cmd_direction(&req->cmd) != KW_TO_HOST)
			return KW_TCP_FILLED;
		return KW_TCP_PARSED;
	default:
		return KW_TCP_PARSED;
	}
}

/* Returns how much of the payload has arrived, if the reader is in one for this slot. */
static uint32_t pack_payload(struct kw_packing *packing, json_t *packed,
			     const struct kw_tcp_connection *connection,
			     const struct kw_tcp_slot *slot)
{
	const struct kw_pdu_reader *reader = &connection->reader;

	if (reader->state == KW_READING_HEADER || connection->arriving != slot)
		return 0;
	kw_put_number(packing, packed, "pdu_data_length", reader->data_length);
	kw_put_number(packing, packed, "pdu_data_received",
		      reader->data_length - reader->data_left);
	return reader->data_length - reader->data_left;
}

static void pack_unanswered(struct kw_packing *packing, json_t *packed,
			    const struct kw_tcp_connection *connection,
			    const struct kw_tcp_slot *slot)
{
	const struct kw_req *req = &slot->req;
	const struct kw_req_legacy legacy =
		kw_req_bequeath(req, slot->status, slot->state == KW_SLOT_EXECUTING);
	uint32_t received = pack_payload(packing, packed, connection, slot);

	kw_put_fields(packing, packed, kw_req_legacy_fields, &legacy);
	if (slot->state == KW_SLOT_RECEIVING) {
		kw_put_number(packing, packed, "pdu_data_offset", slot->received);
		received += slot->received;
	}
	if (legacy.status != NVME_SC_SUCCESS)
		return;
	if (stage_of(slot) == KW_TCP_FILLED)
		kw_put_bytes(packing, packed, "data", req->data.iov_base, req->data.iov_len);
	else
		kw_put_bytes(packing, packed, "data", slot->buffer.iov_base, received);
	if (req->traits & KW_REQ_FUSED && req->half.partner)
		kw_put(packing, packed, "partner",
		       json_integer(KW_CONTAINER_OF(req->half.partner, struct kw_tcp_slot, req) -
				    connection->slots));
}

static json_t *pack_slot(struct kw_packing *packing, const struct kw_tcp_connection *connection,
			 const struct kw_tcp_slot *slot)
{
	const struct kw_req *req = &slot->req;
	json_t *packed = json_object();

	kw_put_number(packing, packed, "tag", slot - connection->slots);
	kw_put(packing, packed, "stage", json_string(kw_tcp_stage_names[stage_of(slot)]));
	kw_put_bytes(packing, packed, "command", &req->cmd, sizeof(req->cmd));
	if (slot->state != KW_SLOT_ANSWERING) {
		pack_unanswered(packing, packed, connection, slot);
		return packed;
	}
	kw_put_number(packing, packed, "status", slot->status);
	kw_put_number(packing, packed, "result", req->result);
	if (slot->status == NVME_SC_SUCCESS && kw_cmd_direction(&req->cmd) == KW_TO_HOST)
		kw_put_bytes(packing, packed, "data", req->data.iov_base, req->data.iov_len);
	return packed;
}

/* Answers first and in their order, and those that waited for a buffer last and in theirs. */
static json_t *pack_slots(struct kw_packing *packing, const struct kw_tcp_connection *connection)
{
	json_t *list = json_array();
	const struct kw_tcp_slot *slot;

	STAILQ_FOREACH(slot, &connection->outbox, link)
		kw_append(packing, list, pack_slot(packing, connection, slot));
	for (uint32_t i = 0; i < connection->slots_touched; i++) {
		slot = &connection->slots[i];
		if (slot->state == KW_SLOT_IN_CAPSULE || slot->state == KW_SLOT_RECEIVING ||
		    slot->state == KW_SLOT_EXECUTING)
			kw_append(packing, list, pack_slot(packing, connection, slot));
	}
	STAILQ_FOREACH(slot, &connection->held, link)
		kw_append(packing, list, pack_slot(packing, connection, slot));
	return list;
}

/* The rest of a message is only bytes to the successor, which needs no slot for it. */
static json_t *pack_unsent(struct kw_packing *packing, const struct kw_tcp_unsent *unsent)
{
	json_t *pieces = json_array();

	for (unsigned int i = unsent->next; i < unsent->count; i++)
		kw_put_bytes(packing, kw_append(packing, pieces, json_object()), "bytes",
			     unsent->iov[i].iov_base, unsent->iov[i].iov_len);
	return pieces;
}

json_t *kw_tcp_pack(struct kw_nvmf_queue *queue, struct kw_packing *packing)
{
	const struct kw_tcp_connection *connection = kw_tcp_connection_of(queue);
	const struct iovec fragment = kw_pdu_fragment(&connection->reader);
	json_t *packed = json_object();

	kw_put(packing, packed, "socket",
	       kw_parcel_put_descriptor(packing->parcel, connection->stream.fd));
	kw_put_fields(packing, packed, kw_tcp_connection_fields, connection);
	kw_put_bytes(packing, packed, "fragment", fragment.iov_base, fragment.iov_len);
	kw_put(packing, packed, "unsent", pack_unsent(packing, &connection->unsent));
	kw_put(packing, packed, "commands", pack_slots(packing, connection));
	return packed;
}
