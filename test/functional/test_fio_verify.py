"""Data through real processes: fio, our engine, NVMe/TCP, nvmf_tgt and each back end."""

import errno
import itertools

import pytest

from harness import RpcError, wait_until
from harness.fio import ENGINE, Fio, Pattern, attach, run_fio, start_fio, write_config

pytestmark = pytest.mark.sanitize

KIB = 2**10
MIB = 2**20
# From one block, past the 16 KiB that fit in a capsule, to more than one command can carry.
SIZES = [512, 4 * KIB, 16 * KIB + 512, 128 * KIB, MIB]
REGION = 4 * MIB


def create_disk(target, backend, path, size, name="Disk"):
    if backend in {"malloc", "null"}:
        target.rpc(f"bdev_{backend}_create", name=name, num_blocks=size // 512, block_size=512)
        return
    with path.open("wb") as file:
        file.truncate(size)
    try:
        target.rpc(f"bdev_{backend}_create", name=name, filename=path, block_size=512)
    except RpcError as error:
        if backend == "uring" and -error.code in {errno.ENOSYS, errno.EPERM}:
            pytest.skip(f"io_uring is not available: {error}")
        raise


def jobs_of_every_size(**options):
    """Side by side, each in its own region and on its own queue."""
    return {
        f"bs{bs}": {"bs": bs, "offset": i * REGION, "size": min(96, REGION // bs) * bs, **options}
        for i, bs in enumerate(SIZES)
    }


def writes_of(target, name):
    bdevs = target.rpc("bdev_get_iostat")["bdevs"]
    return next(bdev["num_write_ops"] for bdev in bdevs if bdev["name"] == name)


def wait_for_more_writes(target, name, fio):
    before = writes_of(target, name)
    wait_until(lambda: fio.is_running() and writes_of(target, name) > before, what="writes")


@pytest.mark.parametrize("cpumask", ["0x1", "0x3"])
@pytest.mark.parametrize("digests", [False, True], ids=["plain", "digests"])
@pytest.mark.parametrize("backend", ["malloc", "aio", "uring"])
def test_every_size_survives_the_trip(start_target, tmp_path, backend, digests, cpumask):
    target = start_target(cpumask=cpumask)
    disk = tmp_path / "disk"
    create_disk(target, backend, disk, len(SIZES) * REGION)
    call = attach(target.export("Disk"), hdgst=digests, ddgst=digests)
    config = write_config(tmp_path / "host.json", call)
    pattern = Pattern()
    jobs = jobs_of_every_size(rw="randwrite", iodepth=16)

    results = run_fio(config, jobs, filename="Nvme0n1", **pattern.options).check()

    for job, result in zip(jobs.values(), results, strict=True):
        assert result["write"]["io_bytes"] == result["read"]["io_bytes"] == job["size"]
    if backend != "malloc":
        expected = b"".join(
            pattern.written(job["offset"], job["size"], job["bs"]).ljust(REGION, b"\0")
            for job in jobs.values()
        )
        # Not a plain comparison, whose explanation would take pytest minutes.
        same = disk.read_bytes() == expected
        assert same, "the backing file differs from what fio wrote"


@pytest.mark.parametrize("digests", [False, True], ids=["plain", "digests"])
def test_null_reads_as_zeros_after_writes(target, tmp_path, digests):
    create_disk(target, "null", None, len(SIZES) * REGION)
    call = attach(target.export("Disk"), hdgst=digests, ddgst=digests)
    config = write_config(tmp_path / "host.json", call)
    readers = jobs_of_every_size(
        rw="read", verify="pattern", verify_pattern="0x00", wait_for="fill"
    )
    jobs = {"fill": {"rw": "write", "bssplit": "4k/:16k/:128k/:1m/", "size": "8m"}, **readers}

    results = run_fio(config, jobs, filename="Nvme0n1", iodepth=8).check()

    assert [result["read"]["io_bytes"] for result in results[1:]] == [
        job["size"] for job in readers.values()
    ]


def test_the_check_sees_lost_misplaced_and_damaged_data(target, tmp_path):
    disk = tmp_path / "disk"
    create_disk(target, "aio", disk, 4 * MIB)
    config = write_config(tmp_path / "host.json", attach(target.export("Disk")))
    pattern = Pattern()
    data = bytearray(pattern.written(0, 4 * MIB, 4096))
    data[MIB : MIB + 4096] = Pattern().written(MIB, 4096, 4096)
    data[2 * MIB : 2 * MIB + 4096] = data[:4096]
    data[4 * MIB - 1] ^= 1
    with disk.open("r+b") as file:
        file.write(data)
    names = ["intact", "lost", "misplaced", "damaged"]
    jobs = {name: {"offset": i * MIB, "size": MIB} for i, name in enumerate(names)}
    options = pattern.options | {"verify_fatal": 0}

    fio = run_fio(config, jobs, filename="Nvme0n1", rw="read", bs=4096, **options)

    assert fio.status != 0
    assert [job["error"] for job in fio.jobs] == [0, errno.EILSEQ, errno.EILSEQ, errno.EILSEQ]


REPORT_JOB = """
[global]
ioengine={engine}
{option}=bdev.conf          ; or spdk_json_conf=; either may name an INI or a JSON file
thread=1
group_reporting=1
direct=1
norandommap=1
rw=randrw
rwmixread=70
bs=4k
iodepth=128
time_based=1
ramp_time=100ms
runtime=300ms
[filename0]
filename=Nvme0n1
filename=Nvme1n1
"""


@pytest.mark.parametrize(
    ("option", "kind"), [("spdk_conf", "ini"), ("spdk_conf", "json"), ("spdk_json_conf", "ini")]
)
def test_job_file_of_the_spdk_reports(target, tmp_path, option, kind):
    exports = {}
    for i in range(2):
        create_disk(target, "malloc", None, 8 * MIB, name=f"Disk{i}")
        exports[f"Nvme{i}"] = target.export(f"Disk{i}", nqn=f"nqn.2018-09.io.spdk:cnode{i + 1}")
    if kind == "json":
        write_config(tmp_path / "bdev.conf", *(attach(e, name) for name, e in exports.items()))
    else:
        lines = [
            f'TransportId "trtype:TCP adrfam:IPv4 traddr:{e.address} trsvcid:{e.port} '
            f'subnqn:{e.nqn}" {name}\n'
            for name, e in exports.items()
        ]
        (tmp_path / "bdev.conf").write_text("[Nvme]\n" + "".join(lines))

    with Fio(tmp_path, job_text=REPORT_JOB.format(engine=ENGINE, option=option)) as fio:
        fio.wait().check()

    for bdev in target.rpc("bdev_get_iostat")["bdevs"]:
        assert bdev["num_read_ops"] > 0
        assert bdev["num_write_ops"] > 0


def endless_verify(**options):
    """Each block is checked soon after it is written, and carries the number of its write."""
    return {
        "rw": "randwrite",
        "bsrange": "4k-64k",
        "iodepth": 16,
        "time_based": 1,
        "runtime": 600,
        "verify": "crc32c",
        "verify_backlog": 32,
        "verify_fatal": 1,
        "verify_state_save": 0,
        **options,
    }


def test_objects_come_and_go_beside_verified_io(start_target, tmp_path):
    target = start_target(cpumask="0x3")
    create_disk(target, "aio", tmp_path / "disk", 16 * MIB)
    export = target.export("Disk")
    config = write_config(tmp_path / "host.json", attach(export))
    jobs = {"low": endless_verify(size="8m"), "high": endless_verify(offset="8m")}
    backends = itertools.cycle(["malloc", "aio", "null"])

    with start_fio(config, jobs, filename="Nvme0n1") as fio:
        for _ in range(6):
            wait_for_more_writes(target, "Disk", fio)
            for name in ["A", "B", "C"]:
                create_disk(target, next(backends), tmp_path / name, MIB, name=name)
            nsid = target.rpc("nvmf_subsystem_add_ns", nqn=export.nqn, namespace={"bdev_name": "A"})
            target.rpc("nvmf_subsystem_add_ns", nqn=export.nqn, namespace={"bdev_name": "B"})
            other = target.export("C", nqn="nqn.2016-06.io.spdk:other")
            # Each subsystem on the other's port as well.
            listeners = [
                {"nqn": export.nqn, "listen_address": other.listen_address},
                {"nqn": other.nqn, "listen_address": export.listen_address},
            ]
            for listener in listeners:
                target.rpc("nvmf_subsystem_add_listener", **listener)
            wait_for_more_writes(target, "Disk", fio)

            for listener in listeners:
                target.rpc("nvmf_subsystem_remove_listener", **listener)
            target.rpc("nvmf_subsystem_remove_ns", nqn=export.nqn, nsid=nsid)
            target.rpc("bdev_aio_delete", name="B")
            target.rpc("nvmf_delete_subsystem", nqn=other.nqn)
            target.rpc("bdev_malloc_delete", name="A")
            target.rpc("bdev_null_delete", name="C")
        wait_for_more_writes(target, "Disk", fio)
        # A reconnect would hide a broken connection, but gives the host a new controller.
        [controller] = target.rpc("nvmf_subsystem_get_controllers", nqn=export.nqn)
        fio.interrupt()

    assert controller["cntlid"] == 1
    for job in fio.jobs:
        assert job["error"] == 0, fio.output
        assert job["read"]["total_ios"] > 0


@pytest.mark.parametrize("backend", ["malloc", "aio", "uring"])
def test_target_exits_cleanly_under_load(start_target, tmp_path, backend):
    target = start_target(cpumask="0x3")
    create_disk(target, backend, tmp_path / "disk", 16 * MIB)
    call = attach(target.export("Disk"), ctrlr_loss_timeout_sec=1, reconnect_delay_sec=1)
    config = write_config(tmp_path / "host.json", call)
    jobs = {"low": endless_verify(size="8m"), "high": endless_verify(offset="8m")}

    with start_fio(config, jobs, filename="Nvme0n1") as fio:
        wait_until(lambda: fio.is_running() and writes_of(target, "Disk") > 100, what="load")
        assert target.stop() == 0
        fio.wait()

    assert fio.status != 0
    assert all(job["error"] in {errno.EIO, errno.ENODEV} for job in fio.jobs), fio.output
