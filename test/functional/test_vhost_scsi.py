"""virtio-scsi's request queues: data, addresses, residuals, sense and malformed requests."""

import os
import random
import struct

import pytest

from harness import wait_until
from harness.nvmf import DISK_BLOCKS, add_disk, add_ram_disk
from harness.vhost_user import F_EVENT_IDX
from harness.virtio_scsi import (
    CHECK_CONDITION,
    F_CHANGE,
    F_HOTPLUG,
    FIRST_REQUEST_RING,
    REQUEST,
    RESPONSE,
    TEST_UNIT_READY,
    Response,
    address,
    answer,
    inquiry_cdb,
    read_cdb,
    write_cdb,
)
from harness.virtqueue import MIB, UNWRITTEN, Buffer

pytest_plugins = ["harness.vhost_scsi_fixtures"]

MEDIUM_ERROR, HARDWARE_ERROR = 3, 4
INVALID_OPCODE, OUT_OF_RANGE, NO_SUCH_LUN = (5, 0x20, 0), (5, 0x21, 0), (5, 0x25, 0)


def unwritten(size):
    return bytes([UNWRITTEN]) * size


@pytest.mark.parametrize("without", [0, F_EVENT_IDX])
def test_eight_targets_keep_their_own_data_on_every_queue(server, plug, without):
    for number in range(1, 8):
        server.add_ram_disk(f"Ram{number}", block_size=4096 if number % 2 else 512)
    driver = plug(queues=4, without=without, first_index=0xFFF8)
    assert driver.offered & 0xFFFFFF == F_HOTPLUG | F_CHANGE
    rng = random.Random(1)
    sizes = [driver.capacity(target=number)[1] for number in range(8)]
    assert sizes == [512, 4096] * 4
    data = {(number, i): rng.randbytes(8192) for number in range(8) for i in range(12)}

    def cdb(make, number, i):
        return make(i * 8192 // sizes[number], 8192 // sizes[number])

    writes = [
        driver.submit(cdb(write_cdb, number, i), block, target=number, queue=i % 4)
        for (number, i), block in data.items()
    ]
    assert {(answer(each).good, each.used_length) for each in writes} == {(True, RESPONSE.size)}
    reads = {
        (number, i): driver.submit(
            cdb(read_cdb, number, i), read_size=8192, target=number, queue=rng.randrange(4)
        )
        for number, i in data
    }
    assert {key: answer(chain).data for key, chain in reads.items()} == data
    assert {chain.used_length for chain in reads.values()} == {RESPONSE.size + 8192}


@pytest.mark.sanitize
@pytest.mark.parametrize("kind", ["malloc", "aio"])
def test_a_request_may_be_cut_into_descriptors_anywhere(server, plug, tmp_path, kind):
    number = server.add(add_disk(server.target, kind, tmp_path))
    driver = plug()
    rng = random.Random(2)

    def layout():
        def cuts():
            sizes = [1, 2, 7, 12, 50, REQUEST.size, RESPONSE.size, 109, 512, 1000]
            return rng.choices(sizes, k=rng.randrange(10))

        indirect = rng.random() < 0.5
        return {"request_cuts": cuts(), "reply_cuts": cuts(), "indirect": indirect}

    for lba in range(100):
        data = rng.randbytes(512 * rng.randint(1, 8))
        driver.write(lba, data, target=number, **layout())
        assert driver.read(lba, len(data), target=number, **layout()) == data
        failed = driver.run(read_cdb(DISK_BLOCKS, 1), read_size=512, target=number, **layout())
        assert (failed.sense_code, failed.data) == (OUT_OF_RANGE, unwritten(512))

    # As many segments as QEMU allows by default, and then one across two regions of memory.
    data = rng.randbytes(126 * 8192)
    cuts = [REQUEST.size] + [8192] * 126
    driver.write(0, data, target=number, request_cuts=cuts, indirect=True)
    header = driver.memory.readable(REQUEST.pack(address(number), 0, read_cdb(0, 16)))
    across = Buffer(32 * MIB - 40, RESPONSE.size + 8192, writable=True)
    assert answer(driver.rings[FIRST_REQUEST_RING].post([header, across])).data == data[:8192]


def test_addresses(server, plug):
    driver = plug(start=False)
    driver.start([FIRST_REQUEST_RING])  # As SeaBIOS does.
    disk = driver.run(inquiry_cdb(), read_size=36)
    assert disk.good and disk.data[0] == 0
    assert driver.run(inquiry_cdb(), read_size=36, lun=b"\1\0\0\0\0\0\0\0") == disk

    report_luns = struct.pack(">B5xI2x", 0xA0, 16)
    assert driver.run(report_luns, read_size=16).data == struct.pack(">I12x", 8)
    for lun in (address(0, 1), address(0, 256), b"\1\0\0\1\0\0\0\0", b"\1\0\x40\0\0\0\0\1"):
        assert driver.run(inquiry_cdb(), read_size=36, lun=lun).data[0] == 0x7F
        assert driver.run(write_cdb(0, 1), b"x" * 512, lun=lun).sense_code == NO_SUCH_LUN
    well_known = b"\xc1\1\0\0\0\0\0\0"
    for lun in (address(1), address(8), address(255), bytes(7) + b"\1", well_known):
        result = driver.run(inquiry_cdb(), read_size=36, lun=lun)
        assert (result.response, result.residual, result.sense) == (Response.BAD_TARGET, 36, b"")
        assert driver.run(write_cdb(0, 1), b"x" * 512, lun=lun).response == Response.BAD_TARGET
    assert driver.read(0, 512) == bytes(512)


def test_residuals_and_sense(server, plug):
    number = server.add_faulty_disk(add_ram_disk(server.target, "Faulty"))
    driver = plug()

    short = driver.run(inquiry_cdb(20), read_size=100)
    assert (short.good, short.residual, short.used_length) == (True, 80, RESPONSE.size + 20)
    assert short.data[20:] == unwritten(80)
    surplus = driver.run(write_cdb(0, 1), b"a" * 512 + b"b" * 700)
    assert (surplus.good, surplus.residual) == (True, 700)
    roomy = driver.run(read_cdb(0, 2), read_size=2000)
    assert (roomy.residual, roomy.data) == (976, b"a" * 512 + bytes(512) + unwritten(976))

    for cdb, buffers in (
        (read_cdb(0, 2), {"read_size": 1023}),
        (write_cdb(0, 2), {"data": b"c" * 1023}),
        (write_cdb(0, 1), {"read_size": 512}),
        (read_cdb(0, 1), {"data": b"c" * 512}),
        (write_cdb(0, 1), {}),
    ):
        assert driver.run(cdb, **buffers).response == Response.OVERRUN
    assert driver.read(0, 1024) == b"a" * 512 + bytes(512)

    assert driver.run(b"\xff").sense_code == INVALID_OPCODE
    server.inject("Faulty", "read", "failure")
    failed = driver.run(read_cdb(0, 8), read_size=4096, target=number)
    assert (failed.response, failed.status) == (Response.OK, CHECK_CONDITION)
    assert (failed.residual, failed.used_length) == (4096, RESPONSE.size)
    assert failed.sense_code[0] in (MEDIUM_ERROR, HARDWARE_ERROR)
    assert len(failed.sense) == 8 + failed.sense[7]
    assert driver.run(TEST_UNIT_READY, target=number).sense == b""


@pytest.mark.sanitize
def test_malformed_requests_write_nothing_and_spare_other_guests(server, plug):
    driver, neighbour = plug(), plug()
    ring = driver.rings[FIRST_REQUEST_RING]
    write = REQUEST.pack(address(0), 0, write_cdb(0, 1)) + b"x" * 512

    for request, room in ((b"", 0), (write[: REQUEST.size - 1], 0), (write, 512)):
        assert answer(ring.send(request, RESPONSE.size + room)).response == Response.FAILURE
    assert driver.read(0, 512) == bytes(512)

    for count, room in enumerate((0, RESPONSE.size - 1), start=1):
        ring = driver.rings[FIRST_REQUEST_RING]
        chain = ring.send(write, room)
        wait_until(lambda n=count: server.target.log().count("no room for its answer") == n)
        assert neighbour.read(0, 512) == bytes(512)
        for buffer in chain.buffers[1:]:
            assert driver.memory.read(buffer.address, room) == unwritten(room)
        driver.reboot()
        assert driver.read(0, 512) == bytes(512)


@pytest.mark.sanitize
def test_random_requests_are_all_answered(server, plug):
    kept = server.add_ram_disk("Kept")
    driver = plug()
    rng = random.Random(3)
    opcodes = (
        b"\x00\x03\x08\x0a\x12\x15\x1a\x25\x28\x2a\x2f\x35\x41\x42\x55\x5a\x88\x89\x9e\xa0\xa3"
    )
    for _ in range(600):
        rest = bytes(rng.choice([0, 0, 0, 0, 1, 8, rng.randrange(256)]) for _ in range(31))
        size = rng.choice([0, 1, 24, 512, 1024, 4096])
        buffers = rng.choice([{"data": rng.randbytes(size)}, {"read_size": size}])
        result = driver.run(bytes([rng.choice(opcodes)]) + rest, **buffers)
        assert result.response in (Response.OK, Response.OVERRUN)
        assert result.residual <= size
    assert driver.read(0, 4096, target=kept) == bytes(4096)


def test_memory_lost_during_a_wait_at_a_rate_limit_is_not_written(server, plug):
    number = server.add_ram_disk("Limited")
    driver = plug(regions=[(0, 8 * MIB)])
    driver.write(8, b"k" * 512, target=number)
    driver.memory.add_region(1 << 32, MIB)
    driver.set_mem_table()
    server.rpc("bdev_set_qos_limit", name="Limited", w_mbytes_per_sec=1)
    ring = driver.rings[FIRST_REQUEST_RING]

    def post(tag, lba, data):
        request = REQUEST.pack(address(number), tag, write_cdb(lba, data.size // 512))
        ring.post([driver.memory.readable(request), data, driver.memory.writable(RESPONSE.size)])

    for tag in range(40):
        post(tag, 100, Buffer(0, MIB))
    post(40, 8, Buffer(1 << 32, 512))
    last = list(ring.pending)[-1]
    wait_until(lambda: last in driver.inflight_heads(FIRST_REQUEST_RING), what="it to be taken")
    os.ftruncate(driver.memory.regions[1].fd, 0)
    server.rpc("bdev_set_qos_limit", name="Limited", w_mbytes_per_sec=0)
    wait_until(lambda: "has shrunk a file" in server.target.log())
    driver.stop()
    assert plug().read(8, 512, target=number) == b"k" * 512
