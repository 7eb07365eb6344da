/*
 * Authentication Send and Receive. A message goes from the reactor to control code, which has the
 * keys, then to a crypto worker, and back the same way.
 *
 * Anyone can give a host's NQN in Connect. So until a queue has proven the key it does not own its
 * queue ID, and its failure ends nothing but itself.
 */
#include "nvmf/auth.h"

#include <stdlib.h>
#include <string.h>

#define MAX_UNPROVEN_QUEUES 1024
/* A transaction takes five. More could only tie up buffers. */
#define MAX_COMMANDS_WHILE_CONFINED 8
/* After a failure: for the host to ask for the Failure message, and for that to reach it. */
#define FAILURE_FETCH_MS 2000
#define FAILURE_DELIVERY_MS 200

struct kw_queue_auth {
	bool is_with_worker; /* Which then owns `chap`. */
	struct kw_dhchap chap;
	/* What may be shown meanwhile. */
	const char *state;
	uint8_t hash;
	uint8_t group;
};

struct kw_dhchap_policy kw_auth_policy;

static struct kw_queue_list unproven = TAILQ_HEAD_INITIALIZER(unproven);
static unsigned int unproven_count;

static struct kw_host_keys keys_for(const struct kw_nvmf_ctrlr *ctrlr)
{
	const struct kw_allowed_host *host = kw_host_find(ctrlr->subsystem, ctrlr->hostnqn);

	return host ? host->keys : (struct kw_host_keys){0};
}

static void set_unproven(struct kw_nvmf_queue *queue, bool is_unproven)
{
	if (queue->is_unproven)
		TAILQ_REMOVE(&unproven, queue, unproven_link);
	if (is_unproven)
		TAILQ_INSERT_TAIL(&unproven, queue, unproven_link);
	unproven_count += is_unproven - queue->is_unproven;
	queue->is_unproven = is_unproven;
}

void kw_auth_make_room(void)
{
	static struct kw_place places[MAX_UNPROVEN_QUEUES];
	struct kw_nvmf_queue *queue;
	size_t count = 0;

	if (unproven_count < MAX_UNPROVEN_QUEUES)
		return;
	TAILQ_FOREACH(queue, &unproven, unproven_link) {
		if (count < KW_COUNT_OF(places))
			places[count++] = (struct kw_place){&queue->peer, queue};
	}
	count = kw_places_choose_losers(places, count);
	for (size_t i = 0; i < count; i++)
		kw_nvmf_queue_disconnect(
			places[i].holder,
			"its host has too many queues that have yet to authenticate");
}

bool kw_auth_prepare(struct kw_nvmf_queue *queue, const struct kw_nvmf_ctrlr *ctrlr)
{
	bool has_key = keys_for(ctrlr).of[KW_HOST_DHCHAP_KEY];

	if (has_key && unproven_count >= MAX_UNPROVEN_QUEUES)
		return false;
	set_unproven(queue, has_key);
	return true;
}

void kw_auth_forget(struct kw_nvmf_queue *queue)
{
	set_unproven(queue, false);
	if (queue->auth)
		kw_dhchap_end(&queue->auth->chap);
	free(queue->auth);
	queue->auth = NULL;
}

/* SPDK's names, which are those of the next message. */
static const char *state_name(const struct kw_dhchap *chap)
{
	bool has_message = chap->message_length > 0;

	switch (chap->step) {
	case KW_DHCHAP_REPLY:
		return has_message ? "challenge" : "reply";
	case KW_DHCHAP_SUCCESS2:
		return has_message ? "success1" : "success2";
	case KW_DHCHAP_DONE:
		return has_message ? "success1" : "completed";
	case KW_DHCHAP_FAILED:
		return has_message ? "failure1" : "error";
	default:
		return "negotiate";
	}
}

void kw_auth_describe(const struct kw_nvmf_queue *queue, json_t *entry)
{
	const struct kw_queue_auth *auth = queue->auth;
	bool is_agreed = auth && auth->hash != 0;

	if (!auth && !queue->is_unproven)
		return;
	if (queue->is_unproven && queue->ctrlr->admin)
		json_object_set_new(entry, "state", json_string("authenticating"));
	json_object_set_new(
		entry, "auth",
		json_pack("{ss ss ss}", "state", auth ? auth->state : "negotiate", "digest",
			  is_agreed ? kw_dhchap_hash_name(auth->hash) : "unknown", "dhgroup",
			  is_agreed ? kw_dhchap_group_name(auth->group) : "unknown"));
}

/* Live upgrades */

bool kw_auth_is_unfinished(const struct kw_nvmf_queue *queue)
{
	const struct kw_queue_auth *auth = queue->auth;

	return auth && (auth->is_with_worker || auth->chap.step != KW_DHCHAP_DONE ||
			auth->chap.message_length > 0);
}

struct kw_auth_outcome kw_auth_outcome_of(const struct kw_nvmf_queue *queue)
{
	return (struct kw_auth_outcome){
		.is_unproven = queue->is_unproven,
		.hash = queue->auth ? queue->auth->hash : 0,
		.group = queue->auth ? queue->auth->group : 0,
	};
}

bool kw_auth_inherit(struct kw_nvmf_queue *queue, const struct kw_auth_outcome *outcome)
{
	set_unproven(queue, outcome->is_unproven);
	if (outcome->hash == 0)
		return true;
	queue->auth = malloc(sizeof(*queue->auth));
	if (!queue->auth)
		return false;
	*queue->auth = (struct kw_queue_auth){
		.chap.step = KW_DHCHAP_DONE,
		.hash = outcome->hash,
		.group = outcome->group,
	};
	queue->auth->state = state_name(&queue->auth->chap);
	return true;
}

/* Outcomes */

static void admit_on_reactor(void *queue)
{
	kw_queue_admit(queue);
}

static void await_fetch(void *queue)
{
	kw_queue_confine(queue, FAILURE_FETCH_MS);
}

static void await_delivery(void *queue)
{
	kw_queue_confine(queue, FAILURE_DELIVERY_MS);
}

static void admit(struct kw_nvmf_queue *queue)
{
	if (kw_ctrlr_has_queue(queue->ctrlr, queue->qid)) {
		kw_nvmf_queue_disconnect(queue, "another queue authenticated with its ID first");
		return;
	}
	set_unproven(queue, false);
	kw_reactor_call(queue->group->reactor, admit_on_reactor, queue);
}

static void log_failure(const struct kw_nvmf_queue *queue)
{
	const struct kw_dhchap *chap = &queue->auth->chap;
	char peer[KW_ADDRESS_TEXT_SIZE];

	kw_log(KW_LOG_WARNING, "Queue %u of host %s at %s on %s failed to authenticate: %s",
	       queue->qid, chap->hostnqn, kw_address_format(&queue->peer, peer), chap->subnqn,
	       chap->failure);
}

/* After each command. */
static void follow_transaction(struct kw_nvmf_queue *queue)
{
	struct kw_queue_auth *auth = queue->auth;
	struct kw_dhchap *chap = &auth->chap;
	bool has_message = chap->message_length > 0;

	auth->state = state_name(chap);
	auth->hash = chap->hash;
	auth->group = chap->group;
	if (chap->step == KW_DHCHAP_DONE || chap->step == KW_DHCHAP_FAILED)
		kw_dhchap_end(chap);
	if (chap->step == KW_DHCHAP_FAILED)
		kw_reactor_call(queue->group->reactor, has_message ? await_fetch : await_delivery,
				queue);
	else if (chap->step == KW_DHCHAP_DONE && !has_message && queue->is_unproven)
		admit(queue);
}

/* Send */

static void complete_on_reactor(struct kw_task *task)
{
	struct kw_req *req = KW_CONTAINER_OF(task, struct kw_req, task);

	kw_req_complete(req, req->status);
}

static void complete(struct kw_req *req, kw_status status)
{
	req->status = status;
	req->task.run = complete_on_reactor;
	kw_post(req->queue->group->reactor, &req->task);
}

static void finish_send(struct kw_task *task)
{
	struct kw_req *req = KW_CONTAINER_OF(task, struct kw_req, task);
	struct kw_nvmf_queue *queue = req->queue;

	queue->auth->is_with_worker = false;
	kw_dhchap_credentials_release(&queue->auth->chap.credentials);
	if (queue->auth->chap.step == KW_DHCHAP_FAILED)
		log_failure(queue);
	follow_transaction(queue);
	/* A refusal is told by the next message, not by this status. */
	complete(req, NVME_SC_SUCCESS);
}

static void take_on_worker(struct kw_task *task)
{
	struct kw_req *req = KW_CONTAINER_OF(task, struct kw_req, task);

	kw_dhchap_ctrlr_take(&req->queue->auth->chap, req->data.iov_base, req->data.iov_len);
	task->run = finish_send;
	kw_control_post(task);
}

static bool is_negotiate(const struct kw_req *req)
{
	return req->data.iov_len >= 2 && kw_is_all_zeros(req->data.iov_base, 2);
}

/* Gives the queue a transaction that can take a message. */
static kw_status find_transaction(struct kw_nvmf_queue *queue, bool may_restart)
{
	struct kw_queue_auth *auth = queue->auth;

	if (auth && (auth->is_with_worker || auth->chap.step == KW_DHCHAP_FAILED))
		return KW_BAD_SEQUENCE;
	if (auth && !may_restart &&
	    (auth->chap.step != KW_DHCHAP_DONE || auth->chap.message_length > 0))
		return NVME_SC_SUCCESS;
	if (auth)
		kw_dhchap_end(&auth->chap);
	else
		auth = malloc(sizeof(*auth));
	if (!auth)
		return NVME_SC_INTERNAL;
	*auth = (struct kw_queue_auth){.state = "negotiate"};
	memcpy(auth->chap.hostnqn, queue->ctrlr->hostnqn, sizeof(auth->chap.hostnqn));
	memcpy(auth->chap.subnqn, queue->subsystem->options.nqn, sizeof(auth->chap.subnqn));
	queue->auth = auth;
	return NVME_SC_SUCCESS;
}

static void begin_send(struct kw_task *task)
{
	struct kw_req *req = KW_CONTAINER_OF(task, struct kw_req, task);
	struct kw_nvmf_queue *queue = req->queue;
	struct kw_error err;
	kw_status status = NVME_SC_ABORT_QUEUE;

	/* A host that has proven itself may abandon a transaction, and begin another. */
	if (queue->ctrlr->admin)
		status = find_transaction(queue, !queue->is_unproven && is_negotiate(req));
	if (status == NVME_SC_SUCCESS && kw_crypto_workers_start(&err) < 0) {
		kw_log(KW_LOG_ERROR, "%s", err.message);
		status = NVME_SC_INTERNAL;
	}
	if (status != NVME_SC_SUCCESS) {
		complete(req, status);
		return;
	}
	struct kw_host_keys keys = keys_for(queue->ctrlr);
	const struct kw_dhchap_credentials credentials = {
		.key = keys.of[KW_HOST_DHCHAP_KEY],
		.ctrlr_key = keys.of[KW_HOST_DHCHAP_CTRLR_KEY],
		.policy = kw_auth_policy,
	};

	kw_dhchap_credentials_copy(&queue->auth->chap.credentials, &credentials);
	queue->auth->is_with_worker = true;
	task->run = take_on_worker;
	kw_crypto_workers_post(task);
}

static kw_status send_message(struct kw_req *req)
{
	req->task = (struct kw_task){.run = begin_send};
	kw_control_post(&req->task);
	return KW_STATUS_PENDING;
}

/* Receive */

static kw_status receive_message(struct kw_req *req)
{
	struct kw_nvmf_queue *queue = req->queue;
	struct kw_queue_auth *auth = queue->auth;

	if (!auth || auth->is_with_worker || auth->chap.message_length == 0) {
		kw_status status = find_transaction(queue, false);

		if (status != NVME_SC_SUCCESS)
			return status;
		kw_dhchap_ctrlr_fail_unasked(&queue->auth->chap);
		log_failure(queue);
		follow_transaction(queue);
	}
	struct kw_dhchap *chap = &queue->auth->chap;

	if (req->data.iov_len < chap->message_length)
		return KW_BAD_FIELD;
	memcpy(req->data.iov_base, chap->message, chap->message_length);
	chap->message_length = 0;
	follow_transaction(queue);
	return NVME_SC_SUCCESS;
}

/* On the reactor. */
static kw_status check_command(struct kw_req *req)
{
	struct kw_nvmf_queue *queue = req->queue;
	size_t length = req->data.iov_len;

	if ((req->cmd.cdw10 & ~0xffU) != KW_DHCHAP_PROTOCOL || req->cmd.cdw11 != length ||
	    length == 0 || length > KW_ADMIN_CAPSULE_DATA)
		return KW_BAD_FIELD;
	if (queue->state != KW_QUEUE_AUTHENTICATING)
		return NVME_SC_SUCCESS;
	if (queue->confined_commands == MAX_COMMANDS_WHILE_CONFINED)
		return KW_BAD_SEQUENCE;
	queue->confined_commands++;
	return NVME_SC_SUCCESS;
}

const struct kw_command kw_auth_send_command = {.check = check_command, .execute = send_message};
const struct kw_command kw_auth_receive_command = {
	.check = check_command,
	.control = receive_message,
};
