/*
 * A disk's UUID. Two namespaces may show the same one: a disk attached twice, or clones of a
 * target. The later bdev then gets one of its own, and that is saved. Otherwise the next start
 * could attach them in the other order, and a call that names one by its UUID would get the other.
 */
#include "bdev/nvme/discovery.h"

#include <stdio.h>
#include <string.h>
#include <uuid/uuid.h>

/* Of one name or discovery. A target could cause any number, and further ones are not saved. */
#define CLASHES_MAX 4096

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

static bool is_listed(const json_t *list, const json_t *entry)
{
	const json_t *each;
	size_t index;

	json_array_foreach(list, index, each) {
		if (json_equal(each, entry))
			return true;
	}
	return false;
}

/* Records share the list, so it is replaced and never changed. */
static void extend(json_t **list, json_t *entry)
{
	if (json_array_size(*list) >= CLASHES_MAX)
		return;
	json_t *longer = json_array();

	if ((*list && json_array_extend(longer, *list) < 0) ||
	    json_array_append(longer, entry) < 0) {
		json_decref(longer);
		return;
	}
	json_decref(*list);
	*list = longer;
}

/* Whether the bdev must do without its namespace's UUID. Steals `entry`, its mark in the list. */
static bool yields(const struct kw_bdev_info *bdev, json_t **list, json_t *entry)
{
	char text[UUID_STR_LEN];
	struct kw_error ignored;

	uuid_unparse_lower(bdev->uuid, text);
	bool has_yielded = is_listed(*list, entry);
	const struct kw_bdev *owner = has_yielded ? NULL : kw_bdev_find(text, NULL, &ignored);

	if (owner) {
		kw_log(KW_LOG_WARNING,
		       "bdev '%s' gets a UUID of its own, because its namespace has that of "
		       "bdev '%s'; the two are probably one disk",
		       bdev->name, owner->info.name);
		extend(list, entry);
	}
	json_decref(entry);
	return has_yielded || owner;
}

static void derive_own(uint8_t uuid[16], const char *identity)
{
	char text[UUID_STR_LEN];

	uuid_unparse_lower(uuid, text);
	kw_bdev_derive_uuid(uuid, text, identity, strlen(identity));
}

static void save(struct kw_record *record, const char *param, json_t *list)
{
	struct kw_error err;

	if (record && kw_record_set(record, param, json_incref(list), &err) < 0)
		kw_log(KW_LOG_ERROR, "%s", err.message);
}

static void settle_attached(struct kw_bdev_info *bdev, struct kw_controller *controller,
			    uint32_t nsid)
{
	size_t count_before = json_array_size(controller->own_uuid_nsids);
	const struct kw_path *path;

	if (yields(bdev, &controller->own_uuid_nsids, json_integer(nsid)))
		derive_own(bdev->uuid, bdev->name);
	if (json_array_size(controller->own_uuid_nsids) == count_before)
		return;
	TAILQ_FOREACH(path, &controller->paths, link)
		save(path->record, KW_OWN_NSIDS, controller->own_uuid_nsids);
}

/* Its name comes from the order in which it was found, so the subsystem stands in for that. */
static void settle_discovered(struct kw_bdev_info *bdev, struct kw_discovery *discovery,
			      const char *subnqn, uint32_t nsid)
{
	size_t count_before = json_array_size(discovery->own_uuid_namespaces);
	char identity[KW_DISCOVERY_NAME_MAX + KW_NQN_MAX + 16];

	snprintf(identity, sizeof(identity), "%s\n%s\n%u", discovery->name, subnqn, nsid);
	if (yields(bdev, &discovery->own_uuid_namespaces, json_sprintf("%s/%u", subnqn, nsid)))
		derive_own(bdev->uuid, identity);
	if (json_array_size(discovery->own_uuid_namespaces) != count_before)
		save(discovery->record, KW_OWN_NAMESPACES, discovery->own_uuid_namespaces);
}

void kw_nvme_choose_uuid(struct kw_bdev_info *bdev, struct kw_controller *controller,
			 const struct kw_nvme_ctrlr_info *info, const struct kw_nvme_ns *ns)
{
	struct kw_discovery *discovery = kw_discovery_find(controller->discovery_serial);

	identify(bdev->uuid, ns, info);
	if (discovery)
		settle_discovered(bdev, discovery, info->id.subnqn, ns->nsid);
	else
		settle_attached(bdev, controller, ns->nsid);
}
