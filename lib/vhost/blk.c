/* A virtio-blk controller: its bdev, its sessions' channels, and what guests are told. */
#include "vhost/blk.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define TRANSPORT "vhost_user_blk"

struct blk_controller {
	struct kw_vhost_controller core;
	struct kw_bdev_handle *handle;
	const struct kw_bdev_info *info; /* NULL once the bdev has been removed. */
	uint32_t block_size;
	bool read_only;
	atomic_uint handle_users; /* Each channel, and `info`. */
	struct kw_task close_handle;
};

static struct blk_controller *blk_of(struct kw_vhost_controller *core)
{
	return KW_CONTAINER_OF(core, struct blk_controller, core);
}

static struct kw_blk_session *session_of(struct kw_vhost_session *core)
{
	return KW_CONTAINER_OF(core, struct kw_blk_session, core);
}

static void close_handle(struct kw_task *task)
{
	struct blk_controller *blk = KW_CONTAINER_OF(task, struct blk_controller, close_handle);

	if (blk->handle)
		kw_bdev_close(blk->handle);
	blk->handle = NULL;
}

/* Sessions */

static void on_channel_closed(struct kw_task *task)
{
	struct kw_blk_session *session =
		KW_CONTAINER_OF(task, struct kw_blk_session, channel_closed);
	struct blk_controller *blk = blk_of(session->core.controller);

	session->channel_is_closing = false;
	/* This runs before the session goes, and so before the controller can. */
	if (--blk->handle_users == 0)
		kw_control_post(&blk->close_handle);
	if (session->core.is_closing)
		kw_vhost_session_closed(&session->core);
}

static void close_channel(void *arg)
{
	struct kw_blk_session *session = arg;

	if (!session->channel)
		return;
	session->channel_is_closing = true;
	kw_bdev_channel_close(session->channel, &session->channel_closed);
	session->channel = NULL;
}

static int open_session(struct kw_vhost_session *core, struct kw_error *err)
{
	struct kw_blk_session *session = session_of(core);
	struct blk_controller *blk = blk_of(core->controller);

	session->sectors_per_block = blk->block_size / KW_BLK_SECTOR_SIZE;
	session->read_only = blk->read_only;
	session->channel_closed.run = on_channel_closed;
	/* A guest can still boot, with an empty disk. */
	if (!blk->info)
		return 0;
	memcpy(session->serial, blk->info->name, strnlen(blk->info->name, sizeof(session->serial)));
	session->channel = kw_bdev_channel_open(blk->handle, err);
	if (!session->channel)
		return -1;
	blk->handle_users++;
	return 0;
}

static void close_session(struct kw_vhost_session *core)
{
	struct kw_blk_session *session = session_of(core);

	close_channel(session);
	if (!session->channel_is_closing)
		kw_vhost_session_closed(core);
}

/* The controller */

static void on_bdev_event(void *context, enum kw_bdev_event event)
{
	struct blk_controller *blk = context;
	struct kw_vhost_session *session;

	if (event == KW_BDEV_REMOVED) {
		kw_log(KW_LOG_NOTICE, "vhost %s: bdev '%s' has been removed, so its I/O fails",
		       blk->core.name, blk->info->name);
		blk->info = NULL;
		kw_vhost_controller_forget(&blk->core);
		TAILQ_FOREACH(session, &blk->core.sessions, link)
			kw_reactor_call(session->reactor, close_channel, session_of(session));
		if (--blk->handle_users == 0)
			close_handle(&blk->close_handle);
	}
	kw_vhost_config_changed(&blk->core);
}

static void read_config(struct kw_vhost_controller *core, void *space)
{
	const struct blk_controller *blk = blk_of(core);
	const struct kw_bdev_info *info = blk->info;
	struct virtio_blk_config *config = space;
	uint32_t sectors_per_block = blk->block_size / KW_BLK_SECTOR_SIZE;

	*config = (struct virtio_blk_config){
		.size_max = KW_BLK_MAX_SEGMENT_SIZE,
		.seg_max = KW_BLK_MAX_SEGMENTS,
		.blk_size = blk->block_size,
		.min_io_size = 1,
		.wce = 1,
		.num_queues = KW_VHOST_MAX_QUEUES,
		.max_discard_sectors = KW_BLK_MAX_RANGE_SECTORS,
		.max_discard_seg = 1,
		.discard_sector_alignment = sectors_per_block,
		.max_write_zeroes_sectors = KW_BLK_MAX_RANGE_SECTORS,
		.max_write_zeroes_seg = 1,
	};
	if (!info)
		return;

	uint32_t per_physical_block = KW_MAX(info->physical_block_size / info->block_size, 1);

	config->capacity = info->block_count * sectors_per_block;
	config->physical_block_exp = __builtin_ctz(per_physical_block);
	config->min_io_size =
		KW_MIN(KW_MAX(per_physical_block, info->write_granularity), UINT16_MAX);
	config->opt_io_size = info->optimal_write_size;
	config->discard_sector_alignment *= KW_MAX(info->unmap_granularity, 1);
	config->write_zeroes_may_unmap = info->can_unmap;
}

static json_t *describe(struct kw_vhost_controller *core)
{
	const struct blk_controller *blk = blk_of(core);

	return json_pack("{s:{s:b, s:s?, s:s}}", "block", "readonly", blk->read_only, "bdev",
			 blk->info ? blk->info->name : NULL, "transport", TRANSPORT);
}

static void destroy(struct kw_vhost_controller *core)
{
	close_handle(&blk_of(core)->close_handle);
	free(blk_of(core));
}

static const struct kw_vhost_device_ops blk_ops = {
	.session_size = sizeof(struct kw_blk_session),
	.request_size = sizeof(struct kw_blk_request),
	.read_config = read_config,
	.describe = describe,
	.destroy = destroy,
	.open_session = open_session,
	.close_session = close_session,
	.submit = kw_blk_submit,
	.prefetch = kw_blk_prefetch,
};

static uint64_t features_of(const struct blk_controller *blk)
{
	uint64_t features = 1ULL << VIRTIO_BLK_F_SIZE_MAX | 1ULL << VIRTIO_BLK_F_SEG_MAX |
			    1ULL << VIRTIO_BLK_F_BLK_SIZE | 1ULL << VIRTIO_BLK_F_TOPOLOGY |
			    1ULL << VIRTIO_BLK_F_FLUSH | 1ULL << VIRTIO_BLK_F_MQ;

	if (blk->read_only)
		return features | 1ULL << VIRTIO_BLK_F_RO;
	return features | 1ULL << VIRTIO_BLK_F_WRITE_ZEROES |
	       (uint64_t)blk->info->can_unmap << VIRTIO_BLK_F_DISCARD;
}

static int set_up(struct blk_controller *blk, const struct kw_args *args, struct kw_error *err)
{
	const struct kw_bdev_user user = {
		.claimed_by = kw_vhost_claimant,
		.claim_group = kw_vhost_claimant,
		.notify = on_bdev_event,
		.context = blk,
	};

	blk->handle = kw_bdev_open(kw_arg_string(args, "dev_name"), &user, err);
	if (!blk->handle)
		return -1;
	blk->info = kw_bdev_handle_info(blk->handle);
	blk->block_size = blk->info->block_size;
	blk->read_only = kw_arg_bool(args, "readonly") || blk->info->read_only;
	blk->core.features = features_of(blk);
	if (kw_vhost_controller_add(&blk->core, args, KW_RECORD_VHOST_BLK, true, err) < 0)
		return -1;
	/* If this fails, the name stays as it was given. */
	kw_record_set(blk->core.record, "dev_name", kw_bdev_reference(blk->info), err);
	return 0;
}

static json_t *create_controller(const struct kw_args *args, struct kw_error *err)
{
	struct blk_controller *blk = malloc(sizeof(*blk));

	if (!blk)
		return kw_rpc_fail(err, -ENOMEM, "no memory for a controller");
	*blk = (struct blk_controller){
		.core.ops = &blk_ops,
		.handle_users = 1,
		.close_handle.run = close_handle,
	};
	if (set_up(blk, args, err) == 0)
		return json_true();
	destroy(&blk->core);
	return kw_vhost_rpc_failure(err);
}

static json_t *get_transports(const struct kw_args *args, struct kw_error *err)
{
	return json_pack("[{s:s}]", "name", TRANSPORT);
}

static json_t *create_transport(const struct kw_args *args, struct kw_error *err)
{
	return kw_rpc_fail(err, -EEXIST, TRANSPORT " is built in, and needs no creating");
}

static const struct kw_rpc_param create_params[] = {
	KW_VHOST_NAME_PARAM,
	{"dev_name", KW_PARAM_STRING, "#2", "The bdev", .required = true},
	KW_VHOST_CPUMASK_PARAM,
	{"readonly", KW_PARAM_BOOL, "-r", .help = "Refuse writes"},
	KW_IGNORED("packed_ring", BOOL, "-p --packed-ring --packed_ring",
		   "Offer packed rings; guests use split ones"),
	KW_IGNORED("packed_ring_recovery", BOOL, "wire", "Recover packed rings"),
	{"transport", KW_PARAM_STRING, .help = "How guests reach it", .choices = TRANSPORT},
	{0},
};

static const struct kw_rpc_param get_transports_params[] = {
	{"name", KW_PARAM_STRING, .help = "Only this transport", .choices = TRANSPORT},
	{0},
};

static const struct kw_rpc_param create_transport_params[] = {
	{"name", KW_PARAM_STRING, "#1", "The transport", .required = true, .choices = TRANSPORT},
	{0},
};

static const struct kw_rpc_method blk_methods[] = {
	{
		.name = "vhost_create_blk_controller",
		.aliases = "construct_vhost_blk_controller",
		.help = "Serve a bdev to local guests as a virtio-blk disk",
		.params = create_params,
		.handler = create_controller,
	},
	{
		.name = "virtio_blk_get_transports",
		.help = "List the transports of virtio-blk",
		.result = "`[{name}]`",
		.params = get_transports_params,
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_transports,
	},
	{
		.name = "virtio_blk_create_transport",
		.help = "Fails as in SPDK, since the only transport exists from the start",
		.params = create_transport_params,
		.handler = create_transport,
	},
};

KW_RPC_REGISTER(blk_methods)
