"""The file or block device of an export: its lasting name, and why a daemon cannot open it."""

import contextlib
import errno
import hashlib
import os
import re
import shlex
import stat
from pathlib import Path

from .client import RpcError
from .daemon import Process
from .system import RefusalError, System, identity

# Names from the device's own identifiers, which outlast those from its model or its place.
# All of a drive's namespaces compete for nvme-MODEL_SERIAL, but each has one of these three.
BEST_IDS = ("wwn-", "nvme-eui.", "nvme-uuid.", "nvme-nvme.", "dm-uuid-", "md-uuid-")
# This one comes from the contents, which a host may erase, or copy to another disk.
CONTENT_ID = "lvm-pv-uuid-"


def is_device(path: str) -> bool:
    with contextlib.suppress(OSError):
        return stat.S_ISBLK(os.stat(path).st_mode)
    return False


def is_same(one: str | Path, other: str | Path) -> bool:
    first, second = identity(one), identity(other)
    return first == second if first and second else one == other


def is_held(path: str, process: Process | None) -> bool | None:
    """Whether the daemon has open the file that has this name now. None if we cannot tell."""
    links = process.open_files() if process and os.path.exists(path) else None
    return any(is_same(link, path) for link in links) if links else None


def lasting(system: System, path: str) -> str:
    """A name that means the same disk after a reboot, as /dev/sdb may not."""
    if not is_device(path):
        return os.path.realpath(path)
    links = [each for each in system.dev.glob("disk/by-id/*") if is_same(each, path)]
    links = [link for link in links if not link.name.startswith(CONTENT_ID)]
    links.sort(key=lambda link: (not link.name.startswith(BEST_IDS), link.name))
    folder, name = os.path.split(path)
    return str(links[0]) if links else os.path.join(os.path.realpath(folder), name)


def label(path: str) -> str:
    """Its last part, in characters that need no quoting anywhere."""
    return re.sub(r"[^A-Za-z0-9._]+", "-", os.path.basename(path))[:48].strip("-.") or "disk"


def bdev_name(path: str) -> str:
    return f"{label(path)}-{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"


def check(path: str, process: Process | None) -> None:
    """Leaves to the daemon whatever we may not look at ourselves."""
    try:
        path.encode()
        status = os.stat(path)
    except UnicodeEncodeError:
        raise RefusalError(f"{path}: the name is not UTF-8; rename it") from None
    except FileNotFoundError:
        raise RefusalError(
            f"{path} does not exist; to make an empty disk: truncate -s 10G {shlex.quote(path)}"
        ) from None
    except PermissionError:
        return
    if not stat.S_ISREG(status.st_mode) and not stat.S_ISBLK(status.st_mode):
        raise RefusalError(f"{path} is neither a regular file nor a block device")
    if is_held(path, process):
        raise RefusalError(
            f"the daemon already has {path} open, under an earlier name\n"
            "`keelway ls` shows its disks. Rename the file back, or unexport the earlier name."
        )
    # Below /proc/PID/root an absolute link would lead back to our own files, and so agree.
    if process and os.path.exists(process.view(path)) and not is_same(process.view(path), path):
        raise RefusalError(f"the daemon has another file at {path}\n{_sandbox(path, process)}")


def _sandbox(path: str, process: Process | None) -> str:
    service = (process and process.service()) or "keelway"
    return (
        "Its sandbox or container has its own view of the files. Move the file, for instance to "
        f"/srv, or run `systemctl edit {service}`, add BindPaths={shlex.quote(path)} under "
        "[Service] (for /home, ProtectHome=tmpfs too), and reload it."
    )


def _is_hidden(path: str, process: Process | None) -> bool:
    """Whether a mount that we do not have covers the path."""
    try:
        mounts = (process.path / "mountinfo").read_text(errors="replace") if process else ""
        ours = Path("/proc/self/mountinfo").read_text(errors="replace")
    except OSError:
        return False

    def covering(table: str) -> list[str]:
        rows = [line.split()[2:6] for line in table.splitlines()]
        rows = [row for row in rows if Path(path).is_relative_to(row[2])]
        device, root, point, flags = max(reversed(rows), key=lambda row: len(row[2]))
        return [device, os.path.normpath(f"{root}/{os.path.relpath(path, point)}"), flags[:2]]

    return bool(mounts) and covering(mounts) != covering(ours)


def explain(error: RpcError, path: str, process: Process | None, read_only: bool) -> str:
    user = process.user() if process else "USER"
    start = f"the daemon cannot open {path}: {error.message.partition(':')[0]}\n"
    is_denied = error.code in (-errno.EACCES, -errno.EPERM)
    if error.code == -errno.ENOENT or (
        (is_denied or error.code == -errno.EROFS) and _is_hidden(path, process)
    ):
        return start + _sandbox(path, process)
    if error.code == -errno.EROFS:
        return start + "It cannot be written. --read-only exports it as it is."
    if not is_denied:
        message = error.message.replace("another block_size", "another --block-size")
        return f"cannot export {path}: {message}"
    grant = shlex.join(["setfacl", "-m", f"u:{user}:{'r' if read_only else 'rw'}", path])
    remedy = (
        f'Give it the device with a udev rule (OWNER="{user}"), or until a reboot with: {grant}'
        if is_device(path)
        else f"It must be able to enter every folder on the way, and to open the file: {grant}"
    )
    return start + (f"It runs as the user {user}. " if process else "") + remedy
