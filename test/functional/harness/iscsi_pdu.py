"""iSCSI framing on a socket: builds any PDU, right or wrong, and checks each one received."""

from dataclasses import dataclass
from enum import IntEnum

from .stream import Stream, digest

HEADER_DIGEST = 0x01
DATA_DIGEST = 0x02
BOTH_DIGESTS = HEADER_DIGEST | DATA_DIGEST

HEADER_SIZE = 48
NO_TAG = 0xFFFFFFFF
IMMEDIATE = 0x40  # In the first byte. The rest are in `flags`.
FINAL = TRANSIT = 0x80
READ = CONTINUE = 0x40
WRITE = 0x20
SIMPLE = HAS_STATUS = 0x01
ORDERED = UNDERFLOW = 0x02
HEAD_OF_QUEUE = 0x03
OVERFLOW = 0x04


class Op(IntEnum):
    NOP_OUT = 0x00
    COMMAND = 0x01
    TASK = 0x02
    LOGIN = 0x03
    TEXT = 0x04
    DATA_OUT = 0x05
    LOGOUT = 0x06
    SNACK = 0x10
    NOP_IN = 0x20
    RESPONSE = 0x21
    TASK_RESPONSE = 0x22
    LOGIN_RESPONSE = 0x23
    TEXT_RESPONSE = 0x24
    DATA_IN = 0x25
    LOGOUT_RESPONSE = 0x26
    R2T = 0x31
    ASYNC = 0x32
    REJECT = 0x3F


# Each field's offset and size (RFC 7143, 11). Names that share a place belong to different PDUs.
FIELDS = {
    name: place
    for place, names in {
        (1, 1): "flags",
        (2, 1): "response reason version_max",
        (3, 1): "status version_min version_active",
        (4, 1): "ahs_words",
        (5, 3): "data_length",
        (8, 6): "isid",
        (8, 8): "lun",
        (14, 2): "tsih",
        (16, 4): "itt",
        (20, 2): "cid",
        (20, 4): "ttt expected_length referenced_itt",
        (24, 4): "cmd_sn stat_sn",
        (28, 4): "exp_stat_sn exp_cmd_sn",
        (32, 4): "max_cmd_sn ref_cmd_sn",
        (32, 16): "cdb",
        (36, 1): "async_event",
        (36, 2): "login_status",
        (36, 4): "data_sn r2t_sn exp_data_sn",
        (40, 4): "offset",
        (44, 4): "residual desired_length",
    }.items()
    for name in names.split()
}


def lun_field(number):
    return (number if number < 256 else 0x4000 | number) << 48


def encode_keys(keys):
    """Leaves out those whose value is None."""
    return b"".join(f"{key}={value}\0".encode() for key, value in keys.items() if value is not None)


def decode_pairs(text):
    assert text[-1:] in (b"", b"\0"), f"the last pair of {text} has no end"
    return [tuple(pair.split("=", 1)) for pair in text.decode().split("\0") if pair]


def build(opcode, data=b"", digests=0, *, immediate=False, ahs=b"", **fields):
    """A whole PDU. `fields` are FIELDS, as numbers or bytes, the lengths too. The rest is zero."""
    header = bytearray(HEADER_SIZE)
    header[0] = opcode | (IMMEDIATE if immediate else 0)
    for name, value in ({"ahs_words": len(ahs) // 4, "data_length": len(data)} | fields).items():
        offset, size = FIELDS[name]
        raw = value.to_bytes(size, "big") if isinstance(value, int) else value.ljust(size, b"\0")
        assert len(raw) == size, f"{name} is too long"
        header[offset : offset + size] = raw
    header += ahs
    if digests & HEADER_DIGEST:
        header += digest(header)
    padded = bytes(data) + bytes(-len(data) % 4)
    return bytes(header) + padded + (digest(padded) if data and digests & DATA_DIGEST else b"")


@dataclass
class Pdu:
    """Each name in FIELDS is an attribute, and a number."""

    header: bytes
    data: bytes = b""

    def __getattr__(self, name):
        if name not in FIELDS:
            raise AttributeError(name)
        offset, size = FIELDS[name]
        return int.from_bytes(self.header[offset : offset + size], "big")

    def __repr__(self):
        return f"<{self.opcode.name} {self.header.hex(' ', 4)} and {len(self.data)} bytes>"

    @property
    def opcode(self):
        return Op(self.header[0])

    @property
    def keys(self):
        return dict(decode_pairs(self.data))


class Connection(Stream):
    """One TCP connection. A PDU with wrong framing fails an assertion."""

    digests = 0

    def receive(self):
        """The next PDU. Raises ClosedError at the connection's end."""
        pdu = Pdu(self._take(HEADER_SIZE))
        assert pdu.opcode >= Op.NOP_IN and not pdu.ahs_words, pdu
        if self.digests & HEADER_DIGEST:
            assert self._take(4) == digest(pdu.header), "wrong header digest"
        size = pdu.data_length
        padded = self._take(size + -size % 4)
        assert not any(padded[size:]), "padding is not zero"
        if size and self.digests & DATA_DIGEST:
            assert self._take(4) == digest(padded), "wrong data digest"
        pdu.data = padded[:size]
        return pdu
