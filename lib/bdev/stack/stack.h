/*
 * A bdev on top of another, its base. It embeds a `struct kw_stacked`, and puts KW_STACK_OPS in its
 * operations. Claims, channels, removal and growth are then taken care of, and its `submit` calls
 * kw_stack_forward() for whatever it does not answer itself.
 */
#pragma once

#include "bdev/backend.h"

#define KW_STACK_DEPTH_MAX 256
/* The start of an I/O's `backend` area is the device's. The rest, and `link`, are used here. */
#define KW_STACK_IO_SIZE 48

struct kw_stacked {
	struct kw_bdev bdev;

	/* Optional, and set before kw_stack_open() */

	/* Devices that give the same pointer share their claim. Their blocks must not overlap. */
	const void *claim_group;
	/* Its blocks on the base. With a count of 0 it covers the base, and grows with it. */
	uint64_t offset_blocks;
	uint64_t block_count;
	/*
	 * It stores blocks as they are, so the base's own compare and compare-and-write are used.
	 * Otherwise `submit` sees those as reads and writes, as it always does a copy.
	 */
	bool keeps_data;
	/* It forwards everything at once, so it completes inline and lends if the base does. */
	bool is_transparent;
	/*
	 * Sees each forwarded I/O as it comes back, perhaps inside kw_stack_forward(). Returns the
	 * status to end it with, or KW_STATUS_PENDING to call kw_bdev_complete() later.
	 */
	kw_status (*returned)(struct kw_io *io, kw_status status);
	/* May change the place and the buffers of the child that is about to go to the base. */
	void (*redirect)(struct kw_io *io, struct kw_io *child);
	/* Control code. The base has gone, and the device is about to be unregistered. */
	void (*lost_base)(struct kw_stacked *device);

	/* Set by kw_stack_open() */

	const struct kw_bdev *base;
	struct kw_bdev_handle *handle;

	struct kw_plan *plan; /* If one made it, and only while it is registered: see plan.h. */
};

static inline struct kw_stacked *kw_stacked_of(const struct kw_bdev *bdev)
{
	return KW_CONTAINER_OF(bdev, struct kw_stacked, bdev);
}

/* Control code, with the control lock */

/*
 * Give `bdev.ops` and `bdev.info.name` first. Claims the base and fills in the rest of `bdev.info`,
 * which the device may change before it registers. A UUID of zeros is derived from the base's.
 * The device is unregistered when its base is.
 */
int kw_stack_open(struct kw_stacked *device, const char *base_name, struct kw_error *err);
/* From `destroy`, whether or not kw_stack_open() succeeded. */
void kw_stack_close(struct kw_stacked *device);
bool kw_stack_prepare_reference(const struct kw_bdev *bdev);

/* On the channel's reactor */

/* Passes the I/O to the base. Fit to be `submit`, and returns as that does. */
kw_status kw_stack_forward(struct kw_bdev_channel *channel, struct kw_io *io);
/* The same for I/O that the device has parked itself, and which its host may have given up. */
kw_status kw_stack_forward_late(struct kw_bdev_channel *channel, struct kw_io *io);
/*
 * Parks the I/O, and is KW_STATUS_PENDING. After the delay `resume` gets it, and returns as
 * `submit` does. It is cancelled instead if its channel closes or its host gives it up.
 */
kw_status kw_stack_postpone(struct kw_io *io, uint64_t delay_ticks,
			    kw_status (*resume)(struct kw_bdev_channel *channel, struct kw_io *io));
/* How many I/Os the channel has forwarded that are not back yet. */
unsigned int kw_stack_in_flight(const struct kw_bdev_channel *channel);
/* A pointer that the device may keep with a channel, whose `context` is taken. */
void **kw_stack_channel_context(const struct kw_bdev_channel *channel);

/* A device with more to do in one of these calls it from its own. */
int kw_stack_open_channel(struct kw_bdev_channel *channel, struct kw_error *err);
void kw_stack_cancel(struct kw_bdev_channel *channel);
void kw_stack_close_channel(struct kw_bdev_channel *channel, struct kw_task *closed);
void kw_stack_prefetch(struct kw_bdev_channel *channel, uint64_t offset_blocks);
const void *kw_stack_borrow(struct kw_bdev_channel *channel, uint64_t offset_blocks,
			    uint32_t block_count);
void kw_stack_end_loan(struct kw_bdev_channel *channel, uint64_t offset_blocks,
		       uint32_t block_count, bool used);

#define KW_STACK_OPS                                                            \
	.open_channel = kw_stack_open_channel, .cancel = kw_stack_cancel,       \
	.close_channel = kw_stack_close_channel, .prefetch = kw_stack_prefetch, \
	.borrow = kw_stack_borrow, .end_loan = kw_stack_end_loan,               \
	.prepare_reference = kw_stack_prepare_reference
