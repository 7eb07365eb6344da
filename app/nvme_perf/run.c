#include "run.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#define CHECK_US 10000
#define CONNECT_TIMEOUT_MS 30000
#define PROGRESS_MS 500
/* How long a run that is cut short waits for the I/O in flight. */
#define GRACE_MS 2000
#define CLEAR_LINE "\r\033[K"

static atomic_bool signalled;

static struct perf_stream *end_of(const struct perf_run *run)
{
	return run->streams + run->stream_count;
}

/* Placing the streams */

/* Streams that verify one disk each get their own part of it, so that none disturbs another. */
static int choose_range(const struct perf_run *run, struct perf_stream *stream,
			struct kw_error *err)
{
	const struct perf_options *options = run->options;
	const struct kw_nvme_ns *ns = &stream->device->ns;
	unsigned int before = 0;
	unsigned int sharers = 1;

	stream->unit_count = ns->block_count / (options->io_size / ns->block_size);
	if (!options->verify)
		return 0;
	for (struct perf_stream *other = run->streams; other < end_of(run); other++) {
		if (other != stream && perf_same_disk(other->device, stream->device)) {
			sharers++;
			before += other < stream;
		}
	}
	stream->unit_count /= sharers;
	stream->first_unit = before * stream->unit_count;
	if (stream->unit_count < options->depth)
		return kw_fail(err, -EINVAL,
			       "%s has room for only %" PRIu64 " I/Os for each core, and --verify "
			       "lets none overlap; lower -q or -o",
			       stream->device->name, stream->unit_count);
	return 0;
}

int perf_run_init(struct perf_run *run, const struct perf_options *options,
		  const struct perf_devices *devices, struct kw_error *err)
{
	unsigned int count = KW_MAX(devices->count, kw_reactor_count());
	uint64_t seed;

	*run = (struct perf_run){.options = options};
	if (getrandom(&seed, sizeof(seed), 0) != sizeof(seed))
		return kw_fail(err, -errno, "cannot get a random seed: %s", kw_strerror(errno));
	run->streams = kw_lines_alloc(count * sizeof(*run->streams));
	if (!run->streams)
		return kw_fail(err, -ENOMEM, "out of memory");
	run->stream_count = count;

	for (unsigned int i = 0; i < count; i++) {
		struct perf_stream *stream = &run->streams[i];

		stream->options = options;
		stream->device = &devices->list[i % devices->count];
		stream->reactor = kw_reactor_at(i % kw_reactor_count());
		stream->cpu = kw_reactor_describe(stream->reactor).cpu;
		stream->index = i;
	}
	for (struct perf_stream *stream = run->streams; stream < end_of(run); stream++) {
		if (choose_range(run, stream, err) < 0 ||
		    perf_stream_init(stream, seed | 1, err) < 0)
			return -1;
	}
	return 0;
}

void perf_run_free(struct perf_run *run)
{
	for (struct perf_stream *stream = run->streams; stream < end_of(run); stream++)
		perf_stream_free(stream);
	free(run->streams);
}

/* Talking to them */

struct call {
	struct perf_stream *stream;
	void (*function)(struct perf_stream *stream);
	struct kw_error *err;
	int result;
};

static void make_call(void *arg)
{
	struct call *call = arg;

	call->function(call->stream);
}

static void call_each(const struct perf_run *run, void (*function)(struct perf_stream *stream))
{
	for (struct perf_stream *stream = run->streams; stream < end_of(run); stream++)
		kw_reactor_call(stream->reactor, make_call,
				&(struct call){.stream = stream, .function = function});
}

static void open_stream(void *arg)
{
	struct call *call = arg;

	call->result = perf_stream_open(call->stream, call->err);
}

static int connect_streams(const struct perf_run *run, struct kw_error *err)
{
	for (struct perf_stream *stream = run->streams; stream < end_of(run); stream++) {
		struct call call = {.stream = stream, .err = err};

		kw_reactor_call(stream->reactor, open_stream, &call);
		if (call.result < 0)
			return -1;
	}

	uint64_t deadline = kw_ticks() + kw_ticks_from_ms(CONNECT_TIMEOUT_MS);
	for (struct perf_stream *stream = run->streams; stream < end_of(run); stream++) {
		while (!stream->connected) {
			if (kw_ticks() > deadline)
				return kw_fail(
					err, -ETIMEDOUT,
					"%s: an I/O queue did not connect; see the target's log",
					stream->device->name);
			usleep(CHECK_US);
			call_each(run, perf_stream_update_connected);
		}
	}
	return 0;
}

uint64_t perf_run_errors(const struct perf_run *run)
{
	uint64_t errors = 0;

	for (struct perf_stream *stream = run->streams; stream < end_of(run); stream++)
		errors += kw_counter_get(&stream->errors);
	return errors;
}

static uint64_t completed(const struct perf_run *run)
{
	uint64_t count = 0;

	for (struct perf_stream *stream = run->streams; stream < end_of(run); stream++)
		count += kw_counter_get(&stream->completed);
	return count;
}

static bool is_busy(const struct perf_run *run)
{
	for (struct perf_stream *stream = run->streams; stream < end_of(run); stream++) {
		if (stream->busy)
			return true;
	}
	return false;
}

static bool is_cut_short(const struct perf_run *run)
{
	return signalled || (!run->options->error_interval && perf_run_errors(run) > 0);
}

/* The progress line */

struct progress {
	const char *activity;
	uint32_t total_sec; /* 0 if unknown. */
	uint64_t start_ticks;
	uint64_t shown_ticks;
	uint64_t shown_completed;
};

static void show_progress(const struct perf_run *run, struct progress *progress)
{
	uint64_t now = kw_ticks();
	uint64_t count = completed(run);
	double seconds = (double)(now - progress->shown_ticks) / (double)kw_ticks_per_second();
	double iops = (double)(count - progress->shown_completed) / seconds;
	char total[16] = "";

	if (seconds * 1000 < PROGRESS_MS)
		return;
	progress->shown_ticks = now;
	progress->shown_completed = count;

	if (progress->total_sec)
		snprintf(total, sizeof(total), " of %u", progress->total_sec);
	/* The cursor returns to the start, so that a log line replaces this one. */
	fprintf(stderr,
		CLEAR_LINE "%s %" PRIu64 "%s s: %.0f IOPS, %.1f MiB/s, %" PRIu64 " errors\r",
		progress->activity, (now - progress->start_ticks) / kw_ticks_per_second(), total,
		iops, iops * run->options->io_size / KW_MIB, perf_run_errors(run));
}

/* Phases */

/* Lets the load run for `seconds`, or with 0 until it ends by itself. */
static void watch(const struct perf_run *run, const char *activity, uint32_t seconds)
{
	uint64_t start = kw_ticks();
	struct progress progress = {activity, seconds, start, start, completed(run)};
	bool on_terminal = isatty(STDERR_FILENO);

	while (is_busy(run) && !is_cut_short(run) &&
	       (!seconds || kw_ticks() - start < seconds * kw_ticks_per_second())) {
		usleep(CHECK_US);
		if (on_terminal)
			show_progress(run, &progress);
	}
	if (on_terminal)
		fputs(CLEAR_LINE, stderr);
}

/* The host's I/O time-out bounds the first wait. */
static void drain(const struct perf_run *run)
{
	while (is_busy(run) && !is_cut_short(run))
		usleep(CHECK_US);

	call_each(run, perf_stream_stop);
	uint64_t deadline = kw_ticks() + kw_ticks_from_ms(GRACE_MS);
	while (is_busy(run) && kw_ticks() < deadline)
		usleep(CHECK_US);
}

static void note_signal(int number)
{
	signalled = true;
}

static void load(struct perf_run *run)
{
	const struct perf_options *options = run->options;
	/* A second signal kills the program. */
	const struct sigaction action = {.sa_handler = note_signal, .sa_flags = SA_RESETHAND};

	sigaction(SIGINT, &action, NULL);
	sigaction(SIGTERM, &action, NULL);

	call_each(run, perf_stream_start);
	if (options->warmup_sec) {
		watch(run, "Warming up", options->warmup_sec);
		call_each(run, perf_stream_end_warmup);
	}
	watch(run, "Measuring", options->time_sec);
	call_each(run, perf_stream_stop);
	drain(run);

	if (options->verify && !is_cut_short(run)) {
		if (isatty(STDERR_FILENO))
			fputs("Reading back what was written\n", stderr);
		call_each(run, perf_stream_read_back);
		drain(run);
		run->read_back = !is_cut_short(run);
	}
	run->interrupted = signalled;
}

/* Closing a queue never waits for the target. */
static void close_streams(const struct perf_run *run)
{
	call_each(run, perf_stream_close);
	for (struct perf_stream *stream = run->streams; stream < end_of(run); stream++) {
		while (stream->open_queues > 0)
			usleep(CHECK_US);
	}
}

int perf_run_measure(struct perf_run *run, struct kw_error *err)
{
	int result = connect_streams(run, err);

	if (result == 0)
		load(run);
	close_streams(run);
	return result;
}
