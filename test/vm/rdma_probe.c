/*
 * A bare RDMA host that sends the bytes it is given, so that tests can send wrong ones.
 *
 * usage: rdma_probe ADDRESS PORT PRIVATE_DATA [STEP]...
 *
 * It prints "accepted ENTRIES" or "rejected STATUS", and then takes the steps. Bytes are in hex.
 *
 *   memory=BYTES   Fills the start of the memory that the target may read and write.
 *   show=LENGTH    Prints "memory BYTES" from there.
 *   send=BYTES     Sends a capsule. A keyed SGL with the key 0 is pointed at the memory.
 *   deliver=BYTES  Sends one likewise, and waits until the target's device has it.
 *   receive        Prints "response BYTES"; or "closed", which is the end.
 *   pause          Prints "hanging", and goes on at SIGUSR1.
 *   hang           Prints "hanging", and waits to be killed.
 *
 * Receives are posted only by `receive`, so without that step the target cannot answer.
 */
#include "spec/spec.h"

#include <err.h>
#include <netdb.h>
#include <poll.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TIMEOUT_MS 30000
#define MAX_CAPSULES 512
#define CAPSULE_ROOM (8 * KW_KIB)

static struct rdma_cm_id *id;
static struct ibv_mr *region;
static struct {
	uint8_t memory[KW_MIB];
	uint8_t capsules[MAX_CAPSULES][CAPSULE_ROOM];
	struct kw_nvme_cpl response;
} registered;

static size_t parse_hex(uint8_t *bytes, size_t room, const char *text)
{
	size_t length = strlen(text) / 2;

	if (length > room)
		errx(2, "%zu bytes are too many", length);
	for (size_t i = 0; i < length; i++)
		bytes[i] = strtoul((char[]){text[2 * i], text[2 * i + 1], '\0'}, NULL, 16);
	return length;
}

static void print_hex(const char *label, const void *bytes, size_t length)
{
	printf("%s ", label);
	for (size_t i = 0; i < length; i++)
		printf("%02x", ((const uint8_t *)bytes)[i]);
	printf("\n");
}

static struct rdma_cm_event *next_event(void)
{
	struct rdma_cm_event *event;

	if (rdma_get_cm_event(id->channel, &event) != 0)
		err(1, "rdma_get_cm_event");
	return event;
}

static void expect(int result, enum rdma_cm_event_type type)
{
	if (result != 0)
		err(1, "before %s", rdma_event_str(type));
	struct rdma_cm_event *event = next_event();

	if (event->event != type)
		errx(1, "%s in place of %s", rdma_event_str(event->event), rdma_event_str(type));
	rdma_ack_cm_event(event);
}

static void prepare(const char *host, const char *port)
{
	struct ibv_qp_init_attr wanted = {
		.cap = {MAX_CAPSULES, 1, 1, 1},
		.qp_type = IBV_QPT_RC,
	};
	struct addrinfo numeric = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV};
	struct addrinfo *peer;

	if (getaddrinfo(host, port, &numeric, &peer) != 0)
		errx(2, "'%s' and '%s' are not an address and a port", host, port);
	if (rdma_create_id(rdma_create_event_channel(), &id, NULL, RDMA_PS_TCP) != 0)
		err(1, "rdma_create_id");
	expect(rdma_resolve_addr(id, NULL, peer->ai_addr, TIMEOUT_MS), RDMA_CM_EVENT_ADDR_RESOLVED);
	freeaddrinfo(peer);
	expect(rdma_resolve_route(id, TIMEOUT_MS), RDMA_CM_EVENT_ROUTE_RESOLVED);
	if (rdma_create_qp(id, NULL, &wanted) != 0)
		err(1, "rdma_create_qp");
	region = ibv_reg_mr(id->pd, &registered, sizeof(registered),
			    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ |
				    IBV_ACCESS_REMOTE_WRITE);
	if (!region)
		err(1, "ibv_reg_mr");
}

static bool connect_with(const char *private_data)
{
	uint8_t bytes[56];
	struct rdma_conn_param param = {
		.private_data = bytes,
		.private_data_len = parse_hex(bytes, sizeof(bytes), private_data),
		.responder_resources = 1,
		.retry_count = 7,
		.rnr_retry_count = 7,
	};

	if (rdma_connect(id, &param) != 0)
		err(1, "rdma_connect");
	struct rdma_cm_event *event = next_event();
	bool accepted = event->event == RDMA_CM_EVENT_ESTABLISHED;
	/* An acceptance begins as a rejection does, with its size in the place of the status. */
	const struct kw_rdma_rejection *answer = event->param.conn.private_data;

	if (!answer)
		errx(1, "%s", rdma_event_str(event->event));
	printf("%s %u\n", accepted ? "accepted" : "rejected", answer->status);
	rdma_ack_cm_event(event);
	return accepted;
}

static void send_capsule(const char *text, int flags)
{
	static unsigned int sent;

	if (sent == MAX_CAPSULES)
		errx(2, "too many capsules");
	uint8_t *capsule = registered.capsules[sent++];
	size_t length = parse_hex(capsule, CAPSULE_ROOM, text);
	struct kw_keyed_sgl *sgl = (void *)(capsule + offsetof(struct kw_nvme_cmd, sgl));

	if (sgl->type == KW_SGL_KEYED && sgl->key == 0) {
		sgl->address = (uintptr_t)registered.memory;
		sgl->key = region->rkey;
	}
	if (rdma_post_send(id, NULL, capsule, length, region, flags) != 0)
		err(1, "rdma_post_send");
}

static void deliver_capsule(const char *text)
{
	struct ibv_wc completion;

	send_capsule(text, IBV_SEND_SIGNALED);
	if (rdma_get_send_comp(id, &completion) != 1 || completion.status != IBV_WC_SUCCESS)
		errx(1, "a capsule was not delivered");
}

static void wait_for_signal(void)
{
	sigset_t signals;

	sigemptyset(&signals);
	sigaddset(&signals, SIGUSR1);
	pthread_sigmask(SIG_BLOCK, &signals, NULL);
	printf("hanging\n");
	sigwait(&signals, &(int){0});
}

static bool receive(void)
{
	struct pollfd disconnection = {.fd = id->channel->fd, .events = POLLIN};
	struct ibv_wc completion = {.status = IBV_WC_WR_FLUSH_ERR};

	if (rdma_post_recv(id, NULL, &registered.response, sizeof(registered.response), region) !=
	    0)
		err(1, "rdma_post_recv");
	while (ibv_poll_cq(id->recv_cq, 1, &completion) == 0 && poll(&disconnection, 1, 2) == 0)
		continue;
	if (completion.status == IBV_WC_SUCCESS)
		print_hex("response", &registered.response, sizeof(registered.response));
	else
		printf("closed\n");
	return completion.status == IBV_WC_SUCCESS;
}

static bool take_step(char *step)
{
	const char *name = strsep(&step, "=");

	if (strcmp(name, "receive") == 0)
		return receive();
	if (strcmp(name, "hang") == 0) {
		printf("hanging\n");
		pause();
	} else if (step && strcmp(name, "memory") == 0) {
		parse_hex(registered.memory, sizeof(registered.memory), step);
	} else if (step && strcmp(name, "show") == 0) {
		print_hex("memory", registered.memory, strtoul(step, NULL, 10) % KW_MIB);
	} else if (step && strcmp(name, "send") == 0) {
		send_capsule(step, 0);
	} else if (step && strcmp(name, "deliver") == 0) {
		deliver_capsule(step);
	} else if (strcmp(name, "pause") == 0) {
		wait_for_signal();
	} else {
		errx(2, "there is no step '%s'", name);
	}
	return true;
}

int main(int argc, char **argv)
{
	if (argc < 4)
		errx(2, "usage: rdma_probe ADDRESS PORT PRIVATE_DATA [STEP]...");
	setlinebuf(stdout);
	prepare(argv[1], argv[2]);
	bool is_open = connect_with(argv[3]);

	for (int i = 4; is_open && i < argc; i++)
		is_open = take_step(argv[i]);
	return 0;
}
