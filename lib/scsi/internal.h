/* What the files of lib/scsi share. Layouts are those of SPC-4 and SBC-3. */
#pragma once

#include "reservation/file.h"
#include "scsi/scsi.h"

#include <endian.h>
#include <string.h>

/* Each path has one, for commands that cannot use the initiator's buffer as it is. */
#define KW_SCSI_WORKSPACE_SIZE (256 * KW_KIB)
#define KW_SCSI_REPLY_MAX (4 * KW_KIB)
#define KW_SCSI_MAX_UNMAP_BLOCKS (1U << 20)
#define KW_SCSI_MAX_UNMAP_DESCRIPTORS 256
/* Of a command that brings no data for most of its blocks. It must end before hosts time out. */
#define KW_SCSI_MAX_SWEEP_BYTES (256 * KW_MIB)

/* In byte 1 of most commands on blocks. */
#define KW_SCSI_PROTECT_BITS 0xe0
#define KW_SCSI_FUA_BIT 0x08
/* In byte 1 of a command that has service actions. */
#define KW_SCSI_ACTION_BITS 0x1f
/* In the last byte of every command. */
#define KW_SCSI_NACA_AND_LINK_BITS 0x05

/* Objects */

/* The most urgent is the lowest. */
enum kw_scsi_attention {
	KW_ATTENTION_POWER_ON = 0x01,
	KW_ATTENTION_RESET = 0x02,
	KW_ATTENTION_NEXUS_LOSS = 0x04,
	KW_ATTENTION_TASKS_CLEARED = 0x08,
	KW_ATTENTION_MODES_CHANGED = 0x10,
	KW_ATTENTION_RESIZED = 0x20,
	KW_ATTENTION_LUNS_CHANGED = 0x40,
	KW_ATTENTION_RESERVATIONS_PREEMPTED = 0x80,
	KW_ATTENTION_RESERVATIONS_RELEASED = 0x100,
	KW_ATTENTION_REGISTRATIONS_PREEMPTED = 0x200,
};

/* What reservations keep from a path. */
enum kw_scsi_denial {
	KW_DENY_CHANGES = 0x01,
	KW_DENY_READS = 0x02,
	KW_DENY_STATUS = 0x04, /* Only RESERVE goes so far. */
};

/* What MODE SELECT can change. The default is none. */
enum kw_scsi_mode {
	KW_MODE_DESCRIPTOR_SENSE = 0x01,
	KW_MODE_WRITE_PROTECT = 0x02,
};

static_assert(sizeof((struct kw_registrant_name){0}.initiator) == KW_SCSI_NAME_MAX + 1,
	      "a registrant's name is that of an initiator port");

/* The reservations of one disk, which all of its LUNs share. Control code's. */
struct kw_scsi_unit {
	uint8_t uuid[16];
	/* One for each LUN until it has drained, and for each command that saves or fences. */
	unsigned int references;
	LIST_HEAD(, kw_scsi_lun) luns;
	LIST_ENTRY(kw_scsi_unit) link;
	unsigned int draining_luns;
	/* Who has sent RESERVE, and through which LUN. There are then no registrants. */
	const struct kw_scsi_nexus *reserver;
	const struct kw_scsi_lun *reserved_lun;
	struct kw_reservation_file *file; /* NULL if reservations cannot persist. */
	bool has_asked_for_file;
	bool is_saving;
	TAILQ_HEAD(, kw_task) waiting_changes; /* For the save. */
	struct kw_registrant_name
		*names; /* In the registrants' order. NULL while there are none. */
	struct kw_reservation state;
};

/* Control code's. */
struct kw_scsi_lun {
	struct kw_scsi_unit *unit;
	LIST_ENTRY(kw_scsi_lun) unit_link; /* Until it is removed. */
	struct kw_scsi_device *device;
	uint32_t number;
	uint64_t serial;
	struct kw_bdev_handle *handle;
	uint8_t modes;
	unsigned int references; /* One while it is in the device, and one for each path. */
	LIST_ENTRY(kw_scsi_lun) draining_link;
};

/* Control code's, but for the options. */
struct kw_scsi_device {
	struct kw_scsi_device_options options;
	char name[KW_SCSI_NAME_MAX + 1];
	unsigned int references; /* Its owner's, and one for each LUN and nexus. */
	LIST_HEAD(, kw_scsi_nexus) nexuses;
	TAILQ_ENTRY(kw_scsi_device) link;
	int id;
	struct kw_scsi_lun *luns[];
};

/* One nexus's way to one LUN. Its reactor's. A task looks it up anew after every wait. */
struct kw_scsi_path {
	struct kw_bdev_channel *channel;
	const struct kw_bdev_info *info;
	uint64_t epoch; /* Rises when the task set is aborted. */
	uint32_t block_size;
	uint32_t max_transfer_blocks;
	union {
		struct {
			uint16_t attentions;
			uint16_t denials; /* Set only in calls from control code. */
		};
		uint32_t obstacles; /* Lets a READ or WRITE test for both at once. */
	};
	uint8_t modes;
	bool is_workspace_taken;

	uint64_t first_epoch;
	char *workspace;
	STAILQ_HEAD(, kw_scsi_task) workspace_waiters;
	uint8_t naa[8];
	struct kw_scsi_nexus *nexus;
	struct kw_scsi_lun *lun;
	struct kw_task closed;
};

/* Its reactor's. Paths come and go only in calls from control code, which so may read the table. */
struct kw_scsi_nexus {
	uint32_t max_luns;
	const kw_lease *lease;
	struct kw_gate gate; /* Counts paths, and pending tasks and functions. */
	TAILQ_HEAD(, kw_scsi_task) tasks;
	TAILQ_HEAD(, kw_scsi_tmf) waiting_tmfs; /* Of any nexus, for tasks of this one. */
	uint64_t last_epoch;

	struct kw_scsi_device *device;
	struct kw_reactor *reactor;
	bool (*has_lost_data)(const struct kw_scsi_task *task);
	bool reports_power_on;
	bool reports_overflow;
	uint16_t relative_port;
	char initiator_port[KW_SCSI_NAME_MAX + 1];
	char target_port[KW_SCSI_NAME_MAX + 1];
	struct kw_registrant_id id;
	struct kw_registrant_id all_ports_id; /* Its initiator port's, at every target port. */

	/* Control code's. */
	bool is_closing;
	bool closed_idle;
	struct kw_task *closed;
	struct kw_scsi_path *new_path;
	LIST_ENTRY(kw_scsi_nexus) link;

	struct kw_scsi_path *paths[];
};

static inline struct kw_scsi_path *kw_scsi_path_find(const struct kw_scsi_nexus *nexus,
						     uint32_t lun)
{
	return lun < nexus->max_luns ? nexus->paths[lun] : NULL;
}

static inline uint64_t kw_scsi_capacity(const struct kw_scsi_path *path)
{
	return atomic_load_explicit(&path->info->block_count, memory_order_relaxed);
}

static inline bool kw_scsi_is_in_range(const struct kw_scsi_path *path, uint64_t lba,
				       uint64_t block_count)
{
	uint64_t capacity = kw_scsi_capacity(path);

	return lba <= capacity && block_count <= capacity - lba;
}

static inline bool kw_scsi_is_protected(const struct kw_scsi_path *path)
{
	return path->info->read_only || path->modes & KW_MODE_WRITE_PROTECT;
}

static inline bool kw_scsi_unmaps_to_zeros(const struct kw_scsi_path *path)
{
	return path->info->can_unmap && path->info->unmap_zeroes;
}

static inline bool kw_scsi_is_iscsi(const struct kw_scsi_nexus *nexus)
{
	return nexus->device->options.protocol == KW_SCSI_PROTOCOL_ISCSI;
}

/* Devices and LUNs, in control code */

/* NULL gives an empty name. */
int kw_scsi_copy_name(char to[KW_SCSI_NAME_MAX + 1], const char *name, struct kw_error *err);
/* For scsi_get_devices. */
void kw_scsi_device_list(struct kw_scsi_device *device);
void kw_scsi_device_unlist(struct kw_scsi_device *device);
/* Each drops a reference. */
void kw_scsi_device_release(struct kw_scsi_device *device);
void kw_scsi_lun_release(struct kw_scsi_lun *lun);
/* Every nexus gets the LUN, or none ever sees it. */
bool kw_scsi_lun_open_paths(struct kw_scsi_lun *lun, struct kw_error *err);
void kw_scsi_lun_close_paths(const struct kw_scsi_lun *lun);
/* Gives every path of the LUN its modes, and all but `origin`'s the attention. */
void kw_scsi_lun_announce(const struct kw_scsi_lun *lun, enum kw_scsi_attention attention,
			  const struct kw_scsi_nexus *origin);

/* Units, in control code */

int kw_scsi_unit_join(struct kw_scsi_lun *lun, struct kw_error *err);
/* The LUN has been removed; and later, its I/O is over. */
void kw_scsi_unit_leave(struct kw_scsi_lun *lun);
void kw_scsi_unit_note_drained(struct kw_scsi_unit *unit);
void kw_scsi_unit_release(struct kw_scsi_unit *unit);
/* NULL gives the first. */
struct kw_scsi_unit *kw_scsi_unit_next(const struct kw_scsi_unit *unit);
struct kw_scsi_unit *kw_scsi_unit_find(const uint8_t uuid[16]);
/* Replaces the state with a copy of this one, without publishing it. */
int kw_scsi_unit_restore(struct kw_scsi_unit *unit, const struct kw_saved_reservation *saved,
			 struct kw_error *err);
/* Gives a new unit its file and what that holds, if there is a directory for such files. */
int kw_scsi_unit_load(struct kw_scsi_unit *unit, struct kw_error *err);
/* Replaces the state, without publishing it. Takes `names`, which is from malloc() or NULL. */
void kw_scsi_unit_set_state(struct kw_scsi_unit *unit, const struct kw_reservation *state,
			    struct kw_registrant_name *names);
/* As whom the nexus is registered, or would be without ALL_TG_PT. */
const struct kw_registrant_id *kw_scsi_registrant_of(const struct kw_reservation *state,
						     const struct kw_scsi_nexus *nexus);
uint16_t kw_scsi_unit_denials(const struct kw_scsi_unit *unit, const struct kw_scsi_nexus *nexus);
/* Brings every path up to date, and tells and aborts those whom the optional `effects` name. */
void kw_scsi_unit_publish(const struct kw_scsi_unit *unit,
			  const struct kw_reservation_effects *effects);
/* These end what RESERVE began: for anyone, and for one nexus on all of its LUNs. */
void kw_scsi_unit_unreserve(struct kw_scsi_unit *unit);
void kw_scsi_nexus_unreserve(const struct kw_scsi_nexus *nexus);

/* With the scope, which is always the whole unit. */
extern const uint8_t kw_scsi_type_codes[KW_RESERVATION_TYPES];

/* Big-endian fields */

static inline uint64_t kw_get_be(const uint8_t *field, size_t size)
{
	uint64_t value = 0;

	if (size == 2) {
		uint16_t half;

		memcpy(&half, field, size);
		return be16toh(half);
	}
	if (size == 4) {
		uint32_t word;

		memcpy(&word, field, size);
		return be32toh(word);
	}
	memcpy((uint8_t *)&value + sizeof(value) - size, field, size);
	return be64toh(value);
}

/* A value that is too large for the field sets all of its bits. */
static inline void kw_put_be(uint8_t *field, size_t size, uint64_t value)
{
	uint64_t wire = htobe64(KW_MIN(value, UINT64_MAX >> (64 - 8 * size)));

	memcpy(field, (uint8_t *)&wire + sizeof(wire) - size, size);
}

/* Commands */

typedef enum kw_scsi_progress kw_scsi_step(struct kw_scsi_task *task, struct kw_scsi_path *path);

enum kw_scsi_command_flag {
	KW_COMMAND_HAS_ACTION = 0x01, /* Its service action is in byte 1 of `usage`. */
	KW_COMMAND_WRITES = 0x02,
	/* Runs whatever attentions there are, and even without a LUN. Its path may be NULL. */
	KW_COMMAND_ALWAYS_RUNS = 0x04,
	KW_COMMAND_IS_TRANSFER = 0x08, /* READ, WRITE, or WRITE AND VERIFY. */
	/* What reservations take it for, if neither for a read nor, by the flag above, a write. */
	KW_COMMAND_CHANGES = 0x10,
	KW_COMMAND_ASKS_STATUS = 0x20,
	KW_COMMAND_RESERVES = 0x40, /* It finds its own conflicts. */
};

struct kw_scsi_command {
	/* The operation code, and then the bits that count, as REPORT SUPPORTED shows them. */
	uint8_t usage[KW_SCSI_CDB_SIZE];
	/* Optional: checks the CDB, and may set the task's direction and length. */
	kw_scsi_step *parse;
	kw_scsi_step *execute;
	uint8_t flags;
	uint8_t refused_bits; /* Of byte 1. Other reserved bits are ignored. */
	/* Of the reply or the parameter list, and the field that has its length. */
	struct {
		uint8_t direction;
		uint8_t offset;
		uint8_t size;
	} data;
	bool (*is_offered)(const struct kw_scsi_path *path); /* Optional. */
};

static inline unsigned int kw_scsi_cdb_length(uint8_t opcode)
{
	static const uint8_t by_group[8] = {6, 10, 10, 0, 16, 12};

	return by_group[opcode >> 5];
}

/* NULL if there is none, and the task has then failed. */
const struct kw_scsi_command *kw_scsi_command_for(struct kw_scsi_task *task,
						  const struct kw_scsi_path *path);

kw_scsi_step kw_scsi_inquiry, kw_scsi_report_luns, kw_scsi_request_sense;
kw_scsi_step kw_scsi_read_capacity_10, kw_scsi_read_capacity_16, kw_scsi_get_lba_status;
kw_scsi_step kw_scsi_mode_sense, kw_scsi_parse_mode_select, kw_scsi_mode_select;
kw_scsi_step kw_scsi_parse_transfer, kw_scsi_transfer, kw_scsi_parse_verify, kw_scsi_verify;
kw_scsi_step kw_scsi_parse_range, kw_scsi_flush, kw_scsi_unmap;
kw_scsi_step kw_scsi_parse_write_same, kw_scsi_write_same;
kw_scsi_step kw_scsi_parse_compare_and_write, kw_scsi_compare_and_write;
kw_scsi_step kw_scsi_write_and_verify, kw_scsi_or_write, kw_scsi_start_stop;
kw_scsi_step kw_scsi_report_functions, kw_scsi_read_defects;
kw_scsi_step kw_scsi_reserve, kw_scsi_parse_reserve_in, kw_scsi_reserve_in;
kw_scsi_step kw_scsi_parse_reserve_out, kw_scsi_reserve_out;

/* 0 if the LUN has no COMPARE AND WRITE. */
uint32_t kw_scsi_max_compare_write_blocks(const struct kw_scsi_path *path);

static inline uint32_t kw_scsi_max_sweep_blocks(const struct kw_scsi_path *path)
{
	return KW_SCSI_MAX_SWEEP_BYTES / path->block_size;
}

/* From 65,536 blocks on, libiscsi's tests take the limit for that of READ and WRITE too. */
static inline uint32_t kw_scsi_max_write_same_blocks(const struct kw_scsi_path *path)
{
	return KW_MIN(kw_scsi_max_sweep_blocks(path),
		      kw_scsi_is_iscsi(path->nexus) ? 32768 : UINT32_MAX);
}

static inline void kw_scsi_copy_from_buffer(void *to, const struct kw_scsi_task *task,
					    size_t offset, size_t size)
{
	kw_iov_gather(to, &(struct kw_iov_cursor){.iov = task->iov, .offset = offset}, size);
}

/* Steps of a command. Each returns what the step that calls it should. */

/* Ends the task as it stands. */
kw_scsi_step kw_scsi_end;
/* Ends the task with as much of the data as it asked for. */
enum kw_scsi_progress kw_scsi_reply(struct kw_scsi_task *task, const void *data, size_t size);
/* Submits `task->io`. If that succeeds, `next` follows in a later pass; NULL ends the task. */
enum kw_scsi_progress kw_scsi_start_io(struct kw_scsi_task *task, struct kw_scsi_path *path,
				       kw_scsi_step *next);
/*
 * The workspace is the task's until the I/O that it now starts is over. If it is taken, this is
 * NULL: return PENDING, and `retry` follows.
 */
char *kw_scsi_take_workspace(struct kw_scsi_task *task, struct kw_scsi_path *path,
			     kw_scsi_step *retry);
/*
 * Submits `task->io` and keeps the workspace. `next` follows as soon as the I/O is over, and finds
 * its status in `io_status`. It ends the task, starts more I/O, or yields.
 */
enum kw_scsi_progress kw_scsi_start_held_io(struct kw_scsi_task *task, struct kw_scsi_path *path,
					    kw_scsi_step *next);
/* Gives up the workspace. `next` follows in a later pass. */
enum kw_scsi_progress kw_scsi_yield(struct kw_scsi_task *task, kw_scsi_step *next);
/* Runs `visit` as a control task, on `task->step`. It must end with kw_scsi_return(). */
enum kw_scsi_progress kw_scsi_visit_control(struct kw_scsi_task *task,
					    void (*visit)(struct kw_task *step),
					    kw_scsi_step *next);
/* Control code: the task's LUN, or NULL if that has been removed or the task set aborted. */
struct kw_scsi_lun *kw_scsi_visited_lun(struct kw_scsi_task *task);
void kw_scsi_return(struct kw_scsi_task *task);

/* Task management */

void kw_scsi_abort_all(struct kw_scsi_nexus *nexus);
/* For PREEMPT AND ABORT. On the path's reactor: aborts its tasks. */
void kw_scsi_fence(struct kw_scsi_path *path);

struct kw_scsi_fence_wait {
	struct kw_task step;
	struct kw_timer pause;
	uint64_t deadline_ticks;
	struct kw_scsi_task *task;
	struct kw_scsi_unit *unit;
};

/*
 * Control code: as kw_scsi_return(), once the unit's aborted tasks are over. The task fails if they
 * outlast KW_DRAIN_TIMEOUT_MS. Frees `wait`.
 */
void kw_scsi_return_after_fence(struct kw_scsi_fence_wait *wait);
/* An aborted task has had its `done`. */
void kw_scsi_review_tmfs(struct kw_scsi_nexus *nexus);

/* Sense. A code is the key, the additional code and its qualifier. */

enum kw_sense_code {
	KW_SENSE_NONE = 0x000000,
	KW_SENSE_BECOMING_READY = 0x020401,
	KW_SENSE_WRITE_ERROR = 0x030c00,
	KW_SENSE_READ_ERROR = 0x031100,
	KW_SENSE_INTERNAL_FAILURE = 0x044400,
	KW_SENSE_BAD_BUFFER = 0x050e03, /* Invalid field in command information unit. */
	KW_SENSE_BAD_LIST_LENGTH = 0x051a00,
	KW_SENSE_BAD_OPCODE = 0x052000,
	KW_SENSE_OUT_OF_RANGE = 0x052100,
	KW_SENSE_BAD_CDB_FIELD = 0x052400,
	KW_SENSE_NO_LUN = 0x052500,
	KW_SENSE_BAD_LIST_FIELD = 0x052600,
	KW_SENSE_BAD_RELEASE = 0x052604,
	KW_SENSE_CANNOT_SAVE = 0x053900,
	KW_SENSE_NO_ROOM_TO_REGISTER = 0x055504,
	KW_SENSE_ACCESS_DENIED = 0x072002,
	KW_SENSE_WRITE_PROTECTED = 0x072700,
	KW_SENSE_SOFTWARE_PROTECTED = 0x072702,
	KW_SENSE_NO_SPACE = 0x072707,
	KW_SENSE_ABORTED = 0x0b0000,
	KW_SENSE_COMMUNICATION_FAILURE = 0x0b0800,
	KW_SENSE_PROTOCOL_CRC_ERROR = 0x0b4705,
	KW_SENSE_MISCOMPARE = 0x0e1d00,
};

#define KW_WHOLE_BYTES (-1)

/* These end the task, and return KW_SCSI_OVER. `bit` is the field's highest, or KW_WHOLE_BYTES. */
enum kw_scsi_progress kw_scsi_fail(struct kw_scsi_task *task, enum kw_sense_code code);
enum kw_scsi_progress kw_scsi_bad_cdb(struct kw_scsi_task *task, unsigned int byte, int bit);
enum kw_scsi_progress kw_scsi_bad_list(struct kw_scsi_task *task, unsigned int byte, int bit);
enum kw_scsi_progress kw_scsi_refuse(struct kw_scsi_task *task, enum kw_scsi_status status);
enum kw_scsi_progress kw_scsi_fail_io(struct kw_scsi_task *task, kw_status status);
enum kw_scsi_progress kw_scsi_report_attention(struct kw_scsi_task *task,
					       struct kw_scsi_path *path);

void kw_scsi_clear_attention(struct kw_scsi_nexus *nexus, enum kw_scsi_attention attention);

static inline int kw_highest_bit(uint8_t bits)
{
	return 31 - __builtin_clz(bits);
}
