/* Stacked bdevs that are wanted, whether or not their base is there. */
#include "bdev/stack/plan.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <uuid/uuid.h>

static TAILQ_HEAD(, kw_plan) plans = TAILQ_HEAD_INITIALIZER(plans);
/* The plan whose device is being registered, and so may take what is reserved for it. */
static const struct kw_plan *registering;

static const char *base_name_of(const struct kw_plan *plan)
{
	return json_string_value(json_object_get(plan->params, plan->kind->base_param));
}

static const struct kw_bdev *base_of(const struct kw_plan *plan)
{
	struct kw_error ignored;

	return kw_bdev_find(base_name_of(plan), NULL, &ignored);
}

/*
 * Names. A plan keeps its devices' names while it waits. If another bdev took one, the two could
 * come in the other order at the next start, and an export would get the wrong disk.
 */

static bool gives_name(const struct kw_plan *plan, const char *name)
{
	if (plan->kind->gives_name)
		return plan->kind->gives_name(plan, name);
	return strcmp(plan->name, name) == 0;
}

static int refuse_name(const char *name, const struct kw_plan *holder, struct kw_error *err)
{
	return kw_fail(err, -EEXIST,
		       "name '%s' is reserved by %s on bdev '%s'; choose another, or delete that",
		       name, holder->kind->method, base_name_of(holder));
}

static int check_name_is_not_reserved(const char *name, struct kw_error *err)
{
	const struct kw_plan *plan;

	TAILQ_FOREACH(plan, &plans, link) {
		if (plan != registering && gives_name(plan, name))
			return refuse_name(name, plan, err);
	}
	return 0;
}

static int check_names_are_free(const struct kw_plan *plan, struct kw_error *err)
{
	for (const struct kw_bdev *each = NULL; (each = kw_bdev_next(each));) {
		if (gives_name(plan, each->info.name))
			return kw_bdev_check_name(each->info.name, err);
	}

	const struct kw_plan *other;

	TAILQ_FOREACH(other, &plans, link) {
		const char *name = plan->kind->gives_name ? other->name : plan->name;

		if (other != plan && gives_name(plan, name) && gives_name(other, name))
			return refuse_name(name, other, err);
	}
	return 0;
}

/* Devices */

struct kw_stacked *kw_plan_next_device(const struct kw_plan *plan, const struct kw_stacked *device)
{
	const struct kw_bdev *bdev = device ? &device->bdev : NULL;

	while ((bdev = kw_bdev_next(bdev))) {
		if (bdev->ops == plan->kind->ops && kw_stacked_of(bdev)->plan == plan)
			return kw_stacked_of(bdev);
	}
	return NULL;
}

int kw_plan_add_device(struct kw_plan *plan, struct kw_stacked *device, const char *name,
		       struct kw_error *err)
{
	const char *uuid = json_string_value(json_object_get(plan->params, "uuid"));

	device->plan = plan;
	device->keeps_data = true;
	device->bdev.ops = plan->kind->ops;
	device->bdev.info.name = name;
	if (uuid)
		uuid_parse(uuid, device->bdev.info.uuid);
	registering = plan;

	bool has_failed = kw_stack_open(device, base_name_of(plan), err) != 0 ||
			  kw_bdev_register(&device->bdev, err) != 0;

	registering = NULL;
	if (has_failed)
		device->bdev.ops->destroy(&device->bdev);
	return has_failed ? -1 : 0;
}

void kw_plan_free_device(struct kw_bdev *bdev)
{
	kw_stack_close(kw_stacked_of(bdev));
	free(kw_stacked_of(bdev));
}

/* Hosts would take other data for the disk that they know. */
static void drop_uuid_of_another_disk(struct kw_plan *plan, const struct kw_bdev *base)
{
	if (uuid_is_null(plan->base_uuid) || uuid_compare(plan->base_uuid, base->info.uuid) == 0)
		return;
	if (!json_object_get(plan->params, "uuid"))
		return;
	kw_record_unset(plan->record, "uuid");
	kw_log(KW_LOG_WARNING,
	       "bdev '%s' is not the disk that it was, so '%s' on it gets a new UUID",
	       base->info.name, plan->name);
}

static int build(struct kw_plan *plan, const struct kw_bdev *base, struct kw_error *err)
{
	struct kw_stacked *device;

	drop_uuid_of_another_disk(plan, base);
	uuid_copy(plan->base_uuid, base->info.uuid);
	if (plan->kind->build(plan, base, err) < 0) {
		while ((device = kw_plan_next_device(plan, NULL)))
			kw_bdev_unregister(&device->bdev);
		return -1;
	}
	json_t *reference = kw_bdev_reference(&base->info);

	/* The base's name may be another disk's next time. A UUID that was given stays. */
	if (reference && strcmp(base_name_of(plan), base->info.name) == 0)
		kw_record_set(plan->record, plan->kind->base_param, json_incref(reference), err);
	json_decref(reference);
	return 0;
}

static void build_on(struct kw_bdev *base)
{
	struct kw_plan *plan;
	struct kw_error err;

	TAILQ_FOREACH(plan, &plans, link) {
		if (base_of(plan) == base && build(plan, base, &err) < 0)
			kw_log(KW_LOG_ERROR, "%s on bdev '%s': %s", plan->kind->method,
			       base->info.name, err.message);
	}
}

__attribute__((constructor)) static void register_module(void)
{
	static struct kw_bdev_module module = {
		.check_name = check_name_is_not_reserved,
		.bdev_added = build_on,
	};

	kw_bdev_module_register(&module);
}

/* Plans */

static struct kw_plan *find_by_name(const struct kw_plan_kind *kind, const char *name)
{
	struct kw_plan *plan;

	TAILQ_FOREACH(plan, &plans, link) {
		if (plan->kind == kind && strcmp(plan->name, name) == 0)
			break;
	}
	return plan;
}

struct kw_plan *kw_plan_find(const struct kw_plan_kind *kind, const char *name,
			     struct kw_error *err)
{
	struct kw_plan *plan = find_by_name(kind, name);
	const struct kw_bdev *bdev = plan ? NULL : kw_bdev_find(name, kind->ops, err);

	return bdev ? kw_stacked_of(bdev)->plan : plan;
}

static int check_conflicts(const struct kw_plan_kind *kind, const char *name, const char *base_name,
			   struct kw_error *err)
{
	const struct kw_plan *other;

	if (find_by_name(kind, name))
		return kw_fail(err, -EEXIST,
			       "%s has been called for '%s' already; delete that first",
			       kind->method, name);
	TAILQ_FOREACH(other, &plans, link) {
		if (strcmp(base_name_of(other), base_name) == 0)
			return kw_fail(err, -EBUSY, "bdev '%s' is claimed by %s; delete that first",
				       base_name, other->kind->method);
	}
	return 0;
}

static void free_plan(struct kw_plan *plan)
{
	TAILQ_REMOVE(&plans, plan, link);
	kw_record_drop(plan->record);
	free(plan);
}

struct kw_plan *kw_plan_create(const struct kw_plan_kind *kind, const char *name,
			       const struct kw_args *args, struct kw_error *err)
{
	if (check_conflicts(kind, name, kw_arg_string(args, kind->base_param), err) < 0)
		return NULL;

	size_t name_size = strlen(name) + 1;
	struct kw_plan *plan = calloc(1, sizeof(*plan) + name_size);

	if (!plan) {
		kw_error_set(err, -ENOMEM, "no memory for %s", kind->method);
		return NULL;
	}
	memcpy(plan->name, name, name_size);
	plan->kind = kind;
	plan->params = kw_args_copy(args);
	plan->record = kw_record_add(KW_RECORD_BDEV, kind->method, plan->params, err);
	TAILQ_INSERT_TAIL(&plans, plan, link);

	const struct kw_bdev *base = plan->record ? base_of(plan) : NULL;

	if (!plan->record || check_names_are_free(plan, err) < 0 ||
	    (base && build(plan, base, err) < 0)) {
		free_plan(plan);
		return NULL;
	}
	if (!base)
		kw_log(KW_LOG_NOTICE, "%s waits for bdev '%s' to appear", kind->method,
		       base_name_of(plan));
	return plan;
}

json_t *kw_plan_delete(struct kw_plan *plan, struct kw_error *err)
{
	struct kw_stacked *device = NULL;
	size_t count = 0;

	if (!plan)
		return NULL;
	while ((device = kw_plan_next_device(plan, device)))
		count++;

	struct kw_bdev **bdevs = (struct kw_bdev **)calloc(count + 1, sizeof(*bdevs));

	if (!bdevs)
		return kw_rpc_fail(err, -ENOMEM, "no memory to delete '%s'", plan->name);
	for (size_t i = 0; (device = kw_plan_next_device(plan, device)); i++)
		bdevs[i] = &device->bdev;
	free_plan(plan);
	kw_bdev_remove_all(bdevs);
	free((void *)bdevs);
	return json_true();
}
