/* Starting DPDK, and the clock that it calibrates. */
#include "env/env.h"

#include <errno.h>
#include <rte_config.h>
#include <rte_cycles.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <stdio.h>
#include <sys/mman.h>

#define NS_PER_SECOND 1000000000ULL
#define US_PER_SECOND 1000000ULL

static pthread_once_t once = PTHREAD_ONCE_INIT;
static struct kw_error start_error;
static bool hugepages;
static uint64_t ticks_per_second;

/* The EAL cannot be started twice, so find out first whether this user can have a hugepage. */
static bool can_map_hugepage(void)
{
	static const int page_shifts[] = {21, 30};

	for (size_t i = 0; i < KW_COUNT_OF(page_shifts); i++) {
		size_t size = 1UL << page_shifts[i];
		int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB |
			    page_shifts[i] << MAP_HUGE_SHIFT;
		void *page = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);

		if (page == MAP_FAILED)
			continue;
		/* A container's limit shows only when the page is touched. */
		bool usable = madvise(page, size, MADV_POPULATE_WRITE) == 0 || errno == EINVAL;

		munmap(page, size);
		if (usable)
			return true;
	}
	return false;
}

static void *start_eal(void *unused)
{
	/* The EAL keeps pointers to its arguments. */
	static char lcores[32];
	static char *argv[] = {
		"keelway",
		lcores,
		"--no-pci",
		"--no-telemetry",
		"--iova-mode=va",
		"--log-level=lib.eal:critical",
		"--in-memory",
		NULL,
		NULL,
		NULL,
	};
	int argc = 7;

	snprintf(lcores, sizeof(lcores), "--lcores=0@%d", sched_getcpu());
	hugepages = can_map_hugepage();
	if (!hugepages) {
		/*
		 * This heap cannot grow, so kw_dma_alloc() maps its own memory instead. The vhost
		 * library takes a little for each queue, and the rest is never touched.
		 */
		argv[argc - 1] = "--no-shconf";
		argv[argc++] = "--no-huge";
		argv[argc++] = "-m256";
	}
	if (rte_eal_init(argc, argv) < 0)
		kw_error_set(&start_error, -EIO, "cannot start DPDK on %s: %s",
			     hugepages ? "hugepages" : "ordinary memory", rte_strerror(rte_errno));
	ticks_per_second = rte_get_tsc_hz();
	return NULL;
}

/* The EAL pins the thread that starts it, so it gets one that nobody needs afterwards. */
static void start_on_spare_thread(void)
{
	pthread_t thread;
	int result = kw_thread_start(&thread, "kw_eal", KW_UNPINNED, start_eal, NULL);

	if (result < 0)
		kw_error_set(&start_error, result, "cannot start a thread: %s",
			     kw_strerror(result));
	else
		pthread_join(thread, NULL);
}

int kw_env_init(struct kw_error *err)
{
	pthread_once(&once, start_on_spare_thread);
	if (start_error.code == 0)
		return 0;
	*err = start_error;
	return -1;
}

bool kw_env_has_hugepages(void)
{
	return hugepages;
}

uint64_t kw_ticks_per_second(void)
{
	return ticks_per_second;
}

/* Whole units and the remainder are scaled apart, so that the product cannot overflow. */
static uint64_t rescale(uint64_t value, uint64_t from_per_second, uint64_t to_per_second)
{
	return value / from_per_second * to_per_second +
	       value % from_per_second * to_per_second / from_per_second;
}

uint64_t kw_ticks_from_us(uint64_t us)
{
	return rescale(us, US_PER_SECOND, ticks_per_second);
}

uint64_t kw_ticks_to_ns(uint64_t ticks)
{
	return rescale(ticks, ticks_per_second, NS_PER_SECOND);
}
