/* The RPC methods of virtio-scsi controllers. */
#include "vhost/core.h"
#include "vhost/scsi.h"

#include <errno.h>

static struct kw_vscsi_controller *find_controller(const struct kw_args *args, struct kw_error *err)
{
	struct kw_vhost_controller *core =
		kw_vhost_controller_find(kw_arg_string(args, "ctrlr"), &kw_vscsi_ops, err);

	return core ? KW_CONTAINER_OF(core, struct kw_vscsi_controller, core) : NULL;
}

static int start(struct kw_vscsi_controller *controller, struct kw_error *err)
{
	if (controller->start_record)
		return 0;

	struct kw_record *record =
		kw_record_add(KW_RECORD_VHOST_SCSI, "vhost_start_scsi_controller",
			      json_pack("{ss}", "ctrlr", controller->core.name), err);

	if (!record || kw_vhost_controller_listen(&controller->core, err) < 0) {
		kw_record_drop(record);
		return -1;
	}
	controller->start_record = record;
	return 0;
}

static json_t *create_controller(const struct kw_args *args, struct kw_error *err)
{
	struct kw_vscsi_controller *controller =
		kw_vscsi_controller_create(kw_arg_string(args, "ctrlr"), err);

	if (!controller)
		return kw_vhost_rpc_failure(err);
	if (kw_vhost_controller_add(&controller->core, args, KW_RECORD_VHOST_SCSI, false, err) <
	    0) {
		kw_vscsi_ops.destroy(&controller->core);
		return kw_vhost_rpc_failure(err);
	}
	/* Saved as SPDK saves it: created with `delay`, given its targets, and then started. */
	if (kw_record_set(controller->core.record, "delay", json_true(), err) < 0 ||
	    (!kw_arg_bool(args, "delay") && start(controller, err) < 0)) {
		kw_vhost_controller_remove(&controller->core);
		return kw_vhost_rpc_failure(err);
	}
	return json_true();
}

static json_t *start_controller(const struct kw_args *args, struct kw_error *err)
{
	struct kw_vscsi_controller *controller = find_controller(args, err);

	return controller && start(controller, err) == 0 ? json_true() : kw_vhost_rpc_failure(err);
}

static json_t *add_target(const struct kw_args *args, struct kw_error *err)
{
	struct kw_vscsi_controller *controller = find_controller(args, err);

	if (!controller)
		return kw_vhost_rpc_failure(err);

	int number = kw_vscsi_target_add(controller, (int)kw_arg_int(args, "scsi_target_num"),
					 kw_arg_string(args, "bdev_name"), err);

	return number < 0 ? kw_vhost_rpc_failure(err) : json_integer(number);
}

static json_t *remove_target(const struct kw_args *args, struct kw_error *err)
{
	struct kw_vscsi_controller *controller = find_controller(args, err);
	unsigned int number = (unsigned int)kw_arg_uint(args, "scsi_target_num");

	if (!controller)
		return kw_vhost_rpc_failure(err);
	if (!controller->targets[number].record) {
		kw_error_set(err, -ENODEV, "%s has no target %u; see vhost_get_controllers",
			     controller->core.name, number);
		return kw_vhost_rpc_failure(err);
	}

	uint64_t ticket = kw_vscsi_target_remove(&controller->targets[number]);

	if (!kw_scsi_lun_await_drain(ticket))
		kw_log(KW_LOG_WARNING,
		       "Target %u of %s is removed, but its bdev stays claimed until its I/O ends",
		       number, kw_arg_string(args, "ctrlr"));
	return json_true();
}

/* clang-format off */
static const struct kw_rpc_method vhost_scsi_methods[] = {
	{
		.name = "vhost_create_scsi_controller",
		.aliases = "construct_vhost_scsi_controller",
		.help = "Create a virtio-scsi controller, with no targets, on a vhost-user socket.",
		.params = (const struct kw_rpc_param[]){
			KW_VHOST_NAME_PARAM,
			KW_VHOST_CPUMASK_PARAM,
			{"delay", KW_PARAM_BOOL,
			 .help = "Create no socket until vhost_start_scsi_controller"},
			{0},
		},
		.handler = create_controller,
	},
	{
		.name = "vhost_start_scsi_controller",
		.help = "Create the socket of a controller that was made with `delay`.",
		.params = (const struct kw_rpc_param[]){KW_VHOST_NAME_PARAM, {0}},
		.handler = start_controller,
	},
	{
		.name = "vhost_scsi_controller_add_target",
		.aliases = "add_vhost_scsi_lun",
		.help = "Give a virtio-scsi controller a disk, and tell its guests.",
		.result = "The target's number",
		.params = (const struct kw_rpc_param[]){
			KW_VHOST_NAME_PARAM,
			{"scsi_target_num", KW_PARAM_INT, "#2", "The target, or -1 for the first free one",
			 .required = true, .min = (uint64_t)-1, .max = KW_VSCSI_TARGETS - 1},
			{"bdev_name", KW_PARAM_STRING, "#3", "Name or UUID of the bdev, which becomes LUN 0",
			 .required = true},
			{0},
		},
		.output = KW_PRINT_STRING,
		.handler = add_target,
	},
	{
		.name = "vhost_scsi_controller_remove_target",
		.aliases = "remove_vhost_scsi_target",
		.help = "Take a disk from a virtio-scsi controller, and tell its guests.",
		.params = (const struct kw_rpc_param[]){
			KW_VHOST_NAME_PARAM,
			{"scsi_target_num", KW_PARAM_UINT, "#2", "The target", .required = true,
			 .max = KW_VSCSI_TARGETS - 1},
			{0},
		},
		.handler = remove_target,
	},
};
/* clang-format on */
KW_RPC_REGISTER(vhost_scsi_methods)
