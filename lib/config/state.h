/* --state: the record, kept on disk. docs/state.md has the guarantees and the format. */
#pragma once

#include "config/config.h"

/* In the order of use. Only the last is called with the control lock. */

/* Locks the file, and changes nothing in it. `path` is NULL without --state. */
int kw_state_open(const char *path, struct kw_error *err);
/* In place of kw_config_load(): restores the file or, if there is none, loads `seed_path`. */
int kw_state_load(const char *seed_path, const struct kw_config_options *options,
		  struct kw_error *err);
/* A successor calls these instead: before its commit, and once the predecessor has exited. */
int kw_state_inherit(struct kw_error *err);
void kw_state_take_up(void);
/* Before objects are torn down. Nothing reaches the file afterwards. */
void kw_state_close(void);
