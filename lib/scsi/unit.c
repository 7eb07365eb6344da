/*
 * Keeps one state of reservations for each bdev, however many LUNs and devices export it. Reactors
 * never read that state: each path is told what it is denied.
 */
#include "scsi/internal.h"

#include <errno.h>
#include <stdlib.h>

static LIST_HEAD(, kw_scsi_unit) units;

struct kw_scsi_unit *kw_scsi_unit_next(const struct kw_scsi_unit *unit)
{
	return unit ? LIST_NEXT(unit, link) : LIST_FIRST(&units);
}

struct kw_scsi_unit *kw_scsi_unit_find(const uint8_t uuid[16])
{
	struct kw_scsi_unit *unit = LIST_FIRST(&units);

	while (unit && memcmp(unit->uuid, uuid, sizeof(unit->uuid)) != 0)
		unit = LIST_NEXT(unit, link);
	return unit;
}

void kw_scsi_unit_set_state(struct kw_scsi_unit *unit, const struct kw_reservation *state,
			    struct kw_registrant_name *names)
{
	free(unit->names);
	unit->names = names;
	unit->state = *state;
}

int kw_scsi_unit_restore(struct kw_scsi_unit *unit, const struct kw_saved_reservation *saved,
			 struct kw_error *err)
{
	size_t size = saved->state.count * sizeof(*saved->names);
	struct kw_registrant_name *names = NULL;

	if (size > 0) {
		names = malloc(size);
		if (!names)
			return kw_fail(err, -ENOMEM, "no memory for its registrants");
		memcpy(names, saved->names, size);
	}
	kw_scsi_unit_set_state(unit, &saved->state, names);
	return 0;
}

/* With one reference. */
static struct kw_scsi_unit *create_unit(const struct kw_bdev_info *info, struct kw_error *err)
{
	struct kw_scsi_unit *unit = calloc(1, sizeof(*unit));

	if (!unit) {
		kw_error_set(err, -ENOMEM, "no memory for a LUN");
		return NULL;
	}
	memcpy(unit->uuid, info->uuid, sizeof(unit->uuid));
	unit->references = 1;
	TAILQ_INIT(&unit->waiting_changes);
	LIST_INSERT_HEAD(&units, unit, link);
	if (info->is_shared || kw_scsi_unit_load(unit, err) == 0)
		return unit;
	kw_scsi_unit_release(unit);
	return NULL;
}

int kw_scsi_unit_join(struct kw_scsi_lun *lun, struct kw_error *err)
{
	const struct kw_bdev_info *info = kw_bdev_handle_info(lun->handle);
	/* It may have outlived its last LUN, and its bdev, and still be writing the file. */
	struct kw_scsi_unit *unit = kw_scsi_unit_find(info->uuid);

	if (unit)
		unit->references++;
	else
		unit = create_unit(info, err);
	if (!unit)
		return -1;
	LIST_INSERT_HEAD(&unit->luns, lun, unit_link);
	lun->unit = unit;
	return 0;
}

void kw_scsi_unit_release(struct kw_scsi_unit *unit)
{
	if (--unit->references > 0)
		return;
	LIST_REMOVE(unit, link);
	kw_reservation_file_close(unit->file);
	free(unit->names);
	free(unit);
}

void kw_scsi_unit_leave(struct kw_scsi_lun *lun)
{
	static const struct kw_reservation nothing;
	struct kw_scsi_unit *unit = lun->unit;

	LIST_REMOVE(lun, unit_link);
	unit->draining_luns++;
	if (unit->reserved_lun == lun)
		kw_scsi_unit_unreserve(unit);
	if (LIST_EMPTY(&unit->luns) && !unit->state.persists)
		kw_scsi_unit_set_state(unit, &nothing, NULL);
}

void kw_scsi_unit_note_drained(struct kw_scsi_unit *unit)
{
	unit->draining_luns--;
	kw_scsi_unit_release(unit);
}

const struct kw_registrant_id *kw_scsi_registrant_of(const struct kw_reservation *state,
						     const struct kw_scsi_nexus *nexus)
{
	return kw_reservation_find(state, &nexus->all_ports_id) ? &nexus->all_ports_id : &nexus->id;
}

uint16_t kw_scsi_unit_denials(const struct kw_scsi_unit *unit, const struct kw_scsi_nexus *nexus)
{
	const struct kw_registrant_id *id = kw_scsi_registrant_of(&unit->state, nexus);

	if (unit->reserver && unit->reserver != nexus)
		return KW_DENY_CHANGES | KW_DENY_READS | KW_DENY_STATUS;
	if (!kw_reservation_allows(&unit->state, id, false))
		return KW_DENY_CHANGES | KW_DENY_READS;
	return kw_reservation_allows(&unit->state, id, true) ? 0 : KW_DENY_CHANGES;
}

struct update {
	struct kw_scsi_path *path;
	uint16_t denials;
	const struct kw_reservation_effect *effect;
};

static void update_path(void *arg)
{
	static const uint16_t attentions[] = {
		[KW_NOTICE_REGISTRATION_PREEMPTED] = KW_ATTENTION_REGISTRATIONS_PREEMPTED,
		[KW_NOTICE_RESERVATION_RELEASED] = KW_ATTENTION_RESERVATIONS_RELEASED,
		[KW_NOTICE_RESERVATION_PREEMPTED] = KW_ATTENTION_RESERVATIONS_PREEMPTED,
	};
	const struct update *update = arg;

	update->path->denials = update->denials;
	if (!update->effect)
		return;
	update->path->attentions |= attentions[update->effect->notice];
	if (update->effect->abort)
		kw_scsi_fence(update->path);
}

static const struct kw_reservation_effect *find_effect(const struct kw_reservation_effects *effects,
						       const struct kw_scsi_nexus *nexus)
{
	for (unsigned int i = 0; effects && i < effects->count; i++) {
		if (kw_same_registrant(&effects->list[i].id, &nexus->id) ||
		    kw_same_registrant(&effects->list[i].id, &nexus->all_ports_id))
			return &effects->list[i];
	}
	return NULL;
}

void kw_scsi_unit_publish(const struct kw_scsi_unit *unit,
			  const struct kw_reservation_effects *effects)
{
	const struct kw_scsi_lun *lun;
	const struct kw_scsi_nexus *nexus;

	LIST_FOREACH(lun, &unit->luns, unit_link) {
		LIST_FOREACH(nexus, &lun->device->nexuses, link) {
			struct update update = {
				.path = nexus->paths[lun->number],
				.denials = kw_scsi_unit_denials(unit, nexus),
				.effect = find_effect(effects, nexus),
			};

			if (update.path &&
			    (update.effect || update.denials != update.path->denials))
				kw_reactor_call(nexus->reactor, update_path, &update);
		}
	}
}

void kw_scsi_unit_unreserve(struct kw_scsi_unit *unit)
{
	if (!unit->reserver)
		return;
	unit->reserver = NULL;
	unit->reserved_lun = NULL;
	kw_scsi_unit_publish(unit, NULL);
}

void kw_scsi_nexus_unreserve(const struct kw_scsi_nexus *nexus)
{
	for (uint32_t number = 0; number < nexus->max_luns; number++) {
		const struct kw_scsi_lun *lun = nexus->device->luns[number];

		if (lun && lun->unit->reserver == nexus)
			kw_scsi_unit_unreserve(lun->unit);
	}
}

bool kw_scsi_nexus_has_reservation(const struct kw_scsi_nexus *nexus)
{
	for (uint32_t number = 0; number < nexus->max_luns; number++) {
		const struct kw_scsi_lun *lun = nexus->device->luns[number];
		const struct kw_scsi_unit *unit = lun ? lun->unit : NULL;

		if (unit &&
		    (unit->reserver == nexus ||
		     kw_reservation_find(&unit->state, kw_scsi_registrant_of(&unit->state, nexus))))
			return true;
	}
	return false;
}
