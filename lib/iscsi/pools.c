/* The buffers that the sessions of a reactor share. */
#include "iscsi/internal.h"

#include <stdlib.h>

#define POOL_BUFFERS 2048

struct reactor_pool {
	struct kw_reactor *reactor;
	struct kw_buffer_pool *pool;
	unsigned int sessions;
	LIST_ENTRY(reactor_pool) link;
};

static LIST_HEAD(, reactor_pool) pools = LIST_HEAD_INITIALIZER(pools);

static struct reactor_pool *find_pool(const struct kw_reactor *reactor)
{
	struct reactor_pool *entry;

	LIST_FOREACH(entry, &pools, link) {
		if (entry->reactor == reactor)
			break;
	}
	return entry;
}

struct kw_buffer_pool *kw_iscsi_join_pool(struct kw_reactor *reactor, struct kw_error *err)
{
	struct reactor_pool *entry = find_pool(reactor);

	if (!entry) {
		int node = kw_cpu_node(kw_reactor_describe(reactor).cpu);
		struct kw_buffer_pool *pool = kw_buffer_pool_create(POOL_BUFFERS, node, err);

		entry = pool ? malloc(sizeof(*entry)) : NULL;
		if (!entry) {
			kw_buffer_pool_destroy(pool);
			return NULL;
		}
		*entry = (struct reactor_pool){.reactor = reactor, .pool = pool};
		LIST_INSERT_HEAD(&pools, entry, link);
	}
	entry->sessions++;
	return entry->pool;
}

void kw_iscsi_leave_pool(const struct kw_reactor *reactor)
{
	struct reactor_pool *entry = find_pool(reactor);

	if (--entry->sessions > 0)
		return;
	LIST_REMOVE(entry, link);
	kw_buffer_pool_destroy(entry->pool);
	free(entry);
}
