/*
 * Which requests of a queue are unanswered, kept in memory that the front end holds while we
 * restart. The layout and the order of the stores are those of the vhost-user specification. The
 * process may die between any two of them, and the front end may write anything there.
 */
#pragma once

#include "util/util.h"

struct kw_inflight_entry {
	uint8_t is_in_flight;
	uint8_t padding[5];
	uint16_t next; /* In the last batch of answers. */
	uint64_t counter;
};

struct kw_inflight_area {
	uint64_t features;
	uint16_t version; /* 0 until the queue has first started. */
	uint16_t entry_count;
	uint16_t last_batch_head;
	uint16_t used_index;
	struct kw_inflight_entry entries[];
};

static inline size_t kw_inflight_area_size(uint32_t queue_size)
{
	return kw_round_up(sizeof(struct kw_inflight_area) +
				   queue_size * sizeof(struct kw_inflight_entry),
			   KW_CACHE_LINE);
}

struct kw_inflight {
	volatile struct kw_inflight_area *area; /* NULL if the queue is not tracked. */
	uint64_t counter;
};

/*
 * Takes over the area of a ring of `size` entries. Returns -1 if it was new. Otherwise fills
 * `heads` with the unanswered requests, newest first, and returns their number.
 */
int kw_inflight_recover(struct kw_inflight *inflight, uint16_t size, uint16_t used_index,
			uint16_t *heads);

/* In the order of the available ring, and before any later request is answered. */
static inline void kw_inflight_begin(struct kw_inflight *inflight, uint16_t head)
{
	inflight->area->entries[head].counter = inflight->counter++;
	inflight->area->entries[head].is_in_flight = 1;
}

/* Before the used index shows these answers. */
static inline void kw_inflight_list_batch(struct kw_inflight *inflight, const uint16_t *heads,
					  uint32_t count)
{
	for (uint32_t i = 1; i < count; i++)
		inflight->area->entries[heads[i]].next = heads[i - 1];
	inflight->area->last_batch_head = heads[count - 1];
}

/* After it does. */
static inline void kw_inflight_end_batch(struct kw_inflight *inflight, const uint16_t *heads,
					 uint32_t count, uint16_t used_index)
{
	for (uint32_t i = 0; i < count; i++)
		inflight->area->entries[heads[i]].is_in_flight = 0;
	inflight->area->used_index = used_index;
}
