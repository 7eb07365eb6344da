/* A configuration is a list of RPC calls: loading files as such lists, and recording our own. */
#pragma once

#include "rpc/rpc.h"

struct kw_config_options {
	bool ignore_errors;
	bool stay_in_startup; /* The calls that need RUNTIME wait for framework_start_init. */
	bool bdevs_only;      /* Skips the front ends, so that a target's file suits a host too. */
	/* Optional. Told, with the control lock, if a call that waited for RUNTIME fails. */
	void (*failed_late)(const struct kw_error *err);
};

/*
 * Applies an SPDK JSON, INI or nvmetcli file, or none if `path` is NULL, and moves from STARTUP to
 * RUNTIME. Call it without the control lock.
 */
int kw_config_load(const char *path, const struct kw_config_options *options, struct kw_error *err);
/* The calls, each with `params` and `line`, that an INI file's sections of one kind stand for. */
json_t *kw_config_read_section(const char *path, const char *name, struct kw_error *err);
/* The same for text that is in no file. Errors call it `name`. */
int kw_config_load_text(const char *name, const char *text, size_t length,
			const struct kw_config_options *options, struct kw_error *err);
/* With the control lock: what save_config prints, less the kept calls. The caller frees it. */
char *kw_config_save(struct kw_error *err);

/*
 * The record: the calls that would rebuild the wanted configuration. Needs the control lock.
 * Another client's call saves it whenever the lock is free, so a handler makes all its changes on
 * one side of a wait.
 */

/* Calls are saved by section, and within one in the order in which they were recorded. */
enum kw_record_section {
	KW_RECORD_KEYRING,
	KW_RECORD_BDEV_OPTIONS,
	KW_RECORD_BDEV,
	KW_RECORD_NVMF_OPTIONS,
	KW_RECORD_NVMF,
	KW_RECORD_NVMF_LISTENERS, /* Last, so that no host meets a subsystem without its disks. */
	KW_RECORD_VHOST_BLK,
	KW_RECORD_VHOST_SCSI,
	KW_RECORD_ISCSI_OPTIONS,
	KW_RECORD_ISCSI_GROUPS,
	KW_RECORD_ISCSI_NODES,
	KW_RECORD_ISCSI_PORTALS, /* Last, as an initiator may not retry a login that failed. */
	KW_RECORD_WITHDRAWN,	 /* Never saved. */
};

/* One call. The object that it created keeps it, and drops it when the user removes the object. */
struct kw_record;

/* Steals `params`, even when it fails. `method` must outlive the record. */
struct kw_record *kw_record_add(enum kw_record_section section, const char *method, json_t *params,
				struct kw_error *err);
/* Changes one parameter. Steals `value`. */
int kw_record_set(struct kw_record *record, const char *name, json_t *value, struct kw_error *err);
/* Changes all of these or none, and removes those that are `null`. Steals `changes`. */
int kw_record_set_all(struct kw_record *record, json_t *changes, struct kw_error *err);
void kw_record_unset(struct kw_record *record, const char *name);
/* Puts a call straight after another of its section. */
void kw_record_move_after(struct kw_record *record, struct kw_record *earlier);
/* For a deletion that waits partway: the call is saved no more, but is still to be dropped. */
void kw_record_withdraw(struct kw_record *record);
/* Takes NULL too. */
void kw_record_drop(struct kw_record *record);
/* Differs after every change of the record. */
uint64_t kw_record_generation(void);

/*
 * With a state file, a call that cannot be made, or whose disk has vanished, is kept: it stays in
 * the record, and reserves what it would make. All of these need the control lock.
 */

/* True with a state file, when a call must find the same disk after any change of hardware. */
bool kw_record_is_lasting(void);
/* Whether a kept call reserves a thing, which is named as in kept_rules.c. */
bool kw_kept_call_holds(const char *format, ...) KW_PRINTF(1);
/* Whether a kept call belongs to, or uses, a thing such as a "target node". */
bool kw_kept_call_needs(const char *kind, const char *name);
/* Fails if a kept call would take a new bdev of that name for its own. */
int kw_kept_calls_check_bdev_name(const char *name, struct kw_error *err);
/* Around a bdev's removal. If no client asked for it, the records that are dropped are kept. */
void kw_record_begin_removal(const char *bdev_name);
void kw_record_end_removal(void);
/* The same for something that has no record of its own. Borrows `params`. */
void kw_record_keep_if_lost(const char *method, json_t *params);
