/*
 * SCSI disks over bdevs, for any transport. This folder says what a command means, and a transport
 * only moves bytes.
 *
 * A device has LUNs, which come and go. A nexus is one initiator's way to one device, and lives on
 * one reactor, where the transport hands it tasks. Nexuses of a device may be on any reactors.
 */
#pragma once

#include "bdev/bdev.h"

#define KW_SCSI_MAX_LUNS 256
#define KW_SCSI_NO_LUN UINT32_MAX
#define KW_SCSI_CDB_SIZE 16
#define KW_SCSI_SENSE_SIZE 32
/* Of a device or a port, in bytes. */
#define KW_SCSI_NAME_MAX 251

struct kw_scsi_device;
struct kw_scsi_nexus;
struct kw_scsi_task;
struct kw_scsi_path;

/* From the eight bytes on the wire, in peripheral or flat form. Otherwise KW_SCSI_NO_LUN. */
uint32_t kw_scsi_lun_decode(const uint8_t bytes[8]);

/* Control code, with the control lock */

enum kw_scsi_event {
	KW_SCSI_LUN_REMOVED, /* Its bdev is going, so it has been removed. */
	KW_SCSI_LUN_RESIZED,
};

enum kw_scsi_protocol {
	KW_SCSI_PROTOCOL_NONE, /* Shows no names of the device or its ports. */
	KW_SCSI_PROTOCOL_ISCSI,
};

struct kw_scsi_device_options {
	const char *name; /* Copied. It claims the bdevs. */
	/* Optional: claims them in its place, and shares them with all who give this pointer. */
	const char *shared_claim;
	enum kw_scsi_protocol protocol;
	uint32_t max_luns;	     /* 1 to KW_SCSI_MAX_LUNS. */
	uint32_t max_transfer_bytes; /* No command's `length` is more. At least 256 KiB. */
	/*
	 * Optional. The nexuses have their unit attentions by then. It may destroy the device, but
	 * must not wait.
	 */
	void (*notify)(void *context, uint32_t lun, enum kw_scsi_event event);
	void *context;
};

struct kw_scsi_device *kw_scsi_device_create(const struct kw_scsi_device_options *options,
					     struct kw_error *err);
/* Removes its LUNs. Its nexuses may be closed before or after, and find no LUN meanwhile. */
void kw_scsi_device_destroy(struct kw_scsi_device *device);

/* KW_SCSI_NO_LUN asks for the first free number. Returns the number, or -1. */
int kw_scsi_lun_add(struct kw_scsi_device *device, uint32_t lun, const char *bdev_name,
		    struct kw_error *err);
/* NULL if there is no such LUN. */
const struct kw_bdev_info *kw_scsi_lun_bdev(const struct kw_scsi_device *device, uint32_t lun);
/*
 * Frees the number of a LUN that exists, and fails its parked I/O. Does not call `notify`. The bdev
 * stays claimed until the rest has drained. Returns a ticket for the next function.
 */
uint64_t kw_scsi_lun_remove(struct kw_scsi_device *device, uint32_t lun);
/* Waits up to KW_DRAIN_TIMEOUT_MS, as kw_control_wait() does. The device may go meanwhile. */
bool kw_scsi_lun_await_drain(uint64_t ticket);

struct kw_scsi_nexus_options {
	struct kw_reactor *reactor; /* A pinned one, or the service reactor. */
	const char *initiator_port; /* Copied. The same name is the same initiator. */
	const char *target_port;    /* Copied. With a protocol only, as is the next. */
	uint16_t relative_port;
	bool reports_power_on; /* Each LUN begins with that unit attention. */
	/*
	 * The transport tells the initiator of data that did not fit. So a READ or WRITE with too
	 * small a buffer moves the whole blocks that fit, and does not end with KW_SCSI_OVERRUN.
	 */
	bool reports_overflow;
	const kw_lease *lease; /* Optional. Must last until the nexus has closed. */
	/* Optional. Asked after a wait at a rate limit; true fails the task before it runs. */
	bool (*has_lost_data)(const struct kw_scsi_task *task);
};

struct kw_scsi_nexus *kw_scsi_nexus_open(struct kw_scsi_device *device,
					 const struct kw_scsi_nexus_options *options,
					 struct kw_error *err);
/*
 * The transport must have stopped handing it tasks. Those that are pending are aborted, and get
 * their `done`. Then the nexus is freed, and `closed`, if given, runs as a control task.
 */
void kw_scsi_nexus_close(struct kw_scsi_nexus *nexus, struct kw_task *closed);
/* Whether it is registered on any LUN, or has sent RESERVE. */
bool kw_scsi_nexus_has_reservation(const struct kw_scsi_nexus *nexus);

/* On the nexus's reactor */

enum kw_scsi_direction {
	KW_SCSI_NO_DATA,
	KW_SCSI_DATA_IN, /* To the initiator. */
	KW_SCSI_DATA_OUT,
};

enum kw_scsi_status {
	KW_SCSI_GOOD = 0x00,
	KW_SCSI_CHECK_CONDITION = 0x02,
	KW_SCSI_BUSY = 0x08,
	KW_SCSI_RESERVATION_CONFLICT = 0x18,
	KW_SCSI_TASK_ABORTED = 0x40,
};

/* With any but the first, the status is not GOOD. */
enum kw_scsi_outcome {
	KW_SCSI_COMPLETED,
	KW_SCSI_ABORTED, /* By task management, or because its nexus is closing. */
	KW_SCSI_RESET,	 /* The same, by a reset. */
	KW_SCSI_OVERRUN, /* Not run: the buffer is too small, or goes the wrong way. */
};

enum kw_scsi_progress {
	KW_SCSI_OVER,	 /* The results are there, and `done` is not called. */
	KW_SCSI_PENDING, /* `done` is called later, and never from inside a function here. */
	KW_SCSI_READY,	 /* For kw_scsi_execute(). */
};

/* The caller owns it, and sets the first group. Nothing else needs clearing between commands. */
struct kw_scsi_task {
	struct kw_scsi_nexus *nexus;
	void (*done)(struct kw_scsi_task *task);
	const void *flow; /* Its queue, for rate limits. May be NULL. */
	uint64_t tag;	  /* Only compared, by task management. */
	/* Bytes beyond the command's own length are ignored. */
	uint8_t cdb[KW_SCSI_CDB_SIZE];
	uint32_t lun; /* Any number. */
	/*
	 * What the initiator offers. By kw_scsi_execute(), the size must be that of the segments.
	 * They are private to the task, which may shorten them. The bytes that they point to may
	 * change at any time.
	 */
	uint32_t buffer_size;
	struct iovec *iov;
	uint16_t iov_count;
	uint8_t buffer_direction; /* An enum kw_scsi_direction. Ignored if the size is 0. */

	/*
	 * From kw_scsi_parse(): the most that the command moves, and which way. Once it is over,
	 * `length` is what it would have moved, had the buffer been large enough.
	 */
	uint8_t direction;
	uint32_t length;

	/* Results */
	uint32_t transferred; /* From the start of the buffer. The rest is the residual. */
	uint8_t outcome;      /* An enum kw_scsi_outcome. */
	uint8_t status;	      /* An enum kw_scsi_status. */
	uint8_t sense_length;

	/* The core's, but for `sense`. */
	uint8_t verdict; /* The outcome that task management has given it. */
	bool has_descriptor_sense;
	uint64_t epoch;
	enum kw_scsi_progress (*next_step)(struct kw_scsi_task *task, struct kw_scsi_path *path);
	struct kw_scsi_path *workspace_path;
	struct kw_sender sender;
	struct kw_io io;
	TAILQ_ENTRY(kw_scsi_task) link;
	const struct kw_scsi_command *command;
	STAILQ_ENTRY(kw_scsi_task) workspace_link;
	struct kw_task step;
	union {
		struct iovec slices[2];
		struct { /* Of PERSISTENT RESERVE OUT. */
			uint64_t keys[2];
			uint8_t list_flags;
		};
	};
	uint32_t units_left; /* Blocks or descriptors. */
	kw_status io_status;
	uint8_t attempts;
	uint8_t new_modes;
	uint8_t sense[KW_SCSI_SENSE_SIZE];
};

/* For a transport that has the buffer with the command. Returns OVER or PENDING. */
enum kw_scsi_progress kw_scsi_submit(struct kw_scsi_task *task);
/* A hint that this command will soon be submitted. The bytes may be any, and may change. */
void kw_scsi_prefetch(const struct kw_scsi_nexus *nexus, uint32_t lun,
		      const uint8_t cdb[KW_SCSI_CDB_SIZE]);

/*
 * The same in steps. Parsing needs no segments, and returns OVER or READY. A task that is ready
 * holds nothing, so the transport may drop it. If its LUN is removed or reset meanwhile, or its
 * task set aborted, executing it ends it without touching any data.
 */
enum kw_scsi_progress kw_scsi_parse(struct kw_scsi_task *task);
/*
 * Optional, for a task that is ready: waits for rate limits, so that no buffer need be held
 * meanwhile. After PENDING, `done` finds it ready again if its status is GOOD, and otherwise over.
 */
enum kw_scsi_progress kw_scsi_await_turn(struct kw_scsi_task *task);
/* Returns OVER or PENDING. */
enum kw_scsi_progress kw_scsi_execute(struct kw_scsi_task *task);

/* Ends a task that is ready, because its data did not arrive as it was sent. */
void kw_scsi_fail_delivery(struct kw_scsi_task *task);

enum kw_scsi_trait {
	KW_SCSI_IS_LIMITED = 0x01, /* Its bdev has a rate limit. */
	KW_SCSI_IS_INLINE = 0x02,  /* A WRITE, to which the bdev's `completes_inline` applies. */
	KW_SCSI_CAN_BORROW = 0x04,
};

/* Of a task that has just been found ready. */
unsigned int kw_scsi_traits(const struct kw_scsi_task *task);
/* Ends a READ without a buffer, by the rules of kw_bdev_borrow(). After NULL it is still ready. */
const void *kw_scsi_borrow(struct kw_scsi_task *task);
void kw_scsi_end_loan(struct kw_scsi_task *task);

/* Task management. It sees only pending tasks: those that are ready are the transport's. */

enum kw_scsi_function {
	KW_SCSI_ABORT_TASK,
	KW_SCSI_ABORT_TASK_SET,
	KW_SCSI_CLEAR_TASK_SET,
	KW_SCSI_LUN_RESET,
	KW_SCSI_NEXUS_RESET,  /* Takes no LUN. */
	KW_SCSI_TARGET_RESET, /* Resets every LUN. */
	KW_SCSI_QUERY_TASK,
	KW_SCSI_QUERY_TASK_SET,
	KW_SCSI_FENCE, /* The core's own: what PREEMPT AND ABORT does to its victims. */
};

enum kw_scsi_response {
	KW_SCSI_FUNCTION_COMPLETE,
	KW_SCSI_FUNCTION_SUCCEEDED, /* A query found a task. */
	KW_SCSI_INCORRECT_LUN,
};

/* The caller owns it, and sets the first group. */
struct kw_scsi_tmf {
	struct kw_scsi_nexus *nexus;
	void (*done)(struct kw_scsi_tmf *tmf);
	enum kw_scsi_function function;
	uint32_t lun;
	uint64_t tag;

	enum kw_scsi_response response;
	bool found_task; /* Of its own nexus. */

	/* The core's. */
	struct kw_task step;
	TAILQ_ENTRY(kw_scsi_tmf) link;
};

/*
 * Returns OVER or PENDING. The function is over only when every task that it aborts, on any nexus,
 * has had its `done`, and so can touch neither its buffer nor the disk.
 */
enum kw_scsi_progress kw_scsi_manage(struct kw_scsi_tmf *tmf);
