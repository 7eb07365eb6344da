/* NVMe/TCP protocol data units: their layouts, and how to finish and check a header. */
#pragma once

#include "spec/command.h"

enum kw_pdu_type {
	KW_PDU_IC_REQ = 0x00,
	KW_PDU_IC_RESP = 0x01,
	KW_PDU_H2C_TERM = 0x02,
	KW_PDU_C2H_TERM = 0x03,
	KW_PDU_COMMAND = 0x04,
	KW_PDU_RESPONSE = 0x05,
	KW_PDU_H2C_DATA = 0x06,
	KW_PDU_C2H_DATA = 0x07,
	KW_PDU_R2T = 0x09,
};

/* The first two also are the bits of the digest field in ICReq and ICResp. */
enum kw_pdu_flag {
	KW_PDU_HEADER_DIGEST = 0x01,
	KW_PDU_DATA_DIGEST = 0x02,
	KW_PDU_LAST = 0x04,
	KW_PDU_SUCCESS = 0x08,
};

/* The fatal error status of a termination request. */
enum kw_pdu_fault_code {
	KW_FAULT_HEADER_FIELD = 0x01,
	KW_FAULT_SEQUENCE = 0x02,
	KW_FAULT_HEADER_DIGEST = 0x03,
	KW_FAULT_DATA_RANGE = 0x04,
	KW_FAULT_DATA_LIMIT = 0x05,
	KW_FAULT_UNSUPPORTED = 0x06,
};

#define KW_PDU_DIGEST_SIZE 4
/* The data offset is one byte, so a header with its digest and padding fits in this. */
#define KW_PDU_HEADER_MAX 256
#define KW_PDU_ALIGNMENT_MAX 31
/* How much of the offending header a termination request may quote. */
#define KW_PDU_TERM_DATA_MAX 128

/* PDUs are parsed where they were received, at any alignment and among other bytes. */
#define KW_WIRE __attribute__((packed, may_alias))

struct KW_WIRE kw_pdu_header {
	uint8_t type;
	uint8_t flags;
	uint8_t header_length;
	uint8_t data_offset;
	uint32_t length;
};

/* ICReq and ICResp. */
struct KW_WIRE kw_pdu_initialize {
	struct kw_pdu_header header;
	uint16_t version;
	uint8_t alignment; /* The sender wants data at multiples of (alignment + 1) * 4. */
	uint8_t digests;
	uint32_t limit; /* MAXR2T in a request, MAXH2CDATA in a response. */
	uint8_t reserved[112];
};

struct KW_WIRE kw_pdu_terminate {
	struct kw_pdu_header header;
	uint16_t code;
	uint32_t information;
	uint8_t reserved[10];
};

struct KW_WIRE kw_pdu_command {
	struct kw_pdu_header header;
	struct kw_nvme_cmd cmd;
};

struct KW_WIRE kw_pdu_response {
	struct kw_pdu_header header;
	struct kw_nvme_cpl cpl;
};

/* H2CData, C2HData (which has no tag) and R2T. */
struct KW_WIRE kw_pdu_transfer {
	struct kw_pdu_header header;
	uint16_t cid;
	uint16_t tag;
	uint32_t offset;
	uint32_t length;
	uint32_t reserved;
};

static_assert(sizeof(struct kw_pdu_initialize) == 128, "ICReq and ICResp are 128 bytes");
static_assert(sizeof(struct kw_pdu_terminate) == 24, "a termination header is 24 bytes");
static_assert(sizeof(struct kw_pdu_command) == 72, "a command header is 72 bytes");
static_assert(sizeof(struct kw_pdu_response) == 24, "a response is 24 bytes");
static_assert(sizeof(struct kw_pdu_transfer) == 24, "a data or R2T header is 24 bytes");

/* What the two ends agreed on, for the PDUs that go one way. */
struct kw_pdu_format {
	uint8_t digests;
	uint8_t alignment;
};

/* Why a connection must end. */
struct kw_pdu_fault {
	enum kw_pdu_fault_code code;
	uint32_t information; /* The offset of the bad field, or the bad digest. */
	const char *cause;
};

/*
 * Finishes a capsule, data or R2T header whose own fields are set: fills in the common header, and
 * appends the digest and padding. Returns the bytes to send before the data. With data digests,
 * the caller sends one after any data.
 */
static inline uint32_t kw_pdu_seal(void *pdu, struct kw_pdu_format format, enum kw_pdu_type type,
				   uint8_t flags, uint32_t data_length)
{
	struct kw_pdu_header *header = pdu;
	uint8_t *bytes = pdu;
	uint32_t header_length = type == KW_PDU_COMMAND ? sizeof(struct kw_pdu_command)
							: sizeof(struct kw_pdu_transfer);
	uint8_t digests = data_length ? format.digests : format.digests & KW_PDU_HEADER_DIGEST;
	uint32_t size = header_length + (digests & KW_PDU_HEADER_DIGEST ? KW_PDU_DIGEST_SIZE : 0);

	if (kw_unlikely(format.alignment != 0) && data_length != 0) {
		uint32_t padded = kw_round_up(size, (format.alignment + 1ULL) * 4);

		__builtin_memset(bytes + size, 0, padded - size);
		size = padded;
	}
	*header = (struct kw_pdu_header){
		.type = type,
		.flags = flags | digests,
		.header_length = header_length,
		.data_offset = data_length ? size : 0,
		.length = size + data_length +
			  (digests & KW_PDU_DATA_DIGEST ? KW_PDU_DIGEST_SIZE : 0),
	};
	if (digests & KW_PDU_HEADER_DIGEST) {
		uint32_t digest = kw_crc32c(pdu, header_length);

		__builtin_memcpy(bytes + header_length, &digest, sizeof(digest));
	}
	return size;
}

#define KW_PDU_TERM_MAX (sizeof(struct kw_pdu_terminate) + KW_PDU_TERM_DATA_MAX)

/* Writes a termination request that quotes `culprit`, and returns its length. */
uint32_t kw_pdu_build_termination(uint8_t pdu[KW_PDU_TERM_MAX], enum kw_pdu_type type,
				  const struct kw_pdu_fault *fault, const void *culprit,
				  uint32_t culprit_length);
