/*
 * Preempt and Abort. A disk cannot be made to give a command back, so the victim's commands are
 * marked and waited for. They are found in the transports' slots, which costs other I/O nothing.
 */
#include "nvmf/reservations/internal.h"

struct search {
	struct kw_nvmf_queue *queue;
	uint64_t namespace_serial;
	bool marks;
	unsigned int marked;
};

static void visit(struct kw_req *req, void *arg)
{
	struct search *search = arg;

	if (req->cmd.opcode == nvme_admin_fabrics || kw_is_reservation_command(req) ||
	    req->namespace_serial != search->namespace_serial)
		return;
	/* It waits for its host, who may be dead, and is judged when its partner comes. */
	if (kw_req_awaits_partner(req))
		return;
	if (search->marks)
		req->traits |= KW_REQ_PREEMPTED;
	search->marked += !!(req->traits & KW_REQ_PREEMPTED);
}

static void search_on_reactor(void *arg)
{
	struct search *search = arg;

	search->queue->transport->ops->visit_executing(search->queue, visit, search);
}

/* A queue that has closed is in the list until its commands have ended. */
static void search_ctrlr(const struct kw_nvmf_ctrlr *ctrlr, struct search *search)
{
	TAILQ_FOREACH(search->queue, &ctrlr->queues, ctrlr_link) {
		if (search->queue->qid != 0)
			kw_reactor_call(search->queue->group->reactor, search_on_reactor, search);
	}
}

void kw_abort_host(const struct kw_namespace *ns, const struct kw_registrant_id *host)
{
	struct kw_nvmf_ctrlr *ctrlr;

	TAILQ_FOREACH(ctrlr, &ns->subsystem->ctrlrs, link) {
		struct search search = {.namespace_serial = ns->serial, .marks = true};

		if (kw_ctrlr_belongs_to(ctrlr, host))
			search_ctrlr(ctrlr, &search);
		ctrlr->was_preempted |= search.marked > 0;
	}
}

/* Also waits for the victims of earlier commands, whose senders may have given up. */
kw_status kw_abort_wait(struct kw_req *req)
{
	const struct kw_subsystem *subsystem = req->queue->subsystem;
	struct search search = {.namespace_serial = req->namespace_serial};
	const struct kw_nvmf_ctrlr *ctrlr;

	TAILQ_FOREACH(ctrlr, &subsystem->ctrlrs, link) {
		if (ctrlr->was_preempted)
			search_ctrlr(ctrlr, &search);
		if (search.marked > 0)
			break;
	}
	if (!ctrlr)
		return NVME_SC_SUCCESS;
	if (req->paused_ms < KW_DRAIN_TIMEOUT_MS)
		return KW_STATUS_PENDING;
	kw_log(KW_LOG_WARNING,
	       "Host %s is preempted on namespace %u of %s, but the disk has not ended its "
	       "commands within %u ms, so Preempt and Abort fails",
	       ctrlr->hostnqn, req->cmd.nsid, subsystem->options.nqn, KW_DRAIN_TIMEOUT_MS);
	return KW_REFUSED(NVME_SC_INTERNAL);
}
