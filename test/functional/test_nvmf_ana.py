"""Asymmetric namespace access, and two processes that serve one subsystem."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from config_files import saved, write
from harness import Export, RpcError, ana, free_port, host, nvme, wait_until
from harness.ana import INACCESSIBLE, NON_OPTIMIZED, OPTIMIZED, STATUS_INACCESSIBLE
from harness.nvme import Cns, Feature, Status
from harness.nvme_tcp import HOST_NQN
from harness.nvmf import (
    DISK_BLOCKS,
    KIB,
    add_disk,
    add_namespace,
    add_ram_disk,
    check_disconnected,
    check_io,
    is_waiting,
    post,
    stopped,
    unlisten,
)

pytest_plugins = ["harness.nvmf_fixtures"]

NQN = "nqn.2016-06.io.spdk:shared"
TIMED_OUT = -110


def new_path(target, address="127.0.0.1", **params):
    return ana.add_path(target, Export(NQN, address, free_port()), **params)


def add_null(target, name):
    return target.rpc("bdev_null_create", name=name, num_blocks=8, block_size=512)


def move(target, nsid, group, **params):
    target.rpc("nvmf_subsystem_set_ns_ana_group", nqn=NQN, nsid=nsid, anagrpid=group, **params)


def check_barred(queue, *commands):
    for command in commands:
        request = queue.execute(command)
        assert (request.status, request.do_not_retry) == (STATUS_INACCESSIBLE, False), command


@pytest.fixture
def path(target):
    """Namespaces 1 and 3 are in group 5, and namespace 2 is in group 2."""
    first, second, third = (add_ram_disk(target, name) for name in "ABC")
    grouped = [{"bdev_name": name, "anagrpid": 5} for name in (first, third)]
    ana.create(target, NQN, grouped[0], second, grouped[1], max_namespaces=8)
    return new_path(target)


def test_identify_and_the_log_describe_the_groups(target, path, attach):
    controller = attach(path)
    data = controller.identify()
    assert (data.cmic, data.anacap, data.oaes & ana.EVENT) == (0b1011, 0b111, ana.EVENT)
    assert (data.anagrpmax, data.nanagrpid, data.mnan, data.anatt) == (8, 8, 8, 10)
    assert [controller.namespace(nsid).anagrpid for nsid in (1, 2, 3)] == [5, 2, 5]
    log = ana.read_log(controller)
    assert log.groups == {2: (OPTIMIZED, [2]), 5: (OPTIMIZED, [1, 3])}
    assert (log.changes, log.counts) == (0, {2: 1, 5: 1})
    assert ana.read_log(controller, groups_only=True).groups == {2: (1, []), 5: (1, [])}
    pieces = [controller.log(ana.LOG, 12, at) for at in range(0, 16 + 8 * 36, 12)]
    assert ana.parse_log(b"".join(pieces)) == log

    plain = attach(target.export(add_ram_disk(target)))
    assert plain.admin.execute(nvme.get_log(ana.LOG, 16)).status == Status.INVALID_LOG_PAGE
    assert plain.namespace().anagrpid == plain.identify().oaes & ana.EVENT == 0


@pytest.mark.sanitize
def test_an_inaccessible_group_is_barred_on_that_path_alone(target, path, attach):
    controller = attach(path)
    queue = controller.io_queue()
    other = attach(new_path(target, ana_state="non_optimized")).io_queue()
    kept = check_io(queue)
    late = queue.wait_r2t(queue.submit(nvme.write(0, bytes(64 * KIB)), held=True))
    fused = controller.io_queue()
    compare, write_half = nvme.compare_and_write(0, kept[:512], bytes(512))
    first_half = fused.submit(compare)
    second_half = fused.wait_r2t(fused.submit(replace(write_half, in_capsule=False), held=True))

    ana.set_state(target, path, "inaccessible", anagrpid=5)
    assert fused.wait(fused.release(second_half)).status != Status.SUCCESS
    assert fused.wait(first_half).status == STATUS_INACCESSIBLE
    assert queue.wait(queue.release(late)).status == STATUS_INACCESSIBLE
    check_barred(
        queue,
        nvme.read(0, 4 * KIB),
        nvme.read(DISK_BLOCKS, 512, nsid=3),
        nvme.write(0, bytes(512)),
        nvme.write_zeroes(0, 8),
        nvme.dataset_management([(0, 8)]),
        nvme.flush(1),
    )
    check_barred(
        controller.admin,
        nvme.get_feature(Feature.ERROR_RECOVERY, nsid=1),
        nvme.set_feature(Feature.ERROR_RECOVERY, 0, nsid=nvme.ALL_NAMESPACES),
    )
    controller.admin.run(nvme.get_feature(Feature.ERROR_RECOVERY, nsid=2))
    assert (controller.namespace().nsze, controller.namespace().nuse) == (DISK_BLOCKS, 0)
    check_io(queue, nsid=2)
    assert other.run(nvme.read(0, 4 * KIB)).data == kept

    move(target, 1, 2)
    assert queue.run(nvme.read(0, 4 * KIB)).data == kept
    ana.set_state(target, path, "non_optimized")
    check_io(queue, nsid=3)


@pytest.mark.sanitize
def test_each_change_is_counted_and_announced_on_its_path(target, path, attach):
    def check_announced(change):
        request = post(controller)
        assert is_waiting(controller, request)
        change()
        assert controller.admin.wait(request).result == ana.NOTICE
        return ana.read_log(controller)

    controller, bystander = attach(path), attach(new_path(target))
    bystander.admin.run(nvme.set_feature(Feature.EVENTS, ana.EVENT))
    unanswered = post(bystander)
    # A change between the host's reading the log and its enabling the notice.
    ana.set_state(target, path, "non_optimized", anagrpid=2)
    log = check_announced(lambda: controller.admin.run(nvme.set_feature(Feature.EVENTS, ana.EVENT)))
    assert (log.changes, log.counts, log.groups[2]) == (1, {2: 2, 5: 1}, (NON_OPTIMIZED, [2]))

    ana.set_state(target, path, "non_optimized", anagrpid=2)
    ana.set_state(target, path, "inaccessible", anagrpid=7)
    assert ana.read_log(controller) == log
    assert is_waiting(bystander, unanswered)
    log = check_announced(lambda: move(target, 3, 7))
    assert log.groups == {2: (NON_OPTIMIZED, [2]), 5: (OPTIMIZED, [1]), 7: (INACCESSIBLE, [3])}
    assert (log.changes, log.counts[2], log.counts[5]) == (2, 2, 2)
    log = check_announced(lambda: add_namespace(target, path, add_null(target, "D")))
    assert log.groups[4] == (OPTIMIZED, [4])
    log = check_announced(lambda: target.rpc("nvmf_subsystem_remove_ns", nqn=NQN, nsid=2))
    assert 2 not in log.groups
    controller.reset()
    controller.enable()
    assert ana.read_log(controller).changes == 0


@pytest.mark.sanitize
def test_taking_a_path_away_waits_for_its_writes(start_target, attach):
    """Namespace 2 is on a second target, which is stopped."""

    def check_times_out(call, *arguments, **params):
        with pytest.raises(RpcError, match="still has I/O") as raised:
            call(target, *arguments, timeout_ms=20, **params)
        assert raised.value.code == TIMED_OUT

    target, backing = start_target(cpumask="0x3"), start_target()
    (slow,) = host.attach(target, backing.export(add_ram_disk(backing)))
    ana.create(target, NQN, add_ram_disk(target), slow)
    path, other = new_path(target, ana_groups=["3:inaccessible"]), new_path(target)
    reader = attach(other).io_queue()
    queue = attach(path).io_queue()
    check_io(queue, nsid=2)
    data = os.urandom(4 * KIB)
    with ThreadPoolExecutor() as pool, stopped(backing):
        pending = queue.submit(nvme.write(0, data, nsid=2))
        queue.run(nvme.flush(1))
        check_times_out(move, 2, 3)
        check_times_out(ana.set_state, path, "inaccessible")
        check_times_out(ana.set_state, path, "inaccessible", anagrpid=3)
        ana.set_state(target, path, "inaccessible", anagrpid=1)
        ana.set_state(target, other, "inaccessible")
        ana.set_state(target, path, "optimized")

        removal = pool.submit(unlisten, target, path)
        wait_until(lambda: queue.execute(nvme.flush(1)).status == STATUS_INACCESSIBLE)
        with pytest.raises(RpcError, match="being removed"):
            ana.add_path(target, path)
        assert not removal.done() and pending.status is None
        backing.process.send_signal(signal.SIGCONT)
        assert removal.result() is True
    check_disconnected(queue)
    ana.set_state(target, other, "optimized")
    assert reader.run(nvme.read(0, 4 * KIB, nsid=2)).data == data


def test_a_wildcard_listener_is_one_path(target, path, attach, dial):
    wildcard = new_path(target, "0.0.0.0", ana_state="inaccessible")
    controller = attach(replace(wildcard, address="127.0.0.2"))
    controller.export = replace(wildcard, address="127.0.0.3")
    queue = controller.io_queue()
    check_barred(queue, nvme.flush(1))
    ana.set_state(target, wildcard, "optimized")
    check_io(queue)
    stray = nvme.connect(NQN, HOST_NQN, qid=2, cntlid=controller.cntlid)
    assert dial(path).execute(stray).status == Status.CONNECT_INVALID_PARAMETERS


def test_the_largest_log_fits_in_one_command(target, attach):
    target.rpc("nvmf_create_transport", trtype="TCP", max_io_size=8 * KIB)
    ana.create(target, NQN, max_namespaces=65536)
    path = new_path(target)
    controller = attach(path)
    data = controller.identify()
    assert (data.nn, data.anagrpmax, data.mnan, data.nanagrpid) == (65536, 65536, 227, 227)
    for index in range(data.mnan):
        add_namespace(target, path, add_null(target, f"N{index}"), anagrpid=65536 - index)
    groups = ana.read_log(controller, 16 + 32 * data.nanagrpid + 4 * data.mnan).groups
    assert groups == {65536 - index: (OPTIMIZED, [index + 1]) for index in range(data.mnan)}
    with pytest.raises(RpcError, match="max_io_size"):
        add_namespace(target, path, add_null(target, "Extra"))
    unlisten(target, path)
    add_namespace(target, path, "Extra")
    with pytest.raises(RpcError, match="max_io_size"):
        ana.add_path(target, path)


def test_bad_parameters_are_named_and_change_nothing(target, path):
    plain = target.export(add_ram_disk(target))
    spare = add_null(target, "Spare")
    before = target.rpc("framework_get_config", name="nvmf")
    cases = [
        ("ana_reporting", lambda: ana.set_state(target, plain, "inaccessible")),
        ("ana_state", lambda: ana.set_state(target, path, "change")),
        ("anagrpid 9", lambda: ana.set_state(target, path, "optimized", anagrpid=9)),
        ("no TCP listener", lambda: ana.set_state(target, replace(path, port=1), "optimized")),
        ("another ana_state", lambda: ana.add_path(target, path, ana_state="inaccessible")),
        ("ana_groups", lambda: new_path(target, ana_groups=["9:optimized"])),
        ("ana_groups", lambda: new_path(target, ana_groups=["1"])),
        ("anagrpid 9", lambda: add_namespace(target, path, spare, anagrpid=9)),
        ("anagrpid 9", lambda: move(target, 1, 9)),
        ("anagrpid", lambda: move(target, 1, 0)),
        ("nsid 4", lambda: move(target, 4, 1)),
    ]
    for words, call in cases:
        with pytest.raises(RpcError, match=words):
            call()
    assert target.rpc("framework_get_config", name="nvmf") == before


def test_states_and_groups_are_listed_and_survive_a_restart(
    target, path, start_target, attach, tmp_path
):
    ana.set_state(target, path, "inaccessible")
    ana.set_state(target, path, "non_optimized", anagrpid=2)
    move(target, 3, 2)
    (listed,) = target.rpc("nvmf_subsystem_get_listeners", nqn=NQN)
    assert (listed["ana_state"], len(listed["ana_states"])) == ("inaccessible", 8)
    assert listed["ana_states"][1] == {"ana_group": 2, "ana_state": "non_optimized"}
    config = write(tmp_path, json.dumps(saved(target)))
    target.stop()

    again = start_target("--json", str(config))
    assert again.rpc("nvmf_subsystem_get_listeners", nqn=NQN) == [listed]
    assert ana.read_log(attach(path)).groups == {2: (NON_OPTIMIZED, [2, 3]), 5: (INACCESSIBLE, [1])}
    ana.set_state(again, path, "optimized")
    assert "ana_groups" not in json.dumps(again.rpc("framework_get_config", name="nvmf"))


def test_two_processes_over_one_file_look_like_one_subsystem(start_target, attach, tmp_path):
    def serve(lowest, state):
        target = start_target()
        disk = add_disk(target, "aio", tmp_path)
        ana.create(target, NQN, disk, min_cntlid=lowest, max_cntlid=lowest + 9)
        return target, new_path(target, ana_state=state)

    def identity(controller):
        data, namespace = controller.identify(), controller.namespace()
        descriptors = controller.admin.run(nvme.identify(Cns.DESCRIPTORS, 1)).data
        assert data.cmic & 0b10 and namespace.nmic & 1
        return data.subnqn, data.sn, data.mn, namespace.nguid, namespace.anagrpid, descriptors

    active, standby = serve(1, "optimized"), serve(11, "inaccessible")
    old, new = attach(active[1]), attach(standby[1])
    assert (old.identify().cntlid, new.identify().cntlid) == (1, 11)
    assert identity(old) == identity(new)
    data = check_io(old.io_queue())
    ana.set_state(*active, "inaccessible")
    ana.set_state(*standby, "optimized")
    assert new.io_queue().run(nvme.read(0, 4 * KIB)).data == data
