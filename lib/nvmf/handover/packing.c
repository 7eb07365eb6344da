#include "nvmf/handover/packing.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

/* Writing */

json_t *kw_put(struct kw_packing *packing, json_t *object, const char *name, json_t *value)
{
	if (json_object_set_new_nocheck(object, name, value) == 0)
		return value;
	packing->has_failed = true;
	return NULL;
}

json_t *kw_append(struct kw_packing *packing, json_t *list, json_t *value)
{
	if (json_array_append_new(list, value) == 0)
		return value;
	packing->has_failed = true;
	return NULL;
}

/* jansson's numbers are signed, so one with its top bit set travels as a negative one. */
void kw_put_number(struct kw_packing *packing, json_t *object, const char *name, uint64_t value)
{
	if (value != 0)
		kw_put(packing, object, name, json_integer((json_int_t)value));
}

void kw_put_fields(struct kw_packing *packing, json_t *object, const struct kw_field *fields,
		   const void *structure)
{
	for (const struct kw_field *field = fields; field->name; field++)
		kw_put_number(packing, object, field->name, kw_field_number(field, structure));
}

void kw_put_bytes(struct kw_packing *packing, json_t *object, const char *name, const void *bytes,
		  size_t length)
{
	if (length > 0)
		kw_put(packing, object, name, kw_parcel_put_bytes(packing->parcel, bytes, length));
}

void kw_put_address(struct kw_packing *packing, json_t *object, const char *name,
		    const union kw_address *address)
{
	char host[KW_HOST_TEXT_SIZE];

	kw_put(packing, object, name,
	       json_pack("[si]", kw_address_host(address, host), kw_address_port(address)));
}

/* Reading */

int kw_bad_field(const struct kw_unpacking *unpacking, const char *name)
{
	return kw_fail(unpacking->err, -EPROTO, "the field '%s' is missing or not valid", name);
}

int kw_no_memory_to_unpack(const struct kw_unpacking *unpacking)
{
	return kw_fail(unpacking->err, -ENOMEM, "no memory for what was handed over");
}

int kw_get_number(const struct kw_unpacking *unpacking, const json_t *object, const char *name,
		  uint64_t most, uint64_t *value)
{
	const json_t *number = json_object_get(object, name);

	*value = json_integer_value(number);
	if ((number && !json_is_integer(number)) || *value > most)
		return kw_bad_field(unpacking, name);
	return 0;
}

int kw_get_fields(const struct kw_unpacking *unpacking, const json_t *object,
		  const struct kw_field *fields, void *structure)
{
	for (const struct kw_field *field = fields; field->name; field++) {
		uint64_t value;

		if (kw_get_number(unpacking, object, field->name, UINT64_MAX, &value) < 0)
			return -1;
		if (!kw_field_set_number(field, structure, value))
			return kw_bad_field(unpacking, field->name);
	}
	return 0;
}

int kw_get_bytes(const struct kw_unpacking *unpacking, const json_t *object, const char *name,
		 size_t most, struct iovec *bytes)
{
	const json_t *reference = json_object_get(object, name);

	*bytes = (struct iovec){.iov_base = ""};
	if (reference)
		bytes->iov_base =
			(void *)kw_parcel_bytes(unpacking->parcel, reference, &bytes->iov_len);
	return bytes->iov_base && bytes->iov_len <= most ? 0 : kw_bad_field(unpacking, name);
}

int kw_copy_bytes(const struct kw_unpacking *unpacking, const json_t *object, const char *name,
		  void *copy, size_t length)
{
	struct iovec bytes;

	if (kw_get_bytes(unpacking, object, name, length, &bytes) < 0 || bytes.iov_len != length)
		return kw_bad_field(unpacking, name);
	memcpy(copy, bytes.iov_base, length);
	return 0;
}

int kw_get_address(const struct kw_unpacking *unpacking, const json_t *object, const char *name,
		   union kw_address *address)
{
	const char *host;
	json_int_t port;
	char service[24];

	if (json_unpack(json_object_get(object, name), "[sI]", &host, &port) != 0)
		return kw_bad_field(unpacking, name);
	snprintf(service, sizeof(service), "%lld", port);
	return kw_address_parse(address, host, service, unpacking->err);
}

const char *kw_get_text(const json_t *object, const char *name)
{
	const char *text = json_string_value(json_object_get(object, name));

	return text ? text : "";
}
