/*
 * An input is what a client sends on its connection. One that does not begin as a request does is
 * also the text of a parameter.
 */
#include "config/config.h"
#include "control/control.h"
#include "reactor/reactor.h"
#include "rpc/internal.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	struct kw_reactor_options options = {0};
	struct kw_error err;
	int cpu = sched_getcpu();

	control_prepare();
	/* Real threads, since the server has its own. */
	CPU_SET(cpu, &options.cpus);
	require_success(kw_reactors_start(&options, &err) == 0, &err);
	require_success(kw_config_load(NULL, &(struct kw_config_options){0}, &err) == 0, &err);
	confine_clients();
	return 0;
}

/* Where the first request ends does not depend on how its bytes arrive. */
static void check_framing(const char *text, size_t size)
{
	struct kw_json_framer whole = {0};
	struct kw_json_framer trickled = {0};
	bool has_ended = false;

	for (size_t available = 1; !has_ended && available <= size; available++)
		has_ended = kw_json_frame(&trickled, text, available);
	fuzz_require(kw_json_frame(&whole, text, size) == has_ended);
	fuzz_require(whole.length == trickled.length);
}

/* Sends it all, and takes what comes until the server has closed the connection. */
static void converse(struct fuzz_input input, FILE *replies)
{
	char piece[4096];
	ssize_t length;
	int ends[2];

	fuzz_require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
	fuzz_require(kw_rpc_connection_start(ends[1]) == 0);
	do {
		length = input.size > 0 ? send(ends[0], input.data, input.size, MSG_NOSIGNAL) : 0;
		if (length > 0)
			input = (struct fuzz_input){input.data + length, input.size - length};
		if (input.size == 0)
			shutdown(ends[0], SHUT_WR);
		poll(&(struct pollfd){ends[0], input.size > 0 ? POLLIN | POLLOUT : POLLIN}, 1, -1);
		length = recv(ends[0], piece, sizeof(piece), 0);
		if (length > 0)
			fwrite(piece, 1, length, replies);
	} while (length > 0 || (length < 0 && errno == EAGAIN));
	close(ends[0]);
}

static void check_reply(json_t *reply)
{
	json_t *error = json_object_get(reply, "error");

	fuzz_require(json_object_size(reply) == 3 && json_object_get(reply, "id"));
	if (json_object_get(reply, "result"))
		return;
	fuzz_require(json_integer_value(json_object_get(error, "code")) < 0);
	fuzz_require(json_string_length(json_object_get(error, "message")) > 0);
}

/* A batch's are listed one by one. */
static json_t *read_replies(char *text)
{
	json_t *replies = json_array();
	json_error_t error;

	for (char *end; (end = strchr(text, '\n')); text = end + 1) {
		json_t *line = kw_json_parse(text, end - text, JSON_REJECT_DUPLICATES, &error);

		fuzz_require(line);
		if (json_array_extend(replies, line) != 0)
			json_array_append(replies, line);
		json_decref(line);
	}
	fuzz_require(*text == '\0');
	return replies;
}

static bool has_id(json_t *reply, json_t *id)
{
	return json_equal(json_object_get(reply, "id"), id);
}

/* Each call with an ID is answered once, unless the whole message is refused. */
static void check_ids(json_t *message, json_t *replies)
{
	json_t *calls = json_is_array(message) ? json_incref(message) : json_pack("[O]", message);
	json_t *call;
	size_t index;

	json_array_foreach(calls, index, call) {
		json_t *id = kw_rpc_request_id(call);
		size_t at = 0;

		if (!id)
			continue;
		while (at < json_array_size(replies) && !has_id(json_array_get(replies, at), id))
			at++;
		fuzz_require(json_array_remove(replies, at) == 0);
	}
	json_array_foreach(replies, index, call)
		fuzz_require(has_id(call, json_null()));
	json_decref(calls);
}

static bool is_unparsed(json_t *reply)
{
	json_t *code = json_object_get(json_object_get(reply, "error"), "code");

	return json_integer_value(code) == KW_RPC_PARSE_ERROR;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	json_error_t error;
	json_t *reply;
	size_t index;
	size_t length;
	char *text;
	FILE *out = open_memstream(&text, &length);

	if (size > 0 && data[0] != '{')
		check_texts(data, size);
	check_framing((const char *)data, size);
	converse((struct fuzz_input){data, size}, out);
	fuzz_require(fclose(out) == 0 && strlen(text) == length);

	json_t *replies = read_replies(text);
	json_t *message = kw_json_parse((const char *)data, size, JSON_REJECT_DUPLICATES, &error);

	json_array_foreach(replies, index, reply)
		check_reply(reply);
	if (message && !is_unparsed(json_array_get(replies, 0)))
		check_ids(message, replies);
	check_and_undo_calls();
	json_decref(message);
	json_decref(replies);
	free(text);
	return 0;
}
