/* Writing messages, recognising them, and failing. */
#include "dhchap/internal.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define FAILURE_CODE 1

static size_t head_length(uint16_t kind)
{
	return (kind & 0xff) == 0 ? KW_DHCHAP_SHORT_HEAD : sizeof(struct kw_dhchap_head);
}

uint8_t *kw_dhchap_put(struct kw_dhchap *chap, size_t length)
{
	uint8_t *end = chap->message + chap->message_length;

	assert(chap->message_length + length <= sizeof(chap->message));
	chap->message_length += length;
	return memset(end, 0, length);
}

void kw_dhchap_put_head(struct kw_dhchap *chap, struct kw_dhchap_head head)
{
	size_t length = head_length(head.kind);

	head.id = chap->id;
	chap->message_length = 0;
	memcpy(kw_dhchap_put(chap, length), &head, length);
}

bool kw_dhchap_fail(struct kw_dhchap *chap, enum kw_dhchap_reason reason, const char *format, ...)
{
	struct kw_dhchap_head head = {
		.kind = chap->is_host ? KW_MESSAGE_FAILURE2 : KW_MESSAGE_FAILURE1,
		.failure = {FAILURE_CODE, reason},
	};
	va_list values;

	va_start(values, format);
	vsnprintf(chap->failure, sizeof(chap->failure), format, values);
	va_end(values);
	kw_dhchap_put_head(chap, head);
	chap->step = KW_DHCHAP_FAILED;
	return false;
}

static const char *explain(const struct kw_dhchap *chap, uint8_t reason)
{
	switch (reason) {
	case KW_REASON_FAILED:
		return chap->is_host ? "a key is wrong, or it lacks one"
				     : "its controller key differs from dhchap_ctrlr_key";
	case KW_REASON_PROTOCOL:
		return "it has no DH-HMAC-CHAP";
	case KW_REASON_SECURE_CHANNEL:
		return "it wants TLS set up by authentication";
	case KW_REASON_HASH:
		return "no hash suits both; see dhchap_digests";
	case KW_REASON_GROUP:
		return "no group suits both; see dhchap_dhgroups";
	default:
		return "it found fault with a message";
	}
}

bool kw_dhchap_expect(struct kw_dhchap *chap, enum kw_dhchap_kind kind, const uint8_t *message,
		      size_t length, struct kw_dhchap_head *head)
{
	*head = (struct kw_dhchap_head){0};
	memcpy(head, message, KW_MIN(length, sizeof(*head)));
	if (length < head_length(head->kind))
		return kw_dhchap_fail(chap, KW_REASON_PAYLOAD, "a message has only %zu bytes",
				      length);
	if (head->kind == (chap->is_host ? KW_MESSAGE_FAILURE1 : KW_MESSAGE_FAILURE2)) {
		kw_dhchap_fail(chap, KW_REASON_FAILED, "the %s refused: %s",
			       chap->is_host ? "target" : "host",
			       explain(chap, head->failure.reason));
		/* A Failure gets no answer. */
		chap->message_length = 0;
		return false;
	}
	if (head->kind != kind)
		return kw_dhchap_fail(chap, KW_REASON_MESSAGE,
				      "a message of type %u and ID %u came out of turn",
				      head->kind & 0xff, head->kind >> 8);
	if (kind == KW_MESSAGE_NEGOTIATE)
		chap->id = head->id;
	if (head->id != chap->id)
		return kw_dhchap_fail(chap, KW_REASON_PAYLOAD,
				      "a message belongs to another transaction");
	return true;
}
