/* The target's steps in a live upgrade. */
#include "handover/steps.h"
#include "nvmf/auth.h"
#include "nvmf/handover/handover.h"
#include "nvmf/handover/requests.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#define AUTHENTICATION_PATIENCE_MS 1000
/* Every host waits during this one. */
#define PAUSE_PATIENCE_MS 2000
#define POLL_MS 1

static atomic_bool are_queues_offered;

struct kw_queue_list kw_inherited_queues = TAILQ_HEAD_INITIALIZER(kw_inherited_queues);

struct census {
	unsigned int count;
	char example[KW_NQN_MAX + 1]; /* The subsystem of a queue that is not counted. */
};

/* kw_control_wait() alone would not notice what only a reactor has done. */
static bool poll_until(bool (*done)(void *arg), void *arg, uint32_t timeout_ms)
{
	uint64_t deadline = kw_ticks() + kw_ticks_from_ms(timeout_ms);

	while (!kw_control_wait(done, arg, POLL_MS)) {
		if (kw_ticks() >= deadline)
			return false;
	}
	return true;
}

/* Winding down */

static void close_if_bound(struct kw_nvmf_queue *queue, void *unused)
{
	if (!queue->can_be_handed_over && !queue->ctrlr)
		kw_nvmf_queue_close(queue);
}

/* A controller's queues have one transport, and are all under TLS or none is. */
static void end_bound_controllers(void)
{
	struct kw_subsystem *subsystem;
	struct kw_nvmf_ctrlr *ctrlr;

	/* First, so that none of them becomes a controller. */
	kw_visit_queues(close_if_bound, NULL);
	TAILQ_FOREACH(subsystem, &kw_target.subsystems, link) {
		TAILQ_FOREACH(ctrlr, &subsystem->ctrlrs, link) {
			if (!ctrlr->admin || ctrlr->admin->can_be_handed_over)
				continue;
			kw_handover_remark(
				"Controller %u of %s uses %s, so host %s has to reconnect",
				ctrlr->cntlid, subsystem->options.nqn,
				ctrlr->admin->tls_serial ? "TLS" : ctrlr->transport->ops->name,
				ctrlr->hostnqn);
			kw_ctrlr_end(ctrlr, "it cannot be handed over");
		}
	}
}

static bool has_any_queue(bool (*matches)(const struct kw_nvmf_queue *queue))
{
	const struct kw_subsystem *subsystem;
	const struct kw_nvmf_ctrlr *ctrlr;
	const struct kw_nvmf_queue *queue;

	TAILQ_FOREACH(subsystem, &kw_target.subsystems, link) {
		TAILQ_FOREACH(ctrlr, &subsystem->ctrlrs, link) {
			TAILQ_FOREACH(queue, &ctrlr->queues, ctrlr_link) {
				if (matches(queue))
					return true;
			}
		}
	}
	return false;
}

static bool is_bound(const struct kw_nvmf_queue *queue)
{
	return !queue->can_be_handed_over;
}

static bool is_authenticating(const struct kw_nvmf_queue *queue)
{
	return queue->is_unproven || kw_auth_is_unfinished(queue);
}

static bool have_bound_queues_drained(void *unused)
{
	return !has_any_queue(is_bound);
}

static bool have_all_authenticated(void *unused)
{
	return !has_any_queue(is_authenticating);
}

static bool are_transactions_over(void *unused)
{
	return !has_any_queue(kw_auth_is_unfinished);
}

static int wind_down(struct kw_error *err)
{
	end_bound_controllers();
	if (!kw_control_wait(have_bound_queues_drained, NULL, KW_DRAIN_TIMEOUT_MS))
		return kw_fail(err, -ETIMEDOUT,
			       "a disk has not finished the I/O of a closed NVMe-oF controller "
			       "within %u ms",
			       KW_DRAIN_TIMEOUT_MS);
	kw_control_wait(have_all_authenticated, NULL, AUTHENTICATION_PATIENCE_MS);
	return 0;
}

/* Pausing */

static void settle(struct kw_nvmf_queue *queue, void *arg)
{
	struct census *census = arg;

	if (!queue->can_be_handed_over) {
		kw_nvmf_queue_close(queue);
		return;
	}
	kw_queue_pause(queue);
	if (!kw_queue_is_at_rest(queue)) {
		if (queue->ctrlr)
			memcpy(census->example, queue->subsystem->options.nqn, KW_NQN_MAX);
	} else if (kw_auth_is_unfinished(queue)) {
		kw_nvmf_queue_fail(queue, "its authentication is not over, and an upgrade begins");
	} else {
		census->count++;
	}
}

/* A queue that has closed is in use until its writes have ended. */
static bool are_all_at_rest(void *arg)
{
	struct census *census = arg;

	*census = (struct census){0};
	kw_visit_queues(settle, census);
	return census->count == kw_target.queues_in_use;
}

static int pause_queues(struct kw_error *err)
{
	struct census census;

	/* One may have begun while the other parts wound down. */
	kw_control_wait(are_transactions_over, NULL, AUTHENTICATION_PATIENCE_MS);
	kw_paused_at_ticks = kw_ticks();
	if (poll_until(are_all_at_rest, &census, PAUSE_PATIENCE_MS))
		return 0;
	return kw_fail(err, -ETIMEDOUT, "a disk of %s has not finished its I/O within %u ms",
		       census.example[0] ? census.example : "a closed NVMe-oF queue",
		       PAUSE_PATIENCE_MS);
}

static void resume_queue(struct kw_nvmf_queue *queue, void *unused)
{
	kw_queue_resume(queue);
}

static void resume(void)
{
	are_queues_offered = false;
	kw_visit_queues(resume_queue, NULL);
}

static void stop_deadline(struct kw_nvmf_queue *queue, void *unused)
{
	kw_timer_stop(&queue->deadline);
}

static void let_go(pid_t successor)
{
	kw_visit_queues(stop_deadline, NULL);
}

/* Packing */

bool kw_nvmf_queues_are_offered(void)
{
	return are_queues_offered;
}

struct packed_queues {
	struct kw_packing *packing;
	json_t *queues;
	json_t *ctrlrs; /* By key_of(). */
};

struct ctrlr_key {
	char text[sizeof("0x") + 2 * sizeof(void *)];
};

static struct ctrlr_key key_of(const struct kw_nvmf_ctrlr *ctrlr)
{
	struct ctrlr_key key;

	snprintf(key.text, sizeof(key.text), "%p", (const void *)ctrlr);
	return key;
}

/* A controller too is packed on its reactor, where its keep-alive time may run out any time. */
static void pack_queue(struct kw_nvmf_queue *queue, void *arg)
{
	const struct packed_queues *packed = arg;

	if (!kw_queue_is_at_rest(queue))
		return;
	kw_append(packed->packing, packed->queues, kw_queue_pack(packed->packing, queue));
	if (kw_queue_is_admin(queue))
		kw_put(packed->packing, packed->ctrlrs, key_of(queue->ctrlr).text,
		       kw_ctrlr_pack(packed->packing, queue->ctrlr));
}

/* In their order, which decides the one that a Reservation Report names for a host. */
static void list_ctrlrs(const struct packed_queues *packed, json_t *list)
{
	const struct kw_subsystem *subsystem;
	const struct kw_nvmf_ctrlr *ctrlr;

	TAILQ_FOREACH(subsystem, &kw_target.subsystems, link) {
		TAILQ_FOREACH(ctrlr, &subsystem->ctrlrs, link)
			kw_append(packed->packing, list,
				  json_incref(json_object_get(packed->ctrlrs, key_of(ctrlr).text)));
	}
}

/* False unless every queue is at rest. */
static bool pack_queues_and_ctrlrs(struct kw_packing *packing, json_t *content)
{
	struct packed_queues packed = {
		.packing = packing,
		.queues = kw_put(packing, content, "queues", json_array()),
		.ctrlrs = json_object(),
	};

	are_queues_offered = true;
	kw_visit_queues(pack_queue, &packed);
	bool is_whole = json_array_size(packed.queues) == kw_target.queues_in_use;

	if (is_whole)
		list_ctrlrs(&packed, kw_put(packing, content, "controllers", json_array()));
	json_decref(packed.ctrlrs);
	return is_whole;
}

static json_t *pack(struct kw_parcel *parcel, struct kw_error *err)
{
	if (TAILQ_EMPTY(&kw_target.transports))
		return json_null();
	json_t *content = json_object();
	struct kw_packing *packing = &(struct kw_packing){.parcel = parcel};
	/* In this order, a stall between the two clocks can only shorten a time limit. */
	uint64_t now_us = kw_channel_now_us();
	uint64_t paused_us = kw_ticks_to_ns(kw_ticks() - kw_paused_at_ticks) / 1000;

	kw_put_number(packing, content, "paused_at_us", now_us - paused_us);
	kw_target_pack(packing, content);
	bool is_whole = pack_queues_and_ctrlrs(packing, content);

	if (packing->has_failed)
		kw_error_set(err, -ENOMEM, "no memory to hand the NVMe-oF connections over");
	else if (!is_whole)
		kw_error_set(err, -EAGAIN, "an NVMe-oF queue closed during the pause; try again");
	else
		return content;
	json_decref(content);
	return NULL;
}

/* Taking over */

void kw_queue_inherit(struct kw_nvmf_queue *queue)
{
	TAILQ_INSERT_TAIL(&kw_inherited_queues, queue, group_link);
}

static int unpack_pause(const struct kw_unpacking *unpacking, const json_t *content)
{
	/* In this order, for the same reason as in pack(). */
	uint64_t now = kw_ticks();
	uint64_t now_us = kw_channel_now_us();
	uint64_t paused_at_us;

	if (kw_get_number(unpacking, content, "paused_at_us", now_us, &paused_at_us) < 0)
		return -1;
	uint64_t paused_ticks = kw_ticks_from_us(now_us - paused_at_us);

	kw_paused_at_ticks = now - KW_MIN(paused_ticks, now);
	return 0;
}

static int unpack_ctrlrs_and_queues(const struct kw_unpacking *unpacking, const json_t *content)
{
	const json_t *ctrlrs = json_object_get(content, "controllers");
	const json_t *queues = json_object_get(content, "queues");
	size_t admin_count = 0;
	const json_t *packed;
	size_t index;

	json_array_foreach(ctrlrs, index, packed) {
		if (!kw_ctrlr_unpack(unpacking, packed)) {
			kw_error_prefix(unpacking->err, "controllers[%zu]", index);
			return -1;
		}
	}
	json_array_foreach(queues, index, packed) {
		struct kw_nvmf_queue *queue = kw_queue_unpack(unpacking, packed);

		if (!queue) {
			kw_error_prefix(unpacking->err, "queues[%zu]", index);
			return -1;
		}
		admin_count += kw_queue_is_admin(queue);
	}
	kw_ctrlr_forget_unpacked();
	if (admin_count != json_array_size(ctrlrs))
		return kw_fail(unpacking->err, -EPROTO, "a controller has no admin queue");
	return 0;
}

static int unpack(json_t *content, struct kw_parcel *parcel, struct kw_error *err)
{
	const struct kw_unpacking unpacking = {.parcel = parcel, .err = err};

	if (unpack_pause(&unpacking, content) < 0 ||
	    unpack_ctrlrs_and_queues(&unpacking, content) < 0 ||
	    kw_target_unpack(&unpacking, content) < 0)
		return -1;
	return 0;
}

static void start_group(void *group)
{
	struct kw_nvmf_queue *queue;
	struct kw_nvmf_queue *next;

	TAILQ_FOREACH_SAFE(queue, &kw_inherited_queues, group_link, next) {
		if (queue->group != group)
			continue;
		TAILQ_REMOVE(&kw_inherited_queues, queue, group_link);
		kw_queue_reopen(queue);
		kw_queue_resume(queue);
	}
}

static void start(void)
{
	while (!TAILQ_EMPTY(&kw_inherited_queues)) {
		struct kw_group *group = TAILQ_FIRST(&kw_inherited_queues)->group;

		kw_reactor_call(group->reactor, start_group, group);
	}
}

static struct kw_handover_part nvmf_part = {
	.name = "nvmf",
	.rank = KW_RANK_FRONT_ENDS,
	.wind_down = wind_down,
	.pause = pause_queues,
	.pack = pack,
	.resume = resume,
	.let_go = let_go,
	.unpack = unpack,
	.start = start,
};

KW_HANDOVER_REGISTER(nvmf_part)
