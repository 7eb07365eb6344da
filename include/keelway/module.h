/*
 * A Keelway plugin: its declaration, its RPC methods and its threads. With <keelway/bdev.h>, this
 * is all that a plugin may use. The library's other symbols change without notice.
 *
 * Code runs in one of three places. A *reactor* does I/O, and must never block. *Control code*
 * (RPC handlers, control tasks and the callbacks marked so) holds the one control lock. A *worker*
 * may block, and holds nothing.
 *
 * Start every structure as zeros, as an initialiser does. Later revisions give meanings to the
 * `reserved` members, and zero then keeps today's behaviour. `internal` members are Keelway's.
 */
#ifndef KEELWAY_MODULE_H
#define KEELWAY_MODULE_H

#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A plugin loads if its version equals the library's, and its revision is no greater. */
#define KEELWAY_ABI_VERSION 1
#define KEELWAY_ABI_REVISION 1

#ifdef __cplusplus
extern "C" {
#endif

/* Errors and the log (any thread) */

struct keelway_error {
	int code;	    /* A negative errno. */
	char message[1024]; /* For the user: the field, its value, the cause and the remedy. */
};

/* Fills in the error, and returns -1. */
int keelway_fail(struct keelway_error *err, int code, const char *format, ...)
	__attribute__((format(printf, 3, 4)));

enum keelway_log_level {
	KEELWAY_LOG_ERROR,
	KEELWAY_LOG_WARNING,
	KEELWAY_LOG_NOTICE,
	KEELWAY_LOG_INFO,
};

/* Writes one line, with control characters escaped. */
void keelway_log(enum keelway_log_level level, const char *format, ...)
	__attribute__((format(printf, 2, 3)));

/* RPC methods */

enum keelway_param_type {
	KEELWAY_PARAM_STRING,
	KEELWAY_PARAM_BOOL,
	KEELWAY_PARAM_UINT,
	KEELWAY_PARAM_UUID,
	KEELWAY_PARAM_STRINGS,	  /* An array. For rpc.py, a comma list. */
	KEELWAY_PARAM_STRING_MAP, /* An object of strings. For rpc.py, a repeated KEY=VALUE flag. */
};

struct keelway_param {
	const char *name;
	enum keelway_param_type type;
	/*
	 * Its forms for rpc.py, separated by blanks: "#1" is the first positional, "-b" a short
	 * flag, and "--size" a long flag in place of the one that follows from the name.
	 */
	const char *cli;
	const char *help;
	bool required;
	const char *fallback; /* The default, as JSON text. Without one: false, 0 or NULL. */
	uint64_t min;	      /* Bounds on a number or on a string's length. 0 sets none. */
	uint64_t max;
	const char *choices; /* For a string, separated by blanks. */
	uint64_t reserved[4];
};

/* A call whose parameters have been checked against their description. Lasts for the handler. */
struct keelway_call;

/* How rpc.py prints a result. */
enum keelway_output {
	KEELWAY_PRINT_NOTHING,
	KEELWAY_PRINT_JSON,
	KEELWAY_PRINT_STRING,
};

struct keelway_method {
	const char *name; /* Lower-case letters, digits and underscores. */
	const char *help;
	const char *result;		    /* In words. NULL means `true`. */
	const struct keelway_param *params; /* Ends with an entry that has no name. May be NULL. */
	enum keelway_output output;
	/* Control code. Returns a new reference, or NULL with `err` set and nothing changed. */
	json_t *(*handler)(const struct keelway_call *call, struct keelway_error *err);
	const char *aliases; /* Older names, separated by blanks. May be NULL. */
	uint64_t reserved[3];
};

/* Asking for a name that the method does not describe is a bug, and aborts. */
bool keelway_arg_given(const struct keelway_call *call, const char *name);
const char *keelway_arg_string(const struct keelway_call *call, const char *name);
bool keelway_arg_bool(const struct keelway_call *call, const char *name);
uint64_t keelway_arg_uint(const struct keelway_call *call, const char *name);
/* False, leaving `uuid` alone, if it was not given or is all zeros. */
bool keelway_arg_uuid(const struct keelway_call *call, const char *name, uint8_t uuid[16]);
/* For lists and maps, whose values are all strings. Borrowed; NULL if absent with no default. */
json_t *keelway_arg_json(const struct keelway_call *call, const char *name);

/*
 * Handlers only. Gives up the control lock until `done` is true, so other calls run meanwhile: look
 * objects up again afterwards. `done` is asked, with the lock, whenever other control code has run.
 * False if time ran out or the process is stopping. To wait for something that blocks, post it to a
 * worker, and have the worker post a control task that makes `done` true.
 */
bool keelway_wait(bool (*done)(void *arg), void *arg, uint32_t timeout_ms);

/* What save_config keeps (control code) */

/* A call that will make an object again. Calls are saved in the order of their recording. */
struct keelway_record;

/* Records the call as it was given. keelway_bdev_create() does this for a bdev. */
struct keelway_record *keelway_record_call(const struct keelway_call *call,
					   struct keelway_error *err);
/* Changes one parameter, and steals `value`. Returns 0 or -1. */
int keelway_record_set(struct keelway_record *record, const char *name, json_t *value,
		       struct keelway_error *err);
/* For when the user removes the object. Takes NULL too. */
void keelway_record_drop(struct keelway_record *record);

/* Tasks (any thread) */

struct keelway_reactor;

/* NULL on a thread that is not a reactor. That of a channel lasts until the channel has closed. */
struct keelway_reactor *keelway_this_reactor(void);
/* An unpinned reactor that lasts until shutdown, for timers and descriptors of no channel. */
struct keelway_reactor *keelway_service_reactor(void);

/* Posting neither allocates nor waits. Post a task again, or free it, only once `run` has begun. */
struct keelway_task {
	void (*run)(struct keelway_task *task);
	uint64_t internal[6];
};

/* One sender's tasks run in order. A reactor may post to itself. */
void keelway_post(struct keelway_reactor *reactor, struct keelway_task *task);
/* The task runs as control code, after those that any thread posted earlier. It must not wait. */
void keelway_post_control(struct keelway_task *task);
/* The task runs on one of up to 256 unpinned threads, which it shares with files' flushes. */
void keelway_post_worker(struct keelway_task *task);
/*
 * On a worker: calls `run` on the cores of a mask like 0x3 or [0,2-5], so that the threads which it
 * starts stay there. Returns 0, or -1 without having called it.
 */
int keelway_run_on_cores(const char *mask, void (*run)(void *arg), void *arg,
			 struct keelway_error *err);

/* Descriptors and timers (on a reactor; stop one on the reactor that started it) */

struct keelway_watch {
	/* Called in every pass while the descriptor has one of the events. */
	void (*ready)(struct keelway_watch *watch, uint32_t events);
	uint64_t internal[7];
};

/* `events` are epoll's. The watch must not be started already. Returns 0 or a negative errno. */
int keelway_watch_start(struct keelway_watch *watch, int fd, uint32_t events);
/* Call before closing the descriptor. May be repeated. */
void keelway_watch_stop(struct keelway_watch *watch);

struct keelway_timer {
	void (*expired)(struct keelway_timer *timer);
	uint64_t internal[9];
};

/* Fires once. Starting a started timer moves it. */
void keelway_timer_start(struct keelway_timer *timer, uint64_t delay_us);
/* May be repeated. */
void keelway_timer_stop(struct keelway_timer *timer);

/* The module */

/* Only `name` is required. A module is never unloaded. */
struct keelway_module {
	const char *name;
	const struct keelway_method *methods; /* Ends with an entry that has no name. */
	/* Control code, before any of its methods is called. Returns 0, or -1 to refuse to load. */
	int (*start)(struct keelway_error *err);
	/* Control code. The process is stopping, though bdevs may still drain. Must not wait. */
	void (*stop)(void);
	/* Asked after `stop` as keelway_wait() asks, for at least 5 seconds. */
	bool (*has_stopped)(void);
	uint64_t reserved[8];
};

extern __attribute__((visibility("default"))) const struct keelway_module *const keelway_module;

#define KEELWAY_QUOTE_(text) #text
#define KEELWAY_QUOTE(number) KEELWAY_QUOTE_(number)

/*
 * Declares the plugin, once, at file scope: `KEELWAY_MODULE(my_module);`. The ABI goes into an ELF
 * note, which Keelway reads before it runs anything in the file.
 */
/* clang-format off */
#define KEELWAY_MODULE(module) \
	__asm__(".pushsection .note.keelway, \"a\", %note\n" \
		".balign 4\n" \
		".long 8, 8, 1\n" \
		".asciz \"Keelway\"\n" \
		".long " KEELWAY_QUOTE(KEELWAY_ABI_VERSION) "\n" \
		".long " KEELWAY_QUOTE(KEELWAY_ABI_REVISION) "\n" \
		".popsection"); \
	const struct keelway_module *const keelway_module = &(module)
/* clang-format on */

#ifdef __cplusplus
}
#endif

#endif
