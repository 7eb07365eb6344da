/* The RPC methods of initiator groups. */
#include "iscsi/control/control.h"

static struct kw_iscsi_object *find_group(const struct kw_args *args, struct kw_error *err)
{
	return kw_iscsi_require_group(KW_ISCSI_INITIATOR_GROUP, kw_arg_uint(args, "tag"), err);
}

/* New parameters for the group: `old`, which may be NULL, with the call's lists applied. */
static json_t *edit_lists(json_t *old, const struct kw_args *args, bool adds, struct kw_error *err)
{
	size_t index;
	json_t *entry;

	json_array_foreach(kw_arg_json(args, "netmasks"), index, entry) {
		if (!kw_iscsi_is_netmask(json_string_value(entry)))
			return kw_rpc_fail(err, KW_RPC_INVALID_PARAMS,
					   "netmasks[%zu] is '%s', but must be ANY, or an address "
					   "with an optional /prefix length",
					   index, json_string_value(entry));
	}

	json_t *names =
		kw_iscsi_edited(old, "initiators", kw_arg_json(args, "initiators"), adds, err);
	json_t *masks =
		names ? kw_iscsi_edited(old, "netmasks", kw_arg_json(args, "netmasks"), adds, err)
		      : NULL;

	return json_pack("{si so so}", "tag", (int)kw_arg_uint(args, "tag"), "initiators", names,
			 "netmasks", masks);
}

static json_t *create_group(const struct kw_args *args, struct kw_error *err)
{
	json_t *params = edit_lists(NULL, args, true, err);

	if (!params || !kw_iscsi_object_add(KW_ISCSI_INITIATOR_GROUP,
					    sizeof(struct kw_iscsi_object), params, err))
		return NULL;
	return json_true();
}

static json_t *edit_group(const struct kw_args *args, bool adds, struct kw_error *err)
{
	struct kw_iscsi_object *group = find_group(args, err);
	json_t *params = group ? edit_lists(group->params, args, adds, err) : NULL;

	if (!params)
		return NULL;
	json_object_update_new(group->params, params);
	/* Even an addition may be a denial. */
	return kw_iscsi_enforce();
}

static json_t *add_initiators(const struct kw_args *args, struct kw_error *err)
{
	return edit_group(args, true, err);
}

static json_t *remove_initiators(const struct kw_args *args, struct kw_error *err)
{
	return edit_group(args, false, err);
}

static json_t *delete_group(const struct kw_args *args, struct kw_error *err)
{
	struct kw_iscsi_object *group = find_group(args, err);

	if (!group)
		return NULL;
	kw_iscsi_unmap("ig_tag", kw_iscsi_number(group->params, "tag"));
	kw_iscsi_object_remove(group);
	return kw_iscsi_enforce();
}

static json_t *get_groups(const struct kw_args *args, struct kw_error *err)
{
	return kw_iscsi_list(KW_ISCSI_INITIATOR_GROUP, err);
}

/* clang-format off */
#define LIST_PARAMS(names_form, masks_form, ...) \
	KW_ISCSI_TAG_PARAM(INT32_MAX), \
	{"initiators", KW_PARAM_STRINGS, names_form, "Names, or `ANY`. A leading `!` denies", \
	 .min = 1, .max = KW_ISCSI_NAME_MAX + 1, __VA_ARGS__}, \
	{"netmasks", KW_PARAM_STRINGS, masks_form, "Addresses, each with an optional `/prefix`, or `ANY`", \
	 __VA_ARGS__}

static const struct kw_rpc_param edit_params[] = {LIST_PARAMS("-n", "-m", .fallback = "[]"), {0}};

static const struct kw_rpc_method iscsi_initiator_methods[] = {
	{
		.name = "iscsi_create_initiator_group",
		.aliases = "add_initiator_group",
		.help = "Create a group of initiators. A member matches both a name and a netmask.",
		.params = (const struct kw_rpc_param[]){LIST_PARAMS("#2", "#3", .required = true), {0}},
		.handler = create_group,
	},
	{
		.name = "iscsi_initiator_group_add_initiators",
		.aliases = "add_initiators_to_initiator_group",
		.help = "Add names and netmasks to a group, and end the sessions that it then denies.",
		.params = edit_params,
		.handler = add_initiators,
	},
	{
		.name = "iscsi_initiator_group_remove_initiators",
		.aliases = "delete_initiators_from_initiator_group",
		.help = "Take names and netmasks from a group, and end the sessions that lose access.",
		.params = edit_params,
		.handler = remove_initiators,
	},
	{
		.name = "iscsi_delete_initiator_group",
		.aliases = "delete_initiator_group",
		.help = "Delete an initiator group and its maps, and end the sessions that lose access.",
		.params = (const struct kw_rpc_param[]){KW_ISCSI_TAG_PARAM(INT32_MAX), {0}},
		.handler = delete_group,
	},
	{
		.name = "iscsi_get_initiator_groups",
		.aliases = "get_initiator_groups",
		.help = "List the initiator groups.",
		.result = "`[{tag, initiators, netmasks}]`",
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_groups,
	},
};
/* clang-format on */
KW_RPC_REGISTER(iscsi_initiator_methods)
