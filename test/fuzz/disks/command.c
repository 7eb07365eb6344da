#include "command.h"

#include "scsi/internal.h"

enum form {
	FORM_TRANSFER,
	FORM_BLOCKS,
	FORM_RESERVE_OUT,
	FORM_MODE_SELECT,
	FORM_ANY,
	FORM_COUNT,
};

/* Mostly a few blocks, which keeps inputs quick. */
static uint32_t draw_count(struct fuzz_input *input, uint32_t block_size)
{
	uint8_t byte = fuzz_u8(input);

	return byte < 0xf0 ? byte % 24 : (byte - 0xef) * (DISK_SIZE / 16 / block_size);
}

static void draw_range(struct command *command, struct fuzz_input *input, uint32_t block_size)
{
	uint8_t *cdb = command->cdb;
	uint32_t lba = fuzz_u16(input) % (DISK_PATTERN_SIZE / block_size);
	uint32_t count = draw_count(input, block_size);

	switch (kw_scsi_cdb_length(cdb[0])) {
	case 6:
		kw_put_be(&cdb[1], 3, lba);
		cdb[4] = count;
		count = cdb[4] ? cdb[4] : 256;
		break;
	case 10:
		kw_put_be(&cdb[2], 4, lba);
		kw_put_be(&cdb[7], 2, count);
		break;
	case 12:
		kw_put_be(&cdb[2], 4, lba);
		kw_put_be(&cdb[6], 4, count);
		break;
	default:
		kw_put_be(&cdb[2], 8, lba);
		kw_put_be(&cdb[10], 4, count);
	}
	command->offset = (uint64_t)lba * block_size;
	command->length = count * block_size;
}

static void draw_transfer(struct command *command, struct fuzz_input *input, uint32_t block_size)
{
	static const uint8_t opcodes[] = {0x28, 0x2a, 0x88, 0x8a, 0xa8, 0xaa, 0x08, 0x0a};
	uint8_t choice = fuzz_u8(input);

	command->cdb[0] = opcodes[choice % KW_COUNT_OF(opcodes)];
	command->cdb[1] = choice & KW_SCSI_FUA_BIT;
	command->direction = choice % 2 ? KW_SCSI_DATA_OUT : KW_SCSI_DATA_IN;
	command->is_plain = true;
	command->pattern = disk_new_pattern;
	draw_range(command, input, block_size);
	/* A buffer that does not fit. */
	if (choice & 0x80)
		command->length = fuzz_u16(input);
}

static void draw_block_command(struct command *command, struct fuzz_input *input,
			       uint32_t block_size)
{
	static const uint8_t opcodes[] = {0x2e, 0x8e, 0x2f, 0x8f, 0x41, 0x93, 0x89, 0x8b};
	const uint8_t *patterns[] = {disk_old_pattern, disk_new_pattern, NULL};
	uint8_t choice = fuzz_u8(input);
	uint8_t opcode = opcodes[choice % KW_COUNT_OF(opcodes)];
	uint8_t bits = fuzz_u8(input) & 0x0f;

	command->cdb[0] = opcode;
	command->cdb[1] = bits;
	command->direction = KW_SCSI_DATA_OUT;
	command->pattern = patterns[choice / KW_COUNT_OF(opcodes) % KW_COUNT_OF(patterns)];
	draw_range(command, input, block_size);
	if (opcode == 0x89)
		command->length *= 2;
	else if (opcode == 0x41 || opcode == 0x93)
		command->length = bits & 0x01 ? 0 : block_size;
}

/* With few keys, so that they match. */
static void draw_reserve_out(struct command *command, struct fuzz_input *input)
{
	uint8_t action = fuzz_u8(input);
	uint8_t keys = fuzz_u8(input);

	command->cdb[0] = 0x5f;
	command->cdb[1] = action % 8;
	command->cdb[2] = action >> 4;
	command->cdb[8] = 24;
	command->list[7] = keys & 0x03;
	command->list[15] = keys >> 2 & 0x03;
	command->list[20] = keys >> 4;
	command->list_length = 24;
	command->length = 24;
	command->direction = KW_SCSI_DATA_OUT;
}

static void draw_mode_select(struct command *command, struct fuzz_input *input)
{
	uint8_t bits = fuzz_u8(input);
	const uint8_t list[16] = {
		[4] = 0x0a, 10, 0x02 | (bits & 0x04), 0x10, bits & 0x08, 0x40, 0, 0, 0xff, 0xff,
	};

	command->cdb[0] = 0x15;
	command->cdb[1] = 0x10;
	command->cdb[4] = sizeof(list);
	memcpy(command->list, list, sizeof(list));
	command->list_length = sizeof(list);
	command->length = sizeof(list);
	command->direction = KW_SCSI_DATA_OUT;
}

static void draw_any(struct command *command, struct fuzz_input *input)
{
	fuzz_take(input, command->cdb, sizeof(command->cdb));
	command->direction = fuzz_u8(input) % 3;
	command->length = command->direction == KW_SCSI_NO_DATA ? 0 : fuzz_u16(input);
	if (command->direction != KW_SCSI_DATA_OUT)
		return;
	command->list_length = fuzz_u8(input);
	fuzz_take(input, command->list, command->list_length);
}

void command_draw(struct command *command, struct fuzz_input *input, struct disk *disk)
{
	enum form form = fuzz_u8(input) % FORM_COUNT;

	*command = (struct command){0};
	if (form == FORM_TRANSFER)
		draw_transfer(command, input, disk->bdev.info.block_size);
	else if (form == FORM_BLOCKS)
		draw_block_command(command, input, disk->bdev.info.block_size);
	else if (form == FORM_RESERVE_OUT)
		draw_reserve_out(command, input);
	else if (form == FORM_MODE_SELECT)
		draw_mode_select(command, input);
	else
		draw_any(command, input);
	if (form == FORM_BLOCKS || (form == FORM_ANY && (command->direction == KW_SCSI_DATA_OUT ||
							 command->cdb[0] == 0x93)))
		disk->is_patterned = false;
}

void command_copy_data(const struct command *command, uint32_t offset, uint8_t *to, size_t length)
{
	if (command->pattern && command->offset + offset < DISK_PATTERN_SIZE) {
		size_t part = KW_MIN(length, DISK_PATTERN_SIZE - command->offset - offset);

		memcpy(to, command->pattern + command->offset + offset, part);
		memset(to + part, 0, length - part);
		return;
	}
	memset(to, 0, length);
	if (offset < command->list_length)
		memcpy(to, command->list + offset, KW_MIN(length, command->list_length - offset));
}
