/* Controllers, disks and paths as the RPC methods show them. */
#include "bdev/nvme/module.h"

json_t *kw_nvme_describe_id(const struct kw_transport_id *id)
{
	if (kw_nvme_is_drive(id))
		return json_pack("{s:s, s:s}", "trtype", id->trtype, "traddr", id->traddr);
	return json_pack("{s:s, s:s, s:s, s:s, s:s}", "trtype", id->trtype, "adrfam", id->adrfam,
			 "traddr", id->traddr, "trsvcid", id->trsvcid, "subnqn", id->subnqn);
}

static json_t *describe_path(const struct kw_path *path)
{
	static const char *const states[] = {
		[KW_NVME_CONNECTING] = "resetting",
		[KW_NVME_LIVE] = "enabled",
		[KW_NVME_WAITING] = "reconnect_is_delayed",
		[KW_NVME_GONE] = "failed",
	};
	struct kw_nvme_ctrlr_info info = kw_path_info(path);

	return json_pack("{s:s, s:o, s:i, s:{s:s, s:s, s:s}}", "state", states[info.state], "trid",
			 kw_nvme_describe_id(&info.id), "cntlid", info.cntlid, "host", "nqn",
			 info.id.hostnqn, "addr", info.id.hostaddr, "svcid", info.id.hostsvcid);
}

json_t *kw_controller_describe(const struct kw_controller *controller)
{
	json_t *paths = json_array();

	for (const struct kw_path *each = NULL; (each = kw_path_next(controller, each));)
		json_array_append_new(paths, describe_path(each));
	/* The outer `trid` is where 19.10 had it. */
	return json_pack("{s:s, s:o, s:o}", "name", controller->name, "trid",
			 kw_nvme_describe_id(&kw_path_next(controller, NULL)->id), "ctrlrs", paths);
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

/* NULL if the controller has stated none. */
static const char *name_ana_state(uint8_t state)
{
	static const char *const names[] = {
		[NVME_ANA_STATE_OPTIMIZED] = "optimized",
		[NVME_ANA_STATE_NONOPTIMIZED] = "non_optimized",
		[NVME_ANA_STATE_INACCESSIBLE] = "inaccessible",
		[NVME_ANA_STATE_PERSISTENT_LOSS] = "persistent_loss",
		[NVME_ANA_STATE_CHANGE] = "change",
	};

	return state < KW_COUNT_OF(names) ? names[state] : NULL;
}

static json_t *describe_member(const struct kw_member *member)
{
	struct kw_nvme_ctrlr_info info = kw_path_info(member->path);
	const char *state = name_ana_state(kw_nvme_ana_state(member->path->ctrlr, &member->ns));
	json_t *path = json_pack(
		"{s:o, s:o, s:{s:o}, s:{s:I, s:s*, s:b}}", "trid", kw_nvme_describe_id(&info.id),
		"ctrlr_data", describe_identity(&info), "vs", "nvme_version",
		describe_version(info.version), "ns_data", "id", (json_int_t)member->ns.nsid,
		"ana_state", state, "can_share", member->ns.shared);

	if (kw_nvme_is_drive(&info.id))
		json_object_set_new(path, "pci_address", json_string(info.id.traddr));
	return path;
}

json_t *kw_nvme_disk_describe(const struct kw_bdev *bdev)
{
	const struct kw_nvme_disk *disk = kw_nvme_disk_of(bdev);
	const struct kw_member *member;
	json_t *paths = json_array();

	TAILQ_FOREACH(member, &disk->members, link)
		json_array_append_new(paths, describe_member(member));
	if (disk->policy.kind == KW_ACTIVE_PASSIVE)
		return json_pack("{s:o, s:s}", "nvme", paths, "mp_policy", "active_passive");
	if (disk->policy.kind == KW_QUEUE_DEPTH)
		return json_pack("{s:o, s:s, s:s}", "nvme", paths, "mp_policy", "active_active",
				 "selector", "queue_depth");
	return json_pack("{s:o, s:s, s:s, s:I}", "nvme", paths, "mp_policy", "active_active",
			 "selector", "round_robin", "rr_min_io", (json_int_t)disk->policy.min_io);
}

struct path_list {
	const struct kw_nvme_disk *disk;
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
	const struct kw_transport_id *id = &use->path->id;
	bool accessible = use->ana_state <= NVME_ANA_STATE_NONOPTIMIZED;
	json_t *path = json_pack(
		"{s:s, s:i, s:b, s:b, s:b, s:s*, s:{s:s, s:s, s:s, s:s}}", "bdev_name",
		list->disk->bdev.info.name, "cntlid", kw_path_info(use->path).cntlid, "current",
		use->current, "connected", use->connected, "accessible", accessible, "ana_state",
		name_ana_state(use->ana_state), "transport", "trtype", id->trtype, "traddr",
		id->traddr, "trsvcid", id->trsvcid, "adrfam", id->adrfam);

	json_array_append_new(paths_of_reactor(list->groups, use->reactor_id), path);
}

json_t *kw_nvme_describe_io_paths(const struct kw_bdev *bdev)
{
	struct path_list list = {.groups = json_array()};

	for (struct kw_controller *each = NULL; (each = kw_controller_next(each));) {
		TAILQ_FOREACH(list.disk, &each->disks, link) {
			if (!bdev || bdev == &list.disk->bdev)
				kw_nvme_disk_visit_uses(list.disk, list_use, &list);
		}
	}
	return json_pack("{s:o}", "poll_groups", list.groups);
}
