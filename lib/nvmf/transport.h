/*
 * What the target's core and its transports know of each other. The core decides what a command
 * means; a transport only moves bytes.
 *
 * A request's life: kw_req_parse(), the transport finds a buffer and fetches the host's data,
 * kw_req_execute(), the transport sends the data and the completion. After a refusal at any step
 * only the completion remains.
 */
#pragma once

#include "bdev/bdev.h"
#include "net/tls.h"
#include "rpc/rpc.h"

struct kw_command;
struct kw_group;
struct kw_nvmf_ctrlr;
struct kw_packing;
struct kw_subsystem;
struct kw_unpacking;

extern struct kw_log_flag kw_nvmf_log;

/* Transports */

struct kw_nvmf_options {
	uint32_t max_queue_depth;
	uint32_t max_admin_depth;
	uint32_t max_io_queues;
	uint32_t in_capsule_size;
	uint32_t max_io_size;
	uint32_t buffer_count;
	uint32_t keep_alive_unit_ms;
	uint32_t min_keep_alive_ms;
	uint16_t masked_oncs;
	bool masks_fused;
};

struct kw_nvmf_transport {
	const struct kw_nvmf_transport_ops *ops;
	struct kw_nvmf_options options;
	struct kw_buffer_pool **pools; /* One for each pinned reactor. */
	json_t *settings;
	struct kw_record *record;
	TAILQ_ENTRY(kw_nvmf_transport) link;
};

/* Queues */

enum kw_queue_state {
	KW_QUEUE_NEW,
	KW_QUEUE_CONNECTING,
	KW_QUEUE_AUTHENTICATING,
	KW_QUEUE_ADMIN,
	KW_QUEUE_IO,
	KW_QUEUE_CLOSED,
};

struct kw_traffic {
	kw_counter reads;
	kw_counter writes;
	kw_counter bytes_read;
	kw_counter bytes_written;
};

/* A queue's fused commands. See fused.c. */
struct kw_fusion {
	bool expects_second;
	struct kw_req *first; /* The last command, if it is a first half that has not failed. */
	LIST_HEAD(, kw_req) parked;
	char *cells;
	void *free_cell;
	uint32_t cells_touched;
};

/* The most commands that a queue may have outstanding before its Connect gives its size. */
#define KW_UNCONNECTED_DEPTH 32

/* Embedded in a transport's connection, and owned by one reactor at a time. */
struct kw_nvmf_queue {
	struct kw_nvmf_transport *transport;
	enum kw_queue_state state;
	uint32_t depth; /* The most commands that may be outstanding. */
	uint16_t qid;
	uint16_t head;
	bool flow_control;
	/* Counts the requests that the core is executing. A transport may add work of its own. */
	struct kw_gate gate;
	struct kw_buffer_share buffers; /* Has no pool until the queue is on a pinned reactor. */
	/* Limits of the transport's own, or 0: for this queue, and for any on its device. */
	uint32_t max_depth;
	uint32_t device_depth;
	union kw_address local;
	union kw_address peer;
	uint64_t tls_serial; /* The tag that came with its session's key; 0 for plain text. */

	/* The core's. */
	struct kw_group *group;
	struct kw_subsystem *subsystem;
	struct kw_nvmf_ctrlr *ctrlr;
	struct kw_traffic traffic;
	uint32_t writes_in_flight;
	atomic_bool has_orphaned_writes; /* It closed with some, and they are not over. */
	uint64_t orphan_buckets;	 /* Those in which it is counted; see orphans.h. */
	struct kw_timer deadline;	 /* For Connect, authentication, or the next Keep Alive. */
	uint8_t confined_commands;
	TAILQ_ENTRY(kw_nvmf_queue) group_link;
	struct kw_fusion fusion;

	/* Control code's. */
	struct kw_task gone;
	bool is_placed;
	bool is_placed_as_admin;
	bool is_unproven; /* Its host has a key, and has yet to prove that on this queue. */
	TAILQ_ENTRY(kw_nvmf_queue) unproven_link;
	struct kw_queue_auth *auth;
	union kw_address listen_address;
	TAILQ_ENTRY(kw_nvmf_queue) ctrlr_link;

	/* For a live upgrade. The transport sets the first before it opens the queue. */
	bool can_be_handed_over;
	bool is_paused;
	uint64_t inherited_deadline_ticks; /* Until it is resumed; 0 if it has none. */
};

/*
 * Control code, for a transport that knows a queue's kind before Connect and cannot move it later:
 * chooses its pinned reactor, and returns that one's index. Undo it if the queue is never opened.
 */
unsigned int kw_nvmf_queue_place(struct kw_nvmf_queue *queue, bool admin, int near_node);
void kw_nvmf_queue_unplace(struct kw_nvmf_queue *queue);
/* On that reactor, or else on the service reactor. `transport`, `local` and `peer` are set. */
void kw_nvmf_queue_open(struct kw_nvmf_queue *queue);
/* From the packing for a live upgrade until that has failed: a successor may serve the queues. */
bool kw_nvmf_queues_are_offered(void);
/* False while too many queues wait for their Connect. */
bool kw_nvmf_has_room(void);
/*
 * On the service reactor, when the queues there for which `competes` is true have taken all their
 * places: closes some, if one address has more than its share.
 */
void kw_nvmf_make_room(bool (*competes)(struct kw_nvmf_queue *queue), const char *cause);
/* For kw_tls_accept(). */
kw_tls_find_keys kw_nvmf_find_tls_keys;
/* Control code: closes the queue on its reactor, with a warning if `cause` is not NULL. */
void kw_nvmf_queue_disconnect(struct kw_nvmf_queue *queue, const char *cause);
/* On the queue's reactor. Both may be repeated; the queue lasts at least until the pass ends. */
void kw_nvmf_queue_close(struct kw_nvmf_queue *queue);
/* Closes it with one warning, which names the peer and the given cause. */
void kw_nvmf_queue_fail(struct kw_nvmf_queue *queue, const char *format, ...) KW_PRINTF(2);

/* Requests */

enum kw_req_trait {
	/*
	 * Its data may stay where it was received, if it is executed at once. Should it be left
	 * pending, the data is still unread: move it before returning to the reactor.
	 */
	KW_REQ_INLINE = 0x1,
	/* A read that kw_req_borrow() may serve in place of kw_req_execute(). */
	KW_REQ_LENDABLE = 0x2,
	/*
	 * It may wait long for a rate limit, and so should hold nothing that others need. Call
	 * kw_req_await_turn() before finding a buffer, and keep a capsule's data in private memory.
	 */
	KW_REQ_LIMITED = 0x8,
	/* The core's: a Copy of which a predecessor did the ranges before `next_range`. */
	KW_REQ_BEGUN = 0x10,
	/* The core's: its host was preempted while it was being executed. */
	KW_REQ_PREEMPTED = 0x20,
	/* Half of a fused pair. Call kw_fused_withdraw() to answer it without executing it. */
	KW_REQ_FUSED = 0x4,
	/* The core's: its namespace is guarded; it is in its group's list of such requests. */
	KW_REQ_GUARDED = 0x40,
	KW_REQ_LISTED = 0x80,
};

struct kw_fused_half {
	struct kw_req *partner;
	kw_status status;
	bool has_cell;
	bool is_parked; /* Its data came first, and the pair has yet to enter its namespace. */
	LIST_ENTRY(kw_req) link;
};

struct kw_req {
	/* The transport sets these, and the data's address before execution. */
	struct kw_nvme_cmd cmd;
	struct iovec data;

	/* The core's. */
	struct kw_nvmf_queue *queue;
	uint8_t traits;
	uint16_t next_range;
	kw_status status;
	uint64_t result;
	const struct kw_command *command;
	uint64_t namespace_serial;
	LIST_ENTRY(kw_req) guarded_link;
	union {
		struct kw_io io;
		struct {
			struct kw_task task;
			struct kw_timer pause;
			uint32_t paused_ms;
		};
	};
	struct kw_fused_half half;
	struct kw_sender sender;
};

kw_status kw_req_check_waiting(const struct kw_sender *sender);

/* Before its first use. */
static inline void kw_req_init(struct kw_req *req, struct kw_nvmf_queue *queue)
{
	req->queue = queue;
	req->sender = (struct kw_sender){
		.flow = queue,
		.check = kw_req_check_waiting,
		.is_paused = &queue->is_paused,
	};
}

/*
 * Takes the command off its queue and checks it. `sgl_status` is what the transport made of the
 * data pointer. After success, the data's length is at most the transport's `max_io_size`.
 */
kw_status kw_req_parse(struct kw_req *req, kw_status sgl_status);
/* Returns the status, or KW_STATUS_PENDING if the transport's `complete` will bring it. */
kw_status kw_req_execute(struct kw_req *req);
/* It counts as executing until the transport's `transfer` or `complete`, perhaps called here. */
void kw_req_await_turn(struct kw_req *req);
/* As kw_bdev_borrow(), and with its rules. After NULL, execute the request as usual. */
const void *kw_req_borrow(struct kw_req *req);
void kw_req_end_loan(struct kw_req *req, bool used);
void kw_fused_withdraw(struct kw_req *req);

/* Such a request is pending, but waits for its host and not for a disk. */
static inline bool kw_req_awaits_partner(const struct kw_req *req)
{
	return req->traits & KW_REQ_FUSED && req->half.is_parked;
}

/* For a command whose data should be among the `capsule_length` bytes that came with it. */
static inline kw_status kw_check_capsule_sgl(const struct kw_nvme_cmd *cmd, uint32_t capsule_length)
{
	const struct kw_sgl *sgl = &cmd->sgl;

	if (sgl->type != KW_SGL_IN_CAPSULE || kw_cmd_direction(cmd) == KW_TO_HOST)
		return NVME_SC_SGL_INVALID_TYPE;
	if (sgl->address > capsule_length)
		return NVME_SC_SGL_INVALID_OFFSET;
	return sgl->length <= capsule_length - sgl->address ? NVME_SC_SUCCESS
							    : NVME_SC_SGL_INVALID_DATA;
}

static inline struct kw_nvme_cpl kw_req_completion(const struct kw_req *req, kw_status status)
{
	return (struct kw_nvme_cpl){
		.result = req->result,
		.sq_head = req->queue->flow_control ? req->queue->head : UINT16_MAX,
		.sq_id = req->queue->qid,
		.cid = req->cmd.cid,
		.status_and_phase = status << 1,
	};
}

struct kw_nvmf_transport_ops {
	const char *name;
	enum nvmf_trtype type;
	union nvmf_tsas address_subtype; /* For the discovery log. */
	uint32_t default_in_capsule_size;
	uint32_t sgl_support;	     /* Identify's SGLS. */
	const char *const *settings; /* The parameters that only it reports. Ends with NULL. */

	/* Control code */
	/* Returns a transport whose `ops` and `options` are set. */
	struct kw_nvmf_transport *(*create)(const struct kw_nvmf_options *options,
					    const struct kw_args *args, struct kw_error *err);
	void (*destroy)(struct kw_nvmf_transport *transport);
	/* Returns what `unlisten` takes, or NULL. */
	void *(*listen)(struct kw_nvmf_transport *transport, const union kw_address *address,
			struct kw_error *err);
	/* Optional: the same for a listener that serves only TLS. */
	void *(*listen_securely)(struct kw_nvmf_transport *transport,
				 const union kw_address *address, struct kw_error *err);
	void (*unlisten)(void *listener);
	/* The queue is closed and its gate has drained. */
	void (*free_queue)(struct kw_nvmf_queue *queue);
	/* Optional: adds to its entry in nvmf_get_stats. */
	void (*add_stats)(struct kw_nvmf_transport *transport, unsigned int reactor_index,
			  json_t *entry);

	/* On the queue's reactor */
	void (*complete)(struct kw_req *req, kw_status status);
	/* The request has had its turn: find its buffer, and carry on. */
	void (*transfer)(struct kw_req *req);
	/* Visits each request that it has yet to `complete`. The queue may be closed. */
	void (*visit_executing)(struct kw_nvmf_queue *queue,
				void (*visit)(struct kw_req *req, void *arg), void *arg);
	/* The core has copied the data of a request that it is executing: let go of the buffer. */
	void (*drop_data)(struct kw_req *req);
	/* Cuts the peer off, and lets go of every request that is not being executed. */
	void (*close)(struct kw_nvmf_queue *queue);
	/* Connect moves a queue that was not placed: it leaves one reactor, and joins another. */
	void (*leave)(struct kw_nvmf_queue *queue);
	void (*join)(struct kw_nvmf_queue *queue);

	/* Only for queues that can be handed over. All but `unpack` run on the queue's reactor. */
	/* Stops using the connection, and starts no further request. */
	void (*pause)(struct kw_nvmf_queue *queue);
	/* Describes the connection and its requests, none of which is in a back end. */
	json_t *(*pack)(struct kw_nvmf_queue *queue, struct kw_packing *packing);
	/* Returns a queue that is not open and has only its `transport` set, or NULL. */
	struct kw_nvmf_queue *(*unpack)(struct kw_nvmf_transport *transport, const json_t *packed,
					const struct kw_unpacking *unpacking);
	/* Carries on after `pause` or `unpack`. */
	void (*resume)(struct kw_nvmf_queue *queue);
};

extern const struct kw_nvmf_transport_ops kw_nvmf_rdma;
extern const struct kw_nvmf_transport_ops kw_nvmf_tcp;
