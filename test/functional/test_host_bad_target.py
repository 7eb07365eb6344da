"""The NVMe host against targets that are unusual, broken or silent."""

import contextlib
import os
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import RpcError, fio, host, shortest, wait_until
from harness.mock_target import DO_NOT_RETRY, Disk, MockTarget
from harness.nvme import Status
from harness.nvme_pdu import LAST, Fault, Type, build

KIB = 1 << 10
MIB = 1 << 20
DIGESTS = {"hdgst": True, "ddgst": True}
JUNK = b"\xee" * (4 * KIB)


@pytest.fixture
def mock():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **traits: stack.enter_context(MockTarget(*args, **traits))


def sends(make_pdus):
    return lambda link, command: link.send(make_pdus(link, command))


def fails(status):
    return sends(lambda link, command: link.response_pdu(command, status))


def succeeds(result):
    return lambda link, command: link.succeed(command, result)


def answers(data):
    return lambda link, command: link.answer(command, data)


def greets(**fields):
    return sends(lambda link, _: link.greeting_pdu(**fields))


def sends_data(data, **fields):
    return sends(lambda link, command: link.data_pdu(command, data, **fields))


def responds(**fields):
    return sends(lambda link, command: link.response_pdu(command, **fields))


def asks_for(offset, length):
    return sends(lambda link, command: link.r2t_pdu(command, offset, length))


def ignores(link, command):
    pass


def hangs_up(link, command):
    link.hang_up()


def damage(pdu, at):
    damaged = bytearray(pdu)
    damaged[at] ^= 1
    return damaged


def cuts_data_short(link, command):
    link.send(link.data_pdu(command, JUNK)[:1000])
    link.hang_up()


def sends_half_then_success(link, command):
    link.send(link.data_pdu(command, JUNK[:512], ends=LAST), link.response_pdu(command))


def run_jobs(tmp_path, mocks, *calls, attach=DIGESTS, **job):
    """One job on each mock, side by side. Returns the finished Fio."""
    attaches = [fio.attach(each.export, f"C{i}", **attach) for i, each in enumerate(mocks.values())]
    config = fio.write_config(tmp_path / "host.json", *calls, *attaches)
    jobs = {name: {"filename": f"C{i}n1"} for i, name in enumerate(mocks)}
    return fio.run_fio(config, jobs, **job)


# The command, what the target does in its place, and what the error says.
BAD_STARTS = [
    ("greet", hangs_up, "closed the connection"),
    ("greet", sends(lambda *_: b"HTTP/1.1 400 Bad Request\r\n\r\n"), "broke the protocol"),
    ("greet", greets(version=1), "unknown PDU version"),
    ("greet", greets(cpda=32), "CPDA"),
    ("greet", greets(limit=0), "MAXH2CDATA"),
    ("greet", greets(digests=0), "declines digests"),
    ("greet", greets(digests=7), "not asked for"),
    ("greet", greets(plen=0xFFFFFFFF), "carries no data"),
    ("greet", sends(lambda *_: build(Type.RESPONSE, bytes(16))), "out of sequence"),
    ("connect", greets(), "out of sequence"),
    ("connect", fails(Status.CONNECT_INVALID_HOST), "does not allow host"),
    ("connect", succeeds(1 | 1 << 17), "requires authentication"),
    ("connect", succeeds(0xFFFF), "is reserved"),
    ("connect", sends(lambda *_: build(Type.C2H_TERM, b"\2" + bytes(15))), "fatal error 2"),
    ("get_property", succeeds(0), "hold no commands"),
    ("set_property", fails(Status.INVALID_FIELD), "writing CC failed"),
    ("identify_controller", succeeds(0), "before all the data"),
    ("identify_controller", sends_data(JUNK + JUNK), "outside its command's buffer"),
    ("set_features", fails(Status.INTERNAL_ERROR), "asking for I/O queues"),
    ("list_namespaces", answers(struct.pack("<2I", 1, 1)), "has 1 after 1"),
    ("list_namespaces", answers(b"\xff" * 4), "has 4294967295 after 0"),
    ("identify_namespace", fails(Status.INTERNAL_ERROR), "Identify Namespace failed"),
]


@pytest.mark.sanitize
def test_bad_start_names_the_cause_and_leaves_nothing(target, mock):
    peer = mock()
    for name, action, cause in BAD_STARTS:
        peer.intercept(name, action)
        with pytest.raises(RpcError, match=cause):
            host.attach(target, peer.export, **DIGESTS)
    assert target.rpc("bdev_nvme_get_controllers") == []
    assert host.saved_calls(target) == []
    assert host.attach(target, peer.export, **DIGESTS) == ["Nvme0n1"]


@pytest.mark.sanitize
def test_silence_at_any_step_ends_the_attach(target, mock):
    def attach(step):
        peer = mock()
        peer.intercept(step, ignores)
        with pytest.raises(RpcError, match="no answer within 500 ms|timed out"):
            host.attach(target, peer.export, step, fabrics_connect_timeout_us=500_000)

    steps = ["greet", "connect", "get_property", "identify_controller", "describe_namespace"]
    with ThreadPoolExecutor(len(steps)) as pool:
        list(pool.map(attach, steps))


@pytest.mark.sanitize
def test_silent_target_holds_up_neither_other_calls_nor_the_exit(target, mock):
    silent, good = mock(), mock()
    silent.intercept("connect", ignores)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(host.attach, target, silent.export, fabrics_connect_timeout_us=10**8)
        wait_until(lambda: "connect" in silent.seen)
        with pytest.raises(RpcError, match="being attached"):
            host.attach(target, good.export)
        assert host.attach(target, good.export, "Nvme1") == ["Nvme1n1"]
        assert target.stop() == 0
        assert isinstance(waiting.exception(), RpcError | ConnectionError)
    assert good.shutdowns == 1
    assert "yet to answer" not in target.log()


@pytest.mark.sanitize
def test_namespaces_that_cannot_be_served_are_skipped_with_the_reason(target, mock):
    disks = {
        1: Disk(metadata=8),
        2: Disk(block_shift=8),
        3: Disk(block_shift=255, blocks=1),
        4: Disk(blocks=2**63),
        5: Disk(block_shift=14),
        0xFFFFFFFE: Disk(block_shift=12),
    }
    peer = mock(disks, mdts=1)
    peer.intercept("describe_namespace", answers(b"\x03\xff" * 2048), times=len(disks))
    assert host.attach(target, peer.export) == ["Nvme0n4294967294"]
    reasons = ["its blocks have metadata", "its block size", "its block size", "it claims"]
    for nsid, reason in enumerate([*reasons, "its blocks are larger"], 1):
        assert target.log().count(f"namespace {nsid} gets no bdev: {reason}") == 1
    (path,) = host.bdevs(target)["Nvme0n4294967294"]["driver_specific"]["nvme"]
    assert path["ctrlr_data"]["model_number"] == "Mock ??target"


# The command, what the target does in its place once, and the fault that the host reports to it.
BAD_ANSWERS = {
    "too_much_data": ("read", sends_data(JUNK + JUNK), Fault.DATA_RANGE),
    "offset_outside": ("read", sends_data(JUNK, offset=4096), Fault.DATA_RANGE),
    "offset_wraps": ("read", sends_data(JUNK, offset=2**32 - 4096), Fault.DATA_RANGE),
    "length_wraps": ("read", sends_data(JUNK, length=2**32 - 1), Fault.DATA_RANGE),
    "no_length": ("read", sends_data(JUNK, length=0), Fault.DATA_RANGE),
    "pdu_longer_than_data": ("read", sends_data(JUNK + JUNK, length=4096), Fault.HEADER_FIELD),
    "pdu_of_4_gib": ("read", sends_data(JUNK, plen=2**32 - 1), Fault.HEADER_FIELD),
    "pdu_under_its_header": ("read", sends_data(JUNK, plen=8), Fault.HEADER_FIELD),
    "data_inside_header": ("read", sends_data(JUNK, pdo=8), Fault.HEADER_FIELD),
    "header_length": ("read", sends_data(JUNK, hlen=255), Fault.HEADER_FIELD),
    "short_data": ("read", sends_data(JUNK[:512]), Fault.HEADER_FIELD),
    "short_data_then_success": ("read", sends_half_then_success, Fault.SEQUENCE),
    "no_data": ("read", responds(), Fault.SEQUENCE),
    "unknown_command": ("read", responds(cid=0xFFFF), Fault.HEADER_FIELD),
    "digest_left_out": ("read", responds(flags=0), Fault.HEADER_FIELD),
    "unknown_type": ("read", sends(lambda *_: build(0x55, bytes(16))), Fault.HEADER_FIELD),
    "r2t_for_a_read": ("read", asks_for(0, 4096), Fault.SEQUENCE),
    "r2t_too_long": ("write", asks_for(0, 8192), Fault.DATA_RANGE),
    "r2t_outside": ("write", asks_for(4096, 4096), Fault.DATA_RANGE),
    "r2t_for_nothing": ("write", asks_for(0, 0), Fault.DATA_RANGE),
    "data_for_a_write": ("write", sends_data(JUNK), Fault.SEQUENCE),
    "success_without_the_data": ("write", responds(), Fault.SEQUENCE),
    "header_digest": (
        "read",
        sends(lambda link, command: damage(link.data_pdu(command, JUNK), 24)),
        Fault.HEADER_DIGEST,
    ),
    "data_digest": (
        "read",
        sends(lambda link, command: damage(link.data_pdu(command, JUNK), 100)),
        None,
    ),
    "cut_off": ("read", cuts_data_short, None),
    "closed_under_a_write": ("write", hangs_up, None),
    "passing_error": ("write", fails(Status.NAMESPACE_NOT_READY), None),
}


@pytest.mark.sanitize
def test_bad_answer_is_refused_and_the_io_is_repeated(tmp_path, mock):
    mocks = {case: mock(capsule_data=0) for case in BAD_ANSWERS}
    for case, (name, action, _) in BAD_ANSWERS.items():
        mocks[case].intercept(name, action)
    pattern = fio.Pattern()
    run_jobs(tmp_path, mocks, rw="write", bs="4k", size="16k", **pattern.options).check()

    for case, (name, _, fault) in BAD_ANSWERS.items():
        peer = mocks[case]
        assert peer.seen.count(name) == 5, case
        assert peer.disks[1].data[: 16 * KIB] == pattern.written(0, 16 * KIB, 4 * KIB), case
        assert peer.terminations == ([fault] if fault else []), case


@pytest.mark.sanitize
def test_silence_under_io_times_out_and_the_io_is_repeated(tmp_path, mock):
    mocks = {case: mock() for case in ("read", "write", "half_a_read")}
    mocks["read"].intercept("read", ignores)
    mocks["write"].intercept("write", ignores)
    mocks["half_a_read"].intercept("read", sends(lambda link, c: link.data_pdu(c, JUNK)[:1000]))
    patient = {"ctrlr_loss_timeout_sec": -1, "reconnect_delay_sec": 1}
    options = host.options(timeout_us=500_000, **patient)
    ran = run_jobs(tmp_path, mocks, options, rw="write", size="8k", **fio.Pattern().options)
    ran.check()
    assert ran.output.count("timed out") >= len(mocks)


def hold_a_write(peer, answer_the_reset):
    """Returns a list that gets the time of the reset, and then that of the repeated write."""
    times = []

    def reset(link, command):
        times.append(time.monotonic())
        answer_the_reset(link, command)

    def repeated(link, command):
        times.append(time.monotonic())
        link.write(command)

    def hold(link, command):
        peer.intercept("set_property", reset)
        peer.intercept("write", repeated)

    peer.intercept("write", hold)
    return times


def test_write_that_a_target_may_hold_waits_until_its_keep_alive_has_run_out(tmp_path, mock):
    refuses = fails(Status.INTERNAL_ERROR)
    # The target, its answer to the reset, and the seconds for which it may still run the write.
    cases = {
        "silent": (mock(), ignores, 2),
        "refusing": (mock(), refuses, 2),
        "traffic_based": (mock(ctratt=1 << 6), refuses, 3),
        "coarse_timer": (mock(kas=15), refuses, 3),
        "longer_timer": (mock(), refuses, 3),
    }
    mocks = {case: peer for case, (peer, _, _) in cases.items()}
    mocks["longer_timer"].intercept("get_features", succeeds(1500), times=100)
    times = {case: hold_a_write(peer, answer) for case, (peer, answer, _) in cases.items()}
    options = host.options(
        timeout_us=300_000,
        tcp_connect_timeout_ms=1000,
        keep_alive_timeout_ms=1000,
        ctrlr_loss_timeout_sec=-1,
        reconnect_delay_sec=1,
    )
    run_jobs(tmp_path, mocks, options, rw="write", size="4k").check()
    for case, (_, _, seconds) in cases.items():
        reset, repeated = times[case]
        assert repeated - reset >= shortest(seconds), case


def test_write_that_a_connected_target_may_hold_is_not_failed_early(tmp_path, mock):
    peer = mock()
    times = hold_a_write(peer, fails(Status.INTERNAL_ERROR))
    options = host.options(
        timeout_us=300_000,
        keep_alive_timeout_ms=2000,
        ctrlr_loss_timeout_sec=-1,
        reconnect_delay_sec=1,
        fast_io_fail_timeout_sec=2,
    )
    run_jobs(tmp_path, {"job": peer}, options, rw="write", size="4k").check()
    assert len(times) == 2


def test_discovery_does_not_ask_for_a_lasting_connection(target, mock):
    peer = mock()
    keep_alives = []

    def connect(link, command):
        keep_alives.append(command.dwords[2])
        link.connect(command)

    peer.intercept("connect", connect)
    with pytest.raises(RpcError, match="is a discovery service"):
        host.attach(target, peer.export, subnqn="nqn.2014-08.org.nvmexpress.discovery")
    assert keep_alives == [0]


@pytest.mark.sanitize
def test_retries_are_bounded(tmp_path, mock):
    bad_digest = BAD_ANSWERS["data_digest"][1]
    cases = {
        "final": (fails(Status.INTERNAL_ERROR | DO_NOT_RETRY), 1),
        "passing": (fails(Status.INTERNAL_ERROR), 3),
        "damaged": (bad_digest, 3),
        "fatal": (hangs_up, 6),
    }
    mocks = {case: mock() for case in cases}
    for case, (action, _) in cases.items():
        mocks[case].intercept("read", action, times=100)
    ran = run_jobs(tmp_path, mocks, host.options(bdev_retry_count=2), rw="read", size="4k")
    assert [job["error"] for job in ran.jobs] == [5] * len(cases), ran.output
    for case, (_, tries) in cases.items():
        assert mocks[case].seen.count("read") == tries, case


@pytest.mark.sanitize
@pytest.mark.parametrize("attach", [{}, DIGESTS], ids=["plain", "digests"])
def test_unusual_targets_get_the_right_bytes(tmp_path, mock, attach):
    mocks = {
        "aligned": mock(cpda=31),
        "small_pdus": mock(max_h2c_data=4096, capsule_data=0),
        "pieces": mock(piece=5000),
        "trickle": mock(trickle=333),
        "small_transfers": mock(mdts=1),
        "large_capsules": mock(mdts=8, capsule_data=MIB),
    }
    job = {"rw": "randwrite", "bsrange": "512-256k", "iodepth": 16, "sync": 1, "end_fsync": 1}
    run_jobs(tmp_path, mocks, attach=attach, **job, **fio.Pattern().options).check()
    for name, peer in mocks.items():
        assert peer.forced_writes == peer.seen.count("write") > 0, name
        assert "flush" in peer.seen, name
        assert (peer.seen.count("connect"), peer.shutdowns) == (2, 1), name


def test_write_never_reaches_another_disk_after_a_reconnect(tmp_path, mock):
    peer = mock()
    other = Disk(bytearray(os.urandom(MIB)))
    before = bytes(other.data)

    def swap(link, command):
        peer.disks = {1: other}
        peer.hang_up()

    peer.intercept("write", swap)
    ran = run_jobs(tmp_path, {"job": peer}, rw="write", iodepth=8)
    assert ran.jobs[0]["error"] != 0
    assert "is now a different disk" in ran.output
    assert other.data == before


def test_more_jobs_than_queues_get_a_message(tmp_path, mock):
    ran = run_jobs(tmp_path, {"job": mock(queues=1)}, numjobs=2, time_based=1, runtime=1)
    assert ran.status != 0
    assert "all 1 I/O queues" in ran.output


@pytest.mark.sanitize
def test_unanswered_keep_alive_leads_to_a_reconnect(target, mock):
    peer = mock()
    target.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=300)
    host.attach(target, peer.export)
    peer.intercept("keep_alive", ignores)
    wait_until(lambda: "reconnected" in target.log())
    assert "opcode 0x18 timed out" in target.log()
    answered = peer.seen.count("keep_alive")
    wait_until(lambda: peer.seen.count("keep_alive") >= answered + 2)
    assert list(host.bdevs(target)) == ["Nvme0n1"]


@pytest.mark.sanitize
def test_bdevs_follow_the_namespaces(target, mock):
    peer = mock({2: Disk(), 5: Disk(identity=None)})
    host.attach(target, peer.export)
    nameless = host.bdevs(target)["Nvme0n5"]["uuid"]

    def change(disks):
        requests = peer.seen.count("event")
        peer.disks = disks
        peer.report_namespace_change()
        wait_until(lambda: peer.seen.count("event") > requests)

    moved = peer.disks[2]
    change({1: moved, 3: Disk(), 5: peer.disks[5]})
    host.wait_for_bdevs(target, "Nvme0n1", "Nvme0n3", "Nvme0n5")
    assert host.bdevs(target)["Nvme0n1"]["uuid"] == str(moved.identity)

    moved.blocks = 100
    other = Disk()
    change({1: moved, 3: other})
    host.wait_for_bdevs(target, "Nvme0n1", "Nvme0n3")
    assert host.bdevs(target)["Nvme0n1"]["num_blocks"] == 100
    assert host.bdevs(target)["Nvme0n3"]["uuid"] == str(other.identity)

    change({5: Disk(identity=None)})
    host.wait_for_bdevs(target, "Nvme0n5")
    assert host.bdevs(target)["Nvme0n5"]["uuid"] == nameless
