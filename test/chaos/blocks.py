"""Blocks that say where they belong and who wrote them: one stamp, repeated to fill the block."""

import struct
import zlib
from typing import NamedTuple

_FIELDS = struct.Struct("<10sI8sIxx")
STAMP_SIZE = _FIELDS.size + 4


class Stamp(NamedTuple):
    disk: str
    lba: int
    writer: str
    sequence: int

    def __str__(self):
        return f"write {self.sequence} of {self.writer} to block {self.lba} of {self.disk}"


def make(disk, lba, writer, sequence, size):
    fields = _FIELDS.pack(disk.encode(), lba, writer.encode(), sequence)
    return (fields + zlib.crc32(fields).to_bytes(4, "little")) * (size // STAMP_SIZE)


def parse(block):
    """The stamp, or None unless the whole block is one write's."""
    disk, lba, writer, sequence = _FIELDS.unpack_from(block)
    disk, writer = (name.rstrip(b"\0").decode(errors="replace") for name in (disk, writer))
    stamp = Stamp(disk, lba, writer, sequence)
    return stamp if make(*stamp, len(block)) == block else None


def describe(block):
    """Each run of equal stamps, in words."""
    runs = []
    for offset in range(0, len(block), STAMP_SIZE):
        piece = block[offset : offset + STAMP_SIZE]
        if offset == 0 or piece != block[offset - STAMP_SIZE : offset]:
            content = (parse(piece) or piece.hex()) if any(piece) else "zeros"
            runs.append(f"from byte {offset}, {content}" if offset else str(content))
    return "; ".join(runs[:4])
