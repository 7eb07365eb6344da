/* The settings of the whole target, which are made before it starts. */
#include "nvmf/auth.h"
#include "nvmf/rpc/params.h"

#include <string.h>

/* A later call replaces the earlier one in the record, as it does in effect. */
static json_t *record_instead(struct kw_record **record, const char *method,
			      const struct kw_args *args, struct kw_error *err)
{
	struct kw_record *newer =
		kw_record_add(KW_RECORD_NVMF_OPTIONS, method, kw_args_copy(args), err);

	if (!newer)
		return NULL;
	kw_record_drop(*record);
	*record = newer;
	return json_true();
}

static int parse_filter(const char *text, unsigned int *filter, struct kw_error *err)
{
	static const char *const words[] = {"transport", "address", "svcid"};

	*filter = 0;
	if (strcmp(text, "match_any") == 0)
		return 0;
	for (const char *word = text;; word++) {
		size_t length = strcspn(word, ",");
		size_t i = 0;

		while (i < KW_COUNT_OF(words) &&
		       (strlen(words[i]) != length || strncmp(word, words[i], length) != 0))
			i++;
		if (i == KW_COUNT_OF(words))
			return kw_fail(
				err, KW_RPC_INVALID_PARAMS,
				"discovery_filter is '%.100s', but must be match_any or a comma "
				"list of transport, address and svcid",
				text);
		*filter |= KW_MATCH_TRANSPORT << i;
		word += length;
		if (*word == '\0')
			return 0;
	}
}

static int parse_serving_cpus(const char *text, cpu_set_t *cpus, struct kw_error *err)
{
	int with_reactor = 0;

	CPU_ZERO(cpus);
	if (!text)
		return 0;
	if (kw_cpuset_parse(text, cpus, err) < 0) {
		kw_error_prefix(err, "poll_groups_mask");
		err->code = KW_RPC_INVALID_PARAMS;
		return -1;
	}
	for (unsigned int i = 0; i < kw_reactor_count(); i++)
		with_reactor += CPU_ISSET(kw_reactor_describe(kw_reactor_at(i)).cpu, cpus) != 0;
	if (with_reactor == CPU_COUNT(cpus))
		return 0;
	return kw_fail(err, KW_RPC_INVALID_PARAMS,
		       "poll_groups_mask is %.100s, but may name only cores that are in -m", text);
}

static json_t *set_config(const struct kw_args *args, struct kw_error *err)
{
	static struct kw_record *record;
	struct kw_dhchap_policy policy = {0};
	unsigned int filter;
	cpu_set_t cpus;

	if (parse_filter(kw_arg_string(args, "discovery_filter"), &filter, err) < 0 ||
	    parse_serving_cpus(kw_arg_string(args, "poll_groups_mask"), &cpus, err) < 0 ||
	    kw_dhchap_policy_arg(args, &policy, err) < 0 ||
	    !record_instead(&record, "nvmf_set_config", args, err))
		return NULL;
	kw_target.discovery_filter = filter;
	kw_target.serving_cpus = cpus;
	kw_target.max_connections = kw_arg_given(args, "max_connections")
					    ? kw_arg_uint(args, "max_connections")
					    : KW_DEFAULT_MAX_CONNECTIONS;
	kw_auth_policy = policy;
	return json_true();
}

static json_t *set_max_subsystems(const struct kw_args *args, struct kw_error *err)
{
	static struct kw_record *record;

	if (!record_instead(&record, "nvmf_set_max_subsystems", args, err))
		return NULL;
	kw_target.max_subsystems = kw_arg_uint(args, "max_subsystems");
	return json_true();
}

static json_t *set_retry_delays(const struct kw_args *args, struct kw_error *err)
{
	return json_true();
}

/* clang-format off */
#define PASSTHRU(name, cli) \
	{name, KW_PARAM_BOOL, cli, "Pass these admin commands to the drive", .use = KW_PARAM_UNSUPPORTED}
#define RETRY_DELAY(name, cli) \
	{name, KW_PARAM_UINT, cli, "In units of 100 ms", .max = UINT16_MAX, .use = KW_PARAM_IGNORED}
/* clang-format on */

static const struct kw_rpc_param passthru_members[] = {
	PASSTHRU("identify_ctrlr", "-i --passthru-identify-ctrlr"),
	PASSTHRU("identify_uuid_list", "wire"),
	PASSTHRU("get_log_page", "wire"),
	PASSTHRU("get_set_features", "wire"),
	PASSTHRU("sanitize", "wire"),
	PASSTHRU("security_send_recv", "wire"),
	PASSTHRU("fw_update", "wire"),
	PASSTHRU("nvme_mi", "wire"),
	PASSTHRU("vendor_specific", "wire"),
	{0},
};

static const struct kw_rpc_param config_params[] = {
	{"discovery_filter", KW_PARAM_STRING, "-d",
	 "match_any, or what an entry must share with the connection that asks: a comma list of "
	 "transport, address and svcid",
	 .fallback = "\"match_any\""},
	{"poll_groups_mask", KW_PARAM_STRING, "-m", "The reactors that serve hosts; otherwise all"},
	{"max_connections", KW_PARAM_UINT, NULL,
	 "Most admin and I/O queues of all hosts together; otherwise 32768", .min = 1,
	 .max = UINT32_MAX},
	{"admin_cmd_passthru", KW_PARAM_OBJECT, NULL, "Admin commands for the drive",
	 .members = passthru_members},
	{"dhchap_digests", KW_PARAM_STRINGS, NULL,
	 "Hashes that authentication may use, of sha256, sha384 and sha512; otherwise all"},
	{"dhchap_dhgroups", KW_PARAM_STRINGS, NULL,
	 "Groups that it may use, of null and ffdhe2048, 3072, 4096, 6144 and 8192; otherwise all"},
	{"dup_host_policy", KW_PARAM_STRING, NULL, "Whether a host may connect more than once",
	 .fallback = "\"allow\"", .use = KW_PARAM_UNSUPPORTED},
	{"acceptor_poll_rate", KW_PARAM_UINT, "-r", "Microseconds between looks for connections",
	 .use = KW_PARAM_IGNORED},
	{"conn_sched", KW_PARAM_STRING, "-s", "How connections are placed",
	 .use = KW_PARAM_IGNORED},
	{0},
};

static const struct kw_rpc_param max_subsystems_params[] = {
	{"max_subsystems", KW_PARAM_UINT, "-x", "Most subsystems, apart from discovery",
	 .required = true, .min = 1, .max = UINT32_MAX},
	{0},
};

static const struct kw_rpc_param retry_delay_params[] = {
	RETRY_DELAY("crdt1", "-t1"),
	RETRY_DELAY("crdt2", "-t2"),
	RETRY_DELAY("crdt3", "-t3"),
	{0},
};

static const struct kw_rpc_method settings_methods[] = {
	{
		.name = "nvmf_set_config",
		.aliases = "set_nvmf_target_config",
		.help = "Choose what discovery lists, which reactors serve hosts, and how hosts "
			"may authenticate",
		.params = config_params,
		.state = KW_RPC_STARTUP,
		.handler = set_config,
	},
	{
		.name = "nvmf_set_max_subsystems",
		.aliases = "set_nvmf_target_max_subsystems",
		.help = "Change the limit of 16384 subsystems",
		.params = max_subsystems_params,
		.state = KW_RPC_STARTUP,
		.handler = set_max_subsystems,
	},
	{
		.name = "nvmf_set_crdt",
		.help = "Accept retry delays. No completion asks a host to wait before it retries",
		.params = retry_delay_params,
		.state = KW_RPC_STARTUP,
		.handler = set_retry_delays,
	},
};

KW_RPC_REGISTER(settings_methods)
