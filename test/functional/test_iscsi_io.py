"""iSCSI's full feature phase: data, numbering, and initiators that err."""

import contextlib
import os
import random

import pytest

from harness import iscsi_pdu as wire
from harness import wait_until
from harness.iscsi import DIGESTS, TRANSFER_MODES, Initiator, export
from harness.iscsi_fixtures import (
    DISK_BLOCKS,
    FAULTY,
    FILE,
    MIB,
    R2T_ONLY,
    RAM,
    start_write,
    window,
)
from harness.iscsi_pdu import FINAL, NO_TAG, Op
from harness.nvmf import KIB, add_disk
from harness.virtio_scsi import inquiry_cdb, read_cdb, write_cdb

pytest_plugins = ["harness.iscsi_fixtures"]

TEST_UNIT_READY = bytes(6)
BAD_DIGEST, PROTOCOL_ERROR, NOT_SUPPORTED = 2, 4, 5


@pytest.mark.sanitize
@pytest.mark.parametrize("digests", [{}, DIGESTS], ids=["plain", "digests"])
def test_data_survives_every_transfer_mode(log_in, digests):
    for mode in TRANSFER_MODES.values():
        session = log_in(**mode, **digests, MaxBurstLength=128 * KIB, MaxOutstandingR2T=4)
        for lun in (RAM, FILE):
            pieces, lba = {}, 0
            for blocks in (1, 8, 15, 16, 17, 129, 256, 2048):
                pieces[lba] = os.urandom(blocks * 512)
                lba += blocks
            writes = [
                session.submit(write_cdb(lba, len(data) // 512), data, lun=lun)
                for lba, data in pieces.items()
            ]
            assert all(session.wait(task).good for task in writes)
            for lba, data in pieces.items():
                assert session.read(lba, len(data) // 512, lun=lun) == data


def test_data_in_keeps_to_the_initiators_limits(log_in):
    session = log_in(**DIGESTS, MaxRecvDataSegmentLength=1001, MaxBurstLength=2048, **R2T_ONLY)
    data = os.urandom(4096)
    session.write(0, data)
    task = session.run(read_cdb(0, 8), read=4096)
    assert task.data == data
    burst = [(1001, 0), (1001, 0)]
    expected = [*burst, (46, FINAL), *burst, (46, FINAL | wire.HAS_STATUS)]
    assert [(len(pdu.data), pdu.flags) for pdu in task.pdus] == expected
    assert session.text(MaxRecvDataSegmentLength=512, Odd=1)[0] == [("Odd", "NotUnderstood")]
    assert len(session.run(read_cdb(0, 8), read=4096).pdus) == 8


def test_no_more_r2ts_are_open_than_was_agreed(log_in):
    session = log_in(**R2T_ONLY, MaxBurstLength=1024, MaxOutstandingR2T=2)
    agreed = int(session.keys["MaxOutstandingR2T"])
    task, first = start_write(session)
    r2ts = [first] + [session.receive() for _ in range(agreed - 1)]
    for number in range(4):
        session.nop()
        r2t = r2ts[number]
        assert (r2t.r2t_sn, r2t.offset, r2t.desired_length) == (number, number * 1024, 1024)
        session.send_data(task, r2t.offset, 1024, r2t.ttt)
        if len(r2ts) < 4:
            r2ts.append(session.receive())
        if number == 3:
            assert session.wait(task).good
    assert session.read(0, 8) == task.data_out


def test_residuals_are_exact(log_in):
    session = log_in()
    old, new = os.urandom(2048), os.urandom(2048)
    session.write(0, old)
    for expected, residual in [(0, -1024), (200, -824), (512, -512), (5000, 3976)]:
        task = session.run(read_cdb(0, 2), read=expected)
        assert (task.good, task.residual, task.data) == (True, residual, old[: min(expected, 1024)])
    task = session.run(inquiry_cdb(255), read=255)
    assert task.residual == 255 - len(task.data) > 0
    assert session.run(write_cdb(0, 1), new).residual == 1536
    assert session.run(write_cdb(2, 2), new[:512]).residual == -512
    assert session.read(0, 4) == new[:512] + old[512:1024] + new[:512] + old[1536:]
    assert session.run(read_cdb(0, 1), new[:512]).residual == 512
    refused = session.run(write_cdb(DISK_BLOCKS, 256), bytes(128 * KIB))
    assert (refused.sense_code, refused.residual) == ((5, 0x21, 0), 128 * KIB)


def test_a_wrong_data_sn_fails_only_its_command(log_in):
    session = log_in(**R2T_ONLY)
    task, r2t = start_write(session)
    session.send_data(task, 0, 4096, r2t.ttt, data_sn=1)
    assert session.wait(task).sense_code == (0x0B, 0x47, 0x05)
    assert session.read(0, 8) == bytes(4096)


def test_commands_outside_the_window_are_dropped(log_in):
    session = log_in({"cmd_sn": (1 << 32) - 20}, **R2T_ONLY)
    depth = window(session)
    waiting = [start_write(session) for _ in range(depth)]
    assert window(session) == 0
    for cmd_sn in (session.cmd_sn, session.cmd_sn - 1, session.cmd_sn + 1000):
        session.send(session.pdu(Op.COMMAND, cdb=TEST_UNIT_READY, cmd_sn=cmd_sn))
    assert session.nop(b"odd").data == b"odd"
    for task, r2t in waiting:
        session.send_data(task, 0, 4096, r2t.ttt)
        assert session.wait(task).good
    assert window(session) == depth


@pytest.mark.sanitize
def test_a_bad_pdu_ends_only_its_session_and_writes_nothing(target, log_in):
    bystander = log_in()

    def expect_end(session, pdu, reason=PROTOCOL_ERROR):
        session.send(pdu)
        if reason:
            reject = session.reply(Op.REJECT)
            assert (reject.reason, reject.data) == (reason, pdu[:48])
        assert session.wait_closed() == b""
        assert bystander.read(0, 8) == bytes(4096)

    for size, wrong in [
        (512, {"offset": 512, "flags": 0}),
        (4100, {}),
        (512, {}),
        (4096, {"ttt": 0xFFF0}),
        (4096, {"ttt": NO_TAG}),
        (4096, {"ahs": bytes(4)}),
    ]:
        session = log_in(**R2T_ONLY)
        task, r2t = start_write(session)
        fields = {"itt": task.itt, "ttt": r2t.ttt} | wrong
        expect_end(session, session.pdu(Op.DATA_OUT, b"x" * size, **fields))
    write = {"flags": FINAL | wire.WRITE, "cdb": write_cdb(0, 8), "expected_length": 4096}
    for wrong in [{"expected_length": 512}, {"flags": FINAL}, {"data_length": 0xFFFFFF}]:
        session = log_in()
        expect_end(session, session.pdu(Op.COMMAND, b"x" * 4096, **write | wrong))
    session = log_in()
    expect_end(session, session.pdu(Op.COMMAND, b"x" * 4096, cmd_sn=session.cmd_sn + 1, **write))
    session = log_in()
    expect_end(session, session.pdu(Op.LOGIN))
    for place, reason in [(20, None), (100, BAD_DIGEST)]:
        session = log_in(**DIGESTS)
        damaged = bytearray(session.pdu(Op.COMMAND, b"x" * 4096, **write))
        damaged[place] ^= 1
        expect_end(session, bytes(damaged), reason)
    assert "a data digest is wrong" in target.log()
    bystander.send(bystander.pdu(Op.SNACK))
    assert bystander.reply(Op.REJECT).reason == NOT_SUPPORTED
    bystander.write(0, bytes(512))


@pytest.mark.sanitize
def test_random_requests_harm_no_other_session(log_in):
    bystander = log_in()
    generator = random.Random(1)
    for _ in range(30):
        with log_in() as session, contextlib.suppress(ConnectionError):
            for _ in range(40):
                opcode = generator.choice([Op.COMMAND] * 4 + [Op.DATA_OUT, Op.TEXT, Op.TASK])
                cdb = generator.choice([read_cdb, write_cdb])(0, generator.choice([0, 1, 64, 4096]))
                fields = {
                    "flags": generator.choice([0x20, 0x40, 0x81, 0x82, 0xA0, 0xC0, 0xE0]),
                    "itt": generator.randrange(4),
                    "ttt": generator.choice([0, 1, 512, 32 * KIB, NO_TAG]),
                    "lun": wire.lun_field(generator.choice([RAM, FILE, 9])),
                    "cdb": cdb if opcode == Op.COMMAND else b"",
                }
                session.send(
                    session.pdu(opcode, bytes(generator.choice([0] * 9 + [512])), **fields)
                )
            session.send(session.pdu(Op.LOGOUT, immediate=True))
            session.wait_closed()
    data = os.urandom(MIB)
    bystander.write(0, data, lun=FAULTY)
    assert bystander.read(0, 2048, lun=FAULTY) == data


@pytest.mark.sanitize
def test_initiators_that_stall_do_not_stop_another(log_in):
    steady = log_in()
    data = os.urandom(MIB)
    steady.write(0, data)
    deaf = log_in({"receive_buffer": 4096})
    reads = [deaf.submit(read_cdb(0, blocks), read=blocks * 512) for blocks in [2048, 256] * 12]
    for _ in range(6):
        mute = log_in(**R2T_ONLY)
        for _ in range(16):
            mute.submit(write_cdb(4096, 2048), data)
        assert mute.receive().opcode == Op.R2T
    writes = [steady.submit(write_cdb(lba, 2048), data) for lba in (8192, 10240, 12288)]
    assert all(steady.wait(task).good for task in writes)
    assert steady.read(8192, 2048) == steady.read(12288, 2048) == data
    for task in reads:
        assert deaf.wait(task).data == data[: MIB if len(task.data) > 128 * KIB else 128 * KIB]


@pytest.mark.sanitize
def test_data_survives_a_rate_limit(target, log_in):
    session = log_in()
    target.rpc("bdev_set_qos_limit", name="Ram", rw_ios_per_sec=1000)
    pieces = {256 * i: os.urandom(size) for i, size in enumerate([4096, 128 * KIB] * 20)}
    writes = [session.submit(write_cdb(lba, len(d) // 512), d) for lba, d in pieces.items()]
    assert all(session.wait(task).good for task in writes)
    reads = [session.submit(read_cdb(lba, len(d) // 512), read=len(d)) for lba, d in pieces.items()]
    assert [session.wait(task).data for task in reads] == list(pieces.values())


@pytest.mark.sanitize
@pytest.mark.parametrize("lun", [RAM, FILE])
def test_a_disk_may_go_under_io(target, log_in, lun):
    session = log_in(**R2T_ONLY)
    late, r2t = start_write(session, lun=lun)
    reads = [session.submit(read_cdb(0, 256), read=128 * KIB, lun=lun) for _ in range(60)]
    method, name = [("bdev_malloc_delete", "Ram"), ("bdev_aio_delete", "Disk0")][lun]
    target.rpc(method, name=name)
    session.send_data(late, 0, 4096, r2t.ttt)
    assert session.wait(late).sense_code == (5, 0x25, 0)
    for task in map(session.wait, reads):
        assert task.data == bytes(128 * KIB) if task.good else task.sense_code == (5, 0x25, 0)
    session.ready(FAULTY)
    session.write(0, bytes(512), lun=FAULTY)


@pytest.mark.sanitize
def test_a_connection_may_be_cut_under_io(target, log_in):
    steady = log_in()
    data = os.urandom(128 * KIB)
    steady.write(0, data, lun=FILE)
    for turn in range(8):
        session = log_in()
        for lun in (RAM, FILE) * 4:
            session.submit(write_cdb(0, 256), data, lun=lun)
            session.submit(read_cdb(0, 256), read=len(data), lun=lun)
        write = {"flags": FINAL | wire.WRITE, "cdb": write_cdb(0, 8), "expected_length": 4096}
        pdu = session.pdu(Op.COMMAND, bytes(4096), lun=wire.lun_field(FILE), **write)
        session.send(pdu[: 20 + 500 * turn])
        session.close(reset=turn % 2)
    wait_until(lambda: len(target.rpc("iscsi_get_connections")) == 1)
    assert steady.read(0, 256, lun=FILE) == data


def test_a_silent_initiator_is_pinged_and_then_cut_off(start_target):
    target = start_target("--wait-for-rpc")
    target.rpc("iscsi_set_options", nop_in_interval=1, nop_timeout=1)
    target.rpc("framework_start_init")
    node = export(target, add_disk(target, "null", None))
    with Initiator(node).login() as session:
        ping = session.receive()
        assert (ping.opcode, ping.itt) == (Op.NOP_IN, NO_TAG) and ping.ttt != NO_TAG
        assert session.wait_closed() == b""
    assert "has not answered a ping" in target.log()
