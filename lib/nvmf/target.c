/* The target as a whole: its transports, and its shutdown. */
#include "nvmf/target.h"
#include "nvmf/nvmf.h"

#include <errno.h>
#include <stdlib.h>
#include <strings.h>

KW_LOG_FLAG(kw_nvmf_log, "nvmf")

struct kw_target kw_target = {
	.transports = TAILQ_HEAD_INITIALIZER(kw_target.transports),
	.ports = TAILQ_HEAD_INITIALIZER(kw_target.ports),
	.subsystems = TAILQ_HEAD_INITIALIZER(kw_target.subsystems),
	.max_subsystems = KW_MAX_SUBSYSTEMS,
	.max_connections = KW_DEFAULT_MAX_CONNECTIONS,
};

static const struct kw_nvmf_transport_ops *const types[] = {&kw_nvmf_tcp, &kw_nvmf_rdma};

const struct kw_nvmf_transport_ops *kw_transport_type(const char *name, struct kw_error *err)
{
	for (size_t i = 0; i < KW_COUNT_OF(types); i++) {
		if (strcasecmp(name, types[i]->name) == 0)
			return types[i];
	}
	kw_error_set(err, KW_RPC_INVALID_PARAMS,
		     "trtype '%s' is not one that the target has: use TCP or RDMA", name);
	return NULL;
}

struct kw_nvmf_transport *kw_transport_find(const char *name, struct kw_error *err)
{
	const struct kw_nvmf_transport_ops *type = kw_transport_type(name, err);
	struct kw_nvmf_transport *transport;

	if (!type)
		return NULL;
	TAILQ_FOREACH(transport, &kw_target.transports, link) {
		if (transport->ops == type)
			return transport;
	}
	kw_error_set(err, KW_RPC_INVALID_PARAMS,
		     "there is no %s transport yet; make it with nvmf_create_transport",
		     type->name);
	return NULL;
}

static void destroy_transport(struct kw_nvmf_transport *transport)
{
	struct kw_buffer_pool **pools = transport->pools;

	kw_record_drop(transport->record);
	json_decref(transport->settings);
	transport->ops->destroy(transport);
	for (unsigned int i = 0; pools && i < kw_reactor_count(); i++)
		kw_buffer_pool_destroy(pools[i]);
	free(pools);
}

static int create_pools(struct kw_nvmf_transport *transport, struct kw_error *err)
{
	transport->pools = calloc(kw_reactor_count(), sizeof(struct kw_buffer_pool *));
	if (!transport->pools)
		return kw_fail(err, -ENOMEM, "no memory for a transport");
	for (unsigned int i = 0; i < kw_reactor_count(); i++) {
		transport->pools[i] = kw_buffer_pool_create(transport->options.buffer_count,
							    kw_group_at(i)->node, err);
		if (!transport->pools[i]) {
			kw_error_prefix(err, "num_shared_buffers %u",
					transport->options.buffer_count);
			return -1;
		}
	}
	return 0;
}

int kw_transport_add(struct kw_nvmf_transport *transport, struct kw_error *err)
{
	if (create_pools(transport, err) == 0)
		transport->record = kw_record_add(KW_RECORD_NVMF, "nvmf_create_transport",
						  json_deep_copy(transport->settings), err);
	if (!transport->record) {
		destroy_transport(transport);
		return -1;
	}
	TAILQ_INSERT_TAIL(&kw_target.transports, transport, link);
	return 0;
}

static void close_queues(void *arg)
{
	struct kw_group *group = arg;

	while (!TAILQ_EMPTY(&group->queues))
		kw_nvmf_queue_close(TAILQ_FIRST(&group->queues));
}

static bool has_drained(void *unused)
{
	return kw_target.queues_in_use == 0 && kw_target.draining == 0;
}

bool kw_nvmf_shutdown(void)
{
	struct kw_subsystem *subsystem;
	struct kw_nvmf_transport *transport;

	kw_subsystem_empty(kw_discovery_subsystem());
	while ((subsystem = TAILQ_NEXT(kw_discovery_subsystem(), link)))
		kw_subsystem_delete(subsystem);
	/* What is left has not connected, and now has no port to connect through. */
	for (unsigned int i = 0; kw_target.queues_in_use > 0 && i <= kw_reactor_count(); i++)
		kw_reactor_call(kw_group_at(i)->reactor, close_queues, kw_group_at(i));
	if (!kw_control_wait(has_drained, NULL, KW_DRAIN_TIMEOUT_MS))
		return false;
	while ((transport = TAILQ_FIRST(&kw_target.transports))) {
		TAILQ_REMOVE(&kw_target.transports, transport, link);
		destroy_transport(transport);
	}
	kw_groups_stop();
	return true;
}
