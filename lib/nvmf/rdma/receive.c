/* Commands as they arrive, and their way to execution. */
#include "nvmf/rdma/rdma.h"

#include <string.h>

/* Slots */

static struct kw_rdma_slot *take_slot(struct kw_rdma_connection *connection)
{
	struct kw_rdma_slot *slot = STAILQ_FIRST(&connection->free_slots);

	if (kw_unlikely(connection->unanswered >= connection->queue.depth))
		return NULL;
	if (kw_likely(slot)) {
		STAILQ_REMOVE_HEAD(&connection->free_slots, link);
	} else {
		slot = &connection->slots[connection->slots_touched++];
		slot->work.done = kw_rdma_on_sent;
		kw_req_init(&slot->req, &connection->queue);
	}
	connection->unanswered++;
	connection->lane->stats.requests++;
	slot->arrival_ticks = kw_now();
	slot->invalidates = false;
	return slot;
}

static void drop_buffers(struct kw_rdma_connection *connection, struct kw_rdma_slot *slot)
{
	if (slot->buffer)
		kw_buffer_put(&connection->queue.buffers, slot->buffer, slot->req.data.iov_len);
	if (slot->capsule) {
		slot->capsule->ring->held--;
		kw_ring_return(slot->capsule);
	}
	slot->buffer = NULL;
	slot->capsule = NULL;
}

void kw_rdma_drop_data(struct kw_req *req)
{
	drop_buffers(kw_rdma_connection_of(req->queue),
		     KW_CONTAINER_OF(req, struct kw_rdma_slot, req));
}

void kw_rdma_release(struct kw_rdma_connection *connection, struct kw_rdma_slot *slot)
{
	drop_buffers(connection, slot);
	slot->state = KW_RDMA_SLOT_FREE;
	STAILQ_INSERT_HEAD(&connection->free_slots, slot, link);
}

/* Execution */

void kw_rdma_complete(struct kw_req *req, kw_status status)
{
	struct kw_rdma_connection *connection = kw_rdma_connection_of(req->queue);
	struct kw_rdma_slot *slot = KW_CONTAINER_OF(req, struct kw_rdma_slot, req);

	if (kw_unlikely(kw_rdma_is_closed(connection))) {
		kw_rdma_release(connection, slot);
		return;
	}
	/* So a slot that still has a buffer has data for the host. */
	if (status != NVME_SC_SUCCESS || kw_cmd_direction(&req->cmd) != KW_TO_HOST)
		drop_buffers(connection, slot);
	kw_rdma_answer(connection, slot, status);
}

void kw_rdma_execute(struct kw_rdma_connection *connection, struct kw_rdma_slot *slot)
{
	slot->state = KW_RDMA_SLOT_EXECUTING;
	kw_status status = kw_req_execute(&slot->req);

	if (status != KW_STATUS_PENDING)
		kw_rdma_complete(&slot->req, status);
}

static void use_buffer(struct kw_rdma_connection *connection, struct kw_rdma_slot *slot,
		       void *buffer)
{
	slot->buffer = buffer;
	slot->req.data.iov_base = buffer;
	if (kw_cmd_direction(&slot->req.cmd) == KW_TO_HOST)
		kw_rdma_execute(connection, slot);
	else
		kw_rdma_fetch(connection, slot);
}

static void on_buffer(struct kw_buffer_waiter *waiter, void *buffer)
{
	struct kw_rdma_slot *slot = KW_CONTAINER_OF(waiter, struct kw_rdma_slot, waiter);

	use_buffer(kw_rdma_connection_of(slot->req.queue), slot, buffer);
}

static void find_buffer(struct kw_rdma_connection *connection, struct kw_rdma_slot *slot)
{
	slot->state = KW_RDMA_SLOT_WAITING;
	slot->waiter.granted = on_buffer;
	void *buffer =
		kw_buffer_get(&connection->queue.buffers, slot->req.data.iov_len, &slot->waiter);

	if (kw_likely(buffer))
		use_buffer(connection, slot, buffer);
}

void kw_rdma_transfer(struct kw_req *req)
{
	find_buffer(kw_rdma_connection_of(req->queue),
		    KW_CONTAINER_OF(req, struct kw_rdma_slot, req));
}

/* Writes to a slow disk must leave receives for the other connections. NULL if it may stay. */
static void *find_other_place(struct kw_rdma_connection *connection, struct kw_rdma_slot *slot,
			      const struct kw_receive_ring *ring)
{
	if (kw_likely(!ring->shared || ring->held < ring->size / 2))
		return NULL;
	if (slot->req.traits & KW_REQ_LIMITED)
		return (char *)(connection->slots + connection->slot_count) +
		       (slot - connection->slots) * kw_rdma_spill_size(connection);
	slot->buffer = kw_buffer_get(&connection->queue.buffers, slot->req.data.iov_len, NULL);
	return slot->buffer;
}

static void use_capsule(struct kw_rdma_connection *connection, struct kw_rdma_slot *slot,
			struct kw_receive *receive)
{
	struct kw_receive_ring *ring = receive->ring;
	struct iovec *data = &slot->req.data;

	data->iov_base = (void *)(receive->parts[1].addr + slot->req.cmd.sgl.address);
	void *place = find_other_place(connection, slot, ring);

	if (kw_unlikely(place)) {
		data->iov_base = memcpy(place, data->iov_base, data->iov_len);
		kw_ring_return(receive);
	} else {
		slot->capsule = receive;
		ring->held++;
	}
	kw_rdma_execute(connection, slot);
}

/* Arrival */

/* Sets the data's length. */
static kw_status check_sgl(const struct kw_rdma_connection *connection, struct kw_rdma_slot *slot,
			   uint32_t capsule_length)
{
	struct kw_req *req = &slot->req;
	uint8_t type = req->cmd.sgl.type;

	if (type != KW_SGL_KEYED && type != KW_SGL_KEYED_INVALIDATE) {
		req->data.iov_len = req->cmd.sgl.length;
		return req->data.iov_len == 0 ? NVME_SC_SUCCESS
					      : kw_check_capsule_sgl(&req->cmd, capsule_length);
	}
	req->data.iov_len = kw_keyed_sgl_of(slot)->length;
	/* A host invalidates the key itself if the response has not. */
	slot->invalidates = type == KW_SGL_KEYED_INVALIDATE && req->data.iov_len > 0;
	return NVME_SC_SUCCESS;
}

/* False if it has no more use for the receive. */
static bool take_command(struct kw_rdma_connection *connection, struct kw_receive *receive,
			 uint32_t length)
{
	if (kw_unlikely(length < sizeof(struct kw_nvme_cmd))) {
		kw_nvmf_queue_fail(&connection->queue, "a capsule of %u bytes holds no command",
				   length);
		return false;
	}
	struct kw_rdma_slot *slot = take_slot(connection);

	if (kw_unlikely(!slot)) {
		kw_nvmf_queue_fail(&connection->queue, "more commands than the queue holds");
		return false;
	}
	struct kw_req *req = &slot->req;

	req->cmd = *(const struct kw_nvme_cmd *)receive->parts[0].addr;
	kw_status status =
		kw_req_parse(req, check_sgl(connection, slot, length - sizeof(req->cmd)));

	if (kw_unlikely(status != NVME_SC_SUCCESS)) {
		kw_rdma_answer(connection, slot, status);
	} else if (kw_unlikely(req->data.iov_len == 0)) {
		kw_rdma_execute(connection, slot);
	} else if (req->cmd.sgl.type == KW_SGL_IN_CAPSULE) {
		use_capsule(connection, slot, receive);
		return true;
	} else if (kw_unlikely(req->traits & KW_REQ_LIMITED)) {
		slot->state = KW_RDMA_SLOT_EXECUTING;
		kw_req_await_turn(req);
	} else {
		find_buffer(connection, slot);
	}
	return false;
}

void kw_rdma_lost(struct kw_rdma_connection *connection, enum ibv_wc_status status)
{
	/* A flush follows a disconnect, or an error that is reported by itself. */
	if (status == IBV_WC_WR_FLUSH_ERR)
		kw_nvmf_queue_close(&connection->queue);
	else
		kw_nvmf_queue_fail(&connection->queue, "an RDMA transfer failed: %s",
				   ibv_wc_status_str(status));
}

static struct kw_rdma_connection *find_connection(const struct kw_lane *lane, uint32_t qp_number)
{
	struct kw_rdma_connection *connection;

	LIST_FOREACH(connection, &lane->by_qp_number[qp_number % KW_LANE_BUCKETS], bucket_link) {
		if (connection->qp_number == qp_number)
			break;
	}
	return connection;
}

void kw_rdma_on_receive(struct kw_rdma_work *work, const struct ibv_wc *completion)
{
	struct kw_receive *receive = KW_CONTAINER_OF(work, struct kw_receive, work);
	const struct kw_receive_ring *ring = receive->ring;
	struct kw_rdma_connection *connection =
		ring->owner ? ring->owner : find_connection(ring->lane, completion->qp_num);

	if (kw_likely(connection && !kw_rdma_is_closed(connection))) {
		if (kw_unlikely(completion->status != IBV_WC_SUCCESS))
			kw_rdma_lost(connection, completion->status);
		else if (take_command(connection, receive, completion->byte_len))
			return;
	}
	kw_ring_return(receive);
}
