/* A connection's command slots, and the buffers that they hold. */
#include "nvmf/tcp/tcp.h"

/* Buffers */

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
	bool may_share = share->pool && !(slot->req.traits & KW_REQ_LIMITED);
	void *buffer = may_share ? kw_buffer_get(share, length, NULL) : NULL;

	if (kw_likely(buffer))
		set_buffer(slot, KW_BUFFER_POOL, buffer, length);
	else
		set_buffer(slot, KW_BUFFER_SPILL,
			   kw_peer_spill(&connection->memory, slot - connection->slots), length);
	slot->waiting_since = connection->memory.round;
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

static void offer_reserve(struct kw_tcp_connection *connection)
{
	struct kw_buffer_waiter *waiter =
		kw_peer_offer_reserve(&connection->memory, &connection->queue.buffers);

	if (!waiter)
		return;
	struct kw_tcp_slot *slot = KW_CONTAINER_OF(waiter, struct kw_tcp_slot, waiter);

	set_buffer(slot, KW_BUFFER_RESERVE, connection->memory.reserve, slot->req.data.iov_len);
	use_buffer(connection, slot);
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
		kw_req_init(&slot->req, &connection->queue);
	}
	connection->slots_in_use++;
	return slot;
}

static inline void drop_buffer(struct kw_tcp_connection *connection, struct kw_tcp_slot *slot)
{
	enum kw_buffer_source source = slot->source;

	slot->source = KW_BUFFER_NONE;
	kw_peer_put_buffer(&connection->memory, &connection->queue.buffers, source,
			   slot->buffer.iov_base, slot->buffer.iov_len);
	if (source != KW_BUFFER_NONE)
		offer_reserve(connection);
}

void kw_tcp_drop_data(struct kw_req *req)
{
	drop_buffer(kw_tcp_connection_of(req->queue),
		    KW_CONTAINER_OF(req, struct kw_tcp_slot, req));
}

void kw_tcp_slot_release(struct kw_tcp_connection *connection, struct kw_tcp_slot *slot)
{
	slot->state = KW_SLOT_FREE;
	STAILQ_INSERT_HEAD(&connection->free_slots, slot, link);
	connection->slots_in_use--;
	drop_buffer(connection, slot);
}

void kw_tcp_slots_abandon(struct kw_tcp_connection *connection)
{
	/* First, or a buffer that is given up would start one of them. */
	kw_buffer_cancel_all(&connection->queue.buffers);
	STAILQ_INIT(&connection->outbox);
	STAILQ_INIT(&connection->held);
	for (uint32_t i = 0; i < connection->slots_touched; i++) {
		struct kw_tcp_slot *slot = &connection->slots[i];

		if (slot->state != KW_SLOT_FREE && slot->state != KW_SLOT_EXECUTING)
			kw_tcp_slot_release(connection, slot);
	}
}

/* The watchdog, which runs while a connection is in use */

static bool is_stalled(const struct kw_tcp_connection *connection, const struct kw_tcp_slot *slot)
{
	return slot->state != KW_SLOT_EXECUTING &&
	       kw_peer_is_stalling(&connection->memory, slot->source, slot->waiting_since);
}

static void free_inherited_memory(struct kw_tcp_connection *connection)
{
	if (!connection->inherited.iov_base || connection->unsent.next < connection->unsent.count)
		return;
	for (uint32_t i = 0; i < connection->slots_touched; i++) {
		if (connection->slots[i].source == KW_BUFFER_INHERITED)
			return;
	}
	kw_sparse_free(connection->inherited.iov_base, connection->inherited.iov_len);
	connection->inherited = (struct iovec){0};
}

static void on_watchdog(struct kw_timer *timer)
{
	struct kw_tcp_connection *connection =
		KW_CONTAINER_OF(timer, struct kw_tcp_connection, memory.watchdog);

	free_inherited_memory(connection);
	/* An admin queue's slots wait for events, and it is idle all the same. */
	if (connection->slots_in_use == 0 || connection->queue.qid == 0)
		kw_stream_trim(&connection->stream);
	if (connection->slots_in_use == 0) {
		kw_peer_memory_discard(&connection->memory);
		STAILQ_INIT(&connection->free_slots);
		connection->slots_touched = 0;
		return;
	}
	connection->memory.round++;
	for (uint32_t i = 0; i < connection->slots_touched; i++) {
		if (is_stalled(connection, &connection->slots[i])) {
			kw_nvmf_queue_fail(&connection->queue,
					   "it has not sent or taken a command's data in %u ms",
					   KW_PEER_STALL_PERIODS * KW_PEER_PERIOD_MS);
			return;
		}
	}
	kw_peer_start_watchdog(&connection->memory);
}

uint32_t kw_tcp_slot_limit(const struct kw_tcp_connection *connection)
{
	const struct kw_nvmf_options *options = &connection->queue.transport->options;

	return KW_MAX(options->max_queue_depth, options->max_admin_depth);
}

bool kw_tcp_slots_create(struct kw_tcp_connection *connection)
{
	const struct kw_nvmf_options *options = &connection->queue.transport->options;
	const struct kw_peer_layout layout = {
		.slot_count = kw_tcp_slot_limit(connection),
		.slot_size = sizeof(struct kw_tcp_slot),
		.unsent_size = options->max_io_size,
		.reserve_size = options->max_io_size,
		.spill_size = KW_MAX(options->in_capsule_size, KW_ADMIN_CAPSULE_DATA),
	};

	connection->capsule_limit = layout.spill_size;
	connection->slots = kw_peer_memory_create(&connection->memory, &layout, on_watchdog);
	STAILQ_INIT(&connection->free_slots);
	return connection->slots != NULL;
}
