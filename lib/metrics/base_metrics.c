/* The metrics of the folders below this one: the process, its log and its reactors. */
#include "metrics/metrics.h"

#include <stdio.h>

static time_t start_time;

__attribute__((constructor)) static void note_start_time(void)
{
	start_time = time(NULL);
}

static void collect_build(struct kw_metric_rows *rows)
{
	kw_metric_row(rows, (const char *[]){KW_VERSION}, (uint64_t[]){1});
}

static const struct kw_metric build_metrics[] = {
	{"keelway_build_info", KW_METRIC_GAUGE, "Always 1. The label names the release."},
	{0},
};

static struct kw_metric_table build_table = {
	{"version"}, build_metrics, collect_build, .needs_no_lock = true};

KW_METRICS_REGISTER(build_table)

static void collect_process(struct kw_metric_rows *rows)
{
	kw_metric_row(rows, NULL, (uint64_t[]){start_time, kw_log_omitted_lines()});
}

static const struct kw_metric process_metrics[] = {
	{"process_start_time_seconds", KW_METRIC_GAUGE, "When this process began, in Unix time."},
	{"keelway_log_omitted_lines_total", KW_METRIC_COUNTER,
	 "Lines that a rate limit or a full queue kept from the log."},
	{0},
};

static struct kw_metric_table process_table = {
	{0}, process_metrics, collect_process, .needs_no_lock = true};

KW_METRICS_REGISTER(process_table)

static void add_reactor(struct kw_metric_rows *rows, const struct kw_reactor *reactor)
{
	struct kw_reactor_info info = kw_reactor_describe(reactor);
	char name[16] = "service";

	if (info.cpu != KW_UNPINNED)
		snprintf(name, sizeof(name), "%d", info.cpu);
	kw_metric_row(
		rows, (const char *[]){name},
		(uint64_t[]){info.busy_ticks, info.buffer_waits, info.stalls, info.is_stalled});
}

static void collect_reactors(struct kw_metric_rows *rows)
{
	for (unsigned int i = 0; i < kw_reactor_count(); i++)
		add_reactor(rows, kw_reactor_at(i));
	add_reactor(rows, kw_service_reactor());
}

static const struct kw_metric reactor_metrics[] = {
	{"keelway_reactor_busy_seconds_total", KW_METRIC_COUNTER,
	 "Time spent in passes that found work. Its rate is the load.", .is_in_ticks = true},
	{"keelway_reactor_buffer_waits_total", KW_METRIC_COUNTER,
	 "Requests that had to wait for a data buffer."},
	{"keelway_reactor_stalls_total", KW_METRIC_COUNTER, "Stalls that were reported."},
	{"keelway_reactor_stalled", KW_METRIC_GAUGE, "1 during a stall."},
	{0},
};

static struct kw_metric_table reactor_table = {
	{"reactor"}, reactor_metrics, collect_reactors, .needs_no_lock = true};

KW_METRICS_REGISTER(reactor_table)
