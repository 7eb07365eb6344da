/*
 * Finds PDUs in a byte stream that may be cut anywhere. It checks the common header and both
 * digests; what a PDU means is the caller's business.
 *
 * Call kw_pdu_read() until it has used all the input. After KW_READ_HEADER with a payload, say
 * where that goes with kw_pdu_read_into(), or try kw_pdu_read_in_place() first.
 */
#pragma once

#include "spec/pdu_input.h"
#include "spec/tcp_pdu.h"

/* Zero it, then set `from_host`; and `digests` once they are agreed. */
struct kw_pdu_reader {
	bool from_host;
	uint8_t digests;

	/* Points into the input or the stash, so it lasts until the next read. */
	const struct kw_pdu_header *header;
	uint32_t header_size;	   /* How much of `header` can be read, after a fault too. */
	uint32_t data_length;	   /* Up to the peer: check it before use. */
	bool data_intact;	   /* After KW_READ_PAYLOAD: the digest's verdict. */
	struct kw_pdu_fault fault; /* After KW_READ_FAULT. */

	enum {
		KW_READING_HEADER,
		KW_READING_DATA,
		KW_READING_DIGEST,
	} state;
	bool has_data_digest;
	uint32_t data_left;
	uint32_t crc;
	struct kw_iov_cursor destination;
	uint32_t stashed;
	uint8_t stash[KW_PDU_HEADER_MAX];
};

enum kw_read_event kw_pdu_read(struct kw_pdu_reader *reader, struct kw_pdu_input *input);

/* The list must last until KW_READ_PAYLOAD. NULL drops the data, and may be given midway too. */
static inline void kw_pdu_read_into(struct kw_pdu_reader *reader, const struct iovec *iov,
				    size_t offset)
{
	reader->destination = (struct kw_iov_cursor){.iov = iov, .offset = offset};
}

/*
 * If all the payload is in the input, consumes it, sets `data_intact` and returns where it lies;
 * no KW_READ_PAYLOAD follows. Otherwise NULL.
 */
const void *kw_pdu_read_in_place(struct kw_pdu_reader *reader, struct kw_pdu_input *input);

/*
 * Where the next bytes of the stream belong, so that they can be received there without a copy;
 * empty unless a payload is under way. Report what arrived with kw_pdu_window_filled(), then read
 * on as usual, even with no other input.
 */
struct iovec kw_pdu_window(const struct kw_pdu_reader *reader);
void kw_pdu_window_filled(struct kw_pdu_reader *reader, size_t length);

/* Handing a stream to another process */

/* What has arrived of a header, or of a data digest. */
static inline struct iovec kw_pdu_fragment(const struct kw_pdu_reader *reader)
{
	return (struct iovec){(void *)reader->stash, reader->stashed};
}

/*
 * Puts a new reader amid a payload of `length` bytes, of which `received` lie at that `offset` of
 * `iov`. With NULL the payload is being dropped, and the verdict on its digest means nothing.
 */
void kw_pdu_resume_payload(struct kw_pdu_reader *reader, uint32_t length, uint32_t received,
			   const struct iovec *iov, size_t offset);
/* Then, or in place of that: takes a kw_pdu_fragment(). False if it cannot have been one. */
bool kw_pdu_resume_fragment(struct kw_pdu_reader *reader, const void *bytes, size_t length);
