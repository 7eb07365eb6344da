/* What the target's RPC methods have in common. */
#pragma once

#include "nvmf/ctrlr.h"

/* clang-format off */
#define KW_NQN_PARAM(cli) {"nqn", KW_PARAM_STRING, cli, "NQN of the subsystem", .required = true}
#define KW_TARGET_PARAM(flag) \
	{"tgt_name", KW_PARAM_STRING, flag " --tgt-name --tgt_name", \
	 "Name of the target; a process has one", .use = KW_PARAM_IGNORED}
#define KW_FREE_FORM_PARAM \
	{"free_form_nqn", KW_PARAM_BOOL, NULL, \
	 "Accept a name that is not of the form nqn.YYYY-MM.domain, as Linux's target does"}
/* clang-format on */

/* For a method that takes the subsystem and nothing else. */
extern const struct kw_rpc_param kw_subsystem_params[];

/* The subsystem that the `nqn` parameter names, or NULL. */
struct kw_subsystem *kw_subsystem_arg(const struct kw_args *args, struct kw_error *err);

static inline bool kw_set_uint(json_t *object, const char *name, uint64_t value)
{
	return json_object_set_new(object, name, kw_json_uint(value)) == 0;
}
