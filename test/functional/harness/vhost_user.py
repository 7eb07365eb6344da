"""A vhost-user front end, which says what QEMU says and in the same order."""

import enum
import os
import socket
import struct

from .stream import receive
from .virtqueue import DEFAULT_REGIONS, TIMEOUT_S, GuestMemory, Ring


class Message(enum.IntEnum):
    GET_FEATURES = 1
    SET_FEATURES = 2
    SET_OWNER = 3
    RESET_OWNER = 4
    SET_MEM_TABLE = 5
    SET_VRING_NUM = 8
    SET_VRING_ADDR = 9
    SET_VRING_BASE = 10
    GET_VRING_BASE = 11
    SET_VRING_KICK = 12
    SET_VRING_CALL = 13
    SET_VRING_ERR = 14
    GET_PROTOCOL_FEATURES = 15
    SET_PROTOCOL_FEATURES = 16
    GET_QUEUE_NUM = 17
    SET_VRING_ENABLE = 18
    SET_BACKEND_REQ_FD = 21
    GET_CONFIG = 24
    SET_CONFIG = 25
    GET_INFLIGHT_FD = 31
    SET_INFLIGHT_FD = 32


F_INDIRECT_DESC = 1 << 28
F_EVENT_IDX = 1 << 29
F_PROTOCOL_FEATURES = 1 << 30
F_VERSION_1 = 1 << 32
RING_FEATURES = F_INDIRECT_DESC | F_EVENT_IDX | F_PROTOCOL_FEATURES | F_VERSION_1

P_MQ = 1 << 0
P_REPLY_ACK = 1 << 3
P_BACKEND_REQ = 1 << 5
P_CONFIG = 1 << 9
P_INFLIGHT = 1 << 12
PROTOCOL_FEATURES = P_MQ | P_REPLY_ACK | P_BACKEND_REQ | P_CONFIG | P_INFLIGHT

BACKEND_CONFIG_CHANGE = 2
VERSION, REPLY, NEED_REPLY = 1, 4, 8
HEADER = struct.Struct("<III")
U64 = struct.Struct("<Q")
RING_STATE = struct.Struct("<II")
INFLIGHT = struct.Struct("<QQHH4x")

# Rings are named by the front end's own addresses, which must differ from the guest's.
USER_BASE = 0x7F00_0000_0000


class RefusedError(Exception):
    pass


class FrontEnd:
    """Connects, and unless `start` is false starts every ring. Use it as a context manager.

    It takes every feature that it knows and the back end offers, but for those in `without` and
    `without_protocol`. Ring indices begin at `first_index`.
    """

    DEVICE_FEATURES = 0

    def __init__(
        self,
        path,
        ring_count=1,
        *,
        ring_size=128,
        regions=DEFAULT_REGIONS,
        without=0,
        without_protocol=0,
        first_index=0,
        start=True,
    ):
        self.path = str(path)
        self.memory = GuestMemory(regions)
        self.rings = []
        self.inflight_ring_size = None  # To ask for an in-flight area of another size.
        self.socket = self.backend_channel = self.inflight_fd = self._inflight = None
        self._wanted = (RING_FEATURES | self.DEVICE_FEATURES) & ~without
        self._wanted_protocol = PROTOCOL_FEATURES & ~without_protocol
        self._ring_shape = (ring_count, ring_size, first_index)
        try:
            self.connect()
            self.probe()
            self._make_rings()
            if start:
                self.start()
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def send(self, message, payload=b"", fds=(), flags=0):
        header = HEADER.pack(message, VERSION | flags, len(payload))
        socket.send_fds(self.socket, [header + payload], fds)

    def _reply(self, message):
        header, fds, _, _ = socket.recv_fds(self.socket, HEADER.size, 1)
        header += receive(self.socket, HEADER.size - len(header))
        answered, flags, size = HEADER.unpack(header)
        assert (answered, flags & ~NEED_REPLY) == (message, VERSION | REPLY)
        return receive(self.socket, size), fds

    def ask(self, message, payload=b""):
        self.send(message, payload)
        return self._reply(message)[0]

    def ask_number(self, message):
        return U64.unpack(self.ask(message))[0]

    def tell(self, message, payload=b"", fds=()):
        """Returns once the back end has acted on the message."""
        if not self.protocol_features & P_REPLY_ACK:
            self.send(message, payload, fds)
            self.ask(Message.GET_FEATURES)
            return
        self.send(message, payload, fds, NEED_REPLY)
        if self._reply(message)[0] != U64.pack(0):
            raise RefusedError(f"the back end refused {message!r}")

    def connect(self):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(TIMEOUT_S)
        self.socket.connect(self.path)
        self.offered = self.ask_number(Message.GET_FEATURES)
        self.features = self.offered & self._wanted
        self.offered_protocol = self.protocol_features = 0
        self.max_rings = None
        if self.features & F_PROTOCOL_FEATURES:
            self.offered_protocol = self.ask_number(Message.GET_PROTOCOL_FEATURES)
            self.protocol_features = self.offered_protocol & self._wanted_protocol
            self.send(Message.SET_PROTOCOL_FEATURES, U64.pack(self.protocol_features))
        if self.protocol_features & P_MQ:
            self.max_rings = self.ask_number(Message.GET_QUEUE_NUM)
        if self.protocol_features & P_BACKEND_REQ:
            self.backend_channel, theirs = socket.socketpair()
            self.backend_channel.settimeout(TIMEOUT_S)
            with theirs:
                self.tell(Message.SET_BACKEND_REQ_FD, fds=[theirs.fileno()])
        self.tell(Message.SET_OWNER)

    def probe(self):
        """What QEMU asks a new device once, and not again when it reconnects."""

    def _make_rings(self):
        count, size, first_index = self._ring_shape
        event_idx = bool(self.features & F_EVENT_IDX)
        self.rings = [Ring(self.memory, size, event_idx, first_index) for _ in range(count)]

    def start(self, indices=None):
        """Starts all rings or, as firmware does, only some."""
        for index in range(len(self.rings)):
            self.set_call(index)
        self.tell(Message.SET_FEATURES, U64.pack(self.features))
        if self.protocol_features & P_INFLIGHT:
            self._share_inflight()
        self.set_mem_table()
        for index in range(len(self.rings)) if indices is None else indices:
            self.start_ring(index)

    def _share_inflight(self):
        if self.inflight_fd is None:
            count, size, _ = self._ring_shape
            announced = self.inflight_ring_size or size
            self.send(Message.GET_INFLIGHT_FD, INFLIGHT.pack(0, 0, count, announced))
            self._inflight, (self.inflight_fd,) = self._reply(Message.GET_INFLIGHT_FD)
        self.tell(Message.SET_INFLIGHT_FD, self._inflight, [self.inflight_fd])

    def set_mem_table(self):
        regions = self.memory.regions
        table = struct.pack("<I4x", len(regions))
        for each in regions:
            table += struct.pack("<QQQQ", each.address, each.size, USER_BASE + each.address, 0)
        self.tell(Message.SET_MEM_TABLE, table, [each.fd for each in regions])

    def set_call(self, index):
        self.tell(Message.SET_VRING_CALL, U64.pack(index), [self.rings[index].call_fd])

    def start_ring(self, index, base=None):
        """Without a `base` it goes on from the used index, as QEMU does after a crash."""
        ring = self.rings[index]
        base = ring.used_index if base is None else base
        parts = [USER_BASE + part for part in (ring.descriptors, ring.used, ring.avail)]
        self.tell(Message.SET_VRING_NUM, RING_STATE.pack(index, ring.size))
        self.tell(Message.SET_VRING_BASE, RING_STATE.pack(index, base))
        self.tell(Message.SET_VRING_ADDR, struct.pack("<IIQQQQ", index, 0, *parts, 0))
        self.tell(Message.SET_VRING_KICK, U64.pack(index), [ring.kick_fd])
        self.set_call(index)
        self.enable_ring(index, True)
        ring.kick()

    def enable_ring(self, index, enabled):
        if self.features & F_PROTOCOL_FEATURES:
            self.tell(Message.SET_VRING_ENABLE, RING_STATE.pack(index, enabled))

    def stop_ring(self, index):
        """Returns the index of the next request that the back end would have taken."""
        return RING_STATE.unpack(self.ask(Message.GET_VRING_BASE, RING_STATE.pack(index, 0)))[1]

    def stop(self):
        return [self.stop_ring(index) for index in range(len(self.rings))]

    def reboot(self, indices=None):
        """Stops, and starts again with new rings on the same connection."""
        self.stop()
        self._forget_rings()
        self._make_rings()
        self.start(indices)

    def reconnect(self):
        """Hands the same memory, rings and in-flight record to whoever listens now."""
        self.disconnect()
        self.connect()
        self.start()

    def get_config(self, size, offset=0):
        head = struct.pack("<III", offset, size, 0)
        if not (reply := self.ask(Message.GET_CONFIG, head + bytes(size))):
            raise RefusedError("the back end refused GET_CONFIG")
        return reply[len(head) :]

    def next_backend_request(self):
        """Waits for one, such as BACKEND_CONFIG_CHANGE, and returns its number."""
        request, flags, size = HEADER.unpack(receive(self.backend_channel, HEADER.size))
        receive(self.backend_channel, size)
        if flags & NEED_REPLY:
            header = HEADER.pack(request, VERSION | REPLY, U64.size)
            self.backend_channel.sendall(header + U64.pack(0))
        return request

    def inflight_heads(self, index):
        """The requests of a ring that the shared record marks as taken and not answered."""
        size, offset, count, _ = INFLIGHT.unpack(self._inflight)
        ring_size = self.rings[index].size
        entries = os.pread(self.inflight_fd, 16 * ring_size, offset + index * (size // count) + 16)
        return [head for head in range(ring_size) if entries[16 * head]]

    def disconnect(self):
        """Goes without a word, as a killed QEMU does."""
        for connection in (self.socket, self.backend_channel):
            if connection:
                connection.close()
        self.socket = self.backend_channel = None

    def _forget_rings(self):
        for ring in self.rings:
            ring.close()
        self.rings = []
        if self.inflight_fd is not None:
            os.close(self.inflight_fd)
        self.inflight_fd = None

    def close(self):
        self.disconnect()
        self._forget_rings()
        if self.memory:
            self.memory.close()
        self.memory = None
