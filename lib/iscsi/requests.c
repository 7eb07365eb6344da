/* The requests that are answered at once: pings, logout, and those that are rejected. */
#include "iscsi/internal.h"

#include <string.h>

struct kw_iscsi_header *kw_iscsi_begin_reply(struct kw_iscsi_slot *slot,
					     enum kw_iscsi_opcode opcode)
{
	slot->reply = (struct kw_iscsi_header){
		.opcode = opcode,
		.flags = KW_ISCSI_FINAL,
		.task_tag = slot->task_tag,
	};
	slot->segment = (struct iovec){kw_iscsi_slot_spill(slot), 0};
	return &slot->reply;
}

void kw_iscsi_reject(struct kw_iscsi_slot *slot, const struct kw_iscsi_header *request,
		     enum kw_iscsi_reject_reason reason)
{
	slot->task_tag = KW_ISCSI_NO_TAG;
	kw_iscsi_begin_reply(slot, KW_ISCSI_REJECT)->response = reason;
	slot->segment.iov_len = KW_ISCSI_HEADER_SIZE;
	memcpy(slot->segment.iov_base, request, KW_ISCSI_HEADER_SIZE);
	kw_iscsi_post(slot, KW_ISCSI_SLOT_REPLYING);
}

void kw_iscsi_serve_nop(struct kw_iscsi_slot *slot)
{
	size_t length = KW_MIN(slot->segment.iov_len, kw_iscsi_send_limit(slot->session));

	if (slot->task_tag == KW_ISCSI_NO_TAG) {
		kw_iscsi_slot_release(slot);
		return;
	}
	kw_iscsi_begin_reply(slot, KW_ISCSI_NOP_IN)->transfer_tag = KW_ISCSI_NO_TAG;
	slot->segment.iov_len = length;
	kw_iscsi_post(slot, KW_ISCSI_SLOT_REPLYING);
}

void kw_iscsi_serve_logout(struct kw_iscsi_slot *slot)
{
	struct kw_iscsi_session *session = slot->session;
	const struct kw_iscsi_header *request = &session->reader.header;
	unsigned int reason = request->flags & KW_ISCSI_FUNCTION_BITS;
	struct kw_iscsi_header *reply = kw_iscsi_begin_reply(slot, KW_ISCSI_LOGOUT_RESPONSE);

	if (reason > KW_ISCSI_RECOVER_CONNECTION) {
		kw_iscsi_reject(slot, request, KW_ISCSI_REJECT_INVALID_FIELD);
		return;
	}
	if (reason == KW_ISCSI_RECOVER_CONNECTION)
		reply->response = KW_ISCSI_LOGOUT_NO_RECOVERY;
	else if (reason == KW_ISCSI_CLOSE_CONNECTION &&
		 be16toh(request->cid) != session->options.cid)
		reply->response = KW_ISCSI_LOGOUT_NO_CID;
	if (reply->response == KW_ISCSI_LOGGED_OUT)
		kw_iscsi_say_farewell(session, *reply, slot->segment);
	else
		kw_iscsi_post(slot, KW_ISCSI_SLOT_REPLYING);
}
