/*
 * Making a connection from a predecessor's description. Each command keeps its slot, since that is
 * its transfer tag. Its data goes to memory of the connection's own, as the pool may have too
 * little.
 */
#include "nvmf/tcp/format.h"

#include <stdlib.h>
#include <string.h>

#define NO_PARTNER UINT32_MAX

struct command {
	uint32_t tag;
	uint32_t partner;
	enum kw_tcp_stage stage;
	struct kw_req_legacy legacy;
	uint64_t result;
	/* Of the payload that was arriving for it, if any; the offset also between payloads. */
	uint32_t pdu_offset;
	uint32_t pdu_length;
	uint32_t pdu_received;
	struct iovec data; /* In the parcel. */
};

struct kw_tcp_legacy {
	size_t count;
	struct command commands[];
};

static const struct kw_field command_fields[] = {
	KW_NUMBER("tag", struct command, tag),
	KW_NUMBER("partner", struct command, partner),
	KW_NUMBER("result", struct command, result),
	KW_NUMBER("pdu_data_offset", struct command, pdu_offset),
	KW_NUMBER("pdu_data_length", struct command, pdu_length),
	KW_NUMBER("pdu_data_received", struct command, pdu_received),
	{0},
};

/* Reading and checking */

static int read_command(const struct kw_unpacking *unpacking, const json_t *packed,
			struct command *command)
{
	const char *stage = kw_get_text(packed, "stage");

	if (kw_get_fields(unpacking, packed, command_fields, command) < 0 ||
	    kw_get_fields(unpacking, packed, kw_req_legacy_fields, &command->legacy) < 0 ||
	    kw_get_bytes(unpacking, packed, "data", UINT32_MAX, &command->data) < 0)
		return -1;
	if (!json_object_get(packed, "partner"))
		command->partner = NO_PARTNER;
	while (command->stage < KW_TCP_STAGES &&
	       strcmp(stage, kw_tcp_stage_names[command->stage]) != 0)
		command->stage++;
	return command->stage < KW_TCP_STAGES ? 0 : kw_bad_field(unpacking, "stage");
}

static bool has_failed(const struct command *command)
{
	return command->legacy.status != NVME_SC_SUCCESS;
}

static size_t buffer_size_for(const struct command *command, const struct kw_nvme_cmd *cmd)
{
	if (command->stage == KW_TCP_SOLICITED)
		return cmd->sgl.length;
	if (has_failed(command))
		return 0;
	return command->stage == KW_TCP_IN_CAPSULE ? command->pdu_length : command->data.iov_len;
}

static bool do_lengths_agree(const struct kw_tcp_connection *connection,
			     const struct command *command, const struct kw_nvme_cmd *cmd)
{
	uint32_t length = cmd->sgl.length;
	bool is_to_host = kw_cmd_direction(cmd) == KW_TO_HOST;
	bool fits = length <= connection->queue.transport->options.max_io_size;
	size_t data_length = command->data.iov_len;

	if (command->pdu_received > command->pdu_length || (has_failed(command) && data_length > 0))
		return false;
	if (command->stage == KW_TCP_IN_CAPSULE)
		return command->pdu_length > 0 &&
		       command->pdu_length <= connection->capsule_limit &&
		       command->pdu_offset == 0 &&
		       (has_failed(command) ||
			(data_length == command->pdu_received &&
			 kw_check_capsule_sgl(cmd, command->pdu_length) == NVME_SC_SUCCESS));
	if (command->stage == KW_TCP_SOLICITED)
		return fits && !is_to_host && command->pdu_offset < length &&
		       command->pdu_length <= length - command->pdu_offset &&
		       (has_failed(command) ||
			data_length == command->pdu_offset + command->pdu_received);
	if (command->pdu_length > 0)
		return false;
	if (has_failed(command) || command->stage == KW_TCP_PARSED)
		return data_length == 0;
	if (command->stage == KW_TCP_FILLED)
		return fits && !is_to_host && data_length == length;
	return is_to_host ? fits && data_length == length : data_length == 0;
}

static int take_slot(const struct kw_unpacking *unpacking, const json_t *packed,
		     struct kw_tcp_connection *connection, const struct command *command)
{
	if (command->tag >= kw_tcp_slot_limit(connection) ||
	    connection->slots[command->tag].state != KW_SLOT_FREE)
		return kw_bad_field(unpacking, "tag");
	struct kw_tcp_slot *slot = &connection->slots[command->tag];
	struct kw_req *req = &slot->req;

	if (kw_copy_bytes(unpacking, packed, "command", &req->cmd, sizeof(req->cmd)) < 0)
		return -1;
	if (!do_lengths_agree(connection, command, &req->cmd))
		return kw_bad_field(unpacking, "data");
	slot->state = KW_SLOT_NEEDS_BUFFER;
	slot->buffer.iov_len = buffer_size_for(command, &req->cmd);
	req->data.iov_len = req->cmd.sgl.length;
	connection->inherited.iov_len += kw_round_up(slot->buffer.iov_len, KW_PAGE_SIZE);
	connection->slots_touched = KW_MAX(connection->slots_touched, command->tag + 1);
	connection->slots_in_use++;
	return 0;
}

static int take_slots(const struct kw_unpacking *unpacking, const json_t *list,
		      struct kw_tcp_connection *connection)
{
	size_t count = json_array_size(list);

	if (count > kw_tcp_slot_limit(connection))
		return kw_bad_field(unpacking, "commands");
	connection->legacy =
		calloc(1, sizeof(struct kw_tcp_legacy) + count * sizeof(struct command));
	if (!connection->legacy)
		return kw_no_memory_to_unpack(unpacking);
	connection->legacy->count = count;
	for (size_t i = 0; i < count; i++) {
		struct command *command = &connection->legacy->commands[i];
		const json_t *packed = json_array_get(list, i);

		if (read_command(unpacking, packed, command) < 0 ||
		    take_slot(unpacking, packed, connection, command) < 0)
			return -1;
	}
	for (uint32_t i = 0; i < connection->slots_touched; i++) {
		struct kw_tcp_slot *slot = &connection->slots[i];

		kw_req_init(&slot->req, &connection->queue);
		if (slot->state == KW_SLOT_FREE)
			STAILQ_INSERT_TAIL(&connection->free_slots, slot, link);
	}
	return 0;
}

/* Leaves the pieces in the parcel. */
static int read_unsent(const struct kw_unpacking *unpacking, const json_t *pieces,
		       struct kw_tcp_connection *connection)
{
	size_t most = connection->queue.transport->options.max_io_size + KW_TCP_FRAMING_MAX;
	struct kw_tcp_unsent *unsent = &connection->unsent;

	if (json_array_size(pieces) > KW_COUNT_OF(unsent->iov))
		return kw_bad_field(unpacking, "unsent");
	for (; unsent->count < json_array_size(pieces); unsent->count++) {
		struct iovec *piece = &unsent->iov[unsent->count];

		if (kw_get_bytes(unpacking, json_array_get(pieces, unsent->count), "bytes", most,
				 piece) < 0)
			return -1;
		connection->inherited.iov_len += kw_round_up(piece->iov_len, KW_PAGE_SIZE);
	}
	return 0;
}

/* Data */

static void *move_in(uint8_t **next, const struct iovec *data, size_t room)
{
	void *place = *next;

	if (room == 0)
		return NULL;
	*next += kw_round_up(room, KW_PAGE_SIZE);
	return memcpy(place, data->iov_base, data->iov_len);
}

static int move_data(const struct kw_unpacking *unpacking, struct kw_tcp_connection *connection)
{
	struct kw_tcp_unsent *unsent = &connection->unsent;

	if (connection->inherited.iov_len == 0) {
		unsent->count = 0;
		return 0;
	}
	uint8_t *next = kw_sparse_alloc(connection->inherited.iov_len);

	if (!next)
		return kw_no_memory_to_unpack(unpacking);
	connection->inherited.iov_base = next;
	for (unsigned int i = 0; i < unsent->count; i++)
		unsent->iov[i].iov_base = move_in(&next, &unsent->iov[i], unsent->iov[i].iov_len);
	for (size_t i = 0; i < connection->legacy->count; i++) {
		const struct command *command = &connection->legacy->commands[i];
		struct kw_tcp_slot *slot = &connection->slots[command->tag];

		slot->buffer.iov_base = move_in(&next, &command->data, slot->buffer.iov_len);
		if (!slot->buffer.iov_base)
			continue;
		slot->source = KW_BUFFER_INHERITED;
		slot->req.data.iov_base = slot->buffer.iov_base;
		if (command->stage == KW_TCP_IN_CAPSULE)
			slot->req.data.iov_base =
				(char *)slot->buffer.iov_base + slot->req.cmd.sgl.address;
	}
	return 0;
}

static int resume_reading(const struct kw_unpacking *unpacking, const json_t *packed,
			  struct kw_tcp_connection *connection)
{
	struct kw_pdu_reader *reader = &connection->reader;
	struct iovec fragment;

	reader->digests = connection->format.digests;
	for (size_t i = 0; i < connection->legacy->count; i++) {
		const struct command *command = &connection->legacy->commands[i];
		struct kw_tcp_slot *slot = &connection->slots[command->tag];

		if (command->pdu_length == 0)
			continue;
		if (connection->arriving)
			return kw_bad_field(unpacking, "pdu_data_length");
		connection->arriving = slot;
		kw_pdu_resume_payload(reader, command->pdu_length, command->pdu_received,
				      has_failed(command) ? NULL : &slot->buffer,
				      command->pdu_offset);
	}
	if (kw_get_bytes(unpacking, packed, "fragment", KW_PDU_HEADER_MAX, &fragment) < 0 ||
	    !kw_pdu_resume_fragment(reader, fragment.iov_base, fragment.iov_len))
		return kw_bad_field(unpacking, "fragment");
	return 0;
}

struct kw_nvmf_queue *kw_tcp_unpack(struct kw_nvmf_transport *transport, const json_t *packed,
				    const struct kw_unpacking *unpacking)
{
	int fd = kw_parcel_take_descriptor(unpacking->parcel, json_object_get(packed, "socket"));

	if (fd < 0) {
		kw_bad_field(unpacking, "socket");
		return NULL;
	}
	struct kw_tcp_connection *connection = kw_tcp_connection_create(transport, fd);

	if (!connection) {
		kw_no_memory_to_unpack(unpacking);
		return NULL;
	}
	kw_queue_inherit(&connection->queue);
	/* After a failure the process exits. */
	if (kw_get_fields(unpacking, packed, kw_tcp_connection_fields, connection) < 0 ||
	    take_slots(unpacking, json_object_get(packed, "commands"), connection) < 0 ||
	    read_unsent(unpacking, json_object_get(packed, "unsent"), connection) < 0 ||
	    move_data(unpacking, connection) < 0 ||
	    resume_reading(unpacking, packed, connection) < 0)
		return NULL;
	return &connection->queue;
}

/* On the reactor */

static void parse_again(struct kw_tcp_slot *slot, const struct command *command)
{
	if (command->stage == KW_TCP_ANSWERED) {
		slot->state = KW_SLOT_ANSWERING;
		slot->status = command->legacy.status;
		slot->req.result = command->result;
	} else {
		slot->status = kw_req_inherit(&slot->req, &command->legacy);
	}
}

static bool may_run(const struct kw_tcp_slot *slot)
{
	return slot->state == KW_SLOT_NEEDS_BUFFER && slot->status == NVME_SC_SUCCESS;
}

static void pair_again(struct kw_tcp_connection *connection, const struct command *command)
{
	struct kw_tcp_slot *slot = &connection->slots[command->tag];
	bool has_partner = command->partner < connection->slots_touched &&
			   may_run(&connection->slots[command->partner]);

	if (may_run(slot) && slot->req.traits & KW_REQ_FUSED)
		slot->status = kw_req_inherit_partner(
			&slot->req, has_partner ? &connection->slots[command->partner].req : NULL);
}

static void carry_on(struct kw_tcp_connection *connection, const struct command *command)
{
	struct kw_tcp_slot *slot = &connection->slots[command->tag];

	if (command->stage == KW_TCP_IN_CAPSULE) {
		slot->state = KW_SLOT_IN_CAPSULE;
	} else if (command->stage == KW_TCP_SOLICITED) {
		slot->state = KW_SLOT_RECEIVING;
		slot->received = command->pdu_offset;
		connection->open_transfers++;
	} else if (!may_run(slot)) {
		kw_tcp_answer(connection, slot, slot->status);
	} else if (command->stage == KW_TCP_FILLED) {
		kw_tcp_slot_execute(connection, slot);
	} else {
		kw_tcp_slot_begin(connection, slot);
	}
}

void kw_tcp_adopt_commands(struct kw_tcp_connection *connection)
{
	struct kw_tcp_legacy *legacy = connection->legacy;

	for (size_t i = 0; i < legacy->count; i++)
		parse_again(&connection->slots[legacy->commands[i].tag], &legacy->commands[i]);
	for (size_t i = 0; i < legacy->count; i++)
		pair_again(connection, &legacy->commands[i]);
	for (size_t i = 0; i < legacy->count; i++)
		carry_on(connection, &legacy->commands[i]);
	connection->legacy = NULL;
	free(legacy);
}
