/* What each recorded call makes and needs, which decides what is kept with it. */
#include "config/kept.h"
#include "util/text.h"

#include <ctype.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SUBSYSTEM "subsystem {nqn}"
#define NAMESPACE "namespace {nsid} of {nqn}"
#define HOST "host {host} of {nqn}"
#define VIEWER "host {host} of " NAMESPACE
#define LISTENER                                                                             \
	"listener {listen_address.trtype} {listen_address.traddr} {listen_address.trsvcid} " \
	"of {nqn}"
#define REFERRAL "referral {address.trtype} {address.traddr} {address.trsvcid} to {subnqn}"
#define VHOST "vhost controller {ctrlr}"
#define VHOST_TARGET "target {scsi_target_num} of {ctrlr}"
#define NODE "target node {name}"
#define PORTALS "the portals of group {tag}"
#define BDEV "bdev {name}"
#define CONTROLLER "NVMe controller "
#define SPLIT "the split of "

/* The first that matches counts. */
static const struct kw_call_rule rules[] = {
	{"keyring_file_add_key", .makes = {"key {name}"}},
	{"keyring_file_remove_key", .removes = "key {name}"},

	{"bdev_rbd_register_cluster", .makes = {"cluster {name}"}},
	{"bdev_rbd_unregister_cluster", .removes = "cluster {name}"},
	{"bdev_nvme_attach_controller", .makes = {CONTROLLER "{name}"}},
	{"bdev_nvme_detach_controller", .removes = CONTROLLER "{name}", .unless = "traddr"},
	{"bdev_nvme_start_discovery", .makes = {"discovery {name}"}},
	{"bdev_nvme_stop_discovery", .removes = "discovery {name}"},
	{"bdev_nvme_set_multipath_policy", .makes = {"the policy of {name}"}, .needs = {BDEV}},
	{"bdev_set_qos_limit", .makes = {"the limits of {name}"}, .needs = {BDEV}},
	{"bdev_enable_histogram", .makes = {"the histogram of {name}"}, .needs = {BDEV}},
	{"bdev_split_create", .makes = {SPLIT "{base_bdev}"}, .needs = {"bdev {base_bdev}"}},
	{"bdev_split_delete", .removes = SPLIT "{base_bdev}"},
	{"bdev_error_create", .makes = {"bdev EE_{base_name}"}, .needs = {"bdev {base_name}"}},
	{"bdev_delay_create", .makes = {BDEV}, .needs = {"bdev {base_bdev_name}"}},
	{"bdev_*_create", .makes = {BDEV, "bdev {uuid}"}},
	{"bdev_*_delete", .removes = BDEV},

	{"nvmf_create_transport", .makes = {"transport {trtype}"}},
	{"nvmf_delete_subsystem", .removes = SUBSYSTEM},
	{"nvmf_subsystem_add_ns", .makes = {"namespace {namespace.nsid} of {nqn}"},
	 .needs = {SUBSYSTEM, "bdev {namespace.bdev_name}"}},
	{"nvmf_subsystem_remove_ns", .removes = NAMESPACE},
	{"nvmf_ns_add_host", .makes = {VIEWER}, .needs = {SUBSYSTEM, NAMESPACE}},
	{"nvmf_ns_remove_host", .removes = VIEWER},
	{"nvmf_subsystem_add_host", .makes = {HOST}, .needs = {SUBSYSTEM}},
	{"nvmf_subsystem_remove_host", .removes = HOST},
	{"nvmf_subsystem_add_listener", .makes = {LISTENER}, .needs = {SUBSYSTEM}},
	{"nvmf_subsystem_remove_listener", .removes = LISTENER},
	{"nvmf_discovery_add_referral", .makes = {REFERRAL}},
	{"nvmf_discovery_remove_referral", .removes = REFERRAL},

	{"vhost_create_blk_controller", .makes = {VHOST}, .needs = {"bdev {dev_name}"},
	 .clear_with = "vhost_delete_controller"},
	{"vhost_create_scsi_controller", .makes = {VHOST}},
	{"vhost_delete_controller", .removes = VHOST},
	{"vhost_start_scsi_controller", .makes = {"the socket of {ctrlr}"}, .needs = {VHOST}},
	{"vhost_controller_set_coalescing", .makes = {"the coalescing of {ctrlr}"},
	 .needs = {VHOST}},
	{"vhost_scsi_controller_add_target", .makes = {VHOST_TARGET},
	 .needs = {VHOST, "bdev {bdev_name}"}},
	{"vhost_scsi_controller_remove_target", .removes = VHOST_TARGET},

	{"iscsi_target_node_add_lun", .makes = {"LUN {lun_id} of {name}"},
	 .needs = {NODE, "bdev {bdev_name}"}},
	{"iscsi_delete_target_node", .removes = NODE},
	{"iscsi_start_portal_group", .makes = {PORTALS}},
	{"iscsi_delete_portal_group", .removes = PORTALS},

	/* These need no device, and to go on without one could open a disk to more hosts. */
	{.methods = "@(nvmf|iscsi|scsi|vhost|virtio)_*"},
};

static const struct {
	const char *methods;
	enum kw_record_section section;
} sections[] = {
	{"keyring_*", KW_RECORD_KEYRING},
	{"nvmf_subsystem_@(add_listener|listener_*|remove_listener)", KW_RECORD_NVMF_LISTENERS},
	{"nvmf_*", KW_RECORD_NVMF},
	{"vhost_create_blk_controller", KW_RECORD_VHOST_BLK},
	{"vhost_*", KW_RECORD_VHOST_SCSI},
	{"iscsi_start_portal_group", KW_RECORD_ISCSI_PORTALS},
	{"iscsi_*", KW_RECORD_ISCSI_NODES},
};

static const char *main_name(const char *name)
{
	const struct kw_rpc_method *method = kw_rpc_find(name);

	return method ? method->name : name;
}

const struct kw_call_rule *kw_call_rule_of(const char *method)
{
	/* A plugin's method may have any name. */
	static const struct kw_call_rule other = {"*", .makes = {"the object {name}"}};

	method = main_name(method);
	for (size_t i = 0; i < KW_COUNT_OF(rules); i++) {
		if (fnmatch(rules[i].methods, method, FNM_EXTMATCH) == 0)
			return &rules[i];
	}
	return &other;
}

enum kw_record_section kw_call_section(const char *method)
{
	method = main_name(method);
	for (size_t i = 0; i < KW_COUNT_OF(sections); i++) {
		if (fnmatch(sections[i].methods, method, FNM_EXTMATCH) == 0)
			return sections[i].section;
	}
	return KW_RECORD_BDEV;
}

/* Writes the parameter whose dotted name begins at `*at`, and steps to the closing brace. */
static bool put_param(FILE *out, const char **at, json_t *value)
{
	char name[64];

	do {
		size_t length = strcspn(++*at, ".}");

		snprintf(name, sizeof(name), "%.*s", (int)length, *at);
		value = json_object_get(value, name);
		*at += length;
	} while (**at == '.');
	if (json_is_integer(value))
		return fprintf(out, "%lld", json_integer_value(value)) > 0;

	const char *text = json_string_value(value);
	bool ignores_case = strcmp(name, "trtype") == 0;

	for (const char *next = text; next && *next; next++)
		fputc(ignores_case ? toupper((unsigned char)*next) : *next, out);
	return text != NULL;
}

int kw_call_thing(const char *pattern, json_t *params, char **thing)
{
	size_t length;
	bool has_params = true;

	*thing = NULL;
	if (!pattern)
		return 0;

	FILE *out = kw_text_open(thing, &length);

	if (!out)
		return -ENOMEM;
	for (const char *at = pattern; *at && has_params; at++) {
		if (*at == '{')
			has_params = put_param(out, &at, params);
		else
			fputc(*at, out);
	}
	if (fclose(out) != 0)
		return -ENOMEM;
	if (!has_params) {
		free(*thing);
		*thing = NULL;
	}
	return 0;
}

/* What follows the prefix, or NULL if the text is NULL or begins otherwise. */
static const char *after(const char *text, const char *prefix)
{
	return text && strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

static bool is_named_after(const char *thing, const char *parent, const char *suffix)
{
	const char *rest = parent ? after(after(thing, "bdev "), parent) : NULL;

	return rest && fnmatch(suffix, rest, FNM_EXTMATCH) == 0;
}

bool kw_thing_comes_from(const char *thing, const char *source)
{
	if (!thing || !source)
		return false;
	/* iSCSI's names are the same in any case. */
	if (after(source, "target node ") || after(source, "LUN "))
		return strcasecmp(thing, source) == 0;
	return strcmp(thing, source) == 0 ||
	       is_named_after(thing, after(source, CONTROLLER), "n+([0-9])") ||
	       is_named_after(thing, after(source, SPLIT), "p+([0-9])");
}

/* NULL if the call is of another method. */
static json_t *params_if(json_t *call, const char *method)
{
	const char *its = main_name(json_string_value(json_object_get(call, "method")));

	return strcmp(its, method) == 0 ? json_object_get(call, "params") : NULL;
}

static bool is_full_node_name(const char *name, json_t *startup_calls)
{
	size_t index;
	json_t *call;

	json_array_foreach(startup_calls, index, call) {
		json_t *base = json_object_get(params_if(call, "iscsi_set_options"), "node_base");

		if (json_is_string(base) && after(after(name, json_string_value(base)), ":"))
			return true;
	}
	return fnmatch("@(iqn|eui|naa).*", name, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}

static int append_with_luns(json_t *list, json_t *call, json_t *startup_calls)
{
	json_t *params = params_if(call, "iscsi_create_target_node");
	json_t *luns = json_object_get(params, "luns");
	const char *name = json_string_value(json_object_get(params, "name"));
	int status = json_array_append(list, call);
	size_t index;
	json_t *lun;

	/* A name that is not full yet means something else to the other method. */
	if (!name || !is_full_node_name(name, startup_calls))
		return status;
	json_array_foreach(luns, index, lun) {
		json_t *added = json_copy(call);

		status |= json_object_set_new(lun, "name", json_string(name));
		status |= json_object_set(added, "params", lun);
		status |= json_object_set_new(added, "method",
					      json_string("iscsi_target_node_add_lun"));
		status |= json_array_append_new(list, added);
	}
	return status | json_array_clear(luns);
}

json_t *kw_calls_arrange(json_t *calls, json_t *startup_calls)
{
	json_t *lists[KW_RECORD_WITHDRAWN];
	json_t *arranged = json_array();
	int status = 0;
	size_t index;
	json_t *call;

	for (size_t i = 0; i < KW_COUNT_OF(lists); i++)
		lists[i] = json_array();
	json_array_foreach(calls, index, call) {
		const char *method = json_string_value(json_object_get(call, "method"));

		status |= append_with_luns(lists[kw_call_section(method)], call, startup_calls);
	}
	for (size_t i = 0; i < KW_COUNT_OF(lists); i++) {
		status |= json_array_extend(arranged, lists[i]);
		json_decref(lists[i]);
	}
	if (status == 0)
		return arranged;
	json_decref(arranged);
	return NULL;
}
