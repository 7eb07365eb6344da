#include "one_thread.h"

#include "fuzz.h"
#include "reactor/internal.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define PATIENCE_MS 50000
#define FINISHING_STEP_MS 100

static struct kw_reactor *reactors[2];

static bool run_pass(struct kw_reactor *reactor, bool (*pass)(void))
{
	struct kw_reactor *caller = kw_this_reactor();

	kw_reactor_adopt(reactor);
	bool worked = pass();

	kw_reactor_adopt(caller);
	return worked;
}

static void run_reactor(struct kw_reactor *reactor)
{
	run_pass(reactor, kw_reactor_poll);
}

static struct kw_stand_in stand_in = {.run_reactor = run_reactor};

static bool run_tasks(kw_mailbox *mailbox, bool locked)
{
	struct kw_task *task = kw_mailbox_take(mailbox);
	bool worked = task;

	while (task) {
		struct kw_task *next = task->next;

		if (locked)
			kw_control_lock();
		task->run(task);
		if (locked)
			kw_control_unlock();
		task = next;
	}
	return worked;
}

/* A pass does not count its timers as work, but what they posted is. */
static bool has_mail(void)
{
	return stand_in.control_tasks || stand_in.worker_tasks || reactors[0]->mailbox ||
	       reactors[1]->mailbox;
}

bool one_thread_step(void)
{
	bool worked = run_tasks(&stand_in.control_tasks, true);

	worked |= run_tasks(&stand_in.worker_tasks, false);
	for (size_t i = 0; i < KW_COUNT_OF(reactors); i++) {
		/* Or a pass may leave epoll out, depending on the time. */
		reactors[i]->next_epoll_ticks = 0;
		worked |= run_pass(reactors[i], kw_reactor_poll);
	}
	return worked || has_mail();
}

void one_thread_settle(void)
{
	while (one_thread_step())
		continue;
}

/* All move by the same amount, so the tree stays in order. */
static void bring_nearer(struct kw_timer *timer, uint64_t ticks) // NOLINT(misc-no-recursion)
{
	if (!timer)
		return;
	fuzz_require(timer->deadline_ticks > ticks);
	timer->deadline_ticks -= ticks;
	bring_nearer(RB_LEFT(timer, node), ticks);
	bring_nearer(RB_RIGHT(timer, node), ticks);
}

void one_thread_skip(uint32_t ms)
{
	/* The clock starts with the machine, so it may not have that far to go back. */
	uint64_t ticks = KW_MIN(kw_ticks_from_ms(ms), kw_ticks() / 2);

	for (size_t i = 0; i < KW_COUNT_OF(reactors); i++) {
		struct kw_reactor *reactor = reactors[i];

		if (RB_EMPTY(&reactor->timers))
			continue;
		bring_nearer(RB_ROOT(&reactor->timers), ticks);
		reactor->next_timer_ticks -= ticks;
	}
	one_thread_settle();
}

static bool sleep_and_poll(void)
{
	return kw_reactor_wait(UINT64_MAX);
}

void one_thread_await_service(void)
{
	run_pass(kw_service_reactor(), sleep_and_poll);
}

void one_thread_finish(bool (*done)(void))
{
	uint64_t deadline = kw_ticks() + kw_ticks_from_ms(PATIENCE_MS);

	one_thread_settle();
	while (!done()) {
		fuzz_require(kw_ticks() < deadline);
		one_thread_skip(FINISHING_STEP_MS);
	}
}

static void stop_thread(void *unused)
{
	kw_this_reactor()->stopping = true;
}

static void require_success(bool succeeded, const struct kw_error *err)
{
	if (!succeeded)
		fuzz_fail(err->message, __FILE__, __LINE__);
}

void one_thread_start(void)
{
	struct kw_reactor_options options = {0};
	struct kw_error err;
	int cpu = sched_getcpu();

	kw_log_set_level(KW_LOG_STDERR, getenv("KEELWAY_FUZZ_LOG") ? KW_LOG_INFO : KW_LOG_ERROR);
	CPU_SET(cpu, &options.cpus);
	require_success(kw_reactors_start(&options, &err) == 0, &err);
	reactors[0] = kw_service_reactor();
	reactors[1] = kw_reactor_at(0);
	for (size_t i = 0; i < KW_COUNT_OF(reactors); i++) {
		kw_reactor_call(reactors[i], stop_thread, NULL);
		pthread_join(reactors[i]->thread, NULL);
	}
	/* For the thread to be between passes. It is never polled. */
	require_success(kw_reactor_embed(&err) == 0, &err);
	kw_stand_in = &stand_in;
	kw_control_lock();
	kw_rpc_enter_runtime();
	kw_control_unlock();
}

void one_thread_rpc(const char *method, const char *format, ...)
{
	struct kw_error err;
	char text[512];
	va_list values;

	va_start(values, format);
	vsnprintf(text, sizeof(text), format, values);
	va_end(values);
	for (char *quote = text; (quote = strchr(quote, '\''));)
		*quote = '"';
	json_t *params = json_loads(text, 0, NULL);

	fuzz_require(params);
	json_t *result = kw_rpc_call(method, params, &err);

	require_success(result, &err);
	json_decref(result);
	json_decref(params);
}

void one_thread_add_key(const char *name, const char *text)
{
	int fd = memfd_create(name, MFD_CLOEXEC);

	fuzz_require(fd >= 0 && fchmod(fd, S_IRUSR) == 0);
	fuzz_require(write(fd, text, strlen(text)) == (ssize_t)strlen(text));
	one_thread_rpc("keyring_file_add_key", "{'name': '%s', 'path': '/proc/self/fd/%d'}", name,
		       fd);
	close(fd);
}
