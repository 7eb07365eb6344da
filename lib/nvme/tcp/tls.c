/*
 * The host's handshake. A target knows a key under one identity version and one derivation, and
 * cannot say which, so each form is offered in turn. The controller remembers the one that worked.
 */
#include "keyring/tls_psk.h"
#include "nvme/host.h"
#include "nvme/tcp/tcp.h"

#include <errno.h>

static const struct form {
	unsigned int version;
	enum kw_psk_derivation derivation;
} forms[] = {
	{1, KW_PSK_SPECIFIED},
	{0, KW_PSK_SPECIFIED},
	{1, KW_PSK_OLD_LIBNVME},
	{0, KW_PSK_OLD_LIBNVME},
};

static void on_outcome(struct kw_tls_handshake *handshake, const struct kw_tls_outcome *outcome)
{
	struct kw_host_tcp *tcp = KW_CONTAINER_OF(handshake, struct kw_host_tcp, handshake);
	bool refused = outcome->code == -EACCES || outcome->code == -ESHUTDOWN ||
		       outcome->code == -ECONNRESET;

	if (outcome->code == 0) {
		tcp->queue.ctrlr->psk_form = tcp->psk_form % KW_COUNT_OF(forms);
		kw_host_tcp_secured(tcp);
	} else if (!refused) {
		kw_nvme_queue_fail(&tcp->queue, KW_ENDED_BY_US, "the TLS handshake failed: %s",
				   outcome->cause);
	} else if (++tcp->psk_forms_tried < KW_COUNT_OF(forms)) {
		tcp->psk_form++;
		kw_host_tcp_dial_again(tcp);
	} else {
		kw_nvme_queue_fail(
			&tcp->queue, KW_ENDED_BY_US,
			"the TLS handshake failed: %s; check that the target has this psk "
			"for this hostnqn and subnqn",
			outcome->cause);
	}
}

/* Passes over a form that cannot be made, as version 0 cannot of long NQNs. */
static bool derive_next(struct kw_host_tcp *tcp, const struct kw_secret *secret, struct kw_psk *psk)
{
	const struct kw_transport_id *id = &tcp->queue.options->id;

	for (size_t i = 0; i < KW_COUNT_OF(forms); i++, tcp->psk_form++) {
		const struct form *form = &forms[tcp->psk_form % KW_COUNT_OF(forms)];

		if (kw_psk_derive(psk, secret, id->hostnqn, id->subnqn, form->version,
				  form->derivation))
			return true;
	}
	return false;
}

void kw_host_tcp_shake_hands(struct kw_host_tcp *tcp)
{
	struct kw_secret secret;
	struct kw_error err;
	struct kw_psk psk;
	int result = -ENOMEM;

	if (kw_key_read(tcp->queue.options->psk, KW_SECRET_TLS, &secret, &err) < 0) {
		kw_nvme_queue_fail(&tcp->queue, KW_ENDED_BY_US, "psk: %s", err.message);
		return;
	}
	if (tcp->psk_forms_tried == 0)
		tcp->psk_form = tcp->queue.ctrlr->psk_form;
	tcp->handshake.done = on_outcome;
	if (derive_next(tcp, &secret, &psk))
		result = kw_tls_connect(&tcp->handshake, &tcp->socket, psk.identity, &psk.key);
	kw_wipe(&secret, sizeof(secret));
	kw_wipe(&psk, sizeof(psk));
	if (result < 0)
		kw_host_tcp_broken(tcp, result);
}
