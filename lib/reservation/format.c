/* A saved reservation as JSON text. */
#include "reservation/file.h"
#include "util/json.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <uuid/uuid.h>

#define FORMAT "keelway-reservations"
#define VERSION 1
/* Any number with fewer digits fits jansson's signed integers. */
#define LONG_NUMBER_DIGITS 19

#define damaged(err, ...) kw_fail(err, -EINVAL, "it is damaged: " __VA_ARGS__)

/* Of the values, whatever their order and spacing. -1 for want of memory. */
static json_int_t checksum_of(const json_t *root)
{
	char *text = kw_json_write(root, JSON_COMPACT | JSON_SORT_KEYS);
	json_int_t sum = text ? (json_int_t)kw_crc32c(text, strlen(text)) : -1;

	free(text);
	return sum;
}

/* Writing */

static json_t *uuid_string(const uint8_t bytes[16])
{
	char text[UUID_STR_LEN];

	uuid_unparse_lower(bytes, text);
	return json_string(text);
}

/* A peer chose the bytes, and JSON takes only UTF-8. */
static json_t *initiator_string(struct kw_registrant_name name)
{
	json_t *string = json_string(name.initiator);

	if (string)
		return string;
	for (char *at = name.initiator; *at; at++) {
		if (!isascii(*at))
			*at = '?';
	}
	return json_string(name.initiator);
}

/* Steals `entry`. */
static json_t *with_name(json_t *entry, const struct kw_registrant_name *name)
{
	if (!name->initiator[0] ||
	    json_object_set_new(entry, "name",
				json_pack("{so si sb}", "initiator", initiator_string(*name),
					  "port", name->port, "all_ports", name->has_all_ports)) ==
		    0)
		return entry;
	json_decref(entry);
	return NULL;
}

static json_t *describe_registrants(const struct kw_reservation *state,
				    const struct kw_registrant_name *names)
{
	json_t *list = json_array();

	for (unsigned int i = 0; i < state->count; i++) {
		const struct kw_registrant *registrant = &state->registrants[i];
		json_t *entry = json_pack("{so so}", "id", uuid_string(registrant->id.bytes), "key",
					  json_sprintf("0x%016" PRIx64, registrant->key));

		if (json_array_append_new(list, with_name(entry, &names[i])) < 0) {
			json_decref(list);
			return NULL;
		}
	}
	return list;
}

char *kw_reservation_encode(const struct kw_saved_reservation *saved)
{
	static const struct kw_reservation nothing;
	const struct kw_reservation *state = saved->state.persists ? &saved->state : &nothing;
	json_t *root = json_pack("{ss si so sb sI si so so}", "format", FORMAT, "version", VERSION,
				 "disk", uuid_string(saved->disk_uuid), "persists", state->persists,
				 "generation", (json_int_t)state->generation, "type", state->type,
				 "holder", uuid_string(state->holder.bytes), "registrants",
				 describe_registrants(state, saved->names));
	json_int_t sum = root ? checksum_of(root) : -1;
	char *text = NULL;

	if (sum >= 0 && json_object_set_new(root, "crc32c", json_integer(sum)) == 0)
		text = kw_json_write(root, JSON_INDENT(2));
	json_decref(root);
	return text;
}

/* Reading */

/* What the two formats have in common, under their own names. */
struct fields {
	const char *disk;
	int persists;
	json_int_t generation;
	json_int_t type;
	const char *holder;
	json_t *registrants;
	const char *id_name;
	const char *key_name;
};

static bool read_key(const json_t *value, uint64_t *key)
{
	const char *text = json_string_value(value);
	char *end;

	if (json_is_integer(value)) {
		*key = json_integer_value(value);
		return json_integer_value(value) >= 0;
	}
	if (!text || !isdigit((unsigned char)*text))
		return false;
	errno = 0;
	*key = strtoull(text, &end, 0);
	return errno == 0 && *end == '\0';
}

static bool read_name(json_t *value, struct kw_registrant_name *name)
{
	const char *initiator;
	size_t length;
	json_int_t port;
	int has_all_ports;

	if (!value)
		return true;
	if (json_unpack(value, "{ss% sI sb}", "initiator", &initiator, &length, "port", &port,
			"all_ports", &has_all_ports) < 0 ||
	    length >= sizeof(name->initiator) || port < 0 || port > UINT16_MAX)
		return false;
	memcpy(name->initiator, initiator, length);
	name->port = port;
	name->has_all_ports = has_all_ports;
	return true;
}

static int read_registrants(struct kw_saved_reservation *saved, const struct fields *fields,
			    struct kw_error *err)
{
	struct kw_reservation *state = &saved->state;
	const json_t *entry;
	size_t index;

	if (!json_is_array(fields->registrants) ||
	    json_array_size(fields->registrants) > KW_MAX_REGISTRANTS)
		return damaged(err, "registrants must be a list of at most %d", KW_MAX_REGISTRANTS);
	json_array_foreach(fields->registrants, index, entry) {
		const char *id = json_string_value(json_object_get(entry, fields->id_name));
		struct kw_registrant *registrant = &state->registrants[index];

		if (!id || uuid_parse(id, registrant->id.bytes) != 0 ||
		    !read_key(json_object_get(entry, fields->key_name), &registrant->key))
			return damaged(err, "registrant %zu lacks a valid %s or %s", index + 1,
				       fields->id_name, fields->key_name);
		if (!read_name(json_object_get(entry, "name"), &saved->names[index]))
			return damaged(err, "the name of registrant %zu is not valid", index + 1);
		if (kw_reservation_find(state, &registrant->id))
			return damaged(err, "%s is registered twice", id);
		state->count++;
	}
	return 0;
}

static int read_fields(struct kw_saved_reservation *saved, const struct fields *fields,
		       struct kw_error *err)
{
	struct kw_reservation *state = &saved->state;

	if (uuid_parse(fields->disk, saved->disk_uuid) != 0 || uuid_is_null(saved->disk_uuid))
		return damaged(err, "the disk's UUID is not valid");
	if (!fields->persists)
		return 0;
	if (fields->type < 0 || fields->type >= KW_RESERVATION_TYPES)
		return damaged(err, "there is no reservation type %lld", fields->type);
	state->persists = true;
	state->generation = fields->generation;
	state->type = fields->type;
	if (read_registrants(saved, fields, err) < 0)
		return -1;
	if (kw_reservation_has_one_holder(state) &&
	    (uuid_parse(fields->holder, state->holder.bytes) != 0 ||
	     !kw_reservation_find(state, &state->holder)))
		return damaged(err, "the holder is not a registrant");
	if (state->type != KW_NOT_RESERVED && state->count == 0)
		return damaged(err, "it has a reservation and no registrant");
	return 0;
}

static int unpack_ours(json_t *root, struct fields *fields, struct kw_error *err)
{
	json_int_t version;
	json_int_t sum;
	json_error_t fault;

	if (json_unpack_ex(root, &fault, 0, "{sI}", "version", &version) < 0)
		return damaged(err, "%s", fault.text);
	if (version > VERSION)
		return kw_fail(err, -EINVAL,
			       "it has format version %lld, and this release reads up to %d; "
			       "use a newer release",
			       version, VERSION);
	if (json_unpack_ex(root, &fault, 0, "{sI ss sb sI sI ss so}", "crc32c", &sum, "disk",
			   &fields->disk, "persists", &fields->persists, "generation",
			   &fields->generation, "type", &fields->type, "holder", &fields->holder,
			   "registrants", &fields->registrants) < 0)
		return damaged(err, "%s", fault.text);
	json_object_del(root, "crc32c");
	if (checksum_of(root) != sum)
		return damaged(err, "its checksum is wrong");
	fields->id_name = "id";
	fields->key_name = "key";
	return 0;
}

static int unpack_spdks(json_t *root, struct fields *fields, struct kw_error *err)
{
	json_t *holders_key;
	json_error_t fault;

	fields->holder = "";
	fields->id_name = "host_uuid";
	fields->key_name = "rkey";
	/* Strictly, since a damaged name would otherwise pass for "no reservation". */
	if (json_unpack_ex(root, &fault, JSON_STRICT, "{ss s?b s?I s?o s?s so}", "bdev_uuid",
			   &fields->disk, "ptpl", &fields->persists, "rtype", &fields->type,
			   "crkey", &holders_key, "holder_uuid", &fields->holder, "registrants",
			   &fields->registrants) < 0)
		return damaged(err, "%s", fault.text);
	return 0;
}

static int unpack(json_t *root, struct fields *fields, struct kw_error *err)
{
	const char *format = json_string_value(json_object_get(root, "format"));

	if (format && strcmp(format, FORMAT) == 0)
		return unpack_ours(root, fields, err);
	if (json_object_get(root, "bdev_uuid"))
		return unpack_spdks(root, fields, err);
	return kw_fail(err, -EINVAL, "it is not a reservation file");
}

/* SPDK writes keys as unsigned 64-bit numbers, which jansson refuses. `to` has twice the room. */
static size_t quote_long_numbers(char *to, const char *text, size_t length)
{
	bool in_string = false;
	size_t used = 0;

	for (size_t at = 0; at < length;) {
		size_t run = 0;

		while (!in_string && at + run < length && isdigit((unsigned char)text[at + run]))
			run++;
		bool quoted = run >= LONG_NUMBER_DIGITS;

		in_string ^= text[at] == '"';
		if (run == 0)
			run = text[at] == '\\' && at + 1 < length ? 2 : 1;
		if (quoted)
			to[used++] = '"';
		memcpy(to + used, text + at, run);
		used += run;
		at += run;
		if (quoted)
			to[used++] = '"';
	}
	return used;
}

int kw_reservation_decode(struct kw_saved_reservation *saved, const char *text, size_t length,
			  struct kw_error *err)
{
	struct fields fields = {0};
	json_error_t fault;

	memset(saved, 0, sizeof(*saved));
	/* SPDK empties its file when persistence is turned off. */
	if (length == 0)
		return 0;
	char *plain = malloc(2 * length);

	if (!plain)
		return kw_fail(err, -ENOMEM, "no memory to read it");
	json_t *root = kw_json_read(plain, quote_long_numbers(plain, text, length),
				    JSON_REJECT_DUPLICATES, &fault);

	free(plain);
	if (!root)
		return kw_fail(err, -EINVAL,
			       "it is damaged, or not a reservation file: line %d: %s", fault.line,
			       fault.text);
	int result = unpack(root, &fields, err) < 0 ? -1 : read_fields(saved, &fields, err);

	json_decref(root);
	return result;
}
