/* The list of SCSI devices, and its RPC method. */
#include "rpc/rpc.h"
#include "scsi/internal.h"

/* In the order of their numbers. */
static TAILQ_HEAD(, kw_scsi_device) devices = TAILQ_HEAD_INITIALIZER(devices);

void kw_scsi_device_list(struct kw_scsi_device *device)
{
	struct kw_scsi_device *next = TAILQ_FIRST(&devices);

	/* The lowest number that is free. */
	for (device->id = 0; next && next->id == device->id; device->id++)
		next = TAILQ_NEXT(next, link);
	if (next)
		TAILQ_INSERT_BEFORE(next, device, link);
	else
		TAILQ_INSERT_TAIL(&devices, device, link);
}

void kw_scsi_device_unlist(struct kw_scsi_device *device)
{
	TAILQ_REMOVE(&devices, device, link);
}

static json_t *get_devices(const struct kw_args *args, struct kw_error *err)
{
	json_t *list = json_array();
	const struct kw_scsi_device *device;

	TAILQ_FOREACH(device, &devices, link) {
		/* vhost-scsi keeps a device ready for each target that it may get. */
		if (device->options.max_luns == 1 && !device->luns[0])
			continue;

		json_t *entry = json_pack("{si ss}", "id", device->id, "device_name", device->name);

		if (json_array_append_new(list, entry) != 0) {
			json_decref(list);
			return kw_rpc_fail(err, KW_RPC_INTERNAL_ERROR, "No memory for the list");
		}
	}
	return list;
}

/* clang-format off */
static const struct kw_rpc_method scsi_methods[] = {
	{
		.name = "scsi_get_devices",
		.aliases = "get_scsi_devices",
		.help = "List the SCSI devices: iSCSI target nodes, and the targets of vhost-scsi controllers.",
		.result = "`[{id, device_name}]`",
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_devices,
	},
};
/* clang-format on */
KW_RPC_REGISTER(scsi_methods)
