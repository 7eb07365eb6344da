/* What the PDU readers of NVMe/TCP and iSCSI have in common. */
#pragma once

#include "util/util.h"

#include <string.h>

enum kw_read_event {
	KW_READ_MORE,	 /* The input is used up. */
	KW_READ_HEADER,	 /* The reader has the header of a new PDU. */
	KW_READ_PAYLOAD, /* Its data has arrived. */
	KW_READ_FAULT,	 /* The stream cannot be read on. */
};

struct kw_pdu_input {
	const uint8_t *next;
	size_t length;
};

/* Steps over bytes that the input has, and returns where they are. */
static inline const uint8_t *kw_pdu_consume(struct kw_pdu_input *input, size_t length)
{
	input->next += length;
	input->length -= length;
	return input->next - length;
}

/* Collects what is cut across inputs. True once the stash holds at least `size` bytes. */
static inline bool kw_pdu_stash(uint8_t *stash, uint32_t *stashed, struct kw_pdu_input *input,
				uint32_t size)
{
	if (*stashed < size && input->length > 0) {
		size_t length = KW_MIN(size - *stashed, input->length);

		memcpy(stash + *stashed, kw_pdu_consume(input, length), length);
		*stashed += length;
	}
	return *stashed >= size;
}
