/* Who has a bdev open: handles, claims and notifications. All of it runs under the control lock. */
#include "bdev/layer.h"

#include <errno.h>
#include <stdlib.h>

/* A claim excludes every handle outside its group, so the first speaks for all. */
static const char *claimant(const struct kw_bdev *bdev)
{
	const struct kw_bdev_handle *first = TAILQ_FIRST(&bdev->state->handles);

	return first ? first->user.claimed_by : NULL;
}

bool kw_bdev_is_claimed(const struct kw_bdev *bdev)
{
	return claimant(bdev) != NULL;
}

static int check_access(const struct kw_bdev *bdev, const struct kw_bdev_user *user,
			struct kw_error *err)
{
	const struct kw_bdev_handle *first = TAILQ_FIRST(&bdev->state->handles);

	if (!first || (user->claim_group && user->claim_group == first->user.claim_group))
		return 0;
	if (first->user.stacked && kw_bdev_is_registered(first->user.stacked))
		return kw_fail(
			err, -EBUSY,
			"bdev '%s' is claimed by bdev '%s' on top of it; use that, or delete it",
			bdev->info.name, first->user.stacked->info.name);
	if (kw_bdev_is_claimed(bdev))
		return kw_fail(err, -EBUSY, "bdev '%s' is claimed by %s; remove it there first",
			       bdev->info.name, claimant(bdev));
	if (user->claimed_by)
		return kw_fail(err, -EBUSY,
			       "bdev '%s' is open, so it cannot be claimed; stop its users first",
			       bdev->info.name);
	return 0;
}

struct kw_bdev_handle *kw_bdev_open(const char *name, const struct kw_bdev_user *user,
				    struct kw_error *err)
{
	struct kw_bdev *bdev = kw_bdev_find(name, NULL, err);

	if (!bdev || check_access(bdev, user, err) < 0)
		return NULL;

	struct kw_bdev_handle *handle = calloc(1, sizeof(*handle));

	if (!handle) {
		kw_error_set(err, -ENOMEM, "no memory to open bdev '%s'", name);
		return NULL;
	}
	handle->bdev = bdev;
	handle->user = *user;
	TAILQ_INSERT_TAIL(&bdev->state->handles, handle, link);
	bdev->state->references++;
	return handle;
}

void kw_bdev_disown(struct kw_bdev_handle *handle)
{
	if (!handle->disowned)
		TAILQ_REMOVE(&handle->bdev->state->handles, handle, link);
	handle->disowned = true;
}

void kw_bdev_close(struct kw_bdev_handle *handle)
{
	kw_bdev_disown(handle);
	kw_state_release(handle->bdev->state);
	free(handle);
}

const struct kw_bdev_info *kw_bdev_handle_info(const struct kw_bdev_handle *handle)
{
	return &handle->bdev->info;
}

static struct kw_bdev_handle *next_to_notify(struct kw_bdev_state *state)
{
	struct kw_bdev_handle *handle;

	TAILQ_FOREACH(handle, &state->handles, link) {
		if (handle->to_notify)
			break;
	}
	return handle;
}

/* A user may close any of its handles from the callback, so no position is kept across one. */
void kw_handles_notify(struct kw_bdev_state *state, enum kw_bdev_event event)
{
	struct kw_bdev_handle *handle;

	TAILQ_FOREACH(handle, &state->handles, link)
		handle->to_notify = handle->user.notify != NULL;
	while ((handle = next_to_notify(state))) {
		handle->to_notify = false;
		handle->user.notify(handle->user.context, event);
	}
}
