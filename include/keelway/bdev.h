/*
 * A plugin's block devices. Keelway hands one only I/O that is in range and within its limits. It
 * splits what is too large, and makes compares and copies out of reads and writes.
 */
#ifndef KEELWAY_BDEV_H
#define KEELWAY_BDEV_H

#include <keelway/module.h>
#include <sys/uio.h>

#ifdef __cplusplus
extern "C" {
#endif

struct keelway_bdev;
/* One user's way to one bdev from one reactor. A reactor may hold thousands: keep them cheap. */
struct keelway_channel;
struct keelway_io;

/* A bdev gets only the types that its description asks for, in later revisions too. */
enum keelway_io_type {
	KEELWAY_IO_READ,
	KEELWAY_IO_WRITE,
	KEELWAY_IO_FLUSH, /* Of the whole device. */
	KEELWAY_IO_UNMAP,
	KEELWAY_IO_WRITE_ZEROES,
	KEELWAY_IO_COMPARE_AND_WRITE,
};

enum keelway_status {
	KEELWAY_OK,
	KEELWAY_PENDING,
	KEELWAY_IO_ERROR,
	KEELWAY_NO_SPACE,
	KEELWAY_READ_ONLY,
	KEELWAY_MISCOMPARE, /* Call keelway_io_set_mismatch() first. */
	/* It has not touched the storage and never will. A host may retry it on another path. */
	KEELWAY_CANCELLED,
	/* The storage cannot be reached from here. A host may retry it on another path. */
	KEELWAY_UNREACHABLE,
	/* For a stacked bdev, from `submit` or keelway_io_complete(): pass it to the base. */
	KEELWAY_FORWARD,
};

/* Only `product_name` and `submit` are required. Must outlive its bdevs. */
struct keelway_bdev_ops {
	const char *product_name;
	size_t channel_size; /* Of keelway_channel_private(). */

	/* On the channel's reactor. Different reactors call these at the same time. */

	/* May allocate, but waits for no peer or device. Returns 0 or -1. */
	int (*open_channel)(struct keelway_channel *channel, struct keelway_error *err);
	/*
	 * Returns the status of an I/O that is already over. Otherwise returns KEELWAY_PENDING, and
	 * calls keelway_io_complete() later. I/O that must wait is parked, never refused.
	 */
	enum keelway_status (*submit)(struct keelway_channel *channel, struct keelway_io *io);
	/*
	 * Sees each forwarded I/O as it comes back, perhaps at once, and after `cancel` too.
	 * Returns the status to end it with, or KEELWAY_PENDING as `submit` does.
	 */
	enum keelway_status (*returned)(struct keelway_io *io, enum keelway_status status);
	/* The channel gets no more I/O: complete what is parked, here or soon. */
	void (*cancel)(struct keelway_channel *channel);
	/* Its I/O has all completed. Call keelway_channel_closed(), from here or later. */
	void (*close_channel)(struct keelway_channel *channel);

	/* Control code, which must not wait here */

	/* Returns `driver_specific` for bdev_get_bdevs, as a new reference. */
	json_t *(*describe)(void *context);
	/* The bdev is gone, with its channels and its record. Release the context, now or later. */
	void (*destroy)(void *context);
	/*
	 * A live upgrade has given the bdev to a new process, and this one is about to exit without
	 * `destroy`. It has no I/O, and gets no more. Release any lock that would outlast the exit,
	 * and change no data. Asked as keelway_wait() asks until it is true, for up to 5 seconds.
	 */
	bool (*let_go)(void *context);

	uint64_t reserved[7];
};

/* What keelway_bdev_create() makes. It is copied. A limit or a hint of 0 is none. */
struct keelway_bdev_spec {
	const struct keelway_bdev_ops *ops;
	void *context;
	const char *name;
	/*
	 * Stacks it on this bdev, which it claims. Size, block size and hints are then the base's,
	 * and it has only the abilities that both have. It grows with the base, and goes with it.
	 */
	const char *base_name;
	uint8_t uuid[16]; /* Zeros get a random one, or one derived from the base's. */
	uint64_t block_count;
	uint32_t block_size; /* A multiple of 512. */

	/* Hints for hosts */
	uint32_t physical_block_size;
	uint32_t optimal_boundary_blocks;
	uint32_t unmap_granularity_blocks;

	/* Limits */
	uint32_t max_transfer_blocks;
	uint32_t max_segments;
	uint32_t buffer_alignment; /* Of segments' addresses and lengths. Must divide a block. */
	uint32_t max_unmap_blocks;
	uint32_t max_zeroes_blocks;
	/*
	 * If not 0, the bdev has an atomic compare-and-write of up to this size, and larger ones
	 * are refused. They arrive as the host sent them: unsplit, and with FUA whatever `can_fua`
	 * says. If 0, Keelway emulates the command, which is atomic only within this process.
	 */
	uint32_t compare_and_write_blocks;

	bool read_only;
	bool has_write_cache; /* Tells hosts that they need to flush. Flushes arrive either way. */
	bool can_fua;	      /* Otherwise Keelway follows such a write with a flush. */
	bool can_unmap;
	bool unmap_zeroes;     /* Unmapped blocks always read as zeros. */
	bool can_write_zeroes; /* Otherwise Keelway writes zeros. */
	/*
	 * Other processes may serve the same blocks. Hosts are then offered nothing that holds only
	 * within this one: no emulated compare-and-write, and no reservations unless the user asks.
	 */
	bool is_shared;

	/*
	 * Allows a live upgrade, which is refused while a bdev has NULL here. The new process makes
	 * the recorded call while this one still serves, so that call must change nothing, and
	 * nothing that matters may be only in memory. The text, in UTF-8, tells this storage from
	 * any other, and the new process must give the same. "" suits a bdev with none of its own.
	 */
	const char *storage_id;

	uint64_t reserved[7];
};

/* Control code */

/*
 * Handlers only, and one bdev to a call. Registers the bdev, and records the call for save_config,
 * with the bdev's name and UUID in the parameters "name" and "uuid" if the method has them. After a
 * failure `destroy` is not called, and the context is still the caller's.
 */
struct keelway_bdev *keelway_bdev_create(const struct keelway_call *call,
					 const struct keelway_bdev_spec *spec,
					 struct keelway_error *err);
/* By name or UUID. NULL, with -ENODEV, unless there is one with these `ops`. */
struct keelway_bdev *keelway_bdev_find(const char *name, const struct keelway_bdev_ops *ops,
				       struct keelway_error *err);
/* Tells the bdev's users. Fails with -EBUSY if that would shrink a bdev that is open. */
int keelway_bdev_resize(struct keelway_bdev *bdev, uint64_t block_count, struct keelway_error *err);
/* For keelway_record_set(). NULL once the bdev has been deleted, or has lost its base. */
struct keelway_record *keelway_bdev_record(const struct keelway_bdev *bdev);
/*
 * Handlers only. Takes the bdev from its users, and gives up the control lock for up to 5 seconds
 * while its I/O drains. `destroy` runs when it has: inside this call, or later.
 */
void keelway_bdev_delete(struct keelway_bdev *bdev);

/* Any thread, until `destroy` */

void *keelway_bdev_context(const struct keelway_bdev *bdev);
const char *keelway_bdev_name(const struct keelway_bdev *bdev);
uint32_t keelway_bdev_block_size(const struct keelway_bdev *bdev);
uint64_t keelway_bdev_block_count(const struct keelway_bdev *bdev);

/* The same `kind` and `identity` give the same UUID, on every machine and in every release. */
void keelway_derive_uuid(uint8_t uuid[16], const char *kind, const void *identity, size_t length);

/* On the channel's reactor */

struct keelway_bdev *keelway_channel_bdev(const struct keelway_channel *channel);
/* `channel_size` bytes, zeroed at first, on cache lines of their own. */
void *keelway_channel_private(struct keelway_channel *channel);
/* Ends `close_channel`. Nothing may use the channel, or post to its reactor, afterwards. */
void keelway_channel_closed(struct keelway_channel *channel);

/* May lead to more submissions. Never call it from inside `submit`. */
void keelway_io_complete(struct keelway_io *io, enum keelway_status status);

/* On whichever thread has the I/O, until it completes */

#define KEELWAY_IO_PRIVATE_SIZE 96

/* KEELWAY_IO_PRIVATE_SIZE bytes, aligned to 8 and not zeroed. */
void *keelway_io_private(struct keelway_io *io);
struct keelway_io *keelway_io_from_private(void *private_space);
struct keelway_channel *keelway_io_channel(const struct keelway_io *io);
enum keelway_io_type keelway_io_get_type(const struct keelway_io *io);
/* In bytes, and multiples of the block size. Both are 0 for a flush. */
uint64_t keelway_io_offset(const struct keelway_io *io);
uint64_t keelway_io_length(const struct keelway_io *io);
/* The buffers of a read, a write or a compare-and-write. A read must fill them all. */
const struct iovec *keelway_io_data(const struct keelway_io *io, int *count);
/* What a compare-and-write expects to find. */
const struct iovec *keelway_io_expected(const struct keelway_io *io, int *count);
/* Where a compare-and-write found the first difference, in bytes from its own start. */
void keelway_io_set_mismatch(struct keelway_io *io, uint64_t offset);
/*
 * For a stacked bdev: from now on the I/O is forwarded to this `offset` of the base, and a read or
 * a write with these buffers, which must last until it is back. NULL means its own. What the other
 * functions say of it does not change. Returns KEELWAY_FORWARD, or KEELWAY_IO_ERROR if the offset
 * is not that of a block, or the buffers are for another type of I/O or of another length.
 */
enum keelway_status keelway_io_redirect(struct keelway_io *io, uint64_t offset,
					const struct iovec *data, int count);
/* True if the I/O may complete only when its blocks are on the medium. */
bool keelway_io_is_fua(const struct keelway_io *io);
/* True if a write of zeroes may free the blocks. */
bool keelway_io_may_unmap(const struct keelway_io *io);
/*
 * Ask just before a change that has waited goes to the storage. If false, its host has given up on
 * us or the bdev has been deleted, and newer data may be there: complete it as KEELWAY_CANCELLED.
 */
bool keelway_io_may_start(const struct keelway_io *io);

#ifdef __cplusplus
}
#endif

#endif
