/* One reactor's loop, and the things that it runs. */
#include "reactor/internal.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* Longer than a round trip over a local network, so that a busy host never waits for a wake-up. */
#define SPIN_US 250
/* After this many arrivals on one descriptor alone, the others are looked at only so often. */
#define HOT_STREAK 16
#define EPOLL_PERIOD_US 10
#define NEVER UINT64_MAX

/* Not initial-exec: with DPDK's 4 KiB of thread storage, fio could then not dlopen() us. */
static _Thread_local struct kw_reactor *self;

static int compare_timers(const struct kw_timer *a, const struct kw_timer *b)
{
	if (a->deadline_ticks != b->deadline_ticks)
		return a->deadline_ticks < b->deadline_ticks ? -1 : 1;
	return (a > b) - (a < b);
}

RB_GENERATE_INTERNAL(kw_timer_tree, kw_timer, node, compare_timers, __attribute__((unused)) static)

struct kw_reactor *kw_this_reactor(void)
{
	return self;
}

uint64_t kw_now(void)
{
	return self->now;
}

void *kw_reactor_scratch(void)
{
	return self->scratch;
}

kw_plugin_mark *kw_reactor_plugin_mark(void)
{
	return &self->plugin_code;
}

/* For the watchdog. */
static inline void note_running(struct kw_reactor *reactor, const char *origin)
{
	atomic_store_explicit(&reactor->running, origin, memory_order_relaxed);
}

static inline void begin_pass(struct kw_reactor *reactor)
{
	__atomic_store_n(&reactor->now, kw_ticks(), __ATOMIC_RELAXED);
}

void kw_defer_as(struct kw_task *task, enum kw_stage stage, const char *origin)
{
	if (task->deferred_on)
		return;
	task->origin = origin;
	task->deferred_on = &self->stages[stage];
	TAILQ_INSERT_TAIL(task->deferred_on, task, link);
}

void kw_defer_cancel(struct kw_task *task)
{
	if (!task->deferred_on)
		return;
	TAILQ_REMOVE(task->deferred_on, task, link);
	task->deferred_on = NULL;
}

static bool run_stage(struct kw_reactor *reactor, enum kw_stage stage)
{
	struct kw_task_list *list = &reactor->stages[stage];
	/* What is deferred from here on waits for the next pass, so that a stage always ends. */
	struct kw_task end = {0};

	if (TAILQ_EMPTY(list))
		return false;
	TAILQ_INSERT_TAIL(list, &end, link);
	for (struct kw_task *task = TAILQ_FIRST(list); task != &end; task = TAILQ_FIRST(list)) {
		TAILQ_REMOVE(list, task, link);
		task->deferred_on = NULL;
		note_running(reactor, task->origin);
		task->run(task);
	}
	TAILQ_REMOVE(list, &end, link);
	return true;
}

void kw_post_as(struct kw_reactor *reactor, struct kw_task *task, const char *origin)
{
	task->origin = origin;
	/* The task may be the one that ends the reactor, which must outlast this call. */
	atomic_fetch_add(&reactor->posters, 1);
	kw_mailbox_push(&reactor->mailbox, task);
	/* Pairs with may_sleep(): either we see its announcement, or it sees our task. */
	if (atomic_load(&reactor->sleeping) && atomic_exchange(&reactor->sleeping, false))
		eventfd_write(reactor->wake_fd, 1);
	atomic_fetch_sub(&reactor->posters, 1);
}

static bool run_messages(struct kw_reactor *reactor)
{
	if (kw_likely(!atomic_load_explicit(&reactor->mailbox, memory_order_relaxed)))
		return false;
	for (struct kw_task *task = kw_mailbox_take(&reactor->mailbox); task;) {
		struct kw_task *next = task->next;

		note_running(reactor, task->origin);
		task->run(task);
		task = next;
	}
	return true;
}

void kw_poller_start_as(struct kw_poller *poller, const char *origin)
{
	if (poller->started)
		return;
	poller->started = true;
	poller->origin = origin;
	TAILQ_INSERT_TAIL(&self->pollers, poller, link);
	kw_counter_add(&self->poller_count, 1);
}

void kw_poller_stop(struct kw_poller *poller)
{
	if (!poller->started)
		return;
	if (self->next_poller == poller)
		self->next_poller = TAILQ_NEXT(poller, link);
	poller->started = false;
	TAILQ_REMOVE(&self->pollers, poller, link);
	kw_counter_add(&self->poller_count, -1);
}

/* A callback may stop any poller, so the place in the list is kept where that can mend it. */
static struct kw_poller *step_pollers(struct kw_reactor *reactor, struct kw_poller *poller)
{
	reactor->next_poller = poller ? TAILQ_NEXT(poller, link) : NULL;
	return poller;
}

static bool run_pollers(struct kw_reactor *reactor)
{
	struct kw_poller *poller = step_pollers(reactor, TAILQ_FIRST(&reactor->pollers));
	bool worked = false;

	for (; poller; poller = step_pollers(reactor, reactor->next_poller)) {
		note_running(reactor, poller->origin);
		worked |= poller->poll(poller);
	}
	return worked;
}

static int control_epoll(struct kw_reactor *reactor, int operation, struct kw_watch *watch)
{
	struct epoll_event event = {.events = watch->events, .data.ptr = watch};

	return epoll_ctl(reactor->epoll_fd, operation, watch->fd, &event) < 0 ? -errno : 0;
}

int kw_watch_start_as(struct kw_watch *watch, int fd, uint32_t events, const char *origin)
{
	watch->origin = origin;
	watch->fd = fd;
	watch->events = events;
	int result = control_epoll(self, EPOLL_CTL_ADD, watch);

	watch->started = result == 0;
	return result;
}

void kw_watch_change(struct kw_watch *watch, uint32_t events)
{
	if (!watch->started || watch->events == events)
		return;
	watch->events = events;
	control_epoll(self, EPOLL_CTL_MOD, watch);
}

void kw_watch_stop(struct kw_watch *watch)
{
	if (!watch->started)
		return;
	watch->started = false;
	control_epoll(self, EPOLL_CTL_DEL, watch);
	if (self->lone_watch == watch) {
		self->lone_watch = NULL;
		self->streak = 0;
	}
	for (int i = 0; i < self->event_count; i++) {
		if (self->events[i].data.ptr == watch)
			self->events[i].data.ptr = NULL;
	}
}

static void count_streak(struct kw_reactor *reactor)
{
	struct kw_watch *watch = reactor->events[0].data.ptr;

	if (reactor->event_count > 1 || !watch || !watch->try_read ||
	    reactor->events[0].events != EPOLLIN)
		watch = NULL;
	if (!watch || watch != reactor->lone_watch)
		reactor->streak = 0;
	else if (reactor->streak < HOT_STREAK)
		reactor->streak++;
	reactor->lone_watch = watch;
	reactor->last_arrival_ticks = reactor->now;
}

static bool may_skip_epoll(const struct kw_reactor *reactor)
{
	return reactor->streak == HOT_STREAK && reactor->now < reactor->next_epoll_ticks &&
	       reactor->now < reactor->last_arrival_ticks + reactor->spin_ticks;
}

static bool try_lone_watch(struct kw_reactor *reactor)
{
	note_running(reactor, reactor->lone_watch->origin);
	if (!reactor->lone_watch->try_read(reactor->lone_watch))
		return false;
	reactor->last_arrival_ticks = reactor->now;
	return true;
}

static bool run_watches(struct kw_reactor *reactor)
{
	/* A sleep that has just ended has collected the events already. */
	if (reactor->event_count <= 0) {
		if (may_skip_epoll(reactor))
			return try_lone_watch(reactor);
		reactor->next_epoll_ticks = reactor->now + reactor->epoll_period_ticks;
		reactor->event_count =
			epoll_wait(reactor->epoll_fd, reactor->events, KW_EVENTS_PER_PASS, 0);
	}
	bool worked = reactor->event_count > 0;

	if (worked)
		count_streak(reactor);
	for (int i = 0; i < reactor->event_count; i++) {
		struct kw_watch *watch = reactor->events[i].data.ptr;

		if (!watch)
			continue;
		note_running(reactor, watch->origin);
		watch->ready(watch, reactor->events[i].events);
	}
	reactor->event_count = 0;
	return worked;
}

static void note_next_timer(struct kw_reactor *reactor)
{
	const struct kw_timer *first = RB_MIN(kw_timer_tree, &reactor->timers);

	reactor->next_timer_ticks = first ? first->deadline_ticks : NEVER;
}

void kw_timer_start_as(struct kw_timer *timer, uint64_t delay_ticks, const char *origin)
{
	/* Later than this pass, so that a timer which starts itself cannot keep the pass going. */
	uint64_t now = kw_ticks();

	now = KW_MAX(now, self->now + 1);
	kw_timer_stop(timer);
	timer->deadline_ticks = now + KW_MIN(delay_ticks, NEVER - now);
	timer->started = true;
	timer->origin = origin;
	RB_INSERT(kw_timer_tree, &self->timers, timer);
	kw_counter_add(&self->timer_count, 1);
	self->next_timer_ticks = KW_MIN(self->next_timer_ticks, timer->deadline_ticks);
}

void kw_timer_stop(struct kw_timer *timer)
{
	if (!timer->started)
		return;
	timer->started = false;
	RB_REMOVE(kw_timer_tree, &self->timers, timer);
	kw_counter_add(&self->timer_count, -1);
	if (timer->deadline_ticks == self->next_timer_ticks)
		note_next_timer(self);
}

static void run_timers(struct kw_reactor *reactor)
{
	while (kw_unlikely(reactor->next_timer_ticks <= reactor->now)) {
		struct kw_timer *timer = RB_MIN(kw_timer_tree, &reactor->timers);

		kw_timer_stop(timer);
		note_running(reactor, timer->origin);
		timer->expired(timer);
	}
}

bool kw_reactor_poll(void)
{
	struct kw_reactor *reactor = self;

	begin_pass(reactor);
	bool worked = run_messages(reactor);

	/* A timer is not work, or every periodic check would start a spin. */
	run_timers(reactor);
	worked |= run_watches(reactor);
	worked |= run_stage(reactor, KW_STAGE_SUBMIT);
	worked |= run_pollers(reactor);
	worked |= run_stage(reactor, KW_STAGE_SEND);
	if (worked) {
		reactor->last_work_ticks = kw_ticks();
		kw_counter_add(&reactor->busy_ticks, reactor->last_work_ticks - reactor->now);
	}
	return worked;
}

void kw_reactor_flush(void)
{
	struct kw_reactor *reactor = self;

	begin_pass(reactor);
	bool worked = run_stage(reactor, KW_STAGE_SUBMIT);

	worked |= run_stage(reactor, KW_STAGE_SEND);
	if (worked)
		reactor->last_work_ticks = reactor->now;
}

static bool may_sleep(struct kw_reactor *reactor)
{
	struct kw_poller *poller;

	TAILQ_FOREACH(poller, &reactor->pollers, link) {
		if (poller->forbids_sleep)
			return false;
	}
	poller = step_pollers(reactor, TAILQ_FIRST(&reactor->pollers));
	for (; poller; poller = step_pollers(reactor, reactor->next_poller)) {
		note_running(reactor, poller->origin);
		if (poller->prepare_sleep && !poller->prepare_sleep(poller))
			return false;
	}
	if (!TAILQ_EMPTY(&reactor->stages[KW_STAGE_SUBMIT]) ||
	    !TAILQ_EMPTY(&reactor->stages[KW_STAGE_SEND]))
		return false;
	atomic_store(&reactor->sleeping, true);
	return !atomic_load(&reactor->mailbox);
}

static int wait_for_events(struct kw_reactor *reactor, uint64_t deadline_ticks)
{
	uint64_t now = kw_ticks();
	uint64_t ns = kw_ticks_to_ns(deadline_ticks - KW_MIN(now, deadline_ticks));
	uint64_t ms = ns / 1000000;

	note_running(reactor, NULL);
	/* Sleeps under a millisecond need Linux 5.11; an older kernel sleeps a whole one. */
	if (ms == 0) {
		struct timespec timeout = {.tv_nsec = (long)ns};
		int count = epoll_pwait2(reactor->epoll_fd, reactor->events, KW_EVENTS_PER_PASS,
					 &timeout, NULL);

		if (count >= 0 || errno == EINTR)
			return count;
		ms = 1;
	}
	return epoll_wait(reactor->epoll_fd, reactor->events, KW_EVENTS_PER_PASS,
			  deadline_ticks == NEVER ? -1 : (int)KW_MIN(ms, INT_MAX));
}

bool kw_reactor_wait(uint64_t deadline_ticks)
{
	struct kw_reactor *reactor = self;

	if (reactor->now >= reactor->last_work_ticks + reactor->spin_ticks &&
	    !reactor->always_poll) {
		if (may_sleep(reactor))
			reactor->event_count = wait_for_events(
				reactor, KW_MIN(deadline_ticks, reactor->next_timer_ticks));
		atomic_store_explicit(&reactor->sleeping, false, memory_order_relaxed);
	}
	return kw_reactor_poll();
}

static void on_wake(struct kw_watch *watch, uint32_t events)
{
	eventfd_t count;

	eventfd_read(watch->fd, &count);
}

struct kw_reactor *kw_reactor_create(int cpu, struct kw_error *err)
{
	static atomic_uint last_id;
	struct kw_reactor *reactor = kw_lines_alloc(sizeof(*reactor));

	if (!reactor) {
		kw_error_set(err, -ENOMEM, "no memory for a reactor");
		return NULL;
	}
	reactor->id = ++last_id;
	reactor->cpu = cpu;
	reactor->now = kw_ticks();
	reactor->start_ticks = reactor->now;
	reactor->spin_ticks = kw_ticks_from_us(SPIN_US);
	reactor->epoll_period_ticks = kw_ticks_from_us(EPOLL_PERIOD_US);
	reactor->next_timer_ticks = NEVER;
	TAILQ_INIT(&reactor->stages[KW_STAGE_SUBMIT]);
	TAILQ_INIT(&reactor->stages[KW_STAGE_SEND]);
	TAILQ_INIT(&reactor->pollers);
	reactor->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	reactor->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	reactor->wake_watch =
		(struct kw_watch){.ready = on_wake, .fd = reactor->wake_fd, .events = EPOLLIN};
	reactor->scratch = kw_sparse_alloc(KW_SCRATCH_SIZE);
	if (reactor->epoll_fd < 0 || reactor->wake_fd < 0 || !reactor->scratch ||
	    control_epoll(reactor, EPOLL_CTL_ADD, &reactor->wake_watch) < 0) {
		kw_error_set(err, -errno, "cannot create a reactor: %s", kw_strerror(errno));
		kw_reactor_destroy(reactor);
		return NULL;
	}
	return reactor;
}

void kw_reactor_adopt(struct kw_reactor *reactor)
{
	self = reactor;
	reactor->thread_id = gettid();
}

void kw_reactor_destroy(struct kw_reactor *reactor)
{
	while (atomic_load(&reactor->posters) > 0)
		sched_yield();
	if (self == reactor)
		self = NULL;
	if (reactor->epoll_fd >= 0)
		close(reactor->epoll_fd);
	if (reactor->wake_fd >= 0)
		close(reactor->wake_fd);
	kw_sparse_free(reactor->scratch, KW_SCRATCH_SIZE);
	free(reactor);
}
