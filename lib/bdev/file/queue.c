/*
 * The path of a file's I/O on a reactor. All of the reactor's channels share one kernel ring for
 * each engine. Whatever the ring cannot do, or does only in part, a worker does from the start.
 */
#include "bdev/file/file.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#define RING_DEPTH 1024
/* The system's limits on rings are shared with other programs, so less may have to do. */
#define MIN_RING_DEPTH 32
/*
 * A device that hangs must not take every worker with it. A channel hands over no more than this
 * either, so that the rest can still be cancelled.
 */
#define WORKERS_PER_FILE 8
#define LOG_INTERVAL_MS 1000

/* In the back end's area of the I/O. */
struct request {
	struct kw_task task;
	int result;
	TAILQ_ENTRY(request) link;
};

TAILQ_HEAD(request_list, request);

static_assert(sizeof(struct request) <= KW_IO_BACKEND_SIZE, "a request is kept in the I/O");

struct file_channel {
	struct queue *queue;
	struct request_list for_ring;
	struct request_list for_workers;
	unsigned int in_ring;
	unsigned int with_workers;
	bool cancelled;
	TAILQ_ENTRY(file_channel) link; /* In line while `for_ring` is not empty. */
};

struct queue {
	const struct kw_file_engine *engine;
	struct kw_reactor *reactor;
	void *ring;
	unsigned int free_slots;
	unsigned int depth;
	unsigned int users;
	TAILQ_HEAD(, file_channel) line;
	struct kw_task start;
	struct kw_poller poller;
	struct kw_watch watch;
	struct kw_task close;
	LIST_ENTRY(queue) link;
};

static _Thread_local LIST_HEAD(, queue) reactor_queues;

static struct request *request_of(struct kw_io *io)
{
	return (struct request *)io->backend;
}

static struct kw_io *io_of(struct request *request)
{
	return KW_CONTAINER_OF(request, struct kw_io, backend);
}

static struct request *take_first(struct request_list *list)
{
	struct request *request = TAILQ_FIRST(list);

	if (request)
		TAILQ_REMOVE(list, request, link);
	return request;
}

/* Completion */

static kw_status status_for(const struct kw_io *io, int code)
{
	switch (code) {
	case ENOSPC:
	case EDQUOT:
	case EFBIG:
		return NVME_SC_CAP_EXCEEDED | NVME_SC_DNR;
	case ECANCELED:
		return KW_STATUS_CANCELLED;
	case EROFS:
	case EPERM:
		return NVME_SC_NS_WRITE_PROTECTED | NVME_SC_DNR;
	case EIO:
	case ENODATA:
	case EILSEQ:
		return KW_STATUS_MEDIA(io->type == KW_IO_READ ? NVME_SC_READ_ERROR
							      : NVME_SC_WRITE_FAULT) |
		       NVME_SC_DNR;
	default:
		return NVME_SC_INTERNAL;
	}
}

static void log_failure(struct kw_file *file, const struct kw_io *io, int code)
{
	if (kw_now() < file->next_log_ticks)
		return;
	file->next_log_ticks = kw_now() + kw_ticks_from_ms(LOG_INTERVAL_MS);
	kw_log(KW_LOG_ERROR, "bdev '%s': %s at block %" PRIu64 " of %s failed: %s",
	       file->bdev.info.name, kw_io_type_names[io->type], io->offset_blocks, file->filename,
	       kw_strerror(code));
}

static void complete(struct kw_io *io, int result)
{
	if (kw_unlikely(result < 0 && result != -ECANCELED))
		log_failure(kw_file_of(io->channel->bdev), io, -result);
	kw_bdev_complete(io, result < 0 ? status_for(io, -result) : NVME_SC_SUCCESS);
}

/* The workers */

static void feed_workers(struct file_channel *channel);

static void return_from_worker(struct kw_task *task)
{
	struct request *request = KW_CONTAINER_OF(task, struct request, task);
	struct file_channel *channel = io_of(request)->channel->context;

	channel->with_workers--;
	feed_workers(channel);
	complete(io_of(request), request->result);
}

/* False if the file has all the workers it may. One of them will then run the task. */
static bool begin_turn(struct kw_file *file, struct kw_task *task)
{
	pthread_mutex_lock(&file->turn_lock);

	bool has_room = file->busy_workers < WORKERS_PER_FILE;

	if (has_room)
		file->busy_workers++;
	else
		TAILQ_INSERT_TAIL(&file->awaiting_turn, task, link);
	pthread_mutex_unlock(&file->turn_lock);
	return has_room;
}

/* Returns the task that inherits the turn, if any. */
static struct kw_task *end_turn(struct kw_file *file)
{
	pthread_mutex_lock(&file->turn_lock);

	struct kw_task *next = TAILQ_FIRST(&file->awaiting_turn);

	if (next)
		TAILQ_REMOVE(&file->awaiting_turn, next, link);
	else
		file->busy_workers--;
	pthread_mutex_unlock(&file->turn_lock);
	return next;
}

static void run_on_worker(struct kw_task *task)
{
	struct kw_bdev *bdev = io_of(KW_CONTAINER_OF(task, struct request, task))->channel->bdev;

	if (!begin_turn(kw_file_of(bdev), task))
		return;
	while (task) {
		struct request *request = KW_CONTAINER_OF(task, struct request, task);
		struct kw_io *io = io_of(request);
		const struct file_channel *channel = io->channel->context;

		request->result = kw_bdev_is_fenced(bdev) ? -ECANCELED : kw_file_execute(io);
		/* First, because the file may be gone as soon as its last request is back. */
		task = end_turn(kw_file_of(bdev));
		request->task.run = return_from_worker;
		kw_post(channel->queue->reactor, &request->task);
	}
}

static void feed_workers(struct file_channel *channel)
{
	struct request *request;

	while (channel->with_workers < WORKERS_PER_FILE &&
	       (request = take_first(&channel->for_workers))) {
		channel->with_workers++;
		request->task = (struct kw_task){.run = run_on_worker};
		kw_workers_post(&request->task);
	}
}

static void send_to_workers(struct file_channel *channel, struct kw_io *io)
{
	TAILQ_INSERT_TAIL(&channel->for_workers, request_of(io), link);
	feed_workers(channel);
}

/* The ring */

/* A short transfer, or a refusal that blocking calls would not meet. */
static bool deserves_retry(const struct kw_io *io, int64_t value)
{
	return value >= 0 || value == -EAGAIN || value == -EINTR || value == -EOPNOTSUPP ||
	       value == -ECANCELED || value == -ENOMEM ||
	       (value == -EINVAL && io->type == KW_IO_FLUSH);
}

static void leave_ring(struct queue *queue, struct kw_io *io, int64_t value)
{
	struct file_channel *channel = io->channel->context;
	int64_t expected = io->type == KW_IO_FLUSH ? 0 : (int64_t)kw_io_bytes(io);

	channel->in_ring--;
	queue->free_slots++;
	if (kw_unlikely(value == -EOPNOTSUPP))
		kw_file_of(io->channel->bdev)->needs_workers = true;
	if (kw_likely(value == expected))
		complete(io, 0);
	else if (!deserves_retry(io, value))
		complete(io, (int)value);
	else if (channel->cancelled)
		kw_bdev_complete(io, KW_STATUS_CANCELLED);
	else
		send_to_workers(channel, io);
}

/* A channel never holds more slots than it leaves for the others. */
static unsigned int collect_batch(struct queue *queue, struct kw_io **batch)
{
	struct file_channel *channel;
	struct file_channel *next;
	unsigned int count = 0;

	TAILQ_FOREACH_SAFE(channel, &queue->line, link, next) {
		struct request *request;

		while (count < KW_FILE_BATCH && channel->in_ring < queue->free_slots &&
		       (request = take_first(&channel->for_ring))) {
			channel->in_ring++;
			queue->free_slots--;
			batch[count++] = io_of(request);
		}
		if (TAILQ_EMPTY(&channel->for_ring)) {
			TAILQ_REMOVE(&queue->line, channel, link);
		} else if (count == KW_FILE_BATCH || queue->free_slots == 0) {
			TAILQ_REMOVE(&queue->line, channel, link);
			TAILQ_INSERT_TAIL(&queue->line, channel, link);
			break;
		}
	}
	return count;
}

static void start_batch(struct queue *queue, struct kw_io **batch, unsigned int count)
{
	unsigned int done = 0;

	while (done < count) {
		int taken = queue->engine->start(queue->ring, batch + done, count - done);

		if (kw_likely(taken > 0))
			done += taken;
		else
			leave_ring(queue, batch[done++], taken < 0 ? taken : -EAGAIN);
	}
}

static void start_waiting_io(struct kw_task *task)
{
	struct queue *queue = KW_CONTAINER_OF(task, struct queue, start);
	struct kw_io *batch[KW_FILE_BATCH];
	/* Bounded, since I/O that is refused at once may be submitted again from its `done`. */
	unsigned int rounds = queue->depth / KW_FILE_BATCH + 1;
	unsigned int count;

	kw_poller_start(&queue->poller);
	while (rounds-- > 0 && (count = collect_batch(queue, batch)) > 0)
		start_batch(queue, batch, count);
}

static bool poll_ring(struct kw_poller *poller)
{
	struct queue *queue = KW_CONTAINER_OF(poller, struct queue, poller);
	struct kw_file_result results[KW_FILE_BATCH];
	unsigned int count = queue->engine->reap(queue->ring, results);
	bool is_empty = queue->free_slots == queue->depth;

	for (unsigned int i = 0; i < count; i++)
		leave_ring(queue, results[i].io, results[i].value);
	if (!TAILQ_EMPTY(&queue->line) && (count > 0 || is_empty))
		kw_defer(&queue->start, KW_STAGE_SUBMIT);
	if (is_empty)
		kw_poller_stop(poller);
	return count > 0 || (queue->engine->catch_up && queue->engine->catch_up(queue->ring));
}

/* Only there to wake the reactor, whose pass then runs the poller. */
static void ring_is_ready(struct kw_watch *watch, uint32_t events)
{
}

static bool suits_ring(const struct kw_io *io)
{
	const struct kw_file *file = kw_file_of(io->channel->bdev);

	if (atomic_load_explicit(&file->needs_workers, memory_order_relaxed))
		return false;
	/* The workers see to it that no failed write-back goes unnoticed. */
	if (kw_file_must_sync(io) && (!kw_file_is_bare_drive(file) || file->bdev.info.read_only))
		return false;
	/* The kernel has no FUA for reads, so they need a flush too. */
	if (io->type == KW_IO_READ)
		return !(io->flags & KW_IO_FUA);
	return io->type == KW_IO_WRITE || io->type == KW_IO_FLUSH;
}

kw_status kw_file_submit(struct kw_bdev_channel *public, struct kw_io *io)
{
	struct file_channel *channel = public->context;
	struct queue *queue = channel->queue;

	if (!suits_ring(io)) {
		send_to_workers(channel, io);
		return KW_STATUS_PENDING;
	}
	if (TAILQ_EMPTY(&channel->for_ring))
		TAILQ_INSERT_TAIL(&queue->line, channel, link);
	TAILQ_INSERT_TAIL(&channel->for_ring, request_of(io), link);
	kw_defer(&queue->start, KW_STAGE_SUBMIT);
	return KW_STATUS_PENDING;
}

void kw_file_cancel(struct kw_bdev_channel *public)
{
	struct file_channel *channel = public->context;
	struct request *request;

	channel->cancelled = true;
	if (!TAILQ_EMPTY(&channel->for_ring))
		TAILQ_REMOVE(&channel->queue->line, channel, link);
	TAILQ_CONCAT(&channel->for_workers, &channel->for_ring, link);
	while ((request = take_first(&channel->for_workers)))
		kw_bdev_complete(io_of(request), KW_STATUS_CANCELLED);
}

/* Opening and closing */

static int refuse_ring(const struct kw_file_engine *engine, int code, struct kw_error *err)
{
	return kw_fail(err, code, "%s is not available: the kernel refused to set up a ring; %s",
		       engine->name, engine->remedy);
}

static void close_queue(struct kw_task *task)
{
	struct queue *queue = KW_CONTAINER_OF(task, struct queue, close);

	queue->engine->close(queue->ring);
	free(queue);
}

/* Returns the ring's descriptor, or -errno. */
static int open_ring(struct queue *queue, unsigned int depth)
{
	int fd = queue->engine->open(&queue->ring, depth);

	while ((fd == -EAGAIN || fd == -ENOMEM) && depth > MIN_RING_DEPTH) {
		depth /= 2;
		fd = queue->engine->open(&queue->ring, depth);
	}
	queue->depth = depth;
	queue->free_slots = depth;
	return fd;
}

static struct queue *create_queue(const struct kw_file_engine *engine, unsigned int depth, int *fd)
{
	struct queue *queue = kw_lines_alloc(sizeof(*queue));

	*fd = -ENOMEM;
	if (!queue)
		return NULL;
	*queue = (struct queue){
		.engine = engine,
		.reactor = kw_this_reactor(),
		.start.run = start_waiting_io,
		.poller.poll = poll_ring,
		.watch.ready = ring_is_ready,
		.close.run = close_queue,
	};
	TAILQ_INIT(&queue->line);
	*fd = open_ring(queue, depth);
	if (*fd >= 0)
		return queue;
	free(queue);
	return NULL;
}

int kw_file_probe(const struct kw_file_engine *engine, struct kw_error *err)
{
	int fd;
	struct queue *queue = create_queue(engine, MIN_RING_DEPTH, &fd);

	if (!queue)
		return refuse_ring(engine, fd, err);
	kw_workers_post(&queue->close);
	return 0;
}

static struct queue *get_queue(const struct kw_file_engine *engine, struct kw_error *err)
{
	struct queue *queue;
	int fd;

	LIST_FOREACH(queue, &reactor_queues, link) {
		if (queue->engine == engine)
			return queue;
	}
	queue = create_queue(engine, RING_DEPTH, &fd);

	int result = queue ? kw_watch_start(&queue->watch, fd, engine->wake_events) : fd;

	if (queue && result == 0) {
		LIST_INSERT_HEAD(&reactor_queues, queue, link);
		return queue;
	}
	if (queue)
		kw_workers_post(&queue->close);
	refuse_ring(engine, result, err);
	return NULL;
}

static void put_queue(struct queue *queue)
{
	if (--queue->users > 0)
		return;
	LIST_REMOVE(queue, link);
	kw_defer_cancel(&queue->start);
	kw_poller_stop(&queue->poller);
	kw_watch_stop(&queue->watch);
	kw_workers_post(&queue->close);
}

int kw_file_open_channel(struct kw_bdev_channel *public, struct kw_error *err)
{
	struct file_channel *channel = kw_lines_alloc(sizeof(*channel));

	if (!channel)
		return kw_fail(err, -ENOMEM, "no memory for a channel to bdev '%s'",
			       public->bdev->info.name);
	channel->queue = get_queue(kw_file_of(public->bdev)->engine, err);
	if (!channel->queue) {
		free(channel);
		return -1;
	}
	channel->queue->users++;
	TAILQ_INIT(&channel->for_ring);
	TAILQ_INIT(&channel->for_workers);
	public->context = channel;
	return 0;
}

void kw_file_close_channel(struct kw_bdev_channel *public, struct kw_task *closed)
{
	struct file_channel *channel = public->context;

	put_queue(channel->queue);
	free(channel);
	kw_defer(closed, KW_STAGE_SEND);
}
