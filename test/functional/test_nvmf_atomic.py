"""Compare, fused Compare and Write, and Copy."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from bdevs import describe
from harness import host, nvme
from harness.nvme import Status
from harness.nvme_pdu import DATA_DIGEST
from harness.nvmf import (
    DISK_BLOCKS,
    KIB,
    MIB,
    OTHER_HOST,
    add_disk,
    add_ram_disk,
    check_io,
    check_refusals,
    wait_for_controllers,
)

pytest_plugins = ["harness.nvmf_fixtures"]

ZEROS, ONES = bytes(512), b"\1" * 512
DONE = [Status.SUCCESS, Status.SUCCESS]
DIFFERENT = [Status.COMPARE_FAILURE, Status.FUSED_FAILED]


def statuses(queue, commands):
    return [queue.wait(request).status for request in queue.submit_all(commands)]


def stored(queue, lba, size=512):
    return queue.run(nvme.read(lba, size)).data


def check_compare(queue):
    data = check_io(queue, 300 * KIB, lba=3)
    queue.run(nvme.compare(3, data))
    for at in (0, 200 * KIB, len(data) - 1):
        wrong = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        assert queue.execute(nvme.compare(3, wrong)).status == Status.COMPARE_FAILURE


def check_copy(queue):
    model = bytearray(check_io(queue, MIB))
    # Apart; then over its own source, upwards and downwards.
    for lba, sources in [(1000, [(5, 1), (300, 600), (0, 7)]), (9, [(2, 900)]), (2, [(9, 900)])]:
        queue.run(nvme.copy(lba, sources))
        data = b"".join(model[first * 512 : (first + count) * 512] for first, count in sources)
        model[lba * 512 : lba * 512 + len(data)] = data
        assert stored(queue, 0, MIB) == model


def increment(queue, times):
    """Counts in block 0. Block 1 is written back as it was read."""
    while times > 0:
        old = stored(queue, 0, 1024)
        new = (int.from_bytes(old[:512], "little") + 1).to_bytes(512, "little") + old[512:]
        results = statuses(queue, nvme.compare_and_write(0, old, new) * min(times, 2))
        pairs = [results[at : at + 2] for at in range(0, len(results), 2)]
        assert all(pair in (DONE, DIFFERENT) for pair in pairs)
        times -= pairs.count(DONE)


def overwrite(queue, times):
    """No increment may undo a change of block 1."""
    for _ in range(times):
        data = os.urandom(512)
        queue.run(nvme.write(2, data))
        for change, result in [
            (nvme.write(1, data), data),
            (nvme.write_zeroes(1, 1), ZEROS),
            (nvme.copy(1, [(2, 1)]), data),
        ]:
            queue.run(change)
            assert stored(queue, 1) == result


@pytest.mark.parametrize(
    "kind", [pytest.param("malloc", marks=pytest.mark.sanitize), "aio", "uring", "nvme", "split"]
)
def test_hosts_on_two_reactors_count_exactly(start_target, attach, tmp_path, kind):
    target = start_target(cpumask="0x3")
    if kind == "nvme":
        remote = start_target()
        (disk,) = host.attach(target, remote.export(add_ram_disk(remote)))
    elif kind == "split":
        _, disk = target.rpc("bdev_split_create", base_bdev=add_ram_disk(target), split_count=2)
    else:
        disk = add_disk(target, kind, tmp_path)
    export = target.export(disk)
    ours, theirs = attach(export), attach(export, hostnqn=OTHER_HOST)
    first, second, writer = ours.io_queue(), theirs.io_queue(), ours.io_queue()
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(increment, queue, 50) for queue in (first, second)]
        for job in [*jobs, pool.submit(overwrite, writer, 20)]:
            job.result()
    assert int.from_bytes(stored(first, 0), "little") == 100
    channels = target.rpc("bdev_get_iostat", name=disk, per_channel=True)["channels"]
    assert [channel["num_write_ops"] >= 50 for channel in channels] == [True, True]
    check_compare(first)
    check_copy(first)


@pytest.mark.sanitize
def test_a_write_behind_a_hold_keeps_its_data(queue):
    # The pair waits for the zeroing, and the writes for the pair.
    earlier = queue.submit_all([nvme.write_zeroes(0, DISK_BLOCKS // 2)] * 64)
    earlier += queue.submit_all(nvme.compare_and_write(0, ZEROS * 2, ONES * 2))
    check_io(queue, 512, lba=DISK_BLOCKS - 1)
    data = os.urandom(512)
    write = queue.submit(nvme.write(1, data))
    # What arrives in a later pass overwrites the reactor's receive buffer.
    queue.run(nvme.flush())
    check_io(queue, 4 * KIB, lba=DISK_BLOCKS - 8)
    assert {queue.wait(request).status for request in [*earlier, write]} == {Status.SUCCESS}
    assert stored(queue, 0, 1024) == ONES + data


@pytest.mark.sanitize
def test_a_pair_stays_paired_however_its_data_arrives(queue):
    old = ZEROS * 8
    for order in ([0, 1], [1, 0]):
        new, other = os.urandom(4 * KIB), os.urandom(64 * KIB)
        pair = nvme.compare_and_write(8, old, new, in_capsule=False)
        *halves, large = queue.submit_all([*pair, nvme.write(100, other)], held=True)
        queue.release(queue.wait_r2t(halves[order[0]]))
        assert queue.wait(queue.release(large)).status == Status.SUCCESS
        assert stored(queue, 8, 4 * KIB) == old
        queue.release(halves[order[1]])
        assert [queue.wait(half).status for half in halves] == DONE
        assert stored(queue, 8, 4 * KIB) == new
        old = new


@pytest.mark.sanitize
def test_pairs_need_no_two_buffers_at_once(target, attach):
    controller = attach(target.export(add_ram_disk(target), num_shared_buffers=4))
    pairs = [nvme.compare_and_write(lba, ZEROS, ONES, in_capsule=False) for lba in range(240)]
    queues = [controller.io_queue() for _ in range(4)]
    batches = [
        (queue, queue.submit_all([half for pair in pairs[at::4] for half in pair]))
        for at, queue in enumerate(queues)
    ]
    for queue, requests in batches:
        assert {queue.wait(request).status for request in requests} == {Status.SUCCESS}
    assert stored(queues[0], 0, 240 * 512) == ONES * 240


@pytest.mark.sanitize
@pytest.mark.parametrize("in_capsule", [True, False])
def test_bad_pairs_write_nothing(queue, in_capsule):
    def pair(lba=0, old=ZEROS, new=ONES, **options):
        return nvme.compare_and_write(lba, old, new, in_capsule=in_capsule, **options)

    first, second = pair()
    failed, missing, invalid = Status.FUSED_FAILED, Status.FUSED_MISSING, Status.INVALID_FIELD
    cases = [
        (pair(old=ONES), DIFFERENT),
        ([second], [missing]),
        ([first, nvme.flush(), second], [missing, Status.SUCCESS, missing]),
        ([first, *pair(old=ONES)], [missing, *DIFFERENT]),
        ([first, pair(lba=1)[1]], [invalid, invalid]),
        (pair(new=ONES * 2), [invalid, invalid]),
        (pair(old=ZEROS * 9, new=ONES * 9), [Status.ATOMIC_UNIT_EXCEEDED] * 2),
        ([pair(lba=DISK_BLOCKS)[0], second], [Status.LBA_OUT_OF_RANGE, failed]),
        ([first, pair(lba=DISK_BLOCKS)[1]], [failed, Status.LBA_OUT_OF_RANGE]),
        ([replace(second, flags=0x41), second], [invalid, failed]),
        ([first, replace(first, flags=0x42)], [failed, invalid]),
        ([first, replace(second, flags=0x43)], [missing, invalid]),
    ]
    assert [statuses(queue, commands) for commands, _ in cases] == [each for _, each in cases]
    assert stored(queue, 0, 8 * KIB) == bytes(8 * KIB)
    assert statuses(queue, pair()) == DONE


@pytest.mark.sanitize
def test_a_wrong_digest_fails_both_halves(attach, disk):
    queue = attach(disk, digests=DATA_DIGEST).io_queue()
    for damaged in (0, 1):
        halves = [queue.prepare(half) for half in nvme.compare_and_write(0, ZEROS, ONES)]
        capsules = [bytearray(queue.capsule(half)) for half in halves]
        capsules[damaged][-1] ^= 1
        queue.send(b"".join(capsules))
        assert queue.wait(halves[damaged]).status == Status.TRANSIENT_TRANSPORT_ERROR
        assert queue.wait(halves[1 - damaged]).status == Status.FUSED_FAILED
    assert stored(queue, 0) == ZEROS


@pytest.mark.sanitize
def test_waiting_halves_delay_no_removal(target, disk, controller, queue):
    first, second = nvme.compare_and_write(0, ZEROS, ONES)
    late = replace(first, in_capsule=False)
    halves = queue.submit_all([late, second, late, second, first], held=True)
    queue.wait_r2t(halves[2])
    target.rpc("bdev_malloc_delete", name="Malloc0")
    queue.release(halves[0])
    results = [queue.wait(half).status for half in halves[:2]]
    assert results == [Status.INVALID_NAMESPACE, Status.FUSED_FAILED]
    controller.close()
    wait_for_controllers(target, disk, 0)


@pytest.mark.sanitize
def test_limits_of_copy_and_its_statistics(target, attach):
    target.rpc("bdev_null_create", name="Null0", num_blocks=2**20, block_size=512)
    controller = attach(target.export("Null0"))
    queue, limits = controller.io_queue(), controller.namespace()
    assert (controller.identify().ocfs, limits.nacwu) == (1, 7)
    assert (limits.mssrl, limits.mcl, limits.msrc) == (65535, 128 * MIB // 512, 255)
    too_large, outside = Status.SIZE_LIMIT_EXCEEDED, Status.LBA_OUT_OF_RANGE
    one = nvme.copy(0, [(1, 1)])
    cases = {
        "range": (nvme.copy(0, [(0, 65536)]), too_large),
        "total": (nvme.copy(0, [(0, 65535)] * 4 + [(0, 5)]), too_large),
        "source": (nvme.copy(0, [(0, 1), (2**64 - 1, 2)]), outside),
        "destination": (nvme.copy(2**20 - 1, [(0, 1), (0, 1)]), outside),
        "format": (nvme.copy(0, [(1, 1)], descriptor_format=1), Status.INVALID_FIELD),
        "short": (replace(one, data=one.data[:16]), Status.SGL_LENGTH_INVALID),
    }
    check_refusals(queue, cases)
    queue.run(nvme.copy(0, [(9000, 2)] * 256, in_capsule=False))
    (figures,) = target.rpc("bdev_get_iostat")["bdevs"]
    assert (figures["num_copy_ops"], figures["bytes_copied"]) == (256, 256 * 1024)
    assert (figures["num_read_ops"], figures["num_write_ops"]) == (0, 0)
    assert figures["copy_latency_ticks"] > 0


def test_a_read_only_disk_only_compares(target, attach, tmp_path):
    queue = attach(target.export(add_disk(target, "aio", tmp_path, readonly=True))).io_queue()
    queue.run(nvme.compare(0, ZEROS))
    commands = [*nvme.compare_and_write(0, ZEROS, ONES), nvme.copy(0, [(1, 1)])]
    assert statuses(queue, commands) == [Status.FUSED_FAILED, *[Status.WRITE_PROTECTED] * 2]
    types = describe(target, "Disk0")["supported_io_types"]
    assert (types["compare"], types["compare_and_write"], types["copy"]) == (True, False, False)


def test_masked_commands_are_hidden_and_refused(target, attach):
    export = target.export(add_ram_disk(target), masked_oncs=["nvmcpys"], masked_fuses=["fcws"])
    controller = attach(export)
    data, queue = controller.identify(), controller.io_queue()
    assert (data.oncs & 0x101, data.ocfs, data.fuses) == (1, 0, 0)
    commands = [*nvme.compare_and_write(0, ZEROS, ONES), nvme.copy(0, [(1, 1)])]
    assert statuses(queue, commands) == [*[Status.INVALID_FIELD] * 2, Status.INVALID_OPCODE]
