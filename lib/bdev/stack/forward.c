/*
 * The way of an I/O from a stacked bdev to its base, as a child I/O that shares its buffers.
 *
 * Children come from one pool per reactor. Each channel also has one of its own, so it always
 * moves, and I/O waits for a child only while its channel has one out, whose return wakes it.
 */
#include "bdev/layer.h"
#include "bdev/stack/stack.h"

#include <errno.h>
#include <stdlib.h>

#define POOL_CHILDREN 16384
/* Nothing announces that a host has given up or that a bdev has been fenced. */
#define REVIEW_PERIOD_MS 100

struct child {
	struct kw_io *parent;
	struct child *next_free;
	struct kw_io io;
};

/* Resident only as far as it has been used. */
struct child_pool {
	unsigned int users;
	unsigned int out_count;
	struct child *free;
	struct child children[POOL_CHILDREN];
};

struct stack_channel {
	struct kw_bdev_channel *base; /* NULL once it is closing. */
	struct child_pool *pool;
	unsigned int pool_children_held;
	bool reserve_is_out;
	bool base_has_closed;
	struct kw_io_list waiting; /* For a child. */
	struct kw_io_list postponed;
	void *device_context;
	struct kw_task base_closed;
	struct kw_task *closed;
	struct child reserve;
};

struct postponement {
	struct kw_timer timer;
	uint64_t due_ticks;
	kw_status (*resume)(struct kw_bdev_channel *channel, struct kw_io *io);
};

static_assert(KW_STACK_IO_SIZE + sizeof(struct postponement) <= KW_IO_BACKEND_SIZE,
	      "it is kept in the I/O");

static _Thread_local struct child_pool *reactor_pool;

static struct stack_channel *stack_channel_of(const struct kw_bdev_channel *channel)
{
	return channel->context;
}

/* The supply of children */

static inline struct child *get_child(struct stack_channel *own)
{
	struct child_pool *pool = own->pool;
	struct child *child = pool->free;

	/* A channel never holds more than it leaves for the others. */
	if (kw_unlikely(own->pool_children_held + pool->out_count >= POOL_CHILDREN)) {
		child = own->reserve_is_out ? NULL : &own->reserve;
		own->reserve_is_out = true;
		return child;
	}
	if (kw_likely(child))
		pool->free = child->next_free;
	else
		child = &pool->children[pool->out_count];
	pool->out_count++;
	own->pool_children_held++;
	return child;
}

static inline void put_child(struct stack_channel *own, struct child *child)
{
	if (kw_unlikely(child == &own->reserve)) {
		own->reserve_is_out = false;
		return;
	}
	child->next_free = own->pool->free;
	own->pool->free = child;
	own->pool->out_count--;
	own->pool_children_held--;
}

/* Forwarding */

/* For I/O that has waited: success, or why nobody wants it now. */
static kw_status check_wanted(const struct kw_io *io)
{
	if (!kw_io_may_go_on(io))
		return KW_STATUS_CANCELLED;

	kw_status status = io->sender ? io->sender->check(io->sender) : NVME_SC_SUCCESS;

	/* Its other objections are to commands that have yet to begin. */
	if (status == NVME_SC_ABORT_QUEUE || status == NVME_SC_CMD_ABORTED_PREMEPT)
		return status;
	return NVME_SC_SUCCESS;
}

static inline kw_status hand_back(struct kw_io *io, kw_status status)
{
	const struct kw_stacked *device = kw_stacked_of(io->channel->bdev);

	return device->returned ? device->returned(io, status) : status;
}

static inline kw_status take_back(struct stack_channel *own, struct child *child, kw_status status)
{
	struct kw_io *io = child->parent;

	if (io->type >= KW_IO_COMPARE)
		io->equal_bytes = child->io.equal_bytes;
	put_child(own, child);
	return hand_back(io, status);
}

static void complete_if_over(struct kw_io *io, kw_status status)
{
	if (status != KW_STATUS_PENDING)
		kw_bdev_complete(io, status);
}

static void child_done(struct kw_io *child_io, kw_status status);

static inline kw_status send_child(struct stack_channel *own, struct child *child, struct kw_io *io)
{
	const struct kw_stacked *device = kw_stacked_of(io->channel->bdev);

	child->parent = io;
	child->io.type = io->type;
	child->io.flags = io->flags;
	child->io.iov_count = io->iov_count;
	child->io.iov = io->iov;
	child->io.offset_blocks = io->offset_blocks + device->offset_blocks;
	child->io.block_count = io->block_count;
	child->io.done = child_done;
	child->io.lease = io->lease;
	child->io.sender = io->sender;
	child->io.expected = io->expected;
	if (device->redirect)
		device->redirect(io, &child->io);

	kw_status status = kw_bdev_submit(own->base, &child->io);

	return status == KW_STATUS_PENDING ? status : take_back(own, child, status);
}

static void serve_waiting(struct stack_channel *own)
{
	struct kw_io *io;

	while ((io = TAILQ_FIRST(&own->waiting))) {
		kw_status status = check_wanted(io);
		struct child *child = status == NVME_SC_SUCCESS ? get_child(own) : NULL;

		if (status == NVME_SC_SUCCESS && !child)
			return;
		TAILQ_REMOVE(&own->waiting, io, link);
		complete_if_over(io, child ? send_child(own, child, io) : hand_back(io, status));
	}
}

static void child_done(struct kw_io *child_io, kw_status status)
{
	struct child *child = KW_CONTAINER_OF(child_io, struct child, io);
	struct kw_io *io = child->parent;
	struct stack_channel *own = stack_channel_of(io->channel);

	complete_if_over(io, take_back(own, child, status));
	serve_waiting(own);
}

kw_status kw_stack_forward(struct kw_bdev_channel *channel, struct kw_io *io)
{
	struct stack_channel *own = stack_channel_of(channel);

	if (kw_unlikely(!own->base))
		return hand_back(io, KW_STATUS_CANCELLED);

	struct child *child = kw_likely(TAILQ_EMPTY(&own->waiting)) ? get_child(own) : NULL;

	if (kw_likely(child))
		return send_child(own, child, io);
	TAILQ_INSERT_TAIL(&own->waiting, io, link);
	return KW_STATUS_PENDING;
}

kw_status kw_stack_forward_late(struct kw_bdev_channel *channel, struct kw_io *io)
{
	kw_status status = check_wanted(io);

	return status == NVME_SC_SUCCESS ? kw_stack_forward(channel, io) : hand_back(io, status);
}

unsigned int kw_stack_in_flight(const struct kw_bdev_channel *channel)
{
	const struct stack_channel *own = stack_channel_of(channel);

	return own->pool_children_held + own->reserve_is_out;
}

const void *kw_stack_borrow(struct kw_bdev_channel *channel, uint64_t offset_blocks,
			    uint32_t block_count)
{
	return kw_bdev_borrow(stack_channel_of(channel)->base,
			      offset_blocks + kw_stacked_of(channel->bdev)->offset_blocks,
			      block_count);
}

void kw_stack_end_loan(struct kw_bdev_channel *channel, uint64_t offset_blocks,
		       uint32_t block_count, bool used)
{
	kw_bdev_end_loan(stack_channel_of(channel)->base,
			 offset_blocks + kw_stacked_of(channel->bdev)->offset_blocks, block_count,
			 used);
}

void kw_stack_prefetch(struct kw_bdev_channel *channel, uint64_t offset_blocks)
{
	kw_bdev_prefetch(stack_channel_of(channel)->base,
			 offset_blocks + kw_stacked_of(channel->bdev)->offset_blocks);
}

/* Postponing */

static struct postponement *postponement_of(struct kw_io *io)
{
	return (struct postponement *)(io->backend + KW_STACK_IO_SIZE);
}

static void start_timer(struct postponement *wait, uint64_t left_ticks)
{
	uint64_t period_ticks = kw_ticks_from_ms(REVIEW_PERIOD_MS);

	kw_timer_start(&wait->timer, KW_MIN(left_ticks, period_ticks));
}

static void review_postponed(struct kw_timer *timer)
{
	struct postponement *wait = KW_CONTAINER_OF(timer, struct postponement, timer);
	struct kw_io *io = KW_CONTAINER_OF((char *)wait - KW_STACK_IO_SIZE, struct kw_io, backend);
	kw_status status = check_wanted(io);
	bool may_go_on = status == NVME_SC_SUCCESS;
	uint64_t now = kw_ticks();

	if (may_go_on && now < wait->due_ticks) {
		start_timer(wait, wait->due_ticks - now);
		return;
	}
	kw_timer_stop(timer);
	TAILQ_REMOVE(&stack_channel_of(io->channel)->postponed, io, link);
	complete_if_over(io, may_go_on ? wait->resume(io->channel, io) : status);
}

kw_status kw_stack_postpone(struct kw_io *io, uint64_t delay_ticks,
			    kw_status (*resume)(struct kw_bdev_channel *channel, struct kw_io *io))
{
	struct postponement *wait = postponement_of(io);

	*wait = (struct postponement){
		.timer.expired = review_postponed,
		.due_ticks = kw_ticks() + delay_ticks,
		.resume = resume,
	};
	start_timer(wait, delay_ticks);
	TAILQ_INSERT_TAIL(&stack_channel_of(io->channel)->postponed, io, link);
	return KW_STATUS_PENDING;
}

/* Channels */

void **kw_stack_channel_context(const struct kw_bdev_channel *channel)
{
	return &stack_channel_of(channel)->device_context;
}

static void free_channel(struct stack_channel *own)
{
	free(own);
	if (--reactor_pool->users > 0)
		return;
	kw_sparse_free(reactor_pool, sizeof(*reactor_pool));
	reactor_pool = NULL;
}

/* The base's channel and the device's drain side by side, and either may be the last. */
static void finish_if_closed(struct stack_channel *own)
{
	if (!own->base_has_closed || !own->closed)
		return;
	kw_defer(own->closed, KW_STAGE_SEND);
	free_channel(own);
}

static void on_base_closed(struct kw_task *task)
{
	struct stack_channel *own = KW_CONTAINER_OF(task, struct stack_channel, base_closed);

	own->base_has_closed = true;
	finish_if_closed(own);
}

int kw_stack_open_channel(struct kw_bdev_channel *channel, struct kw_error *err)
{
	struct stack_channel *own = kw_lines_alloc(sizeof(*own));

	if (own && !reactor_pool)
		reactor_pool = kw_sparse_alloc(sizeof(*reactor_pool));
	if (!own || !reactor_pool) {
		free(own);
		return kw_fail(err, -ENOMEM, "no memory for a channel to bdev '%s'",
			       channel->bdev->info.name);
	}
	reactor_pool->users++;
	own->pool = reactor_pool;
	own->base_closed.run = on_base_closed;
	TAILQ_INIT(&own->waiting);
	TAILQ_INIT(&own->postponed);
	own->base = kw_bdev_channel_open(kw_stacked_of(channel->bdev)->handle, err);
	if (!own->base) {
		free_channel(own);
		return -1;
	}
	channel->context = own;
	return 0;
}

void kw_stack_cancel(struct kw_bdev_channel *channel)
{
	struct stack_channel *own = stack_channel_of(channel);
	struct kw_io *io;

	/* Now, not once we have drained: that is what cancels the I/O parked further down. */
	kw_bdev_channel_close(own->base, &own->base_closed);
	own->base = NULL;
	serve_waiting(own);
	while ((io = TAILQ_FIRST(&own->postponed)))
		review_postponed(&postponement_of(io)->timer);
}

void kw_stack_close_channel(struct kw_bdev_channel *channel, struct kw_task *closed)
{
	struct stack_channel *own = stack_channel_of(channel);

	own->closed = closed;
	finish_if_closed(own);
}
