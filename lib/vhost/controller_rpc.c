/* The methods that apply to every type of controller. */
#include "vhost/core.h"

#include <errno.h>
#include <poll.h>

static json_t *describe_session(struct kw_vhost_connection *connection)
{
	int queue_limit = KW_VHOST_MAX_QUEUES;

	while (queue_limit > 0 && !connection->rings[queue_limit - 1].queue)
		queue_limit--;
	return json_pack("{s:i, s:i, s:s, s:b, s:i, s:i}", "vid", connection->library_id, "id",
			 connection->id, "name", connection->name, "started",
			 queue_limit > 0 && !connection->session->is_closing, "max_queues",
			 queue_limit, "inflight_task_cnt", kw_vhost_count_requests(connection));
}

static json_t *describe(struct kw_vhost_controller *controller)
{
	json_t *sessions = json_array();
	struct kw_vhost_session *session;
	char mask[CPU_SETSIZE / 4 + 1];

	TAILQ_FOREACH(session, &controller->sessions, link)
		json_array_append_new(sessions, describe_session(session->connection));
	kw_cpuset_format(&controller->cpus, mask, sizeof(mask));
	return json_pack(
		"{s:s, s:s+, s:I, s:I, s:s, s:o, s:o}", "ctrlr", controller->name, "cpumask", "0x",
		mask, "delay_base_us", (json_int_t)controller->delay_base_us, "iops_threshold",
		(json_int_t)controller->iops_threshold, "socket", controller->path, "sessions",
		sessions, "backend_specific", controller->ops->describe(controller));
}

static json_t *get_controllers(const struct kw_args *args, struct kw_error *err)
{
	const char *name = kw_arg_string(args, "name");
	struct kw_vhost_controller *controller =
		name ? kw_vhost_controller_find(name, NULL, err) : kw_vhost_controller_next(NULL);

	if (name && !controller) {
		kw_vhost_rpc_failure(err);
		err->code = KW_RPC_INTERNAL_ERROR;
		return NULL;
	}

	json_t *list = json_array();

	for (; controller; controller = name ? NULL : kw_vhost_controller_next(controller)) {
		if (json_array_append_new(list, describe(controller)) != 0) {
			json_decref(list);
			return NULL;
		}
	}
	return list;
}

/* Asks the sockets, so that a front end which has only just gone does not count. */
static bool has_front_end(const struct kw_vhost_controller *controller)
{
	const struct kw_vhost_session *session;

	TAILQ_FOREACH(session, &controller->sessions, link) {
		struct pollfd end = {.fd = session->connection->socket, .events = POLLRDHUP};

		if (!session->is_closing && poll(&end, 1, 0) == 0)
			return true;
	}
	return false;
}

static bool is_settled(void *name)
{
	struct kw_error ignored;
	struct kw_vhost_controller *controller = kw_vhost_controller_find(name, NULL, &ignored);

	return !controller || TAILQ_EMPTY(&controller->sessions) || has_front_end(controller);
}

static json_t *delete_controller(const struct kw_args *args, struct kw_error *err)
{
	const char *name = kw_arg_string(args, "ctrlr");

	if (!is_settled((void *)name))
		kw_rpc_wait(is_settled, (void *)name, KW_DRAIN_TIMEOUT_MS);

	struct kw_vhost_controller *controller = kw_vhost_controller_find(name, NULL, err);

	if (!controller)
		return kw_vhost_rpc_failure(err);
	if (!TAILQ_EMPTY(&controller->sessions)) {
		kw_error_set(err, -EBUSY, "controller '%s' %s", name,
			     has_front_end(controller)
				     ? "is in use; stop its guest, or unplug the device there"
				     : "has requests that a back end has yet to answer; try again");
		return kw_vhost_rpc_failure(err);
	}
	kw_vhost_controller_remove(controller);
	return json_true();
}

static json_t *set_coalescing(const struct kw_args *args, struct kw_error *err)
{
	struct kw_vhost_controller *controller =
		kw_vhost_controller_find(kw_arg_string(args, "ctrlr"), NULL, err);
	struct kw_vhost_session *session;

	if (!controller)
		return kw_vhost_rpc_failure(err);
	if (controller->record) {
		struct kw_record *record = kw_record_add(
			controller->section, kw_args_method(args)->name, kw_args_copy(args), err);

		if (!record || kw_record_set(record, "ctrlr", json_string(controller->name), err)) {
			kw_record_drop(record);
			return kw_vhost_rpc_failure(err);
		}
		kw_record_drop(controller->coalescing_record);
		controller->coalescing_record = record;
	}
	controller->delay_base_us = kw_arg_uint(args, "delay_base_us");
	controller->iops_threshold = kw_arg_uint(args, "iops_threshold");
	TAILQ_FOREACH(session, &controller->sessions, link)
		kw_vhost_apply_coalescing(session->connection);
	return json_true();
}

static const struct kw_rpc_param get_params[] = {
	{"name", KW_PARAM_STRING, "-n", .help = "Only this controller"},
	{0},
};

static const struct kw_rpc_param delete_params[] = {
	KW_VHOST_NAME_PARAM,
	{0},
};

static const struct kw_rpc_param coalescing_params[] = {
	KW_VHOST_NAME_PARAM,
	{"delay_base_us", KW_PARAM_UINT, "#2",
	 "Time between a queue's interrupts at twice the threshold. It grows with the rate, up to "
	 "10 ms; 0 turns coalescing off",
	 .required = true, .max = UINT32_MAX},
	{"iops_threshold", KW_PARAM_UINT, "#3",
	 "Requests a second on one queue, below which no interrupt is delayed", .required = true,
	 .min = 100, .max = UINT32_MAX},
	{0},
};

static const struct kw_rpc_method controller_methods[] = {
	{
		.name = "vhost_get_controllers",
		.aliases = "get_vhost_controllers",
		.help = "List vhost controllers and their sessions",
		.result = "`[{ctrlr, cpumask, delay_base_us, iops_threshold, socket, sessions, "
			  "backend_specific}]`",
		.params = get_params,
		.output = KW_PRINT_JSON,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.is_read_only = true,
		.handler = get_controllers,
	},
	{
		.name = "vhost_delete_controller",
		.aliases = "remove_vhost_controller",
		.help = "Delete a vhost controller that no guest is connected to",
		.params = delete_params,
		.handler = delete_controller,
	},
	{
		.name = "vhost_controller_set_coalescing",
		.aliases = "set_vhost_controller_coalescing",
		.help = "Send a busy guest fewer interrupts",
		.params = coalescing_params,
		.handler = set_coalescing,
	},
};

KW_RPC_REGISTER(controller_methods)
