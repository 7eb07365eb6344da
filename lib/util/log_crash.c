/* Giving the log's queues a moment before the process dies. */
#include "util/log_private.h"

#include <poll.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Short, because the other threads of a process that has crashed run on meanwhile. */
#define LINGER_MS 250

void kw_log_linger(void)
{
	for (unsigned int ms = 0; ms < LINGER_MS; ms++) {
		if (kw_log_queue_is_empty(KW_LOG_STDERR) && kw_log_queue_is_empty(KW_LOG_SYSLOG))
			return;
		poll(NULL, 0, 1);
	}
}

/* The signal comes again as this returns, so a core dump has its own address and registers. */
static void linger_and_crash(int number, siginfo_t *info, void *context)
{
	kw_log_linger();
	signal(number, SIG_DFL);
	if (syscall(SYS_rt_tgsigqueueinfo, getpid(), gettid(), number, info) < 0)
		raise(number);
}

/* The lines just before a crash are those that explain it. A sanitizer keeps its own handlers. */
void kw_log_linger_at_crashes(void)
{
	static const int crashes[] = {SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE, SIGTRAP};
	const struct sigaction action = {.sa_sigaction = linger_and_crash, .sa_flags = SA_SIGINFO};
	struct sigaction present;

	for (size_t i = 0; i < KW_COUNT_OF(crashes); i++) {
		if (sigaction(crashes[i], NULL, &present) == 0 && present.sa_handler == SIG_DFL)
			sigaction(crashes[i], &action, NULL);
	}
}
