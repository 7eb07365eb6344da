/* The simulated drive's state, all of which needs its lock. */
#pragma once

#include "drive.h"
#include "pci/pci.h"

#define BAR_SIZE (32 * KW_KIB)
#define DOORBELLS 0x1000
#define QUEUES_MAX 9
#define PENDING_MAX 2048
#define PIECES_MAX 4096
#define ABORTS_MAX 1

struct ring {
	uint64_t base;
	uint32_t entries; /* 0 if there is no such queue. */
	uint32_t head;
	uint32_t tail;
	uint16_t cqid; /* Of a submission queue. */
	bool phase;    /* Of a completion queue. */
};

/* A command that has been fetched, and whose completion has not been posted. */
struct command {
	struct kw_nvme_cmd cmd;
	enum {
		RUNNABLE,
		STUCK,
		FINISHED
	} state;
	uint16_t sqid;
	kw_status status;
	uint32_t result;
};

/* A command's data, where it is in this process. */
struct pieces {
	struct iovec iov[PIECES_MAX];
	unsigned int count;
};

struct drive {
	struct drive_model model;
	struct drive_faults faults;
	struct drive_state seen;
	uint8_t *disk;
	uint32_t page_size;
	uint64_t generator;

	uint8_t *bar; /* Our own mapping. NULL once accesses fault. */
	bool is_missing;
	bool may_dma;
	enum {
		DISABLED,
		ENABLING,
		READY,
		SHUTTING_DOWN,
		SHUT_DOWN,
		DISABLING
	} phase;
	uint64_t phase_ends_ticks;

	struct ring sqs[QUEUES_MAX];
	struct ring cqs[QUEUES_MAX];
	uint32_t granted_queues;
	uint64_t shadow_doorbells;
	uint64_t event_indexes;
	struct command pending[PENDING_MAX];
	unsigned int pending_count;
};

extern struct drive drive;

_Noreturn void rule_broken(const char *format, ...) KW_PRINTF(1);

#define require(condition, ...)                   \
	do {                                      \
		if (!(condition))                 \
			rule_broken(__VA_ARGS__); \
	} while (0)

/* bus.c */

void *reach(uint64_t bus_address, size_t length);
/* Like a real device's, these accesses are hidden from ThreadSanitizer. */
void dma_copy(void *to, const void *from, size_t length);
uint32_t dma_load(uint64_t bus_address);
void dma_store(uint64_t bus_address, uint32_t value);

/* pointers.c */

/* The result lasts until the next call. */
const struct pieces *find_data(const struct command *command, size_t length);
void move_data(const struct command *command, void *bytes, size_t length);

/* registers.c */

void power_on(void);
void reset_controller(void);
void watch_registers(void);
/* False unless the driver has written the doorbell since it was last taken. */
bool take_doorbell(unsigned int index, uint32_t *value);

/* queues.c */

void serve_queues(void);
void finish(struct command *command, kw_status status);

/* admin.c and io.c */

void run_admin(struct command *command);
void run_io(struct command *command);
size_t io_data_length(const struct command *command);
