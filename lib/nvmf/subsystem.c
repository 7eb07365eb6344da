/* Subsystems, and the hosts that each admits. */
#include "nvmf/ctrlr.h"

#include <errno.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void *by_nqn;

static struct kw_subsystem discovery = {
	.options.nqn = NVME_DISC_SUBSYS_NAME,
	.options.model = "Keelway discovery",
	.options.allow_any_host = true,
	.options.min_cntlid = 1,
	.options.max_cntlid = KW_CNTLID_MAX,
};

static void publish(struct kw_subsystem *subsystem)
{
	subsystem->references = 1;
	TAILQ_INIT(&subsystem->hosts);
	TAILQ_INIT(&subsystem->listeners);
	TAILQ_INIT(&subsystem->ctrlrs);
	TAILQ_INSERT_TAIL(&kw_target.subsystems, subsystem, link);
}

__attribute__((constructor)) static void publish_discovery(void)
{
	publish(&discovery);
}

struct kw_subsystem *kw_discovery_subsystem(void)
{
	return &discovery;
}

static int compare_nqns(const void *a, const void *b)
{
	return strcmp(a, b);
}

struct kw_subsystem *kw_subsystem_find(const char *nqn)
{
	struct kw_subsystem *const *found = tfind(nqn, &by_nqn, compare_nqns);

	if (found)
		return *found;
	if (kw_target.discovery_deletion)
		return NULL;
	return strcmp(nqn, discovery.options.nqn) == 0 ? &discovery : NULL;
}

struct kw_subsystem *kw_subsystem_create(const struct kw_subsystem_options *options,
					 struct kw_error *err)
{
	if (kw_subsystem_find(options->nqn)) {
		kw_error_set(err, KW_RPC_INTERNAL_ERROR, "a subsystem with nqn %s already exists",
			     options->nqn);
		return NULL;
	}
	if (kw_target.subsystem_count >= kw_target.max_subsystems) {
		kw_error_set(err, KW_RPC_INTERNAL_ERROR,
			     "there are %u subsystems already, which is max_subsystems",
			     kw_target.subsystem_count);
		return NULL;
	}
	struct kw_subsystem *subsystem =
		calloc(1, sizeof(*subsystem) + options->max_namespaces * sizeof(void *));

	if (subsystem)
		subsystem->options = *options;
	if (!subsystem || !tsearch(subsystem, &by_nqn, compare_nqns)) {
		kw_error_set(err, -ENOMEM, "no memory for subsystem %s", options->nqn);
		free(subsystem);
		return NULL;
	}
	subsystem->namespaces = (void *)(subsystem + 1);
	kw_target.subsystem_count++;
	publish(subsystem);
	return subsystem;
}

void kw_subsystem_hold(struct kw_subsystem *subsystem)
{
	subsystem->references++;
}

void kw_subsystem_release(struct kw_subsystem *subsystem)
{
	if (--subsystem->references > 0)
		return;
	kw_accounts_free(&subsystem->accounts);
	free(subsystem);
}

void kw_subsystem_empty(struct kw_subsystem *subsystem)
{
	struct kw_nvmf_ctrlr *ctrlr;
	struct kw_namespace *ns;
	struct kw_allowed_host *host;
	struct kw_allowed_host *next_host;

	/* First, so that hosts lose a path, and do not hear that their disks are gone. */
	TAILQ_FOREACH(ctrlr, &subsystem->ctrlrs, link)
		kw_ctrlr_end(ctrlr, "its subsystem is closing");
	while (!TAILQ_EMPTY(&subsystem->listeners))
		kw_listener_remove(subsystem, TAILQ_FIRST(&subsystem->listeners));
	TAILQ_FOREACH_SAFE(host, &subsystem->hosts, link, next_host)
		kw_host_remove(subsystem, host);
	/* A removed namespace is freed by a later control task. */
	KW_FOREACH_NAMESPACE(ns, subsystem)
		kw_namespace_remove(ns);
	kw_record_drop(subsystem->record);
	subsystem->record = NULL;
}

void kw_subsystem_delete(struct kw_subsystem *subsystem)
{
	tdelete(subsystem, &by_nqn, compare_nqns);
	TAILQ_REMOVE(&kw_target.subsystems, subsystem, link);
	kw_target.subsystem_count--;
	kw_subsystem_empty(subsystem);
	kw_subsystem_release(subsystem);
}

static bool has_drained(void *subsystem)
{
	return ((const struct kw_subsystem *)subsystem)->draining == 0;
}

bool kw_subsystem_drain(struct kw_subsystem *subsystem, uint32_t timeout_ms)
{
	kw_subsystem_hold(subsystem);
	bool drained = kw_control_wait(has_drained, subsystem, timeout_ms);

	if (!drained)
		kw_log(KW_LOG_WARNING, "A disk of %s has not finished its I/O after %u ms",
		       subsystem->options.nqn, timeout_ms);
	kw_subsystem_release(subsystem);
	return drained;
}

json_t *kw_note_free_form(json_t *params, const char *nqn)
{
	struct kw_error err;

	if (kw_nqn_check(nqn, false, &err) < 0)
		json_object_set_new(params, "free_form_nqn", json_true());
	return params;
}

/* Hosts */

struct kw_allowed_host *kw_host_find(const struct kw_subsystem *subsystem, const char *nqn)
{
	struct kw_allowed_host *host;

	TAILQ_FOREACH(host, &subsystem->hosts, link) {
		if (strcmp(host->nqn, nqn) == 0)
			break;
	}
	return host;
}

bool kw_subsystem_admits(const struct kw_subsystem *subsystem, const char *hostnqn)
{
	if (kw_host_find(subsystem, hostnqn))
		return true;
	/* A host whose keys are missing must not get in without them. */
	return subsystem->options.allow_any_host &&
	       !kw_kept_call_holds("host %s of %s", hostnqn, subsystem->options.nqn);
}

int kw_host_set_keys(const struct kw_subsystem *subsystem, struct kw_allowed_host *host,
		     const struct kw_host_keys *keys, struct kw_error *err)
{
	json_t *params = json_pack("{ss ss}", "nqn", subsystem->options.nqn, "host", host->nqn);

	params = kw_host_keys_describe(kw_note_free_form(params, host->nqn), keys);
	struct kw_record *record =
		kw_record_add(KW_RECORD_NVMF, "nvmf_subsystem_add_host", params, err);

	if (!record)
		return -1;
	kw_record_drop(host->record);
	host->record = record;
	kw_host_keys_release(&host->keys);
	kw_host_keys_copy(&host->keys, keys);
	return 0;
}

int kw_host_add(struct kw_subsystem *subsystem, const char *nqn, const struct kw_host_keys *keys,
		struct kw_error *err)
{
	if (subsystem->host_count >= KW_MAX_HOSTS)
		return kw_fail(err, KW_RPC_INTERNAL_ERROR,
			       "%s has %d hosts already, which is the most; remove one",
			       subsystem->options.nqn, KW_MAX_HOSTS);
	struct kw_allowed_host *host = calloc(1, sizeof(*host));

	if (!host)
		return kw_fail(err, -ENOMEM, "no memory for host %s", nqn);
	snprintf(host->nqn, sizeof(host->nqn), "%s", nqn);
	if (kw_host_set_keys(subsystem, host, keys, err) < 0) {
		free(host);
		return -1;
	}
	TAILQ_INSERT_TAIL(&subsystem->hosts, host, link);
	subsystem->host_count++;
	if (kw_tls_grant(subsystem, host, err) < 0) {
		kw_host_remove(subsystem, host);
		return -1;
	}
	kw_discovery_changed();
	return 0;
}

void kw_host_remove(struct kw_subsystem *subsystem, struct kw_allowed_host *host)
{
	struct kw_nvmf_ctrlr *ctrlr;

	TAILQ_REMOVE(&subsystem->hosts, host, link);
	subsystem->host_count--;
	TAILQ_FOREACH(ctrlr, &subsystem->ctrlrs, link) {
		if (strcmp(ctrlr->hostnqn, host->nqn) == 0)
			kw_ctrlr_end(ctrlr, "the host was removed");
	}
	kw_tls_revoke(host);
	kw_host_keys_release(&host->keys);
	kw_record_drop(host->record);
	free(host);
	kw_discovery_changed();
}
