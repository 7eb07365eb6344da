/* How the PCIe driver describes data to a drive: PRPs, SGLs, bouncing and splitting. */
#include "drive_user.h"

#define ORDERS 4
#define ROUNDS 30
#define REGION_SIZE (ARENA_SIZE / ORDERS)
#define TRANSFER_MAX (256 * KW_KIB)
#define UNTOUCHED 0xa5

/* One order's own part of the disk and of memory. */
struct lane {
	struct order order;
	uint8_t *memory;
	size_t used;
	uint8_t *expected; /* The order's bytes, in the model of the disk. */
};

static size_t draw_length(uint64_t *generator, size_t left, uint32_t pieces_left, uint32_t unit)
{
	size_t length = random_below(generator, 2 * left / pieces_left / unit + 2) * (size_t)unit;

	return pieces_left == 1 ? left : KW_MIN(length, left);
}

/* Pieces of any alignment, some empty, some adjoining, and some fit for a PRP list. */
static void scatter(struct lane *lane, uint64_t *generator, size_t left)
{
	static const uint32_t units[] = {1, 4, 512, 4096, 16384};
	uint32_t unit = units[random_below(generator, KW_COUNT_OF(units))];
	uint32_t alignment = random_below(generator, 2) ? unit : units[random_below(generator, 5)];
	uint32_t count = 1 + random_below(generator, random_below(generator, 2) ? 3 : PIECES);
	uintptr_t at = (uintptr_t)lane->memory;

	lane->order.iov_count = count;
	for (uint32_t i = 0; i < count; i++) {
		size_t length = draw_length(generator, left, count - i, unit);

		if (i == 0 || random_below(generator, 4) > 0)
			at = kw_round_up(at + random_below(generator, 2 * KW_PAGE_SIZE), alignment);
		lane->order.iov[i] = (struct iovec){(void *)at, length};
		at += length;
		left -= length;
	}
	lane->used = at - (uintptr_t)lane->memory + KW_PAGE_SIZE;
	assert_true(lane->used <= REGION_SIZE);
	memset(lane->memory, UNTOUCHED, lane->used);
}

static void draw_order(struct lane *lane, uint64_t *generator, uint32_t index, uint8_t *model)
{
	uint32_t most = KW_MIN(describe().max_transfer, TRANSFER_MAX) / ns.block_size;
	uint32_t count =
		1 + random_below(generator, random_below(generator, 2) ? most : 1 + most / 8);
	uint64_t lba = index * 2 * most + random_below(generator, most);
	size_t length = (size_t)count * ns.block_size;
	bool writes = random_below(generator, 2);

	describe_order(&lane->order, writes ? nvme_cmd_write : nvme_cmd_read, lba, count, NULL);
	scatter(lane, generator, length);
	lane->expected = model + lba * ns.block_size;
	if (writes) {
		random_fill(generator, lane->expected, length);
		kw_iov_scatter(&(struct kw_iov_cursor){.iov = lane->order.iov}, lane->expected,
			       length);
	}
}

static void check_order(const struct lane *lane)
{
	const uint8_t *expected = lane->expected;

	assert_int_equal(outcome(&lane->order), NVME_SC_SUCCESS);
	for (unsigned int i = 0; i < lane->order.iov_count; i++) {
		const struct iovec *piece = &lane->order.iov[i];

		assert_true(memcmp(piece->iov_base, expected, piece->iov_len) == 0);
		memset(piece->iov_base, UNTOUCHED, piece->iov_len);
		expected += piece->iov_len;
	}
	assert_int_equal(lane->memory[0], UNTOUCHED);
	assert_true(memcmp(lane->memory, lane->memory + 1, lane->used - 1) == 0);
}

/* Returns what the drive saw. */
static struct drive_state scatter_at_random(struct drive_model drive_model)
{
	uint8_t *model = calloc(2 * ORDERS, TRANSFER_MAX);
	uint8_t *plain_memory = malloc(REGION_SIZE);
	uint64_t generator = random_seed();
	struct lane lanes[ORDERS];

	plug_and_attach(drive_model);
	for (unsigned int round = 0; round < ROUNDS; round++) {
		for (uint32_t i = 0; i < ORDERS; i++) {
			bool is_plain = i == 0 && round % 2;

			lanes[i].memory = is_plain ? plain_memory : arena + i * REGION_SIZE;
			draw_order(&lanes[i], &generator, i, model);
			kw_nvme_submit(queue, &lanes[i].order.request);
		}
		for (uint32_t i = 0; i < ORDERS; i++)
			check_order(&lanes[i]);
	}
	assert_true(memcmp(drive_disk(), model, 2 * ORDERS * TRANSFER_MAX) == 0);

	struct drive_state seen = drive_observe();

	detach_and_discard();
	free(plain_memory);
	free(model);
	return seen;
}

static void scattered_buffers_arrive_by_prps(void **state)
{
	assert_true(scatter_at_random((struct drive_model){0}).prp_lists > 0);
}

static void scattered_buffers_arrive_with_large_pages(void **state)
{
	assert_true(scatter_at_random((struct drive_model){.page_exponent = 2}).prp_lists > 0);
	scatter_at_random((struct drive_model){.page_exponent = 4, .mdts = 1, .block_size = 4096});
}

static void scattered_buffers_arrive_by_sgls(void **state)
{
	assert_true(scatter_at_random((struct drive_model){.sgls = SGL_BYTES}).sgl_lists > 0);
	assert_true(scatter_at_random((struct drive_model){.sgls = SGL_DWORDS}).sgl_lists > 0);
}

/* Around where the second PRP becomes a list, and where a list fills its page. */
static void transfers_at_the_edges_are_not_copied(void **state)
{
	static const size_t offsets[] = {0, 4, KW_PAGE_SIZE - 4};

	plug_and_attach((struct drive_model){0});

	const size_t most = KW_MIN(describe().max_transfer, ARENA_SIZE / 2);
	const size_t lengths[] = {512, 4096, 4608, 8192, 8704, most - 4096, most};

	for (size_t i = 0; i < KW_COUNT_OF(offsets); i++) {
		for (size_t j = 0; j < KW_COUNT_OF(lengths); j++) {
			round_trip(arena + offsets[i], lengths[j]);
			assert_ptr_equal(drive_observe().last_data, arena + offsets[i]);
		}
	}
	detach_and_discard();
}

static void memory_added_later_is_not_copied(void **state)
{
	struct kw_error err;

	plug_and_attach((struct drive_model){0});

	uint8_t *late = kw_dma_alloc(64 * KW_KIB, KW_ANY_NODE, &err);

	round_trip(late, 64 * KW_KIB);
	assert_ptr_equal(drive_observe().last_data, late);
	kw_dma_free(late, 64 * KW_KIB);
	detach_and_discard();
}

static void a_buffer_may_span_two_regions(void **state)
{
	const size_t half = 16 * KW_KIB;
	uint8_t *memory = aligned_alloc(KW_PAGE_SIZE, 2 * half);
	struct kw_error err;

	assert_int_equal(kw_dma_register(memory, half, &err), 0);
	assert_int_equal(kw_dma_register(memory + half, half, &err), 0);
	plug_and_attach((struct drive_model){0});
	round_trip(memory + half / 2, half);
	detach_and_discard();
	kw_dma_unregister(memory);
	kw_dma_unregister(memory + half);
	free(memory);
}

static void more_bounced_requests_than_buffers_all_end(void **state)
{
	static struct order orders[300];
	const size_t length = 32 * KW_KIB;
	uint8_t *plain = malloc(KW_COUNT_OF(orders) * length);

	plug_and_attach((struct drive_model){0});
	for (size_t i = 0; i < KW_COUNT_OF(orders); i++) {
		memset(plain + i * length, (int)i, length);
		start_order(&orders[i], nvme_cmd_write, i * length / 512, length / 512,
			    plain + i * length);
	}
	for (size_t i = 0; i < KW_COUNT_OF(orders); i++)
		assert_int_equal(outcome(&orders[i]), NVME_SC_SUCCESS);
	assert_true(memcmp(drive_disk(), plain, KW_COUNT_OF(orders) * length) == 0);
	detach_and_discard();
	free(plain);
}

/* The drive itself objects to a command that is too long or crosses a boundary. */
static void a_bdev_splits_at_the_limit_and_at_boundaries(void **state)
{
	const size_t length = 200 * KW_KIB;
	uint64_t generator = random_seed();

	drive_plug(&(struct drive_model){.page_exponent = 1, .mdts = 2, .boundary_blocks = 100});
	call("bdev_nvme_attach_controller",
	     json_pack("{ss ss ss}", "name", "Sim", "trtype", "PCIe", "traddr", DRIVE_ADDRESS));

	struct user user = open_user("Simn1");

	random_fill(&generator, arena, length);
	assert_int_equal(run_io(&user, KW_IO_WRITE, KW_IO_FUA, 7, length / 512, arena), 0);
	assert_true(memcmp(drive_disk() + 7 * 512, arena, length) == 0);
	assert_int_equal(drive_observe().largest_transfer, 32 * KW_KIB);
	assert_int_equal(drive_observe().forced_writes, drive_observe().commands);

	assert_int_equal(run_io(&user, KW_IO_UNMAP, 0, 8, 3, NULL), 0);
	assert_int_equal(run_io(&user, KW_IO_WRITE_ZEROES, 0, 90, 200, NULL), 0);
	assert_int_equal(run_io(&user, KW_IO_FLUSH, 0, 0, 1, NULL), 0);
	assert_int_equal(drive_observe().flushes, 1);
	memset(arena + (8 - 7) * 512, 0, 3 * 512);
	memset(arena + (90 - 7) * 512, 0, 200 * 512);
	assert_int_equal(run_io(&user, KW_IO_READ, 0, 7, length / 512, arena + KW_MIB), 0);
	assert_true(memcmp(arena + KW_MIB, arena, length) == 0);

	close_user(&user);
	call("bdev_nvme_detach_controller", json_pack("{ss}", "name", "Sim"));
	await(!drive_observe().is_open);
	drive_discard();
}

static void a_bdev_gives_the_drives_own_answer_to_flush_and_fua(void **state)
{
	const kw_status failures[] = {
		KW_STATUS_MEDIA(NVME_SC_WRITE_FAULT) | NVME_SC_DNR,
		NVME_SC_CAP_EXCEEDED | NVME_SC_DNR,
	};
	const enum kw_io_type types[] = {KW_IO_FLUSH, KW_IO_WRITE, KW_IO_WRITE_ZEROES};

	drive_plug(&(struct drive_model){0});
	call("bdev_nvme_attach_controller",
	     json_pack("{ss ss ss}", "name", "Sim", "trtype", "PCIe", "traddr", DRIVE_ADDRESS));

	struct user user = open_user("Simn1");

	for (size_t i = 0; i < KW_COUNT_OF(types); i++) {
		void *data = types[i] == KW_IO_WRITE ? arena : NULL;
		uint16_t flags = types[i] == KW_IO_FLUSH ? 0 : KW_IO_FUA;

		for (size_t j = 0; j < KW_COUNT_OF(failures); j++) {
			drive_set_faults((struct drive_faults){.io_status = failures[j]});
			assert_int_equal(run_io(&user, types[i], flags, 0, 1, data), failures[j]);
		}
		drive_set_faults((struct drive_faults){0});
		assert_int_equal(run_io(&user, types[i], flags, 0, 1, data), NVME_SC_SUCCESS);
	}
	assert_int_equal(drive_observe().flushes, 1);
	assert_int_equal(drive_observe().forced_writes, 2);

	close_user(&user);
	call("bdev_nvme_detach_controller", json_pack("{ss}", "name", "Sim"));
	await(!drive_observe().is_open);
	drive_discard();
}

int main(int argc, char **argv)
{
	const struct CMUnitTest tests[] = {
		embedded_test(scattered_buffers_arrive_by_prps),
		embedded_test(scattered_buffers_arrive_with_large_pages),
		embedded_test(scattered_buffers_arrive_by_sgls),
		embedded_test(transfers_at_the_edges_are_not_copied),
		embedded_test(memory_added_later_is_not_copied),
		embedded_test(a_buffer_may_span_two_regions),
		embedded_test(more_bounced_requests_than_buffers_all_end),
		embedded_test(a_bdev_splits_at_the_limit_and_at_boundaries),
		embedded_test(a_bdev_gives_the_drives_own_answer_to_flush_and_fua),
	};

	cmocka_set_test_filter(argv[1]);
	return cmocka_run_group_tests(tests, start_host, stop_host);
}
