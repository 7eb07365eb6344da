/*
 * A connection ends in steps, because the device may use its buffers until the queue
 * pair is destroyed: the reactor closes it, control code disconnects and then destroys the queue
 * pair, and only then does the reactor let the gate drain.
 */
#include "nvmf/rdma/rdma.h"

#include <stdlib.h>

/* For a device that never says that it has finished with a shared receive queue. */
#define LINGER_MS 1000

static void drain_on_reactor(void *arg)
{
	kw_rdma_cq_drain(&((struct kw_rdma_connection *)arg)->lane->cq);
}

static void finish_on_reactor(void *arg)
{
	struct kw_rdma_connection *connection = arg;
	struct kw_rdma_slot *slot;

	kw_rdma_cq_drain(&connection->lane->cq);
	while ((slot = STAILQ_FIRST(&connection->wire))) {
		STAILQ_REMOVE_HEAD(&connection->wire, link);
		kw_rdma_release(connection, slot);
	}
	kw_gate_leave(&connection->queue.gate);
}

static void destroy_queue_pair(struct kw_rdma_connection *connection)
{
	connection->is_lingering = false;
	/* Destroying may remove its completions, and with them receives of the shared ring. */
	kw_rdma_call_reactor(connection, drain_on_reactor);
	kw_rdma_endpoint_close(&connection->endpoint);
	kw_rdma_call_reactor(connection, finish_on_reactor);
}

static void disconnect(struct kw_task *task)
{
	struct kw_rdma_connection *connection =
		KW_CONTAINER_OF(task, struct kw_rdma_connection, disconnect);
	struct ibv_qp_attr error_state = {.qp_state = IBV_QPS_ERR};

	rdma_disconnect(connection->endpoint.id);
	bool stopped = ibv_modify_qp(connection->qp, &error_state, IBV_QP_STATE) == 0;

	if (!stopped || !kw_rdma_shares_receives(connection) || connection->has_last_receive) {
		destroy_queue_pair(connection);
		return;
	}
	connection->is_lingering = true;
	connection->linger_deadline_ticks = kw_ticks() + kw_ticks_from_ms(LINGER_MS);
}

void kw_rdma_close_queue(struct kw_nvmf_queue *queue)
{
	struct kw_rdma_connection *connection = kw_rdma_connection_of(queue);

	LIST_REMOVE(connection, bucket_link);
	kw_defer_cancel(&connection->flush);
	kw_defer_cancel(&connection->own_ring.post);
	kw_timer_stop(&connection->watchdog);
	kw_buffer_cancel_all(&queue->buffers);
	for (uint32_t i = 0; i < connection->slots_touched; i++) {
		if (connection->slots[i].state == KW_RDMA_SLOT_WAITING)
			kw_rdma_release(connection, &connection->slots[i]);
	}
	kw_gate_enter(&queue->gate);
	connection->disconnect.run = disconnect;
	kw_control_post(&connection->disconnect);
}

void kw_rdma_free_connection(struct kw_rdma_connection *connection)
{
	kw_rdma_endpoint_close(&connection->endpoint);
	kw_ring_destroy(&connection->own_ring);
	if (connection->lane)
		kw_lane_leave(connection->lane, connection->cq_entries);
	kw_dma_free(connection->responses, connection->slot_count * sizeof(struct kw_nvme_cpl));
	kw_sparse_free(connection->slots, kw_rdma_slots_size(connection));
	free(connection);
}

void kw_rdma_free_queue(struct kw_nvmf_queue *queue)
{
	struct kw_rdma_connection *connection = kw_rdma_connection_of(queue);

	TAILQ_REMOVE(&connection->transport->connections, connection, link);
	kw_rdma_free_connection(connection);
}

/* Events */

void kw_rdma_on_event(struct kw_rdma_endpoint *endpoint, const struct kw_rdma_event *event)
{
	struct kw_rdma_connection *connection =
		KW_CONTAINER_OF(endpoint, struct kw_rdma_connection, endpoint);

	if (event->type == RDMA_CM_EVENT_ESTABLISHED)
		return;
	bool ordinary = event->type == RDMA_CM_EVENT_DISCONNECTED ||
			event->type == RDMA_CM_EVENT_TIMEWAIT_EXIT ||
			event->type == RDMA_CM_EVENT_DEVICE_REMOVAL;

	kw_nvmf_queue_disconnect(&connection->queue, ordinary ? NULL : rdma_event_str(event->type));
}

void kw_rdma_on_qp_event(struct kw_rdma_endpoint *endpoint, enum ibv_event_type type)
{
	struct kw_rdma_connection *connection =
		KW_CONTAINER_OF(endpoint, struct kw_rdma_connection, endpoint);
	bool is_last = type == IBV_EVENT_QP_LAST_WQE_REACHED;

	kw_nvmf_queue_disconnect(&connection->queue, is_last ? NULL : ibv_event_type_str(type));
	connection->has_last_receive |= is_last;
	if (is_last && connection->is_lingering)
		destroy_queue_pair(connection);
}

void kw_rdma_tend_connections(struct kw_rdma_transport *transport)
{
	struct kw_rdma_connection *connection;

	TAILQ_FOREACH(connection, &transport->connections, link) {
		if (connection->is_lingering && kw_ticks() > connection->linger_deadline_ticks)
			destroy_queue_pair(connection);
		else if (kw_rdma_domain_is_gone(connection->lane->cq.domain))
			kw_nvmf_queue_disconnect(&connection->queue, NULL);
	}
}
