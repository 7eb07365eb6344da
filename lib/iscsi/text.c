/* The text format: section 6.1 of RFC 7143. */
#include "iscsi/text.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#define ALPHANUMERICS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789"
#define HEX_DIGITS "0123456789abcdefABCDEF"

static struct kw_iscsi_pair *find(struct kw_iscsi_pairs *pairs, const char *key)
{
	for (size_t i = 0; i < pairs->count; i++) {
		if (strcmp(pairs->at[i].key, key) == 0)
			return &pairs->at[i];
	}
	return NULL;
}

const char *kw_iscsi_text_parse(char *bytes, size_t length, struct kw_iscsi_pairs *pairs)
{
	pairs->count = 0;
	if (length > 0 && bytes[length - 1] != '\0')
		return "its text does not end with a zero byte";
	for (size_t next = 0; next < length;) {
		char *key = bytes + next;
		size_t key_length = strspn(key, ALPHANUMERICS ".-+@_#");

		next += strlen(key) + 1;
		/* Some initiators count their padding as text. */
		if (*key == '\0')
			continue;
		if (key_length == 0 || key_length > KW_ISCSI_MAX_KEY || key[key_length] != '=')
			return "its text has something that is not key=value";
		key[key_length] = '\0';
		if (find(pairs, key))
			return "its text has a key twice";
		if (pairs->count == KW_ISCSI_MAX_PAIRS)
			return "its text has too many keys";
		pairs->at[pairs->count++] = (struct kw_iscsi_pair){key, key + key_length + 1};
	}
	return NULL;
}

const char *kw_iscsi_text_take(struct kw_iscsi_pairs *pairs, const char *key)
{
	struct kw_iscsi_pair *pair = find(pairs, key);
	const char *value = pair ? pair->value : NULL;

	if (pair)
		pair->value = NULL;
	return value;
}

void kw_iscsi_text_put(FILE *reply, const char *format, ...)
{
	va_list values;

	va_start(values, format);
	vfprintf(reply, format, values);
	va_end(values);
	fputc('\0', reply);
}

void kw_iscsi_text_decline_rest(const struct kw_iscsi_pairs *pairs, FILE *reply)
{
	for (size_t i = 0; i < pairs->count; i++) {
		if (pairs->at[i].value)
			kw_iscsi_text_put(reply, "%s=NotUnderstood", pairs->at[i].key);
	}
}

static bool is_made_of(const char *text, const char *characters)
{
	return *text && text[strspn(text, characters)] == '\0';
}

bool kw_iscsi_text_number(const char *value, uint32_t *number)
{
	bool is_hex = strncasecmp(value, "0x", 2) == 0;
	const char *digits = is_hex ? value + 2 : value;
	unsigned long long wide = strtoull(digits, NULL, is_hex ? 16 : 10);

	*number = (uint32_t)wide;
	return is_made_of(digits, is_hex ? HEX_DIGITS : "0123456789") && wide <= UINT32_MAX;
}

size_t kw_iscsi_text_binary(const char *value, uint8_t bytes[KW_ISCSI_MAX_BINARY])
{
	bool is_hex = strncasecmp(value, "0x", 2) == 0;

	if (!is_hex && strncasecmp(value, "0b", 2) != 0)
		return 0;

	const char *alphabet = is_hex ? HEX_DIGITS : ALPHANUMERICS "+/";
	const char *digits = value + 2;
	size_t count = strspn(digits, alphabet);
	unsigned int width = is_hex ? 4 : 6;
	/* An odd number of hexadecimal digits implies a leading zero. */
	unsigned int held = is_hex && count % 2 ? 4 : 0;
	uint32_t bits = 0;
	size_t length = 0;

	if ((digits[count] && (is_hex || !is_made_of(digits + count, "="))) ||
	    (count * width + held) / 8 > KW_ISCSI_MAX_BINARY)
		return 0;
	for (size_t i = 0; i < count; i++) {
		uint32_t digit = (uint32_t)(strchr(alphabet, digits[i]) - alphabet);

		bits = bits << width | (is_hex && digit > 15 ? digit - 6 : digit);
		held += width;
		if (held >= 8) {
			held -= 8;
			bytes[length++] = (uint8_t)(bits >> held);
		}
	}
	return length;
}

static bool is_word(const char *text, size_t length, const char *word)
{
	return word && strlen(word) == length && memcmp(text, word, length) == 0;
}

const char *kw_iscsi_text_choose(const char *list, const char *one, const char *other)
{
	while (*list) {
		size_t length = strcspn(list, ",");

		if (is_word(list, length, one))
			return one;
		if (is_word(list, length, other))
			return other;
		list += length + (list[length] == ',');
	}
	return NULL;
}
