/*
 * A host's byte stream, into the target. An input is a byte of options, a byte of alignment and a
 * list of steps, which queue PDUs and let any part of either stream through.
 */
#include "nvme_target.h"
#include "nvme_wire.h"
#include "nvmf/tcp/tcp.h"

#define MAX_STEPS 200
#define EVERYTHING SIZE_MAX

enum option {
	OPTION_DIGESTS = KW_PDU_HEADER_DIGEST | KW_PDU_DATA_DIGEST,
	OPTION_NO_FLOW_CONTROL = KW_CONNECT_NO_SQ_FLOW,
	OPTION_ADMIN_QUEUE = 0x08,
	OPTION_SMALL_SOCKET = 0x10,
	OPTION_NO_CONNECT = 0x20,
	OPTION_NO_GREETING = 0x40,
	OPTION_LEAVES_ABRUPTLY = 0x80,
};

enum step {
	STEP_EXCHANGE,
	STEP_COMMAND, /* Its data is in the capsule, if it fits. */
	STEP_COMMAND_FOR_R2T,
	STEP_REPEAT_COMMAND,
	STEP_DATA,
	STEP_SEND_SOME,
	STEP_RECEIVE_SOME,
	STEP_DAMAGE,
	STEP_RAW,
	STEP_GREETING,
	STEP_RELEASE_IO,
	STEP_RECONFIGURE,
	STEP_SKIP_TIME,
	STEP_FORGE,
	STEPS,
};

/* By its ID. */
struct sent_command {
	struct kw_nvme_cmd cmd;
	bool is_outstanding;
	uint32_t data_received;
};

struct connection {
	struct wire wire;
	unsigned int solicited_count;
	struct kw_pdu_transfer solicited[TARGET_DEPTH]; /* What is left of each R2T. */
	unsigned int command_count;
	struct sent_command commands[1024];
};

static struct connection admin;
static struct connection fuzzed;
static struct target_role role;
static struct target_command command;
/* While this is false, each block of the RAM disk is all zeros or all `target_pattern`. */
static bool has_other_data;

static void require_whole_blocks(const uint8_t *data, uint64_t lba, size_t length)
{
	if (has_other_data || fuzzed.wire.is_spoiled)
		return;
	const uint8_t *pattern = target_pattern + lba * RAM_BLOCK_SIZE;

	for (size_t at = 0; at < length; at += RAM_BLOCK_SIZE)
		fuzz_require(kw_is_all_zeros(data + at, RAM_BLOCK_SIZE) ||
			     memcmp(data + at, pattern + at, RAM_BLOCK_SIZE) == 0);
}

/* What the target sends */

static struct sent_command *find_command(struct connection *connection, uint16_t cid)
{
	fuzz_require(cid < connection->command_count && connection->commands[cid].is_outstanding);
	return &connection->commands[cid];
}

static void judge_answer(struct sent_command *sent, kw_status status)
{
	if (status == NVME_SC_SUCCESS && kw_cmd_direction(&sent->cmd) == KW_TO_HOST)
		fuzz_require(sent->data_received == sent->cmd.sgl.length);
	sent->is_outstanding = false;
}

static void judge_transfer(struct connection *connection, const struct kw_pdu_transfer *pdu)
{
	struct sent_command *sent = find_command(connection, pdu->cid);
	const struct iovec *data = &connection->wire.data;

	fuzz_require(pdu->offset == 0 && pdu->length == sent->cmd.sgl.length);
	if (pdu->header.type == KW_PDU_R2T) {
		fuzz_require(kw_cmd_direction(&sent->cmd) != KW_TO_HOST);
		return;
	}
	fuzz_require(kw_cmd_direction(&sent->cmd) == KW_TO_HOST && sent->data_received == 0);
	fuzz_require(pdu->length == data->iov_len);
	sent->data_received = pdu->length;
	if (role.qid != 0 && sent->cmd.opcode == nvme_cmd_read && sent->cmd.nsid == 1)
		require_whole_blocks(data->iov_base, sent->cmd.rw.lba, data->iov_len);
	if (pdu->header.flags & KW_PDU_SUCCESS)
		judge_answer(sent, NVME_SC_SUCCESS);
}

static void received(struct wire *wire, const struct kw_pdu_header *header)
{
	struct connection *connection = KW_CONTAINER_OF(wire, struct connection, wire);
	const struct kw_pdu_response *response = (const void *)header;
	const struct kw_pdu_transfer *transfer = (const void *)header;

	if (header->type == KW_PDU_R2T && connection->solicited_count < TARGET_DEPTH)
		connection->solicited[connection->solicited_count++] = *transfer;
	/* Nobody knows what the target has been asked. */
	if (wire->is_spoiled)
		return;
	if (header->type == KW_PDU_RESPONSE)
		judge_answer(find_command(connection, response->cpl.cid),
			     response->cpl.status_and_phase >> 1);
	else if (header->type == KW_PDU_R2T || header->type == KW_PDU_C2H_DATA)
		judge_transfer(connection, transfer);
}

/* What the host sends */

static void greet(struct connection *connection, uint8_t digests, uint8_t alignment)
{
	const struct kw_pdu_initialize request = {
		.header.type = KW_PDU_IC_REQ,
		.alignment = alignment,
		.digests = digests,
	};

	wire_put_greeting(&connection->wire, request);
	connection->wire.format.digests = digests & OPTION_DIGESTS;
}

static void put_command(struct connection *connection, bool in_capsule)
{
	struct kw_pdu_command pdu = {.header.type = KW_PDU_COMMAND, .cmd = command.cmd};
	uint32_t length = pdu.cmd.sgl.length;

	if (connection->command_count == KW_COUNT_OF(connection->commands))
		return;
	in_capsule &= kw_cmd_direction(&command.cmd) != KW_TO_HOST &&
		      length <= TARGET_CAPSULE_SIZE + RAM_BLOCK_SIZE;
	pdu.cmd.cid = connection->command_count++;
	pdu.cmd.sgl.type = in_capsule ? KW_SGL_IN_CAPSULE : KW_SGL_TRANSPORT;
	connection->commands[pdu.cmd.cid] = (struct sent_command){pdu.cmd, true};
	wire_put(&connection->wire, &pdu, command.data, in_capsule ? length : 0);
}

/* A write gets the pattern of its blocks, and any other command the data of the latest. */
static const uint8_t *data_for(const struct kw_pdu_transfer *r2t)
{
	const struct kw_nvme_cmd *cmd =
		&fuzzed.commands[r2t->cid % KW_COUNT_OF(fuzzed.commands)].cmd;

	fuzz_require(r2t->offset + r2t->length <= TARGET_IO_SIZE);
	if (fuzzed.wire.is_spoiled || cmd->nsid != 1 || role.qid == 0 ||
	    (cmd->opcode != nvme_cmd_write && cmd->opcode != nvme_cmd_compare))
		return command.data + r2t->offset;
	return target_pattern + cmd->rw.lba * RAM_BLOCK_SIZE + r2t->offset;
}

/* A length of 0 sends all that is left. */
static void put_data(unsigned int index, uint32_t length)
{
	if (fuzzed.solicited_count == 0)
		return;
	struct kw_pdu_transfer *r2t = &fuzzed.solicited[index % fuzzed.solicited_count];
	struct kw_pdu_transfer pdu = *r2t;

	pdu.length = length > 0 ? KW_MIN(length, r2t->length) : r2t->length;
	pdu.header.type = KW_PDU_H2C_DATA;
	pdu.header.flags = pdu.length == r2t->length ? KW_PDU_LAST : 0;
	wire_put(&fuzzed.wire, &pdu, data_for(r2t), pdu.length);
	r2t->offset += pdu.length;
	r2t->length -= pdu.length;
	if (r2t->length == 0)
		*r2t = fuzzed.solicited[--fuzzed.solicited_count];
}

static void exchange(struct connection *connection)
{
	bool moved;

	do {
		wire_send(&connection->wire, EVERYTHING);
		one_thread_settle();
		moved = wire_receive(&connection->wire, EVERYTHING);
	} while (connection->wire.fd >= 0 && (moved || connection->wire.queued > 0));
}

/* Connections */

static void accept_on_reactor(void *fd)
{
	fuzz_require(kw_tcp_connection_open(target_transport, *(int *)fd, false, &target_address,
					    &target_address) == 0);
}

static void dial(struct connection *connection, bool has_small_socket)
{
	const int smallest = 1;
	int ends[2];

	fuzz_require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
	if (has_small_socket)
		setsockopt(ends[1], SOL_SOCKET, SO_SNDBUF, &smallest, sizeof(smallest));
	connection->solicited_count = 0;
	connection->command_count = 0;
	wire_open(&connection->wire, ends[0], false, received);
	kw_reactor_call(kw_service_reactor(), accept_on_reactor, &ends[1]);
}

static void connect_queue(struct connection *connection, uint16_t qid, uint8_t attributes)
{
	target_make_connect((struct target_role){.qid = qid}, 1, attributes, &command);
	put_command(connection, true);
	exchange(connection);
	if (qid != 0)
		return;
	target_make_enable(&command);
	put_command(connection, true);
	exchange(connection);
}

static void prepare(uint8_t options, uint8_t alignment)
{
	role = (struct target_role){.qid = !(options & OPTION_ADMIN_QUEUE)};
	has_other_data = false;
	command.cmd = (struct kw_nvme_cmd){0};
	admin.wire.fd = -1;
	if (role.qid != 0) {
		dial(&admin, false);
		greet(&admin, 0, 0);
		connect_queue(&admin, 0, 0);
	}
	dial(&fuzzed, options & OPTION_SMALL_SOCKET);
	/* Of our data. The low bits are what the target is asked for. */
	fuzzed.wire.format.alignment = alignment >> 5;
	if (options & OPTION_NO_GREETING)
		return;
	greet(&fuzzed, options & OPTION_DIGESTS, alignment & KW_PDU_ALIGNMENT_MAX);
	if (!(options & OPTION_NO_CONNECT))
		connect_queue(&fuzzed, role.qid, options & OPTION_NO_FLOW_CONTROL);
}

/* Steps */

static void take_command(struct fuzz_input *input, bool in_capsule)
{
	target_take_command(input, role, &command);
	has_other_data |= command.cmd.opcode == nvme_cmd_copy ||
			  (command.cmd.opcode == nvme_cmd_write && command.is_patched);
	put_command(&fuzzed, in_capsule);
}

static void take_step(struct fuzz_input *input)
{
	enum step step = fuzz_u8(input) % STEPS;
	uint8_t choice;

	switch (step) {
	case STEP_COMMAND:
	case STEP_COMMAND_FOR_R2T:
		take_command(input, step == STEP_COMMAND);
		break;
	case STEP_REPEAT_COMMAND:
		choice = fuzz_u8(input);
		for (unsigned int i = 0; i < choice % 64U; i++)
			put_command(&fuzzed, choice & 0x80);
		break;
	case STEP_DATA:
		choice = fuzz_u8(input);
		put_data(choice, fuzz_u16(input));
		break;
	case STEP_SEND_SOME:
		wire_send(&fuzzed.wire, fuzz_u16(input));
		one_thread_settle();
		break;
	case STEP_RECEIVE_SOME:
		wire_receive(&fuzzed.wire, fuzz_u16(input));
		one_thread_settle();
		break;
	case STEP_DAMAGE:
		wire_plan_damage(&fuzzed.wire, input);
		break;
	case STEP_FORGE:
		wire_put_forged(&fuzzed.wire, input);
		break;
	case STEP_RAW:
		wire_put_raw(&fuzzed.wire, input);
		break;
	case STEP_GREETING:
		choice = fuzz_u8(input);
		greet(&fuzzed, choice, fuzz_u8(input));
		break;
	case STEP_RELEASE_IO:
		choice = fuzz_u8(input);
		target_release_io(choice, choice & 0x80 ? NVME_SC_INTERNAL : NVME_SC_SUCCESS);
		break;
	case STEP_RECONFIGURE:
		target_reconfigure(fuzz_u8(input));
		break;
	case STEP_SKIP_TIME:
		one_thread_skip(1U << fuzz_u8(input) % 16);
		break;
	default:
		exchange(&fuzzed);
	}
}

static bool all_are_answered(void)
{
	do {
		put_data(0, 0);
		target_release_all_io();
		exchange(&fuzzed);
	} while (fuzzed.solicited_count > 0 && fuzzed.wire.fd >= 0);
	if (fuzzed.wire.fd < 0 || fuzzed.wire.is_spoiled)
		return true;
	for (unsigned int i = 0; i < fuzzed.command_count; i++) {
		if (fuzzed.commands[i].is_outstanding && !target_may_keep(&fuzzed.commands[i].cmd))
			return false;
	}
	return true;
}

/* Each is taken with a share of its own, as one share cannot have them all. */
static size_t count_free_buffers(uint32_t size)
{
	struct kw_buffer_share shares[TARGET_BUFFERS];
	void *buffers[TARGET_BUFFERS];
	size_t count;

	for (count = 0; count < TARGET_BUFFERS; count++) {
		kw_buffer_share_init(&shares[count], target_transport->pools[0], true);
		buffers[count] = kw_buffer_get(&shares[count], size, NULL);
		if (!buffers[count])
			break;
	}
	for (size_t i = 0; i < count; i++)
		kw_buffer_put(&shares[i], buffers[i], size);
	return count;
}

static void require_all_buffers_back(void *unused)
{
	for (uint32_t size = KW_PAGE_SIZE; size <= TARGET_IO_SIZE; size *= 2)
		fuzz_require(count_free_buffers(size) == TARGET_BUFFERS);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	target_start(&kw_nvmf_tcp);
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct fuzz_input input = {data, size};
	uint8_t options = fuzz_u8(&input);

	prepare(options, fuzz_u8(&input));
	for (unsigned int i = 0; i < MAX_STEPS && input.size > 0; i++)
		take_step(&input);
	if (!(options & OPTION_LEAVES_ABRUPTLY))
		one_thread_finish(all_are_answered);
	require_whole_blocks(target_ram, 0, RAM_SIZE);
	wire_close(&fuzzed.wire);
	wire_close(&admin.wire);
	target_reset();
	kw_reactor_call(kw_reactor_at(0), require_all_buffers_back, NULL);
	return 0;
}
