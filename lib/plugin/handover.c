/* Plugins' bdevs in a live upgrade. Only those that say so can be made again by a successor. */
#include "plugin/internal.h"

#include <errno.h>

json_t *kw_plugin_bdev_offer(const struct kw_bdev *own, struct kw_error *err)
{
	const struct keelway_bdev *bdev = kw_public_bdev(own);

	if (bdev->storage_id)
		return json_pack("{sO}", "storage_id", bdev->storage_id);
	return kw_rpc_fail(err, -ENOTSUP,
			   "bdev '%s' (%s) would lose what its plugin holds in memory; delete it "
			   "first, or restart instead",
			   own->info.name, own->ops->product_name);
}

int kw_plugin_bdev_check_storage(const struct keelway_bdev *bdev, struct kw_error *err)
{
	struct kw_bdev_info unused;
	json_t *offered = kw_bdev_offered(bdev->bdev.info.name, &unused);

	if (!offered || json_equal(json_object_get(offered, "storage_id"), bdev->storage_id))
		return 0;
	return kw_fail(err, -ESTALE,
		       "bdev '%s' would not have the storage that the running target has open, "
		       "which may have been renamed; undo that",
		       bdev->bdev.info.name);
}

static bool all_have_let_go(void *unused)
{
	bool have_all = true;

	for (struct kw_bdev *own = NULL; (own = kw_bdev_next(own));) {
		struct keelway_bdev *bdev = kw_public_bdev(own);

		if (own->ops->offer != kw_plugin_bdev_offer || !bdev->ops->let_go)
			continue;
		if (!bdev->has_let_go)
			bdev->has_let_go = bdev->ops->let_go(bdev->context);
		have_all &= bdev->has_let_go;
	}
	return have_all;
}

void kw_plugin_bdevs_let_go(pid_t successor)
{
	if (!kw_control_wait(all_have_let_go, NULL, KW_DRAIN_TIMEOUT_MS))
		kw_log(KW_LOG_WARNING, "A plugin has not let go of its storage within %d ms",
		       KW_DRAIN_TIMEOUT_MS);
}
