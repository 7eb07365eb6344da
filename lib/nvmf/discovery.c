/* The discovery log. It is made anew for each read, from what that host may use. */
#include "nvmf/ctrlr.h"

#include <stdio.h>
#include <string.h>

void kw_discovery_changed(void)
{
	struct kw_nvmf_ctrlr *ctrlr;

	kw_target.discovery_generation++;
	TAILQ_FOREACH(ctrlr, &kw_discovery_subsystem()->ctrlrs, link)
		kw_event_raise(ctrlr, KW_EVENT_DISCOVERY);
}

/* A host cannot connect to a wildcard, so it is told the address that it has reached us on. */
static bool find_host_text(const struct kw_port *port, const struct kw_nvmf_queue *queue,
			   char text[KW_HOST_TEXT_SIZE])
{
	bool wildcard = kw_address_is_wildcard(&port->address);

	if (wildcard && port->address.any.sa_family != queue->local.any.sa_family)
		return false;
	kw_address_host(wildcard ? &queue->local : &port->address, text);
	/* The scope of a link-local address names our interface, not the host's. */
	text[strcspn(text, "%")] = '\0';
	return true;
}

static bool passes_filter(const struct kw_port *port, const char *host,
			  const struct kw_nvmf_queue *queue)
{
	unsigned int filter = kw_target.discovery_filter;
	char reached[KW_HOST_TEXT_SIZE];

	if (filter & KW_MATCH_TRANSPORT && port->transport != queue->transport)
		return false;
	if (filter & KW_MATCH_PORT &&
	    kw_address_port(&port->address) != kw_address_port(&queue->local))
		return false;
	if (!(filter & KW_MATCH_ADDRESS))
		return true;
	kw_address_host(&queue->local, reached);
	reached[strcspn(reached, "%")] = '\0';
	return strcmp(host, reached) == 0;
}

static void put_entry(const struct kw_log_window *window, uint64_t at,
		      const struct kw_subsystem *subsystem, const struct kw_port *port,
		      const char *host)
{
	bool discovery = kw_is_discovery(subsystem);
	bool v6 = port->address.any.sa_family == AF_INET6;
	char service[8];
	struct nvmf_disc_log_entry entry = {
		.trtype = port->transport->ops->type,
		.adrfam = v6 ? NVMF_ADDR_FAMILY_IP6 : NVMF_ADDR_FAMILY_IP4,
		.subtype = discovery ? NVME_NQN_CURR : NVME_NQN_NVME,
		.treq = NVMF_TREQ_NOT_REQUIRED | NVMF_TREQ_DISABLE_SQFLOW,
		.tsas = port->transport->ops->address_subtype,
		.portid = port->id,
		.cntlid = KW_CNTLID_DYNAMIC,
		.asqsz = port->transport->options.max_admin_depth,
		.eflags = discovery ? NVMF_DISC_EFLAGS_EPCSD : 0,
	};

	snprintf(service, sizeof(service), "%u", kw_address_port(&port->address));
	kw_pad_text(entry.trsvcid, sizeof(entry.trsvcid), service);
	kw_pad_text(entry.traddr, sizeof(entry.traddr), host);
	memcpy(entry.subnqn, subsystem->options.nqn, strlen(subsystem->options.nqn));
	kw_log_window_put(window, at, &entry, sizeof(entry));
}

uint64_t kw_discovery_log(const struct kw_nvmf_queue *queue, const struct kw_log_window *window)
{
	struct nvmf_discovery_log header = {.genctr = kw_target.discovery_generation};
	uint64_t size = sizeof(header);
	const struct kw_subsystem *subsystem;
	const struct kw_listener *listener;
	char host[KW_HOST_TEXT_SIZE];

	TAILQ_FOREACH(subsystem, &kw_target.subsystems, link) {
		if (!kw_subsystem_admits(subsystem, queue->ctrlr->hostnqn))
			continue;
		TAILQ_FOREACH(listener, &subsystem->listeners, link) {
			if (!find_host_text(listener->port, queue, host) ||
			    !passes_filter(listener->port, host, queue))
				continue;
			put_entry(window, size, subsystem, listener->port, host);
			size += sizeof(struct nvmf_disc_log_entry);
			header.numrec++;
		}
	}
	kw_log_window_put(window, 0, &header, sizeof(header));
	return size;
}
