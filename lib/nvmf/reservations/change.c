/* A change's way: wait for its turn, apply, save on a worker, publish, tell, abort, complete. */
#include "nvmf/io.h"
#include "nvmf/reservations/internal.h"

#include <stdlib.h>
#include <string.h>

struct change {
	struct kw_reservations *reservations;
	struct kw_req *req;
	struct kw_reservation *state;
	struct kw_reservation_effects effects;
	struct kw_task task;
	int save_result;
	struct kw_error err;
};

static void take_turns(struct kw_reservations *reservations);

static struct kw_req *request_of(struct kw_task *task)
{
	return KW_CONTAINER_OF(task, struct kw_req, task);
}

/* Set Features may name all namespaces, and then changes one after another. */
static bool is_for_all(const struct kw_req *req)
{
	return req->queue->qid == 0 && req->cmd.nsid == NVME_NSID_ALL;
}

/* Completing */

static void complete_on_reactor(struct kw_task *task)
{
	struct kw_req *req = request_of(task);

	req->result = 0;
	if (req->status == NVME_SC_SUCCESS && kw_reservation_command_aborts(req))
		kw_req_pass_to_control(req);
	else
		kw_req_complete(req, req->status);
}

static void complete(struct kw_req *req, kw_status status)
{
	req->status = status;
	req->task = (struct kw_task){.run = complete_on_reactor};
	kw_post(req->queue->group->reactor, &req->task);
}

void kw_reservations_refuse_waiting(struct kw_reservations *reservations)
{
	struct kw_task *task;

	while ((task = TAILQ_FIRST(&reservations->waiting))) {
		TAILQ_REMOVE(&reservations->waiting, task, link);
		complete(request_of(task), KW_BAD_NAMESPACE);
	}
}

/* Waiting for a turn */

/* Until the request completes, its `result` is the NSID that it has reached. */
static const struct kw_namespace *next_with_file(struct kw_req *req)
{
	const struct kw_namespace *ns;

	while ((ns = kw_visible_namespace_after(req->queue->ctrlr, req->result))) {
		req->result = ns->nsid;
		if (ns->reservations->file)
			break;
	}
	return ns;
}

static void join_line(struct kw_task *task)
{
	struct kw_req *req = request_of(task);
	const struct kw_namespace *ns =
		is_for_all(req) ? next_with_file(req)
				: kw_visible_namespace(req->queue->ctrlr, req->cmd.nsid);

	if (!ns || (req->queue->qid != 0 && ns->serial != req->namespace_serial)) {
		complete(req, is_for_all(req) ? NVME_SC_SUCCESS : KW_BAD_NAMESPACE);
		return;
	}
	if (!kw_has_reservations(ns)) {
		complete(req, KW_BAD_FIELD);
		return;
	}
	TAILQ_INSERT_TAIL(&ns->reservations->waiting, task, link);
	take_turns(ns->reservations);
}

kw_status kw_reservations_change(struct kw_req *req)
{
	req->task = (struct kw_task){.run = join_line};
	kw_control_post(&req->task);
	return KW_STATUS_PENDING;
}

/* Changing */

static void put_into_effect(struct change *change)
{
	const struct kw_namespace *ns = change->reservations->ns;
	unsigned int removed = 0;

	kw_reservations_publish(change->reservations, change->state);
	change->state = NULL;
	for (unsigned int i = 0; i < change->effects.count; i++) {
		const struct kw_reservation_effect *effect = &change->effects.list[i];

		if (effect->abort)
			kw_abort_host(ns, &effect->id);
		kw_notify_host(ns, &effect->id, effect->notice);
		removed += effect->notice != KW_NOTICE_RESERVATION_RELEASED;
	}
	if (removed > 0)
		kw_log(KW_LOG_NOTICE, "Host %s unregistered %u other%s from namespace %u of %s",
		       change->req->queue->ctrlr->hostnqn, removed, removed == 1 ? "" : "s",
		       ns->nsid, ns->subsystem->options.nqn);
}

static void finish(struct change *change, kw_status status)
{
	struct kw_req *req = change->req;

	if (status == NVME_SC_SUCCESS && change->reservations->ns)
		put_into_effect(change);
	free(change->state);
	free(change);
	if (status == NVME_SC_SUCCESS && is_for_all(req))
		kw_reservations_change(req);
	else
		complete(req, status);
}

static void after_saving(struct kw_task *task)
{
	struct change *change = KW_CONTAINER_OF(task, struct change, task);
	struct kw_reservations *reservations = change->reservations;
	const struct kw_nvmf_ctrlr *ctrlr = change->req->queue->ctrlr;

	reservations->is_saving = false;
	if (!reservations->ns)
		ctrlr->subsystem->draining--;
	if (change->save_result < 0)
		kw_log(KW_LOG_ERROR, "Refusing a change of reservations by host %s on %s: %s",
		       ctrlr->hostnqn, ctrlr->subsystem->options.nqn, change->err.message);
	finish(change, change->save_result < 0 ? NVME_SC_INTERNAL : NVME_SC_SUCCESS);
	take_turns(reservations);
	kw_reservations_release(reservations);
}

/* On a worker. Nothing that it reads changes while `is_saving`. */
static void save(struct kw_task *task)
{
	struct change *change = KW_CONTAINER_OF(task, struct change, task);
	const struct kw_reservations *reservations = change->reservations;
	struct kw_saved_reservation saved = {.state = *change->state};
	struct kw_saved_reservation old = {.state = *reservations->state};

	memcpy(saved.disk_uuid, reservations->disk_uuid, sizeof(saved.disk_uuid));
	memcpy(old.disk_uuid, reservations->disk_uuid, sizeof(old.disk_uuid));
	change->save_result =
		kw_reservation_file_save(reservations->file, &saved, &old, &change->err);
	task->run = after_saving;
	kw_control_post(task);
}

static kw_status refuse_to_persist(struct kw_reservations *reservations, const struct kw_req *req)
{
	const struct kw_namespace *ns = reservations->ns;

	if (!reservations->has_asked_for_file)
		kw_log(KW_LOG_WARNING,
		       "Host %s wants reservations on namespace %u of %s to persist; "
		       "add the namespace with a ptpl_file",
		       req->queue->ctrlr->hostnqn, ns->nsid, ns->subsystem->options.nqn);
	reservations->has_asked_for_file = true;
	return KW_BAD_FIELD;
}

static kw_status apply(struct change *change)
{
	struct kw_reservations *reservations = change->reservations;
	const struct kw_reservation *old = reservations->state;
	const struct kw_req *req = change->req;
	kw_status status = NVME_SC_SUCCESS;

	/* Its host has given the command up, and may have sent others since by another path. */
	if (!req->queue->ctrlr->admin || kw_ticks() >= kw_lease_end(&req->queue->ctrlr->lease))
		return NVME_SC_ABORT_QUEUE;
	change->state = malloc(sizeof(*change->state));
	if (!change->state)
		return NVME_SC_INTERNAL;
	*change->state = *old;
	if (req->queue->qid == 0)
		change->state->persists = req->cmd.cdw11 & NVME_FEAT_RP_PTPL_MASK;
	else
		status = kw_reservation_command_apply(req, change->state, &change->effects);
	if (status != NVME_SC_SUCCESS)
		return status;
	if (change->state->persists && !reservations->file)
		return refuse_to_persist(reservations, req);
	if ((!old->persists && !change->state->persists) ||
	    memcmp(old, change->state, sizeof(*old)) == 0)
		return NVME_SC_SUCCESS;
	reservations->is_saving = true;
	reservations->references++;
	change->task.run = save;
	kw_workers_post(&change->task);
	return KW_STATUS_PENDING;
}

static void take_turns(struct kw_reservations *reservations)
{
	struct kw_task *task;

	while (reservations->ns && !reservations->is_saving &&
	       (task = TAILQ_FIRST(&reservations->waiting))) {
		struct change *change = calloc(1, sizeof(*change));

		TAILQ_REMOVE(&reservations->waiting, task, link);
		if (!change) {
			complete(request_of(task), NVME_SC_INTERNAL);
			continue;
		}
		change->reservations = reservations;
		change->req = request_of(task);
		kw_status status = apply(change);

		if (status != KW_STATUS_PENDING)
			finish(change, status);
	}
}
