/* A connection's command slots, and the buffers that they hold. */
#include "nvmf/tcp/tcp.h"

#define WATCHDOG_PERIOD_MS 15000
/* A host that leaves a buffer waiting for this many whole periods is cut off. */
#define STALL_PERIODS 2

/* Buffers */

static size_t spill_size(const struct kw_tcp_connection *connection)
{
	return kw_round_up(connection->capsule_limit, KW_PAGE_SIZE);
}

static void set_buffer(struct kw_tcp_slot *slot, enum kw_buffer_source source, void *buffer,
		       size_t length)
{
	slot->source = source;
	slot->buffer = (struct iovec){.iov_base = buffer, .iov_len = length};
}

void kw_tcp_slot_take_capsule_buffer(struct kw_tcp_connection *connection, struct kw_tcp_slot *slot,
				     uint32_t length)
{
	struct kw_buffer_share *share = &connection->queue.buffers;
	void *buffer = share->pool ? kw_buffer_get(share, length, NULL) : NULL;

	if (kw_likely(buffer))
		set_buffer(slot, KW_BUFFER_POOL, buffer, length);
	else
		set_buffer(slot, KW_BUFFER_SPILL,
			   connection->spill + (slot - connection->slots) * spill_size(connection),
			   length);
	slot->waiting_since = connection->watchdog_round;
}

void kw_tcp_slot_execute(struct kw_tcp_connection *connection, struct kw_tcp_slot *slot)
{
	slot->state = KW_SLOT_EXECUTING;
	kw_status status = kw_req_execute(&slot->req);

	if (status != KW_STATUS_PENDING)
		kw_tcp_answer(connection, slot, status);
}

static void use_buffer(struct kw_tcp_connection *connection, struct kw_tcp_slot *slot)
{
	slot->req.data.iov_base = slot->buffer.iov_base;
	slot->received = 0;
	if (kw_cmd_direction(&slot->req.cmd) == KW_TO_HOST)
		kw_tcp_slot_execute(connection, slot);
	else
		kw_tcp_post(connection, slot, KW_SLOT_SOLICITING);
}

static void on_buffer(struct kw_buffer_waiter *waiter, void *buffer)
{
	struct kw_tcp_slot *slot = KW_CONTAINER_OF(waiter, struct kw_tcp_slot, waiter);

	set_buffer(slot, KW_BUFFER_POOL, buffer, slot->req.data.iov_len);
	use_buffer(kw_tcp_connection_of(slot->req.queue), slot);
}

static void use_reserve(struct kw_tcp_connection *connection, struct kw_tcp_slot *slot)
{
	connection->reserve_taken = true;
	set_buffer(slot, KW_BUFFER_RESERVE, connection->reserve, slot->req.data.iov_len);
	use_buffer(connection, slot);
}

/* Gives the reserve to the slot that has waited longest, unless the pool is serving this host. */
static void offer_reserve(struct kw_tcp_connection *connection)
{
	struct kw_buffer_share *share = &connection->queue.buffers;
	struct kw_buffer_waiter *first = TAILQ_FIRST(&share->waiters);

	if (!first || connection->reserve_taken || kw_buffer_share_holds(share, first->size))
		return;
	kw_buffer_cancel(share, first);
	use_reserve(connection, KW_CONTAINER_OF(first, struct kw_tcp_slot, waiter));
}

void kw_tcp_slot_transfer(struct kw_tcp_connection *connection, struct kw_tcp_slot *slot)
{
	struct kw_buffer_share *share = &connection->queue.buffers;
	uint32_t length = slot->req.data.iov_len;

	/* Only Connect gets this far before there is a pool, and its data is small. */
	if (kw_unlikely(!share->pool)) {
		kw_tcp_slot_take_capsule_buffer(connection, slot, length);
		use_buffer(connection, slot);
		return;
	}
	slot->state = KW_SLOT_NEEDS_BUFFER;
	slot->waiter.granted = on_buffer;
	void *buffer = kw_buffer_get(share, length, &slot->waiter);

	if (kw_unlikely(!buffer)) {
		offer_reserve(connection);
		return;
	}
	set_buffer(slot, KW_BUFFER_POOL, buffer, length);
	use_buffer(connection, slot);
}

/* Slots */

struct kw_tcp_slot *kw_tcp_slot_take(struct kw_tcp_connection *connection)
{
	struct kw_tcp_slot *slot = STAILQ_FIRST(&connection->free_slots);

	if (kw_unlikely(connection->slots_in_use >= connection->queue.depth))
		return NULL;
	if (kw_likely(slot)) {
		STAILQ_REMOVE_HEAD(&connection->free_slots, link);
	} else {
		slot = &connection->slots[connection->slots_touched++];
		slot->req.queue = &connection->queue;
	}
	connection->slots_in_use++;
	return slot;
}

void kw_tcp_slot_release(struct kw_tcp_connection *connection, struct kw_tcp_slot *slot)
{
	enum kw_buffer_source source = slot->source;

	slot->state = KW_SLOT_FREE;
	slot->source = KW_BUFFER_NONE;
	STAILQ_INSERT_HEAD(&connection->free_slots, slot, link);
	connection->slots_in_use--;
	if (source == KW_BUFFER_POOL)
		kw_buffer_put(&connection->queue.buffers, slot->buffer.iov_base,
			      slot->buffer.iov_len);
	else if (source == KW_BUFFER_RESERVE)
		connection->reserve_taken = false;
	if (source != KW_BUFFER_NONE)
		offer_reserve(connection);
}

void kw_tcp_slots_abandon(struct kw_tcp_connection *connection)
{
	/* First, or a buffer that is given up would start one of them. */
	kw_buffer_cancel_all(&connection->queue.buffers);
	STAILQ_INIT(&connection->outbox);
	for (uint32_t i = 0; i < connection->slots_touched; i++) {
		struct kw_tcp_slot *slot = &connection->slots[i];

		if (slot->state != KW_SLOT_FREE && slot->state != KW_SLOT_EXECUTING)
			kw_tcp_slot_release(connection, slot);
	}
}

/* The watchdog, which runs while a connection is in use */

static bool is_stalled(const struct kw_tcp_connection *connection, const struct kw_tcp_slot *slot)
{
	return slot->source == KW_BUFFER_POOL && slot->state != KW_SLOT_EXECUTING &&
	       (uint8_t)(connection->watchdog_round - slot->waiting_since) > STALL_PERIODS;
}

static void on_watchdog(struct kw_timer *timer)
{
	struct kw_tcp_connection *connection =
		KW_CONTAINER_OF(timer, struct kw_tcp_connection, watchdog);

	if (connection->slots_in_use == 0) {
		kw_sparse_discard(connection->slots, connection->memory_size);
		STAILQ_INIT(&connection->free_slots);
		connection->slots_touched = 0;
		return;
	}
	connection->watchdog_round++;
	for (uint32_t i = 0; i < connection->slots_touched; i++) {
		if (is_stalled(connection, &connection->slots[i])) {
			kw_nvmf_queue_fail(&connection->queue,
					   "it has not sent or taken a command's data in %u ms",
					   STALL_PERIODS * WATCHDOG_PERIOD_MS);
			return;
		}
	}
	kw_tcp_watchdog_start(connection);
}

void kw_tcp_watchdog_start(struct kw_tcp_connection *connection)
{
	kw_timer_start(&connection->watchdog, kw_ticks_from_ms(WATCHDOG_PERIOD_MS));
}

bool kw_tcp_slots_create(struct kw_tcp_connection *connection)
{
	const struct kw_nvmf_options *options = &connection->queue.transport->options;
	size_t count = KW_MAX(options->max_queue_depth, options->max_admin_depth);
	size_t slots_size = kw_round_up(count * sizeof(struct kw_tcp_slot), KW_PAGE_SIZE);

	connection->capsule_limit = KW_MAX(options->in_capsule_size, KW_ADMIN_CAPSULE_DATA);
	connection->memory_size =
		slots_size + 2 * (size_t)options->max_io_size + count * spill_size(connection);
	connection->slots = kw_sparse_alloc(connection->memory_size);
	if (!connection->slots)
		return false;
	connection->reserve = (uint8_t *)connection->slots + slots_size;
	connection->cut_loan = connection->reserve + options->max_io_size;
	connection->spill = connection->cut_loan + options->max_io_size;
	connection->watchdog.expired = on_watchdog;
	STAILQ_INIT(&connection->free_slots);
	return true;
}
