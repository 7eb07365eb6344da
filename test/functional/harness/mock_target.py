"""An NVMe/TCP target that checks what a host sends, and misbehaves on request."""

import contextlib
import socket
import struct
import threading
import uuid
from dataclasses import dataclass, field

from .nvme import SGL_IN_CAPSULE, Cns, Property, Status
from .nvme_pdu import (
    COMMON_HEADER,
    DATA_DIGEST,
    HEADER_DIGEST,
    LAST,
    SUCCESS,
    TRANSFER,
    Fault,
    Type,
    build,
    digest,
)
from .target import DEFAULT_NQN, Export

PAGE = 4096
DO_NOT_RETRY = 0x4000
FABRICS = {
    0x00: "set_property",
    0x01: "connect",
    0x04: "get_property",
    0x05: "auth_send",
    0x06: "auth_receive",
}
ADMIN = {
    0x02: "get_log",
    0x06: "identify",
    0x09: "set_features",
    0x0A: "get_features",
    0x0C: "event",
    0x18: "keep_alive",
}
IO = {0x00: "flush", 0x01: "write", 0x02: "read", 0x08: "write_zeroes", 0x09: "deallocate"}
IDENTIFY = {
    Cns.NAMESPACE: "identify_namespace",
    Cns.CONTROLLER: "identify_controller",
    Cns.ACTIVE_NAMESPACES: "list_namespaces",
    Cns.DESCRIPTORS: "describe_namespace",
}


@dataclass
class Disk:
    data: bytearray = field(default_factory=lambda: bytearray(1 << 20), repr=False)
    identity: uuid.UUID | None = field(default_factory=uuid.uuid4)
    block_shift: int = 9
    metadata: int = 0
    is_shared: bool = True
    blocks: int | None = None  # To claim, in place of the true number.


class Command:
    def __init__(self, entry, data, is_admin):
        opcode, _, self.cid, self.nsid = struct.unpack_from("<BBHI", entry)
        self.length, self.sgl_type = struct.unpack_from("<I3xB", entry, 32)
        self.dwords = struct.unpack_from("<6I", entry, 40)
        self.data = bytearray(data)
        if opcode == 0x7F:
            self.name = FABRICS[entry[4]]
        else:
            self.name = (ADMIN if is_admin else IO)[opcode]
        if self.name == "identify":
            self.name = IDENTIFY.get(self.dwords[0], "unknown")
        assert len(data) == (self.length if self.sgl_type == SGL_IN_CAPSULE else 0)


class Link:
    """One connection. The methods that end in `_pdu` only build bytes."""

    def __init__(self, target, connection):
        self.target = target
        self.socket = connection
        self.digests = 0
        self.is_admin = True
        self.awaited_event = None
        self._enabled = self._shut_down = self._hung_up = False
        self._awaited = {}
        self._sending = threading.Lock()

    def send(self, *pdus):
        data = b"".join(pdus)
        step = self.target.trickle or len(data)
        with self._sending:
            for start in range(0, len(data), step):
                self.socket.sendall(data[start : start + step])

    def hang_up(self):
        self._hung_up = True
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def greeting_pdu(self, version=0, cpda=None, digests=None, limit=None, **wrong):
        cpda = self.target.cpda if cpda is None else cpda
        digests = self.digests if digests is None else digests
        limit = self.target.max_h2c_data if limit is None else limit
        return build(Type.IC_RESP, struct.pack("<HBBI112x", version, cpda, digests, limit), **wrong)

    def response_pdu(self, command, status=0, result=0, cid=None, **wrong):
        cid = command.cid if cid is None else cid
        fields = struct.pack("<QHHHH", result, 0, 0, cid, status << 1)
        return build(Type.RESPONSE, fields, digests=self.digests, **wrong)

    def data_pdu(self, command, data, offset=0, length=None, ends=LAST | SUCCESS, **wrong):
        fields = TRANSFER.pack(command.cid, 0, offset, len(data) if length is None else length, 0)
        wrong = {"flags": self.digests | ends, **wrong}
        return build(Type.C2H_DATA, fields, bytes(data), self.digests, **wrong)

    def r2t_pdu(self, command, offset, length):
        fields = TRANSFER.pack(command.cid, command.cid ^ 0x5555, offset, length, 0)
        return build(Type.R2T, fields, digests=self.digests)

    def serve(self):
        with self.socket.makefile("rb") as stream:
            while (pdu := self._receive(stream)) and not self._hung_up:
                kind, flags, fields, data = pdu
                if kind == Type.IC_REQ:
                    self.digests = fields[3]
                    self._run("greet", None)
                elif kind == Type.H2C_TERM:
                    self.target.terminations.append(Fault(fields[0]))
                elif kind == Type.H2C_DATA:
                    self._take_data(flags, fields, data)
                else:
                    command = Command(fields, data, self.is_admin)
                    self._run(command.name, command)

    def _receive(self, stream):
        common = stream.read(COMMON_HEADER.size)
        if len(common) < COMMON_HEADER.size:
            return None
        kind, flags, hlen, pdo, plen = COMMON_HEADER.unpack(common)
        raw = common + stream.read(plen - len(common))
        if len(raw) < plen:
            return None
        fields = raw[COMMON_HEADER.size : hlen]
        if kind in (Type.IC_REQ, Type.H2C_TERM):
            return kind, flags, fields, b""
        assert flags & HEADER_DIGEST == self.digests & HEADER_DIGEST
        assert not flags & HEADER_DIGEST or raw[hlen : hlen + 4] == digest(raw[:hlen])
        data = raw[pdo : plen - (4 if flags & DATA_DIGEST else 0)] if pdo else b""
        assert flags & DATA_DIGEST == (self.digests & DATA_DIGEST if data else 0)
        assert not flags & DATA_DIGEST or raw[-4:] == digest(data)
        assert pdo % (4 * (self.target.cpda + 1)) == 0
        return kind, flags, fields, data

    def _run(self, name, command):
        self.target.seen.append(name)
        if action := self.target.take_interception(name):
            action(self, command)
        else:
            getattr(self, name)(command)

    # How a good target answers

    def succeed(self, command, result=0):
        self.send(self.response_pdu(command, result=result))

    def answer(self, command, data):
        data = bytes(data).ljust(command.length, b"\0")
        step = self.target.piece or len(data)
        if step == len(data):
            self.send(self.data_pdu(command, data))
            return
        for start in range(0, len(data), step):
            ends = LAST if start + step >= len(data) else 0
            self.send(self.data_pdu(command, data[start : start + step], start, ends=ends))
        self.succeed(command)

    def unknown(self, command):
        self.send(self.response_pdu(command, Status.INVALID_FIELD | DO_NOT_RETRY))

    def greet(self, _):
        self.send(self.greeting_pdu())

    def connect(self, command):
        self.is_admin = command.dwords[0] >> 16 == 0
        self.target.hosts.add(command.data[512:768].rstrip(b"\0").decode())
        self.succeed(command, result=self.target.cntlid)

    def set_property(self, command):
        self._enabled = command.dwords[2] & 1
        self._shut_down = command.dwords[2] >> 14 & 1
        self.target.shutdowns += self._shut_down
        self.succeed(command)

    def get_property(self, command):
        capabilities = 127 | 1 << 37
        status = self._enabled | self._shut_down << 3
        self.succeed(command, capabilities if command.dwords[1] == Property.CAP else status)

    def set_features(self, command):
        self.succeed(command, result=(self.target.queues - 1) * 0x10001)

    def get_features(self, command):
        self.unknown(command)

    def keep_alive(self, command):
        self.succeed(command)

    def event(self, command):
        self.awaited_event = command

    def get_log(self, command):
        self.answer(command, b"")

    def identify_controller(self, command):
        page = bytearray(PAGE)
        page[4:72] = b"MOCK1".ljust(20) + b"Mock \xff\ntarget".ljust(40) + b"1".ljust(8)
        page[76:78] = self.target.cmic, self.target.mdts
        struct.pack_into("<I8xI", page, 80, 0x10300, 1 << 8)  # VER and OAES
        struct.pack_into("<I", page, 96, self.target.ctratt)
        struct.pack_into("<H", page, 320, self.target.kas)
        struct.pack_into("<B5xI164xI", page, 342, 1, 1, 1)  # ANATT, NANAGRPID and NN
        struct.pack_into("<H3xB", page, 520, self.target.oncs, self.target.vwc)
        struct.pack_into("<I", page, 1792, (64 + self.target.capsule_data) // 16)
        self.answer(command, page)

    def list_namespaces(self, command):
        ids = [nsid for nsid in sorted(self.target.disks) if nsid > command.nsid]
        self.answer(command, struct.pack(f"<{len(ids)}I", *ids))

    def identify_namespace(self, command):
        page = bytearray(PAGE)
        if disk := self.target.disks.get(command.nsid):
            struct.pack_into("<Q", page, 0, disk.blocks or len(disk.data) >> disk.block_shift)
            struct.pack_into("<HB", page, 128, disk.metadata, disk.block_shift)
            page[30] = disk.is_shared
        self.answer(command, page)

    def describe_namespace(self, command):
        identity = self.target.disks.get(command.nsid, Disk(b"")).identity
        self.answer(command, b"\x03\x10\0\0" + identity.bytes if identity else b"")

    def blocks(self, command):
        """The disk's bytes that a read or a write is about."""
        disk = self.target.disks[command.nsid]
        start = command.dwords[0] << disk.block_shift
        assert command.length == (command.dwords[2] & 0xFFFF) + 1 << disk.block_shift
        assert command.length <= PAGE << self.target.mdts
        return memoryview(disk.data)[start : start + command.length]

    def read(self, command):
        self.answer(command, self.blocks(command))

    def write(self, command):
        assert command.sgl_type != SGL_IN_CAPSULE or command.length <= self.target.capsule_data
        have = len(command.data)
        if have == command.length:
            self.blocks(command)[:] = command.data
            self.target.forced_writes += command.dwords[2] >> 30 & 1
            self.succeed(command)
            return
        end = min(have + (self.target.piece or command.length), command.length)
        self._awaited[command.cid] = command, end
        self.send(self.r2t_pdu(command, have, end - have))

    def _take_data(self, flags, fields, data):
        cid, tag, offset, length, _ = TRANSFER.unpack(fields)
        command, end = self._awaited[cid]
        assert (tag, offset, length) == (cid ^ 0x5555, len(command.data), len(data))
        assert length <= min(self.target.max_h2c_data, end - offset)
        assert bool(flags & LAST) == (offset + length == end)
        command.data += data
        if flags & LAST:
            del self._awaited[cid]
            self.write(command)

    def flush(self, command):
        self.succeed(command)


class MockTarget:
    """A context manager, which fails at its end if the host broke the protocol."""

    def __init__(self, disks=None, **traits):
        self.disks = {1: Disk()} if disks is None else disks
        self.cpda = 0
        self.max_h2c_data = 1 << 17
        self.capsule_data = 4096
        self.mdts = 5
        self.cntlid = 1
        self.cmic = 0
        self.oncs = 0
        self.vwc = 0
        self.ctratt = 0
        self.kas = 1
        self.queues = 8
        self.piece = None  # The most data in one C2HData PDU, or asked for by one R2T.
        self.trickle = None  # The most bytes in one TCP segment.
        assert traits.keys() <= vars(self).keys()
        vars(self).update(traits)

        self.seen = []  # The commands' names.
        self.terminations = []
        self.hosts = set()
        self.shutdowns = self.forced_writes = 0
        self._interceptions = {}
        self._links = []
        self._errors = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.export = Export(DEFAULT_NQN, *self._listener.getsockname())
        self._threads = [threading.Thread(target=self._accept, daemon=True)]
        self._threads[0].start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        self.hang_up()
        for thread in self._threads:
            thread.join()
        self._listener.close()
        if self._errors:
            raise self._errors[0]

    def intercept(self, name, action, times=1):
        """Calls `action(link, command)` in place of the Link's method of that name."""
        self._interceptions[name] = [action] * times

    def take_interception(self, name):
        with contextlib.suppress(KeyError, IndexError):
            return self._interceptions[name].pop()

    def hang_up(self):
        for link in list(self._links):
            link.hang_up()

    def report_namespace_change(self):
        for link in list(self._links):
            command, link.awaited_event = link.awaited_event, None
            if command:
                link.succeed(command, result=0x040002)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                link = Link(self, connection)
                self._links.append(link)
                self._threads.append(threading.Thread(target=self._serve, args=[link], daemon=True))
                self._threads[-1].start()

    def _serve(self, link):
        try:
            link.serve()
        except OSError:
            pass
        except Exception as error:
            self._errors.append(error)
        finally:
            self._links.remove(link)
            link.socket.close()
