/* The JSON-RPC envelope: one request in, one reply out. */
#include "reactor/reactor.h"
#include "rpc/internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define LATE_CALL_MS 50

static KW_LOG_FLAG(rpc_log, "rpc");

/* Clients' calls that have begun and not ended. Guarded by the control lock. */
static unsigned int running_calls;
static bool is_excluding;

/* Steals `content`. */
static char *format_reply(json_t *id, const char *kind, json_t *content)
{
	json_t *reply = json_pack("{s:s, s:O?, s:o}", "jsonrpc", "2.0", "id", id, kind, content);
	char *text = kw_json_dump(reply, JSON_COMPACT);

	json_decref(reply);
	return text;
}

/* A message may quote a file's bytes, or have been cut in the middle of a character. */
json_t *kw_json_message(const struct kw_error *err)
{
	json_t *message = json_string(err->message);
	struct kw_error ascii = *err;

	if (message)
		return message;
	for (char *c = ascii.message; *c; c++) {
		if (*c & 0x80)
			*c = '?';
	}
	return json_string(ascii.message);
}

char *kw_rpc_error_reply(json_t *id, const struct kw_error *err)
{
	json_t *error = json_pack("{s:i, s:o}", "code", err->code, "message", kw_json_message(err));

	return format_reply(id, "error", error);
}

json_t *kw_rpc_request_id(json_t *request)
{
	json_t *id = json_object_get(request, "id");

	return json_is_string(id) || json_is_number(id) ? id : NULL;
}

static int check_envelope(json_t *request, struct kw_error *err)
{
	const char *version = "2.0";
	const char *method;
	json_t *params = NULL;
	json_t *id = NULL;
	json_error_t error;

	if (json_unpack_ex(request, &error, JSON_STRICT, "{s?s, s:s, s?o, s?o}", "jsonrpc",
			   &version, "method", &method, "params", &params, "id", &id) != 0)
		return kw_fail(
			err, KW_RPC_INVALID_REQUEST,
			"Invalid request: %s; send an object with the string \"method\", and "
			"at most \"jsonrpc\":\"2.0\", \"params\" and \"id\"",
			error.text);
	if (strcmp(version, "2.0") != 0)
		return kw_fail(err, KW_RPC_INVALID_REQUEST,
			       "Invalid request: jsonrpc is \"%.20s\", but must be \"2.0\"",
			       version);
	if (id && !json_is_null(id) && !kw_rpc_request_id(request))
		return kw_fail(err, KW_RPC_INVALID_REQUEST,
			       "Invalid request: id must be a string or a number");
	if (params && !json_is_null(params) && !json_is_object(params) && !json_is_array(params))
		return kw_fail(err, KW_RPC_INVALID_REQUEST,
			       "Invalid request: params must be an object of named parameters");
	return 0;
}

static bool is_only_client(void *arg)
{
	return kw_rpc_connection_count() == 0;
}

static bool is_alone(void *arg)
{
	return running_calls == 1;
}

int kw_rpc_exclude_others(uint32_t timeout_ms, struct kw_error *err)
{
	kw_rpc_pause_accepting(true);
	/* Clients that were accepted just now get a moment to make their call. */
	kw_control_wait(is_only_client, NULL, LATE_CALL_MS);
	is_excluding = true;
	if (kw_control_wait(is_alone, NULL, timeout_ms))
		return 0;
	kw_rpc_admit_others();
	return kw_fail(
		err, -EBUSY,
		"another call is waiting for a peer or a device; try again when it has ended");
}

void kw_rpc_admit_others(void)
{
	is_excluding = false;
	kw_rpc_pause_accepting(false);
}

static json_t *run(const char *method, json_t *params, struct kw_error *err)
{
	if (kw_rpc_is_stopping())
		return kw_rpc_fail(err, KW_RPC_INTERNAL_ERROR, "The target is shutting down");
	if (is_excluding)
		return kw_rpc_fail(
			err, -EAGAIN,
			"%s: not run, because the target is being upgraded; connect and call again",
			kw_strerror(EAGAIN));
	running_calls++;

	json_t *result = kw_rpc_call_for_client(method, params, err);

	running_calls--;
	return result;
}

char *kw_rpc_answer(json_t *request)
{
	json_t *id = kw_rpc_request_id(request);
	struct kw_error err;

	if (check_envelope(request, &err) != 0)
		return kw_rpc_error_reply(id, &err);

	const char *method = json_string_value(json_object_get(request, "method"));

	kw_control_lock();

	json_t *result = run(method, json_object_get(request, "params"), &err);
	/* Still under the lock, because a result may share values with the live configuration. */
	char *reply = result ? format_reply(id, "result", result) : kw_rpc_error_reply(id, &err);

	kw_control_unlock();
	/* Parameters are not logged, because some are secrets. */
	kw_debug(rpc_log, "RPC %s: code %d", method, result ? 0 : err.code);
	if (reply && result && !id)
		reply[0] = '\0';
	return reply;
}
