/* Label values that no RPC or host can bring about today, and the bounds of the buckets. */
#include "metrics/internal.h"
#include "unit.h"

static void any_bytes_stay_one_label(void **state)
{
	static const struct kw_metric metrics[] = {{"m", KW_METRIC_GAUGE, "Help."}, {0}};
	static const struct kw_metric_table table = {{"name"}, metrics};
	struct kw_metric_rows rows = {&table, 1, .list = STAILQ_HEAD_INITIALIZER(rows.list)};
	char text[256] = "";
	FILE *page = fmemopen(text, sizeof(text), "w");

	kw_metric_row(&rows, (const char *[]){"\"\\\n\r%\xff\xc0\xaf\xed\xa0\x80\xc3\xa9\xe2\x82"},
		      (uint64_t[]){7});
	kw_metrics_write(page, &rows);
	fclose(page);
	free(STAILQ_FIRST(&rows.list));
	assert_string_equal(text,
			    "# HELP m Help.\n# TYPE m gauge\n"
			    "m{name=\"\\\"\\\\\\n%0D%25%FF%C0%AF%ED%A0%80\xc3\xa9%E2%82\"} 7\n");
}

static void buckets_end_where_their_labels_say(void **state)
{
	struct kw_error err;

	assert_int_equal(kw_env_init(&err), 0);
	kw_metrics_enable();
	assert_int_equal(kw_latency_bucket(0), 0);
	for (unsigned int i = 0; i < KW_LATENCY_BUCKETS - 1; i++) {
		uint64_t bound = kw_ticks_from_us(KW_LATENCY_UNIT_US << i);

		assert_int_equal(kw_latency_bucket(bound - bound / 20), i);
		assert_int_equal(kw_latency_bucket(bound + bound / 20), i + 1);
	}
	assert_int_equal(kw_latency_bucket(UINT64_MAX), KW_LATENCY_BUCKETS - 1);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(any_bytes_stay_one_label),
		cmocka_unit_test(buckets_end_where_their_labels_say),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
