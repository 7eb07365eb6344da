"""Reservations that persist through a loss of power, in a namespace's ptpl_file."""

import json
import stat

import pytest

from harness import nvme
from harness import reservations as resv
from harness.nvme import Status
from harness.nvmf import add_namespace, add_ram_disk, complaints
from harness.reservations import CONFLICT, Host
from harness.target import RpcError

pytest_plugins = ["harness.nvmf_fixtures"]
pytestmark = pytest.mark.sanitize

DISK_UUID = "11111111-2222-3333-4444-555555555555"
KEY = 0xFEDCBA9876543210


@pytest.fixture
def path(tmp_path):
    return tmp_path / "reservations.json"


@pytest.fixture
def export(target, path):
    export = target.export()
    add_namespace(target, export, add_ram_disk(target, uuid=DISK_UUID), ptpl_file=str(path))
    return export


@pytest.fixture
def holder(attach, export):
    holder = Host(attach, export, "holder")
    holder.run(resv.register(KEY, persistence=resv.PERSIST), resv.acquire(KEY, 2))
    return holder


def remove(target, export):
    target.rpc("nvmf_subsystem_remove_ns", nqn=export.nqn, nsid=1)


def reload(target, export, path):
    remove(target, export)
    add_namespace(target, export, "Malloc0", ptpl_file=str(path))


def refusal(target, export, bdev, path):
    with pytest.raises(RpcError) as raised:
        add_namespace(target, export, bdev, ptpl_file=str(path))
    return str(raised.value)


def test_a_killed_target_comes_back_fenced(target, start_target, export, holder, attach, path):
    assert holder.controller.namespace().rescap == 0xFF
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    config = path.with_name("config.json")
    sections = [
        {"subsystem": name, "config": target.rpc("framework_get_config", name=name)}
        for name in ("bdev", "nvmf")
    ]
    config.write_text(json.dumps({"subsystems": sections}))
    target.kill()

    start_target("-c", config)
    stranger = Host(attach, export, "stranger")
    assert stranger.status(nvme.read(0, 512)) == CONFLICT
    assert stranger.report() == resv.Report(1, 2, True, {holder.id: (KEY, True, 0xFFFF)})
    Host(attach, export, "holder").run(nvme.read(0, 512))


def test_persistence_is_turned_on_and_off(target, export, holder, path):
    def turn(value, nsid):
        holder.admin.run(nvme.set_feature(resv.PERSIST_FEATURE, value, nsid=nsid))
        assert holder.admin.run(nvme.get_feature(resv.PERSIST_FEATURE, nsid=1)).result == value

    add_namespace(target, export, add_ram_disk(target, "Fileless"))
    on = nvme.set_feature(resv.PERSIST_FEATURE, 1, nsid=2)
    assert holder.admin.execute(on).status == Status.INVALID_FIELD
    turn(0, nsid=1)
    assert json.loads(path.read_text())["registrants"] == []
    turn(1, nsid=nvme.ALL_NAMESPACES)
    reload(target, export, path)
    assert holder.report().kind == 2
    holder.run(resv.register(KEY, persistence=resv.FORGET))
    reload(target, export, path)
    assert holder.report() == resv.Report(0, 0, False, {})


def test_changes_sent_together_are_saved_in_order_even_during_a_removal(
    target, export, holder, path
):
    requests = holder.queue.submit_all([resv.replace_key(KEY + i, KEY + i + 1) for i in range(20)])
    holder.queue.wait(requests[3])
    reload(target, export, path)
    statuses = [holder.queue.wait(request).status for request in requests]
    done = statuses.count(Status.SUCCESS)
    assert statuses == [Status.SUCCESS] * done + [Status.INVALID_NAMESPACE] * (20 - done)
    assert holder.report().registrants[holder.id][0] == KEY + done


def test_a_change_that_cannot_be_saved_does_not_happen(target, export, holder, attach, path):
    other = Host(attach, export, "other")
    other.run(resv.register(2))
    before = (path.read_bytes(), other.report())
    obstacle = path.with_name(path.name + ".keelway-new")
    obstacle.mkdir()
    assert other.status(resv.preempt(2, KEY, 2)) == Status.INTERNAL_ERROR
    assert (path.read_bytes(), other.report()) == before
    assert holder.notice() == (0, 0, 0, 0)
    holder.run(nvme.read(0, 512))
    (line,) = complaints(target)
    assert str(obstacle) in line

    obstacle.rmdir()
    obstacle.write_text("what a crash left")
    other.run(resv.preempt(2, KEY, 2))
    assert holder.status(nvme.read(0, 512)) == CONFLICT


def test_a_file_that_cannot_be_trusted_is_refused_and_kept(target, export, holder, path):
    good = path.read_text()
    remove(target, export)
    cases = [
        (good[:-20], "damaged"),
        (good.replace('"type": 2', '"type": 0'), "checksum"),
        (good.replace('"version": 1', '"version": 2'), "format version 2"),
        ('{"subsystems": []}', "not a reservation file"),
        (" " * 300000, "too large"),
    ]
    for text, cause in cases:
        path.write_text(text)
        assert cause in refusal(target, export, "Malloc0", path)
        assert path.read_text() == text
    path.write_text(good)
    assert DISK_UUID in refusal(target, export, add_ram_disk(target, "Other"), path)
    assert "not a regular file" in refusal(target, export, "Malloc0", path.parent)
    assert "No such file" in refusal(target, export, "Malloc0", path.parent / "missing/file")
    add_namespace(target, export, "Malloc0", ptpl_file=str(path))
    assert holder.report().kind == 2


def test_a_file_serves_one_namespace(target, start_target, export, holder, path):
    link = path.with_name("link")
    link.symlink_to(path)
    assert "in use" in refusal(target, export, add_ram_disk(target, "Other"), link)
    second = start_target()
    assert "in use" in refusal(second, second.export(), add_ram_disk(second, uuid=DISK_UUID), path)
    reload(target, export, link)
    holder.run(resv.clear(KEY))
    assert link.is_symlink() and json.loads(path.read_text())["registrants"] == []


def test_spdks_file_loads(target, export, attach, path):
    holder, stranger = Host(attach, export, "holder"), Host(attach, export, "stranger")
    saved = {"ptpl": True, "rtype": 1, "crkey": KEY, "bdev_uuid": DISK_UUID}
    registrants = [{"rkey": KEY, "host_uuid": str(holder.id)}]
    path.write_text(json.dumps(saved | {"holder_uuid": str(holder.id), "registrants": registrants}))
    reload(target, export, path)
    assert stranger.status(nvme.flush()) == CONFLICT
    holder.run(resv.release(KEY, 1))
    stranger.run(nvme.flush())


def test_a_move_to_another_ana_group_keeps_the_file_in_the_configuration(target, path):
    nqn = "nqn.2016-06.io.spdk:ana"
    namespace = {"bdev_name": add_ram_disk(target), "ptpl_file": str(path)}
    target.rpc("nvmf_create_subsystem", nqn=nqn, ana_reporting=True)
    target.rpc("nvmf_subsystem_add_ns", nqn=nqn, namespace=namespace)
    target.rpc("nvmf_subsystem_set_ns_ana_group", nqn=nqn, nsid=1, anagrpid=2)
    saved = target.rpc("framework_get_config", name="nvmf")[-1]["params"]["namespace"]
    assert (saved["anagrpid"], saved["ptpl_file"]) == (2, str(path))
