/* The running discoveries, the logs that each follows, and the thread that acts on changes. */
#include "bdev/nvme/discovery.h"
#include "env/env.h"
#include "handover/handover.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#define TEND_MS 1000

static TAILQ_HEAD(, kw_discovery) discoveries = TAILQ_HEAD_INITIALIZER(discoveries);
/* Stopped, and freed when their watches have ended. */
static struct kw_source_list leaving = TAILQ_HEAD_INITIALIZER(leaving);
static pthread_t tender;
static enum {
	TENDER_ABSENT,
	TENDER_RUNNING,
	TENDER_STOPPING,
	TENDER_ENDED
} tender_state;
static bool is_halted;

struct kw_discovery *kw_discovery_next(const struct kw_discovery *discovery)
{
	return discovery ? TAILQ_NEXT(discovery, link) : TAILQ_FIRST(&discoveries);
}

struct kw_discovery *kw_discovery_find(uint64_t serial)
{
	struct kw_discovery *discovery = kw_discovery_next(NULL);

	while (discovery && discovery->serial != serial)
		discovery = kw_discovery_next(discovery);
	return discovery;
}

int kw_discovery_options(const struct kw_discovery *discovery, const struct kw_nvme_entry *entry,
			 struct kw_nvme_options *options, struct kw_error *err)
{
	*options = discovery->options;
	options->id = entry->id;
	return entry->needs_tls ? kw_fail(err, -ENOKEY, "it requires TLS") : 0;
}

/* Sources */

static int add_source(struct kw_discovery *discovery, const struct kw_nvme_entry *entry,
		      struct kw_error *err)
{
	struct kw_nvme_options options;

	if (kw_discovery_options(discovery, entry, &options, err) < 0)
		return -1;
	struct kw_source *source = calloc(1, sizeof(*source));

	if (!source)
		return kw_fail(err, -ENOMEM, "no memory to follow a discovery log");
	source->id = entry->id;
	source->watch = kw_nvme_watch_start(&options, err);
	if (!source->watch) {
		free(source);
		return -1;
	}
	TAILQ_INSERT_TAIL(&discovery->sources, source, link);
	return kw_handover_is_inheriting() ? kw_source_inherit(discovery, source, err) : 0;
}

static void drop_sources(struct kw_source_list *sources)
{
	struct kw_source *source;

	TAILQ_FOREACH(source, sources, link)
		kw_nvme_watch_stop(source->watch);
	TAILQ_CONCAT(&leaving, sources, link);
}

static struct kw_source *find_source(struct kw_source_list *sources,
				     const struct kw_transport_id *id)
{
	struct kw_source *source;

	TAILQ_FOREACH(source, sources, link) {
		if (kw_nvme_same_place(&source->id, id))
			break;
	}
	return source;
}

static int follow_referral(struct kw_discovery *discovery, const struct kw_nvme_entry *entry,
			   struct kw_source_list *unreached, struct kw_error *err)
{
	struct kw_source *source;
	unsigned int count = 0;

	if (find_source(&discovery->sources, &entry->id))
		return 0;
	TAILQ_FOREACH(source, &discovery->sources, link)
		count++;
	if (count == KW_DISCOVERY_SOURCES_MAX)
		return kw_fail(err, -ENOSPC, "%u logs are the most that are followed", count);
	source = find_source(unreached, &entry->id);
	if (!source)
		return add_source(discovery, entry, err);
	TAILQ_REMOVE(unreached, source, link);
	TAILQ_INSERT_TAIL(&discovery->sources, source, link);
	return 0;
}

/* Walks from the first log anew, so that logs which only refer to each other are dropped. */
static void update_sources(struct kw_discovery *discovery)
{
	struct kw_source_list unreached = TAILQ_HEAD_INITIALIZER(unreached);
	struct kw_source *source = TAILQ_FIRST(&discovery->sources);
	bool any_left_out = false;
	struct kw_error err;

	TAILQ_REMOVE(&discovery->sources, source, link);
	TAILQ_CONCAT(&unreached, &discovery->sources, link);
	TAILQ_INSERT_TAIL(&discovery->sources, source, link);
	TAILQ_FOREACH(source, &discovery->sources, link) {
		const struct kw_nvme_listing *listing = kw_nvme_watch_listing(source->watch);

		source->version_seen = listing->version;
		for (int i = 0; i < listing->count; i++) {
			const struct kw_nvme_entry *entry = &listing->entries[i];

			if (!entry->is_referral ||
			    follow_referral(discovery, entry, &unreached, &err) == 0)
				continue;
			if (!discovery->reported_referrals)
				kw_log(KW_LOG_WARNING,
				       "discovery '%s' skips the referral to %s port %s: %s",
				       discovery->name, entry->id.traddr, entry->id.trsvcid,
				       err.message);
			discovery->reported_referrals = true;
			any_left_out = true;
		}
	}
	discovery->reported_referrals = any_left_out;
	drop_sources(&unreached);
}

static bool has_news(const struct kw_discovery *discovery)
{
	const struct kw_source *source;

	TAILQ_FOREACH(source, &discovery->sources, link) {
		if (kw_nvme_watch_listing(source->watch)->version != source->version_seen)
			return true;
	}
	return false;
}

bool kw_discovery_has_tried_all(const struct kw_discovery *discovery)
{
	const struct kw_source *source;

	TAILQ_FOREACH(source, &discovery->sources, link) {
		if (source->version_seen == 0)
			return false;
	}
	return kw_discovery_listing(discovery)->was_read && !has_news(discovery) &&
	       kw_found_are_tried(discovery);
}

void kw_discovery_tend(struct kw_discovery *discovery)
{
	if (has_news(discovery)) {
		update_sources(discovery);
		kw_found_update(discovery);
	}
	kw_found_tend(discovery);
}

void kw_discoveries_halt(void)
{
	is_halted = true;
}

/* During a live upgrade the paths must stay as they were offered. */
static bool may_tend(void)
{
	return !is_halted && !kw_handover_is_inheriting();
}

/* The thread. It keeps the lock while it works, and never waits for a peer. */

static struct kw_source *find_ended(void)
{
	struct kw_source *source;

	TAILQ_FOREACH(source, &leaving, link) {
		if (kw_nvme_watch_has_ended(source->watch))
			break;
	}
	return source;
}

static bool may_end(void)
{
	return tender_state == TENDER_STOPPING && TAILQ_EMPTY(&leaving);
}

static bool has_work(void *unused)
{
	const struct kw_discovery *discovery;

	TAILQ_FOREACH(discovery, &discoveries, link) {
		if (may_tend() && has_news(discovery))
			return true;
	}
	return find_ended() || may_end();
}

static void *tend(void *unused)
{
	struct kw_discovery *discovery;
	struct kw_source *source;

	kw_control_lock();
	while (!may_end()) {
		kw_control_wait(has_work, NULL, TEND_MS);
		TAILQ_FOREACH(discovery, &discoveries, link) {
			if (may_tend())
				kw_discovery_tend(discovery);
		}
		while ((source = find_ended())) {
			TAILQ_REMOVE(&leaving, source, link);
			kw_nvme_watch_free(source->watch);
			free(source);
		}
	}
	tender_state = TENDER_ENDED;
	kw_control_unlock();
	return NULL;
}

static int start_tender(struct kw_error *err)
{
	if (tender_state == TENDER_RUNNING)
		return 0;
	if (tender_state != TENDER_ABSENT)
		return kw_fail(err, -ECANCELED, "the program is ending");
	int result = kw_thread_start(&tender, "kw_discovery", KW_UNPINNED, tend, NULL);

	if (result < 0)
		return kw_fail(err, result, "cannot start a thread for discovery: %s",
			       strerror(-result));
	tender_state = TENDER_RUNNING;
	return 0;
}

/* Starting and stopping */

static int check_is_new(const char *name, const struct kw_transport_id *id, struct kw_error *err)
{
	const struct kw_discovery *other;
	unsigned int count = 0;

	TAILQ_FOREACH(other, &discoveries, link) {
		const struct kw_transport_id *its = &other->options.id;

		if (strcmp(other->name, name) == 0 ||
		    (kw_nvme_same_place(its, id) && strcmp(its->trtype, id->trtype) == 0 &&
		     strcmp(its->hostnqn, id->hostnqn) == 0))
			return kw_fail(err, -EEXIST,
				       "discovery '%s' already follows %s port %s; stop it first",
				       other->name, its->traddr, its->trsvcid);
		count++;
	}
	if (count == KW_DISCOVERIES_MAX)
		return kw_fail(err, -ENOSPC, "%u discoveries are the most that can run", count);
	return 0;
}

struct kw_discovery *kw_discovery_start(const char *name, const struct kw_nvme_options *options,
					struct kw_error *err)
{
	static uint64_t last_serial;

	if (check_is_new(name, &options->id, err) < 0 || start_tender(err) < 0)
		return NULL;
	struct kw_discovery *discovery = calloc(1, sizeof(*discovery));

	if (!discovery) {
		kw_error_set(err, -ENOMEM, "no memory for discovery '%s'", name);
		return NULL;
	}
	snprintf(discovery->name, sizeof(discovery->name), "%s", name);
	discovery->serial = ++last_serial;
	discovery->options = *options;
	TAILQ_INIT(&discovery->sources);
	TAILQ_INIT(&discovery->found);
	kw_dhchap_credentials_copy(&discovery->options.dhchap, &options->dhchap);
	TAILQ_INSERT_TAIL(&discoveries, discovery, link);
	if ((kw_handover_is_inheriting() && kw_discovery_inherit(discovery, err) < 0) ||
	    add_source(discovery, &(struct kw_nvme_entry){.id = discovery->options.id}, err) < 0) {
		kw_discovery_stop(discovery);
		return NULL;
	}
	return discovery;
}

void kw_discovery_stop(struct kw_discovery *discovery)
{
	TAILQ_REMOVE(&discoveries, discovery, link);
	kw_record_drop(discovery->record);
	drop_sources(&discovery->sources);
	/* At shutdown the controllers' own module removes them. */
	kw_found_remove_all(discovery, tender_state == TENDER_RUNNING);
	kw_dhchap_credentials_release(&discovery->options.dhchap);
	json_decref(discovery->own_uuid_namespaces);
	free(discovery);
}

static void stop(void)
{
	struct kw_discovery *discovery;
	struct kw_discovery *next;

	if (tender_state == TENDER_RUNNING)
		tender_state = TENDER_STOPPING;
	TAILQ_FOREACH_SAFE(discovery, &discoveries, link, next)
		kw_discovery_stop(discovery);
}

static bool has_stopped(void)
{
	if (tender_state == TENDER_ENDED) {
		pthread_join(tender, NULL);
		tender_state = TENDER_ABSENT;
	}
	return tender_state == TENDER_ABSENT;
}

__attribute__((constructor)) static void register_module(void)
{
	static struct kw_bdev_module module = {.stop = stop, .has_stopped = has_stopped};

	kw_bdev_module_register(&module);
}
