#include "handover/fields.h"

#include <assert.h>
#include <endian.h>
#include <string.h>

static_assert(BYTE_ORDER == LITTLE_ENDIAN, "a number of any size begins with its low bytes");

uint64_t kw_field_number(const struct kw_field *field, const void *structure)
{
	uint64_t number = 0;

	assert(field->kind == KW_FIELD_NUMBER);
	memcpy(&number, (const char *)structure + field->offset, field->size);
	return number;
}

bool kw_field_set_number(const struct kw_field *field, void *structure, uint64_t number)
{
	assert(field->kind == KW_FIELD_NUMBER);
	if (number > (field->most ? field->most : UINT64_MAX >> (64 - 8 * field->size)))
		return false;
	memcpy((char *)structure + field->offset, &number, field->size);
	return true;
}

static json_t *write_bytes(const uint8_t *bytes, size_t size)
{
	json_t *list = json_array();

	for (size_t i = 0; i < size; i++) {
		if (json_array_append_new(list, json_integer(bytes[i])) != 0) {
			json_decref(list);
			return NULL;
		}
	}
	return list;
}

static json_t *write_field(const struct kw_field *field, const void *structure)
{
	const void *member = (const char *)structure + field->offset;

	switch (field->kind) {
	case KW_FIELD_NUMBER:
		return json_integer((json_int_t)kw_field_number(field, structure));
	case KW_FIELD_FLAG:
		return json_boolean(*(const bool *)member);
	case KW_FIELD_TEXT:
		return json_string(member);
	case KW_FIELD_BYTES:
		break;
	}
	return write_bytes(member, field->size);
}

json_t *kw_fields_write(const struct kw_field *fields, const void *structure)
{
	json_t *object = json_object();

	for (const struct kw_field *field = fields; field->name; field++) {
		json_t *value = write_field(field, structure);

		if (json_object_set_new(object, field->name, value) != 0) {
			json_decref(object);
			return NULL;
		}
	}
	return object;
}

static bool read_bytes(uint8_t *bytes, size_t size, const json_t *list)
{
	for (size_t i = 0; i < size; i++) {
		const json_t *value = json_array_get(list, i);

		bytes[i] = json_integer_value(value);
		if (!json_is_integer(value) || bytes[i] != json_integer_value(value))
			return false;
	}
	return json_array_size(list) == size;
}

static bool read_field(const struct kw_field *field, void *structure, const json_t *value)
{
	void *member = (char *)structure + field->offset;

	switch (field->kind) {
	case KW_FIELD_NUMBER:
		return json_is_integer(value) &&
		       kw_field_set_number(field, structure, json_integer_value(value));
	case KW_FIELD_FLAG:
		*(bool *)member = json_is_true(value);
		return json_is_boolean(value);
	case KW_FIELD_TEXT:
		if (!json_is_string(value) || json_string_length(value) >= field->size)
			return false;
		memcpy(member, json_string_value(value), json_string_length(value) + 1);
		return true;
	case KW_FIELD_BYTES:
		break;
	}
	return read_bytes(member, field->size, value);
}

int kw_fields_read(const struct kw_field *fields, void *structure, const json_t *object)
{
	for (const struct kw_field *field = fields; field->name; field++) {
		if (!read_field(field, structure, json_object_get(object, field->name)))
			return -1;
	}
	return 0;
}
