/*
 * What the aio and uring back ends share. They differ only in the kernel ring that carries reads,
 * writes and flushes; whatever might block goes to the workers.
 */
#pragma once

#include "bdev/backend.h"

struct kw_file {
	struct kw_bdev bdev;
	const struct kw_file_engine *engine;
	int fd;
	char *filename; /* As the user gave it. */
	bool is_device;
	bool direct;
	bool block_size_given;
	bool may_fallocate;
	uint32_t sector_size; /* Of a block device. */

	/* Reactors share these. */
	atomic_bool needs_workers; /* The ring cannot serve this file without blocking. */
	_Atomic uint64_t next_log_ticks;

	/* The workers share these. No reactor takes the locks. */
	pthread_mutex_t sync_lock;
	_Atomic uint64_t syncs_begun;
	atomic_bool lost_writes;
	pthread_mutex_t turn_lock;
	unsigned int busy_workers;
	TAILQ_HEAD(, kw_task) awaiting_turn;
};

static inline struct kw_file *kw_file_of(const struct kw_bdev *bdev)
{
	return KW_CONTAINER_OF(bdev, struct kw_file, bdev);
}

/*
 * Whether Linux keeps nothing between us and the drive. A file system does even under O_DIRECT:
 * where the blocks are, and any write that it chose to cache after all.
 */
static inline bool kw_file_is_bare_drive(const struct kw_file *file)
{
	return file->is_device && file->direct;
}

static inline bool kw_file_must_sync(const struct kw_io *io)
{
	return io->type == KW_IO_FLUSH || (io->flags & KW_IO_FUA);
}

/*
 * Whether the lease of any of them has ended. The process may be stopped at any instruction, so
 * ask just before the system call.
 */
static inline bool kw_file_has_stale_io(const struct kw_io *const *ios, unsigned int count)
{
	uint64_t end = KW_LEASE_ENDLESS;

	for (unsigned int i = 0; i < count; i++) {
		uint64_t own_end = kw_lease_end(ios[i]->lease);

		end = KW_MIN(end, own_end);
	}
	return end != KW_LEASE_ENDLESS && kw_ticks() >= end;
}

/* Engines: aio.c and uring.c */

#define KW_FILE_BATCH 64

struct kw_file_result {
	struct kw_io *io;
	int64_t value; /* Bytes, or -errno. */
};

struct kw_file_engine {
	struct kw_bdev_ops ops;
	const char *name;
	const char *create_method;
	const char *remedy; /* For when there is no ring to be had. */
	bool blocks_if_buffered;
	/* What makes the ring's descriptor ready, as for kw_watch_start(). */
	uint32_t wake_events;

	/* Returns the descriptor to sleep on, or -errno. */
	int (*open)(void **ring, unsigned int depth);
	/* May block, and may run on any thread. */
	void (*close)(void *ring);
	/*
	 * Starts at most KW_FILE_BATCH reads, writes and flushes. Returns how many it took, or the
	 * -errno of the first. If one is stale, it may turn any of them down: workers then decide.
	 */
	int (*start)(void *ring, struct kw_io *const *ios, unsigned int count);
	/* Makes no system call. Returns how many results, up to KW_FILE_BATCH, it has written. */
	unsigned int (*reap)(void *ring, struct kw_file_result *results);
	/* Optional: offers again what the kernel did not take. True if there was any. */
	bool (*catch_up)(void *ring);
};

/* file.c: the RPC handlers, and operations */

json_t *kw_file_create(const struct kw_file_engine *engine, const struct kw_args *args,
		       struct kw_error *err);
json_t *kw_file_rescan(const struct kw_file_engine *engine, const struct kw_args *args,
		       struct kw_error *err);
void kw_file_destroy(struct kw_bdev *bdev);
json_t *kw_file_offer(const struct kw_bdev *bdev, struct kw_error *err);
json_t *kw_file_pack(struct kw_bdev *bdev);
int kw_file_unpack(struct kw_bdev *bdev, json_t *content);

/* clang-format off */
#define KW_FILE_PARAMS \
	{"filename", KW_PARAM_STRING, "#1", "Path of a regular file or a block device", \
	 .required = true}, \
	{"name", KW_PARAM_STRING, "#2", "Name of the new bdev", .required = true}, \
	{"block_size", KW_PARAM_UINT, "#3", \
	 "Bytes in a block: a multiple of 512. Only a block device has a default", \
	 .max = UINT32_MAX}, \
	{"uuid", KW_PARAM_UUID, "-u", \
	 .help = "UUID of the bdev; derived from the machine ID and the path if not given"}, \
	{"readonly", KW_PARAM_BOOL, "-r", .help = "Refuse writes"}, \
	{"fallocate", KW_PARAM_BOOL, "--fallocate !--no-fallocate", \
	 "Let unmap and write zeroes free space, where the file or device can", .fallback = "true"}

#define KW_FILE_OPS \
	.open_channel = kw_file_open_channel, \
	.submit = kw_file_submit, \
	.cancel = kw_file_cancel, \
	.close_channel = kw_file_close_channel, \
	.destroy = kw_file_destroy, \
	.offer = kw_file_offer, \
	.pack = kw_file_pack, \
	.unpack = kw_file_unpack
/* clang-format on */

/* queue.c */

/* Fails if the engine cannot work here. May block. */
int kw_file_probe(const struct kw_file_engine *engine, struct kw_error *err);
int kw_file_open_channel(struct kw_bdev_channel *public, struct kw_error *err);
kw_status kw_file_submit(struct kw_bdev_channel *public, struct kw_io *io);
void kw_file_cancel(struct kw_bdev_channel *public);
void kw_file_close_channel(struct kw_bdev_channel *public, struct kw_task *closed);

/* blocking.c */

/* Carries out any I/O with calls that block. Returns 0 or -errno. */
int kw_file_execute(const struct kw_io *io);
