/* The registry of memory that devices may be given. */
#include "env/dma.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

/* A region is one word, its first page above its page count, so that no reader sees half of one. */
#define PAGE_SHIFT 12
#define COUNT_BITS 28
#define COUNT_MASK ((1ULL << COUNT_BITS) - 1)
#define HINTS 512
#define HINT_SHIFT 18

static _Atomic uint64_t regions[KW_DMA_MAX_REGIONS];
static bool is_optional[KW_DMA_MAX_REGIONS];
static atomic_int regions_ever; /* No region has had a higher index. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, kw_dma_subscriber) subscribers = TAILQ_HEAD_INITIALIZER(subscribers);

static uintptr_t start_of(uint64_t region)
{
	return region >> COUNT_BITS << PAGE_SHIFT;
}

static size_t size_of(uint64_t region)
{
	return (region & COUNT_MASK) << PAGE_SHIFT;
}

static bool holds(int index, uintptr_t address, size_t length)
{
	uint64_t region = atomic_load_explicit(&regions[index], memory_order_acquire);
	uintptr_t offset = address - start_of(region);

	return offset < size_of(region) && length <= size_of(region) - offset;
}

int kw_dma_find(const void *address, size_t length)
{
	static _Thread_local uint16_t hints[HINTS];
	uint16_t *hint = &hints[((uintptr_t)address >> HINT_SHIFT) % HINTS];

	if (kw_likely(holds(*hint, (uintptr_t)address, length)))
		return *hint;
	for (int index = 0; index < regions_ever; index++) {
		if (holds(index, (uintptr_t)address, length)) {
			*hint = index;
			return index;
		}
	}
	return -1;
}

static int map(struct kw_dma_subscriber *subscriber, int index, uint64_t region,
	       struct kw_error *err)
{
	if (subscriber->map(subscriber, (void *)start_of(region), size_of(region),
			    &subscriber->mappings[index], err) == 0)
		return 0;
	if (!is_optional[index])
		return -1;
	kw_log(KW_LOG_WARNING, "Data will be copied on its way to a device: %s", err->message);
	subscriber->mappings[index] = KW_DMA_NOT_MAPPED;
	return 0;
}

static void unmap(struct kw_dma_subscriber *subscriber, int index, uint64_t region)
{
	if (subscriber->mappings[index] == KW_DMA_NOT_MAPPED)
		return;
	subscriber->unmap(subscriber, (void *)start_of(region), size_of(region),
			  subscriber->mappings[index]);
}

/* For the subscribers before `end`, which may be NULL. */
static void unmap_region(int index, uint64_t region, const struct kw_dma_subscriber *end)
{
	for (struct kw_dma_subscriber *subscriber = TAILQ_FIRST(&subscribers); subscriber != end;
	     subscriber = TAILQ_NEXT(subscriber, link))
		unmap(subscriber, index, region);
}

static int add_region(uint64_t region, bool optional, struct kw_error *err)
{
	struct kw_dma_subscriber *subscriber;
	int index = 0;

	while (index < regions_ever && regions[index] != 0)
		index++;
	if (index == KW_DMA_MAX_REGIONS)
		return kw_fail(err, -ENOMEM, "all %d regions of I/O memory are in use", index);
	is_optional[index] = optional;
	TAILQ_FOREACH(subscriber, &subscribers, link) {
		if (map(subscriber, index, region, err) < 0) {
			unmap_region(index, region, subscriber);
			return -1;
		}
	}
	regions[index] = region;
	if (index == regions_ever)
		regions_ever++;
	return 0;
}

static int add_pages(void *start, size_t size, bool optional, struct kw_error *err)
{
	uint64_t region = (uintptr_t)start >> PAGE_SHIFT << COUNT_BITS | size >> PAGE_SHIFT;

	if (size == 0 || start_of(region) != (uintptr_t)start || size_of(region) != size)
		return kw_fail(err, -EINVAL, "%zu bytes at %p are not whole pages under 1 TiB",
			       size, start);
	pthread_mutex_lock(&lock);
	int result = add_region(region, optional, err);

	pthread_mutex_unlock(&lock);
	return result;
}

int kw_dma_register(void *start, size_t size, struct kw_error *err)
{
	return add_pages(start, size, false, err);
}

int kw_dma_offer(void *start, size_t size, struct kw_error *err)
{
	return add_pages(start, size, true, err);
}

void kw_dma_unregister(void *start)
{
	pthread_mutex_lock(&lock);
	int index = kw_dma_find(start, 1);

	if (index >= 0)
		unmap_region(index, atomic_exchange(&regions[index], 0), NULL);
	pthread_mutex_unlock(&lock);
}

/* Unmaps the regions below `end`. */
static void release_subscriber(struct kw_dma_subscriber *subscriber, int end)
{
	for (int index = 0; index < end; index++) {
		if (regions[index] != 0)
			unmap(subscriber, index, regions[index]);
	}
	free(subscriber->mappings);
	subscriber->mappings = NULL;
}

static int add_subscriber(struct kw_dma_subscriber *subscriber, struct kw_error *err)
{
	for (int index = 0; index < regions_ever; index++) {
		if (regions[index] != 0 && map(subscriber, index, regions[index], err) < 0) {
			release_subscriber(subscriber, index);
			return -1;
		}
	}
	TAILQ_INSERT_TAIL(&subscribers, subscriber, link);
	return 0;
}

int kw_dma_subscribe(struct kw_dma_subscriber *subscriber, struct kw_error *err)
{
	subscriber->mappings = calloc(KW_DMA_MAX_REGIONS, sizeof(subscriber->mappings[0]));
	if (!subscriber->mappings)
		return kw_fail(err, -ENOMEM, "no memory for a device's mappings");
	pthread_mutex_lock(&lock);
	int result = add_subscriber(subscriber, err);

	pthread_mutex_unlock(&lock);
	return result;
}

void kw_dma_unsubscribe(struct kw_dma_subscriber *subscriber)
{
	pthread_mutex_lock(&lock);
	TAILQ_REMOVE(&subscribers, subscriber, link);
	release_subscriber(subscriber, regions_ever);
	pthread_mutex_unlock(&lock);
}
