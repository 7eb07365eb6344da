"""NVMe commands and data structures, written from the specifications and not from our C code."""

import struct
import uuid
from dataclasses import dataclass, field, replace
from enum import IntEnum
from types import SimpleNamespace

DISCOVERY_NQN = "nqn.2014-08.org.nvmexpress.discovery"
ALL_NAMESPACES = 0xFFFFFFFF
ANY_CONTROLLER = 0xFFFF

SGL_IN_CAPSULE = 0x01
SGL_TRANSPORT = 0x5A

CC_ENABLE = 1 | 6 << 16 | 4 << 20  # With the only valid queue entry sizes.
EVENT_NAMESPACES = 1 << 8
EVENT_DISCOVERY = 1 << 31


class Status(IntEnum):
    """The status code type, then the status code."""

    SUCCESS = 0x000
    INVALID_OPCODE = 0x001
    INVALID_FIELD = 0x002
    COMMAND_ID_CONFLICT = 0x003
    DATA_TRANSFER_ERROR = 0x004
    INTERNAL_ERROR = 0x006
    ABORT_REQUESTED = 0x007
    ABORTED_QUEUE_DELETED = 0x008
    FUSED_FAILED = 0x009
    FUSED_MISSING = 0x00A
    INVALID_NAMESPACE = 0x00B
    COMMAND_SEQUENCE_ERROR = 0x00C
    SGL_LENGTH_INVALID = 0x00F
    SGL_TYPE_INVALID = 0x011
    ATOMIC_UNIT_EXCEEDED = 0x014
    SGL_OFFSET_INVALID = 0x016
    WRITE_PROTECTED = 0x020
    TRANSIENT_TRANSPORT_ERROR = 0x022
    LBA_OUT_OF_RANGE = 0x080
    CAPACITY_EXCEEDED = 0x081
    NAMESPACE_NOT_READY = 0x082
    INVALID_QUEUE_ID = 0x101
    AER_LIMIT_EXCEEDED = 0x105
    INVALID_LOG_PAGE = 0x109
    FEATURE_NOT_SAVEABLE = 0x10D
    FEATURE_NOT_CHANGEABLE = 0x10E
    CONNECT_INCOMPATIBLE_FORMAT = 0x180
    CONNECT_CONTROLLER_BUSY = 0x181
    CONNECT_INVALID_PARAMETERS = 0x182
    SIZE_LIMIT_EXCEEDED = 0x183
    CONNECT_INVALID_HOST = 0x184
    AUTHENTICATION_REQUIRED = 0x191
    WRITE_FAULT = 0x280
    READ_ERROR = 0x281
    COMPARE_FAILURE = 0x285


class Property(IntEnum):
    CAP = 0x00
    VS = 0x08
    CC = 0x14
    CSTS = 0x1C


class Cns(IntEnum):
    NAMESPACE = 0x00
    CONTROLLER = 0x01
    ACTIVE_NAMESPACES = 0x02
    DESCRIPTORS = 0x03
    SET_NAMESPACE = 0x05
    SET_CONTROLLER = 0x06
    SET_ACTIVE_NAMESPACES = 0x07
    INDEPENDENT_NAMESPACE = 0x08


class Log(IntEnum):
    SUPPORTED = 0x00
    ERROR = 0x01
    SMART = 0x02
    FIRMWARE = 0x03
    CHANGED_NAMESPACES = 0x04
    EFFECTS = 0x05
    DISCOVERY = 0x70


class Feature(IntEnum):
    ARBITRATION = 0x01
    POWER = 0x02
    TEMPERATURE = 0x04
    ERROR_RECOVERY = 0x05
    WRITE_CACHE = 0x06
    QUEUES = 0x07
    WRITE_ATOMICITY = 0x0A
    EVENTS = 0x0B
    KEEP_ALIVE = 0x0F
    HOST_ID = 0x81


@dataclass
class Command:
    """A submission queue entry and its data. Change one with dataclasses.replace()."""

    opcode: int
    nsid: int = 0
    dwords: tuple = ()  # From command dword 10 on.
    data: bytes = field(default=b"", repr=False)  # For the controller.
    length: int = 0  # Of the data expected from it.
    in_capsule: bool | None = None  # None: if it fits.
    flags: int = 0x40  # SGLs, not fused.
    sgl: tuple | None = None  # (address, length, identifier), in place of the right one.

    def pack(self, cid, in_capsule):
        kind = SGL_IN_CAPSULE if in_capsule else SGL_TRANSPORT
        sgl = self.sgl or (0, len(self.data) or self.length, kind)
        dwords = (*self.dwords, 0, 0, 0, 0, 0, 0)[:6]
        return struct.pack(
            "<BBHI16xQI3xB6I", self.opcode, self.flags, cid, self.nsid, *sgl, *dwords
        )


def _halves(value):
    return value & 0xFFFFFFFF, value >> 32


def _fabrics(kind, dwords, data=b""):
    return Command(0x7F, kind, dwords, data)


def connect(
    nqn,
    hostnqn,
    *,
    hostid=None,
    qid=0,
    sqsize=31,
    cntlid=ANY_CONTROLLER,
    kato_ms=0,
    flow_control=True,
    recfmt=0,
):
    hostid = hostid or uuid.uuid5(uuid.NAMESPACE_URL, hostnqn)
    names = (name.encode("latin-1") for name in (nqn, hostnqn))
    data = struct.pack("<16sH238x256s256s256x", hostid.bytes, cntlid, *names)
    attributes = 0 if flow_control else 1 << 2
    return _fabrics(0x01, (recfmt | qid << 16, sqsize | attributes << 16, kato_ms), data)


def property_get(offset, wide=None):
    return _fabrics(0x04, (offset == Property.CAP if wide is None else wide, offset))


def property_set(offset, value, wide=False):
    return _fabrics(0x00, (wide, offset, *_halves(value)))


def get_log(page, length, offset=0, *, nsid=ALL_NAMESPACES, retain=False):
    count = length // 4 - 1
    first = page | retain << 15 | (count & 0xFFFF) << 16
    return Command(0x02, nsid, (first, count >> 16, *_halves(offset)), length=length)


def identify(cns, nsid=0, command_set=0):
    return Command(0x06, nsid, (cns, command_set << 24), length=4096)


def abort(qid, cid):
    return Command(0x08, 0, (qid | cid << 16,))


def set_feature(feature, value, *, nsid=0, save=False):
    return Command(0x09, nsid, (feature | save << 31, value))


def get_feature(feature, value=0, *, nsid=0, select=0, length=0):
    return Command(0x0A, nsid, (feature | select << 8, value), length=length)


def async_event():
    return Command(0x0C)


def keep_alive():
    return Command(0x18)


def flush(nsid=1):
    return Command(0x00, nsid)


def write(lba, data, *, nsid=1, block_size=512, fua=False, in_capsule=None):
    dwords = (*_halves(lba), len(data) // block_size - 1 | fua << 30)
    return Command(0x01, nsid, dwords, data, in_capsule=in_capsule)


def read(lba, length, *, nsid=1, block_size=512, fua=False):
    return Command(0x02, nsid, (*_halves(lba), length // block_size - 1 | fua << 30), length=length)


def write_zeroes(lba, blocks, *, nsid=1, deallocate=False, fua=False):
    return Command(0x08, nsid, (*_halves(lba), blocks - 1 | deallocate << 25 | fua << 30))


def dataset_management(ranges, *, nsid=1, attributes=1 << 2, in_capsule=None):
    """Takes (first block, block count) pairs, and deallocates them unless told otherwise."""
    data = b"".join(struct.pack("<4xIQ", blocks, lba) for lba, blocks in ranges)
    return Command(0x09, nsid, (len(ranges) - 1, attributes), data, in_capsule=in_capsule)


def compare(lba, data, **options):
    return replace(write(lba, data, **options), opcode=0x05)


def compare_and_write(lba, expected, data, **options):
    """The two commands of a fused pair."""
    first, second = compare(lba, expected, **options), write(lba, data, **options)
    return [replace(first, flags=0x41), replace(second, flags=0x42)]


def copy(lba, sources, *, nsid=1, descriptor_format=0, fua=False, in_capsule=None):
    """Takes (first block, block count) pairs."""
    data = b"".join(struct.pack("<8xQH14x", first, blocks - 1) for first, blocks in sources)
    dwords = (*_halves(lba), len(sources) - 1 | descriptor_format << 8 | fua << 30)
    return Command(0x19, nsid, dwords, data, in_capsule=in_capsule)


def _layout(**fields):
    """Makes a decoder from fields given as (offset, size), or (offset, size, converter)."""

    def decode_field(data, offset, size, convert=lambda raw: int.from_bytes(raw, "little")):
        return convert(data[offset : offset + size])

    return lambda data: SimpleNamespace(
        **{name: decode_field(data, *where) for name, where in fields.items()}
    )


def _text(raw):
    return raw.decode().rstrip("\0")


controller_data = _layout(
    sn=(4, 20, bytes),
    mn=(24, 40, bytes),
    fr=(64, 8, bytes),
    cmic=(76, 1),
    mdts=(77, 1),
    cntlid=(78, 2),
    ver=(80, 4),
    oaes=(92, 4),
    ctratt=(96, 4),
    cntrltype=(111, 1),
    oacs=(256, 2),
    aerl=(259, 1),
    frmw=(260, 1),
    lpa=(261, 1),
    elpe=(262, 1),
    kas=(320, 2),
    anatt=(342, 1),
    anacap=(343, 1),
    anagrpmax=(344, 4),
    nanagrpid=(348, 4),
    sqes=(512, 1),
    cqes=(513, 1),
    maxcmd=(514, 2),
    nn=(516, 4),
    oncs=(520, 2),
    fuses=(522, 2),
    acwu=(532, 2),
    ocfs=(534, 2),
    vwc=(525, 1),
    sgls=(536, 4),
    mnan=(540, 4),
    subnqn=(768, 256, _text),
    ioccsz=(1792, 4),
    iorcsz=(1796, 4),
    icdoff=(1800, 2),
    fcatt=(1802, 1),
    msdbd=(1803, 1),
)
nvm_controller_data = _layout(wzsl=(1, 1), dmrl=(3, 1), dmrsl=(4, 4), dmsl=(8, 8))
namespace_data = _layout(
    nsze=(0, 8),
    ncap=(8, 8),
    nuse=(16, 8),
    nlbaf=(25, 1),
    flbas=(26, 1),
    dps=(29, 1),
    nmic=(30, 1),
    rescap=(31, 1),
    dlfeat=(33, 1),
    nacwu=(38, 2),
    mssrl=(74, 2),
    mcl=(76, 4),
    msrc=(80, 1),
    anagrpid=(92, 4),
    nsattr=(99, 1),
    nguid=(104, 16, bytes),
    eui64=(120, 8, bytes),
    ms=(128, 2),
    lbads=(130, 1),
)
smart_log = _layout(
    critical_warning=(0, 1),
    temperature=(1, 2),
    spare=(3, 1),
    spare_threshold=(4, 1),
    units_read=(32, 16),
    units_written=(48, 16),
    reads=(64, 16),
    writes=(80, 16),
    error_entries=(176, 16),
)
discovery_header = _layout(genctr=(0, 8), numrec=(8, 8), recfmt=(16, 2))
discovery_entry = _layout(
    trtype=(0, 1),
    adrfam=(1, 1),
    subtype=(2, 1),
    treq=(3, 1),
    portid=(4, 2),
    cntlid=(6, 2),
    asqsz=(8, 2),
    trsvcid=(32, 32, lambda raw: _text(raw).rstrip()),
    subnqn=(256, 256, _text),
    traddr=(512, 256, lambda raw: _text(raw).rstrip()),
    sectype=(768, 1),
)


def namespace_list(data):
    """The identifiers in a list, which ends at the first zero."""
    entries = [nsid for (nsid,) in struct.iter_unpack("<I", data)]
    count = [*entries, 0].index(0)
    assert not any(entries[count:]), "a namespace list goes on after a zero"
    return entries[:count]


def namespace_descriptors(data):
    """Maps each identifier's type (1 EUI-64, 2 NGUID, 3 UUID, 4 command set) to its value."""
    found = {}
    while data[1]:
        kind, size = data[:2]
        assert kind not in found, f"two descriptors of type {kind}"
        assert size == {1: 8, 2: 16, 3: 16, 4: 1}[kind]
        found[kind] = data[4 : 4 + size]
        data = data[4 + size :]
    assert not any(data), "bytes after the last descriptor"
    return found
