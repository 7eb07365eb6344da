/* The Connect command: who may have a controller, and which queues may join one. */
#include "nvmf/access.h"
#include "nvmf/auth.h"

#include <errno.h>
#include <string.h>

#define OLD_WRITES_PATIENCE_MS 2000
/* Anybody may use discovery, and could take every connection. */
#define MAX_DISCOVERIES_OF_ADDRESS 256

/* Where Connect Invalid Parameters points. */
#define IN_COMMAND(field) offsetof(struct kw_nvme_cmd, connect.field)
#define IN_DATA(field) (1U << 16 | offsetof(struct nvmf_connect_data, field))

struct attempt {
	struct kw_req *req;
	struct kw_nvmf_queue *queue;
	struct nvmf_connect_data data;
	struct kw_subsystem *subsystem;
};

static kw_status refuse(const struct attempt *attempt, kw_status status, const char *cause)
{
	char peer[KW_ADDRESS_TEXT_SIZE];

	kw_log(KW_LOG_WARNING, "Refusing queue %u of host %.*s at %s on %.*s: %s",
	       attempt->req->cmd.connect.qid, KW_NQN_MAX, attempt->data.hostnqn,
	       kw_address_format(&attempt->queue->peer, peer), KW_NQN_MAX, attempt->data.subsysnqn,
	       cause);
	return status;
}

static kw_status refuse_field(const struct attempt *attempt, uint32_t field, const char *cause)
{
	attempt->req->result = field;
	return refuse(attempt, KW_REFUSED(KW_STATUS_SPECIFIC(NVME_SC_CONNECT_INVALID_PARAM)),
		      cause);
}

static bool is_nqn(const char field[NVME_NQN_LENGTH])
{
	struct kw_error err;

	return memchr(field, '\0', KW_NQN_MAX + 1) && kw_nqn_check(field, true, &err) == 0;
}

/*
 * Linux gives up for good when a reconnect is refused with Do Not Retry. So that bit is left out
 * for a subsystem that is not here yet, as while a target that restarted is being configured,
 * and for a controller that ended while its host was still connecting the I/O queues.
 */
static kw_status refuse_for_now(const struct attempt *attempt, uint32_t field, const char *cause)
{
	return refuse_field(attempt, field, cause) & ~NVME_SC_DNR;
}

static kw_status check_access(struct attempt *attempt)
{
	const struct nvmf_connect_data *data = &attempt->data;

	if (attempt->req->cmd.connect.format != 0)
		return refuse(attempt, KW_REFUSED(KW_STATUS_SPECIFIC(NVME_SC_CONNECT_FORMAT)),
			      "the record format is not 0");
	if (!is_nqn(data->subsysnqn))
		return refuse_field(attempt, IN_DATA(subsysnqn), "the subsystem NQN is malformed");
	/* spdk_nvme_perf leaves it empty, and so can use a subsystem that is open to any host. */
	if (data->hostnqn[0] != '\0' && !is_nqn(data->hostnqn))
		return refuse_field(attempt, IN_DATA(hostnqn), "the host NQN is malformed");
	attempt->subsystem = kw_subsystem_find(data->subsysnqn);
	if (!attempt->subsystem)
		return refuse_for_now(attempt, IN_DATA(subsysnqn), "there is no such subsystem");
	const struct kw_port *port = kw_port_for(attempt->subsystem, attempt->queue);

	if (!port)
		return refuse_for_now(attempt, IN_DATA(subsysnqn),
				      "the subsystem has no listener on this address");
	/* Without Do Not Retry, as the host is wanted. */
	if (kw_kept_call_holds("host %s of %s", data->hostnqn, data->subsysnqn) &&
	    !kw_host_find(attempt->subsystem, data->hostnqn))
		return refuse(attempt, KW_STATUS_SPECIFIC(NVME_SC_CONNECT_INVALID_HOST),
			      "the host's call is kept; see state_get_kept_calls");
	if (!kw_subsystem_admits(attempt->subsystem, data->hostnqn))
		return refuse(attempt, KW_REFUSED(KW_STATUS_SPECIFIC(NVME_SC_CONNECT_INVALID_HOST)),
			      "the host is not allowed; see nvmf_subsystem_add_host");
	const char *objection =
		kw_tls_objection(attempt->queue, port, attempt->subsystem, data->hostnqn);

	if (objection)
		return refuse(attempt, KW_REFUSED(KW_STATUS_SPECIFIC(NVME_SC_CONNECT_INVALID_HOST)),
			      objection);
	attempt->queue->listen_address = port->address;
	return NVME_SC_SUCCESS;
}

static kw_status check_size(const struct attempt *attempt)
{
	const struct kw_nvmf_options *options = &attempt->queue->transport->options;
	const struct kw_nvme_cmd *cmd = &attempt->req->cmd;
	uint32_t limit =
		cmd->connect.qid == 0 ? options->max_admin_depth : options->max_queue_depth;

	if (attempt->queue->is_placed &&
	    attempt->queue->is_placed_as_admin != (cmd->connect.qid == 0))
		return refuse_field(attempt, IN_COMMAND(qid),
				    "the connection was made for the other kind of queue");
	if (attempt->queue->max_depth > 0)
		limit = attempt->queue->max_depth;
	if (cmd->connect.sqsize == 0 || cmd->connect.sqsize >= limit)
		return refuse_field(attempt, IN_COMMAND(sqsize),
				    "the queue size is 0 or more than the transport allows");
	return NVME_SC_SUCCESS;
}

static bool has_too_many_discoveries(const union kw_address *peer)
{
	const struct kw_nvmf_ctrlr *ctrlr;
	unsigned int count = 0;

	TAILQ_FOREACH(ctrlr, &kw_discovery_subsystem()->ctrlrs, link)
		count += ctrlr->admin && kw_address_compare_hosts(&ctrlr->admin->peer, peer) == 0;
	return count >= MAX_DISCOVERIES_OF_ADDRESS;
}

static kw_status check_room(const struct attempt *attempt)
{
	if (kw_target.connection_count >= kw_target.max_connections)
		return refuse(attempt, KW_STATUS_SPECIFIC(NVME_SC_CONNECT_CTRL_BUSY),
			      "max_connections of nvmf_set_config is reached");
	if (kw_is_discovery(attempt->subsystem) && has_too_many_discoveries(&attempt->queue->peer))
		return refuse(attempt, KW_STATUS_SPECIFIC(NVME_SC_CONNECT_CTRL_BUSY),
			      "its address has too many discovery controllers");
	return NVME_SC_SUCCESS;
}

static kw_status join(const struct attempt *attempt, struct kw_nvmf_ctrlr *ctrlr)
{
	if (!kw_auth_prepare(attempt->queue, ctrlr))
		return refuse(attempt, KW_STATUS_SPECIFIC(NVME_SC_CONNECT_CTRL_BUSY),
			      "too many queues have yet to authenticate");
	if (!kw_queue_connect(attempt->queue, ctrlr, &attempt->req->cmd))
		return NVME_SC_ABORT_QUEUE;
	attempt->req->result = ctrlr->cntlid;
	if (attempt->queue->is_unproven) {
		attempt->req->result |= KW_CONNECT_NEEDS_AUTHENTICATION;
		kw_auth_make_room();
	}
	return NVME_SC_SUCCESS;
}

/* The host will send such a write again, and then newer data that the old one could overwrite. */
static bool has_unfinished_writes(const struct attempt *attempt)
{
	const struct kw_nvmf_ctrlr *old;

	TAILQ_FOREACH(old, &attempt->subsystem->ctrlrs, link) {
		if (strcmp(old->hostnqn, attempt->data.hostnqn) == 0 &&
		    kw_ctrlr_has_orphaned_writes(old))
			return true;
	}
	return false;
}

static kw_status connect_admin_queue(const struct attempt *attempt)
{
	struct kw_nvmf_ctrlr *ctrlr;

	if (attempt->data.cntlid != KW_CNTLID_DYNAMIC)
		return refuse_field(attempt, IN_DATA(cntlid),
				    "only dynamic controllers exist here");
	if (has_unfinished_writes(attempt)) {
		if (attempt->req->paused_ms < OLD_WRITES_PATIENCE_MS)
			return KW_STATUS_PENDING;
		return refuse(attempt, KW_STATUS_SPECIFIC(NVME_SC_CONNECT_CTRL_BUSY),
			      "a disk still has writes from this host's last connection");
	}
	int result = kw_ctrlr_create(&ctrlr, attempt->subsystem, attempt->queue->transport,
				     attempt->data.hostnqn);

	if (result < 0)
		return refuse(attempt, KW_STATUS_SPECIFIC(NVME_SC_CONNECT_CTRL_BUSY),
			      result == -EBUSY ? "every controller ID of the subsystem is in use"
					       : "there is no memory for a controller");
	memcpy(ctrlr->hostid, attempt->data.hostid, sizeof(ctrlr->hostid));
	memcpy(ctrlr->hostnqn, attempt->data.hostnqn, sizeof(ctrlr->hostnqn));
	ctrlr->listen_address = attempt->queue->listen_address;
	kw_access_begin(ctrlr);
	kw_features_init(ctrlr, attempt->req->cmd.connect.keep_alive_ms);
	kw_status status = join(attempt, ctrlr);

	if (status != NVME_SC_SUCCESS)
		kw_ctrlr_free(ctrlr);
	return status;
}

static kw_status connect_io_queue(const struct attempt *attempt)
{
	struct kw_nvmf_ctrlr *ctrlr = kw_ctrlr_find(attempt->subsystem, attempt->data.cntlid);
	uint16_t qid = attempt->req->cmd.connect.qid;

	if (kw_is_discovery(attempt->subsystem))
		return refuse_field(attempt, IN_COMMAND(qid), "discovery has no I/O queues");
	if (!ctrlr || !ctrlr->admin || ctrlr->transport != attempt->queue->transport)
		return refuse_for_now(attempt, IN_DATA(cntlid), "there is no such controller");
	if (strcmp(ctrlr->hostnqn, attempt->data.hostnqn) != 0)
		return refuse_field(attempt, IN_DATA(hostnqn), "the controller is another host's");
	if (ctrlr->admin->tls_serial != attempt->queue->tls_serial)
		return refuse_field(attempt, IN_DATA(cntlid),
				    "a controller's queues are all under TLS, or none is");
	/* Some hosts give their identifier only with the admin queue. */
	if (!kw_is_all_zeros(attempt->data.hostid, sizeof(ctrlr->hostid)) &&
	    memcmp(ctrlr->hostid, attempt->data.hostid, sizeof(ctrlr->hostid)) != 0)
		return refuse_field(attempt, IN_DATA(hostid), "the controller is another host's");
	if (attempt->subsystem->options.ana_reporting &&
	    !kw_address_equal(&ctrlr->listen_address, &attempt->queue->listen_address))
		return refuse_field(attempt, IN_DATA(cntlid),
				    "with ANA, a controller's queues must use one listener");
	if (!ctrlr->ready || NVME_CC_SHN(ctrlr->configuration))
		return refuse_field(attempt, IN_COMMAND(qid), "the controller is not enabled");
	if (qid > ctrlr->transport->options.max_io_queues)
		return refuse_field(attempt, IN_COMMAND(qid),
				    "the queue ID is above max_io_qpairs_per_ctrlr");
	/* The old queue may only be draining, so a retry can succeed. */
	if (kw_ctrlr_has_queue(ctrlr, qid))
		return refuse(attempt, NVME_SC_CMD_SEQ_ERROR, "the queue ID is in use");
	return join(attempt, ctrlr);
}

static kw_status connect_in_control(struct kw_req *req)
{
	struct attempt attempt = {.req = req, .queue = req->queue};

	memcpy(&attempt.data, req->data.iov_base, sizeof(attempt.data));
	kw_status status = check_access(&attempt);

	if (status == NVME_SC_SUCCESS)
		status = check_size(&attempt);
	if (status == NVME_SC_SUCCESS)
		status = check_room(&attempt);
	if (status != NVME_SC_SUCCESS)
		return status;
	return req->cmd.connect.qid == 0 ? connect_admin_queue(&attempt)
					 : connect_io_queue(&attempt);
}

static kw_status check_connect(struct kw_req *req)
{
	return req->data.iov_len == sizeof(struct nvmf_connect_data) ? NVME_SC_SUCCESS
								     : KW_BAD_LENGTH;
}

static kw_status begin_connect(struct kw_req *req)
{
	/* Another Connect may have begun while this one's data was on its way. */
	if (req->queue->state != KW_QUEUE_NEW)
		return KW_BAD_SEQUENCE;
	req->queue->state = KW_QUEUE_CONNECTING;
	return kw_req_pass_to_control(req);
}

const struct kw_command kw_connect_command = {
	.check = check_connect,
	.execute = begin_connect,
	.control = connect_in_control,
};
