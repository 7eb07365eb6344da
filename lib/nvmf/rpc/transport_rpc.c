/* Creating and listing transports. */
#include "nvmf/rpc/params.h"

#include <errno.h>
#include <string.h>

#define LEAST_ADMIN_DEPTH 32

static uint16_t read_masked_commands(const struct kw_args *args)
{
	uint16_t mask = 0;
	json_t *name;
	size_t index;

	json_array_foreach(kw_arg_json(args, "masked_oncs"), index, name) {
		bool all = strcmp(json_string_value(name), "all") == 0;

		if (all || strcmp(json_string_value(name), "nvmdsmsv") == 0)
			mask |= NVME_CTRL_ONCS_DSM;
		if (all || strcmp(json_string_value(name), "reservs") == 0)
			mask |= NVME_CTRL_ONCS_RESERVATIONS;
		if (all || strcmp(json_string_value(name), "nvmcmps") == 0)
			mask |= NVME_CTRL_ONCS_COMPARE;
		if (all || strcmp(json_string_value(name), "nvmwzsv") == 0)
			mask |= NVME_CTRL_ONCS_WRITE_ZEROES;
		if (all || strcmp(json_string_value(name), "nvmcpys") == 0)
			mask |= NVME_CTRL_ONCS_COPY;
	}
	return mask;
}

/* Hosts learn these limits from the target, so one that is cut down costs them nothing. */
static int read_options(struct kw_nvmf_options *options, const struct kw_nvmf_transport_ops *type,
			const struct kw_args *args, struct kw_error *err)
{
	uint32_t io_size = kw_arg_uint(args, "max_io_size");
	uint32_t in_capsule_size = type->default_in_capsule_size;

	if (!kw_is_power_of_two(io_size))
		return kw_fail(err, KW_RPC_INVALID_PARAMS,
			       "max_io_size is %u, but must be a power of two", io_size);
	if (kw_arg_given(args, "in_capsule_data_size"))
		in_capsule_size = kw_arg_uint(args, "in_capsule_data_size");
	*options = (struct kw_nvmf_options){
		.max_queue_depth = kw_arg_uint(args, "max_queue_depth"),
		.max_admin_depth = KW_MAX(kw_arg_uint(args, "max_aq_depth"), LEAST_ADMIN_DEPTH),
		.max_io_queues = kw_arg_uint(args, "max_io_qpairs_per_ctrlr"),
		.max_io_size = KW_MIN(io_size, KW_BUFFER_MAX),
		.buffer_count = kw_arg_uint(args, "num_shared_buffers"),
		.keep_alive_unit_ms = kw_arg_uint(args, "kas") * 100,
		.min_keep_alive_ms = kw_arg_uint(args, "min_kato"),
		.masked_oncs = read_masked_commands(args),
		.masks_fused = json_array_size(kw_arg_json(args, "masked_fuses")) > 0,
	};
	options->in_capsule_size = KW_MIN(in_capsule_size, options->max_io_size) / 16 * 16;
	if (kw_arg_given(args, "max_qpairs_per_ctrlr") &&
	    !kw_arg_given(args, "max_io_qpairs_per_ctrlr"))
		options->max_io_queues = kw_arg_uint(args, "max_qpairs_per_ctrlr") - 1;
	return 0;
}

static void copy_settings(json_t *settings, const struct kw_args *args, const char *const *names)
{
	for (; *names; names++)
		json_object_set_new(settings, *names, json_deep_copy(kw_arg_json(args, *names)));
}

/* What nvmf_get_transports reports, which is also what is saved. */
static json_t *describe(const struct kw_nvmf_transport *transport, const struct kw_args *args)
{
	static const char *const as_given[] = {
		"max_queue_depth",
		"num_shared_buffers",
		"kas",
		"min_kato",
		"ack_timeout",
		"masked_oncs",
		"masked_fuses",
		"io_unit_size",
		"buf_cache_size",
		"dif_insert_or_strip",
		"zcopy",
		"abort_timeout_sec",
		NULL,
	};
	const struct kw_nvmf_options *options = &transport->options;
	json_t *settings = json_pack("{ss}", "trtype", transport->ops->name);

	kw_set_uint(settings, "max_io_qpairs_per_ctrlr", options->max_io_queues);
	kw_set_uint(settings, "in_capsule_data_size", options->in_capsule_size);
	kw_set_uint(settings, "max_io_size", options->max_io_size);
	kw_set_uint(settings, "max_aq_depth", options->max_admin_depth);
	copy_settings(settings, args, as_given);
	copy_settings(settings, args, transport->ops->settings);
	return settings;
}

static json_t *create_transport(const struct kw_args *args, struct kw_error *err)
{
	const struct kw_nvmf_transport_ops *type =
		kw_transport_type(kw_arg_string(args, "trtype"), err);
	struct kw_nvmf_options options;

	if (!type)
		return NULL;
	if (kw_transport_find(type->name, err))
		return kw_rpc_fail(err, KW_RPC_INTERNAL_ERROR, "Transport type '%s' already exists",
				   type->name);
	if (read_options(&options, type, args, err) < 0 || kw_groups_start(err) < 0)
		return NULL;
	struct kw_nvmf_transport *transport = type->create(&options, args, err);

	if (!transport)
		return NULL;
	transport->settings = describe(transport, args);
	return kw_transport_add(transport, err) == 0 ? json_true() : NULL;
}

static json_t *get_transports(const struct kw_args *args, struct kw_error *err)
{
	const struct kw_nvmf_transport *transport;

	if (kw_arg_given(args, "trtype")) {
		transport = kw_transport_find(kw_arg_string(args, "trtype"), err);
		if (transport)
			return json_pack("[o]", json_deep_copy(transport->settings));
		err->code = -ENODEV;
		return NULL;
	}
	json_t *list = json_array();

	TAILQ_FOREACH(transport, &kw_target.transports, link)
		json_array_append_new(list, json_deep_copy(transport->settings));
	return list;
}

#define IGNORED(name, type, cli, help, ...) \
	{name, KW_PARAM_##type, cli, help, .use = KW_PARAM_IGNORED, __VA_ARGS__}

static const struct kw_rpc_param create_params[] = {
	{"trtype", KW_PARAM_STRING, "-t", "Transport: TCP or RDMA", .required = true},
	{"max_queue_depth", KW_PARAM_UINT, "-q", "Most entries in an I/O queue", .min = 2,
	 .max = UINT16_MAX, .fallback = "128"},
	{"max_aq_depth", KW_PARAM_UINT, "-a", "Most entries in an admin queue; raised to 32",
	 .max = 4096, .fallback = "128"},
	{"max_io_qpairs_per_ctrlr", KW_PARAM_UINT, "-m", "Most I/O queues of one controller",
	 .min = 1, .max = UINT16_MAX - 1, .fallback = "127"},
	{"max_qpairs_per_ctrlr", KW_PARAM_UINT, "-p",
	 "An older form of that, which counts the admin queue too", .min = 2, .max = UINT16_MAX},
	{"in_capsule_data_size", KW_PARAM_UINT, "-c",
	 "Most bytes that a write may carry with its command; otherwise 16384 on TCP and 4096 on "
	 "RDMA",
	 .max = UINT32_MAX},
	{"max_io_size", KW_PARAM_UINT, "-i",
	 "Most bytes in one command, a power of two; lowered to 1048576", .min = 8192,
	 .max = UINT32_MAX, .fallback = "1048576"},
	{"num_shared_buffers", KW_PARAM_UINT, "-n",
	 "Buffers of 4 KiB on each reactor. It has as many of 16 KiB, 128 KiB and 1 MiB, up to "
	 "512, 128 and 16",
	 .max = 1U << 20, .fallback = "2048"},
	{"kas", KW_PARAM_UINT, NULL, "Unit that keep-alive time-outs are rounded up to, in 100 ms",
	 .min = 1, .max = UINT16_MAX, .fallback = "100"},
	{"min_kato", KW_PARAM_UINT, NULL, "Shortest keep-alive time-out, in ms", .max = UINT32_MAX,
	 .fallback = "10000"},
	{"ack_timeout", KW_PARAM_UINT, NULL,
	 "How long sent data may go unacknowledged, in ms; 0 leaves it to the system",
	 .max = INT32_MAX, .fallback = "0"},
	{"masked_oncs", KW_PARAM_STRINGS, NULL, "Optional commands to hide from hosts",
	 .choices = "nvmcmps nvmdsmsv nvmwzsv reservs nvmcpys all"},
	{"masked_fuses", KW_PARAM_STRINGS, NULL, "Fused commands to hide from hosts",
	 .choices = "fcws all"},
	{"c2h_success", KW_PARAM_BOOL, "!-o !--c2h-success",
	 "TCP: end a read with its data, for hosts that turned flow control off. The flag turns "
	 "this off",
	 .fallback = "true"},
	{"sock_priority", KW_PARAM_UINT, "-y", "TCP: priority of the sockets", .max = INT32_MAX,
	 .fallback = "0"},
	{"max_srq_depth", KW_PARAM_UINT, "-s",
	 "RDMA: receives that the I/O queues of a reactor and a device share", .min = 1,
	 .max = 1U << 20, .fallback = "4096"},
	{"no_srq", KW_PARAM_BOOL, "-r", "RDMA: give each queue receives of its own",
	 .fallback = "false"},
	{"num_cqe", KW_PARAM_UINT, "-d", "RDMA: entries that a completion queue starts with",
	 .max = INT32_MAX, .fallback = "4096"},
	{"acceptor_backlog", KW_PARAM_UINT, "-l", "RDMA: connect requests that may wait", .min = 1,
	 .max = INT32_MAX, .fallback = "100"},
	{"no_wr_batching", KW_PARAM_BOOL, "-w", "RDMA: ring the doorbell for each work request",
	 .fallback = "false"},
	{"dif_insert_or_strip", KW_PARAM_BOOL, "-f", "Add and remove protection information",
	 .use = KW_PARAM_UNSUPPORTED, .fallback = "false"},
	IGNORED("io_unit_size", UINT, "-u", "Size of a buffer", .fallback = "131072"),
	IGNORED("buf_cache_size", UINT, "-b", "Buffers kept by a reactor",
		.fallback = "4294967295"),
	IGNORED("iobuf_small_cache_size", UINT, NULL, "Small buffers kept by a reactor"),
	IGNORED("iobuf_large_cache_size", UINT, NULL, "Large buffers kept by a reactor"),
	IGNORED("zcopy", BOOL, "-z", "Use the bdev's own buffers", .fallback = "false"),
	IGNORED("disable_command_passthru", BOOL, NULL, "Pass no unknown command to a drive"),
	IGNORED("abort_timeout_sec", UINT, "-x", "How long an Abort may take", .fallback = "1"),
	IGNORED("acceptor_poll_rate", UINT, NULL, "Microseconds between looks for connections"),
	IGNORED("control_msg_num", UINT, "-e", "TCP: buffers for admin commands"),
	IGNORED("data_wr_pool_size", UINT, NULL, "RDMA: spare work requests"),
	IGNORED("disable_mappable_bar0", BOOL, "-M", "For VFIOUSER"),
	IGNORED("disable_adaptive_irq", BOOL, "-I", "For VFIOUSER"),
	IGNORED("disable_shadow_doorbells", BOOL, "-S", "For VFIOUSER"),
	KW_TARGET_PARAM("-g"),
	{0},
};

static const struct kw_rpc_param get_params[] = {
	{"trtype", KW_PARAM_STRING, NULL, "List only this transport"},
	KW_TARGET_PARAM("-t"),
	{0},
};

static const struct kw_rpc_method transport_methods[] = {
	{
		.name = "nvmf_create_transport",
		.hidden_aliases = "nvme_create_transport",
		.help = "Set up a transport, so that subsystems can listen on it",
		.params = create_params,
		.handler = create_transport,
	},
	{
		.name = "nvmf_get_transports",
		.aliases = "get_nvmf_transports",
		.help = "List the transports",
		.result = "An array of transports, each as the parameters that would create it",
		.params = get_params,
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_transports,
	},
};

KW_RPC_REGISTER(transport_methods)
