"""A made-up /sys, /proc and /dev, with as much of the kernel's behaviour as binding needs."""

import errno
import os
import shutil

from keelway.system import System, read

POOL = "sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages"


class FakeSystem(System):
    def __init__(self, root):
        super().__init__(root)
        self.changes = []
        self.privileged = True
        self.busy = set()
        self.rejected_by_vfio = set()
        self.most_hugepages = 512
        self.owners = {}
        self.put(POOL, "8")
        self.put("proc/self/mountinfo", "20 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw")

    def put(self, name, text=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")

    def link(self, name, target):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(self.root / target)

    def add_device(self, address, group, driver, kind="0x010802"):
        path = self.pci / "devices" / address
        self.put(path / "class", kind)
        self.put(path / "numa_node", "1")
        self.put(path / "driver_override", "(null)")
        if group is not None:
            self.link(f"sys/kernel/iommu_groups/{group}/devices/{address}", path)
            self.link(path / "iommu_group", f"sys/kernel/iommu_groups/{group}")
        if driver:
            self._attach(path, driver)
        return path

    def add_drive(self, address, index, group, multipath_head=None):
        """Has the controller nvme<index>, and one disk with one partition."""
        controller = self.add_device(address, group, "nvme") / f"nvme/nvme{index}"
        number = index if multipath_head is None else multipath_head
        disk = f"nvme{number}n1"
        entry = disk if multipath_head is None else f"nvme{number}c{index}n1"
        self.put(controller / entry / "nsid", "1")
        self.put(controller / "model", "Fast Disk   ")
        self.put(controller / "serial", f"S{index}")
        self.put(f"sys/block/{disk}/dev", f"259:{2 * number}")
        self.put(f"sys/block/{disk}/{disk}p1/dev", f"259:{2 * number + 1}")
        for node in (controller.name, disk, f"{disk}p1", f"ng{number}n1"):
            self.put(f"dev/{node}")

    def open_in_process(self, node):
        self.put("proc/77/comm", "holder")
        self.link("proc/77/fd/3", f"dev/{node}")

    def is_privileged(self):
        return self.privileged

    def load_module(self, name):
        self.changes.append(name)

    def give(self, node, uid):
        self.changes.append(node)
        self.owners[node.name] = uid

    def claim(self, node):
        if node.name in self.busy:
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        return super().claim(node)

    def write(self, path, text):
        self.changes.append(path)
        device = self.pci / "devices" / text
        if path.name == "unbind":
            (device / "driver").unlink()
            shutil.rmtree(device / "nvme", ignore_errors=True)
        elif path.name == "drivers_probe":
            driver = read(device / "driver_override").replace("(null)", "") or "nvme"
            if driver == "nvme" or text not in self.rejected_by_vfio:
                self._attach(device, driver)
        elif path.name == "nr_hugepages":
            super().write(path, str(min(int(text), self.most_hugepages)))
        else:
            super().write(path, text or "(null)")

    def _attach(self, device, driver):
        self.link(device / "driver", f"sys/bus/pci/drivers/{driver}")
        if driver == "vfio-pci":
            self.put(f"dev/vfio/{(device / 'iommu_group').readlink().name}")
