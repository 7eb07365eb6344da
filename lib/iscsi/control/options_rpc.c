/* The RPC methods of the iSCSI target's options. */
#include "iscsi/control/control.h"
#include "iscsi/session.h"
#include "util/json.h"

#include <string.h>

/* clang-format off */
static const struct kw_rpc_param option_params[] = {
	{"node_base", KW_PARAM_STRING, "-b", "Prefix of target names",
	 .fallback = "\"iqn.2016-06.io.spdk\"", .min = 1, .max = KW_ISCSI_NAME_MAX},
	{"max_sessions", KW_PARAM_UINT, "-a", "Limit on normal sessions", .fallback = "128",
	 .min = 1, .max = UINT16_MAX},
	{"max_queue_depth", KW_PARAM_UINT, "-q", "Limit on a node's `queue_depth`",
	 .fallback = "64", .min = 1, .max = KW_ISCSI_MAX_QUEUE_DEPTH},
	{"default_time2wait", KW_PARAM_UINT, "-w", "Least DefaultTime2Wait, in seconds",
	 .fallback = "2", .max = 3600},
	{"first_burst_length", KW_PARAM_UINT, "-s",
	 "Greatest FirstBurstLength; no more than 262144 is agreed", .fallback = "8192",
	 .min = 512, .max = 0xffffff},
	{"immediate_data", KW_PARAM_BOOL, "-i", "Agree to ImmediateData", .fallback = "true"},
	{"allow_duplicated_isid", KW_PARAM_BOOL, "-p",
	 "A login does not end the initiator's session with the same ISID", .fallback = "false"},
	{"nop_timeout", KW_PARAM_UINT, "-o", "Seconds to wait for a ping's answer; 0 is for ever",
	 .fallback = "60", .max = 86400},
	{"nop_in_interval", KW_PARAM_UINT, "-n", "Seconds of silence before a ping; 0 sends none",
	 .fallback = "30", .max = 86400},
	KW_ISCSI_CHAP_PARAMS,
	{"auth_file", KW_PARAM_STRING, "-f",
	 .help = "File of `[AuthGroupN]` sections. It is read once, and its groups are saved in its place"},
	KW_IGNORED("max_connections_per_session", UINT, "-c", "MaxConnections is always 1"),
	KW_IGNORED("default_time2retain", UINT, "-v", "DefaultTime2Retain is always 0"),
	KW_IGNORED("error_recovery_level", UINT, "-l", "ErrorRecoveryLevel is always 0"),
	KW_IGNORED("max_large_datain_per_connection", UINT, "-x", "Limit on large reads"),
	KW_IGNORED("max_r2t_per_connection", UINT, "-k", "Limit on open R2Ts"),
	KW_IGNORED("pdu_pool_size", UINT, "-u", "Number of PDU structures"),
	KW_IGNORED("immediate_data_pool_size", UINT, "-j", "Number of immediate data buffers"),
	KW_IGNORED("data_out_pool_size", UINT, "-z", "Number of Data-Out buffers"),
	{0},
};
/* clang-format on */

static json_t *options;
static struct kw_record *options_record;

static json_t *make_defaults(void)
{
	json_t *defaults =
		json_pack("{si si si sb sb sb si}", "max_connections_per_session", 1,
			  "default_time2retain", 0, "error_recovery_level", 0, "disable_chap",
			  false, "require_chap", false, "mutual_chap", false, "chap_group", 0);

	for (const struct kw_rpc_param *param = option_params; param->name; param++) {
		if (param->fallback &&
		    json_object_set_new(defaults, param->name,
					kw_json_read(param->fallback, strlen(param->fallback),
						     JSON_DECODE_ANY, NULL)) != 0) {
			json_decref(defaults);
			return NULL;
		}
	}
	return defaults;
}

json_t *kw_iscsi_options(void)
{
	if (!options)
		options = make_defaults();
	return options;
}

int kw_iscsi_take_chap(const struct kw_args *args, json_t *params, struct kw_error *err)
{
	bool disable = kw_arg_bool(args, "disable_chap");
	bool require = kw_arg_bool(args, "require_chap");
	bool mutual = kw_arg_bool(args, "mutual_chap");

	if (disable && require)
		return kw_fail(err, KW_RPC_INVALID_PARAMS,
			       "disable_chap and require_chap contradict each other; give one");
	if (mutual && !require)
		return kw_fail(err, KW_RPC_INVALID_PARAMS, "mutual_chap needs require_chap too");
	if (json_object_update_new(params, json_pack("{sb sb sb si}", "disable_chap", disable,
						     "require_chap", require, "mutual_chap", mutual,
						     "chap_group",
						     (int)kw_arg_uint(args, "chap_group"))) == 0)
		return 0;
	kw_iscsi_no_memory(err);
	return -1;
}

/* Steals `wanted`, which gets the call's CHAP parameters. */
static json_t *replace_options(const struct kw_args *args, json_t *wanted, struct kw_error *err)
{
	if (kw_iscsi_take_chap(args, wanted, err) < 0) {
		json_decref(wanted);
		return NULL;
	}

	struct kw_record *record =
		kw_record_add(KW_RECORD_ISCSI_OPTIONS, "iscsi_set_options", wanted, err);

	if (!record)
		return NULL;
	kw_record_drop(options_record);
	json_decref(options);
	options_record = record;
	options = json_incref(wanted);
	return kw_iscsi_enforce();
}

static json_t *set_options(const struct kw_args *args, struct kw_error *err)
{
	json_t *wanted = make_defaults();

	if (kw_iscsi_take_chap(args, wanted, err) < 0 ||
	    kw_iscsi_load_auth_file(kw_arg_string(args, "auth_file"), err) < 0) {
		json_decref(wanted);
		err->code = KW_RPC_INVALID_PARAMS;
		return NULL;
	}
	for (const struct kw_rpc_param *param = option_params; param->name; param++) {
		if (param->fallback)
			json_object_set(wanted, param->name, kw_arg_json(args, param->name));
	}
	return replace_options(args, wanted, err);
}

static json_t *set_discovery_auth(const struct kw_args *args, struct kw_error *err)
{
	return replace_options(args, json_deep_copy(kw_iscsi_options()), err);
}

static json_t *get_options(const struct kw_args *args, struct kw_error *err)
{
	json_t *copy = json_deep_copy(kw_iscsi_options());

	return copy ? copy : kw_iscsi_no_memory(err);
}

/* clang-format off */
static const struct kw_rpc_method iscsi_option_methods[] = {
	{
		.name = "iscsi_set_options",
		.aliases = "set_iscsi_options",
		.help = "Set the iSCSI target's options. The CHAP parameters are those of discovery.",
		.params = option_params,
		.state = KW_RPC_STARTUP,
		.handler = set_options,
	},
	{
		.name = "iscsi_get_options",
		.aliases = "get_iscsi_global_params",
		.help = "Show the iSCSI target's options.",
		.result = "An object with the options of iscsi_set_options that are in force",
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_options,
	},
	{
		.name = "iscsi_set_discovery_auth",
		.aliases = "set_iscsi_discovery_auth",
		.help = "Set CHAP for discovery, where a portal group has no setting of its own.",
		.params = (const struct kw_rpc_param[]){KW_ISCSI_CHAP_PARAMS, {0}},
		.handler = set_discovery_auth,
	},
};
/* clang-format on */
KW_RPC_REGISTER(iscsi_option_methods)
