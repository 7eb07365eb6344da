/*
 * RESERVE, RELEASE and PERSISTENT RESERVE OUT. Each visits control code, where a unit takes one at
 * a time: it is applied to a draft, saved on a worker if need be, and only then published.
 */
#include "scsi/internal.h"

#include <stdlib.h>

#define RELEASE_BIT 0x01 /* In the operation code. */
#define LIST_SIZE 24
#define LIST_FLAGS 20
#define NAMES_INITIATORS_BIT 0x08
#define ALL_PORTS_BIT 0x04
#define PERSIST_BIT 0x01

enum out_action {
	REGISTER,
	RESERVE,
	RELEASE,
	CLEAR,
	PREEMPT,
	PREEMPT_AND_ABORT,
	REGISTER_AND_IGNORE,
};

static struct kw_scsi_task *task_of(struct kw_task *step)
{
	return KW_CONTAINER_OF(step, struct kw_scsi_task, step);
}

static void conflict(struct kw_scsi_task *task)
{
	kw_scsi_refuse(task, KW_SCSI_RESERVATION_CONFLICT);
}

/* NULL if the task is out of the caller's hands: it has returned, or will visit again. */
static const struct kw_scsi_lun *take_turn(struct kw_scsi_task *task)
{
	const struct kw_scsi_lun *lun = kw_scsi_visited_lun(task);

	if (lun && !lun->unit->is_saving)
		return lun;
	if (lun)
		TAILQ_INSERT_TAIL(&lun->unit->waiting_changes, &task->step, link);
	else
		kw_scsi_return(task);
	return NULL;
}

/* RESERVE and RELEASE */

static void reserve_or_release(struct kw_scsi_task *task, const struct kw_scsi_lun *lun)
{
	struct kw_scsi_unit *unit = lun->unit;
	const struct kw_scsi_nexus *nexus = task->nexus;

	if (unit->state.count > 0) {
		/* They do nothing for one whom a persistent reservation admits. */
		if (unit->state.type == KW_NOT_RESERVED || kw_scsi_unit_denials(unit, nexus))
			conflict(task);
	} else if (task->cdb[0] & RELEASE_BIT) {
		if (unit->reserver == nexus)
			kw_scsi_unit_unreserve(unit);
	} else if (unit->reserver && unit->reserver != nexus) {
		conflict(task);
	} else {
		unit->reserver = nexus;
		unit->reserved_lun = lun;
		kw_scsi_unit_publish(unit, NULL);
	}
}

static void visit_to_reserve(struct kw_task *step)
{
	struct kw_scsi_task *task = task_of(step);
	const struct kw_scsi_lun *lun = take_turn(task);

	if (!lun)
		return;
	reserve_or_release(task, lun);
	kw_scsi_return(task);
}

enum kw_scsi_progress kw_scsi_reserve(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	return kw_scsi_visit_control(task, visit_to_reserve, kw_scsi_end);
}

/* PERSISTENT RESERVE OUT */

struct change {
	struct kw_scsi_task *task;
	struct kw_scsi_unit *unit;
	struct kw_reservation_effects effects;
	/* Set aside first, so that nothing can fail once the file has the change. */
	struct kw_registrant_name *names;
	struct kw_scsi_fence_wait *fence;
	struct kw_task step;
	int save_result;
	struct kw_error err;
	struct kw_saved_reservation old;
	struct kw_saved_reservation draft;
};

static bool registers(const struct kw_scsi_task *task)
{
	enum out_action action = task->cdb[1] & KW_SCSI_ACTION_BITS;

	return action == REGISTER || action == REGISTER_AND_IGNORE;
}

static struct kw_reservation_request decode_request(const struct kw_scsi_task *task)
{
	static const enum kw_reservation_action actions[] = {
		[RESERVE] = KW_RESERVATION_ACQUIRE,
		[RELEASE] = KW_RESERVATION_RELEASE,
		[CLEAR] = KW_RESERVATION_CLEAR,
		[PREEMPT] = KW_RESERVATION_PREEMPT,
		[PREEMPT_AND_ABORT] = KW_RESERVATION_PREEMPT_AND_ABORT,
	};
	enum out_action action = task->cdb[1] & KW_SCSI_ACTION_BITS;
	const uint8_t *type = memchr(kw_scsi_type_codes, task->cdb[2], sizeof(kw_scsi_type_codes));
	struct kw_reservation_request request = {
		.key = task->keys[0],
		.other_key = task->keys[1],
		.ignore_key = action == REGISTER_AND_IGNORE,
		.type = type ? type - kw_scsi_type_codes : KW_NOT_RESERVED,
	};

	if (!registers(task))
		request.action = actions[action];
	else
		request.action =
			request.other_key ? KW_RESERVATION_REPLACE_KEY : KW_RESERVATION_UNREGISTER;
	return request;
}

/* For ALL_TG_PT: the initiator port's registrations at single ports become one. */
static bool merge_ports(struct change *change, const struct kw_reservation_request *request)
{
	const struct kw_reservation *old = &change->old.state;

	for (unsigned int i = 0; i < old->count; i++) {
		const struct kw_registrant *registrant = &old->registrants[i];

		if (kw_same_registrant(&registrant->id, &request->sender) ||
		    (!kw_same_registrant(&registrant->id, &change->task->nexus->id) &&
		     strcmp(change->old.names[i].initiator, change->task->nexus->initiator_port) !=
			     0))
			continue;
		if (registrant->key != request->key && !request->ignore_key)
			return false;
		kw_reservation_merge(&change->draft.state, registrant->id, request->sender);
	}
	return true;
}

static enum kw_reservation_verdict apply(struct change *change)
{
	const struct kw_scsi_task *task = change->task;
	struct kw_reservation *state = &change->draft.state;
	struct kw_reservation_request request = decode_request(task);

	request.sender = *kw_scsi_registrant_of(state, task->nexus);
	if (!registers(task))
		return kw_reservation_apply(state, &request, &change->effects);
	if (task->list_flags & ALL_PORTS_BIT) {
		request.sender = task->nexus->all_ports_id;
		if (!merge_ports(change, &request))
			return KW_RESERVATION_CONFLICT;
	}
	/* One who is not registered has the key 0. */
	if (!kw_reservation_find(state, &request.sender)) {
		if (request.key != 0 && !request.ignore_key)
			return KW_RESERVATION_CONFLICT;
		if (request.other_key == 0)
			return KW_RESERVATION_DONE;
		request.action = KW_RESERVATION_REGISTER;
	}
	state->persists = task->list_flags & PERSIST_BIT;
	return kw_reservation_apply(state, &request, &change->effects);
}

static void report_verdict(struct kw_scsi_task *task, enum kw_reservation_verdict verdict)
{
	switch (verdict) {
	case KW_RESERVATION_DONE:
		break;
	case KW_RESERVATION_CONFLICT:
		conflict(task);
		break;
	case KW_RESERVATION_BAD_TYPE:
		if ((task->cdb[1] & KW_SCSI_ACTION_BITS) == RELEASE)
			kw_scsi_fail(task, KW_SENSE_BAD_RELEASE);
		else
			kw_scsi_bad_cdb(task, 2, task->cdb[2] & 0xf0 ? 7 : 3);
		break;
	case KW_RESERVATION_BAD_KEY:
		kw_scsi_bad_list(task, 8, KW_WHOLE_BYTES);
		break;
	case KW_RESERVATION_FULL:
		kw_scsi_fail(task, KW_SENSE_NO_ROOM_TO_REGISTER);
		break;
	}
}

/* Only the sender can be new. */
static void name_registrants(struct change *change)
{
	const struct kw_scsi_nexus *nexus = change->task->nexus;
	const struct kw_saved_reservation *old = &change->old;
	struct kw_saved_reservation *draft = &change->draft;

	for (unsigned int i = 0; i < draft->state.count; i++) {
		const struct kw_registrant_id *id = &draft->state.registrants[i].id;
		const struct kw_registrant *known = kw_reservation_find(&old->state, id);
		struct kw_registrant_name *name = &draft->names[i];

		if (known) {
			*name = old->names[known - old->state.registrants];
		} else if (kw_scsi_is_iscsi(nexus)) {
			memcpy(name->initiator, nexus->initiator_port, sizeof(name->initiator));
			name->has_all_ports = !kw_same_registrant(id, &nexus->id);
			name->port = name->has_all_ports ? 0 : nexus->relative_port;
		}
	}
}

static void refuse_to_persist(struct kw_scsi_task *task, struct kw_scsi_unit *unit)
{
	if (!unit->has_asked_for_file)
		kw_log(KW_LOG_WARNING,
		       "An initiator wants reservations on LUN %u of %s to persist; "
		       "call scsi_set_ptpl_dir before adding LUNs",
		       task->lun, task->nexus->device->name);
	unit->has_asked_for_file = true;
	kw_scsi_bad_list(task, LIST_FLAGS, 0);
}

/* False, having given the task its status, if there is to be no change. */
static bool prepare(struct change *change)
{
	struct kw_scsi_task *task = change->task;
	struct kw_scsi_unit *unit = change->unit;
	bool fences = (task->cdb[1] & KW_SCSI_ACTION_BITS) == PREEMPT_AND_ABORT;

	memcpy(change->old.disk_uuid, unit->uuid, sizeof(unit->uuid));
	memcpy(change->draft.disk_uuid, unit->uuid, sizeof(unit->uuid));
	change->old.state = unit->state;
	change->draft.state = unit->state;
	if (unit->names)
		memcpy(change->old.names, unit->names, unit->state.count * sizeof(*unit->names));
	if (unit->reserver)
		conflict(task);
	else if (registers(task) && task->list_flags & PERSIST_BIT && !unit->file)
		refuse_to_persist(task, unit);
	else
		report_verdict(task, apply(change));
	if (task->status != KW_SCSI_GOOD)
		return false;
	name_registrants(change);
	size_t size = change->draft.state.count * sizeof(*change->names);

	change->names = size > 0 ? malloc(size) : NULL;
	change->fence = fences ? malloc(sizeof(*change->fence)) : NULL;
	if (change->names)
		memcpy(change->names, change->draft.names, size);
	if ((size > 0 && !change->names) || (fences && !change->fence))
		kw_scsi_refuse(task, KW_SCSI_BUSY);
	return task->status == KW_SCSI_GOOD;
}

static void abandon(struct change *change)
{
	kw_scsi_return(change->task);
	free(change->names);
	free(change->fence);
	free(change);
}

static void commit(struct change *change)
{
	kw_scsi_unit_set_state(change->unit, &change->draft.state, change->names);
	kw_scsi_unit_publish(change->unit, &change->effects);
	if (change->fence) {
		*change->fence =
			(struct kw_scsi_fence_wait){.task = change->task, .unit = change->unit};
		kw_scsi_return_after_fence(change->fence);
	} else {
		kw_scsi_return(change->task);
	}
	free(change);
}

/* What the file has takes effect, even if the task has been aborted meanwhile. */
static void after_saving(struct kw_task *step)
{
	struct change *change = KW_CONTAINER_OF(step, struct change, step);
	struct kw_scsi_task *task = change->task;
	struct kw_scsi_unit *unit = change->unit;
	struct kw_task *visit;

	unit->is_saving = false;
	if (change->save_result == 0) {
		commit(change);
	} else {
		kw_log(KW_LOG_ERROR, "Refusing a change of reservations on LUN %u of %s: %s",
		       task->lun, task->nexus->device->name, change->err.message);
		kw_scsi_fail(task, KW_SENSE_INTERNAL_FAILURE);
		abandon(change);
	}
	while (!unit->is_saving && (visit = TAILQ_FIRST(&unit->waiting_changes))) {
		TAILQ_REMOVE(&unit->waiting_changes, visit, link);
		visit->run(visit);
	}
	kw_scsi_unit_release(unit);
}

/* On a worker. */
static void save(struct kw_task *step)
{
	struct change *change = KW_CONTAINER_OF(step, struct change, step);

	change->save_result = kw_reservation_file_save(change->unit->file, &change->draft,
						       &change->old, &change->err);
	step->run = after_saving;
	kw_control_post(step);
}

static bool needs_saving(const struct change *change)
{
	const struct kw_reservation *old = &change->old.state;
	const struct kw_reservation *draft = &change->draft.state;

	return (old->persists || draft->persists) && memcmp(old, draft, sizeof(*old)) != 0;
}

static void visit_to_change(struct kw_task *step)
{
	struct kw_scsi_task *task = task_of(step);
	const struct kw_scsi_lun *lun = take_turn(task);

	if (!lun)
		return;
	struct change *change = calloc(1, sizeof(*change));

	if (!change) {
		kw_scsi_refuse(task, KW_SCSI_BUSY);
		kw_scsi_return(task);
		return;
	}
	change->task = task;
	change->unit = lun->unit;
	if (!prepare(change)) {
		abandon(change);
	} else if (!needs_saving(change)) {
		commit(change);
	} else {
		lun->unit->is_saving = true;
		lun->unit->references++;
		change->step.run = save;
		kw_workers_post(&change->step);
	}
}

enum kw_scsi_progress kw_scsi_parse_reserve_out(struct kw_scsi_task *task,
						struct kw_scsi_path *path)
{
	return task->length == LIST_SIZE ? KW_SCSI_READY
					 : kw_scsi_fail(task, KW_SENSE_BAD_LIST_LENGTH);
}

enum kw_scsi_progress kw_scsi_reserve_out(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	uint8_t list[LIST_SIZE];

	kw_scsi_copy_from_buffer(list, task, 0, sizeof(list));
	if (list[LIST_FLAGS] & NAMES_INITIATORS_BIT)
		return kw_scsi_bad_list(task, LIST_FLAGS, kw_highest_bit(NAMES_INITIATORS_BIT));
	task->list_flags = list[LIST_FLAGS];
	task->keys[0] = kw_get_be(&list[0], 8);
	task->keys[1] = kw_get_be(&list[8], 8);
	return kw_scsi_visit_control(task, visit_to_change, kw_scsi_end);
}
