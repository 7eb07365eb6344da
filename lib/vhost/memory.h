/* Memory that a front end shares with us. It may shrink the file at any time. */
#pragma once

#include "vhost/chain.h"

/* Part of a file, mapped and guarded against faults. */
struct kw_vhost_mapping;

/* Control code. The descriptor stays the caller's. */
struct kw_vhost_mapping *kw_vhost_mapping_create(int fd, uint64_t offset, uint64_t size,
						 struct kw_error *err);
/* Any thread */
void *kw_vhost_mapping_data(const struct kw_vhost_mapping *mapping);
/* True if the file has failed us, and zeros of our own have taken its place. */
bool kw_vhost_mapping_is_lost(const struct kw_vhost_mapping *mapping);
struct kw_vhost_mapping *kw_vhost_mapping_hold(struct kw_vhost_mapping *mapping);
/* Takes NULL too. Never waits: a worker unmaps it. */
void kw_vhost_mapping_release(struct kw_vhost_mapping *mapping);

/* As in the message that sets the memory table. */
struct kw_vhost_region_spec {
	uint64_t guest_address;
	uint64_t size;
	uint64_t front_end_address;
	uint64_t file_offset;
};

/* One memory table. It never changes: a new one replaces it, and it goes with its last request. */
struct kw_vhost_memory {
	uint32_t users; /* The reactor's: requests, and the session while this is its table. */
	struct kw_vhost_map by_guest_address;
	struct kw_vhost_map by_front_end_address; /* Rings are named so. */
	struct kw_vhost_mapping *mappings[KW_VHOST_MAX_REGIONS];
};

/*
 * Control code. Shares the regions that `earlier`, which may be NULL, has too. New ones are offered
 * to devices in the background, and until then back ends that need that copy the data.
 */
struct kw_vhost_memory *kw_vhost_memory_create(const struct kw_vhost_region_spec *specs,
					       const int *fds, uint32_t count,
					       const struct kw_vhost_memory *earlier,
					       struct kw_error *err);
/* Any thread */
bool kw_vhost_memory_is_lost(const struct kw_vhost_memory *memory);
void kw_vhost_memory_destroy(struct kw_vhost_memory *memory);
