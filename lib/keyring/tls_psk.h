/* NVMe/TCP's way from a configured key to the identity and the key of a TLS session. */
#pragma once

#include "keyring/keyring.h"
#include "net/tls.h"

enum kw_psk_derivation {
	KW_PSK_SPECIFIED, /* Also SPDK's, and libnvme's from 1.16. */
	/* Of libnvme up to 1.15, and `--compat` since: its HKDF labels are not RFC 8446's. */
	KW_PSK_OLD_LIBNVME,
	KW_PSK_DERIVATIONS,
};

struct kw_psk {
	char identity[KW_TLS_IDENTITY_MAX + 1];
	struct kw_tls_key key;
};

/* The caller wipes the result. False if OpenSSL fails, or the NQNs are too long for version 0. */
bool kw_psk_derive(struct kw_psk *psk, const struct kw_secret *configured, const char *hostnqn,
		   const char *subnqn, unsigned int version, enum kw_psk_derivation derivation);

/* What an identity of a retained key says. */
struct kw_psk_claim {
	unsigned int version;
	const char *nqns; /* The host's, a space and the subsystem's, within the identity. */
	int nqns_length;
};

bool kw_psk_read_identity(struct kw_psk_claim *claim, const char *identity);
