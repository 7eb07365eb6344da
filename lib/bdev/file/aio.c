/* Files through Linux AIO. */
#include "bdev/file/file.h"

#include <errno.h>
#include <libaio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define EVENT_RING_MAGIC 0xa10a10a1

/* A context is the address of this ring, which the kernel fills and lets its user empty. */
struct event_ring {
	uint32_t id;
	uint32_t size;
	_Atomic uint32_t head;
	_Atomic uint32_t tail;
	uint32_t magic;
	uint32_t compatible_features;
	uint32_t incompatible_features;
	uint32_t header_length;
	struct io_event events[];
};

struct aio_ring {
	io_context_t context;
	struct event_ring *events; /* NULL if its layout is not the one above. */
	int event_fd;
};

static int open_ring(void **result, unsigned int depth)
{
	struct aio_ring *ring = kw_lines_alloc(sizeof(*ring));

	if (!ring)
		return -ENOMEM;
	ring->event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

	int code = ring->event_fd < 0 ? -errno : io_setup((int)depth, &ring->context);

	if (code < 0 || !ring->context) {
		if (ring->event_fd >= 0)
			close(ring->event_fd);
		free(ring);
		return code;
	}

	struct event_ring *events = (struct event_ring *)ring->context;

	if (events->magic == EVENT_RING_MAGIC && events->incompatible_features == 0)
		ring->events = events;
	*result = ring;
	return ring->event_fd;
}

static void close_ring(void *context)
{
	struct aio_ring *ring = context;

	io_destroy(ring->context);
	close(ring->event_fd);
	free(ring);
}

static void prepare(struct iocb *iocb, struct kw_io *io)
{
	int fd = kw_file_of(io->channel->bdev)->fd;
	long long offset = (long long)kw_io_offset_bytes(io);

	if (io->type == KW_IO_FLUSH) {
		io_prep_fdsync(iocb, fd);
	} else if (io->type == KW_IO_READ) {
		/* Without RWF_NOWAIT, submission itself sleeps for locks and for the journal. */
		io_prep_preadv2(iocb, fd, io->iov, io->iov_count, offset, RWF_NOWAIT);
	} else {
		io_prep_pwritev2(iocb, fd, io->iov, io->iov_count, offset,
				 RWF_NOWAIT | (io->flags & KW_IO_FUA ? RWF_DSYNC : 0));
	}
	iocb->data = io;
}

static int start(void *context, struct kw_io *const *ios, unsigned int count)
{
	struct aio_ring *ring = context;
	/* The kernel copies these during the call. */
	struct iocb iocbs[KW_FILE_BATCH];
	struct iocb *pointers[KW_FILE_BATCH];

	for (unsigned int i = 0; i < count; i++) {
		prepare(&iocbs[i], ios[i]);
		io_set_eventfd(&iocbs[i], ring->event_fd);
		pointers[i] = &iocbs[i];
	}
	if (kw_unlikely(kw_file_has_stale_io((const void *)ios, count)))
		return -ECANCELED;
	return io_submit(ring->context, count, pointers);
}

static struct kw_file_result result_of(const struct io_event *event)
{
	return (struct kw_file_result){.io = event->data, .value = (long)event->res};
}

static unsigned int reap_by_call(struct aio_ring *ring, struct kw_file_result *results)
{
	struct io_event events[KW_FILE_BATCH];
	struct timespec no_wait = {0};
	int count = io_getevents(ring->context, 0, KW_FILE_BATCH, events, &no_wait);

	for (int i = 0; i < count; i++)
		results[i] = result_of(&events[i]);
	return KW_MAX(count, 0);
}

static unsigned int reap(void *context, struct kw_file_result *results)
{
	struct event_ring *events = ((struct aio_ring *)context)->events;

	if (kw_unlikely(!events))
		return reap_by_call(context, results);

	uint32_t head = atomic_load_explicit(&events->head, memory_order_relaxed);
	/* Pairs with the barrier between the kernel's writing an event and the tail. */
	uint32_t tail = atomic_load_explicit(&events->tail, memory_order_acquire);
	unsigned int count = 0;

	while (head != tail && count < KW_FILE_BATCH) {
		results[count++] = result_of(&events->events[head]);
		head = head + 1 == events->size ? 0 : head + 1;
	}
	if (count > 0)
		atomic_store_explicit(&events->head, head, memory_order_release);
	return count;
}

static json_t *describe(const struct kw_bdev *bdev)
{
	const struct kw_file *file = kw_file_of(bdev);

	return json_pack("{s:{s:s, s:b, s:b, s:b, s:b, s:b}}", "aio", "filename", file->filename,
			 "block_size_override", file->block_size_given, "readonly",
			 bdev->info.read_only, "fallocate", file->may_fallocate, "nowait",
			 !file->needs_workers, "direct", file->direct);
}

static const struct kw_file_engine aio_engine = {
	.ops = {.product_name = "AIO disk", .describe = describe, KW_FILE_OPS},
	.name = "Linux AIO",
	.create_method = "bdev_aio_create",
	.remedy = "raise the sysctl fs.aio-max-nr and the limit on open files, or use "
		  "bdev_uring_create",
	.blocks_if_buffered = true,
	/* Each completion is a new edge, so the eventfd never has to be read. */
	.wake_events = EPOLLIN | EPOLLET,
	.open = open_ring,
	.close = close_ring,
	.start = start,
	.reap = reap,
};

static json_t *create_aio(const struct kw_args *args, struct kw_error *err)
{
	return kw_file_create(&aio_engine, args, err);
}

static json_t *delete_aio(const struct kw_args *args, struct kw_error *err)
{
	return kw_bdev_rpc_delete(&aio_engine.ops, args, err);
}

static json_t *rescan_aio(const struct kw_args *args, struct kw_error *err)
{
	return kw_file_rescan(&aio_engine, args, err);
}

static const struct kw_rpc_param create_params[] = {
	KW_FILE_PARAMS,
	{"nowait", KW_PARAM_BOOL, "--no-wait", "Never block in submission, as is always the case",
	 .use = KW_PARAM_IGNORED},
	{0},
};

static const struct kw_rpc_method aio_methods[] = {
	{
		.name = "bdev_aio_create",
		.aliases = "construct_aio_bdev",
		.help = "Create a bdev on a file or block device, through Linux AIO",
		.result = "The bdev's name",
		.params = create_params,
		.output = KW_PRINT_STRING,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = create_aio,
	},
	{
		.name = "bdev_aio_delete",
		.aliases = "delete_aio_bdev",
		.help = "Delete an aio bdev, leaving its file as it is",
		.params = kw_bdev_name_params,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = delete_aio,
	},
	{
		.name = "bdev_aio_rescan",
		.help = "Pick up the new size of an aio bdev's file",
		.params = kw_bdev_name_params,
		.output = KW_PRINT_JSON,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = rescan_aio,
	},
};

KW_RPC_REGISTER(aio_methods)
