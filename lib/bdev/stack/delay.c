/* A bdev that holds reads and writes back before its base sees them. */
#include "bdev/stack/plan.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <uuid/uuid.h>

#define LATENCY_MAX_US UINT32_MAX

/* For reads and for writes, the usual one and then the rare one. */
static const char *const latency_params[2][2] = {
	{"avg_read_latency", "p99_read_latency"},
	{"avg_write_latency", "p99_write_latency"},
};

struct delay_disk {
	struct kw_stacked stacked;
	kw_counter latency_ticks[2][2];
};

static struct delay_disk *disk_of(const struct kw_bdev *bdev)
{
	return KW_CONTAINER_OF(bdev, struct delay_disk, stacked.bdev);
}

static kw_status submit(struct kw_bdev_channel *channel, struct kw_io *io)
{
	static _Thread_local unsigned int seed;
	bool writes = io->type == KW_IO_WRITE || io->type == KW_IO_COMPARE_AND_WRITE;
	bool is_rare = rand_r(&seed) % 100 == 0;
	uint64_t ticks = 0;

	if (writes || io->type == KW_IO_READ || io->type == KW_IO_COMPARE)
		ticks = kw_counter_get(&disk_of(channel->bdev)->latency_ticks[writes][is_rare]);
	if (ticks == 0)
		return kw_stack_forward(channel, io);
	return kw_stack_postpone(io, ticks, kw_stack_forward);
}

static json_t *describe(const struct kw_bdev *bdev)
{
	const struct kw_stacked *device = kw_stacked_of(bdev);
	json_t *params = json_copy(device->plan->params);
	char uuid[UUID_STR_LEN];

	uuid_unparse_lower(bdev->info.uuid, uuid);
	json_object_set_new(params, "uuid", json_string(uuid));
	json_object_set_new(params, "base_bdev_name", json_string(device->base->info.name));
	return json_pack("{s:o}", "delay", params);
}

static const struct kw_bdev_ops delay_ops = {
	KW_STACK_OPS,	      .product_name = "delay",	      .submit = submit,
	.describe = describe, .destroy = kw_plan_free_device,
};

static void read_latencies(struct delay_disk *disk, const struct kw_plan *plan)
{
	for (int writes = 0; writes < 2; writes++) {
		for (int is_rare = 0; is_rare < 2; is_rare++) {
			uint64_t latency_us = kw_plan_uint(plan, latency_params[writes][is_rare]);

			kw_counter_set(&disk->latency_ticks[writes][is_rare],
				       latency_us * kw_ticks_from_ms(1) / 1000);
		}
	}
}

static int build(struct kw_plan *plan, const struct kw_bdev *base, struct kw_error *err)
{
	struct delay_disk *disk = calloc(1, sizeof(*disk));

	if (!disk)
		return kw_fail(err, -ENOMEM, "no memory for a delay bdev");
	read_latencies(disk, plan);
	return kw_plan_add_device(plan, &disk->stacked, plan->name, err);
}

static const struct kw_plan_kind delay_kind = {
	.method = "bdev_delay_create",
	.base_param = "base_bdev_name",
	.ops = &delay_ops,
	.build = build,
};

static json_t *create_delay(const struct kw_args *args, struct kw_error *err)
{
	const char *name = kw_arg_string(args, "name");

	/* Now, since the base may come only after the reply. */
	if (kw_bdev_check_name(name, err) < 0 || !kw_plan_create(&delay_kind, name, args, err))
		return NULL;
	return json_string(name);
}

static json_t *delete_delay(const struct kw_args *args, struct kw_error *err)
{
	return kw_plan_delete(kw_plan_find(&delay_kind, kw_arg_string(args, "name"), err), err);
}

static json_t *update_latency(const struct kw_args *args, struct kw_error *err)
{
	struct kw_plan *plan =
		kw_plan_find(&delay_kind, kw_arg_string(args, "delay_bdev_name"), err);
	json_int_t latency_us = (json_int_t)kw_arg_uint(args, "latency_us");
	char param[32];

	if (!plan) {
		err->code = KW_RPC_INVALID_PARAMS;
		return NULL;
	}
	snprintf(param, sizeof(param), "%s_latency", kw_arg_string(args, "latency_type"));
	if (kw_record_set(plan->record, param, json_integer(latency_us), err) < 0)
		return NULL;

	struct kw_stacked *device = kw_plan_next_device(plan, NULL);

	if (device)
		read_latencies(disk_of(&device->bdev), plan);
	return json_true();
}

#define LATENCY(name, cli, help) \
	{name, KW_PARAM_UINT, cli, help, .required = true, .max = LATENCY_MAX_US}

static const struct kw_rpc_param create_params[] = {
	{"base_bdev_name", KW_PARAM_STRING, "-b", "Name or UUID of the bdev to delay",
	 .required = true, .min = 1, .max = KW_BDEV_NAME_MAX},
	{"name", KW_PARAM_STRING, "-d", "Name of the new bdev", .required = true},
	{"uuid", KW_PARAM_UUID, "-u", .help = "UUID of the bdev; from the base's if not given"},
	LATENCY("avg_read_latency", "-r", "Microseconds added to most reads"),
	LATENCY("p99_read_latency", "-t --nine-nine-read-latency",
		"Microseconds added instead to one read in 100"),
	LATENCY("avg_write_latency", "-w", "Microseconds added to most writes"),
	LATENCY("p99_write_latency", "-n --nine-nine-write-latency",
		"Microseconds added instead to one write in 100"),
	{0},
};

static const struct kw_rpc_param update_params[] = {
	{"delay_bdev_name", KW_PARAM_STRING, "#1", "Name or UUID of the delay bdev",
	 .required = true},
	{"latency_type", KW_PARAM_STRING, "#2", "The latency to change", .required = true,
	 .choices = "avg_read p99_read avg_write p99_write"},
	LATENCY("latency_us", "#3", "Microseconds, for I/O that arrives from now on"),
	{0},
};

static const struct kw_rpc_method delay_methods[] = {
	{
		.name = "bdev_delay_create",
		.help = "Create a bdev that adds latency to another",
		.result = "The bdev's name",
		.params = create_params,
		.output = KW_PRINT_STRING,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = create_delay,
	},
	{
		.name = "bdev_delay_delete",
		.help = "Delete a delay bdev",
		.params = kw_bdev_name_params,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = delete_delay,
	},
	{
		.name = "bdev_delay_update_latency",
		.help = "Change one latency of a delay bdev",
		.params = update_params,
		.output = KW_PRINT_STRING,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = update_latency,
	},
};

KW_RPC_REGISTER(delay_methods)
