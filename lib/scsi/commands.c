/* The table of commands, which both dispatches them and answers for what is supported. */
#include "scsi/internal.h"

#define ANY_ACTION (-1)
#define TIMEOUTS_SIZE 12

static kw_scsi_step report_commands;

/* Another process that serves the same blocks would know nothing of a reservation. */
static bool can_reserve(const struct kw_scsi_path *path)
{
	return !path->info->is_shared;
}

static bool can_unmap(const struct kw_scsi_path *path)
{
	return path->info->can_unmap;
}

static bool can_compare_and_write(const struct kw_scsi_path *path)
{
	return kw_scsi_max_compare_write_blocks(path) > 0;
}

#define USED_2 0xff, 0xff
#define USED_4 USED_2, USED_2
#define BLOCKS_6(opcode) {opcode, 0x1f, USED_2, 0xff}
#define BLOCKS_10(opcode, bits) {opcode, bits, USED_4, 0, USED_2}
#define BLOCKS_12(opcode, bits) {opcode, bits, USED_4, USED_4}
#define BLOCKS_16(opcode, bits) {opcode, bits, USED_4, USED_4, USED_4}
#define REPLY(offset, size) .data = {KW_SCSI_DATA_IN, offset, size}
#define LIST(offset, size) .data = {KW_SCSI_DATA_OUT, offset, size}

#define READ kw_scsi_parse_transfer, kw_scsi_transfer, KW_COMMAND_IS_TRANSFER
#define WRITE kw_scsi_parse_transfer, kw_scsi_transfer, KW_COMMAND_IS_TRANSFER | KW_COMMAND_WRITES
#define VERIFY kw_scsi_parse_verify, kw_scsi_verify
#define WRITE_SAME kw_scsi_parse_write_same, kw_scsi_write_same, KW_COMMAND_WRITES
#define MODE_SELECT \
	kw_scsi_parse_mode_select, kw_scsi_mode_select, KW_COMMAND_CHANGES, .refused_bits = 0x01
#define WRITE_AND_VERIFY                                    \
	kw_scsi_parse_transfer, kw_scsi_write_and_verify,   \
		KW_COMMAND_IS_TRANSFER | KW_COMMAND_WRITES, \
		.refused_bits = KW_SCSI_PROTECT_BITS | 0x04
#define FLUSH kw_scsi_parse_range, kw_scsi_flush, .flags = KW_COMMAND_CHANGES
/* GOOD, unlike CONDITION MET, does not say that the blocks are in a cache. */
#define PRE_FETCH kw_scsi_parse_range, .execute = kw_scsi_end
/* Neither for a third party, nor of an extent. */
#define RESERVE_OR_RELEASE \
	.execute = kw_scsi_reserve, KW_COMMAND_RESERVES, 0x1f, .is_offered = can_reserve
#define RESERVE_IN(action)                                                          \
	{0x5e, action, [7] = USED_2}, kw_scsi_parse_reserve_in, kw_scsi_reserve_in, \
		KW_COMMAND_HAS_ACTION | KW_COMMAND_RESERVES, REPLY(7, 2), can_reserve
#define RESERVE_OUT(action, type_bits)                                                           \
	{0x5f, action, type_bits, [5] = USED_4}, kw_scsi_parse_reserve_out, kw_scsi_reserve_out, \
		KW_COMMAND_HAS_ACTION | KW_COMMAND_RESERVES, LIST(5, 4), can_reserve

/* In order of operation code and service action. */
static const struct kw_scsi_command commands[] = {
	{{0x00}, .execute = kw_scsi_end, KW_COMMAND_ASKS_STATUS},
	{{0x03, 0x01, 0, 0, 0xff},
	 .execute = kw_scsi_request_sense,
	 KW_COMMAND_ALWAYS_RUNS,
	 REPLY(4, 1)},
	{BLOCKS_6(0x08), READ, .refused_bits = 0},
	{BLOCKS_6(0x0a), WRITE, .refused_bits = 0},
	{{0x12, 0x01, 0xff, USED_2},
	 .execute = kw_scsi_inquiry,
	 KW_COMMAND_ALWAYS_RUNS,
	 .refused_bits = 0x02,
	 REPLY(3, 2)},
	{{0x15, 0x10, 0, 0, 0xff}, MODE_SELECT, LIST(4, 1)},
	{{0x16}, RESERVE_OR_RELEASE},
	{{0x17}, RESERVE_OR_RELEASE},
	{{0x1a, 0x08, USED_2, 0xff}, .execute = kw_scsi_mode_sense, REPLY(4, 1)},
	{{0x1b, 0x01, 0, 0, 0x05}, .execute = kw_scsi_start_stop, KW_COMMAND_ASKS_STATUS},
	{{0x25}, .execute = kw_scsi_read_capacity_10, KW_COMMAND_ASKS_STATUS, REPLY(0, 0)},
	{BLOCKS_10(0x28, 0x18), READ, .refused_bits = KW_SCSI_PROTECT_BITS},
	{BLOCKS_10(0x2a, 0x18), WRITE, .refused_bits = KW_SCSI_PROTECT_BITS},
	{BLOCKS_10(0x2e, 0x12), WRITE_AND_VERIFY},
	{BLOCKS_10(0x2f, 0x16), VERIFY, .refused_bits = KW_SCSI_PROTECT_BITS},
	{BLOCKS_10(0x34, 0x02), PRE_FETCH},
	{BLOCKS_10(0x35, 0x02), FLUSH},
	{{0x37, 0, 0x1f, [7] = USED_2}, .execute = kw_scsi_read_defects, REPLY(7, 2)},
	{BLOCKS_10(0x41, 0x08), WRITE_SAME, .refused_bits = 0xf7},
	{{0x42, [7] = USED_2},
	 .execute = kw_scsi_unmap,
	 KW_COMMAND_WRITES,
	 .refused_bits = 0x01,
	 LIST(7, 2),
	 can_unmap},
	{{0x55, 0x10, [7] = USED_2}, MODE_SELECT, LIST(7, 2)},
	{{0x56}, RESERVE_OR_RELEASE},
	{{0x57}, RESERVE_OR_RELEASE},
	{{0x5a, 0x18, USED_2, [7] = USED_2}, .execute = kw_scsi_mode_sense, REPLY(7, 2)},
	{RESERVE_IN(0)},
	{RESERVE_IN(1)},
	{RESERVE_IN(2)},
	{RESERVE_IN(3)},
	{RESERVE_OUT(0, 0)},
	{RESERVE_OUT(1, 0xff)},
	{RESERVE_OUT(2, 0xff)},
	{RESERVE_OUT(3, 0)},
	{RESERVE_OUT(4, 0xff)},
	{RESERVE_OUT(5, 0xff)},
	{RESERVE_OUT(6, 0)},
	{BLOCKS_16(0x88, 0x18), READ, .refused_bits = KW_SCSI_PROTECT_BITS},
	{{0x89, 0x18, USED_4, USED_4, [13] = 0xff},
	 kw_scsi_parse_compare_and_write,
	 kw_scsi_compare_and_write,
	 KW_COMMAND_WRITES,
	 KW_SCSI_PROTECT_BITS,
	 .is_offered = can_compare_and_write},
	{BLOCKS_16(0x8a, 0x18), WRITE, .refused_bits = KW_SCSI_PROTECT_BITS},
	{BLOCKS_16(0x8b, 0x18), kw_scsi_parse_transfer, kw_scsi_or_write, KW_COMMAND_WRITES,
	 KW_SCSI_PROTECT_BITS, .is_offered = can_compare_and_write},
	{BLOCKS_16(0x8e, 0x12), WRITE_AND_VERIFY},
	{BLOCKS_16(0x8f, 0x16), VERIFY, .refused_bits = KW_SCSI_PROTECT_BITS},
	{BLOCKS_16(0x90, 0x02), PRE_FETCH},
	{BLOCKS_16(0x91, 0x02), FLUSH},
	{BLOCKS_16(0x93, 0x09), WRITE_SAME, .refused_bits = 0xf6},
	{{0x9e, 0x10, [10] = USED_4},
	 .execute = kw_scsi_read_capacity_16,
	 KW_COMMAND_HAS_ACTION | KW_COMMAND_ASKS_STATUS,
	 REPLY(10, 4)},
	{BLOCKS_16(0x9e, 0x12), .execute = kw_scsi_get_lba_status, KW_COMMAND_HAS_ACTION,
	 REPLY(10, 4)},
	{{0xa0, 0, 0xff, [6] = USED_4},
	 .execute = kw_scsi_report_luns,
	 KW_COMMAND_ALWAYS_RUNS,
	 REPLY(6, 4)},
	{{0xa3, 0x0c, 0x87, 0xff, USED_2, USED_4},
	 .execute = report_commands,
	 KW_COMMAND_HAS_ACTION,
	 REPLY(6, 4)},
	{{0xa3, 0x0d, 0x80, [6] = USED_4},
	 .execute = kw_scsi_report_functions,
	 KW_COMMAND_HAS_ACTION,
	 REPLY(6, 4)},
	{BLOCKS_12(0xa8, 0x18), READ, .refused_bits = KW_SCSI_PROTECT_BITS},
	{BLOCKS_12(0xaa, 0x18), WRITE, .refused_bits = KW_SCSI_PROTECT_BITS},
	{BLOCKS_12(0xae, 0x12), WRITE_AND_VERIFY},
	{BLOCKS_12(0xaf, 0x16), VERIFY, .refused_bits = KW_SCSI_PROTECT_BITS},
	{{0xb7, 0x1f, [6] = USED_4}, .execute = kw_scsi_read_defects, REPLY(6, 4)},
};

static_assert(4 + KW_COUNT_OF(commands) * (8 + TIMEOUTS_SIZE) <= KW_SCSI_REPLY_MAX,
	      "all commands fit one reply");

/* Finding */

static uint8_t first_rows[256];

__attribute__((constructor)) static void index_commands(void)
{
	for (size_t row = KW_COUNT_OF(commands); row-- > 0;)
		first_rows[commands[row].usage[0]] = row;
}

static bool has_action(const struct kw_scsi_command *command)
{
	return command->flags & KW_COMMAND_HAS_ACTION;
}

static bool is_offered(const struct kw_scsi_command *command, const struct kw_scsi_path *path)
{
	return !command->is_offered || (path && command->is_offered(path));
}

/* The action is ignored for an operation code that has none. */
static const struct kw_scsi_command *find(const struct kw_scsi_path *path, uint8_t opcode,
					  int action)
{
	for (size_t row = first_rows[opcode];
	     row < KW_COUNT_OF(commands) && commands[row].usage[0] == opcode; row++) {
		const struct kw_scsi_command *command = &commands[row];

		if ((!has_action(command) || action == ANY_ACTION || action == command->usage[1]) &&
		    is_offered(command, path))
			return command;
	}
	return NULL;
}

const struct kw_scsi_command *kw_scsi_command_for(struct kw_scsi_task *task,
						  const struct kw_scsi_path *path)
{
	const struct kw_scsi_command *command =
		find(path, task->cdb[0], task->cdb[1] & KW_SCSI_ACTION_BITS);

	if (command && command->flags & KW_COMMAND_ALWAYS_RUNS)
		return command;
	if (!path)
		kw_scsi_fail(task, KW_SENSE_NO_LUN);
	else if (path->attentions)
		kw_scsi_report_attention(task, task->nexus->paths[task->lun]);
	else if (command)
		return command;
	else if (find(path, task->cdb[0], ANY_ACTION))
		kw_scsi_bad_cdb(task, 1, 4);
	else
		kw_scsi_fail(task, KW_SENSE_BAD_OPCODE);
	return NULL;
}

/* REPORT SUPPORTED OPERATION CODES */

enum reporting_option {
	REPORT_ALL,
	REPORT_BY_OPCODE,
	REPORT_BY_ACTION,
	REPORT_BY_EITHER,
};

/* Times of 0 promise nothing. */
static size_t put_timeouts(uint8_t *descriptor)
{
	kw_put_be(descriptor, 2, TIMEOUTS_SIZE - 2);
	return TIMEOUTS_SIZE;
}

static size_t list_commands(uint8_t *reply, const struct kw_scsi_path *path, bool has_timeouts)
{
	size_t size = 4;

	for (size_t row = 0; row < KW_COUNT_OF(commands); row++) {
		const struct kw_scsi_command *command = &commands[row];
		uint8_t *descriptor = reply + size;

		if (!is_offered(command, path))
			continue;
		descriptor[0] = command->usage[0];
		descriptor[3] = has_action(command) ? command->usage[1] : 0;
		descriptor[5] = has_timeouts << 1 | has_action(command);
		descriptor[7] = kw_scsi_cdb_length(command->usage[0]);
		size += 8 + (has_timeouts ? put_timeouts(descriptor + 8) : 0);
	}
	kw_put_be(reply, 4, size - 4);
	return size;
}

static size_t describe_command(uint8_t *reply, const struct kw_scsi_command *command,
			       bool has_timeouts)
{
	if (!command) {
		reply[1] = 0x01; /* Not supported. */
		return 4;
	}
	size_t length = kw_scsi_cdb_length(command->usage[0]);

	reply[1] = has_timeouts << 7 | 0x03; /* Supported as the standard says. */
	reply[3] = length;
	memcpy(&reply[4], command->usage, length);
	return 4 + length + (has_timeouts ? put_timeouts(&reply[4 + length]) : 0);
}

static enum kw_scsi_progress report_commands(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	uint8_t reply[KW_SCSI_REPLY_MAX] = {0};
	bool has_timeouts = task->cdb[2] & 0x80;
	enum reporting_option option = task->cdb[2] & 0x07;
	int action = kw_get_be(&task->cdb[4], 2);
	const struct kw_scsi_command *command = find(path, task->cdb[3], ANY_ACTION);

	if (option == REPORT_ALL)
		return kw_scsi_reply(task, reply, list_commands(reply, path, has_timeouts));
	if (option > REPORT_BY_EITHER ||
	    (command && option == (has_action(command) ? REPORT_BY_OPCODE : REPORT_BY_ACTION)))
		return kw_scsi_bad_cdb(task, 2, 2);
	if (command && has_action(command))
		command = find(path, task->cdb[3], action);
	else if (option == REPORT_BY_EITHER && action != 0)
		command = NULL;
	return kw_scsi_reply(task, reply, describe_command(reply, command, has_timeouts));
}
