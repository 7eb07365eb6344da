/*
 * JSON-RPC methods. Each is described once, beside its code; the decoder, rpc.py's command line
 * and the reference page all follow from the description.
 */
#pragma once

#include "util/util.h"

#include <jansson.h>

enum kw_rpc_code {
	KW_RPC_WRONG_STATE = -1,
	KW_RPC_PARSE_ERROR = -32700,
	KW_RPC_INVALID_REQUEST = -32600,
	KW_RPC_METHOD_NOT_FOUND = -32601,
	KW_RPC_INVALID_PARAMS = -32602,
	KW_RPC_INTERNAL_ERROR = -32603,
};

/*
 * Jansson's integers end at 2^63-1 and the protocol's at 2^64-1. These functions carry the larger
 * ones exactly, in a form that only they and the decoder understand.
 */
json_t *kw_json_uint(uint64_t value);
/* json_loadb(). */
json_t *kw_json_parse(const char *text, size_t length, size_t flags, json_error_t *error);
/* json_dumps(). */
char *kw_json_dump(const json_t *value, size_t flags);
/* json_string_value(), which would take such an integer for an empty string. */
const char *kw_json_text(const json_t *value);
/* An error's message as a string, whatever its bytes. */
json_t *kw_json_message(const struct kw_error *err);

enum kw_param_type {
	KW_PARAM_STRING,
	KW_PARAM_BOOL,
	KW_PARAM_UINT,
	KW_PARAM_INT,
	KW_PARAM_UUID,
	KW_PARAM_STRINGS,    /* An array; a comma list on the command line. */
	KW_PARAM_STRING_MAP, /* An object of strings; a repeated KEY=VALUE flag. */
	KW_PARAM_OBJECT,     /* Its `members` appear on the command line as the method's own. */
	KW_PARAM_UINTS,	     /* An array, like KW_PARAM_STRINGS. */
	/* An array of objects with `members`; "1:a 2:b" on the command line, in their order. */
	KW_PARAM_OBJECTS,
};

enum kw_param_use {
	KW_PARAM_USED,
	KW_PARAM_IGNORED,     /* Tuning that means nothing here: accepted, and documented so. */
	KW_PARAM_UNSUPPORTED, /* A feature we lack: refused by name unless at its default. */
};

/* Tables of these end with an entry that has no name. */
struct kw_rpc_param {
	const char *name;
	enum kw_param_type type;
	/*
	 * Its forms on rpc.py's command line, separated by blanks: "#1" is the first positional,
	 * "-b" a short flag, "--size" a long flag in place of the one that follows from the name,
	 * "!-o" or "!--no-x" a flag that sends false, "mib" a size given in MiB and sent in blocks,
	 * "nqn" a name for which `discovery` may stand, "named" objects written as
	 * "key:1 other:a,key:2", and "wire" no form at all.
	 */
	const char *cli;
	const char *help;
	bool required;
	const char *fallback; /* The default, as JSON text. Without one: false, 0 or NULL. */
	/* Bounds on a number or a string's length. 0 sets none. An INT's `min` may be negative. */
	uint64_t min;
	uint64_t max;
	/* Separated by blanks. Any case matches, and is given this spelling. */
	const char *choices;
	const struct kw_rpc_param *members;
	enum kw_param_use use;
	bool is_secret; /* No error quotes it, or any part of it. */
};

/* clang-format off */
#define KW_IGNORED(name, type, cli, help) \
	{name, KW_PARAM_##type, cli, help, .use = KW_PARAM_IGNORED}
#define KW_LACKING(name, type, cli, help) \
	{name, KW_PARAM_##type, cli, help, .use = KW_PARAM_UNSUPPORTED}
/* clang-format on */

/* A method's parameters, already checked against its description. */
struct kw_args;

/* A member of an object is "object.member". Asking for an undescribed name is a bug, and aborts. */
bool kw_arg_given(const struct kw_args *args, const char *name);
const char *kw_arg_string(const struct kw_args *args, const char *name);
bool kw_arg_bool(const struct kw_args *args, const char *name);
uint64_t kw_arg_uint(const struct kw_args *args, const char *name);
int64_t kw_arg_int(const struct kw_args *args, const char *name);
/* False, leaving `uuid` alone, if it was not given or is all zeros. */
bool kw_arg_uuid(const struct kw_args *args, const char *name, uint8_t uuid[16]);
/* Borrowed; NULL if it was not given and has no default. */
json_t *kw_arg_json(const struct kw_args *args, const char *name);
/* A new object with the parameters as given, for recording. */
json_t *kw_args_copy(const struct kw_args *args);

enum kw_rpc_state {
	KW_RPC_RUNTIME,
	KW_RPC_STARTUP,
	KW_RPC_ANY_STATE,
};

/* How rpc.py prints the result. */
enum kw_rpc_output {
	KW_PRINT_NOTHING,
	KW_PRINT_JSON,
	KW_PRINT_STRING,
	KW_PRINT_LIST,
};

struct kw_rpc_method {
	const char *name;
	const char *aliases;	    /* Separated by blanks. */
	const char *hidden_aliases; /* They work, but are neither listed nor documented. */
	const char *help;
	const char *result; /* Described for the reference; NULL means `true`. */
	const struct kw_rpc_param *params;
	enum kw_rpc_state state;
	enum kw_rpc_output output;
	bool is_read_only;   /* It changes nothing that is saved, so it runs on a full disk too. */
	int bad_params_code; /* If parameters cannot be decoded; 0 is KW_RPC_INVALID_PARAMS. */
	/*
	 * Runs with the control lock. Returns a new reference, or NULL with `err` set and nothing
	 * changed. A message gets the text that clients match on ("Invalid parameters", or the
	 * errno's) put in front of it, so it only needs to give field, value, cause and remedy.
	 */
	json_t *(*handler)(const struct kw_args *args, struct kw_error *err);
};

/* For handlers: fills in the error, and is NULL. */
#define kw_rpc_fail(err, code, ...) (kw_error_set(err, code, __VA_ARGS__), (json_t *)NULL)

void kw_rpc_register(const struct kw_rpc_method *methods, size_t count);
/* How many more can be registered. */
size_t kw_rpc_room(void);
const struct kw_rpc_method *kw_args_method(const struct kw_args *args);
/* Asked for a method that does not exist. It registers it, does nothing, or says why it cannot. */
void kw_rpc_set_supplier(int (*supply)(const char *name, struct kw_error *err));
/* With the control lock: clients' calls go through `call`, in place of kw_rpc_call_locked(). */
void kw_rpc_set_client_caller(json_t *(*call)(const struct kw_rpc_method *method, json_t *params,
					      struct kw_error *err));

#define KW_RPC_REGISTER(methods)                                          \
	__attribute__((constructor)) static void register_##methods(void) \
	{                                                                 \
		kw_rpc_register(methods, KW_COUNT_OF(methods));           \
	}

/*
 * A handler calls these in place of kw_control_unlock() and kw_control_lock() around a wait for a
 * peer or a device, and the first also before a long kw_control_wait(), through kw_rpc_wait().
 * Later requests on the same connection may then overtake this one.
 */
void kw_rpc_begin_wait(void);
void kw_rpc_end_wait(void);
/* kw_control_wait() for handlers. It also gives up when the server stops. */
bool kw_rpc_wait(bool (*done)(void *arg), void *arg, uint32_t timeout_ms);
/* A handler that waits in another way must give up then too. */
bool kw_rpc_is_stopping(void);

/* For a handler that goes on in another protocol. */

/* The socket on which the call came, or -1. */
int kw_rpc_client_socket(void);
/* No further request is read from it. It is closed some time after the handler returns. */
void kw_rpc_take_connection(void);
/*
 * Waits for the other clients' calls to end. Until kw_rpc_admit_others(), new clients then wait to
 * be accepted, and calls of the present ones are refused.
 */
int kw_rpc_exclude_others(uint32_t timeout_ms, struct kw_error *err);
void kw_rpc_admit_others(void);

/* Calls a method as a client would. Takes the control lock itself, and borrows `params`. */
json_t *kw_rpc_call(const char *name, json_t *params, struct kw_error *err);

/* By name or alias; NULL if there is no such method. */
const struct kw_rpc_method *kw_rpc_find(const char *name);
/* The same, with the control lock, but it asks the supplier too and explains a failure. */
const struct kw_rpc_method *kw_rpc_obtain(const char *name, struct kw_error *err);
/* Checks a call's parameters against the method's description, without running it. */
int kw_rpc_check(const struct kw_rpc_method *method, json_t *params, struct kw_error *err);
/* kw_rpc_call() for a caller that holds the control lock already. */
json_t *kw_rpc_call_locked(const char *name, json_t *params, struct kw_error *err);

/* The process begins in STARTUP and leaves it once. Both need the control lock. */
bool kw_rpc_in_startup(void);
void kw_rpc_enter_runtime(void);

/* The server (without the control lock) */

/* Takes the socket, and fails if another process has it. Clients wait until kw_rpc_serve(). */
int kw_rpc_listen(const char *address, struct kw_error *err);
int kw_rpc_serve(struct kw_error *err);
/* Before serving: lets clients call and list only these methods. Keeps the comma list. */
void kw_rpc_allow_only(const char *names);
/*
 * Ends every connection and removes the socket. False if, after a bounded time, a handler is still
 * at work: the process should then exit without stopping the reactors under it.
 */
bool kw_rpc_stop(void);
