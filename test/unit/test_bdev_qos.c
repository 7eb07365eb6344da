/* The arithmetic of rate limits and histograms, on a clock of the test's own; parked I/O. */
#include "bdev/histogram.h"
#include "bdev/rate.h"
#include "bdev_user.h"

#define PARKED 200

static const uint64_t clocks[] = {24000000, 1000000000, 2994374000};

static void test_a_busy_rate_is_met_to_a_thousandth(void **state)
{
	uint64_t generator = random_seed();

	for (int round = 0; round < 300; round++) {
		uint64_t hz = clocks[round % KW_COUNT_OF(clocks)];
		bool is_bytes = round % 2;
		uint64_t per_second = (1 + random_below(&generator, 10000)) *
				      (uint64_t)(is_bytes ? KW_MIB : 1000);
		uint64_t now = hz << random_below(&generator, 30);
		struct kw_rate rate = {.free_from_ticks = now};
		uint64_t first = now;
		uint64_t units = 0;
		uint32_t dither = 0;

		kw_rate_set(&rate, per_second, hz);
		for (int i = 0; i < 5000; i++) {
			uint64_t size = is_bytes ? 512 << random_below(&generator, 8) : 1;

			dither = kw_rate_next_dither(dither);
			now = kw_rate_book(&rate, size, now, dither);
			/* Waking late, but within the burst, loses nothing. */
			now += random_below(&generator, hz * KW_RATE_BURST_MS / 1000);
			units += size;
		}
		uint64_t exact = (__uint128_t)units * hz / per_second;

		assert_in_range(rate.free_from_ticks - first, exact - exact / 1000,
				exact + exact / 1000);
	}
}

static void test_idle_time_is_worth_only_a_burst(void **state)
{
	uint64_t hz = clocks[1];
	struct kw_rate rate = {0};

	kw_rate_set(&rate, 1000, hz);
	for (uint64_t now = hz; now < UINT64_MAX / 1000; now *= 1000) {
		int at_once = 0;

		while (kw_rate_book(&rate, 1, now, 0) < now)
			at_once++;
		assert_int_equal(at_once, KW_RATE_BURST_MS);
	}
}

static void test_no_turn_of_bytes_is_long(void **state)
{
	uint64_t hz = clocks[2];

	for (uint64_t mib = 1; mib <= 1000000000000; mib *= 10) {
		struct kw_rate rate = {.free_from_ticks = hz};

		kw_rate_set(&rate, mib * KW_MIB, hz);
		assert_true(rate.price > 0);
		kw_rate_book(&rate, rate.turn_bytes, hz, 0);
		assert_in_range(rate.free_from_ticks - hz, 1, hz / 250);
	}
}

/* As SPDK's readers compute it. */
static __uint128_t end_of_bucket(struct kw_histogram_shape shape, size_t bucket)
{
	unsigned int row = shape.first_row + (bucket >> shape.granularity);
	__uint128_t columns = (bucket & ((1U << shape.granularity) - 1)) + 1;

	return row == 0 ? columns : (columns + (1U << shape.granularity)) << (row - 1);
}

static void test_a_time_falls_between_its_buckets_bounds(void **state)
{
	uint64_t generator = random_seed();

	for (int round = 0; round < 100000; round++) {
		struct kw_histogram_shape shape = {
			.granularity = random_below(&generator, KW_HISTOGRAM_GRANULARITY_MAX + 1),
			.first_row = random_below(&generator, 20),
		};
		uint64_t ticks;

		shape.last_row = shape.first_row +
				 random_below(&generator, 65 - shape.granularity - shape.first_row);
		random_fill(&generator, &ticks, sizeof(ticks));
		ticks >>= random_below(&generator, 64);
		size_t bucket = kw_histogram_bucket(shape, ticks);
		size_t last = kw_histogram_size(shape) - 1;

		assert_true(bucket <= last);
		assert_true(bucket == last || ticks < end_of_bucket(shape, bucket));
		assert_true(bucket == 0 || ticks >= end_of_bucket(shape, bucket - 1));
	}
}

/* Parked I/O. Each would take a minute, and the reactor moves only when it is polled. */

static struct user open_limited(void)
{
	call("bdev_null_create", json_pack("{s:s, s:i, s:i}", "name", "Slow", "num_blocks", 1 << 20,
					   "block_size", 512));
	call("bdev_set_qos_limit", json_pack("{s:s, s:i}", "name", "Slow", "rw_mbytes_per_sec", 1));
	return open_user("Slow");
}

static struct job *park_writes(const struct user *user, const kw_lease *lease)
{
	static struct job jobs[PARKED];

	for (int i = 0; i < PARKED; i++) {
		/* A null bdev never looks at the data. */
		describe_job(&jobs[i], user, KW_IO_WRITE, 0, 60 * KW_MIB / 512, jobs);
		jobs[i].io.lease = lease;
		start_job(&jobs[i], user);
		assert_false(jobs[i].is_over);
	}
	return jobs;
}

static void expect_all(const struct job *jobs, kw_status status)
{
	for (int i = 0; i < PARKED; i++) {
		poll_until(&jobs[i].is_over);
		assert_int_equal(jobs[i].status, status);
	}
}

static void delete_limited(struct user *user)
{
	close_user(user);
	call("bdev_null_delete", json_pack("{s:s}", "name", "Slow"));
}

static void test_closing_cancels_what_is_parked(void **state)
{
	struct user user = open_limited();
	struct job *jobs = park_writes(&user, NULL);

	assert_null(kw_bdev_borrow(user.channel, 0, 1));
	delete_limited(&user);
	expect_all(jobs, KW_STATUS_CANCELLED);
}

static void test_the_end_of_a_lease_cancels_what_is_parked(void **state)
{
	struct user user = open_limited();
	kw_lease lease = KW_LEASE_ENDLESS;
	struct job *jobs = park_writes(&user, &lease);

	lease = 0;
	expect_all(jobs, KW_STATUS_CANCELLED);
	delete_limited(&user);
}

static void test_lifting_the_limit_frees_what_is_parked(void **state)
{
	struct user user = open_limited();
	struct job *jobs = park_writes(&user, NULL);

	call("bdev_set_qos_limit", json_pack("{s:s, s:i}", "name", "Slow", "rw_mbytes_per_sec", 0));
	expect_all(jobs, NVME_SC_SUCCESS);
	assert_non_null(kw_bdev_borrow(user.channel, 0, 1));
	kw_bdev_end_loan(user.channel, 0, 1, false);
	delete_limited(&user);
}

static void *read_on_another_reactor(void *unused)
{
	static char block[512];

	embed_reactor(NULL);
	struct user user = open_user("Slow");

	for (int i = 0; i < 100; i++)
		assert_int_equal(run_io(&user, KW_IO_READ, 0, 0, 1, block), NVME_SC_SUCCESS);
	close_user(&user);
	leave_reactor(NULL);
	return NULL;
}

static void test_a_reactor_that_stops_polling_holds_up_no_other(void **state)
{
	struct user user = open_limited();
	pthread_t thread;

	park_writes(&user, NULL);
	assert_int_equal(pthread_create(&thread, NULL, read_on_another_reactor, NULL), 0);
	pthread_join(thread, NULL);
	delete_limited(&user);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_a_busy_rate_is_met_to_a_thousandth),
		cmocka_unit_test(test_idle_time_is_worth_only_a_burst),
		cmocka_unit_test(test_no_turn_of_bytes_is_long),
		cmocka_unit_test(test_a_time_falls_between_its_buckets_bounds),
		embedded_test(test_closing_cancels_what_is_parked),
		embedded_test(test_the_end_of_a_lease_cancels_what_is_parked),
		embedded_test(test_lifting_the_limit_frees_what_is_parked),
		embedded_test(test_a_reactor_that_stops_polling_holds_up_no_other),
	};

	return cmocka_run_group_tests(tests, enter_runtime, NULL);
}
