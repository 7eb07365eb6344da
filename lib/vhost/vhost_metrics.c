/* The metrics of vhost controllers. */
#include "metrics/metrics.h"
#include "vhost/core.h"

static void collect(struct kw_metric_rows *rows)
{
	const struct kw_vhost_controller *controller = NULL;
	const struct kw_vhost_session *session;

	while ((controller = kw_vhost_controller_next(controller))) {
		uint64_t count = 0;

		TAILQ_FOREACH(session, &controller->sessions, link)
			count += !session->is_closing;
		kw_metric_row(rows, (const char *[]){controller->name}, &count);
	}
}

static const struct kw_metric metrics[] = {
	{"keelway_vhost_connections", KW_METRIC_GAUGE, "Front ends that are connected."},
	{0},
};

static struct kw_metric_table vhost_table = {{"controller"}, metrics, collect};

KW_METRICS_REGISTER(vhost_table)
