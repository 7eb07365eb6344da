/*
 * The execution model. A reactor is one thread running one loop; what it owns, only it touches.
 * Control code runs on other threads under the control lock. The two sides talk by tasks.
 *
 * Unless a comment says otherwise, a function here acts on the calling thread's reactor.
 */
#pragma once

#include "env/env.h"

#include <bsd/sys/tree.h>

struct kw_reactor;

/* Life cycle (control code, without the control lock) */

struct kw_reactor_options {
	cpu_set_t cpus; /* One pinned reactor on each. May be empty. */
	bool always_poll;
};

/* Starts the environment, the control thread, the service reactor and the pinned reactors. */
int kw_reactors_start(const struct kw_reactor_options *options, struct kw_error *err);
void kw_reactors_stop(void);
/* Reports stalls of those reactors until they stop. Returns 0 or -errno. */
int kw_watchdog_start(void);

/* Any thread may ask these. */
unsigned int kw_reactor_count(void);
struct kw_reactor *kw_reactor_at(unsigned int index);
/* The unpinned reactor for what is not I/O: accepting, keep-alives, reconnects. */
struct kw_reactor *kw_service_reactor(void);
/* NULL on a thread that is not a reactor. */
struct kw_reactor *kw_this_reactor(void);

struct kw_reactor_info {
	unsigned int id; /* Unique, and never reused. */
	int cpu;	 /* KW_UNPINNED for the service reactor and embedded ones. */
	int thread_id;
	bool always_poll;
	uint64_t busy_ticks;
	uint64_t idle_ticks; /* Spinning or asleep. */
	unsigned int pollers;
	unsigned int timers;
	uint64_t buffer_waits;
	uint64_t stalls;
	bool is_stalled;
};

struct kw_reactor_info kw_reactor_describe(const struct kw_reactor *reactor);

/* Embedding: the calling thread becomes a reactor that runs only when it polls. */

int kw_reactor_embed(struct kw_error *err);
/* Everything the reactor owned must be gone, and nobody may post to it again. */
void kw_reactor_leave(void);
/* One pass, without sleeping. True if it found work. */
bool kw_reactor_poll(void);
/* One pass. If the reactor has been idle for a while, it first sleeps until work or `deadline`. */
bool kw_reactor_wait(uint64_t deadline_ticks);
/* Runs only the deferred tasks, so that what was just submitted leaves now. */
void kw_reactor_flush(void);

/* When this pass began, in ticks: cheaper than the clock, and good enough for time-outs. */
uint64_t kw_now(void);

/* Stall reports */

/* Names a callback by what started it. The macros below pass this, so it needs no symbols. */
#define KW_ORIGIN(kind, object) kind " " #object " of " __FILE__

/* Where a reactor notes the function of a plugin that it is in; NULL outside any. */
typedef _Atomic(const void *) kw_plugin_mark;

kw_plugin_mark *kw_reactor_plugin_mark(void);

/* Returns what to put back afterwards. */
static inline const void *kw_mark_plugin(kw_plugin_mark *mark, const void *function)
{
	const void *outer = atomic_load_explicit(mark, memory_order_relaxed);

	/* Release, since the watchdog then reads what loading the plugin wrote. */
	atomic_store_explicit(mark, function, memory_order_release);
	return outer;
}

/* Tasks */

struct kw_task {
	void (*run)(struct kw_task *task);
	struct kw_task *next; /* For messages. */
	TAILQ_ENTRY(kw_task) link;
	struct kw_task_list *deferred_on;
	const char *origin;
};

/*
 * A pass runs: messages, timers, watches, KW_STAGE_SUBMIT, pollers, KW_STAGE_SEND. So what
 * arrives is submitted in one batch, and what completes is answered in the same pass.
 */
enum kw_stage {
	KW_STAGE_SUBMIT,
	KW_STAGE_SEND,
};

/* Runs the task once when its stage next comes, however often it is deferred until then. */
#define kw_defer(task, stage) kw_defer_as(task, stage, KW_ORIGIN("task", task))
void kw_defer_as(struct kw_task *task, enum kw_stage stage, const char *origin);
void kw_defer_cancel(struct kw_task *task);

/*
 * Sends a task from any thread. One sender's tasks run in order. A task is in one mailbox at a
 * time, which bounds every mailbox by the number of objects that exist.
 */
#define kw_post(reactor, task) kw_post_as(reactor, task, KW_ORIGIN("message", task))
void kw_post_as(struct kw_reactor *reactor, struct kw_task *task, const char *origin);

/* Control code only: runs a function on a pinned or the service reactor, and waits for it. */
#define kw_reactor_call(reactor, function, ...) \
	kw_reactor_call_as(reactor, function, __VA_ARGS__, KW_ORIGIN("call", function))
void kw_reactor_call_as(struct kw_reactor *reactor, void (*function)(void *arg), void *arg,
			const char *origin);

/* Pollers */

/*
 * Called every pass while started. The reactor still sleeps when idle, so the work a poller looks
 * for must also make a watched descriptor ready, unless the poller sets `forbids_sleep`.
 */
struct kw_poller {
	bool (*poll)(struct kw_poller *poller); /* True if it found work. */
	/* Optional: arms notification just before sleeping. False if there is work after all. */
	bool (*prepare_sleep)(struct kw_poller *poller);
	bool forbids_sleep;
	bool started;
	TAILQ_ENTRY(kw_poller) link;
	const char *origin;
};

/* Both may be repeated, and called from any callback. */
#define kw_poller_start(poller) kw_poller_start_as(poller, KW_ORIGIN("poller", poller))
void kw_poller_start_as(struct kw_poller *poller, const char *origin);
void kw_poller_stop(struct kw_poller *poller);

/* Watches */

/* A level-triggered epoll registration. */
struct kw_watch {
	void (*ready)(struct kw_watch *watch, uint32_t events);
	/*
	 * Optional: reads the descriptor, ready or not, and is true if there was something. A watch
	 * that has the reactor to itself is polled this way, which saves a call for each arrival.
	 */
	bool (*try_read)(struct kw_watch *watch);
	int fd;
	uint32_t events;
	bool started;
	const char *origin;
};

/* Returns 0 or -errno. */
#define kw_watch_start(watch, fd, events) \
	kw_watch_start_as(watch, fd, events, KW_ORIGIN("watch", watch))
int kw_watch_start_as(struct kw_watch *watch, int fd, uint32_t events, const char *origin);
void kw_watch_change(struct kw_watch *watch, uint32_t events);
/* Call before closing the descriptor. May be repeated, and called from any callback. */
void kw_watch_stop(struct kw_watch *watch);

/* Timers */

struct kw_timer {
	void (*expired)(struct kw_timer *timer);
	uint64_t deadline_ticks;
	bool started;
	RB_ENTRY(kw_timer) node;
	const char *origin;
};

/* Fires once. Starting a started timer moves it. */
#define kw_timer_start(timer, delay_ticks) \
	kw_timer_start_as(timer, delay_ticks, KW_ORIGIN("timer", timer))
void kw_timer_start_as(struct kw_timer *timer, uint64_t delay_ticks, const char *origin);
void kw_timer_stop(struct kw_timer *timer);

/* Gates */

/* Counts the work inside an object, so that it is freed only when closed and empty. */
struct kw_gate {
	uint32_t inside;
	bool closed;
	struct kw_task drained; /* Deferred, because whoever left last may still use the object. */
};

static inline void kw_gate_enter(struct kw_gate *gate)
{
	gate->inside++;
}

static inline void kw_gate_leave(struct kw_gate *gate)
{
	if (kw_unlikely(--gate->inside == 0 && gate->closed))
		kw_defer(&gate->drained, KW_STAGE_SEND);
}

static inline void kw_gate_close(struct kw_gate *gate)
{
	gate->closed = true;
	if (gate->inside == 0)
		kw_defer(&gate->drained, KW_STAGE_SEND);
}

/* Control */

/*
 * Serialises every change of configuration. Reactors never take it. Release it around anything
 * that waits for a peer or a device, and look objects up again afterwards.
 */
void kw_control_lock(void);
void kw_control_unlock(void);
/* False if time ran out, as it does while the holder waits for a stalled reactor. */
bool kw_control_lock_within(uint32_t timeout_ms);

/* From any thread: runs the task on the control thread, with the lock. It must not wait. */
void kw_control_post(struct kw_task *task);

/* How long a removal waits for I/O to drain before it leaves the rest to the background. */
#define KW_DRAIN_TIMEOUT_MS 5000

/*
 * Called with the lock, and never from a control task. Releases the lock until `done`, which is
 * asked with the lock whenever other control code has run. False if time ran out.
 */
bool kw_control_wait(bool (*done)(void *arg), void *arg, uint32_t timeout_ms);

/* Workers: unpinned threads, which are added as needed and last as long as the process. */

/* Control code: starts the first thread, once. */
int kw_workers_start(struct kw_error *err);
/* From any thread, without waiting: runs the task on one of up to 256, where it may block. */
void kw_workers_post(struct kw_task *task);
/* The same with up to 4 others, for long arithmetic. Such a task must not block. */
int kw_crypto_workers_start(struct kw_error *err);
void kw_crypto_workers_post(struct kw_task *task);

/* Buffers */

#define KW_BUFFER_CLASSES 4
#define KW_BUFFER_MAX KW_MIB

/* Page-aligned DMA buffers of 4 KiB, 16 KiB, 128 KiB and 1 MiB, for use by one reactor. */
struct kw_buffer_pool;

/* `count` is the number of small buffers; larger classes have at most 512, 128 and 16. */
struct kw_buffer_pool *kw_buffer_pool_create(uint32_t count, int node, struct kw_error *err);
void kw_buffer_pool_destroy(struct kw_buffer_pool *pool);
/* Any thread: how many requests have had to wait. */
uint64_t kw_buffer_pool_waits(const struct kw_buffer_pool *pool);
/* On its reactor, or once that has stopped using it. */
uint32_t kw_buffer_pool_in_use(const struct kw_buffer_pool *pool);

struct kw_buffer_waiter {
	void (*granted)(struct kw_buffer_waiter *waiter, void *buffer);
	uint32_t size;
	TAILQ_ENTRY(kw_buffer_waiter) link;
};

/*
 * One user's account with a pool. It never holds more of a class than is left for the others, so
 * a user that stalls cannot starve them.
 */
struct kw_buffer_share {
	struct kw_buffer_pool *pool;
	bool uses_reserve;
	bool in_line;
	uint32_t held[KW_BUFFER_CLASSES];
	TAILQ_HEAD(, kw_buffer_waiter) waiters;
	TAILQ_ENTRY(kw_buffer_share) link;
};

/* Only shares with `uses_reserve` get the last eighth of each class. */
void kw_buffer_share_init(struct kw_buffer_share *share, struct kw_buffer_pool *pool,
			  bool uses_reserve);
/* NULL if none can be had now; `waiter`, if given, is then served in its turn. */
void *kw_buffer_get(struct kw_buffer_share *share, uint32_t size, struct kw_buffer_waiter *waiter);
/* `size` is the one that was asked for. */
void kw_buffer_put(struct kw_buffer_share *share, void *buffer, uint32_t size);
/* Whether the share holds a buffer of the class that serves this size. */
bool kw_buffer_share_holds(const struct kw_buffer_share *share, uint32_t size);
void kw_buffer_cancel(struct kw_buffer_share *share, struct kw_buffer_waiter *waiter);
void kw_buffer_cancel_all(struct kw_buffer_share *share);

#define KW_SCRATCH_SIZE (256 * KW_KIB)

/* The reactor's receive buffer. Its contents last until the current callback returns. */
void *kw_reactor_scratch(void);
