/* The decoder, and the JSON that jansson does not handle. The wire is tested from Python. */
#include "rpc/internal.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#define ROUNDS 2000

static const struct kw_rpc_param disk_members[] = {
	{"name", KW_PARAM_STRING, .required = true, .min = 1, .max = 4},
	{"blocks", KW_PARAM_UINT, .fallback = "8", .min = 2, .max = 9},
	{0},
};

static const struct kw_rpc_param raid_members[] = {
	{"level", KW_PARAM_UINT, .fallback = "1"},
	{0},
};

static const struct kw_rpc_param probe_params[] = {
	{"count", KW_PARAM_UINT, .fallback = "4294967295"},
	{"node", KW_PARAM_INT, .fallback = "-1", .min = (uint64_t)-1, .max = 7},
	{"kind", KW_PARAM_STRING, .choices = "TCP PCIe"},
	{"kinds", KW_PARAM_STRINGS, .choices = "TCP PCIe"},
	{"uuid", .type = KW_PARAM_UUID},
	{"disk", KW_PARAM_OBJECT, .members = disk_members},
	{"tuning", KW_PARAM_UINT, .use = KW_PARAM_IGNORED},
	{"dif", KW_PARAM_BOOL, .use = KW_PARAM_UNSUPPORTED},
	{"key", KW_PARAM_STRING, .use = KW_PARAM_UNSUPPORTED},
	{"raid", KW_PARAM_OBJECT, .members = raid_members, .use = KW_PARAM_UNSUPPORTED},
	{"fail_with", .type = KW_PARAM_INT},
	{0},
};

static json_t *probe(const struct kw_args *args, struct kw_error *err)
{
	uint8_t uuid[16];

	if (kw_arg_given(args, "fail_with"))
		return kw_rpc_fail(err, (int)kw_arg_int(args, "fail_with"), "why");
	return json_pack("[o, I, I, b, o]", kw_json_uint(kw_arg_uint(args, "count")),
			 (json_int_t)kw_arg_int(args, "node"),
			 (json_int_t)kw_arg_uint(args, "disk.blocks"),
			 kw_arg_uuid(args, "uuid", uuid), kw_args_copy(args));
}

static const struct kw_rpc_method probe_methods[] = {
	{.name = "probe", .params = probe_params, .state = KW_RPC_ANY_STATE, .handler = probe},
};

KW_RPC_REGISTER(probe_methods)

static json_t *parse(const char *text)
{
	json_error_t error;

	return kw_json_parse(text, strlen(text), 0, &error);
}

static void assert_dumps_as(json_t *value, const char *expected)
{
	char *text = kw_json_dump(value, JSON_COMPACT);

	assert_non_null(text);
	assert_string_equal(text, expected);
	free(text);
	json_decref(value);
}

static json_t *call_probe(const char *text, struct kw_error *err)
{
	json_t *params = parse(text);
	json_t *result = kw_rpc_call("probe", params, err);

	assert_non_null(params);
	json_decref(params);
	return result;
}

static void test_accepted_parameters(void **state)
{
	static const char *const cases[][2] = {
		{"{}", "[4294967295,-1,8,false,{}]"},
		{"{\"count\":1e3,\"node\":2.0}", "[1000,2,8,false,{\"count\":1000,\"node\":2}]"},
		{"{\"count\":null}", "[4294967295,-1,8,false,{}]"},
		{"{\"count\":18446744073709551615}",
		 "[18446744073709551615,-1,8,false,{\"count\":18446744073709551615}]"},
		{"{\"node\":7,\"disk\":{\"name\":\"abcd\",\"blocks\":2}}",
		 "[4294967295,7,2,false,{\"node\":7,\"disk\":{\"name\":\"abcd\",\"blocks\":2}}]"},
		{"{\"kind\":\"pcie\",\"kinds\":[\"tcp\"]}",
		 "[4294967295,-1,8,false,{\"kind\":\"PCIe\",\"kinds\":[\"TCP\"]}]"},
		{"{\"tuning\":5,\"dif\":false,\"key\":\"\",\"raid\":{\"level\":1}}",
		 "[4294967295,-1,8,false,{\"tuning\":5,\"dif\":false,\"key\":\"\",\"raid\":{"
		 "\"level\":1}}]"},
		{"{\"uuid\":\"00000000-0000-0000-0000-000000000000\"}",
		 "[4294967295,-1,8,false,{\"uuid\":\"00000000-0000-0000-0000-000000000000\"}]"},
		{"{\"uuid\":\"00000000-0000-0000-0000-00000000000A\"}",
		 "[4294967295,-1,8,true,{\"uuid\":\"00000000-0000-0000-0000-00000000000A\"}]"},
	};
	struct kw_error err;

	for (size_t i = 0; i < KW_COUNT_OF(cases); i++)
		assert_dumps_as(call_probe(cases[i][0], &err), cases[i][1]);
}

static void test_refusals_name_field_value_and_remedy(void **state)
{
	static const char *const cases[][2] = {
		{"[1]", "params is [1], but must be an object"},
		{"{\"count\":-1}", "count is -1, but must be a whole number from 0 to"},
		{"{\"count\":9007199254740993.0}", "but must be a whole number"},
		{"{\"count\":1.5}", "count is 1.5, but"},
		{"{\"count\":\"1\"}", "count is \"1\", but"},
		{"{\"count\":18446744073709551616}", "count is 18446744073709551616, but"},
		{"{\"count\":-9223372036854775809}", "count is -9223372036854775809, but"},
		{"{\"node\":-2}", "node is -2, but must be a whole number from -1 to 7"},
		{"{\"node\":8}", "node is 8, but"},
		{"{\"kind\":\"tc\"}", "kind is \"tc\", but must be one of: TCP PCIe"},
		{"{\"key\":18446744073709551615}", "but must be a string"},
		{"{\"kinds\":[\"tcp\",3]}", "kinds[1] is 3, but must be a string"},
		{"{\"kinds\":\"tcp\"}", "must be an array"},
		{"{\"uuid\":\"12\"}", "uuid is \"12\", but must be a UUID"},
		{"{\"disk\":{}}", "disk.name is missing"},
		{"{\"disk\":{\"name\":\"\"}}", "at least 1"},
		{"{\"disk\":{\"name\":\"abcde\"}}", "at most 4 bytes, not 5"},
		{"{\"disk\":{\"name\":\"a\",\"blocks\":10}}", "disk.blocks is 10, but"},
		{"{\"disk\":{\"nmae\":1}}",
		 "disk.nmae is 1, but there is no such parameter; remove "
		 "it or use one of: name blocks"},
		{"{\"tuning\":true}", "tuning is true, but must be a whole number"},
		{"{\"dif\":0}", "dif is 0, but must be true or false"},
		{"{\"dif\":true}", "dif is true, but Keelway does not support"},
		{"{\"key\":\"k\"}", "key is \"k\", but Keelway does not support"},
		{"{\"raid\":{\"level\":0}}", "raid is {\"level\":0}, but Keelway does not support"},
	};
	struct kw_error err;

	for (size_t i = 0; i < KW_COUNT_OF(cases); i++) {
		assert_null(call_probe(cases[i][0], &err));
		assert_int_equal(err.code, KW_RPC_INVALID_PARAMS);
		assert_ptr_equal(strstr(err.message, "Invalid parameters: "), err.message);
		if (!strstr(err.message, cases[i][1]))
			fail_msg("%s gave: %s", cases[i][0], err.message);
	}
}

static void test_failures_begin_with_the_text_that_clients_match(void **state)
{
	static const char *const cases[][2] = {
		{"{\"fail_with\":-19}", "No such device: why"},
		{"{\"fail_with\":-32602}", "Invalid parameters: why"},
		{"{\"fail_with\":-32603}", "why"},
	};
	struct kw_error err;

	for (size_t i = 0; i < KW_COUNT_OF(cases); i++) {
		assert_null(call_probe(cases[i][0], &err));
		assert_string_equal(err.message, cases[i][1]);
	}
}

static void test_text_cannot_pass_for_a_wide_integer(void **state)
{
	const char *escaped = "[18446744073709551615,\"\\\\u00001\",\"99999999999999999999\"]";

	assert_null(parse("[\"\\u00001\"]"));
	assert_null(parse("[18446744073709551615,\"\\u00001\"]"));
	assert_dumps_as(parse(escaped), escaped);
}

static uint64_t next_random(uint64_t *seed)
{
	*seed ^= *seed << 13;
	*seed ^= *seed >> 7;
	*seed ^= *seed << 17;
	return *seed;
}

/* Nested arrays of 64-bit numbers and of strings full of JSON's own punctuation. */
static json_t *random_value(uint64_t *seed)
{
	static const char alphabet[] = "\"\\{}[]u09-\n";
	json_t *value = json_array();

	for (uint64_t items = next_random(seed) % 8; items > 0; items--) {
		char text[8];

		for (size_t i = 0; i < sizeof(text); i++)
			text[i] = alphabet[next_random(seed) % strlen(alphabet)];
		value = json_pack("[o, {s#:o}]", kw_json_uint(next_random(seed)), text,
				  (int)(next_random(seed) % sizeof(text)), value);
	}
	return value;
}

static void test_any_value_survives_framing_and_parsing(void **state)
{
	uint64_t seed = 0x6b65656c776179;

	for (int round = 0; round < ROUNDS; round++) {
		json_t *value = random_value(&seed);
		char *text = kw_json_dump(value, JSON_INDENT(round % 3));
		json_t *parsed = parse(text);
		struct kw_json_framer framer = {0};
		size_t split = next_random(&seed) % strlen(text);

		assert_false(kw_json_frame(&framer, text, split));
		assert_true(kw_json_frame(&framer, text, strlen(text) + 1));
		assert_int_equal(framer.length, strlen(text));
		assert_true(json_equal(value, parsed));
		json_decref(parsed);
		json_decref(value);
		free(text);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_accepted_parameters),
		cmocka_unit_test(test_refusals_name_field_value_and_remedy),
		cmocka_unit_test(test_failures_begin_with_the_text_that_clients_match),
		cmocka_unit_test(test_text_cannot_pass_for_a_wide_integer),
		cmocka_unit_test(test_any_value_survives_framing_and_parsing),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
