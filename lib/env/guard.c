/* A fault in memory that another party can take away must not end the process. */
#include "env/env.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>

#define MAX_GUARDS 16384

static struct guard {
	_Atomic uintptr_t start; /* 0 while it is free. */
	_Atomic size_t size;
	_Atomic uint8_t filler;
	atomic_bool *_Atomic is_lost;
} guards[MAX_GUARDS];

atomic_uint kw_guard_faults;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct sigaction earlier_action;

/* Filled first and then moved, so that no other thread ever reads anything else there. */
static bool replace(const struct guard *guard, uintptr_t start, size_t size)
{
	void *filled = mmap(NULL, size, PROT_READ | PROT_WRITE,
			    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	if (filled == MAP_FAILED)
		return false;
	if (guard->filler)
		memset(filled, guard->filler, size);
	if (guard->is_lost)
		*guard->is_lost = true;
	kw_guard_faults++;
	return mremap(filled, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, (void *)start) !=
	       MAP_FAILED;
}

static void on_bus_error(int number, siginfo_t *info, void *context)
{
	bool is_fault = info->si_code > 0;
	int saved_errno = errno;

	for (size_t i = 0; is_fault && i < MAX_GUARDS; i++) {
		uintptr_t start = guards[i].start;
		size_t size = guards[i].size;

		/* The start is read again, in case the size is already its successor's. */
		if (start && (uintptr_t)info->si_addr - start < size && guards[i].start == start &&
		    replace(&guards[i], start, size)) {
			errno = saved_errno;
			return;
		}
	}
	/* It is not ours. A fault comes again by itself, to whoever handled it before. */
	sigaction(SIGBUS, &earlier_action, NULL);
	if (!is_fault)
		raise(SIGBUS);
}

static void install_handler(void)
{
	const struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO};
	struct sigaction present;

	sigaction(SIGBUS, NULL, &present);
	if (present.sa_sigaction != on_bus_error)
		sigaction(SIGBUS, &action, &earlier_action);
}

int kw_guard_add(volatile void *start, size_t size, uint8_t filler, atomic_bool *is_lost,
		 struct kw_error *err)
{
	size_t i = 0;

	pthread_mutex_lock(&lock);
	install_handler();
	while (i < MAX_GUARDS && guards[i].start)
		i++;
	if (i < MAX_GUARDS) {
		guards[i].size = size;
		guards[i].filler = filler;
		guards[i].is_lost = is_lost;
		guards[i].start = (uintptr_t)start;
	}
	pthread_mutex_unlock(&lock);
	if (i == MAX_GUARDS)
		return kw_fail(err, -ENOSPC, "drives and guests have %d mappings already",
			       MAX_GUARDS);
	return 0;
}

void kw_guard_remove(volatile void *start)
{
	pthread_mutex_lock(&lock);
	for (size_t i = 0; i < MAX_GUARDS; i++) {
		if (guards[i].start == (uintptr_t)start) {
			guards[i].start = 0;
			break;
		}
	}
	pthread_mutex_unlock(&lock);
}
