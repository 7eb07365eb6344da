"""The targets. Each lives from run to run, and exports a disk when it is first asked for."""

import contextlib
import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from keelway.system import read

from . import hardware
from .disks import make_file
from .model import KIB, MIB, TARGET_NAMES, Guests, Metrics, NotRunError
from .network import Link
from .processes import Command, Daemon, Machine, core_list, free_port, temporary_folder
from .settings import Settings

BLOCK_SIZE = 512
LIMITED = "limited"
SPDK_OVERHEAD_MIB = 1024
SPDK_TUNED = {"zcopy": True, "in_capsule_data_size": 16 * KIB}

Times = tuple[float, float]


@dataclass(frozen=True)
class Export:
    transport: str
    address: str
    port: int
    nqn: str  # Or the name of an iSCSI node.

    @property
    def url_host(self) -> str:
        return f"[{self.address}]" if ":" in self.address else self.address

    @property
    def fields(self) -> dict[str, str]:
        return {
            "trtype": self.transport.upper(),
            "adrfam": "IPv6" if ":" in self.address else "IPv4",
            "traddr": self.address,
            "trsvcid": str(self.port),
        }


@dataclass(frozen=True)
class TargetSpec:
    kind: str
    transport: str
    cores: tuple[int, ...]
    link: Link
    tuned: bool = False
    hugepages: bool = True  # Whether SPDK may take them.
    guests: Guests | None = None


class Target(ABC):
    def __init__(self, spec: TargetSpec, settings: Settings, stack: contextlib.ExitStack) -> None:
        self.spec = spec
        self.settings = settings
        self.stack = stack
        self.hugepage_shortfall: str | None = None
        self.filled = False
        self._exports: dict[str, Export] = {}
        self.folder = temporary_folder(stack, settings.directory)

    @contextlib.contextmanager
    def serving(self, disk: str) -> Iterator[Export]:
        """The user's device is let go after each run, since the other side needs it too."""
        with self.awake(), contextlib.ExitStack() as for_this_run:
            if disk == "device":
                yield self._export(disk, for_this_run)
                return
            if disk not in self._exports:
                self._exports[disk] = self._export(disk, self.stack)
            yield self._exports[disk]

    def new_export(self) -> Export:
        port = free_port()
        nqn = f"nqn.2016-06.io.spdk:bench-{os.getpid()}-{port}"
        return Export(self.spec.transport, self.spec.link.address, port, nqn)

    def _export(self, disk: str, undo: contextlib.ExitStack) -> Export:
        export = self.new_export()
        self.add(disk, export, undo)
        return export

    def file_for(self, disk: str) -> Path:
        if disk == "device":
            assert self.settings.device
            return self.settings.device.path
        return make_file(self.folder / f"{disk}.img", self.settings.disk_mib)

    def awake(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @abstractmethod
    def add(self, disk: str, export: Export, undo: contextlib.ExitStack) -> None: ...

    @abstractmethod
    def times(self) -> Times:
        """Seconds so far: on a processor, and of those, doing work."""

    def costs(self, before: Times, after: Times, seconds: float, iops: float) -> Metrics:
        used, busy = ((b - a) / seconds for a, b in zip(before, after, strict=True))
        if self.spec.kind != "kernel":
            # A target that spins also does so while the host starts and ends.
            used = min(used, len(self.spec.cores))
        metrics = {"target_cores": used, "iops_per_core": iops / used} if used > 0 else {}
        return metrics | ({"target_busy_us_per_io": busy / iops * 1e6} if busy > 0 else {})


class RpcTarget(Target):
    """Keelway's or SPDK's nvmf_tgt. It is stopped between runs, since SPDK's spins when idle."""

    SPDK_PROGRAM = "nvmf_tgt"

    def __init__(
        self, spec: TargetSpec, settings: Settings, stack: contextlib.ExitStack, here: Machine
    ) -> None:
        super().__init__(spec, settings, stack)
        command = [*spec.link.target, *self._program(here), "-m", f"[{core_list(spec.cores)}]"]
        self._daemon = Daemon(f"{TARGET_NAMES[spec.kind]}'s target", command, stack)
        self._process = self._daemon.process
        self._rpc = self._daemon.rpc
        with self.awake():
            self._set_up()

    def _set_up(self) -> None:
        self._rpc.framework_wait_init()
        options = SPDK_TUNED if self.spec.tuned else {}
        self._rpc.nvmf_create_transport(trtype=self.spec.transport.upper(), **options)

    def _program(self, here: Machine) -> Command:
        if self.spec.kind == "keelway":
            return [self.settings.build / "app/nvmf_tgt"]
        assert self.settings.spdk
        mib = self.settings.disk_mib + SPDK_OVERHEAD_MIB
        self.hugepage_shortfall = hardware.hugepage_shortfall(here, mib)
        memory = ["--no-huge"] if self.hugepage_shortfall or not self.spec.hugepages else []
        flags = [*memory, "-s", str(mib), "--no-pci", "--disable-cpumask-locks"]
        return [self.settings.spdk / "build/bin" / self.SPDK_PROGRAM, *flags]

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        self._process.send_signal(signal.SIGCONT)
        try:
            with self._daemon.explaining():
                yield
        finally:
            self._process.send_signal(signal.SIGSTOP)

    def add(self, disk: str, export: Export, undo: contextlib.ExitStack) -> None:
        self._create_bdev(disk)
        if disk == "device":
            undo.callback(self._rpc.bdev_aio_delete, name=disk)
        self._publish(disk, export, undo if disk == "device" else None)

    def _publish(self, disk: str, export: Export, undo: contextlib.ExitStack | None) -> None:
        self._rpc.nvmf_create_subsystem(nqn=export.nqn, allow_any_host=True)
        if undo:
            undo.callback(self._rpc.nvmf_delete_subsystem, nqn=export.nqn)
        self._rpc.nvmf_subsystem_add_ns(nqn=export.nqn, namespace={"bdev_name": disk})
        self._rpc.nvmf_subsystem_add_listener(nqn=export.nqn, listen_address=export.fields)

    def export_limited(self, count: int, iops: int) -> Export:
        export = self.new_export()
        self._rpc.nvmf_create_subsystem(nqn=export.nqn, allow_any_host=True)
        for name in (f"{LIMITED}{number}" for number in range(count)):
            self._rpc.bdev_null_create(name=name, num_blocks=MIB, block_size=BLOCK_SIZE)
            self._rpc.bdev_set_qos_limit(name=name, rw_ios_per_sec=iops)
            self._rpc.nvmf_subsystem_add_ns(nqn=export.nqn, namespace={"bdev_name": name})
        self._rpc.nvmf_subsystem_add_listener(nqn=export.nqn, listen_address=export.fields)
        return export

    def limited_reads(self) -> tuple[float, list[int]]:
        """The time in seconds, and each limited device's reads until then."""
        reply = self._rpc.bdev_get_iostat()
        reads = [bdev["num_read_ops"] for bdev in reply["bdevs"] if LIMITED in bdev["name"]]
        return reply["ticks"] / reply["tick_rate"], reads

    def reads(self, disk: str) -> int:
        return int(self._rpc.bdev_get_iostat(name=disk)["bdevs"][0]["num_read_ops"])

    def controller_ids(self, export: Export) -> list[int]:
        return [each["cntlid"] for each in self._rpc.nvmf_subsystem_get_controllers(nqn=export.nqn)]

    def upgrade(self) -> None:
        self._daemon.upgrade()
        self._process = self._daemon.process
        self._rpc = self._daemon.rpc

    def _create_bdev(self, disk: str) -> None:
        if disk in ("ram", "null"):
            create = self._rpc.bdev_malloc_create if disk == "ram" else self._rpc.bdev_null_create
            blocks = self.settings.disk_mib * MIB // BLOCK_SIZE
            create(name=disk, num_blocks=blocks, block_size=BLOCK_SIZE)
            return
        path = self.file_for(disk)
        method = "bdev_uring_create" if disk == "uring" else "bdev_aio_create"
        if method not in self._rpc.rpc_get_methods():
            raise NotRunError(f"{TARGET_NAMES[self.spec.kind]} was built without {method}")
        params: dict[str, object] = {"name": disk, "filename": str(path)}
        if not path.is_block_device():
            params["block_size"] = BLOCK_SIZE
        if disk == "device" and self.settings.device and not self.settings.device.disposable:
            params["readonly"] = True
        self._rpc.call(method, params)

    def times(self) -> Times:
        reply = self._rpc.framework_get_reactors()
        busy = sum(reactor["busy"] for reactor in reply["reactors"]) / reply["tick_rate"]
        return hardware.process_seconds(self._process.pid), busy

    @property
    def ram_mib(self) -> int:
        return self.settings.disk_mib

    def status_kib(self, name: str) -> int:
        return hardware.kib_field(read(Path(f"/proc/{self._process.pid}/status")), name)

    def resident_kib(self) -> int:
        return self.status_kib("VmRSS") + self.status_kib("HugetlbPages")
