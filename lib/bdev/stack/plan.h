/*
 * A plan is a recorded call that stacks bdevs on a base. It is carried out whenever a bdev of the
 * base's name appears, so it may come before the base and outlast it. All with the control lock.
 */
#pragma once

#include "bdev/stack/stack.h"

struct kw_plan;

struct kw_plan_kind {
	const char *method;
	const char *base_param;
	const struct kw_bdev_ops *ops;
	/* Makes the devices with kw_plan_add_device(). If it fails, they are removed. */
	int (*build)(struct kw_plan *plan, const struct kw_bdev *base, struct kw_error *err);
	/* Whether one of its devices gets this name. If NULL, only the plan's own name is one. */
	bool (*gives_name)(const struct kw_plan *plan, const char *name);
};

struct kw_plan {
	const struct kw_plan_kind *kind;
	json_t *params; /* The record's own, changed only through it. */
	struct kw_record *record;
	uint8_t base_uuid[16]; /* Of the last base that it was built on, or zeros. */
	TAILQ_ENTRY(kw_plan) link;
	char name[]; /* By which it is deleted. */
};

/* Records the call, and builds the devices if the base exists. */
struct kw_plan *kw_plan_create(const struct kw_plan_kind *kind, const char *name,
			       const struct kw_args *args, struct kw_error *err);
/* Opens and registers a device that stores blocks as they are. Destroys it if that fails. */
int kw_plan_add_device(struct kw_plan *plan, struct kw_stacked *device, const char *name,
		       struct kw_error *err);
/* By its name, or by the name or UUID of one of its devices. */
struct kw_plan *kw_plan_find(const struct kw_plan_kind *kind, const char *name,
			     struct kw_error *err);
/* NULL gives the first device, and follows the last. */
struct kw_stacked *kw_plan_next_device(const struct kw_plan *plan, const struct kw_stacked *device);
/* Waits a bounded time for the devices to go. Returns a handler's result; NULL for a NULL plan. */
json_t *kw_plan_delete(struct kw_plan *plan, struct kw_error *err);

/* The `destroy` of a device that begins with its `struct kw_stacked` and is one allocation. */
void kw_plan_free_device(struct kw_bdev *bdev);

static inline uint64_t kw_plan_uint(const struct kw_plan *plan, const char *name)
{
	return json_integer_value(json_object_get(plan->params, name));
}
