"""The judge: which values each block of a disk may hold.

A write may land at any time from its submission to its end, and more than once, since guests and
our own NVMe host repeat commands. It ends when it is answered, well or badly, or when the target
has promised its returning host that it is over. A value is ruled out for good once a command that
began after its end has replaced it or has read something else.
"""

import contextlib
import itertools
import math
import threading
from dataclasses import dataclass, field

from . import blocks


class WrongDataError(AssertionError):
    """`kind` is stale, torn or misplaced. A write that was lost, or came back, shows as stale."""

    def __init__(self, kind, details):
        super().__init__(f"{kind} block: {details}")
        self.kind = kind


@dataclass(eq=False)
class Write:
    writer: str
    lba: int
    count: int
    begin: int  # On the disk's clock. It is also the sequence number in the stamps.
    content: list = field(repr=False)  # Of each block.
    end: float = math.inf

    def __str__(self):
        what = "write" if any(self.content[0]) else "zeroing"
        return f"{what} {self.begin} of {self.writer}, ended at {self.end}"


@dataclass(eq=False)
class Read:
    reader: str
    lba: int
    count: int
    begin: int
    before: list = field(repr=False)  # For each block, the writes that it might hold at first.
    during: list = field(default_factory=list, repr=False)


class Disk:
    """Call begin_* before a command is sent, and the others after its answer. Thread-safe.

    `may_tear` is for a file, where the kernel does not keep racing accesses to a block apart.
    """

    def __init__(self, name, block_size, block_count, may_tear=False):
        self.name = name
        self.block_size = block_size
        self.may_tear = may_tear
        self.races_torn = 0
        self._zeros = bytes(block_size)
        self._lock = threading.RLock()
        self._clock = itertools.count(1)
        self._possible = []
        self._reads = set()
        self._lingering = None
        self.grow(block_count)

    @property
    def block_count(self):
        return len(self._possible)

    def grow(self, count):
        with self._lock:
            blank = Write("nobody", self.block_count, count, 0, [self._zeros] * count, end=0)
            self._possible += [(blank,)] * count

    def begin_write(self, writer, lba, count, zeros=False):
        with self._lock:
            now = next(self._clock)
            addresses = range(lba, lba + count)
            content = [
                self._zeros if zeros else blocks.make(self.name, at, writer, now, self.block_size)
                for at in addresses
            ]
            write = Write(writer, lba, count, now, content)
            for at in addresses:
                self._possible[at] += (write,)
            for read in self._reads:
                read.during.append(write)
            return write

    def acknowledge(self, write):
        with self._lock:
            write.end = next(self._clock)
            for at in range(write.lba, write.lba + write.count):
                self._possible[at] = tuple(w for w in self._possible[at] if w.end > write.begin)

    def give_up(self, write):
        """Any of its blocks may have landed, but none will from now on."""
        with self._lock:
            if self._lingering is None:
                write.end = next(self._clock)
            else:
                self._lingering.append(write)

    @contextlib.contextmanager
    def failures_linger(self):
        """A write that is given up meanwhile may land until this ends."""
        with self._lock:
            self._lingering = []
        yield
        with self._lock:
            writes, self._lingering = self._lingering, None
            for write in writes:
                self.give_up(write)

    @contextlib.contextmanager
    def wiped(self):
        """For the time in which a RAM disk is lost and made again."""
        wipe = self.begin_write("the wipe", 0, self.block_count, zeros=True)
        yield
        self.acknowledge(wipe)

    def begin_read(self, reader, lba, count):
        with self._lock:
            read = Read(reader, lba, count, next(self._clock), self._possible[lba : lba + count])
            self._reads.add(read)
            return read

    def forget(self, read):
        with self._lock:
            self._reads.remove(read)

    def check(self, read, data):
        size = self.block_size
        assert len(data) == read.count * size, f"{read} returned {len(data)} bytes"
        with self._lock:
            self._reads.remove(read)
            for index in range(read.count):
                self._check_block(read, read.lba + index, data[index * size : (index + 1) * size])

    def _check_block(self, read, at, block):
        before = read.before[at - read.lba]
        if len(before) == 1 and before[0].content[at - before[0].lba] == block:
            return
        allowed = [*before, *(w for w in read.during if 0 <= at - w.lba < w.count)]
        if any(w.content[at - w.lba] == block for w in allowed):
            self._possible[at] = tuple(
                w
                for w in self._possible[at]
                if w.end > read.begin or w.content[at - w.lba] == block
            )
        elif self.may_tear and _is_torn_by_a_race(read, at, block, allowed):
            self.races_torn += 1
        else:
            raise WrongDataError(
                self._classify(at, block),
                f"{read.reader} read block {at} of {self.name} from time {read.begin} to "
                f"{next(self._clock)}, and got {blocks.describe(block)}. It may hold only: "
                + "; ".join(map(str, allowed)),
            )

    def _classify(self, at, block):
        if block == self._zeros:
            return "stale"
        if not (stamp := blocks.parse(block)):
            return "torn"
        return "stale" if (stamp.disk, stamp.lba) == (self.name, at) else "misplaced"


def _is_torn_by_a_race(read, at, block, allowed):
    pairs = itertools.combinations(allowed, 2)
    raced = any(w.end > read.begin for w in allowed)
    raced = raced or any(a.begin < b.end and b.begin < a.end for a, b in pairs)
    columns = zip(block, *(w.content[at - w.lba] for w in allowed), strict=True)
    return raced and all(byte in others for byte, *others in columns)
