/* The stacking plumbing, between a user and a disk that shows what reaches it. */
#include "bdev_user.h"

#define BLOCK 512
#define BLOCKS 4096
/* More than a reactor has children. */
#define FLOOD 20000

/* Keeps each I/O until the test ends it, or its channel closes. */
static struct {
	struct kw_bdev bdev;
	struct kw_io *stuck[FLOOD];
	unsigned int stuck_count;
} disk;

static uint8_t buffer[BLOCK];

static kw_status submit(struct kw_bdev_channel *channel, struct kw_io *io)
{
	disk.stuck[disk.stuck_count++] = io;
	return KW_STATUS_PENDING;
}

static void finish_stuck(kw_status status)
{
	while (disk.stuck_count > 0)
		kw_bdev_complete(disk.stuck[--disk.stuck_count], status);
}

static void cancel(struct kw_bdev_channel *channel)
{
	finish_stuck(KW_STATUS_CANCELLED);
}

static void destroy(struct kw_bdev *bdev)
{
	bdev->ops = NULL;
}

static const struct kw_bdev_ops disk_ops = {"Test disk", .submit = submit, .cancel = cancel,
					    .destroy = destroy};

static void split(const char *base)
{
	call("bdev_split_create", json_pack("{s:s, s:i}", "base_bdev", base, "split_count", 2));
}

static void unsplit(const char *base)
{
	call("bdev_split_delete", json_pack("{s:s}", "base_bdev", base));
}

static void delay(const char *base, const char *name, int latency_us)
{
	call("bdev_delay_create",
	     json_pack("{s:s, s:s, s:i, s:i, s:i, s:i}", "base_bdev_name", base, "name", name,
		       "avg_read_latency", latency_us, "p99_read_latency", latency_us,
		       "avg_write_latency", latency_us, "p99_write_latency", latency_us));
}

static void undelay(const char *name)
{
	call("bdev_delay_delete", json_pack("{s:s}", "name", name));
}

static void create_split_disk(void)
{
	struct kw_error err;

	disk.bdev = (struct kw_bdev){
		.info = {.name = "Disk", .block_size = BLOCK, .block_count = BLOCKS},
		.limits.native_compare_write_blocks = 4,
		.ops = &disk_ops,
	};
	kw_control_lock();
	assert_int_equal(kw_bdev_register(&disk.bdev, &err), 0);
	kw_control_unlock();
	split("Disk");
}

static void delete_split_disk(void)
{
	kw_control_lock();
	kw_bdev_unregister(&disk.bdev);
	kw_control_unlock();
	assert_null(disk.bdev.ops);
	unsplit("Disk");
}

static void start_write(struct job *job, const struct user *user, const kw_lease *lease)
{
	describe_job(job, user, KW_IO_WRITE, 3, 1, buffer);
	job->io.lease = lease;
	start_job(job, user);
}

static void a_partition_of_a_ram_disk_is_inline_and_lends_its_own_blocks(void **state)
{
	call("bdev_malloc_create", json_pack("{s:s, s:i, s:i}", "name", "Ram", "num_blocks", BLOCKS,
					     "block_size", BLOCK));
	split("Ram");
	struct user users[] = {open_user("Ramp0"), open_user("Ramp1")};
	uint8_t *expected[] = {exercise(&users[0], 50), exercise(&users[1], 50)};

	for (int i = 0; i < 2; i++) {
		const struct kw_bdev_info *info = kw_bdev_handle_info(users[i].handle);
		struct job job;

		assert_true(info->completes_inline && info->can_lend);
		assert_memory_equal(kw_bdev_borrow(users[i].channel, 0, BLOCKS / 2), expected[i],
				    (size_t)BLOCKS / 2 * BLOCK);
		kw_bdev_end_loan(users[i].channel, 0, BLOCKS / 2, true);
		start_write(&job, &users[i], NULL);
		assert_true(job.is_over);
		assert_int_equal(run_io(&users[i], KW_IO_WRITE, 0, BLOCKS / 2, 1, buffer),
				 NVME_SC_LBA_RANGE | NVME_SC_DNR);
		close_user(&users[i]);
		free(expected[i]);
	}
	unsplit("Ram");
	call("bdev_malloc_delete", json_pack("{s:s}", "name", "Ram"));
}

static void the_base_gets_its_own_compare_and_write_with_flags_and_lease(void **state)
{
	create_split_disk();
	delay("Diskp1", "Top", 0);
	struct user user = open_user("Top");
	kw_lease lease = KW_LEASE_ENDLESS;
	struct job job;

	assert_int_equal(kw_bdev_handle_info(user.handle)->max_compare_write_blocks, 4);
	describe_job(&job, &user, KW_IO_COMPARE_AND_WRITE, 7, 1, buffer);
	job.io.expected = &job.segments[1];
	job.io.flags = KW_IO_FUA;
	job.io.lease = &lease;
	start_job(&job, &user);
	assert_int_equal(disk.stuck_count, 1);

	struct kw_io *seen = disk.stuck[0];

	assert_int_equal(seen->type, KW_IO_COMPARE_AND_WRITE);
	assert_int_equal(seen->offset_blocks, BLOCKS / 2 + 7);
	assert_int_equal(seen->flags, KW_IO_FUA);
	assert_ptr_equal(seen->lease, &lease);
	assert_ptr_equal(seen->expected, &job.segments[1]);
	seen->equal_bytes = 99;
	finish_stuck(KW_STATUS_MISCOMPARE);
	assert_int_equal(job.status, KW_STATUS_MISCOMPARE);
	assert_int_equal(job.io.equal_bytes, 99);
	close_user(&user);
	undelay("Top");
	delete_split_disk();
}

static void a_flood_waits_for_children_and_leaves_some_for_a_neighbour(void **state)
{
	create_split_disk();
	struct user user = open_user("Diskp0");
	struct user neighbour = open_user("Diskp1");
	struct job *jobs = calloc(FLOOD, sizeof(*jobs));
	kw_lease lease = KW_LEASE_ENDLESS;

	for (int i = 1; i < FLOOD; i++)
		start_write(&jobs[i], &user, i == FLOOD - 1 ? &lease : NULL);
	unsigned int admitted = disk.stuck_count;

	assert_in_range(admitted, 1024, FLOOD / 2);
	start_write(&jobs[0], &neighbour, NULL);
	assert_int_equal(disk.stuck_count, admitted + 1);
	lease = 0;
	finish_stuck(NVME_SC_SUCCESS);
	for (int i = 0; i < FLOOD; i++) {
		assert_true(jobs[i].is_over);
		assert_int_equal(jobs[i].status, i == FLOOD - 1 ? KW_STATUS_CANCELLED : 0);
	}

	for (int i = 0; i < FLOOD; i++)
		start_write(&jobs[i], &user, NULL);
	close_user(&user);
	for (int i = 0; i < FLOOD; i++)
		assert_true(jobs[i].is_over && jobs[i].status == KW_STATUS_CANCELLED);
	close_user(&neighbour);
	delete_split_disk();
	free(jobs);
}

static void what_is_parked_further_down_ends_with_its_lease_or_the_top_channel(void **state)
{
	create_split_disk();
	delay("Diskp0", "Slow", INT32_MAX);
	split("Slow");
	struct user user = open_user("Slowp1");
	kw_lease lease = KW_LEASE_ENDLESS;
	struct job leased;
	struct job other;

	start_write(&leased, &user, &lease);
	start_write(&other, &user, NULL);
	lease = 0;
	poll_until(&leased.is_over);
	assert_int_equal(leased.status, KW_STATUS_CANCELLED);
	assert_false(other.is_over);
	close_user(&user);
	assert_int_equal(other.status, KW_STATUS_CANCELLED);
	unsplit("Slow");
	undelay("Slow");
	delete_split_disk();
}

static void a_removal_that_times_out_fences_everything_above(void **state)
{
	create_split_disk();
	delay("Diskp0", "Middle", 0);
	split("Middle");
	struct user user = open_user("Middlep1");
	struct user neighbour = open_user("Diskp1");
	struct kw_error err;
	struct job job;

	undelay("Middle");
	assert_true(kw_bdev_is_fenced(user.channel->bdev));
	assert_int_equal(run_io(&user, KW_IO_WRITE, 0, 0, 1, buffer), KW_STATUS_CANCELLED);
	start_write(&job, &neighbour, NULL);
	assert_int_equal(disk.stuck_count, 1);

	/* The blocks get no new user while the old one's I/O could still reach them. */
	kw_control_lock();
	assert_null(kw_bdev_open("Diskp0", &(struct kw_bdev_user){0}, &err));
	kw_control_unlock();
	close_user(&user);
	user = open_user("Diskp0");
	close_user(&user);
	close_user(&neighbour);
	unsplit("Middle");
	delete_split_disk();
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		embedded_test(a_partition_of_a_ram_disk_is_inline_and_lends_its_own_blocks),
		embedded_test(the_base_gets_its_own_compare_and_write_with_flags_and_lease),
		embedded_test(a_flood_waits_for_children_and_leaves_some_for_a_neighbour),
		embedded_test(what_is_parked_further_down_ends_with_its_lease_or_the_top_channel),
		embedded_test(a_removal_that_times_out_fences_everything_above),
	};

	return cmocka_run_group_tests(tests, enter_runtime, NULL);
}
