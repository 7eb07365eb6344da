/* Messages between real threads. A lost wake-up shows as a wait that times out. */
#include "embedded.h"

#include <errno.h>

#define TIMEOUT_MS 30000
#define SENDERS 4
#define MESSAGES_EACH 5000

#define threaded_test(test) cmocka_unit_test_setup_teardown(test, start_one_reactor, stop_reactors)

struct whereabouts {
	struct kw_reactor *reactor;
	int cpu;
};

static void locate(void *arg)
{
	*(struct whereabouts *)arg = (struct whereabouts){kw_this_reactor(), sched_getcpu()};
}

static void a_call_runs_on_its_reactor(void **state)
{
	struct whereabouts seen;

	assert_int_equal(kw_reactor_count(), 1);
	kw_reactor_call(kw_reactor_at(0), locate, &seen);
	assert_ptr_equal(seen.reactor, kw_reactor_at(0));
	assert_int_equal(seen.cpu, kw_reactor_describe(seen.reactor).cpu);
	kw_reactor_call(kw_service_reactor(), locate, &seen);
	assert_ptr_equal(seen.reactor, kw_service_reactor());
}

/* Written by the receiver with no lock, so ThreadSanitizer checks that messages order memory. */
static struct sender {
	pthread_t thread;
	unsigned int received_in_order;
	struct message {
		struct kw_task task;
		struct sender *sender;
	} messages[MESSAGES_EACH];
} senders[SENDERS];

static void receive_message(struct kw_task *task)
{
	struct message *message = KW_CONTAINER_OF(task, struct message, task);
	struct sender *sender = message->sender;

	sender->received_in_order += message == &sender->messages[sender->received_in_order];
}

static void *send_messages(void *arg)
{
	struct sender *sender = arg;
	struct whereabouts seen;

	for (size_t i = 0; i < MESSAGES_EACH; i++) {
		sender->messages[i] =
			(struct message){.task.run = receive_message, .sender = sender};
		kw_post(kw_reactor_at(0), &sender->messages[i].task);
	}
	kw_reactor_call(kw_reactor_at(0), locate, &seen);
	return NULL;
}

static void each_senders_messages_arrive_in_order(void **state)
{
	for (struct sender *sender = senders; sender < senders + SENDERS; sender++)
		assert_int_equal(pthread_create(&sender->thread, NULL, send_messages, sender), 0);
	for (struct sender *sender = senders; sender < senders + SENDERS; sender++)
		pthread_join(sender->thread, NULL);
	for (struct sender *sender = senders; sender < senders + SENDERS; sender++)
		assert_int_equal(sender->received_in_order, MESSAGES_EACH);
}

static struct {
	struct kw_task task;
	struct kw_reactor *home;
	bool away;
} ball;

static void bounce(struct kw_task *task)
{
	if (kw_this_reactor() == ball.home)
		ball.away = false;
	else
		kw_post(ball.home, task);
}

static void spin_for_ticks(uint64_t ticks)
{
	for (uint64_t start = kw_ticks(); kw_ticks() - start < ticks;)
		continue;
}

/*
 * The service reactor sleeps as soon as it is idle, so posting again after a random pause of a few
 * microseconds lands at every point of its way there. A pinned one needs a longer pause.
 */
static void play_ball(struct kw_reactor *partner, int rounds, uint32_t longest_pause_us)
{
	uint64_t generator = random_seed();

	ball.task.run = bounce;
	ball.home = kw_this_reactor();
	for (int round = 0; round < rounds; round++) {
		uint64_t deadline_ticks = kw_ticks() + kw_ticks_from_ms(TIMEOUT_MS);

		spin_for_ticks(random_below(&generator, kw_ticks_from_us(longest_pause_us)));
		ball.away = true;
		kw_post(partner, &ball.task);
		while (ball.away && kw_ticks() < deadline_ticks)
			kw_reactor_wait(deadline_ticks);
		assert_true(kw_ticks() < deadline_ticks);
	}
}

static void no_wake_up_is_lost(void **state)
{
	assert_int_equal(embed_reactor(state), 0);
	play_ball(kw_service_reactor(), 5000, 4);
	play_ball(kw_reactor_at(0), 500, 500);
	kw_reactor_leave();
}

static bool flag;

static void set_flag_on_control_thread(struct kw_task *task)
{
	flag = !kw_this_reactor();
}

static void post_to_control(void *task)
{
	kw_control_post(task);
}

static bool is_set(void *arg)
{
	return *(bool *)arg;
}

static void a_control_task_runs_while_control_code_waits(void **state)
{
	static struct kw_task control_task = {.run = set_flag_on_control_thread};

	kw_control_lock();
	assert_false(kw_control_wait(is_set, &flag, 10));
	kw_reactor_call(kw_reactor_at(0), post_to_control, &control_task);
	assert_false(flag);
	assert_true(kw_control_wait(is_set, &flag, TIMEOUT_MS));
	kw_control_unlock();
}

static void a_missing_core_is_named_and_nothing_stays_running(void **state)
{
	struct kw_reactor_options options = {0};
	struct kw_error err;
	int cpu = sched_getcpu();

	CPU_SET(cpu, &options.cpus);
	CPU_SET(1023, &options.cpus);
	assert_int_equal(kw_reactors_start(&options, &err), -1);
	assert_int_equal(err.code, -EINVAL);
	assert_contains(err.message, "core 1023");
	assert_int_equal(kw_reactor_count(), 0);
	assert_null(kw_service_reactor());
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_missing_core_is_named_and_nothing_stays_running),
		threaded_test(a_call_runs_on_its_reactor),
		threaded_test(each_senders_messages_arrive_in_order),
		threaded_test(no_wake_up_is_lost),
		threaded_test(a_control_task_runs_while_control_code_waits),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
