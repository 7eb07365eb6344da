/* Controllers, disks and paths as the RPC methods show them. */
#include "bdev/nvme/module.h"

static json_t *describe_id(const struct kw_transport_id *id)
{
	if (kw_nvme_is_drive(id))
		return json_pack("{s:s, s:s}", "trtype", id->trtype, "traddr", id->traddr);
	return json_pack("{s:s, s:s, s:s, s:s, s:s}", "trtype", id->trtype, "adrfam", id->adrfam,
			 "traddr", id->traddr, "trsvcid", id->trsvcid, "subnqn", id->subnqn);
}

json_t *kw_controller_describe(const struct kw_controller *controller)
{
	static const char *const states[] = {
		[KW_NVME_CONNECTING] = "resetting",
		[KW_NVME_LIVE] = "enabled",
		[KW_NVME_WAITING] = "reconnect_is_delayed",
		[KW_NVME_GONE] = "failed",
	};
	struct kw_nvme_ctrlr_info info;

	kw_nvme_describe(controller->path.ctrlr, &info);
	json_t *path =
		json_pack("{s:s, s:o, s:i, s:{s:s, s:s, s:s}}", "state", states[info.state], "trid",
			  describe_id(&info.id), "cntlid", info.cntlid, "host", "nqn",
			  info.id.hostnqn, "addr", info.id.hostaddr, "svcid", info.id.hostsvcid);

	/* The outer `trid` is where 19.10 had it. */
	return json_pack("{s:s, s:o, s:[o]}", "name", controller->name, "trid",
			 describe_id(&info.id), "ctrlrs", path);
}

static json_t *describe_identity(const struct kw_nvme_ctrlr_info *info)
{
	uint16_t commands = info->admin_commands;
	json_t *oacs = json_pack("{s:i, s:i, s:i, s:i}", "security",
				 !!(commands & NVME_CTRL_OACS_SECURITY), "format",
				 !!(commands & NVME_CTRL_OACS_FORMAT), "firmware",
				 !!(commands & NVME_CTRL_OACS_FW), "ns_manage",
				 !!(commands & NVME_CTRL_OACS_NS_MGMT));

	return json_pack("{s:i, s:o, s:s, s:s, s:s, s:s, s:o, s:b, s:b}", "cntlid", info->cntlid,
			 "vendor_id", json_sprintf("0x%04x", info->vendor_id), "model_number",
			 info->model, "serial_number", info->serial, "firmware_revision",
			 info->firmware, "subnqn", info->subnqn, "oacs", oacs, "multi_ctrlr",
			 info->multipath & NVME_CTRL_CMIC_MULTI_CTRL, "ana_reporting",
			 info->multipath & NVME_CTRL_CMIC_MULTI_ANA_REPORTING);
}

static json_t *describe_version(uint32_t version)
{
	if (NVME_VS_TER(version) != 0)
		return json_sprintf("%u.%u.%u", NVME_VS_MJR(version), NVME_VS_MNR(version),
				    NVME_VS_TER(version));
	return json_sprintf("%u.%u", NVME_VS_MJR(version), NVME_VS_MNR(version));
}

json_t *kw_nvme_disk_describe(const struct kw_bdev *bdev)
{
	const struct kw_nvme_disk *disk = kw_nvme_disk_of(bdev);
	struct kw_nvme_ctrlr_info info;

	kw_nvme_describe(disk->controller->path.ctrlr, &info);
	json_t *path = json_pack("{s:o, s:o, s:{s:o}, s:{s:I, s:b}}", "trid", describe_id(&info.id),
				 "ctrlr_data", describe_identity(&info), "vs", "nvme_version",
				 describe_version(info.version), "ns_data", "id",
				 (json_int_t)disk->ns.nsid, "can_share", disk->ns.shared);

	if (kw_nvme_is_drive(&info.id))
		json_object_set_new(path, "pci_address", json_string(info.id.traddr));
	return json_pack("{s:[o], s:s}", "nvme", path, "mp_policy", "active_passive");
}

struct path_list {
	const struct kw_bdev *only;
	struct kw_nvme_ctrlr_info info;
	json_t *groups;
};

/* A pinned one as thread_get_stats names it. */
static json_t *name_reactor(unsigned int reactor_id)
{
	for (unsigned int i = 0; i < kw_reactor_count(); i++) {
		if (kw_reactor_describe(kw_reactor_at(i)).id == reactor_id)
			return json_sprintf("nvmf_tgt_poll_group_%03u", i);
	}
	return json_sprintf("reactor_%u", reactor_id);
}

static json_t *paths_of_reactor(json_t *groups, unsigned int reactor_id)
{
	json_t *thread = name_reactor(reactor_id);
	json_t *group;
	size_t index;

	json_array_foreach(groups, index, group) {
		if (json_equal(json_object_get(group, "thread"), thread)) {
			json_decref(thread);
			return json_object_get(group, "io_paths");
		}
	}
	json_array_append_new(groups, json_pack("{s:o, s:[]}", "thread", thread, "io_paths"));
	return json_object_get(json_array_get(groups, index), "io_paths");
}

static void list_use(const struct kw_path_use *use, void *context)
{
	struct path_list *list = context;
	const struct kw_transport_id *id = &list->info.id;

	if (!use->disk->listed || (list->only && list->only != &use->disk->bdev))
		return;
	json_t *path = json_pack("{s:s, s:i, s:b, s:b, s:b, s:{s:s, s:s, s:s, s:s}}", "bdev_name",
				 use->disk->bdev.info.name, "cntlid", list->info.cntlid, "current",
				 use->connected, "connected", use->connected, "accessible", true,
				 "transport", "trtype", id->trtype, "traddr", id->traddr, "trsvcid",
				 id->trsvcid, "adrfam", id->adrfam);

	json_array_append_new(paths_of_reactor(list->groups, use->reactor_id), path);
}

json_t *kw_nvme_describe_io_paths(const struct kw_bdev *bdev)
{
	struct path_list list = {.only = bdev, .groups = json_array()};

	for (struct kw_controller *each = NULL; (each = kw_controller_next(each));) {
		kw_nvme_describe(each->path.ctrlr, &list.info);
		kw_path_visit_uses(&each->path, list_use, &list);
	}
	return json_pack("{s:o}", "poll_groups", list.groups);
}
