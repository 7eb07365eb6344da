/* The commands that change blocks only if they hold what is expected. */
#include "scsi/blocks.h"

#define MAX_MERGE_ATTEMPTS 64

/* COMPARE AND WRITE */

uint32_t kw_scsi_max_compare_write_blocks(const struct kw_scsi_path *path)
{
	uint32_t fitting = KW_MIN(KW_SCSI_WORKSPACE_SIZE / 2 / path->block_size, UINT8_MAX);

	return KW_MIN(fitting, path->info->max_compare_write_blocks);
}

enum kw_scsi_progress kw_scsi_parse_compare_and_write(struct kw_scsi_task *task,
						      struct kw_scsi_path *path)
{
	struct kw_io *io = &task->io;

	io->offset_blocks = kw_get_be(&task->cdb[2], 8);
	io->block_count = task->cdb[13];
	kw_scsi_expect_blocks(task, path, KW_SCSI_DATA_OUT, 2 * io->block_count);
	/* With any other size, the new data would not begin where the initiator put it. */
	if (io->block_count > kw_scsi_max_compare_write_blocks(path) ||
	    task->buffer_size != task->length)
		return kw_scsi_bad_cdb(task, 13, KW_WHOLE_BYTES);
	return kw_scsi_check_range(task, path, UINT8_MAX);
}

/* The second slice is to replace the first. */
static void describe_swap(struct kw_scsi_task *task)
{
	task->io.type = KW_IO_COMPARE_AND_WRITE;
	task->io.flags = task->cdb[1] & KW_SCSI_FUA_BIT ? KW_IO_FUA : 0;
	task->io.expected = &task->slices[0];
	task->io.iov = &task->slices[1];
	task->io.iov_count = 1;
}

/* The halves of the buffer may meet inside a segment, so they are copied. */
enum kw_scsi_progress kw_scsi_compare_and_write(struct kw_scsi_task *task,
						struct kw_scsi_path *path)
{
	if (task->length == 0)
		return KW_SCSI_OVER;
	char *workspace = kw_scsi_take_workspace(task, path, kw_scsi_compare_and_write);
	size_t half = task->length / 2;

	if (!workspace)
		return KW_SCSI_PENDING;
	kw_scsi_copy_from_buffer(workspace, task, 0, task->length);
	task->slices[0] = (struct iovec){workspace, half};
	task->slices[1] = (struct iovec){workspace + half, half};
	describe_swap(task);
	return kw_scsi_start_io(task, path, NULL);
}

/* ORWRITE: each slice is read, merged, and written back only if it is still as it was read. */

static kw_scsi_step read_slice_to_merge;

static enum kw_scsi_progress count_merged_slice(struct kw_scsi_task *task,
						struct kw_scsi_path *path)
{
	if (kw_status_code(task->io_status) == KW_STATUS_MISCOMPARE) {
		/* Merging twice does no harm, so the initiator may send it all again. */
		if (++task->attempts == MAX_MERGE_ATTEMPTS)
			return kw_scsi_refuse(task, KW_SCSI_BUSY);
		return kw_scsi_yield(task, read_slice_to_merge);
	}
	if (task->io_status != NVME_SC_SUCCESS)
		return kw_scsi_fail_io(task, task->io_status);
	task->attempts = 0;
	task->io.offset_blocks += task->io.block_count;
	task->units_left -= task->io.block_count;
	return task->units_left > 0 ? kw_scsi_yield(task, read_slice_to_merge) : KW_SCSI_OVER;
}

static enum kw_scsi_progress merge_slice(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	size_t size = task->slices[0].iov_len;
	const char *restrict stored = path->workspace;
	char *restrict merged = path->workspace + size;

	if (task->io_status != NVME_SC_SUCCESS)
		return kw_scsi_fail_io(task, task->io_status);
	kw_scsi_copy_from_buffer(merged, task, task->length - task->units_left * path->block_size,
				 size);
	for (size_t i = 0; i < size; i++)
		merged[i] |= stored[i];
	task->slices[1] = (struct iovec){merged, size};
	describe_swap(task);
	return kw_scsi_start_held_io(task, path, count_merged_slice);
}

static enum kw_scsi_progress read_slice_to_merge(struct kw_scsi_task *task,
						 struct kw_scsi_path *path)
{
	if (!kw_scsi_take_workspace(task, path, read_slice_to_merge))
		return KW_SCSI_PENDING;
	kw_scsi_describe_workspace_read(
		task, path, KW_MIN(task->units_left, kw_scsi_max_compare_write_blocks(path)));
	return kw_scsi_start_held_io(task, path, merge_slice);
}

enum kw_scsi_progress kw_scsi_or_write(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	task->units_left = task->io.block_count;
	task->attempts = 0;
	return task->units_left > 0 ? read_slice_to_merge(task, path) : KW_SCSI_OVER;
}
