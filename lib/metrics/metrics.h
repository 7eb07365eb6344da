/*
 * Prometheus metrics. A module describes its own as tables, in a file beside its code. A scrape has
 * each table copy its numbers, and writes the text afterwards, without any lock.
 */
#pragma once

#include "reactor/reactor.h"

/* For the daemon */

/* Before any bdev is opened. */
void kw_metrics_enable(void);
/* Takes ADDRESS:PORT. A successor calls it once it has the offer, and serves from its commit. */
int kw_metrics_listen(const char *text, struct kw_error *err);
/* Without the control lock. */
void kw_metrics_stop(void);

/* For modules */

/* Never changes once there are bdevs. While it is false, nothing need be counted. */
bool kw_metrics_are_enabled(void);

/* Buckets end at 4 us, 8 us and so on to 16.8 s, and the last has no end. */
#define KW_LATENCY_BUCKETS 24
#define KW_LATENCY_UNIT_US 4

/* Ticks times this, over 2^64, are units of KW_LATENCY_UNIT_US. */
extern uint64_t kw_latency_scale;

static inline unsigned int kw_latency_bucket(uint64_t ticks)
{
	uint64_t units = (unsigned __int128)ticks * kw_latency_scale >> 64;
	unsigned int bucket = units ? 64 - __builtin_clzll(units) : 0;

	return KW_MIN(bucket, KW_LATENCY_BUCKETS - 1);
}

enum kw_metric_type {
	KW_METRIC_COUNTER,
	KW_METRIC_GAUGE,
	/* Has KW_LATENCY_BUCKETS counts and then the sum in ticks. Not shown while it is empty. */
	KW_METRIC_LATENCY,
};

/* Dashboards and alerts depend on a name and its labels, so those never change. */
struct kw_metric {
	const char *name;
	enum kw_metric_type type;
	const char *help;
	bool is_in_ticks; /* It is shown in seconds. */
};

#define KW_METRIC_LABELS 2

struct kw_metric_rows;

/* Metrics that have the same labels. */
struct kw_metric_table {
	const char *labels[KW_METRIC_LABELS];
	const struct kw_metric *metrics; /* Ends with an entry that has no name. */
	/* Adds the rows, under the control lock. It never waits for a reactor. */
	void (*collect)(struct kw_metric_rows *rows);
	bool needs_no_lock;
	struct kw_metric_table *next;
};

/* Copies a value for each label, which may be any bytes, and the numbers of each metric in turn. */
void kw_metric_row(struct kw_metric_rows *rows, const char *const *labels, const uint64_t *numbers);

void kw_metrics_register(struct kw_metric_table *table);

#define KW_METRICS_REGISTER(table)                                      \
	__attribute__((constructor)) static void register_##table(void) \
	{                                                               \
		kw_metrics_register(&(table));                          \
	}
