"""iSCSI and vhost in a live upgrade. They reconnect, and lose no write and no reservation."""

import contextlib
import os
import select
import socket
import struct
import tempfile

import pytest

import test_scsi_reservations as reservations
from harness import host, virtio_scsi, wait_until
from harness.handover import Kind, Successor, fail_an_upgrade
from harness.iscsi import OPERATIONAL, SECURITY, Initiator, export
from harness.nvmf import add_ram_disk, stopped
from harness.target import UPGRADE_TIMEOUT_S
from harness.virtio_blk import OK, OUT, VirtioBlk, answer
from harness.virtio_scsi import GOOD, write_cdb
from test_scsi_reservations import (
    ALL_TG_PT,
    APTPL,
    CLEAR,
    CONFLICT,
    KEY,
    PREEMPT_AND_ABORT,
    READ_FULL_STATUS,
    READ_KEYS,
    READ_RESERVATION,
    REGISTER,
    REPORT_CAPABILITIES,
    RESERVE,
    change,
    report,
    take,
    write_status,
)

pytest_plugins = ["harness.vhost_scsi_fixtures"]
pytestmark = pytest.mark.sanitize

HANGING_DATA = b"late" * 128

# Its fixtures.
directory, login, node = reservations.directory, reservations.login, reservations.node


def refusal(target, *args):
    """What the log gains from an upgrade that fails."""
    start = len(target.log())
    successor = target.start_successor(*args)
    try:
        assert successor.wait(UPGRADE_TIMEOUT_S) == 1
    finally:
        successor.kill()
    target.wait_ready()
    return target.log()[start:]


def is_readable(connection):
    return bool(select.select([connection], [], [], 0)[0])


# iSCSI


def test_iscsi_connections_end_and_the_data_stays(target, node, login):
    for upgrade in (lambda: fail_an_upgrade(target), target.upgrade, target.upgrade):
        session, data = login(node, 1), os.urandom(8192)
        session.write(8, data)
        with Initiator(node) as half, Initiator(node).login(discovery=True) as discovery:
            names = {"InitiatorName": half.name, "TargetName": node.name, "AuthMethod": "None"}
            half.login_step(names, SECURITY, OPERATIONAL)
            upgrade()
            assert [each.wait_closed() for each in (session, half, discovery)] == [b""] * 3
        assert login(node, 1).read(8, 16) == data
    assert target.log().count("iSCSI sessions closed: 1.") == 1 + 2 + 2


def reports(session):
    actions = (READ_KEYS, READ_RESERVATION, REPORT_CAPABILITIES, READ_FULL_STATUS)
    return [report(session, action) for action in actions]


@pytest.mark.parametrize("flags", [0, APTPL])
def test_a_fenced_initiator_stays_fenced(target, node, login, directory, flags):
    holder, victim = login(node, 1), login(node, 2)
    change(victim, REGISTER, 0, 7, flags)
    change(victim, RESERVE, 7)
    change(login(node, 3), REGISTER, 0, 3, flags | ALL_TG_PT)
    change(holder, REGISTER, 0, KEY, flags)
    change(holder, PREEMPT_AND_ABORT, KEY, 7)
    before = reports(holder)
    assert before[0] == struct.pack(">IIQQ", 4, 16, 3, KEY)
    files = {each: each.stat().st_ino for each in directory.iterdir()}

    for upgrade in (lambda: fail_an_upgrade(target), target.upgrade, target.upgrade):
        upgrade()
        holder, victim = login(node, 1), login(node, 2)
        assert (write_status(holder), write_status(victim)) == (GOOD, CONFLICT)
        assert reports(holder) == before
    assert {each: each.stat().st_ino for each in directory.iterdir()} == files
    change(holder, CLEAR, KEY)
    assert write_status(victim) == GOOD


def test_the_state_at_the_pause_counts_and_not_the_file(target, node, login, directory):
    holder = login(node, 1)
    take(holder)
    (file,) = directory.glob("*.json")
    stale = file.read_text()
    change(holder, REGISTER, KEY, 0)
    # As the successor finds it, if it reads the file just before that change.
    file.write_text(stale)
    target.upgrade()
    stranger = login(node, 2)
    assert write_status(stranger) == GOOD
    assert report(stranger, READ_KEYS) == struct.pack(">II", 2, 0)


def test_a_write_protected_lun_stays_so(target, node, login):
    session = login(node, 1)
    pages = bytearray(session.run(bytes([0x1A, 0x08, 0x0A, 0, 255, 0]), read=255).data)
    pages[:4] = bytes(4)
    pages[4 + 4] |= 0x08
    assert session.run(bytes([0x15, 0x10, 0, 0, len(pages), 0]), bytes(pages)).good
    target.upgrade()
    assert login(node, 1).run(write_cdb(0, 1), bytes(512)).sense_code == (7, 0x27, 2)


@contextlib.contextmanager
def hanging_write(target, storage, login):
    """Yields the node, and the session that an upgrade closes and then waits for."""
    remote = storage.export(add_ram_disk(storage))
    node = export(target, *host.attach(target, remote))
    session = login(node, 1)
    session.write(0, bytes(512))
    with stopped(storage):
        session.submit(write_cdb(0, 1), HANGING_DATA)
        session.nop()
        yield node, session


def begin_draining(target, closing):
    successor = closing(Successor(target))
    successor.expect(Kind.OFFER)
    successor.send(Kind.READY)
    return successor


def test_a_signal_during_the_drain_ends_the_upgrade_first(target, start_target, login, closing):
    with hanging_write(target, start_target(), login) as (_, session):
        successor = begin_draining(target, closing)
        session.wait_closed()
        target.process.terminate()
        wait_until(lambda: "Waiting for the upgrade to end" in target.log())
    assert b"a signal" in successor.expect(Kind.FAILURE).data
    assert target.wait() == 0


def test_a_successor_that_is_told_to_stop_leaves_everything_alone(target, start_target, login):
    with hanging_write(target, start_target(), login) as (node, session):
        successor = target.start_successor()
        session.wait_closed()
        successor.terminate()
        assert successor.wait(UPGRADE_TIMEOUT_S) == 1
    assert login(node, 1).read(0, 1) == HANGING_DATA
    target.upgrade()


# vhost


def test_blk_requests_drain_and_each_is_answered_once(vhost):
    latencies = {f"{kind}_read_latency": 0 for kind in ("avg", "p99")}
    latencies |= {f"{kind}_write_latency": 300_000 for kind in ("avg", "p99")}
    vhost.rpc("bdev_delay_create", base_bdev_name="Ram", name="Slow", **latencies)
    guest = vhost.guest("Slow", queues=2)
    for _ in range(2):
        blocks = [os.urandom(512) for _ in range(17)]
        early = [guest.submit(OUT, at, blocks[at], queue=at % 2) for at in range(16)]
        for queue in range(2):
            guest.read(100, 512, queue=queue)
        vhost.target.upgrade()
        assert all(chain.done for chain in early)
        assert guest.inflight_heads(0) == guest.inflight_heads(1) == []
        assert guest.socket.recv(1) == b""
        late = guest.submit(OUT, 16, blocks[16])
        guest.reconnect()
        assert {answer(chain).status for chain in [*early, late]} == {OK}
        assert guest.read(0, 17 * 512) == b"".join(blocks)
    assert guest.stop() == [ring.used_index for ring in guest.rings] == [22, 18]
    assert os.listdir(vhost.directory) == ["disk"]
    assert "vhost connections that close with the old process: 1." in vhost.target.log()


def test_a_failed_upgrade_only_pauses_guests(vhost):
    guest, data = vhost.guest(), os.urandom(512)
    with Successor(vhost.target) as successor:
        successor.pause_the_target()
        chain = guest.submit(OUT, 0, data)
    assert answer(chain).status == OK
    assert not is_readable(guest.socket)
    assert vhost.connect().read(0, 512) == data


def test_a_write_that_hangs_fails_the_upgrade(vhost, target, start_target, login, closing):
    """For a guest and for an initiator, on two targets at once, since each takes 5 s."""
    vhost.rpc("bdev_error_create", base_name="Ram")
    guest, data = vhost.guest("EE_Ram"), os.urandom(1024)
    vhost.rpc("bdev_error_inject_error", name="EE_Ram", io_type="write", error_type="pending")
    held = guest.submit(OUT, 0, data[:512])
    vhost.wait_for_requests(1)
    socket_file = (vhost.directory / "disk").stat().st_ino
    with hanging_write(target, start_target(), login) as (node, _):
        successor = begin_draining(target, closing)
        assert "vhost guest has not ended" in refusal(vhost.target)
        assert b"iSCSI session has not ended" in successor.expect(Kind.FAILURE).data
    assert login(node, 1).read(0, 1) == HANGING_DATA
    assert os.listdir(vhost.directory) == ["disk"]
    assert (vhost.directory / "disk").stat().st_ino == socket_file

    guest.write(1, data[512:])
    assert not held.done
    vhost.rpc("bdev_error_resume_pending", name="EE_Ram")
    assert answer(held).status == OK
    assert guest.read(0, 1024) == data
    assert guest.stop() == [guest.rings[0].used_index] == [3]


@pytest.mark.parametrize("option", [(), ("-S", ".")], ids=["default", "relative"])
def test_sockets_stay_in_their_directory(start_target, socket_directory, option):
    target = start_target(*option, cwd=socket_directory)
    target.rpc("vhost_create_blk_controller", ctrlr="disk", dev_name=add_ram_disk(target))
    with tempfile.TemporaryDirectory() as elsewhere, VirtioBlk(f"{socket_directory}/disk") as guest:
        data = os.urandom(512)
        guest.write(0, data)
        for args in ((), ("-S", elsewhere)):
            target.upgrade(*args, cwd=elsewhere)
            guest.reconnect()
            assert guest.read(0, 512) == data
            assert os.listdir(elsewhere) == []


def test_a_socket_that_could_not_be_made_fails_the_upgrade(vhost):
    guest, path = vhost.guest(), vhost.directory / "disk"
    path.unlink()
    with socket.socket(socket.AF_UNIX) as rival:
        rival.bind(str(path))
        assert "may be listening" in refusal(vhost.target)
    path.unlink()
    vhost.directory.rmdir()
    assert "cannot make a socket" in refusal(vhost.target)
    guest.flush()
    vhost.directory.mkdir()
    vhost.target.upgrade()
    guest.reconnect()
    guest.flush()


def test_a_guest_whose_controller_would_vanish_is_not_left_to_hang(vhost):
    guest = vhost.guest()
    vhost.rpc("bdev_malloc_delete", name="Ram")
    assert "has lost its bdev" in refusal(vhost.target)
    guest.close()
    wait_until(lambda: not vhost.controller()["sessions"])
    vhost.target.upgrade()


def test_a_scsi_guest_needs_the_operators_word_and_no_reservation(server, plug):
    server.rpc("vhost_create_scsi_controller", ctrlr="unstarted", delay=True)
    server.target.upgrade()
    guest, data = plug(), os.urandom(512)
    assert "give --scsi-guests-reconnect" in refusal(server.target)
    change(guest, REGISTER, 0, KEY)
    assert "has a SCSI registration" in refusal(server.target, "--scsi-guests-reconnect")
    change(guest, REGISTER, KEY, 0)

    server.target.upgrade("--scsi-guests-reconnect")
    chain = guest.submit(write_cdb(0, 1), data)
    guest.reconnect()
    assert virtio_scsi.answer(chain).good
    assert guest.read(0, 512) == data
    assert os.listdir(server.directory) == ["scsi.0"]


def test_a_scsi_guest_that_comes_after_the_offer_counts_too(server, plug):
    with Successor(server.target) as successor:
        successor.expect(Kind.OFFER)
        guest = plug()
        successor.send(Kind.READY)
        assert successor.expect(Kind.STATE).content["parts"]["vhost"] == {"scsi_guests": 1}
    guest.write(0, bytes(512))
