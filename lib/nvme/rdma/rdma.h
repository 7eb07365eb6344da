/*
 * The host's RDMA transport. A link is one connection of a queue. It passes between the queue's
 * reactor and control code by tasks, each sent once, so neither ever waits for the other:
 *
 *   reactor:  connect          established, failed   disconnect      stopped         dead
 *   control:          dial ...                                  stop         destroy      free
 */
#pragma once

#include "nvme/bounce.h"
#include "nvme/transport.h"
#include "rdma/rdma.h"
#include "spec/rdma.h"

/* One reactor's completion queue on one device. */
struct kw_host_lane {
	struct kw_rdma_cq cq;
	unsigned int open_links; /* The reactor's; it polls while there are any. */
	/* Control code's */
	unsigned int reactor_id;
	unsigned int users;
	LIST_ENTRY(kw_host_lane) entry;
};

/* How far a slot's command has come. It ends once it is answered and its send has been released. */
struct kw_host_transfer {
	struct kw_rdma_work work;
	struct kw_host_link *link;
	STAILQ_ENTRY(kw_host_transfer) entry; /* In `line`, and then maybe in `unreleased`. */
	uint64_t chunks;		      /* Of the bounce buffer, a bit for each. */
	uint64_t result;
	uint32_t sequence; /* `posted`, with its own send counted. */
	kw_status status;
	bool awaits_answer;
	bool awaits_release;
	struct ibv_sge parts[2];
	struct ibv_send_wr request;
};

struct kw_host_receive {
	struct kw_rdma_work work;
	struct kw_host_link *link;
	struct ibv_sge part;
	struct ibv_recv_wr request;
};

STAILQ_HEAD(kw_host_transfers, kw_host_transfer);

struct kw_host_link {
	/* Fixed. The queue may be gone once `dead` has run. */
	struct kw_nvme_queue *queue;
	struct kw_reactor *reactor;
	unsigned int reactor_id;
	uint16_t qid;
	struct kw_nvme_session session;

	/* Set by control code before `established` */
	struct kw_host_lane *lane;
	struct kw_rdma_domain *domain;
	struct ibv_qp *qp;
	uint16_t depth;
	uint16_t receive_count;
	uint32_t send_limit;
	uint32_t capsule_data;
	bool sends_inline;
	struct kw_host_transfer *transfers;
	struct kw_host_receive *receives;
	/* The bounce buffer, then the commands, then the responses. */
	uint8_t *memory;
	size_t memory_size;
	uint32_t local_key;
	uint32_t remote_key;
	struct kw_nvme_cmd *capsules;

	/* The reactor's */
	bool is_open;
	bool is_polled;
	bool is_closing;
	/* Counts of sends: all of them, up to the last signalled one, and known to have ended. */
	uint32_t posted;
	uint32_t signalled;
	uint32_t retired;
	struct kw_bounce bounce;
	struct kw_host_transfers line;
	struct kw_host_transfers unreleased;
	struct ibv_recv_wr *spent_receives;
	struct kw_task flush;
	struct kw_timer explanation_timer;

	/* Control code's */
	struct kw_rdma_endpoint endpoint;
	unsigned int stale_tries;
	bool has_ended; /* The reactor is told nothing more, but for `stopped` and `dead`. */
	enum kw_nvme_ending ending;
	struct kw_error failure;
	LIST_ENTRY(kw_host_link) entry;

	struct kw_task dial;
	struct kw_task established;
	struct kw_task failed;
	struct kw_task stop;
	struct kw_task stopped;
	struct kw_task destroy;
	struct kw_task dead;
	struct kw_task free;
};

/* dial.c: control tasks */

void kw_host_link_dial(struct kw_task *task);
void kw_host_link_stop(struct kw_task *task);
void kw_host_link_destroy(struct kw_task *task);
void kw_host_link_free(struct kw_task *task);

/* equip.c: control code */

/* Gives it a queue pair and all that goes with one, on the device that its ID is bound to. */
int kw_host_link_equip(struct kw_host_link *link, struct kw_error *err);
/* Also after a failure of that. The queue pair must be destroyed, and its completions handled. */
void kw_host_link_strip(struct kw_host_link *link);

/* io.c: the reactor */

void kw_host_link_open(struct kw_host_link *link);
void kw_host_link_submit(struct kw_host_link *link, struct kw_nvme_slot *slot);
