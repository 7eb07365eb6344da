/* Asymmetric namespace access: groups, their states on each listener, and what hosts are told. */
#include "nvmf/access.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* Keeps the log within what an RDMA host can map for one command. */
#define MOST_NAMESPACES 7000
#define TRANSITION_SECONDS 10
#define GROUPS_ONLY_BIT 0x1
/* What a namespace adds to the log at most, which is when it has a group to itself. */
#define ENTRY_SIZE (sizeof(struct nvme_ana_group_desc) + sizeof(uint32_t))

static const char *const state_names[] = {
	[NVME_ANA_STATE_OPTIMIZED] = "optimized",
	[NVME_ANA_STATE_NONOPTIMIZED] = "non_optimized",
	[NVME_ANA_STATE_INACCESSIBLE] = "inaccessible",
};

const char *kw_ana_state_name(uint8_t state)
{
	return state_names[state];
}

uint8_t kw_ana_state_named(const char *name)
{
	for (size_t state = NVME_ANA_STATE_OPTIMIZED; state < KW_COUNT_OF(state_names); state++) {
		if (strcmp(name, state_names[state]) == 0)
			return state;
	}
	return 0;
}

/* Limits */

/* Linux reads the largest possible log with one command, and goes without ANA if it cannot. */
static uint32_t capacity_on(const struct kw_nvmf_transport *transport)
{
	uint32_t room = transport->options.max_io_size - sizeof(struct nvme_ana_log);

	return KW_MIN(room / ENTRY_SIZE, MOST_NAMESPACES);
}

static uint32_t capacity_of(const struct kw_nvmf_ctrlr *ctrlr)
{
	return KW_MIN(capacity_on(ctrlr->transport), ctrlr->subsystem->options.max_namespaces);
}

static int check_capacity(const struct kw_nvmf_transport *transport, uint32_t count,
			  struct kw_error *err)
{
	if (count <= capacity_on(transport))
		return 0;
	return kw_fail(err, -EINVAL,
		       "the ANA log must fit in %s's max_io_size of %u, which leaves room for %u "
		       "namespaces and not %u; raise it, or use another subsystem",
		       transport->ops->name, transport->options.max_io_size, capacity_on(transport),
		       count);
}

int kw_ana_check_room(const struct kw_subsystem *subsystem,
		      const struct kw_nvmf_transport *transport, uint32_t extra,
		      struct kw_error *err)
{
	const struct kw_listener *listener;
	const struct kw_namespace *ns;
	uint32_t count = extra;

	if (!subsystem->options.ana_reporting)
		return 0;
	KW_FOREACH_NAMESPACE(ns, subsystem)
		count++;
	if (count > MOST_NAMESPACES)
		return kw_fail(err, -EINVAL, "%s is full: with ana_reporting it has %u namespaces",
			       subsystem->options.nqn, MOST_NAMESPACES);
	if (transport)
		return check_capacity(transport, count, err);
	TAILQ_FOREACH(listener, &subsystem->listeners, link) {
		if (check_capacity(listener->port->transport, count, err) < 0)
			return -1;
	}
	return 0;
}

int kw_ana_check_group(const struct kw_subsystem *subsystem, uint32_t group, struct kw_error *err)
{
	const struct kw_subsystem_options *options = &subsystem->options;

	if (!options->ana_reporting)
		return kw_fail(err, KW_RPC_INVALID_PARAMS,
			       "%s has no ana_state or anagrpid, as it was created without "
			       "ana_reporting",
			       options->nqn);
	if (group > options->max_namespaces)
		return kw_fail(err, KW_RPC_INVALID_PARAMS,
			       "anagrpid %u is above the max_namespaces of %s, which is %u", group,
			       options->nqn, options->max_namespaces);
	return 0;
}

/* Changes */

static uint8_t commonest_state(const uint8_t *states, uint32_t count)
{
	uint32_t uses[KW_COUNT_OF(state_names)] = {0};
	uint8_t commonest = states[0];

	for (uint32_t i = 0; i < count; i++) {
		if (++uses[states[i]] > uses[commonest])
			commonest = states[i];
	}
	return commonest;
}

/* All in the call that adds the listener, so that no group is open for a moment after a restart. */
static int record_states(const struct kw_subsystem *subsystem, const struct kw_listener *listener,
			 const uint8_t *states, struct kw_error *err)
{
	uint32_t count = subsystem->options.max_namespaces;
	uint8_t usual = commonest_state(states, count);
	json_t *exceptions = json_array();
	int failed = !exceptions;

	for (uint32_t i = 0; i < count; i++) {
		if (states[i] != usual)
			failed |= json_array_append_new(
				exceptions, json_sprintf("%u:%s", i + 1, state_names[states[i]]));
	}
	json_t *changes =
		failed ? NULL
		       : json_pack("{ss sO?}", "ana_state", state_names[usual], "ana_groups",
				   json_array_size(exceptions) > 0 ? exceptions : NULL);

	json_decref(exceptions);
	return kw_record_set_all(listener->record, changes, err);
}

int kw_ana_set_states(struct kw_subsystem *subsystem, struct kw_listener *listener,
		      const uint8_t *states, struct kw_error *err)
{
	if (record_states(subsystem, listener, states, err) < 0)
		return -1;
	memcpy(listener->ana_states, states, subsystem->options.max_namespaces);
	kw_access_update_listener(subsystem, listener);
	return 0;
}

int kw_ana_move_namespace(struct kw_namespace *ns, uint32_t group, struct kw_error *err)
{
	uint32_t old_group = ns->ana_group;
	struct kw_nvmf_ctrlr *ctrlr;

	if (group == old_group)
		return 0;
	ns->ana_group = group;
	if (kw_record_set(ns->record, "namespace", kw_namespace_describe_for_record(ns), err) < 0) {
		ns->ana_group = old_group;
		return -1;
	}
	TAILQ_FOREACH(ctrlr, &ns->subsystem->ctrlrs, link) {
		if (kw_access_of(ctrlr, ns->nsid)) {
			kw_ana_count_change(ctrlr, old_group);
			kw_ana_count_change(ctrlr, group);
		}
	}
	kw_access_update_namespace(ns);
	return 0;
}

void kw_ana_count_change(struct kw_nvmf_ctrlr *ctrlr, uint32_t group)
{
	if (!ctrlr->subsystem->options.ana_reporting)
		return;
	ctrlr->ana.group_changes[group - 1]++;
	ctrlr->ana.is_unannounced = true;
}

void kw_ana_announce(struct kw_nvmf_ctrlr *ctrlr)
{
	if (!ctrlr->ana.is_unannounced)
		return;
	ctrlr->ana.is_unannounced = false;
	ctrlr->ana.is_unread = true;
	ctrlr->ana.changes++;
	kw_event_raise(ctrlr, KW_EVENT_ANA);
}

void kw_ana_reset(struct kw_nvmf_ctrlr *ctrlr)
{
	const struct kw_subsystem_options *options = &ctrlr->subsystem->options;

	if (!options->ana_reporting)
		return;
	memset(ctrlr->ana.group_changes, 0, options->max_namespaces * sizeof(uint32_t));
	ctrlr->ana = (struct kw_ana_changes){.group_changes = ctrlr->ana.group_changes};
}

/* Commands */

void kw_ana_identify(const struct kw_nvmf_ctrlr *ctrlr, struct nvme_id_ctrl *id)
{
	if (!ctrlr->subsystem->options.ana_reporting)
		return;
	id->cmic |= NVME_CTRL_CMIC_MULTI_ANA_REPORTING;
	id->anatt = TRANSITION_SECONDS;
	id->anacap =
		NVME_CTRL_ANACAP_OPT | NVME_CTRL_ANACAP_NON_OPT | NVME_CTRL_ANACAP_INACCESSIBLE;
	id->anagrpmax = ctrlr->subsystem->options.max_namespaces;
	id->nanagrpid = capacity_of(ctrlr);
	id->mnan = capacity_of(ctrlr);
}

struct member {
	uint32_t group;
	uint32_t nsid;
};

static int compare_members(const void *left, const void *right)
{
	const struct member *a = left;
	const struct member *b = right;

	return a->group != b->group ? (int)a->group - (int)b->group : (int)a->nsid - (int)b->nsid;
}

/* Writes the descriptor of one group's members, and returns where the next one lies. */
static uint64_t put_group(const struct kw_nvmf_ctrlr *ctrlr, const struct kw_log_window *window,
			  uint64_t at, const struct member *members, uint32_t count)
{
	const struct nvme_ana_group_desc descriptor = {
		.grpid = members->group,
		.nnsids = window->specific & GROUPS_ONLY_BIT ? 0 : count,
		/* 0 would say that we do not count. */
		.chgcnt = ctrlr->ana.group_changes[members->group - 1] + 1ULL,
		.state = kw_access_of(ctrlr, members->nsid),
	};

	kw_log_window_put(window, at, &descriptor, sizeof(descriptor));
	at += sizeof(descriptor);
	for (uint32_t i = 0; i < descriptor.nnsids; i++, at += sizeof(uint32_t))
		kw_log_window_put(window, at, &members[i].nsid, sizeof(uint32_t));
	return at;
}

uint64_t kw_ana_log(const struct kw_nvmf_ctrlr *ctrlr, const struct kw_log_window *window)
{
	struct member members[MOST_NAMESPACES];
	struct nvme_ana_log header = {.chgcnt = ctrlr->ana.changes};
	uint64_t at = sizeof(header);
	uint32_t count = 0;

	if (!ctrlr->subsystem->options.ana_reporting)
		return 0;
	for (const struct kw_namespace *ns = kw_visible_namespace_after(ctrlr, 0); ns;
	     ns = kw_visible_namespace_after(ctrlr, ns->nsid))
		members[count++] = (struct member){.group = ns->ana_group, .nsid = ns->nsid};
	qsort(members, count, sizeof(members[0]), compare_members);
	for (uint32_t first = 0, end = 0; first < count; first = end) {
		while (end < count && members[end].group == members[first].group)
			end++;
		at = put_group(ctrlr, window, at, &members[first], end - first);
		header.ngrps++;
	}
	kw_log_window_put(window, 0, &header, sizeof(header));
	/* Hosts that read in pieces go on to the size that Identify implies. */
	return sizeof(header) + capacity_of(ctrlr) * ENTRY_SIZE;
}

bool kw_ana_bars_feature(const struct kw_req *req)
{
	const struct kw_nvmf_ctrlr *ctrlr = req->queue->ctrlr;
	uint8_t feature = req->cmd.cdw10;
	uint32_t nsid = req->cmd.nsid;
	const struct kw_namespace *ns;

	if (feature != NVME_FEAT_FID_ERR_RECOVERY && feature != NVME_FEAT_FID_WRITE_ATOMIC &&
	    feature != NVME_FEAT_FID_RESV_MASK && feature != NVME_FEAT_FID_RESV_PERSIST)
		return false;
	bool sets_all = nsid == NVME_NSID_ALL && req->cmd.opcode == nvme_admin_set_features;

	KW_FOREACH_NAMESPACE(ns, ctrlr->subsystem) {
		if ((sets_all || ns->nsid == nsid) &&
		    kw_access_of(ctrlr, ns->nsid) == NVME_ANA_STATE_INACCESSIBLE)
			return true;
	}
	return false;
}
