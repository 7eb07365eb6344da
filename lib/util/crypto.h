/* Preparing OpenSSL. */
#pragma once

/*
 * OpenSSL sets itself up at first use, and stays broken if memory is short just then. So call this
 * when a secret is configured, long before a peer needs it. May be repeated.
 */
void kw_crypto_prepare(void);
