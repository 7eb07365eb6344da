"""A malformed PDU ends its own connection, with a termination request and one log line."""

import contextlib
import os
import random
import struct

import pytest

from harness import nvme
from harness.nvme_pdu import (
    BOTH_DIGESTS,
    DATA_DIGEST,
    HEADER_DIGEST,
    TRANSFER,
    ClosedError,
    Connection,
    Fault,
    TerminatedError,
    Type,
    build,
    ic_req,
)
from harness.nvmf import KIB, check_io, complaints, wait_for_controllers

pytest_plugins = ["harness.nvmf_fixtures"]
pytestmark = pytest.mark.sanitize

# The offsets by which a termination request names a field.
TYPE, FLAGS, HLEN, PDO, PLEN = range(5)
PFV, HPDA = 8, 10
CCCID, TTAG, DATAO, DATAL = 8, 10, 12, 16

WRITE_SIZE = 32 * KIB
READ_ENTRY = nvme.read(0, 512).pack(1, False)
WRITE_ENTRY = nvme.write(0, bytes(512)).pack(1, True)
OUT_OF_SEQUENCE = {(Fault.SEQUENCE, 0)}
OUT_OF_RANGE = {(Fault.DATA_RANGE, 0)}
TOO_MUCH = {(Fault.DATA_LIMIT, 0)}


def field(*offsets):
    return {(Fault.HEADER_FIELD, offset) for offset in offsets}


@pytest.fixture
def verdict(target, queue):
    """Sends a bad PDU, checks how the connection ends, and returns the fault and its detail."""
    data = check_io(queue, WRITE_SIZE)

    def judge(connection, pdu):
        before = len(complaints(target))
        connection.send(pdu)
        with pytest.raises(TerminatedError) as raised:
            connection.receive()
        assert connection.wait_closed() == b"", "something follows the termination request"
        connection.close()
        assert raised.value.quoted and pdu.startswith(raised.value.quoted)

        assert queue.run(nvme.read(0, WRITE_SIZE)).data == data
        (line,) = complaints(target)[before:]
        assert "WARNING" in line and f"127.0.0.1:{connection.local_port}" in line
        return raised.value.fault, raised.value.information

    return judge


def check_verdicts(cases, judge):
    """`cases` maps a name to what `judge` takes and the verdicts that it may return."""
    wrong = {}
    for name, (case, allowed) in cases.items():
        try:
            if (found := judge(case)) not in allowed:
                wrong[name] = found
        except Exception as error:
            error.add_note(f"in the case: {name}")
            raise
    assert not wrong, wrong


def test_a_bad_first_pdu(disk, verdict, closing):
    cases = {
        "a command": (build(Type.COMMAND, READ_ENTRY), OUT_OF_SEQUENCE),
        "data": (build(Type.H2C_DATA, TRANSFER.pack(1, 1, 0, 4, 0), b"data"), OUT_OF_SEQUENCE),
        "ICResp": (build(Type.IC_RESP, bytes(120)), field(TYPE)),
        "HTTP": (b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", field(TYPE)),
        "TLS": (bytes.fromhex("16030100f8010000f40303") + bytes(200), field(TYPE)),
        "zeros": (bytes(128), field(HLEN, PLEN)),
        "version 1": (ic_req(version=1), field(PFV) | {(Fault.UNSUPPORTED, PFV)}),
        "HPDA 32": (ic_req(hpda=32), field(HPDA)),
        "short HLEN": (ic_req(hlen=24), field(HLEN)),
        "short PLEN": (ic_req(plen=127), field(PLEN)),
        "long PLEN": (ic_req(plen=2**32 - 1), field(PLEN)),
    }
    check_verdicts(cases, lambda pdu: verdict(closing(Connection(disk.address, disk.port)), pdu))


@pytest.mark.parametrize("digests", [0, BOTH_DIGESTS])
def test_a_bad_header_on_a_connected_queue(controller, verdict, digests):
    def read(**wrong):
        return build(Type.COMMAND, READ_ENTRY, b"", digests, **wrong)

    def write(size=512, **wrong):
        return build(Type.COMMAND, WRITE_ENTRY, b"\xee" * size, digests, **wrong)

    def transfer(kind, data=b""):
        return build(kind, TRANSFER.pack(1, 1, 0, len(data), 0), data, digests)

    cases = {
        "a second ICReq": (ic_req(), OUT_OF_SEQUENCE),
        "type 8": (transfer(0x08), field(TYPE)),
        "type 255": (transfer(0xFF), field(TYPE)),
        "a response": (transfer(Type.RESPONSE), field(TYPE)),
        "C2HData": (transfer(Type.C2H_DATA, b"data"), field(TYPE)),
        "R2T": (transfer(Type.R2T), field(TYPE)),
        "data for nothing": (
            transfer(Type.H2C_DATA, b"data"),
            OUT_OF_SEQUENCE | field(CCCID, TTAG),
        ),
        "HLEN 0": (read(hlen=0), field(HLEN)),
        "HLEN 71": (read(hlen=71), field(HLEN)),
        "HLEN 255": (write(hlen=255), field(HLEN)),
        "PLEN 0": (read(plen=0), field(PLEN)),
        "PLEN inside the header": (read(plen=71), field(PLEN)),
        "PLEN of 4 GiB": (write(plen=2**32 - 1), field(PLEN) | TOO_MUCH),
        "too much in the capsule": (write(16 * KIB + 4), field(PLEN) | TOO_MUCH),
        "PDO inside the header": (write(pdo=68), field(PDO)),
        "PDO past the end": (write(4, pdo=252), field(PDO, PLEN)),
        "the other header digest flag": (write(flags=digests ^ HEADER_DIGEST), field(FLAGS)),
        "the other data digest flag": (write(flags=digests ^ DATA_DIGEST), field(FLAGS)),
    }
    check_verdicts(cases, lambda pdu: verdict(controller.io_queue(digests=digests), pdu))


def test_a_bad_header_digest_is_reported_back(controller, verdict):
    for damaged_byte in (10, 71, 72, 75):
        pdu = bytearray(build(Type.COMMAND, WRITE_ENTRY, b"\xee" * 512, HEADER_DIGEST))
        pdu[damaged_byte] ^= 0x10
        found = verdict(controller.io_queue(digests=HEADER_DIGEST), bytes(pdu))
        assert found == (Fault.HEADER_DIGEST, int.from_bytes(pdu[72:76], "little"))


@pytest.mark.parametrize("digests", [0, BOTH_DIGESTS])
def test_bad_data_for_an_r2t(controller, verdict, digests):
    def judge(case):
        sent, offset, length, wrong = case
        queue = controller.io_queue(digests=digests)
        command = nvme.write(0, os.urandom(WRITE_SIZE))
        request = queue.wait_r2t(queue.submit(command, held=True, cid=7))
        if sent:
            queue.send(queue.data_pdu(request, 0, sent))
        if "tag" in wrong:
            wrong = {"tag": (request.r2t[0] + wrong["tag"]) % 0x10000}
        return verdict(queue, queue.data_pdu(request, offset, length, **wrong))

    misplaced = OUT_OF_RANGE | OUT_OF_SEQUENCE | field(DATAO)
    cases = {
        "the next tag": ((0, 0, 512, {"tag": 1}), field(TTAG) | OUT_OF_SEQUENCE),
        "a far tag": ((0, 0, 512, {"tag": 0x8000}), field(TTAG) | OUT_OF_SEQUENCE),
        "another command": ((0, 0, 512, {"cid": 8}), field(CCCID, TTAG) | OUT_OF_SEQUENCE),
        "a gap": ((512, 1024, 512, {}), misplaced),
        "a repeat": ((512, 0, 512, {}), misplaced),
        "past the end": ((0, WRITE_SIZE, 512, {}), OUT_OF_RANGE),
        "over the end": ((512, 512, WRITE_SIZE, {}), OUT_OF_RANGE),
        "an offset that wraps": ((0, 2**32 - 256, 512, {}), OUT_OF_RANGE),
        "DATAL above PLEN": ((0, 0, 512, {"datal": 1024}), field(DATAL, PLEN)),
        "DATAL below PLEN": ((0, 0, 1024, {"datal": 512}), field(DATAL, PLEN)),
        "no data": ((0, 0, 0, {}), field(DATAL, PLEN, PDO)),
        "LAST too early": ((0, 0, 512, {"last": True}), field(FLAGS) | OUT_OF_SEQUENCE),
    }
    check_verdicts(cases, judge)


def test_data_for_a_command_that_is_over(controller, verdict):
    queue = controller.io_queue()
    request = queue.wait_r2t(queue.submit(nvme.write(1000, bytes(WRITE_SIZE)), held=True))
    again = queue.data_pdu(request, 0, 512)
    queue.wait(queue.release(request))
    assert verdict(queue, again) in OUT_OF_SEQUENCE | field(CCCID, TTAG)


def test_more_commands_than_the_queue_holds(controller, verdict):
    queue = controller.io_queue(depth=3)
    write = nvme.write(0, bytes(512), in_capsule=False)
    for request in queue.submit_all([write] * 4, held=True):
        queue.wait_r2t(request)
    assert verdict(queue, queue.capsule(queue.prepare(write))) in OUT_OF_SEQUENCE


def test_a_bad_pdu_on_the_admin_queue_ends_that_controller_only(target, disk, attach, verdict):
    doomed = attach(disk)
    doomed_queue = doomed.io_queue()
    assert verdict(doomed.admin, build(0x0B, bytes(16))) in field(TYPE)
    assert doomed_queue.wait_closed() == b""
    wait_for_controllers(target, disk, 1)


def test_a_termination_request_from_the_host_is_not_answered(target, controller, queue):
    for quoted in (b"", bytes(24), bytes(128)):
        before, leaving = len(complaints(target)), controller.io_queue(digests=BOTH_DIGESTS)
        leaving.send(build(Type.H2C_TERM, struct.pack("<HI10x", Fault.SEQUENCE, 0), quoted, pdo=0))
        assert leaving.wait_closed() == b""
        check_io(queue)
        assert len(complaints(target)) == before + 1


def test_a_connection_that_ends_inside_a_pdu_writes_nothing(target, disk, attach, queue):
    data = check_io(queue, WRITE_SIZE)
    for reset, cut in enumerate((1, 8, 40, 74, 76, 2000, -5, -4, -1)):
        with attach(disk, digests=BOTH_DIGESTS) as leaving:
            small, large = leaving.io_queue(), leaving.io_queue()
            small.send(small.capsule(small.prepare(nvme.write(0, bytes(4 * KIB))))[:cut])
            request = large.wait_r2t(large.submit(nvme.write(0, bytes(WRITE_SIZE)), held=True))
            large.send(large.data_pdu(request, 0, WRITE_SIZE)[:cut])
            leaving.admin.run(nvme.keep_alive())
            small.close(reset % 2)
            large.close(reset % 2)
    wait_for_controllers(target, disk, 1)
    assert queue.run(nvme.read(0, WRITE_SIZE)).data == data


def test_randomly_damaged_streams_harm_no_other_connection(target, disk, attach, queue):
    rng = random.Random(2)
    commands = [
        nvme.write(8, bytes(512)),
        nvme.write(8, bytes(512), in_capsule=False),
        nvme.read(8, 4 * KIB),
        nvme.dataset_management([(8, 1)]),
        nvme.get_log(nvme.Log.SMART, 512),
        nvme.identify(nvme.Cns.NAMESPACE, 1),
        nvme.property_set(nvme.Property.CC, nvme.CC_ENABLE),
    ]
    for _ in range(150):
        with attach(disk) as victim:
            damaged = victim.io_queue() if rng.random() < 0.6 else victim.admin
            pdus = [damaged.capsule(damaged.prepare(rng.choice(commands))) for _ in range(4)]
            pdus.append(
                build(Type.H2C_DATA, TRANSFER.pack(2, rng.randrange(3), 0, 512, 0), bytes(512))
            )
            stream = [bytearray(pdu) for pdu in pdus]
            for pdu in rng.choices(stream, k=3):
                pdu[rng.randrange(72)] = rng.choice((0, 1, 0x7F, 0x80, 0xFF, rng.randrange(256)))
            with contextlib.suppress(ClosedError):
                damaged.send(b"".join(stream))
            queue.run(nvme.flush())
    wait_for_controllers(target, disk, 1)
    check_io(queue)
