/*
 * The target's side of NVMe over RDMA. A station is the transport on one device, and a lane is a
 * station's part of one reactor: a completion queue, a shared receive queue, and connections.
 * Control code makes and destroys all of them, and reactors run the commands.
 */
#pragma once

#include "nvmf/transport.h"
#include "rdma/rdma.h"

#define KW_LANE_BUCKETS 256

/* Receives */

/* A posted buffer for one command capsule. */
struct kw_receive {
	struct kw_rdma_work work;
	struct kw_receive_ring *ring;
	struct ibv_recv_wr request;
	struct ibv_sge parts[2]; /* The command, and then its data, which so starts on a page. */
};

/* A shared receive queue, or one connection's own. */
struct kw_receive_ring {
	struct kw_lane *lane;
	struct ibv_srq *shared;
	struct kw_rdma_connection *owner; /* If it is not shared. */
	uint32_t size;
	uint32_t held;		      /* By writes that are being executed. */
	struct ibv_recv_wr *returned; /* To be posted with one doorbell. */
	struct ibv_recv_wr **returned_end;
	struct kw_task post;
	struct kw_receive *receives;
	void *memory;
	size_t memory_size;
};

/* Stations and lanes */

/* What nvmf_get_stats reports of a reactor and a device. */
struct kw_lane_stats {
	uint64_t polls;
	uint64_t idle_polls;
	uint64_t completions;
	uint64_t requests;
	uint64_t request_latency;
	uint64_t pending_rdma_read;
	uint64_t pending_rdma_write;
	uint64_t pending_rdma_send;
	uint64_t total_send_wrs;
	uint64_t send_doorbell_updates;
	uint64_t total_recv_wrs;
	uint64_t recv_doorbell_updates;
};

struct kw_lane {
	/* The reactor's. */
	struct kw_rdma_cq cq;
	struct kw_receive_ring ring; /* Has no `shared` queue until a connection needs one. */
	struct kw_lane_stats stats;
	LIST_HEAD(, kw_rdma_connection) by_qp_number[KW_LANE_BUCKETS];
	bool chains_requests;
	bool can_invalidate;

	/* Control code's. */
	struct kw_station *station;
	unsigned int reactor_index;
	unsigned int users;
	int start_result;
	TAILQ_ENTRY(kw_lane) link;
};

struct kw_station {
	struct kw_rdma_transport *transport;
	struct kw_rdma_domain *domain;
	TAILQ_HEAD(, kw_lane) lanes;
	TAILQ_ENTRY(kw_station) link;
	struct kw_lane_stats past_stats[]; /* Of the lanes that are gone, by reactor. */
};

struct kw_rdma_transport {
	struct kw_nvmf_transport core;
	uint32_t shared_ring_size; /* 0 for none. */
	uint32_t first_cq_size;
	uint32_t ack_timeout_ms;
	int backlog;
	bool chains_requests;
	bool is_winding_down; /* For a live upgrade. It admits nobody. */

	struct kw_rdma_user user;
	TAILQ_HEAD(, kw_station) stations;
	TAILQ_HEAD(, kw_rdma_listener) listeners;
	TAILQ_HEAD(, kw_rdma_connection) connections;
};

/* Connections */

enum kw_rdma_slot_state {
	KW_RDMA_SLOT_FREE,
	KW_RDMA_SLOT_WAITING, /* For a buffer, or for room on the wire. */
	KW_RDMA_SLOT_FETCHING,
	KW_RDMA_SLOT_EXECUTING,
	KW_RDMA_SLOT_ANSWERING,
};

/* One command, from its arrival until the device has sent its answer. */
struct kw_rdma_slot {
	struct kw_rdma_work work;
	STAILQ_ENTRY(kw_rdma_slot) link; /* In one of the connection's lists. */
	enum kw_rdma_slot_state state;
	kw_status status;
	bool invalidates;
	bool has_waited;
	void *buffer;		    /* From the pool. */
	struct kw_receive *capsule; /* If its data is used where it arrived. */
	uint64_t arrival_ticks;
	struct kw_req req;
	struct kw_buffer_waiter waiter;
};

STAILQ_HEAD(kw_rdma_slots, kw_rdma_slot);

struct kw_rdma_connection {
	struct kw_nvmf_queue queue;
	struct kw_lane *lane;
	struct ibv_qp *qp;
	uint32_t qp_number;
	LIST_ENTRY(kw_rdma_connection) bucket_link;

	/*
	 * A command is unanswered until its response is posted, and the host may then send another.
	 * So there is a slot for each queue entry, and one for each place on the wire.
	 */
	struct kw_rdma_slot *slots;
	struct kw_rdma_slots free_slots;
	uint32_t slots_touched;
	uint32_t unanswered;

	/* The send queue has two entries for each place on the wire, so it cannot overflow. */
	struct kw_rdma_slots to_fetch;
	struct kw_rdma_slots to_answer;
	struct kw_rdma_slots wire; /* Posted, in order. */
	uint32_t wire_count;
	uint32_t wire_limit;
	uint32_t fetch_count;
	uint32_t fetch_limit;
	uint32_t unsignalled; /* At the end of the wire. */
	struct kw_task flush;
	struct kw_timer watchdog;
	bool was_waiting; /* For a completion, when the watchdog last looked. */
	bool has_progressed;
	struct kw_nvme_cpl *responses; /* By slot, if the device cannot send one inline. */
	struct kw_receive_ring own_ring;

	/* Control code's. */
	struct kw_rdma_transport *transport;
	struct kw_rdma_endpoint endpoint;
	uint32_t slot_count;
	uint32_t cq_entries;
	struct kw_task disconnect;
	bool is_lingering;
	bool has_last_receive; /* The device takes no more from the shared ring for it. */
	uint64_t linger_deadline_ticks;
	TAILQ_ENTRY(kw_rdma_connection) link;
};

static inline struct kw_rdma_connection *kw_rdma_connection_of(struct kw_nvmf_queue *queue)
{
	return KW_CONTAINER_OF(queue, struct kw_rdma_connection, queue);
}

static inline struct kw_rdma_transport *kw_rdma_transport_of(struct kw_nvmf_transport *core)
{
	return KW_CONTAINER_OF(core, struct kw_rdma_transport, core);
}

static inline size_t kw_rdma_spill_size(const struct kw_rdma_connection *connection)
{
	return connection->transport->core.options.in_capsule_size;
}

/* The slots are followed by room for each one's capsule data, which costs nothing until used. */
static inline size_t kw_rdma_slots_size(const struct kw_rdma_connection *connection)
{
	return connection->slot_count *
	       (sizeof(struct kw_rdma_slot) + kw_rdma_spill_size(connection));
}

static inline bool kw_rdma_is_closed(const struct kw_rdma_connection *connection)
{
	return connection->queue.state == KW_QUEUE_CLOSED;
}

static inline bool kw_rdma_shares_receives(const struct kw_rdma_connection *connection)
{
	return !connection->own_ring.owner;
}

/* A macro, so that a stall report names the function. */
#define kw_rdma_call_reactor(connection, function) \
	kw_reactor_call(kw_reactor_at((connection)->lane->reactor_index), function, connection)

/* listen.c (control code) */

void *kw_rdma_listen(struct kw_nvmf_transport *transport, const union kw_address *address,
		     struct kw_error *err);
void kw_rdma_unlisten(void *arg);
/* Listens again wherever a device has come back. */
void kw_rdma_tend_listeners(struct kw_rdma_transport *transport);

/* accept.c (control code) */

/* Accepts or rejects a connect request. */
void kw_rdma_admit(struct kw_rdma_transport *transport, const struct kw_rdma_event *request);

/* close.c (control code, but for the first) */

void kw_rdma_close_queue(struct kw_nvmf_queue *queue);
void kw_rdma_free_queue(struct kw_nvmf_queue *queue);
/* For one that was never opened, however far its set-up came. */
void kw_rdma_free_connection(struct kw_rdma_connection *connection);
void kw_rdma_on_event(struct kw_rdma_endpoint *endpoint, const struct kw_rdma_event *event);
void kw_rdma_on_qp_event(struct kw_rdma_endpoint *endpoint, enum ibv_event_type type);
void kw_rdma_tend_connections(struct kw_rdma_transport *transport);

/* lane.c (control code) */

struct kw_station *kw_station_for(struct kw_rdma_transport *transport, struct ibv_context *verbs,
				  struct kw_error *err);
/* It has no lanes. */
void kw_station_destroy(struct kw_station *station);
/* A lane with room for so many more completions. */
struct kw_lane *kw_lane_enter(struct kw_station *station, unsigned int reactor_index,
			      uint32_t cq_entries, struct kw_error *err);
void kw_lane_leave(struct kw_lane *lane, uint32_t cq_entries);

/* stats.c (control code) */

void kw_lane_add_stats(struct kw_lane_stats *total, const struct kw_lane *lane);
void kw_rdma_add_stats(struct kw_nvmf_transport *core, unsigned int reactor_index, json_t *entry);

/* ring.c */

/* Control code. Every receive starts as returned, for the reactor's first kw_ring_post(). */
int kw_ring_create(struct kw_receive_ring *ring, struct kw_lane *lane, uint32_t size,
		   struct kw_rdma_connection *owner, struct kw_error *err);
/* Takes one that was never created, too. */
void kw_ring_destroy(struct kw_receive_ring *ring);
void kw_ring_return(struct kw_receive *receive);
void kw_ring_post(struct kw_receive_ring *ring);

/* receive.c */

void kw_rdma_on_receive(struct kw_rdma_work *work, const struct ibv_wc *completion);
void kw_rdma_execute(struct kw_rdma_connection *connection, struct kw_rdma_slot *slot);
void kw_rdma_release(struct kw_rdma_connection *connection, struct kw_rdma_slot *slot);
void kw_rdma_transfer(struct kw_req *req);
void kw_rdma_drop_data(struct kw_req *req);
void kw_rdma_complete(struct kw_req *req, kw_status status);
/* For a work request that ended in an error. */
void kw_rdma_lost(struct kw_rdma_connection *connection, enum ibv_wc_status status);

/* send.c */

void kw_rdma_fetch(struct kw_rdma_connection *connection, struct kw_rdma_slot *slot);
void kw_rdma_answer(struct kw_rdma_connection *connection, struct kw_rdma_slot *slot,
		    kw_status status);
void kw_rdma_on_sent(struct kw_rdma_work *work, const struct ibv_wc *completion);
void kw_rdma_flush(struct kw_task *task);
void kw_rdma_on_watchdog(struct kw_timer *timer);

static inline const struct kw_keyed_sgl *kw_keyed_sgl_of(const struct kw_rdma_slot *slot)
{
	return (const struct kw_keyed_sgl *)&slot->req.cmd.sgl;
}
