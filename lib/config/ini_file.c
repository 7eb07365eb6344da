/* Translates SPDK's old INI configuration into calls, as the tables of ini_sections.c say. */
#include "config/ini.h"

#include <bsd/string.h>
#include <stdlib.h>
#include <string.h>

/* The entries between `begin` and `end` that belong to one section. */
struct group {
	const struct kw_source *source;
	const struct kw_ini_section *section;
	const struct kw_ini_entry *begin;
	const struct kw_ini_entry *end;
	json_t *calls;
	struct kw_error *err;
};

static bool is_in(const struct kw_ini_entry *entry, const struct kw_ini_section *section)
{
	size_t length = strlen(section->name);

	if (strncasecmp(entry->section, section->name, length) != 0)
		return false;
	/* Whatever follows the name of an object's section only tells it from the others. */
	const char *rest = entry->section + length;

	return section->repeats || rest[strspn(rest, "0123456789")] == '\0';
}

static bool is_key(const char *text, const struct kw_ini_key *key)
{
	size_t length = strlen(key->name);

	if (strncasecmp(text, key->name, length) != 0)
		return false;

	size_t digits = strspn(text + length, "0123456789");

	return text[length + digits] == '\0' && (digits > 0) == (key->number != NULL);
}

static const struct kw_ini_key *find_key(const struct kw_ini_section *section, const char *name)
{
	for (const struct kw_ini_key *key = section->keys; key->name; key++) {
		if (is_key(name, key))
			return key;
	}
	return NULL;
}

static const struct kw_ini_entry *
find_entry(const struct group *group, const struct kw_ini_entry *from, const struct kw_ini_key *key)
{
	for (; from < group->end; from++) {
		if (is_key(from->key.text, key) && is_in(from, group->section))
			return from;
	}
	return NULL;
}

static int fail_usage(const struct group *group, const struct kw_ini_key *key,
		      const struct kw_ini_word *word, const char *cause)
{
	char usage[128] = "";

	for (size_t i = 0; i < KW_INI_MAX_VALUES && key->fields[i].param; i++) {
		const struct kw_ini_field *field = &key->fields[i];
		const char *dot = strchr(field->param, '.');

		strlcat(usage, field->optional ? " [" : " <", sizeof(usage));
		strlcat(usage, dot ? dot + 1 : field->param, sizeof(usage));
		strlcat(usage, field->optional ? "]" : ">", sizeof(usage));
	}
	return kw_source_fail(group->source, word->offset, group->err, "%s: %s; expected `%s%s`",
			      key->name, cause, key->name, usage);
}

static int store_entry(const struct group *group, const struct kw_ini_key *key,
		       const struct kw_ini_entry *entry, json_t *call)
{
	size_t count = 0;

	while (count < KW_INI_MAX_VALUES && key->fields[count].param)
		count++;
	if (entry->value_count > count)
		return fail_usage(group, key, &entry->values[count],
				  "too many values (put quotes around one that has blanks)");
	for (size_t i = 0; i < count; i++) {
		const struct kw_ini_field *field = &key->fields[i];
		bool given = i < entry->value_count;
		const char *text = given ? entry->values[i].text : field->fallback;

		if (!given && !field->optional)
			return fail_usage(group, key, &entry->key, "a value is missing");
		if (text && kw_ini_store(call, field, text, group->err) != 0) {
			kw_error_prefix(group->err, "%s", key->name);
			kw_source_blame(group->source, entry->values[i].offset, group->err);
			return -1;
		}
	}
	return 0;
}

static int store_own_tag(const struct group *group, const struct kw_ini_field *field, json_t *call)
{
	if (kw_ini_store(call, field, group->begin->section, group->err) == 0)
		return 0;
	kw_error_prefix(group->err, "%s: line %u", group->source->path, group->begin->section_line);
	return -1;
}

static int append_item(const struct group *group, const struct kw_ini_key *key,
		       const struct kw_ini_entry *entry, json_t *list)
{
	const struct kw_ini_field number = {.param = key->number, .type = KW_INI_NUMBER};
	json_t *holder = json_pack("{s:{}}", "params");
	json_t *item = json_object_get(holder, "params");
	int status =
		holder ? store_entry(group, key, entry, holder) : kw_config_no_memory(group->err);

	if (status == 0 && key->number) {
		status = kw_ini_store(holder, &number, entry->key.text + strlen(key->name),
				      group->err);
		if (status != 0)
			kw_source_blame(group->source, entry->key.offset, group->err);
	} else if (!key->fields[1].param) {
		item = json_object_get(item, key->fields[0].param);
	}
	if (status == 0 && json_array_append(list, item) != 0)
		status = kw_config_no_memory(group->err);
	json_decref(holder);
	return status;
}

static int store_list(const struct group *group, const struct kw_ini_key *key, json_t *call)
{
	json_t *list = json_array();

	if (json_object_set_new(json_object_get(call, "params"), key->list, list) != 0)
		return kw_config_no_memory(group->err);
	for (const struct kw_ini_entry *entry = find_entry(group, group->begin, key); entry;
	     entry = find_entry(group, entry + 1, key)) {
		if (append_item(group, key, entry, list) != 0)
			return -1;
	}
	return 0;
}

/* Stores a key that has one value, or one list, for the whole section. */
static int store_setting(const struct group *group, const struct kw_ini_key *key, json_t *call)
{
	const struct kw_ini_field *field = &key->fields[0];
	const struct kw_ini_entry *first = find_entry(group, group->begin, key);

	if (field->type == KW_INI_OWN_TAG)
		return store_own_tag(group, field, call);
	if (!first && key->required)
		return kw_fail(group->err, -EINVAL,
			       "%s: line %u: [%.64s] has no %s%s; add that key",
			       group->source->path, group->begin->section_line,
			       group->begin->section, key->name, key->number ? "0" : "");
	if (key->list)
		return store_list(group, key, call);
	if (!first)
		return field->fallback ? kw_ini_store(call, field, field->fallback, group->err) : 0;
	for (const struct kw_ini_entry *entry = first; entry;
	     entry = find_entry(group, entry + 1, key)) {
		if (store_entry(group, key, entry, call) != 0)
			return -1;
		if (strcmp(entry->values[0].text, first->values[0].text) != 0)
			return kw_source_fail(group->source, entry->key.offset, group->err,
					      "%s: line %u gave it another value; keep one of them",
					      key->name, first->line);
	}
	if (json_object_set_new(json_object_get(call, "lines"), field->param,
				json_integer(first->line)) != 0)
		return kw_config_no_memory(group->err);
	return 0;
}

static json_t *new_call(const struct group *group, const char *method, unsigned line)
{
	return json_pack("{s:s, s:{}, s:s, s:I, s:{}}", "method", method, "params", "subsystem",
			 group->section->subsystem, "line", (json_int_t)line, "lines");
}

static bool is_setting_of(const struct kw_ini_key *key, const char *method)
{
	return !key->repeats && key->method && strcmp(key->method, method) == 0;
}

/* Makes one call of all the settings that share a method with `first`, if any is given. */
static int translate_settings(const struct group *group, const struct kw_ini_key *first)
{
	bool wanted = false;

	for (const struct kw_ini_key *key = first; is_setting_of(key, first->method); key++)
		wanted |= key->required || find_entry(group, group->begin, key);
	if (!wanted)
		return 0;

	json_t *call = new_call(group, first->method, group->begin->section_line);
	int status = call ? 0 : kw_config_no_memory(group->err);

	for (const struct kw_ini_key *key = first; status == 0 && is_setting_of(key, first->method);
	     key++)
		status = store_setting(group, key, call);
	if (status == 0)
		status = kw_ini_emit(group->calls, call, group->section->name, group->err);
	json_decref(call);
	return status;
}

/* Makes a call of each line with this key. */
static int translate_lines(const struct group *group, const struct kw_ini_key *key)
{
	json_t *common = new_call(group, key->method, 0);
	int status = common ? 0 : kw_config_no_memory(group->err);

	if (status == 0 && key->inherits)
		status = store_setting(group, find_key(group->section, key->inherits), common);
	json_object_del(common, "lines");
	for (const struct kw_ini_entry *entry = find_entry(group, group->begin, key);
	     entry && status == 0; entry = find_entry(group, entry + 1, key)) {
		json_t *call = json_deep_copy(common);

		if (json_object_set_new(call, "line", json_integer(entry->line)) != 0)
			status = kw_config_no_memory(group->err);
		else if (store_entry(group, key, entry, call) != 0)
			status = -1;
		else
			status = kw_ini_emit(group->calls, call, group->section->name, group->err);
		json_decref(call);
	}
	json_decref(common);
	return status;
}

static int translate_group(const struct group *group)
{
	const struct kw_ini_section *section = group->section;

	if (section->feature) {
		json_t *call = new_call(group, section->feature, group->begin->section_line);

		return json_array_append_new(group->calls, call) ? kw_config_no_memory(group->err)
								 : 0;
	}
	for (const struct kw_ini_key *key = section->keys; key->name; key++) {
		if (!key->method || (key > section->keys && is_setting_of(key - 1, key->method)))
			continue;
		if ((key->repeats ? translate_lines(group, key) : translate_settings(group, key)) !=
		    0)
			return -1;
	}
	return 0;
}

static int translate_section(struct group *group, const struct kw_ini *ini)
{
	for (size_t next = 0; next < ini->count;) {
		group->begin = &ini->entries[next++];
		if (!is_in(group->begin, group->section))
			continue;
		while (next < ini->count &&
		       (!group->section->repeats ||
			ini->entries[next].section_line == group->begin->section_line))
			next++;
		group->end = ini->entries + next;
		if (translate_group(group) != 0)
			return -1;
	}
	return 0;
}

/* SPDK passes over what it does not know. So do we, but aloud, since it may be a misspelling. */
static bool check_known(const struct kw_source *source, const struct kw_ini_entry *entry)
{
	const struct kw_ini_section *section = kw_ini_sections;

	while (section->name && !is_in(entry, section))
		section++;
	if (section->feature)
		return true;

	const struct kw_ini_key *key = section->name ? find_key(section, entry->key.text) : NULL;

	if (!key || key->warning)
		kw_log(KW_LOG_WARNING, "%s: line %u: ignoring %.64s in [%.64s]: %s", source->path,
		       entry->line, section->has_secrets ? "a line" : entry->key.text,
		       entry->section,
		       key ? key->warning : (section->name ? "no such key" : "no such section"));
	return key != NULL;
}

static int translate(const struct kw_source *source, const struct kw_ini *ini, json_t *calls,
		     struct kw_error *err)
{
	struct group group = {.source = source, .calls = calls, .err = err};
	bool any_known = false;

	for (size_t i = 0; i < ini->count; i++)
		any_known |= check_known(source, &ini->entries[i]);
	if (ini->count > 0 && !any_known)
		return kw_source_fail(
			source, ini->entries[0].key.offset, err,
			"no key in this file is one of SPDK's; is it the right file?");
	for (group.section = kw_ini_sections; group.section->name; group.section++) {
		if (translate_section(&group, ini) != 0)
			return -1;
	}
	return 0;
}

int kw_ini_translate(const struct kw_source *source, json_t *calls, struct kw_error *err)
{
	struct kw_ini ini;
	int status = kw_ini_parse(source, &ini, err);

	if (status == 0)
		status = translate(source, &ini, calls, err);
	free(ini.entries);
	free(ini.words);
	return status;
}

json_t *kw_config_read_section(const char *path, const char *name, struct kw_error *err)
{
	struct kw_source source;
	struct kw_ini ini = {0};
	struct group group = {
		.source = &source, .section = kw_ini_sections, .calls = json_array(), .err = err};

	while (strcmp(group.section->name, name) != 0)
		group.section++;

	int status = kw_source_read(&source, path, err);

	if (status == 0)
		status = group.calls ? kw_ini_parse(&source, &ini, err) : kw_config_no_memory(err);
	for (size_t i = 0; status == 0 && i < ini.count; i++) {
		if (is_in(&ini.entries[i], group.section))
			check_known(&source, &ini.entries[i]);
	}
	if (status == 0)
		status = translate_section(&group, &ini);
	free(ini.entries);
	free(ini.words);
	free(source.text);
	if (status == 0)
		return group.calls;
	json_decref(group.calls);
	return NULL;
}
