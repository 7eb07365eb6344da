/* How OpenSSL is set up, and told which key to use. There are no certificates and no tickets. */
#include "net/tls_private.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* Each costs a look-up and a few hashes. */
#define OFFERS_EXAMINED_MAX 8
#define TICKET_AGE_SIZE 4
/* NVMe/TCP requires ffdhe3072, which OpenSSL does not offer by default. */
#define GROUPS "X25519:P-256:P-384:P-521:X448:ffdhe3072:ffdhe4096:ffdhe6144:ffdhe8192"

static SSL_CTX *context;

static const struct suite {
	const char *name;
	uint8_t id[2];
} suites[] = {
	{"TLS_AES_128_GCM_SHA256", {0x13, 0x01}},
	{"TLS_AES_256_GCM_SHA384", {0x13, 0x02}},
};

static const struct suite *suite_for(const struct kw_tls_key *key)
{
	return &suites[key->length == SHA384_DIGEST_LENGTH];
}

/* OpenSSL takes a pre-shared key in the form of a session. */
static SSL_SESSION *make_session(SSL *ssl, const struct kw_tls_key *key)
{
	const SSL_CIPHER *cipher = SSL_CIPHER_find(ssl, suite_for(key)->id);
	SSL_SESSION *session = cipher ? SSL_SESSION_new() : NULL;

	if (session && SSL_SESSION_set1_master_key(session, key->bytes, key->length) &&
	    SSL_SESSION_set_cipher(session, cipher) &&
	    SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION))
		return session;
	SSL_SESSION_free(session);
	return NULL;
}

static int offer_key(SSL *ssl, const EVP_MD *hash, const unsigned char **identity, size_t *length,
		     SSL_SESSION **session)
{
	const struct kw_tls_negotiation *negotiation = SSL_get_app_data(ssl);

	*identity = (const unsigned char *)negotiation->identity;
	*length = strlen(negotiation->identity);
	*session = make_session(ssl, &negotiation->key);
	return *session != NULL;
}

/*
 * The server. OpenSSL chooses a suite before it asks for a key, and tries only one key for an
 * identity. So the choice is made earlier, from the ClientHello, and OpenSSL then verifies it.
 */

static void keep_hello(int is_sent, int version, int type, const void *bytes, size_t length,
		       SSL *ssl, void *arg)
{
	struct kw_tls_negotiation *negotiation = SSL_get_app_data(ssl);

	if (is_sent || type != SSL3_RT_HANDSHAKE || negotiation->hello)
		return;
	negotiation->hello = malloc(length);
	if (!negotiation->hello)
		return;
	memcpy(negotiation->hello, bytes, length);
	negotiation->hello_length = length;
}

struct bytes {
	const uint8_t *start;
	size_t length;
};

static bool skip(struct bytes *from, size_t length)
{
	if (length > from->length)
		return false;
	from->start += length;
	from->length -= length;
	return true;
}

/* Takes a field that follows its length, which has one or two bytes. */
static bool take_field(struct bytes *from, size_t prefix_size, struct bytes *field)
{
	const uint8_t *prefix = from->start;

	if (!skip(from, prefix_size))
		return false;
	field->start = from->start;
	field->length = prefix_size == 1 ? prefix[0] : prefix[0] << 8 | prefix[1];
	return skip(from, field->length);
}

/* RFC 8446, 4.2.11.2: the binder is a MAC of the ClientHello up to the list of binders. */
static bool made_binder(const struct kw_tls_key *key, struct bytes covered, struct bytes binder)
{
	const EVP_MD *hash = kw_tls_hash_for(key);
	uint8_t digest[EVP_MAX_MD_SIZE];
	struct kw_tls_key steps[4];
	bool matches =
		kw_tls_extract(&steps[0], key) && EVP_Digest("", 0, digest, NULL, hash, NULL) &&
		kw_tls_expand_label(&steps[1], &steps[0], "ext binder", digest, key->length) &&
		kw_tls_expand_label(&steps[2], &steps[1], "finished", "", 0) &&
		EVP_Digest(covered.start, covered.length, digest, NULL, hash, NULL) &&
		kw_tls_hmac(&steps[3], &steps[2], digest, key->length) &&
		CRYPTO_memcmp(steps[3].bytes, binder.start, binder.length) == 0;

	OPENSSL_cleanse(steps, sizeof(steps));
	return matches;
}

static void examine_offer(struct kw_tls_negotiation *negotiation, struct bytes identity,
			  struct bytes covered, struct bytes binder)
{
	struct kw_tls_candidates found = {0};

	if (identity.length > KW_TLS_IDENTITY_MAX || memchr(identity.start, 0, identity.length)) {
		kw_error_set(&negotiation->refusal, -EACCES, "its PSK identity is malformed");
		return;
	}
	memcpy(negotiation->identity, identity.start, identity.length);
	negotiation->identity[identity.length] = '\0';
	if (negotiation->find_keys(negotiation->identity, &found, &negotiation->refusal) == 0)
		kw_error_set(&negotiation->refusal, -EACCES,
			     "its key is not the one that its identity has here");
	for (unsigned int i = 0; i < found.count; i++) {
		if (binder.length != found.keys[i].length) {
			kw_error_set(&negotiation->refusal, -EACCES,
				     "it binds a key of %u bytes with a hash of %zu; tlshd 1.0 has "
				     "only SHA-256",
				     found.keys[i].length, binder.length);
		} else if (made_binder(&found.keys[i], covered, binder)) {
			negotiation->key = found.keys[i];
			negotiation->tag = found.tag;
			negotiation->refusal.message[0] = '\0';
		}
	}
	OPENSSL_cleanse(&found, sizeof(found));
}

static void examine_offers(struct kw_tls_negotiation *negotiation, SSL *ssl)
{
	struct bytes extension;
	struct bytes identities;
	struct bytes binders;

	kw_error_set(&negotiation->refusal, -EACCES, "it offers no pre-shared key for TLS 1.3");
	if (!SSL_client_hello_get0_ext(ssl, TLSEXT_TYPE_psk, &extension.start, &extension.length) ||
	    !take_field(&extension, 2, &identities) || extension.length > negotiation->hello_length)
		return;
	/* The binders end the message. */
	struct bytes covered = {negotiation->hello, negotiation->hello_length - extension.length};

	if (!take_field(&extension, 2, &binders))
		return;
	for (unsigned int i = 0; i < OFFERS_EXAMINED_MAX && negotiation->key.length == 0; i++) {
		struct bytes identity;
		struct bytes binder;

		if (!take_field(&identities, 2, &identity) || !skip(&identities, TICKET_AGE_SIZE) ||
		    !take_field(&binders, 1, &binder))
			return;
		examine_offer(negotiation, identity, covered, binder);
	}
}

static int on_hello(SSL *ssl, int *alert, void *arg)
{
	struct kw_tls_negotiation *negotiation = SSL_get_app_data(ssl);

	/* A client that is asked for another group says hello twice. */
	if (negotiation->key.length == 0)
		examine_offers(negotiation, ssl);
	if (negotiation->key.length > 0 &&
	    SSL_set_ciphersuites(ssl, suite_for(&negotiation->key)->name))
		return SSL_CLIENT_HELLO_SUCCESS;
	/* The same for an unknown identity and a wrong key. */
	*alert = SSL_AD_DECRYPT_ERROR;
	return SSL_CLIENT_HELLO_ERROR;
}

static int give_key(SSL *ssl, const unsigned char *identity, size_t length, SSL_SESSION **session)
{
	const struct kw_tls_negotiation *negotiation = SSL_get_app_data(ssl);

	*session = NULL;
	if (length != strlen(negotiation->identity) ||
	    memcmp(identity, negotiation->identity, length) != 0)
		return 1;
	*session = make_session(ssl, &negotiation->key);
	return *session != NULL;
}

/* Both ends */

bool kw_tls_prepare_context(void)
{
	context = SSL_CTX_new(TLS_method());
	if (!context)
		return false;
	SSL_CTX_set_options(context, SSL_OP_NO_TICKET);
	SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
	SSL_CTX_set_client_hello_cb(context, on_hello, NULL);
	SSL_CTX_set_psk_find_session_callback(context, give_key);
	SSL_CTX_set_psk_use_session_callback(context, offer_key);
	return SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) &&
	       SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) &&
	       SSL_CTX_set1_groups_list(context, GROUPS) && SSL_CTX_set_num_tickets(context, 0) &&
	       SSL_CTX_set_recv_max_early_data(context, 0);
}

SSL *kw_tls_negotiation_begin(struct kw_tls_negotiation *negotiation)
{
	SSL *ssl = SSL_new(context);

	if (!ssl || !SSL_set_app_data(ssl, negotiation) ||
	    !SSL_set_ciphersuites(ssl, suite_for(&negotiation->key)->name)) {
		SSL_free(ssl);
		return NULL;
	}
	if (negotiation->find_keys) {
		SSL_set_msg_callback(ssl, keep_hello);
		SSL_set_accept_state(ssl);
	} else {
		/* No authority is trusted, so a server cannot show a certificate instead. */
		SSL_set_verify(ssl, SSL_VERIFY_PEER, NULL);
		SSL_set_connect_state(ssl);
	}
	return ssl;
}

void kw_tls_negotiation_end(struct kw_tls_negotiation *negotiation, SSL *ssl)
{
	if (ssl) {
		SSL_set_msg_callback(ssl, NULL);
		SSL_set_app_data(ssl, NULL);
	}
	free(negotiation->hello);
	OPENSSL_cleanse(negotiation, sizeof(*negotiation));
}
