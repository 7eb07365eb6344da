/* Keeps one bdev for each usable namespace, as namespaces come, grow and go. */
#include "bdev/nvme/module.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <uuid/uuid.h>

#define COMMAND_BLOCKS_MAX 65536U

static void unlist(struct kw_nvme_disk *disk)
{
	if (disk->listed)
		TAILQ_REMOVE(&disk->controller->disks, disk, link);
	disk->listed = false;
}

static void destroy(struct kw_bdev *bdev)
{
	struct kw_nvme_disk *disk = kw_nvme_disk_of(bdev);

	unlist(disk);
	kw_controller_release(disk->controller);
	free(disk);
}

const struct kw_bdev_ops kw_nvme_disk_ops = {
	.product_name = "NVMe disk",
	.open_channel = kw_nvme_disk_open_channel,
	.submit = kw_nvme_disk_submit,
	.cancel = kw_nvme_disk_cancel,
	.close_channel = kw_nvme_disk_close_channel,
	.describe = kw_nvme_disk_describe,
	.destroy = destroy,
};

/* Hosts remember the result, so these rules can never change. */
static void identify(uint8_t uuid[16], const struct kw_nvme_ns *ns,
		     const struct kw_nvme_ctrlr_info *info)
{
	static const uint8_t no_eui64[sizeof(ns->eui64)];
	char text[KW_NQN_MAX + sizeof(info->model) + sizeof(info->serial) + 16];

	if (!uuid_is_null(ns->uuid)) {
		uuid_copy(uuid, ns->uuid);
	} else if (!uuid_is_null(ns->nguid)) {
		uuid_copy(uuid, ns->nguid);
	} else if (memcmp(ns->eui64, no_eui64, sizeof(no_eui64)) != 0) {
		kw_bdev_derive_uuid(uuid, "nvme eui64", ns->eui64, sizeof(ns->eui64));
	} else {
		snprintf(text, sizeof(text), "%s\n%s\n%s\n%u", info->id.subnqn, info->model,
			 info->serial, ns->nsid);
		kw_bdev_derive_uuid(uuid, "nvme namespace", text, strlen(text));
	}
}

/* One namespace may be attached under two names, but no two bdevs share a UUID. */
static void avoid_taken_uuid(struct kw_bdev_info *info)
{
	char text[UUID_STR_LEN];
	struct kw_error ignored;

	uuid_unparse_lower(info->uuid, text);
	const struct kw_bdev *owner = kw_bdev_find(text, NULL, &ignored);

	if (!owner)
		return;
	kw_log(KW_LOG_WARNING,
	       "bdev '%s' gets a UUID of its own, because its namespace has that of bdev '%s'; "
	       "the two are probably one disk",
	       info->name, owner->info.name);
	kw_bdev_derive_uuid(info->uuid, text, info->name, strlen(info->name));
}

static void fill_in(struct kw_bdev *bdev, const struct kw_nvme_ns *ns,
		    const struct kw_nvme_ctrlr_info *info)
{
	bdev->ops = &kw_nvme_disk_ops;
	bdev->info = (struct kw_bdev_info){
		.block_size = ns->block_size,
		.block_count = ns->block_count,
		.optimal_boundary = ns->optimal_boundary,
		.optimal_write_size = ns->optimal_write_size,
		.write_granularity = ns->write_granularity,
		.write_alignment = ns->write_alignment,
		.unmap_granularity = ns->unmap_granularity,
		.unmap_alignment = ns->unmap_alignment,
		.read_only = ns->read_only,
		.can_unmap = info->max_unmap_blocks != 0,
		.unmap_zeroes = info->max_unmap_blocks != 0 && ns->unmap_zeroes,
		.has_write_cache = info->has_write_cache,
		.can_compare = info->can_compare,
	};
	bdev->limits = (struct kw_bdev_limits){
		.max_transfer_blocks =
			KW_MIN(info->max_transfer / ns->block_size, COMMAND_BLOCKS_MAX),
		/* A target splits for its own drives. */
		.boundary_blocks = kw_nvme_is_drive(&info->id) ? ns->optimal_boundary : 0,
		.max_unmap_blocks = info->max_unmap_blocks,
		.max_zeroes_blocks = KW_MIN(info->max_zeroes / ns->block_size, COMMAND_BLOCKS_MAX),
		.no_write_zeroes = info->max_zeroes < ns->block_size,
	};
	identify(bdev->info.uuid, ns, info);
}

/* `successor` is the disk with the next higher ID, if there is one. */
static int add_disk(struct kw_controller *controller, const struct kw_nvme_ns *ns,
		    struct kw_nvme_disk *successor, struct kw_error *err)
{
	struct kw_nvme_disk *disk = calloc(1, sizeof(*disk));
	struct kw_nvme_ctrlr_info info;
	char name[KW_BDEV_NAME_MAX + 1];

	if (!disk)
		return kw_fail(err, -ENOMEM, "no memory for a bdev");
	kw_nvme_describe(controller->path.ctrlr, &info);
	fill_in(&disk->bdev, ns, &info);
	snprintf(name, sizeof(name), "%sn%u", controller->name, ns->nsid);
	disk->bdev.info.name = name;
	avoid_taken_uuid(&disk->bdev.info);
	disk->controller = controller;
	disk->ns = *ns;
	disk->latest_block_count = ns->block_count;
	if (kw_bdev_register(&disk->bdev, err) < 0) {
		free(disk);
		return -1;
	}
	controller->references++;
	disk->listed = true;
	if (successor)
		TAILQ_INSERT_BEFORE(successor, disk, link);
	else
		TAILQ_INSERT_TAIL(&controller->disks, disk, link);
	return 0;
}

static void follow_size(struct kw_nvme_disk *disk, uint64_t block_count)
{
	struct kw_error err;

	if (kw_bdev_resize(&disk->bdev, block_count, &err) < 0 &&
	    block_count != disk->latest_block_count)
		kw_log(KW_LOG_WARNING, "%s", err.message);
	disk->latest_block_count = block_count;
}

static void remove_disk(struct kw_nvme_disk *disk)
{
	unlist(disk);
	kw_bdev_unregister(&disk->bdev);
}

/* First of all, so that a namespace that moved to another ID finds its UUID free. */
static void remove_stale_disks(struct kw_controller *controller, const struct kw_nvme_ns *list,
			       int count)
{
	struct kw_nvme_disk *disk;
	struct kw_nvme_disk *next;
	int at = 0;

	TAILQ_FOREACH_SAFE(disk, &controller->disks, link, next) {
		while (at < count && list[at].nsid < disk->ns.nsid)
			at++;
		if (at == count || list[at].incarnation != disk->ns.incarnation)
			remove_disk(disk);
	}
}

int kw_nvme_disks_update(struct kw_controller *controller, struct kw_error *err)
{
	uint32_t reported = controller->newest_incarnation;
	struct kw_nvme_ns *list;
	int count = kw_nvme_namespaces(controller->path.ctrlr, &list, err);
	int result = 0;

	if (count < 0)
		return -1;
	remove_stale_disks(controller, list, count);

	struct kw_nvme_disk *disk = TAILQ_FIRST(&controller->disks);

	for (const struct kw_nvme_ns *ns = list; ns < list + count; ns++) {
		bool is_new = ns->incarnation > reported;
		struct kw_error failure;

		controller->newest_incarnation =
			KW_MAX(controller->newest_incarnation, ns->incarnation);
		if (disk && disk->ns.nsid == ns->nsid) {
			follow_size(disk, ns->block_count);
			disk = TAILQ_NEXT(disk, link);
		} else if (ns->unusable) {
			if (is_new)
				kw_log(KW_LOG_WARNING, "%s: namespace %u gets no bdev: %s",
				       controller->name, ns->nsid, ns->unusable);
		} else if (add_disk(controller, ns, disk, &failure) < 0 && is_new) {
			result = kw_fail(err, failure.code, "%s: namespace %u gets no bdev: %s",
					 controller->name, ns->nsid, failure.message);
		}
	}
	free(list);
	return result;
}

void kw_nvme_disks_remove(struct kw_controller *controller)
{
	remove_stale_disks(controller, NULL, 0);
}

void kw_nvme_disks_forget(struct kw_controller *controller)
{
	while (!TAILQ_EMPTY(&controller->disks))
		unlist(TAILQ_FIRST(&controller->disks));
}
