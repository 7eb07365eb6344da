"""Namespaces that only chosen hosts see."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from config_files import saved, write
from harness import Export, RpcError, ana, free_port, host, nvme, wait_until
from harness.nvme import Cns, Feature, Log, Status
from harness.nvme_tcp import HOST_NQN
from harness.nvmf import (
    DISK_BLOCKS,
    KIB,
    OTHER_HOST,
    OTHER_NQN,
    add_namespace,
    add_ram_disk,
    check_io,
    check_refusals,
    is_waiting,
    post,
    stopped,
)

pytest_plugins = ["harness.nvmf_fixtures"]

UNUSED_NSID = 3


def show(target, export, hostnqn=HOST_NQN, nsid=2, **params):
    return target.rpc("nvmf_ns_add_host", nqn=export.nqn, nsid=nsid, host=hostnqn, **params)


def hide(target, export, hostnqn=HOST_NQN, nsid=2, **params):
    return target.rpc("nvmf_ns_remove_host", nqn=export.nqn, nsid=nsid, host=hostnqn, **params)


def changed(controller):
    return nvme.namespace_list(controller.log(Log.CHANGED_NAMESPACES, 4096))


@pytest.fixture
def masked(target, disk):
    """Every host sees namespace 1, and none sees namespace 2."""
    add_namespace(target, disk, add_ram_disk(target, "Masked"), no_auto_visible=True)
    return disk


def test_a_hidden_namespace_answers_as_an_unused_id_does(target, masked, attach):
    def answers(nsid):
        io = [nvme.write(0, bytes(512), nsid=nsid), nvme.read(0, 512, nsid=nsid)]
        io += [nvme.read(DISK_BLOCKS, 512, nsid=nsid), nvme.flush(nsid)]
        io += [nvme.read(0, 4096, nsid=nsid, block_size=4096), nvme.write_zeroes(0, 1, nsid=nsid)]
        io += [nvme.dataset_management([(DISK_BLOCKS, 1)], nsid=nsid)]
        # Every opcode, whatever it means, with fields that a visible namespace would refuse.
        io += [nvme.Command(opcode, nsid, (1 << 31, 1 << 31)) for opcode in range(0x20)]
        admin = [nvme.identify(cns, nsid) for cns in Cns if "ACTIVE" not in cns.name]
        admin += [nvme.get_feature(feature, nsid=nsid) for feature in (0x05, 0x82, 0x83)]
        admin += [nvme.set_feature(feature, 0, nsid=nsid) for feature in (0x05, 0x82, 0x83)]
        requests = [*map(queue.execute, io), *map(controller.admin.execute, admin)]
        return [(each.status, each.do_not_retry, each.result, each.data) for each in requests]

    show(target, masked, OTHER_HOST)
    owner = attach(masked, hostnqn=OTHER_HOST)
    kept = check_io(owner.io_queue(), nsid=2)
    controller = attach(masked)
    queue = controller.io_queue()
    assert (controller.namespaces(), owner.namespaces()) == ([1], [1, 2])
    assert answers(2) == answers(UNUSED_NSID) != answers(1)
    assert owner.io_queue().run(nvme.read(0, 4 * KIB, nsid=2)).data == kept


@pytest.mark.sanitize
def test_only_the_host_concerned_hears_of_a_change(target, attach):
    ana.create(target, OTHER_NQN, add_ram_disk(target))
    export = ana.add_path(target, Export(OTHER_NQN, "127.0.0.1", free_port()))
    controller, bystander = attach(export), attach(export, hostnqn=OTHER_HOST)
    controller.admin.run(nvme.set_feature(Feature.EVENTS, nvme.EVENT_NAMESPACES))
    bystander.admin.run(nvme.set_feature(Feature.EVENTS, nvme.EVENT_NAMESPACES | ana.EVENT))
    unanswered = post(bystander)
    untouched = ana.read_log(bystander)
    queue = controller.io_queue()
    target.rpc("bdev_null_create", name="Null", num_blocks=8, block_size=512)
    add_namespace(target, export, "Null", no_auto_visible=True, anagrpid=1)

    for change, seen in ((show, [1, 2]), (hide, [1]), (show, [1, 2])):
        request = post(controller)
        assert is_waiting(controller, request)
        assert change(target, export) and change(target, export)
        assert controller.admin.wait(request).result >> 16 == Log.CHANGED_NAMESPACES
        assert (changed(controller), controller.namespaces()) == ([2], seen)
        assert ana.read_log(controller).groups == {1: (ana.OPTIMIZED, seen)}
        assert (queue.execute(nvme.flush(2)).status == Status.SUCCESS) == (2 in seen)
    target.rpc("bdev_null_resize", name="Null", new_size=1)
    target.rpc("nvmf_subsystem_set_ns_ana_group", nqn=export.nqn, nsid=2, anagrpid=2)
    target.rpc("nvmf_subsystem_remove_ns", nqn=export.nqn, nsid=2)
    assert is_waiting(bystander, unanswered)
    assert (changed(bystander), ana.read_log(bystander)) == ([], untouched)

    add_namespace(target, export, "Null", no_auto_visible=True)
    assert controller.namespaces() == [1], "a successor does not inherit the hosts"


@pytest.mark.sanitize
def test_hiding_waits_for_that_hosts_io(target, disk, start_target, attach):
    backing = start_target()
    (slow,) = host.attach(target, backing.export(add_ram_disk(backing)))
    add_namespace(target, disk, slow, no_auto_visible=True)
    show(target, disk)
    show(target, disk, OTHER_HOST)
    queue = attach(disk).io_queue()
    check_io(queue, nsid=2)
    data = os.urandom(4 * KIB)
    late = queue.wait_r2t(queue.submit(nvme.write(0, bytes(64 * KIB), nsid=2), held=True))
    with ThreadPoolExecutor() as pool, stopped(backing):
        pending = queue.submit(nvme.write(0, data, nsid=2))
        queue.run(nvme.flush(1))
        hiding = pool.submit(hide, target, disk)
        wait_until(lambda: attach(disk).namespaces() == [1])
        with pytest.raises(RpcError, match="still has I/O"):
            hide(target, disk, timeout_ms=20)
        hide(target, disk, OTHER_HOST)
        check_refusals(queue, {"flush": (nvme.flush(2), Status.INVALID_NAMESPACE)})
        assert not hiding.done()
        backing.process.send_signal(signal.SIGCONT)
        assert hiding.result() is True
    assert queue.wait(pending).status == Status.SUCCESS
    assert queue.wait(queue.release(late)).status == Status.INVALID_NAMESPACE
    show(target, disk)
    assert queue.run(nvme.read(0, 4 * KIB, nsid=2)).data == data


def test_the_hosts_are_checked_listed_and_survive_a_restart(
    target, masked, start_target, attach, tmp_path
):
    for words, params in (
        ("no_auto_visible", {"nsid": 1}),
        ("nsid 3", {"nsid": UNUSED_NSID}),
        ("host", {"hostnqn": "anyone"}),
    ):
        with pytest.raises(RpcError, match=words):
            show(target, masked, **params)
    show(target, masked, OTHER_HOST)
    show(target, masked)
    show(target, masked, "anyone", free_form_nqn=True)
    hide(target, masked, OTHER_HOST)
    listed = target.rpc("nvmf_get_subsystems", nqn=masked.nqn)
    assert listed[0]["namespaces"][1]["hosts"] == [{"nqn": HOST_NQN}, {"nqn": "anyone"}]
    config = write(tmp_path, json.dumps(saved(target)))
    target.stop()

    assert start_target("--json", str(config)).rpc("nvmf_get_subsystems", nqn=masked.nqn) == listed
    assert attach(masked).namespaces() == [1, 2]
    assert attach(masked, hostnqn=OTHER_HOST).namespaces() == [1]
