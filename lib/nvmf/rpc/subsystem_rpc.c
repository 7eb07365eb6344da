/* Creating, deleting and listing subsystems. */
#include "nvmf/rpc/params.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#define DEFAULT_MAX_NAMESPACES 1024

const struct kw_rpc_param kw_subsystem_params[] = {
	KW_NQN_PARAM("#1"),
	KW_TARGET_PARAM("-t"),
	{0},
};

struct kw_subsystem *kw_subsystem_arg(const struct kw_args *args, struct kw_error *err)
{
	const char *nqn = kw_arg_string(args, "nqn");
	struct kw_subsystem *subsystem = kw_subsystem_find(nqn);

	if (!subsystem)
		kw_error_set(err, KW_RPC_INVALID_PARAMS,
			     "no subsystem has the nqn '%.300s'; nvmf_get_subsystems lists them",
			     nqn);
	return subsystem;
}

static int read_ascii(char *field, size_t size, const struct kw_args *args, const char *name,
		      struct kw_error *err)
{
	const char *text = kw_arg_string(args, name);

	for (const char *next = text; *next; next++) {
		if (*next < ' ' || *next > '~')
			return kw_fail(err, KW_RPC_INVALID_PARAMS,
				       "%s is '%s', but may hold only printable ASCII", name, text);
	}
	snprintf(field, size, "%s", text);
	return 0;
}

/* Each limit also has an older spelling in KiB, which wins where it is given. */
static int read_limits(struct kw_subsystem_options *options, const struct kw_args *args,
		       struct kw_error *err)
{
	uint64_t discard_kib = kw_arg_uint(args, "max_discard_size_kib");
	uint64_t zeroes_kib = kw_arg_uint(args, "max_write_zeroes_size_kib");

	options->max_discard_blocks = discard_kib ? discard_kib * 2 : kw_arg_uint(args, "dmrsl");
	options->write_zeroes_limit = kw_arg_uint(args, "wzsl");
	if (zeroes_kib == 0)
		return 0;
	if (zeroes_kib < 8 || !kw_is_power_of_two(zeroes_kib))
		return kw_fail(
			err, KW_RPC_INVALID_PARAMS,
			"max_write_zeroes_size_kib is %ju, but must be a power of two from 8",
			(uintmax_t)zeroes_kib);
	options->write_zeroes_limit = __builtin_ctzll(zeroes_kib / 4);
	return 0;
}

static int read_options(struct kw_subsystem_options *options, const struct kw_args *args,
			struct kw_error *err)
{
	const char *nqn = kw_arg_string(args, "nqn");
	uint32_t max_namespaces = kw_arg_uint(args, "max_namespaces");

	if (kw_nqn_check(nqn, kw_arg_bool(args, "free_form_nqn"), err) < 0) {
		kw_error_prefix(err, "nqn");
		err->code = KW_RPC_INTERNAL_ERROR;
		return -1;
	}
	*options = (struct kw_subsystem_options){
		.allow_any_host = kw_arg_bool(args, "allow_any_host"),
		.ana_reporting = kw_arg_bool(args, "ana_reporting"),
		.max_namespaces = max_namespaces ? max_namespaces : DEFAULT_MAX_NAMESPACES,
		.min_cntlid = kw_arg_uint(args, "min_cntlid"),
		.max_cntlid = kw_arg_uint(args, "max_cntlid"),
	};
	snprintf(options->nqn, sizeof(options->nqn), "%s", nqn);
	if (options->min_cntlid > options->max_cntlid)
		return kw_fail(err, KW_RPC_INVALID_PARAMS, "min_cntlid %u is above max_cntlid %u",
			       options->min_cntlid, options->max_cntlid);
	if (read_ascii(options->serial, sizeof(options->serial), args, "serial_number", err) < 0 ||
	    read_ascii(options->model, sizeof(options->model), args, "model_number", err) < 0)
		return -1;
	return read_limits(options, args, err);
}

/* Defaults are spelt out, so that a saved file does not depend on them. */
static json_t *describe_options(const struct kw_subsystem_options *options)
{
	return json_pack("{ss sb ss ss si si si sI si so*}", "nqn", options->nqn, "allow_any_host",
			 options->allow_any_host, "serial_number", options->serial, "model_number",
			 options->model, "max_namespaces", options->max_namespaces, "min_cntlid",
			 options->min_cntlid, "max_cntlid", options->max_cntlid, "dmrsl",
			 (json_int_t)options->max_discard_blocks, "wzsl",
			 options->write_zeroes_limit, "ana_reporting",
			 options->ana_reporting ? json_true() : NULL);
}

static json_t *create_subsystem(const struct kw_args *args, struct kw_error *err)
{
	struct kw_subsystem_options options;

	if (read_options(&options, args, err) < 0)
		return NULL;
	if (kw_target.discovery_deletion && strcmp(options.nqn, NVME_DISC_SUBSYS_NAME) == 0)
		return kw_rpc_fail(err, KW_RPC_INTERNAL_ERROR,
				   "%s was deleted, and comes back only with a restart",
				   options.nqn);
	struct kw_subsystem *subsystem = kw_subsystem_create(&options, err);

	if (!subsystem)
		return NULL;
	subsystem->record =
		kw_record_add(KW_RECORD_NVMF, "nvmf_create_subsystem",
			      kw_note_free_form(describe_options(&options), options.nqn), err);
	if (subsystem->record)
		return json_true();
	kw_subsystem_delete(subsystem);
	return NULL;
}

/* For those who run a discovery service of their own. The object stays, but cannot be found. */
static json_t *delete_discovery(struct kw_subsystem *discovery, struct kw_error *err)
{
	kw_target.discovery_deletion =
		kw_record_add(KW_RECORD_NVMF, "nvmf_delete_subsystem",
			      json_pack("{ss}", "nqn", discovery->options.nqn), err);
	if (!kw_target.discovery_deletion)
		return NULL;
	kw_subsystem_empty(discovery);
	return json_true();
}

static json_t *delete_subsystem(const struct kw_args *args, struct kw_error *err)
{
	struct kw_subsystem *subsystem = kw_subsystem_arg(args, err);

	if (!subsystem)
		return NULL;
	if (kw_is_discovery(subsystem))
		return delete_discovery(subsystem, err);
	kw_subsystem_hold(subsystem);
	kw_subsystem_delete(subsystem);
	kw_subsystem_drain(subsystem, KW_DRAIN_TIMEOUT_MS);
	kw_subsystem_release(subsystem);
	return json_true();
}

static json_t *list_viewers(const struct kw_namespace *ns)
{
	json_t *list = json_array();
	const struct kw_viewer *viewer;

	LIST_FOREACH(viewer, &ns->viewers, link)
		json_array_insert_new(list, 0, json_pack("{ss}", "nqn", viewer->nqn));
	return list;
}

static json_t *list_namespaces(const struct kw_subsystem *subsystem)
{
	json_t *list = json_array();
	const struct kw_namespace *ns;

	KW_FOREACH_NAMESPACE(ns, subsystem) {
		json_t *entry = kw_namespace_describe(ns);

		json_object_set(entry, "name", json_object_get(entry, "bdev_name"));
		if (ns->is_masked)
			json_object_set_new(entry, "hosts", list_viewers(ns));
		json_array_append_new(list, entry);
	}
	return list;
}

static json_t *describe_subsystem(const struct kw_subsystem *subsystem)
{
	const struct kw_subsystem_options *options = &subsystem->options;
	json_t *addresses = json_array();
	json_t *hosts = json_array();
	const struct kw_listener *listener;
	const struct kw_allowed_host *host;

	TAILQ_FOREACH(listener, &subsystem->listeners, link) {
		const struct kw_port *port = listener->port;

		json_array_append_new(addresses,
				      kw_address_describe(port->transport->ops, &port->address));
	}
	TAILQ_FOREACH(host, &subsystem->hosts, link)
		json_array_append_new(
			hosts,
			kw_host_keys_describe(json_pack("{ss}", "nqn", host->nqn), &host->keys));
	json_t *entry =
		json_pack("{ss ss so sb so}", "nqn", options->nqn, "subtype",
			  kw_is_discovery(subsystem) ? "Discovery" : "NVMe", "listen_addresses",
			  addresses, "allow_any_host", options->allow_any_host, "hosts", hosts);

	if (!kw_is_discovery(subsystem)) {
		json_object_update_new(entry, describe_options(options));
		json_object_set_new(entry, "passthrough", json_false());
		json_object_set_new(entry, "namespaces", list_namespaces(subsystem));
	}
	return entry;
}

static json_t *get_subsystems(const struct kw_args *args, struct kw_error *err)
{
	const struct kw_subsystem *subsystem;

	if (kw_arg_given(args, "nqn")) {
		subsystem = kw_subsystem_arg(args, err);
		if (subsystem)
			return json_pack("[o]", describe_subsystem(subsystem));
		err->code = -ENODEV;
		return NULL;
	}
	json_t *list = json_array();

	TAILQ_FOREACH(subsystem, &kw_target.subsystems, link) {
		if (!kw_is_discovery(subsystem) || !kw_target.discovery_deletion)
			json_array_append_new(list, describe_subsystem(subsystem));
	}
	return list;
}

static const struct kw_rpc_param create_params[] = {
	KW_NQN_PARAM("#1"),
	{"serial_number", KW_PARAM_STRING, "-s", "Serial number", .max = KW_SERIAL_LENGTH,
	 .fallback = "\"00000000000000000000\""},
	{"model_number", KW_PARAM_STRING, "-d",
	 "Model. The default is SPDK's, because hosts name their disks after it",
	 .max = KW_MODEL_LENGTH, .fallback = "\"SPDK bdev Controller\""},
	{"allow_any_host", KW_PARAM_BOOL, "-a", "Admit every host, not only those that were added"},
	{"max_namespaces", KW_PARAM_UINT, "-m", "Highest namespace ID; 0 means the default",
	 .max = KW_MAX_NAMESPACES, .fallback = "1024"},
	{"min_cntlid", KW_PARAM_UINT, "-i --min-cntlid --min_cntlid", "Lowest controller ID",
	 .min = 1, .max = KW_CNTLID_MAX, .fallback = "1"},
	{"max_cntlid", KW_PARAM_UINT, "-I --max-cntlid --max_cntlid", "Highest controller ID",
	 .min = 1, .max = KW_CNTLID_MAX, .fallback = "65519"},
	{"dmrsl", KW_PARAM_UINT, NULL, "Most blocks that a host should deallocate in one range",
	 .max = UINT32_MAX, .fallback = "2097152"},
	{"wzsl", KW_PARAM_UINT, NULL,
	 "Most that a host should zero with one command, as a power of two of 4 KiB", .max = 63,
	 .fallback = "12"},
	{"max_discard_size_kib", KW_PARAM_UINT, "--max-discard-size",
	 "dmrsl in KiB, for 512-byte blocks", .max = UINT32_MAX / 2},
	{"max_write_zeroes_size_kib", KW_PARAM_UINT, "--max-write-zeroes-size", "wzsl in KiB"},
	KW_FREE_FORM_PARAM,
	{"ana_reporting", KW_PARAM_BOOL, "-r", "Report a state for each path to a namespace (ANA)"},
	{"passthrough", KW_PARAM_BOOL, "-p", "Pass commands to the drive as they are",
	 .use = KW_PARAM_UNSUPPORTED},
	{"enable_nssr", KW_PARAM_BOOL, "-n", "Let hosts reset the subsystem",
	 .use = KW_PARAM_UNSUPPORTED},
	KW_TARGET_PARAM("-t"),
	{0},
};

static const struct kw_rpc_param get_params[] = {
	{"nqn", KW_PARAM_STRING, "#1", "List only this subsystem"},
	KW_TARGET_PARAM("-t"),
	{0},
};

static const struct kw_rpc_method subsystem_methods[] = {
	{
		.name = "nvmf_create_subsystem",
		.aliases = "nvmf_subsystem_create",
		.hidden_aliases = "nvme_subsystem_create",
		.help = "Create a subsystem. It admits no host until it is told to",
		.params = create_params,
		.handler = create_subsystem,
	},
	{
		.name = "nvmf_delete_subsystem",
		.aliases = "delete_nvmf_subsystem",
		.help = "Disconnect a subsystem's hosts, release its bdevs and delete it",
		.params = kw_subsystem_params,
		.handler = delete_subsystem,
	},
	{
		.name = "nvmf_get_subsystems",
		.aliases = "get_nvmf_subsystems",
		.help = "List the subsystems, the discovery subsystem first",
		.result = "An array of subsystems, each with its listen addresses, hosts and "
			  "namespaces",
		.params = get_params,
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_subsystems,
	},
};

KW_RPC_REGISTER(subsystem_methods)
