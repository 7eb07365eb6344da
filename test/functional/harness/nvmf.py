"""Steps and checks that the tests of the NVMe-oF target share."""

import os

import pytest

from . import nvme
from .nvme import Status
from .nvme_pdu import ClosedError
from .waiting import frozen, wait_until

KIB = 1 << 10
MIB = 1 << 20
DISK_BLOCKS = 16 * MIB // 512
OTHER_HOST = "nqn.2016-06.io.keelway:other-host"
OTHER_NQN = "nqn.2016-06.io.spdk:cnode2"
# The specification wants Invalid Field for an inactive namespace; Linux and SPDK answer otherwise.
NO_NAMESPACE = {Status.INVALID_NAMESPACE, Status.INVALID_FIELD}


def add_ram_disk(target, name="Malloc0", block_size=512, **params):
    blocks = DISK_BLOCKS * 512 // block_size
    return target.rpc(
        "bdev_malloc_create", name=name, num_blocks=blocks, block_size=block_size, **params
    )


def add_disk(target, kind, directory, name="Disk0", **params):
    """A bdev of DISK_BLOCKS blocks. One with a file has it in `directory`, under its own name."""
    if kind in ("malloc", "null"):
        params["num_blocks"] = DISK_BLOCKS
    else:
        params["filename"] = str(directory / name)
        (directory / name).touch()
        os.truncate(directory / name, DISK_BLOCKS * 512)
    return target.rpc(f"bdev_{kind}_create", name=name, block_size=512, **params)


def add_namespace(target, export, bdev_name, **fields):
    namespace = {"bdev_name": bdev_name, **fields}
    return target.rpc("nvmf_subsystem_add_ns", nqn=export.nqn, namespace=namespace)


def listen(target, export):
    target.rpc("nvmf_subsystem_add_listener", nqn=export.nqn, listen_address=export.listen_address)
    return export


def unlisten(target, export):
    address = export.listen_address
    return target.rpc("nvmf_subsystem_remove_listener", nqn=export.nqn, listen_address=address)


def allow_only(target, export, *hosts):
    target.rpc("nvmf_subsystem_allow_any_host", nqn=export.nqn, allow_any_host=False)
    for host in hosts:
        target.rpc("nvmf_subsystem_add_host", nqn=export.nqn, host=host)


def wait_for_controllers(target, export, count):
    def listed():
        return target.rpc("nvmf_subsystem_get_controllers", nqn=export.nqn)

    wait_until(lambda: len(listed()) == count, what=f"{count} controllers")


def stopped(target):
    return frozen(target.process)


def post(controller):
    """Returns an event request that the controller has seen."""
    request = controller.admin.submit(nvme.async_event())
    controller.admin.run(nvme.keep_alive())
    return request


def is_waiting(controller, request):
    controller.admin.run(nvme.keep_alive())
    return request.status is None


def complaints(target):
    """The warnings and errors in the log."""
    return [line for line in target.log().splitlines() if "WARNING" in line or "ERROR" in line]


def check_io(queue, size=4 * KIB, lba=0, nsid=1):
    """Writes fresh bytes, reads them back and returns them."""
    data = os.urandom(size)
    queue.run(nvme.write(lba, data, nsid=nsid))
    assert queue.run(nvme.read(lba, size, nsid=nsid)).data == data
    return data


def check_refusals(queue, cases):
    """`cases` maps a name to a command and its status, or a set of them. A retry cannot help."""
    wrong = {}
    for name, (command, expected) in cases.items():
        request = queue.execute(command)
        allowed = expected if isinstance(expected, set) else {expected}
        if request.status not in allowed or not request.do_not_retry:
            wrong[name] = (request.status, "DNR" if request.do_not_retry else "no DNR")
    assert not wrong, wrong


def check_disconnected(*queues):
    """The target closes each queue in good order; completions may come first."""
    for queue in queues:
        with pytest.raises(ClosedError):
            while True:
                queue.step()
