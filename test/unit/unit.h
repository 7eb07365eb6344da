/* cmocka, and repeatable random numbers for property tests. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

static inline void assert_contains(const char *text, const char *part)
{
	if (!strstr(text, part))
		fail_msg("'%s' lacks '%s'", text, part);
}

/* Each test draws from its own generator, so it sees the same numbers whatever ran before it. */
static inline uint64_t random_seed(void)
{
	const char *text = getenv("KEELWAY_SEED");

	return text ? strtoull(text, NULL, 0) : 1;
}

/* A 64-bit linear congruential generator, of which only the high bits are any good. */
static inline uint32_t random_below(uint64_t *generator, uint32_t bound)
{
	*generator = *generator * 6364136223846793005ULL + 1442695040888963407ULL;
	return (*generator >> 32) * bound >> 32;
}

static inline void random_fill(uint64_t *generator, void *bytes, size_t length)
{
	for (size_t i = 0; i < length; i++)
		((uint8_t *)bytes)[i] = random_below(generator, 256);
}
