/* The nvme bdev's I/O path: choosing a route, and submitting there. */
#include "bdev/nvme/channel.h"

static_assert(sizeof(struct kw_nvme_request) <= KW_IO_BACKEND_SIZE, "a request is kept in the I/O");

static struct kw_route *route_after(const struct kw_route *route)
{
	struct kw_route *next = TAILQ_NEXT(route, link);

	return next ? next : TAILQ_FIRST(&route->channel->routes);
}

static struct kw_route *current_of(const struct kw_nvme_channel *channel)
{
	return atomic_load_explicit(&channel->current, memory_order_relaxed);
}

/* Only an I/O that was cut before the path joined can be too large for it. */
static bool fits(const struct kw_route *route, const struct kw_nvme_request *request)
{
	switch (request->opcode) {
	case nvme_cmd_flush:
		return true;
	case nvme_cmd_dsm:
		return request->block_count <= route->limits.unmap_blocks;
	case nvme_cmd_write_zeroes:
		return request->block_count <= route->limits.zeroes_blocks;
	default:
		return request->block_count <= route->limits.transfer_blocks;
	}
}

/* Among routes that are equally good, the first from this one on wins. */
static struct kw_route *first_choice(const struct kw_nvme_channel *channel)
{
	if (channel->policy.kind == KW_ACTIVE_PASSIVE && !channel->policy.stays)
		return TAILQ_FIRST(&channel->routes);
	return current_of(channel);
}

static void note_choice(struct kw_nvme_channel *channel, struct kw_route *route)
{
	struct kw_route *current = current_of(channel);

	/* Being second to connect at the start is no failure, and costs a path no preference. */
	if (route != current && channel->policy.kind == KW_ACTIVE_PASSIVE &&
	    kw_nvme_queue_is_new(current->queue))
		return;
	channel->turn_count = route == current && channel->turn_count < channel->policy.min_io
				      ? channel->turn_count + 1
				      : 1;
	atomic_store_explicit(&channel->current, route, memory_order_relaxed);
}

/* Round robin lets a route lose its turn, or a silent one would collect a job's whole depth. */
static bool has_less_to_do(const struct kw_route *route, const struct kw_route *other)
{
	const struct kw_path_policy *policy = &route->channel->policy;
	uint64_t load = kw_nvme_queue_load(route->queue);

	if (policy->kind == KW_ROUND_ROBIN)
		load = 2 * load + policy->min_io;
	return load < kw_nvme_queue_load(other->queue);
}

/* The route that can take the request now, without a bit in `shunned`. NULL if there is none. */
static struct kw_route *choose(struct kw_nvme_channel *channel,
			       const struct kw_nvme_request *request, uint32_t shunned)
{
	bool by_load = channel->policy.kind != KW_ACTIVE_PASSIVE;
	enum kw_nvme_access best_access = KW_ACCESS_NONE;
	struct kw_route *first = first_choice(channel);
	struct kw_route *best = NULL;

	if (!first)
		return NULL;
	if (by_load && channel->turn_count >= channel->policy.min_io)
		first = route_after(first);
	struct kw_route *route = first;

	do {
		enum kw_nvme_access access = kw_nvme_access(route->queue, &route->ns);

		if (access == KW_ACCESS_NONE || (route->bit & shunned) || !fits(route, request)) {
			kw_nvme_queue_revive(route->queue);
		} else if (!best || access > best_access ||
			   (by_load && access == best_access && has_less_to_do(route, best))) {
			best = route;
			best_access = access;
		}
		route = route_after(route);
	} while (route != first && (by_load || best_access != KW_ACCESS_OPTIMIZED));
	if (best)
		note_choice(channel, best);
	return best;
}

/* With none that can take it now: one whose time-outs let it wait. */
static struct kw_route *choose_to_wait(const struct kw_nvme_channel *channel,
				       const struct kw_nvme_request *request,
				       const struct kw_route *shunned)
{
	uint64_t blocked_since_ticks = shunned ? request->blocked_since_ticks : 0;
	struct kw_route *route;

	TAILQ_FOREACH(route, &channel->routes, link) {
		if (route != shunned && fits(route, request) &&
		    kw_nvme_is_worth_waiting(route->queue, &route->ns, blocked_since_ticks))
			break;
	}
	return route;
}

struct kw_nvme_queue *kw_route_detour(struct kw_nvme_request *request, bool last_chance)
{
	const struct kw_route *from = KW_CONTAINER_OF(request->ns, struct kw_route, ns);

	/* Or two paths that fail it would pass it to each other, and never to a third. */
	request->paths_tried |= from->bit;
	struct kw_route *to = choose(from->channel, request, request->paths_tried);

	if (!to && request->paths_tried != from->bit) {
		request->paths_tried = 0;
		to = choose(from->channel, request, from->bit);
	}
	if (!to && last_chance)
		to = choose_to_wait(from->channel, request, from);
	if (!to)
		return NULL;
	request->ns = &to->ns;
	return to->queue;
}

bool kw_route_is_current(const struct kw_route *route)
{
	const struct kw_nvme_channel *channel = route->channel;
	enum kw_nvme_access own = kw_nvme_access(route->queue, &route->ns);
	const struct kw_route *first = first_choice(channel);
	const struct kw_route *other = first;
	bool wins_a_tie = channel->policy.kind == KW_ACTIVE_PASSIVE;

	do {
		enum kw_nvme_access access = kw_nvme_access(other->queue, &other->ns);

		if (other == route)
			wins_a_tie = false;
		else if (access > own || (access == own && wins_a_tie))
			return false;
		other = route_after(other);
	} while (other != first);
	return own != KW_ACCESS_NONE;
}

/* Failing all else, any route will give the request its error. Apart, to keep one path lean. */
__attribute__((noinline)) static struct kw_route *
choose_for_new(struct kw_nvme_channel *channel, const struct kw_nvme_request *request)
{
	struct kw_route *route = choose(channel, request, 0);

	if (kw_unlikely(!route))
		route = choose_to_wait(channel, request, NULL);
	return route ? route : current_of(channel);
}

static void request_done(struct kw_nvme_request *request, kw_status status)
{
	kw_bdev_complete(KW_CONTAINER_OF(request, struct kw_io, backend), status);
}

kw_status kw_nvme_disk_submit(struct kw_bdev_channel *channel, struct kw_io *io)
{
	static const uint8_t opcodes[] = {
		[KW_IO_READ] = nvme_cmd_read,
		[KW_IO_WRITE] = nvme_cmd_write,
		[KW_IO_FLUSH] = nvme_cmd_flush,
		[KW_IO_UNMAP] = nvme_cmd_dsm,
		[KW_IO_WRITE_ZEROES] = nvme_cmd_write_zeroes,
		[KW_IO_COMPARE] = nvme_cmd_compare,
	};
	struct kw_nvme_channel *own = channel->context;
	struct kw_route *route = own->only;
	struct kw_nvme_request *request = (struct kw_nvme_request *)io->backend;

	request->opcode = opcodes[io->type];
	request->control = io->flags & KW_IO_FUA ? NVME_IO_FUA : 0;
	if (kw_unlikely(io->type == KW_IO_WRITE_ZEROES && (io->flags & KW_IO_MAY_UNMAP)))
		request->control |= NVME_IO_DEAC;
	request->block_count = io->block_count;
	request->lba = io->offset_blocks;
	request->iov = io->iov;
	request->done = request_done;
	request->lease = io->lease;
	if (kw_unlikely(!route) && !(route = choose_for_new(own, request)))
		return KW_STATUS_PATH(NVME_SC_HOST_PATH_ERROR);
	request->ns = &route->ns;
	kw_nvme_submit(route->queue, request);
	return KW_STATUS_PENDING;
}
