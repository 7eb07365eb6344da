/* What a plugin's handler uses: errors, arguments, waits and records. */
#include "plugin/internal.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

int keelway_fail(struct keelway_error *err, int code, const char *format, ...)
{
	/* An argument may be the old message. */
	char message[sizeof(err->message)];
	va_list values;

	va_start(values, format);
	vsnprintf(message, sizeof(message), format, values);
	va_end(values);
	return kw_fail(kw_own_error(err), code, "%s", message);
}

bool keelway_arg_given(const struct keelway_call *call, const char *name)
{
	return kw_arg_given(kw_call_args(call), name);
}

const char *keelway_arg_string(const struct keelway_call *call, const char *name)
{
	return kw_arg_string(kw_call_args(call), name);
}

bool keelway_arg_bool(const struct keelway_call *call, const char *name)
{
	return kw_arg_bool(kw_call_args(call), name);
}

uint64_t keelway_arg_uint(const struct keelway_call *call, const char *name)
{
	return kw_arg_uint(kw_call_args(call), name);
}

bool keelway_arg_uuid(const struct keelway_call *call, const char *name, uint8_t uuid[16])
{
	return kw_arg_uuid(kw_call_args(call), name, uuid);
}

json_t *keelway_arg_json(const struct keelway_call *call, const char *name)
{
	return kw_arg_json(kw_call_args(call), name);
}

bool keelway_wait(bool (*done)(void *arg), void *arg, uint32_t timeout_ms)
{
	return kw_rpc_wait(done, arg, timeout_ms);
}

/* Records */

struct keelway_record *keelway_record_call(const struct keelway_call *call,
					   struct keelway_error *err)
{
	const struct kw_args *args = kw_call_args(call);

	return (struct keelway_record *)kw_record_add(KW_RECORD_BDEV, kw_args_method(args)->name,
						      kw_args_copy(args), kw_own_error(err));
}

int keelway_record_set(struct keelway_record *record, const char *name, json_t *value,
		       struct keelway_error *err)
{
	if (record)
		return kw_record_set((struct kw_record *)record, name, value, kw_own_error(err));
	json_decref(value);
	return keelway_fail(err, -ENODEV, "cannot change %s of what has been deleted", name);
}

void keelway_record_drop(struct keelway_record *record)
{
	kw_record_drop((struct kw_record *)record);
}
