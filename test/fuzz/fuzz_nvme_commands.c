/*
 * Commands and their data, against the target's core. The transport here gives each command a
 * buffer of its exact size, and requires that it is answered once. An input is a list of steps.
 */
#include "dhchap/dhchap.h"
#include "nvme_target.h"
#include "nvmf/auth.h"

#define MAX_STEPS 200
#define STALE_BYTE 0xa5
#define STALE_RUN 64

/* Each is followed by a byte, which for the first four chooses the queue. */
enum step {
	STEP_COMMAND,
	STEP_COMMAND_WITHOUT_DATA_YET,
	STEP_AUTHENTICATE, /* One message each way. A patch follows. */
	STEP_CLOSE,
	STEP_SEND_DATA,
	STEP_RELEASE_IO,
	STEP_RECONFIGURE,
	STEP_SKIP_TIME,
	STEPS,
};

/* Set in a step, it leaves the target no time before the next. */
#define STEP_HURRIES 0x80

struct slot {
	struct kw_req req;
	enum {
		FREE,
		NEEDS_DATA,
		EXECUTING,
	} state;
	bool is_late; /* Its data comes in a later step. */
	uint8_t *buffer;
};

struct queue {
	struct kw_nvmf_queue core;
	struct queue **place;
	struct kw_dhchap chap;
	kw_status last_status;
	uint8_t last_data[TARGET_IO_SIZE];
	struct slot slots[TARGET_DEPTH];
};

/* A queue is opened and connected when it is first used, and again after it has closed. */
static const struct place {
	struct target_role role;
	uint8_t admin; /* Its admin queue's place. */
	bool stays_unconnected;
} places[] = {
	{{TARGET_PLAIN, 0, 0}},
	{{TARGET_PLAIN, 0, 1}, 0},
	{{TARGET_PLAIN, 1, 0}},
	{{TARGET_PLAIN, 1, 1}, 2},
	{{TARGET_WITH_ANA, 0, 0}},
	{{TARGET_WITH_ANA, 0, 1}, 4},
	{{TARGET_DISCOVERY, 0, 0}},
	{{TARGET_PLAIN, KEYED_HOST, 0}},
	{{TARGET_PLAIN, KEYED_HOST, 1}, 7},
	{{TARGET_PLAIN, 0, 2}, 0},
	{{TARGET_PLAIN, 0, 0}, .stays_unconnected = true},
	{{TARGET_PLAIN, 0, 3}, .stays_unconnected = true},
};

static struct queue *queues[KW_COUNT_OF(places)];
static struct kw_dhchap_credentials credentials;
static struct target_command command;
static unsigned int unanswered; /* Without event requests. */

/* The transport */

static struct queue *queue_of(struct kw_nvmf_queue *core)
{
	return KW_CONTAINER_OF(core, struct queue, core);
}

static struct slot *slot_of(struct kw_req *req)
{
	return KW_CONTAINER_OF(req, struct slot, req);
}

static void drop_data(struct kw_req *req)
{
	free(slot_of(req)->buffer);
	slot_of(req)->buffer = NULL;
}

static void release(struct slot *slot)
{
	drop_data(&slot->req);
	slot->state = FREE;
	unanswered -= slot->req.cmd.opcode != nvme_admin_async_event;
}

static void take_data(struct queue *queue, const struct slot *slot)
{
	uint8_t stale[STALE_RUN];
	size_t length = slot->req.data.iov_len;

	memset(stale, STALE_BYTE, sizeof(stale));
	/* Only a disk can have been given such bytes. */
	if (queue->core.qid == 0 || slot->req.cmd.opcode != nvme_cmd_read)
		fuzz_require(!memmem(slot->buffer, length, stale, sizeof(stale)));
	memcpy(queue->last_data, slot->buffer, length);
}

static void complete(struct kw_req *req, kw_status status)
{
	struct queue *queue = queue_of(req->queue);
	struct slot *slot = slot_of(req);

	fuzz_require(slot->state == EXECUTING && status != KW_STATUS_PENDING);
	fuzz_require(kw_this_reactor() == queue->core.group->reactor);
	queue->last_status = status;
	if (status == NVME_SC_SUCCESS && slot->buffer && kw_cmd_direction(&req->cmd) == KW_TO_HOST)
		take_data(queue, slot);
	release(slot);
}

static void execute(struct slot *slot)
{
	slot->state = EXECUTING;
	kw_status status = kw_req_execute(&slot->req);

	if (status != KW_STATUS_PENDING)
		complete(&slot->req, status);
}

static void transfer(struct kw_req *req)
{
	struct slot *slot = slot_of(req);

	fuzz_require(req->queue->state != KW_QUEUE_CLOSED);
	req->data.iov_base = slot->buffer;
	if (slot->is_late)
		slot->state = NEEDS_DATA;
	else
		execute(slot);
}

static void visit_executing(struct kw_nvmf_queue *core,
			    void (*visit)(struct kw_req *req, void *arg), void *arg)
{
	struct queue *queue = queue_of(core);

	for (size_t i = 0; i < TARGET_DEPTH; i++) {
		if (queue->slots[i].state == EXECUTING)
			visit(&queue->slots[i].req, arg);
	}
}

static void close_queue(struct kw_nvmf_queue *core)
{
	struct queue *queue = queue_of(core);

	*queue->place = NULL;
	for (size_t i = 0; i < TARGET_DEPTH; i++) {
		if (queue->slots[i].state == NEEDS_DATA)
			release(&queue->slots[i]);
	}
}

static void free_queue(struct kw_nvmf_queue *core)
{
	struct queue *queue = queue_of(core);

	for (size_t i = 0; i < TARGET_DEPTH; i++)
		fuzz_require(queue->slots[i].state == FREE);
	kw_dhchap_end(&queue->chap);
	free(queue);
}

static void move(struct kw_nvmf_queue *core)
{
}

static const struct kw_nvmf_transport_ops transport = {
	.name = "TCP",
	.type = NVMF_TRTYPE_TCP,
	.free_queue = free_queue,
	.complete = complete,
	.transfer = transfer,
	.visit_executing = visit_executing,
	.drop_data = drop_data,
	.close = close_queue,
	.leave = move,
	.join = move,
};

/* The host */

static void begin(void *arg)
{
	struct slot *slot = arg;
	struct kw_req *req = &slot->req;

	if (req->queue->state == KW_QUEUE_CLOSED)
		return;
	req->cmd = command.cmd;
	req->data = (struct iovec){.iov_len = command.cmd.sgl.length};
	unanswered += req->cmd.opcode != nvme_admin_async_event;
	kw_status status = kw_req_parse(req, NVME_SC_SUCCESS);

	slot->state = EXECUTING;
	if (status != NVME_SC_SUCCESS) {
		complete(req, status);
		return;
	}
	size_t length = req->data.iov_len;

	fuzz_require(length <= TARGET_IO_SIZE);
	if (length == 0) {
		execute(slot);
		return;
	}
	slot->buffer = malloc(length);
	fuzz_require(slot->buffer);
	if (kw_cmd_direction(&req->cmd) == KW_TO_HOST)
		memset(slot->buffer, STALE_BYTE, length);
	else
		memcpy(slot->buffer, command.data, length);
	if (req->traits & KW_REQ_LIMITED)
		kw_req_await_turn(req);
	else
		transfer(req);
}

static void submit(struct queue *queue, bool is_late)
{
	struct slot *slot = NULL;
	uint32_t in_use = 0;

	for (size_t i = 0; i < TARGET_DEPTH; i++) {
		if (queue->slots[i].state != FREE)
			in_use++;
		else if (!slot)
			slot = &queue->slots[i];
	}
	queue->last_status = KW_STATUS_PENDING;
	if (!slot || in_use >= queue->core.depth)
		return;
	slot->is_late = is_late;
	kw_reactor_call(queue->core.group->reactor, begin, slot);
}

/* False unless the command succeeded, and the queue is still open. */
static bool run(size_t place)
{
	if (queues[place])
		submit(queues[place], false);
	one_thread_settle();
	return queues[place] && queues[place]->last_status == NVME_SC_SUCCESS;
}

static void open_on_reactor(void *core)
{
	kw_nvmf_queue_open(core);
}

static void open_queue(size_t index)
{
	const struct place *place = &places[index];
	const struct queue *admin = queues[place->admin];
	uint16_t cntlid = admin && admin->core.ctrlr ? admin->core.ctrlr->cntlid : 0;
	struct queue *queue = calloc(1, sizeof(*queue));

	fuzz_require(queue);
	queue->core.transport = target_transport;
	queue->core.local = target_address;
	queue->core.peer = target_address;
	queue->place = &queues[index];
	for (size_t i = 0; i < TARGET_DEPTH; i++)
		kw_req_init(&queue->slots[i].req, &queue->core);
	queues[index] = queue;
	kw_reactor_call(kw_service_reactor(), open_on_reactor, &queue->core);
	if (place->stays_unconnected)
		return;
	target_make_connect(place->role, cntlid, 0, &command);
	if (!run(index) || place->role.qid != 0)
		return;
	target_make_enable(&command);
	run(index);
}

/* NULL if it closed at once. */
static struct queue *use_queue(size_t index)
{
	const struct place *place = &places[index];

	if (!queues[index] && place->role.qid != 0 && !queues[place->admin])
		open_queue(place->admin);
	if (!queues[index])
		open_queue(index);
	return queues[index];
}

static void execute_late(void *arg)
{
	struct slot *slot = arg;

	if (slot->state == NEEDS_DATA)
		execute(slot);
}

/* False if fewer commands than that wait for their data. */
static bool send_data(unsigned int skipped)
{
	for (size_t i = 0; i < KW_COUNT_OF(queues); i++) {
		for (size_t j = 0; queues[i] && j < TARGET_DEPTH; j++) {
			struct slot *slot = &queues[i]->slots[j];

			if (slot->state != NEEDS_DATA || skipped-- > 0)
				continue;
			kw_reactor_call(queues[i]->core.group->reactor, execute_late, slot);
			return true;
		}
	}
	return false;
}

static void make_auth_command(uint8_t type, uint32_t length)
{
	command.cmd = (struct kw_nvme_cmd){
		.opcode = nvme_admin_fabrics,
		.fctype = type,
		.sgl.length = length,
		.cdw10 = KW_DHCHAP_PROTOCOL,
		.cdw11 = length,
	};
}

static void authenticate(size_t place, struct fuzz_input *input)
{
	uint8_t offset = fuzz_u8(input);
	uint8_t flipped = fuzz_u8(input);
	struct queue *queue = use_queue(place);

	if (!queue || !queue->core.ctrlr)
		return;
	struct kw_dhchap *chap = &queue->chap;

	if (chap->message_length == 0) {
		kw_dhchap_end(chap);
		*chap = (struct kw_dhchap){0};
		memcpy(chap->hostnqn, queue->core.ctrlr->hostnqn, sizeof(chap->hostnqn));
		memcpy(chap->subnqn, queue->core.subsystem->options.nqn, sizeof(chap->subnqn));
		kw_dhchap_credentials_copy(&chap->credentials, &credentials);
		kw_dhchap_host_begin(chap);
	}
	make_auth_command(nvme_fabrics_type_auth_send, chap->message_length);
	memcpy(command.data, chap->message, chap->message_length);
	command.data[offset] ^= flipped;
	chap->message_length = 0;
	if (!run(place) || chap->step >= KW_DHCHAP_DONE)
		return;
	make_auth_command(nvme_fabrics_type_auth_receive, KW_DHCHAP_MESSAGE_MAX);
	if (run(place))
		kw_dhchap_host_take(chap, queue->last_data, KW_DHCHAP_MESSAGE_MAX);
}

/* The model of the RAM disk */

static uint8_t model[RAM_SIZE];

static uint8_t *model_blocks(uint64_t lba, uint64_t count)
{
	fuzz_require(lba <= RAM_BLOCKS && count <= RAM_BLOCKS - lba);
	return model + lba * RAM_BLOCK_SIZE;
}

static void model_deallocate(const struct kw_nvme_cmd *cmd)
{
	struct nvme_dsm_range range;

	for (size_t i = 0; i <= (cmd->cdw10 & 0xff); i++) {
		memcpy(&range, command.data + i * sizeof(range), sizeof(range));
		memset(model_blocks(range.slba, range.nlb), 0, (size_t)range.nlb * RAM_BLOCK_SIZE);
	}
}

static void model_copy(const struct kw_nvme_cmd *cmd)
{
	struct nvme_copy_range range;
	uint64_t to = cmd->rw.lba;

	for (size_t i = 0; i <= (cmd->cdw12 & 0xff); i++) {
		memcpy(&range, command.data + i * sizeof(range), sizeof(range));
		size_t count = range.nlb + 1U;

		memmove(model_blocks(to, count), model_blocks(range.slba, count),
			count * RAM_BLOCK_SIZE);
		to += count;
	}
}

static void model_success(const struct queue *queue)
{
	const struct kw_nvme_cmd *cmd = &command.cmd;
	size_t count = cmd->rw.last_block + 1U;
	size_t length = count * RAM_BLOCK_SIZE;

	if (cmd->opcode == nvme_cmd_read)
		fuzz_require(!memcmp(model_blocks(cmd->rw.lba, count), queue->last_data, length));
	else if (cmd->opcode == nvme_cmd_compare)
		fuzz_require(!memcmp(model_blocks(cmd->rw.lba, count), command.data, length));
	else if (cmd->opcode == nvme_cmd_write)
		memcpy(model_blocks(cmd->rw.lba, count), command.data, length);
	else if (cmd->opcode == nvme_cmd_write_zeroes)
		memset(model_blocks(cmd->rw.lba, count), 0, length);
	else if (cmd->opcode == nvme_cmd_dsm && cmd->cdw11 & NVME_DSMGMT_AD)
		model_deallocate(cmd);
	else if (cmd->opcode == nvme_cmd_copy)
		model_copy(cmd);
}

/* A command that runs alone does to the RAM disk what it says, or nothing if it fails. */
static void run_and_judge(size_t place)
{
	const struct kw_nvmf_queue *core = &queues[place]->core;
	bool is_for_ram = core->state == KW_QUEUE_IO && command.cmd.nsid == 1 &&
			  !core->subsystem->options.ana_reporting;

	memcpy(model, target_ram, RAM_SIZE);
	bool succeeded = run(place);

	if (unanswered > 0 || !queues[place])
		return;
	if (succeeded && is_for_ram)
		model_success(queues[place]);
	fuzz_require(memcmp(model, target_ram, RAM_SIZE) == 0);
}

/* Steps */

static void take_command(size_t place, uint8_t step, struct fuzz_input *input)
{
	struct queue *queue = use_queue(place);

	target_take_command(input, places[place].role, &command);
	if (!queue)
		return;
	if (step == STEP_COMMAND && unanswered == 0)
		run_and_judge(place);
	else
		submit(queue, (step & ~STEP_HURRIES) % STEPS == STEP_COMMAND_WITHOUT_DATA_YET);
}

static void disconnect(size_t place)
{
	kw_control_lock();
	if (queues[place])
		kw_nvmf_queue_disconnect(&queues[place]->core, NULL);
	kw_control_unlock();
}

static void take_step(struct fuzz_input *input)
{
	uint8_t step = fuzz_u8(input);
	uint8_t choice = fuzz_u8(input);
	size_t place = choice % KW_COUNT_OF(places);

	switch ((step & ~STEP_HURRIES) % STEPS) {
	case STEP_AUTHENTICATE:
		authenticate(place, input);
		break;
	case STEP_CLOSE:
		disconnect(place);
		break;
	case STEP_SEND_DATA:
		send_data(choice & 0x7);
		break;
	case STEP_RELEASE_IO:
		target_release_io(choice, choice & 0x80 ? NVME_SC_INTERNAL : NVME_SC_SUCCESS);
		break;
	case STEP_RECONFIGURE:
		target_reconfigure(choice);
		break;
	case STEP_SKIP_TIME:
		one_thread_skip(1U << choice % 16);
		break;
	default:
		take_command(place, step, input);
	}
	if (!(step & STEP_HURRIES))
		one_thread_settle();
}

static bool all_are_answered(void)
{
	while (send_data(0))
		continue;
	target_release_all_io();
	for (size_t i = 0; i < KW_COUNT_OF(queues); i++) {
		for (size_t j = 0; queues[i] && j < TARGET_DEPTH; j++) {
			const struct slot *slot = &queues[i]->slots[j];

			if (slot->state != FREE && !target_may_keep(&slot->req.cmd))
				return false;
		}
	}
	return true;
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	struct kw_error err;

	target_start(&transport);
	/* Groups are slow, and fuzz_auth has them. */
	kw_auth_policy.barred_groups = UINT8_MAX - 1;
	credentials.key = kw_key_get("host", KW_SECRET_DHCHAP, &err);
	credentials.ctrlr_key = kw_key_get("ctrlr", KW_SECRET_DHCHAP, &err);
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct fuzz_input input = {data, size};
	bool leaves_abruptly = fuzz_u8(&input) & 1;

	for (unsigned int i = 0; i < MAX_STEPS && input.size > 0; i++)
		take_step(&input);
	if (!leaves_abruptly)
		one_thread_finish(all_are_answered);
	for (size_t i = 0; i < KW_COUNT_OF(queues); i++)
		disconnect(i);
	target_reset();
	fuzz_require(unanswered == 0);
	return 0;
}
