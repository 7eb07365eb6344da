"""Linux's host against our target. The `guest` fixture checks the kernel's log after each test."""

import os
import signal
from dataclasses import dataclass

import pytest

from harness import ROOT, wait_until
from harness.fio import Pattern
from lab.fio import KernelFio
from lab.linux_host import HOST_NQN

KIB = 1 << 10
MIB = 1 << 20
# What Linux says when its target goes away, and while nobody listens.
OUTAGE_WARNINGS = (
    "starting error recovery",
    "no usable path - requeuing I/O",
    "failed to connect socket: -111",
    "Connect rejected: status 8 ",
)


@dataclass(frozen=True)
class Fabric:
    trtype: str
    flags: tuple = ()


TCP = Fabric("TCP")
DIGESTS = Fabric("TCP", ("--hdr-digest", "--data-digest"))
RDMA = Fabric("RDMA")
FABRICS = {"tcp": TCP, "digests": DIGESTS, "rdma": RDMA}


@pytest.fixture(params=FABRICS)
def fabric(request):
    return FABRICS[request.param]


class BackingFile:
    """In the guest's memory, where it outlives a target."""

    def __init__(self, guest, path):
        self._guest = guest
        self.path = path

    def resize(self, size):
        self._guest.run(["truncate", "--size", size, self.path])

    def read(self):
        copy = self._guest.shared / "copy"
        self._guest.run(["cp", self.path, copy])
        return copy.read_bytes()

    def allocated(self):
        return 512 * int(self._guest.run(["stat", "--format=%b", self.path]))

    def serve(self, target, fabric):
        target.rpc(
            "bdev_aio_create", name="File", filename=self.path, block_size=512, fallocate=True
        )
        return target.export("File", trtype=fabric.trtype)


@pytest.fixture
def backing(guest):
    file = BackingFile(guest, "/run/backing")
    file.resize(32 * MIB)
    yield file
    guest.run(["rm", file.path])


def assert_holds(data, pattern, offset, size, bs):
    expected = pattern.written(offset, size, bs)
    starts = range(0, size, bs)
    wrong = [at for at in starts if data[offset + at : offset + at + bs] != expected[at : at + bs]]
    assert not wrong, f"{len(wrong)} blocks of {bs} bytes differ, from {offset + wrong[0]}"


def round_trip(guest, disk, offset=0):
    """Writes new data, reads it back past the cache, and returns it."""
    data = os.urandom(64 * KIB)
    (guest.shared / "out").write_bytes(data)
    script = f"""
        dd if=out of=/dev/{disk} bs=64k oflag=direct,seek_bytes seek={offset} conv=nocreat,fsync
        dd if=/dev/{disk} of=in bs=64k iflag=direct,skip_bytes skip={offset} count=1
    """
    guest.run(script, cwd=guest.shared)
    assert (guest.shared / "in").read_bytes() == data
    return data


def test_discover_identify_smart_log_and_disconnect(guest, linux, target, fabric):
    target.rpc("bdev_malloc_create", name="Ram", num_blocks=2048, block_size=4096)
    export = target.export("Ram", trtype=fabric.trtype)
    (record,) = [
        each for each in linux.discover(export, *fabric.flags) if "nvme" in each["subtype"]
    ]
    where = (record["trtype"], record["traddr"], record["trsvcid"], record["subnqn"])
    assert where == (fabric.trtype.lower(), export.address, str(export.port), export.nqn)

    controller = linux.connect(export, *fabric.flags)
    disk = controller.disk()
    (seen,) = target.rpc("nvmf_subsystem_get_controllers", nqn=export.nqn)
    assert (seen["hostnqn"], seen["num_io_qpairs"]) == (HOST_NQN, guest.machine.cpus)
    identity = linux.query("id-ctrl", controller.device)
    assert (identity["subnqn"], identity["cntlid"]) == (export.nqn, seen["cntlid"])
    namespace = linux.query("id-ns", f"/dev/{disk}")
    assert (namespace["nsze"], namespace["lbafs"][namespace["flbas"]]["ds"]) == (2048, 12)
    assert guest.read(f"/sys/block/{disk}/uuid") == target.rpc("bdev_get_bdevs")[0]["uuid"]

    round_trip(guest, disk)
    smart = linux.query("smart-log", controller.device)
    assert (smart["critical_warning"], int(smart["host_write_commands"])) == (0, 1)
    assert int(smart["host_read_commands"]) >= 1

    guest.run(["nvme", "disconnect", "--nqn", export.nqn])
    assert linux.controllers() == []
    wait_until(lambda: not target.rpc("nvmf_subsystem_get_qpairs", nqn=export.nqn))


@pytest.mark.sanitize
def test_fio_verifies_every_size(guest, backing, linux, target, fabric):
    disk = linux.connect(backing.serve(target, fabric), *fabric.flags).disk()
    # These lie on both sides of the in-capsule limits and of the sizes of buffer.
    sizes = [512, 4096, 4608, 16 * KIB, 16 * KIB + 512, 128 * KIB, 128 * KIB + 512, MIB]
    jobs = {
        f"bs{bs}": {"bs": bs, "offset": index * 4 * MIB, "size": min(64, 4 * MIB // bs) * bs}
        for index, bs in enumerate(sizes)
    }
    pattern = Pattern()
    options = {"filename": f"/dev/{disk}", "rw": "randwrite", "iodepth": 16, **pattern.options}
    results = KernelFio(guest, jobs, **options).check()
    data = backing.read()
    for job, result in zip(jobs.values(), results, strict=True):
        assert result["read"]["io_bytes"] == job["size"]
        assert_holds(data, pattern, **job)


def test_file_system_with_discard(guest, backing, linux, target, fabric):
    disk = linux.connect(backing.serve(target, fabric), *fabric.flags).disk()
    data = os.urandom(2 * MIB)
    (guest.shared / "original").write_bytes(data)
    script = f"""
        mkfs.ext4 -q -b 4096 -E lazy_itable_init=0,lazy_journal_init=0 /dev/{disk}
        mount -t ext4 /dev/{disk} /mnt
        cp original /mnt/kept
        cat original original > /mnt/deleted
        sync -f /mnt
    """
    guest.run(script, cwd=guest.shared)
    full = backing.allocated()
    guest.run("rm /mnt/deleted; sync -f /mnt; fstrim /mnt")
    assert backing.allocated() <= full - 2 * len(data)
    script = f"""
        umount /mnt
        e2fsck -fn /dev/{disk}
        mount -t ext4 /dev/{disk} /mnt
        cp /mnt/kept found
        umount /mnt
    """
    guest.run(script, cwd=guest.shared)
    assert (guest.shared / "found").read_bytes() == data


def test_namespaces_change_while_connected(guest, backing, linux, target, fabric):
    target.rpc("bdev_malloc_create", name="Ram", num_blocks=2048, block_size=4096)
    export = target.export("Ram", trtype=fabric.trtype)
    controller = linux.connect(export, *fabric.flags)
    first = controller.disk(1)

    target.rpc("bdev_aio_create", name="File", filename=backing.path, block_size=512)
    target.rpc("nvmf_subsystem_add_ns", nqn=export.nqn, namespace={"bdev_name": "File", "nsid": 7})
    added = controller.disk(7)
    early = round_trip(guest, added)

    backing.resize(33 * MIB)
    target.rpc("bdev_aio_rescan", name="File")
    wait_until(lambda: int(guest.read(f"/sys/block/{added}/size")) * 512 == 33 * MIB)
    late = round_trip(guest, added, 32 * MIB)

    target.rpc("nvmf_subsystem_remove_ns", nqn=export.nqn, nsid=7)
    wait_until(lambda: controller.disks() == {1: first}, what="the disk to go")
    round_trip(guest, first)
    data = backing.read()
    assert data.startswith(early)
    assert data.startswith(late, 32 * MIB)


class Load:
    """Bursts of writes, at most one to each block, so that a lost write is not made good."""

    BS = 20 * KIB
    BURST = 8

    def __init__(self, guest, disk):
        self._pattern = Pattern()
        job = {"filename": f"/dev/{disk}", "rw": "write", "bs": self.BS, "iodepth": self.BURST}
        job |= {"thinktime": "100ms", "thinktime_blocks": self.BURST, "do_verify": 0}
        self._fio = KernelFio(guest, {"load": job}, **self._pattern.options)

    def wait_for_writes(self, target):
        goal = writes(target) + 2 * self.BURST
        wait_until(lambda: self._fio.is_running() and writes(target) >= goal, 120, "fio's writes")

    def finish(self, backing):
        (result,) = self._fio.interrupt()
        size = result["write"]["io_bytes"]
        assert size >= 4 * self.BURST * self.BS
        assert_holds(backing.read(), self._pattern, 0, size, self.BS)


def writes(target):
    return target.rpc("bdev_get_iostat", name="File")["bdevs"][0]["num_write_ops"]


def test_reset_under_io(guest, backing, linux, target, fabric):
    controller = linux.connect(backing.serve(target, fabric), *fabric.flags)
    old_id = controller.attribute("cntlid")
    load = Load(guest, controller.disk())
    load.wait_for_writes(target)
    guest.expect_warnings("resetting controller", "no usable path - requeuing I/O")
    guest.run(["nvme", "reset", controller.device])
    controller.wait_for_state("live")
    assert controller.attribute("cntlid") != old_id
    load.wait_for_writes(target)
    load.finish(backing)
    round_trip(guest, controller.disk())


def fail_an_upgrade(guest, target):
    script = f"""
import types
from harness.handover import Successor
Successor(types.SimpleNamespace(socket_path="{target.socket_path}")).pause_the_target()
"""
    guest.run(["python3", "-S", "-c", script], cwd=ROOT / "test/functional")
    target.wait_ready()


@pytest.mark.sanitize
def test_rdma_comes_back_after_an_upgrade_and_a_failed_one(guest, backing, linux, target):
    controller = linux.connect(backing.serve(target, RDMA))
    load = Load(guest, controller.disk())
    load.wait_for_writes(target)
    # The second is the answer to a host that comes back while the upgrade is under way.
    guest.expect_warnings(*OUTAGE_WARNINGS, "Connect rejected: status 28 ", "rdma connection est")
    for upgrade in (lambda: fail_an_upgrade(guest, target), target.upgrade):
        upgrade()
        load.wait_for_writes(target)
    load.finish(backing)
    round_trip(guest, controller.disk())
    assert target.log().count("Listening for NVMe/RDMA") == 2
    assert "cannot come back" not in target.log()


@pytest.mark.parametrize(
    ("fabric", "crash"),
    [
        pytest.param("tcp", False, id="tcp-stop"),
        pytest.param("digests", True, id="digests-crash"),
        pytest.param("rdma", False, id="rdma-stop", marks=pytest.mark.sanitize),
        pytest.param("rdma", True, id="rdma-crash"),
    ],
    indirect=["fabric"],
)
def test_target_restarts_under_io(guest, backing, linux, start_target, fabric, crash):
    target = start_target()
    controller = linux.connect(backing.serve(target, fabric), *fabric.flags)
    disk = controller.disk()
    identity = guest.read(f"/sys/block/{disk}/wwid")
    load = Load(guest, disk)
    load.wait_for_writes(target)

    guest.expect_warnings(*OUTAGE_WARNINGS)
    if crash:
        target.process.send_signal(signal.SIGSTOP)
        in_flight = f"/sys/block/{disk}/inflight"
        wait_until(lambda: int(guest.read(in_flight).split()[1]), what="writes in flight")
        target.kill()
    else:
        assert target.stop() == 0
    controller.wait_for_state("connecting")

    successor = start_target()
    backing.serve(successor, fabric)
    load.wait_for_writes(successor)
    load.finish(backing)
    round_trip(guest, disk)
    assert controller.disks() == {1: disk}
    assert guest.read(f"/sys/block/{disk}/wwid") == identity
