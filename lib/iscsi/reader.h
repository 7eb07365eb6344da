/*
 * Finds PDUs in a byte stream that may be cut anywhere, and checks their digests. It is used as the
 * reader of NVMe/TCP is, but a wrong digest of either kind is a fault.
 */
#pragma once

#include "iscsi/pdu.h"
#include "spec/pdu_input.h"

/* Zero it, then set the first two. */
struct kw_iscsi_reader {
	bool header_digest;
	bool data_digest;

	bool in_payload;	       /* After a fault, says which digest was wrong. */
	struct kw_iscsi_header header; /* Lasts until its payload has been read. */
	/* Set it after KW_READ_HEADER. Data that it has no room for is dropped. */
	struct iovec sink;

	uint32_t data_left;
	uint32_t crc;
	uint32_t stashed;
	uint8_t stash[KW_ISCSI_HEADER_SIZE + KW_ISCSI_MAX_EXTRA_HEADERS + KW_ISCSI_DIGEST_SIZE];
};

/* KW_READ_PAYLOAD follows every header, even one without data. */
enum kw_read_event kw_iscsi_read(struct kw_iscsi_reader *reader, struct kw_pdu_input *input);
/*
 * After KW_READ_HEADER: if all the payload is in the input and intact, consumes it and returns
 * where it lies; no KW_READ_PAYLOAD follows. Otherwise NULL.
 */
const void *kw_iscsi_read_in_place(struct kw_iscsi_reader *reader, struct kw_pdu_input *input);

/* Where the next bytes of the stream belong, so that they can be received without a copy. */
static inline struct iovec kw_iscsi_window(const struct kw_iscsi_reader *reader)
{
	return (struct iovec){reader->sink.iov_base,
			      KW_MIN(reader->sink.iov_len, reader->data_left)};
}

void kw_iscsi_window_filled(struct kw_iscsi_reader *reader, size_t length);
