/* The Identify command. */
#include "nvmf/access.h"
#include "nvmf/reservations.h"

#include <string.h>

#define CRITICAL_KELVIN 353
#define MAX_ABORTS 4
#define MAX_DISCARD_RANGES 255
#define FLUSH_NEEDS_AN_NSID (2 << 1)
#define ONE_READ_ONLY_SLOT 0x3
#define ONLY_COPY_FORMAT_0 0x1

union identity {
	struct nvme_id_ctrl ctrlr;
	struct nvme_id_ctrl_nvm nvm;
	struct nvme_id_ns ns;
	struct nvme_id_independent_id_ns independent;
	struct nvme_ns_list list;
	uint8_t bytes[NVME_IDENTIFY_DATA_SIZE];
};

void kw_pad_text(char *field, size_t size, const char *text)
{
	size_t length = strlen(text);

	memset(field, ' ', size);
	memcpy(field, text, KW_MIN(length, size));
}

/* A host asks once, and keeps the answer as namespaces come. So an empty subsystem says yes. */
static bool any_namespace(const struct kw_subsystem *subsystem,
			  bool (*is_able)(const struct kw_namespace *ns))
{
	const struct kw_namespace *ns;

	KW_FOREACH_NAMESPACE(ns, subsystem) {
		if (is_able(ns))
			return true;
	}
	return !kw_namespace_after(subsystem, 0);
}

static bool can_deallocate(const struct kw_namespace *ns)
{
	return ns->info->can_unmap;
}

static bool can_fuse(const struct kw_namespace *ns)
{
	return kw_fused_block_limit(ns) > 0;
}

uint16_t kw_optional_commands(const struct kw_nvmf_ctrlr *ctrlr)
{
	uint16_t commands = NVME_CTRL_ONCS_WRITE_ZEROES | NVME_CTRL_ONCS_SAVE_FEATURES;

	if (any_namespace(ctrlr->subsystem, kw_has_reservations))
		commands |= NVME_CTRL_ONCS_RESERVATIONS;
	if (any_namespace(ctrlr->subsystem, can_deallocate))
		commands |= NVME_CTRL_ONCS_DSM;
	commands |= NVME_CTRL_ONCS_COMPARE | NVME_CTRL_ONCS_COPY;
	return commands & ~ctrlr->transport->options.masked_oncs;
}

static void identify_io_controller(const struct kw_nvmf_ctrlr *ctrlr, struct nvme_id_ctrl *id)
{
	const struct kw_nvmf_options *options = &ctrlr->transport->options;

	id->cntrltype = NVME_CTRL_CNTRLTYPE_IO;
	id->cmic = NVME_CTRL_CMIC_MULTI_PORT | NVME_CTRL_CMIC_MULTI_CTRL;
	id->acl = MAX_ABORTS - 1;
	id->frmw = ONE_READ_ONLY_SLOT;
	id->lpa |= NVME_CTRL_LPA_CMD_EFFECTS;
	id->wctemp = KW_WARNING_KELVIN;
	id->cctemp = CRITICAL_KELVIN;
	id->sqes = 0x66;
	id->cqes = 0x44;
	id->nn = ctrlr->subsystem->options.max_namespaces;
	id->oncs = kw_optional_commands(ctrlr);
	if (kw_offers_fused(options) && any_namespace(ctrlr->subsystem, can_fuse))
		id->fuses = NVME_CTRL_FUSES_COMPARE_AND_WRITE;
	id->ocfs = id->oncs & NVME_CTRL_ONCS_COPY ? ONLY_COPY_FORMAT_0 : 0;
	/* Whatever the namespaces are now: a host that hears "no" never sends Flush or FUA. */
	id->vwc = NVME_CTRL_VWC_PRESENT | FLUSH_NEEDS_AN_NSID;
	id->ioccsz = (sizeof(struct kw_nvme_cmd) + options->in_capsule_size) / 16;
	id->iorcsz = sizeof(struct kw_nvme_cpl) / 16;
	id->msdbd = 1;
	kw_ana_identify(ctrlr, id);
}

static void identify_controller(const struct kw_nvmf_ctrlr *ctrlr, struct nvme_id_ctrl *id)
{
	const struct kw_subsystem_options *names = &ctrlr->subsystem->options;
	const struct kw_nvmf_options *options = &ctrlr->transport->options;

	kw_pad_text(id->sn, sizeof(id->sn), names->serial);
	kw_pad_text(id->mn, sizeof(id->mn), names->model);
	kw_pad_text(id->fr, sizeof(id->fr), KW_VERSION);
	memcpy(id->subnqn, names->nqn, strlen(names->nqn));
	id->mdts = __builtin_ctz(options->max_io_size / KW_PAGE_SIZE);
	id->cntlid = ctrlr->cntlid;
	id->ver = KW_NVME_VERSION;
	id->oaes = kw_events_offered(ctrlr) & ~0xffU;
	id->ctratt = NVME_CTRL_CTRATT_128_ID;
	id->aerl = KW_MAX_EVENT_REQUESTS - 1;
	id->lpa = NVME_CTRL_LPA_EXTENDED;
	id->kas = options->keep_alive_unit_ms / 100;
	id->maxcmd = kw_ctrlr_queue_depth(ctrlr);
	id->sgls = ctrlr->transport->ops->sgl_support;
	if (kw_is_discovery(ctrlr->subsystem))
		id->cntrltype = NVME_CTRL_CNTRLTYPE_DISCOVERY;
	else
		identify_io_controller(ctrlr, id);
}

/* Linux sends these commands on seeing a limit alone, so a hidden command has none. */
static void identify_limits(const struct kw_nvmf_ctrlr *ctrlr, struct nvme_id_ctrl_nvm *id)
{
	const struct kw_subsystem_options *options = &ctrlr->subsystem->options;
	uint16_t commands = kw_optional_commands(ctrlr);

	if (commands & NVME_CTRL_ONCS_WRITE_ZEROES)
		id->wzsl = options->write_zeroes_limit;
	if (commands & NVME_CTRL_ONCS_DSM && options->max_discard_blocks > 0) {
		id->dmrl = MAX_DISCARD_RANGES;
		id->dmrsl = options->max_discard_blocks;
		id->dmsl = (uint64_t)options->max_discard_blocks * MAX_DISCARD_RANGES;
	}
}

/* A size in blocks, as a field that counts from zero. */
static uint16_t hint(uint32_t blocks, uint32_t otherwise)
{
	return KW_MIN(blocks ? blocks : otherwise, UINT16_MAX + 1U) - 1;
}

static void identify_hints(const struct kw_bdev_info *info, struct nvme_id_ns *id)
{
	uint32_t physical = KW_MAX(info->physical_block_size / info->block_size, 1);

	id->noiob = info->optimal_boundary <= UINT16_MAX ? info->optimal_boundary : 0;
	id->npwg = hint(info->write_granularity, physical);
	id->npwa = hint(info->write_alignment, physical);
	id->npdg = hint(info->unmap_granularity, physical);
	id->npda = hint(info->unmap_alignment, physical);
	id->nows = hint(info->optimal_write_size, id->npwg + 1);
	if (id->npwg || id->npwa || id->npdg || id->npda || id->nows)
		id->nsfeat |= NVME_NS_FEAT_IO_OPT;
}

static uint32_t ana_group_of(const struct kw_namespace *ns)
{
	return ns->subsystem->options.ana_reporting ? ns->ana_group : 0;
}

static void identify_namespace(const struct kw_namespace *ns, struct nvme_id_ns *id)
{
	id->nsze = ns->info->block_count;
	id->ncap = id->nsze;
	id->nuse = id->nsze;
	id->anagrpid = ana_group_of(ns);
	id->nmic = NVME_NS_NMIC_SHARED;
	id->nsattr = ns->info->read_only ? NVME_NS_NSATTR_WRITE_PROTECTED : 0;
	if (ns->info->can_unmap && ns->info->unmap_zeroes)
		id->dlfeat = NVME_NS_DLFEAT_RB_ALL_0S | NVME_NS_DLFEAT_WRITE_ZEROES;
	id->lbaf[0].ds = ns->block_shift;
	memcpy(id->nguid, ns->ids.nguid, sizeof(id->nguid));
	memcpy(id->eui64, ns->ids.eui64, sizeof(id->eui64));
	id->nsfeat |= NVME_NS_FEAT_NATOMIC;
	id->nacwu = hint(kw_fused_block_limit(ns), 1);
	kw_copy_identify(ns, id);
	identify_hints(ns->info, id);
}

static void identify_independent(const struct kw_namespace *ns,
				 struct nvme_id_independent_id_ns *id)
{
	id->nmic = NVME_NS_NMIC_SHARED;
	id->nsattr = ns->info->read_only ? NVME_NS_NSATTR_WRITE_PROTECTED : 0;
	id->anagrpid = ana_group_of(ns);
	id->nstat = 1;
}

static uint8_t *put_descriptor(uint8_t *next, uint8_t type, const uint8_t *value, uint8_t length)
{
	next[0] = type;
	next[1] = length;
	memcpy(next + sizeof(struct nvme_ns_id_desc), value, length);
	return next + sizeof(struct nvme_ns_id_desc) + length;
}

static void list_descriptors(const struct kw_namespace_ids *ids, uint8_t *next)
{
	const uint8_t command_set = NVME_CSI_NVM;

	if (!kw_is_all_zeros(ids->eui64, sizeof(ids->eui64)))
		next = put_descriptor(next, NVME_NIDT_EUI64, ids->eui64, sizeof(ids->eui64));
	next = put_descriptor(next, NVME_NIDT_NGUID, ids->nguid, sizeof(ids->nguid));
	next = put_descriptor(next, NVME_NIDT_UUID, ids->uuid, sizeof(ids->uuid));
	put_descriptor(next, NVME_NIDT_CSI, &command_set, sizeof(command_set));
}

static kw_status list_namespaces(const struct kw_nvmf_ctrlr *ctrlr, uint32_t after,
				 struct nvme_ns_list *list)
{
	const struct kw_namespace *ns = kw_visible_namespace_after(ctrlr, after);

	if (after >= NVME_NSID_ALL - 1)
		return KW_BAD_NAMESPACE;
	for (size_t i = 0; ns && i < KW_COUNT_OF(list->ns); i++) {
		list->ns[i] = ns->nsid;
		ns = kw_visible_namespace_after(ctrlr, ns->nsid);
	}
	return NVME_SC_SUCCESS;
}

/* A valid NSID that is not in use is described by zeros. */
static kw_status identify_by_nsid(const struct kw_req *req, uint8_t what, union identity *id)
{
	const struct kw_subsystem *subsystem = req->queue->subsystem;
	const struct kw_namespace *ns = kw_visible_namespace(req->queue->ctrlr, req->cmd.nsid);

	if (req->cmd.nsid == 0 || req->cmd.nsid > subsystem->options.max_namespaces)
		return KW_BAD_NAMESPACE;
	if (!ns)
		return what == NVME_IDENTIFY_CNS_NS_DESC_LIST ? KW_BAD_NAMESPACE : NVME_SC_SUCCESS;
	if (what == NVME_IDENTIFY_CNS_NS)
		identify_namespace(ns, &id->ns);
	else if (what == NVME_IDENTIFY_CNS_NS_DESC_LIST)
		list_descriptors(&ns->ids, id->bytes);
	else if (what == NVME_IDENTIFY_CNS_CSI_INDEPENDENT_ID_NS)
		identify_independent(ns, &id->independent);
	if (what == NVME_IDENTIFY_CNS_NS)
		id->ns.rescap = kw_reservation_capabilities(req->queue->ctrlr, ns);
	else if (what == NVME_IDENTIFY_CNS_CSI_INDEPENDENT_ID_NS)
		id->independent.rescap = kw_reservation_capabilities(req->queue->ctrlr, ns);
	if (what == NVME_IDENTIFY_CNS_NS &&
	    kw_access_status(req->queue->ctrlr, ns->nsid) == KW_INACCESSIBLE)
		id->ns.nuse = 0;
	return NVME_SC_SUCCESS;
}

static kw_status build_identity(const struct kw_req *req, union identity *id)
{
	const struct kw_nvmf_ctrlr *ctrlr = req->queue->ctrlr;
	uint8_t what = req->cmd.cdw10;
	bool names_command_set =
		what >= NVME_IDENTIFY_CNS_CSI_NS && what <= NVME_IDENTIFY_CNS_CSI_NS_ACTIVE_LIST;

	if (what != NVME_IDENTIFY_CNS_CTRL && kw_is_discovery(ctrlr->subsystem))
		return KW_BAD_FIELD;
	if (names_command_set && req->cmd.cdw11 >> 24 != NVME_CSI_NVM)
		return KW_BAD_FIELD;
	switch (what) {
	case NVME_IDENTIFY_CNS_CTRL:
		identify_controller(ctrlr, &id->ctrlr);
		return NVME_SC_SUCCESS;
	case NVME_IDENTIFY_CNS_CSI_CTRL:
		identify_limits(ctrlr, &id->nvm);
		return NVME_SC_SUCCESS;
	case NVME_IDENTIFY_CNS_NS_ACTIVE_LIST:
	case NVME_IDENTIFY_CNS_CSI_NS_ACTIVE_LIST:
		return list_namespaces(ctrlr, req->cmd.nsid, &id->list);
	case NVME_IDENTIFY_CNS_NS:
	case NVME_IDENTIFY_CNS_NS_DESC_LIST:
	case NVME_IDENTIFY_CNS_CSI_NS:
	case NVME_IDENTIFY_CNS_CSI_INDEPENDENT_ID_NS:
		return identify_by_nsid(req, what, id);
	default:
		return KW_BAD_FIELD;
	}
}

static kw_status identify(struct kw_req *req)
{
	union identity id = {.bytes = {0}};
	kw_status status = build_identity(req, &id);

	memcpy(req->data.iov_base, id.bytes, sizeof(id.bytes));
	return status;
}

static kw_status check_identify(struct kw_req *req)
{
	return req->data.iov_len == NVME_IDENTIFY_DATA_SIZE ? NVME_SC_SUCCESS : KW_BAD_LENGTH;
}

const struct kw_command kw_identify_command = {.check = check_identify, .control = identify};
