/* Translates SPDK's JSON configuration into calls. */
#include "config/nvmet.h"
#include "config/record.h"

#include <stdlib.h>
#include <string.h>

/* Walks the parsed values and their text side by side. Each `at` is where a value begins. */
struct walk {
	struct kw_json_file *file;
	const char *subsystem;
};

typedef int visitor(struct walk *walk, json_t *value, const char *at);

/* Visits the elements of an array. Anything else has none. */
static int visit_elements(struct walk *walk, json_t *array, const char *at, visitor *visit)
{
	for (size_t i = 0; i < json_array_size(array); i++) {
		at = i == 0 ? kw_json_first_item(at) : kw_json_next_item(at);
		if (visit(walk, json_array_get(array, i), at) != 0)
			return -1;
	}
	return 0;
}

static int visit_list(struct walk *walk, json_t *object, const char *at, const char *name,
		      visitor *visit)
{
	json_t *list = json_object_get(object, name);

	if (!list || json_is_null(list))
		return 0;
	at = kw_json_member_value(kw_json_find_member(object, at, name));
	if (!json_is_array(list))
		return kw_json_fail(walk->file, at, "\"%s\" must be an array: [...]", name);
	return visit_elements(walk, list, at, visit);
}

/* Subsystems and calls both are a name and a body. Any other key would be lost, so is refused. */
static int check_shape(struct walk *walk, json_t *object, const char *at, const char *name,
		       const char *body)
{
	const char *key;
	json_t *value;

	json_object_foreach(object, key, value) {
		if (strcmp(key, name) != 0 && strcmp(key, body) != 0)
			return kw_json_fail(
				walk->file, kw_json_find_member(object, at, key),
				"unknown key \"%.64s\"; only \"%s\" and \"%s\" belong here", key,
				name, body);
	}
	if (!kw_json_text(json_object_get(object, name)))
		return kw_json_fail(walk->file, at, "expected {\"%s\": \"NAME\", \"%s\": ...}",
				    name, body);
	return 0;
}

static int visit_call(struct walk *walk, json_t *call, const char *at)
{
	if (check_shape(walk, call, at, "method", "params") != 0)
		return -1;

	json_t *params = json_object_get(call, "params");

	if (json_is_null(params))
		json_object_del(call, "params");
	else if (params && !json_is_object(params))
		return kw_json_fail(walk->file, kw_json_find_member(call, at, "params"),
				    "\"params\" must be an object: {...}");
	if (json_object_set_new(call, "line", json_integer(kw_json_line(walk->file, at))) != 0 ||
	    json_object_set_new(call, "subsystem", json_string(walk->subsystem)) != 0 ||
	    json_array_append(walk->file->calls, call) != 0)
		return kw_config_no_memory(walk->file->err);
	return 0;
}

static int visit_call_or_batch(struct walk *walk, json_t *value, const char *at)
{
	if (json_is_array(value))
		return visit_elements(walk, value, at, visit_call);
	return visit_call(walk, value, at);
}

static int visit_subsystem(struct walk *walk, json_t *subsystem, const char *at)
{
	if (check_shape(walk, subsystem, at, "subsystem", "config") != 0)
		return -1;
	walk->subsystem = json_string_value(json_object_get(subsystem, "subsystem"));
	return visit_list(walk, subsystem, at, "config", visit_call_or_batch);
}

static int visit_root(struct walk *walk, json_t *root)
{
	const char *at = walk->file->plain + strspn(walk->file->plain, " \t\n");
	json_t *version = json_object_get(root, KW_STATE_VERSION_KEY);

	if (version && json_integer_value(version) != KW_STATE_VERSION)
		return kw_json_fail(
			walk->file, kw_json_find_member(root, at, KW_STATE_VERSION_KEY),
			"this release reads only version %d of a state file, written as a "
			"whole number; for a later one, use the release that wrote it",
			KW_STATE_VERSION);
	if (kw_nvmet_recognise(root))
		return kw_nvmet_translate(walk->file, root);
	if (!json_is_object(root) ||
	    (json_object_size(root) > 0 && !json_object_get(root, "subsystems")))
		return kw_json_fail(
			walk->file, at,
			"no \"subsystems\" key; expected {\"subsystems\": [{\"subsystem\": "
			"\"bdev\", \"config\": [CALL, ...]}, ...]}");
	return visit_list(walk, root, at, "subsystems", visit_subsystem);
}

int kw_json_translate(const struct kw_source *source, json_t *calls, struct kw_error *err)
{
	char *plain;
	json_t *root = kw_json_parse_source(source, &plain, err);
	struct kw_json_file file = {.source = source, .plain = plain, .calls = calls, .err = err};
	struct walk walk = {.file = &file};
	int status = root ? visit_root(&walk, root) : -1;

	json_decref(root);
	free(plain);
	return status;
}
