/* The RPC methods that report on connections. */
#include "iscsi/login/login.h"

#include <string.h>

static json_t *describe(const struct kw_iscsi_connection *connection)
{
	const char *phase = connection->stage == KW_ISCSI_SECURITY_STAGE
				    ? "security_negotiation_phase"
				    : "operational_negotiation_phase";
	const char *state = kw_iscsi_is_admitted(connection) ? "running" : "invalid";
	const char *base = kw_iscsi_string(kw_iscsi_options(), "node_base");
	const char *name = connection->target;
	char peer[KW_HOST_TEXT_SIZE];
	char local[KW_HOST_TEXT_SIZE];
	char thread[32] = "service";

	if (strncmp(name, base, strlen(base)) == 0 && name[strlen(base)] == ':')
		name += strlen(base) + 1;
	if (connection->reactor)
		snprintf(thread, sizeof(thread), "iscsi_poll_group_%d",
			 kw_reactor_describe(connection->reactor).cpu);
	return json_pack("{sI si si ss ss ss ss ss ss}", "id", (json_int_t)connection->id, "cid",
			 connection->cid, "tsih",
			 kw_iscsi_is_admitted(connection) ? connection->tsih : -1, "state",
			 connection->is_ending ? "exiting" : state, "login_phase",
			 kw_iscsi_is_admitted(connection) ? "full_feature_phase" : phase,
			 "initiator_addr", kw_address_host(&connection->peer, peer), "target_addr",
			 kw_address_host(&connection->local, local), "target_node_name", name,
			 "thread_name", thread);
}

static json_t *get_connections(const struct kw_args *args, struct kw_error *err)
{
	json_t *list = json_array();

	KW_FOREACH_CONNECTION(connection) {
		if (json_array_append_new(list, describe(connection)) != 0) {
			json_decref(list);
			return kw_iscsi_no_memory(err);
		}
	}
	return list;
}

static json_t *get_stats(const struct kw_args *args, struct kw_error *err)
{
	int logging_in = 0;
	int running = 0;
	int ending = 0;

	KW_FOREACH_CONNECTION(connection) {
		if (connection->is_ending)
			ending++;
		else if (kw_iscsi_is_admitted(connection))
			running++;
		else
			logging_in++;
	}

	json_t *counts = json_pack("{si si si si}", "invalid", logging_in, "running", running,
				   "exiting", ending, "exited", 0);

	return counts ? counts : kw_iscsi_no_memory(err);
}

static const struct kw_rpc_method iscsi_connection_methods[] = {
	{
		.name = "iscsi_get_connections",
		.aliases = "get_iscsi_connections",
		.help = "List the iSCSI connections.",
		.result = "`[{id, cid, tsih, state, login_phase, initiator_addr, target_addr, "
			  "target_node_name, thread_name}]`",
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_connections,
	},
	{
		.name = "iscsi_get_stats",
		.help = "Count the iSCSI connections in each state.",
		.result =
			"`{invalid, running, exiting, exited}`. `invalid` counts logins under way",
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_stats,
	},
};

KW_RPC_REGISTER(iscsi_connection_methods)
