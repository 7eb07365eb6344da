/*
 * A discovery across a live upgrade. The successor begins with the predecessor's logs, so it has
 * the same paths under the same names even while no discovery service answers.
 */
#include "bdev/nvme/discovery.h"
#include "handover/fields.h"

#include <errno.h>
#include <stdlib.h>

#define ENTRY_FIELD(member, kind) KW_FIELD(struct kw_nvme_entry, member, kind)

static const struct kw_field entry_fields[] = {
	ENTRY_FIELD(id.trtype, TEXT),	ENTRY_FIELD(id.adrfam, TEXT), ENTRY_FIELD(id.traddr, TEXT),
	ENTRY_FIELD(id.trsvcid, TEXT),	ENTRY_FIELD(id.subnqn, TEXT), ENTRY_FIELD(id.hostnqn, TEXT),
	ENTRY_FIELD(is_referral, FLAG), ENTRY_FIELD(needs_tls, FLAG), {0},
};

static const struct kw_field found_fields[] = {
	KW_FIELD(struct kw_found, name, TEXT),
	KW_FIELD(struct kw_found, is_dismissed, FLAG),
	{0},
};

static const struct kw_field discovery_fields[] = {
	KW_FIELD(struct kw_discovery, options.id.hostnqn, TEXT),
	KW_FIELD(struct kw_discovery, next_number, NUMBER),
	{0},
};

/* The predecessor */

/* Steals both. NULL if either is. */
static json_t *append(json_t *list, json_t *item)
{
	if (json_array_append_new(list, item) == 0)
		return list;
	json_decref(list);
	return NULL;
}

static json_t *offer_source(const struct kw_source *source)
{
	const struct kw_nvme_listing *listing = kw_nvme_watch_listing(source->watch);
	const struct kw_nvme_entry place = {.id = source->id};
	json_t *entries = json_array();

	for (int i = 0; i < listing->count; i++)
		entries = append(entries, kw_fields_write(entry_fields, &listing->entries[i]));
	return json_pack("{so so}", "place", kw_fields_write(entry_fields, &place), "entries",
			 entries);
}

static json_t *offer_found(struct kw_found found)
{
	found.is_dismissed |= found.path && found.path->removed;
	return json_pack("{so so}", "entry", kw_fields_write(entry_fields, &found.entry), "own",
			 kw_fields_write(found_fields, &found));
}

static json_t *offer_discovery(const struct kw_discovery *discovery)
{
	json_t *sources = json_array();
	json_t *all_found = json_array();
	const struct kw_source *source;
	const struct kw_found *found;

	TAILQ_FOREACH(source, &discovery->sources, link)
		sources = append(sources, offer_source(source));
	TAILQ_FOREACH(found, &discovery->found, link)
		all_found = append(all_found, offer_found(*found));
	return json_pack("{so so so}", "own", kw_fields_write(discovery_fields, discovery),
			 "sources", sources, "found", all_found);
}

json_t *kw_discoveries_offer(void)
{
	json_t *all = json_object();

	for (const struct kw_discovery *each = NULL; (each = kw_discovery_next(each));) {
		if (json_object_set_new(all, each->name, offer_discovery(each)) != 0) {
			json_decref(all);
			return NULL;
		}
	}
	return all;
}

/* The successor */

static int refuse_offer(const struct kw_discovery *discovery, struct kw_error *err)
{
	return kw_fail(err, -EPROTO, "the offer of discovery '%s' cannot be read", discovery->name);
}

int kw_discovery_inherit(struct kw_discovery *discovery, struct kw_error *err)
{
	json_t *offered = kw_discovery_offered(discovery->name);
	json_t *each;
	size_t index;

	if (kw_fields_read(discovery_fields, discovery, json_object_get(offered, "own")) < 0)
		return refuse_offer(discovery, err);
	json_array_foreach(json_object_get(offered, "found"), index, each) {
		struct kw_nvme_entry entry = {0};

		if (kw_fields_read(entry_fields, &entry, json_object_get(each, "entry")) < 0)
			return refuse_offer(discovery, err);
		struct kw_found *found = kw_found_for(discovery, &entry);

		if (!found)
			return kw_fail(err, -ENOMEM, "no room for a path of '%s'", discovery->name);
		if (kw_fields_read(found_fields, found, json_object_get(each, "own")) < 0)
			return refuse_offer(discovery, err);
	}
	return 0;
}

static json_t *offered_entries(const struct kw_discovery *discovery, const struct kw_source *source)
{
	json_t *sources = json_object_get(kw_discovery_offered(discovery->name), "sources");
	json_t *each;
	size_t index;

	json_array_foreach(sources, index, each) {
		struct kw_nvme_entry old = {0};

		/* The first may have a host name, and that a new address. */
		if (source == TAILQ_FIRST(&discovery->sources) ||
		    (kw_fields_read(entry_fields, &old, json_object_get(each, "place")) == 0 &&
		     kw_nvme_same_place(&old.id, &source->id)))
			return json_object_get(each, "entries");
	}
	return NULL;
}

int kw_source_inherit(const struct kw_discovery *discovery, struct kw_source *source,
		      struct kw_error *err)
{
	json_t *offered = offered_entries(discovery, source);
	size_t count = json_array_size(offered);

	if (count == 0)
		return 0;
	struct kw_nvme_entry *entries = calloc(count, sizeof(*entries));

	if (!entries)
		return kw_fail(err, -ENOMEM, "no memory for the discovery log");
	for (size_t i = 0; i < count; i++) {
		if (kw_fields_read(entry_fields, &entries[i], json_array_get(offered, i)) < 0) {
			free(entries);
			return refuse_offer(discovery, err);
		}
	}
	kw_nvme_watch_inherit(source->watch, entries, (int)count);
	return 0;
}
