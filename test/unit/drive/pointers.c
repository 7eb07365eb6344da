/* Follows a command's PRPs or SGL. */
#include "internal.h"

#define SGL_SEGMENT 0x20
#define SGL_LAST_SEGMENT 0x30

static struct pieces pieces;

static void add_piece(uint64_t address, size_t length)
{
	require(pieces.count < PIECES_MAX, "a command's data is in too many pieces");
	pieces.iov[pieces.count++] = (struct iovec){reach(address, length), length};
}

static size_t rest_of_page(uint64_t address)
{
	return drive.page_size - address % drive.page_size;
}

static size_t add_page(uint64_t address, size_t left)
{
	size_t length = KW_MIN(left, drive.page_size);

	require(address % drive.page_size == 0, "PRP %#lx is not the first, but has an offset",
		address);
	add_piece(address, length);
	return length;
}

static void follow_prp_list(uint64_t list, size_t left)
{
	require(list % sizeof(uint64_t) == 0, "the PRP list at %#lx is misaligned", list);
	drive.seen.prp_lists++;
	while (left > 0) {
		uint64_t entry;

		dma_copy(&entry, reach(list, sizeof(entry)), sizeof(entry));
		if (rest_of_page(list) == sizeof(entry) && left > drive.page_size) {
			require(entry % drive.page_size == 0,
				"a PRP list goes on at %#lx, inside a page", entry);
			list = entry;
		} else {
			left -= add_page(entry, left);
			list += sizeof(entry);
		}
	}
}

static void follow_prps(const struct kw_nvme_cmd *cmd, size_t length)
{
	uint64_t prps[2];

	dma_copy(prps, &cmd->sgl, sizeof(prps));
	size_t first = KW_MIN(length, rest_of_page(prps[0]));

	require(prps[0] % 4 == 0, "PRP %#lx is not on a dword", prps[0]);
	add_piece(prps[0], first);
	if (length - first > drive.page_size)
		follow_prp_list(prps[1], length - first);
	else if (length > first)
		add_page(prps[1], length - first);
}

static size_t add_block(const struct kw_sgl *block)
{
	require(block->type == KW_SGL_DATA_BLOCK, "an SGL descriptor of type %#x is out of place",
		block->type);
	require(drive.model.sgls == SGL_BYTES || (block->address | block->length) % 4 == 0,
		"an SGL data block is not whole dwords");
	if (block->length > 0)
		add_piece(block->address, block->length);
	return block->length;
}

static size_t follow_sgl(struct kw_sgl descriptor)
{
	size_t length = 0;

	drive.seen.sgl_lists += descriptor.type != KW_SGL_DATA_BLOCK;
	while (descriptor.type == SGL_SEGMENT || descriptor.type == SGL_LAST_SEGMENT) {
		struct kw_sgl segment = descriptor;
		const struct kw_sgl *list = reach(segment.address, segment.length);
		size_t count = segment.length / sizeof(*list);

		require(count > 0 && segment.length % sizeof(*list) == 0 &&
				segment.address % 8 == 0,
			"an SGL segment of %u bytes is at %#lx", segment.length, segment.address);
		for (size_t i = 0; i < count; i++) {
			dma_copy(&descriptor, &list[i], sizeof(descriptor));
			if (i + 1 < count)
				length += add_block(&descriptor);
		}
		require((segment.type == SGL_LAST_SEGMENT) ==
				(descriptor.type == KW_SGL_DATA_BLOCK),
			"the last SGL segment, and only that, must be marked as the last");
	}
	return length + add_block(&descriptor);
}

const struct pieces *find_data(const struct command *command, size_t length)
{
	uint8_t kind = command->cmd.flags & KW_CMD_PSDT_MASK;

	require(kind == 0 || (kind == KW_CMD_USES_SGL && drive.model.sgls && command->sqid != 0),
		"queue %u takes no data pointer of kind %#x", command->sqid, kind);
	pieces.count = 0;
	if (length > 0 && kind == 0)
		follow_prps(&command->cmd, length);
	else if (length > 0)
		require(follow_sgl(command->cmd.sgl) == length, "an SGL is not %zu bytes", length);
	return &pieces;
}

void move_data(const struct command *command, void *bytes, size_t length)
{
	uint8_t *at = bytes;

	find_data(command, length);
	for (unsigned int i = 0; i < pieces.count; i++) {
		const struct iovec *piece = &pieces.iov[i];

		if (kw_cmd_direction(&command->cmd) == KW_TO_HOST)
			dma_copy(piece->iov_base, at, piece->iov_len);
		else
			dma_copy(at, piece->iov_base, piece->iov_len);
		at += piece->iov_len;
	}
	if (command->sqid != 0)
		drive.seen.last_data = pieces.iov[0].iov_base;
}
