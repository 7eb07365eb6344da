/* In place of http.c, in a build without libmicrohttpd. Nothing follows a start that failed. */
#include "metrics/internal.h"

#include <errno.h>

int kw_http_start(struct kw_error *err)
{
	return kw_fail(err, -ENOTSUP,
		       "this build has no libmicrohttpd; install its headers, and build again with "
		       "-Dmetrics=enabled");
}

void kw_http_stop(void)
{
}

void kw_http_accept_from(int fd)
{
}

void kw_http_drain(void)
{
}
