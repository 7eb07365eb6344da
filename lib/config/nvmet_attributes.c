/* The attributes of the kernel's target, as nvmetcli saves them, and what becomes of each. */
#include "config/nvmet.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NAME_SIZE 64
#define MOST_DIGITS 10

enum type {
	TEXT,
	NUMBER,
	FLAG,
	LIST,
	IGNORED,
	LACKING
};

struct attribute {
	const char *name;
	enum type type;
	bool required;
	/* A pattern for the values that ask for nothing: if IGNORED, those not worth a notice. */
	const char *plain;
	const char *feature;
};

#define ON "1|y|yes|on|true"
#define OFF "0|n|no|off|false"
/* clang-format off */
#define TUNING(name, values) {name, IGNORED, .plain = "@(" values ")"}
#define FEATURE(name, values, what) {name, LACKING, .plain = "@(" values ")", .feature = (what)}

static const struct attribute *const attributes[] = {
	[KW_NVMET_ROOT] = (const struct attribute[]){
		{"hosts", LIST},
		{"ports", LIST},
		{"subsystems", LIST},
		FEATURE("discovery.nqn", "nqn.2014-08.org.nvmexpress.discovery",
			"a discovery NQN of its own"),
		{0},
	},
	[KW_NVMET_HOST] = (const struct attribute[]){
		{"nqn", TEXT, .required = true},
		FEATURE("dhchap.key", "", "authentication"),
		FEATURE("dhchap.ctrl_key", "", "authentication"),
		TUNING("dhchap.hash", "*"),
		TUNING("dhchap.dhgroup", "*"),
		{0},
	},
	[KW_NVMET_SUBSYSTEM] = (const struct attribute[]){
		{"nqn", TEXT, .required = true},
		{"allowed_hosts", LIST},
		{"namespaces", LIST},
		{"passthru", LIST},
		{"attr.allow_any_host", FLAG},
		{"attr.serial", TEXT},
		{"attr.model", TEXT},
		{"attr.cntlid_min", NUMBER},
		{"attr.cntlid_max", NUMBER},
		TUNING("attr.version", "*"),
		TUNING("attr.firmware", "*"),
		TUNING("attr.ieee_oui", "?(0x)+(0)"),
		TUNING("attr.vendor_id", "?(0x)+(0)"),
		TUNING("attr.subsys_vendor_id", "?(0x)+(0)"),
		TUNING("attr.qid_max", "128"),
		FEATURE("attr.pi_enable", OFF, "protection information"),
		{0},
	},
	[KW_NVMET_NAMESPACE] = (const struct attribute[]){
		{"nsid", NUMBER, .required = true},
		{"enable", FLAG},
		{"device.path", TEXT, .required = true},
		{"device.uuid", TEXT},
		{"device.nguid", TEXT},
		TUNING("buffered_io", OFF),
		{"ana_grpid", NUMBER},
		{"ana.grpid", NUMBER},
		{"resv.enable", FLAG},
		{0},
	},
	[KW_NVMET_PASSTHRU] = (const struct attribute[]){
		FEATURE("enable", OFF, "passing a whole controller through"),
		TUNING("device.path", "*"),
		TUNING("clear_ids", "*"),
		TUNING("admin_timeout", "*"),
		TUNING("io_timeout", "*"),
		{0},
	},
	[KW_NVMET_PORT] = (const struct attribute[]){
		{"portid", NUMBER},
		{"subsystems", LIST},
		{"ana_groups", LIST},
		{"referrals", LIST},
		{"addr.traddr", TEXT, .required = true},
		{"addr.trsvcid", NUMBER, .required = true},
		{"addr.trtype", LACKING, .required = true, .plain = "@(tcp|rdma)",
		 .feature = "a transport other than tcp and rdma"},
		FEATURE("addr.adrfam", "ipv4|ipv6", "an address family other than ipv4 and ipv6"),
		FEATURE("addr.treq", "|not specified|not required", "TLS"),
		FEATURE("addr.tsas", "|none|reserved|connected", "TLS (or RDMA datagrams)"),
		TUNING("param.inline_data_size", "-1|4096|16384"),
		TUNING("param.max_queue_size", "-1|128|1024"),
		TUNING("param.mdts", "-1|0"),
		FEATURE("param.pi_enable", OFF, "protection information"),
		{0},
	},
	[KW_NVMET_ANA_GROUP] = (const struct attribute[]){
		{"grpid", NUMBER, .required = true},
		FEATURE("ana.state", "optimized|non-optimized|inaccessible",
			"the ANA state change or persistent-loss"),
		{0},
	},
	[KW_NVMET_REFERRAL] = (const struct attribute[]){
		{"enable", FLAG},
		TUNING("name", "*"),
		{"addr.traddr", TEXT, .required = true},
		{"addr.trsvcid", NUMBER, .required = true},
		{"addr.trtype", TEXT, .required = true},
		{"addr.adrfam", TEXT},
		{"addr.treq", TEXT},
		TUNING("addr.tsas", "*"),
		TUNING("addr.portid", "*"),
		{0},
	},
};
/* clang-format on */

static struct kw_nvmet_node child(struct kw_nvmet_node object, const char *key)
{
	json_t *value = json_object_get(object.value, key);

	if (!value || json_is_null(value))
		return (struct kw_nvmet_node){NULL, object.at};
	return (struct kw_nvmet_node){value, kw_json_find_member(object.value, object.at, key)};
}

/* Gives the place of the key, where kw_nvmet_member() gives that of the value. */
static struct kw_nvmet_node find(struct kw_nvmet_node object, const char *name)
{
	const char *dot = strchr(name, '.');
	char group[NAME_SIZE];

	if (!dot)
		return child(object, name);
	snprintf(group, sizeof(group), "%.*s", (int)(dot - name), name);
	object = child(object, group);
	if (object.value)
		object.at = kw_json_member_value(object.at);
	return child(object, dot + 1);
}

struct kw_nvmet_node kw_nvmet_member(struct kw_nvmet_node object, const char *name)
{
	struct kw_nvmet_node node = find(object, name);

	if (node.value)
		node.at = kw_json_member_value(node.at);
	return node;
}

/* nvmetcli writes any value to configfs as text, so 1 and "1" are the same. */
static bool matches(json_t *value, const char *pattern)
{
	char number[NAME_SIZE];
	const char *text = kw_json_text(value) ? kw_json_text(value) : "?";

	if (json_is_boolean(value))
		text = json_is_true(value) ? "true" : "false";
	if (json_is_number(value)) {
		snprintf(number, sizeof(number), "%.17g", json_number_value(value));
		text = number;
	}
	return fnmatch(pattern, text, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}

const char *kw_nvmet_text(struct kw_nvmet_node object, const char *name)
{
	return kw_json_text(find(object, name).value);
}

json_int_t kw_nvmet_number(struct kw_nvmet_node object, const char *name)
{
	json_t *value = find(object, name).value;
	const char *text = kw_json_text(value);
	double real = json_real_value(value);

	if (json_is_integer(value))
		return KW_MAX(json_integer_value(value), -1);
	/* A script that computes a number may write it as 5.0. */
	if (json_is_real(value) && real >= 0 && real <= UINT32_MAX && real == (uint32_t)real)
		return (json_int_t)real;
	if (!text || !*text || strlen(text) > MOST_DIGITS || text[strspn(text, "0123456789")])
		return -1;
	return strtoll(text, NULL, 10);
}

int kw_nvmet_flag(struct kw_nvmet_node object, const char *name)
{
	json_t *value = find(object, name).value;

	if (matches(value, "@(" ON ")"))
		return 1;
	return matches(value, "@(" OFF ")") ? 0 : -1;
}

static const char *expectation(struct kw_nvmet_node object, const struct attribute *attribute)
{
	const char *name = attribute->name;
	json_t *value = find(object, name).value;

	switch (attribute->type) {
	case TEXT:
		return kw_nvmet_text(object, name) ? NULL : "a string";
	case NUMBER:
		return kw_nvmet_number(object, name) >= 0 ? NULL : "a whole number";
	case FLAG:
		return kw_nvmet_flag(object, name) >= 0 ? NULL : "0 or 1";
	case LIST:
		return json_is_array(value) ? NULL : "an array: [...]";
	default:
		return NULL;
	}
}

static int refuse_feature(struct kw_json_file *file, struct kw_nvmet_node node,
			  const struct attribute *attribute)
{
	const char *text = kw_json_text(node.value);
	char shown[NAME_SIZE] = "";

	/* A key must stay out of the log. */
	if (strstr(attribute->name, "key"))
		return kw_json_fail(file, node.at,
				    "%s asks for %s, whose keys Keelway takes only from files; "
				    "remove it, and use keyring_file_add_key and "
				    "nvmf_subsystem_set_keys",
				    attribute->name, attribute->feature);
	if (text)
		snprintf(shown, sizeof(shown), " \"%.32s\"", text);
	if (strstr(attribute->feature, "TLS"))
		return kw_json_fail(
			file, node.at,
			"%s asks for %s, but the file holds no pre-shared keys; correct "
			"the value%s, or remove it, give the hosts a psk, and add the "
			"listener with secure_channel",
			attribute->name, attribute->feature, shown);
	return kw_json_fail(file, node.at,
			    "%s asks for %s, which Keelway lacks; correct the value%s, or remove "
			    "it if the hosts can do without",
			    attribute->name, attribute->feature, shown);
}

static int check_value(struct kw_json_file *file, struct kw_nvmet_node object,
		       const struct attribute *attribute)
{
	const char *name = attribute->name;
	struct kw_nvmet_node node = find(object, name);

	if (!node.value)
		return attribute->required ? kw_json_fail(file, node.at, "%s is missing", name) : 0;
	const char *expected = expectation(object, attribute);

	if (expected)
		return kw_json_fail(file, node.at, "%s must be %s", name, expected);
	if (!attribute->plain || matches(node.value, attribute->plain))
		return 0;
	if (attribute->type == LACKING)
		return refuse_feature(file, node, attribute);
	kw_log(KW_LOG_NOTICE, "%s: line %u: ignoring %s; Keelway uses its own", file->source->path,
	       kw_json_line(file, node.at), name);
	return 0;
}

/* Whether an attribute's name begins with `name`, and has `next` after it. */
static bool is_known(const struct attribute *table, const char *name, char next)
{
	size_t length = strlen(name);

	for (; table->name; table++) {
		if (strncmp(table->name, name, length) == 0 && table->name[length] == next)
			return true;
	}
	return false;
}

static int refuse_unknown(struct kw_json_file *file, struct kw_nvmet_node object, const char *key,
			  const char *name)
{
	return kw_json_fail(
		file, kw_json_find_member(object.value, object.at, key),
		"unknown attribute \"%.64s\": it is misspelt, or asks for a feature that "
		"Keelway lacks; correct it or remove it",
		name);
}

static int check_group(struct kw_json_file *file, struct kw_nvmet_node object, const char *name,
		       const struct attribute *table)
{
	struct kw_nvmet_node group = kw_nvmet_member(object, name);
	const char *key;
	json_t *value;

	if (group.value && !json_is_object(group.value))
		return kw_json_fail(file, group.at, "%s must be an object: {...}", name);
	json_object_foreach(group.value, key, value) {
		char full_name[NAME_SIZE];

		snprintf(full_name, sizeof(full_name), "%s.%s", name, key);
		if (!is_known(table, full_name, '\0'))
			return refuse_unknown(file, group, key, full_name);
	}
	return 0;
}

int kw_nvmet_check(struct kw_json_file *file, struct kw_nvmet_node object,
		   enum kw_nvmet_object kind)
{
	const struct attribute *table = attributes[kind];
	const char *key;
	json_t *value;

	if (!json_is_object(object.value))
		return kw_json_fail(file, object.at, "expected an object: {...}");
	json_object_foreach(object.value, key, value) {
		if (is_known(table, key, '.')) {
			if (check_group(file, object, key, table) != 0)
				return -1;
		} else if (strchr(key, '.') || !is_known(table, key, '\0')) {
			return refuse_unknown(file, object, key, key);
		}
	}
	for (const struct attribute *attribute = table; attribute->name; attribute++) {
		if (check_value(file, object, attribute) != 0)
			return -1;
	}
	return 0;
}
