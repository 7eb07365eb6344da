/* What is configured, and who may use it. Everything here needs the control lock. */
#pragma once

#include "config/config.h"
#include "net/acceptor.h"
#include "scsi/scsi.h"

#include <stdio.h>

#define KW_ISCSI_NAME_MAX 223
#define KW_ISCSI_CHAP_TEXT_MAX 255

enum kw_iscsi_kind {
	KW_ISCSI_PORTAL_GROUP,
	KW_ISCSI_INITIATOR_GROUP,
	KW_ISCSI_AUTH_GROUP,
	KW_ISCSI_NODE,
};

/* Its settings exist once: as the parameters of the recorded call that would create it. */
struct kw_iscsi_object {
	TAILQ_ENTRY(kw_iscsi_object) link;
	enum kw_iscsi_kind kind;
	json_t *params;
	struct kw_record *record;
};

struct kw_iscsi_portal {
	struct kw_acceptor acceptor;
	uint16_t tag;
};

struct kw_iscsi_portal_group {
	struct kw_iscsi_object object;
	json_t *auth; /* For discovery. NULL leaves it to the options. */
	struct kw_record *auth_record;
	struct kw_record *start_record; /* NULL until it listens. */
	size_t portal_count;
	struct kw_iscsi_portal portals[];
};

struct kw_iscsi_node {
	struct kw_iscsi_object object;
	struct kw_scsi_device *device;
};

static inline const char *kw_iscsi_string(json_t *params, const char *name)
{
	return json_string_value(json_object_get(params, name));
}

static inline uint32_t kw_iscsi_number(json_t *params, const char *name)
{
	return (uint32_t)json_integer_value(json_object_get(params, name));
}

static inline bool kw_iscsi_flag(json_t *params, const char *name)
{
	return json_is_true(json_object_get(params, name));
}

/* objects.c */

#define KW_ISCSI_FOREACH(object, kind)                                           \
	for (struct kw_iscsi_object * (object) = kw_iscsi_first(kind); (object); \
	     (object) = TAILQ_NEXT(object, link))

struct kw_iscsi_object *kw_iscsi_first(enum kw_iscsi_kind kind);
/* These three give NULL if there is none. */
struct kw_iscsi_object *kw_iscsi_group(enum kw_iscsi_kind kind, uint32_t tag);
struct kw_iscsi_portal_group *kw_iscsi_portal_group(uint32_t tag);
struct kw_iscsi_node *kw_iscsi_node(const char *name);
/* The same for a handler, which fails if there is none. */
struct kw_iscsi_object *kw_iscsi_require_group(enum kw_iscsi_kind kind, uint64_t tag,
					       struct kw_error *err);
/* Allocates `size` zeroed bytes that begin with the object. Steals `params`. */
void *kw_iscsi_object_add(enum kw_iscsi_kind kind, size_t size, json_t *params,
			  struct kw_error *err);
void kw_iscsi_object_remove(struct kw_iscsi_object *object);
/* Copies of every object's parameters. */
json_t *kw_iscsi_list(enum kw_iscsi_kind kind, struct kw_error *err);
/* A copy of the list `name`, with `items` added or removed. Each must be new, or there. */
json_t *kw_iscsi_edited(json_t *params, const char *name, json_t *items, bool adds,
			struct kw_error *err);
/* Fills in the error, and is NULL. */
json_t *kw_iscsi_no_memory(struct kw_error *err);

/* options_rpc.c */

/* Borrowed, with every default filled in. */
json_t *kw_iscsi_options(void);
/* Checks the four CHAP parameters, and sets them all in `params`. */
int kw_iscsi_take_chap(const struct kw_args *args, json_t *params, struct kw_error *err);

/* clang-format off */
#define KW_ISCSI_CHAP_PARAMS \
	{"disable_chap", KW_PARAM_BOOL, "-d", .help = "Never use CHAP"}, \
	{"require_chap", KW_PARAM_BOOL, "-r", .help = "Refuse logins without CHAP"}, \
	{"mutual_chap", KW_PARAM_BOOL, "-m", \
	 .help = "With `require_chap`: the initiator must authenticate the target too"}, \
	{"chap_group", KW_PARAM_UINT, "-g", "Tag of the auth group with the secrets", .max = INT32_MAX}
#define KW_ISCSI_TAG_PARAM(most) \
	{"tag", KW_PARAM_UINT, "#1", "The group's number", .required = true, .min = 1, .max = (most)}
/* clang-format on */

/* auth_rpc.c */

/* Before RUNTIME: replaces every auth group with those of the file, or with none if it is NULL. */
int kw_iscsi_load_auth_file(const char *path, struct kw_error *err);

/* access.c */

bool kw_iscsi_is_netmask(const char *text);
/* With no `peer`, the name alone decides. */
bool kw_iscsi_allows(const struct kw_iscsi_object *node, uint32_t portal_tag, const char *initiator,
		     const union kw_address *peer);
/* The entry of an auth group, or NULL. */
json_t *kw_iscsi_secret(uint32_t group_tag, const char *user);

/* node_rpc.c and portal_rpc.c */

/* Takes a group that is going out of every node's maps. `member` is "pg_tag" or "ig_tag". */
void kw_iscsi_unmap(const char *member, uint32_t tag);
void kw_iscsi_node_destroy(struct kw_iscsi_node *node);
void kw_iscsi_portal_group_destroy(struct kw_iscsi_portal_group *group);

/* What the configuration asks of connections. login/ defines these, as it includes this folder. */

const char *kw_iscsi_accept_obstacle(struct kw_acceptor *acceptor);
int kw_iscsi_accept(struct kw_acceptor *acceptor, int fd, const union kw_address *local,
		    const union kw_address *peer);
/*
 * The last step of a handler that may have taken access away: ends the connections that have lost
 * it, waits for their I/O, and gives `true`. Any object may go meanwhile.
 */
json_t *kw_iscsi_enforce(void);
/* Tag 0 stands for every portal group. */
void kw_iscsi_request_logouts(const struct kw_iscsi_node *node, uint32_t portal_tag);
