"""SCSI reservations that persist through a restart, and registrations at all target ports."""

import contextlib
import json
import struct
from dataclasses import replace
from pathlib import Path

import pytest

from config_files import saved, write
from harness.iscsi import INITIATOR, Initiator, export, open_portal
from harness.nvmf import add_ram_disk
from harness.target import RpcError
from harness.virtio_scsi import GOOD, write_cdb

pytest_plugins = ["harness.vhost_scsi_fixtures"]
pytestmark = pytest.mark.sanitize

DISK_UUID = "11111111-2222-3333-4444-555555555555"
REGISTER, RESERVE, RELEASE, CLEAR, PREEMPT, PREEMPT_AND_ABORT, REGISTER_AND_IGNORE = range(7)
READ_KEYS, READ_RESERVATION, REPORT_CAPABILITIES, READ_FULL_STATUS = range(4)
APTPL, ALL_TG_PT = 1, 4
WRITE_EXCLUSIVE = 1
CONFLICT = 0x18
KEY = 0xFEDCBA9876543210


def out(action, key=0, other_key=0, flags=0):
    cdb = struct.pack(">BBB2xIx", 0x5F, action, WRITE_EXCLUSIVE, 24)
    return cdb, struct.pack(">QQ4xB3x", key, other_key, flags)


def change(session, *args, **options):
    task = session.run(*out(*args, **options))
    assert task.good, task


def report(session, action):
    task = session.run(struct.pack(">BB5xHx", 0x5E, action, 4096), read=4096)
    assert task.good, task
    return task.data


def persistence(session):
    """Whether it is possible, and whether it is on."""
    data = report(session, REPORT_CAPABILITIES)
    return data[2] & 1, data[3] & 1


def registrants(session):
    """Each one's key, ALL_TG_PT and R_HOLDER bits, target port and name."""
    data, found = report(session, READ_FULL_STATUS)[8:], []
    while data:
        key, bits, port, size = struct.unpack_from(">Q4xB5xHI", data)
        found.append((key, bits, port, data[28 : 24 + size].rstrip(b"\0").decode()))
        data = data[24 + size :]
    return found


def port_name(isid):
    return f"{INITIATOR},i,0x{isid:012x}"


def write_status(session):
    return session.run(write_cdb(0, 1), bytes(512)).status


def take(session):
    change(session, REGISTER, 0, KEY, APTPL)
    change(session, RESERVE, KEY)


@pytest.fixture
def login():
    with contextlib.ExitStack() as sessions:

        def login(node, isid):
            session = sessions.enter_context(Initiator(node, isid=isid).login())
            session.ready()
            return session

        yield login


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "ptpl").mkdir()
    return tmp_path / "ptpl"


@pytest.fixture
def path(directory):
    return directory / f"{DISK_UUID}.json"


@pytest.fixture
def node(target, directory):
    target.rpc("scsi_set_ptpl_dir", path=str(directory))
    return export(target, add_ram_disk(target, uuid=DISK_UUID))


@pytest.fixture
def other_port(target, node):
    portal = open_portal(target)
    maps = [{"pg_tag": portal.tag, "ig_tag": portal.tag}]
    target.rpc("iscsi_target_node_add_pg_ig_maps", name=node.name, pg_ig_maps=maps)
    return replace(portal, name=node.name)


def test_a_killed_target_comes_back_fenced(target, start_target, node, login, tmp_path):
    holder, victim = login(node, 1), login(node, 2)
    assert persistence(holder) == (1, 0)
    take(victim)
    change(holder, REGISTER, 0, 7, APTPL)
    change(holder, PREEMPT_AND_ABORT, 7, KEY)
    config = write(tmp_path, json.dumps(saved(target)))
    target.kill()

    start_target("-c", config)
    holder, victim = login(node, 1), login(node, 2)
    assert (write_status(holder), write_status(victim)) == (GOOD, CONFLICT)
    assert registrants(victim) == [(7, 1, node.tag, port_name(1))]
    assert report(victim, READ_KEYS) == struct.pack(">IIQ", 0, 8, 7)
    assert persistence(victim) == (1, 1)


def test_a_registrants_stored_id_never_changes(node, login, path):
    take(login(node, 1))
    assert json.loads(path.read_text())["holder"] == "2abbb154-85a0-5f91-8125-c6f8c3814a5a"


def test_a_file_of_version_1_opens(target, login, directory, path):
    path.write_bytes((Path(__file__).parent / "state_v1/reservations.json").read_bytes())
    target.rpc("scsi_set_ptpl_dir", path=str(directory))
    node = export(target, add_ram_disk(target, uuid=DISK_UUID))
    holder, other = login(node, 1), login(node, 2)
    assert registrants(other) == [(KEY, 1, 1, port_name(1)), (7, 2, 0, port_name(2))]
    assert (write_status(holder), write_status(other)) == (GOOD, CONFLICT)
    change(other, PREEMPT, 7, KEY)


@pytest.mark.parametrize("flags", [APTPL, 0])
def test_the_last_registration_decides(target, node, login, flags):
    take(login(node, 1))
    change(login(node, 2), REGISTER, 0, 2, flags)
    change(login(node, 3), REGISTER, 0, 0, flags ^ APTPL)  # Registers nothing.
    target.rpc("iscsi_delete_target_node", name=node.name)
    stranger = login(export(target, "Malloc0", beside=node), 3)
    assert write_status(stranger) == (CONFLICT if flags else GOOD)
    assert len(registrants(stranger)) == (2 if flags else 0)


def test_changes_that_meet_a_save_take_turns(node, login, path):
    sessions = [login(node, isid) for isid in range(1, 9)]
    tasks = [each.submit(*out(REGISTER, 0, each.isid, APTPL)) for each in sessions]
    assert all(each.wait(task).good for each, task in zip(sessions, tasks, strict=True))
    stored = [int(entry["key"], 16) for entry in json.loads(path.read_text())["registrants"]]
    assert sorted(stored) == list(range(1, 9))
    assert registrants(sessions[0]) == [(key, 0, node.tag, port_name(key)) for key in stored]


def test_a_change_that_cannot_be_saved_is_not_made(target, node, login, path):
    holder, other = login(node, 1), login(node, 2)
    take(holder)
    change(other, REGISTER, 0, 2, APTPL)
    before = path.read_text()
    obstacle = path.with_name(f"{path.name}.keelway-new")
    obstacle.mkdir()
    assert other.run(*out(PREEMPT_AND_ABORT, 2, KEY)).sense_code == (4, 0x44, 0)
    assert (write_status(holder), write_status(other)) == (GOOD, CONFLICT)
    assert path.read_text() == before and str(obstacle) in target.log()
    obstacle.rmdir()
    change(other, PREEMPT_AND_ABORT, 2, KEY)
    assert write_status(other) == GOOD


def test_a_file_that_cannot_be_trusted_keeps_the_lun_away(
    target, start_target, node, login, directory, path
):
    take(login(node, 1))
    rival = start_target()
    rival.rpc("scsi_set_ptpl_dir", path=str(directory))
    with pytest.raises(RpcError, match="in use"):
        export(rival, add_ram_disk(rival, uuid=DISK_UUID))
    target.rpc("iscsi_delete_target_node", name=node.name)
    other_uuid = DISK_UUID.replace("1", "9")
    path.with_stem(other_uuid).write_text(path.read_text())
    with pytest.raises(RpcError, match="another disk's"):
        export(target, add_ram_disk(target, "Other", uuid=other_uuid), beside=node)
    path.write_text(path.read_text().replace('"type": 1', '"type": 0'))
    with pytest.raises(RpcError, match=f"{path.name}.*checksum"):
        export(target, "Malloc0", beside=node)


def test_without_a_directory_nothing_persists(target, login, directory, path):
    path.touch(0o700)
    for bad in (path, directory / "missing"):
        with pytest.raises(RpcError, match="must be a directory"):
            target.rpc("scsi_set_ptpl_dir", path=str(bad))
    session = login(export(target, add_ram_disk(target)), 1)
    assert persistence(session) == (0, 0)
    for _ in range(2):
        assert session.run(*out(REGISTER, 0, KEY, APTPL)).sense_code == (5, 0x26, 0)
    assert target.log().count("scsi_set_ptpl_dir before") == 1
    assert registrants(session) == []
    with pytest.raises(RpcError, match="a SCSI LUN exists"):
        target.rpc("scsi_set_ptpl_dir", path=str(directory))


def test_no_guest_inherits_a_saved_registration(idle_server, plug, directory, tmp_path):
    server = idle_server
    server.start()
    server.rpc("scsi_set_ptpl_dir", path=str(directory))
    server.rpc("vhost_create_scsi_controller", ctrlr="scsi.0")
    server.add_ram_disk("Ram0")
    take(plug())
    config = write(tmp_path, json.dumps(saved(server.target)))
    server.target.kill()

    server.start("-c", config)
    guest = plug()
    assert write_status(guest) == CONFLICT
    change(guest, REGISTER, 0, KEY, APTPL)
    change(guest, PREEMPT, KEY, KEY)
    assert write_status(guest) == GOOD


def test_one_registration_covers_all_target_ports(target, node, other_port, login):
    first = login(node, 1)
    change(first, REGISTER, 0, KEY, ALL_TG_PT | APTPL)
    change(first, RESERVE, KEY)
    target.rpc("iscsi_delete_target_node", name=node.name)
    maps = [{"pg_tag": each.tag, "ig_tag": each.tag} for each in (node, other_port)]
    export(target, "Malloc0", beside=node, pg_ig_maps=maps)
    first, second, rival = login(node, 1), login(other_port, 1), login(node, 2)
    assert [write_status(each) for each in (first, second, rival)] == [GOOD, GOOD, CONFLICT]
    assert registrants(rival) == [(KEY, 3, 0, port_name(1))]
    assert second.run(*out(REGISTER, 0, 5)).status == CONFLICT
    change(rival, REGISTER, 0, 2)
    change(rival, PREEMPT_AND_ABORT, 2, KEY)
    for each in (first, second):
        assert (6, 0x2A, 5) in each.ready()
        assert write_status(each) == CONFLICT


def test_all_target_ports_takes_in_single_registrations(node, other_port, login):
    first, second, rival = login(node, 1), login(other_port, 1), login(node, 2)
    for session, key in ((first, 1), (rival, 3), (second, 2)):
        change(session, REGISTER, 0, key)
    change(second, RESERVE, 2)
    before = registrants(rival)
    assert first.run(*out(REGISTER, 1, KEY, ALL_TG_PT)).status == CONFLICT
    assert registrants(rival) == before and write_status(first) == CONFLICT
    change(first, REGISTER_AND_IGNORE, 0, KEY, ALL_TG_PT)
    assert registrants(rival) == [(KEY, 3, 0, port_name(1)), (3, 0, node.tag, port_name(2))]
    assert write_status(first) == GOOD
    change(second, REGISTER, KEY, 0, ALL_TG_PT)
    assert registrants(rival) == [(3, 0, node.tag, port_name(2))]
    assert write_status(rival) == GOOD
