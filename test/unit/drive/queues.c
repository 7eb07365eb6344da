/* Doorbells, fetching commands and posting completions, which come in a random order. */
#include "internal.h"

#include "../unit.h"

static uint32_t distance(const struct ring *ring, uint32_t from, uint32_t to)
{
	return (to + ring->entries - from) % ring->entries;
}

/* Sets the event index and then looks again, so that no update falls between the two. */
static uint32_t read_shadow(unsigned int index, const struct ring *ring)
{
	size_t offset = index * (4U << drive.model.stride);
	bool polls = drive.model.shadow == SHADOW_POLLS;
	uint32_t value;

	require(offset < drive.page_size, "doorbell %u is past the shadow page", index);
	do {
		value = dma_load(drive.shadow_doorbells + offset);
		dma_store(drive.event_indexes + offset, polls ? ring->entries - 1 : value);
	} while (dma_load(drive.shadow_doorbells + offset) != value);
	return value;
}

/* Gives the doorbell's new value, or `old`. */
static uint32_t read_doorbell(unsigned int index, const struct ring *ring, uint32_t old,
			      uint32_t *writes)
{
	bool is_io = index >= 2;
	uint32_t value;
	bool written = take_doorbell(index, &value);

	require(!written || value < ring->entries,
		"doorbell %u was set to %u, but its queue has %u entries", index, value,
		ring->entries);
	*writes += written && is_io;
	if (!is_io || !drive.shadow_doorbells || ring->entries == 0)
		return written ? value : old;
	if (!written && drive.model.shadow == SHADOW_SLEEPS)
		return old;
	value = read_shadow(index, ring);
	require(value < ring->entries, "shadow doorbell %u holds %u", index, value);
	return value;
}

static void fetch(uint16_t qid)
{
	struct ring *sq = &drive.sqs[qid];
	struct command command = {.sqid = qid};
	size_t size = sizeof(command.cmd);

	dma_copy(&command.cmd, reach(sq->base + sq->head * size, size), size);
	sq->head = (sq->head + 1) % sq->entries;
	require((command.cmd.flags & ~KW_CMD_PSDT_MASK) == 0 && command.cmd.cid != 0xffff,
		"command %#x has flags %#x", command.cmd.cid, command.cmd.flags);
	for (unsigned int i = 0; i < drive.pending_count; i++)
		require(drive.pending[i].sqid != qid || drive.pending[i].cmd.cid != command.cmd.cid,
			"command ID %#x is already in use on queue %u", command.cmd.cid, qid);
	if (qid != 0) {
		drive.seen.commands++;
		drive.seen.wraps += sq->head == 0;
	}
	if (qid != 0 && drive.faults.stuck_commands > 0) {
		drive.faults.stuck_commands--;
		command.state = STUCK;
	}
	require(drive.pending_count < PENDING_MAX, "too many commands are in flight");
	drive.pending[drive.pending_count++] = command;
}

static void watch_doorbells(uint16_t qid)
{
	struct ring *sq = &drive.sqs[qid];
	struct ring *cq = &drive.cqs[qid];
	uint32_t head = read_doorbell(2 * qid + 1, cq, cq->head, &drive.seen.completion_doorbells);

	require(head == cq->head ||
			distance(cq, cq->head, head) <= distance(cq, cq->head, cq->tail),
		"the head of completion queue %u passed its tail", qid);
	cq->head = head;
	sq->tail = read_doorbell(2 * qid, sq, sq->tail, &drive.seen.submission_doorbells);
	while (sq->head != sq->tail)
		fetch(qid);
}

/* False if the completion queue is full. */
static bool post(const struct command *command)
{
	const struct ring *sq = &drive.sqs[command->sqid];
	struct ring *cq = &drive.cqs[sq->cqid];
	uint64_t entry = cq->base + cq->tail * sizeof(struct kw_nvme_cpl);

	if ((cq->tail + 1) % cq->entries == cq->head)
		return false;
	dma_store(entry, command->result);
	dma_store(entry + 4, 0);
	dma_store(entry + 8, (uint32_t)command->sqid << 16 | sq->head);
	dma_store(entry + 12, (uint32_t)command->status << 17 | cq->phase << 16 | command->cmd.cid);
	cq->tail = (cq->tail + 1) % cq->entries;
	cq->phase ^= cq->tail == 0;
	return true;
}

void finish(struct command *command, kw_status status)
{
	command->state = FINISHED;
	command->status = status;
}

static void shuffle(void)
{
	for (unsigned int count = drive.pending_count; count > 1; count--) {
		struct command *other = &drive.pending[random_below(&drive.generator, count)];
		struct command last = drive.pending[count - 1];

		drive.pending[count - 1] = *other;
		*other = last;
	}
}

static void run(struct command *command)
{
	if (command->sqid != 0)
		run_io(command);
	else if (!drive.faults.admin_stalls)
		run_admin(command);
}

void serve_queues(void)
{
	unsigned int kept = 0;

	for (uint16_t qid = 0; qid < QUEUES_MAX; qid++)
		watch_doorbells(qid);
	shuffle();
	for (unsigned int i = 0; i < drive.pending_count; i++) {
		if (drive.pending[i].state == RUNNABLE)
			run(&drive.pending[i]);
	}
	for (unsigned int i = 0; i < drive.pending_count; i++) {
		const struct command *command = &drive.pending[i];
		bool is_deleted = drive.sqs[command->sqid].entries == 0;

		if (!is_deleted && (command->state != FINISHED || !post(command)))
			drive.pending[kept++] = *command;
	}
	drive.pending_count = kept;
}
