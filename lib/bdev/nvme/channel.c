/*
 * A channel's routes, one for each path that has its disk. Control code changes the disk and posts
 * to its channels, and never waits for them: an embedded reactor may not be polled for long.
 */
#include "bdev/nvme/channel.h"

#include <errno.h>
#include <stdlib.h>

#define RETIRE_POLL_MS 10

static_assert(KW_PATHS_MAX <= 32, "each route has a bit");

/* One reactor's queue on one path, which all its channels share. */
struct kw_lane {
	struct kw_nvme_queue *queue;
	unsigned int reactor_id;
	unsigned int route_count;
	LIST_ENTRY(kw_lane) link;
};

/* Routes, with the controller's lock */

static struct kw_lane *find_or_open_lane(struct kw_path *path, unsigned int reactor_id,
					 struct kw_error *err)
{
	struct kw_lane *lane;

	LIST_FOREACH(lane, &path->lanes, link) {
		if (lane->reactor_id == reactor_id)
			return lane;
	}
	lane = calloc(1, sizeof(*lane));
	if (!lane) {
		kw_error_set(err, -ENOMEM, "no memory for an I/O queue");
		return NULL;
	}
	lane->reactor_id = reactor_id;
	lane->queue = kw_nvme_queue_open(path->ctrlr, err);
	if (!lane->queue) {
		free(lane);
		return NULL;
	}
	kw_nvme_queue_set_detour(lane->queue, kw_route_detour);
	LIST_INSERT_HEAD(&path->lanes, lane, link);
	return lane;
}

static void route_closed(struct kw_task *task)
{
	struct kw_route *route = KW_CONTAINER_OF(task, struct kw_route, closed);

	kw_gate_leave(&route->channel->gate);
	kw_path_release(route->path);
	free(route);
}

static struct kw_route *open_route(struct kw_nvme_channel *channel, const struct kw_member *member,
				   struct kw_error *err)
{
	struct kw_route *route = kw_lines_alloc(sizeof(*route));

	if (!route) {
		kw_error_set(err, -ENOMEM, "no memory for a path's channel");
		return NULL;
	}
	route->lane = find_or_open_lane(member->path, channel->reactor_id, err);
	if (!route->lane) {
		free(route);
		return NULL;
	}
	route->lane->route_count++;
	route->queue = route->lane->queue;
	route->ns = member->ns;
	route->limits = member->limits;
	route->channel = channel;
	route->path = kw_path_hold(member->path);
	route->closed.run = route_closed;
	kw_gate_enter(&channel->gate);
	return route;
}

/* It has no requests, so nothing calls back. */
static void close_route(struct kw_routes *list, struct kw_route *route)
{
	TAILQ_REMOVE(list, route, link);
	if (--route->lane->route_count > 0) {
		kw_defer(&route->closed, KW_STAGE_SEND);
		return;
	}
	LIST_REMOVE(route->lane, link);
	free(route->lane);
	kw_nvme_queue_close(route->queue, &route->closed);
}

static struct kw_route *take_route(struct kw_routes *list, const struct kw_member *member)
{
	struct kw_route *route;

	TAILQ_FOREACH(route, list, link) {
		if (route->path == member->path &&
		    route->ns.incarnation == member->ns.incarnation) {
			TAILQ_REMOVE(list, route, link);
			break;
		}
	}
	return route;
}

/* Makes the routes match the disk's members. Fails, having done the rest, if one gets none. */
static int follow_disk(struct kw_nvme_channel *channel, struct kw_error *err)
{
	const struct kw_nvme_disk *disk = channel->disk;
	struct kw_route *current = NULL;
	const struct kw_member *member;
	struct kw_route *route;
	unsigned int count = 0;
	int result = 0;

	TAILQ_FOREACH(route, &channel->routes, link)
		route->bit = 0;
	TAILQ_CONCAT(&channel->retired, &channel->routes, link);
	TAILQ_FOREACH(member, &disk->members, link) {
		route = take_route(&channel->retired, member);
		if (!route)
			route = open_route(channel, member, err);
		if (!route) {
			result = -1;
			continue;
		}
		if (route == channel->current && channel->preferences == disk->preferences)
			current = route;
		route->bit = 1U << count++;
		TAILQ_INSERT_TAIL(&channel->routes, route, link);
	}
	struct kw_route *first = TAILQ_FIRST(&channel->routes);

	channel->only = first && !TAILQ_NEXT(first, link) ? first : NULL;
	channel->current = current ? current : first;
	channel->policy = disk->policy;
	channel->preferences = disk->preferences;
	if (!TAILQ_EMPTY(&channel->retired))
		kw_timer_start(&channel->retire_timer, 0);
	return result;
}

/* The channel's reactor */

static pthread_mutex_t *lock_of(const struct kw_nvme_channel *channel)
{
	return &channel->disk->controller->lock;
}

static void close_idle_routes(struct kw_timer *timer)
{
	struct kw_nvme_channel *channel =
		KW_CONTAINER_OF(timer, struct kw_nvme_channel, retire_timer);
	struct kw_route *route;
	struct kw_route *next;

	TAILQ_FOREACH_SAFE(route, &channel->retired, link, next) {
		if (kw_nvme_queue_serves(route->queue, &route->ns))
			continue;
		pthread_mutex_lock(lock_of(channel));
		close_route(&channel->retired, route);
		pthread_mutex_unlock(lock_of(channel));
	}
	if (!TAILQ_EMPTY(&channel->retired))
		kw_timer_start(timer, kw_ticks_from_ms(RETIRE_POLL_MS));
}

static void warn_of_missing_route(const struct kw_nvme_channel *channel, const struct kw_error *err)
{
	kw_log(KW_LOG_WARNING, "bdev '%s' lacks a path on one core or job: %s",
	       channel->disk->bdev.info.name, err->message);
}

static void read_notice(struct kw_task *task)
{
	struct kw_nvme_channel *channel = KW_CONTAINER_OF(task, struct kw_nvme_channel, notice);
	struct kw_error err;

	pthread_mutex_lock(lock_of(channel));
	channel->notice_posted = false;
	int result = channel->closing ? 0 : follow_disk(channel, &err);

	pthread_mutex_unlock(lock_of(channel));
	if (result < 0)
		warn_of_missing_route(channel, &err);
	if (channel->closing)
		kw_gate_leave(&channel->gate);
}

int kw_nvme_disk_open_channel(struct kw_bdev_channel *public, struct kw_error *err)
{
	struct kw_nvme_channel *channel = kw_lines_alloc(sizeof(*channel));

	if (!channel)
		return kw_fail(err, -ENOMEM, "no memory for a channel to bdev '%s'",
			       public->bdev->info.name);
	channel->disk = kw_nvme_disk_of(public->bdev);
	channel->reactor = kw_this_reactor();
	channel->reactor_id = kw_reactor_describe(channel->reactor).id;
	channel->notice.run = read_notice;
	channel->retire_timer.expired = close_idle_routes;
	TAILQ_INIT(&channel->routes);
	TAILQ_INIT(&channel->retired);

	pthread_mutex_lock(lock_of(channel));
	int result = follow_disk(channel, err);

	if (channel->current)
		LIST_INSERT_HEAD(&channel->disk->channels, channel, link);
	pthread_mutex_unlock(lock_of(channel));
	if (!channel->current) {
		free(channel);
		return -1;
	}
	if (result < 0)
		warn_of_missing_route(channel, err);
	public->context = channel;
	return 0;
}

void kw_nvme_disk_cancel(struct kw_bdev_channel *public)
{
	struct kw_nvme_channel *channel = public->context;
	struct kw_route *route;

	pthread_mutex_lock(lock_of(channel));
	LIST_REMOVE(channel, link);
	channel->closing = true;
	/* The channel must outlive a notice that is in the mailbox. */
	if (channel->notice_posted)
		kw_gate_enter(&channel->gate);
	pthread_mutex_unlock(lock_of(channel));
	kw_timer_stop(&channel->retire_timer);
	channel->only = NULL;
	channel->current = NULL;
	TAILQ_CONCAT(&channel->retired, &channel->routes, link);
	TAILQ_FOREACH(route, &channel->retired, link)
		kw_nvme_cancel(route->queue, &route->ns);
}

static void free_channel(struct kw_task *task)
{
	struct kw_nvme_channel *channel =
		KW_CONTAINER_OF(task, struct kw_nvme_channel, gate.drained);

	kw_defer(channel->closed, KW_STAGE_SEND);
	free(channel);
}

void kw_nvme_disk_close_channel(struct kw_bdev_channel *public, struct kw_task *closed)
{
	struct kw_nvme_channel *channel = public->context;

	pthread_mutex_lock(lock_of(channel));
	while (!TAILQ_EMPTY(&channel->retired))
		close_route(&channel->retired, TAILQ_FIRST(&channel->retired));
	pthread_mutex_unlock(lock_of(channel));
	channel->closed = closed;
	channel->gate.drained.run = free_channel;
	kw_gate_close(&channel->gate);
}

/* Control code */

void kw_nvme_disk_tell_channels(struct kw_nvme_disk *disk)
{
	struct kw_nvme_channel *channel;

	LIST_FOREACH(channel, &disk->channels, link) {
		if (!channel->notice_posted)
			kw_post(channel->reactor, &channel->notice);
		channel->notice_posted = true;
	}
}

void kw_nvme_disk_visit_uses(const struct kw_nvme_disk *disk,
			     void (*visit)(const struct kw_path_use *, void *), void *context)
{
	const struct kw_nvme_channel *channel;
	const struct kw_route *route;

	pthread_mutex_lock(&disk->controller->lock);
	LIST_FOREACH(channel, &disk->channels, link) {
		TAILQ_FOREACH(route, &channel->routes, link) {
			const struct kw_path_use use = {
				.path = route->path,
				.reactor_id = channel->reactor_id,
				.ana_state = kw_nvme_ana_state(route->path->ctrlr, &route->ns),
				.connected = kw_nvme_queue_is_connected(route->queue),
				.current = kw_route_is_current(route),
			};

			visit(&use, context);
		}
	}
	pthread_mutex_unlock(&disk->controller->lock);
}
