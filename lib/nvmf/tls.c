/* Which TLS key lets which host reach which subsystem, and where TLS is required. */
#include "keyring/tls_psk.h"
#include "nvmf/ctrlr.h"

#include <assert.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A host's key for one subsystem, apart from both, so that handshakes need no control lock. */
struct kw_tls_grant {
	uint64_t serial; /* Tells it from a successor for the same NQNs. */
	struct kw_key *key;
	char hostnqn[KW_NQN_MAX + 1];
	char subnqn[KW_NQN_MAX + 1];
	char nqns[2 * (KW_NQN_MAX + 1)]; /* As an identity has them. */
	TAILQ_ENTRY(kw_tls_grant) link;
};

/* Taken by control code and by workers, never by a reactor. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, kw_tls_grant) grants = TAILQ_HEAD_INITIALIZER(grants);

int kw_tls_grant(const struct kw_subsystem *subsystem, struct kw_allowed_host *host,
		 struct kw_error *err)
{
	static uint64_t last_serial;
	struct kw_key *key = host->keys.of[KW_HOST_PSK];

	if (!key)
		return 0;
	struct kw_tls_grant *grant = malloc(sizeof(*grant));

	if (!grant)
		return kw_fail(err, -ENOMEM, "no memory for the key of host %s", host->nqn);
	*grant = (struct kw_tls_grant){.serial = ++last_serial, .key = key};
	memcpy(grant->hostnqn, host->nqn, sizeof(grant->hostnqn));
	memcpy(grant->subnqn, subsystem->options.nqn, sizeof(grant->subnqn));
	snprintf(grant->nqns, sizeof(grant->nqns), "%s %s", host->nqn, subsystem->options.nqn);
	host->tls_grant = grant;
	pthread_mutex_lock(&lock);
	TAILQ_INSERT_TAIL(&grants, grant, link);
	pthread_mutex_unlock(&lock);
	return 0;
}

void kw_tls_revoke(struct kw_allowed_host *host)
{
	if (!host->tls_grant)
		return;
	pthread_mutex_lock(&lock);
	TAILQ_REMOVE(&grants, host->tls_grant, link);
	pthread_mutex_unlock(&lock);
	free(host->tls_grant);
	host->tls_grant = NULL;
}

/* Copies the grant that an identity claims, and its secret. */
static int read_grant(struct kw_tls_grant *copy, struct kw_secret *secret,
		      const struct kw_psk_claim *claim, struct kw_error *err)
{
	const struct kw_tls_grant *grant;
	int result = -1;

	pthread_mutex_lock(&lock);
	TAILQ_FOREACH(grant, &grants, link) {
		if (strncmp(grant->nqns, claim->nqns, claim->nqns_length) == 0 &&
		    grant->nqns[claim->nqns_length] == '\0')
			break;
	}
	if (grant) {
		*copy = *grant;
		result = kw_key_read(grant->key, KW_SECRET_TLS, secret, err);
	} else {
		kw_error_set(err, -EACCES,
			     "there is no psk for '%.*s'; see nvmf_subsystem_add_host",
			     claim->nqns_length, claim->nqns);
	}
	pthread_mutex_unlock(&lock);
	return result;
}

int kw_nvmf_find_tls_keys(const char *identity, struct kw_tls_candidates *found,
			  struct kw_error *err)
{
	struct kw_psk_claim claim;
	struct kw_tls_grant grant;
	struct kw_secret secret;
	struct kw_psk psk;

	static_assert(KW_PSK_DERIVATIONS <= KW_TLS_CANDIDATES_MAX, "each may give a key");
	if (!kw_psk_read_identity(&claim, identity))
		return kw_fail(err, -EACCES, "its PSK identity is not NVMe's of version 0 or 1");
	if (read_grant(&grant, &secret, &claim, err) < 0)
		return -1;
	for (int derivation = 0; derivation < KW_PSK_DERIVATIONS; derivation++) {
		if (kw_psk_derive(&psk, &secret, grant.hostnqn, grant.subnqn, claim.version,
				  derivation) &&
		    strcmp(psk.identity, identity) == 0)
			found->keys[found->count++] = psk.key;
	}
	kw_wipe(&psk, sizeof(psk));
	kw_wipe(&secret, sizeof(secret));
	found->tag = grant.serial;
	return 0;
}

const char *kw_tls_objection(const struct kw_nvmf_queue *queue, const struct kw_port *port,
			     const struct kw_subsystem *subsystem, const char *hostnqn)
{
	/* The connection may be older than the port. */
	if (port->is_secure != (queue->tls_serial != 0))
		return "the listener has changed its secure_channel since the connection was made";
	if (!port->is_secure)
		return NULL;
	const struct kw_allowed_host *host = kw_host_find(subsystem, hostnqn);

	if (!host || !host->tls_grant || host->tls_grant->serial != queue->tls_serial)
		return "its TLS session was not made with this host's key for this subsystem";
	return NULL;
}

bool kw_has_secure_listener(const struct kw_subsystem *subsystem)
{
	const struct kw_listener *listener;

	TAILQ_FOREACH(listener, &subsystem->listeners, link) {
		if (listener->port->is_secure)
			return true;
	}
	return false;
}

int kw_tls_check_listener(const struct kw_subsystem *subsystem,
			  const struct kw_nvmf_transport *transport,
			  const union kw_address *address, bool secure, struct kw_error *err)
{
	const struct kw_port *port = kw_port_find(transport, address);
	char text[KW_ADDRESS_TEXT_SIZE];

	if (secure && !transport->ops->listen_securely)
		return kw_fail(err, KW_RPC_INVALID_PARAMS,
			       "secure_channel: %s has no TLS; only TCP has", transport->ops->name);
	if (secure && subsystem->options.allow_any_host && !kw_is_discovery(subsystem))
		return kw_fail(err, KW_RPC_INTERNAL_ERROR,
			       "secure_channel needs a key for each host, but %s has "
			       "allow_any_host; turn that off",
			       subsystem->options.nqn);
	if (port && port->is_secure != secure)
		return kw_fail(err, KW_RPC_INVALID_PARAMS,
			       "%s already listens %s secure_channel, and a port is secure for all "
			       "of its subsystems or for none",
			       kw_address_format(address, text),
			       port->is_secure ? "with" : "without");
	return 0;
}
