/* Thin provisioning: GET LBA STATUS and UNMAP. */
#include "scsi/blocks.h"

#define UNMAP_HEADER_SIZE 8
#define UNMAP_DESCRIPTOR_SIZE 16
#define EXTENT_SIZE 16

/* GET LBA STATUS */

static size_t put_extent(uint8_t *descriptor, uint64_t lba, uint64_t count, bool is_deallocated)
{
	kw_put_be(&descriptor[0], 8, lba);
	kw_put_be(&descriptor[8], 4, count);
	descriptor[12] = is_deallocated;
	return EXTENT_SIZE;
}

static enum kw_scsi_progress send_extents(struct kw_scsi_task *task, uint8_t *reply, size_t size)
{
	kw_put_be(reply, 4, size - 4);
	return kw_scsi_reply(task, reply, size);
}

static bool holds_zeros(const struct kw_scsi_path *path, size_t block)
{
	return kw_is_all_zeros((uint8_t *)path->workspace + block * path->block_size,
			       path->block_size);
}

static enum kw_scsi_progress report_zeros(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	uint8_t reply[KW_SCSI_REPLY_MAX] = {0};
	size_t size = 8;
	size_t end = 0;

	if (task->io_status != NVME_SC_SUCCESS)
		return kw_scsi_fail_io(task, task->io_status);
	do {
		size_t start = end++;
		bool is_zero = holds_zeros(path, start);

		while (end < task->io.block_count && holds_zeros(path, end) == is_zero)
			end++;
		size += put_extent(&reply[size], task->io.offset_blocks + start, end - start,
				   is_zero);
	} while (end < task->io.block_count && size + EXTENT_SIZE <= task->length);
	return send_extents(task, reply, size);
}

/*
 * A bdev cannot tell which blocks are mapped, so they have status 0: "mapped or unknown". But where
 * unmapped blocks read as zeros, SBC-3 lets any block of zeros count as deallocated, and in memory
 * it is cheap to look.
 */
enum kw_scsi_progress kw_scsi_get_lba_status(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	uint8_t reply[8 + EXTENT_SIZE] = {0};
	uint64_t lba = kw_get_be(&task->cdb[2], 8);

	if (!kw_scsi_is_in_range(path, lba, 1))
		return kw_scsi_fail(task, KW_SENSE_OUT_OF_RANGE);
	uint64_t rest = kw_scsi_capacity(path) - lba;

	if (!path->info->can_lend || !kw_scsi_unmaps_to_zeros(path))
		return send_extents(task, reply, 8 + put_extent(&reply[8], lba, rest, false));
	if (!kw_scsi_take_workspace(task, path, kw_scsi_get_lba_status))
		return KW_SCSI_PENDING;
	task->io.offset_blocks = lba;
	kw_scsi_describe_workspace_read(task, path,
					KW_MIN(rest, KW_SCSI_WORKSPACE_SIZE / path->block_size));
	return kw_scsi_start_held_io(task, path, report_zeros);
}

/* UNMAP */

/* Into the task's I/O. False, having ended the task, if the range is bad. */
static bool load_descriptor(struct kw_scsi_task *task, const struct kw_scsi_path *path,
			    uint32_t index, uint32_t max_blocks)
{
	size_t offset = UNMAP_HEADER_SIZE + index * UNMAP_DESCRIPTOR_SIZE;
	uint8_t descriptor[UNMAP_DESCRIPTOR_SIZE];
	struct kw_io *io = &task->io;

	kw_scsi_copy_from_buffer(descriptor, task, offset, sizeof(descriptor));
	io->offset_blocks = kw_get_be(&descriptor[0], 8);
	io->block_count = kw_get_be(&descriptor[8], 4);
	if (!kw_scsi_is_in_range(path, io->offset_blocks, io->block_count))
		kw_scsi_fail(task, KW_SENSE_OUT_OF_RANGE);
	else if (io->block_count > max_blocks)
		kw_scsi_bad_list(task, offset + 8, KW_WHOLE_BYTES);
	return task->status == KW_SCSI_GOOD;
}

/* The list may have changed since it was checked, so each descriptor is checked as it is used. */
static enum kw_scsi_progress unmap_next(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	if (!load_descriptor(task, path, --task->units_left, KW_SCSI_MAX_UNMAP_BLOCKS))
		return KW_SCSI_OVER;
	task->io.type = KW_IO_UNMAP;
	return kw_scsi_start_io(task, path, task->units_left > 0 ? unmap_next : NULL);
}

enum kw_scsi_progress kw_scsi_unmap(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	uint8_t header[UNMAP_HEADER_SIZE];
	uint32_t blocks_allowed = KW_SCSI_MAX_UNMAP_BLOCKS;

	if (task->length == 0)
		return KW_SCSI_OVER;
	if (task->length < sizeof(header))
		return kw_scsi_fail(task, KW_SENSE_BAD_LIST_LENGTH);
	kw_scsi_copy_from_buffer(header, task, 0, sizeof(header));
	/* A descriptor that either length cuts short is ignored. */
	task->units_left = KW_MIN(kw_get_be(&header[2], 2), task->length - sizeof(header)) /
			   UNMAP_DESCRIPTOR_SIZE;
	if (task->units_left > KW_SCSI_MAX_UNMAP_DESCRIPTORS)
		return kw_scsi_bad_list(task, 2, KW_WHOLE_BYTES);
	/* A list with a fault in it unmaps nothing. */
	for (uint32_t i = 0; i < task->units_left; i++) {
		if (!load_descriptor(task, path, i, blocks_allowed))
			return KW_SCSI_OVER;
		blocks_allowed -= task->io.block_count;
	}
	return task->units_left > 0 ? unmap_next(task, path) : KW_SCSI_OVER;
}
