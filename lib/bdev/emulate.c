/*
 * Compare, compare-and-write and copy, made of reads and writes. They go one slice at a time
 * through a workspace, and return to the reactor after each step.
 *
 * Workspaces come from one pool per reactor. A channel that can get none there uses its own, of one
 * block, so I/O waits for a workspace only while its channel has one out. A compare-and-write takes
 * its workspace before its hold, because a copy that waits behind the hold keeps one.
 */
#include "bdev/hold.h"

#include <stdlib.h>
#include <string.h>

#define POOL_WORKSPACES 32
#define CHANNEL_WORKSPACES 8
#define SLICE_SIZE KW_BDEV_BLOCK_SIZE_MAX
#define POOL_SIZE ((size_t)POOL_WORKSPACES * SLICE_SIZE)

struct workspace {
	struct kw_io io; /* The read or write of the present step. */
	struct kw_io *parent;
	kw_status status;
	void (*next_step)(struct workspace *space);
	struct kw_task task;
	struct iovec slice;
	size_t size;
};

struct workspace_pool {
	unsigned int users;
	unsigned int free_count;
	char *memory;
	struct workspace *free[POOL_WORKSPACES];
	struct workspace spaces[POOL_WORKSPACES];
};

struct kw_emulator {
	unsigned int pool_spaces_held;
	struct kw_io_list waiting;
	struct workspace own;
};

/* Kept in the back end's area of the I/O, which no back end sees. */
struct progress {
	struct workspace *space;
	struct kw_iov_cursor expected;
	uint64_t blocks_done;
};

static_assert(sizeof(struct progress) <= KW_IO_BACKEND_SIZE, "progress is kept in the I/O");

static _Thread_local struct workspace_pool *reactor_pool;

static struct progress *progress_of(struct kw_io *io)
{
	return (struct progress *)io->backend;
}

static struct kw_channel *channel_of(const struct workspace *space)
{
	return kw_channel_of(space->parent->channel);
}

/* The supply of workspaces */

static void run_step(struct kw_task *task);
static void begin(struct workspace *space);

static void init_workspace(struct workspace *space, void *memory, size_t size)
{
	space->task.run = run_step;
	space->slice.iov_base = memory;
	space->size = size;
}

static struct workspace_pool *create_pool(void)
{
	struct workspace_pool *pool = kw_lines_alloc(sizeof(*pool));

	if (!pool)
		return NULL;
	/* Not registered for DMA, which would make it resident for those who never use it. */
	pool->memory = kw_sparse_alloc(POOL_SIZE);
	if (!pool->memory) {
		free(pool);
		return NULL;
	}
	for (; pool->free_count < POOL_WORKSPACES; pool->free_count++) {
		size_t index = pool->free_count;

		init_workspace(&pool->spaces[index], pool->memory + index * SLICE_SIZE, SLICE_SIZE);
		pool->free[index] = &pool->spaces[index];
	}
	return pool;
}

struct kw_emulator *kw_emulator_create(const struct kw_bdev *bdev)
{
	struct kw_emulator *emulator = kw_lines_alloc(sizeof(*emulator) + bdev->info.block_size);

	if (emulator && !reactor_pool)
		reactor_pool = create_pool();
	if (!emulator || !reactor_pool) {
		free(emulator);
		return NULL;
	}
	reactor_pool->users++;
	init_workspace(&emulator->own, emulator + 1, bdev->info.block_size);
	TAILQ_INIT(&emulator->waiting);
	return emulator;
}

void kw_emulator_destroy(struct kw_emulator *emulator)
{
	free(emulator);
	if (--reactor_pool->users > 0)
		return;
	kw_sparse_free(reactor_pool->memory, POOL_SIZE);
	free(reactor_pool);
	reactor_pool = NULL;
}

static struct workspace *find_workspace(struct kw_emulator *emulator)
{
	if (emulator->pool_spaces_held < KW_MIN(reactor_pool->free_count, CHANNEL_WORKSPACES)) {
		emulator->pool_spaces_held++;
		return reactor_pool->free[--reactor_pool->free_count];
	}
	return emulator->pool_spaces_held == 0 && !emulator->own.parent ? &emulator->own : NULL;
}

static void schedule(struct workspace *space, kw_status status)
{
	space->status = status;
	kw_defer(&space->task, KW_STAGE_SUBMIT);
}

static void serve_waiting(struct kw_emulator *emulator)
{
	struct workspace *space;
	struct kw_io *io;

	while ((io = TAILQ_FIRST(&emulator->waiting)) && (space = find_workspace(emulator))) {
		TAILQ_REMOVE(&emulator->waiting, io, link);
		progress_of(io)->space = space;
		space->parent = io;
		space->next_step = begin;
		schedule(space, NVME_SC_SUCCESS);
	}
}

static void wait_for_workspace(struct kw_io *io)
{
	struct kw_emulator *emulator = kw_channel_of(io->channel)->emulator;

	progress_of(io)->space = NULL;
	TAILQ_INSERT_TAIL(&emulator->waiting, io, link);
	serve_waiting(emulator);
}

static void release(struct workspace *space)
{
	struct kw_emulator *emulator = channel_of(space)->emulator;

	space->parent = NULL;
	if (space != &emulator->own) {
		emulator->pool_spaces_held--;
		reactor_pool->free[reactor_pool->free_count++] = space;
	}
	serve_waiting(emulator);
}

/* Steps */

static void finish(struct workspace *space, kw_status status)
{
	struct kw_io *parent = space->parent;

	release(space);
	kw_channel_finish(parent, status);
}

static void succeed(struct workspace *space)
{
	finish(space, NVME_SC_SUCCESS);
}

static void run_step(struct kw_task *task)
{
	struct workspace *space = KW_CONTAINER_OF(task, struct workspace, task);

	if (space->status == NVME_SC_SUCCESS)
		space->next_step(space);
	else
		finish(space, space->status);
}

void kw_emulation_step_done(struct kw_io *io, kw_status status)
{
	schedule(KW_CONTAINER_OF(io, struct workspace, io), status);
}

/* Sends the workspace's read or write, and takes the next step if that succeeds. */
static void transfer(struct workspace *space, void (*next_step)(struct workspace *space))
{
	struct kw_channel *channel = channel_of(space);
	struct kw_io *io = &space->io;
	kw_status status;

	space->next_step = next_step;
	if (!kw_io_may_go_on(io))
		status = KW_STATUS_CANCELLED;
	else if (io->type == KW_IO_READ)
		status = kw_channel_dispatch(channel, io);
	else
		status = kw_change_submit(channel, io, space->parent->type != KW_IO_COPY);
	if (status != KW_STATUS_PENDING)
		schedule(space, status);
}

static uint64_t blocks_left(struct kw_io *io)
{
	return io->block_count - progress_of(io)->blocks_done;
}

/* Describes a read of the next slice, but for its place. */
static void cut_slice(struct workspace *space)
{
	struct kw_io *parent = space->parent;
	uint32_t block_size = parent->channel->bdev->info.block_size;

	space->io = (struct kw_io){
		.type = KW_IO_READ,
		.flags = parent->type == KW_IO_COMPARE ? parent->flags & KW_IO_FUA : 0,
		.iov = &space->slice,
		.iov_count = 1,
		.block_count = KW_MIN(blocks_left(parent), space->size / block_size),
		.done = kw_emulation_step_done,
		.sender = parent->sender,
		.channel = parent->channel,
	};
	space->slice.iov_len = kw_io_bytes(&space->io);
}

static void turn_into_write(struct workspace *space)
{
	space->io.type = KW_IO_WRITE;
	space->io.flags = space->parent->flags & KW_IO_FUA;
	space->io.lease = space->parent->lease;
}

/* To the end of the queue, so that a huge I/O does not hold up the small ones. */
static void give_way(struct workspace *space)
{
	struct kw_io *parent = space->parent;

	release(space);
	wait_for_workspace(parent);
}

/* Copying */

static void count_copied_slice(struct workspace *space)
{
	progress_of(space->parent)->blocks_done += space->io.block_count;
	if (blocks_left(space->parent) == 0)
		succeed(space);
	else
		give_way(space);
}

static void write_slice(struct workspace *space)
{
	turn_into_write(space);
	space->io.offset_blocks += space->parent->offset_blocks - space->parent->source_blocks;
	transfer(space, count_copied_slice);
}

static void read_slice_to_copy(struct workspace *space)
{
	struct kw_io *copy = space->parent;
	/* Going forwards would overwrite blocks that are yet to be read. */
	bool backwards = copy->offset_blocks - copy->source_blocks < copy->block_count;

	cut_slice(space);
	space->io.offset_blocks =
		copy->source_blocks + (backwards ? blocks_left(copy) - space->io.block_count
						 : progress_of(copy)->blocks_done);
	transfer(space, write_slice);
}

/* Comparing */

static size_t count_equal_bytes(const struct iovec *slice, struct kw_iov_cursor *expected)
{
	const char *stored = slice->iov_base;
	size_t equal = 0;

	while (equal < slice->iov_len) {
		struct iovec part = kw_iov_take(expected, slice->iov_len - equal);
		const char *bytes = part.iov_base;

		/* In a guest's memory, the difference may be gone when it is looked for. */
		if (memcmp(stored + equal, bytes, part.iov_len) != 0) {
			for (size_t i = 0; i < part.iov_len; i++) {
				if (bytes[i] != stored[equal + i])
					return equal + i;
			}
		}
		equal += part.iov_len;
	}
	return equal;
}

static void write_new_data(struct workspace *space)
{
	const struct kw_io *parent = space->parent;

	turn_into_write(space);
	space->io.iov = parent->iov;
	space->io.iov_count = parent->iov_count;
	space->io.offset_blocks = parent->offset_blocks;
	space->io.block_count = parent->block_count;
	transfer(space, succeed);
}

static void read_slice_to_compare(struct workspace *space);

static void compare_slice(struct workspace *space)
{
	struct kw_io *parent = space->parent;
	struct progress *progress = progress_of(parent);
	size_t equal = count_equal_bytes(&space->slice, &progress->expected);
	bool writes = parent->type == KW_IO_COMPARE_AND_WRITE;

	parent->equal_bytes += equal;
	progress->blocks_done += space->io.block_count;
	if (equal < space->slice.iov_len)
		finish(space, KW_STATUS_MISCOMPARE | NVME_SC_DNR);
	else if (blocks_left(parent) > 0)
		(writes ? read_slice_to_compare : give_way)(space);
	else
		(writes ? write_new_data : succeed)(space);
}

static void read_slice_to_compare(struct workspace *space)
{
	cut_slice(space);
	space->io.offset_blocks =
		space->parent->offset_blocks + progress_of(space->parent)->blocks_done;
	transfer(space, compare_slice);
}

void kw_emulation_has_hold(struct kw_io *io)
{
	read_slice_to_compare(progress_of(io)->space);
}

void kw_emulation_give_up(struct kw_io *io)
{
	release(progress_of(io)->space);
}

static void begin(struct workspace *space)
{
	if (space->parent->type == KW_IO_COPY)
		read_slice_to_copy(space);
	else if (space->parent->type == KW_IO_COMPARE)
		read_slice_to_compare(space);
	else
		kw_hold_wait(channel_of(space), space->parent);
}

void kw_emulation_submit(struct kw_io *io)
{
	*progress_of(io) = (struct progress){
		.expected.iov = io->type == KW_IO_COMPARE_AND_WRITE ? io->expected : io->iov,
	};
	wait_for_workspace(io);
}
