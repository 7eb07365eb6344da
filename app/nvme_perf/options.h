/* nvme_perf's command line. */
#pragma once

#include "nvme/nvme.h"

struct perf_options {
	struct kw_transport_id *ids;
	unsigned int id_count;
	struct kw_nvme_options controller; /* But for its `id`. */
	bool requires_tls;
	struct kw_reactor_options reactors;

	const char *pattern;
	bool random;
	uint32_t read_percent;
	double zipf_theta; /* 0 for uniform offsets. */
	uint32_t io_size;
	uint32_t depth;	      /* For each stream, over all of its queues. */
	uint32_t queue_count; /* For each stream. */
	uint32_t warmup_sec;
	uint32_t time_sec; /* 0 for no limit. */
	uint64_t io_limit; /* For each stream; 0 for none. */
	/* 0 stops at the first error; otherwise one in this many is logged. */
	uint32_t error_interval;
	bool verify;

	unsigned int latency_detail; /* How often -L was given. */
	bool json;
};

/* Exits for --help, --version and a bad command line. */
void perf_options_parse(struct perf_options *options, int argc, char **argv);
