/* What every fabric shares: IP addresses, Connect, and registers as properties. */
#include "nvme/host.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#define CONNECT_DATA_IS_INVALID (1U << 16)

int kw_nvme_fabrics_resolve(struct kw_transport_id *id, struct kw_nvme_route *route,
			    struct kw_error *err)
{
	int family;

	if (!id->subnqn[0])
		return kw_fail(err, -EINVAL, "subnqn is missing; name the subsystem to connect to");
	if (!id->traddr[0])
		return kw_fail(err, -EINVAL, "traddr is missing; give the target's address");
	if (!id->trsvcid[0])
		snprintf(id->trsvcid, sizeof(id->trsvcid), KW_NVME_DEFAULT_PORT);
	if (kw_adrfam_parse(id->adrfam, &family, err) < 0 ||
	    kw_address_resolve(&route->peer, family, id->traddr, id->trsvcid, err) < 0)
		return -1;
	family = route->peer.any.sa_family;
	snprintf(id->adrfam, sizeof(id->adrfam), "%s", kw_adrfam_name(family));

	route->has_source = id->hostaddr[0] || id->hostsvcid[0];
	if (!route->has_source)
		return 0;
	const char *any = family == AF_INET ? "0.0.0.0" : "::";

	if (kw_address_resolve(&route->source, family, id->hostaddr[0] ? id->hostaddr : any,
			       id->hostsvcid[0] ? id->hostsvcid : NULL, err) < 0) {
		kw_error_prefix(err, "hostaddr and hostsvcid");
		return -1;
	}
	return 0;
}

static void explain_refusal(struct kw_nvme_queue *queue, kw_status status, uint32_t result)
{
	kw_status code = kw_status_code(status);

	if (code == KW_STATUS_SPECIFIC(NVME_SC_CONNECT_INVALID_HOST))
		kw_nvme_queue_fail(queue, KW_ENDED_BY_US,
				   "the target does not allow host %s; add it to the subsystem",
				   queue->options->id.hostnqn);
	else if (code == KW_STATUS_SPECIFIC(NVME_SC_CONNECT_INVALID_PARAM) &&
		 result ==
			 (CONNECT_DATA_IS_INVALID | offsetof(struct nvmf_connect_data, subsysnqn)))
		kw_nvme_queue_fail(
			queue, KW_ENDED_BY_US,
			"the target has no such subsystem at this address; check subnqn");
	else
		kw_nvme_queue_fail(queue, KW_ENDED_BY_US,
				   "the target refused Connect: %s (status 0x%03x, result 0x%x)",
				   kw_status_name(status), code, result);
}

static void connected(struct kw_nvme_command *command, kw_status status)
{
	struct kw_nvme_queue *queue = command->queue;
	uint16_t cntlid = command->result;

	if (status != NVME_SC_SUCCESS) {
		explain_refusal(queue, status, command->result);
	} else if (queue->is_admin && cntlid > KW_CNTLID_MAX) {
		kw_nvme_queue_fail(queue, KW_ENDED_BY_US, "controller ID 0x%x is reserved", cntlid);
	} else {
		if (queue->is_admin)
			queue->session.cntlid = cntlid;
		kw_nvme_authenticate(queue, command->result);
	}
}

void kw_nvme_fabrics_connect(struct kw_nvme_queue *queue)
{
	const struct kw_nvme_options *options = queue->options;
	struct nvmf_connect_data *data = &queue->connect_data;
	struct kw_nvme_command *command = &queue->connect;

	*data = (struct nvmf_connect_data){.cntlid = queue->session.cntlid};
	memcpy(data->hostid, queue->ctrlr->host_id, sizeof(data->hostid));
	snprintf(data->subsysnqn, sizeof(data->subsysnqn), "%s", options->id.subnqn);
	snprintf(data->hostnqn, sizeof(data->hostnqn), "%s", options->id.hostnqn);
	*command = (struct kw_nvme_command){
		.queue = queue,
		.cmd = {.opcode = nvme_admin_fabrics, .fctype = nvme_fabrics_type_connect},
		.data = {data, sizeof(*data)},
		.then = connected,
	};
	command->cmd.connect.qid = queue->qid;
	/* One entry more than we use, which also suits a target that insists on flow control. */
	command->cmd.connect.sqsize = queue->session.depth;
	command->cmd.connect.attributes = KW_CONNECT_NO_SQ_FLOW;
	/* To a discovery service it would ask for a lasting connection, which may be refused. */
	if (queue->is_admin && (!queue->ctrlr->is_discovery || options->lasting_discovery))
		command->cmd.connect.keep_alive_ms = options->keep_alive_ms;
	kw_nvme_send(command);
}

static void send_property(struct kw_nvme_command *command, uint8_t type, uint32_t offset,
			  uint32_t value)
{
	command->cmd = (struct kw_nvme_cmd){
		.opcode = nvme_admin_fabrics,
		.fctype = type,
		.property = {.size = offset == NVME_REG_CAP, .offset = offset, .value = value},
	};
	kw_nvme_send(command);
}

void kw_nvme_fabrics_get_register(struct kw_nvme_command *command, uint32_t offset)
{
	send_property(command, nvme_fabrics_type_property_get, offset, 0);
}

void kw_nvme_fabrics_set_register(struct kw_nvme_command *command, uint32_t offset, uint32_t value)
{
	send_property(command, nvme_fabrics_type_property_set, offset, value);
}
