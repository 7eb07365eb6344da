/* What initiators have set on each disk, in a live upgrade: reservations and its LUNs' modes. */
#include "handover/handover.h"
#include "scsi/internal.h"

#include <errno.h>
#include <stdlib.h>
#include <uuid/uuid.h>

#define KNOWN_MODES (KW_MODE_DESCRIPTOR_SENSE | KW_MODE_WRITE_PROTECT)

/* The predecessor. Its front ends have drained, so nothing changes any more. */

/* In the format of the file, which leaves out a state that does not persist. */
static json_t *pack_reservations(const struct kw_scsi_unit *unit, struct kw_parcel *parcel)
{
	struct kw_saved_reservation saved = {.state = unit->state};

	saved.state.persists = true;
	memcpy(saved.disk_uuid, unit->uuid, sizeof(unit->uuid));
	if (unit->names)
		memcpy(saved.names, unit->names, unit->state.count * sizeof(*unit->names));

	char *text = kw_reservation_encode(&saved);
	json_t *reference = text ? kw_parcel_put_bytes(parcel, text, strlen(text)) : NULL;

	free(text);
	return reference;
}

static json_t *pack_modes(const struct kw_scsi_unit *unit)
{
	json_t *list = json_array();
	const struct kw_scsi_lun *lun;

	LIST_FOREACH(lun, &unit->luns, unit_link) {
		if (lun->modes &&
		    json_array_append_new(list, json_pack("{ss si si}", "device", lun->device->name,
							  "lun", lun->number, "modes",
							  lun->modes)) != 0) {
			json_decref(list);
			return NULL;
		}
	}
	return list;
}

/* Then its file has been empty all along, and the successor has the same state already. */
static bool is_untouched(const struct kw_scsi_unit *unit)
{
	const struct kw_scsi_lun *lun;

	LIST_FOREACH(lun, &unit->luns, unit_link) {
		if (lun->modes)
			return false;
	}
	return unit->state.generation == 0 && unit->state.count == 0;
}

static int pack_unit(json_t *list, const struct kw_scsi_unit *unit, struct kw_parcel *parcel,
		     struct kw_error *err)
{
	if (unit->is_saving)
		return kw_fail(err, -EBUSY, "a SCSI reservation is still being saved; try again");
	if (LIST_EMPTY(&unit->luns) || is_untouched(unit))
		return 0;
	if (json_array_append_new(list,
				  json_pack("{so sb so}", "reservations",
					    pack_reservations(unit, parcel), "persists",
					    unit->state.persists, "luns", pack_modes(unit))) != 0)
		return kw_fail(err, -ENOMEM, "no memory for the SCSI reservations");
	return 0;
}

static json_t *pack(struct kw_parcel *parcel, struct kw_error *err)
{
	json_t *list = json_array();

	for (struct kw_scsi_unit *unit = kw_scsi_unit_next(NULL); unit;
	     unit = kw_scsi_unit_next(unit)) {
		if (pack_unit(list, unit, parcel, err) < 0) {
			json_decref(list);
			return NULL;
		}
	}
	return json_pack("{so}", "disks", list);
}

/* The successor. It has no nexus yet, so there is nobody to tell. */

static int unpack_modes(struct kw_scsi_unit *unit, json_t *entry, struct kw_error *err)
{
	struct kw_scsi_lun *lun;
	const char *device;
	json_int_t number;
	json_int_t modes;

	if (json_unpack(entry, "{ss sI sI}", "device", &device, "lun", &number, "modes", &modes) !=
		    0 ||
	    modes & ~KNOWN_MODES)
		return kw_fail(err, -EPROTO, "the modes of a LUN are malformed");
	LIST_FOREACH(lun, &unit->luns, unit_link) {
		if (lun->number == number && strcmp(lun->device->name, device) == 0) {
			lun->modes = modes;
			return 0;
		}
	}
	return kw_fail(err, -ENODEV, "%s has no LUN %lld here", device, number);
}

static int unpack_unit(json_t *entry, const struct kw_parcel *parcel, struct kw_error *err)
{
	struct kw_saved_reservation saved;
	char uuid[UUID_STR_LEN];
	size_t length;
	size_t index;
	json_t *lun;
	json_t *luns;
	int persists;
	const char *text = kw_parcel_bytes(parcel, json_object_get(entry, "reservations"), &length);

	if (!text || json_unpack(entry, "{sb so}", "persists", &persists, "luns", &luns) != 0)
		return kw_fail(err, -EPROTO, "the state of a disk is malformed");
	if (kw_reservation_decode(&saved, text, length, err) < 0)
		return -1;

	struct kw_scsi_unit *unit = kw_scsi_unit_find(saved.disk_uuid);

	uuid_unparse_lower(saved.disk_uuid, uuid);
	if (!unit)
		return kw_fail(err, -ENODEV, "disk %s has reservations, but is no LUN here", uuid);
	if (persists && !unit->file)
		return kw_fail(err, -EINVAL, "the reservations of disk %s have no file here", uuid);
	saved.state.persists = persists;
	if (kw_scsi_unit_restore(unit, &saved, err) < 0)
		return -1;
	json_array_foreach(luns, index, lun) {
		if (unpack_modes(unit, lun, err) < 0)
			return -1;
	}
	return 0;
}

static int unpack(json_t *content, struct kw_parcel *parcel, struct kw_error *err)
{
	json_t *disks = json_object_get(content, "disks");
	json_t *entry;
	size_t index;

	if (!json_is_array(disks))
		return kw_fail(err, -EPROTO, "the list of disks is missing");
	json_array_foreach(disks, index, entry) {
		if (unpack_unit(entry, parcel, err) < 0)
			return -1;
	}
	return 0;
}

static struct kw_handover_part scsi_part = {
	.name = "scsi",
	.rank = KW_RANK_FRONT_ENDS,
	.pack = pack,
	.unpack = unpack,
};

KW_HANDOVER_REGISTER(scsi_part)
