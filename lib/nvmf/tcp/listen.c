/* Listening for NVMe/TCP. */
#include "net/acceptor.h"
#include "nvmf/tcp/tcp.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>

struct listener {
	struct kw_acceptor acceptor;
	struct kw_nvmf_transport *transport;
	bool secure;
};

static struct listener *listener_of(struct kw_acceptor *acceptor)
{
	return KW_CONTAINER_OF(acceptor, struct listener, acceptor);
}

static int tune_socket(struct kw_acceptor *acceptor, int fd)
{
	const struct kw_tcp_transport *tcp = kw_tcp_transport_of(listener_of(acceptor)->transport);

	if (tcp->priority &&
	    setsockopt(fd, SOL_SOCKET, SO_PRIORITY, &tcp->priority, sizeof(tcp->priority)) < 0)
		return -errno;
	if (tcp->ack_timeout_ms &&
	    setsockopt(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &tcp->ack_timeout_ms,
		       sizeof(tcp->ack_timeout_ms)) < 0)
		return -errno;
	return 0;
}

static bool is_any(struct kw_nvmf_queue *queue)
{
	return true;
}

/* Only TCP's queues wait on the service reactor. */
static bool is_shaking_hands(struct kw_nvmf_queue *queue)
{
	return kw_tcp_connection_of(queue)->handshake.exchange != NULL;
}

static const char *find_obstacle(struct kw_acceptor *acceptor)
{
	bool secure = listener_of(acceptor)->secure;

	if (!kw_nvmf_has_room())
		kw_nvmf_make_room(is_any, "its host has too many that have yet to send Connect");
	if (!kw_nvmf_has_room())
		return "too many have yet to send their Connect";
	if (secure && !kw_tls_has_room())
		kw_nvmf_make_room(is_shaking_hands,
				  "its host has too many TLS handshakes under way");
	if (secure && !kw_tls_has_room())
		return "too many TLS handshakes are under way";
	return NULL;
}

static int open_connection(struct kw_acceptor *acceptor, int fd, const union kw_address *local,
			   const union kw_address *peer)
{
	const struct listener *listener = listener_of(acceptor);
	int result = tune_socket(acceptor, fd);

	if (result < 0)
		return result;
	return kw_tcp_connection_open(listener->transport, fd, listener->secure, local, peer);
}

static void *listen_on(struct kw_nvmf_transport *transport, const union kw_address *address,
		       bool secure, struct kw_error *err)
{
	struct listener *listener = malloc(sizeof(*listener));
	char text[KW_ADDRESS_TEXT_SIZE];

	kw_address_format(address, text);
	if (!listener) {
		kw_error_set(err, -ENOMEM, "no memory to listen on %s", text);
		return NULL;
	}
	*listener = (struct listener){
		.acceptor.address = *address,
		.acceptor.tune = tune_socket,
		.acceptor.obstacle = find_obstacle,
		.acceptor.accepted = open_connection,
		.transport = transport,
		.secure = secure,
	};
	if (kw_acceptor_start(&listener->acceptor, err) < 0) {
		free(listener);
		return NULL;
	}
	kw_log(KW_LOG_NOTICE, "Listening for NVMe/TCP on %s%s", text, secure ? " with TLS" : "");
	return listener;
}

void *kw_tcp_target_listen(struct kw_nvmf_transport *transport, const union kw_address *address,
			   struct kw_error *err)
{
	return listen_on(transport, address, false, err);
}

void *kw_tcp_target_listen_securely(struct kw_nvmf_transport *transport,
				    const union kw_address *address, struct kw_error *err)
{
	return kw_tls_start(err) == 0 ? listen_on(transport, address, true, err) : NULL;
}

void kw_tcp_target_unlisten(void *arg)
{
	struct listener *listener = arg;

	kw_acceptor_stop(&listener->acceptor);
	free(listener);
}
