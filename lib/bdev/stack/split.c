/* Partitions of equal size. Nothing about them is written to the base. */
#include "bdev/stack/plan.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <uuid/uuid.h>

#define PARTITIONS_MAX 4096

/* One allocation, whose address names the shared claim for as long as any partition holds it. */
struct partitions {
	unsigned int references;
	struct kw_stacked each[];
};

static void release(struct partitions *partitions)
{
	if (--partitions->references == 0)
		free(partitions);
}

static void destroy(struct kw_bdev *bdev)
{
	struct kw_stacked *partition = kw_stacked_of(bdev);

	kw_stack_close(partition);
	release((struct partitions *)partition->claim_group);
}

static json_t *describe(const struct kw_bdev *bdev)
{
	const struct kw_stacked *partition = kw_stacked_of(bdev);

	return json_pack("{s:{s:s, s:I}}", "split", "base_bdev", partition->base->info.name,
			 "offset_blocks", (json_int_t)partition->offset_blocks);
}

static const struct kw_bdev_ops split_ops = {
	KW_STACK_OPS,	      .product_name = "Split Disk", .submit = kw_stack_forward,
	.describe = describe, .destroy = destroy,
};

/* The UUID that SPDK gives the same blocks of the same base, so that hosts know them again. */
static void derive_uuid(struct kw_stacked *partition, const struct kw_bdev *base)
{
	UUID_DEFINE(space, 0x97, 0x6b, 0x89, 0x9e, 0x3e, 0x1e, 0x4d, 0x71, 0xab, 0x69, 0xc2, 0xb0,
		    0x8e, 0x9d, 0xf8, 0xb8);
	uint64_t identity[4] = {[2] = partition->offset_blocks, [3] = partition->block_count};

	memcpy(identity, base->info.uuid, sizeof(uuid_t));
	uuid_generate_sha1(partition->bdev.info.uuid, space, (const char *)identity,
			   sizeof(identity));
}

/* The size of a partition in bytes, or 0 with the error set. */
static uint64_t choose_size(const struct kw_plan *plan, const struct kw_bdev_info *base,
			    struct kw_error *err)
{
	uint64_t count = kw_plan_uint(plan, "split_count");
	uint64_t size = kw_plan_uint(plan, "split_size_mb") * (uint64_t)KW_MIB +
			kw_plan_uint(plan, "split_size_bytes");
	uint64_t base_size = base->block_count * base->block_size;

	if (size == 0)
		size = base->block_count / count * base->block_size;
	if (size == 0)
		kw_error_set(err, -EINVAL,
			     "split_count %" PRIu64 " is more than bdev '%s' has blocks; give less",
			     count, base->name);
	else if (size % base->block_size != 0 || size > base_size)
		kw_error_set(err, -EINVAL,
			     "a partition of %" PRIu64 " bytes is impossible on bdev '%s'; give a "
			     "multiple of %u bytes, up to %" PRIu64,
			     size, base->name, base->block_size, base_size);
	else
		return size;
	return 0;
}

/* Equal shares of a base that has grown would begin elsewhere, so the size is saved. */
static int record_size(struct kw_plan *plan, uint64_t size, struct kw_error *err)
{
	uint64_t unit = size % (uint64_t)KW_MIB == 0 ? KW_MIB : 1;

	if (kw_plan_uint(plan, "split_size_bytes") != 0)
		return 0;
	return kw_record_set(plan->record, unit == 1 ? "split_size_bytes" : "split_size_mb",
			     json_integer((json_int_t)(size / unit)), err);
}

static int add_partitions(struct kw_plan *plan, const struct kw_bdev *base, uint64_t count,
			  uint64_t blocks_each, struct kw_error *err)
{
	struct partitions *all = calloc(1, sizeof(*all) + count * sizeof(all->each[0]));
	char name[KW_BDEV_NAME_MAX + 32];
	int result = 0;

	if (!all)
		return kw_fail(err, -ENOMEM, "no memory for %" PRIu64 " partitions", count);
	all->references = 1;
	for (uint64_t i = 0; i < count && result == 0; i++) {
		struct kw_stacked *partition = &all->each[i];

		partition->claim_group = all;
		partition->offset_blocks = i * blocks_each;
		partition->block_count = blocks_each;
		partition->is_transparent = true;
		derive_uuid(partition, base);
		snprintf(name, sizeof(name), "%sp%" PRIu64, base->info.name, i);
		all->references++;
		result = kw_plan_add_device(plan, partition, name, err);
	}
	release(all);
	return result;
}

static int build(struct kw_plan *plan, const struct kw_bdev *base, struct kw_error *err)
{
	uint64_t size = choose_size(plan, &base->info, err);

	if (size == 0)
		return -1;

	uint64_t blocks_each = size / base->info.block_size;
	uint64_t wanted = kw_plan_uint(plan, "split_count");
	uint64_t count = KW_MIN(wanted, base->info.block_count / blocks_each);

	if (add_partitions(plan, base, count, blocks_each, err) < 0)
		return -1;
	if (count < wanted)
		kw_log(KW_LOG_WARNING,
		       "bdev '%s' has room for only %" PRIu64 " of its %" PRIu64 " partitions",
		       base->info.name, count, wanted);
	return record_size(plan, size, err);
}

static bool gives_name(const struct kw_plan *plan, const char *name)
{
	size_t length = strlen(plan->name);
	char number[24];

	if (strncmp(name, plan->name, length) != 0 || name[length] != 'p')
		return false;

	uint64_t index = strtoull(name + length + 1, NULL, 10);

	snprintf(number, sizeof(number), "%" PRIu64, index);
	return strcmp(name + length + 1, number) == 0 && index < kw_plan_uint(plan, "split_count");
}

static const struct kw_plan_kind split_kind = {
	.method = "bdev_split_create",
	.base_param = "base_bdev",
	.ops = &split_ops,
	.build = build,
	.gives_name = gives_name,
};

/* SPDK's clients expect one code from these methods, and the cause as text. */
static json_t *refuse(struct kw_error *err)
{
	kw_error_prefix(err, "%s", kw_strerror(err->code));
	err->code = KW_RPC_INVALID_PARAMS;
	return NULL;
}

static json_t *create_split(const struct kw_args *args, struct kw_error *err)
{
	if (kw_arg_uint(args, "split_size_mb") != 0 && kw_arg_uint(args, "split_size_bytes") != 0)
		return kw_rpc_fail(err, KW_RPC_INVALID_PARAMS,
				   "split_size_mb and split_size_bytes are both given; give one");

	const struct kw_plan *plan =
		kw_plan_create(&split_kind, kw_arg_string(args, "base_bdev"), args, err);

	if (!plan)
		return refuse(err);

	json_t *names = json_array();

	for (const struct kw_stacked *each = NULL; (each = kw_plan_next_device(plan, each));)
		json_array_append_new(names, json_string(each->bdev.info.name));
	return names;
}

static struct kw_plan *find_split(const char *base_name, struct kw_error *err)
{
	const struct kw_bdev *base = kw_bdev_find(base_name, NULL, err);

	for (const struct kw_bdev *each = NULL; (each = kw_bdev_next(each));) {
		if (each->ops == &split_ops && kw_stacked_of(each)->base == base)
			return kw_stacked_of(each)->plan;
	}

	struct kw_plan *plan = kw_plan_find(&split_kind, base_name, err);

	/* A partition's name does not stand for its neighbours. */
	if (plan && strcmp(plan->name, base_name) == 0)
		return plan;
	kw_error_set(err, -ENOENT, "base_bdev '%s' has not been split", base_name);
	return NULL;
}

static json_t *delete_split(const struct kw_args *args, struct kw_error *err)
{
	json_t *result = kw_plan_delete(find_split(kw_arg_string(args, "base_bdev"), err), err);

	return result ? result : refuse(err);
}

static const struct kw_rpc_param create_params[] = {
	{"base_bdev", KW_PARAM_STRING, "#1", "Name or UUID of the bdev to divide", .required = true,
	 .min = 1, .max = KW_BDEV_NAME_MAX},
	{"split_count", KW_PARAM_UINT, "#2", "Number of partitions; fewer if they do not all fit",
	 .required = true, .min = 1, .max = PARTITIONS_MAX},
	{"split_size_mb", KW_PARAM_UINT, "-s", "MiB in each; equal shares of the base if 0",
	 .max = INT64_MAX / (uint64_t)KW_MIB},
	{"split_size_bytes", KW_PARAM_UINT, .help = "Bytes in each, in place of `split_size_mb`",
	 .max = INT64_MAX},
	{0},
};

static const struct kw_rpc_param delete_params[] = {
	{"base_bdev", KW_PARAM_STRING, "#1", "Name or UUID of the divided bdev", .required = true},
	{0},
};

static const struct kw_rpc_method split_methods[] = {
	{
		.name = "bdev_split_create",
		.aliases = "construct_split_vbdev",
		.help = "Divide a bdev into partitions of equal size",
		.result = "The partitions' names; none if the base does not exist yet",
		.params = create_params,
		.output = KW_PRINT_LIST,
		.handler = create_split,
	},
	{
		.name = "bdev_split_delete",
		.aliases = "destruct_split_vbdev",
		.help = "Delete a bdev's partitions, leaving their data on it",
		.params = delete_params,
		.handler = delete_split,
	},
};

KW_RPC_REGISTER(split_methods)
