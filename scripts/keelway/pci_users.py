"""Finds what is using a drive."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from .pci_device import Device
from .system import Identity, System, identity, read
from .text import printable


def _open_devices(system: System) -> Iterator[tuple[Path, str]]:
    for process in system.proc.glob("[0-9]*"):
        # Processes end, and only root sees all of them.
        with contextlib.suppress(OSError):
            user = f"is open in process {process.name} ({read(process / 'comm')})"
            for descriptor in (process / "fd").iterdir():
                with contextlib.suppress(OSError):
                    # A look at any other file could hang on a dead file server.
                    if "/dev/" in os.readlink(descriptor):
                        yield descriptor, user


def _kernel_users(system: System) -> Iterator[tuple[str, str]]:
    for line in read(system.proc / "swaps").splitlines()[1:]:
        yield line.split()[0], "is swap space"
    # These two open a disk without claiming it, and without a process.
    for backing in system.sys.glob("block/loop*/loop/backing_file"):
        yield read(backing), f"is behind {backing.parents[1].name}"
    for pattern in ("*/namespaces/*", "*/passthru"):
        for export in system.sys.glob(f"kernel/config/nvmet/subsystems/{pattern}"):
            if read(export / "enable") == "1":
                yield read(export / "device_path"), "is exported by the kernel's NVMe target"


class Users:
    """One look at the machine's mounts, processes and kernel users."""

    def __init__(self, system: System) -> None:
        self._by_node: dict[Identity | None, set[str]] = defaultdict(set)
        self._by_number: dict[str, set[str]] = defaultdict(set)
        named = list(_kernel_users(system))
        for line in read(system.proc / "self/mountinfo").split("\n"):
            if fields := line.split():
                user = f"is mounted on {fields[4]}"
                self._by_number[fields[2]].add(user)
                # Btrfs shows a device number of its own.
                named.append((line.partition(" - ")[2].split(" ")[1], user))
        for name, user in named:
            if name.startswith("/dev/"):
                self._by_node[identity(system.root / name[1:])].add(user)
        for descriptor, user in _open_devices(system):
            self._by_node[identity(descriptor)].add(user)
        self._by_node.pop(None, None)

    def of(self, device: Device) -> list[str]:
        found = set()
        for node in device.nodes():
            name = node.relative_to(device.system.dev)
            found |= {f"{name} {user}" for user in self._by_node.get(identity(node), ())}
        for block in device.block_devices():
            mounts = self._by_number.get(read(block / "dev"), ())
            found |= {f"{block.name} {user}" for user in mounts}
            for holder in block.glob("holders/*"):
                found.add(f"{block.name} is held by {read(holder / 'dm/name') or holder.name}")
        if int(read(device.path / "sriov_numvfs") or 0):
            found.add("it has virtual functions")
        return sorted(map(printable, found))
