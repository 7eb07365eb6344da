#pragma once

#include "reactor/reactor.h"

#include <sys/epoll.h>

#define KW_EVENTS_PER_PASS 64

/* A stack that any thread pushes on, and that its owner empties in one step. */
typedef _Atomic(struct kw_task *) kw_mailbox;

static inline void kw_mailbox_push(kw_mailbox *mailbox, struct kw_task *task)
{
	struct kw_task *top = atomic_load_explicit(mailbox, memory_order_relaxed);

	do {
		task->next = top;
	} while (!atomic_compare_exchange_weak(mailbox, &top, task));
}

/* Returns the tasks in the order in which they were pushed. */
static inline struct kw_task *kw_mailbox_take(kw_mailbox *mailbox)
{
	struct kw_task *oldest = NULL;

	for (struct kw_task *task = atomic_exchange(mailbox, NULL); task;) {
		struct kw_task *older = task->next;

		task->next = oldest;
		oldest = task;
		task = older;
	}
	return oldest;
}

TAILQ_HEAD(kw_task_list, kw_task);
RB_HEAD(kw_timer_tree, kw_timer);

/* What the watchdog last saw of a reactor. */
struct kw_sighting {
	uint64_t pass; /* When it began. 0 if the reactor was asleep. */
	uint64_t cpu_ms;
	uint64_t stuck_ms;
};

struct kw_reactor {
	/* Written by other threads. */
	_Alignas(KW_CACHE_LINE) kw_mailbox mailbox;
	atomic_bool sleeping;
	atomic_uint posters;
	int wake_fd;

	_Alignas(KW_CACHE_LINE) uint64_t now;
	_Atomic(const char *)
		running; /* The last callback's origin. NULL from a sleep until then. */
	kw_plugin_mark plugin_code;
	uint64_t last_work_ticks;
	uint64_t spin_ticks;
	uint64_t next_timer_ticks;
	struct kw_task_list stages[KW_STAGE_SEND + 1];
	TAILQ_HEAD(, kw_poller) pollers;
	struct kw_poller *next_poller;
	struct kw_timer_tree timers;
	struct kw_watch wake_watch;
	void *scratch;
	int epoll_fd;
	int event_count;
	/* The watch that alone was ready the last `streak` times, and when epoll is next due. */
	struct kw_watch *lone_watch;
	uint32_t streak;
	uint64_t last_arrival_ticks;
	uint64_t next_epoll_ticks;
	uint64_t epoll_period_ticks;
	struct epoll_event events[KW_EVENTS_PER_PASS];

	kw_counter busy_ticks;
	kw_counter poller_count;
	kw_counter timer_count;
	kw_counter buffer_waits;
	uint64_t start_ticks;
	unsigned int id;
	int cpu;
	int thread_id;
	bool always_poll;
	bool stopping;
	pthread_t thread;

	/* Written by the watchdog. */
	_Alignas(KW_CACHE_LINE) struct kw_sighting sighting;
	kw_counter stalls;
	atomic_bool is_stalled;
};

struct kw_reactor *kw_reactor_create(int cpu, struct kw_error *err);
void kw_reactor_destroy(struct kw_reactor *reactor);
/* Makes it the calling thread's reactor. */
void kw_reactor_adopt(struct kw_reactor *reactor);

/* For a test that does the work of every thread itself, in an order that it can repeat. */
struct kw_stand_in {
	void (*run_reactor)(struct kw_reactor *reactor);
	kw_mailbox control_tasks;
	kw_mailbox worker_tasks;
};

/* NULL in every program but such a test. */
extern struct kw_stand_in *kw_stand_in;

void kw_watchdog_stop(void);

int kw_control_start(void);
/* Runs the tasks already posted first. */
void kw_control_stop(void);
