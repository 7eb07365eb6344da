/* A target that takes over again and again, where a real one would do so once or exit. */
#pragma once

#include "control.h"
#include "handover/steps.h"

/* Makes the configuration, and returns what its parts would offer. Without the control lock. */
json_t *successor_configure(void);

/* The rest need the lock. */

/* Frees the queues and controllers that were unpacked, which must not have started. */
void successor_discard(void);
/* Puts back what unpacking, and the commands that came with it, may have changed. */
void successor_reset(void);

/*
 * Moves into the parcel what stands for bytes in the value, and leaves references. "#0aff" is two
 * bytes, "#0aff*512" is those with zeros up to that length, and a reservation file is its text.
 */
void fill_parcel(struct kw_parcel *parcel, json_t *value);
