/* A session's life: its start, its keep-alive, and its end. */
#include "iscsi/internal.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#define PING_TAG 0

/* Ending */

static void free_session(struct kw_iscsi_session *session)
{
	if (session->buffers.pool)
		kw_iscsi_leave_pool(session->options.reactor);
	kw_peer_memory_free(&session->memory);
	free(session->text.answer);
	free(session);
}

static void on_drained(struct kw_task *task)
{
	struct kw_iscsi_session *session = KW_CONTAINER_OF(task, struct kw_iscsi_session, ending);
	const struct kw_iscsi_session_options options = session->options;

	assert(session->slots_in_use == 0);
	if (session->has_farewell)
		kw_iscsi_send_backlog(session);
	kw_peer_memory_drop_input(&session->memory, options.fd);
	close(options.fd);
	free_session(session);
	options.ended(options.context);
}

static void close_nexus(struct kw_task *task)
{
	struct kw_iscsi_session *session = KW_CONTAINER_OF(task, struct kw_iscsi_session, ending);

	if (session->has_reset_coldly)
		session->options.cold_reset(session->options.context);
	task->run = on_drained;
	kw_scsi_nexus_close(session->nexus, task);
}

void kw_iscsi_disconnect(struct kw_iscsi_session *session)
{
	if (session->is_closed)
		return;
	session->is_closed = true;
	kw_watch_stop(&session->watch);
	kw_defer_cancel(&session->flush);
	kw_defer_cancel(&session->review);
	kw_timer_stop(&session->memory.watchdog);
	kw_timer_stop(&session->drain);
	kw_timer_stop(&session->keep_alive);
	kw_timer_stop(&session->logout_deadline);
	kw_iscsi_slots_abandon(session);
	if (!session->has_farewell)
		shutdown(session->options.fd, SHUT_WR);
	session->ending.run = close_nexus;
	kw_control_post(&session->ending);
}

static void log_end(const struct kw_iscsi_session *session, const char *cause)
{
	char peer[KW_ADDRESS_TEXT_SIZE];

	kw_log(KW_LOG_WARNING, "Ending the iSCSI session from %s: %s",
	       kw_address_format(&session->options.peer, peer), cause);
}

void kw_iscsi_give_up(struct kw_iscsi_session *session, const char *cause)
{
	log_end(session, cause);
	kw_iscsi_disconnect(session);
}

void kw_iscsi_connection_lost(struct kw_iscsi_session *session, int cause)
{
	if (!kw_tcp_is_hangup(cause))
		log_end(session, kw_strerror(cause));
	kw_iscsi_disconnect(session);
}

static void reject_and_end(struct kw_iscsi_session *session, enum kw_iscsi_reject_reason reason,
			   const char *cause)
{
	const struct kw_iscsi_header reject = {
		.opcode = KW_ISCSI_REJECT,
		.flags = KW_ISCSI_FINAL,
		.response = reason,
		.task_tag = KW_ISCSI_NO_TAG,
	};

	log_end(session, cause);
	kw_iscsi_say_farewell(session, reject,
			      (struct iovec){&session->reader.header, KW_ISCSI_HEADER_SIZE});
}

void kw_iscsi_violation(struct kw_iscsi_session *session, const char *cause)
{
	reject_and_end(session, KW_ISCSI_REJECT_PROTOCOL_ERROR, cause);
}

void kw_iscsi_wrong_digest(struct kw_iscsi_session *session)
{
	if (session->reader.in_payload)
		reject_and_end(session, KW_ISCSI_REJECT_DATA_DIGEST, "a data digest is wrong");
	else
		kw_iscsi_give_up(session, "a header digest is wrong");
}

static void disconnect(void *session)
{
	kw_iscsi_disconnect(session);
}

void kw_iscsi_session_close(struct kw_iscsi_session *session)
{
	kw_reactor_call(session->options.reactor, disconnect, session);
}

/* What the target asks of the initiator */

/* Returns the PDU, which is sent later in this pass; or NULL, having ended the session. */
static struct kw_iscsi_header *announce(struct kw_iscsi_session *session,
					enum kw_iscsi_opcode opcode)
{
	struct kw_iscsi_slot *slot = kw_iscsi_slot_take(session, false);

	if (!slot)
		return NULL;
	slot->task_tag = KW_ISCSI_NO_TAG;
	kw_iscsi_post(slot, KW_ISCSI_SLOT_REPLYING);
	return kw_iscsi_begin_reply(slot, opcode);
}

/* Whatever arrives shows that the initiator is alive, and so counts as the answer. */
static void on_keep_alive(struct kw_timer *timer)
{
	struct kw_iscsi_session *session =
		KW_CONTAINER_OF(timer, struct kw_iscsi_session, keep_alive);
	uint64_t interval = kw_ticks_from_ms(session->options.nop_interval_ms);
	uint64_t timeout = kw_ticks_from_ms(session->options.nop_timeout_ms);
	uint64_t silence = kw_now() - session->heard_ticks;
	uint64_t waited = kw_now() - session->pinged_ticks;
	bool is_unanswered = session->pinged_ticks > session->heard_ticks && timeout > 0;

	if (is_unanswered && waited >= timeout) {
		kw_iscsi_give_up(session, "it has not answered a ping within nop_timeout");
	} else if (is_unanswered) {
		kw_timer_start(timer, KW_MIN(interval, timeout - waited));
	} else if (silence < interval) {
		kw_timer_start(timer, interval - silence);
	} else {
		kw_timer_start(timer, timeout > 0 ? KW_MIN(interval, timeout) : interval);
		session->pinged_ticks = kw_now();
		struct kw_iscsi_header *ping = announce(session, KW_ISCSI_NOP_IN);

		if (ping)
			ping->transfer_tag = PING_TAG;
	}
}

static void on_logout_deadline(struct kw_timer *timer)
{
	kw_iscsi_give_up(KW_CONTAINER_OF(timer, struct kw_iscsi_session, logout_deadline),
			 "it was asked to log out, and has not");
}

struct logout_request {
	struct kw_iscsi_session *session;
	uint16_t timeout_s;
};

static void request_logout(void *arg)
{
	const struct logout_request *request = arg;
	struct kw_iscsi_session *session = request->session;

	if (session->is_closed || session->logout_deadline.started)
		return;
	struct kw_iscsi_header *message = announce(session, KW_ISCSI_ASYNC_MESSAGE);

	if (!message)
		return;
	message->event = KW_ISCSI_EVENT_LOGOUT_REQUEST;
	message->event_parameters[1] = htobe16(request->timeout_s);
	kw_timer_start(&session->logout_deadline, request->timeout_s * kw_ticks_per_second());
}

void kw_iscsi_session_request_logout(struct kw_iscsi_session *session, uint16_t timeout_s)
{
	kw_reactor_call(session->options.reactor, request_logout,
			&(struct logout_request){session, timeout_s});
}

/* Starting */

static void on_ready(struct kw_watch *watch, uint32_t events)
{
	if (kw_likely(events != EPOLLOUT))
		kw_iscsi_receive(watch);
	if (kw_unlikely(events & EPOLLOUT && watch->started)) {
		kw_watch_change(watch, EPOLLIN);
		kw_defer(&KW_CONTAINER_OF(watch, struct kw_iscsi_session, watch)->flush,
			 KW_STAGE_SEND);
	}
}

static void join_reactor(void *arg)
{
	struct kw_iscsi_session *session = arg;
	int result = kw_watch_start(&session->watch, session->options.fd, EPOLLIN);

	session->heard_ticks = kw_now();
	if (result < 0)
		kw_iscsi_connection_lost(session, result);
	else if (session->options.nop_interval_ms > 0)
		kw_timer_start(&session->keep_alive,
			       kw_ticks_from_ms(session->options.nop_interval_ms));
}

/* An initiator whose connection is gone may have written newer data through another. */
static bool has_lost_data(const struct kw_scsi_task *task)
{
	return KW_CONTAINER_OF(task, struct kw_iscsi_slot, task)->session->is_closed;
}

static bool equip(struct kw_iscsi_session *session, const struct kw_iscsi_session_options *options,
		  struct kw_error *err)
{
	const struct kw_scsi_nexus_options nexus = {
		.reactor = options->reactor,
		.initiator_port = options->initiator_port,
		.target_port = options->target_port,
		.relative_port = options->relative_port,
		.reports_power_on = true,
		.reports_overflow = true,
		.has_lost_data = has_lost_data,
	};

	kw_buffer_share_init(&session->buffers, kw_iscsi_join_pool(options->reactor, err), false);
	if (!session->buffers.pool || !kw_iscsi_slots_create(session))
		return false;
	session->nexus = kw_scsi_nexus_open(options->device, &nexus, err);
	return session->nexus;
}

struct kw_iscsi_session *kw_iscsi_session_start(const struct kw_iscsi_session_options *options,
						struct kw_error *err)
{
	struct kw_iscsi_session *session = kw_lines_alloc(sizeof(*session));

	assert(options->queue_depth > 0 && options->queue_depth <= KW_ISCSI_MAX_QUEUE_DEPTH);
	kw_error_set(err, -ENOMEM, "no memory for an iSCSI session");
	if (!session)
		return NULL;
	*session = (struct kw_iscsi_session){
		.watch = {.ready = on_ready, .try_read = kw_iscsi_receive},
		.parameters = options->parameters,
		.exp_cmd_sn = options->cmd_sn,
		.max_cmd_sn = options->cmd_sn + options->queue_depth - 1,
		.stat_sn = options->stat_sn,
		.flush.run = kw_iscsi_flush,
		.review.run = kw_iscsi_order_review,
		.reader.header_digest = options->parameters.header_digest,
		.reader.data_digest = options->parameters.data_digest,
		.drain.expired = kw_iscsi_end_drain,
		.keep_alive.expired = on_keep_alive,
		.logout_deadline.expired = on_logout_deadline,
		.options = *options,
	};
	session->options.initiator_port = NULL;
	session->options.target_port = NULL;
	TAILQ_INIT(&session->outbox);
	TAILQ_INIT(&session->finished);
	TAILQ_INIT(&session->unsolicited);
	TAILQ_INIT(&session->sequence);
	if (!equip(session, options, err)) {
		free_session(session);
		return NULL;
	}
	kw_reactor_call(options->reactor, join_reactor, session);
	return session;
}
