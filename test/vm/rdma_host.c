/*
 * What no program shows of the host's RDMA transport: foreign memory, when a buffer is given back,
 * and targets that misbehave.
 *
 * usage: rdma_host ADDRESS NQN TARGET_PID
 *
 * The target serves 32 MiB or more on port 4420. It is stopped for a moment.
 */
#include "../unit/embedded.h"
#include "net/net.h"
#include "nvme/nvme.h"

#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#define IOS 24
#define IO_ROOM KW_MIB
#define PIECES 4
#define POISON 0xee
#define SETTLE_MS 500
#define MOCK_PORT "4421"

struct io {
	struct kw_nvme_request request;
	struct iovec iov[PIECES];
	kw_status status;
};

static struct kw_nvme_options options = {
	.id = {.trtype = "RDMA"},
	.keep_alive_ms = 60000,
	.connect_timeout_ms = 60000,
};
static pid_t target_pid;
static struct kw_nvme_ctrlr *ctrlr;
static struct kw_nvme_ns *ns;
static struct kw_nvme_queue *queue;
static struct io ios[IOS];
static unsigned int pending;
static uint8_t *registered;

static void poll_for(uint32_t ms)
{
	uint64_t deadline = kw_ticks() + kw_ticks_from_ms(ms);

	while (kw_ticks() < deadline)
		kw_reactor_wait(deadline);
}

static void await_all(void)
{
	while (pending > 0)
		poll_for(1);
}

static void done(struct kw_nvme_request *request, kw_status status)
{
	KW_CONTAINER_OF(request, struct io, request)->status = status;
	pending--;
}

static void submit(unsigned int index, uint8_t opcode, uint32_t length)
{
	struct io *io = &ios[index];

	io->request = (struct kw_nvme_request){
		.ns = ns,
		.opcode = opcode,
		.block_count = length / ns->block_size,
		.lba = (uint64_t)index * IO_ROOM / ns->block_size,
		.iov = io->iov,
		.done = done,
	};
	pending++;
	kw_nvme_submit(queue, &io->request);
}

static void submit_whole(unsigned int index, uint8_t opcode, void *memory, uint32_t length)
{
	ios[index].iov[0] = (struct iovec){(uint8_t *)memory + (size_t)index * IO_ROOM, length};
	submit(index, opcode, length);
}

static void await_success(void)
{
	await_all();
	for (unsigned int i = 0; i < IOS; i++)
		assert_int_equal(ios[i].status, NVME_SC_SUCCESS);
}

static void closed(struct kw_task *task)
{
	pending--;
}

static void start_closing(void)
{
	static struct kw_task task = {.run = closed};

	pending++;
	kw_nvme_queue_close(queue, &task);
}

static int attach(void **state)
{
	struct kw_error err;

	registered = kw_dma_alloc((size_t)IOS * IO_ROOM, KW_ANY_NODE, &err);
	ctrlr = kw_nvme_attach(&options, &err);
	if (!registered || !ctrlr || kw_nvme_namespaces(ctrlr, &ns, &err) < 1)
		fail_msg("%s", err.message);
	return 0;
}

static int detach(void **state)
{
	kw_nvme_detach(ctrlr);
	kw_dma_free(registered, (size_t)IOS * IO_ROOM);
	free(ns);
	return 0;
}

static void open_queue(void)
{
	struct kw_error err;

	queue = kw_nvme_queue_open(ctrlr, &err);
	assert_non_null(queue);
	while (!kw_nvme_queue_is_connected(queue))
		poll_for(1);
}

/* In the capsule, keyed, and large enough to wait for the whole bounce buffer. */
static uint32_t length_of(unsigned int index)
{
	static const uint32_t lengths[] = {512, 4096, 4608, 300 * KW_KIB, 512, 20 * KW_KIB};

	return index % 11 == 10 ? IO_ROOM : lengths[index % KW_COUNT_OF(lengths)];
}

static bool is_in_pieces(unsigned int index)
{
	return index / 6 % 2;
}

/* The pieces have odd sizes, and the last 101 bytes come first. */
static void submit_foreign(unsigned int index, uint8_t opcode, uint8_t *memory)
{
	uint8_t *start = memory + (size_t)index * IO_ROOM;
	uint32_t length = length_of(index);
	struct iovec *iov = ios[index].iov;

	if (!is_in_pieces(index)) {
		submit_whole(index, opcode, memory, length);
		return;
	}
	iov[0] = (struct iovec){start + length - 101, 101};
	iov[1] = (struct iovec){start, 0};
	iov[2] = (struct iovec){start, 7};
	iov[3] = (struct iovec){start + 7, length - 108};
	submit(index, opcode, length);
}

static void foreign_memory_and_scatter_lists_are_bounced(void **state)
{
	uint8_t *written = calloc(IOS, IO_ROOM);
	uint8_t *read = calloc(IOS, IO_ROOM);

	open_queue();
	for (unsigned int i = 0; i < IOS; i++) {
		assert_int_equal(getrandom(written + (size_t)i * IO_ROOM, length_of(i), 0),
				 length_of(i));
		submit_foreign(i, nvme_cmd_write, written);
	}
	await_success();

	for (unsigned int i = 0; i < IOS; i++)
		submit_whole(i, nvme_cmd_read, registered, length_of(i));
	await_success();
	for (unsigned int i = 0; i < IOS; i++) {
		const uint8_t *on_disk = registered + (size_t)i * IO_ROOM;
		uint32_t turn = is_in_pieces(i) ? 101 : 0;
		const uint8_t *source = written + (size_t)i * IO_ROOM;

		assert_int_equal(memcmp(on_disk, source + length_of(i) - turn, turn), 0);
		assert_int_equal(memcmp(on_disk + turn, source, length_of(i) - turn), 0);
		submit_foreign(i, nvme_cmd_read, read);
	}
	await_success();
	assert_int_equal(memcmp(read, written, (size_t)IOS * IO_ROOM), 0);
	start_closing();
	await_all();
	free(written);
	free(read);
}

/* Holding the control lock keeps the queue pair alive, as busy control code would. */
static void requests_end_only_after_the_queue_pair(void **state)
{
	const uint32_t length = 8 * KW_KIB;

	open_queue();
	assert_int_equal(kill(target_pid, SIGSTOP), 0);
	poll_for(SETTLE_MS);
	for (unsigned int i = 0; i < IOS; i++)
		submit_whole(i, nvme_cmd_read, registered, length);
	kw_reactor_flush();

	kw_control_lock();
	start_closing();
	poll_for(SETTLE_MS);
	unsigned int still_pending = pending;

	kw_control_unlock();
	await_all();
	for (unsigned int i = 0; i < IOS; i++)
		memset(registered + (size_t)i * IO_ROOM, POISON, length);
	assert_int_equal(kill(target_pid, SIGCONT), 0);
	poll_for(SETTLE_MS);

	assert_int_equal(still_pending, IOS + 1);
	for (unsigned int i = 0; i < IOS; i++) {
		assert_int_equal(ios[i].status, NVME_SC_ABORT_QUEUE);
		for (uint32_t at = 0; at < length; at++)
			assert_int_equal(registered[(size_t)i * IO_ROOM + at], POISON);
	}
}

/* A target that misbehaves */

struct misdeed {
	const char *complaint;
	uint16_t rejection; /* If 0, it accepts with `entries`, and answers with so many bytes. */
	uint16_t entries;
	uint32_t response_length;
};

static void commit(struct rdma_cm_id *id, const struct misdeed *misdeed, struct ibv_mr *region)
{
	const struct kw_rdma_rejection rejection = {.status = misdeed->rejection};
	const struct kw_rdma_acceptance acceptance = {.receive_size = misdeed->entries};
	struct rdma_conn_param param = {&acceptance, sizeof(acceptance), .rnr_retry_count = 7};
	struct ibv_wc completion;

	if (misdeed->rejection) {
		assert_int_equal(rdma_reject(id, &rejection, sizeof(rejection)), 0);
		return;
	}
	assert_int_equal(rdma_post_recv(id, NULL, region->addr, region->length, region), 0);
	assert_int_equal(rdma_accept(id, &param), 0);
	if (misdeed->response_length == 0)
		return;
	assert_int_equal(rdma_get_recv_comp(id, &completion), 1);
	memset(region->addr, 0x7f, region->length);
	assert_int_equal(
		rdma_post_send(id, NULL, region->addr, misdeed->response_length, region, 0), 0);
}

static void a_bad_target_is_explained(void **state)
{
	static const struct misdeed misdeeds[] = {
		{"rejected the connection: it is out of resources", KW_REJECT_NO_RESOURCES},
		{"rejected the connection: the controller ID is invalid", KW_REJECT_CNTLID},
		{"for an unknown reason (0x63)", 99},
		{"queue of 2 entries is too short", .entries = 2},
		{"a response of 8 bytes", .entries = 32, .response_length = 8},
		{"no command in flight has that ID", .entries = 8, .response_length = 16},
	};
	struct ibv_qp_init_attr wanted = {.cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC};
	struct rdma_addrinfo hints = {.ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP};
	struct kw_nvme_options to_mock = options;
	struct rdma_addrinfo *address;
	struct rdma_cm_id *listener;
	static struct kw_nvme_cmd capsule;

	snprintf(to_mock.id.trsvcid, sizeof(to_mock.id.trsvcid), MOCK_PORT);
	assert_int_equal(rdma_getaddrinfo(options.id.traddr, MOCK_PORT, &hints, &address), 0);
	assert_int_equal(rdma_create_ep(&listener, address, NULL, &wanted), 0);
	assert_int_equal(rdma_listen(listener, 1), 0);
	for (size_t i = 0; i < KW_COUNT_OF(misdeeds); i++) {
		struct kw_error err;
		struct kw_nvme_ctrlr *refused = kw_nvme_start_attach(&to_mock, &err);
		struct rdma_cm_id *id;

		assert_non_null(refused);
		assert_int_equal(rdma_get_request(listener, &id), 0);
		struct ibv_mr *region = rdma_reg_msgs(id, &capsule, sizeof(capsule));

		commit(id, &misdeeds[i], region);
		assert_int_equal(kw_nvme_finish_attach(refused, &err), -1);
		if (!strstr(err.message, misdeeds[i].complaint))
			fail_msg("'%s' lacks '%s'", err.message, misdeeds[i].complaint);
		kw_nvme_detach(refused);
		rdma_dereg_mr(region);
		rdma_destroy_ep(id);
	}
	rdma_destroy_ep(listener);
	rdma_freeaddrinfo(address);
}

int main(int argc, char **argv)
{
	const struct CMUnitTest tests[] = {
		embedded_test(foreign_memory_and_scatter_lists_are_bounced),
		embedded_test(requests_end_only_after_the_queue_pair),
		cmocka_unit_test(a_bad_target_is_explained),
	};
	struct kw_error err;

	if (argc != 4 || kw_reactors_start(&(struct kw_reactor_options){0}, &err) < 0)
		return EXIT_FAILURE;
	snprintf(options.id.traddr, sizeof(options.id.traddr), "%s", argv[1]);
	snprintf(options.id.subnqn, sizeof(options.id.subnqn), "%s", argv[2]);
	target_pid = (pid_t)strtol(argv[3], NULL, 10);
	int failures = cmocka_run_group_tests(tests, attach, detach);

	kw_reactors_stop();
	return failures;
}
