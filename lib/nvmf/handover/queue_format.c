/* A queue as it is handed over. Its transport describes the connection and the commands. */
#include "nvmf/auth.h"
#include "nvmf/handover/handover.h"

/* Above the longest keep-alive time-out. */
#define LONGEST_TIME_LIMIT_US (UINT32_MAX * 2000ULL)

const struct kw_field kw_traffic_fields[] = {
	KW_NUMBER("reads", struct kw_traffic, reads),
	KW_NUMBER("writes", struct kw_traffic, writes),
	KW_NUMBER("bytes_read", struct kw_traffic, bytes_read),
	KW_NUMBER("bytes_written", struct kw_traffic, bytes_written),
	{0},
};

static const struct kw_field queue_fields[] = {
	KW_NUMBER("qid", struct kw_nvmf_queue, qid),
	KW_NUMBER("depth", struct kw_nvmf_queue, depth),
	KW_NUMBER("sq_head", struct kw_nvmf_queue, head),
	KW_BIT("sq_flow_control", struct kw_nvmf_queue, flow_control),
	KW_BIT("expects_second_half", struct kw_nvmf_queue, fusion.expects_second),
	{0},
};

static const struct kw_field auth_fields[] = {
	KW_BIT("must_authenticate", struct kw_auth_outcome, is_unproven),
	KW_NUMBER("dhchap_hash", struct kw_auth_outcome, hash),
	KW_NUMBER("dhchap_group", struct kw_auth_outcome, group),
	{0},
};

void kw_put_time_limit(struct kw_packing *packing, json_t *object, const char *name, uint64_t ticks)
{
	uint64_t start = kw_paused_at_ticks;

	if (ticks != 0)
		kw_put_number(packing, object, name,
			      kw_ticks_to_ns(ticks - KW_MIN(start, ticks)) / 1000 + 1);
}

int kw_get_time_limit(const struct kw_unpacking *unpacking, const json_t *object, const char *name,
		      uint64_t *ticks)
{
	uint64_t left_us;

	if (kw_get_number(unpacking, object, name, LONGEST_TIME_LIMIT_US, &left_us) < 0)
		return -1;
	*ticks = left_us ? kw_paused_at_ticks + kw_ticks_from_us(left_us) : 0;
	return 0;
}

json_t *kw_queue_pack(struct kw_packing *packing, struct kw_nvmf_queue *queue)
{
	const struct kw_auth_outcome outcome = kw_auth_outcome_of(queue);
	json_t *packed = json_object();

	kw_put(packing, packed, "transport", json_string(queue->transport->ops->name));
	kw_put(packing, packed, "connection", queue->transport->ops->pack(queue, packing));
	kw_put_address(packing, packed, "local", &queue->local);
	kw_put_address(packing, packed, "peer", &queue->peer);
	kw_put_time_limit(packing, packed, "deadline_us",
			  queue->deadline.started ? queue->deadline.deadline_ticks : 0);
	kw_put_fields(packing, packed, queue_fields, queue);
	if (!queue->ctrlr)
		return packed;
	kw_put(packing, packed, "subsystem", json_string(queue->subsystem->options.nqn));
	kw_put_number(packing, packed, "cntlid", queue->ctrlr->cntlid);
	kw_put_address(packing, packed, "listener", &queue->listen_address);
	kw_put_fields(packing, packed, kw_traffic_fields, &queue->traffic);
	kw_put_fields(packing, packed, auth_fields, &outcome);
	return packed;
}

static int unpack_authentication(const struct kw_unpacking *unpacking, const json_t *packed,
				 struct kw_nvmf_queue *queue)
{
	struct kw_auth_outcome outcome;

	if (kw_get_fields(unpacking, packed, auth_fields, &outcome) < 0)
		return -1;
	if (outcome.hash != 0 && !kw_dhchap_hash_name(outcome.hash))
		return kw_bad_field(unpacking, "dhchap_hash");
	if (outcome.hash != 0 && !kw_dhchap_group_name(outcome.group))
		return kw_bad_field(unpacking, "dhchap_group");
	return kw_auth_inherit(queue, &outcome) ? 0 : kw_no_memory_to_unpack(unpacking);
}

static int join_ctrlr(const struct kw_unpacking *unpacking, const json_t *packed,
		      struct kw_nvmf_queue *queue)
{
	struct kw_subsystem *subsystem = kw_subsystem_find(kw_get_text(packed, "subsystem"));
	bool is_admin = queue->qid == 0;
	uint64_t cntlid;

	if (!subsystem)
		return kw_bad_field(unpacking, "subsystem");
	if (kw_get_number(unpacking, packed, "cntlid", UINT16_MAX, &cntlid) < 0 ||
	    kw_get_address(unpacking, packed, "listener", &queue->listen_address) < 0 ||
	    kw_get_fields(unpacking, packed, kw_traffic_fields, &queue->traffic) < 0 ||
	    unpack_authentication(unpacking, packed, queue) < 0)
		return -1;
	struct kw_nvmf_ctrlr *ctrlr = kw_ctrlr_find_unpacked(subsystem, cntlid);

	if (!ctrlr || ctrlr->transport != queue->transport)
		return kw_bad_field(unpacking, "cntlid");
	if (is_admin ? ctrlr->admin != NULL
		     : !queue->is_unproven && kw_ctrlr_has_queue(ctrlr, queue->qid))
		return kw_bad_field(unpacking, "qid");
	queue->ctrlr = ctrlr;
	queue->subsystem = subsystem;
	queue->state = is_admin ? KW_QUEUE_ADMIN : KW_QUEUE_IO;
	if (queue->is_unproven)
		queue->state = KW_QUEUE_AUTHENTICATING;
	kw_nvmf_queue_place(queue, is_admin, KW_ANY_NODE);
	kw_target.connection_count++;
	if (is_admin) {
		TAILQ_INSERT_HEAD(&ctrlr->queues, queue, ctrlr_link);
		ctrlr->admin = queue;
	} else {
		TAILQ_INSERT_TAIL(&ctrlr->queues, queue, ctrlr_link);
		ctrlr->io_queue_count++;
	}
	return 0;
}

static int unpack_state(const struct kw_unpacking *unpacking, const json_t *packed,
			struct kw_nvmf_queue *queue)
{
	const struct kw_nvmf_options *options = &queue->transport->options;

	if (kw_get_fields(unpacking, packed, queue_fields, queue) < 0 ||
	    kw_get_address(unpacking, packed, "local", &queue->local) < 0 ||
	    kw_get_address(unpacking, packed, "peer", &queue->peer) < 0 ||
	    kw_get_time_limit(unpacking, packed, "deadline_us", &queue->inherited_deadline_ticks) <
		    0)
		return -1;
	if (queue->depth > (queue->qid ? options->max_queue_depth : options->max_admin_depth))
		return kw_bad_field(unpacking, "depth");
	if (queue->head >= queue->depth)
		return kw_bad_field(unpacking, "sq_head");
	queue->can_be_handed_over = true;
	queue->is_paused = true;
	if (json_object_get(packed, "subsystem"))
		return join_ctrlr(unpacking, packed, queue);
	queue->group = kw_service_group();
	return 0;
}

struct kw_nvmf_queue *kw_queue_unpack(const struct kw_unpacking *unpacking, const json_t *packed)
{
	struct kw_nvmf_transport *transport =
		kw_transport_find(kw_get_text(packed, "transport"), unpacking->err);

	if (!transport)
		return NULL;
	if (!transport->ops->unpack) {
		kw_bad_field(unpacking, "transport");
		return NULL;
	}
	struct kw_nvmf_queue *queue =
		transport->ops->unpack(transport, json_object_get(packed, "connection"), unpacking);

	return queue && unpack_state(unpacking, packed, queue) == 0 ? queue : NULL;
}
