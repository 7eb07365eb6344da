"""Shares out the cores, keeps the targets, and makes one run of one side."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

from . import disks, hardware, hosts, idle, interrupts, iscsi, limits, upgrade, vhost
from .kernel import KernelTarget
from .model import ISCSI, KIB, BenchError, Load, Metrics, NotRunError, Point, Side
from .network import Link, veth_pair
from .processes import Machine, temporary_folder
from .settings import Host, Settings
from .targets import Export, RpcTarget, Target, TargetSpec

FILL = Load("write", 128 * KIB, depth=8)


class Rig:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.notes: set[str] = set()  # What the method should say about this run.
        self.warnings: set[str] = set()  # What was unfair in the runs since it was last cleared.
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
        if shared := set(taken) & set(settings.cores):
            raise BenchError(f"core {min(shared)} is given to both the target and the local host")
        spare = [core for core in allowed if core not in taken]
        lower, upper = hardware.halves(hardware.physical_cores(spare))
        self.cores = settings.cores or (upper if local and not taken else tuple(spare))
        rest = tuple(core for core in (*lower, *upper) if core not in self.cores)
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
            for spec in list(self._targets):
                if spec.guests or spec.transport == ISCSI or len(spec.cores) != keep_cores:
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
            device = disks.check_device(self.settings.device, point.load)
            # Any host could write to it, and a Linux host may assemble arrays on it unasked.
            if side.target == "kernel" and not device.disposable:
                raise NotRunError(
                    f"the kernel's target cannot export read-only, and {device.path} is not "
                    "marked disposable"
                )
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
        self._require_host(point, side)

    def _require_host(self, point: Point, side: Side) -> None:
        if point.guests:
            vhost.require(self.here, point.load)
        elif side.host != "idle":
            for machine in self._machines_for(side):
                hosts.require(side.host, machine, point.load, side.transport)

    def _start(self, spec: TargetSpec, stack: contextlib.ExitStack) -> Target:
        if spec.kind == "kernel":
            return KernelTarget(spec, self.settings, stack)
        if spec.transport == ISCSI:
            return iscsi.IscsiTarget(spec, self.settings, stack, self.here)
        kind = vhost.VhostTarget if spec.guests else RpcTarget
        return kind(spec, self.settings, stack, self.here)

    def _note_hugepages(self, program: str, shortfall: str | None) -> None:
        if shortfall:
            self.warnings.add(
                f"SPDK's {program} ran without hugepages, which favours Keelway: {shortfall}."
            )
        else:
            self.notes.add(f"SPDK's {program} had hugepages, except where a point says otherwise.")

    def _check_fairness(self, target: RpcTarget, disk: str) -> None:
        if not self.settings.spdk:
            return
        if target.spec.kind == "spdk":
            self._note_hugepages("target", target.hugepage_shortfall)
            for fault in hardware.spdk_build_faults(self.settings.spdk):
                self.warnings.add(f"SPDK was configured {fault}, which favours Keelway.")
        elif disk == "ram" and hardware.reserves_hugepages():
            huge_kib = target.status_kib("HugetlbPages")
            if huge_kib < target.ram_mib * KIB:
                self.warnings.add("Keelway's RAM disk got none of the reserved hugepages.")

    def _host_has_hugepages(self, side: Side, machine: Machine) -> bool:
        if not side.host.startswith("spdk"):
            return False
        shortfall = hardware.hugepage_shortfall(machine, hosts.SPDK_HOST_MIB)
        self._note_hugepages("host", shortfall)
        return not shortfall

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
            self._local_file = temporary_folder(self._stack, self.settings.directory) / "local.img"
        return disks.make_file(self._local_file, self.settings.disk_mib)

    def _fill(self, export: Export, side: Side) -> None:
        """Untouched memory would all read from one page of zeros."""
        machine = replace(
            self.here, cores=self.here.cores or self.cores, namespace=self._link(side).host
        )
        if side.transport == ISCSI:
            job = hosts.Job(machine, FILL, 1, 0, self.cores, export)
            self._fill_with_fio(replace(job, hugepages=self._host_has_hugepages(side, machine)))
            return
        count = max(1, self.settings.disk_mib * KIB * KIB // FILL.size)
        job = hosts.Job(machine, FILL, 600, 0, self.cores, export)
        with hosts.HOSTS["perf"](job) as (command, parse):
            hosts.execute("nvme_perf", [([*command, "-d", str(count)], parse)], job.seconds)

    def _fill_with_fio(self, job: hosts.Job) -> None:
        while job.seconds <= vhost.LONGEST_FILL_S:
            with hosts.HOSTS["spdk-fio"](job) as prepared:
                rate = hosts.execute("fio", [prepared], job.seconds)["mib_per_s"]
            if rate * job.seconds >= self.settings.disk_mib:
                return
            job = replace(job, seconds=2 * job.seconds)
        raise BenchError(f"the RAM disk was not full after {vhost.LONGEST_FILL_S} s")

    def measure(self, point: Point, side: Side, tuned: bool = False) -> Metrics:
        interrupts.check()
        device = self._prepare_device(point.load) if point.disk == "device" else None
        if not side.target:
            path = (device or self._file()) if side.host == "local" else None
            return self._load(point, side, None, None, path)
        cores = self.cores[: point.target_cores]
        spec = TargetSpec(side.target, side.transport, cores, self._link(side), tuned)
        if point.guests:
            return self._measure_guests(point, replace(spec, guests=point.guests))
        if side.host == "idle":
            # A target that has run before would reuse the memory of its old connections.
            # SPDK takes its hugepages at the start, so what it allocates there would not show.
            spec = replace(spec, hugepages=False)
            with contextlib.ExitStack() as stack:
                fresh = RpcTarget(spec, self.settings, stack, self.here)
                with fresh.serving(point.disk) as export:
                    return idle.kib_per_connection(fresh, export, point.load.connections)
        if point.limit or point.is_upgrade:
            job = hosts.Job(self.machines[0], point.load, self.settings.seconds, 0, self.cores)
            with contextlib.ExitStack() as stack:
                fresh = RpcTarget(spec, self.settings, stack, self.here)
                if point.is_upgrade:
                    return upgrade.measure(fresh, job, point, side)
                return limits.measure(
                    fresh, job, point, side, lambda to: self._load(point, side, fresh, to, None)
                )
        target = self._target(spec)
        with target.serving(point.disk) as export:
            if point.disk == "ram" and isinstance(target, RpcTarget) and not target.filled:
                self._fill(export, side)
                target.filled = True
            if isinstance(target, RpcTarget):
                self._check_fairness(target, point.disk)
            return self._load(point, side, target, export, None)

    def _measure_guests(self, point: Point, spec: TargetSpec) -> Metrics:
        target = self._target(spec)
        assert isinstance(target, vhost.VhostTarget)
        vhost.require(self.here, point.load)  # The targets may have taken the hugepages.
        seconds = hosts.duration("bdevperf", self.settings.seconds)
        job = hosts.Job(self.here, point.load, seconds, self.settings.warmup, self.cores)
        with target.awake():
            metrics = vhost.measure(target, job)
        self._check_fairness(target, point.disk)
        return metrics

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
            jobs = [
                replace(job, hugepages=self._host_has_hugepages(side, job.machine)) for job in jobs
            ]
            prepared = [stack.enter_context(hosts.HOSTS[side.host](job)) for job in jobs]
            before = target.times() if target else (0, 0)
            metrics = hosts.execute(side.host, prepared, seconds + warmup)
            after = target.times() if target else (0, 0)
        if target:
            metrics |= target.costs(before, after, seconds + warmup, metrics["iops"])
        return metrics
