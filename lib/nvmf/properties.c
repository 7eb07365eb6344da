/* A controller's properties, and through them its enabling, reset and shutdown. */
#include "nvmf/access.h"

/* How long a host should wait for a reset, which waits for I/O, in units of 500 ms. */
#define READY_TIMEOUT 60ULL

/* A shutdown ends by flushing each namespace in turn, on the admin queue's reactor. */

static void on_flushed(struct kw_io *io, kw_status status);

static void note_flush(struct kw_nvmf_ctrlr *ctrlr, kw_status status)
{
	if (status == NVME_SC_SUCCESS)
		return;
	/* A shutdown has no completion to carry the error. After a reset, nobody is asking. */
	if (ctrlr->ready)
		ctrlr->is_fatal = true;
	kw_log(KW_LOG_WARNING, "Namespace %u of %s was not flushed at a host's shutdown: %s",
	       ctrlr->flushed_nsid, ctrlr->subsystem->options.nqn, kw_status_name(status));
}

static void flush_remaining_namespaces(struct kw_nvmf_ctrlr *ctrlr)
{
	struct kw_nvmf_queue *admin = ctrlr->flush_queue;
	const struct kw_namespace *ns;

	while ((ns = kw_visible_namespace_after(ctrlr, ctrlr->flushed_nsid))) {
		ctrlr->flushed_nsid = ns->nsid;
		ctrlr->flush = (struct kw_io){.type = KW_IO_FLUSH, .done = on_flushed};
		kw_status status =
			kw_bdev_submit(ns->channels[admin->group->index].channel, &ctrlr->flush);

		if (status == KW_STATUS_PENDING)
			return;
		note_flush(ctrlr, status);
	}
	ctrlr->flushing = false;
	kw_gate_leave(&admin->gate);
}

static void on_flushed(struct kw_io *io, kw_status status)
{
	struct kw_nvmf_ctrlr *ctrlr = KW_CONTAINER_OF(io, struct kw_nvmf_ctrlr, flush);

	note_flush(ctrlr, status);
	flush_remaining_namespaces(ctrlr);
}

static void begin_flush(void *arg)
{
	struct kw_nvmf_queue *admin = arg;
	struct kw_nvmf_ctrlr *ctrlr = admin->ctrlr;

	if (admin->state == KW_QUEUE_CLOSED)
		return;
	kw_gate_enter(&admin->gate);
	ctrlr->flushing = true;
	ctrlr->flush_queue = admin;
	ctrlr->flushed_nsid = 0;
	flush_remaining_namespaces(ctrlr);
}

void kw_ctrlr_continue_shutdown(struct kw_nvmf_ctrlr *ctrlr)
{
	if (!ctrlr->admin || !NVME_CC_SHN(ctrlr->configuration) || ctrlr->io_queue_count > 0 ||
	    !ctrlr->needs_flush || ctrlr->flushing)
		return;
	ctrlr->needs_flush = false;
	kw_reactor_call(ctrlr->admin->group->reactor, begin_flush, ctrlr->admin);
}

/* Properties */

static uint64_t capabilities(const struct kw_nvmf_ctrlr *ctrlr)
{
	return (kw_ctrlr_queue_depth(ctrlr) - 1) | 1ULL << NVME_CAP_CQR_SHIFT |
	       READY_TIMEOUT << NVME_CAP_TO_SHIFT |
	       (uint64_t)NVME_CAP_CSS_NVM << NVME_CAP_CSS_SHIFT;
}

static uint32_t controller_status(struct kw_nvmf_ctrlr *ctrlr)
{
	/* A reset is not over while a write from before it could still reach a disk. */
	bool ready = ctrlr->ready || ctrlr->io_queue_count > 0;
	uint32_t shutdown = NVME_CSTS_SHST_NORMAL;

	kw_ctrlr_continue_shutdown(ctrlr);
	if (NVME_CC_SHN(ctrlr->configuration))
		shutdown = ctrlr->needs_flush || ctrlr->flushing ? NVME_CSTS_SHST_OCCUR
								 : NVME_CSTS_SHST_CMPLT;
	return ready << NVME_CSTS_RDY_SHIFT | ctrlr->is_fatal << NVME_CSTS_CFS_SHIFT |
	       shutdown << NVME_CSTS_SHST_SHIFT;
}

static kw_status get_property(struct kw_req *req)
{
	struct kw_nvmf_ctrlr *ctrlr = req->queue->ctrlr;
	uint32_t offset = req->cmd.property.offset;
	bool wide = req->cmd.property.size == 1 && offset == NVME_REG_CAP;

	if (req->cmd.property.size != 0 && !wide)
		return KW_BAD_FIELD;
	if (wide)
		req->result = capabilities(ctrlr);
	else if (offset == NVME_REG_CAP || offset == NVME_REG_CAP + 4)
		req->result = (uint32_t)(capabilities(ctrlr) >> offset * 8);
	else if (offset == NVME_REG_VS)
		req->result = KW_NVME_VERSION;
	else if (offset == NVME_REG_CC)
		req->result = ctrlr->configuration;
	else if (offset == NVME_REG_CSTS)
		req->result = controller_status(ctrlr);
	else
		return KW_BAD_FIELD;
	return NVME_SC_SUCCESS;
}

static void enable(struct kw_nvmf_ctrlr *ctrlr)
{
	uint32_t wanted = ctrlr->configuration;

	ctrlr->is_fatal = NVME_CC_CSS(wanted) != NVME_CC_CSS_NVM || NVME_CC_MPS(wanted) != 0 ||
			  NVME_CC_AMS(wanted) != NVME_CC_AMS_RR;
	ctrlr->ready = !ctrlr->is_fatal;
	if (ctrlr->is_fatal)
		kw_log(KW_LOG_WARNING,
		       "Host %s asked %s for a command set, page size or arbitration that it "
		       "lacks: CC is 0x%x",
		       ctrlr->hostnqn, ctrlr->subsystem->options.nqn, wanted);
}

static void reset(struct kw_nvmf_ctrlr *ctrlr)
{
	ctrlr->ready = false;
	/* The next shutdown must not complete on a flush that has failed, or may yet. */
	if (ctrlr->flushing || ctrlr->is_fatal)
		ctrlr->needs_flush = true;
	kw_ctrlr_close_io_queues(ctrlr);
	kw_events_reset(ctrlr);
	kw_features_reset(ctrlr);
	/* Last: those calls have waited for a note_flush() that still saw `ready`. */
	ctrlr->is_fatal = false;
}

static kw_status set_property(struct kw_req *req)
{
	struct kw_nvmf_ctrlr *ctrlr = req->queue->ctrlr;
	uint32_t old = ctrlr->configuration;
	uint32_t new = req->cmd.property.value;

	if (req->cmd.property.offset != NVME_REG_CC || req->cmd.property.size != 0)
		return KW_BAD_FIELD;
	ctrlr->configuration = new;
	if (NVME_CC_EN(new) && !NVME_CC_EN(old))
		enable(ctrlr);
	if (!NVME_CC_EN(new) && NVME_CC_EN(old))
		reset(ctrlr);
	if (NVME_CC_SHN(new) && !NVME_CC_SHN(old)) {
		kw_ctrlr_close_io_queues(ctrlr);
		kw_ctrlr_continue_shutdown(ctrlr);
	}
	return NVME_SC_SUCCESS;
}

const struct kw_command kw_get_property_command = {.control = get_property};
const struct kw_command kw_set_property_command = {.control = set_property};
