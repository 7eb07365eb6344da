/* The key=value text of logins and Text PDUs. It needs only memory. */
#pragma once

#include "util/util.h"

#include <stdio.h>

#define KW_ISCSI_MAX_PAIRS 256
#define KW_ISCSI_MAX_KEY 63
#define KW_ISCSI_MAX_BINARY 1024

/* Points into the bytes that were parsed. */
struct kw_iscsi_pairs {
	size_t count;
	struct kw_iscsi_pair {
		const char *key;
		const char *value; /* NULL once it is taken. */
	} at[KW_ISCSI_MAX_PAIRS];
};

/* Splits the bytes in place. Returns what is wrong with them, or NULL. */
const char *kw_iscsi_text_parse(char *bytes, size_t length, struct kw_iscsi_pairs *pairs);
/* A key's value, once. Otherwise NULL. */
const char *kw_iscsi_text_take(struct kw_iscsi_pairs *pairs, const char *key);
void kw_iscsi_text_put(FILE *reply, const char *format, ...) KW_PRINTF(2);
/* Answers NotUnderstood for every key that has not been taken. */
void kw_iscsi_text_decline_rest(const struct kw_iscsi_pairs *pairs, FILE *reply);

bool kw_iscsi_text_number(const char *value, uint32_t *number);
/* From hexadecimal or base64. Returns the length, or 0 if the value is neither or too long. */
size_t kw_iscsi_text_binary(const char *value, uint8_t bytes[KW_ISCSI_MAX_BINARY]);
/* The first of a comma list that is one of two choices, either of which may be NULL; or NULL. */
const char *kw_iscsi_text_choose(const char *list, const char *one, const char *other);
