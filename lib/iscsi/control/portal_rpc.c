/* Portal groups, and their RPC methods. */
#include "iscsi/control/control.h"
#include "rpc/resolve.h"

#include <stdlib.h>
#include <string.h>

#define MAX_PORTALS 64

static struct kw_iscsi_portal_group *find_group(const struct kw_args *args, struct kw_error *err)
{
	return (struct kw_iscsi_portal_group *)kw_iscsi_require_group(
		KW_ISCSI_PORTAL_GROUP, kw_arg_uint(args, "tag"), err);
}

static void close_portals(struct kw_iscsi_portal_group *group, size_t count)
{
	for (size_t i = 0; i < count; i++)
		kw_acceptor_stop(&group->portals[i].acceptor);
	kw_record_drop(group->start_record);
	group->start_record = NULL;
}

static json_t *open_portals(struct kw_iscsi_portal_group *group, struct kw_error *err)
{
	char text[KW_ADDRESS_TEXT_SIZE];

	if (group->start_record)
		return json_true();
	group->start_record = kw_record_add(KW_RECORD_ISCSI_PORTALS, "iscsi_start_portal_group",
					    json_pack("{si}", "tag", group->portals[0].tag), err);
	if (!group->start_record)
		return NULL;
	for (size_t i = 0; i < group->portal_count; i++) {
		struct kw_acceptor *acceptor = &group->portals[i].acceptor;

		if (kw_acceptor_start(acceptor, err) < 0) {
			close_portals(group, i);
			err->code = KW_RPC_INVALID_PARAMS;
			return NULL;
		}
		kw_log(KW_LOG_NOTICE, "Listening for iSCSI on %s",
		       kw_address_format(&acceptor->address, text));
	}
	return json_true();
}

void kw_iscsi_portal_group_destroy(struct kw_iscsi_portal_group *group)
{
	close_portals(group, group->start_record ? group->portal_count : 0);
	kw_iscsi_unmap("pg_tag", group->portals[0].tag);
	kw_record_drop(group->auth_record);
	kw_iscsi_object_remove(&group->object);
}

static int resolve(json_t *portal, union kw_address *address, struct kw_error *err)
{
	const char *host = kw_iscsi_string(portal, "host");

	if (strcmp(host, "*") == 0)
		host = "0.0.0.0";
	else if (strcmp(host, "[*]") == 0)
		host = "::";
	if (kw_rpc_resolve(address, AF_UNSPEC, host, kw_iscsi_string(portal, "port"), err) < 0)
		return -1;
	if (kw_address_port(address) == 0)
		return kw_fail(err, KW_RPC_INVALID_PARAMS, "a portal's port is 0; iSCSI's is 3260");
	return 0;
}

static int resolve_all(json_t *portals, union kw_address *addresses, struct kw_error *err)
{
	int status = 0;

	for (size_t i = 0; status == 0 && i < json_array_size(portals); i++)
		status = resolve(json_array_get(portals, i), &addresses[i], err);
	if (status < 0)
		err->code = KW_RPC_INVALID_PARAMS;
	return status;
}

static json_t *create_group(const struct kw_args *args, struct kw_error *err)
{
	json_t *portals = kw_arg_json(args, "portals");
	size_t count = json_array_size(portals);
	uint16_t tag = (uint16_t)kw_arg_uint(args, "tag");
	union kw_address addresses[MAX_PORTALS];

	if (count == 0 || count > MAX_PORTALS)
		return kw_rpc_fail(err, KW_RPC_INVALID_PARAMS,
				   "portals has %zu entries, but must have 1 to %d", count,
				   MAX_PORTALS);
	if (resolve_all(portals, addresses, err) < 0)
		return NULL;
	if (!kw_iscsi_options())
		return kw_iscsi_no_memory(err);

	/* Saved with `wait`, and started after the nodes. */
	json_t *params = json_pack("{si so sb sb}", "tag", tag, "portals", json_deep_copy(portals),
				   "private", kw_arg_bool(args, "private"), "wait", true);
	struct kw_iscsi_portal_group *group = kw_iscsi_object_add(
		KW_ISCSI_PORTAL_GROUP, sizeof(*group) + count * sizeof(group->portals[0]), params,
		err);

	if (!group)
		return NULL;
	group->portal_count = count;
	for (size_t i = 0; i < count; i++) {
		json_object_del(json_array_get(json_object_get(params, "portals"), i), "cpumask");
		group->portals[i] = (struct kw_iscsi_portal){
			.acceptor.address = addresses[i],
			.acceptor.obstacle = kw_iscsi_accept_obstacle,
			.acceptor.accepted = kw_iscsi_accept,
			.tag = tag,
		};
	}
	if (kw_arg_bool(args, "wait") || open_portals(group, err))
		return json_true();
	kw_iscsi_portal_group_destroy(group);
	return NULL;
}

static json_t *start_group(const struct kw_args *args, struct kw_error *err)
{
	struct kw_iscsi_portal_group *group = find_group(args, err);

	return group ? open_portals(group, err) : NULL;
}

static json_t *delete_group(const struct kw_args *args, struct kw_error *err)
{
	struct kw_iscsi_portal_group *group = find_group(args, err);

	if (!group)
		return NULL;
	kw_iscsi_portal_group_destroy(group);
	return kw_iscsi_enforce();
}

static json_t *set_auth(const struct kw_args *args, struct kw_error *err)
{
	struct kw_iscsi_portal_group *group = find_group(args, err);

	if (!group)
		return NULL;

	json_t *auth = kw_args_copy(args);
	struct kw_record *record =
		kw_record_add(KW_RECORD_ISCSI_GROUPS, kw_args_method(args)->name, auth, err);

	if (!record || kw_iscsi_take_chap(args, auth, err) < 0) {
		kw_record_drop(record);
		return NULL;
	}
	kw_record_drop(group->auth_record);
	group->auth_record = record;
	group->auth = auth;
	return kw_iscsi_enforce();
}

static json_t *get_groups(const struct kw_args *args, struct kw_error *err)
{
	return kw_iscsi_list(KW_ISCSI_PORTAL_GROUP, err);
}

/* clang-format off */
static const struct kw_rpc_param tag_params[] = {KW_ISCSI_TAG_PARAM(UINT16_MAX), {0}};

static const struct kw_rpc_param portal_members[] = {
	{"host", KW_PARAM_STRING, .required = true, .min = 1, .max = 255},
	{"port", KW_PARAM_STRING, .required = true},
	KW_IGNORED("cpumask", STRING, "wire", "Cores for its connections"),
	{0},
};

static const struct kw_rpc_method iscsi_portal_methods[] = {
	{
		.name = "iscsi_create_portal_group",
		.aliases = "add_portal_group",
		.help = "Create a group of addresses on which to listen for iSCSI.",
		.params = (const struct kw_rpc_param[]){
			KW_ISCSI_TAG_PARAM(UINT16_MAX),
			{"portals", KW_PARAM_OBJECTS, "#2",
			 "Up to 64. The host `*` is every IPv4 address, and `[*]` every IPv6 one",
			 .required = true, .members = portal_members},
			{"private", KW_PARAM_BOOL, "-p", .help = "Leave its portals out of discovery"},
			{"wait", KW_PARAM_BOOL, "-w",
			 .help = "Do not listen until iscsi_start_portal_group"},
			{0},
		},
		.handler = create_group,
	},
	{
		.name = "iscsi_start_portal_group",
		.help = "Listen on the portals of a group that was made with `wait`.",
		.params = tag_params,
		.handler = start_group,
	},
	{
		.name = "iscsi_delete_portal_group",
		.aliases = "delete_portal_group",
		.help = "Delete a portal group and the maps that name it, and end its connections.",
		.params = tag_params,
		.handler = delete_group,
	},
	{
		.name = "iscsi_portal_group_set_auth",
		.help = "Set CHAP for discovery through one portal group.",
		.params = (const struct kw_rpc_param[]){
			KW_ISCSI_TAG_PARAM(UINT16_MAX), KW_ISCSI_CHAP_PARAMS, {0},
		},
		.handler = set_auth,
	},
	{
		.name = "iscsi_get_portal_groups",
		.aliases = "get_portal_groups",
		.help = "List the portal groups.",
		.result = "`[{tag, portals: [{host, port}], private}]`",
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_groups,
	},
};
/* clang-format on */
KW_RPC_REGISTER(iscsi_portal_methods)
