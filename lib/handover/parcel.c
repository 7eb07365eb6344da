#include "handover/steps.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

json_t *kw_parcel_put_descriptor(struct kw_parcel *parcel, int fd)
{
	if (parcel->descriptor_count == KW_PARCEL_MAX_DESCRIPTORS)
		return NULL;
	if (parcel->descriptor_count == parcel->descriptor_capacity) {
		size_t capacity = 2 * parcel->descriptor_capacity + 64;
		int *larger = reallocarray(parcel->descriptors, capacity, sizeof(int));

		if (!larger)
			return NULL;
		parcel->descriptors = larger;
		parcel->descriptor_capacity = capacity;
	}
	parcel->descriptors[parcel->descriptor_count] = fd;
	return json_integer((json_int_t)parcel->descriptor_count++);
}

json_t *kw_parcel_put_bytes(struct kw_parcel *parcel, const void *bytes, size_t length)
{
	size_t offset = parcel->length;

	if (length > KW_PARCEL_MAX_BYTES - offset)
		return NULL;
	if (offset + length > parcel->capacity) {
		size_t capacity = 2 * (offset + length);
		char *larger = realloc(parcel->bytes, capacity);

		if (!larger)
			return NULL;
		parcel->bytes = larger;
		parcel->capacity = capacity;
	}
	if (length > 0)
		memcpy(parcel->bytes + offset, bytes, length);
	parcel->length += length;
	return json_pack("[II]", (json_int_t)offset, (json_int_t)length);
}

/* SIZE_MAX for anything but a number that is not negative. */
static size_t size_of(const json_t *value)
{
	json_int_t number = json_is_integer(value) ? json_integer_value(value) : -1;

	return number < 0 ? SIZE_MAX : (size_t)number;
}

int kw_parcel_take_descriptor(struct kw_parcel *parcel, const json_t *reference)
{
	size_t index = size_of(reference);

	if (index >= parcel->descriptor_count)
		return -1;

	int fd = parcel->descriptors[index];

	parcel->descriptors[index] = -1;
	return fd;
}

const void *kw_parcel_bytes(const struct kw_parcel *parcel, const json_t *reference, size_t *length)
{
	size_t offset = size_of(json_array_get(reference, 0));

	*length = size_of(json_array_get(reference, 1));
	if (offset > parcel->length || *length > parcel->length - offset)
		return NULL;
	return parcel->bytes ? parcel->bytes + offset : "";
}

void kw_parcel_release(struct kw_parcel *parcel)
{
	for (size_t i = 0; parcel->owns_descriptors && i < parcel->descriptor_count; i++) {
		if (parcel->descriptors[i] >= 0)
			close(parcel->descriptors[i]);
	}
	json_decref(parcel->content);
	free(parcel->descriptors);
	free(parcel->bytes);
	*parcel = (struct kw_parcel){0};
}
