/* The Reservation Notification log: a queue for each controller, read one entry at a time. */
#include "nvmf/access.h"
#include "nvmf/reservations/internal.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(
	KW_NOTICE_REGISTRATION_PREEMPTED - NVME_RESV_NOTIFY_RNLPT_REGISTRATION_PREEMPTED == 0 &&
		KW_NOTICE_RESERVATION_PREEMPTED - NVME_RESV_NOTIFY_RNLPT_RESERVATION_PREEMPTED == 0,
	"The notices are numbered as on the wire, and as the bits of their mask");

static void add_notice(struct kw_notices *notices, uint32_t nsid, uint8_t type)
{
	if (notices->count < KW_MAX_NOTICES)
		notices->list[notices->count++] = (struct kw_notice){.nsid = nsid, .type = type};
	/* In a full queue this leaves a gap in the numbers, by which the host sees its loss. */
	notices->list[notices->count - 1].number = ++notices->last_number;
}

void kw_notify_host(const struct kw_namespace *ns, const struct kw_registrant_id *host,
		    enum kw_reservation_notice notice)
{
	struct kw_nvmf_ctrlr *ctrlr;

	TAILQ_FOREACH(ctrlr, &ns->subsystem->ctrlrs, link) {
		const uint8_t *masks = ctrlr->notices.masks;

		if (!kw_ctrlr_belongs_to(ctrlr, host) || !kw_offers_reservations(ctrlr) ||
		    kw_visible_namespace(ctrlr, ns->nsid) != ns ||
		    (masks && masks[ns->nsid - 1] & 1U << notice))
			continue;
		add_notice(&ctrlr->notices, ns->nsid, notice);
		kw_event_raise(ctrlr, KW_EVENT_RESERVATION);
	}
}

uint64_t kw_notices_log(const struct kw_nvmf_ctrlr *ctrlr, const struct kw_log_window *window)
{
	const struct kw_notices *notices = &ctrlr->notices;
	struct nvme_resv_notification_log log = {0};

	if (!kw_offers_reservations(ctrlr))
		return 0;
	if (notices->count > 0) {
		log.lpc = notices->list[0].number;
		log.rnlpt = notices->list[0].type;
		log.nalp = notices->count - 1;
		log.nsid = notices->list[0].nsid;
	}
	kw_log_window_put(window, 0, &log, sizeof(log));
	return sizeof(log);
}

void kw_notices_drop_oldest(struct kw_nvmf_ctrlr *ctrlr)
{
	struct kw_notices *notices = &ctrlr->notices;

	if (notices->count > 0)
		memmove(notices->list, notices->list + 1,
			--notices->count * sizeof(notices->list[0]));
}

void kw_notices_reset(struct kw_nvmf_ctrlr *ctrlr)
{
	free(ctrlr->notices.masks);
	ctrlr->notices = (struct kw_notices){0};
}
