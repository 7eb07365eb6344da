/* The metrics of the iSCSI target. */
#include "iscsi/login/login.h"
#include "metrics/metrics.h"

static void collect(struct kw_metric_rows *rows)
{
	kw_metric_row(rows, NULL, (uint64_t[]){kw_iscsi_count_sessions()});
}

static const struct kw_metric metrics[] = {
	{"keelway_iscsi_sessions", KW_METRIC_GAUGE, "Sessions that are logged in to a target."},
	{0},
};

static struct kw_metric_table iscsi_table = {{0}, metrics, collect};

KW_METRICS_REGISTER(iscsi_table)
