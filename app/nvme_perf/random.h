/* Cheap random numbers: the SplitMix64 generator, and Zipf's distribution. */
#pragma once

#include <stdint.h>

#define PERF_GOLDEN_RATIO UINT64_C(0x9e3779b97f4a7c15)

/* Changes about half the bits for any change of one. */
static inline uint64_t perf_mix(uint64_t value)
{
	value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
	value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
	return value ^ value >> 31;
}

static inline uint64_t perf_random(uint64_t *state)
{
	*state += PERF_GOLDEN_RATIO;
	return perf_mix(*state);
}

/* Scales by multiplying, which is much cheaper than a remainder. */
static inline uint64_t perf_random_below(uint64_t *state, uint64_t limit)
{
	return (uint64_t)((unsigned __int128)perf_random(state) * limit >> 64);
}

struct perf_zipf {
	double theta;
	uint64_t count;
	double low;
	double high;
};

struct perf_zipf perf_zipf_make(uint64_t count, double theta);
/* A number below `count`, with k as likely as 1 / (k + 1)^theta. */
uint64_t perf_zipf_next(const struct perf_zipf *zipf, uint64_t *state);
