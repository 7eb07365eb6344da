/*
 * The send queue: RDMA READs that fetch a host's data, and answers. What one pass has produced is
 * posted as one chain. Work completes in order, so one signalled request retires all before it.
 */
#include "nvmf/rdma/rdma.h"

#include <errno.h>

#define CHAIN_SLOTS 128
#define STALL_MS 30000

struct link {
	struct ibv_send_wr request;
	struct ibv_sge part;
	struct kw_nvme_cpl response;
};

struct chain {
	unsigned int count;
	bool holds_buffers;
	struct link links[2 * CHAIN_SLOTS];
};

static void enqueue(struct kw_rdma_connection *connection, struct kw_rdma_slots *list,
		    struct kw_rdma_slot *slot)
{
	slot->state = KW_RDMA_SLOT_WAITING;
	slot->has_waited = false;
	STAILQ_INSERT_TAIL(list, slot, link);
	kw_defer(&connection->flush, KW_STAGE_SEND);
}

void kw_rdma_fetch(struct kw_rdma_connection *connection, struct kw_rdma_slot *slot)
{
	enqueue(connection, &connection->to_fetch, slot);
}

void kw_rdma_answer(struct kw_rdma_connection *connection, struct kw_rdma_slot *slot,
		    kw_status status)
{
	slot->status = status;
	enqueue(connection, &connection->to_answer, slot);
}

/* Building a chain */

static struct link *add_link(struct chain *chain, struct kw_rdma_slot *slot,
			     enum ibv_wr_opcode opcode, unsigned int flags)
{
	struct link *link = &chain->links[chain->count++];

	link->request.wr_id = (uintptr_t)&slot->work;
	link->request.next = &link[1].request;
	link->request.sg_list = &link->part;
	link->request.num_sge = 1;
	link->request.opcode = opcode;
	link->request.send_flags = flags;
	link->request.invalidate_rkey = 0;
	return link;
}

static uint32_t key_of(const struct kw_rdma_connection *connection, const void *address)
{
	const struct ibv_mr *region = kw_rdma_find_memory(connection->lane->cq.domain, address, 1);

	/* Only a device that is gone has none, and nothing will succeed on that. */
	return kw_likely(region) ? region->lkey : 0;
}

/* A buffer is contiguous, so one element will do, which is all that iWARP allows a READ. */
static void add_transfer(const struct kw_rdma_connection *connection, struct chain *chain,
			 struct kw_rdma_slot *slot, enum ibv_wr_opcode opcode, unsigned int flags)
{
	struct link *link = add_link(chain, slot, opcode, flags);

	link->part = (struct ibv_sge){
		.addr = (uintptr_t)slot->buffer,
		.length = slot->req.data.iov_len,
		.lkey = key_of(connection, slot->buffer),
	};
	link->request.wr.rdma.remote_addr = kw_keyed_sgl_of(slot)->address;
	link->request.wr.rdma.rkey = kw_keyed_sgl_of(slot)->key;
}

static void add_response(const struct kw_rdma_connection *connection, struct chain *chain,
			 struct kw_rdma_slot *slot)
{
	struct link *link = add_link(chain, slot, IBV_WR_SEND, IBV_SEND_INLINE);
	struct kw_nvme_cpl *response = &link->response;

	link->part.lkey = 0;
	if (kw_unlikely(connection->responses)) {
		response = &connection->responses[slot - connection->slots];
		link->part.lkey = key_of(connection, response);
		link->request.send_flags = 0;
	}
	*response = kw_req_completion(&slot->req, slot->status);
	link->part.addr = (uintptr_t)response;
	link->part.length = sizeof(*response);
	if (slot->invalidates && connection->lane->can_invalidate) {
		link->request.opcode = IBV_WR_SEND_WITH_INV;
		link->request.invalidate_rkey = kw_keyed_sgl_of(slot)->key;
	}
}

/* Moves the list's first slot to the wire, if both have room. */
static struct kw_rdma_slot *next_for_wire(struct kw_rdma_connection *connection,
					  const struct chain *chain, struct kw_rdma_slots *list,
					  enum kw_rdma_slot_state state)
{
	struct kw_rdma_slot *slot = STAILQ_FIRST(list);

	if (!slot || connection->wire_count == connection->wire_limit ||
	    chain->count + 2 > KW_COUNT_OF(chain->links))
		return NULL;
	STAILQ_REMOVE_HEAD(list, link);
	STAILQ_INSERT_TAIL(&connection->wire, slot, link);
	connection->wire_count++;
	slot->state = state;
	return slot;
}

static void add_answers(struct kw_rdma_connection *connection, struct chain *chain)
{
	struct kw_rdma_slot *slot;

	while ((slot = next_for_wire(connection, chain, &connection->to_answer,
				     KW_RDMA_SLOT_ANSWERING))) {
		if (slot->buffer) {
			add_transfer(connection, chain, slot, IBV_WR_RDMA_WRITE, 0);
			chain->holds_buffers = true;
		}
		add_response(connection, chain, slot);
		connection->unanswered--;
		connection->unsignalled++;
		connection->lane->stats.request_latency += kw_now() - slot->arrival_ticks;
	}
}

static void add_fetches(struct kw_rdma_connection *connection, struct chain *chain)
{
	struct kw_rdma_slot *slot;

	while (connection->fetch_count < connection->fetch_limit &&
	       (slot = next_for_wire(connection, chain, &connection->to_fetch,
				     KW_RDMA_SLOT_FETCHING))) {
		add_transfer(connection, chain, slot, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED);
		connection->fetch_count++;
		connection->unsignalled = 0;
	}
}

/* Posting */

/* Some drivers, such as bnxt_re, report what their kernel half can do, and then refuse it here. */
static int post_requests(struct kw_rdma_connection *connection, struct ibv_send_wr *first)
{
	struct ibv_send_wr *refused = NULL;
	int result = ibv_post_send(connection->qp, first, &refused);

	if (kw_likely(result == 0) || (result != EINVAL && result != EOPNOTSUPP) || !refused ||
	    refused->opcode != IBV_WR_SEND_WITH_INV)
		return result;
	for (struct ibv_send_wr *request = refused; request; request = request->next) {
		if (request->opcode == IBV_WR_SEND_WITH_INV)
			request->opcode = IBV_WR_SEND;
	}
	result = ibv_post_send(connection->qp, refused, &refused);
	/* A queue pair that has failed refuses both, which says nothing about the driver. */
	if (result == 0)
		connection->lane->can_invalidate = false;
	return result;
}

static int post_chain(struct kw_rdma_connection *connection, struct chain *chain)
{
	struct kw_lane *lane = connection->lane;
	unsigned int step = lane->chains_requests ? chain->count : 1;
	int result = 0;

	/* Bare responses may stay unretired, but never so many that they could fill the wire. */
	if (chain->holds_buffers || connection->unsignalled > connection->wire_limit / 4) {
		chain->links[chain->count - 1].request.send_flags |= IBV_SEND_SIGNALED;
		connection->unsignalled = 0;
	}
	for (unsigned int first = 0; first < chain->count && result == 0; first += step) {
		chain->links[first + step - 1].request.next = NULL;
		result = post_requests(connection, &chain->links[first].request);
		lane->stats.send_doorbell_updates++;
	}
	lane->stats.total_send_wrs += chain->count;
	return result;
}

/* Counts each slot once, however long it waits. */
static void count_waits(struct kw_rdma_slots *list, uint64_t *with_data, uint64_t *without)
{
	struct kw_rdma_slot *slot;

	STAILQ_FOREACH(slot, list, link) {
		*(slot->buffer ? with_data : without) += !slot->has_waited;
		slot->has_waited = true;
	}
}

void kw_rdma_flush(struct kw_task *task)
{
	struct kw_rdma_connection *connection =
		KW_CONTAINER_OF(task, struct kw_rdma_connection, flush);
	struct kw_lane_stats *stats = &connection->lane->stats;
	struct chain chain;

	/* A response lets the host send again, and iWARP does not wait for a receive. */
	if (connection->own_ring.returned)
		kw_ring_post(&connection->own_ring);
	while (!kw_rdma_is_closed(connection)) {
		chain.count = 0;
		chain.holds_buffers = false;
		add_answers(connection, &chain);
		add_fetches(connection, &chain);
		if (chain.count == 0)
			break;
		int result = post_chain(connection, &chain);

		if (kw_unlikely(result != 0))
			kw_nvmf_queue_fail(&connection->queue, "cannot post work: %s",
					   kw_strerror(result));
	}
	if (kw_rdma_is_closed(connection))
		return;
	count_waits(&connection->to_fetch, &stats->pending_rdma_read, &stats->pending_rdma_read);
	count_waits(&connection->to_answer, &stats->pending_rdma_write, &stats->pending_rdma_send);
	if (kw_unlikely(!connection->watchdog.started))
		kw_timer_start(&connection->watchdog, kw_ticks_from_ms(STALL_MS));
}

/* Completions */

void kw_rdma_on_sent(struct kw_rdma_work *work, const struct ibv_wc *completion)
{
	struct kw_rdma_slot *signalled = KW_CONTAINER_OF(work, struct kw_rdma_slot, work);
	struct kw_rdma_connection *connection = kw_rdma_connection_of(signalled->req.queue);
	struct kw_rdma_slot *slot;

	if (kw_unlikely(completion->status != IBV_WC_SUCCESS))
		kw_rdma_lost(connection, completion->status);
	/* The wire's buffers are then released when the queue pair is gone. */
	if (kw_unlikely(kw_rdma_is_closed(connection)))
		return;
	connection->has_progressed = true;
	do {
		slot = STAILQ_FIRST(&connection->wire);
		STAILQ_REMOVE_HEAD(&connection->wire, link);
		connection->wire_count--;
		if (slot->state == KW_RDMA_SLOT_ANSWERING) {
			kw_rdma_release(connection, slot);
		} else {
			connection->fetch_count--;
			kw_rdma_execute(connection, slot);
		}
	} while (slot != signalled);
	if (!STAILQ_EMPTY(&connection->to_fetch) || !STAILQ_EMPTY(&connection->to_answer))
		kw_defer(&connection->flush, KW_STAGE_SEND);
}

/* The device retries for ever for a host that posts no receives, and our buffers would wait too. */
void kw_rdma_on_watchdog(struct kw_timer *timer)
{
	struct kw_rdma_connection *connection =
		KW_CONTAINER_OF(timer, struct kw_rdma_connection, watchdog);
	bool is_waiting = connection->wire_count > connection->unsignalled;

	if (is_waiting && connection->was_waiting && !connection->has_progressed) {
		kw_nvmf_queue_fail(&connection->queue, "it has taken no answer in %u ms", STALL_MS);
		return;
	}
	connection->was_waiting = is_waiting;
	connection->has_progressed = false;
	if (is_waiting)
		kw_timer_start(timer, kw_ticks_from_ms(STALL_MS));
}
