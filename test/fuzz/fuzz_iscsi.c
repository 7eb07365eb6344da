/*
 * The iSCSI target, from a connection's first byte. An input chooses two disks, and is then a
 * script of steps for two initiators. PDUs are well formed unless a step damages them.
 */
#include "disks/initiator.h"
#include "iscsi/internal.h"
#include "iscsi/login/login.h"

#include <openssl/evp.h>
#include <sys/socket.h>

#define INITIATOR_COUNT 2
#define MAX_STEPS 200
#define OPEN_NODE "iqn.2016-06.io.spdk:open"
#define LOCKED_NODE "iqn.2016-06.io.spdk:locked"
#define SECRET "a shared secret"
/* Of each size, so that a few commands exhaust them. */
#define FREE_BUFFERS 3
#define MAX_BUFFERS 4096

/* A step's first byte is its kind, and these. */
#define STEP_KIND_BITS 0x0f
#define STEP_SECOND_INITIATOR 0x10
#define STEP_IMMEDIATE 0x20
#define STEP_IS_CUT 0x40 /* Only so many bytes are sent yet, which may be none. */
#define STEP_HURRIES 0x80

enum step {
	LOGIN,
	CHAP,
	COMMAND,
	DATA_OUT,
	FUNCTION,
	TEXT,
	NOP,
	LOGOUT,
	ANY_PDU,
	ANY_BYTES,
	DAMAGE,
	DISKS,
	SOCKET,
	TIME,
	TARGET,
	ALL_DATA,
};

struct text {
	size_t length;
	char bytes[KW_ISCSI_DEFAULT_SEGMENT + 1024];
};

/* A share never gets more than it leaves, so each buffer has one of its own. */
struct hoard {
	size_t count;
	struct {
		struct kw_buffer_share share;
		void *buffer;
		uint32_t size;
	} items[MAX_BUFFERS];
};

static const uint32_t buffer_sizes[KW_BUFFER_CLASSES] = {4 * KW_KIB, 16 * KW_KIB, 128 * KW_KIB,
							 KW_BUFFER_MAX};
static struct initiator initiators[INITIATOR_COUNT];
static struct kw_buffer_pool *pool;
static struct hoard hoard;
static size_t lasting_hoard;

/* Buffers, on the reactor */

static void hoard_size(uint32_t size)
{
	for (;; hoard.count++) {
		fuzz_require(hoard.count < MAX_BUFFERS);
		struct kw_buffer_share *share = &hoard.items[hoard.count].share;

		kw_buffer_share_init(share, pool, false);
		hoard.items[hoard.count].size = size;
		hoard.items[hoard.count].buffer = kw_buffer_get(share, size, NULL);
		if (!hoard.items[hoard.count].buffer)
			return;
	}
}

static void give_back_until(size_t count)
{
	while (hoard.count > count) {
		hoard.count--;
		kw_buffer_put(&hoard.items[hoard.count].share, hoard.items[hoard.count].buffer,
			      hoard.items[hoard.count].size);
	}
}

static void leave_few_buffers(void *unused)
{
	for (size_t i = 0; i < KW_BUFFER_CLASSES; i++) {
		hoard_size(buffer_sizes[i]);
		give_back_until(hoard.count - FREE_BUFFERS);
	}
	lasting_hoard = hoard.count;
}

static void take_or_return_the_rest(void *unused)
{
	if (hoard.count > lasting_hoard) {
		give_back_until(lasting_hoard);
		return;
	}
	for (size_t i = 0; i < KW_BUFFER_CLASSES; i++)
		hoard_size(buffer_sizes[i]);
}

static void require_all_buffers(void *unused)
{
	give_back_until(lasting_hoard);
	take_or_return_the_rest(NULL);
	fuzz_require(hoard.count == lasting_hoard + (size_t)KW_BUFFER_CLASSES * FREE_BUFFERS);
	give_back_until(lasting_hoard);
}

/* Logins and text */

static KW_PRINTF(2) void add_pair(struct text *text, const char *format, ...)
{
	va_list values;

	va_start(values, format);
	text->length += vsnprintf(text->bytes + text->length, sizeof(text->bytes) - text->length,
				  format, values) +
			1;
	va_end(values);
}

/* Bytes of the input, and then unknown keys that make both question and answer long. */
static void add_drawn_text(struct text *text, struct fuzz_input *input)
{
	uint8_t length = fuzz_u8(input);

	fuzz_take(input, text->bytes + text->length, length);
	text->length += length;

	uint8_t filler = fuzz_u8(input);

	for (unsigned int i = 0; i < filler % 128U; i++)
		add_pair(text, "X-%0*u=", filler & 0x80 ? 60 : 3, i);
}

static void put_login(struct initiator *initiator, uint8_t flags, uint8_t identity,
		      const struct text *text)
{
	const struct initiator *other = &initiators[initiator == initiators];
	struct kw_iscsi_header header = {
		.opcode = KW_ISCSI_LOGIN_REQUEST | KW_ISCSI_IMMEDIATE,
		.flags = flags,
		.isid = {0x80, identity & 0x01},
		.tsih = identity & 0x02 ? other->tsih : 0,
		.cid = htobe16(identity >> 2 & 1),
	};

	initiator_put_request(initiator, &header, text->bytes, text->length);
}

static void draw_login(struct initiator *initiator, struct fuzz_input *input)
{
	static const char *const pairs[] = {
		"InitiatorName=iqn.2016-06.io.spdk:host",
		"TargetName=iqn.2016-06.io.spdk:open",
		"TargetName=iqn.2016-06.io.spdk:locked",
		"SessionType=Discovery",
		"AuthMethod=CHAP,None",
		"CHAP_A=5",
		"CHAP_A=7,5",
		"HeaderDigest=CRC32C",
		"DataDigest=CRC32C,None",
		"InitialR2T=No",
		"ImmediateData=No",
		"FirstBurstLength=1024",
		"MaxBurstLength=2048",
		"MaxOutstandingR2T=4",
		"MaxRecvDataSegmentLength=512",
		"MaxRecvDataSegmentLength=0x40000",
	};
	uint8_t flags = fuzz_u8(input);
	uint8_t identity = fuzz_u8(input);
	uint16_t chosen = fuzz_u16(input);
	static struct text text;

	text.length = 0;
	for (size_t i = 0; i < KW_COUNT_OF(pairs); i++) {
		if (chosen >> i & 1)
			add_pair(&text, "%s", pairs[i]);
	}
	add_drawn_text(&text, input);
	put_login(initiator, flags, identity, &text);
}

static void add_binary(struct text *text, const char *key, const uint8_t *bytes, size_t length,
		       bool in_base64)
{
	char digits[2 * EVP_MAX_MD_SIZE + 1] = "";

	if (in_base64)
		EVP_EncodeBlock((unsigned char *)digits, bytes, (int)length);
	for (size_t i = 0; !in_base64 && i < length; i++)
		snprintf(digits + 2 * i, 3, "%02x", bytes[i]);
	add_pair(text, "%s=0%c%s", key, in_base64 ? 'b' : 'x', digits);
}

enum chap_choice {
	CHAP_USER_BITS = 0x03,
	CHAP_IS_WRONG = 0x04,
	CHAP_IN_BASE64 = 0x08,
	CHAP_IS_MUTUAL = 0x10,
	CHAP_REFLECTS = 0x20,
};

static void draw_chap_response(struct initiator *initiator, struct fuzz_input *input)
{
	static const char *const users[] = {"mutual", "one-way", "same-secrets", "stranger"};
	static struct text text;
	uint8_t flags = fuzz_u8(input);
	uint8_t identity = fuzz_u8(input);
	uint8_t choice = fuzz_u8(input);
	size_t size = initiator->challenge_length;
	uint8_t message[sizeof(SECRET) + sizeof(initiator->challenge)] = {
		initiator->chap_identifier};
	uint8_t response[EVP_MAX_MD_SIZE];

	memcpy(message + 1, SECRET, sizeof(SECRET) - 1);
	memcpy(message + sizeof(SECRET), initiator->challenge, size);
	fuzz_require(EVP_Digest(message, sizeof(SECRET) + size, response, NULL,
				size == 32 ? EVP_sha256() : EVP_md5(), NULL));
	response[0] ^= choice & CHAP_IS_WRONG;
	initiator->has_proved_secret |= size > 0 && !(choice & (CHAP_IS_WRONG | CHAP_USER_BITS));
	text.length = 0;
	add_pair(&text, "CHAP_N=%s", users[choice & CHAP_USER_BITS]);
	add_binary(&text, "CHAP_R", response, size, choice & CHAP_IN_BASE64);
	if (choice & CHAP_IS_MUTUAL) {
		add_pair(&text, "CHAP_I=1");
		add_binary(&text, "CHAP_C",
			   choice & CHAP_REFLECTS ? initiator->challenge : disk_old_pattern, size,
			   choice & CHAP_IN_BASE64);
	}
	add_drawn_text(&text, input);
	put_login(initiator, flags, identity, &text);
}

static void draw_text(struct initiator *initiator, struct fuzz_input *input, uint8_t immediate)
{
	static const char *const questions[] = {"All", "", "iqn.2016-06.io.spdk:open"};
	static struct text text;
	uint8_t choice = fuzz_u8(input);
	struct kw_iscsi_header header = {
		.opcode = KW_ISCSI_TEXT_REQUEST | immediate,
		.flags = choice & (KW_ISCSI_FINAL | KW_ISCSI_CONTINUE),
		.transfer_tag = choice & 0x04 ? initiator->text_tag : KW_ISCSI_NO_TAG,
	};

	text.length = 0;
	if (choice % 4 < KW_COUNT_OF(questions))
		add_pair(&text, "SendTargets=%s", questions[choice % 4]);
	add_drawn_text(&text, input);
	initiator_put_request(initiator, &header, text.bytes, text.length);
}

/* The full feature phase */

/* A byte stands for few bytes, for whole sectors, or for all. */
static uint32_t draw_length(struct fuzz_input *input)
{
	uint8_t byte = fuzz_u8(input);

	if (byte == UINT8_MAX)
		return INITIATOR_MAX_SEGMENT;
	return byte < 0x80 ? byte : (byte - 0x80) * 512U;
}

static void draw_command(struct initiator *initiator, struct fuzz_input *input, uint8_t immediate)
{
	static const uint8_t directions[] = {
		[KW_SCSI_DATA_IN] = KW_ISCSI_READS,
		[KW_SCSI_DATA_OUT] = KW_ISCSI_WRITES,
	};
	uint8_t choice = fuzz_u8(input);
	uint8_t lun = (choice >> 4 & 3) % (DISK_COUNT + 1);
	struct command command;

	command_draw(&command, input, &disks[lun % DISK_COUNT]);

	struct kw_iscsi_header header = {
		.opcode = KW_ISCSI_COMMAND | immediate,
		.flags = (choice & (KW_ISCSI_FINAL | KW_ISCSI_ATTRIBUTE_BITS)) |
			 directions[command.direction],
		.lun = {0, lun},
		.expected_length = htobe32(command.length),
	};

	memcpy(header.cdb, command.cdb, sizeof(header.cdb));
	initiator_put_task(initiator, header, &command, draw_length(input));
}

static void draw_function(struct initiator *initiator, struct fuzz_input *input, uint8_t immediate)
{
	uint8_t choice = fuzz_u8(input);
	uint8_t age = fuzz_u8(input);
	const struct kw_iscsi_header header = {
		.opcode = KW_ISCSI_TMF_REQUEST | immediate,
		.flags = choice & 0x0f,
		.lun = {0, (choice >> 4 & 3) % (DISK_COUNT + 1)},
		.referenced_tag = htobe32(initiator->last_tag - age),
		.referenced_cmd_sn = htobe32(initiator->cmd_sn - 1 - age),
	};

	initiator_put_task(initiator, header, &(struct command){0}, 0);
}

static void draw_any_pdu(struct initiator *initiator, struct fuzz_input *input)
{
	uint8_t data[UINT8_MAX];
	struct kw_iscsi_header header;

	fuzz_take(input, &header, sizeof(header));

	uint8_t length = fuzz_u8(input);

	fuzz_take(input, data, length);
	initiator_lose_track(initiator);
	initiator_put_request(initiator, &header, data, length);
}

static void draw_any_bytes(struct initiator *initiator, struct fuzz_input *input)
{
	uint8_t bytes[UINT8_MAX];
	uint8_t length = fuzz_u8(input);

	fuzz_take(input, bytes, length);
	initiator_lose_track(initiator);
	initiator_put_bytes(initiator, bytes, length);
}

/* The connections, and what happens around them */

static void connect_initiator(struct initiator *initiator)
{
	struct kw_iscsi_portal *portal = &kw_iscsi_portal_group(1)->portals[0];
	int fds[2];

	fuzz_require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) == 0);
	/* So that the target soon finds it full. */
	setsockopt(fds[1], SOL_SOCKET, SO_SNDBUF, &(int){16 * KW_KIB}, sizeof(int));
	initiator_start(initiator, fds[0]);
	fuzz_require(kw_iscsi_accept(&portal->acceptor, fds[1], &portal->acceptor.address,
				     &portal->acceptor.address) == 0);
}

static bool put_all_data(struct initiator *initiator)
{
	bool has_put = false;

	for (size_t i = 0; i < INITIATOR_MAX_TASKS; i++) {
		while (initiator_put_data(initiator, &initiator->tasks[i],
					  KW_ISCSI_DEFAULT_SEGMENT))
			has_put = true;
	}
	return has_put;
}

static bool receive_all(void)
{
	bool has_received = false;

	for (size_t i = 0; i < INITIATOR_COUNT; i++)
		has_received |= initiator_receive(&initiators[i]);
	return has_received;
}

static void act_on_socket(struct initiator *initiator, uint8_t choice)
{
	if (choice % 4 == 0)
		initiator_hang_up(initiator);
	else if (choice % 4 == 1)
		initiator->is_deaf = !initiator->is_deaf;
	else if (choice % 4 == 2)
		initiator->cmd_sn++; /* For a command that is never sent. */
	else
		shutdown(initiator->fd, SHUT_RD);
	if (choice % 4 > 1)
		initiator->is_lost = true;
}

static void act_on_target(uint8_t choice)
{
	if (choice % 3 == 0)
		kw_reactor_call(kw_reactor_at(0), take_or_return_the_rest, NULL);
	else if (choice % 3 == 1)
		one_thread_rpc("iscsi_target_node_request_logout", "{'name': '%s'}", OPEN_NODE);
	else
		one_thread_rpc("iscsi_get_connections", "{}");
}

/* The script */

static void act(enum step step, struct initiator *initiator, struct fuzz_input *input,
		uint8_t immediate)
{
	struct kw_iscsi_header header = {.flags = KW_ISCSI_FINAL};
	struct initiator_task *task;

	switch (step) {
	case LOGIN:
		draw_login(initiator, input);
		break;
	case CHAP:
		draw_chap_response(initiator, input);
		break;
	case COMMAND:
		draw_command(initiator, input, immediate);
		break;
	case DATA_OUT:
		task = &initiator->tasks[fuzz_u8(input) % 8];
		initiator_put_data(initiator, task, draw_length(input));
		break;
	case ALL_DATA:
		put_all_data(initiator);
		break;
	case FUNCTION:
		draw_function(initiator, input, immediate);
		break;
	case TEXT:
		draw_text(initiator, input, immediate);
		break;
	case NOP:
		header.opcode = KW_ISCSI_NOP_OUT | immediate;
		header.task_tag = fuzz_u8(input) % 2 ? KW_ISCSI_NO_TAG : 0;
		initiator_put_request(initiator, &header, disk_old_pattern, draw_length(input));
		break;
	case LOGOUT:
		header.opcode = KW_ISCSI_LOGOUT_REQUEST | immediate;
		header.flags |= fuzz_u8(input);
		initiator_put_request(initiator, &header, NULL, 0);
		break;
	case ANY_PDU:
		draw_any_pdu(initiator, input);
		break;
	case ANY_BYTES:
		draw_any_bytes(initiator, input);
		break;
	case DAMAGE:
		initiator->damage.offset = fuzz_u16(input);
		initiator->damage.bits = fuzz_u8(input);
		initiator->damage.is_on_wire = immediate;
		break;
	case DISKS:
		disks_step(input, true);
		break;
	case SOCKET:
		act_on_socket(initiator, fuzz_u8(input));
		break;
	case TIME:
		one_thread_skip(fuzz_u8(input) * 250);
		break;
	case TARGET:
		act_on_target(fuzz_u8(input));
		break;
	}
}

static void take_step(struct fuzz_input *input)
{
	uint8_t byte = fuzz_u8(input);
	enum step step = byte & STEP_KIND_BITS;
	struct initiator *initiator = &initiators[byte & STEP_SECOND_INITIATOR ? 1 : 0];

	if (initiator->fd < 0 && step <= DAMAGE)
		connect_initiator(initiator);
	/* The target would take it for a PDU with the digests that it has just agreed to. */
	if (step <= DAMAGE && step > CHAP && !initiator->is_logged_in)
		initiator_lose_track(initiator);
	act(step, initiator, input, byte & STEP_IMMEDIATE ? KW_ISCSI_IMMEDIATE : 0);
	if (byte & STEP_IS_CUT)
		initiator_send(initiator, draw_length(input));
	else
		initiator_send(initiator, SIZE_MAX);
	if (byte & STEP_HURRIES) {
		one_thread_step();
		return;
	}
	do
		one_thread_settle();
	while (receive_all());
}

/* With all the data that it asks for, and disks that answer, the target must end every task. */
static void require_answers(void)
{
	for (bool is_moving = true; is_moving;) {
		is_moving = disks_drain();
		for (struct initiator *each = initiators; each < initiators + INITIATOR_COUNT;
		     each++) {
			each->is_deaf = false;
			is_moving |= each->fd >= 0 && !each->is_lost && put_all_data(each);
			is_moving |= initiator_send(each, SIZE_MAX);
		}
		is_moving |= receive_all();
	}
	for (struct initiator *each = initiators; each < initiators + INITIATOR_COUNT; each++) {
		for (size_t i = 0; each->fd >= 0 && !each->is_lost && i < INITIATOR_MAX_TASKS; i++)
			fuzz_require(!each->tasks[i].is_open);
	}
}

static void take_down(void)
{
	for (size_t i = 0; i < INITIATOR_COUNT; i++)
		initiator_hang_up(&initiators[i]);
	disks_drain();
	kw_control_lock();
	fuzz_require(TAILQ_EMPTY(&kw_iscsi_connections));
	kw_control_unlock();
	kw_reactor_call(kw_reactor_at(0), require_all_buffers, NULL);
	for (size_t i = 0; i < DISK_COUNT; i++)
		disk_destroy(&disks[i]);
}

static void create_node(const char *name, int depth, bool is_locked)
{
	static const char locks[] = ", 'require_chap': true, 'mutual_chap': true, "
				    "'header_digest': true, 'data_digest': true";

	one_thread_rpc("iscsi_create_target_node",
		       "{'name': '%s', 'alias_name': 'alias', 'luns': [], 'queue_depth': %d, "
		       "'pg_ig_maps': [{'pg_tag': 1, 'ig_tag': 1}], 'chap_group': 1%s}",
		       name, depth, is_locked ? locks : "");
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	char long_name[KW_ISCSI_NAME_MAX + 1];
	struct kw_error err;

	one_thread_start();
	one_thread_rpc("iscsi_create_portal_group",
		       "{'tag': 1, 'wait': true, 'portals': ["
		       "{'host': '127.0.0.1', 'port': '3260'}, {'host': '*', 'port': '3261'}, "
		       "{'host': '::1', 'port': '3260'}, {'host': '[*]', 'port': '3261'}]}");
	one_thread_rpc("iscsi_create_initiator_group",
		       "{'tag': 1, 'initiators': ['!banned', 'ANY'], 'netmasks': ['127.0.0.0/8']}");
	one_thread_rpc(
		"iscsi_create_auth_group",
		"{'tag': 1, 'secrets': [{'user': 'one-way', 'secret': '%s'}, "
		"{'user': 'mutual', 'secret': '%s', 'muser': 't', 'msecret': 'another one'}, "
		"{'user': 'same-secrets', 'secret': '%s', 'muser': 't', 'msecret': '%s'}]}",
		SECRET, SECRET, SECRET, SECRET);
	create_node(OPEN_NODE, 6, false);
	create_node(LOCKED_NODE, LOCKED_NODE_DEPTH, true);
	snprintf(long_name, sizeof(long_name), "iqn.%0219d", 0);
	create_node(long_name, 2, false);
	kw_control_lock();
	/* Discovery takes it for a group that listens, though no port is open. */
	kw_iscsi_portal_group(1)->start_record = kw_iscsi_portal_group(1)->object.record;
	pool = kw_iscsi_join_pool(kw_reactor_at(0), &err);
	kw_control_unlock();
	fuzz_require(pool);
	kw_reactor_call(kw_reactor_at(0), leave_few_buffers, NULL);
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct fuzz_input input = {data, size};

	process_note_baseline();
	for (size_t i = 0; i < DISK_COUNT; i++) {
		disk_create(&disks[i], fuzz_u8(&input));
		one_thread_rpc("iscsi_target_node_add_lun", "{'name': '%s', 'bdev_name': '%s'}",
			       OPEN_NODE, disks[i].name);
	}
	for (size_t i = 0; i < INITIATOR_COUNT; i++)
		initiator_start(&initiators[i], -1);
	for (int steps = 0; input.size > 0 && steps < MAX_STEPS; steps++)
		take_step(&input);
	/* The other half end with whatever is under way. */
	if (size % 2 == 0)
		require_answers();
	take_down();
	process_require_baseline();
	return 0;
}
