/* Enabling, disabling and shutting down a controller through its registers. */
#include "nvme/pcie/pcie.h"

#include <errno.h>
#include <unistd.h>

#define TIMEOUT_UNIT_MS 500
#define CRTO_WITH_MEDIA_MASK 0xffff
#define POLL_US 1000

#define CC_ENABLE (1U << NVME_CC_EN_SHIFT)
#define CSTS_READY (1U << NVME_CSTS_RDY_SHIFT)

static uint32_t read_register(const struct kw_pcie_drive *drive, uint32_t offset)
{
	return kw_pcie_read(drive->device, offset);
}

static void write_register(const struct kw_pcie_drive *drive, uint32_t offset, uint32_t value)
{
	kw_pcie_store(kw_pcie_register(drive->device, offset), value);
}

/* In halves, because not every drive or bridge takes eight bytes at once. */
static void write_address(const struct kw_pcie_drive *drive, uint32_t offset, uint64_t address)
{
	write_register(drive, offset, (uint32_t)address);
	write_register(drive, offset + sizeof(uint32_t), address >> 32);
}

static bool is_absent(const struct kw_pcie_drive *drive)
{
	return read_register(drive, NVME_REG_CSTS) == KW_PCIE_ABSENT;
}

int kw_pcie_examine(struct kw_pcie_drive *drive, struct kw_error *err)
{
	struct kw_nvme_ctrlr *ctrlr = drive->ctrlr;
	size_t size = drive->device->registers_size;

	if (size <= KW_PCIE_DOORBELLS)
		return kw_fail(err, -ENODEV, "its %zu bytes of registers hold no doorbells", size);
	uint64_t cap = read_register(drive, NVME_REG_CAP) |
		       (uint64_t)read_register(drive, NVME_REG_CAP + sizeof(uint32_t)) << 32;

	if (is_absent(drive))
		return kw_fail(err, -ENODEV, KW_PCIE_ABSENT_REASON);
	if (NVME_CAP_MQES(cap) == 0)
		return kw_fail(err, -ENODEV, "its queues hold no commands");
	if (!(NVME_CAP_CSS(cap) & (NVME_CAP_CSS_NVM | NVME_CAP_CSS_CSI)))
		return kw_fail(err, -ENODEV, "it has no NVM command set");
	drive->page_size = KW_PAGE_SIZE << NVME_CAP_MPSMIN(cap);
	drive->stride = sizeof(uint32_t) << NVME_CAP_DSTRD(cap);

	/* The last doorbell needs no padding after it. */
	size_t pairs =
		(size - KW_PCIE_DOORBELLS + drive->stride - sizeof(uint32_t)) / drive->stride / 2;

	if (pairs < 2)
		return kw_fail(err, -ENODEV, "its registers hold no doorbells for an I/O queue");
	ctrlr->options.io_queues = KW_MIN(ctrlr->options.io_queues, pairs - 1);
	ctrlr->capabilities = cap;
	ctrlr->register_version = read_register(drive, NVME_REG_VS);
	return 0;
}

/* What the drive allows itself for a change of CSTS.RDY. */
static uint32_t ready_timeout_ms(const struct kw_pcie_drive *drive)
{
	uint64_t cap = drive->ctrlr->capabilities;
	uint32_t units = NVME_CAP_TO(cap);

	if (NVME_CAP_CRMS(cap) & NVME_CAP_CRWMS) {
		uint32_t with_media = read_register(drive, NVME_REG_CRTO) & CRTO_WITH_MEDIA_MASK;

		units = KW_MAX(units, with_media);
	}
	return (units + 1) * TIMEOUT_UNIT_MS;
}

static bool is_ready_or_failed(uint32_t csts)
{
	return csts & CSTS_READY || NVME_CSTS_CFS(csts);
}

static bool is_disabled(uint32_t csts)
{
	return !(csts & CSTS_READY);
}

static bool is_shut_down(uint32_t csts)
{
	return NVME_CSTS_SHST(csts) == NVME_CSTS_SHST_CMPLT;
}

/* Also gives up on a drive that has gone, and, but for its shutdown, on one that we are closing. */
static bool await(const struct kw_pcie_drive *drive, bool (*reached)(uint32_t csts),
		  uint32_t timeout_ms)
{
	uint64_t deadline_ticks = kw_ticks() + kw_ticks_from_ms(timeout_ms);

	for (;; usleep(POLL_US)) {
		bool is_late = kw_ticks() > deadline_ticks;
		uint32_t csts = read_register(drive, NVME_REG_CSTS);

		if (csts == KW_PCIE_ABSENT)
			return false;
		if (reached(csts))
			return true;
		if (is_late || (drive->is_closing && reached != is_shut_down))
			return false;
	}
}

static bool clear_enable(const struct kw_pcie_drive *drive)
{
	write_register(drive, NVME_REG_CC, 0);
	return await(drive, is_disabled, ready_timeout_ms(drive));
}

void kw_pcie_disable(struct kw_pcie_drive *drive)
{
	if (!clear_enable(drive))
		drive->needs_function_reset = true;
	kw_pci_bus->allow_dma(drive->device, false);
}

/* False if the controller may still hold old commands, so that DMA must never be allowed again. */
static bool make_idle(struct kw_pcie_drive *drive)
{
	if (!drive->needs_function_reset && clear_enable(drive))
		return true;
	if (is_absent(drive) || drive->is_closing)
		return false;
	kw_log(KW_LOG_WARNING, "%s: resetting its PCI function, as it does not obey",
	       drive->ctrlr->label);
	drive->needs_function_reset = false;
	if (!kw_pci_bus->reset(drive->device))
		kw_log(KW_LOG_WARNING, "%s: its PCI function cannot be reset", drive->ctrlr->label);
	return clear_enable(drive);
}

static uint32_t configuration(uint64_t cap)
{
	/* With every command set, so that a zoned namespace is seen, and skipped with a reason. */
	uint32_t sets = NVME_CAP_CSS(cap) & NVME_CAP_CSS_CSI ? NVME_CC_CSS_CSI : NVME_CC_CSS_NVM;

	return KW_NVME_CC_ENTRY_SIZES | sets << NVME_CC_CSS_SHIFT |
	       NVME_CAP_MPSMIN(cap) << NVME_CC_MPS_SHIFT;
}

static bool set_enable(struct kw_pcie_drive *drive, const struct kw_pcie_link *admin)
{
	uint32_t cc = configuration(drive->ctrlr->capabilities);
	uint32_t last_entry = admin->entries - 1;

	kw_pci_bus->allow_dma(drive->device, true);
	write_register(drive, NVME_REG_AQA, last_entry << NVME_AQA_ACQS_SHIFT | last_entry);
	write_address(drive, NVME_REG_ASQ, admin->submissions.bus_address);
	write_address(drive, NVME_REG_ACQ, admin->completions.bus_address);
	write_register(drive, NVME_REG_CC, cc);
	write_register(drive, NVME_REG_CC, cc | CC_ENABLE);
	if (!await(drive, is_ready_or_failed, ready_timeout_ms(drive)) ||
	    NVME_CSTS_CFS(read_register(drive, NVME_REG_CSTS)))
		return false;
	/* The admin queue cannot be made without an interrupt, and nobody would serve it. */
	write_register(drive, NVME_REG_INTMS, UINT32_MAX);
	return true;
}

void kw_pcie_enable(struct kw_pcie_drive *drive, struct kw_pcie_link *admin)
{
	struct kw_error *err = &admin->failure;
	bool was_idle = make_idle(drive);

	if (was_idle && set_enable(drive, admin))
		return;
	uint32_t csts = read_register(drive, NVME_REG_CSTS);

	drive->needs_function_reset = true;
	admin->drive_is_lost = !was_idle || csts == KW_PCIE_ABSENT;
	if (csts == KW_PCIE_ABSENT)
		kw_error_set(err, -ENODEV, KW_PCIE_ABSENT_REASON);
	else if (!was_idle)
		kw_error_set(err, -EIO, "no reset stops it; turn its power off and on");
	else if (NVME_CSTS_CFS(csts))
		kw_error_set(err, -EIO, "it reports a fatal error");
	else
		kw_error_set(err, -ETIMEDOUT, "it did not become ready within %u ms",
			     ready_timeout_ms(drive));
}

void kw_pcie_shut_down(struct kw_pcie_drive *drive)
{
	struct kw_nvme_ctrlr_info info;

	kw_nvme_describe(drive->ctrlr, &info);
	uint32_t timeout_ms = KW_MAX(info.shutdown_ms, KW_NVME_SHUTDOWN_MIN_MS);
	uint32_t csts = read_register(drive, NVME_REG_CSTS);
	uint32_t cc = read_register(drive, NVME_REG_CC);

	if (cc & CC_ENABLE && csts & CSTS_READY && !NVME_CSTS_CFS(csts)) {
		write_register(drive, NVME_REG_CC, cc | NVME_CC_SHN_NORMAL << NVME_CC_SHN_SHIFT);
		if (!await(drive, is_shut_down, timeout_ms) && !is_absent(drive))
			kw_log(KW_LOG_WARNING, "%s: it did not shut down within %u ms",
			       drive->ctrlr->label, timeout_ms);
	}
	kw_pci_bus->allow_dma(drive->device, false);
}
