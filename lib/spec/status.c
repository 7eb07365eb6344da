#include "spec/command.h"

static const struct {
	kw_status code;
	const char *name;
} names[] = {
	{NVME_SC_SUCCESS, "Success"},
	{NVME_SC_INVALID_OPCODE, "Invalid Command Opcode"},
	{NVME_SC_INVALID_FIELD, "Invalid Field in Command"},
	{NVME_SC_CMDID_CONFLICT, "Command ID Conflict"},
	{NVME_SC_DATA_XFER_ERROR, "Data Transfer Error"},
	{NVME_SC_INTERNAL, "Internal Error"},
	{NVME_SC_ABORT_REQ, "Command Abort Requested"},
	{NVME_SC_ABORT_QUEUE, "Command Aborted due to SQ Deletion"},
	{NVME_SC_INVALID_NS, "Invalid Namespace or Format"},
	{NVME_SC_CMD_SEQ_ERROR, "Command Sequence Error"},
	{NVME_SC_SGL_INVALID_DATA, "Data SGL Length Invalid"},
	{NVME_SC_SGL_INVALID_TYPE, "SGL Descriptor Type Invalid"},
	{NVME_SC_SGL_INVALID_OFFSET, "SGL Offset Invalid"},
	{NVME_SC_NS_WRITE_PROTECTED, "Namespace is Write Protected"},
	{NVME_SC_CMD_INTERRUPTED, "Command Interrupted"},
	{NVME_SC_TRAN_TPORT_ERROR, "Transient Transport Error"},
	{NVME_SC_LBA_RANGE, "LBA Out of Range"},
	{NVME_SC_CAP_EXCEEDED, "Capacity Exceeded"},
	{NVME_SC_NS_NOT_READY, "Namespace Not Ready"},
	{NVME_SC_RESERVATION_CONFLICT, "Reservation Conflict"},
	{KW_STATUS_SPECIFIC(NVME_SC_QID_INVALID), "Invalid Queue Identifier"},
	{KW_STATUS_SPECIFIC(NVME_SC_QUEUE_SIZE), "Invalid Queue Size"},
	{KW_STATUS_SPECIFIC(NVME_SC_ASYNC_LIMIT), "Asynchronous Event Request Limit Exceeded"},
	{KW_STATUS_SPECIFIC(NVME_SC_INVALID_LOG_PAGE), "Invalid Log Page"},
	/* I/O commands give the next codes other meanings; only Connect is usually reported. */
	{KW_STATUS_SPECIFIC(NVME_SC_CONNECT_FORMAT), "Incompatible Format"},
	{KW_STATUS_SPECIFIC(NVME_SC_CONNECT_CTRL_BUSY), "Controller Busy"},
	{KW_STATUS_SPECIFIC(NVME_SC_CONNECT_INVALID_PARAM), "Connect Invalid Parameters"},
	{KW_STATUS_SPECIFIC(NVME_SC_CONNECT_INVALID_HOST), "Connect Invalid Host"},
	{KW_STATUS_SPECIFIC(NVME_SC_AUTH_REQUIRED), "Authentication Required"},
	{KW_STATUS_MEDIA(NVME_SC_WRITE_FAULT), "Write Fault"},
	{KW_STATUS_MEDIA(NVME_SC_READ_ERROR), "Unrecovered Read Error"},
	{KW_STATUS_MEDIA(NVME_SC_COMPARE_FAILED), "Compare Failure"},
	{KW_STATUS_MEDIA(NVME_SC_ACCESS_DENIED), "Access Denied"},
	{KW_STATUS_PATH(NVME_SC_ANA_INTERNAL_PATH_ERROR), "Internal Path Error"},
	{KW_STATUS_PATH(NVME_SC_ANA_INACCESSIBLE), "Asymmetric Access Inaccessible"},
	{KW_STATUS_PATH(NVME_SC_HOST_PATH_ERROR), "Host Pathing Error"},
	{KW_STATUS_PATH(NVME_SC_CMD_ABORTED_BY_HOST), "Command Aborted by Host"},
};

const char *kw_status_name(kw_status status)
{
	for (size_t i = 0; i < KW_COUNT_OF(names); i++) {
		if (names[i].code == kw_status_code(status))
			return names[i].name;
	}
	return "Other Error";
}
