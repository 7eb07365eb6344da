"""Namespaces, bdevs, listeners, hosts and subsystems come and go while commands are in flight."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from harness import free_port, nvme, wait_until
from harness.nvme import Status
from harness.nvme_pdu import ClosedError, Connection
from harness.nvme_tcp import HOST_NQN, CommandError
from harness.nvmf import (
    KIB,
    MIB,
    NO_NAMESPACE,
    OTHER_HOST,
    OTHER_NQN,
    add_disk,
    add_namespace,
    add_ram_disk,
    allow_only,
    check_disconnected,
    check_io,
    listen,
    unlisten,
    wait_for_controllers,
)

pytest_plugins = ["harness.nvmf_fixtures"]
pytestmark = pytest.mark.sanitize

LARGE = 64 * KIB
CUT_SHORT = NO_NAMESPACE | {Status.NAMESPACE_NOT_READY, Status.ABORTED_QUEUE_DELETED}


@pytest.fixture
def target(start_target):
    """On two reactors where there are two, so that removal has to cross threads."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    return start_target(cpumask=hex(sum(1 << core for core in cores)))


def burst(nsid=1):
    data = os.urandom(LARGE)
    return [
        nvme.write(0, data[: 4 * KIB], nsid=nsid, fua=True),
        nvme.read(0, LARGE, nsid=nsid),
        nvme.write(1024, data, nsid=nsid),
        nvme.read(1024, 512, nsid=nsid),
        nvme.write_zeroes(2048, 64, nsid=nsid),
        nvme.dataset_management([(4096, 8), (4200, 8)], nsid=nsid),
    ] * 5 + [nvme.flush(nsid)]


def under_load(queues, change):
    """Keeps the queues busy during `change`, and returns the statuses, ClosedError among them."""
    seen = set()
    with ThreadPoolExecutor(1) as pool:
        changing = pool.submit(change)
        while True:
            was_over = changing.done()
            try:
                batches = [(queue, queue.submit_all(burst())) for queue in queues]
                seen |= {queue.wait(each).status for queue, batch in batches for each in batch}
            except ClosedError:
                seen.add(ClosedError)
            if was_over or ClosedError in seen:
                changing.result()
                return seen


def stall(controller):
    """Returns queues stuck in each way a host can leave them, and the two unfinished writes."""
    waiting, partway = controller.io_queue(), controller.io_queue()
    deaf = controller.io_queue(receive_buffer=4 * KIB)
    writes = [
        queue.wait_r2t(queue.submit(nvme.write(0, b"\xee" * LARGE), held=True))
        for queue in (waiting, partway)
    ]
    partway.send(partway.data_pdu(writes[1], 0, LARGE)[: LARGE // 2])
    deaf.submit_all([nvme.read(0, MIB)] * 16)
    return (waiting, partway, deaf), writes


def remove(target, export, what, kind):
    if what == "namespace":
        return target.rpc("nvmf_subsystem_remove_ns", nqn=export.nqn, nsid=1)
    return target.rpc(f"bdev_{kind}_delete", name="Disk0")


@pytest.mark.parametrize("what", ["namespace", "bdev"])
@pytest.mark.parametrize("kind", ["malloc", "aio", "uring"])
def test_a_disk_comes_and_goes_under_load(target, attach, tmp_path, kind, what):
    export = target.export(add_disk(target, kind, tmp_path), add_ram_disk(target))
    controller = attach(export)
    queues = [controller.io_queue(), controller.io_queue()]
    kept = check_io(queues[0], nsid=2)
    for _ in range(4):
        seen = under_load(queues, lambda: remove(target, export, what, kind))
        assert seen & NO_NAMESPACE and seen <= CUT_SHORT | {Status.SUCCESS}
        assert controller.namespaces() == [2]

        if what == "bdev":
            add_disk(target, kind, tmp_path)
        seen = under_load(queues, lambda: add_namespace(target, export, "Disk0"))
        assert Status.SUCCESS in seen and seen <= NO_NAMESPACE | {Status.SUCCESS}
    for queue in queues:
        check_io(queue, LARGE)
        assert queue.run(nvme.read(0, len(kept), nsid=2)).data == kept


@pytest.mark.parametrize("what", ["namespace", "bdev"])
@pytest.mark.parametrize("kind", ["malloc", "aio"])
def test_a_stalled_host_neither_delays_removal_nor_writes_to_the_successor(
    target, attach, tmp_path, kind, what
):
    export = target.export(add_disk(target, kind, tmp_path))
    (waiting, partway, deaf), writes = stall(attach(export))
    reads = list(deaf.outstanding.values())
    remove(target, export, what, kind)
    assert add_namespace(target, export, add_ram_disk(target, "Successor")) == 1

    waiting.release(writes[0])
    partway.send(partway.data_pdu(writes[1], 0, LARGE)[LARGE // 2 :])
    for queue, request in zip((waiting, partway), writes, strict=True):
        assert queue.wait(request).status in CUT_SHORT
        assert queue.run(nvme.read(0, LARGE)).data == bytes(LARGE)
    if kind == "aio":
        assert not any((tmp_path / "Disk0").read_bytes()[:LARGE])
    assert {deaf.wait(request).status for request in reads} <= CUT_SHORT | {Status.SUCCESS}


def test_removing_a_listener_ends_only_its_connections(target, disk, attach):
    second = listen(target, replace(disk, port=free_port()))
    neighbour = target.export(add_ram_disk(target, "Malloc1"), nqn=OTHER_NQN, port=disk.port)
    survivors = [attach(second).io_queue(), attach(neighbour).io_queue()]
    doomed = attach(disk)
    stalled, _ = stall(doomed)
    assert ClosedError in under_load([doomed.io_queue()], lambda: unlisten(target, disk))
    check_disconnected(doomed.admin, *stalled)
    wait_for_controllers(target, disk, 1)
    for queue in survivors:
        check_io(queue)
    with pytest.raises(CommandError):
        attach(disk)

    unlisten(target, neighbour)
    with pytest.raises(ConnectionRefusedError):
        attach(disk)
    check_io(attach(listen(target, disk)).io_queue())


def test_removing_a_host_disconnects_it_and_no_other(target, disk, attach):
    allow_only(target, disk, HOST_NQN, OTHER_HOST)
    survivor = attach(disk, hostnqn=OTHER_HOST).io_queue()
    elsewhere = attach(target.export(add_ram_disk(target, "Malloc1"), nqn=OTHER_NQN)).io_queue()
    doomed, also_doomed = attach(disk), attach(disk)
    stalled, _ = stall(also_doomed)

    def revoke():
        target.rpc("nvmf_subsystem_remove_host", nqn=disk.nqn, host=HOST_NQN)

    assert ClosedError in under_load([doomed.io_queue(), doomed.io_queue()], revoke)
    (left,) = target.rpc("nvmf_subsystem_get_controllers", nqn=disk.nqn)
    assert left["hostnqn"] == OTHER_HOST
    check_disconnected(doomed.admin, also_doomed.admin, *stalled)
    check_io(survivor)
    check_io(elsewhere)
    with pytest.raises(CommandError) as raised:
        attach(disk)
    assert raised.value.status == Status.CONNECT_INVALID_HOST


@pytest.mark.parametrize("kind", ["malloc", "uring"])
def test_deleting_a_subsystem_frees_its_name_port_and_bdevs(target, attach, tmp_path, kind):
    add_disk(target, kind, tmp_path)
    survivor = attach(target.export(add_ram_disk(target), nqn=OTHER_NQN)).io_queue()
    port = free_port()
    for _ in range(3):
        export = target.export("Disk0", port=port)
        doomed = attach(export)
        doomed.admin.submit(nvme.async_event())
        stalled, _ = stall(doomed)
        queues = [doomed.io_queue(), doomed.io_queue()]
        seen = under_load(
            queues, lambda nqn=export.nqn: target.rpc("nvmf_delete_subsystem", nqn=nqn)
        )
        assert ClosedError in seen
        check_disconnected(doomed.admin, *stalled)
        assert not target.rpc("bdev_get_bdevs", name="Disk0")[0]["claimed"]
        check_io(survivor)


def test_connects_may_race_with_removal(target, disk, attach):
    def churn():
        for _ in range(15):
            unlisten(target, disk)
            listen(target, disk)
            target.rpc("nvmf_delete_subsystem", nqn=disk.nqn)
            target.export("Malloc0", port=disk.port)

    with ThreadPoolExecutor(1) as pool:
        churning = pool.submit(churn)
        while not churning.done():
            with contextlib.suppress(ConnectionError, CommandError), attach(disk) as controller:
                controller.io_queue().run(nvme.read(0, 512))
        churning.result()
    wait_for_controllers(target, disk, 0)
    check_io(attach(disk).io_queue())


def test_hosts_that_vanish_leave_nothing_behind(target, attach, dial, tmp_path):
    export = target.export(
        add_disk(target, "aio", tmp_path), add_disk(target, "uring", tmp_path, "B")
    )

    def visit(reset):
        controller = attach(export)
        controller.admin.submit(nvme.async_event())
        stall(controller)
        for nsid in (1, 2):
            controller.io_queue().submit_all(burst(nsid))
        hasty_admin, hasty_io = dial(export), dial(export)
        hasty_admin.submit(nvme.connect(export.nqn, HOST_NQN))
        hasty_io.submit(nvme.connect(export.nqn, HOST_NQN, qid=9, cntlid=controller.cntlid))
        mute = Connection(export.address, export.port)
        for connection in (hasty_admin, hasty_io, mute, dial(export), *controller.queues):
            connection.close(reset)

    def descriptors():
        return len(target.descriptors())

    def is_idle():
        groups = target.rpc("nvmf_get_stats")["poll_groups"]
        return not any(n for group in groups for key, n in group.items() if "current" in key)

    # What a reactor opens on first use is not a leak.
    visit(False)
    wait_until(is_idle)
    baseline = descriptors()
    for round_number in range(10):
        visit(round_number % 2)
    wait_until(is_idle)
    wait_until(lambda: descriptors() <= baseline, what=f"{baseline} descriptors")
    assert target.rpc("nvmf_subsystem_get_controllers", nqn=export.nqn) == []


def test_sigterm_with_busy_and_stalled_hosts(target, attach, dial, tmp_path):
    export = target.export(add_disk(target, "aio", tmp_path))
    controller = attach(export)
    stall(controller)
    dial(export)
    assert ClosedError in under_load([controller.io_queue(), controller.io_queue()], target.stop)
    assert target.process.returncode == 0
