/* What the files of this folder share. */
#pragma once

#include "pci/pci.h"

#define KW_PCI_COMMAND "scripts/keelway.py pci"

/* sysfs.c */

/* Returns the IOMMU group of an NVMe drive that vfio-pci has, or -1 with the remedy. */
int kw_pci_inspect(const char *address, int *node, struct kw_error *err);

/* iommu.c. The caller serialises these. */

/* Returns the group's descriptor, with all DMA memory mapped for its devices, or -1. */
int kw_iommu_enter(int group_number, const char *address, struct kw_error *err);
void kw_iommu_leave(int group_number);
const struct kw_dma_subscriber *kw_iommu_memory(void);
/* Says why so much could not be mapped, and what to do. Returns -1. Needs no serialising. */
int kw_iommu_fail_to_map(int cause, size_t size, struct kw_error *err);
