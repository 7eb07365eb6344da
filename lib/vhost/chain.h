/* Descriptor chains of a split ring. Plain memory in, scatter lists out: no sockets or threads. */
#pragma once

#include "util/util.h"

#include <linux/virtio_ring.h>
#include <string.h>

#define KW_VHOST_MAX_REGIONS 8
/* Twice what guests are told, for drivers that count differently and buffers that span regions. */
#define KW_VHOST_MAX_SEGMENTS 264

struct kw_vhost_region {
	uint64_t guest_address;
	uint64_t size;
	char *data;
};

struct kw_vhost_map {
	uint32_t count;
	struct kw_vhost_region regions[KW_VHOST_MAX_REGIONS];
};

/* Checked guest memory, in segments that are never empty. The guest can still change the bytes. */
struct kw_vhost_buffers {
	struct iovec *iov;
	uint32_t count;
	uint32_t length;
};

struct kw_vhost_chain {
	struct kw_vhost_buffers readable;
	struct kw_vhost_buffers writable;
};

/* NULL unless one region holds all these bytes. */
void *kw_vhost_translate(const struct kw_vhost_map *map, uint64_t address, uint64_t length);

/*
 * Reads each descriptor of the chain at `head` once, and fills `iov`, which has room for
 * KW_VHOST_MAX_SEGMENTS. Returns NULL, or what is wrong with the chain.
 */
const char *kw_vhost_walk(const struct kw_vhost_map *map, const struct vring_desc *table,
			  uint32_t table_size, uint32_t head, struct iovec *iov,
			  struct kw_vhost_chain *chain);

/* A guest may cut a message into segments anywhere. These take fields off, and leave the data. */

bool kw_vhost_take_split_header(struct kw_vhost_buffers *buffers, void *header, uint32_t length);

/* Copies the first bytes out. False, with nothing taken, if there are too few. */
static inline bool kw_vhost_take_header(struct kw_vhost_buffers *buffers, void *header,
					uint32_t length)
{
	if (kw_unlikely(buffers->count == 0 || buffers->iov->iov_len != length))
		return kw_vhost_take_split_header(buffers, header, length);
	memcpy(header, buffers->iov->iov_base, length);
	/* Keeps later uses on the copy. */
	atomic_signal_fence(memory_order_seq_cst);
	buffers->iov++;
	buffers->count--;
	buffers->length -= length;
	return true;
}

/* NULL if there is none. */
static inline uint8_t *kw_vhost_take_last_byte(struct kw_vhost_buffers *buffers)
{
	if (kw_unlikely(buffers->count == 0))
		return NULL;

	struct iovec *last = &buffers->iov[buffers->count - 1];

	buffers->length--;
	if (--last->iov_len == 0)
		buffers->count--;
	return (uint8_t *)last->iov_base + last->iov_len;
}
