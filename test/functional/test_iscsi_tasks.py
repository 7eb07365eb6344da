"""iSCSI's task attributes and task management, with sessions on two reactors."""

import os
import random
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import host, wait_until
from harness import iscsi_pdu as wire
from harness.iscsi import TRANSFER_MODES, Initiator, Tmf, export
from harness.iscsi_fixtures import (
    FAULTY,
    FILE,
    MIB,
    R2T_ONLY,
    RAM,
    hold_writes,
    start_write,
    window,
)
from harness.iscsi_pdu import FINAL, HEAD_OF_QUEUE, ORDERED, SIMPLE, Op
from harness.nvmf import KIB, add_disk, add_ram_disk, stopped
from harness.virtio_scsi import read_cdb, write_cdb

pytest_plugins = ["harness.iscsi_fixtures"]
pytestmark = pytest.mark.sanitize

TASK_ABORTED = 0x40
TAS = 0x40  # In byte 5 of the control mode page.
COMPLETE, NO_TASK, NO_LUN, UNSUPPORTED = 0, 1, 2, 5
RESERVE, CLEAR, PREEMPT_AND_ABORT, REGISTER = 1, 3, 5, 6  # The last ignores an existing key.
RESERVE_6 = 0x16
ROUNDS = 10
SLOW = 3  # The LUN that `backing` serves.
DRAIN_SILENCE_S = 1  # After this the target stops waiting for the data of aborted commands.


@pytest.fixture
def target(start_target):
    return start_target(cpumask=hex(sum(1 << cpu for cpu in sorted(os.sched_getaffinity(0))[:2])))


@pytest.fixture
def backing(target, start_target, iscsi_node):
    """Keeps the writes of SLOW while it is stopped. An error bdev would drop aborted ones."""
    # Or on a slow machine our host would give up on the disk.
    target.rpc("bdev_nvme_set_options", timeout_us=120_000_000, keep_alive_timeout_ms=120_000)
    backing = start_target()
    (disk,) = host.attach(target, backing.export(add_ram_disk(backing)))
    target.rpc("iscsi_target_node_add_lun", name=iscsi_node.name, bdev_name=disk, lun_id=SLOW)
    return backing


def settle(session):
    """Whatever the target could answer without more from us has been answered after this."""
    for _ in range(3):
        session.nop()


@pytest.mark.parametrize("mode", TRANSFER_MODES)
def test_ordered_commands_take_effect_in_order(log_in, mode):
    session = log_in(**TRANSFER_MODES[mode])
    assert session.run(bytes([0x12, 1, 0x86, 0, 64, 0]), read=64).data[5] == 0x07
    generator = random.Random(1)
    for lun in (RAM, FILE):
        disk, tasks = bytearray(MIB), []
        for _ in range(40):
            # Either the write or the read is ORDERED, and so is one of any two writes in a row.
            size = generator.choice([512, 4 * KIB, 12 * KIB, 128 * KIB, MIB])
            for attribute in generator.choice([(ORDERED, SIMPLE, ORDERED), (SIMPLE, ORDERED)]):
                options = {"lun": lun, "attribute": attribute}
                if generator.random() < 0.6:
                    disk[:size] = data = generator.randbytes(size)
                    tasks.append((session.submit(write_cdb(0, size // 512), data, **options), b""))
                else:
                    task = session.submit(read_cdb(0, size // 512), read=size, **options)
                    tasks.append((task, bytes(disk[:size])))
                size = max(512, size // 1024 * 512)
        for number, (task, expected) in enumerate(tasks):
            is_right = session.wait(task).good and task.data == expected
            assert is_right, f"command {number}: {task}"


def test_only_its_own_lun_waits_for_an_ordered_command(target, log_in):
    session = log_in()
    hold_writes(target)
    first, second = os.urandom(512), os.urandom(512)
    slow = session.submit(write_cdb(0, 1), first, lun=FAULTY)
    ordered = session.submit(write_cdb(0, 1), second, lun=FAULTY, attribute=ORDERED)
    behind = session.submit(read_cdb(0, 1), read=512, lun=FAULTY)
    assert session.read(0, 1, lun=FAULTY, attribute=HEAD_OF_QUEUE) == bytes(512)
    session.write(0, first, lun=RAM, attribute=ORDERED)
    settle(session)
    assert slow.status is ordered.status is behind.status is None
    target.rpc("bdev_error_resume_pending", name="EE_Base")
    assert session.wait(behind).data == second

    hold_writes(target)
    session.submit(write_cdb(0, 1), first, lun=FAULTY, attribute=HEAD_OF_QUEUE)
    behind = session.submit(read_cdb(0, 1), read=512, lun=FAULTY)
    settle(session)
    target.rpc("bdev_error_resume_pending", name="EE_Base")
    assert session.wait(behind).data == first


def test_a_command_that_waits_for_its_order_can_be_ended(target, log_in):
    def queue_up():
        session = log_in(InitialR2T="Yes")
        slow, r2t = start_write(session, blocks=256)
        ordered = session.submit(write_cdb(0, 1), b"x" * 512, attribute=ORDERED)
        behind = session.submit(read_cdb(0, 1), read=512)
        settle(session)
        return session, slow, r2t, ordered, behind

    session, _, _, ordered, behind = queue_up()
    assert session.manage(Tmf.ABORT_TASK, ordered).response == COMPLETE
    assert session.wait(behind).data == bytes(512)

    session, slow, r2t, ordered, behind = queue_up()
    other = log_in()
    assert other.manage(Tmf.CLEAR_TASK_SET).response == COMPLETE
    session.send_data(slow, r2t.offset, r2t.desired_length, r2t.ttt)
    assert {session.wait(task).status for task in (slow, ordered, behind)} == {TASK_ABORTED}

    queue_up()[0].close()
    wait_until(lambda: len(target.rpc("iscsi_get_connections")) == 3)
    assert other.read(0, 1) == bytes(512)


@pytest.mark.parametrize(
    "function",
    [Tmf.ABORT_TASK_SET, Tmf.CLEAR_TASK_SET, Tmf.LOGICAL_UNIT_RESET, Tmf.TARGET_WARM_RESET],
    ids=lambda function: function.name,
)
def test_a_function_for_many_commands_waits_for_their_open_r2ts(log_in, function):
    session = log_in(**R2T_ONLY, MaxBurstLength=1024, MaxOutstandingR2T=2)
    depth = window(session)
    r2ts = []
    for _ in range(2):
        r2ts += [start_write(session)[1], session.receive()]

    def data_out(r2t, size, flags=FINAL):
        fields = {"itt": r2t.itt, "ttt": r2t.ttt, "offset": r2t.offset, "flags": flags}
        return session.pdu(Op.DATA_OUT, b"x" * size, **fields)

    other = log_in()
    start = time.monotonic()
    session.send(
        session.pdu(Op.TASK, immediate=True, flags=FINAL | function)
        + data_out(r2ts[0], 1024)
        + data_out(r2ts[1], 0)
        + data_out(r2ts[2], 512)
        + data_out(r2ts[3], 512, flags=0)
    )
    # These take as long as the function would, if it did not wait.
    for _ in range(3):
        assert other.manage(Tmf.LOGICAL_UNIT_RESET, lun=FILE).response == COMPLETE
    session.send(session.pdu(Op.NOP_OUT, immediate=True, ttt=wire.NO_TAG))
    first = session.receive()
    assert first.opcode == Op.NOP_IN or time.monotonic() - start >= DRAIN_SILENCE_S / 2
    session.send(data_out(r2ts[3], 0))
    replies = {pdu.opcode: pdu for pdu in (first, session.receive())}
    assert (replies[Op.TASK_RESPONSE].response, window(session)) == (COMPLETE, depth)
    session.ready()
    assert session.read(0, 8) == bytes(4096)


def test_task_management_ends_commands_whose_data_never_comes(log_in):
    session = log_in(**R2T_ONLY)
    depth = window(session)
    for function in (Tmf.ABORT_TASK, Tmf.LOGICAL_UNIT_RESET):
        task, r2t = start_write(session)
        assert session.manage(function, task).response == COMPLETE
        session.send_data(task, 0, 4096, r2t.ttt)
        session.ready()
        assert session.read(0, 8) == bytes(4096)
        assert (task.status, window(session)) == (None, depth)
    assert session.manage(Tmf.ABORT_TASK, task).response == NO_TASK
    assert session.manage(Tmf.LOGICAL_UNIT_RESET, lun=9).response == NO_LUN
    assert session.manage(Tmf.CLEAR_ACA).response == UNSUPPORTED

    task, r2t = start_write(session)
    assert log_in().manage(Tmf.LOGICAL_UNIT_RESET).response == COMPLETE
    session.send_data(task, 0, 4096, r2t.ttt)
    assert session.wait(task).status == TASK_ABORTED
    assert session.ready() and session.read(0, 8) == bytes(4096)
    control_page = session.run(bytes([0x1A, 0x08, 0x0A, 0, 255, 0]), read=255).data[4:]
    assert control_page[5] & TAS


def test_a_cold_reset_ends_the_sessions_of_its_target_only(target, iscsi_node, log_in):
    first, second = log_in(), log_in()
    elsewhere = export(
        target, add_disk(target, "null", None, "Null"), name="other", beside=iscsi_node
    )
    with Initiator(elsewhere).login() as bystander:
        assert first.manage(Tmf.TARGET_COLD_RESET).response == COMPLETE
        assert first.wait_closed() == second.wait_closed() == b""
        bystander.nop()
    log_in().write(0, bytes(512))


def test_an_abort_and_a_logout_wait_for_the_disk(backing, log_in):
    session = log_in()
    session.ready(SLOW)
    session.write(0, bytes(512), lun=SLOW)
    with stopped(backing):
        task = session.submit(write_cdb(0, 8), os.urandom(4096), lun=SLOW)
        abort = {"flags": FINAL | Tmf.ABORT_TASK, "referenced_itt": task.itt}
        session.send(session.pdu(Op.TASK, immediate=True, lun=wire.lun_field(SLOW), **abort))
        settle(session)
    assert session.reply(Op.TASK_RESPONSE).response == COMPLETE
    assert task.status is None
    assert session.logout(2).response == 2
    assert session.logout(1, cid=7).response == 1
    session.submit(write_cdb(0, 8), os.urandom(4096), lun=FILE)
    assert session.logout().response == 0
    assert session.wait_closed() == b""


def reserve_out(session, action, key=0, other_key=0, lun=RAM):
    """PERSISTENT RESERVE OUT, for the type WRITE EXCLUSIVE - REGISTRANTS ONLY."""
    cdb = bytes([0x5F, action, 5, 0, 0, 0, 0, 0, 24, 0])
    return session.run(cdb, struct.pack(">QQ8x", key, other_key), lun=lun)


def test_a_fence_waits_for_a_write_on_another_reactor(target, backing, log_in):
    victim, survivor = log_in(**R2T_ONLY), log_in()
    reactors = {entry["thread_name"] for entry in target.rpc("iscsi_get_connections")}
    assert len(reactors) == min(2, len(os.sched_getaffinity(0)))
    victim.ready(SLOW)
    survivor.ready(SLOW)
    assert reserve_out(victim, REGISTER, other_key=1, lun=SLOW).good
    assert reserve_out(survivor, REGISTER, other_key=2, lun=SLOW).good
    assert reserve_out(victim, RESERVE, 1, lun=SLOW).good
    victim.write(0, bytes(512), lun=SLOW)
    with ThreadPoolExecutor(1) as pool, stopped(backing):
        running, r2t = start_write(victim, lun=SLOW)
        victim.send_data(running, 0, 4096, r2t.ttt)
        late, r2t = start_write(victim, lun=SLOW)
        fence = pool.submit(reserve_out, survivor, PREEMPT_AND_ABORT, 2, 1, SLOW)
        wait_until(lambda: victim.ready(SLOW))
        settle(victim)
        assert not fence.done()
    assert fence.result().good
    survivor.write(0, b"x" * 4096, lun=SLOW)
    victim.send_data(late, 0, 4096, r2t.ttt)
    assert victim.wait(running).status == victim.wait(late).status == TASK_ABORTED
    assert survivor.read(0, 8, lun=SLOW) == b"x" * 4096


def test_sessions_on_two_reactors_may_all_disturb_each_other(target, iscsi_node):
    """Whatever the others abort, reset or reserve, a write that was GOOD is there to be read."""

    def disturb(session, generator, key, lun):
        choice = generator.randrange(8)
        if choice < 3:
            function = (Tmf.CLEAR_TASK_SET, Tmf.LOGICAL_UNIT_RESET, Tmf.TARGET_WARM_RESET)[choice]
            assert session.manage(function, lun=lun).response == COMPLETE
        elif choice == 3:
            session.run(bytes([RESERVE_6, 0, 0, 0, 0, 0]), lun=lun)
        else:
            reserve_out(session, REGISTER, other_key=key, lun=lun)
            action = (RESERVE, PREEMPT_AND_ABORT, CLEAR, CLEAR)[choice - 4]
            reserve_out(session, action, key, generator.randrange(1, 5), lun)

    def initiator(key):
        generator, checked = random.Random(key), 0
        for _ in range(ROUNDS):
            with Initiator(iscsi_node, isid=key).login() as session:
                for lun in (RAM, FILE):
                    pieces = {
                        key * 4096 + 256 * i: generator.randbytes(size)
                        for i, size in enumerate([512, 4 * KIB, 128 * KIB] * 3)
                    }
                    writes = {
                        lba: session.submit(
                            write_cdb(lba, len(data) // 512),
                            data,
                            lun=lun,
                            attribute=generator.choice([SIMPLE, SIMPLE, ORDERED]),
                        )
                        for lba, data in pieces.items()
                    }
                    for lba, data in pieces.items():
                        was_written = session.wait(writes[lba]).good
                        read = session.run(read_cdb(lba, len(data) // 512), read=len(data), lun=lun)
                        if was_written and read.good:
                            assert read.data == data
                            checked += 1
                    disturb(session, generator, key, lun)
                # It leaves with a command and a reset under way.
                session.submit(read_cdb(0, 256), read=128 * KIB, lun=FILE)
                reset = {"flags": FINAL | Tmf.LOGICAL_UNIT_RESET, "lun": wire.lun_field(FILE)}
                session.send(session.pdu(Op.TASK, immediate=True, **reset))
        return checked

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(initiator, range(1, 5))) > 0
    wait_until(lambda: not target.rpc("iscsi_get_connections"))
