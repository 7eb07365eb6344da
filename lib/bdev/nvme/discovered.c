/* Keeps a path for each subsystem entry in a discovery's logs. */
#include "bdev/nvme/discovery.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

static bool has_path(const struct kw_found *found)
{
	return found->path && !found->path->removed;
}

static bool same_subsystem(const struct kw_found *a, const struct kw_found *b)
{
	return strcmp(a->entry.id.subnqn, b->entry.id.subnqn) == 0;
}

/* Entries */

struct kw_found *kw_found_for(struct kw_discovery *discovery, const struct kw_nvme_entry *entry)
{
	struct kw_found *found;

	TAILQ_FOREACH(found, &discovery->found, link) {
		if (kw_nvme_same_place(&found->entry.id, &entry->id) &&
		    found->entry.needs_tls == entry->needs_tls)
			return found;
	}
	if (discovery->found_count == KW_DISCOVERY_PATHS_MAX)
		return NULL;
	found = calloc(1, sizeof(*found));
	if (!found)
		return NULL;
	found->entry = *entry;
	TAILQ_INSERT_TAIL(&discovery->found, found, link);
	discovery->found_count++;
	return found;
}

void kw_found_update(struct kw_discovery *discovery)
{
	const struct kw_source *source;
	struct kw_found *found;
	bool was_full = discovery->is_full;

	discovery->is_full = false;
	TAILQ_FOREACH(found, &discovery->found, link)
		found->is_listed = false;
	TAILQ_FOREACH(source, &discovery->sources, link) {
		const struct kw_nvme_listing *listing = kw_nvme_watch_listing(source->watch);

		for (int i = 0; i < listing->count; i++) {
			if (listing->entries[i].is_referral)
				continue;
			found = kw_found_for(discovery, &listing->entries[i]);
			if (found)
				found->is_listed = true;
			else
				discovery->is_full = true;
		}
	}
	if (discovery->is_full && !was_full)
		kw_log(KW_LOG_WARNING, "discovery '%s' has %u paths, and no room for more",
		       discovery->name, discovery->found_count);
}

/* Attaching */

static bool is_ours(const struct kw_discovery *discovery, const struct kw_controller *controller)
{
	const struct kw_found *found;

	TAILQ_FOREACH(found, &discovery->found, link) {
		if (has_path(found) && found->path->controller == controller)
			return true;
	}
	return false;
}

/* Controllers are numbered in the order found, which the next start need not repeat. */
bool kw_nvme_disk_prepare_reference(const struct kw_bdev *bdev)
{
	struct kw_error err;

	for (struct kw_discovery *each = NULL; (each = kw_discovery_next(each));) {
		if (!is_ours(each, kw_nvme_disk_of(bdev)->controller))
			continue;
		if (kw_record_set(each->record, "wait_for_attach", json_true(), &err) < 0)
			kw_log(KW_LOG_ERROR, "%s", err.message);
		return false;
	}
	/* A state file outlasts a change of the disk at an address. */
	return !kw_record_is_lasting();
}

static const struct kw_controller *controller_of(const struct kw_transport_id *id)
{
	for (const struct kw_controller *each = NULL; (each = kw_controller_next(each));) {
		const struct kw_transport_id *its = &TAILQ_FIRST(&each->paths)->id;

		if (strcmp(its->subnqn, id->subnqn) == 0 && strcmp(its->hostnqn, id->hostnqn) == 0)
			return each;
	}
	return NULL;
}

/* A path that was given up comes back under its old name, if that is still free. */
static int choose_name(struct kw_discovery *discovery, struct kw_found *found, struct kw_error *err)
{
	const struct kw_controller *controller = controller_of(&found->entry.id);

	if (controller && !is_ours(discovery, controller))
		return kw_fail(err, -EALREADY, "the subsystem is attached as '%s' already",
			       controller->name);
	if (controller) {
		snprintf(found->name, sizeof(found->name), "%s", controller->name);
		return 0;
	}
	while (!found->name[0] || kw_controller_named(found->name))
		snprintf(found->name, sizeof(found->name), "%s%u", discovery->name,
			 discovery->next_number++);
	return 0;
}

static int attach(struct kw_discovery *discovery, struct kw_found *found, struct kw_error *err)
{
	struct kw_attach request = {
		.name = found->name,
		.wait = KW_WAIT_FOR_NONE,
		.keeps_lock = true,
		.discovery_serial = discovery->serial,
	};
	struct kw_path *path;

	if (kw_discovery_options(discovery, &found->entry, &request.options, err) < 0 ||
	    choose_name(discovery, found, err) < 0 || kw_path_attach(&request, err) < 0)
		return -1;
	/* The lock was kept, so ours is the newest. */
	path = TAILQ_FIRST(&kw_controller_named(found->name)->paths);
	while (TAILQ_NEXT(path, link))
		path = TAILQ_NEXT(path, link);
	found->path = kw_path_hold(path);
	return 0;
}

static void try_to_attach(struct kw_discovery *discovery, struct kw_found *found)
{
	const struct kw_transport_id *id = &found->entry.id;
	struct kw_error err;

	if (attach(discovery, found, &err) == 0) {
		kw_log(KW_LOG_NOTICE, "discovery '%s' attaches %s at %s port %s as '%s'",
		       discovery->name, id->subnqn, id->traddr, id->trsvcid, found->name);
	} else if (!found->was_reported) {
		found->was_reported = true;
		kw_log(KW_LOG_WARNING, "discovery '%s' skips %s at %s port %s: %s", discovery->name,
		       id->subnqn, id->traddr, id->trsvcid, err.message);
	}
}

/* Detaching */

/* A path's own notice may still be on its way. */
static void update_disks(const struct kw_found *found)
{
	struct kw_error unused;

	if (has_path(found))
		kw_nvme_disks_update(found->path->controller, NULL, &unused);
}

static void detach(struct kw_found *found)
{
	if (has_path(found))
		kw_path_detach_one(found->path);
}

static void let_go(struct kw_found *found)
{
	if (found->path)
		kw_path_release(found->path);
	found->path = NULL;
}

static void forget(struct kw_discovery *discovery, struct kw_found *found)
{
	TAILQ_REMOVE(&discovery->found, found, link);
	discovery->found_count--;
	let_go(found);
	free(found);
}

/* Whether the subsystem of `found` has no live path that is listed, and one on its first try. */
static bool is_being_tried(const struct kw_discovery *discovery, const struct kw_found *found)
{
	const struct kw_found *each;
	bool is_trying = false;

	TAILQ_FOREACH(each, &discovery->found, link) {
		if (!each->is_listed || !has_path(each) || !same_subsystem(each, found))
			continue;
		struct kw_nvme_ctrlr_info info = kw_path_info(each->path);

		if (info.state == KW_NVME_LIVE)
			return false;
		is_trying |= info.attempts == 0;
	}
	return is_trying;
}

static void check_path(struct kw_found *found)
{
	found->is_dismissed = found->path->removed;
	if (found->is_dismissed || kw_path_info(found->path).state == KW_NVME_GONE) {
		detach(found);
		let_go(found);
	}
}

void kw_found_tend(struct kw_discovery *discovery)
{
	unsigned int count_before = discovery->found_count;
	struct kw_found *found;
	struct kw_found *next;

	TAILQ_FOREACH(found, &discovery->found, link) {
		if (found->path)
			check_path(found);
		if (!found->path && !found->is_dismissed && found->is_listed)
			try_to_attach(discovery, found);
	}
	/* A subsystem that moves to another address keeps its disks. */
	TAILQ_FOREACH_SAFE(found, &discovery->found, link, next) {
		if (found->is_listed || is_being_tried(discovery, found))
			continue;
		kw_log(KW_LOG_NOTICE, "discovery '%s' no longer lists %s at %s port %s",
		       discovery->name, found->entry.id.subnqn, found->entry.id.traddr,
		       found->entry.id.trsvcid);
		update_disks(found);
		detach(found);
		forget(discovery, found);
	}
	if (discovery->is_full && discovery->found_count < count_before)
		kw_found_update(discovery);
}

bool kw_found_are_tried(const struct kw_discovery *discovery)
{
	const struct kw_found *found;

	TAILQ_FOREACH(found, &discovery->found, link) {
		if (is_being_tried(discovery, found))
			return false;
	}
	return true;
}

void kw_found_update_disks(const struct kw_discovery *discovery)
{
	const struct kw_found *found;

	TAILQ_FOREACH(found, &discovery->found, link)
		update_disks(found);
}

void kw_found_remove_all(struct kw_discovery *discovery, bool detaches)
{
	struct kw_found *found;
	struct kw_found *next;

	TAILQ_FOREACH_SAFE(found, &discovery->found, link, next) {
		if (detaches)
			detach(found);
		forget(discovery, found);
	}
}
