"""One machine for the tests of the PCIe driver, so that they share a boot."""

from lab import Drive, Machine

EXAMPLE_DRIVES = range(16)
PLAIN, FORMATS, FAULTY = range(16, 19)
BAD_SECTOR = 1000
NAMESPACES = (
    "logical_block_size=512",
    "ms=8",
    "logical_block_size=4096,physical_block_size=4096",
    "zoned=on,zoned.zone_size=1M",
    "logical_block_size=512",
)
MACHINE = Machine(
    iommu=True,
    nvme_drives=(
        *(Drive(mib=1) for _ in EXAMPLE_DRIVES),
        Drive(mib=16),
        # It takes 32 KiB in a command.
        Drive(mib=2, options="mdts=3", namespaces=NAMESPACES),
        Drive(mib=1, bad_sector=BAD_SECTOR),
    ),
)
