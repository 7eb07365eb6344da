/*
 * Knows what each unit (one I/O's worth of a stream's range) should hold. Every sector written
 * names the run, the stream, its own offset and which write of that unit it came from.
 */
#pragma once

#include "util/util.h"

struct perf_verifier {
	/* The caller sets these. */
	uint64_t run; /* Random, so that no earlier run's data can pass. Not 0. */
	uint64_t stream;
	uint64_t base_bytes; /* Where unit 0 is on the disk. */
	uint64_t unit_count;
	uint32_t unit_size;

	uint32_t *units;
	uint64_t checked; /* Reads that were compared and matched. */
};

/* False if there is no memory. */
bool perf_verifier_init(struct perf_verifier *verifier);
void perf_verifier_free(struct perf_verifier *verifier);

/* Holds `unit`, or the next one that is not held, until its I/O ends. There must be one. */
uint64_t perf_verifier_hold(struct perf_verifier *verifier, uint64_t unit);
/* The first unit from `unit` on whose contents are known, or `unit_count`. */
uint64_t perf_verifier_next_known(const struct perf_verifier *verifier, uint64_t unit);

void perf_verifier_begin_write(struct perf_verifier *verifier, uint64_t unit, void *buffer);
void perf_verifier_end_write(struct perf_verifier *verifier, uint64_t unit, bool succeeded);
void perf_verifier_begin_read(const struct perf_verifier *verifier, void *buffer);
/* Fails if the data is wrong. `buffer` is NULL if the read itself failed. */
int perf_verifier_end_read(struct perf_verifier *verifier, uint64_t unit, const void *buffer,
			   struct kw_error *err);
