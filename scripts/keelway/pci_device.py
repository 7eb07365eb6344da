"""A PCI function, as sysfs shows it."""

import re
from dataclasses import dataclass
from pathlib import Path

from .system import System, link_name, read

NVME_CLASS = "0x010802"
BRIDGE_CLASS = "0x0604"
VFIO = "vfio-pci"


@dataclass(frozen=True)
class Device:
    system: System
    address: str

    @property
    def path(self) -> Path:
        return self.system.pci / "devices" / self.address

    def is_drive(self) -> bool:
        return read(self.path / "class") == NVME_CLASS

    def is_bridge(self) -> bool:
        return read(self.path / "class").startswith(BRIDGE_CLASS)

    def driver(self) -> str | None:
        return link_name(self.path / "driver")

    def override(self) -> str:
        return read(self.path / "driver_override").replace("(null)", "")

    def numa_node(self) -> int | None:
        node = int(read(self.path / "numa_node") or -1)
        return node if node >= 0 else None

    def iommu_group(self) -> int | None:
        name = link_name(self.path / "iommu_group")
        # VFIO's unsafe mode makes up a group, with no IOMMU behind it.
        if name is None or read(self.path / "iommu_group/name") == "vfio-noiommu":
            return None
        return int(name)

    def group_node(self) -> Path:
        prefix = "noiommu-" if self.iommu_group() is None else ""
        return self.system.dev / f"vfio/{prefix}{link_name(self.path / 'iommu_group')}"

    def neighbours(self) -> list["Device"]:
        """The other members of its IOMMU group."""
        members = sorted(self.path.glob("iommu_group/devices/*"))
        return [Device(self.system, each.name) for each in members if each.name != self.address]

    def controllers(self) -> list[Path]:
        return sorted(self.path.glob("nvme/nvme*"))

    def disks(self) -> list[str]:
        """Names under /sys/block. With multipath, nvme0c1n2 is a hidden path to nvme0n2."""
        entries = (each.name for each in self.path.glob("nvme/nvme*/nvme*"))
        matches = (re.fullmatch(r"(nvme\d+)(?:c\d+)?(n\d+)", name) for name in entries)
        return sorted({match[1] + match[2] for match in matches if match})

    def block_devices(self) -> list[Path]:
        """Its disks and their partitions, in sysfs."""
        disks = [self.system.sys / "block" / name for name in self.disks()]
        return [each for disk in disks for each in [disk, *sorted(disk.glob(f"{disk.name}p*"))]]

    def nodes(self) -> list[Path]:
        """Everything under /dev that reaches it."""
        names = [each.name for each in [*self.controllers(), *self.block_devices()]]
        names += [disk.replace("nvme", "ng") for disk in self.disks()]
        names += [f"vfio/devices/{each.name}" for each in self.path.glob("vfio-dev/vfio*")]
        return [*(self.system.dev / name for name in names), self.group_node()]


def drives(system: System) -> list[Device]:
    devices = (Device(system, each.name) for each in sorted(system.pci.glob("devices/*")))
    return [device for device in devices if device.is_drive()]
