/* A controller's life, from its admin queue's Connect to the end of its last queue. */
#include "nvmf/ctrlr.h"
#include "nvmf/orphans.h"
#include "nvmf/reservations.h"

#include <errno.h>
#include <stdlib.h>

struct kw_nvmf_ctrlr *kw_ctrlr_find(const struct kw_subsystem *subsystem, uint16_t cntlid)
{
	struct kw_nvmf_ctrlr *ctrlr;

	TAILQ_FOREACH(ctrlr, &subsystem->ctrlrs, link) {
		if (ctrlr->cntlid == cntlid)
			break;
	}
	return ctrlr;
}

/* Identifiers are taken in turn, so that a late I/O Connect finds no successor. 0 if full. */
static uint16_t take_cntlid(struct kw_subsystem *subsystem)
{
	const struct kw_subsystem_options *options = &subsystem->options;
	uint64_t taken[(UINT16_MAX + 1) / 64] = {0};
	const struct kw_nvmf_ctrlr *ctrlr;
	uint16_t id = subsystem->last_cntlid;

	TAILQ_FOREACH(ctrlr, &subsystem->ctrlrs, link)
		taken[ctrlr->cntlid / 64] |= 1ULL << ctrlr->cntlid % 64;
	for (unsigned int tried = options->min_cntlid; tried <= options->max_cntlid; tried++) {
		id = id >= options->min_cntlid && id < options->max_cntlid ? id + 1
									   : options->min_cntlid;
		if (!(taken[id / 64] >> id % 64 & 1)) {
			subsystem->last_cntlid = id;
			return id;
		}
	}
	return 0;
}

int kw_ctrlr_create(struct kw_nvmf_ctrlr **created, struct kw_subsystem *subsystem,
		    struct kw_nvmf_transport *transport, const char *hostnqn)
{
	uint16_t cntlid = take_cntlid(subsystem);

	if (cntlid == 0)
		return -EBUSY;
	return kw_ctrlr_create_as(created, subsystem, transport, hostnqn, cntlid,
				  kw_orphans_find_sibling(subsystem, hostnqn));
}

int kw_ctrlr_create_as(struct kw_nvmf_ctrlr **created, struct kw_subsystem *subsystem,
		       struct kw_nvmf_transport *transport, const char *hostnqn, uint16_t cntlid,
		       const struct kw_nvmf_ctrlr *sibling)
{
	size_t nsids = subsystem->options.max_namespaces;
	size_t groups = subsystem->options.ana_reporting ? nsids : 0;
	struct kw_nvmf_ctrlr *ctrlr =
		calloc(1, sizeof(*ctrlr) + groups * sizeof(uint32_t) + 2 * nsids);

	if (ctrlr)
		ctrlr->orphans = kw_orphans_join(sibling);
	if (!ctrlr || !ctrlr->orphans) {
		free(ctrlr);
		return -ENOMEM;
	}
	ctrlr->subsystem = subsystem;
	ctrlr->transport = transport;
	ctrlr->cntlid = cntlid;
	ctrlr->lease = KW_LEASE_ENDLESS;
	ctrlr->ana.group_changes = (uint32_t *)(ctrlr + 1);
	ctrlr->changed_namespaces = (bool *)(ctrlr->ana.group_changes + groups);
	ctrlr->access = (_Atomic uint8_t *)(ctrlr->changed_namespaces + nsids);
	TAILQ_INIT(&ctrlr->queues);
	TAILQ_INSERT_TAIL(&subsystem->ctrlrs, ctrlr, link);
	kw_subsystem_hold(subsystem);
	kw_accounts_join(ctrlr, hostnqn);
	*created = ctrlr;
	return 0;
}

void kw_ctrlr_free(struct kw_nvmf_ctrlr *ctrlr)
{
	TAILQ_REMOVE(&ctrlr->subsystem->ctrlrs, ctrlr, link);
	kw_accounts_leave(ctrlr);
	kw_subsystem_release(ctrlr->subsystem);
	kw_notices_reset(ctrlr);
	kw_orphans_leave(ctrlr->orphans);
	free(ctrlr);
}

/* Hosts come to discovery all the time, so only a debug line tells of that. */
static void log_change(const struct kw_nvmf_ctrlr *ctrlr, const char *change, const char *cause)
{
	bool discovery = kw_is_discovery(ctrlr->subsystem);
	char peer[KW_ADDRESS_TEXT_SIZE];

	if (discovery && !kw_nvmf_log.enabled)
		return;
	kw_log(discovery ? KW_LOG_DEBUG : KW_LOG_NOTICE,
	       "Controller %u of %s for host %s at %s %s%s", ctrlr->cntlid,
	       ctrlr->subsystem->options.nqn, ctrlr->hostnqn,
	       kw_address_format(&ctrlr->admin->peer, peer), change, cause);
}

bool kw_ctrlr_has_queue(const struct kw_nvmf_ctrlr *ctrlr, uint16_t qid)
{
	const struct kw_nvmf_queue *queue;

	TAILQ_FOREACH(queue, &ctrlr->queues, ctrlr_link) {
		if (queue->qid == qid && !queue->is_unproven)
			return true;
	}
	return false;
}

void kw_ctrlr_add_queue(struct kw_nvmf_ctrlr *ctrlr, struct kw_nvmf_queue *queue)
{
	TAILQ_INSERT_TAIL(&ctrlr->queues, queue, ctrlr_link);
	kw_target.connection_count++;
	if (queue->qid != 0) {
		ctrlr->io_queue_count++;
		ctrlr->needs_flush = true;
		return;
	}
	ctrlr->admin = queue;
	log_change(ctrlr, "connected over ", ctrlr->transport->ops->name);
}

void kw_ctrlr_close_io_queues(struct kw_nvmf_ctrlr *ctrlr)
{
	struct kw_nvmf_queue *queue;

	TAILQ_FOREACH(queue, &ctrlr->queues, ctrlr_link) {
		if (queue->qid != 0)
			kw_nvmf_queue_disconnect(queue, NULL);
	}
}

void kw_ctrlr_end(struct kw_nvmf_ctrlr *ctrlr, const char *cause)
{
	if (!ctrlr->admin)
		return;
	log_change(ctrlr, "ended: ", cause);
	/* First, so that a host which sees its admin queue close has no I/O queue left. */
	kw_ctrlr_close_io_queues(ctrlr);
	kw_nvmf_queue_disconnect(ctrlr->admin, NULL);
	ctrlr->admin = NULL;
	ctrlr->subsystem->draining++;
}

uint32_t kw_ctrlr_queue_depth(const struct kw_nvmf_ctrlr *ctrlr)
{
	uint32_t depth = ctrlr->transport->options.max_queue_depth;

	return ctrlr->admin->device_depth > 0 ? KW_MIN(depth, ctrlr->admin->device_depth) : depth;
}

bool kw_ctrlr_has_orphaned_writes(const struct kw_nvmf_ctrlr *ctrlr)
{
	const struct kw_nvmf_queue *queue;

	TAILQ_FOREACH(queue, &ctrlr->queues, ctrlr_link) {
		if (queue->has_orphaned_writes)
			return true;
	}
	return false;
}

static void add_traffic(struct kw_traffic *total, const struct kw_traffic *part)
{
	kw_counter_add(&total->reads, kw_counter_get(&part->reads));
	kw_counter_add(&total->writes, kw_counter_get(&part->writes));
	kw_counter_add(&total->bytes_read, kw_counter_get(&part->bytes_read));
	kw_counter_add(&total->bytes_written, kw_counter_get(&part->bytes_written));
}

void kw_ctrlr_traffic(const struct kw_nvmf_ctrlr *ctrlr, struct kw_traffic *total)
{
	const struct kw_nvmf_queue *queue;

	add_traffic(total, &ctrlr->past_traffic);
	TAILQ_FOREACH(queue, &ctrlr->queues, ctrlr_link)
		add_traffic(total, &queue->traffic);
}

void kw_ctrlr_remove_queue(struct kw_nvmf_ctrlr *ctrlr, struct kw_nvmf_queue *queue)
{
	TAILQ_REMOVE(&ctrlr->queues, queue, ctrlr_link);
	kw_target.connection_count--;
	add_traffic(&ctrlr->past_traffic, &queue->traffic);
	if (queue->qid == 0) {
		kw_ctrlr_end(ctrlr, "its admin queue closed");
	} else {
		ctrlr->io_queue_count--;
		kw_ctrlr_continue_shutdown(ctrlr);
	}
	if (TAILQ_EMPTY(&ctrlr->queues)) {
		ctrlr->subsystem->draining--;
		kw_ctrlr_free(ctrlr);
	}
}
