/* Whether this process could have a device that another has now, found without opening it. */
#include "pci/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define PINNED_LABEL "VmLck:"

uint64_t kw_pci_pinned_bytes(void)
{
	FILE *status = fopen("/proc/self/status", "re");
	uint64_t kib = 0;
	char line[128];

	if (!status)
		return 0;
	while (kib == 0 && fgets(line, sizeof(line), status)) {
		if (strncmp(line, PINNED_LABEL, strlen(PINNED_LABEL)) == 0)
			kib = strtoull(line + strlen(PINNED_LABEL), NULL, 10);
	}
	fclose(status);
	return kib * KW_KIB;
}

/* The kernel has one rule for this and for VFIO. Locking only on a fault takes no memory. */
static bool may_pin(size_t size)
{
	void *area = mmap(NULL, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (area == MAP_FAILED)
		return true;

	bool may = mlock2(area, size, MLOCK_ONFAULT) == 0 || (errno != ENOMEM && errno != EPERM);

	munmap(area, size);
	return may;
}

static int check_node(const char *path, const char *address, struct kw_error *err)
{
	if (faccessat(AT_FDCWD, path, R_OK | W_OK, AT_EACCESS) == 0)
		return 0;
	return kw_fail(err, -errno, "this process could not open %s for %s: %s", path, address,
		       kw_strerror(errno));
}

int kw_pci_check_access(const char *address, uint64_t pinned_bytes, struct kw_error *err)
{
	char path[32];
	int node;
	int group_number = kw_pci_inspect(address, &node, err);

	if (group_number < 0)
		return -1;
	snprintf(path, sizeof(path), "/dev/vfio/%d", group_number);
	if (check_node(path, address, err) < 0 || check_node("/dev/vfio/vfio", address, err) < 0)
		return -1;
	return may_pin(pinned_bytes) ? 0 : kw_iommu_fail_to_map(ENOMEM, pinned_bytes, err);
}
