/*
 * Keeps every other change away from the blocks of an emulated compare-and-write: its hold.
 *
 * A bdev has one line of holds and of the changes near them, in order of arrival. An entry starts
 * when nothing ahead of it conflicts. Other changes never join the line: they only look at
 * `held_regions`. So a new hold must also wait until each channel has put what it had in flight at
 * the head of the line, which the channel says by raising its `seen_ticket`.
 *
 * The line is under `channels_lock`. A reactor only tries that lock, and comes back in its next
 * pass.
 */
#include "bdev/hold.h"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REVIEW_PERIOD_MS 10
/* An embedded reactor may stop polling, so what waits for one fails after this long. */
#define PATIENCE_MS 2000

static bool has_barrier;

static void register_barrier(void)
{
	has_barrier = syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) == 0;
}

static struct kw_bdev_state *state_of(const struct kw_channel *channel)
{
	return channel->public.bdev->state;
}

static bool is_hold(const struct kw_io *io)
{
	return io->type == KW_IO_COMPARE_AND_WRITE && kw_io_is_emulated(io);
}

static void move(struct kw_io *io, struct kw_io_list *from, struct kw_io_list *to)
{
	TAILQ_REMOVE(from, io, change_link);
	TAILQ_INSERT_TAIL(to, io, change_link);
}

/* The line. Everything here has the lock. */

static void publish_regions(struct kw_bdev_state *state)
{
	const struct kw_io *io;
	uint64_t regions = 0;

	TAILQ_FOREACH(io, &state->line, line_link)
		regions |= is_hold(io) ? kw_io_regions(io) : 0;
	atomic_store_explicit(&state->held_regions, regions, memory_order_release);
}

static void join_line(struct kw_channel *channel)
{
	struct kw_bdev_state *state = state_of(channel);
	struct kw_io *io;

	TAILQ_FOREACH(io, &channel->changes.waiting, change_link) {
		if (io->is_in_line)
			continue;
		io->is_in_line = true;
		io->ticket = is_hold(io) ? ++state->last_ticket : 0;
		TAILQ_INSERT_TAIL(&state->line, io, line_link);
	}
}

static void leave_line(struct kw_bdev_state *state, struct kw_io *io)
{
	io->is_in_line = false;
	TAILQ_REMOVE(&state->line, io, line_link);
}

static void declare_running(struct kw_channel *channel)
{
	struct kw_bdev_state *state = state_of(channel);
	uint64_t regions = atomic_load_explicit(&state->held_regions, memory_order_relaxed);
	struct kw_io *io;

	TAILQ_FOREACH(io, &channel->changes.running, change_link) {
		if (io->is_in_line || !(kw_io_regions(io) & regions))
			continue;
		io->is_in_line = true;
		TAILQ_INSERT_HEAD(&state->line, io, line_link);
	}
	channel->changes.seen_ticket = state->last_ticket;
}

/*
 * Answers for embedded reactors that have no change under way. After the barrier, either we see a
 * channel's count, or its next change sees the regions.
 */
static void excuse_idle_channels(struct kw_bdev_state *state)
{
	struct kw_channel *channel;

	TAILQ_FOREACH(channel, &state->channels, link) {
		struct kw_changes *changes = &channel->changes;

		if (!changes->is_embedded || changes->seen_ticket == state->last_ticket ||
		    !has_barrier)
			continue;
		if (state->barrier_ticket != state->last_ticket &&
		    syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) != 0)
			return;
		state->barrier_ticket = state->last_ticket;
		if (atomic_load_explicit(&changes->under_way, memory_order_acquire) == 0)
			changes->seen_ticket = state->last_ticket;
	}
}

static bool conflicts(const struct kw_io *a, const struct kw_io *b)
{
	return (is_hold(a) || is_hold(b)) && a->offset_blocks < b->offset_blocks + b->block_count &&
	       b->offset_blocks < a->offset_blocks + a->block_count;
}

/* A channel that the I/O must wait for, or NULL. */
static const struct kw_channel *find_obstacle(const struct kw_bdev_state *state,
					      const struct kw_io *io)
{
	const struct kw_channel *channel;

	for (const struct kw_io *ahead = TAILQ_FIRST(&state->line); ahead != io;
	     ahead = TAILQ_NEXT(ahead, line_link)) {
		if (conflicts(ahead, io))
			return kw_channel_of(ahead->channel);
	}
	TAILQ_FOREACH(channel, &state->channels, link) {
		if (channel->changes.seen_ticket < io->ticket)
			break;
	}
	return channel;
}

/* Success if the I/O may start, KW_STATUS_PENDING if it waits on, or else why it fails. */
static kw_status judge(const struct kw_channel *channel, const struct kw_io *io)
{
	if (!kw_io_may_go_on(io))
		return KW_STATUS_CANCELLED;
	const struct kw_channel *obstacle = find_obstacle(state_of(channel), io);

	if (!obstacle)
		return NVME_SC_SUCCESS;
	if (obstacle->changes.is_embedded &&
	    obstacle->changes.reactor != channel->changes.reactor &&
	    kw_now() > io->start_ticks + kw_ticks_from_ms(PATIENCE_MS))
		return NVME_SC_NS_NOT_READY;
	return KW_STATUS_PENDING;
}

/* True if any left the line. */
static bool sort_waiting(struct kw_channel *channel, struct kw_io_list *ready,
			 struct kw_io_list *refused)
{
	struct kw_changes *changes = &channel->changes;
	struct kw_io *io;
	struct kw_io *next;

	TAILQ_FOREACH_SAFE(io, &changes->waiting, change_link, next) {
		io->held_status = judge(channel, io);
		if (io->held_status == NVME_SC_SUCCESS) {
			move(io, &changes->waiting, ready);
		} else if (io->held_status != KW_STATUS_PENDING) {
			leave_line(state_of(channel), io);
			move(io, &changes->waiting, refused);
		}
	}
	changes->has_waiters = !TAILQ_EMPTY(&changes->waiting);
	return !TAILQ_EMPTY(refused);
}

static void nudge_others(const struct kw_channel *own, bool line_has_moved)
{
	struct kw_bdev_state *state = state_of(own);
	struct kw_channel *channel;

	TAILQ_FOREACH(channel, &state->channels, link) {
		struct kw_changes *changes = &channel->changes;
		bool has_news = changes->seen_ticket != state->last_ticket ||
				(line_has_moved && changes->has_waiters);

		if (channel != own && has_news && !atomic_exchange(&changes->is_nudged, true))
			kw_post(changes->reactor, &changes->nudge);
	}
}

static void update_line(struct kw_channel *channel, struct kw_io_list *ended,
			struct kw_io_list *ready, struct kw_io_list *refused)
{
	struct kw_bdev_state *state = state_of(channel);
	bool has_moved = !TAILQ_EMPTY(ended);
	struct kw_io *io;

	TAILQ_FOREACH(io, ended, change_link)
		leave_line(state, io);
	join_line(channel);
	publish_regions(state);
	if (channel->changes.seen_ticket != state->last_ticket) {
		declare_running(channel);
		has_moved = true;
	}
	excuse_idle_channels(state);
	if (sort_waiting(channel, ready, refused)) {
		publish_regions(state);
		has_moved = true;
	}
	nudge_others(channel, has_moved);
}

/* A channel's turn */

static void start(struct kw_channel *channel, struct kw_io *io)
{
	kw_change_count(channel, 1);
	TAILQ_INSERT_TAIL(&channel->changes.running, io, change_link);
	if (is_hold(io)) {
		kw_emulation_has_hold(io);
		return;
	}
	kw_status status = kw_channel_dispatch(channel, io);

	if (status != KW_STATUS_PENDING)
		kw_channel_finish(io, status);
}

static struct kw_io *take_first(struct kw_io_list *list)
{
	struct kw_io *io = TAILQ_FIRST(list);

	if (io)
		TAILQ_REMOVE(list, io, change_link);
	return io;
}

static void review(struct kw_task *task)
{
	struct kw_channel *channel = KW_CONTAINER_OF(task, struct kw_channel, changes.review);
	struct kw_changes *changes = &channel->changes;
	struct kw_io_list ended = TAILQ_HEAD_INITIALIZER(ended);
	struct kw_io_list ready = TAILQ_HEAD_INITIALIZER(ready);
	struct kw_io_list refused = TAILQ_HEAD_INITIALIZER(refused);
	struct kw_io *io;

	if (pthread_mutex_trylock(&state_of(channel)->channels_lock) != 0) {
		kw_hold_review(channel);
		return;
	}
	TAILQ_CONCAT(&ended, &changes->ended, change_link);
	update_line(channel, &ended, &ready, &refused);
	pthread_mutex_unlock(&state_of(channel)->channels_lock);

	/* Nothing announces that a lease or our patience has run out. */
	if (TAILQ_EMPTY(&changes->waiting))
		kw_timer_stop(&changes->timer);
	else if (!changes->timer.started)
		kw_timer_start(&changes->timer, kw_ticks_from_ms(REVIEW_PERIOD_MS));
	while ((io = take_first(&ready)))
		start(channel, io);
	while ((io = take_first(&ended)))
		kw_channel_deliver(io, io->held_status);
	while ((io = take_first(&refused))) {
		if (is_hold(io))
			kw_emulation_give_up(io);
		kw_channel_deliver(io, io->held_status);
	}
}

void kw_hold_review(struct kw_channel *channel)
{
	kw_defer(&channel->changes.review, KW_STAGE_SUBMIT);
}

static void on_timer(struct kw_timer *timer)
{
	kw_hold_review(KW_CONTAINER_OF(timer, struct kw_channel, changes.timer));
}

static void on_nudge(struct kw_task *task)
{
	struct kw_channel *channel = KW_CONTAINER_OF(task, struct kw_channel, changes.nudge);

	channel->changes.is_nudged = false;
	if (channel->changes.is_detached)
		kw_channel_free(channel);
	else
		kw_hold_review(channel);
}

void kw_hold_wait(struct kw_channel *channel, struct kw_io *io)
{
	io->is_in_line = false;
	io->start_ticks = kw_ticks();
	TAILQ_INSERT_TAIL(&channel->changes.waiting, io, change_link);
	kw_hold_review(channel);
}

void kw_hold_end(struct kw_channel *channel, struct kw_io *io, kw_status status)
{
	io->held_status = status;
	TAILQ_INSERT_TAIL(&channel->changes.ended, io, change_link);
	kw_hold_review(channel);
}

/* Channels */

void kw_hold_prepare(struct kw_channel *channel)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct kw_changes *changes = &channel->changes;

	changes->reactor = kw_this_reactor();
	changes->is_embedded = kw_reactor_describe(changes->reactor).cpu == KW_UNPINNED &&
			       changes->reactor != kw_service_reactor();
	changes->review.run = review;
	changes->nudge.run = on_nudge;
	changes->timer.expired = on_timer;
	TAILQ_INIT(&changes->running);
	TAILQ_INIT(&changes->waiting);
	TAILQ_INIT(&changes->ended);
	if (changes->is_embedded)
		pthread_once(&once, register_barrier);
}

void kw_hold_attach(struct kw_channel *channel)
{
	channel->changes.seen_ticket = state_of(channel)->last_ticket;
}

bool kw_hold_detach(struct kw_channel *channel)
{
	kw_defer_cancel(&channel->changes.review);
	kw_timer_stop(&channel->changes.timer);
	channel->changes.is_detached = true;
	nudge_others(channel, true);
	return !channel->changes.is_nudged;
}
