/* What the commands on blocks share. A command's range is kept in its task's I/O. */
#pragma once

#include "scsi/internal.h"

void kw_scsi_decode_range(struct kw_scsi_task *task);
/* Returns READY, or ends the task. */
enum kw_scsi_progress kw_scsi_check_range(struct kw_scsi_task *task,
					  const struct kw_scsi_path *path, uint32_t max_blocks);
/* Sets the task's direction and length. */
void kw_scsi_expect_blocks(struct kw_scsi_task *task, const struct kw_scsi_path *path,
			   enum kw_scsi_direction direction, uint64_t block_count);

/* Gives the I/O the start of the initiator's buffer, which has at least `size` bytes. */
void kw_scsi_use_buffer(struct kw_scsi_task *task, size_t size);
/* From the start of the range, into the first slice. */
void kw_scsi_describe_workspace_read(struct kw_scsi_task *task, const struct kw_scsi_path *path,
				     size_t block_count);
/* As kw_scsi_start_io(), for the whole blocks of a READ or WRITE that its buffer holds. */
enum kw_scsi_progress kw_scsi_start_transfer(struct kw_scsi_task *task, struct kw_scsi_path *path,
					     kw_scsi_step *next);
