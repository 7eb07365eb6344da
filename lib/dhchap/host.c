/* The host's end of a transaction. */
#include "dhchap/internal.h"

#include <string.h>

void kw_dhchap_host_begin(struct kw_dhchap *chap)
{
	static _Atomic uint16_t last_id;
	struct kw_dhchap_head head = {.kind = KW_MESSAGE_NEGOTIATE, .negotiate.offer_count = 1};

	chap->is_host = true;
	chap->id = ++last_id;
	kw_dhchap_put_head(chap, head);
	struct kw_dhchap_offer *offer = (void *)kw_dhchap_put(chap, sizeof(*offer));

	offer->protocol = KW_DHCHAP_PROTOCOL_ID;
	for (uint8_t hash = 0; hash <= KW_DHCHAP_HASH_LAST; hash++) {
		if (kw_dhchap_allows_hash(chap, hash))
			offer->hashes[offer->hash_count++] = hash;
	}
	for (uint8_t group = 0; group <= KW_DHCHAP_GROUP_LAST; group++) {
		if (kw_dhchap_allows_group(chap, group))
			offer->groups[offer->group_count++] = group;
	}
	chap->step = KW_DHCHAP_CHALLENGE;
}

static bool take_challenge(struct kw_dhchap *chap, const uint8_t *message, size_t length)
{
	struct kw_dhchap_head head;

	if (!kw_dhchap_expect(chap, KW_MESSAGE_CHALLENGE, message, length, &head))
		return false;
	if (!kw_dhchap_allows_hash(chap, head.challenge.hash))
		return kw_dhchap_fail(chap, KW_REASON_HASH,
				      "the target chose hash %u, which is not in dhchap_digests",
				      head.challenge.hash);
	if (!kw_dhchap_allows_group(chap, head.challenge.group))
		return kw_dhchap_fail(chap, KW_REASON_GROUP,
				      "the target chose group %u, which is not in dhchap_dhgroups",
				      head.challenge.group);
	chap->hash = head.challenge.hash;
	chap->group = head.challenge.group;
	if (head.hash_length != kw_dhchap_hash_length(chap->hash) ||
	    head.value_length != kw_dhchap_value_length(chap->group) ||
	    length < sizeof(head) + head.hash_length + head.value_length)
		return kw_dhchap_fail(chap, KW_REASON_PAYLOAD, "Challenge has a wrong length");
	if (head.sequence == 0)
		return kw_dhchap_fail(chap, KW_REASON_PAYLOAD, "Challenge has no sequence number");
	chap->to_host.sequence = head.sequence;
	memcpy(chap->to_host.value, message + sizeof(head), head.hash_length);
	return true;
}

static void make_reply(struct kw_dhchap *chap, const uint8_t *peer_value)
{
	size_t hash_length = kw_dhchap_hash_length(chap->hash);
	bool is_mutual = chap->credentials.ctrlr_key;

	/* It is drawn after the target's, so the two cannot be made equal. */
	if (is_mutual && !kw_dhchap_make_challenge(chap, &chap->to_ctrlr))
		return;
	struct kw_dhchap_head head = {
		.kind = KW_MESSAGE_REPLY,
		.hash_length = hash_length,
		.has_challenge = is_mutual,
		.value_length = kw_dhchap_value_length(chap->group),
		.sequence = chap->to_ctrlr.sequence,
	};

	kw_dhchap_put_head(chap, head);
	uint8_t *response = kw_dhchap_put(chap, hash_length);

	memcpy(kw_dhchap_put(chap, hash_length), chap->to_ctrlr.value, hash_length);
	if (kw_dhchap_put_public_value(chap) && kw_dhchap_agree(chap, peer_value) &&
	    kw_dhchap_respond(chap, KW_PROVER_HOST, response))
		chap->step = KW_DHCHAP_SUCCESS1;
}

static bool take_success(struct kw_dhchap *chap, const uint8_t *message, size_t length)
{
	struct kw_dhchap_head head;

	if (!kw_dhchap_expect(chap, KW_MESSAGE_SUCCESS1, message, length, &head))
		return false;
	if (!chap->credentials.ctrlr_key)
		return true;
	if (head.has_response != 1)
		return kw_dhchap_fail(chap, KW_REASON_FAILED,
				      "the target did not answer our challenge");
	if (head.hash_length != kw_dhchap_hash_length(chap->hash) ||
	    length < sizeof(head) + head.hash_length)
		return kw_dhchap_fail(chap, KW_REASON_PAYLOAD, "Success1 has a wrong length");
	if (!kw_dhchap_verify(chap, KW_PROVER_CTRLR, message + sizeof(head)))
		return false;
	kw_dhchap_put_head(chap, (struct kw_dhchap_head){.kind = KW_MESSAGE_SUCCESS2});
	return true;
}

void kw_dhchap_host_take(struct kw_dhchap *chap, const uint8_t *message, size_t length)
{
	chap->message_length = 0;
	if (chap->step == KW_DHCHAP_CHALLENGE) {
		if (take_challenge(chap, message, length))
			make_reply(chap, message + sizeof(struct kw_dhchap_head) +
						 kw_dhchap_hash_length(chap->hash));
	} else if (take_success(chap, message, length)) {
		chap->step = KW_DHCHAP_DONE;
	}
}
