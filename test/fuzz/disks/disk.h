/* RAM disks whose traits an input chooses, and which hold I/O until the input lets it end. */
#pragma once

#include "bdev/backend.h"
#include "process.h"

#define DISK_COUNT 2
/* More than a SCSI workspace, and than a batch of iSCSI's. It can grow to twice this. */
#define DISK_SIZE (576 * KW_KIB)
#define DISK_PATTERN_SIZE (2 * DISK_SIZE)

enum disk_trait {
	DISK_IS_SLOW = 0x01, /* Otherwise it completes inline, and lends. */
	DISK_HAS_4K_BLOCKS = 0x02,
	DISK_IS_PICKY = 0x04, /* The block layer must split, bounce and emulate for it. */
	DISK_CANNOT_UNMAP = 0x08,
	DISK_IS_READ_ONLY = 0x10,
	DISK_IS_SHARED = 0x20,
};

struct disk {
	struct kw_bdev bdev;
	const char *name;
	bool exists; /* Until its last user has let go. */
	bool is_holding;
	/* Nothing but the new pattern has been sent to it, so it requires that of each write. */
	bool is_patterned;
	unsigned int changes;
	unsigned int loans;
	size_t dirty_start;
	size_t dirty_end;
	uint8_t *bytes;
};

extern struct disk disks[DISK_COUNT];
/* What a disk starts with, and what plain writes bring. Both differ from sector to sector. */
extern uint8_t disk_old_pattern[DISK_PATTERN_SIZE];
extern uint8_t disk_new_pattern[DISK_PATTERN_SIZE];

void disk_create(struct disk *disk, uint8_t traits);
/* Makes it as it was created. It must be idle. */
void disk_reset(struct disk *disk);
/* Unregisters it if it is registered, and requires that its users let go. */
void disk_destroy(struct disk *disk);

/* One step of an input: ends held I/O, or holds, limits, grows or removes a disk. */
void disks_step(struct fuzz_input *input, bool may_remove);
/* Ends all held I/O, and holds and limits no more. False if there was nothing to do. */
bool disks_drain(void);
/* Requires that each sector of these bytes, from this place, is of one pattern or the other. */
void disk_require_pattern(const struct disk *disk, uint64_t offset, const uint8_t *data,
			  size_t length);
