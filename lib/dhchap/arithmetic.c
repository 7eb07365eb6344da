/* Challenges, the Diffie-Hellman exchange and responses, on OpenSSL. */
#include "dhchap/internal.h"

#include <openssl/core_names.h>
#include <openssl/dh.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/rand.h>
#include <string.h>

#define TRANSFORM_LABEL "NVMe-over-Fabrics"

static bool fail_in_openssl(struct kw_dhchap *chap, const char *what)
{
	const char *reason = ERR_reason_error_string(ERR_get_error());

	ERR_clear_error();
	return kw_dhchap_fail(chap, KW_REASON_FAILED, "OpenSSL cannot %s: %s", what,
			      reason ? reason : "it gives no reason");
}

/* They start at random and count up, leaving out 0, which means "no challenge". */
static uint32_t next_sequence(uint32_t random_start)
{
	static _Atomic uint32_t last;
	uint32_t sequence = 0;

	atomic_compare_exchange_strong(&last, &sequence, random_start);
	do
		sequence = ++last;
	while (sequence == 0);
	return sequence;
}

bool kw_dhchap_make_challenge(struct kw_dhchap *chap, struct kw_dhchap_challenge *challenge)
{
	if (RAND_bytes((uint8_t *)challenge, sizeof(*challenge)) != 1)
		return fail_in_openssl(chap, "make a challenge");
	challenge->sequence = next_sequence(challenge->sequence);
	return true;
}

/* Diffie-Hellman */

bool kw_dhchap_put_public_value(struct kw_dhchap *chap)
{
	size_t length = kw_dhchap_value_length(chap->group);
	size_t written = 0;

	if (chap->group == KW_DHCHAP_GROUP_NULL)
		return true;
	EVP_PKEY_CTX *context = EVP_PKEY_CTX_new_from_name(NULL, "DH", NULL);
	bool made =
		context && EVP_PKEY_keygen_init(context) > 0 &&
		EVP_PKEY_CTX_set_group_name(context, kw_dhchap_group_name(chap->group)) > 0 &&
		EVP_PKEY_generate(context, &chap->exponent) > 0 &&
		EVP_PKEY_get_octet_string_param(chap->exponent, OSSL_PKEY_PARAM_ENCODED_PUBLIC_KEY,
						kw_dhchap_put(chap, length), length, &written);

	EVP_PKEY_CTX_free(context);
	return (made && written == length) || fail_in_openssl(chap, "make a public value");
}

/*
 * The primes are safe and an exponent is used once, so it is enough that the value lies between 2
 * and p-2. The full check would cost twenty times the exchange.
 */
static bool is_in_range(EVP_PKEY *peer)
{
	EVP_PKEY_CTX *context = EVP_PKEY_CTX_new_from_pkey(NULL, peer, NULL);
	bool valid = context && EVP_PKEY_public_check_quick(context) > 0;

	EVP_PKEY_CTX_free(context);
	return valid;
}

static bool derive_session_key(struct kw_dhchap *chap, EVP_PKEY *peer)
{
	EVP_PKEY_CTX *context = EVP_PKEY_CTX_new_from_pkey(NULL, chap->exponent, NULL);
	uint8_t shared[KW_DHCHAP_VALUE_MAX];
	size_t length = sizeof(shared);
	/* The value is hashed with its leading zeros. */
	bool derived = context && EVP_PKEY_derive_init(context) > 0 &&
		       EVP_PKEY_CTX_set_dh_pad(context, 1) > 0 &&
		       EVP_PKEY_derive_set_peer_ex(context, peer, 0) > 0 &&
		       EVP_PKEY_derive(context, shared, &length) > 0 &&
		       EVP_Q_digest(NULL, kw_dhchap_hash_name(chap->hash), NULL, shared, length,
				    chap->session_key, NULL);

	kw_wipe(shared, sizeof(shared));
	EVP_PKEY_CTX_free(context);
	return derived || fail_in_openssl(chap, "derive the shared value");
}

bool kw_dhchap_agree(struct kw_dhchap *chap, const uint8_t *peer_value)
{
	size_t length = kw_dhchap_value_length(chap->group);
	bool agreed;

	if (chap->group == KW_DHCHAP_GROUP_NULL)
		return true;
	EVP_PKEY *peer = EVP_PKEY_new();

	if (!peer || EVP_PKEY_copy_parameters(peer, chap->exponent) <= 0)
		agreed = fail_in_openssl(chap, "hold a public value");
	else if (EVP_PKEY_set1_encoded_public_key(peer, peer_value, length) > 0 &&
		 is_in_range(peer))
		agreed = derive_session_key(chap, peer);
	else
		agreed =
			kw_dhchap_fail(chap, KW_REASON_PAYLOAD, "the public value is out of range");
	ERR_clear_error();
	EVP_PKEY_free(peer);
	EVP_PKEY_free(chap->exponent);
	chap->exponent = NULL;
	return agreed;
}

/* Responses */

/* What is hashed: at most a challenge, a few small fields and two NQNs. */
struct text {
	size_t length;
	uint8_t bytes[KW_DHCHAP_HASH_MAX + 32 + 2 * KW_NQN_MAX];
};

static void append(struct text *text, const void *bytes, size_t length)
{
	assert(text->length + length <= sizeof(text->bytes));
	memcpy(text->bytes + text->length, bytes, length);
	text->length += length;
}

static void append_string(struct text *text, const char *string)
{
	append(text, string, strlen(string));
}

static bool hmac(uint8_t hash, const uint8_t *key, size_t key_length, const uint8_t *data,
		 size_t length, uint8_t *result)
{
	return EVP_Q_mac(NULL, "HMAC", NULL, kw_dhchap_hash_name(hash), NULL, key, key_length, data,
			 length, result, kw_dhchap_hash_length(hash), NULL);
}

/* A secret that names a hash is bound to its owner's NQN before it is used. */
static bool transform(const struct kw_secret *secret, const char *nqn, struct kw_secret *key)
{
	struct text text = {0};

	*key = *secret;
	if (secret->hash == 0)
		return true;
	append_string(&text, nqn);
	append_string(&text, TRANSFORM_LABEL);
	key->length = kw_dhchap_hash_length(secret->hash);
	return hmac(secret->hash, secret->bytes, secret->length, text.bytes, text.length,
		    key->bytes);
}

/* With a group, what is answered is the challenge's HMAC under the session key. */
static bool append_challenge(struct text *text, const struct kw_dhchap *chap, const uint8_t *value)
{
	size_t length = kw_dhchap_hash_length(chap->hash);

	append(text, value, length);
	return chap->group == KW_DHCHAP_GROUP_NULL ||
	       hmac(chap->hash, chap->session_key, length, value, length,
		    text->bytes + text->length - length);
}

static bool compute_response(const struct kw_dhchap *chap, bool by_host,
			     const struct kw_secret *secret, uint8_t *response)
{
	const struct kw_dhchap_challenge *challenge = by_host ? &chap->to_host : &chap->to_ctrlr;
	const char *own_nqn = by_host ? chap->hostnqn : chap->subnqn;
	const uint8_t no_secure_channel = 0;
	struct text text = {0};
	struct kw_secret key;
	bool computed = append_challenge(&text, chap, challenge->value);

	append(&text, &challenge->sequence, sizeof(challenge->sequence));
	append(&text, &chap->id, sizeof(chap->id));
	append(&text, &no_secure_channel, 1);
	append_string(&text, by_host ? "HostHost" : "Controller");
	append(&text, own_nqn, strlen(own_nqn) + 1);
	append_string(&text, by_host ? chap->subnqn : chap->hostnqn);
	computed = computed && transform(secret, own_nqn, &key) &&
		   hmac(chap->hash, key.bytes, key.length, text.bytes, text.length, response);
	kw_wipe(&key, sizeof(key));
	kw_wipe(&text, sizeof(text));
	return computed;
}

static const char *param_of(enum kw_dhchap_prover prover)
{
	return prover == KW_PROVER_HOST ? "dhchap_key" : "dhchap_ctrlr_key";
}

bool kw_dhchap_respond(struct kw_dhchap *chap, enum kw_dhchap_prover prover, uint8_t *response)
{
	bool by_host = prover == KW_PROVER_HOST;
	const struct kw_key *key = by_host ? chap->credentials.key : chap->credentials.ctrlr_key;
	struct kw_secret secret;
	struct kw_error err;

	if (!key)
		return kw_dhchap_fail(chap, KW_REASON_FAILED, "there is no %s for this host",
				      param_of(prover));
	if (kw_key_read(key, KW_SECRET_DHCHAP, &secret, &err) < 0)
		return kw_dhchap_fail(chap, KW_REASON_FAILED, "%s", err.message);
	bool computed = compute_response(chap, by_host, &secret, response);

	kw_wipe(&secret, sizeof(secret));
	return computed || fail_in_openssl(chap, "compute a response");
}

bool kw_dhchap_verify(struct kw_dhchap *chap, enum kw_dhchap_prover prover, const uint8_t *response)
{
	uint8_t expected[KW_DHCHAP_HASH_MAX];

	if (!kw_dhchap_respond(chap, prover, expected))
		return false;
	bool matches = CRYPTO_memcmp(expected, response, kw_dhchap_hash_length(chap->hash)) == 0;

	kw_wipe(expected, sizeof(expected));
	return matches || kw_dhchap_fail(chap, KW_REASON_FAILED, "the %s's key differs from %s",
					 chap->is_host ? "target" : "host", param_of(prover));
}

void kw_dhchap_end(struct kw_dhchap *chap)
{
	kw_dhchap_credentials_release(&chap->credentials);
	EVP_PKEY_free(chap->exponent);
	chap->exponent = NULL;
	kw_wipe(chap->session_key, sizeof(chap->session_key));
}
