/* A guest's memory and its virtio driver, which checks each answer that the device gives. */
#pragma once

#include "command.h"
#include "vhost/protocol.h"

#define GUEST_QUEUES 4
#define GUEST_MAX_QUEUE_SIZE 32
#define GUEST_MAX_DATA (8 * KW_KIB)
#define GUEST_REGIONS 2
/* Of the start of guest memory, where the rings are: to the guest, and to the front end. */
#define GUEST_ADDRESS 0x100000ULL
#define GUEST_FRONT_END_ADDRESS 0x7f0000000000ULL
#define GUEST_RINGS_SIZE KW_KIB
#define GUEST_FILE_SIZE (160 * KW_KIB)

enum guest_kind {
	GUEST_BLK_REQUEST,
	GUEST_SCSI_COMMAND,
	GUEST_OTHER,
};

/* The header and any data out are readable, and the rest is writable. */
struct guest_request {
	enum guest_kind kind;
	uint8_t header[64];
	uint32_t header_length;
	uint32_t answer_length; /* It follows the data for virtio-blk, and otherwise precedes it. */
	struct command command;
	const struct disk *disk;
};

struct guest_queue {
	uint16_t size; /* 0 until it is set up. */
	uint16_t next_available;
	uint16_t next_used;
	uint32_t taken_descriptors;
	unsigned int unanswered;
	int kick_fd;
};

struct guest {
	int memory_fd;
	bool has_event_index;
	/* It has done something that no driver does, so answers are no longer checked. */
	bool is_lost;
	bool has_other_table; /* Its canaries may be in guest memory. */
	struct guest_queue queues[GUEST_QUEUES];
};

extern struct guest guest;
/* Two that adjoin in the guest, and meet in a request's data. In the file, canaries surround each.
 */
extern const struct kw_vhost_region_spec guest_regions[GUEST_REGIONS];

void guest_create(void);
void guest_reset(void);
void guest_lose_track(void);
void guest_require_canaries(void);

/* Forgets the queue's requests, and empties its rings. Both indexes then stand at `base`. */
void guest_reset_queue(unsigned int index, uint16_t size, uint16_t base);
struct kw_vhost_ring_addresses guest_ring_addresses(unsigned int index);
/* `shape` chooses an indirect table, and how the buffers are cut. Does nothing if there is no room.
 */
void guest_offer(unsigned int index, const struct guest_request *request, uint8_t shape);
/* Shows what has been offered, and kicks if the device has asked for that. */
void guest_publish(unsigned int index);
void guest_take_answers(void);
/* Anywhere in guest memory: the offset wraps around. */
void guest_poke(uint32_t offset, const uint8_t *bytes, size_t length);
