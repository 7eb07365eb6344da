/*
 * The rules of persistent reservations, for any front end. A state is plain data, and a request is
 * a pure function of it. Publishing the result, and telling and aborting hosts, is the caller's.
 */
#pragma once

#include "util/util.h"

#define KW_MAX_REGISTRANTS 128

enum kw_reservation_type {
	KW_NOT_RESERVED,
	KW_WRITE_EXCLUSIVE,
	KW_EXCLUSIVE_ACCESS,
	KW_WRITE_EXCLUSIVE_REGISTRANTS_ONLY,
	KW_EXCLUSIVE_ACCESS_REGISTRANTS_ONLY,
	KW_WRITE_EXCLUSIVE_ALL_REGISTRANTS,
	KW_EXCLUSIVE_ACCESS_ALL_REGISTRANTS,
	KW_RESERVATION_TYPES,
};

/* Only ever compared. A front end with longer names gives a digest. */
struct kw_registrant_id {
	uint8_t bytes[16];
};

struct kw_registrant {
	struct kw_registrant_id id;
	uint64_t key;
};

/* All zeros is the empty state. What is unused stays zero, so states compare as bytes. */
struct kw_reservation {
	uint32_t generation;
	uint8_t type;
	bool persists;
	uint16_t count;
	struct kw_registrant_id holder; /* Of a type that has only one. */
	struct kw_registrant registrants[KW_MAX_REGISTRANTS];
};

enum kw_reservation_action {
	KW_RESERVATION_REGISTER,
	KW_RESERVATION_UNREGISTER,
	KW_RESERVATION_REPLACE_KEY,
	KW_RESERVATION_ACQUIRE,
	KW_RESERVATION_PREEMPT,
	KW_RESERVATION_PREEMPT_AND_ABORT,
	KW_RESERVATION_RELEASE,
	KW_RESERVATION_CLEAR,
	KW_RESERVATION_ACTIONS,
};

struct kw_reservation_request {
	enum kw_reservation_action action;
	struct kw_registrant_id sender;
	uint64_t key;	    /* The sender's current one. */
	uint64_t other_key; /* Its new one, or the one to preempt. */
	bool ignore_key;    /* Counts only for unregistering and replacing. */
	uint8_t type;
};

enum kw_reservation_verdict {
	KW_RESERVATION_DONE,
	KW_RESERVATION_CONFLICT,
	KW_RESERVATION_BAD_TYPE,
	KW_RESERVATION_BAD_KEY,
	KW_RESERVATION_FULL,
};

enum kw_reservation_notice {
	KW_NOTICE_REGISTRATION_PREEMPTED = 1,
	KW_NOTICE_RESERVATION_RELEASED,
	KW_NOTICE_RESERVATION_PREEMPTED,
};

/* Whom a request concerns: each at most once, and never its sender. */
struct kw_reservation_effects {
	unsigned int count;
	struct kw_reservation_effect {
		struct kw_registrant_id id;
		enum kw_reservation_notice notice;
		bool abort;
	} list[KW_MAX_REGISTRANTS];
};

/* Any verdict but KW_RESERVATION_DONE leaves the state as it was, and has no effects. */
enum kw_reservation_verdict kw_reservation_apply(struct kw_reservation *state,
						 const struct kw_reservation_request *request,
						 struct kw_reservation_effects *effects);

/* A registrant takes another ID, with all that it holds. If that has a key already, it keeps it. */
void kw_reservation_merge(struct kw_reservation *state, struct kw_registrant_id from,
			  struct kw_registrant_id into);

/* In these three, an `id` of NULL is someone who cannot be a registrant. */
const struct kw_registrant *kw_reservation_find(const struct kw_reservation *state,
						const struct kw_registrant_id *id);
bool kw_reservation_is_held_by(const struct kw_reservation *state,
			       const struct kw_registrant_id *id);
bool kw_reservation_allows(const struct kw_reservation *state, const struct kw_registrant_id *id,
			   bool writes);

static inline bool kw_reservation_has_one_holder(const struct kw_reservation *state)
{
	return state->type != KW_NOT_RESERVED && state->type < KW_WRITE_EXCLUSIVE_ALL_REGISTRANTS;
}

static inline bool kw_same_registrant(const struct kw_registrant_id *a,
				      const struct kw_registrant_id *b)
{
	return __builtin_memcmp(a, b, sizeof(*a)) == 0;
}
