/*
 * A queue's bounce buffer, for data that a device cannot reach where it is. It has 64 chunks, and a
 * command's share is a mask with a bit for each. The largest command must fit in it.
 */
#pragma once

#include "nvme/transport.h"

#include <assert.h>

#define KW_BOUNCE_CHUNKS 64

struct kw_bounce {
	uint8_t *memory;
	uint32_t chunk_size;
	uint64_t taken;
};

static inline size_t kw_bounce_offset(const struct kw_bounce *bounce, uint64_t chunks)
{
	return (size_t)__builtin_ctzll(chunks) * bounce->chunk_size;
}

/* The lowest free run that holds `length` bytes, or 0. */
static inline uint64_t kw_bounce_find(const struct kw_bounce *bounce, uint32_t length)
{
	uint32_t count = (length + bounce->chunk_size - 1) / bounce->chunk_size;

	assert(count > 0 && count <= KW_BOUNCE_CHUNKS);
	uint64_t run = UINT64_MAX >> (KW_BOUNCE_CHUNKS - count);

	for (uint32_t first = 0; first + count <= KW_BOUNCE_CHUNKS; first++) {
		if (!(bounce->taken & run << first))
			return run << first;
	}
	return 0;
}

/* Takes chunks for the command, and copies in what it sends. 0 if there is no room yet. */
static inline uint64_t kw_bounce_begin(struct kw_bounce *bounce, const struct kw_nvme_slot *slot)
{
	uint64_t chunks = kw_bounce_find(bounce, slot->length);

	bounce->taken |= chunks;
	if (chunks && kw_cmd_direction(&slot->cmd) == KW_TO_CONTROLLER)
		kw_iov_gather(bounce->memory + kw_bounce_offset(bounce, chunks),
			      &(struct kw_iov_cursor){.iov = slot->iov}, slot->length);
	return chunks;
}

/* Copies out what the command has fetched, gives its chunks back, and clears `chunks`. */
static inline void kw_bounce_end(struct kw_bounce *bounce, uint64_t *chunks,
				 const struct kw_nvme_slot *slot, kw_status status)
{
	if (kw_cmd_direction(&slot->cmd) == KW_TO_HOST && kw_status_code(status) == NVME_SC_SUCCESS)
		kw_iov_scatter(&(struct kw_iov_cursor){.iov = slot->iov},
			       bounce->memory + kw_bounce_offset(bounce, *chunks), slot->length);
	bounce->taken &= ~*chunks;
	*chunks = 0;
}
