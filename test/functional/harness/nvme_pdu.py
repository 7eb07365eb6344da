"""NVMe/TCP framing on a socket: builds any PDU, right or wrong, and checks each one received."""

import struct
from dataclasses import dataclass
from enum import IntEnum

from .stream import ClosedError as ClosedError
from .stream import Stream, digest

HEADER_DIGEST = 0x01
DATA_DIGEST = 0x02
BOTH_DIGESTS = HEADER_DIGEST | DATA_DIGEST
LAST = 0x04
SUCCESS = 0x08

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


class TerminatedError(ConnectionError):
    """The controller sent a termination request."""

    def __init__(self, fault, information, quoted):
        super().__init__(f"{fault.name}, information {information:#x}")
        self.fault = fault
        self.information = information
        self.quoted = quoted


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


class Connection(Stream):
    """One TCP connection. A PDU that breaks the specification fails an assertion."""

    def __init__(self, address, port, **options):
        super().__init__(address, port, **options)
        self.digests = 0
        self.hpda = self.cpda = 0
        self.max_h2c_data = 0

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

    def receive(self):
        """The next PDU. Raises TerminatedError or ClosedError at the connection's end."""
        self._fill(COMMON_HEADER.size)
        kind, flags, hlen, pdo, plen = COMMON_HEADER.unpack_from(self._input)
        kind = Type(kind)
        start, end = self._check_common_header(kind, flags, hlen, pdo, plen)
        raw = self._take(plen)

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
