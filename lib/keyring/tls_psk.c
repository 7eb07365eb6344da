#include "keyring/tls_psk.h"

#include <openssl/evp.h>
#include <stdio.h>
#include <string.h>

/* "NVMe", the version, R for a retained key, the hash, and a space. */
#define IDENTITY_HEAD "NVMe%uR%02u "
#define IDENTITY_HEAD_LENGTH 9
#define DIGEST_TEXT_SIZE (KW_TLS_KEY_MAX / 3 * 4 + 1)

/* The length is little-endian, and neither the label nor the context has one before it. */
static bool expand_as_old_libnvme(struct kw_tls_key *result, const struct kw_tls_key *key,
				  const char *label, const char *context)
{
	char info[2 * KW_TLS_IDENTITY_MAX] = {(char)key->length, 0};
	int length = snprintf(info + 2, sizeof(info) - 2, "tls13 %s%s", label, context);

	return kw_tls_expand(result, key, info, 2 + (size_t)length);
}

static bool transform(struct kw_tls_key *key, enum kw_psk_derivation derivation, const char *label,
		      const char *context)
{
	struct kw_tls_key extracted;
	bool derived = kw_tls_extract(&extracted, key);

	if (derived && derivation == KW_PSK_SPECIFIED)
		derived = kw_tls_expand_label(key, &extracted, label, context, strlen(context));
	else if (derived)
		derived = expand_as_old_libnvme(key, &extracted, label, context);
	kw_wipe(&extracted, sizeof(extracted));
	return derived;
}

/* Version 1 ends the identity with this, so that two keys for the same NQNs can be told apart. */
static bool make_digest(char text[DIGEST_TEXT_SIZE], const struct kw_tls_key *retained,
			const char *hostnqn, const char *subnqn)
{
	char message[KW_TLS_IDENTITY_MAX];
	struct kw_tls_key digest;

	snprintf(message, sizeof(message), "%s %s NVMe-over-Fabrics", hostnqn, subnqn);
	return kw_tls_hmac(&digest, retained, message, strlen(message)) &&
	       EVP_EncodeBlock((uint8_t *)text, digest.bytes, digest.length) > 0;
}

bool kw_psk_derive(struct kw_psk *psk, const struct kw_secret *configured, const char *hostnqn,
		   const char *subnqn, unsigned int version, enum kw_psk_derivation derivation)
{
	unsigned int hash = configured->length == KW_TLS_KEY_MAX ? 2 : 1;
	char digest[DIGEST_TEXT_SIZE] = "";
	char context[sizeof("02 ") + DIGEST_TEXT_SIZE];

	psk->key.length = configured->length;
	memcpy(psk->key.bytes, configured->bytes, configured->length);
	/* A configured key that names no hash is the retained key. */
	if (configured->hash != 0 && !transform(&psk->key, derivation, "HostNQN", hostnqn))
		return false;
	if (version == 1 && !make_digest(digest, &psk->key, hostnqn, subnqn))
		return false;
	snprintf(psk->identity, sizeof(psk->identity), IDENTITY_HEAD "%s %s%s%s", version, hash,
		 hostnqn, subnqn, version == 1 ? " " : "", digest);
	snprintf(context, sizeof(context), "%02u %s", hash, digest);
	return transform(&psk->key, derivation, "nvme-tls-psk",
			 version == 1 ? context : psk->identity);
}

bool kw_psk_read_identity(struct kw_psk_claim *claim, const char *identity)
{
	if (strlen(identity) <= IDENTITY_HEAD_LENGTH ||
	    (strncmp(identity, "NVMe0R", 6) != 0 && strncmp(identity, "NVMe1R", 6) != 0))
		return false;
	claim->version = identity[4] - '0';
	claim->nqns = identity + IDENTITY_HEAD_LENGTH;
	const char *end = claim->version == 1 ? strrchr(claim->nqns, ' ') : strchr(identity, '\0');

	claim->nqns_length = end ? (int)(end - claim->nqns) : 0;
	return end != NULL;
}
