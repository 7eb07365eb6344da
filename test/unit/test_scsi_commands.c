/* What each SCSI command answers, byte for byte. */
#include "scsi_user.h"

#include <unistd.h>

#define NAA 0x36, 0x93, 0x89, 0x92, 0x39, 0x53, 0x4e, 0xda
#define SERIAL "0123456789ab4def8123456789abcdef"
#define BAD_CDB 0x052400
#define BAD_LIST 0x052600
#define BAD_LIST_LENGTH 0x051a00
#define OUT_OF_RANGE 0x052100
#define MISCOMPARE 0x0e1d00

#define assert_pointer(flags, byte) assert_bytes(&last.task.sense[15], flags, BE16(byte))

static void ask_page(uint8_t code, uint32_t size)
{
	assert_int_equal(ask(CDB(0x12, 1, code, BE16(1000)), 1000), 0);
	assert_bytes(reply, 0, code, BE16(size - 4));
	assert_int_equal(last.task.transferred, size);
}

/* Hosts find their disks by these bytes. They can never change. */
static void test_identifiers_are_fixed(void **state)
{
	serve("Ram");
	assert_int_equal(ask(CDB(0x12, 0, 0, BE16(255)), 255), 0);
	assert_bytes(reply, 0, 0, 6, 0x12, 91, 0, 0, 0x02);
	assert_memory_equal(&reply[8], "Keelway Disk            ", 24);
	assert_bytes(&reply[58], BE16(0x00a0), BE16(0x0460), BE16(0x04c0), 0, 0);
	ask_page(0x80, 36);
	assert_memory_equal(&reply[4], SERIAL, 32);
	ask_page(0x83, 16);
	assert_bytes(&reply[4], 1, 3, 0, 8, NAA);
}

static void test_iscsi_adds_its_ports_to_the_same_identifiers(void **state)
{
	create_device(KW_SCSI_PROTOCOL_ISCSI, "Ram");
	assert_int_equal(
		run_on(&second, 0, CDB(0x12, 1, 0x83, BE16(999)), KW_SCSI_DATA_IN, reply, 999), 0);
	assert_int_equal(last.task.transferred, 88);
	assert_bytes(&reply[8], NAA);
	assert_bytes(&reply[16], 0x51, 0x94, 0, 4, BE32(1), 0x53, 0x98, 0, 32);
	assert_string_equal((char *)&reply[28], "iqn.2016-06.io.spdk:t,t,0x0001");
	assert_bytes(&reply[60], 0x53, 0xa8, 0, 24);
	assert_string_equal((char *)&reply[64], "iqn.2016-06.io.spdk:t");
}

static void test_limits_and_capacity(void **state)
{
	serve("Ram");
	ask_page(0x00, 11);
	assert_bytes(&reply[4], 0, 0x80, 0x83, 0x86, 0xb0, 0xb1, 0xb2);
	ask_page(0x86, 64);
	ask_page(0xb1, 64);
	ask_page(0xb0, 64);
	assert_bytes(&reply[4], 0, 255, BE16(8), BE32(1024), BE64(0), BE32(1 << 20), BE32(256),
		     BE32(8), BE32(0), BE64(1 << 19));
	ask_page(0xb2, 8);
	assert_bytes(&reply[4], 0, 0xe4, 2, 0);
	assert_int_equal(ask(CDB(0x12, 1, 0x89, BE16(64)), 64), BAD_CDB);
	assert_int_equal(ask(CDB(0x12, 0, 0x80, BE16(64)), 64), BAD_CDB);
	assert_pointer(0xc0, 2);
	assert_int_equal(ask(CDB(0x25), 8), 0);
	assert_bytes(reply, BE32(BLOCKS - 1), BE32(BLOCK));
	assert_int_equal(ask(CDB_16(0x9e, 0x10, 0, 32), 32), 0);
	assert_bytes(reply, BE64(BLOCKS - 1), BE32(BLOCK), 0, 3, 0xc0, 0);
}

static void test_a_disk_beyond_32_bits(void **state)
{
	const uint64_t blocks = 1ULL << 33;

	call("bdev_null_create", json_pack("{ss sI si}", "name", "Big", "num_blocks",
					   (json_int_t)blocks, "block_size", BLOCK));
	serve("Big");
	assert_int_equal(ask(CDB(0x25), 8), 0);
	assert_bytes(reply, BE32(UINT32_MAX));
	assert_int_equal(ask(CDB(0x1a, 0, 0x08, 0, 255), 255), 0);
	assert_bytes(&reply[4], BE32(UINT32_MAX), BE32(BLOCK));
	assert_int_equal(ask(CDB(0x5a, 0x10, 0x08, [8] = 255), 255), 0);
	assert_bytes(reply, BE16(42), 0, 0x10, 1, 0, BE16(16), BE64(blocks), BE64(BLOCK), 0x08, 18);
	assert_int_equal(ask(CDB_16(0x88, 0, blocks - 1, 1), BLOCK), 0);
	assert_int_equal(ask(CDB_16(0x88, 0, blocks, 1), BLOCK), OUT_OF_RANGE);
	assert_int_equal(ask(CDB_16(0x88, 0, UINT64_MAX, 2), 2 * BLOCK), OUT_OF_RANGE);
	assert_int_equal(run(CDB_16(0x93, 0x01, 0, 0)), BAD_CDB);
	assert_int_equal(ask(CDB_16(0x9e, 0x12, 1ULL << 32, 24), 24), 0);
	assert_bytes(&reply[8], BE64(1ULL << 32), BE32(UINT32_MAX), BE32(0));
}

static void test_zeros_in_memory_are_deallocated(void **state)
{
	serve("Ram");
	fill(BLOCKS - 32, 32, 1);
	assert_int_equal(run(CDB_16(0x93, 0x09, BLOCKS - 24, 8)), 0);
	assert_int_equal(ask(CDB_16(0x9e, 0x12, BLOCKS - 30, 1024), 1024), 0);
	assert_bytes(reply, BE32(52), BE32(0), BE64(BLOCKS - 30), BE32(6), BE32(0));
	assert_bytes(&reply[24], BE64(BLOCKS - 24), BE32(8), 1, 0, 0, 0);
	assert_bytes(&reply[40], BE64(BLOCKS - 16), BE32(16), BE32(0), 0xee);
	assert_int_equal(ask(CDB_16(0x9e, 0x12, BLOCKS - 20, 24), 1024), 0);
	assert_bytes(reply, BE32(20), BE32(0), BE64(BLOCKS - 20), BE32(4), 1, 0, 0, 0, 0xee);
	/* More extents than a reply has room for. */
	for (uint32_t lba = 0; lba < 512; lba += 2)
		fill(lba, 1, 1);
	assert_int_equal(ask(CDB_16(0x9e, 0x12, 0, 65536), 65536), 0);
	assert_int_equal(last.task.transferred, 8 + 255 * 16);
}

static void test_commands_with_little_to_do(void **state)
{
	serve("Ram");
	assert_int_equal(run(CDB_10(0x34, 0x02, 0, BLOCKS)), 0);
	assert_int_equal(run(CDB_16(0x90, 0, 1, BLOCKS)), OUT_OF_RANGE);
	assert_int_equal(ask(CDB(0x37, 0, 0x1d, [8] = 32), 32), 0);
	assert_bytes(reply, 0, 0x1d, 0, 0, 0xee);
	assert_int_equal(ask(CDB(0xb7, 0x08, [9] = 32), 32), 0);
	assert_bytes(reply, 0, 0x08, 0, 0, BE32(0), 0xee);
	assert_int_equal(run(CDB(0x1b, [4] = 0x01)), 0);
	assert_int_equal(run(CDB(0x1b, [4] = 0x02)), BAD_CDB);
	assert_int_equal(run(CDB(0x1b, [4] = 0x30)), BAD_CDB);
	assert_int_equal(run(CDB(0x1b)), 0);
	assert_filled(0, 1, 0);
}

/* Two reactors each set half of the bits in the same blocks, all at once. */
static void test_or_writes_lose_no_bit(void **state)
{
	static struct command commands[8];
	static uint8_t bits[8][300 * BLOCK];

	create_delay(10);
	serve("Slow");
	for (uint32_t lba = 0; lba < 1500; lba += 300) {
		for (int i = 0; i < 8; i++) {
			memset(bits[i], 1 << i, sizeof(bits[i]));
			describe(&commands[i], i % 2 ? &first : &second, CDB_16(0x8b, 0, lba, 300),
				 KW_SCSI_DATA_OUT, bits[i], sizeof(bits[i]));
			step(&commands[i], kw_scsi_submit);
		}
		for (int i = 0; i < 8; i++)
			assert_int_equal(finish(&commands[i]), 0);
		assert_filled(lba, 300, 0xff);
	}
}

static void test_every_block_may_be_mapped(void **state)
{
	create_delay(10);
	serve("Slow");
	assert_int_equal(ask(CDB_16(0x9e, 0x12, 3, 1024), 1024), 0);
	assert_bytes(reply, BE32(20), BE32(0), BE64(3), BE32(BLOCKS - 3), BE32(0), 0xee);
	assert_int_equal(ask(CDB_16(0x9e, 0x12, BLOCKS - 1, 20), 1024), 0);
	assert_bytes(reply, BE32(20), BE32(0), BE64(BLOCKS - 1), BE32(1), 0xee);
	assert_int_equal(ask(CDB_16(0x9e, 0x12, BLOCKS, 24), 24), OUT_OF_RANGE);
	assert_int_equal(ask(CDB_16(0x9e, 0x12, UINT64_MAX, 24), 24), OUT_OF_RANGE);
}

static void test_bad_fields_are_pointed_at(void **state)
{
	serve("Ram");
	assert_int_equal(run(CDB(0xc0)), 0x052000);
	assert_int_equal(ask(CDB_16(0x9e, 0x1f, 0, 32), 32), BAD_CDB);
	assert_pointer(0xcc, 1);
	assert_int_equal(ask(CDB_10(0x28, 0x20, 0, 1), BLOCK), BAD_CDB);
	assert_pointer(0xcf, 1);
	assert_int_equal(ask(CDB(0x28, [8] = 1, 0x04), BLOCK), BAD_CDB);
	assert_pointer(0xca, 9);
	assert_int_equal(ask(CDB_10(0x28, 0, 0, 1025), 1025 * BLOCK), BAD_CDB);
	assert_pointer(0xc0, 7);
	assert_int_equal(run(CDB_10(0x28, 0, BLOCKS, 0)), 0);
	assert_int_equal(run(CDB_10(0x28, 0, BLOCKS + 1, 0)), OUT_OF_RANGE);
	assert_int_equal(run(CDB_10(0x35, 0, BLOCKS, 1)), OUT_OF_RANGE);
	assert_int_equal(select_control(0x04, 0), 0);
	assert_int_equal(run(CDB_10(0x2f, 0x04, 0, 1)), BAD_CDB);
	assert_bytes(last.task.sense, 0x72, 5, 0x24, 0, 0, 0, 0, 8, 2, 6, 0, 0, 0xca, 0, 1, 0);
}

static void assert_moved(uint32_t length, uint32_t transferred, enum kw_scsi_outcome outcome)
{
	assert_int_equal(last.task.length, length);
	assert_int_equal(last.task.transferred, transferred);
	assert_int_equal(last.task.outcome, outcome);
}

static void test_residuals(void **state)
{
	static uint8_t data[2 * BLOCK];

	serve("Ram");
	ask(CDB(0x12, 0, 0, BE16(5)), 255);
	assert_moved(5, 5, KW_SCSI_COMPLETED);
	assert_int_equal(reply[5], 0xee);
	ask(CDB(0x12, 0, 0, BE16(255)), 96);
	assert_moved(96, 96, KW_SCSI_COMPLETED);
	ask(CDB(0x12, 0, 0, BE16(255)), 95);
	assert_moved(96, 0, KW_SCSI_OVERRUN);
	ask(CDB_10(0x28, 0, 0, 1), 10000);
	assert_moved(BLOCK, BLOCK, KW_SCSI_COMPLETED);
	assert_int_equal(reply[BLOCK], 0xee);
	memset(data, 7, sizeof(data));
	give(CDB_10(0x2a, 0, 0, 3), data, sizeof(data));
	assert_moved(3 * BLOCK, 0, KW_SCSI_OVERRUN);
	ask(CDB_10(0x2a, 0, 0, 1), BLOCK);
	assert_moved(BLOCK, 0, KW_SCSI_OVERRUN);
	give(CDB_10(0x28, 0, 0, 2), data, sizeof(data));
	assert_moved(2 * BLOCK, 0, KW_SCSI_OVERRUN);
	assert_filled(0, 3, 0);
	assert_int_equal(run_on(&second, 0, CDB_10(0x2a, 0, 0, 2), KW_SCSI_DATA_OUT, data, 700), 0);
	assert_moved(2 * BLOCK, BLOCK, KW_SCSI_COMPLETED);
	assert_filled(0, 1, 7);
	assert_filled(1, 2, 0);
	assert_int_equal(run_on(&second, 0, CDB_10(0x28, 0, 1, 1), KW_SCSI_DATA_OUT, data, 700), 0);
	assert_moved(BLOCK, 0, KW_SCSI_COMPLETED);
	run_on(&second, 0, CDB_10(0x2a, 0, 1, 1), KW_SCSI_DATA_IN, data, BLOCK);
	assert_moved(BLOCK, 0, KW_SCSI_OVERRUN);
}

static void test_mode_pages(void **state)
{
	uint8_t list[80];

	serve("Ram");
	assert_int_equal(ask(CDB(0x1a, 0, 0x3f, 0, 255), 255), 0);
	assert_int_equal(last.task.transferred, 68);
	assert_bytes(reply, 67, 0, 0x10, 8, BE32(BLOCKS), BE32(BLOCK), 0x01, 10);
	memcpy(list, reply, 68);
	assert_int_equal(give(CDB(0x15, 0x10, 0, 0, 68), list, 68), 0);
	assert_int_equal(test_ready(&second, 0), 0);
	assert_int_equal(give(CDB(0x15, 0x11, 0, 0, 68), list, 68), BAD_CDB);
	assert_int_equal(give(CDB(0x15, 0x00, 0, 0, 68), list, 68), BAD_CDB);
	assert_int_equal(give(CDB(0x15, 0x10, 0, 0, 67), list, 67), BAD_LIST_LENGTH);
	list[26] ^= 0x04;
	assert_int_equal(give(CDB(0x15, 0x10, 0, 0, 68), list, 68), BAD_LIST);
	assert_pointer(0x8a, 26);
	list[10] = 0x10;
	assert_int_equal(give(CDB(0x15, 0x10, 0, 0, 68), list, 68), BAD_LIST);
	assert_pointer(0x80, 9);

	assert_int_equal(ask(CDB(0x5a, 0x08, 0x4a, [8] = 255), 255), 0);
	assert_bytes(&reply[8], 0x0a, 10, 0x04, 0, 0x08, 0, 0, 0, 0, 0, 0, 0);
	assert_int_equal(ask(CDB(0x5a, 0x18, 0x0a, [8] = 255), 255), 0);
	memcpy(list, reply, 20);
	list[12] |= 0x08;
	assert_int_equal(give(CDB(0x55, 0x10, [8] = 20), list, 20), 0);
	assert_int_equal(ask(CDB(0x1a, 0x08, 0x8a, 0, 255), 255), 0);
	assert_bytes(reply, 15, 0, 0x90, 0, 0x0a, 10, 0x02, 0x10, 0);
	assert_int_equal(ask(CDB(0x1a, 0, 0xca, 0, 255), 255), 0x053900);
	assert_int_equal(ask(CDB(0x1a, 0, 0x19, 0, 255), 255), BAD_CDB);
	assert_int_equal(ask(CDB(0x1a, 0, 0x0a, 1, 255), 255), BAD_CDB);
	assert_pointer(0xc0, 3);
}

static void assert_nothing_writes(struct initiator *initiator, uint32_t sense)
{
	const uint8_t *cdbs[] = {
		CDB(0x0a, 0, 0, 0, 1), CDB_10(0x2a, 0, 0, 1), CDB_12(0xaa, 0, 0, 1),
		CDB_16(0x8a, 0, 0, 1), CDB_10(0x41, 0, 0, 1), CDB_16(0x93, 0, 0, 1),
	};

	for (size_t i = 0; i < KW_COUNT_OF(cdbs); i++)
		assert_int_equal(run_on(initiator, 0, cdbs[i], KW_SCSI_DATA_OUT, reply, BLOCK),
				 sense);
	assert_int_equal(
		run_on(initiator, 0, CDB_16(0x89, 0, 0, 1), KW_SCSI_DATA_OUT, reply, 2 * BLOCK),
		sense);
}

static void test_modes_reach_every_initiator(void **state)
{
	struct command ready;

	serve("Ram");
	fill(0, 1, 9);
	describe(&ready, &second, CDB_10(0x2a, 0, 1, 1), KW_SCSI_DATA_OUT, reply, BLOCK);
	assert_int_equal(step(&ready, kw_scsi_parse), KW_SCSI_READY);
	assert_int_equal(select_control(0x04, 0x08), 0);
	step(&ready, kw_scsi_execute);
	assert_int_equal(finish(&ready), 0x072702);
	assert_int_equal(test_ready(&second, 0), 0x062a01);
	assert_int_equal(last.task.sense[0], 0x70);
	assert_nothing_writes(&first, 0x072702);
	assert_nothing_writes(&second, 0x072702);
	assert_int_equal(last.task.sense[0], 0x72);
	assert_int_equal(run(CDB(0x42)), 0x072702);
	assert_filled(0, 1, 9);
	assert_filled(1, 1, 0);
	assert_int_equal(select_control(0, 0), 0);
	fill(0, 1, 1);
}

static void serve_file(bool is_read_only)
{
	char path[] = "scsi-XXXXXX";
	int fd = mkstemp(path);

	assert_int_equal(ftruncate(fd, (off_t)BLOCKS * BLOCK), 0);
	call("bdev_aio_create",
	     json_pack("{ss ss si sb sb}", "name", "File", "filename", path, "block_size", BLOCK,
		       "readonly", is_read_only, "fallocate", false));
	unlink(path);
	close(fd);
	serve("File");
}

static void test_a_read_only_disk(void **state)
{
	serve_file(true);
	assert_int_equal(ask(CDB(0x1a, 0x08, 0x08, 0, 255), 255), 0);
	assert_bytes(reply, 23, 0, 0x90, 0, 0x08, 18, 0);
	assert_nothing_writes(&first, 0x072700);
	assert_filled(0, 8, 0);
}

static void test_a_disk_that_cannot_unmap_does_not_offer_it(void **state)
{
	serve_file(false);
	assert_int_equal(ask(CDB(0x1a, 0x08, 0x08, 0, 255), 255), 0);
	assert_bytes(reply, 23, 0, 0x10, 0, 0x08, 18, 0x04);
	ask_page(0xb2, 8);
	assert_bytes(&reply[4], BE32(0));
	ask_page(0xb0, 64);
	assert_bytes(&reply[20], BE64(0));
	assert_int_equal(ask(CDB(0xa3, 0x0c, 1, 0x42, [9] = 64), 64), 0);
	assert_bytes(reply, 0, 1, 0, 0);
	assert_int_equal(run(CDB(0x42)), 0x052000);
	assert_int_equal(run(CDB_16(0x93, 0x09, 0, 1)), BAD_CDB);
	fill(0, 8, 3);
	assert_int_equal(run(CDB_16(0x93, 0x01, 0, 4)), 0);
	assert_int_equal(run(CDB_16(0x91, 0, 0, 0)), 0);
	assert_filled(0, 4, 0);
	assert_filled(4, 4, 3);
}

static void test_the_commands_reported_are_those_that_run(void **state)
{
	uint8_t list[4096];
	bool is_listed[256] = {0};

	serve("Ram");
	assert_int_equal(ask(CDB(0xa3, 0x0c, 0x80, [6] = BE32(65535)), 65535), 0);
	uint32_t size = last.task.transferred;

	assert_bytes(reply, BE32(size - 4));
	memcpy(list, reply, size);
	for (const uint8_t *row = list + 4; row < list + size; row += 20) {
		uint8_t has_action = row[5] & 1;

		is_listed[row[0]] = true;
		assert_bytes(&row[8], BE16(10));
		assert_int_equal(
			ask(CDB(0xa3, 0x0c, 1 + has_action, row[0], 0, row[3], BE32(64)), 64), 0);
		assert_bytes(reply, 0, 3, 0, row[7], row[0]);
		assert_int_equal(
			ask(CDB(0xa3, 0x0c, 2 - has_action, row[0], 0, row[3], BE32(64)), 64),
			BAD_CDB);
		assert_pointer(0xca, 2);
	}
	for (int opcode = 0; opcode < 256; opcode++)
		assert_int_equal(run(CDB(opcode, 0xff)) != 0x052000, is_listed[opcode]);
	assert_int_equal(ask(CDB(0xa3, 0x0c, 3, 0x9e, 0, 0x1f, BE32(64)), 64), 0);
	assert_bytes(reply, 0, 1, 0, 0);
	assert_int_equal(ask(CDB(0xa3, 0x0d, [9] = 4), 4), 0);
	assert_bytes(reply, 0xdc, 0x03, 0, 0);
}

static void test_a_miscompare_gives_its_offset(void **state)
{
	static uint8_t data[2 * 255 * BLOCK];

	serve("Ram");
	fill(0, 1024, 5);
	memset(data, 5, sizeof(data) / 2);
	memset(data + sizeof(data) / 2, 6, sizeof(data) / 2);
	data[70000] = 0;
	assert_int_equal(give(CDB_16(0x89, 0, 1, 255), data, sizeof(data)), MISCOMPARE);
	assert_bytes(last.task.sense, 0xf0, 0, 0x0e, BE32(70000));
	assert_int_equal(select_control(0x04, 0), 0);
	assert_int_equal(give(CDB_12(0xaf, 0x02, 0, 200), data, 200 * BLOCK), MISCOMPARE);
	assert_bytes(&last.task.sense[7], 12, 0, 10, 0x80, 0, BE64(70000));
	assert_int_equal(give(CDB_10(0x2f, 0x06, 0, 1024), data, BLOCK), 0);
	assert_int_equal(give(CDB_10(0x2f, 0x06, 0, 1025), data, BLOCK), MISCOMPARE);
	assert_int_equal(give(CDB_16(0x89, 0, 0, 0), data, 2 * BLOCK), BAD_CDB);
	assert_int_equal(give(CDB_16(0x89, 0, 0, 1), data, 4 * BLOCK), BAD_CDB);
	assert_int_equal(run(CDB_16(0x89, 0, 0, 0)), 0);
	assert_filled(0, 1024, 5);
	data[70000] = 5;
	assert_int_equal(give(CDB_16(0x89, 0, 1, 255), data, sizeof(data)), 0);
	assert_filled(1, 255, 6);
}

static void test_write_same_and_unmap_at_their_edges(void **state)
{
	static uint8_t data[8 + 257 * 16];

	serve("Ram");
	memset(data, 4, 2 * BLOCK);
	assert_int_equal(give(CDB_10(0x41, 0x08, BLOCKS - 1000, 0), data, BLOCK), 0);
	assert_filled(BLOCKS - 1001, 1, 0);
	assert_int_equal(give(CDB_10(0x41, 0, BLOCKS, 0), data, BLOCK), OUT_OF_RANGE);
	assert_int_equal(give(CDB_10(0x41, 0x10, 0, 1), data, BLOCK), BAD_CDB);
	assert_int_equal(give(CDB_10(0x41, 0, 0, 1), data, 2 * BLOCK), 0x050e03);
	assert_int_equal(give(CDB_10(0x41, 0, 0, 1), data, BLOCK / 2), 0x050e03);
	assert_int_equal(give(CDB(0x42, [8] = 40),
			      BYTES(BE16(38), BE16(32), BE32(0), BE64(BLOCKS), BE32(1), BE32(0),
				    BE64(BLOCKS - 1), BE32(1), BE32(0)),
			      40),
			 OUT_OF_RANGE);
	assert_int_equal(give(CDB(0x42, [8] = 7), data, 7), BAD_LIST_LENGTH);
	memset(data, 0, sizeof(data));
	memcpy(&data[2], BYTES(BE16(257 * 16)), 2);
	assert_int_equal(give(CDB(0x42, [7] = BE16(sizeof(data))), data, sizeof(data)), BAD_LIST);
	assert_int_equal(give(CDB(0x42, [7] = BE16(sizeof(data) - 1)), data, sizeof(data)), 0);
	assert_filled(BLOCKS - 1000, 1000, 4);
}

static void test_failures_of_the_bdev(void **state)
{
	static const struct {
		const char *io_type;
		uint8_t opcode, type, code;
		uint32_t result;
	} cases[] = {
		{"read", 0x28, 2, 0x81, 0x031100},  {"read", 0x2f, 2, 0x81, 0x031100},
		{"write", 0x2a, 2, 0x80, 0x030c00}, {"write", 0x2a, 0, 0x81, 0x072707},
		{"write", 0x2a, 0, 0x83, 0x18},	    {"read", 0x28, 3, 0x71, 0x0b0800},
		{"flush", 0x35, 0, 0x06, 0x044400}, {"write", 0x2a, 0, 0x01, 0x044400},
		{"flush", 0x35, 0, 0x01, 0x044400}, {"read", 0x28, 0, 0x22, 0x0b0800},
		{"read", 0x28, 2, 0x85, 0x031100},
	};

	call("bdev_error_create", json_pack("{ss}", "base_name", "Ram"));
	serve("EE_Ram");
	for (size_t i = 0; i < KW_COUNT_OF(cases); i++) {
		call("bdev_error_inject_error",
		     json_pack("{ss ss ss si si}", "name", "EE_Ram", "io_type", cases[i].io_type,
			       "error_type", "nvme_failure", "nvme_sct", cases[i].type, "nvme_sc",
			       cases[i].code));
		assert_int_equal(
			run_on(&first, 0, CDB_10(cases[i].opcode, 0, 0, 1),
			       cases[i].opcode == 0x28 ? KW_SCSI_DATA_IN : KW_SCSI_DATA_OUT, reply,
			       BLOCK),
			cases[i].result);
		assert_int_equal(last.task.transferred, 0);
	}
}

static void test_lun_addresses(void **state)
{
	assert_int_equal(kw_scsi_lun_decode(CDB(0, 255)), 255);
	assert_int_equal(kw_scsi_lun_decode(CDB(0x41, 2)), 258);
	assert_int_equal(kw_scsi_lun_decode(CDB(0x01, 2)), KW_SCSI_NO_LUN);
	assert_int_equal(kw_scsi_lun_decode(CDB(0xc1, 1)), KW_SCSI_NO_LUN);
	assert_int_equal(kw_scsi_lun_decode(CDB(0, 0, [7] = 1)), KW_SCSI_NO_LUN);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		scsi_test(test_identifiers_are_fixed),
		scsi_test(test_iscsi_adds_its_ports_to_the_same_identifiers),
		scsi_test(test_limits_and_capacity),
		scsi_test(test_a_disk_beyond_32_bits),
		scsi_test(test_every_block_may_be_mapped),
		scsi_test(test_zeros_in_memory_are_deallocated),
		scsi_test(test_commands_with_little_to_do),
		scsi_test(test_or_writes_lose_no_bit),
		scsi_test(test_bad_fields_are_pointed_at),
		scsi_test(test_residuals),
		scsi_test(test_mode_pages),
		scsi_test(test_modes_reach_every_initiator),
		scsi_test(test_a_read_only_disk),
		scsi_test(test_a_disk_that_cannot_unmap_does_not_offer_it),
		scsi_test(test_the_commands_reported_are_those_that_run),
		scsi_test(test_a_miscompare_gives_its_offset),
		scsi_test(test_write_same_and_unmap_at_their_edges),
		scsi_test(test_failures_of_the_bdev),
		cmocka_unit_test(test_lun_addresses),
	};

	return cmocka_run_group_tests(tests, start_runtime, stop_reactors);
}
