"""A power cut at any moment leaves state and reservation files with all that was answered."""

import json
import os

import pytest

from config_files import disks
from harness import reservations as resv
from harness.nvmf import add_namespace, add_ram_disk
from harness.reservations import Host
from power_cuts import Directory

pytest_plugins = ["harness.nvmf_fixtures"]

DISK_UUID = "11111111-2222-3333-4444-555555555555"


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "files").mkdir()
    return Directory(tmp_path.resolve() / "files")


def test_the_state_file(start_target, directory, tmp_path):
    path = directory.path / "state.json"
    target = start_target("--state", path, launcher=directory.launcher())

    def add(name):
        target.rpc("bdev_null_create", name=name, num_blocks=64, block_size=512)

    add("A")
    # This has the pair replaced while the journal has a change.
    os.utime(path, (0, 0))
    add("B")
    directory.path.rename(tmp_path / "moved")
    directory.path.mkdir()
    add("C")
    assert target.stop() == 0

    cuts = directory.cuts(target, answers=3, unread=["state.json.next"])
    for number, (files, answered) in enumerate(cuts):
        remains = tmp_path / str(number)
        remains.mkdir()
        for name, content in files.items():
            (remains / name).write_bytes(content)
        survivor = start_target("--state", remains / path.name)
        assert "".join(disks(survivor)) in ("ABC"[:answered], "ABC"[: answered + 1]), list(files)
        survivor.kill()


def connect(target, attach, path):
    export = target.export()
    add_namespace(target, export, add_ram_disk(target, uuid=DISK_UUID), ptpl_file=str(path))
    return Host(attach, export, "holder")


def test_a_reservation_file(start_target, directory, attach):
    target = start_target(launcher=directory.launcher())
    host = connect(target, attach, directory.path / "ptpl")
    host.run(resv.register(1, persistence=resv.PERSIST), resv.replace_key(1, 2))
    host.run(resv.replace_key(2, 3))
    target.kill()

    for files, answered in directory.cuts(target, answers=3):
        key = json.loads(files["ptpl"])["registrants"][0]["key"] if "ptpl" in files else "0"
        assert int(key, 16) in (answered, answered + 1)


def test_a_reservation_whose_save_was_interrupted(
    target, start_target, directory, attach, tmp_path
):
    """The host repeats its command, which then changes nothing, and so saves nothing."""
    first = connect(target, attach, tmp_path / "ptpl")
    first.run(resv.register(1, persistence=resv.PERSIST), resv.acquire(1, 2))
    directory.add_unsynced("ptpl", (tmp_path / "ptpl").read_bytes())

    restarted = start_target(launcher=directory.launcher())
    connect(restarted, attach, directory.path / "ptpl").run(resv.acquire(1, 2))
    restarted.kill()
    for files, answered in directory.cuts(restarted, answers=1):
        assert "ptpl" in files or not answered
