/* The PCIe driver's queues and doorbells, and starting and stopping a healthy drive. */
#include "drive_user.h"

#include <errno.h>
#include <sys/resource.h>

#define BATCH 16

static struct order orders[BATCH];
static struct drive_state seen_in_batch;

static void write_batches(unsigned int batches)
{
	static uint64_t generator;

	while (batches-- > 0) {
		random_fill(&generator, arena, BATCH * 512);
		for (size_t i = 0; i < BATCH; i++)
			start_order(&orders[i], nvme_cmd_write, i, 1, arena + i * 512);
		for (size_t i = 0; i < BATCH; i++)
			assert_int_equal(outcome(&orders[i]), NVME_SC_SUCCESS);
		assert_true(memcmp(drive_disk(), arena, BATCH * 512) == 0);
	}
}

static void doorbells_follow_the_stride(void **state)
{
	for (uint8_t stride = 1; stride <= 7; stride += 3) {
		plug_and_attach((struct drive_model){.stride = stride});
		write_batches(2);
		detach_and_discard();
	}
}

static void a_tiny_queue_wraps_many_times(void **state)
{
	for (uint32_t entries = 2; entries <= 5; entries++) {
		plug_and_attach((struct drive_model){.queue_entries = entries});
		write_batches(10);
		assert_int_equal(drive_observe().wraps, 10 * BATCH / entries);
		detach_and_discard();
	}
}

static void end_order_and_observe(struct kw_nvme_request *request, kw_status status)
{
	end_order(request, status);
	seen_in_batch = drive_observe();
}

/* Observing makes the drive take each doorbell, so two writes cannot pass for one. */
static void a_batch_writes_each_doorbell_once(void **state)
{
	plug_and_attach((struct drive_model){0});
	for (size_t i = 0; i < BATCH; i++) {
		describe_order(&orders[i], nvme_cmd_read, i, 1, arena + i * 512);
		orders[i].request.done = end_order_and_observe;
		kw_nvme_submit(queue, &orders[i].request);
		assert_int_equal(drive_observe().commands, 0);
	}
	kw_reactor_flush();
	assert_int_equal(drive_observe().unreaped, BATCH);
	for (size_t i = 0; i < BATCH; i++)
		assert_int_equal(outcome(&orders[i]), NVME_SC_SUCCESS);
	assert_in_range(seen_in_batch.completion_doorbells, 0, 1);
	kw_reactor_poll();
	assert_int_equal(drive_observe().submission_doorbells, 1);
	assert_in_range(drive_observe().completion_doorbells, 0, 1);
	detach_and_discard();
}

static void shadow_doorbells_spare_a_drive_that_polls(void **state)
{
	plug_and_attach((struct drive_model){.shadow = SHADOW_POLLS, .stride = 2});
	drive_observe(); /* So that it has set its event indexes. */
	write_batches(8);
	assert_int_equal(drive_observe().submission_doorbells, 0);
	assert_int_equal(drive_observe().completion_doorbells, 0);
	detach_and_discard();
}

/* With one queue ID, each new queue finds the last one's shadow doorbells. */
static void shadow_doorbells_wake_a_drive_that_sleeps(void **state)
{
	plug_and_attach(
		(struct drive_model){.shadow = SHADOW_SLEEPS, .queue_entries = 7, .io_queues = 1});
	write_batches(10);
	close_queue(queue);
	queue = open_queue();
	write_batches(3);
	kw_nvme_reset(ctrlr);
	await(drive_observe().enables == 2);
	write_batches(3);
	detach_and_discard();
}

static void shadow_doorbells_stay_inside_their_page(void **state)
{
	plug_and_attach((struct drive_model){.shadow = SHADOW_SLEEPS, .stride = 7});
	for (int i = 0; i < 8; i++) {
		write_batches(1);
		close_queue(queue);
		queue = open_queue();
	}
	detach_and_discard();
}

static void one_queue_too_many_is_refused_with_the_reason(void **state)
{
	struct kw_error err;

	plug_and_attach((struct drive_model){.io_queues = 2});

	struct kw_nvme_queue *second = open_queue();

	assert_null(kw_nvme_queue_open(ctrlr, &err));
	assert_int_equal(err.code, -ENOSPC);
	assert_contains(err.message, "all 2 I/O queues");
	assert_contains(err.message, DRIVE_ADDRESS);
	close_queue(queue);
	queue = open_queue();
	write_batches(1);
	close_queue(second);
	detach_and_discard();
}

static void a_queue_may_close_while_it_is_being_created(void **state)
{
	struct kw_error err;

	plug_and_attach((struct drive_model){.io_queues = 2});
	for (uint32_t i = 0; i < 12; i++) {
		struct kw_nvme_queue *brief = kw_nvme_queue_open(ctrlr, &err);

		kw_reactor_poll();
		await(drive_observe().io_queues >= 2 + i % 3);
		close_queue(brief);
		await(drive_observe().io_queues == 2);
	}
	write_batches(1);
	assert_int_equal(drive_observe().enables, 1);
	detach_and_discard();
}

static long count_sleeps(void)
{
	struct rusage usage;

	getrusage(RUSAGE_THREAD, &usage);
	return usage.ru_nvcsw;
}

static void an_idle_queue_lets_its_reactor_sleep(void **state)
{
	plug_and_attach((struct drive_model){0});
	write_batches(1);

	uint64_t deadline = kw_ticks() + kw_ticks_from_ms(PATIENCE_MS);

	for (long before = count_sleeps(); count_sleeps() < before + 10;) {
		assert_true(kw_ticks() < deadline);
		kw_reactor_wait(kw_ticks() + kw_ticks_from_ms(3));
	}
	detach_and_discard();
}

static void a_drive_left_enabled_is_reset_first(void **state)
{
	plug_and_attach((struct drive_model){.left_enabled = true});
	write_batches(1);
	assert_int_equal(drive_observe().enables, 1);
	detach_and_discard();
}

static void detaching_deletes_the_queues_and_shuts_down(void **state)
{
	drive_plug(&(struct drive_model){0});
	for (uint32_t round = 1; round <= 10; round++) {
		attach((struct kw_nvme_options){0});
		write_batches(1);
		detach();
		assert_int_equal(drive_observe().shutdowns, round);
		assert_int_equal(drive_observe().queues_at_shutdown, 0);
	}
	drive_discard();
}

/* Longer than a fabric is given. Cutting it short loses what is in the drive's cache. */
static void a_slow_shutdown_is_waited_for(void **state)
{
	plug_and_attach((struct drive_model){.shutdown_ms = 2200});
	detach();
	assert_int_equal(drive_observe().shutdowns, 1);
	drive_discard();
}

int main(int argc, char **argv)
{
	const struct CMUnitTest tests[] = {
		embedded_test(doorbells_follow_the_stride),
		embedded_test(a_tiny_queue_wraps_many_times),
		embedded_test(a_batch_writes_each_doorbell_once),
		embedded_test(shadow_doorbells_spare_a_drive_that_polls),
		embedded_test(shadow_doorbells_wake_a_drive_that_sleeps),
		embedded_test(shadow_doorbells_stay_inside_their_page),
		embedded_test(one_queue_too_many_is_refused_with_the_reason),
		embedded_test(a_queue_may_close_while_it_is_being_created),
		embedded_test(an_idle_queue_lets_its_reactor_sleep),
		embedded_test(a_drive_left_enabled_is_reset_first),
		embedded_test(detaching_deletes_the_queues_and_shuts_down),
		embedded_test(a_slow_shutdown_is_waited_for),
	};

	cmocka_set_test_filter(argv[1]);
	return cmocka_run_group_tests(tests, start_host, stop_host);
}
