/* The record: the calls that would rebuild the wanted configuration. */
#include "config/record.h"

#include <errno.h>
#include <stdlib.h>

struct kw_record {
	TAILQ_ENTRY(kw_record) link;
	enum kw_record_section section;
	const char *method;
	json_t *params;
};

#define EMPTY_SECTION(section) [section] = TAILQ_HEAD_INITIALIZER(sections[section])

static TAILQ_HEAD(, kw_record) sections[] = {
	EMPTY_SECTION(KW_RECORD_BDEV_OPTIONS),	 EMPTY_SECTION(KW_RECORD_BDEV),
	EMPTY_SECTION(KW_RECORD_NVMF_OPTIONS),	 EMPTY_SECTION(KW_RECORD_NVMF),
	EMPTY_SECTION(KW_RECORD_NVMF_LISTENERS),
};

struct kw_record *kw_record_add(enum kw_record_section section, const char *method, json_t *params,
				struct kw_error *err)
{
	/* NULL is what jansson gives a caller who could not build the parameters. */
	struct kw_record *record = params ? malloc(sizeof(*record)) : NULL;

	if (!record) {
		json_decref(params);
		kw_error_set(err, -ENOMEM, "no memory to record %s in the configuration", method);
		return NULL;
	}
	*record = (struct kw_record){.section = section, .method = method, .params = params};
	TAILQ_INSERT_TAIL(&sections[section], record, link);
	return record;
}

int kw_record_set(struct kw_record *record, const char *name, json_t *value, struct kw_error *err)
{
	if (json_object_set_new(record->params, name, value) != 0)
		return kw_fail(err, -ENOMEM, "no memory to record %s of %s in the configuration",
			       name, record->method);
	return 0;
}

void kw_record_drop(struct kw_record *record)
{
	if (!record)
		return;
	TAILQ_REMOVE(&sections[record->section], record, link);
	json_decref(record->params);
	free(record);
}

int kw_record_save(enum kw_record_section section, json_t *calls)
{
	const struct kw_record *record;

	TAILQ_FOREACH(record, &sections[section], link) {
		json_t *call =
			json_pack("{s:s, s:O}", "method", record->method, "params", record->params);

		if (json_array_append_new(calls, call) != 0)
			return -1;
	}
	return 0;
}
