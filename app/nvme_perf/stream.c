#include "stream.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct perf_queue {
	struct perf_stream *stream;
	struct kw_nvme_queue *nvme;
	struct kw_task closed;
};

/* One slot of the depth, with its own buffer. It keeps to one queue. */
struct perf_io {
	struct perf_stream *stream;
	struct kw_nvme_queue *queue;
	struct perf_command *commands;
	char *buffer;
	uint64_t unit;
	uint64_t start_ticks;
	uint32_t commands_left;
	kw_status status;
	bool is_write;
};

/* An I/O is several of these only if the controller takes nothing that large. */
struct perf_command {
	struct kw_nvme_request request;
	struct iovec iov;
	struct perf_io *io;
};

/* Submitting */

static uint64_t choose_unit(struct perf_stream *stream)
{
	if (!stream->options->random) {
		if (stream->next_unit == stream->unit_count)
			stream->next_unit = 0;
		return stream->next_unit++;
	}
	if (stream->options->zipf_theta > 0)
		return perf_zipf_next(&stream->zipf, &stream->random_state);
	return perf_random_below(&stream->random_state, stream->unit_count);
}

/* False if there is nothing more to do. */
static bool choose_io(struct perf_stream *stream, struct perf_io *io)
{
	if (kw_likely(stream->phase == PERF_LOADING && stream->submissions_left > 0)) {
		stream->submissions_left--;
		io->unit = choose_unit(stream);
		io->is_write = perf_random_below(&stream->random_state, 100) >=
			       stream->options->read_percent;
		return true;
	}
	if (stream->phase != PERF_READING_BACK)
		return false;
	io->unit = perf_verifier_next_known(&stream->verifier, stream->next_unit);
	io->is_write = false;
	stream->next_unit = KW_MIN(io->unit + 1, stream->unit_count);
	return io->unit < stream->unit_count;
}

static void begin_verify(struct perf_verifier *verifier, struct perf_io *io)
{
	io->unit = perf_verifier_hold(verifier, io->unit);
	if (io->is_write)
		perf_verifier_begin_write(verifier, io->unit, io->buffer);
	else
		perf_verifier_begin_read(verifier, io->buffer);
}

static uint64_t lba_of(const struct perf_io *io)
{
	return (io->stream->first_unit + io->unit) * io->stream->blocks_per_io;
}

static void submit_next(struct perf_stream *stream, struct perf_io *io, uint64_t now)
{
	if (kw_unlikely(!choose_io(stream, io)))
		return;
	if (stream->options->verify)
		begin_verify(&stream->verifier, io);

	uint64_t lba = lba_of(io);

	stream->in_flight++;
	io->start_ticks = now;
	io->status = NVME_SC_SUCCESS;
	io->commands_left = stream->commands_per_io;
	for (uint32_t i = 0; i < stream->commands_per_io; i++) {
		struct kw_nvme_request *request = &io->commands[i].request;

		request->opcode = io->is_write ? nvme_cmd_write : nvme_cmd_read;
		request->lba = lba;
		lba += request->block_count;
		kw_nvme_submit(io->queue, request);
	}
}

static void rest_if_idle(struct perf_stream *stream)
{
	if (kw_likely(stream->in_flight > 0))
		return;
	perf_stream_stop(stream);
	stream->busy = false;
}

/* Completing */

static void count_error(struct perf_stream *stream, const struct perf_io *io, const char *cause)
{
	uint32_t interval = stream->options->error_interval;
	uint64_t earlier = kw_counter_get(&stream->errors);

	if (interval ? earlier % interval == 0 : earlier == 0)
		kw_log(KW_LOG_ERROR, "%s: %s at block %" PRIu64 " failed: %s", stream->device->name,
		       io->is_write ? "write" : "read", lba_of(io), cause);
	kw_counter_add(&stream->errors, 1);
	if (!interval)
		perf_stream_stop(stream);
}

static void end_verify(struct perf_stream *stream, const struct perf_io *io)
{
	struct perf_verifier *verifier = &stream->verifier;
	bool succeeded = io->status == NVME_SC_SUCCESS;
	struct kw_error err;

	if (io->is_write)
		perf_verifier_end_write(verifier, io->unit, succeeded);
	else if (perf_verifier_end_read(verifier, io->unit, succeeded ? io->buffer : NULL, &err) <
		 0)
		count_error(stream, io, err.message);
}

static void command_done(struct kw_nvme_request *request, kw_status status)
{
	struct perf_io *io = KW_CONTAINER_OF(request, struct perf_command, request)->io;
	struct perf_stream *stream = io->stream;

	if (kw_unlikely(status != NVME_SC_SUCCESS))
		io->status = status;
	if (--io->commands_left > 0)
		return;

	/* One reading of the clock ends this I/O and starts the next. */
	uint64_t now = kw_ticks();

	stream->in_flight--;
	if (kw_unlikely(io->status != NVME_SC_SUCCESS)) {
		count_error(stream, io, kw_status_name(io->status));
	} else if (kw_likely(stream->phase == PERF_LOADING)) {
		perf_latency_add(&stream->latency, now - io->start_ticks);
		stream->writes += io->is_write;
		kw_counter_add(&stream->completed, 1);
	}
	if (stream->options->verify)
		end_verify(stream, io);
	submit_next(stream, io, now);
	rest_if_idle(stream);
}

/* Phases */

static void fill_queues(struct perf_stream *stream, enum perf_phase phase)
{
	stream->phase = phase;
	stream->next_unit = 0;
	stream->busy = true;
	for (uint32_t i = 0; i < stream->options->depth; i++)
		submit_next(stream, &stream->ios[i], kw_ticks());
	rest_if_idle(stream);
}

void perf_stream_start(struct perf_stream *stream)
{
	stream->submissions_left =
		stream->options->io_limit ? stream->options->io_limit : UINT64_MAX;
	stream->start_ticks = kw_ticks();
	fill_queues(stream, PERF_LOADING);
}

void perf_stream_end_warmup(struct perf_stream *stream)
{
	memset(&stream->latency, 0, sizeof(stream->latency));
	stream->writes = 0;
	stream->start_ticks = kw_ticks();
}

void perf_stream_stop(struct perf_stream *stream)
{
	if (stream->phase == PERF_LOADING)
		stream->elapsed_ticks = kw_ticks() - stream->start_ticks;
	stream->phase = PERF_STOPPED;
}

void perf_stream_read_back(struct perf_stream *stream)
{
	fill_queues(stream, PERF_READING_BACK);
}

/* Queues */

static void queue_closed(struct kw_task *task)
{
	KW_CONTAINER_OF(task, struct perf_queue, closed)->stream->open_queues--;
}

int perf_stream_open(struct perf_stream *stream, struct kw_error *err)
{
	const struct perf_options *options = stream->options;

	for (uint32_t i = 0; i < options->queue_count; i++) {
		struct kw_nvme_queue *queue = kw_nvme_queue_open(stream->device->ctrlr, err);

		if (!queue) {
			kw_error_prefix(err, "%s", stream->device->name);
			return -1;
		}
		stream->queues[i] = (struct perf_queue){stream, queue, {.run = queue_closed}};
		stream->open_queues++;
		for (uint32_t slot = i; slot < options->depth; slot += options->queue_count)
			stream->ios[slot].queue = queue;
	}
	return 0;
}

void perf_stream_update_connected(struct perf_stream *stream)
{
	bool connected = true;

	for (uint32_t i = 0; i < stream->options->queue_count; i++)
		connected &= kw_nvme_queue_is_connected(stream->queues[i].nvme);
	stream->connected = connected;
}

void perf_stream_close(struct perf_stream *stream)
{
	perf_stream_stop(stream);
	for (uint32_t i = 0; i < stream->options->queue_count && stream->queues[i].nvme; i++)
		kw_nvme_queue_close(stream->queues[i].nvme, &stream->queues[i].closed);
}

/* Memory */

static size_t buffers_size(const struct perf_options *options)
{
	return (size_t)options->depth * options->io_size;
}

static void init_io(struct perf_stream *stream, uint32_t index)
{
	const struct perf_device *device = stream->device;
	uint32_t io_size = stream->options->io_size;
	struct perf_io *io = &stream->ios[index];

	io->stream = stream;
	io->buffer = stream->buffers + (size_t)index * io_size;
	io->commands = stream->commands + (size_t)index * stream->commands_per_io;
	for (uint32_t i = 0; i < stream->commands_per_io; i++) {
		struct perf_command *command = &io->commands[i];
		uint32_t offset = i * device->command_size;
		uint32_t size = KW_MIN(device->command_size, io_size - offset);

		command->io = io;
		command->iov = (struct iovec){.iov_base = io->buffer + offset, .iov_len = size};
		command->request = (struct kw_nvme_request){
			.ns = &device->ns,
			.block_count = size / device->ns.block_size,
			.iov = &command->iov,
			.done = command_done,
		};
	}

	/* Zeros would flatter a device that compresses. */
	uint64_t *words = (void *)io->buffer;
	for (size_t i = 0; i < io_size / sizeof(*words); i++)
		words[i] = perf_random(&stream->random_state);
}

int perf_stream_init(struct perf_stream *stream, uint64_t seed, struct kw_error *err)
{
	const struct perf_options *options = stream->options;
	uint32_t command_size = stream->device->command_size;

	stream->commands_per_io = kw_round_up(options->io_size, command_size) / command_size;
	stream->blocks_per_io = options->io_size / stream->device->ns.block_size;
	stream->random_state = perf_mix(seed + stream->index);
	stream->zipf = perf_zipf_make(stream->unit_count, options->zipf_theta);
	stream->verifier = (struct perf_verifier){
		.run = seed,
		.stream = stream->index,
		.base_bytes = stream->first_unit * options->io_size,
		.unit_count = stream->unit_count,
		.unit_size = options->io_size,
	};

	stream->queues = kw_lines_alloc(options->queue_count * sizeof(*stream->queues));
	stream->ios = kw_lines_alloc(options->depth * sizeof(*stream->ios));
	stream->commands = kw_lines_alloc((size_t)options->depth * stream->commands_per_io *
					  sizeof(*stream->commands));
	stream->buffers = kw_dma_alloc(buffers_size(options), kw_cpu_node(stream->cpu), err);
	if (!stream->buffers) {
		kw_error_prefix(err, "-q %u -o %u", options->depth, options->io_size);
		return -1;
	}
	if (!stream->queues || !stream->ios || !stream->commands ||
	    (options->verify && !perf_verifier_init(&stream->verifier)))
		return kw_fail(err, -ENOMEM, "no memory for %u I/Os of %u bytes; lower -q or -o",
			       options->depth, options->io_size);
	for (uint32_t i = 0; i < options->depth; i++)
		init_io(stream, i);
	return 0;
}

void perf_stream_free(struct perf_stream *stream)
{
	perf_verifier_free(&stream->verifier);
	kw_dma_free(stream->buffers, buffers_size(stream->options));
	free(stream->commands);
	free(stream->ios);
	free(stream->queues);
}
