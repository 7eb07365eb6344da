/* What jansson leaves out: comments, where a value is in the text, and why a parse failed. */
#pragma once

#include "config/source.h"

/* A file that is being translated. Each `at` points into `plain`. */
struct kw_json_file {
	const struct kw_source *source;
	const char *plain;
	json_t *calls;
	struct kw_error *err;
	size_t counted; /* The offset up to which `newlines` has been counted. */
	unsigned newlines;
};

#define kw_json_fail(file, at, ...) \
	kw_source_fail((file)->source, (at) - (file)->plain, (file)->err, __VA_ARGS__)

unsigned kw_json_line(struct kw_json_file *file, const char *at);

/* Parses a file. `*plain` becomes its text with comments blanked out, which the caller frees. */
json_t *kw_json_parse_source(const struct kw_source *source, char **plain, struct kw_error *err);

/* These step through plain text that has parsed. An item is an element, or a key and its value. */
const char *kw_json_first_item(const char *container);
const char *kw_json_next_item(const char *item);
const char *kw_json_member_value(const char *item);
/* The item for a key that `object`, which begins at `at`, is known to have. */
const char *kw_json_find_member(json_t *object, const char *at, const char *name);
