/* Which bdevs exist. Everything here runs under the control lock. */
#include "bdev/layer.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <uuid/uuid.h>

#define SECTOR_SIZE 512
#define MAX_BDEVS 65536

static TAILQ_HEAD(state_list, kw_bdev_state) registered = TAILQ_HEAD_INITIALIZER(registered);
/* Search trees of `struct kw_bdev`. */
static void *by_name;
static void *by_uuid;
/* Includes those that are unregistered, but still open. */
static unsigned int live_count;
static struct kw_bdev_module *modules;

/* Look-up */

static int compare_names(const void *left, const void *right)
{
	return strcmp(kw_bdev_info(left)->name, kw_bdev_info(right)->name);
}

static int compare_uuids(const void *left, const void *right)
{
	return memcmp(kw_bdev_info(left)->uuid, kw_bdev_info(right)->uuid, sizeof(uuid_t));
}

static struct kw_bdev *find_by_uuid(const struct kw_bdev *key)
{
	struct kw_bdev **found = tfind(key, &by_uuid, compare_uuids);

	return found ? *found : NULL;
}

static struct kw_bdev *find_by_text(const char *text)
{
	struct kw_bdev key = {.info.name = text};
	struct kw_bdev **found = tfind(&key, &by_name, compare_names);

	if (found)
		return *found;
	return uuid_parse(text, key.info.uuid) == 0 ? find_by_uuid(&key) : NULL;
}

struct kw_bdev *kw_bdev_find(const char *name, const struct kw_bdev_ops *ops, struct kw_error *err)
{
	struct kw_bdev *bdev = find_by_text(name);

	if (!bdev) {
		kw_error_set(err, -ENODEV,
			     "no bdev has the name or UUID '%s'; bdev_get_bdevs lists them", name);
		return NULL;
	}
	if (ops && bdev->ops != ops) {
		kw_error_set(err, -ENODEV,
			     "bdev '%s' is of type '%s', not '%s'; use the method for its type",
			     name, bdev->ops->product_name, ops->product_name);
		return NULL;
	}
	return bdev;
}

struct kw_bdev *kw_bdev_next(const struct kw_bdev *bdev)
{
	struct kw_bdev_state *next =
		bdev ? TAILQ_NEXT(bdev->state, link) : TAILQ_FIRST(&registered);

	return next ? next->bdev : NULL;
}

const struct kw_bdev_info *kw_bdev_info(const struct kw_bdev *bdev)
{
	return &bdev->info;
}

json_t *kw_bdev_reference(const struct kw_bdev_info *info)
{
	const struct kw_bdev *bdev = KW_CONTAINER_OF(info, struct kw_bdev, info);
	char uuid[UUID_STR_LEN];

	if (!bdev->ops->prepare_reference || bdev->ops->prepare_reference(bdev))
		return json_string(info->name);
	uuid_unparse_lower(info->uuid, uuid);
	return json_string(uuid);
}

void kw_bdev_derive_uuid(uint8_t uuid[16], const char *kind, const void *identity, size_t length)
{
	/* Hosts remember the results, so this value can never change. */
	UUID_DEFINE(keelway, 0x6b, 0x1e, 0x0c, 0x52, 0x93, 0xd4, 0x4f, 0x7a, 0xb8, 0x35, 0x2e, 0xc9,
		    0x71, 0x0a, 0xd6, 0x48);
	uuid_t space;

	uuid_generate_sha1(space, keelway, kind, strlen(kind));
	uuid_generate_sha1(uuid, space, identity, length);
}

/* Registration */

int kw_bdev_check_name(const char *name, struct kw_error *err)
{
	size_t length = strlen(name);

	if (length == 0 || length > KW_BDEV_NAME_MAX)
		return kw_fail(err, -EINVAL, "name has %zu bytes; give 1 to %d", length,
			       KW_BDEV_NAME_MAX);
	for (size_t i = 0; i < length; i++) {
		if (iscntrl((unsigned char)name[i]))
			return kw_fail(err, -EINVAL,
				       "name has a control character at byte %zu; remove it",
				       i + 1);
	}
	if (find_by_text(name))
		return kw_fail(err, -EEXIST,
			       "name '%s' is taken; choose another, or delete that bdev", name);
	for (const struct kw_bdev_module *module = modules; module; module = module->next) {
		if (module->check_name && module->check_name(name, err) < 0)
			return -1;
	}
	return 0;
}

static int check_uuid(const struct kw_bdev *bdev, struct kw_error *err)
{
	char text[UUID_STR_LEN];

	uuid_unparse_lower(bdev->info.uuid, text);

	/* As a name too, or a call that gave this UUID would act on the other bdev. */
	const struct kw_bdev *owner = uuid_is_null(bdev->info.uuid) ? NULL : find_by_text(text);

	if (!owner)
		return 0;
	return kw_fail(
		err, -EEXIST,
		"uuid %s belongs to bdev '%s', which may be the same disk; delete that bdev, "
		"or give another uuid",
		text, owner->info.name);
}

static int check_block_size(const char *field, uint32_t size, uint32_t max, struct kw_error *err)
{
	if (size == 0 || size % SECTOR_SIZE != 0 || size > max)
		return kw_fail(
			err, -EINVAL,
			"%s %u is not a multiple of %d from %d to %u; 512 and 4096 are usual",
			field, size, SECTOR_SIZE, SECTOR_SIZE, max);
	return 0;
}

static int check_block_count(uint64_t count, uint32_t block_size, struct kw_error *err)
{
	uint64_t max = INT64_MAX / block_size;

	if (count == 0 || count > max)
		return kw_fail(err, -EINVAL,
			       "num_blocks %" PRIu64 " is no possible size; give 1 to %" PRIu64
			       " blocks of %u bytes",
			       count, max, block_size);
	return 0;
}

static int check_geometry(const struct kw_bdev *bdev, struct kw_error *err)
{
	const struct kw_bdev_info *info = &bdev->info;
	uint32_t alignment = KW_MAX(bdev->limits.buffer_alignment, 1);

	if (check_block_size("block_size", info->block_size, KW_BDEV_BLOCK_SIZE_MAX, err) < 0)
		return -1;
	if (info->physical_block_size != 0 &&
	    check_block_size("physical_block_size", info->physical_block_size, 1U << 31, err) < 0)
		return -1;
	if (!kw_is_power_of_two(alignment) || alignment > KW_PAGE_SIZE ||
	    info->block_size % alignment != 0)
		return kw_fail(err, -EINVAL,
			       "buffer alignment %u must divide both a page and a block",
			       alignment);
	return check_block_count(info->block_count, info->block_size, err);
}

int kw_bdev_check(const struct kw_bdev *bdev, struct kw_error *err)
{
	if (live_count >= MAX_BDEVS)
		return kw_fail(err, -ENOSPC, "there are %d bdevs already, which is the most",
			       MAX_BDEVS);
	if (kw_bdev_check_name(bdev->info.name, err) < 0 || check_geometry(bdev, err) < 0)
		return -1;
	return check_uuid(bdev, err);
}

static bool add_to_trees(struct kw_bdev *bdev)
{
	if (!tsearch(bdev, &by_name, compare_names))
		return false;
	if (tsearch(bdev, &by_uuid, compare_uuids))
		return true;
	tdelete(bdev, &by_name, compare_names);
	return false;
}

int kw_bdev_register(struct kw_bdev *bdev, struct kw_error *err)
{
	struct kw_bdev_info *info = &bdev->info;

	if (uuid_is_null(info->uuid))
		uuid_generate_random(info->uuid);
	if (kw_bdev_check(bdev, err) < 0)
		return -1;

	size_t name_size = strlen(info->name) + 1;
	struct kw_bdev_state *state = calloc(1, sizeof(*state) + name_size);

	if (!state || !add_to_trees(bdev)) {
		free(state);
		return kw_fail(err, -ENOMEM, "no memory to register bdev '%s'", info->name);
	}
	state->bdev = bdev;
	state->references = 1;
	TAILQ_INIT(&state->handles);
	TAILQ_INIT(&state->channels);
	TAILQ_INIT(&state->line);
	pthread_mutex_init(&state->channels_lock, NULL);
	info->name = memcpy(state->name, info->name, name_size);
	info->physical_block_size = KW_MAX(info->physical_block_size, info->block_size);
	info->max_compare_write_blocks = bdev->limits.native_compare_write_blocks;
	if (info->max_compare_write_blocks == 0 && !info->is_shared)
		info->max_compare_write_blocks = KW_BUFFER_MAX / info->block_size;
	bdev->state = state;
	TAILQ_INSERT_TAIL(&registered, state, link);
	live_count++;
	kw_qos_review(bdev);
	for (const struct kw_bdev_module *module = modules; module; module = module->next) {
		if (module->bdev_added)
			module->bdev_added(bdev);
	}
	return 0;
}

bool kw_bdev_is_registered(const struct kw_bdev *bdev)
{
	return find_by_uuid(bdev) == bdev;
}

void kw_state_release(struct kw_bdev_state *state)
{
	if (--state->references > 0)
		return;
	assert(TAILQ_EMPTY(&state->channels));
	state->bdev->ops->destroy(state->bdev);
	live_count--;
	kw_tally_free(state->closed_tally);
	free(state->closed_meter);
	pthread_mutex_destroy(&state->channels_lock);
	free(state);
}

int kw_bdev_resize(struct kw_bdev *bdev, uint64_t block_count, struct kw_error *err)
{
	uint64_t old_count = bdev->info.block_count;

	if (check_block_count(block_count, bdev->info.block_size, err) < 0)
		return -1;
	if (block_count < old_count && bdev->state->references > 1)
		return kw_fail(err, -EBUSY,
			       "bdev '%s' would shrink from %" PRIu64 " to %" PRIu64
			       " blocks while in use; restore its size, or stop using it first",
			       bdev->info.name, old_count, block_count);
	bdev->info.block_count = block_count;
	if (block_count != old_count)
		kw_handles_notify(bdev->state, KW_BDEV_RESIZED);
	return 0;
}

/* Removal */

/* Leaves the reference that registration took. */
static void withdraw(struct kw_bdev *bdev)
{
	struct kw_bdev_state *state = bdev->state;

	tdelete(bdev, &by_name, compare_names);
	tdelete(bdev, &by_uuid, compare_uuids);
	TAILQ_REMOVE(&registered, state, link);
	kw_record_begin_removal(bdev->info.name);
	kw_bdev_forget_setting(&state->qos.record);
	kw_bdev_forget_setting(&state->histogram_record);
	kw_handles_notify(state, KW_BDEV_REMOVED);
	kw_record_end_removal();
}

void kw_bdev_unregister(struct kw_bdev *bdev)
{
	withdraw(bdev);
	kw_state_release(bdev->state);
}

static bool are_unused(void *list)
{
	struct kw_bdev **bdev = (struct kw_bdev **)list;

	while (*bdev && (*bdev)->state->references == 1)
		bdev++;
	return !*bdev;
}

/* With the bdevs above it, which keep their handles until they are destroyed. */
/* NOLINTNEXTLINE(misc-no-recursion): KW_STACK_DEPTH_MAX bounds it. */
static void fence(struct kw_bdev_state *state)
{
	const struct kw_bdev_handle *handle;

	atomic_store(&state->fenced, true);
	kw_channels_alert(state);
	TAILQ_FOREACH(handle, &state->handles, link) {
		if (handle->user.stacked && handle->user.stacked->state)
			fence(handle->user.stacked->state);
	}
}

void kw_bdev_remove_all(struct kw_bdev **bdevs)
{
	for (size_t i = 0; bdevs[i]; i++)
		withdraw(bdevs[i]);
	kw_control_wait(are_unused, (void *)bdevs, KW_DRAIN_TIMEOUT_MS);
	for (size_t i = 0; bdevs[i]; i++) {
		struct kw_bdev_state *state = bdevs[i]->state;

		if (state->references > 1) {
			fence(state);
			kw_log(KW_LOG_WARNING,
			       "bdev '%s' is still in use %d ms after its removal; it takes no new "
			       "I/O, and will be released when the rest has ended",
			       state->name, KW_DRAIN_TIMEOUT_MS);
		}
		kw_state_release(state);
	}
}

void kw_bdev_module_register(struct kw_bdev_module *module)
{
	module->next = modules;
	modules = module;
}

static bool everything_is_gone(void *unused)
{
	for (const struct kw_bdev_module *module = modules; module; module = module->next) {
		if (module->has_stopped && !module->has_stopped())
			return false;
	}
	return live_count == 0;
}

bool kw_bdev_shutdown(void)
{
	uint32_t extra_ms = 0;
	const struct kw_bdev_state *newest;

	/* So that no stacked bdev reports the loss of its base. */
	while ((newest = TAILQ_LAST(&registered, state_list)))
		kw_bdev_unregister(newest->bdev);
	for (const struct kw_bdev_module *module = modules; module; module = module->next) {
		if (module->stop)
			module->stop();
		extra_ms = KW_MAX(extra_ms, module->extra_stop_ms);
	}
	return kw_control_wait(everything_is_gone, NULL, KW_DRAIN_TIMEOUT_MS + extra_ms);
}
