/*
 * The NVMe host. Control code attaches a controller; each reactor that will use it opens a queue
 * and submits requests there. The service reactor keeps the controller alive and reconnects it.
 */
#pragma once

#include "dhchap/dhchap.h"
#include "keyring/keyring.h"
#include "reactor/reactor.h"
#include "spec/spec.h"

struct kw_nvme_ctrlr;
struct kw_nvme_queue;

#define KW_NVME_DEFAULT_PORT "4420"
/* In one command, but for a deallocation. */
#define KW_NVME_BLOCKS_MAX 65536U

/* Controllers (control code) */

/* A zero means the default. */
struct kw_nvme_rdma_options {
	uint32_t retry_count; /* Of a packet that is not acknowledged; 7 at most, and by default. */
	uint32_t ack_timeout; /* The time is 4.096 us times two to this power. */
	uint32_t tos;
	uint32_t max_cq_size;
	uint32_t resolve_timeout_ms;
};

/* A zero means the default, which for a time-out is never "none". */
struct kw_nvme_options {
	struct kw_transport_id id; /* With no `hostnqn`, the machine's is used. */
	bool header_digest;
	bool data_digest;
	struct kw_key *psk;	/* For TLS, or NULL. The controller takes a reference of its own. */
	bool lasting_discovery; /* Asks a discovery service for keep-alive and events. */
	struct kw_nvme_rdma_options rdma;
	struct kw_dhchap_credentials dhchap; /* A controller takes references of its own. */
	uint32_t io_queues;		     /* How many to ask for. */
	uint32_t queue_size; /* Commands in flight on each; the target may allow fewer. */
	uint32_t keep_alive_ms;
	uint32_t connect_timeout_ms; /* For each step of connecting. */
	uint32_t io_timeout_ms;
	uint32_t admin_timeout_ms;
	int32_t retry_count; /* After a command's first failure. 0 is none, and -1 has no bound. */

	/*
	 * While the controller is away, requests wait for `fast_io_fail_sec` and then fail. With
	 * no `loss_timeout_sec` they wait for `io_timeout_ms`, and otherwise by default until the
	 * controller is given up, which -1 and 0 never do.
	 */
	int32_t loss_timeout_sec;
	uint32_t reconnect_delay_sec;
	uint32_t fast_io_fail_sec;
	/* A first attempt that fails is treated as a lost connection, and does not end it. */
	bool keeps_trying;
	/* It touches no target or drive until kw_nvme_wake(), and requests wait for that. */
	bool starts_dormant;

	/* Optional. A control task: the namespaces or the state may have changed. */
	void (*changed)(void *context);
	void *context;
};

/* Fills in an empty `nqn` with the machine's, and gives the host ID that goes with it. */
int kw_nvme_host_identity(char nqn[KW_NQN_MAX + 1], uint8_t id[16], struct kw_error *err);
/* Whether the ID names a local drive, which has no subsystem to name or discover. */
bool kw_nvme_is_drive(const struct kw_transport_id *id);

/* Waits for the peer, so call it without the control lock. */
struct kw_nvme_ctrlr *kw_nvme_attach(const struct kw_nvme_options *options, struct kw_error *err);
/* Its first half, which waits only for a name look-up or the bus. Always detach the result. */
struct kw_nvme_ctrlr *kw_nvme_start_attach(const struct kw_nvme_options *options,
					   struct kw_error *err);
/* Its second half, which does not wait once the controller's `attempts` is above 0. */
int kw_nvme_finish_attach(struct kw_nvme_ctrlr *ctrlr, struct kw_error *err);
/*
 * Shuts the controller down and releases it, waiting a bounded time; call it without the control
 * lock. Queues that are still open after a second fail their requests, and must still be closed.
 */
void kw_nvme_detach(struct kw_nvme_ctrlr *ctrlr);
/* Its first half, with the control lock. `changed` ends now; `done` will be a control task. */
void kw_nvme_start_detach(struct kw_nvme_ctrlr *ctrlr, struct kw_task *done);
/* Its second half, which need not wait for `done`. */
void kw_nvme_release(struct kw_nvme_ctrlr *ctrlr);
/* Drops every connection, and reconnects. Does not wait. */
void kw_nvme_reset(struct kw_nvme_ctrlr *ctrlr);
/* The options in force. The caller releases their `dhchap`; `psk` stays the controller's. */
void kw_nvme_copy_options(struct kw_nvme_ctrlr *ctrlr, struct kw_nvme_options *options);
/* For the queues that connect from now on. The policy stays. */
int kw_nvme_set_keys(struct kw_nvme_ctrlr *ctrlr, const struct kw_dhchap_credentials *keys,
		     struct kw_error *err);

enum kw_nvme_state {
	KW_NVME_CONNECTING,
	KW_NVME_LIVE,
	KW_NVME_WAITING, /* For the next attempt to connect. */
	KW_NVME_GONE,	 /* Given up, removed or detached, for good. */
};

struct kw_nvme_ctrlr_info {
	struct kw_transport_id id; /* With the defaults filled in. */
	enum kw_nvme_state state;
	uint32_t attempts; /* To connect, that have ended either way. */
	char failure[256]; /* Why it last lost its connection, or could not make one. */
	uint16_t cntlid;
	uint16_t vendor_id;
	uint16_t admin_commands; /* OACS */
	uint8_t multipath;	 /* CMIC */
	uint32_t version;
	bool reports_discovery;
	uint32_t discovery_changes;  /* Events that this connection has had. */
	char subnqn[KW_NQN_MAX + 1]; /* A drive's own, which is not in `id`. */
	char model[41];
	char serial[21];
	char firmware[9];
	uint32_t io_queues; /* As granted. */
	uint32_t queue_size;
	uint32_t max_transfer;	   /* Bytes in one read or write. */
	uint32_t max_zeroes;	   /* Bytes in one Write Zeroes; 0 if there is no such command. */
	uint32_t max_unmap_blocks; /* 0 if it cannot deallocate. */
	uint32_t shutdown_ms;	   /* How long a drive is given to shut down; 0 on a fabric. */
	bool has_write_cache;
	bool can_compare;
};

/* Any thread. */
void kw_nvme_describe(struct kw_nvme_ctrlr *ctrlr, struct kw_nvme_ctrlr_info *info);
/* Reads the SMART log. Waits for the controller, so call it without the control lock. */
int kw_nvme_read_health(struct kw_nvme_ctrlr *ctrlr, struct nvme_smart_log *log,
			struct kw_error *err);

/* A copy of what was known about a namespace. It names one disk, never a later one with its ID. */
struct kw_nvme_ns {
	uint32_t nsid;
	uint32_t block_size;
	uint32_t place; /* With `incarnation`, how the host recognises the disk. */
	uint32_t incarnation;
	uint64_t block_count;
	const char *unusable; /* Why it takes no I/O from us, or NULL. */
	/* The target's identifiers; all zeros if it gives none. */
	uint8_t uuid[16];
	uint8_t nguid[16];
	uint8_t eui64[8];
	/* Hints, in blocks; 0 if there is none. */
	uint32_t optimal_boundary;
	uint32_t optimal_write_size;
	uint32_t write_granularity;
	uint32_t write_alignment;
	uint32_t unmap_granularity;
	uint32_t unmap_alignment;
	bool read_only;
	bool unmap_zeroes;
	bool shared;
};

/* Any thread. The active namespaces by ID, for the caller to free(). Returns how many, or -1. */
int kw_nvme_namespaces(struct kw_nvme_ctrlr *ctrlr, struct kw_nvme_ns **list, struct kw_error *err);

bool kw_nvme_has_identifier(const struct kw_nvme_ns *ns);
bool kw_nvme_identifiers_match(const struct kw_nvme_ns *a, const struct kw_nvme_ns *b);
/* Any thread. An NVME_ANA_STATE_, or 0 if the controller has stated none. */
uint8_t kw_nvme_ana_state(const struct kw_nvme_ctrlr *ctrlr, const struct kw_nvme_ns *ns);

/*
 * Reads the discovery log at `options->id`, without the control lock. Gives the I/O subsystems
 * that the same transport reaches, ready to attach, for the caller to free(). Returns how many,
 * or -1.
 */
int kw_nvme_discover(const struct kw_nvme_options *options, struct kw_transport_id **list,
		     struct kw_error *err);

/* Queues (on the reactor that owns them, which may be an embedded one) */

/* Connects in the background; requests wait meanwhile. Fails if the target has no queue left. */
struct kw_nvme_queue *kw_nvme_queue_open(struct kw_nvme_ctrlr *ctrlr, struct kw_error *err);
/* Any thread may ask. */
bool kw_nvme_queue_is_connected(const struct kw_nvme_queue *queue);
/*
 * Once no device can touch their buffers: fails the requests it still has, frees it, and defers
 * `closed`. Keep the reactor polled until then. Not from inside a request's `done`.
 */
void kw_nvme_queue_close(struct kw_nvme_queue *queue, struct kw_task *closed);

/* The caller owns it, sets the first group of fields, and gets them back unchanged. */
struct kw_nvme_request {
	const struct kw_nvme_ns *ns;
	/* nvme_cmd_read, _write, _compare, _flush, _write_zeroes, or _dsm to deallocate. */
	uint8_t opcode;
	uint16_t control;     /* NVME_IO_FUA, NVME_IO_DEAC. */
	uint32_t block_count; /* Within the controller's limit, and KW_NVME_BLOCKS_MAX. */
	uint64_t lba;
	const struct iovec *iov; /* Covers `block_count` blocks, for a read, write or compare. */
	void (*done)(struct kw_nvme_request *request, kw_status status);
	/* Optional: from this time, in ticks, it is cancelled rather than sent or sent again. */
	const _Atomic uint64_t *lease;

	/* The host's. */
	TAILQ_ENTRY(kw_nvme_request) link;
	uint64_t not_before_ticks;
	uint64_t blocked_since_ticks; /* When an ANA state first turned it away, or 0. */
	uint32_t failures;
	uint32_t losses;
	uint32_t paths_tried; /* For the detour's own use; 0 at submission. */
	bool is_stale;	      /* Its lease was seen to end, which a late renewal cannot undo. */
	bool blames_path;     /* While it is delayed: another path need not wait. */
};

/*
 * Always calls `done` later, never from inside a submission; `done` may submit. There is no "busy":
 * what the queue cannot take yet is parked. Commands leave together, at the end of the pass or on
 * kw_reactor_flush().
 */
void kw_nvme_submit(struct kw_nvme_queue *queue, struct kw_nvme_request *request);
/* Makes this copy of a namespace void, so that its requests fail rather than wait or be retried. */
void kw_nvme_cancel(struct kw_nvme_queue *queue, struct kw_nvme_ns *ns);

/* Several paths to one namespace (on the queue's reactor, unless stated) */

enum kw_nvme_access {
	KW_ACCESS_NONE,
	KW_ACCESS_NON_OPTIMIZED,
	KW_ACCESS_OPTIMIZED,
};

/*
 * Asked about a request that its queue cannot serve now, and that the target can no longer run.
 * To move it, sets its `ns` and returns another queue of this reactor. With `last_chance`, a
 * request that stays will fail.
 */
typedef struct kw_nvme_queue *kw_nvme_detour(struct kw_nvme_request *request, bool last_chance);

void kw_nvme_queue_set_detour(struct kw_nvme_queue *queue, kw_nvme_detour *detour);
/* Any thread: how well the queue would serve the namespace at this moment. */
enum kw_nvme_access kw_nvme_access(const struct kw_nvme_queue *queue, const struct kw_nvme_ns *ns);
/* For a queue that is passed over: an idle one does not see that it must connect again. */
void kw_nvme_queue_revive(struct kw_nvme_queue *queue);
/* Whether its controller is live, and it has yet to make its first connection. */
bool kw_nvme_queue_is_new(const struct kw_nvme_queue *queue);
/* For a connected queue: the commands in flight, or UINT32_MAX if it is full. */
uint32_t kw_nvme_queue_load(const struct kw_nvme_queue *queue);
/* Whether the time-outs would let a request that has been `blocked_since_ticks` wait here. */
bool kw_nvme_is_worth_waiting(struct kw_nvme_queue *queue, const struct kw_nvme_ns *ns,
			      uint64_t blocked_since_ticks);
/* Whether it has a request for this copy of a namespace. */
bool kw_nvme_queue_serves(const struct kw_nvme_queue *queue, const struct kw_nvme_ns *ns);
