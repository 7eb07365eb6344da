/* The admin commands. */
#include "internal.h"

#include <string.h>

#define REFUSED (NVME_SC_INVALID_FIELD | NVME_SC_DNR)
#define QUEUE_CONTIGUOUS 1U
#define QUEUE_INTERRUPTS 2U
#define NOT_ABORTED 1U

static void describe_controller(struct nvme_id_ctrl *id)
{
	memcpy(id->sn, "SIM1", 4);
	memcpy(id->mn, "Simulated", 9);
	id->ver = 0x10400;
	id->mdts = drive.model.mdts;
	id->oacs = drive.model.shadow ? NVME_CTRL_OACS_DBBUF_CFG : 0;
	id->oaes = NVME_CTRL_OAES_NA;
	id->acl = ABORTS_MAX - 1;
	id->rtd3e = drive.model.shutdown_ms * 1000 * 4;
	id->sqes = 0x66;
	id->cqes = 0x44;
	id->nn = 1;
	id->oncs = NVME_CTRL_ONCS_DSM | NVME_CTRL_ONCS_WRITE_ZEROES;
	id->vwc = NVME_CTRL_VWC_PRESENT;
	id->sgls = drive.model.sgls;
}

static void describe_namespace(struct nvme_id_ns *id)
{
	id->nsze = DRIVE_BYTES / drive.model.block_size;
	id->ncap = id->nsze;
	id->noiob = drive.model.boundary_blocks;
	id->dlfeat = NVME_NS_DLFEAT_RB_ALL_0S;
	id->eui64[7] = 1;
	id->lbaf[0].ds = __builtin_ctz(drive.model.block_size);
}

static kw_status identify(const struct command *command)
{
	union {
		uint32_t list[NVME_ID_NS_LIST_MAX];
		struct nvme_id_ctrl ctrl;
		struct nvme_id_ns ns;
	} page = {0};
	uint8_t cns = command->cmd.cdw10;

	if (cns == NVME_IDENTIFY_CNS_CTRL)
		describe_controller(&page.ctrl);
	else if (cns == NVME_IDENTIFY_CNS_NS && command->cmd.nsid == 1)
		describe_namespace(&page.ns);
	else if (cns == NVME_IDENTIFY_CNS_NS_ACTIVE_LIST)
		page.list[0] = command->cmd.nsid == 0;
	else if (cns != NVME_IDENTIFY_CNS_NS_DESC_LIST)
		return REFUSED;
	move_data(command, &page, sizeof(page));
	return NVME_SC_SUCCESS;
}

static kw_status set_feature(struct command *command)
{
	uint8_t feature = command->cmd.cdw10;
	uint32_t last = drive.model.io_queues - 1;

	if (feature != NVME_FEAT_FID_NUM_QUEUES)
		return feature == NVME_FEAT_FID_ASYNC_EVENT ? NVME_SC_SUCCESS : REFUSED;
	require(drive.seen.io_queues == 0, "queues were asked for after one was created");
	drive.granted_queues = drive.model.io_queues;
	command->result = last << 16 | last;
	return NVME_SC_SUCCESS;
}

static struct ring *named_ring(struct ring *rings, uint16_t qid, bool exists)
{
	require(qid > 0 && qid <= drive.granted_queues, "queue %u was not granted", qid);
	require((rings[qid].entries != 0) == exists, "queue %u %s", qid,
		exists ? "does not exist" : "exists already");
	return &rings[qid];
}

static struct ring *create_ring(struct ring *rings, const struct kw_nvme_cmd *cmd,
				size_t entry_size)
{
	struct ring *ring = named_ring(rings, cmd->cdw10, false);

	*ring = (struct ring){.base = cmd->sgl.address, .entries = (cmd->cdw10 >> 16) + 1};
	require(ring->entries >= 2 && ring->entries <= drive.model.queue_entries &&
			ring->base % drive.page_size == 0 && (cmd->cdw11 & QUEUE_CONTIGUOUS),
		"a queue cannot have %u entries at %#lx", ring->entries, ring->base);
	reach(ring->base, ring->entries * entry_size);
	drive.seen.io_queues++;
	return ring;
}

static void create_cq(const struct kw_nvme_cmd *cmd)
{
	struct ring *cq = create_ring(drive.cqs, cmd, sizeof(struct kw_nvme_cpl));

	require(!(cmd->cdw11 & QUEUE_INTERRUPTS), "no interrupt is set up");
	for (size_t i = 0; i < cq->entries; i++)
		require(!(dma_load(cq->base + i * sizeof(struct kw_nvme_cpl) + 12) & 1U << 16),
			"a new completion queue has a phase tag set");
	cq->phase = true;
}

static void create_sq(const struct kw_nvme_cmd *cmd)
{
	named_ring(drive.cqs, cmd->cdw11 >> 16, true);
	create_ring(drive.sqs, cmd, sizeof(struct kw_nvme_cmd))->cqid = cmd->cdw11 >> 16;
}

/* The commands of a deleted submission queue end without a completion, as they may. */
static void delete_ring(struct ring *rings, uint16_t qid)
{
	bool is_cq = rings == drive.cqs;
	uint32_t unused;

	*named_ring(rings, qid, true) = (struct ring){0};
	take_doorbell(2 * qid + is_cq, &unused);
	drive.seen.io_queues--;
	for (size_t i = 1; i < QUEUES_MAX && is_cq; i++)
		require(drive.sqs[i].cqid != qid, "completion queue %u is still in use", qid);
}

static void abort_command(struct command *abort)
{
	unsigned int aborts = 0;

	drive.seen.aborts++;
	abort->result = NOT_ABORTED;
	for (unsigned int i = 0; i < drive.pending_count; i++) {
		struct command *other = &drive.pending[i];

		aborts += other->sqid == 0 && other->cmd.opcode == nvme_admin_abort_cmd;
		if (abort->cmd.cdw10 == ((uint32_t)other->cmd.cid << 16 | other->sqid) &&
		    other->state == STUCK && drive.faults.aborts == ABORT_WORKS) {
			finish(other, NVME_SC_ABORT_REQ);
			abort->result = 0;
		}
	}
	require(aborts <= ABORTS_MAX, "%u Aborts are in flight", aborts);
	if (drive.faults.aborts == ABORT_UNANSWERED)
		abort->state = STUCK;
}

static void set_shadow_doorbells(const struct kw_nvme_cmd *cmd)
{
	uint64_t pages[2];

	memcpy(pages, &cmd->sgl, sizeof(pages));
	require(drive.model.shadow, "shadow doorbells are not offered");
	for (size_t i = 0; i < KW_COUNT_OF(pages); i++) {
		require(pages[i] % drive.page_size == 0, "a doorbell buffer is not a whole page");
		reach(pages[i], drive.page_size);
	}
	drive.shadow_doorbells = pages[0];
	drive.event_indexes = pages[1];
}

void run_admin(struct command *command)
{
	const struct kw_nvme_cmd *cmd = &command->cmd;

	finish(command, NVME_SC_SUCCESS);
	find_data(command, 0);
	switch (cmd->opcode) {
	case nvme_admin_identify:
		command->status = identify(command);
		break;
	case nvme_admin_set_features:
		command->status = set_feature(command);
		break;
	case nvme_admin_get_features:
	case nvme_admin_get_log_page:
		command->status = REFUSED;
		break;
	case nvme_admin_async_event:
		command->state = STUCK;
		break;
	case nvme_admin_create_cq:
		create_cq(cmd);
		break;
	case nvme_admin_create_sq:
		create_sq(cmd);
		break;
	case nvme_admin_delete_cq:
		delete_ring(drive.cqs, cmd->cdw10);
		break;
	case nvme_admin_delete_sq:
		delete_ring(drive.sqs, cmd->cdw10);
		break;
	case nvme_admin_abort_cmd:
		abort_command(command);
		break;
	case nvme_admin_dbbuf:
		set_shadow_doorbells(cmd);
		break;
	default:
		rule_broken("admin opcode %#x is not offered", cmd->opcode);
	}
}
