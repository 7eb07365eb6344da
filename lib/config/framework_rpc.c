/* The methods that end start-up, and those that save the configuration. */
#include "config/load.h"
#include "config/record.h"

#include <errno.h>
#include <string.h>

/* What SPDK calls subsystems: the parts of a saved configuration, each after those it needs. */
static const struct part {
	const char *name;
	const char *depends_on;
	enum kw_record_section first;
	enum kw_record_section last;
	const char *closing_method;
} parts[] = {
	{"bdev", NULL, KW_RECORD_BDEV_OPTIONS, KW_RECORD_BDEV, "bdev_wait_for_examine"},
	{"nvmf", "bdev", KW_RECORD_NVMF_OPTIONS, KW_RECORD_NVMF_LISTENERS, NULL},
};

static json_t *start_init(const struct kw_args *args, struct kw_error *err)
{
	return kw_config_finish_startup(err) == 0 ? json_true() : NULL;
}

static bool has_started(void *arg)
{
	return kw_config_started();
}

static json_t *wait_init(const struct kw_args *args, struct kw_error *err)
{
	if (!kw_rpc_wait(has_started, NULL, UINT32_MAX))
		return kw_rpc_fail(err, KW_RPC_INTERNAL_ERROR, "Start-up was never finished");
	return json_true();
}

static json_t *fail_for_memory(json_t *unfinished, struct kw_error *err)
{
	json_decref(unfinished);
	return kw_rpc_fail(err, -ENOMEM, "no memory for the reply");
}

static json_t *get_subsystems(const struct kw_args *args, struct kw_error *err)
{
	json_t *list = json_array();

	for (size_t i = 0; i < KW_COUNT_OF(parts); i++) {
		json_t *entry = json_pack("{s:s, s:[s*]}", "subsystem", parts[i].name, "depends_on",
					  parts[i].depends_on);

		if (json_array_append_new(list, entry) != 0)
			return fail_for_memory(list, err);
	}
	return list;
}

static json_t *save_part(const struct part *part, struct kw_error *err)
{
	json_t *calls = json_array();
	int status = calls ? 0 : -1;

	for (enum kw_record_section section = part->first; section <= part->last; section++)
		status |= kw_record_save(section, calls);
	if (part->closing_method)
		status |= json_array_append_new(calls,
						json_pack("{s:s}", "method", part->closing_method));
	return status == 0 ? calls : fail_for_memory(calls, err);
}

static json_t *get_config(const struct kw_args *args, struct kw_error *err)
{
	const char *name = kw_arg_string(args, "name");

	for (size_t i = 0; i < KW_COUNT_OF(parts); i++) {
		if (strcmp(parts[i].name, name) == 0)
			return save_part(&parts[i], err);
	}
	return kw_rpc_fail(err, KW_RPC_INVALID_PARAMS,
			   "name: there is no subsystem '%s'; framework_get_subsystems lists them",
			   name);
}

static const struct kw_rpc_param get_config_params[] = {
	{"name", KW_PARAM_STRING, "#1", "A name from framework_get_subsystems", .required = true},
	{"with_batches", KW_PARAM_BOOL, .help = "Group calls into batches",
	 .use = KW_PARAM_IGNORED},
	{0},
};

static const struct kw_rpc_method framework_methods[] = {
	{
		.name = "framework_start_init",
		.aliases = "start_subsystem_init",
		.help = "Leave the STARTUP state, and apply the rest of the configuration file",
		.state = KW_RPC_STARTUP,
		.handler = start_init,
	},
	{
		.name = "framework_wait_init",
		.aliases = "wait_subsystem_init",
		.help = "Wait until start-up is over and the configuration file is applied",
		.state = KW_RPC_ANY_STATE,
		.handler = wait_init,
	},
	{
		.name = "framework_get_subsystems",
		.aliases = "get_subsystems",
		.help = "List the parts of a saved configuration, in the order in which they load",
		.result = "`[{subsystem, depends_on}]`",
		.output = KW_PRINT_JSON,
		.handler = get_subsystems,
	},
	{
		.name = "framework_get_config",
		.aliases = "get_subsystem_config",
		.help = "List the calls that would rebuild one part of the configuration",
		.result = "`[{method, params}]`",
		.params = get_config_params,
		.output = KW_PRINT_JSON,
		.handler = get_config,
	},
};

KW_RPC_REGISTER(framework_methods)
