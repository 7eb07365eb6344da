/* The messages' layouts, and what the two ends share. */
#pragma once

#include "dhchap/dhchap.h"

#define KW_DHCHAP_HASH_LAST 3
#define KW_DHCHAP_GROUP_NULL 0
#define KW_DHCHAP_GROUP_LAST 5
#define KW_DHCHAP_PROTOCOL_ID 1
#define KW_DHCHAP_LIST_MAX 30

/* AUTH_TYPE in the low byte, and AUTH_ID in the high. */
enum kw_dhchap_kind {
	KW_MESSAGE_NEGOTIATE = 0x0000,
	KW_MESSAGE_FAILURE2 = 0xf000,
	KW_MESSAGE_FAILURE1 = 0xf100,
	KW_MESSAGE_CHALLENGE = 0x0101,
	KW_MESSAGE_REPLY = 0x0201,
	KW_MESSAGE_SUCCESS1 = 0x0301,
	KW_MESSAGE_SUCCESS2 = 0x0401,
};

enum kw_dhchap_reason {
	KW_REASON_FAILED = 1,
	KW_REASON_PROTOCOL,
	KW_REASON_SECURE_CHANNEL,
	KW_REASON_HASH,
	KW_REASON_GROUP,
	KW_REASON_PAYLOAD,
	KW_REASON_MESSAGE,
};

#define KW_DHCHAP_SHORT_HEAD 8

/* How every message begins. A Negotiate and a Failure have only the first 8 bytes of it. */
struct kw_dhchap_head {
	uint16_t kind;
	uint16_t reserved;
	uint16_t id;
	union {
		struct { /* Followed by the offers. */
			uint8_t secure_channel;
			uint8_t offer_count;
		} negotiate;
		struct {
			uint8_t code;
			uint8_t reason;
		} failure;
		uint8_t hash_length;
	};
	union {
		struct { /* Followed by the challenge and the public value. */
			uint8_t hash;
			uint8_t group;
		} challenge;
		/* A Reply goes on with a response, a challenge and the public value. */
		uint8_t has_challenge;
		/* A Success1 goes on with a response, if it has one. */
		uint8_t has_response;
	};
	uint16_t value_length;
	uint32_t sequence;
};

struct kw_dhchap_offer {
	uint8_t protocol;
	uint8_t reserved;
	uint8_t hash_count;
	uint8_t group_count;
	uint8_t hashes[KW_DHCHAP_LIST_MAX];
	uint8_t groups[KW_DHCHAP_LIST_MAX];
};

static_assert(sizeof(struct kw_dhchap_head) == 16, "the longer head is 16 bytes");
static_assert(sizeof(struct kw_dhchap_offer) == 64, "a protocol descriptor is 64 bytes");

/* policy.c */

bool kw_dhchap_allows_hash(const struct kw_dhchap *chap, uint8_t hash);
bool kw_dhchap_allows_group(const struct kw_dhchap *chap, uint8_t group);
/* In bytes, for known identifiers. */
size_t kw_dhchap_hash_length(uint8_t hash);
size_t kw_dhchap_value_length(uint8_t group);

/* messages.c */

/* Starts our message. */
void kw_dhchap_put_head(struct kw_dhchap *chap, struct kw_dhchap_head head);
/* Adds so many zeros to it, and returns them. */
uint8_t *kw_dhchap_put(struct kw_dhchap *chap, size_t length);
/* False, and the transaction has failed, unless the message is of this kind and transaction. */
bool kw_dhchap_expect(struct kw_dhchap *chap, enum kw_dhchap_kind kind, const uint8_t *message,
		      size_t length, struct kw_dhchap_head *head);
/* Fails the transaction, makes our message a Failure, and is false. */
bool kw_dhchap_fail(struct kw_dhchap *chap, enum kw_dhchap_reason reason, const char *format, ...)
	KW_PRINTF(3);

/* arithmetic.c: each is false once it has failed the transaction */

enum kw_dhchap_prover {
	KW_PROVER_HOST,
	KW_PROVER_CTRLR,
};

bool kw_dhchap_make_challenge(struct kw_dhchap *chap, struct kw_dhchap_challenge *challenge);
/* These two do nothing with the null group. The first adds our public value to the message. */
bool kw_dhchap_put_public_value(struct kw_dhchap *chap);
bool kw_dhchap_agree(struct kw_dhchap *chap, const uint8_t *peer_value);
bool kw_dhchap_respond(struct kw_dhchap *chap, enum kw_dhchap_prover prover, uint8_t *response);
bool kw_dhchap_verify(struct kw_dhchap *chap, enum kw_dhchap_prover prover,
		      const uint8_t *response);
