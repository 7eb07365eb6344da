/* The PCIe driver with a drive that fails, stalls or leaves. */
#include "drive_user.h"

#include <fcntl.h>

#define STUCK 3

static struct order orders[STUCK];

static void attach_impatiently(void)
{
	drive_plug(&(struct drive_model){0});
	attach((struct kw_nvme_options){.io_timeout_ms = 100, .admin_timeout_ms = 5000});
}

static void start_stuck_writes(struct drive_faults faults)
{
	uint64_t generator = random_seed();

	faults.stuck_commands = faults.stuck_commands ?: STUCK;
	drive_set_faults(faults);
	random_fill(&generator, arena, STUCK * 16 * KW_KIB);
	for (size_t i = 0; i < STUCK; i++)
		start_order(&orders[i], nvme_cmd_write, i * 32, 32, arena + i * 16 * KW_KIB);
	kw_reactor_flush();
	assert_int_equal(drive_observe().stuck, STUCK);
}

static void expect_failures(void)
{
	for (size_t i = 0; i < STUCK; i++)
		assert_int_not_equal(outcome(&orders[i]), NVME_SC_SUCCESS);
}

static void expect_writes_to_land(void)
{
	for (size_t i = 0; i < STUCK; i++)
		assert_int_equal(outcome(&orders[i]), NVME_SC_SUCCESS);
	assert_true(memcmp(drive_disk(), arena, STUCK * 16 * KW_KIB) == 0);
}

static void expect_refusal(const char *reason)
{
	struct kw_error err;

	assert_null(try_attach((struct kw_nvme_options){.admin_timeout_ms = 200}, &err));
	assert_contains(err.message, DRIVE_ADDRESS);
	assert_contains(err.message, reason);
	await(!drive_observe().is_open);
}

/* The kernel may be waiting for the device, so it is closed before anyone detaches it. */
static void expect_drive_to_be_given_up(void)
{
	expect_failures();
	await(describe().state == KW_NVME_GONE && !drive_observe().is_open);
	assert_int_not_equal(run_order(nvme_cmd_read, 0, 1, arena), NVME_SC_SUCCESS);
	detach();
}

static void a_drive_that_never_becomes_ready_is_refused(void **state)
{
	drive_plug(&(struct drive_model){0});
	drive_set_faults((struct drive_faults){.never_ready = true});
	expect_refusal("ready");
	drive_set_faults((struct drive_faults){0});
	attach((struct kw_nvme_options){0});
	round_trip(arena, KW_PAGE_SIZE);
	detach_and_discard();
}

static void a_drive_that_starts_with_a_fatal_status_is_refused(void **state)
{
	drive_plug(&(struct drive_model){0});
	drive_set_faults((struct drive_faults){.fatal_on_enable = true});
	expect_refusal("fatal");
	drive_discard();
}

static void a_drive_that_ignores_admin_commands_is_refused(void **state)
{
	drive_plug(&(struct drive_model){0});
	drive_set_faults((struct drive_faults){.admin_stalls = true});
	expect_refusal("timed out");
	drive_discard();
}

static void a_drive_without_registers_is_refused(void **state)
{
	drive_plug(&(struct drive_model){0});
	drive_read_as_ones();
	expect_refusal("all ones");
	drive_discard();
	drive_plug(&(struct drive_model){0});
	drive_fault_on_access();
	expect_refusal("all ones");
	drive_discard();
}

static void an_error_status_reaches_the_caller(void **state)
{
	const kw_status unreadable = KW_STATUS_MEDIA(NVME_SC_READ_ERROR);

	plug_and_attach((struct drive_model){0});
	drive_set_faults((struct drive_faults){.io_status = unreadable | NVME_SC_DNR});
	start_order(&orders[0], nvme_cmd_read, 0, 1, arena);
	outcome(&orders[0]);
	assert_int_equal(orders[0].status, unreadable | NVME_SC_DNR);
	assert_int_equal(drive_observe().enables, 1);
	detach_and_discard();
}

static void a_stuck_command_is_aborted_without_a_reset(void **state)
{
	drive_plug(&(struct drive_model){0});
	attach((struct kw_nvme_options){.io_timeout_ms = 800, .admin_timeout_ms = 5000});
	start_stuck_writes((struct drive_faults){0});
	expect_writes_to_land();
	assert_int_equal(drive_observe().aborts, STUCK);
	assert_int_equal(drive_observe().enables, 1);
	round_trip(arena, KW_PAGE_SIZE);
	detach_and_discard();
}

static void recover_by_reset(struct drive_faults faults)
{
	drive_plug(&(struct drive_model){0});
	attach((struct kw_nvme_options){.io_timeout_ms = 300,
					.admin_timeout_ms = 5000,
					.fast_io_fail_sec = 20,
					.retry_count = -1});
	start_stuck_writes(faults);
	expect_writes_to_land();
	assert_true(drive_observe().aborts > 0);
	assert_true(drive_observe().enables > 1);
}

static void a_failed_abort_leads_to_a_reset(void **state)
{
	recover_by_reset((struct drive_faults){.aborts = ABORT_REFUSED});
	detach_and_discard();
}

static void a_controller_that_will_not_stop_has_its_function_reset(void **state)
{
	recover_by_reset((struct drive_faults){.aborts = ABORT_REFUSED, .never_stops = true});
	assert_true(drive_observe().function_resets > 0);
	drive_set_faults((struct drive_faults){0});
	detach_and_discard();
}

static void commands_that_always_stick_fail_in_the_end(void **state)
{
	attach_impatiently();
	start_stuck_writes(
		(struct drive_faults){.stuck_commands = DRIVE_FOREVER, .aborts = ABORT_REFUSED});
	expect_failures();
	await(drive_observe().enables > 1);
	detach_and_discard();
}

static void a_drive_that_nothing_resets_loses_its_dma_before_io_fails(void **state)
{
	attach_impatiently();
	start_stuck_writes((struct drive_faults){
		.aborts = ABORT_UNANSWERED, .never_stops = true, .cannot_reset = true});
	expect_failures();
	detach_and_discard();
}

static void a_fatal_status_leads_to_a_reset(void **state)
{
	plug_and_attach((struct drive_model){0});
	start_stuck_writes((struct drive_faults){0});
	drive_set_faults((struct drive_faults){.fatal = true});
	expect_writes_to_land();
	assert_int_equal(drive_observe().enables, 2);
	detach_and_discard();
}

/* A full pipe holds the service reactor in its log line, before it ends the epoch. */
static void a_queue_opened_as_the_controller_stops_waits_for_it(void **state)
{
	static char filling[KW_PAGE_SIZE];
	int saved_stderr = dup(STDERR_FILENO);
	struct kw_error err;
	int ends[2];

	plug_and_attach((struct drive_model){.shadow = SHADOW_SLEEPS});
	if (saved_stderr < 0)
		abort();
	assert_int_equal(pipe(ends), 0);
	assert_int_equal(fcntl(ends[1], F_SETPIPE_SZ, (int)sizeof(filling)), sizeof(filling));
	assert_int_equal(write(ends[1], filling, sizeof(filling)), sizeof(filling));
	dup2(ends[1], STDERR_FILENO);
	drive_set_faults((struct drive_faults){.fatal = true});

	uint64_t end_ticks = kw_ticks() + kw_ticks_from_ms(PATIENCE_MS);

	while (drive_observe().io_queues > 0 && kw_ticks() < end_ticks)
		usleep(1000);

	struct kw_nvme_queue *late = kw_nvme_queue_open(ctrlr, &err);

	/* Nothing shows when the keeper has answered. Too short a wait only misses the race. */
	end_ticks = kw_ticks() + kw_ticks_from_ms(50);
	await(kw_ticks() > end_ticks);
	dup2(saved_stderr, STDERR_FILENO);
	assert_int_equal(read(ends[0], filling, sizeof(filling)), sizeof(filling));
	assert_non_null(late);
	await(kw_nvme_queue_is_connected(late));
	close_queue(late);
	round_trip(arena, KW_PAGE_SIZE);
	detach_and_discard();
	close(saved_stderr);
	close(ends[0]);
	close(ends[1]);
}

static void closing_a_queue_takes_its_buffers_from_the_drive(void **state)
{
	plug_and_attach((struct drive_model){0});
	start_stuck_writes((struct drive_faults){0});
	close_queue(queue);
	expect_failures();
	queue = open_queue();
	round_trip(arena, KW_PAGE_SIZE);
	detach_and_discard();
}

static void registers_that_read_as_ones_fail_io(void **state)
{
	plug_and_attach((struct drive_model){0});
	start_stuck_writes((struct drive_faults){0});
	drive_read_as_ones();
	expect_drive_to_be_given_up();
	drive_discard();
}

static void registers_that_fault_fail_io(void **state)
{
	struct order late;

	plug_and_attach((struct drive_model){0});
	start_stuck_writes((struct drive_faults){0});
	drive_fault_on_access();
	start_order(&late, nvme_cmd_read, 0, 1, arena + KW_MIB);
	assert_int_not_equal(outcome(&late), NVME_SC_SUCCESS);
	expect_drive_to_be_given_up();
	drive_discard();
}

/* As with a fio job that has stopped polling. */
static void a_recall_does_not_wait_for_a_reactor(void **state)
{
	plug_and_attach((struct drive_model){0});
	start_stuck_writes((struct drive_faults){0});
	drive_recall();
	for (unsigned int waited_ms = 0; drive_observe().is_open; waited_ms++) {
		assert_true(waited_ms < PATIENCE_MS);
		usleep(1000);
	}
	expect_drive_to_be_given_up();
	drive_discard();
}

static void resets_at_any_moment_lose_no_write(void **state)
{
	uint64_t generator = random_seed();

	drive_plug(&(struct drive_model){.queue_entries = 3, .shadow = SHADOW_SLEEPS});
	attach((struct kw_nvme_options){.retry_count = -1});
	for (int round = 0; round < 60; round++) {
		random_fill(&generator, arena, STUCK * 16 * KW_KIB);
		for (size_t i = 0; i < STUCK; i++)
			start_order(&orders[i], nvme_cmd_write, i * 32, 32,
				    arena + i * 16 * KW_KIB);
		if (round % 20 == 0)
			kw_nvme_reset(ctrlr);
		usleep(random_below(&generator, 300));
		expect_writes_to_land();
	}
	await(drive_observe().enables > 1);
	kw_nvme_reset(ctrlr);
	usleep(random_below(&generator, 3000));
	detach_and_discard();
}

static void a_recalled_drive_is_given_back_and_can_be_attached_again(void **state)
{
	plug_and_attach((struct drive_model){0});
	start_stuck_writes((struct drive_faults){0});
	drive_recall();
	expect_drive_to_be_given_up();
	attach((struct kw_nvme_options){0});
	round_trip(arena, KW_PAGE_SIZE);
	detach_and_discard();
}

int main(int argc, char **argv)
{
	const struct CMUnitTest tests[] = {
		embedded_test(a_drive_that_never_becomes_ready_is_refused),
		embedded_test(a_drive_that_starts_with_a_fatal_status_is_refused),
		embedded_test(a_drive_that_ignores_admin_commands_is_refused),
		embedded_test(a_drive_without_registers_is_refused),
		embedded_test(an_error_status_reaches_the_caller),
		embedded_test(a_stuck_command_is_aborted_without_a_reset),
		embedded_test(a_failed_abort_leads_to_a_reset),
		embedded_test(a_controller_that_will_not_stop_has_its_function_reset),
		embedded_test(commands_that_always_stick_fail_in_the_end),
		embedded_test(a_drive_that_nothing_resets_loses_its_dma_before_io_fails),
		embedded_test(a_fatal_status_leads_to_a_reset),
		embedded_test(a_queue_opened_as_the_controller_stops_waits_for_it),
		embedded_test(closing_a_queue_takes_its_buffers_from_the_drive),
		embedded_test(registers_that_read_as_ones_fail_io),
		embedded_test(registers_that_fault_fail_io),
		embedded_test(a_recall_does_not_wait_for_a_reactor),
		embedded_test(resets_at_any_moment_lose_no_write),
		embedded_test(a_recalled_drive_is_given_back_and_can_be_attached_again),
	};

	cmocka_set_test_filter(argv[1]);
	return cmocka_run_group_tests(tests, start_host, stop_host);
}
