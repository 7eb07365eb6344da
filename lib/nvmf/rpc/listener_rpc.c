/* Adding, removing and listing a subsystem's listeners. */
#include "nvmf/rpc/params.h"

struct place {
	struct kw_subsystem *subsystem;
	struct kw_nvmf_transport *transport;
	union kw_address address;
};

static int resolve_address(union kw_address *address, const struct kw_args *args,
			   struct kw_error *err)
{
	const char *host = kw_arg_string(args, "listen_address.traddr");
	const char *port = kw_arg_string(args, "listen_address.trsvcid");
	int family;

	if (kw_adrfam_parse(kw_arg_string(args, "listen_address.adrfam"), &family, err) < 0)
		return -1;
	/* A name may wait for the resolver. */
	kw_control_unlock();
	int result = kw_address_resolve(address, family, host, port, err);

	kw_control_lock();
	if (result < 0)
		kw_error_prefix(err, "traddr or trsvcid");
	else if (kw_address_port(address) == 0)
		return kw_fail(err, KW_RPC_INVALID_PARAMS,
			       "trsvcid is 0, which no host could find");
	return result;
}

static int read_place(struct place *place, const struct kw_args *args, struct kw_error *err)
{
	const char *type = kw_arg_string(args, "listen_address.trtype");

	if (!type)
		type = kw_arg_string(args, "listen_address.transport");
	if (!type)
		return kw_fail(err, KW_RPC_INVALID_PARAMS,
			       "listen_address.trtype is missing, but is required");
	if (resolve_address(&place->address, args, err) < 0) {
		err->code = KW_RPC_INVALID_PARAMS;
		return -1;
	}
	place->subsystem = kw_subsystem_arg(args, err);
	if (!place->subsystem)
		return -1;
	place->transport = kw_transport_find(type, err);
	return place->transport ? 0 : -1;
}

static json_t *add_listener(const struct kw_args *args, struct kw_error *err)
{
	struct place place;

	if (read_place(&place, args, err) < 0)
		return NULL;
	if (kw_listener_find(place.subsystem, place.transport, &place.address) ||
	    kw_listener_add(place.subsystem, place.transport, &place.address, err) == 0)
		return json_true();
	err->code = KW_RPC_INVALID_PARAMS;
	return NULL;
}

static json_t *remove_listener(const struct kw_args *args, struct kw_error *err)
{
	struct place place;
	char text[KW_ADDRESS_TEXT_SIZE];

	if (read_place(&place, args, err) < 0)
		return NULL;
	struct kw_listener *listener =
		kw_listener_find(place.subsystem, place.transport, &place.address);

	if (!listener)
		return kw_rpc_fail(err, KW_RPC_INVALID_PARAMS, "%s has no %s listener on %s",
				   place.subsystem->options.nqn, place.transport->ops->name,
				   kw_address_format(&place.address, text));
	kw_listener_remove(place.subsystem, listener);
	kw_subsystem_drain(place.subsystem, KW_DRAIN_TIMEOUT_MS);
	return json_true();
}

static json_t *get_listeners(const struct kw_args *args, struct kw_error *err)
{
	const struct kw_subsystem *subsystem = kw_subsystem_arg(args, err);
	const struct kw_listener *listener;

	if (!subsystem)
		return NULL;
	json_t *list = json_array();

	TAILQ_FOREACH(listener, &subsystem->listeners, link) {
		json_t *address =
			kw_address_describe(listener->port->transport, &listener->port->address);

		json_array_append_new(list, json_pack("{so}", "address", address));
	}
	return list;
}

static const struct kw_rpc_param address_members[] = {
	{"trtype", KW_PARAM_STRING, "-t", "Transport, which must be given"},
	{"transport", KW_PARAM_STRING, "wire", "An older name for trtype"},
	{"traddr", KW_PARAM_STRING, "-a", "IP address or name; 0.0.0.0 and :: mean every address",
	 .required = true, .min = 1},
	{"adrfam", KW_PARAM_STRING, "-f", "IPv4 or IPv6; otherwise it follows from traddr"},
	{"trsvcid", KW_PARAM_STRING, "-s", "Port", .fallback = "\"4420\""},
	{0},
};

static const struct kw_rpc_param add_params[] = {
	KW_NQN_PARAM("#1 nqn"),
	{"listen_address", KW_PARAM_OBJECT, NULL, "Where to listen", .required = true,
	 .members = address_members},
	{"secure_channel", KW_PARAM_BOOL, "-k", "Require TLS", .use = KW_PARAM_UNSUPPORTED},
	{"ana_state", KW_PARAM_STRING, "-n", "ANA state", .use = KW_PARAM_UNSUPPORTED,
	 .fallback = "\"optimized\""},
	{"sock_impl", KW_PARAM_STRING, "-S", "Socket layer", .choices = "posix uring",
	 .use = KW_PARAM_IGNORED},
	{"numa_id", KW_PARAM_INT, NULL, "NUMA node of the interface", .use = KW_PARAM_IGNORED},
	KW_TARGET_PARAM("-p"),
	{0},
};

static const struct kw_rpc_param remove_params[] = {
	KW_NQN_PARAM("#1 nqn"),
	{"listen_address", KW_PARAM_OBJECT, NULL, "Where it listens", .required = true,
	 .members = address_members},
	KW_TARGET_PARAM("-p"),
	{0},
};

static const struct kw_rpc_method listener_methods[] = {
	{
		.name = "nvmf_subsystem_add_listener",
		.hidden_aliases = "nvme_subsystem_add_listener",
		.help = "Serve a subsystem on an address, which others may share. Adding it again "
			"changes nothing",
		.params = add_params,
		.handler = add_listener,
	},
	{
		.name = "nvmf_subsystem_remove_listener",
		.help = "Stop serving a subsystem on an address, and disconnect its hosts there",
		.params = remove_params,
		.handler = remove_listener,
	},
	{
		.name = "nvmf_subsystem_get_listeners",
		.help = "List a subsystem's listeners",
		.result = "An array of `{address}`",
		.params = kw_subsystem_params,
		.output = KW_PRINT_JSON,
		.handler = get_listeners,
	},
};

KW_RPC_REGISTER(listener_methods)
