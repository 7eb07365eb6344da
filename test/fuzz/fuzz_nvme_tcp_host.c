/*
 * A target's byte stream, into our host: PDUs, Identify data, and the ANA and discovery logs. An
 * input is a byte of options and a list of steps. The host only ever connects to the mock target;
 * what a discovery log lists is checked and dropped.
 */
#include "nvme/discovery.h"
#include "nvme/host.h"
#include "nvme/tcp/tcp.h"
#include "nvme_mock.h"
#include "one_thread.h"

#include <arpa/inet.h>
#include <semaphore.h>

#define MAX_STEPS 100
#define MAX_ANSWERS 300
#define MAX_SEGMENTS 3
#define MAX_RECORDS 32
#define TIMEOUT_MS 300

enum option {
	OPTION_HEADER_DIGEST = 0x01,
	OPTION_DATA_DIGEST = 0x02,
	OPTION_DISCOVERY = 0x04,
	OPTION_KEEPS_TRYING = 0x08, /* For discovery, a lasting connection. */
	OPTION_KEYS = 0x10,
	OPTION_RETRIES = 0x20,
	OPTION_GIVES_UP = 0x40,
	OPTION_LEAVES_ABRUPTLY = 0x80,
};

enum step {
	STEP_ANSWER_MANY,
	STEP_ANSWER_ONE, /* The answer is sent along with the next. */
	STEP_PATCH_PAGE,
	STEP_PLAN_STATUS,
	STEP_PLAN_RESULT,
	STEP_CHANGE_MANNER,
	STEP_DAMAGE,
	STEP_RAW,
	STEP_EVENT,
	STEP_HANG_UP,
	STEP_SUBMIT,
	STEP_READ_LOG,
	STEP_RESET,
	STEP_SKIP_TIME,
	STEP_FORGE,
	STEP_TOGGLE_READING,
	STEPS,
};

struct io {
	struct kw_nvme_request request;
	struct kw_nvme_ns ns;
	struct iovec iov[MAX_SEGMENTS];
	LIST_ENTRY(io) link;
};

static struct kw_nvme_options base_options = {
	.id = {.trtype = "TCP", .traddr = "127.0.0.1", .hostnqn = MOCK_HOST_NQN},
	.queue_size = 8,
	.keep_alive_ms = TIMEOUT_MS,
	.connect_timeout_ms = TIMEOUT_MS,
	.io_timeout_ms = TIMEOUT_MS,
};
static struct kw_dhchap_credentials credentials;
static struct kw_nvme_ctrlr *ctrlr;
static struct kw_nvme_queue *queue;
static LIST_HEAD(, io) ios;
static unsigned int answers_left;
static bool is_attached;

/* What the host has learnt */

static void require_printable(const char *text, size_t size)
{
	fuzz_require(memchr(text, '\0', size));
	for (; *text; text++)
		fuzz_require(*text >= ' ' && *text <= '~');
}

static void judge_namespace(const struct kw_nvme_ns *ns)
{
	fuzz_require(ns->nsid != NVME_NSID_ALL && ns->place < KW_NVME_NAMESPACES_MAX);
	if (ns->unusable)
		return;
	fuzz_require(kw_is_power_of_two(ns->block_size) && ns->block_size >= 512);
	fuzz_require(ns->block_count > 0 && ns->block_count <= INT64_MAX / ns->block_size);
}

static void changed(void *unused)
{
	struct kw_nvme_ctrlr_info info;
	struct kw_nvme_ns *list;
	struct kw_error err;
	int count = kw_nvme_namespaces(ctrlr, &list, &err);

	kw_nvme_describe(ctrlr, &info);
	require_printable(info.model, sizeof(info.model));
	require_printable(info.serial, sizeof(info.serial));
	require_printable(info.firmware, sizeof(info.firmware));
	if (info.state == KW_NVME_LIVE)
		fuzz_require(info.queue_size > 0 && kw_is_power_of_two(info.max_transfer));
	for (int i = 0; i < count; i++) {
		fuzz_require(list[i].nsid > (i > 0 ? list[i - 1].nsid : 0));
		judge_namespace(&list[i]);
	}
	fuzz_require(count == 0 || info.state != KW_NVME_LIVE || info.io_queues > 0);
	free(list);
}

static void judge_entry(const struct kw_transport_id *id)
{
	struct in6_addr address;
	struct kw_error err;

	fuzz_require(kw_nqn_check(id->subnqn, true, &err) == 0);
	fuzz_require(inet_pton(strcmp(id->adrfam, "IPv4") == 0 ? AF_INET : AF_INET6, id->traddr,
			       &address) == 1);
	fuzz_require(strtoul(id->trsvcid, NULL, 10) - 1 < UINT16_MAX);
}

/* Reading a log blocks, so it has a thread. That and this one take turns. */

static sem_t reader_has_work;
static bool is_reading;

static void end_reading(struct kw_task *task)
{
	is_reading = false;
}

static void read_log(void)
{
	struct kw_nvme_entry *entries = NULL;
	struct nvme_smart_log health;
	struct kw_error err;
	int count = ctrlr->is_discovery ? kw_nvme_read_entries(ctrlr, MAX_RECORDS, &entries, &err)
					: kw_nvme_read_health(ctrlr, &health, &err);

	fuzz_require(count <= (entries ? MAX_RECORDS : 0));
	for (int i = 0; i < count; i++)
		judge_entry(&entries[i].id);
	free(entries);
}

static void *run_reader(void *unused)
{
	static struct kw_task ended = {.run = end_reading};

	for (;;) {
		if (sem_wait(&reader_has_work) < 0)
			continue;
		read_log();
		kw_post(kw_service_reactor(), &ended);
	}
	return NULL;
}

static bool reader_awaits_target(void)
{
	pthread_mutex_lock(&ctrlr->mutex);
	bool waits = ctrlr->errand && ctrlr->errand->status == KW_STATUS_PENDING && !ctrlr->mail;

	pthread_mutex_unlock(&ctrlr->mutex);
	return waits;
}

static void exchange(void)
{
	mock_exchange();
	/* Authentication looks for its worker's result on a timer. */
	if (mock_manner.credentials.key) {
		one_thread_skip(1);
		mock_exchange();
	}
	while (is_reading && !reader_awaits_target()) {
		one_thread_await_service();
		mock_exchange();
	}
}

/* I/O */

static void io_done(struct kw_nvme_request *request, kw_status status)
{
	struct io *io = KW_CONTAINER_OF(request, struct io, request);
	bool has_pattern = request->opcode != nvme_cmd_read || (status == 0 && !mock_was_spoiled());
	const uint8_t *expected = mock_pattern;

	fuzz_require(status != KW_STATUS_PENDING && (status != 0 || !io->ns.unusable));
	for (size_t i = 0; i < MAX_SEGMENTS; i++) {
		if (has_pattern)
			fuzz_require(memcmp(io->iov[i].iov_base, expected, io->iov[i].iov_len) ==
				     0);
		expected += io->iov[i].iov_len;
		free(io->iov[i].iov_base);
	}
	LIST_REMOVE(io, link);
	free(io);
}

/* Segments of their exact sizes, for a sanitizer to guard. */
static void allocate_segments(struct io *io, size_t length, size_t first_length)
{
	const size_t ends[MAX_SEGMENTS] = {1 + first_length, length - 1, length};
	size_t start = 0;

	for (size_t i = 0; i < MAX_SEGMENTS; i++) {
		io->iov[i] = (struct iovec){calloc(1, ends[i] - start), ends[i] - start};
		fuzz_require(io->iov[i].iov_base);
		if (io->request.opcode != nvme_cmd_read)
			memcpy(io->iov[i].iov_base, mock_pattern + start, io->iov[i].iov_len);
		start = ends[i];
	}
}

/* As the bdev does it. */
static void submit_on_reactor(void *arg)
{
	static const uint8_t opcodes[] = {nvme_cmd_read,  nvme_cmd_write, nvme_cmd_compare,
					  nvme_cmd_flush, nvme_cmd_dsm,	  nvme_cmd_write_zeroes};
	struct fuzz_input *input = arg;
	uint8_t choice = fuzz_u8(input);
	uint32_t block_count = fuzz_u8(input) + 1;
	uint8_t first_length = fuzz_u8(input);
	struct kw_error err;

	if (ctrlr->namespace_count == 0)
		return;
	const struct kw_nvme_ns *ns = &ctrlr->namespaces[(choice >> 4) % ctrlr->namespace_count];
	size_t length = (size_t)block_count * KW_MAX(ns->block_size, 512);

	if (!queue)
		queue = kw_nvme_queue_open(ctrlr, &err);
	if (!queue || length > sizeof(mock_pattern))
		return;
	struct io *io = calloc(1, sizeof(*io));

	fuzz_require(io);
	io->ns = *ns;
	io->request = (struct kw_nvme_request){
		.ns = &io->ns,
		.opcode = opcodes[(choice & 0xf) % KW_COUNT_OF(opcodes)],
		.block_count = block_count,
		.iov = io->iov,
		.done = io_done,
	};
	allocate_segments(io, length, first_length);
	LIST_INSERT_HEAD(&ios, io, link);
	kw_nvme_submit(queue, &io->request);
}

/* Steps */

static void answer_many(unsigned int count)
{
	exchange();
	for (; count > 0 && answers_left > 0 && mock_answer(0); count--) {
		answers_left--;
		exchange();
	}
}

static void bring_nearer(uint64_t *ticks, uint32_t ms)
{
	*ticks -= KW_MIN(*ticks, kw_ticks_from_ms(ms));
}

/* A queue's clock moves by one period at a time. */
static void skip_time(uint8_t choice)
{
	uint32_t ms = 1U << (choice & 0xf);
	struct io *io;

	for (unsigned int i = 0; i <= choice >> 4U; i++) {
		pthread_mutex_lock(&ctrlr->mutex);
		bring_nearer(&ctrlr->fence_ticks, ms);
		pthread_mutex_unlock(&ctrlr->mutex);
		bring_nearer(&ctrlr->step_deadline_ticks, ms);
		LIST_FOREACH(io, &ios, link)
			bring_nearer(&io->request.not_before_ticks, ms);
		one_thread_skip(ms);
		exchange();
	}
}

/* The target stops reading, or starts again. A small socket then soon takes only part of a PDU. */
static void toggle_reading(void)
{
	const int smallest = 1;

	mock_manner.is_deaf = !mock_manner.is_deaf;
	if (queue && kw_nvme_queue_is_connected(queue))
		setsockopt(kw_host_tcp_of(queue)->socket.fd, SOL_SOCKET, SO_SNDBUF, &smallest,
			   sizeof(smallest));
}

static void spoil(enum step step, struct fuzz_input *input)
{
	struct wire *wire = mock_wire(fuzz_u8(input));

	if (wire && step == STEP_RAW)
		wire_put_raw(wire, input);
	else if (wire && step == STEP_FORGE)
		wire_put_forged(wire, input);
	else if (wire)
		wire_plan_damage(wire, input);
}

static void take_step(struct fuzz_input *input)
{
	enum step step = fuzz_u8(input) % STEPS;

	switch (step) {
	case STEP_ANSWER_MANY:
		answer_many(fuzz_u8(input));
		break;
	case STEP_ANSWER_ONE:
		mock_answer(fuzz_u8(input));
		break;
	case STEP_PATCH_PAGE:
		mock_patch_page(input);
		break;
	case STEP_PLAN_STATUS:
		mock_manner.status = fuzz_u16(input) & INT16_MAX;
		break;
	case STEP_PLAN_RESULT:
		fuzz_take(input, &mock_manner.flipped_result, sizeof(mock_manner.flipped_result));
		break;
	case STEP_CHANGE_MANNER:
		mock_manner.data_piece = fuzz_u16(input);
		mock_manner.stream_piece = fuzz_u16(input);
		mock_manner.folds_success = fuzz_u8(input) & 1;
		break;
	case STEP_DAMAGE:
	case STEP_FORGE:
	case STEP_RAW:
		spoil(step, input);
		break;
	case STEP_EVENT:
		mock_report_event(NVME_AER_NOTICE ^ fuzz_u16(input));
		break;
	case STEP_HANG_UP:
		mock_hang_up(fuzz_u8(input));
		break;
	case STEP_SUBMIT:
		kw_reactor_call(kw_reactor_at(0), submit_on_reactor, input);
		break;
	case STEP_READ_LOG:
		if (!is_reading)
			sem_post(&reader_has_work);
		is_reading = true;
		exchange();
		break;
	case STEP_TOGGLE_READING:
		toggle_reading();
		break;
	case STEP_RESET:
		kw_nvme_reset(ctrlr);
		break;
	default:
		skip_time(fuzz_u8(input));
	}
}

/* The controller's life */

static void attach(uint8_t choices)
{
	struct kw_nvme_options options = base_options;
	struct kw_error err;

	snprintf(options.id.subnqn, sizeof(options.id.subnqn), "%s",
		 choices & OPTION_DISCOVERY ? NVME_DISC_SUBSYS_NAME : MOCK_NQN);
	options.header_digest = choices & OPTION_HEADER_DIGEST;
	options.data_digest = choices & OPTION_DATA_DIGEST;
	options.keeps_trying = choices & OPTION_KEEPS_TRYING;
	options.lasting_discovery = choices & OPTION_DISCOVERY && options.keeps_trying;
	options.retry_count = choices & OPTION_RETRIES ? 2 : 0;
	options.loss_timeout_sec = choices & OPTION_GIVES_UP ? 1 : 0;
	options.changed = changed;
	if (choices & OPTION_KEYS)
		options.dhchap = credentials;
	mock_manner.credentials = options.dhchap;
	ctrlr = kw_nvme_start_attach(&options, &err);
	fuzz_require(ctrlr);
	is_attached = true;
}

static void queue_closed(struct kw_task *task)
{
	queue = NULL;
}

static void close_queue(void *unused)
{
	static struct kw_task closed = {.run = queue_closed};

	kw_nvme_queue_close(queue, &closed);
}

static void detached(struct kw_task *task)
{
	is_attached = false;
}

static bool has_ended(void)
{
	answer_many(MAX_ANSWERS);
	return !is_attached && !queue && !is_reading;
}

static void detach(void)
{
	static struct kw_task done = {.run = detached};

	if (queue)
		kw_reactor_call(kw_reactor_at(0), close_queue, NULL);
	kw_control_lock();
	kw_nvme_start_detach(ctrlr, &done);
	kw_control_unlock();
	one_thread_finish(has_ended);
	one_thread_settle();
	fuzz_require(LIST_EMPTY(&ios) && ctrlr->references == 1);
	kw_nvme_release(ctrlr);
	fuzz_require(kw_reactor_describe(kw_service_reactor()).timers == 0);
	fuzz_require(kw_reactor_describe(kw_reactor_at(0)).timers == 0);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	struct kw_error err;
	pthread_t reader;

	one_thread_start();
	one_thread_add_key("host", HOST_KEY);
	one_thread_add_key("ctrlr", CTRLR_KEY);
	credentials.key = kw_key_get("host", KW_SECRET_DHCHAP, &err);
	credentials.ctrlr_key = kw_key_get("ctrlr", KW_SECRET_DHCHAP, &err);
	/* Groups are slow, and fuzz_auth has them. */
	credentials.policy.barred_groups = UINT8_MAX - 1;
	snprintf(base_options.id.trsvcid, sizeof(base_options.id.trsvcid), "%u", mock_start());
	sem_init(&reader_has_work, 0, 0);
	fuzz_require(kw_thread_start(&reader, "log_reader", KW_UNPINNED, run_reader, NULL) == 0);
	pthread_detach(reader);
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct fuzz_input input = {data, size};
	uint8_t options = fuzz_u8(&input);

	answers_left = MAX_ANSWERS;
	attach(options);
	exchange();
	for (unsigned int i = 0; i < MAX_STEPS && input.size > 0; i++)
		take_step(&input);
	exchange();
	if (options & OPTION_LEAVES_ABRUPTLY)
		answers_left = 0;
	detach();
	mock_reset();
	return 0;
}
