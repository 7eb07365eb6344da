/* What the files of this folder share. */
#pragma once

#include "nvmf/reservations.h"

/* change.c */

/* For an `execute`: gives the request its turn at the state, and is KW_STATUS_PENDING. */
kw_status kw_reservations_change(struct kw_req *req);
/* Control code: fails the requests that wait for their turn. */
void kw_reservations_refuse_waiting(struct kw_reservations *reservations);

/* commands.c */

/* Control code: makes in `state` the change that the command asks for. */
kw_status kw_reservation_command_apply(const struct kw_req *req, struct kw_reservation *state,
				       struct kw_reservation_effects *effects);
bool kw_reservation_command_aborts(const struct kw_req *req);

/* abort.c and notices.c (control code) */

/* Marks what the host has in flight on the namespace. */
void kw_abort_host(const struct kw_namespace *ns, const struct kw_registrant_id *host);
void kw_notify_host(const struct kw_namespace *ns, const struct kw_registrant_id *host,
		    enum kw_reservation_notice notice);

static inline bool kw_offers_reservations(const struct kw_nvmf_ctrlr *ctrlr)
{
	return !(ctrlr->transport->options.masked_oncs & NVME_CTRL_ONCS_RESERVATIONS) &&
	       !kw_is_discovery(ctrlr->subsystem);
}

/* NULL for a host ID of zeros, which any number of unrelated hosts may give. */
static inline const struct kw_registrant_id *kw_registrant_of(const struct kw_nvmf_ctrlr *ctrlr)
{
	if (kw_is_all_zeros(ctrlr->hostid, sizeof(ctrlr->hostid)))
		return NULL;
	return (const struct kw_registrant_id *)ctrlr->hostid;
}

static inline bool kw_ctrlr_belongs_to(const struct kw_nvmf_ctrlr *ctrlr,
				       const struct kw_registrant_id *host)
{
	const struct kw_registrant_id *own = kw_registrant_of(ctrlr);

	return own && kw_same_registrant(own, host);
}

static inline bool kw_is_reservation_command(const struct kw_req *req)
{
	return req->command->optional == NVME_CTRL_ONCS_RESERVATIONS;
}
