#include "net/net.h"
#include "unit.h"

#include <errno.h>
#include <poll.h>
#include <unistd.h>

static union kw_address address_of(const char *host, const char *port)
{
	union kw_address address;
	struct kw_error err;

	if (kw_address_resolve(&address, AF_UNSPEC, host, port, &err) < 0)
		fail_msg("%s", err.message);
	return address;
}

static void literals_are_written_back_in_one_form(void **state)
{
	static const char *const cases[][3] = {
		{"127.0.0.1", "4420", "127.0.0.1:4420"},
		{"0.0.0.0", NULL, "0.0.0.0:0"},
		{"::1", "65535", "[::1]:65535"},
		{"[::1]", "08009", "[::1]:8009"},
		{"2001:DB8:0:0:0:0:0:1", "1", "[2001:db8::1]:1"},
		{"fe80::1%lo", "4420", "[fe80::1%lo]:4420"},
	};

	for (size_t i = 0; i < KW_COUNT_OF(cases); i++) {
		union kw_address address = address_of(cases[i][0], cases[i][1]);
		char text[KW_ADDRESS_TEXT_SIZE];

		assert_string_equal(kw_address_format(&address, text), cases[i][2]);
	}
}

static void assert_refused(int family, const char *host, const char *port, const char *quote)
{
	union kw_address address;
	struct kw_error err;

	if (kw_address_resolve(&address, family, host, port, &err) == 0)
		fail_msg("'%s' port '%s' was accepted", host, port);
	assert_int_equal(err.code, -EINVAL);
	assert_contains(err.message, quote);
}

static void bad_ports_are_refused(void **state)
{
	static const char *const ports[] = {"", "65536", "-1", " 1", "0x10", "44a", "4294971716"};

	for (size_t i = 0; i < KW_COUNT_OF(ports); i++)
		assert_refused(AF_INET, "127.0.0.1", ports[i], ports[i]);
}

/* The C library reads the last three as 127.0.0.1, 0.0.17.68 and 87.0.0.1. */
static void mistyped_literals_are_refused(void **state)
{
	static const char *const hosts[] = {
		"",	"[]",	   "127.0.0.256", "127.0.0.1:4420", ":::",
		"[::1", "127.0.1", "4420",	  "0127.0.0.1",
	};

	for (size_t i = 0; i < KW_COUNT_OF(hosts); i++)
		assert_refused(AF_UNSPEC, hosts[i], "4420", hosts[i]);
	assert_refused(AF_INET, "::1", "4420", "not an IPv4 address");
	assert_refused(AF_INET6, "127.0.0.1", "4420", "not an IPv6 address");
}

static void a_wildcard_covers_its_own_family_and_port(void **state)
{
	static const struct {
		const char *listener;
		const char *host;
		const char *port;
		bool equal;
		bool covered;
	} cases[] = {
		{"127.0.0.1", "127.0.0.1", "4420", true, true},
		{"127.0.0.1", "127.0.0.1", "4421", false, false},
		{"127.0.0.1", "127.0.0.2", "4420", false, false},
		{"127.0.0.1", "0.0.0.0", "4420", false, false},
		{"0.0.0.0", "127.0.0.1", "4420", false, true},
		{"0.0.0.0", "127.0.0.1", "4421", false, false},
		{"0.0.0.0", "::1", "4420", false, false},
		{"::", "::1", "4420", false, true},
		{"::", "127.0.0.1", "4420", false, false},
		{"::1", "0::0:1", "4420", true, true},
		{"fe80::1%1", "fe80::1%2", "4420", false, false},
	};

	for (size_t i = 0; i < KW_COUNT_OF(cases); i++) {
		union kw_address listener = address_of(cases[i].listener, "4420");
		union kw_address address = address_of(cases[i].host, cases[i].port);

		assert_int_equal(kw_address_equal(&listener, &address), cases[i].equal);
		assert_int_equal(kw_address_covers(&listener, &address), cases[i].covered);
	}
}

static void wait_for(int fd, short events)
{
	struct pollfd wanted = {.fd = fd, .events = events};

	assert_int_equal(poll(&wanted, 1, 30000), 1);
}

static void a_stream_tells_not_ready_from_closed(void **state)
{
	union kw_address address = address_of("127.0.0.1", NULL);
	socklen_t size = sizeof(address);
	union kw_address local;
	union kw_address peer;
	char received[8] = "";
	struct iovec in = {received, sizeof(received)};
	struct iovec out[] = {{"ab", 2}, {"cd", 2}};
	int listener = kw_tcp_listen(&address);

	assert_int_equal(getsockname(listener, &address.any, &size), 0);
	assert_int_equal(kw_tcp_listen(&address), -EADDRINUSE);
	assert_int_equal(kw_tcp_accept(listener, &local, &peer), -EAGAIN);
	int client = kw_tcp_connect(&address, NULL);

	wait_for(client, POLLOUT);
	assert_int_equal(kw_tcp_connect_result(client), 0);
	wait_for(listener, POLLIN);
	int server = kw_tcp_accept(listener, &local, &peer);

	assert_true(kw_address_equal(&local, &address));
	assert_int_equal(kw_tcp_receive(server, &in, 1), 0);
	assert_int_equal(kw_tcp_send(client, out, KW_COUNT_OF(out)), 4);
	close(client);
	wait_for(server, POLLRDHUP);
	assert_int_equal(kw_tcp_receive(server, &in, 1), 4);
	assert_string_equal(received, "abcd");
	assert_int_equal(kw_tcp_receive(server, &in, 1), -ESHUTDOWN);

	/* Sending to a peer that has gone is an error, and not a signal. */
	assert_int_equal(kw_tcp_send(server, out, 1), 2);
	wait_for(server, POLLERR);
	assert_int_equal(kw_tcp_send(server, out, 1), -EPIPE);
	close(server);
	close(listener);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(literals_are_written_back_in_one_form),
		cmocka_unit_test(bad_ports_are_refused),
		cmocka_unit_test(mistyped_literals_are_refused),
		cmocka_unit_test(a_wildcard_covers_its_own_family_and_port),
		cmocka_unit_test(a_stream_tells_not_ready_from_closed),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
