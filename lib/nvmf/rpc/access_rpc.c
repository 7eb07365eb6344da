/* ANA states and groups, and the hosts that a namespace is shown to. */
#include "nvmf/rpc/params.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static int read_group_state(const struct kw_subsystem *subsystem, const char *text, uint8_t *states,
			    struct kw_error *err)
{
	char *end;
	unsigned long group = strtoul(text, &end, 10);
	uint8_t state = *end == ':' ? kw_ana_state_named(end + 1) : 0;

	if (!state || group == 0 || group > subsystem->options.max_namespaces)
		return kw_fail(err, KW_RPC_INVALID_PARAMS,
			       "ana_groups has '%.100s', but needs a group from 1 to %u, a colon, "
			       "and one of: " KW_ANA_STATE_NAMES,
			       text, subsystem->options.max_namespaces);
	states[group - 1] = state;
	return 0;
}

int kw_ana_states_arg(const struct kw_subsystem *subsystem, const struct kw_args *args,
		      uint8_t *states, struct kw_error *err)
{
	uint8_t state = kw_ana_state_named(kw_arg_string(args, "ana_state"));
	json_t *exceptions = kw_arg_json(args, "ana_groups");
	bool needs_ana = state != NVME_ANA_STATE_OPTIMIZED || json_array_size(exceptions) > 0;

	if (needs_ana && kw_ana_check_group(subsystem, 0, err) < 0)
		return -1;
	memset(states, state, subsystem->options.max_namespaces);
	for (size_t i = 0; i < json_array_size(exceptions); i++) {
		const char *text = json_string_value(json_array_get(exceptions, i));

		if (read_group_state(subsystem, text, states, err) < 0)
			return -1;
	}
	return 0;
}

void kw_ana_describe_states(json_t *entry, const struct kw_subsystem *subsystem,
			    const struct kw_listener *listener)
{
	json_t *states = json_array();

	for (uint32_t i = 0; i < subsystem->options.max_namespaces; i++)
		json_array_append_new(states,
				      json_pack("{si ss}", "ana_group", i + 1, "ana_state",
						kw_ana_state_name(listener->ana_states[i])));
	json_object_set_new(entry, "ana_states", states);
	json_object_set_new(entry, "ana_state",
			    json_string(kw_ana_state_name(listener->ana_states[0])));
}

json_t *kw_fence_reply(const struct kw_fence *fence, const struct kw_args *args,
		       struct kw_error *err)
{
	uint32_t timeout_ms = kw_arg_uint(args, "timeout_ms");

	if (timeout_ms == 0)
		timeout_ms = KW_DRAIN_TIMEOUT_MS;
	if (kw_fence_wait(fence, timeout_ms))
		return json_true();
	return kw_rpc_fail(err, -ETIMEDOUT,
			   "the change is made, but after %u ms a disk still has I/O from before "
			   "it; repeat the call to wait again",
			   timeout_ms);
}

static json_t *set_group(const struct kw_args *args, struct kw_error *err)
{
	struct kw_namespace *ns = kw_namespace_arg(args, err);
	uint32_t group = kw_arg_uint(args, "anagrpid");

	if (!ns || kw_ana_check_group(ns->subsystem, group, err) < 0 ||
	    kw_ana_move_namespace(ns, group, err) < 0)
		return NULL;
	const struct kw_fence fence = {.subsystem = ns->subsystem, .nsid = ns->nsid};

	return kw_fence_reply(&fence, args, err);
}

static struct kw_namespace *masked_namespace_arg(const struct kw_args *args, bool free_form,
						 struct kw_error *err)
{
	struct kw_namespace *ns = kw_namespace_arg(args, err);

	if (!ns)
		return NULL;
	if (!ns->is_masked) {
		kw_error_set(err, KW_RPC_INVALID_PARAMS,
			     "every host sees nsid %u of %s; add it with no_auto_visible to choose",
			     ns->nsid, ns->subsystem->options.nqn);
		return NULL;
	}
	return kw_check_host_arg(args, free_form, err) == 0 ? ns : NULL;
}

static json_t *add_host(const struct kw_args *args, struct kw_error *err)
{
	struct kw_namespace *ns =
		masked_namespace_arg(args, kw_arg_bool(args, "free_form_nqn"), err);

	if (!ns || kw_namespace_show(ns, kw_arg_string(args, "host"), err) < 0)
		return NULL;
	return json_true();
}

static json_t *remove_host(const struct kw_args *args, struct kw_error *err)
{
	struct kw_namespace *ns = masked_namespace_arg(args, true, err);

	if (!ns)
		return NULL;
	const struct kw_fence fence = {
		.subsystem = ns->subsystem,
		.hostnqn = kw_arg_string(args, "host"),
		.nsid = ns->nsid,
	};

	kw_namespace_hide(ns, fence.hostnqn);
	return kw_fence_reply(&fence, args, err);
}

static const struct kw_rpc_param group_params[] = {
	KW_NQN_PARAM("#1"),
	KW_NSID_PARAM,
	{"anagrpid", KW_PARAM_UINT, "#3", "ANA group, up to max_namespaces", .required = true,
	 .min = 1, .max = UINT32_MAX},
	KW_FENCE_TIMEOUT_PARAM,
	KW_TARGET_PARAM("-t"),
	{0},
};

static const struct kw_rpc_param add_params[] = {
	KW_NQN_PARAM("#1"), KW_NSID_PARAM,	   KW_HOST_PARAM("#3"),
	KW_FREE_FORM_PARAM, KW_TARGET_PARAM("-t"), {0},
};

static const struct kw_rpc_param remove_params[] = {
	KW_NQN_PARAM("#1"),	KW_NSID_PARAM,	       KW_HOST_PARAM("#3"),
	KW_FENCE_TIMEOUT_PARAM, KW_TARGET_PARAM("-t"), {0},
};

static const struct kw_rpc_method access_methods[] = {
	{
		.name = "nvmf_subsystem_set_ns_ana_group",
		.help = "Move a namespace to another ANA group, and wait for its I/O on the paths "
			"that lose it",
		.params = group_params,
		.handler = set_group,
	},
	{
		.name = "nvmf_ns_add_host",
		.help = "Show a host a namespace that has no_auto_visible. Doing it again changes "
			"nothing",
		.params = add_params,
		.handler = add_host,
	},
	{
		.name = "nvmf_ns_remove_host",
		.help = "Hide such a namespace from a host, and wait for that host's I/O to it",
		.params = remove_params,
		.handler = remove_host,
	},
};

KW_RPC_REGISTER(access_methods)
