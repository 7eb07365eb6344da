"""Fixtures for the tests of iSCSI's full feature phase. Name this module in `pytest_plugins`.

Tests import it before pytest loads it, hence PYTEST_DONT_REWRITE.
"""

import contextlib
import os

import pytest

from .iscsi import TRANSFER_MODES, Initiator, export
from .iscsi_pdu import Op
from .nvmf import MIB, add_disk
from .virtio_scsi import write_cdb

DISK_BLOCKS = 32 * MIB // 512
RAM, FILE, FAULTY = range(3)
R2T_ONLY = TRANSFER_MODES["r2t"]


@pytest.fixture
def iscsi_node(target, tmp_path):
    for name in ("Ram", "Base"):
        target.rpc("bdev_malloc_create", name=name, num_blocks=DISK_BLOCKS, block_size=512)
    target.rpc("bdev_error_create", base_name="Base")
    return export(target, "Ram", add_disk(target, "aio", tmp_path), "EE_Base")


@pytest.fixture
def log_in(iscsi_node):
    with contextlib.ExitStack() as sessions:

        def start(options=None, **keys):
            session = sessions.enter_context(Initiator(iscsi_node, **options or {})).login(**keys)
            for lun in (RAM, FILE, FAULTY):
                session.ready(lun)
            return session

        yield start


def start_write(session, blocks=8, lun=RAM):
    """Returns the task and its first R2T, which is left unanswered."""
    task = session.submit(write_cdb(0, blocks), os.urandom(blocks * 512), lun=lun)
    r2t = session.receive()
    assert (r2t.opcode, r2t.itt) == (Op.R2T, task.itt)
    return task, r2t


def hold_writes(target):
    target.rpc("bdev_error_inject_error", name="EE_Base", io_type="write", error_type="pending")


def window(session):
    return (session.max_cmd_sn + 1 - session.exp_cmd_sn) % (1 << 32)
