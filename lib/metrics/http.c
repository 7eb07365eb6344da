/*
 * The HTTP server: libmicrohttpd on one thread of ours. We accept for it, so that clients beyond
 * the limit, and those that come during an upgrade, wait in the socket's backlog and are not
 * refused.
 */
#include "metrics/internal.h"
#include "net/net.h"

#include <errno.h>
#include <microhttpd.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define MAX_CLIENTS 16
#define CLIENT_MEMORY (16 * KW_KIB)
/* Both count from the accept, so a client gains nothing by trickling bytes. */
#define REQUEST_TIMEOUT_MS 5000
#define ANSWER_TIMEOUT_MS 30000
/* For the request, while places are short or an upgrade waits. */
#define HURRIED_TIMEOUT_MS 1000
/* For reading the answer, while every place is taken. */
#define HURRIED_ANSWER_MS 5000
#define DRAIN_TIMEOUT_MS 3000
#define TICK_MS 100

/*
 * Without it, libmicrohttpd 1.0 tells us of a client only at its next run, by when we have accepted
 * too many. Older ones tell at once and ignore the flag, and any may be the one that we run with.
 */
#if MHD_VERSION < 0x00097707
#define MHD_USE_NO_THREAD_SAFETY (1U << 19)
#endif

struct client {
	int fd;
	uint64_t accepted_ticks; /* 0 if the place is free. */
	bool has_asked;
	uint64_t answered_ticks; /* 0 until its page is made. */
};

static struct MHD_Daemon *library;
static pthread_t thread;
static int wake_fd = -1;
static atomic_bool is_stopping;
static struct client clients[MAX_CLIENTS];

/* The thread holds it from its look at `listener` until the new client is counted. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t emptied = PTHREAD_COND_INITIALIZER;
static atomic_int listener = -1;
static atomic_uint client_count;

static enum MHD_Result reply(struct MHD_Connection *connection, unsigned int status,
			     struct MHD_Response *response)
{
	if (!response)
		return MHD_NO;
	MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE,
				status == MHD_HTTP_OK ? "text/plain; version=0.0.4; charset=utf-8"
						      : "text/plain");
	if (status == MHD_HTTP_METHOD_NOT_ALLOWED)
		MHD_add_response_header(response, MHD_HTTP_HEADER_ALLOW, "GET, HEAD");
	/* One that stayed open would hold a place, and an upgrade would cut it. */
	MHD_add_response_header(response, MHD_HTTP_HEADER_CONNECTION, "close");
	enum MHD_Result result = MHD_queue_response(connection, status, response);

	MHD_destroy_response(response);
	return result;
}

static enum MHD_Result refuse(struct MHD_Connection *connection, unsigned int status,
			      const char *text)
{
	return reply(connection, status,
		     MHD_create_response_from_buffer(strlen(text), (void *)text,
						     MHD_RESPMEM_PERSISTENT));
}

static enum MHD_Result answer(void *unused, struct MHD_Connection *connection, const char *path,
			      const char *method, const char *version, const char *body,
			      /* NOLINTNEXTLINE(readability-non-const-parameter) */
			      size_t *body_size, void **context)
{
	struct client *client =
		MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)
			->socket_context;
	size_t length;

	client->has_asked = true;
	if (strcmp(method, MHD_HTTP_METHOD_GET) != 0 && strcmp(method, MHD_HTTP_METHOD_HEAD) != 0)
		return refuse(connection, MHD_HTTP_METHOD_NOT_ALLOWED, "Use GET\n");
	if (strcmp(path, "/metrics") != 0)
		return refuse(connection, MHD_HTTP_NOT_FOUND, "The metrics are at /metrics\n");
	char *page = kw_metrics_scrape(&length);
	struct MHD_Response *response =
		page ? MHD_create_response_from_buffer(length, page, MHD_RESPMEM_MUST_FREE) : NULL;

	client->answered_ticks = kw_ticks();
	if (response)
		return reply(connection, MHD_HTTP_OK, response);
	free(page);
	return refuse(connection, MHD_HTTP_SERVICE_UNAVAILABLE, "No memory for the metrics\n");
}

static void track(void *unused, struct MHD_Connection *connection, void **context,
		  enum MHD_ConnectionNotificationCode event)
{
	struct client *client = *context;

	if (event == MHD_CONNECTION_NOTIFY_CLOSED) {
		client->accepted_ticks = 0;
		client_count--;
		return;
	}
	/* The library's own limit leaves a place. */
	for (client = clients; client->accepted_ticks; client++)
		continue;
	*client = (struct client){
		.fd = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)
			      ->connect_fd,
		.accepted_ticks = kw_ticks(),
	};
	*context = client;
	client_count++;
}

static bool may_accept(void)
{
	return listener >= 0 && client_count < MAX_CLIENTS;
}

static void take_client(int fd, const union kw_address *peer)
{
	if (kw_descriptors_are_left(KW_FOR_OPERATOR)) {
		MHD_add_connection(library, fd, &peer->any, kw_address_size(peer));
		return;
	}
	kw_log(KW_LOG_WARNING, "Refusing a client of the metrics: " KW_NO_DESCRIPTORS);
	close(fd);
}

/* False if the process is short of something, and should not try again at once. */
static bool accept_clients(void)
{
	union kw_address local;
	union kw_address peer;
	int fd = 0;

	pthread_mutex_lock(&lock);
	while (may_accept() && (fd = kw_tcp_accept(listener, &local, &peer)) >= 0)
		take_client(fd, &peer);
	if (client_count == 0)
		pthread_cond_broadcast(&emptied);
	pthread_mutex_unlock(&lock);
	return fd >= 0 || fd == -EAGAIN || fd == -ECONNABORTED;
}

/* `now` is from before the library last read its sockets, so our delays count against nobody. */
static void cut_off_late_clients(uint64_t now)
{
	uint32_t request_ms = may_accept() ? REQUEST_TIMEOUT_MS : HURRIED_TIMEOUT_MS;

	for (const struct client *client = clients; client < clients + MAX_CLIENTS; client++) {
		uint64_t allowed =
			kw_ticks_from_ms(client->has_asked ? ANSWER_TIMEOUT_MS : request_ms);

		if (client->accepted_ticks && now > client->accepted_ticks + allowed)
			shutdown(client->fd, SHUT_RDWR);
	}
}

/* One at a time, so that slow readers lose only as many places as are wanted. */
static void cut_off_slowest_reader(uint64_t now)
{
	const struct client *slowest = NULL;

	for (const struct client *client = clients; client < clients + MAX_CLIENTS; client++) {
		if (client->answered_ticks &&
		    (!slowest || client->answered_ticks < slowest->answered_ticks))
			slowest = client;
	}
	if (slowest && now > slowest->answered_ticks + kw_ticks_from_ms(HURRIED_ANSWER_MS))
		shutdown(slowest->fd, SHUT_RDWR);
}

static void wait_for_work(bool is_short)
{
	struct pollfd watched[] = {
		{wake_fd, POLLIN},
		{MHD_get_daemon_info(library, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd, POLLIN},
		{may_accept() && !is_short ? listener : -1, POLLIN},
	};
	int timeout_ms = client_count > 0 || is_short ? TICK_MS : -1;
	MHD_UNSIGNED_LONG_LONG wanted_ms;
	eventfd_t count;

	if (MHD_get_timeout(library, &wanted_ms) == MHD_YES)
		timeout_ms = (int)KW_MIN(wanted_ms, TICK_MS);
	if (poll(watched, KW_COUNT_OF(watched), timeout_ms) > 0 && watched[0].revents)
		eventfd_read(wake_fd, &count);
}

static void *serve(void *unused)
{
	while (!is_stopping) {
		wait_for_work(!accept_clients());
		uint64_t now = kw_ticks();

		MHD_run(library);
		cut_off_late_clients(now);
		if (client_count == MAX_CLIENTS)
			cut_off_slowest_reader(now);
	}
	return NULL;
}

static void release(void)
{
	if (library)
		MHD_stop_daemon(library);
	if (wake_fd >= 0)
		close(wake_fd);
}

int kw_http_start(struct kw_error *err)
{
	wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	/* clang-format off */
	library = MHD_start_daemon(MHD_USE_EPOLL | MHD_USE_NO_LISTEN_SOCKET |
				   MHD_USE_NO_THREAD_SAFETY, 0, NULL, NULL, answer, NULL,
				   MHD_OPTION_NOTIFY_CONNECTION, track, NULL,
				   MHD_OPTION_CONNECTION_LIMIT, (unsigned int)MAX_CLIENTS,
				   MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)CLIENT_MEMORY,
				   MHD_OPTION_END);
	/* clang-format on */
	if (wake_fd >= 0 && library &&
	    kw_thread_start(&thread, "kw_metrics", KW_UNPINNED, serve, NULL) == 0)
		return 0;
	release();
	return kw_fail(err, -EAGAIN, "no memory, descriptor or thread for the HTTP server");
}

void kw_http_stop(void)
{
	is_stopping = true;
	eventfd_write(wake_fd, 1);
	pthread_join(thread, NULL);
	release();
}

void kw_http_accept_from(int fd)
{
	listener = fd;
	eventfd_write(wake_fd, 1);
}

void kw_http_drain(void)
{
	struct timespec deadline = kw_deadline_after(CLOCK_MONOTONIC, DRAIN_TIMEOUT_MS);

	pthread_mutex_lock(&lock);
	kw_http_accept_from(-1);
	while (client_count > 0 &&
	       pthread_cond_clockwait(&emptied, &lock, CLOCK_MONOTONIC, &deadline) == 0)
		continue;
	pthread_mutex_unlock(&lock);
}
