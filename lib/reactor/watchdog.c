/*
 * Reports a reactor that stays in one pass. The reactors only note what they are running; a thread
 * here looks at that from time to time.
 */
#include "reactor/internal.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <semaphore.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define STALL_MS 1000
#define PERIOD_MS 250
#define IDLE_PERIOD_MS 1000 /* While every reactor sleeps. */

static pthread_t thread;
static sem_t stop_request;
static bool is_started;

/* The letter that ps shows. Without /proc, it is taken to be waiting. */
static char thread_state(int thread_id)
{
	char text[128];

	snprintf(text, sizeof(text), "/proc/self/task/%d/stat", thread_id);
	int fd = open(text, O_RDONLY | O_CLOEXEC);

	if (fd < 0)
		return 'S';
	ssize_t length = read(fd, text, sizeof(text) - 1);

	close(fd);
	text[KW_MAX(length, 0)] = '\0';
	const char *name_end = strrchr(text, ')');

	if (!name_end || !name_end[1])
		return 'S';
	return name_end[2];
}

static uint64_t cpu_time_ms(pthread_t of)
{
	struct timespec time = {0};
	clockid_t clock;

	if (pthread_getcpuclockid(of, &clock) == 0)
		clock_gettime(clock, &time);
	return (uint64_t)time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

/*
 * How much of the last period is the callback's fault: not the time for which the thread was kept
 * from its core, nor that for which the process was stopped, and this thread with it.
 */
static uint64_t lost_ms(const struct kw_reactor *reactor, uint64_t computed_ms)
{
	char state = thread_state(reactor->thread_id);

	return state == 'S' || state == 'D' ? PERIOD_MS : KW_MIN(computed_ms, PERIOD_MS);
}

static void name_reactor(const struct kw_reactor *reactor, char *text, size_t size)
{
	if (reactor->cpu == KW_UNPINNED)
		snprintf(text, size, "The service reactor");
	else
		snprintf(text, size, "The reactor on core %d", reactor->cpu);
}

/* Drops the ampersands of a KW_ORIGIN, and what leads from the build directory to the sources. */
static void tidy_origin(const char *origin, char *text, size_t size)
{
	const char *file = strrchr(origin, ' ') + 1;
	const char *shown_file = file;
	size_t length = 0;

	for (const char *at = file; (at = strstr(at, "/lib/")); at++)
		shown_file = at + 1;
	for (; origin < file && length + 1 < size; origin++) {
		if (*origin != '&')
			text[length++] = *origin;
	}
	snprintf(text + length, size - length, "%s", shown_file);
}

/* The offset is what addr2line takes. */
static void name_plugin(const void *code, char *text, size_t size)
{
	Dl_info found;

	if (code && dladdr(code, &found))
		snprintf(text, size, ", inside %s+%#tx", found.dli_fname,
			 (const char *)code - (const char *)found.dli_fbase);
	else
		text[0] = '\0';
}

static void report_stall(struct kw_reactor *reactor, const char *origin)
{
	char name[48];
	char callback[256];
	char plugin[512];

	name_reactor(reactor, name, sizeof(name));
	tidy_origin(origin, callback, sizeof(callback));
	name_plugin(reactor->plugin_code, plugin, sizeof(plugin));
	kw_counter_add(&reactor->stalls, 1);
	reactor->is_stalled = true;
	kw_log(KW_LOG_WARNING, "%s is stalled in the %s%s", name, callback, plugin);
}

static void report_recovery(struct kw_reactor *reactor)
{
	char name[48];

	name_reactor(reactor, name, sizeof(name));
	reactor->is_stalled = false;
	kw_log(KW_LOG_NOTICE, "%s runs again, after a stall of at least %.1f s", name,
	       (double)reactor->sighting.stuck_ms / 1000);
}

/* True if the reactor is awake. */
static bool look_at(struct kw_reactor *reactor)
{
	struct kw_sighting *last = &reactor->sighting;
	const char *origin = atomic_load_explicit(&reactor->running, memory_order_relaxed);
	uint64_t pass = __atomic_load_n(&reactor->now, __ATOMIC_RELAXED);
	uint64_t cpu_ms = origin ? cpu_time_ms(reactor->thread) : 0;

	if (!origin || pass != last->pass) {
		if (reactor->is_stalled)
			report_recovery(reactor);
		*last = (struct kw_sighting){.pass = origin ? pass : 0, .cpu_ms = cpu_ms};
		return origin != NULL;
	}
	last->stuck_ms += lost_ms(reactor, cpu_ms - last->cpu_ms);
	last->cpu_ms = cpu_ms;
	if (last->stuck_ms >= STALL_MS && !reactor->is_stalled)
		report_stall(reactor, origin);
	return true;
}

/* False when it is time to stop. */
static bool rest(uint32_t duration_ms)
{
	struct timespec deadline = kw_deadline_after(CLOCK_MONOTONIC, duration_ms);

	while (sem_clockwait(&stop_request, CLOCK_MONOTONIC, &deadline) < 0) {
		if (errno != EINTR)
			return true;
	}
	return false;
}

static void *keep_watch(void *unused)
{
	bool any_is_awake = false;

	while (rest(any_is_awake ? PERIOD_MS : IDLE_PERIOD_MS)) {
		any_is_awake = look_at(kw_service_reactor());
		for (unsigned int i = 0; i < kw_reactor_count(); i++)
			any_is_awake |= look_at(kw_reactor_at(i));
	}
	return NULL;
}

int kw_watchdog_start(void)
{
	sem_init(&stop_request, 0, 0);
	int status = kw_thread_start(&thread, "kw_watchdog", KW_UNPINNED, keep_watch, NULL);

	is_started = status == 0;
	return status;
}

void kw_watchdog_stop(void)
{
	if (!is_started)
		return;
	is_started = false;
	sem_post(&stop_request);
	pthread_join(thread, NULL);
}
