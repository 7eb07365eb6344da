/* Reading a discovery log. */
#include "nvme/discovery.h"
#include "nvme/host.h"

#include <arpa/inet.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define RECORDS_MAX 16384
#define RECORDS_PER_READ 4
#define TRIES 10
#define TREQ_CHANNEL_MASK 0x03

static int read_log(struct kw_nvme_ctrlr *ctrlr, uint64_t offset, void *data, uint32_t length,
		    struct kw_error *err)
{
	struct kw_nvme_cmd cmd = kw_nvme_get_log(NVME_LOG_LID_DISCOVER, offset, length);
	kw_status status = kw_nvme_run_admin(ctrlr, cmd, data, length);

	if (status != NVME_SC_SUCCESS)
		return kw_fail(err, -EIO, "cannot read the log of %s: %s", ctrlr->label,
			       kw_status_name(status));
	return 0;
}

/* Only a literal will do: a name would let the target make us wait for a resolver. */
static bool read_address(const struct kw_nvme_ctrlr *ctrlr,
			 const struct nvmf_disc_log_entry *record, union kw_address *address)
{
	const union kw_address *reached = &ctrlr->route.peer;
	char text[NVMF_TRADDR_SIZE + 1];

	kw_nvme_copy_text(text, sizeof(text), record->traddr, sizeof(record->traddr));
	/* A scope would name the target's interface. */
	text[strcspn(text, "%")] = '\0';
	*address = (union kw_address){0};
	if (record->adrfam == NVMF_ADDR_FAMILY_IP4 &&
	    inet_pton(AF_INET, text, &address->v4.sin_addr) == 1)
		address->any.sa_family = AF_INET;
	else if (record->adrfam == NVMF_ADDR_FAMILY_IP6 &&
		 inet_pton(AF_INET6, text, &address->v6.sin6_addr) == 1)
		address->any.sa_family = AF_INET6;
	else
		return false;
	/* Some targets report a wildcard listener as it is. */
	if (kw_address_is_wildcard(address))
		*address = *reached;
	else if (address->any.sa_family == AF_INET6 && reached->any.sa_family == AF_INET6 &&
		 IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr))
		address->v6.sin6_scope_id = reached->v6.sin6_scope_id;
	return true;
}

/* 0 if it has none. */
static unsigned int read_port(const struct nvmf_disc_log_entry *record)
{
	char text[NVMF_TRSVCID_SIZE + 1];

	kw_nvme_copy_text(text, sizeof(text), record->trsvcid, sizeof(record->trsvcid));
	unsigned long port = strtoul(text, NULL, 10);

	return text[strspn(text, "0123456789")] == '\0' && port <= UINT16_MAX ? port : 0;
}

/* False for what is malformed, or what the transport that we came by does not reach. */
static bool convert(const struct kw_nvme_ctrlr *ctrlr, const struct nvmf_disc_log_entry *record,
		    struct kw_nvme_entry *entry)
{
	struct kw_transport_id *id = &entry->id;
	unsigned int port = read_port(record);
	union kw_address address;
	struct kw_error unused;

	if ((record->subtype != NVME_NQN_NVME && record->subtype != NVME_NQN_DISC) ||
	    record->trtype != ctrlr->transport->trtype || port == 0 ||
	    strnlen(record->subnqn, sizeof(record->subnqn)) > KW_NQN_MAX ||
	    kw_nqn_check(record->subnqn, true, &unused) < 0 ||
	    !read_address(ctrlr, record, &address))
		return false;
	*entry = (struct kw_nvme_entry){
		.id = ctrlr->options.id,
		.is_referral = record->subtype == NVME_NQN_DISC ||
			       strcmp(record->subnqn, NVME_DISC_SUBSYS_NAME) == 0,
		.needs_tls = (record->treq & TREQ_CHANNEL_MASK) == NVMF_TREQ_REQUIRED,
	};
	id->hostsvcid[0] = '\0';
	snprintf(id->adrfam, sizeof(id->adrfam), "%s", kw_adrfam_name(address.any.sa_family));
	snprintf(id->subnqn, sizeof(id->subnqn), "%.*s", KW_NQN_MAX, record->subnqn);
	snprintf(id->trsvcid, sizeof(id->trsvcid), "%u", port);
	kw_address_host(&address, id->traddr);
	return true;
}

static int read_records(struct kw_nvme_ctrlr *ctrlr, uint32_t records, struct kw_nvme_entry *list,
			struct kw_error *err)
{
	struct nvmf_disc_log_entry entries[RECORDS_PER_READ];
	int count = 0;

	for (uint32_t first = 0; first < records; first += RECORDS_PER_READ) {
		uint32_t batch = KW_MIN(records - first, RECORDS_PER_READ);

		if (read_log(ctrlr, sizeof(struct nvmf_discovery_log) + first * sizeof(entries[0]),
			     entries, batch * sizeof(entries[0]), err) < 0)
			return -1;
		for (uint32_t i = 0; i < batch; i++)
			count += convert(ctrlr, &entries[i], &list[count]);
	}
	return count;
}

/* Fails with -EAGAIN if the log changed meanwhile. */
static int read_once(struct kw_nvme_ctrlr *ctrlr, uint32_t most_records,
		     struct kw_nvme_entry **list, struct kw_error *err)
{
	struct nvmf_discovery_log before;
	struct nvmf_discovery_log after;

	if (read_log(ctrlr, 0, &before, sizeof(before), err) < 0)
		return -1;
	if (before.recfmt != 0 || before.numrec > most_records)
		return kw_fail(err, -EIO,
			       "the log of %s has %" PRIu64 " records of format %u; "
			       "at most %u of format 0 can be read",
			       ctrlr->label, (uint64_t)before.numrec, before.recfmt, most_records);
	*list = calloc(before.numrec + 1, sizeof(**list));
	if (!*list)
		return kw_fail(err, -ENOMEM, "no memory for the discovery log");
	int count = read_records(ctrlr, before.numrec, *list, err);

	if (read_log(ctrlr, 0, &after, sizeof(after), err) < 0)
		count = -1;
	else if (after.genctr != before.genctr)
		count = kw_fail(err, -EAGAIN, "the log of %s keeps changing", ctrlr->label);
	if (count < 0) {
		free(*list);
		*list = NULL;
	}
	return count;
}

int kw_nvme_read_entries(struct kw_nvme_ctrlr *ctrlr, uint32_t most_records,
			 struct kw_nvme_entry **list, struct kw_error *err)
{
	int tries = 0;
	int count;

	*list = NULL;
	do
		count = read_once(ctrlr, most_records, list, err);
	while (count < 0 && err->code == -EAGAIN && ++tries < TRIES);
	return count;
}

int kw_nvme_discover(const struct kw_nvme_options *options, struct kw_transport_id **list,
		     struct kw_error *err)
{
	struct kw_nvme_options discovery = *options;
	struct kw_nvme_entry *entries;
	int kept = 0;

	*list = NULL;
	discovery.changed = NULL;
	if (!discovery.id.subnqn[0])
		snprintf(discovery.id.subnqn, sizeof(discovery.id.subnqn), NVME_DISC_SUBSYS_NAME);
	struct kw_nvme_ctrlr *ctrlr = kw_nvme_attach(&discovery, err);

	if (!ctrlr)
		return -1;
	int count = kw_nvme_read_entries(ctrlr, RECORDS_MAX, &entries, err);

	kw_nvme_detach(ctrlr);
	if (count < 0)
		return -1;
	*list = calloc(count + 1, sizeof(**list));
	for (int i = 0; *list && i < count; i++) {
		if (!entries[i].is_referral)
			(*list)[kept++] = entries[i].id;
	}
	free(entries);
	return *list ? kept : kw_fail(err, -ENOMEM, "no memory for the discovery log");
}
