"""The hardware of a guest, as QEMU's arguments."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Drive:
    """An emulated NVMe drive. Options are those of QEMU's devices nvme and nvme-ns."""

    mib: int = 64
    options: str = ""
    # The options of namespaces 1 and up. Without them it has one, of 512-byte blocks.
    namespaces: tuple[str, ...] = ()
    # A read or write that touches this 512-byte sector fails with a media error.
    bad_sector: int | None = None

    @property
    def nsids(self):
        return range(1, max(len(self.namespaces), 1) + 1)


@dataclass(frozen=True)
class Machine:
    """Tests that ask for equal machines share a boot. QEMU runs in the guest's `shared` folder."""

    cpus: int = 2
    memory_mib: int = 3072
    iommu: bool = False
    # Drive N is the device "nvmeN", with serial number "driveN", behind the root port "portN".
    # A number stands for that many of Drive().
    nvme_drives: int | tuple[Drive, ...] = 0
    # Empty root ports, which come after those of the drives.
    spare_ports: int = 0
    # vhost-user needs it.
    shared_memory: bool = False
    qemu_arguments: tuple[str, ...] = ()
    kernel_arguments: tuple[str, ...] = ()

    @property
    def drives(self):
        drives = self.nvme_drives
        return (Drive(),) * drives if isinstance(drives, int) else drives

    def drive_node(self, index, nsid=1):
        """The namespace's name in QEMU's block layer."""
        return f"drive{index}n{nsid}"

    def drive_image(self, index, nsid=1):
        return f"{self.drive_node(index, nsid)}.img"

    def drive_address(self, index):
        return f"0000:{index + 1:02x}:00.0"

    def kernel_command_line(self):
        return [*(["intel_iommu=on"] if self.iommu else []), *self.kernel_arguments]

    def qemu_command_line(self):
        # KVM is not used: where it is nested it can be present and still hang. Emulated, the
        # string instructions that ERMS and FSRM recommend move one byte at a time.
        arguments = ["-accel", "tcg,thread=multi", "-cpu", "max,la57=off,erms=off,fsrm=off"]
        arguments += ["-machine", "q35,kernel-irqchip=split,sata=off,smbus=off,i8042=off"]
        arguments += ["-smp", str(self.cpus), "-m", str(self.memory_mib)]
        if self.shared_memory:
            backend = f"memory-backend-memfd,id=ram,size={self.memory_mib}M,share=on"
            arguments += ["-object", backend, "-machine", "memory-backend=ram"]
        if self.iommu:
            arguments += ["-device", "intel-iommu,intremap=on,aw-bits=48"]
        for index in range(len(self.drives) + self.spare_ports):
            arguments += self._port(index)
        for index in range(len(self.drives)):
            arguments += self._drive(index)
        return [*arguments, *self.qemu_arguments]

    def drive_device(self, index):
        """The controller, as -device and the monitor's device_add take it."""
        drive = self.drives[index]
        medium = "" if drive.namespaces else f"drive={self.drive_node(index)}"
        identity = f"nvme,id=nvme{index},bus=port{index},serial=drive{index}"
        return ",".join(filter(None, (identity, medium, drive.options)))

    def _port(self, index):
        slot = f"addr={0x10 + index // 8:x}.{index % 8},multifunction=on"
        # There is not enough I/O port space for a window on each of many ports.
        port = f"pcie-root-port,id=port{index},chassis={index + 1},io-reserve=0,{slot}"
        return ["-device", port]

    def _drive(self, index):
        drive = self.drives[index]
        arguments = ["-device", self.drive_device(index)]
        for nsid in drive.nsids:
            arguments += ["-blockdev", json.dumps(self._medium(index, nsid))]
        for nsid, options in enumerate(drive.namespaces, 1):
            node = self.drive_node(index, nsid)
            arguments += ["-device", f"nvme-ns,bus=nvme{index},nsid={nsid},drive={node},{options}"]
        return arguments

    def _medium(self, index, nsid):
        file = {"driver": "file", "filename": self.drive_image(index, nsid)}
        if (sector := self.drives[index].bad_sector) is not None:
            rules = [{"event": event, "sector": sector} for event in ("read_aio", "write_aio")]
            file = {"driver": "blkdebug", "image": file, "inject-error": rules}
        name = self.drive_node(index, nsid)
        return {"driver": "raw", "node-name": name, "discard": "unmap", "file": file}
