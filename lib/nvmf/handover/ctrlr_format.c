/* A controller as it is handed over. */
#include "nvmf/access.h"
#include "nvmf/handover/handover.h"
#include "nvmf/reservations.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

static const struct kw_field ctrlr_fields[] = {
	KW_NUMBER("cc", struct kw_nvmf_ctrlr, configuration),
	KW_BIT("ready", struct kw_nvmf_ctrlr, ready),
	KW_BIT("fatal", struct kw_nvmf_ctrlr, is_fatal),
	KW_BIT("needs_flush", struct kw_nvmf_ctrlr, needs_flush),
	KW_NUMBER("keep_alive_ms", struct kw_nvmf_ctrlr, keep_alive_ms),
	KW_NUMBER("ana_changes", struct kw_nvmf_ctrlr, ana.changes),
	KW_BIT("ana_unread", struct kw_nvmf_ctrlr, ana.is_unread),
	KW_NUMBER("last_notice", struct kw_nvmf_ctrlr, notices.last_number),
	{0},
};

static const struct kw_field feature_fields[] = {
	KW_NUMBER("arbitration", struct kw_features, arbitration),
	KW_NUMBER("error_recovery", struct kw_features, error_recovery),
	KW_NUMBER("write_atomicity", struct kw_features, write_atomicity),
	KW_NUMBER("enabled_events", struct kw_features, enabled_events),
	KW_NUMBER("keep_alive_ms", struct kw_features, keep_alive_ms),
	KW_NUMBER("over_kelvin", struct kw_features, over_kelvin),
	KW_NUMBER("under_kelvin", struct kw_features, under_kelvin),
	{0},
};

static const struct kw_field notice_fields[] = {
	KW_NUMBER("number", struct kw_notice, number),
	KW_NUMBER("nsid", struct kw_notice, nsid),
	KW_NUMBER("type", struct kw_notice, type),
	{0},
};

static const char *const event_names[] = {
	[KW_EVENT_TEMPERATURE] = "temperature",
	[KW_EVENT_NAMESPACES] = "namespaces",
	[KW_EVENT_DISCOVERY] = "discovery",
	[KW_EVENT_RESERVATION] = "reservation",
	[KW_EVENT_ANA] = "ana",
};

/* An array by NSID or by ANA group, less one. It travels as [ID, value] for all but its zeros. */
struct table {
	const char *name;
	void *values;
	size_t value_size;
	uint32_t count;
	uint32_t most;
};

#define TABLE_COUNT 3

static void list_tables(const struct kw_nvmf_ctrlr *ctrlr, struct table tables[TABLE_COUNT])
{
	const struct kw_subsystem_options *options = &ctrlr->subsystem->options;
	uint32_t count = options->max_namespaces;
	uint8_t *masks = ctrlr->notices.masks;

	tables[0] = (struct table){"changed_namespaces", ctrlr->changed_namespaces, 1, count, 1};
	tables[1] = (struct table){"notice_masks", masks, 1, masks ? count : 0, UINT8_MAX};
	tables[2] = (struct table){"ana_group_changes", ctrlr->ana.group_changes, sizeof(uint32_t),
				   options->ana_reporting ? count : 0, UINT32_MAX};
}

/* Packing */

static void pack_table(struct kw_packing *packing, json_t *packed, const struct table *table)
{
	if (table->count == 0 || kw_is_all_zeros(table->values, table->count * table->value_size))
		return;
	json_t *list = kw_put(packing, packed, table->name, json_array());

	for (uint32_t i = 0; i < table->count; i++) {
		json_int_t value = 0;

		memcpy(&value, (char *)table->values + i * table->value_size, table->value_size);
		if (value != 0)
			kw_append(packing, list, json_pack("[II]", (json_int_t)i + 1, value));
	}
}

static void pack_events(struct kw_packing *packing, json_t *packed, const char *name, uint32_t bits)
{
	json_t *list = kw_put(packing, packed, name, json_array());

	for (unsigned int event = 0; event < KW_COUNT_OF(event_names); event++) {
		if (bits >> event & 1)
			kw_append(packing, list, json_string(event_names[event]));
	}
}

static void pack_group(struct kw_packing *packing, json_t *packed, const char *name,
		       const struct kw_field *fields, const void *structure)
{
	kw_put_fields(packing, kw_put(packing, packed, name, json_object()), fields, structure);
}

/* It is 0 if it has run out since the admin queue was packed, and that must not read as none. */
static void pack_lease(struct kw_packing *packing, json_t *packed, uint64_t lease)
{
	if (lease != KW_LEASE_ENDLESS)
		kw_put_time_limit(packing, packed, "lease_us", KW_MAX(lease, 1));
}

json_t *kw_ctrlr_pack(struct kw_packing *packing, const struct kw_nvmf_ctrlr *ctrlr)
{
	json_t *packed = json_object();
	json_t *notices = kw_put(packing, packed, "notices", json_array());
	struct table tables[TABLE_COUNT];

	kw_put(packing, packed, "subsystem", json_string(ctrlr->subsystem->options.nqn));
	kw_put(packing, packed, "transport", json_string(ctrlr->transport->ops->name));
	kw_put_number(packing, packed, "cntlid", ctrlr->cntlid);
	kw_put_bytes(packing, packed, "hostnqn", ctrlr->hostnqn, strlen(ctrlr->hostnqn));
	kw_put_bytes(packing, packed, "hostid", ctrlr->hostid, sizeof(ctrlr->hostid));
	kw_put_address(packing, packed, "listener", &ctrlr->listen_address);
	pack_lease(packing, packed, ctrlr->lease);
	kw_put_fields(packing, packed, ctrlr_fields, ctrlr);
	pack_group(packing, packed, "features", feature_fields, &ctrlr->features);
	pack_group(packing, packed, "default_features", feature_fields, &ctrlr->default_features);
	pack_group(packing, packed, "past_traffic", kw_traffic_fields, &ctrlr->past_traffic);
	pack_events(packing, packed, "pending_events", ctrlr->events.pending);
	pack_events(packing, packed, "masked_events", ctrlr->events.masked);
	for (unsigned int i = 0; i < ctrlr->notices.count; i++)
		kw_put_fields(packing, kw_append(packing, notices, json_object()), notice_fields,
			      &ctrlr->notices.list[i]);
	list_tables(ctrlr, tables);
	for (unsigned int i = 0; i < TABLE_COUNT; i++)
		pack_table(packing, packed, &tables[i]);
	return packed;
}

/* Unpacking */

static int unpack_table(const struct kw_unpacking *unpacking, const json_t *packed,
			const struct table *table)
{
	json_t *entry;
	size_t index;

	json_array_foreach(json_object_get(packed, table->name), index, entry) {
		json_int_t id;
		json_int_t value;

		if (json_unpack(entry, "[II]", &id, &value) != 0 || id < 1 || id > table->count ||
		    value < 0 || value > table->most)
			return kw_bad_field(unpacking, table->name);
		memcpy((char *)table->values + (id - 1) * table->value_size, &value,
		       table->value_size);
	}
	return 0;
}

static int unpack_tables(const struct kw_unpacking *unpacking, const json_t *packed,
			 struct kw_nvmf_ctrlr *ctrlr)
{
	uint32_t count = ctrlr->subsystem->options.max_namespaces;
	struct table tables[TABLE_COUNT];

	if (count > 0 && json_object_get(packed, "notice_masks")) {
		ctrlr->notices.masks = calloc(count, 1);
		if (!ctrlr->notices.masks)
			return kw_no_memory_to_unpack(unpacking);
	}
	list_tables(ctrlr, tables);
	for (unsigned int i = 0; i < TABLE_COUNT; i++) {
		if (unpack_table(unpacking, packed, &tables[i]) < 0)
			return -1;
	}
	return 0;
}

static int unpack_events(const struct kw_unpacking *unpacking, const json_t *packed,
			 const char *name, uint32_t *bits)
{
	const json_t *entry;
	size_t index;

	json_array_foreach(json_object_get(packed, name), index, entry) {
		const char *text = json_is_string(entry) ? json_string_value(entry) : "";
		unsigned int event = 0;

		while (event < KW_COUNT_OF(event_names) && strcmp(text, event_names[event]) != 0)
			event++;
		if (event == KW_COUNT_OF(event_names))
			return kw_bad_field(unpacking, name);
		*bits |= 1U << event;
	}
	return 0;
}

static int unpack_notices(const struct kw_unpacking *unpacking, const json_t *packed,
			  struct kw_notices *notices)
{
	const json_t *list = json_object_get(packed, "notices");
	const json_t *entry;
	size_t index;

	if (json_array_size(list) > KW_MAX_NOTICES)
		return kw_bad_field(unpacking, "notices");
	json_array_foreach(list, index, entry) {
		if (kw_get_fields(unpacking, entry, notice_fields, &notices->list[index]) < 0)
			return -1;
		notices->count++;
	}
	return 0;
}

static int unpack_state(const struct kw_unpacking *unpacking, const json_t *packed,
			struct kw_nvmf_ctrlr *ctrlr)
{
	uint64_t lease;

	if (kw_copy_bytes(unpacking, packed, "hostid", ctrlr->hostid, sizeof(ctrlr->hostid)) < 0 ||
	    kw_get_address(unpacking, packed, "listener", &ctrlr->listen_address) < 0 ||
	    kw_get_time_limit(unpacking, packed, "lease_us", &lease) < 0 ||
	    kw_get_fields(unpacking, packed, ctrlr_fields, ctrlr) < 0 ||
	    kw_get_fields(unpacking, json_object_get(packed, "features"), feature_fields,
			  &ctrlr->features) < 0 ||
	    kw_get_fields(unpacking, json_object_get(packed, "default_features"), feature_fields,
			  &ctrlr->default_features) < 0 ||
	    kw_get_fields(unpacking, json_object_get(packed, "past_traffic"), kw_traffic_fields,
			  &ctrlr->past_traffic) < 0 ||
	    unpack_events(unpacking, packed, "pending_events", &ctrlr->events.pending) < 0 ||
	    unpack_events(unpacking, packed, "masked_events", &ctrlr->events.masked) < 0 ||
	    unpack_notices(unpacking, packed, &ctrlr->notices) < 0)
		return -1;
	ctrlr->lease = lease ? lease : KW_LEASE_ENDLESS;
	kw_access_begin(ctrlr);
	return unpack_tables(unpacking, packed, ctrlr);
}

/* Hosts wait meanwhile, and walking a subsystem's list for each of thousands would take seconds. */
static void *unpacked_by_id;
static void *unpacked_by_host;

static int compare_subsystems(const struct kw_nvmf_ctrlr *a, const struct kw_nvmf_ctrlr *b)
{
	return ((uintptr_t)a->subsystem > (uintptr_t)b->subsystem) -
	       ((uintptr_t)a->subsystem < (uintptr_t)b->subsystem);
}

static int compare_ids(const void *one, const void *other)
{
	const struct kw_nvmf_ctrlr *a = one;
	const struct kw_nvmf_ctrlr *b = other;

	return a->subsystem == b->subsystem ? a->cntlid - b->cntlid : compare_subsystems(a, b);
}

static int compare_hosts(const void *one, const void *other)
{
	const struct kw_nvmf_ctrlr *a = one;
	const struct kw_nvmf_ctrlr *b = other;

	return a->subsystem == b->subsystem ? strcmp(a->hostnqn, b->hostnqn)
					    : compare_subsystems(a, b);
}

struct kw_nvmf_ctrlr *kw_ctrlr_find_unpacked(struct kw_subsystem *subsystem, uint16_t cntlid)
{
	const struct kw_nvmf_ctrlr key = {.subsystem = subsystem, .cntlid = cntlid};
	struct kw_nvmf_ctrlr *const *found = tfind(&key, &unpacked_by_id, compare_ids);

	return found ? *found : NULL;
}

static void leave_alone(void *ctrlr)
{
}

void kw_ctrlr_forget_unpacked(void)
{
	tdestroy(unpacked_by_id, leave_alone);
	tdestroy(unpacked_by_host, leave_alone);
	unpacked_by_id = NULL;
	unpacked_by_host = NULL;
}

/* Fills in only the subsystem, the transport, the ID and the host's NQN. */
static int read_identity(const struct kw_unpacking *unpacking, const json_t *packed,
			 struct kw_nvmf_ctrlr *key)
{
	struct iovec hostnqn;
	uint64_t cntlid;

	key->subsystem = kw_subsystem_find(kw_get_text(packed, "subsystem"));
	if (!key->subsystem)
		return kw_bad_field(unpacking, "subsystem");
	const struct kw_subsystem_options *options = &key->subsystem->options;

	key->transport = kw_transport_find(kw_get_text(packed, "transport"), unpacking->err);
	if (!key->transport ||
	    kw_get_number(unpacking, packed, "cntlid", options->max_cntlid, &cntlid) < 0 ||
	    kw_get_bytes(unpacking, packed, "hostnqn", KW_NQN_MAX, &hostnqn) < 0)
		return -1;
	if (cntlid < options->min_cntlid || kw_ctrlr_find_unpacked(key->subsystem, cntlid))
		return kw_bad_field(unpacking, "cntlid");
	key->cntlid = cntlid;
	memcpy(key->hostnqn, hostnqn.iov_base, hostnqn.iov_len);
	return 0;
}

/* NULL for want of memory. */
static struct kw_nvmf_ctrlr *create(const struct kw_nvmf_ctrlr *key)
{
	struct kw_nvmf_ctrlr *const *sibling = tfind(key, &unpacked_by_host, compare_hosts);
	struct kw_nvmf_ctrlr *ctrlr;

	if (kw_ctrlr_create_as(&ctrlr, key->subsystem, key->transport, key->hostnqn, key->cntlid,
			       sibling ? *sibling : NULL) < 0)
		return NULL;
	memcpy(ctrlr->hostnqn, key->hostnqn, sizeof(ctrlr->hostnqn));
	if (!tsearch(ctrlr, &unpacked_by_id, compare_ids) ||
	    !tsearch(ctrlr, &unpacked_by_host, compare_hosts))
		return NULL;
	return ctrlr;
}

struct kw_nvmf_ctrlr *kw_ctrlr_unpack(const struct kw_unpacking *unpacking, const json_t *packed)
{
	struct kw_nvmf_ctrlr key = {0};

	if (read_identity(unpacking, packed, &key) < 0)
		return NULL;
	struct kw_nvmf_ctrlr *ctrlr = create(&key);

	if (!ctrlr) {
		kw_no_memory_to_unpack(unpacking);
		return NULL;
	}
	return unpack_state(unpacking, packed, ctrlr) < 0 ? NULL : ctrlr;
}
