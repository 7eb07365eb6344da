/* Who may do what under a reservation, and how each request changes it. */
#include "reservation/reservation.h"

#include <string.h>

/* Questions */

const struct kw_registrant *kw_reservation_find(const struct kw_reservation *state,
						const struct kw_registrant_id *id)
{
	for (unsigned int i = 0; id && i < state->count; i++) {
		if (kw_same_registrant(&state->registrants[i].id, id))
			return &state->registrants[i];
	}
	return NULL;
}

bool kw_reservation_is_held_by(const struct kw_reservation *state,
			       const struct kw_registrant_id *id)
{
	if (kw_reservation_has_one_holder(state))
		return id && kw_same_registrant(&state->holder, id);
	return state->type != KW_NOT_RESERVED && kw_reservation_find(state, id);
}

static bool admits_registrants(uint8_t type)
{
	return type >= KW_WRITE_EXCLUSIVE_REGISTRANTS_ONLY;
}

static bool restricts_reads(uint8_t type)
{
	return type == KW_EXCLUSIVE_ACCESS || type == KW_EXCLUSIVE_ACCESS_REGISTRANTS_ONLY ||
	       type == KW_EXCLUSIVE_ACCESS_ALL_REGISTRANTS;
}

bool kw_reservation_allows(const struct kw_reservation *state, const struct kw_registrant_id *id,
			   bool writes)
{
	if (state->type == KW_NOT_RESERVED || (!writes && !restricts_reads(state->type)))
		return true;
	if (admits_registrants(state->type))
		return kw_reservation_find(state, id) != NULL;
	return kw_reservation_is_held_by(state, id);
}

/* Steps */

struct transition {
	struct kw_reservation *state;
	const struct kw_reservation_request *request;
	struct kw_reservation_effects *effects;
};

static bool is_sender(const struct transition *t, const struct kw_registrant *registrant)
{
	return kw_same_registrant(&registrant->id, &t->request->sender);
}

static void tell(const struct transition *t, const struct kw_registrant *registrant,
		 enum kw_reservation_notice notice)
{
	if (is_sender(t, registrant))
		return;
	t->effects->list[t->effects->count++] = (struct kw_reservation_effect){
		.id = registrant->id,
		.notice = notice,
		.abort = notice == KW_NOTICE_REGISTRATION_PREEMPTED &&
			 t->request->action == KW_RESERVATION_PREEMPT_AND_ABORT,
	};
}

static void tell_all(const struct transition *t, enum kw_reservation_notice notice)
{
	for (unsigned int i = 0; i < t->state->count; i++)
		tell(t, &t->state->registrants[i], notice);
}

static void drop_reservation(struct kw_reservation *state)
{
	state->type = KW_NOT_RESERVED;
	state->holder = (struct kw_registrant_id){0};
}

static void reserve_for_sender(const struct transition *t)
{
	drop_reservation(t->state);
	t->state->type = t->request->type;
	if (kw_reservation_has_one_holder(t->state))
		t->state->holder = t->request->sender;
}

static void release_and_tell(const struct transition *t)
{
	if (admits_registrants(t->state->type))
		tell_all(t, KW_NOTICE_RESERVATION_RELEASED);
	drop_reservation(t->state);
}

static void remove_at(struct kw_reservation *state, size_t index)
{
	struct kw_registrant *list = state->registrants;

	state->count--;
	memmove(&list[index], &list[index + 1], (state->count - index) * sizeof(*list));
	list[state->count] = (struct kw_registrant){0};
	if (state->count == 0)
		drop_reservation(state);
}

/* Registering */

static enum kw_reservation_verdict add_sender(const struct transition *t)
{
	if (t->state->count == KW_MAX_REGISTRANTS)
		return KW_RESERVATION_FULL;
	t->state->registrants[t->state->count++] =
		(struct kw_registrant){.id = t->request->sender, .key = t->request->other_key};
	return KW_RESERVATION_DONE;
}

static enum kw_reservation_verdict change_registration(const struct transition *t,
						       const struct kw_registrant *own)
{
	const struct kw_reservation_request *request = t->request;
	struct kw_reservation *state = t->state;
	bool replaces = request->action == KW_RESERVATION_REPLACE_KEY;

	if (request->action == KW_RESERVATION_REGISTER && own)
		return own->key == request->other_key ? KW_RESERVATION_DONE
						      : KW_RESERVATION_CONFLICT;
	if (request->action == KW_RESERVATION_REGISTER || (replaces && request->ignore_key && !own))
		return add_sender(t);
	if (!own || (own->key != request->key && !request->ignore_key))
		return KW_RESERVATION_CONFLICT;
	if (replaces) {
		state->registrants[own - state->registrants].key = request->other_key;
		return KW_RESERVATION_DONE;
	}
	if (kw_reservation_has_one_holder(state) && kw_reservation_is_held_by(state, &own->id))
		release_and_tell(t);
	remove_at(state, own - state->registrants);
	return KW_RESERVATION_DONE;
}

void kw_reservation_merge(struct kw_reservation *state, struct kw_registrant_id from,
			  struct kw_registrant_id into)
{
	size_t index = kw_reservation_find(state, &from) - state->registrants;

	if (kw_reservation_has_one_holder(state) && kw_same_registrant(&state->holder, &from))
		state->holder = into;
	if (kw_reservation_find(state, &into))
		remove_at(state, index);
	else
		state->registrants[index].id = into;
}

/* Reserving */

static enum kw_reservation_verdict acquire(const struct transition *t)
{
	if (t->state->type == KW_NOT_RESERVED)
		reserve_for_sender(t);
	if (t->state->type != t->request->type ||
	    !kw_reservation_is_held_by(t->state, &t->request->sender))
		return KW_RESERVATION_CONFLICT;
	return KW_RESERVATION_DONE;
}

enum victims {
	ALL_WITH_THE_KEY,
	OTHERS_WITH_THE_KEY,
	ALL_OTHERS,
};

/* False if there were none. */
static bool remove_victims(const struct transition *t, enum victims victims)
{
	unsigned int before = t->state->count;

	for (unsigned int i = before; i-- > 0;) {
		const struct kw_registrant *registrant = &t->state->registrants[i];

		if (victims != ALL_OTHERS && registrant->key != t->request->other_key)
			continue;
		if (victims != ALL_WITH_THE_KEY && is_sender(t, registrant))
			continue;
		tell(t, registrant, KW_NOTICE_REGISTRATION_PREEMPTED);
		remove_at(t->state, i);
	}
	return t->state->count < before;
}

static enum kw_reservation_verdict take_over(const struct transition *t, enum victims victims)
{
	remove_victims(t, victims);
	if (t->state->type != t->request->type)
		tell_all(t, KW_NOTICE_RESERVATION_RELEASED);
	reserve_for_sender(t);
	return KW_RESERVATION_DONE;
}

static enum kw_reservation_verdict preempt(const struct transition *t)
{
	const struct kw_reservation *state = t->state;
	uint64_t key = t->request->other_key;

	if (kw_reservation_has_one_holder(state)) {
		if (kw_reservation_find(state, &state->holder)->key == key)
			return take_over(t, OTHERS_WITH_THE_KEY);
		if (key == 0)
			return KW_RESERVATION_BAD_KEY;
	} else if (state->type != KW_NOT_RESERVED && key == 0) {
		return take_over(t, ALL_OTHERS);
	}
	return remove_victims(t, ALL_WITH_THE_KEY) ? KW_RESERVATION_DONE : KW_RESERVATION_CONFLICT;
}

static enum kw_reservation_verdict release(const struct transition *t)
{
	if (!kw_reservation_is_held_by(t->state, &t->request->sender))
		return KW_RESERVATION_DONE;
	if (t->state->type != t->request->type)
		return KW_RESERVATION_BAD_TYPE;
	release_and_tell(t);
	return KW_RESERVATION_DONE;
}

static enum kw_reservation_verdict clear(const struct transition *t)
{
	tell_all(t, KW_NOTICE_RESERVATION_PREEMPTED);
	while (t->state->count > 0)
		remove_at(t->state, t->state->count - 1);
	return KW_RESERVATION_DONE;
}

static enum kw_reservation_verdict decide(const struct transition *t)
{
	const struct kw_reservation_request *request = t->request;
	const struct kw_registrant *own = kw_reservation_find(t->state, &request->sender);
	enum kw_reservation_action action = request->action;

	if (action <= KW_RESERVATION_REPLACE_KEY)
		return change_registration(t, own);
	if (action <= KW_RESERVATION_PREEMPT_AND_ABORT &&
	    (request->type == KW_NOT_RESERVED || request->type >= KW_RESERVATION_TYPES))
		return KW_RESERVATION_BAD_TYPE;
	if (!own || own->key != request->key)
		return KW_RESERVATION_CONFLICT;
	switch (action) {
	case KW_RESERVATION_ACQUIRE:
		return acquire(t);
	case KW_RESERVATION_RELEASE:
		return release(t);
	case KW_RESERVATION_CLEAR:
		return clear(t);
	default:
		return preempt(t);
	}
}

enum kw_reservation_verdict kw_reservation_apply(struct kw_reservation *state,
						 const struct kw_reservation_request *request,
						 struct kw_reservation_effects *effects)
{
	const struct transition transition = {state, request, effects};

	effects->count = 0;
	enum kw_reservation_verdict verdict = decide(&transition);

	if (verdict == KW_RESERVATION_DONE && request->action != KW_RESERVATION_ACQUIRE &&
	    request->action != KW_RESERVATION_RELEASE)
		state->generation++;
	return verdict;
}
