"""Reservations as hosts see them. test/unit/test_reservation.c has the rules case by case."""

import dataclasses
import os
import uuid

import pytest

from harness import host, nvme, wait_until
from harness import reservations as resv
from harness.nvme import Log, Status
from harness.nvmf import (
    KIB,
    add_disk,
    add_namespace,
    add_ram_disk,
    check_io,
    check_refusals,
    complaints,
    stopped,
    wait_for_controllers,
)
from harness.reservations import CONFLICT, Host

pytest_plugins = ["harness.nvmf_fixtures"]

ONCS_RESERVATIONS = 1 << 5
OPCODES = (0x0D, 0x0E, 0x11, 0x15)
NOTICE_EVENT = resv.NOTICE_LOG << 16 | 0x6
ZEROS = bytes(4 * KIB)
READS = [nvme.read(0, 4 * KIB), nvme.compare(0, ZEROS)]
WRITES = [
    nvme.write(0, ZEROS),
    nvme.write(0, bytes(64 * KIB)),
    nvme.flush(),
    nvme.write_zeroes(0, 8),
    nvme.dataset_management([(0, 8)]),
    nvme.copy(0, [(8, 8)]),
]
# For the holder, another registrant and a stranger.
ACCESS = {
    resv.WRITE_EXCLUSIVE: ["rw", "r", "r"],
    resv.EXCLUSIVE_ACCESS: ["rw", "", ""],
    resv.WRITE_REGISTRANTS: ["rw", "rw", "r"],
    resv.ACCESS_REGISTRANTS: ["rw", "rw", ""],
    resv.WRITE_ALL: ["rw", "rw", "r"],
    resv.ACCESS_ALL: ["rw", "rw", ""],
}


@pytest.fixture
def target(start_target):
    """With two reactors where there are two cores, so that hosts are on different ones."""
    return start_target(cpumask=hex(sum(1 << cpu for cpu in sorted(os.sched_getaffinity(0))[:2])))


def access(member):
    allowed = ""
    for letter, commands in (("r", READS), ("w", WRITES)):
        statuses = {member.status(command) for command in commands}
        assert statuses in ({Status.SUCCESS}, {CONFLICT})
        allowed += letter * (statuses == {Status.SUCCESS})
    return allowed


def pair(attach, export, **options):
    """Two registrants, whose keys are 1 and 2."""
    first, second = Host(attach, export, "first"), Host(attach, export, "second")
    first.run(resv.register(1, **options))
    second.run(resv.register(2, **options))
    return first, second


@pytest.mark.parametrize("kind", ["malloc", "aio"])
def test_each_type_admits_the_right_hosts_to_each_command(target, attach, tmp_path, kind):
    export = target.export(add_disk(target, kind, tmp_path))
    hosts = [*pair(attach, export), Host(attach, export, "stranger")]
    for reservation, expected in ACCESS.items():
        hosts[0].run(resv.acquire(1, reservation))
        assert [access(each) for each in hosts] == expected, reservation
        hosts[0].run(resv.release(1, reservation))
    assert [access(each) for each in hosts] == ["rw"] * 3


@pytest.mark.sanitize
def test_a_reservation_belongs_to_its_host_and_outlives_its_controllers(target, disk, attach):
    first, second = pair(attach, disk)
    first.run(resv.acquire(1, resv.EXCLUSIVE_ACCESS), resv.replace_key(9, 3, ignore_key=True))
    first.controller.close()
    wait_for_controllers(target, disk, 1)
    others = {second.id: (2, False, second.controller.cntlid)}
    assert second.report() == resv.Report(3, 2, False, {first.id: (3, True, 0xFFFF)} | others)
    assert access(second) == ""
    for again in (Host(attach, disk, "first"), Host(attach, disk, "first")):
        assert access(again) == "rw"
        assert again.report().registrants[first.id] == (3, True, again.controller.cntlid)
    assert again.queue.run(resv.report(length=8)).data == bytes([3, 0, 0, 0, 2, 2, 0, 0])
    again.run(resv.unregister(3))
    assert second.report() == resv.Report(4, 0, False, others)


def test_a_write_is_judged_when_its_data_has_arrived(disk, attach):
    first, second = pair(attach, disk)
    late = second.queue.wait_r2t(second.queue.submit(nvme.write(0, bytes(64 * KIB)), held=True))
    first.run(resv.acquire(1, resv.WRITE_EXCLUSIVE))
    kept = check_io(first.queue)
    assert second.queue.wait(second.queue.release(late)).status == CONFLICT
    assert first.queue.run(nvme.read(0, 4 * KIB)).data == kept


def test_half_a_fused_pair_delays_no_fence_and_is_fenced(disk, attach):
    first, victim = pair(attach, disk)
    compare, write = nvme.compare_and_write(0, ZEROS, os.urandom(4 * KIB))
    write = dataclasses.replace(write, in_capsule=False)
    halves = [victim.queue.submit(compare), victim.queue.submit(write, held=True)]
    victim.queue.wait_r2t(halves[1])
    first.run(resv.acquire(1, resv.WRITE_EXCLUSIVE), resv.preempt(1, 2, 1, abort=True))
    victim.queue.release(halves[1])
    assert [victim.queue.wait(half).status for half in halves] == [CONFLICT, 0x009]
    assert first.queue.run(nvme.read(0, 4 * KIB)).data == ZEROS


def test_bad_commands_are_refused_and_change_nothing(target, disk, attach):
    first, _ = pair(attach, disk)
    before = first.report()
    change = dataclasses.replace
    cases = {
        "short report": (resv.report(extended=False), 0x018),
        "long report": (change(resv.report(), dwords=(2**32 - 1, 1)), Status.SGL_LENGTH_INVALID),
        "one key": (change(resv.register(1), data=bytes(8)), Status.SGL_LENGTH_INVALID),
        "no namespace": (resv.clear(1, nsid=2), Status.INVALID_NAMESPACE),
        "all namespaces": (resv.clear(1, nsid=nvme.ALL_NAMESPACES), Status.INVALID_NAMESPACE),
        "action": (change(resv.clear(1), dwords=(2,)), Status.INVALID_FIELD),
        "type": (resv.acquire(1, 7), Status.INVALID_FIELD),
        "ignored key": (resv.acquire(9, 1, ignore_key=True), Status.INVALID_FIELD),
        "wrong key": (resv.acquire(9, 1), CONFLICT),
        "reserved CPTPL": (resv.register(1, persistence=1), Status.INVALID_FIELD),
        "no file": (resv.replace_key(1, 5, persistence=resv.PERSIST), Status.INVALID_FIELD),
    }
    check_refusals(first.queue, cases)
    assert first.report() == before
    (line,) = complaints(target)
    assert "ptpl_file" in line


def test_a_host_without_an_identifier_is_a_stranger(disk, attach, monkeypatch):
    first, _ = pair(attach, disk)
    first.run(resv.acquire(1, resv.WRITE_ALL))
    monkeypatch.setattr(uuid, "uuid5", lambda *_: uuid.UUID(int=0))
    nameless = Host(attach, disk, "nameless")
    assert nameless.status(resv.register(3)) == 0x027
    assert access(nameless) == "r"


@pytest.mark.sanitize
def test_notices_are_logged_announced_masked_and_bounded(disk, attach):
    first, second = pair(attach, disk)
    deaf = Host(attach, disk, "second")
    deaf.admin.run(nvme.set_feature(resv.MASK_FEATURE, 0b0110, nsid=nvme.ALL_NAMESPACES))
    assert deaf.admin.run(nvme.get_feature(resv.MASK_FEATURE, nsid=1)).result == 0b0110
    event = second.admin.submit(nvme.async_event())
    cycle = (resv.acquire(1, resv.WRITE_ALL), resv.release(1, resv.WRITE_ALL))
    first.run(*cycle, resv.preempt(1, 2, resv.WRITE_ALL))
    second.run(resv.register(2))
    first.run(resv.clear(1))
    assert second.admin.wait(event).result == NOTICE_EVENT
    assert [second.notice() for _ in range(4)] == [
        (1, resv.RELEASED, 2, 1),
        (2, resv.REGISTRATION_PREEMPTED, 1, 1),
        (3, resv.RESERVATION_PREEMPTED, 0, 1),
        (0, 0, 0, 0),
    ]
    assert deaf.notice() == (1, resv.RESERVATION_PREEMPTED, 0, 1)
    assert first.notice() == (0, 0, 0, 0)

    second.run(resv.register(2))
    first.run(resv.register(1), *cycle * 34)
    assert second.admin.run(nvme.async_event()).result == NOTICE_EVENT
    assert [second.notice()[0] for _ in range(33)] == [*range(4, 35), 37, 0]


def test_a_host_hears_nothing_of_a_namespace_that_is_hidden_from_it(target, attach):
    export = target.export()
    add_namespace(target, export, add_ram_disk(target), no_auto_visible=True)
    views = [
        {"nqn": export.nqn, "nsid": 1, "host": f"nqn.2016-06.io.keelway:{name}"}
        for name in ("first", "second")
    ]
    for view in views:
        target.rpc("nvmf_ns_add_host", **view)
    first, second = pair(attach, export)
    target.rpc("nvmf_ns_remove_host", **views[1])
    first.run(resv.clear(1))
    assert second.notice() == (0, 0, 0, 0)


@pytest.mark.parametrize("masked", [False, True])
def test_they_are_advertised_unless_masked(target, attach, masked):
    export = target.export(add_ram_disk(target), masked_oncs=["reservs"] * masked)
    member = Host(attach, export, "first")
    effects = member.controller.log(Log.EFFECTS, 4096)
    assert bool(member.controller.identify().oncs & ONCS_RESERVATIONS) != masked
    assert member.controller.namespace().rescap == (0 if masked else 0xFE)
    assert [effects[1024 + 4 * opcode] for opcode in OPCODES] == [not masked] * 4
    statuses = [
        member.status(resv.register(1)),
        member.admin.execute(nvme.get_log(resv.NOTICE_LOG, 64)).status,
        member.admin.execute(nvme.set_feature(resv.MASK_FEATURE, 2, nsid=1)).status,
        member.admin.execute(nvme.set_feature(resv.PERSIST_FEATURE, 0, nsid=1)).status,
    ]
    refusals = [Status.INVALID_OPCODE, Status.INVALID_LOG_PAGE, *[Status.INVALID_FIELD] * 2]
    assert statuses == (refusals if masked else [Status.SUCCESS] * 4)


@pytest.fixture
def backing(start_target):
    return start_target()


@pytest.fixture
def slow_pair(target, backing, attach):
    """Registrants of a RAM disk, and of namespace 2, which stalls while `backing` is stopped."""
    (slow,) = host.attach(target, backing.export(add_ram_disk(backing)))
    first, second = pair(attach, target.export(add_ram_disk(target), slow))
    first.run(resv.register(1, nsid=2))
    second.run(resv.register(2, nsid=2), resv.acquire(2, resv.WRITE_EXCLUSIVE, nsid=2))
    check_io(second.queue, nsid=2)
    return first, second


@pytest.mark.sanitize
def test_preempt_and_abort_waits_for_the_victims_commands_on_that_namespace(backing, slow_pair):
    first, victim = slow_pair
    kept = check_io(victim.queue, lba=64, nsid=2)
    with stopped(backing):
        stuck = victim.queue.submit(nvme.dataset_management([(0, 8), (64, 8)], nsid=2))
        victim.run(nvme.flush(1))
        first.run(resv.preempt(1, 2, resv.WRITE_EXCLUSIVE, abort=True, nsid=1))
        fence = first.queue.submit(resv.preempt(1, 2, resv.WRITE_EXCLUSIVE, abort=True, nsid=2))
        wait_until(lambda: victim.id not in first.report(2).registrants)
        assert victim.status(nvme.write(0, ZEROS, nsid=2)) == CONFLICT
        first.report(2)
        assert fence.status is None
    assert first.queue.wait(fence).status == Status.SUCCESS
    assert victim.queue.wait(stuck).status == 0x01B
    assert first.queue.run(nvme.read(64, 4 * KIB, nsid=2)).data == kept


def test_preempt_and_abort_cancels_a_write_that_a_stack_holds(target, attach):
    target.rpc("bdev_error_create", base_name=add_ram_disk(target))
    first, victim = pair(attach, target.export("EE_Malloc0"))
    victim.run(resv.acquire(2, resv.WRITE_EXCLUSIVE))
    kept = check_io(victim.queue)
    target.rpc("bdev_error_inject_error", name="EE_Malloc0", io_type="write", error_type="pending")
    held = victim.queue.submit(nvme.write(0, ZEROS))
    victim.run(nvme.flush())
    first.run(resv.preempt(1, 2, resv.WRITE_EXCLUSIVE, abort=True))
    assert victim.queue.wait(held).status == 0x01B
    assert first.queue.run(nvme.read(0, 4 * KIB)).data == kept


def test_preempt_and_abort_fails_if_the_disk_keeps_a_dead_hosts_write(target, backing, slow_pair):
    first, victim = slow_pair
    with stopped(backing):
        victim.queue.submit(nvme.write(0, ZEROS, nsid=2))
        victim.run(nvme.flush(1))
        victim.controller.close()
        fence = resv.preempt(1, 2, resv.WRITE_EXCLUSIVE, abort=True, nsid=2)
        assert first.status(fence) == Status.INTERNAL_ERROR
        assert list(first.report(2).registrants) == [first.id]
    assert any("Preempt and Abort fails" in line for line in complaints(target))


@pytest.mark.parametrize(
    "command",
    [nvme.dataset_management([(0, 8), (64, 8)], nsid=2), nvme.copy(56, [(0, 8), (8, 8)], nsid=2)],
    ids=["deallocate", "copy"],
)
def test_a_command_of_several_ranges_is_judged_again_at_each(backing, slow_pair, command):
    first, victim = slow_pair
    kept = check_io(victim.queue, lba=64, nsid=2)
    with stopped(backing):
        stuck = victim.queue.submit(command)
        victim.run(nvme.flush(1))
        first.run(resv.preempt(1, 2, resv.WRITE_EXCLUSIVE, nsid=2))
    assert victim.queue.wait(stuck).status == CONFLICT
    assert first.queue.run(nvme.read(64, 4 * KIB, nsid=2)).data == kept
