/* Kept calls: those that are wanted, but cannot be made while something is missing. */
#include "config/kept_list.h"
#include "config/source.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#define MAX_THING_SIZE 1024

struct kw_kept_list kw_kept_calls = TAILQ_HEAD_INITIALIZER(kw_kept_calls);
static size_t call_count;
static uint64_t last_id;

_Thread_local struct kw_kept_replay kw_kept_replay;

size_t kw_kept_calls_count(void)
{
	return call_count;
}

/* The list */

static void release(struct kw_kept *kept)
{
	for (size_t i = 0; i < KW_MAX_THINGS; i++) {
		free(kept->makes[i]);
		free(kept->needs[i]);
	}
	free(kept);
}

/* NULL for want of memory. */
static struct kw_kept *create(const char *method, json_t *params)
{
	const struct kw_call_rule *rule = kw_call_rule_of(method);
	size_t size = strlen(method) + 1;
	struct kw_kept *kept = calloc(1, sizeof(*kept) + size);

	if (!kept)
		return NULL;
	memcpy(kept->method, method, size);
	for (size_t i = 0; i < KW_MAX_THINGS; i++) {
		if (kw_call_thing(rule->makes[i], params, &kept->makes[i]) != 0 ||
		    kw_call_thing(rule->needs[i], params, &kept->needs[i]) != 0) {
			release(kept);
			return NULL;
		}
	}
	return kept;
}

struct kw_kept *kw_kept_add(const char *method, json_t *params, const char *reason,
			    struct kw_error *err)
{
	struct kw_kept *kept = create(method, params);

	if (!kept) {
		kw_config_no_memory(err);
		return NULL;
	}
	kept->record = kw_record_add(kw_call_section(method), kept->method,
				     params ? json_deep_copy(params) : json_object(), err);
	if (!kept->record) {
		release(kept);
		return NULL;
	}
	kept->record->is_only_wanted = true;
	/* The loader's mark suits only the calls beside which it stood. */
	kw_record_unset(kept->record, "wait_for");
	kept->id = ++last_id;
	kw_error_set(&kept->reason, 0, "%s", reason);
	TAILQ_INSERT_TAIL(&kw_kept_calls, kept, link);
	call_count++;
	return kept;
}

void kw_kept_report(const struct kw_kept *kept)
{
	kw_log(KW_LOG_WARNING, "Keeping call %" PRIu64 ", %s%s%s, for later: %s", kept->id,
	       kept->method, kept->makes[0] ? " of " : "", kept->makes[0] ? kept->makes[0] : "",
	       kept->reason.message);
}

void kw_kept_discard(struct kw_kept *kept)
{
	TAILQ_REMOVE(&kw_kept_calls, kept, link);
	call_count--;
	kw_record_drop(kept->record);
	release(kept);
}

struct kw_kept *kw_kept_find(uint64_t id)
{
	struct kw_kept *kept;

	TAILQ_FOREACH(kept, &kw_kept_calls, link) {
		if (kept->id == id)
			break;
	}
	return kept;
}

bool kw_kept_makes(const struct kw_kept *kept, const char *thing)
{
	return kw_thing_comes_from(thing, kept->makes[0]) ||
	       kw_thing_comes_from(thing, kept->makes[1]);
}

bool kw_kept_needs(const struct kw_kept *kept, const char *source)
{
	return kw_thing_comes_from(kept->needs[0], source) ||
	       kw_thing_comes_from(kept->needs[1], source);
}

struct kw_kept *kw_kept_find_such(bool (*test)(const struct kw_kept *, const char *),
				  const char *thing)
{
	struct kw_kept *kept;

	TAILQ_FOREACH(kept, &kw_kept_calls, link) {
		if (kept->id != kw_kept_replay.id && test(kept, thing))
			break;
	}
	return kept;
}

json_t *kw_kept_describe(const struct kw_kept *kept)
{
	return json_pack("{sI ss sO so}", "id", (json_int_t)kept->id, "method", kept->method,
			 "params", kept->record->params, "reason", kw_json_message(&kept->reason));
}

json_t *kw_kept_describe_all(bool only_doomed, struct kw_error *err)
{
	json_t *list = json_array();
	const struct kw_kept *kept;

	TAILQ_FOREACH(kept, &kw_kept_calls, link) {
		if ((kept->is_doomed || !only_doomed) &&
		    json_array_append_new(list, kw_kept_describe(kept)) != 0) {
			json_decref(list);
			return kw_rpc_fail(err, -ENOMEM, "no memory to list the kept calls");
		}
	}
	return list;
}

json_t *kw_kept_calls_list(struct kw_error *err)
{
	return kw_kept_describe_all(false, err);
}

int kw_kept_calls_adopt(json_t *list, struct kw_error *err)
{
	uint64_t highest = 0;
	size_t index;
	json_t *entry;

	json_array_foreach(list, index, entry) {
		const char *method;
		const char *reason;
		json_int_t id;
		json_t *params;

		if (json_unpack(entry, "{sI ss so ss}", "id", &id, "method", &method, "params",
				&params, "reason", &reason) != 0)
			return kw_fail(err, -EPROTO, "a kept call is malformed");

		struct kw_kept *kept = kw_kept_add(method, params, reason, err);

		if (!kept)
			return -1;
		kept->id = (uint64_t)id;
		highest = KW_MAX(highest, kept->id);
	}
	last_id = highest;
	return 0;
}

/* Reservations of names and numbers */

bool kw_kept_call_holds(const char *format, ...)
{
	char thing[MAX_THING_SIZE];
	va_list values;

	if (call_count == 0)
		return false;
	va_start(values, format);
	vsnprintf(thing, sizeof(thing), format, values);
	va_end(values);
	return kw_kept_find_such(kw_kept_makes, thing) != NULL;
}

bool kw_kept_call_needs(const char *kind, const char *name)
{
	char thing[MAX_THING_SIZE];

	snprintf(thing, sizeof(thing), "%s %s", kind, name);
	return kw_kept_find_such(kw_kept_needs, thing) != NULL;
}

int kw_kept_refuse(const char *thing, const struct kw_kept *holder, struct kw_error *err)
{
	return kw_fail(err, -EEXIST,
		       "%s is reserved by kept call %" PRIu64 ", %s; make that with "
		       "state_retry_kept_calls, or drop it with state_forget_kept_call",
		       thing, holder->id, holder->method);
}

int kw_kept_calls_check_bdev_name(const char *name, struct kw_error *err)
{
	char thing[MAX_THING_SIZE];

	snprintf(thing, sizeof(thing), "bdev %s", name);

	const struct kw_kept *holder = kw_kept_find_such(kw_kept_makes, thing);

	if (!holder)
		holder = kw_kept_find_such(kw_kept_needs, thing);
	return holder && !kw_kept_replay.is_running ? kw_kept_refuse(thing, holder, err) : 0;
}
