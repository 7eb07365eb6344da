/*
 * The verbs plumbing that the target and the host share. Whatever may block is control code, with
 * the control lock: so are the creation and the destruction of every ID and queue pair, which keeps
 * their events from racing with them. Reactors only post work and poll completion queues.
 */
#pragma once

#include "env/dma.h"
#include "reactor/reactor.h"

#include <rdma/rdma_cma.h>

/* Users */

struct kw_rdma_user {
	/* Optional. Every second, and when a device has gone: let go of what is on it. */
	void (*tend)(struct kw_rdma_user *user);
	bool is_due;
	TAILQ_ENTRY(kw_rdma_user) link;
};

/* Call it before anything else here. With no device, the error says how to get one. */
int kw_rdma_join(struct kw_rdma_user *user, struct kw_error *err);
/* Its IDs and domains must be gone. May be called from any callback here. */
void kw_rdma_leave(struct kw_rdma_user *user);

/* Endpoints: a connection manager ID, with its queue pair if it has one */

/* Already acknowledged, so a handler may destroy the ID. */
struct kw_rdma_event {
	enum rdma_cm_event_type type;
	int status;
	struct rdma_cm_id *id;	     /* For a connect request, the new one. */
	uint8_t initiator_depth;     /* The most RDMA READs that the peer lets us have out. */
	uint8_t responder_resources; /* And the most that it wants to. */
	uint8_t data_length;
	uint8_t data[UINT8_MAX];
};

struct kw_rdma_endpoint {
	struct rdma_cm_id *id;
	void (*on_event)(struct kw_rdma_endpoint *endpoint, const struct kw_rdma_event *event);
	/* Optional: an asynchronous event of its queue pair. */
	void (*on_qp_event)(struct kw_rdma_endpoint *endpoint, enum ibv_event_type type);
};

int kw_rdma_endpoint_open(struct kw_rdma_endpoint *endpoint, struct kw_error *err);
/* Takes the ID of a connect request. */
void kw_rdma_endpoint_adopt(struct kw_rdma_endpoint *endpoint, struct rdma_cm_id *id);
/* Destroys the queue pair and the ID, if it has them. */
void kw_rdma_endpoint_close(struct kw_rdma_endpoint *endpoint);

/* Before it connects or accepts. 0 leaves the time to the fabric. */
void kw_rdma_set_ack_timeout(struct kw_rdma_endpoint *endpoint, uint32_t timeout_ms);

/* Devices */

/* The two roles have protection domains apart: a host's keys, which peers get, open no more. */
enum kw_rdma_role {
	KW_RDMA_TARGET,
	KW_RDMA_HOST,
};

/* One role's use of a device, with all DMA memory registered. Any thread may read it. */
struct kw_rdma_domain {
	const char *name;
	struct ibv_context *verbs;
	struct ibv_pd *pd;
	struct ibv_device_attr limits;
	bool is_iwarp;
	bool can_invalidate;
	int node; /* NUMA node, or KW_ANY_NODE. */
	struct kw_dma_subscriber memory;
};

/* For the device that an ID is bound to. Every caller with one role gets the same domain. */
struct kw_rdma_domain *kw_rdma_domain_get(struct ibv_context *verbs, enum kw_rdma_role role,
					  struct kw_error *err);
void kw_rdma_domain_put(struct kw_rdma_domain *shared);
/* The kernel cannot finish removing such a device until everything on it is destroyed. */
bool kw_rdma_domain_is_gone(const struct kw_rdma_domain *shared);

/* On the I/O path: the registration that holds all these bytes, or NULL. */
static inline const struct ibv_mr *kw_rdma_find_memory(const struct kw_rdma_domain *domain,
						       const void *address, size_t length)
{
	uintptr_t mapping;

	return kw_dma_lookup(&domain->memory, address, length, &mapping) ? (void *)mapping : NULL;
}

/* For a verb that failed with this errno. The error has the remedy if that may be memlock. */
int kw_rdma_fail(struct kw_error *err, int cause, const char *device, const char *what);

/* Completion queues */

/* Every work request's `wr_id`, signalled or not, is the address of one of these. */
struct kw_rdma_work {
	void (*done)(struct kw_rdma_work *work, const struct ibv_wc *completion);
};

struct kw_rdma_cq_stats {
	kw_counter polls;
	kw_counter idle_polls;
	kw_counter completions;
};

/* Polled by one reactor, which sleeps on its completion channel. */
struct kw_rdma_cq {
	struct ibv_cq *cq;
	struct ibv_comp_channel *channel;
	struct kw_rdma_domain *domain;
	uint32_t reserved; /* Control code's. */
	uint32_t most;	   /* That it grows to: the device's limit, unless its owner lowers it. */
	_Atomic uint32_t size;
	bool armed;
	/* Wake-ups. Acknowledging takes a mutex, and only destruction needs it done. */
	unsigned int unacknowledged;
	struct kw_poller poller;
	struct kw_watch watch;
	struct kw_rdma_cq_stats stats;
};

/* Control code. `entries` is only the size that it starts with. */
int kw_rdma_cq_create(struct kw_rdma_cq *cq, struct kw_rdma_domain *domain, uint32_t entries,
		      struct kw_error *err);
/* Makes room for so many more completions. False if the device cannot: use another queue. */
bool kw_rdma_cq_reserve(struct kw_rdma_cq *cq, uint32_t entries);
void kw_rdma_cq_unreserve(struct kw_rdma_cq *cq, uint32_t entries);
/* It is stopped, and its queue pairs are destroyed. */
void kw_rdma_cq_destroy(struct kw_rdma_cq *cq);

/* On its reactor. Starting returns 0 or -errno. */
int kw_rdma_cq_start(struct kw_rdma_cq *cq);
void kw_rdma_cq_stop(struct kw_rdma_cq *cq);
/*
 * Handles every completion that is in it now; not from inside a `done`. After a queue pair is
 * destroyed and this has run, nothing refers to its work any more.
 */
void kw_rdma_cq_drain(struct kw_rdma_cq *cq);

/*
 * Control code: gives the endpoint a reliable queue pair on `cq`, and on `srq` if that is not NULL.
 * `capacity` comes back as granted; its `max_inline_data` is 0 on a device that has none.
 */
int kw_rdma_create_qp(struct kw_rdma_endpoint *endpoint, struct kw_rdma_cq *cq, struct ibv_srq *srq,
		      struct ibv_qp_cap *capacity, struct kw_error *err);
