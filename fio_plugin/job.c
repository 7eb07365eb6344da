#include "job.h"

#include "bdev/bdev.h"

#include <errno.h>
#include <stdlib.h>

/* Sending part of a deep queue lets the device work while fio prepares the rest. */
#define BATCHES_PER_QUEUE 4
#define BATCH_MIN 4
/* A job that has not polled for this long does so before it submits. */
#define STALE_MS 1
/* Neither a removal nor a signal wakes the reactor, so it looks for them this often. */
#define CHECK_MS 50
/* How long an interrupted job waits for its I/O before it cuts the channels. */
#define INTERRUPT_GRACE_MS 2000
/* After that, only I/O that never left can still come back. */
#define INTERRUPT_DRAIN_MS 250

struct disk {
	struct kw_job *job;
	struct kw_bdev_handle *handle;
	struct kw_bdev_channel *channel;
	uint32_t block_size;
	struct kw_task closed;
};

struct request {
	struct kw_io io;
	struct iovec iov;
	struct kw_job *job;
	bool in_flight;
	struct kw_job_result result;
	STAILQ_ENTRY(request) link;
};

struct kw_job {
	struct kw_job_options options;
	struct disk *disks;
	struct request *requests;
	STAILQ_HEAD(, request) results;
	unsigned int result_count;
	unsigned int in_flight;
	unsigned int unsent;
	unsigned int batch;
	unsigned int open_channels;
	uint64_t stale_ticks;
	uint64_t check_ticks;
	uint64_t give_up_ticks; /* 0 until the job is interrupted. */
	atomic_bool removed;	/* Set by control code. */
	bool embedded;
	/* Why the channels were closed. All I/O fails with it from then on. */
	int stop_error;
	const char *stop_cause;
	void *buffers;
	size_t buffers_size;
};

/* Results */

static void add_result(struct request *request, int error, const char *cause)
{
	struct kw_job *job = request->job;

	request->result.error = error;
	request->result.cause = cause;
	STAILQ_INSERT_TAIL(&job->results, request, link);
	job->result_count++;
}

static void add_status(struct request *request, kw_status status)
{
	const struct kw_job *job = request->job;

	if (kw_likely(status == NVME_SC_SUCCESS))
		add_result(request, 0, NULL);
	else if (job->stop_error)
		add_result(request, job->stop_error, job->stop_cause);
	else if (kw_status_code(status) == NVME_SC_CAP_EXCEEDED)
		add_result(request, ENOSPC, kw_status_name(status));
	else
		add_result(request, EIO, kw_status_name(status));
}

static void request_done(struct kw_io *io, kw_status status)
{
	struct request *request = KW_CONTAINER_OF(io, struct request, io);

	request->in_flight = false;
	request->job->in_flight--;
	add_status(request, status);
}

struct kw_job_result kw_job_take_result(struct kw_job *job)
{
	struct request *request = STAILQ_FIRST(&job->results);

	STAILQ_REMOVE_HEAD(&job->results, link);
	job->result_count--;
	return request->result;
}

/* Stopping */

static void channel_closed(struct kw_task *task)
{
	KW_CONTAINER_OF(task, struct disk, closed)->job->open_channels--;
}

/* A job that goes on would refill the buffer of a write that its device has yet to read. */
static bool must_keep_waiting(const struct kw_job *job)
{
	return job->in_flight > 0 && !*job->options.interrupted;
}

/* Afterwards nothing is in flight as far as fio knows, and the reactor is never polled again. */
static void stop(struct kw_job *job, int error, const char *cause)
{
	if (job->stop_error)
		return;
	job->stop_error = error;
	job->stop_cause = cause;

	for (unsigned int i = 0; i < job->options.disk_count; i++) {
		if (job->disks[i].channel)
			kw_bdev_channel_close(job->disks[i].channel, &job->disks[i].closed);
	}
	bool gave_up = job->give_up_ticks && kw_now() > job->give_up_ticks;
	uint64_t deadline =
		kw_ticks() + kw_ticks_from_ms(gave_up ? INTERRUPT_DRAIN_MS : KW_DRAIN_TIMEOUT_MS);

	while (job->open_channels > 0 && (kw_ticks() < deadline || must_keep_waiting(job)))
		kw_reactor_wait(kw_now() + job->check_ticks);

	for (unsigned int i = 0; i < job->options.depth; i++) {
		if (job->requests[i].in_flight)
			request_done(&job->requests[i].io, NVME_SC_ABORT_REQ);
	}
}

static void stop_if_removed(struct kw_job *job)
{
	if (kw_unlikely(atomic_load_explicit(&job->removed, memory_order_relaxed)))
		stop(job, ENODEV, "one of the job's bdevs was removed");
}

static void stop_if_stuck(struct kw_job *job)
{
	if (kw_likely(!atomic_load_explicit(job->options.interrupted, memory_order_relaxed)))
		return;
	if (!job->give_up_ticks)
		job->give_up_ticks = kw_ticks() + kw_ticks_from_ms(INTERRUPT_GRACE_MS);
	else if (kw_now() > job->give_up_ticks)
		stop(job, ECANCELED, "the job was interrupted, and the device did not answer");
}

/* I/O */

/* False if the range is not made of whole blocks. */
static bool translate(struct request *request, const struct kw_job_io *from, uint32_t block_size)
{
	static const enum kw_io_type types[] = {
		[KW_JOB_READ] = KW_IO_READ,
		[KW_JOB_WRITE] = KW_IO_WRITE,
		[KW_JOB_TRIM] = KW_IO_UNMAP,
		[KW_JOB_SYNC] = KW_IO_FLUSH,
	};
	bool fua = from->op == KW_JOB_WRITE && request->job->options.write_through;
	struct kw_io *io = &request->io;

	request->iov = (struct iovec){.iov_base = from->buffer, .iov_len = from->length_bytes};
	io->type = types[from->op];
	io->flags = fua ? KW_IO_FUA : 0;
	io->iov_count = from->op == KW_JOB_READ || from->op == KW_JOB_WRITE;
	io->offset_blocks = from->offset_bytes / block_size;
	io->block_count = from->length_bytes / block_size;
	return from->offset_bytes % block_size == 0 && from->length_bytes % block_size == 0;
}

bool kw_job_submit(struct kw_job *job, const struct kw_job_io *io)
{
	struct request *request = &job->requests[io->slot];
	const struct disk *disk = &job->disks[io->disk];

	stop_if_removed(job);
	if (kw_unlikely(job->stop_error)) {
		add_result(request, job->stop_error, job->stop_cause);
		return false;
	}
	if (kw_unlikely(!translate(request, io, disk->block_size))) {
		add_result(request, EINVAL,
			   "the offset or length is not a multiple of the bdev's block size; "
			   "check offset=, blockalign= and bs=");
		return false;
	}
	/*
	 * After think time the reactor's clock and messages are old, and a job whose I/O all
	 * completes inline would never poll at all.
	 */
	if (job->in_flight == 0 && kw_ticks() - kw_now() > job->stale_ticks)
		kw_reactor_poll();

	kw_status status = kw_bdev_submit(disk->channel, &request->io);
	if (status == NVME_SC_SUCCESS)
		return true;
	if (kw_unlikely(status != KW_STATUS_PENDING)) {
		add_status(request, status);
		return false;
	}
	request->in_flight = true;
	job->in_flight++;
	/* The rest leaves in kw_job_wait(), which fio calls before it ever sleeps. */
	if (++job->unsent >= job->batch) {
		job->unsent = 0;
		kw_reactor_flush();
	}
	return false;
}

unsigned int kw_job_wait(struct kw_job *job, unsigned int count)
{
	while (job->in_flight > 0 && job->result_count < KW_MAX(count, 1U)) {
		job->unsent = 0;
		if (count == 0)
			kw_reactor_poll();
		else
			kw_reactor_wait(kw_now() + job->check_ticks);
		stop_if_removed(job);
		stop_if_stuck(job);
		if (count == 0)
			break;
	}
	return job->result_count;
}

/* Life cycle */

static void free_job(struct kw_job *job)
{
	kw_dma_free(job->buffers, job->buffers_size);
	free(job->requests);
	free(job->disks);
	free(job);
}

struct kw_job *kw_job_create(const struct kw_job_options *options)
{
	struct kw_job *job = kw_lines_alloc(sizeof(*job));

	if (!job)
		return NULL;
	job->disks = calloc(options->disk_count, sizeof(*job->disks));
	job->requests = kw_lines_alloc(options->depth * sizeof(*job->requests));
	if (!job->disks || !job->requests) {
		free_job(job);
		return NULL;
	}
	job->options = *options;
	job->batch = KW_MAX(options->depth / BATCHES_PER_QUEUE, BATCH_MIN);
	job->stale_ticks = kw_ticks_from_ms(STALE_MS);
	job->check_ticks = kw_ticks_from_ms(CHECK_MS);
	STAILQ_INIT(&job->results);
	for (unsigned int i = 0; i < options->depth; i++) {
		struct request *request = &job->requests[i];

		request->job = job;
		request->io.iov = &request->iov;
		request->io.done = request_done;
		request->result.slot = i;
	}
	return job;
}

static void bdev_changed(void *context, enum kw_bdev_event event)
{
	struct kw_job *job = context;

	if (event == KW_BDEV_REMOVED)
		atomic_store_explicit(&job->removed, true, memory_order_relaxed);
}

int kw_job_open(struct kw_job *job, unsigned int disk, const char *name, struct kw_error *err)
{
	const struct kw_bdev_user user = {.notify = bdev_changed, .context = job};

	kw_control_lock();
	struct kw_bdev_handle *handle = kw_bdev_open(name, &user, err);
	kw_control_unlock();
	if (!handle)
		return -1;
	job->disks[disk] = (struct disk){
		.job = job,
		.handle = handle,
		.block_size = kw_bdev_handle_info(handle)->block_size,
		.closed.run = channel_closed,
	};
	return 0;
}

int kw_job_start(struct kw_job *job, struct kw_error *err)
{
	if (kw_reactor_embed(err) < 0)
		return -1;
	job->embedded = true;
	for (unsigned int i = 0; i < job->options.disk_count; i++) {
		struct disk *disk = &job->disks[i];

		disk->channel = kw_bdev_channel_open(disk->handle, err);
		if (!disk->channel)
			return -1;
		job->open_channels++;
	}
	return 0;
}

void *kw_job_alloc_buffers(struct kw_job *job, size_t size, struct kw_error *err)
{
	/* Unless a device that never answered may still write to them. */
	if (job->buffers && !(job->stop_error && job->open_channels > 0))
		kw_dma_free(job->buffers, job->buffers_size);
	job->buffers = kw_dma_alloc(size, kw_cpu_node(sched_getcpu()), err);
	job->buffers_size = size;
	return job->buffers;
}

void kw_job_destroy(struct kw_job *job)
{
	stop(job, ECANCELED, "the job has ended");
	if (job->open_channels > 0) {
		kw_log(KW_LOG_WARNING, "a job ends with I/O that never came back, so its bdevs "
				       "stay open until fio exits");
		return;
	}
	if (job->embedded)
		kw_reactor_leave();

	kw_control_lock();
	for (unsigned int i = 0; i < job->options.disk_count; i++) {
		if (job->disks[i].handle)
			kw_bdev_close(job->disks[i].handle);
	}
	kw_control_unlock();
	free_job(job);
}
