#include "report.h"

#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>

/* The text keeps the columns and headings that scripts written for spdk_nvme_perf look for. */
#define RULE "========================================================\n"
#define FROM_CORE_WIDTH ((int)strlen(" from core 00"))

static const double percentiles[] = {1,	 10,   25,   50,    75,	    90,	     95,      98,
				     99, 99.5, 99.9, 99.99, 99.999, 99.9999, 99.99999};

/* A stream's results, or the sum of them all. */
struct row {
	const struct perf_latency *latency;
	double seconds;
	double iops;
	double mib_per_second;
	uint64_t writes;
	uint64_t errors;
	uint64_t verified;
};

static double to_us(uint64_t ticks)
{
	return (double)ticks * 1e6 / (double)kw_ticks_per_second();
}

static double average_us(const struct perf_latency *latency)
{
	return latency->count ? to_us(latency->sum) / (double)latency->count : 0;
}

static struct row row_of(const struct perf_stream *stream)
{
	double seconds = to_us(stream->elapsed_ticks) / 1e6;
	double iops = seconds > 0 ? (double)stream->latency.count / seconds : 0;

	return (struct row){
		.latency = &stream->latency,
		.seconds = seconds,
		.iops = iops,
		.mib_per_second = iops * stream->options->io_size / KW_MIB,
		.writes = stream->writes,
		.errors = kw_counter_get(&stream->errors),
		.verified = stream->verifier.checked,
	};
}

static struct row total_of(const struct perf_run *run, struct perf_latency *latency)
{
	struct row total = {.latency = latency};

	for (unsigned int i = 0; i < run->stream_count; i++) {
		struct row row = row_of(&run->streams[i]);

		perf_latency_merge(latency, row.latency);
		total.seconds = KW_MAX(total.seconds, row.seconds);
		total.iops += row.iops;
		total.mib_per_second += row.mib_per_second;
		total.writes += row.writes;
		total.errors += row.errors;
		total.verified += row.verified;
	}
	return total;
}

/* Text */

static void print_figures(const struct row *row)
{
	printf(": %10.2f %10.2f %10.2f %10.2f %10.2f\n", row->iops, row->mib_per_second,
	       average_us(row->latency), to_us(row->latency->min), to_us(row->latency->max));
}

static void print_table(const struct perf_run *run, const struct row *total)
{
	int width = 0;

	for (unsigned int i = 0; i < run->stream_count; i++)
		width = KW_MAX(width, (int)strlen(run->streams[i].device->name));

	printf(RULE "%*s\n", width + 60, "Latency(us)");
	printf("%-*s: %10s %10s %10s %10s %10s\n", width + FROM_CORE_WIDTH, "Device Information",
	       "IOPS", "MiB/s", "Average", "min", "max");
	for (unsigned int i = 0; i < run->stream_count; i++) {
		const struct perf_stream *stream = &run->streams[i];
		struct row row = row_of(stream);

		printf("%-*s from core %2d", width, stream->device->name, stream->cpu);
		print_figures(&row);
	}
	printf(RULE "%-*s", width + FROM_CORE_WIDTH, "Total");
	print_figures(total);
}

static void print_percentiles(const struct perf_stream *stream)
{
	printf("\nSummary latency data for %s from core %d:\n" RULE, stream->device->name,
	       stream->cpu);
	for (size_t i = 0; i < KW_COUNT_OF(percentiles); i++)
		printf("%9.5f%% : %9.3fus\n", percentiles[i],
		       to_us(perf_latency_percentile(&stream->latency, percentiles[i])));
}

static void print_histogram(const struct perf_stream *stream)
{
	const struct perf_latency *latency = &stream->latency;
	uint64_t seen = 0;

	printf("\nLatency histogram for %s from core %d:\n" RULE, stream->device->name,
	       stream->cpu);
	printf("%18s %14s %11s\n", "Range in us", "Cumulative", "IO count");
	for (unsigned int i = 0; i < PERF_BUCKETS; i++) {
		if (latency->buckets[i] == 0)
			continue;
		seen += latency->buckets[i];
		printf("%9.3f - %9.3f: %9.4f%%  (%9" PRIu64 ")\n", to_us(perf_bucket_first(i)),
		       to_us(perf_bucket_last(i) + 1),
		       100.0 * (double)seen / (double)latency->count, latency->buckets[i]);
	}
}

static void print_text(const struct perf_run *run, const struct row *total)
{
	const struct perf_options *options = run->options;

	print_table(run, total);
	for (unsigned int i = 0; options->latency_detail >= 1 && i < run->stream_count; i++)
		print_percentiles(&run->streams[i]);
	for (unsigned int i = 0; options->latency_detail >= 2 && i < run->stream_count; i++)
		print_histogram(&run->streams[i]);

	putchar('\n');
	if (run->interrupted)
		printf("Interrupted after %.2f s of measuring.\n", total->seconds);
	if (options->verify)
		printf("Verified %" PRIu64 " reads; %s.\n", total->verified,
		       run->read_back ? "all that was written was read back"
				      : "the run ended before all that was written was read back");
	if (total->errors)
		printf("Errors: %" PRIu64 "\n", total->errors);
}

/* JSON. Jansson passes a failed allocation up as NULL, or as -1 from a call that adds. */

static json_t *percentiles_json(const struct perf_latency *latency)
{
	json_t *object = json_object();

	for (size_t i = 0; i < KW_COUNT_OF(percentiles); i++) {
		double us = to_us(perf_latency_percentile(latency, percentiles[i]));
		char key[16];

		snprintf(key, sizeof(key), "%.7g", percentiles[i]);
		json_object_set_new(object, key, json_real(us));
	}
	return object;
}

static json_t *histogram_json(const struct perf_latency *latency)
{
	json_t *array = json_array();

	for (unsigned int i = 0; i < PERF_BUCKETS; i++) {
		if (latency->buckets[i] == 0)
			continue;
		json_array_append_new(array,
				      json_pack("{sf sf sI}", "from", to_us(perf_bucket_first(i)),
						"to", to_us(perf_bucket_last(i) + 1), "ios",
						(json_int_t)latency->buckets[i]));
	}
	return array;
}

static json_t *row_json(const struct perf_options *options, const struct row *row)
{
	const struct perf_latency *latency = row->latency;
	json_t *latency_us = json_pack(
		"{sf sf sf so so*}", "average", average_us(latency), "min", to_us(latency->min),
		"max", to_us(latency->max), "percentiles", percentiles_json(latency), "histogram",
		options->latency_detail >= 2 ? histogram_json(latency) : NULL);

	return json_pack("{sf sf sf sI sI sI sI so}", "seconds", row->seconds, "iops", row->iops,
			 "mib_per_second", row->mib_per_second, "reads",
			 (json_int_t)(latency->count - row->writes), "writes",
			 (json_int_t)row->writes, "errors", (json_int_t)row->errors,
			 "verified_reads", (json_int_t)row->verified, "latency_us", latency_us);
}

static json_t *stream_json(const struct perf_stream *stream)
{
	const struct perf_device *device = stream->device;
	struct row row = row_of(stream);
	json_t *object = json_pack("{ss ss ss ss sI si}", "trtype", device->id.trtype, "traddr",
				   device->id.traddr, "trsvcid", device->id.trsvcid, "subnqn",
				   device->id.subnqn, "nsid", (json_int_t)device->ns.nsid, "core",
				   stream->cpu);

	json_object_update_new(object, row_json(stream->options, &row));
	return object;
}

static int print_json(const struct perf_run *run, const struct row *total)
{
	const struct perf_options *options = run->options;
	json_t *streams = json_array();
	int result = 0;

	for (unsigned int i = 0; i < run->stream_count; i++)
		result |= json_array_append_new(streams, stream_json(&run->streams[i]));

	json_t *workload = json_pack("{ss si si si si sb}", "pattern", options->pattern,
				     "read_percent", options->read_percent, "io_size",
				     options->io_size, "io_depth", options->depth, "queues",
				     options->queue_count, "verify", options->verify);
	json_t *report = json_pack("{so sb sb so so}", "workload", workload, "interrupted",
				   run->interrupted, "read_back", run->read_back, "streams",
				   streams, "total", row_json(options, total));

	result |= json_dumpf(report, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(10));
	putchar('\n');
	json_decref(report);
	return result;
}

int perf_report(const struct perf_run *run, struct kw_error *err)
{
	struct perf_latency latency = {0};
	struct row total = total_of(run, &latency);
	int result = 0;

	if (run->options->json)
		result = print_json(run, &total);
	else
		print_text(run, &total);
	if (fflush(stdout) != 0 || ferror(stdout) || result < 0)
		return kw_fail(err, -EIO, "cannot write the results: %s", kw_strerror(errno));
	return 0;
}
