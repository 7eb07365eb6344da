/* The parameters and methods that say how a bdev's paths are used. */
#include "bdev/nvme/module.h"

#include <errno.h>
#include <string.h>

#define POLICIES "active_passive active_active"
#define SELECTORS "round_robin queue_depth"

static int read_policy(struct kw_path_policy *policy, const char *name, const char *selector,
		       uint32_t min_io, struct kw_error *err)
{
	policy->min_io = 1;
	if (!name || strcmp(name, "active_passive") == 0)
		policy->kind = KW_ACTIVE_PASSIVE;
	else if (selector && strcmp(selector, "queue_depth") == 0)
		policy->kind = KW_QUEUE_DEPTH;
	else
		policy->kind = KW_ROUND_ROBIN;
	/* To SPDK's clients, the largest number means "not given". */
	if (policy->kind != KW_ROUND_ROBIN || min_io == UINT32_MAX)
		return 0;
	policy->min_io = min_io;
	return min_io ? 0 : kw_fail(err, -EINVAL, "min_io is 0; round robin needs 1 or more");
}

int kw_path_policy_read(struct kw_path_policy *policy, const struct kw_args *args,
			struct kw_error *err)
{
	if (!kw_arg_given(args, "multipath_opts"))
		return 0;
	return read_policy(policy, kw_arg_string(args, "multipath_opts.policy"),
			   kw_arg_string(args, "multipath_opts.selector"),
			   kw_arg_uint(args, "multipath_opts.min_io"), err);
}

static struct kw_nvme_disk *find_disk(const struct kw_args *args, struct kw_error *err)
{
	struct kw_bdev *bdev = kw_bdev_find(kw_arg_string(args, "name"), &kw_nvme_disk_ops, err);

	return bdev ? kw_nvme_disk_of(bdev) : NULL;
}

static json_t *set_multipath_policy(const struct kw_args *args, struct kw_error *err)
{
	struct kw_nvme_disk *disk = find_disk(args, err);

	if (!disk)
		return NULL;
	struct kw_path_policy policy = disk->policy;

	if (read_policy(&policy, kw_arg_string(args, "policy"), kw_arg_string(args, "selector"),
			kw_arg_uint(args, "rr_min_io"), err) < 0)
		return NULL;
	if (kw_bdev_record_setting(&disk->bdev, &disk->policy_record,
				   "bdev_nvme_set_multipath_policy", kw_args_copy(args), err) < 0)
		return NULL;
	kw_nvme_disk_set_policy(disk, &policy);
	return json_true();
}

static json_t *set_preferred_path(const struct kw_args *args, struct kw_error *err)
{
	struct kw_nvme_disk *disk = find_disk(args, err);
	unsigned int cntlid = kw_arg_uint(args, "cntlid");
	struct kw_member *member;

	if (!disk)
		return NULL;
	TAILQ_FOREACH(member, &disk->members, link) {
		if (kw_path_info(member->path).cntlid == cntlid) {
			kw_nvme_disk_prefer(disk, member);
			return json_true();
		}
	}
	return kw_rpc_fail(err, -ENODEV,
			   "bdev '%s' has no path with cntlid %u; bdev_get_bdevs lists them",
			   disk->bdev.info.name, cntlid);
}

const struct kw_rpc_param kw_multipath_params[] = {
	{"policy", KW_PARAM_STRING, .help = "Whether one path is used at a time, or all",
	 .fallback = "\"active_passive\"", .choices = POLICIES},
	{"selector", KW_PARAM_STRING, .help = "How active_active chooses a path",
	 .fallback = "\"round_robin\"", .choices = SELECTORS},
	{"min_io", KW_PARAM_UINT, .help = "I/Os that round_robin sends on one path before the next",
	 .fallback = "1", .max = UINT32_MAX},
	{0},
};

static const struct kw_rpc_param policy_params[] = {
	{"name", KW_PARAM_STRING, "-b", "Name of the NVMe bdev", .required = true},
	{"policy", KW_PARAM_STRING, "-p", "Whether one path is used at a time, or all",
	 .required = true, .choices = POLICIES},
	{"selector", KW_PARAM_STRING, "-s", "How active_active chooses a path",
	 .fallback = "\"round_robin\"", .choices = SELECTORS},
	{"rr_min_io", KW_PARAM_UINT, "-r",
	 "I/Os that round_robin sends on one path before the next", .fallback = "1",
	 .max = UINT32_MAX},
	{0},
};

static const struct kw_rpc_param preferred_params[] = {
	{"name", KW_PARAM_STRING, "-b", "Name of the NVMe bdev", .required = true},
	{"cntlid", KW_PARAM_UINT, "-c", "Controller ID of the path", .required = true,
	 .max = UINT16_MAX},
	{0},
};

static const struct kw_rpc_method multipath_methods[] = {
	{
		.name = "bdev_nvme_set_multipath_policy",
		.help = "Set how one NVMe bdev spreads I/O over its paths",
		.params = policy_params,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = set_multipath_policy,
	},
	{
		.name = "bdev_nvme_set_preferred_path",
		.help = "Make a path the first choice of an active_passive NVMe bdev, and move to "
			"it",
		.params = preferred_params,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = set_preferred_path,
	},
};

KW_RPC_REGISTER(multipath_methods)
