"""What the target does while a disk has yet to answer. The disk is a second target, stopped."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import RpcError, host, nvme, wait_until
from harness.mock_target import MockTarget
from harness.nvme import Property
from harness.nvme_tcp import HOST_NQN, CommandError
from harness.nvmf import (
    KIB,
    OTHER_HOST,
    add_namespace,
    add_ram_disk,
    allow_only,
    check_io,
    listen,
    stopped,
    unlisten,
    wait_for_controllers,
)

pytest_plugins = ["harness.nvmf_fixtures"]
pytestmark = pytest.mark.sanitize

SHUT_DOWN = nvme.CC_ENABLE | 1 << 14
SHUTDOWN_STATUS, OCCURRING, COMPLETE = 0xC, 0x4, 0x8


@pytest.fixture
def backing(start_target):
    return start_target()


@pytest.fixture
def export(target, backing):
    """Namespace 1 is a RAM disk, and namespace 2 is the slow one."""
    (slow,) = host.attach(target, backing.export(add_ram_disk(backing)))
    return target.export(add_ram_disk(target), slow)


def queue_states(target, export):
    return {each["state"] for each in target.rpc("nvmf_subsystem_get_qpairs", nqn=export.nqn)}


def test_a_shutdown_is_complete_only_when_every_namespace_is_flushed(
    target, backing, export, attach
):
    controller = attach(export)
    with controller.io_queue() as queue:
        check_io(queue, nsid=2)
    wait_until(lambda: len(target.rpc("nvmf_subsystem_get_qpairs", nqn=export.nqn)) == 1)
    with stopped(backing):
        controller.admin.run(nvme.property_set(Property.CC, SHUT_DOWN))
        assert controller.get(Property.CSTS) & SHUTDOWN_STATUS == OCCURRING
    wait_until(lambda: controller.get(Property.CSTS) & SHUTDOWN_STATUS == COMPLETE)


def test_no_further_range_is_deallocated_for_a_host_that_has_gone(target, backing, export, attach):
    leaving = attach(export)
    queue = leaving.io_queue()
    check_io(queue, nsid=2)
    kept = check_io(queue, lba=64, nsid=2)
    with stopped(backing):
        queue.submit(nvme.dataset_management([(0, 8), (64, 8)], nsid=2))
        queue.run(nvme.flush(1))
        leaving.admin.run(nvme.property_set(Property.CC, 0))
        assert leaving.get(Property.CSTS) == 1, "the reset must wait for the first range"
        leaving.close()
    wait_for_controllers(target, export, 0)

    queue = attach(export).io_queue()
    assert queue.run(nvme.read(0, 4 * KIB, nsid=2)).data == bytes(4 * KIB)
    assert queue.run(nvme.read(64, 4 * KIB, nsid=2)).data == kept


def test_a_host_cannot_come_back_while_its_old_write_may_still_land(
    target, backing, export, attach, dial
):
    leaving = attach(export)
    queue = leaving.io_queue()
    check_io(queue, nsid=2)
    with stopped(backing):
        queue.submit(nvme.write(0, bytes(4 * KIB), nsid=2))
        queue.run(nvme.flush(1))
        leaving.close()
        wait_until(lambda: queue_states(target, export) == {"deactivating"})
        with pytest.raises(CommandError) as raised:
            attach(export)
        assert raised.value.status == nvme.Status.CONNECT_CONTROLLER_BUSY
        attach(export, hostnqn=OTHER_HOST).close()
        patient = dial(export)
        connect = patient.submit(nvme.connect(export.nqn, HOST_NQN))
    assert patient.wait(connect).status == nvme.Status.SUCCESS
    check_io(attach(export).io_queue(), nsid=2)


def test_a_write_on_another_path_waits_for_its_hosts_old_write(target, attach):
    with MockTarget() as disk:
        (slow,) = host.attach(target, disk.export)
        export = target.export(add_ram_disk(target), slow)
        add_namespace(target, export, add_ram_disk(target, "Alias"), nsid=2 + 64)
        leaving = attach(export)
        old, new = leaving.io_queue(), attach(export).io_queue()
        stranger = attach(export, hostnqn=OTHER_HOST).io_queue()
        stuck, data = [], b"new " * KIB
        disk.intercept("write", lambda *call: stuck.append(call))
        old.submit(nvme.write(0, bytes(4 * KIB), nsid=2))
        old.run(nvme.flush(1))
        ((link, late),) = wait_until(lambda: stuck)
        leaving.close()
        wait_until(lambda: "deactivating" in queue_states(target, export))

        # A RAM disk's write that waits must keep its data, which it would use in place.
        writes = {nsid: new.submit(nvme.write(0, data, nsid=nsid)) for nsid in (2, 2 + 64)}
        # Reads, other namespaces and other hosts do not wait.
        new.run(nvme.read(64, 512, nsid=2))
        check_io(new)
        check_io(stranger, lba=64, nsid=2)
        link.write(late)
        for nsid, write in writes.items():
            assert new.wait(write).status == nvme.Status.SUCCESS
            assert new.run(nvme.read(0, len(data), nsid=nsid)).data == data


def test_a_write_that_waits_for_its_disk_is_dropped_when_its_host_goes(target, backing, attach):
    """The host may have written newer data through another target by the time the disk is back."""
    remote = backing.export(add_ram_disk(backing))
    (slow,) = host.attach(target, remote, ctrlr_loss_timeout_sec=-1, reconnect_delay_sec=1)
    export = target.export(add_ram_disk(target), slow)
    leaving = attach(export)
    queue = leaving.io_queue()
    kept = check_io(queue, nsid=2)
    unlisten(backing, remote)
    wait_until(lambda: host.state(target) != "enabled")
    queue.submit_all([nvme.write(0, bytes(512), nsid=2), nvme.write_zeroes(1, 1, nsid=2)])
    queue.run(nvme.flush(1))
    leaving.close()
    wait_until(lambda: queue_states(target, export) <= {"deactivating"})
    listen(backing, remote)
    wait_until(lambda: not queue_states(target, export))
    assert attach(export).io_queue().run(nvme.read(0, 4 * KIB, nsid=2)).data == kept


def test_removing_a_host_waits_for_that_host_alone_and_may_be_repeated(
    target, backing, export, attach
):
    def remove(nqn, **params):
        return target.rpc("nvmf_subsystem_remove_host", nqn=export.nqn, host=nqn, **params)

    allow_only(target, export, HOST_NQN, OTHER_HOST)
    queue = attach(export).io_queue()
    check_io(queue, nsid=2)
    check_io(attach(export, hostnqn=OTHER_HOST).io_queue())
    with stopped(backing):
        queue.submit(nvme.write(0, bytes(4 * KIB), nsid=2))
        queue.run(nvme.flush(1))
        for _ in range(2):
            with pytest.raises(RpcError, match="still has I/O"):
                remove(HOST_NQN, timeout_ms=20)
        assert remove(OTHER_HOST) is True


@pytest.mark.parametrize("method", ["nvmf_ns_remove_host", "nvmf_subsystem_remove_host"])
def test_a_call_that_waits_for_a_disk_does_not_delay_the_exit(target, backing, attach, method):
    (slow,) = host.attach(target, backing.export(add_ram_disk(backing)))
    export = target.export(add_ram_disk(target))
    add_namespace(target, export, slow, no_auto_visible=True)
    allow_only(target, export, HOST_NQN)
    params = {"nqn": export.nqn, "host": HOST_NQN}
    target.rpc("nvmf_ns_add_host", nsid=2, **params)
    queue = attach(export).io_queue()
    check_io(queue, nsid=2)

    def lists_host():
        subsystem = target.rpc("nvmf_get_subsystems", nqn=export.nqn)[0]
        return subsystem["hosts"] and subsystem["namespaces"][1]["hosts"]

    if method == "nvmf_ns_remove_host":
        params["nsid"] = 2
    with ThreadPoolExecutor() as pool, stopped(backing):
        queue.submit(nvme.write(0, bytes(4 * KIB), nsid=2))
        queue.run(nvme.flush(1))
        call = pool.submit(target.rpc, method, timeout_ms=600_000, **params)
        wait_until(lambda: not lists_host())
        target.process.terminate()
        with pytest.raises(RpcError, match="still has I/O"):
            call.result()
    assert target.wait() == 0
