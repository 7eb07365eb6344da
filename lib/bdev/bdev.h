/*
 * The block layer, as front ends see it. A front end opens a bdev in control code, opens a channel
 * on each reactor that will use it, and submits I/O there.
 */
#pragma once

#include "reactor/reactor.h"
#include "spec/spec.h"

struct kw_bdev;
struct kw_bdev_handle;
struct kw_bdev_channel;

enum kw_io_type {
	KW_IO_READ,
	KW_IO_WRITE,
	KW_IO_FLUSH, /* Of the whole device. Always accepted. */
	KW_IO_UNMAP,
	KW_IO_WRITE_ZEROES, /* Always accepted: the layer writes zeros for a back end that cannot.
			     */
	KW_IO_COMPARE,	    /* Only with `can_compare`. A difference is NVME_SC_COMPARE_FAILED. */
};

/* Fixed for the life of the bdev, but for its size. Any thread may read it. */
struct kw_bdev_info {
	const char *name;
	uint8_t uuid[16];
	uint32_t block_size; /* A multiple of 512. */
	uint32_t physical_block_size;
	_Atomic uint64_t block_count; /* Never shrinks while the bdev is open. */
	/* Hints for hosts, in blocks; 0 if there is none. */
	uint32_t optimal_boundary;
	uint32_t optimal_write_size;
	uint32_t write_granularity;
	uint32_t write_alignment;
	uint32_t unmap_granularity;
	uint32_t unmap_alignment;
	bool read_only;
	bool can_unmap;
	bool unmap_zeroes; /* Unmapped blocks read as zeros. */
	bool has_write_cache;
	bool can_compare;
	/* Reads and writes of any size and alignment are over when kw_bdev_submit() returns. */
	bool completes_inline;
	bool can_lend;
};

/* Control code, with the control lock */

enum kw_bdev_event {
	/* Close the channels, and then the handle: from here or later, but without waiting here. */
	KW_BDEV_REMOVED,
	KW_BDEV_RESIZED,
};

struct kw_bdev_user {
	const char *claimed_by; /* If not NULL, asks for exclusive use. Must outlive the handle. */
	void (*notify)(void *context, enum kw_bdev_event event);
	void *context;
};

/* Takes a name or a UUID. Fails with -ENODEV, or -EBUSY if someone has claimed the bdev. */
struct kw_bdev_handle *kw_bdev_open(const char *name, const struct kw_bdev_user *user,
				    struct kw_error *err);
/* Gives up the claim and the notifications at once, while the channels may still be draining. */
void kw_bdev_disown(struct kw_bdev_handle *handle);
/* Its channels must have finished closing. May be called from a control task. */
void kw_bdev_close(struct kw_bdev_handle *handle);
const struct kw_bdev_info *kw_bdev_handle_info(const struct kw_bdev_handle *handle);

/* In order of creation; NULL gives the first, and follows the last. */
struct kw_bdev *kw_bdev_next(const struct kw_bdev *bdev);
const struct kw_bdev_info *kw_bdev_info(const struct kw_bdev *bdev);
bool kw_bdev_is_claimed(const struct kw_bdev *bdev);

/* Removes every bdev, waiting a bounded time. False if some I/O never came back. */
bool kw_bdev_shutdown(void);

/* On a reactor */

/* May allocate, but waits for no peer or device. */
struct kw_bdev_channel *kw_bdev_channel_open(struct kw_bdev_handle *handle, struct kw_error *err);
/* Fails parked I/O, drains the rest, frees the channel, and then runs `closed` on this reactor. */
void kw_bdev_channel_close(struct kw_bdev_channel *channel, struct kw_task *closed);

enum kw_io_flag {
	KW_IO_FUA = 0x01,	/* Complete only when the blocks are on the medium. */
	KW_IO_MAY_UNMAP = 0x02, /* For KW_IO_WRITE_ZEROES. */
};

#define KW_IO_BACKEND_SIZE 128

/* The caller owns it, sets the first group of fields, and gets them back unchanged. */
struct kw_io {
	enum kw_io_type type;
	uint16_t flags;
	uint16_t iov_count;
	const struct iovec *iov; /* Exactly `block_count` blocks, for a read, write or compare. */
	uint64_t offset_blocks;
	uint64_t block_count;
	void (*done)(struct kw_io *io, kw_status status);

	/* The layer's. */
	struct kw_bdev_channel *channel;
	TAILQ_ENTRY(kw_io) link;
	uint64_t start_ticks;

	/* The back end's, until it completes the I/O. */
	_Alignas(8) char backend[KW_IO_BACKEND_SIZE];
};

/*
 * Returns the I/O's status if it is already over, and then does not call `done`. Otherwise returns
 * KW_STATUS_PENDING, and calls `done` later, never from inside a submission. There is no "busy":
 * I/O that must wait is parked, so the caller's own queue depth is the bound.
 */
kw_status kw_bdev_submit(struct kw_bdev_channel *channel, struct kw_io *io);

/*
 * For a bdev that can lend: a read of at most KW_BUFFER_MAX bytes without the copy. The blocks,
 * which the caller has checked are in range, stay unchanged until the loan ends. Writers wait for
 * it, so end it before submitting anything or returning to the reactor. NULL if a writer is in
 * the way: end the other loans, and read as usual.
 */
const void *kw_bdev_borrow(struct kw_bdev_channel *channel, uint64_t offset_blocks,
			   uint32_t block_count);
/* `used` counts the loan as a read in the statistics. */
void kw_bdev_end_loan(struct kw_bdev_channel *channel, uint64_t offset_blocks, uint32_t block_count,
		      bool used);
