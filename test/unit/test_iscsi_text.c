#include "iscsi/login/keys.h"
#include "unit.h"

#include <stdlib.h>

static void binary_values_decode(void **state)
{
	uint8_t bytes[KW_ISCSI_MAX_BINARY];
	char longest[2 * KW_ISCSI_MAX_BINARY + 4] = "0x";

	assert_int_equal(kw_iscsi_text_binary("0xaBcDe", bytes), 3);
	assert_memory_equal(bytes, "\x0a\xbc\xde", 3);
	assert_int_equal(kw_iscsi_text_binary("0bZm9vYg==", bytes), 4);
	assert_memory_equal(bytes, "foob", 4);
	assert_int_equal(kw_iscsi_text_binary("0x12g4", bytes), 0);
	memset(longest + 2, 'f', sizeof(longest) - 4);
	assert_int_equal(kw_iscsi_text_binary(longest, bytes), KW_ISCSI_MAX_BINARY);
	longest[sizeof(longest) - 2] = 'f';
	assert_int_equal(kw_iscsi_text_binary(longest, bytes), 0);
}

static void damaged_text_never_agrees_to_too_much(void **state)
{
	static const char offer[] = "MaxBurstLength=99999\0FirstBurstLength=0x40000\0X-a=b\0"
				    "MaxRecvDataSegmentLength=512\0HeaderDigest=None,CRC32C";
	uint64_t generator = random_seed();
	unsigned int accepted = 0;

	for (unsigned int round = 0; round < 20000; round++) {
		char text[sizeof(offer)];
		char answer[1024];
		struct kw_iscsi_pairs pairs;
		struct kw_iscsi_keys keys;

		memcpy(text, offer, sizeof(text));
		for (uint32_t left = random_below(&generator, 4); left > 0; left--)
			text[random_below(&generator, sizeof(text))] =
				"=,09xA\n"[random_below(&generator, 8)];
		if (kw_iscsi_text_parse(text, sizeof(text), &pairs))
			continue;

		FILE *reply = fmemopen(answer, sizeof(answer), "w");

		assert_non_null(reply);
		kw_iscsi_keys_init(&keys);
		accepted += !kw_iscsi_keys_negotiate(&keys, &pairs, reply);
		kw_iscsi_text_decline_rest(&pairs, reply);

		size_t length = (size_t)ftell(reply);

		fclose(reply);
		assert_null(kw_iscsi_text_parse(answer, length, &pairs));
		assert_in_range(keys.agreed[KW_KEY_SEND_SEGMENT], 512, 0xffffff);
		assert_in_range(keys.agreed[KW_KEY_MAX_BURST], 512, keys.ours[KW_KEY_MAX_BURST]);
		assert_in_range(keys.agreed[KW_KEY_FIRST_BURST], 512,
				keys.ours[KW_KEY_FIRST_BURST]);
	}
	assert_in_range(accepted, 5000, 19000);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(binary_values_decode),
		cmocka_unit_test(damaged_text_never_agrees_to_too_much),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
