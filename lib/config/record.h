/* Reading the record back, for this folder alone. */
#pragma once

#include "config/config.h"

/* Appends a copy of a section's calls, each as {method, params}. Needs the control lock. */
int kw_record_save(enum kw_record_section section, json_t *calls);
