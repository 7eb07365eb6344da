"""virtio-blk: real bytes through a real daemon, from a front end that acts as QEMU does."""

import os
import random
import select

import pytest

from harness import virtio_blk as blk
from harness.vhost_daemon import DISK_SECTORS
from harness.vhost_user import BACKEND_CONFIG_CHANGE, F_EVENT_IDX, F_PROTOCOL_FEATURES
from harness.virtio_blk import IN, IOERR, OK, OUT, RANGE, UNSUPP, answer
from harness.virtqueue import MIB, UNWRITTEN, Buffer

F_RING_PACKED = 1 << 34
F_LOG_ALL = 1 << 26


@pytest.mark.sanitize
@pytest.mark.parametrize("without", [0, F_EVENT_IDX | F_PROTOCOL_FEATURES])
@pytest.mark.parametrize("back_end", ["malloc", "aio"])
def test_any_layout_carries_the_same_bytes(vhost, tmp_path, back_end, without):
    if back_end == "aio":
        (tmp_path / "disk").write_bytes(bytes(MIB))
        vhost.rpc("bdev_aio_create", name="File", filename=tmp_path / "disk", block_size=512)
    guest = vhost.guest(
        "File" if back_end == "aio" else "Ram", queues=3, without=without, first_index=65500
    )
    model = bytearray(MIB)
    rng = random.Random(1)
    for _ in range(300):
        sector, size = rng.randrange(1024), 512 * rng.randint(1, 40)
        cuts = [rng.choice([1, 16, 512, 700, 4096]) for _ in range(rng.randrange(6))]
        layout = {"queue": rng.randrange(3), "indirect": rng.random() < 0.5}
        where = slice(512 * sector, 512 * sector + size)
        if rng.random() < 0.5:
            model[where] = rng.randbytes(size)
            guest.write(sector, bytes(model[where]), request_cuts=cuts, **layout)
        else:
            result = guest.run(IN, sector, read_size=size, reply_cuts=cuts, **layout)
            assert result == (OK, model[where], size + 1)
    guest.flush()
    assert guest.read(0, MIB) == model
    if back_end == "aio":
        assert (tmp_path / "disk").read_bytes() == model


def test_a_buffer_may_span_regions_and_a_request_may_have_every_segment(vhost):
    guest = vhost.guest()
    data = os.urandom(8192)
    guest.memory.write(32 * MIB - 1000, data)
    header = guest.memory.readable(blk.HEADER.pack(OUT, 8))
    chain = guest.rings[0].post([header, Buffer(32 * MIB - 1000, 8192), guest.memory.writable(1)])
    assert answer(chain).status == OK
    count = guest.config().seg_max
    assert guest.read(8, 512 * count, reply_cuts=[512] * count)[:8192] == data


def test_a_full_ring_is_answered(vhost):
    guest = vhost.guest(ring_size=1024)
    blocks = [os.urandom(512) for _ in range(1024)]
    chains = [
        guest.submit(OUT, i, each, indirect=True, kick=False) for i, each in enumerate(blocks)
    ]
    guest.rings[0].notify()
    assert {answer(chain).status for chain in chains} == {OK}
    assert guest.read(0, 512 * 1024) == b"".join(blocks)


def test_the_disk_describes_itself(vhost):
    vhost.rpc(
        "bdev_malloc_create", name="Big", num_blocks=100, block_size=4096, physical_block_size=16384
    )
    guest = vhost.guest("Big", packed_ring=True)
    config = guest.config()
    assert (config.capacity, config.blk_size) == (800, 4096)
    assert (config.physical_block_exp, config.min_io_size) == (2, 4)
    assert config.discard_sector_alignment == 8
    assert guest.get_config(4, offset=20) == (4096).to_bytes(4, "little")
    assert guest.serial() == b"Big".ljust(20, b"\0")
    assert not guest.offered & (F_RING_PACKED | F_LOG_ALL | blk.F_RO)

    guest.write(8, b"a" * 4096)
    assert guest.run(OUT, 9, b"b" * 4096).status == IOERR
    assert guest.run(OUT, 8, b"b" * 512).status == IOERR
    assert guest.read(0, 3 * 4096) == bytes(4096) + b"a" * 4096 + bytes(4096)


def test_discard_and_write_zeroes_clear_only_their_range(vhost):
    guest = vhost.guest()
    guest.write(0, b"x" * 512 * 2048)
    guest.discard(1, 2)
    guest.write_zeroes(4, 1)
    guest.write_zeroes(6, 2041, unmap=True)
    expected = b"".join(bytes([each]) * 512 for each in b"x\0\0x\0x" + bytes(2041) + b"x")
    assert guest.read(0, 512 * 2048) == expected


def test_a_wrong_request_fails_alone_and_changes_nothing(vhost):
    guest = vhost.guest()
    guest.write(0, b"x" * 1024)
    one = RANGE.pack(0, 1, 0)
    for expected, kind, sector, data, read_size in [
        (IOERR, IN, DISK_SECTORS - 1, b"", 1024),
        (IOERR, OUT, 2**64 - 1, bytes(1024), 0),
        (IOERR, OUT, 0, bytes(513), 0),
        (IOERR, OUT, 0, b"", 512),
        (IOERR, IN, 0, bytes(512), 0),
        (UNSUPP, 2, 0, b"", 0),
        (IOERR, blk.DISCARD, 0, one[:15], 0),
        (UNSUPP, blk.DISCARD, 0, one * 2, 0),
        (UNSUPP, blk.DISCARD, 0, RANGE.pack(0, 1, 1), 0),
        (UNSUPP, blk.WRITE_ZEROES, 0, RANGE.pack(0, 1, 2), 0),
        (IOERR, blk.WRITE_ZEROES, 0, RANGE.pack(0, DISK_SECTORS + 1, 0), 0),
    ]:
        result = guest.run(kind, sector, data, read_size)
        assert result == (expected, bytes([UNWRITTEN]) * read_size, 1), (kind, sector, len(data))
    assert answer(guest.rings[0].send(b"short", 1)).status == IOERR
    assert guest.read(0, 1024) == b"x" * 1024


def test_a_read_only_controller_refuses_every_change(vhost):
    vhost.guest().write(0, b"x" * 512)
    guest = vhost.guest(name="reader", readonly=True)
    assert guest.offered & (blk.F_RO | blk.F_DISCARD | blk.F_WRITE_ZEROES) == blk.F_RO
    assert guest.run(OUT, 0, bytes(512)).status == IOERR
    for kind in (blk.DISCARD, blk.WRITE_ZEROES):
        assert guest.run(kind, data=RANGE.pack(0, 1, 0)).status == IOERR
    assert guest.read(0, 512) == b"x" * 512


def test_flushes_and_failures_reach_the_guest(vhost):
    vhost.rpc("bdev_error_create", base_name="Ram")
    guest = vhost.guest("EE_Ram")
    for name, request in [("flush", [blk.FLUSH]), ("write", [OUT, 0, bytes(512)])]:
        vhost.rpc("bdev_error_inject_error", name="EE_Ram", io_type=name, error_type="failure")
        assert [guest.run(*request).status for _ in range(2)] == [IOERR, OK]


def test_growth_is_announced(vhost):
    vhost.rpc("bdev_null_create", name="Null", num_blocks=2048, block_size=512)
    guest = vhost.guest("Null")
    assert guest.run(IN, 2048, read_size=512).status == IOERR
    vhost.rpc("bdev_null_resize", name="Null", new_size=2)
    assert guest.next_backend_request() == BACKEND_CONFIG_CHANGE
    assert guest.config().capacity == 4096
    assert guest.read(2048, 512) == bytes(512)


def test_growth_is_announced_to_a_paused_guest_when_it_goes_on(vhost):
    vhost.rpc("bdev_null_create", name="Null", num_blocks=2048, block_size=512)
    guest = vhost.guest("Null", queues=2)
    guest.stop()
    vhost.rpc("bdev_null_resize", name="Null", new_size=2)
    assert not select.select([guest.backend_channel], [], [], 0)[0]
    # QEMU drops a notice that it finds after a stop, so it is repeated until it has been heeded.
    for _ in range(2):
        guest.start()
        assert guest.next_backend_request() == BACKEND_CONFIG_CHANGE
        guest.stop()
    assert guest.config().capacity == 4096
    guest.start()
    assert not select.select([guest.backend_channel], [], [], 0)[0]


def test_growth_while_the_daemon_is_down_is_announced(vhost):
    vhost.rpc("bdev_null_create", name="Null", num_blocks=2048, block_size=512)
    guest = vhost.guest("Null")
    vhost.target.kill()
    vhost.start()
    vhost.rpc("bdev_null_create", name="Null", num_blocks=4096, block_size=512)
    vhost.serve("Null")
    guest.reconnect()
    assert guest.next_backend_request() == BACKEND_CONFIG_CHANGE
    assert guest.config().capacity == 4096


@pytest.mark.sanitize
def test_removing_the_bdev_fails_its_requests_and_keeps_the_controller(vhost):
    guest = vhost.guest(vhost.add_slow_disk(), queues=2)
    chains = [guest.submit(OUT, i, bytes(512), queue=i % 2) for i in range(16)]
    vhost.wait_for_requests(16)
    vhost.rpc("bdev_malloc_delete", name="Ram")
    assert {answer(chain).status for chain in chains} == {IOERR}
    assert guest.next_backend_request() == BACKEND_CONFIG_CHANGE
    assert vhost.rpc("bdev_get_bdevs") == []
    assert vhost.controller()["backend_specific"]["block"]["bdev"] is None
    assert vhost.rpc("framework_get_config", name="vhost_blk") == []
    guest.reconnect()
    assert guest.config().capacity == 0
    assert guest.run(IN, 0, read_size=512).status == IOERR


def test_queues_take_turns_at_a_rate_limit(vhost):
    guest = vhost.guest(queues=2, ring_size=1024)
    vhost.rpc("bdev_set_qos_limit", name="Ram", rw_mbytes_per_sec=1)
    # A minute's worth, which the other queue must not have to wait for.
    header, data = (guest.memory.readable(each) for each in (blk.HEADER.pack(OUT, 0), bytes(65536)))
    status = guest.memory.writable(1)
    deep = [guest.rings[0].post([header, data, status], indirect=True) for _ in range(1000)]
    guest.write(200, b"s" * 512, queue=1)
    assert not deep[-1].done
    vhost.rpc("bdev_set_qos_limit", name="Ram", rw_mbytes_per_sec=0)
    assert {answer(chain).status for chain in deep} == {OK}
