/* Whether the configuration allows a connection, at its login and after each change. */
#include "iscsi/login/login.h"

json_t *kw_iscsi_chap_policy(const struct kw_iscsi_connection *connection)
{
	if (!connection->keys.is_discovery)
		return kw_iscsi_node(connection->target)->object.params;

	json_t *own = kw_iscsi_portal_group(connection->portal_tag)->auth;

	return own ? own : kw_iscsi_options();
}

bool kw_iscsi_meets_policy(const struct kw_iscsi_connection *connection)
{
	const struct kw_iscsi_auth *auth = &connection->auth;
	json_t *policy = kw_iscsi_chap_policy(connection);

	if (!kw_iscsi_flag(policy, "require_chap"))
		return true;
	return auth->group == kw_iscsi_number(policy, "chap_group") &&
	       kw_iscsi_secret(auth->group, auth->user) &&
	       (auth->is_mutual || !kw_iscsi_flag(policy, "mutual_chap"));
}

bool kw_iscsi_has_portal(const struct kw_iscsi_connection *connection)
{
	const struct kw_iscsi_portal_group *group = kw_iscsi_portal_group(connection->portal_tag);

	for (size_t i = 0; group && i < group->portal_count; i++) {
		if (kw_address_covers(&group->portals[i].acceptor.address, &connection->local))
			return true;
	}
	return false;
}

static bool has_access(const struct kw_iscsi_connection *connection)
{
	const struct kw_iscsi_node *node = kw_iscsi_node(connection->target);

	if (!kw_iscsi_has_portal(connection))
		return false;
	if (connection->target[0] &&
	    (!node || !kw_iscsi_allows(&node->object, connection->portal_tag, connection->initiator,
				       &connection->peer)))
		return false;
	return connection->auth.step != KW_ISCSI_AUTH_OVER || kw_iscsi_meets_policy(connection);
}

static bool have_drained(void *unused)
{
	KW_FOREACH_CONNECTION(connection) {
		if (connection->is_ending && connection->session)
			return false;
	}
	return true;
}

json_t *kw_iscsi_enforce(void)
{
	bool has_ended_any = false;

	KW_FOREACH_CONNECTION(connection) {
		if (!connection->is_ending && !has_access(connection)) {
			kw_iscsi_end(connection, "it no longer has access");
			has_ended_any = true;
		}
	}
	if (has_ended_any && !kw_rpc_wait(have_drained, NULL, KW_DRAIN_TIMEOUT_MS))
		kw_log(KW_LOG_WARNING, "An iSCSI session is cut off, but its I/O has yet to end");
	return json_true();
}
