/* Nexuses, and the path with its own channel that joins one to each LUN of its device. */
#include "scsi/internal.h"

#include <errno.h>
#include <stdlib.h>

/* Paths */

static void free_path(struct kw_scsi_path *path)
{
	if (path->workspace)
		kw_sparse_free(path->workspace, KW_SCSI_WORKSPACE_SIZE);
	free(path);
}

static void forget_path(struct kw_task *task)
{
	struct kw_scsi_path *path = KW_CONTAINER_OF(task, struct kw_scsi_path, closed);

	kw_scsi_lun_release(path->lun);
	free_path(path);
}

static void on_channel_closed(struct kw_task *task)
{
	kw_gate_leave(&KW_CONTAINER_OF(task, struct kw_scsi_path, closed)->nexus->gate);
	task->run = forget_path;
	kw_control_post(task);
}

static void close_path(void *arg)
{
	struct kw_scsi_path *path = arg;

	path->nexus->paths[path->lun->number] = NULL;
	path->closed.run = on_channel_closed;
	kw_bdev_channel_close(path->channel, &path->closed);
}

struct opening {
	struct kw_scsi_path *path;
	struct kw_error *err;
};

static void open_channel(void *arg)
{
	const struct opening *opening = arg;
	struct kw_scsi_path *path = opening->path;

	path->channel = kw_bdev_channel_open(path->lun->handle, opening->err);
	if (path->channel)
		kw_gate_enter(&path->nexus->gate);
}

/* A locally assigned name has 60 bits. Hashing keeps UUIDs that differ anywhere apart. */
static void derive_naa(uint8_t naa[8], const uint8_t uuid[16])
{
	uint8_t hash[16];

	kw_bdev_derive_uuid(hash, "scsi-naa", uuid, 16);
	memcpy(naa, &hash[8], 8);
	naa[0] = 0x30 | (naa[0] & 0x0f);
}

/* Tasks find it only once it is published. */
static struct kw_scsi_path *open_path(struct kw_scsi_nexus *nexus, struct kw_scsi_lun *lun,
				      struct kw_error *err)
{
	const struct kw_bdev_info *info = kw_bdev_handle_info(lun->handle);
	struct kw_scsi_path *path = kw_lines_alloc(sizeof(*path));

	kw_error_set(err, -ENOMEM, "no memory for a SCSI path to bdev '%s'", info->name);
	if (!path)
		return NULL;
	*path = (struct kw_scsi_path){
		.info = info,
		.block_size = info->block_size,
		.max_transfer_blocks = lun->device->options.max_transfer_bytes / info->block_size,
		.attentions = nexus->reports_power_on ? KW_ATTENTION_POWER_ON : 0,
		.denials = kw_scsi_unit_denials(lun->unit, nexus),
		.modes = lun->modes,
		.workspace = kw_sparse_alloc(KW_SCSI_WORKSPACE_SIZE),
		.nexus = nexus,
		.lun = lun,
	};
	STAILQ_INIT(&path->workspace_waiters);
	derive_naa(path->naa, info->uuid);
	if (path->workspace)
		kw_reactor_call(nexus->reactor, open_channel, &(struct opening){path, err});
	if (!path->channel) {
		free_path(path);
		return NULL;
	}
	lun->references++;
	return path;
}

static void publish_path(void *arg)
{
	struct kw_scsi_path *path = arg;

	path->epoch = ++path->nexus->last_epoch;
	path->first_epoch = path->epoch;
	path->nexus->paths[path->lun->number] = path;
}

/* LUNs that come, go and change */

static void note_changed_luns(struct kw_scsi_nexus *nexus)
{
	for (uint32_t lun = 0; lun < nexus->max_luns; lun++) {
		if (nexus->paths[lun])
			nexus->paths[lun]->attentions |= KW_ATTENTION_LUNS_CHANGED;
	}
}

static void add_path(void *arg)
{
	note_changed_luns(((struct kw_scsi_path *)arg)->nexus);
	publish_path(arg);
}

static void remove_path(void *arg)
{
	close_path(arg);
	note_changed_luns(((struct kw_scsi_path *)arg)->nexus);
}

bool kw_scsi_lun_open_paths(struct kw_scsi_lun *lun, struct kw_error *err)
{
	struct kw_scsi_nexus *nexus;
	bool has_all = true;

	LIST_FOREACH(nexus, &lun->device->nexuses, link) {
		nexus->new_path = NULL;
		if (has_all && !nexus->is_closing) {
			nexus->new_path = open_path(nexus, lun, err);
			has_all = nexus->new_path != NULL;
		}
	}
	LIST_FOREACH(nexus, &lun->device->nexuses, link) {
		if (nexus->new_path)
			kw_reactor_call(nexus->reactor, has_all ? add_path : close_path,
					nexus->new_path);
	}
	return has_all;
}

void kw_scsi_lun_close_paths(const struct kw_scsi_lun *lun)
{
	const struct kw_scsi_nexus *nexus;

	LIST_FOREACH(nexus, &lun->device->nexuses, link) {
		if (nexus->paths[lun->number])
			kw_reactor_call(nexus->reactor, remove_path, nexus->paths[lun->number]);
	}
}

struct announcement {
	struct kw_scsi_path *path;
	uint16_t attention;
};

static void announce(void *arg)
{
	const struct announcement *announcement = arg;
	struct kw_scsi_path *path = announcement->path;

	path->modes = path->lun->modes;
	path->attentions |= announcement->attention;
}

void kw_scsi_lun_announce(const struct kw_scsi_lun *lun, enum kw_scsi_attention attention,
			  const struct kw_scsi_nexus *origin)
{
	const struct kw_scsi_nexus *nexus;

	LIST_FOREACH(nexus, &lun->device->nexuses, link) {
		struct announcement announcement = {
			.path = nexus->paths[lun->number],
			.attention = nexus == origin ? 0 : attention,
		};

		if (announcement.path)
			kw_reactor_call(nexus->reactor, announce, &announcement);
	}
}

/* Nexuses */

static void free_nexus(struct kw_task *task)
{
	struct kw_scsi_nexus *nexus = KW_CONTAINER_OF(task, struct kw_scsi_nexus, gate.drained);
	struct kw_task *closed = nexus->closed;

	kw_scsi_nexus_unreserve(nexus);
	LIST_REMOVE(nexus, link);
	kw_scsi_device_release(nexus->device);
	free(nexus);
	if (closed)
		closed->run(closed);
}

static void on_nexus_drained(struct kw_task *task)
{
	task->run = free_nexus;
	kw_control_post(task);
}

static void close_nexus(void *arg)
{
	struct kw_scsi_nexus *nexus = arg;

	nexus->closed_idle = TAILQ_EMPTY(&nexus->tasks);
	kw_scsi_abort_all(nexus);
	for (uint32_t lun = 0; lun < nexus->max_luns; lun++) {
		if (nexus->paths[lun])
			close_path(nexus->paths[lun]);
	}
	nexus->gate.drained.run = on_nexus_drained;
	kw_gate_close(&nexus->gate);
}

void kw_scsi_nexus_close(struct kw_scsi_nexus *nexus, struct kw_task *closed)
{
	nexus->is_closing = true;
	nexus->closed = closed;
	kw_reactor_call(nexus->reactor, close_nexus, nexus);
	/* Otherwise that waits for its tasks, so that no late write meets the next holder's. */
	if (nexus->closed_idle)
		kw_scsi_nexus_unreserve(nexus);
}

/*
 * An initiator that comes back through the same target port finds its registration. Files hold the
 * results, so what is hashed can never change.
 */
static void derive_id(struct kw_registrant_id *id, const struct kw_scsi_nexus *nexus,
		      const char *target_port)
{
	char names[3][KW_SCSI_NAME_MAX + 1] = {0};

	memcpy(names[0], nexus->initiator_port, strlen(nexus->initiator_port));
	memcpy(names[1], target_port, strlen(target_port));
	memcpy(names[2], nexus->device->name, strlen(nexus->device->name));
	kw_bdev_derive_uuid(id->bytes, "scsi-nexus", names, sizeof(names));
}

struct kw_scsi_nexus *kw_scsi_nexus_open(struct kw_scsi_device *device,
					 const struct kw_scsi_nexus_options *options,
					 struct kw_error *err)
{
	uint32_t max_luns = device->options.max_luns;
	struct kw_scsi_nexus *nexus =
		kw_lines_alloc(sizeof(*nexus) + max_luns * sizeof(struct kw_scsi_path *));

	kw_error_set(err, -ENOMEM, "no memory for a SCSI nexus");
	if (!nexus || kw_scsi_copy_name(nexus->initiator_port, options->initiator_port, err) < 0 ||
	    kw_scsi_copy_name(nexus->target_port, options->target_port, err) < 0) {
		free(nexus);
		return NULL;
	}
	nexus->max_luns = max_luns;
	nexus->lease = options->lease;
	nexus->has_lost_data = options->has_lost_data;
	nexus->device = device;
	nexus->reactor = options->reactor;
	nexus->reports_power_on = options->reports_power_on;
	nexus->reports_overflow = options->reports_overflow;
	nexus->relative_port = options->relative_port;
	derive_id(&nexus->id, nexus, nexus->target_port);
	derive_id(&nexus->all_ports_id, nexus, "");
	TAILQ_INIT(&nexus->tasks);
	TAILQ_INIT(&nexus->waiting_tmfs);
	LIST_INSERT_HEAD(&device->nexuses, nexus, link);
	device->references++;
	for (uint32_t lun = 0; lun < max_luns; lun++) {
		if (!device->luns[lun])
			continue;
		struct kw_scsi_path *path = open_path(nexus, device->luns[lun], err);

		if (!path) {
			kw_scsi_nexus_close(nexus, NULL);
			return NULL;
		}
		kw_reactor_call(nexus->reactor, publish_path, path);
	}
	return nexus;
}
