/* A queue's life: opened on the service reactor, moved by Connect, closed, drained and freed. */
#include "nvmf/ctrlr.h"

#include <stdarg.h>
#include <stdio.h>

#define CONNECT_TIMEOUT_MS 30000
#define MAX_UNCONNECTED_QUEUES 4096
/* The specification's limit for a discovery controller whose host asked for no Keep Alive. */
#define DISCOVERY_IDLE_MS 120000

static void enter_group(struct kw_nvmf_queue *queue, struct kw_group *group)
{
	queue->group = group;
	TAILQ_INSERT_TAIL(&group->queues, queue, group_link);
	group->queue_count++;
}

static void leave_group(struct kw_nvmf_queue *queue)
{
	kw_timer_stop(&queue->deadline);
	TAILQ_REMOVE(&queue->group->queues, queue, group_link);
	queue->group->queue_count--;
}

/* Closing */

static void free_queue(struct kw_task *task)
{
	struct kw_nvmf_queue *queue = KW_CONTAINER_OF(task, struct kw_nvmf_queue, gone);

	if (queue->ctrlr) {
		kw_group_unplace(queue->group, queue->qid == 0);
		kw_ctrlr_remove_queue(queue->ctrlr, queue);
	}
	queue->transport->ops->free_queue(queue);
	kw_target.queues_in_use--;
}

static void on_drained(struct kw_task *task)
{
	struct kw_nvmf_queue *queue = KW_CONTAINER_OF(task, struct kw_nvmf_queue, gate.drained);

	queue->gone.run = free_queue;
	kw_control_post(&queue->gone);
}

void kw_nvmf_queue_close(struct kw_nvmf_queue *queue)
{
	bool was_admin = queue->state == KW_QUEUE_ADMIN;

	if (queue->state == KW_QUEUE_CLOSED)
		return;
	queue->state = KW_QUEUE_CLOSED;
	queue->has_orphaned_writes = queue->writes_in_flight > 0;
	leave_group(queue);
	queue->transport->ops->close(queue);
	if (was_admin)
		kw_events_abort_all(queue->ctrlr);
	kw_gate_close(&queue->gate);
}

void kw_nvmf_queue_fail(struct kw_nvmf_queue *queue, const char *format, ...)
{
	char peer[KW_ADDRESS_TEXT_SIZE];
	char cause[256];
	va_list values;

	if (queue->state == KW_QUEUE_CLOSED)
		return;
	va_start(values, format);
	vsnprintf(cause, sizeof(cause), format, values);
	va_end(values);
	kw_address_format(&queue->peer, peer);
	if (queue->ctrlr)
		kw_log(KW_LOG_WARNING, "Closing queue %u of host %s at %s on %s: %s", queue->qid,
		       queue->ctrlr->hostnqn, peer, queue->subsystem->options.nqn, cause);
	else
		kw_log(KW_LOG_WARNING, "Closing the connection from %s: %s", peer, cause);
	kw_nvmf_queue_close(queue);
}

static void close_on_reactor(void *queue)
{
	kw_nvmf_queue_close(queue);
}

void kw_queue_disconnect(struct kw_nvmf_queue *queue)
{
	kw_reactor_call(queue->group->reactor, close_on_reactor, queue);
}

/* Time limits */

static void on_deadline(struct kw_timer *timer)
{
	struct kw_nvmf_queue *queue = KW_CONTAINER_OF(timer, struct kw_nvmf_queue, deadline);

	if (queue->ctrlr)
		kw_nvmf_queue_fail(queue, "it sent no Keep Alive for %u ms",
				   queue->ctrlr->keep_alive_ms);
	else
		kw_nvmf_queue_fail(queue, "it did not connect to a subsystem within %u ms",
				   CONNECT_TIMEOUT_MS);
}

void kw_queue_keep_alive(struct kw_nvmf_queue *admin)
{
	uint32_t timeout_ms = admin->ctrlr->keep_alive_ms;

	if (timeout_ms == 0 || admin->state == KW_QUEUE_CLOSED)
		kw_timer_stop(&admin->deadline);
	else
		kw_timer_start(&admin->deadline, kw_ticks_from_ms(timeout_ms));
}

/* Control code waits for this, so its fields may be read. */
static void apply_keep_alive(void *arg)
{
	struct kw_nvmf_queue *admin = arg;
	struct kw_nvmf_ctrlr *ctrlr = admin->ctrlr;

	ctrlr->keep_alive_ms = ctrlr->features.keep_alive_ms;
	if (ctrlr->keep_alive_ms == 0 && kw_is_discovery(ctrlr->subsystem))
		ctrlr->keep_alive_ms = DISCOVERY_IDLE_MS;
	kw_queue_keep_alive(admin);
}

void kw_queue_set_keep_alive(struct kw_nvmf_queue *admin)
{
	kw_reactor_call(admin->group->reactor, apply_keep_alive, admin);
}

/* Opening and connecting */

bool kw_nvmf_has_room(void)
{
	return kw_service_group()->queue_count < MAX_UNCONNECTED_QUEUES;
}

void kw_nvmf_queue_open(struct kw_nvmf_queue *queue)
{
	kw_target.queues_in_use++;
	queue->depth = KW_UNCONNECTED_DEPTH;
	queue->flow_control = true;
	queue->gate.drained.run = on_drained;
	queue->deadline.expired = on_deadline;
	kw_buffer_share_init(&queue->buffers, NULL, false);
	enter_group(queue, kw_service_group());
	kw_timer_start(&queue->deadline, kw_ticks_from_ms(CONNECT_TIMEOUT_MS));
}

struct move {
	struct kw_nvmf_queue *queue;
	struct kw_nvmf_ctrlr *ctrlr;
	const struct kw_nvme_cmd *connect;
	struct kw_group *group;
	bool left;
};

static void leave_old_reactor(void *arg)
{
	struct move *move = arg;
	struct kw_nvmf_queue *queue = move->queue;

	if (queue->state == KW_QUEUE_CLOSED)
		return;
	queue->transport->ops->leave(queue);
	leave_group(queue);
	move->left = true;
}

static void join_new_reactor(void *arg)
{
	const struct move *move = arg;
	struct kw_nvmf_queue *queue = move->queue;
	bool admin = move->connect->connect.qid == 0;

	queue->state = admin ? KW_QUEUE_ADMIN : KW_QUEUE_IO;
	queue->qid = move->connect->connect.qid;
	queue->depth = move->connect->connect.sqsize + 1;
	queue->head = 1;
	queue->flow_control = !(move->connect->connect.attributes & KW_CONNECT_NO_SQ_FLOW);
	queue->ctrlr = move->ctrlr;
	queue->subsystem = move->ctrlr->subsystem;
	kw_buffer_share_init(&queue->buffers, queue->transport->pools[move->group->index], admin);
	enter_group(queue, move->group);
	if (admin)
		apply_keep_alive(queue);
	queue->transport->ops->join(queue);
}

bool kw_queue_connect(struct kw_nvmf_queue *queue, struct kw_nvmf_ctrlr *ctrlr,
		      const struct kw_nvme_cmd *connect)
{
	struct move move = {.queue = queue, .ctrlr = ctrlr, .connect = connect};

	kw_reactor_call(queue->group->reactor, leave_old_reactor, &move);
	if (!move.left)
		return false;
	move.group = kw_group_place(connect->connect.qid == 0);
	kw_reactor_call(move.group->reactor, join_new_reactor, &move);
	kw_ctrlr_add_queue(ctrlr, queue);
	return true;
}
