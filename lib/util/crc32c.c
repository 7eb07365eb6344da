#include "util/util.h"

#include <isa-l/crc.h>

/* ISA-L takes the length as an int. */
#define LONGEST_RUN (1U << 30)

uint32_t kw_crc32c_update(uint32_t state, const void *data, size_t length)
{
	unsigned char *bytes = (unsigned char *)data;

	while (length > 0) {
		size_t run = KW_MIN(length, LONGEST_RUN);

		state = crc32_iscsi(bytes, (int)run, state);
		bytes += run;
		length -= run;
	}
	return state;
}
