/* The rings and their doorbells. This is the I/O path. */
#include "nvme/pcie/pcie.h"

/* The admin queue is looked at soon after a command, and then ever less often. */
#define ADMIN_PAUSE_MIN_US 50U
#define ADMIN_PAUSE_MAX_US 100000U

/* Submitting */

/* Whether the drive asked to be told of one of the entries between the last ring and this one. */
static bool wants_ring(const struct kw_pcie_doorbell *doorbell, uint16_t value)
{
	/* Or the drive could miss the shadow, and we its request, and both would wait. */
	kw_pcie_order_store_and_load();
	uint16_t event = __atomic_load_n(doorbell->event_index, __ATOMIC_RELAXED);

	return (uint16_t)(value - event - 1) < (uint16_t)(value - doorbell->rung);
}

static inline void ring(struct kw_pcie_doorbell *doorbell, uint16_t value)
{
	if (value == doorbell->rung)
		return;
	if (doorbell->shadow)
		kw_pcie_store(doorbell->shadow, value);
	if (!doorbell->event_index || wants_ring(doorbell, value))
		kw_pcie_store(doorbell->bell, value);
	doorbell->rung = value;
}

/* In order, so that a large command is not kept from the bounce buffer by small ones. */
static void fill_ring(struct kw_pcie_link *link)
{
	struct kw_nvme_cmd *entries = link->submissions.memory;
	struct kw_pcie_transfer *transfer;

	while ((transfer = STAILQ_FIRST(&link->line))) {
		uint16_t index = transfer - link->transfers;
		struct kw_nvme_slot *slot = &link->queue->slots[index];

		if (slot->length > 0 && kw_unlikely(!kw_pcie_place_data(link, index, slot)))
			return;
		STAILQ_REMOVE_HEAD(&link->line, entry);
		transfer->at_drive = true;
		link->at_drive++;
		entries[link->tail] = slot->cmd;
		if (++link->tail == link->entries)
			link->tail = 0;
	}
}

static void pause_admin(struct kw_pcie_link *link, uint32_t pause_us)
{
	link->admin_pause_us = KW_MIN(pause_us, ADMIN_PAUSE_MAX_US);
	kw_timer_start(&link->admin_timer, kw_ticks_from_us(link->admin_pause_us));
}

static void flush(struct kw_task *task)
{
	struct kw_pcie_link *link = KW_CONTAINER_OF(task, struct kw_pcie_link, flush);

	/* If not, the controller has stopped, and the queue's clock will notice. */
	if (kw_likely(kw_pcie_enter(link))) {
		/* First, so that every new command has room for its completion. */
		ring(&link->head_bell, link->head);
		fill_ring(link);
		ring(&link->tail_bell, link->tail);
		kw_pcie_leave(link);
	}
	if (kw_unlikely(link->qid == 0))
		pause_admin(link, ADMIN_PAUSE_MIN_US);
	else if (link->at_drive > 0)
		kw_poller_start(&link->poller);
	else
		kw_poller_stop(&link->poller);
}

void kw_pcie_link_submit(struct kw_pcie_link *link, struct kw_nvme_slot *slot)
{
	STAILQ_INSERT_TAIL(&link->line, &link->transfers[slot->cmd.cid & KW_NVME_SLOT_MASK], entry);
	kw_defer(&link->flush, KW_STAGE_SUBMIT);
}

/* Completing */

/* The entry at the head, if the drive has written it. */
static inline const struct kw_nvme_cpl *peek(const struct kw_pcie_link *link)
{
	const struct kw_nvme_cpl *entry =
		(const struct kw_nvme_cpl *)link->completions.memory + link->head;

	if ((__atomic_load_n(&entry->status_and_phase, __ATOMIC_ACQUIRE) & 1) != link->phase)
		return NULL;
	/* The rest of the entry, and the command's data, are read only after the phase. */
	kw_pcie_order_loads();
	return entry;
}

static void prefetch_command(const struct kw_pcie_link *link, uint16_t cid)
{
	uint16_t index = cid & KW_NVME_SLOT_MASK;

	if (kw_likely(index < link->session.depth)) {
		__builtin_prefetch(&link->queue->slots[index].cmd.cid);
		__builtin_prefetch(&link->queue->slots[index].request, 1);
		__builtin_prefetch(&link->transfers[index], 1);
	}
}

static void complete(struct kw_pcie_link *link, const struct kw_nvme_cpl *entry)
{
	struct kw_nvme_slot *slot = kw_nvme_find_slot(link->queue, entry->cid);
	kw_status status = entry->status_and_phase >> 1;

	if (kw_unlikely(!slot || !link->transfers[entry->cid & KW_NVME_SLOT_MASK].at_drive)) {
		kw_nvme_queue_fail(link->queue, KW_ENDED_BY_US,
				   "the drive completed command 0x%04x, which it did not have",
				   entry->cid);
		return;
	}
	struct kw_pcie_transfer *transfer = &link->transfers[entry->cid & KW_NVME_SLOT_MASK];

	transfer->at_drive = false;
	link->at_drive--;
	if (kw_unlikely(transfer->chunks))
		kw_bounce_end(&link->bounce, &transfer->chunks, slot, status);
	kw_nvme_complete(link->queue, slot, status, entry->result);
}

/* It ends, because what the callbacks submit reaches the drive only afterwards. */
static bool reap(struct kw_pcie_link *link)
{
	const struct kw_nvme_cpl *next = peek(link);

	if (!next)
		return false;
	do {
		const struct kw_nvme_cpl entry = *next;

		if (++link->head == link->entries) {
			link->head = 0;
			link->phase ^= 1;
		}
		next = peek(link);
		if (next)
			prefetch_command(link, next->cid);
		complete(link, &entry);
		if (kw_unlikely(!link->is_open))
			return true;
	} while (next);
	kw_defer_cancel(&link->flush);
	flush(&link->flush);
	return true;
}

static bool poll_io(struct kw_poller *poller)
{
	return reap(KW_CONTAINER_OF(poller, struct kw_pcie_link, poller));
}

/* This is also how a drive that has died or been pulled is noticed, with or without I/O. */
static void poll_admin(struct kw_timer *timer)
{
	struct kw_pcie_link *link = KW_CONTAINER_OF(timer, struct kw_pcie_link, admin_timer);

	if (reap(link) || !kw_pcie_enter(link))
		return;
	uint32_t csts = kw_pcie_read(link->device, NVME_REG_CSTS);

	kw_pcie_leave(link);
	if (csts == KW_PCIE_ABSENT)
		kw_nvme_ctrlr_lost(link->queue->ctrlr, KW_PCIE_ABSENT_REASON);
	else if (NVME_CSTS_CFS(csts))
		kw_nvme_queue_fail(link->queue, KW_ENDED_BY_US, "it reports a fatal error");
	else if (!NVME_CSTS_RDY(csts))
		kw_nvme_queue_fail(link->queue, KW_ENDED_BY_US, "it has reset itself");
	else
		pause_admin(link, 2 * link->admin_pause_us);
}

void kw_pcie_link_open(struct kw_pcie_link *link)
{
	STAILQ_INIT(&link->line);
	link->phase = 1;
	link->flush.run = flush;
	link->poller = (struct kw_poller){.poll = poll_io, .forbids_sleep = true};
	link->admin_timer.expired = poll_admin;
	link->is_open = true;
}

void kw_pcie_link_close(struct kw_pcie_link *link)
{
	link->is_open = false;
	kw_defer_cancel(&link->flush);
	kw_poller_stop(&link->poller);
	kw_timer_stop(&link->admin_timer);
}
