/* Loading, for this folder alone. The end of start-up needs the control lock. */
#pragma once

#include "config/config.h"

/* kw_config_load() for the calls of a state file: those that fail are kept, where they can be. */
int kw_config_restore(const char *path, json_t *calls, const struct kw_config_options *options,
		      struct kw_error *err);
/* Leaves STARTUP, and makes the calls of the configuration file that waited for that. */
int kw_config_finish_startup(struct kw_error *err);
/* True once that has succeeded. */
bool kw_config_started(void);
