/* Target nodes, and their RPC methods. */
#include "iscsi/control/control.h"
#include "iscsi/session.h"

#include <string.h>

static struct kw_iscsi_node *find_node(const struct kw_args *args, struct kw_error *err)
{
	const char *name = kw_arg_string(args, "name");
	struct kw_iscsi_node *node = kw_iscsi_node(name);

	if (!node)
		kw_error_set(
			err, KW_RPC_INVALID_PARAMS,
			"there is no target node '%s'; iscsi_get_target_nodes has the full names",
			name);
	return node;
}

static void remove_entries(json_t *list, const char *member, uint32_t number)
{
	for (size_t i = json_array_size(list); i-- > 0;) {
		if (kw_iscsi_number(json_array_get(list, i), member) == number)
			json_array_remove(list, i);
	}
}

void kw_iscsi_unmap(const char *member, uint32_t tag)
{
	KW_ISCSI_FOREACH(node, KW_ISCSI_NODE)
		remove_entries(json_object_get(node->params, "pg_ig_maps"), member, tag);
}

static void on_lun_event(void *context, uint32_t lun, enum kw_scsi_event event)
{
	const struct kw_iscsi_node *node = context;
	json_t *luns = json_object_get(node->object.params, "luns");
	size_t index;
	json_t *entry;

	if (event != KW_SCSI_LUN_REMOVED)
		return;
	json_array_foreach(luns, index, entry) {
		if (kw_iscsi_number(entry, "lun_id") != lun)
			continue;
		json_object_set(entry, "name", json_object_get(node->object.params, "name"));
		kw_record_keep_if_lost("iscsi_target_node_add_lun", entry);
	}
	remove_entries(luns, "lun_id", lun);
}

static uint32_t first_free_lun(const struct kw_iscsi_node *node)
{
	const char *name = kw_iscsi_string(node->object.params, "name");
	uint32_t lun = 0;

	while (lun < KW_SCSI_MAX_LUNS && (kw_scsi_lun_bdev(node->device, lun) ||
					  kw_kept_call_holds("LUN %u of %s", lun, name)))
		lun++;
	return lun;
}

static json_t *attach_lun(struct kw_iscsi_node *node, const char *bdev_name, json_int_t wanted,
			  struct kw_error *err)
{
	int lun = kw_scsi_lun_add(
		node->device, wanted < 0 ? first_free_lun(node) : (uint32_t)wanted, bdev_name, err);

	if (lun < 0) {
		err->code = KW_RPC_INVALID_PARAMS;
		return NULL;
	}

	json_t *entry = json_pack("{so si}", "bdev_name",
				  kw_bdev_reference(kw_scsi_lun_bdev(node->device, (uint32_t)lun)),
				  "lun_id", lun);

	if (json_array_append_new(json_object_get(node->object.params, "luns"), entry) == 0)
		return json_true();
	kw_scsi_lun_remove(node->device, (uint32_t)lun);
	return kw_iscsi_no_memory(err);
}

static json_t *edit_maps(struct kw_iscsi_node *node, const struct kw_args *args, bool adds,
			 struct kw_error *err)
{
	json_t *maps = kw_arg_json(args, "pg_ig_maps");
	size_t index;
	json_t *map;

	json_array_foreach(maps, index, map) {
		if (!kw_iscsi_require_group(KW_ISCSI_PORTAL_GROUP, kw_iscsi_number(map, "pg_tag"),
					    err) ||
		    !kw_iscsi_require_group(KW_ISCSI_INITIATOR_GROUP,
					    kw_iscsi_number(map, "ig_tag"), err))
			return NULL;
	}

	json_t *list = kw_iscsi_edited(node->object.params, "pg_ig_maps", maps, adds, err);

	return list && kw_record_set(node->object.record, "pg_ig_maps", list, err) == 0
		       ? json_true()
		       : NULL;
}

static int make_name(char name[KW_ISCSI_NAME_MAX + 1], const char *given, struct kw_error *err)
{
	const char *node_base = kw_iscsi_string(kw_iscsi_options(), "node_base");
	size_t length = strlen(node_base);
	/* The last case is a saved name, if node_base is of no standard form. */
	bool is_full = strncasecmp(given, "iqn.", 4) == 0 || strncasecmp(given, "eui.", 4) == 0 ||
		       strncasecmp(given, "naa.", 4) == 0 ||
		       (strncmp(given, node_base, length) == 0 && given[length] == ':');
	const char *base = is_full ? "" : node_base;

	if (snprintf(name, KW_ISCSI_NAME_MAX + 1, "%s%s%s", base, is_full ? "" : ":", given) >
	    KW_ISCSI_NAME_MAX)
		return kw_fail(err, KW_RPC_INVALID_PARAMS,
			       "name '%s' is longer than %d bytes with node_base before it", given,
			       KW_ISCSI_NAME_MAX);
	for (const char *at = name; *at; at++) {
		if ((unsigned char)*at <= ' ' || strchr(",=\x7f", *at))
			return kw_fail(err, KW_RPC_INVALID_PARAMS,
				       "name '%s' has a blank, a comma, '=' or a control character",
				       name);
	}
	if (kw_iscsi_node(name))
		return kw_fail(err, KW_RPC_INVALID_PARAMS, "target node '%s' already exists", name);
	return 0;
}

void kw_iscsi_node_destroy(struct kw_iscsi_node *node)
{
	if (node->device)
		kw_scsi_device_destroy(node->device);
	kw_iscsi_object_remove(&node->object);
}

static json_t *fill_node(struct kw_iscsi_node *node, const struct kw_args *args,
			 struct kw_error *err)
{
	const struct kw_scsi_device_options options = {
		.name = kw_iscsi_string(node->object.params, "name"),
		.protocol = KW_SCSI_PROTOCOL_ISCSI,
		.max_luns = KW_SCSI_MAX_LUNS,
		.max_transfer_bytes = KW_ISCSI_MAX_TRANSFER,
		.notify = on_lun_event,
		.context = node,
	};
	size_t index;
	json_t *lun;

	if (kw_iscsi_take_chap(args, node->object.params, err) < 0 ||
	    !edit_maps(node, args, true, err))
		return NULL;
	node->device = kw_scsi_device_create(&options, err);
	if (!node->device)
		return NULL;
	json_array_foreach(kw_arg_json(args, "luns"), index, lun) {
		if (!attach_lun(node, kw_iscsi_string(lun, "bdev_name"),
				json_integer_value(json_object_get(lun, "lun_id")), err))
			return NULL;
	}
	return json_true();
}

static json_t *create_node(const struct kw_args *args, struct kw_error *err)
{
	char name[KW_ISCSI_NAME_MAX + 1];
	uint64_t depth = kw_arg_uint(args, "queue_depth");
	uint32_t most = kw_iscsi_number(kw_iscsi_options(), "max_queue_depth");

	if (!kw_iscsi_options())
		return kw_iscsi_no_memory(err);
	if (make_name(name, kw_arg_string(args, "name"), err) < 0)
		return NULL;

	json_t *params = json_pack("{ss ss* s[] s[] si sb sb}", "name", name, "alias_name",
				   kw_arg_string(args, "alias_name"), "pg_ig_maps", "luns",
				   "queue_depth", (int)(depth == 0 || depth > most ? most : depth),
				   "header_digest", kw_arg_bool(args, "header_digest"),
				   "data_digest", kw_arg_bool(args, "data_digest"));
	struct kw_iscsi_node *node = kw_iscsi_object_add(KW_ISCSI_NODE, sizeof(*node), params, err);

	if (!node)
		return NULL;
	if (fill_node(node, args, err))
		return json_true();
	kw_iscsi_node_destroy(node);
	return NULL;
}

static json_t *delete_node(const struct kw_args *args, struct kw_error *err)
{
	struct kw_iscsi_node *node = find_node(args, err);
	uint64_t tickets[KW_SCSI_MAX_LUNS];
	size_t count = 0;

	if (!node)
		return NULL;
	kw_record_withdraw(node->object.record);
	/* Sessions end first, so that initiators retry their commands rather than see them fail. */
	json_array_clear(json_object_get(node->object.params, "pg_ig_maps"));
	kw_iscsi_enforce();
	node = kw_iscsi_node(kw_arg_string(args, "name"));
	if (!node)
		return json_true();
	for (uint32_t lun = 0; lun < KW_SCSI_MAX_LUNS; lun++) {
		if (kw_scsi_lun_bdev(node->device, lun))
			tickets[count++] = kw_scsi_lun_remove(node->device, lun);
	}
	kw_iscsi_node_destroy(node);
	kw_iscsi_enforce();
	while (count > 0 && kw_scsi_lun_await_drain(tickets[count - 1]))
		count--;
	if (count > 0)
		kw_log(KW_LOG_WARNING, "%s is deleted, but a bdev stays claimed until its I/O ends",
		       kw_arg_string(args, "name"));
	return json_true();
}

static json_t *add_lun(const struct kw_args *args, struct kw_error *err)
{
	struct kw_iscsi_node *node = find_node(args, err);

	return node ? attach_lun(node, kw_arg_string(args, "bdev_name"), kw_arg_int(args, "lun_id"),
				 err)
		    : NULL;
}

static json_t *add_maps(const struct kw_args *args, struct kw_error *err)
{
	struct kw_iscsi_node *node = find_node(args, err);

	return node && edit_maps(node, args, true, err) ? kw_iscsi_enforce() : NULL;
}

static json_t *remove_maps(const struct kw_args *args, struct kw_error *err)
{
	struct kw_iscsi_node *node = find_node(args, err);

	return node && edit_maps(node, args, false, err) ? kw_iscsi_enforce() : NULL;
}

static json_t *set_auth(const struct kw_args *args, struct kw_error *err)
{
	struct kw_iscsi_node *node = find_node(args, err);

	return node && kw_iscsi_take_chap(args, node->object.params, err) == 0 ? kw_iscsi_enforce()
									       : NULL;
}

static json_t *request_logout(const struct kw_args *args, struct kw_error *err)
{
	const struct kw_iscsi_node *node = find_node(args, err);

	if (!node)
		return NULL;
	kw_iscsi_request_logouts(node, (uint32_t)kw_arg_uint(args, "pg_tag"));
	return json_true();
}

static json_t *get_nodes(const struct kw_args *args, struct kw_error *err)
{
	return kw_iscsi_list(KW_ISCSI_NODE, err);
}

/* clang-format off */
#define NAME_PARAM {"name", KW_PARAM_STRING, "#1", "The node's full name", .required = true}
#define MAPS_PARAM(form) \
	{"pg_ig_maps", KW_PARAM_OBJECTS, form, "Which initiator group may use which portal group", \
	 .required = true, .members = map_members}

static const struct kw_rpc_param map_members[] = {
	{"pg_tag", KW_PARAM_UINT, .required = true, .max = UINT16_MAX},
	{"ig_tag", KW_PARAM_UINT, .required = true, .max = INT32_MAX},
	{0},
};

static const struct kw_rpc_param lun_members[] = {
	{"bdev_name", KW_PARAM_STRING, .required = true},
	{"lun_id", KW_PARAM_INT, .required = true, .min = (uint64_t)-1, .max = KW_SCSI_MAX_LUNS - 1},
	{0},
};

static const struct kw_rpc_param map_params[] = {NAME_PARAM, MAPS_PARAM("#2"), {0}};

static const struct kw_rpc_method iscsi_node_methods[] = {
	{
		.name = "iscsi_create_target_node",
		.aliases = "construct_target_node",
		.help = "Create an iSCSI target with its LUNs.",
		.params = (const struct kw_rpc_param[]){
			{"name", KW_PARAM_STRING, "#1",
			 "Follows `node_base` and a colon, unless it begins with those, `iqn.`, `eui.` or `naa.`",
			 .required = true, .min = 1, .max = KW_ISCSI_NAME_MAX},
			{"alias_name", KW_PARAM_STRING, "#2", "Its TargetAlias", .required = true, .max = 255},
			{"luns", KW_PARAM_OBJECTS, "#3", "Its disks, numbered 0 to 255", .required = true,
			 .members = lun_members},
			MAPS_PARAM("#4"),
			{"queue_depth", KW_PARAM_UINT, "#5",
			 "Commands of one session; 0, or more than `max_queue_depth`, gives that",
			 .required = true},
			KW_ISCSI_CHAP_PARAMS,
			{"header_digest", KW_PARAM_BOOL, "-H", .help = "Refuse logins without header digests"},
			{"data_digest", KW_PARAM_BOOL, "-D", .help = "Refuse logins without data digests"},
			{0},
		},
		.handler = create_node,
	},
	{
		.name = "iscsi_delete_target_node",
		.aliases = "delete_target_node",
		.help = "End a target node's sessions, and delete it.",
		.params = (const struct kw_rpc_param[]){NAME_PARAM, {0}},
		.handler = delete_node,
	},
	{
		.name = "iscsi_target_node_add_lun",
		.aliases = "target_node_add_lun",
		.help = "Give a target node another disk, which its sessions see at once.",
		.params = (const struct kw_rpc_param[]){
			NAME_PARAM,
			{"bdev_name", KW_PARAM_STRING, "#2", "Name or UUID of the bdev", .required = true},
			{"lun_id", KW_PARAM_INT, "-i", "The LUN, or -1 for the first free one",
			 .fallback = "-1", .min = (uint64_t)-1, .max = KW_SCSI_MAX_LUNS - 1},
			{0},
		},
		.handler = add_lun,
	},
	{
		.name = "iscsi_target_node_add_pg_ig_maps",
		.aliases = "add_pg_ig_maps",
		.help = "Let more initiator groups reach a target node.",
		.params = map_params,
		.handler = add_maps,
	},
	{
		.name = "iscsi_target_node_remove_pg_ig_maps",
		.aliases = "delete_pg_ig_maps",
		.help = "Take maps from a target node, and end the sessions that lose access.",
		.params = map_params,
		.handler = remove_maps,
	},
	{
		.name = "iscsi_target_node_set_auth",
		.aliases = "set_iscsi_target_node_auth",
		.help = "Set CHAP for a target node, and end the sessions that do not meet it.",
		.params = (const struct kw_rpc_param[]){NAME_PARAM, KW_ISCSI_CHAP_PARAMS, {0}},
		.handler = set_auth,
	},
	{
		.name = "iscsi_target_node_request_logout",
		.help = "Ask a node's initiators to log out, and end the sessions left after 30 seconds.",
		.params = (const struct kw_rpc_param[]){
			NAME_PARAM,
			{"pg_tag", KW_PARAM_UINT, "-t", "Only those of this portal group", .max = UINT16_MAX},
			{0},
		},
		.is_read_only = true,
		.handler = request_logout,
	},
	{
		.name = "iscsi_get_target_nodes",
		.aliases = "get_target_nodes",
		.help = "List the target nodes.",
		.result = "An array with the parameters of iscsi_create_target_node for each",
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_nodes,
	},
};
/* clang-format on */
KW_RPC_REGISTER(iscsi_node_methods)
