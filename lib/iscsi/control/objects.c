/* The lists of groups and target nodes. */
#include "iscsi/control/control.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MAX_OBJECTS 4096 /* Of each kind. */
#define MAX_LIST_LENGTH 1024
#define KIND(kind, ...) [kind] = {TAILQ_HEAD_INITIALIZER(kinds[kind].objects), __VA_ARGS__}

static struct {
	TAILQ_HEAD(, kw_iscsi_object) objects;
	const char *noun;
	const char *method;
	enum kw_record_section section;
	unsigned int count;
} kinds[] = {
	KIND(KW_ISCSI_PORTAL_GROUP, "portal", "iscsi_create_portal_group", KW_RECORD_ISCSI_GROUPS),
	KIND(KW_ISCSI_INITIATOR_GROUP, "initiator", "iscsi_create_initiator_group",
	     KW_RECORD_ISCSI_GROUPS),
	KIND(KW_ISCSI_AUTH_GROUP, "auth", "iscsi_create_auth_group", KW_RECORD_ISCSI_GROUPS),
	KIND(KW_ISCSI_NODE, NULL, "iscsi_create_target_node", KW_RECORD_ISCSI_NODES),
};

json_t *kw_iscsi_no_memory(struct kw_error *err)
{
	return kw_rpc_fail(err, KW_RPC_INTERNAL_ERROR, "No memory for the iSCSI configuration");
}

struct kw_iscsi_object *kw_iscsi_first(enum kw_iscsi_kind kind)
{
	return TAILQ_FIRST(&kinds[kind].objects);
}

struct kw_iscsi_object *kw_iscsi_group(enum kw_iscsi_kind kind, uint32_t tag)
{
	KW_ISCSI_FOREACH(group, kind) {
		if (kw_iscsi_number(group->params, "tag") == tag)
			return group;
	}
	return NULL;
}

struct kw_iscsi_portal_group *kw_iscsi_portal_group(uint32_t tag)
{
	return (struct kw_iscsi_portal_group *)kw_iscsi_group(KW_ISCSI_PORTAL_GROUP, tag);
}

struct kw_iscsi_node *kw_iscsi_node(const char *name)
{
	KW_ISCSI_FOREACH(node, KW_ISCSI_NODE) {
		if (strcasecmp(kw_iscsi_string(node->params, "name"), name) == 0)
			return (struct kw_iscsi_node *)node;
	}
	return NULL;
}

struct kw_iscsi_object *kw_iscsi_require_group(enum kw_iscsi_kind kind, uint64_t tag,
					       struct kw_error *err)
{
	struct kw_iscsi_object *group = kw_iscsi_group(kind, (uint32_t)tag);

	if (!group)
		kw_error_set(err, KW_RPC_INVALID_PARAMS,
			     "there is no %s group %" PRIu64 "; see iscsi_get_%s_groups",
			     kinds[kind].noun, tag, kinds[kind].noun);
	return group;
}

void *kw_iscsi_object_add(enum kw_iscsi_kind kind, size_t size, json_t *params,
			  struct kw_error *err)
{
	uint32_t tag = kw_iscsi_number(params, "tag");

	if (tag && kw_iscsi_group(kind, tag)) {
		json_decref(params);
		return kw_rpc_fail(err, KW_RPC_INVALID_PARAMS,
				   "%s group %u already exists; choose another tag",
				   kinds[kind].noun, tag);
	}
	if (kinds[kind].count >= MAX_OBJECTS) {
		json_decref(params);
		return kw_rpc_fail(err, KW_RPC_INTERNAL_ERROR,
				   "%s has made %d already, which is the most; delete one",
				   kinds[kind].method, MAX_OBJECTS);
	}

	struct kw_record *record =
		kw_record_add(kinds[kind].section, kinds[kind].method, params, err);
	struct kw_iscsi_object *object = record ? calloc(1, size) : NULL;

	if (!object) {
		kw_record_drop(record);
		return kw_iscsi_no_memory(err);
	}
	*object = (struct kw_iscsi_object){.kind = kind, .params = params, .record = record};
	TAILQ_INSERT_TAIL(&kinds[kind].objects, object, link);
	kinds[kind].count++;
	return object;
}

void kw_iscsi_object_remove(struct kw_iscsi_object *object)
{
	TAILQ_REMOVE(&kinds[object->kind].objects, object, link);
	kinds[object->kind].count--;
	kw_record_drop(object->record);
	free(object);
}

json_t *kw_iscsi_list(enum kw_iscsi_kind kind, struct kw_error *err)
{
	json_t *list = json_array();

	KW_ISCSI_FOREACH(object, kind) {
		json_t *entry = json_deep_copy(object->params);

		json_object_del(entry, "wait");
		if (json_array_append_new(list, entry) != 0) {
			json_decref(list);
			return kw_iscsi_no_memory(err);
		}
	}
	return list;
}

/* The list's size if the item is not in it. Names are the same in any case. */
static size_t index_of(json_t *list, json_t *item)
{
	size_t index;
	json_t *entry;

	json_array_foreach(list, index, entry) {
		if (json_is_string(item)
			    ? strcasecmp(json_string_value(entry), json_string_value(item)) == 0
			    : json_equal(entry, item))
			break;
	}
	return index;
}

json_t *kw_iscsi_edited(json_t *params, const char *name, json_t *items, bool adds,
			struct kw_error *err)
{
	json_t *list = params ? json_copy(json_object_get(params, name)) : json_array();
	size_t index;
	json_t *item;

	json_array_foreach(items, index, item) {
		size_t place = index_of(list, item);
		const char *fault = NULL;

		if (adds == (place < json_array_size(list)))
			fault = adds ? "is in the list already" : "is not in the list";
		else if (adds && place == MAX_LIST_LENGTH)
			fault = "would make the list longer than 1024";
		else if (adds ? json_array_append(list, item) : json_array_remove(list, place))
			fault = "needs more memory than there is";
		if (fault) {
			json_decref(list);
			return kw_rpc_fail(err, KW_RPC_INVALID_PARAMS, "%s[%zu] %s", name, index,
					   fault);
		}
	}
	return list ? list : kw_iscsi_no_memory(err);
}
