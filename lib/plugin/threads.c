/* A plugin's log, tasks, watches and timers. Each of ours lives in the public one's `internal`. */
#include "plugin/internal.h"

#include <errno.h>

#include <stdarg.h>

#define FITS(name)                                                                             \
	static_assert(sizeof(struct kw_##name) <= sizeof((struct keelway_##name){0}.internal), \
		      "plugins have reserved no more")

FITS(task);
FITS(watch);
FITS(timer);

void keelway_log(enum keelway_log_level level, const char *format, ...)
{
	static const enum kw_log_level levels[] = {
		[KEELWAY_LOG_ERROR] = KW_LOG_ERROR,
		[KEELWAY_LOG_WARNING] = KW_LOG_WARNING,
		[KEELWAY_LOG_NOTICE] = KW_LOG_NOTICE,
		[KEELWAY_LOG_INFO] = KW_LOG_INFO,
	};
	va_list values;

	va_start(values, format);
	kw_log_for(__builtin_return_address(0), levels[KW_MIN(level, KEELWAY_LOG_INFO)], format,
		   values);
	va_end(values);
}

struct keelway_reactor *keelway_this_reactor(void)
{
	return (struct keelway_reactor *)kw_this_reactor();
}

struct keelway_reactor *keelway_service_reactor(void)
{
	return (struct keelway_reactor *)kw_service_reactor();
}

/* Tasks */

static void run_task(struct kw_task *own)
{
	struct keelway_task *task = KW_CONTAINER_OF(own, struct keelway_task, internal);

	task->run(task);
}

static void run_task_on_reactor(struct kw_task *own)
{
	struct keelway_task *task = KW_CONTAINER_OF(own, struct keelway_task, internal);
	kw_plugin_mark *mark = kw_reactor_plugin_mark();

	kw_mark_plugin(mark, task->run);
	task->run(task);
	kw_mark_plugin(mark, NULL);
}

static struct kw_task *prepare_task(struct keelway_task *task, void (*run)(struct kw_task *own))
{
	struct kw_task *own = (struct kw_task *)task->internal;

	*own = (struct kw_task){.run = run};
	return own;
}

void keelway_post(struct keelway_reactor *reactor, struct keelway_task *task)
{
	kw_post_as((struct kw_reactor *)reactor, prepare_task(task, run_task_on_reactor),
		   "task of a plugin");
}

void keelway_post_control(struct keelway_task *task)
{
	kw_control_post(prepare_task(task, run_task));
}

void keelway_post_worker(struct keelway_task *task)
{
	kw_workers_post(prepare_task(task, run_task));
}

/* Watches */

static void report_ready(struct kw_watch *own, uint32_t events)
{
	struct keelway_watch *watch = KW_CONTAINER_OF(own, struct keelway_watch, internal);
	kw_plugin_mark *mark = kw_reactor_plugin_mark();

	kw_mark_plugin(mark, watch->ready);
	watch->ready(watch, events);
	kw_mark_plugin(mark, NULL);
}

int keelway_watch_start(struct keelway_watch *watch, int fd, uint32_t events)
{
	struct kw_watch *own = (struct kw_watch *)watch->internal;

	own->ready = report_ready;
	return kw_watch_start_as(own, fd, events, "watch of a plugin");
}

void keelway_watch_stop(struct keelway_watch *watch)
{
	kw_watch_stop((struct kw_watch *)watch->internal);
}

/* Timers */

static void report_expiry(struct kw_timer *own)
{
	struct keelway_timer *timer = KW_CONTAINER_OF(own, struct keelway_timer, internal);
	kw_plugin_mark *mark = kw_reactor_plugin_mark();

	kw_mark_plugin(mark, timer->expired);
	timer->expired(timer);
	kw_mark_plugin(mark, NULL);
}

void keelway_timer_start(struct keelway_timer *timer, uint64_t delay_us)
{
	struct kw_timer *own = (struct kw_timer *)timer->internal;

	own->expired = report_expiry;
	kw_timer_start_as(own, kw_ticks_from_us(delay_us), "timer of a plugin");
}

void keelway_timer_stop(struct keelway_timer *timer)
{
	kw_timer_stop((struct kw_timer *)timer->internal);
}

int keelway_run_on_cores(const char *mask, void (*run)(void *arg), void *arg,
			 struct keelway_error *err)
{
	cpu_set_t wanted;
	cpu_set_t usual;

	if (kw_cpuset_parse(mask, &wanted, kw_own_error(err)) < 0)
		return -1;
	sched_getaffinity(0, sizeof(usual), &usual);
	if (sched_setaffinity(0, sizeof(wanted), &wanted) < 0)
		return keelway_fail(err, -EINVAL, "core mask '%s' names no core that we may use",
				    mask);
	run(arg);
	sched_setaffinity(0, sizeof(usual), &usual);
	return 0;
}
