/* The bus that the drive is on, with its IOMMU, and what a test can do to them. */
#include "internal.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

/* Each mapping gets its own number above the address, so a stale or raw address reaches nothing. */
#define WINDOW_SHIFT 48
#define WINDOWS (1U << 16)
#define NAP_US 50

#ifdef __SANITIZE_THREAD__
void AnnotateIgnoreReadsBegin(const char *file, int line);
void AnnotateIgnoreReadsEnd(const char *file, int line);
#define unseen(access)                                        \
	do {                                                  \
		AnnotateIgnoreReadsBegin(__FILE__, __LINE__); \
		access;                                       \
		AnnotateIgnoreReadsEnd(__FILE__, __LINE__);   \
	} while (0)
#else
#define unseen(access) access
#endif

struct drive drive;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_t thread;
static atomic_bool is_plugged;
static int bar_fd;
static struct kw_pci_device device;
static struct iovec windows[WINDOWS];
static uintptr_t last_window;

void rule_broken(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	fputs("The simulated drive objects: ", stderr);
	vfprintf(stderr, format, arguments);
	fputc('\n', stderr);
	va_end(arguments);
	abort();
}

void *reach(uint64_t bus_address, size_t length)
{
	const struct iovec *window = &windows[bus_address >> WINDOW_SHIFT];
	uintptr_t address = bus_address & ((1ULL << WINDOW_SHIFT) - 1);
	size_t offset = address - (uintptr_t)window->iov_base;

	require(offset < window->iov_len && length <= window->iov_len - offset,
		"%zu bytes at bus address %#lx are not mapped", length, bus_address);
	return (void *)address;
}

void dma_copy(void *to, const void *from, size_t length)
{
	unseen(memcpy(to, from, length));
}

uint32_t dma_load(uint64_t bus_address)
{
	_Atomic uint32_t *word = reach(bus_address, sizeof(*word));
	uint32_t value;

	unseen(value = *word);
	return value;
}

void dma_store(uint64_t bus_address, uint32_t value)
{
	_Atomic uint32_t *word = reach(bus_address, sizeof(*word));

	unseen(*word = value);
}

static int map(struct kw_dma_subscriber *subscriber, void *start, size_t size, uintptr_t *mapping,
	       struct kw_error *err)
{
	pthread_mutex_lock(&lock);
	require(++last_window < WINDOWS, "too many mappings were made");
	windows[last_window] = (struct iovec){start, size};
	*mapping = last_window << WINDOW_SHIFT;
	pthread_mutex_unlock(&lock);
	return 0;
}

static void unmap(struct kw_dma_subscriber *subscriber, void *start, size_t size, uintptr_t mapping)
{
	uintptr_t window = mapping >> WINDOW_SHIFT;

	require(!drive_can_touch(start, size), "the data of a command in flight was unmapped");
	pthread_mutex_lock(&lock);
	for (size_t qid = 0; qid < QUEUES_MAX && drive.may_dma && !drive.is_missing; qid++) {
		require(drive.sqs[qid].base >> WINDOW_SHIFT != window &&
				drive.cqs[qid].base >> WINDOW_SHIFT != window,
			"queue %zu was unmapped while it exists", qid);
	}
	windows[window] = (struct iovec){0};
	pthread_mutex_unlock(&lock);
}

static struct kw_dma_subscriber iommu = {.map = map, .unmap = unmap};

static void step(void)
{
	if (drive.is_missing) {
		if (drive.bar)
			memset(drive.bar, 0xff, DOORBELLS);
		return;
	}
	watch_registers();
	if (drive.phase == READY && drive.may_dma && !drive.faults.fatal)
		serve_queues();
}

static void *run(void *unused)
{
	while (is_plugged) {
		pthread_mutex_lock(&lock);
		step();
		pthread_mutex_unlock(&lock);
		usleep(NAP_US);
	}
	return NULL;
}

static void *map_bar(void)
{
	void *bar = mmap(NULL, BAR_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, bar_fd, 0);

	require(bar != MAP_FAILED, "cannot map the registers");
	return bar;
}

static struct kw_pci_device *open_device(const char *address, struct kw_error *err)
{
	if (strcmp(address, DRIVE_ADDRESS) != 0 || drive_observe().is_open) {
		kw_error_set(err, -ENODEV, "no drive is free at %s", address);
		return NULL;
	}
	device = (struct kw_pci_device){
		.address = DRIVE_ADDRESS,
		.registers = map_bar(),
		.registers_size = BAR_SIZE,
		.node = KW_ANY_NODE,
		.recall_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
		.memory = &iommu,
	};
	require(kw_guard_add(device.registers, BAR_SIZE, KW_PCI_ABSENT_BYTE, NULL, err) == 0 &&
			kw_dma_subscribe(&iommu, err) == 0,
		"%s", err->message);
	pthread_mutex_lock(&lock);
	drive.seen.is_open = true;
	pthread_mutex_unlock(&lock);
	return &device;
}

static void allow_dma(struct kw_pci_device *unused, bool allowed)
{
	pthread_mutex_lock(&lock);
	require(drive.seen.is_open, "the device was used after it was closed");
	step();
	require(!allowed || drive.may_dma || drive.pending_count == 0,
		"DMA was turned on again with old commands still in the controller");
	drive.may_dma = allowed;
	pthread_mutex_unlock(&lock);
}

static void close_device(struct kw_pci_device *unused)
{
	allow_dma(&device, false);
	kw_dma_unsubscribe(&iommu);
	kw_guard_remove(device.registers);
	munmap((void *)device.registers, BAR_SIZE);
	close(device.recall_fd);
	pthread_mutex_lock(&lock);
	drive.seen.is_open = false;
	/* As VFIO does. */
	if (!drive.is_missing)
		reset_controller();
	pthread_mutex_unlock(&lock);
}

static bool reset_function(struct kw_pci_device *unused)
{
	pthread_mutex_lock(&lock);
	bool works = !drive.faults.cannot_reset && !drive.is_missing;

	drive.may_dma = false;
	drive.seen.function_resets++;
	if (works)
		reset_controller();
	pthread_mutex_unlock(&lock);
	return works;
}

static const struct kw_pci_bus bus = {
	.open = open_device,
	.close = close_device,
	.allow_dma = allow_dma,
	.reset = reset_function,
};

void drive_plug(const struct drive_model *model)
{
	memset(&drive, 0, sizeof(drive));
	drive.model = *model;
	drive.model.queue_entries = model->queue_entries ?: 1024;
	drive.model.io_queues = model->io_queues ?: QUEUES_MAX - 1;
	drive.model.block_size = model->block_size ?: 512;
	drive.page_size = KW_PAGE_SIZE << model->page_exponent;
	drive.disk = calloc(1, DRIVE_BYTES);
	bar_fd = memfd_create("registers", MFD_CLOEXEC);
	require(drive.disk && ftruncate(bar_fd, BAR_SIZE) == 0, "no memory for a drive");
	drive.bar = map_bar();
	power_on();
	kw_pci_bus = &bus;
	is_plugged = true;
	require(pthread_create(&thread, NULL, run, NULL) == 0, "cannot start a thread");
}

void drive_discard(void)
{
	is_plugged = false;
	pthread_join(thread, NULL);
	require(!drive.seen.is_open, "the device was never closed");
	if (drive.bar)
		munmap(drive.bar, BAR_SIZE);
	close(bar_fd);
	free(drive.disk);
}

void drive_set_faults(struct drive_faults faults)
{
	pthread_mutex_lock(&lock);
	drive.faults = faults;
	step();
	pthread_mutex_unlock(&lock);
}

void drive_read_as_ones(void)
{
	pthread_mutex_lock(&lock);
	drive.is_missing = true;
	drive.pending_count = 0;
	step();
	pthread_mutex_unlock(&lock);
}

/* A drive whose registers are unmapped may well go on with its commands. */
void drive_fault_on_access(void)
{
	pthread_mutex_lock(&lock);
	drive.is_missing = true;
	munmap(drive.bar, BAR_SIZE);
	drive.bar = NULL;
	require(ftruncate(bar_fd, 0) == 0, "cannot take the registers away");
	pthread_mutex_unlock(&lock);
}

void drive_recall(void)
{
	pthread_mutex_lock(&lock);
	eventfd_write(device.recall_fd, 1);
	pthread_mutex_unlock(&lock);
}

struct drive_state drive_observe(void)
{
	pthread_mutex_lock(&lock);
	step();

	struct drive_state state = drive.seen;

	for (unsigned int i = 0; i < drive.pending_count; i++)
		state.stuck += drive.pending[i].sqid != 0 && drive.pending[i].state == STUCK;
	for (size_t qid = 1; qid < QUEUES_MAX; qid++) {
		const struct ring *cq = &drive.cqs[qid];

		if (cq->entries)
			state.unreaped += (cq->tail + cq->entries - cq->head) % cq->entries;
	}
	pthread_mutex_unlock(&lock);
	return state;
}

static bool touches(const struct command *command, const uint8_t *memory, size_t length)
{
	if (command->sqid == 0 || command->state == FINISHED)
		return false;
	const struct pieces *pieces = find_data(command, io_data_length(command));

	for (unsigned int i = 0; i < pieces->count; i++) {
		const uint8_t *piece = pieces->iov[i].iov_base;

		if (piece < memory + length && memory < piece + pieces->iov[i].iov_len)
			return true;
	}
	return false;
}

bool drive_can_touch(const void *memory, size_t length)
{
	bool can = false;

	pthread_mutex_lock(&lock);
	for (unsigned int i = 0; i < drive.pending_count && drive.may_dma; i++)
		can |= touches(&drive.pending[i], memory, length);
	pthread_mutex_unlock(&lock);
	return can;
}

const uint8_t *drive_disk(void)
{
	pthread_mutex_lock(&lock);
	const uint8_t *disk = drive.disk;

	pthread_mutex_unlock(&lock);
	return disk;
}
