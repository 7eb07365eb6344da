/*
 * Authenticating a queue, between its Connect and its first command. A crypto worker does the
 * arithmetic. The queue looks for the result on a timer, because nothing may be posted to a reactor
 * that could be gone by then.
 */
#include "nvme/host.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* What Linux and SPDK ask for. */
#define RECEIVE_SIZE 4096
#define POLL_MS 1
#define FAILURE_FORMAT "authentication failed: %s"

/* The queue and a worker share it, and whichever lets go last frees it. */
struct job {
	atomic_uint holders;
	struct kw_task task;
	struct kw_dhchap chap;
	uint8_t received[KW_DHCHAP_MESSAGE_MAX];
};

/* It lasts as long as its queue, as a command's data must. */
struct kw_nvme_auth {
	struct kw_nvme_command command;
	struct kw_timer timer;
	struct job *job;
	uint8_t wire[RECEIVE_SIZE];
};

static void release_job(struct job *job)
{
	if (atomic_fetch_sub(&job->holders, 1) != 1)
		return;
	kw_dhchap_end(&job->chap);
	free(job);
}

/* Linux often hangs up before its Failure message has left, or before it has confirmed ours. */
void kw_nvme_auth_explain(const struct kw_nvme_queue *queue, enum kw_nvme_ending ending,
			  char reason[KW_NVME_REASON_SIZE])
{
	const struct job *job = queue->auth ? queue->auth->job : NULL;
	size_t used = strlen(reason);

	if (!job)
		return;
	if (job->holders == 1 && job->chap.step == KW_DHCHAP_FAILED)
		snprintf(reason, KW_NVME_REASON_SIZE, FAILURE_FORMAT, job->chap.failure);
	else if (ending == KW_ENDED_BY_PEER)
		snprintf(reason + used, KW_NVME_REASON_SIZE - used,
			 " during authentication; a key may be wrong");
}

void kw_nvme_auth_stop(struct kw_nvme_queue *queue)
{
	struct kw_nvme_auth *auth = queue->auth;

	if (!auth || !auth->job)
		return;
	kw_timer_stop(&auth->timer);
	release_job(auth->job);
	auth->job = NULL;
}

static void fail(struct kw_nvme_queue *queue, const char *cause)
{
	kw_nvme_queue_fail(queue, KW_ENDED_BY_US, FAILURE_FORMAT, cause);
}

static void issue(struct kw_nvme_queue *queue, uint8_t type, uint32_t length, kw_nvme_then *then)
{
	struct kw_nvme_auth *auth = queue->auth;

	auth->command = (struct kw_nvme_command){
		.queue = queue,
		.cmd = {.opcode = nvme_admin_fabrics, .fctype = type},
		.data = {auth->wire, length},
		.then = then,
	};
	auth->command.cmd.cdw10 = KW_DHCHAP_PROTOCOL;
	auth->command.cmd.cdw11 = length;
	queue->dial_deadline_ms = queue->clock_ms + queue->options->connect_timeout_ms;
	kw_nvme_send(&auth->command);
}

static void take_on_worker(struct kw_task *task)
{
	struct job *job = KW_CONTAINER_OF(task, struct job, task);

	/* Or queues that time out and dial again could add work faster than it is done. */
	if (job->holders > 1)
		kw_dhchap_host_take(&job->chap, job->received, sizeof(job->received));
	release_job(job);
}

static void received(struct kw_nvme_command *command, kw_status status)
{
	struct kw_nvme_auth *auth = command->queue->auth;
	struct job *job = auth->job;

	if (status != NVME_SC_SUCCESS) {
		fail(command->queue, kw_status_name(status));
		return;
	}
	memcpy(job->received, auth->wire, sizeof(job->received));
	job->holders++;
	kw_crypto_workers_post(&job->task);
	kw_timer_start(&auth->timer, kw_ticks_from_ms(POLL_MS));
}

static void sent(struct kw_nvme_command *command, kw_status status)
{
	struct kw_nvme_queue *queue = command->queue;
	const struct kw_dhchap *chap = &queue->auth->job->chap;

	if (chap->step == KW_DHCHAP_FAILED) {
		fail(queue, chap->failure);
	} else if (status != NVME_SC_SUCCESS) {
		fail(queue, kw_status_name(status));
	} else if (chap->step == KW_DHCHAP_DONE) {
		kw_nvme_auth_stop(queue);
		kw_nvme_queue_ready(queue);
	} else {
		memset(queue->auth->wire, 0, RECEIVE_SIZE);
		issue(queue, nvme_fabrics_type_auth_receive, RECEIVE_SIZE, received);
	}
}

static void send_message(struct kw_nvme_queue *queue)
{
	struct kw_nvme_auth *auth = queue->auth;
	const struct kw_dhchap *chap = &auth->job->chap;

	memcpy(auth->wire, chap->message, chap->message_length);
	if (chap->message_length > 0)
		issue(queue, nvme_fabrics_type_auth_send, chap->message_length, sent);
	else
		sent(&auth->command, NVME_SC_SUCCESS);
}

static void look_for_result(struct kw_timer *timer)
{
	struct kw_nvme_auth *auth = KW_CONTAINER_OF(timer, struct kw_nvme_auth, timer);

	if (auth->job->holders > 1)
		kw_timer_start(timer, kw_ticks_from_ms(POLL_MS));
	else
		send_message(auth->command.queue);
}

static void begin(struct kw_nvme_queue *queue, const struct kw_dhchap_credentials *credentials)
{
	const struct kw_nvme_options *options = queue->options;

	if (!queue->auth)
		queue->auth = calloc(1, sizeof(*queue->auth));
	struct job *job = queue->auth ? calloc(1, sizeof(*job)) : NULL;

	if (!job) {
		fail(queue, "there is no memory");
		return;
	}
	job->holders = 1;
	job->task.run = take_on_worker;
	memcpy(job->chap.hostnqn, options->id.hostnqn, sizeof(job->chap.hostnqn));
	memcpy(job->chap.subnqn, options->id.subnqn, sizeof(job->chap.subnqn));
	kw_dhchap_credentials_copy(&job->chap.credentials, credentials);
	kw_dhchap_host_begin(&job->chap);
	queue->auth->job = job;
	queue->auth->timer.expired = look_for_result;
	send_message(queue);
}

void kw_nvme_authenticate(struct kw_nvme_queue *queue, uint32_t connect_result)
{
	struct kw_nvme_options options;

	kw_nvme_copy_options(queue->ctrlr, &options);
	/* Discovery only names subsystems, and each of those must prove the key itself. */
	bool we_insist = options.dhchap.ctrlr_key && !queue->ctrlr->is_discovery;

	if (connect_result & KW_CONNECT_NEEDS_SECURE_CHANNEL)
		fail(queue, "the target wants TLS set up by authentication, which Keelway lacks");
	else if (!(connect_result & KW_CONNECT_NEEDS_AUTHENTICATION) && !we_insist)
		kw_nvme_queue_ready(queue);
	else if (!options.dhchap.key)
		kw_nvme_queue_fail(queue, KW_ENDED_BY_US,
				   "the target requires authentication; give dhchap_key");
	else
		begin(queue, &options.dhchap);
	kw_dhchap_credentials_release(&options.dhchap);
}

int kw_nvme_auth_prepare(const struct kw_nvme_ctrlr *ctrlr,
			 const struct kw_dhchap_credentials *keys, struct kw_error *err)
{
	if (kw_dhchap_check_keys(keys->key, keys->ctrlr_key, err) < 0)
		return -1;
	if (!keys->key)
		return 0;
	if (ctrlr->transport->drive)
		return kw_fail(err, -EINVAL, "dhchap_key is for fabrics; a drive does not use it");
	return kw_crypto_workers_start(err);
}

void kw_nvme_copy_options(struct kw_nvme_ctrlr *ctrlr, struct kw_nvme_options *options)
{
	pthread_mutex_lock(&ctrlr->mutex);
	*options = ctrlr->options;
	options->starts_dormant = ctrlr->is_dormant;
	kw_dhchap_credentials_copy(&options->dhchap, &ctrlr->options.dhchap);
	pthread_mutex_unlock(&ctrlr->mutex);
}

int kw_nvme_set_keys(struct kw_nvme_ctrlr *ctrlr, const struct kw_dhchap_credentials *keys,
		     struct kw_error *err)
{
	if (kw_nvme_auth_prepare(ctrlr, keys, err) < 0)
		return -1;
	pthread_mutex_lock(&ctrlr->mutex);
	kw_dhchap_replace_keys(&ctrlr->options.dhchap, keys);
	pthread_mutex_unlock(&ctrlr->mutex);
	return 0;
}
