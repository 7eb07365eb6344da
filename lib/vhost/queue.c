/* The I/O path: taking requests from a ring, answering them, and the notifications both ways. */
#include "vhost/queue.h"

#include <sys/epoll.h>

#define TAKE_BATCH 32
/* A batch ends early after this much data, so that other queues get their turn. */
#define TAKE_BATCH_BYTES KW_MIB
/* A queue that has been quiet this long is left to its kick, and costs the reactor nothing. */
#define LINGER_US 200
#define RATE_WINDOW_US 10000
#define MAX_INTERRUPT_GAP_US 10000

/* ThreadSanitizer has no fences, and cannot see the guest anyway. */
static inline void fence(memory_order order)
{
#ifdef __SANITIZE_THREAD__
	atomic_signal_fence(order);
#else
	atomic_thread_fence(order);
#endif
}

void kw_vhost_queue_halt(struct kw_vhost_queue *queue, const char *reason)
{
	if (reason && !queue->is_halted) {
		kw_log(KW_LOG_WARNING, "vhost %s: queue %u is halted until the guest resets it: %s",
		       queue->connection->name, queue->index, reason);
		if (queue->error_fd >= 0)
			kw_vhost_signal(queue->error_fd);
	}
	queue->is_halted = true;
	kw_poller_stop(&queue->poller);
	kw_watch_stop(&queue->kick);
}

static __attribute__((noinline)) void look_for_lost_memory(struct kw_vhost_queue *queue)
{
	queue->faults_seen = kw_guard_faults;
	if (kw_vhost_memory_is_lost(queue->connection->memory) ||
	    (queue->inflight_mapping && kw_vhost_mapping_is_lost(queue->inflight_mapping))) {
		kw_vhost_queue_halt(queue, "the front end has shrunk a file that it shares, or a "
					   "page of it cannot be had");
		queue->is_abandoned = true;
	}
}

/* Zeros stand in for lost memory. They must not be taken for requests, or be reported as data. */
static inline void check_memory(struct kw_vhost_queue *queue)
{
	if (kw_unlikely(atomic_load_explicit(&kw_guard_faults, memory_order_relaxed) !=
			queue->faults_seen))
		look_for_lost_memory(queue);
}

/*
 * A fault in the middle of a write would put zeros on the disk, so it is provoked beforehand. A
 * file shrinks from its end, so the last byte speaks for a segment.
 */
static inline void touch_data(const struct kw_vhost_request *request)
{
	const struct kw_vhost_buffers *data = &request->chain.readable;

	for (uint32_t i = 0; i < data->count; i++)
		(void)((const volatile char *)data->iov[i].iov_base)[data->iov[i].iov_len - 1];
	atomic_signal_fence(memory_order_seq_cst);
}

bool kw_vhost_has_lost_data(const struct kw_vhost_request *request)
{
	touch_data(request);
	check_memory(request->queue);
	return kw_vhost_memory_is_lost(request->memory);
}

/* Answers */

static void show_answers(struct kw_vhost_queue *queue)
{
	uint32_t count = queue->answer_count;

	queue->answer_count = 0;
	check_memory(queue);
	if (count == 0 || kw_unlikely(queue->is_abandoned))
		return;
	for (uint32_t i = 0; i < count; i++) {
		volatile struct vring_used_elem *entry =
			&queue->used->ring[queue->next_used++ & (queue->size - 1)];

		entry->id = queue->answers[i];
		entry->len = queue->answer_lengths[i];
	}
	if (queue->inflight.area)
		kw_inflight_list_batch(&queue->inflight, queue->answers, count);
	fence(memory_order_release); /* Data and entries, then the index. */
	queue->used->idx = queue->next_used;
	if (queue->inflight.area)
		kw_inflight_end_batch(&queue->inflight, queue->answers, count, queue->next_used);
	queue->window_answers += count;
}

void kw_vhost_queue_interrupt(struct kw_vhost_queue *queue)
{
	if (queue->call_fd >= 0 && kw_unlikely(!kw_vhost_signal(queue->call_fd)))
		kw_vhost_queue_halt(queue, "its call descriptor is not an eventfd");
}

static void interrupt_if_wanted(struct kw_vhost_queue *queue)
{
	uint16_t before = queue->used_at_last_look;

	if (before == queue->next_used || queue->is_abandoned)
		return;
	queue->used_at_last_look = queue->next_used;
	/* Our index, then its wish. The guest does the reverse, so one of us sees the other. */
	fence(memory_order_seq_cst);
	if (queue->has_event_index ? vring_need_event(queue->available->ring[queue->size],
						      queue->next_used, before)
				   : !(queue->available->flags & VRING_AVAIL_F_NO_INTERRUPT)) {
		queue->last_interrupt_ticks = kw_now();
		kw_vhost_queue_interrupt(queue);
	}
}

static void end_interrupt_gap(struct kw_timer *timer)
{
	interrupt_if_wanted(KW_CONTAINER_OF(timer, struct kw_vhost_queue, interrupt_timer));
}

/* SPDK's rule: the gap is the base, times the share by which the rate exceeds the threshold. */
static void update_interrupt_gap(struct kw_vhost_queue *queue)
{
	const struct kw_vhost_connection *connection = queue->connection;
	uint64_t elapsed = kw_now() - queue->window_start_ticks;

	if (elapsed < kw_ticks_from_us(RATE_WINDOW_US))
		return;

	double iops =
		(double)queue->window_answers * (double)kw_ticks_per_second() / (double)elapsed;
	double gap_us = connection->delay_base_us * (iops / connection->iops_threshold - 1);

	queue->interrupt_gap_ticks =
		gap_us > 0 ? kw_ticks_from_us((uint64_t)KW_MIN(gap_us, MAX_INTERRUPT_GAP_US)) : 0;
	queue->window_start_ticks = kw_now();
	queue->window_answers = 0;
}

static void flush(struct kw_task *task)
{
	struct kw_vhost_queue *queue = KW_CONTAINER_OF(task, struct kw_vhost_queue, flush);

	show_answers(queue);
	queue->last_work_ticks = kw_now();
	if (kw_unlikely(queue->connection->delay_base_us)) {
		update_interrupt_gap(queue);

		uint64_t due = queue->last_interrupt_ticks + queue->interrupt_gap_ticks;

		if (kw_now() < due) {
			if (!queue->interrupt_timer.started)
				kw_timer_start(&queue->interrupt_timer, due - kw_now());
			return;
		}
	}
	interrupt_if_wanted(queue);
}

void kw_vhost_memory_leave(struct kw_vhost_connection *connection, struct kw_vhost_memory *memory)
{
	if (kw_unlikely(--memory->users == 0)) {
		connection->old_memory_count--;
		kw_vhost_memory_destroy(memory);
	}
}

static inline void release(struct kw_vhost_queue *queue, struct kw_vhost_request *request)
{
	kw_vhost_memory_leave(queue->connection, request->memory);
	request->next_free = queue->free_requests;
	queue->free_requests = request;
	kw_gate_leave(&queue->gate);
}

void kw_vhost_complete(struct kw_vhost_request *request, uint32_t written)
{
	struct kw_vhost_queue *queue = request->queue;

	queue->answers[queue->answer_count] = request->head;
	queue->answer_lengths[queue->answer_count] = written;
	if (++queue->answer_count == KW_VHOST_ANSWER_BATCH)
		show_answers(queue);
	if (!queue->flush.deferred_on)
		kw_defer(&queue->flush, KW_STAGE_SEND);
	release(queue, request);
}

void kw_vhost_reject(struct kw_vhost_request *request, const char *reason)
{
	check_memory(request->queue);
	kw_vhost_queue_halt(request->queue, reason);
	release(request->queue, request);
}

/* Requests */

/* Copies the next heads, without taking them. */
static inline uint32_t peek(struct kw_vhost_queue *queue, uint16_t *heads, uint32_t limit)
{
	uint32_t count = queue->replay_count;

	if (kw_unlikely(count > 0)) {
		heads[0] = queue->replay[count - 1];
		return 1;
	}
	count = (uint16_t)(queue->available->idx - queue->next_available);
	if (count == 0)
		return 0;
	fence(memory_order_acquire); /* The index, then what it announces. */
	if (kw_unlikely(count + queue->gate.inside > queue->size)) {
		check_memory(queue);
		kw_vhost_queue_halt(queue, "it offers more requests than the ring holds");
		return 0;
	}
	count = KW_MIN(count, limit);
	for (uint32_t i = 0; i < count; i++) {
		heads[i] = queue->available->ring[(queue->next_available + i) & (queue->size - 1)];
		__builtin_prefetch(&queue->descriptors[heads[i] & (queue->size - 1)]);
	}
	return count;
}

static __attribute__((noinline)) void add_free_request(struct kw_vhost_queue *queue)
{
	struct kw_vhost_request *request =
		(void *)(queue->requests + (size_t)queue->requests_ever++ * queue->request_stride);

	request->session = queue->connection->session;
	request->queue = queue;
	request->queue_index = queue->index;
	queue->free_requests = request;
}

/* Takes the head that peek() gave. NULL if its chain is bad. */
static inline struct kw_vhost_request *take(struct kw_vhost_queue *queue, uint16_t head)
{
	if (kw_unlikely(!queue->free_requests))
		add_free_request(queue);

	struct kw_vhost_request *request = queue->free_requests;
	struct kw_vhost_memory *memory = queue->connection->memory;
	struct iovec *iov = (void *)((char *)request + queue->ops->request_size);
	const char *mistake = kw_vhost_walk(&memory->by_guest_address, queue->descriptors,
					    queue->size, head, iov, &request->chain);

	if (kw_unlikely(mistake)) {
		check_memory(queue);
		kw_vhost_queue_halt(queue, mistake);
		return NULL;
	}
	if (kw_unlikely(queue->replay_count > 0)) {
		queue->replay_count--;
	} else {
		queue->next_available++;
		if (queue->inflight.area)
			kw_inflight_begin(&queue->inflight, head);
	}
	queue->free_requests = request->next_free;
	request->head = head;
	request->memory = memory;
	memory->users++;
	kw_gate_enter(&queue->gate);
	return request;
}

/* The guest wrote these last, so they are in another core's cache. */
static inline void prefetch_header_and_status(const struct kw_vhost_chain *chain)
{
	if (kw_likely(chain->readable.count > 0))
		__builtin_prefetch(chain->readable.iov[0].iov_base);
	if (kw_likely(chain->writable.count > 0))
		__builtin_prefetch(chain->writable.iov[chain->writable.count - 1].iov_base, 1);
}

/* In stages, so that the cache misses of a whole batch overlap. */
static bool serve_batch(struct kw_vhost_queue *queue)
{
	uint16_t heads[TAKE_BATCH];
	struct kw_vhost_request *requests[TAKE_BATCH];
	uint32_t offered = peek(queue, heads, TAKE_BATCH);
	uint32_t count = 0;

	for (uint32_t i = 0; i < offered; i++) {
		const volatile struct vring_desc *first =
			&queue->descriptors[heads[i] & (queue->size - 1)];

		/* Only a hint: the walk reads the descriptor for itself. */
		if (first->flags & VRING_DESC_F_INDIRECT)
			__builtin_prefetch(kw_vhost_translate(
				&queue->connection->memory->by_guest_address, first->addr, 1));
	}
	for (uint64_t bytes = 0; count < offered && bytes < TAKE_BATCH_BYTES; count++) {
		struct kw_vhost_request *request = take(queue, heads[count]);

		if (kw_unlikely(!request))
			break;
		prefetch_header_and_status(&request->chain);
		bytes += request->chain.readable.length + request->chain.writable.length;
		requests[count] = request;
	}
	for (uint32_t i = 0; i < count; i++)
		touch_data(requests[i]);
	for (uint32_t i = 0; i < count; i++) {
		if (i + 1 < count && queue->ops->prefetch)
			queue->ops->prefetch(requests[i + 1]);
		check_memory(queue);
		if (kw_unlikely(queue->is_abandoned))
			release(queue, requests[i]);
		else
			queue->ops->submit(requests[i]);
	}
	return count > 0;
}

/* Kicks */

static void decline_kicks(struct kw_vhost_queue *queue)
{
	/* An event index declines them by falling behind. */
	if (!queue->has_event_index)
		queue->used->flags = VRING_USED_F_NO_NOTIFY;
}

/* False if a request has come meanwhile, for which there may be no kick. */
static bool ask_for_kick(struct kw_vhost_queue *queue)
{
	volatile void *event_index = &queue->used->ring[queue->size];

	queue->used->flags = 0;
	if (queue->has_event_index)
		*(volatile uint16_t *)event_index = queue->next_available;
	/* Our wish, then its index. */
	fence(memory_order_seq_cst);
	return queue->available->idx == queue->next_available && queue->replay_count == 0;
}

static bool try_to_rest(struct kw_poller *poller)
{
	struct kw_vhost_queue *queue = KW_CONTAINER_OF(poller, struct kw_vhost_queue, poller);

	if (!ask_for_kick(queue)) {
		decline_kicks(queue);
		return false;
	}
	kw_poller_stop(poller);
	return true;
}

static bool poll_ring(struct kw_poller *poller)
{
	struct kw_vhost_queue *queue = KW_CONTAINER_OF(poller, struct kw_vhost_queue, poller);

	if (serve_batch(queue)) {
		queue->last_work_ticks = kw_now();
		return true;
	}
	if (kw_now() - queue->last_work_ticks > queue->linger_ticks && queue->kick.started)
		try_to_rest(poller);
	return false;
}

static bool is_event_queue(const struct kw_vhost_queue *queue)
{
	return queue->index < 32 && queue->ops->event_queues >> queue->index & 1;
}

static void wake(struct kw_vhost_queue *queue)
{
	if (!is_event_queue(queue)) {
		queue->last_work_ticks = kw_now();
		decline_kicks(queue);
		kw_poller_start(&queue->poller);
	} else if (queue->ops->event_buffers_added) {
		queue->ops->event_buffers_added(queue->connection->session, queue->index);
	}
}

static void on_kick(struct kw_watch *watch, uint32_t events)
{
	wake(KW_CONTAINER_OF(watch, struct kw_vhost_queue, kick));
}

struct kw_vhost_request *kw_vhost_take(struct kw_vhost_session *session, uint32_t queue_index)
{
	struct kw_vhost_queue *queue = session->connection->queues[queue_index];
	uint16_t head;

	if (!queue || queue->is_halted || ask_for_kick(queue) || peek(queue, &head, 1) == 0)
		return NULL;
	return take(queue, head);
}

void kw_vhost_catch_up(struct kw_vhost_session *session, uint32_t first_queue)
{
	for (uint32_t i = first_queue; i < KW_VHOST_MAX_QUEUES; i++) {
		struct kw_vhost_queue *queue = session->connection->queues[i];

		if (!queue || queue->is_halted)
			continue;

		/* Only what is there now, so that a busy guest cannot keep us here. */
		uint16_t first = queue->next_available;
		uint16_t count = KW_MIN((uint16_t)(queue->available->idx - first), queue->size);

		while (queue->replay_count > 0 ||
		       (uint16_t)(queue->next_available - first) < count) {
			if (!serve_batch(queue) || queue->is_halted)
				break;
		}
		if (count > 0 && !queue->is_halted)
			wake(queue);
	}
}

void kw_vhost_show_answers(struct kw_vhost_session *session)
{
	for (uint32_t i = 0; i < KW_VHOST_MAX_QUEUES; i++) {
		if (session->connection->queues[i])
			show_answers(session->connection->queues[i]);
	}
}

int kw_vhost_queue_run(struct kw_vhost_queue *queue, int kick_fd)
{
	queue->poller = (struct kw_poller){
		.poll = poll_ring,
		.prepare_sleep = try_to_rest,
		.forbids_sleep = kick_fd < 0,
	};
	queue->kick.ready = on_kick;
	queue->flush.run = flush;
	queue->interrupt_timer.expired = end_interrupt_gap;
	queue->linger_ticks = kw_ticks_from_us(LINGER_US);

	/* By edge, so that it never has to be read, which the front end could make block. */
	int result = kick_fd < 0 ? 0 : kw_watch_start(&queue->kick, kick_fd, EPOLLIN | EPOLLET);

	if (result < 0)
		return result;
	queue->connection->queues[queue->index] = queue;
	ask_for_kick(queue);
	look_for_lost_memory(queue);
	if (!queue->is_halted)
		wake(queue);
	return 0;
}

void kw_vhost_queue_finish(struct kw_vhost_queue *queue)
{
	kw_defer_cancel(&queue->flush);
	kw_timer_stop(&queue->interrupt_timer);
	show_answers(queue);
	interrupt_if_wanted(queue);
	if (!queue->is_abandoned)
		ask_for_kick(queue);
	queue->connection->queues[queue->index] = NULL;
}
