"""A vhost-user target, and SPDK's bdevperf in the place of its guests."""

import contextlib
import math
import resource
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from keelway.client import Json
from keelway.system import read

from . import hardware, hosts, interrupts
from .model import KIB, MIB, BenchError, Guests, Load, Metrics, NotRunError
from .processes import (
    COMMAND_TIMEOUT_S,
    Command,
    Daemon,
    Machine,
    core_list,
    socket_folder,
    wait_until,
)
from .targets import BLOCK_SIZE, RpcTarget

HOST_MIB = 1024
FILL = Load("write", 128 * KIB, depth=2)
LONGEST_FILL_S = 64
# bdevperf keeps a queue for itself.
QUEUES = {"vq_count": 2, "vq_size": 512}


def _bdevperf(machine: Machine) -> Path:
    assert machine.spdk
    return machine.spdk / "build/examples/bdevperf"


def require(machine: Machine, load: Load) -> None:
    if not machine.spdk:
        raise NotRunError("it needs SPDK: give --spdk DIR")
    hosts.require_cores(machine, load)
    machine.require(_bdevperf(machine))
    machine.require(machine.spdk / "build/bin/vhost")
    if shortfall := hardware.hugepage_shortfall(machine, HOST_MIB):
        raise NotRunError(f"bdevperf can share only hugepages with a target, and {shortfall}")


class VhostTarget(RpcTarget):
    """Has a controller for each of its spec's guests."""

    SPDK_PROGRAM = "vhost"

    @property
    def guests(self) -> Guests:
        assert self.spec.guests
        return self.spec.guests

    @property
    def guest_mib(self) -> int:
        return max(1, self.settings.disk_mib // self.guests.count)

    @property
    def ram_mib(self) -> int:
        return self.guest_mib * self.guests.count

    @cached_property
    def _folder(self) -> Path:
        return socket_folder(self.stack)

    def _program(self, here: Machine) -> Command:
        # Each guest takes about ten descriptors in the target, and as many in bdevperf.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        return [*super()._program(here), "-S", self._folder, "--wait-for-rpc"]

    def _set_up(self) -> None:
        guests = self.guests
        if self.spec.kind == "spdk" and guests.count > 2:
            # Each of its controllers is a thread, whose caches would empty the buffer pools.
            caches = {"small_cache_size": 16, "large_cache_size": 2}
            self._rpc.call("accel_set_options", caches)
            self._rpc.call("bdev_set_options", {f"iobuf_{key}": n for key, n in caches.items()})
        self._rpc.framework_start_init()
        self._bdevs: list[str] = []
        blocks = guests.per_disk * self.guest_mib * MIB // BLOCK_SIZE
        for number in range(guests.count // guests.per_disk):
            disk = f"ram{number}"
            self._rpc.bdev_malloc_create(name=disk, num_blocks=blocks, block_size=BLOCK_SIZE)
            if guests.per_disk == 1:
                self._bdevs.append(disk)
            else:
                self._rpc.bdev_split_create(base_bdev=disk, split_count=guests.per_disk)
                self._bdevs += [f"{disk}p{part}" for part in range(guests.per_disk)]
        for bdev in self._bdevs:
            self._add_controller(bdev)

    def _add_controller(self, bdev: str) -> None:
        if self.guests.device_type == "blk":
            self._rpc.call("vhost_create_blk_controller", {"ctrlr": bdev, "dev_name": bdev})
            return
        self._rpc.call("vhost_create_scsi_controller", {"ctrlr": bdev})
        target = {"ctrlr": bdev, "scsi_target_num": 0, "bdev_name": bdev}
        self._rpc.call("vhost_scsi_controller_add_target", target)

    @property
    def sockets(self) -> list[Path]:
        return [self._folder / bdev for bdev in self._bdevs]

    def await_unmapping(self, name: str) -> None:
        """Stopped any sooner, it would keep the hugepages of a host that has gone."""
        maps = Path(f"/proc/{self._process.pid}/maps")
        wait_until(
            lambda: name not in read(maps), "the target kept the memory of guests that had gone"
        )

    def apply_limits(self) -> None:
        for bdev in self._bdevs if self.guests.iops_limit else ():
            self._rpc.bdev_set_qos_limit(name=bdev, rw_ios_per_sec=self.guests.iops_limit)


def _remove_hugepage_files(prefix: str) -> None:
    """With -g, bdevperf's file would outlive it, and keep its pages."""
    for _, folder, kind, *_ in map(str.split, read(Path("/proc/mounts")).splitlines()):
        if kind == "hugetlbfs":
            for path in Path(folder).glob(f"{prefix}*"):
                path.unlink()


@contextlib.contextmanager
def _connected(target: VhostTarget, job: hosts.Job) -> Iterator[Daemon]:
    load = job.load
    # -g puts its memory in one file, and -E gives each core one thread for all its guests.
    command: list[str | Path] = [_bdevperf(job.machine), "-z", "-g", "-E", "-s", str(HOST_MIB)]
    command += ["--no-pci", "--disable-cpumask-locks", "-m", f"[{core_list(job.cores)}]"]
    command += ["-q", str(load.depth), "-o", str(load.size), "-w", load.pattern, "-t", "1"]
    command += ["-M", str(load.read_percent)] if load.pattern.endswith("rw") else []
    with contextlib.ExitStack() as stack:
        timeout_s = job.seconds + job.warmup + COMMAND_TIMEOUT_S
        host = Daemon("bdevperf", command, stack, timeout_s)
        memory_files = f"spdk_pid{host.process.pid}map_"
        stack.callback(_remove_hugepage_files, memory_files)
        with host.explaining():
            host.rpc.framework_wait_init()
            for number, path in enumerate(target.sockets):
                device = {"name": f"guest{number}_", "dev_type": target.guests.device_type}
                address = {"trtype": "user", "traddr": str(path)}
                host.rpc.call("bdev_virtio_attach_controller", device | address | QUEUES)
            yield host
    target.await_unmapping(memory_files)


def _run(host: Daemon, seconds: float, count: int) -> list[Json]:
    """Each guest's results."""
    with interrupts.allowed():
        results = host.rpc.call("perform_tests", {"time_in_sec": math.ceil(seconds)})["results"]
    served = [each for each in results if each["iops"] > 0 and not each["io_failed"]]
    if len(served) != count:
        raise BenchError(f"only {len(served)} of {count} guests were served without an error")
    return served


def _fill(target: VhostTarget, job: hosts.Job) -> None:
    """Untouched memory would all read from one page of zeros."""
    seconds = 1
    with _connected(target, replace(job, load=FILL, seconds=LONGEST_FILL_S)) as host:
        while seconds <= LONGEST_FILL_S:
            results = _run(host, seconds, target.guests.count)
            if all(each["mibps"] * each["runtime"] >= target.guest_mib for each in results):
                return
            seconds *= 2
    raise BenchError(f"the RAM disks were not full after {LONGEST_FILL_S} s")


def measure(target: VhostTarget, job: hosts.Job) -> Metrics:
    guests = target.guests
    if not target.filled:
        _fill(target, job)
        target.apply_limits()
        target.filled = True
    with _connected(target, job) as host:
        if job.warmup:
            _run(host, job.warmup, guests.count)
        before = target.times()
        results = _run(host, job.seconds, guests.count)
        after = target.times()
    metrics = hosts.combine(
        [
            {"iops": each["iops"], "mib_per_s": each["mibps"], "mean_us": each["avg_latency_us"]}
            for each in results
        ]
    )
    rates = [each["iops"] for each in results]
    if guests.iops_limit:
        metrics["off_limit_percent"] = 100 * max(abs(r / guests.iops_limit - 1) for r in rates)
    elif guests.count > 1:
        metrics["slowest_guest_percent"] = 100 * min(rates) * guests.count / metrics["iops"]
    return metrics | target.costs(before, after, job.seconds, metrics["iops"])
