"""A guest or a front end that breaks the rules harms only its own device."""

import contextlib
import os
import random
import select
import socket
import struct

import pytest

from harness import wait_until
from harness.vhost_user import HEADER as MESSAGE_HEADER
from harness.vhost_user import INFLIGHT, RING_STATE, U64, Message, RefusedError
from harness.virtio_blk import HEADER, IN, OUT
from harness.virtqueue import INDIRECT, MIB, NEXT, WRITE, Buffer

pytestmark = pytest.mark.sanitize
NOWHERE = 1 << 40


@pytest.fixture(autouse=True)
def neighbour(vhost):
    """Its disk must work afterwards, and hold what it held."""
    guest = vhost.guest(name="neighbour")
    guest.write(0, b"n" * 512)
    vhost.serve()
    yield guest
    assert guest.read(0, 512) == b"n" * 512


def chain_of(*descriptors):
    def post(ring):
        for slot, descriptor in enumerate(descriptors):
            ring.set_descriptor(slot, *descriptor)
        ring.publish(0)

    return post


def nested(ring):
    ring.set_descriptor(0, 4096, 16, INDIRECT, table=4096)
    chain_of((4096, 16, INDIRECT))(ring)


def run_ahead(ring):
    ring.set_avail_index(ring.size + 1)
    ring.kick()


BAD_RINGS = [
    (lambda ring: ring.publish(ring.size), "index is outside its table"),
    (chain_of((0, 16, NEXT, 999)), "index is outside its table"),
    (chain_of((0, 0, NEXT, 0)), "loops"),
    (chain_of((0, 16, NEXT, 1), (0, 16, NEXT, 0)), "loops"),
    (chain_of((NOWHERE, 16)), "buffer is outside"),
    (chain_of((64 * MIB - 8, 16, WRITE)), "buffer is outside"),
    (chain_of((2**64 - 8, 16, WRITE)), "buffer is outside"),
    (chain_of((0, 1, WRITE | NEXT, 1), (0, 16)), "follows a writable"),
    (chain_of((NOWHERE, 16, INDIRECT)), "indirect table"),
    (chain_of((0, 17, INDIRECT)), "indirect table"),
    (chain_of((0, 0, INDIRECT)), "index is outside its table"),
    (nested, "nested"),
    (chain_of((0, 16)), "no room for its status"),
    (run_ahead, "more requests than the ring holds"),
]


def test_a_bad_ring_halts_its_queue_until_the_guest_resets(vhost):
    guest = vhost.connect(queues=2)
    error_fd = os.eventfd(0)
    guest.tell(Message.SET_VRING_ERR, U64.pack(0), [error_fd])
    for post, reason in BAD_RINGS:
        post(guest.rings[0])
        assert select.select([error_fd], [], [], 30)[0], reason
        os.eventfd_read(error_fd)
        assert reason in vhost.target.log().splitlines()[-1]
        assert guest.rings[0].used_index == 0
        guest.flush(queue=1)
        guest.reboot()
    guest.flush()
    os.close(error_fd)


def test_bad_messages_are_refused_and_their_descriptors_closed(vhost):
    guest = vhost.connect()
    descriptors = vhost.descriptor_count()
    fd = guest.memory.regions[0].fd

    def table(*region, count=1):
        return struct.pack("<I4xQQQQ", count, *region)

    for message, payload, fds in [
        (Message.SET_FEATURES, U64.pack(1 << 34), []),
        (Message.SET_FEATURES, b"\0", []),
        (Message.SET_OWNER, b"", [fd, fd]),
        (Message.SET_VRING_NUM, RING_STATE.pack(0, 100), []),
        (Message.SET_VRING_NUM, RING_STATE.pack(0, 2048), []),
        (Message.SET_VRING_NUM, RING_STATE.pack(0, 128), [fd]),
        (Message.SET_VRING_KICK, U64.pack(1), []),
        (Message.SET_MEM_TABLE, table(0, 33 * MIB, 0, 0), [fd]),
        (Message.SET_MEM_TABLE, table(0, MIB, 0, 2**64 - 4096), [fd]),
        (Message.SET_MEM_TABLE, table(2**64 - 4096, MIB, 0, 0), [fd]),
        (Message.SET_MEM_TABLE, table(0, MIB, 0, 0), [guest.rings[0].kick_fd]),
        (Message.SET_MEM_TABLE, table(0, MIB, 0, 0, count=2), [fd, fd]),
        (Message.SET_MEM_TABLE, table(0, MIB, 0, 0, count=2**31), [fd]),
        (Message.SET_INFLIGHT_FD, INFLIGHT.pack(64, 0, 1, 128), [fd]),
        (Message.SET_INFLIGHT_FD, INFLIGHT.pack(MIB, 32 * MIB, 1, 128), [fd]),
        (Message.SET_CONFIG, bytes(13), []),
        (6, bytes(16), [fd]),  # The dirty log.
        (999, b"", [fd]),
    ]:
        with pytest.raises(RefusedError):
            guest.tell(message, payload, fds)
        guest.flush()
    with pytest.raises(RefusedError):
        guest.get_config(8, offset=2**32 - 4)
    assert vhost.descriptor_count() == descriptors


def test_a_queue_does_not_start_on_bad_rings_or_a_bad_kick(vhost):
    guest = vhost.connect()
    ring = guest.rings[0]
    guest.stop()
    for name, value in [
        ("used", 64 * MIB - 8),
        ("descriptors", ring.descriptors + 2),
        ("avail", NOWHERE),
        ("kick_fd", guest.memory.regions[0].fd),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ring, name, value)
            with pytest.raises(RefusedError):
                guest.start_ring(0, base=0)
    guest.start_ring(0)
    guest.flush()


def test_a_front_end_that_stalls_is_dropped(vhost):
    half = vhost.connect(start=False)
    half.socket.sendall(MESSAGE_HEADER.pack(Message.SET_FEATURES, 1, 8))
    assert half.socket.recv(1) == b""

    deaf = vhost.connect(start=False)
    with contextlib.suppress(ConnectionError):
        while True:
            deaf.send(Message.GET_FEATURES)
    vhost.connect().flush()


def test_notifications_that_would_block_do_not(vhost, neighbour):
    guest = vhost.connect()
    ring = guest.rings[0]
    ring.interrupts()
    for fd in (ring.call_fd, ring.kick_fd):
        os.set_blocking(fd, True)
    os.eventfd_write(ring.call_fd, 2**64 - 2)
    for _ in range(3):
        chain = guest.submit(IN, 0, read_size=512)
        wait_until(lambda chain=chain: chain.done)
        neighbour.flush()

    ours, theirs = socket.socketpair()
    with ours, theirs:
        guest.tell(Message.SET_VRING_CALL, U64.pack(0), [theirs.fileno()])
    vhost.wait_for_log("is not an eventfd")


@pytest.mark.parametrize("victim", ["data", "rings", "in-flight area"])
def test_a_file_that_shrinks_halts_its_device(vhost, victim):
    guest = vhost.connect(regions=[(0, 8 * MIB)])
    guest.memory.add_region(1 << 32, MIB)
    guest.set_mem_table()
    header, status = guest.memory.readable(HEADER.pack(OUT, 8)), guest.memory.writable(1)
    ring = guest.rings[0]
    guest.enable_ring(0, False)
    chain = ring.post([header, Buffer(1 << 32, 4096), status])
    fds = [guest.memory.regions[1].fd, guest.memory.regions[0].fd, guest.inflight_fd]
    os.ftruncate(fds[["data", "rings", "in-flight area"].index(victim)], 0)
    guest.enable_ring(0, True)
    vhost.wait_for_log("has shrunk a file")
    guest.stop()
    assert victim == "rings" or not chain.done
    guest.close()
    wait_until(lambda: vhost.shared_mappings() == 3 + 1, what="only the neighbour's to be left")


@pytest.mark.parametrize("left", [0, 2048 + 4096])
def test_lost_memory_is_not_written_to_the_disk(vhost, left):
    guest = vhost.connect(regions=[(0, 8 * MIB)])
    guest.write(8, b"k" * 16384)
    guest.memory.add_region(1 << 32, MIB)
    guest.set_mem_table()
    os.ftruncate(guest.memory.regions[1].fd, left)
    header, status = guest.memory.readable(HEADER.pack(OUT, 8)), guest.memory.writable(1)
    guest.rings[0].post([header, Buffer(1 << 32, 16384), status])
    vhost.wait_for_log("has shrunk a file")
    assert vhost.connect().read(8, 16384) == b"k" * 16384


def test_memory_lost_during_a_wait_at_a_rate_limit_is_not_written(vhost):
    guest = vhost.connect(regions=[(0, 8 * MIB)])
    guest.write(8, b"k" * 512)
    guest.memory.add_region(1 << 32, MIB)
    guest.set_mem_table()
    vhost.rpc("bdev_set_qos_limit", name="Ram", w_mbytes_per_sec=1)
    ahead = guest.memory.readable(HEADER.pack(OUT, 100))
    header, status = guest.memory.readable(HEADER.pack(OUT, 8)), guest.memory.writable(1)
    for _ in range(30):
        guest.rings[0].post([ahead, Buffer(0, 3 * MIB), status])
    guest.rings[0].post([header, Buffer(1 << 32, 512), status])
    last = list(guest.rings[0].pending)[-1]
    wait_until(lambda: last in guest.inflight_heads(0), what="it to be taken")
    os.ftruncate(guest.memory.regions[1].fd, 0)
    vhost.rpc("bdev_set_qos_limit", name="Ram", w_mbytes_per_sec=0)
    vhost.wait_for_log("has shrunk a file")
    guest.stop()
    assert vhost.connect().read(8, 512) == b"k" * 512


def test_a_scrambled_in_flight_area_is_survived(vhost):
    guest = vhost.connect(ring_size=16)
    rng = random.Random(2)
    for _ in range(20):
        guest.stop()
        noise = rng.randbytes(os.fstat(guest.inflight_fd).st_size)
        os.pwrite(guest.inflight_fd, noise[:8] + struct.pack("<H", 1) + noise[10:], 0)
        guest.start()
    guest.reboot()
    guest.flush()
