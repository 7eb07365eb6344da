/* What the benchmark's small load generators share. */
#pragma once

#include <err.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

#define NUMBER_MAX (1L << 30)
#define EXIT_USAGE 2

static inline uint64_t parse_number(const char *text, long min, long max)
{
	char *rest;
	long value = strtol(text, &rest, 10);

	if (rest == text || *rest || value < min || value > max)
		errx(EXIT_USAGE, "'%s': give a whole number from %ld to %ld", text, min, max);
	return value;
}

static inline double seconds_now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}
