/* Which of a client's calls are really made, and how what they made is deleted. */
#include "config/config.h"
#include "control.h"
#include "net/net.h"
#include "reactor/reactor.h"

#include <errno.h>

#define MOST_PARTITIONS 8
#define MOST_NAMESPACES 1024

static bool has_no_wait(json_t *params)
{
	return !json_object_get(params, "timeout");
}

static bool is_at_most(json_t *params, const char *name, double most)
{
	return json_number_value(json_object_get(params, name)) <= most;
}

static bool has_few_partitions(json_t *params)
{
	return is_at_most(params, "split_count", MOST_PARTITIONS);
}

static bool has_few_namespaces(json_t *params)
{
	return is_at_most(params, "max_namespaces", MOST_NAMESPACES);
}

static bool has_no_file(json_t *params)
{
	return !json_object_get(json_object_get(params, "namespace"), "ptpl_file");
}

/* A TLS key may be given as a path. */
static bool has_no_psk(json_t *params)
{
	return !json_object_get(params, "psk");
}

static bool is_literal(json_t *host)
{
	union kw_address address;
	struct kw_error err;

	return json_is_string(host) &&
	       kw_address_parse(&address, json_string_value(host), NULL, &err) == 0;
}

static bool needs_no_resolver(json_t *params)
{
	return is_literal(json_object_get(json_object_get(params, "address"), "traddr"));
}

static bool opens_no_portal(json_t *params)
{
	json_t *portal;
	size_t index;

	json_array_foreach(json_object_get(params, "portals"), index, portal) {
		if (!is_literal(json_object_get(portal, "host")))
			return false;
	}
	return json_is_true(json_object_get(params, "wait"));
}

/* They touch nothing outside the process. A new method is only decoded until it is listed. */
static const struct allowance {
	const char *method;
	bool (*condition)(json_t *params);
	/* The method that deletes what it made, and the recorded parameters that this takes. */
	const char *undo;
	const char *keys[2];
} allowances[] = {
	{"bdev_null_create", .undo = "bdev_null_delete", {"name"}},
	{"bdev_null_delete"},
	{"bdev_null_resize"},
	{"bdev_split_create", has_few_partitions, "bdev_split_delete", {"base_bdev"}},
	{"bdev_split_delete"},
	{"bdev_delay_create", .undo = "bdev_delay_delete", {"name"}},
	{"bdev_delay_delete"},
	{"bdev_delay_update_latency"},
	{"bdev_error_create", .undo = "bdev_error_delete"},
	{"bdev_error_delete"},
	{"bdev_error_inject_error"},
	{"bdev_error_resume_pending"},
	{"bdev_set_qos_limit"},
	{"bdev_enable_histogram"},
	{"bdev_get_histogram_borders"},
	{"bdev_get_bdevs", has_no_wait},
	{"bdev_get_iostat"},
	{"bdev_reset_iostat"},
	{"nvmf_create_subsystem", has_few_namespaces, "nvmf_delete_subsystem", {"nqn"}},
	{"nvmf_get_subsystems"},
	{"nvmf_subsystem_add_ns", has_no_file},
	{"nvmf_subsystem_remove_ns"},
	{"nvmf_subsystem_set_ns_ana_group"},
	{"nvmf_subsystem_add_host", has_no_psk, "nvmf_subsystem_remove_host", {"nqn", "host"}},
	{"nvmf_subsystem_remove_host"},
	{"nvmf_ns_add_host"},
	{"nvmf_ns_remove_host"},
	{"nvmf_discovery_add_referral",
	 needs_no_resolver,
	 "nvmf_discovery_remove_referral",
	 {"address", "subnqn"}},
	{"nvmf_discovery_remove_referral", needs_no_resolver},
	{"nvmf_discovery_get_referrals"},
	{"iscsi_create_auth_group", .undo = "iscsi_delete_auth_group", {"tag"}},
	{"iscsi_delete_auth_group"},
	{"iscsi_auth_group_add_secret"},
	{"iscsi_auth_group_remove_secret"},
	{"iscsi_get_auth_groups"},
	{"iscsi_create_initiator_group", .undo = "iscsi_delete_initiator_group", {"tag"}},
	{"iscsi_delete_initiator_group"},
	{"iscsi_initiator_group_add_initiators"},
	{"iscsi_initiator_group_remove_initiators"},
	{"iscsi_get_initiator_groups"},
	{"iscsi_create_portal_group", opens_no_portal, "iscsi_delete_portal_group", {"tag"}},
	{"iscsi_delete_portal_group"},
	{"iscsi_portal_group_set_auth"},
	{"iscsi_get_portal_groups"},
	{"iscsi_create_target_node", .undo = "iscsi_delete_target_node", {"name"}},
	{"iscsi_delete_target_node"},
	{"iscsi_target_node_add_lun"},
	{"iscsi_target_node_add_pg_ig_maps"},
	{"iscsi_target_node_remove_pg_ig_maps"},
	{"iscsi_target_node_set_auth"},
	{"iscsi_get_target_nodes"},
	{"scsi_get_devices"},
	{"framework_get_config"},
	{"framework_get_subsystems"},
	{"rpc_check_call"},
	{"spdk_get_version"},
};

static json_t *empty_configuration;
static uint64_t empty_generation;

static const struct allowance *allowance_for(const char *method)
{
	for (size_t i = 0; i < KW_COUNT_OF(allowances); i++) {
		if (strcmp(allowances[i].method, method) == 0)
			return &allowances[i];
	}
	return NULL;
}

static json_t *call_if_allowed(const struct kw_rpc_method *method, json_t *params,
			       struct kw_error *err)
{
	const struct allowance *allowance = allowance_for(method->name);

	if (!allowance || (allowance->condition && !allowance->condition(params)))
		return kw_rpc_check(method, params, err) == 0 ? json_true() : NULL;

	json_t *result = kw_rpc_call_locked(method->name, params, err);

	/* That is what a handler gives if it forgets to say why it failed. */
	require_success(result || err->code != -ENOMEM, err);
	return result;
}

/* The calls of every subsystem, read back from their text. */
static json_t *save(void)
{
	struct kw_error err;
	json_error_t error;
	json_t *calls = json_array();
	json_t *part;
	size_t index;
	char *text = kw_config_save(&err);

	require_success(text, &err);

	json_t *whole = kw_json_parse(text, strlen(text), 0, &error);

	fuzz_require(whole);
	json_array_foreach(json_object_get(whole, "subsystems"), index, part)
		json_array_extend(calls, json_object_get(part, "config"));
	json_decref(whole);
	free(text);
	return calls;
}

static void make(const char *method, json_t *params)
{
	struct kw_error err;
	json_t *result = kw_rpc_call_locked(method, params, &err);

	require_success(result, &err);
	json_decref(result);
}

static const char *method_of(json_t *call)
{
	return json_string_value(json_object_get(call, "method"));
}

static void undo(json_t *call)
{
	const struct allowance *allowance = allowance_for(method_of(call));
	json_t *recorded = json_object_get(call, "params");
	json_t *base = json_object_get(recorded, "base_name");

	if (!allowance || !allowance->undo)
		return;

	json_t *params = json_object();
	struct kw_error err;

	for (size_t i = 0; i < KW_COUNT_OF(allowance->keys) && allowance->keys[i]; i++)
		json_object_set(params, allowance->keys[i],
				json_object_get(recorded, allowance->keys[i]));
	if (base)
		json_object_set_new(params, "name", json_sprintf("EE_%s", json_string_value(base)));
	/* It may have gone with another. */
	json_decref(kw_rpc_call_locked(allowance->undo, params, &err));
	json_decref(params);
}

static void undo_all(json_t *calls)
{
	for (size_t i = json_array_size(calls); i-- > 0;)
		undo(json_array_get(calls, i));

	json_t *left = save();

	require_equal(left, empty_configuration);
	json_decref(left);
}

void confine_clients(void)
{
	for (size_t i = 0; i < KW_COUNT_OF(allowances); i++)
		fuzz_require(kw_rpc_find(allowances[i].method));
	kw_control_lock();
	kw_rpc_set_client_caller(call_if_allowed);
	empty_configuration = save();
	empty_generation = kw_record_generation();
	kw_control_unlock();
}

static void remake_and_undo(void)
{
	json_t *calls = save();
	json_t *call;
	size_t index;

	undo_all(calls);
	json_array_foreach(calls, index, call)
		make(method_of(call), json_object_get(call, "params"));

	json_t *again = save();

	require_equal(calls, again);
	undo_all(again);
	json_decref(again);
	json_decref(calls);
}

void check_and_undo_calls(void)
{
	kw_control_lock();
	if (kw_record_generation() != empty_generation)
		remake_and_undo();
	empty_generation = kw_record_generation();
	kw_control_unlock();
}
