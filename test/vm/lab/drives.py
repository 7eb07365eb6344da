"""A guest's emulated NVMe drives, from both sides: the kernel's drivers, and QEMU's monitor."""

import contextlib
import re
import struct
from dataclasses import dataclass

from harness import wait_until

from .guest import TIMEOUT_S
from .linux_host import Controller

PCI = "/sys/bus/pci"


@dataclass(frozen=True)
class Command:
    opcode: int
    lba: int
    dword12: int


class Trace:
    """QEMU's trace events, which tell what the drives saw."""

    def __init__(self, guest):
        self._guest = guest
        self._log = guest.shared / "qemu.log"
        self._start = self._log.stat().st_size

    def text(self):
        return self._log.read_bytes()[self._start :].decode()

    def numbers(self, pattern):
        return [int(each, 0) for each in re.findall(pattern, self.text())]

    def queued_commands(self):
        """What the pages from which the drives fetched I/O commands hold now."""
        found = []
        for page in set(self.numbers(r"gpa (\w+) mask 0xfff\n.*pci_nvme_io_cmd")):
            self._guest.qmp("pmemsave", val=page, size=4096, filename="page")
            entries = (self._guest.shared / "page").read_bytes()
            found += (Command(*each) for each in struct.iter_unpack("<B39xQI12x", entries))
        return found


class Drives:
    """Each method takes a drive's index in the Machine."""

    COMMANDS = ("vtd_dmar_translate", "pci_nvme_io_cmd")

    def __init__(self, guest):
        self._guest = guest
        self.address = guest.machine.drive_address
        self._with_kernel = set()
        if "vfio_pci" not in guest.listdir("/sys/module"):
            # Or the nvme driver would take every drive as it loads.
            guest.write(f"{PCI}/drivers_autoprobe", 0)
            guest.run("modprobe -a vfio-pci vfio_iommu_type1 nvme")

    def _path(self, index):
        return f"{PCI}/devices/{self.address(index)}"

    def _is_bound(self, index, driver):
        return self.address(index) in self._guest.listdir(f"{PCI}/drivers/{driver}")

    def unbind(self, index):
        """Returns once whoever has the drive has let go."""
        with contextlib.suppress(FileNotFoundError):
            self._guest.write(f"{self._path(index)}/driver/unbind", self.address(index))
        self._with_kernel.discard(index)

    def bind(self, index, driver="vfio-pci"):
        """Returns the drive's address."""
        if not self._is_bound(index, driver):
            self._guest.write(f"{self._path(index)}/driver_override", driver)
            self.unbind(index)
            self._guest.write(f"{PCI}/drivers/{driver}/bind", self.address(index))
        return self.address(index)

    def give_to_kernel(self, index):
        """Returns the Controller that the kernel's nvme driver makes of it."""
        self.bind(index, "nvme")
        self._with_kernel.add(index)
        folder = f"{self._path(index)}/nvme"
        (name,) = wait_until(lambda: self._guest.listdir(folder), what="the kernel's controller")
        return Controller(self._guest, name, nqn=None)

    def take_from_kernel(self):
        for index in sorted(self._with_kernel):
            self.unbind(index)

    def unplug(self, index):
        self._guest.qmp("device_del", id=f"nvme{index}")

        def is_gone():
            media = self._guest.qmp("query-blockstats")
            node = self._guest.machine.drive_node(index)
            return node not in [each.get("node-name") for each in media]

        wait_until(is_gone, TIMEOUT_S, "the drive to be unplugged")

    def plug(self, index):
        self._guest.monitor(f"device_add {self._guest.machine.drive_device(index)}")
        wait_until(lambda: self._is_bound(index, "nvme"), TIMEOUT_S, "the kernel to find the drive")
        self.give_to_kernel(index).disk()

    def statistics(self, index, nsid=1):
        """QEMU's counts, such as wr_operations."""
        node = self._guest.machine.drive_node(index, nsid)
        media = self._guest.qmp("query-blockstats")
        return next(each["stats"] for each in media if each.get("node-name") == node)

    def throttle(self, index, bytes_per_second):
        """One I/O passes, and the next waits until that is paid for. 0 lifts the limit."""
        unlimited = dict.fromkeys(("bps_rd", "bps_wr", "iops", "iops_rd", "iops_wr"), 0)
        self._guest.qmp(
            "block_set_io_throttle", id=f"nvme{index}", bps=bytes_per_second, **unlimited
        )

    @contextlib.contextmanager
    def trace(self, *events):
        """Gives a Trace of these events on all drives. queued_commands() needs COMMANDS."""
        trace = Trace(self._guest)
        for name in events:
            self._guest.qmp("trace-event-set-state", name=name, enable=True)
        yield trace
        for name in events:
            self._guest.qmp("trace-event-set-state", name=name, enable=False)
