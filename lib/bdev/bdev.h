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
	KW_IO_WRITE_ZEROES, /* Always accepted: the layer writes zeros if a back end cannot. */
	KW_IO_COMPARE,	    /* Always accepted. A difference has the code KW_STATUS_MISCOMPARE. */
	/* Writes `iov` if the blocks equal `expected`. No other change comes between the two. */
	KW_IO_COMPARE_AND_WRITE,
	KW_IO_COPY, /* From `source_blocks`. The two ranges may overlap, as for memmove(). */
};

#define KW_STATUS_MISCOMPARE KW_STATUS_MEDIA(NVME_SC_COMPARE_FAILED)

/* Fixed for the life of the bdev, but for its atomic fields. Any thread may read it. */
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
	uint32_t max_compare_write_blocks; /* Set at registration. 0 if it has none. */
	bool read_only;
	bool can_unmap;
	bool unmap_zeroes; /* Unmapped blocks read as zeros. */
	bool has_write_cache;
	/* Other processes may serve it too, so offer hosts nothing that holds only in this one. */
	bool is_shared;
	bool can_compare; /* The back end does it. Otherwise the layer reads the blocks. */
	/*
	 * Reads and writes of any size and alignment are over when kw_bdev_submit() returns, but
	 * for those that wait for a rate limit or a compare-and-write. A write's data is then
	 * unread, and the caller may move it, by changing the segments, before it returns to the
	 * reactor.
	 */
	bool completes_inline;
	bool can_lend;
	atomic_bool is_limited; /* It has a rate limit, or a bdev below it has. */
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
	const void *claim_group; /* Users that give the same pointer share the claim. */
	struct kw_bdev *stacked; /* The user, if it is a bdev. It is fenced along with this one. */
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
/* What a recorded call must say to get this bdev at the next start: its name, or else its UUID. */
struct json_t *kw_bdev_reference(const struct kw_bdev_info *info);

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
	KW_IO_LOCATE = 0x04,	/* For KW_IO_COMPARE: `equal_bytes` is wanted. */
	KW_IO_HAS_TURN = 0x08,	/* See kw_bdev_await_turn(). */
};

/*
 * The time, in ticks, until which a host counts on us for its writes. After it, the host may have
 * sent them through another target and written newer data. Any thread may move it.
 */
typedef _Atomic uint64_t kw_lease;

#define KW_LEASE_ENDLESS UINT64_MAX

static inline uint64_t kw_lease_end(const kw_lease *lease)
{
	return lease ? atomic_load_explicit(lease, memory_order_relaxed) : KW_LEASE_ENDLESS;
}

/* The request behind an I/O, as rate limits see it. */
struct kw_sender {
	const void *flow; /* Its queue. Flows take turns, however deep each is. */
	/* Asked at each turn, and last before the I/O goes on. Any status but success ends it. */
	kw_status (*check)(const struct kw_sender *sender);
	/* Optional: while this is true, I/O that waits for a limit gets no turn. */
	const bool *is_paused;

	/* The layer's. */
	uint64_t waited_ticks;
	bool is_parked; /* Its I/O waits for a limit, and so has not reached the back end. */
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
	/* Optional: what has not reached the storage when this ends is cancelled. */
	const kw_lease *lease;
	struct kw_sender *sender; /* Optional: a channel's I/O without one is a single flow. */
	union {
		const struct iovec *expected; /* Exactly `block_count` blocks. */
		uint64_t source_blocks;
	};

	/*
	 * A result of compare-and-write and of KW_IO_LOCATE: how much was found equal. After a
	 * miscompare, that is the offset of the first difference.
	 */
	uint64_t equal_bytes;

	/* The layer's. */
	struct kw_bdev_channel *channel;
	TAILQ_ENTRY(kw_io) link;
	uint64_t start_ticks;
	TAILQ_ENTRY(kw_io) change_link;
	bool is_in_line;
	kw_status held_status;
	TAILQ_ENTRY(kw_io) line_link;
	uint64_t ticket;

	/* The back end's, until it completes the I/O. */
	_Alignas(8) char backend[KW_IO_BACKEND_SIZE];
};

/* For parked I/O whose channel is closing. A host may retry it on another path. */
#define KW_STATUS_CANCELLED ((kw_status)NVME_SC_ABORT_QUEUE)

/*
 * Returns the I/O's status if it is already over, and then does not call `done`. Otherwise returns
 * KW_STATUS_PENDING, and calls `done` later, never from inside a submission. There is no "busy":
 * I/O that must wait is parked, so the caller's own queue depth is the bound.
 */
kw_status kw_bdev_submit(struct kw_bdev_channel *channel, struct kw_io *io);

/*
 * Waits for the rate limits ahead of time, so that the caller need hold no buffer meanwhile. The
 * I/O needs only `type`, `block_count`, `done` and `sender`, and ends as in kw_bdev_submit(). After
 * success, submit it with KW_IO_HAS_TURN.
 */
kw_status kw_bdev_await_turn(struct kw_bdev_channel *channel, struct kw_io *io);

/*
 * For a bdev that can lend: a read of at most KW_BUFFER_MAX bytes without the copy. The blocks,
 * which the caller has checked are in range, stay unchanged until the loan ends. Writers wait for
 * it, so end it before submitting anything or returning to the reactor. NULL if a writer or a
 * rate limit is in the way: end the other loans, and read as usual.
 */
const void *kw_bdev_borrow(struct kw_bdev_channel *channel, uint64_t offset_blocks,
			   uint32_t block_count);
/* `used` counts the loan as a read in the statistics. */
void kw_bdev_end_loan(struct kw_bdev_channel *channel, uint64_t offset_blocks, uint32_t block_count,
		      bool used);

/* A hint, for a bdev in memory, that a read will soon begin at this block. Any number will do. */
void kw_bdev_prefetch(struct kw_bdev_channel *channel, uint64_t offset_blocks);

/* The same `kind` and `identity` always give the same UUID. Any thread may call it. */
void kw_bdev_derive_uuid(uint8_t uuid[16], const char *kind, const void *identity, size_t length);
