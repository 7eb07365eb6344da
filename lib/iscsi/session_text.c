/* Text requests of a normal session. Control code answers them, as it knows the targets. */
#include "iscsi/internal.h"
#include "iscsi/text.h"
#include "util/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CONTINUATION_TAG 1

/* Control code */

static void answer_pairs(struct kw_iscsi_session *session, struct kw_iscsi_pairs *pairs,
			 FILE *answer)
{
	const char *wanted = kw_iscsi_text_take(pairs, "SendTargets");
	const char *segment = kw_iscsi_text_take(pairs, "MaxRecvDataSegmentLength");
	uint32_t size;

	kw_iscsi_text_take(pairs, "InitiatorAlias");
	if (wanted)
		session->options.send_targets(session->options.context, wanted, answer);
	if (segment && kw_iscsi_text_number(segment, &size) && size >= KW_ISCSI_MIN_LENGTH &&
	    size <= KW_ISCSI_MAX_LENGTH)
		session->text.declared_segment = size;
	else if (segment)
		kw_iscsi_text_put(answer, "MaxRecvDataSegmentLength=Reject");
	kw_iscsi_text_decline_rest(pairs, answer);
}

/* Leaves no answer if there is no memory for all of it. */
static void write_answer(struct kw_iscsi_session *session, struct kw_iscsi_pairs *pairs)
{
	FILE *answer = kw_text_open(&session->text.answer, &session->text.length);

	if (!answer)
		return;
	answer_pairs(session, pairs, answer);
	fclose(answer);
}

static void on_answer(struct kw_task *step);

static void compose(struct kw_task *step)
{
	struct kw_iscsi_session *session =
		KW_CONTAINER_OF(step, struct kw_iscsi_session, text.step);
	struct kw_iscsi_text_exchange *text = &session->text;
	struct iovec question = text->slot->segment;
	struct kw_iscsi_pairs pairs;

	free(text->answer);
	text->answer = NULL;
	text->length = 0;
	text->declared_segment = 0;
	text->is_malformed = kw_iscsi_text_parse(question.iov_base, question.iov_len, &pairs);
	if (!text->is_malformed)
		write_answer(session, &pairs);
	step->run = on_answer;
	kw_post(session->options.reactor, step);
}

/* On the reactor */

static void send_piece(struct kw_iscsi_slot *slot)
{
	struct kw_iscsi_session *session = slot->session;
	struct kw_iscsi_text_exchange *text = &session->text;
	struct kw_iscsi_header *reply = kw_iscsi_begin_reply(slot, KW_ISCSI_TEXT_RESPONSE);
	size_t limit = KW_MIN(kw_iscsi_send_limit(session), session->memory.spill_size);

	slot->segment.iov_len = KW_MIN(text->length - text->sent, limit);
	if (slot->segment.iov_len > 0)
		memcpy(slot->segment.iov_base, text->answer + text->sent, slot->segment.iov_len);
	text->sent += slot->segment.iov_len;
	if (text->sent < text->length)
		reply->flags = KW_ISCSI_CONTINUE;
	else if (!(text->request.flags & KW_ISCSI_FINAL))
		reply->flags = 0;
	reply->transfer_tag =
		reply->flags & KW_ISCSI_FINAL ? KW_ISCSI_NO_TAG : htobe32(CONTINUATION_TAG);
	kw_iscsi_post(slot, KW_ISCSI_SLOT_REPLYING);
}

static void on_answer(struct kw_task *step)
{
	struct kw_iscsi_text_exchange *text =
		KW_CONTAINER_OF(step, struct kw_iscsi_text_exchange, step);
	struct kw_iscsi_slot *slot = text->slot;

	text->slot = NULL;
	text->sent = 0;
	if (!text->answer) {
		kw_iscsi_reject(slot, &text->request,
				text->is_malformed ? KW_ISCSI_REJECT_INVALID_FIELD
						   : KW_ISCSI_REJECT_OUT_OF_RESOURCES);
		return;
	}
	if (text->declared_segment > 0)
		slot->session->parameters.max_send_segment = text->declared_segment;
	send_piece(slot);
}

void kw_iscsi_serve_text(struct kw_iscsi_slot *slot)
{
	struct kw_iscsi_text_exchange *text = &slot->session->text;
	const struct kw_iscsi_header *request = &slot->session->reader.header;
	size_t length = slot->segment.iov_len;
	bool goes_on = request->transfer_tag != KW_ISCSI_NO_TAG;

	if (text->slot || request->flags & KW_ISCSI_CONTINUE || length > KW_ISCSI_DEFAULT_SEGMENT) {
		kw_iscsi_reject(slot, request, KW_ISCSI_REJECT_OUT_OF_RESOURCES);
		return;
	}
	if (goes_on && (be32toh(request->transfer_tag) != CONTINUATION_TAG ||
			request->task_tag != text->request.task_tag)) {
		kw_iscsi_reject(slot, request, KW_ISCSI_REJECT_INVALID_FIELD);
		return;
	}
	text->request = *request;
	if (goes_on && text->sent < text->length) {
		send_piece(slot);
		return;
	}
	slot->state = KW_ISCSI_SLOT_SERVING;
	text->slot = slot;
	text->step = (struct kw_task){.run = compose};
	kw_control_post(&text->step);
}
