/*
 * One VFIO container for all drives, so that memory is pinned and mapped once. Its bus addresses
 * are our own choice, because an IOMMU may have fewer address bits than a process has.
 */
#include "pci/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/vfio.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <unistd.h>

#define HUGE_PAGE_SIZE (2ULL * KW_MIB)
/* Below this lie interrupt and firmware windows, which a group that comes later may reserve. */
#define FIRST_ADDRESS (1ULL << 32)
/* For a kernel that reports no ranges: what every IOMMU has. */
#define FEWEST_ADDRESS_BITS 39
#define INFO_SIZE 4096

struct group {
	int number;
	int fd;
	unsigned int users;
	TAILQ_ENTRY(group) link;
};

/* A range of bus addresses that is in use. */
struct extent {
	uint64_t start;
	uint64_t size;
	TAILQ_ENTRY(extent) link;
};

static int container = -1;
static TAILQ_HEAD(, group) groups = TAILQ_HEAD_INITIALIZER(groups);
/* In order. The registry of DMA memory serialises their use. */
static TAILQ_HEAD(, extent) extents = TAILQ_HEAD_INITIALIZER(extents);

/* Bus addresses */

/* The first address from `at` on that lies in a hugepage as `like` does, for the IOMMU's sake. */
static uint64_t align_like(uint64_t at, uintptr_t like, uint64_t size)
{
	return size < HUGE_PAGE_SIZE ? at : at + (like - at) % HUGE_PAGE_SIZE;
}

static bool place_in_range(struct extent *extent, uintptr_t like, struct vfio_iova_range range)
{
	uint64_t at = align_like(KW_MAX(range.start, FIRST_ADDRESS), like, extent->size);
	struct extent *next;

	TAILQ_FOREACH(next, &extents, link) {
		if (at + extent->size <= next->start)
			break;
		at = align_like(KW_MAX(at, next->start + next->size), like, extent->size);
	}
	if (at > range.end || extent->size - 1 > range.end - at)
		return false;
	extent->start = at;
	if (next)
		TAILQ_INSERT_BEFORE(next, extent, link);
	else
		TAILQ_INSERT_TAIL(&extents, extent, link);
	return true;
}

/* Asked each time, because every group that joins may narrow the ranges. */
static bool place(struct extent *extent, uintptr_t like)
{
	_Alignas(8) char bytes[INFO_SIZE] = {0};
	struct vfio_iommu_type1_info info = {.argsz = sizeof(bytes)};
	struct vfio_iommu_type1_info_cap_iova_range found = {0};
	struct vfio_iova_range range = {.end = (1ULL << FEWEST_ADDRESS_BITS) - 1};

	memcpy(bytes, &info, sizeof(info));
	ioctl(container, VFIO_IOMMU_GET_INFO, bytes);
	memcpy(&info, bytes, sizeof(info));
	uint32_t offset = info.flags & VFIO_IOMMU_INFO_CAPS ? info.cap_offset : 0;

	/* They are copied out, because some kernels do not align them. */
	for (; offset != 0; offset = found.header.next) {
		memcpy(&found.header, bytes + offset, sizeof(found.header));
		if (found.header.id == VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE)
			break;
	}
	if (offset == 0)
		return place_in_range(extent, like, range);
	memcpy(&found, bytes + offset, sizeof(found));
	for (uint32_t i = 0; i < found.nr_iovas; i++) {
		memcpy(&range, bytes + offset + sizeof(found) + i * sizeof(range), sizeof(range));
		if (place_in_range(extent, like, range))
			return true;
	}
	return false;
}

/* Mapping */

int kw_iommu_fail_to_map(int cause, size_t size, struct kw_error *err)
{
	struct rlimit limit;

	if (cause == ENOMEM && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 &&
	    limit.rlim_cur != RLIM_INFINITY)
		return kw_fail(err, -cause,
			       "cannot pin %zu KiB for the drives: the memlock limit of this "
			       "process is %ju KiB; "
			       "raise it with `ulimit -l unlimited` or LimitMEMLOCK=infinity",
			       size / KW_KIB, (uintmax_t)limit.rlim_cur / KW_KIB);
	return kw_fail(err, -cause, "cannot map %zu KiB for the drives: %s", size / KW_KIB,
		       kw_strerror(cause));
}

static int map_region(struct kw_dma_subscriber *subscriber, void *start, size_t size,
		      uintptr_t *mapping, struct kw_error *err)
{
	struct extent *extent = malloc(sizeof(*extent));

	if (!extent)
		return kw_fail(err, -ENOMEM, "no memory to note a mapping");
	extent->size = size;
	if (!place(extent, (uintptr_t)start)) {
		free(extent);
		return kw_fail(err, -ENOSPC, "the IOMMU has no room for %zu KiB more",
			       size / KW_KIB);
	}
	struct vfio_iommu_type1_dma_map request = {
		.argsz = sizeof(request),
		.flags = VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE,
		.vaddr = (uintptr_t)start,
		.iova = extent->start,
		.size = size,
	};

	*mapping = extent->start - (uintptr_t)start;
	if (ioctl(container, VFIO_IOMMU_MAP_DMA, &request) == 0)
		return 0;
	kw_iommu_fail_to_map(errno, size, err);
	TAILQ_REMOVE(&extents, extent, link);
	free(extent);
	return -1;
}

static void unmap_region(struct kw_dma_subscriber *subscriber, void *start, size_t size,
			 uintptr_t mapping)
{
	struct vfio_iommu_type1_dma_unmap request = {
		.argsz = sizeof(request),
		.iova = (uintptr_t)start + mapping,
		.size = size,
	};
	struct extent *extent = TAILQ_FIRST(&extents);

	ioctl(container, VFIO_IOMMU_UNMAP_DMA, &request);
	while (extent->start != request.iova)
		extent = TAILQ_NEXT(extent, link);
	TAILQ_REMOVE(&extents, extent, link);
	free(extent);
}

static struct kw_dma_subscriber memory = {.map = map_region, .unmap = unmap_region};

const struct kw_dma_subscriber *kw_iommu_memory(void)
{
	return &memory;
}

/* Groups */

static int open_group(int number, const char *address, struct kw_error *err)
{
	struct vfio_group_status status = {.argsz = sizeof(status)};
	char path[32];

	snprintf(path, sizeof(path), "/dev/vfio/%d", number);
	int fd = open(path, O_RDWR | O_CLOEXEC);

	if (fd < 0 && errno == EBUSY)
		return kw_fail(err, -EBUSY,
			       "another process is using %s or a device in its IOMMU group %d; "
			       "stop that first",
			       address, number);
	if (fd < 0 && errno == EACCES)
		return kw_fail(err, -EACCES,
			       "this user may not open %s; as root, run `" KW_PCI_COMMAND
			       " bind --user USER %s`",
			       path, address);
	if (fd < 0)
		return kw_fail(err, -errno, "cannot open %s for %s: %s; VFIO needs a working IOMMU",
			       path, address, kw_strerror(errno));
	if (ioctl(fd, VFIO_GROUP_GET_STATUS, &status) == 0 &&
	    status.flags & VFIO_GROUP_FLAGS_VIABLE)
		return fd;
	close(fd);
	return kw_fail(err, -EBUSY,
		       "%s shares IOMMU group %d with a device that a kernel driver has; bind all "
		       "of the group, "
		       "or move the drive to another slot",
		       address, number);
}

/* The container gets its IOMMU only once it has a group. */
static int start_container(int group_fd, struct kw_error *err)
{
	container = open("/dev/vfio/vfio", O_RDWR | O_CLOEXEC);
	if (container < 0)
		return kw_fail(err, -errno, "cannot open /dev/vfio/vfio: %s", kw_strerror(errno));
	if (ioctl(group_fd, VFIO_GROUP_SET_CONTAINER, &container) < 0 ||
	    ioctl(container, VFIO_SET_IOMMU, VFIO_TYPE1v2_IOMMU) < 0)
		kw_error_set(err, -errno,
			     "cannot use the IOMMU: %s; it needs the vfio_iommu_type1 module and "
			     "interrupt remapping",
			     kw_strerror(errno));
	else if (kw_dma_subscribe(&memory, err) == 0)
		return 0;
	close(container);
	container = -1;
	return -1;
}

static int join_container(int group_fd, const char *address, struct kw_error *err)
{
	if (container < 0)
		return start_container(group_fd, err);
	if (ioctl(group_fd, VFIO_GROUP_SET_CONTAINER, &container) == 0)
		return 0;
	return kw_fail(err, -errno, "%s cannot share the other drives' IOMMU mappings: %s", address,
		       kw_strerror(errno));
}

static struct group *find_group(int number)
{
	struct group *group;

	TAILQ_FOREACH(group, &groups, link) {
		if (group->number == number)
			break;
	}
	return group;
}

int kw_iommu_enter(int group_number, const char *address, struct kw_error *err)
{
	struct group *group = find_group(group_number);

	if (group) {
		group->users++;
		return group->fd;
	}
	group = malloc(sizeof(*group));
	if (!group)
		return kw_fail(err, -ENOMEM, "no memory for an IOMMU group");
	*group = (struct group){group_number, open_group(group_number, address, err), .users = 1};
	if (group->fd >= 0 && join_container(group->fd, address, err) == 0) {
		TAILQ_INSERT_TAIL(&groups, group, link);
		return group->fd;
	}
	if (group->fd >= 0)
		close(group->fd);
	free(group);
	return -1;
}

void kw_iommu_leave(int group_number)
{
	struct group *group = find_group(group_number);

	if (--group->users > 0)
		return;
	TAILQ_REMOVE(&groups, group, link);
	if (TAILQ_EMPTY(&groups)) {
		kw_dma_unsubscribe(&memory);
		close(container);
		container = -1;
	}
	close(group->fd);
	free(group);
}
