/*
 * An iSCSI initiator on a socket pair. It numbers and frames what it is asked to send, and checks
 * all that the target says.
 */
#pragma once

#include "command.h"
#include "iscsi/pdu.h"

#define INITIATOR_MAX_TASKS 32
#define INITIATOR_MAX_R2TS 16
#define INITIATOR_MAX_SEGMENT (256 * KW_KIB)
#define INITIATOR_BUFFER_SIZE (2 * INITIATOR_MAX_SEGMENT)
/* By this, a login response shows that it is from the node that requires CHAP. */
#define LOCKED_NODE_DEPTH 3

/* A command or a task management function, until it is answered or aborted. */
struct initiator_task {
	bool is_open;
	struct kw_iscsi_header request;
	uint32_t moved;
	uint32_t data_sn;
	uint32_t unsolicited_end;
	uint32_t solicited_end;
	uint32_t r2ts_received;
	uint32_t r2ts_served;
	struct {
		uint32_t transfer_tag;
		uint32_t end;
	} r2ts[INITIATOR_MAX_R2TS];
	struct command command;
};

struct initiator {
	int fd; /* -1 while it is not connected. */
	bool is_logged_in;
	bool is_discovering;
	bool has_numbers;
	/* It has sent something that it does not follow, so its tasks are no longer checked. */
	bool is_lost;
	bool is_deaf;
	bool has_proved_secret;

	/* What the target has said */
	bool header_digest;
	bool data_digest;
	bool immediate_data;
	bool initial_r2t;
	uint32_t first_burst;
	uint32_t stat_sn;
	uint32_t max_cmd_sn;
	uint32_t text_tag;
	uint16_t tsih;
	uint8_t chap_identifier;
	uint8_t challenge[32];
	size_t challenge_length;

	uint32_t cmd_sn;
	uint32_t last_tag;
	/* The next PDU has these bits flipped: in its header, before the digest, or on the wire. */
	struct initiator_damage {
		uint16_t offset;
		uint8_t bits;
		bool is_on_wire;
	} damage;
	size_t unsent;
	size_t unread;
	size_t text_length;
	struct initiator_task tasks[INITIATOR_MAX_TASKS];
	uint8_t output[INITIATOR_BUFFER_SIZE];
	uint8_t input[INITIATOR_BUFFER_SIZE];
	char text[32 * KW_KIB]; /* Of login responses that continue. */
};

void initiator_start(struct initiator *initiator, int fd);
void initiator_hang_up(struct initiator *initiator);
/* From here on it cannot tell what the target will do, or write. */
void initiator_lose_track(struct initiator *initiator);

/* These only add to the output, and do nothing if that is full. */

void initiator_put_bytes(struct initiator *initiator, const void *bytes, size_t length);
/* Sets CmdSN and ExpStatSN. False if it was not sent, as when the command window is closed. */
bool initiator_put_request(struct initiator *initiator, struct kw_iscsi_header *header,
			   const void *data, size_t length);
/* For a command or a function. Gives it a tag, and sends up to `immediate` bytes with it. */
void initiator_put_task(struct initiator *initiator, struct kw_iscsi_header header,
			const struct command *command, uint32_t immediate);
/* One Data-Out. False if the task owes none. */
bool initiator_put_data(struct initiator *initiator, struct initiator_task *task, uint32_t limit);

/* Both are false if no byte moved. */
bool initiator_send(struct initiator *initiator, size_t limit);
bool initiator_receive(struct initiator *initiator);
