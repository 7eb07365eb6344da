/* The fuzzer's end of an NVMe/TCP connection: it frames PDUs, spoils some, and cuts the stream. */
#pragma once

#include "fuzz.h"
#include "spec/spec.h"

#define WIRE_BACKLOG (256 * KW_KIB)
#define WIRE_DATA_MAX (64 * KW_KIB)

struct wire {
	int fd; /* -1 once the peer has closed. */
	struct kw_pdu_format format;
	/* Our code has sent a PDU, which was well-formed. Its data is in `data`. */
	void (*received)(struct wire *wire, const struct kw_pdu_header *header);

	bool is_spoiled; /* Something was sent that wire_put() did not mean. */
	struct wire_damage {
		uint8_t offset;
		uint8_t flipped;
		bool keeps_digest;
		bool is_at_end;
	} damage;
	size_t sent;
	size_t queued;
	struct kw_pdu_reader reader;
	struct iovec data;
	uint8_t header[KW_PDU_HEADER_MAX];
	uint8_t backlog[WIRE_BACKLOG];
	uint8_t data_bytes[WIRE_DATA_MAX];
};

/* Takes the descriptor, which does not block. */
void wire_open(struct wire *wire, int fd, bool peer_is_host,
	       void (*received)(struct wire *wire, const struct kw_pdu_header *header));
void wire_close(struct wire *wire);

/* These queue bytes, or drop them if the backlog is full. */
void wire_put_greeting(struct wire *wire, struct kw_pdu_initialize pdu);
/* `header` has its type, its own flags, and the fields behind the common header. */
void wire_put(struct wire *wire, const void *header, const void *data, uint32_t length);
/* A response, R2T or data PDU that is framed well, but has the input's fields. */
void wire_put_forged(struct wire *wire, struct fuzz_input *input);
void wire_put_raw(struct wire *wire, struct fuzz_input *input);
/* Flips bits of the next PDU. Its header digest is then put right, unless the input objects. */
void wire_plan_damage(struct wire *wire, struct fuzz_input *input);

/* Each moves up to so many bytes, and is false if it moved none. */
bool wire_send(struct wire *wire, size_t most);
bool wire_receive(struct wire *wire, size_t most);
