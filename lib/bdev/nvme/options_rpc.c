/* The settings that controllers start from. */
#include "bdev/nvme/module.h"

#include <errno.h>

#define DEFAULT_RETRY_COUNT 3

static struct kw_nvme_options settings = {.retry_count = DEFAULT_RETRY_COUNT};
static struct kw_path_policy default_policy = {.min_io = 1};
/* The parameters of all the calls so far, as one call. */
static json_t *recorded_params;
static struct kw_record *record;

static void override(uint32_t *setting, const struct kw_args *args, const char *name)
{
	if (kw_arg_given(args, name))
		*setting = kw_arg_uint(args, name);
}

static void override_from_us(uint32_t *setting_ms, const struct kw_args *args, const char *name)
{
	if (kw_arg_given(args, name))
		*setting_ms = kw_timeout_ms_from_us(kw_arg_uint(args, name));
}

static int check_reconnect(const struct kw_nvme_options *options, struct kw_error *err)
{
	uint32_t delay = options->reconnect_delay_sec;
	uint32_t fast_fail = options->fast_io_fail_sec;
	int32_t loss = options->loss_timeout_sec;

	if (loss == 0 && (delay != 0 || fast_fail != 0))
		return kw_fail(
			err, -EINVAL,
			"%s is set, but ctrlr_loss_timeout_sec is 0; set that to a number of "
			"seconds, or to -1",
			delay ? "reconnect_delay_sec" : "fast_io_fail_timeout_sec");
	if (loss != 0 && delay == 0)
		return kw_fail(
			err, -EINVAL,
			"ctrlr_loss_timeout_sec is %d, so reconnect_delay_sec must be 1 or more",
			loss);
	if (fast_fail != 0 && fast_fail < delay)
		return kw_fail(
			err, -EINVAL,
			"fast_io_fail_timeout_sec %u must be at least reconnect_delay_sec, %u",
			fast_fail, delay);
	if (loss > 0 && KW_MAX(delay, fast_fail) > (uint32_t)loss)
		return kw_fail(err, -EINVAL, "ctrlr_loss_timeout_sec %d must be at least %s, %u",
			       loss, fast_fail ? "fast_io_fail_timeout_sec" : "reconnect_delay_sec",
			       KW_MAX(delay, fast_fail));
	return 0;
}

int kw_controller_options(struct kw_nvme_options *options, const struct kw_args *args,
			  struct kw_error *err)
{
	*options = settings;
	if (kw_arg_given(args, "ctrlr_loss_timeout_sec"))
		options->loss_timeout_sec = (int32_t)kw_arg_int(args, "ctrlr_loss_timeout_sec");
	override(&options->reconnect_delay_sec, args, "reconnect_delay_sec");
	override(&options->fast_io_fail_sec, args, "fast_io_fail_timeout_sec");
	return check_reconnect(options, err);
}

struct kw_path_policy kw_default_policy(void)
{
	return default_policy;
}

static int record_options(const struct kw_args *args, struct kw_error *err)
{
	json_t *params = kw_args_copy(args);

	if (recorded_params && json_object_update_missing(params, recorded_params) != 0) {
		json_decref(params);
		params = NULL;
	}
	struct kw_record *added =
		kw_record_add(KW_RECORD_BDEV_OPTIONS, "bdev_nvme_set_options", params, err);

	if (!added)
		return -1;
	kw_record_drop(record);
	record = added;
	recorded_params = params;
	return 0;
}

static json_t *set_options(const struct kw_args *args, struct kw_error *err)
{
	struct kw_path_policy policy = default_policy;
	struct kw_nvme_options options;

	if (kw_controllers_exist())
		return kw_rpc_fail(err, -EPERM,
				   "an NVMe controller is attached; set the options before the "
				   "first attach, or detach every controller");
	if (kw_controller_options(&options, args, err) < 0 ||
	    kw_dhchap_policy_arg(args, &options.dhchap.policy, err) < 0)
		return NULL;
	override_from_us(&options.io_timeout_ms, args, "timeout_us");
	override_from_us(&options.admin_timeout_ms, args, "timeout_admin_us");
	override(&options.keep_alive_ms, args, "keep_alive_timeout_ms");
	override(&options.connect_timeout_ms, args, "tcp_connect_timeout_ms");
	override(&options.rdma.retry_count, args, "retry_count");
	override(&options.rdma.retry_count, args, "transport_retry_count");
	override(&options.rdma.ack_timeout, args, "transport_ack_timeout");
	override(&options.rdma.tos, args, "transport_tos");
	override(&options.rdma.max_cq_size, args, "rdma_max_cq_size");
	override(&options.rdma.resolve_timeout_ms, args, "rdma_cm_event_timeout_ms");
	if (kw_arg_given(args, "bdev_retry_count"))
		options.retry_count = (int32_t)kw_arg_int(args, "bdev_retry_count");
	if (kw_arg_given(args, "disable_auto_failback"))
		policy.stays = kw_arg_bool(args, "disable_auto_failback");
	if (kw_path_policy_read(&policy, args, err) < 0 || record_options(args, err) < 0)
		return NULL;
	default_policy = policy;
	settings = options;
	return json_true();
}

/* The decoder refuses all but "off". */
static json_t *set_hotplug(const struct kw_args *args, struct kw_error *err)
{
	return json_true();
}

static const struct kw_rpc_param options_params[] = {
	{"timeout_us", KW_PARAM_UINT, "-t",
	 .help = "Microseconds for an I/O command, after which the controller is reset; 0 for 30 "
		 "s"},
	{"timeout_admin_us", KW_PARAM_UINT,
	 .help = "Microseconds for an admin command; 0 for the same as timeout_us"},
	{"keep_alive_timeout_ms", KW_PARAM_UINT, "-k",
	 "Milliseconds of silence after which each side drops the other; 0 for 10 s",
	 .max = INT32_MAX},
	{"tcp_connect_timeout_ms", KW_PARAM_UINT,
	 .help = "Milliseconds for each step of connecting; 0 for 5 s", .max = INT32_MAX},
	{"bdev_retry_count", KW_PARAM_INT, "-r",
	 "Retries of a command that the target fails; 3 at first, and -1 for no bound",
	 .min = (uint64_t)-1, .max = INT32_MAX},
	KW_RECONNECT_PARAMS,
	{"action_on_timeout", KW_PARAM_STRING, "-a",
	 "What a time-out leads to: always a reset, after Abort on a drive",
	 .choices = "none reset abort", .use = KW_PARAM_IGNORED},
	KW_IGNORED("enable_flush", BOOL, NULL, "Send flushes to the target: always done"),
	KW_IGNORED("generate_uuids", BOOL, NULL, "Derive a missing UUID: always done"),
	{"delay_cmd_submit", KW_PARAM_BOOL, "!-d !--disable-delay-cmd-submit",
	 "Send commands in batches: always done", .fallback = "true", .use = KW_PARAM_IGNORED},
	{"transport_retry_count", KW_PARAM_UINT, "-c",
	 "RDMA: retries of a packet that is not acknowledged; 0, or more than 7, for 7",
	 .max = UINT32_MAX},
	{"retry_count", KW_PARAM_UINT, "-n", "Older name of transport_retry_count",
	 .max = UINT32_MAX},
	{"transport_ack_timeout", KW_PARAM_UINT, "-e",
	 "RDMA: a packet is repeated after 4.096 us times two to this power; 0 for the fabric's "
	 "time",
	 .max = 31},
	{"transport_tos", KW_PARAM_UINT, .help = "RDMA: the IP type of service; 0 for the system's",
	 .max = UINT8_MAX},
	{"rdma_max_cq_size", KW_PARAM_UINT,
	 .help = "RDMA: most entries in a completion queue; 0 for the device's limit",
	 .max = UINT32_MAX},
	{"rdma_cm_event_timeout_ms", KW_PARAM_UINT,
	 .help = "RDMA: milliseconds to resolve an address or a route; 0 for the connect time-out",
	 .max = INT32_MAX},
	KW_IGNORED(
		"rdma_srq_size", UINT, "-q",
		"RDMA: size of a shared receive queue; each queue has its own, of 16-byte buffers"),
	KW_IGNORED("nvme_adminq_poll_period_us", UINT, "-p", "How often admin queues are polled"),
	KW_IGNORED("nvme_ioq_poll_period_us", UINT, "-i", "How often I/O queues are polled"),
	KW_IGNORED("io_queue_requests", UINT, "-s", "Request structures for each queue"),
	KW_IGNORED("allow_accel_sequence", BOOL, NULL, "Use the offload framework"),
	{"dhchap_digests", KW_PARAM_STRINGS,
	 .help = "Hashes to offer when authenticating; otherwise all"},
	{"dhchap_dhgroups", KW_PARAM_STRINGS,
	 .help = "Groups to offer when authenticating; otherwise all"},
	KW_LACKING("arbitration_burst", UINT, NULL, "Commands that a drive takes from one queue"),
	KW_LACKING("low_priority_weight", UINT, NULL, "Share of a drive's low-priority queues"),
	KW_LACKING("medium_priority_weight", UINT, NULL, "Share of its medium-priority queues"),
	KW_LACKING("high_priority_weight", UINT, NULL, "Share of its high-priority queues"),
	KW_LACKING("nvme_error_stat", BOOL, "-m", "Count errors by NVMe status"),
	KW_LACKING("io_path_stat", BOOL, NULL, "Count I/O by path"),
	{"disable_auto_failback", KW_PARAM_BOOL, "-f",
	 .help = "Stay on a path after a failover, when the earlier one returns"},
	KW_LACKING("rdma_umr_per_io", BOOL, NULL, "Register memory for each I/O"),
	{"multipath_opts", KW_PARAM_OBJECT, .help = "Multipath", .members = kw_multipath_params},
	{0},
};

static const struct kw_rpc_param hotplug_params[] = {
	KW_LACKING("enable", BOOL, "-e --hotplug --enable !-d !--no-hotplug !--disable",
		   "Attach PCIe drives as they appear"),
	KW_IGNORED("period_us", UINT, "-r", "How often to look for them"),
	{0},
};

static const struct kw_rpc_method options_methods[] = {
	{
		.name = "bdev_nvme_set_options",
		.aliases = "set_bdev_nvme_options",
		.help = "Set time-outs and retries for NVMe controllers, before any is attached",
		.params = options_params,
		.state = KW_RPC_ANY_STATE,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = set_options,
	},
	{
		.name = "bdev_nvme_set_hotplug",
		.aliases = "set_bdev_nvme_hotplug",
		.help = "Accepted only to turn hot plug off, which it always is",
		.params = hotplug_params,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = set_hotplug,
	},
};

KW_RPC_REGISTER(options_methods)
