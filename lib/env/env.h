/* The machine: cores, clock and I/O memory, on DPDK. */
#pragma once

#include "env/dma.h"

#include <pthread.h>
#include <sched.h>

#define KW_ANY_NODE (-1)

/*
 * Starts DPDK, on hugepages if the system has free ones and on ordinary memory otherwise. Leaves
 * the caller's affinity alone. Only the first call does anything.
 */
int kw_env_init(struct kw_error *err);
bool kw_env_has_hugepages(void);

/* Cores */

/* Parses a hexadecimal mask ("0xF") or a bracketed list ("[0,2-5]"). */
int kw_cpuset_parse(const char *text, cpu_set_t *cpus, struct kw_error *err);
/* Writes the set as a hexadecimal mask without a prefix. */
void kw_cpuset_format(const cpu_set_t *cpus, char *text, size_t size);
int kw_cpu_node(int cpu);

/* Keeps unpinned threads started from now on away from these cores, if any other is allowed. */
void kw_cpus_reserve(const cpu_set_t *cpus);

#define KW_UNPINNED (-1)

/* Starts a thread with all signals blocked, on one core or KW_UNPINNED. Returns 0 or -errno. */
int kw_thread_start(pthread_t *thread, const char *name, int cpu, void *(*run)(void *), void *arg);
/* The same for an unpinned thread that nobody joins. */
int kw_thread_spawn(const char *name, void *(*run)(void *), void *arg);

/* Clock */

static inline uint64_t kw_ticks(void)
{
#if defined(__x86_64__)
	return __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
	uint64_t ticks;

	__asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
	return ticks;
#else
#error "No tick counter is known for this architecture"
#endif
}

uint64_t kw_ticks_per_second(void);
uint64_t kw_ticks_from_us(uint64_t us);
uint64_t kw_ticks_to_ns(uint64_t ticks);

static inline uint64_t kw_ticks_from_ms(uint64_t ms)
{
	return kw_ticks_from_us(ms * 1000);
}

/* Guarded and sparse memory. These calls may block, so they are not for the I/O path. */

/*
 * Guards a mapping that can vanish, such as a drive's registers or a guest's file. At a fault the
 * whole of it is replaced with private memory full of `filler`, and `is_lost`, if given, is set.
 */
int kw_guard_add(volatile void *start, size_t size, uint8_t filler, atomic_bool *is_lost,
		 struct kw_error *err);
void kw_guard_remove(volatile void *start);
/* How often that has happened: one word for the I/O path to watch. */
extern atomic_uint kw_guard_faults;

/* Zeroed address space that costs nothing until it is touched. NULL if there is none. */
void *kw_sparse_alloc(size_t size);
/* Gives whole pages back to the system; they read as zeros afterwards. */
void kw_sparse_discard(void *memory, size_t size);
/* Takes NULL too. */
void kw_sparse_free(void *memory, size_t size);
