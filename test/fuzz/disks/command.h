/* SCSI commands drawn from an input: any bytes, or a usual command with a buffer that fits it. */
#pragma once

#include "disk.h"
#include "scsi/scsi.h"

struct command {
	uint8_t cdb[KW_SCSI_CDB_SIZE];
	enum kw_scsi_direction direction;
	uint32_t length; /* Of the buffer, and at most DISK_PATTERN_SIZE. */
	bool is_plain;	 /* A READ, or a WRITE of the new pattern. */
	uint64_t offset; /* On the disk, in bytes. */
	/* The data to send is zeros, or this from `offset` on, and begins with the list. */
	const uint8_t *pattern;
	uint8_t list_length;
	uint8_t list[UINT8_MAX];
};

/* If the command could spoil the disk's patterns, the disk stops requiring them. */
void command_draw(struct command *command, struct fuzz_input *input, struct disk *disk);
void command_copy_data(const struct command *command, uint32_t offset, uint8_t *to, size_t length);
