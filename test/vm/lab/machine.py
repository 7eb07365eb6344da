"""The hardware of a guest, as QEMU's arguments."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    """Tests that ask for equal machines share a boot. QEMU runs in the guest's `shared` folder."""

    cpus: int = 2
    memory_mib: int = 3072
    iommu: bool = False
    # Drive N is the device "nvmeN", with serial number "driveN", behind the root port "portN".
    nvme_drives: int = 0
    drive_mib: int = 64
    drive_options: str = ""
    # vhost-user needs it.
    shared_memory: bool = False
    qemu_arguments: tuple[str, ...] = ()
    kernel_arguments: tuple[str, ...] = ()

    def drive_image(self, index):
        return f"drive{index}.img"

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
        for index in range(self.nvme_drives):
            arguments += self._drive(index)
        return [*arguments, *self.qemu_arguments]

    def _drive(self, index):
        slot = f"addr={0x10 + index // 8:x}.{index % 8},multifunction=on"
        port = f"pcie-root-port,id=port{index},chassis={index + 1},{slot}"
        image = f"if=none,id=drive{index},format=raw,discard=unmap,file={self.drive_image(index)}"
        drive = f"nvme,id=nvme{index},bus=port{index},drive=drive{index},serial=drive{index}"
        options = f",{self.drive_options}" if self.drive_options else ""
        return ["-device", port, "-drive", image, "-device", drive + options]
