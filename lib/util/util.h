/* For every other folder: arithmetic, counters, errors, the log, checksums, scatter lists. */
#pragma once

#include <bsd/sys/queue.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>
#include <time.h>

#define KW_KIB 1024U
#define KW_MIB (1024U * KW_KIB)
#define KW_PAGE_SIZE (4 * KW_KIB)
#define KW_CACHE_LINE 64

#define KW_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define KW_CONTAINER_OF(pointer, type, member) \
	((type *)(void *)((char *)(pointer) - offsetof(type, member)))
#define KW_MIN(a, b) ((a) < (b) ? (a) : (b))
#define KW_MAX(a, b) ((a) > (b) ? (a) : (b))
#define KW_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))
#define kw_likely(condition) __builtin_expect(!!(condition), 1)
#define kw_unlikely(condition) __builtin_expect(!!(condition), 0)

static inline uint64_t kw_round_up(uint64_t value, uint64_t unit)
{
	return (value + unit - 1) / unit * unit;
}

static inline bool kw_is_power_of_two(uint64_t value)
{
	return value != 0 && (value & (value - 1)) == 0;
}

/* `length` is not 0. */
static inline bool kw_is_all_zeros(const uint8_t *bytes, size_t length)
{
	return bytes[0] == 0 && __builtin_memcmp(bytes, bytes + 1, length - 1) == 0;
}

/*
 * Zeroed memory that shares no cache line with any other, for what a reactor writes during I/O.
 * Release it with free().
 */
void *kw_lines_alloc(size_t size);

/* A statistic with one writer. Any thread may read it, and adding costs no locked instruction. */
typedef _Atomic uint64_t kw_counter;

static inline uint64_t kw_counter_get(const kw_counter *counter)
{
	return atomic_load_explicit(counter, memory_order_relaxed);
}

static inline void kw_counter_set(kw_counter *counter, uint64_t value)
{
	atomic_store_explicit(counter, value, memory_order_relaxed);
}

static inline void kw_counter_add(kw_counter *counter, uint64_t amount)
{
	kw_counter_set(counter, kw_counter_get(counter) + amount);
}

/* For the C library's timed waits. */
static inline struct timespec kw_deadline_after(clockid_t clock, uint32_t delay_ms)
{
	struct timespec deadline;

	clock_gettime(clock, &deadline);
	deadline.tv_nsec += delay_ms % 1000 * 1000000L;
	deadline.tv_sec += delay_ms / 1000 + deadline.tv_nsec / 1000000000L;
	deadline.tv_nsec %= 1000000000L;
	return deadline;
}

/* The bytes of the first character; 0 if it is not UTF-8. */
size_t kw_utf8_length(const unsigned char *text);
/* The same, and 0 for a control character. */
size_t kw_printable_length(const char *text);

/* Without its newline. False if the file cannot be read, or that line is empty. */
bool kw_read_first_line(const char *path, char *line, int size);

/* Errors */

/* Why a control operation failed, in words for the user: field, value, cause and remedy. */
struct kw_error {
	int code; /* A negative errno, or a JSON-RPC code. */
	char message[1024];
};

/* Fills in the error, and is -1: `return kw_fail(err, -EINVAL, ...)`. */
#define kw_fail(err, code, ...) (kw_error_set(err, code, __VA_ARGS__), -1)

void kw_error_set(struct kw_error *err, int code, const char *format, ...) KW_PRINTF(3);
/* Puts context in front of the message, followed by ": ". */
void kw_error_prefix(struct kw_error *err, const char *format, ...) KW_PRINTF(2);
/* A thread-safe strerror. Takes either sign. */
const char *kw_strerror(int code);

/* Logging */

enum kw_log_level {
	KW_LOG_ERROR,
	KW_LOG_WARNING,
	KW_LOG_NOTICE,
	KW_LOG_INFO,
	KW_LOG_DEBUG,
};

enum kw_log_sink {
	KW_LOG_STDERR,
	KW_LOG_SYSLOG, /* Silent until kw_log_open_syslog(). */
};

/* A component whose debug lines can be turned on by name. */
struct kw_log_flag {
	const char *name;
	atomic_bool enabled;
	struct kw_log_flag *next;
};

#define KW_LOG_FLAG(variable, flag_name)                                   \
	struct kw_log_flag variable = {.name = (flag_name)};               \
	__attribute__((constructor)) static void register_##variable(void) \
	{                                                                  \
		kw_log_flag_register(&(variable));                         \
	}

/* Writes one line. Control characters are escaped, so a peer's text cannot forge another. */
void kw_log(enum kw_log_level level, const char *format, ...) KW_PRINTF(2);
/* For a wrapper: the line counts against the rate limit of `caller`, a return address. */
__attribute__((format(printf, 3, 0))) void kw_log_for(const void *caller, enum kw_log_level level,
						      const char *format, va_list values);

#define kw_debug(flag, ...)                                                                   \
	do {                                                                                  \
		if (kw_unlikely(atomic_load_explicit(&(flag).enabled, memory_order_relaxed))) \
			kw_log(KW_LOG_DEBUG, __VA_ARGS__);                                    \
	} while (0)

/* Starts a thread that is never joined. Returns 0 or -errno. */
typedef int kw_log_spawn(const char *name, void *(*run)(void *), void *arg);

/* For a daemon. From here on lines are rate-limited, and nobody waits for the log's reader. */
int kw_log_start(kw_log_spawn *spawn);
/* The calling thread only does what the operator asks, so none of its lines is left out. */
void kw_log_exempt_thread(void);
/* Before _exit(): writes what is still queued, for at most a second. exit() does that itself. */
void kw_log_flush(void);
/* For a signal handler that ends the process: gives the queues a moment to empty. */
void kw_log_linger(void);
uint64_t kw_log_omitted_lines(void);

void kw_log_open_syslog(const char *program);
void kw_log_set_level(enum kw_log_sink sink, enum kw_log_level level);
enum kw_log_level kw_log_get_level(enum kw_log_sink sink);
const char *kw_log_level_name(enum kw_log_level level);
void kw_log_set_timestamps(bool enabled);
void kw_log_flag_register(struct kw_log_flag *flag);
struct kw_log_flag *kw_log_flags(void);
/* Takes a component's name or "all". False if there is no such component. */
bool kw_log_flag_set(const char *name, bool enabled);

/* Checksums */

#define KW_CRC32C_SEED 0xffffffffU

/* Start from KW_CRC32C_SEED, and invert the last result. */
uint32_t kw_crc32c_update(uint32_t state, const void *data, size_t length);

static inline uint32_t kw_crc32c(const void *data, size_t length)
{
	return ~kw_crc32c_update(KW_CRC32C_SEED, data, length);
}

/* Scatter lists */

/* A position in a scatter list. The caller keeps within the list's total length. */
struct kw_iov_cursor {
	const struct iovec *iov;
	size_t offset; /* Within *iov; may run past it until the next take. */
};

/* Steps over, and returns, the next contiguous piece of at most `limit` (not zero) bytes. */
static inline struct iovec kw_iov_take(struct kw_iov_cursor *cursor, size_t limit)
{
	while (cursor->offset >= cursor->iov->iov_len) {
		cursor->offset -= cursor->iov->iov_len;
		cursor->iov++;
	}
	struct iovec piece = {
		.iov_base = (char *)cursor->iov->iov_base + cursor->offset,
		.iov_len = KW_MIN(limit, cursor->iov->iov_len - cursor->offset),
	};
	cursor->offset += piece.iov_len;
	return piece;
}

/* Bytes that follow the last entry extend it. Needs room for one more; returns the new count. */
static inline size_t kw_iov_append(struct iovec *iov, size_t count, const void *bytes,
				   size_t length)
{
	if (count > 0 && (char *)iov[count - 1].iov_base + iov[count - 1].iov_len == bytes) {
		iov[count - 1].iov_len += length;
		return count;
	}
	iov[count] = (struct iovec){(void *)bytes, length};
	return count + 1;
}

void kw_iov_scatter(struct kw_iov_cursor *to, const void *from, size_t length);
void kw_iov_gather(void *to, struct kw_iov_cursor *from, size_t length);
