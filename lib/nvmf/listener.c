/* Listeners. Subsystems that listen on the same address share one port. */
#include "nvmf/access.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define MAX_PORTS 1024

json_t *kw_address_describe(const struct kw_nvmf_transport_ops *type,
			    const union kw_address *address)
{
	char host[KW_HOST_TEXT_SIZE];

	return json_pack("{ss ss ss so}", "trtype", type->name, "adrfam",
			 kw_adrfam_name(address->any.sa_family), "traddr",
			 kw_address_host(address, host), "trsvcid",
			 json_sprintf("%u", kw_address_port(address)));
}

static bool is_port(const struct kw_port *port, const struct kw_nvmf_transport *transport,
		    const union kw_address *address)
{
	return port->transport == transport && kw_address_equal(&port->address, address);
}

struct kw_port *kw_port_find(const struct kw_nvmf_transport *transport,
			     const union kw_address *address)
{
	struct kw_port *port;

	TAILQ_FOREACH(port, &kw_target.ports, link) {
		if (is_port(port, transport, address))
			break;
	}
	return port;
}

static unsigned int count_ports(void)
{
	const struct kw_port *port;
	unsigned int count = 0;

	TAILQ_FOREACH(port, &kw_target.ports, link)
		count++;
	return count;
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
				const union kw_address *address, bool secure, struct kw_error *err)
{
	struct kw_port *port = kw_port_find(transport, address);

	if (port) {
		port->users++;
		return port;
	}
	if (count_ports() >= MAX_PORTS) {
		kw_error_set(err, KW_RPC_INTERNAL_ERROR,
			     "the target listens on %d addresses already, which is the most; "
			     "subsystems can share one",
			     MAX_PORTS);
		return NULL;
	}
	port = malloc(sizeof(*port));
	if (!port) {
		kw_error_set(err, -ENOMEM, "no memory for a port");
		return NULL;
	}
	*port = (struct kw_port){.transport = transport, .address = *address, .users = 1};
	port->is_secure = secure;
	port->listening = secure ? transport->ops->listen_securely(transport, address, err)
				 : transport->ops->listen(transport, address, err);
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
	struct kw_nvmf_queue *queue;

	TAILQ_FOREACH(ctrlr, &subsystem->ctrlrs, link) {
		TAILQ_FOREACH(queue, &ctrlr->queues, ctrlr_link) {
			if (!is_port(port, queue->transport, &queue->listen_address))
				continue;
			if (queue->is_unproven)
				kw_nvmf_queue_disconnect(queue, NULL);
			else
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
		    const union kw_address *address, bool secure, struct kw_error *err)
{
	size_t groups = subsystem->options.ana_reporting ? subsystem->options.max_namespaces : 0;

	if (kw_ana_check_room(subsystem, transport, 0, err) < 0)
		return -1;
	struct kw_listener *listener = calloc(1, sizeof(*listener) + groups);

	if (!listener)
		return kw_fail(err, -ENOMEM, "no memory for a listener");
	memset(listener->ana_states, NVME_ANA_STATE_OPTIMIZED, groups);
	listener->port = use_port(transport, address, secure, err);
	if (!listener->port) {
		free(listener);
		return -1;
	}
	json_t *params = json_pack("{ss so}", "nqn", subsystem->options.nqn, "listen_address",
				   kw_address_describe(transport->ops, address));

	if (secure)
		json_object_set_new(params, "secure_channel", json_true());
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
