/* Queue entries and status codes. Identify data and log pages come from libnvme's header. */
#pragma once

#include "util/util.h"

#include <assert.h>
#include <nvme/types.h>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "wire fields are used without swapping");

/* A completion's status without the phase bit: libnvme's NVME_SC_*, its type, and NVME_SC_DNR. */
typedef uint16_t kw_status;

#define KW_STATUS_SPECIFIC(code) ((kw_status)(NVME_SCT_CMD_SPECIFIC << NVME_SCT_SHIFT | (code)))
#define KW_STATUS_MEDIA(code) ((kw_status)(NVME_SCT_MEDIA << NVME_SCT_SHIFT | (code)))
#define KW_STATUS_PATH(code) ((kw_status)(NVME_SCT_PATH << NVME_SCT_SHIFT | (code)))
/* Not a status: the answer comes later, through a callback. */
#define KW_STATUS_PENDING ((kw_status)0xffff)

/* The type and code alone, for comparing. */
static inline kw_status kw_status_code(kw_status status)
{
	return status & 0x7ff;
}

const char *kw_status_name(kw_status status);

enum kw_sgl_type {
	KW_SGL_DATA_BLOCK = 0x00,
	KW_SGL_IN_CAPSULE = 0x01,   /* `address` is an offset into the capsule's data. */
	KW_SGL_LAST_SEGMENT = 0x30, /* `address` is that of a list of data blocks. */
	KW_SGL_KEYED = 0x40,
	KW_SGL_KEYED_INVALIDATE = 0x4f, /* The response may invalidate the key. */
	KW_SGL_TRANSPORT = 0x5a,
};

struct kw_sgl {
	uint64_t address;
	uint32_t length;
	uint8_t reserved[3];
	uint8_t type;
};

#define KW_CMD_FUSE_MASK 0x03
#define KW_CMD_PSDT_MASK 0xc0
#define KW_CMD_USES_SGL 0x40

#define KW_CONNECT_NO_SQ_FLOW 0x04
#define KW_CNTLID_DYNAMIC 0xffff
#define KW_CNTLID_MAX 0xffef
/* What a Connect or admin capsule may carry over TCP, whatever the I/O queues allow. */
#define KW_ADMIN_CAPSULE_DATA (8 * KW_KIB)

struct kw_nvme_cmd {
	uint8_t opcode;
	uint8_t flags;
	uint16_t cid;
	union {
		uint32_t nsid;
		uint8_t fctype;
	};
	uint32_t cdw2;
	uint32_t cdw3;
	uint64_t metadata;
	union {
		struct kw_sgl sgl;
		uint64_t prp[2];
	};
	union {
		struct {
			uint32_t cdw10, cdw11, cdw12, cdw13, cdw14, cdw15;
		};
		struct {
			uint64_t lba;
			uint16_t last_block; /* The count, less one. */
			uint16_t control;    /* NVME_IO_FUA and its kin. */
		} rw;
		struct {
			uint16_t format;
			uint16_t qid;
			uint16_t sqsize; /* The entries, less one. */
			uint8_t attributes;
			uint8_t reserved;
			uint32_t keep_alive_ms;
		} connect;
		struct {
			uint8_t size; /* 0 for four bytes, 1 for eight. */
			uint8_t reserved[3];
			uint32_t offset;
			uint64_t value;
		} property;
	};
};

struct kw_nvme_cpl {
	uint64_t result;
	uint16_t sq_head;
	uint16_t sq_id;
	uint16_t cid;
	uint16_t status_and_phase;
};

static_assert(sizeof(struct kw_nvme_cmd) == 64, "a submission entry is 64 bytes");
static_assert(sizeof(struct kw_nvme_cpl) == 16, "a completion entry is 16 bytes");

enum kw_direction {
	KW_NO_DATA,
	KW_TO_CONTROLLER,
	KW_TO_HOST,
	KW_BOTH_WAYS,
};

/* The way a command's data would go, which the low bits of every opcode give. */
static inline enum kw_direction kw_cmd_direction(const struct kw_nvme_cmd *cmd)
{
	return (cmd->opcode == nvme_admin_fabrics ? cmd->fctype : cmd->opcode) & 3;
}
