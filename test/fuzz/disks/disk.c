#include "disk.h"

#include "bdev/layer.h"

#define SECTOR_SIZE 512
#define LIMIT_IOPS 200000
#define LIMIT_DELAY_US 400
#define RETRY_MS 20

struct disk disks[DISK_COUNT] = {{.name = "Disk0"}, {.name = "Disk1"}};
uint8_t disk_old_pattern[DISK_PATTERN_SIZE];
uint8_t disk_new_pattern[DISK_PATTERN_SIZE];

/* Kept in the back end's area of an I/O. */
struct held {
	struct kw_reactor *reactor;
	kw_status status;
	TAILQ_ENTRY(held) link;
};

static TAILQ_HEAD(, held) held_ios = TAILQ_HEAD_INITIALIZER(held_ios);

static struct disk *disk_of(struct kw_bdev *bdev)
{
	return KW_CONTAINER_OF(bdev, struct disk, bdev);
}

/* The back end */

static size_t length_of(const struct kw_io *io)
{
	size_t length = 0;

	for (unsigned int i = 0; i < io->iov_count; i++)
		length += io->iov[i].iov_len;
	return length;
}

static void perform(const struct kw_io *io)
{
	struct disk *disk = disk_of(io->channel->bdev);
	struct kw_iov_cursor data = {.iov = io->iov};
	size_t offset = kw_io_offset_bytes(io);
	size_t length = kw_io_bytes(io);

	if (io->type == KW_IO_FLUSH)
		return;
	fuzz_require(io->offset_blocks < disk->bdev.info.block_count &&
		     io->block_count <= disk->bdev.info.block_count - io->offset_blocks);
	if (io->type == KW_IO_READ || io->type == KW_IO_WRITE)
		fuzz_require(length_of(io) == length);
	if (io->type == KW_IO_READ) {
		kw_iov_scatter(&data, disk->bytes + offset, length);
		return;
	}
	fuzz_require(!disk->bdev.info.read_only && disk->loans == 0);
	if (io->type == KW_IO_WRITE)
		kw_iov_gather(disk->bytes + offset, &data, length);
	else
		memset(disk->bytes + offset, 0, length);
	if (disk->is_patterned)
		fuzz_require(memcmp(disk->bytes + offset, disk_new_pattern + offset, length) == 0);
	disk->changes++;
	disk->dirty_start = KW_MIN(disk->dirty_start, offset);
	disk->dirty_end = KW_MAX(disk->dirty_end, offset + length);
}

static kw_status submit(struct kw_bdev_channel *channel, struct kw_io *io)
{
	struct held *held = (struct held *)io->backend;

	if (!disk_of(channel->bdev)->is_holding) {
		perform(io);
		return NVME_SC_SUCCESS;
	}
	held->reactor = kw_this_reactor();
	TAILQ_INSERT_TAIL(&held_ios, held, link);
	return KW_STATUS_PENDING;
}

static const void *borrow(struct kw_bdev_channel *channel, uint64_t offset_blocks,
			  uint32_t block_count)
{
	struct disk *disk = disk_of(channel->bdev);

	fuzz_require(offset_blocks + block_count <= disk->bdev.info.block_count);
	/* As if a writer were in the way. */
	if (offset_blocks % 8 == 7)
		return NULL;
	disk->loans++;
	return disk->bytes + offset_blocks * disk->bdev.info.block_size;
}

static void end_loan(struct kw_bdev_channel *channel, uint64_t offset_blocks, uint32_t block_count,
		     bool used)
{
	fuzz_require(disk_of(channel->bdev)->loans-- > 0);
}

static void prefetch(struct kw_bdev_channel *channel, uint64_t offset_blocks)
{
	fuzz_require(offset_blocks < channel->bdev->info.block_count);
}

static void destroy(struct kw_bdev *bdev)
{
	disk_of(bdev)->exists = false;
}

static const struct kw_bdev_ops ops = {
	.product_name = "Scripted disk",
	.submit = submit,
	.borrow = borrow,
	.end_loan = end_loan,
	.prefetch = prefetch,
	.destroy = destroy,
};

/* A disk's life */

__attribute__((constructor)) static void draw_patterns(void)
{
	static uint8_t stores[DISK_COUNT][DISK_PATTERN_SIZE];

	for (size_t i = 0; i < DISK_PATTERN_SIZE; i += sizeof(uint64_t)) {
		uint64_t word = (i + 1) * 0x9e3779b97f4a7c15;

		memcpy(disk_old_pattern + i, &word, sizeof(word));
		word = ~word;
		memcpy(disk_new_pattern + i, &word, sizeof(word));
	}
	for (size_t i = 0; i < DISK_COUNT; i++)
		disks[i].bytes = memcpy(stores[i], disk_old_pattern, sizeof(stores[i]));
}

void disk_reset(struct disk *disk)
{
	fuzz_require(disk->loans == 0);
	if (disk->dirty_start < disk->dirty_end)
		memcpy(disk->bytes + disk->dirty_start, disk_old_pattern + disk->dirty_start,
		       disk->dirty_end - disk->dirty_start);
	disk->dirty_start = SIZE_MAX;
	disk->dirty_end = 0;
	disk->is_holding = !disk->bdev.info.completes_inline;
	disk->is_patterned = true;
	disk->bdev.info.block_count = DISK_SIZE / disk->bdev.info.block_size;
}

void disk_create(struct disk *disk, uint8_t traits)
{
	bool is_inline = !(traits & (DISK_IS_SLOW | DISK_IS_PICKY));
	struct kw_error err;

	disk->bdev = (struct kw_bdev){
		.info.name = disk->name,
		.info.uuid = {0xd1, 0x5c, disk - disks},
		.info.block_size = traits & DISK_HAS_4K_BLOCKS ? KW_PAGE_SIZE : SECTOR_SIZE,
		.info.physical_block_size = KW_PAGE_SIZE,
		.info.read_only = traits & DISK_IS_READ_ONLY,
		.info.can_unmap = !(traits & DISK_CANNOT_UNMAP),
		.info.unmap_zeroes = true,
		.info.has_write_cache = !is_inline,
		.info.is_shared = traits & DISK_IS_SHARED,
		.info.completes_inline = is_inline,
		.info.can_lend = is_inline,
		.ops = &ops,
	};
	if (traits & DISK_IS_PICKY)
		disk->bdev.limits = (struct kw_bdev_limits){
			.max_transfer_blocks = 48,
			.max_segments = 3,
			.boundary_blocks = 64,
			.buffer_alignment = 4,
			.no_write_zeroes = true,
			.no_fua = true,
		};
	disk_reset(disk);
	disk->exists = true;
	kw_control_lock();
	fuzz_require(kw_bdev_register(&disk->bdev, &err) == 0);
	kw_control_unlock();
}

static bool is_registered(const struct disk *disk)
{
	return disk->exists && kw_bdev_is_registered(&disk->bdev);
}

static void unregister(struct disk *disk)
{
	kw_control_lock();
	if (is_registered(disk))
		kw_bdev_unregister(&disk->bdev);
	kw_control_unlock();
}

void disk_destroy(struct disk *disk)
{
	unregister(disk);
	one_thread_settle();
	fuzz_require(!disk->exists);
}

/* Steps */

static void complete(void *arg)
{
	struct held *held = arg;
	struct kw_io *io = KW_CONTAINER_OF(held, struct kw_io, backend);

	TAILQ_REMOVE(&held_ios, held, link);
	if (held->status == NVME_SC_SUCCESS)
		perform(io);
	kw_bdev_complete(io, held->status);
}

static void end_held_io(unsigned int position, kw_status status)
{
	struct held *held = TAILQ_FIRST(&held_ios);

	if (!held)
		return;
	while (position-- > 0 && TAILQ_NEXT(held, link))
		held = TAILQ_NEXT(held, link);
	held->status = status;
	kw_reactor_call(held->reactor, complete, held);
}

static void set_limit(const struct disk *disk, int iops)
{
	one_thread_rpc("bdev_set_qos_limit", "{'name': '%s', 'rw_ios_per_sec': %d}", disk->name,
		       iops);
}

/* The next I/Os wait for the real clock, so this is the one step that may not repeat exactly. */
static void throttle(const struct disk *disk)
{
	if (!disk->bdev.info.is_limited)
		set_limit(disk, LIMIT_IOPS);

	struct kw_rate *rate = &disk->bdev.state->qos.rates[KW_LIMIT_IOS];
	uint64_t later = kw_ticks() + kw_ticks_from_us(LIMIT_DELAY_US);

	if (rate->free_from_ticks < later)
		rate->free_from_ticks = later;
}

static void grow(struct disk *disk)
{
	struct kw_error err;

	kw_control_lock();
	fuzz_require(kw_bdev_resize(&disk->bdev, DISK_PATTERN_SIZE / disk->bdev.info.block_size,
				    &err) == 0);
	kw_control_unlock();
}

enum disk_action {
	END_IO,
	FAIL_IO,
	END_MANY,
	TOGGLE_HOLDING,
	THROTTLE,
	GROW,
	REMOVE,
};

void disks_step(struct fuzz_input *input, bool may_remove)
{
	static const kw_status failures[] = {
		NVME_SC_INTERNAL,
		NVME_SC_CAP_EXCEEDED,
		NVME_SC_NS_NOT_READY,
		NVME_SC_LBA_RANGE,
		NVME_SC_RESERVATION_CONFLICT,
		KW_STATUS_CANCELLED,
		KW_STATUS_MEDIA(NVME_SC_READ_ERROR),
		KW_STATUS_MEDIA(NVME_SC_WRITE_FAULT),
		KW_STATUS_MEDIA(NVME_SC_ACCESS_DENIED),
		KW_STATUS_MISCOMPARE,
		NVME_SC_INVALID_OPCODE,
		NVME_SC_NS_WRITE_PROTECTED,
		NVME_SC_TRAN_TPORT_ERROR,
	};
	uint8_t byte = fuzz_u8(input);
	enum disk_action action = byte % 8;
	unsigned int number = byte / 8;
	struct disk *disk = &disks[number % DISK_COUNT];

	if (action == END_IO) {
		end_held_io(number, NVME_SC_SUCCESS);
	} else if (action == FAIL_IO) {
		end_held_io(number / KW_COUNT_OF(failures),
			    failures[number % KW_COUNT_OF(failures)]);
	} else if (action == END_MANY) {
		for (unsigned int i = 0; i <= number; i++)
			end_held_io(0, NVME_SC_SUCCESS);
	} else if (action == TOGGLE_HOLDING) {
		disk->is_holding = !disk->is_holding && !disk->bdev.info.completes_inline;
	} else if (action == THROTTLE && is_registered(disk)) {
		throttle(disk);
	} else if (action == GROW && is_registered(disk)) {
		grow(disk);
	} else if (action == REMOVE && may_remove) {
		unregister(disk);
	}
}

/* Bookings stand when their limit is lifted. */
static void lift_limit(const struct disk *disk)
{
	struct kw_rate *rate = &disk->bdev.state->qos.rates[KW_LIMIT_IOS];
	uint64_t last_turn = rate->free_from_ticks;

	set_limit(disk, 0);
	rate->free_from_ticks = 0;
	while (kw_ticks() <= last_turn)
		continue;
	one_thread_skip(1);
}

bool disks_drain(void)
{
	bool worked = one_thread_step();

	one_thread_settle();
	for (struct disk *disk = disks; disk < disks + DISK_COUNT; disk++) {
		disk->is_holding = false;
		if (is_registered(disk) && disk->bdev.info.is_limited) {
			lift_limit(disk);
			worked = true;
		}
	}
	for (; !TAILQ_EMPTY(&held_ios); worked = true)
		end_held_io(0, NVME_SC_SUCCESS);
	while (one_thread_step())
		worked = true;
	/* For those who look again by timer, as PREEMPT AND ABORT does. */
	one_thread_skip(RETRY_MS);
	return worked;
}

void disk_require_pattern(const struct disk *disk, uint64_t offset, const uint8_t *data,
			  size_t length)
{
	fuzz_require(offset + length <= DISK_PATTERN_SIZE);
	if (!disk->is_patterned || memcmp(data, disk_old_pattern + offset, length) == 0)
		return;
	for (size_t done = 0, part; done < length; done += part) {
		part = KW_MIN(length - done, SECTOR_SIZE - (offset + done) % SECTOR_SIZE);
		fuzz_require(memcmp(data + done, disk_old_pattern + offset + done, part) == 0 ||
			     memcmp(data + done, disk_new_pattern + offset + done, part) == 0);
	}
}
