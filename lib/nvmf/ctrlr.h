/* Controllers, and the commands that they serve. */
#pragma once

#include "nvmf/target.h"

#define KW_NVME_VERSION 0x10400
#define KW_MAX_EVENT_REQUESTS 4
#define KW_FEATURE_SAVE_BIT (1U << 31)
/* There is no sensor, and hosts would show 0 K as -273 C. */
#define KW_NOMINAL_KELVIN 298
#define KW_WARNING_KELVIN 343

/* A status that no retry can mend. */
#define KW_REFUSED(code) ((kw_status)((code) | NVME_SC_DNR))
#define KW_BAD_FIELD KW_REFUSED(NVME_SC_INVALID_FIELD)
#define KW_BAD_LENGTH KW_REFUSED(NVME_SC_SGL_INVALID_DATA)
#define KW_BAD_NAMESPACE KW_REFUSED(NVME_SC_INVALID_NS)
#define KW_BAD_OPCODE KW_REFUSED(NVME_SC_INVALID_OPCODE)
#define KW_BAD_SEQUENCE KW_REFUSED(NVME_SC_CMD_SEQ_ERROR)

enum kw_event {
	KW_EVENT_TEMPERATURE,
	KW_EVENT_NAMESPACES,
	KW_EVENT_DISCOVERY,
	KW_EVENT_RESERVATION,
	KW_EVENT_ANA,
};

/* Both masks have a bit for each kw_event. */
struct kw_events {
	struct kw_req *requests[KW_MAX_EVENT_REQUESTS];
	unsigned int request_count;
	uint32_t pending;
	uint32_t masked; /* Reported, and its log not yet read. */
};

struct kw_features {
	uint32_t arbitration;
	uint32_t error_recovery;
	uint32_t write_atomicity;
	uint32_t enabled_events;
	uint32_t keep_alive_ms;
	uint32_t over_kelvin;
	uint32_t under_kelvin;
};

/* Of a controller's ANA log, since its last reset. */
struct kw_ana_changes {
	uint64_t changes;
	uint32_t *group_changes; /* By group less one. */
	bool is_unannounced;
	bool is_unread;
};

#define KW_MAX_NOTICES 32

/* The Reservation Notification log, oldest first. */
struct kw_notices {
	struct kw_notice {
		uint64_t number;
		uint32_t nsid;
		uint8_t type;
	} list[KW_MAX_NOTICES];
	unsigned int count;
	uint64_t last_number;
	uint8_t *masks; /* By NSID less one, once the host has set any. */
};

/* One association with a host. It is freed after the last of its queues. */
struct kw_nvmf_ctrlr {
	struct kw_subsystem *subsystem;
	struct kw_nvmf_transport *transport;
	uint16_t cntlid;
	uint8_t hostid[16];
	char hostnqn[KW_NQN_MAX + 1];
	union kw_address listen_address; /* Of its admin queue. */
	_Atomic uint8_t *access;	 /* By NSID less one; see access.h. */
	struct kw_orphans *orphans;

	/* Control code's. */
	struct kw_queue_list queues;
	struct kw_nvmf_queue *admin; /* NULL once the controller has ended. */
	uint32_t io_queue_count;
	uint32_t configuration;
	bool needs_flush; /* At the next shutdown. */
	struct kw_features features;
	struct kw_features default_features;
	struct kw_notices notices;
	bool was_preempted;		/* While it had commands in flight. */
	struct kw_traffic past_traffic; /* Of the queues that are gone. */
	bool *changed_namespaces;	/* By NSID less one. */
	struct kw_ana_changes ana;
	struct kw_host_account *account; /* NULL if its host has no metrics of its own. */
	TAILQ_ENTRY(kw_nvmf_ctrlr) link;

	kw_lease lease; /* Runs out with the keep-alive time-out, and is then never renewed. */
	atomic_bool ready;
	atomic_bool flushing;
	atomic_bool is_fatal; /* CSTS.CFS, until a reset. */

	/* The admin queue's reactor's. */
	struct kw_events events;
	uint32_t keep_alive_ms;
	struct kw_io flush;
	uint32_t flushed_nsid;
	struct kw_nvmf_queue *flush_queue;
};

/* Controllers (control code) */

/* Fails with -EBUSY if every identifier is taken, or -ENOMEM. */
int kw_ctrlr_create(struct kw_nvmf_ctrlr **created, struct kw_subsystem *subsystem,
		    struct kw_nvmf_transport *transport, const char *hostnqn);
/* The same with a free ID, and with what kw_orphans_find_sibling() would give. */
int kw_ctrlr_create_as(struct kw_nvmf_ctrlr **created, struct kw_subsystem *subsystem,
		       struct kw_nvmf_transport *transport, const char *hostnqn, uint16_t cntlid,
		       const struct kw_nvmf_ctrlr *sibling);
struct kw_nvmf_ctrlr *kw_ctrlr_find(const struct kw_subsystem *subsystem, uint16_t cntlid);
/* One that has yet to authenticate does not count. */
bool kw_ctrlr_has_queue(const struct kw_nvmf_ctrlr *ctrlr, uint16_t qid);
void kw_ctrlr_add_queue(struct kw_nvmf_ctrlr *ctrlr, struct kw_nvmf_queue *queue);
void kw_ctrlr_remove_queue(struct kw_nvmf_ctrlr *ctrlr, struct kw_nvmf_queue *queue);
void kw_ctrlr_close_io_queues(struct kw_nvmf_ctrlr *ctrlr);
/* Closes its queues. It stays in the subsystem's list until they have drained. */
void kw_ctrlr_end(struct kw_nvmf_ctrlr *ctrlr, const char *cause);
/* For one that never got its admin queue. */
void kw_ctrlr_free(struct kw_nvmf_ctrlr *ctrlr);
/* The most entries that its I/O queues can have. */
uint32_t kw_ctrlr_queue_depth(const struct kw_nvmf_ctrlr *ctrlr);
/* Whether a disk still has writes from a queue of it that has closed. */
bool kw_ctrlr_has_orphaned_writes(const struct kw_nvmf_ctrlr *ctrlr);
void kw_ctrlr_traffic(const struct kw_nvmf_ctrlr *ctrlr, struct kw_traffic *total);
/* Takes a shutdown on, if the host asked for one and the I/O queues are gone. */
void kw_ctrlr_continue_shutdown(struct kw_nvmf_ctrlr *ctrlr);

void kw_features_init(struct kw_nvmf_ctrlr *ctrlr, uint32_t keep_alive_ms);
void kw_features_reset(struct kw_nvmf_ctrlr *ctrlr);
bool kw_temperature_is_out_of_range(const struct kw_features *features);
/* The optional NVM commands that it offers, as Identify's ONCS. */
uint16_t kw_optional_commands(const struct kw_nvmf_ctrlr *ctrlr);

void kw_event_raise(struct kw_nvmf_ctrlr *ctrlr, enum kw_event event);
/* The host has read a log without asking to retain its event. */
void kw_events_acknowledge(struct kw_nvmf_ctrlr *ctrlr, uint8_t log_id);
void kw_events_reset(struct kw_nvmf_ctrlr *ctrlr);
/* The events that it can report, as the bits of the Asynchronous Event Configuration. */
uint32_t kw_events_offered(const struct kw_nvmf_ctrlr *ctrlr);
void kw_announce_namespace_to(struct kw_nvmf_ctrlr *ctrlr, uint32_t nsid);
/* To the controllers that see it. */
void kw_announce_namespace(struct kw_subsystem *subsystem, uint32_t nsid);

/* Queues */

/* Before its Connect a queue has the ID 0 too. */
static inline bool kw_queue_is_admin(const struct kw_nvmf_queue *queue)
{
	return queue->ctrlr && queue->qid == 0;
}

/* Control code: gives a queue to a controller and a pinned reactor. False if it has closed. */
bool kw_queue_connect(struct kw_nvmf_queue *queue, struct kw_nvmf_ctrlr *ctrlr,
		      const struct kw_nvme_cmd *connect);
/* Control code: puts the Keep Alive Timer feature into effect. */
void kw_queue_set_keep_alive(struct kw_nvmf_queue *admin);

/* On its reactor: opens a queue that a predecessor left, and starts no timer. */
void kw_queue_reopen(struct kw_nvmf_queue *queue);

/* On the admin queue's reactor. */
void kw_queue_keep_alive(struct kw_nvmf_queue *admin);
void kw_events_abort_all(struct kw_nvmf_ctrlr *ctrlr);
bool kw_events_abort_one(struct kw_nvmf_ctrlr *ctrlr, uint16_t cid);

/* Commands */

struct kw_command {
	/* Runs before any data moves. A command without it takes no data. */
	kw_status (*check)(struct kw_req *req);
	/* On the reactor. It may return KW_STATUS_PENDING, and call kw_req_complete() later. */
	kw_status (*execute)(struct kw_req *req);
	/*
	 * In its place, on the control thread. Data for the host starts as zeros. KW_STATUS_PENDING
	 * has it run again after a pause, which adds to the request's `paused_ms`.
	 */
	kw_status (*control)(struct kw_req *req);
	bool changes_blocks;
	uint16_t optional; /* Its bit in ONCS, if it has one. */
};

/* Each is NULL for a command that the queue's controller does not have. */
const struct kw_command *kw_admin_command(uint8_t opcode);
const struct kw_command *kw_io_command(const struct kw_nvmf_transport *transport, uint8_t opcode);

extern const struct kw_command kw_connect_command;
extern const struct kw_command kw_get_property_command;
extern const struct kw_command kw_set_property_command;
extern const struct kw_command kw_identify_command;
extern const struct kw_command kw_get_log_command;
extern const struct kw_command kw_get_features_command;
extern const struct kw_command kw_set_features_command;
extern const struct kw_command kw_event_request_command;

/* Any thread: the namespace that the command's `check` chose, or NULL if that has gone since. */
static inline const struct kw_namespace *kw_req_chosen_namespace(const struct kw_req *req)
{
	const struct kw_namespace *ns = kw_namespace_find(req->queue->subsystem, req->cmd.nsid);

	return ns && ns->serial == req->namespace_serial ? ns : NULL;
}

/* For a command that a predecessor has taken off the queue already. */
kw_status kw_req_parse_again(struct kw_req *req);
void kw_req_complete(struct kw_req *req, kw_status status);
/* For an `execute`: runs the command's `control`, and is KW_STATUS_PENDING. */
kw_status kw_req_pass_to_control(struct kw_req *req);

kw_status kw_copy_check(struct kw_req *req);
kw_status kw_copy_execute(struct kw_req *req);
void kw_copy_identify(const struct kw_namespace *ns, struct nvme_id_ns *id);

bool kw_offers_fused(const struct kw_nvmf_options *options);
bool kw_may_be_fused(const struct kw_req *req);
uint32_t kw_fused_block_limit(const struct kw_namespace *ns);
/* For a command that is fused, or follows a first half. `status` is what its own checks gave. */
kw_status kw_fused_parse(struct kw_req *req, kw_status status);
/* For kw_req_parse_again(): makes it a half without a partner. */
kw_status kw_fused_check_half(struct kw_req *req);
/* Pairs two such halves. False if they are not a pair. */
bool kw_fused_rejoin(struct kw_req *one, struct kw_req *other);
/* The queue has closed: ends the halves that wait for a partner. */
void kw_fused_abandon(struct kw_nvmf_queue *queue);
void kw_fused_free(struct kw_nvmf_queue *queue);

/* Logs */

/* The part of a log that a host asked for. */
struct kw_log_window {
	uint8_t *data;
	uint64_t offset;
	uint64_t length;
	uint8_t specific; /* The Log Specific Field. */
};

/* Copies what falls in the window, of `length` bytes that lie `at` that offset of the log. */
void kw_log_window_put(const struct kw_log_window *window, uint64_t at, const void *bytes,
		       size_t length);
/* Returns the size of the whole log. */
uint64_t kw_discovery_log(const struct kw_nvmf_queue *queue, const struct kw_log_window *window);
/* Fills a field with the text and blanks, as Identify and the logs want their ASCII. */
void kw_pad_text(char *field, size_t size, const char *text);
