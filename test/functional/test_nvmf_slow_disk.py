"""What the target does while a disk has yet to answer. The disk is a second target, stopped."""

import contextlib
import os
import signal

import pytest

from harness import host, nvme, wait_until
from harness.nvme import Property
from harness.nvme_tcp import HOST_NQN, CommandError
from harness.nvmf import KIB, OTHER_HOST, add_ram_disk, check_io, wait_for_controllers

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


@contextlib.contextmanager
def stopped(target):
    target.process.send_signal(signal.SIGSTOP)
    try:
        os.waitpid(target.pid, os.WUNTRACED)
        yield
    finally:
        target.process.send_signal(signal.SIGCONT)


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
    def states():
        return {each["state"] for each in target.rpc("nvmf_subsystem_get_qpairs", nqn=export.nqn)}

    leaving = attach(export)
    queue = leaving.io_queue()
    check_io(queue, nsid=2)
    with stopped(backing):
        queue.submit(nvme.write(0, bytes(4 * KIB), nsid=2))
        queue.run(nvme.flush(1))
        leaving.close()
        wait_until(lambda: states() == {"deactivating"})
        with pytest.raises(CommandError) as raised:
            attach(export)
        assert raised.value.status == nvme.Status.CONNECT_CONTROLLER_BUSY
        attach(export, hostnqn=OTHER_HOST).close()
        patient = dial(export)
        connect = patient.submit(nvme.connect(export.nqn, HOST_NQN))
    assert patient.wait(connect).status == nvme.Status.SUCCESS
    check_io(attach(export).io_queue(), nsid=2)
