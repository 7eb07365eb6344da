/* Keeps one bdev for each usable namespace, as namespaces and paths come, grow and go. */
#include "bdev/nvme/module.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void unlist(struct kw_nvme_disk *disk)
{
	if (disk->listed)
		TAILQ_REMOVE(&disk->controller->disks, disk, link);
	disk->listed = false;
	kw_bdev_forget_setting(&disk->policy_record);
}

static void free_member(struct kw_member *member)
{
	kw_path_release(member->path);
	free(member);
}

static void destroy(struct kw_bdev *bdev)
{
	struct kw_nvme_disk *disk = kw_nvme_disk_of(bdev);
	struct kw_member *member;
	struct kw_member *next;

	unlist(disk);
	TAILQ_FOREACH_SAFE(member, &disk->members, link, next)
		free_member(member);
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
	.prepare_reference = kw_nvme_disk_prepare_reference,
	.destroy = destroy,
	.offer = kw_nvme_disk_offer,
	.pack = kw_nvme_disk_pack,
	.unpack = kw_nvme_disk_unpack,
};

static void fill_in(struct kw_bdev *bdev, const struct kw_nvme_ns *ns,
		    const struct kw_nvme_ctrlr_info *info)
{
	struct kw_path_limits limits = kw_path_limits_for(info, ns);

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
		.max_transfer_blocks = limits.transfer_blocks,
		/* A target splits for its own drives. */
		.boundary_blocks = kw_nvme_is_drive(&info->id) ? ns->optimal_boundary : 0,
		.max_unmap_blocks = limits.unmap_blocks,
		.max_zeroes_blocks = limits.zeroes_blocks,
		.no_write_zeroes = limits.zeroes_blocks == 0,
	};
}

/* Members */

static void begin_change(struct kw_nvme_disk *disk)
{
	pthread_mutex_lock(&disk->controller->lock);
}

static void end_change(struct kw_nvme_disk *disk)
{
	kw_nvme_disk_tell_channels(disk);
	pthread_mutex_unlock(&disk->controller->lock);
}

void kw_nvme_disk_set_policy(struct kw_nvme_disk *disk, const struct kw_path_policy *policy)
{
	begin_change(disk);
	disk->policy = *policy;
	end_change(disk);
}

void kw_nvme_disk_prefer(struct kw_nvme_disk *disk, struct kw_member *member)
{
	begin_change(disk);
	member->rank = 0;
	TAILQ_REMOVE(&disk->members, member, link);
	TAILQ_INSERT_HEAD(&disk->members, member, link);
	disk->preferences++;
	end_change(disk);
}

struct kw_member *kw_nvme_disk_member(const struct kw_nvme_disk *disk, const struct kw_path *path)
{
	struct kw_member *member;

	TAILQ_FOREACH(member, &disk->members, link) {
		if (member->path == path)
			break;
	}
	return member;
}

static int add_member(struct kw_nvme_disk *disk, struct kw_path *path,
		      const struct kw_nvme_ctrlr_info *info, const struct kw_nvme_ns *ns,
		      struct kw_error *err)
{
	struct kw_bdev_limits *limits = &disk->bdev.limits;
	struct kw_member *member = malloc(sizeof(*member));
	struct kw_member *later;

	if (!member)
		return kw_fail(err, -ENOMEM, "no memory for a path");
	*member = (struct kw_member){
		.path = kw_path_hold(path),
		.ns = *ns,
		.limits = kw_path_limits_for(info, ns),
		.block_count = ns->block_count,
		.rank = path->rank,
	};
	limits->max_transfer_blocks =
		KW_MIN(atomic_load(&limits->max_transfer_blocks), member->limits.transfer_blocks);
	limits->max_zeroes_blocks =
		KW_MIN(atomic_load(&limits->max_zeroes_blocks), member->limits.zeroes_blocks);
	limits->max_unmap_blocks =
		KW_MIN(atomic_load(&limits->max_unmap_blocks), member->limits.unmap_blocks);
	TAILQ_FOREACH(later, &disk->members, link) {
		if (later->rank > member->rank)
			break;
	}
	begin_change(disk);
	if (later)
		TAILQ_INSERT_BEFORE(later, member, link);
	else
		TAILQ_INSERT_TAIL(&disk->members, member, link);
	end_change(disk);
	return 0;
}

static void remove_disk(struct kw_nvme_disk *disk)
{
	kw_record_begin_removal(disk->bdev.info.name);
	unlist(disk);
	kw_record_end_removal();
	kw_bdev_unregister(&disk->bdev);
}

/* The last one stays, and takes the disk with it. */
static void remove_member(struct kw_nvme_disk *disk, struct kw_member *member)
{
	if (member == TAILQ_FIRST(&disk->members) && !TAILQ_NEXT(member, link)) {
		remove_disk(disk);
		return;
	}
	begin_change(disk);
	TAILQ_REMOVE(&disk->members, member, link);
	end_change(disk);
	free_member(member);
}

/* Disks */

/* `successor` is the disk with the next higher ID, if there is one. */
static int add_disk(struct kw_path *path, const struct kw_nvme_ctrlr_info *info,
		    const struct kw_nvme_ns *ns, struct kw_nvme_disk *successor,
		    struct kw_error *err)
{
	struct kw_controller *controller = path->controller;
	struct kw_nvme_disk *disk = calloc(1, sizeof(*disk));
	char name[KW_BDEV_NAME_MAX + 1];

	if (!disk)
		return kw_fail(err, -ENOMEM, "no memory for a bdev");
	fill_in(&disk->bdev, ns, info);
	snprintf(name, sizeof(name), "%sn%u", controller->name, ns->nsid);
	disk->bdev.info.name = name;
	kw_nvme_choose_uuid(&disk->bdev.info, controller, info, ns);
	disk->controller = controller;
	disk->ns = *ns;
	disk->latest_block_count = ns->block_count;
	disk->policy = controller->policy;
	TAILQ_INIT(&disk->members);
	controller->references++;
	if (kw_nvme_disk_inherit(&disk->bdev, err) < 0 ||
	    add_member(disk, path, info, ns, err) < 0 || kw_bdev_register(&disk->bdev, err) < 0) {
		destroy(&disk->bdev);
		return -1;
	}
	disk->listed = true;
	if (successor)
		TAILQ_INSERT_BEFORE(successor, disk, link);
	else
		TAILQ_INSERT_TAIL(&controller->disks, disk, link);
	return 0;
}

/* The size that every connected path has. */
static void follow_size(struct kw_nvme_disk *disk)
{
	uint64_t block_count = UINT64_MAX;
	const struct kw_member *member;
	struct kw_error err;

	TAILQ_FOREACH(member, &disk->members, link) {
		if (kw_path_info(member->path).state == KW_NVME_LIVE)
			block_count = KW_MIN(block_count, member->block_count);
	}
	if (block_count == UINT64_MAX)
		return;
	if (kw_bdev_resize(&disk->bdev, block_count, &err) < 0 &&
	    block_count != disk->latest_block_count)
		kw_log(KW_LOG_WARNING, "%s", err.message);
	disk->latest_block_count = block_count;
}

/* What one path says at this moment. */
struct survey {
	struct kw_path *path;
	struct kw_nvme_ns *list;
	int count;
};

static void review_members(const struct survey *survey)
{
	struct kw_nvme_disk *disk;
	struct kw_nvme_disk *next;
	int at = 0;

	TAILQ_FOREACH_SAFE(disk, &survey->path->controller->disks, link, next) {
		struct kw_member *member = kw_nvme_disk_member(disk, survey->path);

		while (at < survey->count && survey->list[at].nsid < disk->ns.nsid)
			at++;
		if (!member)
			continue;
		if (at < survey->count && survey->list[at].incarnation == member->ns.incarnation)
			member->block_count = survey->list[at].block_count;
		else
			remove_member(disk, member);
	}
}

/* `disk` is the first whose ID is not lower, if there is one. */
static int place_namespace(struct kw_path *path, const struct kw_nvme_ctrlr_info *info,
			   const struct kw_nvme_ns *ns, struct kw_nvme_disk *disk,
			   struct kw_error *err)
{
	const char *name = path->controller->name;

	if (!disk || disk->ns.nsid != ns->nsid) {
		if (add_disk(path, info, ns, disk, err) == 0)
			return 0;
		kw_error_prefix(err, "%s: namespace %u gets no bdev", name, ns->nsid);
		return -1;
	}
	if (kw_nvme_disk_member(disk, path))
		return 0;
	const char *mismatch = kw_nvme_disk_mismatch(disk, info, ns);

	if (mismatch)
		return kw_fail(err, -EINVAL,
			       "namespace %u at %s port %s is no path to bdev '%s': %s", ns->nsid,
			       path->id.traddr, path->id.trsvcid, disk->bdev.info.name, mismatch);
	return add_member(disk, path, info, ns, err);
}

/* With no `err`, failures are logged. Either way, each is told once. */
static int add_namespaces(const struct survey *survey, struct kw_error *err)
{
	struct kw_path *path = survey->path;
	struct kw_nvme_ctrlr_info info = kw_path_info(path);
	struct kw_nvme_disk *disk = TAILQ_FIRST(&path->controller->disks);
	uint32_t reported = path->newest_incarnation;
	int result = 0;

	for (const struct kw_nvme_ns *ns = survey->list; ns < survey->list + survey->count; ns++) {
		bool is_new = ns->incarnation > reported;
		struct kw_error failure;

		path->newest_incarnation = KW_MAX(path->newest_incarnation, ns->incarnation);
		while (disk && disk->ns.nsid < ns->nsid)
			disk = TAILQ_NEXT(disk, link);
		if (ns->unusable) {
			if (is_new)
				kw_log(KW_LOG_WARNING, "%s: namespace %u gets no bdev: %s",
				       path->controller->name, ns->nsid, ns->unusable);
		} else if (place_namespace(path, &info, ns, disk, &failure) < 0 && is_new) {
			if (err)
				result = kw_fail(err, failure.code, "%s", failure.message);
			else
				kw_log(KW_LOG_ERROR, "%s", failure.message);
		}
	}
	return result;
}

/* 1 with a survey, or 0 if the path is away, which leaves it the disks that it has. */
static int take_survey(struct survey *survey, struct kw_path *path, struct kw_error *err)
{
	enum kw_nvme_state state = kw_path_info(path).state;

	*survey = (struct survey){.path = path};
	if (state == KW_NVME_GONE)
		return 1;
	if (state != KW_NVME_LIVE)
		return 0;
	if (!path->admitted && kw_path_check_siblings(path, err) < 0)
		return -1;
	path->admitted = true;
	survey->count = kw_nvme_namespaces(path->ctrlr, &survey->list, err);
	return survey->count < 0 ? -1 : 1;
}

int kw_nvme_disks_update(struct kw_controller *controller, const struct kw_path *new_path,
			 struct kw_error *err)
{
	struct survey surveys[KW_PATHS_MAX];
	struct kw_nvme_disk *disk;
	size_t count = 0;
	int result = 0;

	for (struct kw_path *path = NULL; (path = kw_path_next(controller, path));) {
		struct kw_error failure;
		int taken = take_survey(&surveys[count], path, &failure);

		if (taken >= 0) {
			count += taken;
		} else if (path == new_path) {
			result = kw_fail(err, failure.code, "%s", failure.message);
		} else if (!path->refusal_logged) {
			path->refusal_logged = true;
			kw_log(KW_LOG_ERROR, "%s: a path is not used: %s", controller->name,
			       failure.message);
		}
	}
	/* First of all, so that a namespace that moved to another ID finds its UUID free. */
	for (size_t i = 0; i < count; i++)
		review_members(&surveys[i]);
	TAILQ_FOREACH(disk, &controller->disks, link)
		follow_size(disk);
	for (size_t i = 0; i < count; i++) {
		if (surveys[i].list &&
		    add_namespaces(&surveys[i], surveys[i].path == new_path ? err : NULL) < 0)
			result = -1;
		free(surveys[i].list);
	}
	return result;
}

int kw_nvme_disks_inherit(struct kw_path *path, struct kw_error *err)
{
	struct survey survey = {.path = path};

	survey.count = kw_nvme_namespaces(path->ctrlr, &survey.list, err);
	int result = survey.count < 0 ? -1 : add_namespaces(&survey, err);

	free(survey.list);
	return result;
}

void kw_nvme_disks_leave(struct kw_path *path)
{
	review_members(&(struct survey){.path = path});
}

void kw_nvme_disks_remove(struct kw_controller *controller)
{
	struct kw_nvme_disk *disk;
	struct kw_nvme_disk *next;

	TAILQ_FOREACH_SAFE(disk, &controller->disks, link, next)
		remove_disk(disk);
}

void kw_nvme_disks_forget(struct kw_controller *controller)
{
	while (!TAILQ_EMPTY(&controller->disks))
		unlist(TAILQ_FIRST(&controller->disks));
}
