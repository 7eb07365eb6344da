#include "util/util.h"

#include <stdlib.h>
#include <string.h>

void *kw_lines_alloc(size_t size)
{
	size_t rounded = kw_round_up(size, KW_CACHE_LINE);
	void *memory = aligned_alloc(KW_CACHE_LINE, rounded);

	return memory ? memset(memory, 0, rounded) : NULL;
}
