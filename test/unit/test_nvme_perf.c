/* nvme_perf's arithmetic: the histogram, Zipf's distribution and the verifier. */
#include "../../app/nvme_perf/latency.h"
#include "../../app/nvme_perf/random.h"
#include "../../app/nvme_perf/verify.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#define UNIT_SIZE 1024

static void buckets_tile_every_value(void **state)
{
	assert_int_equal(perf_bucket_first(0), 0);
	assert_int_equal(perf_bucket_last(PERF_BUCKETS - 1), UINT64_MAX);
	for (unsigned int i = 0; i < PERF_BUCKETS; i++) {
		uint64_t first = perf_bucket_first(i);
		uint64_t last = perf_bucket_last(i);

		assert_int_equal(perf_bucket_of(first), i);
		assert_int_equal(perf_bucket_of(last), i);
		assert_true(last - first <= first / 128);
		if (i > 0)
			assert_int_equal(first, perf_bucket_last(i - 1) + 1);
	}
}

static int compare(const void *a, const void *b)
{
	return (*(const uint64_t *)a > *(const uint64_t *)b) -
	       (*(const uint64_t *)a < *(const uint64_t *)b);
}

static void percentiles_agree_with_sorting(void **state)
{
	static struct perf_latency halves[2];
	static struct perf_latency whole;
	static uint64_t values[10000];
	uint64_t random = 1;

	assert_int_equal(perf_latency_percentile(&whole, 50), 0);
	for (size_t i = 0; i < KW_COUNT_OF(values); i++) {
		unsigned int bits = 4 + perf_random_below(&random, 36);

		values[i] = 3 + perf_random_below(&random, UINT64_C(1) << bits);
		perf_latency_add(&halves[i % 2], values[i]);
	}
	perf_latency_merge(&whole, &halves[0]);
	perf_latency_merge(&whole, &halves[1]);
	qsort(values, KW_COUNT_OF(values), sizeof(values[0]), compare);

	assert_int_equal(whole.min, values[0]);
	assert_int_equal(perf_latency_percentile(&whole, 100), values[KW_COUNT_OF(values) - 1]);
	for (int percent = 1; percent < 100; percent++) {
		uint64_t exact = values[percent * 100 - 1];

		assert_in_range(perf_latency_percentile(&whole, percent), exact,
				exact + exact / 128);
	}
}

static void check_zipf(double theta)
{
	enum {
		COUNT = 20,
		SAMPLES = 100000
	};
	struct perf_zipf zipf = perf_zipf_make(COUNT, theta);
	unsigned int hits[COUNT + 1] = {0};
	uint64_t random = 2;
	double sum = 0;

	for (int i = 0; i < SAMPLES; i++) {
		uint64_t value = perf_zipf_next(&zipf, &random);

		hits[KW_MIN(value, COUNT)]++;
	}
	assert_int_equal(hits[COUNT], 0);
	for (int k = 1; k <= COUNT; k++)
		sum += pow(k, -theta);
	for (int k = 1; k <= COUNT; k++) {
		double expected = SAMPLES * pow(k, -theta) / sum;

		assert_true(fabs(hits[k - 1] - expected) <= 5 * sqrt(expected) + 1);
	}
}

static void zipf_follows_its_law(void **state)
{
	static const double thetas[] = {0.1, 0.99, 1, 1.2, 3, 10};

	for (size_t i = 0; i < KW_COUNT_OF(thetas); i++)
		check_zipf(thetas[i]);
}

static struct perf_verifier make_verifier(uint64_t run, uint64_t stream)
{
	struct perf_verifier verifier = {
		.run = run, .stream = stream, .unit_count = 4, .unit_size = UNIT_SIZE};

	assert_true(perf_verifier_init(&verifier));
	return verifier;
}

static void write_unit(struct perf_verifier *verifier, uint64_t unit, uint64_t *data, bool succeeds)
{
	assert_int_equal(perf_verifier_hold(verifier, unit), unit);
	perf_verifier_begin_write(verifier, unit, data);
	perf_verifier_end_write(verifier, unit, succeeds);
}

static void expect_fault(struct perf_verifier *verifier, const uint64_t *data, const char *fault)
{
	struct kw_error err;

	assert_int_equal(perf_verifier_end_read(verifier, 1, data, &err), -1);
	assert_non_null(strstr(err.message, fault));
}

static void verifier_names_each_fault(void **state)
{
	struct perf_verifier verifier = make_verifier(7, 0);
	struct perf_verifier earlier_run = make_verifier(9, 0);
	struct perf_verifier other_stream = make_verifier(7, 1);
	uint64_t good[UNIT_SIZE / 8];
	uint64_t bad[UNIT_SIZE / 8];
	struct kw_error err;

	write_unit(&verifier, 1, bad, true);
	write_unit(&verifier, 1, good, true);
	expect_fault(&verifier, bad, "stale data: it is from write 1 of 2");
	write_unit(&verifier, 2, bad, true);
	expect_fault(&verifier, bad, "misplaced write: it was meant for byte 2048");
	write_unit(&other_stream, 1, bad, true);
	expect_fault(&verifier, bad, "another namespace");
	write_unit(&earlier_run, 1, bad, true);
	expect_fault(&verifier, bad, "lost write");

	for (size_t bit = 0; bit < 8 * sizeof(bad); bit++) {
		memcpy(bad, good, sizeof(bad));
		bad[bit / 64] ^= UINT64_C(1) << bit % 64;
		expect_fault(&verifier, bad, bit < 8 * 512 ? "at byte 1024 " : "at byte 1536 ");
	}
	assert_int_equal(verifier.checked, 0);
	assert_int_equal(perf_verifier_end_read(&verifier, 1, good, &err), 0);
	assert_int_equal(verifier.checked, 1);

	/* A read that moves no data. */
	perf_verifier_begin_read(&verifier, good);
	expect_fault(&verifier, good, "lost write");

	perf_verifier_free(&verifier);
	perf_verifier_free(&earlier_run);
	perf_verifier_free(&other_stream);
}

static void verifier_checks_only_what_it_knows(void **state)
{
	struct perf_verifier verifier = make_verifier(7, 0);
	uint64_t data[UNIT_SIZE / 8];
	struct kw_error err;

	write_unit(&verifier, 1, data, true);
	write_unit(&verifier, 1, data, false);
	write_unit(&verifier, 2, data, true);
	assert_int_equal(perf_verifier_next_known(&verifier, 0), 2);
	assert_int_equal(perf_verifier_next_known(&verifier, 3), 4);
	assert_int_equal(perf_verifier_end_read(&verifier, 0, data, &err), 0);
	assert_int_equal(perf_verifier_end_read(&verifier, 1, data, &err), 0);
	assert_int_equal(verifier.checked, 0);

	assert_int_equal(perf_verifier_hold(&verifier, 3), 3);
	assert_int_equal(perf_verifier_hold(&verifier, 3), 0);
	assert_int_equal(perf_verifier_hold(&verifier, 3), 1);
	perf_verifier_end_write(&verifier, 3, true);
	assert_int_equal(perf_verifier_hold(&verifier, 3), 3);
	perf_verifier_free(&verifier);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(buckets_tile_every_value),
		cmocka_unit_test(percentiles_agree_with_sorting),
		cmocka_unit_test(zipf_follows_its_law),
		cmocka_unit_test(verifier_names_each_fault),
		cmocka_unit_test(verifier_checks_only_what_it_knows),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
