"""Partitions, delay and error bdevs, alone and stacked."""

import errno
import itertools
import os
import time

import pytest

from bdevs import check_refusal, describe, serving
from config_files import as_json, call, disks, null_disk, saved, write
from harness import RpcError, nvme, wait_until
from harness.fio import Pattern, malloc, run_fio, start_fio, write_config
from harness.fio import attach as attach_call
from harness.nvme import Status
from harness.nvmf import (
    DISK_BLOCKS,
    KIB,
    MIB,
    NO_NAMESPACE,
    add_disk,
    add_ram_disk,
    check_io,
    complaints,
)

pytest_plugins = ["harness.nvmf_fixtures"]

INVALID_PARAMS = -32602
LATENCIES = ["avg_read_latency", "p99_read_latency", "avg_write_latency", "p99_write_latency"]


def delay(base, name, latency_us=0):
    return {"base_bdev_name": base, "name": name, **dict.fromkeys(LATENCIES, latency_us)}


def deep_stack(base):
    """The calls for twelve layers that grow with the base, and the name of the top one."""
    calls = []
    for level in range(6):
        calls.append(("bdev_error_create", {"base_name": base}))
        calls.append(("bdev_delay_create", delay(f"EE_{base}", f"D{level}", level % 2 * 50)))
        base = f"D{level}"
    return calls, base


def bdev_calls(target):
    return target.rpc("framework_get_config", name="bdev")


def identities(target):
    keys = ["uuid", "num_blocks", "driver_specific"]
    bdevs = target.rpc("bdev_get_bdevs")
    return {bdev["name"]: [bdev[key] for key in keys] for bdev in bdevs if not bdev["claimed"]}


def test_a_file_in_spdks_order_gives_spdks_bdevs(start_target, tmp_path):
    """The order of the calls and the partitions' UUIDs are those of SPDK 26.05."""
    calls = [
        call("bdev_error_create", base_name="Slow"),
        call("bdev_split_create", base_bdev="Base", split_count=3, split_size_mb=0),
        call("bdev_delay_create", **delay("Basep1", "Slow", 4)),
        null_disk("Base", num_blocks=16384, uuid="11111111-2222-3333-4444-555555555555"),
    ]
    target = start_target("-c", write(tmp_path, as_json(bdev=calls)))
    middle, slow, top = (describe(target, name) for name in ("Basep1", "Slow", "EE_Slow"))

    assert middle["uuid"] == "86bc45c8-22c3-5880-bddc-852feb78e5f4"
    assert (middle["product_name"], middle["claimed"]) == ("Split Disk", True)
    assert middle["driver_specific"] == {"split": {"base_bdev": "Base", "offset_blocks": 5461}}
    assert slow["driver_specific"] == {"delay": delay("Basep1", "Slow", 4) | {"uuid": slow["uuid"]}}
    assert top["driver_specific"] == {"error_disk": {"base_bdev": "Slow"}}
    assert (top["product_name"], top["num_blocks"]) == ("Error Injection Disk", 5461)

    target.rpc(
        "bdev_delay_update_latency", delay_bdev_name="Slow", latency_type="avg_read", latency_us=9
    )
    second = start_target("-c", write(tmp_path, as_json(bdev=bdev_calls(target))))
    assert second.rpc("bdev_get_bdevs") == target.rpc("bdev_get_bdevs")
    assert describe(second, "Slow")["driver_specific"]["delay"]["avg_read_latency"] == 9


def test_ini_sections(start_target, tmp_path):
    text = "[Split]\nSplit a 2\nSplit b 9 3\n[BdevError]\nBdevError ap0\n[Null]\nDev a 8\nDev b 7\n"
    target = start_target("-c", write(tmp_path, text))
    mib = {name: blocks * size // MIB for name, (blocks, size) in disks(target).items()}
    assert mib == {"a": 8, "ap0": 4, "ap1": 4, "EE_ap0": 4, "b": 7, "bp0": 3, "bp1": 3}


@pytest.mark.parametrize("count", [3, 4], ids=["odd_size", "whole_mib"])
def test_partitions_stay_put_on_a_base_that_grows(start_target, attach, tmp_path, count):
    first = start_target()
    add_disk(first, "aio", tmp_path)
    names = first.rpc("bdev_split_create", base_bdev="Disk0", split_count=count)
    before = identities(first)
    data = check_io(attach(first.export(names[1])).io_queue())
    os.truncate(tmp_path / "Disk0", 64 * MIB)
    first.rpc("bdev_aio_rescan", name="Disk0")
    assert describe(first, names[1])["num_blocks"] == DISK_BLOCKS // count
    config = write(tmp_path, as_json(bdev=bdev_calls(first)))
    assert first.stop() == 0

    second = start_target("-c", config)
    assert identities(second) == before
    assert attach(second.export(names[1])).io_queue().run(nvme.read(0, len(data))).data == data
    assert (tmp_path / "Disk0").read_bytes().index(data) == DISK_BLOCKS // count * 512


def test_claims_and_bad_input(target):
    for name in ("Split", "Exported", "Free", "Freep1", "Small"):
        target.rpc("bdev_null_create", name=name, num_blocks=8, block_size=512)
    target.rpc("bdev_split_create", base_bdev="Split", split_count=2)
    target.rpc("bdev_error_create", base_name="Splitp0")
    export = target.export("Exported")
    uuid = describe(target, "Split")["uuid"]
    on_base = {"nqn": export.nqn, "namespace": {"bdev_name": "Split"}}
    fault = {"name": "EE_Splitp0", "io_type": "read"}

    def split(base, count=2, **params):
        return "bdev_split_create", {"base_bdev": base, "split_count": count, **params}

    for method, params, code, text in [
        ("nvmf_subsystem_add_ns", on_base, None, "claimed by bdev 'Splitp0'"),
        ("bdev_delay_create", delay("Split", "D"), -errno.EBUSY, "claimed"),
        ("bdev_delay_create", delay("Exported", "D"), -errno.EBUSY, export.nqn),
        ("bdev_delay_create", delay("Absent", "Free"), -errno.EEXIST, "is taken"),
        ("bdev_delay_delete", {"name": "Splitp1"}, -errno.ENODEV, "Split Disk"),
        (*split("Split"), INVALID_PARAMS, "File exists"),
        (*split(uuid), INVALID_PARAMS, "claimed"),
        (*split("Free"), INVALID_PARAMS, "'Freep1' is taken"),
        (*split("Free", 0), INVALID_PARAMS, "split_count"),
        (*split("Small", 9), INVALID_PARAMS, "split_count 9"),
        (*split("Small", split_size_mb=1), INVALID_PARAMS, "up to 4096"),
        (*split("Small", split_size_bytes=513), INVALID_PARAMS, "multiple of 512"),
        ("bdev_split_delete", {"base_bdev": "Splitp1"}, INVALID_PARAMS, "has not been split"),
        ("bdev_error_inject_error", fault | {"error_type": "corrupt_data"}, -22, "corrupt_value"),
        ("bdev_error_inject_error", fault | {"error_type": "nvme_failure"}, -22, "nvme_sc"),
    ]:
        check_refusal(target, method, params, code, text)
    target.rpc("bdev_split_delete", base_bdev=uuid)
    target.rpc("nvmf_subsystem_add_ns", **on_base)


def test_a_stack_returns_with_its_base_until_it_is_deleted(target):
    empty = saved(target)
    assert target.rpc("bdev_split_create", base_bdev="Malloc0", split_count=2) == []
    target.rpc("bdev_delay_create", **delay("Malloc0p1", "Slow"))
    target.rpc("bdev_error_create", base_name="Slow")
    for _ in range(2):
        add_ram_disk(target)
        assert set(disks(target)) == {"Malloc0", "Malloc0p0", "Malloc0p1", "Slow", "EE_Slow"}
        target.rpc("bdev_malloc_delete", name="Malloc0")
        assert disks(target) == {}
    target.rpc("bdev_split_delete", base_bdev="Malloc0")
    target.rpc("bdev_delay_delete", name="Slow")
    target.rpc("bdev_error_delete", name="EE_Slow")
    assert saved(target) == empty


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("method", "params", "name", "others"),
    [
        ("bdev_delay_create", delay("Base", "Slow"), "Slow", ["Slow2"]),
        ("bdev_error_create", {"base_name": "Base"}, "EE_Base", ["EE_Bas"]),
        (
            "bdev_split_create",
            {"base_bdev": "Base", "split_count": 2},
            "Basep1",
            ["Basep2", "Basep01", "Basep1p0", "Basep"],
        ),
    ],
)
def test_a_waiting_bdev_shares_its_name_with_no_other(target, method, params, name, others):
    """Or the two could change places at the next start, under the same export."""

    def add_null(name):
        target.rpc("bdev_null_create", name=name, num_blocks=4096, block_size=512)

    add_null(name)
    with pytest.raises(RpcError, match=f"'{name}' is taken"):
        target.rpc(method, **params)
    target.rpc("bdev_null_delete", name=name)
    target.rpc(method, **params)
    with pytest.raises(RpcError, match=f"'{name}' is reserved by {method}"):
        add_null(name)
    for other in [*others, "Base"]:
        add_null(other)
    assert name in disks(target)


def test_a_split_needs_all_of_its_names(target):
    """Even of partitions that do not fit, since it may wait for its base at the next start."""
    for name in ("Base", "Basep3"):
        target.rpc("bdev_null_create", name=name, num_blocks=4096, block_size=512)
    split = {"base_bdev": "Base", "split_count": 4, "split_size_mb": 1}
    with pytest.raises(RpcError, match="'Basep3' is taken"):
        target.rpc("bdev_split_create", **split)
    for name in ("Base", "Basep3"):
        target.rpc("bdev_null_delete", name=name)
    target.rpc("bdev_delay_create", **delay("Absent", "Basep3"))
    with pytest.raises(RpcError, match="'Basep3' is reserved by bdev_delay_create"):
        target.rpc("bdev_split_create", **split)


def test_a_given_uuid_returns_only_with_the_same_disk(target):
    given, same = "11111111-2222-3333-4444-555555555555", "66666666-2222-3333-4444-555555555555"
    target.rpc("bdev_delay_create", **delay("Malloc0", "Slow"), uuid=given)
    for base, is_kept in [({"uuid": same}, True), ({"uuid": same}, True), ({}, False)]:
        add_ram_disk(target, **base)
        assert (describe(target, "Slow")["uuid"] == given) == is_kept
        assert (given in str(bdev_calls(target))) == is_kept
        target.rpc("bdev_malloc_delete", name="Malloc0")


@pytest.mark.sanitize
@pytest.mark.parametrize("whole_host", [False, True])
def test_held_io_ends_with_its_queue(target, attach, whole_host):
    """Or it would keep the queue for ever, and a write could land on its host's newer data."""
    target.rpc("bdev_error_create", base_name=add_ram_disk(target))
    target.rpc("bdev_split_create", base_bdev="EE_Malloc0", split_count=2)
    export = target.export("EE_Malloc0p1")
    fault = {"name": "EE_Malloc0", "error_type": "pending", "num": 9}
    target.rpc("bdev_error_inject_error", io_type="all", **fault)
    controller = attach(export)
    queue = controller.io_queue()
    held = [nvme.write(0, b"\1" * 512), nvme.read(0, 512), nvme.compare(0, bytes(512))]
    queue.submit_all([*held, nvme.flush(), nvme.dataset_management([(4, 1)])])
    queue.run(nvme.write_zeroes(8, 1))
    (controller if whole_host else queue).close()

    def queues():
        return target.rpc("nvmf_subsystem_get_qpairs", nqn=export.nqn)

    wait_until(lambda: len(queues()) == (0 if whole_host else 1), what="the queues to go")
    target.rpc("bdev_error_inject_error", io_type="clear", **fault)
    target.rpc("bdev_error_resume_pending", name="EE_Malloc0")
    assert attach(export).io_queue().run(nvme.read(0, 512)).data == bytes(512)


def test_a_delay_holds_back_its_own_kind_of_io(target, attach):
    target.rpc("bdev_delay_create", **delay(add_ram_disk(target), "Slow", 50_000))
    queue = attach(target.export("Slow")).io_queue()
    start = time.monotonic()
    data = check_io(queue)
    # A lower bound, which no load can break. The margin is for the two clocks.
    assert time.monotonic() - start > 0.09

    for kind in ("avg_write", "p99_write"):
        update = {"delay_bdev_name": "Slow", "latency_type": kind, "latency_us": 3600 * 10**6}
        target.rpc("bdev_delay_update_latency", **update)
    held = queue.submit(nvme.write(0, bytes(512)))
    assert queue.run(nvme.read(0, len(data))).data == data
    target.rpc("bdev_delay_delete", name="Slow")
    assert queue.wait(held).status == Status.ABORTED_QUEUE_DELETED


@pytest.mark.sanitize
def test_each_injected_fault(target, attach):
    target.rpc("bdev_error_create", base_name=add_ram_disk(target))
    queue = attach(target.export("EE_Malloc0")).io_queue()
    commands = {
        "read": nvme.read(99, 512),
        "write": nvme.write(99, bytes(512)),
        "unmap": nvme.dataset_management([(99, 1)]),
        "flush": nvme.flush(),
    }

    def inject(io_type, error_type, **params):
        params |= {"name": "EE_Malloc0", "io_type": io_type, "error_type": error_type}
        target.rpc("bdev_error_inject_error", **params)

    def failures():
        statuses = {name: queue.execute(command).status for name, command in commands.items()}
        return {name: status for name, status in statuses.items() if status != Status.SUCCESS}

    def stored():
        return queue.run(nvme.read(0, 512)).data

    for io_type in commands:
        inject(io_type, "failure", num=2)
        assert [failures() for _ in range(3)] == [{io_type: Status.INTERNAL_ERROR}] * 2 + [{}]
    inject("all", "nvme_failure", nvme_sct=2, nvme_sc=0x85, num=9)
    assert failures() == dict.fromkeys(commands, Status.COMPARE_FAILURE)
    inject("clear", "failure")
    assert failures() == {}
    inject("all", "failure", queue_depth=1)
    assert failures() == {}
    inject("all", "nomem", num=3)
    assert failures() == {}

    corrupt = bytes(7) + b"\x81" + bytes(504)
    inject("read", "corrupt_data", corrupt_offset=7, corrupt_value=0x81)
    assert [stored(), stored()] == [corrupt, bytes(512)]
    inject("write", "corrupt_data", corrupt_offset=7, corrupt_value=0x81)
    queue.run(nvme.write(0, bytes(512)))
    assert stored() == corrupt

    inject("write", "pending")
    held = queue.submit(nvme.write(0, b"\1" * 512))
    assert (stored(), held.status) == (corrupt, None)
    target.rpc("bdev_error_resume_pending", name="EE_Malloc0")
    assert (queue.wait(held).status, stored()) == (Status.SUCCESS, b"\1" * 512)


@pytest.mark.sanitize
def test_96_partitions_of_a_ram_disk_keep_their_own_data(start_target, attach):
    target = start_target(cpumask="0x3")
    names = target.rpc("bdev_split_create", base_bdev=add_ram_disk(target), split_count=96)
    controller = attach(target.export(*names))
    writer, reader = controller.io_queue(), controller.io_queue()
    size = DISK_BLOCKS // 96 * 512
    contents = {nsid: os.urandom(size) for nsid in range(1, 97)}
    writer.run_all([nvme.write(0, data, nsid=nsid) for nsid, data in contents.items()])
    for nsid, data in contents.items():
        assert reader.run(nvme.read(0, size, nsid=nsid)).data == data
    beyond = nvme.write(size // 512 - 1, bytes(1024))
    assert writer.execute(beyond).status == Status.LBA_OUT_OF_RANGE


@pytest.mark.sanitize
def test_fio_verifies_partitions_of_a_deep_stack(tmp_path):
    calls, top = deep_stack("Ram")
    split = "bdev_split_create", {"base_bdev": top, "split_count": 2}
    config = write_config(tmp_path / "bdev.json", malloc("Ram"), *calls, split)
    jobs = {f"job{i}": {"filename": f"{top}p{i}", **Pattern().options} for i in range(2)}
    for result in run_fio(config, jobs, rw="randwrite", bs="4k", iodepth=32).check():
        assert result["write"]["io_bytes"] == result["read"]["io_bytes"] == 2 * MIB


@pytest.mark.sanitize
def test_a_stack_goes_from_under_fios_own_jobs(tmp_path):
    calls, top = deep_stack("Ram")
    config = write_config(tmp_path / "bdev.json", malloc("Ram"), *calls)
    job = {"filename": top, "rw": "randrw", "iodepth": 32, "time_based": 1, "runtime": 600}
    with serving(config, {"first": job, "second": job}) as client:
        wait_until(lambda: client.bdev_get_iostat(name="Ram")["bdevs"][0]["num_write_ops"] > 200)
        client.bdev_delay_delete(name="D2")
        assert client.bdev_get_bdevs()[-1]["name"] == "EE_D1"


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("method", "name", "left"), [("bdev_aio_delete", "Disk0", 0), ("bdev_delay_delete", "D2", 6)]
)
def test_a_deep_stack_grows_and_goes_under_verifying_io(
    start_target, closing, attach, tmp_path, method, name, left
):
    target = start_target(cpumask="0x3")
    calls, top = deep_stack(add_disk(target, "aio", tmp_path))
    for each, params in calls:
        target.rpc(each, **params)
    export = target.export(top)
    controller = attach(export)
    queue = controller.io_queue()
    jobs = {f"job{i}": {"offset": i * MIB, **Pattern().options} for i in range(2)}
    load = {"rw": "randwrite", "size": 256 * KIB, "iodepth": 16, "loops": 10**6}
    config = write_config(tmp_path / "host.json", attach_call(export))
    fio = closing(start_fio(config, jobs, filename="Nvme0n1", **load))

    def wait_for_verifying_reads():
        def reads():
            return target.rpc("bdev_get_iostat", name="Disk0")["bdevs"][0]["num_read_ops"]

        before = reads()
        wait_until(lambda: fio.is_running() and reads() > before + 256, what="reads")

    for factor in (2, 3):
        wait_for_verifying_reads()
        os.truncate(tmp_path / "Disk0", factor * DISK_BLOCKS * 512)
        target.rpc("bdev_aio_rescan", name="Disk0")
        assert controller.namespace().nsze == factor * DISK_BLOCKS
        data = check_io(queue, lba=factor * DISK_BLOCKS - 8)
        assert (tmp_path / "Disk0").read_bytes().endswith(data)
    wait_for_verifying_reads()

    target.rpc(method, name=name)
    assert not complaints(target)
    assert len(disks(target)) == left
    assert queue.execute(nvme.read(0, 512)).status in NO_NAMESPACE
    assert errno.EILSEQ not in {job["error"] for job in fio.wait().jobs}


@pytest.mark.sanitize
def test_the_deepest_stack_works_and_takes_no_more(target, attach):
    names = [add_ram_disk(target), *(f"D{level}" for level in range(256))]
    for base, name in itertools.pairwise(names):
        target.rpc("bdev_delay_create", **delay(base, name))
    check_refusal(target, "bdev_delay_create", delay("D255", "More"), -errno.EINVAL, "256 others")
    check_io(attach(target.export("D255")).io_queue())
    target.rpc("bdev_malloc_delete", name="Malloc0")
    assert (disks(target), complaints(target)) == ({}, [])
