/* A stacked bdev's claim on its base, and what it inherits from it. */
#include "bdev/stack/stack.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <uuid/uuid.h>

static void on_base_event(void *context, enum kw_bdev_event event)
{
	struct kw_stacked *device = context;
	struct kw_error err;

	if (!kw_bdev_is_registered(&device->bdev))
		return;
	if (event == KW_BDEV_REMOVED && device->lost_base)
		device->lost_base(device);
	if (event == KW_BDEV_REMOVED)
		kw_bdev_unregister(&device->bdev);
	else if (device->block_count == 0 &&
		 kw_bdev_resize(&device->bdev,
				device->base->info.block_count - device->offset_blocks, &err) < 0)
		kw_log(KW_LOG_ERROR, "%s", err.message);
}

/* A unit of the base's is none of ours unless we begin at a multiple of it. */
static uint32_t if_aligned(const struct kw_stacked *device, uint32_t blocks)
{
	return blocks != 0 && device->offset_blocks % blocks == 0 ? blocks : 0;
}

static void inherit_geometry(struct kw_stacked *device)
{
	const struct kw_bdev_info *base = &device->base->info;
	struct kw_bdev_info *info = &device->bdev.info;

	info->block_size = base->block_size;
	info->block_count = device->block_count;
	if (device->block_count == 0)
		info->block_count = base->block_count - device->offset_blocks;
	if (if_aligned(device, base->physical_block_size / base->block_size))
		info->physical_block_size = base->physical_block_size;
	info->optimal_boundary = if_aligned(device, base->optimal_boundary);
	info->optimal_write_size = base->optimal_write_size;
	info->write_granularity = base->write_granularity;
	info->write_alignment = if_aligned(device, base->write_alignment);
	info->unmap_granularity = base->unmap_granularity;
	info->unmap_alignment = if_aligned(device, base->unmap_alignment);
}

/*
 * An emulated compare-and-write is made at the top of the stack. The claims leave no other way to
 * the blocks, so it is atomic there, and its hold does not disturb a neighbouring partition.
 */
static void inherit_abilities(struct kw_stacked *device)
{
	const struct kw_bdev *base = device->base;
	struct kw_bdev *bdev = &device->bdev;

	bdev->info.read_only = base->info.read_only;
	bdev->info.can_unmap = base->info.can_unmap;
	bdev->info.unmap_zeroes = base->info.unmap_zeroes;
	bdev->info.has_write_cache = base->info.has_write_cache;
	bdev->info.is_shared = base->info.is_shared;
	bdev->info.can_compare = device->keeps_data && base->info.can_compare;
	bdev->info.completes_inline = device->is_transparent && base->info.completes_inline;
	bdev->info.can_lend = device->is_transparent && base->info.can_lend;
	bdev->limits.no_flush = base->limits.no_flush;
	if (device->keeps_data)
		bdev->limits.native_compare_write_blocks = base->limits.native_compare_write_blocks;
}

static int check_base(const struct kw_stacked *device, const struct kw_bdev *base,
		      struct kw_error *err)
{
	uint64_t size = base->info.block_count;

	if (base->depth >= KW_STACK_DEPTH_MAX)
		return kw_fail(
			err, -EINVAL,
			"bdev '%s' is on top of %u others, which is the most; use a lower one",
			base->info.name, base->depth);
	if (device->offset_blocks >= size || device->block_count > size - device->offset_blocks)
		return kw_fail(err, -EINVAL,
			       "%" PRIu64 " blocks from block %" PRIu64
			       " do not fit in the %" PRIu64 " of bdev '%s'",
			       device->block_count, device->offset_blocks, size, base->info.name);
	return 0;
}

int kw_stack_open(struct kw_stacked *device, const char *base_name, struct kw_error *err)
{
	struct kw_bdev *bdev = &device->bdev;
	const struct kw_bdev *base = kw_bdev_find(base_name, NULL, err);
	const struct kw_bdev_user user = {
		.claimed_by = bdev->ops->product_name,
		.claim_group = device->claim_group,
		.stacked = bdev,
		.notify = on_base_event,
		.context = device,
	};

	if (!base || check_base(device, base, err) < 0)
		return -1;
	device->handle = kw_bdev_open(base_name, &user, err);
	if (!device->handle)
		return -1;
	device->base = base;
	bdev->base = base;
	bdev->depth = base->depth + 1;
	inherit_geometry(device);
	inherit_abilities(device);
	if (uuid_is_null(bdev->info.uuid))
		kw_bdev_derive_uuid(bdev->info.uuid, bdev->ops->product_name, base->info.uuid,
				    sizeof(uuid_t));
	return 0;
}

void kw_stack_close(struct kw_stacked *device)
{
	if (device->handle)
		kw_bdev_close(device->handle);
	device->handle = NULL;
}

bool kw_stack_prepare_reference(const struct kw_bdev *bdev)
{
	const struct kw_bdev *base = kw_stacked_of(bdev)->base;

	return !base->ops->prepare_reference || base->ops->prepare_reference(base);
}
