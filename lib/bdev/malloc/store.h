/* The memory of one RAM disk. It is one memfd, so that it can be handed to another process. */
#pragma once

#include "env/env.h"

#define KW_RAM_MAX_NODES 1024

struct kw_ram_store {
	char *data; /* NULL until it is created. */
	size_t mapped_size;
	int fd;
};

/*
 * Zeroed and resident, on huge pages where they can be had; or else what a predecessor kept under
 * that name. Slow: call it without the lock.
 */
int kw_ram_store_create(struct kw_ram_store *store, const char *name, uint64_t size, int node,
			struct kw_error *err);
/* Keeps it for a successor, under the disk's final name. */
int kw_ram_store_name(const struct kw_ram_store *store, const char *name, struct kw_error *err);
void kw_ram_store_destroy(struct kw_ram_store *store);

/* The bytes that this process could still take, given the system's memory and its cgroups. */
uint64_t kw_memory_available(void);
