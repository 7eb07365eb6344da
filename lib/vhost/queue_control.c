/* Starting, stopping and changing a queue, from control code. */
#include "vhost/queue.h"

#include <errno.h>
#include <stdlib.h>

/* Tables that have been replaced, but that requests in a back end still use. */
#define MAX_OLD_MEMORY_TABLES 64
/* A guest need not use every queue, so the next one may never start. */
#define NEXT_QUEUE_TIMEOUT_US 2000000

/* The arguments and results of a call to the session's reactor. */
struct change {
	struct kw_vhost_connection *connection;
	struct kw_vhost_queue *queue;
	const struct kw_vhost_ring *ring;
	struct kw_vhost_memory *memory;
	bool abandon;
	int call_fd;
	int error_fd;
	int result;
};

static int make_change(struct kw_vhost_connection *connection, void (*function)(void *),
		       struct change change)
{
	change.connection = connection;
	kw_reactor_call(connection->session->reactor, function, &change);
	return change.result;
}

static void *find_part(const struct kw_vhost_queue *queue, uint64_t address, size_t size,
		       size_t alignment)
{
	void *part =
		kw_vhost_translate(&queue->connection->memory->by_front_end_address, address, size);

	return (uintptr_t)part % alignment == 0 ? part : NULL;
}

static bool find_rings(struct kw_vhost_queue *queue)
{
	size_t size = queue->size;
	size_t event_size = queue->has_event_index ? sizeof(uint16_t) : 0;

	queue->descriptors = find_part(queue, queue->addresses.descriptors,
				       size * sizeof(struct vring_desc), VRING_DESC_ALIGN_SIZE);
	queue->available =
		find_part(queue, queue->addresses.available,
			  sizeof(struct vring_avail) + size * sizeof(uint16_t) + event_size,
			  VRING_AVAIL_ALIGN_SIZE);
	queue->used = find_part(queue, queue->addresses.used,
				sizeof(struct vring_used) + size * sizeof(struct vring_used_elem) +
					event_size,
				VRING_USED_ALIGN_SIZE);
	return queue->descriptors && queue->available && queue->used;
}

static void find_place(struct kw_vhost_queue *queue, uint16_t base)
{
	queue->next_used = queue->used->idx;
	queue->used_at_last_look = queue->next_used;
	queue->next_available = base;
	if (!queue->inflight.area)
		return;

	int count =
		kw_inflight_recover(&queue->inflight, queue->size, queue->next_used, queue->replay);

	/* After a crash the front end only guesses the base. Each request taken is used or here. */
	if (count >= 0) {
		queue->replay_count = count;
		queue->next_available = queue->next_used + count;
	}
}

static void free_queue(struct kw_vhost_queue *queue)
{
	kw_sparse_free(queue->requests, (size_t)queue->size * queue->request_stride);
	kw_vhost_mapping_release(queue->inflight_mapping);
	free(queue);
}

static void report_drained(struct kw_task *task)
{
	struct kw_vhost_queue *queue = KW_CONTAINER_OF(task, struct kw_vhost_queue, drained);
	struct kw_vhost_connection *connection = queue->connection;
	struct kw_vhost_ring *ring = &connection->rings[queue->index];

	free_queue(queue);
	kw_vhost_ring_drained(connection, ring);
}

static void on_drained(struct kw_task *task)
{
	struct kw_vhost_queue *queue = KW_CONTAINER_OF(task, struct kw_vhost_queue, gate.drained);

	kw_vhost_queue_finish(queue);
	kw_control_post(&queue->drained);
}

static void attach_inflight_area(struct kw_vhost_queue *queue)
{
	const struct kw_vhost_connection *connection = queue->connection;

	if (!connection->inflight)
		return;
	if (queue->index >= connection->inflight_queue_count ||
	    queue->size > connection->inflight_queue_size) {
		kw_log(KW_LOG_WARNING,
		       "vhost %s: queue %u, of %u entries, does not fit the in-flight area of %u "
		       "queues of %u, so a crash would lose its requests",
		       connection->name, queue->index, queue->size,
		       connection->inflight_queue_count, connection->inflight_queue_size);
		return;
	}
	queue->inflight_mapping = kw_vhost_mapping_hold(connection->inflight);
	queue->inflight.area =
		(void *)((char *)kw_vhost_mapping_data(connection->inflight) +
			 queue->index * kw_inflight_area_size(connection->inflight_queue_size));
}

static struct kw_vhost_queue *create_queue(struct kw_vhost_connection *connection,
					   const struct kw_vhost_ring *ring)
{
	const struct kw_vhost_device_ops *ops = connection->session->controller->ops;
	struct kw_vhost_queue *queue =
		kw_lines_alloc(sizeof(*queue) + ring->size * sizeof(queue->replay[0]));
	size_t request_size = ops->request_size + KW_VHOST_MAX_SEGMENTS * sizeof(struct iovec);

	if (!queue)
		return NULL;
	*queue = (struct kw_vhost_queue){
		.connection = connection,
		.ops = ops,
		.size = ring->size,
		.has_event_index = connection->features >> VIRTIO_RING_F_EVENT_IDX & 1,
		.index = ring - connection->rings,
		.gate.drained.run = on_drained,
		/* An odd number of lines, so that requests do not compete for a cache set. */
		.request_stride = kw_round_up(request_size, KW_CACHE_LINE) | KW_CACHE_LINE,
		.call_fd = ring->call_fd,
		.error_fd = ring->error_fd,
		.addresses = ring->addresses,
		.drained.run = report_drained,
	};
	queue->requests = kw_sparse_alloc((size_t)queue->size * queue->request_stride);
	if (!queue->requests) {
		free(queue);
		return NULL;
	}
	attach_inflight_area(queue);
	return queue;
}

static void start(void *arg)
{
	struct change *change = arg;
	struct kw_vhost_queue *queue = change->queue;
	const struct kw_vhost_connection *connection = change->connection;
	bool is_last = connection->queue_count + 1 >= connection->inflight_queue_count;

	connection->session->features = connection->features;
	connection->session->starting_until_ticks =
		is_last ? 0 : kw_now() + kw_ticks_from_us(NEXT_QUEUE_TIMEOUT_US);
	find_place(queue, change->ring->base);
	change->result = kw_vhost_queue_run(queue, change->ring->kick_fd);
	/* An earlier process may have died between an answer and its interrupt. */
	if (change->result == 0)
		kw_vhost_queue_interrupt(queue);
}

struct kw_vhost_queue *kw_vhost_queue_start(struct kw_vhost_connection *connection,
					    struct kw_vhost_ring *ring, struct kw_error *err)
{
	struct kw_vhost_queue *queue = create_queue(connection, ring);

	if (!queue) {
		kw_error_set(err, -ENOMEM, "no memory for it");
		return NULL;
	}
	if (!find_rings(queue))
		kw_error_set(err, -EINVAL, "its rings are misaligned, or outside guest memory");
	else if (make_change(connection, start, (struct change){.queue = queue, .ring = ring}) < 0)
		kw_error_set(err, -EINVAL, "its kick descriptor cannot be waited for");
	else
		return queue;
	free_queue(queue);
	return NULL;
}

static void stop(void *arg)
{
	struct change *change = arg;
	struct kw_vhost_queue *queue = change->queue;

	kw_vhost_queue_halt(queue, NULL);
	queue->is_abandoned |= change->abandon;
	if (!queue->gate.closed)
		kw_gate_close(&queue->gate);
	change->result = (uint16_t)(queue->next_available - queue->replay_count);
}

uint16_t kw_vhost_queue_stop(struct kw_vhost_queue *queue, bool abandon)
{
	return make_change(queue->connection, stop,
			   (struct change){.queue = queue, .abandon = abandon});
}

static void carry_on(void *arg)
{
	struct change *change = arg;
	struct kw_vhost_queue *queue = change->queue;

	if (queue->gate.inside == 0 || queue->is_abandoned)
		return;
	queue->is_halted = false;
	change->result = kw_vhost_queue_run(queue, change->ring->kick_fd) == 0;
	if (change->result)
		queue->gate.closed = false;
	else
		queue->is_halted = true;
}

bool kw_vhost_queue_carry_on(struct kw_vhost_queue *queue, const struct kw_vhost_ring *ring)
{
	return make_change(queue->connection, carry_on,
			   (struct change){.queue = queue, .ring = ring});
}

static void set_signals(void *arg)
{
	struct change *change = arg;
	struct kw_vhost_queue *queue = change->queue;
	bool is_new = queue->call_fd != change->call_fd;

	queue->call_fd = change->call_fd;
	queue->error_fd = change->error_fd;
	/* The last interrupt may have gone where nobody listens any more. */
	if (is_new && !queue->is_abandoned)
		kw_vhost_queue_interrupt(queue);
}

void kw_vhost_queue_set_signals(struct kw_vhost_queue *queue, int call_fd, int error_fd)
{
	make_change(queue->connection, set_signals,
		    (struct change){.queue = queue, .call_fd = call_fd, .error_fd = error_fd});
}

static void set_memory(void *arg)
{
	struct change *change = arg;
	struct kw_vhost_connection *connection = change->connection;
	struct kw_vhost_memory *old = connection->memory;

	if (connection->old_memory_count == MAX_OLD_MEMORY_TABLES) {
		change->result = -1;
		return;
	}
	connection->memory = change->memory;
	for (int i = 0; i < KW_VHOST_MAX_QUEUES; i++) {
		struct kw_vhost_queue *queue = connection->queues[i];

		if (queue && !queue->is_abandoned && !find_rings(queue)) {
			kw_vhost_queue_halt(queue, "its rings are no longer in guest memory");
			queue->is_abandoned = true;
		}
	}
	if (old) {
		connection->old_memory_count++;
		kw_vhost_memory_leave(connection, old);
	}
}

int kw_vhost_set_memory(struct kw_vhost_connection *connection, struct kw_vhost_memory *memory,
			struct kw_error *err)
{
	if (make_change(connection, set_memory, (struct change){.memory = memory}) == 0)
		return 0;
	kw_vhost_memory_destroy(memory);
	return kw_fail(err, -EBUSY, "requests still use %d earlier memory tables",
		       MAX_OLD_MEMORY_TABLES);
}

static void count_requests(void *arg)
{
	struct change *change = arg;

	for (int i = 0; i < KW_VHOST_MAX_QUEUES; i++) {
		if (change->connection->queues[i])
			change->result += (int)change->connection->queues[i]->gate.inside;
	}
}

uint32_t kw_vhost_count_requests(struct kw_vhost_connection *connection)
{
	return make_change(connection, count_requests, (struct change){0});
}
