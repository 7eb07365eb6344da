/* Makes a configuration's calls, in two passes. */
#include "config/load.h"
#include "config/kept.h"
#include "config/plan.h"
#include "reactor/reactor.h"

#include <stdlib.h>
#include <string.h>

/* Between the two passes. Guarded by the control lock, like `started`. */
static struct kw_config_plan waiting;
static bool started;

static int make_call(const struct kw_config_plan *plan, json_t *call, struct kw_error *err)
{
	const char *method = kw_call_text(call, "method");
	json_t *params = json_object_get(call, "params");

	if (plan->restores && !kw_rpc_in_startup())
		return kw_kept_calls_restore(method, params, err);

	json_t *result = kw_rpc_call_locked(method, params, err);
	int status = result ? 0 : -1;

	json_decref(result);
	return status;
}

static int make_calls(const struct kw_config_plan *plan, json_t *calls, struct kw_error *err)
{
	for (size_t i = 0; i < json_array_size(calls); i++) {
		json_t *call = json_array_get(calls, i);

		if (make_call(plan, call, err) != 0 && kw_config_report(plan, call, err) != 0)
			return -1;
	}
	return 0;
}

/* A change during STARTUP rewrites the state file, which must not lose the calls that wait. */
static int record_waiting_calls(struct kw_error *err)
{
	size_t index;
	json_t *call;

	json_array_foreach(waiting.runtime_calls, index, call) {
		const char *method = kw_call_text(call, "method");
		json_t *params = json_object_get(call, "params");

		/* A seed has it. In the record it would shift the journal's positions. */
		if (strcmp(method, KW_CLOSING_BDEV_METHOD) == 0)
			continue;

		struct kw_record *record =
			kw_record_add(kw_call_section(method), method,
				      params ? json_deep_copy(params) : json_object(), err);

		if (!record)
			return -1;
		record->is_only_wanted = true;
	}
	return 0;
}

/* No call has been kept yet, so they are the only ones that are not live. */
static void drop_waiting_records(void)
{
	struct kw_record *next;

	for (struct kw_record *record = kw_record_next(NULL); record; record = next) {
		next = kw_record_next(record);
		if (record->is_only_wanted)
			kw_record_drop(record);
	}
}

int kw_config_finish_startup(struct kw_error *err)
{
	if (kw_rpc_in_startup())
		kw_rpc_enter_runtime();
	drop_waiting_records();

	int status = make_calls(&waiting, waiting.runtime_calls, err);

	if (status != 0 && waiting.options.failed_late)
		waiting.options.failed_late(err);
	started |= status == 0;
	kw_config_plan_free(&waiting);
	return status;
}

bool kw_config_started(void)
{
	return started;
}

/* `path` is NULL if there is no file. */
static int load_calls(struct kw_config_plan plan, const char *path, json_t *calls,
		      struct kw_error *err)
{
	int status = path ? kw_config_plan_make(&plan, path, calls, err) : 0;

	kw_control_lock();
	if (status == 0)
		status = make_calls(&plan, plan.startup_calls, err);
	if (status != 0) {
		kw_config_plan_free(&plan);
	} else {
		waiting = plan;
		if (!plan.options.stay_in_startup) {
			waiting.options.failed_late = NULL;
			status = kw_config_finish_startup(err);
		} else if (kw_record_is_lasting()) {
			status = record_waiting_calls(err);
		}
	}
	kw_control_unlock();
	return status;
}

static int load(const struct kw_source *source, const struct kw_config_options *options,
		struct kw_error *err)
{
	json_t *calls = json_array();
	int status = calls ? 0 : kw_config_no_memory(err);

	if (status == 0 && source)
		status = kw_config_translate(source, calls, err);
	if (status == 0)
		status = load_calls((struct kw_config_plan){.options = *options},
				    source ? source->path : NULL, calls, err);
	json_decref(calls);
	return status;
}

int kw_config_restore(const char *path, json_t *calls, const struct kw_config_options *options,
		      struct kw_error *err)
{
	struct kw_config_plan plan = {.options = *options, .restores = true};

	/* A call that was left out would be lost when the file is next written. */
	plan.options.ignore_errors = false;
	return load_calls(plan, path, calls, err);
}

int kw_config_load(const char *path, const struct kw_config_options *options, struct kw_error *err)
{
	struct kw_source source;

	if (!path)
		return load(NULL, options, err);

	int status = kw_source_read(&source, path, err) == 0 ? load(&source, options, err) : -1;

	free(source.text);
	return status;
}

int kw_config_load_text(const char *name, const char *text, size_t length,
			const struct kw_config_options *options, struct kw_error *err)
{
	struct kw_source source = {.path = name, .text = strndup(text, length)};

	if (!source.text)
		return kw_config_no_memory(err);
	source.length = strlen(source.text);

	int status = load(&source, options, err);

	free(source.text);
	return status;
}
