/* The way of a change through a channel. hold.c has the rest, which runs only near a hold. */
#pragma once

#include "bdev/layer.h"

/* A region is 128 blocks. Distant ones share a bit, which costs a change a look at the line. */
#define KW_REGION_SHIFT 7

/* A copy is not one, but each of its writes is. */
static inline bool kw_io_is_change(const struct kw_io *io)
{
	return 1U << io->type & (1U << KW_IO_WRITE | 1U << KW_IO_UNMAP | 1U << KW_IO_WRITE_ZEROES |
				 1U << KW_IO_COMPARE_AND_WRITE);
}

static inline uint64_t kw_io_regions(const struct kw_io *io)
{
	uint64_t first = io->offset_blocks >> KW_REGION_SHIFT;
	uint64_t more = ((io->offset_blocks + io->block_count - 1) >> KW_REGION_SHIFT) - first;
	uint64_t bits = UINT64_MAX >> (63 - KW_MIN(more, 63));

	return bits << (first & 63) | bits >> (-first & 63);
}

static inline void kw_change_count(struct kw_channel *channel, int step)
{
	atomic_uint *count = &channel->changes.under_way;

	atomic_store_explicit(count, atomic_load_explicit(count, memory_order_relaxed) + step,
			      memory_order_release);
}

void kw_hold_prepare(struct kw_channel *channel);
/* With `channels_lock`, as the channel joins the bdev's list. */
void kw_hold_attach(struct kw_channel *channel);
/* Likewise as it leaves. False if a message is on its way, which will call kw_channel_free(). */
bool kw_hold_detach(struct kw_channel *channel);
/* Has the channel look at the line soon, and fail what may wait no longer. */
void kw_hold_review(struct kw_channel *channel);
/* Parks a change, or a compare-and-write that wants its hold, until its turn. */
void kw_hold_wait(struct kw_channel *channel, struct kw_io *io);
/* Takes a change that is over out of the line, and then delivers it. */
void kw_hold_end(struct kw_channel *channel, struct kw_io *io, kw_status status);

/* Like a back end's `submit`. `has_hold` is for the write of a compare-and-write. */
static inline kw_status kw_change_submit(struct kw_channel *channel, struct kw_io *io,
					 bool has_hold)
{
	kw_change_count(channel, 1);
	/* The processor's half of this fence is paid by whoever takes a hold. */
	atomic_signal_fence(memory_order_seq_cst);
	uint64_t held = atomic_load_explicit(channel->changes.held_regions, memory_order_acquire);

	if (kw_unlikely(held != 0) && !has_hold && held & kw_io_regions(io)) {
		kw_change_count(channel, -1);
		kw_hold_wait(channel, io);
		return KW_STATUS_PENDING;
	}
	kw_status status = kw_channel_dispatch(channel, io);

	if (status != KW_STATUS_PENDING) {
		kw_change_count(channel, -1);
		return status;
	}
	io->is_in_line = false;
	TAILQ_INSERT_TAIL(&channel->changes.running, io, change_link);
	return KW_STATUS_PENDING;
}

/* For a change that was pending. False if it will be delivered later. */
static inline bool kw_change_end(struct kw_channel *channel, struct kw_io *io, kw_status status)
{
	TAILQ_REMOVE(&channel->changes.running, io, change_link);
	kw_change_count(channel, -1);
	if (kw_likely(!io->is_in_line))
		return true;
	kw_hold_end(channel, io, status);
	return false;
}
