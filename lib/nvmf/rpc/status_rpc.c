/* Who is connected, and what each reactor has done. */
#include "nvmf/auth.h"
#include "nvmf/rpc/params.h"

#include <uuid/uuid.h>

static json_t *group_name(unsigned int index)
{
	return json_sprintf("nvmf_tgt_poll_group_%03u", index);
}

static void add_controller(json_t *list, const struct kw_nvmf_ctrlr *ctrlr)
{
	const char *type = kw_is_discovery(ctrlr->subsystem) ? "discovery" : "io";
	char hostid[UUID_STR_LEN];

	uuid_unparse_lower(ctrlr->hostid, hostid);
	json_array_append_new(list,
			      json_pack("{si ss ss ss si}", "cntlid", ctrlr->cntlid, "cntrltype",
					type, "hostnqn", ctrlr->hostnqn, "hostid", hostid,
					"num_io_qpairs", ctrlr->io_queue_count));
}

static void add_queues(json_t *list, const struct kw_nvmf_ctrlr *ctrlr)
{
	const char *state = ctrlr->admin ? "enabled" : "deactivating";
	const struct kw_nvmf_queue *queue;

	TAILQ_FOREACH(queue, &ctrlr->queues, ctrlr_link) {
		json_t *entry = json_pack(
			"{si si ss so ss so so}", "cntlid", ctrlr->cntlid, "qid", queue->qid,
			"state", state, "thread", group_name(queue->group->index), "hostnqn",
			ctrlr->hostnqn, "listen_address",
			kw_address_describe(queue->transport->ops, &queue->listen_address),
			"peer_address", kw_address_describe(queue->transport->ops, &queue->peer));

		kw_auth_describe(queue, entry);
		json_array_append_new(list, entry);
	}
}

/* A controller that has ended stays listed until its last I/O is over. */
static json_t *list_by_controller(const struct kw_args *args, struct kw_error *err,
				  void (*add)(json_t *list, const struct kw_nvmf_ctrlr *ctrlr))
{
	const struct kw_subsystem *subsystem = kw_subsystem_arg(args, err);
	const struct kw_nvmf_ctrlr *ctrlr;

	if (!subsystem)
		return NULL;
	json_t *list = json_array();

	TAILQ_FOREACH(ctrlr, &subsystem->ctrlrs, link)
		add(list, ctrlr);
	return list;
}

static json_t *get_controllers(const struct kw_args *args, struct kw_error *err)
{
	return list_by_controller(args, err, add_controller);
}

static json_t *get_queues(const struct kw_args *args, struct kw_error *err)
{
	return list_by_controller(args, err, add_queues);
}

struct sample {
	const struct kw_group *group;
	uint32_t unconnected;
	uint64_t executed_io;
	uint32_t buffers_in_use;
};

static void sample_on_reactor(void *arg)
{
	struct sample *sample = arg;
	const struct kw_nvmf_transport *transport;

	sample->unconnected = sample->group->unconnected;
	sample->executed_io = sample->group->executed_io;
	if (sample->group == kw_service_group())
		return;
	TAILQ_FOREACH(transport, &kw_target.transports, link)
		sample->buffers_in_use +=
			kw_buffer_pool_in_use(transport->pools[sample->group->index]);
}

static struct sample take_sample(const struct kw_group *group)
{
	struct sample sample = {.group = group};

	kw_reactor_call(group->reactor, sample_on_reactor, &sample);
	return sample;
}

static json_t *describe_group(const struct kw_group *group)
{
	json_t *entry = json_pack("{so}", "name", group_name(group->index));
	json_t *transports = json_array();
	struct sample sample = take_sample(group);
	struct kw_nvmf_transport *transport;
	uint64_t waits = 0;

	if (group->index == 0)
		sample.unconnected += take_sample(kw_service_group()).unconnected;
	TAILQ_FOREACH(transport, &kw_target.transports, link) {
		json_t *part = json_pack("{ss}", "trtype", transport->ops->name);

		if (transport->ops->add_stats)
			transport->ops->add_stats(transport, group->index, part);
		json_array_append_new(transports, part);
		waits += kw_buffer_pool_waits(transport->pools[group->index]);
	}
	kw_set_uint(entry, "admin_qpairs", group->placed_ever[true]);
	kw_set_uint(entry, "io_qpairs", group->placed_ever[false]);
	kw_set_uint(entry, "current_admin_qpairs", group->placed_now[true]);
	kw_set_uint(entry, "current_io_qpairs", group->placed_now[false]);
	kw_set_uint(entry, "current_unassociated_qpairs", sample.unconnected);
	kw_set_uint(entry, "pending_bdev_io", waits);
	kw_set_uint(entry, "buffers_in_use", sample.buffers_in_use);
	kw_set_uint(entry, "completed_nvme_io", sample.executed_io);
	json_object_set_new(entry, "transports", transports);
	return entry;
}

static json_t *get_stats(const struct kw_args *args, struct kw_error *err)
{
	if (kw_groups_start(err) < 0)
		return NULL;
	json_t *groups = json_array();

	for (unsigned int i = 0; i < kw_reactor_count(); i++)
		json_array_append_new(groups, describe_group(kw_group_at(i)));
	return json_pack("{so so}", "tick_rate", kw_json_uint(kw_ticks_per_second()), "poll_groups",
			 groups);
}

static const struct kw_rpc_param stats_params[] = {
	KW_TARGET_PARAM("-t"),
	{0},
};

static const struct kw_rpc_method status_methods[] = {
	{
		.name = "nvmf_subsystem_get_controllers",
		.help = "List a subsystem's controllers: one for each connection of a host",
		.result = "An array of `{cntlid, cntrltype, hostnqn, hostid, num_io_qpairs}`",
		.params = kw_subsystem_params,
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_controllers,
	},
	{
		.name = "nvmf_subsystem_get_qpairs",
		.help = "List the queues of a subsystem's controllers",
		.result = "An array of `{cntlid, qid, state, thread, hostnqn, listen_address, "
			  "peer_address}`",
		.params = kw_subsystem_params,
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_queues,
	},
	{
		.name = "nvmf_get_stats",
		.help = "Count each reactor's queues and commands",
		.result = "`{tick_rate, poll_groups}`. `admin_qpairs` and `io_qpairs` count all "
			  "there have been, and `pending_bdev_io` the commands that had to wait "
			  "for a buffer. `buffers_in_use` counts the shared buffers that commands "
			  "hold now. TCP connections that have yet to connect count in the first "
			  "group",
		.params = stats_params,
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_stats,
	},
};

KW_RPC_REGISTER(status_methods)
