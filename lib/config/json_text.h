/* What jansson leaves out: comments, where a value is in the text, and why a parse failed. */
#pragma once

#include "config/source.h"

/* Parses a file. `*plain` becomes its text with comments blanked out, which the caller frees. */
json_t *kw_json_parse_source(const struct kw_source *source, char **plain, struct kw_error *err);

/* These step through plain text that has parsed. An item is an element, or a key and its value. */
const char *kw_json_first_item(const char *container);
const char *kw_json_next_item(const char *item);
const char *kw_json_member_value(const char *item);
