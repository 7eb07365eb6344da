"""The I/O path allocates nothing from the heap and takes no mutex: more I/O makes no more calls."""

import os
import subprocess

import pytest

from harness import BUILD, host
from harness.call_counts import (
    DEPTH,
    RUN_LENGTHS,
    check_flat,
    check_host_and_target,
    counting,
    perf_command,
    totals,
)
from harness.nvmf import DISK_BLOCKS, add_disk, add_ram_disk


def run_counted(path, *command):
    subprocess.run([*counting(path), *map(str, command)], check=True, timeout=90)
    return totals(path.read_bytes())


# 4 KiB travels in the capsule, and a write of 32 KiB waits for an R2T.
@pytest.mark.parametrize(
    ("kind", "size"),
    [*((kind, "4k") for kind in ("null", "malloc", "aio", "uring", "nvme")), ("malloc", "32k")],
)
def test_host_and_target_over_tcp(start_target, tmp_path, kind, size):
    if kind == "aio":
        # Writes to holes would go to the workers, and not through the ring.
        with (tmp_path / "Disk0").open("wb", buffering=0) as file:
            file.write(bytes(DISK_BLOCKS * 512))
            os.fsync(file.fileno())
    counts = tmp_path / "target.counts"
    # Workers get what the file system cannot start without blocking, and may take locks.
    target = start_target(launcher=counting(counts, uncounted_thread="file_worker"))
    if kind == "nvme":
        remote = start_target()
        (disk,) = host.attach(target, remote.export(add_ram_disk(remote)))
    else:
        disk = add_disk(target, kind, tmp_path)
    export = target.export(disk)
    check_host_and_target(
        lambda ios: run_counted(tmp_path / "host.counts", *perf_command(export, ios, size)),
        lambda: totals(counts.read_bytes()),
    )


@pytest.mark.parametrize("operation", ["read", "write"])
def test_pcie_driver(tmp_path, monkeypatch, operation):
    # The simulated drive's thread takes a lock of its own.
    monkeypatch.setenv("COUNT_MAIN_THREAD_ONLY", "1")
    load = [BUILD / "test/cost/pcie_load", operation, DEPTH]
    check_flat(*(run_counted(tmp_path / "counts", *load, ios // DEPTH) for ios in RUN_LENGTHS))
