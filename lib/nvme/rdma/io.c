/*
 * Commands and responses. A device may read a send's memory again until it reports the send, even
 * after the target has answered. So only a send that was copied inline goes unwatched; any other
 * holds its command until the last send of its chain, which is signalled, has completed.
 */
#include "nvme/rdma/rdma.h"

/* How many times the send queue is reaped, at least, while it fills once. */
#define SIGNALS_PER_QUEUE 4
/* For the event that says why a queue pair has stopped, which may be that the target hung up. */
#define EXPLANATION_MS 250

static struct kw_nvme_slot *slot_of(const struct kw_host_link *link,
				    const struct kw_host_transfer *transfer)
{
	return &link->queue->slots[transfer - link->transfers];
}

/* Completions */

static void finish(struct kw_host_link *link, struct kw_host_transfer *transfer)
{
	struct kw_nvme_slot *slot = slot_of(link, transfer);

	if (kw_unlikely(transfer->chunks))
		kw_bounce_end(&link->bounce, &transfer->chunks, slot, transfer->status);
	kw_nvme_complete(link->queue, slot, transfer->status, transfer->result);
}

static void take_error(struct kw_host_link *link, enum ibv_wc_status status)
{
	if (status == IBV_WC_WR_FLUSH_ERR) {
		link->is_open = false;
		kw_timer_start(&link->explanation_timer, kw_ticks_from_ms(EXPLANATION_MS));
	} else if (status == IBV_WC_RETRY_EXC_ERR) {
		kw_nvme_queue_fail(link->queue, KW_ENDED_BY_US,
				   "the target does not acknowledge what is sent to it");
	} else {
		kw_nvme_queue_fail(link->queue, KW_ENDED_BY_US, "an RDMA transfer failed: %s",
				   ibv_wc_status_str(status));
	}
}

static bool is_usable(struct kw_host_link *link, const struct ibv_wc *completion)
{
	if (kw_unlikely(completion->status != IBV_WC_SUCCESS) && link->is_open)
		take_error(link, completion->status);
	return link->is_open;
}

/* Sends end in order, so this one stands for all before it. */
static void on_sent(struct kw_rdma_work *work, const struct ibv_wc *completion)
{
	struct kw_host_transfer *last = KW_CONTAINER_OF(work, struct kw_host_transfer, work);
	struct kw_host_link *link = last->link;
	struct kw_host_transfer *transfer;

	if (kw_unlikely(!is_usable(link, completion)))
		return;
	link->retired = last->sequence;
	if (kw_unlikely(!STAILQ_EMPTY(&link->line)))
		kw_defer(&link->flush, KW_STAGE_SEND);
	do {
		transfer = STAILQ_FIRST(&link->unreleased);
		STAILQ_REMOVE_HEAD(&link->unreleased, entry);
		transfer->awaits_release = false;
		if (!transfer->awaits_answer)
			finish(link, transfer);
	} while (transfer != last && link->is_open);
}

static void post_again(struct kw_host_link *link, struct kw_host_receive *receive)
{
	receive->request.next = link->spent_receives;
	link->spent_receives = &receive->request;
	kw_defer(&link->flush, KW_STAGE_SEND);
}

static void on_response(struct kw_rdma_work *work, const struct ibv_wc *completion)
{
	struct kw_host_receive *receive = KW_CONTAINER_OF(work, struct kw_host_receive, work);
	const struct kw_nvme_cpl *response = (const void *)receive->part.addr;
	struct kw_host_link *link = receive->link;

	if (kw_unlikely(!is_usable(link, completion)))
		return;
	if (kw_unlikely(completion->byte_len != sizeof(*response))) {
		kw_nvme_queue_fail(link->queue, KW_ENDED_BY_US,
				   "the target broke the protocol: a response of %u bytes",
				   completion->byte_len);
		return;
	}
	uint16_t cid = response->cid;

	if (kw_unlikely(!kw_nvme_find_slot(link->queue, cid) ||
			!link->transfers[cid & KW_NVME_SLOT_MASK].awaits_answer)) {
		kw_nvme_queue_fail(
			link->queue, KW_ENDED_BY_US,
			"the target broke the protocol: no command in flight has that ID");
		return;
	}
	struct kw_host_transfer *transfer = &link->transfers[cid & KW_NVME_SLOT_MASK];

	transfer->awaits_answer = false;
	transfer->status = response->status_and_phase >> 1;
	transfer->result = response->result;
	post_again(link, receive);
	if (kw_likely(!transfer->awaits_release))
		finish(link, transfer);
}

/* Sending */

/* The registration of the caller's buffer, if the device can use that as it is. */
static const struct ibv_mr *find_in_place(const struct kw_host_link *link,
					  const struct kw_nvme_slot *slot)
{
	if (kw_unlikely(link->qid == 0 || slot->iov->iov_len < slot->length))
		return NULL;
	return kw_rdma_find_memory(link->domain, slot->iov->iov_base, slot->length);
}

/* Fills in the data pointer. False if the command must wait for the bounce buffer. */
static bool place_data(struct kw_host_link *link, struct kw_host_transfer *transfer,
		       struct kw_nvme_slot *slot)
{
	const struct ibv_mr *region = find_in_place(link, slot);
	uintptr_t address = (uintptr_t)slot->iov->iov_base;

	if (kw_unlikely(!region)) {
		transfer->chunks = kw_bounce_begin(&link->bounce, slot);
		if (!transfer->chunks)
			return false;
		address = (uintptr_t)link->bounce.memory +
			  kw_bounce_offset(&link->bounce, transfer->chunks);
	}

	if (slot->length <= link->capsule_data && slot->cmd.opcode != nvme_admin_fabrics &&
	    kw_cmd_direction(&slot->cmd) == KW_TO_CONTROLLER) {
		slot->cmd.sgl = (struct kw_sgl){.length = slot->length, .type = KW_SGL_IN_CAPSULE};
		transfer->parts[1] = (struct ibv_sge){address, slot->length,
						      region ? region->lkey : link->local_key};
		transfer->request.num_sge = 2;
	} else {
		*(struct kw_keyed_sgl *)&slot->cmd.sgl = (struct kw_keyed_sgl){
			.address = address,
			.length = slot->length,
			.key = region ? region->rkey : link->remote_key,
			.type = KW_SGL_KEYED,
		};
	}
	return true;
}

static void await_release(struct kw_host_link *link, struct kw_host_transfer *transfer)
{
	transfer->awaits_release = true;
	STAILQ_INSERT_TAIL(&link->unreleased, transfer, entry);
}

/* Makes a work request of the first command in line. NULL if there is none, or it must wait. */
static struct kw_host_transfer *build_next(struct kw_host_link *link)
{
	struct kw_host_transfer *transfer = STAILQ_FIRST(&link->line);

	if (!transfer || kw_unlikely(link->posted - link->retired == link->send_limit))
		return NULL;
	struct kw_nvme_slot *slot = slot_of(link, transfer);
	struct ibv_send_wr *request = &transfer->request;

	request->num_sge = 1;
	if (kw_unlikely(slot->length == 0))
		slot->cmd.sgl = (struct kw_sgl){.type = KW_SGL_KEYED};
	else if (kw_unlikely(!place_data(link, transfer, slot)))
		return NULL;
	slot->cmd.flags |= KW_CMD_USES_SGL;
	*(struct kw_nvme_cmd *)transfer->parts[0].addr = slot->cmd;
	STAILQ_REMOVE_HEAD(&link->line, entry);
	transfer->sequence = ++link->posted;
	transfer->awaits_answer = true;
	request->send_flags = link->sends_inline && request->num_sge == 1 ? IBV_SEND_INLINE : 0;
	if (request->send_flags == 0)
		await_release(link, transfer);
	return transfer;
}

static int post_commands(struct kw_host_link *link)
{
	struct kw_host_transfer *first = build_next(link);
	struct kw_host_transfer *last = first;
	struct ibv_send_wr *refused;

	if (!first)
		return 0;
	bool lends_memory = first->awaits_release;

	for (struct kw_host_transfer *next; (next = build_next(link)); last = next) {
		last->request.next = &next->request;
		lends_memory |= next->awaits_release;
	}
	last->request.next = NULL;
	/* A full send queue always holds a signalled send, so its credits always come back. */
	if (lends_memory ||
	    link->posted - link->signalled >= link->send_limit / SIGNALS_PER_QUEUE) {
		last->request.send_flags |= IBV_SEND_SIGNALED;
		link->signalled = link->posted;
		if (!last->awaits_release)
			await_release(link, last);
	}
	return ibv_post_send(link->qp, &first->request, &refused);
}

/* Receives go first, so that every command has one for its response. */
static void flush(struct kw_task *task)
{
	struct kw_host_link *link = KW_CONTAINER_OF(task, struct kw_host_link, flush);
	struct ibv_recv_wr *refused;
	int error = 0;

	if (kw_unlikely(!link->is_open))
		return;
	if (link->spent_receives)
		error = ibv_post_recv(link->qp, link->spent_receives, &refused);
	link->spent_receives = NULL;
	if (kw_likely(error == 0))
		error = post_commands(link);
	/* Some providers refuse work on a queue pair that has stopped, rather than flush it. */
	if (kw_unlikely(error != 0))
		take_error(link, IBV_WC_WR_FLUSH_ERR);
}

void kw_host_link_submit(struct kw_host_link *link, struct kw_nvme_slot *slot)
{
	STAILQ_INSERT_TAIL(&link->line, &link->transfers[slot->cmd.cid & KW_NVME_SLOT_MASK], entry);
	kw_defer(&link->flush, KW_STAGE_SEND);
}

void kw_host_link_open(struct kw_host_link *link)
{
	struct kw_nvme_cpl *responses = (void *)(link->capsules + link->receive_count);

	STAILQ_INIT(&link->line);
	STAILQ_INIT(&link->unreleased);
	link->flush.run = flush;
	link->is_open = true;
	for (uint16_t i = 0; i < link->receive_count; i++) {
		struct kw_host_transfer *transfer = &link->transfers[i];
		struct kw_host_receive *receive = &link->receives[i];

		*transfer = (struct kw_host_transfer){
			.work.done = on_sent,
			.link = link,
			.parts[0] = {(uintptr_t)&link->capsules[i], sizeof(link->capsules[i]),
				     link->local_key},
			.request.wr_id = (uintptr_t)&transfer->work,
			.request.sg_list = transfer->parts,
			.request.opcode = IBV_WR_SEND,
		};
		*receive = (struct kw_host_receive){
			.work.done = on_response,
			.link = link,
			.part = {(uintptr_t)&responses[i], sizeof(responses[i]), link->local_key},
			.request.wr_id = (uintptr_t)&receive->work,
			.request.sg_list = &receive->part,
			.request.num_sge = 1,
		};
		post_again(link, receive);
	}
}
