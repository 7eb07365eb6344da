/* I/O. A reactor hands it to librbd, whose thread posts it back to that reactor when it is over. */
#include "rbd.h"

#include <assert.h>
#include <string.h>
#include <time.h>

#define COMPLAINT_INTERVAL_SECONDS 10

struct request {
	struct keelway_task task;
	struct keelway_reactor *reactor;
	ssize_t result;
	uint64_t mismatch_offset; /* librbd counts it from the start of an object or a stripe. */
};

static_assert(sizeof(struct request) <= KEELWAY_IO_PRIVATE_SIZE, "it lives in the I/O");

static struct disk *disk_of(const struct keelway_channel *channel)
{
	return keelway_bdev_context(keelway_channel_bdev(channel));
}

/* Completing */

static enum keelway_status status_of(struct keelway_io *io, const struct request *request)
{
	switch (request->result) {
	case -EILSEQ:
		if (keelway_io_get_type(io) != KEELWAY_IO_COMPARE_AND_WRITE)
			return KEELWAY_IO_ERROR;
		keelway_io_set_mismatch(io, request->mismatch_offset % COMPARE_AND_WRITE_BYTES);
		return KEELWAY_MISCOMPARE;
	case -ETIMEDOUT:
	case -ESHUTDOWN: /* The cluster has blocklisted this client. */
		return KEELWAY_UNREACHABLE;
	case -ENOSPC:
	case -EDQUOT:
		return KEELWAY_NO_SPACE;
	case -EROFS:
		return KEELWAY_READ_ONLY;
	default:
		return request->result < 0 ? KEELWAY_IO_ERROR : KEELWAY_OK;
	}
}

static void complete(struct keelway_task *task)
{
	struct request *request = CONTAINER_OF(task, struct request, task);
	struct keelway_io *io = keelway_io_from_private(request);

	keelway_io_complete(io, status_of(io, request));
}

static void complain(struct disk *disk, int error)
{
	time_t now = time(NULL) / COMPLAINT_INTERVAL_SECONDS;

	if (atomic_exchange(&disk->last_complaint, now) != now)
		keelway_log(KEELWAY_LOG_ERROR, "I/O to image %s/%s fails: %s", disk->pool_name,
			    disk->image_name,
			    error == ESHUTDOWN ? "Ceph has blocklisted this client; connect anew"
					       : strerror(error));
}

/* On a thread of Ceph's. */
static void on_answer(rbd_completion_t completion, void *context)
{
	struct keelway_io *io = context;
	struct request *request = keelway_io_private(io);

	request->result = rbd_aio_get_return_value(completion);
	rbd_aio_release(completion);
	/* librbd cuts a read short at the end of an image that has just shrunk. */
	if (keelway_io_get_type(io) == KEELWAY_IO_READ && request->result >= 0 &&
	    (uint64_t)request->result != keelway_io_length(io))
		request->result = -EIO;
	if (request->result < 0 && request->result != -EILSEQ)
		complain(disk_of(keelway_io_channel(io)), (int)-request->result);
	keelway_post(request->reactor, &request->task);
}

/* Submitting */

static const char *gather(char *block, const struct iovec *segments, int count)
{
	char *next = block;

	for (int i = 0; i < count; i++)
		next = mempcpy(next, segments[i].iov_base, segments[i].iov_len);
	return block;
}

/* librbd copies both buffers before it returns. */
static int compare_and_write(rbd_image_t image, struct keelway_io *io, rbd_completion_t completion)
{
	struct request *request = keelway_io_private(io);
	char expected_block[COMPARE_AND_WRITE_BYTES];
	char data_block[COMPARE_AND_WRITE_BYTES];
	int expected_count;
	int data_count;
	const struct iovec *expected = keelway_io_expected(io, &expected_count);
	const struct iovec *data = keelway_io_data(io, &data_count);

	return (int)rbd_aio_compare_and_write(image, keelway_io_offset(io), keelway_io_length(io),
					      gather(expected_block, expected, expected_count),
					      gather(data_block, data, data_count), completion,
					      &request->mismatch_offset, 0);
}

static int start(rbd_image_t image, struct keelway_io *io, rbd_completion_t completion)
{
	uint64_t offset = keelway_io_offset(io);
	uint64_t length = keelway_io_length(io);
	int count;
	const struct iovec *data = keelway_io_data(io, &count);

	switch (keelway_io_get_type(io)) {
	case KEELWAY_IO_READ:
		return rbd_aio_readv(image, data, count, offset, completion);
	case KEELWAY_IO_WRITE:
		return rbd_aio_writev(image, data, count, offset, completion);
	case KEELWAY_IO_FLUSH:
		return rbd_aio_flush(image, completion);
	case KEELWAY_IO_UNMAP:
		return rbd_aio_discard(image, offset, length, completion);
	case KEELWAY_IO_WRITE_ZEROES:
		return rbd_aio_write_zeroes(
			image, offset, length, completion,
			keelway_io_may_unmap(io) ? 0 : RBD_WRITE_ZEROES_FLAG_THICK_PROVISION, 0);
	case KEELWAY_IO_COMPARE_AND_WRITE:
		return compare_and_write(image, io, completion);
	}
	return -EOPNOTSUPP;
}

enum keelway_status io_submit(struct keelway_channel *channel, struct keelway_io *io)
{
	struct disk *disk = disk_of(channel);
	struct request *request = keelway_io_private(io);
	rbd_completion_t completion;

	/* librbd would take the exclusive lock from a writer. */
	if (keelway_io_get_type(io) == KEELWAY_IO_FLUSH && disk->read_only)
		return KEELWAY_OK;
	if (keelway_io_get_type(io) != KEELWAY_IO_READ && !keelway_io_may_start(io))
		return KEELWAY_CANCELLED;
	/* librbd would write the part that fits, and report success. */
	if (keelway_io_offset(io) + keelway_io_length(io) > disk->size_bytes)
		return KEELWAY_IO_ERROR;
	*request = (struct request){.task.run = complete, .reactor = keelway_this_reactor()};
	if (rbd_aio_create_completion(io, on_answer, &completion) < 0)
		return KEELWAY_IO_ERROR;

	int result = start(disk->image, io, completion);

	if (result >= 0)
		return KEELWAY_PENDING;
	rbd_aio_release(completion);
	request->result = result;
	return status_of(io, request);
}
