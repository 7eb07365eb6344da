#include "util/util.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <syslog.h>
#include <time.h>
#include <unistd.h>

#define MESSAGE_SIZE 1400
#define ESCAPED_SIZE (4 * MESSAGE_SIZE)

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
static struct kw_log_flag *flags;

static void escape(char *to, const char *from)
{
	for (; *from; from++) {
		unsigned char byte = *from;

		if (byte < ' ' || byte == 0x7f)
			to += sprintf(to, "\\x%02x", byte);
		else
			*to++ = *from;
	}
	*to = '\0';
}

/* In UTC, because finding the local zone may read files. */
static void format_time(char *text, size_t size)
{
	struct timespec now;
	struct tm parts;

	clock_gettime(CLOCK_REALTIME, &now);
	gmtime_r(&now.tv_sec, &parts);
	size_t length = strftime(text, size, "[%F %T", &parts);

	snprintf(text + length, size - length, ".%06ldZ] ", now.tv_nsec / 1000);
}

static void print_line(enum kw_log_level level, const char *text)
{
	char stamp[48] = "";
	char line[ESCAPED_SIZE + 64];

	if (timestamps)
		format_time(stamp, sizeof(stamp));
	int length = snprintf(line, sizeof(line), "%s%s: %s\n", stamp, levels[level].name, text);

	/* One write, so that lines from several threads do not mix. */
	while (write(STDERR_FILENO, line, length) < 0 && errno == EINTR)
		continue;
}

void kw_log(enum kw_log_level level, const char *format, ...)
{
	/* A debug line has passed its component's flag already. */
	bool to_stderr = level <= thresholds[KW_LOG_STDERR] || level == KW_LOG_DEBUG;
	bool to_syslog = syslog_open && level <= thresholds[KW_LOG_SYSLOG];
	int saved_errno = errno;
	char message[MESSAGE_SIZE];
	char escaped[ESCAPED_SIZE];
	va_list args;

	if (!to_stderr && !to_syslog)
		return;
	va_start(args, format);
	vsnprintf(message, sizeof(message), format, args);
	va_end(args);
	escape(escaped, message);
	if (to_stderr)
		print_line(level, escaped);
	if (to_syslog)
		syslog(levels[level].priority, "%s", escaped);
	errno = saved_errno;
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

void kw_log_flag_register(struct kw_log_flag *flag)
{
	struct kw_log_flag **place = &flags;

	while (*place && strcmp((*place)->name, flag->name) < 0)
		place = &(*place)->next;
	flag->next = *place;
	*place = flag;
}

struct kw_log_flag *kw_log_flags(void)
{
	return flags;
}

bool kw_log_flag_set(const char *name, bool enabled)
{
	bool all = strcasecmp(name, "all") == 0;
	bool found = all;

	for (struct kw_log_flag *flag = flags; flag; flag = flag->next) {
		if (all || strcasecmp(flag->name, name) == 0) {
			flag->enabled = enabled;
			found = true;
		}
	}
	return found;
}
