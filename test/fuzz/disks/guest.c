#include "guest.h"

#include <linux/virtio_scsi.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

/* Each queue has its rings, and after them each request a slot: table, readable and writable. */
#define AVAILABLE_OFFSET 512
#define USED_OFFSET 640
#define SLOTS_OFFSET (GUEST_QUEUES * GUEST_RINGS_SIZE)
#define SLOT_COUNT 16
#define TABLE_SIZE 128
#define SLOT_SIZE (TABLE_SIZE + GUEST_MAX_DATA + 384)
#define MEMORY_SIZE (SLOTS_OFFSET + SLOT_COUNT * SLOT_SIZE)
#define FIRST_REGION_SIZE (SLOTS_OFFSET + SLOT_SIZE + 400)
#define CANARY_SIZE 1024U
#define CANARY 0xca
#define UNTOUCHED 0xee
#define MAX_DESCRIPTORS 6
#define SHAPE_IS_INDIRECT 0x01

struct slot {
	bool is_taken;
	unsigned int queue;
	uint16_t head;
	uint32_t descriptors;
	uint32_t readable_length;
	uint32_t writable_length;
	struct guest_request request;
};

struct guest guest;
const struct kw_vhost_region_spec guest_regions[GUEST_REGIONS] = {
	{GUEST_ADDRESS, FIRST_REGION_SIZE, GUEST_FRONT_END_ADDRESS, CANARY_SIZE},
	{GUEST_ADDRESS + FIRST_REGION_SIZE, MEMORY_SIZE - FIRST_REGION_SIZE,
	 GUEST_FRONT_END_ADDRESS + FIRST_REGION_SIZE, FIRST_REGION_SIZE + 2 * CANARY_SIZE},
};

static uint8_t *file;
static struct slot slots[SLOT_COUNT];
static uint16_t published[GUEST_QUEUES];

/* Memory */

static void *at(uint32_t offset)
{
	return file + CANARY_SIZE + offset + (offset < FIRST_REGION_SIZE ? 0 : CANARY_SIZE);
}

static size_t first_part(uint32_t offset, size_t length)
{
	return offset < FIRST_REGION_SIZE ? KW_MIN(length, FIRST_REGION_SIZE - offset) : length;
}

static void store(uint32_t offset, const void *bytes, size_t length)
{
	size_t part = first_part(offset, length);

	memcpy(at(offset), bytes, part);
	memcpy(at(offset + part), (const char *)bytes + part, length - part);
}

static void load(void *bytes, uint32_t offset, size_t length)
{
	size_t part = first_part(offset, length);

	memcpy(bytes, at(offset), part);
	memcpy((char *)bytes + part, at(offset + part), length - part);
}

void guest_create(void)
{
	static_assert(MEMORY_SIZE + 3 * CANARY_SIZE <= GUEST_FILE_SIZE, "");
	guest.memory_fd = memfd_create("guest", 0);
	fuzz_require(ftruncate(guest.memory_fd, (off_t)GUEST_FILE_SIZE) == 0);
	file = mmap(NULL, (size_t)GUEST_FILE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED,
		    guest.memory_fd, 0);
	fuzz_require(file != MAP_FAILED);
	for (size_t i = 0; i < GUEST_QUEUES; i++)
		guest.queues[i].kick_fd = eventfd(0, EFD_NONBLOCK);
}

void guest_reset(void)
{
	memset(file, CANARY, (size_t)GUEST_FILE_SIZE);
	for (size_t i = 0; i < GUEST_REGIONS; i++)
		memset(file + guest_regions[i].file_offset, 0, guest_regions[i].size);
	for (unsigned int i = 0; i < GUEST_QUEUES; i++)
		guest_reset_queue(i, 0, 0);
	guest.is_lost = false;
	guest.has_other_table = false;
}

void guest_lose_track(void)
{
	guest.is_lost = true;
	for (size_t i = 0; i < DISK_COUNT; i++)
		disks[i].is_patterned = false;
}

static void require_canary(const uint8_t *start, const uint8_t *end)
{
	fuzz_require(*start == CANARY && memcmp(start, start + 1, end - start - 1) == 0);
}

void guest_require_canaries(void)
{
	const uint8_t *end = file;

	if (guest.has_other_table)
		return;
	for (size_t i = 0; i < GUEST_REGIONS; i++) {
		require_canary(end, file + guest_regions[i].file_offset);
		end = file + guest_regions[i].file_offset + guest_regions[i].size;
	}
	require_canary(end, file + (size_t)GUEST_FILE_SIZE);
}

void guest_poke(uint32_t offset, const uint8_t *bytes, size_t length)
{
	guest_lose_track();
	offset %= MEMORY_SIZE;
	store(offset, bytes, KW_MIN(length, MEMORY_SIZE - offset));
}

/* Rings */

static struct vring rings_of(unsigned int index)
{
	return (struct vring){
		.desc = at(index * GUEST_RINGS_SIZE),
		.avail = at(index * GUEST_RINGS_SIZE + AVAILABLE_OFFSET),
		.used = at(index * GUEST_RINGS_SIZE + USED_OFFSET),
	};
}

struct kw_vhost_ring_addresses guest_ring_addresses(unsigned int index)
{
	uint64_t start = GUEST_FRONT_END_ADDRESS + (uint64_t)index * GUEST_RINGS_SIZE;

	return (struct kw_vhost_ring_addresses){start, start + USED_OFFSET,
						start + AVAILABLE_OFFSET};
}

void guest_reset_queue(unsigned int index, uint16_t size, uint16_t base)
{
	struct guest_queue *queue = &guest.queues[index];
	struct vring rings = rings_of(index);

	*queue = (struct guest_queue){size, base, base, .kick_fd = queue->kick_fd};
	memset(rings.desc, 0, GUEST_RINGS_SIZE);
	rings.avail->idx = base;
	rings.used->idx = base;
	published[index] = base;
	for (size_t i = 0; i < SLOT_COUNT; i++)
		slots[i].is_taken &= slots[i].queue != index;
}

void guest_publish(unsigned int index)
{
	const struct guest_queue *queue = &guest.queues[index];
	struct vring rings = rings_of(index);
	uint16_t before = published[index];
	uint16_t wanted;

	if (before != queue->next_available)
		rings.avail->idx = queue->next_available;
	published[index] = queue->next_available;
	memcpy(&wanted, &rings.used->ring[queue->size], sizeof(wanted));
	if (guest.is_lost ||
	    (guest.has_event_index ? vring_need_event(wanted, queue->next_available, before)
				   : !(rings.used->flags & VRING_USED_F_NO_NOTIFY)))
		eventfd_write(queue->kick_fd, 1);
}

/* Requests */

static uint32_t offset_of(const struct slot *slot)
{
	return SLOTS_OFFSET + (slot - slots) * SLOT_SIZE;
}

static uint32_t data_length(const struct guest_request *request, enum kw_scsi_direction direction)
{
	return request->command.direction == direction ? request->command.length : 0;
}

static void compose(const struct slot *slot, uint8_t *bytes)
{
	const struct guest_request *request = &slot->request;

	memcpy(bytes, request->header, request->header_length);
	command_copy_data(&request->command, 0, bytes + request->header_length,
			  data_length(request, KW_SCSI_DATA_OUT));
	memset(bytes + slot->readable_length, UNTOUCHED,
	       SLOT_SIZE - TABLE_SIZE - slot->readable_length);
}

struct chain {
	unsigned int count;
	uint64_t address;
	struct vring_desc descriptors[MAX_DESCRIPTORS];
};

/* `usual` is where a driver would cut. The other ways cut on either side of it, or not at all. */
static void add_descriptors(struct chain *chain, uint32_t length, uint32_t usual, unsigned int way,
			    uint16_t flags)
{
	const uint32_t ends[][3] = {
		{usual, length},
		{length},
		{3, usual + 5, length},
		{0, usual / 2, length},
	};
	uint32_t done = 0;

	for (const uint32_t *end = ends[way % KW_COUNT_OF(ends)]; done < length; end++) {
		uint32_t part = KW_MIN(*end, length) - KW_MIN(*end, done);

		chain->descriptors[chain->count++] =
			(struct vring_desc){chain->address, part, flags};
		chain->address += part;
		done += part;
	}
}

static uint16_t take_descriptor(struct slot *slot)
{
	struct guest_queue *queue = &guest.queues[slot->queue];
	uint16_t index = __builtin_ctz(~queue->taken_descriptors);

	queue->taken_descriptors |= 1U << index;
	slot->descriptors |= 1U << index;
	return index;
}

static void place_chain(struct slot *slot, struct chain *chain, bool is_indirect)
{
	struct vring_desc *table = rings_of(slot->queue).desc;
	uint16_t index = take_descriptor(slot);

	slot->head = index;
	for (unsigned int i = 0; i < chain->count; i++) {
		struct vring_desc *descriptor = &chain->descriptors[i];

		if (i + 1 < chain->count) {
			descriptor->flags |= VRING_DESC_F_NEXT;
			descriptor->next = is_indirect ? i + 1 : take_descriptor(slot);
		}
		if (!is_indirect) {
			table[index] = *descriptor;
			index = descriptor->next;
		}
	}
	if (!is_indirect)
		return;
	store(offset_of(slot), chain->descriptors, sizeof(chain->descriptors));
	table[index] = (struct vring_desc){GUEST_ADDRESS + offset_of(slot),
					   chain->count * sizeof(*table), VRING_DESC_F_INDIRECT};
}

void guest_offer(unsigned int index, const struct guest_request *request, uint8_t shape)
{
	struct guest_queue *queue = &guest.queues[index];
	unsigned int room = queue->size - __builtin_popcount(queue->taken_descriptors);
	uint32_t data_in = data_length(request, KW_SCSI_DATA_IN);
	uint8_t bytes[SLOT_SIZE - TABLE_SIZE];
	struct slot *slot = slots;

	while (slot < slots + SLOT_COUNT && slot->is_taken)
		slot++;
	if (slot == slots + SLOT_COUNT || room == 0 || request->command.length > GUEST_MAX_DATA)
		return;
	*slot = (struct slot){
		.is_taken = true,
		.queue = index,
		.readable_length = request->header_length + data_length(request, KW_SCSI_DATA_OUT),
		.writable_length = request->answer_length + data_in,
		.request = *request,
	};
	compose(slot, bytes);
	store(offset_of(slot) + TABLE_SIZE, bytes, sizeof(bytes));

	struct chain chain = {.address = GUEST_ADDRESS + offset_of(slot) + TABLE_SIZE};

	add_descriptors(&chain, slot->readable_length, request->header_length, shape >> 1, 0);
	add_descriptors(&chain, slot->writable_length,
			request->kind == GUEST_BLK_REQUEST ? data_in : request->answer_length,
			shape >> 3, VRING_DESC_F_WRITE);
	place_chain(slot, &chain, shape & SHAPE_IS_INDIRECT || chain.count > room);
	rings_of(index).avail->ring[queue->next_available++ % queue->size] = slot->head;
	queue->unanswered++;
}

/* Answers */

static void check_data(const struct slot *slot, const uint8_t *writable, uint32_t written)
{
	const struct guest_request *request = &slot->request;
	const struct command *command = &request->command;
	struct virtio_scsi_cmd_resp response;
	const uint8_t *data = writable;

	if (request->kind == GUEST_SCSI_COMMAND) {
		memcpy(&response, writable, sizeof(response));
		fuzz_require(response.response <= VIRTIO_SCSI_S_FAILURE);
		fuzz_require(response.resid <= command->length);
		fuzz_require(response.sense_len <= sizeof(response.sense));
		if (response.response != VIRTIO_SCSI_S_OK || response.status != KW_SCSI_GOOD)
			return;
		data += sizeof(response);
	} else if (writable[slot->writable_length - 1] != 0) {
		fuzz_require(writable[slot->writable_length - 1] != UNTOUCHED);
		return;
	}
	if (command->is_plain && command->direction == KW_SCSI_DATA_IN &&
	    written > request->answer_length)
		disk_require_pattern(request->disk, command->offset, data,
				     written - request->answer_length);
}

/* Nothing in the slot may have changed but the writable buffers. */
static void check_answer(const struct slot *slot, uint32_t written)
{
	uint32_t end = slot->readable_length + slot->writable_length;
	uint8_t before[SLOT_SIZE - TABLE_SIZE];
	uint8_t after[sizeof(before)];

	compose(slot, before);
	load(after, offset_of(slot) + TABLE_SIZE, sizeof(after));
	fuzz_require(written <= slot->writable_length);
	fuzz_require(memcmp(before, after, slot->readable_length) == 0);
	fuzz_require(memcmp(before + end, after + end, sizeof(after) - end) == 0);
	if (slot->request.kind == GUEST_OTHER)
		return;
	fuzz_require(written >= slot->request.answer_length);
	check_data(slot, after + slot->readable_length, written);
}

static void take_answer(unsigned int index, struct vring_used_elem answer)
{
	struct guest_queue *queue = &guest.queues[index];

	for (struct slot *slot = slots; slot < slots + SLOT_COUNT; slot++) {
		if (!slot->is_taken || slot->queue != index || slot->head != answer.id)
			continue;
		if (!guest.is_lost)
			check_answer(slot, answer.len);
		slot->is_taken = false;
		queue->taken_descriptors &= ~slot->descriptors;
		queue->unanswered--;
		return;
	}
	fuzz_require(guest.is_lost);
}

void guest_take_answers(void)
{
	for (unsigned int i = 0; i < GUEST_QUEUES; i++) {
		struct guest_queue *queue = &guest.queues[i];
		struct vring rings = rings_of(i);

		for (int left = queue->size; left > 0 && queue->next_used != rings.used->idx;
		     left--)
			take_answer(i, rings.used->ring[queue->next_used++ % queue->size]);
		if (queue->size > 0 && !guest.is_lost)
			rings.avail->ring[queue->size] = queue->next_used;
	}
}
