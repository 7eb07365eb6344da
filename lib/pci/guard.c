/* A fault in a device's registers, as after its removal, must not end the process. */
#include "pci/pci.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>

#define MAX_GUARDS 1024

static struct guard {
	_Atomic uintptr_t start; /* 0 while it is free. */
	_Atomic size_t size;
} guards[MAX_GUARDS];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct sigaction earlier_action;

/* Filled first and then moved, so that no other thread ever reads zeros there. */
static bool replace_with_ones(uintptr_t start, size_t size)
{
	void *ones = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (ones == MAP_FAILED)
		return false;
	memset(ones, 0xff, size);
	return mremap(ones, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, (void *)start) != MAP_FAILED;
}

static void on_bus_error(int number, siginfo_t *info, void *context)
{
	bool is_fault = info->si_code > 0;
	int saved_errno = errno;

	for (size_t i = 0; is_fault && i < MAX_GUARDS; i++) {
		uintptr_t start = guards[i].start;
		size_t size = guards[i].size;

		if (start && (uintptr_t)info->si_addr - start < size &&
		    replace_with_ones(start, size)) {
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

int kw_pci_guard_registers(volatile void *registers, size_t size, struct kw_error *err)
{
	size_t i = 0;

	pthread_mutex_lock(&lock);
	install_handler();
	while (i < MAX_GUARDS && guards[i].start)
		i++;
	if (i < MAX_GUARDS) {
		guards[i].size = size;
		guards[i].start = (uintptr_t)registers;
	}
	pthread_mutex_unlock(&lock);
	return i < MAX_GUARDS ? 0 : kw_fail(err, -ENOSPC, "%d drives are open already", MAX_GUARDS);
}

void kw_pci_unguard_registers(volatile void *registers)
{
	pthread_mutex_lock(&lock);
	for (size_t i = 0; i < MAX_GUARDS; i++) {
		if (guards[i].start == (uintptr_t)registers)
			guards[i].start = 0;
	}
	pthread_mutex_unlock(&lock);
}
