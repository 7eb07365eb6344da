/* The parts of the vhost core that need no front end: chains, the in-flight area and memory. */
#include "reactor/reactor.h"
#include "unit.h"
#include "vhost/inflight.h"
#include "vhost/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#define REGION_SIZE 4096
#define RING_SIZE 16
#define ROUNDS 100000

/* Two regions that touch for the guest, but not for us. */
static _Alignas(16) char low[REGION_SIZE];
static _Alignas(16) char high[REGION_SIZE];
static const struct kw_vhost_map map = {
	2, {{2 * REGION_SIZE, REGION_SIZE, high}, {REGION_SIZE, REGION_SIZE, low}}};

static char *byte_at(uint64_t address)
{
	if (address < REGION_SIZE || address >= 3 * REGION_SIZE)
		return NULL;
	return address < 2 * REGION_SIZE ? &low[address - REGION_SIZE]
					 : &high[address - 2 * REGION_SIZE];
}

static uint64_t random_place(uint64_t *generator, uint32_t length)
{
	/* Often at the seam. */
	if (random_below(generator, 3) == 0)
		return 2 * REGION_SIZE - random_below(generator, length + 1);
	return REGION_SIZE + REGION_SIZE / 2 + random_below(generator, REGION_SIZE);
}

/* A sound chain, in the ring or partly in an indirect table, and every byte that it names. */
struct sample {
	struct vring_desc table[RING_SIZE];
	uint32_t head;
	char *bytes[RING_SIZE * 40];
	uint32_t length;
	uint32_t readable_length;
};

static void make_sample(struct sample *sample, uint64_t *generator)
{
	uint32_t count = 1 + random_below(generator, RING_SIZE - 1);
	uint32_t readable_count = random_below(generator, count + 1);
	uint32_t direct_count = random_below(generator, 2) ? count : random_below(generator, count);
	uint32_t step = 1 + 2 * random_below(generator, RING_SIZE / 2);
	uint32_t misalignment = random_below(generator, 16);
	uint32_t slot = random_below(generator, RING_SIZE);

	*sample = (struct sample){.head = slot};
	for (uint32_t i = 0; i < count; i++) {
		uint32_t length = random_below(generator, 40);
		struct vring_desc descriptor = {
			.addr = random_place(generator, length),
			.len = length,
			.flags = (i < readable_count ? 0 : VRING_DESC_F_WRITE) |
				 (i + 1 < count ? VRING_DESC_F_NEXT : 0),
			.next = i < direct_count ? (slot + step) % RING_SIZE : i - direct_count + 1,
		};

		for (uint32_t offset = 0; offset < length; offset++)
			sample->bytes[sample->length++] = byte_at(descriptor.addr + offset);
		if (i < readable_count)
			sample->readable_length = sample->length;
		if (i < direct_count) {
			sample->table[slot] = descriptor;
			slot = descriptor.next;
		} else {
			memcpy(low + misalignment + (i - direct_count) * sizeof(descriptor),
			       &descriptor, sizeof(descriptor));
		}
	}
	if (direct_count < count)
		sample->table[slot] = (struct vring_desc){
			REGION_SIZE + misalignment,
			(count - direct_count) * sizeof(struct vring_desc), VRING_DESC_F_INDIRECT};
}

static void assert_names(const struct iovec *iov, char *const *bytes, uint32_t length)
{
	struct kw_iov_cursor cursor = {iov};

	for (uint32_t i = 0; i < length; i++)
		assert_true(kw_iov_take(&cursor, 1).iov_base == bytes[i]);
}

static bool is_inside(const struct iovec *segment, const char *region)
{
	uintptr_t offset = (uintptr_t)segment->iov_base - (uintptr_t)region;

	return offset < REGION_SIZE && segment->iov_len <= REGION_SIZE - offset;
}

static void assert_sound(const struct kw_vhost_buffers *buffers)
{
	uint64_t length = 0;

	for (const struct iovec *each = buffers->iov; each < buffers->iov + buffers->count;
	     each++) {
		assert_true(each->iov_len > 0 && (is_inside(each, low) || is_inside(each, high)));
		length += each->iov_len;
	}
	assert_int_equal(length, buffers->length);
}

static void take_fields_off(struct kw_vhost_chain *chain, const struct sample *sample,
			    uint64_t *generator)
{
	char header[32];
	uint32_t size = 1 + random_below(generator, sizeof(header));
	bool fits = size <= sample->readable_length;

	assert_int_equal(kw_vhost_take_header(&chain->readable, header, size), fits);
	for (uint32_t i = 0; fits && i < size; i++)
		assert_int_equal(header[i], *sample->bytes[i]);
	assert_int_equal(chain->readable.length, sample->readable_length - (fits ? size : 0));
	assert_names(chain->readable.iov, sample->bytes + (fits ? size : 0),
		     chain->readable.length);
	assert_ptr_equal(kw_vhost_take_last_byte(&chain->writable),
			 sample->length > sample->readable_length
				 ? sample->bytes[sample->length - 1]
				 : NULL);
	assert_sound(&chain->readable);
	assert_sound(&chain->writable);
}

static void a_sound_chain_names_exactly_its_bytes(void **state)
{
	uint64_t generator = random_seed();
	struct iovec iov[KW_VHOST_MAX_SEGMENTS];
	struct kw_vhost_chain chain;
	struct sample sample;

	random_fill(&generator, low, sizeof(low));
	random_fill(&generator, high, sizeof(high));
	for (int round = 0; round < ROUNDS / 10; round++) {
		make_sample(&sample, &generator);
		assert_null(kw_vhost_walk(&map, sample.table, RING_SIZE, sample.head, iov, &chain));
		assert_int_equal(chain.readable.length, sample.readable_length);
		assert_int_equal(chain.writable.length, sample.length - sample.readable_length);
		assert_names(chain.readable.iov, sample.bytes, chain.readable.length);
		assert_names(chain.writable.iov, sample.bytes + sample.readable_length,
			     chain.writable.length);
		take_fields_off(&chain, &sample, &generator);
	}
}

static void a_damaged_chain_is_refused_or_stays_in_guest_memory(void **state)
{
	static const uint8_t values[] = {0, 1, 2, 3, 4, 5, 7, 0x10, 0x20, 0x2f, 0x80, 0xff};
	uint64_t generator = random_seed();
	struct iovec iov[KW_VHOST_MAX_SEGMENTS];
	struct kw_vhost_chain chain;
	struct sample sample;
	int refused = 0;

	for (int round = 0; round < ROUNDS; round++) {
		make_sample(&sample, &generator);
		for (uint32_t hits = 1 + random_below(&generator, 8); hits > 0; hits--) {
			char *table = random_below(&generator, 2) ? (char *)sample.table : low;

			table[random_below(&generator, sizeof(sample.table))] =
				(char)values[random_below(&generator, KW_COUNT_OF(values))];
		}
		if (kw_vhost_walk(&map, sample.table, RING_SIZE, sample.head, iov, &chain)) {
			refused++;
			continue;
		}
		assert_sound(&chain.readable);
		assert_sound(&chain.writable);
	}
	assert_in_range(refused, ROUNDS / 10, ROUNDS - ROUNDS / 10);
}

static void a_chain_has_a_bounded_length(void **state)
{
	const struct kw_vhost_map huge = {1, {{0, 1ULL << 40, low}}};
	struct vring_desc table[KW_VHOST_MAX_SEGMENTS + 1];
	struct iovec iov[KW_VHOST_MAX_SEGMENTS];
	struct kw_vhost_chain chain;

	for (size_t i = 0; i < KW_COUNT_OF(table); i++)
		table[i] = (struct vring_desc){0, 1, i < KW_VHOST_MAX_SEGMENTS, i + 1};
	assert_null(kw_vhost_walk(&huge, table, KW_COUNT_OF(table), 1, iov, &chain));
	assert_non_null(kw_vhost_walk(&huge, table, KW_COUNT_OF(table), 0, iov, &chain));
	table[1].len = UINT32_MAX;
	assert_non_null(kw_vhost_walk(&huge, table, KW_COUNT_OF(table), 1, iov, &chain));
}

/* The unanswered requests, oldest first, as a guest would know them. */
struct ring_model {
	uint16_t heads[RING_SIZE];
	uint32_t count;
	uint16_t used_index;
};

static void take_some(struct kw_inflight *inflight, struct ring_model *ring, uint64_t *generator)
{
	for (int tries = 0; tries < 6; tries++) {
		uint16_t head = random_below(generator, RING_SIZE);
		uint32_t i = 0;

		while (i < ring->count && ring->heads[i] != head)
			i++;
		if (i == ring->count) {
			kw_inflight_begin(inflight, head);
			ring->heads[ring->count++] = head;
		}
	}
}

/* Answers some, and dies at a random point of doing so. */
static void answer_some(struct kw_inflight *inflight, struct ring_model *ring, uint64_t *generator)
{
	struct ring_model after = {.used_index = ring->used_index};
	uint16_t batch[RING_SIZE] = {ring->heads[0]};
	uint32_t count = 1;

	for (uint32_t i = 1; i < ring->count; i++) {
		if (random_below(generator, 2))
			batch[count++] = ring->heads[i];
		else
			after.heads[after.count++] = ring->heads[i];
	}
	after.used_index += count;
	kw_inflight_list_batch(inflight, batch, count);
	if (random_below(generator, 3) == 0)
		return;
	*ring = after;
	if (random_below(generator, 2))
		kw_inflight_end_batch(inflight, batch, count, ring->used_index);
	else
		kw_inflight_end_batch(inflight, batch, random_below(generator, count + 1),
				      inflight->area->used_index);
}

static void recovery_finds_the_unanswered_wherever_the_process_died(void **state)
{
	uint64_t generator = random_seed();
	struct kw_inflight inflight = {calloc(1, kw_inflight_area_size(RING_SIZE))};
	struct ring_model ring = {.used_index = 65000};
	uint16_t heads[RING_SIZE];

	assert_int_equal(kw_inflight_recover(&inflight, RING_SIZE, ring.used_index, heads), -1);
	for (int round = 0; round < ROUNDS; round++) {
		take_some(&inflight, &ring, &generator);
		answer_some(&inflight, &ring, &generator);
		assert_int_equal(kw_inflight_recover(&inflight, RING_SIZE, ring.used_index, heads),
				 ring.count);
		for (uint32_t i = 0; i < ring.count; i++)
			assert_int_equal(heads[ring.count - 1 - i], ring.heads[i]);
	}
	free((void *)inflight.area);
}

static atomic_size_t mapped_bytes;

static int count_mapping(struct kw_dma_subscriber *subscriber, void *start, size_t size,
			 uintptr_t *mapping, struct kw_error *err)
{
	*mapping = 0;
	mapped_bytes += size;
	return 0;
}

static void count_unmapping(struct kw_dma_subscriber *subscriber, void *start, size_t size,
			    uintptr_t mapping)
{
	mapped_bytes -= size;
}

static int refuse_mapping(struct kw_dma_subscriber *subscriber, void *start, size_t size,
			  uintptr_t *mapping, struct kw_error *err)
{
	return kw_fail(err, -1, "refused");
}

static void wait_for_mapped_bytes(size_t size)
{
	for (int tries = 0; mapped_bytes != size && tries < 30000; tries++)
		usleep(1000);
	assert_int_equal(mapped_bytes, size);
}

static void devices_have_guest_memory_for_as_long_as_a_table_does(void **state)
{
	const size_t size = 1536UL * KW_MIB;
	const struct kw_vhost_region_spec spec = {.size = size, .file_offset = KW_PAGE_SIZE};
	struct kw_dma_subscriber willing = {count_mapping, count_unmapping};
	struct kw_dma_subscriber unable = {refuse_mapping, count_unmapping};
	int fd = memfd_create("guest", 0);
	struct kw_error err;
	uintptr_t mapping;

	assert_int_equal(ftruncate(fd, (off_t)(KW_PAGE_SIZE + size)), 0);
	assert_int_equal(kw_workers_start(&err), 0);
	assert_int_equal(kw_dma_subscribe(&willing, &err), 0);

	struct kw_vhost_memory *first = kw_vhost_memory_create(&spec, &fd, 1, NULL, &err);
	struct kw_vhost_memory *second = kw_vhost_memory_create(&spec, &fd, 1, first, &err);
	char *last_page = kw_vhost_translate(&second->by_guest_address, size - 4096, 4096);

	kw_vhost_memory_destroy(first);
	wait_for_mapped_bytes(size);
	/* A device that cannot have it is still of use, with copies. */
	assert_int_equal(kw_dma_subscribe(&unable, &err), 0);
	assert_true(kw_dma_lookup(&willing, last_page, 4096, &mapping));
	assert_false(kw_dma_lookup(&unable, last_page, 4096, &mapping));
	kw_vhost_memory_destroy(second);
	wait_for_mapped_bytes(0);
	kw_dma_unsubscribe(&unable);
	kw_dma_unsubscribe(&willing);
	assert_int_equal(mapped_bytes, 0);
	close(fd);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_sound_chain_names_exactly_its_bytes),
		cmocka_unit_test(a_damaged_chain_is_refused_or_stays_in_guest_memory),
		cmocka_unit_test(a_chain_has_a_bounded_length),
		cmocka_unit_test(recovery_finds_the_unanswered_wherever_the_process_died),
		cmocka_unit_test(devices_have_guest_memory_for_as_long_as_a_table_does),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
