/* A PCI device that this process drives: its registers, its view of our memory, and its leaving. */
#pragma once

#include "env/env.h"

#define KW_PCI_ADDRESS_SIZE 20

/* Takes "0000:17:00.0" or "17:00.0", with dots for colons too, and gives the first form. */
int kw_pci_parse_address(const char *text, char address[KW_PCI_ADDRESS_SIZE], struct kw_error *err);

/* Any thread may read it. */
struct kw_pci_device {
	char address[KW_PCI_ADDRESS_SIZE];
	/* BAR 0. Once an access has faulted, it is plain memory that starts as all ones. */
	volatile void *registers;
	size_t registers_size;
	int node; /* NUMA node, or KW_ANY_NODE. */
	/* An eventfd, signalled when the kernel wants the device back, and waits for that. */
	int recall_fd;
	/* Has all DMA memory mapped. A region's mapping is what to add to an address in it. */
	const struct kw_dma_subscriber *memory;
};

/* On the I/O path. False unless one region of DMA memory holds all these bytes. */
static inline bool kw_pci_translate(const struct kw_pci_device *device, const void *address,
				    size_t length, uint64_t *bus_address)
{
	uintptr_t offset;

	if (kw_unlikely(!kw_dma_lookup(device->memory, address, length, &offset)))
		return false;
	*bus_address = (uintptr_t)address + offset;
	return true;
}

/* Any thread but a reactor may make these calls, which block. They need no lock. */
struct kw_pci_bus {
	/* Only an NVMe drive. It comes with DMA off. An error gives the cause and the remedy. */
	struct kw_pci_device *(*open)(const char *address, struct kw_error *err);
	/* Turns DMA off and gives the device back. Nothing may touch its registers any more. */
	void (*close)(struct kw_pci_device *device);
	/* After turning it off, the device reaches no memory, whatever state it is in. */
	void (*allow_dma)(struct kw_pci_device *device, bool allowed);
	/* Resets the PCI function, and leaves DMA off. False if it cannot be reset. */
	bool (*reset)(struct kw_pci_device *device);
};

/* VFIO, unless a test has put a simulated bus in its place. */
extern const struct kw_pci_bus *kw_pci_bus;

/* How much memory this process has pinned, most of it for its drives; 0 if that is unknown. */
uint64_t kw_pci_pinned_bytes(void);
/* Fails if this process could not open the drive, or pin that much, even once the drive is free. */
int kw_pci_check_access(const char *address, uint64_t pinned_bytes, struct kw_error *err);

/* What a missing device's registers read as. A bus guards them with it: see kw_guard_add(). */
#define KW_PCI_ABSENT_BYTE 0xff
