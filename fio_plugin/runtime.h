/* Keelway inside fio's process: started once, and shared by every job. Not for reactors. */
#pragma once

#include "util/util.h"

struct kw_fio_settings {
	const char *config; /* May be NULL once another job has named one. */
	const char *plugins;
	const char *log_flags;
	const char *rpc_address;
};

/* The first call loads the configuration; later ones only check that they agree with it. */
int kw_fio_start(const struct kw_fio_settings *settings, struct kw_error *err);
/* Removes the bdevs, which shuts their controllers down. May be repeated. */
void kw_fio_stop(void);

/* Calls `visit` for each bdev that nobody has claimed, and returns how many there were. */
unsigned int kw_fio_each_bdev(void (*visit)(void *context, const char *name), void *context);

struct kw_fio_shape {
	uint64_t size_bytes;
	uint32_t block_size;
	bool read_only;
	bool can_trim;
};

int kw_fio_describe(const char *name, struct kw_fio_shape *shape, struct kw_error *err);
