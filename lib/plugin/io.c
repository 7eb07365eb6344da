/* The channels and the I/O of a plugin's bdevs. */
#include "plugin/internal.h"

#include <errno.h>
#include <stdlib.h>

struct keelway_channel {
	struct keelway_bdev *bdev;
	struct kw_bdev_channel *own;
	struct kw_task *closed;
	kw_plugin_mark *mark;
	_Alignas(KW_CACHE_LINE) char private_space[];
};

/* Where a stacked bdev's I/O goes when it is forwarded. */
struct destination {
	uint64_t offset_blocks;
	const struct iovec *iov;
	uint16_t iov_count;
};

/* Only kw_stack_postpone() uses more than KW_STACK_IO_SIZE, and plugins do not. */
static_assert(KEELWAY_IO_PRIVATE_SIZE + sizeof(struct destination) <= KW_IO_BACKEND_SIZE,
	      "both are kept in the I/O");

static struct destination *destination_of(struct kw_io *io)
{
	return (struct destination *)(io->backend + KEELWAY_IO_PRIVATE_SIZE);
}

static struct kw_io *own_io(const struct keelway_io *io)
{
	return (struct kw_io *)io;
}

static bool is_stacked(const struct kw_bdev_channel *own)
{
	return kw_public_bdev(own->bdev)->stacked.base != NULL;
}

/* Channels */

static void **context_of(struct kw_bdev_channel *own)
{
	return is_stacked(own) ? kw_stack_channel_context(own) : &own->context;
}

static struct keelway_channel *start_channel(struct kw_bdev_channel *own, struct kw_error *err)
{
	struct keelway_bdev *bdev = kw_public_bdev(own->bdev);
	struct keelway_channel *channel =
		kw_lines_alloc(sizeof(*channel) + bdev->ops->channel_size);

	if (!channel) {
		kw_error_set(err, -ENOMEM, "no memory for a channel to '%s'", own->bdev->info.name);
		return NULL;
	}
	channel->bdev = bdev;
	channel->own = own;
	channel->mark = kw_reactor_plugin_mark();
	if (!bdev->ops->open_channel || bdev->ops->open_channel(channel, kw_public_error(err)) == 0)
		return channel;
	free(channel);
	return NULL;
}

static int open_channel(struct kw_bdev_channel *own, struct kw_error *err)
{
	own->context = start_channel(own, err);
	return own->context ? 0 : -1;
}

static void cancel(struct kw_bdev_channel *own)
{
	struct keelway_channel *channel = *context_of(own);

	if (is_stacked(own))
		kw_stack_cancel(own);
	if (channel && channel->bdev->ops->cancel)
		channel->bdev->ops->cancel(channel);
}

static void close_channel(struct kw_bdev_channel *own, struct kw_task *closed)
{
	struct keelway_channel *channel = *context_of(own);

	if (!channel) {
		kw_stack_close_channel(own, closed);
		return;
	}
	channel->closed = closed;
	if (channel->bdev->ops->close_channel)
		channel->bdev->ops->close_channel(channel);
	else
		keelway_channel_closed(channel);
}

/*
 * Closing takes time, and a failed open has none. So if the plugin refuses once the base's channel
 * is open, the channel stays, and each I/O asks the plugin again.
 */
static int open_stacked_channel(struct kw_bdev_channel *own, struct kw_error *err)
{
	if (kw_stack_open_channel(own, err) != 0)
		return -1;
	*context_of(own) = start_channel(own, err);
	if (!*context_of(own))
		kw_log(KW_LOG_ERROR, "A channel to bdev '%s' fails its I/O for now: %s",
		       own->bdev->info.name, err->message);
	return 0;
}

void keelway_channel_closed(struct keelway_channel *channel)
{
	if (is_stacked(channel->own))
		kw_stack_close_channel(channel->own, channel->closed);
	else
		kw_defer(channel->closed, KW_STAGE_SEND);
	free(channel);
}

struct keelway_bdev *keelway_channel_bdev(const struct keelway_channel *channel)
{
	return channel->bdev;
}

void *keelway_channel_private(struct keelway_channel *channel)
{
	return channel->private_space;
}

/* Submission and completion */

/* Also finishes what the layer expects of a compare-and-write. */
static kw_status conclude(struct kw_io *io, enum keelway_status status)
{
	switch (status) {
	case KEELWAY_OK:
		if (kw_unlikely(io->type == KW_IO_COMPARE_AND_WRITE))
			io->equal_bytes = kw_io_bytes(io);
		return NVME_SC_SUCCESS;
	case KEELWAY_IO_ERROR:
		return KW_STATUS_MEDIA(io->type == KW_IO_READ ? NVME_SC_READ_ERROR
							      : NVME_SC_WRITE_FAULT) |
		       NVME_SC_DNR;
	case KEELWAY_NO_SPACE:
		return NVME_SC_CAP_EXCEEDED | NVME_SC_DNR;
	case KEELWAY_READ_ONLY:
		return NVME_SC_NS_WRITE_PROTECTED | NVME_SC_DNR;
	case KEELWAY_MISCOMPARE:
		return KW_STATUS_MISCOMPARE | NVME_SC_DNR;
	case KEELWAY_CANCELLED:
		return KW_STATUS_CANCELLED;
	case KEELWAY_UNREACHABLE:
		return KW_STATUS_PATH(NVME_SC_HOST_PATH_ERROR);
	default:
		return NVME_SC_INTERNAL;
	}
}

static inline enum keelway_status submit_to_plugin(struct keelway_channel *channel,
						   struct kw_io *io)
{
	const void *outer = kw_mark_plugin(channel->mark, channel->bdev->ops->submit);
	enum keelway_status status = channel->bdev->ops->submit(channel, (struct keelway_io *)io);

	kw_mark_plugin(channel->mark, outer);
	return status;
}

static kw_status submit(struct kw_bdev_channel *own, struct kw_io *io)
{
	enum keelway_status status = submit_to_plugin(own->context, io);

	return status == KEELWAY_PENDING ? KW_STATUS_PENDING : conclude(io, status);
}

/* Apart, so that the usual case needs no room for an error. */
static __attribute__((noinline)) struct keelway_channel *start_late(struct kw_bdev_channel *own)
{
	struct kw_error logged_before;

	*context_of(own) = start_channel(own, &logged_before);
	return *context_of(own);
}

static kw_status submit_stacked(struct kw_bdev_channel *own, struct kw_io *io)
{
	struct keelway_channel *channel = *kw_stack_channel_context(own);

	if (kw_unlikely(!channel) && !(channel = start_late(own)))
		return conclude(io, KEELWAY_UNREACHABLE);
	*destination_of(io) = (struct destination){io->offset_blocks, io->iov, io->iov_count};

	enum keelway_status status = submit_to_plugin(channel, io);

	if (status == KEELWAY_FORWARD)
		return kw_stack_forward(own, io);
	return status == KEELWAY_PENDING ? KW_STATUS_PENDING : conclude(io, status);
}

static enum keelway_status summarise(struct kw_io *io, kw_status status)
{
	if (kw_likely(status == NVME_SC_SUCCESS))
		return KEELWAY_OK;
	/* Or a plugin that completes it later would tell the host not to try another path. */
	if ((status >> NVME_SCT_SHIFT & NVME_SCT_MASK) == NVME_SCT_PATH)
		return KEELWAY_UNREACHABLE;
	if (status == NVME_SC_CMD_ABORTED_PREMEPT)
		return KEELWAY_CANCELLED;
	for (enum keelway_status each = KEELWAY_NO_SPACE; each <= KEELWAY_CANCELLED; each++) {
		if ((conclude(io, each) | NVME_SC_DNR) == (status | NVME_SC_DNR))
			return each;
	}
	return KEELWAY_IO_ERROR;
}

kw_status kw_plugin_io_returned(struct kw_io *io, kw_status status)
{
	enum keelway_status summary = summarise(io, status);
	const struct keelway_channel *channel = *kw_stack_channel_context(io->channel);
	const void *outer = kw_mark_plugin(channel->mark, channel->bdev->ops->returned);
	enum keelway_status verdict =
		channel->bdev->ops->returned((struct keelway_io *)io, summary);

	kw_mark_plugin(channel->mark, outer);
	/* The base's own status says more, such as whether to try another path. */
	if (verdict == summary)
		return status;
	return verdict == KEELWAY_PENDING ? KW_STATUS_PENDING : conclude(io, verdict);
}

void kw_plugin_io_redirect(struct kw_io *io, struct kw_io *child)
{
	child->offset_blocks = destination_of(io)->offset_blocks;
	child->iov = destination_of(io)->iov;
	child->iov_count = destination_of(io)->iov_count;
}

static bool can_carry(const struct kw_io *io, const struct iovec *data, int count)
{
	uint64_t length = 0;

	if ((io->type != KW_IO_READ && io->type != KW_IO_WRITE) || count > UINT16_MAX)
		return false;
	for (int i = 0; i < count; i++)
		length += data[i].iov_len;
	return length == kw_io_bytes(io);
}

/* The base checks the range. */
enum keelway_status keelway_io_redirect(struct keelway_io *io, uint64_t offset,
					const struct iovec *data, int count)
{
	struct kw_io *own = own_io(io);
	uint32_t block_size = own->channel->bdev->info.block_size;

	if (!is_stacked(own->channel) || offset % block_size != 0 ||
	    (data && !can_carry(own, data, count)))
		return KEELWAY_IO_ERROR;
	*destination_of(own) = (struct destination){
		.offset_blocks = offset / block_size,
		.iov = data ? data : own->iov,
		.iov_count = data ? count : own->iov_count,
	};
	return KEELWAY_FORWARD;
}

void keelway_io_complete(struct keelway_io *io, enum keelway_status status)
{
	struct kw_io *own = own_io(io);
	kw_status result;

	if (kw_likely(status != KEELWAY_FORWARD) || !is_stacked(own->channel))
		result = conclude(own, status);
	else
		result = kw_stack_forward_late(own->channel, own);
	if (result != KW_STATUS_PENDING)
		kw_bdev_complete(own, result);
}

const struct kw_bdev_ops kw_plugin_io_ops = {
	.open_channel = open_channel,
	.submit = submit,
	.cancel = cancel,
	.close_channel = close_channel,
};

const struct kw_bdev_ops kw_plugin_stacked_io_ops = {
	.open_channel = open_stacked_channel,
	.submit = submit_stacked,
	.cancel = cancel,
	.close_channel = close_channel,
	.prepare_reference = kw_stack_prepare_reference,
};

/* What an I/O asks for */

void *keelway_io_private(struct keelway_io *io)
{
	return own_io(io)->backend;
}

struct keelway_io *keelway_io_from_private(void *private_space)
{
	return (struct keelway_io *)KW_CONTAINER_OF(private_space, struct kw_io, backend);
}

struct keelway_channel *keelway_io_channel(const struct keelway_io *io)
{
	return *context_of(own_io(io)->channel);
}

enum keelway_io_type keelway_io_get_type(const struct keelway_io *io)
{
	static const uint8_t types[] = {
		[KW_IO_READ] = KEELWAY_IO_READ,
		[KW_IO_WRITE] = KEELWAY_IO_WRITE,
		[KW_IO_FLUSH] = KEELWAY_IO_FLUSH,
		[KW_IO_UNMAP] = KEELWAY_IO_UNMAP,
		[KW_IO_WRITE_ZEROES] = KEELWAY_IO_WRITE_ZEROES,
		[KW_IO_COMPARE_AND_WRITE] = KEELWAY_IO_COMPARE_AND_WRITE,
	};

	return types[own_io(io)->type];
}

uint64_t keelway_io_offset(const struct keelway_io *io)
{
	return own_io(io)->type == KW_IO_FLUSH ? 0 : kw_io_offset_bytes(own_io(io));
}

uint64_t keelway_io_length(const struct keelway_io *io)
{
	return own_io(io)->type == KW_IO_FLUSH ? 0 : kw_io_bytes(own_io(io));
}

const struct iovec *keelway_io_data(const struct keelway_io *io, int *count)
{
	const struct kw_io *own = own_io(io);
	bool has_data = own->type == KW_IO_READ || own->type == KW_IO_WRITE ||
			own->type == KW_IO_COMPARE_AND_WRITE;

	*count = has_data ? own->iov_count : 0;
	return has_data ? own->iov : NULL;
}

const struct iovec *keelway_io_expected(const struct keelway_io *io, int *count)
{
	const struct kw_io *own = own_io(io);

	*count = 0;
	if (own->type != KW_IO_COMPARE_AND_WRITE)
		return NULL;
	for (uint64_t length = 0; length < kw_io_bytes(own); ++*count)
		length += own->expected[*count].iov_len;
	return own->expected;
}

void keelway_io_set_mismatch(struct keelway_io *io, uint64_t offset)
{
	/* The whole length would say that the blocks were equal. */
	own_io(io)->equal_bytes = KW_MIN(offset, kw_io_bytes(own_io(io)) - 1);
}

bool keelway_io_is_fua(const struct keelway_io *io)
{
	return own_io(io)->flags & KW_IO_FUA;
}

bool keelway_io_may_unmap(const struct keelway_io *io)
{
	return own_io(io)->type == KW_IO_WRITE_ZEROES && own_io(io)->flags & KW_IO_MAY_UNMAP;
}

bool keelway_io_may_start(const struct keelway_io *io)
{
	const struct kw_io *own = own_io(io);

	return !kw_bdev_is_fenced(own->channel->bdev) && kw_ticks() < kw_lease_end(own->lease);
}
