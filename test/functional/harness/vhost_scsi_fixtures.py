"""Fixtures for the tests of virtio-scsi. Name this module in `pytest_plugins`."""

import contextlib
import os
import tempfile

import pytest

from .nvmf import add_ram_disk
from .virtio_scsi import TEST_UNIT_READY, VirtioScsi, write_cdb

NAME = "scsi.0"


class Server:
    """A daemon on up to two cores, and its controller NAME."""

    def __init__(self, start_target, directory):
        self._start_target = start_target
        self.directory = directory
        self.path = os.path.join(directory, NAME)
        self.target = None

    def start(self, *args):
        cores = sorted(os.sched_getaffinity(0))[:2]
        mask = hex(sum(1 << core for core in cores))
        self.target = self._start_target("-S", self.directory, *args, cpumask=mask)

    def rpc(self, method, /, **params):
        return self.target.rpc(method, **params)

    def add(self, bdev, number=-1):
        return self.rpc(
            "vhost_scsi_controller_add_target", ctrlr=NAME, scsi_target_num=number, bdev_name=bdev
        )

    def add_ram_disk(self, name, number=-1, **params):
        return self.add(add_ram_disk(self.target, name, **params), number)

    def add_faulty_disk(self, base, number=-1):
        """An error bdev over `base`, for `inject`."""
        self.rpc("bdev_error_create", base_name=base)
        return self.add(f"EE_{base}", number)

    def inject(self, base, io_type, error_type, count=1):
        self.rpc(
            "bdev_error_inject_error",
            name=f"EE_{base}",
            io_type=io_type,
            error_type=error_type,
            num=count,
        )

    def hold_writes(self, driver, base, number, blocks, queue=0):
        """Writes each of `blocks` in turn from LBA 0, and returns once the bdev holds them all."""
        self.inject(base, "write", "pending", len(blocks))
        where = {"target": number, "queue": queue}
        chains = [driver.submit(write_cdb(i, 1), data, **where) for i, data in enumerate(blocks)]
        assert driver.run(TEST_UNIT_READY, **where).good
        assert not any(chain.done for chain in chains)
        return chains

    def release(self, base):
        self.rpc("bdev_error_resume_pending", name=f"EE_{base}")

    def remove(self, number):
        self.rpc("vhost_scsi_controller_remove_target", ctrlr=NAME, scsi_target_num=number)

    def describe(self):
        (controller,) = self.rpc("vhost_get_controllers", name=NAME)
        return controller

    def disks(self):
        targets = self.describe()["backend_specific"]["scsi"]
        return {each["scsi_dev_num"]: each["luns"][0]["bdev_name"] for each in targets}


@pytest.fixture
def socket_directory():
    # Not under tmp_path, which can be longer than a socket's path may be.
    with tempfile.TemporaryDirectory(prefix="keelway-") as directory:
        yield directory


@pytest.fixture
def idle_server(socket_directory, start_target):
    """Not yet started."""
    return Server(start_target, socket_directory)


@pytest.fixture
def server(idle_server):
    """Target 0 is the RAM disk Ram0."""
    idle_server.start()
    idle_server.rpc("vhost_create_scsi_controller", ctrlr=NAME)
    idle_server.add_ram_disk("Ram0")
    return idle_server


@pytest.fixture
def plug(idle_server):
    """Connects a driver, with VirtioScsi's options."""
    with contextlib.ExitStack() as drivers:
        yield lambda **options: drivers.enter_context(VirtioScsi(idle_server.path, **options))
