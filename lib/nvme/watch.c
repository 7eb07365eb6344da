/* Keeps a copy of a discovery log: over a lasting connection, or else by polling. */
#include "env/env.h"
#include "nvme/discovery.h"
#include "nvme/host.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define RETRY_MIN_MS 100U
#define RETRY_MAX_MS 2000U
/* A target that floods us with events gets no more than one reading in this time. */
#define READ_PAUSE_MS 20
/* In case an event is lost. */
#define REREAD_MS 60000

struct kw_nvme_watch {
	struct kw_nvme_options options;
	struct kw_nvme_listing listing;
	pthread_t thread;
	struct kw_nvme_ctrlr *ctrlr;
	struct kw_nvme_ctrlr_info info; /* As of the controller's last notice. */
	uint32_t changes_read;
	uint32_t keep_alive_ms;
	uint32_t retry_ms;
	uint64_t settled_ticks;
	struct kw_task detached;
	bool is_settled;
	bool is_attached;
	bool is_detaching;
	bool is_stopping;
	bool has_ended;
};

static bool is_stopping(void *arg)
{
	return ((struct kw_nvme_watch *)arg)->is_stopping;
}

static bool has_tried(void *arg)
{
	const struct kw_nvme_watch *watch = arg;

	return watch->is_stopping || watch->info.attempts > 0;
}

/* The controller reconnects by itself, but a new one starts from a known state. */
static bool is_connected(const struct kw_nvme_watch *watch)
{
	return !watch->is_stopping && watch->info.state == KW_NVME_LIVE &&
	       watch->info.attempts == 1;
}

static bool has_news(void *arg)
{
	const struct kw_nvme_watch *watch = arg;

	return !is_connected(watch) || watch->info.discovery_changes != watch->changes_read;
}

static bool is_detached(void *arg)
{
	return !((struct kw_nvme_watch *)arg)->is_attached;
}

static void take_notice(void *context)
{
	struct kw_nvme_watch *watch = context;

	kw_nvme_describe(watch->ctrlr, &watch->info);
}

static void detached(struct kw_task *task)
{
	KW_CONTAINER_OF(task, struct kw_nvme_watch, detached)->is_attached = false;
}

/* This also ends a reading of the log that is under way. */
static void start_hanging_up(struct kw_nvme_watch *watch)
{
	if (!watch->ctrlr || watch->is_detaching)
		return;
	watch->is_detaching = true;
	kw_nvme_start_detach(watch->ctrlr, &watch->detached);
}

static void hang_up(struct kw_nvme_watch *watch)
{
	if (!watch->ctrlr)
		return;
	start_hanging_up(watch);
	while (watch->is_attached)
		kw_control_wait(is_detached, watch, UINT32_MAX);
	kw_nvme_release(watch->ctrlr);
	watch->ctrlr = NULL;
}

static int dial(struct kw_nvme_watch *watch, bool lasting, struct kw_error *err)
{
	hang_up(watch);
	watch->options.lasting_discovery = lasting;
	watch->info = (struct kw_nvme_ctrlr_info){0};
	watch->is_detaching = false;
	watch->ctrlr = kw_nvme_start_attach(&watch->options, err);
	if (!watch->ctrlr)
		return -1;
	watch->is_attached = true;
	watch->keep_alive_ms = watch->ctrlr->options.keep_alive_ms;
	kw_control_wait(has_tried, watch, UINT32_MAX);
	return is_connected(watch) ? 0 : kw_fail(err, -EIO, "%s", watch->info.failure);
}

/*
 * A target that is starting adds its listeners one by one, and disks must not go meanwhile. So for
 * one keep-alive time after an outage, entries are only added.
 */
static int keep_missing(const struct kw_nvme_listing *old, struct kw_nvme_entry **entries,
			int count, struct kw_error *err)
{
	int most = KW_MIN(count + old->count, 2 * KW_NVME_WATCH_RECORDS_MAX);
	struct kw_nvme_entry *all = reallocarray(*entries, most + 1, sizeof(*all));

	if (!all) {
		free(*entries);
		return kw_fail(err, -ENOMEM, "no memory for the discovery log");
	}
	for (int i = 0; i < old->count && count < most; i++) {
		int at = 0;

		while (at < count && !kw_nvme_same_place(&all[at].id, &old->entries[i].id))
			at++;
		if (at == count)
			all[count++] = old->entries[i];
	}
	*entries = all;
	return count;
}

static int read_listing(struct kw_nvme_watch *watch, struct kw_error *err)
{
	struct kw_nvme_listing *listing = &watch->listing;
	struct kw_nvme_entry *entries;
	uint64_t now = kw_ticks();

	watch->changes_read = watch->info.discovery_changes;
	kw_control_unlock();
	int count = kw_nvme_read_entries(watch->ctrlr, KW_NVME_WATCH_RECORDS_MAX, &entries, err);

	if (listing->failure[0] && listing->was_read)
		watch->settled_ticks = now + kw_ticks_from_ms(watch->keep_alive_ms);
	watch->is_settled = now >= watch->settled_ticks;
	if (count >= 0 && !watch->is_settled)
		count = keep_missing(listing, &entries, count, err);
	kw_control_lock();
	if (count < 0)
		return -1;
	if (listing->failure[0])
		kw_log(KW_LOG_NOTICE, "discovery at %s port %s answers", watch->options.id.traddr,
		       watch->options.id.trsvcid);
	free(listing->entries);
	*listing = (struct kw_nvme_listing){
		.entries = entries,
		.count = count,
		.version = listing->version + 1,
		.was_read = true,
	};
	watch->retry_ms = 0;
	return 0;
}

/* Returns 0 if it is time for the next poll. */
static int follow(struct kw_nvme_watch *watch, struct kw_error *err)
{
	if (dial(watch, true, err) == 0) {
		while (read_listing(watch, err) == 0) {
			bool has_events = watch->info.reports_discovery && watch->is_settled;

			kw_control_wait(is_stopping, watch, READ_PAUSE_MS);
			kw_control_wait(has_news, watch,
					has_events ? REREAD_MS : watch->keep_alive_ms / 2);
			if (!is_connected(watch))
				return kw_fail(err, -EIO, "%s", watch->info.failure);
		}
		return -1;
	}
	/* Targets refuse a lasting connection in many ways, and some just hang up. */
	if (watch->is_stopping || dial(watch, false, err) < 0 || read_listing(watch, err) < 0)
		return -1;
	hang_up(watch);
	kw_control_wait(is_stopping, watch, watch->keep_alive_ms / 2);
	return 0;
}

static void note_failure(struct kw_nvme_watch *watch, const char *message)
{
	struct kw_nvme_listing *listing = &watch->listing;

	if (!listing->failure[0])
		kw_log(KW_LOG_WARNING, "discovery at %s port %s fails, and is tried again: %s",
		       watch->options.id.traddr, watch->options.id.trsvcid, message);
	snprintf(listing->failure, sizeof(listing->failure), "%.255s",
		 message[0] ? message : "the connection was lost");
	listing->version += listing->version == 0;
	watch->retry_ms = KW_MIN(KW_MAX(2 * watch->retry_ms, RETRY_MIN_MS), RETRY_MAX_MS);
}

static void *run(void *arg)
{
	struct kw_nvme_watch *watch = arg;
	struct kw_error err;

	kw_control_lock();
	while (!watch->is_stopping) {
		if (follow(watch, &err) == 0 || watch->is_stopping)
			continue;
		note_failure(watch, err.message);
		hang_up(watch);
		kw_control_wait(is_stopping, watch, watch->retry_ms);
	}
	hang_up(watch);
	watch->has_ended = true;
	kw_control_unlock();
	return NULL;
}

struct kw_nvme_watch *kw_nvme_watch_start(const struct kw_nvme_options *options,
					  struct kw_error *err)
{
	struct kw_nvme_watch *watch = calloc(1, sizeof(*watch));

	if (!watch) {
		kw_error_set(err, -ENOMEM, "no memory to follow a discovery log");
		return NULL;
	}
	watch->options = *options;
	kw_dhchap_credentials_copy(&watch->options.dhchap, &options->dhchap);
	watch->options.changed = take_notice;
	watch->options.context = watch;
	watch->detached.run = detached;
	int result = kw_thread_start(&watch->thread, "kw_watch", KW_UNPINNED, run, watch);

	if (result == 0)
		return watch;
	kw_error_set(err, result, "cannot start a thread for discovery: %s", strerror(-result));
	kw_dhchap_credentials_release(&watch->options.dhchap);
	free(watch);
	return NULL;
}

const struct kw_nvme_listing *kw_nvme_watch_listing(const struct kw_nvme_watch *watch)
{
	return &watch->listing;
}

void kw_nvme_watch_inherit(struct kw_nvme_watch *watch, struct kw_nvme_entry *entries, int count)
{
	watch->listing = (struct kw_nvme_listing){
		.entries = entries,
		.count = count,
		.version = 1,
		.was_read = true,
	};
}

void kw_nvme_watch_stop(struct kw_nvme_watch *watch)
{
	watch->is_stopping = true;
	start_hanging_up(watch);
}

bool kw_nvme_watch_has_ended(const struct kw_nvme_watch *watch)
{
	return watch->has_ended;
}

void kw_nvme_watch_free(struct kw_nvme_watch *watch)
{
	pthread_join(watch->thread, NULL);
	kw_dhchap_credentials_release(&watch->options.dhchap);
	free(watch->listing.entries);
	free(watch);
}
