/* Compare, compare-and-write and copy, and the order that holds impose. */
#include "bdev_user.h"

#include <unistd.h>

#define BLOCK 512UL
#define BLOCKS 2048
#define MAX_STUCK 16
#define ROUNDS 1500

/* A disk in memory that takes 64 blocks at a time, and can leave its writes unfinished. */
static struct {
	struct kw_bdev bdev;
	uint8_t data[BLOCKS * BLOCK];
	bool sticks;
	struct kw_io *stuck[MAX_STUCK];
	unsigned int stuck_count;
	unsigned int native_count;
} disk;

static uint8_t zeros[BLOCK];
static uint8_t ones[BLOCK];
static uint8_t twos[BLOCK];

static kw_status carry_out(const struct kw_io *io)
{
	struct kw_iov_cursor data = {.iov = io->iov};
	uint8_t *place = disk.data + kw_io_offset_bytes(io);

	if (io->type == KW_IO_READ)
		kw_iov_scatter(&data, place, kw_io_bytes(io));
	else if (io->type == KW_IO_WRITE)
		kw_iov_gather(place, &data, kw_io_bytes(io));
	else if (io->type == KW_IO_COMPARE_AND_WRITE)
		disk.native_count++;
	else
		memset(place, 0, kw_io_bytes(io));
	return NVME_SC_SUCCESS;
}

static kw_status submit(struct kw_bdev_channel *channel, struct kw_io *io)
{
	if (io->type == KW_IO_READ || !disk.sticks)
		return carry_out(io);
	if (disk.stuck_count == MAX_STUCK)
		abort();
	disk.stuck[disk.stuck_count++] = io;
	return KW_STATUS_PENDING;
}

static void finish_one_stuck(void)
{
	struct kw_io *io = disk.stuck[--disk.stuck_count];

	kw_bdev_complete(io, carry_out(io));
}

static void destroy(struct kw_bdev *bdev)
{
}

static void create_disk(uint32_t native_blocks)
{
	static const struct kw_bdev_ops ops = {"Test disk", .submit = submit, .destroy = destroy};
	struct kw_error err;

	memset(&disk, 0, sizeof(disk));
	disk.bdev = (struct kw_bdev){
		.info = {.name = "Disk",
			 .block_size = BLOCK,
			 .block_count = BLOCKS,
			 .can_unmap = true},
		.limits = {.max_transfer_blocks = 64,
			   .max_unmap_blocks = 64,
			   .native_compare_write_blocks = native_blocks},
		.ops = &ops,
	};
	kw_control_lock();
	assert_int_equal(kw_bdev_register(&disk.bdev, &err), 0);
	kw_control_unlock();
}

static void delete_disk(struct user *last)
{
	close_user(last);
	kw_control_lock();
	kw_bdev_unregister(&disk.bdev);
	kw_control_unlock();
}

static void describe_swap(struct job *job, const struct user *user, uint64_t offset, uint64_t count,
			  void *expected, void *data)
{
	describe_job(job, user, KW_IO_COMPARE_AND_WRITE, offset, count, data);
	job->segments[1] = (struct iovec){expected, count * BLOCK};
	job->io.expected = &job->segments[1];
}

static void run_passes(void)
{
	for (int pass = 0; pass < 30; pass++)
		kw_reactor_poll();
}

static void start_swap(struct job *job, const struct user *user, uint64_t offset, void *expected,
		       void *data)
{
	describe_swap(job, user, offset, 1, expected, data);
	start_job(job, user);
	run_passes();
}

static void start_change(struct job *job, const struct user *user, enum kw_io_type type,
			 uint64_t offset, uint64_t count, void *data)
{
	describe_job(job, user, type, offset, count, data);
	start_job(job, user);
	run_passes();
}

static void the_first_difference_is_located(void **state)
{
	uint64_t generator = random_seed();

	create_disk(0);
	struct user user = open_user("Disk");

	random_fill(&generator, disk.data, sizeof(disk.data));
	for (int round = 0; round < 40; round++) {
		uint32_t count = 1 + random_below(&generator, 700);
		uint32_t at = random_below(&generator, count * BLOCK);
		struct job job;

		describe_job(&job, &user, KW_IO_COMPARE, 5, count, NULL);
		job.io.flags = KW_IO_LOCATE;
		add_random_segments(&job, &generator, count * BLOCK);
		kw_iov_scatter(&(struct kw_iov_cursor){job.segments}, disk.data + 5 * BLOCK,
			       count * BLOCK);
		if (round % 2) {
			job.io.type = KW_IO_COMPARE_AND_WRITE;
			job.io.expected = job.segments;
		}
		assert_int_equal(run_job(&job, &user), NVME_SC_SUCCESS);
		disk.data[5 * BLOCK + at] ^= 1;
		job.is_over = false;
		assert_int_equal(run_job(&job, &user), KW_STATUS_MISCOMPARE | NVME_SC_DNR);
		assert_int_equal(job.io.equal_bytes, at);
		free_segments(&job);
	}
	delete_disk(&user);
}

static void a_copy_is_a_memmove(void **state)
{
	static uint8_t expected[sizeof(disk.data)];
	uint64_t generator = random_seed();
	struct job job;

	create_disk(0);
	struct user user = open_user("Disk");

	for (int round = 0; round < 20; round++) {
		uint32_t count = 1 + random_below(&generator, BLOCKS);
		uint32_t from = random_below(&generator, BLOCKS - count + 1);
		uint32_t to = random_below(&generator, BLOCKS - count + 1);

		random_fill(&generator, expected, sizeof(expected));
		memcpy(disk.data, expected, sizeof(expected));
		memmove(expected + to * BLOCK, expected + from * BLOCK, count * BLOCK);
		describe_job(&job, &user, KW_IO_COPY, to, count, NULL);
		job.io.source_blocks = from;
		assert_int_equal(run_job(&job, &user), NVME_SC_SUCCESS);
		assert_true(memcmp(disk.data, expected, sizeof(expected)) == 0);
	}
	describe_job(&job, &user, KW_IO_COPY, 0, 2, NULL);
	job.io.source_blocks = UINT64_MAX;
	assert_int_equal(run_job(&job, &user), NVME_SC_LBA_RANGE | NVME_SC_DNR);
	delete_disk(&user);
}

static void changes_and_holds_take_turns(void **state)
{
	struct job unmap;
	struct job first;
	struct job write;
	struct job second;
	struct job neighbour;

	create_disk(0);
	struct user one = open_user("Disk");
	struct user other = open_user("Disk");

	memset(disk.data, 9, sizeof(disk.data));
	disk.sticks = true;
	start_change(&unmap, &other, KW_IO_UNMAP, 0, 100, NULL);
	disk.sticks = false;
	/* Each finds what it expects only if the order is kept. */
	start_swap(&first, &one, 7, zeros, ones);
	start_change(&write, &other, KW_IO_WRITE, 7, 1, twos);
	start_swap(&second, &one, 7, twos, ones);
	start_change(&neighbour, &other, KW_IO_WRITE, 101, 1, twos);
	assert_true(neighbour.is_over);
	assert_int_equal(disk.stuck_count, 2);
	finish_one_stuck();
	run_passes();
	assert_false(first.is_over || write.is_over || second.is_over);
	finish_one_stuck();
	poll_until(&second.is_over);
	assert_true(unmap.is_over && first.is_over && write.is_over);
	assert_int_equal(unmap.status | first.status | write.status | second.status, 0);
	assert_memory_equal(disk.data + 7 * BLOCK, ones, BLOCK);
	close_user(&other);
	delete_disk(&one);
}

static void what_waits_ends_with_its_channel_or_its_lease(void **state)
{
	struct job holder;
	struct job write;
	struct job swap;
	struct job copy;
	struct job stale;
	kw_lease lease = KW_LEASE_ENDLESS;

	create_disk(0);
	struct user one = open_user("Disk");
	struct user other = open_user("Disk");

	disk.sticks = true;
	start_swap(&holder, &one, 0, zeros, ones);
	start_change(&write, &other, KW_IO_WRITE, 0, 1, twos);
	start_swap(&swap, &other, 0, ones, twos);
	start_change(&copy, &other, KW_IO_COPY, 0, 1, NULL);
	describe_job(&stale, &one, KW_IO_WRITE, 0, 1, twos);
	stale.io.lease = &lease;
	start_job(&stale, &one);
	close_user(&other);
	lease = 0;
	poll_until(&stale.is_over);
	assert_true(write.status == KW_STATUS_CANCELLED && swap.status == KW_STATUS_CANCELLED);
	assert_true(copy.status == KW_STATUS_CANCELLED && stale.status == KW_STATUS_CANCELLED);
	assert_int_equal(disk.stuck_count, 1);
	finish_one_stuck();
	delete_disk(&one);
	assert_int_equal(holder.status, NVME_SC_SUCCESS);
}

static void a_native_one_goes_to_the_back_end(void **state)
{
	struct job job;

	create_disk(1);
	struct user user = open_user("Disk");

	describe_swap(&job, &user, 0, 1, zeros, ones);
	assert_int_equal(run_job(&job, &user), NVME_SC_SUCCESS);
	describe_swap(&job, &user, 0, 2, disk.data, disk.data);
	assert_int_equal(run_job(&job, &user), NVME_SC_AWU_EXCEEDED | NVME_SC_DNR);
	assert_int_equal(disk.native_count, 1);
	delete_disk(&user);
}

/* Other threads */

static pthread_barrier_t turn;

static void *stop_polling(void *unused)
{
	struct job write;

	embed_reactor(NULL);
	struct user user = open_user("Disk");

	pthread_barrier_wait(&turn);
	pthread_barrier_wait(&turn);
	disk.sticks = true;
	start_change(&write, &user, KW_IO_WRITE, 0, 1, twos);
	pthread_barrier_wait(&turn);
	pthread_barrier_wait(&turn);
	finish_one_stuck();
	close_user(&user);
	leave_reactor(NULL);
	return NULL;
}

static void a_reactor_that_does_not_poll_hangs_nothing(void **state)
{
	pthread_t thread;
	struct job job;

	create_disk(0);
	struct user user = open_user("Disk");

	pthread_barrier_init(&turn, NULL, 2);
	pthread_create(&thread, NULL, stop_polling, NULL);
	pthread_barrier_wait(&turn);
	describe_swap(&job, &user, 0, 1, zeros, ones);
	assert_int_equal(run_job(&job, &user), NVME_SC_SUCCESS);
	pthread_barrier_wait(&turn);
	pthread_barrier_wait(&turn);
	describe_swap(&job, &user, 0, 1, ones, zeros);
	assert_int_equal(run_job(&job, &user), NVME_SC_NS_NOT_READY);
	pthread_barrier_wait(&turn);
	pthread_join(thread, NULL);
	delete_disk(&user);
}

struct racer {
	pthread_t thread;
	void (*step)(struct racer *racer, const struct user *user);
	uint64_t steps;
	uint64_t faults;
};

/* Sleeps while it waits, so that the race is quick on few cores too. */
static kw_status run_sleepily(struct job *job, const struct user *user)
{
	start_job(job, user);
	while (!job->is_over) {
		if (!kw_reactor_poll())
			usleep(1);
	}
	return job->status;
}

/* Counts in block 0, and writes block 1 back as it was. */
static void try_increment(struct racer *racer, const struct user *user)
{
	uint64_t old[2 * BLOCK / sizeof(uint64_t)];
	uint64_t new[KW_COUNT_OF(old)];
	struct job job;

	run_io(user, KW_IO_READ, 0, 0, 2, old);
	memcpy(new, old, sizeof(new));
	new[0]++;
	describe_swap(&job, user, 0, 2, old, new);
	racer->steps += run_sleepily(&job, user) == NVME_SC_SUCCESS;
}

static void overwrite(struct racer *racer, const struct user *user)
{
	uint64_t block[BLOCK / sizeof(uint64_t)];
	struct job job;

	run_io(user, KW_IO_READ, 0, 1, 1, block);
	racer->faults += block[0] != racer->steps;
	block[0] = ++racer->steps;
	describe_job(&job, user, KW_IO_WRITE, 1, 1, block);
	racer->faults += run_sleepily(&job, user) != NVME_SC_SUCCESS;
	usleep(1);
}

static void *race(void *arg)
{
	struct racer *racer = arg;

	embed_reactor(NULL);
	pthread_barrier_wait(&turn);
	/* Channels come and go amid the others' holds. */
	for (uint64_t goal = ROUNDS / 10; goal <= ROUNDS; goal += ROUNDS / 10) {
		struct user user = open_user("Ram");

		while (racer->steps < goal)
			racer->step(racer, &user);
		close_user(&user);
	}
	leave_reactor(NULL);
	return NULL;
}

static void racing_reactors_lose_nothing(void **state)
{
	struct racer racers[] = {
		{.step = try_increment}, {.step = try_increment}, {.step = overwrite}};
	uint64_t block[BLOCK / sizeof(uint64_t)];

	call("bdev_malloc_create",
	     json_pack("{ss si si}", "name", "Ram", "num_blocks", 8, "block_size", (int)BLOCK));
	pthread_barrier_init(&turn, NULL, KW_COUNT_OF(racers));
	for (size_t i = 0; i < KW_COUNT_OF(racers); i++)
		pthread_create(&racers[i].thread, NULL, race, &racers[i]);
	for (size_t i = 0; i < KW_COUNT_OF(racers); i++)
		pthread_join(racers[i].thread, NULL);
	struct user user = open_user("Ram");

	run_io(&user, KW_IO_READ, 0, 0, 1, block);
	close_user(&user);
	call("bdev_malloc_delete", json_pack("{ss}", "name", "Ram"));
	assert_int_equal(racers[2].faults, 0);
	assert_int_equal(block[0], 2 * ROUNDS);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		embedded_test(racing_reactors_lose_nothing),
		embedded_test(the_first_difference_is_located),
		embedded_test(a_copy_is_a_memmove),
		embedded_test(changes_and_holds_take_turns),
		embedded_test(what_waits_ends_with_its_channel_or_its_lease),
		embedded_test(a_native_one_goes_to_the_back_end),
		embedded_test(a_reactor_that_does_not_poll_hangs_nothing),
	};

	memset(ones, 1, sizeof(ones));
	memset(twos, 2, sizeof(twos));
	return cmocka_run_group_tests(tests, enter_runtime, NULL);
}
