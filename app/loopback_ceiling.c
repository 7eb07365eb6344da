/* Two pinned processes exchange requests and replies over loopback TCP, with no protocol. */
#include "load_tool.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* With much larger batches the two ends would take turns. */
#define BATCH_BYTES ((size_t)128 * 1024)

enum {
	HOST_CORE = 1,
	TARGET_CORE,
	REQUEST_BYTES,
	REPLY_BYTES,
	DEPTH,
	MILLISECONDS,
	ARGUMENTS
};

struct end {
	int fd;
	uint64_t in_size;
	uint64_t out_size;
	uint64_t head_start; /* Messages that may be sent before any has arrived. */
	uint64_t received;
	uint64_t sent;
};

static char buffer[BATCH_BYTES];

static void pin(uint64_t core)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(core, &set);
	if (sched_setaffinity(0, sizeof(set), &set) < 0)
		err(EXIT_FAILURE, "cannot run on core %d", (int)core);
}

static void connect_pair(struct end *host, struct end *target)
{
	struct sockaddr_in in = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
	struct sockaddr *address = (struct sockaddr *)&in;
	socklen_t size = sizeof(in);
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	int on = 1;

	if (listener < 0 || bind(listener, address, size) < 0 || listen(listener, 1) < 0 ||
	    getsockname(listener, address, &size) < 0)
		err(EXIT_FAILURE, "cannot listen on loopback");
	host->fd = socket(AF_INET, SOCK_STREAM, 0);
	if (host->fd < 0 || connect(host->fd, address, size) < 0)
		err(EXIT_FAILURE, "cannot connect over loopback");
	target->fd = accept(listener, NULL, NULL);
	if (target->fd < 0 || setsockopt(host->fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) < 0 ||
	    setsockopt(target->fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) < 0)
		err(EXIT_FAILURE, "cannot set up the connection");
	close(listener);
}

/* Sends one message for each that has arrived. Returns -1 once the other end has gone. */
static int exchange(struct end *end)
{
	ssize_t count = recv(end->fd, buffer, BATCH_BYTES, MSG_DONTWAIT);

	if (count == 0 || (count < 0 && errno != EAGAIN))
		return -1;
	if (count > 0)
		end->received += count;

	uint64_t due = (end->received / end->in_size + end->head_start) * end->out_size - end->sent;
	if (due == 0)
		return 0;
	count = send(end->fd, buffer, due < BATCH_BYTES ? due : BATCH_BYTES,
		     MSG_DONTWAIT | MSG_NOSIGNAL);
	if (count < 0)
		return errno == EAGAIN ? 0 : -1;
	end->sent += count;
	return 0;
}

int main(int argc, char **argv)
{
	if (argc != ARGUMENTS)
		errx(EXIT_USAGE, "prints exchanges a second; give HOST_CORE TARGET_CORE "
				 "REQUEST_BYTES REPLY_BYTES DEPTH MILLISECONDS");

	struct end host = {.in_size = parse_number(argv[REPLY_BYTES], 1, NUMBER_MAX),
			   .out_size = parse_number(argv[REQUEST_BYTES], 1, NUMBER_MAX),
			   .head_start = parse_number(argv[DEPTH], 1, NUMBER_MAX)};
	struct end target = {.in_size = host.out_size, .out_size = host.in_size};
	double seconds = (double)parse_number(argv[MILLISECONDS], 1, NUMBER_MAX) / 1e3;
	uint64_t host_core = parse_number(argv[HOST_CORE], 0, NUMBER_MAX);

	memset(buffer, 1, sizeof(buffer));
	connect_pair(&host, &target);
	pin(parse_number(argv[TARGET_CORE], 0, NUMBER_MAX));
	pid_t child = fork();
	if (child < 0)
		err(EXIT_FAILURE, "cannot start the second process");
	if (child == 0) {
		close(host.fd);
		while (exchange(&target) == 0)
			continue;
		_exit(EXIT_SUCCESS);
	}
	close(target.fd);
	pin(host_core);

	double start = seconds_now();
	while (seconds_now() - start < seconds || host.received < host.in_size) {
		if (exchange(&host) < 0)
			errx(EXIT_FAILURE, "the second process ended early");
	}
	uint64_t exchanges = host.received / host.in_size;
	printf("%.1f\n", (double)exchanges / (seconds_now() - start));
	close(host.fd);
	waitpid(child, NULL, 0);
	return EXIT_SUCCESS;
}
