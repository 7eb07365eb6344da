/* A connection's life once it is accepted: its turns, its session, and its end. */
#include "iscsi/iscsi.h"
#include "iscsi/login/login.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DISCOVERY_IDLE_MS 60000
#define LOGOUT_TIMEOUT_S 30

struct kw_iscsi_connection_list kw_iscsi_connections = TAILQ_HEAD_INITIALIZER(kw_iscsi_connections);

/* Ending */

static void free_exchange(struct kw_iscsi_connection *connection)
{
	free(connection->exchange->answer);
	free(connection->exchange->reply);
	free(connection->exchange);
	connection->exchange = NULL;
}

void kw_iscsi_forget(void *context)
{
	struct kw_iscsi_connection *connection = context;

	TAILQ_REMOVE(&kw_iscsi_connections, connection, link);
	if (connection->exchange) {
		close(connection->exchange->fd);
		free_exchange(connection);
	}
	kw_iscsi_vacate(connection);
	free(connection);
}

void kw_iscsi_end(struct kw_iscsi_connection *connection, const char *cause)
{
	char peer[KW_ADDRESS_TEXT_SIZE];

	if (connection->is_ending)
		return;
	connection->is_ending = true;
	if (cause)
		kw_log(KW_LOG_NOTICE, "Ending the iSCSI connection of '%s' from %s: %s",
		       connection->initiator, kw_address_format(&connection->peer, peer), cause);
	if (connection->session)
		kw_iscsi_session_close(connection->session);
	else if (connection->phase != KW_ISCSI_WAITING)
		shutdown(connection->exchange->fd, SHUT_RDWR); /* The reactor then gives it back. */
	else if (kw_iscsi_stop_waiting(connection->exchange))
		kw_control_post(&connection->exchange->task);
}

/* Sessions */

static struct kw_reactor *least_used_reactor(void)
{
	struct kw_reactor *best = NULL;
	unsigned int fewest = UINT32_MAX;

	for (unsigned int i = 0; i < kw_reactor_count(); i++) {
		unsigned int count = 0;

		KW_FOREACH_CONNECTION(other)
			count += other->reactor == kw_reactor_at(i);
		if (count < fewest) {
			fewest = count;
			best = kw_reactor_at(i);
		}
	}
	return best;
}

static void send_targets(void *connection, const char *value, FILE *reply)
{
	kw_iscsi_send_targets(connection, value, reply);
}

static void end_sessions_of_target(void *context)
{
	const struct kw_iscsi_connection *origin = context;

	KW_FOREACH_CONNECTION(other) {
		if (other->session && strcasecmp(other->target, origin->target) == 0)
			kw_iscsi_end(other, "its target has had a cold reset");
	}
}

static struct kw_iscsi_parameters agreed_parameters(const struct kw_iscsi_connection *connection)
{
	const uint32_t *agreed = connection->keys.agreed;

	return (struct kw_iscsi_parameters){
		.header_digest = agreed[KW_KEY_HEADER_DIGEST],
		.data_digest = agreed[KW_KEY_DATA_DIGEST],
		.immediate_data = agreed[KW_KEY_IMMEDIATE_DATA],
		.initial_r2t = agreed[KW_KEY_INITIAL_R2T],
		.max_send_segment = agreed[KW_KEY_SEND_SEGMENT],
		.max_receive_segment =
			KW_MAX(connection->receive_segment, KW_ISCSI_DEFAULT_SEGMENT),
		.first_burst = KW_MIN(agreed[KW_KEY_FIRST_BURST], agreed[KW_KEY_MAX_BURST]),
		.max_burst = agreed[KW_KEY_MAX_BURST],
		.max_outstanding_r2t = agreed[KW_KEY_OUTSTANDING_R2T],
	};
}

static void start_session(struct kw_iscsi_connection *connection)
{
	const uint8_t *isid = connection->isid;
	char initiator_port[KW_SCSI_NAME_MAX + 1];
	char target_port[KW_SCSI_NAME_MAX + 1];
	struct kw_error err;
	const struct kw_iscsi_session_options options = {
		.fd = connection->exchange->fd,
		.peer = connection->peer,
		.parameters = agreed_parameters(connection),
		.reactor = least_used_reactor(),
		.device = kw_iscsi_node(connection->target)->device,
		.initiator_port = initiator_port,
		.target_port = target_port,
		.relative_port = connection->portal_tag,
		.cid = connection->cid,
		.cmd_sn = connection->cmd_sn,
		.stat_sn = connection->stat_sn,
		.queue_depth = connection->queue_depth,
		.nop_interval_ms = kw_iscsi_number(kw_iscsi_options(), "nop_in_interval") * 1000,
		.nop_timeout_ms = kw_iscsi_number(kw_iscsi_options(), "nop_timeout") * 1000,
		.context = connection,
		.send_targets = send_targets,
		.cold_reset = end_sessions_of_target,
		.ended = kw_iscsi_forget,
	};

	snprintf(initiator_port, sizeof(initiator_port), "%s,i,0x%02x%02x%02x%02x%02x%02x",
		 connection->initiator, isid[0], isid[1], isid[2], isid[3], isid[4], isid[5]);
	snprintf(target_port, sizeof(target_port), "%s,t,0x%04x", connection->target,
		 connection->portal_tag);
	connection->session = kw_iscsi_session_start(&options, &err);
	if (!connection->session) {
		kw_iscsi_end(connection, err.message);
		kw_iscsi_forget(connection);
		return;
	}
	connection->reactor = options.reactor;
	free_exchange(connection);
}

/* Turns */

void kw_iscsi_take_turn(struct kw_task *task)
{
	struct kw_iscsi_exchange *exchange = KW_CONTAINER_OF(task, struct kw_iscsi_exchange, task);
	struct kw_iscsi_connection *connection = exchange->connection;

	if (connection->is_ending || exchange->sequel == KW_ISCSI_THEN_END) {
		kw_iscsi_end(connection, exchange->fault);
		kw_iscsi_forget(connection);
	} else if (connection->phase == KW_ISCSI_LOGGING_IN) {
		kw_iscsi_login_step(connection);
	} else if (connection->phase == KW_ISCSI_WAITING) {
		kw_iscsi_refuse_heir(connection);
	} else if (connection->phase == KW_ISCSI_IN_SESSION) {
		start_session(connection);
	} else {
		kw_iscsi_set_deadline(exchange, DISCOVERY_IDLE_MS);
		exchange->header_digest = connection->keys.agreed[KW_KEY_HEADER_DIGEST];
		exchange->data_digest = connection->keys.agreed[KW_KEY_DATA_DIGEST];
		if (exchange->sequel == KW_ISCSI_THEN_START)
			kw_iscsi_receive_next(exchange);
		else
			kw_iscsi_discovery_step(connection);
	}
}

/* All connections */

void kw_iscsi_request_logouts(const struct kw_iscsi_node *node, uint32_t portal_tag)
{
	KW_FOREACH_CONNECTION(connection) {
		if (connection->phase != KW_ISCSI_IN_SESSION ||
		    kw_iscsi_node(connection->target) != node ||
		    (portal_tag && connection->portal_tag != portal_tag))
			continue;
		if (connection->session)
			kw_iscsi_session_request_logout(connection->session, LOGOUT_TIMEOUT_S);
		else
			kw_iscsi_end(connection, "it must log out");
	}
}

unsigned int kw_iscsi_count_sessions(void)
{
	unsigned int count = 0;

	KW_FOREACH_CONNECTION(connection)
		count += connection->phase == KW_ISCSI_IN_SESSION && !connection->is_ending;
	return count;
}

/* Each time, since a connection is listed a moment after it is accepted. */
static bool are_all_gone(void *unused)
{
	KW_FOREACH_CONNECTION(connection)
		kw_iscsi_end(connection, NULL);
	return TAILQ_EMPTY(&kw_iscsi_connections) && kw_iscsi_count_logins() == 0;
}

bool kw_iscsi_end_all(void)
{
	return kw_control_wait(are_all_gone, NULL, KW_DRAIN_TIMEOUT_MS);
}

bool kw_iscsi_shutdown(void)
{
	struct kw_iscsi_object *object;

	while ((object = kw_iscsi_first(KW_ISCSI_PORTAL_GROUP)))
		kw_iscsi_portal_group_destroy((struct kw_iscsi_portal_group *)object);

	/* The LUNs stay until then, so that no initiator is told that its disk is gone. */
	bool has_drained = kw_iscsi_end_all();

	while ((object = kw_iscsi_first(KW_ISCSI_NODE)))
		kw_iscsi_node_destroy((struct kw_iscsi_node *)object);
	return has_drained;
}
