/* Uses the simulated drive through the NVMe host, from an embedded reactor. */
#pragma once

#include "bdev_user.h"
#include "drive/drive.h"
#include "nvme/nvme.h"

#include <unistd.h>

#define ARENA_SIZE (8 * KW_MIB)
#define PIECES 48

/* Naps, because a reactor with commands in flight would spin, and keep a core from the drive. */
#define await(condition)                                                                      \
	for (uint64_t deadline = kw_ticks() + kw_ticks_from_ms(PATIENCE_MS); !(condition);) { \
		assert_true(kw_ticks() < deadline);                                           \
		if (!kw_reactor_poll())                                                       \
			usleep(50);                                                           \
	}

struct order {
	struct kw_nvme_request request;
	struct iovec iov[PIECES];
	unsigned int iov_count;
	bool is_over;
	kw_status status;
};

static struct kw_nvme_ctrlr *ctrlr;
static struct kw_nvme_queue *queue;
static struct kw_nvme_ns ns;
static uint8_t *arena; /* DMA memory. */

static inline int start_host(void **state)
{
	struct kw_error err;

	/* A failed test leaves the drive attached, so nothing after it would mean anything. */
	setenv("CMOCKA_TEST_ABORT", "1", 1);
	if (kw_reactors_start(&(struct kw_reactor_options){0}, &err) < 0)
		return -1;
	arena = kw_dma_alloc(ARENA_SIZE, KW_ANY_NODE, &err);
	return arena ? enter_runtime(state) : -1;
}

static inline int stop_host(void **state)
{
	kw_reactors_stop();
	kw_dma_free(arena, ARENA_SIZE);
	return 0;
}

static inline struct kw_nvme_ctrlr *try_attach(struct kw_nvme_options options, struct kw_error *err)
{
	options.id = (struct kw_transport_id){.trtype = "PCIe", .traddr = DRIVE_ADDRESS};
	return kw_nvme_attach(&options, err);
}

static inline struct kw_nvme_ctrlr_info describe(void)
{
	struct kw_nvme_ctrlr_info info;

	kw_nvme_describe(ctrlr, &info);
	return info;
}

static inline struct kw_nvme_queue *open_queue(void)
{
	struct kw_error err;
	struct kw_nvme_queue *opened = kw_nvme_queue_open(ctrlr, &err);

	if (!opened)
		fail_msg("%s", err.message);
	await(kw_nvme_queue_is_connected(opened));
	return opened;
}

static inline void close_queue(struct kw_nvme_queue *closing)
{
	struct user user = {.closed.run = note_closed};

	kw_nvme_queue_close(closing, &user.closed);
	await(user.has_closed);
}

static inline void attach(struct kw_nvme_options options)
{
	struct kw_nvme_ns *list;
	struct kw_error err;

	ctrlr = try_attach(options, &err);
	if (!ctrlr)
		fail_msg("%s", err.message);
	assert_int_equal(kw_nvme_namespaces(ctrlr, &list, &err), 1);
	ns = list[0];
	free(list);
	queue = open_queue();
}

static inline void plug_and_attach(struct drive_model model)
{
	drive_plug(&model);
	attach((struct kw_nvme_options){0});
}

static inline void detach(void)
{
	close_queue(queue);
	kw_nvme_detach(ctrlr);
	await(!drive_observe().is_open);
}

static inline void detach_and_discard(void)
{
	detach();
	drive_discard();
}

static inline void end_order(struct kw_nvme_request *request, kw_status status)
{
	struct order *order = KW_CONTAINER_OF(request, struct order, request);

	assert_false(order->is_over);
	for (unsigned int i = 0; i < order->iov_count; i++)
		assert_false(drive_can_touch(order->iov[i].iov_base, order->iov[i].iov_len));
	order->is_over = true;
	order->status = status;
}

static inline void describe_order(struct order *order, uint8_t opcode, uint64_t lba,
				  uint32_t block_count, void *buffer)
{
	*order = (struct order){
		.request = {.ns = &ns, .opcode = opcode, .lba = lba, .block_count = block_count},
		.iov = {{buffer, (size_t)block_count * ns.block_size}},
		.iov_count = buffer != NULL,
	};
	order->request.iov = order->iov;
	order->request.done = end_order;
}

static inline void start_order(struct order *order, uint8_t opcode, uint64_t lba,
			       uint32_t block_count, void *buffer)
{
	describe_order(order, opcode, lba, block_count, buffer);
	kw_nvme_submit(queue, &order->request);
}

static inline kw_status outcome(const struct order *order)
{
	await(order->is_over);
	return kw_status_code(order->status);
}

static inline kw_status run_order(uint8_t opcode, uint64_t lba, uint32_t block_count, void *buffer)
{
	struct order order;

	start_order(&order, opcode, lba, block_count, buffer);
	return outcome(&order);
}

/* Writes new bytes at the start of the disk, and reads them back. */
static inline void round_trip(uint8_t *buffer, size_t length)
{
	static uint64_t generator;

	random_fill(&generator, buffer, length);
	assert_int_equal(run_order(nvme_cmd_write, 0, length / ns.block_size, buffer), 0);
	assert_true(memcmp(buffer, drive_disk(), length) == 0);
	memset(buffer, 0, length);
	assert_int_equal(run_order(nvme_cmd_read, 0, length / ns.block_size, buffer), 0);
	assert_true(memcmp(buffer, drive_disk(), length) == 0);
}
