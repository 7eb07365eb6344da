/* The attached controllers: their names, and what a name asks of its paths. */
#include "bdev/nvme/module.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A name is taken from the start of its attach. */
static TAILQ_HEAD(controller_list, kw_controller) controllers = TAILQ_HEAD_INITIALIZER(controllers);
/* Includes those that are removed, but still in use or shutting down. */
static unsigned int live_count;
static struct kw_bdev_module module;

struct kw_controller *kw_controller_next(const struct kw_controller *controller)
{
	struct kw_controller *next =
		controller ? TAILQ_NEXT(controller, link) : TAILQ_FIRST(&controllers);

	while (next && !kw_path_next(next, NULL))
		next = TAILQ_NEXT(next, link);
	return next;
}

bool kw_controllers_exist(void)
{
	return !TAILQ_EMPTY(&controllers);
}

/* The newest, as a drive that has gone keeps its name until its successor is attached. */
struct kw_controller *kw_controller_named(const char *name)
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
	struct kw_controller *controller = kw_controller_named(name);

	if (controller && kw_path_next(controller, NULL))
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
	json_decref(controller->shared_params);
	json_decref(controller->own_uuid_nsids);
	pthread_mutex_destroy(&controller->lock);
	free(controller);
	live_count--;
}

static void release_predecessor(struct kw_controller *controller)
{
	if (controller->predecessor)
		kw_controller_release(controller->predecessor);
	controller->predecessor = NULL;
}

void kw_controller_remove(struct kw_controller *controller)
{
	struct kw_path *path;
	struct kw_path *next;

	if (controller->removed)
		return;
	controller->removed = true;
	TAILQ_REMOVE(&controllers, controller, link);
	kw_nvme_disks_remove(controller);
	TAILQ_FOREACH_SAFE(path, &controller->paths, link, next)
		kw_path_remove(path);
	release_predecessor(controller);
	kw_controller_release(controller);
}

void kw_controllers_allow_for(uint32_t shutdown_ms)
{
	module.extra_stop_ms = KW_MAX(module.extra_stop_ms, shutdown_ms);
}

/* Attaching */

static const char *port_of(const struct kw_transport_id *id)
{
	return id->trsvcid[0] ? id->trsvcid : KW_NVME_DEFAULT_PORT;
}

static bool is_same_path(const struct kw_transport_id *a, const struct kw_transport_id *b)
{
	return strcasecmp(a->trtype, b->trtype) == 0 && strcasecmp(a->traddr, b->traddr) == 0 &&
	       strcmp(port_of(a), port_of(b)) == 0 && strcasecmp(a->hostaddr, b->hostaddr) == 0 &&
	       strcmp(a->hostsvcid, b->hostsvcid) == 0;
}

static int check_path_is_new(const struct kw_controller *owner, const struct kw_transport_id *id,
			     struct kw_error *err)
{
	const struct kw_path *path;
	unsigned int count = 0;

	TAILQ_FOREACH(path, &owner->paths, link) {
		count++;
		if (!is_same_path(&path->id, id))
			continue;
		bool has_failed = path->attached && kw_path_info(path).state == KW_NVME_GONE;

		return kw_fail(err, -EALREADY,
			       "controller '%s' already has the path to %s port %s%s", owner->name,
			       id->traddr, port_of(id),
			       has_failed ? ", which has failed; detach it first" : "");
	}
	if (count == KW_PATHS_MAX)
		return kw_fail(err, -ENOSPC, "controller '%s' has %u paths, which is the most",
			       owner->name, count);
	return 0;
}

/* The parameter that protects the path and that `options` lack, or NULL. */
static const char *missing_protection(const struct kw_path *path,
				      const struct kw_nvme_options *options)
{
	struct kw_nvme_options its;
	const char *param = NULL;

	kw_nvme_copy_options(path->ctrlr, &its);
	if (its.psk && !options->psk)
		param = "psk";
	else if (its.dhchap.ctrlr_key && !options->dhchap.ctrlr_key)
		param = "dhchap_ctrlr_key";
	kw_dhchap_credentials_release(&its.dhchap);
	return param;
}

/* I/O may take any path, so the weakest decides how well it is protected. */
static int check_not_weaker(const struct kw_controller *owner, const struct kw_attach *attach,
			    struct kw_error *err)
{
	for (const struct kw_path *each = NULL; (each = kw_path_next(owner, each));) {
		const char *param = missing_protection(each, &attach->options);

		if (param)
			return kw_fail(err, -EINVAL,
				       "controller '%s' has a path with %s, and a path without "
				       "would undo that protection; give %s too",
				       owner->name, param, param);
	}
	return 0;
}

static int check_takes_path(const struct kw_controller *owner, const struct kw_attach *attach,
			    struct kw_error *err)
{
	const struct kw_transport_id *id = &attach->options.id;
	const struct kw_path *first = kw_path_next(owner, NULL);
	const struct kw_path_policy *policy = attach->policy;

	if (!first)
		return kw_fail(err, -EALREADY, "controller '%s' is being attached already",
			       owner->name);
	if (kw_nvme_is_drive(&first->id))
		return kw_fail(err, -EALREADY,
			       "controller '%s' already exists, as drive %s; choose another name, "
			       "or detach it first",
			       owner->name, first->id.traddr);
	if (attach->mode == KW_MODE_DISABLE)
		return kw_fail(err, -EALREADY,
			       "controller '%s' already exists, and multipath is 'disable'; choose "
			       "another name or mode",
			       owner->name);
	if (kw_nvme_is_drive(id) || strcmp(id->subnqn, first->id.subnqn) != 0 ||
	    (id->hostnqn[0] && strcmp(id->hostnqn, first->id.hostnqn) != 0))
		return kw_fail(err, -EINVAL,
			       "name '%s' is taken by a controller with subnqn %s and hostnqn %s; "
			       "choose another",
			       owner->name, first->id.subnqn, first->id.hostnqn);
	if (check_path_is_new(owner, id, err) < 0 || check_not_weaker(owner, attach, err) < 0)
		return -1;
	if (attach->mode && owner->mode && attach->mode != owner->mode)
		return kw_fail(err, -EINVAL,
			       "controller '%s' was attached with another value of multipath; "
			       "give all its paths the same",
			       owner->name);
	if (policy &&
	    (policy->kind != owner->policy.kind || policy->min_io != owner->policy.min_io))
		return kw_fail(err, -EINVAL,
			       "controller '%s' has other multipath_opts; give all its paths the "
			       "same, or use bdev_nvme_set_multipath_policy",
			       owner->name);
	return 0;
}

static struct kw_controller *take_name(const struct kw_attach *attach, struct kw_error *err)
{
	struct kw_controller *controller = calloc(1, sizeof(*controller));

	if (!controller) {
		kw_error_set(err, -ENOMEM, "no memory for controller '%s'", attach->name);
		return NULL;
	}
	snprintf(controller->name, sizeof(controller->name), "%s", attach->name);
	pthread_mutex_init(&controller->lock, NULL);
	TAILQ_INIT(&controller->paths);
	TAILQ_INIT(&controller->disks);
	controller->policy = attach->policy ? *attach->policy : kw_default_policy();
	controller->shared_params = json_object();
	controller->own_uuid_nsids = json_incref(json_object_get(attach->params, KW_OWN_NSIDS));
	controller->discovery_serial = attach->discovery_serial;
	controller->references = 2; /* The name's, and the caller's. */
	TAILQ_INSERT_TAIL(&controllers, controller, link);
	live_count++;
	return controller;
}

static bool is_lost_drive(const struct kw_controller *controller)
{
	const struct kw_path *path = kw_path_next(controller, NULL);

	return path && kw_nvme_is_drive(&path->id) && kw_path_info(path).state == KW_NVME_GONE;
}

struct kw_controller *kw_controller_for(const struct kw_attach *attach, struct kw_error *err)
{
	struct kw_controller *owner = kw_controller_named(attach->name);

	if (owner && !is_lost_drive(owner)) {
		if (check_takes_path(owner, attach, err) < 0)
			return NULL;
		owner->references++;
		return owner;
	}
	struct kw_controller *controller = take_name(attach, err);

	if (controller && owner) {
		controller->predecessor = owner;
		owner->references++;
		kw_nvme_disks_remove(owner);
	}
	return controller;
}

/* A name's calls stay together, so that loading them waits for no path that is down. */
static int record_path(struct kw_path *path, json_t *given, struct kw_error *err)
{
	static const char *const shared[] = {"hostnqn", "multipath", "multipath_opts"};
	struct kw_controller *controller = path->controller;
	json_t *params = json_copy(given);
	struct kw_record *earlier = NULL;
	const struct kw_path *each;

	json_object_del(params, "wait_for");
	json_object_del(params, KW_OWN_NSIDS);
	if (json_array_size(controller->own_uuid_nsids) > 0)
		json_object_set(params, KW_OWN_NSIDS, controller->own_uuid_nsids);
	json_object_update_missing(params, controller->shared_params);
	for (size_t i = 0; i < KW_COUNT_OF(shared); i++) {
		json_t *value = json_object_get(params, shared[i]);

		/* A call with "disable" could only ever be the first. */
		if (value && (controller->mode || strcmp(shared[i], "multipath") != 0))
			json_object_set(controller->shared_params, shared[i], value);
	}
	TAILQ_FOREACH(each, &controller->paths, link)
		earlier = each->record ? each->record : earlier;
	path->record = kw_record_add(KW_RECORD_BDEV, "bdev_nvme_attach_controller", params, err);
	if (!path->record)
		return -1;
	if (earlier)
		kw_record_move_after(path->record, earlier);
	return 0;
}

int kw_controller_accept(struct kw_path *path, const struct kw_attach *attach, struct kw_error *err)
{
	struct kw_controller *controller = path->controller;
	struct kw_nvme_disk *disk;

	/* Again, since another call may have added a path while this one connected. */
	if (check_not_weaker(controller, attach, err) < 0)
		return -1;
	if (attach->mode != KW_MODE_UNSTATED && attach->mode != KW_MODE_DISABLE)
		controller->mode = attach->mode;
	if (attach->params && record_path(path, attach->params, err) < 0)
		return -1;
	if (controller->mode == KW_MODE_FAILOVER) {
		controller->policy.stays = true;
		TAILQ_FOREACH(disk, &controller->disks, link) {
			struct kw_path_policy policy = disk->policy;

			policy.stays = true;
			kw_nvme_disk_set_policy(disk, &policy);
		}
	}
	if (controller->predecessor)
		kw_controller_remove(controller->predecessor);
	release_predecessor(controller);
	return 0;
}

/* Shutdown */

static void stop(void)
{
	struct kw_controller *controller;
	struct kw_controller *next;

	TAILQ_FOREACH_SAFE(controller, &controllers, link, next) {
		kw_nvme_disks_forget(controller);
		kw_controller_remove(controller);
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
