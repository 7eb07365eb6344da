/* Translates nvmetcli's JSON into calls, so that hosts find the disks that the kernel gave them. */
#include "config/nvmet.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <uuid/uuid.h>

#define KERNEL_MODEL "Linux"
#define KERNEL_MAX_NAMESPACES 1024
#define KERNEL_MAX_ANA_GROUP 128
#define KERNEL_MAX_FILE_BLOCK 4096
#define ZFS_MAGIC 0x2fc12fc1
#define ZFS_INODE_BLOCK 512
#define NGUID_DIGITS 32

struct walk {
	struct kw_json_file *file;
	json_t *subsystems;	   /* By NQN: the parameters that create each. */
	const char *nqn;	   /* Of the subsystem being read. */
	struct kw_nvmet_node port; /* The one being read. */
	bool uses_group[KERNEL_MAX_ANA_GROUP + 1];
	const char *group_states[KERNEL_MAX_ANA_GROUP + 1]; /* On that port; NULL is optimized. */
	bool has_tcp;
	bool has_rdma;
};

typedef int visitor(struct walk *walk, struct kw_nvmet_node node);

static int visit_list(struct walk *walk, struct kw_nvmet_node object, const char *name,
		      visitor *visit)
{
	struct kw_nvmet_node list = kw_nvmet_member(object, name);
	const char *at = list.at;

	for (size_t i = 0; i < json_array_size(list.value); i++) {
		at = i == 0 ? kw_json_first_item(at) : kw_json_next_item(at);
		if (visit(walk, (struct kw_nvmet_node){json_array_get(list.value, i), at}) != 0)
			return -1;
	}
	return 0;
}

/* Steals `params`. */
static int add_call(struct walk *walk, const char *at, const char *method, json_t *params)
{
	const char *part = strncmp(method, "bdev", strlen("bdev")) == 0 ? "bdev" : "nvmf";
	json_t *call = json_pack("{ss ss si so}", "method", method, "subsystem", part, "line",
				 kw_json_line(walk->file, at), "params", params);

	if (json_array_append_new(walk->file->calls, call) != 0)
		return kw_config_no_memory(walk->file->err);
	return 0;
}

static void notice(struct walk *walk, const char *at, const char *text)
{
	kw_log(KW_LOG_NOTICE, "%s: line %u: %s", walk->file->source->path,
	       kw_json_line(walk->file, at), text);
}

static json_t *optional_number(json_int_t number)
{
	return number < 0 ? NULL : json_integer(number);
}

/*
 * The kernel serves a regular file in its inode's blocks, up to 4 KiB, and the partition table
 * inside depends on that size. Gives -1 for anything else, which the bdev then judges.
 */
static json_int_t file_block_size(const char *path)
{
	struct stat status;
	struct statfs file_system;

	if (stat(path, &status) != 0 || !S_ISREG(status.st_mode) || statfs(path, &file_system) != 0)
		return -1;
	if (file_system.f_type == ZFS_MAGIC)
		return ZFS_INODE_BLOCK;
	return KW_MIN(file_system.f_bsize, KERNEL_MAX_FILE_BLOCK);
}

/* The kernel shows an NGUID like a UUID, and takes colons too. Empty if the file has none. */
static int read_nguid(struct walk *walk, struct kw_nvmet_node ns, char *digits)
{
	const char *text = kw_nvmet_text(ns, "device.nguid");
	size_t count = 0;

	for (const char *next = text; next && *next && count <= NGUID_DIGITS; next++) {
		if (*next != '-' && *next != ':')
			digits[count++] = *next;
	}
	if (text && (count != NGUID_DIGITS || strspn(digits, "0123456789abcdefABCDEF") != count))
		return kw_json_fail(walk->file, kw_nvmet_member(ns, "device.nguid").at,
				    "device.nguid must be 32 hexadecimal digits");
	return 0;
}

static int check_ana_group(struct walk *walk, struct kw_nvmet_node object, const char *name,
			   json_int_t group)
{
	if (group >= 1 && group <= KERNEL_MAX_ANA_GROUP)
		return 0;
	return kw_json_fail(walk->file, kw_nvmet_member(object, name).at, "%s must be from 1 to %d",
			    name, KERNEL_MAX_ANA_GROUP);
}

/* nvmetcli saves the group twice, and restores ana_grpid last. There, 0 means the default. */
static json_int_t read_ana_group(struct walk *walk, struct kw_nvmet_node ns)
{
	const char *name = kw_nvmet_number(ns, "ana_grpid") > 0 ? "ana_grpid" : "ana.grpid";
	json_int_t group = kw_nvmet_number(ns, name) < 0 ? 1 : kw_nvmet_number(ns, name);

	if (check_ana_group(walk, ns, name, group) != 0)
		return -1;
	walk->uses_group[group] = true;
	return group;
}

static int add_namespace(struct walk *walk, struct kw_nvmet_node ns, json_int_t nsid)
{
	const char *path = kw_nvmet_text(ns, "device.path");
	const char *uuid = kw_nvmet_text(ns, "device.uuid");
	json_int_t group = read_ana_group(walk, ns);
	char nguid[NGUID_DIGITS + 2] = "";
	char name[64];
	uuid_t parsed;

	if (group < 0 || read_nguid(walk, ns, nguid) != 0)
		return -1;
	if (uuid && uuid_parse(uuid, parsed) != 0)
		return kw_json_fail(walk->file, kw_nvmet_member(ns, "device.uuid").at,
				    "device.uuid must be hexadecimal digits, grouped 8-4-4-4-12");
	if (uuid && uuid_is_null(parsed))
		uuid = NULL;
	snprintf(name, sizeof(name), "Nvmet%zun%lld", json_object_size(walk->subsystems) - 1, nsid);
	if (add_call(walk, kw_nvmet_member(ns, "device.path").at, "bdev_aio_create",
		     json_pack("{ss ss ss* so*}", "name", name, "filename", path, "uuid", uuid,
			       "block_size", optional_number(file_block_size(path)))) != 0)
		return -1;
	return add_call(walk, ns.at, "nvmf_subsystem_add_ns",
			json_pack("{ss s{ss sI ss* sI}}", "nqn", walk->nqn, "namespace",
				  "bdev_name", name, "nsid", nsid, "nguid", *nguid ? nguid : NULL,
				  "anagrpid", group));
}

static int visit_namespace(struct walk *walk, struct kw_nvmet_node ns)
{
	if (kw_nvmet_flag(ns, "enable") == 0) {
		notice(walk, ns.at, "leaving out a namespace that is disabled");
		return 0;
	}
	if (kw_nvmet_check(walk->file, ns, KW_NVMET_NAMESPACE) != 0)
		return -1;
	if (kw_nvmet_flag(ns, "enable") < 0) {
		notice(walk, ns.at, "leaving out a namespace that has no \"enable\": 1");
		return 0;
	}
	json_int_t nsid = kw_nvmet_number(ns, "nsid");
	json_t *highest =
		json_object_get(json_object_get(walk->subsystems, walk->nqn), "max_namespaces");

	if (nsid == 0)
		return kw_json_fail(walk->file, kw_nvmet_member(ns, "nsid").at,
				    "nsid must be 1 or more");
	json_integer_set(highest, KW_MAX(json_integer_value(highest), nsid));
	return add_namespace(walk, ns, nsid);
}

static int visit_allowed_host(struct walk *walk, struct kw_nvmet_node host)
{
	return add_call(walk, host.at, "nvmf_subsystem_add_host",
			json_pack("{ss sO sb}", "nqn", walk->nqn, "host", host.value,
				  "free_form_nqn", true));
}

static int visit_passthru(struct walk *walk, struct kw_nvmet_node passthru)
{
	return kw_nvmet_check(walk->file, passthru, KW_NVMET_PASSTHRU);
}

static int visit_subsystem(struct walk *walk, struct kw_nvmet_node subsystem)
{
	if (kw_nvmet_check(walk->file, subsystem, KW_NVMET_SUBSYSTEM) != 0)
		return -1;
	const char *model = kw_nvmet_text(subsystem, "attr.model");
	const char *at = kw_nvmet_member(subsystem, "nqn").at;

	walk->nqn = kw_nvmet_text(subsystem, "nqn");
	if (json_object_get(walk->subsystems, walk->nqn))
		return kw_json_fail(walk->file, at, "an earlier subsystem has the same nqn");
	/* The kernel never has both, and to guess could admit every host. */
	if (kw_nvmet_flag(subsystem, "attr.allow_any_host") == 1 &&
	    json_array_size(kw_nvmet_member(subsystem, "allowed_hosts").value) > 0)
		return kw_json_fail(walk->file,
				    kw_nvmet_member(subsystem, "attr.allow_any_host").at,
				    "attr.allow_any_host must be 0 where there are allowed_hosts");
	json_t *params = json_pack(
		"{ss sb ss* ss si so* so*}", "nqn", walk->nqn, "allow_any_host",
		kw_nvmet_flag(subsystem, "attr.allow_any_host") == 1, "serial_number",
		kw_nvmet_text(subsystem, "attr.serial"), "model_number",
		model ? model : KERNEL_MODEL, "max_namespaces", KERNEL_MAX_NAMESPACES, "min_cntlid",
		optional_number(kw_nvmet_number(subsystem, "attr.cntlid_min")), "max_cntlid",
		optional_number(kw_nvmet_number(subsystem, "attr.cntlid_max")));

	json_object_set_new(params, "free_form_nqn", json_true());
	/* The kernel always reports ANA, and hosts need every node of a subsystem to agree. */
	json_object_set_new(params, "ana_reporting", json_true());
	if (json_object_set_new(walk->subsystems, walk->nqn, params) != 0)
		return kw_config_no_memory(walk->file->err);
	if (add_call(walk, at, "nvmf_create_subsystem", json_incref(params)) != 0 ||
	    visit_list(walk, subsystem, "passthru", visit_passthru) != 0 ||
	    visit_list(walk, subsystem, "allowed_hosts", visit_allowed_host) != 0)
		return -1;
	return visit_list(walk, subsystem, "namespaces", visit_namespace);
}

static json_t *address_of(struct kw_nvmet_node port)
{
	return json_pack("{ss ss ss* so*}", "trtype", kw_nvmet_text(port, "addr.trtype"), "traddr",
			 kw_nvmet_text(port, "addr.traddr"), "adrfam",
			 kw_nvmet_text(port, "addr.adrfam"), "trsvcid",
			 json_sprintf("%lld", kw_nvmet_number(port, "addr.trsvcid")));
}

static json_t *list_group_states(const struct walk *walk)
{
	json_t *list = json_array();

	for (int group = 1; group <= KERNEL_MAX_ANA_GROUP; group++) {
		const char *state = walk->group_states[group];

		if (state &&
		    json_array_append_new(list, json_sprintf("%d:%s", group, state)) != 0) {
			json_decref(list);
			return NULL;
		}
	}
	return list;
}

static int visit_listener(struct walk *walk, struct kw_nvmet_node subsystem)
{
	const char *nqn = kw_json_text(subsystem.value);

	if (!nqn || !json_object_get(walk->subsystems, nqn))
		return kw_json_fail(walk->file, subsystem.at,
				    "this is not the nqn of any subsystem in the file");
	return add_call(walk, kw_nvmet_member(walk->port, "addr").at, "nvmf_subsystem_add_listener",
			json_pack("{ss so so}", "nqn", nqn, "listen_address",
				  address_of(walk->port), "ana_groups", list_group_states(walk)));
}

static int visit_ana_group(struct walk *walk, struct kw_nvmet_node group)
{
	if (kw_nvmet_check(walk->file, group, KW_NVMET_ANA_GROUP) != 0)
		return -1;
	json_int_t id = kw_nvmet_number(group, "grpid");
	const char *state = kw_nvmet_text(group, "ana.state");

	if (check_ana_group(walk, group, "grpid", id) != 0)
		return -1;
	if (state && strcasecmp(state, "optimized") == 0)
		walk->group_states[id] = NULL;
	else if (state)
		walk->group_states[id] =
			strcasecmp(state, "inaccessible") == 0 ? "inaccessible" : "non_optimized";
	return 0;
}

/* In the kernel, every group but the first is inaccessible on a port until it is given a state. */
static int visit_ana_groups(struct walk *walk, struct kw_nvmet_node port)
{
	for (int id = 1; id <= KERNEL_MAX_ANA_GROUP; id++)
		walk->group_states[id] = id > 1 && walk->uses_group[id] ? "inaccessible" : NULL;
	return visit_list(walk, port, "ana_groups", visit_ana_group);
}

static int visit_referral(struct walk *walk, struct kw_nvmet_node referral)
{
	if (kw_nvmet_flag(referral, "enable") == 0 || !kw_nvmet_member(referral, "enable").value)
		return 0;
	if (kw_nvmet_check(walk->file, referral, KW_NVMET_REFERRAL) != 0)
		return -1;
	const char *treq = kw_nvmet_text(referral, "addr.treq");

	return add_call(walk, referral.at, "nvmf_discovery_add_referral",
			json_pack("{so sb}", "address", address_of(referral), "secure_channel",
				  treq && strcmp(treq, "required") == 0));
}

static int visit_port(struct walk *walk, struct kw_nvmet_node port)
{
	json_t *served = kw_nvmet_member(port, "subsystems").value;

	/* The kernel does not listen on such a port either. */
	if (json_is_array(served) && json_array_size(served) == 0) {
		notice(walk, port.at, "leaving out a port that has no subsystems");
		return 0;
	}
	if (kw_nvmet_check(walk->file, port, KW_NVMET_PORT) != 0 ||
	    visit_ana_groups(walk, port) != 0 ||
	    visit_list(walk, port, "referrals", visit_referral) != 0)
		return -1;
	const char *trtype = kw_nvmet_text(port, "addr.trtype");
	bool *has_transport = strcasecmp(trtype, "tcp") == 0 ? &walk->has_tcp : &walk->has_rdma;

	if (!*has_transport &&
	    add_call(walk, kw_nvmet_member(port, "addr.trtype").at, "nvmf_create_transport",
		     json_pack("{ss}", "trtype", trtype)) != 0)
		return -1;
	*has_transport = true;
	walk->port = port;
	return visit_list(walk, port, "subsystems", visit_listener);
}

static int visit_host(struct walk *walk, struct kw_nvmet_node host)
{
	return kw_nvmet_check(walk->file, host, KW_NVMET_HOST);
}

/* SPDK's files may have any other key at the root, so a subsystem's shape counts for more. */
bool kw_nvmet_recognise(json_t *root)
{
	json_t *first = json_array_get(json_object_get(root, "subsystems"), 0);

	if (json_object_get(first, "subsystem"))
		return false;
	return json_object_get(first, "nqn") || json_object_get(root, "ports") ||
	       json_object_get(root, "hosts");
}

int kw_nvmet_translate(struct kw_json_file *file, json_t *value)
{
	struct kw_nvmet_node root = {value, file->plain + strspn(file->plain, " \t\n")};
	struct walk walk = {.file = file, .subsystems = json_object()};
	bool failed = kw_nvmet_check(file, root, KW_NVMET_ROOT) != 0 ||
		      visit_list(&walk, root, "hosts", visit_host) != 0 ||
		      visit_list(&walk, root, "subsystems", visit_subsystem) != 0 ||
		      visit_list(&walk, root, "ports", visit_port) != 0;

	json_decref(walk.subsystems);
	return failed ? -1 : 0;
}
