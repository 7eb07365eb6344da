/* Devices through VFIO. They are polled, so none gets an interrupt. */
#include "pci/internal.h"

#include <errno.h>
#include <linux/pci_regs.h>
#include <linux/vfio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

struct device {
	struct kw_pci_device shared;
	int group_number;
	int fd;
	off_t config_offset;
	TAILQ_ENTRY(device) link;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, device) devices = TAILQ_HEAD_INITIALIZER(devices);

static struct device *device_of(struct kw_pci_device *shared)
{
	return KW_CONTAINER_OF(shared, struct device, shared);
}

static int fail(const struct device *device, const char *what, struct kw_error *err)
{
	return kw_fail(err, -errno, "cannot %s %s: %s", what, device->shared.address,
		       kw_strerror(errno));
}

static bool set_command(const struct device *device, bool allows_dma)
{
	off_t offset = device->config_offset + PCI_COMMAND;
	uint16_t command;

	if (pread(device->fd, &command, sizeof(command), offset) != sizeof(command))
		return false;
	command &= ~PCI_COMMAND_MASTER;
	command |= PCI_COMMAND_MEMORY | PCI_COMMAND_INTX_DISABLE |
		   (allows_dma ? PCI_COMMAND_MASTER : 0);
	/* Reading it back also brings home the writes that the device had already sent. */
	return pwrite(device->fd, &command, sizeof(command), offset) == sizeof(command) &&
	       pread(device->fd, &command, sizeof(command), offset) == sizeof(command);
}

static void allow_dma(struct kw_pci_device *shared, bool allowed)
{
	/* This fails only for a device that is gone, which its registers show. */
	set_command(device_of(shared), allowed);
}

static bool reset(struct kw_pci_device *shared)
{
	allow_dma(shared, false);
	return ioctl(device_of(shared)->fd, VFIO_DEVICE_RESET) == 0;
}

static int map_registers(struct device *device, struct kw_error *err)
{
	struct vfio_region_info config = {sizeof(config), .index = VFIO_PCI_CONFIG_REGION_INDEX};
	struct vfio_region_info bar = {sizeof(bar), .index = VFIO_PCI_BAR0_REGION_INDEX};

	if (ioctl(device->fd, VFIO_DEVICE_GET_REGION_INFO, &config) < 0 ||
	    ioctl(device->fd, VFIO_DEVICE_GET_REGION_INFO, &bar) < 0)
		return fail(device, "find the registers of", err);
	device->config_offset = (off_t)config.offset;
	if (!set_command(device, false))
		return fail(device, "configure", err);
	void *registers = mmap(NULL, bar.size, PROT_READ | PROT_WRITE, MAP_SHARED, device->fd,
			       (off_t)bar.offset);

	if (registers == MAP_FAILED)
		return fail(device, "map the registers of", err);
	device->shared.registers = registers;
	device->shared.registers_size = bar.size;
	return kw_guard_add(registers, bar.size, KW_PCI_ABSENT_BYTE, NULL, err);
}

static int listen_for_recall(struct device *device, struct kw_error *err)
{
	union {
		struct vfio_irq_set set;
		char room[sizeof(struct vfio_irq_set) + sizeof(int32_t)];
	} request = {
		.set.argsz = sizeof(request),
		.set.flags = VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER,
		.set.index = VFIO_PCI_REQ_IRQ_INDEX,
		.set.count = 1,
	};
	int32_t fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

	device->shared.recall_fd = fd;
	memcpy(request.room + sizeof(request.set), &fd, sizeof(fd));
	if (fd < 0 || ioctl(device->fd, VFIO_DEVICE_SET_IRQS, &request) < 0)
		return fail(device, "listen for the removal of", err);
	return 0;
}

/* Takes one that was opened only in part, too. */
static void close_device(struct kw_pci_device *shared)
{
	struct device *device = device_of(shared);

	if (shared->registers) {
		allow_dma(shared, false);
		kw_guard_remove(shared->registers);
		munmap((void *)shared->registers, shared->registers_size);
	}
	if (device->fd >= 0)
		close(device->fd);
	if (shared->recall_fd >= 0)
		close(shared->recall_fd);
	pthread_mutex_lock(&lock);
	TAILQ_REMOVE(&devices, device, link);
	kw_iommu_leave(device->group_number);
	pthread_mutex_unlock(&lock);
	free(device);
}

/* Returns the group's descriptor. VFIO itself would let a process open one drive twice. */
static int claim(struct device *device, struct kw_error *err)
{
	const char *address = device->shared.address;
	const struct device *other;

	TAILQ_FOREACH(other, &devices, link) {
		if (strcmp(other->shared.address, address) == 0)
			return kw_fail(err, -EALREADY, "%s is attached already; detach it first",
				       address);
	}
	int group_fd = kw_iommu_enter(device->group_number, address, err);

	if (group_fd >= 0)
		TAILQ_INSERT_TAIL(&devices, device, link);
	return group_fd;
}

static int find_and_claim(struct device *device, const char *address, struct kw_error *err)
{
	if (kw_pci_parse_address(address, device->shared.address, err) < 0)
		return -1;
	device->group_number = kw_pci_inspect(device->shared.address, &device->shared.node, err);
	if (device->group_number < 0)
		return -1;
	pthread_mutex_lock(&lock);
	int group_fd = claim(device, err);

	pthread_mutex_unlock(&lock);
	return group_fd;
}

static struct kw_pci_device *open_device(const char *address, struct kw_error *err)
{
	struct device *device = malloc(sizeof(*device));

	if (!device) {
		kw_error_set(err, -ENOMEM, "no memory for a drive");
		return NULL;
	}
	*device = (struct device){.shared = {.recall_fd = -1, .memory = kw_iommu_memory()}};
	int group_fd = find_and_claim(device, address, err);

	if (group_fd < 0) {
		free(device);
		return NULL;
	}
	device->fd = ioctl(group_fd, VFIO_GROUP_GET_DEVICE_FD, device->shared.address);
	if (device->fd < 0)
		fail(device, "open", err);
	else if (map_registers(device, err) == 0 && listen_for_recall(device, err) == 0)
		return &device->shared;
	close_device(&device->shared);
	return NULL;
}

const struct kw_pci_bus *kw_pci_bus = &(const struct kw_pci_bus){
	.open = open_device,
	.close = close_device,
	.allow_dma = allow_dma,
	.reset = reset,
};
