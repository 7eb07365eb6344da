/* The methods that exist, the state that admits them, and calling one. */
#include "reactor/reactor.h"
#include "rpc/internal.h"
#include "util/json.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_METHODS 1024
#define MAX_ERRNO 4095

static const struct kw_rpc_method *registered[MAX_METHODS];
static size_t method_count;
static const char *allowed_names; /* NULL allows all. */
static bool in_runtime;
static int (*supplier)(const char *name, struct kw_error *err);
static json_t *(*client_caller)(const struct kw_rpc_method *method, json_t *params,
				struct kw_error *err);

size_t kw_next_word(const char **cursor, const char **word)
{
	if (!*cursor)
		return 0;
	*word = *cursor + strspn(*cursor, " ,");
	size_t length = strcspn(*word, " ,");

	*cursor = *word + length;
	return length;
}

static bool has_word(const char *list, const char *wanted, size_t wanted_length)
{
	const char *word;
	size_t length;

	while ((length = kw_next_word(&list, &word)) > 0) {
		if (length == wanted_length && memcmp(word, wanted, length) == 0)
			return true;
	}
	return false;
}

static const struct kw_rpc_method *find_word(const char *name, size_t length)
{
	for (size_t i = 0; i < method_count; i++) {
		const struct kw_rpc_method *method = registered[i];

		if (has_word(method->name, name, length) ||
		    has_word(method->aliases, name, length) ||
		    has_word(method->hidden_aliases, name, length))
			return method;
	}
	return NULL;
}

const struct kw_rpc_method *kw_rpc_find(const char *name)
{
	return find_word(name, strlen(name));
}

const struct kw_rpc_method *kw_rpc_method_at(size_t index)
{
	return index < method_count ? registered[index] : NULL;
}

void kw_rpc_register(const struct kw_rpc_method *methods, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		if (method_count == MAX_METHODS || kw_rpc_find(methods[i].name))
			kw_log(KW_LOG_ERROR, "RPC method %s is left out: %s", methods[i].name,
			       method_count == MAX_METHODS ? "too many" : "its name is taken");
		else
			registered[method_count++] = &methods[i];
	}
}

size_t kw_rpc_room(void)
{
	return MAX_METHODS - method_count;
}

void kw_rpc_set_supplier(int (*supply)(const char *name, struct kw_error *err))
{
	supplier = supply;
}

const struct kw_rpc_method *kw_rpc_obtain(const char *name, struct kw_error *err)
{
	const struct kw_rpc_method *method = kw_rpc_find(name);

	if (method || supplier(name, err) != 0)
		return method;
	method = kw_rpc_find(name);
	if (!method)
		kw_error_set(
			err, KW_RPC_METHOD_NOT_FOUND,
			"Method not found: Keelway has no '%.200s'; correct it or remove it, or "
			"if it is a plugin's, load that with --plugin (in fio, plugins=)",
			name);
	return method;
}

void kw_rpc_allow_only(const char *names)
{
	const char *cursor = names;
	const char *word;
	size_t length;

	kw_control_lock();
	while ((length = kw_next_word(&cursor, &word)) > 0) {
		struct kw_error err;
		char name[256];

		snprintf(name, sizeof(name), "%.*s", (int)length, word);
		if (!kw_rpc_obtain(name, &err))
			kw_log(KW_LOG_WARNING, "The allowed RPC method '%s' does not exist", name);
	}
	allowed_names = names;
	kw_control_unlock();
}

bool kw_rpc_is_allowed(const struct kw_rpc_method *method)
{
	const char *cursor = allowed_names;
	const char *word;
	size_t length;

	while ((length = kw_next_word(&cursor, &word)) > 0) {
		if (find_word(word, length) == method)
			return true;
	}
	return !allowed_names;
}

bool kw_rpc_in_startup(void)
{
	return !in_runtime;
}

void kw_rpc_enter_runtime(void)
{
	in_runtime = true;
}

bool kw_rpc_is_callable_now(const struct kw_rpc_method *method)
{
	return method->state != (in_runtime ? KW_RPC_STARTUP : KW_RPC_RUNTIME);
}

static json_t *refuse_state(const struct kw_rpc_method *method, struct kw_error *err)
{
	if (in_runtime)
		return kw_rpc_fail(err, KW_RPC_WRONG_STATE,
				   "Method may only be called before framework is initialized: put "
				   "%s in the configuration file, or start with --wait-for-rpc",
				   method->name);
	return kw_rpc_fail(err, KW_RPC_WRONG_STATE,
			   "Method may only be called after framework is initialized: call "
			   "framework_start_init before %s",
			   method->name);
}

/* Clients tell failures apart by these texts as well as by the code. */
static void add_matched_text(struct kw_error *err)
{
	const char *text = NULL;

	if (err->code == KW_RPC_INVALID_PARAMS)
		text = KW_RPC_BAD_PARAMS_TEXT;
	else if (err->code < 0 && err->code >= -MAX_ERRNO)
		text = kw_strerror(err->code);
	if (text && strncmp(err->message, text, strlen(text)) != 0)
		kw_error_prefix(err, "%s", text);
}

static json_t *run_handler(const struct kw_rpc_method *method, const struct kw_args *args,
			   struct kw_error *err)
{
	/* This stands if the handler fails only to allocate its result. */
	kw_error_set(err, -ENOMEM, "%s could not build its result", method->name);
	json_t *result = method->handler(args, err);

	if (result && method->is_read_only && kw_json_ran_out()) {
		json_decref(result);
		result = kw_rpc_fail(err, -ENOMEM, "%s could not build its result", method->name);
	}
	if (!result)
		add_matched_text(err);
	return result;
}

json_t *kw_rpc_call_locked(const char *name, json_t *params, struct kw_error *err)
{
	const struct kw_rpc_method *method = kw_rpc_obtain(name, err);
	struct kw_args args;
	json_t *result = NULL;

	if (!method)
		return NULL;
	if (!kw_rpc_is_callable_now(method))
		return refuse_state(method, err);
	kw_json_forget_failures();

	int status = kw_args_decode(&args, method, params, err);

	if (kw_json_ran_out())
		kw_error_set(err, -ENOMEM, "%s: %s was not run", kw_strerror(ENOMEM), method->name);
	else if (status == 0)
		result = run_handler(method, &args, err);
	kw_args_release(&args);
	return result;
}

const struct kw_rpc_method *kw_rpc_obtain_for_client(const char *name, struct kw_error *err)
{
	if (!allowed_names)
		return kw_rpc_obtain(name, err);

	/* What the list needs has been supplied, and a client may ask for no more. */
	const struct kw_rpc_method *method = kw_rpc_find(name);

	if (method && kw_rpc_is_allowed(method))
		return method;
	kw_error_set(err, KW_RPC_METHOD_NOT_FOUND,
		     "Method not found: %.200s is not in the target's --rpcs-allowed", name);
	return NULL;
}

void kw_rpc_set_client_caller(json_t *(*call)(const struct kw_rpc_method *method, json_t *params,
					      struct kw_error *err))
{
	client_caller = call;
}

json_t *kw_rpc_call_for_client(const char *name, json_t *params, struct kw_error *err)
{
	const struct kw_rpc_method *method = kw_rpc_obtain_for_client(name, err);

	if (!method)
		return NULL;
	return client_caller ? client_caller(method, params, err)
			     : kw_rpc_call_locked(name, params, err);
}

json_t *kw_rpc_call(const char *name, json_t *params, struct kw_error *err)
{
	kw_control_lock();
	json_t *result = kw_rpc_call_locked(name, params, err);

	kw_control_unlock();
	return result;
}

int kw_rpc_check(const struct kw_rpc_method *method, json_t *params, struct kw_error *err)
{
	struct kw_args args;
	int status = kw_args_decode(&args, method, params, err);

	kw_args_release(&args);
	return status;
}
