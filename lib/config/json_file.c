/* Translates SPDK's JSON configuration into calls. */
#include "config/json_text.h"

#include <stdlib.h>
#include <string.h>

/* Walks the parsed values and their text side by side. Each `at` is where a value begins. */
struct walk {
	const struct kw_source *source;
	const char *plain;
	json_t *calls;
	struct kw_error *err;
	const char *subsystem;
	size_t counted; /* The offset up to which `line` has been counted. */
	unsigned line;
};

typedef int visitor(struct walk *walk, json_t *value, const char *at);

#define fail_at(walk, at, ...) \
	kw_source_fail((walk)->source, (at) - (walk)->plain, (walk)->err, __VA_ARGS__)

/* Calls come in file order, so that counting on from the last one keeps loading linear. */
static unsigned line_of(struct walk *walk, const char *at)
{
	for (; walk->plain + walk->counted < at; walk->counted++)
		walk->line += walk->source->text[walk->counted] == '\n';
	return walk->line;
}

/* jansson keeps an object's members in the order of the text. */
static const char *find_member(json_t *object, const char *at, const char *name)
{
	const char *item = kw_json_first_item(at);
	const char *key;
	json_t *value;

	json_object_foreach(object, key, value) {
		if (strcmp(key, name) == 0)
			break;
		item = kw_json_next_item(item);
	}
	return item;
}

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
	at = kw_json_member_value(find_member(object, at, name));
	if (!json_is_array(list))
		return fail_at(walk, at, "\"%s\" must be an array: [...]", name);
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
			return fail_at(walk, find_member(object, at, key),
				       "unknown key \"%.64s\"; only \"%s\" and \"%s\" belong here",
				       key, name, body);
	}
	if (!json_is_string(json_object_get(object, name)))
		return fail_at(walk, at, "expected {\"%s\": \"NAME\", \"%s\": ...}", name, body);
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
		return fail_at(walk, find_member(call, at, "params"),
			       "\"params\" must be an object: {...}");
	if (json_object_set_new(call, "line", json_integer(line_of(walk, at))) != 0 ||
	    json_object_set_new(call, "subsystem", json_string(walk->subsystem)) != 0 ||
	    json_array_append(walk->calls, call) != 0)
		return kw_config_no_memory(walk->err);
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
	if (json_object_get(subsystem, "nqn"))
		return fail_at(
			walk, at,
			"this is nvmetcli's format, which Keelway does not read; give a file "
			"written by `rpc.py save_config`");
	if (check_shape(walk, subsystem, at, "subsystem", "config") != 0)
		return -1;
	walk->subsystem = json_string_value(json_object_get(subsystem, "subsystem"));
	return visit_list(walk, subsystem, at, "config", visit_call_or_batch);
}

static int visit_root(struct walk *walk, json_t *root)
{
	const char *at = walk->plain + strspn(walk->plain, " \t\n");

	if (!json_is_object(root) ||
	    (json_object_size(root) > 0 && !json_object_get(root, "subsystems")))
		return fail_at(walk, at,
			       "no \"subsystems\" key; expected {\"subsystems\": [{\"subsystem\": "
			       "\"bdev\", \"config\": [CALL, ...]}, ...]}");
	return visit_list(walk, root, at, "subsystems", visit_subsystem);
}

int kw_json_translate(const struct kw_source *source, json_t *calls, struct kw_error *err)
{
	char *plain;
	json_t *root = kw_json_parse_source(source, &plain, err);
	struct walk walk = {
		.source = source, .plain = plain, .calls = calls, .err = err, .line = 1};
	int status = root ? visit_root(&walk, root) : -1;

	json_decref(root);
	free(plain);
	return status;
}
