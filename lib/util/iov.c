#include "util/util.h"

#include <string.h>

void kw_iov_scatter(struct kw_iov_cursor *to, const void *from, size_t length)
{
	for (size_t done = 0; done < length;) {
		struct iovec piece = kw_iov_take(to, length - done);

		memcpy(piece.iov_base, (const char *)from + done, piece.iov_len);
		done += piece.iov_len;
	}
}

void kw_iov_gather(void *to, struct kw_iov_cursor *from, size_t length)
{
	for (size_t done = 0; done < length;) {
		struct iovec piece = kw_iov_take(from, length - done);

		memcpy((char *)to + done, piece.iov_base, piece.iov_len);
		done += piece.iov_len;
	}
}
