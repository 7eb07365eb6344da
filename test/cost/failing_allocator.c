/*
 * Preloaded, it makes chosen allocations fail, and counts the blocks in use. A test steers it
 * through the file $FAILING_ALLOCATOR, which holds a `struct controls`.
 */
#include <err.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <malloc.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FRAMES 12

struct controls {
	_Atomic int64_t calls;
	/* The calls with these numbers, and those between them, fail. */
	_Atomic int64_t first_failing;
	_Atomic int64_t last_failing;
	_Atomic int64_t blocks;
};

static struct controls *controls;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-*,readability-*,performance-no-int-to-ptr) */
void *__libc_malloc(size_t size);
void *__libc_calloc(size_t number, size_t size);
void *__libc_realloc(void *old, size_t size);
void *__libc_memalign(size_t unit, size_t size);
void __libc_free(void *block);

__attribute__((constructor)) static void map_controls(void)
{
	const char *path = secure_getenv("FAILING_ALLOCATOR");
	int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
	void *memory = mmap(NULL, sizeof(*controls), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	void *frame;

	if (memory == MAP_FAILED)
		err(1, "cannot map the file $FAILING_ALLOCATOR");
	close(fd);
	/* Its first call allocates. */
	backtrace(&frame, 1);
	controls = memory;
}

static bool fails(void)
{
	int64_t call = controls ? ++controls->calls : 0;
	void *frames[FRAMES];

	if (!call || call < controls->first_failing || call > controls->last_failing)
		return false;
	if (call == controls->first_failing)
		backtrace_symbols_fd(frames, backtrace(frames, FRAMES), STDERR_FILENO);
	errno = ENOMEM;
	return true;
}

static void *counted(void *block)
{
	if (block && controls)
		controls->blocks++;
	return block;
}

void *malloc(size_t size)
{
	return fails() ? NULL : counted(__libc_malloc(size));
}

void *calloc(size_t number, size_t size)
{
	return fails() ? NULL : counted(__libc_calloc(number, size));
}

void *realloc(void *old, size_t size)
{
	if (!old)
		return malloc(size);
	return fails() ? NULL : __libc_realloc(old, size);
}

void *aligned_alloc(size_t unit, size_t size)
{
	return fails() ? NULL : counted(__libc_memalign(unit, size));
}

void *memalign(size_t unit, size_t size)
{
	return aligned_alloc(unit, size);
}

int posix_memalign(void **to, size_t unit, size_t size)
{
	void *block = aligned_alloc(unit, size);

	if (!block)
		return ENOMEM;
	*to = block;
	return 0;
}

void free(void *block)
{
	if (block && controls)
		controls->blocks--;
	__libc_free(block);
}

void *mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset)
{
	if (fails())
		return MAP_FAILED;
	return (void *)syscall(SYS_mmap, address, size, protection, flags, fd, offset);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-*,readability-*,performance-no-int-to-ptr) */
