/* A virtio-scsi controller's targets and sessions. */
#include "vhost/scsi.h"

#include <errno.h>
#include <linux/virtio_scsi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <uuid/uuid.h>

/* QEMU, which owns the configuration space, allows guests 65535 sectors. */
#define MAX_TRANSFER_BYTES (32 * KW_MIB)

static struct kw_vscsi_controller *controller_of(struct kw_vhost_controller *core)
{
	return KW_CONTAINER_OF(core, struct kw_vscsi_controller, core);
}

static struct kw_vscsi_session *session_of(struct kw_vhost_session *core)
{
	return KW_CONTAINER_OF(core, struct kw_vscsi_session, core);
}

/* Sessions */

static bool has_lost_data(const struct kw_scsi_task *task)
{
	return kw_vhost_has_lost_data(&KW_CONTAINER_OF(task, struct kw_vscsi_request, task)->core);
}

static int open_nexuses(struct kw_vhost_session *core, struct kw_error *err)
{
	struct kw_vscsi_controller *controller = controller_of(core->controller);
	struct kw_vscsi_session *session = session_of(core);
	uuid_t identity;
	char initiator[UUID_STR_LEN];
	const struct kw_scsi_nexus_options options = {
		.reactor = core->reactor,
		.initiator_port = initiator,
		.has_lost_data = has_lost_data,
	};

	/* With a count, a fenced guest could get the holder's saved name after a restart. */
	uuid_generate_random(identity);
	uuid_unparse_lower(identity, initiator);
	for (unsigned int i = 0; i < KW_VSCSI_TARGETS; i++) {
		const struct kw_vscsi_target *target = &controller->targets[i];

		session->presence[i] = target->record ? KW_VSCSI_PRESENT : KW_VSCSI_NEVER_SEEN;
		session->nexuses[i] = kw_scsi_nexus_open(target->device, &options, err);
		if (!session->nexuses[i]) {
			while (i > 0)
				kw_scsi_nexus_close(session->nexuses[--i], NULL);
			return -1;
		}
	}
	return 0;
}

static void count_closed_nexus(struct kw_task *task)
{
	struct kw_vscsi_session *session =
		KW_CONTAINER_OF(task, struct kw_vscsi_closing, task)->session;

	if (++session->nexuses_closed == KW_VSCSI_TARGETS)
		kw_vhost_session_closed(&session->core);
}

/* All at once, so that a slow disk does not keep the commands of another alive. */
static void close_nexuses(struct kw_task *task)
{
	struct kw_vscsi_session *session = KW_CONTAINER_OF(task, struct kw_vscsi_session, close);

	for (unsigned int i = 0; i < KW_VSCSI_TARGETS; i++) {
		session->closings[i] =
			(struct kw_vscsi_closing){{.run = count_closed_nexus}, session};
		kw_scsi_nexus_close(session->nexuses[i], &session->closings[i].task);
	}
}

static void close_session(struct kw_vhost_session *core)
{
	struct kw_vscsi_session *session = session_of(core);

	session->close.run = close_nexuses;
	kw_control_post(&session->close);
}

bool kw_vscsi_has_reservation(struct kw_vhost_session *core)
{
	for (unsigned int i = 0; i < KW_VSCSI_TARGETS; i++) {
		if (kw_scsi_nexus_has_reservation(session_of(core)->nexuses[i]))
			return true;
	}
	return false;
}

/* Targets */

struct announcement {
	struct kw_vscsi_session *session;
	unsigned int target;
	enum kw_vscsi_change change;
};

static void apply_announcement(void *arg)
{
	const struct announcement *announcement = arg;

	kw_vscsi_apply_change(announcement->session, announcement->target, announcement->change);
}

static void announce(struct kw_vscsi_target *target, enum kw_vscsi_change change)
{
	struct announcement announcement = {NULL, kw_vscsi_target_number(target), change};
	struct kw_vhost_session *session;

	TAILQ_FOREACH(session, &target->controller->core.sessions, link) {
		announcement.session = session_of(session);
		if (!session->is_closing)
			kw_reactor_call(session->reactor, apply_announcement, &announcement);
	}
}

static void withdraw(struct kw_vscsi_target *target)
{
	kw_record_drop(target->record);
	target->record = NULL;
	announce(target, KW_VSCSI_DISK_REMOVED);
}

static void on_lun_event(void *context, uint32_t lun, enum kw_scsi_event event)
{
	struct kw_vscsi_target *target = context;

	if (event == KW_SCSI_LUN_RESIZED)
		announce(target, KW_VSCSI_DISK_RESIZED);
	else
		withdraw(target);
}

static struct kw_vscsi_target *choose_target(struct kw_vscsi_controller *controller, int number,
					     struct kw_error *err)
{
	if (number >= 0) {
		struct kw_vscsi_target *target = &controller->targets[number];

		if (!target->record)
			return target;
		kw_error_set(err, -EEXIST,
			     "target %d of %s is %s; remove it, or give -1 for a free one", number,
			     controller->core.name, kw_scsi_lun_bdev(target->device, 0)->name);
		return NULL;
	}
	for (unsigned int i = 0; i < KW_VSCSI_TARGETS; i++) {
		if (!controller->targets[i].record &&
		    !kw_kept_call_holds("target %u of %s", i, controller->core.name))
			return &controller->targets[i];
	}
	kw_error_set(err, -ENOSPC, "all %d targets of %s are in use; create another controller",
		     KW_VSCSI_TARGETS, controller->core.name);
	return NULL;
}

int kw_vscsi_target_add(struct kw_vscsi_controller *controller, int number, const char *bdev_name,
			struct kw_error *err)
{
	struct kw_vscsi_target *target = choose_target(controller, number, err);

	if (!target || kw_scsi_lun_add(target->device, 0, bdev_name, err) < 0)
		return -1;
	number = (int)kw_vscsi_target_number(target);

	const struct kw_bdev_info *bdev = kw_scsi_lun_bdev(target->device, 0);
	json_t *params = json_pack("{ss si so}", "ctrlr", controller->core.name, "scsi_target_num",
				   number, "bdev_name", kw_bdev_reference(bdev));

	target->record = kw_record_add(KW_RECORD_VHOST_SCSI, "vhost_scsi_controller_add_target",
				       params, err);
	if (!target->record) {
		kw_scsi_lun_remove(target->device, 0);
		return -1;
	}
	/* A guest that is waiting for the socket must find every disk there. */
	if (controller->start_record)
		kw_record_move_after(controller->start_record, target->record);

	bool has_returned = memcmp(target->uuid, bdev->uuid, sizeof(target->uuid)) == 0;

	memcpy(target->uuid, bdev->uuid, sizeof(target->uuid));
	announce(target, has_returned ? KW_VSCSI_DISK_RETURNED : KW_VSCSI_DISK_ADDED);
	return number;
}

uint64_t kw_vscsi_target_remove(struct kw_vscsi_target *target)
{
	withdraw(target);
	return kw_scsi_lun_remove(target->device, 0);
}

/* The controller */

static json_t *describe(struct kw_vhost_controller *core)
{
	json_t *targets = json_array();

	for (int i = 0; i < KW_VSCSI_TARGETS; i++) {
		const struct kw_bdev_info *bdev =
			kw_scsi_lun_bdev(controller_of(core)->targets[i].device, 0);

		if (bdev)
			json_array_append_new(
				targets, json_pack("{si si so s[{si ss}]}", "scsi_dev_num", i, "id",
						   i, "target_name", json_sprintf("Target %d", i),
						   "luns", "id", 0, "bdev_name", bdev->name));
	}
	return json_pack("{so}", "scsi", targets);
}

static void destroy(struct kw_vhost_controller *core)
{
	struct kw_vscsi_controller *controller = controller_of(core);

	for (unsigned int i = 0; i < KW_VSCSI_TARGETS && controller->targets[i].device; i++) {
		kw_record_drop(controller->targets[i].record);
		kw_scsi_device_destroy(controller->targets[i].device);
	}
	kw_record_drop(controller->start_record);
	free(controller);
}

const struct kw_vhost_device_ops kw_vscsi_ops = {
	.session_size = sizeof(struct kw_vscsi_session),
	.request_size = sizeof(struct kw_vscsi_request),
	.event_queues = 1U << KW_VSCSI_EVENT_QUEUE,
	.describe = describe,
	.destroy = destroy,
	.prepare_session = open_nexuses,
	.close_session = close_session,
	.submit = kw_vscsi_submit,
	.prefetch = kw_vscsi_prefetch,
	.event_buffers_added = kw_vscsi_send_events,
};

struct kw_vscsi_controller *kw_vscsi_controller_create(const char *name, struct kw_error *err)
{
	struct kw_vscsi_controller *controller = calloc(1, sizeof(*controller));

	if (!controller) {
		kw_error_set(err, -ENOMEM, "no memory for a controller");
		return NULL;
	}
	controller->core.ops = &kw_vscsi_ops;
	controller->core.features = 1U << VIRTIO_SCSI_F_HOTPLUG | 1U << VIRTIO_SCSI_F_CHANGE;
	for (unsigned int i = 0; i < KW_VSCSI_TARGETS; i++) {
		struct kw_vscsi_target *target = &controller->targets[i];
		char device_name[KW_SCSI_NAME_MAX + 1];
		const struct kw_scsi_device_options options = {
			.name = device_name,
			.shared_claim = kw_vhost_claimant,
			.max_luns = 1,
			.max_transfer_bytes = MAX_TRANSFER_BYTES,
			.notify = on_lun_event,
			.context = target,
		};

		snprintf(device_name, sizeof(device_name), "target %u of %s", i, name);
		target->controller = controller;
		target->device = kw_scsi_device_create(&options, err);
		if (!target->device) {
			destroy(&controller->core);
			return NULL;
		}
	}
	return controller;
}
