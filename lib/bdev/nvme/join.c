/* Whether a path may carry a disk's I/O. A mistake here would mix up two disks' data. */
#include "bdev/nvme/module.h"

#include <errno.h>
#include <string.h>

int kw_path_check_siblings(const struct kw_path *path, struct kw_error *err)
{
	struct kw_nvme_ctrlr_info info = kw_path_info(path);

	for (const struct kw_path *each = NULL; (each = kw_path_next(path->controller, each));) {
		if (!each->admitted)
			continue;
		struct kw_nvme_ctrlr_info other = kw_path_info(each);

		if (!(info.multipath & other.multipath & NVME_CTRL_CMIC_MULTI_CTRL))
			return kw_fail(err, -EINVAL,
				       "%s says that it has only one controller (CMIC), so it "
				       "cannot have a second path",
				       path->id.subnqn);
		/* For failover, SPDK's users count on targets that know nothing of each other. */
		if (path->fails_over || each->fails_over)
			continue;
		if (info.cntlid == other.cntlid && other.state == KW_NVME_LIVE)
			return kw_fail(
				err, -EINVAL,
				"the paths at %s port %s and %s port %s both have cntlid %u; "
				"give each target its own min_cntlid and max_cntlid",
				each->id.traddr, each->id.trsvcid, path->id.traddr,
				path->id.trsvcid, info.cntlid);
	}
	return 0;
}

struct kw_path_limits kw_path_limits_for(const struct kw_nvme_ctrlr_info *info,
					 const struct kw_nvme_ns *ns)
{
	return (struct kw_path_limits){
		.transfer_blocks = KW_MIN(info->max_transfer / ns->block_size, KW_NVME_BLOCKS_MAX),
		.zeroes_blocks = KW_MIN(info->max_zeroes / ns->block_size, KW_NVME_BLOCKS_MAX),
		.unmap_blocks = info->max_unmap_blocks,
	};
}

/* What the bdev has promised its users cannot be taken back. */
static bool lacks_a_command(const struct kw_bdev *bdev, const struct kw_nvme_ctrlr_info *info,
			    const struct kw_nvme_ns *ns)
{
	struct kw_path_limits limits = kw_path_limits_for(info, ns);

	return (bdev->info.can_unmap && limits.unmap_blocks == 0) ||
	       (bdev->info.unmap_zeroes && !ns->unmap_zeroes) ||
	       (bdev->info.can_compare && !info->can_compare) ||
	       (!bdev->limits.no_write_zeroes && limits.zeroes_blocks == 0);
}

const char *kw_nvme_disk_mismatch(const struct kw_nvme_disk *disk,
				  const struct kw_nvme_ctrlr_info *info,
				  const struct kw_nvme_ns *ns)
{
	if (!kw_nvme_has_identifier(ns))
		return "it has no UUID, NGUID or EUI-64 to tell that it is the same disk";
	if (!kw_nvme_identifiers_match(ns, &disk->ns))
		return "its UUID, NGUID or EUI-64 differs";
	if (ns->block_size != disk->ns.block_size || ns->block_count != disk->latest_block_count)
		return "its size or block size differs";
	if (!ns->shared || !disk->ns.shared)
		return "it is private to one controller (NMIC)";
	if (ns->read_only && !disk->ns.read_only)
		return "it is read-only";
	if (info->has_write_cache && !disk->bdev.info.has_write_cache)
		return "it has a write cache, and the bdev's users were told of none";
	if (lacks_a_command(&disk->bdev, info, ns))
		return "it lacks Compare, Write Zeroes or deallocation as the bdev offers them";
	return NULL;
}
