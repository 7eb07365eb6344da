/* The list of kept calls, for the kept_*.c files. All of it needs the control lock. */
#pragma once

#include "config/kept.h"

#define KW_ADD_NAMESPACE "nvmf_subsystem_add_ns"

struct kw_kept {
	TAILQ_ENTRY(kw_kept) link;
	uint64_t id;
	struct kw_record *record;
	char *makes[KW_MAX_THINGS];
	char *needs[KW_MAX_THINGS];
	bool is_doomed;
	bool is_being_made; /* By a handler that may have released the lock. */
	struct kw_error reason;
	char method[];
};

/* Each is after those that it needs. Only kept.c adds and removes. */
extern TAILQ_HEAD(kw_kept_list, kw_kept) kw_kept_calls;

/* A saved call that this thread is making, and which may therefore take what is reserved for it. */
extern _Thread_local struct kw_kept_replay {
	bool is_running;
	uint64_t id; /* 0 unless the call is a kept one. */
} kw_kept_replay;

/* kept.c */

/* Borrows `params`. */
struct kw_kept *kw_kept_add(const char *method, json_t *params, const char *reason,
			    struct kw_error *err);
void kw_kept_report(const struct kw_kept *kept);
void kw_kept_discard(struct kw_kept *kept);
struct kw_kept *kw_kept_find(uint64_t id);
bool kw_kept_makes(const struct kw_kept *kept, const char *thing);
bool kw_kept_needs(const struct kw_kept *kept, const char *source);
/* The first that passes the test, other than the one that this thread is making. */
struct kw_kept *kw_kept_find_such(bool (*test)(const struct kw_kept *, const char *),
				  const char *thing);
json_t *kw_kept_describe(const struct kw_kept *kept);
json_t *kw_kept_describe_all(bool only_doomed, struct kw_error *err);
/* Fails, saying that `holder` reserves the thing. */
int kw_kept_refuse(const char *thing, const struct kw_kept *holder, struct kw_error *err);

/* kept_making.c */

/* Opens the listeners that wait for a disk no more, of one subsystem or, with NULL, of all. */
void kw_kept_open_listeners(json_t *nqn);

/* kept_clients.c */

/* The changing method that this thread is running for a client, or NULL. */
const char *kw_kept_client_method(void);
