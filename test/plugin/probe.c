/*
 * A plugin that uses every public function. Its bdev is a RAM disk, or forwards to a base, and each
 * I/O first takes the route that the test chose.
 */
#include <errno.h>
#include <keelway/bdev.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>

#define OWNER(pointer, type, member) ((type *)(void *)((char *)(pointer) - offsetof(type, member)))
#define BLOCK_SIZE 512
#define MAX_BLOCKS 65536
#define MAX_TRANSFER_BLOCKS 64
#define DELAY_US 200

struct disk {
	char route; /* Its first letter. */
	bool is_stacked;
	bool completes_late;
	uint64_t shift;		     /* If not 0, blocks lie this much further on, inverted. */
	enum keelway_status verdict; /* Of every I/O, unless KEELWAY_OK. */
	atomic_int refusals;	     /* Of channels, yet to come. */
	pthread_mutex_t lock;
	char *bytes;
	atomic_int fua_writes;
	atomic_int unmapping_zeroes;
	atomic_int flushes;
	atomic_int parked;
};

struct request {
	STAILQ_ENTRY(request) link;
};

/* The private space of an I/O that is redirected. */
struct detour {
	struct iovec buffer;
};

struct queue {
	struct keelway_channel *channel;
	struct keelway_reactor *reactor;
	STAILQ_HEAD(, request) parked;
	struct keelway_timer timer;
	struct keelway_watch watch;
	int event_fd;
	struct keelway_task closing;
};

/* For the route through a worker. */
struct errand {
	struct keelway_task task;
	enum keelway_status status;
};

static const struct keelway_bdev_ops ops;

static struct disk *disk_of(const struct keelway_channel *channel)
{
	return keelway_bdev_context(keelway_channel_bdev(channel));
}

/* I/O */

static void copy(struct keelway_io *io, char *blocks)
{
	int count;
	const struct iovec *data = keelway_io_data(io, &count);

	for (int i = 0; i < count; blocks += data[i++].iov_len) {
		if (keelway_io_get_type(io) == KEELWAY_IO_READ)
			memcpy(data[i].iov_base, blocks, data[i].iov_len);
		else
			memcpy(blocks, data[i].iov_base, data[i].iov_len);
	}
}

static bool is_as_expected(struct keelway_io *io, const char *blocks)
{
	int count;
	const struct iovec *expected = keelway_io_expected(io, &count);
	uint64_t at = 0;

	for (int i = 0; i < count; i++) {
		for (size_t j = 0; j < expected[i].iov_len; j++, at++) {
			if (((const char *)expected[i].iov_base)[j] != blocks[at]) {
				keelway_io_set_mismatch(io, at);
				return false;
			}
		}
	}
	return true;
}

static void invert(const struct iovec *buffer)
{
	for (size_t i = 0; i < buffer->iov_len; i++)
		((unsigned char *)buffer->iov_base)[i] ^= 0xff;
}

static enum keelway_status begin_detour(struct keelway_io *io, uint64_t shift)
{
	struct iovec *buffer = &((struct detour *)keelway_io_private(io))->buffer;

	*buffer = (struct iovec){.iov_len = keelway_io_length(io)};
	if (keelway_io_get_type(io) == KEELWAY_IO_FLUSH)
		return KEELWAY_FORWARD;
	buffer->iov_base = calloc(1, buffer->iov_len);
	if (keelway_io_get_type(io) == KEELWAY_IO_WRITE)
		copy(io, buffer->iov_base);
	invert(buffer);

	enum keelway_status status =
		keelway_io_redirect(io, keelway_io_offset(io) + shift, buffer, 1);

	if (status != KEELWAY_FORWARD)
		free(buffer->iov_base);
	return status;
}

static void end_detour(struct keelway_io *io)
{
	const struct iovec *buffer = &((struct detour *)keelway_io_private(io))->buffer;

	invert(buffer);
	if (keelway_io_get_type(io) == KEELWAY_IO_READ)
		copy(io, buffer->iov_base);
	free(buffer->iov_base);
}

static enum keelway_status execute(struct keelway_io *io)
{
	struct disk *disk = disk_of(keelway_io_channel(io));
	enum keelway_io_type type = keelway_io_get_type(io);
	enum keelway_status status = KEELWAY_OK;

	if (!keelway_io_may_start(io))
		return KEELWAY_CANCELLED;
	disk->fua_writes += keelway_io_is_fua(io);
	disk->unmapping_zeroes += keelway_io_may_unmap(io);
	disk->flushes += type == KEELWAY_IO_FLUSH;
	if (disk->is_stacked)
		return disk->shift ? begin_detour(io, disk->shift) : KEELWAY_FORWARD;
	if (disk->verdict != KEELWAY_OK)
		return disk->verdict;
	if (type == KEELWAY_IO_WRITE &&
	    keelway_io_length(io) > (uint64_t)MAX_TRANSFER_BLOCKS * BLOCK_SIZE)
		return KEELWAY_IO_ERROR;

	char *blocks = disk->bytes + keelway_io_offset(io);

	pthread_mutex_lock(&disk->lock);
	if (type == KEELWAY_IO_UNMAP || type == KEELWAY_IO_WRITE_ZEROES)
		memset(blocks, 0, keelway_io_length(io));
	else if (is_as_expected(io, blocks))
		copy(io, blocks);
	else
		status = KEELWAY_MISCOMPARE;
	pthread_mutex_unlock(&disk->lock);
	return status;
}

static void end_parked(struct queue *queue, bool cancelled)
{
	/* A completion may park more. */
	struct request *request = STAILQ_FIRST(&queue->parked);

	STAILQ_INIT(&queue->parked);
	while (request) {
		struct keelway_io *io = keelway_io_from_private(request);

		request = STAILQ_NEXT(request, link);
		disk_of(queue->channel)->parked--;
		keelway_io_complete(io, cancelled ? KEELWAY_CANCELLED : execute(io));
	}
}

static void timer_expired(struct keelway_timer *timer)
{
	end_parked(OWNER(timer, struct queue, timer), false);
}

static void event_arrived(struct keelway_watch *watch, uint32_t events)
{
	struct queue *queue = OWNER(watch, struct queue, watch);
	eventfd_t count;

	if (events & EPOLLIN && eventfd_read(queue->event_fd, &count) == 0)
		end_parked(queue, false);
}

static void finish_errand(struct keelway_task *task)
{
	keelway_io_complete(keelway_io_from_private(task), ((struct errand *)task)->status);
}

static enum keelway_status returned(struct keelway_io *io, enum keelway_status status)
{
	const struct disk *disk = disk_of(keelway_io_channel(io));
	struct errand *errand = keelway_io_private(io);

	if (disk->shift)
		end_detour(io);
	if (!disk->completes_late)
		return disk->verdict == KEELWAY_OK ? status : disk->verdict;
	*errand = (struct errand){.task.run = finish_errand, .status = status};
	keelway_post(keelway_this_reactor(), &errand->task);
	return KEELWAY_PENDING;
}

static void run_errand(struct keelway_task *task)
{
	struct keelway_io *io = keelway_io_from_private(task);
	struct queue *queue = keelway_channel_private(keelway_io_channel(io));

	((struct errand *)task)->status = execute(io);
	task->run = finish_errand;
	keelway_post(queue->reactor, task);
}

static enum keelway_status submit(struct keelway_channel *channel, struct keelway_io *io)
{
	struct queue *queue = keelway_channel_private(channel);
	struct disk *disk = disk_of(channel);

	if (disk->route == 'i')
		return execute(io);
	if (disk->route == 'w') {
		struct errand *errand = keelway_io_private(io);

		*errand = (struct errand){.task.run = run_errand};
		keelway_post_worker(&errand->task);
		return KEELWAY_PENDING;
	}
	if (disk->route == 't' && STAILQ_EMPTY(&queue->parked))
		keelway_timer_start(&queue->timer, DELAY_US);
	if (disk->route == 'e')
		eventfd_write(queue->event_fd, 1);
	STAILQ_INSERT_TAIL(&queue->parked, (struct request *)keelway_io_private(io), link);
	disk->parked++;
	return KEELWAY_PENDING;
}

/* Channels */

static int open_channel(struct keelway_channel *channel, struct keelway_error *err)
{
	struct queue *queue = keelway_channel_private(channel);

	if (disk_of(channel)->route == 'r' || disk_of(channel)->refusals-- > 0)
		return keelway_fail(err, -EMFILE, "the probe refuses channels");
	queue->channel = channel;
	queue->reactor = keelway_this_reactor();
	STAILQ_INIT(&queue->parked);
	queue->timer.expired = timer_expired;
	queue->watch.ready = event_arrived;
	queue->event_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);

	int status = keelway_watch_start(&queue->watch, queue->event_fd, EPOLLIN);

	return status == 0 ? 0 : keelway_fail(err, status, "cannot watch an eventfd");
}

static void cancel(struct keelway_channel *channel)
{
	end_parked(keelway_channel_private(channel), true);
}

static void finish_closing(struct keelway_task *task)
{
	keelway_channel_closed(OWNER(task, struct queue, closing)->channel);
}

static void close_channel(struct keelway_channel *channel)
{
	struct queue *queue = keelway_channel_private(channel);

	keelway_timer_stop(&queue->timer);
	keelway_watch_stop(&queue->watch);
	close(queue->event_fd);
	queue->closing.run = finish_closing;
	keelway_post(queue->reactor, &queue->closing);
}

/* Bdevs */

static json_t *describe(void *context)
{
	struct disk *disk = context;

	return json_pack("{s:i, s:i, s:i, s:i}", "fua_writes", (int)disk->fua_writes,
			 "unmapping_zeroes", (int)disk->unmapping_zeroes, "flushes",
			 (int)disk->flushes, "parked", (int)disk->parked);
}

static void destroy(void *context)
{
	struct disk *disk = context;

	keelway_log(KEELWAY_LOG_NOTICE, "probe: destroyed with %d parked", (int)disk->parked);
	free(disk->bytes);
	free(disk);
}

static const struct keelway_bdev_ops ops = {
	.product_name = "Probe",
	.channel_size = sizeof(struct queue),
	.open_channel = open_channel,
	.submit = submit,
	.returned = returned,
	.cancel = cancel,
	.close_channel = close_channel,
	.describe = describe,
	.destroy = destroy,
};

static json_t *create(const struct keelway_call *call, struct keelway_error *err)
{
	struct disk *disk = malloc(sizeof(*disk));
	bool is_able = !keelway_arg_bool(call, "plain");
	struct keelway_bdev_spec spec = {
		.ops = &ops,
		.context = disk,
		.name = keelway_arg_given(call, "name") ? keelway_arg_string(call, "name")
							: "Probe0",
		.base_name = keelway_arg_string(call, "base"),
		.block_count = keelway_arg_uint(call, "num_blocks"),
		.block_size = BLOCK_SIZE,
		.max_transfer_blocks = MAX_TRANSFER_BLOCKS,
		.compare_and_write_blocks = is_able ? 8 : 0,
		.read_only = keelway_arg_bool(call, "read_only"),
		.has_write_cache = true,
		.can_fua = is_able,
		.can_unmap = is_able,
		.can_write_zeroes = is_able,
	};

	*disk = (struct disk){
		.route = keelway_arg_string(call, "route")[0],
		.is_stacked = spec.base_name != NULL,
		.completes_late = keelway_arg_bool(call, "late"),
		.shift = keelway_arg_uint(call, "shift"),
		.verdict = keelway_arg_uint(call, "verdict"),
		.refusals = (int)keelway_arg_uint(call, "refusals"),
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.bytes = calloc(MAX_BLOCKS, BLOCK_SIZE),
	};
	if (!keelway_arg_uuid(call, "uuid", spec.uuid) && is_able && !spec.base_name)
		keelway_derive_uuid(spec.uuid, "probe", spec.name, strlen(spec.name));

	struct keelway_bdev *bdev = keelway_bdev_create(call, &spec, err);

	if (bdev)
		return json_string(keelway_bdev_name(bdev));
	free(disk->bytes);
	free(disk);
	return NULL;
}

/* Deletes the bdev if no size is given. */
static json_t *change(const struct keelway_call *call, struct keelway_error *err)
{
	struct keelway_bdev *bdev = keelway_bdev_find(keelway_arg_string(call, "name"), &ops, err);
	json_int_t count = (json_int_t)keelway_arg_uint(call, "num_blocks");

	if (!bdev)
		return NULL;
	if (!keelway_arg_given(call, "num_blocks")) {
		keelway_bdev_delete(bdev);
		return json_true();
	}
	if (keelway_bdev_resize(bdev, count, err) != 0 ||
	    keelway_record_set(keelway_bdev_record(bdev), "num_blocks", json_integer(count), err))
		return NULL;
	return json_integer((json_int_t)keelway_bdev_block_count(bdev) *
			    keelway_bdev_block_size(bdev));
}

/* A setting that belongs to no bdev. */
static json_t *note(const struct keelway_call *call, struct keelway_error *err)
{
	static struct keelway_record *current;
	struct keelway_record *record = keelway_record_call(call, err);

	if (!record)
		return NULL;
	keelway_record_drop(current);
	current = record;
	return json_pack("[O?, O?]", keelway_arg_json(call, "tags"), keelway_arg_json(call, "map"));
}

/* The module. A tour takes a task through a worker, the service reactor and control code. */

static struct keelway_task tour;
static bool was_on_service_reactor;
static bool is_touring;

static void end_tour(struct keelway_task *task)
{
	keelway_log(KEELWAY_LOG_NOTICE, "probe: the tour\nhas ended");
	is_touring = false;
}

static void visit_reactor(struct keelway_task *task)
{
	was_on_service_reactor = keelway_this_reactor() == keelway_service_reactor();
	task->run = end_tour;
	keelway_post_control(task);
}

static void linger(void *unused)
{
	usleep(20000);
}

static void visit_worker(struct keelway_task *task)
{
	struct keelway_error err;

	if (keelway_run_on_cores("[0-1023]", linger, NULL, &err) != 0)
		abort();
	task->run = visit_reactor;
	keelway_post(keelway_service_reactor(), task);
}

static void begin_tour(void)
{
	is_touring = true;
	tour.run = visit_worker;
	keelway_post_worker(&tour);
}

static bool tour_is_over(void)
{
	return !is_touring;
}

static bool may_go_on(void *unused)
{
	return tour_is_over();
}

static json_t *take_tour(const struct keelway_call *call, struct keelway_error *err)
{
	begin_tour();
	return json_boolean(keelway_wait(may_go_on, NULL, 30000) && was_on_service_reactor);
}

static int start(struct keelway_error *err)
{
	keelway_log(KEELWAY_LOG_NOTICE, "probe: started");
	return 0;
}

static const struct keelway_param create_params[] = {
	{"name", KEELWAY_PARAM_STRING, .cli = "#1"},
	{"uuid", KEELWAY_PARAM_UUID, .cli = "-u"},
	{"base", .type = KEELWAY_PARAM_STRING},
	{"num_blocks", KEELWAY_PARAM_UINT, .fallback = "32768", .max = MAX_BLOCKS},
	{"route", KEELWAY_PARAM_STRING, .fallback = "\"inline\"",
	 .choices = "inline timer event worker never refuse"},
	{"verdict", .type = KEELWAY_PARAM_UINT},
	{"refusals", .type = KEELWAY_PARAM_UINT},
	{"shift", KEELWAY_PARAM_UINT, .help = "Needs `plain`, and any route but `worker`"},
	{"late", KEELWAY_PARAM_BOOL, .help = "It completes what has returned from a task"},
	{"plain", KEELWAY_PARAM_BOOL, .help = "It can only read, write and flush"},
	{"read_only", .type = KEELWAY_PARAM_BOOL},
	{0},
};

static const struct keelway_param change_params[] = {
	{"name", KEELWAY_PARAM_STRING, "#1", .required = true},
	{"num_blocks", KEELWAY_PARAM_UINT, "#2", .max = MAX_BLOCKS},
	{0},
};

static const struct keelway_param note_params[] = {
	{"tags", KEELWAY_PARAM_STRINGS, .cli = "-t"},
	{"map", KEELWAY_PARAM_STRING_MAP, .cli = "-m --pair"},
	{0},
};

static const struct keelway_method methods[] = {
	{"probe_create", .params = create_params, .output = KEELWAY_PRINT_STRING,
	 .handler = create},
	{"probe_change", .params = change_params, .handler = change},
	{"probe_note", .params = note_params, .output = KEELWAY_PRINT_JSON, .handler = note},
	{"probe_tour", .handler = take_tour},
	{0},
};

static const struct keelway_module module = {
	.name = "probe",
	.methods = methods,
	.start = start,
	.stop = begin_tour,
	.has_stopped = tour_is_over,
};

KEELWAY_MODULE(module);
