/* Prometheus's text format, version 0.0.4. */
#include "metrics/internal.h"

#include <inttypes.h>

/*
 * The format has no escape for what is not UTF-8, and one such byte would spoil the whole page. It
 * becomes %XX, and so does the percent sign, or two names could make the same series.
 */
static void write_label_value(FILE *page, const char *text)
{
	while (*text) {
		size_t length = kw_printable_length(text);

		if (*text == '\n')
			fputs_unlocked("\\n", page);
		else if (*text == '"' || *text == '\\')
			fprintf(page, "\\%c", *text);
		else if (*text == '%' || length == 0)
			fprintf(page, "%%%02X", (unsigned char)*text);
		else if (length == 1)
			putc_unlocked(*text, page);
		else
			fwrite_unlocked(text, 1, length, page);
		text += KW_MAX(length, 1);
	}
}

struct series {
	FILE *page;
	const struct kw_metric_table *table;
	const struct kw_metric *metric;
	const struct kw_metric_row *row;
};

/* A line up to its value. `bound` is a bucket's, or NULL. */
static void begin_line(const struct series *series, const char *suffix, const char *bound)
{
	FILE *page = series->page;
	char separator = '{';

	fprintf(page, "%s%s", series->metric->name, suffix);
	for (size_t i = 0; i < KW_METRIC_LABELS && series->table->labels[i]; i++) {
		fprintf(page, "%c%s=\"", separator, series->table->labels[i]);
		write_label_value(page, series->row->labels[i]);
		putc_unlocked('"', page);
		separator = ',';
	}
	if (bound)
		fprintf(page, "%cle=\"%s\"", separator, bound);
	fputs_unlocked(bound || separator == ',' ? "} " : " ", page);
}

/* In whole numbers, so that a plugin's locale cannot change the decimal point. */
static void write_seconds(FILE *page, uint64_t ticks)
{
	uint64_t per_second = kw_ticks_per_second();

	fprintf(page, "%" PRIu64 ".%09" PRIu64 "\n", ticks / per_second,
		(uint64_t)((unsigned __int128)(ticks % per_second) * 1000000000 / per_second));
}

static void write_histogram(const struct series *series, const uint64_t *numbers)
{
	uint64_t count = 0;

	if (kw_is_all_zeros((const uint8_t *)numbers, KW_LATENCY_BUCKETS * sizeof(*numbers)))
		return;
	for (unsigned int i = 0; i < KW_LATENCY_BUCKETS; i++) {
		unsigned int bound_us = KW_LATENCY_UNIT_US << i;
		char bound[24] = "+Inf";

		if (i < KW_LATENCY_BUCKETS - 1)
			snprintf(bound, sizeof(bound), "%u.%06u", bound_us / 1000000,
				 bound_us % 1000000);
		count += numbers[i];
		begin_line(series, "_bucket", bound);
		fprintf(series->page, "%" PRIu64 "\n", count);
	}
	begin_line(series, "_sum", NULL);
	write_seconds(series->page, numbers[KW_LATENCY_BUCKETS]);
	begin_line(series, "_count", NULL);
	fprintf(series->page, "%" PRIu64 "\n", count);
}

static void write_series(const struct series *series, const uint64_t *numbers)
{
	if (series->metric->type == KW_METRIC_LATENCY) {
		write_histogram(series, numbers);
		return;
	}
	begin_line(series, "", NULL);
	if (series->metric->is_in_ticks)
		write_seconds(series->page, *numbers);
	else
		fprintf(series->page, "%" PRIu64 "\n", *numbers);
}

void kw_metrics_write(FILE *page, const struct kw_metric_rows *rows)
{
	static const char *const types[] = {
		[KW_METRIC_COUNTER] = "counter",
		[KW_METRIC_GAUGE] = "gauge",
		[KW_METRIC_LATENCY] = "histogram",
	};
	struct series series = {.page = page, .table = rows->table};
	size_t column = 0;

	if (STAILQ_EMPTY(&rows->list))
		return;
	for (const struct kw_metric *metric = rows->table->metrics; metric->name; metric++) {
		series.metric = metric;
		fprintf(page, "# HELP %s %s\n", metric->name, metric->help);
		fprintf(page, "# TYPE %s %s\n", metric->name, types[metric->type]);
		STAILQ_FOREACH(series.row, &rows->list, link)
			write_series(&series, &series.row->numbers[column]);
		column += kw_metric_width(metric);
	}
}
