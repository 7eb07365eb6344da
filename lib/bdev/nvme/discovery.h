/* Attaching whatever a discovery service lists. All of this needs the control lock. */
#pragma once

#include "bdev/nvme/module.h"
#include "nvme/discovery.h"

#define KW_DISCOVERIES_MAX 64
/* The service that was named, and those that referrals lead to. */
#define KW_DISCOVERY_SOURCES_MAX 8
#define KW_DISCOVERY_PATHS_MAX 1024
/* Leaves room for a controller's number. */
#define KW_DISCOVERY_NAME_MAX (KW_CONTROLLER_NAME_MAX - 10)

/* One log that is followed. */
struct kw_source {
	struct kw_transport_id id;
	struct kw_nvme_watch *watch;
	uint64_t version_seen;
	TAILQ_ENTRY(kw_source) link;
};

/* One subsystem at one address. */
struct kw_found {
	struct kw_nvme_entry entry;
	char name[KW_CONTROLLER_NAME_MAX + 1]; /* Of its controller; empty until it has one. */
	struct kw_path *path;		       /* A reference, or NULL. */
	bool is_dismissed;		       /* The user detached it. */
	bool is_listed;
	bool was_reported;
	TAILQ_ENTRY(kw_found) link;
};

TAILQ_HEAD(kw_source_list, kw_source);

struct kw_discovery {
	char name[KW_DISCOVERY_NAME_MAX + 1];
	uint64_t serial; /* Never reused. */
	struct kw_nvme_options options;
	struct kw_source_list sources; /* The first is the one that was named. */
	TAILQ_HEAD(, kw_found) found;
	unsigned int found_count;
	uint32_t next_number;
	bool reported_referrals;
	bool is_full;		     /* Entries were left out. */
	json_t *own_uuid_namespaces; /* See uuid.c. May be NULL. */
	struct kw_record *record;
	TAILQ_ENTRY(kw_discovery) link;
};

/* discovery.c */

/* NULL gives the first, and follows the last. */
struct kw_discovery *kw_discovery_next(const struct kw_discovery *discovery);
/* NULL if it has been stopped. */
struct kw_discovery *kw_discovery_find(uint64_t serial);
/* `options->id` has a numeric address. Does not wait. */
struct kw_discovery *kw_discovery_start(const char *name, const struct kw_nvme_options *options,
					struct kw_error *err);
/* Detaches its paths and frees it. Does not wait. */
void kw_discovery_stop(struct kw_discovery *discovery);
/* Acts on what its logs say now. */
void kw_discovery_tend(struct kw_discovery *discovery);
/* No discovery attaches or detaches anything again. */
void kw_discoveries_halt(void);
/* How to connect to an entry. Fails if that needs a key that the discovery lacks. */
int kw_discovery_options(const struct kw_discovery *discovery, const struct kw_nvme_entry *entry,
			 struct kw_nvme_options *options, struct kw_error *err);
/* Whether each log and each subsystem has been reached, or tried in vain. */
bool kw_discovery_has_tried_all(const struct kw_discovery *discovery);

static inline const struct kw_nvme_listing *
kw_discovery_listing(const struct kw_discovery *discovery)
{
	return kw_nvme_watch_listing(TAILQ_FIRST(&discovery->sources)->watch);
}

/* discovered.c */

/* Adds it if it is new. NULL if there is no room. */
struct kw_found *kw_found_for(struct kw_discovery *discovery, const struct kw_nvme_entry *entry);
/* Takes in the sources' entries. */
void kw_found_update(struct kw_discovery *discovery);
/* Attaches what is listed, again if it was given up, and detaches what is not. */
void kw_found_tend(struct kw_discovery *discovery);
bool kw_found_are_tried(const struct kw_discovery *discovery);
void kw_found_update_disks(const struct kw_discovery *discovery);
void kw_found_remove_all(struct kw_discovery *discovery, bool detaches);

/* discovery_handover.c and handover.c */

json_t *kw_discoveries_offer(void);
/* What that gave for one discovery, or NULL. */
json_t *kw_discovery_offered(const char *name);
/* These two make a new discovery, and a new source, like the predecessor's. */
int kw_discovery_inherit(struct kw_discovery *discovery, struct kw_error *err);
int kw_source_inherit(const struct kw_discovery *discovery, struct kw_source *source,
		      struct kw_error *err);
