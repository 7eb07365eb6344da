/*
 * Holds I/O to the rate limits of its bdev and of those below it.
 *
 * A flow's parked I/O forms a lane, and only the first of a lane books time with the rates. So all
 * lanes, on whatever reactor, take turns, and one that stops polling costs the others one turn. A
 * large I/O takes several turns. That keeps every booking near, so nobody need be told of a change.
 */
#include "bdev/layer.h"

/* Then the reactor's other work has its turn. */
#define STEPS_PER_PASS 1024
#define PAUSE_CHECK_MS 1

/* Kept in the back end's area of a parked I/O. */
struct kw_parked {
	RB_ENTRY(kw_parked) node;
	TAILQ_ENTRY(kw_parked) link; /* The first of a lane is in the schedule. */
	uintptr_t lane;
	uint64_t serial;
	uint64_t due_ticks;
	uint64_t unbooked_bytes;
	bool has_booked;
	bool wants_turn_only;
};

static_assert(sizeof(struct kw_parked) <= KW_IO_BACKEND_SIZE, "it is kept in the I/O");

static struct kw_io *io_of(struct kw_parked *parked)
{
	return KW_CONTAINER_OF(parked, struct kw_io, backend);
}

static int compare_parked(const struct kw_parked *a, const struct kw_parked *b)
{
	if (a->lane != b->lane)
		return a->lane < b->lane ? -1 : 1;
	return (a->serial > b->serial) - (a->serial < b->serial);
}

RB_GENERATE_INTERNAL(kw_lanes, kw_parked, node, compare_parked, __attribute__((unused)) static)

/* Booking */

/* How many times the I/O, or each of its bytes, counts against each limit. */
static const uint8_t weights[][KW_LIMIT_KINDS] = {
	[KW_IO_READ] = {1, 1, 1, 0},	[KW_IO_WRITE] = {1, 1, 0, 1},
	[KW_IO_COMPARE] = {1, 1, 1, 0}, [KW_IO_COMPARE_AND_WRITE] = {1, 1, 0, 1},
	[KW_IO_COPY] = {1, 2, 1, 1},
};

/* NULL if that limit is not set, or does not apply to the I/O. */
static struct kw_rate *rate_for(const struct kw_bdev *level, const struct kw_io *io, int kind)
{
	struct kw_rate *rate = &level->state->qos.rates[kind];

	return weights[io->type][kind] && rate->price ? rate : NULL;
}

static uint64_t bytes_in_turn(const struct kw_io *io, uint64_t bytes)
{
	for (const struct kw_bdev *level = io->channel->bdev; level; level = level->base) {
		for (int kind = KW_LIMIT_BYTES; kind < KW_LIMIT_KINDS; kind++) {
			const struct kw_rate *rate = rate_for(level, io, kind);
			uint64_t most = rate ? rate->turn_bytes : bytes;

			bytes = KW_MIN(bytes, most);
		}
	}
	return bytes;
}

static void book_turn(struct kw_throttle *throttle, struct kw_parked *parked, uint64_t now)
{
	const struct kw_io *io = io_of(parked);
	uint64_t bytes = bytes_in_turn(io, parked->unbooked_bytes);
	uint64_t due = 0;

	throttle->dither = kw_rate_next_dither(throttle->dither);
	for (const struct kw_bdev *level = io->channel->bdev; level; level = level->base) {
		for (int kind = 0; kind < KW_LIMIT_KINDS; kind++) {
			struct kw_rate *rate = rate_for(level, io, kind);
			uint64_t units = kind == KW_LIMIT_IOS ? !parked->has_booked
							      : bytes * weights[io->type][kind];

			if (!rate || units == 0)
				continue;
			uint64_t start = kw_rate_book(rate, units, now, throttle->dither);

			due = KW_MAX(due, start);
		}
	}
	parked->due_ticks = due ? due : now;
	parked->unbooked_bytes -= bytes;
	parked->has_booked = true;
}

/* Lanes */

/* Reads and writes share a lane, unless one kind could be kept waiting for the other's limit. */
static uintptr_t lane_for(const struct kw_io *io)
{
	uintptr_t flow = io->sender ? (uintptr_t)io->sender->flow : 0;

	for (const struct kw_bdev *level = io->channel->bdev; level; level = level->base) {
		const struct kw_rate *rates = level->state->qos.rates;

		if (rates[KW_LIMIT_READ_BYTES].price || rates[KW_LIMIT_WRITE_BYTES].price)
			return flow << 1 | weights[io->type][KW_LIMIT_WRITE_BYTES];
	}
	return flow << 1;
}

static struct kw_parked *first_in_lane(struct kw_throttle *throttle, uintptr_t lane)
{
	struct kw_parked key = {.lane = lane};
	struct kw_parked *first = RB_NFIND(kw_lanes, &throttle->lanes, &key);

	return first && first->lane == lane ? first : NULL;
}

static void schedule(struct kw_throttle *throttle, struct kw_parked *parked)
{
	struct kw_parked *ahead = TAILQ_LAST(&throttle->schedule, kw_schedule);

	while (ahead && ahead->due_ticks > parked->due_ticks)
		ahead = TAILQ_PREV(ahead, kw_schedule, link);
	if (ahead)
		TAILQ_INSERT_AFTER(&throttle->schedule, ahead, parked, link);
	else
		TAILQ_INSERT_HEAD(&throttle->schedule, parked, link);
}

static void set_timer(struct kw_throttle *throttle)
{
	const struct kw_parked *first = TAILQ_FIRST(&throttle->schedule);
	uint64_t now = kw_ticks();

	if (first)
		kw_timer_start(&throttle->timer, first->due_ticks - KW_MIN(now, first->due_ticks));
	else
		kw_timer_stop(&throttle->timer);
}

/* Success, or why the I/O should wait no longer. */
static kw_status judge(const struct kw_io *io)
{
	kw_status status = io->sender ? io->sender->check(io->sender) : NVME_SC_SUCCESS;

	return status != NVME_SC_SUCCESS || kw_io_may_go_on(io) ? status : KW_STATUS_CANCELLED;
}

static void mark_sender(const struct kw_io *io, bool is_parked)
{
	if (io->sender)
		io->sender->is_parked = is_parked;
}

static void release(struct kw_channel *channel, struct kw_parked *parked, kw_status status)
{
	struct kw_throttle *throttle = &channel->throttle;
	struct kw_parked *next = RB_NEXT(kw_lanes, &throttle->lanes, parked);
	struct kw_io *io = io_of(parked);

	RB_REMOVE(kw_lanes, &throttle->lanes, parked);
	mark_sender(io, false);
	if (next && next->lane == parked->lane)
		TAILQ_INSERT_HEAD(&throttle->schedule, next, link);
	if (parked->wants_turn_only) {
		io->sender->waited_ticks = kw_ticks() - io->start_ticks;
		kw_gate_leave(&channel->gate);
		io->done(io, status);
		return;
	}
	if (status == NVME_SC_SUCCESS)
		status = kw_channel_start(channel, io);
	if (status != KW_STATUS_PENDING)
		kw_channel_deliver(io, status);
}

static bool is_paused(const struct kw_io *io)
{
	return io->sender && io->sender->is_paused && *io->sender->is_paused;
}

static void serve(struct kw_timer *timer)
{
	struct kw_channel *channel = KW_CONTAINER_OF(timer, struct kw_channel, throttle.timer);
	struct kw_throttle *throttle = &channel->throttle;
	uint64_t now = kw_ticks();

	for (int step = 0; step < STEPS_PER_PASS; step++) {
		struct kw_parked *parked = TAILQ_FIRST(&throttle->schedule);

		if (!parked || parked->due_ticks > now)
			break;
		TAILQ_REMOVE(&throttle->schedule, parked, link);
		kw_status status = judge(io_of(parked));

		if (status == NVME_SC_SUCCESS && is_paused(io_of(parked))) {
			parked->due_ticks = now + kw_ticks_from_ms(PAUSE_CHECK_MS);
		} else if (status == NVME_SC_SUCCESS && parked->unbooked_bytes > 0) {
			book_turn(throttle, parked, now);
		} else {
			release(channel, parked, status);
			continue;
		}
		schedule(throttle, parked);
	}
	set_timer(throttle);
}

/* For an I/O that finds its lane empty. False if it need not wait. */
static bool open_lane(struct kw_throttle *throttle, struct kw_parked *parked)
{
	uint64_t now = kw_ticks();

	do {
		book_turn(throttle, parked, now);
	} while (parked->due_ticks <= now && parked->unbooked_bytes > 0);
	if (parked->due_ticks <= now)
		return false;
	schedule(throttle, parked);
	if (parked == TAILQ_FIRST(&throttle->schedule))
		set_timer(throttle);
	return true;
}

bool kw_throttle_parks(struct kw_channel *channel, struct kw_io *io, bool wants_turn_only)
{
	struct kw_throttle *throttle = &channel->throttle;
	struct kw_parked *parked = (struct kw_parked *)io->backend;

	if (!weights[io->type][KW_LIMIT_IOS])
		return false;
	*parked = (struct kw_parked){
		.lane = lane_for(io),
		.serial = ++throttle->last_serial,
		.unbooked_bytes = kw_io_bytes(io),
		.wants_turn_only = wants_turn_only,
	};
	if (!first_in_lane(throttle, parked->lane) && !open_lane(throttle, parked))
		return false;
	RB_INSERT(kw_lanes, &throttle->lanes, parked);
	mark_sender(io, true);
	return true;
}

/* Channels */

void kw_throttle_prepare(struct kw_throttle *throttle)
{
	throttle->timer.expired = serve;
	TAILQ_INIT(&throttle->schedule);
}

void kw_throttle_cancel(struct kw_channel *channel)
{
	struct kw_throttle *throttle = &channel->throttle;
	struct kw_parked *parked;

	kw_timer_stop(&throttle->timer);
	while ((parked = TAILQ_FIRST(&throttle->schedule))) {
		TAILQ_REMOVE(&throttle->schedule, parked, link);
		release(channel, parked, KW_STATUS_CANCELLED);
	}
}
