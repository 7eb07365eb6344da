/*
 * What jansson lacks: finding a value's end in a stream, and integers beyond 63 bits. Those are
 * held as a string of NUL and their digits, which no input can forge because NUL is refused there.
 */
#include "util/json.h"
#include "rpc/internal.h"
#include "util/text.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ESCAPED_NUL "\\u0000"
#define WIDE_OPENING "\"" ESCAPED_NUL

/* Follows quotes and escapes. True if the character belongs to a string. */
static bool track_string(struct kw_json_framer *framer, char c)
{
	bool was_in_string = framer->in_string;

	if (framer->escaped)
		framer->escaped = false;
	else if (c == '"')
		framer->in_string = !framer->in_string;
	else if (c == '\\')
		framer->escaped = framer->in_string;
	return was_in_string || framer->in_string;
}

bool kw_json_frame(struct kw_json_framer *framer, const char *text, size_t available)
{
	while (framer->length < available) {
		char c = text[framer->length++];

		if (framer->depth == 0 && c != '{' && c != '[')
			return true;
		if (track_string(framer, c)) {
			/* A lost quote would otherwise leave the client waiting for ever. */
			if (c == '\n')
				return true;
		} else if (c == '{' || c == '[') {
			if (++framer->depth > KW_RPC_MAX_NESTING)
				return true;
		} else if ((c == '}' || c == ']') && --framer->depth == 0) {
			return true;
		}
	}
	return false;
}

json_t *kw_json_uint(uint64_t value)
{
	char text[24] = "";

	if (value <= INT64_MAX)
		return json_integer((json_int_t)value);
	int digits = snprintf(text + 1, sizeof(text) - 1, "%" PRIu64, value);
	return json_stringn(text, (size_t)digits + 1);
}

static bool is_wide_integer(const json_t *value)
{
	return json_string_length(value) > 0 && json_string_value(value)[0] == '\0';
}

const char *kw_json_text(const json_t *value)
{
	return is_wide_integer(value) ? NULL : json_string_value(value);
}

bool kw_json_get_uint(const json_t *value, uint64_t *number)
{
	if (!is_wide_integer(value)) {
		*number = (uint64_t)json_integer_value(value);
		return json_is_integer(value) && json_integer_value(value) >= 0;
	}
	const char *digits = json_string_value(value) + 1;

	errno = 0;
	*number = strtoull(digits, NULL, 10);
	return errno == 0 && digits[0] != '-';
}

static bool is_wide_literal(const char *literal, size_t length)
{
	char *end;

	/* JSON forbids a leading zero, and a reply would repeat it. */
	if (literal[literal[0] == '-'] == '0')
		return false;
	errno = 0;
	(void)strtoll(literal, &end, 10);
	return errno == ERANGE && end == literal + length;
}

/* Writes the text with its wide integers quoted. False if it holds a NUL of its own. */
static bool quote_wide_integers(FILE *out, const char *text)
{
	struct kw_json_framer framer = {0};

	while (*text) {
		size_t length = 1;

		if (!framer.escaped && strncmp(text, ESCAPED_NUL, strlen(ESCAPED_NUL)) == 0)
			return false;
		if (!track_string(&framer, *text) &&
		    (isdigit((unsigned char)*text) || *text == '-'))
			length = strspn(text, "0123456789+-.eE");
		bool wide = length > 1 && is_wide_literal(text, length);

		fprintf(out, "%s%.*s%s", wide ? WIDE_OPENING : "", (int)length, text,
			wide ? "\"" : "");
		text += length;
	}
	return true;
}

json_t *kw_json_parse(const char *text, size_t length, size_t flags, json_error_t *error)
{
	json_t *value = kw_json_read(text, length, flags, error);

	if (value || json_error_code(error) != json_error_numeric_overflow ||
	    memchr(text, '\0', length))
		return value;

	char *plain = strndup(text, length);
	char *quoted = NULL;
	FILE *out = plain ? kw_text_open(&quoted, &length) : NULL;

	if (out) {
		bool usable = quote_wide_integers(out, plain);

		if (fclose(out) == 0 && usable)
			value = kw_json_read(quoted, length, flags | JSON_ALLOW_NUL, error);
	}
	free(quoted);
	free(plain);
	return value;
}

char *kw_json_dump(const json_t *value, size_t flags)
{
	char *text = kw_json_write(value, flags);

	if (!text || !strstr(text, WIDE_OPENING))
		return text;

	struct kw_json_framer framer = {0};
	char *to = text;

	for (const char *from = text; *from; from++) {
		if (!framer.in_string && strncmp(from, WIDE_OPENING, strlen(WIDE_OPENING)) == 0) {
			for (from += strlen(WIDE_OPENING); *from != '"'; from++)
				*to++ = *from;
		} else {
			track_string(&framer, *from);
			*to++ = *from;
		}
	}
	*to = '\0';
	return text;
}
