#include "util/text.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

struct text {
	char *bytes;
	size_t length;
	size_t capacity;
	bool has_failed;
	char **result;
	size_t *result_length;
};

static ssize_t append(void *cookie, const char *bytes, size_t length)
{
	struct text *text = cookie;

	if (!text->has_failed && text->length + length >= text->capacity) {
		text->capacity = 2 * text->length + length + 1;
		char *larger = realloc(text->bytes, text->capacity);

		if (larger)
			text->bytes = larger;
		text->has_failed = !larger;
	}
	if (text->has_failed)
		return 0;
	memcpy(text->bytes + text->length, bytes, length);
	text->length += length;
	text->bytes[text->length] = '\0';
	return (ssize_t)length;
}

static int finish(void *cookie)
{
	struct text *text = cookie;

	append(text, "", 0);
	bool is_whole = !text->has_failed;

	if (!is_whole)
		free(text->bytes);
	*text->result = is_whole ? text->bytes : NULL;
	*text->result_length = is_whole ? text->length : 0;
	free(text);
	return is_whole ? 0 : EOF;
}

FILE *kw_text_open(char **text, size_t *length)
{
	static const cookie_io_functions_t functions = {.write = append, .close = finish};
	struct text *cookie = calloc(1, sizeof(*cookie));
	FILE *stream = cookie ? fopencookie(cookie, "w", functions) : NULL;

	if (!stream) {
		free(cookie);
		return NULL;
	}
	cookie->result = text;
	cookie->result_length = length;
	return stream;
}
