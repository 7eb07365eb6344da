/* The methods that tune parts of SPDK that have no counterpart here, so that its files load. */
#include "rpc/rpc.h"

#include <errno.h>
#include <string.h>

/* clang-format off */
#define SOCKET_LAYER(names, how) \
	{"impl_name", KW_PARAM_STRING, "-i --impl", "Socket layer", .required = true, \
	 .choices = (names), .use = (how)}
/* clang-format on */

static const char *const socket_layers[] = {"posix", "ssl", "uring"};

static const struct kw_rpc_param scheduler_params[] = {
	{"name", KW_PARAM_STRING, "#1", "Scheduler", .required = true,
	 .choices = "static dynamic gscheduler", .use = KW_PARAM_IGNORED},
	KW_IGNORED("period", UINT, "-p", "Microseconds between rebalancing"),
	KW_IGNORED("load_limit", UINT, NULL, "Load at which a thread counts as busy"),
	KW_IGNORED("core_limit", UINT, NULL, "Load at which a core counts as full"),
	KW_IGNORED("core_busy", UINT, NULL, "Load at which threads leave a core"),
	KW_IGNORED("mappings", STRING, NULL, "Cores for named threads"),
	{0},
};

static const struct kw_rpc_param scheduler_options_params[] = {
	KW_IGNORED("scheduling_core", UINT, "-s", "Core that runs the scheduler"),
	KW_IGNORED("isolated_core_mask", STRING, "-i", "Cores that the scheduler leaves alone"),
	{0},
};

/* "ssl" as the default layer asks for TLS on every connection. */
static const struct kw_rpc_param default_socket_params[] = {
	SOCKET_LAYER("posix uring", KW_PARAM_IGNORED),
	{0},
};

static const struct kw_rpc_param get_socket_params[] = {
	SOCKET_LAYER("posix ssl uring", KW_PARAM_USED),
	{0},
};

static const struct kw_rpc_param set_socket_params[] = {
	SOCKET_LAYER("posix ssl uring", KW_PARAM_USED),
	KW_IGNORED("recv_buf_size", UINT, "-r", "Receive buffer, in bytes"),
	KW_IGNORED("send_buf_size", UINT, "-s", "Send buffer, in bytes"),
	KW_IGNORED("enable_recv_pipe", BOOL,
		   "--recv-pipe --enable-recv-pipe !--no-recv-pipe !--disable-recv-pipe",
		   "Buffer small reads"),
	KW_IGNORED("enable_quickack", BOOL,
		   "--quickack --enable-quickack !--no-quickack !--disable-quickack",
		   "Acknowledge at once"),
	KW_IGNORED("enable_placement_id", UINT, "-p", "How connections are grouped on cores"),
	KW_IGNORED("enable_zerocopy_send_server", BOOL,
		   "--zerocopy-send-server --enable-zerocopy-send-server "
		   "!--no-zerocopy-send-server !--disable-zerocopy-send-server",
		   "Zero-copy sends on accepted connections"),
	KW_IGNORED("enable_zerocopy_send_client", BOOL,
		   "--zerocopy-send-client --enable-zerocopy-send-client "
		   "!--no-zerocopy-send-client !--disable-zerocopy-send-client",
		   "Zero-copy sends on outgoing connections"),
	KW_IGNORED("zerocopy_threshold", UINT, NULL, "Smallest zero-copy send, in bytes"),
	KW_IGNORED("tls_version", UINT, NULL, "TLS version, where TLS is used"),
	KW_IGNORED("enable_ktls", BOOL, "--ktls --enable-ktls !--no-ktls !--disable-ktls",
		   "Kernel TLS, where TLS is used"),
	{0},
};

static const struct kw_rpc_param iobuf_params[] = {
	KW_IGNORED("small_pool_count", UINT, NULL, "Number of small buffers"),
	KW_IGNORED("large_pool_count", UINT, NULL, "Number of large buffers"),
	KW_IGNORED("small_bufsize", UINT, NULL, "Size of a small buffer"),
	KW_IGNORED("large_bufsize", UINT, NULL, "Size of a large buffer"),
	KW_IGNORED("enable_numa", BOOL, NULL, "A pool for each NUMA node"),
	{0},
};

static const struct kw_rpc_param accel_params[] = {
	KW_IGNORED("small_cache_size", UINT, NULL, "Small buffers cached by a thread"),
	KW_IGNORED("large_cache_size", UINT, NULL, "Large buffers cached by a thread"),
	KW_IGNORED("task_count", UINT, NULL, "Tasks for each thread"),
	KW_IGNORED("sequence_count", UINT, NULL, "Sequences for each thread"),
	KW_IGNORED("buf_count", UINT, NULL, "Buffer descriptors for each thread"),
	{0},
};

static const struct kw_rpc_param bdev_params[] = {
	KW_IGNORED("bdev_io_pool_size", UINT, "-p", "Number of I/O structures"),
	KW_IGNORED("bdev_io_cache_size", UINT, "-c", "I/O structures cached by a thread"),
	KW_IGNORED("bdev_auto_examine", BOOL,
		   "-e --auto-examine --enable-auto-examine !-d !--no-auto-examine "
		   "!--disable-auto-examine",
		   "Look for partitions and volumes on new bdevs"),
	KW_IGNORED("iobuf_small_cache_size", UINT, NULL, "Small buffers cached by a thread"),
	KW_IGNORED("iobuf_large_cache_size", UINT, NULL, "Large buffers cached by a thread"),
	KW_IGNORED("small_buf_pool_size", UINT, NULL, "Number of small buffers"),
	KW_IGNORED("large_buf_pool_size", UINT, NULL, "Number of large buffers"),
	{0},
};

static const struct kw_rpc_param raid_params[] = {
	KW_IGNORED("process_window_size_kb", UINT, "-w", "Size of a rebuild step"),
	KW_IGNORED("process_max_bandwidth_mb_sec", UINT, "-b", "Limit on a rebuild's speed"),
	{0},
};

static const struct kw_rpc_param iscsi_bdev_params[] = {
	KW_IGNORED("timeout_sec", UINT, "-t", "Command time-out"),
	{0},
};

static const struct kw_rpc_param fsdev_params[] = {
	KW_IGNORED("fsdev_io_pool_size", UINT, "#1", "Number of I/O structures"),
	KW_IGNORED("fsdev_io_cache_size", UINT, "#2", "I/O structures cached by a thread"),
	{0},
};

static const struct kw_rpc_param keyring_params[] = {
	KW_LACKING("enable", BOOL, "-e", "Take keys from the kernel's keyring"),
	{0},
};

/* What each layer was last told, by its place in socket_layers and in set_socket_params. */
static uint64_t socket_options[KW_COUNT_OF(socket_layers)][KW_COUNT_OF(set_socket_params)];

static json_t *accept_tuning(const struct kw_args *args, struct kw_error *err)
{
	return json_true();
}

static json_t *refuse_vmd(const struct kw_args *args, struct kw_error *err)
{
	return kw_rpc_fail(
		err, -ENOTSUP,
		"Keelway has no driver for Intel VMD; leave those drives with the kernel, "
		"and export them with bdev_aio_create or bdev_uring_create");
}

static uint64_t *options_of_layer(const struct kw_args *args)
{
	size_t layer = KW_COUNT_OF(socket_layers) - 1;

	while (layer > 0 && strcmp(socket_layers[layer], kw_arg_string(args, "impl_name")) != 0)
		layer--;
	return socket_options[layer];
}

static json_t *set_socket_options(const struct kw_args *args, struct kw_error *err)
{
	uint64_t *options = options_of_layer(args);

	for (size_t i = 1; set_socket_params[i].name; i++) {
		const struct kw_rpc_param *param = &set_socket_params[i];

		if (kw_arg_given(args, param->name))
			options[i] = param->type == KW_PARAM_BOOL ? kw_arg_bool(args, param->name)
								  : kw_arg_uint(args, param->name);
	}
	return json_true();
}

static json_t *get_socket_options(const struct kw_args *args, struct kw_error *err)
{
	const uint64_t *options = options_of_layer(args);
	json_t *result = json_object();

	for (size_t i = 1; set_socket_params[i].name; i++) {
		const struct kw_rpc_param *param = &set_socket_params[i];
		json_t *value = param->type == KW_PARAM_BOOL ? json_boolean(options[i])
							     : kw_json_uint(options[i]);

		if (json_object_set_new(result, param->name, value) != 0) {
			json_decref(result);
			return kw_rpc_fail(err, -ENOMEM, "no memory for the reply");
		}
	}
	return result;
}

/* clang-format off */
#define TUNING(method, table, when, reason) \
	.name = (method), .help = "Accepted, with no effect: " reason, .params = (table), \
	.state = KW_RPC_##when, .handler = accept_tuning
/* clang-format on */

static const struct kw_rpc_method tuning_methods[] = {
	{TUNING("framework_set_scheduler", scheduler_params, ANY_STATE,
		"queues stay on their cores, and idle cores sleep")},
	{TUNING("scheduler_set_options", scheduler_options_params, STARTUP,
		"there is no scheduler")},
	{TUNING("sock_set_default_impl", default_socket_params, STARTUP,
		"there is one socket layer")},
	{TUNING("iobuf_set_options", iobuf_params, STARTUP, "each core manages its own buffers")},
	{TUNING("accel_set_options", accel_params, STARTUP, "there is no offload framework")},
	{TUNING("bdev_set_options", bdev_params, STARTUP, "there is no pool of I/O structures"),
	 .aliases = "set_bdev_options"},
	{TUNING("bdev_raid_set_options", raid_params, ANY_STATE, "there is no RAID")},
	{TUNING("bdev_iscsi_set_options", iscsi_bdev_params, ANY_STATE,
		"there is no iSCSI initiator")},
	{TUNING("fsdev_set_opts", fsdev_params, ANY_STATE, "there are no file system devices")},
	{TUNING("keyring_linux_set_options", keyring_params, STARTUP,
		"the kernel's keyring is not used")},
	{
		.name = "sock_impl_set_options",
		.help = "Accepted, with no effect on sockets: only sock_impl_get_options shows it",
		.params = set_socket_params,
		.state = KW_RPC_STARTUP,
		.handler = set_socket_options,
	},
	{
		.name = "sock_impl_get_options",
		.help = "Show what sock_impl_set_options was given, which has no effect on sockets",
		.result = "An object with each option of that method; 0 or false if never given",
		.params = get_socket_params,
		.state = KW_RPC_ANY_STATE,
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_socket_options,
	},
	{
		.name = "vmd_enable",
		.aliases = "enable_vmd",
		.help = "Always refused: there is no driver for drives behind Intel VMD",
		.state = KW_RPC_STARTUP,
		.handler = refuse_vmd,
	},
};

KW_RPC_REGISTER(tuning_methods)
