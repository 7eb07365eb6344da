/* Every operation on a file, done with calls that block. Only the workers run this. */
#include "bdev/file/file.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <unistd.h>

static int result_of(int returned)
{
	return returned < 0 ? -errno : 0;
}

static bool is_stale(const struct kw_io *io)
{
	return kw_file_has_stale_io(&io, 1);
}

static int transfer(const struct kw_io *io, const struct iovec *iov, int iov_count, uint64_t offset,
		    uint64_t length)
{
	int fd = kw_file_of(io->channel->bdev)->fd;
	bool is_read = io->type == KW_IO_READ;
	struct iovec rest;
	uint64_t done = 0;
	const struct iovec *next = iov;

	while (done < length) {
		if (is_stale(io))
			return -ECANCELED;
		off_t position = (off_t)(offset + done);
		ssize_t moved = is_read ? preadv(fd, next, iov_count, position)
					: pwritev(fd, next, iov_count, position);

		if (moved < 0 && errno == EINTR)
			continue;
		/* Nothing to read means that someone has truncated the file. */
		if (moved <= 0)
			return moved < 0 ? -errno : -EIO;
		done += moved;
		if (done < length) {
			struct kw_iov_cursor cursor = {.iov = iov, .offset = done};

			rest = kw_iov_take(&cursor, length - done);
			next = &rest;
			iov_count = 1;
		}
	}
	return 0;
}

static int write_zeros(const struct kw_io *io, uint64_t offset, uint64_t length)
{
	int result = 0;

	for (uint64_t done = 0; result == 0 && done < length; done += (uint64_t)KW_BUFFER_MAX) {
		struct iovec zeros = {kw_bdev_zeros(),
				      KW_MIN(length - done, (uint64_t)KW_BUFFER_MAX)};

		result = transfer(io, &zeros, 1, offset + done, zeros.iov_len);
	}
	return result;
}

static int allocate(const struct kw_io *io, int mode, uint64_t offset, uint64_t length)
{
	int fd = kw_file_of(io->channel->bdev)->fd;

	if (is_stale(io))
		return -ECANCELED;
	return result_of(fallocate(fd, mode | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)length));
}

/* EINVAL is a block device's answer to a range that is not made of its own sectors. */
static bool is_unsupported(int result)
{
	return result == -EOPNOTSUPP || result == -EINVAL;
}

/* On a block device both modes give zeros too: the second is the same as BLKZEROOUT. */
static int zero(const struct kw_io *io, bool may_unmap, uint64_t offset, uint64_t length)
{
	int result = -EOPNOTSUPP;

	if (may_unmap)
		result = allocate(io, FALLOC_FL_PUNCH_HOLE, offset, length);
	if (is_unsupported(result))
		result = allocate(io, FALLOC_FL_ZERO_RANGE, offset, length);
	if (is_unsupported(result))
		result = write_zeros(io, offset, length);
	return result;
}

/* Leaves sectors that are only partly in the range. */
static int discard(const struct kw_file *file, uint64_t offset, uint64_t length)
{
	uint64_t start = kw_round_up(offset, file->sector_size);
	uint64_t end = (offset + length) / file->sector_size * file->sector_size;
	uint64_t range[2] = {start, end - start};

	if (start >= end)
		return 0;

	int result = result_of(ioctl(file->fd, BLKDISCARD, range));

	/* A device may find out late that it cannot, and discarding is only advice. */
	return result == -EOPNOTSUPP ? 0 : result;
}

static int operate(const struct kw_file *file, const struct kw_io *io)
{
	uint64_t offset = kw_io_offset_bytes(io);
	uint64_t length = kw_io_bytes(io);

	switch (io->type) {
	case KW_IO_COMPARE: /* The layer emulates these. */
	case KW_IO_COMPARE_AND_WRITE:
	case KW_IO_COPY:
		return -EOPNOTSUPP;
	case KW_IO_READ:
	case KW_IO_WRITE:
		return transfer(io, io->iov, io->iov_count, offset, length);
	case KW_IO_UNMAP:
		if (!file->is_device)
			return zero(io, true, offset, length);
		return is_stale(io) ? -ECANCELED : discard(file, offset, length);
	case KW_IO_WRITE_ZEROES:
		return zero(io, io->flags & KW_IO_MAY_UNMAP, offset, length);
	case KW_IO_FLUSH:
		break;
	}
	return 0;
}

/*
 * Linux reports a failed write-back to one caller, and forgets the data. Any other sync, whether
 * later or at the same time, would then succeed and vouch for writes that are gone.
 */
static int sync_in_turn(struct kw_file *file)
{
	uint64_t begun_before = file->syncs_begun;
	int result = 0;

	pthread_mutex_lock(&file->sync_lock);
	/* One that began while we waited has covered our writes too. */
	if (file->syncs_begun == begun_before) {
		file->syncs_begun++;
		result = result_of(fdatasync(file->fd));
	}
	if (result < 0 && !file->lost_writes)
		kw_log(KW_LOG_ERROR,
		       "bdev '%s': cached writes to %s may be lost (%s); every flush and FUA will "
		       "fail until the bdev is deleted and created again",
		       file->bdev.info.name, file->filename, kw_strerror(result));
	if (result < 0)
		file->lost_writes = true;
	if (result == 0 && file->lost_writes)
		result = -EIO;
	pthread_mutex_unlock(&file->sync_lock);
	return result;
}

int kw_file_execute(const struct kw_io *io)
{
	struct kw_file *file = kw_file_of(io->channel->bdev);
	int result = operate(file, io);

	/* A read-only file system may have no way to sync. */
	if (result < 0 || !kw_file_must_sync(io) || file->bdev.info.read_only)
		return result;
	return kw_file_is_bare_drive(file) ? result_of(fdatasync(file->fd)) : sync_in_turn(file);
}
