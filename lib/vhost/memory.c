/* Mapping a front end's memory. The mappings are ours, so that they can outlive its connection. */
#include "vhost/memory.h"

#include "reactor/reactor.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>

/* Pinning holds the registry's lock, so a large guest goes in by parts. */
#define DMA_PART_SIZE (1024UL * KW_MIB)
#define MAX_FILE_SIZE (1ULL << 46)

struct kw_vhost_mapping {
	atomic_uint holders;
	atomic_bool is_lost;
	dev_t device;
	ino_t inode;
	uint64_t offset;
	uint64_t size;
	char *data;
	char *start; /* Of the whole pages, huge ones perhaps, around the data. */
	size_t mapped_size;
	size_t registered_size;
	struct kw_task job;
};

static int map_file(struct kw_vhost_mapping *mapping, int fd, struct kw_error *err)
{
	struct stat file;

	if (fstat(fd, &file) < 0 || mapping->size == 0 || mapping->size > MAX_FILE_SIZE ||
	    mapping->offset > MAX_FILE_SIZE ||
	    (S_ISREG(file.st_mode) && mapping->offset + mapping->size > (uint64_t)file.st_size))
		return kw_fail(err, -EINVAL,
			       "its file does not hold %" PRIu64 " bytes at offset %" PRIu64,
			       mapping->size, mapping->offset);

	uint64_t page_size = kw_round_up(KW_MAX(file.st_blksize, 1), KW_PAGE_SIZE);
	uint64_t lead = mapping->offset % page_size;

	mapping->device = file.st_dev;
	mapping->inode = file.st_ino;
	mapping->mapped_size = kw_round_up(lead + mapping->size, page_size);
	mapping->start = mmap(NULL, mapping->mapped_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd,
			      (off_t)(mapping->offset - lead));
	if (mapping->start == MAP_FAILED)
		return kw_fail(err, -errno, "cannot map its file: %s", kw_strerror(errno));
	mapping->data = mapping->start + lead;
	madvise(mapping->start, mapping->mapped_size, MADV_DONTDUMP);
	if (kw_guard_add(mapping->start, mapping->mapped_size, 0, &mapping->is_lost, err) == 0)
		return 0;
	munmap(mapping->start, mapping->mapped_size);
	return -1;
}

struct kw_vhost_mapping *kw_vhost_mapping_create(int fd, uint64_t offset, uint64_t size,
						 struct kw_error *err)
{
	struct kw_vhost_mapping *mapping = malloc(sizeof(*mapping));

	if (!mapping) {
		kw_error_set(err, -ENOMEM, "no memory to note a mapping");
		return NULL;
	}
	*mapping = (struct kw_vhost_mapping){.holders = 1, .offset = offset, .size = size};
	if (map_file(mapping, fd, err) == 0)
		return mapping;
	free(mapping);
	return NULL;
}

void *kw_vhost_mapping_data(const struct kw_vhost_mapping *mapping)
{
	return mapping->data;
}

bool kw_vhost_mapping_is_lost(const struct kw_vhost_mapping *mapping)
{
	return mapping->is_lost;
}

struct kw_vhost_mapping *kw_vhost_mapping_hold(struct kw_vhost_mapping *mapping)
{
	mapping->holders++;
	return mapping;
}

static char *first_page_of(const struct kw_vhost_mapping *mapping)
{
	return mapping->data - (uintptr_t)mapping->data % KW_PAGE_SIZE;
}

static void unmap(struct kw_task *task)
{
	struct kw_vhost_mapping *mapping = KW_CONTAINER_OF(task, struct kw_vhost_mapping, job);

	for (size_t done = 0; done < mapping->registered_size; done += DMA_PART_SIZE)
		kw_dma_unregister(first_page_of(mapping) + done);
	kw_guard_remove(mapping->start);
	munmap(mapping->start, mapping->mapped_size);
	free(mapping);
}

void kw_vhost_mapping_release(struct kw_vhost_mapping *mapping)
{
	if (!mapping || --mapping->holders > 0)
		return;
	mapping->job.run = unmap;
	kw_workers_post(&mapping->job);
}

static void offer_to_devices(struct kw_task *task)
{
	struct kw_vhost_mapping *mapping = KW_CONTAINER_OF(task, struct kw_vhost_mapping, job);
	char *start = first_page_of(mapping);
	size_t size = kw_round_up(mapping->data + mapping->size - start, KW_PAGE_SIZE);
	struct kw_error err;

	while (mapping->registered_size < size && mapping->holders > 1) {
		size_t part = KW_MIN(size - mapping->registered_size, DMA_PART_SIZE);

		if (kw_dma_offer(start + mapping->registered_size, part, &err) < 0) {
			kw_log(KW_LOG_WARNING, "A guest's data will be copied: %s", err.message);
			break;
		}
		mapping->registered_size += part;
	}
	kw_vhost_mapping_release(mapping);
}

static struct kw_vhost_mapping *find_mapping(const struct kw_vhost_memory *memory,
					     const struct kw_vhost_region_spec *spec, int fd)
{
	struct stat file;

	if (!memory || fstat(fd, &file) < 0)
		return NULL;
	for (uint32_t i = 0; i < memory->by_guest_address.count; i++) {
		struct kw_vhost_mapping *mapping = memory->mappings[i];

		if (mapping->device == file.st_dev && mapping->inode == file.st_ino &&
		    mapping->offset == spec->file_offset && mapping->size == spec->size &&
		    !mapping->is_lost)
			return mapping;
	}
	return NULL;
}

static int add_region(struct kw_vhost_memory *memory, const struct kw_vhost_region_spec *spec,
		      int fd, const struct kw_vhost_memory *earlier, struct kw_error *err)
{
	struct kw_vhost_mapping *mapping = find_mapping(earlier, spec, fd);
	uint32_t index = memory->by_guest_address.count;

	if (spec->size > UINT64_MAX - KW_MAX(spec->guest_address, spec->front_end_address))
		return kw_fail(err, -EINVAL, "its addresses wrap around");
	if (mapping) {
		kw_vhost_mapping_hold(mapping);
	} else {
		mapping = kw_vhost_mapping_create(fd, spec->file_offset, spec->size, err);
		if (!mapping)
			return -1;
		kw_vhost_mapping_hold(mapping)->job.run = offer_to_devices;
		kw_workers_post(&mapping->job);
	}
	memory->mappings[index] = mapping;
	memory->by_guest_address.regions[memory->by_guest_address.count++] =
		(struct kw_vhost_region){spec->guest_address, spec->size, mapping->data};
	memory->by_front_end_address.regions[memory->by_front_end_address.count++] =
		(struct kw_vhost_region){spec->front_end_address, spec->size, mapping->data};
	return 0;
}

struct kw_vhost_memory *kw_vhost_memory_create(const struct kw_vhost_region_spec *specs,
					       const int *fds, uint32_t count,
					       const struct kw_vhost_memory *earlier,
					       struct kw_error *err)
{
	struct kw_vhost_memory *memory = kw_lines_alloc(sizeof(*memory));

	if (!memory) {
		kw_error_set(err, -ENOMEM, "no memory for a memory table");
		return NULL;
	}
	memory->users = 1;
	for (uint32_t i = 0; i < count; i++) {
		if (add_region(memory, &specs[i], fds[i], earlier, err) < 0) {
			kw_error_prefix(err, "memory region %u", i);
			kw_vhost_memory_destroy(memory);
			return NULL;
		}
	}
	return memory;
}

bool kw_vhost_memory_is_lost(const struct kw_vhost_memory *memory)
{
	for (uint32_t i = 0; i < memory->by_guest_address.count; i++) {
		if (memory->mappings[i]->is_lost)
			return true;
	}
	return false;
}

void kw_vhost_memory_destroy(struct kw_vhost_memory *memory)
{
	for (uint32_t i = 0; i < memory->by_guest_address.count; i++)
		kw_vhost_mapping_release(memory->mappings[i]);
	free(memory);
}
