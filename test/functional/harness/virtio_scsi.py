"""A virtio-scsi driver on the vhost-user front end."""

import collections
import enum
import itertools
import struct
from dataclasses import dataclass

from .vhost_user import FrontEnd

F_HOTPLUG, F_CHANGE = 2, 4
CONTROL_RING, EVENT_RING, FIRST_REQUEST_RING = 0, 1, 2
GOOD, CHECK_CONDITION = 0, 2

REQUEST = struct.Struct("<8sQ3x32s")
RESPONSE = struct.Struct("<II2xBB96s")
TMF_REQUEST = struct.Struct("<II8sQ")
EVENT = struct.Struct("<I8sI")

TRANSPORT_RESET, PARAM_CHANGE = 1, 3
RESCAN, REMOVED = 1, 2
Event = collections.namedtuple("Event", "kind lun reason")


class Response(enum.IntEnum):
    OK = 0  # Also FUNCTION COMPLETE.
    OVERRUN = 1
    ABORTED = 2
    BAD_TARGET = 3
    RESET = 4
    BUSY = 5
    FAILURE = 9
    FUNCTION_SUCCEEDED = 10
    FUNCTION_REJECTED = 11
    INCORRECT_LUN = 12


class Tmf(enum.IntEnum):
    ABORT_TASK = 0
    ABORT_TASK_SET = 1
    CLEAR_ACA = 2
    CLEAR_TASK_SET = 3
    I_T_NEXUS_RESET = 4
    LOGICAL_UNIT_RESET = 5
    QUERY_TASK = 6
    QUERY_TASK_SET = 7


def sense_code(sense):
    """Key, code and qualifier, from fixed-format sense data."""
    return (sense[2] & 0xF, sense[12], sense[13]) if sense else None


@dataclass(frozen=True)
class Answer:
    response: int
    status: int
    residual: int
    sense: bytes
    data: bytes  # The whole buffer, written or not.
    used_length: int

    @property
    def good(self):
        return (self.response, self.status) == (Response.OK, GOOD)

    @property
    def sense_code(self):
        return sense_code(self.sense)


def answer(chain):
    """Waits for the command."""
    chain.wait()
    sense_size, residual, status, response, sense = RESPONSE.unpack_from(chain.reply)
    data = chain.reply[RESPONSE.size :]
    return Answer(response, status, residual, sense[:sense_size], data, chain.used_length)


def address(target, lun=0):
    """As Linux and SeaBIOS write it, in the flat space."""
    return struct.pack(">BBH4x", 1, target, 0x4000 | lun)


def read_cdb(lba, count):
    return struct.pack(">BxIxHx", 0x28, lba, count)


def write_cdb(lba, count):
    return struct.pack(">BxIxHx", 0x2A, lba, count)


def inquiry_cdb(size=36):
    return struct.pack(">B2xHx", 0x12, size)


TEST_UNIT_READY = bytes(6)


class VirtioScsi(FrontEnd):
    DEVICE_FEATURES = F_HOTPLUG | F_CHANGE

    def __init__(self, path, queues=1, **options):
        self._tags = itertools.count(1 << 40)
        self._event_chains = collections.deque()
        super().__init__(path, FIRST_REQUEST_RING + queues, **options)

    def submit(self, cdb, data=b"", read_size=0, target=0, queue=0, lun=None, tag=None, **layout):
        """Returns the chain, with its `tag`. `layout` is for `Ring.send`."""
        tag = next(self._tags) if tag is None else tag
        request = REQUEST.pack(lun or address(target), tag, cdb) + data
        layout = {"request_cuts": [REQUEST.size], "reply_cuts": [RESPONSE.size]} | layout
        ring = self.rings[FIRST_REQUEST_RING + queue]
        chain = ring.send(request, RESPONSE.size + read_size, **layout)
        chain.tag = tag
        return chain

    def run(self, *args, **options):
        return answer(self.submit(*args, **options))

    def _succeed(self, *args, **options):
        result = self.run(*args, **options)
        assert result.good and result.residual == 0, (result.response, result.sense_code)
        return result.data

    def read(self, lba, size, block_size=512, **options):
        return self._succeed(read_cdb(lba, size // block_size), read_size=size, **options)

    def write(self, lba, data, block_size=512, **options):
        self._succeed(write_cdb(lba, len(data) // block_size), data, **options)

    def capacity(self, **options):
        """The number of blocks, and their size."""
        last, size = struct.unpack(">II", self._succeed(b"\x25", read_size=8, **options))
        return last + 1, size

    def submit_tmf(self, function, target=0, tag=0, lun=None, **layout):
        request = TMF_REQUEST.pack(0, function, lun or address(target), tag)
        return self.rings[CONTROL_RING].send(request, 1, **layout)

    def tmf(self, *args, **options):
        return self.submit_tmf(*args, **options).wait().reply[0]

    def offer_events(self, count=1, **layout):
        for _ in range(count):
            self._event_chains.append(self.rings[EVENT_RING].send(b"", EVENT.size, **layout))

    def has_event(self):
        return self._event_chains[0].done

    def next_event(self):
        return Event(*EVENT.unpack(self._event_chains.popleft().wait().reply))

    def reboot(self, indices=None):
        self._event_chains.clear()
        super().reboot(indices)
