/*
 * Buffer pools. A share whose first waiter cannot be served stands in its class's line if it holds
 * none of that class. If it holds some, it has had its part, and waits until it puts one back.
 */
#include "reactor/internal.h"

#include <errno.h>
#include <sanitizer/asan_interface.h>
#include <stdlib.h>

#define FEWEST_BUFFERS 4U

static const struct {
	uint32_t size;
	uint32_t most;
} class_limits[KW_BUFFER_CLASSES] = {
	{4 * KW_KIB, UINT32_MAX},
	{16 * KW_KIB, 512},
	{128 * KW_KIB, 128},
	{KW_BUFFER_MAX, 16},
};

TAILQ_HEAD(line, kw_buffer_share);

struct size_class {
	void **free; /* A stack, so that the next buffer is still in the cache. */
	uint32_t free_count;
	uint32_t reserve;
	struct line lines[2]; /* By `uses_reserve`. */
};

struct kw_buffer_pool {
	struct size_class classes[KW_BUFFER_CLASSES];
	uint32_t shares_in_line;
	uint32_t buffer_count;
	struct kw_task serve;
	kw_counter waits;
	char *memory;
	size_t memory_size;
	void *stacks[];
};

static unsigned int class_of(uint32_t size)
{
	return (size > class_limits[0].size) + (size > class_limits[1].size) +
	       (size > class_limits[2].size);
}

static struct line *line_of(const struct kw_buffer_share *share, unsigned int index)
{
	return &share->pool->classes[index].lines[share->uses_reserve];
}

static bool may_take(const struct kw_buffer_share *share, unsigned int index)
{
	const struct size_class *class = &share->pool->classes[index];

	return class->free_count > share->held[index] + (share->uses_reserve ? 0 : class->reserve);
}

static void *take(struct kw_buffer_share *share, uint32_t size)
{
	unsigned int index = class_of(size);
	struct size_class *class = &share->pool->classes[index];
	void *buffer = class->free[--class->free_count];

	share->held[index]++;
	ASAN_UNPOISON_MEMORY_REGION(buffer, size);
	return buffer;
}

static void join_line(struct kw_buffer_share *share)
{
	const struct kw_buffer_waiter *first = TAILQ_FIRST(&share->waiters);

	if (!first || share->in_line)
		return;
	share->in_line = true;
	share->pool->shares_in_line++;
	TAILQ_INSERT_TAIL(line_of(share, class_of(first->size)), share, link);
	kw_defer(&share->pool->serve, KW_STAGE_SUBMIT);
}

static void leave_line(struct kw_buffer_share *share)
{
	if (!share->in_line)
		return;
	share->in_line = false;
	TAILQ_REMOVE(line_of(share, class_of(TAILQ_FIRST(&share->waiters)->size)), share, link);
	if (--share->pool->shares_in_line == 0)
		kw_defer_cancel(&share->pool->serve);
}

/* One buffer a turn, so that deep queues and shallow ones advance alike. */
static void serve_line(struct line *line, unsigned int index)
{
	for (struct kw_buffer_share *share = TAILQ_FIRST(line); share; share = TAILQ_FIRST(line)) {
		struct kw_buffer_waiter *waiter = TAILQ_FIRST(&share->waiters);
		bool allowed = may_take(share, index);

		if (!allowed && share->held[index] == 0)
			return;
		leave_line(share);
		if (!allowed)
			continue;
		TAILQ_REMOVE(&share->waiters, waiter, link);
		join_line(share);
		waiter->granted(waiter, take(share, waiter->size));
	}
}

static void serve_lines(struct kw_task *task)
{
	struct kw_buffer_pool *pool = KW_CONTAINER_OF(task, struct kw_buffer_pool, serve);

	for (unsigned int index = 0; index < KW_BUFFER_CLASSES; index++) {
		serve_line(&pool->classes[index].lines[true], index);
		serve_line(&pool->classes[index].lines[false], index);
	}
}

void *kw_buffer_get(struct kw_buffer_share *share, uint32_t size, struct kw_buffer_waiter *waiter)
{
	unsigned int index = class_of(size);

	if (kw_likely(TAILQ_EMPTY(&share->waiters) && TAILQ_EMPTY(line_of(share, index)) &&
		      may_take(share, index)))
		return take(share, size);
	if (!waiter)
		return NULL;
	kw_counter_add(&share->pool->waits, 1);
	kw_counter_add(&kw_this_reactor()->buffer_waits, 1);
	waiter->size = size;
	TAILQ_INSERT_TAIL(&share->waiters, waiter, link);
	join_line(share);
	return NULL;
}

void kw_buffer_put(struct kw_buffer_share *share, void *buffer, uint32_t size)
{
	struct kw_buffer_pool *pool = share->pool;
	unsigned int index = class_of(size);
	struct size_class *class = &pool->classes[index];

	ASAN_POISON_MEMORY_REGION(buffer, class_limits[index].size);
	class->free[class->free_count++] = buffer;
	share->held[index]--;
	if (kw_unlikely(!TAILQ_EMPTY(&share->waiters)))
		join_line(share);
	if (kw_unlikely(pool->shares_in_line > 0))
		kw_defer(&pool->serve, KW_STAGE_SUBMIT);
}

void kw_buffer_cancel(struct kw_buffer_share *share, struct kw_buffer_waiter *waiter)
{
	bool was_first = TAILQ_FIRST(&share->waiters) == waiter;

	if (was_first)
		leave_line(share);
	TAILQ_REMOVE(&share->waiters, waiter, link);
	if (was_first)
		join_line(share);
}

void kw_buffer_cancel_all(struct kw_buffer_share *share)
{
	leave_line(share);
	TAILQ_INIT(&share->waiters);
}

bool kw_buffer_share_holds(const struct kw_buffer_share *share, uint32_t size)
{
	return share->held[class_of(size)] > 0;
}

void kw_buffer_share_init(struct kw_buffer_share *share, struct kw_buffer_pool *pool,
			  bool uses_reserve)
{
	*share = (struct kw_buffer_share){.pool = pool, .uses_reserve = uses_reserve};
	TAILQ_INIT(&share->waiters);
}

static uint32_t count_in_class(uint32_t small_count, unsigned int index)
{
	return KW_MAX(KW_MIN(small_count, class_limits[index].most), FEWEST_BUFFERS);
}

static void fill_classes(struct kw_buffer_pool *pool, uint32_t small_count)
{
	char *memory = pool->memory;
	void **stack = pool->stacks;

	for (unsigned int index = 0; index < KW_BUFFER_CLASSES; index++) {
		struct size_class *class = &pool->classes[index];
		uint32_t count = count_in_class(small_count, index);

		class->free = stack;
		class->free_count = count;
		class->reserve = KW_MAX(count / 8, 1);
		TAILQ_INIT(&class->lines[false]);
		TAILQ_INIT(&class->lines[true]);
		for (uint32_t i = count; i > 0; i--) {
			stack[i - 1] = memory;
			memory += class_limits[index].size;
		}
		stack += count;
	}
}

struct kw_buffer_pool *kw_buffer_pool_create(uint32_t count, int node, struct kw_error *err)
{
	size_t buffers = 0;
	size_t bytes = 0;

	for (unsigned int index = 0; index < KW_BUFFER_CLASSES; index++) {
		buffers += count_in_class(count, index);
		bytes += (size_t)count_in_class(count, index) * class_limits[index].size;
	}
	struct kw_buffer_pool *pool = kw_lines_alloc(sizeof(*pool) + buffers * sizeof(void *));

	if (!pool) {
		kw_error_set(err, -ENOMEM, "no memory for a buffer pool");
		return NULL;
	}
	pool->serve.run = serve_lines;
	pool->buffer_count = (uint32_t)buffers;
	pool->memory_size = bytes;
	pool->memory = kw_dma_alloc(bytes, node, err);
	if (!pool->memory) {
		free(pool);
		return NULL;
	}
	ASAN_POISON_MEMORY_REGION(pool->memory, bytes);
	fill_classes(pool, count);
	return pool;
}

uint32_t kw_buffer_pool_in_use(const struct kw_buffer_pool *pool)
{
	uint32_t count = pool->buffer_count;

	for (unsigned int index = 0; index < KW_BUFFER_CLASSES; index++)
		count -= pool->classes[index].free_count;
	return count;
}

void kw_buffer_pool_destroy(struct kw_buffer_pool *pool)
{
	if (!pool)
		return;
	if (kw_buffer_pool_in_use(pool) > 0)
		kw_log(KW_LOG_ERROR, "%u buffers were never returned to their pool",
		       kw_buffer_pool_in_use(pool));
	ASAN_UNPOISON_MEMORY_REGION(pool->memory, pool->memory_size);
	kw_dma_free(pool->memory, pool->memory_size);
	free(pool);
}

uint64_t kw_buffer_pool_waits(const struct kw_buffer_pool *pool)
{
	return kw_counter_get(&pool->waits);
}
