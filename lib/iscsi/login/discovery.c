/* Discovery sessions, and SendTargets: appendix C of RFC 7143. */
#include "iscsi/login/login.h"

#include <string.h>

/* There is one text exchange at a time, so one tag serves them all. */
#define TRANSFER_TAG 1

static void put_portal(const struct kw_iscsi_connection *connection,
		       const struct kw_iscsi_portal *portal, FILE *reply)
{
	union kw_address address = portal->acceptor.address;
	char host[KW_HOST_TEXT_SIZE];
	uint16_t port = kw_address_port(&address);
	bool is_v6 = address.any.sa_family == AF_INET6;

	/* Of all our addresses, only this one is known to be within the initiator's reach. */
	if (kw_address_is_wildcard(&address)) {
		if (address.any.sa_family != connection->local.any.sa_family)
			return;
		address = connection->local;
	}
	kw_address_host(&address, host);
	host[strcspn(host, "%")] = '\0'; /* A scope means nothing on another machine. */
	kw_iscsi_text_put(reply, is_v6 ? "TargetAddress=[%s]:%u,%u" : "TargetAddress=%s:%u,%u",
			  host, port, portal->tag);
}

static bool is_visible(const struct kw_iscsi_connection *connection,
		       const struct kw_iscsi_object *node)
{
	KW_ISCSI_FOREACH(group, KW_ISCSI_PORTAL_GROUP) {
		if (kw_iscsi_allows(node, kw_iscsi_number(group->params, "tag"),
				    connection->initiator, &connection->peer))
			return true;
	}
	return false;
}

static void put_node(const struct kw_iscsi_connection *connection,
		     const struct kw_iscsi_object *node, FILE *reply)
{
	kw_iscsi_text_put(reply, "TargetName=%s", kw_iscsi_string(node->params, "name"));
	KW_ISCSI_FOREACH(object, KW_ISCSI_PORTAL_GROUP) {
		const struct kw_iscsi_portal_group *group = (struct kw_iscsi_portal_group *)object;

		/* By name alone, as it would come to another portal from another address. */
		if (!group->start_record || kw_iscsi_flag(object->params, "private") ||
		    !kw_iscsi_allows(node, group->portals[0].tag, connection->initiator, NULL))
			continue;
		for (size_t i = 0; i < group->portal_count; i++)
			put_portal(connection, &group->portals[i], reply);
	}
}

void kw_iscsi_send_targets(const struct kw_iscsi_connection *connection, const char *value,
			   FILE *reply)
{
	bool is_discovery = connection->keys.is_discovery;
	bool wants_all = strcmp(value, "All") == 0;

	if (is_discovery ? !*value : wants_all) {
		kw_iscsi_text_put(reply, "SendTargets=Reject");
		return;
	}
	KW_ISCSI_FOREACH(node, KW_ISCSI_NODE) {
		const char *name = kw_iscsi_string(node->params, "name");

		/* A normal session has not passed discovery's CHAP, so it sees no other node. */
		if (!is_discovery && strcmp(name, connection->target) != 0)
			continue;
		if ((wants_all || !*value || strcasecmp(name, value) == 0) &&
		    is_visible(connection, node))
			put_node(connection, node, reply);
	}
}

static void reject(struct kw_iscsi_connection *connection, enum kw_iscsi_reject_reason reason)
{
	struct kw_iscsi_header header = {
		.opcode = KW_ISCSI_REJECT, .flags = KW_ISCSI_FINAL, .response = reason};

	kw_iscsi_send_reply(connection, header, &connection->exchange->request.header,
			    KW_ISCSI_HEADER_SIZE, KW_ISCSI_THEN_END);
}

/* Returns false. The Reject that follows, which would blame the initiator, is never sent. */
static bool end_for_memory(const struct kw_iscsi_exchange *exchange)
{
	kw_log(KW_LOG_WARNING, "Ending the iSCSI discovery of '%s': no memory for the answer",
	       exchange->connection->initiator);
	shutdown(exchange->fd, SHUT_RDWR);
	return false;
}

static bool take_text(struct kw_iscsi_connection *connection)
{
	struct kw_iscsi_exchange *exchange = connection->exchange;
	const struct kw_iscsi_header *request = &exchange->request.header;
	struct kw_iscsi_pairs pairs;

	if (request->transfer_tag == KW_ISCSI_NO_TAG) {
		exchange->question_length = 0;
		exchange->answer_sent = exchange->answer_length;
	} else if (request->transfer_tag != htobe32(TRANSFER_TAG)) {
		return false;
	}
	/* Some initiators repeat their question when they ask for more. */
	if (exchange->answer_sent < exchange->answer_length)
		return true;
	if (!kw_iscsi_gather_question(exchange))
		return false;
	if (request->flags & KW_ISCSI_CONTINUE)
		return !(request->flags & KW_ISCSI_FINAL);
	if (kw_iscsi_text_parse(exchange->question, exchange->question_length, &pairs))
		return false;

	FILE *reply = kw_iscsi_begin_answer(exchange);
	const char *wanted = kw_iscsi_text_take(&pairs, "SendTargets");

	if (!reply)
		return end_for_memory(exchange);
	if (wanted)
		kw_iscsi_send_targets(connection, wanted, reply);
	kw_iscsi_text_decline_rest(&pairs, reply);
	return fclose(reply) == 0 || end_for_memory(exchange);
}

static void answer_text(struct kw_iscsi_connection *connection)
{
	struct kw_iscsi_header header = {.opcode = KW_ISCSI_TEXT_RESPONSE};

	if (!take_text(connection)) {
		reject(connection, KW_ISCSI_REJECT_PROTOCOL_ERROR);
		return;
	}
	header.flags = kw_iscsi_answer_fits(connection)
			       ? connection->exchange->request.header.flags & KW_ISCSI_FINAL
			       : KW_ISCSI_CONTINUE;
	header.transfer_tag =
		header.flags == KW_ISCSI_FINAL ? KW_ISCSI_NO_TAG : htobe32(TRANSFER_TAG);
	kw_iscsi_reply_with_answer(connection, header, KW_ISCSI_THEN_RECEIVE);
}

static void answer_ping(struct kw_iscsi_connection *connection)
{
	struct kw_iscsi_exchange *exchange = connection->exchange;
	struct kw_iscsi_header header = {.opcode = KW_ISCSI_NOP_IN,
					 .flags = KW_ISCSI_FINAL,
					 .transfer_tag = KW_ISCSI_NO_TAG};
	uint32_t length = kw_iscsi_data_length(&exchange->request.header);

	if (exchange->request.header.task_tag == KW_ISCSI_NO_TAG)
		kw_iscsi_receive_next(exchange);
	else
		kw_iscsi_send_reply(connection, header, kw_iscsi_request_data(exchange),
				    KW_MIN(length, connection->keys.agreed[KW_KEY_SEND_SEGMENT]),
				    KW_ISCSI_THEN_RECEIVE);
}

void kw_iscsi_discovery_step(struct kw_iscsi_connection *connection)
{
	const struct kw_iscsi_header *request = &connection->exchange->request.header;
	const struct kw_iscsi_header farewell = {.opcode = KW_ISCSI_LOGOUT_RESPONSE,
						 .flags = KW_ISCSI_FINAL};

	if (!(request->opcode & KW_ISCSI_IMMEDIATE))
		connection->cmd_sn = be32toh(request->cmd_sn) + 1;
	switch (kw_iscsi_opcode(request)) {
	case KW_ISCSI_TEXT_REQUEST:
		answer_text(connection);
		break;
	case KW_ISCSI_NOP_OUT:
		answer_ping(connection);
		break;
	case KW_ISCSI_LOGOUT_REQUEST:
		kw_iscsi_send_reply(connection, farewell, NULL, 0, KW_ISCSI_THEN_END);
		break;
	default:
		reject(connection, KW_ISCSI_REJECT_UNSUPPORTED);
	}
}
