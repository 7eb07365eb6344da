/*
 * The reader/writer lock on one stripe of a RAM disk. A waiting writer keeps new readers out.
 *
 * Nothing can deadlock: a thread that waits holds no other stripe, and a borrower, which may hold
 * many, only ever tries.
 */
#pragma once

#include "util/util.h"

#include <sched.h>

/* The number of readers, and KW_STRIPE_WRITER. */
typedef _Atomic uint32_t kw_stripe_lock;

#define KW_STRIPE_WRITER 0x80000000U
#define KW_STRIPE_SPINS 1000

static inline void kw_stripe_back_off(unsigned int attempt)
{
	/* The holder may be an unpinned thread that needs this core. */
	if (attempt > KW_STRIPE_SPINS)
		sched_yield();
#if defined(__x86_64__)
	__builtin_ia32_pause();
#endif
}

/* Adds to the lock word, unless there is a writer. */
static inline bool kw_stripe_try_add(kw_stripe_lock *lock, uint32_t amount)
{
	uint32_t seen = atomic_load_explicit(lock, memory_order_relaxed);

	while (kw_likely(!(seen & KW_STRIPE_WRITER))) {
		if (atomic_compare_exchange_weak_explicit(
			    lock, &seen, seen + amount, memory_order_acquire, memory_order_relaxed))
			return true;
	}
	return false;
}

static inline bool kw_stripe_try_read(kw_stripe_lock *lock)
{
	return kw_stripe_try_add(lock, 1);
}

static inline void kw_stripe_begin_read(kw_stripe_lock *lock)
{
	for (unsigned int attempt = 0; !kw_stripe_try_read(lock); attempt++)
		kw_stripe_back_off(attempt);
}

static inline void kw_stripe_end_read(kw_stripe_lock *lock)
{
	atomic_fetch_sub_explicit(lock, 1, memory_order_release);
}

static inline void kw_stripe_begin_write(kw_stripe_lock *lock)
{
	unsigned int attempt = 0;

	while (!kw_stripe_try_add(lock, KW_STRIPE_WRITER))
		kw_stripe_back_off(attempt++);
	while (atomic_load_explicit(lock, memory_order_acquire) != KW_STRIPE_WRITER)
		kw_stripe_back_off(attempt++);
}

static inline void kw_stripe_end_write(kw_stripe_lock *lock)
{
	/* Nobody else changes the word while a writer has it, so this needs no locked write. */
	atomic_store_explicit(lock, 0, memory_order_release);
}
