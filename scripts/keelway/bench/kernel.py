"""Linux's own target, nvmet."""

import contextlib
import os
from pathlib import Path

from keelway.system import read

from . import hardware
from .disks import make_file
from .model import BenchError, NotRunError
from .processes import run, temporary_folder
from .targets import Export, Target, Times


class KernelTarget(Target):
    """Only what this object made in configfs is removed again."""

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
            return make_file(temporary_folder(self.stack, Path("/dev/shm")) / "ram.img", mib)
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

    def times(self) -> Times:
        """It has no process of its own: this is the machine's time, less that of our children."""
        seconds = hardware.machine_seconds() - hardware.children_seconds()
        return seconds, seconds
