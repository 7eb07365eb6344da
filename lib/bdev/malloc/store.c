#include "bdev/malloc/store.h"

#include "handover/handover.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/memfd.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

#define MIB ((uint64_t)KW_MIB)
#define HUGE_PAGE_SIZE (2 * MIB)
/* Left for connections, buffers and the kernel. */
#define HEADROOM (64 * MIB)
#define KEPT_NAME "the memory of RAM disk %s"

void kw_ram_store_destroy(struct kw_ram_store *store)
{
	if (!store->data)
		return;
	munmap(store->data, store->mapped_size);
	kw_handover_close(store->fd);
	store->data = NULL;
}

/* Maps the file on a huge page's boundary if it can. NULL, with errno, on failure. */
static char *map_aligned(int fd, size_t size)
{
	assert(size > 0);

	char *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	if (data == MAP_FAILED)
		return NULL;
	if ((uintptr_t)data % HUGE_PAGE_SIZE == 0 || size < HUGE_PAGE_SIZE)
		return data;

	char *area =
		mmap(NULL, size + HUGE_PAGE_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (area == MAP_FAILED)
		return data;

	size_t lead = kw_round_up((uintptr_t)area, HUGE_PAGE_SIZE) - (uintptr_t)area;
	char *moved =
		mmap(area + lead, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0);

	if (lead > 0)
		munmap(area, lead);
	munmap(area + lead + size, HUGE_PAGE_SIZE - lead);
	if (moved == MAP_FAILED)
		return data;
	munmap(data, size);
	return moved;
}

/* False if there is no such node. */
static bool prefer_node(const struct kw_ram_store *store, int node)
{
	unsigned long nodes[KW_RAM_MAX_NODES / LONG_WIDTH] = {0};

	if (node == KW_ANY_NODE)
		return true;
	nodes[node / LONG_WIDTH] = 1UL << (node % LONG_WIDTH);
	/* A kernel without NUMA, or a container that forbids the call, leaves no choice to make. */
	return syscall(SYS_mbind, store->data, store->mapped_size, MPOL_PREFERRED, nodes,
		       KW_RAM_MAX_NODES + 1, 0) == 0 ||
	       errno != EINVAL;
}

static int close_and_fail(int fd)
{
	int code = errno;

	close(fd);
	return -code;
}

/* Takes the descriptor. Returns 0 or -errno. */
static int map_whole(struct kw_ram_store *store, int fd, size_t size)
{
	char *data = map_aligned(fd, size);

	if (!data)
		return close_and_fail(fd);
	/* A core dump should hold neither the users' data nor its bulk. */
	madvise(data, size, MADV_DONTDUMP);
	*store = (struct kw_ram_store){.data = data, .mapped_size = size, .fd = fd};
	return 0;
}

/* Returns 0 or -errno. */
static int map_file(struct kw_ram_store *store, size_t size, bool hugetlb)
{
	int fd = memfd_create("keelway-disk",
			      MFD_CLOEXEC | (hugetlb ? MFD_HUGETLB | MFD_HUGE_2MB : 0));

	if (fd < 0)
		return -errno;
	return ftruncate(fd, (off_t)size) == 0 ? map_whole(store, fd, size) : close_and_fail(fd);
}

static void touch(const struct kw_ram_store *store, size_t stride)
{
	for (size_t offset = 0; offset < store->mapped_size; offset += stride)
		((volatile char *)store->data)[offset] = 0;
}

/* Returns 0 or -errno. */
static int populate(const struct kw_ram_store *store)
{
	if (madvise(store->data, store->mapped_size, MADV_POPULATE_WRITE) == 0)
		return 0;
	if (errno != EINVAL)
		return -ENOMEM;
	/* Before Linux 5.14. Allocating first turns a shortage into an error instead of SIGBUS. */
	if (fallocate(store->fd, 0, 0, (off_t)store->mapped_size) < 0)
		return -errno;
	touch(store, KW_PAGE_SIZE);
	return 0;
}

/* Returns 0 or -errno, which is -ENODEV only for the node. */
static int fill(struct kw_ram_store *store, size_t size, int node, bool hugetlb)
{
	int result = map_file(store, size, hugetlb);

	if (result < 0)
		return result;
	result = prefer_node(store, node) ? 0 : -ENODEV;
	if (result == 0 && !hugetlb) {
		/* This gets huge pages even where shared memory has none by default. */
		touch(store, HUGE_PAGE_SIZE);
		madvise(store->data, size, MADV_COLLAPSE);
	}
	if (result == 0)
		result = populate(store);
	if (result < 0)
		kw_ram_store_destroy(store);
	return result;
}

static int create(struct kw_ram_store *store, uint64_t size, int node, struct kw_error *err)
{
	if (size >= HUGE_PAGE_SIZE &&
	    fill(store, kw_round_up(size, HUGE_PAGE_SIZE), node, true) == 0)
		return 0;

	uint64_t available = kw_memory_available();

	available -= KW_MIN(available, HEADROOM);
	if (size > available)
		return kw_fail(err, -ENOMEM,
			       "num_blocks asks for %" PRIu64 " MiB, but the system and the cgroup "
			       "can spare %" PRIu64 " MiB; make the disk smaller, or free memory",
			       kw_round_up(size, MIB) / MIB, available / MIB);

	int result = fill(store, kw_round_up(size, KW_PAGE_SIZE), node, false);

	if (result == -ENODEV)
		return kw_fail(err, -EINVAL,
			       "numa_id %d is no node whose memory this process may use; give "
			       "another, or -1 for any",
			       node);
	if (result < 0)
		return kw_fail(err, result,
			       "cannot make a RAM disk of %" PRIu64 " bytes; check the limits on "
			       "memory, file size and open files (each disk takes one)",
			       size);
	return 0;
}

/* The predecessor is still writing to it. */
static int inherit(struct kw_ram_store *store, int fd, uint64_t size, struct kw_error *err)
{
	struct stat file;

	if (fstat(fd, &file) < 0 || (uint64_t)file.st_size < size) {
		close(fd);
		return kw_fail(err, -EPROTO, "the inherited memory is smaller than the disk");
	}

	int result = map_whole(store, fd, file.st_size);

	if (result < 0)
		return kw_fail(err, result, "cannot map the inherited memory of a RAM disk");
	/* This stores nothing. Without it, hosts would wait for the page faults. */
	madvise(store->data, store->mapped_size, MADV_POPULATE_WRITE);
	return 0;
}

int kw_ram_store_create(struct kw_ram_store *store, const char *name, uint64_t size, int node,
			struct kw_error *err)
{
	/* Two disks made at once would each count the memory that the other is about to take. */
	static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
	int fd = kw_handover_claim(KEPT_NAME, name);

	pthread_mutex_lock(&one_at_a_time);

	int result = fd >= 0 ? inherit(store, fd, size, err) : create(store, size, node, err);

	pthread_mutex_unlock(&one_at_a_time);
	return result;
}

int kw_ram_store_name(const struct kw_ram_store *store, const char *name, struct kw_error *err)
{
	if (kw_handover_keep(store->fd, KEPT_NAME, name) < 0)
		return kw_fail(err, -ENOMEM, "no memory for a RAM disk's name");
	return 0;
}
