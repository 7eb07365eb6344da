/* The negotiation of operational keys. It needs only memory. */
#pragma once

#include "iscsi/text.h"

/* The operational keys that have a result, in the order in which they are answered. */
enum kw_iscsi_key {
	KW_KEY_HEADER_DIGEST,
	KW_KEY_DATA_DIGEST,
	KW_KEY_SEND_SEGMENT,
	KW_KEY_INITIAL_R2T,
	KW_KEY_IMMEDIATE_DATA,
	KW_KEY_MAX_BURST,
	KW_KEY_FIRST_BURST,
	KW_KEY_OUTSTANDING_R2T,
	KW_KEY_TIME_TO_WAIT,
	KW_KEY_COUNT,
};

struct kw_iscsi_keys {
	uint32_t ours[KW_KEY_COUNT]; /* Our offer. For a digest, whether it is required. */
	uint32_t agreed[KW_KEY_COUNT];
	uint32_t seen; /* A bit for each key. */
	bool is_discovery;
};

/* The protocol's defaults, and offers that ask for nothing. */
void kw_iscsi_keys_init(struct kw_iscsi_keys *keys);
/* Takes and answers the operational keys. Returns the name of one that ends the login, or NULL. */
const char *kw_iscsi_keys_negotiate(struct kw_iscsi_keys *keys, struct kw_iscsi_pairs *pairs,
				    FILE *reply);
