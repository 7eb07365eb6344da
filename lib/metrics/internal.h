/* What the files of this folder share. */
#pragma once

#include "metrics/metrics.h"

#include <stdio.h>

struct kw_metric_row {
	STAILQ_ENTRY(kw_metric_row) link;
	const char *labels[KW_METRIC_LABELS];
	uint64_t numbers[]; /* The labels' text follows. */
};

struct kw_metric_rows {
	const struct kw_metric_table *table;
	size_t number_count;
	bool lacks_memory;
	STAILQ_HEAD(, kw_metric_row) list;
};

static inline size_t kw_metric_width(const struct kw_metric *metric)
{
	return metric->type == KW_METRIC_LATENCY ? KW_LATENCY_BUCKETS + 1 : 1;
}

/* scrape.c */

/* For one thread. The whole page, to be released with free(); NULL for want of memory. */
char *kw_metrics_scrape(size_t *length);

/* text.c */

void kw_metrics_write(FILE *page, const struct kw_metric_rows *rows);

/* http.c, or no_http.c in a build without libmicrohttpd */

/* Starts a thread, which accepts nothing yet. */
int kw_http_start(struct kw_error *err);
void kw_http_stop(void);
/* Any thread. The listening socket stays the caller's. */
void kw_http_accept_from(int fd);
/* Stops accepting, and waits a bounded time for the open connections to end. */
void kw_http_drain(void);
