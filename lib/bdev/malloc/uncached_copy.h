/* A copy into memory that will not be read soon. It neither fetches that memory nor caches it. */
#pragma once

#include "util/util.h"

#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>

static inline void kw_copy_lines_uncached(char *to, const char *from, size_t length)
{
	for (size_t i = 0; i < length; i += sizeof(__m128i))
		_mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
	/* These stores are not ordered with the one that releases a lock. */
	_mm_sfence();
}
#else
static inline void kw_copy_lines_uncached(char *to, const char *from, size_t length)
{
	memcpy(to, from, length);
}
#endif

/* As kw_iov_gather(). */
static inline void kw_gather_uncached(char *to, struct kw_iov_cursor *from, size_t length)
{
	while (length > 0) {
		const struct iovec piece = kw_iov_take(from, length);
		const char *source = piece.iov_base;
		size_t head = KW_MIN(-(uintptr_t)to % KW_CACHE_LINE, piece.iov_len);
		size_t lines_end = piece.iov_len - (piece.iov_len - head) % KW_CACHE_LINE;

		memcpy(to, source, head);
		kw_copy_lines_uncached(to + head, source + head, lines_end - head);
		memcpy(to + lines_end, source + lines_end, piece.iov_len - lines_end);
		to += piece.iov_len;
		length -= piece.iov_len;
	}
}
