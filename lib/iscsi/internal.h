/*
 * What the files of the full feature phase share. An idle session holds no buffer: PDUs are parsed
 * in the reactor's scratch buffer, and answers are framed as they are sent.
 */
#pragma once

#include "iscsi/reader.h"
#include "iscsi/session.h"
#include "net/peer_memory.h"

/* Of the data in a PDU that we send, however much the initiator would take. */
#define KW_ISCSI_MAX_SEND_SEGMENT (256 * KW_KIB)
/* A batch is sent once it has this much. */
#define KW_ISCSI_BATCH_BYTES (512 * KW_KIB)
/* A batch with its last PDU, and a farewell. */
#define KW_ISCSI_BACKLOG_SIZE (KW_ISCSI_BATCH_BYTES + KW_ISCSI_MAX_SEND_SEGMENT + KW_PAGE_SIZE)

enum kw_iscsi_slot_state {
	KW_ISCSI_SLOT_FREE,
	/* Commands */
	KW_ISCSI_SLOT_UNSOLICITED, /* Data that needs no R2T is arriving. */
	KW_ISCSI_SLOT_HELD,	   /* By a task attribute, its own or an older command's. */
	KW_ISCSI_SLOT_NEEDS_BUFFER,
	KW_ISCSI_SLOT_SOLICITING, /* Also in the outbox, while it has R2Ts to send. */
	KW_ISCSI_SLOT_BORROWING,  /* In the outbox, to be read as it is sent. */
	KW_ISCSI_SLOT_AWAITING_TURN,
	KW_ISCSI_SLOT_EXECUTING,
	KW_ISCSI_SLOT_ANSWERING,
	KW_ISCSI_SLOT_DRAINING, /* Aborted, with R2Ts open. Their data is dropped. */
	/* Other requests */
	KW_ISCSI_SLOT_AWAITING_DRAIN, /* A function that is otherwise over. */
	KW_ISCSI_SLOT_SERVING,	      /* The SCSI core or control code has it. */
	KW_ISCSI_SLOT_REPLYING,	      /* `reply` and `segment` are sent as they are. */
};

/* One request, from its header until its answer is sent. */
struct kw_iscsi_slot {
	TAILQ_ENTRY(kw_iscsi_slot) link; /* In the outbox, or free, or awaiting unsolicited data. */
	struct kw_iscsi_session *session;
	enum kw_iscsi_slot_state state : 8;
	enum kw_buffer_source source : 8;
	bool is_posted;
	bool in_window;		 /* The command window moves on when it ends. */
	bool is_ready;		 /* Parsing did not end it. */
	bool is_aborted;	 /* By its own initiator, which expects no answer. */
	bool is_out_of_sequence; /* A DataSN was wrong, so it fails once its data is in. */
	bool is_held;		 /* It may not start yet. */
	uint8_t traits;
	uint8_t waiting_since; /* A round of the watchdog. */

	uint32_t task_tag; /* This and `lun` are as on the wire. */
	uint8_t lun[8];
	uint32_t expected_length;
	uint32_t size;	    /* Of the buffer that the command needs. */
	uint32_t moved;	    /* Bytes received, or sent. */
	uint32_t data_sn;   /* Of the next Data-Out or Data-In. */
	uint32_t burst_end; /* Of the sequence that is arriving. */
	uint32_t solicited; /* Where the next R2T begins. */
	uint16_t r2ts_sent;
	uint16_t r2ts_served;
	void *buffer;
	struct iovec segment;
	struct kw_scsi_task task;

	struct kw_buffer_waiter waiter;
	struct kw_iscsi_header reply;
	struct kw_scsi_tmf tmf;
	TAILQ_ENTRY(kw_iscsi_slot) sequence_link;
	bool is_in_sequence;
	bool is_barrier; /* Newer commands for its LUN wait until it ends. */
};

TAILQ_HEAD(kw_iscsi_slot_list, kw_iscsi_slot);

/* The one Text exchange that a session may have. Control code's while `slot` is set. */
struct kw_iscsi_text_exchange {
	struct kw_task step;
	struct kw_iscsi_slot *slot;
	struct kw_iscsi_header request;
	bool is_malformed;
	uint32_t declared_segment; /* A new MaxRecvDataSegmentLength, or 0. */
	char *answer;		   /* NULL if the request is to be rejected. */
	size_t length;
	size_t sent;
};

struct kw_iscsi_session {
	struct kw_watch watch;
	struct kw_iscsi_parameters parameters;
	struct kw_scsi_nexus *nexus;
	bool is_closed;
	bool has_farewell; /* At the end of the backlog. */
	bool has_reset_coldly;
	uint32_t exp_cmd_sn;
	uint32_t max_cmd_sn;
	uint32_t stat_sn;

	/* Sending */
	struct kw_iscsi_slot_list outbox;
	struct kw_iscsi_slot_list finished; /* By the batch that is being sent. */
	struct kw_task flush;
	uint32_t backlog_sent;
	uint32_t backlog_end;

	/* Slots */
	struct kw_iscsi_slot *slots;
	struct kw_iscsi_slot_list free_slots;
	uint32_t slot_count;
	uint32_t slots_touched;
	uint32_t slots_in_use;
	uint32_t slots_outside_window;
	struct kw_buffer_share buffers;
	struct kw_peer_memory memory; /* Its `unsent` is the backlog: the rest of a batch. */

	/* Receiving */
	uint64_t heard_ticks;
	uint32_t open_transfers;
	struct kw_iscsi_slot_list unsolicited;
	struct kw_iscsi_slot_list sequence; /* See order.c. */
	struct kw_iscsi_slot *arriving;	    /* Whose PDU the reader is in. NULL drops it. */
	struct kw_iscsi_reader reader;

	struct kw_task review; /* Of the sequence. */
	struct kw_timer drain; /* Runs while any slot is draining. */
	struct kw_timer keep_alive;
	uint64_t pinged_ticks;
	struct kw_timer logout_deadline;
	struct kw_iscsi_text_exchange text;
	struct kw_iscsi_session_options options; /* Without the names. */
	struct kw_task ending;
};

/* Whether the SCSI core or control code has it, and will hand it back. */
static inline bool kw_iscsi_slot_is_away(const struct kw_iscsi_slot *slot)
{
	return slot->state == KW_ISCSI_SLOT_AWAITING_TURN ||
	       slot->state == KW_ISCSI_SLOT_EXECUTING || slot->state == KW_ISCSI_SLOT_SERVING;
}

static inline bool kw_iscsi_slot_is_unanswered_command(const struct kw_iscsi_slot *slot)
{
	return slot->state != KW_ISCSI_SLOT_FREE && slot->state < KW_ISCSI_SLOT_ANSWERING;
}

/* session.c */

void kw_iscsi_disconnect(struct kw_iscsi_session *session);
/* The same, with a line in the log. */
void kw_iscsi_give_up(struct kw_iscsi_session *session, const char *cause);
/* For a failed send or receive. */
void kw_iscsi_connection_lost(struct kw_iscsi_session *session, int cause);
/* Rejects the PDU that the reader is in, and gives up. */
void kw_iscsi_violation(struct kw_iscsi_session *session, const char *cause);
void kw_iscsi_wrong_digest(struct kw_iscsi_session *session);

/* pools.c, for control code. A reactor has a pool while it has sessions. */

struct kw_buffer_pool *kw_iscsi_join_pool(struct kw_reactor *reactor, struct kw_error *err);
void kw_iscsi_leave_pool(const struct kw_reactor *reactor);

/* slots.c */

/* False if there is no address space for them. */
bool kw_iscsi_slots_create(struct kw_iscsi_session *session);
/* Lets go of every slot that nobody else has. */
void kw_iscsi_slots_abandon(struct kw_iscsi_session *session);
/* NULL, having ended the session, if too many are outside the command window. */
struct kw_iscsi_slot *kw_iscsi_slot_take(struct kw_iscsi_session *session, bool in_window);
void kw_iscsi_slot_leave_window(struct kw_iscsi_slot *slot);
/* Takes it from the queues that its state has it in. The caller gives it another. */
void kw_iscsi_slot_stop_waiting(struct kw_iscsi_slot *slot);
/* In any state, unless it is away. */
void kw_iscsi_slot_release(struct kw_iscsi_slot *slot);
void *kw_iscsi_slot_spill(const struct kw_iscsi_slot *slot);
/* Never waits. The spill, which is the last resort, may hold only the first burst. */
void kw_iscsi_slot_take_buffer_now(struct kw_iscsi_slot *slot);
/* Finds a whole buffer, now or later, and then calls kw_iscsi_command_has_buffer(). */
void kw_iscsi_slot_await_buffer(struct kw_iscsi_slot *slot);

/* receive.c */

/* True if anything had arrived. */
bool kw_iscsi_receive(struct kw_watch *watch);

/* command.c. The first of each pair takes a header, and the second follows its payload. */

void kw_iscsi_command_begin(struct kw_iscsi_slot *slot, struct kw_pdu_input *input);
void kw_iscsi_command_end(struct kw_iscsi_slot *slot);
void kw_iscsi_data_out_begin(struct kw_iscsi_session *session);
void kw_iscsi_data_out_end(struct kw_iscsi_slot *slot);
/* For a command that was held. */
void kw_iscsi_command_start(struct kw_iscsi_slot *slot);
void kw_iscsi_command_has_buffer(struct kw_iscsi_slot *slot);
void kw_iscsi_command_done(struct kw_scsi_task *task);

/* Of the slot's R2T with this number. */
static inline uint32_t kw_iscsi_transfer_tag(const struct kw_iscsi_slot *slot, uint32_t r2t_sn)
{
	return r2t_sn << 16 | (uint32_t)(slot - slot->session->slots);
}

static inline bool kw_iscsi_may_solicit(const struct kw_iscsi_slot *slot)
{
	return slot->solicited < slot->size &&
	       (uint32_t)(slot->r2ts_sent - slot->r2ts_served) <
		       slot->session->parameters.max_outstanding_r2t;
}

/* order.c */

/* For a command that has just been parsed, unless it is SIMPLE and the sequence is empty. */
void kw_iscsi_order_join(struct kw_iscsi_slot *slot, unsigned int attribute);
/* For any slot that is released while the sequence is not empty. */
void kw_iscsi_order_leave(struct kw_iscsi_slot *slot);
/* Starts the commands that need wait no longer. */
void kw_iscsi_order_review(struct kw_task *task);

/* management.c. The reader has the header. */

void kw_iscsi_serve_tmf(struct kw_iscsi_slot *slot);
/* For a Data-Out whose slot is draining. */
void kw_iscsi_drain(struct kw_iscsi_slot *slot);
void kw_iscsi_end_drain(struct kw_timer *timer);

/* requests.c and session_text.c. The reader has the header, and the slot's `segment` the data. */

void kw_iscsi_serve_nop(struct kw_iscsi_slot *slot);
void kw_iscsi_serve_logout(struct kw_iscsi_slot *slot);
void kw_iscsi_serve_text(struct kw_iscsi_slot *slot);
void kw_iscsi_reject(struct kw_iscsi_slot *slot, const struct kw_iscsi_header *request,
		     enum kw_iscsi_reject_reason reason);
/* The slot's `reply`, without data. */
struct kw_iscsi_header *kw_iscsi_begin_reply(struct kw_iscsi_slot *slot,
					     enum kw_iscsi_opcode opcode);

/* send.c */

/* Puts the slot in the outbox, in one of the states that belong there. */
void kw_iscsi_post(struct kw_iscsi_slot *slot, enum kw_iscsi_slot_state state);
void kw_iscsi_flush(struct kw_task *task);
/* Disconnects. This PDU, with at most a header as its data, is sent when no I/O is left. */
void kw_iscsi_say_farewell(struct kw_iscsi_session *session, struct kw_iscsi_header header,
			   struct iovec data);
/* Returns 1 if the socket took everything, 0 if it is full, or -errno. */
int kw_iscsi_send_backlog(struct kw_iscsi_session *session);

/* The most data that one PDU to the initiator may have. */
static inline uint32_t kw_iscsi_send_limit(const struct kw_iscsi_session *session)
{
	return KW_MIN(session->parameters.max_send_segment, KW_ISCSI_MAX_SEND_SEGMENT);
}
