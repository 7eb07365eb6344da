/*
 * What a controller may do with each namespace, which follows from the hosts that the namespace is
 * shown to and from the ANA states of the controller's listener. Control code works that out when
 * either changes, so a reactor reads one byte.
 */
#pragma once

#include "nvmf/ctrlr.h"

#define KW_INACCESSIBLE KW_STATUS_PATH(NVME_SC_ANA_INACCESSIBLE)
#define KW_ANA_STATE_NAMES "optimized non_optimized inaccessible"

/* Any thread: an nvme_ana_state, or 0 if the NSID, which is valid, is inactive for this host. */
static inline uint8_t kw_access_of(const struct kw_nvmf_ctrlr *ctrlr, uint32_t nsid)
{
	return atomic_load_explicit(&ctrlr->access[nsid - 1], memory_order_relaxed);
}

/* Any thread: what a command for that namespace is answered, or success if it may run. */
static inline kw_status kw_access_status(const struct kw_nvmf_ctrlr *ctrlr, uint32_t nsid)
{
	uint8_t access = kw_access_of(ctrlr, nsid);

	if (access == NVME_ANA_STATE_INACCESSIBLE)
		return KW_INACCESSIBLE;
	return access ? NVME_SC_SUCCESS : KW_BAD_NAMESPACE;
}

/* Any thread: kw_namespace_find() and kw_namespace_after(), without what is hidden from a host. */
struct kw_namespace *kw_visible_namespace(const struct kw_nvmf_ctrlr *ctrlr, uint32_t nsid);
struct kw_namespace *kw_visible_namespace_after(const struct kw_nvmf_ctrlr *ctrlr, uint32_t nsid);

/* The rest is control code. */

/* For a new controller that has its host and its listener. */
void kw_access_begin(struct kw_nvmf_ctrlr *ctrlr);
/* Each puts a change into effect, and tells the hosts. */
void kw_access_update_namespace(const struct kw_namespace *ns);
void kw_access_update_listener(struct kw_subsystem *subsystem, const struct kw_listener *listener);

/* Which commands to wait for. A field that is 0 or NULL matches all. */
struct kw_fence {
	struct kw_subsystem *subsystem;
	const struct kw_nvmf_transport *transport;
	const union kw_address *listen_address;
	const char *hostnqn;
	uint32_t nsid;
	uint32_t ana_group;
};

/*
 * Waits, without the lock, for the commands that began before their controller lost access. False
 * if time ran out. The subsystem and its parts may be gone afterwards.
 */
bool kw_fence_wait(const struct kw_fence *fence, uint32_t timeout_ms);

/* Visibility */

bool kw_namespace_is_shown(const struct kw_namespace *ns, const char *hostnqn);
/* Both may be repeated. */
int kw_namespace_show(struct kw_namespace *ns, const char *hostnqn, struct kw_error *err);
void kw_namespace_hide(struct kw_namespace *ns, const char *hostnqn);
/* For a namespace that is being removed. */
void kw_namespace_forget_viewers(struct kw_namespace *ns);

/* Asymmetric namespace access */

const char *kw_ana_state_name(uint8_t state);
/* 0 if no state has that name. */
uint8_t kw_ana_state_named(const char *name);
/* Whether the ANA log has room for `extra` more namespaces, on that transport or on all in use. */
int kw_ana_check_room(const struct kw_subsystem *subsystem,
		      const struct kw_nvmf_transport *transport, uint32_t extra,
		      struct kw_error *err);
int kw_ana_check_group(const struct kw_subsystem *subsystem, uint32_t group, struct kw_error *err);
/* Takes a state for each group. */
int kw_ana_set_states(struct kw_subsystem *subsystem, struct kw_listener *listener,
		      const uint8_t *states, struct kw_error *err);
int kw_ana_move_namespace(struct kw_namespace *ns, uint32_t group, struct kw_error *err);

/* Counts a change of a group's descriptor. kw_ana_announce() then tells the host of them all. */
void kw_ana_count_change(struct kw_nvmf_ctrlr *ctrlr, uint32_t group);
void kw_ana_announce(struct kw_nvmf_ctrlr *ctrlr);
void kw_ana_reset(struct kw_nvmf_ctrlr *ctrlr);

void kw_ana_identify(const struct kw_nvmf_ctrlr *ctrlr, struct nvme_id_ctrl *id);
/* Returns the largest size that the log can have, or 0 without ANA. */
uint64_t kw_ana_log(const struct kw_nvmf_ctrlr *ctrlr, const struct kw_log_window *window);
/* Whether a Get Features or Set Features concerns a namespace that this path cannot reach. */
bool kw_ana_bars_feature(const struct kw_req *req);
