/* PCI addresses, and what sysfs says of the device at one. */
#include "pci/internal.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DEVICES "/sys/bus/pci/devices"
#define NVME_CLASS 0x010802

int kw_pci_parse_address(const char *text, char address[KW_PCI_ADDRESS_SIZE], struct kw_error *err)
{
	/* With no domain, the three fields that are given start at the second of these. */
	unsigned long fields[5] = {0};
	const char *next = text;
	char *end = NULL;
	int count = 0;

	while (count < 4 && isxdigit((unsigned char)*next)) {
		fields[++count] = strtoul(next, &end, 16);
		next = end + (*end == ':' || *end == '.');
	}
	const unsigned long *field = &fields[count == 4];

	if (count < 3 || *end != '\0' || field[0] > UINT32_MAX || field[1] > 0xff ||
	    field[2] > 0x1f || field[3] > 7)
		return kw_fail(err, -EINVAL, "'%.100s' is not a PCI address, such as 0000:17:00.0",
			       text);
	snprintf(address, KW_PCI_ADDRESS_SIZE, "%04lx:%02lx:%02lx.%lx", field[0], field[1],
		 field[2], field[3]);
	return 0;
}

static bool read_number(const char *address, const char *name, long *number)
{
	char path[PATH_MAX];
	char text[32];

	snprintf(path, sizeof(path), DEVICES "/%s/%s", address, name);
	if (!kw_read_first_line(path, text, sizeof(text)))
		return false;
	*number = strtol(text, NULL, 0);
	return true;
}

/* The last part of where a link leads, kept in `last`; NULL if there is no such link. */
static const char *read_link(const char *address, const char *name, char last[PATH_MAX])
{
	char path[PATH_MAX];
	char target[PATH_MAX];

	snprintf(path, sizeof(path), DEVICES "/%s/%s", address, name);
	ssize_t length = readlink(path, target, PATH_MAX - 1);

	if (length < 0)
		return NULL;
	target[length] = '\0';
	snprintf(last, PATH_MAX, "%s", basename(target));
	return last;
}

int kw_pci_inspect(const char *address, int *node, struct kw_error *err)
{
	char target[PATH_MAX];
	long class;
	long number = KW_ANY_NODE;

	if (!read_number(address, "class", &class))
		return kw_fail(err, -ENODEV,
			       "there is no PCI device at %s; `" KW_PCI_COMMAND
			       " status` lists the drives",
			       address);
	if (class != NVME_CLASS)
		return kw_fail(err, -ENODEV,
			       "the PCI device at %s has class 0x%06lx, and is no NVMe drive; "
			       "`" KW_PCI_COMMAND " status` lists the drives",
			       address, class);
	read_number(address, "numa_node", &number);
	*node = (int)number;
	const char *group = read_link(address, "iommu_group", target);

	if (!group)
		return kw_fail(err, -ENOTSUP,
			       "%s is behind no IOMMU. Turn on VT-d or AMD-Vi in the firmware and "
			       "boot with intel_iommu=on, "
			       "or leave the drive to the kernel and use bdev_uring_create",
			       address);
	int group_number = (int)strtol(group, NULL, 10);
	const char *driver = read_link(address, "driver", target);

	if (!driver)
		return kw_fail(err, -ENODEV,
			       "%s is bound to no driver; give it to vfio-pci with `" KW_PCI_COMMAND
			       " bind %s`",
			       address, address);
	if (strcmp(driver, "vfio-pci") != 0)
		return kw_fail(err, -EBUSY,
			       "%s is bound to the kernel's %.60s driver; give it to vfio-pci with "
			       "`" KW_PCI_COMMAND " bind %s`",
			       address, driver, address);
	return group_number;
}
