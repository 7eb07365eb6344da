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

static int read_options(struct kw_nvme_options *options, const struct kw_args *args,
			struct kw_error *err)
{
	uint64_t connect_timeout_us = kw_arg_uint(args, "fabrics_connect_timeout_us");

	if (kw_controller_options(options, args, err) < 0)
		return -1;
	for (size_t i = 0; i < KW_COUNT_OF(path_fields); i++) {
		const struct path_field *field = &path_fields[i];

		snprintf((char *)&options->id + field->offset, field->size, "%s",
			 text_or_empty(args, field->name));
	}
	snprintf(options->id.hostnqn, ID_SIZE(hostnqn), "%s", text_or_empty(args, "hostnqn"));
	options->header_digest = kw_arg_bool(args, "hdgst");
	options->data_digest = kw_arg_bool(args, "ddgst");
	options->io_queues = kw_arg_uint(args, "num_io_queues");
	if (connect_timeout_us != 0)
		options->connect_timeout_ms = kw_timeout_ms_from_us(connect_timeout_us);
	return 0;
}

/* Here, because a subsystem may have no namespace yet whose bdev would be refused. */
static int check_name(const char *name, struct kw_error *err)
{
	for (const char *c = name; *c; c++) {
		if (iscntrl((unsigned char)*c))
			return kw_fail(err, -EINVAL, "name has a control character; remove it");
	}
	return 0;
}

static json_t *attach_controller(const struct kw_args *args, struct kw_error *err)
{
	const char *name = kw_arg_string(args, "name");
	struct kw_nvme_options options;

	if (check_name(name, err) < 0 || read_options(&options, args, err) < 0)
		return NULL;
	struct kw_controller *controller = kw_controller_attach(name, &options, err);

	if (!controller)
		return NULL;
	controller->record = kw_record_add(KW_RECORD_BDEV, "bdev_nvme_attach_controller",
					   kw_args_copy(args), err);
	if (!controller->record) {
		kw_controller_detach(controller);
		return NULL;
	}

	json_t *names = json_array();
	const struct kw_nvme_disk *disk;

	TAILQ_FOREACH(disk, &controller->disks, link)
		json_array_append_new(names, json_string(disk->bdev.info.name));
	return names;
}

static json_t *detach_controller(const struct kw_args *args, struct kw_error *err)
{
	struct kw_controller *controller = kw_controller_find(kw_arg_string(args, "name"), err);
	struct kw_nvme_ctrlr_info info;

	if (!controller)
		return NULL;
	kw_nvme_describe(controller->path.ctrlr, &info);
	for (size_t i = 0; i < KW_COUNT_OF(path_fields); i++) {
		const struct path_field *field = &path_fields[i];
		const char *wanted = text_or_empty(args, field->name);
		const char *actual = (const char *)&info.id + field->offset;

		if (wanted[0] && field->compare(wanted, actual) != 0)
			return kw_rpc_fail(
				err, -ENXIO,
				"controller '%s' has no path with %s '%s'; its path has '%s'",
				controller->name, field->name, wanted, actual);
	}
	kw_controller_detach(controller);
	return json_true();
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
	unsigned int cntlid = kw_arg_uint(args, "cntlid");
	struct kw_nvme_ctrlr_info info;

	if (!controller)
		return NULL;
	kw_nvme_describe(controller->path.ctrlr, &info);
	if (cntlid != 0 && cntlid != info.cntlid)
		return kw_rpc_fail(err, -ENODEV, "controller '%s' has cntlid %u, not %u",
				   controller->name, info.cntlid, cntlid);
	return kw_controller_reset(controller, err) < 0 ? NULL : json_true();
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
	{"multipath", KW_PARAM_STRING, "-x", "What a second path would be for; one is refused",
	 .choices = "disable failover multipath", .use = KW_PARAM_IGNORED},
	KW_IGNORED("priority", STRING, "-p", "Socket priority"),
	KW_IGNORED("max_bdevs", UINT, "-m", "Most names to return: all are"),
	KW_LACKING("prchk_reftag", BOOL, "-r", "Check reference tags"),
	KW_LACKING("prchk_guard", BOOL, "-g", "Check guard tags"),
	KW_LACKING("psk", STRING, "-k", "Pre-shared key for TLS"),
	KW_LACKING("dhchap_key", STRING, NULL, "Key that authenticates this host"),
	KW_LACKING("dhchap_ctrlr_key", STRING, NULL, "Key that authenticates the controller"),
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
	{"cntlid", KW_PARAM_UINT, "-c", "Reset it only if it has this controller ID",
	 .max = UINT16_MAX},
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
		.help = "Remove a controller and its bdevs, if its path has the values given",
		.params = detach_params,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = detach_controller,
	},
	{
		.name = "bdev_nvme_get_controllers",
		.aliases = "get_nvme_controllers",
		.help = "List the attached NVMe controllers",
		.result =
			"An array with each one's `name`, and in `ctrlrs` its state and addresses",
		.params = get_params,
		.output = KW_PRINT_JSON,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = get_controllers,
	},
	{
		.name = "bdev_nvme_reset_controller",
		.help = "Drop a controller's connections and make new ones; I/O waits meanwhile",
		.params = reset_params,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = reset_controller,
	},
	{
		.name = "bdev_nvme_get_io_paths",
		.help = "Show which reactors use NVMe bdevs, and whether their queues are "
			"connected",
		.result = "`poll_groups`, an array with each such reactor's `io_paths`",
		.params = io_paths_params,
		.output = KW_PRINT_JSON,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = get_io_paths,
	},
};

KW_RPC_REGISTER(controller_methods)
