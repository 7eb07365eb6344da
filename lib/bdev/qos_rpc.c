/* Sets and reports rate limits. throttle.c enforces them. */
#include "bdev/layer.h"

#include <errno.h>
#include <inttypes.h>

/* SPDK's unit, which its clients may count on. */
#define IOPS_STEP 1000
#define LIMIT_MAX 1000000000000

/* After the name, in the order of `enum kw_limit_kind`. */
static const struct kw_rpc_param set_limit_params[] = {
	{"name", KW_PARAM_STRING, "#1", "Name or UUID of the bdev", .required = true},
	{"rw_ios_per_sec", KW_PARAM_UINT, .max = LIMIT_MAX,
	 .help = "Reads and writes a second, raised to a multiple of 1000; 0 lifts the limit"},
	{"rw_mbytes_per_sec", KW_PARAM_UINT, .max = LIMIT_MAX,
	 .help = "MiB read and written a second; 0 lifts the limit"},
	{"r_mbytes_per_sec", KW_PARAM_UINT, .max = LIMIT_MAX,
	 .help = "MiB read a second; 0 lifts the limit"},
	{"w_mbytes_per_sec", KW_PARAM_UINT, .max = LIMIT_MAX,
	 .help = "MiB written a second; 0 lifts the limit"},
	{0},
};

static const char *name_of(int kind)
{
	return set_limit_params[1 + kind].name;
}

static bool has_any(const uint64_t limits[KW_LIMIT_KINDS])
{
	uint64_t all = 0;

	for (int kind = 0; kind < KW_LIMIT_KINDS; kind++)
		all |= limits[kind];
	return all != 0;
}

json_t *kw_qos_describe(const uint64_t limits[KW_LIMIT_KINDS])
{
	json_t *object = json_object();

	for (int kind = 0; object && kind < KW_LIMIT_KINDS; kind++) {
		if (json_object_set_new(object, name_of(kind), kw_json_uint(limits[kind])) < 0) {
			json_decref(object);
			return NULL;
		}
	}
	return object;
}

void kw_qos_review(struct kw_bdev *bdev)
{
	bool is_limited = has_any(bdev->state->qos.limits);

	for (const struct kw_bdev *level = bdev->base; level; level = level->base)
		is_limited |= has_any(level->state->qos.limits);
	if (atomic_exchange(&bdev->info.is_limited, is_limited) != is_limited)
		kw_channels_alert(bdev->state);
}

static void apply(struct kw_qos *qos, const uint64_t limits[KW_LIMIT_KINDS])
{
	for (int kind = 0; kind < KW_LIMIT_KINDS; kind++) {
		uint64_t unit = kind == KW_LIMIT_IOS ? 1 : KW_MIB;

		qos->limits[kind] = limits[kind];
		kw_rate_set(&qos->rates[kind], limits[kind] * unit, kw_ticks_per_second());
	}
	for (struct kw_bdev *each = kw_bdev_next(NULL); each; each = kw_bdev_next(each))
		kw_qos_review(each);
}

static json_t *set_limit(const struct kw_args *args, struct kw_error *err)
{
	struct kw_bdev *bdev = kw_bdev_find(kw_arg_string(args, "name"), NULL, err);
	uint64_t limits[KW_LIMIT_KINDS];
	bool any_given = false;

	if (!bdev)
		return NULL;
	struct kw_qos *qos = &bdev->state->qos;

	for (int kind = 0; kind < KW_LIMIT_KINDS; kind++) {
		bool given = kw_arg_given(args, name_of(kind));

		limits[kind] = given ? kw_arg_uint(args, name_of(kind)) : qos->limits[kind];
		any_given |= given;
	}
	if (!any_given)
		return kw_rpc_fail(err, -EINVAL, "No rate limits specified; give %s, %s, %s or %s",
				   name_of(0), name_of(1), name_of(2), name_of(3));
	uint64_t asked_iops = limits[KW_LIMIT_IOS];

	limits[KW_LIMIT_IOS] = kw_round_up(asked_iops, IOPS_STEP);
	if (!has_any(limits))
		kw_bdev_forget_setting(&qos->record);
	else if (kw_bdev_record_setting(bdev, &qos->record, "bdev_set_qos_limit",
					kw_qos_describe(limits), err) < 0)
		return NULL;
	if (limits[KW_LIMIT_IOS] != asked_iops)
		kw_log(KW_LOG_NOTICE,
		       "The limit of bdev '%s' is raised from %" PRIu64 " to %" PRIu64
		       " IOPS, a multiple of %d",
		       bdev->info.name, asked_iops, limits[KW_LIMIT_IOS], IOPS_STEP);
	apply(qos, limits);
	return json_true();
}

static const struct kw_rpc_method qos_methods[] = {
	{
		.name = "bdev_set_qos_limit",
		.aliases = "set_bdev_qos_limit",
		.help = "Limit the rate of a block device's I/O. A limit that is not given stays",
		.params = set_limit_params,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = set_limit,
	},
};

KW_RPC_REGISTER(qos_methods)
