/*
 * Random 4 KiB reads or writes on LUN 0 of an iSCSI target. Other initiators make system calls for
 * each PDU, and so cost more than the target that they are to measure; this one sends in batches.
 */
#include "iscsi/pdu.h"
#include "load_tool.h"
#include "nvme_perf/random.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define IO_SIZE 4096U
#define MAX_DEPTH 128
#define MAX_SESSIONS 64
#define BUFFER_SIZE (MAX_DEPTH * (KW_ISCSI_HEADER_SIZE + IO_SIZE))
#define MAX_ATTEMPTS 8
#define SILENCE_SECONDS 10
#define READ_CAPACITY_10 0x25
#define READ_10 0x28
#define WRITE_10 0x2a

enum {
	HOST = 1,
	PORT,
	TARGET_NAME,
	PATTERN,
	DEPTH,
	SESSIONS,
	MILLISECONDS,
	ARGUMENTS
};

struct session {
	int fd;
	uint32_t cmd_sn;
	uint32_t max_cmd_sn;
	uint32_t exp_stat_sn;
	uint32_t outstanding;
	uint32_t input_length;
	uint32_t output_start;
	uint32_t output_end;
	_Alignas(KW_CACHE_LINE) char input[BUFFER_SIZE];
	char output[BUFFER_SIZE];
};

static struct {
	bool writes;
	uint32_t depth;
	uint32_t blocks_per_io;
	uint64_t places;
	uint64_t random_state;
	uint64_t completed;
} load;

/* Logging in, with calls that block */

static int dial(const char *host, const char *port)
{
	struct addrinfo hints = {.ai_socktype = SOCK_STREAM};
	struct timeval patience = {.tv_sec = SILENCE_SECONDS};
	struct addrinfo *found;
	int on = 1;
	int status = getaddrinfo(host, port, &hints, &found);

	if (status != 0)
		errx(EXIT_FAILURE, "%s, port %s: %s", host, port, gai_strerror(status));

	int fd = socket(found->ai_family, SOCK_STREAM, 0);

	if (fd < 0 || connect(fd, found->ai_addr, found->ai_addrlen) < 0 ||
	    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) < 0 ||
	    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience)) < 0)
		err(EXIT_FAILURE, "cannot connect to %s, port %s", host, port);
	freeaddrinfo(found);
	return fd;
}

static uint32_t size_of(const struct kw_iscsi_header *header)
{
	uint32_t length = kw_iscsi_data_length(header);
	uint32_t size = sizeof(*header) + length + kw_iscsi_padding(length);

	if (size > BUFFER_SIZE || kw_iscsi_extra_length(header) > 0)
		errx(EXIT_FAILURE, "the target sent a PDU that is too long");
	return size;
}

static bool has_status(const struct kw_iscsi_header *header)
{
	return kw_iscsi_opcode(header) != KW_ISCSI_DATA_IN || header->flags & KW_ISCSI_HAS_STATUS;
}

static void note_numbers(struct session *session, const struct kw_iscsi_header *header)
{
	session->max_cmd_sn = be32toh(header->max_cmd_sn);
	if (has_status(header))
		session->exp_stat_sn = be32toh(header->stat_sn) + 1;
}

static void receive_all(const struct session *session, void *data, size_t length)
{
	if (length > 0 && recv(session->fd, data, length, MSG_WAITALL) != (ssize_t)length)
		errx(EXIT_FAILURE, "the target hung up, or does not answer");
}

/* The request's data is in `output`, behind room for the header. The answer's goes to `input`. */
static struct kw_iscsi_header exchange(struct session *session, struct kw_iscsi_header header)
{
	memcpy(session->output, &header, sizeof(header));
	if (send(session->fd, session->output, size_of(&header), MSG_NOSIGNAL) < 0)
		err(EXIT_FAILURE, "cannot send to the target");
	do {
		receive_all(session, &header, sizeof(header));
		receive_all(session, session->input, size_of(&header) - sizeof(header));
		note_numbers(session, &header);
	} while (!has_status(&header));
	return header;
}

static void log_in(struct session *session, const char *target, uint8_t number)
{
	int length = sprintf(session->output + KW_ISCSI_HEADER_SIZE,
			     "InitiatorName=iqn.2016-06.io.spdk:load-%d%cTargetName=%.223s%c"
			     "SessionType=Normal%cMaxRecvDataSegmentLength=262144",
			     getpid(), 0, target, 0, 0);
	struct kw_iscsi_header request = {
		.opcode = KW_ISCSI_LOGIN_REQUEST | KW_ISCSI_IMMEDIATE,
		.flags = KW_ISCSI_TRANSIT | KW_ISCSI_OPERATIONAL_STAGE << 2 |
			 KW_ISCSI_FULL_FEATURE_STAGE,
		.lengths = htobe32(length + 1),
		.isid = {0x80, [5] = number},
	};
	struct kw_iscsi_header response = exchange(session, request);

	if (response.login_status != 0 || response.flags != request.flags)
		errx(EXIT_FAILURE,
		     "%s did not let us in at once (status %#06x); it must be open to all", target,
		     be16toh(response.login_status));
}

static struct kw_iscsi_header next_command(struct session *session, uint8_t opcode, uint32_t length)
{
	bool writes = opcode == WRITE_10;
	uint32_t number = htobe32(session->cmd_sn++);

	return (struct kw_iscsi_header){
		.opcode = KW_ISCSI_COMMAND,
		.flags = KW_ISCSI_FINAL | KW_ISCSI_SIMPLE |
			 (writes ? KW_ISCSI_WRITES : KW_ISCSI_READS),
		.lengths = writes ? htobe32(length) : 0,
		.task_tag = number,
		.expected_length = htobe32(length),
		.cmd_sn = number,
		.exp_stat_sn = htobe32(session->exp_stat_sn),
		.cdb = {opcode},
	};
}

/* The first commands of a session may get a unit attention. */
static void measure_disk(struct session *session)
{
	uint32_t capacity[2];
	int attempts = 0;

	while (exchange(session, next_command(session, READ_CAPACITY_10, sizeof(capacity)))
		       .status) {
		if (++attempts == MAX_ATTEMPTS)
			errx(EXIT_FAILURE, "LUN 0 does not give its capacity");
	}
	memcpy(capacity, session->input, sizeof(capacity));

	uint64_t blocks = (uint64_t)be32toh(capacity[0]) + 1;
	uint32_t block_size = be32toh(capacity[1]);

	if (block_size == 0 || IO_SIZE % block_size != 0 || blocks * block_size < IO_SIZE)
		errx(EXIT_FAILURE, "LUN 0 cannot take I/O of %u bytes", IO_SIZE);
	load.blocks_per_io = IO_SIZE / block_size;
	load.places = blocks / load.blocks_per_io;
}

/* The load */

static void add_commands(struct session *session)
{
	session->output_start = 0;
	session->output_end = 0;
	while (session->outstanding < load.depth &&
	       (int32_t)(session->max_cmd_sn - session->cmd_sn) >= 0) {
		struct kw_iscsi_header header =
			next_command(session, load.writes ? WRITE_10 : READ_10, IO_SIZE);
		uint64_t place = perf_random_below(&load.random_state, load.places);
		uint32_t lba = htobe32(place * load.blocks_per_io);

		memcpy(&header.cdb[2], &lba, sizeof(lba));
		header.cdb[8] = load.blocks_per_io;
		memcpy(session->output + session->output_end, &header, sizeof(header));
		session->output_end += size_of(&header);
		session->outstanding++;
	}
}

static void send_commands(struct session *session)
{
	if (session->output_start == session->output_end)
		add_commands(session);
	if (session->output_start == session->output_end)
		return;

	ssize_t sent =
		send(session->fd, session->output + session->output_start,
		     session->output_end - session->output_start, MSG_DONTWAIT | MSG_NOSIGNAL);

	if (sent < 0 && errno != EAGAIN)
		err(EXIT_FAILURE, "cannot send to the target");
	session->output_start += KW_MAX(sent, 0);
}

static void take_answer(struct session *session, const struct kw_iscsi_header *header)
{
	enum kw_iscsi_opcode opcode = kw_iscsi_opcode(header);

	/* A run is over before a ping needs its answer. */
	if (opcode == KW_ISCSI_NOP_IN)
		return;
	if (opcode != KW_ISCSI_DATA_IN && opcode != KW_ISCSI_RESPONSE)
		errx(EXIT_FAILURE, "the target sent an unexpected PDU, %#04x", opcode);
	note_numbers(session, header);
	if (!has_status(header))
		return;
	if (header->status != 0 || header->response != 0 || header->residual != 0)
		errx(EXIT_FAILURE, "a command failed, with SCSI status %#04x", header->status);
	session->outstanding--;
	load.completed++;
}

static void receive_answers(struct session *session)
{
	ssize_t count = recv(session->fd, session->input + session->input_length,
			     BUFFER_SIZE - session->input_length, MSG_DONTWAIT);
	struct kw_iscsi_header header;
	uint32_t used = 0;

	if (count < 0 && errno == EAGAIN)
		return;
	if (count <= 0)
		errx(EXIT_FAILURE, "the target hung up");
	session->input_length += count;
	while (session->input_length - used >= sizeof(header)) {
		memcpy(&header, session->input + used, sizeof(header));
		if (session->input_length - used < size_of(&header))
			break;
		take_answer(session, &header);
		used += size_of(&header);
	}
	session->input_length -= used;
	memmove(session->input, session->input + used, session->input_length);
}

int main(int argc, char **argv)
{
	static struct session sessions[MAX_SESSIONS];

	if (argc != ARGUMENTS ||
	    (strcmp(argv[PATTERN], "randread") != 0 && strcmp(argv[PATTERN], "randwrite") != 0))
		errx(EXIT_USAGE,
		     "prints I/Os a second, and destroys the data if it writes; give HOST PORT "
		     "TARGET_NAME randread|randwrite DEPTH SESSIONS MILLISECONDS");

	uint64_t count = parse_number(argv[SESSIONS], 1, MAX_SESSIONS);
	double seconds = (double)parse_number(argv[MILLISECONDS], 1, NUMBER_MAX) / 1e3;

	load.writes = strcmp(argv[PATTERN], "randwrite") == 0;
	load.depth = parse_number(argv[DEPTH], 1, MAX_DEPTH);
	for (uint64_t i = 0; i < count; i++) {
		sessions[i].fd = dial(argv[HOST], argv[PORT]);
		log_in(&sessions[i], argv[TARGET_NAME], i);
		measure_disk(&sessions[i]);
		memset(sessions[i].output, 1, sizeof(sessions[i].output));
	}

	double start = seconds_now();

	while (seconds_now() - start < seconds) {
		for (uint64_t i = 0; i < count; i++) {
			receive_answers(&sessions[i]);
			send_commands(&sessions[i]);
		}
	}
	printf("%.1f\n", (double)load.completed / (seconds_now() - start));
	return EXIT_SUCCESS;
}
