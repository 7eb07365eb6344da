/* Adding and removing namespaces. */
#include "nvmf/reservations.h"
#include "nvmf/rpc/params.h"

#include <ctype.h>
#include <errno.h>

static int hex_digit(char digit)
{
	return isdigit((unsigned char)digit) ? digit - '0'
					     : tolower((unsigned char)digit) - 'a' + 10;
}

/* Dashes may stand between the digits. */
static int read_hex(uint8_t *bytes, size_t size, const struct kw_args *args, const char *name,
		    struct kw_error *err)
{
	const char *text = kw_arg_string(args, name);
	const char *next = text;
	size_t digits = 0;

	if (!text)
		return 0;
	for (; digits < 2 * size && (*next == '-' || isxdigit((unsigned char)*next)); next++) {
		if (*next == '-')
			continue;
		bytes[digits / 2] = bytes[digits / 2] << 4 | hex_digit(*next);
		digits++;
	}
	if (digits == 2 * size && *next == '\0')
		return 0;
	return kw_fail(err, KW_RPC_INVALID_PARAMS,
		       "%s is '%.100s', but must be %zu hexadecimal digits", name, text, 2 * size);
}

static json_t *add_with(struct kw_reservations *reservations, const struct kw_args *args,
			struct kw_error *err)
{
	struct kw_subsystem *subsystem = kw_subsystem_arg(args, err);
	struct kw_namespace_ids ids = {0};
	const struct kw_namespace_access access = {
		.ana_group = kw_arg_uint(args, "namespace.anagrpid"),
		.is_masked = kw_arg_bool(args, "namespace.no_auto_visible"),
		.has_local_reservations = kw_arg_bool(args, "namespace.local_reservations"),
		.reservations = reservations,
	};

	if (!subsystem)
		return NULL;
	if (kw_is_discovery(subsystem))
		return kw_rpc_fail(err, KW_RPC_INVALID_PARAMS, "%s cannot have namespaces",
				   subsystem->options.nqn);
	kw_arg_uuid(args, "namespace.uuid", ids.uuid);
	if (read_hex(ids.nguid, sizeof(ids.nguid), args, "namespace.nguid", err) < 0 ||
	    read_hex(ids.eui64, sizeof(ids.eui64), args, "namespace.eui64", err) < 0)
		return NULL;
	const struct kw_namespace *ns =
		kw_namespace_add(subsystem, kw_arg_string(args, "namespace.bdev_name"),
				 kw_arg_uint(args, "namespace.nsid"), &ids, &access, err);

	if (ns)
		return json_integer(ns->nsid);
	if (err->code != -ENOMEM)
		err->code = KW_RPC_INVALID_PARAMS;
	return NULL;
}

static json_t *add_namespace(const struct kw_args *args, struct kw_error *err)
{
	/* First, since it may let go of the lock. */
	struct kw_reservations *reservations =
		kw_reservations_open(kw_arg_string(args, "namespace.ptpl_file"), err);

	if (!reservations) {
		err->code = KW_RPC_INVALID_PARAMS;
		return NULL;
	}
	json_t *nsid = add_with(reservations, args, err);

	kw_reservations_release(reservations);
	return nsid;
}

struct kw_namespace *kw_namespace_arg(const struct kw_args *args, struct kw_error *err)
{
	struct kw_subsystem *subsystem = kw_subsystem_arg(args, err);
	uint32_t nsid = kw_arg_uint(args, "nsid");

	if (!subsystem)
		return NULL;
	struct kw_namespace *ns = kw_namespace_find(subsystem, nsid);

	if (!ns)
		kw_error_set(err, KW_RPC_INVALID_PARAMS, "%s has no namespace with nsid %u",
			     subsystem->options.nqn, nsid);
	return ns;
}

static json_t *remove_namespace(const struct kw_args *args, struct kw_error *err)
{
	struct kw_namespace *ns = kw_namespace_arg(args, err);

	if (!ns)
		return NULL;
	struct kw_subsystem *subsystem = ns->subsystem;

	kw_namespace_remove(ns);
	kw_subsystem_drain(subsystem, KW_DRAIN_TIMEOUT_MS);
	return json_true();
}

static const struct kw_rpc_param namespace_members[] = {
	{"bdev_name", KW_PARAM_STRING, "#2", "Name or UUID of the bdev", .required = true},
	{"nsid", KW_PARAM_UINT, "-n", "Namespace ID; 0 takes the lowest free one",
	 .max = UINT32_MAX},
	{"nguid", KW_PARAM_STRING, "-g", "NGUID, 32 hexadecimal digits; otherwise the bdev's UUID"},
	{"eui64", KW_PARAM_STRING, "-e", "EUI-64, 16 hexadecimal digits; otherwise it has none"},
	{"uuid", KW_PARAM_UUID, "-u", "UUID; otherwise the bdev's"},
	{"anagrpid", KW_PARAM_UINT, "-a",
	 "ANA group, which counts only with ana_reporting; otherwise the nsid", .max = UINT32_MAX},
	{"ptpl_file", KW_PARAM_STRING, "-p", "File that keeps reservations through a restart"},
	{"local_reservations", KW_PARAM_BOOL, NULL,
	 "Offer reservations on a shared bdev, such as a Ceph image, that no other gateway serves"},
	{"no_auto_visible", KW_PARAM_BOOL, "-i",
	 "Show it only to the hosts that nvmf_ns_add_host names"},
	{"hide_metadata", KW_PARAM_BOOL, "-N", "Hide metadata, which no bdev has",
	 .use = KW_PARAM_IGNORED},
	{0},
};

static const struct kw_rpc_param add_params[] = {
	KW_NQN_PARAM("#1"),
	{"namespace", KW_PARAM_OBJECT, NULL, "The namespace", .required = true,
	 .members = namespace_members},
	KW_TARGET_PARAM("-t"),
	{0},
};

static const struct kw_rpc_param remove_params[] = {
	KW_NQN_PARAM("#1"),
	KW_NSID_PARAM,
	KW_TARGET_PARAM("-t"),
	{0},
};

static const struct kw_rpc_method namespace_methods[] = {
	{
		.name = "nvmf_subsystem_add_ns",
		.hidden_aliases = "nvme_subsystem_add_ns",
		.help = "Export a bdev as a namespace, which claims it",
		.result = "The namespace ID",
		.params = add_params,
		.handler = add_namespace,
	},
	{
		.name = "nvmf_subsystem_remove_ns",
		.help = "Remove a namespace, and release its bdev when its I/O has finished",
		.params = remove_params,
		.handler = remove_namespace,
	},
};

KW_RPC_REGISTER(namespace_methods)
