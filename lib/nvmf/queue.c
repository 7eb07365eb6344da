/* A queue's life: opened on the service reactor, moved by Connect, closed, drained and freed. */
#include "nvmf/auth.h"
#include "nvmf/orphans.h"

#include <stdarg.h>
#include <stdio.h>

#define CONNECT_TIMEOUT_MS 30000
#define AUTHENTICATION_TIMEOUT_MS 15000U
#define MAX_UNCONNECTED_QUEUES 4096
/* The specification's limit for a discovery controller whose host asked for no Keep Alive. */
#define DISCOVERY_IDLE_MS 120000

static void enter_group(struct kw_nvmf_queue *queue, struct kw_group *group)
{
	queue->group = group;
	TAILQ_INSERT_TAIL(&group->queues, queue, group_link);
	if (!queue->ctrlr) {
		group->unconnected++;
		kw_target.unconnected++;
	}
}

static void leave_group(struct kw_nvmf_queue *queue)
{
	kw_timer_stop(&queue->deadline);
	TAILQ_REMOVE(&queue->group->queues, queue, group_link);
	if (!queue->ctrlr) {
		queue->group->unconnected--;
		kw_target.unconnected--;
	}
}

/* Closing */

static void free_queue(struct kw_task *task)
{
	struct kw_nvmf_queue *queue = KW_CONTAINER_OF(task, struct kw_nvmf_queue, gone);

	kw_nvmf_queue_unplace(queue);
	kw_auth_forget(queue);
	if (queue->ctrlr)
		kw_ctrlr_remove_queue(queue->ctrlr, queue);
	kw_fused_free(queue);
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
	if (queue->state == KW_QUEUE_CLOSED)
		return;
	queue->state = KW_QUEUE_CLOSED;
	/* Before the host can see the connection end. */
	if (kw_queue_is_admin(queue))
		queue->ctrlr->lease = 0;
	if (queue->writes_in_flight > 0)
		kw_orphans_begin(queue);
	leave_group(queue);
	queue->transport->ops->close(queue);
	kw_fused_abandon(queue);
	if (kw_queue_is_admin(queue))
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

struct disconnection {
	struct kw_nvmf_queue *queue;
	const char *cause;
};

static void close_on_reactor(void *arg)
{
	const struct disconnection *disconnection = arg;

	if (disconnection->cause)
		kw_nvmf_queue_fail(disconnection->queue, "%s", disconnection->cause);
	else
		kw_nvmf_queue_close(disconnection->queue);
}

void kw_nvmf_queue_disconnect(struct kw_nvmf_queue *queue, const char *cause)
{
	struct disconnection disconnection = {.queue = queue, .cause = cause};

	kw_reactor_call(queue->group->reactor, close_on_reactor, &disconnection);
}

/* Time limits */

static void on_deadline(struct kw_timer *timer)
{
	struct kw_nvmf_queue *queue = KW_CONTAINER_OF(timer, struct kw_nvmf_queue, deadline);

	if (queue->state == KW_QUEUE_AUTHENTICATING)
		kw_nvmf_queue_fail(queue, "it has not authenticated");
	else if (queue->ctrlr)
		kw_nvmf_queue_fail(queue, "it sent no Keep Alive for %u ms",
				   queue->ctrlr->keep_alive_ms);
	else
		kw_nvmf_queue_fail(queue, "it did not connect to a subsystem within %u ms",
				   CONNECT_TIMEOUT_MS);
}

void kw_queue_keep_alive(struct kw_nvmf_queue *admin)
{
	struct kw_nvmf_ctrlr *ctrlr = admin->ctrlr;
	uint64_t timeout_ticks = kw_ticks_from_ms(ctrlr->keep_alive_ms);
	uint64_t now = kw_ticks();

	if (admin->state == KW_QUEUE_AUTHENTICATING)
		return;
	/* A Keep Alive that lay in the socket through a stall says nothing of the host today. */
	if (now >= ctrlr->lease)
		return;
	ctrlr->lease = timeout_ticks ? now + timeout_ticks : KW_LEASE_ENDLESS;
	if (timeout_ticks)
		kw_timer_start(&admin->deadline, timeout_ticks);
	else
		kw_timer_stop(&admin->deadline);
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

void kw_queue_confine(struct kw_nvmf_queue *queue, uint32_t limit_ms)
{
	if (queue->state == KW_QUEUE_CLOSED)
		return;
	queue->state = KW_QUEUE_AUTHENTICATING;
	kw_timer_start(&queue->deadline, kw_ticks_from_ms(limit_ms));
}

void kw_queue_admit(struct kw_nvmf_queue *queue)
{
	if (queue->state == KW_QUEUE_CLOSED)
		return;
	queue->state = queue->qid == 0 ? KW_QUEUE_ADMIN : KW_QUEUE_IO;
	kw_timer_stop(&queue->deadline);
	if (queue->qid == 0)
		apply_keep_alive(queue);
}

/* The specification allows the keep-alive time-out, which a peer could make endless. */
static uint32_t authentication_limit_ms(const struct kw_nvmf_ctrlr *ctrlr)
{
	uint32_t asked_ms = ctrlr->features.keep_alive_ms;

	return asked_ms ? KW_MIN(asked_ms, AUTHENTICATION_TIMEOUT_MS) : AUTHENTICATION_TIMEOUT_MS;
}

/* Opening and connecting */

bool kw_nvmf_has_room(void)
{
	return kw_target.unconnected < MAX_UNCONNECTED_QUEUES;
}

void kw_nvmf_make_room(bool (*competes)(struct kw_nvmf_queue *queue), const char *cause)
{
	static struct kw_place places[MAX_UNCONNECTED_QUEUES];
	struct kw_nvmf_queue *queue;
	size_t count = 0;

	TAILQ_FOREACH(queue, &kw_service_group()->queues, group_link) {
		if (count < KW_COUNT_OF(places) && competes(queue))
			places[count++] = (struct kw_place){&queue->peer, queue};
	}
	count = kw_places_choose_losers(places, count);
	for (size_t i = 0; i < count; i++)
		kw_nvmf_queue_fail(places[i].holder, "%s", cause);
}

unsigned int kw_nvmf_queue_place(struct kw_nvmf_queue *queue, bool admin, int near_node)
{
	queue->group = kw_group_place(admin, near_node);
	queue->is_placed = true;
	queue->is_placed_as_admin = admin;
	return queue->group->index;
}

void kw_nvmf_queue_unplace(struct kw_nvmf_queue *queue)
{
	if (queue->is_placed)
		kw_group_unplace(queue->group, queue->is_placed_as_admin);
	queue->is_placed = false;
}

static void take_share(struct kw_nvmf_queue *queue)
{
	struct kw_buffer_pool *pool =
		queue->is_placed ? queue->transport->pools[queue->group->index] : NULL;

	kw_buffer_share_init(&queue->buffers, pool, queue->is_placed_as_admin);
}

void kw_queue_reopen(struct kw_nvmf_queue *queue)
{
	kw_target.queues_in_use++;
	queue->gate.drained.run = on_drained;
	queue->deadline.expired = on_deadline;
	take_share(queue);
	enter_group(queue, queue->is_placed ? queue->group : kw_service_group());
}

void kw_nvmf_queue_open(struct kw_nvmf_queue *queue)
{
	queue->depth = KW_UNCONNECTED_DEPTH;
	if (queue->max_depth > 0)
		queue->depth = KW_MIN(queue->depth, queue->max_depth);
	queue->flow_control = true;
	kw_queue_reopen(queue);
	kw_timer_start(&queue->deadline, kw_ticks_from_ms(CONNECT_TIMEOUT_MS));
}

struct connecting {
	struct kw_nvmf_queue *queue;
	struct kw_nvmf_ctrlr *ctrlr;
	const struct kw_nvme_cmd *connect;
	bool is_open;
};

static void take_connect(const struct connecting *connecting)
{
	const struct kw_nvme_cmd *cmd = connecting->connect;
	struct kw_nvmf_queue *queue = connecting->queue;

	queue->qid = cmd->connect.qid;
	queue->depth = cmd->connect.sqsize + 1;
	queue->head = 1;
	queue->flow_control = !(cmd->connect.attributes & KW_CONNECT_NO_SQ_FLOW);
	queue->ctrlr = connecting->ctrlr;
	queue->subsystem = connecting->ctrlr->subsystem;
	enter_group(queue, queue->group);
	if (queue->is_unproven)
		kw_queue_confine(queue, authentication_limit_ms(queue->ctrlr));
	else
		kw_queue_admit(queue);
}

static void begin_on_reactor(void *arg)
{
	struct connecting *connecting = arg;
	struct kw_nvmf_queue *queue = connecting->queue;

	connecting->is_open = queue->state != KW_QUEUE_CLOSED;
	if (!connecting->is_open)
		return;
	leave_group(queue);
	if (queue->is_placed)
		take_connect(connecting);
	else
		queue->transport->ops->leave(queue);
}

static void join_new_reactor(void *arg)
{
	const struct connecting *connecting = arg;

	take_share(connecting->queue);
	take_connect(connecting);
	connecting->queue->transport->ops->join(connecting->queue);
}

bool kw_queue_connect(struct kw_nvmf_queue *queue, struct kw_nvmf_ctrlr *ctrlr,
		      const struct kw_nvme_cmd *connect)
{
	struct connecting connecting = {.queue = queue, .ctrlr = ctrlr, .connect = connect};

	kw_reactor_call(queue->group->reactor, begin_on_reactor, &connecting);
	if (!connecting.is_open)
		return false;
	if (!queue->is_placed) {
		kw_nvmf_queue_place(queue, connect->connect.qid == 0, KW_ANY_NODE);
		kw_reactor_call(queue->group->reactor, join_new_reactor, &connecting);
	}
	kw_ctrlr_add_queue(ctrlr, queue);
	return true;
}
