/* Requests that their queue cannot serve: how long they wait, and when another path gets them. */
#include "nvme/host.h"

static uint64_t ms_since(uint64_t ticks)
{
	return ticks && kw_now() > ticks ? kw_ticks_to_ns(kw_now() - ticks) / 1000000 : 0;
}

uint64_t kw_nvme_patience_ms(const struct kw_nvme_options *options)
{
	if (options->fast_io_fail_sec)
		return options->fast_io_fail_sec * 1000ULL;
	if (options->loss_timeout_sec < 0)
		return UINT64_MAX;
	return options->loss_timeout_sec ? options->loss_timeout_sec * 1000ULL
					 : options->io_timeout_ms;
}

uint64_t kw_nvme_away_ms(const struct kw_nvme_ctrlr *ctrlr)
{
	return ms_since(ctrlr->away_since_ticks);
}

/* How long a request waits for an ANA state to end. */
static uint64_t ana_patience_ms(const struct kw_nvme_queue *queue, uint8_t state)
{
	uint64_t patience_ms = kw_nvme_patience_ms(queue->options);

	if (state == NVME_ANA_STATE_PERSISTENT_LOSS)
		return 0;
	if (state != NVME_ANA_STATE_CHANGE)
		return patience_ms;
	if (patience_ms == UINT64_MAX)
		patience_ms = queue->options->io_timeout_ms;
	return KW_MAX(patience_ms, queue->session.transition_ms);
}

static bool has_namespace(const struct kw_nvme_queue *queue, const struct kw_nvme_ns *ns)
{
	return ns->incarnation ==
	       atomic_load_explicit(&queue->ctrlr->incarnations[ns->place], memory_order_relaxed);
}

enum kw_nvme_access kw_nvme_access(const struct kw_nvme_queue *queue, const struct kw_nvme_ns *ns)
{
	uint8_t state = kw_nvme_ana_state(queue->ctrlr, ns);

	if (!kw_nvme_queue_is_connected(queue) || !has_namespace(queue, ns))
		return KW_ACCESS_NONE;
	if (state == 0 || state == NVME_ANA_STATE_OPTIMIZED)
		return KW_ACCESS_OPTIMIZED;
	return state == NVME_ANA_STATE_NONOPTIMIZED ? KW_ACCESS_NON_OPTIMIZED : KW_ACCESS_NONE;
}

bool kw_nvme_is_worth_waiting(struct kw_nvme_queue *queue, const struct kw_nvme_ns *ns,
			      uint64_t blocked_since_ticks)
{
	struct kw_nvme_ctrlr *ctrlr = queue->ctrlr;

	if (!has_namespace(queue, ns))
		return false;
	if (kw_nvme_queue_is_connected(queue))
		return ms_since(blocked_since_ticks) <
		       ana_patience_ms(queue, kw_nvme_ana_state(ctrlr, ns));
	pthread_mutex_lock(&ctrlr->mutex);
	bool may_return = ctrlr->info.state != KW_NVME_GONE &&
			  kw_nvme_away_ms(ctrlr) < kw_nvme_patience_ms(queue->options);

	pthread_mutex_unlock(&ctrlr->mutex);
	return may_return;
}

/* Keeps new I/O away until the service reactor has read what `mail` asks for. */
static void shun_until_read(struct kw_nvme_queue *queue, const struct kw_nvme_ns *ns, uint8_t state,
			    enum kw_nvme_mail mail)
{
	struct kw_nvme_ctrlr *ctrlr = queue->ctrlr;

	if (has_namespace(queue, ns))
		ctrlr->ana_states[ns->place] = state;
	pthread_mutex_lock(&ctrlr->mutex);
	if (ctrlr->epoch != 0)
		kw_nvme_send_mail(ctrlr, mail);
	pthread_mutex_unlock(&ctrlr->mutex);
}

bool kw_nvme_note_blocked(struct kw_nvme_queue *queue, struct kw_nvme_request *request,
			  kw_status code)
{
	uint8_t state = NVME_ANA_STATE_CHANGE;

	if (code == KW_STATUS_PATH(NVME_SC_ANA_PERSISTENT_LOSS))
		state = NVME_ANA_STATE_PERSISTENT_LOSS;
	else if (code == KW_STATUS_PATH(NVME_SC_ANA_INACCESSIBLE))
		state = NVME_ANA_STATE_INACCESSIBLE;
	shun_until_read(queue, request->ns, state, KW_MAIL_ANA);

	if (request->blocked_since_ticks == 0)
		request->blocked_since_ticks = kw_now();
	return ms_since(request->blocked_since_ticks) < ana_patience_ms(queue, state);
}

static void park(struct kw_nvme_queue *queue, struct kw_nvme_request *request)
{
	TAILQ_INSERT_TAIL(&queue->parked, request, link);
	kw_defer(&queue->pump, KW_STAGE_SUBMIT);
}

bool kw_nvme_divert(struct kw_nvme_queue *queue, struct kw_nvme_request *request, bool last_chance)
{
	struct kw_nvme_queue *other = queue->detour ? queue->detour(request, last_chance) : NULL;

	if (!other)
		return false;
	/* Or two paths that each give up on it could pass it back and forth for ever. */
	request->losses += last_chance;
	park(other, request);
	return true;
}

bool kw_nvme_divert_missing(struct kw_nvme_queue *queue, struct kw_nvme_request *request)
{
	const struct kw_nvme_ns *ns = request->ns;

	if (!kw_nvme_divert(queue, request, true))
		return false;
	/* Or a path that is still connecting would hand it back until it had no tries left. */
	shun_until_read(queue, ns, NVME_ANA_STATE_INACCESSIBLE, KW_MAIL_RESCAN);
	return true;
}

static void divert_list(struct kw_nvme_queue *queue, struct kw_nvme_requests *list, bool all)
{
	struct kw_nvme_request *request;
	struct kw_nvme_request *next;

	TAILQ_FOREACH_SAFE(request, list, link, next) {
		if ((!all && !request->blames_path) || kw_nvme_is_hopeless(queue, request))
			continue;
		struct kw_nvme_queue *other = queue->detour(request, false);

		if (!other)
			continue;
		TAILQ_REMOVE(list, request, link);
		park(other, request);
	}
}

void kw_nvme_divert_waiting(struct kw_nvme_queue *queue)
{
	bool is_down = queue->state != KW_QUEUE_READY;

	if (!queue->detour)
		return;
	if (is_down)
		divert_list(queue, &queue->parked, true);
	divert_list(queue, &queue->delayed, is_down);
}

void kw_nvme_release_held(struct kw_nvme_queue *queue)
{
	struct kw_nvme_ctrlr *ctrlr = queue->ctrlr;

	pthread_mutex_lock(&ctrlr->mutex);
	bool may_land = kw_nvme_may_still_run(ctrlr, queue->held_epoch);

	pthread_mutex_unlock(&ctrlr->mutex);
	if (may_land)
		return;
	TAILQ_CONCAT(&queue->held, &queue->parked, link);
	TAILQ_CONCAT(&queue->parked, &queue->held, link);
	kw_nvme_fail_waiting(queue, 0);
}

void kw_nvme_queue_set_detour(struct kw_nvme_queue *queue, kw_nvme_detour *detour)
{
	queue->detour = detour;
}

void kw_nvme_queue_revive(struct kw_nvme_queue *queue)
{
	/* In any other state its clock is running. */
	if (queue->state == KW_QUEUE_READY && !kw_nvme_queue_is_connected(queue))
		kw_defer(&queue->pump, KW_STAGE_SUBMIT);
}

bool kw_nvme_queue_is_new(const struct kw_nvme_queue *queue)
{
	return !queue->has_connected && queue->ctrlr->epoch != 0;
}

uint32_t kw_nvme_queue_load(const struct kw_nvme_queue *queue)
{
	/* Or a short queue would look the emptier one however much waited for it. */
	if (queue->free_count == 0)
		return UINT32_MAX;
	return queue->session.depth - queue->free_count;
}

bool kw_nvme_queue_serves(const struct kw_nvme_queue *queue, const struct kw_nvme_ns *ns)
{
	const struct kw_nvme_requests *lists[] = {&queue->parked, &queue->delayed, &queue->held};
	const struct kw_nvme_request *request;

	for (uint16_t i = 0; i < queue->capacity; i++) {
		if (queue->slots[i].request && queue->slots[i].request->ns == ns)
			return true;
	}
	for (size_t i = 0; i < KW_COUNT_OF(lists); i++) {
		TAILQ_FOREACH(request, lists[i], link) {
			if (request->ns == ns)
				return true;
		}
	}
	return false;
}
