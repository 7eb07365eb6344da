/* Asynchronous events. Control code raises them, and the admin queue's reactor reports them. */
#include "nvmf/access.h"
#include "nvmf/reservations.h"

#include <string.h>

static const struct event_kind {
	uint8_t type;
	uint8_t information;
	uint8_t log_id;
	uint32_t enabled_by; /* 0 if it needs no enabling. */
} kinds[] = {
	[KW_EVENT_TEMPERATURE] = {NVME_AER_SMART, NVME_AER_SMART_TEMPERATURE_THRESHOLD,
				  NVME_LOG_LID_SMART, NVME_SMART_CRIT_TEMPERATURE},
	[KW_EVENT_NAMESPACES] = {NVME_AER_NOTICE, NVME_AER_NOTICE_NS_CHANGED,
				 NVME_LOG_LID_CHANGED_NS, NVME_CTRL_OAES_NA},
	[KW_EVENT_RESERVATION] = {NVME_AER_CSS, NVME_AER_CSS_NVM_RESERVATION,
				  NVME_LOG_LID_RESERVATION},
	[KW_EVENT_DISCOVERY] = {NVME_AER_NOTICE, NVME_AER_NOTICE_DISC_CHANGED,
				NVME_LOG_LID_DISCOVER, (uint32_t)NVME_CTRL_OAES_DL},
	[KW_EVENT_ANA] = {NVME_AER_NOTICE, NVME_AER_NOTICE_ANA, NVME_LOG_LID_ANA,
			  NVME_CTRL_OAES_ANA},
};

/* On the reactor */

static struct kw_req *take_request(struct kw_events *events, unsigned int index)
{
	struct kw_req *req = events->requests[index];

	events->requests[index] = events->requests[--events->request_count];
	return req;
}

static uint32_t take_event(struct kw_events *events)
{
	unsigned int event = __builtin_ctz(events->pending);

	events->pending &= ~(1U << event);
	events->masked |= 1U << event;
	return kinds[event].type | kinds[event].information << 8 | kinds[event].log_id << 16;
}

static kw_status request_event(struct kw_req *req)
{
	struct kw_events *events = &req->queue->ctrlr->events;

	if (events->pending) {
		req->result = take_event(events);
		return NVME_SC_SUCCESS;
	}
	if (events->request_count == KW_MAX_EVENT_REQUESTS)
		return KW_REFUSED(KW_STATUS_SPECIFIC(NVME_SC_ASYNC_LIMIT));
	events->requests[events->request_count++] = req;
	return KW_STATUS_PENDING;
}

const struct kw_command kw_event_request_command = {.execute = request_event};

bool kw_events_abort_one(struct kw_nvmf_ctrlr *ctrlr, uint16_t cid)
{
	for (unsigned int i = 0; i < ctrlr->events.request_count; i++) {
		if (ctrlr->events.requests[i]->cmd.cid == cid) {
			kw_req_complete(take_request(&ctrlr->events, i), NVME_SC_ABORT_REQ);
			return true;
		}
	}
	return false;
}

void kw_events_abort_all(struct kw_nvmf_ctrlr *ctrlr)
{
	while (ctrlr->events.request_count > 0)
		kw_req_complete(take_request(&ctrlr->events, 0), NVME_SC_ABORT_REQ);
	ctrlr->events.pending = 0;
	ctrlr->events.masked = 0;
}

struct change {
	struct kw_events *events;
	uint32_t bit;
};

static void raise_on_reactor(void *arg)
{
	const struct change *change = arg;
	struct kw_events *events = change->events;

	events->pending |= change->bit & ~events->masked;
	if (events->pending && events->request_count > 0) {
		struct kw_req *req = take_request(events, 0);

		req->result = take_event(events);
		kw_req_complete(req, NVME_SC_SUCCESS);
	}
}

static void clear_on_reactor(void *arg)
{
	const struct change *change = arg;

	change->events->pending &= ~change->bit;
	change->events->masked &= ~change->bit;
}

static void reset_on_reactor(void *ctrlr)
{
	kw_events_abort_all(ctrlr);
}

/* In control code */

static void change_event(struct kw_nvmf_ctrlr *ctrlr, unsigned int event, void (*how)(void *arg))
{
	struct change change = {.events = &ctrlr->events, .bit = 1U << event};

	kw_reactor_call(ctrlr->admin->group->reactor, how, &change);
}

uint32_t kw_events_offered(const struct kw_nvmf_ctrlr *ctrlr)
{
	if (kw_is_discovery(ctrlr->subsystem))
		return kinds[KW_EVENT_DISCOVERY].enabled_by;
	return kinds[KW_EVENT_TEMPERATURE].enabled_by | kinds[KW_EVENT_NAMESPACES].enabled_by |
	       (ctrlr->subsystem->options.ana_reporting ? kinds[KW_EVENT_ANA].enabled_by : 0);
}

void kw_event_raise(struct kw_nvmf_ctrlr *ctrlr, enum kw_event event)
{
	if (ctrlr->admin && !(kinds[event].enabled_by & ~ctrlr->features.enabled_events))
		change_event(ctrlr, event, raise_on_reactor);
}

void kw_events_acknowledge(struct kw_nvmf_ctrlr *ctrlr, uint8_t log_id)
{
	for (unsigned int event = 0; event < KW_COUNT_OF(kinds); event++) {
		if (kinds[event].log_id == log_id)
			change_event(ctrlr, event, clear_on_reactor);
	}
	if (log_id == NVME_LOG_LID_ANA)
		ctrlr->ana.is_unread = false;
	if (log_id == NVME_LOG_LID_CHANGED_NS)
		memset(ctrlr->changed_namespaces, 0, ctrlr->subsystem->options.max_namespaces);
}

void kw_events_reset(struct kw_nvmf_ctrlr *ctrlr)
{
	kw_reactor_call(ctrlr->admin->group->reactor, reset_on_reactor, ctrlr);
	kw_notices_reset(ctrlr);
	kw_ana_reset(ctrlr);
	memset(ctrlr->changed_namespaces, 0, ctrlr->subsystem->options.max_namespaces);
}

void kw_announce_namespace_to(struct kw_nvmf_ctrlr *ctrlr, uint32_t nsid)
{
	ctrlr->changed_namespaces[nsid - 1] = true;
	kw_event_raise(ctrlr, KW_EVENT_NAMESPACES);
}

void kw_announce_namespace(struct kw_subsystem *subsystem, uint32_t nsid)
{
	struct kw_nvmf_ctrlr *ctrlr;

	TAILQ_FOREACH(ctrlr, &subsystem->ctrlrs, link) {
		if (kw_access_of(ctrlr, nsid))
			kw_announce_namespace_to(ctrlr, nsid);
	}
}
