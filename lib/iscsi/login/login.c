/* The login phase: sections 6.3, 11.12 and 11.13 of RFC 7143. */
#include "iscsi/login/login.h"

#include <ctype.h>
#include <string.h>

#define malformed(err, ...) kw_fail(err, KW_ISCSI_LOGIN_INITIATOR_ERROR, __VA_ARGS__)

static enum kw_iscsi_stage current_stage(const struct kw_iscsi_header *header)
{
	return header->flags >> 2 & 3;
}

static enum kw_iscsi_stage wanted_stage(const struct kw_iscsi_header *header)
{
	return header->flags & KW_ISCSI_TRANSIT ? header->flags & 3 : current_stage(header);
}

static struct kw_iscsi_header response_header(const struct kw_iscsi_connection *connection)
{
	struct kw_iscsi_header header = {
		.opcode = KW_ISCSI_LOGIN_RESPONSE,
		.flags = (uint8_t)(connection->stage << 2),
		.tsih = htobe16(connection->tsih),
	};

	memcpy(header.isid, connection->isid, sizeof(header.isid));
	return header;
}

void kw_iscsi_login_refuse(struct kw_iscsi_connection *connection, const struct kw_error *err)
{
	struct kw_iscsi_header header = response_header(connection);
	char peer[KW_ADDRESS_TEXT_SIZE];

	kw_log(KW_LOG_WARNING, "Refusing the iSCSI login of '%s' from %s: %s",
	       connection->initiator, kw_address_format(&connection->peer, peer), err->message);
	header.flags = 0;
	header.login_status = htobe16((uint16_t)err->code);
	connection->is_ending = true;
	kw_iscsi_send_reply(connection, header, NULL, 0, KW_ISCSI_THEN_END);
}

static int check_header(struct kw_iscsi_connection *connection,
			const struct kw_iscsi_header *header, struct kw_error *err)
{
	enum kw_iscsi_stage wanted = wanted_stage(header);

	if (kw_iscsi_opcode(header) != KW_ISCSI_LOGIN_REQUEST)
		return kw_fail(err, KW_ISCSI_LOGIN_INVALID_REQUEST, "it sent a PDU with opcode %#x",
			       kw_iscsi_opcode(header));
	if (!connection->has_begun) {
		connection->has_begun = true;
		connection->stage = current_stage(header);
		connection->tsih = be16toh(header->tsih);
		connection->cid = be16toh(header->cid);
		connection->cmd_sn = be32toh(header->cmd_sn);
		connection->stat_sn = be32toh(header->exp_stat_sn);
		memcpy(connection->isid, header->isid, sizeof(header->isid));
	}
	if (header->version != 0)
		return kw_fail(err, KW_ISCSI_LOGIN_BAD_VERSION, "it needs version %u",
			       header->version);
	if (memcmp(connection->isid, header->isid, sizeof(header->isid)) != 0 ||
	    connection->cid != be16toh(header->cid))
		return malformed(err, "its ISID or CID has changed");
	if (current_stage(header) != connection->stage ||
	    connection->stage > KW_ISCSI_OPERATIONAL_STAGE)
		return malformed(err, "it is in the wrong stage");
	if (header->flags & KW_ISCSI_TRANSIT &&
	    (header->flags & KW_ISCSI_CONTINUE || wanted <= connection->stage || wanted == 2))
		return malformed(err, "it asks for an impossible change of stage");
	return 0;
}

/* Names are the same in any case, and reservations compare them as bytes. */
static bool copy_name(char to[KW_ISCSI_NAME_MAX + 1], const char *name)
{
	size_t length = strlen(name);

	if (length == 0 || length > KW_ISCSI_NAME_MAX)
		return false;
	for (size_t i = 0; i <= length; i++)
		to[i] = (char)tolower((unsigned char)name[i]);
	return true;
}

static int find_target(struct kw_iscsi_connection *connection, const char *name,
		       struct kw_error *err)
{
	const struct kw_iscsi_node *node = kw_iscsi_node(name);
	uint32_t *ours = connection->keys.ours;
	json_t *options = kw_iscsi_options();

	if (!node)
		return kw_fail(err, KW_ISCSI_LOGIN_NOT_FOUND, "there is no target node '%.223s'",
			       name);
	if (!kw_iscsi_allows(&node->object, connection->portal_tag, connection->initiator,
			     &connection->peer))
		return kw_fail(err, KW_ISCSI_LOGIN_NOT_AUTHORIZED,
			       "no map of %s admits it through portal group %u", name,
			       connection->portal_tag);

	json_t *params = node->object.params;

	/* An initiator retries this. In a session without its LUNs it would fail its I/O. */
	if (json_array_size(json_object_get(params, "luns")) == 0 &&
	    kw_kept_call_needs("target node", name))
		return kw_fail(err, KW_ISCSI_LOGIN_UNAVAILABLE, "every disk of %s is missing",
			       name);
	snprintf(connection->target, sizeof(connection->target), "%s",
		 kw_iscsi_string(params, "name"));
	connection->queue_depth = kw_iscsi_number(params, "queue_depth");
	ours[KW_KEY_HEADER_DIGEST] = kw_iscsi_flag(params, "header_digest");
	ours[KW_KEY_DATA_DIGEST] = kw_iscsi_flag(params, "data_digest");
	ours[KW_KEY_IMMEDIATE_DATA] = kw_iscsi_flag(options, "immediate_data");
	ours[KW_KEY_FIRST_BURST] =
		KW_MIN(ours[KW_KEY_FIRST_BURST], kw_iscsi_number(options, "first_burst_length"));
	ours[KW_KEY_TIME_TO_WAIT] = kw_iscsi_number(options, "default_time2wait");
	return 0;
}

static int identify(struct kw_iscsi_connection *connection, struct kw_iscsi_pairs *pairs,
		    FILE *reply, struct kw_error *err)
{
	const char *initiator = kw_iscsi_text_take(pairs, "InitiatorName");
	const char *target = kw_iscsi_text_take(pairs, "TargetName");
	const char *type = kw_iscsi_text_take(pairs, "SessionType");
	bool is_discovery = type && strcmp(type, "Discovery") == 0;

	kw_iscsi_text_take(pairs, "InitiatorAlias");
	/* Some initiators repeat these in each stage. */
	if (connection->initiator[0]) {
		if ((initiator && strcasecmp(initiator, connection->initiator) != 0) ||
		    (type && is_discovery != connection->keys.is_discovery) ||
		    (target && connection->target[0] &&
		     strcasecmp(target, connection->target) != 0))
			return malformed(err, "it changed a name or the session's type");
		return 0;
	}
	if (!initiator || (!target && !is_discovery))
		return kw_fail(err, KW_ISCSI_LOGIN_MISSING_PARAMETER, "it gave no %s",
			       initiator ? "TargetName" : "InitiatorName");
	if (!copy_name(connection->initiator, initiator))
		return malformed(err, "its name is empty, or longer than %d bytes",
				 KW_ISCSI_NAME_MAX);
	if (type && !is_discovery && strcmp(type, "Normal") != 0)
		return kw_fail(err, KW_ISCSI_LOGIN_BAD_SESSION_TYPE, "its SessionType is unknown");
	connection->keys.is_discovery = is_discovery;
	kw_iscsi_text_put(reply, "TargetPortalGroupTag=%u", connection->portal_tag);
	return is_discovery ? 0 : find_target(connection, target, err);
}

static int pass_security(struct kw_iscsi_connection *connection, struct kw_iscsi_pairs *pairs,
			 FILE *reply, struct kw_error *err)
{
	struct kw_iscsi_auth *auth = &connection->auth;
	json_t *policy = kw_iscsi_chap_policy(connection);

	if (connection->stage == KW_ISCSI_SECURITY_STAGE &&
	    kw_iscsi_authenticate(auth, policy, pairs, reply, err) < 0)
		return -1;
	if (auth->step == KW_ISCSI_AUTH_UNDECIDED &&
	    connection->next_stage != KW_ISCSI_SECURITY_STAGE)
		auth->step = KW_ISCSI_AUTH_OVER;
	if (auth->step != KW_ISCSI_AUTH_OVER)
		connection->next_stage = KW_ISCSI_SECURITY_STAGE;
	else if (!kw_iscsi_meets_policy(connection))
		return kw_fail(err, KW_ISCSI_LOGIN_NOT_AUTHENTICATED, "%sCHAP is required",
			       kw_iscsi_flag(policy, "mutual_chap") ? "mutual " : "");
	return 0;
}

static void declare(struct kw_iscsi_connection *connection, FILE *reply)
{
	const struct kw_iscsi_node *node = kw_iscsi_node(connection->target);
	const char *alias = node ? kw_iscsi_string(node->object.params, "alias_name") : "";

	connection->receive_segment =
		node ? KW_ISCSI_MAX_RECEIVE_SEGMENT : KW_ISCSI_DEFAULT_SEGMENT;
	kw_iscsi_text_put(reply, "MaxRecvDataSegmentLength=%u", connection->receive_segment);
	if (*alias)
		kw_iscsi_text_put(reply, "TargetAlias=%s", alias);
}

static int negotiate(struct kw_iscsi_connection *connection, struct kw_iscsi_pairs *pairs,
		     FILE *reply, struct kw_error *err)
{
	const struct kw_iscsi_keys *keys = &connection->keys;

	if (identify(connection, pairs, reply, err) < 0 ||
	    pass_security(connection, pairs, reply, err) < 0)
		return -1;

	const char *bad_key = kw_iscsi_keys_negotiate(&connection->keys, pairs, reply);

	if (bad_key)
		return malformed(err, "its %s is repeated or out of range", bad_key);
	kw_iscsi_text_decline_rest(pairs, reply);
	if (connection->stage == KW_ISCSI_OPERATIONAL_STAGE && !connection->receive_segment)
		declare(connection, reply);
	if (connection->next_stage != KW_ISCSI_FULL_FEATURE_STAGE)
		return 0;
	if (keys->ours[KW_KEY_HEADER_DIGEST] > keys->agreed[KW_KEY_HEADER_DIGEST])
		return malformed(err, "%s requires header digests", connection->target);
	if (keys->ours[KW_KEY_DATA_DIGEST] > keys->agreed[KW_KEY_DATA_DIGEST])
		return malformed(err, "%s requires data digests", connection->target);
	return 0;
}

static int take_request(struct kw_iscsi_connection *connection, struct kw_error *err)
{
	struct kw_iscsi_exchange *exchange = connection->exchange;
	const struct kw_iscsi_header *header = &exchange->request.header;
	struct kw_iscsi_pairs pairs;

	if (check_header(connection, header, err) < 0)
		return -1;
	if (exchange->answer_sent < exchange->answer_length) {
		if (!(header->flags & KW_ISCSI_TRANSIT))
			connection->next_stage = connection->stage;
		return kw_iscsi_data_length(header) ? malformed(err, "it interrupted our answer")
						    : 0;
	}
	connection->next_stage = wanted_stage(header);
	if (!kw_iscsi_gather_question(exchange))
		return malformed(err, "its text is longer than %u bytes", KW_ISCSI_MAX_TEXT);
	if (header->flags & KW_ISCSI_CONTINUE)
		return 0;

	const char *fault =
		kw_iscsi_text_parse(exchange->question, exchange->question_length, &pairs);

	if (fault)
		return malformed(err, "%s", fault);

	FILE *reply = kw_iscsi_begin_answer(exchange);
	int status = reply ? negotiate(connection, &pairs, reply, err) : -1;

	if (!reply || fclose(reply) != 0)
		return kw_fail(err, KW_ISCSI_LOGIN_OUT_OF_RESOURCES, "no memory for the answer");
	return status;
}

void kw_iscsi_login_respond(struct kw_iscsi_connection *connection)
{
	bool fits = kw_iscsi_answer_fits(connection);
	struct kw_error err;

	if (fits && connection->next_stage == KW_ISCSI_FULL_FEATURE_STAGE &&
	    kw_iscsi_admit(connection, &err) < 0) {
		kw_iscsi_login_refuse(connection, &err);
		return;
	}
	if (connection->phase == KW_ISCSI_WAITING)
		return;

	struct kw_iscsi_header header = response_header(connection);

	if (!fits) {
		header.flags |= KW_ISCSI_CONTINUE;
	} else if (connection->next_stage != connection->stage) {
		header.flags |= KW_ISCSI_TRANSIT | connection->next_stage;
		connection->stage = connection->next_stage;
	}
	kw_iscsi_reply_with_answer(connection, header,
				   connection->phase == KW_ISCSI_LOGGING_IN ? KW_ISCSI_THEN_RECEIVE
									    : KW_ISCSI_THEN_START);
}

void kw_iscsi_login_step(struct kw_iscsi_connection *connection)
{
	struct kw_error err;

	if (take_request(connection, &err) < 0)
		kw_iscsi_login_refuse(connection, &err);
	else
		kw_iscsi_login_respond(connection);
}
