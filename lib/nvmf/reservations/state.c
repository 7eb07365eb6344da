/* A namespace's reservation state: where it comes from, and what reactors make of it. */
#include "nvmf/reservations/internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <uuid/uuid.h>

#define ALL_TYPES                                                                            \
	(NVME_NS_RESCAP_WE | NVME_NS_RESCAP_EA | NVME_NS_RESCAP_WERO | NVME_NS_RESCAP_EARO | \
	 NVME_NS_RESCAP_WEAR | NVME_NS_RESCAP_EAAR)

/* Shared, so that a namespace which nobody registers with needs no memory for a state. */
static const struct kw_reservation untouched;

static void free_state(const struct kw_reservation *state)
{
	if (state != &untouched)
		free((void *)state);
}

static int read_file(struct kw_reservations *reservations, const char *path, struct kw_error *err)
{
	struct kw_saved_reservation saved;

	if (kw_workers_start(err) < 0)
		return -1;
	kw_control_unlock();
	reservations->file = kw_reservation_file_open(path, &saved, err);
	kw_control_lock();
	if (!reservations->file)
		return -1;
	struct kw_reservation *state = malloc(sizeof(*state));

	if (!state)
		return kw_fail(err, -ENOMEM, "no memory for its reservations");
	*state = saved.state;
	reservations->state = state;
	uuid_copy(reservations->disk_uuid, saved.disk_uuid);
	return 0;
}

struct kw_reservations *kw_reservations_open(const char *path, struct kw_error *err)
{
	struct kw_reservations *reservations = calloc(1, sizeof(*reservations));

	if (!reservations) {
		kw_error_set(err, -ENOMEM, "no memory for a namespace");
		return NULL;
	}
	reservations->state = &untouched;
	reservations->references = 1;
	TAILQ_INIT(&reservations->waiting);
	if (path && *path && read_file(reservations, path, err) < 0) {
		kw_error_prefix(err, "ptpl_file '%.300s'", path);
		kw_reservations_release(reservations);
		return NULL;
	}
	return reservations;
}

void kw_reservations_release(struct kw_reservations *reservations)
{
	if (--reservations->references > 0)
		return;
	kw_reservation_file_close(reservations->file);
	free_state(reservations->state);
	free(reservations);
}

static void show_to_reactors(const struct kw_reservations *reservations)
{
	const struct kw_reservation *state = reservations->state;

	reservations->ns->reserved = state->type == KW_NOT_RESERVED ? NULL : state;
}

static int check_disk(const struct kw_reservations *reservations, const struct kw_bdev_info *info,
		      struct kw_error *err)
{
	char saved[UUID_STR_LEN];
	char actual[UUID_STR_LEN];

	if (uuid_is_null(reservations->disk_uuid) ||
	    uuid_compare(reservations->disk_uuid, info->uuid) == 0)
		return 0;
	uuid_unparse_lower(reservations->disk_uuid, saved);
	uuid_unparse_lower(info->uuid, actual);
	return kw_fail(err, -EINVAL,
		       "ptpl_file '%.300s' is for the disk with UUID %s, and bdev '%s' has %s; "
		       "give another file, or the bdev that uuid if it is the same disk",
		       kw_reservation_file_path(reservations->file), saved, info->name, actual);
}

int kw_reservations_attach(struct kw_reservations *reservations, struct kw_namespace *ns,
			   struct kw_error *err)
{
	const struct kw_nvmf_ctrlr *ctrlr;

	if (reservations->file && !kw_has_reservations(ns))
		return kw_fail(err, -EINVAL,
			       "other gateways may serve bdev '%s', and would not obey its "
			       "reservations; leave out ptpl_file, or give local_reservations if "
			       "there are none",
			       ns->info->name);
	if (check_disk(reservations, ns->info, err) < 0)
		return -1;
	uuid_copy(reservations->disk_uuid, ns->info->uuid);
	reservations->references++;
	reservations->ns = ns;
	ns->reservations = reservations;
	show_to_reactors(reservations);
	/* What a host masked was for an earlier namespace with this ID. */
	TAILQ_FOREACH(ctrlr, &ns->subsystem->ctrlrs, link) {
		if (ctrlr->notices.masks)
			ctrlr->notices.masks[ns->nsid - 1] = 0;
	}
	return 0;
}

void kw_reservations_detach(struct kw_namespace *ns)
{
	if (!ns->reservations)
		return;
	kw_reservations_refuse_waiting(ns->reservations);
	ns->reservations->ns = NULL;
	/* The file stays locked until the save ends, so a removal waits for that too. */
	ns->subsystem->draining += ns->reservations->is_saving;
	kw_reservations_release(ns->reservations);
}

json_t *kw_reservations_describe(json_t *object, const struct kw_namespace *ns)
{
	const struct kw_reservation_file *file = ns->reservations->file;

	if (!file || json_object_set_new(object, "ptpl_file",
					 json_string(kw_reservation_file_path(file))) == 0)
		return object;
	json_decref(object);
	return NULL;
}

void kw_reservations_publish(struct kw_reservations *reservations, struct kw_reservation *state)
{
	const struct kw_reservation *old = reservations->state;

	reservations->state = state;
	if (old->type != KW_NOT_RESERVED || state->type != KW_NOT_RESERVED) {
		show_to_reactors(reservations);
		kw_groups_synchronize();
	}
	free_state(old);
}

uint8_t kw_reservation_capabilities(const struct kw_nvmf_ctrlr *ctrlr,
				    const struct kw_namespace *ns)
{
	if (!kw_offers_reservations(ctrlr) || !kw_has_reservations(ns))
		return 0;
	return ALL_TYPES | NVME_NS_RESCAP_IEK_13 |
	       (ns->reservations->file ? NVME_NS_RESCAP_PTPL : 0);
}

bool kw_reservation_bars(const struct kw_reservation *state, const struct kw_req *req)
{
	/* The only fused pair ends in a write. */
	bool writes = req->command->changes_blocks || req->cmd.opcode == nvme_cmd_flush ||
		      req->cmd.flags & KW_CMD_FUSE_MASK;

	return !kw_is_reservation_command(req) &&
	       !kw_reservation_allows(state, kw_registrant_of(req->queue->ctrlr), writes);
}
