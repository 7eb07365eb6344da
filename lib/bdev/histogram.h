/*
 * Latency histograms, laid out as SPDK's are: rows of 2^granularity buckets. Those of rows 0 and 1
 * are one tick wide, and those of each later row twice as wide as the last.
 */
#pragma once

#include "bdev/bdev.h"

#define KW_HISTOGRAM_GRANULARITY_MAX 10

/* Small enough for a reactor to read in one piece. */
struct kw_histogram_shape {
	_Alignas(8) uint32_t serial; /* Tells each new start from the last. */
	uint8_t io_types;	     /* A bit for each type that is counted. None when it is off. */
	uint8_t granularity;
	uint8_t first_row;
	uint8_t last_row;
};

/* One writer's counts. Any whose serial is not the bdev's are left over, and stand for zeros. */
struct kw_tally {
	_Atomic uint32_t serial;
	kw_counter buckets[];
};

static inline unsigned int kw_histogram_row(unsigned int granularity, uint64_t ticks)
{
	return ticks >> granularity ? 64 - __builtin_clzll(ticks >> granularity) : 0;
}

static inline size_t kw_histogram_size(struct kw_histogram_shape shape)
{
	return (size_t)(shape.last_row - shape.first_row + 1) << shape.granularity;
}

/* What lies outside the rows goes to the first bucket or the last. */
static inline size_t kw_histogram_bucket(struct kw_histogram_shape shape, uint64_t ticks)
{
	unsigned int row = kw_histogram_row(shape.granularity, ticks);
	size_t column = (ticks >> (row - (row > 0))) & ((1U << shape.granularity) - 1);

	if (row < shape.first_row)
		return 0;
	if (row > shape.last_row)
		return kw_histogram_size(shape) - 1;
	return (size_t)(row - shape.first_row) << shape.granularity | column;
}

/* Control code, with the control lock */

struct kw_histogram {
	struct kw_histogram_shape shape;
	uint64_t counts[]; /* kw_histogram_size() of them. */
};

/* The sum over all channels, past and present. Release it with free(). Fails if it is off. */
struct kw_histogram *kw_histogram_read(struct kw_bdev *bdev, struct kw_error *err);
/* How many I/Os are in the bucket that holds `ticks`, and in those before it. */
uint64_t kw_histogram_count_up_to(const struct kw_histogram *histogram, uint64_t ticks);
/* Starts from zero, unless the shape stays as it is. Its `serial` is ignored. */
void kw_histogram_set(struct kw_bdev *bdev, struct kw_histogram_shape shape);
