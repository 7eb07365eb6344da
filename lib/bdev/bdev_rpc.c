/* The methods that apply to every bdev, and the parts that back ends' methods share. */
#include "bdev/layer.h"

#include <errno.h>
#include <string.h>

static json_t *uuid_json(const struct kw_bdev *bdev)
{
	char text[UUID_STR_LEN];

	uuid_unparse_lower(bdev->info.uuid, text);
	return json_string(text);
}

/* Creating and deleting */

const struct kw_rpc_param kw_bdev_name_params[] = {
	{"name", KW_PARAM_STRING, "#1", "Name or UUID of the bdev", .required = true},
	{0},
};

static int record_creation(struct kw_bdev *bdev, const char *method, const struct kw_args *args,
			   struct kw_error *err)
{
	json_t *params = kw_args_copy(args);

	if (json_object_set_new(params, "name", json_string(bdev->info.name)) < 0 ||
	    json_object_set_new(params, "uuid", uuid_json(bdev)) < 0) {
		json_decref(params);
		return kw_fail(err, -ENOMEM, "no memory to record bdev '%s'", bdev->info.name);
	}
	bdev->state->record = kw_record_add(KW_RECORD_BDEV, method, params, err);
	return bdev->state->record ? 0 : -1;
}

json_t *kw_bdev_rpc_create(struct kw_bdev *bdev, const char *method, const struct kw_args *args,
			   struct kw_error *err)
{
	if (kw_kept_calls_check_bdev_name(bdev->info.name, err) < 0 ||
	    kw_bdev_register(bdev, err) < 0) {
		bdev->ops->destroy(bdev);
		return NULL;
	}
	if (record_creation(bdev, method, args, err) < 0) {
		kw_bdev_unregister(bdev);
		return NULL;
	}
	return json_string(bdev->info.name);
}

int kw_bdev_record_set(struct kw_bdev *bdev, const char *name, json_t *value, struct kw_error *err)
{
	return kw_record_set(bdev->state->record, name, value, err);
}

json_t *kw_bdev_rpc_delete(const struct kw_bdev_ops *ops, const struct kw_args *args,
			   struct kw_error *err)
{
	struct kw_bdev *bdev = kw_bdev_find(kw_arg_string(args, "name"), ops, err);

	if (!bdev)
		return NULL;
	kw_record_drop(bdev->state->record);
	kw_bdev_remove_all((struct kw_bdev *[]){bdev, NULL});
	return json_true();
}

/* Settings, which are calls of their own because not every bdev has one that creates it */

void kw_bdev_forget_setting(struct kw_record **record)
{
	kw_record_drop(*record);
	*record = NULL;
}

int kw_bdev_record_setting(struct kw_bdev *bdev, struct kw_record **record, const char *method,
			   json_t *params, struct kw_error *err)
{
	struct kw_record *added = kw_record_add(KW_RECORD_BDEV, method, params, err);

	if (!added || kw_record_set(added, "name", kw_bdev_reference(&bdev->info), err) < 0) {
		kw_record_drop(added);
		return -1;
	}
	kw_record_drop(*record);
	*record = added;
	return 0;
}

/* bdev_get_bdevs */

static json_t *describe_io_types(const struct kw_bdev *bdev)
{
	static const char *const lacking[] = {
		"reset",     "nvme_admin", "nvme_io",	    "nvme_io_md",	   "nvme_iov_md",
		"nvme_nssr", "zcopy",	   "get_zone_info", "zone_management",	   "zone_append",
		"abort",     "seek_hole",  "seek_data",	    "write_uncorrectable",
	};
	bool writable = !bdev->info.read_only;
	json_t *types = json_pack("{s:b, s:b, s:b, s:b, s:b, s:b, s:b, s:b}", "read", true, "write",
				  writable, "unmap", writable && bdev->info.can_unmap, "flush",
				  !bdev->limits.no_flush, "write_zeroes", writable, "compare", true,
				  "compare_and_write", writable, "copy", writable);

	for (size_t i = 0; i < KW_COUNT_OF(lacking); i++)
		json_object_set_new(types, lacking[i], json_false());
	return types;
}

static void put_geometry(json_t *object, const struct kw_bdev_info *info)
{
	const struct {
		const char *key;
		uint64_t value;
	} numbers[] = {
		{"block_size", info->block_size},
		{"num_blocks", info->block_count},
		{"preferred_write_alignment", info->write_alignment},
		{"preferred_write_granularity", info->write_granularity},
		{"optimal_write_size", info->optimal_write_size},
		{"preferred_unmap_alignment", info->unmap_alignment},
		{"preferred_unmap_granularity", info->unmap_granularity},
	};

	for (size_t i = 0; i < KW_COUNT_OF(numbers); i++)
		json_object_set_new(object, numbers[i].key,
				    json_integer((json_int_t)numbers[i].value));
}

static json_t *describe(const struct kw_bdev *bdev)
{
	json_t *object = json_pack("{s:s, s:[o], s:s}", "name", bdev->info.name, "aliases",
				   uuid_json(bdev), "product_name", bdev->ops->product_name);

	put_geometry(object, &bdev->info);
	json_object_set_new(object, "uuid", uuid_json(bdev));
	json_object_set_new(object, "assigned_rate_limits",
			    kw_qos_describe(bdev->state->qos.limits));
	json_object_set_new(object, "claimed", json_boolean(kw_bdev_is_claimed(bdev)));
	if (kw_bdev_is_claimed(bdev))
		json_object_set_new(object, "claim_type", json_string("exclusive_write"));
	json_object_set_new(object, "zoned", json_false());
	json_object_set_new(object, "supported_io_types", describe_io_types(bdev));
	json_object_set_new(object, "driver_specific",
			    bdev->ops->describe ? bdev->ops->describe(bdev) : json_object());
	return object;
}

static bool exists(void *name)
{
	struct kw_error ignored;

	return kw_bdev_find(name, NULL, &ignored) != NULL;
}

static json_t *get_bdevs(const struct kw_args *args, struct kw_error *err)
{
	const char *name = kw_arg_string(args, "name");
	uint32_t timeout_ms = kw_arg_uint(args, "timeout");
	const struct kw_bdev *bdev;

	if (name) {
		if (timeout_ms > 0 && !exists((void *)name))
			kw_rpc_wait(exists, (void *)name, timeout_ms);
		bdev = kw_bdev_find(name, NULL, err);
		return bdev ? json_pack("[o]", describe(bdev)) : NULL;
	}

	json_t *list = json_array();

	for (bdev = kw_bdev_next(NULL); bdev; bdev = kw_bdev_next(bdev))
		json_array_append_new(list, describe(bdev));
	return list;
}

/* Statistics */

#define RESET_MODES "all maxmin error none"

static unsigned int parse_reset_mode(const char *mode)
{
	if (strcmp(mode, "all") == 0)
		return KW_RESET_SUMS | KW_RESET_EXTREMES | KW_RESET_ERRORS;
	if (strcmp(mode, "maxmin") == 0)
		return KW_RESET_EXTREMES;
	return strcmp(mode, "error") == 0 ? KW_RESET_ERRORS : 0;
}

/* The names of the bdevs meant, which is all of them if none is given. NULL if one is missing. */
static json_t *select_bdevs(const char *name, json_t *names, struct kw_error *err)
{
	json_t *selected = names ? json_copy(names) : json_array();
	json_t *each;
	size_t index;

	if (name)
		json_array_append_new(selected, json_string(name));
	json_array_foreach(selected, index, each) {
		if (!kw_bdev_find(json_string_value(each), NULL, err)) {
			json_decref(selected);
			return NULL;
		}
	}
	if (json_array_size(selected) > 0)
		return selected;
	for (const struct kw_bdev *bdev = kw_bdev_next(NULL); bdev; bdev = kw_bdev_next(bdev))
		json_array_append_new(selected, json_string(bdev->info.name));
	return selected;
}

static struct kw_bdev *selected_bdev(const json_t *selected, size_t index)
{
	struct kw_error ignored;

	return kw_bdev_find(json_string_value(json_array_get(selected, index)), NULL, &ignored);
}

static json_t *report_stats(const json_t *selected, bool per_channel, unsigned int reset)
{
	json_t *reply = json_pack("{s:I, s:I}", "tick_rate", (json_int_t)kw_ticks_per_second(),
				  "ticks", (json_int_t)kw_ticks());
	json_t *list = json_array();

	for (size_t i = 0; i < json_array_size(selected); i++) {
		struct kw_bdev *bdev = selected_bdev(selected, i);
		json_t *object = per_channel ? reply : json_object();

		json_object_set_new(object, "name", json_string(bdev->info.name));
		if (per_channel) {
			kw_stats_report_channels(bdev, list, reset);
		} else {
			kw_stats_report_total(bdev, object, reset);
			json_array_append_new(list, object);
		}
	}
	json_object_set_new(reply, per_channel ? "channels" : "bdevs", list);
	return reply;
}

static json_t *get_iostat(const struct kw_args *args, struct kw_error *err)
{
	const char *name = kw_arg_string(args, "name");
	json_t *names = kw_arg_json(args, "names");
	size_t named = json_array_size(names) + (name != NULL);
	bool per_channel = kw_arg_bool(args, "per_channel");

	if (per_channel && named != 1)
		return kw_rpc_fail(err, -EINVAL,
				   "per_channel is for one bdev, but %zu are named; give one name",
				   named);

	json_t *selected = select_bdevs(name, names, err);

	if (!selected)
		return NULL;

	json_t *reply = report_stats(selected, per_channel,
				     parse_reset_mode(kw_arg_string(args, "reset_mode")));

	json_decref(selected);
	return reply;
}

static json_t *reset_iostat(const struct kw_args *args, struct kw_error *err)
{
	unsigned int reset = parse_reset_mode(kw_arg_string(args, "mode"));
	json_t *selected = select_bdevs(kw_arg_string(args, "name"), NULL, err);

	if (!selected)
		return NULL;
	for (size_t i = 0; i < json_array_size(selected); i++)
		kw_stats_reset(selected_bdev(selected, i), reset);
	json_decref(selected);
	return json_true();
}

/* A bdev is ready when the call that creates it returns, so there is never a wait. */
static json_t *wait_for_examine(const struct kw_args *args, struct kw_error *err)
{
	return json_true();
}

static const struct kw_rpc_param get_bdevs_params[] = {
	{"name", KW_PARAM_STRING, "-b", .help = "Name or UUID of one bdev; all if not given"},
	{"timeout", KW_PARAM_UINT, "-t --timeout-ms",
	 "Milliseconds to wait for the named bdev to appear", .max = UINT32_MAX},
	{0},
};

static const struct kw_rpc_param get_iostat_params[] = {
	{"name", KW_PARAM_STRING, "-b", .help = "Name or UUID of one bdev; all if none is named"},
	{"names", KW_PARAM_STRINGS, .help = "Names or UUIDs of several bdevs"},
	{"per_channel", KW_PARAM_BOOL, "-c", .help = "Report one bdev reactor by reactor"},
	{"reset_mode", KW_PARAM_STRING, .help = "What to reset after reporting it",
	 .fallback = "\"none\"", .choices = RESET_MODES},
	{0},
};

static const struct kw_rpc_param reset_iostat_params[] = {
	{"name", KW_PARAM_STRING, "-b", .help = "Name or UUID of one bdev; all if not given"},
	{"mode", KW_PARAM_STRING, "-m", "What to reset", .fallback = "\"all\"",
	 .choices = RESET_MODES},
	{0},
};

static const struct kw_rpc_method bdev_methods[] = {
	{
		.name = "bdev_get_bdevs",
		.aliases = "get_bdevs",
		.help = "List block devices",
		.result = "An array with each bdev's name, UUID, size, claim and operations",
		.params = get_bdevs_params,
		.output = KW_PRINT_JSON,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.is_read_only = true,
		.handler = get_bdevs,
	},
	{
		.name = "bdev_get_iostat",
		.aliases = "get_bdevs_iostat",
		.help = "Report the I/O of block devices",
		.result = "`tick_rate`, `ticks`, and counts and latencies in `bdevs` or `channels`",
		.params = get_iostat_params,
		.output = KW_PRINT_JSON,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.is_read_only = true,
		.handler = get_iostat,
	},
	{
		.name = "bdev_reset_iostat",
		.help = "Reset the I/O statistics of block devices",
		.params = reset_iostat_params,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.is_read_only = true,
		.handler = reset_iostat,
	},
	{
		.name = "bdev_wait_for_examine",
		.help = "Wait until new block devices are ready, which they always are",
		.is_read_only = true,
		.handler = wait_for_examine,
	},
};

KW_RPC_REGISTER(bdev_methods)
