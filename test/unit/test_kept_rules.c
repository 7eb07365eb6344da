/* Every method has been thought about for a state file: a new one fails here until it is. */
#include "config/kept.h"
#include "rpc/internal.h"

#include <fnmatch.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

/* Recorded, but their failure stops the start. */
static const char *const never_kept[] = {
	"nvmf_@(create_subsystem|subsystem_allow_any_host)",
	"iscsi_create_@(auth_group|portal_group|initiator_group|target_node)",
	"iscsi_@(portal_group_set_auth|set_discovery_auth)",
	"scsi_set_ptpl_dir",
	"virtio_blk_create_transport",
	NULL,
};

/* They change another call's record, or none. */
static const char *const never_recorded[] = {
	"state_@(retry_kept_calls|forget_kept_call)",
	"bdev_@(aio_rescan|uring_rescan|null_resize|delay_update_latency)",
	"bdev_nvme_set_@(keys|preferred_path|hotplug)",
	"nvmf_subsystem_@(set_keys|listener_set_ana_state|set_ns_ana_group)",
	"iscsi_@(auth_group_@(add|remove)_secret|delete_@(auth|initiator)_group)",
	"iscsi_initiator_group_@(add|remove)_initiators",
	"iscsi_target_node_@(@(add|remove)_pg_ig_maps|set_auth)",
	NULL,
};

static bool is_among(const char *name, const char *const *patterns)
{
	while (*patterns && fnmatch(*patterns, name, FNM_EXTMATCH) != 0)
		patterns++;
	return *patterns != NULL;
}

static bool has_own_row(const char *name)
{
	const struct kw_call_rule *rule = kw_call_rule_of(name);

	return strcmp(rule->methods, "*") != 0 && (rule->makes[0] || rule->removes);
}

static void each_changing_method_has_a_row(void **state)
{
	const struct kw_rpc_method *method;
	size_t wrong = 0;

	assert_non_null(kw_rpc_find("nvmf_subsystem_add_ns"));
	for (size_t i = 0; (method = kw_rpc_method_at(i)); i++) {
		const char *name = method->name;
		/* The other states' calls are made during STARTUP, where none is kept. */
		bool needs_row = !method->is_read_only && method->state == KW_RPC_RUNTIME &&
				 !is_among(name, never_kept) && !is_among(name, never_recorded);

		if (needs_row != has_own_row(name)) {
			print_error("%s %s in kept_rules.c\n", name,
				    needs_row ? "lacks a row" : "should have no row");
			wrong++;
		}
		if (method->state == KW_RPC_RUNTIME && is_among(name, never_kept))
			assert_null(kw_call_rule_of(name)->makes[0]);
	}
	assert_int_equal(wrong, 0);
}

static void check_params(const struct kw_rpc_method *method, const char *pattern)
{
	for (const char *at = pattern; at && (at = strchr(at, '{'));) {
		const struct kw_rpc_param *param = method->params;

		do {
			size_t length = strcspn(++at, ".}");

			while (param && param->name &&
			       (strlen(param->name) != length ||
				strncmp(param->name, at, length) != 0))
				param++;
			if (!param || !param->name) {
				fail_msg("%s lacks a parameter of '%s'", method->name, pattern);
				return;
			}
			param = param->members;
			at += length;
		} while (*at == '.');
	}
}

static void rows_name_real_parameters(void **state)
{
	const struct kw_rpc_method *method;

	for (size_t i = 0; (method = kw_rpc_method_at(i)); i++) {
		const struct kw_call_rule *rule = kw_call_rule_of(method->name);

		if (!has_own_row(method->name))
			continue;
		check_params(method, rule->removes);
		for (size_t thing = 0; thing < KW_MAX_THINGS; thing++) {
			check_params(method, rule->makes[thing]);
			check_params(method, rule->needs[thing]);
		}
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(each_changing_method_has_a_row),
		cmocka_unit_test(rows_name_real_parameters),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
