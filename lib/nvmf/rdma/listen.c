/* Listeners. One whose device or address goes away waits, and listens again when that is back. */
#include "handover/handover.h"
#include "nvmf/rdma/rdma.h"
#include "nvmf/target.h"

#include <errno.h>
#include <stdlib.h>

/* After a live upgrade, for the kernel to free the predecessor's ports. */
#define TAKE_UP_ATTEMPTS 20
#define TAKE_UP_PAUSE_MS 50

struct kw_rdma_listener {
	struct kw_rdma_transport *transport;
	union kw_address address;
	struct kw_rdma_endpoint endpoint; /* Has no ID while it waits. */
	struct kw_station *station;	  /* NULL for an address that no one device has. */
	TAILQ_ENTRY(kw_rdma_listener) link;
};

static void suspend(struct kw_rdma_listener *listener, const char *cause)
{
	char text[KW_ADDRESS_TEXT_SIZE];

	kw_log(KW_LOG_WARNING, "Not listening for RDMA on %s for now: %s",
	       kw_address_format(&listener->address, text), cause);
	kw_rdma_endpoint_close(&listener->endpoint);
	listener->station = NULL;
}

static void on_event(struct kw_rdma_endpoint *endpoint, const struct kw_rdma_event *event)
{
	struct kw_rdma_listener *listener =
		KW_CONTAINER_OF(endpoint, struct kw_rdma_listener, endpoint);

	if (event->type == RDMA_CM_EVENT_CONNECT_REQUEST)
		kw_rdma_admit(listener->transport, event);
	else if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL)
		suspend(listener, "its device is gone");
	else if (event->type == RDMA_CM_EVENT_ADDR_CHANGE)
		suspend(listener, "its address has moved to another port");
}

static int fail(const struct kw_rdma_listener *listener, int cause, struct kw_error *err)
{
	bool no_device = cause == ENODEV || cause == EADDRNOTAVAIL;
	char text[KW_ADDRESS_TEXT_SIZE];

	return kw_fail(err, -cause, "cannot listen for RDMA on %s: %s%s",
		       kw_address_format(&listener->address, text), kw_strerror(cause),
		       no_device ? "; no RDMA device has that address, see `rdma link`" : "");
}

static int bind_and_listen(struct kw_rdma_listener *listener, struct kw_error *err)
{
	struct rdma_cm_id *id = listener->endpoint.id;
	int on = 1;

	/* The first lets a restarted target have its port; the second parts the wildcards. */
	rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &on, sizeof(on));
	rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &on, sizeof(on));
	if (rdma_bind_addr(id, &listener->address.any) != 0)
		return fail(listener, errno, err);
	/* Now, so that memory which cannot be registered fails the RPC and not each host. */
	if (id->verbs) {
		listener->station = kw_station_for(listener->transport, id->verbs, err);
		if (!listener->station)
			return -1;
	}
	return rdma_listen(id, listener->transport->backlog) == 0 ? 0 : fail(listener, errno, err);
}

static int start(struct kw_rdma_listener *listener, struct kw_error *err)
{
	char text[KW_ADDRESS_TEXT_SIZE];

	if (kw_rdma_endpoint_open(&listener->endpoint, err) < 0)
		return -1;
	if (bind_and_listen(listener, err) < 0) {
		kw_rdma_endpoint_close(&listener->endpoint);
		listener->station = NULL;
		return -1;
	}
	kw_log(KW_LOG_NOTICE, "Listening for NVMe/RDMA on %s",
	       kw_address_format(&listener->address, text));
	return 0;
}

/*
 * The predecessor has the port, so another shows whether the device takes our memory. An address
 * without a device is no failure: the predecessor is waiting for it too.
 */
static int prepare(struct kw_rdma_listener *listener, struct kw_error *err)
{
	union kw_address address = listener->address;
	int result = 0;

	if (address.any.sa_family == AF_INET6)
		address.v6.sin6_port = 0;
	else
		address.v4.sin_port = 0;
	if (kw_rdma_endpoint_open(&listener->endpoint, err) < 0)
		return -1;

	struct rdma_cm_id *id = listener->endpoint.id;

	if (rdma_bind_addr(id, &address.any) == 0 && id->verbs &&
	    !kw_station_for(listener->transport, id->verbs, err))
		result = -1;
	kw_rdma_endpoint_close(&listener->endpoint);
	return result;
}

void *kw_rdma_listen(struct kw_nvmf_transport *transport, const union kw_address *address,
		     struct kw_error *err)
{
	struct kw_rdma_listener *listener = calloc(1, sizeof(*listener));

	if (!listener) {
		kw_error_set(err, -ENOMEM, "no memory for a listener");
		return NULL;
	}
	listener->transport = kw_rdma_transport_of(transport);
	listener->address = *address;
	listener->endpoint.on_event = on_event;
	if ((kw_handover_is_inheriting() ? prepare(listener, err) : start(listener, err)) < 0) {
		free(listener);
		return NULL;
	}
	TAILQ_INSERT_TAIL(&listener->transport->listeners, listener, link);
	return listener;
}

void kw_rdma_unlisten(void *arg)
{
	struct kw_rdma_listener *listener = arg;

	TAILQ_REMOVE(&listener->transport->listeners, listener, link);
	kw_rdma_endpoint_close(&listener->endpoint);
	free(listener);
}

void kw_rdma_tend_listeners(struct kw_rdma_transport *transport)
{
	struct kw_rdma_listener *listener;
	struct kw_error err;

	if (kw_handover_is_inheriting())
		return;
	TAILQ_FOREACH(listener, &transport->listeners, link) {
		if (listener->station && kw_rdma_domain_is_gone(listener->station->domain))
			suspend(listener, "its device is gone");
		else if (!listener->endpoint.id && start(listener, &err) < 0)
			kw_debug(kw_nvmf_log, "Still waiting: %s", err.message);
	}
}

/* A live upgrade. Listeners cannot be shared, so each process has them in turn. */

/* NULL if there is no RDMA transport. */
static struct kw_rdma_transport *find_transport(void)
{
	struct kw_error err;
	struct kw_nvmf_transport *core = kw_transport_find(kw_nvmf_rdma.name, &err);

	return core ? kw_rdma_transport_of(core) : NULL;
}

static void set_winding_down(bool is_winding_down)
{
	struct kw_rdma_transport *transport = find_transport();

	if (transport)
		transport->is_winding_down = is_winding_down;
}

/* The ports are kept until the commit, so that resuming cannot fail. */
static int wind_down(struct kw_error *err)
{
	set_winding_down(true);
	return 0;
}

static void resume(void)
{
	set_winding_down(false);
}

/* Returns how many are not listening. */
static unsigned int start_all(bool reports)
{
	struct kw_rdma_transport *transport = find_transport();
	struct kw_rdma_listener *listener;
	struct kw_error err;
	unsigned int failures = 0;

	if (!transport)
		return 0;
	TAILQ_FOREACH(listener, &transport->listeners, link) {
		if (listener->endpoint.id || start(listener, &err) == 0)
			continue;
		failures++;
		if (reports)
			kw_log(KW_LOG_ERROR,
			       "RDMA hosts cannot come back after the upgrade: %s. Trying again "
			       "every second",
			       err.message);
	}
	return failures;
}

static bool never(void *unused)
{
	return false;
}

static void take_up(void)
{
	for (int attempt = 1; attempt < TAKE_UP_ATTEMPTS && start_all(false) > 0; attempt++)
		kw_control_wait(never, NULL, TAKE_UP_PAUSE_MS);
	start_all(true);
}

static struct kw_handover_part rdma_listeners_part = {
	.name = "rdma_listeners",
	.rank = KW_RANK_LISTENERS,
	.wind_down = wind_down,
	.resume = resume,
	.take_up = take_up,
};

KW_HANDOVER_REGISTER(rdma_listeners_part)
