/* What a virtio-blk request means. */
#include "vhost/blk.h"

/* A RAM disk copies a request in one go, while the reactor's other queues wait. */
#define MAX_TRANSFER (32 * KW_MIB)
#define IS_SUBMITTED (-1)

static void answer(struct kw_blk_request *request, uint8_t status, uint32_t data_length)
{
	*request->status = status;
	kw_vhost_complete(&request->core, data_length + sizeof(status));
}

static void on_io_done(struct kw_io *io, kw_status status)
{
	struct kw_blk_request *request = KW_CONTAINER_OF(io, struct kw_blk_request, io);

	if (kw_unlikely(status != NVME_SC_SUCCESS))
		answer(request, VIRTIO_BLK_S_IOERR, 0);
	else
		answer(request, VIRTIO_BLK_S_OK,
		       io->type == KW_IO_READ ? request->core.chain.writable.length : 0);
}

/* Closing the channel cancels what a guest that has gone leaves behind. */
static kw_status is_still_wanted(const struct kw_sender *sender)
{
	const struct kw_blk_request *request =
		KW_CONTAINER_OF(sender, struct kw_blk_request, sender);

	return kw_vhost_has_lost_data(&request->core) ? NVME_SC_ABORT_QUEUE : NVME_SC_SUCCESS;
}

/* The functions from here on return a virtio status, or IS_SUBMITTED. */

static inline int submit(struct kw_blk_session *session, struct kw_blk_request *request,
			 enum kw_io_type type, uint16_t flags, uint64_t sector,
			 uint32_t sector_count)
{
	struct kw_io *io = &request->io;
	uint32_t per_block = session->sectors_per_block;

	if (type != KW_IO_READ && type != KW_IO_FLUSH) {
		if (kw_unlikely(session->read_only))
			return VIRTIO_BLK_S_IOERR;
		/* A guest that cannot flush takes every answer to mean that the data is safe. */
		if (kw_unlikely(!(session->core.features & 1ULL << VIRTIO_BLK_F_FLUSH)) &&
		    type != KW_IO_UNMAP)
			flags |= KW_IO_FUA;
	}
	if (per_block > 1) {
		if (kw_unlikely(sector % per_block != 0 || sector_count % per_block != 0))
			return VIRTIO_BLK_S_IOERR;
		sector /= per_block;
		sector_count /= per_block;
	}
	if (kw_unlikely(!session->channel))
		return VIRTIO_BLK_S_IOERR;
	if (kw_unlikely(!io->done)) {
		io->done = on_io_done;
		io->sender = &request->sender;
		request->sender = (struct kw_sender){request->core.queue, is_still_wanted};
	}
	io->type = type;
	io->flags = flags;
	io->offset_blocks = sector;
	io->block_count = sector_count;

	kw_status status = kw_bdev_submit(session->channel, io);

	if (status != KW_STATUS_PENDING)
		on_io_done(io, status);
	return IS_SUBMITTED;
}

static inline int transfer(struct kw_blk_session *session, struct kw_blk_request *request,
			   enum kw_io_type type, uint64_t sector)
{
	const struct kw_vhost_chain *chain = &request->core.chain;
	const struct kw_vhost_buffers *data =
		type == KW_IO_READ ? &chain->writable : &chain->readable;

	/* Data that faces the wrong way must not pass for a transfer of nothing. */
	if (kw_unlikely(data->length != chain->readable.length + chain->writable.length ||
			data->length % KW_BLK_SECTOR_SIZE != 0 || data->length > MAX_TRANSFER))
		return VIRTIO_BLK_S_IOERR;
	request->io.iov = data->iov;
	request->io.iov_count = data->count;
	return submit(session, request, type, 0, sector, data->length / KW_BLK_SECTOR_SIZE);
}

static int clear_range(struct kw_blk_session *session, struct kw_blk_request *request,
		       enum kw_io_type type)
{
	struct kw_vhost_buffers *ranges = &request->core.chain.readable;
	uint32_t known_flags = type == KW_IO_UNMAP ? 0 : VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP;
	int feature = type == KW_IO_UNMAP ? VIRTIO_BLK_F_DISCARD : VIRTIO_BLK_F_WRITE_ZEROES;
	struct virtio_blk_discard_write_zeroes range;

	if (!kw_vhost_take_header(ranges, &range, sizeof(range)) || session->read_only)
		return VIRTIO_BLK_S_IOERR;
	if (ranges->length > 0 || range.flags & ~known_flags ||
	    !(session->core.controller->features >> feature & 1))
		return VIRTIO_BLK_S_UNSUPP;
	if (range.num_sectors > KW_BLK_MAX_RANGE_SECTORS)
		return VIRTIO_BLK_S_IOERR;
	return submit(session, request, type, range.flags ? KW_IO_MAY_UNMAP : 0, range.sector,
		      range.num_sectors);
}

static int give_serial(struct kw_blk_session *session, struct kw_blk_request *request)
{
	const struct kw_vhost_buffers *data = &request->core.chain.writable;
	uint32_t length = KW_MIN(data->length, sizeof(session->serial));

	kw_iov_scatter(&(struct kw_iov_cursor){data->iov}, session->serial, length);
	answer(request, VIRTIO_BLK_S_OK, length);
	return IS_SUBMITTED;
}

static inline int execute(struct kw_blk_session *session, struct kw_blk_request *request)
{
	struct virtio_blk_outhdr header;

	if (kw_unlikely(
		    !kw_vhost_take_header(&request->core.chain.readable, &header, sizeof(header))))
		return VIRTIO_BLK_S_IOERR;
	if (header.type == VIRTIO_BLK_T_IN)
		return transfer(session, request, KW_IO_READ, header.sector);
	if (header.type == VIRTIO_BLK_T_OUT)
		return transfer(session, request, KW_IO_WRITE, header.sector);
	request->io.iov = NULL;
	request->io.iov_count = 0;
	switch (header.type) {
	case VIRTIO_BLK_T_FLUSH:
		return submit(session, request, KW_IO_FLUSH, 0, 0, 0);
	case VIRTIO_BLK_T_DISCARD:
		return clear_range(session, request, KW_IO_UNMAP);
	case VIRTIO_BLK_T_WRITE_ZEROES:
		return clear_range(session, request, KW_IO_WRITE_ZEROES);
	case VIRTIO_BLK_T_GET_ID:
		return give_serial(session, request);
	default:
		return VIRTIO_BLK_S_UNSUPP;
	}
}

void kw_blk_submit(struct kw_vhost_request *core)
{
	struct kw_blk_request *request = KW_CONTAINER_OF(core, struct kw_blk_request, core);

	request->status = kw_vhost_take_last_byte(&core->chain.writable);
	if (kw_unlikely(!request->status)) {
		kw_vhost_reject(core, "a request has no room for its status");
		return;
	}

	int status = execute(KW_CONTAINER_OF(core->session, struct kw_blk_session, core), request);

	if (kw_unlikely(status != IS_SUBMITTED))
		answer(request, status, 0);
}

void kw_blk_prefetch(const struct kw_vhost_request *core)
{
	const struct kw_blk_session *session =
		KW_CONTAINER_OF(core->session, struct kw_blk_session, core);
	const struct kw_vhost_buffers *readable = &core->chain.readable;
	struct virtio_blk_outhdr header;

	if (!session->channel || readable->count == 0 || readable->iov->iov_len < sizeof(header))
		return;
	memcpy(&header, readable->iov->iov_base, sizeof(header));
	/* Writes measure no faster for it. */
	if (header.type == VIRTIO_BLK_T_IN)
		kw_bdev_prefetch(session->channel, header.sector / session->sectors_per_block);
}
