/* One PDU out and one in, on the service reactor. It never reads past the end of a PDU. */
#include "iscsi/login/login.h"
#include "util/text.h"

#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

static size_t header_size(const struct kw_iscsi_header *header)
{
	return KW_ISCSI_HEADER_SIZE + kw_iscsi_extra_length(header);
}

static size_t data_offset(const struct kw_iscsi_exchange *exchange,
			  const struct kw_iscsi_header *header)
{
	return header_size(header) + (exchange->header_digest ? KW_ISCSI_DIGEST_SIZE : 0);
}

static size_t padded_length(const struct kw_iscsi_header *header)
{
	return kw_round_up(kw_iscsi_data_length(header), 4);
}

static bool has_data_digest(const struct kw_iscsi_exchange *exchange,
			    const struct kw_iscsi_header *header)
{
	return exchange->data_digest && kw_iscsi_data_length(header) > 0;
}

static size_t frame_size(const struct kw_iscsi_exchange *exchange,
			 const struct kw_iscsi_header *header)
{
	return data_offset(exchange, header) + padded_length(header) +
	       (has_data_digest(exchange, header) ? KW_ISCSI_DIGEST_SIZE : 0);
}

static void append_digest(char *bytes, size_t length)
{
	uint32_t digest = htole32(kw_crc32c(bytes, length));

	memcpy(bytes + length, &digest, sizeof(digest));
}

static bool digest_follows(const char *bytes, size_t length)
{
	uint32_t digest = htole32(kw_crc32c(bytes, length));

	return memcmp(bytes + length, &digest, sizeof(digest)) == 0;
}

const char *kw_iscsi_request_data(const struct kw_iscsi_exchange *exchange)
{
	return (const char *)&exchange->request + data_offset(exchange, &exchange->request.header);
}

/* On the service reactor */

static void hand_back(struct kw_iscsi_exchange *exchange)
{
	kw_watch_stop(&exchange->watch);
	kw_timer_stop(&exchange->timer);
	exchange->task.run = kw_iscsi_take_turn;
	kw_control_post(&exchange->task);
}

static void give_up(struct kw_iscsi_exchange *exchange, const char *fault)
{
	exchange->fault = fault;
	exchange->sequel = KW_ISCSI_THEN_END;
	hand_back(exchange);
}

static void receive(struct kw_iscsi_exchange *exchange)
{
	const struct kw_iscsi_header *header = &exchange->request.header;
	char *bytes = (char *)&exchange->request;

	for (;;) {
		bool has_header = exchange->received >= KW_ISCSI_HEADER_SIZE;
		size_t size = has_header ? frame_size(exchange, header) : KW_ISCSI_HEADER_SIZE;

		if (has_header && kw_iscsi_data_length(header) > KW_ISCSI_DEFAULT_SEGMENT) {
			give_up(exchange, "a PDU has more than 8192 bytes of data");
			return;
		}
		if (exchange->received == size)
			break;

		struct iovec rest = {bytes + exchange->received, size - exchange->received};
		ssize_t count = kw_tcp_receive(exchange->fd, &rest, 1);

		if (count < 0)
			give_up(exchange, NULL);
		if (count <= 0)
			return;
		exchange->received += (size_t)count;
	}
	if ((exchange->header_digest && !digest_follows(bytes, header_size(header))) ||
	    (has_data_digest(exchange, header) &&
	     !digest_follows(kw_iscsi_request_data(exchange), padded_length(header))))
		give_up(exchange, "a digest is wrong");
	else
		hand_back(exchange);
}

static void on_ready(struct kw_watch *watch, uint32_t events)
{
	struct kw_iscsi_exchange *exchange =
		KW_CONTAINER_OF(watch, struct kw_iscsi_exchange, watch);

	if (exchange->sent == exchange->reply_size) {
		receive(exchange);
		return;
	}

	struct iovec rest = {exchange->reply + exchange->sent,
			     exchange->reply_size - exchange->sent};
	ssize_t count = kw_tcp_send(exchange->fd, &rest, 1);

	if (count < 0) {
		give_up(exchange, NULL);
		return;
	}
	exchange->sent += (size_t)count;
	if (exchange->sent < exchange->reply_size)
		return;
	if (exchange->sequel == KW_ISCSI_THEN_RECEIVE)
		kw_watch_change(watch, EPOLLIN);
	else
		hand_back(exchange);
}

static void on_deadline(struct kw_timer *timer)
{
	give_up(KW_CONTAINER_OF(timer, struct kw_iscsi_exchange, timer), "its time is up");
}

static void begin_turn(struct kw_task *task)
{
	struct kw_iscsi_exchange *exchange = KW_CONTAINER_OF(task, struct kw_iscsi_exchange, task);
	uint64_t now = kw_now();

	exchange->watch.ready = on_ready;
	exchange->timer.expired = on_deadline;
	exchange->sent = 0;
	exchange->received = 0;
	if (now >= exchange->deadline_ticks)
		on_deadline(&exchange->timer);
	else if (kw_watch_start(&exchange->watch, exchange->fd,
				exchange->reply_size ? EPOLLOUT : EPOLLIN) < 0)
		give_up(exchange, "its socket cannot be watched");
	else
		kw_timer_start(&exchange->timer, exchange->deadline_ticks - now);
}

static void on_waited(struct kw_timer *timer)
{
	hand_back(KW_CONTAINER_OF(timer, struct kw_iscsi_exchange, timer));
}

static void start_waiting(void *arg)
{
	struct kw_iscsi_exchange *exchange = arg;

	exchange->timer.expired = on_waited;
	kw_timer_start(&exchange->timer,
		       exchange->deadline_ticks - KW_MIN(kw_now(), exchange->deadline_ticks));
}

struct waking {
	struct kw_timer *timer;
	bool was_waiting;
};

static void stop_waiting(void *arg)
{
	struct waking *waking = arg;

	waking->was_waiting = waking->timer->started;
	kw_timer_stop(waking->timer);
}

/* Control code */

void kw_iscsi_set_deadline(struct kw_iscsi_exchange *exchange, uint32_t delay_ms)
{
	exchange->deadline_ticks = kw_ticks() + kw_ticks_from_ms(delay_ms);
}

void kw_iscsi_start_waiting(struct kw_iscsi_exchange *exchange)
{
	kw_reactor_call(kw_service_reactor(), start_waiting, exchange);
}

bool kw_iscsi_stop_waiting(struct kw_iscsi_exchange *exchange)
{
	struct waking waking = {.timer = &exchange->timer};

	kw_reactor_call(kw_service_reactor(), stop_waiting, &waking);
	return waking.was_waiting;
}

static void hand_over(struct kw_iscsi_exchange *exchange, size_t reply_size,
		      enum kw_iscsi_sequel sequel)
{
	exchange->reply_size = reply_size;
	exchange->sequel = sequel;
	exchange->task.run = begin_turn;
	kw_post(kw_service_reactor(), &exchange->task);
}

void kw_iscsi_receive_next(struct kw_iscsi_exchange *exchange)
{
	hand_over(exchange, 0, KW_ISCSI_THEN_RECEIVE);
}

void kw_iscsi_send_reply(struct kw_iscsi_connection *connection, struct kw_iscsi_header header,
			 const void *data, size_t length, enum kw_iscsi_sequel sequel)
{
	struct kw_iscsi_exchange *exchange = connection->exchange;

	header.lengths = htobe32((uint32_t)length);
	header.task_tag = header.opcode == KW_ISCSI_REJECT ? KW_ISCSI_NO_TAG
							   : exchange->request.header.task_tag;
	header.stat_sn = htobe32(connection->stat_sn++);
	header.exp_cmd_sn = htobe32(connection->cmd_sn);
	header.max_cmd_sn = htobe32(connection->cmd_sn + connection->queue_depth - 1);
	free(exchange->reply);
	exchange->reply = calloc(1, frame_size(exchange, &header));
	if (!exchange->reply) {
		exchange->fault = "there is no memory for a reply";
		shutdown(exchange->fd, SHUT_RDWR);
		hand_over(exchange, 0, KW_ISCSI_THEN_END);
		return;
	}

	char *segment = exchange->reply + data_offset(exchange, &header);

	memcpy(exchange->reply, &header, KW_ISCSI_HEADER_SIZE);
	if (exchange->header_digest)
		append_digest(exchange->reply, KW_ISCSI_HEADER_SIZE);
	if (length > 0)
		memcpy(segment, data, length);
	if (has_data_digest(exchange, &header))
		append_digest(segment, padded_length(&header));
	hand_over(exchange, frame_size(exchange, &header), sequel);
}

static size_t next_piece_length(const struct kw_iscsi_connection *connection)
{
	size_t left = connection->exchange->answer_length - connection->exchange->answer_sent;
	size_t most = connection->keys.agreed[KW_KEY_SEND_SEGMENT];

	/* Discovery uses all that the initiator takes, as libiscsi reads only one PDU of it. */
	if (kw_iscsi_opcode(&connection->exchange->request.header) == KW_ISCSI_LOGIN_REQUEST)
		most = KW_MIN(most, KW_ISCSI_DEFAULT_SEGMENT);
	return KW_MIN(left, most);
}

bool kw_iscsi_answer_fits(const struct kw_iscsi_connection *connection)
{
	return connection->exchange->answer_sent + next_piece_length(connection) ==
	       connection->exchange->answer_length;
}

void kw_iscsi_reply_with_answer(struct kw_iscsi_connection *connection,
				struct kw_iscsi_header header, enum kw_iscsi_sequel sequel)
{
	struct kw_iscsi_exchange *exchange = connection->exchange;
	size_t length = next_piece_length(connection);
	const char *piece = length ? exchange->answer + exchange->answer_sent : NULL;

	exchange->answer_sent += length;
	kw_iscsi_send_reply(connection, header, piece, length, sequel);
}

bool kw_iscsi_gather_question(struct kw_iscsi_exchange *exchange)
{
	size_t length = kw_iscsi_data_length(&exchange->request.header);

	if (length > sizeof(exchange->question) - exchange->question_length)
		return false;
	memcpy(exchange->question + exchange->question_length, kw_iscsi_request_data(exchange),
	       length);
	exchange->question_length += length;
	return true;
}

FILE *kw_iscsi_begin_answer(struct kw_iscsi_exchange *exchange)
{
	free(exchange->answer);
	exchange->answer = NULL;
	exchange->answer_length = 0;
	exchange->answer_sent = 0;
	exchange->question_length = 0;
	return kw_text_open(&exchange->answer, &exchange->answer_length);
}
