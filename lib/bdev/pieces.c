/*
 * Fits I/O to a back end's limits by carrying it out in pieces: splitting, bouncing, writing zeros
 * and flushing in place of FUA.
 *
 * Pieces come from one pool per reactor. Each channel also has a small piece of its own, so it
 * always moves, however many are held by a stalled device or by the bdevs stacked above it. That
 * also means that I/O is parked only while its channel has a piece out, whose return wakes it.
 */
#include "bdev/layer.h"

#include <stdlib.h>

#define POOL_PIECES 64
#define PIECE_SEGMENTS 16
#define BOUNCE_SIZE KW_BDEV_BLOCK_SIZE_MAX
#define POOL_BOUNCE_SIZE ((size_t)POOL_PIECES * BOUNCE_SIZE)

struct piece {
	struct kw_io io;
	struct kw_io *parent;
	void *bounce;
	uint32_t bounce_size;
	struct kw_iov_cursor bounced_read; /* Where the data belongs; no `iov` if it is there. */
	struct iovec segments[PIECE_SEGMENTS];
};

struct piece_pool {
	unsigned int users;
	unsigned int free_count;
	char *bounce;
	struct piece *free[POOL_PIECES];
	struct piece pieces[POOL_PIECES];
};

struct kw_cutter {
	struct piece_pool *pool;
	unsigned int pool_pieces_held;
	bool reserve_is_out;
	TAILQ_HEAD(, kw_io) parked;
	struct piece reserve;
};

/* Kept in the back end's area of an I/O that only its pieces take to the back end. */
struct progress {
	struct kw_iov_cursor data;
	uint64_t blocks_left;
	uint32_t pieces_out;
	kw_status status;
	bool owes_flush;
	bool parked;
};

static_assert(sizeof(struct progress) <= KW_IO_BACKEND_SIZE, "progress is kept in the I/O");

static _Thread_local struct piece_pool *reactor_pool;

static struct progress *progress_of(struct kw_io *io)
{
	return (struct progress *)io->backend;
}

/* The supply of pieces */

static struct piece_pool *create_pool(void)
{
	struct piece_pool *pool = kw_lines_alloc(sizeof(*pool));

	if (!pool)
		return NULL;
	/* Not registered for DMA: that waits for devices, and this runs on a reactor. */
	pool->bounce = kw_sparse_alloc(POOL_BOUNCE_SIZE);
	if (!pool->bounce) {
		free(pool);
		return NULL;
	}
	for (size_t i = 0; i < POOL_PIECES; i++) {
		pool->pieces[i].bounce = pool->bounce + i * BOUNCE_SIZE;
		pool->pieces[i].bounce_size = BOUNCE_SIZE;
		pool->free[pool->free_count++] = &pool->pieces[i];
	}
	return pool;
}

bool kw_cutter_is_needed(const struct kw_bdev_limits *limits)
{
	return limits->max_transfer_blocks || limits->max_segments || limits->boundary_blocks ||
	       limits->buffer_alignment || limits->max_unmap_blocks || limits->max_zeroes_blocks ||
	       limits->no_write_zeroes || limits->no_fua;
}

struct kw_cutter *kw_cutter_create(const struct kw_bdev *bdev)
{
	struct kw_cutter *cutter = kw_lines_alloc(sizeof(*cutter));
	void *bounce = aligned_alloc(KW_MAX(bdev->limits.buffer_alignment, KW_CACHE_LINE),
				     bdev->info.block_size);

	if (cutter && bounce && !reactor_pool)
		reactor_pool = create_pool();
	if (!cutter || !bounce || !reactor_pool) {
		free(cutter);
		free(bounce);
		return NULL;
	}
	reactor_pool->users++;
	cutter->pool = reactor_pool;
	cutter->reserve.bounce = bounce;
	cutter->reserve.bounce_size = bdev->info.block_size;
	TAILQ_INIT(&cutter->parked);
	return cutter;
}

void kw_cutter_destroy(struct kw_cutter *cutter)
{
	struct piece_pool *pool = cutter->pool;

	if (--pool->users == 0) {
		kw_sparse_free(pool->bounce, POOL_BOUNCE_SIZE);
		free(pool);
		reactor_pool = NULL;
	}
	free(cutter->reserve.bounce);
	free(cutter);
}

static struct piece *get_piece(struct kw_cutter *cutter)
{
	struct piece_pool *pool = cutter->pool;

	/* A channel never holds more than it leaves for the others. */
	if (cutter->pool_pieces_held < pool->free_count) {
		cutter->pool_pieces_held++;
		return pool->free[--pool->free_count];
	}
	if (cutter->reserve_is_out)
		return NULL;
	cutter->reserve_is_out = true;
	return &cutter->reserve;
}

static void put_piece(struct kw_cutter *cutter, struct piece *piece)
{
	if (piece == &cutter->reserve) {
		cutter->reserve_is_out = false;
		return;
	}
	cutter->pool_pieces_held--;
	cutter->pool->free[cutter->pool->free_count++] = piece;
}

/* The limits */

static uint64_t at_most(uint64_t value, uint64_t limit)
{
	return limit != 0 && limit < value ? limit : value;
}

/* How many of the blocks one operation of the back end may cover. */
static uint64_t blocks_allowed(const struct kw_bdev_limits *limits, const struct kw_io *io)
{
	uint64_t count = io->block_count;

	if (io->type == KW_IO_UNMAP)
		return at_most(count, limits->max_unmap_blocks);
	if (io->type == KW_IO_WRITE_ZEROES)
		return at_most(count, limits->max_zeroes_blocks);
	if (limits->boundary_blocks != 0)
		count = at_most(count, limits->boundary_blocks -
					       io->offset_blocks % limits->boundary_blocks);
	return at_most(count, limits->max_transfer_blocks);
}

static bool is_aligned(const struct kw_bdev_limits *limits, const struct iovec *segment)
{
	uintptr_t bits = (uintptr_t)segment->iov_base | segment->iov_len;

	return limits->buffer_alignment == 0 || (bits & (limits->buffer_alignment - 1)) == 0;
}

static bool needs_flush(const struct kw_bdev_limits *limits, const struct kw_io *io)
{
	return (io->flags & KW_IO_FUA) && limits->no_fua && !limits->no_flush;
}

static bool fits(const struct kw_bdev_limits *limits, const struct kw_io *io)
{
	if (io->type == KW_IO_FLUSH || io->type == KW_IO_COMPARE_AND_WRITE)
		return true;
	if (needs_flush(limits, io) || blocks_allowed(limits, io) < io->block_count)
		return false;
	if (io->type == KW_IO_WRITE_ZEROES)
		return !limits->no_write_zeroes;
	if (io->type == KW_IO_UNMAP)
		return true;
	for (unsigned int i = 0; i < io->iov_count; i++) {
		if (!is_aligned(limits, &io->iov[i]))
			return false;
	}
	return at_most(io->iov_count, limits->max_segments) == io->iov_count;
}

/* Cutting one piece. Each of these may lower the piece's block count, but never to zero. */

static void use_buffer(struct piece *piece, void *buffer, uint32_t size)
{
	struct kw_io *io = &piece->io;

	io->block_count = at_most(io->block_count, size / io->channel->bdev->info.block_size);
	piece->segments[0] = (struct iovec){buffer, kw_io_bytes(io)};
	io->iov_count = 1;
}

/* False if the caller's segments do not give even one block within the limits. */
static bool use_callers_segments(struct piece *piece, struct kw_iov_cursor data)
{
	struct kw_io *io = &piece->io;
	const struct kw_bdev *bdev = io->channel->bdev;
	uint64_t max_segments = at_most(PIECE_SEGMENTS, bdev->limits.max_segments);
	uint64_t wanted = kw_io_bytes(io);
	uint64_t taken = 0;
	unsigned int count = 0;

	while (taken < wanted && count < max_segments) {
		piece->segments[count] = kw_iov_take(&data, wanted - taken);
		if (!is_aligned(&bdev->limits, &piece->segments[count]))
			break;
		taken += piece->segments[count++].iov_len;
	}
	if (count == 0 || taken < bdev->info.block_size)
		return false;

	uint64_t excess = taken % bdev->info.block_size;

	while (count > 1 && excess >= piece->segments[count - 1].iov_len)
		excess -= piece->segments[--count].iov_len;
	piece->segments[count - 1].iov_len -= excess;
	io->iov_count = count;
	io->block_count = taken / bdev->info.block_size;
	return true;
}

static void attach_data(struct piece *piece, struct kw_iov_cursor *data)
{
	struct kw_io *io = &piece->io;

	if (!use_callers_segments(piece, *data)) {
		use_buffer(piece, piece->bounce, piece->bounce_size);
		if (io->type != KW_IO_READ) {
			kw_iov_gather(piece->bounce, data, kw_io_bytes(io));
			return;
		}
		piece->bounced_read = *data;
	}
	data->offset += kw_io_bytes(io);
}

static void cut_blocks(struct piece *piece, struct kw_io *parent)
{
	const struct kw_bdev_limits *limits = &parent->channel->bdev->limits;
	struct progress *progress = progress_of(parent);
	bool writes_zeros = parent->type == KW_IO_WRITE_ZEROES && limits->no_write_zeroes;
	struct kw_io *io = &piece->io;

	io->type = writes_zeros ? KW_IO_WRITE : parent->type;
	io->flags = parent->flags & ~(limits->no_fua ? KW_IO_FUA : 0);
	io->offset_blocks = parent->offset_blocks + parent->block_count - progress->blocks_left;
	io->block_count = progress->blocks_left;
	io->block_count = blocks_allowed(limits, io);
	if (writes_zeros)
		use_buffer(piece, kw_bdev_zeros(), KW_BUFFER_MAX);
	else if (io->type == KW_IO_READ || io->type == KW_IO_WRITE || io->type == KW_IO_COMPARE)
		attach_data(piece, &progress->data);
	progress->blocks_left -= io->block_count;
}

/* An I/O's progress */

static void give_up(struct progress *progress, kw_status status)
{
	if (progress->status == NVME_SC_SUCCESS)
		progress->status = status;
	progress->blocks_left = 0;
	progress->owes_flush = false;
}

static bool wants_piece(const struct progress *progress)
{
	return progress->blocks_left > 0 || (progress->owes_flush && progress->pieces_out == 0);
}

static void take_back(struct kw_cutter *cutter, struct piece *piece, kw_status status)
{
	struct progress *progress = progress_of(piece->parent);

	if (status != NVME_SC_SUCCESS)
		give_up(progress, status);
	else if (piece->bounced_read.iov)
		kw_iov_scatter(&piece->bounced_read, piece->bounce, kw_io_bytes(&piece->io));
	progress->pieces_out--;
	put_piece(cutter, piece);
}

static void send_piece(struct kw_cutter *cutter, struct piece *piece, struct kw_io *parent)
{
	struct progress *progress = progress_of(parent);
	struct kw_bdev_channel *channel = parent->channel;

	piece->parent = parent;
	piece->bounced_read.iov = NULL;
	piece->io = (struct kw_io){
		.type = KW_IO_FLUSH,
		.iov = piece->segments,
		.done = kw_cutter_piece_done,
		.lease = parent->lease,
		.sender = parent->sender,
		.channel = channel,
	};
	if (progress->blocks_left > 0)
		cut_blocks(piece, parent);
	else
		progress->owes_flush = false;
	progress->pieces_out++;

	kw_status status = channel->bdev->ops->submit(channel, &piece->io);

	if (status != KW_STATUS_PENDING)
		take_back(cutter, piece, status);
}

/* Puts the I/O at the end of the line if it wants a piece. True if it is over. */
static bool settle(struct kw_cutter *cutter, struct kw_io *io)
{
	struct progress *progress = progress_of(io);

	if (wants_piece(progress) && !kw_io_may_go_on(io))
		give_up(progress, KW_STATUS_CANCELLED);
	if (progress->parked)
		TAILQ_REMOVE(&cutter->parked, io, link);
	progress->parked = wants_piece(progress);
	if (progress->parked)
		TAILQ_INSERT_TAIL(&cutter->parked, io, link);
	return !progress->parked && progress->pieces_out == 0;
}

static void settle_or_finish(struct kw_cutter *cutter, struct kw_io *io)
{
	if (settle(cutter, io))
		kw_channel_finish(io, progress_of(io)->status);
}

kw_status kw_cutter_submit(struct kw_cutter *cutter, struct kw_io *io)
{
	const struct kw_bdev *bdev = io->channel->bdev;
	struct progress *progress = progress_of(io);
	struct piece *piece;

	if (kw_likely(fits(&bdev->limits, io)))
		return bdev->ops->submit(io->channel, io);

	*progress = (struct progress){
		.data.iov = io->iov,
		.blocks_left = io->block_count,
		.owes_flush = needs_flush(&bdev->limits, io),
	};
	while (TAILQ_EMPTY(&cutter->parked) && wants_piece(progress) && (piece = get_piece(cutter)))
		send_piece(cutter, piece, io);
	return settle(cutter, io) ? progress->status : KW_STATUS_PENDING;
}

void kw_cutter_piece_done(struct kw_io *io, kw_status status)
{
	struct kw_channel *channel = kw_channel_of(io->channel);
	struct kw_cutter *cutter = channel->cutter;
	struct piece *piece = KW_CONTAINER_OF(io, struct piece, io);
	struct kw_io *parent = piece->parent;

	take_back(cutter, piece, status);
	settle_or_finish(cutter, parent);
	/* One piece each in turn, so that a huge I/O does not hold up the small ones. */
	while ((parent = TAILQ_FIRST(&cutter->parked))) {
		if (kw_io_may_go_on(parent)) {
			piece = get_piece(cutter);
			if (!piece)
				break;
			send_piece(cutter, piece, parent);
		}
		settle_or_finish(cutter, parent);
	}
}

void kw_cutter_cancel(struct kw_cutter *cutter)
{
	struct kw_io *io;

	while ((io = TAILQ_FIRST(&cutter->parked)))
		settle_or_finish(cutter, io);
}
