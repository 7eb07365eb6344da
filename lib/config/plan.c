/* Checks a configuration's calls, and sorts them into two passes. */
#include "config/plan.h"
#include "config/kept.h"
#include "reactor/reactor.h"
#include "util/json.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

/* Names of subsystems and of methods alike. */
static const char front_ends[] = "@(nvmf|iscsi|scsi|vhost|virtio_blk|nbd|ublk|vfu|vfio_user)?(_*)";
/* Methods that create nothing, and only tune a part of SPDK or choose its hardware offloads. */
static const char tuning[] = "@(*_set_options|*_set_opts|*_scan_accel_*|accel_assign_opc)";
static const char own_subsystems[] = "@(bdev|nvmf|iscsi)";
/* The loader does this itself, and would wait for itself for ever. */
static const char startup_steps[] = "framework_@(start|wait)_init";

static bool matches(const char *name, const char *pattern)
{
	return fnmatch(pattern, name, FNM_EXTMATCH) == 0;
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

int kw_config_report(const struct kw_config_plan *plan, json_t *call, struct kw_error *err)
{
	const char *suffix = json_object_get(call, "is_journalled") ? ".journal" : "";

	kw_error_prefix(err, "%s%s: line %lld: %.100s", plan->path, suffix,
			line_to_blame(call, err->message), kw_call_text(call, "method"));
	bool is_absent =
		err->code == -ENODEV && json_is_true(json_object_get(call, "may_be_absent"));

	if (!plan->options.ignore_errors && !is_absent)
		return -1;
	kw_log(KW_LOG_WARNING, "%s (carrying on without this call)", err->message);
	return 0;
}

/* `err` says why there is no such method. */
static int plan_unknown_call(const struct kw_config_plan *plan, json_t *call, struct kw_error *err)
{
	const char *name = kw_call_text(call, "method");
	const char *subsystem = kw_call_text(call, "subsystem");

	/* It may be the method of a plugin that is absent for now. */
	if (plan->restores && matches(subsystem, "bdev") &&
	    kw_call_section(name) == KW_RECORD_BDEV && kw_call_rule_of(name)->makes[0])
		return json_array_append(plan->runtime_calls, call) == 0 ? 0
									 : kw_config_no_memory(err);
	if (plan->options.bdevs_only &&
	    (matches(name, front_ends) || matches(subsystem, front_ends)))
		return 0;
	if (matches(name, tuning) && !matches(subsystem, own_subsystems)) {
		kw_log(KW_LOG_NOTICE,
		       "%s: line %lld: ignoring %s, which tunes a part that Keelway lacks",
		       plan->path, line_to_blame(call, ""), name);
		return 0;
	}
	return kw_config_report(plan, call, err);
}

static int plan_call(struct kw_config_plan *plan, json_t *call, struct kw_error *err)
{
	kw_control_lock();
	const struct kw_rpc_method *method = kw_rpc_obtain(kw_call_text(call, "method"), err);

	kw_control_unlock();
	if (!method)
		return plan_unknown_call(plan, call, err);
	if (matches(method->name, startup_steps) ||
	    (plan->options.bdevs_only && matches(method->name, front_ends)))
		return 0;
	if (kw_rpc_check(method, json_object_get(call, "params"), err) != 0)
		return kw_config_report(plan, call, err);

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

int kw_config_translate(const struct kw_source *source, json_t *calls, struct kw_error *err)
{
	const char *content = first_content(source->text);
	const char *inner = *content == '[' ? first_content(content + 1) : content;

	if (*content == '\0')
		return kw_source_fail(source, 0, err,
				      "the file is empty, or all comments; to start with no "
				      "configuration, give no file");

	bool is_json = *inner == '{' || strncmp(inner, "/*", 2) == 0;

	kw_json_forget_failures();

	int status = is_json ? kw_json_translate(source, calls, err)
			     : kw_ini_translate(source, calls, err);

	/* A call that lacked an optional parameter would be made with its default. */
	return kw_json_ran_out() ? kw_config_no_memory(err) : status;
}

/* SPDK saves portals before their targets, and an initiator may not retry a login that failed. */
static int open_portals_last(json_t *calls, struct kw_error *err)
{
	size_t count = json_array_size(calls);

	for (size_t i = 0; i < count; i++) {
		json_t *call = json_array_get(calls, i);
		json_t *params = json_object_get(call, "params");

		if (!matches(kw_call_text(call, "method"), "@(iscsi_create|add)_portal_group") ||
		    json_is_true(json_object_get(params, "wait")))
			continue;

		json_t *start = json_pack("{ss s{sO} sO*}", "method", "iscsi_start_portal_group",
					  "params", "tag", json_object_get(params, "tag"), "line",
					  json_object_get(call, "line"));

		if (json_array_append_new(calls, start) != 0 ||
		    json_object_set_new(params, "wait", json_true()) != 0)
			return kw_config_no_memory(err);
	}
	return 0;
}

static int arrange(struct kw_config_plan *plan, struct kw_error *err)
{
	kw_control_lock();
	json_t *arranged = kw_calls_arrange(plan->runtime_calls, plan->startup_calls);

	kw_control_unlock();
	json_decref(plan->runtime_calls);
	plan->runtime_calls = arranged;
	return arranged ? 0 : kw_config_no_memory(err);
}

int kw_config_plan_make(struct kw_config_plan *plan, const char *path, json_t *calls,
			struct kw_error *err)
{
	int status = 0;

	plan->path = strdup(path);
	plan->startup_calls = json_array();
	plan->runtime_calls = json_array();
	if (!plan->path || !plan->startup_calls || !plan->runtime_calls)
		status = kw_config_no_memory(err);
	for (size_t i = 0; status == 0 && i < json_array_size(calls); i++)
		status = plan_call(plan, json_array_get(calls, i), err);
	if (status == 0 && plan->restores)
		status = arrange(plan, err);
	if (status == 0)
		status = kw_config_mark_paths(plan->runtime_calls, err);
	if (status == 0)
		status = open_portals_last(plan->runtime_calls, err);
	return status;
}

void kw_config_plan_free(struct kw_config_plan *plan)
{
	free(plan->path);
	json_decref(plan->startup_calls);
	json_decref(plan->runtime_calls);
	*plan = (struct kw_config_plan){0};
}
