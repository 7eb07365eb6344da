/* Asymmetric namespace access: how well this controller reaches each namespace. */
#include "nvme/host.h"

#include <stdlib.h>
#include <string.h>

/* Holds 7000 groups of one namespace. Linux's target takes no offset, so it is one command. */
#define LOG_SIZE_MAX KW_NVME_ADMIN_DATA_MAX
#define DEFAULT_TRANSITION_S 10
#define STATE_MASK 0x0f

uint8_t kw_nvme_ana_state(const struct kw_nvme_ctrlr *ctrlr, const struct kw_nvme_ns *ns)
{
	return atomic_load_explicit(&ctrlr->ana_states[ns->place], memory_order_relaxed);
}

void kw_nvme_ana_learn(struct kw_nvme_ctrlr *ctrlr, const struct nvme_id_ctrl *id)
{
	uint64_t size = sizeof(struct nvme_ana_log) +
			id->nanagrpid * sizeof(struct nvme_ana_group_desc) +
			(id->mnan ? id->mnan : id->nn) * sizeof(uint32_t);

	ctrlr->ana.stated_size = 0;
	ctrlr->ana.size = 0;
	if (ctrlr->route.drive || !(id->cmic & NVME_CTRL_CMIC_MULTI_ANA_REPORTING))
		return;
	size = KW_MIN(size, LOG_SIZE_MAX);
	ctrlr->ana.stated_size = KW_MIN(size, ctrlr->next_session.max_transfer);
	ctrlr->next_session.transition_ms = (id->anatt ? id->anatt : DEFAULT_TRANSITION_S) * 1000;
	ctrlr->events |= id->oaes & NVME_CTRL_OAES_ANA;
}

static int compare_nsid(const void *nsid, const void *ns)
{
	uint32_t wanted = *(const uint32_t *)nsid;
	uint32_t found = ((const struct kw_nvme_ns *)ns)->nsid;

	return (wanted > found) - (wanted < found);
}

/* By place. The counts are the target's, so only the log's size ends the walk safely. */
static void parse(const struct kw_nvme_ctrlr *ctrlr, uint8_t states[KW_NVME_NAMESPACES_MAX])
{
	const struct kw_nvme_ana *ana = &ctrlr->ana;
	struct nvme_ana_group_desc group;
	struct nvme_ana_log header;
	size_t at = sizeof(header);
	uint32_t nsid;

	memcpy(&header, ana->log, sizeof(header));
	for (uint32_t i = 0; i < header.ngrps && at + sizeof(group) <= ana->size; i++) {
		memcpy(&group, ana->log + at, sizeof(group));
		at += sizeof(group);
		for (uint32_t j = 0; j < group.nnsids && at + sizeof(nsid) <= ana->size; j++) {
			memcpy(&nsid, ana->log + at, sizeof(nsid));
			at += sizeof(nsid);
			const struct kw_nvme_ns *ns =
				bsearch(&nsid, ctrlr->namespaces, ctrlr->namespace_count,
					sizeof(*ns), compare_nsid);

			if (ns)
				states[ns->place] = group.state & STATE_MASK;
		}
	}
}

void kw_nvme_ana_apply(struct kw_nvme_ctrlr *ctrlr)
{
	uint8_t states[KW_NVME_NAMESPACES_MAX] = {0};

	if (ctrlr->ana.reading || ctrlr->namespace_count == 0)
		return;
	if (ctrlr->ana.size != 0)
		parse(ctrlr, states);
	for (uint32_t i = 0; i < ctrlr->namespace_count; i++) {
		uint32_t place = ctrlr->namespaces[i].place;

		ctrlr->ana_states[place] = states[place];
	}
}

static void log_read(struct kw_nvme_command *command, kw_status status)
{
	struct kw_nvme_ctrlr *ctrlr = command->queue->ctrlr;
	struct kw_nvme_ana *ana = &ctrlr->ana;

	ana->reading = false;
	if (ctrlr->phase != KW_PHASE_STARTING && ctrlr->phase != KW_PHASE_LIVE)
		return;
	/* With no states, I/O tries the path and learns from its answers. */
	if (status != NVME_SC_SUCCESS) {
		if (ana->precedes_scan)
			kw_log(KW_LOG_WARNING, "%s: cannot read its ANA log: %s", ctrlr->label,
			       kw_status_name(status));
		memset(ana->log, 0, ana->size);
	}
	kw_nvme_ana_apply(ctrlr);
	if (ana->wanted)
		kw_nvme_ana_refresh(ctrlr);
	if (ana->precedes_scan) {
		ana->precedes_scan = false;
		kw_nvme_scan(ctrlr);
	}
}

void kw_nvme_ana_refresh(struct kw_nvme_ctrlr *ctrlr)
{
	struct kw_nvme_ana *ana = &ctrlr->ana;

	ana->wanted = ana->reading;
	if (ana->reading || ana->size == 0)
		return;
	struct kw_nvme_command *command = kw_nvme_prepare(ctrlr, &ana->command, log_read);

	ana->reading = true;
	command->cmd = kw_nvme_get_log(NVME_LOG_LID_ANA, 0, ana->size);
	command->cmd.nsid = NVME_NSID_ALL;
	command->data = (struct iovec){ana->log, ana->size};
	kw_nvme_send(command);
}

void kw_nvme_ana_start(struct kw_nvme_ctrlr *ctrlr)
{
	struct kw_nvme_ana *ana = &ctrlr->ana;

	if (ana->stated_size == 0) {
		kw_nvme_scan(ctrlr);
		return;
	}
	free(ana->log);
	ana->log = calloc(1, ana->stated_size);
	if (!ana->log) {
		kw_nvme_queue_fail(ctrlr->admin, KW_ENDED_BY_US, "no memory for its ANA log");
		return;
	}
	ana->size = ana->stated_size;
	ana->precedes_scan = true;
	/* So that an event meanwhile starts no scan of its own. */
	ctrlr->scan.running = true;
	kw_nvme_ana_refresh(ctrlr);
}
