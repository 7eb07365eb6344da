/* The load that one core puts on one namespace. Each completion submits the next I/O. */
#pragma once

#include "devices.h"
#include "latency.h"
#include "random.h"
#include "verify.h"

enum perf_phase {
	PERF_STOPPED, /* What is in flight ends unmeasured. */
	PERF_LOADING,
	PERF_READING_BACK,
};

struct perf_stream {
	/* The creator sets these. A unit is one I/O's worth of the namespace. */
	_Alignas(KW_CACHE_LINE) const struct perf_options *options;
	const struct perf_device *device;
	struct kw_reactor *reactor;
	int cpu;
	unsigned int index;
	uint64_t first_unit;
	uint64_t unit_count;

	/* Any thread may read these. */
	kw_counter completed; /* Since the start, unlike the results. */
	kw_counter errors;
	atomic_bool connected;
	atomic_bool busy;
	atomic_uint open_queues;

	/* The results, for when it is closed. */
	uint64_t writes;
	uint64_t elapsed_ticks;
	struct perf_verifier verifier;

	/* Its reactor's. */
	enum perf_phase phase;
	uint32_t in_flight;
	uint32_t commands_per_io;
	uint32_t blocks_per_io;
	uint64_t submissions_left;
	uint64_t next_unit;
	uint64_t random_state;
	uint64_t start_ticks;
	struct perf_zipf zipf;
	struct perf_queue *queues;
	struct perf_io *ios;
	struct perf_command *commands;
	char *buffers;

	struct perf_latency latency;
};

/* Control code. Free the stream even if this fails. */
int perf_stream_init(struct perf_stream *stream, uint64_t seed, struct kw_error *err);
void perf_stream_free(struct perf_stream *stream);

/* On the stream's reactor. */
int perf_stream_open(struct perf_stream *stream, struct kw_error *err);
void perf_stream_update_connected(struct perf_stream *stream);
void perf_stream_start(struct perf_stream *stream);
/* Forgets the results so far. */
void perf_stream_end_warmup(struct perf_stream *stream);
void perf_stream_stop(struct perf_stream *stream);
/* For a stream that is not busy: checks every unit that it wrote. */
void perf_stream_read_back(struct perf_stream *stream);
/* Fails whatever is still in flight, by the time that `open_queues` is 0. */
void perf_stream_close(struct perf_stream *stream);
