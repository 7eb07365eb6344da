/* A link's memory, and the admin commands that give it to the drive and take it back. */
#include "nvme/pcie/pcie.h"

#include <errno.h>

/* Room for 32 SGL descriptors, however small the largest transfer is. */
#define LIST_SIZE_MIN 512U
#define QUEUE_IS_CONTIGUOUS 1

static size_t doorbell_offset(const struct kw_pcie_link *link, bool is_head)
{
	return (2 * (size_t)link->qid + is_head) * link->drive->stride;
}

static void use_shadows(struct kw_pcie_link *link, const struct kw_pcie_link *admin)
{
	struct kw_pcie_doorbell *bells[] = {&link->tail_bell, &link->head_bell};

	for (size_t i = 0; i < KW_COUNT_OF(bells); i++) {
		size_t word = doorbell_offset(link, i) / sizeof(uint32_t);
		uint32_t *event_index = (uint32_t *)admin->event_indexes.memory + word;

		bells[i]->shadow = (uint32_t *)admin->shadows.memory + word;
		/* An earlier queue with this ID has left its numbers there. */
		kw_pcie_store(bells[i]->shadow, 0);
		kw_pcie_store(event_index, 0);
		/* Controllers differ on whether the admin queue has shadows, so it does both. */
		bells[i]->event_index = link == admin ? NULL : event_index;
	}
}

static bool shadows_fit(const struct kw_pcie_drive *drive, uint32_t io_queues)
{
	return 2 * (io_queues + 1ULL) * drive->stride <= drive->page_size;
}

/* Each area begins one of the drive's pages, which may be larger than ours. */
static bool allocate(struct kw_pcie_link *link)
{
	size_t shadow_size = link->qid == 0 ? link->page_size : 0;
	const struct {
		struct kw_pcie_area *area;
		size_t size;
	} parts[] = {
		{&link->submissions, link->entries * sizeof(struct kw_nvme_cmd)},
		{&link->completions, link->entries * sizeof(struct kw_nvme_cpl)},
		{&link->lists, (size_t)link->session.depth * link->list_size},
		{&link->bounce_area, (size_t)KW_BOUNCE_CHUNKS * link->bounce.chunk_size},
		{&link->shadows, shadow_size},
		{&link->event_indexes, shadow_size},
	};
	uint64_t start;

	link->memory_size = link->page_size - KW_PAGE_SIZE;
	for (size_t i = 0; i < KW_COUNT_OF(parts); i++)
		link->memory_size += kw_round_up(parts[i].size, link->page_size);
	link->memory = kw_dma_alloc(link->memory_size, link->device->node, &link->failure);
	if (!link->memory)
		return false;
	if (!kw_pci_translate(link->device, link->memory, link->memory_size, &start)) {
		kw_error_set(&link->failure, -EFAULT, "the memory of its queue is not mapped");
		return false;
	}
	uint64_t next = start;

	for (size_t i = 0; i < KW_COUNT_OF(parts); i++) {
		next = kw_round_up(next, link->page_size);
		*parts[i].area = (struct kw_pcie_area){(char *)link->memory + (next - start), next};
		next += parts[i].size;
	}
	return true;
}

bool kw_pcie_equip(struct kw_pcie_link *link)
{
	const struct kw_pcie_drive *drive = link->drive;
	uint32_t max_transfer = link->session.max_transfer;

	link->device = drive->device;
	link->page_size = drive->page_size;
	link->entries = link->session.depth + 1;
	link->list_size = KW_MAX(max_transfer / link->page_size * sizeof(uint64_t), LIST_SIZE_MIN);
	link->bounce.chunk_size = KW_MAX(max_transfer / KW_BOUNCE_CHUNKS, KW_PAGE_SIZE);
	link->tail_bell.bell =
		kw_pcie_register(link->device, KW_PCIE_DOORBELLS + doorbell_offset(link, false));
	link->head_bell.bell =
		kw_pcie_register(link->device, KW_PCIE_DOORBELLS + doorbell_offset(link, true));
	if (!allocate(link))
		return false;
	link->bounce.memory = link->bounce_area.memory;
	if (link->qid == 0 && shadows_fit(drive, 0))
		use_shadows(link, link);
	return true;
}

/* Once this is false, the controller is stopped before it is used again. */
static bool is_current(const struct kw_pcie_link *link)
{
	return link->session.epoch == link->drive->ctrlr->epoch;
}

static kw_status run(const struct kw_pcie_link *link, struct kw_nvme_cmd cmd)
{
	return kw_nvme_run_admin(link->drive->ctrlr, cmd, NULL, 0);
}

static bool offer_shadows(const struct kw_pcie_link *link)
{
	const struct kw_pcie_drive *drive = link->drive;
	struct kw_nvme_ctrlr_info info;

	kw_nvme_describe(drive->ctrlr, &info);
	return (info.admin_commands & NVME_CTRL_OACS_DBBUF_CFG) &&
	       shadows_fit(drive, info.io_queues) &&
	       run(link, (struct kw_nvme_cmd){
				 .opcode = nvme_admin_dbbuf,
				 .prp = {drive->admin->shadows.bus_address,
					 drive->admin->event_indexes.bus_address},
			 }) == NVME_SC_SUCCESS;
}

static bool create(struct kw_pcie_link *link, uint8_t opcode, const struct kw_pcie_area *ring,
		   uint32_t cq_id)
{
	kw_status status = run(link, (struct kw_nvme_cmd){
					     .opcode = opcode,
					     .prp = {ring->bus_address},
					     .cdw10 = (link->entries - 1U) << 16 | link->qid,
					     .cdw11 = cq_id << 16 | QUEUE_IS_CONTIGUOUS,
				     });

	if (status != NVME_SC_SUCCESS)
		kw_error_set(&link->failure, -EIO, "the drive did not create it: %s",
			     kw_status_name(status));
	return status == NVME_SC_SUCCESS;
}

void kw_pcie_create_queues(struct kw_pcie_link *link)
{
	struct kw_pcie_drive *drive = link->drive;

	if (drive->shadows == KW_SHADOWS_UNTRIED)
		drive->shadows = offer_shadows(link) ? KW_SHADOWS_ON : KW_SHADOWS_OFF;
	if (drive->shadows == KW_SHADOWS_ON)
		use_shadows(link, drive->admin);
	link->has_cq = create(link, nvme_admin_create_cq, &link->completions, 0);
	link->has_sq =
		link->has_cq && create(link, nvme_admin_create_sq, &link->submissions, link->qid);
}

bool kw_pcie_delete_queues(struct kw_pcie_link *link)
{
	struct kw_nvme_ctrlr *ctrlr = link->drive->ctrlr;
	struct kw_nvme_cmd cmd = {.opcode = nvme_admin_delete_sq, .cdw10 = link->qid};

	/* This also covers a creation that was never answered. */
	if (!is_current(link))
		return false;
	kw_status status = link->has_sq ? run(link, cmd) : NVME_SC_SUCCESS;

	cmd.opcode = nvme_admin_delete_cq;
	if (status == NVME_SC_SUCCESS && link->has_cq)
		status = run(link, cmd);
	if (status != NVME_SC_SUCCESS)
		kw_nvme_ask_for_reset(ctrlr, link->session.epoch, link->qid,
				      "the drive did not delete it");
	return status == NVME_SC_SUCCESS;
}

/* Its answer says little: the command's own completion, or its next time-out, decides. */
void kw_pcie_send_abort(struct kw_pcie_link *link, uint16_t cid)
{
	if (is_current(link))
		run(link, (struct kw_nvme_cmd){
				  .opcode = nvme_admin_abort_cmd,
				  .cdw10 = (uint32_t)cid << 16 | link->qid,
			  });
}
