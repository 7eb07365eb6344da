/* What the files of the block layer's core share. */
#pragma once

#include "bdev/backend.h"
#include "bdev/histogram.h"
#include "bdev/rate.h"
#include "handover/handover.h"

#include <uuid/uuid.h>

/* Statistics */

enum kw_stat_kind {
	KW_STAT_READ,
	KW_STAT_WRITE,
	KW_STAT_UNMAP,
	KW_STAT_COPY,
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

/* Rate limits */

enum kw_limit_kind {
	KW_LIMIT_IOS,
	KW_LIMIT_BYTES,
	KW_LIMIT_READ_BYTES,
	KW_LIMIT_WRITE_BYTES,
	KW_LIMIT_KINDS,
};

struct kw_qos {
	struct kw_rate rates[KW_LIMIT_KINDS];

	/* Under the control lock. */
	uint64_t limits[KW_LIMIT_KINDS]; /* In the units of bdev_set_qos_limit. */
	struct kw_record *record;
};

/* A channel's I/O that waits for a limit. See throttle.c. */
struct kw_throttle {
	RB_HEAD(kw_lanes, kw_parked) lanes;
	TAILQ_HEAD(kw_schedule, kw_parked) schedule;
	struct kw_timer timer;
	uint64_t last_serial;
	uint32_t dither;
};

/* Bdevs, handles and channels */

struct kw_bdev_handle {
	struct kw_bdev *bdev;
	struct kw_bdev_user user;
	bool disowned;
	bool to_notify;
	TAILQ_ENTRY(kw_bdev_handle) link;
};

TAILQ_HEAD(kw_io_list, kw_io);

/* A channel's I/O that changes blocks. See hold.c. */
struct kw_changes {
	const _Atomic uint64_t *held_regions; /* The bdev's. */
	atomic_uint under_way; /* Those that are running or being submitted. Others only read it. */
	struct kw_io_list running;
	struct kw_io_list waiting;
	struct kw_io_list ended; /* But still in the line. */
	struct kw_task review;
	struct kw_timer timer;
	bool is_detached;

	/* For other reactors, under the bdev's `channels_lock`. */
	struct kw_reactor *reactor;
	bool is_embedded;
	bool has_waiters;
	uint64_t seen_ticket;
	atomic_bool is_nudged; /* `nudge` is in the mailbox. */
	struct kw_task nudge;
};

/* Reasons for I/O to leave the short path, gathered so that it tests only one byte. */
enum kw_alert {
	KW_ALERT_REFUSING = 0x1, /* The channel is closing or the bdev is fenced. Never cleared. */
	KW_ALERT_LIMITED = 0x2,
	KW_ALERT_TIMED = 0x4,
};

struct kw_channel {
	struct kw_bdev_channel public;
	struct kw_cutter *cutter; /* NULL for a back end without limits. */
	_Atomic uint8_t alerts;
	struct kw_gate gate;
	struct kw_io_stats stats;
	struct kw_changes changes;
	struct kw_emulator *emulator;
	struct kw_throttle throttle;
	struct kw_tally *_Atomic tally;
	struct kw_meter *meter; /* NULL without --metrics. */
	bool is_stacked;	/* Its I/O has waited for our limits at the top of the stack. */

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
	/* The kw_io_regions() of every hold in the line. */
	_Atomic uint64_t held_regions;
	_Atomic struct kw_histogram_shape histogram_shape;

	/* Under the control lock. */
	TAILQ_ENTRY(kw_bdev_state) link;
	TAILQ_HEAD(, kw_bdev_handle) handles; /* Without the disowned ones. */
	unsigned int references;	      /* One while registered, and one for each handle. */
	struct kw_record *record;
	struct kw_record *histogram_record;

	/* Held briefly, to open or close a channel and to read statistics. I/O only tries it. */
	pthread_mutex_t channels_lock;
	TAILQ_HEAD(, kw_channel) channels;
	struct kw_io_stats closed_stats;
	struct kw_tally *closed_tally;
	struct kw_meter *closed_meter;
	struct kw_io_list line;
	uint64_t last_ticket;	 /* Each hold takes the next. */
	uint64_t barrier_ticket; /* The last that a memory barrier has followed. */

	struct kw_qos qos; /* Far from the first fields, because every reactor writes it. */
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

static inline uint8_t kw_channel_alerts(const struct kw_channel *channel)
{
	return atomic_load_explicit(&channel->alerts, memory_order_relaxed);
}

static inline bool kw_channel_takes_io(const struct kw_channel *channel)
{
	return !(kw_channel_alerts(channel) & KW_ALERT_REFUSING);
}

/* For I/O that has waited inside the layer. */
static inline bool kw_io_may_go_on(const struct kw_io *io)
{
	return kw_channel_takes_io(kw_channel_of(io->channel)) &&
	       kw_ticks() < kw_lease_end(io->lease);
}

static inline bool kw_io_is_emulated(const struct kw_io *io)
{
	const struct kw_bdev *bdev = io->channel->bdev;

	if (io->type == KW_IO_COMPARE)
		return !bdev->info.can_compare || io->flags & KW_IO_LOCATE;
	if (io->type == KW_IO_COMPARE_AND_WRITE)
		return bdev->limits.native_compare_write_blocks == 0;
	return io->type == KW_IO_COPY;
}

/* registry.c */

/* Drops a reference. The last one destroys the bdev. */
void kw_state_release(struct kw_bdev_state *state);

/* handle.c */

void kw_handles_notify(struct kw_bdev_state *state, enum kw_bdev_event event);

/* qos_rpc.c */

json_t *kw_qos_describe(const uint64_t limits[KW_LIMIT_KINDS]);
/* Brings `info.is_limited` and the channels up to date. */
void kw_qos_review(struct kw_bdev *bdev);

/* throttle.c */

void kw_throttle_prepare(struct kw_throttle *throttle);
/* False if the I/O may go on at once. Otherwise the caller enters the channel's gate for it. */
bool kw_throttle_parks(struct kw_channel *channel, struct kw_io *io, bool wants_turn_only);
void kw_throttle_cancel(struct kw_channel *channel);

/* histogram.c */

void kw_histogram_add(struct kw_channel *channel, enum kw_io_type type, uint64_t ticks);
/* With `channels_lock`: the bdev keeps what a closing channel counted. */
void kw_histogram_keep(struct kw_channel *channel);
/* Takes NULL too. */
void kw_tally_free(struct kw_tally *tally);
/* For a live upgrade. `null` if it is off. */
json_t *kw_histogram_pack(struct kw_bdev *bdev, struct kw_parcel *parcel, struct kw_error *err);
int kw_histogram_unpack(struct kw_bdev *bdev, json_t *packed, const struct kw_parcel *parcel);

/* stats.c */

/* With `channels_lock`: the bdev keeps what a closing channel counted. */
void kw_stats_keep(struct kw_channel *channel);
/* These add their figures to a JSON object or array, and then reset some: see kw_stat_reset. */
void kw_stats_report_total(struct kw_bdev *bdev, json_t *object, unsigned int reset);
void kw_stats_report_channels(struct kw_bdev *bdev, json_t *array, unsigned int reset);
void kw_stats_reset(struct kw_bdev *bdev, unsigned int reset);
/* For a live upgrade. `null` if nothing has been counted. */
json_t *kw_stats_pack(struct kw_bdev *bdev, struct kw_parcel *parcel);
int kw_stats_unpack(struct kw_bdev *bdev, json_t *packed, const struct kw_parcel *parcel);

/* channel.c */

/* Control code: tells the channels of a change to `fenced`, the limits or the histogram. */
void kw_channels_alert(struct kw_bdev_state *state);
/* Like a back end's `submit`, for a caller's I/O that has been checked and has had its turn. */
kw_status kw_channel_start(struct kw_channel *channel, struct kw_io *io);
/* Ends an I/O that was left pending. */
void kw_channel_finish(struct kw_io *io, kw_status status);
/* The last part of that: counts it, and hands it back to the caller. */
void kw_channel_deliver(struct kw_io *io, kw_status status);
/* The last part of closing. */
void kw_channel_free(struct kw_channel *channel);

/* emulate.c */

struct kw_emulator *kw_emulator_create(const struct kw_bdev *bdev);
void kw_emulator_destroy(struct kw_emulator *emulator);
/* The I/O is then pending. */
void kw_emulation_submit(struct kw_io *io);
/* A compare-and-write has got its hold, or never will. */
void kw_emulation_has_hold(struct kw_io *io);
void kw_emulation_give_up(struct kw_io *io);
/* The `done` of its reads and writes, which are not counted. */
void kw_emulation_step_done(struct kw_io *io, kw_status status);

/* pieces.c */

bool kw_cutter_is_needed(const struct kw_bdev_limits *limits);
struct kw_cutter *kw_cutter_create(const struct kw_bdev *bdev);
void kw_cutter_destroy(struct kw_cutter *cutter);
/* Like a back end's `submit`, for I/O that need not be within the limits. */
kw_status kw_cutter_submit(struct kw_cutter *cutter, struct kw_io *io);
void kw_cutter_cancel(struct kw_cutter *cutter);
/* The `done` of every piece, by which a completion tells pieces from callers' I/O. */
void kw_cutter_piece_done(struct kw_io *io, kw_status status);

/* Sends I/O that is not emulated towards the back end. */
static inline kw_status kw_channel_dispatch(struct kw_channel *channel, struct kw_io *io)
{
	if (channel->cutter)
		return kw_cutter_submit(channel->cutter, io);
	return channel->public.bdev->ops->submit(&channel->public, io);
}
