"""Local bdevs across a live upgrade, and across one that fails."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from bdevs import describe
from harness import BUILD, RpcError, nvme, sanitizers
from harness.handover import fail_an_upgrade
from harness.nvme import Status
from harness.nvmf import DISK_BLOCKS, MIB, add_disk, add_namespace, add_ram_disk, check_io

pytest_plugins = ["harness.nvmf_fixtures"]
pytestmark = pytest.mark.sanitize

ONE_BLOCK = {"num_blocks": 1, "block_size": 512}
PROBE = BUILD / "test/plugin/probe.so"
# As Linux does, it reports a failed write-back only once.
FAIL_ONE_SYNC = """
#include <errno.h>
#include <unistd.h>
int fdatasync(int fd) { return unlink("%s") == 0 ? (errno = EIO, -1) : fsync(fd); }
"""


@pytest.mark.parametrize("kind", ["aio", "uring"])
def test_a_file_stays_the_same_file_whatever_became_of_its_name(target, attach, tmp_path, kind):
    export = target.export(add_disk(target, kind, tmp_path))
    first = check_io(attach(export).io_queue())
    before = describe(target, "Disk0")
    moved = (tmp_path / "Disk0").rename(tmp_path / "moved")
    os.truncate(moved, DISK_BLOCKS * 512 + MIB)
    (tmp_path / "Disk0").write_bytes(bytes(MIB))
    fail_an_upgrade(target)
    for _ in range(2):
        target.upgrade()
    assert describe(target, "Disk0") == before
    queue = attach(export).io_queue()
    assert queue.run(nvme.read(0, len(first))).data == first
    second = check_io(queue, lba=8)
    assert moved.read_bytes().startswith(first + second)
    assert (tmp_path / "Disk0").read_bytes() == bytes(MIB)
    moved.unlink()
    target.upgrade()
    target.rpc(f"bdev_{kind}_rescan", name="Disk0")
    assert describe(target, "Disk0")["num_blocks"] == DISK_BLOCKS + MIB // 512


def test_lost_writes_are_still_owned_up_to(start_target, attach, closing, tmp_path):
    fault, shim = tmp_path / "fault", tmp_path / "shim.so"
    command = ["cc", "-shared", "-fPIC", "-o", shim, "-xc", "-"]
    subprocess.run(command, input=FAIL_ONE_SYNC % fault, text=True, check=True)
    preload = " ".join([*sanitizers.runtimes(), str(shim)])
    target = start_target(env=os.environ | {"LD_PRELOAD": preload})
    # tmpfs has no direct I/O.
    cached = Path(closing(tempfile.TemporaryDirectory(dir="/dev/shm")))
    export = target.export(add_disk(target, "aio", cached))
    target.upgrade()
    queue = attach(export).io_queue()
    queue.run(nvme.flush())
    fault.touch()
    assert queue.execute(nvme.flush()).status != Status.SUCCESS
    target.upgrade()
    assert attach(export).io_queue().execute(nvme.flush()).status != Status.SUCCESS


def test_a_reservation_file_stays_locked(start_target, tmp_path):
    def claim(target):
        export = target.export()
        return add_namespace(target, export, add_ram_disk(target), ptpl_file=tmp_path / "keys")

    target = start_target()
    claim(target)
    fail_an_upgrade(target)
    target.upgrade()
    with pytest.raises(RpcError, match="it is in use"):
        claim(start_target())


def test_a_stack_keeps_its_faults_and_its_counts(target, attach):
    latencies = {f"{kind}_{io}_latency": 0 for kind in ("avg", "p99") for io in ("read", "write")}
    target.rpc("bdev_split_create", base_bdev=add_ram_disk(target), split_count=2)
    target.rpc("bdev_delay_create", base_bdev_name="Malloc0p1", name="Slow", **latencies)
    target.rpc(
        "bdev_delay_update_latency", delay_bdev_name="Slow", latency_type="avg_read", latency_us=50
    )
    target.rpc("bdev_error_create", base_name="Slow")
    target.rpc("bdev_enable_histogram", name="EE_Slow", enable=True)
    export = target.export("EE_Slow")
    queue = attach(export).io_queue()
    data = check_io(queue)
    target.rpc(
        "bdev_error_inject_error", name="EE_Slow", io_type="read", error_type="failure", num=2
    )
    assert queue.execute(nvme.read(0, len(data))).status != Status.SUCCESS

    def observe():
        histogram = target.rpc("bdev_get_histogram_borders", name="EE_Slow", borders=[0])
        return target.rpc("bdev_get_bdevs"), target.rpc("bdev_get_iostat")["bdevs"], histogram

    before = observe()
    assert before[2]["borders_count"][-1] >= 2
    fail_an_upgrade(target)
    for _ in range(2):
        target.upgrade()
        assert observe() == before
    queue = attach(export).io_queue()
    assert queue.execute(nvme.read(0, len(data))).status != Status.SUCCESS
    assert queue.run(nvme.read(0, len(data))).data == data
    assert target.rpc("bdev_get_iostat", name="EE_Slow")["bdevs"][0]["num_read_ops"] == 2


def test_a_ram_disk_made_again_under_one_name_has_its_own_data(target, attach):
    export = target.export(add_ram_disk(target), add_ram_disk(target, "Größe %s %41"))
    queue = attach(export).io_queue()
    check_io(queue)
    other = check_io(queue, nsid=2)
    target.upgrade()
    target.rpc("bdev_malloc_delete", name="Malloc0")
    add_namespace(target, export, add_ram_disk(target), nsid=1)
    data = check_io(queue, lba=8)

    def holdings():
        maps = Path(f"/proc/{target.pid}/maps").read_text()
        return maps.count("keelway-disk"), len(target.descriptors())

    target.upgrade()
    before = holdings()
    for _ in range(3):
        target.upgrade()
    assert holdings() == before
    assert before[0] == 2
    assert queue.run(nvme.read(0, 2 * len(data))).data == bytes(len(data)) + data
    assert queue.run(nvme.read(0, len(other), nsid=2)).data == other


def test_a_write_that_an_error_bdev_holds_stays_with_the_old_process(target, attach):
    target.rpc("bdev_error_create", base_name=add_ram_disk(target))
    queue, data = attach(target.export("EE_Malloc0")).io_queue(), os.urandom(512)
    target.rpc("bdev_error_inject_error", name="EE_Malloc0", io_type="write", error_type="pending")
    held = queue.submit(nvme.write(0, data))
    queue.run(nvme.flush())
    with pytest.raises(AssertionError, match="has not finished its I/O"):
        target.upgrade()
    assert queue.run(nvme.read(0, 512)).data == bytes(512)
    target.rpc("bdev_error_resume_pending", name="EE_Malloc0")
    assert queue.wait(held).status == Status.SUCCESS
    target.upgrade()
    assert queue.run(nvme.read(0, 512)).data == data


def test_sizes_and_default_names_go_on(target):
    add_disk(target, "null", None)
    target.rpc("bdev_null_resize", name="Disk0", new_size=100)
    target.rpc("bdev_malloc_delete", name=target.rpc("bdev_malloc_create", **ONE_BLOCK))
    target.upgrade()
    assert describe(target, "Disk0")["num_blocks"] == 100 * MIB // 512
    assert target.rpc("bdev_malloc_create", **ONE_BLOCK) == "Malloc1"


def test_a_plugin_s_memory_is_never_lost(start_target, attach):
    target = start_target("--plugin", PROBE)
    export = target.export(target.rpc("probe_create"))
    queue = attach(export).io_queue()
    data = check_io(queue)
    assert target.start_successor().wait(60) == 1
    assert "bdev 'Probe0' (Probe) would lose" in target.log()
    assert queue.run(nvme.read(0, len(data))).data == data


def test_plugins_are_loaded_again_without_being_named(target):
    target.upgrade("--plugin", os.path.relpath(PROBE))
    target.upgrade()
    assert target.rpc("probe_create") == "Probe0"
