"""virtio-scsi's task management and events, and disks, guests and daemons that come and go."""

import contextlib
import json
import os
import random
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from config_files import saved, write
from harness import host, wait_until
from harness.nvmf import DISK_BLOCKS, add_disk, add_ram_disk, stopped
from harness.virtio_scsi import (
    CONTROL_RING,
    F_CHANGE,
    F_HOTPLUG,
    FIRST_REQUEST_RING,
    PARAM_CHANGE,
    REMOVED,
    RESCAN,
    TEST_UNIT_READY,
    TMF_REQUEST,
    TRANSPORT_RESET,
    Event,
    Response,
    Tmf,
    address,
    answer,
    inquiry_cdb,
    write_cdb,
)

pytest_plugins = ["harness.vhost_scsi_fixtures"]

UNIT_ATTENTION = 6
CAPACITY_CHANGED = (UNIT_ATTENTION, 0x2A, 9)
BLOCKS = [bytes([i]) * 512 for i in (1, 2, 3)]


def event(kind, target=0, reason=0):
    return Event(kind, bytes([1, target, 0, 0, 0, 0, 0, 0]), reason)


def response_of(driver, number):
    return driver.run(TEST_UNIT_READY, target=number).response


def add_slow_disk(server, start_target):
    """Its I/O cannot be called back while the returned daemon is stopped."""
    backing = start_target()
    (name,) = host.attach(server.target, backing.export(add_ram_disk(backing)))
    return backing, server.add(name)


@pytest.fixture
def faulty(server):
    """The number of a target whose writes can be held."""
    return server.add_faulty_disk(add_ram_disk(server.target, "Faulty"))


# Task management


def test_queries_and_functions_that_find_nothing(server, plug, faulty):
    driver = plug()
    (held,) = server.hold_writes(driver, "Faulty", faulty, BLOCKS[:1])
    for function, where, expected in (
        (Tmf.QUERY_TASK, {"target": faulty, "tag": held.tag}, Response.FUNCTION_SUCCEEDED),
        (Tmf.QUERY_TASK, {"target": faulty, "tag": held.tag ^ 1 << 40}, Response.OK),
        (Tmf.QUERY_TASK_SET, {"target": faulty}, Response.FUNCTION_SUCCEEDED),
        (Tmf.QUERY_TASK_SET, {}, Response.OK),
        (Tmf.ABORT_TASK, {"tag": held.tag}, Response.OK),
        (Tmf.LOGICAL_UNIT_RESET, {"request_cuts": [1, 5, 3], "indirect": True}, Response.OK),
        (Tmf.LOGICAL_UNIT_RESET, {"target": 5}, Response.BAD_TARGET),
        (Tmf.LOGICAL_UNIT_RESET, {"target": 200}, Response.BAD_TARGET),
        (Tmf.LOGICAL_UNIT_RESET, {"lun": address(faulty, 1)}, Response.INCORRECT_LUN),
        (Tmf.CLEAR_ACA, {"target": faulty}, Response.FUNCTION_REJECTED),
        (8, {"target": faulty}, Response.FUNCTION_REJECTED),
    ):
        assert driver.tmf(function, **where) == expected, (function, where)

    ring = driver.rings[CONTROL_RING]
    reset = TMF_REQUEST.pack(0, Tmf.LOGICAL_UNIT_RESET, address(faulty), 0)
    assert ring.send(reset[:-1], 1).wait().reply == bytes([Response.FAILURE])
    for unknown in (b"", b"\0\0", b"\x09" + reset[1:]):
        assert ring.send(unknown, 1).wait().used_length == 0
    for kind, target, expected in ((1, 0, Response.OK), (2, 7, Response.BAD_TARGET)):
        subscription = struct.pack("<I8sI", kind, address(target), 0x7E)
        assert ring.send(subscription, 5).wait().reply == struct.pack("<IB", 0, expected)

    server.release("Faulty")
    assert answer(held).good


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("function", "response", "hit"),
    [
        (Tmf.ABORT_TASK, Response.ABORTED, 1),
        (Tmf.ABORT_TASK_SET, Response.ABORTED, 3),
        (Tmf.CLEAR_TASK_SET, Response.ABORTED, 4),
        (Tmf.I_T_NEXUS_RESET, Response.RESET, 3),
        (Tmf.LOGICAL_UNIT_RESET, Response.RESET, 4),
    ],
)
def test_a_function_is_answered_after_the_commands_that_it_ends(
    server, plug, faulty, function, response, hit
):
    driver, other = plug(queues=2), plug()
    held = server.hold_writes(driver, "Faulty", faulty, BLOCKS[:2])
    held += server.hold_writes(driver, "Faulty", faulty, BLOCKS[:1], queue=1)
    held += server.hold_writes(other, "Faulty", faulty, BLOCKS[:1])
    tmf = driver.submit_tmf(function, faulty, held[0].tag)
    # Another target goes on. Its reset also shows that the first function has begun.
    assert driver.tmf(Tmf.LOGICAL_UNIT_RESET, 0) == Response.OK
    # The error bdev drops an aborted write when it next looks, so that may have happened by now.
    assert not tmf.done or all(chain.done for chain in held[: min(hit, 3)])
    server.release("Faulty")
    assert tmf.wait().reply[0] == Response.OK
    assert all(chain.done for chain in held[: min(hit, 3)])
    assert [answer(chain).response for chain in held[:hit]] == [response] * hit
    assert all(answer(chain).good for chain in held[hit:])

    after = driver.run(TEST_UNIT_READY, target=faulty)
    assert (
        after.sense_code[:2] == (UNIT_ATTENTION, 0x29) if response == Response.RESET else after.good
    )
    if hit == len(held):
        assert driver.read(0, 1024, target=faulty) == bytes(1024)
    driver.write(0, BLOCKS[2], target=faulty)
    assert driver.read(0, 512, target=faulty) == BLOCKS[2]


@pytest.mark.sanitize
@pytest.mark.parametrize("guest_stays", [True, False])
def test_a_reset_waits_for_a_write_that_cannot_be_called_back(
    server, plug, start_target, guest_stays
):
    backing, number = add_slow_disk(server, start_target)
    driver = plug()
    driver.read(0, 512, target=number)
    with stopped(backing):
        chain = driver.submit(write_cdb(0, 1), BLOCKS[0], target=number)
        reset = driver.submit_tmf(Tmf.LOGICAL_UNIT_RESET, number)
        # This one takes the same way through control code, after the first.
        assert driver.tmf(Tmf.LOGICAL_UNIT_RESET, 0) == Response.OK
        assert not reset.done and not chain.done
        if not guest_stays:
            driver.close()
    if guest_stays:
        assert reset.wait().reply[0] == Response.OK
        assert chain.done and answer(chain).response == Response.RESET
    else:
        wait_until(lambda: not server.describe()["sessions"])
    assert server.target.stop() == 0


@pytest.mark.sanitize
def test_an_abort_waits_for_a_command_of_a_target_that_is_being_removed(server, plug, start_target):
    backing, number = add_slow_disk(server, start_target)
    driver = plug()
    driver.offer_events()
    driver.read(0, 512, target=number)
    with ThreadPoolExecutor() as pool, stopped(backing):
        chain = driver.submit(write_cdb(0, 1), BLOCKS[0], target=number)
        assert driver.tmf(Tmf.QUERY_TASK_SET, number) == Response.FUNCTION_SUCCEEDED
        removal = pool.submit(server.remove, number)
        assert driver.next_event() == event(TRANSPORT_RESET, number, REMOVED)
        abort = driver.submit_tmf(Tmf.ABORT_TASK, number, chain.tag)
        assert driver.tmf(Tmf.QUERY_TASK_SET) == Response.OK
        assert not abort.done or chain.done
    removal.result()
    assert abort.wait() and chain.done
    assert driver.tmf(Tmf.ABORT_TASK, number, chain.tag) == Response.BAD_TARGET
    assert server.target.stop() == 0


def test_a_function_finds_commands_that_are_still_in_their_ring(server, plug, faulty):
    driver = plug(queues=2, ring_size=512)
    server.inject("Faulty", "write", "pending", 100)
    chains = [
        driver.submit(write_cdb(0, 1), BLOCKS[0], target=faulty, queue=1, kick=False)
        for _ in range(100)
    ]
    assert driver.tmf(Tmf.QUERY_TASK, faulty, chains[-1].tag) == Response.FUNCTION_SUCCEEDED
    server.release("Faulty")
    assert all(answer(chain).good for chain in chains)


@pytest.mark.sanitize
@pytest.mark.parametrize("then", ["starts", "never starts", "disconnects"])
def test_a_function_waits_for_request_queues_that_have_yet_to_start(server, plug, faulty, then):
    driver = plug()
    driver.stop()
    server.inject("Faulty", "write", "pending")
    chain = driver.submit(write_cdb(0, 1), BLOCKS[0], target=faulty, kick=False)
    query = driver.submit_tmf(Tmf.QUERY_TASK, faulty, chain.tag, kick=False)
    # As QEMU does after a pause or a restart: the control queue first.
    driver.start([CONTROL_RING])
    subscription = struct.pack("<I8sI", 1, address(0), 0)
    assert driver.rings[CONTROL_RING].send(subscription, 5).wait()
    if then == "starts":
        driver.start_ring(FIRST_REQUEST_RING)
        assert query.wait().reply[0] == Response.FUNCTION_SUCCEEDED
    elif then == "never starts":
        assert query.wait().reply[0] == Response.OK
    else:
        driver.close()
        wait_until(lambda: not server.describe()["sessions"])
    assert server.target.stop() == 0


# Events


def test_guests_hear_of_disks_that_come_grow_and_go(server, plug):
    drivers = plug(), plug()
    deaf = plug(without=F_HOTPLUG | F_CHANGE)
    drivers[0].offer_events(4)
    drivers[1].offer_events(4, reply_cuts=[1, 6])
    deaf.offer_events()

    def check(expected):
        assert [driver.next_event() for driver in drivers] == [expected] * 2

    server.add(server.rpc("bdev_null_create", name="Null", num_blocks=2048, block_size=512), 5)
    check(event(TRANSPORT_RESET, 5, RESCAN))
    assert deaf.capacity(target=5) == (2048, 512)
    server.rpc("bdev_null_resize", name="Null", new_size=2)
    check(event(PARAM_CHANGE, 5, 0x092A))
    assert deaf.run(TEST_UNIT_READY, target=5).sense_code == CAPACITY_CHANGED
    assert deaf.capacity(target=5) == (4096, 512)
    server.remove(5)
    check(event(TRANSPORT_RESET, 5, REMOVED))
    server.rpc("bdev_malloc_delete", name="Ram0")
    check(event(TRANSPORT_RESET, 0, REMOVED))
    assert [response_of(deaf, number) for number in (0, 5)] == [Response.BAD_TARGET] * 2
    assert not deaf.has_event()
    assert server.disks() == {}
    assert "add_target" not in json.dumps(saved(server.target))


def test_events_wait_for_buffers(server, plug):
    driver = plug()
    server.add(server.rpc("bdev_null_create", name="Null", num_blocks=2048, block_size=512))
    server.add_ram_disk("Ram2")
    for number in (1, 2):
        driver.offer_events()
        assert driver.next_event() == event(TRANSPORT_RESET, number, RESCAN)

    # A paused guest's buffers are not ours to fill.
    driver.offer_events(3)
    driver.stop()
    for size in (2, 3):
        server.rpc("bdev_null_resize", name="Null", new_size=size)
    server.remove(2)
    assert not driver.has_event()
    driver.start()
    assert driver.next_event() == event(TRANSPORT_RESET, 2, REMOVED)
    assert driver.next_event() == event(PARAM_CHANGE, 1, 0x092A)
    assert response_of(driver, 0) == Response.OK
    assert not driver.has_event()


def test_a_paused_guest_must_hear_of_a_removal_before_it_finds_the_successor(server, plug):
    driver = plug()
    driver.stop()
    server.remove(0)
    server.add_ram_disk("Other", 0)
    driver.start()
    # Linux would keep the old disk, and its dirty pages, if this succeeded.
    assert driver.run(inquiry_cdb(), read_size=36).response == Response.BAD_TARGET
    assert driver.run(write_cdb(0, 1), BLOCKS[0]).response == Response.BAD_TARGET
    driver.offer_events(2)
    assert driver.next_event() == event(TRANSPORT_RESET, 0, REMOVED)
    assert driver.next_event() == event(TRANSPORT_RESET, 0, RESCAN)
    assert driver.run(inquiry_cdb(), read_size=36).good
    assert driver.read(0, 512) == bytes(512)


def test_a_guest_that_reboots_is_not_told_to_drop_the_disk_that_it_booted_from(server, plug):
    driver = plug()
    server.remove(0)
    server.add_ram_disk("Other", 0)
    driver.features &= ~F_HOTPLUG
    driver.reboot([FIRST_REQUEST_RING])  # Firmware.
    assert driver.run(inquiry_cdb(), read_size=36).good
    driver.features |= F_HOTPLUG
    driver.reboot()
    driver.offer_events()
    assert driver.next_event() == event(TRANSPORT_RESET, 0, RESCAN)


def test_a_paused_guest_keeps_a_disk_that_has_come_back(server, plug):
    driver = plug()
    driver.offer_events(2)
    driver.stop()
    server.remove(0)
    server.add("Ram0", 0)
    driver.start()
    assert driver.next_event() == event(TRANSPORT_RESET, 0, RESCAN)
    assert driver.next_event() == event(PARAM_CHANGE, 0, 0x092A)
    driver.write(0, BLOCKS[0])


def test_writes_meant_for_a_removed_disk_do_not_reach_its_successor(server, plug):
    driver = plug(without=F_HOTPLUG)
    driver.write(0, BLOCKS[0])
    server.remove(0)
    server.add("Ram0", 0)
    assert driver.read(0, 512) == BLOCKS[0], "the same disk needs no scan"

    add_ram_disk(server.target, "Other")
    for _ in range(2):
        server.remove(0)
        server.add("Other", 0)
        assert driver.run(write_cdb(0, 1), BLOCKS[1]).response == Response.BAD_TARGET
    assert plug().read(0, 512) == bytes(512)
    assert driver.run(inquiry_cdb(), read_size=36).good
    assert driver.read(0, 512) == bytes(512)


# Coming and going under I/O


@pytest.mark.sanitize
@pytest.mark.parametrize("what", ["target", "bdev"])
def test_removal_answers_the_commands_that_a_disk_holds(server, plug, faulty, what):
    driver = plug()
    driver.offer_events()
    held = server.hold_writes(driver, "Faulty", faulty, BLOCKS)
    if what == "target":
        server.remove(faulty)
    else:
        server.rpc("bdev_error_delete", name="EE_Faulty")
    assert not any(answer(chain).good for chain in held)
    assert driver.next_event() == event(TRANSPORT_RESET, faulty, REMOVED)
    assert response_of(driver, faulty) == Response.BAD_TARGET
    number = server.add("EE_Faulty" if what == "target" else "Faulty", 7)
    assert driver.read(0, 1536, target=number) == bytes(1536)


@pytest.mark.sanitize
def test_hot_plug_under_io_loses_no_answered_write(server, plug, tmp_path):
    drivers = plug(queues=2), plug(queues=2)
    add_disk(server.target, "aio", tmp_path)
    rng = random.Random(4)
    expected = {}

    def churn():
        for turn in range(12):
            server.add("Disk0", 1)
            before = len(expected)
            wait_until(lambda before=before: len(expected) > before)
            if turn % 3:
                server.remove(1)
            else:
                server.rpc("bdev_aio_delete", name="Disk0")
                add_disk(server.target, "aio", tmp_path)

    with ThreadPoolExecutor() as pool:
        churning = pool.submit(churn)
        lba = 0
        while not churning.done():
            batch = {}
            for i in range(16):
                data = rng.randbytes(512)
                where = {"target": 1, "queue": i // 2 % 2}
                batch[lba + i] = data, drivers[i % 2].submit(write_cdb(lba + i, 1), data, **where)
            drivers[0].write(0, data)
            assert drivers[1].read(0, 512) == data
            written = {at: data for at, (data, chain) in batch.items() if answer(chain).good}
            expected |= written
            lba += 16 if written else 0
            assert lba < DISK_BLOCKS
        churning.result()
    stored = (tmp_path / "Disk0").read_bytes()
    assert {at: stored[512 * at : 512 * at + 512] for at in expected} == expected


@pytest.mark.sanitize
def test_a_guest_that_is_killed_leaves_nothing_behind(server, plug, faulty):
    def descriptors():
        links = []
        for entry in os.scandir(f"/proc/{server.target.pid}/fd"):
            with contextlib.suppress(FileNotFoundError):
                links.append(os.readlink(entry))
        return sorted(link for link in links if "memfd:" in link or "eventfd" in link)

    before = descriptors()
    driver = plug()
    driver.offer_events(2)
    server.hold_writes(driver, "Faulty", faulty, BLOCKS)
    driver.close()
    wait_until(lambda: not server.describe()["sessions"] and descriptors() == before)
    server.release("Faulty")
    assert plug().read(0, 1536, target=faulty) == bytes(1536)


@pytest.mark.sanitize
@pytest.mark.parametrize("end", ["kill", "stop"])
def test_a_restart_loses_no_command_and_no_event_buffer(server, plug, tmp_path, end):
    number = server.add_faulty_disk(add_disk(server.target, "aio", tmp_path))
    config = write(tmp_path, json.dumps(saved(server.target)))
    driver = plug(queues=2)
    driver.offer_events()
    chains = server.hold_writes(driver, "Disk0", number, BLOCKS, queue=1)
    assert len(driver.inflight_heads(FIRST_REQUEST_RING + 1)) == len(BLOCKS)
    assert getattr(server.target, end)() in (None, 0)
    chains.append(driver.submit(write_cdb(3, 1), BLOCKS[0], target=number))

    server.start("-c", config)
    driver.reconnect()
    assert all(answer(chain).good for chain in chains)
    assert driver.read(0, 2048, target=number) == b"".join(BLOCKS) + BLOCKS[0]
    server.remove(0)
    assert driver.next_event() == event(TRANSPORT_RESET, 0, REMOVED)
