/* What the files of the log share. */
#pragma once

#include "util/util.h"

#include <time.h>

#define KW_LOG_MESSAGE_SIZE 1400

/* log.c */

/* Past the rate limit: escapes the message, and gives it to each sink that wants its level. */
void kw_log_emit(enum kw_log_level level, const char *message);
/* Writes to one sink, and may block. `when` is the time of day. */
void kw_log_write(enum kw_log_sink sink, enum kw_log_level level, const struct timespec *when,
		  const char *text);
extern _Atomic uint64_t kw_log_omitted;

/* log_crash.c */

void kw_log_linger_at_crashes(void);

/* log_limit.c */

int kw_log_limit_start(kw_log_spawn *spawn);
/* False if the line is to be left out. */
bool kw_log_limit_admits(const void *caller, const char *format, enum kw_log_level level,
			 const char *message);
/* Says now what has been left out so far. */
void kw_log_limit_flush(void);

/* log_queue.c */

int kw_log_queue_start(enum kw_log_sink sink, kw_log_spawn *spawn);
/* False if the sink has no queue, so that the caller must write the line itself. */
bool kw_log_queue_add(enum kw_log_sink sink, enum kw_log_level level, const struct timespec *when,
		      const char *text);
/* Takes no lock. */
bool kw_log_queue_is_empty(enum kw_log_sink sink);
/* Waits for the queue to empty, until a time on the monotonic clock. */
void kw_log_queue_flush(enum kw_log_sink sink, const struct timespec *deadline);
