/*
 * Uses lib/scsi as a transport does. The test's thread is control code, and has two initiators on
 * different reactors. The first is like virtio's, and the second is told of overflows, like
 * iSCSI's.
 */
#pragma once

#include "bdev_user.h"
#include "scsi/scsi.h"

#include <semaphore.h>
#include <time.h>

#define BLOCK 512
#define BLOCKS 4096
#define MAX_TRANSFER (512 * KW_KIB)
#define DISK_UUID "01234567-89ab-4def-8123-456789abcdef"

#define BYTES(...) ((const uint8_t[]){__VA_ARGS__})
#define CDB(...) ((const uint8_t[KW_SCSI_CDB_SIZE]){__VA_ARGS__})
#define BE16(value) (uint8_t)((value) >> 8), (uint8_t)(value)
#define BE32(value) BE16((value) >> 16), BE16(value)
#define BE64(value) BE32((uint64_t)(value) >> 32), BE32(value)
#define CDB_10(opcode, bits, lba, count) CDB(opcode, bits, BE32(lba), 0, BE16(count))
#define CDB_12(opcode, bits, lba, count) CDB(opcode, bits, BE32(lba), BE32(count))
#define CDB_16(opcode, bits, lba, count) CDB(opcode, bits, BE64(lba), BE32(count))
#define assert_bytes(actual, ...) \
	assert_memory_equal(actual, BYTES(__VA_ARGS__), sizeof(BYTES(__VA_ARGS__)))

struct initiator {
	struct kw_scsi_nexus *nexus;
	struct kw_reactor *reactor;
	struct kw_task closed;
	bool has_closed;
};

static struct kw_scsi_device *device;
static struct initiator first, second;
static unsigned int events[2];

static inline void wait_for(sem_t *semaphore)
{
	struct timespec deadline = {.tv_sec = time(NULL) + PATIENCE_MS / 1000};

	assert_int_equal(sem_timedwait(semaphore, &deadline), 0);
}

/* Commands */

struct command {
	struct kw_scsi_task task;
	struct job buffer; /* Only its segments. */
	struct initiator *initiator;
	enum kw_scsi_progress (*function)(struct kw_scsi_task *task);
	enum kw_scsi_progress progress;
	bool is_inside;
	atomic_bool is_done;
	sem_t done;
};

static inline void on_command_done(struct kw_scsi_task *task)
{
	struct command *command = KW_CONTAINER_OF(task, struct command, task);

	assert_false(command->is_inside || command->is_done);
	assert_ptr_equal(kw_this_reactor(), command->initiator->reactor);
	command->is_done = true;
	sem_post(&command->done);
}

static inline void describe(struct command *command, struct initiator *initiator,
			    const uint8_t *cdb, enum kw_scsi_direction direction, void *data,
			    uint32_t size)
{
	struct kw_scsi_task *task = &command->task;

	*command = (struct command){.initiator = initiator};
	/* A transport need clear nothing. */
	memset(task, 0xa5, sizeof(*task));
	sem_init(&command->done, 0, 0);
	command->buffer.segments[0] = (struct iovec){data, size};
	memcpy(task->cdb, cdb, KW_SCSI_CDB_SIZE);
	task->nexus = initiator->nexus;
	task->done = on_command_done;
	task->flow = NULL;
	task->tag = (uintptr_t)command;
	task->lun = 0;
	task->buffer_size = size;
	task->buffer_direction = direction;
	task->iov = size ? command->buffer.segments : NULL;
	task->iov_count = size > 0;
}

static inline void call_function(void *arg)
{
	struct command *command = arg;

	command->is_done = false;
	command->is_inside = true;
	command->progress = command->function(&command->task);
	command->is_inside = false;
}

static inline enum kw_scsi_progress step(struct command *command,
					 enum kw_scsi_progress (*function)(struct kw_scsi_task *))
{
	command->function = function;
	kw_reactor_call(command->initiator->reactor, call_function, command);
	return command->progress;
}

/* 0 for GOOD, the sense key and both codes for CHECK CONDITION, and otherwise the status. */
static inline uint32_t finish(struct command *command)
{
	const struct kw_scsi_task *task = &command->task;
	const uint8_t *sense = task->sense;

	if (command->progress == KW_SCSI_PENDING)
		wait_for(&command->done);
	command->progress = KW_SCSI_OVER;
	assert_true(task->transferred <= task->buffer_size && task->transferred <= task->length);
	assert_true(task->outcome == KW_SCSI_COMPLETED || task->status != KW_SCSI_GOOD);
	assert_int_equal(task->sense_length,
			 task->status == KW_SCSI_CHECK_CONDITION ? 8 + sense[7] : 0);
	if (task->status != KW_SCSI_CHECK_CONDITION)
		return task->status;
	if (sense[0] == 0x72)
		return sense[1] << 16 | sense[2] << 8 | sense[3];
	assert_int_equal(sense[0] & 0x7f, 0x70);
	return sense[2] << 16 | sense[12] << 8 | sense[13];
}

static struct command last;
static uint8_t reply[2 * MAX_TRANSFER];

static inline uint32_t run_on(struct initiator *initiator, uint32_t lun, const uint8_t *cdb,
			      enum kw_scsi_direction direction, const void *data, uint32_t size)
{
	describe(&last, initiator, cdb, direction, (void *)data, size);
	last.task.lun = lun;
	step(&last, kw_scsi_submit);
	return finish(&last);
}

/* These three are the first initiator's, on LUN 0. */

static inline uint32_t run(const uint8_t *cdb)
{
	return run_on(&first, 0, cdb, KW_SCSI_NO_DATA, NULL, 0);
}

static inline uint32_t ask(const uint8_t *cdb, uint32_t size)
{
	memset(reply, 0xee, size + 1);
	return run_on(&first, 0, cdb, KW_SCSI_DATA_IN, reply, size);
}

static inline uint32_t give(const uint8_t *cdb, const void *data, uint32_t size)
{
	return run_on(&first, 0, cdb, KW_SCSI_DATA_OUT, data, size);
}

static inline uint32_t test_ready(struct initiator *initiator, uint32_t lun)
{
	return run_on(initiator, lun, CDB(0), KW_SCSI_NO_DATA, NULL, 0);
}

enum {
	REGISTER,
	RESERVE,
	RELEASE,
	CLEAR,
	PREEMPT,
	PREEMPT_AND_ABORT,
	REGISTER_AND_IGNORE
};

#define CONFLICT KW_SCSI_RESERVATION_CONFLICT
#define RESERVE_OUT(action, type) CDB(0x5f, action, type, [8] = 24)
#define KEYS(key, other_key) BYTES(BE64(key), BE64(other_key), BE64(0))

static inline uint32_t reserve_out(struct initiator *initiator, uint8_t action, uint8_t type,
				   uint64_t key, uint64_t other_key)
{
	return run_on(initiator, 0, RESERVE_OUT(action, type), KW_SCSI_DATA_OUT,
		      KEYS(key, other_key), 24);
}

/* The first initiator gets the key 1, and the second 2. */
static inline void register_both(void)
{
	assert_int_equal(reserve_out(&first, REGISTER, 0, 0, 1), 0);
	assert_int_equal(reserve_out(&second, REGISTER, 0, 0, 2), 0);
}

static inline uint32_t run_second(const uint8_t *cdb)
{
	return run_on(&second, 0, cdb, KW_SCSI_NO_DATA, NULL, 0);
}

/* Of the control page: byte 2 has D_SENSE, and byte 4 SWP. */
static inline uint32_t select_control(uint8_t byte_2, uint8_t byte_4)
{
	return give(CDB(0x15, 0x10, 0, 0, 16),
		    BYTES(0, 0, 0, 0, 0x0a, 10, 0x02 | byte_2, 0x10, byte_4, 0x40, 0, 0, 0xff, 0xff,
			  0, 0),
		    16);
}

static inline void assert_filled(uint32_t lba, uint32_t count, uint8_t value)
{
	assert_int_equal(ask(CDB_10(0x28, 0, lba, count), count * BLOCK), 0);
	assert_int_equal(reply[0], value);
	assert_true(memcmp(reply, reply + 1, count * BLOCK - 1) == 0);
}

static inline void fill(uint32_t lba, uint32_t count, uint8_t value)
{
	memset(reply, value, (size_t)count * BLOCK);
	assert_int_equal(give(CDB_10(0x2a, 0, lba, count), reply, count * BLOCK), 0);
}

/* Control */

static inline void count_event(void *context, uint32_t lun, enum kw_scsi_event event)
{
	events[event]++;
}

static inline void note_nexus_closed(struct kw_task *task)
{
	KW_CONTAINER_OF(task, struct initiator, closed)->has_closed = true;
}

static inline void open_initiator(struct initiator *initiator, struct kw_scsi_nexus_options options)
{
	struct kw_error err;

	options.reactor = initiator == &first ? kw_reactor_at(0) : kw_service_reactor();
	*initiator =
		(struct initiator){.reactor = options.reactor, .closed.run = note_nexus_closed};
	kw_control_lock();
	initiator->nexus = kw_scsi_nexus_open(device, &options, &err);
	kw_control_unlock();
	assert_non_null(initiator->nexus);
}

static inline void begin_closing(struct initiator *initiator)
{
	kw_control_lock();
	if (initiator->nexus)
		kw_scsi_nexus_close(initiator->nexus, &initiator->closed);
	initiator->nexus = NULL;
	kw_control_unlock();
}

static inline bool has_closed(void *initiator)
{
	return ((struct initiator *)initiator)->has_closed;
}

static inline void close_initiator(struct initiator *initiator)
{
	begin_closing(initiator);
	kw_control_lock();
	bool in_time = kw_control_wait(has_closed, initiator, PATIENCE_MS);

	kw_control_unlock();
	assert_true(in_time);
}

/* The number, or the error's code. */
static inline int add_lun(uint32_t lun, const char *bdev_name)
{
	struct kw_error err;

	kw_control_lock();
	int number = kw_scsi_lun_add(device, lun, bdev_name, &err);

	kw_control_unlock();
	return number < 0 ? err.code : number;
}

static inline uint64_t remove_lun(uint32_t lun)
{
	kw_control_lock();
	uint64_t ticket = kw_scsi_lun_remove(device, lun);

	kw_control_unlock();
	return ticket;
}

static inline void create_device(enum kw_scsi_protocol protocol, const char *bdev_name)
{
	const struct kw_scsi_device_options options = {
		.name = "iqn.2016-06.io.spdk:t",
		.protocol = protocol,
		.max_luns = KW_SCSI_MAX_LUNS,
		.max_transfer_bytes = MAX_TRANSFER,
		.notify = count_event,
	};
	struct kw_error err;

	kw_control_lock();
	device = kw_scsi_device_create(&options, &err);
	kw_control_unlock();
	assert_int_equal(add_lun(0, bdev_name), 0);
	open_initiator(&first, (struct kw_scsi_nexus_options){.initiator_port = "first"});
	open_initiator(&second, (struct kw_scsi_nexus_options){
					.initiator_port = "second",
					.target_port = "iqn.2016-06.io.spdk:t,t,0x0001",
					.relative_port = 1,
					.reports_overflow = true,
				});
}

static inline void serve(const char *bdev_name)
{
	create_device(KW_SCSI_PROTOCOL_NONE, bdev_name);
}

/* One of several devices that share a bdev. */
static inline struct kw_scsi_device *export(const char *name, const char *bdev_name,
					    struct initiator *initiator)
{
	static const char claim[] = "both";
	const struct kw_scsi_device_options options = {
		.name = name,
		.shared_claim = claim,
		.max_luns = 1,
		.max_transfer_bytes = MAX_TRANSFER,
	};
	struct kw_error err;

	kw_control_lock();
	device = kw_scsi_device_create(&options, &err);
	kw_control_unlock();
	open_initiator(initiator, (struct kw_scsi_nexus_options){.initiator_port = "same"});
	assert_int_equal(add_lun(0, bdev_name), 0);
	return device;
}

static inline void destroy(struct kw_scsi_device *doomed)
{
	kw_control_lock();
	kw_scsi_device_destroy(doomed);
	kw_control_unlock();
}

/* Puts "Slow" on "Ram". */
static inline void create_delay(int latency_us)
{
	call("bdev_delay_create",
	     json_pack("{ss ss si si si si}", "base_bdev_name", "Ram", "name", "Slow",
		       "avg_read_latency", latency_us, "p99_read_latency", latency_us,
		       "avg_write_latency", latency_us, "p99_write_latency", latency_us));
}

static inline int create_ram_disk(void **state)
{
	memset(events, 0, sizeof(events));
	call("bdev_malloc_create",
	     json_pack("{ss si si si ss}", "name", "Ram", "num_blocks", BLOCKS, "block_size", BLOCK,
		       "physical_block_size", 4096, "uuid", DISK_UUID));
	return 0;
}

static inline void delete_if_present(const char *method, const char *name)
{
	json_t *params = json_pack("{ss}", "name", name);
	struct kw_error err;

	json_decref(kw_rpc_call(method, params, &err));
	json_decref(params);
}

/* The device goes before its nexuses here, and the other way round in tests that close one. */
static inline int remove_everything(void **state)
{
	destroy(device);
	close_initiator(&first);
	close_initiator(&second);
	/* Or they would come back with the next test's RAM disk. */
	delete_if_present("bdev_delay_delete", "Slow");
	delete_if_present("bdev_error_delete", "EE_Ram");
	kw_control_lock();
	bool has_drained = kw_bdev_shutdown();

	kw_control_unlock();
	return has_drained ? 0 : -1;
}

#define scsi_test(test) cmocka_unit_test_setup_teardown(test, create_ram_disk, remove_everything)

static inline int start_runtime(void **state)
{
	return start_one_reactor(state) < 0 ? -1 : enter_runtime(state);
}
