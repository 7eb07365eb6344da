/* The methods that start, show and stop attaching by discovery. */
#include "bdev/nvme/discovery.h"
#include "handover/handover.h"
#include "rpc/resolve.h"

#include <errno.h>
#include <stdio.h>

#define DEFAULT_ATTACH_TIMEOUT_MS 30000

static int resolve(struct kw_transport_id *id, const struct kw_args *args, struct kw_error *err)
{
	union kw_address address;
	int family;

	if (kw_adrfam_parse(kw_arg_string(args, "adrfam"), &family, err) < 0)
		return -1;
	int result = kw_rpc_resolve(&address, family, kw_arg_string(args, "traddr"),
				    kw_arg_string(args, "trsvcid"), err);

	if (result < 0)
		return -1;
	kw_address_host(&address, id->traddr);
	snprintf(id->trsvcid, sizeof(id->trsvcid), "%u", kw_address_port(&address));
	snprintf(id->adrfam, sizeof(id->adrfam), "%s", kw_adrfam_name(address.any.sa_family));
	return 0;
}

static int read_options(struct kw_nvme_options *options, const struct kw_args *args,
			struct kw_error *err)
{
	struct kw_transport_id *id = &options->id;
	const char *hostnqn = kw_arg_string(args, "hostnqn");
	uint8_t host_id[16];

	if (kw_controller_options(options, args, err) < 0 || resolve(id, args, err) < 0)
		return -1;
	snprintf(id->trtype, sizeof(id->trtype), "%s", kw_arg_string(args, "trtype"));
	snprintf(id->subnqn, sizeof(id->subnqn), NVME_DISC_SUBSYS_NAME);
	snprintf(id->hostnqn, sizeof(id->hostnqn), "%s", hostnqn ? hostnqn : "");
	return kw_nvme_host_identity(id->hostnqn, host_id, err);
}

/* By its serial number, as another call may stop it while this one waits. */
static bool has_attached(void *serial)
{
	const struct kw_discovery *discovery = kw_discovery_find(*(uint64_t *)serial);

	return !discovery || kw_discovery_has_tried_all(discovery);
}

static int await_attach(uint64_t serial, uint32_t timeout_ms, struct kw_error *err)
{
	kw_rpc_wait(has_attached, &serial, timeout_ms);
	struct kw_discovery *discovery = kw_discovery_find(serial);

	if (!discovery)
		return kw_fail(err, -ECANCELED, "the discovery was stopped before it had attached");
	const struct kw_nvme_listing *listing = kw_discovery_listing(discovery);

	if (listing->was_read) {
		kw_found_update_disks(discovery);
		return 0;
	}
	kw_error_set(err, -ETIMEDOUT, "no discovery log came from %s port %s in %u ms: %s",
		     discovery->options.id.traddr, discovery->options.id.trsvcid, timeout_ms,
		     listing->failure[0] ? listing->failure : "it does not answer");
	kw_discovery_stop(discovery);
	return -1;
}

static json_t *start_discovery(const struct kw_args *args, struct kw_error *err)
{
	const char *name = kw_arg_string(args, "name");
	uint32_t timeout_ms = kw_arg_uint(args, "attach_timeout_ms");
	struct kw_nvme_options options;

	if (kw_controller_check_name(name, err) < 0 || read_options(&options, args, err) < 0)
		return NULL;
	struct kw_discovery *discovery = NULL;

	if (kw_dhchap_keys_arg(args, &options.dhchap, err) == 0 &&
	    kw_dhchap_check_keys(options.dhchap.key, options.dhchap.ctrlr_key, err) == 0)
		discovery = kw_discovery_start(name, &options, err);
	kw_dhchap_credentials_release(&options.dhchap);
	if (!discovery)
		return NULL;
	discovery->own_uuid_namespaces = json_incref(kw_arg_json(args, KW_OWN_NAMESPACES));
	discovery->record =
		kw_record_add(KW_RECORD_BDEV, "bdev_nvme_start_discovery", kw_args_copy(args), err);
	if (!discovery->record) {
		kw_discovery_stop(discovery);
		return NULL;
	}
	if (kw_handover_is_inheriting()) {
		kw_discovery_tend(discovery);
		return json_true();
	}
	if (timeout_ms == 0 && kw_arg_bool(args, "wait_for_attach"))
		timeout_ms = DEFAULT_ATTACH_TIMEOUT_MS;
	if (timeout_ms != 0 && await_attach(discovery->serial, timeout_ms, err) < 0)
		return NULL;
	return json_true();
}

static json_t *stop_discovery(const struct kw_args *args, struct kw_error *err)
{
	const char *name = kw_arg_string(args, "name");

	for (struct kw_discovery *each = NULL; (each = kw_discovery_next(each));) {
		if (strcmp(each->name, name) == 0) {
			kw_discovery_stop(each);
			return json_true();
		}
	}
	return kw_rpc_fail(err, -ENOENT,
			   "no discovery is named '%s'; bdev_nvme_get_discovery_info lists them",
			   name);
}

static json_t *describe(const struct kw_discovery *discovery)
{
	const char *failure = kw_discovery_listing(discovery)->failure;
	const struct kw_source *source = TAILQ_FIRST(&discovery->sources);
	json_t *referrals = json_array();

	while ((source = TAILQ_NEXT(source, link)))
		json_array_append_new(referrals,
				      json_pack("{so}", "trid", kw_nvme_describe_id(&source->id)));
	return json_pack("{ss so so ss*}", "name", discovery->name, "trid",
			 kw_nvme_describe_id(&discovery->options.id), "referrals", referrals,
			 "failure", failure[0] ? failure : NULL);
}

static json_t *get_discovery_info(const struct kw_args *args, struct kw_error *err)
{
	json_t *list = json_array();

	for (const struct kw_discovery *each = NULL; (each = kw_discovery_next(each));)
		json_array_append_new(list, describe(each));
	return list;
}

static const struct kw_rpc_param start_params[] = {
	{"name", KW_PARAM_STRING, "-b",
	 "Name of the discovery; its controllers are NAME0, NAME1 and so on", .required = true,
	 .min = 1, .max = KW_DISCOVERY_NAME_MAX},
	{"trtype", KW_PARAM_STRING, "-t", "Transport", .required = true, .choices = "TCP RDMA"},
	{"traddr", KW_PARAM_STRING, "-a", "The discovery service's address or host name",
	 .required = true, .min = 1},
	{"adrfam", KW_PARAM_STRING, "-f", .help = "IPv4 or IPv6"},
	{"trsvcid", KW_PARAM_STRING, "-s", "Its port", .fallback = "\"8009\""},
	{"hostnqn", KW_PARAM_STRING, "-q", "NQN of this host; the machine's if not given",
	 .max = KW_NQN_MAX},
	{"wait_for_attach", KW_PARAM_BOOL, "-w",
	 .help = "Answer once each listed subsystem is attached, or has been tried in vain"},
	{"attach_timeout_ms", KW_PARAM_UINT, "-T",
	 "Longest wait, which implies wait_for_attach; 0 for 30 seconds", .max = UINT32_MAX},
	{KW_OWN_NAMESPACES, KW_PARAM_STRINGS,
	 .help = "Namespaces, as NQN/NSID, whose bdevs do not take their UUIDs, as saved after a "
		 "clash"},
	KW_RECONNECT_PARAMS,
	KW_HOST_KEY_PARAMS,
	{0},
};

static const struct kw_rpc_param stop_params[] = {
	{"name", KW_PARAM_STRING, "-b", "Name of the discovery", .required = true},
	{0},
};

static const struct kw_rpc_method discovery_methods[] = {
	{
		.name = "bdev_nvme_start_discovery",
		.help = "Attach the subsystems that a discovery service lists, and follow its "
			"changes",
		.params = start_params,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = start_discovery,
	},
	{
		.name = "bdev_nvme_stop_discovery",
		.help = "Stop following a discovery service, and detach what was attached from it",
		.params = stop_params,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = stop_discovery,
	},
	{
		.name = "bdev_nvme_get_discovery_info",
		.help = "List the discovery services that are followed",
		.result = "An array of `{name, trid, referrals}`, with `failure` while the log "
			  "cannot be read",
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_discovery_info,
	},
};

KW_RPC_REGISTER(discovery_methods)
