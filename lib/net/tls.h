/* TLS 1.3 with pre-shared keys: how a plain stream becomes a secure one. */
#pragma once

#include "net/stream.h"

/* Keys */

/* A key's length chooses the suite: 32 bytes for AES-128-GCM-SHA256, 48 for AES-256-GCM-SHA384. */
#define KW_TLS_KEY_MAX 48
#define KW_TLS_IDENTITY_MAX 600

struct kw_tls_key {
	uint8_t length;
	uint8_t bytes[KW_TLS_KEY_MAX];
};

/* Each uses the hash as long as `key`, gives a result of that length, and is false if it fails. */
bool kw_tls_hmac(struct kw_tls_key *result, const struct kw_tls_key *key, const void *data,
		 size_t length);
/* HKDF-Extract with no salt. */
bool kw_tls_extract(struct kw_tls_key *result, const struct kw_tls_key *key);
bool kw_tls_expand(struct kw_tls_key *result, const struct kw_tls_key *key, const void *info,
		   size_t length);
/* RFC 8446's HKDF-Expand-Label, whose context has at most 255 bytes. */
bool kw_tls_expand_label(struct kw_tls_key *result, const struct kw_tls_key *key, const char *label,
			 const void *context, size_t length);

/* Handshakes */

#define KW_TLS_CANDIDATES_MAX 2

/* The keys that an identity may stand for. The client's first message shows which it has. */
struct kw_tls_candidates {
	struct kw_tls_key keys[KW_TLS_CANDIDATES_MAX];
	unsigned int count;
	uint64_t tag; /* Comes back in the outcome. */
};

/* Runs on a worker thread, maybe after a cancellation. If it fails, `err` says why for the log. */
typedef int kw_tls_find_keys(const char *identity, struct kw_tls_candidates *found,
			     struct kw_error *err);

struct kw_tls_outcome {
	/* 0; -EACCES if either end refused the other; -ETIMEDOUT; or the socket's error. */
	int code;
	const char *cause;
	uint64_t tag;
};

/*
 * Belongs to one reactor, which only moves its bytes: the arithmetic is done by a worker. The
 * owner leaves the stream and its socket alone until `done`.
 */
struct kw_tls_handshake {
	void (*done)(struct kw_tls_handshake *handshake, const struct kw_tls_outcome *outcome);
	struct kw_tls_exchange *exchange; /* NULL unless it is under way. */
};

#define KW_TLS_HANDSHAKE_MS 10000

/* Control code, before any handshake or use of a key. May be repeated. */
int kw_tls_start(struct kw_error *err);
/* Both return 0, and call `done` later, or -errno. */
int kw_tls_accept(struct kw_tls_handshake *handshake, struct kw_stream *stream,
		  kw_tls_find_keys *find_keys);
int kw_tls_connect(struct kw_tls_handshake *handshake, struct kw_stream *stream,
		   const char *identity, const struct kw_tls_key *key);
/* Does not wait for the worker. Does nothing unless the handshake is under way. */
void kw_tls_cancel(struct kw_tls_handshake *handshake);
/* Any thread: false while too many clients' handshakes are under way to accept another. */
bool kw_tls_has_room(void);
