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

struct kw_reactor {
	/* Written by other threads. */
	_Alignas(KW_CACHE_LINE) kw_mailbox mailbox;
	atomic_bool sleeping;
	atomic_uint posters;
	int wake_fd;

	_Alignas(KW_CACHE_LINE) uint64_t now;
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
	struct epoll_event events[KW_EVENTS_PER_PASS];

	kw_counter busy_ticks;
	kw_counter poller_count;
	kw_counter timer_count;
	uint64_t start_ticks;
	unsigned int id;
	int cpu;
	int thread_id;
	bool always_poll;
	bool stopping;
	pthread_t thread;
};

struct kw_reactor *kw_reactor_create(int cpu, struct kw_error *err);
void kw_reactor_destroy(struct kw_reactor *reactor);
/* Makes it the calling thread's reactor. */
void kw_reactor_adopt(struct kw_reactor *reactor);

int kw_control_start(void);
/* Runs the tasks already posted first. */
void kw_control_stop(void);
