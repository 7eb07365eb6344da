/* The host core's own state. */
#pragma once

#include "nvme/transport.h"

#define KW_NVME_ADMIN_DEPTH 31
#define KW_NVME_QUEUES_MAX 1024
#define KW_NVME_NAMESPACES_MAX 4096
/* Many drives state no time for a shutdown, or one that is too short under load. */
#define KW_NVME_SHUTDOWN_MIN_MS 5000U
#define KW_NVME_REASON_SIZE 256
/* No association has this epoch, and the controller's is 0 while it has none. */
#define KW_NVME_NO_EPOCH UINT32_MAX
#define KW_NVME_CC_ENTRY_SIZES (6U << NVME_CC_IOSQES_SHIFT | 4U << NVME_CC_IOCQES_SHIFT)

/* What other threads ask of the service reactor. */
enum kw_nvme_mail {
	KW_MAIL_CONNECT = 0x01,
	KW_MAIL_QUEUE_FAILED = 0x02,
	KW_MAIL_ERRAND = 0x04,
	KW_MAIL_DETACH = 0x08,
	KW_MAIL_WAKE = 0x10,
	KW_MAIL_LOST = 0x20,
	KW_MAIL_RESCAN = 0x40,
	KW_MAIL_ANA = 0x80,
};

/* An admin command that control code waits for. */
struct kw_nvme_errand {
	struct kw_nvme_command command;
	kw_status status;
};

/* A reading of the namespaces, which replaces the last one only once it is whole. */
struct kw_nvme_scan {
	bool running;
	bool wanted;
	uint32_t ids[NVME_ID_NS_LIST_MAX];
	uint32_t next_id;
	uint32_t last_nsid;
	uint32_t seen;
	struct kw_nvme_ns ns;
	struct kw_nvme_ns *found;
	uint32_t found_count;
};

/* The last reading of the ANA log. */
struct kw_nvme_ana {
	bool reading;
	bool wanted;
	bool precedes_scan;
	uint32_t stated_size; /* 0 if the controller has no such log. */
	uint32_t size;	      /* Of `log`; 0 until this association has one. */
	uint8_t *log;
	struct kw_nvme_command command;
};

struct kw_nvme_ctrlr {
	/* Fixed */
	const struct kw_nvme_transport *transport;
	struct kw_nvme_options options; /* But for `dhchap`, which needs `mutex`. */
	struct kw_nvme_route route;
	uint8_t host_id[16];
	bool is_discovery;
	uint32_t register_version; /* A drive's VS, as old ones leave it out of Identify. */
	char label[KW_NQN_MAX + NVMF_TRADDR_SIZE + 64];

	/* Read on the I/O path, and rarely written */
	_Atomic uint32_t epoch;
	_Atomic uint32_t incarnations[KW_NVME_NAMESPACES_MAX]; /* By place; 0 if it is free. */
	_Atomic uint8_t ana_states[KW_NVME_NAMESPACES_MAX];

	atomic_uint references;
	atomic_uint psk_form; /* TCP's: how it last named and derived its key with success. */
	bool detaching;	      /* Needs the control lock. */

	/* Needs `mutex`, which the I/O path never takes and nobody holds for long */
	pthread_mutex_t mutex;
	pthread_cond_t progress;
	struct kw_nvme_ctrlr_info info;
	struct kw_nvme_session session;
	struct kw_nvme_ns *namespaces;
	uint32_t namespace_count;
	uint32_t open_queues;
	uint16_t last_qid;
	bool qid_taken[KW_NVME_QUEUES_MAX + 1];
	uint64_t away_since_ticks; /* 0 while it is live. */
	uint32_t ended_epoch;	   /* Up to this one, the fence tells how they ended. */
	/* Associations from `unfenced_epoch` on may run old commands until `fence_ticks`. */
	uint32_t unfenced_epoch;
	uint64_t fence_ticks;
	uint32_t lost_write_epoch; /* The last in which a write went unanswered. */
	unsigned int mail;
	struct kw_task mail_task;
	uint32_t failed_epoch;
	char failed_reason[KW_NVME_REASON_SIZE];
	struct kw_nvme_errand *errand;
	bool notice_posted;
	struct kw_task notice;
	struct kw_task *detached;
	bool finished;
	bool is_dormant; /* Changes with the control lock too. */
	bool skips_drain;

	/* The service reactor's */
	enum {
		KW_PHASE_WAITING,
		KW_PHASE_STARTING,
		KW_PHASE_LIVE,
		KW_PHASE_DISABLING,
		KW_PHASE_SHUTTING_DOWN,
		KW_PHASE_GONE,
	} phase;
	bool leaving;
	bool errand_sent;
	struct kw_nvme_queue *admin;
	/* What the association that is starting has told us. */
	struct kw_nvme_ctrlr_info next_info;
	struct kw_nvme_session next_session;
	uint64_t capabilities;
	uint32_t highest_nsid;
	uint32_t events; /* Those of OAES that we ask for. */
	bool traffic_keeps_alive;
	uint32_t keep_alive_unit_ms;
	uint32_t last_incarnation;
	uint32_t backoff_ms;
	uint64_t live_since_ticks;
	uint64_t step_deadline_ticks;
	uint64_t drain_deadline_ticks;
	struct kw_timer step_timer;
	struct kw_timer loss_timer;
	struct kw_timer leave_timer;
	struct kw_timer keep_alive_timer;
	struct kw_nvme_command step; /* Of starting, and of scanning. */
	struct kw_nvme_command registers;
	struct kw_nvme_command keep_alive;
	struct kw_nvme_command event;
	struct kw_nvme_scan scan;
	struct kw_nvme_ana ana;
	union {
		struct nvme_id_ctrl ctrl;
		struct nvme_id_ctrl_nvm nvm;
		struct nvme_id_ns ns;
		uint8_t bytes[NVME_IDENTIFY_DATA_SIZE];
	} page;
};

typedef void kw_nvme_then(struct kw_nvme_command *command, kw_status status);

/* attach.c: any thread */

void kw_nvme_hold(struct kw_nvme_ctrlr *ctrlr);
/* With `mutex`. */
void kw_nvme_send_mail(struct kw_nvme_ctrlr *ctrlr, enum kw_nvme_mail mail);
/* With `mutex`: wakes whoever waits, and tells the user. */
void kw_nvme_announce(struct kw_nvme_ctrlr *ctrlr);
/* Resets the controller for the sake of an I/O queue, unless that association is over. */
void kw_nvme_ask_for_reset(struct kw_nvme_ctrlr *ctrlr, uint32_t epoch, uint16_t qid,
			   const char *reason);
/* Control code, without the control lock: runs an admin command that fetches data. */
kw_status kw_nvme_run_admin(struct kw_nvme_ctrlr *ctrlr, struct kw_nvme_cmd cmd, void *data,
			    uint32_t length);

/* auth.c */

/* Control code, before the keys are first used. */
int kw_nvme_auth_prepare(const struct kw_nvme_ctrlr *ctrlr,
			 const struct kw_dhchap_credentials *keys, struct kw_error *err);
/* After Connect. Leads to kw_nvme_queue_ready(), at once if neither end asks for it, or fails. */
void kw_nvme_authenticate(struct kw_nvme_queue *queue, uint32_t connect_result);
/* Amends the reason for a connection's end, if that came during authentication. */
void kw_nvme_auth_explain(const struct kw_nvme_queue *queue, enum kw_nvme_ending ending,
			  char reason[KW_NVME_REASON_SIZE]);
void kw_nvme_auth_stop(struct kw_nvme_queue *queue);

/* identity.c */

/* Copies a field that the target padded with blanks or zeros, as printable ASCII. */
void kw_nvme_copy_text(char *to, size_t size, const char *field, size_t field_size);

/* ctrlr.c: the service reactor */

void kw_nvme_ctrlr_init(struct kw_nvme_ctrlr *ctrlr);
void kw_nvme_ctrlr_go_live(struct kw_nvme_ctrlr *ctrlr);
void kw_nvme_admin_lost(struct kw_nvme_ctrlr *ctrlr, enum kw_nvme_ending ending,
			const char *reason);
/* For a drive that is not coming back. */
void kw_nvme_ctrlr_lost(struct kw_nvme_ctrlr *ctrlr, const char *reason);
/* Any reactor, with `mutex`: whether the target may still run commands of that association. */
bool kw_nvme_may_still_run(const struct kw_nvme_ctrlr *ctrlr, uint32_t epoch);

/* admin.c: the service reactor */

void kw_nvme_admin_init(struct kw_nvme_ctrlr *ctrlr);
/* Clears one of the controller's commands for its next use. */
struct kw_nvme_command *kw_nvme_prepare(struct kw_nvme_ctrlr *ctrlr,
					struct kw_nvme_command *command, kw_nvme_then *then);
/* False, having ended the connection, if the status is an error. */
bool kw_nvme_step_succeeded(struct kw_nvme_ctrlr *ctrlr, kw_status status, const char *what);
/* Into `page`. */
void kw_nvme_identify(struct kw_nvme_ctrlr *ctrlr, uint8_t cns, uint32_t nsid, kw_nvme_then *then);
/* Takes a connected admin queue to kw_nvme_ctrlr_go_live(). */
void kw_nvme_admin_start(struct kw_nvme_ctrlr *ctrlr);
/* Disables or shuts down, as the phase says, and ends the connection. */
void kw_nvme_admin_stop(struct kw_nvme_ctrlr *ctrlr);
/* Looks at CSTS again, for either of them. */
void kw_nvme_admin_poll(struct kw_nvme_ctrlr *ctrlr);

static inline struct kw_nvme_cmd kw_nvme_get_log(uint8_t log, uint64_t offset, uint32_t length)
{
	return (struct kw_nvme_cmd){
		.opcode = nvme_admin_get_log_page,
		.cdw10 = log | (length / 4 - 1) << 16,
		.cdw12 = (uint32_t)offset,
		.cdw13 = offset >> 32,
	};
}

/* namespaces.c: the service reactor */

void kw_nvme_scan(struct kw_nvme_ctrlr *ctrlr);
/* The target says that they have changed. */
void kw_nvme_rescan(struct kw_nvme_ctrlr *ctrlr);
void kw_nvme_scan_abandon(struct kw_nvme_ctrlr *ctrlr);

/* ana.c: the service reactor */

void kw_nvme_ana_learn(struct kw_nvme_ctrlr *ctrlr, const struct nvme_id_ctrl *id);
/* Reads the log, if there is one, and goes on to kw_nvme_scan(). */
void kw_nvme_ana_start(struct kw_nvme_ctrlr *ctrlr);
void kw_nvme_ana_refresh(struct kw_nvme_ctrlr *ctrlr);
/* Gives the namespaces the states that were last read. */
void kw_nvme_ana_apply(struct kw_nvme_ctrlr *ctrlr);

/* detour.c: requests that their queue cannot serve */

/* How long requests wait for a connection. */
uint64_t kw_nvme_patience_ms(const struct kw_nvme_options *options);
/* With `mutex`: for how long there has been no connection. */
uint64_t kw_nvme_away_ms(const struct kw_nvme_ctrlr *ctrlr);
/* True if another path has taken the request, which must be on no list. */
bool kw_nvme_divert(struct kw_nvme_queue *queue, struct kw_nvme_request *request, bool last_chance);
/* The same for a request whose namespace the target denies, which may have left this path alone. */
bool kw_nvme_divert_missing(struct kw_nvme_queue *queue, struct kw_nvme_request *request);
/* Moves to other paths what waits only for this one. */
void kw_nvme_divert_waiting(struct kw_nvme_queue *queue);
/* Takes note of an ANA status. False once the request has waited for long enough. */
bool kw_nvme_note_blocked(struct kw_nvme_queue *queue, struct kw_nvme_request *request,
			  kw_status code);
/* Parks the held writes, once the target can no longer run them. */
void kw_nvme_release_held(struct kw_nvme_queue *queue);

/* queue.c: commands */

/* The core has at most KW_NVME_DEPTH_MIN of these in flight, so there is always a slot. */
void kw_nvme_send(struct kw_nvme_command *command);
/* Sends what is parked, as far as there are slots. */
void kw_nvme_dispatch(struct kw_nvme_queue *queue);
/* Empties the slots of a connection that has ended, keeping the requests for the next one. */
void kw_nvme_reclaim(struct kw_nvme_queue *queue);
/* Counts against a request that a drive has kept for too long. */
void kw_nvme_blame(struct kw_nvme_request *request);
/* Whether it has been lost so often that it may be the cause. */
bool kw_nvme_is_hopeless(const struct kw_nvme_queue *queue, const struct kw_nvme_request *request);
bool kw_nvme_writes_in_flight(const struct kw_nvme_queue *queue);
/* Fails the waiting requests that can never be sent; and all others, unless `status` is 0. */
void kw_nvme_fail_waiting(struct kw_nvme_queue *queue, kw_status status);

/* connection.c: a queue's connection and clock */

struct kw_nvme_queue *kw_nvme_queue_create(struct kw_nvme_ctrlr *ctrlr, bool is_admin);
void kw_nvme_queue_destroy(struct kw_nvme_queue *queue);
/* With `session` and `qid` set. */
void kw_nvme_queue_dial(struct kw_nvme_queue *queue);
void kw_nvme_queue_hang_up(struct kw_nvme_queue *queue);
void kw_nvme_queue_wind_clock(struct kw_nvme_queue *queue);
