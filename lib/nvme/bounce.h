/* A queue's bounce buffer is 64 chunks, with a bit for each. The largest command fits in it. */
#pragma once

#include <assert.h>
#include <stdint.h>

#define KW_BOUNCE_CHUNKS 64

/* Marks the lowest free run that holds `length` bytes as taken, and returns it; or 0. */
static inline uint64_t kw_bounce_take(uint64_t *taken, uint32_t length, uint32_t chunk_size)
{
	uint32_t count = (length + chunk_size - 1) / chunk_size;

	assert(count > 0 && count <= KW_BOUNCE_CHUNKS);
	uint64_t run = UINT64_MAX >> (KW_BOUNCE_CHUNKS - count);

	for (uint32_t first = 0; first + count <= KW_BOUNCE_CHUNKS; first++) {
		if (!(*taken & run << first)) {
			*taken |= run << first;
			return run << first;
		}
	}
	return 0;
}
