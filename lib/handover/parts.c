/* The modules that take part in a hand-over, and each of its steps across them. */
#include "handover/steps.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static TAILQ_HEAD(part_list, kw_handover_part) parts = TAILQ_HEAD_INITIALIZER(parts);
static json_t *remarks;
static json_t *offered;
static atomic_bool inheriting;

#define GOING_DOWN(part) TAILQ_FOREACH(part, &parts, link)
#define GOING_UP(part) TAILQ_FOREACH_REVERSE(part, &parts, part_list, link)

void kw_handover_register(struct kw_handover_part *part)
{
	struct kw_handover_part *next;

	GOING_DOWN(next) {
		if (next->rank > part->rank) {
			TAILQ_INSERT_BEFORE(next, part, link);
			return;
		}
	}
	TAILQ_INSERT_TAIL(&parts, part, link);
}

/* The predecessor */

void kw_handover_remark(const char *format, ...)
{
	char text[512];
	va_list values;

	va_start(values, format);
	vsnprintf(text, sizeof(text), format, values);
	va_end(values);
	kw_log(KW_LOG_NOTICE, "%s", text);
	json_array_append_new(remarks, json_string(text));
}

json_t *kw_parts_remarks(void)
{
	return json_incref(remarks);
}

/* With no parcel, the offers. */
static json_t *collect(struct kw_parcel *parcel, struct kw_error *err)
{
	json_t *contents = json_object();
	struct kw_handover_part *part;

	/* This stands if a part fails only to allocate. */
	kw_error_set(err, -ENOMEM, "no memory for the hand-over");
	GOING_DOWN(part) {
		json_t *content = json_null();

		if (parcel && part->pack)
			content = part->pack(parcel, err);
		else if (!parcel && part->offer)
			content = part->offer(err);
		if (!json_is_null(content) && json_object_set_new(contents, part->name, content)) {
			json_decref(contents);
			return NULL;
		}
	}
	return contents;
}

json_t *kw_parts_offer(struct kw_error *err)
{
	json_decref(remarks);
	remarks = json_array();
	return collect(NULL, err);
}

int kw_parts_wind_down(struct kw_error *err)
{
	struct kw_handover_part *part;

	GOING_DOWN(part) {
		if (part->wind_down && part->wind_down(err) < 0)
			return -1;
	}
	return 0;
}

int kw_parts_pause(struct kw_error *err)
{
	struct kw_handover_part *part;

	GOING_DOWN(part) {
		if (part->pause && part->pause(err) < 0)
			return -1;
	}
	return 0;
}

json_t *kw_parts_pack(struct kw_parcel *parcel, struct kw_error *err)
{
	return collect(parcel, err);
}

void kw_parts_resume(void)
{
	struct kw_handover_part *part;

	GOING_UP(part) {
		if (part->resume)
			part->resume();
	}
}

void kw_parts_let_go(pid_t successor)
{
	struct kw_handover_part *part;

	GOING_DOWN(part) {
		if (part->let_go)
			part->let_go(successor);
	}
}

/* The successor */

bool kw_handover_is_inheriting(void)
{
	return inheriting;
}

json_t *kw_handover_offered(const char *name)
{
	return json_object_get(offered, name);
}

static bool can_take(const char *name, bool is_packed)
{
	struct kw_handover_part *part;

	GOING_DOWN(part) {
		if (strcmp(part->name, name) == 0)
			return !is_packed || part->unpack;
	}
	return false;
}

/* To ignore a part would lose what it holds. */
static int check_names(json_t *contents, bool is_packed, struct kw_error *err)
{
	const char *name;
	json_t *content;

	json_object_foreach(contents, name, content) {
		if (!can_take(name, is_packed))
			return kw_fail(err, -EPROTONOSUPPORT,
				       "this release cannot take over '%s'; use a later one", name);
	}
	return 0;
}

int kw_parts_inherit(json_t *offers, struct kw_error *err)
{
	offered = offers;
	inheriting = true;
	return check_names(offers, false, err);
}

int kw_parts_unpack(json_t *contents, struct kw_parcel *parcel, struct kw_error *err)
{
	struct kw_handover_part *part;

	if (check_names(contents, true, err) < 0)
		return -1;
	GOING_UP(part) {
		json_t *content = json_object_get(contents, part->name);

		if (content && part->unpack(content, parcel, err) < 0) {
			kw_error_prefix(err, "%s", part->name);
			return -1;
		}
	}
	return 0;
}

void kw_parts_start(void)
{
	struct kw_handover_part *part;

	inheriting = false;
	GOING_UP(part) {
		if (part->start)
			part->start();
	}
}

void kw_parts_take_up(void)
{
	struct kw_handover_part *part;

	GOING_UP(part) {
		if (part->take_up)
			part->take_up();
	}
	offered = NULL;
}
