"""What the two targets serve. The hosts use the near one, which is itself a host of the far one.

A bdev has one kind of front end. So protocols meet on the same blocks through several bdevs on one
file, or on one namespace of the far target.
"""

import os
import uuid
from dataclasses import dataclass, field

from .doors import BlkDoor, IscsiDoor, NvmeDoor, ScsiDoor
from .model import Disk

DISK_BYTES = 512 << 10
PATIENCE_MS = 120_000  # Our host's time-outs must not depend on the machine's speed.
NO_DELAY = {f"{which}_{op}_latency": 0 for which in ("avg", "p99") for op in ("read", "write")}


@dataclass(eq=False)
class Unit:
    """A namespace, LUN or vhost disk."""

    disk: Disk
    bdev: str
    door: object
    number: int


@dataclass(eq=False)
class Stack:
    """A base bdev of the near target. What is stacked on it goes and returns with it."""

    name: str
    kind: str
    params: dict
    units: list = field(default_factory=list)
    delay: str | None = None
    error: str | None = None

    def create(self, daemon):
        method = (
            "bdev_nvme_attach_controller" if self.kind == "nvme" else f"bdev_{self.kind}_create"
        )
        daemon.rpc(method, name=self.name, **self.params)
        daemon.rpc("bdev_wait_for_examine")

    def delete(self, daemon):
        method = (
            "bdev_nvme_detach_controller" if self.kind == "nvme" else f"bdev_{self.kind}_delete"
        )
        daemon.rpc(method, name=self.name)


@dataclass(eq=False)
class File:
    disk: Disk
    path: str
    openers: list = field(default_factory=list)  # The daemon, kind and name of each bdev on it.


def _identity(name):
    return str(uuid.uuid5(uuid.NAMESPACE_URL, name))


class Layout:
    """`sabotage` names a fault for the test plugin to plant under one namespace."""

    def __init__(self, near, far, directory, sabotage=None):
        self.near = near
        self.far = far
        self._directory = directory
        self.stacks = []
        self.files = []
        self.disks = []
        self.ram_disks = {near: [], far: []}
        self.far_exports = {}
        # Few buffers, so that commands wait for them.
        near.rpc("nvmf_create_transport", trtype="TCP", num_shared_buffers=16)
        near.rpc(
            "bdev_nvme_set_options",
            timeout_us=1000 * PATIENCE_MS,
            keep_alive_timeout_ms=PATIENCE_MS,
            tcp_connect_timeout_ms=PATIENCE_MS,
        )
        self.nvme = NvmeDoor(near)
        self.iscsi = IscsiDoor(near)
        self.scsi = ScsiDoor(near)
        self.doors = [self.nvme, self.iscsi, self.scsi]
        self._add_partitions()
        self._add_slow_ram(sabotage)
        self._add_file("plain", 512, ("aio", "uring", "aio"), faulty=False)
        self._add_file("faulty", 4096, ("uring", "aio", "uring"), faulty=True)
        self._add_far_disks()
        for door in self.doors:
            door.create()

    @property
    def units(self):
        return [unit for stack in self.stacks for unit in stack.units]

    def _disk(self, name, block_size, may_tear=False):
        self.disks.append(Disk(name, block_size, DISK_BYTES // block_size, may_tear))
        return self.disks[-1]

    def _file(self, name, block_size):
        path = self._directory / name
        path.touch()
        os.truncate(path, DISK_BYTES)
        self.files.append(File(self._disk(name, block_size, may_tear=True), str(path)))
        return self.files[-1]

    def _stack(self, name, kind, **params):
        if kind != "nvme":
            params["uuid"] = _identity(name)
        self.stacks.append(Stack(name, kind, params))
        self.stacks[-1].create(self.near)
        return self.stacks[-1]

    def _make_faulty(self, stack):
        stack.delay = f"Slow{stack.name}"
        stack.error = f"EE_{stack.delay}"
        self.near.rpc("bdev_delay_create", base_bdev_name=stack.name, name=stack.delay, **NO_DELAY)
        self.near.rpc("bdev_error_create", base_name=stack.delay)
        return stack.error

    def _serve(self, stack, disk, bdev, door):
        doors = [door]
        if door is self.scsi:  # The two kinds of vhost controller can share a bdev.
            doors.append(BlkDoor(self.near, f"blk{len(door.units)}"))
            self.doors.append(doors[-1])
        for each in doors:
            each.units.append(Unit(disk, bdev, each, each.FIRST_NUMBER + len(each.units)))
            stack.units.append(each.units[-1])

    def _add_partitions(self):
        stack = self._stack("Ram", "malloc", block_size=512, num_blocks=3 * DISK_BYTES // 512)
        names = self.near.rpc("bdev_split_create", base_bdev="Ram", split_count=3)
        for name, door in zip(names, self.doors[:3], strict=True):
            self.ram_disks[self.near].append(self._disk(name, 512))
            self._serve(stack, self.disks[-1], name, door)

    def _add_slow_ram(self, sabotage):
        stack = self._stack("Big", "malloc", block_size=4096, num_blocks=DISK_BYTES // 4096)
        top = self._make_faulty(stack)
        if sabotage:
            top = self.near.rpc("chaos_sabotage", base=top, fault=sabotage)
        self.ram_disks[self.near].append(self._disk("Big", 4096))
        self._serve(stack, self.disks[-1], top, self.nvme)

    def _add_file(self, name, block_size, kinds, faulty):
        file = self._file(name, block_size)
        for kind, door in zip(kinds, self.doors[:3], strict=True):
            bdev = f"{name}_{door.name}"
            stack = self._stack(bdev, kind, filename=file.path, block_size=block_size)
            file.openers.append((self.near, kind, bdev))
            self._serve(stack, file.disk, self._make_faulty(stack) if faulty else bdev, door)

    def _add_far_disks(self):
        file = self._file("far_file", 4096)
        file.openers.append((self.far, "aio", "far_file"))
        self.far.rpc("bdev_aio_create", name="far_file", filename=file.path, block_size=4096)
        self._attach(file.disk, [self.nvme, self.scsi])
        ram = self._disk("far_ram", 512)
        self.ram_disks[self.far].append(ram)
        self.far.rpc(
            "bdev_malloc_create", name="far_ram", block_size=512, num_blocks=ram.block_count
        )
        self._attach(ram, [self.nvme, self.iscsi])

    def _attach(self, disk, doors):
        nqn = f"nqn.2016-06.io.keelway:{disk.name}"
        export = self.far.export(disk.name, nqn=nqn)
        self.far_exports[disk] = export
        for door in doors:
            name = f"{disk.name}_{door.name}"
            digests = door is self.nvme
            stack = self._stack(
                name,
                "nvme",
                **export.listen_address,
                subnqn=nqn,
                hostnqn=f"nqn.2016-06.io.keelway:{name}",
                hdgst=digests,
                ddgst=digests,
            )
            self._serve(stack, disk, f"{name}n1", door)
