/* The nvme bdev's I/O path. A reactor's channels to one controller share one I/O queue. */
#include "bdev/nvme/module.h"

#include <errno.h>
#include <stdlib.h>

/* One reactor's queue on one path. */
struct kw_lane {
	struct kw_nvme_queue *queue;
	unsigned int reactor_id;
	LIST_HEAD(, lane_user) users;
	LIST_ENTRY(kw_lane) link;
};

/* A channel's context. */
struct lane_user {
	struct kw_nvme_queue *queue;
	struct kw_nvme_ns ns; /* Its own copy, which cancelling makes void. */
	const struct kw_nvme_disk *disk;
	struct kw_lane *lane;
	LIST_ENTRY(lane_user) link;
};

static_assert(sizeof(struct kw_nvme_request) <= KW_IO_BACKEND_SIZE, "a request is kept in the I/O");

static void request_done(struct kw_nvme_request *request, kw_status status)
{
	kw_bdev_complete(KW_CONTAINER_OF(request, struct kw_io, backend), status);
}

kw_status kw_nvme_disk_submit(struct kw_bdev_channel *channel, struct kw_io *io)
{
	static const uint8_t opcodes[] = {
		[KW_IO_READ] = nvme_cmd_read,
		[KW_IO_WRITE] = nvme_cmd_write,
		[KW_IO_FLUSH] = nvme_cmd_flush,
		[KW_IO_UNMAP] = nvme_cmd_dsm,
		[KW_IO_WRITE_ZEROES] = nvme_cmd_write_zeroes,
		[KW_IO_COMPARE] = nvme_cmd_compare,
	};
	struct lane_user *user = channel->context;
	struct kw_nvme_request *request = (struct kw_nvme_request *)io->backend;

	request->ns = &user->ns;
	request->opcode = opcodes[io->type];
	request->control = io->flags & KW_IO_FUA ? NVME_IO_FUA : 0;
	if (kw_unlikely(io->type == KW_IO_WRITE_ZEROES && (io->flags & KW_IO_MAY_UNMAP)))
		request->control |= NVME_IO_DEAC;
	request->block_count = io->block_count;
	request->lba = io->offset_blocks;
	request->iov = io->iov;
	request->done = request_done;
	kw_nvme_submit(user->queue, request);
	return KW_STATUS_PENDING;
}

/* With the path's lock. */
static struct kw_lane *find_or_open_lane(struct kw_path *path, struct kw_error *err)
{
	unsigned int reactor_id = kw_reactor_describe(kw_this_reactor()).id;
	struct kw_lane *lane;

	LIST_FOREACH(lane, &path->lanes, link)
	{
		if (lane->reactor_id == reactor_id)
			return lane;
	}
	lane = kw_lines_alloc(sizeof(*lane));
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
	LIST_INSERT_HEAD(&path->lanes, lane, link);
	return lane;
}

int kw_nvme_disk_open_channel(struct kw_bdev_channel *channel, struct kw_error *err)
{
	const struct kw_nvme_disk *disk = kw_nvme_disk_of(channel->bdev);
	struct kw_path *path = &disk->controller->path;
	struct lane_user *user = malloc(sizeof(*user));

	if (!user)
		return kw_fail(err, -ENOMEM, "no memory for a channel to bdev '%s'",
			       disk->bdev.info.name);
	pthread_mutex_lock(&path->lanes_lock);
	struct kw_lane *lane = find_or_open_lane(path, err);

	if (lane) {
		*user = (struct lane_user){
			.queue = lane->queue,
			.ns = disk->ns,
			.disk = disk,
			.lane = lane,
		};
		LIST_INSERT_HEAD(&lane->users, user, link);
	}
	pthread_mutex_unlock(&path->lanes_lock);
	if (!lane) {
		free(user);
		return -1;
	}
	channel->context = user;
	return 0;
}

void kw_nvme_disk_cancel(struct kw_bdev_channel *channel)
{
	struct lane_user *user = channel->context;

	kw_nvme_cancel(user->queue, &user->ns);
}

void kw_nvme_disk_close_channel(struct kw_bdev_channel *channel, struct kw_task *closed)
{
	struct lane_user *user = channel->context;
	struct kw_path *path = &user->disk->controller->path;
	struct kw_lane *lane = user->lane;

	pthread_mutex_lock(&path->lanes_lock);
	LIST_REMOVE(user, link);
	bool was_last = LIST_EMPTY(&lane->users);

	if (was_last)
		LIST_REMOVE(lane, link);
	pthread_mutex_unlock(&path->lanes_lock);
	if (was_last) {
		kw_nvme_queue_close(lane->queue, closed);
		free(lane);
	} else {
		kw_defer(closed, KW_STAGE_SEND);
	}
	free(user);
}

void kw_path_visit_uses(struct kw_path *path, void (*visit)(const struct kw_path_use *, void *),
			void *context)
{
	const struct kw_lane *lane;
	const struct lane_user *user;

	pthread_mutex_lock(&path->lanes_lock);
	LIST_FOREACH(lane, &path->lanes, link)
	{
		LIST_FOREACH(user, &lane->users, link)
		{
			const struct kw_path_use use = {
				.disk = user->disk,
				.reactor_id = lane->reactor_id,
				.connected = kw_nvme_queue_is_connected(lane->queue),
			};

			visit(&use, context);
		}
	}
	pthread_mutex_unlock(&path->lanes_lock);
}
