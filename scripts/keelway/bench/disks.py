"""The files that the suite makes, and the guard on the user's own device."""

import os
import re
from pathlib import Path

from . import interrupts
from .model import MIB, BenchError, Load, NotRunError
from .processes import Command, output_of, started
from .settings import Device

STEADY_WINDOW_S = 300


def make_file(path: Path, mib: int) -> Path:
    """Written in full, so that no read is answered from a hole."""
    if not path.exists():
        block = os.urandom(MIB)
        try:
            with path.open("xb") as file:
                file.writelines(block for _ in range(mib))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            path.unlink(missing_ok=True)
            raise NotRunError(f"cannot write {mib} MiB to {path}: {error.strerror}") from None
    return path


def check_device(device: Device | None, load: Load) -> Device:
    """Every run on the user's device passes through here first."""
    if not device:
        raise NotRunError("the settings name no [device]")
    if load.writes and not device.disposable:
        raise NotRunError(f"it writes, and {device.path} is not marked disposable")
    if not (device.path.is_block_device() or device.path.is_file()):
        raise BenchError(f"{device.path} is neither a block device nor a file")
    try:
        # On a block device, O_EXCL fails if it is mounted or part of an array or a volume.
        os.close(os.open(device.path, os.O_RDONLY | (os.O_EXCL if device.disposable else 0)))
    except OSError as error:
        raise BenchError(f"cannot use {device.path}: {error.strerror}") from None
    return device


def fio_filename(path: Path | str) -> str:
    """To fio, a bare colon separates two files."""
    # It would cut the name short at a comment, or expand a variable, and so open another file.
    if found := re.search(r"[#;$\\\x00-\x1f]|\s$", str(path)):
        raise NotRunError(f"fio would misread the {found[0]!r} in the path {str(path)!r}")
    return str(path).replace(":", "\\:")


def _run_long(command: Command, timeout_s: float) -> str:
    with started(command) as process, interrupts.allowed():
        return output_of(process, "fio", timeout_s)


def precondition(device: Device) -> bool:
    """Two sequential fills, then random writes. Says whether their rate became steady."""
    check_device(device, Load("write"))
    common = ["fio", "--name=precondition", f"--filename={fio_filename(device.path)}"]
    common += ["--ioengine=libaio", "--direct=1", "--iodepth=32", "--allow_file_create=0"]
    _run_long([*common, "--rw=write", "--bs=128k", "--loops=2"], timeout_s=7 * 86400)
    limit = device.precondition_limit
    random = ["--rw=randwrite", "--bs=4k", "--norandommap", "--time_based", f"--runtime={limit}"]
    steady = ["--steadystate=iops:10%", f"--steadystate_duration={min(STEADY_WINDOW_S, limit)}"]
    return "attained=yes" in _run_long([*common, *random, *steady], timeout_s=limit + 600)
