/* Sets of cores, and the threads that run on them. */
#include "env/env.h"

#include <ctype.h>
#include <errno.h>
#include <numa.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static pthread_mutex_t reserved_lock = PTHREAD_MUTEX_INITIALIZER;
static cpu_set_t reserved;

static const char *parse_mask(const char *text, cpu_set_t *cpus)
{
	if (strncasecmp(text, "0x", 2) == 0)
		text += 2;
	size_t digits = strlen(text);

	for (size_t i = 0; i < digits; i++) {
		char digit[] = {text[digits - 1 - i], '\0'};

		if (!isxdigit((unsigned char)digit[0]))
			return "it is neither a hexadecimal mask nor a list in brackets";
		unsigned long bits = strtoul(digit, NULL, 16);

		if (bits != 0 && i >= CPU_SETSIZE / 4)
			return "it names a core above 1023";
		for (size_t bit = 0; bit < 4; bit++) {
			if (bits & 1UL << bit)
				CPU_SET(i * 4 + bit, cpus);
		}
	}
	return NULL;
}

static bool take_number(const char **text, unsigned long *number)
{
	char *end;

	*text += strspn(*text, " \t");
	if (!isdigit((unsigned char)**text))
		return false;
	*number = strtoul(*text, &end, 10);
	*text = end + strspn(end, " \t");
	return true;
}

static const char *parse_list(const char *text, cpu_set_t *cpus)
{
	do {
		unsigned long first;
		unsigned long last;

		text++;
		if (!take_number(&text, &first))
			return "a core's number is missing";
		last = first;
		if (*text == '-') {
			text++;
			if (!take_number(&text, &last) || last < first)
				return "a range must run from a core to a higher one";
		}
		if (last >= CPU_SETSIZE)
			return "it names a core above 1023";
		for (unsigned long cpu = first; cpu <= last; cpu++)
			CPU_SET(cpu, cpus);
	} while (*text == ',');
	return strcmp(text, "]") == 0 ? NULL : "the list must end with ']'";
}

int kw_cpuset_parse(const char *text, cpu_set_t *cpus, struct kw_error *err)
{
	CPU_ZERO(cpus);
	const char *problem = text[0] == '[' ? parse_list(text, cpus) : parse_mask(text, cpus);

	if (!problem && CPU_COUNT(cpus) == 0)
		problem = "it names no core";
	if (problem)
		return kw_fail(err, -EINVAL, "bad core mask '%s': %s; write 0x3 or [0,2-5]", text,
			       problem);
	return 0;
}

void kw_cpuset_format(const cpu_set_t *cpus, char *text, size_t size)
{
	size_t length = 0;

	for (int digit = CPU_SETSIZE / 4 - 1; digit >= 0 && length + 1 < size; digit--) {
		unsigned int bits = 0;

		for (int bit = 0; bit < 4; bit++)
			bits |= CPU_ISSET(digit * 4 + bit, cpus) ? 1U << bit : 0;
		if (bits != 0 || length > 0 || digit == 0)
			text[length++] = "0123456789abcdef"[bits];
	}
	text[length] = '\0';
}

/* Not numa_node_of_cpu(), which ends the process if it cannot allocate. */
int kw_cpu_node(int cpu)
{
	char path[64];

	if (cpu == KW_UNPINNED || numa_available() < 0)
		return KW_ANY_NODE;
	for (int node = 0; node <= numa_max_node(); node++) {
		snprintf(path, sizeof(path), "/sys/devices/system/cpu/cpu%d/node%d", cpu, node);
		if (access(path, F_OK) == 0)
			return node;
	}
	return KW_ANY_NODE;
}

void kw_cpus_reserve(const cpu_set_t *cpus)
{
	pthread_mutex_lock(&reserved_lock);
	reserved = *cpus;
	pthread_mutex_unlock(&reserved_lock);
}

/* The process's cores rather than the caller's, since the caller may be pinned. */
static void choose_unpinned_cpus(cpu_set_t *cpus)
{
	cpu_set_t spare;

	sched_getaffinity(getpid(), sizeof(*cpus), cpus);
	pthread_mutex_lock(&reserved_lock);
	CPU_XOR(&spare, cpus, &reserved);
	pthread_mutex_unlock(&reserved_lock);
	CPU_AND(&spare, &spare, cpus);
	if (CPU_COUNT(&spare) > 0)
		*cpus = spare;
}

int kw_thread_start(pthread_t *thread, const char *name, int cpu, void *(*run)(void *), void *arg)
{
	pthread_attr_t attributes;
	sigset_t all_signals;
	sigset_t old_signals;
	cpu_set_t cpus;
	char short_name[16];

	CPU_ZERO(&cpus);
	if (cpu == KW_UNPINNED)
		choose_unpinned_cpus(&cpus);
	else
		CPU_SET(cpu, &cpus);
	pthread_attr_init(&attributes);
	pthread_attr_setaffinity_np(&attributes, sizeof(cpus), &cpus);
	sigfillset(&all_signals);
	/* Blocking these would only lose the report of a crash. */
	sigdelset(&all_signals, SIGSEGV);
	sigdelset(&all_signals, SIGBUS);
	sigdelset(&all_signals, SIGILL);
	sigdelset(&all_signals, SIGFPE);
	sigdelset(&all_signals, SIGTRAP);
	pthread_sigmask(SIG_SETMASK, &all_signals, &old_signals);
	int result = pthread_create(thread, &attributes, run, arg);

	pthread_sigmask(SIG_SETMASK, &old_signals, NULL);
	pthread_attr_destroy(&attributes);
	if (result != 0)
		return -result;
	snprintf(short_name, sizeof(short_name), "%s", name);
	pthread_setname_np(*thread, short_name);
	return 0;
}

int kw_thread_spawn(const char *name, void *(*run)(void *), void *arg)
{
	pthread_t thread;
	int result = kw_thread_start(&thread, name, KW_UNPINNED, run, arg);

	if (result == 0)
		pthread_detach(thread);
	return result;
}
