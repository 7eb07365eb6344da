/*
 * A handshake goes back and forth: the reactor reads, a worker computes, the reactor sends. The
 * worker touches neither socket nor reactor, and signals by an eventfd, so both may go meanwhile.
 */
#include "net/tls_private.h"
#include "reactor/reactor.h"

#include <errno.h>
#include <openssl/err.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define ACCEPTING_MAX 512

enum progress {
	NEEDS_INPUT,
	COMPUTING,
	SECURED,
	FAILED,
};

struct kw_tls_exchange {
	atomic_uint references; /* The reactor's, and the worker's. */
	_Atomic enum progress progress;
	int computed_fd;
	bool is_server;

	/* The reactor's. */
	struct kw_tls_handshake *owner;
	struct kw_stream *stream;
	struct kw_watch watch; /* Of the socket, or while computing of `computed_fd`. */
	struct kw_timer deadline;

	/* The worker's while computing, and otherwise the reactor's. */
	struct kw_task step;
	struct kw_tls *tls;
	struct kw_tls_negotiation negotiation;
	size_t input_length;
	uint8_t input[4 * KW_KIB];
};

static atomic_uint accepting;
static bool is_prepared;

static void prepare(void)
{
	is_prepared = kw_tls_prepare_context() && kw_tls_prepare_sessions();
}

int kw_tls_start(struct kw_error *err)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	if (kw_crypto_workers_start(err) < 0)
		return -1;
	pthread_once(&once, prepare);
	if (!is_prepared)
		return kw_fail(err, -ENOTSUP, "OpenSSL cannot do TLS 1.3; check its configuration");
	return 0;
}

bool kw_tls_has_room(void)
{
	return accepting < ACCEPTING_MAX;
}

static void release(struct kw_tls_exchange *exchange)
{
	if (--exchange->references > 0)
		return;
	kw_tls_negotiation_end(&exchange->negotiation, NULL);
	kw_tls_free(exchange->tls);
	close(exchange->computed_fd);
	if (exchange->is_server)
		accepting--;
	free(exchange);
}

/* The worker */

static enum progress refuse(struct kw_tls_exchange *exchange, int code, const char *cause)
{
	struct kw_error *refusal = &exchange->negotiation.refusal;

	if (refusal->message[0] == '\0')
		kw_error_set(refusal, code, "%s", cause ? cause : "OpenSSL gave no cause");
	return FAILED;
}

static enum progress advance(struct kw_tls_exchange *exchange)
{
	if (!exchange->tls)
		exchange->tls = kw_tls_create(kw_tls_negotiation_begin(&exchange->negotiation));
	struct kw_tls *tls = exchange->tls;

	if (!tls)
		return refuse(exchange, -ENOMEM, "there is no memory for a session");
	tls->handed_in = (struct iovec){exchange->input, exchange->input_length};
	ERR_clear_error();
	int result = SSL_do_handshake(tls->ssl);

	/* Reading ahead, OpenSSL has taken all of the input, which is smaller than its buffer. */
	if (result == 1 && SSL_session_reused(tls->ssl) && tls->handed_in.iov_len == 0)
		return SECURED;
	if (result == 1)
		return refuse(exchange, -EACCES, "the peer did not use the key");
	if (SSL_get_error(tls->ssl, result) == SSL_ERROR_WANT_READ)
		return NEEDS_INPUT;
	if (ERR_GET_REASON(ERR_peek_error()) == SSL_R_WRONG_VERSION_NUMBER)
		return refuse(exchange, -EPROTO, "the peer does not speak TLS");
	return refuse(exchange, -EACCES, ERR_reason_error_string(ERR_peek_error()));
}

static void compute(struct kw_task *task)
{
	struct kw_tls_exchange *exchange = KW_CONTAINER_OF(task, struct kw_tls_exchange, step);

	/* A peer that has gone is not worth the arithmetic. */
	if (exchange->references > 1) {
		exchange->progress = advance(exchange);
		eventfd_write(exchange->computed_fd, 1);
	}
	release(exchange);
}

/* The reactor */

static void disown(struct kw_tls_exchange *exchange)
{
	kw_watch_stop(&exchange->watch);
	kw_timer_stop(&exchange->deadline);
	exchange->owner->exchange = NULL;
}

void kw_tls_cancel(struct kw_tls_handshake *handshake)
{
	struct kw_tls_exchange *exchange = handshake->exchange;

	if (!exchange)
		return;
	disown(exchange);
	release(exchange);
}

static void finish(struct kw_tls_exchange *exchange, struct kw_tls_outcome outcome)
{
	disown(exchange);
	exchange->owner->done(exchange->owner, &outcome);
	release(exchange);
}

static void fail(struct kw_tls_exchange *exchange, int code)
{
	const char *cause =
		code == -ESHUTDOWN ? "the peer closed the connection" : kw_strerror(code);

	finish(exchange, (struct kw_tls_outcome){code, cause});
}

static void succeed(struct kw_tls_exchange *exchange)
{
	struct kw_stream *stream = exchange->stream;
	uint64_t tag = exchange->negotiation.tag;

	stream->tls = exchange->tls;
	stream->tls->fd = stream->fd;
	stream->holds_input = SSL_has_pending(stream->tls->ssl);
	exchange->tls = NULL;
	kw_tls_negotiation_end(&exchange->negotiation, stream->tls->ssl);
	finish(exchange, (struct kw_tls_outcome){.tag = tag});
}

static int await(struct kw_tls_exchange *exchange, int fd, uint32_t events)
{
	kw_watch_stop(&exchange->watch);
	return kw_watch_start(&exchange->watch, fd, events);
}

static int start_step(struct kw_tls_exchange *exchange)
{
	int result = await(exchange, exchange->computed_fd, EPOLLIN);

	if (result < 0)
		return result;
	exchange->progress = COMPUTING;
	exchange->references++;
	kw_crypto_workers_post(&exchange->step);
	return 0;
}

static int take_input(struct kw_tls_exchange *exchange)
{
	const struct iovec room = {exchange->input, sizeof(exchange->input)};
	ssize_t received = kw_tcp_receive(exchange->stream->fd, &room, 1);

	if (received < 0)
		return (int)received;
	exchange->input_length = received;
	return received > 0 ? start_step(exchange) : await(exchange, exchange->stream->fd, EPOLLIN);
}

static void on_ready(struct kw_watch *watch, uint32_t events)
{
	struct kw_tls_exchange *exchange = KW_CONTAINER_OF(watch, struct kw_tls_exchange, watch);
	const struct kw_error *refusal = &exchange->negotiation.refusal;
	enum progress progress = exchange->progress;
	int fd = exchange->stream->fd;
	eventfd_t count;

	if (watch->fd == exchange->computed_fd)
		eventfd_read(watch->fd, &count);
	/* After a failure this is the alert. */
	int result = kw_tls_drain(exchange->tls, fd);

	if (progress == FAILED) {
		finish(exchange, (struct kw_tls_outcome){refusal->code, refusal->message});
		return;
	}
	if (result > 0 && progress == SECURED) {
		succeed(exchange);
		return;
	}
	if (result >= 0)
		result = result > 0 ? take_input(exchange) : await(exchange, fd, EPOLLOUT);
	if (result < 0)
		fail(exchange, result);
}

static void on_deadline(struct kw_timer *timer)
{
	fail(KW_CONTAINER_OF(timer, struct kw_tls_exchange, deadline), -ETIMEDOUT);
}

static int begin(struct kw_tls_handshake *handshake, struct kw_stream *stream,
		 const struct kw_tls_negotiation *negotiation)
{
	struct kw_tls_exchange *exchange = malloc(sizeof(*exchange));

	if (!exchange)
		return -ENOMEM;
	*exchange = (struct kw_tls_exchange){
		.references = 1,
		.progress = NEEDS_INPUT,
		.computed_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
		.is_server = negotiation->find_keys != NULL,
		.owner = handshake,
		.stream = stream,
		.watch.ready = on_ready,
		.deadline.expired = on_deadline,
		.step.run = compute,
	};
	if (exchange->computed_fd < 0) {
		int cause = errno;

		free(exchange);
		return -cause;
	}
	exchange->negotiation = *negotiation;
	accepting += exchange->is_server;
	handshake->exchange = exchange;
	kw_timer_start(&exchange->deadline, kw_ticks_from_ms(KW_TLS_HANDSHAKE_MS));
	int result =
		exchange->is_server ? await(exchange, stream->fd, EPOLLIN) : start_step(exchange);

	if (result < 0)
		kw_tls_cancel(handshake);
	return result;
}

int kw_tls_accept(struct kw_tls_handshake *handshake, struct kw_stream *stream,
		  kw_tls_find_keys *find_keys)
{
	return begin(handshake, stream, &(struct kw_tls_negotiation){.find_keys = find_keys});
}

int kw_tls_connect(struct kw_tls_handshake *handshake, struct kw_stream *stream,
		   const char *identity, const struct kw_tls_key *key)
{
	struct kw_tls_negotiation negotiation = {.key = *key};

	snprintf(negotiation.identity, sizeof(negotiation.identity), "%s", identity);
	int result = begin(handshake, stream, &negotiation);

	kw_tls_negotiation_end(&negotiation, NULL);
	return result;
}
