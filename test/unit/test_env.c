#include "env/env.h"
#include "unit.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>

#define MASK_TEXT_SIZE (CPU_SETSIZE / 4 + 1)

static void core_sets_are_masks_or_lists(void **state)
{
	static const char *const cases[][2] = {
		{"0x1", "1"},	   {"0XaF", "af"},
		{"10", "10"},	   {"0x0003", "3"},
		{"[0,2-5]", "3d"}, {"[ 1 , 3 - 4 ]", "1a"},
		{"[2-2,2]", "4"},  {"[64]", "10000000000000000"},
	};

	for (size_t i = 0; i < KW_COUNT_OF(cases); i++) {
		char mask[MASK_TEXT_SIZE];
		struct kw_error err;
		cpu_set_t cpus;

		assert_int_equal(kw_cpuset_parse(cases[i][0], &cpus, &err), 0);
		kw_cpuset_format(&cpus, mask, sizeof(mask));
		assert_string_equal(mask, cases[i][1]);
	}
}

static void a_bad_core_set_is_quoted_with_its_fault(void **state)
{
	char wide[MASK_TEXT_SIZE + 1];
	const char *const cases[][2] = {
		{"", "no core"},
		{"0x", "no core"},
		{"0x0", "no core"},
		{"0xg", "hexadecimal"},
		{"-1", "hexadecimal"},
		{"0,1", "hexadecimal"},
		{"[", "missing"},
		{"[]", "missing"},
		{"[1,]", "missing"},
		{"[-1]", "missing"},
		{"[3-1]", "range"},
		{"[1-]", "range"},
		{"[1", "']'"},
		{"[1]x", "']'"},
		{"[1024]", "above 1023"},
		{"[0-99999999999999999999]", "above 1023"},
		{wide, "above 1023"},
	};

	snprintf(wide, sizeof(wide), "1%0*d", CPU_SETSIZE / 4, 0);
	for (size_t i = 0; i < KW_COUNT_OF(cases); i++) {
		struct kw_error err;
		cpu_set_t cpus;

		assert_int_equal(kw_cpuset_parse(cases[i][0], &cpus, &err), -1);
		assert_int_equal(err.code, -EINVAL);
		assert_contains(err.message, cases[i][0]);
		assert_contains(err.message, cases[i][1]);
	}
}

static void any_core_set_survives_formatting(void **state)
{
	uint64_t generator = random_seed();

	for (int round = 0; round < 200; round++) {
		char mask[MASK_TEXT_SIZE];
		struct kw_error err;
		cpu_set_t parsed;
		cpu_set_t cpus;

		CPU_ZERO(&cpus);
		for (int i = 0; i <= round; i++) {
			uint32_t cpu = random_below(&generator, CPU_SETSIZE);

			CPU_SET(cpu, &cpus);
		}
		kw_cpuset_format(&cpus, mask, sizeof(mask));
		assert_int_equal(kw_cpuset_parse(mask, &parsed, &err), 0);
		assert_true(CPU_EQUAL(&parsed, &cpus));
	}
}

struct surroundings {
	cpu_set_t cpus;
	sigset_t blocked;
};

static void *look_around(void *arg)
{
	struct surroundings *seen = arg;

	sched_getaffinity(0, sizeof(seen->cpus), &seen->cpus);
	pthread_sigmask(SIG_BLOCK, NULL, &seen->blocked);
	return NULL;
}

static struct surroundings surroundings_of_thread_on(int cpu)
{
	struct surroundings seen;
	pthread_t thread;

	assert_int_equal(
		kw_thread_start(&thread, "a_name_too_long_for_linux", cpu, look_around, &seen), 0);
	pthread_join(thread, NULL);
	return seen;
}

static void a_thread_is_pinned_and_takes_no_signals(void **state)
{
	int cpu = sched_getcpu();
	struct surroundings seen = surroundings_of_thread_on(cpu);

	assert_int_equal(CPU_COUNT(&seen.cpus), 1);
	assert_true(CPU_ISSET(cpu, &seen.cpus));
	assert_true(sigismember(&seen.blocked, SIGTERM));
	look_around(&seen);
	assert_false(sigismember(&seen.blocked, SIGTERM));
}

static void unpinned_threads_avoid_reserved_cores_if_they_can(void **state)
{
	struct surroundings ours;
	int cpu = sched_getcpu();
	cpu_set_t one;

	look_around(&ours);
	if (CPU_COUNT(&ours.cpus) < 2)
		skip();
	kw_cpus_reserve(&ours.cpus);
	struct surroundings seen = surroundings_of_thread_on(KW_UNPINNED);

	assert_true(CPU_EQUAL(&seen.cpus, &ours.cpus));
	CPU_ZERO(&one);
	CPU_SET(cpu, &one);
	kw_cpus_reserve(&one);
	seen = surroundings_of_thread_on(KW_UNPINNED);
	CPU_CLR(cpu, &ours.cpus);
	assert_true(CPU_EQUAL(&seen.cpus, &ours.cpus));
}

static void starting_dpdk_leaves_the_affinity_alone(void **state)
{
	struct surroundings before;
	struct surroundings after;
	struct kw_error err;

	look_around(&before);
	assert_int_equal(kw_env_init(&err), 0);
	assert_int_equal(kw_env_init(&err), 0);
	look_around(&after);
	assert_true(CPU_EQUAL(&before.cpus, &after.cpus));
}

static void ticks_convert_without_overflow(void **state)
{
	const uint64_t year_s = 365ULL * 24 * 3600;
	struct kw_error err;

	assert_int_equal(kw_env_init(&err), 0);
	assert_int_equal(kw_ticks_from_ms(500), kw_ticks_per_second() / 2);
	assert_int_equal(kw_ticks_from_ms(year_s * 1000), year_s * kw_ticks_per_second());
	assert_int_equal(kw_ticks_to_ns(year_s * kw_ticks_per_second()), year_s * 1000000000);
}

static void dma_memory_is_aligned_and_zeroed(void **state)
{
	static const size_t sizes[] = {1, KW_PAGE_SIZE + 1, 2 * KW_MIB, 3 * KW_MIB + 5};

	for (size_t i = 0; i < KW_COUNT_OF(sizes); i++) {
		uint8_t *memory = kw_dma_alloc(sizes[i], KW_ANY_NODE, &(struct kw_error){0});

		assert_non_null(memory);
		assert_int_equal((uintptr_t)memory % KW_PAGE_SIZE, 0);
		assert_int_equal(memory[0], 0);
		assert_int_equal(memcmp(memory, memory + 1, sizes[i] - 1), 0);
		memset(memory, 0xff, sizes[i]);
		kw_dma_free(memory, sizes[i]);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(core_sets_are_masks_or_lists),
		cmocka_unit_test(a_bad_core_set_is_quoted_with_its_fault),
		cmocka_unit_test(any_core_set_survives_formatting),
		cmocka_unit_test(starting_dpdk_leaves_the_affinity_alone),
		cmocka_unit_test(a_thread_is_pinned_and_takes_no_signals),
		cmocka_unit_test(unpinned_threads_avoid_reserved_cores_if_they_can),
		cmocka_unit_test(ticks_convert_without_overflow),
		cmocka_unit_test(dma_memory_is_aligned_and_zeroed),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
