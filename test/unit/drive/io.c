/* The I/O commands. */
#include "internal.h"

#include <string.h>

size_t io_data_length(const struct command *command)
{
	const struct kw_nvme_cmd *cmd = &command->cmd;

	if (cmd->opcode == nvme_cmd_dsm)
		return ((cmd->cdw10 & 0xff) + 1) * sizeof(struct nvme_dsm_range);
	if (kw_cmd_direction(cmd) == KW_NO_DATA)
		return 0;
	return (cmd->rw.last_block + 1UL) * drive.model.block_size;
}

static uint8_t *blocks_at(uint64_t lba, uint64_t count)
{
	uint64_t total = DRIVE_BYTES / drive.model.block_size;

	require(lba < total && count <= total - lba, "%lu blocks at %lu are not on the disk", count,
		lba);
	return drive.disk + lba * drive.model.block_size;
}

static void zero(uint64_t lba, uint64_t count)
{
	memset(blocks_at(lba, count), 0, count * drive.model.block_size);
}

static void transfer(const struct command *command)
{
	const struct kw_nvme_cmd *cmd = &command->cmd;
	uint32_t boundary = drive.model.boundary_blocks;
	size_t length = io_data_length(command);

	require(drive.model.mdts == 0 || length <= drive.page_size << drive.model.mdts,
		"%zu bytes are more than MDTS allows", length);
	require(boundary == 0 || cmd->rw.lba % boundary + cmd->rw.last_block < boundary,
		"a transfer at block %lu crosses a boundary", cmd->rw.lba);
	move_data(command, blocks_at(cmd->rw.lba, cmd->rw.last_block + 1), length);
	drive.seen.largest_transfer = KW_MAX(drive.seen.largest_transfer, length);
	drive.seen.forced_writes +=
		cmd->opcode == nvme_cmd_write && (cmd->rw.control & NVME_IO_FUA);
}

static void deallocate(const struct command *command)
{
	struct nvme_dsm_range ranges[NVME_DSM_MAX_RANGES];
	size_t length = io_data_length(command);

	require(command->cmd.cdw11 == NVME_DSMGMT_AD, "Dataset Management does not deallocate");
	move_data(command, ranges, length);
	for (size_t i = 0; i < length / sizeof(ranges[0]); i++)
		zero(ranges[i].slba, ranges[i].nlb);
}

void run_io(struct command *command)
{
	const struct kw_nvme_cmd *cmd = &command->cmd;

	require(cmd->nsid == 1 && cmd->metadata == 0, "a command is for namespace %u", cmd->nsid);
	finish(command, drive.faults.io_status);
	if (command->status != NVME_SC_SUCCESS)
		return;
	switch (cmd->opcode) {
	case nvme_cmd_read:
	case nvme_cmd_write:
		transfer(command);
		break;
	case nvme_cmd_write_zeroes:
		zero(cmd->rw.lba, cmd->rw.last_block + 1);
		drive.seen.forced_writes += (cmd->rw.control & NVME_IO_FUA) != 0;
		break;
	case nvme_cmd_dsm:
		deallocate(command);
		break;
	case nvme_cmd_flush:
		drive.seen.flushes++;
		break;
	default:
		rule_broken("I/O opcode %#x is not offered", cmd->opcode);
	}
}
