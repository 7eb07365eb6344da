/* Commands on a queue: slots, parking, completion and retries. This is the I/O path. */
#include "nvme/host.h"

/* A request that has seen this many connections or paths fail may be what makes them fail. */
#define LOSSES_MAX 5
/* So that a request that timed out is tried once more, whether Abort or a reset ended it. */
#define LOSSES_PER_TIMEOUT (LOSSES_MAX / 2)
#define PATH_RETRY_DELAY_MS 100
#define CRD_SHIFT 11
#define CANCELLED UINT32_MAX

static struct kw_nvme_slot *take_slot(struct kw_nvme_queue *queue, struct kw_nvme_request *request)
{
	struct kw_nvme_slot *slot = &queue->slots[queue->free_slots[--queue->free_count]];

	slot->request = request;
	slot->is_aborting = false;
	if (kw_unlikely(!queue->timer.started))
		kw_nvme_queue_wind_clock(queue);
	return slot;
}

/* A new ID for every use, so that a repeated completion does not end the next command. */
static uint16_t next_cid(const struct kw_nvme_slot *slot)
{
	return slot->cmd.cid + (1U << KW_NVME_SLOT_BITS);
}

void kw_nvme_send(struct kw_nvme_command *command)
{
	struct kw_nvme_queue *queue = command->queue;

	assert(queue->free_count > 0 && command->data.iov_len <= KW_NVME_ADMIN_DATA_MAX);
	struct kw_nvme_slot *slot = take_slot(queue, &command->request);

	command->cmd.cid = next_cid(slot);
	slot->cmd = command->cmd;
	slot->iov = &command->data;
	slot->length = command->data.iov_len;
	slot->deadline_ms = command->timeout_ms ? queue->clock_ms + command->timeout_ms : 0;
	queue->transport->submit(queue, slot);
}

static bool moves_blocks(const struct kw_nvme_request *request)
{
	return request->opcode == nvme_cmd_read || request->opcode == nvme_cmd_write ||
	       request->opcode == nvme_cmd_compare;
}

static void start(struct kw_nvme_queue *queue, struct kw_nvme_request *request)
{
	struct kw_nvme_slot *slot = take_slot(queue, request);
	uint16_t cid = next_cid(slot);

	slot->cmd = (struct kw_nvme_cmd){
		.opcode = request->opcode,
		.cid = cid,
		.nsid = request->ns->nsid,
	};
	slot->iov = request->iov;
	slot->length = moves_blocks(request) ? request->block_count * request->ns->block_size : 0;
	slot->deadline_ms = queue->clock_ms + queue->options->io_timeout_ms;
	if (kw_unlikely(request->opcode == nvme_cmd_dsm)) {
		slot->cmd.cdw11 = NVME_DSMGMT_AD;
		slot->range = (struct nvme_dsm_range){0, request->block_count, request->lba};
		slot->range_iov = (struct iovec){&slot->range, sizeof(slot->range)};
		slot->iov = &slot->range_iov;
		slot->length = sizeof(slot->range);
	} else if (kw_likely(request->opcode != nvme_cmd_flush)) {
		slot->cmd.rw.lba = request->lba;
		slot->cmd.rw.last_block = request->block_count - 1;
		slot->cmd.rw.control = request->control;
	}
	queue->transport->submit(queue, slot);
}

static inline bool is_stale(struct kw_nvme_request *request)
{
	if (request->lease &&
	    kw_ticks() >= atomic_load_explicit(request->lease, memory_order_relaxed))
		request->is_stale = true;
	return request->is_stale;
}

/* Why the request can never be sent, or 0. */
static inline kw_status check(const struct kw_nvme_queue *queue, struct kw_nvme_request *request)
{
	const struct kw_nvme_ns *ns = request->ns;
	const _Atomic uint32_t *current = &queue->ctrlr->incarnations[ns->place];
	bool fits = request->block_count - 1 < KW_NVME_BLOCKS_MAX;

	if (kw_unlikely(ns->incarnation == CANCELLED || is_stale(request)))
		return NVME_SC_ABORT_QUEUE;
	if (kw_unlikely(ns->incarnation != atomic_load_explicit(current, memory_order_relaxed) ||
			ns->unusable))
		return NVME_SC_INVALID_NS | NVME_SC_DNR;
	if (kw_likely(moves_blocks(request)))
		fits &= (uint64_t)request->block_count * ns->block_size <=
			queue->session.max_transfer;
	else if (request->opcode != nvme_cmd_write_zeroes)
		fits = request->opcode == nvme_cmd_flush || request->opcode == nvme_cmd_dsm;
	return fits ? NVME_SC_SUCCESS : NVME_SC_INVALID_FIELD | NVME_SC_DNR;
}

bool kw_nvme_queue_is_connected(const struct kw_nvme_queue *queue)
{
	return atomic_load_explicit(&queue->ready_epoch, memory_order_relaxed) ==
	       atomic_load_explicit(&queue->ctrlr->epoch, memory_order_relaxed);
}

void kw_nvme_submit(struct kw_nvme_queue *queue, struct kw_nvme_request *request)
{
	request->blocked_since_ticks = 0;
	request->failures = 0;
	request->losses = 0;
	request->paths_tried = 0;
	request->is_stale = false;
	if (kw_likely(queue->free_count > 0 && TAILQ_EMPTY(&queue->parked) &&
		      kw_nvme_queue_is_connected(queue) && check(queue, request) == 0)) {
		start(queue, request);
		return;
	}
	TAILQ_INSERT_TAIL(&queue->parked, request, link);
	kw_defer(&queue->pump, KW_STAGE_SUBMIT);
}

void kw_nvme_dispatch(struct kw_nvme_queue *queue)
{
	while (queue->free_count > 0 && !TAILQ_EMPTY(&queue->parked)) {
		struct kw_nvme_request *request = TAILQ_FIRST(&queue->parked);

		if (kw_unlikely(check(queue, request) != 0)) {
			kw_nvme_fail_waiting(queue, 0);
			kw_defer(&queue->pump, KW_STAGE_SUBMIT);
			return;
		}
		TAILQ_REMOVE(&queue->parked, request, link);
		start(queue, request);
	}
}

bool kw_nvme_is_hopeless(const struct kw_nvme_queue *queue, const struct kw_nvme_request *request)
{
	return request->losses > LOSSES_MAX && queue->options->retry_count >= 0;
}

void kw_nvme_blame(struct kw_nvme_request *request)
{
	request->losses += LOSSES_PER_TIMEOUT;
}

static bool is_ana_status(const struct kw_nvme_queue *queue, kw_status code)
{
	return queue->session.transition_ms != 0 &&
	       code >= KW_STATUS_PATH(NVME_SC_ANA_PERSISTENT_LOSS) &&
	       code <= KW_STATUS_PATH(NVME_SC_ANA_TRANSITION);
}

/* Keeps a failed request for another try, if its status and its count allow one. */
static bool retry(struct kw_nvme_queue *queue, struct kw_nvme_request *request, kw_status status)
{
	kw_status code = kw_status_code(status);
	uint32_t delay_ms = queue->session.retry_delay_ms[(status & NVME_SC_CRD) >> CRD_SHIFT];
	int32_t allowed = queue->options->retry_count;

	if (code == NVME_SC_INVALID_NS && request->losses < LOSSES_MAX &&
	    kw_nvme_divert_missing(queue, request))
		return true;
	/* Only we can have asked a drive to abort. */
	if ((status & NVME_SC_DNR) || (code == NVME_SC_ABORT_REQ && !queue->transport->drive) ||
	    code == KW_STATUS_MEDIA(NVME_SC_COMPARE_FAILED) || code == NVME_SC_RESERVATION_CONFLICT)
		return false;
	request->blames_path = code == NVME_SC_ABORT_REQ || code == NVME_SC_ABORT_QUEUE ||
			       code >> NVME_SCT_SHIFT == NVME_SCT_PATH;
	if (is_ana_status(queue, code)) {
		if (!kw_nvme_note_blocked(queue, request, code))
			return kw_nvme_divert(queue, request, true);
	} else if (request->blames_path) {
		request->losses++;
		if (kw_nvme_is_hopeless(queue, request))
			return false;
	} else if (allowed >= 0 && request->failures++ >= (uint32_t)allowed) {
		return false;
	}
	if (request->blames_path)
		delay_ms = KW_MAX(delay_ms, PATH_RETRY_DELAY_MS);
	request->not_before_ticks = kw_now() + kw_ticks_from_ms(delay_ms);
	TAILQ_INSERT_TAIL(delay_ms ? &queue->delayed : &queue->parked, request, link);
	kw_defer(&queue->pump, KW_STAGE_SUBMIT);
	return true;
}

void kw_nvme_complete(struct kw_nvme_queue *queue, struct kw_nvme_slot *slot, kw_status status,
		      uint64_t result)
{
	struct kw_nvme_request *request = slot->request;

	slot->request = NULL;
	queue->free_slots[queue->free_count++] = slot->cmd.cid & KW_NVME_SLOT_MASK;
	if (kw_likely(kw_status_code(status) == NVME_SC_SUCCESS))
		status = NVME_SC_SUCCESS;
	if (kw_unlikely(!request->ns)) {
		struct kw_nvme_command *command =
			KW_CONTAINER_OF(request, struct kw_nvme_command, request);

		command->result = result;
		command->then(command, status);
		return;
	}
	if (!TAILQ_EMPTY(&queue->parked))
		kw_defer(&queue->pump, KW_STAGE_SUBMIT);
	/* The retry delay and the error log are the target's, and mean nothing to our caller. */
	if (kw_likely(status == NVME_SC_SUCCESS) || !retry(queue, request, status))
		request->done(request, kw_status_code(status) | (status & NVME_SC_DNR));
}

static bool changes_blocks(const struct kw_nvme_request *request)
{
	return request->opcode != nvme_cmd_read && request->opcode != nvme_cmd_compare &&
	       request->opcode != nvme_cmd_flush;
}

bool kw_nvme_writes_in_flight(const struct kw_nvme_queue *queue)
{
	for (uint16_t i = 0; i < queue->capacity; i++) {
		const struct kw_nvme_request *request = queue->slots[i].request;

		if (request && request->ns && changes_blocks(request))
			return true;
	}
	return false;
}

void kw_nvme_reclaim(struct kw_nvme_queue *queue)
{
	for (uint16_t i = 0; i < queue->capacity; i++) {
		struct kw_nvme_request *request = queue->slots[i].request;

		queue->slots[i].request = NULL;
		if (!request || !request->ns)
			continue;
		request->losses++;
		if (changes_blocks(request) && !queue->transport->drive &&
		    request->ns->incarnation != CANCELLED) {
			queue->held_epoch = queue->session.epoch;
			TAILQ_INSERT_HEAD(&queue->held, request, link);
		} else {
			TAILQ_INSERT_HEAD(&queue->parked, request, link);
		}
	}
	queue->free_count = 0;
}

static kw_status verdict(const struct kw_nvme_queue *queue, struct kw_nvme_request *request,
			 kw_status otherwise)
{
	kw_status status = check(queue, request);

	if (status == 0 && kw_nvme_is_hopeless(queue, request))
		return KW_STATUS_PATH(NVME_SC_HOST_PATH_ERROR);
	return status ? status : otherwise;
}

void kw_nvme_fail_waiting(struct kw_nvme_queue *queue, kw_status status)
{
	struct kw_nvme_requests *lists[] = {&queue->parked, &queue->delayed};
	/* Set apart first, because each `done` may park more. */
	struct kw_nvme_requests failed = TAILQ_HEAD_INITIALIZER(failed);
	struct kw_nvme_request *request;
	struct kw_nvme_request *next;

	for (size_t i = 0; i < KW_COUNT_OF(lists); i++) {
		TAILQ_FOREACH_SAFE(request, lists[i], link, next) {
			if (verdict(queue, request, status) == 0)
				continue;
			TAILQ_REMOVE(lists[i], request, link);
			TAILQ_INSERT_TAIL(&failed, request, link);
		}
	}
	TAILQ_FOREACH_SAFE(request, &failed, link, next) {
		if (request->is_stale || kw_nvme_is_hopeless(queue, request) ||
		    !kw_nvme_divert(queue, request, true))
			request->done(request, verdict(queue, request, status));
	}
}

void kw_nvme_cancel(struct kw_nvme_queue *queue, struct kw_nvme_ns *ns)
{
	struct kw_nvme_request *request;
	struct kw_nvme_request *next;

	ns->incarnation = CANCELLED;
	TAILQ_FOREACH_SAFE(request, &queue->held, link, next) {
		if (request->ns != ns)
			continue;
		TAILQ_REMOVE(&queue->held, request, link);
		TAILQ_INSERT_TAIL(&queue->parked, request, link);
	}
	kw_nvme_fail_waiting(queue, 0);
}
