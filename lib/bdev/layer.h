/* What the files of the block layer's core share. */
#pragma once

#include "bdev/backend.h"

#include <uuid/uuid.h>

/* Statistics */

enum kw_stat_kind {
	KW_STAT_READ,
	KW_STAT_WRITE,
	KW_STAT_UNMAP,
	KW_STAT_KINDS,
};

struct kw_io_stats {
	struct kw_kind_stats {
		kw_counter ops;
		kw_counter blocks;
		kw_counter ticks;
		kw_counter max_ticks;
		kw_counter min_ticks; /* 0 until an I/O has been timed. */
	} kinds[KW_STAT_KINDS];
	kw_counter errors;
};

enum kw_stat_reset {
	KW_RESET_SUMS = 0x1,
	KW_RESET_EXTREMES = 0x2,
	KW_RESET_ERRORS = 0x4,
};

/* Bdevs, handles and channels */

struct kw_bdev_handle {
	struct kw_bdev *bdev;
	struct kw_bdev_user user;
	bool disowned;
	bool to_notify;
	TAILQ_ENTRY(kw_bdev_handle) link;
};

struct kw_channel {
	struct kw_bdev_channel public;
	struct kw_splitter *splitter; /* NULL for a back end without limits. */
	bool closing;
	struct kw_gate gate;
	struct kw_io_stats stats;

	struct kw_task close_step;
	struct kw_task *closed;
	unsigned int reactor_id;

	/* Under the bdev's `channels_lock`. */
	struct kw_io_stats stats_at_reset; /* Only the reactor may write a sum, so a reset can't. */
	TAILQ_ENTRY(kw_channel) link;
};

struct kw_bdev_state {
	struct kw_bdev *bdev;
	/* Its removal has stopped waiting, and the storage may have a new user. */
	atomic_bool fenced;

	/* Under the control lock. */
	TAILQ_ENTRY(kw_bdev_state) link;
	TAILQ_HEAD(, kw_bdev_handle) handles; /* Without the disowned ones. */
	unsigned int references;	      /* One while registered, and one for each handle. */
	struct kw_record *record;

	/* Held briefly, to open or close a channel and to read statistics; never for I/O. */
	pthread_mutex_t channels_lock;
	TAILQ_HEAD(, kw_channel) channels;
	struct kw_io_stats closed_stats;

	char name[];
};

static inline struct kw_channel *kw_channel_of(struct kw_bdev_channel *channel)
{
	return KW_CONTAINER_OF(channel, struct kw_channel, public);
}

static inline bool kw_state_is_fenced(const struct kw_bdev_state *state)
{
	return atomic_load_explicit(&state->fenced, memory_order_relaxed);
}

static inline bool kw_channel_takes_io(const struct kw_channel *channel)
{
	return !channel->closing && !kw_state_is_fenced(channel->public.bdev->state);
}

/* registry.c */

/* For RPC handlers: unregisters, and waits a bounded time for the users to let go. */
void kw_bdev_remove(struct kw_bdev *bdev);

/* stats.c */

void kw_stats_attach(struct kw_channel *channel);
/* The bdev keeps what the channel counted. */
void kw_stats_detach(struct kw_channel *channel);
/* These add their figures to a JSON object or array, and then reset some: see kw_stat_reset. */
void kw_stats_report_total(struct kw_bdev *bdev, json_t *object, unsigned int reset);
void kw_stats_report_channels(struct kw_bdev *bdev, json_t *array, unsigned int reset);
void kw_stats_reset(struct kw_bdev *bdev, unsigned int reset);

/* channel.c */

/* Counts an I/O that kw_bdev_submit() left pending, and hands it back to the caller. */
void kw_channel_finish(struct kw_io *io, kw_status status);

/* split.c */

bool kw_split_is_needed(const struct kw_bdev_limits *limits);
struct kw_splitter *kw_splitter_create(const struct kw_bdev *bdev, struct kw_error *err);
void kw_splitter_destroy(struct kw_splitter *splitter);
/* Like a back end's `submit`, for I/O that need not be within the limits. */
kw_status kw_split_submit(struct kw_splitter *splitter, struct kw_io *io);
void kw_split_cancel(struct kw_splitter *splitter);
/* The `done` of every piece, by which a completion tells pieces from callers' I/O. */
void kw_split_piece_done(struct kw_io *io, kw_status status);
