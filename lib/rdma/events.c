/* The connection manager's events, and the one control task that handles all that is RDMA's. */
#include "rdma/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/epoll.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

#define TEND_PERIOD_MS 1000
/* Then the control lock is offered to others. */
#define EVENTS_PER_TURN 16

static TAILQ_HEAD(, kw_rdma_user) users = TAILQ_HEAD_INITIALIZER(users);
static TAILQ_HEAD(, kw_rdma_source) sources = TAILQ_HEAD_INITIALIZER(sources);
static struct rdma_event_channel *channel;
static struct kw_rdma_source channel_source;
static bool in_turn;
static atomic_bool turn_is_posted;
static atomic_bool tending_is_due;

static void take_turn(struct kw_task *task);

static void post_turn(void)
{
	static struct kw_task turn = {.run = take_turn};

	if (!atomic_exchange(&turn_is_posted, true))
		kw_control_post(&turn);
}

void kw_rdma_tend_soon(void)
{
	tending_is_due = true;
	post_turn();
}

/* On the service reactor */

static void on_tick(struct kw_timer *timer)
{
	kw_rdma_tend_soon();
	kw_timer_start(timer, kw_ticks_from_ms(TEND_PERIOD_MS));
}

static struct kw_timer ticker = {.expired = on_tick};

static void start_ticker(void *unused)
{
	kw_timer_start(&ticker, kw_ticks_from_ms(TEND_PERIOD_MS));
}

static void stop_ticker(void *unused)
{
	kw_timer_stop(&ticker);
}

static void on_readable(struct kw_watch *watch, uint32_t events)
{
	post_turn();
}

/* Edge-triggered, because the descriptor stays readable until control code has its turn. */
static void start_watch(void *arg)
{
	struct kw_rdma_source *source = arg;

	source->watch.ready = on_readable;
	source->start_result = kw_watch_start(&source->watch, source->fd, EPOLLIN | EPOLLET);
}

static void stop_watch(void *watch)
{
	kw_watch_stop(watch);
}

/* In control code */

int kw_rdma_source_start(struct kw_rdma_source *source)
{
	if (fcntl(source->fd, F_SETFL, O_NONBLOCK) < 0)
		return -errno;
	kw_reactor_call(kw_service_reactor(), start_watch, source);
	if (source->start_result == 0)
		TAILQ_INSERT_TAIL(&sources, source, link);
	return source->start_result;
}

void kw_rdma_source_stop(struct kw_rdma_source *source)
{
	kw_reactor_call(kw_service_reactor(), stop_watch, &source->watch);
	TAILQ_REMOVE(&sources, source, link);
}

/*
 * An ID with no queue pair shows librdmacm's own protection domain. The library frees that only
 * after a removed device has been cut off, which fails and loses its few bytes. Ours stay checked.
 */
static void excuse_default_domain(const struct rdma_cm_id *id)
{
#ifdef __SANITIZE_ADDRESS__
	if (id->pd && !id->qp)
		__lsan_ignore_object(id->pd);
#endif
}

static void dispatch(struct rdma_cm_event *original)
{
	const struct rdma_conn_param *peer = &original->param.conn;
	bool is_request = original->event == RDMA_CM_EVENT_CONNECT_REQUEST;
	struct kw_rdma_endpoint *endpoint =
		(is_request ? original->listen_id : original->id)->context;
	struct kw_rdma_event event = {
		.type = original->event,
		.status = original->status,
		.id = original->id,
		.initiator_depth = peer->initiator_depth,
		.responder_resources = peer->responder_resources,
		.data_length = peer->private_data ? peer->private_data_len : 0,
	};

	if (event.data_length > 0)
		memcpy(event.data, peer->private_data, event.data_length);
	rdma_ack_cm_event(original);
	excuse_default_domain(event.id);
	if (event.type == RDMA_CM_EVENT_DEVICE_REMOVAL)
		kw_rdma_note_removal(event.id->verbs);
	endpoint->on_event(endpoint, &event);
}

static void read_channel(struct kw_rdma_source *source)
{
	struct rdma_cm_event *event;

	for (unsigned int i = 0; i < EVENTS_PER_TURN; i++) {
		/* After a failure, what is left is read at the next tick. */
		if (rdma_get_cm_event(channel, &event) != 0)
			return;
		dispatch(event);
	}
	post_turn();
}

static void stop_if_unused(void)
{
	if (!channel || in_turn || !TAILQ_EMPTY(&users))
		return;
	kw_reactor_call(kw_service_reactor(), stop_ticker, NULL);
	kw_rdma_source_stop(&channel_source);
	rdma_destroy_event_channel(channel);
	channel = NULL;
	kw_rdma_sweep_devices(true);
}

/* A user may leave from its callback, and take others along, so no position is kept across one. */
static void tend_users(void)
{
	struct kw_rdma_user *user;

	TAILQ_FOREACH(user, &users, link)
		user->is_due = user->tend != NULL;
	for (user = TAILQ_FIRST(&users); user;) {
		if (!user->is_due) {
			user = TAILQ_NEXT(user, link);
			continue;
		}
		user->is_due = false;
		user->tend(user);
		user = TAILQ_FIRST(&users);
	}
}

static void take_turn(struct kw_task *task)
{
	struct kw_rdma_source *source;

	turn_is_posted = false;
	if (!channel)
		return;
	in_turn = true;
	TAILQ_FOREACH(source, &sources, link)
		source->read(source);
	if (atomic_exchange(&tending_is_due, false)) {
		kw_rdma_scan_devices();
		tend_users();
		kw_rdma_sweep_devices(false);
	}
	in_turn = false;
	stop_if_unused();
}

static int open_channel(struct kw_error *err)
{
	channel = rdma_create_event_channel();
	if (!channel)
		return kw_fail(
			err, -ENODEV,
			"cannot reach the RDMA connection manager: %s; run `modprobe rdma_ucm`, "
			"and check that this user may open /dev/infiniband/rdma_cm",
			kw_strerror(errno));
	channel_source = (struct kw_rdma_source){.fd = channel->fd, .read = read_channel};
	int result = kw_rdma_source_start(&channel_source);

	if (result == 0) {
		kw_reactor_call(kw_service_reactor(), start_ticker, NULL);
		return 0;
	}
	rdma_destroy_event_channel(channel);
	channel = NULL;
	return kw_fail(err, result, "cannot watch for RDMA events: %s", kw_strerror(result));
}

int kw_rdma_join(struct kw_rdma_user *user, struct kw_error *err)
{
	if (kw_rdma_scan_devices() == 0)
		return kw_fail(
			err, -ENODEV,
			"this machine has no RDMA device that can be opened. Load the adapter's "
			"driver and rdma_ucm, or add soft-RoCE: `modprobe -a rdma_rxe rdma_ucm; "
			"rdma link add rxe0 type rxe netdev INTERFACE`");
	if (!channel && open_channel(err) < 0) {
		kw_rdma_sweep_devices(true);
		return -1;
	}
	user->is_due = false;
	TAILQ_INSERT_TAIL(&users, user, link);
	return 0;
}

void kw_rdma_leave(struct kw_rdma_user *user)
{
	TAILQ_REMOVE(&users, user, link);
	stop_if_unused();
}

/* Endpoints */

int kw_rdma_endpoint_open(struct kw_rdma_endpoint *endpoint, struct kw_error *err)
{
	if (rdma_create_id(channel, &endpoint->id, endpoint, RDMA_PS_TCP) == 0)
		return 0;
	endpoint->id = NULL;
	return kw_fail(err, -errno, "cannot create an RDMA endpoint: %s", kw_strerror(errno));
}

void kw_rdma_endpoint_adopt(struct kw_rdma_endpoint *endpoint, struct rdma_cm_id *id)
{
	endpoint->id = id;
	id->context = endpoint;
}

void kw_rdma_endpoint_close(struct kw_rdma_endpoint *endpoint)
{
	if (!endpoint->id)
		return;
	excuse_default_domain(endpoint->id);
	if (endpoint->id->qp)
		rdma_destroy_qp(endpoint->id);
	rdma_destroy_id(endpoint->id);
	endpoint->id = NULL;
}

void kw_rdma_set_ack_timeout(struct kw_rdma_endpoint *endpoint, uint32_t timeout_ms)
{
	/* The time is 4.096 us times two to this power. */
	uint8_t exponent = 1;

	if (timeout_ms == 0)
		return;
	while (exponent < 31 && 4096ULL << exponent < timeout_ms * 1000000ULL)
		exponent++;
	rdma_set_option(endpoint->id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &exponent,
			sizeof(exponent));
}

int kw_rdma_create_qp(struct kw_rdma_endpoint *endpoint, struct kw_rdma_cq *cq, struct ibv_srq *srq,
		      struct ibv_qp_cap *capacity, struct kw_error *err)
{
	struct ibv_qp_init_attr wanted = {
		.qp_context = endpoint,
		.send_cq = cq->cq,
		.recv_cq = cq->cq,
		.srq = srq,
		.cap = *capacity,
		.qp_type = IBV_QPT_RC,
	};
	int result = rdma_create_qp(endpoint->id, cq->domain->pd, &wanted);

	/* No attribute tells how much a device can send inline. */
	if (result != 0 && capacity->max_inline_data > 0) {
		wanted.cap = *capacity;
		wanted.cap.max_inline_data = 0;
		result = rdma_create_qp(endpoint->id, cq->domain->pd, &wanted);
	}
	if (result != 0)
		return kw_rdma_fail(err, errno, cq->domain->name, "create a queue pair");
	*capacity = wanted.cap;
	return 0;
}
