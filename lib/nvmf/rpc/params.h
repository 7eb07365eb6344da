/* What the target's RPC methods have in common. */
#pragma once

#include "nvmf/access.h"

/* clang-format off */
#define KW_NQN_PARAM(cli) {"nqn", KW_PARAM_STRING, cli, "NQN of the subsystem", .required = true}
#define KW_TARGET_PARAM(flag) \
	{"tgt_name", KW_PARAM_STRING, flag " --tgt-name --tgt_name", \
	 "Name of the target; a process has one", .use = KW_PARAM_IGNORED}
#define KW_NSID_PARAM \
	{"nsid", KW_PARAM_UINT, "#2", "Namespace ID", .required = true, .max = UINT32_MAX}
#define KW_HOST_PARAM(cli) {"host", KW_PARAM_STRING, cli, "NQN of the host", .required = true}
#define KW_FENCE_TIMEOUT_PARAM \
	{"timeout_ms", KW_PARAM_UINT, "-T", "How long to wait for the I/O; 0 means the default", \
	 .max = 600000, .fallback = "5000"}
#define KW_FREE_FORM_PARAM \
	{"free_form_nqn", KW_PARAM_BOOL, NULL, \
	 "Accept a name that is not of the form nqn.YYYY-MM.domain, as Linux's target does"}
/* clang-format on */

/* For a method that takes the subsystem and nothing else. */
extern const struct kw_rpc_param kw_subsystem_params[];

/* The subsystem that the `nqn` parameter names, or NULL. */
struct kw_subsystem *kw_subsystem_arg(const struct kw_args *args, struct kw_error *err);

/* The namespace that `nqn` and `nsid` name, or NULL. */
struct kw_namespace *kw_namespace_arg(const struct kw_args *args, struct kw_error *err);
/* Fails unless the `host` parameter is an NQN. */
int kw_check_host_arg(const struct kw_args *args, bool free_form, struct kw_error *err);

/* Fills in each group's state from `ana_state` and `ana_groups`. */
int kw_ana_states_arg(const struct kw_subsystem *subsystem, const struct kw_args *args,
		      uint8_t *states, struct kw_error *err);
void kw_ana_describe_states(json_t *entry, const struct kw_subsystem *subsystem,
			    const struct kw_listener *listener);
/* The reply of a method that took access away: waits for the fence, as long as `timeout_ms`. */
json_t *kw_fence_reply(const struct kw_fence *fence, const struct kw_args *args,
		       struct kw_error *err);

static inline bool kw_set_uint(json_t *object, const char *name, uint64_t value)
{
	return json_object_set_new(object, name, kw_json_uint(value)) == 0;
}
