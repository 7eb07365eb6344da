/* A plugin that keeps a reactor from running for as long as a file exists, and floods the log. */
#include <keelway/bdev.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

static char obstacle[PATH_MAX];
static bool spins;

static void hang(void)
{
	while (access(obstacle, F_OK) == 0) {
		if (!spins)
			usleep(5000);
	}
}

static void hang_in_task(struct keelway_task *task)
{
	hang();
}

static void hang_in_timer(struct keelway_timer *timer)
{
	hang();
}

static int event_fd;

static void hang_in_watch(struct keelway_watch *watch, uint32_t events)
{
	hang();
	keelway_watch_stop(watch);
	close(event_fd);
}

static void start_timer(struct keelway_task *task)
{
	static struct keelway_timer timer = {.expired = hang_in_timer};

	keelway_timer_start(&timer, 1);
}

static void start_watch(struct keelway_task *task)
{
	static struct keelway_watch watch = {.ready = hang_in_watch};

	event_fd = eventfd(1, EFD_CLOEXEC);
	keelway_watch_start(&watch, event_fd, EPOLLIN);
}

static void take_obstacle(const struct keelway_call *call)
{
	snprintf(obstacle, sizeof(obstacle), "%s", keelway_arg_string(call, "obstacle"));
	spins = keelway_arg_bool(call, "spin");
}

static json_t *stall_service(const struct keelway_call *call, struct keelway_error *err)
{
	static struct keelway_task task;
	const char *kind = keelway_arg_string(call, "kind");

	take_obstacle(call);
	task.run = hang_in_task;
	if (strcmp(kind, "timer") == 0)
		task.run = start_timer;
	if (strcmp(kind, "watch") == 0)
		task.run = start_watch;
	keelway_post(keelway_service_reactor(), &task);
	return json_true();
}

/* A disk that is only good for a flush, which hangs. With a base, I/O hangs as it comes back. */

static enum keelway_status submit(struct keelway_channel *channel, struct keelway_io *io)
{
	hang();
	return KEELWAY_OK;
}

static enum keelway_status forward(struct keelway_channel *channel, struct keelway_io *io)
{
	return KEELWAY_FORWARD;
}

static enum keelway_status returned(struct keelway_io *io, enum keelway_status status)
{
	hang();
	return status;
}

static json_t *create_disk(const struct keelway_call *call, struct keelway_error *err)
{
	static const struct keelway_bdev_ops ops = {.product_name = "Stall", .submit = submit};
	static const struct keelway_bdev_ops stacked_ops = {
		.product_name = "Stall", .submit = forward, .returned = returned};
	const char *base = keelway_arg_string(call, "base");
	struct keelway_bdev_spec spec = {
		.name = "Stall0",
		.ops = base ? &stacked_ops : &ops,
		.base_name = base,
		.block_size = 512,
		.block_count = 1024,
	};

	take_obstacle(call);
	return keelway_bdev_create(call, &spec, err) ? json_string(spec.name) : NULL;
}

/* The flood */

static uint64_t flood_lines;
static bool is_flooding;

static void log_lines(void)
{
	for (uint64_t i = 0; i < flood_lines; i++)
		keelway_log(KEELWAY_LOG_WARNING, "flood %0200llu", (unsigned long long)i);
	keelway_log(KEELWAY_LOG_ERROR, "the flood is over");
}

static void end_flood(struct keelway_task *task)
{
	is_flooding = false;
}

static void flood_on_reactor(struct keelway_task *task)
{
	log_lines();
	task->run = end_flood;
	keelway_post_control(task);
}

static bool flood_is_over(void *unused)
{
	return !is_flooding;
}

static json_t *flood(const struct keelway_call *call, struct keelway_error *err)
{
	static struct keelway_task task;

	flood_lines = keelway_arg_uint(call, "lines");
	if (!keelway_arg_bool(call, "on_reactor")) {
		log_lines();
		return json_true();
	}
	is_flooding = true;
	task.run = flood_on_reactor;
	keelway_post(keelway_service_reactor(), &task);
	return json_boolean(keelway_wait(flood_is_over, NULL, 30000));
}

/* Its last words are still in the log's queue when the signal comes. */
static json_t *crash(const struct keelway_call *call, struct keelway_error *err)
{
	int number = (int)keelway_arg_uint(call, "signal");

	flood_lines = 100;
	log_lines();
	if (number == SIGABRT)
		abort();
	raise(number);
	return json_false();
}

static const struct keelway_param crash_params[] = {
	{"signal", KEELWAY_PARAM_UINT, .required = true},
	{0},
};

static const struct keelway_param stall_params[] = {
	{"obstacle", KEELWAY_PARAM_STRING, .required = true},
	{"kind", KEELWAY_PARAM_STRING, .fallback = "\"task\"", .choices = "task timer watch"},
	{"base", .type = KEELWAY_PARAM_STRING},
	{"spin", .type = KEELWAY_PARAM_BOOL},
	{0},
};

static const struct keelway_param flood_params[] = {
	{"lines", KEELWAY_PARAM_UINT, .required = true},
	{"on_reactor", .type = KEELWAY_PARAM_BOOL},
	{0},
};

static const struct keelway_method methods[] = {
	{"stall_service", .params = stall_params, .handler = stall_service},
	{"stall_create", .params = stall_params, .handler = create_disk},
	{"stall_crash", .params = crash_params, .handler = crash},
	{"stall_flood", .params = flood_params, .handler = flood},
	{0},
};

static const struct keelway_module module = {.name = "stall", .methods = methods};

KEELWAY_MODULE(module);
