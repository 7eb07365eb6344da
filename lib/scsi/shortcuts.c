/* What lets a transport spare a READ or WRITE its buffer. */
#include "scsi/internal.h"

unsigned int kw_scsi_traits(const struct kw_scsi_task *task)
{
	const struct kw_scsi_path *path = kw_scsi_path_find(task->nexus, task->lun);

	if (!path)
		return 0;
	if (atomic_load_explicit(&path->info->is_limited, memory_order_relaxed))
		return KW_SCSI_IS_LIMITED;
	if (task->command->execute != kw_scsi_transfer)
		return 0;
	if (task->direction == KW_SCSI_DATA_IN)
		return path->info->can_lend ? KW_SCSI_CAN_BORROW : 0;
	return path->info->completes_inline ? KW_SCSI_IS_INLINE : 0;
}

const void *kw_scsi_borrow(struct kw_scsi_task *task)
{
	const struct kw_scsi_path *path = kw_scsi_path_find(task->nexus, task->lun);

	if (!path || path->epoch != task->epoch || path->denials & KW_DENY_READS)
		return NULL;
	const void *blocks =
		kw_bdev_borrow(path->channel, task->io.offset_blocks, task->io.block_count);

	task->io.channel = path->channel;
	task->transferred = blocks ? task->length : 0;
	return blocks;
}

void kw_scsi_end_loan(struct kw_scsi_task *task)
{
	kw_bdev_end_loan(task->io.channel, task->io.offset_blocks, task->io.block_count, true);
}
