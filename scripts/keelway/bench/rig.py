"""Shares out the cores, keeps the targets, and makes one run of one side."""

import contextlib
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from . import disks, hosts, idle, interrupts
from .model import KIB, BenchError, Load, Metrics, NotRunError, Point, Side
from .network import Link, veth_pair
from .processes import Machine
from .settings import Host, Settings
from .targets import Export, KernelTarget, RpcTarget, Target, TargetSpec

FILL = Load("write", 128 * KIB, depth=8)


class Rig:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.notes: set[str] = set()  # What the method should say about this run.
        self._stack = contextlib.ExitStack()
        self._targets: dict[TargetSpec, Target] = {}
        self._links: dict[int | None, Link] = {None: Link(settings.address)}
        self._local_file: Path | None = None
        self._preconditioned = False

        allowed = sorted(os.sched_getaffinity(0))
        local = next((host for host in settings.hosts if not host.ssh), None)
        if missing := {*settings.cores, *(local.cores if local else ())} - set(allowed):
            raise BenchError(f"this machine has no core {min(missing)} to use")
        taken = local.cores if local else ()
        spare = [core for core in allowed if core not in taken]
        self.cores = settings.cores or tuple(
            spare[len(spare) // 2 :] if local and not taken else spare
        )
        rest = tuple(core for core in allowed if core not in self.cores)
        self.here = Machine(Host(), taken or rest, settings.build, settings.spdk)
        self.machines = [self._remote(host) if host.ssh else self.here for host in settings.hosts]

    def _remote(self, host: Host) -> Machine:
        spdk = Path(host.spdk) if host.spdk else self.settings.spdk
        machine = Machine(host, host.cores, Path(host.build or self.settings.build), spdk)
        return replace(machine, cores=host.cores or tuple(range(int(machine.run(["nproc"])))))

    def close(self) -> None:
        with self._stack:
            self.drop_targets()

    def drop_targets(self, keep_cores: int = 0) -> None:
        with contextlib.ExitStack() as closing:
            for spec in [spec for spec in self._targets if len(spec.cores) != keep_cores]:
                closing.push(self._targets.pop(spec).stack)

    def _machines_for(self, side: Side) -> list[Machine]:
        if side.host == "local":
            return [replace(self.here, cores=self.here.cores or self.cores)]
        if side.mtu or side.host == "ceiling":
            return [replace(self.here, namespace=self._link(side).host)]
        return self.machines

    def _link(self, side: Side) -> Link:
        if side.mtu and side.mtu not in self._links:
            self._links[side.mtu] = self._stack.enter_context(veth_pair(side.mtu))
        return self._links[side.mtu]

    def require(self, point: Point, side: Side) -> None:
        """Raises NotRunError if the side cannot run."""
        if point.target_cores > len(self.cores):
            raise NotRunError(
                f"it needs {point.target_cores} target cores, and there are {len(self.cores)}"
            )
        if point.disk == "device":
            disks.check_device(self.settings.device, point.load)
        if side.mtu and (side.transport != "tcp" or "kernel" in (side.host, side.target)):
            raise NotRunError("the veth pair carries only TCP between user-space programs")
        if side.target and side.transport == "rdma":
            if not any(Path("/sys/class/infiniband").glob("*")):
                raise NotRunError("this machine has no RDMA device")
            if self.settings.address.startswith("127."):
                raise NotRunError("RDMA needs the adapter's address in [target]")
        if side.target == "spdk" and not self.settings.spdk:
            raise NotRunError("it needs SPDK: give --spdk DIR")
        if side.target == "kernel":
            KernelTarget.require(side.transport, point.disk)
        if side.host != "idle":
            for machine in self._machines_for(side):
                hosts.require(side.host, machine, point.load, side.transport)

    def _start(self, spec: TargetSpec, stack: contextlib.ExitStack) -> Target:
        if spec.kind == "kernel":
            return KernelTarget(spec, self.settings, stack)
        target = RpcTarget(spec, self.settings, stack, self.here)
        if spec.kind == "spdk":
            self.notes.add(
                f"SPDK's target ran {'with' if target.hugepages else 'without'} hugepages."
            )
        return target

    def _target(self, spec: TargetSpec) -> Target:
        if spec not in self._targets:
            with contextlib.ExitStack() as on_failure:
                stack = on_failure.enter_context(contextlib.ExitStack())
                self._targets[spec] = self._start(spec, stack)
                on_failure.pop_all()
        return self._targets[spec]

    def _prepare_device(self, load: Load) -> Path:
        device = disks.check_device(self.settings.device, load)
        if device.precondition and not self._preconditioned:
            outcome = "reached" if disks.precondition(device) else "did not reach"
            self.notes.add(f"{device.path} was preconditioned, and {outcome} a steady state.")
            self._preconditioned = True
        return device.path

    def _file(self) -> Path:
        if not self._local_file:
            folder = tempfile.TemporaryDirectory(
                prefix="keelway-bench-", dir=self.settings.directory
            )
            self._local_file = Path(self._stack.enter_context(folder)) / "local.img"
        return disks.make_file(self._local_file, self.settings.disk_mib)

    def _fill(self, export: Export, side: Side) -> None:
        """Untouched memory would all read from one page of zeros."""
        machine = replace(
            self.here, cores=self.here.cores or self.cores, namespace=self._link(side).host
        )
        count = max(1, self.settings.disk_mib * KIB * KIB // FILL.size)
        job = hosts.Job(machine, FILL, 600, 0, self.cores, export)
        with hosts.HOSTS["perf"](job) as (command, parse):
            hosts.execute("nvme_perf", [([*command, "-d", str(count)], parse)], job.seconds)

    def measure(self, point: Point, side: Side, tuned: bool = False) -> Metrics:
        interrupts.check()
        device = self._prepare_device(point.load) if point.disk == "device" else None
        if not side.target:
            path = (device or self._file()) if side.host == "local" else None
            return self._load(point, side, None, None, path)
        cores = self.cores[: point.target_cores]
        spec = TargetSpec(side.target, side.transport, cores, self._link(side), tuned)
        if side.host == "idle":
            # A target that has run before would reuse the memory of its old connections.
            with contextlib.ExitStack() as stack:
                fresh = RpcTarget(spec, self.settings, stack, self.here)
                with fresh.serving(point.disk) as export:
                    return idle.kib_per_connection(fresh, export, point.load.connections)
        target = self._target(spec)
        with target.serving(point.disk) as export:
            if point.disk == "ram" and isinstance(target, RpcTarget) and not target.filled:
                self._fill(export, side)
                target.filled = True
            return self._load(point, side, target, export, None)

    def _load(
        self,
        point: Point,
        side: Side,
        target: Target | None,
        export: Export | None,
        path: Path | None,
    ) -> Metrics:
        seconds = hosts.duration(side.host, self.settings.seconds)
        warmup = self.settings.warmup
        with contextlib.ExitStack() as stack:
            jobs = [
                hosts.Job(machine, point.load, seconds, warmup, self.cores, export, path)
                for machine in self._machines_for(side)
            ]
            prepared = [stack.enter_context(hosts.HOSTS[side.host](job)) for job in jobs]
            before = target.times() if target else (0, 0)
            metrics = hosts.execute(side.host, prepared, seconds + warmup)
            after = target.times() if target else (0, 0)
        used, busy = ((b - a) / (seconds + warmup) for a, b in zip(before, after, strict=True))
        if isinstance(target, RpcTarget):
            # A target that spins also does so while the host starts and ends.
            used = min(used, point.target_cores)
        if used > 0:
            metrics["target_cores"] = used
            metrics["iops_per_core"] = metrics["iops"] / used
        if busy > 0:
            metrics["target_busy_us_per_io"] = busy / metrics["iops"] * 1e6
        return metrics
