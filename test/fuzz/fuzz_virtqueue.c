/*
 * virtio-blk and virtio-scsi behind vhost-user. An input chooses a controller, and is then a script
 * of steps for a front end and its guest. Messages enter where DPDK hands them over.
 */
#include "disks/guest.h"
#include "vhost/queue.h"
#include "vhost/scsi.h"
#include "vhost/vhost.h"

#include <linux/virtio_blk.h>
#include <linux/virtio_scsi.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#define MAX_STEPS 200
#define INFLIGHT_SIZE (GUEST_QUEUES * kw_inflight_area_size(GUEST_MAX_QUEUE_SIZE))
#define SECTOR_SIZE 512
#define SCSI_NAME "scsi"

/* A step's first byte is its kind, and then the queue in two bits, and these. */
#define STEP_KIND_BITS 0x0f
#define STEP_VARIANT 0x40
#define STEP_HURRIES 0x80

/* The first byte of an input, after the controller in two bits. */
#define HAS_EVENT_INDEX 0x04
#define HAS_INFLIGHT_AREA 0x08
#define HAS_DEVICE_FEATURES 0x10
#define HAS_NO_KICKS 0x20

/* In a request's last byte, beside the bits of guest_offer(). */
#define SHAPE_IS_CUT_SHORT 0xc0
#define SHAPE_LACKS_HEADER 0x20

enum step {
	REQUEST, /* The variant is not published yet. */
	PUBLISH,
	START_QUEUE,
	STOP_QUEUE,
	DISKS,
	POKE_RINGS,
	POKE_MEMORY,
	POKE_INFLIGHT_AREA,
	MESSAGE,
	MEMORY_TABLE,
	RECONNECT,
	TIME,
	HOTPLUG,
	HOLD,
	SHRINK,
	COALESCE,
};

static const char *const controller_names[] = {"inline", "slow", "read-only", SCSI_NAME};
static struct kw_vhost_controller *controller;
static struct kw_vhost_connection *connection;
static uint8_t options;
static int front_end_fd;
static int inflight_fd;
static int signal_fd;
static bool is_started[GUEST_QUEUES];
static uint16_t bases[GUEST_QUEUES];

static bool is_scsi(void)
{
	return controller->ops == &kw_vscsi_ops;
}

/* Messages */

static void take_replies(void)
{
	struct __attribute__((packed)) {
		struct kw_vhost_header header;
		union kw_vhost_payload payload;
	} reply;

	/* With no room for a descriptor that comes along, the kernel closes it. */
	for (ssize_t size; (size = recv(front_end_fd, &reply, sizeof(reply), 0)) > 0;) {
		fuzz_require((size_t)size == sizeof(reply.header) + reply.header.size);
		if (reply.header.type == KW_VHOST_GET_VRING_BASE &&
		    reply.payload.state.index < GUEST_QUEUES)
			bases[reply.payload.state.index] = reply.payload.state.value;
	}
}

/* As library.c does. The message gets descriptors of its own. */
static bool deliver(struct kw_vhost_message *message)
{
	for (uint32_t i = 0; i < KW_VHOST_MAX_REGIONS; i++)
		message->fds[i] = i < message->fd_count ? dup(message->fds[i]) : -1;
	kw_control_lock();
	enum kw_vhost_outcome outcome = kw_vhost_handle(connection, message);

	kw_control_unlock();
	for (uint32_t i = 0; i < message->fd_count; i++)
		kw_vhost_replace_fd(&message->fds[i], -1);
	return outcome != KW_VHOST_FAILED;
}

/* For what a sound front end sends. */
static void tell(uint32_t type, union kw_vhost_payload payload, int fd)
{
	struct kw_vhost_message message = {
		{type, KW_VHOST_VERSION, sizeof(payload)}, payload, {fd}, fd >= 0};

	fuzz_require(deliver(&message) || guest.is_lost);
}

static void tell_state(uint32_t type, uint32_t index, uint32_t value)
{
	tell(type, (union kw_vhost_payload){.state = {index, value}}, -1);
}

static void tell_fd(uint32_t type, uint32_t index, int fd)
{
	tell(type, (union kw_vhost_payload){.number = index | (fd < 0 ? KW_VHOST_NO_FD : 0)}, fd);
}

static struct kw_vhost_message usual_table(void)
{
	struct kw_vhost_message message = {
		.header = {KW_VHOST_SET_MEM_TABLE, KW_VHOST_VERSION, sizeof(message.payload)},
		.payload.memory.count = GUEST_REGIONS,
		.fds = {guest.memory_fd, guest.memory_fd},
		.fd_count = GUEST_REGIONS,
	};

	memcpy(message.payload.memory.regions, guest_regions, sizeof(guest_regions));
	return message;
}

static void draw_memory_table(struct fuzz_input *input, bool is_changed)
{
	struct kw_vhost_message message = usual_table();

	if (is_changed) {
		uint8_t offset = fuzz_u8(input) % sizeof(guest_regions);

		((uint8_t *)message.payload.memory.regions)[offset] ^= fuzz_u8(input);
		guest.has_other_table = true;
		guest_lose_track();
	}
	deliver(&message);
}

static void draw_message(struct fuzz_input *input)
{
	const int files[] = {guest.memory_fd, inflight_fd, signal_fd, guest.queues[0].kick_fd};
	struct kw_vhost_message message = {.header.type = fuzz_u8(input) % 64};
	uint8_t choice = fuzz_u8(input);

	message.header.flags = KW_VHOST_VERSION | (choice & 0x40 ? KW_VHOST_NEEDS_ACK : 0);
	message.header.size = fuzz_u8(input);
	fuzz_take(input, &message.payload, message.header.size);
	message.fd_count = (choice & 0x0f) % (KW_VHOST_MAX_REGIONS + 1);
	for (uint32_t i = 0; i < message.fd_count; i++)
		message.fds[i] = files[choice >> 4 & 3];
	guest.has_other_table |= message.fd_count > 0 && message.fds[0] == guest.memory_fd;
	guest_lose_track();
	deliver(&message);
}

/* The front end */

static void start_queue(unsigned int index)
{
	const struct guest_queue *queue = &guest.queues[index];

	tell_state(KW_VHOST_SET_VRING_NUM, index, queue->size);
	tell_state(KW_VHOST_SET_VRING_BASE, index, bases[index]);
	tell(KW_VHOST_SET_VRING_ADDR,
	     (union kw_vhost_payload){.ring = {index, 0, guest_ring_addresses(index)}}, -1);
	tell_fd(KW_VHOST_SET_VRING_ERR, index, signal_fd);
	tell_fd(KW_VHOST_SET_VRING_KICK, index, options & HAS_NO_KICKS ? -1 : queue->kick_fd);
	tell_fd(KW_VHOST_SET_VRING_CALL, index, signal_fd);
	is_started[index] = true;
}

static void set_up_queue(unsigned int index, uint8_t choice)
{
	bases[index] = choice & 0x80 ? UINT16_MAX - 2 : 0;
	guest_reset_queue(index, GUEST_MAX_QUEUE_SIZE >> choice % 6, bases[index]);
}

static void connect_front_end(void)
{
	uint64_t features = kw_vhost_features(controller);
	struct kw_vhost_message table = usual_table();
	struct kw_error err;
	int fds[2];

	fuzz_require(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, fds) == 0);
	front_end_fd = fds[0];
	kw_control_lock();
	connection = kw_vhost_connect(controller, fds[1], 0, &err);
	kw_control_unlock();
	fuzz_require(connection);
	if (!(options & HAS_EVENT_INDEX))
		features &= ~(1ULL << VIRTIO_RING_F_EVENT_IDX);
	if (!(options & HAS_DEVICE_FEATURES))
		features &= ~controller->features;
	tell(KW_VHOST_SET_FEATURES, (union kw_vhost_payload){.number = features}, -1);
	if (options & HAS_INFLIGHT_AREA)
		tell(KW_VHOST_SET_INFLIGHT_FD,
		     (union kw_vhost_payload){
			     .inflight = {INFLIGHT_SIZE, 0, GUEST_QUEUES, GUEST_MAX_QUEUE_SIZE}},
		     inflight_fd);
	fuzz_require(deliver(&table));
}

static void disconnect_front_end(void)
{
	close(front_end_fd);
	kw_control_lock();
	kw_vhost_disconnect(connection);
	kw_control_unlock();
}

/* With an in-flight area each request must still be answered once, whatever the base. */
static void reconnect(void)
{
	const struct kw_vhost_session *session;
	unsigned int count = 0;

	TAILQ_FOREACH(session, &controller->sessions, link)
		count++;
	if (count > 4)
		return;
	disconnect_front_end();
	connect_front_end();
	for (unsigned int i = 0; i < GUEST_QUEUES; i++) {
		if (!(options & HAS_INFLIGHT_AREA) && guest.queues[i].unanswered > 0)
			guest_lose_track();
		guest_take_answers();
		bases[i] = guest.queues[i].next_used;
		if (is_started[i])
			start_queue(i);
	}
}

/* A queue's poller lingers, and task management waits for more queues, by the real clock. */
static void pass_time(uint32_t ms)
{
	connection->session->starting_until_ticks = 0;
	for (size_t i = 0; i < GUEST_QUEUES; i++) {
		if (connection->queues[i])
			connection->queues[i]->last_work_ticks = 0;
	}
	one_thread_skip(ms);
}

static void shrink(int fd, size_t size, uint8_t pages)
{
	guest.has_other_table = true;
	guest_lose_track();
	for (unsigned int i = 0; i < GUEST_QUEUES; i++)
		guest_publish(i);
	fuzz_require(ftruncate(fd, (off_t)((size_t)pages * KW_PAGE_SIZE % size)) == 0);
	one_thread_settle();
	fuzz_require(ftruncate(fd, (off_t)size) == 0);
}

/* Requests */

static void draw_blk_request(struct guest_request *request, struct fuzz_input *input)
{
	struct disk *disk = &disks[strcmp(controller->name, "slow") == 0];
	struct command *command = &request->command;
	uint8_t type = fuzz_u8(input);
	uint8_t count = fuzz_u8(input);
	struct virtio_blk_outhdr header = {.type = type % 16, .sector = fuzz_u16(input)};

	command->length = count < 0x80 ? count % 17 * SECTOR_SIZE : count - 0x80;
	command->direction = header.type % 2 != type >> 7 ? KW_SCSI_DATA_OUT : KW_SCSI_DATA_IN;
	command->is_plain = header.type <= VIRTIO_BLK_T_OUT;
	if (command->is_plain) {
		command->offset = header.sector * SECTOR_SIZE;
		command->pattern = disk_new_pattern;
	} else if (command->direction == KW_SCSI_DATA_OUT) {
		command->list_length = sizeof(struct virtio_blk_discard_write_zeroes);
		fuzz_take(input, command->list, command->list_length);
		disk->is_patterned = false;
	}
	memcpy(request->header, &header, sizeof(header));
	request->kind = GUEST_BLK_REQUEST;
	request->header_length = sizeof(header);
	request->answer_length = 1;
	request->disk = disk;
}

/* Two bits of target, two of tag, and one each for a LUN that is not 0 and for the flat form. */
static void draw_address(uint8_t lun[8], uint8_t choice)
{
	static const uint8_t targets[] = {0, 1, 2, KW_VSCSI_TARGETS};

	lun[0] = 1;
	lun[1] = targets[choice % 4];
	lun[2] = choice & 0x40;
	lun[3] = choice >> 7;
}

static void draw_scsi_command(struct guest_request *request, struct fuzz_input *input)
{
	uint8_t choice = fuzz_u8(input);
	struct virtio_scsi_cmd_req header = {.tag = choice >> 2 & 3, .task_attr = choice >> 4 & 3};
	uint8_t lun[8] = {0};

	draw_address(lun, choice);
	request->disk = &disks[choice % DISK_COUNT];
	command_draw(&request->command, input, &disks[choice % DISK_COUNT]);
	memcpy(header.lun, lun, sizeof(lun));
	memcpy(header.cdb, request->command.cdb, KW_SCSI_CDB_SIZE);
	memcpy(request->header, &header, sizeof(header));
	request->kind = GUEST_SCSI_COMMAND;
	request->header_length = sizeof(header);
	request->answer_length = sizeof(struct virtio_scsi_cmd_resp);
}

static void draw_control_request(struct guest_request *request, struct fuzz_input *input)
{
	uint8_t choice = fuzz_u8(input);
	uint8_t function = fuzz_u8(input);
	struct virtio_scsi_ctrl_tmf_req header = {
		.type = function >> 4 & 3,
		.subtype = function % 16,
		.tag = choice >> 2 & 3,
	};

	draw_address(header.lun, choice);
	memcpy(request->header, &header, sizeof(header));
	if (header.type != VIRTIO_SCSI_T_TMF)
		memcpy(request->header + sizeof(header.type), header.lun, sizeof(header.lun));
	request->header_length = function & 0x80 ? 9 : sizeof(header);
	request->answer_length = sizeof(struct virtio_scsi_ctrl_an_resp);
}

static void draw_request(struct fuzz_input *input, unsigned int index)
{
	struct guest_request request = {.kind = GUEST_OTHER};

	if (!is_scsi())
		draw_blk_request(&request, input);
	else if (index == KW_VSCSI_CONTROL_QUEUE)
		draw_control_request(&request, input);
	else if (index == KW_VSCSI_EVENT_QUEUE)
		request.answer_length = sizeof(struct virtio_scsi_event);
	else
		draw_scsi_command(&request, input);

	uint8_t shape = fuzz_u8(input);

	if ((shape & SHAPE_IS_CUT_SHORT) == SHAPE_IS_CUT_SHORT) {
		uint32_t *length = shape & SHAPE_LACKS_HEADER ? &request.header_length
							      : &request.answer_length;

		*length = fuzz_u8(input) % (*length + 1);
		guest_lose_track();
	}
	guest_offer(index, &request, shape);
}

/* Control */

static struct kw_vscsi_target *scsi_target(unsigned int number)
{
	return &KW_CONTAINER_OF(controller, struct kw_vscsi_controller, core)->targets[number];
}

static void plug(unsigned int number, const struct disk *disk)
{
	struct kw_vscsi_target *target = scsi_target(number);
	struct kw_error err;

	kw_control_lock();
	if (target->record)
		kw_vscsi_target_remove(target);
	else if (disk)
		fuzz_require(kw_vscsi_target_add(target->controller, (int)number, disk->name,
						 &err) >= 0);
	kw_control_unlock();
}

static void hold(bool is_held)
{
	kw_control_lock();
	if (is_held)
		kw_vhost_hold(controller);
	else if (controller->is_held)
		kw_vhost_release(controller);
	kw_control_unlock();
}

static void coalesce(int delay_us)
{
	one_thread_rpc("vhost_controller_set_coalescing",
		       "{'ctrlr': '%s', 'delay_base_us': %d, 'iops_threshold': 100}",
		       controller->name, delay_us);
}

/* The script */

static void poke(enum step step, unsigned int index, struct fuzz_input *input)
{
	uint8_t bytes[16];
	uint16_t offset = fuzz_u16(input);
	size_t length = fuzz_u8(input) % sizeof(bytes) + 1;

	fuzz_take(input, bytes, length);
	guest_lose_track();
	if (step == POKE_RINGS)
		guest_poke(index * GUEST_RINGS_SIZE + offset % GUEST_RINGS_SIZE, bytes, length);
	else if (step == POKE_MEMORY)
		guest_poke(GUEST_QUEUES * GUEST_RINGS_SIZE + offset, bytes, length);
	else
		fuzz_require(pwrite(inflight_fd, bytes, length,
				    (off_t)(offset % (INFLIGHT_SIZE - length))) > 0);
}

static void act(enum step step, unsigned int index, bool is_variant, struct fuzz_input *input)
{
	switch (step) {
	case REQUEST:
		draw_request(input, index);
		if (!is_variant)
			guest_publish(index);
		break;
	case PUBLISH:
		guest_publish(index);
		break;
	case START_QUEUE:
		if (guest.queues[index].size == 0)
			set_up_queue(index, fuzz_u8(input));
		if (is_started[index])
			tell_state(KW_VHOST_SET_VRING_ENABLE, index, 1);
		else
			start_queue(index);
		break;
	case STOP_QUEUE:
		if (!is_started[index])
			break;
		tell_state(is_variant ? KW_VHOST_SET_VRING_ENABLE : KW_VHOST_GET_VRING_BASE, index,
			   0);
		is_started[index] = is_variant;
		break;
	case DISKS:
		disks_step(input, false);
		break;
	case POKE_RINGS:
	case POKE_MEMORY:
	case POKE_INFLIGHT_AREA:
		poke(step, index, input);
		break;
	case MESSAGE:
		draw_message(input);
		break;
	case MEMORY_TABLE:
		draw_memory_table(input, is_variant);
		break;
	case RECONNECT:
		reconnect();
		break;
	case TIME:
		pass_time(fuzz_u8(input));
		break;
	case HOTPLUG:
		if (!is_scsi())
			break;
		if (is_variant)
			guest_lose_track();
		plug(index % 2, &disks[index % 2 != is_variant]);
		break;
	case HOLD:
		hold(!controller->is_held);
		break;
	case SHRINK:
		shrink(is_variant ? inflight_fd : guest.memory_fd,
		       is_variant ? INFLIGHT_SIZE : (size_t)GUEST_FILE_SIZE, fuzz_u8(input));
		break;
	case COALESCE:
		coalesce(fuzz_u8(input) * 100);
		one_thread_rpc("vhost_get_controllers", "{'name': '%s'}", controller->name);
		break;
	}
}

static void take_step(struct fuzz_input *input)
{
	uint8_t byte = fuzz_u8(input);
	enum step step = byte & STEP_KIND_BITS;

	take_replies();
	/* A sound front end sends nothing until it has the reply to a queue's stop. */
	if (connection->awaited_ring && (step == START_QUEUE || step == STOP_QUEUE))
		return;
	act(step, byte >> 4 & 3, byte & STEP_VARIANT, input);
	if (byte & STEP_HURRIES)
		return;
	one_thread_settle();
	guest_take_answers();
}

static void drain(void)
{
	do
		pass_time(20);
	while (disks_drain());
	take_replies();
}

/* With every queue running and disks that answer, the device must end every request. */
static void require_answers(void)
{
	hold(false);
	drain();
	for (unsigned int i = 0; i < GUEST_QUEUES; i++) {
		if (guest.queues[i].size > 0)
			act(START_QUEUE, i, false, NULL);
		guest_publish(i);
	}
	drain();
	drain();
	guest_take_answers();
	for (unsigned int i = 0; i < GUEST_QUEUES; i++)
		fuzz_require(guest.queues[i].unanswered == 0 ||
			     (is_scsi() && i == KW_VSCSI_EVENT_QUEUE));
}

static void take_down(void)
{
	disconnect_front_end();
	hold(false);
	while (disks_drain())
		continue;
	fuzz_require(TAILQ_EMPTY(&controller->sessions));
	for (unsigned int i = 0; is_scsi() && i < DISK_COUNT; i++)
		plug(i, NULL);
	if (controller->delay_base_us)
		coalesce(0);
	one_thread_settle();
	guest_require_canaries();
}

static void create_blk_controller(const char *name, const struct disk *disk, bool is_read_only)
{
	one_thread_rpc("vhost_create_blk_controller",
		       "{'ctrlr': '%s', 'dev_name': '%s', 'readonly': %s}", name, disk->name,
		       is_read_only ? "true" : "false");
}

static void prepare_signals(void *unused)
{
	struct kw_error err;

	fuzz_require(kw_vhost_signals_prepare(&err) == 0);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	one_thread_start();
	kw_vhost_set_directory(process_folder());
	disk_create(&disks[0], 0);
	disk_create(&disks[1], DISK_IS_PICKY | DISK_HAS_4K_BLOCKS);
	create_blk_controller("inline", &disks[0], false);
	create_blk_controller("slow", &disks[1], false);
	create_blk_controller("read-only", &disks[0], true);
	one_thread_rpc("vhost_create_scsi_controller", "{'ctrlr': '%s', 'delay': true}", SCSI_NAME);
	kw_reactor_call(kw_reactor_at(0), prepare_signals, NULL);
	guest_create();
	inflight_fd = memfd_create("in-flight", 0);
	signal_fd = eventfd(0, EFD_NONBLOCK);
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct fuzz_input input = {data, size};
	struct kw_error err;

	process_note_baseline();
	options = fuzz_u8(&input);
	controller = kw_vhost_controller_find(controller_names[options % 4], NULL, &err);
	guest_reset();
	guest.has_event_index = options & HAS_EVENT_INDEX;
	memset(is_started, 0, sizeof(is_started));
	fuzz_require(ftruncate(inflight_fd, 0) == 0 &&
		     ftruncate(inflight_fd, (off_t)INFLIGHT_SIZE) == 0);
	for (unsigned int i = 0; i < DISK_COUNT; i++) {
		disk_reset(&disks[i]);
		if (is_scsi())
			plug(i, &disks[i]);
	}
	connect_front_end();
	for (int steps = 0; input.size > 0 && steps < MAX_STEPS; steps++)
		take_step(&input);
	/* The other half end with whatever is under way. */
	if (size % 2 == 0 && !guest.is_lost)
		require_answers();
	take_down();
	process_require_baseline();
	return 0;
}
