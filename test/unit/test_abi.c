/* What built plugins rely on. A change to a line here needs a new KEELWAY_ABI_VERSION. */
#include "unit.h"

#include <keelway/bdev.h>

#define SIZE(type, size) assert_int_equal(sizeof(struct keelway_##type), size)
#define MEMBER(type, member, offset, size)                                 \
	assert_int_equal(offsetof(struct keelway_##type, member), offset); \
	assert_int_equal(sizeof(__typeof__((struct keelway_##type){0}.member)), size)
#define IN_ORDER(...) assert_counts_up((const int[]){__VA_ARGS__, -1})

static void assert_counts_up(const int *values)
{
	for (int i = 0; values[i] >= 0; i++)
		assert_int_equal(values[i], i);
}

static void structures_keep_their_layout(void **state)
{
	SIZE(error, 1028);
	MEMBER(error, code, 0, 4);
	MEMBER(error, message, 4, 1024);

	SIZE(param, 104);
	MEMBER(param, name, 0, 8);
	MEMBER(param, type, 8, 4);
	MEMBER(param, cli, 16, 8);
	MEMBER(param, help, 24, 8);
	MEMBER(param, required, 32, 1);
	MEMBER(param, fallback, 40, 8);
	MEMBER(param, min, 48, 8);
	MEMBER(param, max, 56, 8);
	MEMBER(param, choices, 64, 8);

	SIZE(method, 80);
	MEMBER(method, name, 0, 8);
	MEMBER(method, help, 8, 8);
	MEMBER(method, result, 16, 8);
	MEMBER(method, params, 24, 8);
	MEMBER(method, output, 32, 4);
	MEMBER(method, handler, 40, 8);
	MEMBER(method, aliases, 48, 8);

	SIZE(task, 56);
	MEMBER(task, run, 0, 8);
	MEMBER(task, internal, 8, 48);

	SIZE(watch, 64);
	MEMBER(watch, ready, 0, 8);
	MEMBER(watch, internal, 8, 56);

	SIZE(timer, 80);
	MEMBER(timer, expired, 0, 8);
	MEMBER(timer, internal, 8, 72);

	SIZE(module, 104);
	MEMBER(module, name, 0, 8);
	MEMBER(module, methods, 8, 8);
	MEMBER(module, start, 16, 8);
	MEMBER(module, stop, 24, 8);
	MEMBER(module, has_stopped, 32, 8);
}

static void bdev_structures_keep_their_layout(void **state)
{
	SIZE(bdev_ops, 136);
	MEMBER(bdev_ops, product_name, 0, 8);
	MEMBER(bdev_ops, channel_size, 8, 8);
	MEMBER(bdev_ops, open_channel, 16, 8);
	MEMBER(bdev_ops, submit, 24, 8);
	MEMBER(bdev_ops, returned, 32, 8);
	MEMBER(bdev_ops, cancel, 40, 8);
	MEMBER(bdev_ops, close_channel, 48, 8);
	MEMBER(bdev_ops, describe, 56, 8);
	MEMBER(bdev_ops, destroy, 64, 8);
	MEMBER(bdev_ops, let_go, 72, 8);

	SIZE(bdev_spec, 168);
	MEMBER(bdev_spec, ops, 0, 8);
	MEMBER(bdev_spec, context, 8, 8);
	MEMBER(bdev_spec, name, 16, 8);
	MEMBER(bdev_spec, base_name, 24, 8);
	MEMBER(bdev_spec, uuid, 32, 16);
	MEMBER(bdev_spec, block_count, 48, 8);
	MEMBER(bdev_spec, block_size, 56, 4);
	MEMBER(bdev_spec, physical_block_size, 60, 4);
	MEMBER(bdev_spec, optimal_boundary_blocks, 64, 4);
	MEMBER(bdev_spec, unmap_granularity_blocks, 68, 4);
	MEMBER(bdev_spec, max_transfer_blocks, 72, 4);
	MEMBER(bdev_spec, max_segments, 76, 4);
	MEMBER(bdev_spec, buffer_alignment, 80, 4);
	MEMBER(bdev_spec, max_unmap_blocks, 84, 4);
	MEMBER(bdev_spec, max_zeroes_blocks, 88, 4);
	MEMBER(bdev_spec, compare_and_write_blocks, 92, 4);
	MEMBER(bdev_spec, read_only, 96, 1);
	MEMBER(bdev_spec, has_write_cache, 97, 1);
	MEMBER(bdev_spec, can_fua, 98, 1);
	MEMBER(bdev_spec, can_unmap, 99, 1);
	MEMBER(bdev_spec, unmap_zeroes, 100, 1);
	MEMBER(bdev_spec, can_write_zeroes, 101, 1);
	MEMBER(bdev_spec, is_shared, 102, 1);
	MEMBER(bdev_spec, storage_id, 104, 8);
}

static void constants_keep_their_values(void **state)
{
	assert_int_equal(KEELWAY_ABI_VERSION, 1);
	assert_true(KEELWAY_IO_PRIVATE_SIZE >= 96);
	IN_ORDER(KEELWAY_LOG_ERROR, KEELWAY_LOG_WARNING, KEELWAY_LOG_NOTICE, KEELWAY_LOG_INFO);
	IN_ORDER(KEELWAY_PARAM_STRING, KEELWAY_PARAM_BOOL, KEELWAY_PARAM_UINT, KEELWAY_PARAM_UUID,
		 KEELWAY_PARAM_STRINGS, KEELWAY_PARAM_STRING_MAP);
	IN_ORDER(KEELWAY_PRINT_NOTHING, KEELWAY_PRINT_JSON, KEELWAY_PRINT_STRING);
	IN_ORDER(KEELWAY_IO_READ, KEELWAY_IO_WRITE, KEELWAY_IO_FLUSH, KEELWAY_IO_UNMAP,
		 KEELWAY_IO_WRITE_ZEROES, KEELWAY_IO_COMPARE_AND_WRITE);
	IN_ORDER(KEELWAY_OK, KEELWAY_PENDING, KEELWAY_IO_ERROR, KEELWAY_NO_SPACE, KEELWAY_READ_ONLY,
		 KEELWAY_MISCOMPARE, KEELWAY_CANCELLED, KEELWAY_UNREACHABLE, KEELWAY_FORWARD);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(structures_keep_their_layout),
		cmocka_unit_test(bdev_structures_keep_their_layout),
		cmocka_unit_test(constants_keep_their_values),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
