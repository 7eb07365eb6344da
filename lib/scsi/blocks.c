/* READ, WRITE and flushes, and the steps that other commands on blocks share with them. */
#include "scsi/blocks.h"

#define POWER_CONDITION_BITS 0xf0
#define NO_FLUSH_BIT 0x04
#define EJECT_BIT 0x02
#define START_BIT 0x01

/* Ranges */

static unsigned int count_offset(const struct kw_scsi_task *task)
{
	static const uint8_t by_length[] = {[6] = 4, [10] = 7, [12] = 6, [16] = 10};

	return by_length[kw_scsi_cdb_length(task->cdb[0])];
}

void kw_scsi_decode_range(struct kw_scsi_task *task)
{
	const uint8_t *cdb = task->cdb;
	struct kw_io *io = &task->io;

	switch (kw_scsi_cdb_length(cdb[0])) {
	case 6:
		io->offset_blocks = kw_get_be(&cdb[1], 3) & 0x1fffff;
		io->block_count = cdb[4] ? cdb[4] : 256;
		break;
	case 10:
		io->offset_blocks = kw_get_be(&cdb[2], 4);
		io->block_count = kw_get_be(&cdb[7], 2);
		break;
	case 12:
		io->offset_blocks = kw_get_be(&cdb[2], 4);
		io->block_count = kw_get_be(&cdb[6], 4);
		break;
	default:
		io->offset_blocks = kw_get_be(&cdb[2], 8);
		io->block_count = kw_get_be(&cdb[10], 4);
	}
}

enum kw_scsi_progress kw_scsi_check_range(struct kw_scsi_task *task,
					  const struct kw_scsi_path *path, uint32_t max_blocks)
{
	if (!kw_scsi_is_in_range(path, task->io.offset_blocks, task->io.block_count))
		return kw_scsi_fail(task, KW_SENSE_OUT_OF_RANGE);
	if (task->io.block_count > max_blocks)
		return kw_scsi_bad_cdb(task, count_offset(task), KW_WHOLE_BYTES);
	return KW_SCSI_READY;
}

enum kw_scsi_progress kw_scsi_parse_range(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	kw_scsi_decode_range(task);
	return kw_scsi_check_range(task, path, UINT32_MAX);
}

/* Buffers */

void kw_scsi_expect_blocks(struct kw_scsi_task *task, const struct kw_scsi_path *path,
			   enum kw_scsi_direction direction, uint64_t block_count)
{
	task->direction = direction;
	task->length = block_count * path->block_size;
}

void kw_scsi_use_buffer(struct kw_scsi_task *task, size_t size)
{
	struct iovec *segment = task->iov;

	while (size > segment->iov_len)
		size -= segment++->iov_len;
	segment->iov_len = size;
	task->io.iov = task->iov;
	task->io.iov_count = segment - task->iov + 1;
}

void kw_scsi_describe_workspace_read(struct kw_scsi_task *task, const struct kw_scsi_path *path,
				     size_t block_count)
{
	task->slices[0] = (struct iovec){path->workspace, block_count * path->block_size};
	task->io.type = KW_IO_READ;
	task->io.flags = 0;
	task->io.block_count = block_count;
	task->io.iov = task->slices;
	task->io.iov_count = 1;
}

/* READ and WRITE */

enum kw_scsi_progress kw_scsi_parse_transfer(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	bool writes = task->command->flags & KW_COMMAND_WRITES;

	kw_scsi_decode_range(task);
	task->io.type = writes ? KW_IO_WRITE : KW_IO_READ;
	if (kw_scsi_cdb_length(task->cdb[0]) > 6 && task->cdb[1] & KW_SCSI_FUA_BIT)
		task->io.flags = KW_IO_FUA;
	kw_scsi_expect_blocks(task, path, writes ? KW_SCSI_DATA_OUT : KW_SCSI_DATA_IN,
			      task->io.block_count);
	return kw_scsi_check_range(task, path, path->max_transfer_blocks);
}

enum kw_scsi_progress kw_scsi_start_transfer(struct kw_scsi_task *task, struct kw_scsi_path *path,
					     kw_scsi_step *next)
{
	if (task->buffer_size < task->length)
		task->io.block_count = task->buffer_size / path->block_size;
	task->transferred = task->io.block_count * path->block_size;
	if (task->transferred == 0)
		return KW_SCSI_OVER;
	kw_scsi_use_buffer(task, task->transferred);
	return kw_scsi_start_io(task, path, next);
}

enum kw_scsi_progress kw_scsi_transfer(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	return kw_scsi_start_transfer(task, path, NULL);
}

/* Flushes */

/* SYNCHRONIZE CACHE flushes all blocks, and waits for that even with IMMED. */
enum kw_scsi_progress kw_scsi_flush(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	task->io.type = KW_IO_FLUSH;
	task->io.offset_blocks = 0;
	task->io.block_count = 0;
	return kw_scsi_start_io(task, path, NULL);
}

/* Other initiators may be using the disk, so stopping it only flushes it. */
enum kw_scsi_progress kw_scsi_start_stop(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	uint8_t bits = task->cdb[4];

	if (bits & POWER_CONDITION_BITS)
		return kw_scsi_bad_cdb(task, 4, 7);
	if (bits & EJECT_BIT)
		return kw_scsi_bad_cdb(task, 4, 1);
	if (bits & START_BIT)
		return KW_SCSI_OVER;
	if (path->denials & KW_DENY_CHANGES)
		return kw_scsi_refuse(task, KW_SCSI_RESERVATION_CONFLICT);
	return bits & NO_FLUSH_BIT ? KW_SCSI_OVER : kw_scsi_flush(task, path);
}
