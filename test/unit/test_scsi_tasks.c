/* SCSI tasks that wait, while LUNs and nexuses come and go, and task management looks for them. */
#include "scsi_user.h"

#include <errno.h>
#include <sys/mman.h>

#define NO_LUN 0x052500
#define LUNS_CHANGED 0x063f0e
#define FOR_EVER_US 1000000000

static uint8_t block[2 * BLOCK] = {1};

/* A back end that keeps its I/O, as a drive does, until the test lets go. It has no atomics. */

static _Thread_local struct kw_io *kept_io;

static kw_status keep(struct kw_bdev_channel *channel, struct kw_io *io)
{
	assert_null(kept_io);
	kept_io = io;
	return KW_STATUS_PENDING;
}

static void forget(struct kw_bdev *bdev)
{
}

static void register_drive(bool is_shared)
{
	static const struct kw_bdev_ops ops = {"Drive", .submit = keep, .destroy = forget};
	static struct kw_bdev drive;
	struct kw_error err;

	drive = (struct kw_bdev){
		.info = {"Drive", .block_size = BLOCK, .block_count = 1 << 30, .can_unmap = true,
			 .is_shared = is_shared},
		.ops = &ops,
	};
	kw_control_lock();
	int result = kw_bdev_register(&drive, &err);

	kw_control_unlock();
	assert_int_equal(result, 0);
}

static void create_drive(void)
{
	register_drive(true);
}

static void complete_kept(void *copy)
{
	struct kw_io *io = kept_io;

	kept_io = NULL;
	*(struct kw_io *)copy = *io;
	kw_bdev_complete(io, NVME_SC_SUCCESS);
}

static struct kw_io let_go(const struct initiator *initiator)
{
	struct kw_io copy;

	kw_reactor_call(initiator->reactor, complete_kept, &copy);
	return copy;
}

static void start(struct command *command, struct initiator *initiator, const uint8_t *cdb)
{
	describe(command, initiator, cdb, KW_SCSI_DATA_OUT, block, BLOCK);
	assert_int_equal(step(command, kw_scsi_submit), KW_SCSI_PENDING);
}

static void start_write(struct command *command, struct initiator *initiator)
{
	start(command, initiator, CDB_10(0x2a, 0, 0, 1));
}

static void prepare_write(struct command *command, struct initiator *initiator)
{
	describe(command, initiator, CDB_10(0x2a, 0, 0, 1), KW_SCSI_DATA_OUT, block, BLOCK);
	assert_int_equal(step(command, kw_scsi_parse), KW_SCSI_READY);
	assert_int_equal(command->task.direction, KW_SCSI_DATA_OUT);
	assert_int_equal(command->task.length, BLOCK);
}

static void assert_aborted(struct command *command, enum kw_scsi_outcome outcome)
{
	assert_int_equal(finish(command), KW_SCSI_TASK_ABORTED);
	assert_int_equal(command->task.outcome, outcome);
}

/* Functions */

struct function {
	struct kw_scsi_tmf tmf;
	const struct command *awaited;
	sem_t done;
};

static void on_function_done(struct kw_scsi_tmf *tmf)
{
	struct function *function = KW_CONTAINER_OF(tmf, struct function, tmf);

	assert_true(!function->awaited || function->awaited->is_done);
	sem_post(&function->done);
}

static void call_manage(void *arg)
{
	if (kw_scsi_manage(arg) == KW_SCSI_OVER)
		on_function_done(arg);
}

/* `awaited` must be done by the time that the function is. */
static void start_function(struct function *function, enum kw_scsi_function kind, uint32_t lun,
			   const struct command *tagged, const struct command *awaited)
{
	*function = (struct function){
		.tmf = {first.nexus, on_function_done, kind, lun, (uintptr_t)tagged},
		.awaited = awaited,
	};
	sem_init(&function->done, 0, 0);
	kw_reactor_call(first.reactor, call_manage, &function->tmf);
}

static enum kw_scsi_response manage(enum kw_scsi_function kind, uint32_t lun,
				    const struct command *tagged)
{
	struct function function;

	start_function(&function, kind, lun, tagged, NULL);
	wait_for(&function.done);
	return function.tmf.response;
}

static void post(struct kw_task *task)
{
	sem_post(&KW_CONTAINER_OF(task, struct function, tmf.step)->done);
}

/* Whatever has been sent to control code has run. */
static void settle(void)
{
	struct function marker = {.tmf.step.run = post};

	sem_init(&marker.done, 0, 0);
	kw_control_post(&marker.tmf.step);
	wait_for(&marker.done);
}

static void test_an_abort_waits_for_the_drive(void **state)
{
	struct command write;
	struct command other;
	struct function abort;

	create_drive();
	serve("Drive");
	start_write(&write, &first);
	start_write(&other, &second);
	assert_int_equal(manage(KW_SCSI_QUERY_TASK, 0, &write), KW_SCSI_FUNCTION_SUCCEEDED);
	assert_int_equal(manage(KW_SCSI_QUERY_TASK, 0, &other), KW_SCSI_FUNCTION_COMPLETE);
	assert_int_equal(manage(KW_SCSI_QUERY_TASK_SET, 0, NULL), KW_SCSI_FUNCTION_SUCCEEDED);
	assert_int_equal(manage(KW_SCSI_ABORT_TASK, 0, &other), KW_SCSI_FUNCTION_COMPLETE);
	assert_int_equal(manage(KW_SCSI_ABORT_TASK, 1, &write), KW_SCSI_INCORRECT_LUN);
	start_function(&abort, KW_SCSI_ABORT_TASK, 0, &write, &write);
	let_go(&first);
	wait_for(&abort.done);
	assert_true(abort.tmf.found_task);
	assert_aborted(&write, KW_SCSI_ABORTED);
	assert_int_equal(manage(KW_SCSI_ABORT_TASK_SET, 0, NULL), KW_SCSI_FUNCTION_COMPLETE);
	let_go(&second);
	assert_int_equal(finish(&other), 0);
	assert_int_equal(test_ready(&first, 0), 0);
}

static void test_a_reset_waits_for_every_initiator(void **state)
{
	struct command own;
	struct command other;
	struct command ready;
	struct function reset;

	create_drive();
	serve("Drive");
	assert_int_equal(select_control(0x04, 0), 0);
	assert_int_equal(test_ready(&second, 0), 0x062a01);
	start_write(&own, &first);
	start_write(&other, &second);
	prepare_write(&ready, &second);
	start_function(&reset, KW_SCSI_LUN_RESET, 0, NULL, &other);
	settle();
	let_go(&first);
	assert_aborted(&own, KW_SCSI_RESET);
	assert_int_equal(step(&ready, kw_scsi_execute), KW_SCSI_OVER);
	assert_aborted(&ready, KW_SCSI_ABORTED);
	assert_int_equal(test_ready(&second, 0), 0x062903);
	assert_int_equal(test_ready(&first, 0), 0x062903);
	assert_int_equal(run(CDB(0xff)), 0x052000);
	assert_int_equal(last.task.sense[0], 0x70);
	/* Neither nexus may be freed under the function. */
	begin_closing(&first);
	begin_closing(&second);
	let_go(&second);
	wait_for(&reset.done);
	assert_int_equal(finish(&other), KW_SCSI_TASK_ABORTED);
}

static void test_preempt_and_abort_waits_for_the_drive(void **state)
{
	struct command in_drive;
	struct command ready;
	struct command preempt;
	const uint8_t *keys = KEYS(1, 2);

	register_drive(false);
	serve("Drive");
	register_both();
	assert_int_equal(reserve_out(&second, RESERVE, 1, 2, 0), 0);
	start_write(&in_drive, &second);
	prepare_write(&ready, &second);
	describe(&preempt, &first, RESERVE_OUT(PREEMPT_AND_ABORT, 1), KW_SCSI_DATA_OUT,
		 (void *)keys, 24);
	assert_int_equal(step(&preempt, kw_scsi_submit), KW_SCSI_PENDING);
	settle();
	assert_int_equal(test_ready(&first, 0), 0);
	assert_int_equal(test_ready(&second, 0), 0x062f00);
	assert_int_equal(test_ready(&second, 0), 0x062a05);
	step(&ready, kw_scsi_execute);
	assert_aborted(&ready, KW_SCSI_ABORTED);
	assert_false(preempt.is_done);
	let_go(&second);
	assert_aborted(&in_drive, KW_SCSI_ABORTED);
	assert_int_equal(finish(&preempt), 0);
	assert_int_equal(run_second(CDB_10(0x2a, 0, 0, 0)), CONFLICT);
}

static void test_preempt_and_abort_waits_for_a_removed_lun(void **state)
{
	struct command in_drive;
	struct command preempt;
	const uint8_t *keys = KEYS(1, 2);

	register_drive(false);
	struct kw_scsi_device *victims = export("one", "Drive", &second);

	export("two", "Drive", &first);
	register_both();
	start_write(&in_drive, &second);
	destroy(victims);
	describe(&preempt, &first, RESERVE_OUT(PREEMPT_AND_ABORT, 1), KW_SCSI_DATA_OUT,
		 (void *)keys, 24);
	assert_int_equal(step(&preempt, kw_scsi_submit), KW_SCSI_PENDING);
	/* It returns from control code after the other would have. */
	assert_int_equal(ask(CDB(0x5e, [8] = 8), 8), 0);
	bool was_answered_early = preempt.is_done;

	let_go(&second);
	finish(&in_drive);
	assert_int_equal(finish(&preempt), 0);
	assert_false(was_answered_early);
}

static void test_a_lost_nexus_stays_the_holder_until_its_writes_are_over(void **state)
{
	struct command in_drive;

	register_drive(false);
	serve("Drive");
	assert_int_equal(run_second(CDB(0x16)), 0);
	start_write(&in_drive, &second);
	begin_closing(&second);
	assert_int_equal(run(CDB(0x16)), CONFLICT);
	let_go(&second);
	assert_aborted(&in_drive, KW_SCSI_ABORTED);
	close_initiator(&second);
	assert_int_equal(run(CDB(0x16)), 0);
}

static void test_resets_release_only_what_reserve_took(void **state)
{
	static const enum kw_scsi_function resets[] = {KW_SCSI_NEXUS_RESET, KW_SCSI_LUN_RESET,
						       KW_SCSI_TARGET_RESET};

	serve("Ram");
	for (size_t i = 0; i < KW_COUNT_OF(resets); i++) {
		assert_int_equal(run(CDB(0x16)), 0);
		assert_int_equal(test_ready(&second, 0), CONFLICT);
		manage(resets[i], 0, NULL);
		assert_int_equal(test_ready(&first, 0) >> 8, 0x0629);
		assert_int_equal(test_ready(&second, 0), i == 0 ? 0 : 0x062903);
		assert_int_equal(test_ready(&second, 0), 0);
	}
	register_both();
	assert_int_equal(reserve_out(&first, RESERVE, 3, 1, 0), 0);
	manage(KW_SCSI_LUN_RESET, 0, NULL);
	assert_int_equal(test_ready(&second, 0), 0x062903);
	assert_int_equal(run_second(CDB_10(0x28, 0, 0, 0)), CONFLICT);
}

static void test_a_shared_disk_offers_nothing_that_holds_only_here(void **state)
{
	create_drive();
	serve("Drive");
	assert_int_equal(run(CDB(0x16)), 0x052000);
	assert_int_equal(run(CDB(0x5e)), 0x052000);
	assert_int_equal(run(CDB(0x8b)), 0x052000);
	assert_int_equal(reserve_out(&first, REGISTER, 0, 0, 1), 0x052000);
}

static void look_for_kept(void *is_kept)
{
	*(bool *)is_kept = kept_io != NULL;
}

static void test_write_and_verify_reads_the_medium_back(void **state)
{
	struct command command;

	create_drive();
	serve("Drive");
	start(&command, &first, CDB_10(0x2e, 0, 7, 1));
	for (int round = 0; round < 2; round++) {
		for (bool is_kept = false; !is_kept;)
			kw_reactor_call(first.reactor, look_for_kept, &is_kept);
		struct kw_io io = let_go(&first);

		assert_int_equal(io.type, round == 0 ? KW_IO_WRITE : KW_IO_READ);
		assert_int_equal(io.flags, KW_IO_FUA);
		assert_int_equal(io.offset_blocks, 7);
	}
	assert_int_equal(finish(&command), 0);
}

static void test_whom_each_function_tells(void **state)
{
	static const struct {
		enum kw_scsi_function function;
		uint32_t own, other, own_lun_1;
	} cases[] = {
		{KW_SCSI_ABORT_TASK_SET, 0, 0, 0},
		{KW_SCSI_CLEAR_TASK_SET, 0, 0x062f00, 0},
		{KW_SCSI_LUN_RESET, 0x062903, 0x062903, 0},
		{KW_SCSI_NEXUS_RESET, 0x062907, 0, 0x062907},
		{KW_SCSI_TARGET_RESET, 0x062903, 0x062903, 0x062903},
	};

	create_drive();
	serve("Ram");
	assert_int_equal(add_lun(1, "Drive"), 1);
	assert_int_equal(test_ready(&first, 0), LUNS_CHANGED);
	assert_int_equal(test_ready(&second, 0), LUNS_CHANGED);
	for (size_t i = 0; i < KW_COUNT_OF(cases); i++) {
		assert_int_equal(manage(cases[i].function, 0, NULL), KW_SCSI_FUNCTION_COMPLETE);
		assert_int_equal(test_ready(&first, 0), cases[i].own);
		assert_int_equal(test_ready(&second, 0), cases[i].other);
		assert_int_equal(test_ready(&first, 1), cases[i].own_lun_1);
	}
}

static void test_an_abort_ends_a_command_between_its_steps(void **state)
{
	struct command sweep;
	struct command waiter;
	struct function abort;

	create_drive();
	serve("Drive");
	start(&sweep, &first, CDB_10(0x41, 0, 0, BLOCKS));
	start(&waiter, &first, CDB_10(0x41, 0, 0, 1));
	start_function(&abort, KW_SCSI_ABORT_TASK_SET, 0, NULL, &waiter);
	assert_int_equal(let_go(&first).block_count, 512);
	wait_for(&abort.done);
	assert_aborted(&sweep, KW_SCSI_ABORTED);
	assert_aborted(&waiter, KW_SCSI_ABORTED);
}

static void test_closing_and_removal_cancel_parked_writes(void **state)
{
	struct command write;

	create_delay(FOR_EVER_US);
	serve("Slow");
	start_write(&write, &first);
	close_initiator(&first);
	assert_aborted(&write, KW_SCSI_ABORTED);
	start_write(&write, &second);
	call("bdev_delay_delete", json_pack("{ss}", "name", "Slow"));
	assert_int_equal(finish(&write), NO_LUN);
	assert_int_equal(events[KW_SCSI_LUN_REMOVED], 1);
	assert_int_equal(add_lun(0, "Ram"), 0);
	open_initiator(&first, (struct kw_scsi_nexus_options){0});
	assert_filled(0, 1, 0);
}

static enum kw_scsi_progress submit_and_abort(struct kw_scsi_task *task)
{
	static struct function abort;
	enum kw_scsi_progress progress = kw_scsi_submit(task);

	abort = (struct function){
		.tmf = {task->nexus, on_function_done, KW_SCSI_ABORT_TASK, 0, task->tag},
	};
	sem_init(&abort.done, 0, 0);
	call_manage(&abort.tmf);
	return progress;
}

static void assert_aborted_write_is_lost(void)
{
	memset(reply, 1, MAX_TRANSFER);
	describe(&last, &first, CDB_10(0x2a, 0, 0, 1024), KW_SCSI_DATA_OUT, reply, MAX_TRANSFER);
	step(&last, submit_and_abort);
	assert_aborted(&last, KW_SCSI_ABORTED);
	assert_filled(0, 1024, 0);
}

static void test_an_abort_stops_a_write_in_a_stack(void **state)
{
	create_delay(1000);
	serve("Slow");
	assert_aborted_write_is_lost();
}

static void test_an_abort_stops_a_write_at_a_rate_limit(void **state)
{
	serve("Ram");
	call("bdev_set_qos_limit", json_pack("{ss si}", "name", "Ram", "w_mbytes_per_sec", 1));
	assert_aborted_write_is_lost();
}

static void test_an_unmap_list_is_bounded_even_if_it_changes(void **state)
{
	uint8_t list[40] = {BE16(38), BE16(32), [16] = BE32(1 << 20), [32] = BE32(1)};
	struct command unmap;

	create_drive();
	serve("Drive");
	assert_int_equal(give(CDB(0x42, [8] = 40), list, 40), 0x052600);
	list[17] = 1;
	describe(&unmap, &first, CDB(0x42, [8] = 40), KW_SCSI_DATA_OUT, list, 40);
	assert_int_equal(step(&unmap, kw_scsi_submit), KW_SCSI_PENDING);
	list[17] = list[33] = 0x20;
	assert_int_equal(let_go(&first).type, KW_IO_UNMAP);
	assert_int_equal(finish(&unmap), 0x052600);
}

/* A guest may race with its own command, so the sanitizer is not to see this. */
static __attribute__((no_sanitize("thread"), noinline)) void flip(volatile uint8_t *byte)
{
	*byte ^= 1;
}

/* The disk is all zeros, and the page after the buffer cannot be read. */
static void test_a_comparison_stays_in_a_buffer_that_changes(void **state)
{
	const size_t size = 64 * KW_KIB;
	uint8_t *buffer =
		mmap(NULL, 2 * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	assert_int_equal(mprotect(buffer + size, size, PROT_NONE), 0);
	create_delay(100);
	serve("Slow");
	for (int round = 0; round < 100; round++) {
		describe(&last, &first, CDB_10(0x2f, 0x02, 0, size / BLOCK), KW_SCSI_DATA_OUT,
			 buffer, size);
		assert_int_equal(step(&last, kw_scsi_submit), KW_SCSI_PENDING);
		while (!last.is_done)
			flip(&buffer[size - 1]);
		if (finish(&last) != 0)
			assert_bytes(last.task.sense, 0xf0, 0, 0x0e, BE32(size - 1));
	}
	munmap(buffer, 2 * size);
}

static void test_the_bdev_gets_flags_lease_and_flow(void **state)
{
	static kw_lease lease = KW_LEASE_ENDLESS;
	const uint8_t *cdbs[] = {CDB_10(0x2a, 0x08, 0, 1), CDB_12(0xaa, 0x08, 0, 1),
				 CDB_16(0x8a, 0x10, 0, 1), CDB(0x0a, 0x00, 0, 8, 1)};
	struct command write;

	create_drive();
	serve("Drive");
	close_initiator(&first);
	open_initiator(&first, (struct kw_scsi_nexus_options){.lease = &lease});
	for (size_t i = 0; i < KW_COUNT_OF(cdbs); i++) {
		describe(&write, &first, cdbs[i], KW_SCSI_DATA_OUT, block, BLOCK);
		write.task.flow = &first;
		step(&write, kw_scsi_submit);
		struct kw_io io = let_go(&first);

		assert_int_equal(finish(&write), 0);
		assert_int_equal(io.flags, i < 2 ? KW_IO_FUA : 0);
		assert_ptr_equal(io.lease, &lease);
		assert_ptr_equal(io.sender->flow, &first);
	}
	start(&write, &first, CDB_10(0x35, 0x02, 0, 0));
	assert_int_equal(let_go(&first).type, KW_IO_FLUSH);
	assert_int_equal(finish(&write), 0);
	assert_int_equal(give(CDB_16(0x89, 0, 0, 1), block, 2 * BLOCK), 0x052000);
	assert_int_equal(ask(CDB(0x12, 1, 0xb0, 0, 64), 64), 0);
	assert_int_equal(reply[5], 0);
}

/* Leaves `command` waiting for its turn at 1 MiB/s, which takes half a second. */
static void await_turn(struct command *command)
{
	describe(command, &first, CDB_10(0x2a, 0, 0, 1024), KW_SCSI_DATA_OUT, NULL, 0);
	assert_int_equal(step(command, kw_scsi_parse), KW_SCSI_READY);
	assert_int_equal(step(command, kw_scsi_await_turn), KW_SCSI_PENDING);
}

static void test_a_rate_limit_is_awaited_without_a_buffer(void **state)
{
	struct command write;

	serve("Ram");
	prepare_write(&write, &first);
	assert_int_equal(step(&write, kw_scsi_await_turn), KW_SCSI_READY);
	call("bdev_set_qos_limit", json_pack("{ss si}", "name", "Ram", "w_mbytes_per_sec", 1));
	await_turn(&write);
	assert_int_equal(finish(&write), 0);
	memset(reply, 8, MAX_TRANSFER);
	write.task.iov = &(struct iovec){reply, MAX_TRANSFER};
	write.task.iov_count = 1;
	write.task.buffer_size = MAX_TRANSFER;
	assert_int_equal(step(&write, kw_scsi_execute), KW_SCSI_OVER);
	assert_filled(0, 1024, 8);
}

static void test_a_removed_lun_drains_and_its_successor_is_safe(void **state)
{
	struct command write;
	struct command ready;
	struct function abort;

	create_drive();
	serve("Drive");
	start_write(&write, &first);
	prepare_write(&ready, &first);
	uint64_t ticket = remove_lun(0);

	assert_int_equal(test_ready(&first, 0), NO_LUN);
	assert_int_equal(add_lun(0, "Drive"), -EBUSY);
	start_function(&abort, KW_SCSI_ABORT_TASK, 0, &write, &write);
	assert_int_equal(add_lun(0, "Ram"), 0);
	step(&ready, kw_scsi_execute);
	assert_int_equal(finish(&ready), NO_LUN);
	assert_filled(0, 1, 0);
	let_go(&first);
	wait_for(&abort.done);
	assert_aborted(&write, KW_SCSI_ABORTED);
	kw_control_lock();
	bool has_drained = kw_scsi_lun_await_drain(ticket);

	kw_control_unlock();
	assert_true(has_drained);
	assert_int_equal(add_lun(KW_SCSI_NO_LUN, "Drive"), 1);
	assert_int_equal(events[KW_SCSI_LUN_REMOVED], 0);
}

static void test_luns_come_go_and_grow(void **state)
{
	call("bdev_null_create",
	     json_pack("{ss si si}", "name", "Null", "num_blocks", 256, "block_size", 4096));
	serve("Null");
	assert_int_equal(add_lun(0, "Ram"), -EEXIST);
	assert_int_equal(add_lun(256, "Ram"), -EINVAL);
	assert_int_equal(add_lun(1, "None"), -ENODEV);
	assert_int_equal(add_lun(255, "Ram"), 255);
	assert_int_equal(ask(CDB(0x12, 0, 0, 0, 36), 36), 0);
	assert_int_equal(ask(CDB(0xa0, [9] = 64), 64), 0);
	assert_bytes(reply, BE32(16), BE32(0), BE64(0), 0, 255, 0, 0, BE32(0), 0xee);
	assert_int_equal(test_ready(&first, 0), 0);

	call("bdev_null_resize", json_pack("{ss si}", "name", "Null", "new_size", 2));
	assert_int_equal(events[KW_SCSI_LUN_RESIZED], 1);
	assert_int_equal(test_ready(&second, 0), 0x062a09);
	assert_int_equal(test_ready(&second, 0), LUNS_CHANGED);
	assert_int_equal(test_ready(&second, 0), 0);
	assert_int_equal(ask(CDB(0x03, 1, 0, 0, 252), 252), 0);
	assert_bytes(reply, 0x72, 6, 0x2a, 0x09, 0, 0, 0, 0, 0xee);
	assert_int_equal(ask(CDB(0x03, 0, 0, 0, 252), 252), 0);
	assert_bytes(reply, 0x70, 0, 0, 0, 0, 0, 0, 10);
	assert_int_equal(ask(CDB_10(0x28, 0, 511, 1), 4096), 0);

	call("bdev_null_delete", json_pack("{ss}", "name", "Null"));
	assert_int_equal(events[KW_SCSI_LUN_REMOVED], 1);
	assert_int_equal(test_ready(&first, 255), LUNS_CHANGED);
	assert_int_equal(ask(CDB(0x12, 0, 0, 0, 36), 36), 0);
	assert_int_equal(reply[0], 0x7f);
	assert_int_equal(ask(CDB(0x03, 1, 0, 0, 8), 8), 0);
	assert_bytes(reply, 0x72, 5, 0x25, 0);
	assert_int_equal(ask(CDB(0xa0, [9] = 64), 64), 0);
	assert_bytes(reply, BE32(8), BE32(0), 0, 255);

	close_initiator(&first);
	open_initiator(&first, (struct kw_scsi_nexus_options){.reports_power_on = true});
	assert_int_equal(run_on(&first, 255, CDB_10(0x28, 0, 0, 1), KW_SCSI_DATA_IN, reply, BLOCK),
			 0x062900);
	assert_int_equal(test_ready(&first, 255), 0);
}

/* Every command must end once, and every function too, wherever the changes fall among them. */
static void test_changes_under_load(void **state)
{
	const uint8_t *cdbs[] = {CDB_10(0x2a, 0, 0, 2), CDB_10(0x2f, 0, 0, 600), CDB(0),
				 CDB_16(0x89, 0, 8, 1), CDB(0x15, 0x10, 0, 0, 16)};
	static uint8_t list[2 * BLOCK] = {[4] = 0x0a, 10, 0x06, 0x10, 0, 0x40, [12] = 0xff, 0xff};
	static struct command commands[12];
	uint64_t generator = random_seed();

	create_delay(200);
	serve("Slow");
	for (int round = 0; round < 60; round++) {
		struct function function;

		for (size_t i = 0; i < KW_COUNT_OF(commands); i++) {
			describe(&commands[i], i % 2 ? &first : &second,
				 cdbs[random_below(&generator, KW_COUNT_OF(cdbs))],
				 KW_SCSI_DATA_OUT, list, sizeof(list));
			step(&commands[i], kw_scsi_submit);
		}
		start_function(&function, random_below(&generator, KW_SCSI_QUERY_TASK), 0,
			       &commands[1], NULL);
		if (random_below(&generator, 3) == 0) {
			close_initiator(&second);
			open_initiator(&second, (struct kw_scsi_nexus_options){0});
		}
		if (random_below(&generator, 3) == 0) {
			call("bdev_delay_delete", json_pack("{ss}", "name", "Slow"));
			create_delay(200);
			assert_int_equal(add_lun(0, "Slow"), 0);
		}
		wait_for(&function.done);
		for (size_t i = 0; i < KW_COUNT_OF(commands); i++)
			finish(&commands[i]);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		scsi_test(test_an_abort_waits_for_the_drive),
		scsi_test(test_a_reset_waits_for_every_initiator),
		scsi_test(test_preempt_and_abort_waits_for_the_drive),
		scsi_test(test_preempt_and_abort_waits_for_a_removed_lun),
		scsi_test(test_a_lost_nexus_stays_the_holder_until_its_writes_are_over),
		scsi_test(test_resets_release_only_what_reserve_took),
		scsi_test(test_a_shared_disk_offers_nothing_that_holds_only_here),
		scsi_test(test_write_and_verify_reads_the_medium_back),
		scsi_test(test_whom_each_function_tells),
		scsi_test(test_an_abort_ends_a_command_between_its_steps),
		scsi_test(test_closing_and_removal_cancel_parked_writes),
		scsi_test(test_an_abort_stops_a_write_in_a_stack),
		scsi_test(test_an_abort_stops_a_write_at_a_rate_limit),
		scsi_test(test_an_unmap_list_is_bounded_even_if_it_changes),
		scsi_test(test_a_comparison_stays_in_a_buffer_that_changes),
		scsi_test(test_the_bdev_gets_flags_lease_and_flow),
		scsi_test(test_a_rate_limit_is_awaited_without_a_buffer),
		scsi_test(test_a_removed_lun_drains_and_its_successor_is_safe),
		scsi_test(test_luns_come_go_and_grow),
		scsi_test(test_changes_under_load),
	};

	return cmocka_run_group_tests(tests, start_runtime, stop_reactors);
}
