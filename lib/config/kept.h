/* Kept calls, for this folder alone. All of it needs the control lock. */
#pragma once

#include "config/record.h"

#define KW_MAX_THINGS 2

/*
 * What a method's calls mean to each other. Each text names a thing, such as "subsystem {nqn}",
 * and stands for nothing in a call that lacks one of the parameters.
 */
struct kw_call_rule {
	const char *methods; /* A pattern. */
	const char *makes[KW_MAX_THINGS];
	const char *needs[KW_MAX_THINGS];
	const char *removes;
	const char *unless; /* With this parameter, it removes only a part of that. */
	/* A method that deletes what is left of it when its disk is lost. */
	const char *clear_with;
};

/* Never NULL. Only a call whose rule makes something can be kept. */
const struct kw_call_rule *kw_call_rule_of(const char *method);
enum kw_record_section kw_call_section(const char *method);
/*
 * Returns 0 or -ENOMEM. `*thing` is for the caller to free, and is NULL if there is no pattern, or
 * a parameter is missing.
 */
int kw_call_thing(const char *pattern, json_t *params, char **thing);
/* True if `thing` is `source`, or a bdev of that controller or split. Either may be NULL. */
bool kw_thing_comes_from(const char *thing, const char *source);
/* The calls in the order of the record, with each iSCSI LUN as a call that can fail alone. */
json_t *kw_calls_arrange(json_t *calls, json_t *startup_calls);

void kw_kept_calls_enable(bool enabled);
size_t kw_kept_calls_count(void);
/* Makes a call of a state file. If it fails and can be kept, it is, and this succeeds. */
int kw_kept_calls_restore(const char *method, json_t *params, struct kw_error *err);
/* Makes a client's call, unless it would take the place of a kept one. */
json_t *kw_kept_calls_guard(const struct kw_rpc_method *method, json_t *params,
			    struct kw_error *err);
/* Before a record is dropped or withdrawn: drops the kept calls of what a client is removing. */
void kw_kept_calls_follow_removal(void);
/* Keeps the call of a record that is about to be dropped, if that is for a lost disk. */
void kw_kept_calls_rescue(struct kw_record *record);

/* [{id, method, params, reason}] */
json_t *kw_kept_calls_list(struct kw_error *err);
/* Takes such a list from a predecessor. */
int kw_kept_calls_adopt(json_t *list, struct kw_error *err);
int kw_kept_calls_retry(struct kw_error *err);
/* With the kept calls that need it. Returns the list of them all. */
json_t *kw_kept_calls_forget(uint64_t id, struct kw_error *err);
