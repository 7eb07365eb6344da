/*
 * A drive's keeper, and what reactors ask of it. It does one thing at a time: so while it waits for
 * an admin command the controller may stop, which ends the wait, but cannot start again.
 */
#include "nvme/pcie/pcie.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* Drives on their way back to the bus, for which a new attach waits. */
static LIST_HEAD(, kw_pcie_drive) closing;
static pthread_mutex_t closing_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t one_closed = PTHREAD_COND_INITIALIZER;

/* With the mutex, from here to keep(). Each job releases it while it waits. */

static void release(struct kw_pcie_link *link)
{
	TAILQ_REMOVE(&link->drive->links, link, entry);
	link->state = KW_LINK_RELEASED;
	if (link->is_retired)
		kw_post(link->reactor, &link->dead);
}

static void refuse(struct kw_pcie_link *link)
{
	kw_error_set(&link->failure, -ECANCELED, "the controller has stopped");
	kw_post(link->reactor, &link->answered);
	release(link);
}

/* The wait is for a few stores, unless the reactor's thread was preempted among them. */
static void revoke_device(struct kw_pcie_link *link)
{
	atomic_store(&link->revoked, true);
	while (atomic_load(&link->in_use))
		sched_yield();
}

static void stop_controller(struct kw_pcie_drive *drive, void (*stop)(struct kw_pcie_drive *))
{
	struct kw_pcie_link *link;
	struct kw_pcie_link *next;

	TAILQ_FOREACH(link, &drive->links, entry) {
		if (link->state != KW_LINK_WANTED)
			revoke_device(link);
	}
	pthread_mutex_unlock(&drive->mutex);
	stop(drive);
	pthread_mutex_lock(&drive->mutex);
	drive->admin = NULL;
	drive->shadows = KW_SHADOWS_UNTRIED;
	TAILQ_FOREACH_SAFE(link, &drive->links, entry, next) {
		if (link->state != KW_LINK_WANTED)
			release(link);
	}
}

static void give(struct kw_pcie_link *link)
{
	struct kw_pcie_drive *drive = link->drive;

	/* A failed admin link is retired, and the controller stopped, before the epoch changes. */
	if (link->qid != 0 && (!drive->admin || link->session.epoch != drive->ctrlr->epoch)) {
		refuse(link);
		return;
	}
	link->state = KW_LINK_GIVEN;
	if (link->qid == 0)
		drive->admin = link;
	pthread_mutex_unlock(&drive->mutex);
	if (kw_pcie_equip(link)) {
		if (link->qid == 0)
			kw_pcie_enable(drive, link);
		else
			kw_pcie_create_queues(link);
	}
	pthread_mutex_lock(&drive->mutex);
	kw_post(link->reactor, &link->answered);
}

static void take_back(struct kw_pcie_link *link)
{
	pthread_mutex_unlock(&link->drive->mutex);
	bool deleted = !link->awaits_reset && kw_pcie_delete_queues(link);

	pthread_mutex_lock(&link->drive->mutex);
	if (deleted)
		release(link);
	else
		link->state = KW_LINK_STUCK;
}

/* One at a time, which is within every drive's limit. */
static void abort_one(struct kw_pcie_link *link)
{
	uint16_t cid = link->aborts[--link->abort_count];

	pthread_mutex_unlock(&link->drive->mutex);
	kw_pcie_send_abort(link, cid);
	pthread_mutex_lock(&link->drive->mutex);
}

static bool has_job(const struct kw_pcie_link *link)
{
	return link->state == KW_LINK_WANTED ||
	       (link->state == KW_LINK_GIVEN && (link->is_retired || link->abort_count > 0));
}

/* The admin link is older than those that depend on it, and so is served first. */
static bool do_one_job(struct kw_pcie_drive *drive)
{
	struct kw_pcie_link *link = TAILQ_FIRST(&drive->links);

	while (link && !has_job(link))
		link = TAILQ_NEXT(link, entry);
	if (!link)
		return false;
	if (link->state == KW_LINK_WANTED)
		give(link);
	else if (!link->is_retired)
		abort_one(link);
	else if (link->qid != 0)
		take_back(link);
	else
		stop_controller(drive, kw_pcie_disable);
	return true;
}

static void *keep(void *arg)
{
	struct kw_pcie_drive *drive = arg;

	pthread_mutex_lock(&drive->mutex);
	while (!drive->is_closing) {
		if (!do_one_job(drive))
			pthread_cond_wait(&drive->work, &drive->mutex);
	}
	stop_controller(drive, kw_pcie_shut_down);
	while (!TAILQ_EMPTY(&drive->links))
		refuse(TAILQ_FIRST(&drive->links));
	pthread_mutex_unlock(&drive->mutex);

	kw_pci_bus->close(drive->device);
	pthread_mutex_lock(&closing_mutex);
	LIST_REMOVE(drive, closing_entry);
	pthread_cond_broadcast(&one_closed);
	pthread_mutex_unlock(&closing_mutex);
	drive->is_closed = true;
	return NULL;
}

/* Requests */

void kw_pcie_want(struct kw_pcie_link *link)
{
	struct kw_pcie_drive *drive = link->drive;

	pthread_mutex_lock(&drive->mutex);
	link->state = KW_LINK_WANTED;
	TAILQ_INSERT_TAIL(&drive->links, link, entry);
	if (drive->is_closing)
		refuse(link);
	pthread_cond_signal(&drive->work);
	pthread_mutex_unlock(&drive->mutex);
}

void kw_pcie_retire(struct kw_pcie_link *link)
{
	struct kw_pcie_drive *drive = link->drive;

	pthread_mutex_lock(&drive->mutex);
	link->is_retired = true;
	if (link->state == KW_LINK_RELEASED)
		kw_post(link->reactor, &link->dead);
	else if (link->state == KW_LINK_WANTED)
		release(link);
	pthread_cond_signal(&drive->work);
	pthread_mutex_unlock(&drive->mutex);
}

void kw_pcie_want_abort(struct kw_pcie_link *link, uint16_t cid)
{
	struct kw_pcie_drive *drive = link->drive;

	pthread_mutex_lock(&drive->mutex);
	/* With no room, the keeper is stuck on earlier ones, and a reset is near. */
	if (link->abort_count < link->session.depth)
		link->aborts[link->abort_count++] = cid;
	pthread_cond_signal(&drive->work);
	pthread_mutex_unlock(&drive->mutex);
}

/* Opening and closing */

/* Every step of closing has a time-out, which bounds the wait. */
static void await_earlier_owner(const char *address)
{
	pthread_mutex_lock(&closing_mutex);
	for (const struct kw_pcie_drive *drive = LIST_FIRST(&closing); drive;) {
		if (strcmp(drive->address, address) != 0) {
			drive = LIST_NEXT(drive, closing_entry);
			continue;
		}
		pthread_cond_wait(&one_closed, &closing_mutex);
		drive = LIST_FIRST(&closing);
	}
	pthread_mutex_unlock(&closing_mutex);
}

static int start_keeper(struct kw_pcie_drive *drive, struct kw_error *err)
{
	int error = kw_thread_start(&drive->keeper, "kw_drive", KW_UNPINNED, keep, drive);

	return error < 0 ? kw_fail(err, error, "cannot start a thread: %s", kw_strerror(error)) : 0;
}

static int take_device(struct kw_pcie_drive *drive, struct kw_error *err)
{
	await_earlier_owner(drive->address);
	drive->device = kw_pci_bus->open(drive->address, err);
	if (!drive->device)
		return -1;
	if (kw_pcie_examine(drive, err) == 0 && start_keeper(drive, err) == 0)
		return 0;
	kw_error_prefix(err, "cannot use %s", drive->ctrlr->label);
	kw_pci_bus->close(drive->device);
	return -1;
}

int kw_pcie_drive_open(struct kw_nvme_ctrlr *ctrlr, struct kw_error *err)
{
	struct kw_pcie_drive *drive = malloc(sizeof(*drive));

	if (!drive)
		return kw_fail(err, -ENOMEM, "no memory for a drive");
	*drive = (struct kw_pcie_drive){
		.ctrlr = ctrlr,
		.mutex = PTHREAD_MUTEX_INITIALIZER,
		.work = PTHREAD_COND_INITIALIZER,
		.links = TAILQ_HEAD_INITIALIZER(drive->links),
	};
	memcpy(drive->address, ctrlr->options.id.traddr, sizeof(drive->address));
	if (take_device(drive, err) < 0) {
		free(drive);
		return -1;
	}
	ctrlr->route.drive = drive;
	return 0;
}

void kw_pcie_drive_close(struct kw_pcie_drive *drive)
{
	if (drive->is_closing)
		return;
	pthread_mutex_lock(&closing_mutex);
	LIST_INSERT_HEAD(&closing, drive, closing_entry);
	pthread_mutex_unlock(&closing_mutex);

	pthread_mutex_lock(&drive->mutex);
	drive->is_closing = true;
	pthread_cond_signal(&drive->work);
	pthread_mutex_unlock(&drive->mutex);
}

void kw_pcie_drive_free(struct kw_pcie_drive *drive)
{
	pthread_join(drive->keeper, NULL);
	pthread_cond_destroy(&drive->work);
	pthread_mutex_destroy(&drive->mutex);
	free(drive);
}
