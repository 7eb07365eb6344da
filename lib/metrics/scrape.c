/* The tables, and collecting their rows. */
#include "metrics/internal.h"
#include "util/text.h"

#include <stdlib.h>
#include <string.h>

#define LOCK_TIMEOUT_MS 1000
/* After a scrape that did not get it, so that a line of scrapes does not add its waits up. */
#define LOCK_RETRY_TIMEOUT_MS 100

uint64_t kw_latency_scale;

static struct kw_metric_table *tables;
static bool is_enabled;
static bool is_complete = true;

void kw_metrics_enable(void)
{
	kw_latency_scale =
		((unsigned __int128)(1000000 / KW_LATENCY_UNIT_US) << 64) / kw_ticks_per_second();
	is_enabled = true;
}

bool kw_metrics_are_enabled(void)
{
	return is_enabled;
}

void kw_metrics_register(struct kw_metric_table *table)
{
	struct kw_metric_table **place = &tables;

	while (*place && strcmp((*place)->metrics->name, table->metrics->name) < 0)
		place = &(*place)->next;
	table->next = *place;
	*place = table;
}

void kw_metric_row(struct kw_metric_rows *rows, const char *const *labels, const uint64_t *numbers)
{
	size_t numbers_size = rows->number_count * sizeof(*numbers);
	size_t size = sizeof(struct kw_metric_row) + numbers_size;
	size_t label_count = 0;

	while (labels && label_count < KW_METRIC_LABELS && rows->table->labels[label_count])
		size += strlen(labels[label_count++]) + 1;
	struct kw_metric_row *row = malloc(size);

	if (!row) {
		rows->lacks_memory = true;
		return;
	}
	*row = (struct kw_metric_row){0};
	char *text = mempcpy(row->numbers, numbers, numbers_size);

	for (size_t i = 0; i < label_count; i++) {
		row->labels[i] = text;
		text = stpcpy(text, labels[i]) + 1;
	}
	STAILQ_INSERT_TAIL(&rows->list, row, link);
}

/* False for want of memory. With `holds_lock`, it releases the lock before it writes. */
static bool write_table(FILE *page, const struct kw_metric_table *table, bool holds_lock)
{
	struct kw_metric_rows rows = {.table = table, .list = STAILQ_HEAD_INITIALIZER(rows.list)};
	struct kw_metric_row *row;
	struct kw_metric_row *next;

	for (const struct kw_metric *metric = table->metrics; metric->name; metric++)
		rows.number_count += kw_metric_width(metric);
	table->collect(&rows);
	if (holds_lock)
		kw_control_unlock();
	kw_metrics_write(page, &rows);
	STAILQ_FOREACH_SAFE(row, &rows.list, link, next)
		free(row);
	return !rows.lacks_memory;
}

static void collect_outcome(struct kw_metric_rows *rows)
{
	kw_metric_row(rows, NULL, (uint64_t[]){is_complete});
}

static const struct kw_metric outcome_metrics[] = {
	{"keelway_scrape_complete", KW_METRIC_GAUGE,
	 "0 if the configuration stayed locked, so that its objects' metrics are missing."},
	{0},
};

static const struct kw_metric_table outcome = {.metrics = outcome_metrics,
					       .collect = collect_outcome};

static bool write_tables(FILE *page)
{
	uint32_t timeout_ms = is_complete ? LOCK_TIMEOUT_MS : LOCK_RETRY_TIMEOUT_MS;
	bool had_memory = true;

	is_complete = true;
	for (const struct kw_metric_table *table = tables; table; table = table->next) {
		if (table->needs_no_lock)
			had_memory &= write_table(page, table, false);
		else if (is_complete && kw_control_lock_within(timeout_ms))
			had_memory &= write_table(page, table, true);
		else
			is_complete = false;
	}
	return had_memory && write_table(page, &outcome, false) && !ferror(page);
}

char *kw_metrics_scrape(size_t *length)
{
	char *text = NULL;
	FILE *page = kw_text_open(&text, length);

	if (!page)
		return NULL;
	bool is_whole = write_tables(page);

	if (fclose(page) == 0 && is_whole)
		return text;
	free(text);
	return NULL;
}
