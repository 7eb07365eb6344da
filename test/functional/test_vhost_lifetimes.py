"""What guests, back ends and the daemon itself leave behind when they stop, change or die."""

import contextlib
import os
import select
import signal
import struct
import time

import pytest

from harness import RpcError, wait_until
from harness.vhost_user import F_EVENT_IDX, P_INFLIGHT, RING_STATE, Message
from harness.virtio_blk import HEADER, IN, OK, OUT, answer
from harness.virtqueue import MIB, NO_NOTIFY, Buffer


@pytest.fixture
def remote(vhost, start_target):
    """The bdev Remoten1, and a way to make it hang so that nothing can cancel its I/O."""
    storage = start_target()
    storage.rpc("bdev_malloc_create", name="Disk", num_blocks=2048, block_size=512)
    export = storage.export("Disk")
    address = export.listen_address
    vhost.rpc("bdev_nvme_attach_controller", name="Remote", subnqn=export.nqn, **address)

    @contextlib.contextmanager
    def hanging():
        os.kill(storage.pid, signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, storage.pid, os.WSTOPPED)
            yield
        finally:
            os.kill(storage.pid, signal.SIGCONT)

    yield hanging
    assert vhost.target.stop() == 0


@pytest.mark.sanitize
def test_guests_leave_nothing_behind(vhost):
    vhost.guest().close()
    vhost.serve(vhost.rpc("bdev_null_create", num_blocks=64, block_size=512, name="N"), "null")
    vhost.rpc("bdev_malloc_create", name="Other", num_blocks=64, block_size=512)
    vhost.serve(vhost.add_slow_disk("Other"), "slow")
    wait_until(lambda: not vhost.controller()["sessions"])
    descriptors = vhost.descriptor_count()

    guest = vhost.connect(queues=4)
    for round_ in range(3):
        guest.write(round_, bytes([round_]) * 512, queue=round_)
        guest.reboot()
        guest.memory.add_region((2 + round_) << 32, 4 * MIB)
        guest.set_mem_table()
    assert guest.read(2, 512) == b"\2" * 512
    wait_until(lambda: vhost.shared_mappings() == 6 + 1, what="one mapping a region, and an area")
    guest.tell(Message.RESET_OWNER)
    guest.close()

    killed = vhost.connect("slow")
    for sector in range(8):
        killed.submit(OUT, sector, bytes(512))
    vhost.wait_for_requests(8, "slow")
    killed.close()
    vhost.connect("null", start=False).close()
    wait_until(lambda: not any(each["sessions"] for each in vhost.rpc("vhost_get_controllers")))
    wait_until(lambda: (vhost.descriptor_count(), vhost.shared_mappings()) == (descriptors, 0))


def test_queues_start_and_stop_one_by_one(vhost):
    guest = vhost.guest(queues=3, start=False, without_protocol=P_INFLIGHT)
    guest.start([2])
    guest.write(0, b"a" * 512, queue=2)
    guest.start_ring(0)
    assert guest.stop_ring(2) == 1
    waiting = guest.submit(IN, 0, read_size=512, queue=2)
    assert guest.read(0, 512) == b"a" * 512
    assert not waiting.done
    guest.start_ring(2)
    assert answer(waiting).data == b"a" * 512

    guest.enable_ring(0, False)
    waiting = guest.submit(IN, 0, read_size=512)
    guest.write(0, b"b" * 512, queue=2)
    guest.enable_ring(0, True)
    assert answer(waiting).data == b"b" * 512


@pytest.mark.sanitize
def test_memory_stays_mapped_under_io_when_the_table_changes(vhost, remote):
    guest = vhost.guest("Remoten1")
    guest.write(0, b"r" * 4096)
    guest.memory.add_region(2 << 32, MIB)
    guest.set_mem_table()
    header, status = guest.memory.readable(HEADER.pack(IN, 0)), guest.memory.writable(1)
    with remote():
        chain = guest.rings[0].post([header, Buffer(2 << 32, 4096, writable=True), status])
        vhost.wait_for_requests(1)
        unplugged = guest.memory.regions.pop()
        guest.set_mem_table()
        guest.memory.regions.append(unplugged)
    assert answer(chain) == (OK, b"r" * 4096, 4097)
    wait_until(lambda: vhost.shared_mappings() == 3 + 1, what="the old region to go")


@pytest.mark.sanitize
def test_a_hanging_back_end_holds_up_only_its_own_guest(vhost, remote):
    guest = vhost.guest("Remoten1")
    guest.write(0, bytes(512))
    with remote():
        chain = guest.submit(OUT, 0, b"w" * 512)
        vhost.wait_for_requests(1)
        guest.send(Message.GET_VRING_BASE, RING_STATE.pack(0, 0))
        vhost.guest(name="other").write(0, bytes(512))
        with pytest.raises(RpcError, match="Device or resource busy"):
            vhost.rpc("vhost_delete_controller", ctrlr="disk")
        assert select.select([guest.socket], [], [], 0)[0] == []
    assert guest.socket.recv(64)[12:] == RING_STATE.pack(0, 2)
    assert chain.done
    assert answer(chain).status == OK


@pytest.mark.sanitize
@pytest.mark.parametrize("way", ["reconnect", "reset"])
def test_a_guest_that_returns_waits_for_its_earlier_writes(vhost, remote, way):
    guest = vhost.guest("Remoten1", queues=2)
    guest.write(0, bytes(512))
    with remote():
        chain = guest.submit(OUT, 0, b"o" * 512)
        vhost.wait_for_requests(1)
        if way == "reconnect":
            guest.reconnect()
        else:
            guest.tell(Message.RESET_OWNER)
            guest.start()
        # The old queue that holds the write is the only one there is.
        wait_until(lambda: sum(each["max_queues"] for each in vhost.controller()["sessions"]) == 1)
    assert answer(chain).status == OK
    guest.write(0, b"n" * 512)
    assert guest.read(0, 512) == b"n" * 512
    assert guest.rings[0].used_index == 4


@pytest.mark.sanitize
@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_a_restart_answers_every_request_once(vhost, ending):
    guest = vhost.guest(vhost.add_slow_disk(), queues=2, first_index=65530, start=False)
    # QEMU 10 can ask for an area that is smaller than its guest's rings.
    guest.inflight_ring_size = 8
    guest.start()
    blocks = [os.urandom(512) for _ in range(20)]
    writes = []
    for sector, block in enumerate(blocks):
        writes.append(guest.submit(OUT, sector, block, queue=sector % 2))
        # Answered ahead of the writes, so that the used index says nothing about those.
        guest.read(100, 512, queue=sector % 2)
    vhost.wait_for_requests(20)
    getattr(vhost.target, ending)()
    assert not any(chain.done for chain in writes)
    assert guest.inflight_heads(0) == sorted(guest.rings[0].pending)
    late = guest.submit(OUT, 0, b"l" * 512)

    vhost.start()
    vhost.serve()
    guest.reconnect()
    assert {answer(chain).status for chain in [*writes, late]} == {OK}
    assert guest.read(0, 512 * 20) == b"".join([b"l" * 512, *blocks[1:]])
    assert guest.stop() == [(65530 + 22) % 65536, (65530 + 20) % 65536]
    assert [ring.used_index for ring in guest.rings] == guest.stop()
    assert guest.inflight_heads(0) == guest.inflight_heads(1) == []


def test_a_crash_just_after_answering_repeats_nothing(vhost):
    guest = vhost.guest()
    chains = [guest.submit(OUT, i, bytes(512), kick=False) for i in range(3)]
    heads = list(guest.rings[0].pending)
    guest.rings[0].notify()
    assert {answer(chain).status for chain in chains} == {OK}
    vhost.target.kill()
    # As between the store of the used index and those that follow it.
    os.pwrite(guest.inflight_fd, struct.pack("<HH", heads[2], 0), 12)
    for head, earlier in zip(heads, [0, *heads], strict=False):
        os.pwrite(guest.inflight_fd, struct.pack("<B5xH", 1, earlier), 16 + 16 * head)
    vhost.start()
    vhost.serve()
    guest.reconnect()
    guest.flush()
    assert guest.stop() == [guest.rings[0].used_index] == [4]


@pytest.mark.parametrize("used_index", [0, 7])
def test_a_queue_starts_with_the_interrupt_that_a_crash_may_have_lost(vhost, used_index):
    guest = vhost.guest(first_index=used_index)
    ring = guest.rings[0]
    guest.enable_ring(0, False)
    wait_until(lambda: vhost.controller()["sessions"][0]["max_queues"] == 0)
    before = ring.interrupts()
    guest.enable_ring(0, True)
    assert ring.interrupts() > before


@pytest.mark.parametrize("without", [0, F_EVENT_IDX])
def test_notifications_go_only_where_they_are_wanted(vhost, without):
    guest = vhost.guest(without=without)
    ring = guest.rings[0]
    guest.flush()
    guest.stop()
    guest.start()
    ring.want_interrupts(False)
    before = ring.interrupts()
    for _ in range(20):
        chain = guest.submit(IN, 0, read_size=512)
        wait_until(lambda chain=chain: chain.done)
    assert guest.stop() == [21]
    assert ring.interrupts() == before

    guest.start()
    ring.want_interrupts(True)
    guest.flush()
    if without:
        wait_until(lambda: not guest.memory.load16(ring.used) & NO_NOTIFY, what="it to rest")
    else:
        wait_until(lambda: guest.memory.load16(ring.avail_event) == 22, what="it to rest")
    kicks = ring.kicks
    guest.flush()
    assert ring.kicks == kicks + 1


def test_coalescing_spaces_interrupts_and_loses_none(vhost):
    guest = vhost.guest(without=F_EVENT_IDX)
    ring = guest.rings[0]
    vhost.rpc(
        "vhost_controller_set_coalescing", ctrlr="disk", delay_base_us=10**6, iops_threshold=100
    )

    def most_answers_share_an_interrupt():
        before = ring.interrupts()
        for _ in range(100):
            chain = guest.submit(IN, 0, read_size=512)
            while not chain.done:
                time.sleep(0)
        return ring.interrupts() - before < 50

    wait_until(most_answers_share_an_interrupt)
    for _ in range(3):
        guest.flush()


def test_many_idle_controllers_are_not_polled(vhost):
    small = {"ring_size": 16, "regions": [(0, 3 * MIB)]}
    parts = vhost.rpc("bdev_split_create", base_bdev="Ram", split_count=96)
    guests = [vhost.guest(part, part, **small) for part in parts]
    for number, guest in enumerate(guests):
        guest.write(0, bytes([number]) * 512)
    assert [guest.read(0, 512)[0] for guest in guests] == list(range(96))
    wait_until(
        lambda: (
            not any(
                each["active_pollers_count"] for each in vhost.rpc("thread_get_stats")["threads"]
            )
        ),
        what="every queue to rest",
    )
