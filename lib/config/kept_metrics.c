/* Lets an operator be alerted to a disk that is missing. */
#include "config/kept.h"
#include "metrics/metrics.h"

static void collect(struct kw_metric_rows *rows)
{
	kw_metric_row(rows, NULL, (uint64_t[]){kw_kept_calls_count()});
}

static const struct kw_metric kept_metrics[] = {
	{"keelway_state_kept_calls", KW_METRIC_GAUGE,
	 "Calls of the state file that wait for something that is missing."},
	{0},
};

static struct kw_metric_table kept_table = {{0}, kept_metrics, collect};

KW_METRICS_REGISTER(kept_table)
