/* The process's reactors, and the threads that run them. */
#include "reactor/internal.h"

#include <assert.h>
#include <errno.h>
#include <semaphore.h>
#include <stdio.h>

static struct kw_reactor *pinned[CPU_SETSIZE];
static unsigned int pinned_count;
static struct kw_reactor *service;

struct kw_stand_in *kw_stand_in;

struct call {
	struct kw_task task;
	void (*function)(void *arg);
	void *arg;
	sem_t done;
};

static void run_call(struct kw_task *task)
{
	struct call *call = KW_CONTAINER_OF(task, struct call, task);

	call->function(call->arg);
	sem_post(&call->done);
}

void kw_reactor_call_as(struct kw_reactor *reactor, void (*function)(void *arg), void *arg,
			const char *origin)
{
	struct call call = {.task.run = run_call, .function = function, .arg = arg};

	assert(reactor != kw_this_reactor());
	sem_init(&call.done, 0, 0);
	kw_post_as(reactor, &call.task, origin);
	if (kw_stand_in)
		kw_stand_in->run_reactor(reactor);
	while (sem_wait(&call.done) < 0)
		continue;
	sem_destroy(&call.done);
}

static void *run_reactor(void *arg)
{
	struct kw_reactor *reactor = arg;

	kw_reactor_adopt(reactor);
	while (!reactor->stopping)
		kw_reactor_wait(UINT64_MAX);
	return NULL;
}

static void set_running(void *reactor)
{
	((struct kw_reactor *)reactor)->stopping = false;
}

static void set_stopping(void *reactor)
{
	((struct kw_reactor *)reactor)->stopping = true;
}

static struct kw_reactor *start_reactor(int cpu, bool always_poll, struct kw_error *err)
{
	struct kw_reactor *reactor = kw_reactor_create(cpu, err);
	char name[32] = "kw_service";

	if (!reactor)
		return NULL;
	reactor->always_poll = always_poll;
	/* The service reactor has no core of its own to spin on. */
	if (cpu == KW_UNPINNED)
		reactor->spin_ticks = 0;
	else
		snprintf(name, sizeof(name), "reactor_%d", cpu);
	int result = kw_thread_start(&reactor->thread, name, cpu, run_reactor, reactor);

	if (result == 0) {
		/* Once it has answered, any thread may describe it. */
		kw_reactor_call(reactor, set_running, reactor);
		return reactor;
	}
	if (result == -EINVAL)
		kw_error_set(err, result,
			     "core %d does not exist, or this process may not use it: take it out "
			     "of the core mask",
			     cpu);
	else
		kw_error_set(err, result, "cannot start a reactor: %s", kw_strerror(result));
	kw_reactor_destroy(reactor);
	return NULL;
}

static void stop_reactor(struct kw_reactor *reactor)
{
	kw_reactor_call(reactor, set_stopping, reactor);
	pthread_join(reactor->thread, NULL);
}

/* None is freed until all have stopped, because they may post to each other. */
static void stop_all_reactors(void)
{
	for (unsigned int i = 0; i < pinned_count; i++)
		stop_reactor(pinned[i]);
	stop_reactor(service);
	for (unsigned int i = 0; i < pinned_count; i++)
		kw_reactor_destroy(pinned[i]);
	kw_reactor_destroy(service);
	pinned_count = 0;
	service = NULL;
}

int kw_reactors_start(const struct kw_reactor_options *options, struct kw_error *err)
{
	kw_cpus_reserve(&options->cpus);
	if (kw_env_init(err) < 0)
		return -1;
	service = start_reactor(KW_UNPINNED, false, err);
	if (!service)
		return -1;
	for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
		if (!CPU_ISSET(cpu, &options->cpus))
			continue;
		pinned[pinned_count] = start_reactor(cpu, options->always_poll, err);
		if (!pinned[pinned_count]) {
			stop_all_reactors();
			return -1;
		}
		pinned_count++;
	}
	int result = kw_control_start();

	if (result == 0)
		return 0;
	stop_all_reactors();
	return kw_fail(err, result, "cannot start the control thread: %s", kw_strerror(result));
}

void kw_reactors_stop(void)
{
	if (!service)
		return;
	kw_watchdog_stop();
	kw_control_stop();
	stop_all_reactors();
}

unsigned int kw_reactor_count(void)
{
	return pinned_count;
}

struct kw_reactor *kw_reactor_at(unsigned int index)
{
	return pinned[index];
}

struct kw_reactor *kw_service_reactor(void)
{
	return service;
}

struct kw_reactor_info kw_reactor_describe(const struct kw_reactor *reactor)
{
	uint64_t busy_ticks = kw_counter_get(&reactor->busy_ticks);
	uint64_t age_ticks = kw_ticks() - reactor->start_ticks;

	return (struct kw_reactor_info){
		.id = reactor->id,
		.cpu = reactor->cpu,
		.thread_id = reactor->thread_id,
		.always_poll = reactor->always_poll,
		.busy_ticks = busy_ticks,
		.idle_ticks = age_ticks - KW_MIN(busy_ticks, age_ticks),
		.pollers = kw_counter_get(&reactor->poller_count),
		.timers = kw_counter_get(&reactor->timer_count),
		.buffer_waits = kw_counter_get(&reactor->buffer_waits),
		.stalls = kw_counter_get(&reactor->stalls),
		.is_stalled = reactor->is_stalled,
	};
}

int kw_reactor_embed(struct kw_error *err)
{
	assert(!kw_this_reactor());
	if (kw_env_init(err) < 0)
		return -1;
	struct kw_reactor *reactor = kw_reactor_create(KW_UNPINNED, err);

	if (!reactor)
		return -1;
	kw_reactor_adopt(reactor);
	return 0;
}

void kw_reactor_leave(void)
{
	kw_reactor_destroy(kw_this_reactor());
}
