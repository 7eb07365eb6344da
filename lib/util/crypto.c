#include "util/crypto.h"

#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/kdf.h>
#include <openssl/rand.h>
#include <pthread.h>

/* Fetching one algorithm of a kind loads them all. Whoever needs a missing one reports that. */
static void prepare(void)
{
	unsigned char byte;

	/* Workers outlive main(), and must not find OpenSSL dismantled. Its first use decides. */
	OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, NULL);
	EVP_MD_free(EVP_MD_fetch(NULL, "SHA256", NULL));
	EVP_MAC_free(EVP_MAC_fetch(NULL, "HMAC", NULL));
	EVP_KDF_free(EVP_KDF_fetch(NULL, "HKDF", NULL));
	EVP_KEYMGMT_free(EVP_KEYMGMT_fetch(NULL, "DH", NULL));
	EVP_KEYEXCH_free(EVP_KEYEXCH_fetch(NULL, "DH", NULL));
	RAND_bytes(&byte, sizeof(byte));
	ERR_clear_error();
}

void kw_crypto_prepare(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, prepare);
}
