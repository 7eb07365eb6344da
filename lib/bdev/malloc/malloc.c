/* The RAM disk. */
#include "bdev/malloc/store.h"
#include "bdev/malloc/stripe_lock.h"
#include "bdev/malloc/uncached_copy.h"
#include "bdev/params.h"
#include "handover/handover.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A stripe is a power of two of blocks, up to this size. Distant stripes share a lock. */
#define STRIPE_SIZE (64 * KW_KIB)
#define MAX_LOCKS 8192
/* Zeroing more than this would keep the reactor from its other work, so it is done in slices. */
#define ZEROING_SLICE (256 * KW_KIB)
/* Enough to set the processor's own prefetcher going. A whole page measures no faster. */
#define PREFETCH_SIZE KW_KIB
/* Whole stripes are written faster past the cache. Halves measure no faster. */
#define UNCACHED_SIZE STRIPE_SIZE

struct ram_disk {
	struct kw_bdev bdev;
	struct kw_ram_store store;
	unsigned int stripe_shift;
	uint32_t lock_mask;
	kw_stripe_lock *locks;
};

static struct ram_disk *disk_of(struct kw_bdev *bdev)
{
	return KW_CONTAINER_OF(bdev, struct ram_disk, bdev);
}

static char *address_of(const struct ram_disk *disk, uint64_t block)
{
	return disk->store.data + block * disk->bdev.info.block_size;
}

static uint64_t stripe_of(const struct ram_disk *disk, uint64_t block)
{
	return block >> disk->stripe_shift;
}

static kw_stripe_lock *lock_of(const struct ram_disk *disk, uint64_t stripe)
{
	return &disk->locks[stripe & disk->lock_mask];
}

/* Reads, writes or zeroes the blocks, holding one stripe at a time. */
static void transfer(const struct ram_disk *disk, const struct kw_io *io, uint64_t block,
		     uint64_t end)
{
	struct kw_iov_cursor data = {.iov = io->iov};

	while (block < end) {
		uint64_t stripe = stripe_of(disk, block);
		uint64_t stop = KW_MIN(end, (stripe + 1) << disk->stripe_shift);
		size_t length = (stop - block) * disk->bdev.info.block_size;
		kw_stripe_lock *lock = lock_of(disk, stripe);
		char *memory = address_of(disk, block);

		/* Starts the page walk, which the lock would otherwise hold back. */
		__builtin_prefetch(memory);
		if (io->type == KW_IO_READ) {
			kw_stripe_begin_read(lock);
			kw_iov_scatter(&data, memory, length);
			kw_stripe_end_read(lock);
		} else {
			kw_stripe_begin_write(lock);
			if (io->type != KW_IO_WRITE)
				memset(memory, 0, length);
			else if (length < (size_t)UNCACHED_SIZE)
				kw_iov_gather(memory, &data, length);
			else
				kw_gather_uncached(memory, &data, length);
			kw_stripe_end_write(lock);
		}
		block = stop;
	}
}

/* Long unmaps and write zeroes. They take turns, one slice in each pass of the reactor. */

struct zeroing {
	struct kw_io *io;
	uint64_t next_block;
	TAILQ_ENTRY(zeroing) link;
};

static_assert(sizeof(struct zeroing) <= KW_IO_BACKEND_SIZE, "it is kept in the I/O");

static _Thread_local struct kw_poller zeroing_poller;
static _Thread_local TAILQ_HEAD(, zeroing) zeroings;

static void end_zeroing(struct zeroing *zeroing, kw_status status)
{
	TAILQ_REMOVE(&zeroings, zeroing, link);
	if (TAILQ_EMPTY(&zeroings))
		kw_poller_stop(&zeroing_poller);
	kw_bdev_complete(zeroing->io, status);
}

static bool zero_one_slice(struct kw_poller *poller)
{
	struct zeroing *zeroing = TAILQ_FIRST(&zeroings);
	struct kw_io *io = zeroing->io;
	struct ram_disk *disk = disk_of(io->channel->bdev);
	uint64_t end = io->offset_blocks + io->block_count;
	uint64_t stop =
		KW_MIN(end, zeroing->next_block + ZEROING_SLICE / disk->bdev.info.block_size);

	transfer(disk, io, zeroing->next_block, stop);
	zeroing->next_block = stop;
	if (stop == end) {
		end_zeroing(zeroing, NVME_SC_SUCCESS);
	} else {
		TAILQ_REMOVE(&zeroings, zeroing, link);
		TAILQ_INSERT_TAIL(&zeroings, zeroing, link);
	}
	return true;
}

static void start_zeroing(struct kw_io *io)
{
	struct zeroing *zeroing = (struct zeroing *)io->backend;

	if (!zeroing_poller.started) {
		TAILQ_INIT(&zeroings);
		zeroing_poller = (struct kw_poller){.poll = zero_one_slice, .forbids_sleep = true};
		kw_poller_start(&zeroing_poller);
	}
	*zeroing = (struct zeroing){.io = io, .next_block = io->offset_blocks};
	TAILQ_INSERT_TAIL(&zeroings, zeroing, link);
}

static void cancel(struct kw_bdev_channel *channel)
{
	struct zeroing *zeroing;
	struct zeroing *next;

	TAILQ_FOREACH_SAFE(zeroing, &zeroings, link, next) {
		if (zeroing->io->channel == channel)
			end_zeroing(zeroing, KW_STATUS_CANCELLED);
	}
}

static kw_status submit(struct kw_bdev_channel *channel, struct kw_io *io)
{
	if (io->type == KW_IO_FLUSH)
		return NVME_SC_SUCCESS;
	if (io->type != KW_IO_READ && io->type != KW_IO_WRITE &&
	    kw_io_bytes(io) > (uint64_t)ZEROING_SLICE) {
		start_zeroing(io);
		return KW_STATUS_PENDING;
	}
	transfer(disk_of(channel->bdev), io, io->offset_blocks,
		 io->offset_blocks + io->block_count);
	return NVME_SC_SUCCESS;
}

static void prefetch(struct kw_bdev_channel *channel, uint64_t offset_blocks)
{
	const struct ram_disk *disk = disk_of(channel->bdev);
	uintptr_t start = (uintptr_t)address_of(disk, offset_blocks);

	__builtin_prefetch((const void *)lock_of(disk, stripe_of(disk, offset_blocks)), 1);
	for (uintptr_t line = start; line < start + PREFETCH_SIZE; line += KW_CACHE_LINE)
		__builtin_prefetch((const void *)line);
}

/* Loans */

static void end_reads(const struct ram_disk *disk, uint64_t first_stripe, uint64_t end_stripe)
{
	for (uint64_t stripe = first_stripe; stripe < end_stripe; stripe++)
		kw_stripe_end_read(lock_of(disk, stripe));
}

static const void *borrow(struct kw_bdev_channel *channel, uint64_t offset_blocks,
			  uint32_t block_count)
{
	const struct ram_disk *disk = disk_of(channel->bdev);
	uint64_t first = stripe_of(disk, offset_blocks);
	uint64_t last = stripe_of(disk, offset_blocks + block_count - 1);

	for (uint64_t stripe = first; stripe <= last; stripe++) {
		if (kw_unlikely(!kw_stripe_try_read(lock_of(disk, stripe)))) {
			end_reads(disk, first, stripe);
			return NULL;
		}
	}
	return address_of(disk, offset_blocks);
}

static void end_loan(struct kw_bdev_channel *channel, uint64_t offset_blocks, uint32_t block_count,
		     bool used)
{
	const struct ram_disk *disk = disk_of(channel->bdev);

	end_reads(disk, stripe_of(disk, offset_blocks),
		  stripe_of(disk, offset_blocks + block_count - 1) + 1);
}

/* Control */

static void destroy(struct kw_bdev *bdev)
{
	struct ram_disk *disk = disk_of(bdev);

	kw_ram_store_destroy(&disk->store);
	free((void *)disk->locks);
	free(disk);
}

static const struct kw_bdev_ops malloc_ops = {
	.product_name = "Malloc disk",
	.submit = submit,
	.cancel = cancel,
	.borrow = borrow,
	.end_loan = end_loan,
	.prefetch = prefetch,
	.destroy = destroy,
};

static int create_locks(struct ram_disk *disk, struct kw_error *err)
{
	const struct kw_bdev_info *info = &disk->bdev.info;
	uint32_t count = 1;

	while (info->block_size << (disk->stripe_shift + 1) <= STRIPE_SIZE)
		disk->stripe_shift++;
	while (count < MAX_LOCKS && count <= stripe_of(disk, info->block_count - 1))
		count *= 2;
	disk->lock_mask = count - 1;
	disk->locks = calloc(count, sizeof(*disk->locks));
	return disk->locks ? 0 : kw_fail(err, -ENOMEM, "no memory for a RAM disk's locks");
}

static int allocate(struct ram_disk *disk, int64_t node, struct kw_error *err)
{
	const struct kw_bdev_info *info = &disk->bdev.info;

	if (node < KW_ANY_NODE || node >= KW_RAM_MAX_NODES)
		return kw_fail(err, -EINVAL,
			       "numa_id %" PRId64 " is no NUMA node; give one, or -1 for any",
			       node);
	if (kw_bdev_check(&disk->bdev, err) < 0 || create_locks(disk, err) < 0)
		return -1;
	/* A large disk takes many seconds, which other clients should not have to wait for. */
	kw_control_unlock();

	int result = kw_ram_store_create(&disk->store, info->name,
					 info->block_count * info->block_size, (int)node, err);

	kw_control_lock();
	return result;
}

static unsigned int next_number;

static json_t *pack_number(struct kw_parcel *parcel, struct kw_error *err)
{
	return json_pack("{sI}", "next_number", (json_int_t)next_number);
}

static int unpack_number(json_t *content, struct kw_parcel *parcel, struct kw_error *err)
{
	next_number = json_integer_value(json_object_get(content, "next_number"));
	return 0;
}

/* So that a default name is not used twice. */
static struct kw_handover_part ram_disks_part = {
	.name = "ram_disks",
	.rank = KW_RANK_BDEVS,
	.pack = pack_number,
	.unpack = unpack_number,
};

KW_HANDOVER_REGISTER(ram_disks_part)

/* Writes the first free name from Malloc<first> on, and returns its number. */
static unsigned int find_free_name(char *name, size_t size, unsigned int first)
{
	struct kw_error ignored;

	for (unsigned int number = first;; number++) {
		snprintf(name, size, "Malloc%u", number);
		if (!kw_bdev_find(name, NULL, &ignored))
			return number;
	}
}

static json_t *create_malloc(const struct kw_args *args, struct kw_error *err)
{
	struct ram_disk *disk = calloc(1, sizeof(*disk));
	char default_name[32];

	if (!disk)
		return kw_rpc_fail(err, -ENOMEM, "no memory for a RAM disk");

	struct kw_bdev_info *info = &disk->bdev.info;

	kw_bdev_read_size_args(info, args);
	info->optimal_boundary = kw_arg_uint(args, "optimal_io_boundary");
	info->can_unmap = true;
	info->unmap_zeroes = true;
	info->completes_inline = true;
	info->can_lend = true;
	disk->bdev.ops = &malloc_ops;
	if (!info->name) {
		find_free_name(default_name, sizeof(default_name), next_number);
		info->name = default_name;
	}
	if (allocate(disk, kw_arg_int(args, "numa_id"), err) < 0) {
		destroy(&disk->bdev);
		return NULL;
	}
	/* Again, because another call may have taken the name while the lock was released. */
	if (info->name == default_name)
		next_number = find_free_name(default_name, sizeof(default_name), next_number) + 1;
	if (kw_ram_store_name(&disk->store, info->name, err) < 0) {
		destroy(&disk->bdev);
		return NULL;
	}
	return kw_bdev_rpc_create(&disk->bdev, "bdev_malloc_create", args, err);
}

static json_t *delete_malloc(const struct kw_args *args, struct kw_error *err)
{
	return kw_bdev_rpc_delete(&malloc_ops, args, err);
}

static const struct kw_rpc_param create_params[] = {
	{"name", KW_PARAM_STRING, "-b",
	 .help = "Name of the new bdev; Malloc0 onwards if not given"},
	KW_BDEV_SIZE_PARAMS("#1", "#2"),
	{"optimal_io_boundary", KW_PARAM_UINT, "-o", "Hint for hosts, in blocks",
	 .max = UINT32_MAX},
	{"numa_id", KW_PARAM_INT, "-n", "NUMA node to take memory from first; -1 for any",
	 .fallback = "-1"},
	KW_BDEV_METADATA_PARAMS,
	{"md_interleave", KW_PARAM_BOOL, "-i", "Keep metadata between the blocks",
	 .use = KW_PARAM_UNSUPPORTED},
	{0},
};

static const struct kw_rpc_method malloc_methods[] = {
	{
		.name = "bdev_malloc_create",
		.aliases = "construct_malloc_bdev",
		.help = "Create a RAM disk",
		.result = "The bdev's name",
		.params = create_params,
		.output = KW_PRINT_STRING,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = create_malloc,
	},
	{
		.name = "bdev_malloc_delete",
		.aliases = "delete_malloc_bdev",
		.help = "Delete a RAM disk and its data",
		.params = kw_bdev_name_params,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = delete_malloc,
	},
};

KW_RPC_REGISTER(malloc_methods)
