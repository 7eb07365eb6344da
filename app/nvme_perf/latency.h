/* A histogram of latencies in ticks. No bucket is wider than 1/128 of the values in it. */
#pragma once

#include "util/util.h"

#define PERF_STEP_BITS 7
#define PERF_BUCKETS ((64 - PERF_STEP_BITS + 1) << PERF_STEP_BITS)

/* All zeros is empty. */
struct perf_latency {
	uint64_t count;
	uint64_t sum;
	uint64_t min;
	uint64_t max;
	uint64_t buckets[PERF_BUCKETS];
};

static inline unsigned int perf_bucket_of(uint64_t ticks)
{
	unsigned int shift = 63 - PERF_STEP_BITS - __builtin_clzll(ticks | 1U << PERF_STEP_BITS);

	return (shift << PERF_STEP_BITS) + (ticks >> shift);
}

static inline void perf_latency_add(struct perf_latency *latency, uint64_t ticks)
{
	if (kw_unlikely(ticks < latency->min || latency->count == 0))
		latency->min = ticks;
	if (kw_unlikely(ticks > latency->max))
		latency->max = ticks;
	latency->count++;
	latency->sum += ticks;
	latency->buckets[perf_bucket_of(ticks)]++;
}

/* The least and the greatest value that a bucket holds. */
uint64_t perf_bucket_first(unsigned int bucket);
uint64_t perf_bucket_last(unsigned int bucket);

void perf_latency_merge(struct perf_latency *into, const struct perf_latency *from);
/* Never below the true value, and at most a bucket above. 0 if the histogram is empty. */
uint64_t perf_latency_percentile(const struct perf_latency *latency, double percent);
