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

/* The record: the calls that would rebuild the wanted configuration. Needs the control lock. */

/* Calls are saved by section, and within one in the order in which they were recorded. */
enum kw_record_section {
	KW_RECORD_BDEV_OPTIONS,
	KW_RECORD_BDEV,
	KW_RECORD_NVMF_OPTIONS,
	KW_RECORD_NVMF,
	KW_RECORD_NVMF_LISTENERS, /* Last, so that no host meets a subsystem without its disks. */
};

/* One call. The object that it created keeps it, and drops it when the user removes the object. */
struct kw_record;

/* Steals `params`, even when it fails. `method` must outlive the record. */
struct kw_record *kw_record_add(enum kw_record_section section, const char *method, json_t *params,
				struct kw_error *err);
/* Changes one parameter. Steals `value`. */
int kw_record_set(struct kw_record *record, const char *name, json_t *value, struct kw_error *err);
/* Takes NULL too. */
void kw_record_drop(struct kw_record *record);
