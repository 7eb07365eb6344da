/* iSCSI's PDUs, as in section 11 of RFC 7143. Fields of more than a byte are big-endian. */
#pragma once

#include "util/util.h"

#include <assert.h>
#include <endian.h>

#define KW_ISCSI_HEADER_SIZE 48
#define KW_ISCSI_DIGEST_SIZE 4
#define KW_ISCSI_NO_TAG UINT32_MAX
/* MaxRecvDataSegmentLength during login, and wherever none was declared. */
#define KW_ISCSI_DEFAULT_SEGMENT 8192
/* The range of that key, and of the lengths of bursts. */
#define KW_ISCSI_MIN_LENGTH 512
#define KW_ISCSI_MAX_LENGTH 0xffffff
#define KW_ISCSI_MAX_EXTRA_HEADERS (UINT8_MAX * 4)

enum kw_iscsi_opcode {
	KW_ISCSI_NOP_OUT = 0x00,
	KW_ISCSI_COMMAND = 0x01,
	KW_ISCSI_TMF_REQUEST = 0x02,
	KW_ISCSI_LOGIN_REQUEST = 0x03,
	KW_ISCSI_TEXT_REQUEST = 0x04,
	KW_ISCSI_DATA_OUT = 0x05,
	KW_ISCSI_LOGOUT_REQUEST = 0x06,
	KW_ISCSI_SNACK = 0x10,
	KW_ISCSI_NOP_IN = 0x20,
	KW_ISCSI_RESPONSE = 0x21,
	KW_ISCSI_TMF_RESPONSE = 0x22,
	KW_ISCSI_LOGIN_RESPONSE = 0x23,
	KW_ISCSI_TEXT_RESPONSE = 0x24,
	KW_ISCSI_DATA_IN = 0x25,
	KW_ISCSI_LOGOUT_RESPONSE = 0x26,
	KW_ISCSI_R2T = 0x31,
	KW_ISCSI_ASYNC_MESSAGE = 0x32,
	KW_ISCSI_REJECT = 0x3f,
};

/* In `opcode`. */
#define KW_ISCSI_OPCODE_BITS 0x3f
#define KW_ISCSI_IMMEDIATE 0x40

/* In `flags`. */
#define KW_ISCSI_FINAL 0x80
#define KW_ISCSI_TRANSIT 0x80  /* Login */
#define KW_ISCSI_CONTINUE 0x40 /* Login and Text */
#define KW_ISCSI_READS 0x40    /* Command */
#define KW_ISCSI_WRITES 0x20
#define KW_ISCSI_ATTRIBUTE_BITS 0x07
#define KW_ISCSI_OVERFLOW 0x04 /* Response and Data-In */
#define KW_ISCSI_UNDERFLOW 0x02
#define KW_ISCSI_HAS_STATUS 0x01    /* Data-In */
#define KW_ISCSI_FUNCTION_BITS 0x7f /* A task management function, or the reason for a logout. */

enum kw_iscsi_attribute {
	KW_ISCSI_UNTAGGED,
	KW_ISCSI_SIMPLE,
	KW_ISCSI_ORDERED,
	KW_ISCSI_HEAD_OF_QUEUE,
};

/* A login's `flags` have the current stage in bits 2 and 3, and the next in bits 0 and 1. */
enum kw_iscsi_stage {
	KW_ISCSI_SECURITY_STAGE = 0,
	KW_ISCSI_OPERATIONAL_STAGE = 1,
	KW_ISCSI_FULL_FEATURE_STAGE = 3,
};

/* The class, and then the detail. */
enum kw_iscsi_login_status {
	KW_ISCSI_LOGIN_SUCCESS = 0x0000,
	KW_ISCSI_LOGIN_INITIATOR_ERROR = 0x0200,
	KW_ISCSI_LOGIN_NOT_AUTHENTICATED = 0x0201,
	KW_ISCSI_LOGIN_NOT_AUTHORIZED = 0x0202,
	KW_ISCSI_LOGIN_NOT_FOUND = 0x0203,
	KW_ISCSI_LOGIN_TARGET_REMOVED = 0x0204,
	KW_ISCSI_LOGIN_BAD_VERSION = 0x0205,
	KW_ISCSI_LOGIN_TOO_MANY_CONNECTIONS = 0x0206,
	KW_ISCSI_LOGIN_MISSING_PARAMETER = 0x0207,
	KW_ISCSI_LOGIN_CANNOT_INCLUDE = 0x0208,
	KW_ISCSI_LOGIN_BAD_SESSION_TYPE = 0x0209,
	KW_ISCSI_LOGIN_NO_SESSION = 0x020a,
	KW_ISCSI_LOGIN_INVALID_REQUEST = 0x020b,
	KW_ISCSI_LOGIN_TARGET_ERROR = 0x0300,
	KW_ISCSI_LOGIN_UNAVAILABLE = 0x0301,
	KW_ISCSI_LOGIN_OUT_OF_RESOURCES = 0x0302,
};

enum kw_iscsi_function {
	KW_ISCSI_ABORT_TASK = 1,
	KW_ISCSI_ABORT_TASK_SET,
	KW_ISCSI_CLEAR_ACA,
	KW_ISCSI_CLEAR_TASK_SET,
	KW_ISCSI_LUN_RESET,
	KW_ISCSI_WARM_RESET,
	KW_ISCSI_COLD_RESET,
	KW_ISCSI_TASK_REASSIGN,
};

enum kw_iscsi_tmf_response {
	KW_ISCSI_TMF_COMPLETE = 0,
	KW_ISCSI_TMF_NO_TASK = 1,
	KW_ISCSI_TMF_NO_LUN = 2,
	KW_ISCSI_TMF_CANNOT_REASSIGN = 4,
	KW_ISCSI_TMF_UNSUPPORTED = 5,
	KW_ISCSI_TMF_REJECTED = 255,
};

enum kw_iscsi_logout_reason {
	KW_ISCSI_CLOSE_SESSION,
	KW_ISCSI_CLOSE_CONNECTION,
	KW_ISCSI_RECOVER_CONNECTION,
};

enum kw_iscsi_logout_response {
	KW_ISCSI_LOGGED_OUT,
	KW_ISCSI_LOGOUT_NO_CID,
	KW_ISCSI_LOGOUT_NO_RECOVERY,
};

enum kw_iscsi_reject_reason {
	KW_ISCSI_REJECT_DATA_DIGEST = 0x02,
	KW_ISCSI_REJECT_SNACK = 0x03,
	KW_ISCSI_REJECT_PROTOCOL_ERROR = 0x04,
	KW_ISCSI_REJECT_UNSUPPORTED = 0x05,
	KW_ISCSI_REJECT_TOO_MANY_IMMEDIATE = 0x06,
	KW_ISCSI_REJECT_INVALID_FIELD = 0x09,
	KW_ISCSI_REJECT_OUT_OF_RESOURCES = 0x0a,
};

#define KW_ISCSI_EVENT_LOGOUT_REQUEST 1

/* The basic header segment of every PDU. Where kinds differ, each has its name in a union. */
struct kw_iscsi_header {
	uint8_t opcode;
	uint8_t flags;
	union {
		uint8_t response; /* Also the reason for a Reject. */
		uint8_t version_max;
	};
	union {
		uint8_t status;
		uint8_t version; /* The lowest in a login request, the active one in a response. */
	};
	uint32_t lengths; /* Of the additional headers in words (8 bits), and of the data (24). */
	union {
		uint8_t lun[8];
		struct {
			uint8_t isid[6];
			uint16_t tsih;
		};
	};
	uint32_t task_tag;
	union {
		uint32_t transfer_tag;
		uint32_t expected_length; /* Command */
		uint32_t referenced_tag;  /* Task management request */
		uint16_t cid;		  /* Login and logout requests */
	};
	union {
		uint32_t cmd_sn; /* From the initiator, as is the first of the next pair. */
		uint32_t stat_sn;
	};
	union {
		uint32_t exp_stat_sn;
		uint32_t exp_cmd_sn;
	};
	union {
		uint8_t cdb[16];
		struct {
			union {
				uint32_t max_cmd_sn;
				uint32_t referenced_cmd_sn;
			};
			union {
				uint32_t data_sn; /* Also R2TSN, and a response's ExpDataSN. */
				uint16_t login_status;
				uint8_t event;
			};
			union {
				uint32_t offset;
				uint16_t event_parameters[2]; /* The second and third. */
			};
			union {
				uint32_t residual;
				uint32_t desired_length; /* R2T */
			};
		};
	};
};

static_assert(sizeof(struct kw_iscsi_header) == KW_ISCSI_HEADER_SIZE, "");

static inline enum kw_iscsi_opcode kw_iscsi_opcode(const struct kw_iscsi_header *header)
{
	return header->opcode & KW_ISCSI_OPCODE_BITS;
}

/* Without the padding. */
static inline uint32_t kw_iscsi_data_length(const struct kw_iscsi_header *header)
{
	return be32toh(header->lengths) & 0xffffff;
}

/* Of the additional header segments, in bytes. */
static inline uint32_t kw_iscsi_extra_length(const struct kw_iscsi_header *header)
{
	return (be32toh(header->lengths) >> 24) * 4;
}

static inline uint32_t kw_iscsi_padding(uint32_t data_length)
{
	return -data_length & 3;
}
