#include "nvmf/handover/requests.h"

#include "nvmf/ctrlr.h"

const struct kw_field kw_req_legacy_fields[] = {
	KW_NUMBER_UP_TO("status", struct kw_req_legacy, status, KW_STATUS_PENDING >> 1),
	KW_NUMBER("ranges_done", struct kw_req_legacy, ranges_done),
	KW_BIT("awaits_second", struct kw_req_legacy, awaits_second),
	{0},
};

static bool is_for_namespace(const struct kw_req *req)
{
	return req->queue->state == KW_QUEUE_IO && req->cmd.opcode != nvme_admin_fabrics;
}

struct kw_req_legacy kw_req_bequeath(const struct kw_req *req, kw_status status, bool is_executing)
{
	struct kw_req_legacy legacy = {.status = status};

	if (status != NVME_SC_SUCCESS || !is_for_namespace(req))
		return legacy;
	if (req->traits & KW_REQ_FUSED && req->half.status != NVME_SC_SUCCESS)
		legacy.status = req->half.status;
	/* The successor could not tell a namespace from an earlier one with the same ID. */
	else if (!kw_req_chosen_namespace(req))
		legacy.status = KW_BAD_NAMESPACE;
	/* To copy a range again would be wrong if a later one has overwritten its source. */
	if (req->cmd.opcode == nvme_cmd_copy && (is_executing || req->traits & KW_REQ_BEGUN))
		legacy.ranges_done = req->next_range;
	legacy.awaits_second = req->queue->fusion.first == req;
	return legacy;
}

kw_status kw_req_inherit(struct kw_req *req, const struct kw_req_legacy *legacy)
{
	kw_status status = legacy->status;

	if (status == NVME_SC_SUCCESS)
		status = kw_req_parse_again(req);
	if (status != NVME_SC_SUCCESS)
		return status;
	if (legacy->ranges_done > 0) {
		req->traits |= KW_REQ_BEGUN;
		req->next_range = legacy->ranges_done;
	}
	if (legacy->awaits_second && req->traits & KW_REQ_FUSED &&
	    req->cmd.opcode == nvme_cmd_compare)
		req->queue->fusion.first = req;
	return status;
}

kw_status kw_req_inherit_partner(struct kw_req *req, struct kw_req *partner)
{
	const struct kw_req *first = req->queue->fusion.first;

	if (req == first || req->half.partner)
		return NVME_SC_SUCCESS;
	if (partner && partner != first && partner->traits & KW_REQ_FUSED &&
	    !partner->half.partner && kw_fused_rejoin(req, partner))
		return NVME_SC_SUCCESS;
	return NVME_SC_FUSED_FAIL;
}
