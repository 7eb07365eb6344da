#include "util/util.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void kw_error_set(struct kw_error *err, int code, const char *format, ...)
{
	/* An argument may be the old message. */
	struct kw_error fresh = {.code = code};
	va_list args;

	va_start(args, format);
	vsnprintf(fresh.message, sizeof(fresh.message), format, args);
	va_end(args);
	*err = fresh;
}

void kw_error_prefix(struct kw_error *err, const char *format, ...)
{
	char context[sizeof(err->message)];
	va_list args;

	va_start(args, format);
	vsnprintf(context, sizeof(context), format, args);
	va_end(args);
	kw_error_set(err, err->code, "%s: %s", context, err->message);
}

const char *kw_strerror(int code)
{
	const char *text = strerrordesc_np(abs(code));

	return text ? text : "Unknown error";
}
