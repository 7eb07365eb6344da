/*
 * lib/scsi, as its transports use it. An input chooses two disks, and is then a script of steps
 * for four initiators on two devices that share those disks.
 */
#include "disks/command.h"
#include "scsi/internal.h"

#include <limits.h>
#include <unistd.h>
#include <uuid/uuid.h>

#define DEVICE_COUNT 2
#define INITIATOR_COUNT 4
#define MAX_SEGMENTS 4
#define MAX_STEPS 200
#define MAX_TRANSFER (512 * KW_KIB)
#define UNTOUCHED 0xee

/* A step's first byte is its kind, and then the initiator in two bits, and these. */
#define STEP_KIND_BITS 0x0f
#define STEP_SECOND_LUN 0x40
#define STEP_HURRIES 0x80 /* The next comes before control code has had its turn. */

enum step {
	SUBMIT,
	PARSE,
	EXECUTE,
	MANAGE,
	DISKS,
	CLOSE,
	ADD_OR_REMOVE_LUN,
	TIME,
	STEP_COUNT,
};

struct initiator {
	struct kw_scsi_nexus *nexus;
	struct kw_reactor *reactor;
	struct kw_task closed;
	bool is_closing;
};

struct request {
	struct kw_scsi_task task;
	struct command command;
	struct initiator *initiator;
	struct iovec segments[MAX_SEGMENTS]; /* Each from malloc(), so that an overrun shows. */
	struct iovec iov[MAX_SEGMENTS];
	bool is_pending;
	bool awaits_turn;
	unsigned int last_call; /* A function need not abort what the core got after it. */
	TAILQ_ENTRY(request) link;
};

struct function {
	struct kw_scsi_tmf tmf;
	struct initiator *initiator;
	unsigned int calls_before;
};

static struct kw_scsi_device *devices[DEVICE_COUNT];
static struct initiator initiators[INITIATOR_COUNT];
static TAILQ_HEAD(, request) requests = TAILQ_HEAD_INITIALIZER(requests);
static unsigned int request_count;
static unsigned int call_count;
static unsigned int open_functions;
static bool is_inside_call;
static uint8_t gathered[DISK_PATTERN_SIZE];
static uint8_t expected[DISK_PATTERN_SIZE];

/* Commands */

static void drop(struct request *request)
{
	TAILQ_REMOVE(&requests, request, link);
	for (unsigned int i = 0; i < request->task.iov_count; i++)
		free(request->segments[i].iov_base);
	free(request);
}

static void check_status(const struct kw_scsi_task *task)
{
	bool has_sense = task->status == KW_SCSI_CHECK_CONDITION;

	fuzz_require(task->transferred <= task->buffer_size && task->transferred <= task->length);
	fuzz_require(task->outcome == KW_SCSI_COMPLETED || task->status != KW_SCSI_GOOD);
	fuzz_require(task->sense_length == (has_sense ? 8 + task->sense[7] : 0));
	fuzz_require(task->sense_length <= KW_SCSI_SENSE_SIZE);
	fuzz_require(!has_sense || task->sense[0] == 0x72 || (task->sense[0] & 0x7f) == 0x70);
}

static void fill_expected(const struct command *command)
{
	if (command->direction == KW_SCSI_DATA_OUT)
		command_copy_data(command, 0, expected, command->length);
	else
		memset(expected, UNTOUCHED, command->length);
}

/* Only what was transferred to the initiator may have changed. A read that fails may leave data. */
static void check_buffer(const struct request *request)
{
	const struct command *command = &request->command;
	const struct kw_scsi_task *task = &request->task;
	bool is_in = command->direction == KW_SCSI_DATA_IN;
	uint32_t changed = is_in ? task->transferred : 0;

	if (is_in && task->status != KW_SCSI_GOOD)
		return;
	kw_iov_gather(gathered, &(struct kw_iov_cursor){.iov = request->segments}, command->length);
	fill_expected(command);
	fuzz_require(memcmp(gathered + changed, expected + changed, command->length - changed) ==
		     0);
	if (!command->is_plain || task->status != KW_SCSI_GOOD)
		return;

	const struct disk *disk = &disks[task->lun];

	if (is_in)
		disk_require_pattern(disk, command->offset, gathered, changed);
	else if (disk->is_patterned)
		fuzz_require(memcmp(disk->bytes + command->offset, gathered, task->transferred) ==
			     0);
}

static void finish(struct request *request)
{
	check_status(&request->task);
	check_buffer(request);
	drop(request);
}

static void on_done(struct kw_scsi_task *task)
{
	struct request *request = KW_CONTAINER_OF(task, struct request, task);

	fuzz_require(request->is_pending && !is_inside_call);
	fuzz_require(kw_this_reactor() == request->initiator->reactor);
	request->is_pending = false;
	if (!request->awaits_turn || task->status != KW_SCSI_GOOD)
		finish(request);
	else if (request->initiator->is_closing)
		drop(request);
}

static enum kw_scsi_progress advance(struct request *request,
				     enum kw_scsi_progress (*function)(struct kw_scsi_task *task))
{
	const struct disk *disk = &disks[request->task.lun % DISK_COUNT];
	unsigned int changes = disk->changes;

	request->last_call = call_count++;
	is_inside_call = true;
	enum kw_scsi_progress progress = function(&request->task);

	is_inside_call = false;
	request->is_pending = progress == KW_SCSI_PENDING;
	request->awaits_turn = function == kw_scsi_await_turn;
	if (progress != KW_SCSI_OVER)
		return progress;
	/* What is refused on the spot has no effect. */
	fuzz_require(request->task.status == KW_SCSI_GOOD || disk->changes == changes);
	finish(request);
	return progress;
}

static void submit(void *arg)
{
	struct request *request = arg;

	kw_scsi_prefetch(request->task.nexus, request->task.lun, request->task.cdb);
	advance(request, kw_scsi_submit);
}

static void parse(void *arg)
{
	struct request *request = arg;

	if (advance(request, kw_scsi_parse) == KW_SCSI_READY &&
	    kw_scsi_traits(&request->task) & KW_SCSI_IS_LIMITED)
		advance(request, kw_scsi_await_turn);
}

static void execute(void *request)
{
	advance(request, kw_scsi_execute);
}

/* Each two bits of `shape` say where a segment ends. */
static void cut_buffer(struct request *request, uint8_t shape)
{
	uint32_t left = request->command.length;
	unsigned int count = 0;

	fill_expected(&request->command);
	for (; left > 0; count++, shape >>= 2) {
		const uint32_t choices[] = {left, 512, 7, left / 2 + 1};
		uint32_t length =
			count == MAX_SEGMENTS - 1 ? left : KW_MIN(choices[shape % 4], left);
		void *bytes = malloc(length);

		fuzz_require(bytes);
		memcpy(bytes, expected + request->command.length - left, length);
		request->segments[count] = (struct iovec){bytes, length};
		left -= length;
	}
	memcpy(request->iov, request->segments, sizeof(request->iov));
	request->task.iov = request->iov;
	request->task.iov_count = count;
}

static struct request *draw_request(struct fuzz_input *input, struct initiator *initiator,
				    uint32_t lun)
{
	struct request *request = calloc(1, sizeof(*request));

	fuzz_require(request);

	struct kw_scsi_task *task = &request->task;

	/* A transport need clear nothing. */
	memset(task, 0xa5, sizeof(*task));
	command_draw(&request->command, input, &disks[lun]);
	cut_buffer(request, fuzz_u8(input));
	request->initiator = initiator;
	memcpy(task->cdb, request->command.cdb, sizeof(task->cdb));
	task->nexus = initiator->nexus;
	task->done = on_done;
	task->flow = initiator;
	task->tag = request_count++ % 4;
	task->lun = lun;
	task->buffer_size = request->command.length;
	task->buffer_direction = request->command.direction;
	TAILQ_INSERT_TAIL(&requests, request, link);
	return request;
}

static struct request *first_ready(const struct initiator *initiator)
{
	struct request *request;

	TAILQ_FOREACH(request, &requests, link) {
		if (request->initiator == initiator && !request->is_pending)
			break;
	}
	return request;
}

/* Task management */

static bool aborts(const struct function *function, const struct request *request)
{
	const struct kw_scsi_tmf *tmf = &function->tmf;
	bool is_own = request->initiator == function->initiator;
	bool is_on_device = request->task.nexus->device == tmf->nexus->device;
	bool is_on_lun = request->task.lun == tmf->lun;

	switch (tmf->function) {
	case KW_SCSI_ABORT_TASK:
		return is_own && is_on_lun && request->task.tag == tmf->tag;
	case KW_SCSI_ABORT_TASK_SET:
		return is_own && is_on_lun;
	case KW_SCSI_CLEAR_TASK_SET:
	case KW_SCSI_LUN_RESET:
		return is_on_device && is_on_lun && tmf->response != KW_SCSI_INCORRECT_LUN;
	case KW_SCSI_NEXUS_RESET:
		return is_own;
	case KW_SCSI_TARGET_RESET:
		return is_on_device;
	default:
		return false;
	}
}

static void on_managed(struct kw_scsi_tmf *tmf)
{
	struct function *function = KW_CONTAINER_OF(tmf, struct function, tmf);
	const struct request *request;

	fuzz_require(!is_inside_call && kw_this_reactor() == function->initiator->reactor);
	TAILQ_FOREACH(request, &requests, link) {
		if (request->is_pending && request->last_call < function->calls_before)
			fuzz_require(!aborts(function, request));
	}
	open_functions--;
	free(function);
}

static void manage(void *tmf)
{
	is_inside_call = true;
	enum kw_scsi_progress progress = kw_scsi_manage(tmf);

	is_inside_call = false;
	if (progress == KW_SCSI_OVER)
		on_managed(tmf);
}

static void draw_function(struct fuzz_input *input, struct initiator *initiator, uint32_t lun)
{
	struct function *function = malloc(sizeof(*function));
	uint8_t byte = fuzz_u8(input);

	fuzz_require(function);
	memset(function, 0xa5, sizeof(*function));
	function->initiator = initiator;
	function->calls_before = call_count;
	function->tmf.nexus = initiator->nexus;
	function->tmf.done = on_managed;
	function->tmf.function = byte % KW_SCSI_FENCE;
	function->tmf.tag = byte / KW_SCSI_FENCE % 4;
	function->tmf.lun = byte & 0x80 ? KW_SCSI_NO_LUN : lun;
	open_functions++;
	kw_reactor_call(initiator->reactor, manage, &function->tmf);
}

/* Control */

static void on_closed(struct kw_task *task)
{
	struct initiator *initiator = KW_CONTAINER_OF(task, struct initiator, closed);
	const struct request *request;

	TAILQ_FOREACH(request, &requests, link)
		fuzz_require(request->initiator != initiator);
	initiator->nexus = NULL;
	initiator->is_closing = false;
}

/* The first two are one initiator port at two target ports. The last has the second device. */
static void open_nexus(struct initiator *initiator)
{
	static const struct kw_scsi_nexus_options options[INITIATOR_COUNT] = {
		{NULL, "iqn.2016-06.io.spdk:a,i,0x1", "iqn.2016-06.io.spdk:t,t,0x1", 1},
		{NULL, "iqn.2016-06.io.spdk:a,i,0x1", "iqn.2016-06.io.spdk:t,t,0x2", 2,
		 .reports_overflow = true},
		{NULL, "b", "iqn.2016-06.io.spdk:t,t,0x1", 1, .reports_power_on = true,
		 .reports_overflow = true},
		{NULL, "a guest"},
	};
	size_t index = initiator - initiators;
	struct kw_scsi_nexus_options own = options[index];
	struct kw_error err;

	own.reactor = index % 2 ? kw_service_reactor() : kw_reactor_at(0);
	initiator->reactor = own.reactor;
	initiator->closed = (struct kw_task){.run = on_closed};
	kw_control_lock();
	initiator->nexus = kw_scsi_nexus_open(devices[index / (INITIATOR_COUNT - 1)], &own, &err);
	kw_control_unlock();
	fuzz_require(initiator->nexus);
}

static void close_nexus(struct initiator *initiator)
{
	struct request *request;
	struct request *next;

	if (!initiator->nexus || initiator->is_closing)
		return;
	TAILQ_FOREACH_SAFE(request, &requests, link, next) {
		if (request->initiator == initiator && !request->is_pending)
			drop(request);
	}
	initiator->is_closing = true;
	kw_control_lock();
	kw_scsi_nexus_has_reservation(initiator->nexus);
	kw_scsi_nexus_close(initiator->nexus, &initiator->closed);
	kw_control_unlock();
}

static void add_or_remove_lun(struct kw_scsi_device *device, uint32_t lun)
{
	struct kw_error err;

	kw_control_lock();
	if (kw_scsi_lun_bdev(device, lun))
		kw_scsi_lun_remove(device, lun);
	else
		kw_scsi_lun_add(device, lun, disks[lun].name, &err);
	kw_control_unlock();
}

static void create_devices(void)
{
	static const char claim[] = "both";
	static const struct kw_scsi_device_options options[DEVICE_COUNT] = {
		{"iqn.2016-06.io.spdk:t", claim, KW_SCSI_PROTOCOL_ISCSI, 3, MAX_TRANSFER},
		{"a controller", claim, KW_SCSI_PROTOCOL_NONE, 1, MAX_TRANSFER},
	};
	struct kw_error err;

	kw_control_lock();
	for (size_t i = 0; i < DEVICE_COUNT; i++) {
		devices[i] = kw_scsi_device_create(&options[i], &err);
		fuzz_require(devices[i] &&
			     kw_scsi_lun_add(devices[i], 0, disks[0].name, &err) == 0);
	}
	fuzz_require(kw_scsi_lun_add(devices[0], 1, disks[1].name, &err) == 1);
	kw_control_unlock();
}

/* The script */

static void take_step(struct fuzz_input *input)
{
	uint8_t byte = fuzz_u8(input);
	enum step step = (byte & STEP_KIND_BITS) % STEP_COUNT;
	struct initiator *initiator = &initiators[byte >> 4 & 3];
	uint32_t lun = byte & STEP_SECOND_LUN ? 1 : 0;

	if (step <= MANAGE && initiator->is_closing)
		return;
	if (step <= MANAGE && !initiator->nexus)
		open_nexus(initiator);
	if (step == SUBMIT || step == PARSE) {
		kw_reactor_call(initiator->reactor, step == SUBMIT ? submit : parse,
				draw_request(input, initiator, lun));
	} else if (step == EXECUTE && first_ready(initiator)) {
		kw_reactor_call(initiator->reactor, execute, first_ready(initiator));
	} else if (step == MANAGE) {
		draw_function(input, initiator, lun);
	} else if (step == DISKS) {
		disks_step(input, true);
	} else if (step == TIME) {
		one_thread_skip(fuzz_u8(input));
	} else if (step == CLOSE) {
		close_nexus(initiator);
	} else if (step == ADD_OR_REMOVE_LUN) {
		add_or_remove_lun(devices[(initiator - initiators) % DEVICE_COUNT], lun);
	}
	if (!(byte & STEP_HURRIES))
		one_thread_settle();
}

static void forget_reservations(const struct disk *disk)
{
	char uuid[UUID_STR_LEN];
	char path[PATH_MAX];

	uuid_unparse_lower(disk->bdev.info.uuid, uuid);
	snprintf(path, sizeof(path), "%s/%s.json", process_folder(), uuid);
	unlink(path);
}

static void take_down(void)
{
	const struct request *request;

	disks_drain();
	TAILQ_FOREACH(request, &requests, link)
		fuzz_require(!request->is_pending);
	fuzz_require(open_functions == 0);
	for (size_t i = 0; i < INITIATOR_COUNT; i++)
		close_nexus(&initiators[i]);
	kw_control_lock();
	for (size_t i = 0; i < DEVICE_COUNT; i++)
		kw_scsi_device_destroy(devices[i]);
	kw_control_unlock();
	for (size_t i = 0; i < DISK_COUNT; i++) {
		disk_destroy(&disks[i]);
		forget_reservations(&disks[i]);
	}
	for (size_t i = 0; i < INITIATOR_COUNT; i++)
		fuzz_require(!initiators[i].nexus);
	fuzz_require(!kw_scsi_unit_next(NULL));
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	one_thread_start();
	one_thread_rpc("scsi_set_ptpl_dir", "{'path': '%s'}", process_folder());
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct fuzz_input input = {data, size};

	process_note_baseline();
	for (size_t i = 0; i < DISK_COUNT; i++)
		disk_create(&disks[i], fuzz_u8(&input));
	create_devices();
	request_count = 0;
	call_count = 0;
	for (int steps = 0; input.size > 0 && steps < MAX_STEPS; steps++)
		take_step(&input);
	take_down();
	process_require_baseline();
	return 0;
}
