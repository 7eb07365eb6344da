/* The methods that list, retry and forget kept calls. */
#include "config/kept.h"

#define CALL_LIST "`[{id, method, params, reason}]`"

static json_t *get_calls(const struct kw_args *args, struct kw_error *err)
{
	return kw_kept_calls_list(err);
}

static json_t *retry_calls(const struct kw_args *args, struct kw_error *err)
{
	return kw_kept_calls_retry(err) == 0 ? kw_kept_calls_list(err) : NULL;
}

static json_t *forget_call(const struct kw_args *args, struct kw_error *err)
{
	return kw_kept_calls_forget(kw_arg_uint(args, "id"), err);
}

static const struct kw_rpc_param forget_params[] = {
	{"id", KW_PARAM_UINT, "#1", "From state_get_kept_calls", .required = true},
	{0},
};

static const struct kw_rpc_method kept_methods[] = {
	{
		.name = "state_get_kept_calls",
		.help = "List the calls of the state file that wait for something that is missing",
		.result = CALL_LIST ", which is empty without `--state`",
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_calls,
	},
	{
		.name = "state_retry_kept_calls",
		.help = "Try each kept call again",
		.result = CALL_LIST ": the calls that are still kept",
		.output = KW_PRINT_JSON,
		.handler = retry_calls,
	},
	{
		.name = "state_forget_kept_call",
		.help = "Drop a kept call from the state file, with the kept calls that need it",
		.result = CALL_LIST ": the calls that were dropped",
		.params = forget_params,
		.output = KW_PRINT_JSON,
		.handler = forget_call,
	},
};

KW_RPC_REGISTER(kept_methods)
