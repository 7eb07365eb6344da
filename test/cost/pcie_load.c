/*
 * Sends batches of 4 KiB I/Os through the PCIe driver to the simulated drive.
 *
 * usage: pcie_load read|write DEPTH BATCHES [lockstep]
 *
 * In lockstep the drive finishes each batch before the driver looks, so that no poll is idle. That
 * takes the drive's lock on this thread.
 */
#include "../unit/drive_user.h"

#include <err.h>

#define MAX_DEPTH 64
#define IO_SIZE (4 * KW_KIB)

static struct order orders[MAX_DEPTH];
static size_t in_flight;

static void count_done(struct kw_nvme_request *request, kw_status status)
{
	if (status != NVME_SC_SUCCESS)
		errx(1, "an I/O failed with status %#x", status);
	in_flight--;
}

/* Callgrind finds these two by the start of their names. */
__attribute__((noinline)) static void counted_submit(uint8_t opcode, size_t depth)
{
	uint32_t blocks = IO_SIZE / ns.block_size;

	in_flight = depth;
	for (size_t i = 0; i < depth; i++) {
		describe_order(&orders[i], opcode, i * blocks, blocks, arena + i * IO_SIZE);
		orders[i].request.done = count_done;
		kw_nvme_submit(queue, &orders[i].request);
	}
	kw_reactor_flush();
}

__attribute__((noinline)) static void counted_reap(void)
{
	await(in_flight == 0);
}

int main(int argc, char **argv)
{
	size_t depth = argc >= 4 ? strtoul(argv[2], NULL, 10) : 0;

	if (depth == 0 || depth > MAX_DEPTH)
		errx(2, "usage: pcie_load read|write DEPTH BATCHES [lockstep]");
	uint8_t opcode = strcmp(argv[1], "write") == 0 ? nvme_cmd_write : nvme_cmd_read;
	size_t batches = strtoul(argv[3], NULL, 10);

	if (start_host(NULL) != 0 || kw_reactor_embed(&(struct kw_error){0}) < 0)
		errx(1, "cannot start the host");
	plug_and_attach((struct drive_model){0});
	for (size_t batch = 0; batch < batches; batch++) {
		counted_submit(opcode, depth);
		if (argc > 4)
			drive_observe();
		counted_reap();
	}
	assert_int_equal(drive_observe().commands, batches * depth);
	detach_and_discard();
	kw_reactor_leave();
	return stop_host(NULL);
}
