"""A guest's memory, and the driver's side of a split virtqueue in it."""

import collections
import mmap
import os
import select
import struct
import threading
import time
from dataclasses import dataclass

MIB = 1 << 20
TIMEOUT_S = 30
NEXT, WRITE, INDIRECT = 1, 2, 4
NO_INTERRUPT = NO_NOTIFY = 1
DESCRIPTOR = struct.Struct("<QIHH")
UNWRITTEN = 0xEE  # Fills what the device may write, to show what it did not.

# Two that touch, so that a buffer can lie in both, and one above 4 GiB.
DEFAULT_REGIONS = ((0, 32 * MIB), (32 * MIB, 32 * MIB), (1 << 32, 32 * MIB))


@dataclass(frozen=True)
class Buffer:
    address: int  # Guest-physical.
    size: int
    writable: bool = False


class Region:
    def __init__(self, address, size):
        self.address = address
        self.size = size
        self.fd = os.memfd_create("guest-memory")
        os.ftruncate(self.fd, size)
        self.bytes = mmap.mmap(self.fd, size)
        # Indices go through this view, because `struct` would store them a byte at a time.
        self.words = memoryview(self.bytes).cast("H")
        self.allocated = 0

    def close(self):
        self.words.release()
        self.bytes.close()
        os.close(self.fd)


class GuestMemory:
    """`allocate` leaves the first and last MiB of each region to tests that pick addresses."""

    def __init__(self, regions=DEFAULT_REGIONS):
        self.regions = [Region(address, size) for address, size in regions]
        self._turn = 0
        self._free = collections.defaultdict(list)
        self._size_classes = {}

    def add_region(self, address, size):
        """Follow it with the front end's `set_mem_table`."""
        self.regions.append(Region(address, size))

    def allocate(self, size):
        """Returns an address. Regions take turns, and the contents are stale."""
        size_class = max(64, 1 << (size - 1).bit_length())
        if self._free[size_class]:
            return self._free[size_class].pop()
        alignment = min(size_class, 4096)
        for _ in self.regions:
            self._turn += 1
            region = self.regions[self._turn % len(self.regions)]
            offset = MIB + -(-region.allocated // alignment) * alignment
            if offset + size_class <= region.size - MIB:
                region.allocated = offset + size_class - MIB
                self._size_classes[region.address + offset] = size_class
                return region.address + offset
        raise MemoryError(f"the guest has no room for {size} bytes")

    def free(self, address):
        self._free[self._size_classes[address]].append(address)

    def readable(self, data):
        buffer = Buffer(self.allocate(len(data)), len(data))
        self.write(buffer.address, data)
        return buffer

    def writable(self, size):
        buffer = Buffer(self.allocate(size), size, writable=True)
        self.write(buffer.address, bytes([UNWRITTEN]) * size)
        return buffer

    def _locate(self, address):
        for region in self.regions:
            if 0 <= address - region.address < region.size:
                return region, address - region.address
        raise ValueError(f"the guest has no memory at {address:#x}")

    def read(self, address, size):
        data = b""
        while len(data) < size:
            region, offset = self._locate(address + len(data))
            data += region.bytes[offset : offset + size - len(data)]
        return data

    def write(self, address, data):
        while data:
            region, offset = self._locate(address)
            size = min(len(data), region.size - offset)
            region.bytes[offset : offset + size] = data[:size]
            address, data = address + size, data[size:]

    def load16(self, address):
        region, offset = self._locate(address)
        return region.words[offset // 2]

    def store16(self, address, value):
        region, offset = self._locate(address)
        region.words[offset // 2] = value & 0xFFFF

    def close(self):
        for region in self.regions:
            region.close()


_BARRIER = threading.Lock()


def memory_barrier():
    """Orders earlier stores before later loads, as taking any lock does."""
    with _BARRIER:
        pass


def cut(data, sizes):
    """Pieces of these sizes, and then whatever is left."""
    pieces = []
    for size in sizes:
        pieces.append(data[:size])
        data = data[size:]
    return [piece for piece in [*pieces, data] if piece]


class Chain:
    """One request. Once it is `done`, `reply` holds all its writable buffers, joined."""

    def __init__(self, ring, buffers):
        self.ring = ring
        self.buffers = buffers
        self.slots = []
        self.allocations = []
        self.used_length = None
        self.reply = None

    @property
    def done(self):
        self.ring.reap()
        return self.used_length is not None

    def wait(self):
        self.ring.wait_for(lambda: self.done)
        return self


class Ring:
    """Kicks only when the device asks, and waits only on interrupts, so a lost one is a failure."""

    def __init__(self, memory, size, event_idx, start=0):
        self.memory = memory
        self.size = size
        self.event_idx = event_idx
        self.descriptors = self._zeroed(DESCRIPTOR.size * size)
        self.avail = self._zeroed(6 + 2 * size)
        self.used = self._zeroed(6 + 8 * size)
        self.used_event = self.avail + 4 + 2 * size
        self.avail_event = self.used + 4 + 8 * size
        for index in (self.avail + 2, self.used + 2, self.used_event, self.avail_event):
            memory.store16(index, start)
        self.kick_fd = os.eventfd(0, os.EFD_NONBLOCK)
        self.call_fd = os.eventfd(0, os.EFD_NONBLOCK)
        self.avail_index = self._notified_index = self._reaped_index = start
        self.kicks = 0
        self._interrupts = 0
        self._wants_interrupts = True
        self._free_slots = list(reversed(range(size)))
        self.pending = {}  # By head.

    def _zeroed(self, size):
        return self.memory.readable(bytes(size)).address

    def send(self, request, reply_size, request_cuts=(), reply_cuts=(), **options):
        """Posts the bytes and room for a reply, each in a descriptor for every `cut`."""
        buffers = [self.memory.readable(piece) for piece in cut(request, request_cuts)]
        buffers += [self.memory.writable(len(each)) for each in cut(range(reply_size), reply_cuts)]
        chain = self.post(buffers, **options)
        chain.allocations += [buffer.address for buffer in buffers]
        return chain

    def post(self, buffers, indirect=False, kick=True):
        """Posts buffers that stay the caller's. They need not be valid."""
        chain = Chain(self, buffers)
        chain.slots = self.take_slots(1 if indirect else len(buffers))
        table, slots = self.descriptors, chain.slots
        if indirect:
            size = DESCRIPTOR.size * len(buffers)
            table, slots = self.memory.allocate(size), range(len(buffers))
            chain.allocations.append(table)
            self.set_descriptor(chain.slots[0], table, size, INDIRECT)
        for slot, following, buffer in zip(slots, [*slots[1:], None], buffers, strict=True):
            flags = (WRITE if buffer.writable else 0) | (0 if following is None else NEXT)
            self.set_descriptor(slot, buffer.address, buffer.size, flags, following or 0, table)
        return self.publish(chain.slots[0], kick, chain)

    def take_slots(self, count):
        assert count <= self.size, "the chain is longer than the ring"
        self.wait_for(lambda: len(self._free_slots) >= count)
        return [self._free_slots.pop() for _ in range(count)]

    def set_descriptor(self, slot, address, size, flags=0, following=0, table=None):
        where = (self.descriptors if table is None else table) + DESCRIPTOR.size * slot
        self.memory.write(where, DESCRIPTOR.pack(address, size, flags, following))

    def publish(self, head, kick=True, chain=None):
        """Offers any head, such as one made with `take_slots` and `set_descriptor`."""
        chain = self.pending[head] = chain or Chain(self, [])
        self.memory.store16(self.avail + 4 + 2 * (self.avail_index % self.size), head)
        self.set_avail_index(self.avail_index + 1)
        if kick:
            self.notify()
        return chain

    def set_avail_index(self, index):
        self.avail_index = index & 0xFFFF
        self.memory.store16(self.avail + 2, index)

    def notify(self):
        """Kicks, if the device has asked to hear of what was published since the last call."""
        memory_barrier()
        old, self._notified_index = self._notified_index, self.avail_index
        if self.event_idx:
            event = self.memory.load16(self.avail_event)
            wanted = (event - old) & 0xFFFF < (self.avail_index - old) & 0xFFFF
        else:
            wanted = not self.memory.load16(self.used) & NO_NOTIFY
        if wanted:
            self.kick()

    def kick(self):
        self.kicks += 1
        os.eventfd_write(self.kick_fd, 1)

    @property
    def used_index(self):
        return self.memory.load16(self.used + 2)

    def want_interrupts(self, wanted):
        """Without them, poll a chain's `done`."""
        self._wants_interrupts = wanted
        if self.event_idx:
            self.memory.store16(self.used_event, self._reaped_index - (0 if wanted else 0x8000))
        else:
            self.memory.store16(self.avail, 0 if wanted else NO_INTERRUPT)
        memory_barrier()

    def reap(self):
        while self._reaped_index != self.used_index:
            entry = self.memory.read(self.used + 4 + 8 * (self._reaped_index % self.size), 8)
            head, length = struct.unpack("<II", entry)
            assert head in self.pending, f"the device used head {head}, which it does not hold"
            self._finish(self.pending.pop(head), length)
            self._reaped_index = (self._reaped_index + 1) & 0xFFFF
            self.want_interrupts(self._wants_interrupts)

    def _finish(self, chain, length):
        chain.used_length = length
        try:
            written = [buffer for buffer in chain.buffers if buffer.writable]
            chain.reply = b"".join(self.memory.read(each.address, each.size) for each in written)
        except ValueError:
            pass  # A chain that points outside memory has no reply.
        self._free_slots += chain.slots
        for address in chain.allocations:
            self.memory.free(address)

    def interrupts(self, timeout=0):
        """How many there have been, after waiting up to `timeout` for one more."""
        poll = select.poll()
        poll.register(self.call_fd, select.POLLIN)
        if poll.poll(1000 * timeout):
            self._interrupts += os.eventfd_read(self.call_fd)
        return self._interrupts

    def wait_for(self, condition):
        deadline = time.monotonic() + TIMEOUT_S
        while not condition():
            self.reap()
            if condition():
                return
            before = self._interrupts
            if self.interrupts(max(0, deadline - time.monotonic())) == before:
                unseen = (self.used_index - self._reaped_index) & 0xFFFF
                raise TimeoutError(f"no interrupt: {len(self.pending)} pending, {unseen} used")

    def close(self):
        os.close(self.kick_fd)
        os.close(self.call_fd)
