/* Reading a discovery log. */
#include "nvme/host.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define RECORDS_MAX 16384
#define RECORDS_PER_READ 4
#define TRIES 10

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

/* False for a referral, or for what the transport that we came by does not reach. */
static bool convert(const struct kw_nvme_ctrlr *ctrlr, const struct nvmf_disc_log_entry *entry,
		    struct kw_transport_id *id)
{
	if (entry->subtype != NVME_NQN_NVME || entry->trtype != ctrlr->transport->trtype ||
	    (entry->adrfam != NVMF_ADDR_FAMILY_IP4 && entry->adrfam != NVMF_ADDR_FAMILY_IP6))
		return false;
	*id = ctrlr->options.id;
	id->hostsvcid[0] = '\0';
	snprintf(id->adrfam, sizeof(id->adrfam), "%s",
		 kw_adrfam_name(entry->adrfam == NVMF_ADDR_FAMILY_IP4 ? AF_INET : AF_INET6));
	snprintf(id->subnqn, sizeof(id->subnqn), "%.*s", KW_NQN_MAX, entry->subnqn);
	kw_nvme_copy_text(id->trsvcid, sizeof(id->trsvcid), entry->trsvcid, sizeof(entry->trsvcid));
	kw_nvme_copy_text(id->traddr, sizeof(id->traddr), entry->traddr, sizeof(entry->traddr));
	/* Some targets report a wildcard listener as it is. */
	if (strcmp(id->traddr, "0.0.0.0") == 0 || strcmp(id->traddr, "::") == 0) {
		memcpy(id->traddr, ctrlr->options.id.traddr, sizeof(id->traddr));
		memcpy(id->adrfam, ctrlr->options.id.adrfam, sizeof(id->adrfam));
	}
	return true;
}

static int read_records(struct kw_nvme_ctrlr *ctrlr, uint32_t records, struct kw_transport_id *list,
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
static int read_once(struct kw_nvme_ctrlr *ctrlr, struct kw_transport_id **list,
		     struct kw_error *err)
{
	struct nvmf_discovery_log before;
	struct nvmf_discovery_log after;

	if (read_log(ctrlr, 0, &before, sizeof(before), err) < 0)
		return -1;
	if (before.recfmt != 0 || before.numrec > RECORDS_MAX)
		return kw_fail(err, -EIO,
			       "the log of %s has %" PRIu64 " records of format %u; "
			       "at most %u of format 0 can be read",
			       ctrlr->label, (uint64_t)before.numrec, before.recfmt, RECORDS_MAX);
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

int kw_nvme_discover(const struct kw_nvme_options *options, struct kw_transport_id **list,
		     struct kw_error *err)
{
	struct kw_nvme_options discovery = *options;
	int tries = 0;
	int count;

	*list = NULL;
	discovery.changed = NULL;
	if (!discovery.id.subnqn[0])
		snprintf(discovery.id.subnqn, sizeof(discovery.id.subnqn), NVME_DISC_SUBSYS_NAME);
	struct kw_nvme_ctrlr *ctrlr = kw_nvme_attach(&discovery, err);

	if (!ctrlr)
		return -1;
	do
		count = read_once(ctrlr, list, err);
	while (count < 0 && err->code == -EAGAIN && ++tries < TRIES);
	kw_nvme_detach(ctrlr);
	return count;
}
