/*
 * vhost in a live upgrade. Queues stop and drain, but guests stay connected until the commit, so a
 * failed upgrade costs them only a pause. The successor listens once the predecessor has gone.
 */
#include "handover/handover.h"
#include "vhost/core.h"
#include "vhost/scsi.h"
#include "vhost/vhost.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#define PART_NAME "vhost"

#define KW_FOREACH_CONTROLLER(each)                                                        \
	for (struct kw_vhost_controller * (each) = kw_vhost_controller_next(NULL); (each); \
	     (each) = kw_vhost_controller_next(each))

static bool scsi_guests_reconnect;

void kw_vhost_expect_scsi_guests_to_reconnect(bool they_do)
{
	scsi_guests_reconnect = they_do;
}

/* The predecessor */

struct guests {
	unsigned int count;
	unsigned int scsi_count;
};

/* Fails if one of them would come to harm, even by reconnecting. */
static int count_guests(struct kw_vhost_controller *controller, struct guests *guests,
			struct kw_error *err)
{
	bool is_scsi = controller->ops == &kw_vscsi_ops;
	struct kw_vhost_session *session;

	TAILQ_FOREACH(session, &controller->sessions, link) {
		if (session->is_closing)
			continue;
		if (!controller->record)
			return kw_fail(
				err, -EBUSY,
				"vhost controller '%s' has lost its bdev, so its guest would "
				"find no socket and hang; unplug the device first",
				controller->name);
		if (is_scsi && kw_vscsi_has_reservation(session))
			return kw_fail(
				err, -EBUSY,
				"a guest of vhost controller '%s' has a SCSI registration or "
				"reservation, which ends with its connection; have it give "
				"that up first",
				controller->name);
		guests->count++;
		guests->scsi_count += is_scsi;
	}
	return 0;
}

/* Absolute, since the successor may work elsewhere. */
static json_t *describe_directory(struct kw_error *err)
{
	const char *given = kw_vhost_directory();
	char *resolved = given[0] == '/' ? NULL : realpath(given, NULL);
	json_t *text = json_string(resolved ? resolved : given);

	if (!text || json_string_value(text)[0] != '/') {
		kw_error_set(err, -EINVAL,
			     "the directory of the vhost sockets is gone, or its path "
			     "is not UTF-8");
		json_decref(text);
		text = NULL;
	}
	free(resolved);
	return text;
}

static json_t *offer(struct kw_error *err)
{
	struct guests guests = {0};

	if (!kw_vhost_controller_next(NULL))
		return json_null();
	KW_FOREACH_CONTROLLER(controller) {
		if (count_guests(controller, &guests, err) < 0 ||
		    (controller->listener &&
		     kw_vhost_listener_check(controller->listener, err) < 0))
			return NULL;
	}
	return json_pack("{so si}", "directory", describe_directory(err), "scsi_guests",
			 guests.scsi_count);
}

static bool has_drained(struct kw_vhost_connection *connection)
{
	return connection->queue_count == 0;
}

static bool have_all_drained(void *unused)
{
	return kw_vhost_for_all(has_drained);
}

static int wind_down(struct kw_error *err)
{
	KW_FOREACH_CONTROLLER(controller)
		kw_vhost_hold(controller);
	if (kw_control_wait(have_all_drained, NULL, KW_DRAIN_TIMEOUT_MS))
		return 0;
	return kw_fail(err, -ETIMEDOUT,
		       "the I/O of a vhost guest has not ended within %d s; a back end may hang",
		       KW_DRAIN_TIMEOUT_MS / 1000);
}

/* Guests may have come since the offer. None can from here on, since the lock is kept. */
static json_t *pack(struct kw_parcel *parcel, struct kw_error *err)
{
	struct guests guests = {0};

	KW_FOREACH_CONTROLLER(controller) {
		if (count_guests(controller, &guests, err) < 0)
			return NULL;
	}
	if (guests.count == 0)
		return json_null();
	kw_handover_remark("vhost connections that close with the old process: %u. A guest's I/O "
			   "waits until QEMU reconnects, which needs `reconnect` on its chardev",
			   guests.count);
	return json_pack("{si}", "scsi_guests", guests.scsi_count);
}

static void resume(void)
{
	KW_FOREACH_CONTROLLER(controller)
		kw_vhost_release(controller);
}

/* The exit can take long, and a guest that came back meanwhile would be cut off again. */
static void let_go(pid_t successor)
{
	KW_FOREACH_CONTROLLER(controller) {
		if (controller->listener)
			kw_vhost_listener_withdraw(controller->listener);
	}
	kw_vhost_for_all(kw_vhost_hang_up);
}

/* The successor */

/* Nothing that QEMU says shows whether it will come back, and for virtio-scsi some never do. */
static int check_scsi_guests(const json_t *content, struct kw_error *err)
{
	if (json_integer_value(json_object_get(content, "scsi_guests")) == 0 ||
	    scsi_guests_reconnect)
		return 0;
	return kw_fail(err, -EBUSY,
		       "a virtio-scsi guest is connected, and would hang unless its QEMU "
		       "reconnects, which 7.2 cannot; stop it, or give --scsi-guests-reconnect");
}

static void adopt_directory(const char *offered)
{
	static char kept[PATH_MAX];
	char own[PATH_MAX];
	char theirs[PATH_MAX];

	if (realpath(kw_vhost_directory(), own) && realpath(offered, theirs) &&
	    strcmp(own, theirs) == 0)
		return;
	snprintf(kept, sizeof(kept), "%s", offered);
	kw_log(KW_LOG_NOTICE, "vhost sockets stay in %s, where guests look for them", kept);
	kw_vhost_set_directory(kept);
}

int kw_vhost_inherit(struct kw_error *err)
{
	const json_t *offered = kw_handover_offered(PART_NAME);
	const char *directory = json_string_value(json_object_get(offered, "directory"));

	if (directory && !kw_vhost_controller_next(NULL))
		adopt_directory(directory);
	return check_scsi_guests(offered, err);
}

static int unpack(json_t *content, struct kw_parcel *parcel, struct kw_error *err)
{
	return check_scsi_guests(content, err);
}

static void take_up(void)
{
	struct kw_error err;

	KW_FOREACH_CONTROLLER(controller) {
		if (controller->listens_at_take_up &&
		    kw_vhost_controller_listen(controller, &err) < 0)
			kw_log(KW_LOG_ERROR,
			       "vhost %s has no socket, so its guests wait: %s. Another upgrade "
			       "tries again",
			       controller->name, err.message);
	}
}

static struct kw_handover_part vhost_part = {
	.name = PART_NAME,
	.rank = KW_RANK_FRONT_ENDS,
	.offer = offer,
	.wind_down = wind_down,
	.pack = pack,
	.resume = resume,
	.let_go = let_go,
	.unpack = unpack,
	.take_up = take_up,
};

KW_HANDOVER_REGISTER(vhost_part)
