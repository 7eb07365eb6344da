/* A link's dealings with the connection manager. Control code. */
#include "nvme/rdma/rdma.h"

#include <errno.h>
#include <stdlib.h>

#define RETRIES_MAX 7
#define RETRY_FOR_EVER 7
#define STALE_TRIES 3

/* The reasons of InfiniBand's connection manager, which RoCE shares. iWARP gives an errno. */
enum {
	REJECTED_NO_LISTENER = 8,
	REJECTED_STALE = 10,
	REJECTED_BY_PROGRAM = 28,
};

static LIST_HEAD(, kw_host_link) links;

/* With `failure` set. The link keeps what it has until its reactor disconnects it. */
static void end(struct kw_host_link *link, enum kw_nvme_ending ending)
{
	link->has_ended = true;
	link->ending = ending;
	kw_post(link->reactor, &link->failed);
}

/* Steps */

static int explain_no_address(int cause, struct kw_error *err)
{
	if (cause == ENODEV || cause == EADDRNOTAVAIL)
		return kw_fail(err, -cause,
			       "no RDMA device leads to that address; check traddr, hostaddr and "
			       "`rdma link`, or add soft-RoCE: `rdma link add rxe0 type rxe netdev "
			       "INTERFACE`");
	return kw_fail(err, -cause, "the address cannot be reached: %s", kw_strerror(cause));
}

static int step_timeout_ms(const struct kw_host_link *link)
{
	const struct kw_nvme_options *options = link->queue->options;

	return (int)(options->rdma.resolve_timeout_ms ? options->rdma.resolve_timeout_ms
						      : options->connect_timeout_ms);
}

static int resolve_address(struct kw_host_link *link, struct kw_error *err)
{
	struct kw_nvme_route route = *link->queue->route;

	if (kw_rdma_endpoint_open(&link->endpoint, err) < 0)
		return -1;
	/* Only one connection can have the port that was asked for. */
	if (link->qid != 0)
		route.source.v4.sin_port = 0;
	if (rdma_resolve_addr(link->endpoint.id, route.has_source ? &route.source.any : NULL,
			      &route.peer.any, step_timeout_ms(link)) != 0)
		return explain_no_address(errno, err);
	return 0;
}

static int set_option(struct kw_host_link *link, int option, uint8_t value, const char *name,
		      struct kw_error *err)
{
	if (value == 0 ||
	    rdma_set_option(link->endpoint.id, RDMA_OPTION_ID, option, &value, sizeof(value)) == 0)
		return 0;
	return kw_fail(err, -errno, "cannot apply %s: %s", name, kw_strerror(errno));
}

static int resolve_route(struct kw_host_link *link, struct kw_error *err)
{
	const struct kw_nvme_rdma_options *options = &link->queue->options->rdma;

	if (set_option(link, RDMA_OPTION_ID_TOS, options->tos, "transport_tos", err) < 0 ||
	    set_option(link, RDMA_OPTION_ID_ACK_TIMEOUT, options->ack_timeout,
		       "transport_ack_timeout", err) < 0)
		return -1;
	if (rdma_resolve_route(link->endpoint.id, step_timeout_ms(link)) != 0)
		return kw_fail(err, -errno, "there is no route: %s", kw_strerror(errno));
	return 0;
}

static int request_connection(struct kw_host_link *link, struct kw_error *err)
{
	uint32_t retries = link->queue->options->rdma.retry_count;

	if (kw_host_link_equip(link, err) < 0)
		return -1;
	const struct kw_rdma_request request = {
		.qid = link->qid,
		.host_receive_size = link->receive_count,
		.host_send_size = link->depth,
		.cntlid = link->qid ? link->session.cntlid : 0,
	};
	/* Only the target reads. The largest count would ask librdmacm to choose. */
	struct rdma_conn_param param = {
		.private_data = &request,
		.private_data_len = sizeof(request),
		.responder_resources =
			KW_MIN(link->domain->limits.max_qp_rd_atom, RDMA_MAX_RESP_RES - 1),
		.flow_control = 1,
		.retry_count = retries ? KW_MIN(retries, RETRIES_MAX) : RETRIES_MAX,
		.rnr_retry_count = RETRY_FOR_EVER,
	};

	if (rdma_connect(link->endpoint.id, &param) != 0)
		return kw_rdma_fail(err, errno, link->domain->name, "connect");
	return 0;
}

static int take_acceptance(struct kw_host_link *link, const struct kw_rdma_event *event,
			   struct kw_error *err)
{
	const struct kw_rdma_acceptance *acceptance = (const void *)event->data;
	uint16_t entries = event->data_length >= offsetof(struct kw_rdma_acceptance, reserved)
				   ? acceptance->receive_size
				   : 0;

	/* A target that states no size is taken to have accepted ours. */
	if (entries != 0 && entries <= link->depth) {
		if (entries <= (link->qid ? 1 : KW_NVME_DEPTH_MIN))
			return kw_fail(err, -EPROTO,
				       "the target's queue of %u entries is too short", entries);
		link->depth = entries - 1;
	}
	kw_post(link->reactor, &link->established);
	return 0;
}

static int explain_rejection(const struct kw_rdma_event *event, struct kw_error *err)
{
	static const char *const reasons[] = {
		[KW_REJECT_LENGTH] = "the private data has the wrong length",
		[KW_REJECT_FORMAT] = "it does not know the record format",
		[KW_REJECT_QID] = "the queue ID is invalid",
		[KW_REJECT_SEND_SIZE] = "the size of our send queue does not suit it",
		[KW_REJECT_RECEIVE_SIZE] = "the size of our receive queue does not suit it",
		[KW_REJECT_NO_RESOURCES] = "it is out of resources",
		[KW_REJECT_INBOUND_READS] = "our limit on inbound RDMA READs does not suit it",
		[KW_REJECT_OUTBOUND_READS] = "our limit on outbound RDMA READs does not suit it",
		[KW_REJECT_CNTLID] = "the controller ID is invalid",
	};
	const struct kw_rdma_rejection *rejection = (const void *)event->data;
	bool has_status = (event->status == REJECTED_BY_PROGRAM || event->status < 0) &&
			  event->data_length >= sizeof(*rejection) && rejection->status != 0;

	if (has_status)
		return kw_fail(err, -ECONNREFUSED, "the target rejected the connection: %s (0x%x)",
			       rejection->status < KW_COUNT_OF(reasons) ? reasons[rejection->status]
									: "for an unknown reason",
			       rejection->status);
	if (event->status == REJECTED_NO_LISTENER || event->status == -ECONNREFUSED)
		return kw_fail(err, -ECONNREFUSED, "nothing listens for RDMA there");
	if (event->status == REJECTED_STALE)
		return kw_fail(err, -ECONNREFUSED, "the target still has our last connection");
	if (event->status < 0)
		return kw_fail(err, event->status, "the connection was rejected: %s",
			       kw_strerror(event->status));
	return kw_fail(err, -ECONNREFUSED, "the connection manager rejected it, with reason %d",
		       event->status);
}

/* The target drops the old connection as it rejects the new one, so the next try should work. */
static int start_over(struct kw_host_link *link, struct kw_error *err)
{
	kw_rdma_endpoint_close(&link->endpoint);
	kw_host_link_strip(link);
	return resolve_address(link, err);
}

static int take_step(struct kw_host_link *link, const struct kw_rdma_event *event,
		     struct kw_error *err)
{
	switch (event->type) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		return resolve_route(link, err);
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		return request_connection(link, err);
	case RDMA_CM_EVENT_ESTABLISHED:
		link->stale_tries = STALE_TRIES;
		return take_acceptance(link, event, err);
	case RDMA_CM_EVENT_REJECTED:
		if (event->status == REJECTED_STALE && link->stale_tries++ < STALE_TRIES)
			return start_over(link, err);
		return explain_rejection(event, err);
	case RDMA_CM_EVENT_ADDR_ERROR:
		return explain_no_address(abs(event->status), err);
	case RDMA_CM_EVENT_ROUTE_ERROR:
		return kw_fail(err, -EHOSTUNREACH, "there is no route: %s",
			       kw_strerror(event->status));
	case RDMA_CM_EVENT_UNREACHABLE:
		return kw_fail(err, -EHOSTUNREACH, "no RDMA device answers at that address");
	case RDMA_CM_EVENT_DISCONNECTED:
		return kw_fail(err, -ECONNRESET, "the target closed the connection");
	case RDMA_CM_EVENT_DEVICE_REMOVAL:
		return kw_fail(err, -ENODEV, "the RDMA device was removed");
	case RDMA_CM_EVENT_ADDR_CHANGE:
		return kw_fail(err, -ENETRESET, "our address has moved to another device");
	default:
		return kw_fail(err, -EIO, "the connection manager reports %s (%d)",
			       rdma_event_str(event->type), event->status);
	}
}

/* Events */

/* On iWARP, an adapter that gave up on a silent peer may report just the same. */
static bool peer_hung_up(const struct kw_host_link *link, const struct kw_rdma_event *event)
{
	return event->type == RDMA_CM_EVENT_DISCONNECTED && event->status == 0 && link->domain &&
	       !link->domain->is_iwarp;
}

static void on_event(struct kw_rdma_endpoint *endpoint, const struct kw_rdma_event *event)
{
	struct kw_host_link *link = KW_CONTAINER_OF(endpoint, struct kw_host_link, endpoint);

	if (!link->has_ended && take_step(link, event, &link->failure) < 0)
		end(link, peer_hung_up(link, event) ? KW_ENDED_BY_PEER : KW_ENDED_BY_US);
}

static void on_qp_event(struct kw_rdma_endpoint *endpoint, enum ibv_event_type type)
{
	struct kw_host_link *link = KW_CONTAINER_OF(endpoint, struct kw_host_link, endpoint);

	if (link->has_ended || type == IBV_EVENT_QP_LAST_WQE_REACHED)
		return;
	kw_error_set(&link->failure, -EIO, "%s reports: %s", link->domain->name,
		     ibv_event_type_str(type));
	end(link, KW_ENDED_BY_US);
}

static void tend(struct kw_rdma_user *user)
{
	struct kw_host_link *link;

	LIST_FOREACH(link, &links, entry) {
		if (link->has_ended || !link->domain || !kw_rdma_domain_is_gone(link->domain))
			continue;
		kw_error_set(&link->failure, -ENODEV, "the RDMA device was removed");
		end(link, KW_ENDED_BY_US);
	}
}

/* For good: librdmacm keeps a device open, so its removal must be seen even between connections. */
static int join(struct kw_error *err)
{
	static struct kw_rdma_user user = {.tend = tend};
	static bool has_joined;

	if (!has_joined)
		has_joined = kw_rdma_join(&user, err) == 0;
	return has_joined ? 0 : -1;
}

/* Tasks from the reactor */

void kw_host_link_dial(struct kw_task *task)
{
	struct kw_host_link *link = KW_CONTAINER_OF(task, struct kw_host_link, dial);

	link->endpoint.on_event = on_event;
	link->endpoint.on_qp_event = on_qp_event;
	LIST_INSERT_HEAD(&links, link, entry);
	if (join(&link->failure) < 0 || resolve_address(link, &link->failure) < 0)
		end(link, KW_ENDED_BY_US);
}

void kw_host_link_stop(struct kw_task *task)
{
	struct kw_host_link *link = KW_CONTAINER_OF(task, struct kw_host_link, stop);
	struct rdma_cm_id *id = link->endpoint.id;

	link->has_ended = true;
	if (id && id->qp) {
		rdma_disconnect(id);
		/* On iWARP a disconnect alone flushes nothing until the peer agrees. */
		ibv_modify_qp(id->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
	}
	kw_post(link->reactor, &link->stopped);
}

void kw_host_link_destroy(struct kw_task *task)
{
	struct kw_host_link *link = KW_CONTAINER_OF(task, struct kw_host_link, destroy);

	LIST_REMOVE(link, entry);
	kw_rdma_endpoint_close(&link->endpoint);
	kw_post(link->reactor, &link->dead);
}

void kw_host_link_free(struct kw_task *task)
{
	struct kw_host_link *link = KW_CONTAINER_OF(task, struct kw_host_link, free);

	kw_host_link_strip(link);
	free(link);
}
