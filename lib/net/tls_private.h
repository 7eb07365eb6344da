/* What the parts of TLS know of each other. */
#pragma once

#include "net/tls.h"

#include <openssl/ssl.h>

/*
 * OpenSSL never sees the socket. It writes into `output`, which always has room, so that no write
 * has to be repeated with the same bytes, and several records leave in one system call.
 */
struct kw_tls {
	SSL *ssl;
	int fd;			 /* Read only while `reads_left` allows. */
	unsigned int reads_left; /* In this call. */
	struct iovec handed_in;	 /* During the handshake: what the reactor has read. */
	bool starved;		 /* OpenSSL asked for bytes that have not come. */
	int failure;		 /* 0, or why nothing more will be received. */
	uint8_t *output;
	size_t output_sent;
	size_t output_end;
};

/* stream.c */

/* Once, before any session. False if there is no memory. */
bool kw_tls_prepare_sessions(void);
/* Takes a new SSL, or NULL, and frees it if this fails. */
struct kw_tls *kw_tls_create(SSL *ssl);
void kw_tls_free(struct kw_tls *tls);
/* Takes NULL. Sends what output it can: returns 1 if none is left, 0 if some is, or -errno. */
int kw_tls_drain(struct kw_tls *tls, int fd);

/* tls_psk.c */

/* What OpenSSL's callbacks need during one handshake. */
struct kw_tls_negotiation {
	kw_tls_find_keys *find_keys; /* NULL for a client. */
	char identity[KW_TLS_IDENTITY_MAX + 1];
	struct kw_tls_key key; /* A server has none until it has read the ClientHello. */
	uint64_t tag;
	struct kw_error refusal; /* If its message is not empty, better words than OpenSSL's. */
	uint8_t *hello;
	size_t hello_length;
};

/* Once. False if OpenSSL fails. */
bool kw_tls_prepare_context(void);
/* Uses the negotiation until kw_tls_negotiation_end(). NULL if there is no memory. */
SSL *kw_tls_negotiation_begin(struct kw_tls_negotiation *negotiation);
/* Wipes it. `ssl` may be NULL. */
void kw_tls_negotiation_end(struct kw_tls_negotiation *negotiation, SSL *ssl);

/* tls_kdf.c */

const EVP_MD *kw_tls_hash_for(const struct kw_tls_key *key);
