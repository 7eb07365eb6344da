"""Rate limits. A slow machine only makes I/O slower, so no test asks for a least rate."""

import errno
import itertools
import json
import os
import time

import pytest

from config_files import saved, write
from harness import RpcError, ana, fio, free_port, host, nvme, reservations, wait_until
from harness.nvme import Status
from harness.nvmf import KIB, MIB, OTHER_HOST, add_disk, add_ram_disk, check_io
from harness.target import Export

pytest_plugins = ["harness.nvmf_fixtures"]

BURST_S = 0.025
NO_LIMITS = dict.fromkeys(
    ("rw_ios_per_sec", "rw_mbytes_per_sec", "r_mbytes_per_sec", "w_mbytes_per_sec"), 0
)
# At 1 MiB/s these take longer than a test may.
BACKLOG = [nvme.read(0, MIB)] * 126
PAGE = bytes(4 * KIB)


def limit(target, name, **limits):
    assert target.rpc("bdev_set_qos_limit", name=name, **limits) is True


def limits_of(target):
    every = {name: bdev["assigned_rate_limits"] for name, bdev in host.bdevs(target).items()}
    return {name: limits for name, limits in every.items() if limits != NO_LIMITS}


def stat(target, name, key):
    return target.rpc("bdev_get_iostat", name=name)["bdevs"][0][key]


def park(queue, commands):
    """Returns once the target has seen them all: a flush waits for no limit."""
    requests = queue.submit_all(commands)
    queue.run(nvme.flush())
    return requests


def seconds_for(*work):
    """Each is a queue and its commands, and they run side by side."""
    start = time.monotonic()
    for queue, requests in [(queue, queue.submit_all(commands)) for queue, commands in work]:
        assert {queue.wait(request).status for request in requests} == {Status.SUCCESS}
    return time.monotonic() - start


def test_limits_are_set_one_by_one_and_bad_ones_change_nothing(target):
    name = add_ram_disk(target)
    limit(target, name, rw_ios_per_sec=1001, r_mbytes_per_sec=5)
    target.rpc("set_bdev_qos_limit", name=name, w_mbytes_per_sec=7, r_mbytes_per_sec=0)
    for params, code, text in (
        ({"name": name}, -errno.EINVAL, "No rate limits specified"),
        ({"name": "Absent", "rw_ios_per_sec": 1000}, -errno.ENODEV, "Absent"),
        ({"name": name, "rw_ios_per_sec": 0, "rw_mbytes_per_sec": 2**60}, -32603, "rw_mbytes"),
    ):
        with pytest.raises(RpcError, match=text) as refusal:
            target.rpc("bdev_set_qos_limit", **params)
        assert refusal.value.code == code
    assert limits_of(target) == {name: NO_LIMITS | {"rw_ios_per_sec": 2000, "w_mbytes_per_sec": 7}}


def test_limits_are_saved_for_bdevs_without_a_call_of_their_own(start_target, tmp_path):
    far, first = start_target(), start_target()
    host.attach(first, far.export(add_ram_disk(far)))
    first.rpc("bdev_split_create", base_bdev=add_ram_disk(first), split_count=2)
    for name in ("Nvme0n1", "Malloc0p0", "Malloc0p1", add_ram_disk(first, "Gone")):
        limit(first, name, rw_ios_per_sec=3000)
    limit(first, "Malloc0p0", rw_ios_per_sec=0)
    limit(first, "Malloc0p1", r_mbytes_per_sec=9)
    first.rpc("bdev_malloc_delete", name="Gone")
    second = start_target("-c", write(tmp_path, json.dumps(saved(first))))
    assert sorted(limits_of(second)) == ["Malloc0p1", "Nvme0n1"]
    assert limits_of(second) == limits_of(first)


def test_an_ini_file_sets_limits(start_target, tmp_path):
    text = "[QoS]\nLimit_IOPS N 2000\nLimit_BPS N 3\nLimit_Read_BPS N 4\nLimit_Write_BPS N 5\n"
    target = start_target("-c", write(tmp_path, text + "[Null]\nDev N 1\n"))
    assert limits_of(target) == {"N": dict(zip(NO_LIMITS, (2000, 3, 4, 5), strict=True))}


@pytest.mark.sanitize
def test_each_limit_bounds_the_sum_of_two_reactors(start_target, attach):
    target = start_target(cpumask="0x3")
    name = add_ram_disk(target)
    controller = attach(target.export(name))
    queues = [controller.io_queue(), controller.io_queue()]
    read, big_write = nvme.read(0, 128 * KIB), nvme.write(0, bytes(128 * KIB))
    for limits, commands, least_s in (
        ({"rw_ios_per_sec": 1000}, [nvme.read(0, 512), nvme.write(0, PAGE)] * 50, 0.2),
        ({"rw_ios_per_sec": 1000}, [nvme.compare(0, PAGE)] * 50, 0.1),
        ({"rw_ios_per_sec": 1000}, [*nvme.compare_and_write(0, PAGE, PAGE)] * 50, 0.1),
        ({"rw_mbytes_per_sec": 4}, [read, big_write], 0.125),
        ({"rw_mbytes_per_sec": 4}, [nvme.copy(1024, [(0, 256)])], 0.125),
        ({"r_mbytes_per_sec": 2}, [read], 0.125),
        ({"w_mbytes_per_sec": 2}, [big_write], 0.125),
    ):
        limit(target, name, **NO_LIMITS | limits)
        assert seconds_for(*[(queue, commands) for queue in queues]) > least_s - BURST_S, limits


@pytest.mark.sanitize
def test_a_partition_obeys_its_own_limit_and_its_bases(target, attach):
    base = add_ram_disk(target)
    limit(target, base, rw_ios_per_sec=1000)
    parts = target.rpc("bdev_split_create", base_bdev=base, split_count=2)
    controller = attach(target.export(*parts))
    work = [(controller.io_queue(), [nvme.read(0, 4 * KIB, nsid=n)] * 64) for n in (1, 2)]
    limit(target, parts[0], rw_ios_per_sec=100_000)
    assert seconds_for(*work) > 0.128 - BURST_S
    limit(target, parts[0], r_mbytes_per_sec=1)
    assert seconds_for(work[0]) > 0.25 - BURST_S


def test_fio_jobs_share_a_limit(tmp_path):
    setting = ("bdev_set_qos_limit", {"name": "Ram", "rw_ios_per_sec": 1000})
    config = fio.write_config(tmp_path / "host.json", fio.malloc("Ram"), setting)
    jobs = {f"depth{depth}": {"iodepth": depth} for depth in (1, 32)}
    options = {"filename": "Ram", "rw": "randread", "size": 200 * 4 * KIB, "group_reporting": 1}
    with fio.start_fio(config, jobs, **options) as run:
        (total,) = run.wait().check()
    assert total["read"]["total_ios"] == 400
    # The two may not overlap, so only the sum of their times is sure.
    assert total["job_runtime"] / 1000 > 0.4 - 2 * BURST_S


@pytest.mark.sanitize
@pytest.mark.parametrize("cpumask", ["0x1", "0x3"])
def test_a_backlog_holds_up_no_other_queue_direction_or_disk(start_target, attach, cpumask):
    target = start_target(cpumask=cpumask)
    slow, free = add_ram_disk(target, "Slow"), add_ram_disk(target, "Free")
    controller = attach(target.export(slow, free, num_shared_buffers=16))
    limit(target, slow, r_mbytes_per_sec=1)
    deep = [controller.io_queue() for _ in range(5)]
    for queue in deep:
        park(queue, BACKLOG[:120])
    shallow = controller.io_queue()
    for lba in range(4):
        check_io(shallow, lba=lba)
    deep[0].run(nvme.write(0, bytes(MIB)))
    check_io(deep[0], MIB, nsid=2)
    assert target.rpc("nvmf_get_stats")["poll_groups"][0]["pending_bdev_io"] == 0
    assert stat(target, slow, "num_read_ops") < 60


@pytest.mark.sanitize
def test_parked_writes_keep_their_data(target, attach):
    name = add_ram_disk(target)
    queue = attach(target.export(name)).io_queue()
    limit(target, name, w_mbytes_per_sec=1)
    pages = [os.urandom(4 * KIB) for _ in range(100)]
    requests = []
    for index, page in enumerate(pages):
        requests += park(queue, [nvme.write(8 * index, page, in_capsule=True)])
    limit(target, name, w_mbytes_per_sec=0)
    assert {queue.wait(request).status for request in requests} == {Status.SUCCESS}
    assert queue.run(nvme.read(0, 400 * KIB)).data == b"".join(pages)


@pytest.mark.sanitize
@pytest.mark.parametrize("cause", ["disconnect", "preempt", "ana", "remove", "delete"])
def test_parked_commands_end_when_they_may_no_longer_run(target, attach, cause):
    name = add_ram_disk(target)
    export = Export("nqn.2016-06.io.spdk:limited", "127.0.0.1", free_port())
    ana.create(target, export.nqn, name)
    ana.add_path(target, export)
    queue = attach(export).io_queue()
    queue.run(reservations.register(1))
    limit(target, name, rw_mbytes_per_sec=1)
    # The writes have their data in the target, and would be next after the reads.
    late = [nvme.write(0, os.urandom(4 * KIB), in_capsule=True)] * 6
    requests = park(queue, BACKLOG[:120] + late)
    if cause == "disconnect":
        queue.close()
        attach(export).io_queue().run(nvme.write(8, PAGE))
    elif cause == "preempt":
        other = attach(export, hostnqn=OTHER_HOST).io_queue()
        other.run(reservations.register(2))
        other.run(reservations.preempt(2, 1, reservations.WRITE_EXCLUSIVE, abort=True))
    elif cause == "ana":
        ana.set_state(target, export, "inaccessible")
    elif cause == "remove":
        target.rpc("nvmf_subsystem_remove_ns", nqn=export.nqn, nsid=1)
    else:
        target.rpc("bdev_malloc_delete", name=name)
    if cause != "disconnect":
        assert Status.SUCCESS not in {queue.wait(request).status for request in requests[60:]}
    if cause != "delete":
        wait_until(lambda: stat(target, name, "io_error") == {"failed": 6}, what="the writes' end")
        assert stat(target, name, "num_write_ops") == (cause == "disconnect")


@pytest.mark.sanitize
@pytest.mark.parametrize("limited", ["Malloc0", "Malloc0p0", "Malloc0 Malloc0p0"])
@pytest.mark.parametrize("method", ["bdev_malloc_delete", "bdev_split_delete"])
def test_a_stack_is_removed_under_parked_commands(start_target, attach, limited, method):
    target = start_target(cpumask="0x3")
    base = add_ram_disk(target)
    parts = target.rpc("bdev_split_create", base_bdev=base, split_count=2)
    controller = attach(target.export(*parts))
    for name in limited.split():
        limit(target, name, rw_mbytes_per_sec=1)
    queues = [controller.io_queue(), controller.io_queue()]
    late = [nvme.write(0, os.urandom(4 * KIB), in_capsule=True), nvme.copy(8, [(0, 8)])]
    batches = [park(queue, BACKLOG[:120] + late) for queue in queues]
    target.rpc(method, **{"base_bdev" if "split" in method else "name": base})
    for queue, requests in zip(queues, batches, strict=True):
        assert Status.SUCCESS not in {queue.wait(request).status for request in requests[60:]}
    if "split" in method:
        assert stat(target, base, "num_write_ops") == 0
        assert (base in limits_of(target)) == (base in limited.split())


@pytest.mark.sanitize
@pytest.mark.parametrize("kind", ["malloc", "aio"])
def test_data_survives_changes_of_limits_and_histograms(start_target, tmp_path, kind):
    target = start_target(cpumask="0x3")
    base = add_disk(target, kind, tmp_path)
    (part,) = target.rpc("bdev_split_create", base_bdev=base, split_count=1)
    own_limit = ("bdev_set_qos_limit", {"name": "Nvme0n1", "rw_ios_per_sec": 5000})
    config = fio.write_config(tmp_path / "host.json", fio.attach(target.export(part)), own_limit)
    jobs = {
        f"bs{bs}": {"bs": bs, "offset": i * 4 * MIB, "size": min(512 * bs, 4 * MIB)}
        for i, bs in enumerate((512, 4 * KIB, 32 * KIB, MIB))
    }
    options = {"filename": "Nvme0n1", "rw": "randwrite", "iodepth": 32, **fio.Pattern().options}
    changes = itertools.cycle(
        [{"rw_ios_per_sec": 2000}, {"w_mbytes_per_sec": 9}, {}, {"rw_mbytes_per_sec": 30}, {}]
    )
    with fio.start_fio(config, jobs, **options) as run:
        for step, name in enumerate(itertools.cycle((base, part))):
            limit(target, name, **NO_LIMITS | next(changes))
            target.rpc("bdev_enable_histogram", name=name, enable=True, granularity=step % 11)
            time.sleep(0.005)
            target.rpc("bdev_get_histogram", name=name)
            if run.process.poll() is not None:
                break
        results = run.wait().check()
    assert [job["read"]["io_bytes"] for job in results] == [job["size"] for job in jobs.values()]
