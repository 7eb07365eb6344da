/* Channels, and the path of an I/O through one. */
#include "bdev/hold.h"
#include "bdev/meter.h"

#include <errno.h>
#include <stdlib.h>

const char *const kw_io_type_names[KW_IO_COPY + 1] = {
	[KW_IO_READ] = "read",
	[KW_IO_WRITE] = "write",
	[KW_IO_FLUSH] = "flush",
	[KW_IO_UNMAP] = "unmap",
	[KW_IO_WRITE_ZEROES] = "write_zeroes",
	[KW_IO_COMPARE] = "compare",
	[KW_IO_COMPARE_AND_WRITE] = "compare_and_write",
	[KW_IO_COPY] = "copy",
};

void *kw_bdev_zeros(void)
{
	/* Not const, which would put it in the library's file. */
	static _Alignas(KW_PAGE_SIZE) char zeros[KW_BUFFER_MAX];

	return zeros;
}

/* Opening and closing */

static void free_channel(struct kw_channel *channel)
{
	if (channel->cutter)
		kw_cutter_destroy(channel->cutter);
	if (channel->emulator)
		kw_emulator_destroy(channel->emulator);
	kw_tally_free(channel->tally);
	free(channel->meter);
	free(channel);
}

static struct kw_channel *allocate_channel(struct kw_bdev *bdev)
{
	struct kw_channel *channel = kw_lines_alloc(sizeof(*channel));

	if (!channel)
		return NULL;
	*channel = (struct kw_channel){
		.public.bdev = bdev,
		.reactor_id = kw_reactor_describe(kw_this_reactor()).id,
		.changes.held_regions = &bdev->state->held_regions,
		.emulator = kw_emulator_create(bdev),
	};
	bool has_limits = kw_cutter_is_needed(&bdev->limits);

	if (has_limits)
		channel->cutter = kw_cutter_create(bdev);
	if (kw_metrics_are_enabled())
		channel->meter = kw_lines_alloc(sizeof(*channel->meter));
	if (channel->emulator && (channel->cutter || !has_limits) &&
	    (channel->meter || !kw_metrics_are_enabled()))
		return channel;
	free_channel(channel);
	return NULL;
}

/* With `channels_lock`. Never clears a bit that stays, not even for a moment. */
static void update_alerts(struct kw_channel *channel)
{
	const struct kw_bdev *bdev = channel->public.bdev;
	struct kw_histogram_shape shape = bdev->state->histogram_shape;
	uint8_t alerts = (kw_bdev_is_fenced(bdev) ? KW_ALERT_REFUSING : 0) |
			 (bdev->info.is_limited && !channel->is_stacked ? KW_ALERT_LIMITED : 0) |
			 (shape.io_types || channel->meter ? KW_ALERT_TIMED : 0);

	channel->alerts |= alerts;
	channel->alerts &= alerts | KW_ALERT_REFUSING;
}

void kw_channels_alert(struct kw_bdev_state *state)
{
	struct kw_channel *channel;

	pthread_mutex_lock(&state->channels_lock);
	TAILQ_FOREACH(channel, &state->channels, link)
		update_alerts(channel);
	pthread_mutex_unlock(&state->channels_lock);
}

static void attach(struct kw_channel *channel)
{
	struct kw_bdev_state *state = channel->public.bdev->state;

	kw_hold_prepare(channel);
	kw_throttle_prepare(&channel->throttle);
	pthread_mutex_lock(&state->channels_lock);
	update_alerts(channel);
	kw_hold_attach(channel);
	TAILQ_INSERT_TAIL(&state->channels, channel, link);
	pthread_mutex_unlock(&state->channels_lock);
}

struct kw_bdev_channel *kw_bdev_channel_open(struct kw_bdev_handle *handle, struct kw_error *err)
{
	struct kw_bdev *bdev = handle->bdev;

	/* This stands unless a more exact cause is found. */
	kw_error_set(err, -ENOMEM, "no memory for a channel to bdev '%s'", bdev->info.name);
	struct kw_channel *channel = allocate_channel(bdev);

	if (!channel)
		return NULL;
	if (bdev->ops->open_channel && bdev->ops->open_channel(&channel->public, err) < 0) {
		free_channel(channel);
		return NULL;
	}
	channel->is_stacked = handle->user.stacked != NULL;
	attach(channel);
	return &channel->public;
}

void kw_channel_free(struct kw_channel *channel)
{
	struct kw_task *closed = channel->closed;

	free_channel(channel);
	closed->run(closed);
}

static void finish_closing(struct kw_channel *channel)
{
	struct kw_bdev_state *state = channel->public.bdev->state;

	pthread_mutex_lock(&state->channels_lock);
	kw_stats_keep(channel);
	kw_histogram_keep(channel);
	kw_meter_keep(&state->closed_meter, &channel->meter);
	TAILQ_REMOVE(&state->channels, channel, link);
	bool is_unused = kw_hold_detach(channel);

	pthread_mutex_unlock(&state->channels_lock);
	if (is_unused)
		kw_channel_free(channel);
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

	kw_throttle_cancel(channel);
	if (channel->cutter)
		kw_cutter_cancel(channel->cutter);
	if (!TAILQ_EMPTY(&channel->changes.waiting))
		kw_hold_review(channel);
	if (ops->cancel)
		ops->cancel(&channel->public);
	channel->gate.drained.run = close_back_end;
	kw_gate_close(&channel->gate);
}

void kw_bdev_channel_close(struct kw_bdev_channel *channel, struct kw_task *closed)
{
	struct kw_channel *own = kw_channel_of(channel);

	own->alerts |= KW_ALERT_REFUSING;
	own->closed = closed;
	/* Deferred, so that the caller's `done` never runs inside this call. */
	own->close_step.run = cancel_parked_io;
	kw_defer(&own->close_step, KW_STAGE_SEND);
}

/* Counting */

/* Flushes are not counted. */
static struct kw_kind_stats *stats_for(struct kw_channel *channel, enum kw_io_type type)
{
	static const uint8_t kinds[] = {
		[KW_IO_READ] = KW_STAT_READ,	[KW_IO_WRITE] = KW_STAT_WRITE,
		[KW_IO_UNMAP] = KW_STAT_UNMAP,	[KW_IO_WRITE_ZEROES] = KW_STAT_WRITE,
		[KW_IO_COMPARE] = KW_STAT_READ, [KW_IO_COMPARE_AND_WRITE] = KW_STAT_WRITE,
		[KW_IO_COPY] = KW_STAT_COPY,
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

static inline void count_latency(struct kw_kind_stats *stats, uint64_t ticks)
{
	uint64_t min_ticks = kw_counter_get(&stats->min_ticks);

	kw_counter_add(&stats->ticks, ticks);
	if (ticks > kw_counter_get(&stats->max_ticks))
		kw_counter_set(&stats->max_ticks, ticks);
	if (ticks < min_ticks || min_ticks == 0)
		kw_counter_set(&stats->min_ticks, ticks);
}

/* Apart, so that I/O on a channel without KW_ALERT_TIMED pays nothing for it. */
static __attribute__((noinline)) void count_in_histograms(struct kw_channel *channel,
							  enum kw_io_type type,
							  uint64_t block_count, kw_status status,
							  uint64_t ticks)
{
	if (channel->meter)
		kw_meter_count(channel->meter, type, block_count, status, ticks);
	kw_histogram_add(channel, type, ticks);
}

static inline void count_timed_io(struct kw_channel *channel, const struct kw_io *io,
				  kw_status status)
{
	struct kw_kind_stats *stats = count_io(channel, io, status);
	/* An unpinned reactor may have moved to a core whose clock is a little behind. */
	int64_t elapsed = (int64_t)(kw_ticks() - io->start_ticks);
	uint64_t ticks = KW_MAX(elapsed, 1);

	if (stats)
		count_latency(stats, ticks);
	if (kw_unlikely(kw_channel_alerts(channel) & KW_ALERT_TIMED))
		count_in_histograms(channel, io->type, io->block_count, status, ticks);
}

/* I/O */

bool kw_bdev_is_fenced(const struct kw_bdev *bdev)
{
	return kw_state_is_fenced(bdev->state);
}

static inline bool is_within(uint64_t size, uint64_t offset_blocks, uint64_t block_count)
{
	/* A host picks both numbers, so their sum could wrap. */
	return offset_blocks <= size && block_count <= size - offset_blocks;
}

/* The status of an I/O that the back end need not see, or KW_STATUS_PENDING. */
static inline kw_status screen(const struct kw_channel *channel, const struct kw_io *io)
{
	const struct kw_bdev *bdev = channel->public.bdev;
	uint64_t size = atomic_load_explicit(&bdev->info.block_count, memory_order_relaxed);

	if (io->type == KW_IO_FLUSH)
		return bdev->limits.no_flush ? NVME_SC_SUCCESS : KW_STATUS_PENDING;
	if (kw_unlikely(bdev->info.read_only && io->type != KW_IO_READ &&
			io->type != KW_IO_COMPARE))
		return NVME_SC_NS_WRITE_PROTECTED | NVME_SC_DNR;
	if (kw_unlikely(io->type == KW_IO_UNMAP && !bdev->info.can_unmap))
		return NVME_SC_INVALID_OPCODE | NVME_SC_DNR;
	if (kw_unlikely(!is_within(size, io->offset_blocks, io->block_count)))
		return NVME_SC_LBA_RANGE | NVME_SC_DNR;
	return kw_likely(io->block_count > 0) ? KW_STATUS_PENDING : NVME_SC_SUCCESS;
}

/* The same for compare, compare-and-write and copy. */
static kw_status screen_compound(const struct kw_channel *channel, const struct kw_io *io)
{
	const struct kw_bdev_info *info = &channel->public.bdev->info;
	kw_status status = screen(channel, io);

	if (status != KW_STATUS_PENDING)
		return status;
	if (io->type == KW_IO_COPY &&
	    !is_within(info->block_count, io->source_blocks, io->block_count))
		return NVME_SC_LBA_RANGE | NVME_SC_DNR;
	if (io->type == KW_IO_COMPARE_AND_WRITE && io->block_count > info->max_compare_write_blocks)
		return NVME_SC_AWU_EXCEEDED | NVME_SC_DNR;
	return KW_STATUS_PENDING;
}

kw_status kw_channel_start(struct kw_channel *channel, struct kw_io *io)
{
	if (!kw_io_is_emulated(io))
		return kw_io_is_change(io) ? kw_change_submit(channel, io, false)
					   : kw_channel_dispatch(channel, io);
	kw_emulation_submit(io);
	return KW_STATUS_PENDING;
}

/* For a compound I/O, and for any on a channel with an alert. */
static __attribute__((noinline)) kw_status submit_slowly(struct kw_channel *channel,
							 struct kw_io *io)
{
	uint8_t alerts = kw_channel_alerts(channel);
	bool has_turn = alerts & KW_ALERT_LIMITED && io->flags & KW_IO_HAS_TURN && io->sender;
	bool needs_turn = alerts & KW_ALERT_LIMITED && !has_turn;
	kw_status status =
		alerts & KW_ALERT_REFUSING ? KW_STATUS_CANCELLED : screen_compound(channel, io);

	io->equal_bytes = 0;
	io->start_ticks = kw_ticks() - (has_turn ? io->sender->waited_ticks : 0);
	if (status == KW_STATUS_PENDING && !(needs_turn && kw_throttle_parks(channel, io, false)))
		status = kw_channel_start(channel, io);
	if (status == KW_STATUS_PENDING)
		kw_gate_enter(&channel->gate);
	else
		count_timed_io(channel, io, status);
	return status;
}

kw_status kw_bdev_await_turn(struct kw_bdev_channel *channel, struct kw_io *io)
{
	struct kw_channel *own = kw_channel_of(channel);

	if (!kw_channel_takes_io(own))
		return KW_STATUS_CANCELLED;
	io->channel = channel;
	io->start_ticks = kw_ticks();
	io->sender->waited_ticks = 0;
	if (!kw_throttle_parks(own, io, true))
		return NVME_SC_SUCCESS;
	kw_gate_enter(&own->gate);
	return KW_STATUS_PENDING;
}

static inline kw_status submit_simple(struct kw_channel *channel, struct kw_io *io)
{
	kw_status status = screen(channel, io);

	if (kw_unlikely(status != KW_STATUS_PENDING))
		return status;
	if (io->type == KW_IO_READ || io->type == KW_IO_FLUSH)
		return kw_channel_dispatch(channel, io);
	return kw_change_submit(channel, io, false);
}

kw_status kw_bdev_submit(struct kw_bdev_channel *channel, struct kw_io *io)
{
	struct kw_channel *own = kw_channel_of(channel);

	io->channel = channel;
	if (kw_unlikely(kw_channel_alerts(own) || io->type >= KW_IO_COMPARE))
		return submit_slowly(own, io);
	kw_status status = submit_simple(own, io);

	if (status != KW_STATUS_PENDING) {
		/* Not timed: two clock reads would be a large part of its cost. */
		count_io(own, io, status);
		return status;
	}
	io->start_ticks = kw_ticks();
	kw_gate_enter(&own->gate);
	return KW_STATUS_PENDING;
}

void kw_channel_deliver(struct kw_io *io, kw_status status)
{
	if (kw_unlikely(io->done == kw_emulation_step_done)) {
		kw_emulation_step_done(io, status);
		return;
	}
	struct kw_channel *channel = kw_channel_of(io->channel);

	count_timed_io(channel, io, status);
	kw_gate_leave(&channel->gate);
	io->done(io, status);
}

void kw_channel_finish(struct kw_io *io, kw_status status)
{
	if (!kw_io_is_change(io) || kw_change_end(kw_channel_of(io->channel), io, status))
		kw_channel_deliver(io, status);
}

void kw_bdev_complete(struct kw_io *io, kw_status status)
{
	if (kw_unlikely(io->done == kw_cutter_piece_done))
		kw_cutter_piece_done(io, status);
	else
		kw_channel_finish(io, status);
}

const void *kw_bdev_borrow(struct kw_bdev_channel *channel, uint64_t offset_blocks,
			   uint32_t block_count)
{
	if (kw_unlikely(kw_channel_alerts(kw_channel_of(channel)) & ~KW_ALERT_TIMED))
		return NULL;
	return channel->bdev->ops->borrow(channel, offset_blocks, block_count);
}

static inline void end_loan(struct kw_bdev_channel *channel, uint64_t offset_blocks,
			    uint32_t block_count, bool used)
{
	if (used)
		count_blocks(stats_for(kw_channel_of(channel), KW_IO_READ), block_count);
	if (channel->bdev->ops->end_loan)
		channel->bdev->ops->end_loan(channel, offset_blocks, block_count, used);
}

/* Apart, so that the usual case needs no stack frame. */
static __attribute__((noinline)) void end_timed_loan(struct kw_bdev_channel *channel,
						     uint64_t offset_blocks, uint32_t block_count)
{
	end_loan(channel, offset_blocks, block_count, true);
	count_in_histograms(kw_channel_of(channel), KW_IO_READ, block_count, NVME_SC_SUCCESS, 0);
}

void kw_bdev_end_loan(struct kw_bdev_channel *channel, uint64_t offset_blocks, uint32_t block_count,
		      bool used)
{
	if (kw_unlikely(kw_channel_alerts(kw_channel_of(channel)) & KW_ALERT_TIMED) && used)
		end_timed_loan(channel, offset_blocks, block_count);
	else
		end_loan(channel, offset_blocks, block_count, used);
}

void kw_bdev_prefetch(struct kw_bdev_channel *channel, uint64_t offset_blocks)
{
	const struct kw_bdev *bdev = channel->bdev;

	if (bdev->ops->prefetch &&
	    offset_blocks < atomic_load_explicit(&bdev->info.block_count, memory_order_relaxed))
		bdev->ops->prefetch(channel, offset_blocks);
}
