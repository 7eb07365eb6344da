/* The record as a saved configuration, and the methods that show it. */
#include "config/record.h"

#include <errno.h>
#include <string.h>

/* What SPDK calls subsystems: the parts of a saved configuration, each after those it needs. */
static const struct part {
	const char *name;
	const char *depends_on;
	enum kw_record_section first;
	enum kw_record_section last;
	const char *closing_method;
} parts[] = {
	{"keyring", NULL, KW_RECORD_KEYRING, KW_RECORD_KEYRING, NULL},
	{"bdev", "keyring", KW_RECORD_BDEV_OPTIONS, KW_RECORD_BDEV, KW_CLOSING_BDEV_METHOD},
	{"nvmf", "bdev", KW_RECORD_NVMF_OPTIONS, KW_RECORD_NVMF_LISTENERS, NULL},
	{"vhost_blk", "bdev", KW_RECORD_VHOST_BLK, KW_RECORD_VHOST_BLK, NULL},
	{"vhost_scsi", "bdev", KW_RECORD_VHOST_SCSI, KW_RECORD_VHOST_SCSI, NULL},
	{"iscsi", "bdev", KW_RECORD_ISCSI_OPTIONS, KW_RECORD_ISCSI_PORTALS, NULL},
};

static json_t *fail_for_memory(json_t *unfinished, struct kw_error *err)
{
	json_decref(unfinished);
	return kw_rpc_fail(err, -ENOMEM, "no memory for the reply");
}

static json_t *get_subsystems(const struct kw_args *args, struct kw_error *err)
{
	json_t *list = json_array();

	for (size_t i = 0; i < KW_COUNT_OF(parts); i++) {
		json_t *entry = json_pack("{s:s, s:[s*]}", "subsystem", parts[i].name, "depends_on",
					  parts[i].depends_on);

		if (json_array_append_new(list, entry) != 0)
			return fail_for_memory(list, err);
	}
	return list;
}

static json_t *save_part(const struct part *part, bool only_live, struct kw_error *err)
{
	json_t *calls = json_array();
	int status = calls ? 0 : -1;

	for (enum kw_record_section section = part->first; section <= part->last; section++)
		status |= kw_record_save(section, only_live, calls);
	if (part->closing_method)
		status |= json_array_append_new(calls,
						json_pack("{s:s}", "method", part->closing_method));
	return status == 0 ? calls : fail_for_memory(calls, err);
}

const char *kw_config_part_name(enum kw_record_section section)
{
	const struct part *part = parts;

	while (part->last < section)
		part++;
	return part->name;
}

static char *save_whole(bool is_state, struct kw_error *err)
{
	json_t *list = json_array();
	int status = 0;

	for (size_t i = 0; i < KW_COUNT_OF(parts); i++)
		status |= json_array_append_new(
			list, json_pack("{ss so}", "subsystem", parts[i].name, "config",
					save_part(&parts[i], !is_state, err)));

	json_t *whole = is_state ? json_pack("{si so}", KW_STATE_VERSION_KEY, KW_STATE_VERSION,
					     "subsystems", list)
				 : json_pack("{so}", "subsystems", list);
	char *text = whole && status == 0 ? kw_json_dump(whole, JSON_INDENT(2)) : NULL;

	json_decref(whole);
	if (!text)
		kw_error_set(err, -ENOMEM, "no memory for the configuration's text");
	return text;
}

char *kw_config_save(struct kw_error *err)
{
	return save_whole(false, err);
}

char *kw_config_save_state(struct kw_error *err)
{
	return save_whole(true, err);
}

static json_t *get_config(const struct kw_args *args, struct kw_error *err)
{
	const char *name = kw_arg_string(args, "name");

	for (size_t i = 0; i < KW_COUNT_OF(parts); i++) {
		if (strcmp(parts[i].name, name) == 0)
			return save_part(&parts[i], false, err);
	}
	return kw_rpc_fail(err, KW_RPC_INVALID_PARAMS,
			   "name: there is no subsystem '%s'; framework_get_subsystems lists them",
			   name);
}

static const struct kw_rpc_param get_config_params[] = {
	{"name", KW_PARAM_STRING, "#1", "A name from framework_get_subsystems", .required = true},
	{"with_batches", KW_PARAM_BOOL, .help = "Group calls into batches",
	 .use = KW_PARAM_IGNORED},
	{0},
};

static const struct kw_rpc_method saving_methods[] = {
	{
		.name = "framework_get_subsystems",
		.aliases = "get_subsystems",
		.help = "List the parts of a saved configuration, in the order in which they load",
		.result = "`[{subsystem, depends_on}]`",
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_subsystems,
	},
	{
		.name = "framework_get_config",
		.aliases = "get_subsystem_config",
		.help = "List the calls that would rebuild one part of the configuration",
		.result = "`[{method, params}]`",
		.params = get_config_params,
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_config,
	},
};

KW_RPC_REGISTER(saving_methods)
