/* A controller's paths: their life from attach to shutdown. */
#include "bdev/nvme/module.h"
#include "handover/handover.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Each step of connecting has its own time-out, so this is only a backstop. */
#define ATTEMPT_TIMEOUT_MS UINT32_MAX
/* Once one path is up, the time for the others, so that I/O starts on the preferred one. */
#define STRAGGLER_MS 200

struct kw_nvme_ctrlr_info kw_path_info(const struct kw_path *path)
{
	struct kw_nvme_ctrlr_info info;

	kw_nvme_describe(path->ctrlr, &info);
	return info;
}

struct kw_path *kw_path_next(const struct kw_controller *controller, const struct kw_path *path)
{
	struct kw_path *next = path ? TAILQ_NEXT(path, link) : TAILQ_FIRST(&controller->paths);

	while (next && !next->attached)
		next = TAILQ_NEXT(next, link);
	return next;
}

struct kw_path *kw_path_hold(struct kw_path *path)
{
	atomic_fetch_add(&path->references, 1);
	return path;
}

void kw_path_release(struct kw_path *path)
{
	if (atomic_fetch_sub(&path->references, 1) != 1)
		return;
	if (path->ctrlr)
		kw_nvme_release(path->ctrlr);
	free(path);
}

static void detached(struct kw_task *task)
{
	struct kw_path *path = KW_CONTAINER_OF(task, struct kw_path, detached);

	path->controller->leaving_paths--;
	kw_controller_release(path->controller);
	kw_path_release(path);
}

void kw_path_start_detach(struct kw_path *path)
{
	kw_path_hold(path);
	path->controller->references++;
	path->controller->leaving_paths++;
	kw_controllers_allow_for(kw_path_info(path).shutdown_ms);
	kw_nvme_start_detach(path->ctrlr, &path->detached);
}

void kw_path_remove(struct kw_path *path)
{
	struct kw_controller *controller = path->controller;

	if (path->removed)
		return;
	path->removed = true;
	TAILQ_REMOVE(&controller->paths, path, link);
	kw_record_drop(path->record);
	kw_nvme_disks_leave(path);
	if (path->ctrlr)
		kw_path_start_detach(path);
	kw_path_release(path);
}

/* A path that was given up keeps its place and its record: it is still wanted at the next start. */
static void follow_changes(void *context)
{
	struct kw_path *path = context;
	struct kw_error unused;

	if (path->attached)
		kw_nvme_disks_update(path->controller, NULL, &unused);
}

/* Without a path that is attached or on its way, the name is free again. */
static void tidy_up(struct kw_controller *controller)
{
	struct kw_error unused;

	if (TAILQ_EMPTY(&controller->paths))
		kw_controller_remove(controller);
	else
		kw_nvme_disks_update(controller, NULL, &unused);
}

/* Waiting for an attempt to connect */

struct attempt {
	const struct kw_path *path;
	uint32_t attempts_before;
	struct kw_nvme_ctrlr_info info;
};

static bool has_ended(void *arg)
{
	struct attempt *attempt = arg;

	attempt->info = kw_path_info(attempt->path);
	return attempt->path->removed || attempt->info.state == KW_NVME_GONE ||
	       attempt->info.attempts != attempt->attempts_before;
}

static int interrupted(const struct kw_path *path, struct kw_error *err)
{
	return kw_fail(err, -ECANCELED,
		       "controller '%s' was still connecting at its detach or the program's end",
		       path->controller->name);
}

/* Releases the lock until an attempt to connect has ended, and gives the state that it left. */
static int await_attempt(struct attempt *attempt, struct kw_error *err)
{
	if (kw_rpc_wait(has_ended, attempt, ATTEMPT_TIMEOUT_MS) && !attempt->path->removed)
		return 0;
	return interrupted(attempt->path, err);
}

static bool any_is_live(const struct kw_controller *controller)
{
	for (const struct kw_path *each = NULL; (each = kw_path_next(controller, each));) {
		if (kw_path_info(each).state == KW_NVME_LIVE)
			return true;
	}
	return false;
}

static bool all_have_tried(void *controller)
{
	for (const struct kw_path *each = NULL; (each = kw_path_next(controller, each));) {
		struct kw_nvme_ctrlr_info info = kw_path_info(each);

		if (info.attempts == 0 && info.state != KW_NVME_GONE)
			return false;
	}
	return true;
}

static bool has_outcome(void *controller)
{
	return any_is_live(controller) || all_have_tried(controller);
}

static int await_any(struct kw_path *path, struct kw_error *err)
{
	struct kw_controller *controller = path->controller;

	if (kw_rpc_wait(has_outcome, controller, ATTEMPT_TIMEOUT_MS))
		kw_rpc_wait(all_have_tried, controller, STRAGGLER_MS);
	if (path->removed)
		return interrupted(path, err);
	if (!any_is_live(controller))
		return kw_fail(err, -EIO, "no path of controller '%s' connects; at %s port %s: %s",
			       controller->name, path->id.traddr, path->id.trsvcid,
			       kw_path_info(path).failure);
	return kw_nvme_disks_update(controller, NULL, err);
}

static int await_this(struct kw_path *path, struct kw_error *err)
{
	struct attempt attempt = {.path = path};

	if (await_attempt(&attempt, err) < 0 || kw_nvme_finish_attach(path->ctrlr, err) < 0)
		return -1;
	if (attempt.info.io_queues == 0)
		return kw_fail(err, -EINVAL,
			       "subnqn %s is a discovery service, which has no disks; name one of "
			       "the subsystems that it lists",
			       path->id.subnqn);
	path->attached = true;
	return kw_nvme_disks_update(path->controller, path, err);
}

/* Attaching */

static int connect_path(struct kw_path *path, const struct kw_attach *attach, struct kw_error *err)
{
	struct kw_nvme_options options = attach->options;

	options.id = path->id;
	options.changed = follow_changes;
	options.context = path;
	options.starts_dormant = kw_handover_is_inheriting();
	options.keeps_trying = (attach->wait != KW_WAIT_FOR_PATH || options.starts_dormant) &&
			       !kw_nvme_is_drive(&path->id);
	if (!attach->keeps_lock)
		kw_rpc_begin_wait();
	struct kw_nvme_ctrlr *ctrlr = kw_nvme_start_attach(&options, err);

	if (!attach->keeps_lock)
		kw_rpc_end_wait();
	if (!ctrlr)
		return -1;
	path->ctrlr = ctrlr;
	path->id = kw_path_info(path).id;
	if (path->removed) {
		kw_path_start_detach(path);
		return interrupted(path, err);
	}
	if (options.starts_dormant)
		return kw_path_inherit(path, err);
	if (!options.keeps_trying)
		return await_this(path, err);
	path->attached = true;
	if (attach->wait == KW_WAIT_FOR_ANY)
		return await_any(path, err);
	/* It may have connected while the lock was free. */
	return kw_nvme_disks_update(path->controller, NULL, err);
}

static struct kw_path *create_path(struct kw_controller *controller,
				   const struct kw_transport_id *id, struct kw_error *err)
{
	struct kw_path *path = calloc(1, sizeof(*path));

	if (!path) {
		kw_error_set(err, -ENOMEM, "no memory for a path of '%s'", controller->name);
		return NULL;
	}
	path->controller = controller;
	path->id = *id;
	path->references = 1;
	path->detached.run = detached;
	return path;
}

static int add_path(struct kw_controller *controller, const struct kw_attach *attach,
		    struct kw_error *err)
{
	struct kw_path *sibling = TAILQ_FIRST(&controller->paths);
	struct kw_path *path = create_path(controller, &attach->options.id, err);

	if (!path)
		return -1;
	if (sibling)
		memcpy(path->id.hostnqn, sibling->id.hostnqn, sizeof(path->id.hostnqn));
	path->rank = ++controller->last_rank;
	path->fails_over = (attach->mode ? attach->mode : controller->mode) == KW_MODE_FAILOVER;
	kw_path_hold(path); /* The list's. */
	TAILQ_INSERT_TAIL(&controller->paths, path, link);

	int result = connect_path(path, attach, err);

	if (result == 0)
		result = kw_controller_accept(path, attach, err);
	if (result < 0)
		kw_path_remove(path);
	kw_path_release(path);
	return result;
}

int kw_path_attach(const struct kw_attach *attach, struct kw_error *err)
{
	struct kw_controller *controller = kw_controller_for(attach, err);

	if (!controller)
		return -1;
	int result = add_path(controller, attach, err);

	if (result < 0)
		tidy_up(controller);
	kw_controller_release(controller);
	return result;
}

int kw_path_try_keys(const struct kw_path *path, const struct kw_dhchap_credentials *keys,
		     struct kw_error *err)
{
	struct kw_path *trial = create_path(path->controller, &path->id, err);
	struct attempt attempt = {.path = trial};
	struct kw_nvme_options options;
	int result = -1;

	if (!trial)
		return -1;
	kw_nvme_copy_options(path->ctrlr, &options);
	kw_dhchap_replace_keys(&options.dhchap, keys);
	options.id.hostsvcid[0] = '\0'; /* The path has that port. */
	options.keeps_trying = false;
	options.context = trial;
	kw_rpc_begin_wait();
	trial->ctrlr = kw_nvme_start_attach(&options, err);
	kw_rpc_end_wait();
	kw_dhchap_credentials_release(&options.dhchap);
	if (trial->ctrlr) {
		if (await_attempt(&attempt, err) == 0)
			result = kw_nvme_finish_attach(trial->ctrlr, err);
		kw_path_start_detach(trial);
	}
	kw_path_release(trial);
	return result;
}

/* Detaching and resetting */

void kw_path_detach_one(struct kw_path *path)
{
	struct kw_controller *controller = path->controller;

	controller->references++;
	kw_path_remove(path);
	tidy_up(controller);
	kw_controller_release(controller);
}

static bool has_let_go(void *arg)
{
	const struct kw_controller *controller = arg;

	return controller->removed ? controller->references == 1 : controller->leaving_paths == 0;
}

int kw_path_detach(const char *name, const struct kw_transport_id *id, bool waits,
		   struct kw_error *err)
{
	struct kw_controller *controller = kw_controller_find(name, err);
	uint32_t timeout_ms = 0;
	struct kw_path *path;
	struct kw_path *next;
	bool spares_one = false;

	if (!controller)
		return -1;
	TAILQ_FOREACH(path, &controller->paths, link) {
		if (!kw_path_matches(path, id, err))
			spares_one = true;
		else
			timeout_ms = KW_DRAIN_TIMEOUT_MS +
				     (path->ctrlr ? kw_path_info(path).shutdown_ms : 0);
	}
	if (timeout_ms == 0)
		return -1;
	controller->references++;
	/* All at once, or I/O would be moved from one path that is leaving to the next. */
	if (!spares_one)
		kw_controller_remove(controller);
	TAILQ_FOREACH_SAFE(path, &controller->paths, link, next) {
		if (kw_path_matches(path, id, err))
			kw_path_remove(path);
	}
	tidy_up(controller);
	if (waits && !kw_rpc_wait(has_let_go, controller, timeout_ms) && controller->removed)
		kw_log(KW_LOG_WARNING, "controller '%s' is detached, but its bdevs are still open",
		       controller->name);
	kw_controller_release(controller);
	return 0;
}

static int judge_reset(struct attempt *attempt, struct kw_error *err)
{
	const struct kw_path *path = attempt->path;

	if (await_attempt(attempt, err) < 0)
		return -1;
	if (attempt->info.state == KW_NVME_GONE)
		return kw_fail(err, -ENXIO,
			       "controller '%s' at %s was given up; detach it, and attach it again",
			       path->controller->name, path->id.traddr);
	if (attempt->info.state != KW_NVME_LIVE)
		return kw_fail(err, -EIO,
			       "controller '%s' at %s has not reconnected, and keeps trying: %s",
			       path->controller->name, path->id.traddr, attempt->info.failure);
	return 0;
}

static int reset_path(struct kw_path *path, struct kw_error *err)
{
	struct attempt attempt = {.path = path, .attempts_before = kw_path_info(path).attempts};

	kw_nvme_reset(path->ctrlr);
	return judge_reset(&attempt, err);
}

int kw_controller_reset(struct kw_controller *controller, uint16_t cntlid, struct kw_error *err)
{
	struct kw_path *chosen[KW_PATHS_MAX];
	size_t count = 0;
	int result = 0;

	for (struct kw_path *each = NULL; (each = kw_path_next(controller, each));) {
		if (cntlid == 0 || kw_path_info(each).cntlid == cntlid)
			chosen[count++] = kw_path_hold(each);
	}
	if (count == 0)
		return kw_fail(err, -ENODEV,
			       "controller '%s' has no path with cntlid %u; "
			       "bdev_nvme_get_controllers lists them",
			       controller->name, cntlid);
	controller->references++;
	/* One after the other, so that I/O goes on. */
	for (size_t i = 0; i < count; i++) {
		if (!chosen[i]->removed && reset_path(chosen[i], err) < 0)
			result = -1;
		kw_path_release(chosen[i]);
	}
	kw_controller_release(controller);
	return result;
}
