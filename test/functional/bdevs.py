"""What the tests of the local bdevs share."""

import contextlib
import tempfile
from pathlib import Path

import pytest

from config_files import saved
from harness import RpcError, wait_until
from harness.fio import start_fio
from keelway.client import Client, CommandError

MIB = 2**20
EMULATED = {"compare", "compare_and_write", "copy"}


def describe(target, name):
    (bdev,) = target.rpc("bdev_get_bdevs", name=name)
    return bdev


def check_refusal(target, method, params, code, text):
    """The call fails, with this code unless it is None, and changes nothing."""
    before = target.rpc("bdev_get_bdevs"), saved(target)
    with pytest.raises(RpcError) as refusal:
        target.rpc(method, **params)
    assert text in refusal.value.message
    assert code in {None, refusal.value.code}, refusal.value
    assert (target.rpc("bdev_get_bdevs"), saved(target)) == before


@contextlib.contextmanager
def serving(config, jobs):
    """Runs the jobs, and gives a client of the RPC server in fio, which outlasts them."""
    idle = {"filename": next(iter(jobs.values()))["filename"], "startdelay": 600}

    def answers():
        with contextlib.suppress(CommandError):
            return fio.is_running() and client.bdev_wait_for_examine()

    with tempfile.TemporaryDirectory(prefix="keelway-") as folder:
        path = str(Path(folder, "rpc.sock"))
        with (
            start_fio(config, jobs | {"idle": idle}, spdk_rpc_listen_addr=path) as fio,
            Client(path) as client,
        ):
            wait_until(answers, what="fio's RPC server")
            yield client
            fio.interrupt()
