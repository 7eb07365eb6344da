/* VERIFY and WRITE SAME, whose ranges may be far longer than their data. */
#include "scsi/blocks.h"

#define BYTE_CHECK_BITS 0x06
#define UNMAP_BIT 0x08
#define NO_DATA_OUT_BIT 0x01

/* Sweeps: a range goes through the workspace, which is filled with copies of one block. */

static enum kw_scsi_progress sweep_slice(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	char *workspace = kw_scsi_take_workspace(task, path, sweep_slice);
	struct kw_io *io = &task->io;

	if (!workspace)
		return KW_SCSI_PENDING;
	io->offset_blocks += io->block_count;
	io->block_count = KW_MIN(task->units_left, KW_SCSI_WORKSPACE_SIZE / path->block_size);
	task->units_left -= io->block_count;
	task->slices[0] = (struct iovec){workspace, io->block_count * path->block_size};
	io->iov = task->slices;
	io->iov_count = 1;
	if (io->type != KW_IO_READ) {
		kw_scsi_copy_from_buffer(workspace, task, 0, path->block_size);
		for (size_t i = 1; i < io->block_count; i++)
			memcpy(workspace + i * path->block_size, workspace, path->block_size);
	}
	return kw_scsi_start_io(task, path, task->units_left > 0 ? sweep_slice : NULL);
}

static enum kw_scsi_progress sweep(struct kw_scsi_task *task, struct kw_scsi_path *path,
				   enum kw_io_type type)
{
	task->io.type = type;
	task->units_left = task->io.block_count;
	task->io.block_count = 0;
	return sweep_slice(task, path);
}

/* VERIFY */

enum byte_check {
	ONLY_READ = 0x00,
	COMPARE_RANGE = 0x02,
	COMPARE_EACH_BLOCK = 0x06,
};

enum kw_scsi_progress kw_scsi_parse_verify(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	kw_scsi_decode_range(task);
	switch (task->cdb[1] & BYTE_CHECK_BITS) {
	case ONLY_READ:
		return kw_scsi_check_range(task, path, kw_scsi_max_sweep_blocks(path));
	case COMPARE_RANGE:
		kw_scsi_expect_blocks(task, path, KW_SCSI_DATA_OUT, task->io.block_count);
		return kw_scsi_check_range(task, path, path->max_transfer_blocks);
	case COMPARE_EACH_BLOCK:
		kw_scsi_expect_blocks(task, path, KW_SCSI_DATA_OUT, task->io.block_count > 0);
		return kw_scsi_check_range(task, path, kw_scsi_max_sweep_blocks(path));
	default:
		return kw_scsi_bad_cdb(task, 1, 2);
	}
}

enum kw_scsi_progress kw_scsi_verify(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	enum byte_check check = task->cdb[1] & BYTE_CHECK_BITS;

	if (task->io.block_count == 0)
		return KW_SCSI_OVER;
	/* It is the medium that is verified, and not a cache. */
	task->io.flags = KW_IO_FUA;
	if (check == ONLY_READ)
		return sweep(task, path, KW_IO_READ);
	task->io.flags |= KW_IO_LOCATE;
	if (check == COMPARE_EACH_BLOCK)
		return sweep(task, path, KW_IO_COMPARE);
	task->io.type = KW_IO_COMPARE;
	kw_scsi_use_buffer(task, task->transferred);
	return kw_scsi_start_io(task, path, NULL);
}

enum kw_scsi_progress kw_scsi_write_and_verify(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	task->io.flags |= KW_IO_FUA;
	return kw_scsi_start_transfer(task, path, kw_scsi_verify);
}

/* WRITE SAME */

enum kw_scsi_progress kw_scsi_parse_write_same(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	struct kw_io *io = &task->io;
	uint64_t capacity = kw_scsi_capacity(path);

	if (task->cdb[1] & UNMAP_BIT && !path->info->can_unmap)
		return kw_scsi_bad_cdb(task, 1, 3);
	kw_scsi_decode_range(task);
	/* No count means all the rest. */
	if (io->block_count == 0)
		io->block_count = io->offset_blocks < capacity ? capacity - io->offset_blocks : 1;
	kw_scsi_expect_blocks(task, path, KW_SCSI_DATA_OUT, !(task->cdb[1] & NO_DATA_OUT_BIT));
	if (kw_scsi_check_range(task, path, kw_scsi_max_write_same_blocks(path)) == KW_SCSI_OVER)
		return KW_SCSI_OVER;
	/* The initiator then has another idea of the block size, and so of the range. */
	if (task->buffer_size > task->length)
		return kw_scsi_fail(task, KW_SENSE_BAD_BUFFER);
	return KW_SCSI_READY;
}

static bool has_only_zeros(const struct kw_scsi_task *task)
{
	struct kw_iov_cursor cursor = {.iov = task->iov};

	for (size_t left = task->length; left > 0;) {
		struct iovec part = kw_iov_take(&cursor, left);

		if (!kw_is_all_zeros(part.iov_base, part.iov_len))
			return false;
		left -= part.iov_len;
	}
	return true;
}

/* The blocks must read back as the pattern, so only zeros may be unmapped. */
enum kw_scsi_progress kw_scsi_write_same(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	if (!has_only_zeros(task))
		return sweep(task, path, KW_IO_WRITE);
	task->io.type = KW_IO_WRITE_ZEROES;
	task->io.flags = task->cdb[1] & UNMAP_BIT ? KW_IO_MAY_UNMAP : 0;
	return kw_scsi_start_io(task, path, NULL);
}
