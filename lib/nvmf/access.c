/* Keeps each controller's access to the namespaces current, and waits when some is taken away. */
#include "nvmf/access.h"

#include <string.h>
#include <time.h>

#define FENCE_POLL_NS 1000000

struct kw_namespace *kw_visible_namespace(const struct kw_nvmf_ctrlr *ctrlr, uint32_t nsid)
{
	struct kw_namespace *ns = kw_namespace_find(ctrlr->subsystem, nsid);

	return ns && kw_access_of(ctrlr, nsid) ? ns : NULL;
}

struct kw_namespace *kw_visible_namespace_after(const struct kw_nvmf_ctrlr *ctrlr, uint32_t nsid)
{
	struct kw_namespace *ns = kw_namespace_after(ctrlr->subsystem, nsid);

	while (ns && !kw_access_of(ctrlr, ns->nsid))
		ns = kw_namespace_after(ctrlr->subsystem, ns->nsid);
	return ns;
}

/* NULL for a controller that is still draining when its listener has gone. */
static const struct kw_listener *listener_of(const struct kw_nvmf_ctrlr *ctrlr)
{
	return kw_listener_find(ctrlr->subsystem, ctrlr->transport, &ctrlr->listen_address);
}

static uint8_t due_access(const struct kw_nvmf_ctrlr *ctrlr, const struct kw_listener *listener,
			  const struct kw_namespace *ns)
{
	if (ns->removed || !kw_namespace_is_shown(ns, ctrlr->hostnqn))
		return 0;
	if (!ctrlr->subsystem->options.ana_reporting)
		return NVME_ANA_STATE_OPTIMIZED;
	if (!listener || listener->is_leaving)
		return NVME_ANA_STATE_INACCESSIBLE;
	return listener->ana_states[ns->ana_group - 1];
}

void kw_access_begin(struct kw_nvmf_ctrlr *ctrlr)
{
	const struct kw_listener *listener = listener_of(ctrlr);
	const struct kw_namespace *ns;

	KW_FOREACH_NAMESPACE(ns, ctrlr->subsystem)
		ctrlr->access[ns->nsid - 1] = due_access(ctrlr, listener, ns);
}

static void update(struct kw_nvmf_ctrlr *ctrlr, const struct kw_listener *listener,
		   const struct kw_namespace *ns)
{
	uint8_t before = kw_access_of(ctrlr, ns->nsid);
	uint8_t now = due_access(ctrlr, listener, ns);

	if (now == before)
		return;
	ctrlr->access[ns->nsid - 1] = now;
	kw_ana_count_change(ctrlr, ns->ana_group);
	if (!before || !now)
		kw_announce_namespace_to(ctrlr, ns->nsid);
}

void kw_access_update_namespace(const struct kw_namespace *ns)
{
	struct kw_nvmf_ctrlr *ctrlr;

	TAILQ_FOREACH(ctrlr, &ns->subsystem->ctrlrs, link) {
		update(ctrlr, listener_of(ctrlr), ns);
		kw_ana_announce(ctrlr);
	}
}

void kw_access_update_listener(struct kw_subsystem *subsystem, const struct kw_listener *listener)
{
	struct kw_nvmf_ctrlr *ctrlr;
	const struct kw_namespace *ns;

	TAILQ_FOREACH(ctrlr, &subsystem->ctrlrs, link) {
		if (listener_of(ctrlr) != listener)
			continue;
		KW_FOREACH_NAMESPACE(ns, subsystem)
			update(ctrlr, listener, ns);
		kw_ana_announce(ctrlr);
	}
}

/* Fences */

static bool is_behind(const struct kw_fence *fence, const struct kw_req *req)
{
	const struct kw_nvmf_ctrlr *ctrlr = req->queue->ctrlr;
	const struct kw_namespace *ns = kw_req_chosen_namespace(req);

	if (ctrlr->subsystem != fence->subsystem)
		return false;
	if (fence->transport && (ctrlr->transport != fence->transport ||
				 !kw_address_equal(&ctrlr->listen_address, fence->listen_address)))
		return false;
	if (fence->hostnqn && strcmp(ctrlr->hostnqn, fence->hostnqn) != 0)
		return false;
	if (fence->nsid && req->cmd.nsid != fence->nsid)
		return false;
	/* One that was removed with I/O in flight may have been in any group. */
	if (!ns)
		return true;
	if (fence->ana_group && ns->ana_group != fence->ana_group)
		return false;
	return kw_access_status(ctrlr, ns->nsid) != NVME_SC_SUCCESS;
}

struct search {
	const struct kw_fence *fence;
	const struct kw_group *group;
	bool found;
};

/* Control code waits for this, so its fields may be read. */
static void search_on_reactor(void *arg)
{
	struct search *search = arg;
	const struct kw_req *req;

	LIST_FOREACH(req, &search->group->guarded, guarded_link) {
		if (!kw_req_awaits_partner(req) && is_behind(search->fence, req)) {
			search->found = true;
			return;
		}
	}
}

/* A reactor that has run our call has also seen the change, so it admits no more. */
static bool is_clear(const struct kw_fence *fence)
{
	struct search search = {.fence = fence};

	if (TAILQ_EMPTY(&fence->subsystem->ctrlrs))
		return true;
	for (unsigned int i = 0; i < kw_reactor_count() && !search.found; i++) {
		search.group = kw_group_at(i);
		kw_reactor_call(search.group->reactor, search_on_reactor, &search);
	}
	return !search.found;
}

static void pause_without_lock(void)
{
	const struct timespec pause = {.tv_nsec = FENCE_POLL_NS};

	kw_rpc_begin_wait();
	nanosleep(&pause, NULL);
	kw_rpc_end_wait();
}

bool kw_fence_wait(const struct kw_fence *fence, uint32_t timeout_ms)
{
	uint64_t deadline = kw_ticks() + kw_ticks_from_ms(timeout_ms);
	bool clear;

	kw_subsystem_hold(fence->subsystem);
	while (!(clear = is_clear(fence)) && kw_ticks() < deadline && !kw_rpc_is_stopping())
		pause_without_lock();
	kw_subsystem_release(fence->subsystem);
	return clear;
}
