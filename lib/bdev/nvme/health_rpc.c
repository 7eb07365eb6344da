/* A controller's SMART log, under the names that SPDK gives it. */
#include "bdev/nvme/module.h"

#include <errno.h>
#include <string.h>

#define ZERO_CELSIUS_KELVIN 273

/* The log's counters have 128 bits, and stop here at the most that JSON's readers take. */
static json_t *counter(const uint8_t field[16])
{
	uint64_t halves[2];

	memcpy(halves, field, sizeof(halves));
	return json_integer(halves[1] || halves[0] > INT64_MAX ? INT64_MAX : (json_int_t)halves[0]);
}

/* SPDK repeats one key for every sensor, of which its clients see the last. */
static void put_last_sensor(json_t *health, const struct nvme_smart_log *log)
{
	for (size_t i = 0; i < KW_COUNT_OF(log->temp_sensor); i++) {
		if (log->temp_sensor[i] != 0)
			json_object_set_new(
				health, "temperature_sensor_celsius",
				json_integer(log->temp_sensor[i] - ZERO_CELSIUS_KELVIN));
	}
}

static json_t *describe_health(const struct kw_nvme_ctrlr_info *info,
			       const struct nvme_smart_log *log)
{
	int kelvin = log->temperature[0] | log->temperature[1] << 8;
	const struct {
		const char *key;
		json_t *value;
	} fields[] = {
		{"model_number", json_string(info->model)},
		{"serial_number", json_string(info->serial)},
		{"firmware_revision", json_string(info->firmware)},
		{"traddr", json_string(info->id.traddr)},
		{"critical_warning", json_integer(log->critical_warning)},
		{"temperature_celsius", json_integer(kelvin ? kelvin - ZERO_CELSIUS_KELVIN : 0)},
		{"available_spare_percentage", json_integer(log->avail_spare)},
		{"available_spare_threshold_percentage", json_integer(log->spare_thresh)},
		{"percentage_used", json_integer(log->percent_used)},
		{"data_units_read", counter(log->data_units_read)},
		{"data_units_written", counter(log->data_units_written)},
		{"host_read_commands", counter(log->host_reads)},
		{"host_write_commands", counter(log->host_writes)},
		{"controller_busy_time", counter(log->ctrl_busy_time)},
		{"power_cycles", counter(log->power_cycles)},
		{"power_on_hours", counter(log->power_on_hours)},
		{"unsafe_shutdowns", counter(log->unsafe_shutdowns)},
		{"media_errors", counter(log->media_errors)},
		{"num_err_log_entries", counter(log->num_err_log_entries)},
		{"warning_temperature_time_minutes", json_integer(log->warning_temp_time)},
		{"critical_composite_temperature_time_minutes",
		 json_integer(log->critical_comp_time)},
	};
	json_t *health = json_object();

	for (size_t i = 0; i < KW_COUNT_OF(fields); i++)
		json_object_set_new(health, fields[i].key, fields[i].value);
	put_last_sensor(health, log);
	return health;
}

static struct kw_path *best_path(const struct kw_controller *controller)
{
	for (struct kw_path *each = NULL; (each = kw_path_next(controller, each));) {
		if (kw_path_info(each).state == KW_NVME_LIVE)
			return each;
	}
	return kw_path_next(controller, NULL);
}

static json_t *get_health_info(const struct kw_args *args, struct kw_error *err)
{
	struct kw_controller *controller = kw_controller_find(kw_arg_string(args, "name"), err);
	struct kw_nvme_ctrlr_info info;
	struct nvme_smart_log log;

	if (!controller)
		return NULL;
	struct kw_path *path = best_path(controller);

	if (!path) {
		kw_error_set(err, -ENODEV, "the controller has no path");
		return NULL;
	}
	kw_path_hold(path);
	kw_rpc_begin_wait();
	int result = kw_nvme_read_health(path->ctrlr, &log, err);

	kw_rpc_end_wait();
	kw_nvme_describe(path->ctrlr, &info);
	kw_path_release(path);
	return result < 0 ? NULL : describe_health(&info, &log);
}

static const struct kw_rpc_param health_params[] = {
	{"name", KW_PARAM_STRING, "-c", "Name of the controller", .required = true},
	{0},
};

static const struct kw_rpc_method health_methods[] = {
	{
		.name = "bdev_nvme_get_controller_health_info",
		.help = "Read a controller's SMART log",
		.result = "An object with its identity, warnings, temperature, wear and counters",
		.params = health_params,
		.output = KW_PRINT_JSON,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.is_read_only = true,
		.handler = get_health_info,
	},
};

KW_RPC_REGISTER(health_methods)
