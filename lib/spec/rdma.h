/* What NVMe over RDMA adds to the wire: the connection manager's private data. */
#pragma once

#include "spec/command.h"

/* These arrive at any alignment, and the fabric may pad them. */

struct __attribute__((packed)) kw_rdma_request {
	uint16_t format;
	uint16_t qid;
	uint16_t host_receive_size;
	uint16_t host_send_size; /* The entries, less one. */
	uint16_t cntlid;
	uint8_t reserved[22];
};

struct __attribute__((packed)) kw_rdma_acceptance {
	uint16_t format;
	uint16_t receive_size;
	uint8_t reserved[28];
};

struct __attribute__((packed)) kw_rdma_rejection {
	uint16_t format;
	uint16_t status;
};

static_assert(sizeof(struct kw_rdma_request) == 32, "a request's private data is 32 bytes");
static_assert(sizeof(struct kw_rdma_acceptance) == 32, "an acceptance's private data is 32 bytes");

enum kw_rdma_reject_status {
	KW_REJECT_LENGTH = 1,
	KW_REJECT_FORMAT,
	KW_REJECT_QID,
	KW_REJECT_SEND_SIZE,
	KW_REJECT_RECEIVE_SIZE,
	KW_REJECT_NO_RESOURCES,
	KW_REJECT_INBOUND_READS,
	KW_REJECT_OUTBOUND_READS,
	KW_REJECT_CNTLID,
};

/* The other form of a command's data pointer. */
struct __attribute__((packed, may_alias)) kw_keyed_sgl {
	uint64_t address;
	uint32_t length : 24;
	uint32_t key;
	uint8_t type; /* KW_SGL_KEYED or KW_SGL_KEYED_INVALIDATE. */
};

static_assert(sizeof(struct kw_keyed_sgl) == sizeof(struct kw_sgl), "it takes an SGL's place");
