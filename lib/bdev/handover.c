/* The block layer's part in a live upgrade: what the configuration does not say of each bdev. */
#include "handover/handover.h"

#include "bdev/layer.h"
#include "bdev/meter.h"

#include <errno.h>

#define PART_NAME "bdevs"

/* Steals `value`, and leaves out `null`. */
static int put(json_t *object, const char *key, json_t *value)
{
	return json_is_null(value) ? 0 : json_object_set_new(object, key, value);
}

typedef json_t *describer(struct kw_bdev *bdev, struct kw_parcel *parcel, struct kw_error *err);

/* An object with what `describe` says of each bdev, by name. */
static json_t *describe_all(describer *describe, struct kw_parcel *parcel, struct kw_error *err)
{
	json_t *all = json_object();

	for (struct kw_bdev *bdev = NULL; all && (bdev = kw_bdev_next(bdev));) {
		if (put(all, bdev->info.name, describe(bdev, parcel, err)) < 0) {
			json_decref(all);
			return NULL;
		}
	}
	return all;
}

static json_t *offer_one(struct kw_bdev *bdev, struct kw_parcel *unused, struct kw_error *err)
{
	char uuid[UUID_STR_LEN];
	json_t *own = bdev->ops->offer ? bdev->ops->offer(bdev, err) : json_null();

	uuid_unparse_lower(bdev->info.uuid, uuid);
	return json_pack("{ss sI sI so}", "uuid", uuid, "block_size",
			 (json_int_t)bdev->info.block_size, "block_count",
			 (json_int_t)bdev->info.block_count, "back_end", own);
}

static json_t *offer(struct kw_error *err)
{
	return describe_all(offer_one, NULL, err);
}

static json_t *pack_one(struct kw_bdev *bdev, struct kw_parcel *parcel, struct kw_error *err)
{
	json_t *packed = json_pack("{sI}", "block_count", (json_int_t)bdev->info.block_count);

	if (!packed || put(packed, "statistics", kw_stats_pack(bdev, parcel)) < 0 ||
	    put(packed, "meter", kw_meter_pack(bdev, parcel)) < 0 ||
	    put(packed, "histogram", kw_histogram_pack(bdev, parcel, err)) < 0 ||
	    (bdev->ops->pack && put(packed, "back_end", bdev->ops->pack(bdev)) < 0)) {
		json_decref(packed);
		return NULL;
	}
	return packed;
}

static json_t *pack(struct kw_parcel *parcel, struct kw_error *err)
{
	return describe_all(pack_one, parcel, err);
}

json_t *kw_bdev_offered(const char *name, struct kw_bdev_info *info)
{
	json_t *offered = json_object_get(kw_handover_offered(PART_NAME), name);
	const char *uuid;
	json_int_t block_size;
	json_int_t block_count;
	json_t *own;

	if (!kw_handover_is_inheriting() ||
	    json_unpack(offered, "{ss sI sI so}", "uuid", &uuid, "block_size", &block_size,
			"block_count", &block_count, "back_end", &own) != 0 ||
	    uuid_parse(uuid, info->uuid) != 0)
		return NULL;
	info->block_size = (uint32_t)block_size;
	info->block_count = block_count;
	return own;
}

/* Hosts stay connected, so they would not learn of a difference. */
static int check_likeness(const struct kw_bdev_info *info, json_t *packed, struct kw_error *err)
{
	uint64_t block_count = json_integer_value(json_object_get(packed, "block_count"));
	struct kw_bdev_info old;

	if (!kw_bdev_offered(info->name, &old) || uuid_compare(old.uuid, info->uuid) != 0 ||
	    old.block_size != info->block_size || block_count > info->block_count)
		return kw_fail(err, -ESTALE,
			       "'%s' came back smaller, or with another UUID or block size",
			       info->name);
	return 0;
}

static int unpack_one(const char *name, json_t *packed, const struct kw_parcel *parcel,
		      struct kw_error *err)
{
	struct kw_bdev *bdev = kw_bdev_find(name, NULL, err);
	json_t *statistics = json_object_get(packed, "statistics");
	json_t *meter = json_object_get(packed, "meter");
	json_t *histogram = json_object_get(packed, "histogram");
	json_t *own = json_object_get(packed, "back_end");

	if (!bdev)
		return kw_fail(err, -ENODEV, "the configuration did not bring back '%s'", name);
	if (check_likeness(&bdev->info, packed, err) < 0)
		return -1;
	if ((statistics && kw_stats_unpack(bdev, statistics, parcel) < 0) ||
	    (meter && kw_meter_unpack(bdev, meter, parcel) < 0) ||
	    (histogram && kw_histogram_unpack(bdev, histogram, parcel) < 0) ||
	    (own && (!bdev->ops->unpack || bdev->ops->unpack(bdev, own) < 0)))
		return kw_fail(err, -EPROTO, "the state of '%s' cannot be read", name);
	return 0;
}

static int unpack(json_t *content, struct kw_parcel *parcel, struct kw_error *err)
{
	const char *name;
	json_t *packed;

	json_object_foreach(content, name, packed) {
		if (unpack_one(name, packed, parcel, err) < 0)
			return -1;
	}
	return 0;
}

static struct kw_handover_part bdevs_part = {
	.name = PART_NAME,
	.rank = KW_RANK_BDEVS,
	.offer = offer,
	.pack = pack,
	.unpack = unpack,
};

KW_HANDOVER_REGISTER(bdevs_part)
