/* RPC parameters that several of the local back ends have in common. */
#pragma once

#include "bdev/backend.h"

/* clang-format off */
#define KW_BDEV_SIZE_PARAMS(size_cli, block_size_cli) \
	{"num_blocks", KW_PARAM_UINT, size_cli " mib", \
	 "Size in blocks; in MiB on the command line", .required = true}, \
	{"block_size", KW_PARAM_UINT, block_size_cli, "Bytes in a block: a multiple of 512", \
	 .required = true, .max = UINT32_MAX}, \
	{"physical_block_size", KW_PARAM_UINT, "-p", \
	 "Physical block size to report; the block size if not given", .max = UINT32_MAX}, \
	{"uuid", KW_PARAM_UUID, "-u", .help = "UUID of the bdev; random if not given"}

#define KW_BDEV_METADATA_PARAMS \
	{"md_size", KW_PARAM_UINT, "-m", "Bytes of metadata in a block", \
	 .use = KW_PARAM_UNSUPPORTED}, \
	{"dif_type", KW_PARAM_UINT, "-t", "Type of protection information", \
	 .use = KW_PARAM_UNSUPPORTED}, \
	{"dif_is_head_of_md", KW_PARAM_BOOL, "-d", "Protection information leads the metadata", \
	 .use = KW_PARAM_UNSUPPORTED}, \
	{"dif_pi_format", KW_PARAM_UINT, "-f", "Format of protection information", \
	 .use = KW_PARAM_UNSUPPORTED}
/* clang-format on */

/* Reads "name" and KW_BDEV_SIZE_PARAMS. */
static inline void kw_bdev_read_size_args(struct kw_bdev_info *info, const struct kw_args *args)
{
	info->name = kw_arg_string(args, "name");
	info->block_count = kw_arg_uint(args, "num_blocks");
	info->block_size = kw_arg_uint(args, "block_size");
	info->physical_block_size = kw_arg_uint(args, "physical_block_size");
	kw_arg_uuid(args, "uuid", info->uuid);
}
