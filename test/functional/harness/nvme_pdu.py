"""NVMe/TCP framing on a socket: builds any PDU, right or wrong, and checks each one received."""

import ctypes
import select
import socket
import struct
from dataclasses import dataclass
from enum import IntEnum

HEADER_DIGEST = 0x01
DATA_DIGEST = 0x02
BOTH_DIGESTS = HEADER_DIGEST | DATA_DIGEST
LAST = 0x04
SUCCESS = 0x08

TIMEOUT_S = 30
COMMON_HEADER = struct.Struct("<BBBBI")
TRANSFER = struct.Struct("<HHIII")  # Command, tag, offset, length, reserved.


class Type(IntEnum):
    IC_REQ = 0x00
    IC_RESP = 0x01
    H2C_TERM = 0x02
    C2H_TERM = 0x03
    COMMAND = 0x04
    RESPONSE = 0x05
    H2C_DATA = 0x06
    C2H_DATA = 0x07
    R2T = 0x09


class Fault(IntEnum):
    HEADER_FIELD = 0x01
    SEQUENCE = 0x02
    HEADER_DIGEST = 0x03
    DATA_RANGE = 0x04
    DATA_LIMIT = 0x05
    UNSUPPORTED = 0x06


class ClosedError(ConnectionError):
    """The controller closed or reset the connection."""


class TerminatedError(ConnectionError):
    """The controller sent a termination request."""

    def __init__(self, fault, information, quoted):
        super().__init__(f"{fault.name}, information {information:#x}")
        self.fault = fault
        self.information = information
        self.quoted = quoted


_crc = ctypes.CDLL("libisal.so.2").crc32_iscsi
_crc.argtypes = (ctypes.c_char_p, ctypes.c_int, ctypes.c_uint32)
_crc.restype = ctypes.c_uint32


def digest(data):
    return struct.pack("<I", _crc(bytes(data), len(data), 0xFFFFFFFF) ^ 0xFFFFFFFF)


assert digest(bytes(32)) == bytes.fromhex("aa36918a"), "RFC 3720, B.4"


def build(kind, fields, data=b"", digests=0, *, last=False, padding=0, **wrong):
    """A whole PDU. `wrong` replaces flags, hlen, pdo or plen, under a valid header digest."""
    if not data:
        digests &= HEADER_DIGEST
    hlen = COMMON_HEADER.size + len(fields)
    start = hlen + (4 if digests & HEADER_DIGEST else 0) + padding
    trailer = digest(data) if digests & DATA_DIGEST else b""
    common = {
        "flags": digests | (LAST if last else 0),
        "hlen": hlen,
        "pdo": start if data else 0,
        "plen": start + len(data) + len(trailer),
    }
    header = COMMON_HEADER.pack(kind, *(common | wrong).values()) + fields
    if digests & HEADER_DIGEST:
        header += digest(header)
    return header + bytes(padding) + data + trailer


def ic_req(digests=0, hpda=0, version=0, **wrong):
    return build(Type.IC_REQ, struct.pack("<HBBI112x", version, hpda, digests, 0), **wrong)


@dataclass
class Pdu:
    kind: Type
    flags: int
    fields: bytes  # The header after its common part.
    data: bytes


class Connection:
    """One TCP connection. A PDU that breaks the specification fails an assertion."""

    def __init__(self, address, port, *, receive_buffer=None):
        self.socket = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        self.digests = 0
        self.hpda = self.cpda = 0
        self.max_h2c_data = 0
        self._input = bytearray()
        self._ended = False
        try:
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if receive_buffer:
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
            self.socket.settimeout(TIMEOUT_S)
            self.socket.connect((address, int(port)))
        except OSError:
            self.socket.close()
            raise
        self.socket.setblocking(False)
        self.local_port = self.socket.getsockname()[1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self, reset=False):
        if reset:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()

    def initialize(self, digests=0, hpda=0):
        self.send(ic_req(digests, hpda))
        pdu = self.receive()
        assert pdu.kind == Type.IC_RESP
        version, cpda, granted, self.max_h2c_data = struct.unpack_from("<HBBI", pdu.fields)
        assert (version, granted) == (0, digests)
        assert cpda in (0, hpda), "Linux asks for no alignment, and takes none"
        assert self.max_h2c_data >= 4096 and self.max_h2c_data % 4 == 0
        assert not any(pdu.fields[8:]), "reserved bytes in ICResp"
        self.digests, self.hpda, self.cpda = digests, hpda, cpda

    def send(self, data):
        """Takes in what arrives while the socket is full, so that a pipeline cannot deadlock."""
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self.socket.send(rest) :]
            except BlockingIOError:
                self._wait(select.POLLIN | select.POLLOUT)
            except ConnectionError as error:
                raise ClosedError(str(error)) from None

    def receive(self):
        """The next PDU. Raises TerminatedError or ClosedError at the connection's end."""
        self._fill(COMMON_HEADER.size)
        kind, flags, hlen, pdo, plen = COMMON_HEADER.unpack_from(self._input)
        kind = Type(kind)
        start, end = self._check_common_header(kind, flags, hlen, pdo, plen)
        self._fill(plen)
        raw = bytes(self._input[:plen])
        del self._input[:plen]

        padding = raw[hlen:start]
        if flags & HEADER_DIGEST:
            assert padding[:4] == digest(raw[:hlen]), "wrong header digest"
            padding = padding[4:]
        assert not any(padding), "padding is not zero"
        pdu = Pdu(kind, flags, raw[COMMON_HEADER.size : hlen], raw[start:end])
        if flags & DATA_DIGEST:
            assert raw[end:] == digest(pdu.data), "wrong data digest"
        if kind == Type.C2H_TERM:
            fault, information = struct.unpack_from("<HI", pdu.fields)
            assert not any(pdu.fields[6:]), "reserved bytes in C2HTermReq"
            raise TerminatedError(Fault(fault), information, pdu.data)
        return pdu

    def wait_closed(self):
        """Waits for the controller to close, and returns the bytes that were not parsed."""
        while not self._ended:
            self._wait(select.POLLIN)
        return bytes(self._input)

    def _check_common_header(self, kind, flags, hlen, pdo, plen):
        """Returns where the data starts and ends."""
        seen = f"{kind.name} with flags {flags:#x}, HLEN {hlen}, PDO {pdo}, PLEN {plen}"
        header_digest = self.digests & HEADER_DIGEST
        size = 24 + 4 * header_digest
        if kind == Type.IC_RESP:
            assert (flags, hlen, pdo, plen) == (0, 128, 0, 128), seen
            return plen, plen
        if kind == Type.C2H_TERM:
            assert (flags, hlen, pdo) == (0, 24, 0) and 24 <= plen <= 152, seen
            return hlen, plen
        if kind in (Type.RESPONSE, Type.R2T):
            assert (flags, hlen, pdo, plen) == (header_digest, 24, 0, size), seen
            return plen, plen
        assert kind == Type.C2H_DATA, seen
        end = plen - (4 if self.digests & DATA_DIGEST else 0)
        assert (flags & ~(LAST | SUCCESS), hlen) == (self.digests, 24), seen
        assert size <= pdo < end and pdo % (4 * (self.hpda + 1)) == 0, seen
        return pdo, end

    def _fill(self, size):
        while len(self._input) < size:
            if self._ended:
                raise ClosedError(f"closed by the controller, {len(self._input)} bytes into a PDU")
            self._wait(select.POLLIN)

    def _wait(self, events):
        poller = select.poll()
        poller.register(self.socket, events)
        if not poller.poll(TIMEOUT_S * 1000):
            raise TimeoutError(f"the controller did nothing for {TIMEOUT_S} s")
        try:
            chunk = self.socket.recv(1 << 18)
        except BlockingIOError:
            return
        except ConnectionError:
            chunk = b""
        self._input += chunk
        self._ended = not chunk
