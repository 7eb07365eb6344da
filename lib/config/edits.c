/* The difference between the record and what is on disk, as edits to a list of calls. */
#include "config/record.h"
#include "config/store.h"

#include <stdlib.h>

/* The versions of the records that are on disk, in their order. */
static uint64_t *saved;
static size_t saved_count;
static size_t capacity;
static uint64_t saved_generation;

static bool make_room(void)
{
	if (kw_record_count() <= capacity)
		return true;

	uint64_t *larger = reallocarray(saved, 2 * kw_record_count(), sizeof(*saved));

	if (!larger)
		return false;
	saved = larger;
	capacity = 2 * kw_record_count();
	return true;
}

static json_t *insertion(size_t at, const struct kw_record *record)
{
	return json_pack("{sI s{ss ss sO}}", "at", (json_int_t)at, "insert", "subsystem",
			 kw_config_part_name(record->section), "method", record->method, "params",
			 record->params);
}

/* A record gets a new version when it moves, so those with an old one are still in order. */
json_t *kw_edits_collect(void)
{
	if (kw_rpc_in_startup())
		kw_record_withdraw_replaced();
	kw_record_notice_edits();

	json_t *edits = json_array();
	const struct kw_record *record = kw_record_next(NULL);
	int status = edits && make_room() ? 0 : -1;
	size_t old = 0;

	for (size_t at = 0; status == 0 && (record || old < saved_count);) {
		if (record && record->version > saved_generation) {
			status = json_array_append_new(edits, insertion(at, record));
		} else if (!record || saved[old] != record->version) {
			status = json_array_append_new(
				edits, json_pack("{sI sb}", "at", (json_int_t)at, "remove", true));
			old++;
			continue;
		} else {
			old++;
		}
		record = kw_record_next(record);
		at++;
	}
	if (status == 0)
		return edits;
	json_decref(edits);
	return NULL;
}

void kw_edits_settle(void)
{
	saved_count = 0;
	for (const struct kw_record *record = NULL; (record = kw_record_next(record));)
		saved[saved_count++] = record->version;
	saved_generation = kw_record_generation();
}

static bool apply(json_t *calls, json_t *edit, json_t *place)
{
	json_t *call = json_object_get(edit, "insert");
	const char *text;
	json_int_t at;

	if (json_unpack(edit, "{sI}", "at", &at) != 0 || at < 0)
		return false;
	if (json_is_true(json_object_get(edit, "remove")))
		return json_array_remove(calls, (size_t)at) == 0;
	return json_unpack(call, "{ss ss s{}}", "subsystem", &text, "method", &text, "params") ==
		       0 &&
	       json_object_update(call, place) == 0 &&
	       json_array_insert(calls, (size_t)at, call) == 0;
}

bool kw_edits_apply(json_t *calls, json_t *edits, json_t *place)
{
	size_t index;
	json_t *edit;

	json_array_foreach(edits, index, edit) {
		if (!apply(calls, edit, place))
			return false;
	}
	return json_is_array(edits);
}
