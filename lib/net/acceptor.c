#include "net/acceptor.h"

#include "handover/handover.h"

#include <errno.h>
#include <sys/epoll.h>
#include <unistd.h>

#define ACCEPTS_PER_PASS 32
#define PAUSE_MS 100
#define KEPT_NAME "the listener on %s"

static LIST_HEAD(, kw_acceptor) acceptors;

static void pause_accepting(struct kw_acceptor *acceptor, const char *cause)
{
	char text[KW_ADDRESS_TEXT_SIZE];

	if (!acceptor->complained)
		kw_log(KW_LOG_WARNING, "Accepting no connections on %s for now: %s",
		       kw_address_format(&acceptor->address, text), cause);
	acceptor->complained = true;
	kw_watch_change(&acceptor->watch, 0);
	kw_timer_start(&acceptor->pause, kw_ticks_from_ms(PAUSE_MS));
}

static void resume_accepting(struct kw_timer *timer)
{
	kw_watch_change(&KW_CONTAINER_OF(timer, struct kw_acceptor, pause)->watch, EPOLLIN);
}

static void refuse(int fd, const union kw_address *peer, const char *cause)
{
	char text[KW_ADDRESS_TEXT_SIZE];

	kw_log(KW_LOG_WARNING, "Refusing the connection from %s: %s", kw_address_format(peer, text),
	       cause);
	close(fd);
}

/* Returns 0 if a connection was taken or refused, or else -errno. */
static int accept_one(struct kw_acceptor *acceptor)
{
	union kw_address local;
	union kw_address peer;
	int fd = kw_tcp_accept(acceptor->fd, &local, &peer);

	if (fd < 0)
		return fd;
	if (!kw_descriptors_are_left(KW_FOR_HOST)) {
		refuse(fd, &peer, KW_NO_DESCRIPTORS);
		return 0;
	}
	int result = acceptor->accepted(acceptor, fd, &local, &peer);

	if (result < 0)
		refuse(fd, &peer, kw_strerror(result));
	return 0;
}

static void on_connections(struct kw_watch *watch, uint32_t events)
{
	struct kw_acceptor *acceptor = KW_CONTAINER_OF(watch, struct kw_acceptor, watch);

	for (unsigned int i = 0; i < ACCEPTS_PER_PASS; i++) {
		const char *obstacle = acceptor->obstacle(acceptor);

		if (obstacle) {
			pause_accepting(acceptor, obstacle);
			return;
		}
		int result = accept_one(acceptor);

		if (result == -EAGAIN) {
			acceptor->complained = false;
			return;
		}
		if (result < 0 && result != -ECONNABORTED) {
			pause_accepting(acceptor, kw_strerror(result));
			return;
		}
	}
}

static void start_watching(void *arg)
{
	struct kw_acceptor *acceptor = arg;
	uint32_t events = kw_handover_is_inheriting() ? 0 : EPOLLIN;

	acceptor->start_result = kw_watch_start(&acceptor->watch, acceptor->fd, events);
}

static void stop_watching(void *arg)
{
	struct kw_acceptor *acceptor = arg;

	kw_timer_stop(&acceptor->pause);
	kw_watch_stop(&acceptor->watch);
}

static int start_acceptor(struct kw_acceptor *acceptor)
{
	char text[KW_ADDRESS_TEXT_SIZE];

	acceptor->fd = kw_handover_claim(KEPT_NAME, kw_address_format(&acceptor->address, text));
	if (acceptor->fd < 0)
		acceptor->fd = kw_tcp_listen(&acceptor->address);
	if (acceptor->fd < 0)
		return acceptor->fd;
	acceptor->start_result = kw_handover_keep(acceptor->fd, KEPT_NAME, text);
	kw_descriptors_keep_spare();
	/* A host may have turned its protocol's own keep-alive off. */
	kw_tcp_probe_when_idle(acceptor->fd);
	/* Here, so that an option which the system refuses fails the RPC, not each host. */
	if (acceptor->start_result == 0 && acceptor->tune)
		acceptor->start_result = acceptor->tune(acceptor, acceptor->fd);
	if (acceptor->start_result == 0)
		kw_reactor_call(kw_service_reactor(), start_watching, acceptor);
	if (acceptor->start_result < 0)
		kw_handover_close(acceptor->fd);
	else
		LIST_INSERT_HEAD(&acceptors, acceptor, link);
	return acceptor->start_result;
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

int kw_acceptor_start(struct kw_acceptor *acceptor, struct kw_error *err)
{
	char text[KW_ADDRESS_TEXT_SIZE];

	acceptor->watch.ready = on_connections;
	acceptor->pause.expired = resume_accepting;

	int result = start_acceptor(acceptor);

	if (result == 0)
		return 0;
	return kw_fail(err, result, "cannot listen on %s: %s%s",
		       kw_address_format(&acceptor->address, text), kw_strerror(result),
		       remedy_for(result));
}

void kw_acceptor_stop(struct kw_acceptor *acceptor)
{
	kw_reactor_call(kw_service_reactor(), stop_watching, acceptor);
	LIST_REMOVE(acceptor, link);
	/* A successor that hung in a failed upgrade has the socket too, and would keep the port. */
	if (!kw_handover_is_inheriting())
		shutdown(acceptor->fd, SHUT_RDWR);
	kw_handover_close(acceptor->fd);
}

/* During a hand-over, connections wait in the kernel's backlog for whichever process goes on. */

static void watch_all_for(void *events)
{
	struct kw_acceptor *acceptor;

	LIST_FOREACH(acceptor, &acceptors, link) {
		kw_timer_stop(&acceptor->pause);
		kw_watch_change(&acceptor->watch, *(uint32_t *)events);
	}
}

static int stop_all(struct kw_error *err)
{
	kw_reactor_call(kw_service_reactor(), watch_all_for, &(uint32_t){0});
	return 0;
}

static void start_all(void)
{
	kw_reactor_call(kw_service_reactor(), watch_all_for, &(uint32_t){EPOLLIN});
}

static struct kw_handover_part listeners_part = {
	.name = "listeners",
	.rank = KW_RANK_LISTENERS,
	.wind_down = stop_all,
	.resume = start_all,
	.start = start_all,
};

KW_HANDOVER_REGISTER(listeners_part)
