/* Creating, changing and deleting a plugin's bdevs. */
#include "plugin/internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <uuid/uuid.h>

static json_t *describe(const struct kw_bdev *own)
{
	const struct keelway_bdev *bdev = kw_public_bdev(own);
	json_t *specific = bdev->ops->describe ? bdev->ops->describe(bdev->context) : NULL;

	return specific ? specific : json_object();
}

static void drop_record(struct keelway_bdev *bdev)
{
	keelway_record_drop(bdev->record);
	bdev->record = NULL;
}

/* Now, not once it has drained: a file saved meanwhile would not load. */
static void lost_base(struct kw_stacked *device)
{
	drop_record(kw_public_bdev(&device->bdev));
	kw_log(KW_LOG_WARNING,
	       "bdev '%s' goes with its base '%s', and is no longer saved; create it again when "
	       "that is back",
	       device->bdev.info.name, device->base->info.name);
}

static void free_bdev(struct keelway_bdev *bdev)
{
	drop_record(bdev);
	kw_stack_close(&bdev->stacked);
	json_decref(bdev->storage_id);
	free(bdev);
}

static void destroy(struct kw_bdev *own)
{
	struct keelway_bdev *bdev = kw_public_bdev(own);

	if (bdev->ops->destroy)
		bdev->ops->destroy(bdev->context);
	free_bdev(bdev);
}

static void take_geometry(struct kw_bdev_info *info, const struct keelway_bdev_spec *spec)
{
	info->block_size = spec->block_size;
	info->physical_block_size = spec->physical_block_size;
	info->block_count = spec->block_count;
	info->optimal_boundary = spec->optimal_boundary_blocks;
	info->unmap_granularity = spec->unmap_granularity_blocks;
	if (uuid_is_null(info->uuid))
		uuid_generate_random(info->uuid);
}

static void take_abilities(struct kw_bdev *bdev, const struct keelway_bdev_spec *spec,
			   const struct kw_bdev *base)
{
	struct kw_bdev_info *info = &bdev->info;
	uint32_t atomic_blocks = base ? base->limits.native_compare_write_blocks : UINT32_MAX;

	/* If there is a base, these three begin as its own. */
	info->read_only |= spec->read_only;
	info->has_write_cache |= spec->has_write_cache;
	info->is_shared |= spec->is_shared;
	info->can_unmap = spec->can_unmap && (!base || base->info.can_unmap);
	info->unmap_zeroes =
		info->can_unmap && spec->unmap_zeroes && (!base || base->info.unmap_zeroes);
	bdev->limits = (struct kw_bdev_limits){
		.max_transfer_blocks = spec->max_transfer_blocks,
		.max_segments = spec->max_segments,
		.buffer_alignment = spec->buffer_alignment,
		.max_unmap_blocks = spec->max_unmap_blocks,
		.max_zeroes_blocks = spec->max_zeroes_blocks,
		.native_compare_write_blocks =
			KW_MIN(spec->compare_and_write_blocks, atomic_blocks),
		.no_write_zeroes = !spec->can_write_zeroes,
		.no_fua = !spec->can_fua,
	};
}

static int apply_spec(struct keelway_bdev *bdev, const struct keelway_bdev_spec *spec,
		      struct kw_error *err)
{
	bdev->ops = spec->ops;
	bdev->context = spec->context;
	bdev->own_ops = spec->base_name ? kw_plugin_stacked_io_ops : kw_plugin_io_ops;
	bdev->own_ops.product_name = spec->ops->product_name;
	bdev->own_ops.describe = describe;
	bdev->own_ops.destroy = destroy;
	bdev->own_ops.offer = kw_plugin_bdev_offer;
	bdev->storage_id = json_string(spec->storage_id);
	bdev->bdev.ops = &bdev->own_ops;
	bdev->bdev.info.name = spec->name;
	uuid_copy(bdev->bdev.info.uuid, spec->uuid);
	bdev->stacked.returned = spec->ops->returned ? kw_plugin_io_returned : NULL;
	bdev->stacked.redirect = kw_plugin_io_redirect;
	bdev->stacked.lost_base = lost_base;
	if (!spec->base_name)
		take_geometry(&bdev->bdev.info, spec);
	else if (kw_stack_open(&bdev->stacked, spec->base_name, err) != 0)
		return -1;
	take_abilities(&bdev->bdev, spec, bdev->stacked.base);
	return 0;
}

/* The base's name may be another disk's at the next start. A UUID that was given stays. */
static int record_base(struct keelway_bdev *bdev, const struct keelway_call *call,
		       const char *base_name, struct keelway_error *err)
{
	const struct kw_bdev_info *base = &bdev->stacked.base->info;
	const char *param = kw_call_param_of(call, base_name);

	if (!param || strcmp(base_name, base->name) != 0)
		return 0;
	return keelway_record_set(bdev->record, param, kw_bdev_reference(base), err);
}

/* Spells out the identity, so that the next start gives hosts the same disk. */
static int record_creation(struct keelway_bdev *bdev, const struct keelway_call *call,
			   const char *base_name, struct keelway_error *err)
{
	char uuid[UUID_STR_LEN];
	const char *const identity[][2] = {{"name", bdev->bdev.info.name}, {"uuid", uuid}};

	uuid_unparse_lower(bdev->bdev.info.uuid, uuid);
	bdev->record = keelway_record_call(call, err);
	if (!bdev->record)
		return -1;
	for (size_t i = 0; i < KW_COUNT_OF(identity); i++) {
		const char *param = identity[i][0];

		if (kw_call_has_param(call, param) &&
		    keelway_record_set(bdev->record, param, json_string(identity[i][1]), err) != 0)
			return -1;
	}
	return base_name ? record_base(bdev, call, base_name, err) : 0;
}

struct keelway_bdev *keelway_bdev_create(const struct keelway_call *call,
					 const struct keelway_bdev_spec *spec,
					 struct keelway_error *err)
{
	if (!spec->name || !spec->ops || !spec->ops->product_name || !spec->ops->submit) {
		keelway_fail(err, -EINVAL, "a plugin's bdev needs a name, product_name and submit");
		return NULL;
	}

	struct keelway_bdev *bdev = calloc(1, sizeof(*bdev));

	if (!bdev) {
		keelway_fail(err, -ENOMEM, "no memory for bdev '%s'", spec->name);
		return NULL;
	}
	if (apply_spec(bdev, spec, kw_own_error(err)) == 0 &&
	    kw_plugin_bdev_check_storage(bdev, kw_own_error(err)) == 0 &&
	    record_creation(bdev, call, spec->base_name, err) == 0 &&
	    kw_bdev_register(&bdev->bdev, kw_own_error(err)) == 0)
		return bdev;
	free_bdev(bdev);
	return NULL;
}

struct keelway_bdev *keelway_bdev_find(const char *name, const struct keelway_bdev_ops *ops,
				       struct keelway_error *err)
{
	const struct kw_bdev_ops other_type = {.product_name = ops->product_name};
	struct kw_bdev *bdev = kw_bdev_find(name, NULL, kw_own_error(err));

	if (bdev && bdev->ops->destroy == destroy && kw_public_bdev(bdev)->ops == ops)
		return kw_public_bdev(bdev);
	/* For the layer's own words. */
	kw_bdev_find(name, &other_type, kw_own_error(err));
	return NULL;
}

int keelway_bdev_resize(struct keelway_bdev *bdev, uint64_t block_count, struct keelway_error *err)
{
	if (bdev->stacked.base)
		return keelway_fail(err, -EINVAL, "bdev '%s' has its base's size; resize that",
				    bdev->bdev.info.name);
	if (!kw_bdev_is_registered(&bdev->bdev))
		return keelway_fail(err, -ENODEV, "bdev '%s' is deleted", bdev->bdev.info.name);
	return kw_bdev_resize(&bdev->bdev, block_count, kw_own_error(err));
}

struct keelway_record *keelway_bdev_record(const struct keelway_bdev *bdev)
{
	return bdev->record;
}

void keelway_bdev_delete(struct keelway_bdev *bdev)
{
	kw_record_begin_removal(bdev->bdev.info.name);
	drop_record(bdev);
	kw_record_end_removal();
	if (kw_bdev_is_registered(&bdev->bdev))
		kw_bdev_remove_all((struct kw_bdev *[]){&bdev->bdev, NULL});
}

void *keelway_bdev_context(const struct keelway_bdev *bdev)
{
	return bdev->context;
}

const char *keelway_bdev_name(const struct keelway_bdev *bdev)
{
	return bdev->bdev.info.name;
}

uint32_t keelway_bdev_block_size(const struct keelway_bdev *bdev)
{
	return bdev->bdev.info.block_size;
}

uint64_t keelway_bdev_block_count(const struct keelway_bdev *bdev)
{
	return bdev->bdev.info.block_count;
}

void keelway_derive_uuid(uint8_t uuid[16], const char *kind, const void *identity, size_t length)
{
	kw_bdev_derive_uuid(uuid, kind, identity, length);
}
