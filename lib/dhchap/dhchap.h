/*
 * DH-HMAC-CHAP, NVMe's in-band authentication, for both ends. It knows messages, and no queues.
 *
 *   host         Negotiate              Reply              Success2, if it sent a challenge too
 *   controller              Challenge           Success1
 *
 * Either may answer with a Failure.
 */
#pragma once

#include "keyring/keyring.h"
#include "spec/spec.h"

#include <openssl/types.h>

/* Bits of a successful Connect's result. */
#define KW_CONNECT_NEEDS_AUTHENTICATION (1U << 17)
#define KW_CONNECT_NEEDS_SECURE_CHANNEL (1U << 18)
/* CDW10 of Authentication Send and Receive, whose low byte is reserved. CDW11 is the length. */
#define KW_DHCHAP_PROTOCOL 0xe9010100U

#define KW_DHCHAP_HASH_MAX 64
#define KW_DHCHAP_VALUE_MAX 1024
/* The longest that we send, or that a controller may: a Reply with ffdhe8192 and SHA-512. */
#define KW_DHCHAP_MESSAGE_MAX (16 + 2 * KW_DHCHAP_HASH_MAX + KW_DHCHAP_VALUE_MAX)

/* Bit masks, by identifier. Zeros allow everything. */
struct kw_dhchap_policy {
	uint8_t barred_hashes;
	uint8_t barred_groups;
};

/* From a method's `dhchap_digests` and `dhchap_dhgroups`. One that is not given changes nothing. */
int kw_dhchap_policy_arg(const struct kw_args *args, struct kw_dhchap_policy *policy,
			 struct kw_error *err);
/* Each is NULL for an unknown identifier. */
const char *kw_dhchap_hash_name(uint8_t hash);
const char *kw_dhchap_group_name(uint8_t group);

struct kw_dhchap_credentials {
	struct kw_key *key;	  /* What the host proves that it has, or NULL. */
	struct kw_key *ctrlr_key; /* The same for the controller. */
	struct kw_dhchap_policy policy;
};

/* From a method's `dhchap_key` and `dhchap_ctrlr_key`. Release them even if it fails. */
int kw_dhchap_keys_arg(const struct kw_args *args, struct kw_dhchap_credentials *credentials,
		       struct kw_error *err);
/* Takes references of its own. */
void kw_dhchap_credentials_copy(struct kw_dhchap_credentials *copy,
				const struct kw_dhchap_credentials *credentials);
void kw_dhchap_credentials_release(struct kw_dhchap_credentials *credentials);
/* Takes references to the two keys, and keeps its policy. */
void kw_dhchap_replace_keys(struct kw_dhchap_credentials *credentials,
			    const struct kw_dhchap_credentials *keys);
/* A controller's key is of no use without the host's. */
int kw_dhchap_check_keys(const struct kw_key *key, const struct kw_key *ctrlr_key,
			 struct kw_error *err);

/* The message that a transaction takes next, after its own has been sent; or how it ended. */
enum kw_dhchap_step {
	KW_DHCHAP_NEGOTIATE,
	KW_DHCHAP_CHALLENGE,
	KW_DHCHAP_REPLY,
	KW_DHCHAP_SUCCESS1,
	KW_DHCHAP_SUCCESS2,
	KW_DHCHAP_DONE,
	KW_DHCHAP_FAILED,
};

struct kw_dhchap_challenge {
	uint32_t sequence;
	uint8_t value[KW_DHCHAP_HASH_MAX];
};

/* One end of a transaction. It starts as zeros, and is one thread's at a time. */
struct kw_dhchap {
	/* Its owner sets these. */
	char hostnqn[KW_NQN_MAX + 1];
	char subnqn[KW_NQN_MAX + 1];
	struct kw_dhchap_credentials credentials;

	/* Its owner reads these, and sends `message` if there is one. */
	enum kw_dhchap_step step;
	uint8_t hash; /* 0 until it and the group are agreed. */
	uint8_t group;
	uint16_t message_length;
	uint8_t message[KW_DHCHAP_MESSAGE_MAX];
	char failure[200]; /* Why it failed, for the log. */

	bool is_host;
	uint16_t id;
	struct kw_dhchap_challenge to_host;
	struct kw_dhchap_challenge to_ctrlr;
	EVP_PKEY *exponent;
	uint8_t session_key[KW_DHCHAP_HASH_MAX]; /* The hash of the shared value. */
};

/* Makes the Negotiate. */
void kw_dhchap_host_begin(struct kw_dhchap *chap);
/*
 * Each takes the peer's next message, and leaves the answer. They may compute for a long time, so
 * they belong on a crypto worker. What a host takes may have bytes to spare.
 */
void kw_dhchap_host_take(struct kw_dhchap *chap, const uint8_t *message, size_t length);
void kw_dhchap_ctrlr_take(struct kw_dhchap *chap, const uint8_t *message, size_t length);
/* Fails a controller's transaction, whose host asked for a message when none was due. */
void kw_dhchap_ctrlr_fail_unasked(struct kw_dhchap *chap);
/* Lets go of the credentials and wipes the secrets. May be repeated. */
void kw_dhchap_end(struct kw_dhchap *chap);
