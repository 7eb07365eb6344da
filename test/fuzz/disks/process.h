/* What a target's process holds: a folder, and what no input may leave behind. */
#pragma once

#include "../fuzz.h"
#include "../one_thread.h"

/* It goes at exit, with the files in it. */
const char *process_folder(void);

/* The second requires that the timers, pollers and descriptors are again those of the first. */
void process_note_baseline(void);
void process_require_baseline(void);
