/* The two features of reservations. Unlike the others, each has a value for every namespace. */
#include "nvmf/io.h"
#include "nvmf/reservations/internal.h"

#include <stdlib.h>
#include <string.h>

#define ALL_NOTICES \
	(NVME_FEAT_RESV_NOTIFY_REGPRE | NVME_FEAT_RESV_NOTIFY_RESREL | NVME_FEAT_RESV_NOTIFY_RESPRE)

static bool is_about_persistence(const struct kw_req *req)
{
	return (uint8_t)req->cmd.cdw10 == NVME_FEAT_FID_RESV_PERSIST;
}

kw_status kw_reservation_route_feature(struct kw_req *req)
{
	if (is_about_persistence(req) && !(req->cmd.cdw10 & KW_FEATURE_SAVE_BIT) &&
	    kw_offers_reservations(req->queue->ctrlr) && !kw_ana_bars_feature(req))
		return kw_reservations_change(req);
	return kw_req_pass_to_control(req);
}

kw_status kw_reservation_get_feature(struct kw_req *req, bool current)
{
	const struct kw_nvmf_ctrlr *ctrlr = req->queue->ctrlr;
	const struct kw_namespace *ns = kw_visible_namespace(ctrlr, req->cmd.nsid);

	if (!kw_offers_reservations(ctrlr) || req->cmd.nsid == NVME_NSID_ALL)
		return KW_BAD_FIELD;
	if (!ns)
		return KW_BAD_NAMESPACE;
	if (!kw_has_reservations(ns))
		return KW_BAD_FIELD;
	if (current && is_about_persistence(req))
		req->result = ns->reservations->state->persists;
	else if (current && ctrlr->notices.masks)
		req->result = ctrlr->notices.masks[ns->nsid - 1];
	return NVME_SC_SUCCESS;
}

kw_status kw_reservation_set_mask(const struct kw_req *req)
{
	struct kw_nvmf_ctrlr *ctrlr = req->queue->ctrlr;
	uint32_t count = ctrlr->subsystem->options.max_namespaces;
	uint8_t mask = req->cmd.cdw11 & ALL_NOTICES;
	uint32_t nsid = req->cmd.nsid;
	const struct kw_namespace *ns = kw_visible_namespace(ctrlr, nsid);

	if (!kw_offers_reservations(ctrlr) || (ns && !kw_has_reservations(ns)))
		return KW_BAD_FIELD;
	if (nsid != NVME_NSID_ALL && !ns)
		return KW_BAD_NAMESPACE;
	if (!ctrlr->notices.masks)
		ctrlr->notices.masks = calloc(count, 1);
	if (!ctrlr->notices.masks)
		return NVME_SC_INTERNAL;
	if (nsid == NVME_NSID_ALL)
		memset(ctrlr->notices.masks, mask, count);
	else
		ctrlr->notices.masks[nsid - 1] = mask;
	return NVME_SC_SUCCESS;
}
