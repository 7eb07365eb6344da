/* What the files of this folder share. */
#pragma once

#include "rpc/rpc.h"

#define KW_RPC_MAX_CONNECTIONS 256
#define KW_RPC_MAX_REQUEST_BYTES ((size_t)KW_MIB)
#define KW_RPC_MAX_NESTING 32
/* A client with this much unread is not read from until it catches up. */
#define KW_RPC_MAX_BACKLOG_BYTES (4 * (size_t)KW_MIB)
/* Once a batch's replies are this long, the rest of its calls are refused. */
#define KW_RPC_MAX_BATCH_REPLY_BYTES (32 * (size_t)KW_MIB)
#define KW_RPC_MAX_BATCH_CALLS 16384
/* With this many threads, a call that waits is no longer overtaken. */
#define KW_RPC_MAX_THREADS 1024

#define KW_RPC_BAD_PARAMS_TEXT "Invalid parameters"

/* json.c */

/* False unless it is a whole number from 0 to 2^64-1. */
bool kw_json_get_uint(const json_t *value, uint64_t *number);

/* Finds where each request ends in a stream. Zero it before each request. */
struct kw_json_framer {
	size_t length; /* Scanned so far. */
	unsigned int depth;
	bool in_string;
	bool escaped;
};

/* True once the first `length` bytes are a whole value, are none at all, or nest too deeply. */
bool kw_json_frame(struct kw_json_framer *framer, const char *text, size_t available);

/* registry.c */

/* Steps through a list separated by blanks or commas, which may be NULL. Returns 0 at its end. */
size_t kw_next_word(const char **cursor, const char **word);
/* NULL past the last one. */
const struct kw_rpc_method *kw_rpc_method_at(size_t index);
bool kw_rpc_is_allowed(const struct kw_rpc_method *method);
bool kw_rpc_is_callable_now(const struct kw_rpc_method *method);
/* For a client, to whom only the allowed methods exist. */
const struct kw_rpc_method *kw_rpc_obtain_for_client(const char *name, struct kw_error *err);
json_t *kw_rpc_call_for_client(const char *name, json_t *params, struct kw_error *err);

/* decode.c */

struct kw_args {
	const struct kw_rpc_method *method;
	json_t *given;
	json_t *defaults; /* By dotted name. */
};

/* Release the arguments whether or not this succeeds. */
int kw_args_decode(struct kw_args *args, const struct kw_rpc_method *method, json_t *params,
		   struct kw_error *err);
void kw_args_release(struct kw_args *args);
/* A new reference, or NULL if it has none. */
json_t *kw_param_default(const struct kw_rpc_param *param);

/* request.c. Replies are allocated text with no newline; NULL means that memory ran out. */

/* Borrowed; NULL if it has no valid one. */
json_t *kw_rpc_request_id(json_t *request);
char *kw_rpc_error_reply(json_t *id, const struct kw_error *err);
/* Runs one request, without the control lock. The reply is empty if none is due. */
char *kw_rpc_answer(json_t *request);

/* connection.c */

/* Serves the descriptor on a new thread, which closes it. Returns 0 or -errno. */
int kw_rpc_connection_start(int fd);
unsigned int kw_rpc_connection_count(void);

/* server.c */

/* Starts a thread that kw_rpc_stop() will wait for. Returns 0 or -errno. */
int kw_rpc_thread_start(void *(*run)(void *), void *arg);
/* The last thing that such a thread does. */
void kw_rpc_thread_end(void);
/* Waits for the events and returns those that came, or 0 once the server stops. */
int kw_rpc_poll(int fd, short events);
/* While paused, new clients wait in the socket's backlog. */
void kw_rpc_pause_accepting(bool paused);
