/*
 * Task management. A bdev cannot call I/O back, so a function gives each of its tasks a verdict,
 * and waits for them. That ends those that are between steps, or held by a rate limit or a stacked
 * bdev. A function that reaches other nexuses goes through control code, and waits at each in turn.
 */
#include "scsi/internal.h"

#include <stdlib.h>

#define PERSISTENT_RESERVE_OUT 0x5f
#define FENCE_PAUSE_MS 5

static bool takes_every_lun(const struct kw_scsi_tmf *tmf)
{
	return tmf->function == KW_SCSI_NEXUS_RESET || tmf->function == KW_SCSI_TARGET_RESET;
}

static bool resets_luns(const struct kw_scsi_tmf *tmf)
{
	return tmf->function == KW_SCSI_LUN_RESET || tmf->function == KW_SCSI_TARGET_RESET;
}

static bool takes_one_task(const struct kw_scsi_tmf *tmf)
{
	return tmf->function == KW_SCSI_ABORT_TASK || tmf->function == KW_SCSI_QUERY_TASK;
}

static bool covers_lun(const struct kw_scsi_tmf *tmf, uint32_t lun)
{
	return takes_every_lun(tmf) || tmf->lun == lun;
}

static bool covers_task(const struct kw_scsi_tmf *tmf, const struct kw_scsi_task *task)
{
	/* Such a task touches no blocks, and two fences would wait for each other. */
	if (tmf->function == KW_SCSI_FENCE && task->cdb[0] == PERSISTENT_RESERVE_OUT)
		return false;
	return covers_lun(tmf, task->lun) && (!takes_one_task(tmf) || tmf->tag == task->tag);
}

/* On the reactor of `nexus` */

static bool finds_task(const struct kw_scsi_tmf *tmf, const struct kw_scsi_nexus *nexus,
		       bool only_aborted)
{
	const struct kw_scsi_task *task;

	TAILQ_FOREACH(task, &nexus->tasks, link) {
		if (covers_task(tmf, task) && (!only_aborted || task->verdict != KW_SCSI_COMPLETED))
			return true;
	}
	return false;
}

static uint16_t attention_after(const struct kw_scsi_tmf *tmf, const struct kw_scsi_nexus *nexus)
{
	if (resets_luns(tmf))
		return KW_ATTENTION_RESET;
	if (tmf->function == KW_SCSI_NEXUS_RESET)
		return KW_ATTENTION_NEXUS_LOSS;
	/* Tasks that are only ready cannot be seen, so any other nexus may have lost some. */
	return nexus == tmf->nexus ? 0 : KW_ATTENTION_TASKS_CLEARED;
}

static void abort_tasks(const struct kw_scsi_tmf *tmf, struct kw_scsi_nexus *nexus,
			enum kw_scsi_outcome verdict)
{
	struct kw_scsi_task *task;

	TAILQ_FOREACH(task, &nexus->tasks, link) {
		if (covers_task(tmf, task))
			task->verdict = verdict;
	}
}

void kw_scsi_abort_all(struct kw_scsi_nexus *nexus)
{
	abort_tasks(&(struct kw_scsi_tmf){.function = KW_SCSI_NEXUS_RESET}, nexus, KW_SCSI_ABORTED);
}

static void apply(const struct kw_scsi_tmf *tmf, struct kw_scsi_nexus *nexus)
{
	abort_tasks(tmf, nexus,
		    resets_luns(tmf) || takes_every_lun(tmf) ? KW_SCSI_RESET : KW_SCSI_ABORTED);
	for (uint32_t lun = 0; lun < nexus->max_luns && !takes_one_task(tmf); lun++) {
		struct kw_scsi_path *path = nexus->paths[lun];

		if (!path || !covers_lun(tmf, lun))
			continue;
		path->epoch = ++nexus->last_epoch;
		path->attentions |= attention_after(tmf, nexus);
		if (resets_luns(tmf))
			path->modes = 0;
	}
}

/* If this is true, `tmf->step` runs on this reactor once the aborted tasks are over. */
static bool waits_at(struct kw_scsi_tmf *tmf, struct kw_scsi_nexus *nexus,
		     void (*then)(struct kw_task *step))
{
	if (!finds_task(tmf, nexus, true))
		return false;
	tmf->step = (struct kw_task){.run = then};
	TAILQ_INSERT_TAIL(&nexus->waiting_tmfs, tmf, link);
	return true;
}

void kw_scsi_review_tmfs(struct kw_scsi_nexus *nexus)
{
	struct kw_scsi_tmf *tmf;
	struct kw_scsi_tmf *next;

	TAILQ_FOREACH_SAFE(tmf, &nexus->waiting_tmfs, link, next) {
		if (finds_task(tmf, nexus, true))
			continue;
		TAILQ_REMOVE(&nexus->waiting_tmfs, tmf, link);
		kw_defer(&tmf->step, KW_STAGE_SEND);
	}
}

static void hand_back(struct kw_task *step)
{
	struct kw_scsi_tmf *tmf = KW_CONTAINER_OF(step, struct kw_scsi_tmf, step);

	kw_gate_leave(&tmf->nexus->gate);
	tmf->done(tmf);
}

/* Across the device */

struct visit {
	struct kw_scsi_tmf *tmf;
	struct kw_scsi_nexus *nexus;
	bool is_waiting;
};

static void await_nexuses(struct kw_task *step);

static void return_to_control(struct kw_task *step)
{
	step->run = await_nexuses;
	kw_control_post(step);
}

static void wait_there(void *arg)
{
	struct visit *visit = arg;

	visit->is_waiting = waits_at(visit->tmf, visit->nexus, return_to_control);
}

static bool waits_in(struct kw_scsi_tmf *tmf, const struct kw_scsi_device *device)
{
	struct visit visit = {.tmf = tmf};

	LIST_FOREACH(visit.nexus, &device->nexuses, link) {
		kw_reactor_call(visit.nexus->reactor, wait_there, &visit);
		if (visit.is_waiting)
			return true;
	}
	return false;
}

static void go_home(struct kw_scsi_tmf *tmf)
{
	tmf->step.run = hand_back;
	kw_post(tmf->nexus->reactor, &tmf->step);
}

static void await_nexuses(struct kw_task *step)
{
	struct kw_scsi_tmf *tmf = KW_CONTAINER_OF(step, struct kw_scsi_tmf, step);

	if (!waits_in(tmf, tmf->nexus->device))
		go_home(tmf);
}

static void apply_there(void *arg)
{
	const struct visit *visit = arg;

	apply(visit->tmf, visit->nexus);
}

static void reset_lun(struct kw_scsi_lun *lun)
{
	const struct kw_scsi_lun *reserved = lun->unit->reserved_lun;

	lun->modes = 0;
	/* A holder on another device would not hear of the reset, and go on as the holder. */
	if (reserved && reserved->device != lun->device)
		kw_scsi_lun_announce(reserved, KW_ATTENTION_RESET, NULL);
	kw_scsi_unit_unreserve(lun->unit);
}

static void apply_to_device(struct kw_task *step)
{
	struct visit visit = {.tmf = KW_CONTAINER_OF(step, struct kw_scsi_tmf, step)};
	const struct kw_scsi_device *device = visit.tmf->nexus->device;

	for (uint32_t lun = 0; lun < device->options.max_luns; lun++) {
		if (device->luns[lun] && covers_lun(visit.tmf, lun) && resets_luns(visit.tmf))
			reset_lun(device->luns[lun]);
	}
	LIST_FOREACH(visit.nexus, &device->nexuses, link)
		kw_reactor_call(visit.nexus->reactor, apply_there, &visit);
	await_nexuses(step);
}

static void unreserve_after_reset(struct kw_task *step)
{
	struct kw_scsi_tmf *tmf = KW_CONTAINER_OF(step, struct kw_scsi_tmf, step);

	kw_scsi_nexus_unreserve(tmf->nexus);
	go_home(tmf);
}

/* Across the devices of a unit */

void kw_scsi_fence(struct kw_scsi_path *path)
{
	apply(&(struct kw_scsi_tmf){.function = KW_SCSI_FENCE, .lun = path->lun->number},
	      path->nexus);
}

static void look_there(void *arg)
{
	struct visit *visit = arg;

	visit->is_waiting = finds_task(visit->tmf, visit->nexus, true);
}

static bool has_victims(const struct kw_scsi_unit *unit)
{
	struct kw_scsi_tmf fence = {.function = KW_SCSI_FENCE};
	struct visit visit = {.tmf = &fence};
	const struct kw_scsi_lun *lun;

	LIST_FOREACH(lun, &unit->luns, unit_link) {
		fence.lun = lun->number;
		LIST_FOREACH(visit.nexus, &lun->device->nexuses, link) {
			kw_reactor_call(visit.nexus->reactor, look_there, &visit);
			if (visit.is_waiting)
				return true;
		}
	}
	/* A LUN that has been removed may still have a victim's write. */
	return unit->draining_luns > 0;
}

static void await_fenced(struct kw_task *step);

static void look_again(struct kw_timer *timer)
{
	struct kw_scsi_fence_wait *wait = KW_CONTAINER_OF(timer, struct kw_scsi_fence_wait, pause);

	wait->step.run = await_fenced;
	kw_control_post(&wait->step);
}

static void pause_fence(struct kw_task *step)
{
	struct kw_scsi_fence_wait *wait = KW_CONTAINER_OF(step, struct kw_scsi_fence_wait, step);

	wait->pause.expired = look_again;
	kw_timer_start(&wait->pause, kw_ticks_from_ms(FENCE_PAUSE_MS));
}

static void await_fenced(struct kw_task *step)
{
	struct kw_scsi_fence_wait *wait = KW_CONTAINER_OF(step, struct kw_scsi_fence_wait, step);
	struct kw_scsi_task *task = wait->task;

	if (has_victims(wait->unit)) {
		if (kw_ticks() < wait->deadline_ticks) {
			step->run = pause_fence;
			kw_post(task->nexus->reactor, step);
			return;
		}
		kw_log(KW_LOG_WARNING,
		       "An initiator is preempted on LUN %u of %s, but the disk has not ended its "
		       "commands within %d ms, so PREEMPT AND ABORT fails",
		       task->lun, task->nexus->device->name, KW_DRAIN_TIMEOUT_MS);
		kw_scsi_fail(task, KW_SENSE_INTERNAL_FAILURE);
	}
	kw_scsi_unit_release(wait->unit);
	kw_scsi_return(task);
	free(wait);
}

void kw_scsi_return_after_fence(struct kw_scsi_fence_wait *wait)
{
	wait->unit->references++;
	wait->deadline_ticks = kw_ticks() + kw_ticks_from_ms(KW_DRAIN_TIMEOUT_MS);
	await_fenced(&wait->step);
}

/* On the function's own reactor */

static void end_nexus_reset(struct kw_task *step)
{
	*step = (struct kw_task){.run = unreserve_after_reset};
	kw_control_post(step);
}

enum kw_scsi_progress kw_scsi_manage(struct kw_scsi_tmf *tmf)
{
	struct kw_scsi_nexus *nexus = tmf->nexus;

	tmf->found_task = finds_task(tmf, nexus, false);
	tmf->response = KW_SCSI_FUNCTION_COMPLETE;
	/* A LUN that has been removed may still have tasks to wait for. */
	if (!tmf->found_task && !takes_every_lun(tmf) && !kw_scsi_path_find(nexus, tmf->lun)) {
		tmf->response = KW_SCSI_INCORRECT_LUN;
		return KW_SCSI_OVER;
	}
	if (tmf->function == KW_SCSI_QUERY_TASK || tmf->function == KW_SCSI_QUERY_TASK_SET) {
		if (tmf->found_task)
			tmf->response = KW_SCSI_FUNCTION_SUCCEEDED;
		return KW_SCSI_OVER;
	}
	if (resets_luns(tmf) || tmf->function == KW_SCSI_CLEAR_TASK_SET) {
		tmf->step = (struct kw_task){.run = apply_to_device};
		kw_control_post(&tmf->step);
	} else if (tmf->function == KW_SCSI_NEXUS_RESET) {
		apply(tmf, nexus);
		if (!waits_at(tmf, nexus, end_nexus_reset))
			end_nexus_reset(&tmf->step);
	} else {
		apply(tmf, nexus);
		if (!waits_at(tmf, nexus, hand_back))
			return KW_SCSI_OVER;
	}
	kw_gate_enter(&nexus->gate);
	return KW_SCSI_PENDING;
}

/* REPORT SUPPORTED TASK MANAGEMENT FUNCTIONS: those for which the transport has a request. */
enum kw_scsi_progress kw_scsi_report_functions(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	uint8_t reply[16] = {0xd8}; /* ABORT TASK and TASK SET, CLEAR TASK SET, LUN RESET */
	bool is_extended = task->cdb[2] & 0x80;

	if (task->length < 4)
		return kw_scsi_bad_cdb(task, 6, KW_WHOLE_BYTES);
	if (!kw_scsi_is_iscsi(task->nexus)) {
		reply[0] |= 0x04; /* QUERY TASK */
		reply[1] = 0x03;  /* QUERY TASK SET, I_T NEXUS RESET */
	}
	reply[3] = is_extended ? sizeof(reply) - 4 : 0;
	return kw_scsi_reply(task, reply, 4 + reply[3]);
}
