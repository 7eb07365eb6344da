/* The controller's registers: enabling, resetting and shutting down. */
#include "internal.h"

#include <string.h>

/* What a doorbell holds between writes, so that any write shows. */
#define UNWRITTEN 0x5eadbe11U
/* Long enough that a driver which does not wait is caught. */
#define TRANSITION_MS 5
#define CAP_TIMEOUT 1 /* In half seconds. */
#define VERSION_1_4 0x10400
#define CC_EN 1U
#define CSTS_RDY 1U
#define CSTS_CFS 2U

static _Atomic uint32_t *word(size_t offset)
{
	return (_Atomic uint32_t *)(drive.bar + offset);
}

static uint64_t read_pair(size_t offset)
{
	return (uint64_t)*word(offset + 4) << 32 | *word(offset);
}

static uint64_t capabilities(void)
{
	const struct drive_model *model = &drive.model;

	return (model->queue_entries - 1) | 1ULL << NVME_CAP_CQR_SHIFT |
	       (uint64_t)CAP_TIMEOUT << NVME_CAP_TO_SHIFT |
	       (uint64_t)model->stride << NVME_CAP_DSTRD_SHIFT |
	       (uint64_t)NVME_CAP_CSS_NVM << NVME_CAP_CSS_SHIFT |
	       (uint64_t)model->page_exponent << NVME_CAP_MPSMIN_SHIFT |
	       (uint64_t)model->page_exponent << NVME_CAP_MPSMAX_SHIFT;
}

static void show_status(void)
{
	uint32_t status = drive.phase >= READY ? CSTS_RDY : 0;

	if (drive.faults.fatal)
		status |= CSTS_CFS;
	if (drive.phase == SHUTTING_DOWN)
		status |= NVME_CSTS_SHST_OCCUR << NVME_CSTS_SHST_SHIFT;
	if (drive.phase == SHUT_DOWN)
		status |= NVME_CSTS_SHST_CMPLT << NVME_CSTS_SHST_SHIFT;
	*word(NVME_REG_CSTS) = status;
}

static void clear_doorbells(void)
{
	for (size_t offset = DOORBELLS; offset < BAR_SIZE; offset += 4)
		atomic_store_explicit(word(offset), UNWRITTEN, memory_order_relaxed);
}

bool take_doorbell(unsigned int index, uint32_t *value)
{
	size_t stride = 4U << drive.model.stride;
	size_t offset = DOORBELLS + index * stride;

	for (size_t gap = 4; gap < stride; gap += 4)
		require(*word(offset + gap) == UNWRITTEN, "offset %#zx is no doorbell",
			offset + gap);
	*value = atomic_exchange(word(offset), UNWRITTEN);
	return *value != UNWRITTEN;
}

static void forget_queues(void)
{
	memset(drive.sqs, 0, sizeof(drive.sqs));
	memset(drive.cqs, 0, sizeof(drive.cqs));
	drive.pending_count = 0;
	drive.granted_queues = 0;
	drive.shadow_doorbells = 0;
	drive.seen.io_queues = 0;
	drive.faults.fatal = false;
	drive.phase = DISABLED;
}

void reset_controller(void)
{
	for (size_t offset = NVME_REG_CC; offset < NVME_REG_CMBLOC; offset += 4)
		*word(offset) = 0;
	forget_queues();
}

void power_on(void)
{
	*word(NVME_REG_CAP) = (uint32_t)capabilities();
	*word(NVME_REG_CAP + 4) = capabilities() >> 32;
	*word(NVME_REG_VS) = VERSION_1_4;
	clear_doorbells();
	if (drive.model.left_enabled) {
		*word(NVME_REG_CC) = CC_EN;
		drive.phase = READY;
	}
	show_status();
}

static void enter(int phase, uint32_t duration_ms)
{
	drive.phase = phase;
	drive.phase_ends_ticks = kw_ticks() + kw_ticks_from_ms(duration_ms);
}

static struct ring admin_ring(size_t base_register, uint32_t last, size_t entry_size)
{
	struct ring ring = {.base = read_pair(base_register), .entries = last + 1, .phase = true};

	require(last > 0 && ring.base % drive.page_size == 0,
		"an admin queue has %u entries at %#lx", ring.entries, ring.base);
	reach(ring.base, ring.entries * entry_size);
	return ring;
}

static void enable(uint32_t cc)
{
	uint32_t sizes = *word(NVME_REG_AQA);

	require(NVME_CC_MPS(cc) == drive.model.page_exponent && NVME_CC_CSS(cc) == 0 &&
			NVME_CC_AMS(cc) == 0 && NVME_CC_SHN(cc) == 0 && NVME_CC_IOSQES(cc) == 6 &&
			NVME_CC_IOCQES(cc) == 4,
		"CC %#x asks for what the controller does not offer", cc);
	drive.sqs[0] = admin_ring(NVME_REG_ASQ, NVME_AQA_ASQS(sizes), sizeof(struct kw_nvme_cmd));
	drive.cqs[0] = admin_ring(NVME_REG_ACQ, NVME_AQA_ACQS(sizes), sizeof(struct kw_nvme_cpl));
	clear_doorbells();
	drive.seen.enables++;
	drive.faults.fatal = drive.faults.fatal_on_enable;
	enter(ENABLING, TRANSITION_MS);
}

static void watch_enabling(uint32_t cc, bool is_due)
{
	bool is_broken = drive.faults.never_ready || drive.faults.fatal;

	require(*word(DOORBELLS) == UNWRITTEN, "a command was sent before CSTS.RDY was set");
	require(is_broken || (cc & CC_EN), "CC.EN was cleared before CSTS.RDY was set");
	if (!(cc & CC_EN) || drive.faults.never_ready)
		forget_queues();
	else if (is_due && !is_broken)
		drive.phase = READY;
}

static void watch_enabled(uint32_t cc, bool is_due)
{
	if (!(cc & CC_EN)) {
		enter(DISABLING, TRANSITION_MS);
	} else if (drive.phase == READY && NVME_CC_SHN(cc) != 0) {
		drive.seen.queues_at_shutdown = drive.seen.io_queues;
		enter(SHUTTING_DOWN, drive.model.shutdown_ms ?: TRANSITION_MS);
	} else if (drive.phase == SHUTTING_DOWN && is_due) {
		drive.pending_count = 0;
		drive.seen.shutdowns++;
		drive.phase = SHUT_DOWN;
	}
}

void watch_registers(void)
{
	uint32_t cc = *word(NVME_REG_CC);
	bool is_due = kw_ticks() >= drive.phase_ends_ticks;

	require(read_pair(NVME_REG_CAP) == capabilities(), "CAP was written");
	require(drive.phase < READY || (read_pair(NVME_REG_ASQ) == drive.sqs[0].base &&
					read_pair(NVME_REG_ACQ) == drive.cqs[0].base),
		"an admin queue was moved while CSTS.RDY was set");
	if (drive.phase == DISABLED) {
		if ((cc & CC_EN) && !drive.faults.never_ready)
			enable(cc);
	} else if (drive.phase == ENABLING) {
		watch_enabling(cc, is_due);
	} else if (drive.phase == DISABLING) {
		require(!(cc & CC_EN), "CC.EN was set before CSTS.RDY was cleared");
		require(NVME_CC_SHN(cc) == 0, "a shutdown was asked for during a reset");
		if (is_due && !drive.faults.never_stops)
			forget_queues();
	} else {
		watch_enabled(cc, is_due);
	}
	show_status();
}
