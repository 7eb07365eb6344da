/* A target on a loopback port of its own, which answers correctly until an input says otherwise. */
#pragma once

#include "dhchap/dhchap.h"
#include "nvme_wire.h"

#define MOCK_NQN "nqn.2026-01.io.keelway:mock"
#define MOCK_HOST_NQN "nqn.2026-01.io.keelway:host"
#define MOCK_LINKS 4

/* How it answers. mock_reset() zeroes this. */
struct mock_manner {
	uint16_t data_piece;   /* The most data in one PDU or R2T, or 0. */
	uint16_t stream_piece; /* The most bytes that the host sees at once, or 0. */
	bool folds_success;
	bool is_deaf;				  /* It reads nothing from I/O queues. */
	struct kw_dhchap_credentials credentials; /* With a key, hosts must authenticate. */
	/* For the next answer only. */
	kw_status status;
	uint64_t flipped_result;
};

extern struct mock_manner mock_manner;
/* What every read returns and every write must bring, by offset in the command's data. */
extern uint8_t mock_pattern[WIRE_DATA_MAX];

/* Returns its port. */
uint16_t mock_start(void);
/* Cuts every connection, and restores every page. */
void mock_reset(void);
/* Changes bytes of Identify data, of a log, or of ICResp. */
void mock_patch_page(struct fuzz_input *input);
/* NULL if that connection is not open. */
struct wire *mock_wire(unsigned int index);
void mock_hang_up(unsigned int index);
/* Whether a connection since the reset has been sent bytes that were not meant. */
bool mock_was_spoiled(void);

/* Accepts, sends and receives until nothing moves. */
void mock_exchange(void);
/* Answers a command, or asks for its data. False if none is waiting, event requests apart. */
bool mock_answer(unsigned int index);
void mock_report_event(uint32_t result);
