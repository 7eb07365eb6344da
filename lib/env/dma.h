/*
 * The registry of memory that devices may be given: pools, fio's buffers, receive rings. A device
 * subscribes, and has every region mapped, present and future. Other memory must be bounced.
 */
#pragma once

#include "util/util.h"

#define KW_DMA_MAX_REGIONS 16384
#define KW_DMA_NOT_MAPPED UINTPTR_MAX

struct kw_dma_subscriber {
	/* Gives what kw_dma_lookup() will return for the region. */
	int (*map)(struct kw_dma_subscriber *subscriber, void *start, size_t size,
		   uintptr_t *mapping, struct kw_error *err);
	void (*unmap)(struct kw_dma_subscriber *subscriber, void *start, size_t size,
		      uintptr_t mapping);
	uintptr_t *mappings; /* By region. */
	TAILQ_ENTRY(kw_dma_subscriber) link;
};

/* Any thread may make these calls. They block while devices map, so keep them off the I/O path. */

/* Whole pages. Fails, leaving nothing mapped, if a subscriber cannot map them. */
int kw_dma_register(void *start, size_t size, struct kw_error *err);
/* The same for memory that may as well be bounced: a device that cannot map it goes without. */
int kw_dma_offer(void *start, size_t size, struct kw_error *err);
void kw_dma_unregister(void *start);
int kw_dma_subscribe(struct kw_dma_subscriber *subscriber, struct kw_error *err);
void kw_dma_unsubscribe(struct kw_dma_subscriber *subscriber);

/* Zeroed, page-aligned, registered memory. NULL if there is none, or if a device refuses it. */
void *kw_dma_alloc(size_t size, int node, struct kw_error *err);
/* Takes NULL too. */
void kw_dma_free(void *memory, size_t size);

/* For the I/O path: takes no lock. The region that holds all these bytes, or -1. */
int kw_dma_find(const void *address, size_t length);

/* False unless one region holds all these bytes. */
static inline bool kw_dma_lookup(const struct kw_dma_subscriber *subscriber, const void *address,
				 size_t length, uintptr_t *mapping)
{
	int region = kw_dma_find(address, length);

	if (kw_unlikely(region < 0))
		return false;
	*mapping = subscriber->mappings[region];
	return *mapping != KW_DMA_NOT_MAPPED;
}
