/* Two ends of a TLS stream on one reactor, over a socket that takes little at a time. */
#include "net/tls.h"
#include "reactor/reactor.h"
#include "unit.h"

#include <errno.h>
#include <openssl/rand.h>
#include <unistd.h>

#define TOTAL (4 * (size_t)KW_MIB)
#define PIECES_MAX 5

struct end {
	struct kw_stream stream;
	struct kw_tls_handshake handshake;
	bool is_done;
	int code;
};

static const struct kw_tls_key key = {32, {1, 2, 3}};
static struct end client;
static struct end server;

static int find_keys(const char *identity, struct kw_tls_candidates *found, struct kw_error *err)
{
	*found = (struct kw_tls_candidates){.keys = {{32, {9}}, key}, .count = 2};
	return 0;
}

static void on_outcome(struct kw_tls_handshake *handshake, const struct kw_tls_outcome *outcome)
{
	struct end *end = KW_CONTAINER_OF(handshake, struct end, handshake);

	end->is_done = true;
	end->code = outcome->code;
}

static int begin_handshakes(void **state)
{
	int fds[2];
	int size = 8 * KW_KIB;

	assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
	assert_int_equal(setsockopt(fds[0], SOL_SOCKET, SO_SNDBUF, &size, sizeof(size)), 0);
	client = (struct end){.stream.fd = fds[0], .handshake.done = on_outcome};
	server = (struct end){.stream.fd = fds[1], .handshake.done = on_outcome};
	assert_int_equal(kw_tls_accept(&server.handshake, &server.stream, find_keys), 0);
	assert_int_equal(kw_tls_connect(&client.handshake, &client.stream, "name", &key), 0);
	return 0;
}

static int secure_ends(void **state)
{
	begin_handshakes(state);
	while (!client.is_done || !server.is_done)
		kw_reactor_wait(UINT64_MAX);
	return client.code | server.code;
}

static int close_ends(void **state)
{
	struct end *ends[] = {&client, &server};

	for (size_t i = 0; i < KW_COUNT_OF(ends); i++) {
		kw_tls_cancel(&ends[i]->handshake);
		kw_stream_end_tls(&ends[i]->stream, false);
		close(ends[i]->stream.fd);
	}
	return 0;
}

/* Cuts the start of the bytes into pieces of very different sizes, and returns how many. */
static int cut(uint64_t *generator, struct iovec iov[PIECES_MAX], void *bytes, size_t length)
{
	int count = 1 + (int)random_below(generator, PIECES_MAX);

	for (int i = 0; i < count; i++) {
		size_t size = random_below(generator, 1U << random_below(generator, 18));

		iov[i] = (struct iovec){bytes, KW_MIN(size, length)};
		bytes = (char *)bytes + iov[i].iov_len;
		length -= iov[i].iov_len;
	}
	return count;
}

static bool is_worth_reading(const struct kw_stream *stream)
{
	char byte;

	return stream->holds_input || recv(stream->fd, &byte, 1, MSG_PEEK) > 0;
}

static void bytes_arrive_however_they_are_cut(void **state)
{
	static uint8_t original[TOTAL];
	static uint8_t copy[TOTAL];
	uint64_t generator = random_seed();
	struct iovec iov[PIECES_MAX];
	unsigned int backlogs = 0;
	size_t sent = 0;
	size_t received = 0;

	random_fill(&generator, original, TOTAL);
	/* Neither end is called unless epoll or its flags would have it called. */
	while (sent < TOTAL || client.stream.has_backlog || is_worth_reading(&server.stream)) {
		int count = cut(&generator, iov, original + sent, TOTAL - sent);
		ssize_t moved = kw_stream_send(&client.stream, iov, count);

		assert_true(moved >= 0);
		sent += moved;
		backlogs += client.stream.has_backlog;
		if (is_worth_reading(&server.stream)) {
			count = cut(&generator, iov, copy + received, TOTAL - received);
			moved = kw_stream_receive(&server.stream, iov, count);
			assert_true(moved >= 0);
			received += moved;
		}
		if (received == TOTAL)
			break;
		kw_stream_trim(&client.stream);
		kw_stream_trim(&server.stream);
	}
	assert_true(backlogs > 0);
	assert_int_equal(received, TOTAL);
	assert_memory_equal(copy, original, TOTAL);
}

/* What came before the ending is delivered first. */
static void check_ending(void (*end)(void), int code)
{
	char text[16] = "data";

	assert_int_equal(kw_stream_send(&client.stream, &(struct iovec){text, 4}, 1), 4);
	end();
	assert_int_equal(kw_stream_receive(&server.stream, &(struct iovec){text, 16}, 1), 4);
	assert_true(server.stream.holds_input);
	assert_int_equal(kw_stream_receive(&server.stream, &(struct iovec){text, 16}, 1), code);
}

static void say_goodbye(void)
{
	kw_stream_end_tls(&client.stream, true);
}

static void send_damaged_record(void)
{
	const uint8_t record[5 + 32] = {23, 3, 3, 0, 32};

	assert_int_equal(write(client.stream.fd, record, sizeof(record)), sizeof(record));
}

static void a_goodbye_is_an_orderly_close(void **state)
{
	check_ending(say_goodbye, -ESHUTDOWN);
}

static void a_damaged_record_ends_the_stream(void **state)
{
	check_ending(send_damaged_record, -EBADMSG);
}

static void a_send_to_a_closed_peer_raises_no_signal(void **state)
{
	shutdown(server.stream.fd, SHUT_RDWR);
	assert_int_equal(kw_stream_send(&client.stream, &(struct iovec){"x", 1}, 1), -EPIPE);
}

static void a_handshake_is_cancelled_under_its_worker(void **state)
{
	kw_tls_cancel(&client.handshake);
	shutdown(client.stream.fd, SHUT_RDWR);
	while (!server.is_done)
		kw_reactor_wait(UINT64_MAX);
	assert_int_equal(server.code, -ESHUTDOWN);
	assert_false(client.is_done);
}

/* Also runs last at exit, when a worker may still be computing. */
static void use_openssl(void)
{
	uint8_t byte;

	if (RAND_bytes(&byte, 1) != 1)
		abort();
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup_teardown(a_handshake_is_cancelled_under_its_worker,
						begin_handshakes, close_ends),
		cmocka_unit_test_setup_teardown(bytes_arrive_however_they_are_cut, secure_ends,
						close_ends),
		cmocka_unit_test_setup_teardown(a_goodbye_is_an_orderly_close, secure_ends,
						close_ends),
		cmocka_unit_test_setup_teardown(a_damaged_record_ends_the_stream, secure_ends,
						close_ends),
		cmocka_unit_test_setup_teardown(a_send_to_a_closed_peer_raises_no_signal,
						secure_ends, close_ends),
	};
	struct kw_error err;

	if (atexit(use_openssl) != 0 ||
	    kw_reactors_start(&(struct kw_reactor_options){0}, &err) < 0 ||
	    kw_reactor_embed(&err) < 0 || kw_crypto_workers_start(&err) < 0)
		abort();
	/* As authentication may, before there is any TLS. */
	use_openssl();
	if (kw_tls_start(&err) < 0)
		abort();
	int failures = cmocka_run_group_tests(tests, NULL, NULL);

	kw_reactor_leave();
	kw_reactors_stop();
	return failures;
}
