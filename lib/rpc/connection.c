/*
 * One client. A thread of its own, the reader, runs its calls in order, so a slow client costs the
 * others nothing. When a handler has to wait, its thread makes a new one the reader, finishes that
 * one call and ends.
 */
#include "reactor/reactor.h"
#include "rpc/internal.h"

#include <ctype.h>
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define READ_SIZE (16 * (size_t)KW_KIB)

/* A queue of bytes: those from `start` to `end`. */
struct bytes {
	char *data;
	size_t start;
	size_t end;
	size_t capacity;
};

/* What came as one JSON value: a single call, or a batch. */
struct message {
	json_t *calls;
	bool is_batch;
	/* Under the connection's lock. */
	size_t unanswered;
	struct bytes replies;
};

struct connection {
	int fd;
	atomic_uint threads;

	/* The reader's. */
	struct bytes input;
	struct kw_json_framer framer;
	struct message *message; /* Only while some of its calls have not begun. */
	size_t next_call;

	pthread_mutex_t lock;
	struct bytes output;
	bool broken; /* Nothing more can be sent. */
};

static atomic_uint reader_count;
/* The connection of which this thread is the reader. */
static _Thread_local struct connection *reading;

static size_t bytes_length(const struct bytes *bytes)
{
	return bytes->end - bytes->start;
}

static bool bytes_append(struct bytes *bytes, const char *data, size_t length)
{
	if (!bytes->data || bytes->end + length > bytes->capacity) {
		size_t kept = bytes_length(bytes);
		size_t capacity = 2 * (kept + length) + 1;
		char *larger = malloc(capacity);

		if (!larger)
			return false;
		if (bytes->data)
			memcpy(larger, bytes->data + bytes->start, kept);
		free(bytes->data);
		*bytes = (struct bytes){.data = larger, .end = kept, .capacity = capacity};
	}
	memcpy(bytes->data + bytes->end, data, length);
	bytes->end += length;
	return true;
}

static void bytes_consume(struct bytes *bytes, size_t length)
{
	bytes->start += length;
	if (bytes->start == bytes->end) {
		free(bytes->data);
		*bytes = (struct bytes){0};
	}
}

/* Output */

/* With the lock. Closes our direction, so that the client does not wait for what is lost. */
static void give_up_sending(struct connection *connection)
{
	connection->broken = true;
	shutdown(connection->fd, SHUT_WR);
	bytes_consume(&connection->output, bytes_length(&connection->output));
}

/* Sends what the socket takes now, and returns how much is left. */
static size_t flush(struct connection *connection)
{
	struct bytes *output = &connection->output;

	pthread_mutex_lock(&connection->lock);
	if (output->data) {
		ssize_t sent = send(connection->fd, output->data + output->start,
				    bytes_length(output), MSG_NOSIGNAL);

		if (sent >= 0)
			bytes_consume(output, (size_t)sent);
		else if (errno != EAGAIN)
			give_up_sending(connection);
	}
	size_t left = bytes_length(output);

	pthread_mutex_unlock(&connection->lock);
	return left;
}

/* Waits until at most `limit` bytes are unsent. False if the server stops first. */
static bool drain(struct connection *connection, size_t limit)
{
	while (flush(connection) > limit) {
		if (!kw_rpc_poll(connection->fd, POLLOUT))
			return false;
	}
	return true;
}

/* With the lock. NULL text is a reply for which there was no memory. */
static void append(struct connection *connection, struct bytes *bytes, const char *text,
		   size_t length)
{
	if (!connection->broken && (!text || !bytes_append(bytes, text, length)))
		give_up_sending(connection);
}

static void queue_error(struct connection *connection, json_t *id, const struct kw_error *err)
{
	char *reply = kw_rpc_error_reply(id, err);

	pthread_mutex_lock(&connection->lock);
	append(connection, &connection->output, reply, reply ? strlen(reply) : 0);
	append(connection, &connection->output, "\n", 1);
	pthread_mutex_unlock(&connection->lock);
	free(reply);
}

/* The message's last reply sends them all, and frees it. */
static void add_reply(struct connection *connection, struct message *message, const char *reply)
{
	struct bytes *replies = &message->replies;

	pthread_mutex_lock(&connection->lock);
	if (!reply || *reply) {
		if (message->is_batch)
			append(connection, replies, replies->end > 0 ? "," : "[", 1);
		append(connection, replies, reply, reply ? strlen(reply) : 0);
	}
	if (--message->unanswered == 0) {
		const char *ending = message->is_batch ? "]\n" : "\n";

		if (replies->end > 0) {
			append(connection, replies, ending, strlen(ending));
			append(connection, &connection->output, replies->data, replies->end);
		}
		free(replies->data);
		json_decref(message->calls);
		free(message);
	}
	pthread_mutex_unlock(&connection->lock);
}

/* Input */

/* Waits for more input, sending meanwhile. False at its end. */
static bool receive(struct connection *connection)
{
	char data[READ_SIZE];
	ssize_t length;

	do {
		if (!kw_rpc_poll(connection->fd, flush(connection) > 0 ? POLLIN | POLLOUT : POLLIN))
			return false;
		length = recv(connection->fd, data, sizeof(data), 0);
	} while (length < 0 && errno == EAGAIN);
	return length > 0 && bytes_append(&connection->input, data, (size_t)length);
}

/* Receives until the input begins with a request or with what cannot be one. 0 at the end. */
static size_t receive_request(struct connection *connection)
{
	struct bytes *input = &connection->input;
	struct kw_json_framer *framer = &connection->framer;

	*framer = (struct kw_json_framer){0};
	do {
		while (bytes_length(input) > 0 && isspace((unsigned char)input->data[input->start]))
			bytes_consume(input, 1);
		if (bytes_length(input) > 0 &&
		    kw_json_frame(framer, input->data + input->start, bytes_length(input)))
			break;
	} while (framer->length <= KW_RPC_MAX_REQUEST_BYTES && receive(connection));
	return framer->length;
}

/* Sets the error and still returns the value if it can be answered but must not be run. */
static json_t *parse(const char *text, const struct kw_json_framer *framer, struct kw_error *err)
{
	json_error_t error;

	if (framer->length > KW_RPC_MAX_REQUEST_BYTES)
		return kw_rpc_fail(err, KW_RPC_PARSE_ERROR,
				   "Parse error: the request is longer than %zu bytes; send "
				   "smaller batches",
				   KW_RPC_MAX_REQUEST_BYTES);
	if (framer->depth > KW_RPC_MAX_NESTING)
		return kw_rpc_fail(err, KW_RPC_PARSE_ERROR,
				   "Parse error: the request nests deeper than %d levels",
				   KW_RPC_MAX_NESTING);

	json_t *value = kw_json_parse(text, framer->length, JSON_REJECT_DUPLICATES, &error);

	if (!value && json_error_code(&error) == json_error_duplicate_key) {
		kw_error_set(err, KW_RPC_INVALID_PARAMS, "%s: %s; give each name once",
			     KW_RPC_BAD_PARAMS_TEXT, error.text);
		value = kw_json_parse(text, framer->length, 0, &error);
	}
	if (!value)
		return kw_rpc_fail(err, KW_RPC_PARSE_ERROR,
				   "Parse error: line %d, column %d of the request: %s", error.line,
				   error.column, error.text);
	if (json_is_array(value) &&
	    (json_array_size(value) == 0 || json_array_size(value) > KW_RPC_MAX_BATCH_CALLS))
		kw_error_set(err, KW_RPC_INVALID_REQUEST,
			     "Invalid request: the batch has %zu calls, but must have 1 to %d",
			     json_array_size(value), KW_RPC_MAX_BATCH_CALLS);
	return value;
}

/* Steals `value`. */
static bool begin_message(struct connection *connection, json_t *value)
{
	struct message *message = calloc(1, sizeof(*message));

	if (!message) {
		json_decref(value);
		return false;
	}
	message->calls = value;
	message->is_batch = json_is_array(value);
	message->unanswered = message->is_batch ? json_array_size(value) : 1;
	connection->message = message;
	connection->next_call = 0;
	return true;
}

/* False if the connection should end. */
static bool read_message(struct connection *connection)
{
	struct bytes *input = &connection->input;
	struct kw_error err = {0};

	if (!drain(connection, KW_RPC_MAX_BACKLOG_BYTES) || receive_request(connection) == 0 ||
	    kw_rpc_is_stopping())
		return false;

	json_t *value = parse(input->data + input->start, &connection->framer, &err);

	bytes_consume(input, connection->framer.length);
	if (err.code == 0)
		return begin_message(connection, value);
	queue_error(connection, kw_rpc_request_id(value), &err);
	json_decref(value);
	return err.code != KW_RPC_PARSE_ERROR;
}

/* Calls */

static char *answer(struct connection *connection, struct message *message, json_t *request)
{
	struct kw_error err;

	pthread_mutex_lock(&connection->lock);
	bool has_room = message->replies.end < KW_RPC_MAX_BATCH_REPLY_BYTES;

	pthread_mutex_unlock(&connection->lock);
	if (has_room)
		return kw_rpc_answer(request);
	kw_error_set(&err, KW_RPC_INTERNAL_ERROR,
		     "Not run: the batch's replies exceed %zu bytes; send smaller batches",
		     KW_RPC_MAX_BATCH_REPLY_BYTES);
	return kw_rpc_error_reply(kw_rpc_request_id(request), &err);
}

static void run_next_call(struct connection *connection)
{
	struct message *message = connection->message;
	json_t *request = message->calls;

	if (message->is_batch)
		request = json_array_get(message->calls, connection->next_call++);
	if (connection->next_call == json_array_size(message->calls))
		connection->message = NULL;

	char *reply = answer(connection, message, request);

	add_reply(connection, message, reply);
	free(reply);
}

static void destroy(struct connection *connection)
{
	pthread_mutex_destroy(&connection->lock);
	free(connection->input.data);
	free(connection->output.data);
	free(connection);
}

static void *serve(void *arg)
{
	struct connection *connection = arg;

	kw_log_exempt_thread();
	reading = connection;
	while (connection->message || read_message(connection)) {
		if (connection->message)
			run_next_call(connection);
		/* A call that waited has left the reading to another thread. */
		if (!reading)
			break;
	}
	drain(connection, 0);
	if (reading)
		reader_count--;
	if (--connection->threads == 0) {
		close(connection->fd);
		destroy(connection);
	}
	kw_rpc_thread_end();
	return NULL;
}

int kw_rpc_connection_start(int fd)
{
	struct connection *connection = calloc(1, sizeof(*connection));

	if (!connection)
		return -ENOMEM;
	connection->fd = fd;
	connection->threads = 1;
	pthread_mutex_init(&connection->lock, NULL);
	reader_count++;

	int status = kw_rpc_thread_start(serve, connection);

	if (status != 0) {
		reader_count--;
		destroy(connection);
	}
	return status;
}

unsigned int kw_rpc_connection_count(void)
{
	return reader_count;
}

int kw_rpc_client_socket(void)
{
	/* Not for a call of a batch, whose other calls would never be answered. */
	return reading && !reading->message ? reading->fd : -1;
}

void kw_rpc_take_connection(void)
{
	reading = NULL;
	reader_count--;
}

/* Waiting */

static void hand_over_reading(void)
{
	if (!reading)
		return;
	reading->threads++;
	if (kw_rpc_thread_start(serve, reading) == 0)
		reading = NULL;
	else
		reading->threads--;
}

void kw_rpc_begin_wait(void)
{
	hand_over_reading();
	kw_control_unlock();
}

void kw_rpc_end_wait(void)
{
	kw_control_lock();
}

struct condition {
	bool (*done)(void *arg);
	void *arg;
	bool met;
};

static bool is_met_or_stopping(void *arg)
{
	struct condition *condition = arg;

	condition->met = condition->done(condition->arg);
	return condition->met || kw_rpc_is_stopping();
}

bool kw_rpc_wait(bool (*done)(void *arg), void *arg, uint32_t timeout_ms)
{
	struct condition condition = {.done = done, .arg = arg};

	if (done(arg))
		return true;
	hand_over_reading();
	kw_control_wait(is_met_or_stopping, &condition, timeout_ms);
	return condition.met;
}
