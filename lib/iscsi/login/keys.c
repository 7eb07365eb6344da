/* The operational keys: section 13 of RFC 7143. */
#include "iscsi/login/keys.h"
#include "iscsi/pdu.h"
#include "iscsi/session.h"

#include <string.h>

#define LENGTHS KW_ISCSI_MIN_LENGTH, KW_ISCSI_MAX_LENGTH

enum rule {
	DIGEST,
	DECLARED,
	LOWER,
	HIGHER,
	BOTH,
	EITHER,
	REPORTING,
	REFUSED
};

static const struct key {
	const char *name;
	enum rule rule;
	uint32_t fallback;
	uint32_t ours;
	uint32_t least;
	uint32_t most;
	bool needs_node; /* Irrelevant to discovery. */
} table[] = {
	/* clang-format off */
	[KW_KEY_HEADER_DIGEST] = {"HeaderDigest", .rule = DIGEST},
	[KW_KEY_DATA_DIGEST] = {"DataDigest", .rule = DIGEST},
	[KW_KEY_SEND_SEGMENT] = {"MaxRecvDataSegmentLength", DECLARED, 8192, 0, LENGTHS, false},
	[KW_KEY_INITIAL_R2T] = {"InitialR2T", EITHER, true, false, .needs_node = true},
	[KW_KEY_IMMEDIATE_DATA] = {"ImmediateData", BOTH, true, true, .needs_node = true},
	[KW_KEY_MAX_BURST] = {"MaxBurstLength", LOWER, 262144, KW_ISCSI_MAX_TRANSFER, LENGTHS, true},
	[KW_KEY_FIRST_BURST] = {"FirstBurstLength", LOWER, 65536, KW_ISCSI_MAX_FIRST_BURST, LENGTHS, true},
	[KW_KEY_OUTSTANDING_R2T] = {"MaxOutstandingR2T", LOWER, 1, KW_ISCSI_MAX_OUTSTANDING_R2T, 1, 65535, true},
	[KW_KEY_TIME_TO_WAIT] = {"DefaultTime2Wait", HIGHER, 2, 0, 0, 3600, false},
	{"DefaultTime2Retain", LOWER, .ours = 0, .most = 3600},
	{"MaxConnections", LOWER, .ours = 1, .least = 1, .most = 65535, .needs_node = true},
	{"ErrorRecoveryLevel", LOWER, .ours = 0, .most = 2},
	{"DataPDUInOrder", EITHER, .ours = true, .needs_node = true},
	{"DataSequenceInOrder", EITHER, .ours = true, .needs_node = true},
	{"iSCSIProtocolLevel", LOWER, .ours = 1, .most = 31, .needs_node = true},
	{"TaskReporting", REPORTING, .needs_node = true},
	{"RDMAExtensions", BOTH, .ours = false},
	{"IFMarker", BOTH, .ours = false},
	{"OFMarker", BOTH, .ours = false},
	{"IFMarkInt", .rule = REFUSED},
	{"OFMarkInt", .rule = REFUSED},
	{"SendTargets", .rule = REFUSED},
	{"TargetAlias", .rule = REFUSED},
	{"TargetAddress", .rule = REFUSED},
	{"TargetPortalGroupTag", .rule = REFUSED},
	/* clang-format on */
};

void kw_iscsi_keys_init(struct kw_iscsi_keys *keys)
{
	*keys = (struct kw_iscsi_keys){0};
	for (size_t i = 0; i < KW_KEY_COUNT; i++) {
		keys->ours[i] = table[i].ours;
		keys->agreed[i] = table[i].fallback;
	}
}

/* Works out the result, and replies with it. False, with no reply, if the offer is unacceptable. */
static bool answer(const struct key *key, const char *offer, uint32_t ours, uint32_t *result,
		   FILE *reply)
{
	const char *word = NULL;
	bool is_yes = strcmp(offer, "Yes") == 0;

	switch (key->rule) {
	case DIGEST:
		word = kw_iscsi_text_choose(offer, "CRC32C", ours ? NULL : "None");
		*result = word && strcmp(word, "None") != 0;
		break;
	case BOTH:
	case EITHER:
		*result = key->rule == BOTH ? is_yes && ours : is_yes || ours;
		if (is_yes || strcmp(offer, "No") == 0)
			word = *result ? "Yes" : "No";
		break;
	case REPORTING:
		word = kw_iscsi_text_choose(offer, "RFC3720", NULL);
		break;
	case REFUSED:
		break;
	default:
		if (!kw_iscsi_text_number(offer, result) || *result < key->least ||
		    *result > key->most)
			return false;
		if (key->rule == DECLARED)
			return true;
		*result = key->rule == LOWER ? KW_MIN(*result, ours) : KW_MAX(*result, ours);
		kw_iscsi_text_put(reply, "%s=%u", key->name, *result);
		return true;
	}
	if (word)
		kw_iscsi_text_put(reply, "%s=%s", key->name, word);
	return word != NULL;
}

const char *kw_iscsi_keys_negotiate(struct kw_iscsi_keys *keys, struct kw_iscsi_pairs *pairs,
				    FILE *reply)
{
	for (size_t i = 0; i < KW_COUNT_OF(table); i++) {
		const struct key *key = &table[i];
		const char *offer = kw_iscsi_text_take(pairs, key->name);
		uint32_t ours = i < KW_KEY_COUNT ? keys->ours[i] : key->ours;
		uint32_t result = 0;

		if (!offer)
			continue;
		/* SPDK lets an initiator declare its limit again. */
		if (keys->seen & 1U << i && key->rule != DECLARED)
			return key->name;
		keys->seen |= 1U << i;
		if (i == KW_KEY_FIRST_BURST && keys->seen & 1U << KW_KEY_MAX_BURST)
			ours = KW_MIN(ours, keys->agreed[KW_KEY_MAX_BURST]);
		if (keys->is_discovery && key->needs_node) {
			kw_iscsi_text_put(reply, "%s=Irrelevant", key->name);
		} else if (!answer(key, offer, ours, &result, reply)) {
			if (key->rule == DECLARED)
				return key->name;
			kw_iscsi_text_put(reply, "%s=Reject", key->name);
		} else if (i < KW_KEY_COUNT) {
			keys->agreed[i] = result;
		}
	}
	return NULL;
}
