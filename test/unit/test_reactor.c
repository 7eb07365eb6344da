/* One reactor's loop, stepped by the test. */
#include "embedded.h"
#include "reactor/internal.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

static char trace[64];

/* Can be every kind of work. Whenever it runs, it adds its name to the trace and calls `then`. */
struct actor {
	char name;
	void (*then)(struct actor *actor);
	struct actor *other;
	struct kw_task task;
	struct kw_timer timer;
	struct kw_poller poller;
	struct kw_watch watch;
};

static void note(char name)
{
	size_t length = strlen(trace);

	assert_in_range(length, 0, sizeof(trace) - 2);
	trace[length] = name;
}

static void assert_trace(const char *expected)
{
	assert_string_equal(trace, expected);
	memset(trace, 0, sizeof(trace));
}

static void assert_pass(const char *expected)
{
	kw_reactor_poll();
	assert_trace(expected);
}

static void act(struct actor *actor)
{
	note(actor->name);
	if (actor->then)
		actor->then(actor);
}

static void on_task(struct kw_task *task)
{
	act(KW_CONTAINER_OF(task, struct actor, task));
}

static void on_timer(struct kw_timer *timer)
{
	act(KW_CONTAINER_OF(timer, struct actor, timer));
}

static bool on_poll(struct kw_poller *poller)
{
	act(KW_CONTAINER_OF(poller, struct actor, poller));
	return false;
}

static void on_ready(struct kw_watch *watch, uint32_t events)
{
	act(KW_CONTAINER_OF(watch, struct actor, watch));
}

static struct actor actor_of(char name, void (*then)(struct actor *actor), struct actor *other)
{
	return (struct actor){
		.name = name,
		.then = then,
		.other = other,
		.task.run = on_task,
		.timer.expired = on_timer,
		.poller.poll = on_poll,
		.watch.ready = on_ready,
	};
}

static void watch_ready_descriptor(struct actor *actor)
{
	assert_int_equal(kw_watch_start(&actor->watch, eventfd(1, 0), EPOLLIN), 0);
}

static void halt(struct actor *actor)
{
	kw_defer_cancel(&actor->task);
	kw_timer_stop(&actor->timer);
	kw_poller_stop(&actor->poller);
	if (actor->watch.started) {
		kw_watch_stop(&actor->watch);
		close(actor->watch.fd);
	}
}

static void halt_both(struct actor *actor)
{
	halt(actor->other);
	halt(actor);
}

static void defer_other(struct actor *actor)
{
	kw_defer(&actor->other->task, KW_STAGE_SEND);
}

static void restart_timer(struct actor *actor)
{
	kw_timer_start(&actor->timer, 0);
}

static void a_pass_has_a_fixed_order(void **state)
{
	struct actor send = actor_of('6', NULL, NULL);
	struct actor poller = actor_of('5', halt, NULL);
	struct actor submit = actor_of('4', NULL, NULL);
	struct actor watch = actor_of('3', halt, NULL);
	struct actor timer = actor_of('2', NULL, NULL);
	struct actor message = actor_of('1', NULL, NULL);

	kw_defer(&send.task, KW_STAGE_SEND);
	kw_poller_start(&poller.poller);
	kw_defer(&submit.task, KW_STAGE_SUBMIT);
	watch_ready_descriptor(&watch);
	kw_timer_start(&timer.timer, 0);
	kw_post(kw_this_reactor(), &message.task);
	assert_true(kw_reactor_poll());
	assert_trace("123456");
	assert_false(kw_reactor_poll());
	assert_trace("");
}

static void a_deferred_task_runs_once_and_feeds_the_next_stage(void **state)
{
	struct actor send = actor_of('c', NULL, NULL);
	struct actor first = actor_of('a', defer_other, &send);
	struct actor second = actor_of('b', defer_other, &send);

	kw_defer(&first.task, KW_STAGE_SUBMIT);
	kw_defer(&second.task, KW_STAGE_SUBMIT);
	kw_defer(&first.task, KW_STAGE_SUBMIT);
	assert_pass("abc");
}

static void what_renews_itself_runs_once_a_pass(void **state)
{
	struct actor actor = actor_of('a', defer_other, &actor);
	struct actor timer = actor_of('t', restart_timer, NULL);

	defer_other(&actor);
	restart_timer(&timer);
	assert_pass("ta");
	assert_pass("ta");
	halt(&actor);
	halt(&timer);
	assert_pass("");
}

static void flushing_runs_only_deferred_tasks(void **state)
{
	struct actor task = actor_of('d', NULL, NULL);
	struct actor poller = actor_of('p', halt, NULL);

	kw_poller_start(&poller.poller);
	kw_defer(&task.task, KW_STAGE_SUBMIT);
	kw_reactor_flush();
	assert_trace("d");
	assert_pass("p");
}

static void start_task(struct actor *actor)
{
	kw_defer(&actor->task, KW_STAGE_SEND);
}

static void start_poller(struct actor *actor)
{
	kw_poller_start(&actor->poller);
	kw_poller_start(&actor->poller);
}

static void a_callback_can_stop_what_was_due_next(void **state)
{
	static void (*const starts[])(struct actor *actor) = {
		start_task, start_poller, restart_timer, watch_ready_descriptor};

	for (size_t i = 0; i < KW_COUNT_OF(starts); i++) {
		/* Whichever of the two runs first stops the other. */
		struct actor first;
		struct actor second = actor_of('x', halt_both, &first);
		struct actor bystander = actor_of('x', halt, NULL);

		first = actor_of('x', halt_both, &second);
		starts[i](&first);
		starts[i](&second);
		starts[i](&bystander);
		assert_pass("xx");
		assert_pass("");
	}
	struct kw_reactor_info info = kw_reactor_describe(kw_this_reactor());

	assert_int_equal(info.pollers + info.timers, 0);
}

static void a_watch_is_level_triggered(void **state)
{
	struct actor actor = actor_of('w', NULL, NULL);

	watch_ready_descriptor(&actor);
	assert_pass("w");
	assert_pass("w");
	kw_watch_change(&actor.watch, 0);
	assert_pass("");
	kw_watch_change(&actor.watch, EPOLLIN);
	assert_pass("w");
	halt(&actor);
	assert_true(kw_watch_start(&actor.watch, -1, EPOLLIN) < 0);
	assert_false(actor.watch.started);
}

static void note_drained(struct kw_task *task)
{
	note('g');
}

struct source {
	struct kw_watch watch;
	unsigned int arrivals;
	unsigned int tries;
};

static bool take_arrival(struct source *source)
{
	eventfd_t count = 0;

	eventfd_read(source->watch.fd, &count);
	source->arrivals += count;
	return count > 0;
}

static void source_ready(struct kw_watch *watch, uint32_t events)
{
	take_arrival(KW_CONTAINER_OF(watch, struct source, watch));
}

static bool try_source(struct kw_watch *watch)
{
	struct source *source = KW_CONTAINER_OF(watch, struct source, watch);

	source->tries++;
	return take_arrival(source);
}

static void deliver(struct source *source)
{
	unsigned int before = source->arrivals;

	eventfd_write(source->watch.fd, 1);
	while (source->arrivals == before)
		kw_reactor_poll();
}

/* Returns once the reactor has read it without asking epoll. */
static void make_hot(struct source *source)
{
	for (unsigned int before = source->tries; source->tries == before;) {
		deliver(source);
		kw_reactor_poll();
	}
}

static void a_lone_watch_is_polled_only_while_it_is_busy_and_alone(void **state)
{
	struct source busy = {.watch = {.ready = source_ready, .try_read = try_source}};
	struct source quiet = busy;

	/* So that two passes fit in a period on however slow a machine. */
	kw_this_reactor()->epoll_period_ticks = kw_ticks_from_ms(5);
	kw_this_reactor()->spin_ticks = kw_ticks_from_ms(5);
	assert_int_equal(kw_watch_start(&busy.watch, eventfd(0, EFD_NONBLOCK), EPOLLIN), 0);
	assert_int_equal(kw_watch_start(&quiet.watch, eventfd(0, EFD_NONBLOCK), EPOLLIN), 0);
	make_hot(&busy);
	deliver(&quiet);
	busy.tries = 0;
	for (int i = 0; i < 100; i++)
		assert_false(kw_reactor_poll());
	assert_int_equal(busy.tries + quiet.tries, 0);

	make_hot(&busy);
	usleep(10000);
	busy.tries = 0;
	for (int i = 0; i < 100; i++)
		kw_reactor_poll();
	assert_int_equal(busy.tries, 0);

	make_hot(&busy);
	kw_watch_stop(&busy.watch);
	busy.tries = 0;
	for (int i = 0; i < 100; i++)
		kw_reactor_poll();
	assert_int_equal(busy.tries, 0);
	kw_watch_stop(&quiet.watch);
	close(busy.watch.fd);
	close(quiet.watch.fd);
}

static void a_gate_drains_once_closed_and_empty(void **state)
{
	struct kw_gate gate = {.drained.run = note_drained};
	struct kw_gate unused = gate;

	kw_gate_enter(&gate);
	kw_gate_leave(&gate);
	assert_pass("");
	kw_gate_enter(&gate);
	kw_gate_enter(&gate);
	kw_gate_close(&gate);
	kw_gate_leave(&gate);
	assert_pass("");
	kw_gate_leave(&gate);
	assert_trace("");
	assert_pass("g");
	kw_gate_close(&unused);
	assert_pass("g");
}

static uint64_t last_deadline_ticks;
static unsigned int timers_fired;

static void check_deadline(struct kw_timer *timer)
{
	assert_in_range(timer->deadline_ticks, last_deadline_ticks, kw_ticks());
	last_deadline_ticks = timer->deadline_ticks;
	timers_fired++;
}

static void timers_fire_in_order_and_never_early(void **state)
{
	uint64_t generator = random_seed();
	struct kw_timer timers[100] = {0};
	struct kw_timer never = {.expired = check_deadline};
	unsigned int started = 0;

	kw_timer_start(&never, UINT64_MAX);
	for (int step = 0; step < 1000; step++) {
		struct kw_timer *timer = &timers[random_below(&generator, KW_COUNT_OF(timers))];
		uint64_t delay_ticks = kw_ticks_from_us(random_below(&generator, 20000));
		uint64_t earliest_ticks = kw_ticks() + delay_ticks;

		timer->expired = check_deadline;
		kw_timer_start(timer, delay_ticks);
		assert_true(timer->deadline_ticks >= earliest_ticks);
		if (random_below(&generator, 4) == 0)
			kw_timer_stop(timer);
	}
	for (size_t i = 0; i < KW_COUNT_OF(timers); i++)
		started += timers[i].started;
	/* With no deadline of its own, the reactor wakes only if it heeds the timers. */
	while (timers_fired < started)
		kw_reactor_wait(UINT64_MAX);
	assert_int_equal(kw_reactor_describe(kw_this_reactor()).timers, 1);
	assert_true(never.started);
	kw_timer_stop(&never);
}

static unsigned int passes_in_ms(uint64_t ms)
{
	uint64_t deadline_ticks = kw_ticks() + kw_ticks_from_ms(ms);
	unsigned int passes = 0;

	for (; kw_ticks() < deadline_ticks; passes++)
		kw_reactor_wait(deadline_ticks);
	return passes;
}

static void an_idle_reactor_sleeps(void **state)
{
	assert_in_range(passes_in_ms(50), 0, 10);
}

static bool refuse_sleep(struct kw_poller *poller)
{
	note('r');
	return false;
}

/* Each wait has no deadline, so a reactor that slept would hang the test. */
static void waiting_work_keeps_a_reactor_awake(void **state)
{
	struct actor actor = actor_of('a', halt, NULL);

	actor.poller.prepare_sleep = refuse_sleep;
	start_poller(&actor);
	kw_reactor_wait(UINT64_MAX);
	assert_trace("ra");

	actor.poller = (struct kw_poller){.poll = on_poll, .forbids_sleep = true};
	start_poller(&actor);
	kw_reactor_wait(UINT64_MAX);
	assert_trace("a");

	start_task(&actor);
	kw_reactor_wait(UINT64_MAX);
	assert_trace("a");

	passes_in_ms(5);
	kw_post(kw_this_reactor(), &actor.task);
	kw_reactor_wait(UINT64_MAX);
	assert_trace("a");
}

static void a_thread_can_embed_again_under_a_new_id(void **state)
{
	struct kw_reactor_info first = kw_reactor_describe(kw_this_reactor());

	assert_int_equal(first.cpu, KW_UNPINNED);
	assert_int_equal(first.thread_id, gettid());
	kw_reactor_leave();
	assert_null(kw_this_reactor());
	assert_int_equal(embed_reactor(state), 0);
	assert_int_not_equal(kw_reactor_describe(kw_this_reactor()).id, first.id);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		embedded_test(a_pass_has_a_fixed_order),
		embedded_test(a_deferred_task_runs_once_and_feeds_the_next_stage),
		embedded_test(what_renews_itself_runs_once_a_pass),
		embedded_test(flushing_runs_only_deferred_tasks),
		embedded_test(a_callback_can_stop_what_was_due_next),
		embedded_test(a_watch_is_level_triggered),
		embedded_test(a_lone_watch_is_polled_only_while_it_is_busy_and_alone),
		embedded_test(a_gate_drains_once_closed_and_empty),
		embedded_test(timers_fire_in_order_and_never_early),
		embedded_test(an_idle_reactor_sleeps),
		embedded_test(waiting_work_keeps_a_reactor_awake),
		embedded_test(a_thread_can_embed_again_under_a_new_id),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
