/* The RPC methods of auth groups, which hold CHAP secrets. */
#include "iscsi/control/control.h"
#include "util/crypto.h"

#include <errno.h>

struct auth_group {
	struct kw_iscsi_object object;
	bool is_from_file;
};

static struct kw_iscsi_object *find_group(const struct kw_args *args, struct kw_error *err)
{
	return kw_iscsi_require_group(KW_ISCSI_AUTH_GROUP, kw_arg_uint(args, "tag"), err);
}

/* An empty text counts as none. */
static const char *optional_text(json_t *given, const char *name)
{
	const char *text = kw_iscsi_string(given, name);

	return text && *text ? text : NULL;
}

static json_t *append_secret(struct kw_iscsi_object *group, json_t *given, struct kw_error *err)
{
	uint32_t tag = kw_iscsi_number(group->params, "tag");
	const char *user = kw_iscsi_string(given, "user");
	const char *mutual_user = optional_text(given, "muser");
	const char *mutual_secret = optional_text(given, "msecret");

	if (kw_iscsi_secret(tag, user))
		return kw_rpc_fail(err, KW_RPC_INVALID_PARAMS,
				   "user '%s' already exists in auth group %u", user, tag);
	if (!mutual_user != !mutual_secret)
		return kw_rpc_fail(
			err, KW_RPC_INVALID_PARAMS,
			"user '%s' has only one of muser and msecret; give both or neither", user);

	json_t *entry = json_pack("{ss ss ss* ss*}", "user", user, "secret",
				  kw_iscsi_string(given, "secret"), "muser", mutual_user, "msecret",
				  mutual_secret);

	if (json_array_append_new(json_object_get(group->params, "secrets"), entry) != 0)
		return kw_iscsi_no_memory(err);
	return json_true();
}

static struct auth_group *add_group(uint32_t tag, json_t *secrets, struct kw_error *err)
{
	json_t *params = json_pack("{si s[]}", "tag", (int)tag, "secrets");
	struct auth_group *group =
		kw_iscsi_object_add(KW_ISCSI_AUTH_GROUP, sizeof(*group), params, err);
	size_t index;
	json_t *entry;

	if (!group)
		return NULL;
	kw_crypto_prepare();
	json_array_foreach(secrets, index, entry) {
		if (!append_secret(&group->object, entry, err)) {
			kw_iscsi_object_remove(&group->object);
			return NULL;
		}
	}
	return group;
}

static json_t *create_group(const struct kw_args *args, struct kw_error *err)
{
	uint32_t tag = (uint32_t)kw_arg_uint(args, "tag");
	json_t *secrets = kw_arg_json(args, "secrets");
	struct auth_group *old = (struct auth_group *)kw_iscsi_group(KW_ISCSI_AUTH_GROUP, tag);

	if (!old || !old->is_from_file)
		return add_group(tag, secrets, err) ? json_true() : NULL;

	/* SPDK saves both auth_file and the groups that came from it, as they were by then. */
	json_t *old_tag = json_object_get(old->object.params, "tag");

	json_integer_set(old_tag, 0); /* Out of the way, until its successor is sound. */
	if (!add_group(tag, secrets, err)) {
		json_integer_set(old_tag, tag);
		return NULL;
	}
	kw_iscsi_object_remove(&old->object);
	return kw_iscsi_enforce();
}

static void remove_all_groups(void)
{
	struct kw_iscsi_object *group;

	while ((group = kw_iscsi_first(KW_ISCSI_AUTH_GROUP)))
		kw_iscsi_object_remove(group);
}

static int add_file_group(json_t *params, struct kw_error *err)
{
	if (kw_rpc_check(kw_rpc_find("iscsi_create_auth_group"), params, err) != 0)
		return -1;

	struct auth_group *group =
		add_group(kw_iscsi_number(params, "tag"), json_object_get(params, "secrets"), err);

	if (!group)
		return -1;
	group->is_from_file = true;
	return 0;
}

int kw_iscsi_load_auth_file(const char *path, struct kw_error *err)
{
	json_t *calls = path ? kw_config_read_section(path, "AuthGroup", err) : NULL;
	int status = 0;

	if (path && !calls) {
		if (err->code != -ENOENT)
			return -1;
		/* SPDK's sample configuration names one that few machines have. */
		kw_log(KW_LOG_WARNING, "auth_file %s does not exist, so gives no CHAP users", path);
	}
	remove_all_groups();
	for (size_t i = 0; status == 0 && i < json_array_size(calls); i++) {
		json_t *call = json_array_get(calls, i);

		status = add_file_group(json_object_get(call, "params"), err);
		if (status != 0) {
			kw_error_prefix(err, "%s: line %u", path, kw_iscsi_number(call, "line"));
			remove_all_groups();
		}
	}
	json_decref(calls);
	return status;
}

static json_t *add_secret(const struct kw_args *args, struct kw_error *err)
{
	struct kw_iscsi_object *group = find_group(args, err);

	if (!group)
		return NULL;

	json_t *given = kw_args_copy(args);
	json_t *result = given ? append_secret(group, given, err) : kw_iscsi_no_memory(err);

	json_decref(given);
	return result;
}

static json_t *remove_secret(const struct kw_args *args, struct kw_error *err)
{
	struct kw_iscsi_object *group = find_group(args, err);
	const char *user = kw_arg_string(args, "user");
	uint32_t tag = (uint32_t)kw_arg_uint(args, "tag");
	size_t index;
	json_t *entry;

	if (!group)
		return NULL;

	json_t *secrets = json_object_get(group->params, "secrets");
	const json_t *unwanted = kw_iscsi_secret(tag, user);

	json_array_foreach(secrets, index, entry) {
		if (entry == unwanted) {
			json_array_remove(secrets, index);
			return kw_iscsi_enforce();
		}
	}
	return kw_rpc_fail(err, KW_RPC_INVALID_PARAMS, "auth group %u has no user '%s'", tag, user);
}

static json_t *delete_group(const struct kw_args *args, struct kw_error *err)
{
	struct kw_iscsi_object *group = find_group(args, err);

	if (!group)
		return NULL;
	kw_iscsi_object_remove(group);
	return kw_iscsi_enforce();
}

static json_t *get_groups(const struct kw_args *args, struct kw_error *err)
{
	return kw_iscsi_list(KW_ISCSI_AUTH_GROUP, err);
}

/* clang-format off */
#define USER_PARAM \
	{"user", KW_PARAM_STRING, "-u", "The initiator's CHAP name", .required = true, .min = 1, \
	 .max = KW_ISCSI_CHAP_TEXT_MAX}

static const struct kw_rpc_param add_params[] = {
	KW_ISCSI_TAG_PARAM(INT32_MAX),
	USER_PARAM,
	{"secret", KW_PARAM_STRING, "-s", "The initiator's secret", .required = true, .min = 1,
	 .max = KW_ISCSI_CHAP_TEXT_MAX, .is_secret = true},
	{"muser", KW_PARAM_STRING, "-m", "The target's name, for mutual CHAP",
	 .max = KW_ISCSI_CHAP_TEXT_MAX},
	{"msecret", KW_PARAM_STRING, "-r", "The target's secret, which must differ from `secret`",
	 .max = KW_ISCSI_CHAP_TEXT_MAX, .is_secret = true},
	{0},
};

static const struct kw_rpc_method iscsi_auth_methods[] = {
	{
		.name = "iscsi_create_auth_group",
		.aliases = "add_iscsi_auth_group",
		.help = "Create a group of CHAP secrets. A saved configuration has them in clear.",
		.params = (const struct kw_rpc_param[]){
			KW_ISCSI_TAG_PARAM(INT32_MAX),
			{"secrets", KW_PARAM_OBJECTS, "-c named", "As for iscsi_auth_group_add_secret",
			 .members = &add_params[1], .is_secret = true},
			{0},
		},
		.handler = create_group,
	},
	{
		.name = "iscsi_auth_group_add_secret",
		.aliases = "add_secret_to_iscsi_auth_group",
		.help = "Add a user to an auth group.",
		.params = add_params,
		.handler = add_secret,
	},
	{
		.name = "iscsi_auth_group_remove_secret",
		.aliases = "delete_secret_from_iscsi_auth_group",
		.help = "Take a user from an auth group, and end its sessions where CHAP is required.",
		.params = (const struct kw_rpc_param[]){KW_ISCSI_TAG_PARAM(INT32_MAX), USER_PARAM, {0}},
		.handler = remove_secret,
	},
	{
		.name = "iscsi_delete_auth_group",
		.aliases = "delete_iscsi_auth_group",
		.help = "Delete an auth group, and end its users' sessions where CHAP is required.",
		.params = (const struct kw_rpc_param[]){KW_ISCSI_TAG_PARAM(INT32_MAX), {0}},
		.handler = delete_group,
	},
	{
		.name = "iscsi_get_auth_groups",
		.aliases = "get_iscsi_auth_groups",
		.help = "List the auth groups, with their secrets in clear.",
		.result = "`[{tag, secrets: [{user, secret, muser?, msecret?}]}]`",
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_groups,
	},
};
/* clang-format on */
KW_RPC_REGISTER(iscsi_auth_methods)
