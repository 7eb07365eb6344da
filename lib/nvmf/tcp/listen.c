/* Listening sockets, which the service reactor watches. */
#include "nvmf/tcp/tcp.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#define ACCEPTS_PER_PASS 32
#define PAUSE_MS 100

struct listener {
	struct kw_nvmf_transport *transport;
	union kw_address address;
	int fd;
	int start_result;
	bool complained;
	struct kw_watch watch;
	struct kw_timer pause;
};

/* New connections wait in the kernel's backlog meanwhile. */
static void pause_accepting(struct listener *listener, const char *cause)
{
	char text[KW_ADDRESS_TEXT_SIZE];

	if (!listener->complained)
		kw_log(KW_LOG_WARNING, "Accepting no connections on %s for now: %s",
		       kw_address_format(&listener->address, text), cause);
	listener->complained = true;
	kw_watch_change(&listener->watch, 0);
	kw_timer_start(&listener->pause, kw_ticks_from_ms(PAUSE_MS));
}

static void resume_accepting(struct kw_timer *timer)
{
	kw_watch_change(&KW_CONTAINER_OF(timer, struct listener, pause)->watch, EPOLLIN);
}

/* Returns 0 or -errno. */
static int tune_socket(int fd, const struct kw_tcp_transport *tcp)
{
	if (tcp->priority &&
	    setsockopt(fd, SOL_SOCKET, SO_PRIORITY, &tcp->priority, sizeof(tcp->priority)) < 0)
		return -errno;
	if (tcp->ack_timeout_ms &&
	    setsockopt(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &tcp->ack_timeout_ms,
		       sizeof(tcp->ack_timeout_ms)) < 0)
		return -errno;
	return 0;
}

static int accept_one(struct listener *listener)
{
	union kw_address local;
	union kw_address peer;
	int fd = kw_tcp_accept(listener->fd, &local, &peer);

	if (fd < 0)
		return fd;
	int result = tune_socket(fd, kw_tcp_transport_of(listener->transport));

	if (result == 0)
		result = kw_tcp_connection_open(listener->transport, fd, &local, &peer);
	if (result < 0)
		close(fd);
	return result;
}

static void on_connections(struct kw_watch *watch, uint32_t events)
{
	struct listener *listener = KW_CONTAINER_OF(watch, struct listener, watch);

	for (unsigned int i = 0; i < ACCEPTS_PER_PASS; i++) {
		if (!kw_nvmf_has_room()) {
			pause_accepting(listener, "too many have yet to send their Connect");
			return;
		}
		int result = accept_one(listener);

		if (result == -EAGAIN) {
			listener->complained = false;
			return;
		}
		if (result < 0 && result != -ECONNABORTED) {
			pause_accepting(listener, kw_strerror(result));
			return;
		}
	}
}

static void start_watching(void *arg)
{
	struct listener *listener = arg;

	listener->start_result = kw_watch_start(&listener->watch, listener->fd, EPOLLIN);
}

static void stop_watching(void *arg)
{
	struct listener *listener = arg;

	kw_timer_stop(&listener->pause);
	kw_watch_stop(&listener->watch);
}

static int start_listener(struct listener *listener)
{
	listener->fd = kw_tcp_listen(&listener->address);
	if (listener->fd < 0)
		return listener->fd;
	/* Here, so that an option which the system refuses fails the RPC, not each host. */
	listener->start_result =
		tune_socket(listener->fd, kw_tcp_transport_of(listener->transport));
	if (listener->start_result == 0)
		kw_reactor_call(kw_service_reactor(), start_watching, listener);
	if (listener->start_result < 0)
		close(listener->fd);
	return listener->start_result;
}

static const char *remedy_for(int cause)
{
	if (cause == -EADDRNOTAVAIL)
		return "; no interface of this machine has that address";
	if (cause == -EADDRINUSE)
		return "; another program, or a wildcard listener, has that port";
	if (cause == -EACCES)
		return "; a port below 1024 needs CAP_NET_BIND_SERVICE";
	return cause == -EPERM ? "; a sock_priority above 6 needs CAP_NET_ADMIN" : "";
}

void *kw_tcp_target_listen(struct kw_nvmf_transport *transport, const union kw_address *address,
			   struct kw_error *err)
{
	struct listener *listener = malloc(sizeof(*listener));
	char text[KW_ADDRESS_TEXT_SIZE];
	int result = -ENOMEM;

	kw_address_format(address, text);
	if (listener) {
		*listener = (struct listener){
			.transport = transport,
			.address = *address,
			.watch.ready = on_connections,
			.pause.expired = resume_accepting,
		};
		result = start_listener(listener);
	}
	if (result == 0) {
		kw_log(KW_LOG_NOTICE, "Listening for NVMe/TCP on %s", text);
		return listener;
	}
	kw_error_set(err, result, "cannot listen on %s: %s%s", text, kw_strerror(result),
		     remedy_for(result));
	free(listener);
	return NULL;
}

void kw_tcp_target_unlisten(void *arg)
{
	struct listener *listener = arg;

	kw_reactor_call(kw_service_reactor(), stop_watching, listener);
	close(listener->fd);
	free(listener);
}
