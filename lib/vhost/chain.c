/* Walking a descriptor chain. The guest may rewrite any of it at any moment. */
#include "vhost/chain.h"

#define TOO_LONG "a chain loops, or has too many descriptors"

/* An indirect table need not be aligned. The barrier keeps later uses on the copy. */
static inline struct vring_desc read_descriptor(const void *table, uint32_t index)
{
	struct vring_desc copy;

	memcpy(&copy, (const char *)table + index * sizeof(copy), sizeof(copy));
	atomic_signal_fence(memory_order_seq_cst);
	return copy;
}

/* The part of the range that lies in the region of its first byte. Empty if there is none. */
static inline struct iovec first_piece(const struct kw_vhost_map *map, uint64_t address,
				       uint64_t length)
{
	for (uint32_t i = 0; i < map->count; i++) {
		const struct kw_vhost_region *region = &map->regions[i];
		uint64_t offset = address - region->guest_address;

		if (offset < region->size)
			return (struct iovec){region->data + offset,
					      KW_MIN(length, region->size - offset)};
	}
	return (struct iovec){0};
}

void *kw_vhost_translate(const struct kw_vhost_map *map, uint64_t address, uint64_t length)
{
	struct iovec piece = first_piece(map, address, length);

	return piece.iov_len == length ? piece.iov_base : NULL;
}

/* One for each region that the buffer lies in. */
static inline const char *add_segments(const struct kw_vhost_map *map, struct vring_desc buffer,
				       struct iovec *iov, uint32_t *count)
{
	while (buffer.len > 0) {
		struct iovec piece = first_piece(map, buffer.addr, buffer.len);

		if (kw_unlikely(piece.iov_len == 0))
			return "a buffer is outside guest memory";
		if (kw_unlikely(*count == KW_VHOST_MAX_SEGMENTS))
			return TOO_LONG;
		iov[(*count)++] = piece;
		buffer.addr += piece.iov_len;
		buffer.len -= piece.iov_len;
	}
	return NULL;
}

const char *kw_vhost_walk(const struct kw_vhost_map *map, const struct vring_desc *table,
			  uint32_t table_size, uint32_t head, struct iovec *iov,
			  struct kw_vhost_chain *chain)
{
	const void *descriptors = table;
	bool is_indirect = false;
	bool is_writing = false;
	uint32_t count = 0;
	uint32_t readable_count = 0;
	uint64_t length = 0;
	uint64_t readable_length = 0;

	/* Empty descriptors count too, so that a loop of them ends. */
	for (uint32_t index = head, steps = 0;; steps++) {
		if (kw_unlikely(index >= table_size))
			return "a descriptor's index is outside its table";
		if (kw_unlikely(steps > KW_VHOST_MAX_SEGMENTS))
			return TOO_LONG;

		struct vring_desc descriptor = read_descriptor(descriptors, index);

		if (descriptor.flags & VRING_DESC_F_INDIRECT) {
			if (kw_unlikely(is_indirect || descriptor.flags & VRING_DESC_F_NEXT))
				return "an indirect descriptor is nested, or has a successor";
			descriptors = kw_vhost_translate(map, descriptor.addr, descriptor.len);
			if (kw_unlikely(!descriptors || descriptor.len % sizeof(descriptor) != 0))
				return "an indirect table is outside guest memory, or is cut short";
			is_indirect = true;
			table_size = descriptor.len / sizeof(descriptor);
			index = 0;
			continue;
		}
		if (descriptor.flags & VRING_DESC_F_WRITE)
			is_writing = true;
		else if (kw_unlikely(is_writing))
			return "a readable descriptor follows a writable one";
		length += descriptor.len;

		const char *mistake = add_segments(map, descriptor, iov, &count);

		if (kw_unlikely(mistake))
			return mistake;
		if (!is_writing) {
			readable_count = count;
			readable_length = length;
		}
		if (!(descriptor.flags & VRING_DESC_F_NEXT))
			break;
		index = descriptor.next;
	}
	if (kw_unlikely(length > UINT32_MAX))
		return "a chain holds 4 GiB or more";
	chain->readable = (struct kw_vhost_buffers){iov, readable_count, readable_length};
	chain->writable = (struct kw_vhost_buffers){iov + readable_count, count - readable_count,
						    length - readable_length};
	return NULL;
}

static struct iovec take_piece(struct kw_vhost_buffers *buffers, uint32_t limit)
{
	struct iovec *first = buffers->iov;
	struct iovec piece = {first->iov_base, KW_MIN(first->iov_len, limit)};

	buffers->length -= piece.iov_len;
	if (piece.iov_len == first->iov_len) {
		buffers->iov++;
		buffers->count--;
	} else {
		first->iov_base = (char *)first->iov_base + piece.iov_len;
		first->iov_len -= piece.iov_len;
	}
	return piece;
}

bool kw_vhost_take_split_header(struct kw_vhost_buffers *buffers, void *header, uint32_t length)
{
	if (buffers->length < length)
		return false;
	for (uint32_t done = 0; done < length;) {
		struct iovec piece = take_piece(buffers, length - done);

		memcpy((char *)header + done, piece.iov_base, piece.iov_len);
		done += piece.iov_len;
	}
	return true;
}
