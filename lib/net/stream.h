/* A connection's bytes, plain or under TLS. A plain stream costs one test more than its socket. */
#pragma once

#include "net/net.h"

struct kw_tls;

/* The two flags are only ever true under TLS. */
struct kw_stream {
	struct kw_tls *tls; /* NULL for plain text. */
	int fd;
	/* Bytes were taken that the socket has no room for: kw_stream_flush() when writable. */
	bool has_backlog;
	/* Bytes may have left the socket but not reached the caller, so epoll will not tell. */
	bool holds_input;
};

ssize_t kw_tls_receive(struct kw_stream *stream, const struct iovec *iov, int count);
ssize_t kw_tls_send(struct kw_stream *stream, const struct iovec *iov, int count);

/* As kw_tcp_receive(); -EBADMSG is a record that is damaged, or the peer's alert. */
static inline ssize_t kw_stream_receive(struct kw_stream *stream, const struct iovec *iov,
					int count)
{
	if (kw_unlikely(stream->tls))
		return kw_tls_receive(stream, iov, count);
	return kw_tcp_receive(stream->fd, iov, count);
}

/*
 * As kw_tcp_send(), after what it can of the backlog. No buffer is used once it has returned, and
 * the next call may offer different bytes.
 */
static inline ssize_t kw_stream_send(struct kw_stream *stream, const struct iovec *iov, int count)
{
	if (kw_unlikely(stream->tls))
		return kw_tls_send(stream, iov, count);
	return kw_tcp_send(stream->fd, iov, count);
}

/* Sends what it can of the backlog. Returns 0 or -errno. */
int kw_stream_flush(struct kw_stream *stream);
/* Gives back the buffers that hold nothing. They return when they are needed. */
void kw_stream_trim(struct kw_stream *stream);
/* Forgets the session's keys, with TLS's goodbye if `notify`. The socket stays open. */
void kw_stream_end_tls(struct kw_stream *stream, bool notify);
/* Words for what a stream's function returned. */
const char *kw_stream_strerror(int code);
