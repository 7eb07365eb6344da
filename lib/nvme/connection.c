/*
 * A queue's connection and its clock. An I/O queue follows its controller by looking at it, and is
 * never sent a message: so nothing depends on its reactor being polled.
 */
#include "nvme/host.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define SLOW_PERIOD_MS 100
#define FAST_PERIOD_MS 10
/* The target may still be releasing the last queue with our ID, or have tired of waiting. */
#define DIAL_TRIES 3
/* For a drive to complete a command that it was asked to abort, if the time-out is no shorter. */
#define ABORT_MS 5000U

static bool waits_for_time(const struct kw_nvme_queue *queue)
{
	return !TAILQ_EMPTY(&queue->delayed) || !TAILQ_EMPTY(&queue->held);
}

static bool has_waiting(const struct kw_nvme_queue *queue)
{
	return !TAILQ_EMPTY(&queue->parked) || waits_for_time(queue);
}

void kw_nvme_queue_wind_clock(struct kw_nvme_queue *queue)
{
	bool in_a_hurry =
		queue->state == KW_QUEUE_READY ? waits_for_time(queue) : has_waiting(queue);
	uint32_t period_ms = in_a_hurry ? FAST_PERIOD_MS : SLOW_PERIOD_MS;

	if (queue->timer.started && queue->period_ms <= period_ms)
		return;
	queue->period_ms = period_ms;
	kw_timer_start(&queue->timer, kw_ticks_from_ms(period_ms));
}

void kw_nvme_queue_set_depth(struct kw_nvme_queue *queue, uint16_t depth)
{
	queue->session.depth = depth;
	queue->free_count = 0;
	for (uint16_t i = depth; i > 0; i--)
		queue->free_slots[queue->free_count++] = i - 1;
}

void kw_nvme_queue_dial(struct kw_nvme_queue *queue)
{
	queue->state = KW_QUEUE_DIALING;
	queue->dial_deadline_ms = queue->clock_ms + queue->options->connect_timeout_ms;
	kw_nvme_queue_set_depth(queue, queue->session.depth);
	kw_nvme_queue_wind_clock(queue);
	queue->transport->connect(queue);
}

void kw_nvme_queue_ready(struct kw_nvme_queue *queue)
{
	queue->state = KW_QUEUE_READY;
	if (queue->is_admin) {
		kw_nvme_admin_start(queue->ctrlr);
		return;
	}
	queue->dial_failures = 0;
	queue->waited_ms = 0;
	queue->has_connected = true;
	atomic_store_explicit(&queue->ready_epoch, queue->session.epoch, memory_order_relaxed);
	kw_defer(&queue->pump, KW_STAGE_SUBMIT);
}

static void go_down(struct kw_nvme_queue *queue)
{
	struct kw_nvme_ctrlr *ctrlr = queue->ctrlr;

	queue->state = KW_QUEUE_DOWN;
	kw_nvme_reclaim(queue);
	pthread_mutex_lock(&ctrlr->mutex);
	ctrlr->qid_taken[queue->qid] = false;
	pthread_mutex_unlock(&ctrlr->mutex);
}

void kw_nvme_queue_hang_up(struct kw_nvme_queue *queue)
{
	struct kw_nvme_ctrlr *ctrlr = queue->ctrlr;

	if (queue->state == KW_QUEUE_DOWN || queue->state == KW_QUEUE_HANGING_UP)
		return;
	bool lost_writes = kw_nvme_writes_in_flight(queue);

	queue->state = KW_QUEUE_HANGING_UP;
	kw_nvme_auth_stop(queue);
	atomic_store_explicit(&queue->ready_epoch, KW_NVME_NO_EPOCH, memory_order_relaxed);
	if (lost_writes) {
		pthread_mutex_lock(&ctrlr->mutex);
		ctrlr->lost_write_epoch = KW_MAX(ctrlr->lost_write_epoch, queue->session.epoch);
		pthread_mutex_unlock(&ctrlr->mutex);
	}
	if (queue->transport->disconnect(queue, lost_writes))
		go_down(queue);
	else if (queue->is_admin)
		kw_nvme_reclaim(queue); /* The owners of its commands do not wait. */
}

/* Only a reset makes sure that the target has dropped the commands of a broken queue. */
static void ask_for_reset(struct kw_nvme_queue *queue, const char *reason)
{
	queue->spent_epoch = queue->session.epoch;
	queue->dial_failures = 0;
	kw_nvme_ask_for_reset(queue->ctrlr, queue->spent_epoch, queue->qid, reason);
}

void kw_nvme_queue_fail(struct kw_nvme_queue *queue, enum kw_nvme_ending ending, const char *format,
			...)
{
	bool was_ready = queue->state == KW_QUEUE_READY;
	char reason[KW_NVME_REASON_SIZE];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(reason, sizeof(reason), format, arguments);
	va_end(arguments);
	kw_nvme_auth_explain(queue, ending, reason);
	/* Before hanging up, so that the transport knows of the reset that follows. */
	if (was_ready && !queue->is_admin)
		queue->spent_epoch = queue->session.epoch;
	kw_nvme_queue_hang_up(queue);
	if (queue->is_admin) {
		kw_nvme_admin_lost(queue->ctrlr, ending, reason);
		return;
	}
	if (was_ready || ++queue->dial_failures == DIAL_TRIES)
		ask_for_reset(queue, reason);
	kw_nvme_divert_waiting(queue);
	kw_nvme_queue_wind_clock(queue);
}

/* With the mutex. IDs go round, so that one that was just released rests. 0 if none is free. */
static uint16_t take_qid(struct kw_nvme_ctrlr *ctrlr)
{
	for (uint32_t i = 0; i < ctrlr->info.io_queues; i++) {
		ctrlr->last_qid = ctrlr->last_qid % ctrlr->info.io_queues + 1;
		if (!ctrlr->qid_taken[ctrlr->last_qid]) {
			ctrlr->qid_taken[ctrlr->last_qid] = true;
			return ctrlr->last_qid;
		}
	}
	return 0;
}

/* For a queue that is not ready: connects it if it may, or fails what has waited too long. */
static void seek_connection(struct kw_nvme_queue *queue, bool may_dial)
{
	struct kw_nvme_ctrlr *ctrlr = queue->ctrlr;
	uint64_t now = kw_now();
	bool dial = false;

	pthread_mutex_lock(&ctrlr->mutex);
	bool gone = ctrlr->info.state == KW_NVME_GONE;
	/* A write that the target may still hold would land on top of whatever we sent now. */
	bool fenced = now < ctrlr->fence_ticks && ctrlr->lost_write_epoch >= ctrlr->unfenced_epoch;
	uint64_t away_ms = kw_nvme_away_ms(ctrlr);

	if (ctrlr->is_dormant)
		queue->waited_ms = 0;
	if (may_dial && queue->state == KW_QUEUE_DOWN && !fenced && ctrlr->epoch != 0 &&
	    ctrlr->epoch != queue->spent_epoch) {
		queue->session = ctrlr->session;
		queue->qid = take_qid(ctrlr);
		dial = queue->qid != 0;
	}
	pthread_mutex_unlock(&ctrlr->mutex);

	if (dial)
		kw_nvme_queue_dial(queue);
	/* A write failed now could be repeated on a queue that connected before the fence. */
	if (fenced)
		queue->waited_ms = 0;
	if (gone || KW_MAX(away_ms, queue->waited_ms) >= kw_nvme_patience_ms(queue->options)) {
		queue->waited_ms = 0;
		kw_nvme_fail_waiting(queue, KW_STATUS_PATH(NVME_SC_HOST_PATH_ERROR));
	}
	if (!gone || has_waiting(queue))
		kw_nvme_queue_wind_clock(queue);
}

static void follow_controller(struct kw_nvme_queue *queue, bool may_dial)
{
	if (queue->session.epoch !=
	    atomic_load_explicit(&queue->ctrlr->epoch, memory_order_relaxed))
		kw_nvme_queue_hang_up(queue);
	if (kw_unlikely(!TAILQ_EMPTY(&queue->held)))
		kw_nvme_release_held(queue);
	if (kw_unlikely(queue->state != KW_QUEUE_READY || !TAILQ_EMPTY(&queue->delayed)))
		kw_nvme_divert_waiting(queue);
	if (kw_unlikely(queue->state != KW_QUEUE_READY)) {
		seek_connection(queue, may_dial);
		return;
	}
	kw_nvme_dispatch(queue);
	if (waits_for_time(queue))
		kw_nvme_queue_wind_clock(queue);
}

static void pump(struct kw_task *task)
{
	struct kw_nvme_queue *queue = KW_CONTAINER_OF(task, struct kw_nvme_queue, pump);

	follow_controller(queue, queue->dial_failures == 0);
}

/* A deadline set just before a tick is up to one period early. */
static bool has_passed(const struct kw_nvme_queue *queue, uint64_t deadline_ms)
{
	return queue->clock_ms >= deadline_ms + SLOW_PERIOD_MS;
}

/* Asks a drive to abort the commands that are late. False if one is late in spite of that. */
static bool abort_late_commands(struct kw_nvme_queue *queue)
{
	unsigned int count = 0;
	bool ignored = false;

	for (uint16_t i = 0; i < queue->capacity; i++) {
		struct kw_nvme_slot *slot = &queue->slots[i];

		if (!slot->request || !has_passed(queue, slot->deadline_ms))
			continue;
		ignored |= slot->is_aborting;
		if (slot->is_aborting)
			continue;
		slot->is_aborting = true;
		slot->deadline_ms =
			queue->clock_ms + KW_MIN(queue->options->io_timeout_ms, ABORT_MS);
		kw_nvme_blame(slot->request);
		queue->transport->drive->abort(queue, slot);
		count++;
	}
	if (count > 0)
		kw_log(KW_LOG_WARNING, "%s: I/O queue %u: aborting %u command%s that timed out",
		       queue->ctrlr->label, queue->qid, count, count == 1 ? "" : "s");
	return !ignored;
}

static void check_deadlines(struct kw_nvme_queue *queue)
{
	if (queue->state == KW_QUEUE_HANGING_UP)
		return;
	if (queue->state == KW_QUEUE_DIALING) {
		if (!queue->transport->drive && has_passed(queue, queue->dial_deadline_ms))
			kw_nvme_queue_fail(queue, KW_ENDED_BY_US, "no answer within %u ms",
					   queue->options->connect_timeout_ms);
		else
			kw_nvme_queue_wind_clock(queue);
		return;
	}
	if (queue->transport->drive && !queue->is_admin && !abort_late_commands(queue)) {
		kw_nvme_queue_fail(queue, KW_ENDED_BY_US,
				   "a command timed out, and Abort did not end it");
		return;
	}
	for (uint16_t i = 0; i < queue->capacity; i++) {
		const struct kw_nvme_slot *slot = &queue->slots[i];

		if (!slot->request || slot->deadline_ms == 0)
			continue;
		if (has_passed(queue, slot->deadline_ms)) {
			kw_nvme_queue_fail(queue, KW_ENDED_BY_US, "%s with opcode 0x%02x timed out",
					   queue->is_admin ? "an admin command" : "a command",
					   slot->cmd.opcode);
			return;
		}
		kw_nvme_queue_wind_clock(queue);
	}
}

static void end_delays(struct kw_nvme_queue *queue)
{
	struct kw_nvme_request *request;
	struct kw_nvme_request *next;

	TAILQ_FOREACH_SAFE(request, &queue->delayed, link, next) {
		if (request->not_before_ticks > kw_now())
			continue;
		TAILQ_REMOVE(&queue->delayed, request, link);
		TAILQ_INSERT_TAIL(&queue->parked, request, link);
	}
}

/* The clock stops once nothing waits for it, so an idle queue wakes nobody. */
static void tick(struct kw_timer *timer)
{
	struct kw_nvme_queue *queue = KW_CONTAINER_OF(timer, struct kw_nvme_queue, timer);

	queue->clock_ms += queue->period_ms;
	if (queue->state != KW_QUEUE_READY)
		queue->waited_ms = has_waiting(queue) ? queue->waited_ms + queue->period_ms : 0;
	check_deadlines(queue);
	if (queue->is_admin)
		return;
	end_delays(queue);
	kw_nvme_fail_waiting(queue, 0);
	follow_controller(queue, true);
}

void kw_nvme_queue_destroy(struct kw_nvme_queue *queue)
{
	free(queue->auth);
	free(queue->slots);
	free(queue->free_slots);
	queue->transport->destroy(queue);
}

struct kw_nvme_queue *kw_nvme_queue_create(struct kw_nvme_ctrlr *ctrlr, bool is_admin)
{
	uint16_t capacity = is_admin ? KW_NVME_ADMIN_DEPTH : ctrlr->options.queue_size;
	struct kw_nvme_queue *queue = ctrlr->transport->create(capacity);

	if (!queue)
		return NULL;
	queue->ctrlr = ctrlr;
	queue->transport = ctrlr->transport;
	queue->options = &ctrlr->options;
	queue->route = &ctrlr->route;
	queue->capacity = capacity;
	queue->is_admin = is_admin;
	queue->ready_epoch = KW_NVME_NO_EPOCH;
	queue->pump.run = pump;
	queue->timer.expired = tick;
	TAILQ_INIT(&queue->parked);
	TAILQ_INIT(&queue->delayed);
	TAILQ_INIT(&queue->held);
	queue->slots = kw_lines_alloc(capacity * sizeof(*queue->slots));
	queue->free_slots = kw_lines_alloc(capacity * sizeof(*queue->free_slots));
	if (!queue->slots || !queue->free_slots) {
		kw_nvme_queue_destroy(queue);
		return NULL;
	}
	for (uint16_t i = 0; i < capacity; i++)
		queue->slots[i].cmd.cid = i;
	return queue;
}

struct kw_nvme_queue *kw_nvme_queue_open(struct kw_nvme_ctrlr *ctrlr, struct kw_error *err)
{
	struct kw_nvme_queue *queue = kw_nvme_queue_create(ctrlr, false);

	if (!queue) {
		kw_error_set(err, -ENOMEM, "no memory for an I/O queue to %s", ctrlr->label);
		return NULL;
	}
	pthread_mutex_lock(&ctrlr->mutex);
	uint32_t granted = ctrlr->info.io_queues;
	bool has_room = ctrlr->open_queues < granted;

	ctrlr->open_queues += has_room;
	queue->session = ctrlr->session;
	pthread_mutex_unlock(&ctrlr->mutex);
	if (!has_room) {
		kw_nvme_queue_destroy(queue);
		kw_error_set(err, -ENOSPC,
			     "all %u I/O queues that %s grants are in use, and each core or job "
			     "needs its own; use fewer, or raise num_io_queues %s",
			     granted, ctrlr->label,
			     ctrlr->route.drive ? "if the drive has more"
						: "here or max_io_qpairs_per_ctrlr at the target");
		return NULL;
	}
	kw_nvme_hold(ctrlr);
	kw_defer(&queue->pump, KW_STAGE_SUBMIT);
	return queue;
}

static void finish_closing(struct kw_nvme_queue *queue)
{
	struct kw_nvme_ctrlr *ctrlr = queue->ctrlr;

	queue->detour = NULL;
	TAILQ_CONCAT(&queue->parked, &queue->held, link);
	while (has_waiting(queue))
		kw_nvme_fail_waiting(queue, NVME_SC_ABORT_QUEUE);
	kw_defer_cancel(&queue->pump);
	kw_timer_stop(&queue->timer);
	kw_defer(queue->closed, KW_STAGE_SEND);
	kw_nvme_queue_destroy(queue);
	kw_nvme_release(ctrlr);
}

void kw_nvme_queue_disconnected(struct kw_nvme_queue *queue)
{
	go_down(queue);
	if (queue->closed) {
		finish_closing(queue);
	} else if (!queue->is_admin) {
		kw_nvme_fail_waiting(queue, 0);
		kw_defer(&queue->pump, KW_STAGE_SUBMIT);
	}
}

void kw_nvme_queue_close(struct kw_nvme_queue *queue, struct kw_task *closed)
{
	struct kw_nvme_ctrlr *ctrlr = queue->ctrlr;

	queue->closed = closed;
	kw_nvme_queue_hang_up(queue);
	pthread_mutex_lock(&ctrlr->mutex);
	ctrlr->open_queues--;
	pthread_mutex_unlock(&ctrlr->mutex);
	if (queue->state == KW_QUEUE_DOWN)
		finish_closing(queue);
}
