/* The target's objects. They belong to control code, under its lock, unless a comment differs. */
#pragma once

#include "config/config.h"
#include "keyring/keyring.h"
#include "nvmf/accounts.h"
#include "nvmf/transport.h"

TAILQ_HEAD(kw_queue_list, kw_nvmf_queue);

/* Groups: the target's part of one reactor. */

struct kw_group {
	_Alignas(KW_CACHE_LINE) struct kw_reactor *reactor;
	unsigned int index; /* Of a pinned reactor. */
	int node;

	/* The reactor's. */
	struct kw_queue_list queues;
	uint32_t unconnected;
	uint64_t executed_io;
	LIST_HEAD(, kw_req) guarded; /* The pending requests that a fence may wait for. */

	/* By kind: I/O queues, then admin queues. */
	uint32_t placed_now[2];
	uint64_t placed_ever[2];
};

int kw_groups_start(struct kw_error *err);
void kw_groups_stop(void);
struct kw_group *kw_group_at(unsigned int index);
/* Where queues wait for their Connect. */
struct kw_group *kw_service_group(void);
/* Returns once every pinned reactor has let go of what was unpublished before the call. */
void kw_groups_synchronize(void);
/* Chooses a group with the fewest queues of the kind, and counts one more there. */
struct kw_group *kw_group_place(bool admin, int near_node);
void kw_group_unplace(struct kw_group *group, bool admin);

/* The target as a whole */

enum kw_discovery_filter {
	KW_MATCH_TRANSPORT = 0x1,
	KW_MATCH_ADDRESS = 0x2,
	KW_MATCH_PORT = 0x4,
};

#define KW_MAX_SUBSYSTEMS 16384
/* Each TCP connection has a mapping, of which Linux allows a process 65,530 by default. */
#define KW_DEFAULT_MAX_CONNECTIONS 32768
/* That a subsystem lists, or that a namespace is shown to. */
#define KW_MAX_HOSTS 4096

struct kw_target {
	TAILQ_HEAD(, kw_nvmf_transport) transports;
	TAILQ_HEAD(, kw_port) ports;
	TAILQ_HEAD(, kw_subsystem) subsystems; /* The discovery subsystem is always the first. */
	uint32_t subsystem_count;	       /* Without that one. */
	uint32_t max_subsystems;
	uint32_t connection_count; /* The queues of all controllers. */
	uint32_t max_connections;
	struct kw_record *discovery_deletion; /* Not NULL while there is to be no discovery. */
	unsigned int discovery_filter;
	uint64_t discovery_generation;
	cpu_set_t serving_cpus;	   /* Empty means every reactor. */
	unsigned int draining;	   /* Namespaces that are removed but not yet freed. */
	atomic_uint unconnected;   /* Any thread's. */
	atomic_uint queues_in_use; /* Any thread's. */
};

extern struct kw_target kw_target;

/* Each fills in the error and returns NULL if there is none by that name. */
const struct kw_nvmf_transport_ops *kw_transport_type(const char *name, struct kw_error *err);
struct kw_nvmf_transport *kw_transport_find(const char *name, struct kw_error *err);
/* Takes a transport with its options and settings, and destroys it if this fails. */
int kw_transport_add(struct kw_nvmf_transport *transport, struct kw_error *err);

/* Subsystems */

#define KW_MAX_NAMESPACES 65536
#define KW_SERIAL_LENGTH 20
#define KW_MODEL_LENGTH 40

enum kw_host_key_role {
	KW_HOST_DHCHAP_KEY,
	KW_HOST_DHCHAP_CTRLR_KEY,
	KW_HOST_PSK,
	KW_HOST_KEY_ROLES,
};

/* A reference, or NULL, for each role. */
struct kw_host_keys {
	struct kw_key *of[KW_HOST_KEY_ROLES];
};

/* Replaces one key with the one, if any, that the role's parameter names. */
int kw_host_key_arg(const struct kw_args *args, enum kw_host_key_role role,
		    struct kw_host_keys *keys, struct kw_error *err);
void kw_host_keys_copy(struct kw_host_keys *copy, const struct kw_host_keys *keys);
void kw_host_keys_release(struct kw_host_keys *keys);
/* Adds their names to the object and returns it, or frees it and returns NULL. */
json_t *kw_host_keys_describe(json_t *object, const struct kw_host_keys *keys);

struct kw_allowed_host {
	char nqn[KW_NQN_MAX + 1];
	struct kw_host_keys keys;
	struct kw_tls_grant *tls_grant; /* NULL unless it has a psk. */
	struct kw_record *record;
	TAILQ_ENTRY(kw_allowed_host) link;
};

struct kw_subsystem_options {
	char nqn[KW_NQN_MAX + 1];
	char serial[KW_SERIAL_LENGTH + 1];
	char model[KW_MODEL_LENGTH + 1];
	bool allow_any_host;
	bool ana_reporting;
	uint32_t max_namespaces;
	uint16_t min_cntlid;
	uint16_t max_cntlid;
	uint32_t max_discard_blocks;
	uint8_t write_zeroes_limit; /* As a power of two of 4 KiB. */
};

struct kw_subsystem {
	struct kw_subsystem_options options; /* First, so that its NQN is the key of the index. */
	/* By NSID less one. Reactors read it, and keep what they find only until they return. */
	struct kw_namespace *_Atomic *namespaces;
	_Atomic uint32_t highest_nsid; /* That there has ever been. */
	TAILQ_HEAD(, kw_allowed_host) hosts;
	uint32_t host_count;
	TAILQ_HEAD(, kw_listener) listeners;
	TAILQ_HEAD(, kw_nvmf_ctrlr) ctrlrs;
	struct kw_accounts accounts;
	uint16_t last_cntlid;
	unsigned int references;
	unsigned int draining; /* Controllers and namespaces that are ended but not yet freed. */
	struct kw_record *record;
	TAILQ_ENTRY(kw_subsystem) link;
};

struct kw_subsystem *kw_discovery_subsystem(void);
struct kw_subsystem *kw_subsystem_find(const char *nqn);
struct kw_subsystem *kw_subsystem_create(const struct kw_subsystem_options *options,
					 struct kw_error *err);
/* Ends its controllers and removes its listeners, hosts and namespaces. */
void kw_subsystem_empty(struct kw_subsystem *subsystem);
void kw_subsystem_delete(struct kw_subsystem *subsystem);
void kw_subsystem_hold(struct kw_subsystem *subsystem);
void kw_subsystem_release(struct kw_subsystem *subsystem);
/*
 * Waits, without the lock, for what was ended to finish its I/O. False, after a warning, if time
 * ran out. The subsystem may be gone afterwards.
 */
bool kw_subsystem_drain(struct kw_subsystem *subsystem, uint32_t timeout_ms);

/* Returns the parameters of a call to be recorded, with free_form_nqn if this name needs it. */
json_t *kw_note_free_form(json_t *params, const char *nqn);

struct kw_allowed_host *kw_host_find(const struct kw_subsystem *subsystem, const char *nqn);
bool kw_subsystem_admits(const struct kw_subsystem *subsystem, const char *hostnqn);
int kw_host_add(struct kw_subsystem *subsystem, const char *nqn, const struct kw_host_keys *keys,
		struct kw_error *err);
int kw_host_set_keys(const struct kw_subsystem *subsystem, struct kw_allowed_host *host,
		     const struct kw_host_keys *keys, struct kw_error *err);
/* Also ends the host's controllers. */
void kw_host_remove(struct kw_subsystem *subsystem, struct kw_allowed_host *host);

static inline bool kw_is_discovery(const struct kw_subsystem *subsystem)
{
	return subsystem == kw_discovery_subsystem();
}

/* Listeners */

/* An address on which a transport listens, for one subsystem or many. */
struct kw_port {
	struct kw_nvmf_transport *transport;
	union kw_address address;
	uint16_t id;
	bool is_secure; /* It serves TLS, and nothing else. */
	unsigned int users;
	void *listening;
	TAILQ_ENTRY(kw_port) link;
};

struct kw_listener {
	struct kw_port *port;
	struct kw_record *record;
	TAILQ_ENTRY(kw_listener) link;
	bool is_leaving;
	uint8_t ana_states[]; /* With ANA: by group less one. */
};

struct kw_port *kw_port_find(const struct kw_nvmf_transport *transport,
			     const union kw_address *address);
struct kw_listener *kw_listener_find(const struct kw_subsystem *subsystem,
				     const struct kw_nvmf_transport *transport,
				     const union kw_address *address);
int kw_listener_add(struct kw_subsystem *subsystem, struct kw_nvmf_transport *transport,
		    const union kw_address *address, bool secure, struct kw_error *err);
/* Also ends the controllers that came through it. */
void kw_listener_remove(struct kw_subsystem *subsystem, struct kw_listener *listener);
/* The port by which this queue may reach the subsystem, or NULL. */
const struct kw_port *kw_port_for(const struct kw_subsystem *subsystem,
				  const struct kw_nvmf_queue *queue);
json_t *kw_address_describe(const struct kw_nvmf_transport_ops *type,
			    const union kw_address *address);

/* TLS */

/* Lets handshakes find the host's psk, if it has one, until kw_tls_revoke(). */
int kw_tls_grant(const struct kw_subsystem *subsystem, struct kw_allowed_host *host,
		 struct kw_error *err);
void kw_tls_revoke(struct kw_allowed_host *host);
/* Why the queue's session, or the lack of one, does not allow this Connect. NULL if it does. */
const char *kw_tls_objection(const struct kw_nvmf_queue *queue, const struct kw_port *port,
			     const struct kw_subsystem *subsystem, const char *hostnqn);
bool kw_has_secure_listener(const struct kw_subsystem *subsystem);
/* Whether the subsystem may listen there in that way. */
int kw_tls_check_listener(const struct kw_subsystem *subsystem,
			  const struct kw_nvmf_transport *transport,
			  const union kw_address *address, bool secure, struct kw_error *err);

/* Namespaces */

struct kw_namespace_ids {
	uint8_t uuid[16];
	uint8_t nguid[16];
	uint8_t eui64[8]; /* All zeros if it has none. */
};

struct kw_namespace_access {
	uint32_t ana_group; /* 0 takes the NSID. */
	bool is_masked;
	bool has_local_reservations;
	struct kw_reservations *reservations;
};

struct kw_viewer {
	char nqn[KW_NQN_MAX + 1];
	struct kw_record *record;
	LIST_ENTRY(kw_viewer) link;
};

struct kw_namespace_channel {
	struct kw_bdev_channel *channel;
	struct kw_namespace *ns;
	struct kw_task closed;
};

/* Reactors read the first group of fields, and their own channel; only `reserved` changes. */
struct kw_namespace {
	uint64_t serial; /* Tells it from a successor with the same NSID. */
	const struct kw_bdev_info *info;
	const struct kw_reservation *_Atomic reserved; /* NULL unless somebody holds one. */
	uint32_t nsid;
	uint8_t block_shift;
	bool is_guarded;	     /* A controller may lack access to it. */
	bool has_local_reservations; /* The user wants them even on a shared bdev. */

	struct kw_namespace_ids ids;
	struct kw_subsystem *subsystem;
	struct kw_bdev_handle *handle;
	struct kw_reservations *reservations;
	struct kw_record *record;
	uint32_t ana_group;
	bool is_masked; /* Only its viewers see it. */
	LIST_HEAD(, kw_viewer) viewers;
	uint32_t viewer_count;
	bool removed;
	unsigned int open_channels;
	struct kw_namespace_channel channels[]; /* By the group's index. */
};

/* An `nsid` of 0 takes the lowest free one; a UUID or NGUID of zeros is derived from the bdev. */
struct kw_namespace *kw_namespace_add(struct kw_subsystem *subsystem, const char *bdev_name,
				      uint32_t nsid, const struct kw_namespace_ids *ids,
				      const struct kw_namespace_access *access,
				      struct kw_error *err);
void kw_namespace_remove(struct kw_namespace *ns);
json_t *kw_namespace_describe(const struct kw_namespace *ns);
/* As nvmf_subsystem_add_ns must be given it at the next start. */
json_t *kw_namespace_describe_for_record(const struct kw_namespace *ns);
/* Any thread: the first namespace above `nsid`, or NULL. */
struct kw_namespace *kw_namespace_after(const struct kw_subsystem *subsystem, uint32_t nsid);

#define KW_FOREACH_NAMESPACE(ns, subsystem)               \
	for ((ns) = kw_namespace_after(subsystem, 0); ns; \
	     (ns) = kw_namespace_after(subsystem, (ns)->nsid))

/* Any thread. NULL for any NSID that is not in use. */
static inline struct kw_namespace *kw_namespace_find(const struct kw_subsystem *subsystem,
						     uint32_t nsid)
{
	if (kw_unlikely(nsid - 1 >= subsystem->options.max_namespaces))
		return NULL;
	return atomic_load_explicit(&subsystem->namespaces[nsid - 1], memory_order_acquire);
}

/* Counts a change of what the discovery log lists, and tells the hosts that asked. */
void kw_discovery_changed(void);
