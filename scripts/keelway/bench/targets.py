"""The targets. Each lives from run to run, and exports a disk when it is first asked for."""

import contextlib
import os
import signal
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from keelway.client import Client, CommandError, RpcError
from keelway.system import read

from . import hardware
from .disks import make_file
from .model import KIB, MIB, TARGET_NAMES, BenchError, NotRunError
from .network import Link
from .processes import Command, Machine, core_list, free_port, last_lines, run, started
from .settings import Settings

BLOCK_SIZE = 512
START_TIMEOUT_S = 120
SPDK_OVERHEAD_MIB = 1024
SPDK_TUNED = {"zcopy": True, "in_capsule_data_size": 16 * KIB}


@dataclass(frozen=True)
class Export:
    transport: str
    address: str
    port: int
    nqn: str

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


def spdk_memory_flags(machine: Machine, mib: int) -> list[str]:
    return [] if hardware.has_hugepages(machine, mib) else ["--no-huge"]


class Target(ABC):
    def __init__(self, spec: TargetSpec, settings: Settings, stack: contextlib.ExitStack) -> None:
        self.spec = spec
        self.settings = settings
        self.stack = stack
        self.hugepages = False
        self.filled = False
        self._exports: dict[str, Export] = {}
        self.folder = self.temporary_folder(settings.directory)

    def temporary_folder(self, parent: Path) -> Path:
        folder = tempfile.TemporaryDirectory(prefix="keelway-bench-", dir=parent)
        return Path(self.stack.enter_context(folder))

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

    def _export(self, disk: str, undo: contextlib.ExitStack) -> Export:
        port = free_port()
        nqn = f"nqn.2016-06.io.spdk:bench-{os.getpid()}-{port}"
        export = Export(self.spec.transport, self.spec.link.address, port, nqn)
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
    def times(self) -> tuple[float, float]:
        """Seconds so far: on a processor, and of those, doing work."""


class RpcTarget(Target):
    """Keelway's or SPDK's nvmf_tgt. It is stopped between runs, since SPDK's spins when idle."""

    def __init__(
        self, spec: TargetSpec, settings: Settings, stack: contextlib.ExitStack, here: Machine
    ) -> None:
        super().__init__(spec, settings, stack)
        # A socket's path is limited to 107 bytes, so it does not go in the user's directory.
        address = self.temporary_folder(Path("/tmp")) / "rpc.sock"
        self._log = self.folder / "log"
        command = [*spec.link.target, *self._program(here)]
        command += ["-m", f"[{core_list(spec.cores)}]", "-r", address]
        self._process = stack.enter_context(
            started(command, stack.enter_context(self._log.open("w")))
        )
        self._rpc = stack.enter_context(Client(str(address), retries=5))
        deadline = time.monotonic() + START_TIMEOUT_S
        while not address.exists() and self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        with self.awake():
            self._rpc.framework_wait_init()
            options = SPDK_TUNED if spec.tuned else {}
            self._rpc.nvmf_create_transport(trtype=spec.transport.upper(), **options)

    def _program(self, here: Machine) -> Command:
        if self.spec.kind == "keelway":
            return [self.settings.build / "app/nvmf_tgt"]
        assert self.settings.spdk
        mib = self.settings.disk_mib + SPDK_OVERHEAD_MIB
        memory = spdk_memory_flags(here, mib)
        self.hugepages = not memory
        flags = [*memory, "-s", str(mib), "--no-pci", "--disable-cpumask-locks"]
        return [self.settings.spdk / "build/bin/nvmf_tgt", *flags]

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        self._process.send_signal(signal.SIGCONT)
        name = TARGET_NAMES[self.spec.kind]
        try:
            yield
        except RpcError as error:
            raise BenchError(f"{name}'s target refused a call: {error.message}") from None
        except CommandError as error:
            raise BenchError(f"{name}'s target: {error} {last_lines(read(self._log))}") from None
        finally:
            self._process.send_signal(signal.SIGSTOP)

    def add(self, disk: str, export: Export, undo: contextlib.ExitStack) -> None:
        self._create_bdev(disk)
        if disk == "device":
            undo.callback(self._rpc.bdev_aio_delete, name=disk)
        self._rpc.nvmf_create_subsystem(nqn=export.nqn, allow_any_host=True)
        if disk == "device":
            undo.callback(self._rpc.nvmf_delete_subsystem, nqn=export.nqn)
        self._rpc.nvmf_subsystem_add_ns(nqn=export.nqn, namespace={"bdev_name": disk})
        self._rpc.nvmf_subsystem_add_listener(nqn=export.nqn, listen_address=export.fields)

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

    def times(self) -> tuple[float, float]:
        reply = self._rpc.framework_get_reactors()
        busy = sum(reactor["busy"] for reactor in reply["reactors"]) / reply["tick_rate"]
        return hardware.process_seconds(self._process.pid), busy

    def resident_kib(self) -> int:
        status = read(Path(f"/proc/{self._process.pid}/status"))
        return hardware.kib_field(status, "VmRSS") + hardware.kib_field(status, "HugetlbPages")


class KernelTarget(Target):
    """Linux's nvmet. Only what this object made in configfs is removed again."""

    CONFIG = Path("/sys/kernel/config")

    @classmethod
    def require(cls, transport: str, disk: str) -> None:
        if os.geteuid() != 0:
            raise NotRunError("the kernel's target needs root")
        if disk == "uring":
            raise NotRunError("the kernel's target has no uring back end")
        for module in [f"nvmet_{transport}", *["null_blk"] * (disk == "null")]:
            try:
                if not Path("/sys/module", module).exists():
                    run(["modprobe", module])
            except (BenchError, NotRunError):
                raise NotRunError(f"the kernel has no module {module}") from None
        if not (cls.CONFIG / "nvmet").exists():
            raise NotRunError(f"configfs is not mounted on {cls.CONFIG}")

    @staticmethod
    def _make(folder: Path, undo: contextlib.ExitStack, **attributes: object) -> Path:
        folder.mkdir()
        undo.callback(folder.rmdir)
        for name, value in attributes.items():
            (folder / name).write_text(f"{value}\n")
        return folder

    def _backing(self, disk: str, undo: contextlib.ExitStack) -> Path:
        mib = self.settings.disk_mib
        if disk == "ram":
            return make_file(self.temporary_folder(Path("/dev/shm")) / "ram.img", mib)
        if disk != "null":
            return self.file_for(disk)
        name = f"keelway{os.getpid()}{self.spec.transport}"
        folder = self._make(self.CONFIG / "nullb" / name, undo, size=mib, power=1)
        # Older kernels number the device, and newer ones name it.
        named = Path("/dev", name)
        return named if named.exists() else Path(f"/dev/nullb{read(folder / 'index')}")

    def add(self, disk: str, export: Export, undo: contextlib.ExitStack) -> None:
        path = self._backing(disk, undo)
        nvmet = self.CONFIG / "nvmet"
        subsystem = self._make(nvmet / "subsystems" / export.nqn, undo, attr_allow_any_host=1)
        buffered = int(disk == "ram")
        self._make(
            subsystem / "namespaces/1", undo, device_path=path, buffered_io=buffered, enable=1
        )
        address = {f"addr_{name}": value.lower() for name, value in export.fields.items()}
        port = self._make(nvmet / "ports" / str(export.port), undo, **address)
        link = port / "subsystems" / export.nqn
        link.symlink_to(subsystem)
        undo.callback(link.unlink)

    def times(self) -> tuple[float, float]:
        """It has no process of its own: this is the machine's time, less that of our children."""
        seconds = hardware.machine_seconds() - hardware.children_seconds()
        return seconds, seconds
