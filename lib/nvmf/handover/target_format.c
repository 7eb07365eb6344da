/* What the configuration does not say of ports, subsystems and namespaces. */
#include "nvmf/handover/handover.h"
#include "nvmf/reservations.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static const struct kw_field reservation_fields[] = {
	KW_NUMBER("generation", struct kw_reservation, generation),
	KW_NUMBER_UP_TO("type", struct kw_reservation, type, KW_RESERVATION_TYPES - 1),
	KW_BIT("persists", struct kw_reservation, persists),
	{0},
};

/* Packing */

static json_t *pack_reservation(struct kw_packing *packing, const struct kw_reservation *state)
{
	json_t *packed = json_object();
	json_t *list = kw_put(packing, packed, "registrants", json_array());

	kw_put_fields(packing, packed, reservation_fields, state);
	kw_put_bytes(packing, packed, "holder", &state->holder, sizeof(state->holder));
	for (unsigned int i = 0; i < state->count; i++) {
		const struct kw_registrant *registrant = &state->registrants[i];
		json_t *entry = kw_append(packing, list, json_object());

		kw_put_bytes(packing, entry, "hostid", &registrant->id, sizeof(registrant->id));
		kw_put_number(packing, entry, "key", registrant->key);
	}
	return packed;
}

static json_t *pack_namespace(struct kw_packing *packing, const struct kw_namespace *ns)
{
	const struct kw_reservation *state = ns->reservations->state;
	json_t *packed = json_object();

	kw_put_number(packing, packed, "nsid", ns->nsid);
	kw_put_number(packing, packed, "block_size", ns->info->block_size);
	kw_put_number(packing, packed, "block_count", ns->info->block_count);
	/* The successor has read the file, but perhaps before its last change. */
	if (ns->reservations->file || state->generation > 0 || state->count > 0)
		kw_put(packing, packed, "reservation", pack_reservation(packing, state));
	return packed;
}

static json_t *pack_subsystem(struct kw_packing *packing, const struct kw_subsystem *subsystem)
{
	json_t *packed = json_object();
	json_t *list = kw_put(packing, packed, "namespaces", json_array());
	const struct kw_namespace *ns;

	kw_put(packing, packed, "nqn", json_string(subsystem->options.nqn));
	kw_put_number(packing, packed, "last_cntlid", subsystem->last_cntlid);
	KW_FOREACH_NAMESPACE(ns, subsystem)
		kw_append(packing, list, pack_namespace(packing, ns));
	return packed;
}

void kw_target_pack(struct kw_packing *packing, json_t *content)
{
	json_t *ports = kw_put(packing, content, "ports", json_array());
	json_t *subsystems = kw_put(packing, content, "subsystems", json_array());
	const struct kw_subsystem *subsystem;
	const struct kw_port *port;

	kw_put_number(packing, content, "discovery_generation", kw_target.discovery_generation);
	TAILQ_FOREACH(port, &kw_target.ports, link) {
		json_t *packed = kw_append(packing, ports, json_object());

		kw_put(packing, packed, "transport", json_string(port->transport->ops->name));
		kw_put_address(packing, packed, "address", &port->address);
		kw_put_number(packing, packed, "id", port->id);
	}
	/* One that no host has ever seen is just as its configuration says. */
	TAILQ_FOREACH(subsystem, &kw_target.subsystems, link) {
		if (subsystem->last_cntlid != 0)
			kw_append(packing, subsystems, pack_subsystem(packing, subsystem));
	}
}

/* Ports */

static void set_port_id(struct kw_port *port, uint16_t id)
{
	struct kw_port *next;

	TAILQ_REMOVE(&kw_target.ports, port, link);
	port->id = id;
	TAILQ_FOREACH(next, &kw_target.ports, link) {
		if (next->id > id) {
			TAILQ_INSERT_BEFORE(next, port, link);
			return;
		}
	}
	TAILQ_INSERT_TAIL(&kw_target.ports, port, link);
}

/* Whichever port has that ID here takes the other's, so that each stays unique. */
static int unpack_port(const struct kw_unpacking *unpacking, const json_t *packed)
{
	const struct kw_nvmf_transport *transport =
		kw_transport_find(kw_get_text(packed, "transport"), unpacking->err);
	struct kw_port *rival;
	union kw_address address;
	uint64_t id;

	if (!transport || kw_get_address(unpacking, packed, "address", &address) < 0 ||
	    kw_get_number(unpacking, packed, "id", UINT16_MAX, &id) < 0)
		return -1;
	if (id == 0)
		return kw_bad_field(unpacking, "id");
	struct kw_port *found = kw_port_find(transport, &address);

	if (!found)
		return kw_bad_field(unpacking, "address");
	TAILQ_FOREACH(rival, &kw_target.ports, link) {
		if (rival != found && rival->id == id)
			break;
	}
	if (rival)
		set_port_id(rival, found->id);
	set_port_id(found, id);
	return 0;
}

/* Namespaces */

static int read_reservation(const struct kw_unpacking *unpacking, const json_t *packed,
			    struct kw_reservation *state)
{
	const json_t *list = json_object_get(packed, "registrants");
	const json_t *entry;
	size_t index;

	if (kw_get_fields(unpacking, packed, reservation_fields, state) < 0 ||
	    kw_copy_bytes(unpacking, packed, "holder", &state->holder, sizeof(state->holder)) < 0)
		return -1;
	if (json_array_size(list) > KW_MAX_REGISTRANTS)
		return kw_bad_field(unpacking, "registrants");
	json_array_foreach(list, index, entry) {
		struct kw_registrant *next = &state->registrants[index];

		if (kw_copy_bytes(unpacking, entry, "hostid", &next->id, sizeof(next->id)) < 0 ||
		    kw_get_number(unpacking, entry, "key", UINT64_MAX, &next->key) < 0)
			return -1;
		if (kw_reservation_find(state, &next->id))
			return kw_bad_field(unpacking, "hostid");
		state->count++;
	}
	if (kw_reservation_has_one_holder(state) && !kw_reservation_find(state, &state->holder))
		return kw_bad_field(unpacking, "holder");
	if (state->type != KW_NOT_RESERVED && state->count == 0)
		return kw_bad_field(unpacking, "registrants");
	return 0;
}

static int unpack_reservation(const struct kw_unpacking *unpacking, const json_t *packed,
			      struct kw_reservations *reservations)
{
	struct kw_reservation *state = calloc(1, sizeof(*state));

	if (!state)
		return kw_no_memory_to_unpack(unpacking);
	int result = read_reservation(unpacking, packed, state);

	if (result == 0 && state->persists && !reservations->file)
		result = kw_bad_field(unpacking, "persists");
	if (result == 0)
		kw_reservations_publish(reservations, state);
	else
		free(state);
	return result;
}

/* Those between the two IDs are new: their disks were missing in the predecessor. */
static void announce_new_namespaces(struct kw_subsystem *subsystem, uint32_t after, uint64_t before)
{
	for (const struct kw_namespace *ns = kw_namespace_after(subsystem, after);
	     ns && ns->nsid < before; ns = kw_namespace_after(subsystem, ns->nsid))
		kw_announce_namespace(subsystem, ns->nsid);
}

/* They come in the order of their IDs. */
static int unpack_namespace(const struct kw_unpacking *unpacking, const json_t *packed,
			    struct kw_subsystem *subsystem, uint32_t *last_nsid)
{
	const json_t *reservation = json_object_get(packed, "reservation");
	uint64_t nsid;
	uint64_t block_size;
	uint64_t block_count;

	if (kw_get_number(unpacking, packed, "nsid", KW_MAX_NAMESPACES, &nsid) < 0 ||
	    kw_get_number(unpacking, packed, "block_size", UINT32_MAX, &block_size) < 0 ||
	    kw_get_number(unpacking, packed, "block_count", UINT64_MAX, &block_count) < 0)
		return -1;
	const struct kw_namespace *ns = kw_namespace_find(subsystem, nsid);

	if (!ns || ns->info->block_size != block_size)
		return kw_fail(unpacking->err, -ENODEV,
			       "namespace %u of %s is missing here, or has another block size",
			       (uint32_t)nsid, subsystem->options.nqn);
	announce_new_namespaces(subsystem, *last_nsid, nsid);
	*last_nsid = nsid;
	if (ns->info->block_count != block_count)
		kw_announce_namespace(subsystem, nsid);
	return reservation ? unpack_reservation(unpacking, reservation, ns->reservations) : 0;
}

static int unpack_subsystem(const struct kw_unpacking *unpacking, const json_t *packed)
{
	const char *nqn = kw_get_text(packed, "nqn");
	bool is_discovery = strcmp(nqn, NVME_DISC_SUBSYS_NAME) == 0;
	struct kw_subsystem *subsystem =
		is_discovery ? kw_discovery_subsystem() : kw_subsystem_find(nqn);
	uint32_t last_nsid = 0;
	uint64_t last_cntlid;
	const json_t *entry;
	size_t index;

	if (!subsystem)
		return kw_bad_field(unpacking, "nqn");
	if (kw_get_number(unpacking, packed, "last_cntlid", UINT16_MAX, &last_cntlid) < 0)
		return -1;
	subsystem->last_cntlid = last_cntlid;
	json_array_foreach(json_object_get(packed, "namespaces"), index, entry) {
		if (unpack_namespace(unpacking, entry, subsystem, &last_nsid) < 0)
			return -1;
	}
	announce_new_namespaces(subsystem, last_nsid, UINT64_MAX);
	return 0;
}

int kw_target_unpack(const struct kw_unpacking *unpacking, const json_t *content)
{
	const json_t *packed;
	size_t index;

	json_array_foreach(json_object_get(content, "ports"), index, packed) {
		if (unpack_port(unpacking, packed) < 0)
			return -1;
	}
	json_array_foreach(json_object_get(content, "subsystems"), index, packed) {
		if (unpack_subsystem(unpacking, packed) < 0)
			return -1;
	}
	return kw_get_number(unpacking, content, "discovery_generation", UINT64_MAX,
			     &kw_target.discovery_generation);
}
