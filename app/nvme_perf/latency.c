#include "latency.h"

#include <math.h>

static unsigned int shift_of(unsigned int bucket)
{
	return KW_MAX(bucket >> PERF_STEP_BITS, 1U) - 1;
}

uint64_t perf_bucket_first(unsigned int bucket)
{
	unsigned int shift = shift_of(bucket);

	return (uint64_t)(bucket - (shift << PERF_STEP_BITS)) << shift;
}

uint64_t perf_bucket_last(unsigned int bucket)
{
	return perf_bucket_first(bucket) + ((UINT64_C(1) << shift_of(bucket)) - 1);
}

void perf_latency_merge(struct perf_latency *into, const struct perf_latency *from)
{
	if (from->count == 0)
		return;
	into->min = into->count ? KW_MIN(into->min, from->min) : from->min;
	into->max = KW_MAX(into->max, from->max);
	into->count += from->count;
	into->sum += from->sum;
	for (unsigned int i = 0; i < PERF_BUCKETS; i++)
		into->buckets[i] += from->buckets[i];
}

uint64_t perf_latency_percentile(const struct perf_latency *latency, double percent)
{
	uint64_t rank = (uint64_t)ceil((double)latency->count * percent / 100);
	uint64_t seen = 0;

	for (unsigned int i = 0; i < PERF_BUCKETS; i++) {
		seen += latency->buckets[i];
		if (seen >= rank)
			return KW_MIN(perf_bucket_last(i), latency->max);
	}
	return latency->max;
}
