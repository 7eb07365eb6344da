/* One measurement, from connecting the queues to closing them. Control code. */
#pragma once

#include "stream.h"

struct perf_run {
	const struct perf_options *options;
	struct perf_stream *streams;
	unsigned int stream_count;
	bool interrupted;
	bool read_back; /* Every unit that was written has been read again. */
};

/* Spreads the devices over the cores. Free the run even if this fails. */
int perf_run_init(struct perf_run *run, const struct perf_options *options,
		  const struct perf_devices *devices, struct kw_error *err);
void perf_run_free(struct perf_run *run);

/* Fails only if the load could not start. SIGINT and SIGTERM end it early. */
int perf_run_measure(struct perf_run *run, struct kw_error *err);
uint64_t perf_run_errors(const struct perf_run *run);
