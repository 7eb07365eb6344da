/* The record: the calls that would rebuild the wanted configuration. */
#include "config/record.h"
#include "config/kept.h"
#include "util/json.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define EMPTY_SECTION(section) [section] = TAILQ_HEAD_INITIALIZER(sections[section])

static TAILQ_HEAD(, kw_record) sections[] = {
	EMPTY_SECTION(KW_RECORD_KEYRING),	EMPTY_SECTION(KW_RECORD_BDEV_OPTIONS),
	EMPTY_SECTION(KW_RECORD_BDEV),		EMPTY_SECTION(KW_RECORD_NVMF_OPTIONS),
	EMPTY_SECTION(KW_RECORD_NVMF),		EMPTY_SECTION(KW_RECORD_NVMF_LISTENERS),
	EMPTY_SECTION(KW_RECORD_VHOST_BLK),	EMPTY_SECTION(KW_RECORD_VHOST_SCSI),
	EMPTY_SECTION(KW_RECORD_ISCSI_OPTIONS), EMPTY_SECTION(KW_RECORD_ISCSI_GROUPS),
	EMPTY_SECTION(KW_RECORD_ISCSI_NODES),	EMPTY_SECTION(KW_RECORD_ISCSI_PORTALS),
	EMPTY_SECTION(KW_RECORD_WITHDRAWN),
};

static uint64_t generation;
static _Thread_local uint64_t own_changes;
static size_t count;
static void (*watcher)(void);

void kw_record_watch(void (*changed)(void))
{
	watcher = changed;
}

static void note_change(struct kw_record *record)
{
	record->version = ++generation;
	own_changes++;
	if (watcher)
		watcher();
}

uint64_t kw_record_generation(void)
{
	return generation;
}

uint64_t kw_record_own_changes(void)
{
	return own_changes;
}

struct kw_record *kw_record_add(enum kw_record_section section, const char *method, json_t *params,
				struct kw_error *err)
{
	/* A caller who ran out of memory has no parameters, or only some of them. */
	struct kw_record *record = !kw_json_ran_out() && params ? malloc(sizeof(*record)) : NULL;

	if (!record) {
		json_decref(params);
		kw_error_set(err, -ENOMEM, "no memory to record %s in the configuration", method);
		return NULL;
	}
	*record = (struct kw_record){.section = section, .method = method, .params = params};
	TAILQ_INSERT_TAIL(&sections[section], record, link);
	count++;
	note_change(record);
	return record;
}

int kw_record_set(struct kw_record *record, const char *name, json_t *value, struct kw_error *err)
{
	if (kw_json_ran_out()) {
		json_decref(value);
		value = NULL;
	}
	if (json_object_set_new(record->params, name, value) != 0)
		return kw_fail(err, -ENOMEM, "no memory to record %s of %s in the configuration",
			       name, record->method);
	note_change(record);
	return 0;
}

int kw_record_set_all(struct kw_record *record, json_t *changes, struct kw_error *err)
{
	json_t *params = json_copy(record->params);
	bool is_whole = json_object_update(params, changes) == 0 && !kw_json_ran_out();
	const char *name;
	json_t *value;

	json_object_foreach(changes, name, value) {
		if (json_is_null(value))
			json_object_del(params, name);
	}
	json_decref(changes);
	if (!is_whole) {
		json_decref(params);
		return kw_fail(err, -ENOMEM, "no memory to record a change of %s", record->method);
	}
	json_decref(record->params);
	record->params = params;
	note_change(record);
	return 0;
}

void kw_record_unset(struct kw_record *record, const char *name)
{
	json_object_del(record->params, name);
	note_change(record);
}

void kw_record_move_after(struct kw_record *record, struct kw_record *earlier)
{
	TAILQ_REMOVE(&sections[record->section], record, link);
	TAILQ_INSERT_AFTER(&sections[record->section], earlier, record, link);
	note_change(record);
}

void kw_record_move_to_end(struct kw_record *record)
{
	TAILQ_REMOVE(&sections[record->section], record, link);
	TAILQ_INSERT_TAIL(&sections[record->section], record, link);
	note_change(record);
}

void kw_record_withdraw(struct kw_record *record)
{
	kw_kept_calls_follow_removal();
	TAILQ_REMOVE(&sections[record->section], record, link);
	record->section = KW_RECORD_WITHDRAWN;
	TAILQ_INSERT_TAIL(&sections[record->section], record, link);
	note_change(record);
}

void kw_record_drop(struct kw_record *record)
{
	if (!record)
		return;
	kw_kept_calls_follow_removal();
	kw_kept_calls_rescue(record);
	note_change(record);
	TAILQ_REMOVE(&sections[record->section], record, link);
	json_decref(record->params);
	json_decref(record->last_seen);
	free(record);
	count--;
}

size_t kw_record_count(void)
{
	return count;
}

struct kw_record *kw_record_next(const struct kw_record *record)
{
	struct kw_record *next = record ? TAILQ_NEXT(record, link) : NULL;

	for (size_t i = record ? record->section + 1 : 0; !next && i < KW_RECORD_WITHDRAWN; i++)
		next = TAILQ_FIRST(&sections[i]);
	return next;
}

void kw_record_notice_edits(void)
{
	struct kw_record *record;

	for (size_t i = KW_RECORD_ISCSI_OPTIONS; i <= KW_RECORD_ISCSI_NODES; i++) {
		TAILQ_FOREACH(record, &sections[i], link) {
			if (json_equal(record->params, record->last_seen))
				continue;
			json_decref(record->last_seen);
			record->last_seen = json_deep_copy(record->params);
			record->version = ++generation;
		}
	}
}

static bool has_waiting_twin(const struct kw_record *group)
{
	const struct kw_record *other;

	TAILQ_FOREACH(other, &sections[KW_RECORD_ISCSI_NODES], link) {
		if (strcmp(other->method, group->method) == 0 &&
		    json_equal(json_object_get(other->params, "tag"),
			       json_object_get(group->params, "tag")))
			return true;
	}
	return false;
}

void kw_record_withdraw_replaced(void)
{
	struct kw_record *group;
	struct kw_record *next;

	TAILQ_FOREACH_SAFE(group, &sections[KW_RECORD_ISCSI_GROUPS], link, next) {
		if (has_waiting_twin(group))
			kw_record_withdraw(group);
	}
}

int kw_record_save(enum kw_record_section section, bool only_live, json_t *calls)
{
	const struct kw_record *record;

	TAILQ_FOREACH(record, &sections[section], link) {
		if (only_live && record->is_only_wanted)
			continue;

		json_t *call =
			json_pack("{s:s, s:O}", "method", record->method, "params", record->params);

		if (json_array_append_new(calls, call) != 0)
			return -1;
	}
	return 0;
}
