/* What clients' calls do to the kept ones: they forget them, or are refused for their sake. */
#include "config/kept_list.h"

#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* A handler may release the lock, so what it is running for belongs to its thread. */
static _Thread_local const char *client_method;
static _Thread_local const char *removed_thing; /* Until its kept calls have been dropped. */

/* Forgetting */

/* It might yet succeed, and so bring back what the client was told had gone. */
static json_t *refuse_to_forget(const struct kw_kept *kept, struct kw_error *err)
{
	return kw_rpc_fail(err, -EBUSY,
			   "kept call %" PRIu64 ", %s, is being made; try again when "
			   "state_retry_kept_calls has returned",
			   kept->id, kept->method);
}

static bool needs_doomed(const struct kw_kept *kept)
{
	const struct kw_kept *earlier;

	TAILQ_FOREACH(earlier, &kw_kept_calls, link) {
		if (earlier->is_doomed && (kw_kept_needs(kept, earlier->makes[0]) ||
					   kw_kept_needs(kept, earlier->makes[1])))
			return true;
	}
	return false;
}

/* [[needs, makes]] of the stacked bdevs that are not kept, and so outlast their base. */
static json_t *list_stacks(void)
{
	json_t *stacks = json_array();

	for (const struct kw_record *record = NULL; (record = kw_record_next(record));) {
		if (record->section != KW_RECORD_BDEV || record->is_only_wanted)
			continue;

		const struct kw_call_rule *rule = kw_call_rule_of(record->method);
		char *needs = NULL;
		char *makes = NULL;

		if (kw_call_thing(rule->needs[0], record->params, &needs) == 0 && needs &&
		    kw_call_thing(rule->makes[0], record->params, &makes) == 0 && makes)
			json_array_append_new(stacks, json_pack("[ss]", needs, makes));
		free(needs);
		free(makes);
	}
	return stacks;
}

/* Otherwise a namespace would return, with its identity, on the next base of that name. */
static void doom_above(const char *base, json_t *stacks)
{
	json_t *gone = json_pack("[s*]", base);
	struct kw_kept *kept;

	for (size_t next = 0; next < json_array_size(gone); next++) {
		const char *source = json_string_value(json_array_get(gone, next));

		TAILQ_FOREACH(kept, &kw_kept_calls, link)
			kept->is_doomed = kept->is_doomed || kw_kept_needs(kept, source);
		for (size_t i = json_array_size(stacks); i-- > 0;) {
			json_t *stack = json_array_get(stacks, i);

			if (!kw_thing_comes_from(json_string_value(json_array_get(stack, 0)),
						 source))
				continue;
			json_array_append(gone, json_array_get(stack, 1));
			json_array_remove(stacks, i);
		}
	}
	json_decref(gone);
}

/*
 * With those that need them, or need `removed`, which may be NULL. Returns the list of them all, or
 * NULL for want of memory.
 */
static json_t *discard_doomed(const char *removed, struct kw_error *err)
{
	json_t *stacks = list_stacks();
	struct kw_kept *kept;
	struct kw_kept *next;

	doom_above(removed, stacks);
	TAILQ_FOREACH(kept, &kw_kept_calls, link) {
		kept->is_doomed = kept->is_doomed || needs_doomed(kept);
		if (kept->is_doomed && kept->record->section == KW_RECORD_BDEV)
			doom_above(kept->makes[0], stacks);
	}
	json_decref(stacks);

	json_t *list = kw_kept_describe_all(true, err);

	TAILQ_FOREACH_SAFE(kept, &kw_kept_calls, link, next) {
		if (kept->is_doomed) {
			kw_log(KW_LOG_NOTICE, "Forgetting kept call %" PRIu64 ", %s", kept->id,
			       kept->method);
			kw_kept_discard(kept);
		}
	}
	return list;
}

json_t *kw_kept_calls_forget(uint64_t id, struct kw_error *err)
{
	struct kw_kept *kept = kw_kept_find(id);

	if (!kept)
		return kw_rpc_fail(
			err, -ENOENT,
			"no kept call has the id %" PRIu64 "; state_get_kept_calls lists them", id);
	if (kept->is_being_made)
		return refuse_to_forget(kept, err);
	kept->is_doomed = true;
	return discard_doomed(NULL, err);
}

/* Clients' calls */

static bool makes_exactly(const struct kw_kept *kept, const char *thing)
{
	return kw_kept_makes(kept, thing) && (kw_thing_comes_from(kept->makes[0], thing) ||
					      kw_thing_comes_from(kept->makes[1], thing));
}

/* With the first change that the removal makes, so that no save comes between the two. */
void kw_kept_calls_follow_removal(void)
{
	const char *thing = removed_thing;
	struct kw_error unused;
	struct kw_kept *kept;

	if (!thing)
		return;
	removed_thing = NULL;
	TAILQ_FOREACH(kept, &kw_kept_calls, link)
		kept->is_doomed = makes_exactly(kept, thing) || kw_kept_needs(kept, thing);
	json_decref(discard_doomed(thing, &unused));
}

/* A bdev is deleted only by a method of its own kind, such as bdev_aio_. */
static const struct kw_kept *find_to_remove(const char *method, const char *thing)
{
	const struct kw_kept *kept = kw_kept_find_such(makes_exactly, thing);
	size_t length = strlen("bdev_");

	if (!kept || fnmatch("bdev_*", method, 0) != 0)
		return kept;
	length += strcspn(method + length, "_") + 1;
	return strncmp(kept->method, method, length) == 0 ? kept : NULL;
}

/* A method that removes a thing also removes a kept one, and the kept calls that need it. */
static json_t *call_to_remove(const char *method, json_t *params, const char *thing,
			      struct kw_error *err)
{
	removed_thing = thing;

	json_t *result = kw_rpc_call_locked(method, params, err);

	/* What is busy is there still, like a vhost controller that has lost its disk. */
	bool is_absent = !result && removed_thing && err->code != -EBUSY;
	const struct kw_kept *kept = is_absent ? find_to_remove(method, thing) : NULL;

	if (kept)
		result = kept->is_being_made ? refuse_to_forget(kept, err) : json_true();
	if (result)
		kw_kept_calls_follow_removal();
	removed_thing = NULL;
	return result;
}

static json_t *call_beside_kept(const struct kw_rpc_method *method, json_t *params,
				struct kw_error *err)
{
	const struct kw_call_rule *rule = kw_call_rule_of(method->name);

	if (kw_rpc_check(method, params, err) != 0)
		return NULL;

	bool removes = rule->removes && !(rule->unless && json_object_get(params, rule->unless));
	char *thing;

	if (kw_call_thing(removes ? rule->removes : rule->makes[0], params, &thing) != 0)
		return kw_rpc_fail(err, -ENOMEM, "%s: %s was not run", kw_strerror(ENOMEM),
				   method->name);

	const struct kw_kept *holder = removes ? NULL : kw_kept_find_such(kw_kept_makes, thing);
	size_t count_before = kw_kept_calls_count();
	json_t *result = NULL;

	if (holder)
		kw_kept_refuse(thing, holder, err);
	else if (removes)
		result = call_to_remove(method->name, params, thing, err);
	else
		result = kw_rpc_call_locked(method->name, params, err);
	free(thing);
	if (kw_kept_calls_count() < count_before || strcmp(method->name, KW_ADD_NAMESPACE) == 0)
		kw_kept_open_listeners(json_object_get(params, "nqn"));
	return result;
}

json_t *kw_kept_calls_guard(const struct kw_rpc_method *method, json_t *params,
			    struct kw_error *err)
{
	client_method = method->name;

	json_t *result = kw_kept_calls_count() > 0 ? call_beside_kept(method, params, err)
						   : kw_rpc_call_locked(method->name, params, err);

	client_method = NULL;
	return result;
}

const char *kw_kept_client_method(void)
{
	return client_method;
}
