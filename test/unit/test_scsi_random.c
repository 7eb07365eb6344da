/* Random SCSI commands in buffers of random shapes, against a copy of what the disk should hold. */
#include "scsi_user.h"

#define DISK_SIZE ((size_t)BLOCKS * BLOCK)

static uint8_t model[DISK_SIZE];
static uint8_t data[MAX_TRANSFER + KW_PAGE_SIZE];
static uint64_t generator;

static uint32_t draw(uint32_t bound)
{
	return random_below(&generator, bound);
}

static enum kw_scsi_progress submit_in_steps(struct kw_scsi_task *task)
{
	return kw_scsi_parse(task) == KW_SCSI_OVER ? KW_SCSI_OVER : kw_scsi_execute(task);
}

/* The buffer starts as `data`, and ends in `reply`. Only what was transferred in may differ. */
static uint32_t run_scattered(struct initiator *initiator, const uint8_t *cdb,
			      enum kw_scsi_direction direction, uint32_t size)
{
	struct iovec segments[MAX_SEGMENTS];
	struct job *buffer = &last.buffer;

	describe(&last, initiator, cdb, direction, NULL, size);
	add_random_segments(buffer, &generator, size);
	kw_iov_scatter(&(struct kw_iov_cursor){.iov = buffer->segments}, data, size);
	memcpy(segments, buffer->segments, sizeof(segments));
	last.task.iov = segments;
	last.task.iov_count = buffer->io.iov_count;
	step(&last, draw(2) ? kw_scsi_submit : submit_in_steps);
	uint32_t result = finish(&last);
	uint32_t changed = direction == KW_SCSI_DATA_IN ? last.task.transferred : 0;

	kw_iov_gather(reply, &(struct kw_iov_cursor){.iov = buffer->segments}, size);
	assert_true(memcmp(reply + changed, data + changed, size - changed) == 0);
	free_segments(buffer);
	return result;
}

static void expect(uint32_t result, const uint8_t *cdb, enum kw_scsi_direction direction,
		   uint32_t length, uint32_t slack)
{
	assert_int_equal(run_scattered(draw(2) ? &first : &second, cdb, direction, length + slack),
			 result);
	assert_int_equal(last.task.transferred, length);
}

/* `opcode` is that of the command's 10-byte form. */
static void expect_any_size(uint32_t result, uint8_t opcode, uint8_t bits, uint32_t lba,
			    uint32_t count, uint32_t length)
{
	const uint8_t *forms[] = {
		CDB_10(opcode, bits, lba, count),
		CDB_12(opcode + 0x80, bits, lba, count),
		CDB_16(opcode + 0x60, bits, lba, count),
		CDB(opcode - 0x20, 0, BE16(lba), (uint8_t)count),
	};

	expect(result, forms[draw(opcode != 0x2f && count <= 256 ? 4 : 3)],
	       opcode == 0x28 ? KW_SCSI_DATA_IN : KW_SCSI_DATA_OUT, length,
	       draw(2) * draw(KW_PAGE_SIZE));
}

static void write_same(uint32_t lba, uint32_t count)
{
	uint8_t bits = draw(2) * 0x08;

	memset(data, 0, BLOCK);
	data[draw(BLOCK)] = draw(3);
	expect(0, draw(2) ? CDB_10(0x41, bits, lba, count) : CDB_16(0x93, bits, lba, count),
	       KW_SCSI_DATA_OUT, BLOCK, 0);
	for (size_t i = lba; i < lba + count; i++)
		memcpy(&model[i * BLOCK], data, BLOCK);
}

static void unmap(void)
{
	size_t size = 8;

	for (uint32_t ranges = draw(5); ranges > 0; ranges--, size += 16) {
		size_t count = draw(40);
		size_t lba = draw(BLOCKS - count + 1);

		memcpy(&data[size], BYTES(BE64(lba), BE32(count), BE32(0)), 16);
		memset(&model[lba * BLOCK], 0, count * BLOCK);
	}
	const uint8_t header[8] = {BE16(size - 2), BE16(size - 8)};

	memcpy(data, header, sizeof(header));
	expect(0, CDB(0x42, [7] = BE16(size)), KW_SCSI_DATA_OUT, size, draw(20));
}

static void compare(uint32_t lba, uint32_t count)
{
	uint8_t *place = &model[(size_t)lba * BLOCK];
	uint32_t size = count * BLOCK;
	uint32_t offset = draw(size);
	uint32_t result = draw(2) ? 0x0e1d00 : 0;

	memcpy(data, place, size);
	data[offset] ^= result != 0;
	if (count > 255 || draw(2)) {
		expect_any_size(result, 0x2f, 0x02, lba, count, size);
	} else {
		random_fill(&generator, data + size, size);
		expect(result, CDB_16(0x89, 0, lba, count), KW_SCSI_DATA_OUT, 2 * size, 0);
		if (result == 0)
			memcpy(place, data + size, size);
	}
	if (result != 0)
		assert_bytes(&last.task.sense[3], BE32(offset));
}

static void assert_disk_is_model(void)
{
	for (size_t offset = 0; offset < DISK_SIZE; offset += MAX_TRANSFER) {
		assert_int_equal(ask(CDB_10(0x28, 0, offset / BLOCK, 1024), MAX_TRANSFER), 0);
		assert_true(memcmp(reply, &model[offset], MAX_TRANSFER) == 0);
	}
}

static void begin(const char *bdev_name)
{
	serve(bdev_name);
	generator = random_seed();
	memset(model, 0, sizeof(model));
}

static void follow_model(int rounds)
{
	while (rounds-- > 0) {
		uint32_t count = 1 + draw(draw(8) ? 9 : 1024);
		uint32_t lba = draw(BLOCKS - count + 1);
		uint32_t size = count * BLOCK;
		uint8_t *place = &model[(size_t)lba * BLOCK];

		switch (draw(9)) {
		case 0:
			unmap();
			break;
		case 1:
			write_same(lba, count);
			break;
		case 2:
			compare(lba, count);
			break;
		case 3:
			expect_any_size(0, 0x2f, 0, lba, count, 0);
			break;
		case 4:
			random_fill(&generator, data, size);
			expect_any_size(0, 0x2a, draw(4) << 3, lba, count, size);
			memcpy(place, data, size);
			break;
		case 5:
			random_fill(&generator, data, size);
			expect(0, CDB_12(0xae, draw(2) << 1, lba, count), KW_SCSI_DATA_OUT, size,
			       draw(20));
			memcpy(place, data, size);
			break;
		case 6:
			random_fill(&generator, data, size);
			expect(0, CDB_16(0x8b, 0, lba, count), KW_SCSI_DATA_OUT, size, draw(20));
			for (size_t i = 0; i < size; i++)
				place[i] |= data[i];
			break;
		default:
			expect_any_size(0, 0x28, draw(4) << 3, lba, count, size);
			assert_true(memcmp(reply, place, size) == 0);
		}
	}
	assert_disk_is_model();
}

static void test_a_disk_that_answers_inline(void **state)
{
	begin("Ram");
	follow_model(600);
}

static void test_a_disk_that_answers_later(void **state)
{
	create_delay(10);
	begin("Slow");
	follow_model(300);
}

/* Mostly zeros, or hardly any command would pass its checks. */
static void draw_sparse(uint8_t *bytes, size_t length)
{
	for (size_t i = 0; i < length; i++)
		bytes[i] = draw(5) ? 0 : draw(2) ? draw(256) : 1U << draw(6);
}

/* Whatever is not refused by write protection must leave the disk alone. */
static void send_noise(int rounds, bool is_protected)
{
	uint8_t rows[KW_PAGE_SIZE];
	unsigned int good = 0;

	assert_int_equal(ask(CDB(0xa3, 0x0c, [6] = BE32(sizeof(rows))), sizeof(rows)), 0);
	uint32_t row_count = last.task.transferred / 8;

	memcpy(rows, reply, sizeof(rows));
	for (int round = 0; round < rounds; round++) {
		const uint8_t *row = &rows[4 + 8 * draw(row_count)];
		uint32_t size = draw(2) ? draw(5) * BLOCK : draw(draw(2) ? 50 : 3000);
		uint8_t cdb[KW_SCSI_CDB_SIZE];

		draw_sparse(cdb, sizeof(cdb));
		draw_sparse(data, KW_MIN(size, 64));
		cdb[0] = draw(20) ? row[0] : draw(256);
		cdb[1] |= row[3];
		good += run_scattered(draw(2) ? &first : &second, cdb, 1 + draw(2), size) == 0;
		/* One who keeps the disk would leave the other nothing but conflicts. */
		if (cdb[0] == 0x16 || cdb[0] == 0x56)
			run_on(last.initiator, 0, CDB(0x17), KW_SCSI_NO_DATA, NULL, 0);
	}
	assert_true(good > (unsigned int)rounds / 20);
	if (is_protected)
		assert_disk_is_model();
}

static void test_noise_stays_within_its_buffers(void **state)
{
	begin("Ram");
	follow_model(50);
	assert_int_equal(select_control(0, 0x08), 0);
	send_noise(1500, true);
	assert_int_equal(select_control(0, 0), 0);
	send_noise(2500, false);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		scsi_test(test_a_disk_that_answers_inline),
		scsi_test(test_a_disk_that_answers_later),
		scsi_test(test_noise_stays_within_its_buffers),
	};

	return cmocka_run_group_tests(tests, start_runtime, stop_reactors);
}
