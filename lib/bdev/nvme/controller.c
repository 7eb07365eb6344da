/* The attached controllers: their names, and their life from attach to shutdown. */
#include "bdev/nvme/module.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Each step of connecting has its own time-out, so this is only a backstop. */
#define ATTEMPT_TIMEOUT_MS UINT32_MAX

/* A name is taken from the start of its attach. */
static TAILQ_HEAD(controller_list, kw_controller) controllers = TAILQ_HEAD_INITIALIZER(controllers);
/* Includes those that are removed, but still in use or shutting down. */
static unsigned int live_count;
static struct kw_bdev_module module;

struct kw_controller *kw_controller_next(const struct kw_controller *controller)
{
	struct kw_controller *next =
		controller ? TAILQ_NEXT(controller, link) : TAILQ_FIRST(&controllers);

	while (next && !next->attached)
		next = TAILQ_NEXT(next, link);
	return next;
}

bool kw_controllers_exist(void)
{
	return !TAILQ_EMPTY(&controllers);
}

/* The newest, as a drive that has gone keeps its name until its successor is attached. */
static struct kw_controller *owner_of(const char *name)
{
	struct kw_controller *controller;

	TAILQ_FOREACH_REVERSE(controller, &controllers, controller_list, link) {
		if (strcmp(controller->name, name) == 0)
			break;
	}
	return controller;
}

struct kw_controller *kw_controller_find(const char *name, struct kw_error *err)
{
	struct kw_controller *controller = owner_of(name);

	if (controller && controller->attached)
		return controller;
	kw_error_set(err, -ENODEV,
		     "no NVMe controller is named '%s'; bdev_nvme_get_controllers lists them",
		     name);
	return NULL;
}

void kw_controller_release(struct kw_controller *controller)
{
	if (--controller->references > 0)
		return;
	if (controller->path.ctrlr)
		kw_nvme_release(controller->path.ctrlr);
	pthread_mutex_destroy(&controller->path.lanes_lock);
	free(controller);
	live_count--;
}

static void detached(struct kw_task *task)
{
	kw_controller_release(KW_CONTAINER_OF(task, struct kw_controller, detached));
}

static struct kw_nvme_ctrlr_info info_of(const struct kw_controller *controller)
{
	struct kw_nvme_ctrlr_info info;

	kw_nvme_describe(controller->path.ctrlr, &info);
	return info;
}

/* The name's reference passes to the detach. May be repeated. */
static void remove_controller(struct kw_controller *controller)
{
	if (controller->removed)
		return;
	controller->removed = true;
	TAILQ_REMOVE(&controllers, controller, link);
	kw_record_drop(controller->record);
	kw_nvme_disks_remove(controller);
	if (!controller->path.ctrlr) {
		kw_controller_release(controller);
		return;
	}
	uint32_t shutdown_ms = info_of(controller).shutdown_ms;

	module.extra_stop_ms = KW_MAX(module.extra_stop_ms, shutdown_ms);
	kw_nvme_start_detach(controller->path.ctrlr, &controller->detached);
}

/* One that was given up keeps its name and its record: it is still wanted at the next start. */
static void follow_changes(void *context)
{
	struct kw_controller *controller = context;
	struct kw_error err;

	if (!controller->attached)
		return;
	enum kw_nvme_state state = info_of(controller).state;

	if (state == KW_NVME_GONE)
		kw_nvme_disks_remove(controller);
	else if (state == KW_NVME_LIVE && kw_nvme_disks_update(controller, &err) < 0)
		kw_log(KW_LOG_ERROR, "%s", err.message);
}

struct attempt {
	const struct kw_controller *controller;
	uint32_t attempts_before;
	struct kw_nvme_ctrlr_info info;
};

static bool has_ended(void *arg)
{
	struct attempt *attempt = arg;

	attempt->info = info_of(attempt->controller);
	return attempt->controller->removed || attempt->info.state == KW_NVME_GONE ||
	       attempt->info.attempts != attempt->attempts_before;
}

/* Releases the lock until an attempt to connect has ended, and gives the state that it left. */
static int await_attempt(struct attempt *attempt, struct kw_error *err)
{
	if (kw_rpc_wait(has_ended, attempt, ATTEMPT_TIMEOUT_MS) && !attempt->controller->removed)
		return 0;
	return kw_fail(err, -ECANCELED,
		       "controller '%s' was still connecting at its detach or the program's end",
		       attempt->controller->name);
}

/* Attaching */

static int check_name_is_free(const char *name, const struct kw_transport_id *id,
			      struct kw_error *err)
{
	const struct kw_controller *owner = owner_of(name);

	if (!owner)
		return 0;
	if (!owner->attached)
		return kw_fail(err, -EALREADY, "controller '%s' is being attached already", name);
	struct kw_nvme_ctrlr_info info = info_of(owner);

	if (kw_nvme_is_drive(&info.id) && info.state == KW_NVME_GONE)
		return 0;
	if (kw_nvme_is_drive(&info.id))
		return kw_fail(err, -EALREADY,
			       "controller '%s' already exists, as drive %s; choose another name, "
			       "or detach it first",
			       name, info.id.traddr);
	if (info.state == KW_NVME_GONE)
		return kw_fail(
			err, -EALREADY,
			"controller '%s' has failed but is still configured; detach it first",
			name);
	if (strcmp(id->subnqn, info.id.subnqn) != 0 ||
	    (id->hostnqn[0] && strcmp(id->hostnqn, info.id.hostnqn) != 0))
		return kw_fail(err, -EINVAL,
			       "name '%s' is taken by a controller with subnqn %s and hostnqn %s; "
			       "choose another",
			       name, info.id.subnqn, info.id.hostnqn);
	return kw_fail(
		err, -EALREADY,
		"controller '%s' already exists, at %s port %s, and Keelway does not support "
		"multipath; detach it first",
		name, info.id.traddr, info.id.trsvcid);
}

static struct kw_controller *take_name(const char *name, struct kw_error *err)
{
	struct kw_controller *controller = calloc(1, sizeof(*controller));

	if (!controller) {
		kw_error_set(err, -ENOMEM, "no memory for controller '%s'", name);
		return NULL;
	}
	snprintf(controller->name, sizeof(controller->name), "%s", name);
	pthread_mutex_init(&controller->path.lanes_lock, NULL);
	TAILQ_INIT(&controller->disks);
	controller->references = 1;
	controller->detached.run = detached;
	TAILQ_INSERT_TAIL(&controllers, controller, link);
	live_count++;
	return controller;
}

static int connect_and_make_disks(struct kw_controller *controller, struct kw_nvme_options options,
				  struct kw_error *err)
{
	struct attempt attempt = {.controller = controller};

	options.changed = follow_changes;
	options.context = controller;
	kw_rpc_begin_wait();
	struct kw_nvme_ctrlr *ctrlr = kw_nvme_start_attach(&options, err);

	kw_rpc_end_wait();
	if (!ctrlr)
		return -1;
	controller->path.ctrlr = ctrlr;
	if (controller->removed) {
		controller->references++;
		kw_nvme_start_detach(ctrlr, &controller->detached);
	}
	if (await_attempt(&attempt, err) < 0 || kw_nvme_finish_attach(ctrlr, err) < 0)
		return -1;
	if (attempt.info.io_queues == 0)
		return kw_fail(err, -EINVAL,
			       "subnqn %s is a discovery service, which has no disks; name one of "
			       "the subsystems that it lists",
			       options.id.subnqn);
	return kw_nvme_disks_update(controller, err);
}

struct kw_controller *kw_controller_attach(const char *name, const struct kw_nvme_options *options,
					   struct kw_error *err)
{
	if (check_name_is_free(name, &options->id, err) < 0)
		return NULL;
	struct kw_controller *predecessor = owner_of(name);
	struct kw_controller *controller = take_name(name, err);

	if (!controller)
		return NULL;
	controller->references++;
	if (predecessor) {
		predecessor->references++;
		kw_nvme_disks_remove(predecessor);
	}
	int result = connect_and_make_disks(controller, *options, err);

	if (predecessor) {
		if (result == 0)
			remove_controller(predecessor);
		kw_controller_release(predecessor);
	}
	if (result < 0) {
		remove_controller(controller);
		kw_controller_release(controller);
		return NULL;
	}
	controller->attached = true;
	/* The list's reference remains. */
	controller->references--;
	return controller;
}

/* Detaching and resetting */

static bool is_unused(void *controller)
{
	return ((struct kw_controller *)controller)->references == 1;
}

void kw_controller_detach(struct kw_controller *controller)
{
	uint32_t timeout_ms = KW_DRAIN_TIMEOUT_MS + info_of(controller).shutdown_ms;

	controller->references++;
	remove_controller(controller);
	if (!kw_rpc_wait(is_unused, controller, timeout_ms))
		kw_log(KW_LOG_WARNING, "controller '%s' is detached, but its bdevs are still open",
		       controller->name);
	kw_controller_release(controller);
}

static int reconnect(const struct kw_controller *controller, struct kw_error *err)
{
	struct attempt attempt = {
		.controller = controller,
		.attempts_before = info_of(controller).attempts,
	};

	kw_nvme_reset(controller->path.ctrlr);
	if (await_attempt(&attempt, err) < 0)
		return -1;
	if (attempt.info.state == KW_NVME_GONE)
		return kw_fail(err, -ENXIO,
			       "controller '%s' was given up; detach it, and attach it again",
			       controller->name);
	if (attempt.info.state != KW_NVME_LIVE)
		return kw_fail(err, -EIO,
			       "controller '%s' has not reconnected, and keeps trying: %s",
			       controller->name, attempt.info.failure);
	return 0;
}

int kw_controller_reset(struct kw_controller *controller, struct kw_error *err)
{
	controller->references++;
	int result = reconnect(controller, err);

	kw_controller_release(controller);
	return result;
}

/* Shutdown */

static void stop(void)
{
	struct kw_controller *controller;
	struct kw_controller *next;

	TAILQ_FOREACH_SAFE(controller, &controllers, link, next) {
		kw_nvme_disks_forget(controller);
		remove_controller(controller);
	}
}

static bool has_stopped(void)
{
	return live_count == 0;
}

__attribute__((constructor)) static void register_module(void)
{
	module = (struct kw_bdev_module){.stop = stop, .has_stopped = has_stopped};
	kw_bdev_module_register(&module);
}
