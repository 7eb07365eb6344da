/* The block layer over a back end that checks its own limits, and completes I/O in any order. */
#include "bdev_user.h"
#include "env/dma.h"

#include <errno.h>

#define MAX_HELD 512
#define NEVER UINT32_MAX
#define FAULT KW_STATUS_MEDIA(NVME_SC_WRITE_FAULT)

static struct {
	struct kw_bdev bdev;
	uint8_t *cache;
	uint8_t *medium;
	struct kw_io *held[MAX_HELD];
	uint32_t held_count;
	uint32_t inline_percent;
	uint32_t submissions;
	uint32_t successes_left;
	bool is_destroyed;
} disk;

static uint64_t generator;

static void assert_within(uint64_t value, uint32_t limit)
{
	assert_in_range(value, 1, limit ? limit : UINT64_MAX);
}

static void check_transfer(const struct kw_bdev_limits *limits, const struct kw_io *io)
{
	uint32_t alignment = KW_MAX(limits->buffer_alignment, 1);
	uint32_t boundary = limits->boundary_blocks;
	uint64_t length = 0;

	assert_within(io->block_count, limits->max_transfer_blocks);
	assert_within(io->iov_count, limits->max_segments);
	if (boundary)
		assert_within(io->offset_blocks % boundary + io->block_count, boundary);
	for (unsigned int i = 0; i < io->iov_count; i++) {
		assert_int_equal((uintptr_t)io->iov[i].iov_base % alignment, 0);
		assert_int_equal(io->iov[i].iov_len % alignment, 0);
		length += io->iov[i].iov_len;
	}
	assert_int_equal(length, kw_io_bytes(io));
}

static void check_limits(const struct kw_bdev_limits *limits, const struct kw_io *io)
{
	assert_false(limits->no_fua && (io->flags & KW_IO_FUA));
	assert_true(io->offset_blocks + io->block_count <= disk.bdev.info.block_count);
	if (io->type == KW_IO_READ || io->type == KW_IO_WRITE || io->type == KW_IO_COMPARE)
		check_transfer(limits, io);
	if (io->type == KW_IO_UNMAP)
		assert_within(io->block_count, limits->max_unmap_blocks);
	if (io->type == KW_IO_WRITE_ZEROES) {
		assert_false(limits->no_write_zeroes);
		assert_within(io->block_count, limits->max_zeroes_blocks);
	}
}

static size_t disk_size(void)
{
	return disk.bdev.info.block_count * disk.bdev.info.block_size;
}

static kw_status compare(const struct kw_io *io)
{
	const uint8_t *stored = (const uint8_t *)disk.cache + kw_io_offset_bytes(io);

	for (unsigned int i = 0; i < io->iov_count; stored += io->iov[i++].iov_len) {
		if (memcmp(stored, io->iov[i].iov_base, io->iov[i].iov_len) != 0)
			return KW_STATUS_MEDIA(NVME_SC_COMPARE_FAILED);
	}
	return NVME_SC_SUCCESS;
}

/* Data moves only now, so a buffer that was reused too early shows. */
static kw_status carry_out(const struct kw_io *io)
{
	struct kw_iov_cursor data = {.iov = io->iov};
	uint64_t offset = kw_io_offset_bytes(io);

	if (disk.successes_left-- == 0)
		return FAULT;
	if (io->type == KW_IO_COMPARE)
		return compare(io);
	if (io->type == KW_IO_READ)
		kw_iov_scatter(&data, disk.cache + offset, kw_io_bytes(io));
	else if (io->type == KW_IO_WRITE)
		kw_iov_gather(disk.cache + offset, &data, kw_io_bytes(io));
	else if (io->type == KW_IO_FLUSH)
		memcpy(disk.medium, disk.cache, disk_size());
	else
		memset(disk.cache + offset, 0, kw_io_bytes(io));
	if (io->flags & KW_IO_FUA)
		memcpy(disk.medium + offset, disk.cache + offset, kw_io_bytes(io));
	return NVME_SC_SUCCESS;
}

static kw_status submit(struct kw_bdev_channel *channel, struct kw_io *io)
{
	check_limits(&disk.bdev.limits, io);
	disk.submissions++;
	memset(io->backend, 0xa5, sizeof(io->backend));
	if (random_below(&generator, 100) < disk.inline_percent)
		return carry_out(io);
	if (disk.held_count >= MAX_HELD)
		abort();
	disk.held[disk.held_count++] = io;
	return KW_STATUS_PENDING;
}

static void complete_any(void)
{
	assert_true(disk.held_count > 0);

	uint32_t index = random_below(&generator, disk.held_count);
	struct kw_io *io = disk.held[index];

	disk.held[index] = disk.held[--disk.held_count];
	kw_bdev_complete(io, carry_out(io));
}

static void complete_all(void)
{
	while (disk.held_count > 0)
		complete_any();
}

static void destroy(struct kw_bdev *bdev)
{
	free(disk.cache);
	free(disk.medium);
	disk.is_destroyed = true;
}

static struct user create_disk(uint32_t block_size, uint32_t blocks, struct kw_bdev_limits limits)
{
	static const struct kw_bdev_ops ops = {
		.product_name = "Test disk",
		.submit = submit,
		.destroy = destroy,
	};
	struct kw_error err;

	memset(&disk, 0, sizeof(disk));
	disk.bdev.info.name = "Disk";
	disk.bdev.info.block_size = block_size;
	disk.bdev.info.block_count = blocks;
	disk.bdev.info.can_unmap = true;
	disk.bdev.info.unmap_zeroes = true;
	disk.bdev.limits = limits;
	disk.bdev.ops = &ops;
	disk.cache = calloc(blocks, block_size);
	disk.medium = calloc(blocks, block_size);
	disk.successes_left = NEVER;
	kw_control_lock();
	assert_int_equal(kw_bdev_register(&disk.bdev, &err), 0);
	kw_control_unlock();
	return open_user("Disk");
}

static void unregister_disk(void)
{
	kw_control_lock();
	kw_bdev_unregister(&disk.bdev);
	kw_control_unlock();
}

static void delete_disk(struct user *user)
{
	close_user(user);
	unregister_disk();
	assert_true(disk.is_destroyed);
}

static uint32_t draw_limit(uint32_t most)
{
	return random_below(&generator, 2) ? 1 + random_below(&generator, most) : 0;
}

static struct kw_bdev_limits draw_limits(uint32_t block_size)
{
	static const uint32_t alignments[] = {0, 4, 512, 4096};
	uint32_t alignment = alignments[random_below(&generator, KW_COUNT_OF(alignments))];
	struct kw_bdev_limits limits = {0};

	limits.buffer_alignment = alignment && block_size % alignment ? 512 : alignment;
	limits.max_transfer_blocks = draw_limit(20);
	limits.max_segments = draw_limit(20);
	limits.boundary_blocks = draw_limit(50);
	limits.max_unmap_blocks = draw_limit(20);
	limits.max_zeroes_blocks = draw_limit(20);
	limits.no_write_zeroes = random_below(&generator, 2);
	limits.no_fua = random_below(&generator, 2);
	return limits;
}

#define JOBS 6
/* More than one bounce buffer holds. */
#define BYTES_PER_JOB (160 * KW_KIB)

static void run_round(const struct user *user, uint8_t *expected)
{
	uint32_t share = disk.bdev.info.block_count / JOBS;
	struct job jobs[JOBS];

	for (uint32_t i = 0; i < JOBS; i++) {
		draw_job(&jobs[i], user, &generator, i * share, share, expected);
		start_job(&jobs[i], user);
	}
	for (uint32_t i = 0; i < JOBS; i++) {
		const struct kw_io *io = &jobs[i].io;
		const uint8_t *store = io->flags & KW_IO_FUA ? disk.medium : disk.cache;
		uint64_t offset = kw_io_offset_bytes(io);

		while (!jobs[i].is_over)
			complete_any();
		assert_true(memcmp(store + offset, expected + offset, kw_io_bytes(io)) == 0);
		check_job(&jobs[i], expected);
	}
	assert_int_equal(disk.held_count, 0);
	assert_true(memcmp(disk.cache, expected, disk_size()) == 0);
}

static void any_io_fits_any_limits_and_moves_the_right_bytes(void **state)
{
	static const uint32_t block_sizes[] = {512, 512, 1536, 4096, 4096, KW_BDEV_BLOCK_SIZE_MAX};

	generator = random_seed();
	for (unsigned int trial = 0; trial < 120; trial++) {
		uint32_t block_size = block_sizes[trial % KW_COUNT_OF(block_sizes)];
		uint32_t blocks = JOBS * (BYTES_PER_JOB / block_size + 1);
		struct user user = create_disk(block_size, blocks, draw_limits(block_size));
		uint8_t *expected = calloc(blocks, block_size);

		disk.inline_percent = 50 * random_below(&generator, 3);
		for (unsigned int round = 0; round < 4; round++)
			run_round(&user, expected);
		free(expected);
		delete_disk(&user);
	}
}

static void io_within_the_limits_reaches_the_back_end_itself(void **state)
{
	struct kw_bdev_limits limits = {.max_transfer_blocks = 8, .buffer_alignment = 512};
	struct user user = create_disk(512, 64, limits);
	struct job job;

	describe_job(&job, &user, KW_IO_WRITE, 3, 8, kw_bdev_zeros());
	start_job(&job, &user);
	assert_int_equal(disk.held_count, 1);
	assert_ptr_equal(disk.held[0], &job.io);
	complete_all();
	delete_disk(&user);
}

static unsigned int device_calls;

static int map_for_device(struct kw_dma_subscriber *device, void *start, size_t size,
			  uintptr_t *mapping, struct kw_error *err)
{
	device_calls++;
	*mapping = (uintptr_t)start;
	return 0;
}

static void unmap_for_device(struct kw_dma_subscriber *device, void *start, size_t size,
			     uintptr_t mapping)
{
	device_calls++;
}

/* Its reactor would stand still for as long as a device takes to pin any memory, a guest's too. */
static void a_channel_opens_and_closes_without_a_device_mapping_memory(void **state)
{
	struct kw_dma_subscriber device = {.map = map_for_device, .unmap = unmap_for_device};
	struct kw_error err;

	assert_int_equal(kw_dma_subscribe(&device, &err), 0);
	device_calls = 0;

	struct user user = create_disk(512, 64, (struct kw_bdev_limits){.buffer_alignment = 512});

	delete_disk(&user);

	unsigned int calls = device_calls;

	kw_dma_unsubscribe(&device);
	assert_int_equal(calls, 0);
}

static void a_failed_piece_fails_the_io_once_the_others_are_back(void **state)
{
	const uint32_t blocks = 50;
	struct kw_bdev_limits limits = {.max_transfer_blocks = 1, .no_fua = true};
	struct user user = create_disk(512, blocks, limits);
	struct job job;

	/* The last to fail is the flush that stands in for FUA. */
	for (uint32_t failing = 0; failing <= blocks; failing++) {
		disk.successes_left = failing;
		disk.inline_percent = 50 * (failing % 3);
		describe_job(&job, &user, KW_IO_WRITE, 0, blocks, kw_bdev_zeros());
		job.io.flags = KW_IO_FUA;
		start_job(&job, &user);
		while (!job.is_over)
			complete_any();
		assert_int_equal(job.status, FAULT);
		assert_int_equal(disk.held_count, 0);
	}
	delete_disk(&user);
}

static void closing_cancels_what_is_parked_and_waits_for_the_rest(void **state)
{
	struct user user = create_disk(512, 1000, (struct kw_bdev_limits){.max_unmap_blocks = 1});
	struct job jobs[2];

	for (size_t i = 0; i < KW_COUNT_OF(jobs); i++) {
		describe_job(&jobs[i], &user, KW_IO_UNMAP, 0, 1000, NULL);
		start_job(&jobs[i], &user);
	}

	uint32_t submissions = disk.submissions;

	unregister_disk();
	kw_bdev_channel_close(user.channel, &user.closed);
	assert_false(jobs[1].is_over);
	assert_int_equal(run_io(&user, KW_IO_FLUSH, 0, 0, 0, NULL), KW_STATUS_CANCELLED);
	while (kw_reactor_poll())
		continue;
	assert_true(jobs[1].is_over);
	assert_false(jobs[0].is_over || user.has_closed || disk.is_destroyed);
	complete_all();
	finish_closing(&user);
	assert_int_equal(jobs[0].status, KW_STATUS_CANCELLED);
	assert_int_equal(jobs[1].status, KW_STATUS_CANCELLED);
	assert_int_equal(disk.submissions, submissions);
	assert_true(disk.is_destroyed);
}

static void no_piece_starts_once_the_lease_has_ended(void **state)
{
	struct user user = create_disk(512, 1000, (struct kw_bdev_limits){.max_unmap_blocks = 1});
	kw_lease lease = KW_LEASE_ENDLESS;
	struct job job;

	describe_job(&job, &user, KW_IO_UNMAP, 0, 1000, NULL);
	job.io.lease = &lease;
	start_job(&job, &user);

	uint32_t submissions = disk.submissions;

	lease = 0;
	complete_all();
	assert_int_equal(job.status, KW_STATUS_CANCELLED);
	assert_int_equal(disk.submissions, submissions);
	unregister_disk();
	close_user(&user);
}

static void a_channel_moves_while_stalled_ones_hold_every_piece(void **state)
{
	struct kw_bdev_limits limits = {.max_unmap_blocks = 1, .buffer_alignment = 512};
	struct user user = create_disk(512, 1000, limits);
	struct user stalled[10];
	struct job jobs[KW_COUNT_OF(stalled)];
	_Alignas(2) uint8_t data[1 + 8 * 512];

	for (size_t i = 0; i < KW_COUNT_OF(stalled); i++) {
		stalled[i] = open_user("Disk");
		describe_job(&jobs[i], &stalled[i], KW_IO_UNMAP, 100, 900, NULL);
		start_job(&jobs[i], &stalled[i]);
	}
	random_fill(&generator, data, sizeof(data));
	disk.inline_percent = 100;
	disk.submissions = 0;
	assert_int_equal(run_io(&user, KW_IO_WRITE, 0, 0, 8, data + 1), NVME_SC_SUCCESS);
	assert_int_equal(disk.submissions, 8);
	assert_memory_equal(disk.cache, data + 1, sizeof(data) - 1);
	complete_all();
	for (size_t i = 0; i < KW_COUNT_OF(stalled); i++) {
		assert_true(jobs[i].is_over);
		close_user(&stalled[i]);
	}
	delete_disk(&user);
}

static void bad_io_gets_its_status_without_reaching_the_back_end(void **state)
{
	const uint64_t ranges[][2] = {{64, 1}, {63, 2}, {65, 0}, {UINT64_MAX, 2}, {1, UINT64_MAX}};
	const enum kw_io_type changes[] = {KW_IO_WRITE, KW_IO_UNMAP, KW_IO_WRITE_ZEROES};
	struct user user = create_disk(512, 64, (struct kw_bdev_limits){0});

	for (size_t i = 0; i < KW_COUNT_OF(ranges); i++)
		assert_int_equal(run_io(&user, KW_IO_UNMAP, 0, ranges[i][0], ranges[i][1], NULL),
				 NVME_SC_LBA_RANGE | NVME_SC_DNR);
	assert_int_equal(run_io(&user, KW_IO_UNMAP, 0, 64, 0, NULL), NVME_SC_SUCCESS);
	disk.bdev.info.can_unmap = false;
	assert_int_equal(run_io(&user, KW_IO_UNMAP, 0, 0, 1, NULL),
			 NVME_SC_INVALID_OPCODE | NVME_SC_DNR);
	disk.bdev.info.read_only = true;
	for (size_t i = 0; i < KW_COUNT_OF(changes); i++)
		assert_int_equal(run_io(&user, changes[i], 0, 0, 1, kw_bdev_zeros()),
				 NVME_SC_NS_WRITE_PROTECTED | NVME_SC_DNR);
	assert_int_equal(disk.submissions, 0);
	delete_disk(&user);
}

static void a_compare_is_split_and_bounced_like_a_write(void **state)
{
	const struct kw_bdev_limits limits = {.max_transfer_blocks = 3, .buffer_alignment = 2};
	struct user user = create_disk(512, 64, limits);
	_Alignas(2) uint8_t data[1 + 8 * 512];

	random_fill(&generator, data, sizeof(data));
	disk.inline_percent = 100;
	disk.bdev.info.can_compare = true;
	disk.bdev.info.read_only = true;
	for (size_t shift = 0; shift < 2; shift++) {
		uint8_t *blocks = data + shift;

		memcpy(disk.cache + 5UL * 512, blocks, sizeof(data) - 1);
		assert_int_equal(run_io(&user, KW_IO_COMPARE, 0, 5, 8, blocks), NVME_SC_SUCCESS);
		blocks[sizeof(data) - 2] ^= 1;
		assert_int_equal(run_io(&user, KW_IO_COMPARE, 0, 5, 8, blocks),
				 KW_STATUS_MEDIA(NVME_SC_COMPARE_FAILED));
	}
	delete_disk(&user);
}

static void count_event(void *counts, enum kw_bdev_event event)
{
	((unsigned int *)counts)[event]++;
}

static void a_claim_excludes_others_and_its_holder_hears_of_changes(void **state)
{
	struct user user = create_disk(512, 64, (struct kw_bdev_limits){0});
	unsigned int events[2] = {0};
	struct kw_bdev_user claimant = {"a test", count_event, events};
	struct kw_error err;

	kw_control_lock();
	assert_null(kw_bdev_open("Disk", &claimant, &err));
	kw_control_unlock();
	close_user(&user);
	kw_control_lock();

	struct kw_bdev_handle *handle = kw_bdev_open("Disk", &claimant, &err);

	assert_null(kw_bdev_open("Disk", &(struct kw_bdev_user){0}, &err));
	assert_contains(err.message, "claimed by a test");
	assert_int_equal(kw_bdev_resize(&disk.bdev, 63, &err), -1);
	assert_int_equal(err.code, -EBUSY);
	assert_int_equal(kw_bdev_resize(&disk.bdev, 64, &err), 0);
	assert_int_equal(kw_bdev_resize(&disk.bdev, 65, &err), 0);
	kw_bdev_unregister(&disk.bdev);
	assert_int_equal(events[KW_BDEV_RESIZED], 1);
	assert_int_equal(events[KW_BDEV_REMOVED], 1);
	assert_false(disk.is_destroyed);
	kw_bdev_close(handle);
	assert_true(disk.is_destroyed);
	kw_control_unlock();
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		embedded_test(any_io_fits_any_limits_and_moves_the_right_bytes),
		embedded_test(io_within_the_limits_reaches_the_back_end_itself),
		embedded_test(a_channel_opens_and_closes_without_a_device_mapping_memory),
		embedded_test(a_failed_piece_fails_the_io_once_the_others_are_back),
		embedded_test(closing_cancels_what_is_parked_and_waits_for_the_rest),
		embedded_test(no_piece_starts_once_the_lease_has_ended),
		embedded_test(a_channel_moves_while_stalled_ones_hold_every_piece),
		embedded_test(bad_io_gets_its_status_without_reaching_the_back_end),
		embedded_test(a_compare_is_split_and_bounced_like_a_write),
		embedded_test(a_claim_excludes_others_and_its_holder_hears_of_changes),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
