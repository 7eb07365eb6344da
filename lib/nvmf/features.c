/* Get Features and Set Features. Each controller has its own values, and none can be saved. */
#include "nvmf/access.h"
#include "nvmf/reservations.h"

#include <string.h>

#define CHANGEABLE_BIT 0x4
#define NO_BURST_LIMIT 0x7
#define NOT_CHANGEABLE KW_REFUSED(KW_STATUS_SPECIFIC(NVME_SC_FEATURE_NOT_CHANGEABLE))

static uint32_t round_keep_alive(const struct kw_nvmf_ctrlr *ctrlr, uint32_t asked_ms)
{
	const struct kw_nvmf_options *options = &ctrlr->transport->options;
	uint64_t rounded_ms = kw_round_up(KW_MAX(asked_ms, options->min_keep_alive_ms),
					  options->keep_alive_unit_ms);

	return asked_ms == 0 ? 0 : KW_MIN(rounded_ms, UINT32_MAX);
}

void kw_features_init(struct kw_nvmf_ctrlr *ctrlr, uint32_t keep_alive_ms)
{
	ctrlr->default_features = (struct kw_features){
		.arbitration = NO_BURST_LIMIT,
		.keep_alive_ms = round_keep_alive(ctrlr, keep_alive_ms),
		.over_kelvin = KW_WARNING_KELVIN,
	};
	ctrlr->features = ctrlr->default_features;
}

void kw_features_reset(struct kw_nvmf_ctrlr *ctrlr)
{
	ctrlr->features = ctrlr->default_features;
	kw_queue_set_keep_alive(ctrlr->admin);
}

bool kw_temperature_is_out_of_range(const struct kw_features *features)
{
	return KW_NOMINAL_KELVIN >= features->over_kelvin ||
	       KW_NOMINAL_KELVIN <= features->under_kelvin;
}

static uint8_t feature_of(const struct kw_req *req)
{
	return req->cmd.cdw10;
}

static bool is_offered(const struct kw_req *req)
{
	uint8_t feature = feature_of(req);

	return !kw_is_discovery(req->queue->subsystem) || feature == NVME_FEAT_FID_KATO ||
	       feature == NVME_FEAT_FID_ASYNC_EVENT;
}

/* The threshold that the command selects, or NULL. Only the composite temperature exists. */
static uint32_t *threshold_of(const struct kw_req *req, struct kw_features *features)
{
	unsigned int sensor = req->cmd.cdw11 >> 16 & 0xf;
	unsigned int kind = req->cmd.cdw11 >> 20 & 0x3;

	if ((sensor != 0 && sensor != 0xf) || kind > 1)
		return NULL;
	return kind == 0 ? &features->over_kelvin : &features->under_kelvin;
}

static uint32_t queue_counts(const struct kw_nvmf_ctrlr *ctrlr)
{
	uint32_t last = ctrlr->transport->options.max_io_queues - 1;

	return last << 16 | last;
}

static kw_status get_host_id(struct kw_req *req)
{
	const struct kw_nvmf_ctrlr *ctrlr = req->queue->ctrlr;
	bool extended = req->cmd.cdw11 & 1;

	if (!extended)
		return KW_BAD_FIELD;
	if (req->data.iov_len < sizeof(ctrlr->hostid))
		return KW_BAD_LENGTH;
	memcpy(req->data.iov_base, ctrlr->hostid, sizeof(ctrlr->hostid));
	return NVME_SC_SUCCESS;
}

static kw_status get_value(struct kw_req *req, struct kw_features *features)
{
	const uint32_t *threshold = threshold_of(req, features);

	switch (feature_of(req)) {
	case NVME_FEAT_FID_ARBITRATION:
		req->result = features->arbitration;
		break;
	case NVME_FEAT_FID_POWER_MGMT:
		break;
	case NVME_FEAT_FID_TEMP_THRESH:
		if (!threshold)
			return KW_BAD_FIELD;
		req->result = *threshold;
		break;
	case NVME_FEAT_FID_ERR_RECOVERY:
		req->result = features->error_recovery;
		break;
	case NVME_FEAT_FID_VOLATILE_WC:
		req->result = 1;
		break;
	case NVME_FEAT_FID_NUM_QUEUES:
		req->result = queue_counts(req->queue->ctrlr);
		break;
	case NVME_FEAT_FID_WRITE_ATOMIC:
		req->result = features->write_atomicity;
		break;
	case NVME_FEAT_FID_ASYNC_EVENT:
		req->result = features->enabled_events;
		break;
	case NVME_FEAT_FID_KATO:
		req->result = features->keep_alive_ms;
		break;
	case NVME_FEAT_FID_HOST_ID:
		return get_host_id(req);
	case NVME_FEAT_FID_RESV_MASK:
	case NVME_FEAT_FID_RESV_PERSIST:
		return kw_reservation_get_feature(req, features == &req->queue->ctrlr->features);
	default:
		return KW_BAD_FIELD;
	}
	return NVME_SC_SUCCESS;
}

static kw_status get_feature(struct kw_req *req)
{
	struct kw_nvmf_ctrlr *ctrlr = req->queue->ctrlr;
	unsigned int select = req->cmd.cdw10 >> 8 & 0x7;
	bool current = select == NVME_GET_FEATURES_SEL_CURRENT;
	bool asks_capabilities = select == NVME_GET_FEATURES_SEL_SUPPORTED;

	if (!is_offered(req) || select > NVME_GET_FEATURES_SEL_SUPPORTED)
		return KW_BAD_FIELD;
	if (kw_ana_bars_feature(req))
		return KW_INACCESSIBLE;
	if (asks_capabilities && feature_of(req) == NVME_FEAT_FID_HOST_ID)
		return NVME_SC_SUCCESS;
	kw_status status = get_value(req, current ? &ctrlr->features : &ctrlr->default_features);

	if (status == NVME_SC_SUCCESS && asks_capabilities)
		req->result = feature_of(req) == NVME_FEAT_FID_VOLATILE_WC ? 0 : CHANGEABLE_BIT;
	return status;
}

static kw_status set_threshold(const struct kw_req *req)
{
	struct kw_nvmf_ctrlr *ctrlr = req->queue->ctrlr;
	uint32_t *threshold = threshold_of(req, &ctrlr->features);

	if (!threshold)
		return KW_BAD_FIELD;
	*threshold = req->cmd.cdw11 & 0xffff;
	if (kw_temperature_is_out_of_range(&ctrlr->features))
		kw_event_raise(ctrlr, KW_EVENT_TEMPERATURE);
	return NVME_SC_SUCCESS;
}

static void enable_events(struct kw_nvmf_ctrlr *ctrlr, uint32_t wanted)
{
	struct kw_features *features = &ctrlr->features;
	uint32_t added = wanted & ~features->enabled_events;

	/* Hosts enable every health warning, whether or not it can occur. */
	features->enabled_events = wanted & (kw_events_offered(ctrlr) | 0xff);
	/* A condition that holds already is reported when its notice is enabled. */
	if (added & NVME_SMART_CRIT_TEMPERATURE && kw_temperature_is_out_of_range(features))
		kw_event_raise(ctrlr, KW_EVENT_TEMPERATURE);
	/* Linux reads the ANA log first, and would never hear of a change in between. */
	if (added & NVME_CTRL_OAES_ANA && ctrlr->ana.is_unread)
		kw_event_raise(ctrlr, KW_EVENT_ANA);
}

/* Anyone can connect a queue, so one that has yet to authenticate does not count. */
static bool has_io_queues(const struct kw_nvmf_ctrlr *ctrlr)
{
	const struct kw_nvmf_queue *queue;

	TAILQ_FOREACH(queue, &ctrlr->queues, ctrlr_link) {
		if (queue->qid != 0 && !queue->is_unproven)
			return true;
	}
	return false;
}

static kw_status set_queue_counts(struct kw_req *req)
{
	const struct kw_nvmf_ctrlr *ctrlr = req->queue->ctrlr;

	if ((req->cmd.cdw11 & 0xffff) == 0xffff || req->cmd.cdw11 >> 16 == 0xffff)
		return KW_BAD_FIELD;
	if (has_io_queues(ctrlr))
		return KW_BAD_SEQUENCE;
	req->result = queue_counts(ctrlr);
	return NVME_SC_SUCCESS;
}

static kw_status set_feature(struct kw_req *req)
{
	struct kw_nvmf_ctrlr *ctrlr = req->queue->ctrlr;
	struct kw_features *features = &ctrlr->features;
	uint32_t value = req->cmd.cdw11;

	if (!is_offered(req))
		return KW_BAD_FIELD;
	if (kw_ana_bars_feature(req))
		return KW_INACCESSIBLE;
	if (req->cmd.cdw10 & KW_FEATURE_SAVE_BIT)
		return KW_REFUSED(KW_STATUS_SPECIFIC(NVME_SC_FEATURE_NOT_SAVEABLE));
	switch (feature_of(req)) {
	case NVME_FEAT_FID_ARBITRATION:
		features->arbitration = value;
		return NVME_SC_SUCCESS;
	case NVME_FEAT_FID_POWER_MGMT:
		return value == 0 ? NVME_SC_SUCCESS : KW_BAD_FIELD;
	case NVME_FEAT_FID_TEMP_THRESH:
		return set_threshold(req);
	case NVME_FEAT_FID_ERR_RECOVERY:
		/* The next bit asks for errors from deallocated blocks, which we cannot give. */
		if (value > 0xffff)
			return KW_BAD_FIELD;
		features->error_recovery = value;
		return NVME_SC_SUCCESS;
	case NVME_FEAT_FID_VOLATILE_WC:
		return value & 1 ? NVME_SC_SUCCESS : NOT_CHANGEABLE;
	case NVME_FEAT_FID_NUM_QUEUES:
		return set_queue_counts(req);
	case NVME_FEAT_FID_WRITE_ATOMIC:
		features->write_atomicity = value & 1;
		return NVME_SC_SUCCESS;
	case NVME_FEAT_FID_ASYNC_EVENT:
		enable_events(ctrlr, value);
		return NVME_SC_SUCCESS;
	case NVME_FEAT_FID_KATO:
		features->keep_alive_ms = round_keep_alive(ctrlr, value);
		kw_queue_set_keep_alive(req->queue);
		return NVME_SC_SUCCESS;
	case NVME_FEAT_FID_RESV_MASK:
		return kw_reservation_set_mask(req);
	case NVME_FEAT_FID_HOST_ID:
		/* On a fabric, Connect has set it. */
		return KW_BAD_SEQUENCE;
	default:
		return KW_BAD_FIELD;
	}
}

/* Hosts probe for features with a buffer, and should then hear about the feature. */
static kw_status check_feature(struct kw_req *req)
{
	return req->data.iov_len <= KW_PAGE_SIZE ? NVME_SC_SUCCESS : KW_BAD_LENGTH;
}

const struct kw_command kw_get_features_command = {.check = check_feature, .control = get_feature};
const struct kw_command kw_set_features_command = {
	.check = check_feature,
	.execute = kw_reservation_route_feature,
	.control = set_feature,
};
