/* What the host core and a transport know of each other. A transport only moves commands. */
#pragma once

#include "net/net.h"
#include "nvme/nvme.h"

/* A command ID is a slot's index, and above that a count of the slot's uses. */
#define KW_NVME_SLOT_BITS 12
#define KW_NVME_SLOT_MASK ((1U << KW_NVME_SLOT_BITS) - 1)
/* The most commands that the core has on an admin queue at once. */
#define KW_NVME_DEPTH_MIN 6
/* The most data that one of them moves. A transport that bounces it needs that much room. */
#define KW_NVME_ADMIN_DATA_MAX (256 * KW_KIB)

/* One command in flight. */
struct kw_nvme_slot {
	struct kw_nvme_cmd cmd;		 /* The transport fills in the data pointer. */
	struct kw_nvme_request *request; /* NULL while the slot is free. */
	const struct iovec *iov;
	uint64_t deadline_ms; /* On the queue's clock. */
	uint32_t length;      /* Of the data, which goes the way of kw_cmd_direction(). */
	bool is_aborting;
	/* The data of a deallocation. */
	struct iovec range_iov;
	struct nvme_dsm_range range;
};

/* A command that is not block I/O. If its connection ends first, `then` is never called. */
struct kw_nvme_command {
	struct kw_nvme_request request;
	struct kw_nvme_queue *queue;
	struct kw_nvme_cmd cmd;
	struct iovec data;
	uint32_t timeout_ms; /* 0 for none. */
	uint64_t result;
	void (*then)(struct kw_nvme_command *command, kw_status status);
};

/* Where a controller is reached. Fixed once it is resolved. */
struct kw_nvme_route {
	union kw_address peer;
	union kw_address source;
	bool has_source;
	struct kw_pcie_drive *drive; /* NULL on a fabric. */
};

/* What a queue needs to know of one association with the controller. */
struct kw_nvme_session {
	uint32_t epoch; /* Counts the associations, from 1. */
	uint16_t cntlid;
	uint16_t depth;
	uint32_t capsule_data; /* The bytes that an I/O command may carry along. */
	uint32_t sgl_support;  /* SGLS */
	uint32_t max_transfer;
	uint64_t linger_ms;	    /* How long it may run our commands once we fall silent. */
	uint32_t transition_ms;	    /* ANATT; 0 if the controller does not report ANA. */
	uint32_t retry_delay_ms[4]; /* By a status's CRD field. */
};

TAILQ_HEAD(kw_nvme_requests, kw_nvme_request);

/* A transport embeds it, and reads the first group of fields. */
struct kw_nvme_queue {
	struct kw_nvme_ctrlr *ctrlr;
	const struct kw_nvme_transport *transport;
	const struct kw_nvme_options *options;
	const struct kw_nvme_route *route;
	struct kw_nvme_session session;
	struct kw_nvme_slot *slots;
	uint16_t capacity; /* Of `slots`; `session.depth` of them are used. */
	uint16_t qid;
	bool is_admin;

	enum {
		KW_QUEUE_DOWN,
		KW_QUEUE_DIALING,
		KW_QUEUE_READY,
		KW_QUEUE_HANGING_UP, /* Its requests stay in their slots meanwhile. */
	} state;
	_Atomic uint32_t ready_epoch; /* Equals the controller's only while I/O may be sent. */
	uint16_t free_count;
	uint16_t *free_slots;
	struct kw_nvme_requests parked;
	struct kw_nvme_requests delayed;
	struct kw_nvme_requests held; /* Writes that association `held_epoch` may still run. */
	uint32_t held_epoch;
	bool has_connected;
	kw_nvme_detour *detour;
	struct kw_task pump;
	struct kw_task *closed; /* Set once its owner has closed it. */

	/*
	 * The clock advances by one period each time the timer fires. So no command reads the time,
	 * and a reactor that was not polled for a while does not blame the target.
	 */
	struct kw_timer timer;
	uint32_t period_ms;
	uint64_t clock_ms;
	uint64_t dial_deadline_ms;
	uint64_t waited_ms; /* For a connection, with requests parked. */
	uint32_t dial_failures;
	uint32_t spent_epoch; /* This queue may not join that association again. */

	struct kw_nvme_command connect;
	struct nvmf_connect_data connect_data;
	struct kw_nvme_auth *auth; /* NULL until it first authenticates. */
};

/*
 * What a drive has beyond a fabric. Its transport enables the controller as the admin queue
 * connects, disables it as that disconnects, and bounds the time of both.
 */
struct kw_nvme_drive_ops {
	/* Control code, which may block: takes the device, and reads its capabilities. */
	int (*open)(struct kw_nvme_ctrlr *ctrlr, struct kw_error *err);
	/* The service reactor: starts to shut it down and give it back. True once that is done. */
	bool (*close)(struct kw_pcie_drive *drive);
	void (*free)(struct kw_pcie_drive *drive);
	/* The queue's reactor: asks the drive to give the command up. */
	void (*abort)(struct kw_nvme_queue *queue, const struct kw_nvme_slot *slot);
};

struct kw_nvme_transport {
	const char *name;
	uint8_t trtype;			       /* As in the discovery log. */
	uint32_t max_transfer;		       /* A power of two; the controller may allow less. */
	const struct kw_nvme_drive_ops *drive; /* NULL for a fabric. */

	/* Control code, which may block: checks the address, and fills in what `id` leaves out. */
	int (*resolve)(struct kw_transport_id *id, struct kw_nvme_route *route,
		       struct kw_error *err);
	/* Returns a zeroed queue with room for so many commands, or NULL. Any thread. */
	struct kw_nvme_queue *(*create)(uint16_t capacity);
	void (*destroy)(struct kw_nvme_queue *queue);

	/* The rest run on the queue's reactor, and never block. */

	/* Leads to kw_nvme_queue_ready(), on fabrics by kw_nvme_fabrics_connect(), or fails. */
	void (*connect)(struct kw_nvme_queue *queue);
	/*
	 * Forgets every command. With `discard`, what has not left yet must never arrive. May be
	 * called from inside kw_nvme_complete() and kw_nvme_queue_fail().
	 *
	 * True if nothing will touch a buffer again. Otherwise kw_nvme_queue_disconnected() says so
	 * later, without waiting for the peer. Only I/O queues keep their buffers until then, so an
	 * admin command's data must never be given to a device in place.
	 */
	bool (*disconnect)(struct kw_nvme_queue *queue, bool discard);
	/* Takes the command, to send with the others of this pass. Neither completes nor fails. */
	void (*submit)(struct kw_nvme_queue *queue, struct kw_nvme_slot *slot);
	/* Fabrics only. `command` has its queue, time-out and `then`; its result is the value. */
	void (*get_register)(struct kw_nvme_command *command, uint32_t offset);
	void (*set_register)(struct kw_nvme_command *command, uint32_t offset, uint32_t value);
};

extern const struct kw_nvme_transport kw_nvme_tcp;
extern const struct kw_nvme_transport kw_nvme_rdma;
extern const struct kw_nvme_transport kw_nvme_pcie;

/* For transports */

/* NULL unless a command with that ID is in flight. */
static inline struct kw_nvme_slot *kw_nvme_find_slot(struct kw_nvme_queue *queue, uint16_t cid)
{
	if (kw_unlikely((cid & KW_NVME_SLOT_MASK) >= queue->capacity))
		return NULL;
	struct kw_nvme_slot *slot = &queue->slots[cid & KW_NVME_SLOT_MASK];

	return slot->request && slot->cmd.cid == cid ? slot : NULL;
}

/* Frees the slot and tells the caller, who may submit more or end the connection. */
void kw_nvme_complete(struct kw_nvme_queue *queue, struct kw_nvme_slot *slot, kw_status status,
		      uint64_t result);
/* While it connects, before its first command: for a connection that holds fewer than was asked. */
void kw_nvme_queue_set_depth(struct kw_nvme_queue *queue, uint16_t depth);
void kw_nvme_queue_ready(struct kw_nvme_queue *queue);
/* May free the queue. Not from inside a call from the core. */
void kw_nvme_queue_disconnected(struct kw_nvme_queue *queue);

enum kw_nvme_ending {
	KW_ENDED_BY_US, /* The target may not know, and may still run our commands. */
	KW_ENDED_BY_PEER,
};

/* Disconnects the queue, and starts the recovery. */
void kw_nvme_queue_fail(struct kw_nvme_queue *queue, enum kw_nvme_ending ending, const char *format,
			...) KW_PRINTF(3);

/* What the fabrics have in common */

int kw_nvme_fabrics_resolve(struct kw_transport_id *id, struct kw_nvme_route *route,
			    struct kw_error *err);
void kw_nvme_fabrics_connect(struct kw_nvme_queue *queue);
void kw_nvme_fabrics_get_register(struct kw_nvme_command *command, uint32_t offset);
void kw_nvme_fabrics_set_register(struct kw_nvme_command *command, uint32_t offset, uint32_t value);
