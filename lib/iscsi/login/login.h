/*
 * A connection from its acceptance to its end. Until it becomes a normal session, the service
 * reactor moves its bytes, and the control thread, which may read the configuration, answers each
 * PDU. They take turns, so the `exchange` has one owner at a time. The rest is control code's.
 */
#pragma once

#include "iscsi/control/control.h"
#include "iscsi/login/keys.h"
#include "iscsi/pdu.h"
#include "iscsi/session.h"

/* Of a request that spans several PDUs. */
#define KW_ISCSI_MAX_TEXT (16 * KW_KIB)
#define KW_ISCSI_MAX_HASH 32

/* A PDU as on the wire: the additional headers and the digests are among the bytes. */
struct kw_iscsi_frame {
	struct kw_iscsi_header header;
	char bytes[KW_ISCSI_MAX_EXTRA_HEADERS + KW_ISCSI_DEFAULT_SEGMENT +
		   2 * KW_ISCSI_DIGEST_SIZE];
};

enum kw_iscsi_sequel {
	KW_ISCSI_THEN_RECEIVE,
	KW_ISCSI_THEN_START,
	KW_ISCSI_THEN_END,
};

struct kw_iscsi_exchange {
	struct kw_iscsi_connection *connection;
	int fd;
	struct kw_task task;
	struct kw_watch watch;
	struct kw_timer timer;
	uint64_t deadline_ticks;
	enum kw_iscsi_sequel sequel; /* Of the reply. */
	const char *fault;	     /* Why the reactor gave up, unless the peer just left. */
	bool header_digest;
	bool data_digest;
	size_t reply_size;
	size_t sent;
	size_t received;
	struct kw_iscsi_frame request;
	char *reply;

	/* Text that spans PDUs, each way. */
	size_t question_length;
	char question[KW_ISCSI_MAX_TEXT];
	char *answer;
	size_t answer_length;
	size_t answer_sent;
};

enum kw_iscsi_phase {
	KW_ISCSI_LOGGING_IN,
	KW_ISCSI_WAITING, /* For the session that it replaces to end. */
	KW_ISCSI_DISCOVERING,
	KW_ISCSI_IN_SESSION, /* From the last login response on. */
};

enum kw_iscsi_auth_step {
	KW_ISCSI_AUTH_UNDECIDED,
	KW_ISCSI_AUTH_AWAITS_ALGORITHM,
	KW_ISCSI_AUTH_AWAITS_RESPONSE,
	KW_ISCSI_AUTH_OVER,
};

struct kw_iscsi_auth {
	enum kw_iscsi_auth_step step;
	bool uses_sha256;
	uint8_t identifier;
	uint8_t challenge[KW_ISCSI_MAX_HASH];
	/* What was proved. */
	bool is_mutual;
	uint32_t group;
	char user[KW_ISCSI_CHAP_TEXT_MAX + 1];
};

struct kw_iscsi_connection {
	TAILQ_ENTRY(kw_iscsi_connection) link;
	struct kw_iscsi_exchange *exchange; /* Until there is a session. */
	struct kw_iscsi_session *session;
	struct kw_reactor *reactor;
	enum kw_iscsi_phase phase;
	bool is_ending;
	uint32_t id;
	uint16_t portal_tag;
	union kw_address local;
	union kw_address peer;

	bool has_begun;
	enum kw_iscsi_stage stage;
	enum kw_iscsi_stage next_stage;	       /* Once the answer has gone. */
	char initiator[KW_ISCSI_NAME_MAX + 1]; /* Empty until it has said who it is. */
	char target[KW_ISCSI_NAME_MAX + 1];
	uint8_t isid[6];
	uint16_t tsih;
	uint16_t cid;
	uint32_t cmd_sn;
	uint32_t stat_sn;
	uint32_t queue_depth;
	uint32_t receive_segment; /* 0 until it is declared. */
	struct kw_iscsi_keys keys;
	struct kw_iscsi_auth auth;
};

static inline bool kw_iscsi_is_admitted(const struct kw_iscsi_connection *connection)
{
	return connection->phase >= KW_ISCSI_DISCOVERING;
}

/* exchange.c. Control code has its turn in kw_iscsi_take_turn(), and ends it with one of these. */

void kw_iscsi_receive_next(struct kw_iscsi_exchange *exchange);
/* Fills in the lengths, the task tag and the sequence numbers, and sends the PDU. */
void kw_iscsi_send_reply(struct kw_iscsi_connection *connection, struct kw_iscsi_header header,
			 const void *data, size_t length, enum kw_iscsi_sequel sequel);
/* The same with as much of the answer as fits. */
void kw_iscsi_reply_with_answer(struct kw_iscsi_connection *connection,
				struct kw_iscsi_header header, enum kw_iscsi_sequel sequel);
/* Moves no bytes. The next turn comes at the deadline. */
void kw_iscsi_start_waiting(struct kw_iscsi_exchange *exchange);
/* Takes the turn back at once. False if the deadline has passed, so that it is on its way. */
bool kw_iscsi_stop_waiting(struct kw_iscsi_exchange *exchange);

/* For every turn of the reactor from now on. */
void kw_iscsi_set_deadline(struct kw_iscsi_exchange *exchange, uint32_t delay_ms);
const char *kw_iscsi_request_data(const struct kw_iscsi_exchange *exchange);
/* Adds the request's data to the question. False if that would be too long. */
bool kw_iscsi_gather_question(struct kw_iscsi_exchange *exchange);
/* Forgets the last question and answer. The stream, once closed, is the new answer. */
FILE *kw_iscsi_begin_answer(struct kw_iscsi_exchange *exchange);
bool kw_iscsi_answer_fits(const struct kw_iscsi_connection *connection);

/* connections.c */

/* Oldest first. */
extern TAILQ_HEAD(kw_iscsi_connection_list, kw_iscsi_connection) kw_iscsi_connections;

#define KW_FOREACH_CONNECTION(each)                                                            \
	for (struct kw_iscsi_connection * (each) = TAILQ_FIRST(&kw_iscsi_connections); (each); \
	     (each) = TAILQ_NEXT(each, link))

void kw_iscsi_take_turn(struct kw_task *task);
/* It is forgotten later, in a task of its own. A `cause` is logged. */
void kw_iscsi_end(struct kw_iscsi_connection *connection, const char *cause);
/* Frees a connection that no reactor has. */
void kw_iscsi_forget(void *context);
/* Normal ones that are not ending. */
unsigned int kw_iscsi_count_sessions(void);
/* No portal may be accepting. Waits up to KW_DRAIN_TIMEOUT_MS, and is false if I/O is left. */
bool kw_iscsi_end_all(void);

/* admission.c */

/* Also those that are accepted, but not yet listed. */
unsigned int kw_iscsi_count_logins(void);
/* Gives a finished login its TSIH and its next phase, which may be to wait. */
int kw_iscsi_admit(struct kw_iscsi_connection *connection, struct kw_error *err);
/* For one whose wait has reached its deadline. */
void kw_iscsi_refuse_heir(struct kw_iscsi_connection *connection);
/* It has left the list: frees its place, and wakes a login that waits to replace it. */
void kw_iscsi_vacate(const struct kw_iscsi_connection *connection);

/* policy.c */

/* The parameters with the CHAP settings that apply. The connection must not be ending. */
json_t *kw_iscsi_chap_policy(const struct kw_iscsi_connection *connection);
/* Whether what it has proved is enough. */
bool kw_iscsi_meets_policy(const struct kw_iscsi_connection *connection);
bool kw_iscsi_has_portal(const struct kw_iscsi_connection *connection);

/* login.c. In its errors, and those of admission and CHAP, the code is a login status. */

void kw_iscsi_login_step(struct kw_iscsi_connection *connection);
void kw_iscsi_login_refuse(struct kw_iscsi_connection *connection, const struct kw_error *err);
/* Sends what is next of the answer. Also for a connection that has waited. */
void kw_iscsi_login_respond(struct kw_iscsi_connection *connection);

/* chap.c */

int kw_iscsi_authenticate(struct kw_iscsi_auth *auth, json_t *policy, struct kw_iscsi_pairs *pairs,
			  FILE *reply, struct kw_error *err);

/* discovery.c */

void kw_iscsi_discovery_step(struct kw_iscsi_connection *connection);
void kw_iscsi_send_targets(const struct kw_iscsi_connection *connection, const char *value,
			   FILE *reply);
