/*
 * The nvme bdevs in a live upgrade. A successor makes the disks from the offer, on paths that are
 * dormant: it connects to targets once it has committed, and opens drives once they are free.
 */
#include "handover/handover.h"

#include "bdev/nvme/discovery.h"
#include "handover/fields.h"
#include "nvme/heritage.h"
#include "pci/pci.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PART_NAME "nvme"
#define KEY_SIZE (KW_CONTROLLER_NAME_MAX + sizeof(struct kw_transport_id))
/* Drives wait for the exit, so a target that is slow to say goodbye is not waited for. */
#define FABRIC_SHUTDOWN_MS 100

/* What its users were promised, which need not be what the first path would say now. */
static const struct kw_field disk_fields[] = {
	KW_FIELD(struct kw_bdev, info.read_only, FLAG),
	KW_FIELD(struct kw_bdev, info.can_unmap, FLAG),
	KW_FIELD(struct kw_bdev, info.unmap_zeroes, FLAG),
	KW_FIELD(struct kw_bdev, info.has_write_cache, FLAG),
	KW_FIELD(struct kw_bdev, info.can_compare, FLAG),
	KW_FIELD(struct kw_bdev, limits.no_write_zeroes, FLAG),
	{0},
};

static struct kw_path *next_of_all(const struct kw_path *path)
{
	struct kw_path *next = path ? kw_path_next(path->controller, path) : NULL;
	const struct kw_controller *controller =
		next ? NULL : kw_controller_next(path ? path->controller : NULL);

	return controller ? kw_path_next(controller, NULL) : next;
}

/* The same in both processes, and no other path's. */
static const char *key_of(const struct kw_path *path, char key[KEY_SIZE])
{
	const struct kw_transport_id *id = &path->id;

	snprintf(key, KEY_SIZE, "%s\n%s\n%s\n%s\n%s\n%s", path->controller->name, id->trtype,
		 id->traddr, id->trsvcid, id->hostaddr, id->hostsvcid);
	return key;
}

/* The predecessor */

static json_t *bequeath(const struct kw_path *path)
{
	const struct kw_nvme_disk *disk;
	size_t count = 0;

	TAILQ_FOREACH(disk, &path->controller->disks, link)
		count++;
	struct kw_nvme_ns *list = calloc(count + 1, sizeof(*list));

	if (!list)
		return NULL;
	count = 0;
	TAILQ_FOREACH(disk, &path->controller->disks, link) {
		const struct kw_member *member = kw_nvme_disk_member(disk, path);

		if (!member)
			continue;
		list[count] = member->ns;
		/* A path that is down has not heard of a resize. */
		list[count++].block_count = disk->bdev.info.block_count;
	}
	json_t *heritage = kw_nvme_bequeath(path->ctrlr, list, count);

	free(list);
	return heritage;
}

static json_t *offer_path(const struct kw_path *path)
{
	struct kw_nvme_options options;

	kw_nvme_copy_options(path->ctrlr, &options);
	json_t *offered = json_pack("{so sb ss* ss*}", "heritage", bequeath(path), "admitted",
				    path->admitted && kw_path_info(path).state != KW_NVME_GONE,
				    "dhchap_key", kw_key_name(options.dhchap.key),
				    "dhchap_ctrlr_key", kw_key_name(options.dhchap.ctrlr_key));

	kw_dhchap_credentials_release(&options.dhchap);
	return offered;
}

/* An object with what `describe` says of each path, by key. */
static json_t *describe_paths(json_t *(*describe)(const struct kw_path *path))
{
	json_t *paths = json_object();
	char key[KEY_SIZE];

	for (struct kw_path *path = NULL; (path = next_of_all(path));) {
		if (json_object_set_new(paths, key_of(path, key), describe(path)) != 0) {
			json_decref(paths);
			return NULL;
		}
	}
	return paths;
}

static json_t *offer(struct kw_error *err)
{
	if (!next_of_all(NULL) && !kw_discovery_next(NULL))
		return json_null();
	return json_pack("{so so sI}", "paths", describe_paths(offer_path), "discoveries",
			 kw_discoveries_offer(), "pinned_bytes", (json_int_t)kw_pci_pinned_bytes());
}

json_t *kw_nvme_disk_offer(const struct kw_bdev *bdev, struct kw_error *err)
{
	return kw_fields_write(disk_fields, bdev);
}

/* The paths that bdev_nvme_set_preferred_path has named, the latest last. */
json_t *kw_nvme_disk_pack(struct kw_bdev *bdev)
{
	json_t *preferred = json_array();
	const struct kw_member *member;
	char key[KEY_SIZE];

	TAILQ_FOREACH(member, &kw_nvme_disk_of(bdev)->members, link) {
		if (member->rank == 0)
			json_array_insert_new(preferred, 0, json_string(key_of(member->path, key)));
	}
	return json_pack("{so}", "preferred", preferred);
}

static json_t *pack_path(const struct kw_path *path)
{
	return json_pack("{sI}", "fence_ms", (json_int_t)kw_nvme_fence_ms(path->ctrlr));
}

static json_t *pack(struct kw_parcel *parcel, struct kw_error *err)
{
	unsigned int drives = 0;
	unsigned int remote_paths = 0;

	for (struct kw_path *path = NULL; (path = next_of_all(path));) {
		if (kw_nvme_is_drive(&path->id))
			drives++;
		else
			remote_paths++;
	}
	if (drives > 0)
		kw_handover_remark("PCIe drives are shut down and attached again (%u); their I/O "
				   "waits meanwhile",
				   drives);
	if (remote_paths > 0)
		kw_handover_remark("Paths to remote NVMe subsystems are connected again (%u); "
				   "their I/O waits meanwhile",
				   remote_paths);
	return drives + remote_paths > 0 ? describe_paths(pack_path) : json_null();
}

static bool have_left(void *only_drives)
{
	for (struct kw_path *path = NULL; (path = next_of_all(path));) {
		if (path->controller->leaving_paths > 0 &&
		    (!only_drives || kw_nvme_is_drive(&path->id)))
			return false;
	}
	return true;
}

/* The disks stay registered, so that no front end hears of this. */
static void let_go(pid_t successor)
{
	uint32_t timeout_ms = KW_DRAIN_TIMEOUT_MS;
	bool only_drives = true;

	kw_discoveries_halt();
	for (struct kw_path *path = NULL; (path = next_of_all(path));) {
		timeout_ms =
			KW_MAX(timeout_ms, KW_DRAIN_TIMEOUT_MS + kw_path_info(path).shutdown_ms);
		kw_nvme_skip_drain(path->ctrlr);
		kw_path_start_detach(path);
	}
	kw_control_wait(have_left, NULL, FABRIC_SHUTDOWN_MS);
	if (!kw_control_wait(have_left, &only_drives, timeout_ms))
		kw_log(KW_LOG_WARNING, "A drive has not shut down within %u ms", timeout_ms);
}

/* The successor */

json_t *kw_discovery_offered(const char *name)
{
	return json_object_get(json_object_get(kw_handover_offered(PART_NAME), "discoveries"),
			       name);
}

static int find_key(json_t *offered, const char *param, struct kw_key **key, struct kw_error *err)
{
	const char *name = json_string_value(json_object_get(offered, param));

	*key = name ? kw_key_get(name, KW_SECRET_DHCHAP, err) : NULL;
	return name && !*key ? -1 : 0;
}

/* A discovered path has no recorded call to keep what bdev_nvme_set_keys gave it. */
static int inherit_keys(struct kw_path *path, json_t *offered, struct kw_error *err)
{
	struct kw_dhchap_credentials keys = {0};
	int result = -1;

	if (find_key(offered, "dhchap_key", &keys.key, err) == 0 &&
	    find_key(offered, "dhchap_ctrlr_key", &keys.ctrlr_key, err) == 0)
		result = kw_nvme_set_keys(path->ctrlr, &keys, err);
	kw_dhchap_credentials_release(&keys);
	return result;
}

/* A drive is opened only after the commit, when a failure would cost the hosts their disk. */
static int check_drive(const struct kw_path *path, struct kw_error *err)
{
	json_t *pinned_bytes = json_object_get(kw_handover_offered(PART_NAME), "pinned_bytes");

	if (!path->admitted || !kw_nvme_is_drive(&path->id))
		return 0;
	return kw_pci_check_access(path->id.traddr, json_integer_value(pinned_bytes), err);
}

int kw_path_inherit(struct kw_path *path, struct kw_error *err)
{
	char key[KEY_SIZE];
	json_t *paths = json_object_get(kw_handover_offered(PART_NAME), "paths");
	json_t *offered = json_object_get(paths, key_of(path, key));

	path->attached = true;
	if (!offered)
		return 0;
	if (kw_nvme_inherit(path->ctrlr, json_object_get(offered, "heritage"), err) < 0 ||
	    inherit_keys(path, offered, err) < 0)
		return -1;
	path->id = kw_path_info(path).id;
	path->admitted = json_is_true(json_object_get(offered, "admitted"));
	return check_drive(path, err) < 0 ? -1 : kw_nvme_disks_inherit(path, err);
}

int kw_nvme_disk_inherit(struct kw_bdev *bdev, struct kw_error *err)
{
	json_t *offered = kw_bdev_offered(bdev->info.name, &bdev->info);

	if (offered && kw_fields_read(disk_fields, bdev, offered) < 0)
		return kw_fail(err, -EPROTO, "the offer of bdev '%s' cannot be read",
			       bdev->info.name);
	return 0;
}

int kw_nvme_disk_unpack(struct kw_bdev *bdev, json_t *content)
{
	struct kw_nvme_disk *disk = kw_nvme_disk_of(bdev);
	struct kw_member *member;
	char key[KEY_SIZE];
	json_t *preferred;
	size_t index;

	json_array_foreach(json_object_get(content, "preferred"), index, preferred) {
		if (!json_is_string(preferred))
			return -1;
		TAILQ_FOREACH(member, &disk->members, link) {
			if (strcmp(key_of(member->path, key), json_string_value(preferred)) == 0)
				break;
		}
		if (member)
			kw_nvme_disk_prefer(disk, member);
	}
	return 0;
}

static struct kw_path *find_path(const char *wanted)
{
	struct kw_path *path = next_of_all(NULL);
	char key[KEY_SIZE];

	while (path && strcmp(key_of(path, key), wanted) != 0)
		path = next_of_all(path);
	return path;
}

static int unpack(json_t *content, struct kw_parcel *parcel, struct kw_error *err)
{
	const char *key;
	json_t *packed;

	json_object_foreach(content, key, packed) {
		json_int_t fence_ms = json_integer_value(json_object_get(packed, "fence_ms"));

		if (fence_ms <= 0)
			continue;
		struct kw_path *path = find_path(key);

		/* It was discovered after the offer, or its host name has another address now. */
		if (!path)
			return kw_fail(err, -EAGAIN,
				       "a write may still land through a path of controller '%.*s' "
				       "that is unknown here; try again in %lld ms",
				       (int)strcspn(key, "\n"), key, fence_ms);
		kw_nvme_inherit_fence(path->ctrlr, KW_MIN(fence_ms, INT32_MAX));
	}
	return 0;
}

static void start(void)
{
	for (struct kw_path *path = NULL; (path = next_of_all(path));) {
		if (!kw_nvme_is_drive(&path->id))
			kw_nvme_wake(path->ctrlr);
	}
}

/* Remote paths again too: the predecessor may have had their port, or the only controller ID. */
static void take_up(void)
{
	for (struct kw_path *path = NULL; (path = next_of_all(path));)
		kw_nvme_wake(path->ctrlr);
}

static struct kw_handover_part nvme_part = {
	.name = PART_NAME,
	.rank = KW_RANK_BDEVS,
	.offer = offer,
	.pack = pack,
	.let_go = let_go,
	.unpack = unpack,
	.start = start,
	.take_up = take_up,
};

KW_HANDOVER_REGISTER(nvme_part)
