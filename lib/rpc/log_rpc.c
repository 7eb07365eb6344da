/* The log's methods. They are here because the log lies below the RPC layer. */
#include "rpc/rpc.h"

#include <string.h>

static json_t *set_sink_level(const struct kw_args *args, enum kw_log_sink sink)
{
	for (enum kw_log_level level = KW_LOG_ERROR; level <= KW_LOG_DEBUG; level++) {
		if (strcmp(kw_arg_string(args, "level"), kw_log_level_name(level)) == 0)
			kw_log_set_level(sink, level);
	}
	return json_true();
}

static json_t *set_level(const struct kw_args *args, struct kw_error *err)
{
	return set_sink_level(args, KW_LOG_SYSLOG);
}

static json_t *set_print_level(const struct kw_args *args, struct kw_error *err)
{
	return set_sink_level(args, KW_LOG_STDERR);
}

static json_t *get_level(const struct kw_args *args, struct kw_error *err)
{
	return json_string(kw_log_level_name(kw_log_get_level(KW_LOG_SYSLOG)));
}

static json_t *get_print_level(const struct kw_args *args, struct kw_error *err)
{
	return json_string(kw_log_level_name(kw_log_get_level(KW_LOG_STDERR)));
}

static json_t *change_flag(const struct kw_args *args, bool enabled, struct kw_error *err)
{
	const char *name = kw_arg_string(args, "flag");

	if (!kw_log_flag_set(name, enabled))
		return kw_rpc_fail(
			err, KW_RPC_INVALID_PARAMS,
			"flag is \"%s\", but must be \"all\" or one that log_get_flags lists",
			name);
	return json_true();
}

static json_t *set_flag(const struct kw_args *args, struct kw_error *err)
{
	return change_flag(args, true, err);
}

static json_t *clear_flag(const struct kw_args *args, struct kw_error *err)
{
	return change_flag(args, false, err);
}

static json_t *get_flags(const struct kw_args *args, struct kw_error *err)
{
	json_t *flags = json_object();

	for (const struct kw_log_flag *flag = kw_log_flags(); flag; flag = flag->next)
		json_object_set_new(flags, flag->name, json_boolean(flag->enabled));
	return flags;
}

static json_t *enable_timestamps(const struct kw_args *args, struct kw_error *err)
{
	kw_log_set_timestamps(kw_arg_bool(args, "enabled"));
	return json_true();
}

static const struct kw_rpc_param level_params[] = {
	{"level", KW_PARAM_STRING, "#1", "The least severe lines to write", .required = true,
	 .choices = "ERROR WARNING NOTICE INFO DEBUG"},
	{0},
};

static const struct kw_rpc_param flag_params[] = {
	{"flag", KW_PARAM_STRING, "#1", "A component, or `all`", .required = true},
	{0},
};

static const struct kw_rpc_param timestamp_params[] = {
	{"enabled", KW_PARAM_BOOL, "-e --enable --timestamps !-d !--disable !--no-timestamps",
	 "Whether lines begin with the time", .required = true},
	{0},
};

#define LOG_METHOD .state = KW_RPC_ANY_STATE, .bad_params_code = KW_RPC_INTERNAL_ERROR

static const struct kw_rpc_method log_methods[] = {
	{
		LOG_METHOD,
		.name = "log_set_level",
		.aliases = "set_log_level",
		.help = "Set the threshold for syslog",
		.params = level_params,
		.is_read_only = true,
		.handler = set_level,
	},
	{
		LOG_METHOD,
		.name = "log_set_print_level",
		.aliases = "set_log_print_level",
		.help = "Set the threshold for standard error",
		.params = level_params,
		.is_read_only = true,
		.handler = set_print_level,
	},
	{
		LOG_METHOD,
		.name = "log_get_level",
		.aliases = "get_log_level",
		.help = "Show the threshold for syslog",
		.result = "The level's name",
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_level,
	},
	{
		LOG_METHOD,
		.name = "log_get_print_level",
		.aliases = "get_log_print_level",
		.help = "Show the threshold for standard error",
		.result = "The level's name",
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_print_level,
	},
	{
		LOG_METHOD,
		.name = "log_set_flag",
		.aliases = "set_log_flag",
		.help = "Turn on a component's debug lines, which appear at the level DEBUG",
		.params = flag_params,
		.is_read_only = true,
		.handler = set_flag,
	},
	{
		LOG_METHOD,
		.name = "log_clear_flag",
		.aliases = "clear_log_flag",
		.help = "Turn off a component's debug lines",
		.params = flag_params,
		.is_read_only = true,
		.handler = clear_flag,
	},
	{
		LOG_METHOD,
		.name = "log_get_flags",
		.aliases = "get_log_flags",
		.help = "Show the components, and whose debug lines are on",
		.result = "`{<component>: bool}`",
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_flags,
	},
	{
		LOG_METHOD,
		.name = "log_enable_timestamps",
		.help = "Turn the time on each line of standard error on or off",
		.params = timestamp_params,
		.is_read_only = true,
		.handler = enable_timestamps,
	},
};

KW_RPC_REGISTER(log_methods)
