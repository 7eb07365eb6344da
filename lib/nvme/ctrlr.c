/*
 * A controller's life on the service reactor:
 *
 *   WAITING -> STARTING -> LIVE -> DISABLING -> WAITING
 *                            \---> SHUTTING_DOWN -> GONE
 *
 * Whatever goes wrong, and every orderly stop too, ends in kw_nvme_admin_lost().
 */
#include "nvme/host.h"

#include <stdio.h>
#include <string.h>

#define BACKOFF_MIN_MS 50
#define BACKOFF_MAX_MS 1000
/* An association that lasts this long was a success, and the next reconnect starts at once. */
#define STABLE_MS 1000
#define DRAIN_MS 1000
#define DRAIN_POLL_MS 2
#define HANG_UP_POLL_MS 1
#define FENCE_POLL_MS 100
#define SHUTDOWN_MS 2000

static void end_errand(struct kw_nvme_ctrlr *ctrlr, kw_status status)
{
	ctrlr->errand_sent = false;
	pthread_mutex_lock(&ctrlr->mutex);
	ctrlr->errand->status = status;
	pthread_cond_broadcast(&ctrlr->progress);
	pthread_mutex_unlock(&ctrlr->mutex);
}

static void errand_done(struct kw_nvme_command *command, kw_status status)
{
	end_errand(command->queue->ctrlr, status);
}

static void run_errand(struct kw_nvme_ctrlr *ctrlr, struct kw_nvme_command *command)
{
	if (ctrlr->phase != KW_PHASE_LIVE) {
		end_errand(ctrlr, KW_STATUS_PATH(NVME_SC_HOST_PATH_ERROR));
		return;
	}
	command->queue = ctrlr->admin;
	command->timeout_ms = ctrlr->options.admin_timeout_ms;
	command->then = errand_done;
	ctrlr->errand_sent = true;
	kw_nvme_send(command);
}

static void publish_state(struct kw_nvme_ctrlr *ctrlr, enum kw_nvme_state state)
{
	pthread_mutex_lock(&ctrlr->mutex);
	ctrlr->epoch = 0;
	ctrlr->info.state = state;
	kw_nvme_announce(ctrlr);
	pthread_mutex_unlock(&ctrlr->mutex);
}

/* A target that has not heard from us must drop our commands when its keep-alive timer ends. */
static void note_ending(struct kw_nvme_ctrlr *ctrlr, enum kw_nvme_ending ending)
{
	uint64_t end_ticks = kw_now() + kw_ticks_from_ms(ctrlr->session.linger_ms);

	if (ctrlr->ended_epoch == ctrlr->session.epoch)
		return;
	pthread_mutex_lock(&ctrlr->mutex);
	ctrlr->ended_epoch = ctrlr->session.epoch;
	if (ending == KW_ENDED_BY_US && !ctrlr->route.drive) {
		if (kw_now() >= ctrlr->fence_ticks)
			ctrlr->unfenced_epoch = ctrlr->session.epoch;
		ctrlr->fence_ticks = KW_MAX(ctrlr->fence_ticks, end_ticks);
	}
	pthread_mutex_unlock(&ctrlr->mutex);
}

bool kw_nvme_may_still_run(const struct kw_nvme_ctrlr *ctrlr, uint32_t epoch)
{
	return epoch > ctrlr->ended_epoch ||
	       (kw_now() < ctrlr->fence_ticks && epoch >= ctrlr->unfenced_epoch);
}

static void end_association(struct kw_nvme_ctrlr *ctrlr)
{
	note_ending(ctrlr, KW_ENDED_BY_US);
	kw_nvme_queue_hang_up(ctrlr->admin);
	kw_timer_stop(&ctrlr->admin->timer);
	kw_timer_stop(&ctrlr->step_timer);
	kw_timer_stop(&ctrlr->keep_alive_timer);
	kw_nvme_scan_abandon(ctrlr);
	ctrlr->ana.reading = false;
	if (ctrlr->errand_sent)
		end_errand(ctrlr, KW_STATUS_PATH(NVME_SC_HOST_PATH_ERROR));
}

/* Always run by its timer, so that no caller is left using what it frees. */
static void finish(struct kw_nvme_ctrlr *ctrlr)
{
	pthread_mutex_lock(&ctrlr->mutex);
	ctrlr->finished = true;
	if (ctrlr->detached)
		kw_control_post(ctrlr->detached);
	pthread_cond_broadcast(&ctrlr->progress);
	pthread_mutex_unlock(&ctrlr->mutex);
	kw_nvme_release(ctrlr);
}

/* True once it has been shut down and given back, or if the controller is not a drive. */
static bool close_drive(struct kw_nvme_ctrlr *ctrlr)
{
	return !ctrlr->route.drive || ctrlr->transport->drive->close(ctrlr->route.drive);
}

static void give_up(struct kw_nvme_ctrlr *ctrlr)
{
	ctrlr->phase = KW_PHASE_GONE;
	close_drive(ctrlr);
	end_association(ctrlr);
	kw_timer_stop(&ctrlr->loss_timer);
	publish_state(ctrlr, KW_NVME_GONE);
	if (ctrlr->leaving)
		kw_timer_start(&ctrlr->leave_timer, 0);
}

static void loss_expired(struct kw_timer *timer)
{
	struct kw_nvme_ctrlr *ctrlr = KW_CONTAINER_OF(timer, struct kw_nvme_ctrlr, loss_timer);

	pthread_mutex_lock(&ctrlr->mutex);
	bool holds_writes = kw_nvme_may_still_run(ctrlr, ctrlr->lost_write_epoch);

	pthread_mutex_unlock(&ctrlr->mutex);
	/* Its disks would go with it, and fail writes that can still land. */
	if (holds_writes && !ctrlr->route.drive) {
		kw_timer_start(timer, kw_ticks_from_ms(FENCE_POLL_MS));
		return;
	}
	kw_log(KW_LOG_ERROR, "%s: given up after %d s without a connection", ctrlr->label,
	       ctrlr->options.loss_timeout_sec);
	give_up(ctrlr);
}

/* True, with the timer set to ask again, while the last admin connection is still ending. */
static bool awaits_hang_up(struct kw_nvme_ctrlr *ctrlr, struct kw_timer *timer)
{
	if (ctrlr->admin->state != KW_QUEUE_HANGING_UP)
		return false;
	kw_timer_start(timer, kw_ticks_from_ms(HANG_UP_POLL_MS));
	return true;
}

static void start_attempt(struct kw_nvme_ctrlr *ctrlr)
{
	if (awaits_hang_up(ctrlr, &ctrlr->step_timer))
		return;
	kw_timer_stop(&ctrlr->step_timer);
	ctrlr->phase = KW_PHASE_STARTING;
	publish_state(ctrlr, KW_NVME_CONNECTING);
	ctrlr->admin->session = (struct kw_nvme_session){
		.cntlid = KW_CNTLID_DYNAMIC,
		.depth = KW_NVME_ADMIN_DEPTH,
	};
	kw_nvme_queue_dial(ctrlr->admin);
}

static void step_expired(struct kw_timer *timer)
{
	struct kw_nvme_ctrlr *ctrlr = KW_CONTAINER_OF(timer, struct kw_nvme_ctrlr, step_timer);

	if (ctrlr->phase == KW_PHASE_WAITING)
		start_attempt(ctrlr);
	else
		kw_nvme_admin_poll(ctrlr);
}

void kw_nvme_ctrlr_go_live(struct kw_nvme_ctrlr *ctrlr)
{
	ctrlr->phase = KW_PHASE_LIVE;
	ctrlr->live_since_ticks = kw_now();
	kw_timer_stop(&ctrlr->loss_timer);
	ctrlr->next_session.epoch = ctrlr->session.epoch + 1;
	ctrlr->next_info.attempts = ctrlr->info.attempts + 1;
	ctrlr->next_info.state = KW_NVME_LIVE;
	if (ctrlr->next_session.epoch > 1)
		kw_log(KW_LOG_NOTICE, "%s: %s", ctrlr->label,
		       ctrlr->route.drive ? "ready again" : "reconnected");

	pthread_mutex_lock(&ctrlr->mutex);
	ctrlr->info = ctrlr->next_info;
	ctrlr->session = ctrlr->next_session;
	ctrlr->away_since_ticks = 0;
	ctrlr->epoch = ctrlr->session.epoch;
	kw_nvme_announce(ctrlr);
	pthread_mutex_unlock(&ctrlr->mutex);
}

static void start_loss_timer(struct kw_nvme_ctrlr *ctrlr)
{
	if (ctrlr->options.loss_timeout_sec > 0 && !ctrlr->loss_timer.started)
		kw_timer_start(&ctrlr->loss_timer,
			       kw_ticks_from_ms(ctrlr->options.loss_timeout_sec * 1000ULL));
}

/* From here on, no I/O queue sends anything until there is a new association. */
static void stop_being_live(struct kw_nvme_ctrlr *ctrlr, const char *reason)
{
	kw_log(KW_LOG_WARNING, "%s: %s: %s", ctrlr->label,
	       ctrlr->route.drive ? "resetting" : "reconnecting", reason);
	ctrlr->phase = KW_PHASE_DISABLING;
	if (kw_now() - ctrlr->live_since_ticks > kw_ticks_from_ms(STABLE_MS))
		ctrlr->backoff_ms = 0;
	start_loss_timer(ctrlr);
	pthread_mutex_lock(&ctrlr->mutex);
	ctrlr->away_since_ticks = kw_now();
	snprintf(ctrlr->info.failure, sizeof(ctrlr->info.failure), "%s", reason);
	pthread_mutex_unlock(&ctrlr->mutex);
	publish_state(ctrlr, KW_NVME_CONNECTING);
}

static void count_failed_attempt(struct kw_nvme_ctrlr *ctrlr, const char *reason)
{
	pthread_mutex_lock(&ctrlr->mutex);
	snprintf(ctrlr->info.failure, sizeof(ctrlr->info.failure), "%s", reason);
	ctrlr->info.attempts++;
	kw_nvme_announce(ctrlr);
	pthread_mutex_unlock(&ctrlr->mutex);
}

void kw_nvme_ctrlr_lost(struct kw_nvme_ctrlr *ctrlr, const char *reason)
{
	if (ctrlr->session.epoch != 0)
		kw_log(KW_LOG_ERROR, "%s: given up: %s", ctrlr->label, reason);
	close_drive(ctrlr);
	count_failed_attempt(ctrlr, reason);
	give_up(ctrlr);
}

void kw_nvme_admin_lost(struct kw_nvme_ctrlr *ctrlr, enum kw_nvme_ending ending, const char *reason)
{
	uint64_t delay_ms;

	note_ending(ctrlr, ending);
	if (ctrlr->leaving || (ctrlr->session.epoch == 0 && !ctrlr->options.keeps_trying)) {
		if (ctrlr->leaving)
			give_up(ctrlr);
		else
			kw_nvme_ctrlr_lost(ctrlr, reason);
		return;
	}
	if (ctrlr->phase == KW_PHASE_LIVE)
		stop_being_live(ctrlr, reason);
	end_association(ctrlr);
	delay_ms = ctrlr->backoff_ms;
	ctrlr->backoff_ms = KW_MIN(KW_MAX(2 * ctrlr->backoff_ms, BACKOFF_MIN_MS), BACKOFF_MAX_MS);
	if (ctrlr->phase == KW_PHASE_STARTING) {
		if (ctrlr->options.reconnect_delay_sec)
			delay_ms = ctrlr->options.reconnect_delay_sec * 1000ULL;
		start_loss_timer(ctrlr);
		publish_state(ctrlr, KW_NVME_WAITING);
		if (strcmp(reason, ctrlr->info.failure) != 0)
			kw_log(KW_LOG_WARNING, "%s: cannot %s yet: %s", ctrlr->label,
			       ctrlr->route.drive ? "start again" : "reconnect", reason);
		count_failed_attempt(ctrlr, reason);
	}
	ctrlr->phase = KW_PHASE_WAITING;
	kw_timer_start(&ctrlr->step_timer, kw_ticks_from_ms(delay_ms));
}

static void reset(struct kw_nvme_ctrlr *ctrlr, const char *reason)
{
	stop_being_live(ctrlr, reason);
	kw_nvme_admin_stop(ctrlr);
}

/* Gives the I/O queues a moment to drain and close, and the target a moment to shut down. */
static void leave(struct kw_timer *timer)
{
	struct kw_nvme_ctrlr *ctrlr = KW_CONTAINER_OF(timer, struct kw_nvme_ctrlr, leave_timer);

	if (ctrlr->phase == KW_PHASE_GONE) {
		if (!close_drive(ctrlr))
			kw_timer_start(timer, kw_ticks_from_ms(DRAIN_POLL_MS));
		else if (!awaits_hang_up(ctrlr, timer))
			finish(ctrlr);
		return;
	}
	if (ctrlr->phase != KW_PHASE_LIVE) {
		give_up(ctrlr);
		return;
	}
	pthread_mutex_lock(&ctrlr->mutex);
	bool drained = ctrlr->open_queues == 0;

	/* A drive's queues are to be deleted before it is shut down. */
	if (ctrlr->route.drive && memchr(ctrlr->qid_taken, true, sizeof(ctrlr->qid_taken)))
		drained = false;
	drained |= ctrlr->skips_drain;
	pthread_mutex_unlock(&ctrlr->mutex);
	if (!drained && kw_now() < ctrlr->drain_deadline_ticks) {
		kw_timer_start(timer, kw_ticks_from_ms(DRAIN_POLL_MS));
		return;
	}
	ctrlr->phase = KW_PHASE_SHUTTING_DOWN;
	publish_state(ctrlr, KW_NVME_GONE);
	kw_timer_start(timer, kw_ticks_from_ms(SHUTDOWN_MS));
	/* First, or the end of the admin queue would disable a drive that is to be shut down. */
	close_drive(ctrlr);
	kw_nvme_admin_stop(ctrlr);
}

static void read_mail(struct kw_task *task)
{
	struct kw_nvme_ctrlr *ctrlr = KW_CONTAINER_OF(task, struct kw_nvme_ctrlr, mail_task);
	char reason[KW_NVME_REASON_SIZE];

	pthread_mutex_lock(&ctrlr->mutex);
	unsigned int mail = ctrlr->mail;
	struct kw_nvme_errand *errand = ctrlr->errand;
	bool queue_failed = (mail & KW_MAIL_QUEUE_FAILED) && ctrlr->failed_epoch == ctrlr->epoch;

	memcpy(reason, ctrlr->failed_reason, sizeof(reason));
	ctrlr->mail = 0;
	pthread_mutex_unlock(&ctrlr->mutex);

	if (mail & KW_MAIL_ERRAND)
		run_errand(ctrlr, &errand->command);
	if ((mail & KW_MAIL_ANA) && ctrlr->phase == KW_PHASE_LIVE)
		kw_nvme_ana_refresh(ctrlr);
	if ((mail & KW_MAIL_RESCAN) && ctrlr->phase == KW_PHASE_LIVE)
		kw_nvme_rescan(ctrlr);
	if (mail & KW_MAIL_DETACH) {
		ctrlr->leaving = true;
		ctrlr->drain_deadline_ticks = kw_now() + kw_ticks_from_ms(DRAIN_MS);
		kw_timer_start(&ctrlr->leave_timer, 0);
	} else if ((mail & KW_MAIL_LOST) && !ctrlr->leaving) {
		kw_nvme_ctrlr_lost(ctrlr, reason);
	} else if (queue_failed && !ctrlr->leaving) {
		reset(ctrlr, reason);
	} else if ((mail & KW_MAIL_CONNECT) && !ctrlr->leaving) {
		ctrlr->backoff_ms = 0;
		if (ctrlr->phase == KW_PHASE_LIVE)
			reset(ctrlr, "a reset was asked for");
		else if (ctrlr->phase == KW_PHASE_WAITING)
			start_attempt(ctrlr);
	} else if ((mail & KW_MAIL_WAKE) && !ctrlr->leaving && ctrlr->phase == KW_PHASE_WAITING) {
		start_attempt(ctrlr);
	}
	kw_nvme_release(ctrlr);
}

void kw_nvme_ctrlr_init(struct kw_nvme_ctrlr *ctrlr)
{
	/* The service reactor's, until finish(). */
	kw_nvme_hold(ctrlr);
	ctrlr->mail_task.run = read_mail;
	ctrlr->step_timer.expired = step_expired;
	ctrlr->loss_timer.expired = loss_expired;
	ctrlr->leave_timer.expired = leave;
	kw_nvme_admin_init(ctrlr);
}
