/* TLS 1.3's ways to make one key from another. */
#include "net/tls_private.h"

#include <openssl/core_names.h>
#include <openssl/hmac.h>
#include <openssl/kdf.h>
#include <stdio.h>
#include <string.h>

const EVP_MD *kw_tls_hash_for(const struct kw_tls_key *key)
{
	return key->length == SHA384_DIGEST_LENGTH ? EVP_sha384() : EVP_sha256();
}

bool kw_tls_hmac(struct kw_tls_key *result, const struct kw_tls_key *key, const void *data,
		 size_t length)
{
	result->length = key->length;
	return HMAC(kw_tls_hash_for(key), key->bytes, key->length, data, length, result->bytes,
		    NULL) != NULL;
}

static bool hkdf(struct kw_tls_key *result, const struct kw_tls_key *key, int mode,
		 const void *info, size_t length)
{
	char *hash = (char *)EVP_MD_get0_name(kw_tls_hash_for(key));
	const OSSL_PARAM params[] = {
		OSSL_PARAM_construct_int(OSSL_KDF_PARAM_MODE, &mode),
		OSSL_PARAM_construct_utf8_string(OSSL_KDF_PARAM_DIGEST, hash, 0),
		OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_KEY, (void *)key->bytes,
						  key->length),
		info ? OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_INFO, (void *)info, length)
		     : OSSL_PARAM_construct_end(),
		OSSL_PARAM_construct_end(),
	};
	EVP_KDF *kdf = EVP_KDF_fetch(NULL, OSSL_KDF_NAME_HKDF, NULL);
	EVP_KDF_CTX *context = EVP_KDF_CTX_new(kdf);
	bool derived = context && EVP_KDF_derive(context, result->bytes, key->length, params) > 0;

	result->length = key->length;
	EVP_KDF_CTX_free(context);
	EVP_KDF_free(kdf);
	return derived;
}

bool kw_tls_extract(struct kw_tls_key *result, const struct kw_tls_key *key)
{
	return hkdf(result, key, EVP_KDF_HKDF_MODE_EXTRACT_ONLY, NULL, 0);
}

bool kw_tls_expand(struct kw_tls_key *result, const struct kw_tls_key *key, const void *info,
		   size_t length)
{
	return hkdf(result, key, EVP_KDF_HKDF_MODE_EXPAND_ONLY, info, length);
}

bool kw_tls_expand_label(struct kw_tls_key *result, const struct kw_tls_key *key, const char *label,
			 const void *context, size_t length)
{
	uint8_t info[2 + 2 * (1 + UINT8_MAX)] = {0, key->length};
	size_t label_length = snprintf((char *)info + 3, UINT8_MAX, "tls13 %s", label);

	if (label_length >= UINT8_MAX || length > UINT8_MAX)
		return false;
	info[2] = label_length;
	info[3 + label_length] = length;
	memcpy(info + 4 + label_length, context, length);
	return kw_tls_expand(result, key, info, 4 + label_length + length);
}
