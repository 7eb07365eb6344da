"""A host of any protocol: a thread that keeps commands in flight, and has the model judge them."""

import collections
import contextlib
import enum
import random
import socket
import threading
import time
from dataclasses import dataclass

MOST_IN_FLIGHT = 12
# On both sides of each size of buffer, and of what fits in a capsule or a first burst.
SIZES = (512, 512, 1024, 4096, 4096, 4096, 4608, 8192, 12288, 16384, 20480, 65536, 135168)
SWEEP_BYTES = 128 << 10
HOT_BLOCKS = 16
RETRY_PAUSE_S = 0.02


class Op(enum.Enum):
    READ = "read"
    WRITE = "write"
    WRITE_FUA = "write with FUA"
    ZERO = "write zeroes"
    UNMAP = "unmap"
    FLUSH = "flush"


MIX = {Op.READ: 50, Op.WRITE: 42, Op.WRITE_FUA: 2, Op.ZERO: 2, Op.UNMAP: 2, Op.FLUSH: 2}


@dataclass(eq=False)
class Command:
    op: Op
    unit: object
    lba: int
    count: int
    must_succeed: bool = False
    entry: object = None  # The model's Read or Write.
    ticket: object = None  # What the protocol knows it by.

    @property
    def size(self):
        return self.count * self.unit.disk.block_size

    @property
    def data(self):
        return b"".join(self.entry.content)

    def __str__(self):
        return f"{self.op.value} of {self.count} blocks at {self.lba} of {self.unit.bdev}"


@dataclass(frozen=True)
class Outcome:
    data: bytes = b""
    error: str | None = None
    is_attention: bool = False  # SCSI's way to tell of a change, which needs no excuse.


class Host(threading.Thread):
    """A subclass speaks the protocol, with these. Each may raise ConnectionError.

    connect()         returns only once no write of an earlier connection can land
    send(command)     returns a ticket
    wait(ticket)
    outcome(ticket)   None until it is answered
    sockets()
    disconnect()

    A failed command is a failure of the run unless its unit is in `excused`, and so is a lost or
    refused connection unless the host is.
    """

    def __init__(self, name, door, seed, excused):
        super().__init__(name=name, daemon=True)
        self.door = door
        self.random = random.Random(f"{seed} {name}")
        self.counts = collections.Counter()
        self.failure = None
        self._excused = excused
        self._in_flight = collections.deque()
        self._unanswered = []
        self.closing = threading.Lock()
        self._is_connected = False
        # Set by the thread that makes the faults.
        self.should_stop = False
        self.should_stay_away = False
        self.should_cut = False  # At its next send, in the middle if there is one.
        self.should_freeze = False  # Likewise.
        self.roll_call = None  # "sample" or "sweep", until it has read each unit so.
        self.was_severed = False
        # Read by that thread.
        self.is_away = False
        self.is_frozen = False

    def sever(self, choice):
        """From another thread, so that it works on a host that waits for an answer too."""
        with self.closing, contextlib.suppress(OSError):
            if sockets := self.sockets():
                self.was_severed = True
                sockets[choice % len(sockets)].shutdown(socket.SHUT_RDWR)

    def run(self):
        try:
            while not self.should_stop:
                self._take_turn()
        except Exception as error:
            self.failure = error
        finally:
            self._hang_up()

    def check_loss(self, error):
        if self not in self._excused:
            raise AssertionError(f"no fault explains the lost connection: {error!r}") from error

    def interrupt_sends(self, stream):
        """Lets a cut or a freeze come in the middle of a PDU."""
        send = stream.send

        def send_in_two(data):
            if self.should_cut or self.should_freeze:
                middle = self.random.randrange(len(data) + 1)
                send(data[:middle])
                data = data[middle:]
                self.obey()
            send(data)

        stream.send = send_in_two

    def obey(self):
        if self.should_cut:
            self.should_cut = False
            raise ConnectionAbortedError("cut on purpose")
        while self.should_freeze and not self.should_stop:
            self.is_frozen = True
            time.sleep(RETRY_PAUSE_S)
        self.is_frozen = False

    def _take_turn(self):
        try:
            if self.should_stay_away:
                self._stay_away()
            elif self.was_severed:
                raise ConnectionAbortedError("severed on purpose")
            elif not self._is_connected:
                self._come_back()
            elif self.roll_call:
                self._answer_roll_call()
            else:
                self._work()
        except ConnectionError as error:
            self.check_loss(error)
            if self._is_connected:
                self.counts["connections lost"] += 1
            else:
                time.sleep(RETRY_PAUSE_S)
            self._hang_up()

    def _stay_away(self):
        self._hang_up()
        while self.should_stay_away and not self.should_stop:
            self.is_away = True
            time.sleep(RETRY_PAUSE_S)
        self.is_away = False

    def _come_back(self):
        self.connect()
        self._is_connected = True
        while self._unanswered:
            command = self._unanswered.pop()
            command.unit.disk.give_up(command.entry)

    def _hang_up(self):
        with self.closing:
            self.disconnect()
            self.was_severed = False
        self._is_connected = False
        while self._in_flight:
            command = self._in_flight.pop()
            self.counts["unanswered"] += 1
            if command.op is Op.READ:
                command.unit.disk.forget(command.entry)
            elif command.entry:
                self._unanswered.append(command)

    def _work(self):
        for _ in range(self.random.randint(1, MOST_IN_FLIGHT) - len(self._in_flight)):
            (op,) = self.random.choices(list(MIX), MIX.values())
            self._submit(self._invent(op, self.random.choice(self.door.units)))
        self._reap()

    def _invent(self, op, unit):
        disk = unit.disk
        count = -(-self.random.choice(SIZES) // disk.block_size)
        last = disk.block_count - count
        # Hosts meet at the start, and the end is where a disk has grown or the next one begins.
        near_start = self.random.randint(0, min(last, HOT_BLOCKS))
        anywhere = self.random.randint(0, last)
        return Command(op, unit, self.random.choice([near_start, last, *[anywhere] * 6]), count)

    def _answer_roll_call(self):
        """Every fault is over, so nothing may be missing and each unit must work."""
        self._drain()
        for unit in self.door.units:
            for command in self._roll_call_reads(unit):
                command.must_succeed = True
                self._submit(command)
                if len(self._in_flight) >= MOST_IN_FLIGHT:
                    self._reap()
        self._drain()
        if not (self.should_cut or self.was_severed):
            self.roll_call = None

    def _roll_call_reads(self, unit):
        if self.roll_call == "sample":
            return [self._invent(Op.READ, unit)]
        total = unit.disk.block_count
        step = SWEEP_BYTES // unit.disk.block_size
        return [Command(Op.READ, unit, at, min(step, total - at)) for at in range(0, total, step)]

    def _submit(self, command):
        disk = command.unit.disk
        if command.op is Op.READ:
            command.entry = disk.begin_read(self.name, command.lba, command.count)
        elif command.op is not Op.FLUSH:
            zeros = command.op in (Op.ZERO, Op.UNMAP)
            command.entry = disk.begin_write(self.name, command.lba, command.count, zeros)
        self._in_flight.append(command)
        command.ticket = self.send(command)

    def _drain(self):
        while self._in_flight:
            self._reap()

    def _reap(self):
        """Waits for the oldest, so that a command that is never answered stops the host."""
        try:
            self.wait(self._in_flight[0].ticket)
        except TimeoutError as error:
            raise AssertionError(f"no answer to the {self._in_flight[0]}") from error
        for command in list(self._in_flight):
            if outcome := self.outcome(command.ticket):
                self._in_flight.remove(command)
                (self._on_failure if outcome.error else self._on_success)(command, outcome)

    def _on_success(self, command, outcome):
        self.counts[command.op.value] += 1
        if command.op is Op.READ:
            command.unit.disk.check(command.entry, outcome.data)
            self.counts["blocks checked"] += command.count
        elif command.entry:
            command.unit.disk.acknowledge(command.entry)

    def _on_failure(self, command, outcome):
        if command.op is Op.READ:
            command.unit.disk.forget(command.entry)
        elif command.entry:
            command.unit.disk.give_up(command.entry)
        if outcome.is_attention:
            self.counts["unit attentions"] += 1
            self._submit(command)
            return
        is_excused = command.unit in self._excused and not command.must_succeed
        assert is_excused, f"no fault explains that the {command} failed with {outcome.error}"
        self.counts["failed"] += 1
