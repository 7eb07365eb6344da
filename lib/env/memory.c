#include "env/env.h"

#include <errno.h>
#include <numaif.h>
#include <rte_config.h>
#include <rte_malloc.h>
#include <rte_memory.h>
#include <sys/mman.h>

#define HUGE_PAGE_SIZE (2UL * KW_MIB)

static void *map_private(size_t size, int flags)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags,
			    -1, 0);

	return memory == MAP_FAILED ? NULL : memory;
}

/* Transparent hugepages need the mapping to start on their boundary. */
static void *map_for_hugepages(size_t size)
{
	char *start = map_private(size + HUGE_PAGE_SIZE, 0);

	if (!start)
		return NULL;
	size_t lead = kw_round_up((uintptr_t)start, HUGE_PAGE_SIZE) - (uintptr_t)start;

	if (lead > 0)
		munmap(start, lead);
	munmap(start + lead + size, HUGE_PAGE_SIZE - lead);
	madvise(start + lead, size, MADV_HUGEPAGE);
	return start + lead;
}

static void *map_near(size_t size, int node)
{
	void *memory = size >= HUGE_PAGE_SIZE ? map_for_hugepages(size) : map_private(size, 0);

	if (memory && node >= 0 && node < 64) {
		unsigned long nodes = 1UL << node;

		mbind(memory, size, MPOL_PREFERRED, &nodes, 65, 0);
	}
	return memory;
}

static void release(void *memory, size_t size)
{
	if (kw_env_has_hugepages() && rte_mem_virt2memseg_list(memory))
		rte_free(memory);
	else
		munmap(memory, size);
}

void *kw_dma_alloc(size_t size, int node, struct kw_error *err)
{
	void *memory = NULL;

	size = kw_round_up(size, KW_PAGE_SIZE);
	if (kw_env_has_hugepages())
		memory = rte_zmalloc_socket(NULL, size, KW_PAGE_SIZE, node);
	if (!memory)
		memory = map_near(size, node);
	if (!memory) {
		kw_error_set(err, -ENOMEM, "no memory for %zu KiB of I/O buffers", size / KW_KIB);
		return NULL;
	}
	if (kw_dma_register(memory, size, err) == 0)
		return memory;
	release(memory, size);
	return NULL;
}

void kw_dma_free(void *memory, size_t size)
{
	if (!memory)
		return;
	kw_dma_unregister(memory);
	release(memory, size);
}

void *kw_sparse_alloc(size_t size)
{
	void *memory = map_private(size, MAP_NORESERVE);

	if (memory)
		madvise(memory, size, MADV_NOHUGEPAGE);
	return memory;
}

void kw_sparse_discard(void *memory, size_t size)
{
	madvise(memory, size, MADV_DONTNEED);
}

void kw_sparse_free(void *memory, size_t size)
{
	if (memory)
		munmap(memory, size);
}
