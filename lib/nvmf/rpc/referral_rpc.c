/* Adding, removing and listing referrals. */
#include "nvmf/referral.h"
#include "nvmf/rpc/params.h"
#include "rpc/resolve.h"

#include <stdio.h>
#include <string.h>

static struct kw_referral referrals[KW_MAX_REFERRALS];
static unsigned int count;

const struct kw_referral *kw_referral_at(unsigned int index)
{
	return index < count ? &referrals[index] : NULL;
}

static int read_address(union kw_address *address, const struct kw_args *args, struct kw_error *err)
{
	int family;

	if (kw_adrfam_parse(kw_arg_string(args, "address.adrfam"), &family, err) < 0)
		return -1;
	int result = kw_rpc_resolve(address, family, kw_arg_string(args, "address.traddr"),
				    kw_arg_string(args, "address.trsvcid"), err);

	if (result < 0)
		kw_error_prefix(err, "traddr or trsvcid");
	else if (kw_address_port(address) == 0 || kw_address_is_wildcard(address))
		return kw_fail(err, KW_RPC_INVALID_PARAMS,
			       "traddr is a wildcard or trsvcid is 0; give an address and a port "
			       "that hosts can connect to");
	return result;
}

static int read_referral(struct kw_referral *referral, const struct kw_args *args,
			 struct kw_error *err)
{
	const char *subnqn = kw_arg_string(args, "subnqn");

	*referral = (struct kw_referral){
		.type = kw_transport_type(kw_arg_string(args, "address.trtype"), err),
	};
	if (!subnqn || !subnqn[0])
		subnqn = NVME_DISC_SUBSYS_NAME;
	if (!referral->type || kw_nqn_check(subnqn, false, err) < 0 ||
	    read_address(&referral->address, args, err) < 0) {
		err->code = KW_RPC_INVALID_PARAMS;
		return -1;
	}
	snprintf(referral->subnqn, sizeof(referral->subnqn), "%s", subnqn);
	return 0;
}

static struct kw_referral *find(const struct kw_referral *wanted)
{
	for (struct kw_referral *each = referrals; each < referrals + count; each++) {
		if (each->type == wanted->type && strcmp(each->subnqn, wanted->subnqn) == 0 &&
		    kw_address_equal(&each->address, &wanted->address))
			return each;
	}
	return NULL;
}

static json_t *describe(const struct kw_referral *referral)
{
	return json_pack("{so sb ss}", "address",
			 kw_address_describe(referral->type, &referral->address), "secure_channel",
			 referral->secure_channel, "subnqn", referral->subnqn);
}

static json_t *add_referral(const struct kw_args *args, struct kw_error *err)
{
	struct kw_referral referral;

	if (read_referral(&referral, args, err) < 0)
		return NULL;
	const struct kw_referral *existing = find(&referral);

	referral.secure_channel = kw_arg_bool(args, "secure_channel");
	if (existing && existing->secure_channel != referral.secure_channel)
		return kw_rpc_fail(
			err, KW_RPC_INVALID_PARAMS,
			"this referral exists with another secure_channel; remove it first");
	if (existing)
		return json_true();
	if (count == KW_MAX_REFERRALS)
		return kw_rpc_fail(err, KW_RPC_INTERNAL_ERROR,
				   "there are %u referrals, which is the most; remove one first",
				   count);
	referral.record = kw_record_add(KW_RECORD_NVMF, "nvmf_discovery_add_referral",
					describe(&referral), err);
	if (!referral.record)
		return NULL;
	referrals[count++] = referral;
	kw_discovery_changed();
	return json_true();
}

static json_t *remove_referral(const struct kw_args *args, struct kw_error *err)
{
	struct kw_referral wanted;
	char text[KW_ADDRESS_TEXT_SIZE];

	if (read_referral(&wanted, args, err) < 0)
		return NULL;
	struct kw_referral *referral = find(&wanted);

	if (!referral)
		return kw_rpc_fail(err, KW_RPC_INTERNAL_ERROR,
				   "there is no %s referral to %s at %s; "
				   "nvmf_discovery_get_referrals lists them",
				   wanted.type->name, wanted.subnqn,
				   kw_address_format(&wanted.address, text));
	kw_record_drop(referral->record);
	count--;
	memmove(referral, referral + 1, (referrals + count - referral) * sizeof(*referral));
	kw_discovery_changed();
	return json_true();
}

static json_t *get_referrals(const struct kw_args *args, struct kw_error *err)
{
	json_t *list = json_array();

	for (unsigned int i = 0; i < count; i++)
		json_array_append_new(list, describe(&referrals[i]));
	return list;
}

static const struct kw_rpc_param address_members[] = {
	{"trtype", KW_PARAM_STRING, "-t", "Transport: TCP or RDMA", .required = true},
	KW_IGNORED("transport", STRING, "wire", "A copy of trtype, in older files"),
	{"traddr", KW_PARAM_STRING, "-a", "IP address, or a name that is looked up now",
	 .required = true, .min = 1},
	{"adrfam", KW_PARAM_STRING, "-f", .help = "IPv4 or IPv6; otherwise it follows from traddr"},
	{"trsvcid", KW_PARAM_STRING, "-s", "Port", .fallback = "\"8009\""},
	{0},
};

/* clang-format off */
#define REFERRAL_PARAMS \
	{"address", KW_PARAM_OBJECT, NULL, "Where hosts are sent", .required = true, \
	 .members = address_members}, \
	{"subnqn", KW_PARAM_STRING, "-n nqn", \
	 .help = "NQN of the subsystem there; a discovery service if not given"}
/* clang-format on */

static const struct kw_rpc_param add_params[] = {
	REFERRAL_PARAMS,
	{"secure_channel", KW_PARAM_BOOL, "-k", .help = "Tell hosts that it requires TLS"},
	KW_TARGET_PARAM("-p"),
	{0},
};

static const struct kw_rpc_param remove_params[] = {REFERRAL_PARAMS, KW_TARGET_PARAM("-p"), {0}};
static const struct kw_rpc_param get_params[] = {KW_TARGET_PARAM("-t"), {0}};

static const struct kw_rpc_method referral_methods[] = {
	{
		.name = "nvmf_discovery_add_referral",
		.help = "List another discovery service, or another target's subsystem, in the "
			"discovery log. Adding it again changes nothing",
		.params = add_params,
		.handler = add_referral,
	},
	{
		.name = "nvmf_discovery_remove_referral",
		.help = "Take a referral out of the discovery log",
		.params = remove_params,
		.handler = remove_referral,
	},
	{
		.name = "nvmf_discovery_get_referrals",
		.help = "List the referrals",
		.result = "An array of `{address, secure_channel, subnqn}`",
		.params = get_params,
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_referrals,
	},
};

KW_RPC_REGISTER(referral_methods)
