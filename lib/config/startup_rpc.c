/* The methods that end start-up, and wait for its end. */
#include "config/load.h"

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

static const struct kw_rpc_method startup_methods[] = {
	{
		.name = "framework_start_init",
		.aliases = "start_subsystem_init",
		.help = "Leave the STARTUP state, and apply the rest of the configuration file",
		.state = KW_RPC_STARTUP,
		.is_read_only = true,
		.handler = start_init,
	},
	{
		.name = "framework_wait_init",
		.aliases = "wait_subsystem_init",
		.help = "Wait until start-up is over and the configuration file is applied",
		.state = KW_RPC_ANY_STATE,
		.is_read_only = true,
		.handler = wait_init,
	},
};

KW_RPC_REGISTER(startup_methods)
