/*
 * Preloaded, it counts a process's heap allocations and locks. The two totals are 64-bit words in
 * the file $CALL_COUNTS, which may be read at any time. Threads with the name $UNCOUNTED_THREAD are
 * left out. With $COUNT_MAIN_THREAD_ONLY set, so is every thread but the first.
 */
#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

enum kind {
	ALLOCATIONS,
	LOCKS,
	KINDS
};

static _Atomic uint64_t *totals;
static bool main_thread_only;
static const char *uncounted_thread;

__attribute__((constructor)) static void map_totals(void)
{
	const char *path = secure_getenv("CALL_COUNTS");
	size_t size = KINDS * sizeof(*totals);
	int fd = path ? open(path, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600) : -1;

	if (fd < 0 || ftruncate(fd, (off_t)size) != 0)
		err(1, "cannot make the file $CALL_COUNTS");
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	if (memory == MAP_FAILED)
		err(1, "cannot map %s", path);
	close(fd);
	main_thread_only = secure_getenv("COUNT_MAIN_THREAD_ONLY") != NULL;
	uncounted_thread = secure_getenv("UNCOUNTED_THREAD");
	totals = memory;
}

static bool is_counted_thread(void)
{
	char name[16] = "";

	if (main_thread_only)
		return gettid() == getpid();
	prctl(PR_GET_NAME, name);
	return !uncounted_thread || strcmp(name, uncounted_thread) != 0;
}

static void count(enum kind kind)
{
	if (totals && is_counted_thread())
		totals[kind]++;
}

/* NOLINTBEGIN(bugprone-macro-parentheses,readability-inconsistent-declaration-parameter-name) */
#define COUNTED(kind, type, name, parameters, arguments) \
	type name parameters                             \
	{                                                \
		static type(*_Atomic real) parameters;   \
                                                         \
		if (!real)                               \
			real = dlsym(RTLD_NEXT, #name);  \
		count(kind);                             \
		return real arguments;                   \
	}

/* clang-format off */
COUNTED(ALLOCATIONS, void *, malloc, (size_t size), (size))
COUNTED(ALLOCATIONS, void *, calloc, (size_t number, size_t size), (number, size))
COUNTED(ALLOCATIONS, void *, realloc, (void *old, size_t size), (old, size))
COUNTED(ALLOCATIONS, void *, aligned_alloc, (size_t unit, size_t size), (unit, size))
COUNTED(ALLOCATIONS, void *, memalign, (size_t unit, size_t size), (unit, size))
COUNTED(ALLOCATIONS, int, posix_memalign, (void **to, size_t unit, size_t size), (to, unit, size))
COUNTED(LOCKS, int, pthread_mutex_lock, (pthread_mutex_t *lock), (lock))
COUNTED(LOCKS, int, pthread_mutex_trylock, (pthread_mutex_t *lock), (lock))
COUNTED(LOCKS, int, pthread_rwlock_rdlock, (pthread_rwlock_t *lock), (lock))
COUNTED(LOCKS, int, pthread_rwlock_wrlock, (pthread_rwlock_t *lock), (lock))
COUNTED(LOCKS, int, sem_wait, (sem_t *semaphore), (semaphore))
/* clang-format on */
/* NOLINTEND(bugprone-macro-parentheses,readability-inconsistent-declaration-parameter-name) */
