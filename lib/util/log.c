#include "util/log_private.h"

#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <syslog.h>
#include <time.h>
#include <unistd.h>

#define ESCAPED_SIZE (4 * KW_LOG_MESSAGE_SIZE)
#define FLUSH_TIMEOUT_MS 1000

static const struct {
	const char *name;
	int priority;
} levels[] = {
	[KW_LOG_ERROR] = {"ERROR", LOG_ERR},	  [KW_LOG_WARNING] = {"WARNING", LOG_WARNING},
	[KW_LOG_NOTICE] = {"NOTICE", LOG_NOTICE}, [KW_LOG_INFO] = {"INFO", LOG_INFO},
	[KW_LOG_DEBUG] = {"DEBUG", LOG_DEBUG},
};

static _Atomic enum kw_log_level thresholds[] = {
	[KW_LOG_STDERR] = KW_LOG_INFO,
	[KW_LOG_SYSLOG] = KW_LOG_NOTICE,
};
static atomic_bool syslog_open;
static atomic_bool timestamps = true;

_Atomic uint64_t kw_log_omitted;

static void escape(char *to, const char *from)
{
	while (*from) {
		size_t length = kw_printable_length(from);

		if (length == 0)
			to += sprintf(to, "\\x%02x", (unsigned char)*from++);
		to = mempcpy(to, from, length);
		from += length;
	}
	*to = '\0';
}

/* In UTC, because finding the local zone may read files. */
static void format_time(char *text, size_t size, const struct timespec *when)
{
	struct tm parts;

	gmtime_r(&when->tv_sec, &parts);
	size_t length = strftime(text, size, "[%F %T", &parts);

	snprintf(text + length, size - length, ".%06ldZ] ", when->tv_nsec / 1000);
}

/* Whoever shares our standard error may have made it non-blocking. */
static void write_whole(const char *text, size_t length)
{
	while (length > 0) {
		ssize_t written = write(STDERR_FILENO, text, length);

		if (written > 0) {
			text += written;
			length -= written;
		} else if (written < 0 && errno == EAGAIN) {
			poll(&(struct pollfd){STDERR_FILENO, POLLOUT}, 1, -1);
		} else if (written == 0 || errno != EINTR) {
			return;
		}
	}
}

static void print_line(enum kw_log_level level, const struct timespec *when, const char *text)
{
	char stamp[48] = "";
	char line[ESCAPED_SIZE + 64];

	if (timestamps)
		format_time(stamp, sizeof(stamp), when);
	int length = snprintf(line, sizeof(line), "%s%s: %s\n", stamp, levels[level].name, text);

	/* One write, so that lines from several threads do not mix. */
	write_whole(line, length);
}

void kw_log_write(enum kw_log_sink sink, enum kw_log_level level, const struct timespec *when,
		  const char *text)
{
	if (sink == KW_LOG_STDERR)
		print_line(level, when, text);
	else
		syslog(levels[level].priority, "%s", text);
}

static bool wants(enum kw_log_sink sink, enum kw_log_level level)
{
	if (sink == KW_LOG_SYSLOG)
		return syslog_open && level <= thresholds[sink];
	/* A debug line has passed its component's flag already. */
	return level <= thresholds[sink] || level == KW_LOG_DEBUG;
}

void kw_log_emit(enum kw_log_level level, const char *message)
{
	char escaped[ESCAPED_SIZE];
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	escape(escaped, message);
	for (enum kw_log_sink sink = KW_LOG_STDERR; sink <= KW_LOG_SYSLOG; sink++) {
		if (wants(sink, level) && !kw_log_queue_add(sink, level, &now, escaped))
			kw_log_write(sink, level, &now, escaped);
	}
}

void kw_log_for(const void *caller, enum kw_log_level level, const char *format, va_list values)
{
	int saved_errno = errno;
	char message[KW_LOG_MESSAGE_SIZE];

	if (!wants(KW_LOG_STDERR, level) && !wants(KW_LOG_SYSLOG, level))
		return;
	vsnprintf(message, sizeof(message), format, values);
	if (kw_log_limit_admits(caller, format, level, message))
		kw_log_emit(level, message);
	errno = saved_errno;
}

void kw_log(enum kw_log_level level, const char *format, ...)
{
	va_list values;

	va_start(values, format);
	kw_log_for(__builtin_return_address(0), level, format, values);
	va_end(values);
}

int kw_log_start(kw_log_spawn *spawn)
{
	struct stat file;
	/* A file has no reader to wait for, and what is written at once survives a crash. */
	bool is_file = fstat(STDERR_FILENO, &file) == 0 && S_ISREG(file.st_mode);
	int status = is_file ? 0 : kw_log_queue_start(KW_LOG_STDERR, spawn);

	atexit(kw_log_flush);
	kw_log_linger_at_crashes();
	if (status == 0)
		status = kw_log_queue_start(KW_LOG_SYSLOG, spawn);
	return status == 0 ? kw_log_limit_start(spawn) : status;
}

void kw_log_flush(void)
{
	struct timespec deadline = kw_deadline_after(CLOCK_MONOTONIC, FLUSH_TIMEOUT_MS);

	kw_log_limit_flush();
	kw_log_queue_flush(KW_LOG_STDERR, &deadline);
	kw_log_queue_flush(KW_LOG_SYSLOG, &deadline);
}

uint64_t kw_log_omitted_lines(void)
{
	return kw_log_omitted;
}

void kw_log_open_syslog(const char *program)
{
	openlog(program, LOG_PID, LOG_DAEMON);
	syslog_open = true;
}

void kw_log_set_level(enum kw_log_sink sink, enum kw_log_level level)
{
	thresholds[sink] = level;
}

enum kw_log_level kw_log_get_level(enum kw_log_sink sink)
{
	return thresholds[sink];
}

const char *kw_log_level_name(enum kw_log_level level)
{
	return levels[level].name;
}

void kw_log_set_timestamps(bool enabled)
{
	timestamps = enabled;
}
