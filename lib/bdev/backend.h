/*
 * The block layer, as back ends see it. A back end embeds a `struct kw_bdev` in its own device,
 * fills it in and registers it. The layer then hands it only I/O that is in range and within its
 * limits.
 */
#pragma once

#include "bdev/bdev.h"
#include "config/config.h"

#define KW_BDEV_NAME_MAX 255
#define KW_BDEV_BLOCK_SIZE_MAX (128 * KW_KIB)

/* One user's way to one bdev from one reactor. A reactor may hold thousands: keep them cheap. */
struct kw_bdev_channel {
	struct kw_bdev *bdev;
	void *context; /* The back end's. */
};

/* Only `product_name`, `submit` and `destroy` are required. */
struct kw_bdev_ops {
	const char *product_name;

	/* On the channel's reactor */

	/* May allocate, but waits for no peer or device: park I/O until there is a connection. */
	int (*open_channel)(struct kw_bdev_channel *channel, struct kw_error *err);
	/*
	 * Returns the status of an I/O that is already over. Otherwise returns KW_STATUS_PENDING,
	 * and calls kw_bdev_complete() later. I/O that must wait is parked, never refused.
	 */
	kw_status (*submit)(struct kw_bdev_channel *channel, struct kw_io *io);
	/* The channel is closing and gets no more I/O: complete what is parked, here or soon. */
	void (*cancel)(struct kw_bdev_channel *channel);
	/*
	 * The channel has drained. Release its context, and kw_defer() `closed` on this reactor,
	 * from here or later. The reactor may leave as soon as that has run.
	 */
	void (*close_channel)(struct kw_bdev_channel *channel, struct kw_task *closed);
	/* If `info.can_lend`: see kw_bdev_borrow(). */
	const void *(*borrow)(struct kw_bdev_channel *channel, uint64_t offset_blocks,
			      uint32_t block_count);
	void (*end_loan)(struct kw_bdev_channel *channel, uint64_t offset_blocks,
			 uint32_t block_count, bool used);
	/* Optional: see kw_bdev_prefetch(). The block is in range. */
	void (*prefetch)(struct kw_bdev_channel *channel, uint64_t offset_blocks);

	/* Control code, with the control lock */

	/* Returns `driver_specific` for bdev_get_bdevs, as a new reference. */
	json_t *(*describe)(const struct kw_bdev *bdev);
	/*
	 * Optional. A recorded call is about to name the bdev, so it must exist by then at the next
	 * start. Returns false if its name may then be another bdev's.
	 */
	bool (*prepare_reference)(const struct kw_bdev *bdev);
	/*
	 * The bdev is unregistered and its last handle closed. The layer never touches it again, so
	 * free it here or later. May run in a control task, and so must not wait for a peer.
	 */
	void (*destroy)(struct kw_bdev *bdev);

	/* In a live upgrade: see struct kw_handover_part, whose steps these are for one bdev. */

	/* For kw_bdev_offered(). */
	json_t *(*offer)(const struct kw_bdev *bdev, struct kw_error *err);
	json_t *(*pack)(struct kw_bdev *bdev);
	/* Returns -1 if it cannot read `content`. */
	int (*unpack)(struct kw_bdev *bdev, json_t *content);
};

/* What the back end cannot take, the layer splits, bounces or emulates. 0 sets no limit. */
struct kw_bdev_limits {
	_Atomic uint32_t max_transfer_blocks; /* The atomic ones may be lowered under I/O. */
	uint32_t max_segments;
	uint32_t boundary_blocks;  /* No read or write crosses a multiple of this. */
	uint32_t buffer_alignment; /* Of segments' addresses and lengths. Must divide a block. */
	_Atomic uint32_t max_unmap_blocks;
	_Atomic uint32_t max_zeroes_blocks;
	/*
	 * If not 0, the back end has an atomic compare-and-write of up to this size, and the layer
	 * refuses larger ones. They arrive as submitted, FUA included, and need `equal_bytes` set.
	 */
	uint32_t native_compare_write_blocks;
	bool no_write_zeroes; /* The layer writes zeros instead. */
	bool no_fua;	      /* The layer follows the I/O with a flush instead. */
	bool no_flush;	      /* Nothing is stored, so the layer answers flushes itself. */
};

struct kw_bdev {
	/* The name is copied at registration. A UUID of zeros gets a random one. */
	struct kw_bdev_info info;
	struct kw_bdev_limits limits;
	const struct kw_bdev_ops *ops;
	const struct kw_bdev *base;  /* Of a stacked device. Its rate limits apply here. */
	struct kw_bdev_state *state; /* The layer's. */
	unsigned int depth;	     /* How many bdevs it is stacked on. */
};

/* Control code, with the control lock */

/*
 * Fails with -EEXIST if the name or the UUID is taken, or -EINVAL for a bad name or geometry; the
 * bdev is then still the caller's, and `destroy` is not called.
 */
int kw_bdev_register(struct kw_bdev *bdev, struct kw_error *err);
/* Registration's checks alone, for before a costly preparation. */
int kw_bdev_check(const struct kw_bdev *bdev, struct kw_error *err);
int kw_bdev_check_name(const char *name, struct kw_error *err);
bool kw_bdev_is_registered(const struct kw_bdev *bdev);
/* Frees the name, tells the users, and returns. `destroy` follows, perhaps from inside. */
void kw_bdev_unregister(struct kw_bdev *bdev);
/*
 * For RPC handlers: unregisters a list that ends with NULL, of which none is stacked on another.
 * Waits up to KW_DRAIN_TIMEOUT_MS for the users to let go, and then fences what is left.
 */
void kw_bdev_remove_all(struct kw_bdev **bdevs);
/* Tells the users. Fails with -EBUSY if that would shrink a bdev that is open. */
int kw_bdev_resize(struct kw_bdev *bdev, uint64_t block_count, struct kw_error *err);
/* By name or UUID. NULL, with -ENODEV, if there is none, or if `ops` is given and not its own. */
struct kw_bdev *kw_bdev_find(const char *name, const struct kw_bdev_ops *ops, struct kw_error *err);

/*
 * Any thread, in a successor that has yet to commit. Gives `info` the UUID and the geometry of the
 * predecessor's bdev of that name, and returns what its back end offered. NULL if there is none.
 */
json_t *kw_bdev_offered(const char *name, struct kw_bdev_info *info);

/* For a back end with state that outlives its bdevs. Each function is optional. */
struct kw_bdev_module {
	/* Fails if the name is free now, but kept for a bdev to come. */
	int (*check_name)(const char *name, struct kw_error *err);
	/* Called inside kw_bdev_register(), for any back end's bdev. Must not wait. */
	void (*bdev_added)(struct kw_bdev *bdev);
	/* Every bdev has been unregistered, though some may still drain. Must not wait. */
	void (*stop)(void);
	/* Asked as kw_control_wait() asks. */
	bool (*has_stopped)(void);
	uint32_t extra_stop_ms; /* What its devices may take beyond the usual bound. */
	struct kw_bdev_module *next;
};

/* From a constructor. */
void kw_bdev_module_register(struct kw_bdev_module *module);

/* For the handlers of a back end whose RPC makes one bdev */

/*
 * Registers the bdev and records `method` with `args`, its name and its UUID. Returns the name as
 * the handler's result, or NULL, having called `destroy`.
 */
json_t *kw_bdev_rpc_create(struct kw_bdev *bdev, const char *method, const struct kw_args *args,
			   struct kw_error *err);
/* Changes a parameter of the recorded call. Steals `value`. */
int kw_bdev_record_set(struct kw_bdev *bdev, const char *name, json_t *value, struct kw_error *err);
/* Unregisters the bdev that "name" names, and waits up to KW_DRAIN_TIMEOUT_MS for it to go. */
json_t *kw_bdev_rpc_delete(const struct kw_bdev_ops *ops, const struct kw_args *args,
			   struct kw_error *err);

/* For a setting: replaces `*record` with a call that names the bdev. Steals `params`. */
int kw_bdev_record_setting(struct kw_bdev *bdev, struct kw_record **record, const char *method,
			   json_t *params, struct kw_error *err);
void kw_bdev_forget_setting(struct kw_record **record);
/* The parameters of a method that takes only a bdev's name. */
extern const struct kw_rpc_param kw_bdev_name_params[];

/* As RPC parameters, metrics, the log and the hand-over spell them. */
extern const char *const kw_io_type_names[KW_IO_COPY + 1];

/* KW_BUFFER_MAX bytes of zeros, page-aligned. */
void *kw_bdev_zeros(void);

/* Any thread. True once a removal has stopped waiting: start nothing more on the storage. */
bool kw_bdev_is_fenced(const struct kw_bdev *bdev);

/* On the channel's reactor */

/* Runs the caller's `done`, which may submit more. Never call it from inside `submit`. */
void kw_bdev_complete(struct kw_io *io, kw_status status);

static inline uint64_t kw_io_offset_bytes(const struct kw_io *io)
{
	return io->offset_blocks * io->channel->bdev->info.block_size;
}

static inline uint64_t kw_io_bytes(const struct kw_io *io)
{
	return io->block_count * io->channel->bdev->info.block_size;
}
