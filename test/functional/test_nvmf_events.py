"""Asynchronous events and the Keep Alive timer."""

import os
import time

import pytest

from harness import nvme, shortest, wait_until
from harness.nvme import Feature, Log, Status
from harness.nvmf import (
    DISK_BLOCKS,
    KIB,
    MIB,
    OTHER_NQN,
    add_disk,
    add_namespace,
    add_ram_disk,
    check_disconnected,
    check_io,
    complaints,
    is_waiting,
    post,
    wait_for_controllers,
)

pytest_plugins = ["harness.nvmf_fixtures"]
pytestmark = pytest.mark.sanitize

NAMESPACES_CHANGED = Log.CHANGED_NAMESPACES << 16 | 0x00 << 8 | 0x2
TEMPERATURE_CROSSED = Log.SMART << 16 | 0x01 << 8 | 0x1
TEMPERATURE_WARNING = 1 << 1


@pytest.fixture
def watcher(controller):
    controller.admin.run(nvme.set_feature(Feature.EVENTS, nvme.EVENT_NAMESPACES))
    return controller


@pytest.fixture
def grow(target, disk):
    """Adds the namespace with the given identifier."""

    def add(nsid):
        target.rpc("bdev_null_create", name=f"Null{nsid}", num_blocks=8, block_size=512)
        add_namespace(target, disk, f"Null{nsid}", nsid=nsid)

    return add


def check_notice(controller, request):
    controller.admin.wait(request)
    assert (request.status, request.result) == (Status.SUCCESS, NAMESPACES_CHANGED)


def changed(controller, **options):
    return nvme.namespace_list(controller.log(Log.CHANGED_NAMESPACES, 4096, **options))


def test_four_requests_may_wait_and_a_fifth_is_refused(watcher, grow):
    waiting = [post(watcher) for _ in range(4)]
    assert watcher.admin.execute(nvme.async_event()).status == Status.AER_LIMIT_EXCEEDED
    grow(2)
    watcher.admin.step()
    assert sum(is_waiting(watcher, request) for request in waiting) == 3
    assert is_waiting(watcher, post(watcher))


def test_each_kind_of_change_is_announced_and_logged(target, disk, watcher, grow):
    changes = [
        (5, lambda: grow(5)),
        (5, lambda: target.rpc("bdev_null_resize", name="Null5", new_size=2)),
        (5, lambda: target.rpc("nvmf_subsystem_remove_ns", nqn=disk.nqn, nsid=5)),
        (1, lambda: target.rpc("bdev_malloc_delete", name="Malloc0")),
    ]
    for nsid, change in changes:
        request = post(watcher)
        assert request.status is None
        change()
        check_notice(watcher, request)
        assert changed(watcher) == [nsid]
        assert changed(watcher) == []
    assert watcher.namespaces() == []


def test_an_event_is_kept_until_a_request_is_posted(watcher, grow):
    grow(2)
    wait_until(lambda: watcher.namespaces() == [1, 2])
    check_notice(watcher, post(watcher))


def test_events_are_masked_until_the_log_is_read(target, disk, watcher, grow):
    first = post(watcher)
    grow(7)
    check_notice(watcher, first)

    second = post(watcher)
    grow(3)
    target.rpc("nvmf_subsystem_remove_ns", nqn=disk.nqn, nsid=7)
    assert is_waiting(watcher, second)
    assert changed(watcher, retain=True) == [3, 7]
    grow(4)
    assert is_waiting(watcher, second)

    assert 4 in changed(watcher)
    grow(5)
    check_notice(watcher, second)
    assert changed(watcher) == [5]


def test_only_controllers_that_asked_are_told(target, disk, watcher, attach, grow):
    deaf, keen, stranger = attach(disk), attach(disk), attach(target.export(nqn=OTHER_NQN))
    deaf.admin.run(nvme.set_feature(Feature.EVENTS, 0))
    for controller in (keen, stranger):
        controller.admin.run(nvme.set_feature(Feature.EVENTS, nvme.EVENT_NAMESPACES))
    requests = {controller: post(controller) for controller in (watcher, deaf, keen, stranger)}
    grow(2)
    for controller in (watcher, keen):
        check_notice(controller, requests[controller])
        assert changed(controller) == [2]
    for controller in (deaf, stranger):
        assert is_waiting(controller, requests[controller])
    assert changed(stranger) == []


@pytest.mark.parametrize("enabled_first", [True, False])
def test_a_temperature_beyond_its_threshold_is_announced(controller, enabled_first):
    enable = nvme.set_feature(Feature.EVENTS, TEMPERATURE_WARNING)
    lower = nvme.set_feature(Feature.TEMPERATURE, 274)
    first, second = (enable, lower) if enabled_first else (lower, enable)
    request = post(controller)
    controller.admin.run(first)
    assert is_waiting(controller, request)
    controller.admin.run(second)
    assert not is_waiting(controller, request)
    assert (request.status, request.result) == (Status.SUCCESS, TEMPERATURE_CROSSED)
    assert nvme.smart_log(controller.log(Log.SMART, 512)).critical_warning == TEMPERATURE_WARNING


def test_a_reset_forgets_the_requests(watcher, grow):
    old = [post(watcher) for _ in range(4)]
    watcher.reset()
    watcher.enable()
    watcher.admin.run(nvme.set_feature(Feature.EVENTS, nvme.EVENT_NAMESPACES))
    new = post(watcher)
    grow(2)
    check_notice(watcher, new)
    assert Status.SUCCESS not in [request.status for request in old]


@pytest.mark.parametrize("kind", ["aio", "uring"])
def test_a_file_that_grew_can_be_used_to_its_new_end(target, attach, tmp_path, kind):
    controller = attach(target.export(add_disk(target, kind, tmp_path)))
    controller.admin.run(nvme.set_feature(Feature.EVENTS, nvme.EVENT_NAMESPACES))
    queue, request, before = controller.io_queue(), post(controller), controller.namespace()
    assert queue.execute(nvme.read(DISK_BLOCKS, 512)).status == Status.LBA_OUT_OF_RANGE
    pending = queue.wait_r2t(queue.submit(nvme.write(0, bytes(64 * KIB)), held=True))

    os.truncate(tmp_path / "Disk0", DISK_BLOCKS * 512 + MIB)
    target.rpc(f"bdev_{kind}_rescan", name="Disk0")
    check_notice(controller, request)
    after = controller.namespace()
    assert (after.nsze, after.nguid) == (DISK_BLOCKS + 2048, before.nguid)
    assert queue.wait(queue.release(pending)).status == Status.SUCCESS
    check_io(queue, MIB, DISK_BLOCKS)


def test_a_silent_host_is_dropped_and_a_talking_one_is_not(target, attach):
    export = target.export(add_ram_disk(target), min_kato=100, kas=1)
    timeless, talking = attach(export, kato_ms=0), attach(export, kato_ms=2000)
    started = time.monotonic()
    silent = attach(export, kato_ms=2000)
    queue = silent.io_queue()
    queue.wait_r2t(queue.submit(nvme.write(0, bytes(64 * KIB)), held=True))
    silent.admin.submit(nvme.async_event())
    before = complaints(target)

    def silent_one_is_gone():
        talking.admin.run(nvme.keep_alive())
        return len(target.rpc("nvmf_subsystem_get_controllers", nqn=export.nqn)) < 3

    wait_until(silent_one_is_gone)
    assert time.monotonic() - started >= shortest(2)
    talking.admin.run(nvme.keep_alive())
    (line,) = complaints(target)[len(before) :]
    assert silent.hostnqn in line and "alive" in line.lower()
    check_disconnected(silent.admin, queue)
    check_io(timeless.io_queue())


def test_set_features_changes_the_keep_alive_timer(target, attach):
    export = target.export(min_kato=100, kas=1)
    controller = attach(export)
    controller.admin.run(nvme.set_feature(Feature.KEEP_ALIVE, 100))
    check_disconnected(controller.admin)
    wait_for_controllers(target, export, 0)
