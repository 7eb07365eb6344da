/*
 * A simulated NVMe drive, alone on a simulated PCI bus. It is a thread that watches its registers.
 * If the driver breaks a rule of the specification, it names the rule and aborts the program.
 */
#pragma once

#include "spec/command.h"

#define DRIVE_ADDRESS "0000:17:00.0"
#define DRIVE_BYTES (16 * KW_MIB)
#define DRIVE_FOREVER UINT32_MAX

/* A zero means the usual. */
struct drive_model {
	uint8_t stride;	       /* CAP.DSTRD */
	uint8_t page_exponent; /* CAP.MPSMIN, and MPSMAX too. */
	uint8_t mdts;
	uint32_t queue_entries;
	uint32_t io_queues;
	uint32_t block_size;
	uint16_t boundary_blocks;
	enum {
		SGL_NONE,
		SGL_BYTES,
		SGL_DWORDS
	} sgls;
	/* One that sleeps looks at its shadow doorbells only after a real one is written. */
	enum {
		SHADOW_NONE,
		SHADOW_SLEEPS,
		SHADOW_POLLS
	} shadow;
	bool left_enabled; /* By its last driver. */
	uint32_t shutdown_ms;
};

struct drive_faults {
	bool never_ready;
	bool never_stops;  /* Clearing CC.EN does nothing. */
	bool cannot_reset; /* The PCI function. */
	bool fatal;	   /* CSTS.CFS, until the next reset. */
	bool fatal_on_enable;
	bool admin_stalls;
	uint32_t stuck_commands; /* The next so many I/O commands never complete. */
	enum {
		ABORT_WORKS,
		ABORT_REFUSED,
		ABORT_UNANSWERED
	} aborts;
	kw_status io_status;
};

struct drive_state {
	bool is_open;
	uint32_t io_queues; /* Submission and completion queues that exist now. */
	uint32_t stuck;	    /* Commands that are stuck now. */
	/* Since it was plugged in */
	uint32_t enables;
	uint32_t function_resets;
	uint32_t shutdowns; /* That the driver waited for. */
	uint32_t queues_at_shutdown;
	uint32_t aborts;
	uint32_t commands; /* Of I/O, as are all the rest. */
	uint32_t flushes;
	uint32_t forced_writes;
	uint32_t largest_transfer;
	uint32_t prp_lists;
	uint32_t sgl_lists;
	uint32_t wraps;
	uint32_t unreaped; /* Completions that the driver has not yet acknowledged. */
	uint32_t submission_doorbells;
	uint32_t completion_doorbells;
	const void *last_data; /* Where the last transfer began. */
};

/* Its disk starts as zeros. */
void drive_plug(const struct drive_model *model);
/* The driver must have closed it. */
void drive_discard(void);

void drive_set_faults(struct drive_faults faults);
void drive_read_as_ones(void);
void drive_fault_on_access(void);
void drive_recall(void);

/* The drive first acts on every register write so far. */
struct drive_state drive_observe(void);
/* Whether a command that the drive has not given up could still read or write these bytes. */
bool drive_can_touch(const void *memory, size_t length);
/* To be read only while no I/O is in flight. */
const uint8_t *drive_disk(void);
