/* Finding out what an earlier process left unanswered. */
#include "vhost/inflight.h"

#include "vhost/device.h"

#include <stdlib.h>

#define VERSION 1

static int newest_first(const void *a, const void *b, void *arg)
{
	const uint64_t *counters = arg;
	uint64_t first = counters[*(const uint16_t *)a];
	uint64_t second = counters[*(const uint16_t *)b];

	return (first < second) - (first > second);
}

/* The guest has seen these answers, but their entries may not say so yet. */
static void finish_last_batch(volatile struct kw_inflight_area *area, uint16_t size,
			      uint16_t used_index)
{
	uint16_t count = used_index - area->used_index;
	uint16_t head = area->last_batch_head;

	for (uint16_t i = 0; i < KW_MIN(count, size) && head < size; i++) {
		area->entries[head].is_in_flight = 0;
		head = area->entries[head].next;
	}
	area->used_index = used_index;
}

int kw_inflight_recover(struct kw_inflight *inflight, uint16_t size, uint16_t used_index,
			uint16_t *heads)
{
	volatile struct kw_inflight_area *area = inflight->area;
	uint64_t counters[KW_VHOST_MAX_QUEUE_SIZE];
	int count = 0;

	inflight->counter = 0;
	if (area->version != VERSION) {
		for (uint16_t head = 0; head < size; head++)
			area->entries[head].is_in_flight = 0;
		area->entry_count = size;
		area->used_index = used_index;
		area->version = VERSION;
		return -1;
	}
	finish_last_batch(area, size, used_index);
	for (uint16_t head = 0; head < size; head++) {
		if (!area->entries[head].is_in_flight)
			continue;
		counters[head] = area->entries[head].counter;
		inflight->counter = KW_MAX(inflight->counter, counters[head] + 1);
		heads[count++] = head;
	}
	qsort_r(heads, count, sizeof(heads[0]), newest_first, counters);
	return count;
}
