/* Tells the drive where a command's data is: by PRPs, by an SGL, or in the bounce buffer. */
#include "nvme/pcie/pcie.h"

#include <string.h>

#define DWORD_MASK 3U
#define SGLS_BYTE_ALIGNED 1

static struct kw_pcie_area list_of(const struct kw_pcie_link *link, uint16_t index)
{
	size_t offset = (size_t)index * link->list_size;

	return (struct kw_pcie_area){(char *)link->lists.memory + offset,
				     link->lists.bus_address + offset};
}

/* A command's PRPs as they are collected. The list has room for the largest transfer's. */
struct prps {
	struct kw_nvme_cmd *cmd;
	struct kw_pcie_area list;
	uint64_t page_mask;
	uint32_t count;
	uint64_t end;
};

/* False unless the piece goes on from the last, or both meet at the edges of pages. */
static bool add_prps(struct prps *prps, uint64_t address, uint64_t length)
{
	uint64_t *entries = prps->list.memory;
	uint64_t page = (address + prps->page_mask) & ~prps->page_mask;

	if (prps->count == 0) {
		if (address & DWORD_MASK)
			return false;
		prps->cmd->prp[0] = address;
		prps->count = 1;
		page = (address | prps->page_mask) + 1;
	} else if (address != prps->end && ((address | prps->end) & prps->page_mask)) {
		return false;
	}
	prps->end = address + length;
	for (; page < prps->end; page += prps->page_mask + 1)
		entries[prps->count++ - 1] = page;
	prps->cmd->prp[1] =
		prps->count > 2 ? prps->list.bus_address : (prps->count == 2 ? entries[0] : 0);
	return true;
}

static bool next_piece(const struct kw_pcie_link *link, struct kw_iov_cursor *cursor, uint32_t left,
		       struct kw_sgl *piece)
{
	struct iovec part = kw_iov_take(cursor, left);

	*piece = (struct kw_sgl){.length = part.iov_len, .type = KW_SGL_DATA_BLOCK};
	return kw_pci_translate(link->device, part.iov_base, part.iov_len, &piece->address);
}

static bool describe_by_prps(const struct kw_pcie_link *link, const struct kw_nvme_slot *slot,
			     struct prps prps)
{
	struct kw_iov_cursor cursor = {.iov = slot->iov};
	struct kw_sgl piece;

	for (uint32_t left = slot->length; left > 0; left -= piece.length) {
		if (!next_piece(link, &cursor, left, &piece) ||
		    !add_prps(&prps, piece.address, piece.length))
			return false;
	}
	return true;
}

static bool describe_by_sgl(const struct kw_pcie_link *link, struct kw_nvme_slot *slot,
			    struct kw_pcie_area list)
{
	uint32_t support = link->session.sgl_support & NVME_CTRL_SGLS_SUPPORTED;
	uint32_t misaligned = support == SGLS_BYTE_ALIGNED ? 0 : DWORD_MASK;
	struct kw_iov_cursor cursor = {.iov = slot->iov};
	struct kw_sgl *pieces = list.memory;
	uint32_t count = 0;

	if (!support)
		return false;
	for (uint32_t left = slot->length; left > 0; left -= pieces[count++].length) {
		if (count == link->list_size / sizeof(*pieces) ||
		    !next_piece(link, &cursor, left, &pieces[count]) ||
		    ((pieces[count].address | pieces[count].length) & misaligned))
			return false;
	}
	slot->cmd.flags |= KW_CMD_USES_SGL;
	slot->cmd.sgl = count == 1 ? pieces[0]
				   : (struct kw_sgl){
					     .address = list.bus_address,
					     .length = count * sizeof(*pieces),
					     .type = KW_SGL_LAST_SEGMENT,
				     };
	return true;
}

/* Two PRPs or one SGL descriptor fit in the command, and save the drive from fetching a list. */
static bool describe_in_place(const struct kw_pcie_link *link, struct kw_nvme_slot *slot,
			      struct prps prps)
{
	if (kw_likely(slot->length <= link->page_size))
		return describe_by_prps(link, slot, prps) || describe_by_sgl(link, slot, prps.list);
	return describe_by_sgl(link, slot, prps.list) || describe_by_prps(link, slot, prps);
}

static bool bounce(struct kw_pcie_link *link, struct kw_pcie_transfer *transfer,
		   const struct kw_nvme_slot *slot, struct prps prps)
{
	transfer->chunks = kw_bounce_begin(&link->bounce, slot);
	if (!transfer->chunks)
		return false;
	size_t offset = kw_bounce_offset(&link->bounce, transfer->chunks);

	return add_prps(&prps, link->bounce_area.bus_address + offset, slot->length);
}

bool kw_pcie_place_data(struct kw_pcie_link *link, uint16_t index, struct kw_nvme_slot *slot)
{
	struct prps prps = {
		.cmd = &slot->cmd,
		.list = list_of(link, index),
		.page_mask = link->page_size - 1,
	};

	if (kw_unlikely(slot->iov == &slot->range_iov)) {
		memcpy(prps.list.memory, &slot->range, sizeof(slot->range));
		/* Some drives fetch a whole page of ranges, however many there are. */
		slot->cmd.prp[0] = prps.list.bus_address;
		slot->cmd.prp[1] = (prps.list.bus_address | prps.page_mask) + 1;
		return true;
	}
	if (kw_likely(link->qid != 0 && describe_in_place(link, slot, prps)))
		return true;
	return bounce(link, &link->transfers[index], slot, prps);
}
