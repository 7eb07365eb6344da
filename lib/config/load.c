/* Checks a configuration file's calls, and makes them in two passes. */
#include "config/load.h"
#include "config/source.h"
#include "reactor/reactor.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

struct plan {
	char *path;
	struct kw_config_options options;
	json_t *startup_calls;
	json_t *runtime_calls;
};

/* Between the two passes. Guarded by the control lock, like `started`. */
static struct plan waiting;
static bool started;

/* Names of subsystems and of methods alike. */
static const char front_ends[] = "@(nvmf|iscsi|scsi|vhost|virtio_blk|nbd|ublk|vfu|vfio_user)?(_*)";
/* Methods that create nothing, and only tune a part of SPDK or choose its hardware offloads. */
static const char tuning[] = "@(*_set_options|*_set_opts|*_scan_accel_*|accel_assign_opc)";
static const char own_subsystems[] = "@(bdev|nvmf)";
/* The loader does this itself, and would wait for itself for ever. */
static const char startup_steps[] = "framework_@(start|wait)_init";

static bool matches(const char *name, const char *pattern)
{
	return fnmatch(pattern, name, FNM_EXTMATCH) == 0;
}

static const char *text_of(json_t *call, const char *member)
{
	return json_string_value(json_object_get(call, member));
}

/* The line of the first parameter that the message names, where the file says; else the call's. */
static long long line_to_blame(json_t *call, const char *message)
{
	json_t *best = json_object_get(call, "line");
	const char *earliest = NULL;
	const char *name;
	json_t *line;

	json_object_foreach(json_object_get(call, "lines"), name, line) {
		const char *found = strstr(message, name);

		if (found && (!earliest || found < earliest)) {
			earliest = found;
			best = line;
		}
	}
	return json_integer_value(best);
}

/* Puts the call's place in front of the error. Gives 0 if loading should carry on. */
static int report(const struct plan *plan, json_t *call, struct kw_error *err)
{
	kw_error_prefix(err, "%s: line %lld: %.100s", plan->path, line_to_blame(call, err->message),
			text_of(call, "method"));
	bool is_absent =
		err->code == -ENODEV && json_is_true(json_object_get(call, "may_be_absent"));

	if (!plan->options.ignore_errors && !is_absent)
		return -1;
	kw_log(KW_LOG_WARNING, "%s (carrying on without this call)", err->message);
	return 0;
}

static int plan_unknown_call(const struct plan *plan, json_t *call, struct kw_error *err)
{
	const char *name = text_of(call, "method");
	const char *subsystem = text_of(call, "subsystem");

	if (plan->options.bdevs_only &&
	    (matches(name, front_ends) || matches(subsystem, front_ends)))
		return 0;
	if (matches(name, tuning) && !matches(subsystem, own_subsystems)) {
		kw_log(KW_LOG_NOTICE,
		       "%s: line %lld: ignoring %s, which tunes a part that Keelway lacks",
		       plan->path, line_to_blame(call, ""), name);
		return 0;
	}
	kw_error_set(err, KW_RPC_METHOD_NOT_FOUND,
		     "Method not found: it is misspelt, or asks for a feature that Keelway lacks; "
		     "correct it or remove it");
	return report(plan, call, err);
}

static int plan_call(struct plan *plan, json_t *call, struct kw_error *err)
{
	const struct kw_rpc_method *method = kw_rpc_find(text_of(call, "method"));

	if (!method)
		return plan_unknown_call(plan, call, err);
	if (matches(method->name, startup_steps) ||
	    (plan->options.bdevs_only && matches(method->name, front_ends)))
		return 0;
	if (kw_rpc_check(method, json_object_get(call, "params"), err) != 0)
		return report(plan, call, err);

	json_t *pass = method->state == KW_RPC_RUNTIME ? plan->runtime_calls : plan->startup_calls;

	return json_array_append(pass, call) == 0 ? 0 : kw_config_no_memory(err);
}

/* The first text that is not a comment in either format. */
static const char *first_content(const char *at)
{
	for (;;) {
		at += strspn(at, " \t\n");
		if (*at != '#' && *at != ';' && strncmp(at, "//", 2) != 0)
			return at;
		at = strchrnul(at, '\n');
	}
}

static int translate(const struct kw_source *source, json_t *calls, struct kw_error *err)
{
	const char *content = first_content(source->text);
	const char *inner = *content == '[' ? first_content(content + 1) : content;

	if (*content == '\0')
		return kw_source_fail(source, 0, err,
				      "the file is empty, or all comments; to start with no "
				      "configuration, give no file");
	if (*inner == '{' || strncmp(inner, "/*", 2) == 0)
		return kw_json_translate(source, calls, err);
	return kw_ini_translate(source, calls, err);
}

static int make_plan(struct plan *plan, const char *path, struct kw_error *err)
{
	struct kw_source source = {0};
	json_t *calls = json_array();
	int status = 0;

	plan->path = strdup(path);
	plan->startup_calls = json_array();
	plan->runtime_calls = json_array();
	if (!calls || !plan->path || !plan->startup_calls || !plan->runtime_calls)
		status = kw_config_no_memory(err);
	else if (kw_source_read(&source, path, err) != 0 || translate(&source, calls, err) != 0)
		status = -1;
	for (size_t i = 0; status == 0 && i < json_array_size(calls); i++)
		status = plan_call(plan, json_array_get(calls, i), err);
	free(source.text);
	json_decref(calls);
	return status;
}

static void free_plan(struct plan *plan)
{
	free(plan->path);
	json_decref(plan->startup_calls);
	json_decref(plan->runtime_calls);
	*plan = (struct plan){0};
}

static int make_calls(const struct plan *plan, json_t *calls, struct kw_error *err)
{
	for (size_t i = 0; i < json_array_size(calls); i++) {
		json_t *call = json_array_get(calls, i);
		json_t *result = kw_rpc_call_locked(text_of(call, "method"),
						    json_object_get(call, "params"), err);

		if (!result && report(plan, call, err) != 0)
			return -1;
		json_decref(result);
	}
	return 0;
}

int kw_config_finish_startup(struct kw_error *err)
{
	if (kw_rpc_in_startup())
		kw_rpc_enter_runtime();

	int status = make_calls(&waiting, waiting.runtime_calls, err);

	if (status != 0 && waiting.options.failed_late)
		waiting.options.failed_late(err);
	started |= status == 0;
	free_plan(&waiting);
	return status;
}

bool kw_config_started(void)
{
	return started;
}

int kw_config_load(const char *path, const struct kw_config_options *options, struct kw_error *err)
{
	struct plan plan = {.options = *options};
	int status = path ? make_plan(&plan, path, err) : 0;

	kw_control_lock();
	if (status == 0)
		status = make_calls(&plan, plan.startup_calls, err);
	if (status != 0) {
		free_plan(&plan);
	} else {
		waiting = plan;
		if (!options->stay_in_startup) {
			waiting.options.failed_late = NULL;
			status = kw_config_finish_startup(err);
		}
	}
	kw_control_unlock();
	return status;
}
