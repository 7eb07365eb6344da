/* Lets a configuration with several paths to a subsystem load while some of them are down. */
#include "config/plan.h"

#include <string.h>

/* The parameters, or NULL if the call is not an attach. */
static json_t *params_of_attach(json_t *call)
{
	const struct kw_rpc_method *method = kw_rpc_find(kw_call_text(call, "method"));

	if (!method || strcmp(method->name, "bdev_nvme_attach_controller") != 0)
		return NULL;
	return json_object_get(call, "params");
}

/*
 * Any other call may need the disks, so only a controller's last attach before one waits for them.
 * `seen` has the controllers so far, and `last` their latest attach since any other call.
 */
static int mark(json_t *params, json_t *seen, json_t *last)
{
	const char *name = json_string_value(json_object_get(params, "name"));
	json_t *earlier = json_object_get(last, name);
	int status = 0;

	if (earlier)
		status |= json_object_set_new(earlier, "wait_for", json_string("none"));
	if (json_object_get(params, "wait_for")) {
		json_object_del(last, name);
	} else {
		if (json_object_get(seen, name))
			status |= json_object_set_new(params, "wait_for", json_string("any"));
		status |= json_object_set(last, name, params);
	}
	return status | json_object_set_new(seen, name, json_true());
}

int kw_config_mark_paths(json_t *calls, struct kw_error *err)
{
	json_t *seen = json_object();
	json_t *last = json_object();
	int status = 0;

	for (size_t i = 0; status == 0 && i < json_array_size(calls); i++) {
		json_t *params = params_of_attach(json_array_get(calls, i));

		status = params ? mark(params, seen, last) : json_object_clear(last);
	}
	json_decref(last);
	json_decref(seen);
	return status == 0 ? 0 : kw_config_no_memory(err);
}
