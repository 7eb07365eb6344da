/* Channels, and the path of an I/O through one. */
#include "bdev/layer.h"

#include <errno.h>
#include <stdlib.h>

void *kw_bdev_zeros(void)
{
	/* Not const, which would put it in the library's file. */
	static _Alignas(KW_PAGE_SIZE) char zeros[KW_BUFFER_MAX];

	return zeros;
}

/* Opening and closing */

static void free_channel(struct kw_channel *channel)
{
	if (channel && channel->splitter)
		kw_splitter_destroy(channel->splitter);
	free(channel);
}

static struct kw_channel *allocate_channel(struct kw_bdev *bdev, struct kw_error *err)
{
	struct kw_channel *channel = kw_lines_alloc(sizeof(*channel));

	if (!channel)
		return NULL;
	*channel = (struct kw_channel){
		.public.bdev = bdev,
		.reactor_id = kw_reactor_describe(kw_this_reactor()).id,
	};
	if (!kw_split_is_needed(&bdev->limits))
		return channel;
	channel->splitter = kw_splitter_create(bdev, err);
	if (channel->splitter)
		return channel;
	free(channel);
	return NULL;
}

struct kw_bdev_channel *kw_bdev_channel_open(struct kw_bdev_handle *handle, struct kw_error *err)
{
	struct kw_bdev *bdev = handle->bdev;

	/* This stands unless a more exact cause is found. */
	kw_error_set(err, -ENOMEM, "no memory for a channel to bdev '%s'", bdev->info.name);
	struct kw_channel *channel = allocate_channel(bdev, err);

	if (!channel)
		return NULL;
	if (bdev->ops->open_channel && bdev->ops->open_channel(&channel->public, err) < 0) {
		free_channel(channel);
		return NULL;
	}
	kw_stats_attach(channel);
	return &channel->public;
}

static void finish_closing(struct kw_channel *channel)
{
	struct kw_task *closed = channel->closed;

	kw_stats_detach(channel);
	free_channel(channel);
	closed->run(closed);
}

static void back_end_has_closed(struct kw_task *task)
{
	finish_closing(KW_CONTAINER_OF(task, struct kw_channel, close_step));
}

static void close_back_end(struct kw_task *task)
{
	struct kw_channel *channel = KW_CONTAINER_OF(task, struct kw_channel, gate.drained);
	const struct kw_bdev_ops *ops = channel->public.bdev->ops;

	channel->close_step.run = back_end_has_closed;
	if (ops->close_channel)
		ops->close_channel(&channel->public, &channel->close_step);
	else
		finish_closing(channel);
}

static void cancel_parked_io(struct kw_task *task)
{
	struct kw_channel *channel = KW_CONTAINER_OF(task, struct kw_channel, close_step);
	const struct kw_bdev_ops *ops = channel->public.bdev->ops;

	if (channel->splitter)
		kw_split_cancel(channel->splitter);
	if (ops->cancel)
		ops->cancel(&channel->public);
	channel->gate.drained.run = close_back_end;
	kw_gate_close(&channel->gate);
}

void kw_bdev_channel_close(struct kw_bdev_channel *channel, struct kw_task *closed)
{
	struct kw_channel *own = kw_channel_of(channel);

	own->closing = true;
	own->closed = closed;
	/* Deferred, so that the caller's `done` never runs inside this call. */
	own->close_step.run = cancel_parked_io;
	kw_defer(&own->close_step, KW_STAGE_SEND);
}

/* Counting */

/* Write zeroes counts as a write and a compare as a read; flushes are not counted. */
static struct kw_kind_stats *stats_for(struct kw_channel *channel, enum kw_io_type type)
{
	static const uint8_t kinds[] = {
		[KW_IO_READ] = KW_STAT_READ,	[KW_IO_WRITE] = KW_STAT_WRITE,
		[KW_IO_UNMAP] = KW_STAT_UNMAP,	[KW_IO_WRITE_ZEROES] = KW_STAT_WRITE,
		[KW_IO_COMPARE] = KW_STAT_READ,
	};

	return type == KW_IO_FLUSH ? NULL : &channel->stats.kinds[kinds[type]];
}

static void count_blocks(struct kw_kind_stats *stats, uint64_t block_count)
{
	kw_counter_add(&stats->ops, 1);
	kw_counter_add(&stats->blocks, block_count);
}

/* Returns the figures that the I/O went into, if any. */
static inline struct kw_kind_stats *count_io(struct kw_channel *channel, const struct kw_io *io,
					     kw_status status)
{
	if (kw_unlikely(status != NVME_SC_SUCCESS)) {
		kw_counter_add(&channel->stats.errors, 1);
		return NULL;
	}

	struct kw_kind_stats *stats = stats_for(channel, io->type);

	if (stats)
		count_blocks(stats, io->block_count);
	return stats;
}

static void count_latency(struct kw_kind_stats *stats, uint64_t start_ticks)
{
	/* An unpinned reactor may have moved to a core whose clock is a little behind. */
	int64_t elapsed = (int64_t)(kw_ticks() - start_ticks);
	uint64_t ticks = KW_MAX(elapsed, 1);
	uint64_t min_ticks = kw_counter_get(&stats->min_ticks);

	kw_counter_add(&stats->ticks, ticks);
	if (ticks > kw_counter_get(&stats->max_ticks))
		kw_counter_set(&stats->max_ticks, ticks);
	if (ticks < min_ticks || min_ticks == 0)
		kw_counter_set(&stats->min_ticks, ticks);
}

/* I/O */

bool kw_bdev_is_fenced(const struct kw_bdev *bdev)
{
	return kw_state_is_fenced(bdev->state);
}

/* The status of an I/O that the back end need not see, or KW_STATUS_PENDING. */
static inline kw_status screen(const struct kw_channel *channel, const struct kw_io *io)
{
	const struct kw_bdev *bdev = channel->public.bdev;
	uint64_t size = atomic_load_explicit(&bdev->info.block_count, memory_order_relaxed);

	if (kw_unlikely(!kw_channel_takes_io(channel)))
		return KW_STATUS_CANCELLED;
	if (io->type == KW_IO_FLUSH)
		return bdev->limits.no_flush ? NVME_SC_SUCCESS : KW_STATUS_PENDING;
	if (kw_unlikely(bdev->info.read_only && io->type != KW_IO_READ &&
			io->type != KW_IO_COMPARE))
		return NVME_SC_NS_WRITE_PROTECTED | NVME_SC_DNR;
	if (kw_unlikely((io->type == KW_IO_UNMAP && !bdev->info.can_unmap) ||
			(io->type == KW_IO_COMPARE && !bdev->info.can_compare)))
		return NVME_SC_INVALID_OPCODE | NVME_SC_DNR;
	/* A host picks both numbers, so their sum could wrap. */
	if (kw_unlikely(io->offset_blocks > size || io->block_count > size - io->offset_blocks))
		return NVME_SC_LBA_RANGE | NVME_SC_DNR;
	return kw_likely(io->block_count > 0) ? KW_STATUS_PENDING : NVME_SC_SUCCESS;
}

kw_status kw_bdev_submit(struct kw_bdev_channel *channel, struct kw_io *io)
{
	struct kw_channel *own = kw_channel_of(channel);
	kw_status status = screen(own, io);

	io->channel = channel;
	if (kw_likely(status == KW_STATUS_PENDING))
		status = own->splitter ? kw_split_submit(own->splitter, io)
				       : channel->bdev->ops->submit(channel, io);
	if (status != KW_STATUS_PENDING) {
		/* Not timed: two clock reads would be a large part of its cost. */
		count_io(own, io, status);
		return status;
	}
	io->start_ticks = kw_ticks();
	kw_gate_enter(&own->gate);
	return KW_STATUS_PENDING;
}

void kw_channel_finish(struct kw_io *io, kw_status status)
{
	struct kw_channel *channel = kw_channel_of(io->channel);
	struct kw_kind_stats *stats = count_io(channel, io, status);

	if (stats)
		count_latency(stats, io->start_ticks);
	kw_gate_leave(&channel->gate);
	io->done(io, status);
}

void kw_bdev_complete(struct kw_io *io, kw_status status)
{
	if (kw_unlikely(io->done == kw_split_piece_done))
		kw_split_piece_done(io, status);
	else
		kw_channel_finish(io, status);
}

const void *kw_bdev_borrow(struct kw_bdev_channel *channel, uint64_t offset_blocks,
			   uint32_t block_count)
{
	if (kw_unlikely(!kw_channel_takes_io(kw_channel_of(channel))))
		return NULL;
	return channel->bdev->ops->borrow(channel->bdev, offset_blocks, block_count);
}

void kw_bdev_end_loan(struct kw_bdev_channel *channel, uint64_t offset_blocks, uint32_t block_count,
		      bool used)
{
	if (channel->bdev->ops->end_loan)
		channel->bdev->ops->end_loan(channel->bdev, offset_blocks, block_count);
	if (used)
		count_blocks(stats_for(kw_channel_of(channel), KW_IO_READ), block_count);
}
