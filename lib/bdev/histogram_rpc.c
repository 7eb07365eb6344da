/* The methods for latency histograms. */
#include "bdev/layer.h"

#include <errno.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>

#define NS_PER_SECOND 1000000000
#define US_PER_SECOND 1000000
#define BORDERS_MAX 256

static uint8_t types_named(const char *name)
{
	uint8_t types = 0;

	for (size_t type = 0; type < KW_COUNT_OF(kw_io_type_names); type++)
		types |= (!name || strcmp(name, kw_io_type_names[type]) == 0) << type;
	return types;
}

static uint64_t to_ticks(uint64_t time, uint64_t units_per_second)
{
	__uint128_t ticks = (__uint128_t)time * kw_ticks_per_second() / units_per_second;

	return KW_MIN(ticks, UINT64_MAX);
}

static json_t *enable_histogram(const struct kw_args *args, struct kw_error *err)
{
	struct kw_bdev *bdev = kw_bdev_find(kw_arg_string(args, "name"), NULL, err);
	uint64_t min_ticks = to_ticks(kw_arg_uint(args, "min_nsec"), NS_PER_SECOND);
	uint64_t max_ticks = to_ticks(kw_arg_uint(args, "max_nsec"), NS_PER_SECOND);
	struct kw_histogram_shape shape = {0};

	if (!bdev)
		return NULL;
	if (!kw_arg_bool(args, "enable")) {
		kw_bdev_forget_setting(&bdev->state->histogram_record);
		kw_histogram_set(bdev, shape);
		return json_true();
	}
	if (min_ticks >= max_ticks)
		return kw_rpc_fail(err, -EINVAL,
				   "min_nsec %" PRIu64 " leaves no room below max_nsec %" PRIu64
				   "; give a wider range",
				   kw_arg_uint(args, "min_nsec"), kw_arg_uint(args, "max_nsec"));
	if (kw_bdev_record_setting(bdev, &bdev->state->histogram_record, "bdev_enable_histogram",
				   kw_args_copy(args), err) < 0)
		return NULL;
	shape.io_types = types_named(kw_arg_string(args, "opc"));
	shape.granularity = kw_arg_uint(args, "granularity");
	shape.first_row = kw_histogram_row(shape.granularity, min_ticks);
	shape.last_row = kw_histogram_row(shape.granularity, max_ticks - 1);
	kw_histogram_set(bdev, shape);
	return json_true();
}

static struct kw_histogram *read_named(const struct kw_args *args, struct kw_error *err)
{
	struct kw_bdev *bdev = kw_bdev_find(kw_arg_string(args, "name"), NULL, err);

	return bdev ? kw_histogram_read(bdev, err) : NULL;
}

static json_t *get_histogram(const struct kw_args *args, struct kw_error *err)
{
	struct kw_histogram *histogram = read_named(args, err);

	if (!histogram)
		return NULL;
	struct kw_histogram_shape shape = histogram->shape;
	size_t size = kw_histogram_size(shape) * sizeof(histogram->counts[0]);
	uint8_t *text = malloc(kw_round_up(size, 3) / 3 * 4 + 1);
	json_t *reply = NULL;

	if (text) {
		EVP_EncodeBlock(text, (const uint8_t *)histogram->counts, (int)size);
		reply = json_pack("{s:s, s:i, s:i, s:i, s:I}", "histogram", text, "granularity",
				  shape.granularity, "min_range", shape.first_row, "max_range",
				  shape.last_row, "tsc_rate", (json_int_t)kw_ticks_per_second());
	}
	free(text);
	free(histogram);
	return reply ? reply : kw_rpc_fail(err, -ENOMEM, "no memory to encode a histogram");
}

static uint64_t border_at(const json_t *borders, size_t index)
{
	return json_integer_value(json_array_get(borders, index));
}

static json_t *get_borders(const struct kw_args *args, struct kw_error *err)
{
	const json_t *borders = kw_arg_json(args, "borders");
	size_t count = json_array_size(borders);

	if (count == 0 || count > BORDERS_MAX)
		return kw_rpc_fail(err, -EINVAL, "borders has %zu entries; give 1 to %d", count,
				   BORDERS_MAX);
	for (size_t i = 1; i < count; i++) {
		if (border_at(borders, i) < border_at(borders, i - 1))
			return kw_rpc_fail(err, -EINVAL,
					   "borders[%zu] is below the one before it; sort them", i);
	}
	struct kw_histogram *histogram = read_named(args, err);

	if (!histogram)
		return NULL;
	json_t *counts = json_array();

	for (size_t i = 0; i <= count; i++) {
		uint64_t ticks =
			i < count ? to_ticks(border_at(borders, i), US_PER_SECOND) : UINT64_MAX;

		json_array_append_new(counts,
				      kw_json_uint(kw_histogram_count_up_to(histogram, ticks)));
	}
	free(histogram);
	return json_pack("{s:o}", "borders_count", counts);
}

static const struct kw_rpc_param enable_params[] = {
	{"name", KW_PARAM_STRING, "#1", "Name or UUID of the bdev", .required = true},
	{"enable", KW_PARAM_BOOL, "-e --enable --histogram !-d !--disable !--no-histogram",
	 "Whether to keep a histogram", .required = true},
	{"opc", KW_PARAM_STRING, "-o", "The one type of I/O to count; all if not given",
	 .choices = "read write flush unmap write_zeroes compare compare_and_write copy"},
	{"granularity", KW_PARAM_UINT, .help = "Each doubling of time has 2 to this power buckets",
	 .fallback = "7", .max = KW_HISTOGRAM_GRANULARITY_MAX},
	{"min_nsec", KW_PARAM_UINT, .help = "The shortest time to tell apart", .fallback = "1000"},
	{"max_nsec", KW_PARAM_UINT, .help = "The longest time to tell apart",
	 .fallback = "120000000000"},
	{0},
};

static const struct kw_rpc_param borders_params[] = {
	{"name", KW_PARAM_STRING, "#1", "Name or UUID of the bdev", .required = true},
	{"borders", KW_PARAM_UINTS, .help = "Up to 256 times in microseconds, in rising order",
	 .required = true, .max = INT64_MAX},
	{0},
};

static const struct kw_rpc_method histogram_methods[] = {
	{
		.name = "bdev_enable_histogram",
		.aliases = "enable_bdev_histogram",
		.help = "Start or stop a block device's latency histogram",
		.params = enable_params,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = enable_histogram,
	},
	{
		.name = "bdev_get_histogram",
		.aliases = "get_bdev_histogram",
		.help = "Report a block device's latency histogram",
		.result = "`histogram` in base64, `granularity`, `min_range`, `max_range` and "
			  "`tsc_rate`",
		.params = kw_bdev_name_params,
		.output = KW_PRINT_JSON,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.is_read_only = true,
		.handler = get_histogram,
	},
	{
		.name = "bdev_get_histogram_borders",
		.help = "Count the I/Os of a block device that took up to each of some times",
		.result = "`borders_count`: a count for each border, and then the total",
		.params = borders_params,
		.output = KW_PRINT_JSON,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.is_read_only = true,
		.handler = get_borders,
	},
};

KW_RPC_REGISTER(histogram_methods)
