#include "initiator.h"

#include "iscsi/text.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#define MAX_FRAMING (KW_ISCSI_HEADER_SIZE + 255 * 4 + 3 * KW_ISCSI_DIGEST_SIZE)

void initiator_start(struct initiator *initiator, int fd)
{
	memset(initiator, 0, offsetof(struct initiator, output));
	initiator->fd = fd;
	initiator->immediate_data = true;
	initiator->initial_r2t = true;
	initiator->first_burst = 64 * KW_KIB;
	initiator->text_tag = KW_ISCSI_NO_TAG;
	/* Both soon wrap around. */
	initiator->cmd_sn = UINT32_MAX - 2;
	initiator->stat_sn = UINT32_MAX - 4;
}

void initiator_hang_up(struct initiator *initiator)
{
	if (initiator->fd >= 0)
		close(initiator->fd);
	initiator->fd = -1;
}

void initiator_lose_track(struct initiator *initiator)
{
	initiator->is_lost = true;
	for (size_t i = 0; i < DISK_COUNT; i++)
		disks[i].is_patterned = false;
}

static size_t header_digest_size(const struct initiator *initiator)
{
	return initiator->is_logged_in && initiator->header_digest ? KW_ISCSI_DIGEST_SIZE : 0;
}

static size_t data_digest_size(const struct initiator *initiator, size_t length)
{
	return initiator->is_logged_in && initiator->data_digest && length ? KW_ISCSI_DIGEST_SIZE
									   : 0;
}

/* Sending */

static bool has_room(const struct initiator *initiator, size_t length)
{
	return initiator->unsent + MAX_FRAMING + length <= sizeof(initiator->output);
}

void initiator_put_bytes(struct initiator *initiator, const void *bytes, size_t length)
{
	if (length == 0 || !has_room(initiator, length))
		return;
	memcpy(initiator->output + initiator->unsent, bytes, length);
	initiator->unsent += length;
}

/* `size` bytes, which are `length` from `bytes` and then zeros. */
static void put_part(struct initiator *initiator, const void *bytes, size_t length, size_t size,
		     size_t digest_size)
{
	uint8_t *part = initiator->output + initiator->unsent;

	if (length > 0)
		memcpy(part, bytes, length);
	memset(part + length, 0, size - length);

	uint32_t digest = digest_size ? htole32(kw_crc32c(part, size)) : 0;

	memcpy(part + size, &digest, digest_size);
	initiator->unsent += size + digest_size;
}

static void put_pdu(struct initiator *initiator, struct kw_iscsi_header header, const void *data,
		    size_t length)
{
	struct initiator_damage damage = initiator->damage;
	size_t start = initiator->unsent;

	initiator->damage.bits = 0;
	if (damage.bits)
		initiator_lose_track(initiator);
	header.lengths = htobe32(length);
	header.exp_stat_sn = htobe32(initiator->stat_sn);
	if (!damage.is_on_wire)
		((uint8_t *)&header)[damage.offset % sizeof(header)] ^= damage.bits;
	put_part(initiator, &header, sizeof(header),
		 sizeof(header) + kw_iscsi_extra_length(&header), header_digest_size(initiator));
	put_part(initiator, data, length, length + kw_iscsi_padding(length),
		 data_digest_size(initiator, length));
	if (damage.is_on_wire)
		initiator->output[start + damage.offset % (initiator->unsent - start)] ^=
			damage.bits;
}

bool initiator_put_request(struct initiator *initiator, struct kw_iscsi_header *header,
			   const void *data, size_t length)
{
	bool takes_number = !(header->opcode & KW_ISCSI_IMMEDIATE);

	if (!has_room(initiator, length) ||
	    (takes_number && initiator->cmd_sn == initiator->max_cmd_sn + 1))
		return false;
	header->cmd_sn = htobe32(initiator->cmd_sn);
	initiator->cmd_sn += takes_number;
	put_pdu(initiator, *header, data, length);
	return true;
}

static const uint8_t *data_of(const struct initiator_task *task, uint32_t length)
{
	static uint8_t data[INITIATOR_MAX_SEGMENT];

	command_copy_data(&task->command, task->moved, data, length);
	return data;
}

void initiator_put_task(struct initiator *initiator, struct kw_iscsi_header header,
			const struct command *command, uint32_t immediate)
{
	struct initiator_task *task = initiator->tasks;
	bool writes = command->direction == KW_SCSI_DATA_OUT;
	uint32_t unasked = writes ? KW_MIN(command->length, initiator->first_burst) : 0;

	while (task < initiator->tasks + INITIATOR_MAX_TASKS && task->is_open)
		task++;
	if (task == initiator->tasks + INITIATOR_MAX_TASKS)
		return;
	immediate = initiator->immediate_data ? KW_MIN(immediate, unasked) : 0;
	if (initiator->initial_r2t || immediate == unasked)
		header.flags |= KW_ISCSI_FINAL;
	header.task_tag = htobe32(++initiator->last_tag);
	*task = (struct initiator_task){.command = *command};
	task->is_open =
		initiator_put_request(initiator, &header, data_of(task, immediate), immediate);
	task->request = header;
	task->moved = immediate;
	task->unsolicited_end = header.flags & KW_ISCSI_FINAL ? immediate : unasked;
	task->solicited_end = task->unsolicited_end;
}

bool initiator_put_data(struct initiator *initiator, struct initiator_task *task, uint32_t limit)
{
	bool is_solicited = task->moved >= task->unsolicited_end;
	size_t r2t = task->r2ts_served % INITIATOR_MAX_R2TS;
	uint32_t end = is_solicited ? task->r2ts[r2t].end : task->unsolicited_end;
	uint32_t length = KW_MIN(end - task->moved, limit);

	if (!task->is_open || (is_solicited && task->r2ts_served == task->r2ts_received) ||
	    !has_room(initiator, length))
		return false;

	struct kw_iscsi_header header = {
		.opcode = KW_ISCSI_DATA_OUT,
		.flags = task->moved + length == end ? KW_ISCSI_FINAL : 0,
		.task_tag = task->request.task_tag,
		.transfer_tag = is_solicited ? task->r2ts[r2t].transfer_tag : KW_ISCSI_NO_TAG,
		.data_sn = htobe32(task->data_sn++),
		.offset = htobe32(task->moved),
	};

	put_pdu(initiator, header, data_of(task, length), length);
	task->moved += length;
	if (task->moved == end) {
		task->data_sn = 0;
		task->r2ts_served += is_solicited;
	}
	return true;
}

bool initiator_send(struct initiator *initiator, size_t limit)
{
	if (initiator->fd < 0 || initiator->unsent == 0)
		return false;

	ssize_t sent = send(initiator->fd, initiator->output, KW_MIN(initiator->unsent, limit),
			    MSG_NOSIGNAL);

	if (sent <= 0)
		return false;
	initiator->unsent -= sent;
	memmove(initiator->output, initiator->output + sent, initiator->unsent);
	return true;
}

/* Logging in */

static void take_key(struct initiator *initiator, const char *key, const char *value)
{
	uint8_t binary[KW_ISCSI_MAX_BINARY];
	uint32_t number;
	bool is_number = kw_iscsi_text_number(value, &number);
	bool is_yes = strcmp(value, "Yes") == 0 || strcmp(value, "CRC32C") == 0;

	if (strcmp(value, "Reject") == 0)
		return;
	if (strcmp(key, "HeaderDigest") == 0) {
		initiator->header_digest = is_yes;
	} else if (strcmp(key, "DataDigest") == 0) {
		initiator->data_digest = is_yes;
	} else if (strcmp(key, "ImmediateData") == 0) {
		initiator->immediate_data = is_yes;
	} else if (strcmp(key, "InitialR2T") == 0) {
		initiator->initial_r2t = is_yes;
	} else if (is_number &&
		   (strcmp(key, "FirstBurstLength") == 0 || strcmp(key, "MaxBurstLength") == 0)) {
		initiator->first_burst = KW_MIN(initiator->first_burst, number);
	} else if (strcmp(key, "CHAP_I") == 0) {
		initiator->chap_identifier = number;
	} else if (strcmp(key, "CHAP_C") == 0) {
		initiator->challenge_length = kw_iscsi_text_binary(value, binary);
		fuzz_require(initiator->challenge_length <= sizeof(initiator->challenge));
		memcpy(initiator->challenge, binary, initiator->challenge_length);
	}
}

static void take_keys(struct initiator *initiator)
{
	for (char *next = initiator->text; next < initiator->text + initiator->text_length;) {
		char *value = next;

		next += strlen(next) + 1;
		const char *key = strsep(&value, "=");

		fuzz_require(value);
		take_key(initiator, key, value);
	}
	initiator->text_length = 0;
}

static void take_login_response(struct initiator *initiator, const struct kw_iscsi_header *header,
				const uint8_t *data)
{
	uint32_t length = kw_iscsi_data_length(header);
	uint32_t depth = be32toh(header->max_cmd_sn) + 1 - be32toh(header->exp_cmd_sn);

	fuzz_require(!initiator->is_logged_in && length <= KW_ISCSI_DEFAULT_SEGMENT);
	fuzz_require(length <= sizeof(initiator->text) - initiator->text_length);
	memcpy(initiator->text + initiator->text_length, data, length);
	initiator->text_length += length;
	if (header->flags & KW_ISCSI_CONTINUE || header->login_status != 0)
		return;
	fuzz_require(initiator->text_length == 0 || !initiator->text[initiator->text_length - 1]);
	take_keys(initiator);
	if (!(header->flags & KW_ISCSI_TRANSIT) ||
	    (header->flags & 3) != KW_ISCSI_FULL_FEATURE_STAGE)
		return;
	fuzz_require(header->tsih != 0);
	fuzz_require(depth != LOCKED_NODE_DEPTH || initiator->has_proved_secret);
	initiator->is_logged_in = true;
	initiator->is_discovering = depth == 1;
	initiator->tsih = header->tsih;
}

/* Tasks */

static struct initiator_task *find_task(struct initiator *initiator, uint32_t tag)
{
	for (size_t i = 0; i < INITIATOR_MAX_TASKS; i++) {
		if (initiator->tasks[i].is_open && initiator->tasks[i].request.task_tag == tag)
			return &initiator->tasks[i];
	}
	return NULL;
}

static void take_r2t(struct initiator_task *task, const struct kw_iscsi_header *header)
{
	size_t index = task->r2ts_received % INITIATOR_MAX_R2TS;

	fuzz_require(task->command.direction == KW_SCSI_DATA_OUT && header->desired_length != 0);
	fuzz_require(be32toh(header->data_sn) == task->r2ts_received);
	fuzz_require(be32toh(header->offset) == task->solicited_end);
	fuzz_require(task->r2ts_received++ - task->r2ts_served < INITIATOR_MAX_R2TS);
	task->solicited_end += be32toh(header->desired_length);
	fuzz_require(task->solicited_end <= task->command.length);
	task->r2ts[index].transfer_tag = header->transfer_tag;
	task->r2ts[index].end = task->solicited_end;
}

static void take_data_in(struct initiator_task *task, const struct kw_iscsi_header *header,
			 const uint8_t *data)
{
	uint32_t length = kw_iscsi_data_length(header);

	fuzz_require(task->command.direction == KW_SCSI_DATA_IN);
	fuzz_require(be32toh(header->data_sn) == task->data_sn++);
	fuzz_require(be32toh(header->offset) == task->moved);
	fuzz_require(length <= task->command.length - task->moved);
	if (task->command.is_plain)
		disk_require_pattern(&disks[task->request.lun[1]],
				     task->command.offset + task->moved, data, length);
	task->moved += length;
}

static void take_status(struct initiator_task *task, const struct kw_iscsi_header *header)
{
	const struct command *command = &task->command;
	const struct disk *disk = &disks[task->request.lun[1] % DISK_COUNT];
	uint32_t shortfall = header->flags & KW_ISCSI_UNDERFLOW ? be32toh(header->residual) : 0;

	task->is_open = false;
	fuzz_require(kw_iscsi_opcode(&task->request) == KW_ISCSI_COMMAND);
	fuzz_require(shortfall <= command->length);
	if (header->status != KW_SCSI_GOOD)
		return;
	if (command->direction == KW_SCSI_DATA_IN)
		fuzz_require(task->moved == command->length - shortfall);
	else if (command->is_plain && disk->is_patterned && !(header->flags & KW_ISCSI_OVERFLOW))
		fuzz_require(memcmp(disk->bytes + command->offset,
				    command->pattern + command->offset,
				    command->length - shortfall) == 0);
}

static bool aborts(const struct kw_iscsi_header *function, const struct kw_iscsi_header *command)
{
	bool is_on_lun = function->lun[1] == command->lun[1];

	switch (function->flags & KW_ISCSI_FUNCTION_BITS) {
	case KW_ISCSI_ABORT_TASK:
		return is_on_lun && function->referenced_tag == command->task_tag;
	case KW_ISCSI_ABORT_TASK_SET:
	case KW_ISCSI_CLEAR_TASK_SET:
	case KW_ISCSI_LUN_RESET:
		return is_on_lun;
	case KW_ISCSI_WARM_RESET:
		return true;
	default:
		return false;
	}
}

/* Nothing more may come for the commands that the function has ended. */
static void take_function_response(struct initiator *initiator, struct initiator_task *function)
{
	fuzz_require(kw_iscsi_opcode(&function->request) == KW_ISCSI_TMF_REQUEST);
	function->is_open = false;
	for (size_t i = 0; i < INITIATOR_MAX_TASKS; i++) {
		const struct kw_iscsi_header *request = &initiator->tasks[i].request;

		if (kw_iscsi_opcode(request) == KW_ISCSI_COMMAND &&
		    be32toh(request->task_tag) < be32toh(function->request.task_tag) &&
		    aborts(&function->request, request))
			initiator->tasks[i].is_open = false;
	}
}

static void take_task_pdu(struct initiator *initiator, const struct kw_iscsi_header *header,
			  const uint8_t *data)
{
	struct initiator_task *task = find_task(initiator, header->task_tag);

	fuzz_require(task);
	if (header->opcode == KW_ISCSI_R2T)
		take_r2t(task, header);
	else if (header->opcode == KW_ISCSI_TMF_RESPONSE)
		take_function_response(initiator, task);
	else if (header->opcode == KW_ISCSI_DATA_IN)
		take_data_in(task, header, data);
	if (header->opcode == KW_ISCSI_RESPONSE ||
	    (header->opcode == KW_ISCSI_DATA_IN && header->flags & KW_ISCSI_HAS_STATUS))
		take_status(task, header);
}

/* Receiving */

static void check_numbers(struct initiator *initiator, const struct kw_iscsi_header *header)
{
	bool is_ping = header->opcode == KW_ISCSI_NOP_IN && header->task_tag == KW_ISCSI_NO_TAG;
	uint32_t max_cmd_sn = be32toh(header->max_cmd_sn);

	if (initiator->is_logged_in && !initiator->is_discovering)
		fuzz_require((int32_t)(max_cmd_sn - initiator->max_cmd_sn) >= 0);
	initiator->max_cmd_sn = max_cmd_sn;
	if (header->opcode == KW_ISCSI_DATA_IN && !(header->flags & KW_ISCSI_HAS_STATUS))
		return;
	fuzz_require(!initiator->has_numbers || be32toh(header->stat_sn) == initiator->stat_sn);
	initiator->has_numbers = true;
	initiator->stat_sn =
		be32toh(header->stat_sn) + (!is_ping && header->opcode != KW_ISCSI_R2T);
}

static void take_pdu(struct initiator *initiator, const struct kw_iscsi_header *header,
		     const uint8_t *data)
{
	check_numbers(initiator, header);
	fuzz_require(initiator->is_logged_in || header->opcode == KW_ISCSI_LOGIN_RESPONSE);
	switch (header->opcode) {
	case KW_ISCSI_LOGIN_RESPONSE:
		take_login_response(initiator, header, data);
		break;
	case KW_ISCSI_TEXT_RESPONSE:
		initiator->text_tag = header->transfer_tag;
		break;
	case KW_ISCSI_R2T:
	case KW_ISCSI_DATA_IN:
	case KW_ISCSI_RESPONSE:
	case KW_ISCSI_TMF_RESPONSE:
		if (!initiator->is_lost)
			take_task_pdu(initiator, header, data);
		break;
	default:
		fuzz_require(header->opcode == KW_ISCSI_NOP_IN ||
			     header->opcode == KW_ISCSI_REJECT ||
			     header->opcode == KW_ISCSI_LOGOUT_RESPONSE ||
			     header->opcode == KW_ISCSI_ASYNC_MESSAGE);
	}
}

static void check_digest(const uint8_t *bytes, size_t length, size_t digest_size)
{
	uint32_t digest = digest_size ? htole32(kw_crc32c(bytes, length)) : 0;

	fuzz_require(memcmp(bytes + length, &digest, digest_size) == 0);
}

/* The size of the first PDU, or 0 if it is not whole yet. */
static size_t take_first_pdu(struct initiator *initiator, const uint8_t *bytes, size_t available)
{
	struct kw_iscsi_header header;

	if (available < sizeof(header))
		return 0;
	memcpy(&header, bytes, sizeof(header));

	size_t length = kw_round_up(kw_iscsi_data_length(&header), 4);
	size_t data_start = sizeof(header) + header_digest_size(initiator);
	size_t size = data_start + length + data_digest_size(initiator, length);

	fuzz_require(length <= INITIATOR_MAX_SEGMENT && kw_iscsi_extra_length(&header) == 0);
	if (available < size)
		return 0;
	check_digest(bytes, sizeof(header), header_digest_size(initiator));
	check_digest(bytes + data_start, length, data_digest_size(initiator, length));
	take_pdu(initiator, &header, bytes + data_start);
	return size;
}

bool initiator_receive(struct initiator *initiator)
{
	if (initiator->fd < 0 || initiator->is_deaf)
		return false;

	ssize_t received = recv(initiator->fd, initiator->input + initiator->unread,
				sizeof(initiator->input) - initiator->unread, 0);
	size_t taken = 0;

	if (received < 0 && (errno == EAGAIN || errno == EINTR))
		return errno == EINTR;
	if (received <= 0) {
		initiator_hang_up(initiator);
		return true;
	}
	initiator->unread += received;
	for (size_t size = 1; size > 0; taken += size)
		size = take_first_pdu(initiator, initiator->input + taken,
				      initiator->unread - taken);
	initiator->unread -= taken;
	memmove(initiator->input, initiator->input + taken, initiator->unread);
	return true;
}
