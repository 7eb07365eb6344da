/* Making a state file's calls, and making the kept ones again. */
#include "config/kept_list.h"
#include "config/source.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define ADD_LISTENER "nvmf_subsystem_add_listener"
/* It also marks such a listener, for a successor too. */
#define NO_DISK_YET "every disk of its subsystem is missing"

static bool is_retrying;

static bool adds_namespace_to(const struct kw_record *record, json_t *nqn)
{
	return strcmp(record->method, KW_ADD_NAMESPACE) == 0 &&
	       json_equal(json_object_get(record->params, "nqn"), nqn);
}

static bool lacks_every_disk(json_t *nqn)
{
	const struct kw_kept *kept;

	TAILQ_FOREACH(kept, &kw_kept_calls, link) {
		if (adds_namespace_to(kept->record, nqn))
			break;
	}
	for (struct kw_record *record = NULL; kept && (record = kw_record_next(record));) {
		if (!record->is_only_wanted && adds_namespace_to(record, nqn))
			return false;
	}
	return kept != NULL;
}

static int check_needs(const char *method, json_t *params, struct kw_error *err)
{
	const struct kw_call_rule *rule = kw_call_rule_of(method);
	const struct kw_kept *maker = NULL;

	/* A host that cannot connect keeps waiting. One that finds its disk gone fails its I/O. */
	if (strcmp(method, ADD_LISTENER) == 0 && lacks_every_disk(json_object_get(params, "nqn")))
		return kw_fail(err, -ENODEV, NO_DISK_YET);
	for (size_t i = 0; i < KW_MAX_THINGS && !maker; i++) {
		char *thing;

		if (kw_call_thing(rule->needs[i], params, &thing) != 0)
			return kw_config_no_memory(err);
		maker = kw_kept_find_such(kw_kept_makes, thing);
		if (maker)
			kw_error_set(err, -ENODEV, "it needs %s, from kept call %" PRIu64, thing,
				     maker->id);
		free(thing);
	}
	return maker ? -1 : 0;
}

static int replay(uint64_t id, const char *method, json_t *params, struct kw_error *err)
{
	json_t *result = NULL;

	kw_kept_replay = (struct kw_kept_replay){.is_running = true, .id = id};
	if (kw_kept_calls_count() == 0 || check_needs(method, params, err) == 0)
		result = kw_rpc_call_locked(method, params, err);
	kw_kept_replay = (struct kw_kept_replay){0};

	int status = result ? 0 : -1;

	json_decref(result);
	return status;
}

int kw_kept_calls_restore(const char *method, json_t *params, struct kw_error *err)
{
	if (replay(0, method, params, err) == 0)
		return 0;
	if (!kw_call_rule_of(method)->makes[0])
		return -1;

	const struct kw_kept *kept = kw_kept_add(method, params, err->message, err);

	if (kept)
		kw_kept_report(kept);
	return kept ? 0 : -1;
}

static void retry(uint64_t id, const char *method, json_t *params)
{
	const char *clear_with = kw_call_rule_of(method)->clear_with;
	struct kw_error err;

	if (clear_with) {
		json_t *name = json_pack("{sO}", "ctrlr", json_object_get(params, "ctrlr"));

		json_decref(kw_rpc_call_locked(clear_with, name, &err));
		json_decref(name);
	}

	struct kw_kept *kept = kw_kept_find(id);

	if (!kept)
		return;
	kept->is_being_made = true;

	int status = replay(id, method, params, &err);

	/* Again, because the call may have released the lock. */
	kept = kw_kept_find(id);
	if (kept && status == 0) {
		kw_kept_discard(kept);
	} else if (kept) {
		kept->is_being_made = false;
		kept->reason = err;
		/* What it needs may just have been recorded anew. */
		kw_record_move_to_end(kept->record);
	}
}

/* Steals the list. */
static void retry_each(json_t *list)
{
	size_t index;
	json_t *entry;

	json_array_foreach(list, index, entry)
		retry((uint64_t)json_integer_value(json_object_get(entry, "id")),
		      json_string_value(json_object_get(entry, "method")),
		      json_object_get(entry, "params"));
	json_decref(list);
}

static void open_listeners(json_t *only_nqn)
{
	json_t *list = json_array();
	const struct kw_kept *kept;

	TAILQ_FOREACH(kept, &kw_kept_calls, link) {
		json_t *nqn = json_object_get(kept->record->params, "nqn");

		if (strcmp(kept->reason.message, NO_DISK_YET) == 0 &&
		    (!only_nqn || json_equal(nqn, only_nqn)) && !lacks_every_disk(nqn))
			json_array_append_new(list, kw_kept_describe(kept));
	}
	retry_each(list);
}

int kw_kept_calls_retry(struct kw_error *err)
{
	if (is_retrying)
		return kw_fail(err, -EBUSY, "the kept calls are being retried already");

	json_t *list = kw_kept_calls_list(err);

	if (!list)
		return -1;
	is_retrying = true;
	retry_each(list);
	is_retrying = false;
	open_listeners(NULL);
	return 0;
}

void kw_kept_open_listeners(json_t *nqn)
{
	/* A retry opens them itself, once every disk has had its turn. */
	if (!is_retrying)
		open_listeners(nqn);
}
