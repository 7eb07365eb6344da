/* The memory of one RAM disk. It is one memfd, so that it can be handed to another process. */
#pragma once

#include "env/env.h"

#define KW_RAM_MAX_NODES 1024

struct kw_ram_store {
	char *data; /* NULL until it is created. */
	size_t mapped_size;
	int fd;
};

/* Zeroed and resident, on huge pages where they can be had. Slow: call it without the lock. */
int kw_ram_store_create(struct kw_ram_store *store, uint64_t size, int node, struct kw_error *err);
void kw_ram_store_destroy(struct kw_ram_store *store);

/* The bytes that this process could still take, given the system's memory and its cgroups. */
uint64_t kw_memory_available(void);
