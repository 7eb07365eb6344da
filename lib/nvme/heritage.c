#include "nvme/heritage.h"

#include "handover/fields.h"
#include "nvme/host.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The predecessor's associations all count as this one. */
#define INHERITED_EPOCH 1

#define CTRLR_FIELD(member, kind) KW_FIELD(struct kw_nvme_ctrlr, member, kind)
#define NS_FIELD(member, kind) KW_FIELD(struct kw_nvme_ns, member, kind)

static const struct kw_field ctrlr_fields[] = {
	CTRLR_FIELD(host_id, BYTES),
	CTRLR_FIELD(info.id.hostnqn, TEXT),
	CTRLR_FIELD(info.cntlid, NUMBER),
	CTRLR_FIELD(info.vendor_id, NUMBER),
	CTRLR_FIELD(info.admin_commands, NUMBER),
	CTRLR_FIELD(info.multipath, NUMBER),
	CTRLR_FIELD(info.version, NUMBER),
	CTRLR_FIELD(info.subnqn, TEXT),
	CTRLR_FIELD(info.model, TEXT),
	CTRLR_FIELD(info.serial, TEXT),
	CTRLR_FIELD(info.firmware, TEXT),
	CTRLR_FIELD(info.io_queues, NUMBER),
	CTRLR_FIELD(info.queue_size, NUMBER),
	CTRLR_FIELD(info.max_transfer, NUMBER),
	CTRLR_FIELD(info.max_zeroes, NUMBER),
	CTRLR_FIELD(info.max_unmap_blocks, NUMBER),
	CTRLR_FIELD(info.shutdown_ms, NUMBER),
	CTRLR_FIELD(info.has_write_cache, FLAG),
	CTRLR_FIELD(info.can_compare, FLAG),
	{0},
};

static const struct kw_field ns_fields[] = {
	NS_FIELD(nsid, NUMBER),
	NS_FIELD(block_size, NUMBER),
	NS_FIELD(block_count, NUMBER),
	NS_FIELD(uuid, BYTES),
	NS_FIELD(nguid, BYTES),
	NS_FIELD(eui64, BYTES),
	NS_FIELD(optimal_boundary, NUMBER),
	NS_FIELD(optimal_write_size, NUMBER),
	NS_FIELD(write_granularity, NUMBER),
	NS_FIELD(write_alignment, NUMBER),
	NS_FIELD(unmap_granularity, NUMBER),
	NS_FIELD(unmap_alignment, NUMBER),
	NS_FIELD(read_only, FLAG),
	NS_FIELD(unmap_zeroes, FLAG),
	NS_FIELD(shared, FLAG),
	{0},
};

/* The predecessor */

json_t *kw_nvme_bequeath(struct kw_nvme_ctrlr *ctrlr, const struct kw_nvme_ns *list, size_t count)
{
	json_t *namespaces = json_array();

	for (size_t i = 0; i < count; i++) {
		if (json_array_append_new(namespaces, kw_fields_write(ns_fields, &list[i])) != 0) {
			json_decref(namespaces);
			return NULL;
		}
	}
	pthread_mutex_lock(&ctrlr->mutex);
	json_t *own = kw_fields_write(ctrlr_fields, ctrlr);

	pthread_mutex_unlock(&ctrlr->mutex);
	return json_pack("{so so}", "controller", own, "namespaces", namespaces);
}

uint64_t kw_nvme_fence_ms(struct kw_nvme_ctrlr *ctrlr)
{
	uint64_t now = kw_ticks();
	uint64_t fence_ms = 0;

	pthread_mutex_lock(&ctrlr->mutex);
	if (ctrlr->lost_write_epoch > ctrlr->ended_epoch)
		fence_ms = ctrlr->session.linger_ms;
	else if (now < ctrlr->fence_ticks && ctrlr->lost_write_epoch >= ctrlr->unfenced_epoch)
		fence_ms = (ctrlr->fence_ticks - now) / kw_ticks_from_ms(1) + 1;
	pthread_mutex_unlock(&ctrlr->mutex);
	return ctrlr->transport->drive ? 0 : fence_ms;
}

void kw_nvme_skip_drain(struct kw_nvme_ctrlr *ctrlr)
{
	pthread_mutex_lock(&ctrlr->mutex);
	ctrlr->skips_drain = true;
	pthread_mutex_unlock(&ctrlr->mutex);
}

/* The successor */

static bool read_namespaces(struct kw_nvme_ctrlr *ctrlr, json_t *namespaces)
{
	uint32_t last_nsid = 0;
	json_t *each;
	size_t place;

	json_array_foreach(namespaces, place, each) {
		struct kw_nvme_ns *ns = &ctrlr->namespaces[place];

		if (place == KW_NVME_NAMESPACES_MAX || kw_fields_read(ns_fields, ns, each) < 0 ||
		    ns->nsid <= last_nsid || ns->block_size == 0 ||
		    ns->block_size > ctrlr->info.max_transfer)
			return false;
		last_nsid = ns->nsid;
		ns->place = place;
		ns->incarnation = ++ctrlr->last_incarnation;
		ctrlr->incarnations[place] = ns->incarnation;
		ctrlr->namespace_count++;
	}
	return true;
}

/* No other thread knows of the controller yet. */
int kw_nvme_inherit(struct kw_nvme_ctrlr *ctrlr, json_t *heritage, struct kw_error *err)
{
	json_t *namespaces = json_object_get(heritage, "namespaces");

	ctrlr->namespaces = calloc(json_array_size(namespaces) + 1, sizeof(*ctrlr->namespaces));
	if (!ctrlr->namespaces)
		return kw_fail(err, -ENOMEM, "no memory for a list of namespaces");
	if (kw_fields_read(ctrlr_fields, ctrlr, json_object_get(heritage, "controller")) < 0 ||
	    ctrlr->info.io_queues > KW_NVME_QUEUES_MAX || !read_namespaces(ctrlr, namespaces))
		return kw_fail(err, -EPROTO, "the offer of %s cannot be read", ctrlr->label);
	memcpy(ctrlr->options.id.hostnqn, ctrlr->info.id.hostnqn, sizeof(ctrlr->info.id.hostnqn));
	ctrlr->session.epoch = INHERITED_EPOCH;
	ctrlr->session.max_transfer = ctrlr->info.max_transfer;
	ctrlr->ended_epoch = INHERITED_EPOCH;
	/* Without disks, it gets its limits afresh, as it would at a start. */
	if (ctrlr->namespace_count == 0)
		ctrlr->info.max_transfer = 0;
	return 0;
}

void kw_nvme_inherit_fence(struct kw_nvme_ctrlr *ctrlr, uint64_t fence_ms)
{
	pthread_mutex_lock(&ctrlr->mutex);
	ctrlr->lost_write_epoch = INHERITED_EPOCH;
	ctrlr->unfenced_epoch = INHERITED_EPOCH;
	ctrlr->fence_ticks = kw_ticks() + kw_ticks_from_ms(fence_ms);
	pthread_mutex_unlock(&ctrlr->mutex);
}

void kw_nvme_wake(struct kw_nvme_ctrlr *ctrlr)
{
	const struct kw_nvme_drive_ops *drive = ctrlr->transport->drive;
	struct kw_error err;
	bool is_lost = drive && ctrlr->is_dormant && drive->open(ctrlr, &err) < 0;

	pthread_mutex_lock(&ctrlr->mutex);
	if (is_lost)
		snprintf(ctrlr->failed_reason, sizeof(ctrlr->failed_reason), "%.255s", err.message);
	else if (ctrlr->is_dormant)
		ctrlr->away_since_ticks = kw_ticks();
	ctrlr->is_dormant = false;
	kw_nvme_send_mail(ctrlr, is_lost ? KW_MAIL_LOST : KW_MAIL_WAKE);
	pthread_mutex_unlock(&ctrlr->mutex);
}
