/*
 * Writing and reading the named fields in which the target is handed over. A number that is zero
 * and a list that is empty may be left out, and a reader ignores fields that it does not know.
 */
#pragma once

#include "handover/fields.h"
#include "handover/handover.h"
#include "net/net.h"

/* Writing. Only want of memory can fail it, so that is checked once, at the end. */

struct kw_packing {
	struct kw_parcel *parcel;
	bool has_failed;
};

/* Both steal the value, and return it borrowed or NULL. */
json_t *kw_put(struct kw_packing *packing, json_t *object, const char *name, json_t *value);
json_t *kw_append(struct kw_packing *packing, json_t *list, json_t *value);
void kw_put_number(struct kw_packing *packing, json_t *object, const char *name, uint64_t value);
/* A table for this, or for kw_get_fields(), has only numbers. */
void kw_put_fields(struct kw_packing *packing, json_t *object, const struct kw_field *fields,
		   const void *structure);
void kw_put_bytes(struct kw_packing *packing, json_t *object, const char *name, const void *bytes,
		  size_t length);
void kw_put_address(struct kw_packing *packing, json_t *object, const char *name,
		    const union kw_address *address);

/* Reading. Each returns -1 after a failure. */

struct kw_unpacking {
	struct kw_parcel *parcel;
	struct kw_error *err;
};

/* Fails, and names the field. */
int kw_bad_field(const struct kw_unpacking *unpacking, const char *name);
int kw_no_memory_to_unpack(const struct kw_unpacking *unpacking);
int kw_get_number(const struct kw_unpacking *unpacking, const json_t *object, const char *name,
		  uint64_t most, uint64_t *value);
int kw_get_fields(const struct kw_unpacking *unpacking, const json_t *object,
		  const struct kw_field *fields, void *structure);
/* They stay in the parcel. */
int kw_get_bytes(const struct kw_unpacking *unpacking, const json_t *object, const char *name,
		 size_t most, struct iovec *bytes);
int kw_copy_bytes(const struct kw_unpacking *unpacking, const json_t *object, const char *name,
		  void *copy, size_t length);
int kw_get_address(const struct kw_unpacking *unpacking, const json_t *object, const char *name,
		   union kw_address *address);
/* Empty if the field is not a string. */
const char *kw_get_text(const json_t *object, const char *name);
