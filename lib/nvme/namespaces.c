/* Finding a controller's namespaces, and telling whether each is still the disk that it was. */
#include "nvme/host.h"

#include <stdlib.h>
#include <string.h>

#define VERSION_1_1 0x10100
#define VERSION_1_3 0x10300
#define BLOCK_SHIFT_MIN 9
#define BLOCK_SHIFT_MAX 17
#define PROTECTION_TYPE_MASK 0x07
#define DESCRIPTOR_HEADER_SIZE 4
#define OTHER_COMMAND_SET "it is zoned, or has another command set than NVM"

static void next_namespace(struct kw_nvme_ctrlr *ctrlr);

bool kw_nvme_has_identifier(const struct kw_nvme_ns *ns)
{
	static const uint8_t zeros[16];

	return memcmp(ns->uuid, zeros, sizeof(ns->uuid)) != 0 ||
	       memcmp(ns->nguid, zeros, sizeof(ns->nguid)) != 0 ||
	       memcmp(ns->eui64, zeros, sizeof(ns->eui64)) != 0;
}

bool kw_nvme_identifiers_match(const struct kw_nvme_ns *a, const struct kw_nvme_ns *b)
{
	return memcmp(a->uuid, b->uuid, sizeof(a->uuid)) == 0 &&
	       memcmp(a->nguid, b->nguid, sizeof(a->nguid)) == 0 &&
	       memcmp(a->eui64, b->eui64, sizeof(a->eui64)) == 0;
}

static bool is_same_disk(const struct kw_nvme_ctrlr *ctrlr, const struct kw_nvme_ns *old,
			 const struct kw_nvme_ns *new)
{
	if (old->block_size != new->block_size || old->unusable != new->unusable ||
	    !kw_nvme_identifiers_match(old, new))
		return false;
	if (kw_nvme_has_identifier(new) || ctrlr->phase == KW_PHASE_LIVE)
		return true;
	/* A nameless disk after a reconnect: this is all there is to go by. */
	return old->block_count == new->block_count &&
	       strcmp(ctrlr->info.serial, ctrlr->next_info.serial) == 0 &&
	       strcmp(ctrlr->info.model, ctrlr->next_info.model) == 0;
}

/* Both lists are in order of ID. Requests for a disk that has gone fail from here on. */
static void carry_over(struct kw_nvme_ctrlr *ctrlr)
{
	struct kw_nvme_scan *scan = &ctrlr->scan;
	uint32_t at = 0;

	for (uint32_t i = 0; i < ctrlr->namespace_count; i++) {
		const struct kw_nvme_ns *old = &ctrlr->namespaces[i];

		while (at < scan->found_count && scan->found[at].nsid < old->nsid)
			at++;
		bool present = at < scan->found_count && scan->found[at].nsid == old->nsid;

		if (present && is_same_disk(ctrlr, old, &scan->found[at])) {
			scan->found[at].place = old->place;
			scan->found[at].incarnation = old->incarnation;
			continue;
		}
		ctrlr->incarnations[old->place] = 0;
		kw_log(present ? KW_LOG_ERROR : KW_LOG_NOTICE, "%s: namespace %u %s", ctrlr->label,
		       old->nsid,
		       present ? "is now a different disk; I/O for the old one fails" : "is gone");
	}
}

static void commit(struct kw_nvme_ctrlr *ctrlr)
{
	struct kw_nvme_scan *scan = &ctrlr->scan;
	uint32_t place = 0;

	carry_over(ctrlr);
	for (uint32_t i = 0; i < scan->found_count; i++) {
		struct kw_nvme_ns *ns = &scan->found[i];

		if (ns->incarnation != 0)
			continue;
		while (ctrlr->incarnations[place] != 0)
			place++;
		ns->place = place;
		ns->incarnation = ++ctrlr->last_incarnation;
		ctrlr->ana_states[place] = 0;
		ctrlr->incarnations[place] = ns->incarnation;
	}
	pthread_mutex_lock(&ctrlr->mutex);
	free(ctrlr->namespaces);
	ctrlr->namespaces = scan->found;
	ctrlr->namespace_count = scan->found_count;
	kw_nvme_announce(ctrlr);
	pthread_mutex_unlock(&ctrlr->mutex);

	scan->found = NULL;
	scan->running = false;
	if (ctrlr->phase == KW_PHASE_STARTING) {
		kw_nvme_ana_apply(ctrlr);
		kw_nvme_ctrlr_go_live(ctrlr);
	} else if (ctrlr->ana.size == 0) {
		/* Undoes kw_nvme_divert_missing() for the namespaces that are still there. */
		kw_nvme_ana_apply(ctrlr);
	} else {
		/* A new namespace brings no ANA event. */
		kw_nvme_ana_refresh(ctrlr);
	}
	if (scan->wanted)
		kw_nvme_rescan(ctrlr);
}

/* False if the scan ends here: a reset has overtaken it, or the step failed. */
static bool may_go_on(struct kw_nvme_ctrlr *ctrlr, kw_status status, const char *what)
{
	return (ctrlr->phase == KW_PHASE_STARTING || ctrlr->phase == KW_PHASE_LIVE) &&
	       kw_nvme_step_succeeded(ctrlr, status, what);
}

static void keep_namespace(struct kw_nvme_ctrlr *ctrlr)
{
	struct kw_nvme_scan *scan = &ctrlr->scan;
	struct kw_nvme_ns *found = reallocarray(scan->found, scan->found_count + 1, sizeof(*found));

	if (!found) {
		kw_nvme_queue_fail(ctrlr->admin, KW_ENDED_BY_US, "no memory for its namespaces");
		return;
	}
	scan->found = found;
	found[scan->found_count++] = scan->ns;
	next_namespace(ctrlr);
}

static void read_descriptors(struct kw_nvme_ns *ns, const uint8_t page[NVME_IDENTIFY_DATA_SIZE])
{
	for (size_t at = 0; at + DESCRIPTOR_HEADER_SIZE <= NVME_IDENTIFY_DATA_SIZE;) {
		uint8_t type = page[at];
		uint8_t length = page[at + 1];
		const uint8_t *value = page + at + DESCRIPTOR_HEADER_SIZE;

		at += DESCRIPTOR_HEADER_SIZE + length;
		if (length == 0 || at > NVME_IDENTIFY_DATA_SIZE)
			return;
		if (type == NVME_NIDT_UUID && length == sizeof(ns->uuid))
			memcpy(ns->uuid, value, length);
		else if (type == NVME_NIDT_NGUID && length == sizeof(ns->nguid))
			memcpy(ns->nguid, value, length);
		else if (type == NVME_NIDT_EUI64 && length == sizeof(ns->eui64))
			memcpy(ns->eui64, value, length);
		else if (type == NVME_NIDT_CSI && value[0] != NVME_CSI_NVM)
			ns->unusable = OTHER_COMMAND_SET;
	}
}

static void descriptors_read(struct kw_nvme_command *command, kw_status status)
{
	struct kw_nvme_ctrlr *ctrlr = command->queue->ctrlr;
	bool removed = kw_status_code(status) == NVME_SC_INVALID_NS;
	bool has_none = kw_status_code(status) == NVME_SC_INVALID_FIELD;

	if (!may_go_on(ctrlr, removed || has_none ? 0 : status, "reading namespace identifiers"))
		return;
	if (status == NVME_SC_SUCCESS)
		read_descriptors(&ctrlr->scan.ns, ctrlr->page.bytes);
	if (removed)
		next_namespace(ctrlr);
	else
		keep_namespace(ctrlr);
}

static void read_format(struct kw_nvme_ns *ns, const struct nvme_id_ns *id, uint32_t max_transfer)
{
	uint8_t index = (id->flbas & NVME_NS_FLBAS_LOWER_MASK) |
			(id->nlbaf >= 16 ? (id->flbas & NVME_NS_FLBAS_HIGHER_MASK) >> 1 : 0);
	const struct nvme_lbaf *format = &id->lbaf[index];

	if (index > id->nlbaf || format->ds < BLOCK_SHIFT_MIN || format->ds > BLOCK_SHIFT_MAX) {
		ns->unusable = "its block size is not between 512 bytes and 128 KiB";
		return;
	}
	ns->block_size = 1U << format->ds;
	if (format->ms != 0 || (id->dps & PROTECTION_TYPE_MASK))
		ns->unusable = "its blocks have metadata or protection information";
	else if (ns->block_size > max_transfer)
		ns->unusable = "its blocks are larger than the controller's largest transfer";
	else if (id->nsze > (uint64_t)INT64_MAX >> format->ds)
		ns->unusable = "it claims to hold 8 EiB or more";
}

static void read_namespace(struct kw_nvme_ns *ns, const struct nvme_id_ns *id)
{
	ns->block_count = id->nsze;
	ns->optimal_boundary = id->noiob;
	ns->read_only = id->nsattr & NVME_NS_NSATTR_WRITE_PROTECTED;
	ns->unmap_zeroes = (id->dlfeat & NVME_NS_DLFEAT_RB) == NVME_NS_DLFEAT_RB_ALL_0S;
	ns->shared = id->nmic & NVME_NS_NMIC_SHARED;
	memcpy(ns->nguid, id->nguid, sizeof(ns->nguid));
	memcpy(ns->eui64, id->eui64, sizeof(ns->eui64));
	if (id->nsfeat & NVME_NS_FEAT_IO_OPT) {
		ns->write_granularity = id->npwg + 1U;
		ns->write_alignment = id->npwa + 1U;
		ns->unmap_granularity = id->npdg + 1U;
		ns->unmap_alignment = id->npda + 1U;
		ns->optimal_write_size = id->nows + 1U;
	}
}

static void namespace_identified(struct kw_nvme_command *command, kw_status status)
{
	struct kw_nvme_ctrlr *ctrlr = command->queue->ctrlr;
	struct kw_nvme_ns *ns = &ctrlr->scan.ns;
	bool removed = kw_status_code(status) == NVME_SC_INVALID_NS;
	bool has_no_blocks = kw_status_code(status) == KW_STATUS_SPECIFIC(NVME_SC_INVALID_IOCS);

	if (!may_go_on(ctrlr, removed || has_no_blocks ? 0 : status, "Identify Namespace"))
		return;
	if (has_no_blocks) {
		ns->unusable = OTHER_COMMAND_SET;
		keep_namespace(ctrlr);
		return;
	}
	if (removed || ctrlr->page.ns.nsze == 0) {
		next_namespace(ctrlr);
		return;
	}
	read_namespace(ns, &ctrlr->page.ns);
	read_format(ns, &ctrlr->page.ns, ctrlr->next_session.max_transfer);
	if (ctrlr->next_info.version >= VERSION_1_3)
		kw_nvme_identify(ctrlr, NVME_IDENTIFY_CNS_NS_DESC_LIST, ns->nsid, descriptors_read);
	else
		keep_namespace(ctrlr);
}

static void list_read(struct kw_nvme_command *command, kw_status status)
{
	struct kw_nvme_ctrlr *ctrlr = command->queue->ctrlr;

	if (!may_go_on(ctrlr, status, "listing namespaces"))
		return;
	memcpy(ctrlr->scan.ids, ctrlr->page.bytes, sizeof(ctrlr->scan.ids));
	ctrlr->scan.next_id = 0;
	next_namespace(ctrlr);
}

/* A drive of NVMe 1.0 has no list of the active ones, so each ID is tried. */
static void list_every_id(struct kw_nvme_ctrlr *ctrlr)
{
	struct kw_nvme_scan *scan = &ctrlr->scan;

	for (uint32_t i = 0; i < KW_COUNT_OF(scan->ids); i++)
		scan->ids[i] =
			scan->last_nsid + i < ctrlr->highest_nsid ? scan->last_nsid + i + 1 : 0;
	scan->next_id = 0;
}

static void next_namespace(struct kw_nvme_ctrlr *ctrlr)
{
	struct kw_nvme_scan *scan = &ctrlr->scan;

	if (scan->next_id == KW_COUNT_OF(scan->ids) && ctrlr->route.drive &&
	    ctrlr->next_info.version < VERSION_1_1)
		list_every_id(ctrlr);
	if (scan->next_id == KW_COUNT_OF(scan->ids)) {
		kw_nvme_identify(ctrlr, NVME_IDENTIFY_CNS_NS_ACTIVE_LIST, scan->last_nsid,
				 list_read);
		return;
	}
	uint32_t nsid = scan->ids[scan->next_id++];

	if (nsid == 0) {
		commit(ctrlr);
	} else if (nsid <= scan->last_nsid || nsid == NVME_NSID_ALL) {
		kw_nvme_queue_fail(ctrlr->admin, KW_ENDED_BY_US,
				   "its list of namespaces has %u after %u", nsid, scan->last_nsid);
	} else if (scan->seen++ == KW_NVME_NAMESPACES_MAX) {
		kw_log(KW_LOG_WARNING, "%s: using only the first %u namespaces", ctrlr->label,
		       KW_NVME_NAMESPACES_MAX);
		commit(ctrlr);
	} else {
		scan->last_nsid = nsid;
		scan->ns = (struct kw_nvme_ns){.nsid = nsid};
		kw_nvme_identify(ctrlr, NVME_IDENTIFY_CNS_NS, nsid, namespace_identified);
	}
}

void kw_nvme_scan(struct kw_nvme_ctrlr *ctrlr)
{
	struct kw_nvme_scan *scan = &ctrlr->scan;

	scan->running = true;
	scan->next_id = KW_COUNT_OF(scan->ids);
	scan->last_nsid = 0;
	scan->seen = 0;
	scan->found_count = 0;
	next_namespace(ctrlr);
}

static void changes_read(struct kw_nvme_command *command, kw_status status)
{
	struct kw_nvme_ctrlr *ctrlr = command->queue->ctrlr;

	if (ctrlr->phase == KW_PHASE_LIVE)
		kw_nvme_scan(ctrlr);
}

void kw_nvme_rescan(struct kw_nvme_ctrlr *ctrlr)
{
	ctrlr->scan.wanted = ctrlr->scan.running;
	if (ctrlr->scan.running)
		return;
	/* The log is read only to let the next event through. */
	struct kw_nvme_command *command = kw_nvme_prepare(ctrlr, &ctrlr->step, changes_read);

	ctrlr->scan.running = true;
	command->cmd = kw_nvme_get_log(NVME_LOG_LID_CHANGED_NS, 0, sizeof(ctrlr->page));
	command->cmd.nsid = NVME_NSID_ALL;
	command->data = (struct iovec){&ctrlr->page, sizeof(ctrlr->page)};
	kw_nvme_send(command);
}

void kw_nvme_scan_abandon(struct kw_nvme_ctrlr *ctrlr)
{
	free(ctrlr->scan.found);
	ctrlr->scan.found = NULL;
	ctrlr->scan.running = false;
	ctrlr->scan.wanted = false;
}
