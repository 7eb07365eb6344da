/* The end of start-up, for this folder alone. Both need the control lock. */
#pragma once

#include "config/config.h"

/* Leaves STARTUP, and makes the calls of the configuration file that waited for that. */
int kw_config_finish_startup(struct kw_error *err);
/* True once that has succeeded. */
bool kw_config_started(void);
