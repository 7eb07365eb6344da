/* A disk that stores nothing and reads as zeros. */
#include "bdev/params.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static kw_status submit(struct kw_bdev_channel *channel, struct kw_io *io)
{
	/* The buffer may hold another host's data. */
	for (unsigned int i = 0; io->type == KW_IO_READ && i < io->iov_count; i++)
		memset(io->iov[i].iov_base, 0, io->iov[i].iov_len);
	return NVME_SC_SUCCESS;
}

static const void *borrow(struct kw_bdev_channel *channel, uint64_t offset_blocks,
			  uint32_t block_count)
{
	return kw_bdev_zeros();
}

static void destroy(struct kw_bdev *bdev)
{
	free(bdev);
}

static const struct kw_bdev_ops null_ops = {
	.product_name = "Null disk",
	.submit = submit,
	.borrow = borrow,
	.destroy = destroy,
};

static json_t *create_null(const struct kw_args *args, struct kw_error *err)
{
	struct kw_bdev *bdev = calloc(1, sizeof(*bdev));

	if (!bdev)
		return kw_rpc_fail(err, -ENOMEM, "no memory for a null bdev");
	kw_bdev_read_size_args(&bdev->info, args);
	bdev->info.write_alignment = kw_arg_uint(args, "preferred_write_alignment");
	bdev->info.write_granularity = kw_arg_uint(args, "preferred_write_granularity");
	bdev->info.optimal_write_size = kw_arg_uint(args, "optimal_write_size");
	bdev->info.unmap_alignment = kw_arg_uint(args, "preferred_unmap_alignment");
	bdev->info.unmap_granularity = kw_arg_uint(args, "preferred_unmap_granularity");
	bdev->info.completes_inline = true;
	bdev->info.can_lend = true;
	bdev->limits.no_flush = true;
	bdev->ops = &null_ops;
	return kw_bdev_rpc_create(bdev, "bdev_null_create", args, err);
}

static json_t *delete_null(const struct kw_args *args, struct kw_error *err)
{
	return kw_bdev_rpc_delete(&null_ops, args, err);
}

static json_t *resize_null(const struct kw_args *args, struct kw_error *err)
{
	struct kw_bdev *bdev = kw_bdev_find(kw_arg_string(args, "name"), &null_ops, err);
	uint64_t size_mib = kw_arg_uint(args, "new_size");

	if (!bdev)
		return NULL;

	uint64_t block_count = size_mib * (uint64_t)KW_MIB / bdev->info.block_size;

	if (block_count < bdev->info.block_count)
		return kw_rpc_fail(err, -EINVAL,
				   "new_size %" PRIu64 " MiB is less than the %" PRIu64
				   " blocks of bdev '%s', which can only grow",
				   size_mib, (uint64_t)bdev->info.block_count, bdev->info.name);
	if (kw_bdev_record_set(bdev, "num_blocks", json_integer((json_int_t)block_count), err) < 0)
		return NULL;
	return kw_bdev_resize(bdev, block_count, err) < 0 ? NULL : json_true();
}

static const struct kw_rpc_param create_params[] = {
	{"name", KW_PARAM_STRING, "#1", "Name of the new bdev", .required = true},
	KW_BDEV_SIZE_PARAMS("#2", "#3"),
	{"preferred_write_alignment", KW_PARAM_UINT, "-a", "Hint for hosts, in blocks",
	 .max = UINT32_MAX},
	{"preferred_write_granularity", KW_PARAM_UINT, "-g", "Hint for hosts, in blocks",
	 .max = UINT32_MAX},
	{"optimal_write_size", KW_PARAM_UINT, "-s", "Hint for hosts, in blocks", .max = UINT32_MAX},
	{"preferred_unmap_alignment", KW_PARAM_UINT, "-c", "Hint for hosts, in blocks",
	 .max = UINT32_MAX},
	{"preferred_unmap_granularity", KW_PARAM_UINT, "-r", "Hint for hosts, in blocks",
	 .max = UINT32_MAX},
	KW_BDEV_METADATA_PARAMS,
	{0},
};

static const struct kw_rpc_param resize_params[] = {
	{"name", KW_PARAM_STRING, "#1", "Name or UUID of the null bdev", .required = true},
	{"new_size", KW_PARAM_UINT, "#2", "Size in MiB, no less than the present one",
	 .required = true, .max = INT64_MAX / (uint64_t)KW_MIB},
	{0},
};

static const struct kw_rpc_method null_methods[] = {
	{
		.name = "bdev_null_create",
		.aliases = "construct_null_bdev",
		.help = "Create a bdev that discards writes and reads as zeros",
		.result = "The bdev's name",
		.params = create_params,
		.output = KW_PRINT_STRING,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = create_null,
	},
	{
		.name = "bdev_null_delete",
		.aliases = "delete_null_bdev",
		.help = "Delete a null bdev",
		.params = kw_bdev_name_params,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = delete_null,
	},
	{
		.name = "bdev_null_resize",
		.help = "Grow a null bdev",
		.params = resize_params,
		.output = KW_PRINT_STRING,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = resize_null,
	},
};

KW_RPC_REGISTER(null_methods)
