/* Which hosts a subsystem admits. */
#include "nvmf/rpc/params.h"

#include <errno.h>

static json_t *add_host(const struct kw_args *args, struct kw_error *err)
{
	struct kw_subsystem *subsystem = kw_subsystem_arg(args, err);
	const char *nqn = kw_arg_string(args, "host");

	if (!subsystem)
		return NULL;
	if (kw_nqn_check(nqn, kw_arg_bool(args, "free_form_nqn"), err) < 0) {
		kw_error_prefix(err, "host");
		err->code = KW_RPC_INVALID_PARAMS;
		return NULL;
	}
	if (kw_host_find(subsystem, nqn))
		return json_true();
	return kw_host_add(subsystem, nqn, err) == 0 ? json_true() : NULL;
}

static json_t *remove_host(const struct kw_args *args, struct kw_error *err)
{
	struct kw_subsystem *subsystem = kw_subsystem_arg(args, err);
	const char *nqn = kw_arg_string(args, "host");
	uint32_t timeout_ms = kw_arg_uint(args, "timeout_ms");

	if (!subsystem)
		return NULL;
	struct kw_allowed_host *host = kw_host_find(subsystem, nqn);

	if (!host)
		return kw_rpc_fail(err, KW_RPC_INTERNAL_ERROR, "host '%.300s' was not added to %s",
				   nqn, subsystem->options.nqn);
	kw_host_remove(subsystem, host);
	/* Clusters fence a host this way, so success must mean that it can write no more. */
	if (!kw_subsystem_drain(subsystem, timeout_ms ? timeout_ms : KW_DRAIN_TIMEOUT_MS))
		return kw_rpc_fail(err, -ETIMEDOUT,
				   "host %s is removed and disconnected, but a disk still has I/O "
				   "that it may have sent",
				   nqn);
	return json_true();
}

static int record_openness(struct kw_subsystem *subsystem, bool open, struct kw_error *err)
{
	if (subsystem->record)
		return kw_record_set(subsystem->record, "allow_any_host", json_boolean(open), err);
	/* No call creates the discovery subsystem, so this one stands in the record by itself. */
	subsystem->record = kw_record_add(
		KW_RECORD_NVMF, "nvmf_subsystem_allow_any_host",
		json_pack("{ss sb}", "nqn", subsystem->options.nqn, "allow_any_host", open), err);
	return subsystem->record ? 0 : -1;
}

static json_t *allow_any_host(const struct kw_args *args, struct kw_error *err)
{
	struct kw_subsystem *subsystem = kw_subsystem_arg(args, err);
	bool open = kw_arg_bool(args, "allow_any_host");

	if (!subsystem)
		return NULL;
	if (open == subsystem->options.allow_any_host)
		return json_true();
	if (record_openness(subsystem, open, err) < 0)
		return NULL;
	subsystem->options.allow_any_host = open;
	kw_discovery_changed();
	return json_true();
}

static const struct kw_rpc_param add_params[] = {
	KW_NQN_PARAM("#1"),
	{"host", KW_PARAM_STRING, "#2", "NQN of the host", .required = true},
	KW_FREE_FORM_PARAM,
	{"psk", KW_PARAM_STRING, NULL, "Key for TLS", .use = KW_PARAM_UNSUPPORTED},
	{"dhchap_key", KW_PARAM_STRING, NULL, "Key that the host authenticates with",
	 .use = KW_PARAM_UNSUPPORTED},
	{"dhchap_ctrlr_key", KW_PARAM_STRING, NULL, "Key that the controller authenticates with",
	 .use = KW_PARAM_UNSUPPORTED},
	KW_TARGET_PARAM("-t"),
	{0},
};

static const struct kw_rpc_param remove_params[] = {
	KW_NQN_PARAM("#1"),
	{"host", KW_PARAM_STRING, "#2", "NQN of the host", .required = true},
	{"timeout_ms", KW_PARAM_UINT, "-T", "How long to wait for its I/O; 0 means the default",
	 .max = 600000, .fallback = "5000"},
	KW_TARGET_PARAM("-t"),
	{0},
};

static const struct kw_rpc_param allow_params[] = {
	KW_NQN_PARAM("#1"),
	{"allow_any_host", KW_PARAM_BOOL,
	 "-e --enable --allow-any-host !-d !--disable !--no-allow-any-host",
	 "Admit every host, not only those that were added", .required = true},
	KW_TARGET_PARAM("-t"),
	{0},
};

static const struct kw_rpc_method host_methods[] = {
	{
		.name = "nvmf_subsystem_add_host",
		.help = "Let a host connect to a subsystem. Adding it again changes nothing",
		.params = add_params,
		.handler = add_host,
	},
	{
		.name = "nvmf_subsystem_remove_host",
		.help = "Take a host off a subsystem's list, disconnect it and wait for its I/O",
		.params = remove_params,
		.handler = remove_host,
	},
	{
		.name = "nvmf_subsystem_allow_any_host",
		.help = "Open a subsystem to every host, or close it. Connected hosts stay",
		.params = allow_params,
		.handler = allow_any_host,
	},
};

KW_RPC_REGISTER(host_methods)
