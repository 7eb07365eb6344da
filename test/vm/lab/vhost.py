"""vhost-user devices in a guest, and the daemon outside it that serves them."""

import collections
import contextlib
import itertools
import os
import re
from pathlib import Path

from harness import Target, wait_until

from .guest import TIMEOUT_S
from .image import LabError
from .machine import Machine

MACHINE = Machine(
    shared_memory=True,
    qemu_arguments=("-m", "slots=1,maxmem=4G"),
    spare_ports=3,
    # Processes get such memory before any other.
    kernel_arguments=("memhp_default_state=online_movable",),
)
DRIVERS = ("virtio_blk", "virtio_scsi", "sd_mod")
_numbers = itertools.count()


class OuterTarget(Target):
    """Has its vhost sockets in `folder`. `env` is from sanitizers.environment()."""

    def __init__(self, folder, *args, env):
        self.folder = folder
        super().__init__("-S", folder, *args, cpumask="0x3", env=os.environ | env)

    def add_blk(self, name, bdev, **options):
        self.rpc("vhost_create_blk_controller", ctrlr=name, dev_name=bdev, **options)
        return self.folder / name

    def add_scsi(self, name, *bdevs):
        self.rpc("vhost_create_scsi_controller", ctrlr=name)
        for number, bdev in enumerate(bdevs):
            self.add_scsi_target(name, number, bdev)
        return self.folder / name

    def add_scsi_target(self, name, number, bdev):
        target = {"scsi_target_num": number, "bdev_name": bdev}
        self.rpc("vhost_scsi_controller_add_target", ctrlr=name, **target)

    def sessions(self):
        return [each for ctrlr in self.rpc("vhost_get_controllers") for each in ctrlr["sessions"]]

    def writes(self, bdev):
        return self.rpc("bdev_get_iostat", name=bdev)["bdevs"][0]["num_write_ops"]

    def resident_kib(self, path):
        """For each of its mappings of this file."""
        text = Path(f"/proc/{self.pid}/smaps").read_text()
        found = re.findall(rf"{re.escape(str(path))}$.*?^Rss: +(\d+)", text, re.S | re.M)
        return [int(kib) for kib in found]

    def holdings(self):
        """The kinds of its descriptors, and the shared memory that it has mapped."""
        found = re.findall(r" rw-s .*? (/.*)", Path(f"/proc/{self.pid}/maps").read_text())
        for path in Path(f"/proc/{self.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                found.append(re.sub(r"\[\d+\]", "", str(path.readlink())))
        return collections.Counter(found)

    def idle_holdings(self):
        """With what each reactor makes for its first guest, and keeps to send interrupts with."""
        return self.holdings() + collections.Counter({"/[aio] (deleted)": 2, "/dev/null": 2})

    def await_no_more_than(self, earlier):
        with contextlib.suppress(AssertionError):
            wait_until(lambda: self.holdings() <= earlier)
        left = self.holdings() - earlier
        assert not left, f"nvmf_tgt still holds {dict(left)}"


def _children(guest, folder, prefix=""):
    with contextlib.suppress(FileNotFoundError):
        return [f"{folder}/{name}" for name in guest.listdir(folder) if re.match(prefix, name)]
    return []


class Device:
    """A virtio device, as the guest's kernel shows it."""

    def __init__(self, guest, address):
        self._guest = guest
        self._address = address

    def _find(self, *prefixes):
        found = [f"/sys/bus/pci/devices/{self._address}"]
        for prefix in prefixes:
            found = [path for each in found for path in _children(self._guest, each, prefix)]
        return [Path(path).name for path in found]

    def _disks(self, scsi_target):
        if scsi_target is None:
            return self._find("virtio", "block", "")
        target = (rf"target\d+:0:{scsi_target}$", r"\d+:")
        return self._find("virtio", "host", *target, "block", "")

    def has_disk(self, scsi_target=None):
        return bool(self._disks(scsi_target))

    def disk(self, scsi_target=None):
        """Waits until it can be opened, and returns its name."""

        def ready():
            names = self._disks(scsi_target)
            # The kernel makes this link last of all.
            return names and _children(self._guest, f"/sys/block/{names[0]}", "bdi") and names[0]

        return wait_until(ready, TIMEOUT_S, f"a disk on {self._address}")

    def reset(self):
        """Its driver lets go of it, and starts it afresh."""
        for action in ("unbind", "bind"):
            self._guest.write(f"/sys/bus/pci/drivers/virtio-pci/{action}", self._address)


class Ports:
    """Plugs devices into MACHINE, so that tests with daemons of their own can share a boot."""

    def __init__(self, guest):
        self._guest = guest
        self._plugged = []
        if not set(DRIVERS) <= set(guest.listdir("/sys/module")):
            guest.run(["modprobe", "-a", *DRIVERS])

    def plug(self, kind, socket):
        name = f"vhost{next(_numbers)}"
        port = len(self._plugged)
        reconnect = ",reconnect=1" if kind == "blk" else ""
        self._guest.monitor(f"chardev-add socket,id={name},path={socket}{reconnect}")
        wait_until(lambda: self._is_connected(name), what=f"QEMU to connect to {socket}")
        driver = f"vhost-user-{kind}-pci"
        self._guest.qmp("device_add", driver=driver, id=name, chardev=name, bus=f"port{port}")
        self._plugged.append(name)
        return Device(self._guest, f"0000:{port + 1:02x}:00.0")

    def _is_connected(self, name):
        (chardev,) = (each for each in self._guest.qmp("query-chardev") if each["label"] == name)
        return not chardev["filename"].startswith("disconnected")

    def _is_released(self, name):
        with contextlib.suppress(LabError):
            return self._guest.qmp("chardev-remove", id=name) == {}
        return False

    def unplug_all(self):
        for name in self._plugged:
            self._guest.qmp("device_del", id=name)
        while self._plugged:
            wait_until(lambda: self._is_released(self._plugged[-1]), TIMEOUT_S, "the unplugging")
            self._plugged.pop()
