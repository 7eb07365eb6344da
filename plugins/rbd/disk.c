/* An image's life as a bdev: opening it, following its size, and closing it. */
#include "rbd.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MIB (UINT64_C(1) << 20)
#define CLOSE_TIMEOUT_MS 2000
/* librbd's default. It ignores what is left of a discard after rounding to this. */
#define DISCARD_GRANULARITY_BYTES (64 * 1024)
/* librbd makes a request for each object at once, and reports lengths in an int. */
#define MAX_RANGE_BYTES (256 * MIB)

static void advance(struct disk *disk);

static struct disk *disk_of(struct job *job)
{
	return CONTAINER_OF(job, struct disk, job);
}

static int fail(const struct disk *disk, const char *action, int result, struct keelway_error *err)
{
	return keelway_fail(err, result, "cannot %s image '%.200s/%.200s': %s", action,
			    disk->pool_name, disk->image_name, strerror(-result));
}

/* Size */

static int measure(struct job *job, struct keelway_error *err)
{
	struct disk *disk = disk_of(job);
	uint64_t size;
	int result = rbd_get_size(disk->image, &size);

	if (result < 0)
		return fail(disk, "get the size of", result, err);
	disk->size_bytes = size;
	return 0;
}

static int ignore_progress(uint64_t done, uint64_t total, void *unused)
{
	return 0;
}

static int grow(struct job *job, struct keelway_error *err)
{
	struct disk *disk = disk_of(job);

	/* Another client may have made it larger than we know. */
	if (measure(job, err) < 0)
		return -1;
	if (disk->wanted_bytes < disk->size_bytes)
		return keelway_fail(err, -EINVAL,
				    "new_size is less than the image's %" PRIu64
				    " bytes, and shrinking would lose data",
				    (uint64_t)disk->size_bytes);

	int result = rbd_resize2(disk->image, disk->wanted_bytes, false, ignore_progress, NULL);

	return result < 0 ? fail(disk, "resize", result, err) : measure(job, err);
}

static void publish_size(struct disk *disk)
{
	uint64_t blocks = disk->size_bytes / keelway_bdev_block_size(disk->bdev);
	struct keelway_error err;

	if (blocks != keelway_bdev_block_count(disk->bdev) &&
	    keelway_bdev_resize(disk->bdev, blocks, &err) < 0)
		keelway_log(KEELWAY_LOG_ERROR,
			    "Image %s/%s now has %" PRIu64 " bytes, and I/O past them fails: %s",
			    disk->pool_name, disk->image_name, (uint64_t)disk->size_bytes,
			    err.message);
}

static void after_measuring(struct job *job)
{
	struct disk *disk = disk_of(job);

	if (job->status != 0 && job->error.code == -ETIMEDOUT)
		disk->may_have_changed = true;
	if (disk->bdev && !disk->is_deleted && !disk->is_handed_over)
		publish_size(disk);
	advance(disk);
}

static void take_notice(struct keelway_task *task)
{
	struct disk *disk = CONTAINER_OF(task, struct disk, notice);

	disk->is_notice_posted = false;
	disk->may_have_changed = true;
	if (disk->bdev)
		advance(disk);
}

/* On a thread of Ceph's. rbd_update_unwatch() waits for it, so no notice follows the closing. */
static void on_image_changed(void *context)
{
	struct disk *disk = context;

	if (!atomic_exchange(&disk->is_notice_posted, true))
		keelway_post_control(&disk->notice);
}

/* Closing */

static int close_image(struct job *job, struct keelway_error *err)
{
	struct disk *disk = disk_of(job);

	if (disk->is_watched)
		rbd_update_unwatch(disk->image, disk->watch);
	if (disk->image)
		rbd_close(disk->image);
	if (disk->pool)
		rados_ioctx_destroy(disk->pool);
	return 0;
}

static void free_disk(struct job *job)
{
	struct disk *disk = disk_of(job);

	if (disk->has_closed)
		*disk->has_closed = true;
	cluster_release(disk->cluster);
	free(disk->pool_name);
	free(disk->image_name);
	free(disk);
}

static void mark_deleted(struct disk *disk)
{
	if (!disk->is_deleted)
		disk->cluster->bdev_count--;
	disk->is_deleted = true;
}

static void after_letting_go(struct job *job)
{
	disk_of(job)->has_let_go = true;
}

/* Starts the next job, if there is one to do. */
static void advance(struct disk *disk)
{
	if (disk->job.is_running || disk->has_let_go)
		return;
	if (disk->is_handed_over) {
		job_start(&disk->job, close_image, after_letting_go);
	} else if (!disk->bdev) {
		job_start(&disk->job, close_image, free_disk);
	} else if (disk->may_have_changed) {
		disk->may_have_changed = false;
		job_start(&disk->job, measure, after_measuring);
	}
}

static void destroy(void *context)
{
	struct disk *disk = context;

	mark_deleted(disk);
	disk->bdev = NULL;
	advance(disk);
}

/* Ceph would keep a dead client's exclusive lock for about 30 seconds. */
static bool let_go(void *context)
{
	struct disk *disk = context;

	disk->is_handed_over = true;
	advance(disk);
	return disk->has_let_go;
}

/* Opening */

/* Unlike its name, the prefix of an image's objects survives a renaming and is never reused. */
static int identify(struct disk *disk)
{
	char cluster_id[40];
	char prefix[64];
	int result = rados_cluster_fsid(disk->cluster->rados, cluster_id, sizeof(cluster_id));

	if (result >= 0)
		result = rbd_get_block_name_prefix(disk->image, prefix, sizeof(prefix));
	if (result >= 0)
		snprintf(disk->identity, sizeof(disk->identity), "%s/%" PRId64 "/%s", cluster_id,
			 rados_ioctx_get_id(disk->pool), prefix);
	return result;
}

/*
 * rbd_open_read_only() sets no watch, so it misses a resize, and reads zeros once the image has
 * been removed. It is left for a user who may not write, and for an image whose reads need its
 * lock.
 */
static int open_for_reading(struct disk *disk, rbd_image_t *image)
{
	uint64_t features;
	int result = rbd_open(disk->pool, disk->image_name, image, NULL);

	if (result < 0 && result != -EPERM && result != -EACCES)
		return result;
	if (result == 0) {
		if (rbd_get_features(*image, &features) == 0 &&
		    !(features & RBD_FEATURE_JOURNALING))
			return 0;
		rbd_close(*image);
	}
	result = rbd_open_read_only(disk->pool, disk->image_name, image, NULL);
	if (result == 0)
		keelway_log(KEELWAY_LOG_WARNING,
			    "Image %s/%s cannot be watched; delete its bdev before you resize or "
			    "remove it",
			    disk->pool_name, disk->image_name);
	return result;
}

static int open_image(struct job *job, struct keelway_error *err)
{
	struct disk *disk = disk_of(job);
	rbd_image_t image;
	int result = rados_ioctx_create(disk->cluster->rados, disk->pool_name, &disk->pool);

	if (result < 0)
		return fail(disk, "open the pool of", result, err);
	/* Otherwise a change waits for room until it times out, even one that would free some. */
	if (!settings_wait_for_ever(disk->cluster->rados))
		rados_set_pool_full_try(disk->pool);
	result = disk->read_only ? open_for_reading(disk, &image)
				 : rbd_open(disk->pool, disk->image_name, &image, NULL);
	if (result < 0)
		return fail(disk, "open", result, err);
	disk->image = image;
	result = identify(disk);
	if (result >= 0)
		result = rbd_get_stripe_unit(image, &disk->stripe_bytes);
	if (result < 0)
		return fail(disk, "identify", result, err);
	result = rbd_update_watch(image, &disk->watch, on_image_changed, disk);
	if (result < 0)
		return fail(disk, "watch", result, err);
	disk->is_watched = true;
	return settings_check_image(image, err) < 0 ? -1 : measure(job, err);
}

static void after_opening(struct job *job)
{
	if (!job_has_served_caller(job))
		destroy(disk_of(job));
}

static struct disk *open_disk(const struct keelway_call *call, struct keelway_error *err)
{
	struct cluster *cluster = cluster_for_bdev(call, err);

	if (!cluster)
		return NULL;

	struct disk *disk = calloc(1, sizeof(*disk));

	if (!disk) {
		cluster_release(cluster);
		return FAIL_NULL(err, -ENOMEM, "no memory for a bdev");
	}
	cluster->bdev_count++;
	disk->cluster = cluster;
	disk->job.core_mask = cluster->job.core_mask;
	disk->notice.run = take_notice;
	disk->read_only = keelway_arg_bool(call, "read_only");
	disk->pool_name = strdup(keelway_arg_string(call, "pool_name"));
	disk->image_name = strdup(keelway_arg_string(call, "rbd_name"));
	if (!disk->pool_name || !disk->image_name) {
		destroy(disk);
		return FAIL_NULL(err, -ENOMEM, "no memory for a bdev");
	}
	job_start(&disk->job, open_image, after_opening);
	return job_wait(&disk->job, err) == 0 ? disk : NULL;
}

/* Methods */

static json_t *describe(void *context)
{
	const struct disk *disk = context;
	json_t *rbd =
		json_pack("{ss ss}", "pool_name", disk->pool_name, "rbd_name", disk->image_name);

	cluster_describe(disk->cluster, rbd);
	return json_pack("{so}", "rbd", rbd);
}

static const struct keelway_bdev_ops ops = {
	.product_name = "Ceph Rbd Disk",
	.submit = io_submit,
	.describe = describe,
	.destroy = destroy,
	.let_go = let_go,
};

static struct disk *find(const char *name, struct keelway_error *err)
{
	struct keelway_bdev *bdev = keelway_bdev_find(name, &ops, err);

	return bdev ? keelway_bdev_context(bdev) : NULL;
}

json_t *disk_create(const struct keelway_call *call, struct keelway_error *err)
{
	static unsigned int created_count;
	uint32_t block_size = keelway_arg_uint(call, "block_size");
	struct disk *disk = open_disk(call, err);
	unsigned int number = created_count;
	char default_name[32];

	if (!disk)
		return NULL;
	do
		snprintf(default_name, sizeof(default_name), "Ceph%u", number++);
	while (find(default_name, err));

	/* After a miscompare, librbd aborts unless a block from the difference on fits a stripe. */
	bool can_compare = disk->stripe_bytes >= UINT64_C(2) * COMPARE_AND_WRITE_BYTES;
	const char *name = keelway_arg_string(call, "name");
	struct keelway_bdev_spec spec = {
		.ops = &ops,
		.context = disk,
		.name = name ? name : default_name,
		.block_size = block_size,
		.block_count = disk->size_bytes / block_size,
		.unmap_granularity_blocks = DISCARD_GRANULARITY_BYTES / block_size,
		.max_unmap_blocks = MAX_RANGE_BYTES / block_size,
		.max_zeroes_blocks = MAX_RANGE_BYTES / block_size,
		.compare_and_write_blocks = can_compare ? COMPARE_AND_WRITE_BYTES / block_size : 0,
		.read_only = disk->read_only,
		.can_fua = true, /* Without a cache, Ceph answers once a change is on its media. */
		.can_unmap = true,
		.can_write_zeroes = true,
		.is_shared = true,
		.storage_id = disk->identity,
	};

	if (!keelway_arg_uuid(call, "uuid", spec.uuid))
		keelway_derive_uuid(spec.uuid, "rbd", disk->identity, strlen(disk->identity));
	disk->bdev = keelway_bdev_create(call, &spec, err);
	if (!disk->bdev) {
		destroy(disk);
		return NULL;
	}
	created_count++;
	advance(disk);
	return json_string(spec.name);
}

static bool is_true(void *flag)
{
	return *(bool *)flag;
}

json_t *disk_delete(const struct keelway_call *call, struct keelway_error *err)
{
	struct disk *disk = find(keelway_arg_string(call, "name"), err);
	bool has_closed = false;

	if (!disk)
		return NULL;
	mark_deleted(disk);
	disk->has_closed = &has_closed;
	keelway_bdev_delete(disk->bdev);
	/* Ceph refuses to remove an image that is still open, which may be the user's next step. */
	if (!has_closed && !disk->bdev)
		keelway_wait(is_true, &has_closed, CLOSE_TIMEOUT_MS);
	if (!has_closed)
		disk->has_closed = NULL;
	return json_true(); // NOLINT(clang-analyzer-core.StackAddressEscape)
}

static bool is_idle_or_gone(void *name)
{
	struct keelway_error ignored;
	const struct disk *disk = find(name, &ignored);

	return !disk || !disk->job.is_running;
}

json_t *disk_resize(const struct keelway_call *call, struct keelway_error *err)
{
	const char *name = keelway_arg_string(call, "name");

	keelway_wait(is_idle_or_gone, (void *)name, CALL_TIMEOUT_MS);

	struct disk *disk = find(name, err);

	if (!disk)
		return NULL;
	if (disk->read_only)
		return FAIL_NULL(err, -EROFS, "bdev '%s' is read-only", name);
	if (disk->job.is_running)
		return FAIL_NULL(err, -ETIMEDOUT, "bdev '%s' is still waiting for Ceph", name);
	disk->wanted_bytes = keelway_arg_uint(call, "new_size") * MIB;
	job_start(&disk->job, grow, after_measuring);
	return job_wait(&disk->job, err) == 0 ? json_true() : NULL;
}
