/*
 * virtio-scsi. Each of a controller's targets is a SCSI device that lasts as long as the
 * controller, and each session has a nexus to each. Only the LUN, which is always 0, comes and
 * goes.
 */
#pragma once

#include "scsi/scsi.h"
#include "vhost/device.h"

#define KW_VSCSI_TARGETS 8

enum kw_vscsi_queue {
	KW_VSCSI_CONTROL_QUEUE,
	KW_VSCSI_EVENT_QUEUE,
	KW_VSCSI_FIRST_REQUEST_QUEUE,
};

struct kw_vscsi_target {
	struct kw_vscsi_controller *controller;
	struct kw_scsi_device *device;
	struct kw_record *record; /* NULL while it has no disk. */
	uint8_t uuid[16];	  /* Of its disk, or of the last one. */
};

struct kw_vscsi_controller {
	struct kw_vhost_controller core;
	struct kw_vscsi_target targets[KW_VSCSI_TARGETS];
	struct kw_record *start_record;
};

enum kw_vscsi_presence {
	KW_VSCSI_NEVER_SEEN,
	KW_VSCSI_PRESENT,
	KW_VSCSI_GONE,
	/* By another disk. Until the guest has asked which, its commands are for the old one. */
	KW_VSCSI_REPLACED,
	KW_VSCSI_REPLACEMENT_GONE, /* Before the guest had asked. */
};

/* In the order in which they are sent. */
enum kw_vscsi_event {
	KW_VSCSI_EVENT_REMOVED,
	KW_VSCSI_EVENT_RESCAN,
	KW_VSCSI_EVENT_RESIZED,
	KW_VSCSI_EVENT_KINDS,
};

struct kw_vscsi_session {
	struct kw_vhost_session core;
	uint8_t presence[KW_VSCSI_TARGETS]; /* Of enum kw_vscsi_presence. */
	struct kw_scsi_nexus *nexuses[KW_VSCSI_TARGETS];
	uint8_t owed_events[KW_VSCSI_EVENT_KINDS]; /* A bit for each target. */

	/* Control code's */
	unsigned int nexuses_closed;
	struct kw_task close;
	struct kw_vscsi_closing {
		struct kw_task task;
		struct kw_vscsi_session *session;
	} closings[KW_VSCSI_TARGETS];
};

/* Where an answer goes: whole segments, and then the start of one that may also hold data. */
struct kw_vscsi_reply {
	const struct iovec *head;
	uint32_t head_length;
	void *tail;
};

struct kw_vscsi_request {
	struct kw_vhost_request core;
	struct kw_vscsi_reply reply;
	union {
		struct kw_scsi_task task;
		struct {
			struct kw_scsi_tmf tmf;
			unsigned int target;
			struct kw_timer retry;
		};
	};
};

extern const struct kw_vhost_device_ops kw_vscsi_ops;

static inline unsigned int kw_vscsi_target_number(const struct kw_vscsi_target *target)
{
	return (unsigned int)(target - target->controller->targets);
}

/* Control code */

/* Not yet listed: pass it to kw_vhost_controller_add(), or to its `destroy`. */
struct kw_vscsi_controller *kw_vscsi_controller_create(const char *name, struct kw_error *err);
/* A negative number asks for the first free one. Returns the number, or -1. */
int kw_vscsi_target_add(struct kw_vscsi_controller *controller, int number, const char *bdev_name,
			struct kw_error *err);
/* Of a target that has a disk. Returns a ticket for kw_scsi_lun_await_drain(). */
uint64_t kw_vscsi_target_remove(struct kw_vscsi_target *target);
/* Whether the guest is registered on any target, or has sent RESERVE. It must not be closing. */
bool kw_vscsi_has_reservation(struct kw_vhost_session *core);

/* On the session's reactor */

void kw_vscsi_submit(struct kw_vhost_request *core);
void kw_vscsi_prefetch(const struct kw_vhost_request *core);

enum kw_vscsi_change {
	KW_VSCSI_DISK_ADDED,
	KW_VSCSI_DISK_RETURNED, /* It is the one that the target last had. */
	KW_VSCSI_DISK_REMOVED,
	KW_VSCSI_DISK_RESIZED,
};

/* Shows or hides the target, and tells the guest. */
void kw_vscsi_apply_change(struct kw_vscsi_session *session, unsigned int target,
			   enum kw_vscsi_change change);
void kw_vscsi_send_events(struct kw_vhost_session *core, uint32_t queue_index);
