"""The kernel's files, and the few operations that change the machine."""

import os
import subprocess
from pathlib import Path

SBIN = "/usr/sbin:/sbin"


class RefusalError(Exception):
    """Why a command did not do its work, one reason a line."""


def read(path: Path) -> str:
    """Empty if the file is missing: attributes vary with the kernel, and processes end."""
    try:
        return path.read_text(errors="replace").strip()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def link_name(path: Path) -> str | None:
    return path.readlink().name if path.is_symlink() else None


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else "?" for each in text)


class System:
    def __init__(self, root: Path = Path("/")) -> None:
        self.root = root
        self.sys = root / "sys"
        self.proc = root / "proc"
        self.dev = root / "dev"
        self.pci = self.sys / "bus/pci"

    def is_privileged(self) -> bool:
        return os.geteuid() == 0

    def write(self, path: Path, text: str) -> None:
        try:
            path.write_text(text + "\n")
        except OSError as error:
            raise RefusalError(f"cannot write '{text}' to {path}: {error.strerror}") from error

    def load_module(self, name: str) -> None:
        # A module that is built in, or already loaded, needs no modprobe.
        if (self.sys / "module" / name.replace("-", "_")).exists():
            return
        environment = os.environ | {"PATH": f"{os.environ.get('PATH', os.defpath)}:{SBIN}"}
        result = subprocess.run(["modprobe", name], env=environment, capture_output=True, text=True)
        if result.returncode != 0:
            raise RefusalError(f"cannot load the kernel module {name}: {result.stderr.strip()}")

    def claim(self, node: Path) -> int:
        """Opens a disk or a VFIO group, which fails with EBUSY if it has an exclusive user."""
        return os.open(node, os.O_RDONLY | os.O_EXCL)

    def give(self, node: Path, uid: int) -> None:
        os.chown(node, uid, -1)
