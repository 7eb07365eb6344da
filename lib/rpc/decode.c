/* Checks a call's parameters against the method's description, and hands them to the handler. */
#include "rpc/internal.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <uuid/uuid.h>

#define MAX_PATH_LENGTH 128
#define MAX_QUOTED_LENGTH 240
/* From here on, a double may be the rounding of another whole number. */
#define FIRST_INEXACT_REAL 0x1p53

/* One value being checked. */
struct field {
	const struct kw_rpc_param *param;
	const char *path; /* "object.member" */
	json_t *value;
	struct kw_error *err;
	bool is_in_secret;
};

static const struct kw_rpc_param *find_param(const struct kw_rpc_param *params, const char *name,
					     size_t length)
{
	for (; params && params->name; params++) {
		if (strlen(params->name) == length && memcmp(params->name, name, length) == 0)
			return params;
	}
	return NULL;
}

static void join_path(char path[MAX_PATH_LENGTH], const char *parent, const char *name)
{
	snprintf(path, MAX_PATH_LENGTH, "%.60s%s%.60s", parent, *parent ? "." : "", name);
}

json_t *kw_param_default(const struct kw_rpc_param *param)
{
	json_error_t error;

	if (!param->fallback)
		return NULL;
	json_t *value =
		kw_json_parse(param->fallback, strlen(param->fallback), JSON_DECODE_ANY, &error);

	if (!value && json_error_code(&error) != json_error_out_of_memory) {
		kw_log(KW_LOG_ERROR, "The default of %s is unusable: %s", param->name, error.text);
		abort();
	}
	return value;
}

static bool is_secret(const struct field *field)
{
	/* A map holds another library's options, and so perhaps its keys. */
	return field->is_in_secret || (field->param && (field->param->is_secret ||
							field->param->type == KW_PARAM_STRING_MAP));
}

/* Names the field and its value, then the given cause and remedy. */
KW_PRINTF(2) static json_t *refuse(const struct field *field, const char *format, ...)
{
	char cause[512];
	char *text = is_secret(field) ? NULL
				      : kw_json_dump(field->value, JSON_ENCODE_ANY | JSON_COMPACT);
	va_list values;

	va_start(values, format);
	vsnprintf(cause, sizeof(cause), format, values);
	va_end(values);
	kw_error_set(field->err, KW_RPC_INVALID_PARAMS, "%s is %.*s%s, but %s", field->path,
		     MAX_QUOTED_LENGTH, text ? text : "given",
		     text && strlen(text) > MAX_QUOTED_LENGTH ? "..." : "", cause);
	free(text);
	return NULL;
}

static json_t *decode_choice(const struct field *field)
{
	const char *cursor = field->param->choices;
	const char *word;
	size_t length;

	while ((length = kw_next_word(&cursor, &word)) > 0) {
		if (length == json_string_length(field->value) &&
		    strncasecmp(word, json_string_value(field->value), length) == 0)
			return json_stringn(word, length);
	}
	return refuse(field, "must be one of: %s", field->param->choices);
}

static json_t *decode_string(const struct field *field)
{
	const struct kw_rpc_param *param = field->param;
	size_t length = json_string_length(field->value);

	if (!kw_json_text(field->value))
		return refuse(field, "must be a string, in double quotes");
	if (param->choices)
		return decode_choice(field);
	if (length < param->min)
		return refuse(field, "its length must be at least %" PRIu64, param->min);
	if (param->max && length > param->max)
		return refuse(field, "its length must be at most %" PRIu64 " bytes, not %zu",
			      param->max, length);
	return json_incref(field->value);
}

static json_t *decode_uint(const struct field *field)
{
	uint64_t max = field->param->max ? field->param->max : UINT64_MAX;
	uint64_t number;

	if (kw_json_get_uint(field->value, &number) && number >= field->param->min && number <= max)
		return json_incref(field->value);
	return refuse(field, "must be a whole number from %" PRIu64 " to %" PRIu64,
		      field->param->min, max);
}

static json_t *decode_int(const struct field *field)
{
	int64_t min = field->param->min ? (int64_t)field->param->min : INT64_MIN;
	int64_t max = field->param->max ? (int64_t)field->param->max : INT64_MAX;
	int64_t number = json_integer_value(field->value);

	if (json_is_integer(field->value) && number >= min && number <= max)
		return json_incref(field->value);
	return refuse(field, "must be a whole number from %" PRId64 " to %" PRId64, min, max);
}

/* Scripts that compute a size often write it as 16384.0 or 1e6. */
static json_t *decode_number(const struct field *field)
{
	double real = json_real_value(field->value);
	bool is_whole = json_is_real(field->value) && real > -FIRST_INEXACT_REAL &&
			real < FIRST_INEXACT_REAL && real == (double)(json_int_t)real;
	struct field number = *field;

	number.value = is_whole ? json_integer((json_int_t)real) : json_incref(field->value);

	json_t *decoded =
		field->param->type == KW_PARAM_INT ? decode_int(&number) : decode_uint(&number);

	json_decref(number.value);
	return decoded;
}

static json_t *decode_uuid(const struct field *field)
{
	uuid_t uuid;

	if (json_is_string(field->value) && uuid_parse(json_string_value(field->value), uuid) == 0)
		return json_incref(field->value);
	return refuse(field, "must be a UUID: hexadecimal digits grouped 8-4-4-4-12");
}

static json_t *decode_array(const struct field *field, const char *items,
			    json_t *(*decode_item)(const struct field *item))
{
	if (!json_is_array(field->value))
		return refuse(field, "must be an array of %s", items);

	json_t *decoded = json_array();
	char path[MAX_PATH_LENGTH + 24];
	struct field item = {.param = field->param, .path = path, .err = field->err};
	size_t index;

	json_array_foreach(field->value, index, item.value) {
		snprintf(path, sizeof(path), "%s[%zu]", field->path, index);
		if (json_array_append_new(decoded, decode_item(&item)) != 0) {
			json_decref(decoded);
			return NULL;
		}
	}
	return decoded;
}

static json_t *decode_string_map(const struct field *field)
{
	char path[MAX_PATH_LENGTH];
	struct field member = {.param = field->param, .path = path, .err = field->err};
	const char *name;

	if (!json_is_object(field->value))
		return refuse(field, "must be an object of strings");

	json_t *decoded = json_object();

	json_object_foreach(field->value, name, member.value) {
		join_path(path, field->path, name);
		if (json_object_set_new(decoded, name, decode_string(&member)) != 0) {
			json_decref(decoded);
			return NULL;
		}
	}
	return decoded;
}

/* NOLINTBEGIN(misc-no-recursion): it goes only as deep as the descriptions nest. */

static bool is_off(const struct kw_rpc_param *param, json_t *value)
{
	json_t *fallback = kw_param_default(param);
	const char *name;
	json_t *member;

	if (fallback) {
		bool equal = json_equal(fallback, value);

		json_decref(fallback);
		return equal;
	}
	json_object_foreach(value, name, member) {
		const struct kw_rpc_param *described =
			find_param(param->members, name, strlen(name));

		if (!described || !is_off(described, member))
			return false;
	}
	return !json_is_true(value) && json_integer_value(value) == 0 &&
	       json_string_length(value) == 0 && json_array_size(value) == 0;
}

static json_t *decode_members(const struct field *object);

static json_t *decode_object(const struct field *field)
{
	if (!json_is_object(field->value))
		return refuse(field, "must be an object");
	return field->param->members ? decode_members(field) : json_deep_copy(field->value);
}

static json_t *decode_by_type(const struct field *field)
{
	switch (field->param->type) {
	case KW_PARAM_STRING:
		return decode_string(field);
	case KW_PARAM_BOOL:
		return json_is_boolean(field->value) ? json_incref(field->value)
						     : refuse(field, "must be true or false");
	case KW_PARAM_UINT:
	case KW_PARAM_INT:
		return decode_number(field);
	case KW_PARAM_UUID:
		return decode_uuid(field);
	case KW_PARAM_STRINGS:
		return decode_array(field, "strings", decode_string);
	case KW_PARAM_UINTS:
		return decode_array(field, "whole numbers", decode_number);
	case KW_PARAM_STRING_MAP:
		return decode_string_map(field);
	case KW_PARAM_OBJECT:
		return decode_object(field);
	case KW_PARAM_OBJECTS:
		return decode_array(field, "objects", decode_object);
	}
	abort();
}

static json_t *decode_value(const struct field *field)
{
	const struct kw_rpc_param *param = field->param;
	json_t *decoded = decode_by_type(field);

	if (!decoded || param->use != KW_PARAM_UNSUPPORTED || is_off(param, decoded))
		return decoded;
	json_decref(decoded);
	return refuse(field, "Keelway does not support that feature; leave it out%s%s",
		      param->fallback ? " or set it to " : "",
		      param->fallback ? param->fallback : "");
}

static json_t *refuse_unknown(const struct field *field, const struct kw_rpc_param *params)
{
	char names[400] = "";
	size_t used = 0;

	for (; params && params->name && used < sizeof(names); params++)
		used += (size_t)snprintf(names + used, sizeof(names) - used, " %s", params->name);
	return refuse(field, "there is no such parameter; remove it%s%s%s",
		      used ? " or use one of:" : "", names, used >= sizeof(names) ? "..." : "");
}

static bool has_required(const struct field *object, const json_t *decoded)
{
	char path[MAX_PATH_LENGTH];

	for (const struct kw_rpc_param *param = object->param->members; param && param->name;
	     param++) {
		if (!param->required || json_object_get(decoded, param->name))
			continue;
		join_path(path, object->path, param->name);
		kw_error_set(object->err, KW_RPC_INVALID_PARAMS,
			     "%s is missing, but is required%s%s", path, param->help ? ": " : "",
			     param->help ? param->help : "");
		return false;
	}
	return true;
}

static json_t *decode_members(const struct field *object)
{
	const struct kw_rpc_param *params = object->param->members;
	json_t *decoded = json_object();
	char path[MAX_PATH_LENGTH];
	struct field field = {.path = path, .err = object->err, .is_in_secret = is_secret(object)};
	const char *name;
	bool valid = true;

	json_object_foreach(object->value, name, field.value) {
		join_path(path, object->path, name);
		field.param = find_param(params, name, strlen(name));
		/* Clients generated from a schema send null for what is unset. */
		if (!valid || json_is_null(field.value))
			continue;
		json_t *value = field.param ? decode_value(&field) : refuse_unknown(&field, params);

		valid = json_object_set_new(decoded, name, value) == 0;
	}
	if (valid && has_required(object, decoded))
		return decoded;
	json_decref(decoded);
	return NULL;
}

static bool collect_defaults(json_t *defaults, const struct kw_rpc_param *params,
			     const char *parent)
{
	char path[MAX_PATH_LENGTH];

	for (; params && params->name; params++) {
		join_path(path, parent, params->name);
		if (params->fallback &&
		    json_object_set_new(defaults, path, kw_param_default(params)) != 0)
			return false;
		if (!collect_defaults(defaults, params->members, path))
			return false;
	}
	return true;
}

/* NOLINTEND(misc-no-recursion) */

int kw_args_decode(struct kw_args *args, const struct kw_rpc_method *method, json_t *params,
		   struct kw_error *err)
{
	const struct kw_rpc_param root = {.members = method->params};
	struct field field = {.param = &root, .path = "", .value = params, .err = err};

	*args = (struct kw_args){.method = method, .defaults = json_object()};
	kw_error_set(err, -ENOMEM, "No memory to decode the parameters of %s", method->name);
	if (params && !json_is_null(params) && !json_is_object(params)) {
		field.path = "params";
		refuse(&field, "must be an object of named parameters");
	} else {
		args->given = decode_members(&field);
	}
	if (args->given && collect_defaults(args->defaults, method->params, ""))
		return 0;
	if (err->code == KW_RPC_INVALID_PARAMS) {
		kw_error_prefix(err, KW_RPC_BAD_PARAMS_TEXT);
		if (method->bad_params_code)
			err->code = method->bad_params_code;
	}
	return -1;
}

void kw_args_release(struct kw_args *args)
{
	json_decref(args->given);
	json_decref(args->defaults);
}

static json_t *find_given(const struct kw_args *args, const char *path)
{
	const struct kw_rpc_param *params = args->method->params;
	json_t *value = args->given;

	for (const char *name = path;; name++) {
		size_t length = strcspn(name, ".");
		const struct kw_rpc_param *param = find_param(params, name, length);

		if (!param) {
			kw_log(KW_LOG_ERROR, "A handler asked for the undescribed parameter %s",
			       path);
			abort();
		}
		value = json_object_get(value, param->name);
		params = param->members;
		name += length;
		if (*name == '\0')
			return value;
	}
}

bool kw_arg_given(const struct kw_args *args, const char *name)
{
	return find_given(args, name) != NULL;
}

json_t *kw_arg_json(const struct kw_args *args, const char *name)
{
	json_t *value = find_given(args, name);

	return value ? value : json_object_get(args->defaults, name);
}

const char *kw_arg_string(const struct kw_args *args, const char *name)
{
	return json_string_value(kw_arg_json(args, name));
}

bool kw_arg_bool(const struct kw_args *args, const char *name)
{
	return json_is_true(kw_arg_json(args, name));
}

uint64_t kw_arg_uint(const struct kw_args *args, const char *name)
{
	uint64_t number;

	return kw_json_get_uint(kw_arg_json(args, name), &number) ? number : 0;
}

int64_t kw_arg_int(const struct kw_args *args, const char *name)
{
	return json_integer_value(kw_arg_json(args, name));
}

bool kw_arg_uuid(const struct kw_args *args, const char *name, uint8_t uuid[16])
{
	const char *text = kw_arg_string(args, name);
	uuid_t parsed;

	if (!text || uuid_parse(text, parsed) != 0 || uuid_is_null(parsed))
		return false;
	uuid_copy(uuid, parsed);
	return true;
}

const struct kw_rpc_method *kw_args_method(const struct kw_args *args)
{
	return args->method;
}

json_t *kw_args_copy(const struct kw_args *args)
{
	return json_deep_copy(args->given);
}
