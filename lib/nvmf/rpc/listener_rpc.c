/* Adding, removing and listing a subsystem's listeners. */
#include "nvmf/rpc/params.h"
#include "rpc/resolve.h"

#include <errno.h>
#include <string.h>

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
	int result = kw_rpc_resolve(address, family, host, port, err);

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

static struct kw_listener *listener_at(const struct place *place)
{
	return kw_listener_find(place->subsystem, place->transport, &place->address);
}

static int check_repeat(const struct place *place, const struct kw_listener *listener,
			const struct kw_args *args, const uint8_t *states, struct kw_error *err)
{
	const struct kw_subsystem_options *options = &place->subsystem->options;
	bool names_states = kw_arg_given(args, "ana_state") || kw_arg_given(args, "ana_groups");

	if (listener->is_leaving)
		return kw_fail(err, -EBUSY, "the listener is being removed; add it afterwards");
	if (options->ana_reporting && names_states &&
	    memcmp(listener->ana_states, states, options->max_namespaces) != 0)
		return kw_fail(err, KW_RPC_INVALID_PARAMS,
			       "the listener exists with another ana_state; change that with "
			       "nvmf_subsystem_listener_set_ana_state");
	return 0;
}

static bool asks_for_tls(const struct kw_args *args)
{
	const char *layer = kw_arg_string(args, "sock_impl");

	return kw_arg_bool(args, "secure_channel") || (layer && strcasecmp(layer, "ssl") == 0);
}

static json_t *add_listener(const struct kw_args *args, struct kw_error *err)
{
	bool secure = asks_for_tls(args);
	struct place place;
	uint8_t states[KW_MAX_NAMESPACES];

	if (read_place(&place, args, err) < 0 ||
	    kw_tls_check_listener(place.subsystem, place.transport, &place.address, secure, err) <
		    0 ||
	    kw_ana_states_arg(place.subsystem, args, states, err) < 0)
		return NULL;
	const struct kw_listener *listener = listener_at(&place);

	if (listener)
		return check_repeat(&place, listener, args, states, err) == 0 ? json_true() : NULL;
	if (kw_listener_add(place.subsystem, place.transport, &place.address, secure, err) < 0) {
		err->code = KW_RPC_INVALID_PARAMS;
		return NULL;
	}
	/* No host can connect before we let go of the lock. */
	if (!place.subsystem->options.ana_reporting ||
	    kw_ana_set_states(place.subsystem, listener_at(&place), states, err) == 0)
		return json_true();
	kw_listener_remove(place.subsystem, listener_at(&place));
	return NULL;
}

static struct kw_listener *listener_arg(struct place *place, const struct kw_args *args,
					struct kw_error *err)
{
	char text[KW_ADDRESS_TEXT_SIZE];

	if (read_place(place, args, err) < 0)
		return NULL;
	struct kw_listener *listener = listener_at(place);

	if (!listener)
		kw_error_set(err, KW_RPC_INVALID_PARAMS, "%s has no %s listener on %s",
			     place->subsystem->options.nqn, place->transport->ops->name,
			     kw_address_format(&place->address, text));
	return listener;
}

static struct kw_fence fence_at(const struct place *place, uint32_t ana_group)
{
	return (struct kw_fence){
		.subsystem = place->subsystem,
		.transport = place->transport,
		.listen_address = &place->address,
		.ana_group = ana_group,
	};
}

/* A host resends on another path as soon as this one closes, so its writes here must end first. */
static json_t *remove_path(const struct place *place, struct kw_listener *listener,
			   struct kw_error *err)
{
	const struct kw_fence fence = fence_at(place, 0);

	listener->is_leaving = true;
	kw_access_update_listener(place->subsystem, listener);
	kw_subsystem_hold(place->subsystem);
	bool is_clear = kw_fence_wait(&fence, KW_DRAIN_TIMEOUT_MS);

	listener = listener_at(place);
	if (listener && listener->is_leaving)
		kw_listener_remove(place->subsystem, listener);
	if (is_clear)
		kw_subsystem_drain(place->subsystem, KW_DRAIN_TIMEOUT_MS);
	kw_subsystem_release(place->subsystem);
	if (is_clear)
		return json_true();
	return kw_rpc_fail(
		err, -ETIMEDOUT,
		"the listener is removed, but a disk still has I/O that came through it");
}

static json_t *remove_listener(const struct kw_args *args, struct kw_error *err)
{
	struct place place;
	struct kw_listener *listener = listener_arg(&place, args, err);

	if (!listener)
		return NULL;
	if (place.subsystem->options.ana_reporting)
		return remove_path(&place, listener, err);
	kw_listener_remove(place.subsystem, listener);
	kw_subsystem_drain(place.subsystem, KW_DRAIN_TIMEOUT_MS);
	return json_true();
}

static json_t *set_ana_state(const struct kw_args *args, struct kw_error *err)
{
	struct place place;
	struct kw_listener *listener = listener_arg(&place, args, err);
	uint8_t state = kw_ana_state_named(kw_arg_string(args, "ana_state"));
	uint32_t group = kw_arg_uint(args, "anagrpid");
	uint8_t states[KW_MAX_NAMESPACES];

	if (!listener || kw_ana_check_group(place.subsystem, group, err) < 0)
		return NULL;
	for (uint32_t i = 0; i < place.subsystem->options.max_namespaces; i++)
		states[i] = group == 0 || group == i + 1 ? state : listener->ana_states[i];
	if (kw_ana_set_states(place.subsystem, listener, states, err) < 0)
		return NULL;
	const struct kw_fence fence = fence_at(&place, group);

	return state == NVME_ANA_STATE_INACCESSIBLE ? kw_fence_reply(&fence, args, err)
						    : json_true();
}

static json_t *get_listeners(const struct kw_args *args, struct kw_error *err)
{
	const struct kw_subsystem *subsystem = kw_subsystem_arg(args, err);
	const struct kw_listener *listener;

	if (!subsystem)
		return NULL;
	json_t *list = json_array();

	TAILQ_FOREACH(listener, &subsystem->listeners, link) {
		json_t *address = kw_address_describe(listener->port->transport->ops,
						      &listener->port->address);
		json_t *entry = json_pack("{so}", "address", address);

		if (subsystem->options.ana_reporting)
			kw_ana_describe_states(entry, subsystem, listener);
		json_array_append_new(list, entry);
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
	{"secure_channel", KW_PARAM_BOOL, "-k",
	 .help = "Serve only TLS, to the hosts that have a psk"},
	{"ana_state", KW_PARAM_STRING, "-n", "ANA state of every group",
	 .choices = KW_ANA_STATE_NAMES, .fallback = "\"optimized\""},
	{"ana_groups", KW_PARAM_STRINGS, NULL, "Groups in another state, each as GROUP:STATE"},
	{"sock_impl", KW_PARAM_STRING, "-S",
	 "Socket layer: ssl means secure_channel, and the others nothing",
	 .choices = "posix uring ssl"},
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

static const struct kw_rpc_param ana_params[] = {
	KW_NQN_PARAM("#1"),
	{"listen_address", KW_PARAM_OBJECT, NULL, "Where it listens", .required = true,
	 .members = address_members},
	{"ana_state", KW_PARAM_STRING, "-n", "The new state", .required = true,
	 .choices = KW_ANA_STATE_NAMES},
	{"anagrpid", KW_PARAM_UINT, "-g", "ANA group; 0 means all", .max = UINT32_MAX},
	KW_FENCE_TIMEOUT_PARAM,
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
		.name = "nvmf_subsystem_listener_set_ana_state",
		.help = "Set a listener's ANA state. With inaccessible, wait for the I/O that came "
			"through it",
		.params = ana_params,
		.handler = set_ana_state,
	},
	{
		.name = "nvmf_subsystem_get_listeners",
		.help = "List a subsystem's listeners",
		.result = "An array of `{address}`. With ANA each also has `ana_states`, an array "
			  "of `{ana_group, ana_state}`, and `ana_state`, which is that of group 1",
		.params = kw_subsystem_params,
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_listeners,
	},
};

KW_RPC_REGISTER(listener_methods)
