"""The kernel's files, and the few operations that change the machine."""

import ipaddress
import json
import os
import stat
import subprocess
from pathlib import Path

SBIN = "/usr/sbin:/sbin"
SEARCH_PATH = f"{os.environ.get('PATH', os.defpath)}:{SBIN}"

Identity = tuple[int, int]


class RefusalError(Exception):
    """Why a command did not do its work, one reason a line."""


def read(path: Path) -> str:
    """Empty if the file is missing: attributes vary with the kernel, and processes end."""
    try:
        return path.read_text(errors="replace").strip()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def identity(path: str | Path) -> Identity | None:
    """The same for every name of a file or device, in any container."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    if stat.S_ISBLK(status.st_mode) or stat.S_ISCHR(status.st_mode):
        return -stat.S_IFMT(status.st_mode), status.st_rdev
    return status.st_dev, status.st_ino


def link_name(path: Path) -> str | None:
    return path.readlink().name if path.is_symlink() else None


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
        environment = os.environ | {"PATH": SEARCH_PATH}
        result = subprocess.run(["modprobe", name], env=environment, capture_output=True, text=True)
        if result.returncode != 0:
            raise RefusalError(f"cannot load the kernel module {name}: {result.stderr.strip()}")

    def interfaces(self) -> dict[str, str]:
        """The network interface of each IP address. Empty without iproute2."""
        try:
            listing = subprocess.run(["ip", "-json", "address"], capture_output=True).stdout
            links = json.loads(listing)
        except (OSError, ValueError):
            return {}
        return {
            each["local"]: link["ifname"] for link in links for each in link["addr_info"] if each
        }

    def address_for_hosts(self, address: str) -> str:
        """For a wildcard, one of the addresses that it stands for."""
        wanted = ipaddress.ip_address(address)
        if not wanted.is_unspecified:
            return address
        for each in map(ipaddress.ip_address, self.interfaces()):
            if each.version == wanted.version and not (each.is_loopback or each.is_link_local):
                return str(each)
        return "127.0.0.1" if wanted.version == 4 else "::1"

    def claim(self, node: Path) -> int:
        """Opens a disk or a VFIO group, which fails with EBUSY if it has an exclusive user."""
        return os.open(node, os.O_RDONLY | os.O_EXCL)

    def give(self, node: Path, uid: int) -> None:
        os.chown(node, uid, -1)
