#include "env/env.h"
#include "unit.h"

#include <errno.h>

#define PAGES 64

/* Maps a region as its own address, and can be told to refuse one. */
struct device {
	struct kw_dma_subscriber subscriber;
	size_t mapped_bytes;
	const void *refused;
};

static _Alignas(KW_PAGE_SIZE) char arena[PAGES][KW_PAGE_SIZE];

static int map(struct kw_dma_subscriber *subscriber, void *start, size_t size, uintptr_t *mapping,
	       struct kw_error *err)
{
	struct device *device = KW_CONTAINER_OF(subscriber, struct device, subscriber);

	if (start == device->refused)
		return kw_fail(err, -ENOMEM, "refused");
	device->mapped_bytes += size;
	*mapping = (uintptr_t)start;
	return 0;
}

static void unmap(struct kw_dma_subscriber *subscriber, void *start, size_t size, uintptr_t mapping)
{
	assert_ptr_equal(start, mapping);
	KW_CONTAINER_OF(subscriber, struct device, subscriber)->mapped_bytes -= size;
}

static void a_refusal_leaves_nothing_mapped(void **state)
{
	struct device willing = {.subscriber = {map, unmap}};
	struct device picky = {.subscriber = {map, unmap}, .refused = arena[1]};
	struct kw_error err;

	assert_int_equal(kw_dma_register(arena[0], KW_PAGE_SIZE, &err), 0);
	assert_int_equal(kw_dma_subscribe(&willing.subscriber, &err), 0);
	assert_int_equal(kw_dma_subscribe(&picky.subscriber, &err), 0);
	assert_int_equal(kw_dma_register(arena[1], KW_PAGE_SIZE, &err), -1);
	assert_string_equal(err.message, "refused");
	assert_int_equal(willing.mapped_bytes, KW_PAGE_SIZE);
	assert_int_equal(kw_dma_find(arena[1], 1), -1);

	kw_dma_unsubscribe(&picky.subscriber);
	assert_int_equal(kw_dma_register(arena[1], KW_PAGE_SIZE, &err), 0);
	assert_int_equal(kw_dma_subscribe(&picky.subscriber, &err), -1);
	assert_int_equal(picky.mapped_bytes, 0);

	kw_dma_unregister(arena[0]);
	kw_dma_unregister(arena[1]);
	assert_int_equal(willing.mapped_bytes, 0);
	kw_dma_unsubscribe(&willing.subscriber);
	assert_int_equal(kw_dma_register(arena[0] + 1, KW_PAGE_SIZE, &err), -1);
	assert_int_equal(kw_dma_register(arena[0], KW_PAGE_SIZE + 1, &err), -1);
}

/* `owners` has, for each page, the start of its region or NULL. */
static void toggle_region(char *owners[PAGES], uint32_t first, uint32_t most)
{
	char *start = owners[first];
	struct kw_error err;
	uint32_t count = 0;

	if (start) {
		kw_dma_unregister(start);
		for (uint32_t page = 0; page < PAGES; page++)
			owners[page] = owners[page] == start ? NULL : owners[page];
		return;
	}
	for (; count < most && first + count < PAGES && !owners[first + count]; count++)
		owners[first + count] = arena[first];
	assert_int_equal(kw_dma_register(arena[first], (size_t)count * KW_PAGE_SIZE, &err), 0);
}

static void bytes_are_found_only_within_one_region(void **state)
{
	struct device device = {.subscriber = {map, unmap}};
	uint64_t generator = random_seed();
	char *owners[PAGES] = {0};
	struct kw_error err;

	assert_int_equal(kw_dma_subscribe(&device.subscriber, &err), 0);
	for (int round = 0; round < 20000; round++) {
		uint32_t offset = random_below(&generator, sizeof(arena));
		uint32_t room = KW_MIN(sizeof(arena) - offset, 3 * KW_PAGE_SIZE);
		uint32_t length = 1 + random_below(&generator, room);
		char *owner = owners[offset / KW_PAGE_SIZE];
		bool whole = owner == owners[(offset + length - 1) / KW_PAGE_SIZE];
		uintptr_t mapping = 0;

		kw_dma_lookup(&device.subscriber, (char *)arena + offset, length, &mapping);
		assert_ptr_equal(mapping, whole ? owner : NULL);
		toggle_region(owners, offset / KW_PAGE_SIZE, 1 + random_below(&generator, 8));
	}
	kw_dma_unsubscribe(&device.subscriber);
	assert_int_equal(device.mapped_bytes, 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_refusal_leaves_nothing_mapped),
		cmocka_unit_test(bytes_are_found_only_within_one_region),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
