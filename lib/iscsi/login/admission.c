/* The places that connections compete for: first as logins, and then as sessions. */
#include "iscsi/login/login.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define MAX_LOGINS 256
#define MAX_DISCOVERY_SESSIONS 256
/* Every session needs a TSIH of its own, and 0 is none. */
#define MAX_NORMAL_SESSIONS (UINT16_MAX - MAX_DISCOVERY_SESSIONS)
#define LOGIN_TIMEOUT_MS 15000

/* Connections that have yet to be admitted. The service reactor adds, and control code takes. */
static atomic_uint login_count;

unsigned int kw_iscsi_count_logins(void)
{
	return login_count;
}

static bool is_logging_in(const struct kw_iscsi_connection *connection)
{
	return !kw_iscsi_is_admitted(connection);
}

static bool is_discovering(const struct kw_iscsi_connection *connection)
{
	return connection->phase == KW_ISCSI_DISCOVERING;
}

/* Once all the places of a kind are taken, so that one host cannot keep the others out. */
static void make_room(bool (*competes)(const struct kw_iscsi_connection *connection), size_t most,
		      const char *cause)
{
	static struct kw_place places[MAX_LOGINS + MAX_DISCOVERY_SESSIONS];
	size_t count = 0;

	KW_FOREACH_CONNECTION(other) {
		if (count < most && !other->is_ending && competes(other))
			places[count++] = (struct kw_place){&other->peer, other};
	}
	count = count == most ? kw_places_choose_losers(places, count) : 0;
	for (size_t i = 0; i < count; i++)
		kw_iscsi_end(places[i].holder, cause);
}

/* Logins */

static void welcome(struct kw_task *task)
{
	static uint32_t last_id;
	struct kw_iscsi_exchange *exchange = KW_CONTAINER_OF(task, struct kw_iscsi_exchange, task);
	struct kw_iscsi_connection *connection = exchange->connection;

	connection->id = last_id++;
	TAILQ_INSERT_TAIL(&kw_iscsi_connections, connection, link);
	kw_iscsi_set_deadline(exchange, LOGIN_TIMEOUT_MS);
	if (!kw_iscsi_has_portal(connection)) {
		kw_iscsi_forget(connection);
		return;
	}
	kw_iscsi_receive_next(exchange);
	if (login_count >= MAX_LOGINS)
		make_room(is_logging_in, MAX_LOGINS, "its host has too many logins under way");
}

const char *kw_iscsi_accept_obstacle(struct kw_acceptor *acceptor)
{
	return login_count >= MAX_LOGINS ? "too many iSCSI logins are under way" : NULL;
}

int kw_iscsi_accept(struct kw_acceptor *acceptor, int fd, const union kw_address *local,
		    const union kw_address *peer)
{
	struct kw_iscsi_connection *connection = malloc(sizeof(*connection));
	struct kw_iscsi_exchange *exchange = calloc(1, sizeof(*exchange));

	if (!connection || !exchange) {
		free(connection);
		free(exchange);
		return -ENOMEM;
	}
	*connection = (struct kw_iscsi_connection){
		.exchange = exchange,
		.portal_tag = KW_CONTAINER_OF(acceptor, struct kw_iscsi_portal, acceptor)->tag,
		.local = *local,
		.peer = *peer,
		.queue_depth = 1,
	};
	kw_iscsi_keys_init(&connection->keys);
	exchange->connection = connection;
	exchange->fd = fd;
	exchange->task.run = welcome;
	login_count++;
	kw_control_post(&exchange->task);
	return 0;
}

/* Sessions */

/* The same initiator port at the same target port. */
static bool is_same_nexus(const struct kw_iscsi_connection *a, const struct kw_iscsi_connection *b)
{
	return a != b && a->portal_tag == b->portal_tag &&
	       memcmp(a->isid, b->isid, sizeof(a->isid)) == 0 &&
	       strcmp(a->initiator, b->initiator) == 0 && strcasecmp(a->target, b->target) == 0;
}

static uint16_t unused_tsih(void)
{
	static uint16_t last;
	bool is_taken;

	do {
		is_taken = ++last == 0;
		KW_FOREACH_CONNECTION(other)
			is_taken |= kw_iscsi_is_admitted(other) && other->tsih == last;
	} while (is_taken);
	return last;
}

/* A login that names a session may only replace its one connection. */
static int check_named_session(const struct kw_iscsi_connection *connection, struct kw_error *err)
{
	KW_FOREACH_CONNECTION(other) {
		if (other->phase != KW_ISCSI_IN_SESSION || other->tsih != connection->tsih ||
		    !is_same_nexus(connection, other))
			continue;
		if (other->cid == connection->cid)
			return 0;
		return kw_fail(err, KW_ISCSI_LOGIN_TOO_MANY_CONNECTIONS,
			       "a session has only one connection");
	}
	return kw_fail(err, KW_ISCSI_LOGIN_NO_SESSION, "it has no session %u", connection->tsih);
}

/* True while one is left, whose writes could still land on top of the new session's. */
static bool end_predecessors(const struct kw_iscsi_connection *connection)
{
	bool is_one_left = false;

	if (connection->keys.is_discovery ||
	    (!connection->tsih && kw_iscsi_flag(kw_iscsi_options(), "allow_duplicated_isid")))
		return false;
	KW_FOREACH_CONNECTION(other) {
		if (other->phase != KW_ISCSI_LOGGING_IN && is_same_nexus(connection, other)) {
			kw_iscsi_end(other, "it has logged in again");
			is_one_left |= other->phase == KW_ISCSI_IN_SESSION;
		}
	}
	return is_one_left;
}

int kw_iscsi_admit(struct kw_iscsi_connection *connection, struct kw_error *err)
{
	bool is_discovery = connection->keys.is_discovery;
	enum kw_iscsi_phase phase = is_discovery ? KW_ISCSI_DISCOVERING : KW_ISCSI_IN_SESSION;
	uint32_t wanted = kw_iscsi_number(kw_iscsi_options(), "max_sessions");
	uint32_t most = is_discovery ? MAX_DISCOVERY_SESSIONS
				     : KW_MIN(wanted, (uint32_t)MAX_NORMAL_SESSIONS);
	uint32_t count = 0;

	if (connection->phase != KW_ISCSI_WAITING && connection->tsih &&
	    check_named_session(connection, err) < 0)
		return -1;
	if (end_predecessors(connection)) {
		connection->phase = KW_ISCSI_WAITING;
		kw_iscsi_set_deadline(connection->exchange, KW_DRAIN_TIMEOUT_MS);
		kw_iscsi_start_waiting(connection->exchange);
		return 0;
	}
	connection->phase = KW_ISCSI_LOGGING_IN;
	KW_FOREACH_CONNECTION(other)
		count += other->phase == phase;
	if (count >= most)
		return kw_fail(err, KW_ISCSI_LOGIN_OUT_OF_RESOURCES,
			       "the limit of %u %s is reached", most,
			       is_discovery ? "discovery sessions" : "in max_sessions");
	if (!connection->tsih)
		connection->tsih = unused_tsih();
	connection->phase = phase;
	login_count--;
	if (is_discovery)
		make_room(is_discovering, most, "its host has too many discovery sessions");
	return 0;
}

void kw_iscsi_refuse_heir(struct kw_iscsi_connection *connection)
{
	struct kw_error err;

	kw_error_set(&err, KW_ISCSI_LOGIN_UNAVAILABLE,
		     "a disk still has I/O of the session that it replaces, after %d ms",
		     KW_DRAIN_TIMEOUT_MS);
	kw_iscsi_set_deadline(connection->exchange, LOGIN_TIMEOUT_MS);
	kw_iscsi_login_refuse(connection, &err);
}

void kw_iscsi_vacate(const struct kw_iscsi_connection *connection)
{
	if (!kw_iscsi_is_admitted(connection))
		login_count--;
	KW_FOREACH_CONNECTION(heir) {
		if (heir->phase == KW_ISCSI_WAITING && !heir->is_ending &&
		    is_same_nexus(heir, connection) && kw_iscsi_stop_waiting(heir->exchange)) {
			kw_iscsi_set_deadline(heir->exchange, LOGIN_TIMEOUT_MS);
			kw_iscsi_login_respond(heir);
		}
	}
}
