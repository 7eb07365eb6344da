/* The discovery log. It is made anew for each read, from what that host may use. */
#include "nvmf/ctrlr.h"
#include "nvmf/referral.h"

#include <stdio.h>
#include <string.h>

/* Another target's port and queue size are unknown here, and every controller takes this size. */
#define REFERRAL_PORT_ID 0
#define REFERRAL_ADMIN_DEPTH 32

void kw_discovery_changed(void)
{
	struct kw_nvmf_ctrlr *ctrlr;

	kw_target.discovery_generation++;
	TAILQ_FOREACH(ctrlr, &kw_discovery_subsystem()->ctrlrs, link)
		kw_event_raise(ctrlr, KW_EVENT_DISCOVERY);
}

/* The scope of a link-local address names our interface, not the host's. */
static void format_host(const union kw_address *address, char text[KW_HOST_TEXT_SIZE])
{
	kw_address_host(address, text);
	text[strcspn(text, "%")] = '\0';
}

/* A host cannot connect to a wildcard, so it is told the address that it has reached us on. */
static bool find_host_text(const struct kw_port *port, const struct kw_nvmf_queue *queue,
			   char text[KW_HOST_TEXT_SIZE])
{
	bool wildcard = kw_address_is_wildcard(&port->address);

	if (wildcard && port->address.any.sa_family != queue->local.any.sa_family)
		return false;
	format_host(wildcard ? &queue->local : &port->address, text);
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
	format_host(&queue->local, reached);
	return strcmp(host, reached) == 0;
}

static void set_place(struct nvmf_disc_log_entry *entry, const char *nqn,
		      const union kw_address *address, const char *host)
{
	bool v6 = address->any.sa_family == AF_INET6;
	char service[8];

	entry->adrfam = v6 ? NVMF_ADDR_FAMILY_IP6 : NVMF_ADDR_FAMILY_IP4;
	snprintf(service, sizeof(service), "%u", kw_address_port(address));
	kw_pad_text(entry->trsvcid, sizeof(entry->trsvcid), service);
	kw_pad_text(entry->traddr, sizeof(entry->traddr), host);
	memcpy(entry->subnqn, nqn, strlen(nqn));
}

static void put_referral(const struct kw_log_window *window, uint64_t at,
			 const struct kw_referral *referral)
{
	bool discovery = strcmp(referral->subnqn, NVME_DISC_SUBSYS_NAME) == 0;
	char host[KW_HOST_TEXT_SIZE];
	struct nvmf_disc_log_entry entry = {
		.trtype = referral->type->type,
		.subtype = discovery ? NVME_NQN_DISC : NVME_NQN_NVME,
		.treq = referral->secure_channel ? NVMF_TREQ_REQUIRED : NVMF_TREQ_NOT_REQUIRED,
		.tsas = referral->type->address_subtype,
		.portid = REFERRAL_PORT_ID,
		.cntlid = KW_CNTLID_DYNAMIC,
		.asqsz = REFERRAL_ADMIN_DEPTH,
	};

	if (referral->secure_channel && entry.trtype == NVMF_TRTYPE_TCP)
		entry.tsas.tcp.sectype = NVMF_TCP_SECTYPE_TLS13;
	format_host(&referral->address, host);
	set_place(&entry, referral->subnqn, &referral->address, host);
	kw_log_window_put(window, at, &entry, sizeof(entry));
}

static void put_entry(const struct kw_log_window *window, uint64_t at,
		      const struct kw_subsystem *subsystem, const struct kw_port *port,
		      const char *host)
{
	bool discovery = kw_is_discovery(subsystem);
	struct nvmf_disc_log_entry entry = {
		.trtype = port->transport->ops->type,
		.subtype = discovery ? NVME_NQN_CURR : NVME_NQN_NVME,
		.treq = (port->is_secure ? NVMF_TREQ_REQUIRED : NVMF_TREQ_NOT_REQUIRED) |
			NVMF_TREQ_DISABLE_SQFLOW,
		.tsas = port->transport->ops->address_subtype,
		.portid = port->id,
		.cntlid = KW_CNTLID_DYNAMIC,
		.asqsz = port->transport->options.max_admin_depth,
		.eflags = discovery ? NVMF_DISC_EFLAGS_EPCSD : 0,
	};

	if (port->is_secure)
		entry.tsas.tcp.sectype = NVMF_TCP_SECTYPE_TLS13;
	set_place(&entry, subsystem->options.nqn, &port->address, host);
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
	for (unsigned int i = 0; kw_referral_at(i); i++) {
		put_referral(window, size, kw_referral_at(i));
		size += sizeof(struct nvmf_disc_log_entry);
		header.numrec++;
	}
	kw_log_window_put(window, 0, &header, sizeof(header));
	return size;
}
