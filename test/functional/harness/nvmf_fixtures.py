"""Fixtures for tests that use the raw host: `pytest_plugins = ["harness.nvmf_fixtures"]`."""

import contextlib

import pytest

from .nvme_tcp import Controller, Queue
from .nvmf import add_ram_disk


@pytest.fixture
def closing():
    """Closes what it is given when the test ends."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def attach(closing):
    """Makes a Controller."""
    return lambda export, **options: closing(Controller(export, **options))


@pytest.fixture
def dial(closing):
    """Makes a Queue that has exchanged ICReq and ICResp, and no more."""
    return lambda export, **options: closing(Queue(export.address, export.port, **options))


@pytest.fixture
def disk(target):
    """The export of a RAM disk, Malloc0."""
    return target.export(add_ram_disk(target))


@pytest.fixture
def controller(attach, disk):
    return attach(disk)


@pytest.fixture
def queue(controller):
    return controller.io_queue()
