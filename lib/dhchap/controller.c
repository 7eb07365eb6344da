/* The controller's end of a transaction. It proves its key only to a host that has done so. */
#include "dhchap/internal.h"

#include <string.h>

/* The strongest that is offered and allowed, or -1. */
static int choose(const struct kw_dhchap *chap, const uint8_t *offered, uint8_t count,
		  bool (*allows)(const struct kw_dhchap *chap, uint8_t id))
{
	int best = -1;

	for (uint8_t i = 0; i < count; i++) {
		if (offered[i] > best && allows(chap, offered[i]))
			best = offered[i];
	}
	return best;
}

static bool accept_offer(struct kw_dhchap *chap, const struct kw_dhchap_offer *offer)
{
	if (offer->hash_count > KW_DHCHAP_LIST_MAX || offer->group_count > KW_DHCHAP_LIST_MAX)
		return kw_dhchap_fail(chap, KW_REASON_PAYLOAD, "a list in Negotiate is too long");
	int hash = choose(chap, offer->hashes, offer->hash_count, kw_dhchap_allows_hash);
	int group = choose(chap, offer->groups, offer->group_count, kw_dhchap_allows_group);

	if (hash < 0)
		return kw_dhchap_fail(chap, KW_REASON_HASH,
				      "the host offers none of dhchap_digests");
	if (group < 0)
		return kw_dhchap_fail(chap, KW_REASON_GROUP,
				      "the host offers none of dhchap_dhgroups");
	chap->hash = hash;
	chap->group = group;
	return true;
}

static bool take_negotiate(struct kw_dhchap *chap, const uint8_t *message, size_t length)
{
	struct kw_dhchap_head head;

	if (!kw_dhchap_expect(chap, KW_MESSAGE_NEGOTIATE, message, length, &head))
		return false;
	const struct kw_dhchap_offer *offers = (const void *)(message + KW_DHCHAP_SHORT_HEAD);

	if (length != KW_DHCHAP_SHORT_HEAD + head.negotiate.offer_count * sizeof(*offers))
		return kw_dhchap_fail(chap, KW_REASON_PAYLOAD, "Negotiate has the wrong length");
	if (head.negotiate.secure_channel)
		return kw_dhchap_fail(chap, KW_REASON_SECURE_CHANNEL,
				      "the host wants TLS set up by authentication, which Keelway "
				      "lacks");
	if (!chap->credentials.key)
		return kw_dhchap_fail(chap, KW_REASON_FAILED,
				      "there is no dhchap_key for this host");
	for (uint8_t i = 0; i < head.negotiate.offer_count; i++) {
		if (offers[i].protocol == KW_DHCHAP_PROTOCOL_ID)
			return accept_offer(chap, &offers[i]);
	}
	return kw_dhchap_fail(chap, KW_REASON_PROTOCOL, "the host does not offer DH-HMAC-CHAP");
}

static void make_challenge(struct kw_dhchap *chap)
{
	size_t hash_length = kw_dhchap_hash_length(chap->hash);

	if (!kw_dhchap_make_challenge(chap, &chap->to_host))
		return;
	struct kw_dhchap_head head = {
		.kind = KW_MESSAGE_CHALLENGE,
		.hash_length = hash_length,
		.challenge = {chap->hash, chap->group},
		.value_length = kw_dhchap_value_length(chap->group),
		.sequence = chap->to_host.sequence,
	};

	kw_dhchap_put_head(chap, head);
	memcpy(kw_dhchap_put(chap, hash_length), chap->to_host.value, hash_length);
	if (kw_dhchap_put_public_value(chap))
		chap->step = KW_DHCHAP_REPLY;
}

static bool take_reply(struct kw_dhchap *chap, const uint8_t *message, size_t length)
{
	size_t hash_length = kw_dhchap_hash_length(chap->hash);
	struct kw_dhchap_head head;

	if (!kw_dhchap_expect(chap, KW_MESSAGE_REPLY, message, length, &head))
		return false;
	if (head.hash_length != hash_length ||
	    head.value_length != kw_dhchap_value_length(chap->group) ||
	    length != sizeof(head) + 2 * hash_length + head.value_length)
		return kw_dhchap_fail(chap, KW_REASON_PAYLOAD, "Reply has a wrong length");
	const uint8_t *response = message + sizeof(head);
	const uint8_t *challenge = response + hash_length;

	/* Without a challenge the sequence number means nothing, and Linux sends one. */
	if (head.has_challenge > 1 || (head.has_challenge && head.sequence == 0))
		return kw_dhchap_fail(chap, KW_REASON_PAYLOAD, "the host's challenge is malformed");
	if (head.has_challenge && memcmp(challenge, chap->to_host.value, hash_length) == 0)
		return kw_dhchap_fail(chap, KW_REASON_FAILED, "the host sent our challenge back");
	chap->to_ctrlr.sequence = head.has_challenge ? head.sequence : 0;
	memcpy(chap->to_ctrlr.value, challenge, hash_length);
	return kw_dhchap_agree(chap, challenge + hash_length) &&
	       kw_dhchap_verify(chap, KW_PROVER_HOST, response);
}

static void make_success(struct kw_dhchap *chap)
{
	struct kw_dhchap_head head = {
		.kind = KW_MESSAGE_SUCCESS1,
		.hash_length = kw_dhchap_hash_length(chap->hash),
		.has_response = chap->to_ctrlr.sequence != 0,
	};

	kw_dhchap_put_head(chap, head);
	if (!head.has_response)
		chap->step = KW_DHCHAP_DONE;
	else if (kw_dhchap_respond(chap, KW_PROVER_CTRLR, kw_dhchap_put(chap, head.hash_length)))
		chap->step = KW_DHCHAP_SUCCESS2;
}

static void take_success(struct kw_dhchap *chap, const uint8_t *message, size_t length)
{
	struct kw_dhchap_head head;

	if (!kw_dhchap_expect(chap, KW_MESSAGE_SUCCESS2, message, length, &head))
		return;
	if (length == sizeof(head))
		chap->step = KW_DHCHAP_DONE;
	else
		kw_dhchap_fail(chap, KW_REASON_PAYLOAD, "Success2 has the wrong length");
}

void kw_dhchap_ctrlr_take(struct kw_dhchap *chap, const uint8_t *message, size_t length)
{
	if (chap->message_length > 0) {
		kw_dhchap_fail(chap, KW_REASON_MESSAGE, "the host did not fetch our last message");
	} else if (chap->step == KW_DHCHAP_NEGOTIATE) {
		if (take_negotiate(chap, message, length))
			make_challenge(chap);
	} else if (chap->step == KW_DHCHAP_REPLY) {
		if (take_reply(chap, message, length))
			make_success(chap);
	} else {
		assert(chap->step == KW_DHCHAP_SUCCESS2);
		take_success(chap, message, length);
	}
}

void kw_dhchap_ctrlr_fail_unasked(struct kw_dhchap *chap)
{
	kw_dhchap_fail(chap, KW_REASON_MESSAGE, "the host asked for a message out of turn");
}
