/*
 * Named keys, read from files. Only a name is ever saved, logged or shown. Unless a comment says
 * otherwise, any thread may call a function here, and none of them waits for a file.
 */
#pragma once

#include "rpc/rpc.h"

/* Secrets */

#define KW_SECRET_MAX 64

enum kw_secret_kind {
	KW_SECRET_DHCHAP, /* DHHC-1:hh:base64: */
	KW_SECRET_TLS,	  /* NVMeTLSkey-1:hh:base64: */
};

struct kw_secret {
	uint8_t hash; /* The text's `hh`: 0 for none, and 1, 2 or 3 for SHA-256, -384 or -512. */
	uint8_t length;
	uint8_t bytes[KW_SECRET_MAX];
};

/* Takes the form that nvme-cli prints, with or without a line end. The error quotes none of it. */
int kw_secret_decode(struct kw_secret *secret, enum kw_secret_kind kind, const char *text,
		     size_t length, struct kw_error *err);
/* Zeroes memory that held a secret, even if nothing reads it again. */
void kw_wipe(void *memory, size_t length);

/* Keys */

/*
 * A reference outlives its key's removal, but gives no secret until a key of that name is added
 * again. So a user that holds one must refuse its peer when kw_key_read() fails.
 */
struct kw_key;

/* A new reference. NULL, with -ENOKEY or -EINVAL, unless there is such a key and of that kind. */
struct kw_key *kw_key_get(const char *name, enum kw_secret_kind kind, struct kw_error *err);
/* The same for a key outside the ring, which lasts as long as its references. Reads the file. */
struct kw_key *kw_key_open(const char *path, enum kw_secret_kind kind, struct kw_error *err);
/*
 * kw_key_get() of the key that a parameter names. `*key` is NULL if it names none. A TLS key may
 * instead be an absolute path, as in SPDK 24.01, which is then read.
 */
int kw_key_arg(const struct kw_args *args, const char *param, enum kw_secret_kind kind,
	       struct kw_key **key, struct kw_error *err);
/* These three take NULL too. */
struct kw_key *kw_key_hold(struct kw_key *key);
void kw_key_release(struct kw_key *key);
const char *kw_key_name(const struct kw_key *key);
/* Copies the secret, which the caller wipes after use. -ENOKEY if the key was removed. */
int kw_key_read(const struct kw_key *key, enum kw_secret_kind kind, struct kw_secret *secret,
		struct kw_error *err);

/* The ring. These need the control lock. */

/* Reads the file, once. */
int kw_keyring_add(const char *name, const char *path, struct kw_error *err);
int kw_keyring_remove(const char *name, struct kw_error *err);
json_t *kw_keyring_describe(void);
