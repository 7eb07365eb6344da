#include "spec/spec.h"
#include "unit.h"

#include <errno.h>
#include <stdio.h>
#include <sys/socket.h>

static void names_in_real_use_are_nqns(void **state)
{
	static const char *const names[] = {
		"nqn.2016-06.io.spdk:cnode1",
		"nqn.2014-08.org.nvmexpress.discovery",
		"nqn.2014-08.org.nvmexpress:uuid:f81d4fae-7dec-11d0-a765-00a0c91e6bf6",
		"nqn.2020-01.lab:host",
		"nqn.2016-06.io.spdk:caf\303\251 \342\202\254 \360\237\222\276",
	};
	struct kw_error err;

	for (size_t i = 0; i < KW_COUNT_OF(names); i++) {
		if (kw_nqn_check(names[i], false, &err) < 0)
			fail_msg("%s", err.message);
	}
}

static void a_bad_nqn_is_told_its_fault(void **state)
{
	static const char *const cases[][2] = {
		{"", "nqn.YYYY-MM."},
		{"nqn.2016-06", "nqn.YYYY-MM."},
		{"nqn.2016-6.io.spdk:a", "nqn.YYYY-MM."},
		{"iqn.2016-06.io.spdk:a", "nqn.YYYY-MM."},
		{"nqn.2016-06.", "domain"},
		{"nqn.2016-06.:a", "domain"},
		{"nqn.2014-08.org.nvmexpress:uuid:f81d4fae", "UUID"},
		{"nqn.2016-06.io.spdk:a\n", "control"},
		{"nqn.2016-06.io.spdk:\303", "UTF-8"},		   /* Cut short. */
		{"nqn.2016-06.io.spdk:\251", "UTF-8"},		   /* No first byte. */
		{"nqn.2016-06.io.spdk:\300\257", "UTF-8"},	   /* Overlong. */
		{"nqn.2016-06.io.spdk:\355\240\200", "UTF-8"},	   /* A surrogate. */
		{"nqn.2016-06.io.spdk:\364\220\200\200", "UTF-8"}, /* Beyond Unicode. */
		{"nqn.2016-06.io.spdk:\377", "UTF-8"},
	};

	for (size_t i = 0; i < KW_COUNT_OF(cases); i++) {
		struct kw_error err;

		assert_int_equal(kw_nqn_check(cases[i][0], false, &err), -1);
		assert_int_equal(err.code, -EINVAL);
		assert_contains(err.message, cases[i][1]);
	}
}

static void an_nqn_has_at_most_223_bytes(void **state)
{
	struct kw_transport_id id;
	struct kw_error err;
	char text[300];
	const char *nqn = text + strlen("subnqn:");

	snprintf(text, sizeof(text), "subnqn:nqn.2016-06.io.spdk:%0203d", 0);
	assert_int_equal(strlen(nqn), 223);
	assert_int_equal(kw_nqn_check(nqn, false, &err), 0);
	assert_int_equal(kw_transport_id_parse(&id, text, &err), 0);
	assert_string_equal(id.subnqn, nqn);

	snprintf(text, sizeof(text), "subnqn:nqn.2016-06.io.spdk:%0204d", 0);
	assert_int_equal(kw_nqn_check(nqn, false, &err), -1);
	assert_contains(err.message, "longer than 223");
	assert_int_equal(kw_transport_id_parse(&id, text, &err), -1);
	assert_contains(err.message, "subnqn in the transport ID is longer than 223");
}

static void the_first_separator_splits_a_pair(void **state)
{
	static const char text[] = " TrType:TCP\tadrfam=IPv6\r\ntraddr:::1 trsvcid=4420 "
				   "subnqn:nqn.2016-06.io.spdk:a=b hostnqn:h hostaddr=::2 "
				   "hostsvcid:9 alt_traddr:0000:60:00.0 ns:3 priority:6 ";
	static const struct kw_transport_id expected = {
		.trtype = "TCP",
		.adrfam = "IPv6",
		.traddr = "::1",
		.trsvcid = "4420",
		.subnqn = "nqn.2016-06.io.spdk:a=b",
		.hostnqn = "h",
		.hostaddr = "::2",
		.hostsvcid = "9",
		.alt_traddr = "0000:60:00.0",
		.ns = "3",
		.priority = "6",
	};
	struct kw_transport_id id;
	struct kw_error err;

	assert_int_equal(kw_transport_id_parse(&id, text, &err), 0);
	assert_memory_equal(&id, &expected, sizeof(id));
}

static void unknown_keys_set_nothing(void **state)
{
	static const struct kw_transport_id expected = {.ns = "1"};
	struct kw_transport_id id = {.trtype = "stale"};
	struct kw_error err;

	assert_int_equal(kw_transport_id_parse(&id, "tr:a trtypes:b :c ns:1", &err), 0);
	assert_memory_equal(&id, &expected, sizeof(id));
}

static void a_key_needs_a_value(void **state)
{
	static const char *const cases[][2] = {
		{"trtype", "'trtype'"},
		{"trtype TCP traddr:::1", "'trtype'"},
		{"trtype:TCP traddr: ::1", "'traddr:'"},
	};

	for (size_t i = 0; i < KW_COUNT_OF(cases); i++) {
		struct kw_transport_id id;
		struct kw_error err;

		assert_int_equal(kw_transport_id_parse(&id, cases[i][0], &err), -1);
		assert_contains(err.message, cases[i][1]);
	}
}

static void address_families_ignore_case(void **state)
{
	struct kw_error err;
	int family;

	assert_int_equal(kw_adrfam_parse("ipv4", &family, &err), 0);
	assert_string_equal(kw_adrfam_name(family), "IPv4");
	assert_int_equal(kw_adrfam_parse("IPV6", &family, &err), 0);
	assert_int_equal(family, AF_INET6);
	assert_int_equal(kw_adrfam_parse(NULL, &family, &err), 0);
	assert_int_equal(family, AF_UNSPEC);
	assert_int_equal(kw_adrfam_parse("FC", &family, &err), -1);
	assert_contains(err.message, "'FC'");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(names_in_real_use_are_nqns),
		cmocka_unit_test(a_bad_nqn_is_told_its_fault),
		cmocka_unit_test(an_nqn_has_at_most_223_bytes),
		cmocka_unit_test(the_first_separator_splits_a_pair),
		cmocka_unit_test(unknown_keys_set_nothing),
		cmocka_unit_test(a_key_needs_a_value),
		cmocka_unit_test(address_families_ignore_case),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
