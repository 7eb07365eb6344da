"""Hosts share buffers and reactors, and none can keep them from the others."""

import os

import pytest

from harness import nvme, wait_until
from harness.nvme import Log, Status
from harness.nvmf import KIB, MIB, OTHER_HOST, add_disk, add_ram_disk, check_io

pytest_plugins = ["harness.nvmf_fixtures"]
pytestmark = pytest.mark.sanitize

SIZES = (512, 4 * KIB, 16 * KIB, 128 * KIB, MIB)


@pytest.fixture(params=["malloc", "aio"])
def scarce(request, target, tmp_path):
    """An export whose transport has very few buffers."""
    return target.export(add_disk(target, request.param, tmp_path), num_shared_buffers=16)


def check_served(attach, export):
    controller = attach(export, hostnqn=OTHER_HOST)
    queue = controller.io_queue()
    for size in SIZES:
        check_io(queue, size, lba=8192)
    queue.run_all([nvme.write(8192, bytes(128 * KIB)), nvme.read(8192, 128 * KIB)] * 16)
    assert len(controller.log(Log.SMART, 512)) == 512


def test_a_host_that_never_reads_starves_no_other(scarce, attach):
    hog = attach(scarce)
    data = check_io(hog.io_queue(), MIB)
    stalled = []
    for size in (4 * KIB, 128 * KIB, MIB, MIB):
        queue = hog.io_queue(receive_buffer=16 * KIB)
        stalled.append((queue, queue.submit_all([nvme.read(0, size)] * 127)))
    hog.admin.run(nvme.keep_alive())
    check_served(attach, scarce)

    queue, requests = stalled[1]
    assert {queue.wait(request).data for request in requests} == {data[: 128 * KIB]}


def test_a_host_that_never_sends_its_data_starves_no_other(scarce, attach):
    hog, data = attach(scarce), os.urandom(MIB)
    stalled = []
    for size in (4 * KIB, 128 * KIB, MIB, MIB):
        queue = hog.io_queue()
        write = nvme.write(0, data[:size], in_capsule=False)
        stalled.append((queue, queue.submit_all([write] * 127, held=True)))
    hog.admin.run(nvme.keep_alive())
    check_served(attach, scarce)

    queue, requests = stalled[1]
    for request in requests:
        queue.release(request)
    assert {queue.wait(request).status for request in requests} == {Status.SUCCESS}
    assert queue.run(nvme.read(0, 128 * KIB)).data == data[: 128 * KIB]


def test_a_host_makes_progress_while_stalled_hosts_hold_the_whole_pool(target, scarce, attach):
    def waits():
        return target.rpc("nvmf_get_stats")["poll_groups"][0]["pending_bdev_io"]

    hog = attach(scarce)
    for size in SIZES[1:]:
        before = waits()
        # A queue that holds nothing has to wait only when its class has nothing left to give.
        while waits() == before:
            queue = hog.io_queue()
            queue.wait_r2t(queue.submit(nvme.write(0, bytes(size), in_capsule=False), held=True))
    check_served(attach, scarce)


def test_r2t_data_behind_a_queue_full_of_capsules_is_still_read(scarce, attach):
    queue = attach(scarce).io_queue()
    large, small = os.urandom(MIB), os.urandom(16 * KIB)
    queue.run_all([nvme.write(0, large)] * 20 + [nvme.write(2048, small)] * 107)
    assert queue.run(nvme.read(0, MIB)).data == large
    assert queue.run(nvme.read(2048, len(small))).data == small


def test_buffers_come_back_from_hosts_that_leave(scarce, attach):
    for _ in range(20):
        with attach(scarce) as leaving:
            writer, reader = leaving.io_queue(), leaving.io_queue(receive_buffer=4 * KIB)
            reader.submit_all([nvme.read(0, MIB)] * 8)
            writer.wait_r2t(writer.submit_all([nvme.write(0, bytes(MIB))] * 8, held=True)[0])
    check_served(attach, scarce)


@pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="needs cores 0 and 1")
def test_io_queues_are_spread_evenly_over_the_reactors(start_target, attach):
    target = start_target(cpumask="0x3")
    export = target.export(add_ram_disk(target))

    def counts(key):
        return [group[key] for group in target.rpc("nvmf_get_stats")["poll_groups"]]

    # Taking connections in turn would give one every admin queue and the other every I/O queue.
    placed = {0: [], 1: []}
    for _ in range(6):
        before = counts("current_io_qpairs")
        queue = attach(export).io_queue()
        placed[int(counts("current_io_qpairs")[1] > before[1])].append(queue)
    assert counts("current_io_qpairs") == [3, 3]
    assert sum(counts("current_admin_qpairs")) == 6
    data = check_io(placed[0][0])
    assert placed[1][0].run(nvme.read(0, len(data))).data == data
    assert counts("completed_nvme_io") == [2, 1]

    for queue in placed[0]:
        queue.close()
    wait_until(lambda: counts("current_io_qpairs") == [0, 3])
    controller = attach(export)
    for _ in range(3):
        check_io(controller.io_queue())
    assert (counts("current_io_qpairs"), counts("io_qpairs")) == ([3, 3], [6, 3])
