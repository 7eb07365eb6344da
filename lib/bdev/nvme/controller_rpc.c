/* The methods that attach, show, reset and detach NVMe controllers. */
#include "bdev/nvme/module.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

/* clang-format off */
#define ID_SIZE(field) sizeof(((struct kw_transport_id *)NULL)->field)
#define ID_FIELD(field, compare) \
	{#field, offsetof(struct kw_transport_id, field), ID_SIZE(field), compare}
#define ID_PARAM(field, cli, help, is_required) \
	{#field, KW_PARAM_STRING, cli, help, .required = (is_required), .max = ID_SIZE(field) - 1}
#define PATH_PARAMS(is_required) \
	ID_PARAM(trtype, "-t", "Transport: TCP, RDMA or PCIe", is_required), \
	ID_PARAM(traddr, "-a", "The target's address or host name, or the drive's PCI address", is_required), \
	ID_PARAM(adrfam, "-f", "IPv4 or IPv6", false), \
	ID_PARAM(trsvcid, "-s", "The target's port, usually 4420", false), \
	ID_PARAM(subnqn, "-n", "NQN of the subsystem", false), \
	ID_PARAM(hostaddr, "-i", "Address to connect from", false), \
	ID_PARAM(hostsvcid, "-c", "Port that the admin queue connects from", false)
/* clang-format on */

/* What PATH_PARAMS give. */
static const struct path_field {
	const char *name;
	size_t offset;
	size_t size;
	int (*compare)(const char *, const char *);
} path_fields[] = {
	ID_FIELD(trtype, strcasecmp), ID_FIELD(traddr, strcasecmp), ID_FIELD(adrfam, strcasecmp),
	ID_FIELD(trsvcid, strcmp),    ID_FIELD(subnqn, strcmp),	    ID_FIELD(hostaddr, strcasecmp),
	ID_FIELD(hostsvcid, strcmp),
};

static const char *text_or_empty(const struct kw_args *args, const char *name)
{
	return kw_arg_given(args, name) ? kw_arg_string(args, name) : "";
}

static void read_id(struct kw_transport_id *id, const struct kw_args *args)
{
	for (size_t i = 0; i < KW_COUNT_OF(path_fields); i++) {
		const struct path_field *field = &path_fields[i];

		snprintf((char *)id + field->offset, field->size, "%s",
			 text_or_empty(args, field->name));
	}
}

bool kw_path_matches(const struct kw_path *path, const struct kw_transport_id *wanted,
		     struct kw_error *err)
{
	for (size_t i = 0; i < KW_COUNT_OF(path_fields); i++) {
		const struct path_field *field = &path_fields[i];
		const char *value = (const char *)wanted + field->offset;
		const char *actual = (const char *)&path->id + field->offset;

		if (value[0] && field->compare(value, actual) != 0) {
			kw_error_set(
				err, -ENXIO,
				"controller '%s' has no path with %s '%s' and the other values "
				"given; one has '%s'",
				path->controller->name, field->name, value, actual);
			return false;
		}
	}
	return true;
}

static int read_options(struct kw_nvme_options *options, const struct kw_args *args,
			struct kw_error *err)
{
	uint64_t connect_timeout_us = kw_arg_uint(args, "fabrics_connect_timeout_us");

	if (kw_controller_options(options, args, err) < 0)
		return -1;
	read_id(&options->id, args);
	snprintf(options->id.hostnqn, ID_SIZE(hostnqn), "%s", text_or_empty(args, "hostnqn"));
	options->header_digest = kw_arg_bool(args, "hdgst");
	options->data_digest = kw_arg_bool(args, "ddgst");
	options->io_queues = kw_arg_uint(args, "num_io_queues");
	if (connect_timeout_us != 0)
		options->connect_timeout_ms = kw_timeout_ms_from_us(connect_timeout_us);
	return 0;
}

/* Here, because a subsystem may have no namespace yet whose bdev would be refused. */
int kw_controller_check_name(const char *name, struct kw_error *err)
{
	for (const char *c = name; *c; c++) {
		if (iscntrl((unsigned char)*c))
			return kw_fail(err, -EINVAL, "name has a control character; remove it");
	}
	return 0;
}

static enum kw_path_mode read_mode(const struct kw_args *args)
{
	const char *mode = kw_arg_string(args, "multipath");

	if (!mode)
		return KW_MODE_UNSTATED;
	if (strcmp(mode, "disable") == 0)
		return KW_MODE_DISABLE;
	return strcmp(mode, "failover") == 0 ? KW_MODE_FAILOVER : KW_MODE_MULTIPATH;
}

static enum kw_attach_wait read_wait(const struct kw_args *args)
{
	const char *wait = kw_arg_string(args, "wait_for");

	if (strcmp(wait, "this") == 0)
		return KW_WAIT_FOR_PATH;
	return strcmp(wait, "any") == 0 ? KW_WAIT_FOR_ANY : KW_WAIT_FOR_NONE;
}

static int attach_with_keys(struct kw_attach *attach, const struct kw_args *args,
			    struct kw_error *err)
{
	struct kw_nvme_options *options = &attach->options;
	int result = -1;

	attach->params = kw_args_copy(args);
	if (!attach->params)
		return kw_fail(err, -ENOMEM, "no memory to record the call");
	if (kw_key_arg(args, "psk", KW_SECRET_TLS, &options->psk, err) == 0 &&
	    kw_dhchap_keys_arg(args, &options->dhchap, err) == 0)
		result = kw_path_attach(attach, err);
	kw_dhchap_credentials_release(&options->dhchap);
	kw_key_release(options->psk);
	json_decref(attach->params);
	return result;
}

static json_t *attach_controller(const struct kw_args *args, struct kw_error *err)
{
	struct kw_path_policy policy = kw_default_policy();
	struct kw_attach attach = {
		.name = kw_arg_string(args, "name"),
		.wait = read_wait(args),
		.mode = read_mode(args),
		.policy = kw_arg_given(args, "multipath_opts") ? &policy : NULL,
	};

	if (kw_controller_check_name(attach.name, err) < 0 ||
	    kw_path_policy_read(&policy, args, err) < 0 ||
	    read_options(&attach.options, args, err) < 0 ||
	    attach_with_keys(&attach, args, err) < 0)
		return NULL;

	const struct kw_controller *controller = kw_controller_find(attach.name, err);
	const struct kw_nvme_disk *disk;
	json_t *names = json_array();

	TAILQ_FOREACH(disk, &controller->disks, link)
		json_array_append_new(names, json_string(disk->bdev.info.name));
	return names;
}

static json_t *detach_controller(const struct kw_args *args, struct kw_error *err)
{
	struct kw_transport_id id = {0};

	read_id(&id, args);
	return kw_path_detach(kw_arg_string(args, "name"), &id, true, err) < 0 ? NULL : json_true();
}

static json_t *get_controllers(const struct kw_args *args, struct kw_error *err)
{
	const char *name = kw_arg_string(args, "name");

	if (name && !kw_controller_find(name, err)) {
		err->code = -EINVAL;
		return NULL;
	}

	json_t *list = json_array();

	for (const struct kw_controller *each = NULL; (each = kw_controller_next(each));) {
		if (!name || strcmp(name, each->name) == 0)
			json_array_append_new(list, kw_controller_describe(each));
	}
	return list;
}

static json_t *reset_controller(const struct kw_args *args, struct kw_error *err)
{
	struct kw_controller *controller = kw_controller_find(kw_arg_string(args, "name"), err);

	if (!controller || kw_controller_reset(controller, kw_arg_uint(args, "cntlid"), err) < 0)
		return NULL;
	return json_true();
}

static json_t *get_io_paths(const struct kw_args *args, struct kw_error *err)
{
	const char *name = kw_arg_string(args, "name");
	const struct kw_bdev *bdev = name ? kw_bdev_find(name, &kw_nvme_disk_ops, err) : NULL;

	return name && !bdev ? NULL : kw_nvme_describe_io_paths(bdev);
}

static const struct kw_rpc_param attach_params[] = {
	{"name", KW_PARAM_STRING, "-b", "Name of the controller; namespace 1 becomes bdev NAMEn1",
	 .required = true, .min = 1, .max = KW_CONTROLLER_NAME_MAX},
	PATH_PARAMS(true),
	ID_PARAM(hostnqn, "-q", "NQN of this host; the machine's if not given", false),
	{"hdgst", KW_PARAM_BOOL, "-e", .help = "TCP: protect PDU headers with a CRC32C digest"},
	{"ddgst", KW_PARAM_BOOL, "-d", .help = "TCP: protect data with a CRC32C digest"},
	{"fabrics_connect_timeout_us", KW_PARAM_UINT, "--fabrics-timeout",
	 .help = "Microseconds for each step of connecting; 0 for tcp_connect_timeout_ms"},
	{"num_io_queues", KW_PARAM_UINT, NULL, "I/O queues to ask for; each core or job uses one",
	 .fallback = "1024", .min = 1, .max = UINT16_MAX},
	KW_RECONNECT_PARAMS,
	{"multipath", KW_PARAM_STRING, "-x",
	 "How a path under a name that exists is used: as the others are, or else multipath",
	 .choices = "disable failover multipath"},
	{"wait_for", KW_PARAM_STRING, NULL,
	 "Which path of the name must connect before the call returns; the others keep trying",
	 .fallback = "\"this\"", .choices = "this any none"},
	{KW_OWN_NSIDS, KW_PARAM_UINTS,
	 .help = "Namespaces whose bdevs do not take their UUIDs, as saved after a clash. "
		 "Only a name's first path sets it"},
	KW_IGNORED("priority", STRING, "-p", "Socket priority"),
	KW_IGNORED("max_bdevs", UINT, "-m", "Most names to return: all are"),
	KW_LACKING("prchk_reftag", BOOL, "-r", "Check reference tags"),
	KW_LACKING("prchk_guard", BOOL, "-g", "Check guard tags"),
	{"psk", KW_PARAM_STRING, "-k",
	 .help = "Key for TLS: its name in the keyring, or the absolute path of its file"},
	KW_HOST_KEY_PARAMS,
	KW_LACKING("allow_unrecognized_csi", BOOL, "-U", "Attach namespaces of any command set"),
	{"multipath_opts", KW_PARAM_OBJECT, .help = "Multipath", .members = kw_multipath_params},
	{0},
};

static const struct kw_rpc_param detach_params[] = {
	{"name", KW_PARAM_STRING, "#1", "Name of the controller", .required = true},
	PATH_PARAMS(false),
	{0},
};

static const struct kw_rpc_param get_params[] = {
	{"name", KW_PARAM_STRING, "-n", .help = "Name of one controller; all if not given"},
	{0},
};

static const struct kw_rpc_param reset_params[] = {
	{"name", KW_PARAM_STRING, "#1", "Name of the controller", .required = true},
	{"cntlid", KW_PARAM_UINT, "-c",
	 "Controller ID of the path to reset; all in turn if not given", .max = UINT16_MAX},
	{0},
};

static const struct kw_rpc_param io_paths_params[] = {
	{"name", KW_PARAM_STRING, "-n", .help = "Name or UUID of one NVMe bdev; all if not given"},
	{0},
};

static const struct kw_rpc_method controller_methods[] = {
	{
		.name = "bdev_nvme_attach_controller",
		.aliases = "construct_nvme_bdev",
		.help = "Attach an NVMe subsystem or a local drive, and make a bdev of each "
			"namespace",
		.result = "An array of the bdevs' names",
		.params = attach_params,
		.output = KW_PRINT_LIST,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = attach_controller,
	},
	{
		.name = "bdev_nvme_detach_controller",
		.aliases = "delete_nvme_controller",
		.help = "Remove the paths that have the values given, and the bdevs that have no "
			"other",
		.params = detach_params,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = detach_controller,
	},
	{
		.name = "bdev_nvme_get_controllers",
		.aliases = "get_nvme_controllers",
		.help = "List the attached NVMe controllers",
		.result = "An array with each one's `name`, and in `ctrlrs` each path's state and "
			  "addresses",
		.params = get_params,
		.output = KW_PRINT_JSON,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.is_read_only = true,
		.handler = get_controllers,
	},
	{
		.name = "bdev_nvme_reset_controller",
		.help = "Drop a controller's connections and make new ones; I/O waits meanwhile",
		.params = reset_params,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.is_read_only = true,
		.handler = reset_controller,
	},
	{
		.name = "bdev_nvme_get_io_paths",
		.help = "Show each reactor's paths to NVMe bdevs, and their states",
		.result = "`poll_groups`, an array with each such reactor's `io_paths`",
		.params = io_paths_params,
		.output = KW_PRINT_JSON,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.is_read_only = true,
		.handler = get_io_paths,
	},
};

KW_RPC_REGISTER(controller_methods)
