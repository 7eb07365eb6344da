/*
 * A normal session in its full feature phase, as control code sees it. It has one connection, and
 * lives on one reactor. Every function here needs the control lock, and may run in a control task.
 */
#pragma once

#include "net/net.h"
#include "scsi/scsi.h"

#include <stdio.h>

/* The most that may be declared or agreed: our MaxRecvDataSegmentLength, and so on. */
#define KW_ISCSI_MAX_RECEIVE_SEGMENT (256 * KW_KIB)
#define KW_ISCSI_MAX_FIRST_BURST (256 * KW_KIB)
#define KW_ISCSI_MAX_OUTSTANDING_R2T 16
#define KW_ISCSI_MAX_QUEUE_DEPTH 1024
/* For the SCSI device's `max_transfer_bytes`. */
#define KW_ISCSI_MAX_TRANSFER KW_BUFFER_MAX

struct kw_iscsi_session;

/* What the login agreed. Data is always in order. Lengths are 512 to 2^24 - 1. */
struct kw_iscsi_parameters {
	bool header_digest;
	bool data_digest;
	bool immediate_data;
	bool initial_r2t;
	uint32_t max_send_segment;    /* The initiator's MaxRecvDataSegmentLength. */
	uint32_t max_receive_segment; /* Ours. */
	uint32_t first_burst;
	uint32_t max_burst;
	uint32_t max_outstanding_r2t;
};

struct kw_iscsi_session_options {
	int fd; /* The last login response has been sent, and nothing after its request read. */
	union kw_address peer;
	struct kw_iscsi_parameters parameters;
	struct kw_reactor *reactor; /* A pinned one. */
	struct kw_scsi_device *device;
	const char *initiator_port; /* Copied, as is the next. */
	const char *target_port;
	uint16_t relative_port;
	uint16_t cid;
	uint32_t cmd_sn;  /* The next to expect. */
	uint32_t stat_sn; /* The next to send. */
	/* The login must not have given a MaxCmdSN above `cmd_sn + queue_depth - 1`. */
	uint32_t queue_depth;
	uint32_t nop_interval_ms; /* Of silence before a ping. 0 sends none. */
	uint32_t nop_timeout_ms;  /* For its answer. 0 waits for ever. */

	/* The callbacks run in control tasks. */
	void *context;
	/* Writes the reply to SendTargets=`value`. */
	void (*send_targets)(void *context, const char *value, FILE *reply);
	/* For TARGET COLD RESET: closes every session of the target. */
	void (*cold_reset)(void *context);
	/*
	 * Runs once, whoever ended the session, and never from inside a function here. No I/O is
	 * left, the socket is closed, and the session has been freed.
	 */
	void (*ended)(void *context);
};

/* Takes the descriptor if it succeeds. */
struct kw_iscsi_session *kw_iscsi_session_start(const struct kw_iscsi_session_options *options,
						struct kw_error *err);
/* Cuts the connection and aborts its commands. This and the next may be repeated until `ended`. */
void kw_iscsi_session_close(struct kw_iscsi_session *session);
/* Asks the initiator to log out, and closes the session if it has not after so long. */
void kw_iscsi_session_request_logout(struct kw_iscsi_session *session, uint16_t timeout_s);
