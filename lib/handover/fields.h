/* Structures as JSON, member by member, for a release whose layout may differ. */
#pragma once

#include "util/util.h"

#include <jansson.h>

/* A table of these ends with {0}. The names are a format: keep one if its member is renamed. */
struct kw_field {
	const char *name;
	size_t offset;
	size_t size;
	enum {
		KW_FIELD_NUMBER, /* Unsigned. */
		KW_FIELD_FLAG,
		KW_FIELD_TEXT,
		KW_FIELD_BYTES,
	} kind;
	uint64_t most; /* Of a number. 0 allows whatever fits. */
};

/* clang-format off */
#define KW_NAMED_FIELD(name, type, member, kind, most) \
	{name, offsetof(type, member), sizeof(((type *)NULL)->member), kind, most}
/* clang-format on */
#define KW_FIELD(type, member, kind) KW_NAMED_FIELD(#member, type, member, KW_FIELD_##kind, 0)
#define KW_NUMBER_UP_TO(name, type, member, most) \
	KW_NAMED_FIELD(name, type, member, KW_FIELD_NUMBER, most)
#define KW_NUMBER(name, type, member) KW_NUMBER_UP_TO(name, type, member, 0)
/* A boolean member that travels as a number. */
#define KW_BIT(name, type, member) KW_NUMBER_UP_TO(name, type, member, 1)

uint64_t kw_field_number(const struct kw_field *field, const void *structure);
/* False, with nothing changed, if the number is too large. */
bool kw_field_set_number(const struct kw_field *field, void *structure, uint64_t number);

/* NULL for want of memory. */
json_t *kw_fields_write(const struct kw_field *fields, const void *structure);
/* Returns -1, having set only some, if one is missing or does not fit. */
int kw_fields_read(const struct kw_field *fields, void *structure, const json_t *object);
