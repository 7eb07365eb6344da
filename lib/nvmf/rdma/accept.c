/* Connect requests: what is refused, what is agreed, and what an accepted connection is given. */
#include "nvmf/rdma/rdma.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define RETRY_FOR_EVER 7

/* The size of the shared ring that this queue would use, or 0 if it needs its own. */
static uint32_t shared_ring_size(const struct kw_station *station, bool admin)
{
	const struct ibv_device_attr *limits = &station->domain->limits;

	/* A shared ring can run dry, which Keep Alive must not wait for and iWARP cannot. */
	if (admin || station->domain->is_iwarp || limits->max_srq == 0 || limits->max_srq_sge < 2)
		return 0;
	return KW_MIN(station->transport->shared_ring_size, (uint32_t)limits->max_srq_wr);
}

static int create_queue_pair(struct kw_rdma_connection *connection, uint32_t depth,
			     struct kw_error *err)
{
	struct kw_lane *lane = connection->lane;
	struct ibv_qp_cap capacity = {
		.max_send_wr = 2 * connection->wire_limit,
		.max_recv_wr = kw_rdma_shares_receives(connection) ? 0 : depth,
		.max_send_sge = 1,
		.max_recv_sge = kw_rdma_shares_receives(connection) ? 0 : 2,
		.max_inline_data = sizeof(struct kw_nvme_cpl),
	};

	if (kw_rdma_create_qp(&connection->endpoint, &lane->cq,
			      kw_rdma_shares_receives(connection) ? lane->ring.shared : NULL,
			      &capacity, err) < 0)
		return -1;
	connection->qp = connection->endpoint.id->qp;
	connection->qp_number = connection->qp->qp_num;
	if (capacity.max_inline_data >= sizeof(struct kw_nvme_cpl))
		return 0;
	connection->responses =
		kw_dma_alloc(connection->slot_count * sizeof(struct kw_nvme_cpl), KW_ANY_NODE, err);
	return connection->responses ? 0 : -1;
}

static void post_on_reactor(void *ring)
{
	kw_ring_post(ring);
}

/* False if the lane has no shared ring and cannot have one. */
static bool find_shared_ring(struct kw_lane *lane, uint32_t size)
{
	struct kw_error err;

	if (size == 0 || lane->ring.shared)
		return size > 0;
	if (!kw_rdma_cq_reserve(&lane->cq, size))
		return false;
	if (kw_ring_create(&lane->ring, lane, size, NULL, &err) < 0) {
		kw_rdma_cq_unreserve(&lane->cq, size);
		kw_debug(kw_nvmf_log, "Doing without a shared receive queue: %s", err.message);
		return false;
	}
	kw_reactor_call(kw_reactor_at(lane->reactor_index), post_on_reactor, &lane->ring);
	return true;
}

static int equip(struct kw_rdma_connection *connection, struct kw_station *station, bool admin,
		 struct kw_error *err)
{
	uint32_t depth = connection->queue.max_depth;

	connection->wire_limit = KW_MIN(depth, (uint32_t)station->domain->limits.max_qp_wr / 2);
	connection->slot_count = depth + connection->wire_limit;
	/* When a queue pair fails, even unsignalled work completes. */
	connection->cq_entries = 2 * connection->wire_limit + depth;
	connection->slots = kw_sparse_alloc(kw_rdma_slots_size(connection));
	if (!connection->slots)
		return kw_fail(err, -ENOMEM, "no memory for %u commands", depth);
	unsigned int reactor_index =
		kw_nvmf_queue_place(&connection->queue, admin, station->domain->node);

	connection->lane = kw_lane_enter(station, reactor_index, connection->cq_entries, err);
	if (!connection->lane)
		return -1;
	if (!find_shared_ring(connection->lane, shared_ring_size(station, admin)) &&
	    kw_ring_create(&connection->own_ring, connection->lane, depth, connection, err) < 0)
		return -1;
	return create_queue_pair(connection, depth, err);
}

static void open_on_reactor(void *arg)
{
	struct kw_rdma_connection *connection = arg;
	struct kw_lane *lane = connection->lane;

	LIST_INSERT_HEAD(&lane->by_qp_number[connection->qp_number % KW_LANE_BUCKETS], connection,
			 bucket_link);
	kw_nvmf_queue_open(&connection->queue);
	if (!kw_rdma_shares_receives(connection))
		kw_ring_post(&connection->own_ring);
}

static void copy_address(union kw_address *to, const struct sockaddr *from)
{
	memcpy(to, from, from->sa_family == AF_INET6 ? sizeof(to->v6) : sizeof(to->v4));
}

static struct kw_rdma_connection *allocate(struct kw_rdma_transport *transport,
					   struct rdma_cm_id *id)
{
	struct kw_rdma_connection *connection = kw_lines_alloc(sizeof(*connection));

	if (!connection)
		return NULL;
	*connection = (struct kw_rdma_connection){
		.queue.transport = &transport->core,
		.transport = transport,
		.endpoint = {.on_event = kw_rdma_on_event, .on_qp_event = kw_rdma_on_qp_event},
		.flush.run = kw_rdma_flush,
		.watchdog.expired = kw_rdma_on_watchdog,
	};
	copy_address(&connection->queue.local, rdma_get_local_addr(id));
	copy_address(&connection->queue.peer, rdma_get_peer_addr(id));
	STAILQ_INIT(&connection->free_slots);
	STAILQ_INIT(&connection->to_fetch);
	STAILQ_INIT(&connection->to_answer);
	STAILQ_INIT(&connection->wire);
	kw_rdma_endpoint_adopt(&connection->endpoint, id);
	return connection;
}

static void accept_connection(struct kw_rdma_connection *connection)
{
	const struct kw_rdma_acceptance acceptance = {.receive_size = connection->queue.max_depth};
	struct rdma_conn_param param = {
		.private_data = &acceptance,
		.private_data_len = sizeof(acceptance),
		.initiator_depth = connection->fetch_limit,
		.rnr_retry_count = RETRY_FOR_EVER,
	};

	kw_rdma_set_ack_timeout(&connection->endpoint, connection->transport->ack_timeout_ms);
	TAILQ_INSERT_TAIL(&connection->transport->connections, connection, link);
	kw_rdma_call_reactor(connection, open_on_reactor);
	if (rdma_accept(connection->endpoint.id, &param) != 0)
		kw_nvmf_queue_disconnect(&connection->queue,
					 "the connection could not be accepted");
}

static void reject(struct rdma_cm_id *id, enum kw_rdma_reject_status status, const char *cause)
{
	const struct kw_rdma_rejection rejection = {.status = status};
	union kw_address peer;
	char text[KW_ADDRESS_TEXT_SIZE];

	copy_address(&peer, rdma_get_peer_addr(id));
	kw_log(KW_LOG_WARNING, "Rejecting the RDMA connection from %s: %s",
	       kw_address_format(&peer, text), cause);
	rdma_reject(id, &rejection, sizeof(rejection));
}

/* Reserved fields are not checked, because ESXi fills some in. False if it has been rejected. */
static bool check_request(const struct kw_rdma_transport *transport,
			  const struct kw_rdma_event *event)
{
	const struct kw_nvmf_options *options = &transport->core.options;
	const struct kw_rdma_request *request = (const void *)event->data;

	if (event->data_length < sizeof(*request))
		reject(event->id, KW_REJECT_LENGTH, "its private data is too short");
	else if (request->format != 0)
		reject(event->id, KW_REJECT_FORMAT, "its record format is not 0");
	else if (request->qid > options->max_io_queues)
		reject(event->id, KW_REJECT_QID, "its queue ID is above max_io_qpairs_per_ctrlr");
	else if (request->host_send_size == 0)
		reject(event->id, KW_REJECT_SEND_SIZE, "its send queue size is 0");
	else if (request->host_receive_size == 0)
		reject(event->id, KW_REJECT_RECEIVE_SIZE, "its receive queue size is 0");
	else if (transport->is_winding_down)
		reject(event->id, KW_REJECT_NO_RESOURCES, "a live upgrade is under way");
	else if (!kw_nvmf_has_room())
		reject(event->id, KW_REJECT_NO_RESOURCES,
		       "too many have yet to send their Connect");
	else
		return true;
	return false;
}

static int negotiate(struct kw_rdma_connection *connection, const struct kw_rdma_event *event,
		     struct kw_error *err)
{
	const struct kw_nvmf_options *options = &connection->transport->core.options;
	const struct kw_rdma_request *request = (const void *)event->data;
	struct kw_station *station = kw_station_for(connection->transport, event->id->verbs, err);
	bool admin = request->qid == 0;
	uint32_t depth = admin ? options->max_admin_depth : options->max_queue_depth;

	if (!station)
		return -1;
	const struct ibv_device_attr *limits = &station->domain->limits;

	connection->queue.device_depth = KW_MIN((uint32_t)limits->max_qp_wr, UINT16_MAX);
	depth = KW_MIN(depth, connection->queue.device_depth);
	connection->queue.max_depth = KW_MIN(depth, request->host_send_size + 1U);
	/* A host that says 0 must still let us read its Connect data. */
	connection->fetch_limit =
		KW_MAX(KW_MIN((int)event->initiator_depth, limits->max_qp_init_rd_atom), 1);
	return equip(connection, station, admin, err);
}

void kw_rdma_admit(struct kw_rdma_transport *transport, const struct kw_rdma_event *request)
{
	struct kw_error err;

	if (!check_request(transport, request)) {
		rdma_destroy_id(request->id);
		return;
	}
	struct kw_rdma_connection *connection = allocate(transport, request->id);

	if (!connection) {
		reject(request->id, KW_REJECT_NO_RESOURCES, "there is no memory for it");
		rdma_destroy_id(request->id);
	} else if (negotiate(connection, request, &err) < 0) {
		reject(request->id, KW_REJECT_NO_RESOURCES, err.message);
		kw_nvmf_queue_unplace(&connection->queue);
		kw_rdma_free_connection(connection);
	} else {
		accept_connection(connection);
	}
}
