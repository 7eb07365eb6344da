/* Files through io_uring. */
#include "bdev/file/file.h"

#include <errno.h>
#include <liburing.h>
#include <stdlib.h>
#include <sys/epoll.h>

/* This feature came in the same release as IORING_OP_READ and IORING_OP_WRITE. */
static bool is_recent_enough(const struct io_uring *ring)
{
	return ring->features & IORING_FEAT_RW_CUR_POS;
}

static void close_ring(void *ring)
{
	io_uring_queue_exit(ring);
	free(ring);
}

/* No flags: with those that defer the kernel's work, reaping would take a system call. */
static int open_ring(void **result, unsigned int depth)
{
	struct io_uring *ring = kw_lines_alloc(sizeof(*ring));

	if (!ring)
		return -ENOMEM;

	int code = io_uring_queue_init(depth, ring, 0);

	if (code < 0) {
		free(ring);
		return code;
	}
	if (!is_recent_enough(ring)) {
		close_ring(ring);
		return -ENOSYS;
	}
	*result = ring;
	return ring->ring_fd;
}

static void prepare(struct io_uring_sqe *entry, struct kw_io *io)
{
	int fd = kw_file_of(io->channel->bdev)->fd;
	bool is_read = io->type == KW_IO_READ;

	if (io->type == KW_IO_FLUSH) {
		io_uring_prep_fsync(entry, fd, IORING_FSYNC_DATASYNC);
	} else if (io->iov_count == 1) {
		io_uring_prep_rw(is_read ? IORING_OP_READ : IORING_OP_WRITE, entry, fd,
				 io->iov->iov_base, io->iov->iov_len, kw_io_offset_bytes(io));
	} else {
		io_uring_prep_rw(is_read ? IORING_OP_READV : IORING_OP_WRITEV, entry, fd, io->iov,
				 io->iov_count, kw_io_offset_bytes(io));
	}
	if (io->type == KW_IO_WRITE && (io->flags & KW_IO_FUA))
		entry->rw_flags = RWF_DSYNC;
	io_uring_sqe_set_data(entry, io);
}

static struct io_uring_sqe *entry_at(const struct io_uring *ring, unsigned int position)
{
	return &ring->sq.sqes[position & *ring->sq.kring_mask];
}

static const struct kw_io *io_of(const struct io_uring_sqe *entry)
{
	/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
	return (const struct kw_io *)(uintptr_t)entry->user_data;
}

/* An entry cannot be taken back, but a write of nothing counts as a short one. Workers decide. */
static void void_leased_writes(struct io_uring *ring)
{
	for (unsigned int i = *ring->sq.khead; i != ring->sq.sqe_tail; i++) {
		struct io_uring_sqe *entry = entry_at(ring, i);
		const struct kw_io *io = io_of(entry);

		/* Newer versions of io_uring_prep_nop() leave RWF_DSYNC, which fails a no-op. */
		if (io->type == KW_IO_WRITE && io->lease)
			*entry = (struct io_uring_sqe){.opcode = IORING_OP_NOP,
						       .user_data = entry->user_data};
	}
}

/* What the kernel does not take now stays in the ring, and is checked again the next time. */
static void submit(struct io_uring *ring)
{
	uint64_t end = KW_LEASE_ENDLESS;

	for (unsigned int i = *ring->sq.khead; i != ring->sq.sqe_tail; i++) {
		uint64_t own_end = kw_lease_end(io_of(entry_at(ring, i))->lease);

		end = KW_MIN(end, own_end);
	}
	if (kw_unlikely(end != KW_LEASE_ENDLESS && kw_ticks() >= end))
		void_leased_writes(ring);
	io_uring_submit(ring);
}

static int start(void *ring, struct kw_io *const *ios, unsigned int count)
{
	struct io_uring_sqe *entry;
	int taken = 0;

	for (; taken < (int)count && (entry = io_uring_get_sqe(ring)); taken++)
		prepare(entry, ios[taken]);
	submit(ring);
	return taken;
}

static bool catch_up(void *ring)
{
	if (kw_likely(io_uring_sq_ready(ring) == 0))
		return false;
	submit(ring);
	return true;
}

static unsigned int reap(void *context, struct kw_file_result *results)
{
	struct io_uring *ring = context;
	struct io_uring_cqe *entries[KW_FILE_BATCH];
	unsigned int count = 0;

	if (io_uring_cq_ready(ring) > 0)
		count = io_uring_peek_batch_cqe(ring, entries, KW_FILE_BATCH);
	for (unsigned int i = 0; i < count; i++)
		results[i] =
			(struct kw_file_result){io_uring_cqe_get_data(entries[i]), entries[i]->res};
	io_uring_cq_advance(ring, count);
	return count;
}

static json_t *describe(const struct kw_bdev *bdev)
{
	const struct kw_file *file = kw_file_of(bdev);

	return json_pack("{s:{s:s, s:b}}", "uring", "filename", file->filename, "direct",
			 file->direct);
}

static const struct kw_file_engine uring_engine = {
	.ops = {.product_name = "URING bdev", .describe = describe, KW_FILE_OPS},
	.name = "io_uring",
	.create_method = "bdev_uring_create",
	.remedy = "it needs Linux 5.6, and must not be forbidden by the sysctl "
		  "kernel.io_uring_disabled or a container's seccomp profile; allow it, or use "
		  "bdev_aio_create",
	/* The ring's own descriptor is readable while it holds completions. */
	.wake_events = EPOLLIN,
	.open = open_ring,
	.close = close_ring,
	.start = start,
	.reap = reap,
	.catch_up = catch_up,
};

static json_t *create_uring(const struct kw_args *args, struct kw_error *err)
{
	return kw_file_create(&uring_engine, args, err);
}

static json_t *delete_uring(const struct kw_args *args, struct kw_error *err)
{
	return kw_bdev_rpc_delete(&uring_engine.ops, args, err);
}

static json_t *rescan_uring(const struct kw_args *args, struct kw_error *err)
{
	return kw_file_rescan(&uring_engine, args, err);
}

static const struct kw_rpc_param create_params[] = {
	KW_FILE_PARAMS,
	{0},
};

static const struct kw_rpc_method uring_methods[] = {
	{
		.name = "bdev_uring_create",
		.help = "Create a bdev on a file or block device, through io_uring",
		.result = "The bdev's name",
		.params = create_params,
		.output = KW_PRINT_STRING,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = create_uring,
	},
	{
		.name = "bdev_uring_delete",
		.help = "Delete a uring bdev, leaving its file as it is",
		.params = kw_bdev_name_params,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = delete_uring,
	},
	{
		.name = "bdev_uring_rescan",
		.help = "Pick up the new size of a uring bdev's file",
		.params = kw_bdev_name_params,
		.output = KW_PRINT_JSON,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = rescan_uring,
	},
};

KW_RPC_REGISTER(uring_methods)
