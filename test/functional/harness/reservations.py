"""The reservation commands, and a raw host that sends them."""

import struct
import uuid
from dataclasses import dataclass

from .nvme import Command

CONFLICT = 0x083
WRITE_EXCLUSIVE, EXCLUSIVE_ACCESS, WRITE_REGISTRANTS, ACCESS_REGISTRANTS = 1, 2, 3, 4
WRITE_ALL, ACCESS_ALL = 5, 6
FORGET, PERSIST = 2, 3
MASK_FEATURE, PERSIST_FEATURE = 0x82, 0x83
NOTICE_LOG = 0x80
REGISTRATION_PREEMPTED, RELEASED, RESERVATION_PREEMPTED = 1, 2, 3


def _change(opcode, action, keys, nsid=1, kind=0, ignore_key=False, persistence=0):
    dword = action | ignore_key << 3 | kind << 8 | persistence << 30
    return Command(opcode, nsid, (dword,), struct.pack(f"<{len(keys)}Q", *keys))


def register(key, **options):
    return _change(0x0D, 0, (0, key), **options)


def unregister(key, **options):
    return _change(0x0D, 1, (key, 0), **options)


def replace_key(key, new_key, **options):
    return _change(0x0D, 2, (key, new_key), **options)


def acquire(key, kind, **options):
    return _change(0x11, 0, (key, 0), kind=kind, **options)


def preempt(key, victim_key, kind, abort=False, **options):
    return _change(0x11, 1 + abort, (key, victim_key), kind=kind, **options)


def release(key, kind, **options):
    return _change(0x15, 0, (key,), kind=kind, **options)


def clear(key, **options):
    return _change(0x15, 1, (key,), **options)


def report(nsid=1, length=4096, extended=True):
    return Command(0x0E, nsid, (length // 4 - 1, int(extended)), length=length)


@dataclass
class Report:
    generation: int
    kind: int
    persists: bool
    registrants: dict  # Maps a host ID to its key, whether it holds, and its controller.

    @classmethod
    def decode(cls, data):
        generation, kind, count, persists = struct.unpack_from("<IBH2xB", data)
        entries = struct.iter_unpack("<HB5xQ16s32x", data[64 : 64 + 64 * count])
        hosts = {uuid.UUID(bytes=host): (key, held, cntlid) for cntlid, held, key, host in entries}
        return cls(generation, kind, persists, hosts)


class Host:
    """One controller of the named host, with one I/O queue."""

    def __init__(self, attach, export, name):
        nqn = f"nqn.2016-06.io.keelway:{name}"
        self.id = uuid.uuid5(uuid.NAMESPACE_URL, nqn)
        self.controller = attach(export, hostnqn=nqn)
        self.admin = self.controller.admin
        self.queue = self.controller.io_queue()

    def run(self, *commands):
        for command in commands:
            self.queue.run(command)

    def status(self, command):
        return self.queue.execute(command).status

    def report(self, nsid=1):
        return Report.decode(self.queue.run(report(nsid)).data)

    def notice(self):
        """Takes the oldest: its number, its type, how many more there are, and its NSID."""
        return struct.unpack_from("<QBB2xI", self.controller.log(NOTICE_LOG, 64))
