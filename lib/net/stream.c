/* The records of a TLS session: between the caller's buffers, OpenSSL and the socket. */
#include "env/env.h"
#include "net/tls_private.h"

#include <errno.h>
#include <openssl/err.h>
#include <stdlib.h>
#include <string.h>

#define RECORD_DATA ((size_t)SSL3_RT_MAX_PLAIN_LENGTH)
/* What is gathered for one system call, and then room for a record, a key update and an alert. */
#define OUTPUT_BATCH (7 * RECORD_DATA)
#define OUTPUT_SIZE (OUTPUT_BATCH + RECORD_DATA + (size_t)KW_PAGE_SIZE)
#define INPUT_SIZE (4 * RECORD_DATA + (size_t)KW_PAGE_SIZE)
/* Bounds a call even if the peer's records carry no data. */
#define READS_PER_CALL 8

static BIO_METHOD *bio_method;

static ssize_t take_handed_in(struct kw_tls *tls, void *buffer, size_t room)
{
	size_t length = KW_MIN(room, tls->handed_in.iov_len);

	memcpy(buffer, tls->handed_in.iov_base, length);
	tls->handed_in.iov_base = (char *)tls->handed_in.iov_base + length;
	tls->handed_in.iov_len -= length;
	return (ssize_t)length;
}

static ssize_t read_socket(struct kw_tls *tls, void *buffer, size_t room)
{
	ssize_t received = kw_tcp_receive(tls->fd, &(struct iovec){buffer, room}, 1);

	/* After a short read the socket is empty, and epoll tells when that changes. */
	tls->reads_left = received == (ssize_t)room ? tls->reads_left - 1 : 0;
	if (received < 0)
		tls->failure = (int)received;
	return received;
}

static int bio_read(BIO *bio, char *buffer, int room)
{
	struct kw_tls *tls = BIO_get_data(bio);
	ssize_t length = 0;

	if (kw_unlikely(tls->handed_in.iov_len > 0))
		length = take_handed_in(tls, buffer, room);
	else if (tls->reads_left > 0)
		length = read_socket(tls, buffer, room);
	BIO_clear_retry_flags(bio);
	if (length > 0)
		return (int)length;
	tls->starved = true;
	BIO_set_retry_read(bio);
	return -1;
}

static int bio_write(BIO *bio, const char *bytes, int length)
{
	struct kw_tls *tls = BIO_get_data(bio);

	if (kw_unlikely((size_t)length > OUTPUT_SIZE - tls->output_end))
		return -1;
	memcpy(tls->output + tls->output_end, bytes, length);
	tls->output_end += length;
	return length;
}

static long bio_control(BIO *bio, int command, long number, void *pointer)
{
	return command == BIO_CTRL_FLUSH;
}

bool kw_tls_prepare_sessions(void)
{
	bio_method = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "keelway");
	return bio_method && BIO_meth_set_read(bio_method, bio_read) &&
	       BIO_meth_set_write(bio_method, bio_write) &&
	       BIO_meth_set_ctrl(bio_method, bio_control);
}

struct kw_tls *kw_tls_create(SSL *ssl)
{
	struct kw_tls *tls = ssl ? kw_lines_alloc(sizeof(*tls)) : NULL;

	if (!tls) {
		SSL_free(ssl);
		return NULL;
	}
	tls->ssl = ssl;
	tls->output = kw_sparse_alloc(OUTPUT_SIZE);
	BIO *bio = tls->output ? BIO_new(bio_method) : NULL;

	if (!bio) {
		kw_tls_free(tls);
		return NULL;
	}
	BIO_set_data(bio, tls);
	BIO_set_init(bio, 1);
	SSL_set_bio(ssl, bio, bio);
	SSL_set_read_ahead(ssl, 1);
	SSL_set_default_read_buffer_len(ssl, INPUT_SIZE);
	return tls;
}

void kw_tls_free(struct kw_tls *tls)
{
	if (!tls)
		return;
	SSL_free(tls->ssl);
	kw_sparse_free(tls->output, OUTPUT_SIZE);
	free(tls);
}

/* Receiving */

/* Returns how much of the buffer it filled. */
static size_t decrypt_into(struct kw_tls *tls, const struct iovec *buffer)
{
	size_t filled = 0;
	size_t length;

	while (filled < buffer->iov_len) {
		tls->starved = false;
		if (!SSL_read_ex(tls->ssl, (char *)buffer->iov_base + filled,
				 buffer->iov_len - filled, &length))
			break;
		filled += length;
	}
	if (kw_unlikely(filled < buffer->iov_len && !tls->starved)) {
		bool said_goodbye = SSL_get_error(tls->ssl, 0) == SSL_ERROR_ZERO_RETURN;

		tls->failure = said_goodbye ? -ESHUTDOWN : -EBADMSG;
		ERR_clear_error();
	}
	return filled;
}

ssize_t kw_tls_receive(struct kw_stream *stream, const struct iovec *iov, int count)
{
	struct kw_tls *tls = stream->tls;
	size_t total = 0;
	bool filled = !tls->failure;

	tls->reads_left = READS_PER_CALL;
	for (int i = 0; i < count && filled; i++) {
		size_t length = decrypt_into(tls, &iov[i]);

		total += length;
		filled = length == iov[i].iov_len;
	}
	/* A failure behind good bytes waits for the next call. */
	stream->holds_input = total > 0 && (filled || tls->failure);
	return total > 0 ? (ssize_t)total : tls->failure;
}

/* Sending */

int kw_tls_drain(struct kw_tls *tls, int fd)
{
	if (!tls)
		return 1;
	const struct iovec rest = {tls->output + tls->output_sent,
				   tls->output_end - tls->output_sent};
	ssize_t sent = rest.iov_len > 0 ? kw_tcp_send(fd, &rest, 1) : 0;

	if (sent < 0)
		return (int)sent;
	tls->output_sent += sent;
	if (tls->output_sent < tls->output_end)
		return 0;
	tls->output_sent = 0;
	tls->output_end = 0;
	return 1;
}

int kw_stream_flush(struct kw_stream *stream)
{
	int result = kw_tls_drain(stream->tls, stream->fd);

	stream->has_backlog = result <= 0;
	return KW_MIN(result, 0);
}

/* Small pieces share a record, since each record costs as much as a few kilobytes of data. */
static bool encrypt_record(struct kw_tls *tls, struct kw_iov_cursor *from, size_t length)
{
	uint8_t gathered[RECORD_DATA];
	struct iovec piece = kw_iov_take(from, length);
	size_t written;

	if (piece.iov_len < length) {
		memcpy(gathered, piece.iov_base, piece.iov_len);
		kw_iov_gather(gathered + piece.iov_len, from, length - piece.iov_len);
		piece.iov_base = gathered;
	}
	if (kw_likely(SSL_write_ex(tls->ssl, piece.iov_base, length, &written)))
		return true;
	ERR_clear_error();
	return false;
}

ssize_t kw_tls_send(struct kw_stream *stream, const struct iovec *iov, int count)
{
	struct kw_tls *tls = stream->tls;
	struct kw_iov_cursor cursor = {.iov = iov};
	int result = kw_stream_flush(stream);
	size_t total = 0;
	size_t taken = 0;

	for (int i = 0; i < count; i++)
		total += iov[i].iov_len;
	while (taken < total && result == 0 && !stream->has_backlog) {
		size_t length = KW_MIN(total - taken, RECORD_DATA);

		if (kw_unlikely(!encrypt_record(tls, &cursor, length)))
			return tls->failure ? tls->failure : -EBADMSG;
		taken += length;
		if (taken == total || tls->output_end >= OUTPUT_BATCH)
			result = kw_stream_flush(stream);
	}
	return result < 0 ? result : (ssize_t)taken;
}

/* Resting and ending */

void kw_stream_trim(struct kw_stream *stream)
{
	struct kw_tls *tls = stream->tls;

	if (!tls)
		return;
	if (tls->output_end == 0)
		kw_sparse_discard(tls->output, OUTPUT_SIZE);
	/* Before 3.0.14, OpenSSL would also free a record that it is in the middle of. */
	if (!SSL_has_pending(tls->ssl) && strcmp(SSL_rstate_string(tls->ssl), "RH") == 0)
		SSL_free_buffers(tls->ssl);
}

void kw_stream_end_tls(struct kw_stream *stream, bool notify)
{
	struct kw_tls *tls = stream->tls;

	if (!tls)
		return;
	if (notify) {
		/* After a bad record, the output has OpenSSL's alert instead. */
		if (!tls->failure && SSL_shutdown(tls->ssl) < 0)
			ERR_clear_error();
		kw_tls_drain(tls, stream->fd);
	}
	kw_tls_free(tls);
	*stream = (struct kw_stream){.fd = stream->fd};
}

const char *kw_stream_strerror(int code)
{
	return code == -EBADMSG ? "a TLS record was damaged, or was the peer's alert"
				: kw_strerror(code);
}
