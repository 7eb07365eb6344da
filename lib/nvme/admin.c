/* The admin commands that start a controller, keep it alive and stop it. */
#include "nvme/host.h"

#include <string.h>

#define CSTS_POLL_MS 2
#define CAP_TIMEOUT_UNIT_MS 500
#define CRDT_UNIT_MS 100
#define KAS_UNIT_MS 100
/* A target that makes its keep-alive timer longer than this cannot hold up our I/O for longer. */
#define TARGET_KEEP_ALIVE_MAX_MS 600000U
/* Write Zeroes counts at most 65536 blocks, of 512 bytes or more. */
#define ZEROES_MAX (32 * KW_MIB)
#define SHUTDOWN_MAX_MS 60000U
#define VERSION_1_2 0x10200

#define CC_DISABLED KW_NVME_CC_ENTRY_SIZES
#define CC_ENABLED (CC_DISABLED | 1U << NVME_CC_EN_SHIFT)
#define CC_SHUT_DOWN (CC_ENABLED | NVME_CC_SHN_NORMAL << NVME_CC_SHN_SHIFT)

struct kw_nvme_command *kw_nvme_prepare(struct kw_nvme_ctrlr *ctrlr,
					struct kw_nvme_command *command, kw_nvme_then *then)
{
	const struct kw_nvme_options *options = &ctrlr->options;
	bool is_connecting = ctrlr->phase != KW_PHASE_LIVE && !ctrlr->route.drive;

	*command = (struct kw_nvme_command){
		.queue = ctrlr->admin,
		.timeout_ms =
			is_connecting ? options->connect_timeout_ms : options->admin_timeout_ms,
		.then = then,
	};
	return command;
}

bool kw_nvme_step_succeeded(struct kw_nvme_ctrlr *ctrlr, kw_status status, const char *what)
{
	if (status != NVME_SC_SUCCESS)
		kw_nvme_queue_fail(ctrlr->admin, KW_ENDED_BY_US, "%s failed: %s", what,
				   kw_status_name(status));
	return status == NVME_SC_SUCCESS;
}

void kw_nvme_identify(struct kw_nvme_ctrlr *ctrlr, uint8_t cns, uint32_t nsid, kw_nvme_then *then)
{
	struct kw_nvme_command *command = kw_nvme_prepare(ctrlr, &ctrlr->step, then);

	command->cmd.opcode = nvme_admin_identify;
	command->cmd.nsid = nsid;
	command->cmd.cdw10 = cns;
	command->data = (struct iovec){&ctrlr->page, sizeof(ctrlr->page)};
	kw_nvme_send(command);
}

static void set_feature(struct kw_nvme_ctrlr *ctrlr, uint8_t feature, uint32_t value,
			kw_nvme_then *then)
{
	struct kw_nvme_command *command = kw_nvme_prepare(ctrlr, &ctrlr->step, then);

	command->cmd.opcode = nvme_admin_set_features;
	command->cmd.cdw10 = feature;
	command->cmd.cdw11 = value;
	kw_nvme_send(command);
}

/* Keep Alive and events. A controller that is being stopped may abort them. */

static bool is_stopping(const struct kw_nvme_ctrlr *ctrlr)
{
	return ctrlr->phase == KW_PHASE_DISABLING || ctrlr->phase == KW_PHASE_SHUTTING_DOWN;
}

static void schedule_keep_alive(struct kw_nvme_ctrlr *ctrlr)
{
	kw_timer_start(&ctrlr->keep_alive_timer,
		       kw_ticks_from_ms(ctrlr->options.keep_alive_ms) / 2);
}

static void kept_alive(struct kw_nvme_command *command, kw_status status)
{
	struct kw_nvme_ctrlr *ctrlr = command->queue->ctrlr;

	if (!is_stopping(ctrlr) && kw_nvme_step_succeeded(ctrlr, status, "Keep Alive"))
		schedule_keep_alive(ctrlr);
}

static void keep_alive(struct kw_timer *timer)
{
	struct kw_nvme_ctrlr *ctrlr =
		KW_CONTAINER_OF(timer, struct kw_nvme_ctrlr, keep_alive_timer);
	struct kw_nvme_command *command = kw_nvme_prepare(ctrlr, &ctrlr->keep_alive, kept_alive);

	command->cmd.opcode = nvme_admin_keep_alive;
	command->timeout_ms = ctrlr->options.keep_alive_ms;
	kw_nvme_send(command);
}

static void request_event(struct kw_nvme_ctrlr *ctrlr);

static void count_discovery_change(struct kw_nvme_ctrlr *ctrlr)
{
	pthread_mutex_lock(&ctrlr->mutex);
	ctrlr->info.discovery_changes++;
	kw_nvme_announce(ctrlr);
	pthread_mutex_unlock(&ctrlr->mutex);
}

static void event_arrived(struct kw_nvme_command *command, kw_status status)
{
	struct kw_nvme_ctrlr *ctrlr = command->queue->ctrlr;
	uint8_t type = command->result & 7;
	uint8_t detail = command->result >> 8;

	if (status != NVME_SC_SUCCESS || is_stopping(ctrlr))
		return;
	request_event(ctrlr);
	if (type != NVME_AER_NOTICE)
		return;
	if (detail == NVME_AER_NOTICE_DISC_CHANGED)
		count_discovery_change(ctrlr);
	/* A discovery controller has no namespaces, whatever it says. */
	if (ctrlr->next_info.io_queues == 0)
		return;
	if (detail == NVME_AER_NOTICE_NS_CHANGED)
		kw_nvme_rescan(ctrlr);
	if (detail == NVME_AER_NOTICE_ANA)
		kw_nvme_ana_refresh(ctrlr);
}

static void request_event(struct kw_nvme_ctrlr *ctrlr)
{
	struct kw_nvme_command *command = kw_nvme_prepare(ctrlr, &ctrlr->event, event_arrived);

	command->cmd.opcode = nvme_admin_async_event;
	command->timeout_ms = 0;
	kw_nvme_send(command);
}

void kw_nvme_admin_init(struct kw_nvme_ctrlr *ctrlr)
{
	ctrlr->keep_alive_timer.expired = keep_alive;
}

/* Starting, from the last step to the first */

static void events_configured(struct kw_nvme_command *command, kw_status status)
{
	struct kw_nvme_ctrlr *ctrlr = command->queue->ctrlr;

	/* Before the scan, so that no change falls between the two. */
	if (status == NVME_SC_SUCCESS)
		request_event(ctrlr);
	kw_nvme_ana_start(ctrlr);
}

static void queues_granted(struct kw_nvme_command *command, kw_status status)
{
	struct kw_nvme_ctrlr *ctrlr = command->queue->ctrlr;
	uint32_t submission = (command->result & 0xffff) + 1;
	uint32_t completion = (command->result >> 16 & 0xffff) + 1;

	if (!kw_nvme_step_succeeded(ctrlr, status, "asking for I/O queues"))
		return;
	ctrlr->next_info.io_queues =
		KW_MIN(ctrlr->options.io_queues, KW_MIN(submission, completion));
	if (ctrlr->events)
		set_feature(ctrlr, NVME_FEAT_FID_ASYNC_EVENT, ctrlr->events, events_configured);
	else
		kw_nvme_ana_start(ctrlr);
}

/* A limit given as a power of two, in units of the smallest page; 0 sets none. */
static uint32_t size_limit(const struct kw_nvme_ctrlr *ctrlr, uint8_t exponent, uint32_t most)
{
	unsigned int shift = 12 + NVME_CAP_MPSMIN(ctrlr->capabilities) + exponent;

	return exponent == 0 || shift > 31 ? most : KW_MIN(1U << shift, most);
}

static void ask_for_queues(struct kw_nvme_ctrlr *ctrlr)
{
	const struct kw_nvme_ctrlr_info *before = &ctrlr->info;
	const struct kw_nvme_ctrlr_info *now = &ctrlr->next_info;
	uint32_t wanted = ctrlr->options.io_queues - 1;

	/* Our users have cut their I/O to the limits that they were told. */
	if (now->max_transfer < before->max_transfer)
		kw_nvme_queue_fail(ctrlr->admin, KW_ENDED_BY_US,
				   "its largest transfer fell from %u to %u bytes; restore that, "
				   "or detach and attach again",
				   before->max_transfer, now->max_transfer);
	else
		set_feature(ctrlr, NVME_FEAT_FID_NUM_QUEUES, wanted << 16 | wanted, queues_granted);
}

static void limits_identified(struct kw_nvme_command *command, kw_status status)
{
	struct kw_nvme_ctrlr *ctrlr = command->queue->ctrlr;
	struct kw_nvme_ctrlr_info *info = &ctrlr->next_info;
	const struct nvme_id_ctrl_nvm *id = &ctrlr->page.nvm;

	/* This page is optional. */
	if (status == NVME_SC_SUCCESS) {
		if (info->max_zeroes && id->wzsl)
			info->max_zeroes = size_limit(ctrlr, id->wzsl, ZEROES_MAX);
		if (id->dmrsl)
			info->max_unmap_blocks = KW_MIN(info->max_unmap_blocks, id->dmrsl);
		if (id->dmsl)
			info->max_unmap_blocks = KW_MIN(info->max_unmap_blocks, id->dmsl);
	}
	ask_for_queues(ctrlr);
}

static void learn_session(struct kw_nvme_ctrlr *ctrlr, const struct nvme_id_ctrl *id)
{
	uint64_t capsule = id->ioccsz * 16ULL;
	uint32_t depth = KW_MIN(ctrlr->options.queue_size, NVME_CAP_MQES(ctrlr->capabilities));
	struct kw_nvme_session *session = &ctrlr->next_session;

	*session = (struct kw_nvme_session){
		.cntlid = ctrlr->route.drive ? id->cntlid : ctrlr->admin->session.cntlid,
		.depth = id->maxcmd ? KW_MIN(depth, id->maxcmd) : depth,
		.max_transfer = size_limit(ctrlr, id->mdts, ctrlr->transport->max_transfer),
		.sgl_support = id->sgls,
		.retry_delay_ms = {0, id->crdt1 * CRDT_UNIT_MS, id->crdt2 * CRDT_UNIT_MS,
				   id->crdt3 * CRDT_UNIT_MS},
	};
	if (capsule > sizeof(struct kw_nvme_cmd) && id->icdoff == 0)
		session->capsule_data =
			KW_MIN(capsule - sizeof(struct kw_nvme_cmd), session->max_transfer);
}

static void learn_info(struct kw_nvme_ctrlr *ctrlr, const struct nvme_id_ctrl *id)
{
	const struct kw_nvme_session *session = &ctrlr->next_session;
	struct kw_nvme_ctrlr_info *info = &ctrlr->next_info;

	*info = (struct kw_nvme_ctrlr_info){
		.id = ctrlr->options.id,
		.cntlid = session->cntlid,
		.vendor_id = id->vid,
		.admin_commands = id->oacs,
		.multipath = id->cmic,
		.version = id->ver ? id->ver : ctrlr->register_version,
		.queue_size = session->depth,
		.max_transfer = session->max_transfer,
		/* With no limit of its own, some controllers apply MDTS to it. */
		.max_zeroes = id->oncs & NVME_CTRL_ONCS_WRITE_ZEROES ? session->max_transfer : 0,
		.max_unmap_blocks = id->oncs & NVME_CTRL_ONCS_DSM ? UINT32_MAX : 0,
		.has_write_cache = id->vwc & NVME_CTRL_VWC_PRESENT,
		.can_compare = id->oncs & NVME_CTRL_ONCS_COMPARE,
	};
	if (ctrlr->route.drive)
		kw_nvme_copy_text(info->subnqn, sizeof(info->subnqn), id->subnqn,
				  sizeof(id->subnqn));
	else
		memcpy(info->subnqn, info->id.subnqn, sizeof(info->subnqn));
	kw_nvme_copy_text(info->model, sizeof(info->model), id->mn, sizeof(id->mn));
	kw_nvme_copy_text(info->serial, sizeof(info->serial), id->sn, sizeof(id->sn));
	kw_nvme_copy_text(info->firmware, sizeof(info->firmware), id->fr, sizeof(id->fr));
	ctrlr->events = id->oaes & NVME_CTRL_OAES_NA;
	kw_nvme_ana_learn(ctrlr, id);
	ctrlr->highest_nsid = id->nn;
	if (ctrlr->route.drive) {
		uint32_t stated_ms = KW_MIN(id->rtd3e / 1000, SHUTDOWN_MAX_MS);

		info->shutdown_ms = KW_MAX(stated_ms, KW_NVME_SHUTDOWN_MIN_MS);
	}
}

static void identify_limits(struct kw_nvme_ctrlr *ctrlr)
{
	if (ctrlr->next_info.version >= VERSION_1_2)
		kw_nvme_identify(ctrlr, NVME_IDENTIFY_CNS_CSI_CTRL, 0, limits_identified);
	else
		ask_for_queues(ctrlr);
}

/*
 * The target may have lengthened the time-out that we gave it. It notices our silence within two
 * of its periods, or three if any command counts as a sign of life.
 */
static void keep_alive_timer_read(struct kw_nvme_command *command, kw_status status)
{
	struct kw_nvme_ctrlr *ctrlr = command->queue->ctrlr;
	uint64_t asked_ms = ctrlr->options.keep_alive_ms;
	uint64_t unit_ms = ctrlr->keep_alive_unit_ms;
	uint64_t stated_ms = status == NVME_SC_SUCCESS ? (uint32_t)command->result : 0;
	uint64_t period_ms = KW_MAX(stated_ms, (asked_ms + unit_ms - 1) / unit_ms * unit_ms);

	period_ms = KW_MIN(period_ms, TARGET_KEEP_ALIVE_MAX_MS);
	period_ms = KW_MAX(period_ms, asked_ms);
	ctrlr->next_session.linger_ms = period_ms * (ctrlr->traffic_keeps_alive ? 3 : 2);
	identify_limits(ctrlr);
}

static void read_keep_alive_timer(struct kw_nvme_ctrlr *ctrlr, const struct nvme_id_ctrl *id)
{
	struct kw_nvme_command *command =
		kw_nvme_prepare(ctrlr, &ctrlr->step, keep_alive_timer_read);

	ctrlr->keep_alive_unit_ms = id->kas ? id->kas * KAS_UNIT_MS : 1;
	ctrlr->traffic_keeps_alive = id->ctratt & NVME_CTRL_CTRATT_TBKAS;
	command->cmd.opcode = nvme_admin_get_features;
	command->cmd.cdw10 = NVME_FEAT_FID_KATO;
	kw_nvme_send(command);
}

static void discovery_events_configured(struct kw_nvme_command *command, kw_status status)
{
	struct kw_nvme_ctrlr *ctrlr = command->queue->ctrlr;

	ctrlr->next_info.reports_discovery = status == NVME_SC_SUCCESS;
	if (status == NVME_SC_SUCCESS)
		request_event(ctrlr);
	kw_nvme_ctrlr_go_live(ctrlr);
}

static void start_discovery(struct kw_nvme_ctrlr *ctrlr, const struct nvme_id_ctrl *id)
{
	if (ctrlr->info.io_queues > 0) {
		kw_nvme_queue_fail(ctrlr->admin, KW_ENDED_BY_US,
				   "it has come back as a discovery controller");
		return;
	}
	if (ctrlr->options.lasting_discovery)
		schedule_keep_alive(ctrlr);
	if (ctrlr->options.lasting_discovery && id->oaes & NVME_CTRL_OAES_DL)
		set_feature(ctrlr, NVME_FEAT_FID_ASYNC_EVENT, NVME_CTRL_OAES_DL,
			    discovery_events_configured);
	else
		kw_nvme_ctrlr_go_live(ctrlr);
}

static void identified(struct kw_nvme_command *command, kw_status status)
{
	struct kw_nvme_ctrlr *ctrlr = command->queue->ctrlr;
	const struct nvme_id_ctrl *id = &ctrlr->page.ctrl;

	if (!kw_nvme_step_succeeded(ctrlr, status, "Identify Controller"))
		return;
	learn_session(ctrlr, id);
	learn_info(ctrlr, id);
	if (ctrlr->route.drive) {
		identify_limits(ctrlr);
		return;
	}
	if (ctrlr->is_discovery || id->cntrltype == NVME_CTRL_CNTRLTYPE_DISCOVERY) {
		start_discovery(ctrlr, id);
		return;
	}
	schedule_keep_alive(ctrlr);
	read_keep_alive_timer(ctrlr, id);
}

static void status_read(struct kw_nvme_command *command, kw_status status)
{
	struct kw_nvme_ctrlr *ctrlr = command->queue->ctrlr;
	uint32_t csts = command->result;
	bool stopped = ctrlr->phase == KW_PHASE_DISABLING
			       ? !NVME_CSTS_RDY(csts)
			       : NVME_CSTS_SHST(csts) == NVME_CSTS_SHST_CMPLT;

	if (!kw_nvme_step_succeeded(ctrlr, status, "reading CSTS"))
		return;
	if (is_stopping(ctrlr) && stopped)
		kw_nvme_queue_fail(ctrlr->admin, KW_ENDED_BY_PEER, "it has stopped");
	else if (NVME_CSTS_CFS(csts))
		kw_nvme_queue_fail(ctrlr->admin, KW_ENDED_BY_US, "it reports a fatal error");
	else if (!is_stopping(ctrlr) && NVME_CSTS_RDY(csts))
		kw_nvme_identify(ctrlr, NVME_IDENTIFY_CNS_CTRL, 0, identified);
	else if (kw_now() > ctrlr->step_deadline_ticks)
		kw_nvme_queue_fail(ctrlr->admin, KW_ENDED_BY_US, "it did not %s in time",
				   is_stopping(ctrlr) ? "stop" : "become ready");
	else
		kw_timer_start(&ctrlr->step_timer, kw_ticks_from_ms(CSTS_POLL_MS));
}

void kw_nvme_admin_poll(struct kw_nvme_ctrlr *ctrlr)
{
	ctrlr->transport->get_register(kw_nvme_prepare(ctrlr, &ctrlr->registers, status_read),
				       NVME_REG_CSTS);
}

static void configuration_written(struct kw_nvme_command *command, kw_status status)
{
	struct kw_nvme_ctrlr *ctrlr = command->queue->ctrlr;

	if (kw_nvme_step_succeeded(ctrlr, status, "writing CC"))
		kw_nvme_admin_poll(ctrlr);
}

static void write_configuration(struct kw_nvme_ctrlr *ctrlr, uint32_t cc)
{
	uint64_t stated_ms = NVME_CAP_TO(ctrlr->capabilities) * CAP_TIMEOUT_UNIT_MS;

	ctrlr->step_deadline_ticks =
		kw_now() + kw_ticks_from_ms(KW_MAX(stated_ms, ctrlr->options.connect_timeout_ms));
	ctrlr->transport->set_register(
		kw_nvme_prepare(ctrlr, &ctrlr->registers, configuration_written), NVME_REG_CC, cc);
}

static void capabilities_read(struct kw_nvme_command *command, kw_status status)
{
	struct kw_nvme_ctrlr *ctrlr = command->queue->ctrlr;

	if (!kw_nvme_step_succeeded(ctrlr, status, "reading CAP"))
		return;
	ctrlr->capabilities = command->result;
	if (NVME_CAP_MQES(ctrlr->capabilities) == 0)
		kw_nvme_queue_fail(ctrlr->admin, KW_ENDED_BY_US, "its queues hold no commands");
	else
		write_configuration(ctrlr, CC_ENABLED);
}

void kw_nvme_admin_start(struct kw_nvme_ctrlr *ctrlr)
{
	if (ctrlr->route.drive)
		kw_nvme_identify(ctrlr, NVME_IDENTIFY_CNS_CTRL, 0, identified);
	else
		ctrlr->transport->get_register(
			kw_nvme_prepare(ctrlr, &ctrlr->registers, capabilities_read), NVME_REG_CAP);
}

void kw_nvme_admin_stop(struct kw_nvme_ctrlr *ctrlr)
{
	kw_timer_stop(&ctrlr->keep_alive_timer);
	if (ctrlr->route.drive)
		kw_nvme_queue_fail(ctrlr->admin, KW_ENDED_BY_US, "it is being stopped");
	else
		write_configuration(ctrlr, ctrlr->phase == KW_PHASE_DISABLING ? CC_DISABLED
									      : CC_SHUT_DOWN);
}
