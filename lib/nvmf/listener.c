/* Listeners. Subsystems that listen on the same address share one port. */
#include "nvmf/ctrlr.h"

#include <errno.h>
#include <stdlib.h>

json_t *kw_address_describe(const struct kw_nvmf_transport *transport,
			    const union kw_address *address)
{
	char host[KW_HOST_TEXT_SIZE];

	return json_pack("{ss ss ss so}", "trtype", transport->ops->name, "adrfam",
			 kw_adrfam_name(address->any.sa_family), "traddr",
			 kw_address_host(address, host), "trsvcid",
			 json_sprintf("%u", kw_address_port(address)));
}

static bool is_port(const struct kw_port *port, const struct kw_nvmf_transport *transport,
		    const union kw_address *address)
{
	return port->transport == transport && kw_address_equal(&port->address, address);
}

/* The ports are kept in the order of their identifiers, so the first gap is the lowest free one. */
static void insert_port(struct kw_port *port)
{
	struct kw_port *next;

	port->id = 1;
	TAILQ_FOREACH(next, &kw_target.ports, link) {
		if (next->id != port->id) {
			TAILQ_INSERT_BEFORE(next, port, link);
			return;
		}
		port->id++;
	}
	TAILQ_INSERT_TAIL(&kw_target.ports, port, link);
}

static struct kw_port *use_port(struct kw_nvmf_transport *transport,
				const union kw_address *address, struct kw_error *err)
{
	struct kw_port *port;

	TAILQ_FOREACH(port, &kw_target.ports, link) {
		if (is_port(port, transport, address)) {
			port->users++;
			return port;
		}
	}
	port = malloc(sizeof(*port));
	if (!port) {
		kw_error_set(err, -ENOMEM, "no memory for a port");
		return NULL;
	}
	*port = (struct kw_port){.transport = transport, .address = *address, .users = 1};
	port->listening = transport->ops->listen(transport, address, err);
	if (!port->listening) {
		free(port);
		return NULL;
	}
	insert_port(port);
	return port;
}

static void end_controllers_on(struct kw_subsystem *subsystem, const struct kw_port *port)
{
	struct kw_nvmf_ctrlr *ctrlr;
	const struct kw_nvmf_queue *queue;

	TAILQ_FOREACH(ctrlr, &subsystem->ctrlrs, link) {
		TAILQ_FOREACH(queue, &ctrlr->queues, ctrlr_link) {
			if (is_port(port, queue->transport, &queue->listen_address))
				kw_ctrlr_end(ctrlr, "its listener was removed");
		}
	}
}

static void release_port(struct kw_port *port)
{
	if (--port->users > 0)
		return;
	TAILQ_REMOVE(&kw_target.ports, port, link);
	port->transport->ops->unlisten(port->listening);
	end_controllers_on(kw_discovery_subsystem(), port);
	free(port);
}

struct kw_listener *kw_listener_find(const struct kw_subsystem *subsystem,
				     const struct kw_nvmf_transport *transport,
				     const union kw_address *address)
{
	struct kw_listener *listener;

	TAILQ_FOREACH(listener, &subsystem->listeners, link) {
		if (is_port(listener->port, transport, address))
			break;
	}
	return listener;
}

int kw_listener_add(struct kw_subsystem *subsystem, struct kw_nvmf_transport *transport,
		    const union kw_address *address, struct kw_error *err)
{
	struct kw_listener *listener = calloc(1, sizeof(*listener));

	if (!listener)
		return kw_fail(err, -ENOMEM, "no memory for a listener");
	listener->port = use_port(transport, address, err);
	if (!listener->port) {
		free(listener);
		return -1;
	}
	json_t *params = json_pack("{ss so}", "nqn", subsystem->options.nqn, "listen_address",
				   kw_address_describe(transport, address));

	listener->record =
		kw_record_add(KW_RECORD_NVMF_LISTENERS, "nvmf_subsystem_add_listener", params, err);
	if (!listener->record) {
		release_port(listener->port);
		free(listener);
		return -1;
	}
	TAILQ_INSERT_TAIL(&subsystem->listeners, listener, link);
	kw_discovery_changed();
	return 0;
}

void kw_listener_remove(struct kw_subsystem *subsystem, struct kw_listener *listener)
{
	TAILQ_REMOVE(&subsystem->listeners, listener, link);
	end_controllers_on(subsystem, listener->port);
	release_port(listener->port);
	kw_record_drop(listener->record);
	free(listener);
	kw_discovery_changed();
}

const struct kw_port *kw_port_for(const struct kw_subsystem *subsystem,
				  const struct kw_nvmf_queue *queue)
{
	const struct kw_port *port;

	TAILQ_FOREACH(port, &kw_target.ports, link) {
		if (port->transport != queue->transport ||
		    !kw_address_covers(&port->address, &queue->local))
			continue;
		/* Discovery answers on every port. */
		if (kw_is_discovery(subsystem) ||
		    kw_listener_find(subsystem, port->transport, &port->address))
			break;
	}
	return port;
}
