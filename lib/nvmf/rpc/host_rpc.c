/* Which hosts a subsystem admits. */
#include "nvmf/auth.h"
#include "nvmf/rpc/params.h"

#include <errno.h>
#include <string.h>

int kw_check_host_arg(const struct kw_args *args, bool free_form, struct kw_error *err)
{
	if (kw_nqn_check(kw_arg_string(args, "host"), free_form, err) == 0)
		return 0;
	kw_error_prefix(err, "host");
	err->code = KW_RPC_INVALID_PARAMS;
	return -1;
}

static int check_keys(const struct kw_host_keys *keys, struct kw_error *err)
{
	return kw_dhchap_check_keys(keys->of[KW_HOST_DHCHAP_KEY],
				    keys->of[KW_HOST_DHCHAP_CTRLR_KEY], err);
}

static int add_with_keys(struct kw_subsystem *subsystem, const char *nqn,
			 const struct kw_host_keys *keys, struct kw_error *err)
{
	const struct kw_allowed_host *host = kw_host_find(subsystem, nqn);

	if (check_keys(keys, err) < 0)
		return -1;
	if (!host)
		return kw_host_add(subsystem, nqn, keys, err);
	if (memcmp(&host->keys, keys, sizeof(*keys)) != 0)
		return kw_fail(err, KW_RPC_INTERNAL_ERROR,
			       "host %s was already added, with other keys; use "
			       "nvmf_subsystem_set_keys, or remove it first",
			       nqn);
	return 0;
}

static json_t *add_host(const struct kw_args *args, struct kw_error *err)
{
	struct kw_subsystem *subsystem = kw_subsystem_arg(args, err);
	const char *nqn = kw_arg_string(args, "host");

	if (!subsystem || kw_check_host_arg(args, kw_arg_bool(args, "free_form_nqn"), err) < 0)
		return NULL;
	struct kw_host_keys keys = {0};
	int result = 0;

	for (unsigned int role = 0; role < KW_HOST_KEY_ROLES && result == 0; role++)
		result = kw_host_key_arg(args, role, &keys, err);
	if (result == 0)
		result = add_with_keys(subsystem, nqn, &keys, err);
	kw_host_keys_release(&keys);
	return result == 0 ? json_true() : NULL;
}

static json_t *set_keys(const struct kw_args *args, struct kw_error *err)
{
	struct kw_subsystem *subsystem = kw_subsystem_arg(args, err);
	const char *nqn = kw_arg_string(args, "host");
	struct kw_host_keys keys;

	if (!subsystem)
		return NULL;
	struct kw_allowed_host *host = kw_host_find(subsystem, nqn);

	if (!host)
		return kw_rpc_fail(err, -EINVAL, "host '%.300s' was not added to %s", nqn,
				   subsystem->options.nqn);
	kw_host_keys_copy(&keys, &host->keys);
	bool is_set = kw_host_key_arg(args, KW_HOST_DHCHAP_KEY, &keys, err) == 0 &&
		      kw_host_key_arg(args, KW_HOST_DHCHAP_CTRLR_KEY, &keys, err) == 0 &&
		      check_keys(&keys, err) == 0 &&
		      kw_host_set_keys(subsystem, host, &keys, err) == 0;

	kw_host_keys_release(&keys);
	return is_set ? json_true() : NULL;
}

struct departure {
	struct kw_subsystem *subsystem;
	const char *hostnqn;
};

/* A controller that has ended stays in the list until its I/O is over. */
static bool has_drained(void *arg)
{
	const struct departure *departure = arg;
	const struct kw_nvmf_ctrlr *ctrlr;

	TAILQ_FOREACH(ctrlr, &departure->subsystem->ctrlrs, link) {
		if (!ctrlr->admin && strcmp(ctrlr->hostnqn, departure->hostnqn) == 0)
			return false;
	}
	return true;
}

static bool wait_for_io(struct departure *departure, uint32_t timeout_ms)
{
	kw_subsystem_hold(departure->subsystem);
	bool drained = kw_rpc_wait(has_drained, departure, timeout_ms);

	kw_subsystem_release(departure->subsystem);
	return drained;
}

static json_t *remove_host(const struct kw_args *args, struct kw_error *err)
{
	struct kw_subsystem *subsystem = kw_subsystem_arg(args, err);
	const char *nqn = kw_arg_string(args, "host");
	uint32_t timeout_ms = kw_arg_uint(args, "timeout_ms");

	if (!subsystem)
		return NULL;
	struct kw_allowed_host *host = kw_host_find(subsystem, nqn);
	struct departure departure = {.subsystem = subsystem, .hostnqn = nqn};

	if (host)
		kw_host_remove(subsystem, host);
	else if (subsystem->options.allow_any_host || has_drained(&departure))
		return kw_rpc_fail(err, KW_RPC_INTERNAL_ERROR, "host '%.300s' was not added to %s",
				   nqn, subsystem->options.nqn);
	/* Clusters fence a host this way, so success must mean that it can write no more. */
	if (!wait_for_io(&departure, timeout_ms ? timeout_ms : KW_DRAIN_TIMEOUT_MS))
		return kw_rpc_fail(err, -ETIMEDOUT,
				   "host %s is removed and disconnected, but a disk still has I/O "
				   "that it sent; repeat the call to wait again",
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
	if (open && !kw_is_discovery(subsystem) && kw_has_secure_listener(subsystem))
		return kw_rpc_fail(err, KW_RPC_INTERNAL_ERROR,
				   "allow_any_host: %s has a listener with secure_channel, which "
				   "needs a key for each host; remove that first",
				   subsystem->options.nqn);
	if (record_openness(subsystem, open, err) < 0)
		return NULL;
	subsystem->options.allow_any_host = open;
	kw_discovery_changed();
	return json_true();
}

/* clang-format off */
#define DHCHAP_PARAMS \
	{"dhchap_key", KW_PARAM_STRING, NULL, "Name of the key that the host must prove"}, \
	{"dhchap_ctrlr_key", KW_PARAM_STRING, NULL, "Name of the key that we prove, if the host asks"}
/* clang-format on */

static const struct kw_rpc_param add_params[] = {
	KW_NQN_PARAM("#1"),
	KW_HOST_PARAM("#2"),
	KW_FREE_FORM_PARAM,
	{"psk", KW_PARAM_STRING, NULL,
	 .help = "Key for TLS: its name in the keyring, or the absolute path of its file"},
	DHCHAP_PARAMS,
	KW_TARGET_PARAM("-t"),
	{0},
};

static const struct kw_rpc_param set_keys_params[] = {
	KW_NQN_PARAM("#1"), KW_HOST_PARAM("#2"), DHCHAP_PARAMS, KW_TARGET_PARAM("-t"), {0},
};

static const struct kw_rpc_param remove_params[] = {
	KW_NQN_PARAM("#1"),
	KW_HOST_PARAM("#2"),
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
		.help = "Let a host connect to a subsystem. Adding it again, with the same keys, "
			"changes nothing",
		.params = add_params,
		.handler = add_host,
	},
	{
		.name = "nvmf_subsystem_set_keys",
		.help = "Replace a host's authentication keys; one that is left out is unset. "
			"Connections stay",
		.params = set_keys_params,
		.handler = set_keys,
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
