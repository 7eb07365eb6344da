/* Reading the record back, for this folder alone. All of it needs the control lock. */
#pragma once

#include "config/config.h"

/* The key beside "subsystems" that marks a state file. */
#define KW_STATE_VERSION_KEY "keelway_state_version"
#define KW_STATE_VERSION 1
/* It is saved for SPDK's sake, and is never in the record. */
#define KW_CLOSING_BDEV_METHOD "bdev_wait_for_examine"

struct kw_record {
	TAILQ_ENTRY(kw_record) link;
	enum kw_record_section section;
	const char *method;
	json_t *params;
	uint64_t version;    /* The generation in which it was last changed or moved. */
	json_t *last_seen;   /* For kw_record_notice_edits(). */
	bool is_only_wanted; /* The call has not been made, or what it made is lost. */
};

/* In the order of saving. NULL gives the first. */
struct kw_record *kw_record_next(const struct kw_record *record);
size_t kw_record_count(void);
/* How often the calling thread has changed the record. */
uint64_t kw_record_own_changes(void);
void kw_record_move_to_end(struct kw_record *record);
/* Gives a new version to each iSCSI record that was edited in place, as no other may be. */
void kw_record_notice_edits(void);
/* During STARTUP: an auth_file's group that a waiting call will replace must not be saved too. */
void kw_record_withdraw_replaced(void);
/* `changed` is called in the middle of every later change. */
void kw_record_watch(void (*changed)(void));

/* Appends a section's calls, as {method, params}, which share values with the record. */
int kw_record_save(enum kw_record_section section, bool only_live, json_t *calls);
/* The subsystem under which a section is saved. */
const char *kw_config_part_name(enum kw_record_section section);
/* The text of a state file, for the caller to free. */
char *kw_config_save_state(struct kw_error *err);
