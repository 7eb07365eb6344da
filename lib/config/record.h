/* Reading the record back, for this folder alone. */
#pragma once

#include "config/config.h"

/* Appends a section's calls, as {method, params}. Needs the control lock while they are used. */
int kw_record_save(enum kw_record_section section, json_t *calls);
