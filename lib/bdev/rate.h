/*
 * One rate, shared by any number of threads without a lock. It is a calendar: whoever wants to do
 * some work books the next free stretch of time, and starts when that begins.
 */
#pragma once

#include "util/util.h"

/* How far back unused time can be booked. It lets a reactor that ran late catch up. */
#define KW_RATE_BURST_MS 20
/* A booking of bytes covers this long, or a page if that takes longer. */
#define KW_RATE_TURN_US 250

struct kw_rate {
	_Atomic uint64_t price; /* Of one unit, in ticks times 2^32. 0 if there is no limit. */
	_Atomic uint64_t turn_bytes;
	_Atomic uint64_t burst_ticks;
	_Atomic uint64_t free_from_ticks;
};

/* `per_second` is at least 1000, or 0 for no limit. */
static inline void kw_rate_set(struct kw_rate *rate, uint64_t per_second, uint64_t ticks_per_second)
{
	uint64_t price = per_second ? ((__uint128_t)ticks_per_second << 32) / per_second : 0;

	rate->turn_bytes = KW_MAX(per_second / (1000000 / KW_RATE_TURN_US), KW_PAGE_SIZE);
	rate->burst_ticks = ticks_per_second * KW_RATE_BURST_MS / 1000;
	rate->price = KW_MAX(price, per_second != 0);
}

/* Fractions of a tick are rounded up or down by this sequence, so that they even out. */
static inline uint32_t kw_rate_next_dither(uint32_t dither)
{
	return dither + 0x9e3779b9; /* 2^32 over the golden ratio. */
}

/* Returns when the work may start, which may be past. */
static inline uint64_t kw_rate_book(struct kw_rate *rate, uint64_t units, uint64_t now,
				    uint32_t dither)
{
	uint64_t length = ((__uint128_t)rate->price * units + dither) >> 32;
	uint64_t burst = rate->burst_ticks;
	uint64_t earliest = now - KW_MIN(now, burst);
	uint64_t free_from = rate->free_from_ticks;
	uint64_t start;

	do {
		start = KW_MAX(free_from, earliest);
	} while (!atomic_compare_exchange_weak(&rate->free_from_ticks, &free_from, start + length));
	return start;
}
