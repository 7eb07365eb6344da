/* From the socket to the handler of each PDU, through the command window. */
#include "iscsi/internal.h"

/* While data is expected, reading little at a time lets it go straight to its buffer. */
#define READ_SIZE_AMID_TRANSFERS (4 * KW_KIB)

/* NULL if the request is to be dropped, or has ended the session. */
static struct kw_iscsi_slot *admit(struct kw_iscsi_session *session, bool is_numbered)
{
	const struct kw_iscsi_header *header = &session->reader.header;
	bool in_window = is_numbered && !(header->opcode & KW_ISCSI_IMMEDIATE);

	if (kw_likely(in_window)) {
		uint32_t ahead = be32toh(header->cmd_sn) - session->exp_cmd_sn;

		if (kw_unlikely(ahead >= session->max_cmd_sn + 1 - session->exp_cmd_sn))
			return NULL;
		/* With one connection and no recovery, nothing could fill the gap. */
		if (kw_unlikely(ahead > 0)) {
			kw_iscsi_violation(session, "a CmdSN was skipped");
			return NULL;
		}
		session->exp_cmd_sn++;
	}
	struct kw_iscsi_slot *slot = kw_iscsi_slot_take(session, in_window);

	if (kw_likely(slot))
		slot->task_tag = header->task_tag;
	return slot;
}

static void begin_request(struct kw_iscsi_session *session, bool is_numbered)
{
	struct kw_iscsi_slot *slot = admit(session, is_numbered);

	if (!slot)
		return;
	slot->segment = (struct iovec){kw_iscsi_slot_spill(slot), session->reader.data_left};
	session->reader.sink = slot->segment;
	session->arriving = slot;
}

static void on_header(struct kw_iscsi_session *session, struct kw_pdu_input *input)
{
	const struct kw_iscsi_header *header = &session->reader.header;
	enum kw_iscsi_opcode opcode = kw_iscsi_opcode(header);

	session->arriving = NULL;
	if (kw_unlikely(kw_iscsi_data_length(header) > session->parameters.max_receive_segment)) {
		kw_iscsi_violation(session, "a PDU has more data than MaxRecvDataSegmentLength");
	} else if (kw_likely(opcode == KW_ISCSI_COMMAND)) {
		struct kw_iscsi_slot *slot = admit(session, true);

		if (kw_likely(slot))
			kw_iscsi_command_begin(slot, input);
	} else if (kw_iscsi_extra_length(header) > 0) {
		kw_iscsi_violation(session, "only a command may have additional headers");
	} else if (opcode == KW_ISCSI_DATA_OUT) {
		kw_iscsi_data_out_begin(session);
	} else if (opcode == KW_ISCSI_LOGIN_REQUEST || opcode >= KW_ISCSI_NOP_IN) {
		kw_iscsi_violation(session,
				   "the opcode is not for an initiator that has logged in");
	} else {
		begin_request(session, opcode <= KW_ISCSI_LOGOUT_REQUEST);
	}
}

static void on_payload(struct kw_iscsi_slot *slot)
{
	switch (kw_iscsi_opcode(&slot->session->reader.header)) {
	case KW_ISCSI_COMMAND:
		kw_iscsi_command_end(slot);
		break;
	case KW_ISCSI_DATA_OUT:
		kw_iscsi_data_out_end(slot);
		break;
	case KW_ISCSI_NOP_OUT:
		kw_iscsi_serve_nop(slot);
		break;
	case KW_ISCSI_TMF_REQUEST:
		kw_iscsi_serve_tmf(slot);
		break;
	case KW_ISCSI_TEXT_REQUEST:
		kw_iscsi_serve_text(slot);
		break;
	case KW_ISCSI_LOGOUT_REQUEST:
		kw_iscsi_serve_logout(slot);
		break;
	default:
		kw_iscsi_reject(slot, &slot->session->reader.header, KW_ISCSI_REJECT_UNSUPPORTED);
	}
}

static void parse(struct kw_iscsi_session *session, struct kw_pdu_input *input)
{
	while (!session->is_closed) {
		enum kw_read_event event = kw_iscsi_read(&session->reader, input);

		if (event == KW_READ_MORE)
			return;
		if (event == KW_READ_HEADER)
			on_header(session, input);
		else if (kw_unlikely(event == KW_READ_FAULT))
			kw_iscsi_wrong_digest(session);
		else if (session->arriving)
			on_payload(session->arriving);
	}
}

bool kw_iscsi_receive(struct kw_watch *watch)
{
	struct kw_iscsi_session *session = KW_CONTAINER_OF(watch, struct kw_iscsi_session, watch);
	size_t total = 0;

	/* The limit keeps one busy initiator from the others' turn, and from its own answers. */
	while (total < KW_SCRATCH_SIZE && !session->is_closed) {
		size_t room = session->open_transfers ? READ_SIZE_AMID_TRANSFERS : KW_SCRATCH_SIZE;
		const struct iovec iov[] = {kw_iscsi_window(&session->reader),
					    {kw_reactor_scratch(), room}};
		ssize_t received = iov[0].iov_len > 0 ? kw_tcp_receive(watch->fd, iov, 2)
						      : kw_tcp_receive(watch->fd, &iov[1], 1);

		if (received < 0)
			kw_iscsi_connection_lost(session, (int)received);
		if (received <= 0)
			break;
		size_t direct = KW_MIN((size_t)received, iov[0].iov_len);

		session->heard_ticks = kw_now();
		kw_iscsi_window_filled(&session->reader, direct);
		parse(session, &(struct kw_pdu_input){iov[1].iov_base, received - direct});
		total += received;
		if (received - direct < room)
			break;
	}
	return total > 0;
}
